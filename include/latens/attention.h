/* Paged attention on the caller's own memory: grouped-query, latent (MLA) and sparse latent. See status.h for
 * the conventions.
 *
 *     latens_cache_update    writes this step's rows to their slots
 *     latens_attend          reads the cache, never writes it, and fills an output
 *
 * Memory. The caller owns all of it. Structs and strings are on the host and are read before a call returns.
 * Arrays are on the device, are aligned to their elements, and must stay valid until the work has run.
 * Outputs and the workspace overlap nothing. Strides count elements, and 0 means that rows lie back to back.
 *
 * Streams. The CPU finishes before a call returns. A GPU queues the work on `stream`, and neither allocates
 * nor waits, so a CUDA graph can hold it and be replayed with other values in the arrays. Calls whose work
 * may overlap need a workspace each.
 *
 * Threads. Any number may share a device. Their calls take turns.
 *
 * Errors. What the host can see is checked before anything is queued, and `param` names the field. Values in
 * the arrays cannot be reported without waiting, so those out of range have the harmless meanings given
 * below. None makes a call touch memory outside the arrays.
 *
 * Growth. Zero is the default of every optional field, present or future. A field that this release does not
 * know is refused with LATENS_UNSUPPORTED unless it is zero. */
#ifndef LATENS_ATTENTION_H
#define LATENS_ATTENTION_H

#include "latens/status.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Device. */

typedef struct latens_device latens_device;

/* `threads` 0 takes what affinity and container limits allow. */
latens_status latens_device_create_cpu(int32_t threads, latens_device **device, latens_error *error);

/* `ordinal` is the CUDA runtime's. The device works in that GPU's primary context, holds no memory there, and
 * leaves the calling thread's current GPU as it was. LATENS_NOT_FOUND means that there is no such GPU. */
latens_status latens_device_create_cuda(int32_t ordinal, latens_device **device, latens_error *error);

/* Work that is queued goes on. No other call on the device may be in progress. */
void latens_device_destroy(latens_device *device);

/* One layer's cache. */

typedef enum latens_dtype { LATENS_FLOAT32 = 1, LATENS_BFLOAT16 = 2 } latens_dtype;

typedef enum latens_row_format {
    LATENS_ROWS_FLOAT32 = 1,
    LATENS_ROWS_BFLOAT16 = 2,
    LATENS_ROWS_FP8 = 3, /* e4m3(element / scale) */
    /* For a latent of 512 and a key of 576, in 656 bytes: 512 e4m3, an fp32 scale for each 128, and 64 bf16.
     */
    LATENS_ROWS_FP8_DS_MLA = 4
} latens_row_format;

/* A token has one row, in a slot. Slot s is row s % page_size of page s / page_size.
 *
 *     grouped-query   | kv_heads keys | kv_heads values |
 *     latent          | latent | rotated key |            all of it is the key, and the latent is the value
 */
typedef struct latens_kv_cache {
    size_t size;
    latens_row_format format;
    int32_t page_count, page_size; /* the size is a power of two */
    int32_t kv_heads;              /* 1 if latent */
    int32_t key_dim, value_dim;    /* of one head, up to 2,048: 576 and 512 for DeepSeek */
    bool latent;
    float key_scale, value_scale; /* for LATENS_ROWS_FP8; 0 means 1. A latent row has only the first. */
    int64_t page_bytes;           /* from one page to the next; 0 if they lie back to back */
    void *data;                   /* on a GPU, every page starts at a multiple of 128 bytes */
} latens_kv_cache;

/* Writing rows. */

typedef struct latens_cache_update_args {
    size_t size;
    const latens_kv_cache *cache;
    int32_t tokens;
    latens_dtype dtype;
    /* The two parts of each row, normalised and rotated already. For a latent cache `values` is the latent,
     * [tokens][value_dim], and `keys` is the rest of the key, [tokens][key_dim - value_dim]. */
    const void *keys;   /* [tokens][kv_heads][key_dim] */
    const void *values; /* [tokens][kv_heads][value_dim] */
    int64_t key_stride, value_stride;
    const int32_t *slots; /* [tokens], distinct. One outside the cache, such as -1, writes nothing. */

    void *stream;    /* a cudaStream_t */
    void *workspace; /* it holds nothing between calls */
    size_t workspace_bytes;
} latens_cache_update_args;

/* Checks all but the workspace, and gives the size that it must have. That never shrinks as `tokens` grows.
 */
latens_status latens_cache_update_check(const latens_device *device, const latens_cache_update_args *args,
                                        size_t *workspace_bytes, latens_error *error);

/* LATENS_NO_MEMORY means that the workspace is too small. */
latens_status latens_cache_update(latens_device *device, const latens_cache_update_args *args,
                                  latens_error *error);

/* Attending. */

/* The sequences of one step. Their queries lie end to end, and are each sequence's last tokens. */
typedef struct latens_batch {
    size_t size;
    int32_t sequences;
    /* With `query_starts`, the most queries that a sequence has. 0 means any number, which is slower. */
    int32_t max_queries;
    /* [sequences + 1], rising from 0. Tokens from the last entry on are padding, and see nothing. So does
     * every token, if the entries fall, pass `tokens` or break `max_queries`. NULL gives each sequence
     * tokens / sequences. */
    const int32_t *query_starts;
    const int32_t *lengths; /* [sequences]: rows in the cache, this step's included */
    /* [sequences][table_width]: position p is in page table[p / page_size]. A sequence's rows end where its
     * table does, or at its first page that is outside the cache. Entries past its length are never read, nor
     * are those of pages that lie wholly behind the window of its first query. */
    const int32_t *page_tables;
    int32_t table_width;
    bool non_causal; /* every query sees all of its sequence, and not only up to itself */
    int64_t table_stride;
} latens_batch;

/* Rows that no query sees may hold anything, NaN too. A query that sees nothing gives zeros. */
typedef struct latens_attend_args {
    size_t size;
    const latens_kv_cache *cache;
    const latens_batch *batch; /* may be NULL with `indices` */
    int32_t tokens, heads;     /* heads / kv_heads consecutive heads share a KV head */
    latens_dtype dtype;        /* of queries and output */
    float scale;               /* of scores; positive */
    /* [tokens][heads][key_dim]. For a latent cache they are absorbed: multiplied by the key up-projection. */
    const void *queries;
    void *output; /* [tokens][heads][value_dim] */
    int64_t query_stride, output_stride;
    /* [tokens][heads], or NULL: the natural log of the softmax's denominator, without the sink. For a query
     * that sees nothing it is -infinity, which lets partial results merge. */
    float *lse;
    /* [heads], or NULL: logits that join the denominator. Apply them once, so not to partial results. */
    const float *sinks;

    /* Sparse attention, on a latent cache: [tokens][top_k], or NULL. Each query attends to the positions of
     * its sequence that it lists, or without a batch to the slots. One that it could not see, or that is
     * outside the cache, such as -1, is skipped. */
    const int32_t *indices;
    const int32_t *index_counts; /* [tokens], or NULL: only so many leading indices count */
    int32_t top_k;

    bool positive_empty_lse; /* +infinity for a query that sees nothing, as FlashMLA has it */
    const char *backend;     /* "hopper", "cuda", "cpu" or "reference"; NULL or "auto" takes the fastest */

    void *stream;
    void *workspace;
    size_t workspace_bytes;

    /* Variants of dense attention, in any combination; `indices` take none. For a query at position p and a
     * key at position k, as in FlashAttention:
     *
     *     score = soft_cap * tanh(scale * query . key / soft_cap) - alibi_slopes[head] * |p - k|
     *
     * A sink is neither capped nor biased. */
    int32_t window; /* if set, only keys with |p - k| < window are seen: FlashAttention's sizes plus one */
    float soft_cap;
    const float *alibi_slopes; /* [heads], or NULL */
} latens_attend_args;

/* As latens_cache_update_check. *backend, unless that is NULL, gets the constant name of the one chosen. */
latens_status latens_attend_check(const latens_device *device, const latens_attend_args *args,
                                  size_t *workspace_bytes, const char **backend, latens_error *error);

/* LATENS_NO_MEMORY means that the workspace is too small. */
latens_status latens_attend(latens_device *device, const latens_attend_args *args, latens_error *error);

#ifdef __cplusplus
}
#endif
#endif
