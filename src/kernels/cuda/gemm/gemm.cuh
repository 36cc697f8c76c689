/* One description for every GEMM of weights and activations, and the kernels that compute it.
 *
 * A *GEMM* is one launch, made of *parts* that each have their own weight: the projections that share an
 * input, or the shared and the routed experts. A kernel cuts each part into *tiles* of weight rows by tokens
 * and sums a tile over all columns in one block, so results do not depend on scheduling. */
#ifndef LT_KERNELS_CUDA_GEMM_GEMM_CUH
#define LT_KERNELS_CUDA_GEMM_GEMM_CUH

#include "kernels/cuda/moe/sort.cuh"

/* output = weight * input + bias, or with `up`, silu(weight * input) . (up * input). */
struct lt_gemm_part {
    lt_weight weight; /* the first group's */
    const void *up;
    const float *bias;
    lt_rows input, output;
    bool transposed; /* the weight is stored [columns][rows] */

    /* Groups are heads, which all tokens visit, or experts. Steps are in elements, from group to group. */
    int groups;
    int64_t weight_step;
    int input_step, output_step;
    /* 0 unless the groups are experts. Then the part works on (token, choice) pairs: pair p reads input row
     * p / pairs_per_input and writes output row p. */
    int pairs_per_input;

    const void *up_scales; /* as the weight's. Each expert's follow the last expert's. */
    float limit;           /* with `up`: as lt_feed_forward_args.expert_limit, but infinite for none */
    lt_situ situ;          /* with `up` */

    int row_tiles, token_tiles; /* set by lt_multiply */
};

struct lt_gemm {
    int tokens;
    bool accumulate;
    lt_norm norm; /* of the input, which all parts then share: only where lt_fuses_norm allows */
    lt_routing routing;
    int split_columns; /* for lt_wgmma_ordered_kernel: sums of this many are made apart, and added in order */
    int part_count;
    lt_gemm_part parts[LT_MAX_PROJECTIONS];
    unsigned tile_count; /* set by lt_multiply */
};

struct lt_gemm_kernel {
    int rows, tokens; /* of a tile. With `up`, half the rows are the gate's and half are up's. */
    void (*launch)(lt_device *device, const lt_gemm &gemm);
    /* It reads only lt_rounded_rows. With `up` it can write them too. */
    bool wants_rounded;
};

static inline lt_gemm_part &lt_add_part(lt_gemm &gemm, lt_weight weight, lt_rows input, lt_rows output) {
    lt_gemm_part &part = gemm.parts[gemm.part_count++];
    part = {weight, NULL, NULL, input, output, false, 1};
    return part;
}

/* Whether inputs are bf16, weights all of one type of 16 bits or fewer but fp16, and the rows of both
 * aligned. */
bool lt_suits_tensor_cores(const lt_gemm &gemm);

/* The fastest kernel that can compute the GEMM. Tilings sum in different orders, so a batch-invariant device
 * has one for each type of weight. */
lt_gemm_kernel lt_choose_gemm_kernel(const lt_device *device, const lt_gemm &gemm);

/* Whether that kernel can also normalise an input of any type into bf16. */
bool lt_fuses_norm(const lt_gemm &gemm);

void lt_multiply(lt_device *device, lt_gemm_kernel kernel, lt_gemm gemm);

/* For parts with neither `up` nor groups, which cuBLASLt may take. The rest go to the fastest kernel. */
void lt_multiply_plain(lt_device *device, lt_gemm gemm);

/* Activations in e4m3 with their scales, which sm90/rounding.cuh describes. They take the room of bf16 rows
 * that are padded to a multiple of 64 columns. */
static inline lt_rows lt_rounded_rows(void *room, int width) {
    return {room, LT_E4M3, 2 * lt_round_up(width, 64)};
}

/* Replaces the input that all parts share, and its norm, by rounded rows in `room`. */
void lt_round_input(lt_device *device, lt_gemm &gemm, void *room);

/* The tiles that this kernel would cut the GEMM into. */
unsigned lt_count_tiles(lt_gemm gemm, lt_gemm_kernel kernel);
lt_gemm_kernel lt_choose_e4m3_kernel(const lt_device *device, const lt_gemm &gemm);
lt_gemm_kernel lt_choose_grouped_kernel(const lt_device *device, const lt_gemm &gemm);

/* The kernels to choose from. */
lt_gemm_kernel lt_scalar_gemm_kernel();
enum lt_mma_tile {
    LT_MMA_8_TOKENS,
    LT_MMA_8_TOKENS_DEEP,
    LT_MMA_16_TOKENS,
    LT_MMA_16_TOKENS_DEEP,
    LT_MMA_64_TOKENS,
    LT_MMA_128_TOKENS
};
lt_gemm_kernel lt_mma_gemm_kernel(lt_mma_tile tile);
lt_gemm_kernel lt_wgmma_gemm_kernel();
lt_gemm_kernel lt_wgmma_grouped_kernel();
lt_gemm_kernel lt_wgmma_ordered_kernel(const lt_gemm &gemm); /* gives the bits of sm90/split_gemm.cuh */
enum { LT_WGMMA_ROWS = 256 };
lt_gemm_kernel lt_wgmma_e4m3_kernel(int rows); /* LT_WGMMA_ROWS, or half or a quarter of that */
bool lt_suits_wgmma(const lt_device *device, const lt_gemm &gemm); /* given that it suits tensor cores */

/* Inside kernels. */

struct lt_tile {
    const lt_gemm_part *part;
    int first_row, token_tile; /* from lt_locate_tile */
    int group, first, count;   /* from lt_find_tokens: `count` tokens, or entries of the order */
};

/* Output rows in a tile of `rows` weight rows. */
LT_INLINE int lt_tile_outputs(const lt_gemm_part &part, int rows) {
    return part.up ? rows / 2 : rows;
}

/* Tiles are numbered in bands of token tiles, tokens fastest, so that blocks which run together share both
 * weights and inputs through the L2 cache. */
LT_DEVICE lt_tile lt_locate_tile(const lt_gemm &gemm, unsigned index, int rows) {
    constexpr unsigned BAND = 16;
    const lt_gemm_part *part = gemm.parts;
    for (; index >= (unsigned)part->row_tiles * part->token_tiles; part++)
        index -= part->row_tiles * part->token_tiles;
    unsigned band_start = index / (BAND * part->row_tiles) * BAND;
    unsigned band = min(BAND, part->token_tiles - band_start);
    index -= band_start * part->row_tiles;
    return {part, (int)(index / band) * lt_tile_outputs(*part, rows), (int)(band_start + index % band)};
}

LT_DEVICE void lt_find_tokens(const lt_gemm &gemm, lt_tile &tile, int tokens) {
    const lt_routing &routing = gemm.routing;
    int4 run;
    if (!tile.part->pairs_per_input) {
        int tiles = (gemm.tokens + tokens - 1) / tokens, first = tile.token_tile % tiles * tokens;
        run = {tile.token_tile / tiles, first, min(tokens, gemm.tokens - first)};
    } else if (routing.sorted.runs) {
        int2 words = __ldcg((const int2 *)routing.sorted.runs + tile.token_tile);
        run = {words.y & 0xffff, words.x, words.y >> 16};
    } else {
        int expert = lt_expert_of(routing, tile.token_tile);
        run = {expert, tile.token_tile, expert >= 0};
    }
    tile.group = run.x, tile.first = run.y, tile.count = run.z;
}

/* The output row of the tile's token i. */
LT_DEVICE int lt_tile_target(const lt_gemm &gemm, const lt_tile &tile, int i) {
    bool sorted = tile.part->pairs_per_input && gemm.routing.sorted.order;
    return sorted ? __ldcg(gemm.routing.sorted.order + tile.first + i) : tile.first + i;
}

/* The input that belongs to that output row. */
LT_DEVICE lt_rows lt_tile_input(const lt_tile &tile, int target) {
    const lt_gemm_part &part = *tile.part;
    return lt_rows_at(part.input, target / max(part.pairs_per_input, 1), tile.group * part.input_step);
}

/* Where each of a tile's ROWS weight rows starts, in an array that has `row_bytes` for each: the elements, or
 * their scales. Rows past the weight's end repeat its last. */
template <int ROWS> struct lt_tile_rows {
    const char *halves[2];
    unsigned row_bytes, last_row, second_half_row;

    __device__ lt_tile_rows(const lt_tile &tile, const void *of_weight, const void *of_up, unsigned row_bytes,
                            uint64_t group_bytes)
        : row_bytes(row_bytes), last_row(tile.part->weight.rows - 1 - tile.first_row),
          second_half_row(tile.part->up ? 0 : ROWS / 2) {
        uint64_t offset = tile.group * group_bytes + (uint64_t)tile.first_row * row_bytes;
        halves[0] = (const char *)of_weight + offset;
        halves[1] = tile.part->up ? (const char *)of_up + offset : halves[0];
    }

    __device__ const char *operator()(unsigned i) const {
        bool second = i >= ROWS / 2;
        unsigned row = min(second ? i - ROWS / 2 + second_half_row : i, last_row);
        return (second ? halves[1] : halves[0]) + (uint64_t)row * row_bytes;
    }
};

/* The addresses of a tile's weight rows. `dtype` is the weight's, or one of the same size. */
template <int ROWS> LT_DEVICE lt_tile_rows<ROWS> lt_tile_weights(const lt_tile &tile, lt_dtype dtype) {
    const lt_gemm_part &part = *tile.part;
    unsigned row_bytes = lt_array_bytes(dtype, part.transposed ? 1u : part.weight.columns);
    return {tile, part.weight.data, part.up, row_bytes, (uint64_t)lt_array_bytes(dtype, part.weight_step)};
}

/* How scales, whose rows are short, get to shared memory. */
LT_DEVICE void lt_copy_word_async(uint32_t to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

/* The scales, block by block, of the first or second half of a tile of `rows` e4m3 weight rows. */
LT_DEVICE const float *lt_tile_scales(const lt_tile &tile, int rows, bool second) {
    const lt_gemm_part &part = *tile.part;
    auto blocks = [](unsigned elements) { return (elements + LT_BLOCK - 1) / LT_BLOCK; };
    unsigned row = min(tile.first_row + (second && !part.up ? rows / 2 : 0), part.weight.rows - 1);
    return (second && part.up ? (const float *)part.up_scales : part.weight.scales) +
           (tile.group * blocks(part.weight.rows) + row / LT_BLOCK) * blocks(part.weight.columns);
}

/* A NaN stays one. */
LT_DEVICE float lt_swiglu(float gate, float up, float limit) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(limit));
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(up) : "f"(limit));
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(up) : "f"(-limit));
    return __fdividef(gate, 1 + __expf(-gate)) * up;
}

LT_DEVICE float lt_situ_glu(float gate, float up, lt_situ situ) {
    auto bounded = [](float x, float bound) { return bound * tanhf(__fdividef(x, bound)); };
    return __fdividef(bounded(gate, situ.gate_bound), 1 + __expf(-gate)) * bounded(up, situ.up_bound);
}

/* The first COUNT sums are the gates, and become the results; the ups follow them. */
template <int COUNT> LT_DEVICE void lt_activate(float limit, lt_situ situ, float *sums) {
    if (situ.gate_bound > 0) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            sums[i] = lt_situ_glu(sums[i], sums[COUNT + i], situ);
    } else {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            sums[i] = lt_swiglu(sums[i], sums[COUNT + i], limit);
    }
}

/* The whole block writes a tile out. sum(i, row) is the sum for token i, whose output row is targets[i]. */
template <int ROWS, typename Sum>
LT_DEVICE void lt_write_tile(const lt_gemm &gemm, const lt_tile &tile, const int *targets, Sum sum) {
    const lt_gemm_part &part = *tile.part;
    int shift = __ffs(lt_tile_outputs(part, ROWS)) - 1;
    int own = threadIdx.x & ((1 << shift) - 1), row = tile.first_row + own;
    if (row >= part.weight.rows)
        return;
    lt_rows output = lt_rows_at(part.output, 0, tile.group * part.output_step + row);
    float bias = part.bias ? part.bias[row] : 0;
    for (int i = threadIdx.x >> shift; i < tile.count; i += blockDim.x >> shift) {
        float value = sum(i, own) + bias;
        if (part.up) {
            float pair[] = {value, sum(i, own + ROWS / 2)};
            lt_activate<1>(part.limit, part.situ, pair);
            value = pair[0];
        }
        /* An element has one writer. The atomic only spares it the trip to read the old value. */
        if (gemm.accumulate)
            atomicAdd((float *)output.data + targets[i] * output.stride, value);
        else
            lt_write(output, targets[i], 0, value);
    }
}

#endif
