/* The compressor (kernels/compressor.h), for any kernel that has threads to spare. A team of four warps takes
 * one token of one part, and each thread four neighbouring channels. */
#ifndef LT_KERNELS_CUDA_INDEXER_COMPRESSOR_CUH
#define LT_KERNELS_CUDA_INDEXER_COMPRESSOR_CUH

#include "kernels/compressor.h"
#include "kernels/cuda/common.cuh"

enum { LT_COMPRESSOR_THREADS = LT_MAX_COMPRESSED_WIDTH / 4 };

struct lt_compressor_memory {
    float4 exchange[LT_COMPRESSOR_THREADS];
    float4 of_warps[2]; /* sums of squares, and largest magnitudes */
};

namespace lt_compression {

struct __align__(16) quad {
    float at[4];
};

#define LT_FOR_QUAD(i) _Pragma("unroll") for (int i = 0; i < 4; i++)

LT_DEVICE quad all(float value) {
    return {{value, value, value, value}};
}

LT_DEVICE const char *address_of(const lt_rows &rows, int t, int column) {
    return (const char *)rows.data + ((t * rows.stride + column) << (rows.dtype == LT_F32 ? 2 : 1));
}

LT_DEVICE quad load(const lt_rows &rows, int t, int column) {
    const char *from = address_of(rows, t, column);
    if (rows.dtype == LT_F32)
        return *(const quad *)from;
    uint2 words = *(const uint2 *)from;
    float2 low = lt_unpack_bf16(words.x), high = lt_unpack_bf16(words.y);
    return {{low.x, low.y, high.x, high.y}};
}

/* Returns the values as they are stored. */
LT_DEVICE quad store(void *to, lt_dtype dtype, quad values) {
    if (dtype == LT_F32)
        return *(quad *)to = values;
    uint2 words = {lt_pack_bf16(values.at[0], values.at[1]), lt_pack_bf16(values.at[2], values.at[3])};
    *(uint2 *)to = words;
    float2 low = lt_unpack_bf16(words.x), high = lt_unpack_bf16(words.y);
    return {{low.x, low.y, high.x, high.y}};
}

struct running_softmax {
    quad largest = all(-INFINITY), total = {}, sum = {};

    /* As lt_join_softmax. */
    __device__ __forceinline__ void join(const lt_compress_part &part, int t, int member, int column) {
        const float *bias = part.compressor.bias;
        quad logits = load(part.gates, t, column), values = load(part.values, t, column);
        quad added =
            bias ? *(const quad *)(bias + (member * part.cache.width << part.compressor.overlap) + column)
                 : quad{};
        LT_FOR_QUAD(i) {
            float logit = logits.at[i] + added.at[i];
            float lesser = lt_fast_exp2(-fabsf(logit - largest.at[i]) * (float)M_LOG2E);
            bool leads = logit > largest.at[i];
            float kept = leads ? lesser : 1, weight = leads ? 1 : lesser;
            total.at[i] = fmaf(total.at[i], kept, weight);
            sum.at[i] = fmaf(sum.at[i], kept, weight * values.at[i]);
            largest.at[i] = fmaxf(largest.at[i], logit);
        }
    }
};

/* Four channels of lt_compressor_state. */
struct state {
    running_softmax open, next;
    quad finished = {};

    template <bool SAVES>
    __device__ __forceinline__ void move(const lt_compress_part &part, int slot, int channel) {
        quad *members[] = {&open.largest, &open.total, &open.sum, &next.largest,
                           &next.total,   &next.sum,   &finished};
        int arrays = lt_compressor_state_arrays(&part.compressor);
#pragma unroll
        for (int i = 0; i < LT_COMPRESSOR_STATE_FLOATS; i++) {
            if (i >= arrays)
                break;
            quad *kept = (quad *)lt_state_at(&part.states, slot, 4 * (i * part.cache.width + channel));
            if (SAVES)
                *kept = *members[i];
            else
                *members[i] = *kept;
        }
    }
};

/* lt_compress_channel. The state that it starts from is an earlier pass's, so it is read before the wait. */
LT_DEVICE quad pool(const lt_batch_arrays &batch, const lt_compress_part &part, int s, int t, int channel) {
    constexpr int AHEAD = 8; /* tokens that are asked for early */
    const lt_compressor &compressor = part.compressor;
    int size = compressor.pools.size, last = batch.positions[t] - compressor.pools.shift;
    int earlier = (last & (size - 1)) + (compressor.overlap || compressor.pools.shift ? size : 0);
    int in_step = t - batch.query_starts[s], resume_slot = batch.resume_slots[s],
        save_slot = batch.save_slots[t];
    int own_column = compressor.overlap * part.cache.width + channel,
        oldest = min(min(earlier, in_step), last);
    auto prefetch = [](const void *address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); };
    auto prefetch_token = [&](int age) {
        int column = age > (last & (size - 1)) ? channel : own_column;
        prefetch(address_of(part.gates, t - age, column));
        prefetch(address_of(part.values, t - age, column));
    };
    state sums;
    if (earlier > in_step && resume_slot >= 0)
        sums.move<false>(part, resume_slot, channel);
    if (save_slot >= 0)
        prefetch(part.states.slot_pages + (int64_t)save_slot * part.states.pages_per_slot +
                 part.states.offset / part.states.page_payload);
    if (compressor.bias) {
        const float *bias = compressor.bias + ((last & (size - 1)) * part.cache.width << compressor.overlap);
        prefetch(bias + channel);
        prefetch(bias + own_column);
    }
    lt_wait_for_inputs();
#pragma unroll 1
    for (int age = oldest - 1; age >= max(oldest - AHEAD + 1, 0); age--)
        prefetch_token(age);
#pragma unroll 1
    for (int age = oldest; age >= 0; age--) {
        int member = (last - age) & (size - 1);
        bool in_own_row = age <= (last & (size - 1));
        if (age >= AHEAD)
            prefetch_token(age - AHEAD);
        if (in_own_row || !compressor.overlap)
            sums.open.join(part, t - age, member, own_column);
        if (compressor.overlap && (!in_own_row || save_slot >= 0))
            sums.next.join(part, t - age, member, channel);
        if (member == size - 1) {
            LT_FOR_QUAD(i) sums.finished.at[i] = __fdividef(sums.open.sum.at[i], sums.open.total.at[i]);
            sums.open = sums.next;
            sums.next = {};
        }
    }
    if (save_slot >= 0)
        sums.move<true>(part, save_slot, channel);
    return sums.finished;
}

/* What all of a team call together. Threads past the row's end have zeros. */
struct team {
    lt_compressor_memory &memory;
    int barrier, rank = threadIdx.x % LT_COMPRESSOR_THREADS;

    __device__ void sync() const {
        asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"((int)LT_COMPRESSOR_THREADS) : "memory");
    }

    __device__ float4 of_warps(int which, float own) const {
        ((float *)&memory.of_warps[which])[rank / LT_WARP] = own;
        sync();
        return memory.of_warps[which];
    }

    __device__ float inverse_rms(quad v, int width, float epsilon) const {
        float4 sums = of_warps(0, lt_warp_sum((v.at[0] * v.at[0] + v.at[1] * v.at[1]) +
                                              (v.at[2] * v.at[2] + v.at[3] * v.at[3])));
        return rsqrtf(__fdividef((sums.x + sums.y) + (sums.z + sums.w), width) + epsilon);
    }

    __device__ quad hadamard(quad v, int width) const {
        float a = v.at[0] + v.at[1], b = v.at[0] - v.at[1], c = v.at[2] + v.at[3], d = v.at[2] - v.at[3];
        v = {{a + c, b + d, a - c, b - d}};
#pragma unroll 1
        for (int distance = 1; 4 * distance < width; distance *= 2) {
            quad other;
            LT_FOR_QUAD(i) other.at[i] = __shfl_xor_sync(LT_ALL_LANES, v.at[i], distance % LT_WARP);
            if (distance >= LT_WARP) {
                sync();
                ((quad *)memory.exchange)[rank] = v;
                sync();
                other = ((const quad *)memory.exchange)[rank ^ distance];
            }
            LT_FOR_QUAD(i) v.at[i] = rank & distance ? other.at[i] - v.at[i] : v.at[i] + other.at[i];
        }
        float scale = 1 / sqrtf((float)width);
        LT_FOR_QUAD(i) v.at[i] *= scale;
        return v;
    }

    LT_DEVICE float largest_magnitude(quad v) {
        return fmaxf(fmaxf(fmaxf(fabsf(v.at[0]), fabsf(v.at[1])), fmaxf(fabsf(v.at[2]), fabsf(v.at[3]))), 0);
    }

    LT_DEVICE uint32_t to_e4m3(quad v) {
        uint32_t codes = 0;
#if __CUDA_ARCH__ >= 890
        asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; "
            "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
            : "=r"(codes)
            : "f"(v.at[0]), "f"(v.at[1]), "f"(v.at[2]), "f"(v.at[3]));
#else
        LT_FOR_QUAD(i) codes |= (uint32_t)lt_to_e4m3(v.at[i]) << 8 * i;
#endif
        return codes;
    }

    /* `scales` is where the row's are. */
    __device__ void store_narrow(const lt_paged_rows &cache, char *bytes, uint8_t *scales, quad v) const {
        int channel = 4 * rank, group = lt_narrow_group(cache.format), coded = lt_narrow_codes(&cache);
        int shift = __ffs(group) - 1;
        float largest = lt_warp_max(largest_magnitude(v), 4);
#pragma unroll
        for (int distance = 4; distance < 16; distance *= 2) {
            float other = __shfl_xor_sync(LT_ALL_LANES, largest, distance);
            largest = 4 * distance < group ? fmaxf(largest, other) : largest;
        }
        if (rank >= coded >> shift && rank < ((coded >> shift) + 3 & ~3))
            scales[rank] = 0;
        if (channel >= coded) {
            if (channel < cache.width)
                store(bytes + 2 * channel - coded, LT_BF16, v);
            return;
        }
        uint8_t scale = lt_narrow_scale_byte(cache.format, largest);
        if (!(channel & (group - 1)))
            scales[channel >> shift] = scale;
        if (cache.format == LT_ROWS_NVFP4)
            LT_FOR_QUAD(i) v.at[i] /= lt_from_e4m3(scale);
        else
            LT_FOR_QUAD(i) v.at[i] *= lt_from_e8m0((uint8_t)(254 - scale));
        if (!lt_has_four_bits(cache.format)) {
            ((uint32_t *)bytes)[rank] = to_e4m3(v);
            return;
        }
        unsigned codes = 0;
        LT_FOR_QUAD(i) codes |= lt_to_e2m1(v.at[i]) << 4 * i;
        ((uint16_t *)bytes)[rank] = (uint16_t)codes;
    }

    __device__ void store_row(const lt_paged_rows &cache, char *bytes, uint8_t *scales, quad v) const {
        bool exists = 4 * rank < cache.width;
        if (lt_is_narrow(cache.format))
            return store_narrow(cache, bytes, scales, v);
        if (cache.format == LT_ROWS_PLAIN) {
            if (exists)
                store(bytes + 4 * rank * lt_dtype_bytes(cache.dtype), cache.dtype, v);
            return;
        }
        float4 largest = of_warps(1, lt_warp_max(largest_magnitude(v)));
        float scale = lt_key_scale(fmaxf(fmaxf(largest.x, largest.y), fmaxf(largest.z, largest.w)));
        LT_FOR_QUAD(i) v.at[i] /= scale;
        if (exists)
            ((uint32_t *)bytes)[rank] = to_e4m3(v);
        if (rank == 0)
            *(float *)scales = scale;
    }
};

} // namespace lt_compression

/* An aligned run of LT_COMPRESSOR_THREADS calls this, with `memory` and a named barrier of its own, before it
 * has waited for its inputs. */
LT_DEVICE void lt_compress_token(const lt_compress_args &args, const lt_compress_part &part, int t,
                                 lt_compressor_memory &memory, int barrier) {
    using namespace lt_compression;
    const lt_compressor &compressor = part.compressor;
    const team team = {memory, barrier};
    int width = part.cache.width, channel = 4 * team.rank;
    bool saves = lt_saves_compressor_state(&args, &part, t), exists = channel < width;
    if (!compressor.pools.shift && part.slots[t] < 0 && !saves)
        return lt_wait_for_inputs();
    int s = part.gates.data ? lt_sequence_of_token(args.batch.query_starts, args.sequences, t) : 0;
    int32_t slot = lt_compressed_slot(&args, &part, s, t);
    quad gains =
        exists && compressor.norm.weight ? *(const quad *)(compressor.norm.weight + channel) : quad{};
    float sines[2] = {}, cosines[2] = {1, 1};
#pragma unroll
    for (int i = 0, pair = (channel - (width - compressor.rope_dim)) / 2; i < 2; i++, pair++)
        if (exists && pair >= 0 && slot >= 0)
            sincosf((float)(args.batch.positions[t] & -compressor.pools.size) * compressor.frequencies[pair],
                    &sines[i], &cosines[i]);
    quad row = {};
    if (exists && part.gates.data && (slot >= 0 || saves))
        row = pool(args.batch, part, s, t, channel);
    lt_wait_for_inputs();
    if (slot < 0)
        return;
    if (exists && !part.gates.data)
        row = load(part.values, t, channel);
    if (compressor.norm.weight) {
        float scale = team.inverse_rms(row, width, compressor.norm.epsilon);
        LT_FOR_QUAD(i) row.at[i] = row.at[i] * scale * gains.at[i];
    }
    if (part.normalized.data && exists)
        row = store((void *)address_of(part.normalized, t, channel), part.normalized.dtype, row);
    if (channel + 4 > width - compressor.rope_dim && compressor.rope_dim)
        row = {{row.at[0] * cosines[0] - row.at[1] * sines[0], row.at[1] * cosines[0] + row.at[0] * sines[0],
                row.at[2] * cosines[1] - row.at[3] * sines[1],
                row.at[3] * cosines[1] + row.at[2] * sines[1]}};
    if (compressor.hadamard)
        row = team.hadamard(row, width);
    int page = slot >> (__ffs(part.cache.page_size) - 1), in_page = slot & (part.cache.page_size - 1);
    team.store_row(part.cache, (char *)lt_paged_row(&part.cache, page, in_page),
                   lt_is_narrow(part.cache.format) ? lt_narrow_scales(&part.cache, page, in_page)
                                                   : (uint8_t *)lt_key_scale_at(&part.cache, page, in_page),
                   row);
}

#undef LT_FOR_QUAD
#endif
