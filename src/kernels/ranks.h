/* What a rank does on its own device before and after a collective. */
#ifndef LT_KERNELS_RANKS_H
#define LT_KERNELS_RANKS_H

#include "kernels/sparse.h"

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
 * best k of its own rank, so each rank nominates those, and all hold the same election:
 *
 *     index_scores -> top_k -> nominate -> all-gather -> elect -> compact
 *
 * Candidates order as integers, by score and then by lower position. 0 stands for none. */
LT_INLINE uint64_t lt_candidate(float score, int32_t position) {
    return (uint64_t)lt_score_rank(score) << 32 | (uint32_t)~position;
}

LT_INLINE int32_t lt_candidate_position(uint64_t candidate) {
    return (int32_t) ~(uint32_t)candidate;
}

typedef struct lt_nominate_args {
    int tokens, k;
    lt_shard shard;
    lt_rows scores;       /* of the shard's rows */
    const int32_t *rows;  /* [tokens][k], from top_k */
    uint64_t *candidates; /* [tokens][k] */
} lt_nominate_args;

/* positions[t][i] is that of this rank's candidate i if it is among the best k of all, and otherwise -1. */
typedef struct lt_elect_args {
    int tokens, k;
    lt_shard shard;
    const uint64_t *candidates; /* [ranks][tokens][k] */
    int32_t *positions;         /* [tokens][k] */
} lt_elect_args;

#endif
