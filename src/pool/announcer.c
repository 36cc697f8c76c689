#include "pool/announcer.h"

#include <stdlib.h>

/* Blocks in the store that are remembered, at some 70 bytes each. */
enum { MOST_STORE_BLOCKS = 1 << 21 };

/* A block is announced in host memory while it has both claims: on its rows, and on a resume point after it.
 * */
enum { ROWS = 1, RESUMES = 2 };

typedef struct block {
    uint64_t hash;
    struct block *next_in_bucket;
    struct block *older, *newer; /* of those in the store */
    int32_t rows, resumes;       /* claims */
    bool in_store;
} block;

struct lt_host_claim {
    int entries; /* host entries that refer to this claim */
    int reasons; /* 0 once it has ended */
    int32_t length, count;
    uint64_t hashes[];
};

/* A prefix on its way to the store. It has its own copies of the tokens that were not announced yet. */
typedef struct pending_prefix {
    uint64_t saves;
    lt_event_blocks blocks;
} pending_prefix;

struct lt_announcer {
    lt_events *events;
    block **buckets;
    size_t bucket_count, block_count, store_count;
    block *oldest, *newest;
    LT_VEC(pending_prefix) pending; /* by `saves` */
    uint64_t saves_ended;
    LT_VEC(uint64_t) removed; /* scratch */
};

/* The table of blocks. */

static block **link_to(const lt_announcer *announcer, uint64_t hash) {
    block **link = &announcer->buckets[hash & (announcer->bucket_count - 1)];
    while (*link && (*link)->hash != hash)
        link = &(*link)->next_in_bucket;
    return link;
}

static bool grow_table(lt_announcer *announcer) {
    size_t old_count = announcer->bucket_count, count = LT_MAX(2 * old_count, 1024);
    block **old = announcer->buckets, **buckets = calloc(count, sizeof(block *));
    if (!buckets)
        return false;
    for (size_t i = 0; i < old_count; i++) {
        for (block *moved = old[i], *next; moved; moved = next) {
            next = moved->next_in_bucket;
            moved->next_in_bucket = buckets[moved->hash & (count - 1)];
            buckets[moved->hash & (count - 1)] = moved;
        }
    }
    free(old);
    announcer->buckets = buckets;
    announcer->bucket_count = count;
    return true;
}

/* The record of the block with this hash, made if it is new. NULL without memory. */
static block *find_or_add(lt_announcer *announcer, uint64_t hash) {
    if (announcer->block_count > announcer->bucket_count)
        grow_table(announcer);
    block **link = link_to(announcer, hash);
    if (!*link && (*link = calloc(1, sizeof **link))) {
        (*link)->hash = hash;
        announcer->block_count++;
    }
    return *link;
}

static void free_if_unused(lt_announcer *announcer, block *known) {
    if (known->rows || known->resumes || known->in_store)
        return;
    *link_to(announcer, known->hash) = known->next_in_bucket;
    announcer->block_count--;
    free(known);
}

lt_announcer *lt_announcer_create(lt_events *events) {
    lt_announcer *announcer = calloc(1, sizeof *announcer);
    if (!announcer || !grow_table(announcer)) {
        free(announcer);
        return NULL;
    }
    announcer->events = events;
    events->has_other_media = true;
    return announcer;
}

void lt_announcer_destroy(lt_announcer *announcer) {
    if (!announcer)
        return;
    lt_announcer_hear_save(announcer, 0, false);
    for (size_t i = 0; i < announcer->bucket_count; i++) {
        for (block *known = announcer->buckets[i], *next; known; known = next) {
            next = known->next_in_bucket;
            free(known);
        }
    }
    free(announcer->buckets);
    free(announcer->pending.items);
    free(announcer->removed.items);
    free(announcer);
}

/* Events. */

static lt_event_blocks part_of(const lt_announcer *announcer, const lt_event_blocks *all, int32_t start,
                               int32_t end) {
    return (lt_event_blocks){.salt = all->salt,
                             .first = all->first + start,
                             .count = end - start,
                             .parent = start ? all->hashes[start - 1] : all->parent,
                             .tokens = all->tokens + (int64_t)start * announcer->events->block_size,
                             .hashes = all->hashes + start};
}

/* The prefix's whole blocks; none without memory. */
static lt_event_blocks blocks_of(const lt_announcer *announcer, lt_hashed_prefix *prefix) {
    int32_t count = prefix->length / announcer->events->block_size, known = (int32_t)prefix->hashes.count;
    if (!LT_VEC_RESERVE(&prefix->hashes, count + 1))
        return (lt_event_blocks){0};
    lt_event_blocks all = {
        .salt = prefix->salt, .count = count, .tokens = prefix->tokens, .hashes = prefix->hashes.items};
    if (known < count) {
        lt_event_blocks rest = part_of(announcer, &all, known, count);
        lt_hash_blocks(announcer->events, &rest);
        prefix->hashes.count = (size_t)count;
    }
    return all;
}

/* Adds a reason for the block to be in a medium. Returns true if the block was not in that medium before. */
typedef bool block_adder(lt_announcer *announcer, block *known, int reasons);

/* Announces the blocks that enter, run by run. Returns how many were added before memory ran out. */
static int32_t add_blocks(lt_announcer *announcer, lt_medium medium, const lt_event_blocks *blocks,
                          block_adder *add, int reasons) {
    for (int32_t start = 0, i = 0;; i++) {
        block *known = i < blocks->count ? find_or_add(announcer, blocks->hashes[i]) : NULL;
        if (known && add(announcer, known, reasons))
            continue;
        if (start < i) {
            lt_event_blocks run = part_of(announcer, blocks, start, i);
            lt_events_stored(announcer->events, medium, &run);
        }
        if (!known)
            return i;
        start = i + 1;
    }
}

static void note_removed(lt_announcer *announcer, uint64_t hash) {
    announcer->events->packed.failed |= !LT_VEC_PUSH(&announcer->removed, hash);
}

static void send_removed(lt_announcer *announcer, lt_medium medium) {
    lt_events_removed(announcer->events, medium, announcer->removed.items, (int32_t)announcer->removed.count);
    announcer->removed.count = 0;
}

/* Host memory. */

static bool is_in_host_memory(const block *known) {
    return known->rows && known->resumes;
}

static void count_claim(block *known, int reasons, int change) {
    known->rows += reasons & ROWS ? change : 0;
    known->resumes += reasons & RESUMES ? change : 0;
}

static bool add_claim(lt_announcer *announcer, block *known, int reasons) {
    (void)announcer;
    bool was = is_in_host_memory(known);
    count_claim(known, reasons, 1);
    return !was && is_in_host_memory(known);
}

/* Claims the prefix's blocks from position `start` on, unless the last of the chunks does so already. */
static void claim(lt_announcer *announcer, lt_hashed_prefix *prefix, int32_t start, int reasons,
                  lt_host_entry *const *chunks, size_t count) {
    if (!count)
        return;
    const lt_host_entry *last = chunks[count - 1];
    for (size_t i = 0; i < last->claims.count; i++)
        if (last->claims.items[i]->reasons && last->claims.items[i]->length == prefix->length)
            return;
    for (size_t i = 0; i < count; i++)
        if (!LT_VEC_RESERVE(&chunks[i]->claims, chunks[i]->claims.count + 1))
            return;
    lt_event_blocks all = blocks_of(announcer, prefix);
    int32_t first = start / announcer->events->block_size;
    lt_host_claim *made =
        first < all.count ? malloc(sizeof *made + (size_t)(all.count - first) * sizeof(uint64_t)) : NULL;
    if (!made)
        return;
    lt_event_blocks blocks = part_of(announcer, &all, first, all.count);
    *made = (lt_host_claim){.entries = (int)count,
                            .reasons = reasons,
                            .length = prefix->length,
                            .count = add_blocks(announcer, LT_IN_HOST_MEMORY, &blocks, add_claim, reasons)};
    memcpy(made->hashes, blocks.hashes, (size_t)made->count * sizeof(uint64_t));
    for (size_t i = 0; i < count; i++)
        chunks[i]->claims.items[chunks[i]->claims.count++] = made;
}

void lt_announce_rows(lt_announcer *announcer, lt_hashed_prefix *prefix, lt_host_entry *rows, bool resumes) {
    claim(announcer, prefix, lt_chunk_start(prefix->length), ROWS | (resumes ? RESUMES : 0), &rows, 1);
}

void lt_announce_resume_point(lt_announcer *announcer, lt_hashed_prefix *prefix, lt_host_entry *const *chunks,
                              size_t count) {
    claim(announcer, prefix, 0, RESUMES, chunks, count);
}

void lt_withdraw_entry(void *announcer, lt_host_entry *entry) {
    for (size_t i = 0; i < entry->claims.count; i++) {
        lt_host_claim *ended = entry->claims.items[i];
        for (int32_t j = 0; j < ended->count && ended->reasons; j++) {
            block *known = *link_to(announcer, ended->hashes[j]);
            bool was = is_in_host_memory(known);
            count_claim(known, ended->reasons, -1);
            if (was && !is_in_host_memory(known))
                note_removed(announcer, known->hash);
            free_if_unused(announcer, known);
        }
        ended->reasons = 0;
        if (--ended->entries == 0)
            free(ended);
    }
    free(entry->claims.items);
    send_removed(announcer, LT_IN_HOST_MEMORY);
}

/* The store. */

static void unlist(lt_announcer *announcer, block *known) {
    *(known->older ? &known->older->newer : &announcer->oldest) = known->newer;
    *(known->newer ? &known->newer->older : &announcer->newest) = known->older;
    announcer->store_count--;
}

/* The block_adder of the store: makes the block the most recently used. */
static bool add_to_store(lt_announcer *announcer, block *known, int reasons) {
    (void)reasons;
    bool enters = !known->in_store;
    if (!enters)
        unlist(announcer, known);
    known->in_store = true;
    known->older = announcer->newest;
    known->newer = NULL;
    *(announcer->newest ? &announcer->newest->newer : &announcer->oldest) = known;
    announcer->newest = known;
    announcer->store_count++;
    return enters;
}

static void remove_from_store(lt_announcer *announcer, block *known) {
    unlist(announcer, known);
    known->in_store = false;
    note_removed(announcer, known->hash);
    free_if_unused(announcer, known);
}

static void announce_in_store(lt_announcer *announcer, const lt_event_blocks *blocks) {
    add_blocks(announcer, LT_IN_STORE, blocks, add_to_store, 0);
    while (announcer->store_count > MOST_STORE_BLOCKS)
        remove_from_store(announcer, announcer->oldest);
    send_removed(announcer, LT_IN_STORE);
}

void lt_announce_after_saves(lt_announcer *announcer, lt_hashed_prefix *prefix, uint64_t saves) {
    lt_event_blocks all = blocks_of(announcer, prefix);
    int32_t first = 0;
    for (block *known;
         first < all.count && (known = *link_to(announcer, all.hashes[first])) && known->in_store; first++)
        add_to_store(announcer, known, 0);
    if (first == all.count)
        return;
    lt_event_blocks blocks = part_of(announcer, &all, first, all.count);
    if (saves <= announcer->saves_ended) {
        announce_in_store(announcer, &blocks);
        return;
    }
    size_t hash_bytes = (size_t)blocks.count * sizeof(uint64_t);
    size_t token_bytes = (size_t)blocks.count * (size_t)announcer->events->block_size * sizeof(int32_t);
    char *copy = malloc(hash_bytes + token_bytes + blocks.salt.length);
    if (!copy)
        return;
    blocks.hashes = memcpy(copy, blocks.hashes, hash_bytes);
    blocks.tokens = memcpy(copy + hash_bytes, blocks.tokens, token_bytes);
    blocks.salt.bytes = memcpy(copy + hash_bytes + token_bytes, blocks.salt.bytes, blocks.salt.length);
    if (!LT_VEC_PUSH(&announcer->pending, (pending_prefix){.saves = saves, .blocks = blocks}))
        free(copy);
}

void lt_announcer_hear_save(lt_announcer *announcer, uint64_t saves, bool done) {
    announcer->saves_ended = saves;
    while (announcer->pending.count && (!done || announcer->pending.items[0].saves <= saves)) {
        const lt_event_blocks *blocks = &announcer->pending.items[0].blocks;
        const block *parent = blocks->first ? *link_to(announcer, blocks->parent) : NULL;
        if (done && (!blocks->first || (parent && parent->in_store)))
            announce_in_store(announcer, blocks);
        free(blocks->hashes);
        LT_VEC_REMOVE(&announcer->pending, 0);
    }
}

void lt_withdraw_from_store(lt_announcer *announcer, lt_hashed_prefix *prefix, int32_t position) {
    lt_event_blocks all = blocks_of(announcer, prefix);
    for (int32_t i = position / announcer->events->block_size; all.hashes && i < all.count; i++) {
        block *known = *link_to(announcer, all.hashes[i]);
        if (known && known->in_store)
            remove_from_store(announcer, known);
    }
    send_removed(announcer, LT_IN_STORE);
}
