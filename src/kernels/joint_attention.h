/* DeepSeek-V4's attention: one softmax over the rows of a window and over compressed rows. A row is key and
 * value at once, for all heads. */
#ifndef LT_KERNELS_JOINT_ATTENTION_H
#define LT_KERNELS_JOINT_ATTENTION_H

#include "kernels/attention.h"

typedef struct lt_attend_joint_args {
    /* The window's part, and the queries and results of the whole. Its options are only a window, and
     * without data in its cache there is none. */
    lt_attend_paged_args window;
    /* A query also sees its list of slots in `compressed`, or without lists its range of rows, unless that
     * cache has no data. */
    lt_paged_rows compressed;
    int k;
    const int32_t *slots, *counts; /* as in lt_attend_sparse_args, without any -1 before the count; or NULL */
    const lt_visible *visible;     /* [tokens]; a list stays within its range, and names no row twice */
    const int32_t *page_tables;    /* laid out as the window's are */
    int most_rows; /* that any query sees there, as far as the host knows. It guides tuning. */
    /* On the host, or NULL: the batch's query starts, and bounds on its lengths in tokens, of which a
     * compressed row stands for `tokens_per_row`. They let a prompt's queries share their rows. */
    const int32_t *host_query_starts, *host_lengths;
    int tokens_per_row;

    /* With sinks this is the whole of attention, and there is no LSE. Each head of a query is first
     * normalised without gains, unless the epsilon is 0. Then its last elements turn in adjacent pairs, as
     * those of the output turn back. */
    const float *sinks; /* [heads], or NULL */
    float query_epsilon;
    int rope_dim;
    const float *rotations; /* [tokens][rope_dim] */
} lt_attend_joint_args;

#endif
