/* The two operations through which a model attends, the same on every back end.
 *
 * lt_cache_update writes the step's rows. lt_attend then reads the cache alone, so it sees every row as
 * stored, and cutting a prompt into chunks cannot change what rounding does. */
#ifndef LT_ATTENTION_ATTENTION_H
#define LT_ATTENTION_ATTENTION_H

#include "comm/group.h"
#include "kernels/scratch.h"

/* The transforms get their rotations from the step, and the options their positions and shard. */
typedef struct lt_attention_layer {
    lt_attention_shape shape; /* for MLA, that of the absorbed form */
    float scale;
    lt_head_transform row_transform, query_transform;
    lt_up_projection up; /* MLA only; otherwise zero */
    bool sparse;         /* MLA over the step's selection, not over all that a query sees */
    const float *sinks;  /* [heads] logits that join the softmax's denominator; NULL unless sparse */
    /* Unless sparse. The slopes are those of all peers' heads, in the order of their ranks. With a window, no
     * page is looked up whose positions all lie before lt_window_start of its sequence's first query. */
    lt_attention_options options;
} lt_attention_layer;

/* The slots that each query of a sparse layer attends to. Layers lie alike in pages, so several can share
 * one. */
typedef struct lt_selection {
    int k;
    int32_t *slots, *counts; /* [tokens][k], [tokens] */
} lt_selection;

/* What holds for every step, and sizes the scratch. */
typedef struct lt_attention_limits {
    lt_target target;
    int tokens, sequences;
    lt_shard shard; /* the positions whose rows this rank keeps */
    int drafts;     /* guesses that a decode may bring along */
} lt_attention_limits;

/* One step, as all attention layers see it. */
typedef struct lt_attention_step {
    const lt_kernels *kernels;
    const lt_attention_backend *backend;
    lt_attention_limits limits;
    lt_group *peers;           /* the ranks with the other shards, or NULL */
    lt_attention_batch batch;  /* its lengths and bounds count the shard's rows */
    const lt_visible *visible; /* [tokens], in positions */
    const int32_t *positions;  /* [tokens] */
    const int32_t *slots;      /* [tokens] */
    const float *rotations;    /* [tokens][rope_dim] */
    lt_selection selection;
    /* Host copies of the batch's arrays, with lengths in positions. Sequences with fewer queries come first.
     * In a step of decodes the work queued does not depend on these, so a graph can hold it. */
    const int32_t *host_query_starts, *host_lengths, *host_seats;
} lt_attention_step;

static inline bool lt_is_decode(const lt_attention_step *step, int queries) {
    return queries <= 1 + step->limits.drafts;
}

/* `rows` is [tokens][cache.width], before the transform. */
void lt_cache_update(lt_exec exec, const lt_attention_step *step, lt_head_transform transform,
                     lt_paged_rows cache, lt_rows rows);

/* `queries` is [tokens][heads][head_dim], before the query transform, and is overwritten. `output` is
 * [tokens][heads][value_dim]; for MLA those are the expanded sizes. */
void lt_attend(lt_exec exec, const lt_attention_step *step, const lt_attention_layer *layer,
               lt_paged_rows cache, lt_rows queries, lt_rows output);

/* The scratch that those two need. */
size_t lt_attend_scratch(const lt_attention_limits *limits, const lt_attention_layer *layer);

typedef struct lt_indexer {
    lt_head_transform key_transform, query_transform;
    int max_length; /* of any context */
} lt_indexer;

/* Fills the step's selection, once this step's keys are in their cache. `queries` is before its transform and
 * is overwritten; it and `weights` are as in lt_index_scores_args. */
void lt_select(lt_exec exec, const lt_attention_step *step, const lt_indexer *indexer, lt_paged_rows keys,
               lt_rows queries, lt_rows weights);
size_t lt_select_scratch(const lt_attention_limits *limits, const lt_indexer *indexer, int k);

/* The fastest back end that serves the layer, or the one called `name` unless that is NULL. */
latens_status lt_attention_choose(const lt_device *device, const char *name, const lt_attention_layer *layer,
                                  lt_dtype dtype, lt_paged_rows cache, const lt_attention_backend **backend,
                                  latens_error *error);

#endif
