/* Planning and launching the GEMM of split_gemm.cuh, and preparing its input. */
#include "kernels/cuda/sm90/split_gemm.cuh"

#include "kernels/cuda/sm90/dense.h"
#include "kernels/cuda/sm90/row_store.cuh"

enum {
    MAX_TOKENS = 256,    /* beyond, arithmetic bounds a GEMM, and larger tiles do better */
    MAX_COLUMNS = 32768, /* prepared inputs then fit the base scratch */
    PAIRED_TOKENS = 32,
    TYPICAL_TOKENS = 64, /* a batch-invariant device splits every step as it would one of these */
    MIN_OPERAND_ROWS = 16,
    MAX_OPERAND_ROWS = 128,
    PREPARERS = 2 * LT_WARPGROUP,
    HELD = 4 /* vec8s that a preparer loads at once */
};

/* Preparing the input: a block has a token. Spare blocks store cache rows. */

struct prepare_args {
    int tokens, columns;
    lt_rows input;
    lt_norm norm;
    lt_rows wide;  /* bf16, or absent */
    char *rounded; /* [operand rows][columns] in e4m3, or NULL */
    float *scales; /* [blocks][scale_stride] */
    int scale_stride;
    bool paired;
    row_stores stores;
};

/* A whole warp calls this, with consecutive vec8s. */
LT_DEVICE void write_prepared(const prepare_args &args, int column, float (&values)[LT_VEC8]) {
    uint4 packed = lt_pack_vec8(values);
    if (args.wide.data && column < args.columns)
        *(uint4 *)((lt_bf16 *)args.wide.data + blockIdx.x * args.wide.stride + column) = packed;
    if (!args.rounded)
        return;
    lt_unpack_vec8({packed}, LT_BF16, values);
    float largest = lt_warp_max(largest_magnitude(values), LT_BLOCK / LT_VEC8);
    float scale = args.paired ? lt_round_up_to_power_of_two(fmaxf(largest * (1.0f / LT_E4M3_MAX), 1e-33f))
                              : lt_block_scale(largest);
    multiply_vec8(values, args.paired ? inverse_power_of_two(scale) : 1 / scale);
    if (column >= args.columns)
        return;
    int row = blockIdx.x << args.paired, lane = column % LT_BLOCK / LT_VEC8;
    char *to = args.rounded + row * args.columns + column;
    *(uint2 *)to = take_e4m3(values);
    if (args.paired)
        *(uint2 *)(to + args.columns) = take_e4m3(values);
    if (lane <= args.paired)
        args.scales[column / LT_BLOCK * args.scale_stride + row + lane] = scale;
}

static __global__ void __launch_bounds__(PREPARERS) prepare(const __grid_constant__ prepare_args args) {
    constexpr int SPAN = PREPARERS * LT_VEC8;
    __shared__ store_memory memory[PREPARERS / LT_WARPGROUP];
    lt_let_next_start();
    if (blockIdx.x >= args.tokens)
        return store_rows(args.stores, blockIdx.x - args.tokens, memory);
    int own = threadIdx.x * LT_VEC8;
    bool fp32 = args.input.dtype == LT_F32;
    const void *row = lt_row(args.input, blockIdx.x);
    lt_vec8 gains[HELD], held[HELD];
    auto fetch = [&](lt_vec8(&to)[HELD], const void *from, bool wide, int first) {
#pragma unroll
        for (int i = 0; i < HELD; i++)
            to[i] = fetch_aligned(from, wide, first + i * SPAN + own,
                                  from && first + i * SPAN + own < args.columns);
    };
    fetch(gains, args.norm.weight, true, 0);
    lt_wait_for_inputs();
    fetch(held, row, fp32, 0);
    float values[LT_VEC8], scale = 0;
    if (args.norm.weight) {
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            unpack_aligned(held[i], fp32, values);
            scale += sum_of_squares(values);
        }
#pragma unroll 1
        for (int column = HELD * SPAN + own; column < args.columns; column += SPAN) {
            unpack_aligned(fetch_aligned(row, fp32, column, true), fp32, values);
            scale += sum_of_squares(values);
        }
        scale = rsqrtf(__fdividef(lt_block_sum(scale), args.columns) + args.norm.epsilon);
    }
#pragma unroll 1
    for (int first = 0; first < args.columns; first += HELD * SPAN) {
        if (first) {
            fetch(gains, args.norm.weight, true, first);
            fetch(held, row, fp32, first);
        }
#pragma unroll
        for (int i = 0; i < HELD && first + i * SPAN < args.columns; i++) {
            unpack_aligned(held[i], fp32, values);
            if (args.norm.weight)
                apply_norm(values, scale, gains[i]);
            write_prepared(args, first + i * SPAN + own, values);
        }
    }
}

static __global__ void __launch_bounds__(PREPARERS, 4) store(const __grid_constant__ row_stores stores) {
    __shared__ store_memory memory[PREPARERS / LT_WARPGROUP];
    lt_let_next_start();
    store_rows(stores, blockIdx.x, memory);
}

static unsigned store_blocks(const row_stores &stores) {
    return lt_blocks_for(stores.rows, PREPARERS / LT_WARPGROUP);
}

bool lt_hopper_cache_update(lt_exec exec, const lt_cache_update_args *args) {
    row_stores stores;
    if (exec.device->compute_capability != 90 || !make_row_stores(args, 1, stores))
        return false;
    lt_launch(exec.device, store, {store_blocks(stores), PREPARERS}, stores);
    return true;
}

/* Planning. */

struct split_plan {
    int blocks;  /* of LT_BLOCK columns */
    bool has[2]; /* bf16 weights, and FP8 ones */
    bool paired;
    int groups, row_tiles, operand_rows, token_tiles, splits, split_blocks;
};

static auto kernel_for(int operand_rows) {
    return operand_rows == 16   ? split_gemm<16>
           : operand_rows == 32 ? split_gemm<32>
           : operand_rows == 64 ? split_gemm<64>
                                : split_gemm<128>;
}

/* In nanoseconds, as far as plans differ. A block loads its lines, or multiplies them if that takes longer,
 * then sends its sums and writes its share of them. */
static double cost_of(lt_device *device, const split_plan &plan) {
    constexpr double BYTES_PER_NS = 55, LINE_NS = 120, ROW_NS = 1.3, BLOCK_NS = 1500, SEND_NS = 400,
                     SUM_NS = 12;
    int lines = plan.split_blocks * (plan.has[1] ? 1 : 2);
    double loading = LT_LINE_BYTES * (plan.groups * GROUP_ROWS + plan.operand_rows) / BYTES_PER_NS;
    double multiplying = plan.groups * LT_MAX(LINE_NS, ROW_NS * plan.operand_rows);
    double adding = SUM_NS * plan.groups * plan.operand_rows + (plan.splits > 1 ? SEND_NS : 0);
    int at_once = lt_cuda_clusters_at_once(device, (const void *)split_gemm<MAX_OPERAND_ROWS>, plan.splits);
    double waves = lt_ceil_div(plan.row_tiles * plan.token_tiles, at_once);
    return waves * (lines * LT_MAX(loading, multiplying) + adding + BLOCK_NS);
}

/* With any number of splits if `splits` is 0. Only they and the pairing affect the results. */
static split_plan make_plan(lt_device *device, const lt_linear_args &args, int tokens, int splits) {
    split_plan plan = {(int)lt_ceil_div(args.projections[0].weight.columns, LT_BLOCK)}, best = {};
    for (int p = 0; p < args.count; p++)
        plan.has[args.projections[p].weight.dtype == LT_E4M3] = true;
    plan.paired = plan.has[1] && tokens <= PAIRED_TOKENS && !device->batch_invariant;
    int rows = tokens << plan.paired;
    for (plan.groups = 1; plan.groups <= MAX_GROUPS; plan.groups++) {
        plan.row_tiles = 0;
        for (int p = 0; p < args.count; p++)
            plan.row_tiles += lt_blocks_for(args.projections[p].weight.rows, plan.groups * GROUP_ROWS);
        for (plan.operand_rows = MIN_OPERAND_ROWS; plan.operand_rows <= MAX_OPERAND_ROWS;
             plan.operand_rows *= 2) {
            plan.token_tiles = lt_blocks_for(rows, plan.operand_rows);
            for (plan.splits = LT_MAX(splits, 1); plan.splits <= (splits ? splits : MAX_SPLITS);
                 plan.splits++) {
                plan.split_blocks = lt_blocks_for(plan.blocks, plan.splits);
                bool possible = plan.split_blocks <= MAX_SPLIT_BLOCKS &&
                                (plan.splits - 1) * plan.split_blocks < plan.blocks;
                if (possible && (!best.splits || cost_of(device, plan) < cost_of(device, best)))
                    best = plan;
            }
        }
    }
    return best;
}

/* Divides shared memory, and returns how much a block needs. While stages are small, two blocks fit a
 * multiprocessor, so that one launch can load its weights beside another. */
static int lay_out_memory(lt_device *device, const split_plan &plan, split_args &gemm) {
    constexpr int STATIC_BYTES = 2 << 10, PREFETCHED_BYTES = 16 << 20, FEWEST_STAGES = 7;
    static_assert(sizeof(split_shared) <= STATIC_BYTES);
    gemm.stage_bytes = (plan.groups * GROUP_ROWS + plan.operand_rows) * LT_LINE_BYTES;
    int stage = gemm.stage_bytes + plan.operand_rows * (int)sizeof(float);
    int partials = (int)lt_round_up(plan.operand_rows / 8, plan.splits) * plan.groups * LT_WARPGROUP_WARPS *
                   FRAGMENT_BYTES;
    int apart = plan.splits > 1 ? partials : 0, lines = plan.split_blocks * (plan.has[0] ? 2 : 1);
    int whole = lt_cuda(device)->max_shared_bytes - STATIC_BYTES, half = whole / 2 - STATIC_BYTES;
    int room = (half - apart) / stage >= LT_MIN(lines, FEWEST_STAGES) ? half : whole;
    gemm.stages = LT_MIN(LT_MIN((room - apart) / stage, lines), MAX_STAGES);
    gemm.scales_at = gemm.stages * gemm.stage_bytes;
    gemm.partials_at = plan.splits > 1 ? gemm.stages * stage : 0;
    int line_bytes = plan.row_tiles * plan.splits * plan.groups * GROUP_ROWS * LT_LINE_BYTES;
    gemm.prefetched_lines = gemm.stages + PREFETCHED_BYTES / line_bytes;
    return LT_MAX(gemm.stages * stage + apart, partials);
}

/* Launching. */

/* A map only moves bytes, so e4m3 passes for its bf16. */
static bool map_lines(lt_device *device, const void *data, int rows, int64_t row_bytes, int64_t pitch,
                      int box_rows, CUtensorMap *map) {
    lt_cuda_tensor tensor = {data,
                             2,
                             {row_bytes / sizeof(lt_bf16), (uint64_t)rows},
                             {(uint64_t)pitch},
                             {LT_LINE_COLUMNS, (uint32_t)box_rows},
                             CU_TENSOR_MAP_SWIZZLE_128B};
    return lt_cuda_tensor_map(device, &tensor, map);
}

/* `prepared` has the stores already. */
static bool prepare_input(lt_exec exec, const lt_linear_args &args, const split_plan &plan,
                          prepare_args &prepared, split_args &gemm) {
    int columns = prepared.columns, rows = args.tokens << plan.paired;
    bool usable = !args.norm.weight && args.input.dtype == LT_BF16;
    if (plan.has[0] && !usable && !prepared.wide.data)
        prepared.wide = lt_take_rows(&exec, args.tokens, columns, LT_BF16);
    if (plan.has[1]) {
        prepared.paired = plan.paired;
        prepared.scale_stride = plan.token_tiles * plan.operand_rows;
        prepared.rounded = (char *)lt_scratch_take(&exec, (size_t)rows * columns);
        gemm.input_scales = prepared.scales = (float *)exec.scratch;
    }
    prepared.tokens = prepared.wide.data || prepared.rounded ? args.tokens : 0;
    lt_launch(exec.device, prepare, {prepared.tokens + store_blocks(prepared.stores), PREPARERS}, prepared);
    lt_rows wide = usable ? args.input : prepared.wide;
    return (!plan.has[0] || map_lines(exec.device, wide.data, args.tokens, 2 * columns, 2 * wide.stride,
                                      plan.operand_rows, &gemm.inputs[0])) &&
           (!plan.has[1] || map_lines(exec.device, prepared.rounded, rows, columns, columns,
                                      plan.operand_rows, &gemm.inputs[1]));
}

/* With many tokens, kernels that do not split are faster once the results have enough tiles for the device.
 */
static bool gains_by_splitting(const lt_device *device, const lt_linear_args &args) {
    int64_t row_tiles = 0;
    for (int p = 0; p < args.count; p++)
        row_tiles += lt_ceil_div(args.projections[p].weight.rows, MAX_GROUPS * GROUP_ROWS);
    return args.tokens <= MAX_OPERAND_ROWS / 2 ||
           (args.tokens <= MAX_TOKENS &&
            3 * row_tiles * lt_ceil_div(args.tokens, MAX_OPERAND_ROWS) <= device->processors);
}

static void multiply(lt_exec exec, const lt_linear_args *args, prepare_args prepared, int splits) {
    int columns = prepared.columns;
    split_plan plan = make_plan(exec.device, *args, args->tokens, splits);
    split_args gemm = {.tokens = args->tokens,
                       .blocks = plan.blocks,
                       .groups = plan.groups,
                       .splits = plan.splits,
                       .split_blocks = plan.split_blocks,
                       .accumulate = args->accumulate,
                       .paired = plan.paired};
    bool mapped = prepare_input(exec, *args, plan, prepared, gemm);
    int tile_rows = plan.groups * GROUP_ROWS;
    for (int p = 0; p < args->count && mapped; p++) {
        const lt_projection &projection = args->projections[p];
        const lt_weight &weight = projection.weight;
        int64_t row_bytes = lt_array_bytes(weight.dtype, columns);
        gemm.parts[p] = {projection.output, projection.bias, weight.dtype == LT_E4M3 ? weight.scales : NULL,
                         weight.rows, (int)lt_ceil_div(weight.rows, tile_rows)};
        mapped = map_lines(exec.device, weight.data, weight.rows, row_bytes, row_bytes, tile_rows,
                           &gemm.weights[p]);
    }
    size_t shared_bytes = lay_out_memory(exec.device, plan, gemm);
    if (mapped)
        lt_launch(exec.device, kernel_for(plan.operand_rows),
                  {dim3(plan.splits, plan.token_tiles, plan.row_tiles),
                   (unsigned)plan.groups * LT_WARPGROUP + LT_WARP, shared_bytes, (unsigned)plan.splits},
                  gemm);
}

bool lt_hopper_split_gemm(lt_exec exec, const lt_linear_args *args, lt_dense_extras extras) {
    int columns = args->projections[0].weight.columns;
    bool invariant = exec.device->batch_invariant;
    row_stores stores;
    if (!lt_suits_hopper_dense(exec.device, *args, extras) ||
        !(invariant || gains_by_splitting(exec.device, *args)) || columns > MAX_COLUMNS ||
        !make_row_stores(extras.updates, extras.update_count, stores))
        return false;
    int splits = invariant ? make_plan(exec.device, *args, TYPICAL_TOKENS, 0).splits : 0;
    int most = MAX_TOKENS * MAX_COLUMNS / LT_MAX(columns, MAX_TOKENS) / MAX_OPERAND_ROWS * MAX_OPERAND_ROWS;
    auto rows_from = [](lt_rows rows, int first) { return rows.data ? lt_rows_at(rows, first, 0) : rows; };
    for (int first = 0; first < args->tokens; first += most) {
        lt_linear_args some = *args;
        some.tokens = LT_MIN(most, args->tokens - first);
        some.input = rows_from(args->input, first);
        for (int p = 0; p < args->count; p++)
            some.projections[p].output = rows_from(args->projections[p].output, first);
        prepare_args prepared = {some.tokens, columns, some.input, args->norm,
                                 rows_from(extras.normalized, first)};
        if (!first)
            prepared.stores = stores;
        multiply(exec, &some, prepared, splits);
    }
    return true;
}
