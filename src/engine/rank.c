#include "engine/rank.h"

#include "comm/nccl.h"
#include "device/cpu/host.h"
#include "engine/fingerprint.h"
#include "engine/step_message.h"

#include <stdlib.h>
#include <xxhash.h>

/* What a rank tells the others after a phase. */
typedef struct note {
    latens_error error;
    uint64_t fingerprint; /* of what must be the same everywhere */
    int pages;            /* that it has room for */
} note;

static uint64_t fingerprint(const lt_rank *rank) {
    const lt_blueprint *b = &rank->blueprint;
    lt_layout layout = b->layout;
    const int64_t always[] = {layout.tensor, layout.context, layout.interleave, layout.whole_experts,
                              b->device ? (int64_t)b->device->kind : -1};
    uint64_t hash = XXH3_64bits(always, sizeof always);
    if (!b->model)
        return hash;
    const lt_model_settings *settings = &b->model->settings;
    const int64_t planned[] = {b->model->vocab,
                               b->model->spec.hidden,
                               b->model->spec.layers,
                               settings->dtype,
                               settings->quantization,
                               settings->drafting.tokens,
                               settings->drafting.at_random,
                               settings->drafting.by_block,
                               settings->drafting.taps,
                               settings->max_tokens,
                               settings->max_sequences,
                               b->limits.max_length,
                               b->geometry.page_size,
                               b->geometry.page_bytes,
                               b->geometry.state_bytes,
                               b->geometry.window.tokens,
                               b->geometry.pages_per_pane,
                               rank->pool.frames.count,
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
    *pages = rank->blueprint.limits.pages;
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
    lt_layout *layout = &rank->blueprint.layout;
    LT_TRY(lt_options_layout(options, layout, error));
    int wanted = lt_layout_ranks(*layout), started;
    if (wanted == 1)
        return LATENS_OK;
    lt_launcher_says(&layout->rank, &started);
    if (started > 1) {
        LT_TRY(lt_world_join(&rank->world, error));
        layout->rank = rank->world.rank;
        started = rank->world.size;
    }
    rank->failed_together = started != wanted;
    if (started != wanted)
        return LT_FAIL(error, LATENS_INVALID,
                       "--tensor-parallel-size %d times --pipeline-parallel-size %d is %d ranks, but the MPI "
                       "job has %d; start it with mpirun -n %d",
                       layout->tensor, layout->stages, wanted, started, wanted);
    return LATENS_OK;
}

/* The ranks of a machine take its GPUs in turn, or divide its cores and memory. */
static latens_status open_device(lt_rank *rank, const latens_options *options, latens_error *error) {
    lt_blueprint *b = &rank->blueprint;
    b->sharers = 1;
    if (!rank->world.comm)
        return lt_device_open(options, &b->device, error);
    lt_site site = rank->world.site;
    int gpus = options->device == LT_CHOOSE_CPU ? 0 : lt_cuda_device_count();
    if (!gpus && options->device != LT_CHOOSE_CUDA) {
        int threads =
            options->threads ? options->threads : LT_MAX(lt_host_threads("") / site.sharing_cores, 1);
        b->sharers = site.local_ranks;
        return lt_cpu_device_create(threads, &b->device, error);
    }
    gpus = LT_MAX(gpus, 1);
    LT_TRY(lt_cuda_device_create(site.local_rank % gpus, &b->device, error));
    return lt_nccl_check_support(error);
}

/* By identity: a launcher may show each rank one GPU, and a different one. */
static latens_status count_gpu_sharers(lt_rank *rank, const latens_options *options, latens_error *error) {
    lt_blueprint *b = &rank->blueprint;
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

/* A store alone gets frames to stage two of the longest requests, since a restore must fit whole. */
static latens_status make_frames(lt_rank *rank, const latens_options *options, latens_error *error) {
    static const double most_staging_gib = 8;
    const lt_blueprint *b = &rank->blueprint;
    lt_frame_geometry frames =
        lt_frame_geometry_make(lt_blueprint_registry(b), &b->geometry, lt_layout_shard(b->layout));
    double per_gib = (double)LT_GIB / (double)frames.bytes;
    double request =
        (double)lt_ceil_div(b->limits.max_length, LT_CHUNK) + 3.0 * (1 + frames.frames_per_state);
    double count = options->pool.host_gib > 0
                       ? options->pool.host_gib * per_gib / lt_layout_ranks(b->layout)
                       : fmin(fmax(2 * request, per_gib / 4), most_staging_gib * per_gib);
    frames.count = (int)fmin(count, 1 << 24);
    if (frames.count <= frames.frames_per_state)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "kv-offloading-size",
                             "--kv-offloading-size must be at least %.4f for this model",
                             lt_layout_ranks(b->layout) * (1 + frames.frames_per_state) / per_gib + 5e-5);
    rank->pool = (lt_pool_settings){b->geometry,
                                    frames,
                                    .retains = options->pool.host_gib > 0,
                                    .loads = options->pool.role != LT_PRODUCER,
                                    .saves = options->pool.role != LT_CONSUMER,
                                    .timeout = options->pool.timeout};
    return lt_frames_init(&rank->frames, b->device, lt_blueprint_registry(b), &b->geometry, b->layout, frames,
                          error);
}

static latens_status hire_couriers(lt_rank *rank, const latens_options *options, latens_error *error) {
    lt_world *world = rank->world.comm ? &rank->world : NULL;
    lt_key *keys = calloc(rank->frames.registry->entries.count, sizeof *keys);
    latens_status status =
        keys ? lt_fingerprint(&rank->blueprint, options, world, &rank->pool.model, keys, error)
             : LT_FAIL_MEMORY(error);
    if (status == LATENS_OK)
        status = lt_couriers_create(
            &(lt_courier_settings){options->pool.url, &rank->frames, keys, world, options->observer},
            &rank->pool.couriers, error);
    free(keys);
    return status;
}

latens_status lt_rank_plan(lt_rank *rank, const char *model, const latens_options *options,
                           latens_error *error) {
    lt_blueprint *b = &rank->blueprint;
    int pages;
    LT_TRY(lt_pool_options_check(options, error));
    LT_TRY(join(rank, options, error));
    LT_TRY(agree(rank, open_device(rank, options, error), &pages, error));
    if (rank->world.comm && b->device->kind == LT_DEVICE_CUDA)
        LT_TRY(count_gpu_sharers(rank, options, error));
    LT_TRY(lt_groups_open(&rank->world, b->layout, b->device, &rank->groups, error));

    LT_TRY(agree(rank, lt_blueprint_make(b, model, options, lt_files_to_run(options), error), &pages, error));
    latens_status status = lt_blueprint_fit(b, options, pages, error);
    if (status == LATENS_OK && lt_has_pool(options))
        status = make_frames(rank, options, error);
    LT_TRY(agree(rank, status, &pages, error));
    return options->pool.url ? agree(rank, hire_couriers(rank, options, error), &pages, error) : LATENS_OK;
}

static latens_status load(lt_rank *rank, const latens_options *options, latens_error *error) {
    lt_blueprint *b = &rank->blueprint;
    LT_TRY(lt_model_load(b->model, b->device, b->files.weights, options->seed, &options->observer, error));
    if (b->drafter)
        LT_TRY(lt_model_load(b->drafter, b->device,
                             (options->draft.model ? b->draft_files : b->files).weights, options->seed,
                             &options->observer, error));
    return lt_pipeline_create(b->device, rank->runner, lt_steps_in_flight(&b->limits), &rank->pipeline,
                              error);
}

latens_status lt_rank_load(lt_rank *rank, const latens_options *options, latens_status status,
                           latens_error *error) {
    lt_blueprint *b = &rank->blueprint;
    int pages;
    if (status == LATENS_OK)
        status = lt_runner_create(b->device, rank->groups, b->model, b->drafter, &b->geometry, &b->limits,
                                  options, &rank->runner, error);
    if (status == LATENS_OK && rank->frames.memory)
        status = lt_runner_use_frames(rank->runner, &rank->frames, error);
    LT_TRY(agree(rank, status, &pages, error));
    /* Weights come last, since they take longest and all else can fail first. */
    LT_TRY(agree(rank, load(rank, options, error), &pages, error));
    rank->started = true;
    return LATENS_OK;
}

static latens_status tell_followers(lt_rank *rank, const void *message, size_t bytes, latens_error *error) {
    for (int r = 1; r < rank->world.size; r++)
        LT_TRY(lt_world_send(&rank->world, r, message, bytes, error));
    return LATENS_OK;
}

void lt_rank_free(lt_rank *rank, bool failed) {
    lt_buffer_free(&rank->step_message);
    free(rank->result_message.items);
    if (rank->world.comm && (rank->started ? failed : !rank->failed_together))
        return;
    if (rank->started && rank->world.rank == 0)
        tell_followers(rank, "", 0, NULL);
    lt_pipeline_destroy(rank->pipeline);
    if (rank->blueprint.device)
        rank->blueprint.device->ops->attach_thread(rank->blueprint.device);
    lt_couriers_destroy(rank->pool.couriers);
    lt_runner_destroy(rank->runner);
    lt_frames_free(&rank->frames);
    lt_groups_close(&rank->groups);
    lt_blueprint_free(&rank->blueprint);
    lt_world_leave(&rank->world);
}

latens_status lt_rank_submit(lt_rank *rank, latens_error *error) {
    lt_buffer *message = &rank->step_message;
    if (rank->world.comm) {
        LT_TRY(lt_step_encode(lt_pipeline_vacant(rank->pipeline), message, error));
        LT_TRY(tell_followers(rank, message->data, message->length, error));
    }
    lt_pipeline_submit(rank->pipeline);
    return LATENS_OK;
}

latens_status lt_rank_submit_masks(lt_rank *rank, latens_error *error) {
    const lt_step *step = lt_pipeline_awaiting_masks(rank->pipeline);
    lt_pipeline_submit_masks(rank->pipeline);
    return tell_followers(rank, step->masks.items, step->masks.count * sizeof *step->masks.items, error);
}

latens_status lt_rank_end_step(lt_rank *rank, const lt_step_result **result, latens_error *error) {
    const lt_step *step = lt_pipeline_oldest(rank->pipeline);
    LT_TRY(lt_pipeline_collect(rank->pipeline, result, error));
    return rank->pool.couriers ? lt_couriers_dispatch(rank->pool.couriers, &step->pool, error) : LATENS_OK;
}

latens_status lt_rank_collect(lt_rank *rank, const lt_step_result **result, latens_error *error) {
    LT_TRY(lt_rank_end_step(rank, result, error));
    int reporter = lt_reporting_rank(rank->blueprint.layout);
    if (reporter) {
        LT_TRY(lt_world_receive(&rank->world, reporter, &rank->result_message, error));
        *result = (const lt_step_result *)rank->result_message.items;
    }
    return LATENS_OK;
}
