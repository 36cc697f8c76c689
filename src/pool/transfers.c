#include "pool/transfers.h"

#include "pool/search.h"

#include <stdlib.h>

static bool is_part_of(const lt_host_blocks *host_blocks, size_t entry, const lt_chunk *chunk) {
    return host_blocks->entries[entry].group == chunk->group;
}

static bool is_kept_here(const lt_host_blocks *host_blocks, size_t entry, const lt_chunk *chunk) {
    return is_part_of(host_blocks, entry, chunk) && host_blocks->entries[entry].sub_buffers;
}

/* What a value takes of a buffer. Each starts on a cache line. */
static size_t room_for(size_t value_bytes) {
    return (size_t)lt_round_up((int64_t)(LT_STORE_HEADROOM + value_bytes), LT_STORE_HEADROOM);
}

/* The buffers become resident only if the layout of ranks needs them. */
latens_status lt_transfer_runner_init(lt_transfer_runner *runner, const lt_host_blocks *host_blocks,
                                      const lt_key *cache_keys, bool loads, latens_error *error) {
    runner->host_blocks = host_blocks;
    runner->cache_keys = cache_keys;
    runner->buffer_bytes = room_for(1);
    size_t entries = host_blocks->registry->entries.count, blocks = 1, values[LT_MAX_CACHE_GROUPS] = {0};
    for (size_t i = 0; i < entries; i++) {
        lt_chunk largest = {.end = LT_CHUNK, .group = host_blocks->entries[i].group};
        if (is_kept_here(host_blocks, i, &largest))
            values[largest.group] += room_for(lt_value_bytes(host_blocks, (int)i, &largest));
        runner->buffer_bytes = LT_MAX(runner->buffer_bytes, values[largest.group]);
        blocks = LT_MAX(blocks, (size_t)lt_host_blocks_of(&host_blocks->geometry, &largest));
    }
    size_t bytes = runner->buffer_bytes * (size_t)(loads ? LT_MAX(host_blocks->geometry.spares, 1) : 1);
    runner->buffers = aligned_alloc(LT_STORE_HEADROOM, bytes);
    runner->blocks = calloc(blocks, sizeof *runner->blocks);
    runner->packed_shard = calloc(blocks, (size_t)host_blocks->geometry.bytes);
    runner->packed_shards =
        calloc((size_t)host_blocks->layout.tensor * blocks, (size_t)host_blocks->geometry.bytes);
    if (!runner->buffers || !runner->blocks || !runner->packed_shard || !runner->packed_shards ||
        !LT_VEC_RESERVE(&runner->items, LT_CHUNK * entries) || !LT_VEC_RESERVE(&runner->entries, entries))
        return LT_FAIL_MEMORY(error);
    const lt_store_ops *ops = runner->store->ops;
    if (!ops->register_memory)
        return LATENS_OK;
    LT_TRY(
        ops->register_memory(runner->store, host_blocks->memory, lt_host_memory_bytes(host_blocks), error));
    return ops->register_memory(runner->store, runner->buffers, bytes, error);
}

void lt_transfer_runner_free(lt_transfer_runner *runner) {
    if (runner->store)
        runner->store->ops->close(runner->store);
    free(runner->items.items);
    free(runner->entries.items);
    free(runner->blocks);
    free(runner->packed_shard);
    free(runner->packed_shards);
    free(runner->buffers);
}

static lt_store_item *add_item(lt_transfer_runner *runner, size_t entry, const lt_chunk *chunk) {
    lt_store_item *item = &runner->items.items[runner->items.count++];
    *item = (lt_store_item){lt_key_after(&chunk->prefix, &runner->cache_keys[entry], sizeof(lt_key))};
    return item;
}

static latens_status call_store(lt_transfer_runner *runner, lt_store_call *call, double deadline,
                                latens_error *error) {
    runner->calls += runner->items.count > 0;
    return runner->items.count
               ? call(runner->store, runner->items.items, runner->items.count, deadline, error)
               : LATENS_OK;
}

/* Fills runner->items with this stage's values of the chunk: every `turns`-th one, from number `turn` on.
 * Those that are not in `host_block`, which may be NULL, are given room in `buffer`. */
static void list_values(lt_transfer_runner *runner, const lt_chunk *chunk, char *host_block, char *buffer,
                        int turn, int turns) {
    const lt_host_blocks *host_blocks = runner->host_blocks;
    runner->items.count = 0;
    for (size_t entry = 0, number = 0; entry < host_blocks->registry->entries.count; entry++) {
        if (!is_kept_here(host_blocks, entry, chunk) || (int)(number++ % (size_t)turns) != turn)
            continue;
        runner->entries.items[runner->items.count] = (int)entry;
        lt_store_item *item = add_item(runner, entry, chunk);
        int64_t offset = host_block ? lt_value_in_host_block(host_blocks, (int)entry) : -1;
        item->bytes = lt_value_bytes(host_blocks, (int)entry, chunk);
        item->data = offset < 0 ? buffer + LT_STORE_HEADROOM : host_block + offset;
        buffer += offset < 0 ? room_for(item->bytes) : 0;
    }
}

/* This rank's packed shard. It lasts until the runner's next one. */
static char *const *own_shard(lt_transfer_runner *runner, const lt_chunk *chunk, const int32_t *host_blocks) {
    for (int i = 0; i < lt_host_blocks_of(&runner->host_blocks->geometry, chunk); i++)
        runner->blocks[i] = lt_host_block_at(runner->host_blocks, host_blocks[i]);
    return runner->blocks;
}

/* A tensor rank's packed shard, from gather_shards. It lasts until the runner's next one. */
static char *const *gathered_shard(lt_transfer_runner *runner, const lt_chunk *chunk, int rank) {
    const lt_host_block_geometry *geometry = &runner->host_blocks->geometry;
    for (int i = 0, count = lt_host_blocks_of(geometry, chunk); i < count; i++)
        runner->blocks[i] = runner->packed_shards + (rank * count + i) * geometry->bytes;
    return runner->blocks;
}

static void count_done(const lt_transfer_runner *runner, lt_report *report) {
    report->done = true;
    for (size_t i = 0; i < runner->items.count; i++) {
        report->done &= runner->items.items[i].done;
        report->bytes += runner->items.items[i].done ? runner->items.items[i].bytes : 0;
    }
}

static bool may_touch(const lt_transfer_runner *runner, const char *memory, size_t bytes) {
    return runner->store->ops->may_touch && runner->store->ops->may_touch(runner->store, memory, bytes);
}

static bool may_touch_block(const lt_transfer_runner *runner, int32_t host_block) {
    return may_touch(runner, lt_host_block_at(runner->host_blocks, host_block),
                     (size_t)runner->host_blocks->geometry.bytes);
}

static char *buffer_at(const lt_transfer_runner *runner, int spare) {
    return runner->buffers + (size_t)spare * runner->buffer_bytes;
}

/* Finds a spare whose host block and buffer no failed call can touch. Without one nothing is loaded, which
 * bounds the memory that a frozen peer holds. */
static latens_status find_spare(const lt_transfer_runner *runner, int *spare, latens_error *error) {
    const lt_host_block_geometry *geometry = &runner->host_blocks->geometry;
    for (*spare = 0; *spare < geometry->spares; ++*spare)
        if (!may_touch_block(runner, geometry->count + *spare) &&
            !may_touch(runner, buffer_at(runner, *spare), runner->buffer_bytes))
            return LATENS_OK;
    return LT_FAIL(error, LATENS_IO, "%d reads that were given up have not ended yet", geometry->spares);
}

static void exchange_for_spare(const lt_host_blocks *host_blocks, int32_t host_block, int spare) {
    int32_t *own = &host_blocks->places[host_block],
            *other = &host_blocks->places[host_blocks->geometry.count + spare];
    int32_t withheld = *own;
    *own = *other;
    *other = withheld;
}

latens_status lt_load_chunk(lt_transfer_runner *runner, lt_report *report, const int32_t *host_blocks,
                            double deadline, latens_error *error) {
    const lt_host_blocks *all = runner->host_blocks;
    const lt_chunk *chunk = &report->transfer.chunk;
    int spare = 0;
    if (runner->store->ops->may_touch)
        LT_TRY(find_spare(runner, &spare, error));
    char *const *packed_shard = own_shard(runner, chunk, host_blocks);
    list_values(runner, chunk, packed_shard[0], buffer_at(runner, spare), 0, 1);
    latens_status status = call_store(runner, runner->store->ops->get, deadline, error);
    if (status != LATENS_OK) {
        if (may_touch_block(runner, host_blocks[0]))
            exchange_for_spare(all, host_blocks[0], spare);
        return status;
    }
    count_done(runner, report);
    for (size_t i = 0; i < runner->items.count && report->done; i++)
        if (lt_value_in_host_block(all, runner->entries.items[i]) < 0)
            lt_value_to_packed_shard(all, runner->entries.items[i], chunk, runner->items.items[i].data,
                                     packed_shard);
    return LATENS_OK;
}

static bool is_shared_out(const lt_host_blocks *host_blocks, const lt_chunk *chunk) {
    for (size_t entry = 0; entry < host_blocks->registry->entries.count; entry++)
        if (is_kept_here(host_blocks, entry, chunk) && !lt_entry_is_whole(host_blocks, (int)entry))
            return true;
    return false;
}

static void gather_shards(lt_transfer_runner *runner, const lt_chunk *chunk, const int32_t *host_blocks) {
    const lt_host_blocks *all = runner->host_blocks;
    size_t count = (size_t)lt_host_blocks_of(&all->geometry, chunk), bytes = (size_t)all->geometry.bytes;
    for (size_t i = 0; count > 1 && i < count; i++)
        memcpy(runner->packed_shard + i * bytes, lt_host_block_at(all, host_blocks[i]), bytes);
    runner->stage->ops->all_gather(runner->stage,
                                   count > 1 ? runner->packed_shard : lt_host_block_at(all, host_blocks[0]),
                                   runner->packed_shards, count * bytes);
}

/* Keeps the items that the store lacks, and puts their values together. */
static void assemble_missing(lt_transfer_runner *runner, const lt_chunk *chunk, const int32_t *host_blocks) {
    const lt_host_blocks *all = runner->host_blocks;
    size_t kept = 0;
    for (size_t i = 0; i < runner->items.count; i++) {
        lt_store_item item = runner->items.items[i];
        int entry = runner->entries.items[i];
        if (item.done)
            continue;
        runner->items.items[kept++] = item;
        if (lt_entry_is_whole(all, entry) && lt_value_in_host_block(all, entry) < 0)
            lt_packed_shard_to_value(all, entry, chunk, 0, own_shard(runner, chunk, host_blocks), item.data);
        for (int rank = 0; !lt_entry_is_whole(all, entry) && rank < all->layout.tensor; rank++)
            lt_packed_shard_to_value(all, entry, chunk, rank, gathered_shard(runner, chunk, rank), item.data);
    }
    runner->items.count = kept;
}

/* A failed save withholds no memory. If a direct store reads it late, after it has been reused, the value
 * fails its reader's check and is removed. */
latens_status lt_save_chunk(lt_transfer_runner *runner, lt_report *report, const int32_t *host_blocks,
                            double deadline, latens_error *error) {
    const lt_host_blocks *all = runner->host_blocks;
    const lt_chunk *chunk = &report->transfer.chunk;
    if (is_shared_out(all, chunk))
        gather_shards(runner, chunk, host_blocks);
    LT_TRY(lt_groups_check(&(lt_groups){runner->stage}, error));
    if (deadline == 0)
        return LT_FAIL(error, LATENS_IO, "the store failed while this was waiting");

    list_values(runner, chunk, lt_host_block_at(all, host_blocks[0]), runner->buffers,
                lt_layout_tensor_rank(all->layout), all->layout.tensor);
    LT_TRY(call_store(runner, runner->store->ops->exists, deadline, error));
    assemble_missing(runner, chunk, host_blocks);
    LT_TRY(call_store(runner, runner->store->ops->put, deadline, error));
    count_done(runner, report);
    return LATENS_OK;
}

/* No read is added to an earlier probe's that has not ended, since Mooncake polls on a core for each. The
 * store is back then only if it has dropped the silent peer, and with it a value. */
latens_status lt_probe_store(lt_transfer_runner *runner, const lt_chunk *chunk, double deadline) {
    runner->items.count = 0;
    if (chunk->end)
        list_values(runner, chunk, NULL, runner->buffers, 0, 1);
    if (!runner->items.count)
        runner->items.items[runner->items.count++] =
            (lt_store_item){.data = runner->buffers + LT_STORE_HEADROOM};
    if (!may_touch(runner, runner->buffers, runner->buffer_bytes))
        return call_store(runner, runner->store->ops->get, deadline, NULL);
    LT_TRY(call_store(runner, runner->store->ops->exists, deadline, NULL));
    lt_report found = {0};
    count_done(runner, &found);
    return found.done ? LATENS_IO : LATENS_OK;
}

typedef struct store_tier {
    lt_transfer_runner *runner;
    double deadline;
} store_tier;

/* A cheap lt_probe that asks about one value of each chunk: the last entry's, which is a drafter's if there
 * is one. */
static latens_status glance(void *tier, const lt_chunk *chunks, int count, bool *found, latens_error *error) {
    const store_tier *store = tier;
    lt_transfer_runner *runner = store->runner;
    size_t entry = runner->host_blocks->registry->entries.count - 1;
    while (entry > 0 && !is_part_of(runner->host_blocks, entry, chunks))
        entry--;
    runner->items.count = 0;
    for (int i = 0; i < count; i++)
        add_item(runner, entry, &chunks[i]);
    LT_TRY(call_store(runner, runner->store->ops->exists, store->deadline, error));
    for (int i = 0; i < count; i++)
        found[i] = runner->items.items[i].done;
    return LATENS_OK;
}

/* The full lt_probe: after a glance, asks about every value of the chunks that the store seems to have. */
static latens_status probe(void *tier, const lt_chunk *chunks, int count, bool *found, latens_error *error) {
    const store_tier *store = tier;
    lt_transfer_runner *runner = store->runner;
    size_t entries = runner->host_blocks->registry->entries.count;
    LT_TRY(glance(tier, chunks, count, found, error));
    runner->items.count = 0;
    for (int i = 0; i < count; i++)
        for (size_t entry = 0; entry < entries && found[i]; entry++)
            if (is_part_of(runner->host_blocks, entry, chunks))
                add_item(runner, entry, &chunks[i])->data = &found[i];
    LT_TRY(call_store(runner, runner->store->ops->exists, store->deadline, error));
    for (size_t i = 0; i < runner->items.count; i++)
        *(bool *)runner->items.items[i].data &= runner->items.items[i].done;
    return LATENS_OK;
}

/* Chunks that the device has already only get a glance, since every turn of a conversation waits for this
 * lookup. */
latens_status lt_answer_store_lookup(lt_transfer_runner *runner, lt_store_lookup *store_lookup,
                                     latens_error *error) {
    store_tier tier = {runner, store_lookup->deadline};
    lt_search search = {.geometry = &runner->host_blocks->pages,
                        .sequence = {store_lookup->tokens, store_lookup->chain},
                        .range = store_lookup->range,
                        .probe = glance,
                        .tier = &tier};
    int32_t known = runner->host_blocks->geometry.per_chunk[0] ? search.range.from : 0;
    latens_status status = lt_search_chunks(&search, 0, 0, known, &store_lookup->stored, error);
    search.probe = probe;
    if (status == LATENS_OK)
        status = lt_search_resume_point(&search, &store_lookup->hit, error);
    if (status == LATENS_OK && store_lookup->stored + LT_CHUNK > search.range.from)
        store_lookup->stored = store_lookup->hit.position / LT_CHUNK * LT_CHUNK;
    store_lookup->answered = lt_now();
    return status;
}
