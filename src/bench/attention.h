/* The parts of `latens bench attention`. */
#ifndef LT_BENCH_ATTENTION_H
#define LT_BENCH_ATTENTION_H

#include "base/containers.h"
#include "kernels/scratch.h"

enum { BENCH_LATENT = 512, BENCH_ROPE = 64 };
enum { BENCH_ROW = BENCH_LATENT + BENCH_ROPE };

/* Tables of shapes. */

typedef enum attention_suite {
    DENSE_DECODE,   /* the absorbed form over pages */
    DENSE_PREFILL,  /* the expanded form, causal */
    SPARSE_DECODE,  /* lists into fp8_ds_mla rows */
    SPARSE_MIXED,   /* the same, for the thousands of tokens of a step that also prefills */
    SPARSE_PREFILL, /* lists into plain rows */
    ATTENTION_SUITES
} attention_suite;

extern const char *const attention_suite_names[ATTENTION_SUITES];
extern const char *const attention_format_names[LT_ROWS_FP8_SCALED + 1];

typedef struct attention_shape {
    int line; /* in the file */
    attention_suite suite;
    int heads, batch, queries;
    /* If dense, 0 means ragged lengths, which a prefill computes whole. If sparse, all queries choose from
     * one context, and 0 means a pool far larger than any cache. */
    int context;
    lt_row_format format;
    int nope_dim, value_dim; /* of an expanded head */
    bool paged;              /* a dense prefill that also gathers its rows from pages */
    int top_k;               /* 0 if dense */
    int ranks;               /* that share a sparse context; one of them is timed */
    bool masked;             /* the other ranks' entries stay in place as -1, and are not compacted away */
    double peer_us;          /* as recorded in the file, or 0 */
    double peer_planner_us;
    char peer[24];
} attention_shape;

typedef LT_VEC(attention_shape) attention_shapes;

/* Reads a tab-separated table, or the built-in one if `path` is NULL. */
latens_status attention_shapes_read(const char *path, attention_shapes *shapes, latens_error *error);

int attention_shape_length(const attention_shape *shape, int sequence);
int attention_shape_queries(const attention_shape *shape, int sequence);

/* Timing one shape. A replay is up to 32 calls on disjoint random inputs, as one graph where the device has
 * them. Caches are flushed before each replay, and the median counts. */

typedef struct attention_bench {
    lt_device *device;
    const char *backend_name; /* NULL: the fastest */
    lt_target target;
    int page_size, replays;
} attention_bench;

typedef struct attention_fixture {
    const attention_bench *bench;
    const attention_shape *shape;
    const lt_attention_backend *backend;
    lt_exec exec;
    lt_attention_shape absorbed;
    float scale;
    lt_paged_rows cache;      /* without its pages */
    double bytes, operations; /* the least that one call must move and compute */
    int calls;                /* in a replay */
    double seconds;           /* of one call */

    struct {
        void *memory;
        size_t bytes;
    } allocations[16];
    int allocation_count;
    lt_arena arena;
    bool failed; /* memory ran out, and no more is handed out */
} attention_fixture;

/* Chooses the back end. fixture_close follows even on failure, and leaves the figures readable. */
latens_status fixture_open(attention_fixture *fixture, const attention_bench *bench,
                           const attention_shape *shape, latens_error *error);
void fixture_close(attention_fixture *fixture);

/* Sets the work of one call, and from it the number of calls. */
void fixture_set_work(attention_fixture *fixture, double bytes, double operations);

/* Memory that lasts until fixture_close. That of the host is zeroed. */
void *fixture_host_array(attention_fixture *fixture, size_t count, size_t item_bytes);
void *fixture_allocate(attention_fixture *fixture, size_t bytes);
void *fixture_upload(attention_fixture *fixture, const void *values, size_t count, size_t item_bytes);
lt_rows fixture_random_rows(attention_fixture *fixture, int64_t rows, int width, lt_dtype dtype);

/* Gives `cache` room for this many pages, and fills them with random rows. */
void fixture_fill_cache(attention_fixture *fixture, lt_paged_rows *cache, size_t pages);
int32_t *fixture_ascending(attention_fixture *fixture, int count); /* on the host */
int32_t *fixture_upload_ascending(attention_fixture *fixture, int count);

/* `queue` queues all the calls of a replay. */
latens_status fixture_measure(attention_fixture *fixture, void (*queue)(void *work), void *work,
                              latens_error *error);

latens_status time_dense_attention(attention_fixture *fixture, latens_error *error);
latens_status time_sparse_attention(attention_fixture *fixture, latens_error *error);

#endif
