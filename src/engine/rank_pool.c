/* A rank's part of the pool: its host blocks, and the I/O workers between them and the store. */
#include "engine/fingerprint.h"
#include "engine/rank.h"

#include <stdlib.h>

/* A store alone gets host blocks to stage two of the longest requests, since a restore must fit whole. */
latens_status lt_rank_make_host_blocks(lt_rank *rank, const latens_options *options, latens_error *error) {
    static const double most_staging_gib = 8;
    static const int spares = 4;
    const lt_engine_config *b = &rank->engine_config;
    lt_host_block_geometry host_blocks =
        lt_host_block_geometry_make(lt_engine_config_registry(b), &b->geometry, lt_layout_shard(b->layout));
    double per_gib = (double)LT_GIB / (double)host_blocks.bytes;
    int64_t fewest = lt_host_blocks_to_resume(&host_blocks, &b->geometry, 1);
    int64_t chunks = lt_ceil_div(b->limits.max_length, LT_CHUNK);
    double request = (double)(lt_host_blocks_to_resume(&host_blocks, &b->geometry, chunks) + 3 * fewest);
    double count = options->pool.host_gib > 0
                       ? options->pool.host_gib * per_gib / lt_job_ranks(b->layout)
                       : fmin(fmax(2 * request, per_gib / 4), most_staging_gib * per_gib);
    host_blocks.count = (int)fmin(count, 1 << 24);
    host_blocks.spares = lt_store_is_direct(options->pool.url) ? spares : 0;
    if (host_blocks.count < fewest)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "kv-offloading-size",
                             "--kv-offloading-size must be at least %.4f for this model",
                             lt_job_ranks(b->layout) * (double)fewest / per_gib + 5e-5);
    rank->pool = (lt_pool_settings){.host_blocks = host_blocks,
                                    .retains = options->pool.host_gib > 0,
                                    .loads = options->pool.role != LT_PRODUCER,
                                    .saves = options->pool.role != LT_CONSUMER,
                                    .timeout = options->pool.timeout};
    return lt_host_blocks_init(&rank->host_blocks, b->device, lt_engine_config_registry(b), &b->geometry,
                               b->layout, host_blocks, error);
}

latens_status lt_rank_start_io_workers(lt_rank *rank, const latens_options *options, latens_error *error) {
    lt_world *world = rank->world.comm ? &rank->world : NULL;
    lt_key *keys = calloc(rank->host_blocks.registry->entries.count, sizeof *keys);
    latens_status status =
        keys ? lt_fingerprint(&rank->engine_config, options, world, &rank->pool.model, keys, error)
             : LT_FAIL_MEMORY(error);
    if (status == LATENS_OK)
        status = lt_io_workers_create(&(lt_io_worker_settings){.url = options->pool.url,
                                                               .host_blocks = &rank->host_blocks,
                                                               .cache_keys = keys,
                                                               .world = world,
                                                               .observer = options->observer,
                                                               .timeout = options->pool.timeout},
                                      &rank->pool.io_workers, error);
    free(keys);
    return status;
}
