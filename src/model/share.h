/* A tensor rank's part of one dimension of a weight.
 *
 * All ranks hold the same number of items, so their caches and collectives have one shape even where the
 * items do not divide evenly. The last ranks make up their number with items of the ranks before them, which
 * are *idle*: the output projection has zeros for those. With 5 heads on 4 ranks:
 *
 *     rank      0      1      2        3
 *     heads     0 1    2 3    (3) 4    (3) (4) */
#ifndef LT_MODEL_SHARE_H
#define LT_MODEL_SHARE_H

#include "base/util.h"

typedef struct lt_share {
    int total;
    int first, count;
    int idle; /* the first of those */
} lt_share;

static inline lt_share lt_whole(int total) {
    return (lt_share){total, 0, total};
}

static inline lt_share lt_share_of(int total, int rank, int ranks) {
    int count = (int)lt_ceil_div(total, ranks), own = LT_MIN(rank * count, total);
    int first = LT_MIN(own, total - count);
    return (lt_share){total, first, count, own - first};
}

/* From items to their elements. */
static inline lt_share lt_share_times(lt_share share, int width) {
    return (lt_share){share.total * width, share.first * width, share.count * width, share.idle * width};
}

static inline lt_share lt_share_without_idle(lt_share share) {
    return (lt_share){share.total, share.first + share.idle, share.count - share.idle};
}

#endif
