/* How the ranks of a job divide a model. With 4 tensor ranks, 2 context ranks and 2 stages:
 *
 *     rank             0  1  2  3    4  5  6  7
 *     pipeline stage   0  0  0  0    1  1  1  1     has some of the layers
 *     tensor rank      0  1  2  3    0  1  2  3     has some of each layer's heads and widths
 *     context rank     0  1  0  1    0  1  0  1     has some of each sequence's rows
 *
 * With data parallelism the job has several such *engines*, one after another. Each has its own requests and
 * caches, and all weights but the routed experts, which the ranks of a stage share out over all engines. */
#ifndef LT_COMM_LAYOUT_H
#define LT_COMM_LAYOUT_H

#include "kernels/sparse.h"

enum { LT_MAX_TENSOR_RANKS = 1024, LT_MAX_STAGES = 16, LT_MAX_ENGINES = 256 };

typedef struct lt_layout {
    int tensor, context, stages;
    int interleave;     /* consecutive positions that a context rank keeps */
    bool whole_experts; /* tensor ranks have some of the routed experts, not some of each one's width */
    int rank;           /* this process's, within its engine */
    int engines, engine;
} lt_layout;

#define LT_ONE_RANK ((lt_layout){.tensor = 1, .context = 1, .stages = 1, .interleave = 1, .engines = 1})

/* The ranks of one engine. */
static inline int lt_layout_ranks(lt_layout layout) {
    return layout.tensor * layout.stages;
}

static inline int lt_job_ranks(lt_layout layout) {
    return layout.engines * lt_layout_ranks(layout);
}

static inline int lt_job_rank(lt_layout layout) {
    return layout.engine * lt_layout_ranks(layout) + layout.rank;
}

static inline int lt_layout_stage(lt_layout layout) {
    return layout.rank / layout.tensor;
}

static inline bool lt_layout_is_last_stage(lt_layout layout) {
    return lt_layout_stage(layout) == layout.stages - 1;
}

static inline int lt_layout_tensor_rank(lt_layout layout) {
    return layout.rank % layout.tensor;
}

/* The ranks that share out a layer's routed experts. */
static inline int lt_expert_ranks(lt_layout layout) {
    return layout.engines * layout.tensor;
}

static inline int lt_expert_rank(lt_layout layout) {
    return layout.engine * layout.tensor + lt_layout_tensor_rank(layout);
}

static inline lt_shard lt_layout_shard(lt_layout layout) {
    return (lt_shard){layout.rank % layout.context, layout.context,
                      layout.context > 1 ? layout.interleave : 1};
}

#endif
