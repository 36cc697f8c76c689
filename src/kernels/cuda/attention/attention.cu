/* The portable CUDA attention back end. */
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/fp8_rows.cuh"
#include "kernels/cuda/attention/plan.cuh"
#include "kernels/cuda/attention/short.h"

enum { WARPS = 8, THREADS = WARPS * LT_WARP };

static void attend(lt_exec exec, const lt_attention_problem &problem) {
    lt_attention_launch launch =
        lt_tensor_core_attention(problem, exec.device->batch_invariant ? 1 : problem.batch.max_queries);
    lt_run_attention(exec, problem, launch.kernel ? launch : lt_plain_attention());
}

/* Args is the argument struct of attend_paged or attend_sparse. */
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
    if (lt_attend_short(exec, *args))
        return;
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
static __global__ void store_segments(const __grid_constant__ lt_key_range slice, lt_segment *segments) {
    lt_let_next_start();
    lt_wait_for_inputs();
    segments[threadIdx.x] = slice.segments[threadIdx.x];
}

static lt_attention_batch batch_of(const lt_key_range *slice, const lt_visible *visible) {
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

enum gather_method { COPY_VECTORS, DEQUANTIZE_VECTORS, CONVERT_ELEMENTS };

/* A warp copies a row. */
static __global__ void __launch_bounds__(THREADS)
    gather(const lt_gather_args args, const __grid_constant__ lt_key_range slice, int rows,
           gather_method method) {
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
    int page =
        args.page_tables[(int64_t)segment->batch_slot * args.table_stride + position / cache.page_size];
    int page_row = position % cache.page_size;
    if (method == COPY_VECTORS) {
        const void *from = lt_paged_row(&cache, page, page_row);
        int vectors = cache.width * lt_dtype_bytes(cache.dtype) / sizeof(uint4);
        for (int i = lane; i < vectors; i += LT_WARP)
            ((uint4 *)lt_row(args.output, row))[i] = ((const uint4 *)from)[i];
    } else if (method == DEQUANTIZE_VECTORS) {
        for (int column = lane * LT_VEC8; column < cache.width; column += LT_WARP * LT_VEC8) {
            float values[LT_VEC8];
            lt_read_fp8_vec8(cache, page, page_row, column, values);
            lt_store_vec8(lt_row(args.output, row), args.output.dtype, column, cache.width, values);
        }
    } else {
        for (int i = lane; i < cache.width; i += LT_WARP)
            lt_write(args.output, row, i, lt_row_element(&cache, page, page_row, i));
    }
}

static gather_method method_for(const lt_paged_rows &cache, lt_rows output) {
    if (cache.dtype == LT_E4M3 && (cache.width | cache.scale_span | cache.scales.values_from) % LT_VEC8 == 0)
        return DEQUANTIZE_VECTORS;
    bool aligned = lt_rows_aligned(output) && lt_rows_aligned({cache.data, cache.dtype, cache.width});
    return cache.dtype == output.dtype && aligned ? COPY_VECTORS : CONVERT_ELEMENTS;
}

void lt_cuda_gather(lt_exec exec, const lt_gather_args *args) {
    int rows = 0;
    for (int s = 0; s < args->slice->count; s++)
        rows += args->slice->segments[s].key_count;
    lt_launch(exec.device, gather, {lt_blocks_for(rows, WARPS), THREADS}, *args, *args->slice, rows,
              method_for(args->cache, args->output));
}

const char *lt_cuda_attention_refusal(const lt_device *device, const lt_attention_needs *needs) {
    const lt_attention_shape &shape = needs->shape;
    int width = LT_MAX(shape.key_dim, shape.value_offset + shape.kv_heads * shape.value_dim);
    /* A page's scales follow its rows, and a GPU reads no float from an odd address. */
    if (needs->cache_format == LT_ROWS_FP8_SCALED && width * needs->page_size % sizeof(float))
        return "FP8 rows of this width need pages of 4 tokens or more";
    return device->kind == LT_DEVICE_CUDA ? NULL : "it needs a CUDA device";
}

const lt_attention_backend *lt_cuda_attention(void) {
    static const lt_attention_backend backend = {"cuda",
                                                 lt_cuda_attention_refusal,
                                                 lt_cuda_attend_paged,
                                                 lt_cuda_gather,
                                                 lt_cuda_attend_expanded,
                                                 lt_cuda_merge,
                                                 lt_cuda_attend_sparse,
                                                 NULL,
                                                 lt_cuda_attend_joint};
    return &backend;
}
