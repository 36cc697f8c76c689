#include "worker/memory.h"

#include "worker/inputs.h"

#include <stdlib.h>

int lt_target_state_width(const lt_worker_config *config) {
    const lt_drafter *drafter = config->drafter;
    return drafter && (drafter->needs.aux || lt_local_drafter(config)) ? drafter->needs.state_width : 0;
}

/* The drafter reuses the target's scratch, apart from the hidden states that it reads. */
static size_t scratch_bytes(const lt_worker_config *config, const lt_sampler *sampler) {
    const lt_model *model = config->model;
    const lt_drafter *drafter = lt_local_drafter(config);
    size_t target =
        lt_activations_bytes(model) + LT_MAX(lt_forward_scratch(model), lt_sampler_scratch(sampler, model));
    return lt_rows_bytes(config->limits.tokens, lt_target_state_width(config), LT_F32) +
           LT_MAX(target, drafter ? drafter->needs.scratch_bytes : 0);
}

static void lay_out_caches(lt_cache_view *caches, lt_workspace *workspace, const lt_worker_config *config) {
    const lt_step_limits *limits = &config->limits;
    const lt_model *last = config->drafter ? lt_drafter_last_model(config->drafter) : config->model;
    caches->registry = &last->registry;
    caches->geometry = config->geometry;
    caches->page_count = limits->pages;
    lt_page_tables *tables = &caches->tables;
    *tables = (lt_page_tables){.stride = limits->pages_per_batch_slot,
                               .group_count = config->geometry.table_count,
                               .group_stride = lt_page_table_at(limits, 1, 0),
                               .shard = config->model->attention_limits.shard};
    LT_WORKSPACE_ARRAY(workspace, tables->pages, tables->group_count * tables->group_stride);
    LT_WORKSPACE_ARRAY(workspace, tables->groups, tables->group_count);
    LT_WORKSPACE_ARRAY(workspace, caches->slot_pages,
                       (int64_t)limits->slots * config->geometry.pages_per_state);
}

/* Each hidden slot is described as a state of one page. */
static void lay_out_hidden_slots(lt_worker_memory *memory, const lt_worker_config *config) {
    const lt_drafter *drafter = lt_local_drafter(config);
    uint32_t bytes = drafter ? (uint32_t)drafter->needs.kept_width * sizeof(float) : 0;
    memory->hidden_slot_count = bytes ? 1 + config->limits.drafts : 0;
    size_t count = (size_t)config->limits.batch_slots * (size_t)memory->hidden_slot_count;
    memory->hidden_slots = (lt_paged_states){.data = lt_workspace_take(&memory->workspace, count * bytes),
                                             .page_bytes = bytes,
                                             .page_payload = bytes,
                                             .pages_per_slot = 1};
    LT_WORKSPACE_ARRAY(&memory->workspace, memory->hidden_slots.slot_pages, count);
}

static void lay_out(lt_worker_memory *memory, const lt_worker_config *config) {
    const lt_step_limits *limits = &config->limits;
    lt_workspace *workspace = &memory->workspace;
    memory->sampler = lt_sampler_take(workspace, config->model, &config->verification);
    memory->exec.scratch_bytes = scratch_bytes(config, &memory->sampler);
    memory->exec.scratch = lt_workspace_take(workspace, memory->exec.scratch_bytes);
    memory->inputs = lt_workspace_take(workspace, lt_inputs_bytes(lt_largest_input_counts(limits)));
    memory->result = lt_workspace_take(workspace, lt_largest_result_bytes(limits));
    LT_WORKSPACE_ARRAY(workspace, memory->changes, LT_TABLE_CHANGES_AT_ONCE);
    LT_WORKSPACE_ARRAY(workspace, memory->progress, limits->batch_slots);
    lay_out_caches(&memory->caches, workspace, config);
    memory->batch = lt_batch_arrays_take(workspace, limits->tokens, limits->batch_slots,
                                         memory->caches.tables.group_count);
    if (config->model->spec.compressed.late_layer)
        memory->late_batch = lt_batch_arrays_take(workspace, limits->tokens, limits->batch_slots,
                                                  memory->caches.tables.group_count);
    lay_out_hidden_slots(memory, config);
}

size_t lt_workspace_bytes(const lt_worker_config *config) {
    lt_worker_memory memory = {0};
    lay_out(&memory, config);
    return memory.workspace.bytes;
}

static size_t sum_bytes(const lt_model *model) {
    const lt_model_settings *settings = &model->settings;
    return lt_sum_buffer_bytes(settings->layout.tensor, settings->max_tokens, model->spec.hidden,
                               settings->target.dtype);
}

size_t lt_group_buffer_bytes(const lt_worker_config *config) {
    size_t bytes = sum_bytes(config->model);
    for (int i = 0; config->drafter && i < config->drafter->model_count; i++)
        bytes = LT_MAX(bytes, sum_bytes(config->drafter->models[i]));
    return bytes;
}

static size_t cache_bytes(const lt_cache_view *caches) {
    return (size_t)caches->page_count * (size_t)caches->geometry.page_bytes;
}

/* The tables that no step changes. */
static latens_status upload_constants(const lt_worker_memory *memory, const lt_worker_config *config,
                                      latens_error *error) {
    lt_device *device = memory->exec.device;
    const lt_page_tables *tables = &memory->caches.tables;
    for (int g = 0; g < tables->group_count; g++) {
        const lt_cache_group *rows = lt_table_group(&config->geometry, g);
        lt_row_group group = {.page_size = rows->page_size,
                              .row_shift = __builtin_ctz((unsigned)rows->tokens_per_row),
                              .is_window = rows->keeps == LT_KEEPS_WINDOW};
        device->ops->upload(device, (void *)&tables->groups[g], &group, sizeof group);
    }
    int count = config->limits.batch_slots * memory->hidden_slot_count;
    int32_t *pages = calloc((size_t)count + 1, sizeof *pages);
    if (!pages)
        return LT_FAIL_MEMORY(error);
    for (int i = 0; i < count; i++)
        pages[i] = i;
    device->ops->upload(device, (void *)memory->hidden_slots.slot_pages, pages,
                        (size_t)count * sizeof *pages);
    free(pages);
    return device->ops->synchronize(device, error);
}

latens_status lt_worker_memory_init(lt_worker_memory *memory, lt_device *device,
                                    const lt_worker_config *config, bool poison, latens_error *error) {
    lt_cache_view *caches = &memory->caches;
    *memory = (lt_worker_memory){.exec.device = device,
                                 .workspace.base = device->ops->allocate(device, lt_workspace_bytes(config))};
    lay_out(memory, config);
    caches->pages = device->ops->allocate(device, cache_bytes(caches));
    if (!memory->workspace.base || !caches->pages)
        return LT_FAIL(error, LATENS_NO_MEMORY,
                       "%s has no room for %.2f GiB of cache and workspace; lower --kv-cache-memory-bytes",
                       device->name, (double)(cache_bytes(caches) + memory->workspace.bytes) / LT_GIB);
    caches->backends = calloc(caches->registry->entries.count, sizeof *caches->backends);
    if (!caches->backends)
        return LT_FAIL_MEMORY(error);
    if (poison) {
        device->ops->fill(device, memory->workspace.base, 0xff, memory->workspace.bytes);
        device->ops->fill(device, caches->pages, 0xff, cache_bytes(caches));
    }
    device->ops->fill(device, memory->result, 0, sizeof *memory->result);
    return upload_constants(memory, config, error);
}

void lt_worker_memory_free(lt_worker_memory *memory) {
    lt_device *device = memory->exec.device;
    free(memory->caches.backends);
    device->ops->release(device, memory->caches.pages, cache_bytes(&memory->caches));
    device->ops->release(device, memory->workspace.base, memory->workspace.bytes);
}
