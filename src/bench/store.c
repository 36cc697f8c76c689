/* latens bench store: how fast a pool's store takes and returns values, beside plain reads of the same bytes.
 *
 * Checked and plain reads take turns, and each figure is the best of its rounds. */
#include "pool/store/store.h"
#include "command/command.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { PUT, GET, PLAIN, EXISTS, PHASES };
enum { PROBES = 100000, PATIENCE_SECONDS = 600 };

typedef struct timing {
    double seconds, cpu_seconds; /* the CPU time is this process's, without a server's */
} timing;

typedef struct bench {
    int64_t count, value_bytes, rounds;
    lt_kv_store *store;
    lt_store_item *items; /* `count` values, then PROBES keys that are absent */
    uint8_t *data;
    timing best[PHASES];
} bench;

static void fill(uint8_t *data, size_t bytes, uint64_t seed) {
    for (size_t at = 0; at < bytes; at += sizeof seed) {
        uint64_t word = lt_mix64(seed + at);
        memcpy(data + at, &word, LT_MIN(sizeof word, bytes - at));
    }
}

/* The keys are new each time, so that no cache of the system has seen them. */
static void sample_keys(lt_store_item *items, size_t count) {
    uint64_t seed = lt_mix64((uint64_t)(lt_now() * 1e9));
    for (size_t i = 0; i < count; i++)
        fill(items[i].key.bytes, sizeof(lt_key), seed + i * sizeof(lt_key));
}

static latens_status time_call(bench *b, int phase, latens_error *error) {
    const lt_store_ops *ops = b->store->ops;
    lt_store_call *const calls[PHASES] = {ops->put, ops->get, ops->read_plain, ops->exists};
    lt_store_item *items = phase == EXISTS ? b->items + b->count : b->items;
    size_t count = phase == EXISTS ? PROBES : (size_t)b->count;
    clock_t cpu_start = clock();
    double start = lt_now();
    LT_TRY(calls[phase](b->store, items, count, start + PATIENCE_SECONDS, error));
    timing taken = {lt_now() - start, (double)(clock() - cpu_start) / CLOCKS_PER_SEC},
           *best = &b->best[phase];
    *best = (timing){LT_MIN(best->seconds, taken.seconds), LT_MIN(best->cpu_seconds, taken.cpu_seconds)};
    for (size_t i = 0; i < count && phase != EXISTS; i++)
        if (!items[i].done)
            return LT_FAIL(error, LATENS_IO, "the store did not keep all %zu values: lower --num-values",
                           count);
    return LATENS_OK;
}

static latens_status time_rounds(bench *b, latens_error *error) {
    for (int phase = 0; phase < PHASES; phase++)
        b->best[phase] = (timing){INFINITY, INFINITY};
    LT_TRY(time_call(b, PUT, error));
    for (int64_t round = 0; round < b->rounds; round++) {
        LT_TRY(time_call(b, GET, error));
        LT_TRY(time_call(b, PLAIN, error));
        sample_keys(b->items + b->count, PROBES);
        LT_TRY(time_call(b, EXISTS, error));
    }
    return LATENS_OK;
}

static latens_status measure(bench *b, lt_arena *arena, latens_error *error) {
    size_t count = (size_t)b->count, bytes = (size_t)b->value_bytes, stride = LT_STORE_HEADROOM + bytes;
    b->items = lt_arena_alloc(arena, count + PROBES, sizeof *b->items);
    b->data = lt_arena_alloc(arena, count, stride);
    if (!b->items || !b->data)
        return LT_FAIL(error, LATENS_NO_MEMORY, "out of memory: lower --num-values");
    fill(b->data, count * stride, 0);
    if (b->store->ops->register_memory)
        LT_TRY(b->store->ops->register_memory(b->store, b->data, count * stride, error));
    for (size_t i = 0; i < count; i++)
        b->items[i] = (lt_store_item){.data = b->data + i * stride + LT_STORE_HEADROOM, .bytes = bytes};
    sample_keys(b->items, count);
    latens_status status = time_rounds(b, error);
    latens_status removal = b->store->ops->remove(b->store, b->items, count, lt_now() + PATIENCE_SECONDS,
                                                  status == LATENS_OK ? error : NULL);
    return status == LATENS_OK ? removal : status;
}

static void report(const bench *b, lt_buffer *json) {
    static const char *const names[PHASES] = {"put", "get", "plain_read", "exists"};
    double bytes = (double)b->count * (double)b->value_bytes;
    double share = b->best[PLAIN].seconds / b->best[GET].seconds;
    printf("%s store, %lld values of %lld bytes\n", b->store->tier, (long long)b->count,
           (long long)b->value_bytes);
    lt_buffer_printf(json,
                     "{\n  \"tier\": \"%s\", \"values\": %lld, \"value_bytes\": %lld, \"probes\": %d,\n",
                     b->store->tier, (long long)b->count, (long long)b->value_bytes, PROBES);
    for (int phase = 0; phase < PHASES; phase++) {
        const timing *t = &b->best[phase];
        printf("%-11s%9.1f ms %9.1f ms of CPU", names[phase], t->seconds * 1e3, t->cpu_seconds * 1e3);
        if (phase == EXISTS)
            printf("   for %d absent keys\n", PROBES);
        else
            printf(" %8.2f GB/s\n", bytes / t->seconds / 1e9);
        lt_buffer_printf(json, "  \"%s\": {\"seconds\": %.9g, \"cpu_seconds\": %.9g},\n", names[phase],
                         t->seconds, t->cpu_seconds);
    }
    printf("get runs at %.0f%% of plain reads\n", 100 * share);
    lt_buffer_printf(json, "  \"share_of_plain\": %.4f\n}\n", share);
}

latens_status cli_bench_store(cli_call *call, latens_error *error) {
    const char *url = NULL, *output_json = NULL;
    bench b = {.count = 2048, .value_bytes = 294912, .rounds = 5};
    const cli_flag flags[] = {
        {"kv-pool", "URL",
         "The store. The values are removed afterwards, but in a full store they evict others.", .text = &url,
         .required = true},
        {"num-values", "N", "Values to write and read.", .integer = &b.count, .min = 1, .max = 1e6},
        {"value-bytes", "N", "Bytes in a value. The default is 256 tokens of one layer of DeepSeek-V2-Lite.",
         .integer = &b.value_bytes, .min = 1, .max = 1 << 28},
        {"num-iters", "N", "Rounds of reading.", .integer = &b.rounds, .min = 1, .max = 1000},
        {"output-json", "FILE", "Also write the times to this file.", .text = &output_json},
    };
    LT_TRY(cli_parse(call, &(cli_syntax){.flags = flags, .flag_count = LT_COUNT(flags)}, error));

    LT_TRY(lt_store_open(url, &b.store, error));
    lt_buffer json = {0};
    latens_status status = measure(&b, &call->arena, error);
    if (status == LATENS_OK)
        report(&b, &json);
    if (status == LATENS_OK && output_json)
        status = cli_write_file(output_json, &json, error);
    lt_buffer_free(&json);
    b.store->ops->close(b.store);
    return status;
}
