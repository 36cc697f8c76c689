/* What a courier does: from parcels to a store's values, and back. An error means that the store has failed.
 */
#ifndef LT_POOL_ERRANDS_H
#define LT_POOL_ERRANDS_H

#include "pool/couriers.h"

typedef struct lt_errand_runner {
    lt_group *stage; /* the caller's: the tensor ranks, for saving; otherwise NULL */
    lt_kv_store *store;
    const lt_frames *frames;
    const lt_key *cache_keys;
    LT_VEC(lt_store_item) items;
    LT_VEC(int) entries; /* by item */
    char *image, *images, *values;
} lt_errand_runner;

/* It keeps `stage` as it is. Free it whether or not this succeeds. */
latens_status lt_errand_runner_init(lt_errand_runner *runner, const char *url, const lt_frames *frames,
                                    const lt_key *cache_keys, latens_error *error);
void lt_errand_runner_free(lt_errand_runner *runner);

/* Both set the report's `done` and `bytes`. Each rank reads all of its stage's values and keeps its own part.
 * The ranks of a stage save together, also when the deadline is 0 and nothing is written. */
latens_status lt_load_parcel(lt_errand_runner *runner, lt_report *report, const int32_t *frames,
                             double deadline, latens_error *error);
latens_status lt_save_parcel(lt_errand_runner *runner, lt_report *report, const int32_t *frames,
                             double deadline, latens_error *error);

latens_status lt_answer_inquiry(lt_errand_runner *runner, lt_inquiry *inquiry, latens_error *error);

#endif
