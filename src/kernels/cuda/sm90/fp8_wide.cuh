/* Attention over FP8 rows for 64 rows of queries. One warpgroup scores each tile and takes the softmax, and
 * two each sum half of the latent:
 *
 *     loader --loaded--> QK warpgroup --weighed--> PV warpgroups --spent--> loader
 *                                     <--summed---
 *
 * Dequantised rows never pass through shared memory, whose bandwidth would not suffice. */
#ifndef LT_KERNELS_CUDA_SM90_FP8_WIDE_CUH
#define LT_KERNELS_CUDA_SM90_FP8_WIDE_CUH

#include "kernels/cuda/sm90/fp8_operands.cuh"

enum {
    WIDE_ROWS = MAX_BLOCK_ROWS,
    WIDE_COUNT = WIDE_ROWS / 2,
    PV_WARPS = 2 * LT_WARPGROUP_WARPS,
    QK_BARRIER = 1
};

/* All that the PV warpgroups learn about a tile, besides its weights. */
struct tile_note {
    int stage; /* negative when the block's work is done */
    bool faded, last;
    ratio_table ratios;
    float fades[WIDE_ROWS]; /* if `faded`, these multiply the sums before the tile is added */
    /* If it is a split's `last`. Rows that only pad the block have no output. */
    float output_factors[WIDE_ROWS];
    lt_bf16 *outputs[WIDE_ROWS];
};

struct __align__(LT_ATOM_BYTES) wide_space {
    static constexpr int ROWS = WIDE_ROWS, STAGE_ROWS = ROWS / 2, WARPGROUPS = 3, SPENDERS = PV_WARPS;
    char weights[2][ROWS * LT_LINE_BYTES];
    query_operand<ROWS> queries;
    uint4 staging[PV_WARPS][8][LT_LINE_BYTES / 16]; /* a warp's columns of 8 rows of output */
    tile_note notes[2];
    float exchange[LT_WARPGROUP_WARPS][ROWS];
    float bases[LT_WARPGROUP_WARPS][ROWS]; /* each QK warp's copy: the products leave no registers for them */
};

typedef lt_ring<2> note_ring;

/* Between [rows] in shared memory and a thread's own heads. */
LT_DEVICE void read_heads(float (&own)[WIDE_ROWS / 4], const float *from) {
#pragma unroll
    for (int i = 0; i < WIDE_ROWS / 4; i += 2)
        *(float2 *)&own[i] = *(const float2 *)&from[warpgroup_head(i)];
}

LT_DEVICE void write_heads(float *to, const float (&own)[WIDE_ROWS / 4], bool wanted) {
#pragma unroll
    for (int i = 0; i < WIDE_ROWS / 4 && wanted; i += 2)
        *(float2 *)&to[warpgroup_head(i)] = {own[i], own[i + 1]};
}

/* The QK warpgroup. */

/* Weights are held back until the next tile's scores are nearly done. The PV warpgroups then have the tensor
 * cores during the next softmax, instead of competing first and leaving them idle afterwards. */
struct held_weights {
    lt_barrier *weighed = nullptr;

    __device__ void hand_over() {
        if (lt_elect() && weighed)
            lt_arrive(weighed);
        weighed = nullptr;
    }
};

/* Biased scores, in powers of two. Each slab is converted while the one before is multiplied. */
template <bool DS_MLA>
LT_DEVICE void score_wide(const fp8_call &call, key_tile<DS_MLA> tile, const key_scales<DS_MLA> &scales,
                          const query_operand<WIDE_ROWS> &queries, uint32_t present, held_weights &held,
                          float (&scores)[WIDE_COUNT]) {
    float rotated[WIDE_COUNT];
    uint32_t words[4][4], ratios = 0;
    tile.fetch(words, 0);
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) {
        uint32_t operands[4][4];
        tile.convert(operands, words, slab);
        if (DS_MLA && slab < SLABS - 1) {
            if (slab % 2 == 0)
                ratios = __shfl_sync(LT_ALL_LANES, scales.boosted_ratios(), slab / 2, 4);
#pragma unroll
            for (int i = 0; i < 16; i++)
                operands[i / 4][i % 4] = multiply_f16(operands[i / 4][i % 4], repeat_half(ratios, i % 2));
        }
        pin_operands(operands);
        tile.fetch(words, slab + 1);
        if (slab < SLABS - 1)
            tile.multiply_slab(scores, operands, queries, slab, slab);
        else
            tile.multiply_slab(rotated, operands, queries, slab, false);
        if (slab == SLABS - 3)
            held.hand_over();
        if (slab < SLABS - 2)
            lt_wgmma_wait<1>();
        else /* the second sums leave no registers for two slabs */
            lt_wgmma_wait<0>();
    }
    lt_pin(scores);
    lt_pin(rotated);
#pragma unroll
    for (int i = 0; i < WIDE_COUNT; i++) {
        int key = i / 2 % 2;
        float2 factors = queries.factors[warpgroup_head(head_of(i))];
        float latent =
            scores[i] * (DS_MLA ? power_of_two(scales.exponents[key] - BOOST) : tile.scale(call, key, 0));
        float rope = rotated[i] * (DS_MLA ? 1 : tile.scale(call, key, 1));
        scores[i] = fmaf(latent, factors.x, fmaf(rope, factors.y, scales.bias(key, present)));
    }
}

template <bool DS_MLA>
LT_DEVICE void note_outputs(const fp8_call &call, wide_space &space, const split &own,
                            transposed_softmax<WIDE_ROWS> &softmax, tile_note &note) {
    int thread = threadIdx.x % LT_WARPGROUP;
    float factors[WIDE_ROWS / 4];
    if (thread < WIDE_ROWS)
        note.outputs[thread] = thread < own.rows ? output_of(call, own, thread) : nullptr;
    lt_named_sync(QK_BARRIER, LT_WARPGROUP); /* no warp still reads the exchange */
    softmax.finish(space.exchange, QK_BARRIER, lse_of(call, own), own.rows, BOOST, factors);
#pragma unroll
    for (float &factor : factors)
        factor *= OUTPUT_FACTOR<DS_MLA>;
    write_heads(note.output_factors, factors, thread < 4);
}

template <bool DS_MLA>
LT_DEVICE void score_split(const fp8_call &call, fp8_shared<DS_MLA, wide_space> &shared, const split &own,
                           stage_ring &ring, note_ring &notes) {
    wide_space &space = shared.space;
    int thread = threadIdx.x % LT_WARPGROUP, warp = thread / LT_WARP;
    lt_visible seen_by_all = {lt_uniform(space.queries.visible[own.rows - 1].first),
                              lt_uniform(space.queries.visible[0].end)};
    transposed_softmax<WIDE_ROWS> softmax;
    held_weights held;
    write_heads(space.bases[warp], softmax.base, thread % LT_WARP < 4);
    __syncwarp();
#pragma unroll 1
    for (int position = lt_uniform(own.position), tiles = lt_uniform(own.tiles); tiles;
         tiles--, position += TILE_KEYS) {
        if (!__all_sync(LT_ALL_LANES, lt_phase_ended(&shared.loaded[ring.index], ring.parity)))
            held.hand_over(); /* the tile is late */
        lt_wait(&shared.loaded[ring.index], ring.parity);
        key_tile<DS_MLA> tile = {shared.stages[ring.index]};
        key_scales<DS_MLA> scales(call, tile);
        float scores[WIDE_COUNT];
        score_wide(call, tile, scales, space.queries, shared.present[ring.index][warp], held, scores);
        if (position < seen_by_all.first || position > seen_by_all.end - TILE_KEYS)
            mask_scores(scores, space.queries, position);

        tile_note &note = space.notes[notes.index];
        bool faded = false;
        read_heads(softmax.base, space.bases[warp]);
        lt_wait(&shared.summed[notes.index], notes.parity ^ 1);
        softmax.follow(space.exchange, QK_BARRIER, scores, [&](const auto &fades) {
            write_heads(space.bases[warp], softmax.base, thread % LT_WARP < 4);
            write_heads(note.fades, fades, thread < 4);
            faded = position > own.position;
        });
        scales.store_weights(scores, softmax, space.weights[notes.index], note.ratios);
        if (thread == 0)
            note.stage = ring.index, note.faded = faded, note.last = tiles == 1;
        if (tiles == 1)
            note_outputs<DS_MLA>(call, space, own, softmax, note);
        __syncwarp();
        held.weighed = &shared.weighed[notes.index];
        ring.advance(call);
        notes.advance();
    }
    held.hand_over();
}

/* Only this warpgroup reads a stage of queries, so each of its warps spends that for two. */
template <bool DS_MLA>
LT_DEVICE void run_qk_warpgroup(const fp8_call &call, fp8_shared<DS_MLA, wide_space> &shared) {
    note_ring notes;
    for (stage_ring ring;;) {
        lt_wait(&shared.loaded[ring.index], ring.parity);
        split own = shared.splits[ring.index];
        if (!lt_uniform(own.tiles))
            break;
#pragma unroll 1
        for (int first = 0; first < WIDE_ROWS; first += wide_space::STAGE_ROWS, ring.advance(call)) {
            lt_wait(&shared.loaded[ring.index], ring.parity);
            take_queries<fp8_shared<DS_MLA, wide_space>>(call, shared.stages[ring.index],
                                                         shared.space.queries, first);
            __syncwarp();
            if (threadIdx.x % LT_WARP < PV_WARPS / LT_WARPGROUP_WARPS)
                lt_arrive(&shared.spent[ring.index]);
        }
        lt_named_sync(QK_BARRIER, LT_WARPGROUP);
        score_split(call, shared, own, ring, notes);
    }
    lt_wait(&shared.summed[notes.index], notes.parity ^ 1);
    if (threadIdx.x % LT_WARPGROUP == 0)
        shared.space.notes[notes.index].stage = -1;
    lt_arrive_as_warp(&shared.weighed[notes.index]);
}

/* The PV warpgroups. Their warp w has columns 64 w to 64 w + 63, and 16 of those in each product. */

template <bool DS_MLA> struct warp_sums {
    static constexpr int PRODUCTS = 4, PITCH = staged_row<DS_MLA>::PITCH;
    float sums[PRODUCTS][WIDE_COUNT] = {};

    __device__ void pin() {
#pragma unroll
        for (auto &product : sums)
            lt_pin(product);
    }

    __device__ void fade(const float *fades) {
#pragma unroll
        for (int i = 0; i < WIDE_COUNT; i++)
#pragma unroll
            for (auto &product : sums)
                product[i] *= fades[warpgroup_head(head_of(i))];
    }

    /* A round is one product over half of the keys. */
    __device__ void add_tile(const char *tile, const char *weights, const ratio_table &table, int warp,
                             lt_barrier *spent) {
        int lane = threadIdx.x % LT_WARP;
        uint32_t from = lt_shared_address(tile) + lane * PITCH + warp * LT_LINE_COLUMNS, words[4];
        uint64_t b = lt_matrix(lt_shared_address(weights), LT_ATOM_BYTES);
        uint4 ratios = {};
        lt_load_matrices_transposed(words, from);
        pin();
#pragma unroll
        for (int round = 0; round < 2 * PRODUCTS; round++) {
            if (DS_MLA && round % PRODUCTS == 0)
                ratios = table[warp / 2][lane % 4][round / PRODUCTS];
            uint32_t operands[2][4];
            convert_values<DS_MLA>(operands[0], operands[1], words, ratios);
            pin_operands(operands);
            if (int next = round + 1; next < 2 * PRODUCTS)
                lt_load_matrices_transposed(words,
                                            from + next / PRODUCTS * 32 * PITCH + next % PRODUCTS * 16);
            lt_wgmma_begin();
#pragma unroll
            for (int step = 0; step < 2; step++)
                multiply<false>(sums[round % PRODUCTS], operands[step],
                                lt_matrix_at(b, round / PRODUCTS * 64 + step * 32), true);
            lt_wgmma_commit();
            lt_wgmma_wait<1>();
        }
        if (lt_elect())
            lt_arrive(spent);
        lt_wgmma_wait<0>();
        pin();
    }

    /* Eight rows at a time pass through `staging`, so that eight lanes write a cache line. */
    __device__ void store(const tile_note &note, uint4 (&staging)[8][8], int warp) const {
        int lane = threadIdx.x % LT_WARP;
#pragma unroll
        for (int first = 0; first < WIDE_ROWS; first += 8) {
#pragma unroll
            for (int odd = 0; odd < 2; odd++) {
                int row = lane % 4 * 2 + odd, i = first / 2 + odd;
                float factor = note.output_factors[first + row];
#pragma unroll
                for (int product = 0; product < PRODUCTS; product++)
                    ((uint32_t *)&staging[row][(2 * product + lane / 16) ^ row])[lane / 4 % 4] =
                        lt_pack_bf16(sums[product][i] * factor, sums[product][i + 2] * factor);
            }
            __syncwarp();
#pragma unroll
            for (int row : {lane / 8, lane / 8 + 4})
                if (lt_bf16 *to = note.outputs[first + row])
                    __stcg((uint4 *)(to + warp * LT_LINE_COLUMNS) + lane % 8, staging[row][lane % 8 ^ row]);
            __syncwarp();
        }
    }
};

template <bool DS_MLA> LT_DEVICE void run_pv_warpgroup(fp8_shared<DS_MLA, wide_space> &shared, int warp) {
    wide_space &space = shared.space;
    for (note_ring notes;;) {
        warp_sums<DS_MLA> own;
#pragma unroll 1
        for (bool last = false; !last; notes.advance()) {
            const tile_note &note = space.notes[notes.index];
            lt_wait(&shared.weighed[notes.index], notes.parity);
            int stage = lt_uniform(note.stage);
            if (stage < 0)
                return;
            if (lt_uniform(note.faded))
                own.fade(note.fades);
            last = lt_uniform(note.last);
            own.add_tile(shared.stages[stage], space.weights[notes.index], note.ratios, warp,
                         &shared.spent[stage]);
            if (last)
                own.store(note, space.staging[warp], warp);
            lt_arrive_as_warp(&shared.summed[notes.index]);
        }
    }
}

#endif
