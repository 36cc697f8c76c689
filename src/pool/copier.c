#include "pool/copier.h"

#include "kernels/backend.h"
#include "kernels/kernels.h"

#include <stdlib.h>

typedef struct copy_list {
    lt_row_copy *items; /* staging memory */
    size_t count, capacity;
} copy_list;

struct lt_copier {
    const lt_host_blocks *host_blocks;
    lt_geometry geometry;
    char *pages;
    copy_list step_buffers[LT_MAX_STAGES];
    lt_copy_host_rows_args *tables; /* scratch, by page table */
    size_t event_count;
    lt_event *events[]; /* by entry, and one more for the end of all copies */
};

latens_status lt_copier_create(const lt_host_blocks *host_blocks, const lt_geometry *geometry, void *pages,
                               lt_copier **copier, latens_error *error) {
    size_t events = host_blocks->registry->entries.count + 1;
    lt_copier *m = *copier = calloc(1, sizeof *m + events * sizeof(lt_event *));
    if (!m)
        return LT_FAIL_MEMORY(error);
    *m = (lt_copier){.host_blocks = host_blocks,
                     .geometry = *geometry,
                     .pages = pages,
                     .tables = calloc((size_t)geometry->table_count, sizeof *m->tables)};
    if (!m->tables)
        return LT_FAIL_MEMORY(error);
    for (; m->event_count < events; m->event_count++) {
        m->events[m->event_count] = host_blocks->device->ops->create_event(host_blocks->device);
        if (!m->events[m->event_count])
            return LT_FAIL_MEMORY(error);
    }
    return LATENS_OK;
}

static void release_list(lt_device *device, copy_list *list) {
    if (list->items)
        device->ops->release_staging(device, list->items, list->capacity * sizeof *list->items);
    *list = (copy_list){0};
}

void lt_copier_destroy(lt_copier *copier) {
    if (!copier)
        return;
    lt_device *device = copier->host_blocks->device;
    for (size_t i = 0; i < copier->event_count; i++)
        device->ops->destroy_event(device, copier->events[i]);
    for (int step_buffer = 0; step_buffer < LT_MAX_STAGES; step_buffer++)
        release_list(device, &copier->step_buffers[step_buffer]);
    free(copier->tables);
    free(copier);
}

/* The rows of a copy that this rank keeps. A state is copied as rows of LT_STATE_GRAIN bytes. */
static lt_row_copy own_part(const lt_copier *copier, const lt_host_copy *copy) {
    const lt_geometry *geometry = &copier->geometry;
    bool of_rows = copy->table != LT_STATE_TABLE;
    int group =
        of_rows ? (int)(lt_table_group(geometry, copy->table) - geometry->groups) : geometry->owner_count - 1;
    lt_chunk_units units = lt_units_of(&copier->host_blocks->geometry, geometry, group);
    lt_shard shard = lt_layout_shard(of_rows ? copier->host_blocks->layout : LT_ONE_RANK);
    int per_row = geometry->groups[group].tokens_per_row, row = lt_shard_length(shard, copy->start / per_row);
    int host_start = copy->start - copy->start % units.per_host_block;
    return (lt_row_copy){.host_block = copier->host_blocks->places[copy->host_block],
                         .host_block_row = row - lt_shard_length(shard, host_start / per_row),
                         .page = copy->page,
                         .page_row = row % (units.per_page / per_row / shard.ranks),
                         .rows = lt_shard_length(shard, (copy->start + copy->count) / per_row) - row};
}

/* Appends one table's copies in one direction to the list, and returns their call, without a sub-buffer. */
static lt_copy_host_rows_args select_copies(const lt_copier *copier, copy_list *list,
                                            const lt_transfer_batch *batch, int table, bool restores) {
    lt_copy_host_rows_args args = {.copies = list->items + list->count,
                                   .host_blocks = copier->host_blocks->memory,
                                   .pages = copier->pages,
                                   .host_block_bytes = copier->host_blocks->geometry.bytes,
                                   .page_bytes = copier->geometry.page_bytes,
                                   .row_bytes = LT_STATE_GRAIN,
                                   .to_pages = restores};
    for (const lt_host_copy *copy = batch->copies.items; copy < batch->copies.items + batch->copies.count;
         copy++)
        if (copy->table == table && copy->restores == restores)
            list->items[list->count + (size_t)args.count++] = own_part(copier, copy);
    list->count += (size_t)args.count;
    return args;
}

/* Launches the batch's restores, or else its saves. Returns whether there were any. */
static bool queue_copies(lt_copier *copier, copy_list *list, const lt_transfer_batch *batch, bool restores) {
    const lt_host_blocks *host_blocks = copier->host_blocks;
    lt_exec exec = {host_blocks->device};
    const lt_kernels *kernels = lt_device_kernels(exec.device);
    size_t before = list->count;
    lt_copy_host_rows_args states = select_copies(copier, list, batch, LT_STATE_TABLE, restores);
    for (int table = 0; table < copier->geometry.table_count; table++)
        copier->tables[table] = select_copies(copier, list, batch, table, restores);
    if (list->count == before)
        return false;
    kernels->copy_host_rows(exec, &states);
    for (const lt_sub_buffer *sub_buffer = host_blocks->sub_buffers.items;
         sub_buffer < host_blocks->sub_buffers.items + host_blocks->sub_buffers.count; sub_buffer++) {
        if (sub_buffer->table != LT_STATE_TABLE) {
            lt_copy_host_rows_args args = copier->tables[sub_buffer->table];
            args.host_blocks += sub_buffer->in_host_block;
            args.pages += sub_buffer->in_page;
            args.row_bytes = sub_buffer->row_bytes;
            kernels->copy_host_rows(exec, &args);
        }
        if (restores)
            exec.device->ops->record(exec.device, copier->events[sub_buffer->entry]);
    }
    return true;
}

latens_status lt_copier_start(lt_copier *copier, int step_buffer, const lt_transfer_batch *batch,
                              lt_event *const **restored, latens_error *error) {
    lt_device *device = copier->host_blocks->device;
    copy_list *list = &copier->step_buffers[step_buffer];
    if (list->capacity < batch->copies.count) {
        release_list(device, list);
        size_t capacity = LT_MAX(2 * batch->copies.count, 1 << 14);
        list->items = device->ops->allocate_staging(device, capacity * sizeof *list->items);
        if (!list->items)
            return LT_FAIL_MEMORY(error);
        list->capacity = capacity;
    }
    list->count = 0;
    lt_event *end = copier->events[copier->event_count - 1];
    device->ops->record(device, end);
    device->ops->switch_streams(device);
    device->ops->await(device, end);
    *restored = queue_copies(copier, list, batch, true) ? copier->events : NULL;
    queue_copies(copier, list, batch, false);
    device->ops->record(device, end);
    device->ops->switch_streams(device);
    return LATENS_OK;
}

void lt_copier_join(lt_copier *copier) {
    lt_device *device = copier->host_blocks->device;
    device->ops->await(device, copier->events[copier->event_count - 1]);
}
