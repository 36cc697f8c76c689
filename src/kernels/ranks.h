/* What a rank does on its own device before and after a collective. */
#ifndef LT_KERNELS_RANKS_H
#define LT_KERNELS_RANKS_H

#include "kernels/sparse.h"

/* Adds the tensor ranks' parts of a block's output to the residual, and normalises it for the next block:
 *
 *     residual += round(round(part 0) + round(part 1) + ...)
 *     normed = norm(residual)
 *
 * `round` is to `dtype`, in which parts and sums travel. The sum is in fp32 and in that order. */
typedef struct lt_add_norm_args {
    int tokens, width;
    lt_dtype dtype; /* the activation type */
    int count;
    lt_rows parts; /* the first, in `dtype` or fp32. The others follow, `part_bytes` apart. */
    int64_t part_bytes;
    bool clears_part; /* leaves zeros in the first, for the next block to add to */
    bool
        replaces; /* the residual counts as zero, and may be the first part. Without a norm it may be bf16. */
    lt_rows residual;
    lt_norm norm;
    lt_rows normed; /* in `dtype`; unused without a norm */
} lt_add_norm_args;

/* Where run (i, j) of a grid of runs lies: at data + i * outer_bytes + j * inner_bytes. */
typedef struct lt_runs {
    void *data;
    int64_t outer_bytes, inner_bytes;
} lt_runs;

/* Copies a grid of runs, such as [rank][token] to [token][rank]. Sizes, strides and addresses are even. */
typedef struct lt_regroup_args {
    int outer, inner;
    int64_t run_bytes;
    lt_runs from, to;
} lt_regroup_args;

/* The exact top k of a context that is dealt out to ranks. What is among the best k of all is also among the
 * best k of its own rank, so each rank offers those, and all choose the same k among them:
 *
 *     index_scores -> top_k -> local_top_k -> all-gather -> global_top_k -> compact
 *
 * Candidates order as integers, by score and then by lower position. 0 stands for none. */
LT_INLINE uint64_t lt_candidate(float score, int32_t position) {
    return (uint64_t)lt_score_rank(score) << 32 | (uint32_t)~position;
}

LT_INLINE int32_t lt_candidate_position(uint64_t candidate) {
    return (int32_t) ~(uint32_t)candidate;
}

typedef struct lt_local_top_k_args {
    int tokens, k;
    lt_shard shard;
    lt_rows scores;       /* of the shard's rows */
    const int32_t *rows;  /* [tokens][k], from top_k */
    uint64_t *candidates; /* [tokens][k] */
} lt_local_top_k_args;

/* positions[t][i] is that of this rank's candidate i if it is among the best k of all, and otherwise -1. */
typedef struct lt_global_top_k_args {
    int tokens, k;
    lt_shard shard;
    const uint64_t *candidates; /* [ranks][tokens][k] */
    int32_t *positions;         /* [tokens][k] */
    bool of_all_ranks; /* positions[t] lists the best of every rank instead, rank by rank, and then -1 */
} lt_global_top_k_args;

#endif
