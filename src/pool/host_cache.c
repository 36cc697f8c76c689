#include "pool/host_cache.h"

#include <stdlib.h>

latens_status lt_host_cache_init(lt_host_cache *host_cache, lt_host_block_geometry geometry, bool retains,
                                 latens_error *error) {
    *host_cache = (lt_host_cache){geometry, retains, calloc((size_t)geometry.count, sizeof(lt_host_entry *))};
    host_cache->free_host_blocks = malloc((size_t)geometry.count * sizeof *host_cache->free_host_blocks);
    if (!host_cache->buckets || !host_cache->free_host_blocks)
        return LT_FAIL_MEMORY(error);
    host_cache->bucket_count = (size_t)geometry.count;
    for (; host_cache->free_count < geometry.count; host_cache->free_count++)
        host_cache->free_host_blocks[host_cache->free_count] = geometry.count - 1 - host_cache->free_count;
    return LATENS_OK;
}

static void free_entry(const lt_host_cache *host_cache, lt_host_entry *entry) {
    if (host_cache->on_discard)
        host_cache->on_discard(host_cache->user, entry);
    free(entry);
}

void lt_host_cache_free(lt_host_cache *host_cache) {
    for (size_t i = 0; i < host_cache->bucket_count; i++)
        for (lt_host_entry *entry = host_cache->buckets[i], *next; entry; entry = next) {
            next = entry->next_in_bucket;
            free_entry(host_cache, entry);
        }
    free(host_cache->buckets);
    free(host_cache->free_host_blocks);
}

static lt_host_entry **bucket_of(const lt_host_cache *host_cache, const lt_chunk *chunk) {
    uint64_t bits;
    memcpy(&bits, chunk->prefix.bytes, sizeof bits);
    return &host_cache->buckets[bits % host_cache->bucket_count];
}

lt_host_entry *lt_host_cache_find(const lt_host_cache *host_cache, const lt_chunk *chunk) {
    lt_host_entry *entry = *bucket_of(host_cache, chunk);
    while (entry && (entry->filling == LT_LOST || entry->chunk.group != chunk->group ||
                     memcmp(&entry->chunk.prefix, &chunk->prefix, sizeof chunk->prefix) != 0))
        entry = entry->next_in_bucket;
    return entry;
}

static void unlist(lt_host_cache *host_cache, lt_host_entry *entry) {
    *(entry == host_cache->oldest ? &host_cache->oldest : &entry->older->newer) = entry->newer;
    *(entry == host_cache->newest ? &host_cache->newest : &entry->newer->older) = entry->older;
}

static void discard(lt_host_cache *host_cache, lt_host_entry *entry) {
    lt_host_entry **link = bucket_of(host_cache, &entry->chunk);
    while (*link != entry)
        link = &(*link)->next_in_bucket;
    *link = entry->next_in_bucket;
    for (int i = lt_host_blocks_of(&host_cache->geometry, &entry->chunk); i-- > 0;)
        host_cache->free_host_blocks[host_cache->free_count++] = entry->host_blocks[i];
    free_entry(host_cache, entry);
}

lt_host_entry *lt_host_cache_add(lt_host_cache *host_cache, const lt_chunk *chunk, lt_filling filling) {
    int count = lt_host_blocks_of(&host_cache->geometry, chunk);
    if (host_cache->pinned_count + count > host_cache->geometry.count)
        return NULL;
    while (host_cache->free_count < count) {
        lt_host_entry *oldest = host_cache->oldest;
        unlist(host_cache, oldest);
        discard(host_cache, oldest);
    }
    lt_host_entry *entry = malloc(sizeof *entry + (size_t)count * sizeof *entry->host_blocks),
                  **bucket = bucket_of(host_cache, chunk);
    if (!entry)
        return NULL;
    *entry = (lt_host_entry){*chunk, filling, .pins = 1, .next_in_bucket = *bucket};
    for (int i = 0; i < count; i++)
        entry->host_blocks[i] = host_cache->free_host_blocks[--host_cache->free_count];
    host_cache->pinned_count += count;
    return *bucket = entry;
}

void lt_host_cache_pin(lt_host_cache *host_cache, lt_host_entry *entry) {
    if (entry->pins++)
        return;
    unlist(host_cache, entry);
    host_cache->pinned_count += lt_host_blocks_of(&host_cache->geometry, &entry->chunk);
}

void lt_host_cache_unpin(lt_host_cache *host_cache, lt_host_entry *entry) {
    if (--entry->pins)
        return;
    host_cache->pinned_count -= lt_host_blocks_of(&host_cache->geometry, &entry->chunk);
    if (!host_cache->retains || entry->filling == LT_LOST) {
        discard(host_cache, entry);
        return;
    }
    entry->older = host_cache->newest;
    entry->newer = NULL;
    *(host_cache->newest ? &host_cache->newest->newer : &host_cache->oldest) = entry;
    host_cache->newest = entry;
}
