/* Merging the pieces of a split unit, inside the kernel that made them. A unit in n parts has n - 1 blocks
 * that continue it, and each merges an equal fraction of the result, so no block reads more than two
 * partials' worth whatever n is.
 *
 * Blocks start in order, so waiting for earlier ones is safe. Later ones may lack a multiprocessor while
 * another stream has it. So every block but a unit's last gives up in the end, and the last then merges
 * all the fractions. */
#ifndef LT_KERNELS_CUDA_SM90_PAGED_MERGE_CUH
#define LT_KERNELS_CUDA_SM90_PAGED_MERGE_CUH

#include "kernels/cuda/sm90/paged_plan.cuh"

/* Counting the parts. */

/* A unit's counter has three fields. It is zero again when all the continuing blocks have left. */
constexpr unsigned FIELD = 1 << 10, PART_WRITTEN = 1, BLOCK_LEFT = FIELD, BLOCK_GAVE_UP = FIELD * FIELD;
constexpr int PATIENCE = 1000; /* polls, of about half a microsecond each */

enum duty { NO_FRACTION, OWN_FRACTION, ALL_FRACTIONS };

LT_DEVICE void announce_parts(const paged_call &call, const split_units &splits) {
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
    if (splits.opened)
        atomicAdd(call.counters + block_index(), PART_WRITTEN);
    if (splits.parts)
        atomicAdd(call.counters + splits.opener, PART_WRITTEN);
}

LT_DEVICE unsigned poll(const unsigned *counter) {
    unsigned count;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count;
}

/* A block that gives up looks once more, so the last block sees the mark of every one that really left. */
LT_DEVICE duty wait_for_parts(const paged_call &call, const split_units &splits) {
    unsigned *counter = call.counters + splits.opener;
    bool last = splits.own_part == splits.parts - 1;
    for (int polls = 0; last || polls <= PATIENCE; polls += !last) {
        if (!last && polls == PATIENCE)
            atomicAdd(counter, BLOCK_GAVE_UP);
        if (unsigned count = poll(counter); count % FIELD == splits.parts)
            return last && count >= BLOCK_GAVE_UP ? ALL_FRACTIONS : OWN_FRACTION;
    }
    return NO_FRACTION;
}

LT_DEVICE void leave(const paged_call &call, const split_units &splits) {
    unsigned *counter = call.counters + splits.opener;
    if (atomicAdd(counter, BLOCK_LEFT) / BLOCK_LEFT % FIELD == splits.parts - 2)
        *counter = 0;
}

/* Merging a fraction. A vector is 8 columns of a row: 16 bytes. */

enum { VECTOR = 8, ROW_VECTORS = LATENT / VECTOR, FETCHING_WARPS = 8 };

struct merge_space {
    uint4 vectors[2 * BLOCK_ROWS * ROW_VECTORS + 3 * MAX_TEAMS]; /* [parts][pitch] */
    float weights[2 * BLOCK_ROWS + 2 * MAX_TEAMS];               /* [rows][parts] */
    uint4 *outputs[BLOCK_ROWS];
    duty verdict;
};

struct fraction {
    int first, count;    /* among the vectors of the unit's rows; even, to fill 32-byte sectors */
    int first_row, rows; /* that those touch */
    int pitch;           /* odd, so that lanes which read different parts meet different banks */
    int lane_shift;      /* 2^this neighbouring lanes share the parts of a vector */
};

LT_DEVICE fraction fraction_of(const split_units &splits, int part) {
    unsigned pairs = splits.rows * ROW_VECTORS / 2;
    unsigned first = pairs * (part - 1) / (splits.parts - 1) * 2, end = pairs * part / (splits.parts - 1) * 2;
    int count = end - first, first_row = first / ROW_VECTORS, shift = 0;
    while (6 << shift < splits.parts && count << (shift + 1) <= THREADS)
        shift++;
    return {(int)first, count, first_row, divide_up(end, ROW_VECTORS) - first_row, count | 1, shift};
}

LT_DEVICE const partial &part_of(const paged_call &call, const split_units &splits, int part) {
    return call.partials[splits.opener + part * call.team_size][part ? CONTINUES : OPENS];
}

/* A warp issues its copies one after another, so they are dealt out across the warps. */
LT_DEVICE void copy_parts(const paged_call &call, const split_units &splits, const fraction &own,
                          merge_space &space, lt_barrier *copied) {
    int part = threadIdx.x % LT_WARP * FETCHING_WARPS + threadIdx.x / LT_WARP,
        bytes = own.count * sizeof(uint4);
    if (part == 0)
        lt_arrive_expecting(copied, splits.parts * bytes);
    if (part < splits.parts && bytes)
        lt_load_bytes(lt_shared_address(&space.vectors[part * own.pitch]),
                      (const uint4 *)part_of(call, splits, part).output + own.first, bytes, copied);
}

/* The weights of one row's parts. A row has a lane for each part, up to a whole warp. More parts mean fewer
 * rows, so the fetching warps have enough lanes for all. */
struct row_weights {
    static constexpr int MOST = MAX_TEAMS / LT_WARP;
    int lanes, lane, row;
    float lse[MOST];

    __device__ row_weights(const paged_call &call, const split_units &splits, const fraction &own) {
        int shift = min(32 - __clz(splits.parts - 1), 5);
        lanes = 1 << shift;
        lane = threadIdx.x & (lanes - 1);
        row = threadIdx.x >> shift;
#pragma unroll
        for (int i = 0; i < MOST; i++) {
            int part = lane + i * LT_WARP;
            lse[i] = row < own.rows && part < splits.parts
                         ? __ldcg(&part_of(call, splits, part).lse[own.first_row + row])
                         : -INFINITY;
        }
    }

    template <typename Combine> __device__ float over_row(float value, Combine combine) const {
#pragma unroll
        for (int distance = 1; distance < LT_WARP; distance *= 2)
            if (distance < lanes)
                value = combine(value, __shfl_xor_sync(LT_ALL_LANES, value, distance));
        return value;
    }

    /* The block that has a row's first vector writes its LSE. */
    __device__ void store(const paged_call &call, const split_units &splits, const fraction &own,
                          merge_space &space) const {
        float weights[MOST], base = LT_NO_SCORE, total = 0;
#pragma unroll
        for (int i = 0; i < MOST; i++)
            base = fmaxf(base, lse[i]);
        base = over_row(base, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
        for (int i = 0; i < MOST; i++)
            total += weights[i] = lt_fast_exp2((lse[i] - base) * LT_LOG2_E);
        total = over_row(total, [](float a, float b) { return a + b; });
        if (row >= own.rows)
            return;
#pragma unroll
        for (int i = 0; i < MOST; i++)
            if (int part = lane + i * LT_WARP; part < splits.parts)
                space.weights[row * splits.parts + part] = weights[i] * lt_inverse_or_zero(total);
        if (call.lse && lane == 0 && (own.first_row + row) * ROW_VECTORS >= own.first)
            call.lse[splits.first_row + own.first_row + row] = base + __logf(total);
    }
};

LT_DEVICE void add_vector(float (&sums)[VECTOR], uint4 vector, float weight) {
    const uint32_t pairs[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float2 pair = lt_unpack_bf16(pairs[i]);
        sums[2 * i] += weight * pair.x;
        sums[2 * i + 1] += weight * pair.y;
    }
}

/* Takes two parts at a time, so that their loads overlap. An odd one out repeats with no weight. */
LT_DEVICE void sum_parts(const fraction &own, int parts, const merge_space &space) {
    int lanes = 1 << own.lane_shift, lane = threadIdx.x & (lanes - 1);
#pragma unroll 1
    for (int at = threadIdx.x >> own.lane_shift; __any_sync(LT_ALL_LANES, at < own.count);
         at += THREADS >> own.lane_shift) {
        unsigned vector = own.first + min(at, own.count - 1), row = vector / ROW_VECTORS;
        const uint4 *vectors = space.vectors + (vector - own.first);
        const float *weights = space.weights + (row - own.first_row) * parts;
        float sums[VECTOR] = {};
#pragma unroll 1
        for (int part = lane; part < parts; part += 2 * lanes) {
            int other = min(part + lanes, parts - 1);
            add_vector(sums, vectors[part * own.pitch], weights[part]);
            add_vector(sums, vectors[other * own.pitch], part + lanes < parts ? weights[other] : 0);
        }
#pragma unroll 1
        for (int distance = lanes / 2; distance; distance /= 2) {
#pragma unroll
            for (float &sum : sums)
                sum += __shfl_xor_sync(LT_ALL_LANES, sum, distance);
        }
        auto pair = [&](int i) { return lt_pack_bf16(sums[2 * i], sums[2 * i + 1]); };
        if (at < own.count && lane == 0)
            __stcg(space.outputs[row] + vector % ROW_VECTORS, {pair(0), pair(1), pair(2), pair(3)});
    }
}

LT_DEVICE void merge_fraction(const paged_call &call, const split_units &splits, const fraction &own,
                              merge_space &space, lt_barrier *copied, int parity) {
    if (lt_warp_index() < FETCHING_WARPS) {
        row_weights weights(call, splits, own);
        copy_parts(call, splits, own, space, copied);
        if (__any_sync(LT_ALL_LANES, weights.row < own.rows))
            weights.store(call, splits, own, space);
    }
    __syncthreads();
    lt_wait(copied, parity);
    if (own.count)
        sum_parts(own, splits.parts, space);
}

/* Called by the whole block once its pieces are written and `space` is free. */
LT_DEVICE void merge_splits(const paged_call &call, const split_units &splits, merge_space &space,
                            lt_barrier *copied) {
    bool polling = threadIdx.x == THREADS - LT_WARP;
    if (polling && (splits.opened || splits.parts))
        announce_parts(call, splits);
    if (!splits.parts)
        return;
    if (threadIdx.x < splits.rows)
        space.outputs[threadIdx.x] = (uint4 *)output_row(call, splits.first_row + threadIdx.x);
    fraction next = fraction_of(splits, splits.own_part);
    if (polling) {
        space.verdict = wait_for_parts(call, splits);
        asm volatile("fence.proxy.async.global;" ::: "memory");
    }
    __syncthreads();
    if (polling)
        leave(call, splits);
    int fractions = space.verdict == ALL_FRACTIONS ? splits.parts - 1 : space.verdict == OWN_FRACTION;
    for (int done = 0; done < fractions; done++) {
        if (done) {
            next = fraction_of(splits, done);
            __syncthreads();
        }
        merge_fraction(call, splits, next, space, copied, done % 2);
    }
}

#endif
