/* The prefix cache, without a model: it says which pages hold a sequence's rows, keeps what sequences compute
 * for later ones, and evicts. It touches no tensor. See status.h for the conventions, and attention.h for how
 * structs grow.
 *
 *     latens_lease_open -> compute -> latens_lease_publish -> latens_lease_close
 *                             ^                |
 *                             +-- latens_lease_append
 *
 * One thread at a time uses a cache and its leases. Pages are reused at once, so work on them must run in the
 * order of the calls that led to it, as it does on one stream. */
#ifndef LATENS_CACHE_H
#define LATENS_CACHE_H

#include "latens/status.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct latens_prefix_cache latens_prefix_cache;

typedef struct latens_prefix_cache_config {
    size_t size;
    int32_t page_count,
        page_size; /* as in latens_kv_cache. A page number stands for that page of every layer. */
} latens_prefix_cache_config;

latens_status latens_prefix_cache_create(const latens_prefix_cache_config *config,
                                         latens_prefix_cache **cache, latens_error *error);

/* Closes its leases too. */
void latens_prefix_cache_destroy(latens_prefix_cache *cache);

/* The pages that no lease holds: they are free, or would be evicted if need be. */
int32_t latens_prefix_cache_available(const latens_prefix_cache *cache);

/* Forgets every prefix. Open leases go on, and add nothing more to the cache. */
void latens_prefix_cache_clear(latens_prefix_cache *cache);

typedef struct latens_sequence {
    size_t size;
    const int32_t *tokens;
    size_t token_count; /* at least 1 */
    const char *salt;   /* sequences share prefixes only under the same salt; may be NULL */
    size_t salt_length;
} latens_sequence;

/* The cached_count that a lease would get now. It changes nothing. */
latens_status latens_prefix_cache_lookup(const latens_prefix_cache *cache, const latens_sequence *sequence,
                                         size_t *cached_count, latens_error *error);

/* A lease holds a page for every token of one sequence. It shares those of its cached prefix, and may write
 * the rows from published_count on. */
typedef struct latens_lease latens_lease;

typedef struct latens_lease_info {
    size_t token_count;
    /* Leading tokens whose rows were found, exact to the token. The last token is never among them, since it
     * has to be computed for its logits. */
    size_t cached_count;
    size_t published_count; /* starts at cached_count */
    const int32_t *pages;   /* the page table. Appending lengthens it, and publishing may change any entry. */
    size_t page_count;
    /* After a hit that ends within a page: copy that page in every layer before anything else. Both are -1
     * otherwise, and once the lease has published. */
    int32_t copy_from, copy_to;
} latens_lease_info;

/* Copies the tokens. LATENS_NO_MEMORY with `param` "pages" means that other leases hold too many, or that the
 * cache is too small; nothing was evicted. */
latens_status latens_lease_open(latens_prefix_cache *cache, const latens_sequence *sequence,
                                latens_lease **lease, latens_error *error);

/* What it published stays cached. */
void latens_lease_close(latens_lease *lease);

/* Valid until the next call that changes the lease. */
const latens_lease_info *latens_lease_describe(const latens_lease *lease);

/* Adds tokens, and pages for them. It fails as latens_lease_open does, and the lease is then unchanged. */
latens_status latens_lease_append(latens_lease *lease, const int32_t *tokens, size_t count,
                                  latens_error *error);

/* Keeps the first `count` tokens, as after rejected drafts. Published tokens cannot be taken back. */
latens_status latens_lease_truncate(latens_lease *lease, size_t count, latens_error *error);

/* Says that the rows of the first `count` tokens are written and final, so that other leases may share them.
 * Where another has published the same tokens first, this one moves to those pages and frees its own. */
latens_status latens_lease_publish(latens_lease *lease, size_t count, latens_error *error);

#ifdef __cplusplus
}
#endif
#endif
