/* Planning the indexer's scores, and computing them in fp32 for keys of any type and width. */
#include "kernels/cuda/indexer/scores.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/vec8.cuh"

/* A plan has one thread for each token. */
enum { PLAN_TOKENS = 1024, HEAD_LANES = 16, BLOCK_HEADS = PLAN_TOKENS / HEAD_LANES };

/* Share s numbers its splits from s + the token at which it starts, which keeps them clear of all others. */
LT_DEVICE void plan(const lt_index_work &work) {
    __shared__ lt_index_split groups[PLAN_TOKENS];
    __shared__ int32_t cost_before[PLAN_TOKENS];
    lt_index_split own = groups[threadIdx.x] = lt_group_led_by(work, threadIdx.x);
    int total;
    cost_before[threadIdx.x] = lt_block_sum_before(lt_group_cost(work, own), total);
    __syncthreads();
    lt_wait_for_inputs();
    int quota = (total + work.blocks - 1) / work.blocks;
    for (int share = threadIdx.x; share < work.blocks; share += PLAN_TOKENS) {
        int from = share * quota, token = lt_last_not_above(cost_before, work.tokens, from);
        int2 splits = {share + token, share + token};
        for (; token < work.tokens && cost_before[token] < from + quota; token++) {
            if (!groups[token].tokens)
                continue;
            lt_index_split split = lt_part_of_group(work, groups[token], from - cost_before[token], quota);
            if (split.first < split.end)
                work.splits[splits.y++] = split;
        }
        work.shares[share] = splits;
    }
}

/* Four e4m3. */
LT_DEVICE uint32_t round_to_bytes(const float *values) {
    uint32_t word = 0;
#if __CUDA_ARCH__ >= 890
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
#else
#pragma unroll
    for (int i = 0; i < 4; i++)
        word |= (uint32_t)lt_to_e4m3(values[i]) << 8 * i;
#endif
    return word;
}

LT_DEVICE void store_query_vec8(lt_rows row, int column, int width, bool round, float (&values)[LT_VEC8]) {
    uint32_t words[2] = {round_to_bytes(values), round_to_bytes(values + 4)};
    if (row.dtype == LT_E4M3) {
        *(uint2 *)((char *)row.data + column) = {words[0], words[1]};
        return;
    }
#pragma unroll
    for (int i = 0; i < LT_VEC8 && round; i++)
        values[i] = lt_from_e4m3((uint8_t)(words[i / 4] >> i % 4 * 8));
    lt_store_vec8(row.data, row.dtype, column, width, values);
}

/* HEAD_LANES lanes make one row of `work.queries`, and its weight. */
LT_DEVICE void prepare_head(const lt_index_scores_args &args, const lt_index_work &work, int row) {
    int token = work.first_token + row / work.heads, head = row % work.heads, width = args.keys.width;
    bool exists = row < work.tokens * work.heads, real = exists && head < args.heads;
    const void *from = lt_rows_at(args.queries, token, head * width).data;
    lt_wait_for_inputs();
    float weight = real ? lt_read(args.weights, token, head) : 0;
    auto for_each_vec8 = [&](auto use) {
        for (int column = threadIdx.x % HEAD_LANES * LT_VEC8; column < width;
             column += HEAD_LANES * LT_VEC8) {
            float values[LT_VEC8];
            lt_unpack_vec8(lt_fetch_vec8(from, args.queries.dtype, column, real ? width : 0),
                           args.queries.dtype, values);
            use(column, values);
        }
    };
    bool round = args.keys.format == LT_ROWS_FP8_SCALED;
    float largest = 0;
    if (round)
        for_each_vec8([&](int, float(&values)[LT_VEC8]) {
            for (float value : values)
                largest = fmaxf(largest, fabsf(value));
        });
    float scale = round ? lt_key_scale(lt_warp_max(largest, HEAD_LANES)) : 1, inverse = 1 / scale;
    if (!exists)
        return;
    for_each_vec8([&](int column, float(&values)[LT_VEC8]) {
        for (float &value : values)
            value *= inverse;
        store_query_vec8(lt_rows_at(work.queries, row, 0), column, width, round, values);
    });
    if (threadIdx.x % HEAD_LANES == 0)
        work.weights[row] = weight * scale;
}

/* Only the multiprocessors of data-centre cards hold 2,048 threads. */
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
enum { PREPARING_BLOCKS = 2 };
#else
enum { PREPARING_BLOCKS = 1 };
#endif

static __global__ void __launch_bounds__(PLAN_TOKENS, PREPARING_BLOCKS)
    prepare(lt_index_scores_args args, lt_index_work work) {
    lt_let_next_start();
    int planners = work.shares != NULL;
    if (blockIdx.x < planners)
        plan(work);
    else
        prepare_head(args, work, (blockIdx.x - planners) * BLOCK_HEADS + threadIdx.x / HEAD_LANES);
}

/* The scalar kernel: a thread scores one key, for this many heads at a time. */
enum { SCALAR_HEADS = 8, SCALAR_BLOCKS = 8 /* for each multiprocessor */ };

LT_DEVICE float score_key(const lt_index_work &work, int token, int page, int row) {
    float score = 0;
    for (int head = token * work.heads; head < (token + 1) * work.heads; head += SCALAR_HEADS) {
        const float *queries = (const float *)lt_row(work.queries, head);
        float dots[SCALAR_HEADS] = {};
#pragma unroll 1
        for (int i = 0; i < work.keys.width; i++) {
            float key = lt_row_element(&work.keys, page, row, i);
#pragma unroll
            for (int h = 0; h < SCALAR_HEADS; h++)
                dots[h] += key * queries[h * work.keys.width + i];
        }
#pragma unroll
        for (int h = 0; h < SCALAR_HEADS; h++)
            score += work.weights[head + h] * fmaxf(dots[h], 0);
    }
    return score;
}

static __global__ void __launch_bounds__(LT_INDEX_TILE) score(const __grid_constant__ lt_index_work work) {
    lt_let_next_start();
    lt_wait_for_inputs();
    int page_size = work.keys.page_size;
    lt_for_each_split(work, [&](const lt_index_split &split) {
        float *scores = (float *)lt_row(work.scores, split.token);
        for (int p = split.first + threadIdx.x; p < split.end; p += LT_INDEX_TILE)
            scores[p] = score_key(work, split.token, split.pages[p / page_size], p % page_size);
    });
}

static void launch_scalar(lt_device *device, const lt_index_work &work) {
    lt_launch(device, score, {(unsigned)work.blocks, LT_INDEX_TILE}, work);
}

static lt_index_kernel choose_kernel(const lt_device *device, const lt_index_scores_args &args) {
    for (lt_index_kernel kernel : {lt_index_wgmma_kernel(device, args), lt_index_prompt_kernel(device, args),
                                   lt_index_mma_kernel(device, args)})
        if (kernel.launch)
            return kernel;
    return {LT_F32, (int)lt_round_up(args.heads, SCALAR_HEADS), 1, SCALAR_BLOCKS * device->processors,
            launch_scalar};
}

/* Work for as many tokens as one plan and the scratch can hold. */
static lt_index_work take_work(lt_exec exec, const lt_index_scores_args &args,
                               const lt_index_kernel &kernel) {
    lt_index_work work = {0, kernel.heads, kernel.group};
    work.keys = args.keys;
    work.batch = args.batch;
    work.blocks = kernel.blocks;
    work.shares = (int2 *)lt_scratch_take(&exec, work.blocks * sizeof(int2));
    work.splits =
        (lt_index_split *)lt_scratch_take(&exec, (work.blocks + PLAN_TOKENS) * sizeof(lt_index_split));
    work.weights = (float *)lt_scratch_take(&exec, (size_t)PLAN_TOKENS * work.heads * sizeof(float));
    work.queries = {exec.scratch, kernel.query_dtype, args.keys.width};
    size_t token_bytes = (size_t)work.heads * args.keys.width * lt_dtype_bytes(kernel.query_dtype);
    work.tokens = (int)LT_MIN(exec.scratch_bytes / token_bytes, (size_t)PLAN_TOKENS);
    return work;
}

/* Whether the queries and weights are already as `prepare` would leave them. */
static bool are_prepared(const lt_index_scores_args &args, const lt_index_kernel &kernel) {
    return args.keys.format != LT_ROWS_FP8_SCALED && args.queries.dtype == kernel.query_dtype &&
           args.heads == kernel.heads && args.queries.stride == args.heads * args.keys.width &&
           args.weights.stride == args.heads && lt_rows_aligned(args.queries) &&
           lt_rows_aligned(args.weights);
}

void lt_cuda_index_scores(lt_exec exec, const lt_index_scores_args *args) {
    lt_index_kernel kernel = choose_kernel(exec.device, *args);
    lt_index_work work = take_work(exec, *args, kernel);
    bool prepared = are_prepared(*args, kernel);
    if (kernel.plans_few && args->tokens <= LT_INDEX_FEW_TOKENS)
        work.shares = NULL;
    for (int done = 0; done < args->tokens; done += work.tokens) {
        work.tokens = LT_MIN(work.tokens, args->tokens - done);
        work.scores = lt_rows_at(args->scores, done, 0);
        work.first_token = args->first_token + done;
        if (prepared) {
            work.queries.data = lt_row(args->queries, work.first_token);
            work.weights = (float *)lt_row(args->weights, work.first_token);
        }
        unsigned head_blocks = prepared ? 0 : lt_blocks_for(work.tokens * work.heads, BLOCK_HEADS);
        lt_launch(exec.device, prepare, {(work.shares != NULL) + head_blocks, PLAN_TOKENS}, *args, work);
        kernel.launch(exec.device, work);
    }
}
