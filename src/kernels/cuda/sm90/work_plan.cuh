/* How absorbed attention is divided among blocks.
 *
 * A row is one head of one query, numbered token * heads + head. A CTA group is a few blocks that read the
 * same keys, each block for its own rows, 64 at most. A work tile is a CTA group's rows of one sequence. The
 * work tiles lie end to end on a line that is measured in tiles of keys, and every CTA group takes an equal
 * share of the line:
 *
 *     work tiles    |# # # # # # # # # .|# # .|# # # # # # .|      # a tile    . padding
 *     CTA groups    |     0     |     1     |     2     | 3 |
 *
 * A split is what a CTA group has of one work tile. The CTA groups that continue a work tile merge its
 * splits. This is the Stream-K decomposition of Osama et al., with the keys as the summed dimension. */
#ifndef LT_KERNELS_CUDA_SM90_WORK_PLAN_CUH
#define LT_KERNELS_CUDA_SM90_WORK_PLAN_CUH

#include "kernels/cuda/sm90/softmax.cuh"

enum { LATENT = 512, ROPE = 64, WIDTH = LATENT + ROPE, MAX_BLOCK_ROWS = 64, TILE_KEYS = 64 };
enum { MAX_GROUP_SIZE = 8, MAX_SPLITS = 128 /* of one work tile: enough to saturate the memory */ };

/* A block's normalised result for a split that is not a whole work tile. */
struct partial {
    lt_bf16 output[MAX_BLOCK_ROWS][LATENT];
    float lse[MAX_BLOCK_ROWS];
};

/* A block has at most two such splits: its first may continue a work tile, and its last may open one. */
enum split_kind { CONTINUES, OPENS, WHOLE };

/* What the host decides. The grid is (group_size, groups). */
struct work_plan {
    lt_attention_batch batch;  /* without query_starts, each token is a sequence */
    const int32_t *first_rows; /* as in lt_attention_options */
    int heads, block_rows;
    int group_size, groups;
    lt_divisor work_tile_rows;
    int split_cost; /* in tiles: of going on to another split */
    int merge_cost; /* in tiles: of merging a work tile's splits */
    bool whole;     /* no work tile is split: it goes to the CTA group in whose share it starts */
    lt_rows output;
    float *lse;
    partial (*partials)[2]; /* [blocks][CONTINUES, OPENS] */
    unsigned *counters;     /* [blocks]: for the work tile that the block opens */
};

/* The work tiles of a batch, for `rows` rows in each. The host knows the longest sequence's queries and the
 * others' mean. Where those leave sequences empty they are mere bounds, as for the prefixes that a graph's
 * sequences may share. Then the sequences are taken to have 64 rows and 1,024 equally often. */
static double estimate_work_tiles(const lt_attention_batch &batch, int heads, int rows) {
    int64_t longest = LT_MIN(batch.max_queries, batch.tokens), others = batch.sequences - 1;
    if (batch.tokens - longest < others / 2) {
        auto share = [=](int64_t size) {
            size = LT_MIN(size, longest * heads);
            return (double)lt_ceil_div(size, rows) / (double)size;
        };
        return (double)batch.tokens * heads * (share(64) + share(1024)) / 2;
    }
    int64_t typical = others ? lt_ceil_div(batch.tokens - longest, others) : 0;
    return (double)(lt_ceil_div(longest * heads, rows) + others * lt_ceil_div(typical * heads, rows));
}

/* Completes a plan whose block_rows and group_size are chosen. */
static void plan_blocks(lt_exec exec, int blocks, work_plan *plan) {
    plan->whole = exec.device->batch_invariant;
    plan->groups = blocks / plan->group_size;
    plan->work_tile_rows = lt_divisor_of(plan->group_size * plan->block_rows / 16);
    plan->partials = (partial(*)[2])lt_scratch_take(&exec, blocks * sizeof *plan->partials);
    plan->counters = lt_cuda(exec.device)->counters;
}

struct split {
    int tiles;    /* 0 when the share is finished */
    int position; /* of the first key */
    int length;   /* of the sequence */
    int first_row, rows;
    split_kind kind;
};

/* How the line is cut. */
struct cut {
    int each;   /* the length of a share */
    int stride; /* the length of every work tile, or 0 if each has its tiles plus split_cost */
};

/* What is left of a CTA group's share. */
struct share {
    int sequence, work_tile; /* the next work tile, counted within its sequence */
    int offset;              /* how much of that work tile's length earlier CTA groups have */
    int length;
    cut line;
};

/* The work tile that a block continues from earlier blocks. */
struct continued_work_tile {
    int splits; /* 0 if there is none */
    int own_split;
    int opener; /* the block that has the first split; the others follow a CTA group apart */
    int first_row, rows;
};

struct sequence_size {
    int first_row, rows, work_tiles;
    int length;
    int position, tiles; /* the first key to read, and the tiles from there on */
};

LT_DEVICE int divide_up(unsigned value, unsigned divisor) {
    return (value + divisor - 1) / divisor;
}

/* A sequence without keys has one tile, all masked, so that its output is written like any other. A general
 * division here would lengthen every step of planning. */
LT_DEVICE sequence_size size_of(const work_plan &call, int sequence) {
    const int32_t *starts = call.batch.query_starts;
    int start = starts ? starts[sequence] : sequence, queries = starts ? starts[sequence + 1] - start : 1;
    int rows = queries * call.heads, length = call.batch.lengths[sequence];
    int position = call.first_rows && queries ? min(call.first_rows[start], length) & -TILE_KEYS : 0;
    int work_tiles = call.work_tile_rows.divide(divide_up(rows, 16) + call.work_tile_rows.value - 1);
    return {start * call.heads, rows,
            work_tiles,         length,
            position,           max(divide_up(length - position, TILE_KEYS), 1)};
}

/* This block's rows of a work tile, as (first, count). It may have none. */
LT_DEVICE int2 rows_of(const work_plan &call, const sequence_size &size, int work_tile) {
    int before = (work_tile * call.group_size + blockIdx.x) * call.block_rows;
    return {size.first_row + before, max(0, min(size.rows - before, call.block_rows))};
}

LT_DEVICE int block_index() {
    return blockIdx.y * gridDim.x + blockIdx.x;
}

/* Some work tiles. */
struct tally {
    int work_tiles;
    int tiles, longest; /* the sum and the maximum of their tiles */

    /* On the line. */
    __device__ int length(const work_plan &call, int stride) const {
        return stride ? work_tiles * stride : tiles + work_tiles * call.split_cost;
    }
};

/* The lanes of a warp each take `run` of the sequences from `first` to `end`. */
LT_DEVICE tally tally_run(const work_plan &call, int first, int end, int run) {
    tally sum = {};
    first += threadIdx.x % LT_WARP * run;
    end = min(end, first + run);
#pragma unroll 1
    for (int sequence = first; sequence < end; sequence++) {
        sequence_size size = size_of(call, sequence);
        sum = {sum.work_tiles + size.work_tiles, sum.tiles + size.work_tiles * size.tiles,
               max(sum.longest, size.work_tiles ? size.tiles : 0)};
    }
    return sum;
}

/* Packing the work tiles end to end balances best. But when they are about equally long, padding all to one
 * stride costs little, and lets shares end where work tiles do: a CTA group then has only whole work tiles,
 * or one split. */
LT_DEVICE cut cut_line(const work_plan &call, const tally &all) {
    if (call.whole && all.work_tiles <= call.groups)
        return {all.longest, all.longest};
    if (call.whole)
        return {divide_up(all.length(call, 0), call.groups), 0};
    /* When large CTA groups would fill the GPU with a tile each, their partials take longer than a second
     * tile. */
    int least = call.group_size > 1 && 4 * all.tiles > 3 * call.groups ? 2 : 1;
    if (call.groups > MAX_SPLITS)
        least = max(least, divide_up(all.longest, MAX_SPLITS - 1));
    int packed = max(divide_up(all.length(call, 0) - call.split_cost, call.groups), least);
    int one_split =
        max(divide_up(all.longest, max((unsigned)call.groups / max(all.work_tiles, 1), 1)), least);
    int work_tiles_each = divide_up(all.work_tiles, call.groups), stride = all.longest + call.split_cost;
    int cut_length = work_tiles_each > 1 ? packed : min(packed, one_split);
    if (work_tiles_each * stride - call.split_cost <= cut_length + call.merge_cost)
        return {work_tiles_each * stride, stride}; /* whole work tiles */
    if (work_tiles_each == 1 && one_split <= packed)
        return {one_split, divide_up(all.longest, one_split) * one_split}; /* one split each */
    return {packed, 0};
}

LT_DEVICE int sum_up_to_lane(int value) {
#pragma unroll
    for (int distance = 1; distance < LT_WARP; distance *= 2) {
        int earlier = __shfl_up_sync(LT_ALL_LANES, value, distance);
        value += threadIdx.x % LT_WARP >= distance ? earlier : 0;
    }
    return value;
}

/* One warp finds its CTA group's share by a 32-way search of the line. */
LT_DEVICE share find_share(const work_plan &call) {
    int first = 0, end = call.batch.sequences, run = divide_up(end, LT_WARP);
    tally own = tally_run(call, first, end, run);
    tally all = {__reduce_add_sync(LT_ALL_LANES, own.work_tiles), __reduce_add_sync(LT_ALL_LANES, own.tiles),
                 __reduce_max_sync(LT_ALL_LANES, own.longest)};
    cut line = cut_line(call, all);
    int skipped = line.each * blockIdx.y, length = min(line.each, all.length(call, line.stride) - skipped);
    if (length <= 0)
        return {};
    for (;;) {
        int reach = sum_up_to_lane(own.length(call, line.stride));
        first += __popc(__ballot_sync(LT_ALL_LANES, reach <= skipped)) * run;
        skipped -= __reduce_max_sync(LT_ALL_LANES, reach <= skipped ? reach : 0);
        if (run == 1)
            break;
        end = min(end, first + run);
        run = divide_up(run, LT_WARP);
        own = tally_run(call, first, end, run);
    }
    sequence_size size = size_of(call, first);
    unsigned work_tile_length = tally{1, size.tiles}.length(call, line.stride);
    int work_tile = size.work_tiles > 1 ? skipped / work_tile_length : 0;
    int offset = skipped - work_tile * (int)work_tile_length;
    if (call.whole && offset)
        return {first, work_tile + 1, 0, length + offset - (int)work_tile_length, line};
    return {first, work_tile, offset, length, line};
}

/* The work tile that a share continues, for a share from which nothing has been taken. */
LT_DEVICE continued_work_tile find_continued(const work_plan &call, const share &own) {
    sequence_size size = size_of(call, own.sequence);
    if (own.offset == 0 || own.offset >= size.tiles)
        return {};
    int before = divide_up(own.offset, own.line.each);
    int rest = divide_up(size.tiles - own.offset, own.line.each);
    int2 rows = rows_of(call, size, own.work_tile);
    return {before + rest, before, block_index() - before * call.group_size, rows.x, rows.y};
}

/* Takes the next split off the front of `left`, which then still names the split's sequence. */
LT_DEVICE split take_split(const work_plan &call, share *left) {
    while (left->length > 0) {
        sequence_size size = size_of(call, left->sequence);
        if (left->work_tile == size.work_tiles) {
            left->sequence++;
            left->work_tile = 0;
            continue;
        }
        int begin = left->offset, end = call.whole ? size.tiles : min(begin + left->length, size.tiles);
        int2 rows = rows_of(call, size, left->work_tile++);
        left->length -= tally{1, size.tiles}.length(call, left->line.stride) - begin;
        left->offset = 0;
        split_kind kind = begin ? CONTINUES : end < size.tiles ? OPENS : WHOLE;
        if (end > begin)
            return {end - begin, size.position + begin * TILE_KEYS, size.length, rows.x, rows.y, kind};
    }
    return {};
}

LT_DEVICE lt_bf16 *output_row(const work_plan &call, int row) {
    unsigned token = (unsigned)row / call.heads;
    return (lt_bf16 *)call.output.data + token * call.output.stride + (row - token * call.heads) * LATENT;
}

#endif
