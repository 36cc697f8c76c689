/* What an I/O worker does: from chunks to a store's values, and back. An error is the store's failure. */
#ifndef LT_POOL_TRANSFERS_H
#define LT_POOL_TRANSFERS_H

#include "pool/io_workers.h"

typedef struct lt_transfer_runner {
    lt_group *stage; /* the stage's tensor ranks, if this runner saves; borrowed, or NULL */
    lt_kv_store *store;
    const lt_host_blocks *host_blocks;
    const lt_key *cache_keys;
    uint64_t calls; /* made to the store so far */
    LT_VEC(lt_store_item) items;
    LT_VEC(int) entries;                /* by item */
    char **blocks;                      /* a packed shard's addresses */
    char *packed_shard, *packed_shards; /* end to end, for the exchange among the stage's ranks */
    char *buffers; /* for a chunk's assembled values: one, or in a loader one for each spare host block */
    size_t buffer_bytes;
} lt_transfer_runner;

/* Allocates the runner's buffers, and keeps its `stage` and `store`. Call lt_transfer_runner_free, which
 * closes the store, whether or not this succeeds. */
latens_status lt_transfer_runner_init(lt_transfer_runner *runner, const lt_host_blocks *host_blocks,
                                      const lt_key *cache_keys, bool loads, latens_error *error);
void lt_transfer_runner_free(lt_transfer_runner *runner);

/* Loads a chunk into its host blocks, and sets the report's `done` and `bytes`. Each rank reads all of its
 * stage's values and keeps its own part. After a failure too, the store no longer writes to those host
 * blocks. */
latens_status lt_load_chunk(lt_transfer_runner *runner, lt_report *report, const int32_t *host_blocks,
                            double deadline, latens_error *error);

/* Saves a chunk from its host blocks, and sets the report's `done` and `bytes`. The ranks of a stage must
 * call this together, also when the deadline is 0 and nothing is written. */
latens_status lt_save_chunk(lt_transfer_runner *runner, lt_report *report, const int32_t *host_blocks,
                            double deadline, latens_error *error);

latens_status lt_answer_store_lookup(lt_transfer_runner *runner, lt_store_lookup *store_lookup,
                                     latens_error *error);

/* Tests whether the store answers a read: of this rank's values of the chunk, or of an absent key if the
 * chunk's end is 0. */
latens_status lt_probe_store(lt_transfer_runner *runner, const lt_chunk *chunk, double deadline);

#endif
