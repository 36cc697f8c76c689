/* Absorbed MLA over FP8 rows, dense or sparse, in one launch. docs/internals/hopper.md has the reasoning.
 *
 *     work_plan.cuh       each block finds its own share of the work
 *     fp8_loader.cuh      one warpgroup copies queries and rows to shared memory
 *     fp8_narrow.cuh      one warpgroup attends for 16 rows of queries, or
 *     fp8_wide.cuh        three do for 64
 *     work_merge.cuh      blocks that shared a sequence merge their results */
#include "kernels/cuda/sm90/attention.h"
#include "kernels/cuda/sm90/fp8_narrow.cuh"
#include "kernels/cuda/sm90/fp8_wide.cuh"

enum { SHARED_BYTES = 228 << 10 /* of a multiprocessor */, RESERVED_BYTES = 1024 };

/* A thread starts with REGISTERS. Those that sum take what the others give. */
template <typename Shared> struct block_shape {
    static constexpr bool WIDE = Shared::Space::ROWS == WIDE_ROWS;
    static constexpr int THREADS = (1 + Shared::Space::WARPGROUPS) * LT_WARPGROUP, RESIDENT = WIDE ? 1 : 2;
    static constexpr int REGISTERS = 128, LOADER_REGISTERS = WIDE ? 40 : 56, QK_REGISTERS = 120,
                         SUM_REGISTERS = WIDE ? 176 : 200;
};

/* Counts are an earlier kernel's results. A batch is not, so its share is found before the wait. */
LT_DEVICE share await_share(const fp8_call &call) {
    if (call.lists)
        lt_wait_for_inputs();
#pragma unroll 1
    for (int at = threadIdx.x % LT_WARP * 8; at < call.batch.sequences; at += LT_WARP * 8) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(call.batch.lengths + at));
        if (!call.lists)
            asm volatile("prefetch.global.L1 [%0];" ::"l"(call.batch.batch_slots + at));
    }
    return find_share(call);
}

/* Warpgroups take their registers back only after this, or they might take those that another waits for. */
LT_DEVICE void end_splits(int threads) {
    lt_fence_async();
    lt_named_sync(0, threads);
}

/* Grid: (group_size, groups). The loader comes first in a block. */
template <typename Shared>
static __global__ void __launch_bounds__(block_shape<Shared>::THREADS, block_shape<Shared>::RESIDENT)
    attend_fp8(const __grid_constant__ fp8_call call) {
    extern __shared__ __align__(LT_ATOM_BYTES) char shared_memory[];
    Shared &shared = *(Shared *)shared_memory;
    typedef block_shape<Shared> shape;
    int warp = lt_warp_index();
    lt_let_next_start();
    if (threadIdx.x == 0) {
        for (int stage = 0; stage < MAX_STAGES; stage++) {
            lt_barrier_init(&shared.loaded[stage], LT_WARPGROUP + LT_WARPGROUP_WARPS);
            lt_barrier_init(&shared.spent[stage], Shared::Space::SPENDERS);
        }
        for (int note = 0; note < 2 && shape::WIDE; note++) {
            lt_barrier_init(&shared.weighed[note], LT_WARPGROUP_WARPS);
            lt_barrier_init(&shared.summed[note], PV_WARPS);
        }
        lt_barrier_init(&shared.copied, 1);
        lt_publish_barriers();
    }
    __syncthreads();
    constexpr int SUM_WARP = (shape::WIDE ? 2 : 1) * LT_WARPGROUP_WARPS; /* the first */
    share own = warp < LT_WARPGROUP_WARPS || warp == SUM_WARP ? await_share(call) : share{};
    if (warp < LT_WARPGROUP_WARPS) {
        lt_give_registers<shape::LOADER_REGISTERS>();
        if (!call.lists)
            prefetch_share<Shared>(call, own);
        run_loader(call, shared, own);
        end_splits(shape::THREADS);
        lt_take_registers<shape::REGISTERS>();
    } else if (warp < SUM_WARP) {
        if constexpr (shape::WIDE) {
            lt_give_registers<shape::QK_REGISTERS>();
            run_qk_warpgroup(call, shared);
            end_splits(shape::THREADS);
            lt_take_registers<shape::REGISTERS>();
        }
    } else {
        if (warp == SUM_WARP)
            plan_merge(call, own, &shared.merging);
        __syncwarp();
        lt_take_registers<shape::SUM_REGISTERS>();
        if constexpr (shape::WIDE)
            run_pv_warpgroup(shared, warp - SUM_WARP);
        else
            run_narrow_warpgroup(call, shared);
        lt_give_registers<shape::REGISTERS>();
        end_splits(shape::THREADS);
    }
    merge_splits(call, shared.merging, *(merge_space *)&shared.space, &shared.copied);
}

/* Launching. */

/* Cycles on an H100. */
struct block_cost {
    int rows;
    double tile;  /* for each tile */
    double split; /* to start a split, to write its result and to merge that */
};

static const block_cost block_costs[] = {{NARROW_ROWS, 2300, 3000}, {WIDE_ROWS, 4500, 7000}};
constexpr double TILE_READ_CYCLES = 3000; /* at one multiprocessor's share of the memory's bandwidth */

/* The blocks and the CTA groups that would end first, if sequences have this many tiles. Narrow and wide
 * blocks round differently, so a batch-invariant device keeps to those that suit prompts. */
static void choose_blocks(const lt_device *device, fp8_call *call, int tiles) {
    int processors = device->processors;
    int fixed_rows = call->lists && call->heads <= NARROW_ROWS ? (int)NARROW_ROWS : WIDE_ROWS;
    double best_time = INFINITY;
    for (const block_cost &block : block_costs)
        for (int size = 1; size <= LT_MIN(MAX_GROUP_SIZE, processors); size++) {
            double work_tiles = estimate_work_tiles(call->batch, call->heads, size * block.rows);
            double each = work_tiles / (processors / size);
            double time =
                ceil(each * tiles) * LT_MAX(block.tile, TILE_READ_CYCLES / size) + ceil(each) * block.split;
            if (time < best_time && (!device->batch_invariant || block.rows == fixed_rows)) {
                best_time = time;
                call->block_rows = block.rows;
                call->group_size = size;
            }
        }
}

/* Two blocks on a multiprocessor hide each other's waits, but make twice as many splits. So they are for
 * several contexts, or for lists, which are short, once most blocks have one to themselves. */
template <typename Shared> static void launch(lt_exec exec, fp8_call call) {
    typedef block_shape<Shared> shape;
    constexpr size_t STAGE_BYTES = TILE_KEYS * Shared::row::PITCH, OTHER_BYTES = offsetof(Shared, stages);
    static_assert(merge_bytes(Shared::Space::ROWS) + offsetof(Shared, space) <=
                  OTHER_BYTES + 2 * STAGE_BYTES);
    static_assert(!shape::WIDE || OTHER_BYTES + 3 * STAGE_BYTES <= SHARED_BYTES - RESERVED_BYTES);
    int processors = exec.device->processors;
    double blocks =
        call.group_size * estimate_work_tiles(call.batch, call.heads, call.group_size * call.block_rows);
    int resident = blocks >= (call.lists ? 3 * processors / 2 : 8) ? shape::RESIDENT : 1;
    size_t room = SHARED_BYTES / resident - RESERVED_BYTES - OTHER_BYTES;
    call.stages = LT_MIN((int)(room / STAGE_BYTES), MAX_STAGES);
    call.split_cost = call.merge_cost = call.block_rows > 32 ? 2 : 1;
    plan_blocks(exec, resident * processors, &call);
    lt_launch(exec.device, attend_fp8<Shared>,
              {dim3(call.group_size, call.groups), shape::THREADS, OTHER_BYTES + call.stages * STAGE_BYTES},
              call);
}

template <bool DS_MLA> static void launch_format(lt_exec exec, const fp8_call &call) {
    if (call.block_rows == NARROW_ROWS)
        launch<fp8_shared<DS_MLA, narrow_space>>(exec, call);
    else
        launch<fp8_shared<DS_MLA, wide_space>>(exec, call);
}

/* Args is the argument struct of attend_paged or attend_sparse. */
template <typename Args> static void attend(lt_exec exec, const Args &args, fp8_call call, int tiles) {
    if (!call.batch.tokens)
        return;
    call.heads = args.shape.heads;
    call.queries = args.queries;
    call.output = args.output;
    call.lse = args.lse;
    call.cache = args.cache;
    call.page_shift = __builtin_ctz(args.cache.page_size);
    call.scale = args.scale * LT_LOG2_E;
    choose_blocks(exec.device, &call, tiles);
    call.rereads = (int64_t)call.batch.max_queries * call.heads > call.block_rows;
    (args.cache.format == LT_ROWS_FP8_DS_MLA ? launch_format<true> : launch_format<false>)(exec, call);
}

void lt_hopper_attend_paged_fp8(lt_exec exec, const lt_attend_paged_args *args) {
    constexpr int TYPICAL_TILES = 256; /* the lengths are on the device */
    fp8_call call = {};
    call.batch = args->batch;
    call.first_rows = args->options.first_rows;
    attend(exec, *args, call, TYPICAL_TILES);
}

void lt_hopper_attend_sparse_fp8(lt_exec exec, const lt_attend_sparse_args *args) {
    fp8_call call = {};
    call.lists = true;
    call.batch.tokens = call.batch.sequences = args->tokens;
    call.batch.max_queries = 1;
    call.batch.lengths = args->counts;
    call.batch.page_tables = args->slots;
    call.batch.table_stride = args->k;
    attend(exec, *args, call, LT_MAX((int)lt_ceil_div(args->k, TILE_KEYS), 1));
}
