/* DeepSeek-V4.1's candidates. One indexer also keeps the best blocks of rows, and those after it choose only
 * within them:
 *
 *     index_scores -> block_scores -> top_k;   index_scores -> keep_candidates -> top_k
 *
 * The inline functions are the definitions of both kernels. */
#ifndef LT_KERNELS_CANDIDATES_H
#define LT_KERNELS_CANDIDATES_H

#include "kernels/attention.h"

/* A block's score is the largest of its visible rows', and infinite if it has the newest. */
typedef struct lt_block_scores_args {
    int tokens, block_rows, tokens_per_row;
    const lt_visible *visible; /* [tokens], in positions */
    lt_shard shard;
    lt_rows scores;             /* [shard.ranks][tokens], each rank's of its own rows */
    lt_rows block_scores;       /* [tokens] */
    lt_visible *visible_blocks; /* [tokens] */
} lt_block_scores_args;

LT_INLINE int lt_visible_blocks(const lt_block_scores_args *args, int t) {
    return (args->visible[t].end / args->tokens_per_row + args->block_rows - 1) / args->block_rows;
}

LT_INLINE void lt_score_block(const lt_block_scores_args *args, int t, int block) {
    int first = block * args->block_rows;
    bool newest = block + 1 == lt_visible_blocks(args, t);
    float best = newest ? INFINITY : -INFINITY;
    for (int row = first; row < first + args->block_rows && !newest; row++) {
        lt_shard owner = args->shard;
        owner.rank = row / owner.interleave % owner.ranks;
        const float *scores = (const float *)lt_row(args->scores, (int64_t)owner.rank * args->tokens + t);
        best = fmaxf(best, scores[lt_shard_row(owner, row)]);
    }
    ((float *)lt_row(args->block_scores, t))[block] = best;
}

/* Rows outside a token's candidates get a score of minus infinity. */
typedef struct lt_keep_candidates_args {
    int tokens, block_rows, k;
    const lt_visible *visible; /* [tokens], in the shard's rows */
    lt_shard shard;
    const int32_t *candidates; /* [tokens][k], from top_k */
    lt_rows scores;
} lt_keep_candidates_args;

LT_INLINE void lt_keep_if_candidate(const lt_keep_candidates_args *args, int t, int row) {
    const int32_t *candidates = args->candidates + (int64_t)t * args->k;
    uint32_t block = (uint32_t)(lt_shard_position(args->shard, row) / args->block_rows);
    for (int count = args->k; count > 1; count -= count / 2) /* as unsigned, the -1s come last */
        candidates += (uint32_t)candidates[count / 2] <= block ? count / 2 : 0;
    if ((uint32_t)*candidates != block)
        ((float *)lt_row(args->scores, t))[row] = -INFINITY;
}

#endif
