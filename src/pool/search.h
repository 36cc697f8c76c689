/* How far a tier can take a sequence. */
#ifndef LT_POOL_SEARCH_H
#define LT_POOL_SEARCH_H

#include "pool/keys.h"

/* Asks a tier about up to LT_CHUNK parcels of one kind at once. */
typedef latens_status lt_probe(void *tier, const lt_parcel *parcels, int count, bool *found,
                               latens_error *error);

typedef struct lt_search {
    lt_keyed_tokens sequence;
    int32_t from, limit; /* what the device has already, and the last position worth having */
    bool has_states;
    lt_probe *probe;
    void *tier;
} lt_search;

/* Where the whole chunks that the tier has from the one that holds `from` on end. */
latens_status lt_search_chunks(const lt_search *search, int32_t *end, latens_error *error);

/* The resume point of the tier: the last position at which a parcel of rows ends, with none missing since
 * `from`, and with a state if the model has them. `from` if there is none. */
latens_status lt_search_resume_point(const lt_search *search, int32_t *reach, latens_error *error);

#endif
