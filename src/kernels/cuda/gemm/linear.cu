/* Dense projections, as GEMMs. */
#include "device/cuda/blas.h"
#include "kernels/cuda/gemm/widen.h"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/sm90/dense.h"

/* With more tokens than this, cuBLASLt is faster. */
enum { OWN_TOKENS = 32 };

/* Removes the parts that cuBLASLt has taken. */
static void offer_to_library(lt_device *device, lt_gemm &gemm) {
    int kept = 0;
    for (int p = 0; p < gemm.part_count; p++) {
        const lt_gemm_part &part = gemm.parts[p];
        lt_blas_gemm offer = {gemm.tokens,       part.weight.rows, part.weight.columns, part.weight.data,
                              part.input.data,   part.output.data, part.input.stride,   part.output.stride,
                              part.output.dtype, gemm.accumulate};
        if (part.bias || !lt_rows_aligned(part.output) || !lt_cuda_blas_multiply(device, &offer))
            gemm.parts[kept++] = part;
    }
    gemm.part_count = kept;
}

void lt_multiply_plain(lt_device *device, lt_gemm gemm) {
    if (gemm.tokens > OWN_TOKENS && !device->batch_invariant && gemm.parts[0].weight.dtype == LT_BF16 &&
        lt_suits_tensor_cores(gemm))
        offer_to_library(device, gemm);
    lt_multiply(device, lt_choose_gemm_kernel(device, gemm), gemm);
}

/* Moves the GEMM's norm into a launch of its own. */
static void normalize_first(lt_exec exec, const lt_linear_args &args, lt_gemm &gemm) {
    int columns = gemm.parts[0].weight.columns;
    lt_rows normalized = {exec.scratch, args.dtype, lt_round_up(columns, 8)};
    lt_rms_norm_args norm = {args.tokens, columns, args.input, NULL, args.norm, normalized};
    lt_cuda_rms_norm(exec, &norm);
    gemm.norm = {};
    for (int p = 0; p < gemm.part_count; p++)
        gemm.parts[p].input = normalized;
}

void lt_cuda_linear(lt_exec exec, const lt_linear_args *args) {
    if (lt_cuda_fused_linear(exec, args, NULL, 0))
        return;
    lt_gemm gemm = {args->tokens, args->accumulate, args->norm};
    for (int p = 0; p < args->count; p++) {
        const lt_projection &projection = args->projections[p];
        lt_add_part(gemm, projection.weight, args->input, projection.output).bias = projection.bias;
    }
    if (args->dtype == LT_BF16) {
        lt_gemm_kernel kernel = lt_choose_gemm_kernel(exec.device, gemm);
        if (kernel.wants_rounded) {
            lt_round_input(exec.device, gemm, exec.scratch);
            lt_multiply(exec.device, kernel, gemm);
            return;
        }
    }
    if (args->norm.weight && (exec.device->batch_invariant || args->dtype != LT_BF16 || !lt_fuses_norm(gemm)))
        normalize_first(exec, *args, gemm);
    if (!lt_multiply_widened(exec, gemm))
        lt_multiply_plain(exec.device, gemm);
}

bool lt_cuda_fused_linear(lt_exec exec, const lt_linear_args *args, const lt_cache_update_args *updates,
                          int update_count) {
    lt_dense_extras extras = {updates, update_count};
    return lt_hopper_gemv(exec, args, extras) ||
           (!args->compress && lt_hopper_split_gemm(exec, args, extras));
}

void lt_cuda_expand_values(lt_exec exec, const lt_expand_values_args *args) {
    const lt_up_projection &up = args->up;
    int latent = up.weight.columns;
    size_t key_bytes = (size_t)up.nope_dim * latent * lt_dtype_bytes(up.weight.dtype);
    lt_weight values = {(const char *)up.weight.data + key_bytes, up.weight.dtype, up.value_dim, latent};
    lt_linear_args one_head = {
        args->tokens, args->input.dtype, args->input, {}, 1, {{values, NULL, args->output}}};
    if (lt_hopper_split_gemm(exec, &one_head, {.heads = up.heads, .head_rows = up.nope_dim + up.value_dim}))
        return;
    lt_gemm gemm = {args->tokens};
    lt_gemm_part &part = lt_add_part(gemm, values, args->input, args->output);
    part.groups = up.heads;
    part.weight_step = (int64_t)(up.nope_dim + up.value_dim) * latent;
    part.input_step = latent;
    part.output_step = up.value_dim;
    lt_multiply(exec.device, lt_choose_gemm_kernel(exec.device, gemm), gemm);
}
