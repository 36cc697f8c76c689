/* The host's half of the plan, and the merge of the work tiles that were cut. */
#include "kernels/cuda/attention/plan.cuh"

enum {
    MAX_WAVES = 4,
    RAGGED_BUFFERS = 3 /* for each item aimed for */,
    MERGE_THREADS = 256,
    MERGE_VECTORS = 2
};

/* A running sum of partial results over four columns, weighted by exp(LSE - top). */
struct merged {
    float top, sum;
    float4 output;
};

LT_DEVICE void add_split(merged &all, const merged &split) {
    float top = fmaxf(all.top, split.top), shift = lt_softmax_shift(top);
    float old_weight = __expf(all.top - shift), weight = __expf(split.top - shift);
    all.top = top;
    all.sum = all.sum * old_weight + split.sum * weight;
    all.output.x = all.output.x * old_weight + split.output.x * weight;
    all.output.y = all.output.y * old_weight + split.output.y * weight;
    all.output.z = all.output.z * old_weight + split.output.z * weight;
    all.output.w = all.output.w * old_weight + split.output.w * weight;
}

/* Adds up the threads that lie multiples of `width` apart, into the first `width`. */
LT_DEVICE void add_across_block(merged &own, int width) {
    __shared__ merged offers[MERGE_THREADS];
    int thread = threadIdx.x;
    for (int half = MERGE_THREADS / 2; half >= width; half /= 2) {
        if (thread >= half && thread < 2 * half)
            offers[thread] = own;
        __syncthreads();
        if (thread < half)
            add_split(own, offers[thread + half]);
    }
}

/* Sums splits `first`, `first + step` and so on of four columns, with several loads in flight. */
LT_DEVICE merged sum_splits(const lt_attention_plan &plan, int64_t row, int column, int first, int step,
                            int count) {
    constexpr int IN_FLIGHT = 4;
    merged all = {-INFINITY, 0, {}};
    for (; first < count; first += IN_FLIGHT * step) {
        merged splits[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            int64_t at = row + lt_split_row(plan, first + i * step, 0);
            splits[i] = {-INFINITY, 0, {}};
            if (first + i * step < count)
                splits[i] = {plan.split_lse[at], 1,
                             *(const float4 *)(plan.split_outputs + at * plan.split_stride + column)};
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            add_split(all, splits[i]);
    }
    return all;
}

LT_DEVICE void write_merged(const lt_row_result &result, int column, int value_dim, const merged &all) {
    float normalizer = lt_softmax_normalizer(all.sum);
    float values[4] = {all.output.x, all.output.y, all.output.z, all.output.w};
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (column + i < value_dim)
            lt_write(result.output, 0, column + i, values[i] * normalizer);
    if (column == 0 && result.lse)
        *result.lse = all.top + logf(all.sum);
}

/* The grid is (partial buffers, head tiles, helpers). The blocks of a work tile's n partial buffers each
 * merge an n-th of its output from all n splits, so every block reads the same amount however the work tiles
 * were cut. The fewer vectors of four columns a block has, the more threads share the splits of each. */
static __global__ void __launch_bounds__(MERGE_THREADS)
    merge_splits(const lt_attention_problem problem, const lt_attention_plan plan) {
    lt_let_next_start();
    lt_wait_for_inputs();
    lt_attention_split split = plan.splits[blockIdx.x];
    if ((int)blockIdx.x >= *plan.split_count)
        return;
    lt_block_rows rows = lt_head_tile_rows(problem, plan, blockIdx.y, split.first_token, split.tokens);
    int64_t first_row = lt_split_row(plan, blockIdx.x - split.index, blockIdx.y);
    int row_vectors = plan.split_stride / 4, blocks = split.count * gridDim.z;
    int share = (rows.count * row_vectors + blocks - 1) / blocks;
    int first = (split.index * gridDim.z + blockIdx.z) * share;
    int end = min(first + share, rows.count * row_vectors);
    int width = MERGE_THREADS;
    while (width / 2 >= share)
        width /= 2;
    int way = threadIdx.x / width;
    for (; first < end; first += MERGE_THREADS) {
        int vector = first + threadIdx.x % width, row = vector / row_vectors,
            column = vector % row_vectors * 4;
        merged all = sum_splits(plan, first_row + row, column, way, MERGE_THREADS / width,
                                vector < end ? split.count : 0);
        add_across_block(all, width);
        if (vector < end && way == 0)
            write_merged(lt_final_result(problem, rows, row), column, problem.value_dim, all);
    }
}

/* Cutting finer fills the last wave of blocks better, and costs more to merge. This takes the fewest waves
 * that would keep the device busy if the work tiles were of equal length. */
static int64_t choose_aim(int64_t work_tiles, int64_t head_tiles, int64_t resident) {
    constexpr double BUSY_ENOUGH = 0.85;
    int64_t best_aim = 0;
    double best_use = 0;
    for (int waves = 1; waves <= MAX_WAVES && best_use < BUSY_ENOUGH; waves++) {
        int64_t aim = waves * resident / head_tiles,
                blocks = head_tiles * work_tiles * LT_MAX(aim / work_tiles, 1);
        double use = (double)blocks / (double)lt_round_up(blocks, resident);
        if (use > best_use) {
            best_use = use;
            best_aim = aim;
        }
    }
    return best_aim;
}

static int resident_blocks(lt_device *device, const lt_attention_launch &launch) {
    constexpr size_t RESERVED_BYTES = 1024; /* of shared memory, for each block */
    size_t fit =
        (lt_cuda(device)->max_shared_bytes + RESERVED_BYTES) / (launch.shared_bytes + RESERVED_BYTES);
    return device->processors * LT_MIN(launch.resident_blocks, (int)fit);
}

/* Lowers plan->buffers and plan->aim to what the scratch holds, and places the partial results there.
 */
static void place_splits(lt_exec exec, lt_attention_plan *plan) {
    size_t buffer_rows = (size_t)plan->head_tiles * plan->block_rows;
    size_t buffer_bytes = sizeof(lt_attention_split) + buffer_rows * (plan->split_stride + 1) * sizeof(float);
    size_t room = (exec.scratch_bytes - 4 * LT_DEVICE_ALIGNMENT) / buffer_bytes;
    size_t buffers = LT_MIN((size_t)plan->buffers, room);
    plan->buffers = (int)buffers;
    plan->aim = LT_MIN(plan->aim, plan->buffers);
    plan->split_count = (int *)lt_scratch_take(&exec, sizeof(int));
    plan->splits = (lt_attention_split *)lt_scratch_take(&exec, buffers * sizeof(lt_attention_split));
    plan->split_lse = (float *)lt_scratch_take(&exec, buffers * buffer_rows * sizeof(float));
    plan->split_outputs = (float *)exec.scratch;
}

/* Of a window's positions a rank has its share, and some of a turn more. */
static int most_keys_for(const lt_attention_options &options, int work_tile_tokens) {
    if (!options.window)
        return INT32_MAX;
    int64_t positions = (int64_t)options.window + work_tile_tokens - 1;
    return (int)LT_MIN(positions / options.shard.ranks + options.shard.interleave - 1, INT32_MAX);
}

static lt_attention_plan make_plan(lt_exec exec, const lt_attention_problem &problem,
                                   const lt_attention_launch &launch) {
    const lt_attention_batch &batch = problem.batch;
    int group = problem.heads / problem.kv_heads;
    lt_attention_plan plan = {};
    plan.block_rows = launch.block_rows;
    plan.most_splits_per_key = 1.0f / (float)launch.least_split_keys;
    plan.split_stride = (int)lt_round_up(problem.value_dim, 4);
    plan.head_tiles_per_kv_head = (int)lt_ceil_div(group, launch.block_rows);
    plan.head_tile_heads = (int)lt_ceil_div(group, plan.head_tiles_per_kv_head);
    plan.head_tiles = problem.kv_heads * plan.head_tiles_per_kv_head;
    plan.work_tile_tokens = launch.block_rows / plan.head_tile_heads;
    plan.most_keys = most_keys_for(problem.options, LT_MIN(plan.work_tile_tokens, batch.max_queries));

    int sequences = LT_MIN(batch.sequences, batch.tokens);
    int most_work_tiles = (int)LT_MIN(sequences + (batch.tokens - sequences) / plan.work_tile_tokens,
                                      sequences * lt_ceil_div(batch.max_queries, plan.work_tile_tokens));
    plan.buffers = plan.aim =
        (int)choose_aim(most_work_tiles, plan.head_tiles, resident_blocks(exec.device, launch));
    /* Every block of a cut reads all lengths. Lists are short and alike, so many of them need none. */
    if (problem.source == LT_FROM_LISTS && most_work_tiles > plan.aim)
        plan.buffers = 0;
    /* Each work tile can leave one item underfilled, which matters once they are a large share of all items.
     */
    if (problem.source == LT_FROM_PAGES && sequences > 1 && most_work_tiles > plan.aim / 4)
        plan.buffers *= RAGGED_BUFFERS;
    plan.aligned = exec.device->batch_invariant;
    if (exec.device->batch_invariant)
        plan.buffers = 0;
    place_splits(exec, &plan);
    /* The last item is always spare. Its block passes every sequence, and so learns the number of splits. */
    plan.items = most_work_tiles + plan.buffers + 1;
    return plan;
}

void lt_run_attention(lt_exec exec, const lt_attention_problem &problem, const lt_attention_launch &launch) {
    if (!problem.batch.tokens)
        return;
    lt_attention_plan plan = make_plan(exec, problem, launch);
    unsigned blocks = (unsigned)plan.items * plan.head_tiles;
    lt_launch(exec.device, launch.kernel, {blocks, launch.threads, launch.shared_bytes}, problem, plan);

    /* A partial buffer's share of its work tile's output is a half at most. */
    int64_t rows = LT_MIN(plan.work_tile_tokens, problem.batch.max_queries) * plan.head_tile_heads;
    unsigned helpers = lt_blocks_for(rows * plan.split_stride / 4, 2 * MERGE_THREADS * MERGE_VECTORS);
    lt_launch(exec.device, merge_splits, {dim3(plan.buffers, plan.head_tiles, helpers), MERGE_THREADS},
              problem, plan);
}
