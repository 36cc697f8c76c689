/* How Hopper's feed-forward kernel cuts a layer into work items.
 *
 * The shared expert and the routed experts are the layer's two *parts*. A *run* is some of one expert's
 * tokens. A *tile* is four row blocks of weights: two of gate and the same two of up, or four of down. It is
 * summed in *steps*, each of which fills one stage of the ring.
 *
 * CTAs draw tickets, and a ticket stands for a work item:
 *
 *     GATE_UP    a tile by a run, or a split of its steps
 *     DOWN       a span of tiles by a run, or a split of one; it needs all of the run's GATE_UP items
 *     COMBINE    some tokens' sums over their experts in one slab; it needs all of the slab's DOWN items
 *
 * A *slab* is a range of output columns, narrow enough for the experts' outputs to stay in the L2 cache until
 * they are combined. An item needs only items with lower tickets, which running CTAs already hold. So the
 * kernel ends however few of its CTAs are resident.
 *
 * On a batch-invariant device no tile is split. */
#ifndef LT_KERNELS_CUDA_SM90_EXPERTS_PLAN_CUH
#define LT_KERNELS_CUDA_SM90_EXPERTS_PLAN_CUH

#include "kernels/cuda/moe/formats.cuh"
#include "kernels/cuda/sm90/hopper.cuh"

enum phase { GATE_UP, DOWN, COMBINE, FINISHED };
enum part { SHARED, ROUTED };

enum { TILE_BLOCKS = 4, TILE_ROWS = TILE_BLOCKS * BLOCK_ROWS, MAX_RUN_LENGTH = 128, CONSUMER_WARPS = 8 };
enum { COMBINED_TILES = 2 }; /* that a warp combines at a time, for one token */

/* The device's counters, as the kernel uses them. */
enum { MAX_SLABS = 62, MAX_SPLIT_TILES = 512, MAX_RUNS = 1 << 15 };
struct counters {
    unsigned tickets, departures, slab_items[MAX_SLABS];
    unsigned split_arrivals[2][2][MAX_SPLIT_TILES][CONSUMER_WARPS]; /* by phase and part */
    unsigned run_items[MAX_RUNS];                                   /* the shared expert's runs come first */
};
static_assert(sizeof(counters) <= LT_CUDA_COUNTERS * sizeof(unsigned));

/* One phase of one part. */
struct gemm {
    const char *codes[2], *scales[2]; /* of the first expert: gate and up, or down twice */
    int scale_bytes;                  /* of an expert */
    const char *input;
    int input_pitch; /* in bytes */
    weight_format format;
    int row_blocks, column_blocks, tiles, steps;
    int group_shift; /* of a tiled weight: log2 of the columns that share a scale */
    float step_cost;
    float4 *partials; /* the partial buffer, for `partial_slots` splits */
};

struct layer {
    gemm gemms[2][2];  /* by phase and part. An absent part has no tiles. */
    lt_bf16 *inner[2]; /* by part: what down multiplies, [tokens] or [sorted pairs] */
    /* The experts' outputs, [down's tiles][sorted pairs, then tokens][TILE_ROWS]. Each tile's columns are in
     * the order in which the consumers hold them. */
    lt_bf16 *outputs;
    int tokens, chosen, run_length, shared_runs;
    int slabs, partial_slots, slot_tokens;
    int stages, stage_bytes;
    lt_routing routing; /* without an order, each CTA sorts for itself */
    const float *topk_weights;
    uint64_t *experts_read;
    lt_rows output;
    float limits[2]; /* by part; infinite for none */
    lt_situ situ;
    counters *counts;
    bool discards;             /* combined outputs are dropped from the L2 cache, and never reach memory */
    unsigned prefetched_bytes; /* of each of the shared expert's matrices, before the wait for inputs */
};

/* How each run of a gemm becomes work items. DOWN has these for every slab. */
struct cut {
    int spans, splits, items; /* the last counts tickets */
};

struct plan {
    cut cuts[2][2];
    int runs[2];
    int slab_items, combine_items; /* of each slab */
    int lag;                       /* DOWN items of the next slab that go before a slab's COMBINE items */
};

struct work_item {
    phase kind;
    part of;
    int expert, run, slab;
    int first, count; /* tokens or sorted pairs; in COMBINE, (token, COMBINED_TILES tiles) units */
    int first_tile, end_tile, first_step, end_step;
    int split, splits, split_tile;
};

/* Where share `index` of `shares` starts among `total` things. */
LT_INLINE int share_start(unsigned total, unsigned index, unsigned shares) {
    return (int)(total * index / shares);
}

LT_INLINE int output_tiles(const layer &job) {
    return LT_MAX(job.gemms[DOWN][SHARED].tiles, job.gemms[DOWN][ROUTED].tiles);
}

/* Cuts a gemm so that its items cost about `target`. A split costs a trip through the partial buffer. So a
 * tile is split as little as fills one wave of CTAs, or two if one would be a quarter empty. */
LT_INLINE cut cut_gemm(const layer &job, phase kind, const gemm &product, int runs, float target) {
    if (!runs)
        return {1, 1, 0};
    int slabs = kind == DOWN ? job.slabs : 1, tiles = product.tiles / slabs;
    float ratio = product.step_cost * (float)product.steps / target;
    int splits = (int)ratio;
    if ((float)splits < 0.75f * ratio)
        splits = (int)(2 * ratio);
    if (kind == DOWN) /* nothing follows that could fill a second wave, and short tiles balance themselves */
        splits = (int)ratio;
    splits = LT_MIN(splits, LT_MIN(product.steps / 2, job.partial_slots / (runs * product.tiles)));
    if (splits > 1 && slabs == 1)
        return {tiles, splits, runs * tiles * splits};
    /* Beginning a span costs little beside this many cycles, and a CTA should have several. */
    constexpr float SPAN_COST = 18000, SPANS_PER_CTA = 6;
    int span = kind == DOWN ? (int)(fminf(target / SPANS_PER_CTA, SPAN_COST) / (ratio * target)) : 1;
    int spans = (tiles + LT_MAX(span, 1) - 1) / LT_MAX(span, 1);
    return {spans, 1, runs * spans};
}

/* What an item of the phase should cost: a CTA's share, but for the shared expert, whose tiles may be much
 * dearer than the others and would end last. */
LT_INLINE float target_cost(const layer &job, phase kind, const int (&runs)[2], int ctas) {
    const gemm &shared = job.gemms[kind][SHARED], &routed = job.gemms[kind][ROUTED];
    float routed_tile = routed.step_cost * (float)routed.steps;
    float share = (shared.step_cost * (float)(shared.steps * shared.tiles * runs[SHARED]) +
                   routed_tile * (float)(routed.tiles * runs[ROUTED])) /
                  (float)ctas;
    return kind == GATE_UP && runs[ROUTED] ? fminf(share, fmaxf(routed_tile, share / 3)) : share;
}

LT_INLINE int combined_units(const layer &job, int tiles) {
    return job.tokens * ((tiles + COMBINED_TILES - 1) / COMBINED_TILES);
}

/* Completes a plan that has its runs and cuts. */
LT_INLINE void finish_plan(const layer &job, plan &made, int ctas) {
    made.slab_items = made.cuts[DOWN][SHARED].items + made.cuts[DOWN][ROUTED].items;
    made.combine_items = LT_MIN(ctas, (combined_units(job, output_tiles(job) / job.slabs) + 1) / 2);
    made.lag = LT_MIN(made.slab_items, 2 * ctas);
}

/* Item `index` of a gemm, in one slab. It lacks its tokens. */
LT_INLINE work_item gemm_item(const layer &job, const plan &made, phase kind, part of, int slab,
                              unsigned index) {
    const gemm &product = job.gemms[kind][of];
    unsigned splits = made.cuts[kind][of].splits, spans = made.cuts[kind][of].spans;
    unsigned whole = index / splits, span = slab * spans + whole % spans;
    unsigned all_spans = spans * (kind == DOWN ? job.slabs : 1);
    work_item item = {.kind = kind, .of = of, .run = (int)(whole / spans), .slab = slab};
    item.first_tile = share_start(product.tiles, span, all_spans);
    item.end_tile = share_start(product.tiles, span + 1, all_spans);
    item.split = (int)(index % splits), item.splits = (int)splits, item.split_tile = (int)whole;
    item.first_step = share_start(product.steps, item.split, splits);
    item.end_step = share_start(product.steps, item.split + 1, splits);
    return item;
}

LT_INLINE work_item combine_item(const layer &job, const plan &made, int slab, int index) {
    work_item item = {.kind = COMBINE, .slab = slab};
    item.first_tile = share_start(output_tiles(job), slab, job.slabs);
    item.end_tile = share_start(output_tiles(job), slab + 1, job.slabs);
    int units = combined_units(job, item.end_tile - item.first_tile);
    item.first = share_start(units, index, made.combine_items);
    item.count = share_start(units, index + 1, made.combine_items) - item.first;
    return item;
}

/* In each phase the shared expert's items come first, since they take longest. */
LT_INLINE work_item item_of_ticket(const layer &job, const plan &made, int ticket) {
    int shared = made.cuts[GATE_UP][SHARED].items, gate_up = shared + made.cuts[GATE_UP][ROUTED].items;
    phase kind = GATE_UP;
    part of = ticket < shared ? SHARED : ROUTED;
    int slab = 0, index = ticket < shared ? ticket : ticket - shared;
    if (ticket >= gate_up) {
        kind = DOWN, index = ticket - gate_up;
        if (index >= made.lag) {
            unsigned round_items = made.slab_items + made.combine_items;
            slab = LT_MIN((int)((index - made.lag) / round_items), job.slabs - 1);
            index -= slab * round_items;
            int combined = index - made.slab_items - (slab < job.slabs - 1 ? made.lag : 0);
            if (combined >= made.combine_items)
                return {.kind = FINISHED};
            if (combined >= 0)
                return combine_item(job, made, slab, combined);
            if (index >= made.slab_items)
                slab++, index -= made.slab_items;
        }
        shared = made.cuts[DOWN][SHARED].items;
        of = index < shared ? SHARED : ROUTED;
        index -= index < shared ? 0 : shared;
    }
    return gemm_item(job, made, kind, of, slab, index);
}

#endif
