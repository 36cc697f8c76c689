#include "worker/runner.h"

#include "kernels/profile.h"
#include "pool/copier.h"
#include "worker/compute.h"
#include "worker/trace_file.h"

#include <stdio.h>
#include <stdlib.h>

enum { SPARE_STAGING_BYTES = 4 << 20 }; /* for a step's table changes, admissions and masks */

/* Events before and after a graph's capture. The device passes both at once unless it ran out of work. */
typedef struct capture_wait {
    lt_event *begun, *ended;
} capture_wait;

typedef struct step_buffer {
    lt_workspace staging; /* the result, then what the step uploads */
    lt_event *begun, *computed, *done;
    capture_wait waits[2]; /* a step with masks has two graphs */
    int captures;
} step_buffer;

struct lt_runner {
    lt_device *device;
    lt_worker_config config;
    lt_runtime runtime;
    lt_worker_memory memory;
    lt_trace_file *trace; /* or NULL */
    lt_copier *copier;    /* or NULL */
    lt_graphs *graphs;    /* or NULL */
    lt_prefix_finder *prefixes;
    uint16_t *counts; /* room for one batch slot's, on the host */
    step_buffer step_buffers[LT_MAX_STEPS_IN_FLIGHT];
    size_t staging_bytes;
    char backend_name[64];
    const char *stand_in;
    int dense_length, drafter_dense_length;
};

static latens_status allocate_on_host(lt_runner *runner, int graphs, latens_error *error) {
    lt_device *device = runner->device;
    const lt_step_limits *limits = &runner->config.limits;
    runner->staging_bytes = lt_device_align(lt_largest_result_bytes(limits)) +
                            lt_inputs_bytes(lt_largest_input_counts(limits)) + SPARE_STAGING_BYTES;
    for (int i = 0; i < lt_steps_in_flight(limits); i++) {
        step_buffer *buffer = &runner->step_buffers[i];
        buffer->staging.base = device->ops->allocate_staging(device, runner->staging_bytes);
        buffer->begun = device->ops->create_event(device);
        buffer->computed = device->ops->create_event(device);
        buffer->done = device->ops->create_event(device);
        if (!buffer->staging.base || !buffer->begun || !buffer->computed || !buffer->done)
            return LT_FAIL_MEMORY(error);
        for (capture_wait *wait = buffer->waits; wait < buffer->waits + LT_COUNT(buffer->waits); wait++)
            if (!(wait->begun = device->ops->create_event(device)) ||
                !(wait->ended = device->ops->create_event(device)))
                return LT_FAIL_MEMORY(error);
    }
    runner->counts = calloc((size_t)runner->config.model->vocab, sizeof *runner->counts);
    runner->graphs = graphs ? lt_graphs_create(device, graphs) : NULL;
    runner->prefixes = lt_prefix_finder_create(
        &(lt_prefix_limits){.batch_slots = limits->batch_slots,
                            .table_stride = limits->pages_per_batch_slot,
                            .page_size = runner->config.geometry.page_size,
                            .ranks = runner->config.geometry.row_ranks,
                            .drafts = runner->config.model->attention_limits.drafts,
                            .least_saved_rows = lt_device_backend(device)->least_saved_rows});
    return runner->counts && runner->prefixes && (runner->graphs || !graphs) ? LATENS_OK
                                                                             : LT_FAIL_MEMORY(error);
}

static latens_status choose_attention(lt_runner *runner, const lt_runner_options *options,
                                      latens_error *error) {
    const lt_model *model = runner->config.model;
    const lt_drafter *drafter = lt_local_drafter(&runner->config);
    lt_cache_view *caches = &runner->memory.caches;
    LT_TRY(lt_model_choose_attention(model, runner->device, options->attention_backend, caches, error));
    for (int i = 0; drafter && i < drafter->model_count; i++)
        LT_TRY(lt_model_choose_attention(drafter->models[i], runner->device, options->draft_attention_backend,
                                         caches, error));
    runner->dense_length = lt_model_dense_length(model, runner->device, caches);
    if (drafter && drafter->model_count) /* its models are alike */
        runner->drafter_dense_length =
            lt_model_dense_length(lt_drafter_last_model(drafter), runner->device, caches);
    char *names = runner->backend_name;
    for (int i = 0; i < model->attention_count; i++) {
        const char *name = caches->backends[model->attention[i].entry]->name;
        size_t length = strlen(names);
        if (!runner->stand_in && !options->attention_backend)
            runner->stand_in =
                lt_attention_stand_in(runner->device, model->attention[i].layer, model->settings.target.dtype,
                                      lt_view_rows(caches, model->attention[i].entry));
        if (!strstr(names, name))
            snprintf(names + length, sizeof runner->backend_name - length, "%s%s", length ? "+" : "", name);
    }
    return LATENS_OK;
}

/* The profile's tables replace the kernels, and the back end of the model's first attention layer. */
static latens_status start_profile(lt_runner *runner, lt_profile *profile, latens_error *error) {
    const lt_model *model = runner->config.model;
    lt_cache_view *caches = &runner->memory.caches;
    const lt_attention_backend *backend =
        model->attention_count ? caches->backends[model->attention[0].entry] : lt_reference_attention();
    runner->memory.exec.profile = profile;
    LT_TRY(lt_profile_open(profile, runner->device, &runner->runtime.kernels, &backend, error));
    for (size_t entry = 0; entry < caches->registry->entries.count; entry++)
        if (caches->backends[entry] == profile->real_attention)
            caches->backends[entry] = backend;
    return LATENS_OK;
}

static latens_status set_up(lt_runner *runner, const lt_runner_options *options, latens_error *error) {
    runner->device->ops->preload(runner->device);
    LT_TRY(lt_worker_memory_init(&runner->memory, runner->device, &runner->config, options->poison_memory,
                                 error));
    runner->runtime.experts_read = &runner->memory.result->experts_read;
    LT_TRY(allocate_on_host(runner, options->graphs, error));
    LT_TRY(choose_attention(runner, options, error));
    if (options->trace_dir) {
        LT_TRY(lt_trace_file_open(options->trace_dir, runner->config.model, runner->device, &runner->trace,
                                  error));
        runner->runtime.trace = lt_trace_of(runner->trace);
    }
    return options->profile ? start_profile(runner, options->profile, error) : LATENS_OK;
}

latens_status lt_runner_create(lt_device *device, lt_groups groups, const lt_worker_config *config,
                               const lt_runner_options *options, lt_runner **runner, latens_error *error) {
    *runner = malloc(sizeof **runner);
    if (!*runner)
        return LT_FAIL_MEMORY(error);
    **runner = (lt_runner){.device = device,
                           .config = *config,
                           .runtime = {.kernels = lt_device_kernels(device), .groups = groups}};
    latens_status status = set_up(*runner, options, error);
    if (status != LATENS_OK) {
        lt_runner_destroy(*runner);
        *runner = NULL;
    }
    return status;
}

void lt_runner_destroy(lt_runner *runner) {
    if (!runner)
        return;
    lt_device *device = runner->device;
    device->ops->synchronize(device, NULL);
    lt_copier_destroy(runner->copier);
    lt_graphs_destroy(runner->graphs);
    lt_expert_exchange_destroy(runner->runtime.exchange);
    lt_trace_file_close(runner->trace);
    lt_profile_close(runner->memory.exec.profile);
    for (int i = 0; i < LT_MAX_STEPS_IN_FLIGHT; i++) {
        step_buffer *buffer = &runner->step_buffers[i];
        if (buffer->staging.base)
            device->ops->release_staging(device, buffer->staging.base, runner->staging_bytes);
        device->ops->destroy_event(device, buffer->begun);
        device->ops->destroy_event(device, buffer->computed);
        device->ops->destroy_event(device, buffer->done);
        for (size_t w = 0; w < LT_COUNT(buffer->waits); w++) {
            device->ops->destroy_event(device, buffer->waits[w].begun);
            device->ops->destroy_event(device, buffer->waits[w].ended);
        }
    }
    lt_worker_memory_free(&runner->memory);
    lt_prefix_finder_destroy(runner->prefixes);
    free(runner->counts);
    free(runner);
}

latens_status lt_runner_use_host_blocks(lt_runner *runner, const lt_host_blocks *host_blocks,
                                        latens_error *error) {
    const lt_cache_view *caches = &runner->memory.caches;
    return lt_copier_create(host_blocks, &caches->geometry, caches->pages, &runner->copier, error);
}

latens_status lt_runner_join_engines(lt_runner *runner, latens_error *error) {
    const lt_drafter *drafter = lt_local_drafter(&runner->config);
    const lt_model *models[1 + LT_MAX_DRAFT_MODELS] = {runner->config.model};
    int drafters = drafter ? drafter->model_count : 0;
    for (int i = 0; i < drafters; i++)
        models[1 + i] = drafter->models[i];
    runner->runtime.exchange = lt_expert_exchange_create(&runner->runtime, models, 1 + drafters);
    return runner->runtime.exchange ? LATENS_OK : LT_FAIL_MEMORY(error);
}

const char *lt_runner_stand_in(const lt_runner *runner) {
    return runner->stand_in;
}

const char *lt_runner_backend_name(const lt_runner *runner) {
    return runner->backend_name;
}

/* What a step changes before it computes. */

/* Uploads through the step buffer's staging memory while that has room, which does not wait for the running
 * step. */
static void send(lt_runner *runner, step_buffer *buffer, const void *to, const void *from, size_t bytes) {
    if (lt_device_align(bytes) <= runner->staging_bytes - buffer->staging.bytes)
        from = memcpy(lt_workspace_take(&buffer->staging, bytes), from, bytes);
    runner->device->ops->upload(runner->device, (void *)to, from, bytes);
}

static void admit(lt_runner *runner, step_buffer *buffer, const lt_admission *admission) {
    const lt_sampler *sampler = &runner->memory.sampler;
    send(runner, buffer, &sampler->settings[admission->batch_slot], admission->sampling,
         lt_sampling_bytes(admission->sampling));
    if (!admission->history)
        return;
    lt_count_history(sampler, admission->history, admission->history_count, admission->prompt_count,
                     runner->counts);
    send(runner, buffer, sampler->counts + (int64_t)admission->batch_slot * sampler->vocab, runner->counts,
         (size_t)sampler->vocab * sizeof *runner->counts);
}

static void change_table(lt_runner *runner, step_buffer *buffer, const int32_t *table,
                         const lt_table_change *changes, size_t count) {
    const lt_worker_memory *memory = &runner->memory;
    for (size_t first = 0; first < count; first += LT_TABLE_CHANGES_AT_ONCE) {
        size_t length = LT_MIN(count - first, LT_TABLE_CHANGES_AT_ONCE);
        send(runner, buffer, memory->changes, changes + first, length * sizeof *changes);
        runner->runtime.kernels->change_table(memory->exec, (int32_t *)table, memory->changes, (int)length);
    }
}

static void apply_changes(lt_runner *runner, step_buffer *buffer, const lt_step *step) {
    const lt_cache_view *caches = &runner->memory.caches;
    for (size_t i = 0; i < step->admissions.count; i++)
        admit(runner, buffer, &step->admissions.items[i]);
    change_table(runner, buffer, caches->tables.pages, step->cache.pages.items, step->cache.pages.count);
    lt_prefix_finder_change(runner->prefixes, step->cache.pages.items, step->cache.pages.count);
    change_table(runner, buffer, caches->slot_pages, step->cache.slots.items, step->cache.slots.count);
    char *pages = caches->pages;
    int64_t page_bytes = caches->geometry.page_bytes;
    for (size_t i = 0; i < step->cache.copies.count; i++)
        runner->device->ops->copy(runner->device, pages + step->cache.copies.items[i].to * page_bytes,
                                  pages + step->cache.copies.items[i].from * page_bytes, (size_t)page_bytes);
}

/* Launching. */

/* A graph is captured when its shape first comes up, while the step before runs. */
static latens_status launch_parts(lt_runner *runner, step_buffer *buffer, const lt_step_work *work, int parts,
                                  latens_error *error) {
    lt_expert_exchange *exchange = runner->runtime.exchange;
    lt_graph_key key;
    if (!runner->graphs || !lt_step_graph_key(work, parts, &key) ||
        (runner->config.model->offload.running && key.tokens > LT_OFFLOAD_GRAPH_TOKENS)) {
        lt_queue_step(work, parts);
        return LATENS_OK;
    }
    lt_step_graph *graph = lt_graphs_find(runner->graphs, &key);
    if (!lt_step_graph_is_captured(graph)) {
        const capture_wait *wait = &buffer->waits[buffer->captures++];
        runner->device->ops->record(runner->device, wait->begun);
        lt_step_graph_begin(graph, exchange);
        lt_queue_step(work, parts);
        LT_TRY(lt_step_graph_end(graph, exchange, error));
        runner->device->ops->record(runner->device, wait->ended);
    }
    lt_step_graph_launch(graph, exchange);
    return LATENS_OK;
}

static latens_status compute(lt_runner *runner, step_buffer *buffer, const lt_step *step, char *inputs,
                             lt_mask_gate gate, latens_error *error) {
    lt_workspace block = {inputs};
    lt_step_work work = {.config = &runner->config,
                         .memory = &runner->memory,
                         .runtime = &runner->runtime,
                         .step = step,
                         .dense_length = runner->dense_length,
                         .drafter_dense_length = runner->drafter_dense_length,
                         .host = lt_inputs_take(&block, lt_input_counts_of(step))};
    lt_inputs_write(&work.host, step);
    if (runner->config.model->offload.running)
        lt_offload_begin_step(runner->config.model->offload.running);
    work.prefixes = lt_find_prefixes(runner->prefixes, (int)step->sequences.count, work.host.query_starts,
                                     work.host.lengths, work.host.batch_slots, &work.host.prefixes);
    work.prefixes.arrays =
        lt_inputs_take(&(lt_workspace){runner->memory.inputs}, lt_input_counts_of(step)).prefixes;
    runner->device->ops->upload(runner->device, runner->memory.inputs, inputs, block.bytes);
    runner->device->ops->record(runner->device, buffer->begun);
    if (!lt_step_has_masks(step))
        return launch_parts(runner, buffer, &work, LT_STEP_LAYERS | LT_STEP_SAMPLING, error);
    LT_TRY(launch_parts(runner, buffer, &work, LT_STEP_LAYERS, error));
    gate.wait(gate.argument); /* on every stage, since the step is in use until its masks have come */
    if (!lt_layout_is_last_stage(runner->config.model->settings.layout))
        return LATENS_OK;
    send(runner, buffer, runner->memory.sampler.masks, step->masks.items,
         step->masks.count * sizeof *step->masks.items);
    return launch_parts(runner, buffer, &work, LT_STEP_SAMPLING, error);
}

latens_status lt_runner_launch(lt_runner *runner, int step_buffer_index, const lt_step *step,
                               lt_mask_gate gate, latens_error *error) {
    lt_device *device = runner->device;
    lt_worker_memory *memory = &runner->memory;
    step_buffer *buffer = &runner->step_buffers[step_buffer_index];
    size_t result_bytes = lt_step_result_bytes(&runner->config.limits, step);
    buffer->staging.bytes = 0;
    void *result = lt_workspace_take(&buffer->staging, result_bytes);
    char *inputs = lt_workspace_take(&buffer->staging, lt_inputs_bytes(lt_input_counts_of(step)));

    buffer->captures = 0;
    apply_changes(runner, buffer, step);
    memory->caches.restored = NULL;
    if (step->pool.copies.count)
        LT_TRY(
            lt_copier_start(runner->copier, step_buffer_index, &step->pool, &memory->caches.restored, error));
    if (step->sequences.count)
        LT_TRY(compute(runner, buffer, step, inputs, gate, error));
    else
        device->ops->record(device, buffer->begun);
    if (runner->runtime.exchange)
        lt_exchange_finish(runner->runtime.exchange, memory->exec);
    device->ops->record(device, buffer->computed);
    if (step->pool.copies.count)
        lt_copier_join(runner->copier);
    if (runner->trace)
        LT_TRY(lt_trace_file_write(runner->trace, step, &memory->caches, error));
    device->ops->download(device, result, memory->result, result_bytes);
    device->ops->record(device, buffer->done);
    LT_TRY(lt_groups_check(&runner->runtime.groups, error));
    return device->ops->check(device, error);
}

latens_status lt_runner_wait(lt_runner *runner, int step_buffer_index, const lt_step_result **result,
                             latens_error *error) {
    const step_buffer *buffer = &runner->step_buffers[step_buffer_index];
    lt_device *device = runner->device;
    lt_step_result *fetched = (lt_step_result *)buffer->staging.base;
    *result = fetched;
    LT_TRY(device->ops->wait(device, buffer->done, error));
    LT_TRY(lt_groups_poll(&runner->runtime.groups, error)); /* a collective that timed out has left NaN */
    fetched->seconds = device->ops->seconds_between(device, buffer->begun, buffer->computed);
    fetched->captures = buffer->captures;
    fetched->capture_seconds = 0;
    for (const capture_wait *wait = buffer->waits; wait < buffer->waits + buffer->captures; wait++)
        fetched->capture_seconds += device->ops->seconds_between(device, wait->begun, wait->ended);
    return LATENS_OK;
}
