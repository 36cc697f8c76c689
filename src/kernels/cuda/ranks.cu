/* The operations around collectives. */
#include "kernels/cuda/common.cuh"
#include "kernels/cuda/operations.h"

enum { THREADS = 256, ELECTORS = 1024, DIGITS = 256 };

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

static __global__ void __launch_bounds__(THREADS) nominate(const lt_nominate_args args) {
    lt_let_next_start();
    lt_wait_for_inputs();
    int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x, token = i / args.k;
    if (token >= args.tokens)
        return;
    int row = args.rows[i];
    args.candidates[i] =
        row < 0 ? 0 : lt_candidate(lt_read(args.scores, token, row), lt_shard_position(args.shard, row));
}

void lt_cuda_nominate(lt_exec exec, const lt_nominate_args *args) {
    lt_launch(exec.device, nominate, {lt_blocks_for((int64_t)args->tokens * args->k, THREADS), THREADS},
              *args);
}

/* A block finds one token's cut, a byte at a time from the top. It is done once all that share the bytes so
 * far have a place, which without ties is within the score's four. */
static __global__ void __launch_bounds__(ELECTORS) elect(const lt_elect_args args) {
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
    for (int i = threadIdx.x; i < args.k; i += ELECTORS) {
        uint64_t own = candidates_of(args.shard.rank)[i];
        args.positions[(int64_t)blockIdx.x * args.k + i] = own >= cut ? lt_candidate_position(own) : -1;
    }
}

void lt_cuda_elect(lt_exec exec, const lt_elect_args *args) {
    lt_launch(exec.device, elect, {(unsigned)args->tokens, ELECTORS}, *args);
}
