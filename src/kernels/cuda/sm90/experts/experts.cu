/* A feed-forward layer on sm_90 in one launch: one CTA for each multiprocessor works through the items of
 * plan.cuh, and weights stream from the first item to the last. */
#include "kernels/cuda/sm90/experts/consumers.cuh"
#include "kernels/cuda/sm90/experts/experts.h"
#include "kernels/cuda/sm90/experts/producers.cuh"

/* Each of the four GEMMs has a partial buffer of this size in the base scratch. */
constexpr size_t PARTIAL_BYTES = 7 * LT_MIB;
/* The experts' outputs in a slab. Two slabs are alive at a time. */
constexpr size_t SLAB_BYTES = 12 * LT_MIB;
/* The most of each of the shared expert's matrices that is fetched early. */
constexpr size_t PREFETCHED_BYTES = 6 * LT_MIB;
enum { FEWEST_SLAB_TILES = 4, STATIC_SHARED_BYTES = 2048 };
static_assert(sizeof(control) + LT_WARP * sizeof(int) <= STATIC_SHARED_BYTES);

static __global__ void __launch_bounds__(THREADS, 1)
    feed_forward(const __grid_constant__ layer job, const __grid_constant__ weight_maps maps) {
    __shared__ control shared;
    lt_let_next_start();
    init_barriers(shared);
    self_sort sort(job);
    int warp = lt_warp_index();
    if (threadIdx.x < 8 && job.gemms[threadIdx.x / 4][threadIdx.x / 2 % 2].tiles &&
        job.gemms[threadIdx.x / 4][threadIdx.x / 2 % 2].format <= FP8)
        lt_prefetch_map(&maps.of[threadIdx.x / 4][threadIdx.x / 2 % 2][threadIdx.x % 2]);
    if (job.prefetched_bytes && warp == 1 && threadIdx.x % LT_WARP < 3) {
        int which = threadIdx.x % LT_WARP, share = job.prefetched_bytes / gridDim.x & ~15;
        lt_prefetch_bytes(job.gemms[which / 2][SHARED].codes[which % 2] + blockIdx.x * share, share);
    }
    __syncthreads();
    lt_wait_for_inputs();

    unsigned ticket = warp == WEIGHTS_WARP ? draw_ticket(job) : 0;
    lt_sorted_pairs sorted = job.routing.sorted;
    int runs = sorted.order ? __ldcg(sorted.run_total) : sort.run(sorted);
    if (warp == THREADS / LT_WARP - 1)
        make_plan(job, shared.made, runs);
    if (threadIdx.x == 0)
        shared.sorted = sorted;
    __syncthreads();

    if (warp < LT_WARPGROUP_WARPS) {
        lt_give_registers<72>();
        if (warp == WEIGHTS_WARP)
            produce_weights(job, maps, shared, ticket);
        else if (warp >= FIRST_INPUT_WARP)
            produce_inputs(job, shared);
        else if (threadIdx.x % LT_WARP == 0)
            signal_items(job, shared);
    } else {
        lt_take_registers<216>();
        consume(job, shared, warp - LT_WARPGROUP_WARPS);
    }
}

/* A step's time in cycles, for runs of `tokens`: that of a multiprocessor's share of the memory bandwidth, or
 * of its tensor cores. */
static float step_cost(weight_format format, int tokens) {
    constexpr float BYTES_PER_CYCLE = 13, MULTIPLY_ADDS_PER_CYCLE = 2048;
    return fmaxf(TILE_BLOCKS * (step_code_bytes(format) + step_scale_bytes(format)) / BYTES_PER_CYCLE,
                 TILE_ROWS * step_blocks(format) * BLOCK_COLUMNS * tokens / MULTIPLY_ADDS_PER_CYCLE);
}

/* A map only moves bytes, so FP8 passes for its bf16. */
static void map_weights(lt_device *device, lt_weight weight, int experts, CUtensorMap *map) {
    uint64_t bytes = lt_array_bytes(weight.dtype, weight.columns), rows = weight.rows;
    lt_cuda_tensor tensor = {.data = weight.data,
                             .rank = 3,
                             .sizes = {bytes / sizeof(lt_bf16), rows, (uint64_t)experts},
                             .stride_bytes = {bytes, rows * bytes},
                             .box = {LT_LINE_COLUMNS, BLOCK_ROWS, 1},
                             .swizzle = CU_TENSOR_MAP_SWIZZLE_128B,
                             .wide_fetches = true};
    lt_cuda_tensor_map(device, &tensor, map);
}

static void add_part(lt_exec &exec, layer &job, weight_maps &maps, part of, const lt_mlp &mlp, int experts,
                     lt_rows input, int rows, int mean_run) {
    job.inner[of] = (lt_bf16 *)lt_scratch_take(&exec, (size_t)rows * mlp.gate.rows * sizeof(lt_bf16));
    for (int kind = GATE_UP; kind <= DOWN; kind++) {
        const lt_weight matrices[2] = {kind == DOWN ? mlp.down : mlp.gate, kind == DOWN ? mlp.down : mlp.up};
        lt_weight weight = matrices[0];
        gemm &product = job.gemms[kind][of];
        product.format = format_of(weight);
        for (int i = 0; i < 2; i++) {
            product.codes[i] = (const char *)matrices[i].data;
            product.scales[i] = (const char *)(weight.tiled ? matrices[i].groups.scales : matrices[i].scales);
            if (!weight.tiled)
                map_weights(exec.device, matrices[i], experts, &maps.of[kind][of][i]);
        }
        product.input = (const char *)(kind == DOWN ? job.inner[of] : input.data);
        product.input_pitch = (int)((kind == DOWN ? weight.columns : input.stride) * sizeof(lt_bf16));
        product.row_blocks = weight.rows / BLOCK_ROWS;
        product.column_blocks = weight.columns / BLOCK_COLUMNS;
        product.tiles = lt_blocks_for(product.row_blocks, kind == DOWN ? TILE_BLOCKS : TILE_BLOCKS / 2);
        product.steps = lt_blocks_for(product.column_blocks, step_blocks(product.format));
        product.group_shift = group_shift_of(weight);
        product.step_cost = step_cost(product.format, mean_run);
        product.scale_bytes = (int)lt_scale_bytes(weight);
        product.partials = (float4 *)lt_scratch_take(&exec, PARTIAL_BYTES);
        int bytes = (int)lt_round_up(stage_layout(product.format, job.run_length).end, LT_ATOM_BYTES);
        job.stage_bytes = LT_MAX(job.stage_bytes, bytes);
    }
}

/* Longer runs read an expert's weights less often, but leave room for fewer stages. bf16 has room for the
 * longest, since its steps have half the columns. */
static int choose_run_length(const lt_feed_forward_args &args) {
    bool wants_longest = !args.chosen || args.experts->gate.dtype == LT_BF16;
    int tokens = args.tokens, mean_pairs = wants_longest ? tokens : lt_routing_of(args).mean_pairs;
    int length = 32;
    while (length < MAX_RUN_LENGTH && length < tokens && length < mean_pairs + 32)
        length *= 2;
    return length;
}

static int choose_slabs(const layer &job) {
    size_t tile_bytes = (size_t)(job.routing.pairs + job.tokens) * TILE_ROWS * sizeof(lt_bf16);
    int slab_tiles = (int)(SLAB_BYTES / tile_bytes);
    return slab_tiles < FEWEST_SLAB_TILES ? 1 : LT_MIN(LT_MAX(output_tiles(job) / slab_tiles, 1), MAX_SLABS);
}

static void launch(lt_exec exec, const lt_feed_forward_args &args) {
    lt_device *device = exec.device;
    layer job = {.tokens = args.tokens, .chosen = args.chosen};
    weight_maps maps;
    job.routing = lt_routing_of(args);
    job.run_length = choose_run_length(args);
    int longest = LT_MIN(args.tokens, job.run_length);
    if (args.shared.gate.data) {
        job.shared_runs = lt_blocks_for(args.tokens, job.run_length);
        add_part(exec, job, maps, SHARED, args.shared, 1, args.input, args.tokens, longest);
    }
    if (args.chosen)
        add_part(exec, job, maps, ROUTED, args.experts[0], args.expert_count, args.input, job.routing.pairs,
                 LT_MIN(job.routing.mean_pairs, longest));
    job.outputs = (lt_bf16 *)lt_scratch_take(&exec, (size_t)output_tiles(job) * TILE_ROWS * sizeof(lt_bf16) *
                                                        (job.routing.pairs + args.tokens));
    job.slabs = choose_slabs(job);
    job.slot_tokens = (int)lt_round_up(longest, 8);
    if (!device->batch_invariant)
        job.partial_slots =
            (int)LT_MIN(PARTIAL_BYTES / (job.slot_tokens * TILE_ROWS * sizeof(float)), 2 * MAX_SPLIT_TILES);
    job.topk_weights = args.topk_weights;
    job.output = args.output;
    job.limits[SHARED] = lt_limit_or_none(args.shared_limit);
    job.limits[ROUTED] = lt_limit_or_none(args.expert_limit);
    job.situ = args.situ;
    job.counts = (counters *)lt_cuda(device)->counters;
    job.discards = args.tokens > 16;
    if (job.shared_runs && args.tokens <= SELF_SORTED_TOKENS &&
        lt_weight_bytes(args.shared.gate) < PREFETCHED_BYTES)
        job.prefetched_bytes = (unsigned)lt_weight_bytes(args.shared.gate);

    size_t table_bytes = 0;
    if (args.chosen && (args.tokens > SELF_SORTED_TOKENS || job.routing.pairs > SELF_SORTED_PAIRS)) {
        lt_sort_pairs(exec, job.routing, args.tokens, job.run_length, args.experts_read);
    } else {
        job.routing.run_count = lt_most_runs(job.routing, args.tokens, job.run_length);
        job.experts_read = args.experts_read;
        table_bytes = sorted_bytes(job.routing);
    }
    size_t room = lt_cuda(device)->max_shared_bytes - STATIC_SHARED_BYTES - table_bytes;
    job.stages = (int)LT_MIN(room / job.stage_bytes, (size_t)MAX_STAGES);
    lt_grid grid = {(unsigned)device->processors, THREADS,
                    (size_t)job.stages * job.stage_bytes + table_bytes};
    lt_launch(device, feed_forward, grid, job, maps);
}

void lt_hopper_feed_forward(lt_exec exec, const lt_feed_forward_args &args) {
    /* So many tokens at a time have no more runs than there are counters. */
    constexpr int MOST_TOKENS = 1 << 14;
    static_assert(MOST_TOKENS * (LT_MAX_CHOSEN_EXPERTS + 1) / 32 + LT_MAX_EXPERTS + 1 <= MAX_RUNS);
    for (int first = 0; first < args.tokens; first += MOST_TOKENS) {
        lt_feed_forward_args some = args;
        some.tokens = LT_MIN(args.tokens - first, MOST_TOKENS);
        some.input = lt_rows_at(args.input, first, 0);
        some.output = lt_rows_at(args.output, first, 0);
        some.ids += (int64_t)first * args.chosen;
        some.topk_weights += (int64_t)first * args.chosen;
        launch(exec, some);
    }
}
