/* The two operations through which a model attends, the same on every back end.
 *
 * lt_cache_update writes the step's rows. lt_attend then reads the cache alone, so it sees every row as
 * stored, and cutting a prompt into chunks cannot change what rounding does. */
#ifndef LT_ATTENTION_ATTENTION_H
#define LT_ATTENTION_ATTENTION_H

#include "attention/prefixes.h"
#include "comm/collectives.h"

/* The transforms get their rotations from the step, and the options their positions and shard. */
typedef struct lt_attention_layer {
    lt_attention_shape shape; /* for MLA, that of the absorbed form */
    float scale;
    lt_head_transform row_transform, query_transform;
    lt_up_projection up; /* MLA only; otherwise zero */
    bool sparse;         /* MLA over the step's selection, not over all that a query sees */
    const float *sinks;  /* [heads] logits that join the softmax's denominator; NULL unless sparse or joint */
    /* Unless sparse. The slopes are those of all peers' heads, in the order of their ranks. With a window, no
     * page is looked up whose positions all lie before lt_window_start of its sequence's first query. */
    lt_attention_options options;
    bool joint; /* it goes through attention/joint.h */
} lt_attention_layer;

/* The slots that each query of a sparse layer attends to. Layers lie alike in pages, so several can share
 * one. */
typedef struct lt_selection {
    int k;
    int32_t *slots, *counts; /* [tokens][k], [tokens] */
    int32_t *candidates;     /* as in lt_keep_candidates_args, in a model that has them */
} lt_selection;

/* What holds for every step, and sizes the scratch. */
typedef struct lt_attention_limits {
    lt_target target;
    int tokens, sequences;
    lt_shard shard; /* the positions whose rows this rank keeps */
    int drafts;     /* draft tokens that a decode may bring along */
    int replicas;   /* ranks that keep the same rows; 0 means 1 */
    bool may_round; /* as in lt_attend_paged_args */
} lt_attention_limits;

/* One step, as all attention layers see it. */
typedef struct lt_attention_step {
    const lt_kernels *kernels;
    const lt_attention_backend *backend;
    lt_attention_limits limits;
    lt_group *peers;           /* the ranks with the other shards, or NULL */
    lt_group *replicas;        /* the ranks with the same shard, or NULL */
    lt_attention_batch batch;  /* its lengths and bounds count the shard's rows */
    const lt_visible *visible; /* [tokens], in positions */
    const int32_t *positions;  /* [tokens] */
    const int32_t *slots;      /* [tokens] */
    const float *rotations;    /* [tokens][rope_dim] */
    lt_selection selection;
    lt_shared_prefixes prefixes; /* zero if nothing is shared */
    int key_splits;              /* from lt_key_split_count on a batch-invariant device; otherwise 0 */
    /* Host copies of the batch's arrays, with lengths in positions. Sequences with fewer queries come first.
     * In a step of decodes the work queued does not depend on these, so a graph can hold it. */
    const int32_t *host_query_starts, *host_lengths, *host_batch_slots;
} lt_attention_step;

static inline bool lt_is_decode(const lt_attention_step *step, int queries) {
    return queries <= 1 + step->limits.drafts;
}

/* `rows` is [tokens][cache.width], before the transform. */
lt_cache_update_args lt_cache_update_of(const lt_attention_step *step, lt_head_transform transform,
                                        lt_paged_rows cache, lt_rows rows);
void lt_cache_update(lt_exec exec, const lt_attention_step *step, lt_head_transform transform,
                     lt_paged_rows cache, lt_rows rows);

/* `queries` is [tokens][heads][head_dim], before the query transform, and is overwritten. `output` is
 * [tokens][heads][value_dim]; for MLA those are the expanded sizes. */
void lt_attend(lt_exec exec, const lt_attention_step *step, const lt_attention_layer *layer,
               lt_paged_rows cache, lt_rows queries, lt_rows output);

/* The scratch that those two need. */
size_t lt_attend_scratch(const lt_attention_limits *limits, const lt_attention_layer *layer);

/* Blocks of candidate positions: see kernels/candidates.h. */
typedef struct lt_candidate_blocks {
    int k, block_rows; /* 0 without candidates */
} lt_candidate_blocks;

typedef struct lt_indexer {
    lt_head_transform key_transform, query_transform;
    int max_length;     /* of any context */
    int tokens_per_key; /* 0 means 1 */
    bool expands_pools; /* it selects the rows of those tokens, and not one that stands for them */
    int pool_shift;     /* as in lt_pool_layout */
    bool hadamard;      /* as in lt_round_queries_args */
    lt_candidate_blocks candidates;
    bool makes_candidates; /* otherwise it chooses within them */
} lt_indexer;

/* Ranks with the same keys share out the step's queries, and gather what each has selected. These are the
 * only queries that lt_select reads on this rank. */
lt_token_range lt_own_index_queries(const lt_attention_step *step);

/* Fills the step's selection, once this step's keys are in their cache. `queries` is before its transform and
 * is overwritten; it and `weights` are as in lt_index_scores_args. */
void lt_select(lt_exec exec, const lt_attention_step *step, const lt_indexer *indexer, lt_paged_rows keys,
               lt_rows queries, lt_rows weights);
/* Likewise with pooled keys (kernels/compressor.h), where `step` counts in pools. `rows_step` and `page_size`
 * are those of the rows that are attended to. */
void lt_select_pools(lt_exec exec, const lt_attention_step *step, const lt_indexer *indexer,
                     lt_paged_rows keys, lt_rows queries, lt_rows weights, const lt_attention_step *rows_step,
                     int page_size);
size_t lt_select_scratch(const lt_attention_limits *limits, const lt_indexer *indexer, int k);

/* The fastest back end that serves the layer, or the one called `name` unless that is NULL. */
latens_status lt_attention_choose(const lt_device *device, const char *name, const lt_attention_layer *layer,
                                  lt_dtype dtype, lt_paged_rows cache, const lt_attention_backend **backend,
                                  latens_error *error);

/* Why the device's fastest back end leaves some or all of the layer's work to slower kernels, or NULL. */
const char *lt_attention_stand_in(const lt_device *device, const lt_attention_layer *layer, lt_dtype dtype,
                                  lt_paged_rows cache);

#endif
