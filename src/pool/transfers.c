#include "pool/transfers.h"

#include "pool/search.h"

#include <stdlib.h>

static size_t packed_shard_bytes(const lt_host_blocks *host_blocks, int group) {
    return (size_t)host_blocks->geometry.bytes * (size_t)host_blocks->geometry.per_chunk[group];
}

static bool is_part_of(const lt_host_blocks *host_blocks, size_t entry, const lt_chunk *chunk) {
    return host_blocks->entries[entry].group == chunk->group;
}

static bool is_kept_here(const lt_host_blocks *host_blocks, size_t entry, const lt_chunk *chunk) {
    return is_part_of(host_blocks, entry, chunk) && host_blocks->entries[entry].sub_buffers;
}

/* The buffers become resident only if the layout of ranks needs them. */
latens_status lt_transfer_runner_init(lt_transfer_runner *runner, const lt_host_blocks *host_blocks,
                                      const lt_key *cache_keys, latens_error *error) {
    *runner = (lt_transfer_runner){runner->stage, .host_blocks = host_blocks, .cache_keys = cache_keys};
    size_t entries = host_blocks->registry->entries.count, values = 1, packed_shard = 1;
    for (size_t i = 0; i < entries; i++) {
        lt_chunk largest = {.end = LT_CHUNK, .group = host_blocks->entries[i].group};
        values += is_kept_here(host_blocks, i, &largest) ? lt_value_bytes(host_blocks, (int)i, &largest) : 0;
        packed_shard = LT_MAX(packed_shard, packed_shard_bytes(host_blocks, largest.group));
    }
    runner->packed_shard = calloc(1, packed_shard);
    runner->packed_shards = calloc((size_t)host_blocks->layout.tensor, packed_shard);
    runner->values = malloc(values);
    if (!runner->packed_shard || !runner->packed_shards || !runner->values ||
        !LT_VEC_RESERVE(&runner->items, LT_CHUNK * entries) || !LT_VEC_RESERVE(&runner->entries, entries))
        return LT_FAIL_MEMORY(error);
    return LATENS_OK;
}

void lt_transfer_runner_free(lt_transfer_runner *runner) {
    if (runner->store)
        runner->store->ops->close(runner->store);
    free(runner->items.items);
    free(runner->entries.items);
    free(runner->packed_shard);
    free(runner->packed_shards);
    free(runner->values);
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

/* Fills runner->items with this stage's values of the chunk: every `turns`-th one, from number `turn` on. */
static void list_values(lt_transfer_runner *runner, const lt_chunk *chunk, char *packed_shard, int turn,
                        int turns) {
    const lt_host_blocks *host_blocks = runner->host_blocks;
    char *buffer = runner->values;
    runner->items.count = 0;
    for (size_t entry = 0, number = 0; entry < host_blocks->registry->entries.count; entry++) {
        if (!is_kept_here(host_blocks, entry, chunk) || (int)(number++ % (size_t)turns) != turn)
            continue;
        runner->entries.items[runner->items.count] = (int)entry;
        lt_store_item *item = add_item(runner, entry, chunk);
        int64_t offset = lt_value_in_packed_shard(host_blocks, (int)entry);
        item->bytes = lt_value_bytes(host_blocks, (int)entry, chunk);
        item->data = offset < 0 ? buffer : packed_shard + offset;
        buffer += offset < 0 ? item->bytes : 0;
    }
}

static char *host_block_at(const lt_host_blocks *host_blocks, int32_t host_block) {
    return host_blocks->memory + host_block * host_blocks->geometry.bytes;
}

/* A chunk of one host block is its own packed shard. Others go through the runner's buffer. */
static char *packed_shard_of(const lt_transfer_runner *runner, const lt_chunk *chunk,
                             const int32_t *host_blocks) {
    bool in_place = lt_host_blocks_of(&runner->host_blocks->geometry, chunk) == 1;
    return in_place ? host_block_at(runner->host_blocks, host_blocks[0]) : runner->packed_shard;
}

static void count_done(const lt_transfer_runner *runner, lt_report *report) {
    report->done = true;
    for (size_t i = 0; i < runner->items.count; i++) {
        report->done &= runner->items.items[i].done;
        report->bytes += runner->items.items[i].done ? runner->items.items[i].bytes : 0;
    }
}

latens_status lt_load_chunk(lt_transfer_runner *runner, lt_report *report, const int32_t *host_blocks,
                            double deadline, latens_error *error) {
    const lt_host_blocks *all = runner->host_blocks;
    const lt_chunk *chunk = &report->transfer.chunk;
    char *packed_shard = packed_shard_of(runner, chunk, host_blocks);
    list_values(runner, chunk, packed_shard, 0, 1);
    LT_TRY(call_store(runner, runner->store->ops->get, deadline, error));
    count_done(runner, report);
    for (size_t i = 0; i < runner->items.count && report->done; i++)
        if (lt_value_in_packed_shard(all, runner->entries.items[i]) < 0)
            lt_value_to_packed_shard(all, runner->entries.items[i], chunk, runner->items.items[i].data,
                                     packed_shard);
    for (int i = 0; packed_shard == runner->packed_shard && i < lt_host_blocks_of(&all->geometry, chunk); i++)
        memcpy(host_block_at(all, host_blocks[i]), packed_shard + i * all->geometry.bytes,
               (size_t)all->geometry.bytes);
    return LATENS_OK;
}

static bool is_shared_out(const lt_host_blocks *host_blocks, const lt_chunk *chunk) {
    for (size_t entry = 0; entry < host_blocks->registry->entries.count; entry++)
        if (is_kept_here(host_blocks, entry, chunk) && !lt_entry_is_whole(host_blocks, (int)entry))
            return true;
    return false;
}

/* Keeps the items that the store lacks, and puts their values together. */
static void assemble_missing(lt_transfer_runner *runner, const lt_chunk *chunk, const char *packed_shard) {
    const lt_host_blocks *host_blocks = runner->host_blocks;
    size_t kept = 0;
    for (size_t i = 0; i < runner->items.count; i++) {
        lt_store_item item = runner->items.items[i];
        int entry = runner->entries.items[i];
        if (item.done)
            continue;
        runner->items.items[kept++] = item;
        if (lt_entry_is_whole(host_blocks, entry) && lt_value_in_packed_shard(host_blocks, entry) < 0)
            lt_packed_shard_to_value(host_blocks, entry, chunk, 0, packed_shard, item.data);
        for (int rank = 0; !lt_entry_is_whole(host_blocks, entry) && rank < host_blocks->layout.tensor;
             rank++)
            lt_packed_shard_to_value(host_blocks, entry, chunk, rank,
                                     runner->packed_shards +
                                         (size_t)rank * packed_shard_bytes(host_blocks, chunk->group),
                                     item.data);
    }
    runner->items.count = kept;
}

latens_status lt_save_chunk(lt_transfer_runner *runner, lt_report *report, const int32_t *host_blocks,
                            double deadline, latens_error *error) {
    const lt_host_blocks *all = runner->host_blocks;
    const lt_chunk *chunk = &report->transfer.chunk;
    char *packed_shard = packed_shard_of(runner, chunk, host_blocks);
    for (int i = 0; packed_shard == runner->packed_shard && i < lt_host_blocks_of(&all->geometry, chunk); i++)
        memcpy(packed_shard + i * all->geometry.bytes, host_block_at(all, host_blocks[i]),
               (size_t)all->geometry.bytes);
    if (is_shared_out(all, chunk))
        runner->stage->ops->all_gather(runner->stage, packed_shard, runner->packed_shards,
                                       packed_shard_bytes(all, chunk->group));
    LT_TRY(lt_groups_check(&(lt_groups){runner->stage}, error));
    if (deadline == 0)
        return LT_FAIL(error, LATENS_IO, "the store failed while this was waiting");

    list_values(runner, chunk, packed_shard, lt_layout_tensor_rank(all->layout), all->layout.tensor);
    LT_TRY(call_store(runner, runner->store->ops->exists, deadline, error));
    assemble_missing(runner, chunk, packed_shard);
    LT_TRY(call_store(runner, runner->store->ops->put, deadline, error));
    count_done(runner, report);
    return LATENS_OK;
}

latens_status lt_probe_store(lt_transfer_runner *runner, const lt_chunk *chunk, double deadline) {
    runner->items.count = 0;
    if (chunk->end)
        list_values(runner, chunk, runner->packed_shard, 0, 1);
    if (!runner->items.count)
        runner->items.items[runner->items.count++] = (lt_store_item){.data = runner->values};
    return call_store(runner, runner->store->ops->get, deadline, NULL);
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
