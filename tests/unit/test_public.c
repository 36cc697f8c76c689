/* latens/attention.h and latens/cache.h under hostile use. Every array is allocated at its exact size, so the
 * sanitizers see any access outside it. The Python tests compare results with PyTorch's. */
#include "base/util.h"
#include "latens/attention.h"
#include "latens/cache.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { PAGES = 5, PAGE_SIZE = 4, DIM = 8, TOKENS = 6, SEQUENCES = 3, WIDTH = 2, TOP_K = 3 };

static int32_t below(uint64_t *seed, int32_t end) {
    return (int32_t)(lt_mix64((*seed)++) % (uint64_t)end);
}

/* Mostly from 0 to `most`. */
static int32_t *hostile(uint64_t *seed, int count, int32_t most) {
    const int32_t wrong[] = {-1, most + 1, INT32_MIN, INT32_MAX};
    int32_t *values = malloc((size_t)count * sizeof *values);
    for (int i = 0; i < count; i++)
        values[i] = below(seed, 6) ? below(seed, most + 1) : wrong[below(seed, LT_COUNT(wrong))];
    return values;
}

static float *filled(int count, float value) {
    float *values = malloc((size_t)count * sizeof *values);
    for (int i = 0; i < count; i++)
        values[i] = value;
    return values;
}

static void update_with_ones(latens_device *device, const latens_kv_cache *cache, uint64_t *seed) {
    float *rows = filled(TOKENS * DIM, 1);
    int32_t *slots = hostile(seed, TOKENS, PAGES * PAGE_SIZE - 1);
    latens_cache_update_args args = {sizeof args,    cache,          TOKENS,
                                     LATENS_FLOAT32, .values = rows, .slots = slots};
    size_t bytes;
    assert_int_equal(latens_cache_update_check(device, &args, &bytes, NULL), LATENS_OK);
    args.workspace = malloc(args.workspace_bytes = bytes);
    assert_int_equal(latens_cache_update(device, &args, NULL), LATENS_OK);
    free(args.workspace), free(rows), free(slots);
}

/* Every row is all ones, so a query gives 1, or 0 if it sees nothing. Returns how many saw something. */
static int attend_to_ones(latens_device *device, latens_attend_args args) {
    float *queries = filled(TOKENS * DIM, 1), *output = filled(TOKENS * DIM, NAN), *lse = filled(TOKENS, NAN);
    args.queries = queries, args.output = output, args.lse = lse;
    assert_int_equal(latens_attend_check(device, &args, &args.workspace_bytes, NULL, NULL), LATENS_OK);
    args.workspace = malloc(args.workspace_bytes--);
    assert_int_equal(latens_attend(device, &args, NULL), LATENS_NO_MEMORY);
    args.workspace_bytes++;
    assert_int_equal(latens_attend(device, &args, NULL), LATENS_OK);
    int seeing = 0;
    for (int i = 0; i < TOKENS * DIM; i++) {
        assert_true(fabsf(output[i] - (lse[i / DIM] != -INFINITY)) < 1e-5f);
        seeing += output[i] != 0;
    }
    free(args.workspace), free(queries), free(output), free(lse);
    return seeing / DIM;
}

static void vary(latens_attend_args *args, uint64_t *seed) {
    static const int32_t windows[] = {0, 1, 2, PAGE_SIZE + 1, INT32_MAX};
    static const float slope = 0.5f;
    args->window = windows[below(seed, LT_COUNT(windows))];
    args->soft_cap = (float)below(seed, 2);
    args->alibi_slopes = below(seed, 2) ? &slope : NULL;
}

static void no_value_reaches_outside_the_arrays(void **state) {
    (void)state;
    latens_device *device;
    assert_int_equal(latens_device_create_cpu(1, &device, NULL), LATENS_OK);
    latens_kv_cache cache = {sizeof cache,
                             LATENS_ROWS_FLOAT32,
                             PAGES,
                             PAGE_SIZE,
                             1,
                             DIM,
                             DIM,
                             true,
                             .data = filled(PAGES * PAGE_SIZE * DIM, 1)};
    int seeing = 0, rounds = 600;
    uint64_t seed = 0;
    for (int round = 0; round < rounds; round++) {
        int32_t *starts = hostile(&seed, SEQUENCES + 1, 2),
                *lengths = hostile(&seed, SEQUENCES, WIDTH * PAGE_SIZE);
        int32_t *tables = hostile(&seed, SEQUENCES * WIDTH, PAGES - 1),
                *counts = hostile(&seed, TOKENS, TOP_K);
        int32_t *indices = hostile(&seed, TOKENS * TOP_K, PAGES * PAGE_SIZE - 1);
        for (int s = 0; s <= SEQUENCES; s++)
            starts[s] =
                starts[s] >= 0 && starts[s] <= 2 ? (s ? starts[s - 1] % 8 + starts[s] : 0) : starts[s];
        latens_batch batch = {sizeof batch, SEQUENCES, below(&seed, 3), below(&seed, 3) ? starts : NULL,
                              lengths,      tables,    WIDTH,           .non_causal = !below(&seed, 4)};
        latens_attend_args args = {sizeof args,
                                   &cache,
                                   round % 3 ? &batch : NULL,
                                   TOKENS,
                                   1,
                                   LATENS_FLOAT32,
                                   1,
                                   .backend = round % 2 ? "cpu" : "reference"};
        if (round % 3 < 2)
            args.indices = indices, args.index_counts = counts, args.top_k = TOP_K;
        else
            vary(&args, &seed);
        update_with_ones(device, &cache, &seed);
        seeing += attend_to_ones(device, args);
        free(starts), free(lengths), free(tables), free(counts), free(indices);
    }
    assert_in_range(seeing, rounds, rounds * (TOKENS - 1));
    free(cache.data);
    latens_device_destroy(device);
}

static void options_are_checked(void **state) {
    (void)state;
    latens_device *device;
    assert_int_equal(latens_device_create_cpu(1, &device, NULL), LATENS_OK);
    const int32_t length = TOKENS, table[WIDTH] = {0, 1};
    latens_kv_cache cache = {sizeof cache,
                             LATENS_ROWS_FLOAT32,
                             PAGES,
                             PAGE_SIZE,
                             1,
                             DIM,
                             DIM,
                             true,
                             .data = filled(PAGES * PAGE_SIZE * DIM, 1)};
    latens_batch batch = {sizeof batch, 1, .lengths = &length, table, WIDTH};
    const struct {
        latens_attend_args args;
        const char *param;
    } wrong[] = {{{.window = -1}, "window"},
                 {{.soft_cap = -30}, "soft_cap"},
                 {{.soft_cap = NAN}, "soft_cap"},
                 {{.soft_cap = INFINITY}, "soft_cap"},
                 {{.alibi_slopes = (void *)((char *)cache.data + 1)}, "alibi_slopes"}};
    for (size_t i = 0; i < LT_COUNT(wrong); i++) {
        latens_attend_args args = {sizeof args,    &cache, &batch,     TOKENS,    1,
                                   LATENS_FLOAT32, 1,      cache.data, cache.data};
        size_t options = offsetof(latens_attend_args, window), bytes;
        memcpy((char *)&args + options, (const char *)&wrong[i].args + options, sizeof args - options);
        latens_error error;
        assert_int_equal(latens_attend_check(device, &args, &bytes, NULL, &error), LATENS_INVALID);
        assert_string_equal(error.param, wrong[i].param);
        memset((char *)&args + options, 0, sizeof args - options);
        assert_int_equal(attend_to_ones(device, args), TOKENS);
    }
    free(cache.data);
    latens_device_destroy(device);
}

static void structs_of_other_releases_are_refused(void **state) {
    (void)state;
    latens_prefix_cache_config config = {sizeof config + 8, PAGES, PAGE_SIZE};
    latens_prefix_cache *cache;
    latens_error error;
    assert_int_equal(latens_prefix_cache_create(&config, &cache, &error), LATENS_INVALID);
    assert_string_equal(error.param, "config");
    assert_non_null(strstr(error.message, "compile against this release's headers"));
    config.size = sizeof config;
    assert_int_equal(latens_prefix_cache_create(&config, &cache, NULL), LATENS_OK);

    const int32_t tokens[] = {1, 2, 3};
    latens_sequence sequence = {.size = sizeof sequence, .tokens = tokens, .token_count = 3};
    latens_lease *lease;
    assert_int_equal(latens_lease_open(cache, &sequence, &lease, NULL), LATENS_OK);
    sequence.size = offsetof(latens_sequence, salt);
    assert_int_equal(latens_lease_open(cache, &sequence, &lease, NULL), LATENS_INVALID);
    latens_prefix_cache_destroy(cache); /* with the first lease open */
}

/* An engine whose row for a position is a hash of the tokens up to it. */

enum { POOL = 12, LONGEST = 16, BATCH_SLOTS = 4 };

typedef struct batch_slot {
    latens_lease *lease;
    int32_t tokens[LONGEST];
} batch_slot;

static void compute(batch_slot *s, uint64_t rows[POOL][PAGE_SIZE]) {
    const latens_lease_info *info = latens_lease_describe(s->lease);
    if (info->copy_from >= 0)
        memcpy(rows[info->copy_to], rows[info->copy_from], sizeof *rows);
    uint64_t hash = 0;
    for (size_t p = 0; p < info->token_count; p++) {
        uint64_t *row = &rows[info->pages[p / PAGE_SIZE]][p % PAGE_SIZE];
        hash = lt_mix64(hash + (uint64_t)s->tokens[p]);
        if (p >= info->published_count)
            *row = hash;
        assert_int_equal(*row, hash);
    }
}

/* Adds a token and a draft, which is rejected. False if the lease can go no further. */
static bool decode(batch_slot *s, uint64_t rows[POOL][PAGE_SIZE], uint64_t *seed) {
    size_t count = latens_lease_describe(s->lease)->token_count;
    if (count + 2 > LONGEST)
        return false;
    s->tokens[count] = below(seed, 2), s->tokens[count + 1] = 7;
    if (latens_lease_append(s->lease, s->tokens + count, 2, NULL) != LATENS_OK)
        return false;
    compute(s, rows);
    assert_int_equal(latens_lease_truncate(s->lease, count + 1, NULL), LATENS_OK);
    assert_int_equal(latens_lease_publish(s->lease, count + 1, NULL), LATENS_OK);
    assert_int_equal(latens_lease_truncate(s->lease, count, NULL), LATENS_INVALID);
    return true;
}

/* Returns the tokens found. */
static size_t admit(latens_prefix_cache *cache, batch_slot *s, uint64_t rows[POOL][PAGE_SIZE],
                    uint64_t *seed) {
    latens_sequence sequence = {sizeof sequence, s->tokens, 1 + (size_t)below(seed, LONGEST)};
    for (size_t p = 0; p < sequence.token_count; p++)
        s->tokens[p] = !below(seed, 6);
    size_t found;
    latens_error error;
    assert_int_equal(latens_prefix_cache_lookup(cache, &sequence, &found, NULL), LATENS_OK);
    if (latens_lease_open(cache, &sequence, &s->lease, &error) != LATENS_OK) {
        assert_string_equal(error.param, "pages");
        return 0;
    }
    assert_int_equal(latens_lease_describe(s->lease)->cached_count, found);
    compute(s, rows);
    assert_int_equal(latens_lease_publish(s->lease, sequence.token_count, NULL), LATENS_OK);
    return found;
}

static void leases_read_only_their_own_prefixes(void **state) {
    (void)state;
    latens_prefix_cache *cache;
    latens_prefix_cache_config config = {sizeof config, POOL, PAGE_SIZE};
    assert_int_equal(latens_prefix_cache_create(&config, &cache, NULL), LATENS_OK);
    uint64_t rows[POOL][PAGE_SIZE] = {0}, seed = 0;
    batch_slot slots[BATCH_SLOTS] = {0};
    size_t found = 0, rounds = 20000;
    for (size_t round = 0; round < rounds; round++) {
        batch_slot *s = &slots[below(&seed, BATCH_SLOTS)];
        if (!s->lease) {
            found += admit(cache, s, rows, &seed);
        } else if (!below(&seed, 4) || !decode(s, rows, &seed)) {
            latens_lease_close(s->lease);
            s->lease = NULL;
        }
        if (!below(&seed, 500))
            latens_prefix_cache_clear(cache);
    }
    assert_true(found > rounds / 2);
    for (int i = 0; i < BATCH_SLOTS; i++)
        latens_lease_close(slots[i].lease);
    assert_int_equal(latens_prefix_cache_available(cache), POOL);
    latens_prefix_cache_destroy(cache);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_value_reaches_outside_the_arrays),
        cmocka_unit_test(options_are_checked),
        cmocka_unit_test(structs_of_other_releases_are_refused),
        cmocka_unit_test(leases_read_only_their_own_prefixes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
