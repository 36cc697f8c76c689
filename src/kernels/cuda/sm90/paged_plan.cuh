/* How attention over the paged cache is divided among blocks.
 *
 * A row is one head of one query, numbered token * heads + head. A team of blocks reads the same keys, each
 * block for its own 64 rows. A unit is a team's rows of one sequence. The units lie end to end on a line that
 * is measured in tiles of keys, and every team takes an equal share of the line:
 *
 *     units    |# # # # # # # # # .|# # .|# # # # # # .|      # a tile    . padding
 *     teams    |     0     |     1     |     2     | 3 |
 *
 * A piece is what a team has of one unit. The teams that continue a unit merge its pieces. */
#ifndef LT_KERNELS_CUDA_SM90_PAGED_PLAN_CUH
#define LT_KERNELS_CUDA_SM90_PAGED_PLAN_CUH

#include "kernels/cuda/sm90/softmax.cuh"

enum { LATENT = 512, ROPE = 64, WIDTH = LATENT + ROPE, BLOCK_ROWS = 64, TILE_KEYS = 64 };
enum { THREADS = 3 * LT_WARPGROUP, MAX_TEAM_SIZE = 4 };
enum { MAX_TEAMS = 128 }; /* enough to saturate the memory; it bounds the parts of a merge */

/* A block's normalised result for a piece that is not a whole unit. */
struct partial {
    lt_bf16 output[BLOCK_ROWS][LATENT];
    float lse[BLOCK_ROWS];
};

/* A block has at most two such pieces: its first may continue a unit, and its last may open one. */
enum piece_kind { CONTINUES, OPENS, WHOLE };

struct paged_call {
    CUtensorMap queries, keys;
    lt_attention_batch batch;
    int heads, page_shift;
    int team_size, teams;
    int piece_cost, merge_cost; /* in tiles: of going on to another piece, and of merging a split unit */
    int box_heads, box_bands;   /* what one copy moves: rows of queries, and bands of 8 keys */
    bool paired;                /* clusters of two blocks share each copy of keys */
    float scale;                /* times log2(e) */
    lt_paged_rows cache;
    lt_rows output;
    float *lse;
    partial (*partials)[2]; /* [blocks][CONTINUES, OPENS] */
    unsigned *counters;     /* [blocks]: for the unit that the block opens */
};

struct piece {
    int tiles;    /* 0 when the share is finished */
    int position; /* of the first key */
    int length;   /* of the sequence */
    int first_row, rows;
    piece_kind kind;
};

/* How the line is cut. */
struct cut {
    int each;   /* the length of a share */
    int stride; /* the length of every unit, or 0 if each has its tiles plus piece_cost */
};

/* What is left of a team's share. */
struct share {
    int sequence, unit; /* the next unit, counted within its sequence */
    int offset;         /* the part of that unit's length that earlier teams have */
    int length;
    cut line;
};

/* The split unit that a block continues. */
struct continued_unit {
    int parts; /* 0 if there is none */
    int own_part;
    int opener; /* the block that has the first part; the others follow a team apart */
    int first_row, rows;
};

struct sequence_size {
    int first_row, rows, units;
    int length, tiles;
};

LT_DEVICE int divide_up(unsigned value, unsigned divisor) {
    return (value + divisor - 1) / divisor;
}

/* Divides by constants only: a general division would lengthen every step of planning. */
LT_DEVICE int units_for(const paged_call &call, int rows) {
    static_assert(MAX_TEAM_SIZE == 4);
    int blocks = divide_up(rows, BLOCK_ROWS), shift = call.team_size / 2;
    return call.team_size == 3 ? divide_up(blocks, 3) : (blocks + call.team_size - 1) >> shift;
}

/* A sequence without keys has one tile, all masked, so that its output is written like any other. */
LT_DEVICE sequence_size size_of(const paged_call &call, int sequence) {
    int start = call.batch.query_starts[sequence];
    int rows = (call.batch.query_starts[sequence + 1] - start) * call.heads;
    int length = call.batch.lengths[sequence];
    return {start * call.heads, rows, units_for(call, rows), length, max(divide_up(length, TILE_KEYS), 1)};
}

/* This block's rows of a unit, as (first, count). It may have none. */
LT_DEVICE int2 rows_of(const paged_call &call, const sequence_size &size, int unit) {
    int before = (unit * call.team_size + blockIdx.x) * BLOCK_ROWS;
    return {size.first_row + before, max(0, min(size.rows - before, (int)BLOCK_ROWS))};
}

LT_DEVICE int block_index() {
    return blockIdx.y * gridDim.x + blockIdx.x;
}

/* Some units. */
struct tally {
    int units;
    int tiles, longest; /* the sum and the maximum of their tiles */

    /* On the line. */
    __device__ int length(const paged_call &call, int stride) const {
        return stride ? units * stride : tiles + units * call.piece_cost;
    }
};

/* The lanes of a warp each take `run` of the sequences from `first` to `end`. */
LT_DEVICE tally tally_run(const paged_call &call, int first, int end, int run) {
    tally sum = {};
    first += threadIdx.x % LT_WARP * run;
    end = min(end, first + run);
#pragma unroll 1
    for (int sequence = first; sequence < end; sequence++) {
        sequence_size size = size_of(call, sequence);
        sum = {sum.units + size.units, sum.tiles + size.units * size.tiles,
               max(sum.longest, size.units ? size.tiles : 0)};
    }
    return sum;
}

/* Packing the units end to end balances best. But when they are about equally long, padding all to one stride
 * costs little, and lets shares end where units do: a team then has only whole units, or one piece. */
LT_DEVICE cut cut_line(const paged_call &call, const tally &all) {
    /* When large teams would fill the GPU with a tile each, their partials take longer than a second tile. */
    int least = call.team_size > 1 && 4 * all.tiles > 3 * call.teams ? 2 : 1;
    int packed = max(divide_up(all.length(call, 0) - call.piece_cost, call.teams), least);
    int one_piece = max(divide_up(all.longest, max((unsigned)call.teams / all.units, 1)), least);
    int units_each = divide_up(all.units, call.teams), stride = all.longest + call.piece_cost;
    int split = units_each > 1 ? packed : min(packed, one_piece);
    if (units_each * stride - call.piece_cost <= split + call.merge_cost)
        return {units_each * stride, stride}; /* whole units */
    if (units_each == 1 && one_piece <= packed)
        return {one_piece, divide_up(all.longest, one_piece) * one_piece}; /* one piece each */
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

/* One warp finds its team's share by a 32-way search of the line. */
LT_DEVICE share find_share(const paged_call &call) {
    int first = 0, end = call.batch.sequences, run = divide_up(end, LT_WARP);
    tally own = tally_run(call, first, end, run);
    tally all = {__reduce_add_sync(LT_ALL_LANES, own.units), __reduce_add_sync(LT_ALL_LANES, own.tiles),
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
    unsigned unit_length = tally{1, size.tiles}.length(call, line.stride);
    int unit = size.units > 1 ? skipped / unit_length : 0;
    return {first, unit, skipped - unit * (int)unit_length, length, line};
}

/* Of a share from which nothing has been taken. */
LT_DEVICE continued_unit find_continued(const paged_call &call, const share &own) {
    sequence_size size = size_of(call, own.sequence);
    if (own.offset == 0 || own.offset >= size.tiles)
        return {};
    int before = divide_up(own.offset, own.line.each);
    int rest = divide_up(size.tiles - own.offset, own.line.each);
    int2 rows = rows_of(call, size, own.unit);
    return {before + rest, before, block_index() - before * call.team_size, rows.x, rows.y};
}

/* Takes the next piece off the front of `left`, which then still names the piece's sequence. */
LT_DEVICE piece take_piece(const paged_call &call, share *left) {
    while (left->length > 0) {
        sequence_size size = size_of(call, left->sequence);
        if (left->unit == size.units) {
            left->sequence++;
            left->unit = 0;
            continue;
        }
        int begin = left->offset, end = min(begin + left->length, size.tiles);
        int2 rows = rows_of(call, size, left->unit++);
        left->length -= tally{1, size.tiles}.length(call, left->line.stride) - begin;
        left->offset = 0;
        piece_kind kind = begin ? CONTINUES : end < size.tiles ? OPENS : WHOLE;
        if (end > begin)
            return {end - begin, begin * TILE_KEYS, size.length, rows.x, rows.y, kind};
    }
    return {};
}

LT_DEVICE lt_bf16 *output_row(const paged_call &call, int row) {
    unsigned token = (unsigned)row / call.heads;
    return (lt_bf16 *)call.output.data + token * call.output.stride + (row - token * call.heads) * LATENT;
}

#endif
