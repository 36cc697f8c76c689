/* The operations around collectives. */
#include "kernels/cuda/add_norm.cuh"
#include "kernels/cuda/operations.h"

enum { THREADS = 256, ELECTORS = 1024, DIGITS = 256 };

/* Returns the sum of the squares of the new residual, which it leaves in `values`. */
LT_DEVICE float add_parts(const lt_add_norm_args &args, int column, float (&values)[LT_VEC8]) {
    lt_vec8 residual = lt_fetch_residual(args, blockIdx.x, column);
#pragma unroll
    for (int i = 0; i < LT_VEC8; i++)
        values[i] = 0;
#pragma unroll 2
    for (int p = 0; p < args.count; p++) {
        float part[LT_VEC8];
        lt_unpack_vec8(lt_fetch_vec8(lt_part_row(args, p, blockIdx.x), args.parts.dtype, column, args.width),
                       args.parts.dtype, part);
        lt_round_vec8(args.dtype, part);
#pragma unroll
        for (int i = 0; i < LT_VEC8; i++)
            values[i] += part[i];
    }
    lt_clear_part(args, blockIdx.x, column);
    return lt_add_to_residual(args, blockIdx.x, column, residual, values);
}

/* A thread keeps its first eight elements in registers, and reads any others again. */
static __global__ void __launch_bounds__(LT_ROW_THREADS) add_norm(const lt_add_norm_args args) {
    lt_let_next_start();
    lt_wait_for_inputs();
    int first = threadIdx.x * LT_VEC8, step = blockDim.x * LT_VEC8;
    float values[LT_VEC8], squares = 0;
    for (int column = first + max(args.width - 1 - first, 0) / step * step; column >= 0; column -= step)
        squares += add_parts(args, column, values);
    if (!args.norm.weight)
        return;
    squares = lt_block_sum(squares);
    for (int column = first; column < args.width; column += step) {
        if (column > first)
            lt_unpack_vec8(lt_fetch_vec8(lt_row(args.residual, blockIdx.x), LT_F32, column, args.width),
                           LT_F32, values);
        lt_store_normed(args, blockIdx.x, column, lt_fetch_gains(args, column), squares, values);
    }
}

void lt_cuda_add_norm(lt_exec exec, const lt_add_norm_args *args) {
    unsigned warps = LT_MIN(lt_blocks_for(args->width, LT_WARP * LT_VEC8), LT_ROW_THREADS / LT_WARP);
    lt_launch(exec.device, add_norm, {(unsigned)args->tokens, LT_MAX(warps, 1) * LT_WARP}, *args);
}

/* A thread moves one word of BYTES. */
template <int BYTES> static __global__ void __launch_bounds__(THREADS) regroup(const lt_regroup_args args) {
    struct alignas(BYTES) word {
        char bytes[BYTES];
    };
    lt_let_next_start();
    lt_wait_for_inputs();
    int64_t at = ((int64_t)blockIdx.x * THREADS + threadIdx.x) * BYTES, run = at / args.run_bytes;
    int64_t i = run / args.inner, j = run % args.inner;
    auto find = [&](lt_runs runs) {
        return (word *)((char *)runs.data + i * runs.outer_bytes + j * runs.inner_bytes +
                        at % args.run_bytes);
    };
    if (i < args.outer)
        *find(args.to) = *find(args.from);
}

void lt_cuda_regroup(lt_exec exec, const lt_regroup_args *args) {
    auto bits = [](lt_runs runs) { return (int64_t)runs.data | runs.outer_bytes | runs.inner_bytes; };
    int word = (bits(args->from) | bits(args->to) | args->run_bytes) % 16 ? 2 : 16;
    int64_t words = (int64_t)args->outer * args->inner * args->run_bytes / word;
    lt_launch(exec.device, word == 16 ? regroup<16> : regroup<2>, {lt_blocks_for(words, THREADS), THREADS},
              *args);
}

static __global__ void __launch_bounds__(THREADS) local_top_k(const lt_local_top_k_args args) {
    lt_let_next_start();
    lt_wait_for_inputs();
    int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x, token = i / args.k;
    if (token >= args.tokens)
        return;
    int row = args.rows[i];
    args.candidates[i] =
        row < 0 ? 0 : lt_candidate(lt_read(args.scores, token, row), lt_shard_position(args.shard, row));
}

void lt_cuda_local_top_k(lt_exec exec, const lt_local_top_k_args *args) {
    lt_launch(exec.device, local_top_k, {lt_blocks_for((int64_t)args->tokens * args->k, THREADS), THREADS},
              *args);
}

/* Packs the positions of all ranks' candidates that reach `cut`. `warp_counts` is shared memory. */
LT_DEVICE void list_winners(const lt_global_top_k_args &args, uint64_t cut, int *warp_counts) {
    int32_t *positions = args.positions + (int64_t)blockIdx.x * args.k;
    int listed = 0, warp = threadIdx.x / LT_WARP, lane = threadIdx.x % LT_WARP;
    for (int first = 0; first < args.shard.ranks * args.k; first += ELECTORS) {
        int rank = (first + threadIdx.x) / args.k, i = (first + threadIdx.x) % args.k;
        uint64_t candidate = rank < args.shard.ranks
                                 ? args.candidates[((int64_t)rank * args.tokens + blockIdx.x) * args.k + i]
                                 : 0;
        bool wins = candidate && candidate >= cut;
        unsigned winners = __ballot_sync(~0u, wins);
        __syncthreads();
        if (!lane)
            warp_counts[warp] = __popc(winners);
        __syncthreads();
        int place = listed + __popc(winners & ((1u << lane) - 1));
        for (int other = 0; other < ELECTORS / LT_WARP; other++) {
            place += other < warp ? warp_counts[other] : 0;
            listed += warp_counts[other];
        }
        if (wins)
            positions[place] = lt_candidate_position(candidate);
    }
    for (int i = listed + threadIdx.x; i < args.k; i += ELECTORS)
        positions[i] = -1;
}

/* A block finds one token's cut, a byte at a time from the top. It is done once all that share the bytes so
 * far have a place, which without ties is within the score's four. */
static __global__ void __launch_bounds__(ELECTORS) global_top_k(const lt_global_top_k_args args) {
    __shared__ int counts[DIGITS], last_digit, places_left;
    lt_let_next_start();
    lt_wait_for_inputs();
    auto candidates_of = [&](int rank) {
        return args.candidates + ((int64_t)rank * args.tokens + blockIdx.x) * args.k;
    };
    uint64_t cut = 0;
    for (int shift = 56, places = args.k; shift >= 0 && places; shift -= 8) {
        if (threadIdx.x < DIGITS)
            counts[threadIdx.x] = 0;
        __syncthreads();
        for (int rank = 0; rank < args.shard.ranks; rank++)
            for (int i = threadIdx.x; i < args.k; i += ELECTORS) {
                uint64_t digit = (candidates_of(rank)[i] ^ cut) >> shift;
                if (digit < DIGITS)
                    atomicAdd(&counts[digit], 1);
            }
        __syncthreads();
        if (threadIdx.x < DIGITS) {
            int above = 0, own = counts[threadIdx.x];
            for (int digit = threadIdx.x + 1; digit < DIGITS; digit++)
                above += counts[digit];
            if (above < places && places <= above + own) {
                last_digit = threadIdx.x;
                places_left = places == above + own ? 0 : places - above;
            }
        }
        __syncthreads();
        cut |= (uint64_t)last_digit << shift;
        places = places_left;
    }
    if (args.of_all_ranks)
        return list_winners(args, cut, counts);
    for (int i = threadIdx.x; i < args.k; i += ELECTORS) {
        uint64_t own = candidates_of(args.shard.rank)[i];
        args.positions[(int64_t)blockIdx.x * args.k + i] = own >= cut ? lt_candidate_position(own) : -1;
    }
}

void lt_cuda_global_top_k(lt_exec exec, const lt_global_top_k_args *args) {
    lt_launch(exec.device, global_top_k, {(unsigned)args->tokens, ELECTORS}, *args);
}
