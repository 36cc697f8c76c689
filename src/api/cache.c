/* latens/cache.h: the cache manager for rows alone, with leases that keep their own tokens. */
#include "latens/cache.h"

#include "api/arguments.h"
#include "cache/lease.h"

#include <stdlib.h>

struct latens_prefix_cache {
    lt_cache manager;
    latens_lease *leases; /* a list */
};

struct latens_lease {
    latens_prefix_cache *cache;
    latens_lease *next, **link; /* *link points to this one */
    lt_lease held;
    LT_VEC(int32_t) tokens;
    latens_lease_info info;
};

latens_status latens_prefix_cache_create(const latens_prefix_cache_config *config,
                                         latens_prefix_cache **cache, latens_error *error) {
    *cache = NULL;
    LT_TRY(LT_CHECK_SIZE(config, "config", error));
    latens_prefix_cache_config known = *config;
    LT_TRY(lt_check_pages(known.page_count, known.page_size, error));
    latens_prefix_cache *created = calloc(1, sizeof *created);
    if (!created)
        return LT_FAIL_MEMORY(error);
    lt_geometry geometry = lt_geometry_of_rows(known.page_size, 1);
    lt_cache_settings settings = {.pages = known.page_count, .enabled = true};
    latens_status status = lt_cache_init(&created->manager, &geometry, settings, error);
    if (status == LATENS_OK)
        *cache = created;
    else
        latens_prefix_cache_destroy(created);
    return status;
}

void latens_prefix_cache_destroy(latens_prefix_cache *cache) {
    if (!cache)
        return;
    for (latens_lease *lease = cache->leases, *next; lease; lease = next) {
        next = lease->next;
        latens_lease_close(lease);
    }
    lt_cache_free(&cache->manager);
    free(cache);
}

int32_t latens_prefix_cache_available(const latens_prefix_cache *cache) {
    return lt_cache_available(&cache->manager);
}

void latens_prefix_cache_clear(latens_prefix_cache *cache) {
    lt_tree_clear(&cache->manager.tree);
    for (latens_lease *lease = cache->leases; lease; lease = lease->next)
        lease->held.node = NULL;
}

static latens_status check_tokens(const int32_t *tokens, size_t count, size_t before, latens_error *error) {
    if (count && !tokens)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "tokens", "'tokens' must not be NULL");
    if (count > LT_MOST_SLOTS - before || before + count == 0)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "tokens", "'tokens' must make a sequence of 1 to %d",
                             LT_MOST_SLOTS);
    return LATENS_OK;
}

static latens_status find(const latens_prefix_cache *cache, const latens_sequence *given,
                          latens_sequence *sequence, lt_match *match, latens_error *error) {
    LT_TRY(LT_CHECK_SIZE(given, "sequence", error));
    *sequence = *given;
    LT_TRY(check_tokens(sequence->tokens, sequence->token_count, 0, error));
    lt_salt salt = sequence->salt ? (lt_salt){sequence->salt, sequence->salt_length} : (lt_salt){"", 0};
    *match = lt_cache_match(&cache->manager, salt, sequence->tokens, (int32_t)sequence->token_count - 1);
    return LATENS_OK;
}

latens_status latens_prefix_cache_lookup(const latens_prefix_cache *cache, const latens_sequence *sequence,
                                         size_t *cached_count, latens_error *error) {
    latens_sequence known;
    lt_match match;
    LT_TRY(find(cache, sequence, &known, &match, error));
    *cached_count = (size_t)match.resume;
    return LATENS_OK;
}

static latens_status lack_pages(const lt_cache *manager, int32_t needed, latens_error *error) {
    return LT_FAIL_PARAM(error, LATENS_NO_MEMORY, "pages",
                         "the sequence needs %d more pages, and %d are available; close a lease first",
                         needed, lt_cache_available(manager));
}

static void refresh_info(latens_lease *lease) {
    const lt_leased_rows *held = &lease->held.groups[0].rows;
    latens_lease_info *info = &lease->info;
    info->token_count = lease->tokens.count;
    info->pages = held->table.blocks.items;
    info->page_count = held->table.blocks.count;
    info->copy_from = held->copy_source;
    size_t hit_page = info->cached_count / (size_t)lease->cache->manager.tree.page_tokens;
    info->copy_to = held->copy_source < 0 ? -1 : held->table.blocks.items[hit_page];
}

/* There is room for them. */
static void add_tokens(latens_lease *lease, const int32_t *tokens, size_t count) {
    for (size_t i = 0; i < count; i++)
        lease->tokens.items[lease->tokens.count++] = tokens[i];
    refresh_info(lease);
}

static latens_status hold_pages(latens_lease *lease, const lt_match *match, int32_t length,
                                latens_error *error) {
    lt_cache *manager = &lease->cache->manager;
    int32_t cost = lt_lease_cost(manager, match, length);
    bool opened = false;
    if (cost <= lt_cache_available(manager))
        LT_TRY(lt_lease_open(manager, &lease->held, match, length, length, &opened, error));
    return opened ? LATENS_OK : lack_pages(manager, cost, error);
}

latens_status latens_lease_open(latens_prefix_cache *cache, const latens_sequence *sequence,
                                latens_lease **lease, latens_error *error) {
    *lease = NULL;
    latens_sequence known;
    lt_match match;
    LT_TRY(find(cache, sequence, &known, &match, error));
    latens_lease *opened = calloc(1, sizeof *opened);
    if (!opened)
        return LT_FAIL_MEMORY(error);
    opened->cache = cache;
    latens_status status = LT_VEC_RESERVE(&opened->tokens, known.token_count)
                               ? hold_pages(opened, &match, (int32_t)known.token_count, error)
                               : LT_FAIL_MEMORY(error);
    if (status != LATENS_OK) {
        free(opened->tokens.items);
        free(opened);
        return status;
    }
    opened->info.cached_count = opened->info.published_count = (size_t)match.resume;
    add_tokens(opened, known.tokens, known.token_count);
    if ((opened->next = cache->leases))
        opened->next->link = &opened->next;
    opened->link = &cache->leases;
    *lease = cache->leases = opened;
    return LATENS_OK;
}

void latens_lease_close(latens_lease *lease) {
    if (!lease)
        return;
    if ((*lease->link = lease->next))
        lease->next->link = lease->link;
    lt_lease_close(&lease->cache->manager, &lease->held, 0);
    free(lease->tokens.items);
    free(lease);
}

const latens_lease_info *latens_lease_describe(const latens_lease *lease) {
    return &lease->info;
}

latens_status latens_lease_append(latens_lease *lease, const int32_t *tokens, size_t count,
                                  latens_error *error) {
    LT_TRY(check_tokens(tokens, count, lease->tokens.count, error));
    lt_cache *manager = &lease->cache->manager;
    int32_t length = (int32_t)(lease->tokens.count + count);
    int32_t pages = (int32_t)lt_ceil_div(length, manager->tree.page_tokens);
    int32_t missing = pages - (int32_t)lease->held.groups[0].rows.table.blocks.count;
    if (missing > lt_cache_available(manager))
        return lack_pages(manager, missing, error);
    if (!LT_VEC_RESERVE(&lease->tokens, length) ||
        !LT_VEC_RESERVE(&lease->held.groups[0].rows.table.blocks, pages))
        return LT_FAIL_MEMORY(error);
    bool reserved = lt_lease_reserve(manager, &lease->held, length);
    add_tokens(lease, tokens, reserved ? count : 0);
    return reserved ? LATENS_OK : lack_pages(manager, missing, error);
}

static latens_status check_unpublished(const latens_lease *lease, size_t count, latens_error *error) {
    return lt_check_between("count", (int64_t)count, (int64_t)lease->info.published_count,
                            (int64_t)lease->tokens.count, error);
}

/* The lease keeps its pages, which the next tokens will need. */
latens_status latens_lease_truncate(latens_lease *lease, size_t count, latens_error *error) {
    LT_TRY(check_unpublished(lease, count, error));
    lease->tokens.count = count;
    refresh_info(lease);
    return LATENS_OK;
}

latens_status latens_lease_publish(latens_lease *lease, size_t count, latens_error *error) {
    LT_TRY(check_unpublished(lease, count, error));
    lease->info.published_count = count; /* even a failure may publish some */
    latens_status status =
        lt_lease_commit(&lease->cache->manager, &lease->held, lease->tokens.items, (int32_t)count, error);
    refresh_info(lease);
    return status;
}
