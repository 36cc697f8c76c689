#include "pool/host_blocks.h"

#include <stdlib.h>

enum { SUB_BUFFER_ALIGNMENT = 128, MOST_PER_CHUNK = 16 };
_Static_assert((int)LT_STORE_HEADROOM <= SUB_BUFFER_ALIGNMENT, "the headroom fits one unit of padding");

/* The most that a rank has of `rows` consecutive rows, which start at a multiple of that many. */
static int rows_on_a_rank(lt_shard shard, int rows) {
    int round = shard.ranks * shard.interleave;
    return rows % round ? LT_MIN((rows / round + 2) * shard.interleave, rows) : rows / shard.ranks;
}

/* What a rank keeps of `tokens` positions in the groups that lie in the blocks of `owner`, without padding.
 */
static int64_t bytes_of_rows(const lt_geometry *geometry, lt_shard shard, int owner, int tokens) {
    int64_t bytes = 0;
    for (const lt_cache_group *group = geometry->groups; group < geometry->groups + geometry->group_count;
         group++)
        if (group->owner == owner && lt_tables_of(group))
            bytes += rows_on_a_rank(shard, tokens / group->tokens_per_row) * group->row_bytes;
    return bytes;
}

/* A host block fits a chunk of group 0, which is most of what is kept. An entry has two units of padding: to
 * align two sub-buffers, or one and its headroom. */
lt_host_block_geometry lt_host_block_geometry_make(const lt_registry *registry, const lt_geometry *geometry,
                                                   lt_shard shard) {
    int64_t room = bytes_of_rows(geometry, shard, 0, LT_CHUNK);
    for (int g = 1; g < geometry->owner_count; g++) {
        int fewest = LT_MAX(LT_CHUNK / MOST_PER_CHUNK, geometry->groups[g].tokens_per_row);
        room = LT_MAX(room, bytes_of_rows(geometry, shard, g, fewest));
    }
    int64_t padding = 2 * (int64_t)registry->entries.count * SUB_BUFFER_ALIGNMENT;
    lt_host_block_geometry made = {.bytes = lt_round_up(room + padding, LT_STATE_GRAIN)};
    for (int g = 0; g < geometry->owner_count; g++) {
        const lt_cache_group *group = &geometry->groups[g];
        int *count = &made.per_chunk[g];
        *count = lt_tables_of(group) ? group->row_bytes > 0 : (int)lt_ceil_div(group->row_bytes, made.bytes);
        while (*count && bytes_of_rows(geometry, shard, g, LT_CHUNK / *count) > room)
            *count *= 2;
    }
    return made;
}

int64_t lt_host_blocks_to_resume(const lt_host_block_geometry *host_blocks, const lt_geometry *geometry,
                                 int64_t chunks) {
    int64_t count = 0;
    for (int g = 0; g < geometry->owner_count; g++) {
        int64_t most = lt_ceil_div(lt_most_needed(&geometry->groups[g]) - 1, LT_CHUNK) + 1;
        count += LT_MIN(chunks, most) * host_blocks->per_chunk[g];
    }
    return count;
}

lt_chunk_units lt_units_of(const lt_host_block_geometry *host_blocks, const lt_geometry *geometry,
                           int group) {
    const lt_cache_group *shape = &geometry->groups[group];
    if (lt_tables_of(shape))
        return (lt_chunk_units){.per_page = shape->block_tokens,
                                .per_host_block = LT_CHUNK / host_blocks->per_chunk[shape->owner]};
    return (lt_chunk_units){.per_page = (int32_t)(geometry->page_payload / LT_STATE_GRAIN),
                            .per_host_block = (int32_t)(host_blocks->bytes / LT_STATE_GRAIN)};
}

static const lt_cache_entry *entry_at(const lt_host_blocks *host_blocks, int index) {
    return &host_blocks->registry->entries.items[index];
}

/* The rows of all ranks that one host block covers. */
static int rows_in_host_block(const lt_host_blocks *host_blocks, int entry) {
    int group = host_blocks->entries[entry].group;
    return LT_CHUNK / host_blocks->geometry.per_chunk[group] / entry_at(host_blocks, entry)->tokens_per_row;
}

/* Appends the entry's sub-buffers. *used is the bytes that earlier entries take of each of the chunk's host
 * blocks. */
static bool add_sub_buffers(lt_host_blocks *host_blocks, int index, lt_place place, int64_t *used) {
    const lt_cache_entry *entry = entry_at(host_blocks, index);
    int64_t bytes = lt_entry_bytes(entry);
    if (entry->kind == LT_CACHE_STATE)
        return LT_VEC_PUSH(&host_blocks->sub_buffers, (lt_sub_buffer){.entry = index,
                                                                      .table = LT_STATE_TABLE,
                                                                      .row_bytes = bytes,
                                                                      .in_page = place.offset,
                                                                      .in_host_block = place.offset});
    int64_t scales = lt_entry_scale_bytes(entry), sizes[] = {bytes - scales, scales};
    int rows = rows_on_a_rank(lt_layout_shard(host_blocks->layout), rows_in_host_block(host_blocks, index));
    *used += scales ? 0 : SUB_BUFFER_ALIGNMENT;
    for (size_t i = 0; i < LT_COUNT(sizes) && sizes[i]; i++) {
        if (!LT_VEC_PUSH(&host_blocks->sub_buffers, (lt_sub_buffer){.entry = index,
                                                                    .table = place.table,
                                                                    .row_bytes = sizes[i],
                                                                    .in_page = place.offset,
                                                                    .in_host_block = *used}))
            return false;
        place.offset += sizes[i] * host_blocks->pages.groups[place.group].page_size;
        *used += lt_round_up(sizes[i] * rows, SUB_BUFFER_ALIGNMENT);
    }
    return true;
}

static bool lay_out_entries(lt_host_blocks *host_blocks) {
    int count = (int)host_blocks->registry->entries.count;
    int64_t used[LT_MAX_CACHE_GROUPS] = {0};
    host_blocks->entries = calloc((size_t)count, sizeof *host_blocks->entries);
    for (int i = 0; i < count && host_blocks->entries; i++) {
        lt_place place = lt_registry_place(host_blocks->registry, &host_blocks->pages, i);
        lt_entry_layout *entry = &host_blocks->entries[i];
        entry->group = host_blocks->pages.groups[place.group].owner;
        entry->first_sub_buffer = (int)host_blocks->sub_buffers.count;
        if (entry_at(host_blocks, i)->stage == lt_layout_stage(host_blocks->layout) &&
            !add_sub_buffers(host_blocks, i, place, &used[entry->group]))
            return false;
        entry->sub_buffers = (int)host_blocks->sub_buffers.count - entry->first_sub_buffer;
    }
    return host_blocks->entries != NULL;
}

static int blocks_with_spares(const lt_host_blocks *host_blocks) {
    return host_blocks->geometry.count + host_blocks->geometry.spares;
}

size_t lt_host_memory_bytes(const lt_host_blocks *host_blocks) {
    return (size_t)blocks_with_spares(host_blocks) * (size_t)host_blocks->geometry.bytes;
}

latens_status lt_host_blocks_init(lt_host_blocks *host_blocks, lt_device *device, const lt_registry *registry,
                                  const lt_geometry *pages, lt_layout layout, lt_host_block_geometry geometry,
                                  latens_error *error) {
    *host_blocks = (lt_host_blocks){
        .registry = registry, .pages = *pages, .layout = layout, .geometry = geometry, .device = device};
    host_blocks->places = calloc((size_t)blocks_with_spares(host_blocks), sizeof *host_blocks->places);
    if (!host_blocks->places || !lay_out_entries(host_blocks))
        return LT_FAIL_MEMORY(error);
    for (int i = 0; i < blocks_with_spares(host_blocks); i++)
        host_blocks->places[i] = i;
    host_blocks->memory = device->ops->allocate_staging(device, lt_host_memory_bytes(host_blocks));
    if (!host_blocks->memory)
        return LT_FAIL_PARAM(
            error, LATENS_NO_MEMORY, "kv-offloading-size",
            "there is no room for %.2f GiB of pinned host memory; lower --kv-offloading-size",
            (double)lt_host_memory_bytes(host_blocks) / LT_GIB);
    return LATENS_OK;
}

void lt_host_blocks_free(lt_host_blocks *host_blocks) {
    if (host_blocks->memory)
        host_blocks->device->ops->release_staging(host_blocks->device, host_blocks->memory,
                                                  lt_host_memory_bytes(host_blocks));
    free(host_blocks->places);
    free(host_blocks->entries);
    free(host_blocks->sub_buffers.items);
    *host_blocks = (lt_host_blocks){0};
}

static const lt_sub_buffer *first_sub_buffer(const lt_host_blocks *host_blocks, int entry) {
    return &host_blocks->sub_buffers.items[host_blocks->entries[entry].first_sub_buffer];
}

bool lt_entry_is_whole(const lt_host_blocks *host_blocks, int entry) {
    const lt_cache_entry *e = entry_at(host_blocks, entry);
    return e->heads.own == e->heads.total && (e->kind == LT_CACHE_STATE || host_blocks->layout.context == 1);
}

int64_t lt_value_in_host_block(const lt_host_blocks *host_blocks, int entry) {
    lt_entry_layout layout = host_blocks->entries[entry];
    bool in_one_run = entry_at(host_blocks, entry)->kind != LT_CACHE_STATE &&
                      host_blocks->geometry.per_chunk[layout.group] == 1;
    bool as_it_is = lt_entry_is_whole(host_blocks, entry) && layout.sub_buffers == 1 && in_one_run;
    return as_it_is ? first_sub_buffer(host_blocks, entry)->in_host_block : -1;
}

static int rows_in(const lt_cache_entry *entry, const lt_chunk *chunk) {
    return entry->kind == LT_CACHE_STATE ? 1
                                         : (chunk->end - lt_chunk_start(chunk->end)) / entry->tokens_per_row;
}

/* Scales the bytes of one rank's heads to those of all heads. */
static int64_t unsharded(const lt_cache_entry *entry, int64_t bytes) {
    return entry->heads.own ? bytes / entry->heads.own * entry->heads.total : bytes;
}

size_t lt_value_bytes(const lt_host_blocks *host_blocks, int entry, const lt_chunk *chunk) {
    const lt_cache_entry *e = entry_at(host_blocks, entry);
    return (size_t)(rows_in(e, chunk) * unsharded(e, lt_entry_bytes(e)));
}

typedef struct shard_copy {
    char *const *packed_shard;
    int64_t host_block_bytes;
    bool to_value;
} shard_copy;

/* Copies between offset `own` of the packed shard and `whole`. A state's bytes may span host blocks. */
static void copy(shard_copy how, int64_t own, char *whole, int64_t bytes) {
    for (int64_t end = own + bytes, part; own < end; own += part, whole += part) {
        int64_t within = own % how.host_block_bytes;
        char *piece = how.packed_shard[own / how.host_block_bytes] + within;
        part = LT_MIN(end - own, how.host_block_bytes - within);
        memcpy(how.to_value ? whole : piece, how.to_value ? piece : whole, (size_t)part);
    }
}

/* Copies a tensor rank's heads of one row to or from the whole row. A row's scales are one fp32 for each
 * head. */
static void copy_row(const lt_cache_entry *entry, int tensor_rank, shard_copy how, int64_t own, char *whole,
                     int64_t bytes, bool of_scales) {
    lt_head_split heads = entry->heads;
    if (heads.own == heads.total) {
        copy(how, own, whole, bytes);
        return;
    }
    int first = LT_MIN(tensor_rank / heads.copies * heads.own, heads.total - heads.own);
    for (int64_t done = 0; done < bytes;) {
        int64_t head =
            (done ? heads.later_elements : heads.first_elements) * (int64_t)lt_dtype_bytes(entry->dtype);
        if (of_scales)
            head = sizeof(float);
        copy(how, own + done, whole + unsharded(entry, done) + first * head, heads.own * head);
        done += heads.own * head;
    }
}

static void copy_entry(const lt_host_blocks *host_blocks, int index, const lt_chunk *chunk, int tensor_rank,
                       char *const *packed_shard, char *value, bool to_value) {
    shard_copy how = {
        .packed_shard = packed_shard, .host_block_bytes = host_blocks->geometry.bytes, .to_value = to_value};
    const lt_cache_entry *entry = entry_at(host_blocks, index);
    lt_layout layout = host_blocks->layout;
    layout.rank = tensor_rank;
    bool is_state = entry->kind == LT_CACHE_STATE;
    lt_shard shard = lt_layout_shard(is_state ? LT_ONE_RANK : layout);
    int first = is_state ? 0 : lt_chunk_start(chunk->end) / entry->tokens_per_row;
    int per_host_block = is_state ? 1 : rows_in_host_block(host_blocks, index);
    for (int p = 0; p < host_blocks->entries[index].sub_buffers; p++) {
        const lt_sub_buffer *sub_buffer = first_sub_buffer(host_blocks, index) + p;
        int64_t own = 0;
        for (int i = 0; i < rows_in(entry, chunk); i++, value += unsharded(entry, sub_buffer->row_bytes)) {
            if (i % per_host_block == 0)
                own = i / per_host_block * host_blocks->geometry.bytes + sub_buffer->in_host_block;
            if (lt_shard_row(shard, first + i) < 0)
                continue;
            copy_row(entry, tensor_rank, how, own, value, sub_buffer->row_bytes, p > 0);
            own += sub_buffer->row_bytes;
        }
    }
}

void lt_packed_shard_to_value(const lt_host_blocks *host_blocks, int entry, const lt_chunk *chunk,
                              int tensor_rank, char *const *packed_shard, char *value) {
    copy_entry(host_blocks, entry, chunk, tensor_rank, packed_shard, value, true);
}

void lt_value_to_packed_shard(const lt_host_blocks *host_blocks, int entry, const lt_chunk *chunk,
                              const char *value, char *const *packed_shard) {
    copy_entry(host_blocks, entry, chunk, lt_layout_tensor_rank(host_blocks->layout), packed_shard,
               (char *)value, false);
}
