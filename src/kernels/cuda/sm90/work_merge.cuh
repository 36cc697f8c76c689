/* Merging the splits of a work tile, inside the kernel that made them. A work tile in n splits
 * has n - 1 blocks that continue it, and each merges an equal fraction of the result, so no block reads more
 * than two partials' worth whatever n is.
 *
 * Blocks start in order, so waiting for earlier ones is safe. Later ones may lack a multiprocessor while
 * another stream has it. So every block but a work tile's last gives up in the end, and the last then merges
 * all the fractions. */
#ifndef LT_KERNELS_CUDA_SM90_WORK_MERGE_CUH
#define LT_KERNELS_CUDA_SM90_WORK_MERGE_CUH

#include "kernels/cuda/sm90/work_plan.cuh"

/* Counting the splits. */

/* A work tile's counter has three fields. It is zero again when all the continuing blocks have left. */
constexpr unsigned FIELD = 1 << 10, SPLIT_WRITTEN = 1, BLOCK_LEFT = FIELD, BLOCK_GAVE_UP = FIELD * FIELD;
constexpr int PATIENCE = 1000; /* polls, of about half a microsecond each */

enum duty { NO_FRACTION, OWN_FRACTION, ALL_FRACTIONS };

LT_DEVICE void announce_split(unsigned *counter) {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "n"(SPLIT_WRITTEN) : "memory");
}

LT_DEVICE unsigned poll(const unsigned *counter) {
    unsigned count;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count;
}

/* A block that gives up looks once more, so the last block sees the mark of every one that really left. */
LT_DEVICE duty wait_for_splits(unsigned *counter, const continued_work_tile &work_tile) {
    bool last = work_tile.own_split == work_tile.splits - 1;
    for (int polls = 0; last || polls <= PATIENCE; polls += !last) {
        if (!last && polls == PATIENCE)
            atomicAdd(counter, BLOCK_GAVE_UP);
        if (unsigned count = poll(counter); count % FIELD == work_tile.splits)
            return last && count >= BLOCK_GAVE_UP ? ALL_FRACTIONS : OWN_FRACTION;
    }
    return NO_FRACTION;
}

/* The whole block waits while `polling`, the first lane of one warp, does. Returns how many fractions to
 * merge. The duty travels in the barrier, as a count of lanes. */
LT_DEVICE int await_fractions(unsigned *counter, const continued_work_tile &work_tile, bool polling) {
    int own = NO_FRACTION;
    if (polling) {
        own = wait_for_splits(counter, work_tile);
        asm volatile("fence.proxy.async.global;" ::: "memory");
    }
    own = __syncthreads_count(threadIdx.x % LT_WARP < lt_uniform(own));
    return own == ALL_FRACTIONS ? work_tile.splits - 1 : own == OWN_FRACTION;
}

/* Merging a fraction. A vector is 8 columns of a row: 16 bytes. */

enum { VECTOR = 8, ROW_VECTORS = LATENT / VECTOR };

struct fraction {
    int first, count;    /* among the vectors of the work tile's rows; even, to fill 32-byte sectors */
    int first_row, rows; /* that those touch */
    int lane_shift;      /* 2^this neighbouring lanes share the splits of a vector */

    /* Odd, so that lanes which read different splits meet different banks. */
    __device__ int pitch() const {
        return count | 1;
    }
};

/* What a block knows about the work tiles of which it has only a split. */
struct merge_plan {
    bool opened; /* its last split opens one */
    continued_work_tile continued;
    fraction own;
};

/* Takes the place of the stages. Blocks of fewer rows use only the front of `vectors`. */
struct merge_space {
    float lse[3 * MAX_SPLITS];       /* [rows][splits], in powers of two */
    int largest_lse[MAX_BLOCK_ROWS]; /* of each row, as ordered_bits */
    uint4 *outputs[MAX_BLOCK_ROWS];
    uint4 vectors[2 * MAX_BLOCK_ROWS * ROW_VECTORS + 3 * MAX_SPLITS]; /* [splits][pitch] */
};

constexpr size_t merge_bytes(int block_rows) {
    return sizeof(merge_space) - 2 * (MAX_BLOCK_ROWS - block_rows) * ROW_VECTORS * sizeof(uint4);
}

/* Between a float's bits and an integer of the same order, either way. */
LT_DEVICE int ordered_bits(int bits) {
    return bits < 0 ? bits ^ INT32_MAX : bits;
}

/* Of the block that has `split`, from 1 on. Lanes share a vector while each has over two splits to add. */
LT_DEVICE fraction fraction_of(const continued_work_tile &work_tile, int split) {
    unsigned pairs = work_tile.rows * ROW_VECTORS / 2;
    unsigned first = pairs * (split - 1) / (work_tile.splits - 1) * 2,
             end = pairs * split / (work_tile.splits - 1) * 2;
    int count = end - first, first_row = first / ROW_VECTORS, shift = 0;
    while (4 << shift < work_tile.splits && count << (shift + 1) <= blockDim.x)
        shift++;
    return {(int)first, count, first_row, divide_up(end, ROW_VECTORS) - first_row, shift};
}

/* One warp does this early, since nothing is left to overlap with when the merge comes. */
LT_DEVICE void plan_merge(const work_plan &call, const share &own, merge_plan *merging) {
    if (!lt_elect())
        return;
    continued_work_tile work_tile = merging->continued = find_continued(call, own);
    if (work_tile.splits)
        merging->own = fraction_of(work_tile, work_tile.own_split);
}

LT_DEVICE const partial &split_of(const work_plan &call, const continued_work_tile &work_tile, int split) {
    return call.partials[work_tile.opener + split * call.group_size][split ? CONTINUES : OPENS];
}

/* Where a thread's share of a fraction comes from. A warp issues its bulk copies one after another, so they
 * are dealt out across the warps. */
struct sources {
    int split; /* whose vectors to copy */
    const uint4 *vectors;
    int row;          /* whose LSE to read */
    const float *lse; /* or NULL */
};

/* Needs no split to be written yet. More splits mean fewer rows, so there is a thread for every LSE: 256
 * suffice for 16 rows, and 384 for 64. */
LT_DEVICE sources prepare_fetch(const work_plan &call, const continued_work_tile &work_tile,
                                const fraction &own, merge_space &space) {
    if (threadIdx.x < own.rows) {
        space.outputs[threadIdx.x] =
            (uint4 *)output_row(call, work_tile.first_row + own.first_row + threadIdx.x);
        space.largest_lse[threadIdx.x] = ordered_bits(__float_as_int(LT_NO_SCORE));
    }
    int split = threadIdx.x % LT_WARP * (blockDim.x / LT_WARP) + threadIdx.x / LT_WARP;
    int row = threadIdx.x / work_tile.splits;
    const float *lse =
        &split_of(call, work_tile, threadIdx.x - row * work_tile.splits).lse[own.first_row + row];
    return {split, (const uint4 *)split_of(call, work_tile, split).output + own.first, row,
            row < own.rows ? lse : nullptr};
}

/* The LSE's read is begun first and used last, so that it overlaps the copies. */
LT_DEVICE void fetch(const sources &from, int splits, const fraction &own, merge_space &space,
                     lt_barrier *copied, int parity) {
    float lse = from.lse ? __ldcg(from.lse) : 0;
    int bytes = own.count * sizeof(uint4);
    if (from.split == 0)
        lt_arrive_expecting(copied, splits * bytes);
    if (from.split < splits && bytes)
        lt_load_bytes(lt_shared_address(&space.vectors[from.split * own.pitch()]), from.vectors, bytes,
                      copied);
    if (from.lse) {
        lse *= LT_LOG2_E;
        space.lse[threadIdx.x] = lse;
        atomicMax(&space.largest_lse[from.row], ordered_bits(__float_as_int(lse)));
    }
    __syncthreads();
    lt_wait(copied, parity);
}

/* A weighted sum of vectors. */
struct vector_sum {
    float columns[VECTOR], total;

    __device__ void add(uint4 vector, float weight) {
        const uint32_t pairs[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
        for (int i = 0; i < VECTOR / 2; i++) {
            float2 pair = lt_unpack_bf16(pairs[i]);
            columns[2 * i] += weight * pair.x;
            columns[2 * i + 1] += weight * pair.y;
        }
        total += weight;
    }

    __device__ void add_lanes(unsigned lanes) {
#pragma unroll 1
        while (lanes /= 2) {
            total += __shfl_xor_sync(LT_ALL_LANES, total, lanes);
#pragma unroll
            for (float &column : columns)
                column += __shfl_xor_sync(LT_ALL_LANES, column, lanes);
        }
    }

    __device__ uint4 mean() const {
        float inverse = lt_inverse_or_zero(total);
        auto pair = [&](int i) {
            return lt_pack_bf16(columns[2 * i] * inverse, columns[2 * i + 1] * inverse);
        };
        return {pair(0), pair(1), pair(2), pair(3)};
    }
};

/* The block that has a row's first vector writes its LSE. Spare lanes repeat the last vector, because a whole
 * warp must shuffle. */
LT_DEVICE void merge_fraction(const work_plan &call, const continued_work_tile &work_tile,
                              const fraction &own, const merge_space &space) {
    int lanes = 1 << own.lane_shift, lane = threadIdx.x & (lanes - 1);
    int lane_splits = (work_tile.splits - lane + lanes - 1) >> own.lane_shift;
#pragma unroll 1
    for (int at = threadIdx.x >> own.lane_shift; __any_sync(LT_ALL_LANES, at < own.count);
         at += blockDim.x >> own.lane_shift) {
        unsigned vector = own.first + min(at, own.count - 1), row = vector / ROW_VECTORS - own.first_row;
        const uint4 *vectors = &space.vectors[lane * own.pitch() + vector - own.first];
        const float *lse = &space.lse[row * work_tile.splits + lane];
        float base = __int_as_float(ordered_bits(space.largest_lse[row]));
        vector_sum sum = {};
#pragma unroll 4
        for (int i = 0; i < lane_splits; i++, vectors += lanes * own.pitch(), lse += lanes)
            sum.add(*vectors, lt_fast_exp2(*lse - base));
        sum.add_lanes(lanes);
        if (at >= own.count || lane)
            continue;
        __stcg(space.outputs[row] + vector % ROW_VECTORS, sum.mean());
        if (vector % ROW_VECTORS == 0 && call.lse)
            call.lse[work_tile.first_row + vector / ROW_VECTORS] = (base + __log2f(sum.total)) * LT_LN_2;
    }
}

/* When other blocks have given up. The last block's own fraction, which is the last one, is already done. */
LT_DEVICE void take_over_fraction(const work_plan &call, const continued_work_tile &work_tile, int split,
                                  merge_space &space, fraction *own, sources *from) {
    __syncthreads();
    *own = fraction_of(work_tile, split);
    *from = prepare_fetch(call, work_tile, *own, space);
    __syncthreads();
}

/* Called by the whole block, after a barrier that follows the writing of its splits. A release takes a round
 * trip to the L2 cache, so the two announcements and the polling are each in a warp of their own. */
LT_DEVICE void merge_splits(const work_plan &call, const merge_plan &merging, merge_space &space,
                            lt_barrier *copied) {
    auto leads_warp = [](int from_end) { return threadIdx.x == blockDim.x - from_end * LT_WARP; };
    const continued_work_tile work_tile = merging.continued;
    unsigned *counter = call.counters + work_tile.opener;
    if (leads_warp(2) && merging.opened)
        announce_split(call.counters + block_index());
    if (!work_tile.splits)
        return;
    if (leads_warp(3))
        announce_split(counter);

    fraction own = merging.own;
    sources from = prepare_fetch(call, work_tile, own, space);
    bool polling = leads_warp(1);
    int fractions = await_fractions(counter, work_tile, polling);
    unsigned count = polling ? atomicAdd(counter, BLOCK_LEFT) : 0;
    for (int done = 0; done < fractions; done++) {
        if (done)
            take_over_fraction(call, work_tile, done, space, &own, &from);
        fetch(from, work_tile.splits, own, space, copied, done % 2);
        merge_fraction(call, work_tile, own, space);
    }
    if (polling && count / BLOCK_LEFT % FIELD == work_tile.splits - 2) /* the last to leave */
        *counter = 0;
}

#endif
