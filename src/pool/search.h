/* How far host memory or a store can take a sequence. */
#ifndef LT_POOL_SEARCH_H
#define LT_POOL_SEARCH_H

#include "pool/keys.h"

/* Asks a tier about up to LT_CHUNK chunks of one group at once. */
typedef latens_status lt_probe(void *tier, const lt_chunk *chunks, int count, bool *found,
                               latens_error *error);

typedef struct lt_search_range {
    int32_t from, limit; /* what the device has already, and the last position worth having */
    bool one_more;       /* a chunk that ends one token after `limit` may be cut short */
} lt_search_range;

typedef struct lt_search {
    const lt_geometry *geometry;
    lt_keyed_tokens sequence;
    lt_search_range range;
    lt_probe *probe;
    void *tier;
} lt_search;

typedef struct lt_pool_hit {
    int32_t position;                  /* the resume point; `from` if the tier has none */
    int32_t ends[LT_MAX_CACHE_GROUPS]; /* of each group's last chunk: `position`, or one more */
} lt_pool_hit;

/* Where the first chunk starts that a group needs to go on from `from` to `position`. */
static inline int32_t lt_first_chunk(const lt_cache_group *group, int32_t from, int32_t position) {
    return LT_MAX(lt_first_needed(group, position), from) / LT_CHUNK * LT_CHUNK;
}

/* Sets *reached to where the tier's whole chunks of a group end, from `start` on and up to `end`. */
latens_status lt_search_chunks(const lt_search *search, int group, int32_t start, int32_t end,
                               int32_t *reached, latens_error *error);

/* Finds the tier's resume point in the range. A tier can resume a group where one of its chunks ends, if no
 * chunk that the group needs is missing. */
latens_status lt_search_resume_point(const lt_search *search, lt_pool_hit *hit, latens_error *error);

#endif
