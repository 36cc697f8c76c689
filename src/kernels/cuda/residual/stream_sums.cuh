/* How the blocks of four_streams.cu add up a token's sums, and what gains those make. A token has 25 sums:
 * that of the squares, and the product with each row of the weight. */
#ifndef LT_KERNELS_CUDA_RESIDUAL_STREAM_SUMS_CUH
#define LT_KERNELS_CUDA_RESIDUAL_STREAM_SUMS_CUH

#include "device/cuda/mailboxes.h"
#include "kernels/cuda/common.cuh"
#include "kernels/cuda/residual/four_streams.h"

/* Packets hold the squares first and then the rows, so the first two have all that the read gains need. */
enum { FOUR = 4, MOST_ROWS = (2 + FOUR) * FOUR, READ_PACKETS = 2, PACKETS = 9 };

/* A launch has this many tags, and its number lies above these bits of the clock. */
enum { LAUNCH_TAGS = 8, CLOCK_BITS = 16 };

LT_DEVICE void store_packet(lt_cuda_packet *to, uint4 packet) {
    asm volatile("{ .reg .b64 low, high; .reg .b128 all; mov.b64 low, {%1, %2}; mov.b64 high, {%3, %4};"
                 "mov.b128 all, {low, high}; st.relaxed.gpu.global.b128 [%0], all; }" ::"l"(to),
                 "r"(packet.x), "r"(packet.y), "r"(packet.z), "r"(packet.w)
                 : "memory");
}

LT_DEVICE uint4 load_packet(const lt_cuda_packet *from) {
    uint4 packet;
    asm volatile("{ .reg .b64 low, high; .reg .b128 all; ld.relaxed.gpu.global.b128 all, [%4];"
                 "mov.b128 {low, high}, all; mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }"
                 : "=r"(packet.x), "=r"(packet.y), "=r"(packet.z), "=r"(packet.w)
                 : "l"(from)
                 : "memory");
    return packet;
}

/* One thread of each block calls this, before the block lets the next launch start. Together they move the
 * clock on by one launch, whose number they get. */
LT_DEVICE uint32_t take_launch_number(lt_cuda_mailboxes *mailboxes) {
    unsigned step = blockIdx.x || blockIdx.y ? 1 : (1 << CLOCK_BITS) + 1 - gridDim.x * gridDim.y;
    return (uint32_t)(atomicAdd(&mailboxes->clock, step) >> CLOCK_BITS);
}

/* For a launch that takes no number, before it lets the next one start. */
LT_DEVICE uint32_t last_launch_number(const lt_cuda_mailboxes *mailboxes) {
    return (uint32_t)(__ldcg(&mailboxes->clock) >> CLOCK_BITS) - 1;
}

/* Never zero. */
LT_DEVICE uint32_t tag_of(uint32_t launch, unsigned turn) {
    return (2 * launch + 1) * LAUNCH_TAGS + turn % LAUNCH_TAGS;
}

/* A warp has one slice's part of the sums, with the squares in lane 0 and row r in lane 1 + r. */
struct sum_packer {
    uint4 packet;

    __device__ explicit sum_packer(float sum) {
        packet = {__float_as_uint(sum), __float_as_uint(__shfl_down_sync(LT_ALL_LANES, sum, 1)),
                  __float_as_uint(__shfl_down_sync(LT_ALL_LANES, sum, 2))};
    }

    /* Where the lane's packet goes among a token's [slices][count]; NULL if it has none. */
    LT_DEVICE lt_cuda_packet *place(lt_cuda_packet *packets, unsigned count) {
        unsigned lane = threadIdx.x % LT_WARP;
        return lane % 3 == 0 && lane < 3 * count ? packets + blockIdx.x * count + lane / 3 : nullptr;
    }

    __device__ void send(lt_cuda_packet *to, uint32_t tag) const {
        if (to)
            store_packet(to, {packet.x, packet.y, packet.z, tag});
    }
};

/* A warp adds up the first COUNT of a token's [slices][PITCH] packets. */
template <int COUNT, int PITCH> struct sum_reader {
    static constexpr int WAYS = LT_WARP / COUNT,
                         LOADS = COUNT == PACKETS ? 14 : 3; /* in flight in each lane */
    const lt_cuda_packet *from;
    int slices; /* from the lane's first on */

    __device__ sum_reader(const lt_cuda_packet *packets, int all) {
        unsigned lane = threadIdx.x % LT_WARP, way = lane / COUNT;
        from = packets + way * PITCH + lane % COUNT, slices = way < WAYS ? all - way : 0;
    }

    /* Waits for the tag. Lane r gets row r's sum, and `squares` theirs. */
    __device__ __forceinline__ float add_up(int all, uint32_t tag, float &squares) const {
        float sums[3] = {};
#pragma unroll 1
        for (int first = 0; first < all;) {
            uint4 got[LOADS];
            bool missing = false;
#pragma unroll
            for (int i = 0; i < LOADS; i++)
                got[i] = first + i * WAYS < slices ? load_packet(from + (first + i * WAYS) * PITCH)
                                                   : uint4{0, 0, 0, tag};
#pragma unroll
            for (const uint4 &packet : got)
                missing |= packet.w != tag;
            if (__any_sync(LT_ALL_LANES, missing))
                continue;
#pragma unroll
            for (const uint4 &packet : got) {
                sums[0] += __uint_as_float(packet.x);
                sums[1] += __uint_as_float(packet.y);
                sums[2] += __uint_as_float(packet.z);
            }
            first += WAYS * LOADS;
        }
#pragma unroll
        for (float &sum : sums) {
            if constexpr (WAYS == 3)
                sum += __shfl_down_sync(LT_ALL_LANES, sum, COUNT) +
                       __shfl_down_sync(LT_ALL_LANES, sum, 2 * COUNT);
            else
#pragma unroll
                for (int distance = COUNT; distance < LT_WARP; distance *= 2)
                    sum += __shfl_xor_sync(LT_ALL_LANES, sum, distance);
        }
        unsigned index = threadIdx.x % LT_WARP + 1;
        float own = 0;
        squares = __shfl_sync(LT_ALL_LANES, sums[0], 0);
#pragma unroll
        for (int i = 0; i < 3; i++) {
            float sum = __shfl_sync(LT_ALL_LANES, sums[i], index / 3);
            own = index % 3 == i ? sum : own;
        }
        return own;
    }
};

LT_DEVICE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* lt_stream_gain for the lane's row, with all that is a weight fetched early. */
struct row_gain {
    float scale = 0, bias = 0, inverse_columns;

    __device__ explicit row_gain(const lt_hyper_connection &mixer)
        : inverse_columns(reciprocal(mixer.weight.columns)) {
        int row = threadIdx.x % LT_WARP;
        if (row < mixer.weight.rows)
            scale = mixer.gains[min(row / FOUR, 2)], bias = mixer.bias[row];
    }

    __device__ float logit(const lt_hyper_connection &mixer, float sum, float squares) const {
        return fmaf(sum * rsqrtf(fmaf(squares, inverse_columns, mixer.norm_epsilon)), scale, bias);
    }

    LT_DEVICE float sigmoid(float logit) {
        return reciprocal(1 + lt_fast_exp2(-logit * (float)M_LOG2E));
    }

    __device__ float for_reading(const lt_hyper_connection &mixer, float sum, float squares) const {
        return sigmoid(logit(mixer, sum, squares)) + mixer.floor;
    }
};

/* Lanes 8 to 23 have the logits of C, and get C. After the softmax every lane has the whole matrix, which
 * stays as it is: a step only changes what its rows, or its columns, are divided by. */
LT_DEVICE float sinkhorn(const lt_hyper_connection &mixer, float logit) {
    int lane = threadIdx.x % LT_WARP;
    float power = __expf(logit - lt_warp_max(logit, FOUR));
    float own = __fdividef(power, lt_warp_sum(power, FOUR)) + mixer.floor, x[FOUR][FOUR];
    float divisors[2][FOUR] = {{1, 1, 1, 1}, {1, 1, 1, 1}}, factors[2][FOUR] = {{1, 1, 1, 1}};
#pragma unroll
    for (int i = 0; i < FOUR * FOUR; i++)
        x[i / FOUR][i % FOUR] = __shfl_sync(LT_ALL_LANES, own, 2 * FOUR + i);
    auto normalize = [&](int columns) {
#pragma unroll
        for (int line = 0; line < FOUR; line++) {
            float &divisor = divisors[columns][line];
            divisor *= mixer.floor;
#pragma unroll
            for (int i = 0; i < FOUR; i++)
                divisor += (columns ? x[i][line] : x[line][i]) * factors[!columns][i];
            factors[columns][line] = reciprocal(divisor);
        }
    };
    normalize(1);
#pragma unroll 1
    for (int iteration = 1; iteration < mixer.sinkhorn_iterations; iteration++) {
        normalize(0);
        normalize(1);
    }
    auto pick = [](const float(&four)[FOUR], int i) {
        return i & 2 ? (i & 1 ? four[3] : four[2]) : (i & 1 ? four[1] : four[0]);
    };
    return own * pick(factors[0], lane / FOUR + 2) * pick(factors[1], lane);
}

/* What a call leaves for later ones. A warp has a token's: the read gains and then the write gains, a lane
 * each.
 */
struct later_gains {
    lt_hyper_connection mixer; /* without rows if there are none */
    float *write_gains, *read_gains;

    __device__ __forceinline__ float make(const row_gain &own, const lt_cuda_packet *packets, int slices,
                                          uint32_t tag) const {
        int row = threadIdx.x % LT_WARP;
        float squares, sum = sum_reader<PACKETS, PACKETS>(packets, slices).add_up(slices, tag, squares);
        float logit = own.logit(mixer, sum, squares), gate = own.sigmoid(logit);
        float element = mixer.weight.rows > 2 * FOUR ? sinkhorn(mixer, logit) : 0;
        return row < FOUR       ? gate + mixer.floor
               : row < 2 * FOUR ? mixer.magnitude * gate + (mixer.sinkhorn_iterations ? 0 : mixer.floor)
                                : element;
    }

    __device__ void store(int token, float gain) const {
        int row = threadIdx.x % LT_WARP;
        if (row < FOUR && read_gains)
            read_gains[token * FOUR + row] = gain;
        if (row >= FOUR && row < mixer.weight.rows)
            write_gains[token * lt_write_gain_count(FOUR, mixer.sinkhorn_iterations) + row - FOUR] = gain;
    }
};

static inline later_gains later_gains_of(const lt_hyper_connection_args &args) {
    return {args.mixer, args.write_gains, args.later_read_gains};
}

#endif
