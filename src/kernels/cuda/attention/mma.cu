/* bf16 attention on the tensor cores of sm_80: one kernel for absorbed MLA, grouped-query and expanded heads.
 *
 * Tiles of keys and values stream through shared memory. A set of warps holds 16 rows' queries and
 * outputs in registers. Latent rows are too wide for one warp, so each warp of a warp set takes a share of
 * the key columns and of the value columns, and the warp set adds up its partial scores through shared
 * memory. */
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/tiles.cuh"

enum { WARP_SET_ROWS = 16, VECTOR = 8 /* bf16 in 16 bytes */ };

/* Narrower heads are padded with zeros to KEY and VALUE. With VALUE_AT 0 the value is the front of the key;
 * otherwise it follows the key in shared memory. No tiling needs more than the 99 KB of sm_86. */
template <int KEY_, int VALUE_, int VALUE_AT_, int WARP_SETS_, int WARP_SET_WARPS_, int TILE_, int STAGES_,
          int BLOCKS_>
struct tiling {
    static constexpr int KEY = KEY_, VALUE = VALUE_, VALUE_AT = VALUE_AT_, WARP_SETS = WARP_SETS_,
                         WARP_SET_WARPS = WARP_SET_WARPS_, TILE = TILE_, STAGES = STAGES_, BLOCKS = BLOCKS_;
    static constexpr int THREADS = WARP_SETS * WARP_SET_WARPS * LT_WARP;
    static constexpr int WARP_KEY = KEY / WARP_SET_WARPS, WARP_VALUE = VALUE / WARP_SET_WARPS;
    /* An odd number of vectors in a row spreads each column over the banks. */
    static constexpr int ROW_BYTES = 2 * (LT_MAX(KEY, VALUE_AT + VALUE) + VECTOR);
    static constexpr int STAGE_BYTES = TILE * ROW_BYTES;
    static constexpr int EXCHANGE_BYTES = WARP_SET_WARPS > 1 ? THREADS *TILE / 8 * sizeof(float4) : 0;
    static constexpr int SHARED_BYTES = STAGES * STAGE_BYTES + EXCHANGE_BYTES;
    static_assert(WARP_KEY % 16 == 0 && WARP_VALUE % 16 == 0 &&
                  SHARED_BYTES + sizeof(lt_block_work) <= 99 * 1024);
};

/* What the elements of a layer's FP8 rows, from `column` on, must still be multiplied by. */
LT_INLINE float layer_scale(const lt_paged_rows &cache, int column) {
    return cache.format == LT_ROWS_FP8 ? lt_layer_scale(&cache, column) : 1;
}

/* The factor from a query's product with a key, as that is stored, to their score. */
LT_INLINE float product_scale(const lt_attention_problem &problem) {
    return problem.scale * layer_scale(problem.cache, 0);
}

/* Good to 11 bits, which is three more than the queries have. */
LT_DEVICE float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

/* A row has dozens of loads and stores, each with a condition. As branches, they are slow to compile. */
LT_DEVICE uint32_t load_pair_if(bool wanted, const lt_bf16 *from) {
    uint32_t pair = 0;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.b32 %0, [%2]; }"
                 : "+r"(pair)
                 : "r"((int)wanted), "l"(from));
    return pair;
}

LT_DEVICE void store_pair_if(bool wanted, float *to, float first, float second) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"((int)wanted),
        "l"(to), "f"(first), "f"(second));
}

LT_DEVICE void store_pair_if(bool wanted, lt_bf16 *to, float first, float second) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"((int)wanted),
                 "l"(to), "r"(lt_pack_bf16(first, second)));
}

/* A warp's share of its warp set's rows. A lane has two of them, its `halves`: lane / 4 and eight further. */
template <typename T> struct warp_rows {
    uint32_t queries[T::WARP_KEY / 16][4];
    float output[T::WARP_VALUE / 8][4];
    float scores[T::TILE / 8][4];
    lt_softmax running;
    lt_visible visible[2];

    static __device__ int lane() {
        return threadIdx.x % LT_WARP;
    }
    static __device__ int member() {
        return threadIdx.x / LT_WARP % T::WARP_SET_WARPS;
    }
    static __device__ int warp_set() {
        return threadIdx.x / (LT_WARP * T::WARP_SET_WARPS);
    }
    static __device__ int row_of(int half) {
        return warp_set() * WARP_SET_ROWS + half * 8 + lane() / 4;
    }

    /* In the tile, of a row's i-th score. */
    static __device__ int key_of(int i) {
        return i / 2 * 8 + lane() % 4 * 2 + i % 2;
    }

    __device__ void begin(const lt_attention_problem &problem, const lt_block_work &work, int half) {
        int row = row_of(half), own = member() * T::WARP_KEY + lane() % 4 * 2;
        int width = row < work.rows.count ? problem.key_dim : 0;
        const lt_bf16 *query = (const lt_bf16 *)problem.queries.data + own +
                               work.rows.token(row) * problem.queries.stride +
                               work.rows.head(row) * problem.key_dim;
#pragma unroll
        for (int i = 0; i < T::WARP_KEY / 8; i++)
            queries[i / 2][i % 2 * 2 + half] = load_pair_if(8 * i < width - own, query + 8 * i);
        visible[half] = lt_row_visible(problem, work, row);
    }

    __device__ void score(uint32_t stage) {
        uint32_t keys = stage + (lane() / 16 * 8 + lane() % 8) * T::ROW_BYTES +
                        2 * (member() * T::WARP_KEY + lane() / 8 % 2 * 8);
#pragma unroll
        for (int i = 0; i < T::TILE / 2; i++)
            scores[i / 4][i % 4] = 0;
#pragma unroll
        for (int step = 0; step < T::WARP_KEY / 16; step++)
#pragma unroll
            for (int pair = 0; pair < T::TILE / 16; pair++) {
                uint32_t b[4];
                lt_load_matrices(b, keys + 16 * pair * T::ROW_BYTES + 32 * step);
                lt_mma(scores[2 * pair], queries[step], b[0], b[1]);
                lt_mma(scores[2 * pair + 1], queries[step], b[2], b[3]);
            }
    }

    /* Called by the whole block. Every member adds in the same order, so that all get the same weights. */
    __device__ void add_warp_set_scores(float4 *exchange) {
        constexpr int GROUPS = T::TILE / 8;
        exchange += warp_set() * T::WARP_SET_WARPS * GROUPS * LT_WARP + lane();
#pragma unroll
        for (int i = 0; i < GROUPS; i++)
            exchange[(member() * GROUPS + i) * LT_WARP] = {scores[i][0], scores[i][1], scores[i][2],
                                                           scores[i][3]};
        __syncthreads();
#pragma unroll
        for (int i = 0; i < T::WARP_SET_WARPS * GROUPS; i++) {
            float4 split = exchange[i * LT_WARP];
            float splits[4] = {split.x, split.y, split.z, split.w};
#pragma unroll
            for (int j = 0; j < 4; j++)
                scores[i % GROUPS][j] = i < GROUPS ? splits[j] : scores[i % GROUPS][j] + splits[j];
        }
    }

    /* Applies the soft cap and ALiBi. Before and after, the scores have yet to be scaled. */
    __device__ void adjust_scores(const lt_attention_problem &problem, const lt_block_rows &rows, int start) {
        const lt_attention_options &options = problem.options;
        float unit = __fdividef(1, product_scale(problem));
        if (options.soft_cap) {
            float limit = options.soft_cap * unit, inverse = __fdividef(1, limit);
#pragma unroll
            for (int i = 0; i < T::TILE / 2; i++)
                scores[i / 4][i % 4] = limit * fast_tanh(scores[i / 4][i % 4] * inverse);
        }
        if (!options.slopes)
            return;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            lt_row_bias bias = lt_bias_of(options, rows, row_of(half));
            bias.slope *= unit;
#pragma unroll
            for (int i = 0; i < T::TILE / 4; i++)
                scores[i / 2][2 * half + i % 2] += bias.of_key(options.shard, start + key_of(i));
        }
    }

    /* `present` has a bit for each of the tile's keys. */
    __device__ void skip_absent(unsigned present) {
        static_assert(T::TILE == LT_WARP);
        if (present == LT_ALL_LANES)
            return;
        present >>= lane() % 4 * 2;
#pragma unroll
        for (int i = 0; i < T::TILE / 2; i++)
            scores[i / 4][i % 4] = present >> (i / 4 * 8 + i % 2) & 1 ? scores[i / 4][i % 4] : -INFINITY;
    }

    __device__ void softmax(int start, float scale) {
        auto &all = (float(&)[T::TILE / 2]) scores;
        float factors[2];
        lt_mask(all, visible, start);
        if (running.weigh(all, scale, factors))
            lt_scale_rows((float(&)[T::WARP_VALUE / 2]) output, factors);
    }

    __device__ void add_values(uint32_t stage) {
        uint32_t values = stage + lane() % 16 * T::ROW_BYTES +
                          2 * (T::VALUE_AT + member() * T::WARP_VALUE + lane() / 16 * 8);
#pragma unroll
        for (int step = 0; step < T::TILE / 16; step++) {
            uint32_t weights[4];
            lt_sums_as_operand(weights, scores[2 * step], scores[2 * step + 1]);
#pragma unroll
            for (int pair = 0; pair < T::WARP_VALUE / 16; pair++) {
                uint32_t b[4];
                lt_load_matrices_transposed(b, values + 16 * step * T::ROW_BYTES + 32 * pair);
                lt_mma(output[2 * pair], weights, b[0], b[1]);
                lt_mma(output[2 * pair + 1], weights, b[2], b[3]);
            }
        }
    }

    template <typename Element> __device__ void store(Element *to, int width, int half) const {
#pragma unroll
        for (int i = 0; i < T::WARP_VALUE / 8; i++)
            store_pair_if(8 * i < width, to + 8 * i, output[i][2 * half], output[i][2 * half + 1]);
    }

    __device__ void finish(const lt_attention_problem &problem, const lt_attention_plan &plan,
                           const lt_block_work &work, int half) {
        auto [inverse, lse] = running.finish(half);
        float normalizer = inverse * layer_scale(problem.cache, problem.value_offset);
        if (row_of(half) >= work.rows.count)
            return;
        lt_row_result result = lt_block_result(problem, plan, work, row_of(half));
        int own = member() * T::WARP_VALUE + lane() % 4 * 2;
        if (own == 0 && result.lse)
            *result.lse = lse;
#pragma unroll
        for (int i = 0; i < T::WARP_VALUE / 4; i++)
            output[i / 2][2 * half + i % 2] *= normalizer;
        if (result.output.dtype == LT_F32)
            store((float *)result.output.data + own, problem.value_dim - own, half);
        else
            store((lt_bf16 *)result.output.data + own, problem.value_dim - own, half);
    }
};

template <typename T>
static __global__ void __launch_bounds__(T::THREADS, T::BLOCKS)
    attend(const lt_attention_problem problem, const lt_attention_plan plan) {
    extern __shared__ float4 shared[];
    __shared__ lt_block_work kept; /* for what the loop seldom needs, and has no registers for */
    lt_let_next_start();
    lt_wait_for_inputs();
    lt_block_work work;
    if (!lt_find_work(problem, plan, T::TILE, &work))
        return;
    if (threadIdx.x == 0)
        kept = work;
    uint32_t stages = lt_shared_address(shared);
    lt_tile_copier<T> copier = {problem, work, work.first, {}};
    copier.read_table();
    warp_rows<T> rows = {};
    rows.begin(problem, work, 0);
    rows.begin(problem, work, 1);
#pragma unroll 1
    for (int stage = 0; stage < T::STAGES - 1; stage++)
        copier.copy_next(stages + stage * T::STAGE_BYTES);

    int stage = 0, free_stage = T::STAGES - 1;
    for (int start = work.first; start < work.end; start += T::TILE) {
        bool listed = T::VALUE_AT == 0 && problem.source == LT_FROM_LISTS;
        int entry = listed ? lt_table_entry(problem, work, start + rows.lane()) : 0;
        lt_wait_for_copies<T::STAGES - 2>();
        copier.dequantize((char *)shared + stage * T::STAGE_BYTES);
        __syncthreads();
        /* Of two warps that share tensor cores, one scores while the other copies. */
        bool active = T::WARP_SET_WARPS > 1 || rows.warp_set() * WARP_SET_ROWS < work.rows.count;
        bool scores_first =
            active && T::WARP_SET_WARPS == 1 && T::THREADS > LT_WARPGROUP && threadIdx.x >= LT_WARPGROUP;
        if (scores_first)
            rows.score(stages + stage * T::STAGE_BYTES);
        copier.copy_next(stages + free_stage * T::STAGE_BYTES);
        if (active) {
            if (!scores_first)
                rows.score(stages + stage * T::STAGE_BYTES);
            if constexpr (T::WARP_SET_WARPS > 1)
                rows.add_warp_set_scores(shared + T::STAGES * T::STAGE_BYTES / sizeof(float4));
            if (__builtin_expect(problem.options.soft_cap || problem.options.slopes, false))
                rows.adjust_scores(problem, kept.rows, start);
            if constexpr (T::VALUE_AT == 0)
                rows.skip_absent(__ballot_sync(LT_ALL_LANES, entry >= 0));
            rows.softmax(start, product_scale(problem) * LT_LOG2_E);
            rows.add_values(stages + stage * T::STAGE_BYTES);
        }
        free_stage = stage;
        stage = stage + 1 == T::STAGES ? 0 : stage + 1;
    }
    __syncthreads();
    rows.finish(problem, plan, kept, 0);
    rows.finish(problem, plan, kept, 1);
}

template <int... parameters> static lt_attention_launch launch_of() {
    using T = tiling<parameters...>;
    constexpr int ROWS = T::WARP_SETS * WARP_SET_ROWS;
    return {attend<T>, T::THREADS, ROWS, LT_MAX(2 * T::TILE, 2 * ROWS), T::BLOCKS, T::SHARED_BYTES};
}

/* The numbers below are key, value, value at; warp sets, warps in each; tile, stages, resident blocks. `rows`
 * is the most that could share a key. */
template <int LATENT> static lt_attention_launch latent_launch(int64_t rows) {
    constexpr int KEY = LATENT + 64;
    if (rows <= 16)
        return launch_of<KEY, LATENT, 0, 1, 4, 32, 2, 2>();
    if (rows <= 32)
        return launch_of<KEY, LATENT, 0, 2, 4, 32, 2, 1>();
    return launch_of<KEY, LATENT, 0, 4, 2, 32, 2, 1>();
}

static lt_attention_launch head_launch(int key_dim, int value_dim, int64_t rows) {
    if (key_dim <= 64 && value_dim <= 64)
        return launch_of<64, 64, 64, 4, 1, 64, 3, 3>();
    if (key_dim <= 96 && value_dim <= 64)
        return launch_of<96, 64, 96, 4, 1, 64, 2, 3>();
    if (key_dim <= 128 && value_dim <= 128)
        return rows <= 64 ? launch_of<128, 128, 128, 4, 1, 32, 3, 3>()
                          : launch_of<128, 128, 128, 8, 1, 64, 2, 1>();
    if (key_dim <= 192 && value_dim <= 128)
        return launch_of<192, 128, 192, 8, 1, 64, 2, 1>();
    if (key_dim <= 256 && value_dim <= 256)
        return launch_of<256, 256, 256, 8, 1, 32, 2, 1>();
    return {};
}

static bool in_bf16_vectors(lt_rows rows) {
    return rows.dtype == LT_BF16 && lt_rows_aligned(rows);
}

/* Whether keys and values are whole vectors of bf16, or of FP8 under scales that the kernel can apply. */
static bool takes_rows(const lt_attention_problem &problem) {
    const lt_paged_rows &cache = problem.cache;
    int columns =
        problem.key_dim | problem.value_dim | problem.own_key_dim | problem.value_offset | cache.width;
    int last_key = problem.kv_heads * problem.key_dim - 1;
    int last_value = problem.value_offset + problem.kv_heads * problem.value_dim - 1;
    switch (cache.format) {
    case LT_ROWS_PLAIN:
        return columns % VECTOR == 0 && in_bf16_vectors({cache.data, cache.dtype, cache.width}) &&
               (problem.own_key_dim == problem.key_dim || in_bf16_vectors(problem.shared_keys));
    case LT_ROWS_FP8:
        return columns % (2 * VECTOR) == 0 && layer_scale(cache, 0) == layer_scale(cache, last_key) &&
               layer_scale(cache, problem.value_offset) == layer_scale(cache, last_value);
    case LT_ROWS_FP8_SCALED:
        return (columns | cache.scale_span) % (2 * VECTOR) == 0;
    case LT_ROWS_FP8_DS_MLA:
        return problem.key_dim == LT_DS_LATENT + LT_DS_ROPE && problem.value_dim == LT_DS_LATENT;
    default:
        return false;
    }
}

lt_attention_launch lt_tensor_core_attention(const lt_attention_problem &problem, int queries) {
    /* The kernel finds the largest score before scaling, so the scale must keep their order. */
    if (!takes_rows(problem) || !in_bf16_vectors(problem.queries) || !lt_rows_aligned(problem.output) ||
        !(product_scale(problem) > 0))
        return {};
    int64_t rows = (int64_t)queries * (problem.heads / problem.kv_heads);
    bool latent = problem.source != LT_FROM_SLICE && problem.kv_heads == 1 && problem.value_offset == 0 &&
                  problem.value_dim <= problem.key_dim;
    if (!latent)
        return problem.source == LT_FROM_LISTS ? lt_attention_launch{}
                                               : head_launch(problem.key_dim, problem.value_dim, rows);
    /* Widening FP8 in shared memory costs more than reading the rows again for further heads. */
    lt_attention_launch few_heads = lt_few_heads_attention(problem);
    if (few_heads.kernel && rows <= (problem.cache.format == LT_ROWS_PLAIN ? 16 : 32))
        return few_heads;
    if (problem.key_dim <= 256 + 64 && problem.value_dim <= 256)
        return latent_launch<256>(rows);
    if (problem.key_dim <= 512 + 64 && problem.value_dim <= 512)
        return latent_launch<512>(rows);
    return {};
}
