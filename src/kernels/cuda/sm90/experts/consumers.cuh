/* The consumers of Hopper's feed-forward kernel. Weights are the operand that the tensor cores take from
 * registers, so a run of few tokens costs them little. Each warp has 16 rows of two row blocks, and all of
 * the run's tokens. */
#ifndef LT_KERNELS_CUDA_SM90_EXPERTS_CONSUMERS_CUH
#define LT_KERNELS_CUDA_SM90_EXPERTS_CONSUMERS_CUH

#include "kernels/cuda/sm90/experts/shared.cuh"

/* With g = lane / 4 and c = 2 * (lane % 4), element 4j + i of a row block is row g + 8 * (i / 2) of the
 * warp's 16, and token 8j + c + i % 2. */
typedef float tile_sums[2][MAX_RUN_LENGTH / 2];

/* The sums of eight tokens: elements 4j to 4j + 3 of both row blocks. */
struct token_sums {
    float values[8];
};

/* Calls visit(j, token_sums) for each eight of the run's tokens. */
template <int SUMS, typename Visit>
LT_DEVICE void for_each_eight(const float (&sums)[2][SUMS], int count, Visit visit) {
#pragma unroll
    for (int j = 0; j < SUMS / 4; j++) {
        if (8 * j >= count)
            break;
        const float *first = sums[0] + 4 * j, *second = sums[1] + 4 * j;
        visit(j, token_sums{
                     {first[0], first[1], first[2], first[3], second[0], second[1], second[2], second[3]}});
    }
}

/* Activates a GATE_UP tile's sums, and writes them where DOWN reads them. */
struct inner_writer {
    lt_bf16 *to;
    int width, count;
    float limit;
    lt_situ situ;

    __device__ __forceinline__ inner_writer(const layer &job, const work_item &item, int tile, int warp)
        : width(job.gemms[GATE_UP][item.of].row_blocks * BLOCK_ROWS), limit(job.limits[item.of]),
          situ(job.situ) {
        int lane = threadIdx.x % LT_WARP, row = tile * TILE_ROWS / 2 + warp * 16 + lane / 4;
        to = job.inner[item.of] + (int64_t)(item.first + lane % 4 * 2) * width + row;
        count = row < width ? item.count - lane % 4 * 2 : 0;
    }

    __device__ __forceinline__ void operator()(int j, token_sums sums) const {
        lt_activate<4>(limit, situ, sums.values);
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (8 * j + i % 2 < count)
                to[(8 * j + i % 2) * width + i / 2 * 8] = lt_round_to_bf16(sums.values[i]);
    }
};

LT_DEVICE lt_bf16 *output_row(const layer &job, int tile, int row) {
    return job.outputs + ((int64_t)tile * (job.routing.pairs + job.tokens) + row) * TILE_ROWS;
}

/* Writes a DOWN tile's sums for COMBINE. A thread's four rows of a token lie side by side. */
struct output_writer {
    uint2 *to;
    int count;

    __device__ __forceinline__ output_writer(const layer &job, const work_item &item, int tile, int warp) {
        int lane = threadIdx.x % LT_WARP, first = item.first + (item.of == SHARED ? job.routing.pairs : 0);
        to = (uint2 *)output_row(job, tile, first + lane % 4 * 2) + warp * 8 + lane / 4;
        count = item.count - lane % 4 * 2;
    }

    __device__ __forceinline__ void next_tile(const layer &job) {
        to += (job.routing.pairs + job.tokens) * (TILE_ROWS / 4);
    }

    __device__ __forceinline__ void operator()(int j, token_sums sums) const {
        const float *v = sums.values;
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (8 * j + i < count)
                to[(8 * j + i) * (TILE_ROWS / 4)] = {lt_pack_bf16(v[i], v[i + 2]),
                                                     lt_pack_bf16(v[i + 4], v[i + 6])};
    }
};

/* Sums a tile's first TOKENS tokens, one step. A strip is dequantised while the tensor cores work on the
 * last, and during the first they work for the other warpgroup. No wgmma is pending from one step to the
 * next, or ptxas 13.0 would set registers aside for each instance of the loop, and run out.
 *
 * `last_block` is 0 if the step lacks its second block, which then repeats the first and meets zeros. */
template <weight_format FORMAT, int TOKENS>
LT_DEVICE void sum_step(float (&sums)[2][TOKENS / 2], const char *stage, stage_layout layout, int slot,
                        int last_block, int group_shift) {
    constexpr int BLOCKS = step_blocks(FORMAT), STRIPS = BLOCKS * BLOCK_COLUMNS / STRIP_COLUMNS;
    block_reader<FORMAT> readers[BLOCKS][2];
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; i++)
        readers[i / 2][i % 2].read(stage + layout.codes + (slot + i % 2) * step_code_bytes(FORMAT),
                                   stage + layout.scales + (slot + i % 2) * step_scale_bytes(FORMAT),
                                   i / 2 * last_block, group_shift);
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++) {
        uint32_t a[2][2][4], inputs = lt_shared_address(stage) + strip / 2 * layout.input_bytes;
        readers[strip / 2][0].dequantize(a[0], strip % 2);
        readers[strip / 2][1].dequantize(a[1], strip % 2);
        if constexpr (TOKENS == 8) {
            uint32_t b[4], lane = threadIdx.x % LT_WARP;
            lt_load_matrices(b, inputs +
                                    (lt_swizzle(lane % 8 * LT_LINE_BYTES + lane / 8 * 16) ^ strip % 2 * 64));
#pragma unroll
            for (int i = 0; i < 4; i++)
                lt_mma(sums[i % 2], a[i % 2][i / 2], b[i / 2 * 2], b[i / 2 * 2 + 1]);
        } else {
            lt_wgmma_begin();
#pragma unroll
            for (int i = 0; i < 4; i++)
                lt_wgmma<LT_B_N_BY_K>(
                    sums[i % 2], a[i % 2][i / 2],
                    lt_matrix_at(lt_matrix(inputs, LT_ATOM_BYTES), (strip % 2 * 2 + i / 2) * 32), true);
            lt_wgmma_commit();
            if (strip == STRIPS - 1)
                lt_wgmma_wait<0>();
            else if (strip && TOKENS > 32) /* which frees registers */
                lt_wgmma_wait<1>();
        }
    }
}

/* Works through an item. DOWN's tiles are many and short, so this writes them itself unless they are split.
 * Other items have one tile, whose sums it leaves in `results`, and then returns true. */
template <weight_format FORMAT, int TOKENS>
LT_DEVICE bool sum_item(const layer &job, control &shared, const work_item &item, const gemm &product,
                        int warp, ring_place &ring, tile_sums &results) {
    stage_layout layout(FORMAT, job.run_length);
    int slot = warp / LT_WARPGROUP_WARPS * 2, group_shift = product.group_shift;
    int first_step = lt_uniform(item.first_step), end_step = lt_uniform(item.end_step);
    int whole_steps = product.column_blocks / 2, tiles = lt_uniform(item.end_tile - item.first_tile);
    bool writes = lt_uniform(item.kind == DOWN && item.splits == 1);
    output_writer write(job, item, item.first_tile, warp);
    float gains[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
        gains[i] =
            (FORMAT == NVFP4 ? nvfp4_matrix_scale(product.scales[i], product.scale_bytes, item.expert) : 1) *
            gain_of(FORMAT);
#pragma unroll 1
    for (;; write.next_tile(job)) {
        float sums[2][TOKENS / 2] = {};
#pragma unroll 1
        for (int step = first_step; step < end_step; step++, ring.advance(job)) {
            lt_wait(&shared.full[ring.index], ring.parity);
            if (TOKENS > 8)
                lt_fence_async();
            sum_step<FORMAT, TOKENS>(sums, ring.stage(job), layout, slot, FORMAT == FP8 || step < whole_steps,
                                     group_shift);
            __syncwarp();
            if (threadIdx.x % LT_WARP == 0)
                lt_arrive(&shared.empty[ring.index]);
        }
        lt_pin(sums[0]);
        lt_pin(sums[1]);
#pragma unroll
        for (int i = 0; i < TOKENS; i++)
            sums[i % 2][i / 2] *= gains[i % 2];
        if (!writes) {
#pragma unroll
            for (int i = 0; i < MAX_RUN_LENGTH; i++)
                results[i % 2][i / 2] = i < TOKENS ? sums[i % 2][i / 2] : 0;
            return true;
        }
        for_each_eight(sums, TOKENS, write);
        if (--tiles == 0)
            return false;
    }
}

/* The tensor cores take time by the token. Two planes take long to arrive, so fewer widths serve them. */
template <weight_format FORMAT, typename... Arguments>
LT_DEVICE bool sum_run(int count, Arguments &...arguments) {
    if (count <= 8)
        return sum_item<FORMAT, 8>(arguments...);
    if (planes_of(FORMAT) == 1 && count <= 32)
        return sum_item<FORMAT, 32>(arguments...);
    if (count <= 64)
        return sum_item<FORMAT, 64>(arguments...);
    if (planes_of(FORMAT) == 1 && count <= 96)
        return sum_item<FORMAT, 96>(arguments...);
    return sum_item<FORMAT, 128>(arguments...);
}

/* with_format's lambda would be too large to be inlined. */
template <typename... Arguments>
LT_DEVICE bool sum_format(weight_format format, int count, Arguments &...arguments) {
    return format == INT4              ? sum_run<INT4>(count, arguments...)
           : format == FP8             ? sum_run<FP8>(count, arguments...)
           : format == BF16            ? sum_run<BF16>(count, arguments...)
           : format == MXFP4           ? sum_run<MXFP4>(count, arguments...)
           : format == NVFP4           ? sum_run<NVFP4>(count, arguments...)
           : format == INT8            ? sum_run<INT8>(count, arguments...)
           : format == FP8_BF16_SCALES ? sum_run<FP8_BF16_SCALES>(count, arguments...)
           : format == FP8_FP32_SCALES ? sum_run<FP8_FP32_SCALES>(count, arguments...)
           : format == MXFP8           ? sum_run<MXFP8>(count, arguments...)
                                       : sum_run<INT4_WITH_ZERO_POINTS>(count, arguments...);
}

/* Each warp leaves its split's sums in the partial buffer. The last to arrive of those with the same rows
 * adds them up in the order of the splits, and passes them to `write`. */
template <typename Write>
LT_DEVICE void reduce_splits(const layer &job, const work_item &item, int warp, const tile_sums &sums,
                             Write write) {
    constexpr int IN_FLIGHT = 8;
    int lane = threadIdx.x % LT_WARP, splits = item.splits, slot_size = job.slot_tokens * TILE_ROWS / 4;
    float4 *partials = job.gemms[item.kind][item.of].partials + item.split_tile * splits * slot_size +
                       warp * (slot_size / CONSUMER_WARPS) + lane;
    float4 *own = partials + item.split * slot_size;
    int count = item.count - lane % 4 * 2;
    for_each_eight(sums, item.count, [&](int j, token_sums eight) {
        const float *v = eight.values;
        if (8 * j < count) {
            own[2 * j * LT_WARP] = {v[0], v[1], v[2], v[3]};
            own[(2 * j + 1) * LT_WARP] = {v[4], v[5], v[6], v[7]};
        }
    });
    __syncwarp();
    unsigned before = 0;
    if (lane == 0)
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(before)
                     : "l"(&job.counts->split_arrivals[item.kind][item.of][item.split_tile][warp]),
                       "r"(splits - 1)
                     : "memory");
    __syncwarp();
    if (lt_uniform(before) != splits - 1)
        return;
#pragma unroll 1
    for (int j = 0; 8 * j < count; j++) {
        token_sums total = {};
#pragma unroll 1
        for (int first = 0; first < splits; first += IN_FLIGHT) {
            float4 loaded[IN_FLIGHT][2] = {};
#pragma unroll
            for (int i = 0; i < 2 * IN_FLIGHT; i++)
                if (first + i / 2 < splits)
                    loaded[i / 2][i % 2] =
                        __ldcg(partials + (first + i / 2) * slot_size + (2 * j + i % 2) * LT_WARP);
#pragma unroll
            for (int i = 0; i < 2 * IN_FLIGHT; i++) {
                float *v = total.values + i % 2 * 4;
                float4 part = loaded[i / 2][i % 2];
                v[0] += part.x, v[1] += part.y, v[2] += part.z, v[3] += part.w;
            }
        }
        write(j, total);
    }
    __syncwarp();
}

LT_DEVICE void multiply(const layer &job, control &shared, const work_item &item, int warp,
                        ring_place &ring) {
    const gemm &product = job.gemms[lt_uniform(item.kind)][lt_uniform(item.of)];
    int count = lt_uniform(item.count);
    tile_sums sums;
    bool unwritten = sum_format(product.format, count, job, shared, item, product, warp, ring, sums);
    if (!unwritten)
        return;
    if (lt_uniform(item.splits) == 1)
        return for_each_eight(sums, item.count, inner_writer(job, item, item.first_tile, warp));
    reduce_splits(job, item, warp, sums, [&](int j, token_sums total) {
        if (item.kind == DOWN)
            output_writer(job, item, item.first_tile, warp)(j, total);
        else
            inner_writer(job, item, item.first_tile, warp)(j, total);
    });
}

/* Lane j looks after a token's choice j: its row of layer.outputs, or -1, and its top-k weight. */
struct choice {
    int row;
    float weight;
};

LT_DEVICE choice choice_of(const layer &job, const control &shared, int token) {
    int lane = threadIdx.x % LT_WARP, pair = token * job.chosen + lane;
    return lane < job.chosen ? choice{shared.sorted.places[pair], __ldcg(job.topk_weights + pair)}
                             : choice{-1};
}

/* Adds a token's sums in up to COMBINED_TILES tiles to the output. The shared expert's row comes first. */
LT_DEVICE void combine_token(const layer &job, int token, int first_tile, int tiles, choice own) {
    constexpr int IN_FLIGHT = 9;
    int lane = threadIdx.x % LT_WARP;
    float sums[COMBINED_TILES][8] = {};
#pragma unroll 1
    for (int first = job.shared_runs ? -1 : 0; first < job.chosen; first += IN_FLIGHT) {
        uint4 loaded[IN_FLIGHT][COMBINED_TILES] = {};
        int rows[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            int j = first + i, routed = __shfl_sync(LT_ALL_LANES, own.row, j);
            rows[i] = j < 0 ? job.routing.pairs + token : j < job.chosen ? routed : -1;
#pragma unroll
            for (int t = 0; t < COMBINED_TILES; t++)
                if (rows[i] >= 0 && t < tiles)
                    loaded[i][t] = __ldcg((const uint4 *)output_row(job, first_tile + t, rows[i]) + lane);
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            float routed = __shfl_sync(LT_ALL_LANES, own.weight, first + i);
            float weight = first + i < 0 ? 1 : rows[i] >= 0 ? routed : 0;
#pragma unroll
            for (int t = 0; t < COMBINED_TILES; t++) {
                const uint32_t words[] = {loaded[i][t].x, loaded[i][t].y, loaded[i][t].z, loaded[i][t].w};
#pragma unroll
                for (int w = 0; w < 4; w++) {
                    sums[t][2 * w] += weight * lt_unpack_bf16(words[w]).x;
                    sums[t][2 * w + 1] += weight * lt_unpack_bf16(words[w]).y;
                }
            }
        }
        if (job.discards) {
            __syncwarp();
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                if (rows[i] >= 0 && lane / 4 < tiles)
                    lt_discard_line(output_row(job, first_tile + lane / 4, rows[i]) +
                                    lane % 4 * LT_LINE_COLUMNS);
        }
    }
    /* The lane has rows g and g + 1 of warp lane / 4, as output_writer left them. */
    int hidden = LT_MAX(job.gemms[DOWN][SHARED].row_blocks, job.gemms[DOWN][ROUTED].row_blocks) * BLOCK_ROWS;
    int column = first_tile * TILE_ROWS + lane / 16 * 2 * BLOCK_ROWS + lane / 4 % 4 * 16 + lane % 4 * 2;
    float *output = (float *)job.output.data + token * job.output.stride + column;
#pragma unroll
    for (int t = 0; t < COMBINED_TILES; t++)
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int offset = t * TILE_ROWS + i / 2 * BLOCK_ROWS + i % 2 * 8;
            if (t < tiles && column + offset < hidden) /* the only writer: the atomic spares it a read */
                atomicAdd((float2 *)(output + offset), {sums[t][i], sums[t][i + 4]});
        }
}

LT_DEVICE void combine(const layer &job, const control &shared, const work_item &item, int warp) {
    unsigned per_token = (item.end_tile - item.first_tile + COMBINED_TILES - 1) / COMBINED_TILES;
    unsigned unit = lt_uniform(item.first) + warp, end = lt_uniform(item.first + item.count);
    choice next = unit < end ? choice_of(job, shared, unit / per_token) : choice{};
    for (; unit < end; unit += CONSUMER_WARPS) {
        choice own = next;
        if (unit + CONSUMER_WARPS < end)
            next = choice_of(job, shared, (unit + CONSUMER_WARPS) / per_token);
        int tile = item.first_tile + unit % per_token * COMBINED_TILES;
        combine_token(job, unit / per_token, tile, min(item.end_tile - tile, COMBINED_TILES), own);
    }
}

LT_DEVICE void consume(const layer &job, control &shared, int warp) {
    ring_place ring;
    for_each_item(
        shared, [&](const work_item &item) __attribute__((always_inline)) {
            if (lt_uniform(item.kind) == COMBINE)
                combine(job, shared, item, warp);
            else
                multiply(job, shared, item, warp, ring);
        });
}

#endif
