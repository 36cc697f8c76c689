/* The prefix cache without a model: each argument is a request, and each of its bytes a token.
 *
 *     prefix_cache 'You are helpful. Hi!' 'You are helpful. Bye!' */
#include <latens/cache.h>

#include <stdio.h>

enum { MOST_TOKENS = 256 };

static latens_status serve(latens_prefix_cache *cache, const char *text, latens_error *error) {
    int32_t tokens[MOST_TOKENS];
    latens_sequence sequence = {sizeof sequence, tokens};
    for (; sequence.token_count < MOST_TOKENS && text[sequence.token_count]; sequence.token_count++)
        tokens[sequence.token_count] = (unsigned char)text[sequence.token_count];

    latens_lease *lease;
    if (latens_lease_open(cache, &sequence, &lease, error))
        return error->status;
    const latens_lease_info *info = latens_lease_describe(lease);
    printf("%zu of %zu tokens cached; pages", info->cached_count, info->token_count);
    for (size_t i = 0; i < info->page_count; i++)
        printf(" %d", info->pages[i]);
    if (info->copy_from >= 0)
        printf("; copy page %d to %d", info->copy_from, info->copy_to);
    putchar('\n');

    /* Here an engine makes that copy, and computes the rows from cached_count on. */
    latens_status status = latens_lease_publish(lease, info->token_count, error);
    latens_lease_close(lease);
    return status;
}

int main(int argc, char **argv) {
    latens_error error;
    latens_prefix_cache *cache;
    latens_prefix_cache_config config = {sizeof config, .page_count = 64, .page_size = 8};
    latens_status status = latens_prefix_cache_create(&config, &cache, &error);
    for (int i = 1; i < argc && status == LATENS_OK; i++)
        status = serve(cache, argv[i], &error);
    if (status != LATENS_OK)
        fprintf(stderr, "prefix_cache: %s\n", error.message);
    latens_prefix_cache_destroy(cache);
    return status != LATENS_OK;
}
