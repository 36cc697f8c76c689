/* The portable CUDA attention back end. */
#include "kernels/cuda/attention.h"
#include "kernels/cuda/attention_plan.cuh"

enum { WARPS = 8, THREADS = WARPS * LT_WARP };

static void attend(lt_exec exec, const lt_attention_problem &problem) {
    lt_attention_launch launch = lt_tensor_core_attention(problem);
    lt_run_attention(exec, problem, launch.kernel ? launch : lt_plain_attention());
}

/* For the arguments of attend_paged or attend_sparse. */
template <typename Args>
static lt_attention_problem over_cache(const Args &args, lt_key_source source,
                                       const lt_attention_batch &batch) {
    lt_attention_problem problem = {};
    problem.heads = args.shape.heads;
    problem.kv_heads = args.shape.kv_heads;
    problem.key_dim = problem.own_key_dim = problem.key_stride = args.shape.key_dim;
    problem.value_dim = problem.value_stride = args.shape.value_dim;
    problem.value_offset = args.shape.value_offset;
    problem.scale = args.scale;
    problem.source = source;
    problem.batch = batch;
    problem.cache = args.cache;
    problem.queries = args.queries;
    problem.output = args.output;
    problem.lse = args.lse;
    return problem;
}

void lt_cuda_attend_paged(lt_exec exec, const lt_attend_paged_args *args) {
    lt_attention_problem problem = over_cache(*args, LT_FROM_PAGES, args->batch);
    problem.options = args->options;
    attend(exec, problem);
}

void lt_cuda_attend_sparse(lt_exec exec, const lt_attend_sparse_args *args) {
    lt_attention_batch lists = {};
    lists.tokens = lists.sequences = args->tokens;
    lists.max_queries = 1;
    lists.lengths = args->counts;
    lists.page_tables = args->slots;
    lists.table_stride = args->k;
    attend(exec, over_cache(*args, LT_FROM_LISTS, lists));
}

/* A slice travels as a kernel's argument, which a graph can hold and a transfer from the host cannot. */
static __global__ void store_segments(const __grid_constant__ lt_slice slice, lt_segment *segments) {
    lt_let_next_start();
    lt_wait_for_inputs();
    segments[threadIdx.x] = slice.segments[threadIdx.x];
}

static lt_attention_batch batch_of(const lt_slice *slice, const lt_visible *visible) {
    lt_attention_batch batch = {};
    batch.sequences = slice->count;
    batch.visible = visible;
    for (int s = 0; s < slice->count; s++) {
        batch.tokens += slice->segments[s].query_count;
        batch.max_queries = LT_MAX(batch.max_queries, slice->segments[s].query_count);
    }
    return batch;
}

void lt_cuda_attend_expanded(lt_exec exec, const lt_attend_expanded_args *args) {
    if (!args->slice->count)
        return;
    auto *segments = (lt_segment *)lt_scratch_take(&exec, sizeof args->slice->segments);
    lt_launch(exec.device, store_segments, {1, (unsigned)args->slice->count}, *args->slice, segments);

    lt_attention_problem problem = {};
    problem.heads = problem.kv_heads = args->heads;
    problem.key_dim = args->nope_dim + args->rope_dim;
    problem.value_dim = args->value_dim;
    problem.scale = args->scale;
    problem.options = args->options;
    problem.source = LT_FROM_SLICE;
    problem.batch = batch_of(args->slice, args->visible);
    problem.segments = segments;
    problem.cache = {
        args->keys_values.data, args->keys_values.dtype, (int)args->keys_values.stride, 1 << 30, 1, 0};
    problem.own_key_dim = problem.value_offset = args->nope_dim;
    problem.key_stride = problem.value_stride = args->nope_dim + args->value_dim;
    problem.shared_keys = args->rope_keys;
    problem.queries = args->queries;
    problem.output = args->output;
    problem.lse = args->lse;
    attend(exec, problem);
}

/* A warp copies a row. */
static __global__ void __launch_bounds__(THREADS)
    gather(const lt_gather_args args, const __grid_constant__ lt_slice slice, int rows, bool as_vectors) {
    lt_let_next_start();
    lt_wait_for_inputs();
    int row = blockIdx.x * WARPS + threadIdx.x / LT_WARP, lane = threadIdx.x % LT_WARP;
    if (row >= rows)
        return;
    const lt_segment *segment = slice.segments;
    while (row >= segment->key_start + segment->key_count)
        segment++;
    const lt_paged_rows &cache = args.cache;
    int position = segment->position + row - segment->key_start;
    int page = args.page_tables[(int64_t)segment->seat * args.table_stride + position / cache.page_size];
    int page_row = position % cache.page_size;
    if (as_vectors) {
        const void *from = lt_paged_row(&cache, page, page_row);
        int vectors = cache.width * lt_dtype_bytes(cache.dtype) / sizeof(uint4);
        for (int i = lane; i < vectors; i += LT_WARP)
            ((uint4 *)lt_row(args.output, row))[i] = ((const uint4 *)from)[i];
    } else {
        for (int i = lane; i < cache.width; i += LT_WARP)
            lt_write(args.output, row, i, lt_row_element(&cache, page, page_row, i));
    }
}

void lt_cuda_gather(lt_exec exec, const lt_gather_args *args) {
    const lt_paged_rows &cache = args->cache;
    int rows = 0;
    for (int s = 0; s < args->slice->count; s++)
        rows += args->slice->segments[s].key_count;
    bool as_vectors = cache.dtype == args->output.dtype && lt_rows_aligned(args->output) &&
                      lt_rows_aligned({cache.data, cache.dtype, cache.width});
    lt_launch(exec.device, gather, {lt_blocks_for(rows, WARPS), THREADS}, *args, *args->slice, rows,
              as_vectors);
}

LT_DEVICE float weighted(float weight, float value) {
    return weight == 0 ? 0 : weight * value;
}

/* A warp merges one head of one token. */
static __global__ void __launch_bounds__(THREADS) merge(const lt_merge_args args) {
    constexpr int IN_FLIGHT = 4;
    lt_let_next_start();
    lt_wait_for_inputs();
    int64_t pair = (int64_t)blockIdx.x * WARPS + threadIdx.x / LT_WARP;
    int64_t token = pair / args.heads, offset = pair % args.heads * args.value_dim;
    if (token >= args.tokens)
        return;
    float top = -INFINITY, sum = 0;
    for (int part = 0; part < args.count; part++)
        top = fmaxf(top, lt_merge_part_lse(&args, part)[pair]);
    float shift = lt_softmax_shift(top);
    auto weight_of = [&](int part) { return expf(lt_merge_part_lse(&args, part)[pair] - shift); };
    for (int part = 0; part < args.count; part++)
        sum += weight_of(part);
    /* The output may be the first part, so the compiler cannot move loads ahead of stores by itself. */
    for (int base = threadIdx.x % LT_WARP; base < args.value_dim; base += IN_FLIGHT * LT_WARP) {
        float merged[IN_FLIGHT] = {};
#pragma unroll 2
        for (int part = 0; part < args.count; part++) {
            float values[IN_FLIGHT], weight = weight_of(part);
#pragma unroll
            for (int i = 0, at = base; i < IN_FLIGHT; i++, at += LT_WARP)
                values[i] = at < args.value_dim ? lt_read(lt_merge_part(&args, part), token, offset + at) : 0;
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                merged[i] += weighted(weight, values[i]);
        }
#pragma unroll
        for (int i = 0, at = base; i < IN_FLIGHT && at < args.value_dim; i++, at += LT_WARP)
            lt_write(args.output, token, offset + at, merged[i] * lt_softmax_normalizer(sum));
    }
    __syncwarp();
    if (args.lse && threadIdx.x % LT_WARP == 0)
        args.lse[pair] = shift + logf(sum);
}

void lt_cuda_merge(lt_exec exec, const lt_merge_args *args) {
    lt_launch(exec.device, merge, {lt_blocks_for((int64_t)args->tokens * args->heads, WARPS), THREADS},
              *args);
}

const char *lt_cuda_attention_refusal(const lt_device *device, const lt_attention_needs *) {
    return device->kind == LT_DEVICE_CUDA ? NULL : "it needs a CUDA device";
}

const lt_attention_backend *lt_cuda_attention(void) {
    static const lt_attention_backend backend = {"cuda",
                                                 lt_cuda_attention_refusal,
                                                 lt_cuda_attend_paged,
                                                 lt_cuda_gather,
                                                 lt_cuda_attend_expanded,
                                                 lt_cuda_merge,
                                                 lt_cuda_attend_sparse};
    return &backend;
}
