#include "pool/frames.h"

#include <stdlib.h>

enum { PLANE_ALIGNMENT = 128, KEY_SCALE_BYTES = sizeof(float) };

lt_frame_geometry lt_frame_geometry_make(const lt_registry *registry, const lt_geometry *geometry,
                                         lt_shard shard) {
    int round = shard.ranks * shard.interleave;
    int rows = LT_CHUNK % round ? LT_MIN((LT_CHUNK / round + 2) * shard.interleave, LT_CHUNK)
                                : LT_CHUNK / shard.ranks;
    int64_t padding = 2 * (int64_t)registry->entries.count * PLANE_ALIGNMENT;
    int64_t bytes =
        lt_round_up(rows * (geometry->token_bytes + geometry->window_token_bytes) + padding, LT_STATE_GRAIN);
    return (lt_frame_geometry){rows, bytes, (int)lt_ceil_div(geometry->state_bytes, bytes)};
}

static bool add_planes(lt_frames *frames, const lt_geometry *pages, int index, int64_t *in_frame) {
    const lt_cache_entry *entry = &frames->registry->entries.items[index];
    int64_t bytes = lt_row_bytes(entry->format, entry->dtype, entry->elements);
    lt_place place = lt_registry_place(frames->registry, pages, index);
    if (entry->kind == LT_CACHE_STATE)
        return LT_VEC_PUSH(&frames->planes, (lt_plane){index, 0, bytes, place.offset, place.offset});
    int64_t scales = entry->format == LT_ROWS_FP8_KEYS ? KEY_SCALE_BYTES : 0,
            sizes[] = {bytes - scales, scales};
    for (size_t i = 0; i < LT_COUNT(sizes) && sizes[i]; i++) {
        if (!LT_VEC_PUSH(&frames->planes, (lt_plane){index, place.group, sizes[i], place.offset, *in_frame}))
            return false;
        place.offset += sizes[i] * lt_group_page_size(pages, place.group);
        *in_frame += lt_round_up(sizes[i] * frames->geometry.rows, PLANE_ALIGNMENT);
    }
    return true;
}

static size_t memory_bytes(const lt_frames *frames) {
    return (size_t)frames->geometry.count * (size_t)frames->geometry.bytes;
}

latens_status lt_frames_init(lt_frames *frames, lt_device *device, const lt_registry *registry,
                             const lt_geometry *pages, lt_layout layout, lt_frame_geometry geometry,
                             latens_error *error) {
    *frames = (lt_frames){registry, layout, geometry, .device = device};
    int64_t in_frame = 0;
    for (size_t i = 0; i < registry->entries.count; i++)
        if (registry->entries.items[i].stage == lt_layout_stage(layout) &&
            !add_planes(frames, pages, (int)i, &in_frame))
            return LT_FAIL_MEMORY(error);
    frames->memory = device->ops->allocate_staging(device, memory_bytes(frames));
    if (!frames->memory)
        return LT_FAIL_PARAM(
            error, LATENS_NO_MEMORY, "kv-offloading-size",
            "there is no room for %.2f GiB of pinned host memory; lower --kv-offloading-size",
            (double)memory_bytes(frames) / LT_GIB);
    return LATENS_OK;
}

void lt_frames_free(lt_frames *frames) {
    if (frames->memory)
        frames->device->ops->release_staging(frames->device, frames->memory, memory_bytes(frames));
    free(frames->planes.items);
    *frames = (lt_frames){0};
}

static const lt_cache_entry *entry_at(const lt_frames *frames, int index) {
    return &frames->registry->entries.items[index];
}

static const lt_plane *first_plane(const lt_frames *frames, int entry) {
    const lt_plane *plane = frames->planes.items;
    while (plane->entry != entry)
        plane++;
    return plane;
}

static int plane_count(const lt_cache_entry *entry) {
    return 1 + (entry->format == LT_ROWS_FP8_KEYS);
}

bool lt_entry_is_whole(const lt_frames *frames, int entry) {
    const lt_cache_entry *e = entry_at(frames, entry);
    return e->heads.own == e->heads.total && (e->kind == LT_CACHE_STATE || frames->layout.context == 1);
}

int64_t lt_value_in_image(const lt_frames *frames, int entry) {
    bool as_it_is = lt_entry_is_whole(frames, entry) && plane_count(entry_at(frames, entry)) == 1;
    return as_it_is ? first_plane(frames, entry)->in_frame : -1;
}

static int rows_in(const lt_parcel *parcel) {
    return parcel->is_state ? 1 : parcel->end - lt_chunk_start(parcel->end);
}

/* From the bytes of a rank's heads to those of all. */
static int64_t unsharded(const lt_cache_entry *entry, int64_t bytes) {
    return entry->heads.own ? bytes / entry->heads.own * entry->heads.total : bytes;
}

size_t lt_value_bytes(const lt_frames *frames, int entry, const lt_parcel *parcel) {
    const lt_cache_entry *e = entry_at(frames, entry);
    return (size_t)(rows_in(parcel) * unsharded(e, lt_row_bytes(e->format, e->dtype, e->elements)));
}

static void copy(char *own, char *whole, int64_t bytes, bool to_value) {
    memcpy(to_value ? whole : own, to_value ? own : whole, (size_t)bytes);
}

static void copy_row(const lt_cache_entry *entry, int tensor_rank, char *own, char *whole, int64_t bytes,
                     bool to_value) {
    lt_head_split heads = entry->heads;
    if (heads.own == heads.total) {
        copy(own, whole, bytes, to_value);
        return;
    }
    int first = LT_MIN(tensor_rank / heads.copies * heads.own, heads.total - heads.own);
    for (int64_t done = 0; done < bytes;) {
        int64_t head =
            (done ? heads.later_elements : heads.first_elements) * (int64_t)lt_dtype_bytes(entry->dtype);
        copy(own + done, whole + unsharded(entry, done) + first * head, heads.own * head, to_value);
        done += heads.own * head;
    }
}

static void copy_entry(const lt_frames *frames, int index, const lt_parcel *parcel, int tensor_rank,
                       char *image, char *value, bool to_value) {
    const lt_cache_entry *entry = entry_at(frames, index);
    lt_layout layout = frames->layout;
    layout.rank = tensor_rank;
    lt_shard shard = lt_layout_shard(parcel->is_state ? LT_ONE_RANK : layout);
    int start = parcel->is_state ? 0 : lt_chunk_start(parcel->end);
    for (int p = 0; p < plane_count(entry); p++) {
        const lt_plane *plane = first_plane(frames, index) + p;
        char *own = image + plane->in_frame;
        for (int i = 0; i < rows_in(parcel); i++, value += unsharded(entry, plane->row_bytes)) {
            if (lt_shard_row(shard, start + i) < 0)
                continue;
            copy_row(entry, tensor_rank, own, value, plane->row_bytes, to_value);
            own += plane->row_bytes;
        }
    }
}

void lt_image_to_value(const lt_frames *frames, int entry, const lt_parcel *parcel, int tensor_rank,
                       const char *image, char *value) {
    copy_entry(frames, entry, parcel, tensor_rank, (char *)image, value, true);
}

void lt_value_to_image(const lt_frames *frames, int entry, const lt_parcel *parcel, const char *value,
                       char *image) {
    copy_entry(frames, entry, parcel, lt_layout_tensor_rank(frames->layout), image, (char *)value, false);
}
