/* Attention back ends. attention/ chooses one at load and drives it; kernels/ref is the definition.
 *
 * A partial result is an output and the natural log of its softmax denominator, the LSE. A query that sees
 * nothing gives (0, -inf). Rows at or past a sequence's length, and pages outside its table's first
 * ceil(length / page_size) entries, may hold NaN and never reach an output; table entries past those may
 * hold anything. The same goes for rows behind the window of a sequence's first query, and for the entries of
 * pages that lie wholly there. A NaN in one sequence reaches no other. */
#ifndef LT_KERNELS_ATTENTION_H
#define LT_KERNELS_ATTENTION_H

#include "kernels/rows.h"
#include "kernels/shard.h"

LT_BEGIN_C

/* Where keys and values lie in a cache row. KV head g has its key at g * key_dim and its value at
 * value_offset + g * value_dim, and serves heads / kv_heads consecutive query heads.
 *
 *     grouped-query   | K heads | V heads |    value_offset = kv_heads * key_dim
 *     MLA, absorbed   | latent  | rope |       one KV head; the value is the latent: value_offset = 0 */
typedef struct lt_attention_shape {
    int heads, kv_heads, key_dim, value_dim, value_offset;
} lt_attention_shape;

/* A query sees positions first to end - 1. Neither bound decreases along a sequence's queries. */
typedef struct lt_visible {
    int32_t first, end;
} lt_visible;

/* Variants of dense attention, in any combination. Zero is plain attention. For a query at position p and a
 * key at position k, in this order:
 *
 *     score = scale * query . key
 *     score = soft_cap * tanh(score / soft_cap)
 *     score = score - slopes[head] * |p - k|         ALiBi
 *     the key is not seen if p - k >= window
 *
 * Work is in proportion to the window, not to the context. */
typedef struct lt_attention_options {
    int window;
    float soft_cap;
    const float *slopes; /* [heads] */
    /* Only a window and slopes need these two. Row r of a sequence is at lt_shard_position(shard, r). */
    const int32_t *positions; /* [tokens], rising in a sequence; read as a batch's arrays are */
    lt_shard shard;
    /* For attend_paged: [tokens], equal within a sequence and read as a batch's arrays are, or NULL. Earlier
     * rows are not seen and cost no work. They must exist. */
    const int32_t *first_rows;
} lt_attention_options;

/* The first position in the window of a query at `position`. */
LT_INLINE int lt_window_start(int window, int position) {
    return window && position >= window ? position - window + 1 : 0;
}

/* The rows of `visible` that the options leave a token. If there are none, `first` may pass `end`. */
LT_INLINE lt_visible lt_rows_seen(const lt_attention_options *options, const lt_visible *visible, int token) {
    lt_visible seen = visible[token];
    if (options->window) {
        int behind =
            lt_shard_length(options->shard, lt_window_start(options->window, options->positions[token]));
        seen.first = LT_MAX(seen.first, behind);
    }
    if (options->first_rows)
        seen.first = LT_MAX(seen.first, options->first_rows[token]);
    return seen;
}

/* Sequences and their queries. Lengths are on the device only, so a graph stays valid when they change.
 * A GPU reads these arrays while earlier kernels still run. So the table entries that write them
 * (change_table, prepare_batch, block_scores, split_keys and sanitize_batch) let no later kernel start before
 * they have ended. */
typedef struct lt_attention_batch {
    int tokens, sequences;
    int max_queries;             /* no sequence has more */
    const int32_t *query_starts; /* [sequences + 1], from 0 to at most tokens; a sequence may have no query */
    const int32_t *lengths;      /* [sequences]: the rows that exist; no query sees past them */
    const lt_visible *visible;   /* [tokens] */
    const int32_t *batch_slots;  /* [sequences]: which page table is the sequence's */
    const int32_t *page_tables;  /* [batch slots][table_stride] */
    int table_stride;
    int likely_length; /* 0, or from lt_likely_length for the rows that a query sees; only speed depends on it
                        */
} lt_attention_batch;

/* A GPU has a kernel for short contexts. A graph is captured for each of these bounds, so they are few. */
LT_INLINE int lt_likely_length(int longest) {
    return longest <= 256 ? 256 : longest <= 1024 ? 1024 : 0;
}

/* Attention over the paged cache. Back ends split long contexts and merge the parts themselves. */
typedef struct lt_attend_paged_args {
    lt_attention_shape shape;
    float scale;
    lt_attention_batch batch;
    lt_paged_rows cache;
    lt_rows queries; /* [tokens][heads][key_dim] */
    lt_rows output;  /* [tokens][heads][value_dim], in the queries' type */
    float *lse;      /* [tokens][heads], or NULL */
    lt_attention_options options;
    bool may_round; /* lets the CPU multiply fp32 queries, keys, values and weights in bf16 */
} lt_attend_paged_args;

/* Attention over a list of slots for each query, for one KV head. The work is in proportion to the counts. */
typedef struct lt_attend_sparse_args {
    lt_attention_shape shape;
    float scale;
    int tokens, k;
    const int32_t *slots;  /* [tokens][k], in any order; -1 is skipped anywhere */
    const int32_t *counts; /* [tokens]: entries from there on are never read */
    lt_paged_rows cache;   /* rows that no list names may hold NaN */
    lt_rows queries;       /* [tokens][heads][key_dim] */
    lt_rows output;        /* [tokens][heads][value_dim], in the queries' type */
    float *lse;            /* [tokens][heads], or NULL */
    bool may_round;        /* as in lt_attend_paged_args */
} lt_attend_sparse_args;

/* MLA's expanded form works on slices of context, copied out of their pages and up-projected. A segment is
 * one sequence's share of a slice. */
typedef struct lt_segment {
    int32_t batch_slot;
    int32_t query_start, query_count; /* among the tokens */
    int32_t key_start, key_count;     /* among the slice's rows */
    int32_t position;                 /* of the first of those rows */
} lt_segment;

enum { LT_MAX_SEGMENTS = 64 };

/* Segments are in order, with no gap between their queries or between their keys, which start at row 0. */
typedef struct lt_key_range {
    int count;
    lt_segment segments[LT_MAX_SEGMENTS];
} lt_key_range;

typedef struct lt_gather_args {
    const lt_key_range *slice; /* host */
    const int32_t *page_tables;
    int table_stride;
    lt_paged_rows cache;
    lt_rows output; /* [slice rows][cache.width] */
} lt_gather_args;

/* Each segment's queries attend to those of its keys that they see. Other tokens' results are untouched. */
typedef struct lt_attend_expanded_args {
    int heads, nope_dim, rope_dim, value_dim;
    float scale;
    const lt_key_range *slice;    /* host */
    const lt_visible *visible;    /* [tokens] */
    lt_rows queries;              /* [tokens][heads][nope_dim + rope_dim] */
    lt_rows keys_values;          /* [slice rows][heads][nope_dim + value_dim] */
    lt_rows rope_keys;            /* [slice rows][rope_dim], shared by the heads */
    lt_rows output;               /* [tokens][heads][value_dim], in the queries' type or fp32 */
    float *lse;                   /* [tokens][heads], or NULL */
    lt_attention_options options; /* a slice holds the rows of all ranks, so the shard has one rank */
    bool may_round;               /* as in lt_attend_paged_args */
} lt_attend_expanded_args;

/* The one merge: (output, lse) = the sum of partial results, each weighted by exp(its LSE - lse). A part of
 * weight zero contributes zero whatever it holds. `output` and `lse` may be the first part's. */
typedef struct lt_merge_args {
    int tokens, heads, value_dim;
    int count;             /* 2 or more */
    lt_rows part;          /* the first: [tokens][heads][value_dim], in the activation type or fp32 */
    const float *part_lse; /* [tokens][heads] */
    int64_t part_bytes;    /* from each part, and from its LSE, to the next */
    lt_rows output;
    float *lse; /* or NULL */
    /* Unless NULL, token t is row later_rows[t] in the parts after the first, or if that is -1 not there. */
    const int32_t *later_rows;
    int64_t lse_bytes; /* unless 0, it takes the place of part_bytes for the LSEs */
} lt_merge_args;

/* Token t's row in a part, or -1. */
LT_INLINE int64_t lt_merge_row(const lt_merge_args *args, int index, int64_t t) {
    return index && args->later_rows ? args->later_rows[t] : t;
}

LT_INLINE lt_rows lt_merge_part(const lt_merge_args *args, int index) {
    lt_rows part = args->part;
    part.data = (char *)part.data + index * args->part_bytes;
    return part;
}

LT_INLINE const float *lt_merge_part_lse(const lt_merge_args *args, int index) {
    return (const float *)((const char *)args->part_lse +
                           index * (args->lse_bytes ? args->lse_bytes : args->part_bytes));
}

/* What a layer will ask of a back end. */
typedef struct lt_attention_needs {
    lt_attention_shape shape;
    int nope_dim, expanded_value_dim; /* MLA's expanded heads; 0 for grouped-query attention */
    lt_dtype dtype, cache_dtype;
    int page_size;
    lt_row_format cache_format;
    bool sparse;
    bool window, soft_cap, alibi; /* of lt_attention_options; never with `sparse` */
    bool joint;                   /* as in kernels/joint_attention.h */
} lt_attention_needs;

typedef struct lt_attend_joint_args lt_attend_joint_args; /* in kernels/joint_attention.h */

typedef struct lt_attention_backend {
    const char *name;
    /* NULL if the back end can serve the layer on the device, and otherwise the reason. */
    const char *(*refusal)(const lt_device *device, const lt_attention_needs *needs);
    void (*attend_paged)(lt_exec exec, const lt_attend_paged_args *args);

    void (*gather)(lt_exec exec, const lt_gather_args *args);
    void (*attend_expanded)(lt_exec exec, const lt_attend_expanded_args *args);
    void (*merge)(lt_exec exec, const lt_merge_args *args);
    void (*attend_sparse)(lt_exec exec, const lt_attend_sparse_args *args);
    /* For needs that it accepts: why it hands some of their calls to portable kernels, or NULL. May be NULL.
     */
    const char *(*stand_in)(const lt_attention_needs *needs);
    /* False, with nothing queued, for a call that it leaves to the entries above. May be NULL. */
    bool (*attend_joint)(lt_exec exec, const lt_attend_joint_args *args);
} lt_attention_backend;

const lt_attention_backend *lt_reference_attention(void);
const lt_attention_backend *lt_cpu_attention(void);
const lt_attention_backend *lt_cuda_attention(void);   /* sm_80 and later */
const lt_attention_backend *lt_hopper_attention(void); /* sm_90 */

LT_END_C
#endif
