/* The cache manager: lends blocks to requests (lease.h), and keeps what they compute for later ones. */
#ifndef LT_CACHE_CACHE_H
#define LT_CACHE_CACHE_H

#include "cache/eviction.h"

typedef struct lt_cache_settings {
    int32_t pages;
    bool enabled;           /* whether prefixes are kept */
    int retention_interval; /* tokens between periodic checkpoints; 0: none */
    int late_reach;         /* as in cache/short_prefill.h; 0: no layer is ever skipped */
    lt_events *events;      /* receives the KV events of the device's cache; may be NULL */
} lt_cache_settings;

/* The tree, the allocator and the eviction state point at each other, so an lt_cache must not be moved. */
typedef struct lt_cache {
    lt_cache_settings settings;
    lt_tree tree;
    lt_geometry geometry;
    lt_pages memory;
    lt_eviction eviction;
} lt_cache;

latens_status lt_cache_init(lt_cache *cache, const lt_geometry *geometry, lt_cache_settings settings,
                            latens_error *error);
void lt_cache_free(lt_cache *cache);

/* The pages that are unheld or that eviction could free. */
static inline int32_t lt_cache_available(const lt_cache *cache) {
    return lt_pages_total(&cache->memory) - cache->memory.in_use;
}

/* How far the cache knows a sequence: resume <= rows <= seen. Good until the cache next changes. */
typedef struct lt_match {
    lt_salt salt;
    int32_t seen;   /* tokens that were ever computed, as far as the tree remembers */
    int32_t beyond; /* where it parts from a cached sequence: that one's further tokens */
    int32_t rows;   /* tokens that group 0 has */
    int32_t resume; /* the resume point */
    lt_node *node;  /* holds the token before `resume`; the root or NULL if `resume` is 0 */
} lt_match;

/* Finds the longest cached prefix of tokens[0..count), and changes nothing. */
lt_match lt_cache_match(const lt_cache *cache, lt_salt salt, const int32_t *tokens, int32_t count);

#endif
