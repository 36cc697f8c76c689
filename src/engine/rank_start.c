/* Starting a rank: finding the others, opening the device, agreeing on the plan, and loading. */
#include "engine/rank.h"

#include "comm/nccl.h"
#include "comm/peers.h"
#include "device/cpu/cpu_device.h"

#include <stdlib.h>
#include <xxhash.h>

/* What a rank tells the others after a phase. */
typedef struct note {
    latens_error error;
    uint64_t fingerprint; /* of what must be the same everywhere */
    int pages;            /* that it has room for */
} note;

static uint64_t fingerprint(const lt_rank *rank) {
    const lt_engine_config *b = &rank->engine_config;
    lt_layout layout = b->layout;
    const int64_t always[] = {layout.tensor, layout.context, layout.interleave, layout.whole_experts,
                              layout.engines};
    const char *backend = b->device ? lt_device_backend(b->device)->name : "";
    uint64_t hash = XXH3_64bits_withSeed(always, sizeof always, XXH3_64bits(backend, strlen(backend)));
    if (!b->model)
        return hash;
    const lt_model_settings *settings = &b->model->settings;
    const int64_t planned[] = {b->model->vocab,
                               b->model->spec.hidden,
                               b->model->spec.layers,
                               settings->dtype,
                               settings->quantization,
                               settings->target.batch_invariant,
                               b->verification.tokens,
                               b->verification.at_random,
                               b->verification.by_block,
                               b->verification.synthetic,
                               (int64_t)lt_engine_config_registry(b)->entries.count,
                               settings->lends_embedding,
                               settings->max_tokens,
                               settings->max_sequences,
                               b->limits.max_length,
                               b->logit_rows,
                               b->geometry.page_size,
                               b->geometry.page_bytes,
                               b->geometry.state_bytes,
                               b->geometry.table_count,
                               lt_pages_needed(&b->geometry, b->limits.max_length),
                               rank->pool.host_blocks.count,
                               rank->pool.retains};
    return XXH3_64bits_withSeed(planned, sizeof planned, hash);
}

/* Gives every rank the first failure, and the fewest pages. */
static latens_status read_notes(const note *notes, int count, int *pages, latens_error *error) {
    for (int r = 0; r < count; r++) {
        if (!notes[r].error.status)
            continue;
        *error = notes[r].error;
        if (r > 0)
            lt_error_prefix(error, "rank %d", r);
        return error->status;
    }
    for (int r = 0; r < count; r++) {
        *pages = LT_MIN(*pages, notes[r].pages);
        if (notes[r].fingerprint != notes[0].fingerprint)
            return LT_FAIL(error, LATENS_INVALID,
                           "ranks 0 and %d differ in their model, their flags or their kind of device; start "
                           "all ranks with the same command",
                           r);
    }
    return LATENS_OK;
}

static latens_status agree(lt_rank *rank, latens_status status, int *pages, latens_error *error) {
    *pages = rank->engine_config.limits.pages;
    if (!rank->world.comm)
        return status;
    note own = {status ? *error : (latens_error){0}, fingerprint(rank), *pages};
    note *notes = calloc((size_t)rank->world.size, sizeof *notes);
    status =
        notes ? lt_world_all_gather(&rank->world, &own, notes, sizeof own, error) : LT_FAIL_MEMORY(error);
    if (status == LATENS_OK) {
        status = read_notes(notes, rank->world.size, pages, error);
        rank->failed_together = status != LATENS_OK;
    }
    free(notes);
    return status;
}

static latens_status join(lt_rank *rank, const latens_options *options, latens_error *error) {
    lt_layout *layout = &rank->engine_config.layout;
    LT_TRY(lt_options_layout(options, layout, error));
    int wanted = lt_job_ranks(*layout), own, started;
    if (wanted == 1)
        return LATENS_OK;
    lt_launcher_says(&own, &started);
    if (started > 1) {
        LT_TRY(lt_world_join(&rank->world, options->rank_timeout, error));
        layout->rank = rank->world.rank % lt_layout_ranks(*layout);
        layout->engine = rank->world.rank / lt_layout_ranks(*layout);
        started = rank->world.size;
    }
    rank->failed_together = started != wanted;
    if (started != wanted)
        return LT_FAIL(error, LATENS_INVALID,
                       "--data-parallel-size %d times --tensor-parallel-size %d times "
                       "--pipeline-parallel-size %d is %d ranks, but the MPI "
                       "job has %d; start it with mpirun -n %d",
                       layout->engines, layout->tensor, layout->stages, wanted, started, wanted);
    return LATENS_OK;
}

/* The ranks of a machine take its GPUs in turn, or divide its cores and memory. */
static latens_status open_device(lt_rank *rank, const latens_options *options, latens_error *error) {
    lt_engine_config *b = &rank->engine_config;
    b->sharers = 1;
    if (!rank->world.comm)
        return lt_device_open(options, &b->device, error);
    lt_site site = rank->world.site;
    int gpus = options->device == LT_CHOOSE_CPU ? 0 : lt_cuda_device_count();
    if (!gpus && options->device != LT_CHOOSE_CUDA) {
        lt_cpu_options cpu = {
            .threads = options->threads, .index = site.sharing_rank, .count = site.sharing_cores, .root = ""};
        b->sharers = site.local_ranks;
        return lt_cpu_device_create_shared(cpu, &b->device, error);
    }
    gpus = LT_MAX(gpus, 1);
    LT_TRY(lt_cuda_device_create(site.local_rank % gpus, &b->device, error));
    return lt_nccl_check_support(error);
}

/* By identity: a launcher may show each rank one GPU, and a different one. */
static latens_status count_gpu_sharers(lt_rank *rank, const latens_options *options, latens_error *error) {
    lt_engine_config *b = &rank->engine_config;
    int size = rank->world.size;
    uint64_t *identities = calloc((size_t)size, sizeof *identities);
    if (!identities)
        return LT_FAIL_MEMORY(error);
    latens_status status =
        lt_world_all_gather(&rank->world, &b->device->identity, identities, sizeof *identities, error);
    for (int r = 0; r < size; r++)
        b->sharers += r != rank->world.rank && identities[r] == b->device->identity;
    free(identities);
    if (b->sharers > 1) {
        lt_log(&options->observer, LATENS_LOG_WARNING,
               "%d ranks share one GPU, which is very slow and good for tests only", b->sharers);
        lt_nccl_share_gpu(rank->world.rank);
    }
    return status;
}

/* One rank's --disable-custom-all-reduce holds for its whole group. */
static latens_status open_peers(const lt_rank *rank, lt_group *group, const latens_options *options,
                                latens_error *error) {
    const lt_backend *backend = lt_device_backend(rank->engine_config.device);
    if (!group || !backend->peer_kernels)
        return LATENS_OK;
    double disabled = options->disable_custom_all_reduce, sharers = rank->engine_config.sharers;
    LT_TRY(lt_largest_of_ranks(group, &disabled, error));
    LT_TRY(lt_largest_of_ranks(group, &sharers, error));
    lt_peer_settings settings = {.kernels = backend->peer_kernels(),
                                 .timeout = options->rank_timeout,
                                 .shares_gpus = sharers > 1,
                                 .observer = &options->observer};
    return disabled ? LATENS_OK : lt_peers_open(group, &settings, error);
}

latens_status lt_rank_connect(lt_rank *rank, const latens_options *options, latens_error *error) {
    lt_engine_config *b = &rank->engine_config;
    int pages;
    LT_TRY(join(rank, options, error));
    LT_TRY(agree(rank, open_device(rank, options, error), &pages, error));
    b->device->batch_invariant = options->batch_invariant;
    if (rank->world.comm && !lt_device_backend(b->device)->uses_host_memory)
        LT_TRY(count_gpu_sharers(rank, options, error));
    LT_TRY(lt_groups_open(&rank->world, b->layout, b->device, &rank->groups, error));
    LT_TRY(open_peers(rank, rank->groups.tensor, options, error));
    LT_TRY(open_peers(rank, rank->groups.context, options, error));
    LT_TRY(open_peers(rank, rank->groups.replicas, options, error));
    lt_watchdog_watch(rank->world.watchdog, rank->groups);
    return LATENS_OK;
}

static latens_status reserve_for_sums(lt_rank *rank, latens_error *error) {
    lt_worker_config config = lt_engine_config_worker(&rank->engine_config);
    return rank->groups.tensor ? lt_group_reserve(rank->groups.tensor, lt_group_buffer_bytes(&config), error)
                               : LATENS_OK;
}

latens_status lt_rank_plan(lt_rank *rank, const char *model, const latens_options *options,
                           latens_error *error) {
    lt_engine_config *b = &rank->engine_config;
    int pages;
    LT_TRY(lt_pool_options_check(options, error));
    LT_TRY(lt_rank_connect(rank, options, error));
    LT_TRY(agree(rank, lt_engine_config_make(b, model, options, lt_files_to_run(options), error), &pages,
                 error));
    latens_status status = lt_engine_config_fit(b, options, pages, error);
    if (status == LATENS_OK && lt_has_pool(options))
        status = lt_rank_make_host_blocks(rank, options, error);
    LT_TRY(agree(rank, status, &pages, error));
    LT_TRY(agree(rank, reserve_for_sums(rank, error), &pages, error));
    return options->pool.url ? agree(rank, lt_rank_start_io_workers(rank, options, error), &pages, error)
                             : LATENS_OK;
}

static latens_status load(lt_rank *rank, const latens_options *options, latens_error *error) {
    lt_engine_config *b = &rank->engine_config;
    LT_TRY(lt_model_load(b->model, b->device, options->seed, &options->observer, error));
    for (int i = 0; b->drafter && i < b->drafter->model_count; i++)
        LT_TRY(lt_model_load(b->drafter->models[i], b->device, options->seed, &options->observer, error));
    LT_TRY(lt_weights_check_unchanged(b->files.weights, error));
    LT_TRY(lt_weights_check_unchanged(b->draft_files.weights, error));
    if (b->layout.engines > 1)
        LT_TRY(lt_runner_join_engines(rank->runner, error));
    return lt_step_queue_create(b->device, rank->runner, lt_steps_in_flight(&b->limits), &rank->step_queue,
                                error);
}

static latens_status create_runner(lt_rank *rank, const latens_options *options, latens_error *error) {
    const lt_engine_config *b = &rank->engine_config;
    lt_worker_config config = lt_engine_config_worker(b);
    lt_runner_options runner_options = {.attention_backend = options->attention_backend,
                                        .draft_attention_backend = options->draft.attention_backend,
                                        .graphs = b->plan.graphs,
                                        .poison_memory = options->poison_memory,
                                        .trace_dir = options->trace_dir,
                                        .profile = options->profile};
    return lt_runner_create(b->device, rank->groups, &config, &runner_options, &rank->runner, error);
}

latens_status lt_rank_load(lt_rank *rank, const latens_options *options, latens_status status,
                           latens_error *error) {
    int pages;
    if (status == LATENS_OK)
        status = create_runner(rank, options, error);
    if (status == LATENS_OK && rank->host_blocks.memory)
        status = lt_runner_use_host_blocks(rank->runner, &rank->host_blocks, error);
    LT_TRY(agree(rank, status, &pages, error));
    /* Weights come last, since they take longest and all else can fail first. */
    LT_TRY(agree(rank, load(rank, options, error), &pages, error));
    rank->started = true;
    return LATENS_OK;
}
