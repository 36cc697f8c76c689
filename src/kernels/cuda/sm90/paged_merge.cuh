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

LT_DEVICE void announce_part(unsigned *counter) {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "n"(PART_WRITTEN) : "memory");
}

LT_DEVICE unsigned poll(const unsigned *counter) {
    unsigned count;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count;
}

/* A block that gives up looks once more, so the last block sees the mark of every one that really left. */
LT_DEVICE duty wait_for_parts(const paged_call &call, const continued_unit &unit) {
    unsigned *counter = call.counters + unit.opener;
    bool last = unit.own_part == unit.parts - 1;
    for (int polls = 0; last || polls <= PATIENCE; polls += !last) {
        if (!last && polls == PATIENCE)
            atomicAdd(counter, BLOCK_GAVE_UP);
        if (unsigned count = poll(counter); count % FIELD == unit.parts)
            return last && count >= BLOCK_GAVE_UP ? ALL_FRACTIONS : OWN_FRACTION;
    }
    return NO_FRACTION;
}

/* Merging a fraction. A vector is 8 columns of a row: 16 bytes. */

enum { VECTOR = 8, ROW_VECTORS = LATENT / VECTOR };

struct fraction {
    int first, count;    /* among the vectors of the unit's rows; even, to fill 32-byte sectors */
    int first_row, rows; /* that those touch */
    int lane_shift;      /* 2^this neighbouring lanes share the parts of a vector */

    /* Odd, so that lanes which read different parts meet different banks. */
    __device__ int pitch() const {
        return count | 1;
    }
};

/* What a block knows about its split units. */
struct split_units {
    bool opened; /* its last piece opens one */
    continued_unit continued;
    fraction own;
};

struct merge_space {
    uint4 vectors[2 * BLOCK_ROWS * ROW_VECTORS + 3 * MAX_TEAMS]; /* [parts][pitch] */
    float lse[2 * BLOCK_ROWS + 3 * MAX_TEAMS];                   /* [parts][rows] */
    duty verdict;
};

LT_DEVICE fraction fraction_of(const continued_unit &unit, int part) {
    unsigned pairs = unit.rows * ROW_VECTORS / 2;
    unsigned first = pairs * (part - 1) / (unit.parts - 1) * 2, end = pairs * part / (unit.parts - 1) * 2;
    int count = end - first, first_row = first / ROW_VECTORS, shift = 0;
    while (4 << shift < unit.parts && count << (shift + 1) <= THREADS)
        shift++;
    return {(int)first, count, first_row, divide_up(end, ROW_VECTORS) - first_row, shift};
}

/* One warp does this early, since nothing is left to overlap with when the merge comes. */
LT_DEVICE void plan_merge(const paged_call &call, const share &own, split_units *splits) {
    if (!lt_elect())
        return;
    continued_unit unit = splits->continued = find_continued(call, own);
    if (unit.parts)
        splits->own = fraction_of(unit, unit.own_part);
}

LT_DEVICE const partial &part_of(const paged_call &call, const continued_unit &unit, int part) {
    return call.partials[unit.opener + part * call.team_size][part ? CONTINUES : OPENS];
}

/* A warp issues its copies one after another, so they are dealt out across the warps. */
LT_DEVICE void fetch_parts(const paged_call &call, const continued_unit &unit, const fraction &own,
                           merge_space &space, lt_barrier *copied, int parity) {
    int part = threadIdx.x % LT_WARP * (THREADS / LT_WARP) + threadIdx.x / LT_WARP;
    int bytes = own.count * sizeof(uint4);
    if (part == 0)
        lt_arrive_expecting(copied, unit.parts * bytes);
    if (part < unit.parts && bytes)
        lt_load_bytes(lt_shared_address(&space.vectors[part * own.pitch()]),
                      (const uint4 *)part_of(call, unit, part).output + own.first, bytes, copied);
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < unit.parts * own.rows; i += THREADS)
        space.lse[i] = __ldcg(&part_of(call, unit, i / own.rows).lse[own.first_row + i % own.rows]);
    __syncthreads();
    lt_wait(copied, parity);
}

LT_DEVICE void add_vector(float (&sums)[VECTOR], uint4 vector, float weight) {
    const uint32_t pairs[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < VECTOR / 2; i++) {
        float2 pair = lt_unpack_bf16(pairs[i]);
        sums[2 * i] += weight * pair.x;
        sums[2 * i + 1] += weight * pair.y;
    }
}

/* Merges one vector, whose first part and its LSE are given, and returns the LSE. Each lane takes two parts
 * at a time, so that their loads overlap. An odd one out repeats with no weight. */
LT_DEVICE float merge_vector(const fraction &own, int parts, const uint4 *vectors, const float *lse,
                             uint4 *merged) {
    int lanes = 1 << own.lane_shift, lane = threadIdx.x & (lanes - 1);
    float base = LT_NO_SCORE, total = 0, sums[VECTOR] = {};
#pragma unroll 1
    for (int part = lane; part < parts; part += 2 * lanes)
        base = fmaxf(base, fmaxf(lse[part * own.rows], lse[min(part + lanes, parts - 1) * own.rows]));
#pragma unroll 1
    for (int distance = lanes / 2; distance; distance /= 2)
        base = fmaxf(base, __shfl_xor_sync(LT_ALL_LANES, base, distance));
#pragma unroll 1
    for (int first = lane; first < parts; first += 2 * lanes) {
#pragma unroll
        for (int wanted : {first, first + lanes}) {
            int part = min(wanted, parts - 1);
            float weight = lt_fast_exp2((lse[part * own.rows] - base) * LT_LOG2_E) * (part == wanted);
            add_vector(sums, vectors[part * own.pitch()], weight);
            total += weight;
        }
    }
#pragma unroll 1
    for (int distance = lanes / 2; distance; distance /= 2) {
        total += __shfl_xor_sync(LT_ALL_LANES, total, distance);
#pragma unroll
        for (float &sum : sums)
            sum += __shfl_xor_sync(LT_ALL_LANES, sum, distance);
    }
    float inverse = lt_inverse_or_zero(total);
    auto pair = [&](int i) { return lt_pack_bf16(sums[2 * i] * inverse, sums[2 * i + 1] * inverse); };
    *merged = {pair(0), pair(1), pair(2), pair(3)};
    return base + __logf(total);
}

/* The block that has a row's first vector writes its LSE. */
LT_DEVICE void merge_fraction(const paged_call &call, const continued_unit &unit, const fraction &own,
                              const merge_space &space) {
#pragma unroll 1
    for (int at = threadIdx.x >> own.lane_shift; __any_sync(LT_ALL_LANES, at < own.count);
         at += THREADS >> own.lane_shift) {
        unsigned vector = own.first + min(at, own.count - 1), row = vector / ROW_VECTORS;
        uint4 merged, *to = (uint4 *)output_row(call, unit.first_row + row) + vector % ROW_VECTORS;
        float lse = merge_vector(own, unit.parts, &space.vectors[vector - own.first],
                                 &space.lse[row - own.first_row], &merged);
        if (at >= own.count || threadIdx.x & ((1 << own.lane_shift) - 1))
            continue;
        __stcg(to, merged);
        if (call.lse && vector % ROW_VECTORS == 0)
            call.lse[unit.first_row + row] = lse;
    }
}

/* Called by the whole block, after a barrier that follows the writing of its pieces. */
LT_DEVICE void merge_splits(const paged_call &call, const split_units &splits, merge_space &space,
                            lt_barrier *copied) {
    const continued_unit unit = splits.continued;
    bool polling = threadIdx.x == THREADS - LT_WARP;
    if (threadIdx.x == 0 && splits.opened)
        announce_part(call.counters + block_index());
    if (!unit.parts)
        return;
    fraction next = splits.own;
    if (polling) {
        announce_part(call.counters + unit.opener);
        space.verdict = wait_for_parts(call, unit);
        asm volatile("fence.proxy.async.global;" ::: "memory");
    }
    __syncthreads();
    int fractions = space.verdict == ALL_FRACTIONS ? unit.parts - 1 : space.verdict == OWN_FRACTION;
    unsigned count = polling ? atomicAdd(call.counters + unit.opener, BLOCK_LEFT) : 0;
    for (int done = 0; done < fractions; done++) {
        if (done) {
            next = fraction_of(unit, done);
            __syncthreads();
        }
        fetch_parts(call, unit, next, space, copied, done % 2);
        merge_fraction(call, unit, next, space);
    }
    if (polling && count / BLOCK_LEFT % FIELD == unit.parts - 2) /* the last to leave */
        call.counters[unit.opener] = 0;
}

#endif
