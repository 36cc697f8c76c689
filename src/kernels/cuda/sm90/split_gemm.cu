/* Planning and launching the GEMM of split_gemm.cuh. */
#include "kernels/cuda/sm90/split_gemm.cuh"

#include "kernels/cuda/sm90/dense.h"

enum {
    MAX_GROUPED_TOKENS = 128, /* beyond, widening the weights is faster */
    MAX_COLUMNS = 32768,
    MAX_ELEMENTS = 8 << 20, /* of the input of one launch. Prepared, they fit the base scratch. */
    MAX_RESIDENT_BYTES = 64 << 10,
    MAX_TILE_TOKENS = 128,
    MAX_TILE_ROWS = MAX_WARPS * WARP_ROWS,
    MAX_SCALE_BYTES = 48 << 10,
    STORED_ROWS = PREPARERS / LT_WARPGROUP /* by a spare block */
};

struct split_call {
    lt_device *device;
    lt_linear_args args;
    lt_dense_extras extras;
    row_stores stores;
    int columns, blocks, heads;
    bool has_wide = false, has_fp8 = false, has_groups = false, paired = false;

    split_call(lt_device *device, const lt_linear_args &args, const lt_dense_extras &extras,
               const row_stores &stores)
        : device(device), args(args), extras(extras), stores(stores),
          columns(args.projections[0].weight.columns), blocks(lt_blocks_for(columns, LT_BLOCK)),
          heads(LT_MAX(extras.heads, 1)) {
        for (int p = 0; p < args.count; p++) {
            has_wide |= dtype(p) == LT_BF16;
            has_fp8 |= dtype(p) != LT_BF16;
            has_groups |= dtype(p) == LT_E4M3_CODE;
        }
        paired = has_groups || (has_fp8 && args.tokens <= MAX_PAIRED_TOKENS && !device->batch_invariant);
    }

    lt_dtype dtype(int p) const {
        return args.projections[p].weight.dtype;
    }

    split_format format(int p) const {
        return dtype(p) == LT_BF16 ? WIDE : dtype(p) == LT_E4M3_CODE ? GROUPED : paired ? PAIRED : ROUNDED;
    }

    bool is_usable_as_is() const {
        return !args.norm.weight && args.input.dtype == LT_BF16 && columns % LT_LINE_COLUMNS == 0;
    }

    /* Beside FP8 weights, those in bf16 have tiles of as many bytes. */
    int tile_rows(int p, int planned) const {
        return has_fp8 && dtype(p) == LT_BF16 ? (int)lt_round_up(planned / 2, WARP_ROWS) : planned;
    }

    int head_tiles(int p, int planned) const {
        return lt_blocks_for(args.projections[p].weight.rows, tile_rows(p, planned));
    }
};

struct split_plan {
    split_input input;
    int tile_rows, tiles, tile_tokens, token_tiles, splits, split_blocks;
    double nanoseconds;

    int groups() const {
        return lt_blocks_for(tile_rows, GROUP_ROWS);
    }
};

static auto kernel_for(int tile_tokens) {
    return tile_tokens == 8    ? split_gemm<8>
           : tile_tokens == 16 ? split_gemm<16>
           : tile_tokens == 32 ? split_gemm<32>
           : tile_tokens == 64 ? split_gemm<64>
                               : split_gemm<128>;
}

static int token_shift(int tokens) {
    return tokens > 1 ? 32 - __builtin_clz(tokens - 1) : 0;
}

static bool has_spare_blocks(const split_call &call) {
    return call.args.tokens <= MAX_RAW_TOKENS && call.stores.rows;
}

static int spare_tiles(const split_call &call, const split_plan &plan) {
    return has_spare_blocks(call) ? lt_blocks_for(call.stores.rows, STORED_ROWS * plan.splits) : 0;
}

/* That a block of columns takes in shared memory. */
static int input_lines(const split_call &call, const split_plan &plan, bool wide) {
    return plan.input == RAW ? (int)lt_dtype_bytes(call.args.input.dtype) : wide || call.paired ? 2 : 1;
}

static int resident_bytes(const split_call &call, const split_plan &plan) {
    return plan.split_blocks * input_lines(call, plan, call.has_wide) * plan.tile_tokens * LT_LINE_BYTES;
}

static int scale_bytes(split_format format, int tile_rows, int split_blocks) {
    return sizeof(float) * (format == WIDE      ? 0
                            : format == GROUPED ? tile_rows * group_scale_pitch(split_blocks)
                                                : (split_blocks + 1) * MAX_WARPS);
}

static bool is_possible(const split_call &call, const split_plan &plan) {
    return (plan.splits - 1) * plan.split_blocks < call.blocks &&
           !(call.paired && plan.tile_tokens > MAX_PAIRED_TOKENS) &&
           !(call.has_groups && scale_bytes(GROUPED, plan.tile_rows, plan.split_blocks) > MAX_SCALE_BYTES) &&
           (plan.input == STREAMED || resident_bytes(call, plan) <= MAX_RESIDENT_BYTES);
}

/* As far as plans differ. A block loads its lines, or multiplies them if that takes longer, then sends its
 * sums and writes its share of them. One that prepares its input multiplies only afterwards. */
static double nanoseconds_of(const split_call &call, const split_plan &plan) {
    constexpr double BLOCK_RATE = 60, TOTAL_RATE = 5600, /* bytes a nanosecond */
        ROW_NS = 1.3, BLOCK_NS = 1500, SEND_NS = 150, RANK_NS = 15, SUM_NS = 12, LAUNCH_NS = 1400,
                     NORM_NS = 600, TURN_NS = 350, SQUARES_NS = 450, STREAMED_NS = 500;
    int lines = plan.split_blocks * (call.has_fp8 ? 1 : 2), operand_rows = plan.tile_tokens << call.paired;
    bool normalizes = call.args.norm.weight;
    int clusters = plan.tiles * plan.token_tiles,
        at_once =
            lt_cuda_clusters_at_once(call.device, (const void *)split_gemm<MAX_TILE_TOKENS>, plan.splits);
    double rate = LT_MIN(BLOCK_RATE, TOTAL_RATE / (LT_MIN(clusters, at_once) * plan.splits));
    double weights = lines * LT_LINE_BYTES * plan.tile_rows / rate;
    double inputs = lines * LT_LINE_BYTES * operand_rows / rate;
    /* However narrow a line is, it has its instructions, and takes the tensor cores some time. */
    double alone = call.has_groups ? 240 : call.has_fp8 ? 145 : 90, least = call.has_fp8 ? 105 : 80;
    double multiplying = lines * LT_MAX(alone, plan.groups() * LT_MAX(least, ROW_NS * operand_rows) *
                                                   (1 + 0.5 * call.has_groups));
    double block = BLOCK_NS + SUM_NS * plan.groups() * plan.tile_tokens +
                   (plan.splits > 1 ? SEND_NS + RANK_NS * plan.splits : 0),
           once = 0;
    if (plan.input == RAW) {
        inputs = resident_bytes(call, plan) / BLOCK_RATE +
                 lt_blocks_for(plan.split_blocks << token_shift(call.args.tokens), TEAMS) *
                     (TURN_NS + normalizes * SQUARES_NS);
    } else if (call.has_fp8 || !call.is_usable_as_is()) {
        once = LAUNCH_NS + normalizes * NORM_NS;
    }
    if (plan.input == STREAMED)
        block +=
            LT_MAX(weights + inputs, multiplying + weights / 2 * (call.args.tokens <= MAX_PAIRED_TOKENS)),
            once += STREAMED_NS;
    else
        block += inputs + LT_MAX(weights, multiplying + weights / 2);
    return once + block * lt_ceil_div(clusters + spare_tiles(call, plan), at_once);
}

/* With any number of splits if `splits` is 0. Only they and the pairing affect the results. */
static split_plan make_plan(const split_call &call, int splits) {
    split_plan plan, best = {};
    int tokens = call.args.tokens, enough = LT_MAX(1 << token_shift(tokens), 8);
    auto consider = [&](split_input input, int tile_tokens) {
        plan.input = input;
        plan.tile_tokens = tile_tokens;
        plan.token_tiles = lt_blocks_for(tokens, tile_tokens);
        for (plan.splits = LT_MAX(splits, 1); plan.splits <= (splits ? splits : MAX_SPLITS); plan.splits++) {
            plan.split_blocks = lt_blocks_for(call.blocks, plan.splits);
            if (is_possible(call, plan) &&
                ((plan.nanoseconds = nanoseconds_of(call, plan)) < best.nanoseconds || !best.splits))
                best = plan;
        }
    };
    for (plan.tile_rows = WARP_ROWS; plan.tile_rows <= MAX_TILE_ROWS; plan.tile_rows += WARP_ROWS) {
        plan.tiles = 0;
        for (int p = 0; p < call.args.count; p++)
            plan.tiles += call.heads * call.head_tiles(p, plan.tile_rows);
        if (tokens <= MAX_RAW_TOKENS && call.columns % LT_BLOCK == 0 &&
            (call.has_fp8 || !call.is_usable_as_is()))
            consider(RAW, enough);
        if (tokens <= MAX_PAIRED_TOKENS)
            consider(RESIDENT, enough);
        for (int tile_tokens = LT_MIN(enough, MAX_RAW_TOKENS); tile_tokens <= LT_MIN(enough, MAX_TILE_TOKENS);
             tile_tokens *= 2)
            consider(STREAMED, tile_tokens);
    }
    return best;
}

/* Divides shared memory for a part, and returns how much its blocks need. Unless that would make the ring too
 * shallow, they leave room for other launches to load their weights: for a like one, or with few tokens,
 * where more should be there by the time that the input is, for a small one. */
static int lay_out_memory(const split_call &call, const split_plan &plan, split_part &part) {
    constexpr int STATIC_BYTES = 2 << 10, SMALL_LAUNCH_BYTES = 64 << 10, PREFETCHED_BYTES = 16 << 20,
                  LONG_BYTES = 64 << 20;        /* a launch that reads more gains nothing by overlapping */
    constexpr int EARLY_BYTES_PER_CYCLE = 1300; /* three quarters of an H100's bandwidth */
    static_assert(sizeof(split_barriers) <= STATIC_BYTES);
    int lines = plan.split_blocks << (part.format == WIDE), weight_bytes = part.tile_rows * LT_LINE_BYTES;
    part.input_step = plan.tile_tokens * LT_LINE_BYTES * input_lines(call, plan, part.format == WIDE) >>
                      (part.format == WIDE);
    int input_scale_bytes = part.format == WIDE ? 0 : plan.tile_tokens * sizeof(float);
    int fragments = plan.tile_tokens / 8 * part.tile_rows / WARP_ROWS;
    bool normalizes = plan.input == RAW && call.args.norm.weight;
    auto place = [&](int stages) {
        int slots = plan.input == STREAMED ? stages : lines;
        part.stages = stages;
        part.inputs_at = stages * weight_bytes;
        part.input_scales_at = part.inputs_at + slots * part.input_step;
        part.scales_at = part.input_scales_at + slots * input_scale_bytes;
        part.gains_at = part.scales_at + scale_bytes(part.format, part.tile_rows, plan.split_blocks);
        part.squares_at = part.gains_at + normalizes * plan.split_blocks * LT_BLOCK * sizeof(float);
        int end = part.squares_at + normalizes * call.args.tokens *
                                        (int)lt_round_up(call.blocks, SQUARES_AT_ONCE) * sizeof(float);
        part.partials_at = plan.splits > 1 || plan.tile_tokens <= MAX_PAIRED_TOKENS ? end : 0;
        end = LT_MAX(end, part.partials_at + (int)lt_round_up(fragments, plan.splits) * FRAGMENT_BYTES);
        return LT_MAX(end, part.inputs_at + GROUP_ROWS * LT_LINE_BYTES); /* a warpgroup reads that many */
    };
    auto fill = [&](int room) {
        int stages = LT_MIN(lines, MAX_STAGES);
        while (stages > 2 && place(stages) > room)
            stages--;
        return stages;
    };
    bool few = plan.tile_tokens <= MAX_PAIRED_TOKENS;
    int64_t line_bytes = (int64_t)plan.tiles * plan.splits * weight_bytes;
    int whole = lt_cuda(call.device)->max_shared_bytes - STATIC_BYTES;
    int room = few ? whole - SMALL_LAUNCH_BYTES : whole / 2 - STATIC_BYTES;
    bool shares = fill(room) >= LT_MIN(lines, few ? 4 : 7) && lines * line_bytes < LONG_BYTES;
    int bytes = place(fill(shares ? room : whole));
    part.prefetched_lines = part.stages + (int)(PREFETCHED_BYTES / line_bytes);
    bool paced =
        call.args.tokens <= MAX_RAW_TOKENS && lines == part.stages && lines * line_bytes < LONG_BYTES;
    part.line_cycles = paced ? (int)(line_bytes / EARLY_BYTES_PER_CYCLE) : 0;
    return bytes;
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

/* Lines of an input arrive one after the other, each with a tile's tokens. */
static bool map_input(const split_call &call, const split_plan &plan, bool wide, lt_rows rows, int lines,
                      split_args &gemm) {
    int of_block = input_lines(call, plan, wide);
    lt_cuda_tensor tensor = {
        rows.data,
        3,
        {LT_LINE_COLUMNS, (uint64_t)call.args.tokens, (uint64_t)lines},
        {rows.stride * lt_dtype_bytes(rows.dtype), LT_LINE_BYTES},
        {LT_LINE_COLUMNS, (uint32_t)plan.tile_tokens,
         (uint32_t)(plan.input == STREAMED ? of_block >> wide : of_block * plan.split_blocks)},
        CU_TENSOR_MAP_SWIZZLE_128B};
    return !(wide ? call.has_wide : call.has_fp8) ||
           lt_cuda_tensor_map(call.device, &tensor, &gemm.inputs[!wide]);
}

static bool prepare_input(lt_exec exec, const split_call &call, const split_plan &plan, split_args &gemm) {
    const lt_linear_args &args = call.args;
    if (plan.input == RAW) {
        int lines = call.blocks * input_lines(call, plan, true);
        return map_input(call, plan, true, args.input, lines, gemm) &&
               map_input(call, plan, false, args.input, lines, gemm);
    }
    prepare_args prepared = {args.tokens, call.columns, args.input, args.norm, call.extras.normalized};
    prepared.wide_columns = (int)lt_round_up(call.columns, LT_LINE_COLUMNS);
    if (!has_spare_blocks(call))
        prepared.stores = call.stores;
    if (call.has_wide && !call.is_usable_as_is() && !prepared.wide.data)
        prepared.wide = lt_take_rows(&exec, args.tokens, prepared.wide_columns, LT_BF16);
    if (call.has_fp8) {
        prepared.paired = call.paired;
        prepared.rounded_columns = call.blocks * LT_BLOCK;
        prepared.rounded = lt_take_rows(&exec, args.tokens, prepared.rounded_columns << call.paired, LT_E4M3);
        gemm.input_scales = prepared.scales = (float *)exec.scratch;
        prepared.token_scales = 1;
        prepared.block_scales = plan.token_tiles * plan.tile_tokens;
    }
    lt_prepare_input(exec.device, prepared);
    return map_input(call, plan, true, call.is_usable_as_is() ? args.input : prepared.wide,
                     call.heads * prepared.wide_columns / LT_LINE_COLUMNS, gemm) &&
           map_input(call, plan, false, prepared.rounded, call.blocks << call.paired, gemm);
}

static void multiply(lt_exec exec, const split_call &call, const split_plan &plan) {
    const lt_linear_args &args = call.args;
    split_args gemm = {.tiles = plan.tiles,
                       .tokens = args.tokens,
                       .columns = call.columns,
                       .blocks = call.blocks,
                       .splits = plan.splits,
                       .inverse_splits = (int)lt_blocks_for(1 << 16, plan.splits),
                       .split_blocks = plan.split_blocks,
                       .head_rows = call.extras.head_rows,
                       .input = plan.input,
                       .accumulate = args.accumulate,
                       .fp32 = args.input.dtype == LT_F32,
                       .token_shift = plan.input == RAW ? token_shift(args.tokens) : 0,
                       .inverse_columns = 1.0f / call.columns,
                       .norm = args.norm,
                       .normalized = call.extras.normalized,
                       .stores = call.stores};
    if (!prepare_input(exec, call, plan, gemm))
        return;
    for (int p = 1; p < LT_MAX_PROJECTIONS; p++)
        gemm.first_tiles[p] =
            p < args.count ? gemm.first_tiles[p - 1] + call.heads * call.head_tiles(p - 1, plan.tile_rows)
                           : INT32_MAX;
    size_t shared_bytes = spare_tiles(call, plan) ? STORED_ROWS * sizeof(store_memory) : 0;
    for (int p = 0; p < args.count; p++) {
        const lt_projection &projection = args.projections[p];
        const lt_weight &weight = projection.weight;
        split_part &part = gemm.parts[p];
        bool grouped = call.format(p) == GROUPED;
        part = {.format = call.format(p),
                .rows = weight.rows,
                .tile_rows = call.tile_rows(p, plan.tile_rows),
                .head_tiles = call.head_tiles(p, plan.tile_rows),
                .inverse_head_tiles = lt_blocks_for(1ll << 31, call.head_tiles(p, plan.tile_rows)),
                .group_shift = grouped ? __builtin_ctz(weight.groups.size) : 0,
                .scale_dtype = weight.groups.dtype,
                .scales = grouped ? weight.groups.scales : weight.scales,
                .bias = projection.bias,
                .output = projection.output};
        size_t needed = lay_out_memory(call, plan, part);
        shared_bytes = LT_MAX(shared_bytes, needed);
        int64_t row_bytes = lt_array_bytes(weight.dtype, call.columns);
        if (!map_lines(exec.device, weight.data, (call.heads - 1) * gemm.head_rows + weight.rows, row_bytes,
                       row_bytes, part.tile_rows, &gemm.weights[p]))
            return;
    }
    unsigned threads =
        (plan.input == RAW || has_spare_blocks(call) ? MAX_GROUPS : plan.groups()) * LT_WARPGROUP +
        2 * LT_WARP;
    lt_launch(exec.device, kernel_for(plan.tile_tokens),
              {dim3(plan.splits, plan.token_tiles, plan.tiles + spare_tiles(call, plan)), threads,
               shared_bytes, (unsigned)plan.splits},
              gemm);
}

/* With many tokens, kernels that do not split are faster once the results have enough tiles for the device.
 */
static bool gains_by_splitting(const split_call &call) {
    int tiles = 0, tokens = call.args.tokens;
    for (int p = 0; p < call.args.count; p++)
        tiles += lt_blocks_for(call.args.projections[p].weight.rows, MAX_TILE_ROWS);
    if (call.has_groups)
        return tokens <= MAX_GROUPED_TOKENS;
    tiles *= lt_blocks_for(tokens, MAX_TILE_TOKENS) * (tokens > 2 * MAX_TILE_TOKENS ? call.heads : 1);
    return tokens <= MAX_TILE_TOKENS / 2 || (call.has_fp8 ? 3 : 2) * tiles <= call.device->processors;
}

/* Which projections share a call may vary from step to step, so the columns decide. But a router has few
 * rows, and a head enough for the device. */
static int invariant_splits(const split_call &call) {
    constexpr int USUAL_BLOCKS = 14;
    bool is_head = !call.args.norm.weight && !call.has_fp8 && call.args.count == 1 &&
                   call.args.projections[0].weight.rows >= GROUP_ROWS * call.device->processors;
    int wanted = is_head ? 1 : lt_blocks_for(call.blocks, USUAL_BLOCKS >> !!call.extras.normalized.data);
    return lt_blocks_for(call.blocks, lt_blocks_for(call.blocks, LT_MIN(wanted, MAX_SPLITS)));
}

bool lt_hopper_split_gemm(lt_exec exec, const lt_linear_args *args, lt_dense_extras extras) {
    row_stores stores;
    if (!lt_suits_hopper_dense(exec.device, *args, extras) ||
        !make_row_stores(extras.updates, extras.update_count, stores))
        return false;
    split_call whole(exec.device, *args, extras, stores);
    bool invariant = exec.device->batch_invariant;
    if (((extras.heads || extras.normalized.data) && whole.columns % LT_BLOCK) ||
        whole.columns > (args->norm.weight ? (int)MAX_NORMALIZED_COLUMNS : MAX_COLUMNS))
        return false;
    int splits = invariant ? invariant_splits(whole) : 0;
    if (!gains_by_splitting(whole)) {
        int split_columns = invariant ? lt_blocks_for(whole.blocks, splits) * LT_BLOCK : 0;
        if (!whole.has_groups && lt_hopper_tiled_gemm(exec, *args, extras, split_columns))
            return true;
        if (!invariant)
            return false;
    }
    int most = MAX_ELEMENTS / LT_MAX(whole.blocks, 2) / LT_BLOCK / MAX_TILE_TOKENS * MAX_TILE_TOKENS;
    for (int first = 0; first < args->tokens; first += most) {
        split_call some = whole;
        lt_keep_tokens(some.args, some.extras, first, most);
        if (first)
            some.stores = {};
        multiply(exec, some, make_plan(some, splits));
    }
    return true;
}
