/* The parts of `latens bench attention`. */
#ifndef LT_CLI_BENCH_ATTENTION_H
#define LT_CLI_BENCH_ATTENTION_H

#include "base/containers.h"
#include "kernels/scratch.h"

/* DeepSeek's sizes. */
enum { BENCH_LATENT = 512, BENCH_ROPE = 64, BENCH_NOPE = 128, BENCH_VALUE = 128 };

typedef struct attention_shape {
    int line;     /* in the file */
    bool prefill; /* the expanded form, causal; otherwise the absorbed form over pages */
    bool paged;   /* a prefill that also gathers its rows from pages */
    int heads, batch, queries;
    int context;    /* 0 for ragged lengths, which a prefill computes whole */
    double peer_us; /* as recorded in the file, or 0 */
    char peer[24];
} attention_shape;

typedef struct attention_shapes {
    LT_VEC(attention_shape) list;
    int skipped; /* rows of suites that are not implemented */
} attention_shapes;

/* Reads a tab-separated table, or the built-in one if `path` is NULL. */
latens_status attention_shapes_read(const char *path, attention_shapes *shapes, latens_error *error);

int attention_shape_length(const attention_shape *shape, int sequence);
int attention_shape_queries(const attention_shape *shape, int sequence);

typedef struct attention_bench {
    lt_device *device;
    const char *backend_name; /* NULL: the fastest */
    lt_target target;
    lt_dtype cache_dtype;
    int page_size, replays;
} attention_bench;

typedef struct attention_timing {
    const char *backend;
    int calls;                /* in a replay */
    double seconds;           /* of one call */
    double bytes, operations; /* the least that it must move and compute */
} attention_timing;

latens_status attention_time(const attention_bench *bench, const attention_shape *shape,
                             attention_timing *timing, latens_error *error);

#endif
