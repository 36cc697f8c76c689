/* Positions, and the rows that one rank keeps of them. */
#ifndef LT_KERNELS_SHARD_H
#define LT_KERNELS_SHARD_H

#include "kernels/tensor.h"

/* Context parallelism deals positions out to ranks, `interleave` at a time. */
typedef struct lt_shard {
    int rank, ranks, interleave;
} lt_shard;

/* Where a position lies among the shard's rows, or -1 if it is negative or another rank's. */
LT_INLINE int lt_shard_row(lt_shard shard, int position) {
    int turn = position / shard.interleave;
    if (position < 0 || turn % shard.ranks != shard.rank)
        return -1;
    return turn / shard.ranks * shard.interleave + position % shard.interleave;
}

LT_INLINE int lt_shard_position(lt_shard shard, int row) {
    return (row / shard.interleave * shard.ranks + shard.rank) * shard.interleave + row % shard.interleave;
}

/* How many of the first `length` positions are the shard's. */
LT_INLINE int lt_shard_length(lt_shard shard, int length) {
    int round = shard.ranks * shard.interleave, rest = length % round - shard.rank * shard.interleave;
    return length / round * shard.interleave + LT_MIN(LT_MAX(rest, 0), shard.interleave);
}

#endif
