/* Absorbed MLA over a paged cache of bf16 rows, in one launch. docs/internals/hopper.md has the reasoning.
 *
 *     work_plan.cuh       each block finds its own share of the work
 *     paged_loader.cuh    one warp copies queries and keys to shared memory
 *     paged_qk.cuh        one warpgroup turns them into weights
 *     paged_pv.cuh        two warpgroups add up the weighted latents
 *     work_merge.cuh      blocks that shared a sequence merge their results */
#include "kernels/cuda/sm90/attention.h"
#include "kernels/cuda/sm90/paged_pv.cuh"
#include "kernels/cuda/sm90/paged_qk.cuh"

/* PV warpgroups that have another job before their first tile. */
enum { PREFETCHING_WARP, MERGE_PLANNING_WARP, BARRIER_WARP };

/* A thread starts with 168. */
enum { QK_WARPGROUP_REGISTERS = 184, PV_WARPGROUP_REGISTERS = 160 };

LT_DEVICE void init_shared(const paged_call &call, paged_shared &shared) {
    shared.merging.opened = false;
    shared.load.splits = 0;
    for (int stage = 0; stage < STAGES; stage++) {
        lt_barrier_init(&shared.loaded[stage], 1);
        lt_barrier_init(&shared.weighed[stage], LT_WARPGROUP);
        lt_barrier_init(&shared.spent[stage], call.paired ? 2 * PV_WARPGROUP_WARPS : PV_WARPGROUP_WARPS);
    }
    lt_barrier_init(&shared.inputs_ready, 1);
    lt_barrier_init(&shared.copied, 1);
    lt_publish_barriers();
}

/* Planning is a chain of dependent reads, so the QK warpgroup fetches them all at once. */
LT_DEVICE void warm_caches(const paged_call &call) {
    if (int sequence = threadIdx.x % LT_WARPGROUP * 8; sequence < call.batch.sequences)
        for (const int32_t *array : {call.batch.batch_slots, call.batch.lengths, call.batch.query_starts})
            asm volatile("prefetch.global.L1 [%0];" ::"l"(array + sequence));
    if (threadIdx.x == THREADS - 1) {
        lt_prefetch_map(&call.queries);
        lt_prefetch_map(&call.keys);
    }
}

/* Grid: (group_size, groups). Three warps need the plan, and each works it out sooner than it could be
 * told. */
static __global__ void __launch_bounds__(THREADS, 1) attend_paged(const __grid_constant__ paged_call call) {
    extern __shared__ __align__(LT_ATOM_BYTES) paged_shared shared_memory[];
    paged_shared &shared = *shared_memory;
    int warp = lt_warp_index();
    lt_let_next_start();
    share own = {};
    if (warp == LOADER_WARP || warp == PREFETCHING_WARP || warp == MERGE_PLANNING_WARP)
        own = find_share(call);
    else if (warp >= PV_WARPGROUP_WARPS)
        warm_caches(call);
    else if (threadIdx.x == BARRIER_WARP * LT_WARP)
        init_shared(call, shared);
    __syncthreads();
    if (call.paired)
        lt_cluster_arrive();
    if (warp < PV_WARPGROUP_WARPS) {
        lt_give_registers<PV_WARPGROUP_REGISTERS>();
        if (warp == PREFETCHING_WARP)
            prefetch_share(call, shared, own);
        if (warp == MERGE_PLANNING_WARP)
            plan_merge(call, own, &shared.merging);
        int page = warp == LOADER_WARP ? start_loading(call, shared, own) : -1;
        run_pv_warpgroup(call, shared, warp, page);
    } else {
        lt_take_registers<QK_WARPGROUP_REGISTERS>();
        run_qk_warpgroup(call, shared);
        lt_give_registers<PV_WARPGROUP_REGISTERS>();
    }
    __syncthreads();
    merge_splits(call, shared.merging, shared.merge, &shared.copied);
}

/* Launching. */

/* Rows arrive back to back, each as nine swizzled lines. */
static bool describe_queries(lt_device *device, const lt_attend_paged_args *args, paged_call *call) {
    lt_cuda_tensor tensor = {
        args->queries.data,
        4,
        {LT_LINE_COLUMNS, ROW_LINES, (uint64_t)call->heads, (uint64_t)args->batch.tokens},
        {LT_LINE_BYTES, ROW_BYTES, args->queries.stride * sizeof(lt_bf16)},
        {LT_LINE_COLUMNS, ROW_LINES, (uint32_t)call->box_heads, 1},
        CU_TENSOR_MAP_SWIZZLE_128B};
    return lt_cuda_tensor_map(device, &tensor, &call->queries);
}

/* The dimensions are column in a line, row in an atom row, line, atom row in the page, and page. */
static bool describe_keys(lt_device *device, paged_call *call) {
    const lt_paged_rows &cache = call->cache;
    uint64_t atom_rows = cache.page_size / LT_ATOM_ROWS, pages = cache.page_count;
    lt_cuda_tensor tensor = {cache.data,
                             5,
                             {LT_LINE_COLUMNS, LT_ATOM_ROWS, ROW_LINES, atom_rows, pages},
                             {ROW_BYTES, LT_LINE_BYTES, ATOM_ROW_BYTES, (uint64_t)cache.page_bytes},
                             {LT_LINE_COLUMNS, LT_ATOM_ROWS, ROW_LINES, (uint32_t)call->box_atom_rows, 1},
                             CU_TENSOR_MAP_SWIZZLE_128B};
    return lt_cuda_tensor_map(device, &tensor, &call->keys);
}

/* Larger CTA groups read the cache fewer times, but idle on sequences with few rows, and may leave some
 * multiprocessors over. Reading a tile from memory takes a little over twice as long as one block's
 * arithmetic on it. Blocks that are not paired each fetch the tile from the L2 cache, which costs a little.
 */
static int choose_group_size(const lt_attention_batch &batch, int heads, int processors) {
    int best = 1;
    double best_cost = INFINITY;
    for (int size = 1; size <= LT_MIN(MAX_GROUP_SIZE, processors); size++) {
        double blocks = (double)processors / (processors / size) * (size % 2 ? 1.05 : 1);
        double cost = estimate_work_tiles(batch, heads, size * BLOCK_ROWS) * LT_MAX(blocks, 2.1);
        if (cost < best_cost)
            best = size, best_cost = cost;
    }
    return best;
}

static void choose_layout(lt_exec exec, paged_call *call) {
    int processors = exec.device->processors;
    call->block_rows = BLOCK_ROWS;
    call->group_size = choose_group_size(call->batch, call->heads, processors);
    plan_blocks(exec, LT_MIN(processors, MAX_SPLITS * call->group_size), call);
    call->paired = call->group_size % 2 == 0;
    call->rereads = (int64_t)call->batch.max_queries * call->heads > (1 + call->paired) * BLOCK_ROWS;
    /* A box of queries stays within one token and one block, and a box of keys within one page. */
    call->box_heads = 1 << __builtin_ctz(call->heads | BLOCK_ROWS);
    call->box_atom_rows =
        LT_MIN(call->cache.page_size / LT_ATOM_ROWS, call->paired ? ATOM_ROWS / 2 : ATOM_ROWS);
    /* Both costs are mostly the moving of rows: queries, outputs and partial results. */
    bool many_rows = (int64_t)call->batch.max_queries * call->heads > BLOCK_ROWS / 2;
    call->split_cost = many_rows ? 3 : 2;
    call->merge_cost = many_rows ? 4 : 1;
}

void lt_hopper_attend_paged(lt_exec exec, const lt_attend_paged_args *args) {
    lt_device *device = exec.device;
    if (!args->batch.tokens)
        return;
    paged_call call = {};
    call.batch = args->batch;
    call.heads = args->shape.heads;
    call.scale = args->scale * LT_LOG2_E;
    call.cache = args->cache;
    call.page_shift = __builtin_ctz(args->cache.page_size);
    call.output = args->output;
    call.lse = args->lse;
    call.first_rows = args->options.first_rows;
    choose_layout(exec, &call);
    if (!describe_queries(device, args, &call) || !describe_keys(device, &call))
        return;
    lt_grid grid = {dim3(call.group_size, call.groups), THREADS, sizeof(paged_shared), call.paired ? 2u : 1u};
    lt_launch(device, attend_paged, grid, call);
}
