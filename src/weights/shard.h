/* A tensor rank's part of one dimension of a weight.
 *
 * All ranks hold the same number of items, so their caches and collectives have one shape even where the
 * items do not divide evenly. The last ranks make up their number with items of the ranks before them, which
 * are *idle*: the output projection has zeros for those. With 5 heads on 4 ranks:
 *
 *     rank      0      1      2        3
 *     heads     0 1    2 3    (3) 4    (3) (4) */
#ifndef LT_WEIGHTS_SHARD_H
#define LT_WEIGHTS_SHARD_H

#include "base/util.h"

typedef struct lt_weight_shard {
    int total;
    int first, count;
    int idle; /* the first of those */
} lt_weight_shard;

static inline lt_weight_shard lt_whole(int total) {
    return (lt_weight_shard){total, 0, total};
}

static inline lt_weight_shard lt_weight_shard_of(int total, int rank, int ranks) {
    int count = (int)lt_ceil_div(total, ranks), own = LT_MIN(rank * count, total);
    int first = LT_MIN(own, total - count);
    return (lt_weight_shard){total, first, count, own - first};
}

/* Turns a shard of items into one of their elements. */
static inline lt_weight_shard lt_weight_shard_times(lt_weight_shard shard, int width) {
    return (lt_weight_shard){shard.total * width, shard.first * width, shard.count * width,
                             shard.idle * width};
}

static inline lt_weight_shard lt_weight_shard_without_idle(lt_weight_shard shard) {
    return (lt_weight_shard){shard.total, shard.first + shard.idle, shard.count - shard.idle};
}

#endif
