/* Dense projections, as products. */
#include "device/cuda/blas.h"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/product.cuh"

/* With more tokens than this, cuBLASLt is faster. */
enum { OWN_TOKENS = 32 };

/* Removes the parts that cuBLASLt has taken. */
static void offer_to_library(lt_device *device, lt_product &product) {
    int kept = 0;
    for (int p = 0; p < product.part_count; p++) {
        const lt_product_part &part = product.parts[p];
        lt_blas_product offer = {
            product.tokens,   part.weight.rows,  part.weight.columns, part.weight.data,  part.input.data,
            part.output.data, part.input.stride, part.output.stride,  part.output.dtype, product.accumulate};
        if (part.bias || !lt_rows_aligned(part.output) || !lt_cuda_blas_multiply(device, &offer))
            product.parts[kept++] = part;
    }
    product.part_count = kept;
}

void lt_multiply_plain(lt_device *device, lt_product product) {
    if (product.tokens > OWN_TOKENS && product.parts[0].weight.dtype == LT_BF16 &&
        lt_suits_tensor_cores(product))
        offer_to_library(device, product);
    lt_multiply(device, lt_choose_product_kernel(device, product), product);
}

/* Moves the product's norm into a launch of its own. */
static void normalize_first(lt_exec exec, const lt_linear_args &args, lt_product &product) {
    int columns = product.parts[0].weight.columns;
    lt_rows normalized = {exec.scratch, args.dtype, lt_round_up(columns, 8)};
    lt_rms_norm_args norm = {args.tokens, columns, args.input, NULL, args.norm, normalized};
    lt_cuda_rms_norm(exec, &norm);
    product.norm = {};
    for (int p = 0; p < product.part_count; p++)
        product.parts[p].input = normalized;
}

void lt_cuda_linear(lt_exec exec, const lt_linear_args *args) {
    lt_product product = {args->tokens, args->accumulate, args->norm};
    for (int p = 0; p < args->count; p++) {
        const lt_projection &projection = args->projections[p];
        lt_add_part(product, projection.weight, args->input, projection.output).bias = projection.bias;
    }
    if (args->dtype == LT_BF16) {
        lt_product_kernel kernel = lt_choose_product_kernel(exec.device, product);
        if (kernel.wants_rounded) {
            lt_round_input(exec.device, product, exec.scratch);
            lt_multiply(exec.device, kernel, product);
            return;
        }
    }
    if (args->norm.weight && !(args->dtype == LT_BF16 && lt_fuses_norm(product)))
        normalize_first(exec, *args, product);
    lt_multiply_plain(exec.device, product);
}

void lt_cuda_expand_values(lt_exec exec, const lt_expand_values_args *args) {
    const lt_up_projection &up = args->up;
    int latent = up.weight.columns;
    size_t key_bytes = (size_t)up.nope_dim * latent * lt_dtype_bytes(up.weight.dtype);
    lt_weight values = {(const char *)up.weight.data + key_bytes, up.weight.dtype, up.value_dim, latent};
    lt_product product = {args->tokens};
    lt_product_part &part = lt_add_part(product, values, args->input, args->output);
    part.groups = up.heads;
    part.weight_step = (int64_t)(up.nope_dim + up.value_dim) * latent;
    part.input_step = latent;
    part.output_step = up.value_dim;
    lt_multiply(exec.device, lt_choose_product_kernel(exec.device, product), product);
}
