#include "pool/mover.h"

#include "kernels/kernels.h"

#include <stdlib.h>

typedef struct move_list {
    lt_row_move *items; /* staging memory */
    size_t count, capacity;
} move_list;

struct lt_mover {
    const lt_frames *frames;
    lt_geometry geometry;
    char *pages;
    move_list lanes[LT_MAX_STAGES];
    lt_move_rows_args *groups; /* scratch */
    size_t event_count;
    lt_event *events[]; /* by entry, and one more for the end of all moves */
};

latens_status lt_mover_create(const lt_frames *frames, const lt_geometry *geometry, void *pages,
                              lt_mover **mover, latens_error *error) {
    size_t events = frames->registry->entries.count + 1;
    lt_mover *m = *mover = calloc(1, sizeof *m + events * sizeof(lt_event *));
    if (!m)
        return LT_FAIL_MEMORY(error);
    *m = (lt_mover){frames, *geometry, pages,
                    .groups = calloc((size_t)lt_group_count(geometry), sizeof *m->groups)};
    if (!m->groups)
        return LT_FAIL_MEMORY(error);
    for (; m->event_count < events; m->event_count++) {
        m->events[m->event_count] = frames->device->ops->create_event(frames->device);
        if (!m->events[m->event_count])
            return LT_FAIL_MEMORY(error);
    }
    return LATENS_OK;
}

static void release_list(lt_device *device, move_list *list) {
    if (list->items)
        device->ops->release_staging(device, list->items, list->capacity * sizeof *list->items);
    *list = (move_list){0};
}

void lt_mover_destroy(lt_mover *mover) {
    if (!mover)
        return;
    lt_device *device = mover->frames->device;
    for (size_t i = 0; i < mover->event_count; i++)
        device->ops->destroy_event(device, mover->events[i]);
    for (int lane = 0; lane < LT_MAX_STAGES; lane++)
        release_list(device, &mover->lanes[lane]);
    free(mover->groups);
    free(mover);
}

static lt_row_move own_part(const lt_mover *mover, const lt_move *move) {
    if (move->is_state) {
        int32_t in_frame = (int32_t)(mover->frames->geometry.bytes / LT_STATE_GRAIN);
        int32_t in_page = (int32_t)(mover->geometry.page_payload / LT_STATE_GRAIN);
        return (lt_row_move){move->frame, move->start % in_frame, move->page, move->start % in_page,
                             move->count};
    }
    lt_shard shard = lt_layout_shard(mover->frames->layout);
    int row = lt_shard_length(shard, move->start);
    return (lt_row_move){move->frame, row - lt_shard_length(shard, move->start / LT_CHUNK * LT_CHUNK),
                         move->page, row % lt_group_page_size(&mover->geometry, move->group),
                         lt_shard_length(shard, move->start + move->count) - row};
}

/* Appends the moves of one kind to the list, and returns the call for them, but for the plane. */
static lt_move_rows_args select_moves(const lt_mover *mover, move_list *list, const lt_pool_orders *orders,
                                      int group, bool is_state, bool restores) {
    lt_move_rows_args args = {0,
                              list->items + list->count,
                              mover->frames->memory,
                              mover->pages,
                              mover->frames->geometry.bytes,
                              mover->geometry.page_bytes,
                              LT_STATE_GRAIN,
                              restores};
    for (const lt_move *move = orders->moves.items; move < orders->moves.items + orders->moves.count; move++)
        if (move->group == group && move->is_state == is_state && move->restores == restores)
            list->items[list->count + (size_t)args.count++] = own_part(mover, move);
    list->count += (size_t)args.count;
    return args;
}

/* Returns whether there were any. */
static bool queue_moves(lt_mover *mover, move_list *list, const lt_pool_orders *orders, bool restores) {
    const lt_frames *frames = mover->frames;
    lt_exec exec = {frames->device};
    const lt_kernels *kernels = lt_device_kernels(exec.device);
    size_t before = list->count;
    lt_move_rows_args states = select_moves(mover, list, orders, 0, true, restores);
    for (int group = 0; group < lt_group_count(&mover->geometry); group++)
        mover->groups[group] = select_moves(mover, list, orders, group, false, restores);
    if (list->count == before)
        return false;
    kernels->move_rows(exec, &states);
    for (const lt_plane *plane = frames->planes.items; plane < frames->planes.items + frames->planes.count;
         plane++) {
        lt_move_rows_args args = mover->groups[plane->group];
        args.frames += plane->in_frame;
        args.pages += plane->in_page;
        args.row_bytes = plane->row_bytes;
        if (frames->registry->entries.items[plane->entry].kind == LT_CACHE_ROWS)
            kernels->move_rows(exec, &args);
        if (restores)
            exec.device->ops->record(exec.device, mover->events[plane->entry]);
    }
    return true;
}

latens_status lt_mover_start(lt_mover *mover, int lane, const lt_pool_orders *orders,
                             lt_event *const **restored, latens_error *error) {
    lt_device *device = mover->frames->device;
    move_list *list = &mover->lanes[lane];
    if (list->capacity < orders->moves.count) {
        release_list(device, list);
        size_t capacity = LT_MAX(2 * orders->moves.count, 1 << 14);
        list->items = device->ops->allocate_staging(device, capacity * sizeof *list->items);
        if (!list->items)
            return LT_FAIL_MEMORY(error);
        list->capacity = capacity;
    }
    list->count = 0;
    lt_event *end = mover->events[mover->event_count - 1];
    device->ops->record(device, end);
    device->ops->switch_streams(device);
    device->ops->await(device, end);
    *restored = queue_moves(mover, list, orders, true) ? mover->events : NULL;
    queue_moves(mover, list, orders, false);
    device->ops->record(device, end);
    device->ops->switch_streams(device);
    return LATENS_OK;
}

void lt_mover_join(lt_mover *mover) {
    lt_device *device = mover->frames->device;
    device->ops->await(device, mover->events[mover->event_count - 1]);
}
