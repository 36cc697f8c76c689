#include "cache/cache.h"

latens_status lt_cache_init(lt_cache *cache, const lt_geometry *geometry, lt_cache_settings settings,
                            latens_error *error) {
    *cache = (lt_cache){.settings = settings,
                        .geometry = *geometry,
                        .tree = {.memory = &cache->memory,
                                 .geometry = &cache->geometry,
                                 .page_tokens = geometry->page_tokens,
                                 .events = settings.events},
                        .eviction = {.tree = &cache->tree}};
    return lt_pages_init(&cache->memory, geometry, settings.pages, error);
}

void lt_cache_free(lt_cache *cache) {
    lt_tree_clear(&cache->tree);
    lt_pages_free(&cache->memory);
}

/* Where one of the sequences that pass through `node` ends, or at least how far it goes. */
static int32_t branch_end(const lt_node *node) {
    enum { MOST_NODES = 64 };
    for (size_t visited = 0; node->children.count && visited < MOST_NODES;) {
        const lt_node *longest = node->children.items[0].node;
        for (size_t i = 0; i < node->children.count && visited < MOST_NODES; i++, visited++)
            longest =
                node->children.items[i].node->end > longest->end ? node->children.items[i].node : longest;
        node = longest;
    }
    return node->end;
}

lt_match lt_cache_match(const lt_cache *cache, lt_salt salt, const int32_t *tokens, int32_t count) {
    lt_match match = {.salt = salt};
    lt_node *node = lt_tree_root(&cache->tree, salt);
    if (!node)
        return match;
    while (match.seen == node->end && match.seen < count) {
        lt_node *child = lt_node_child(node, tokens[match.seen]);
        if (!child)
            break;
        node = child;
        match.seen = lt_node_match(node, tokens, count);
        if (node->resident)
            match.rows = match.seen;
    }
    match.beyond = match.seen < count ? branch_end(node) - match.seen : 0;
    match.resume = lt_tree_resume_point(&cache->tree, node, match.rows);
    while (node->parent && node->start >= match.resume)
        node = node->parent;
    match.node = node;
    return match;
}
