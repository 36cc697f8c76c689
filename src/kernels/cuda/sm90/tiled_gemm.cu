/* Projections of many tokens on sm_90. One pass over the input serves FP8 and bf16 weights. */
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/sm90/dense.h"
#include "kernels/cuda/sm90/prepare.cuh"

/* The call's projections whose weights have this type. */
static lt_gemm gemm_of(const lt_linear_args &args, const lt_dense_extras &extras, lt_dtype dtype,
                       lt_rows input) {
    lt_gemm gemm = {args.tokens, args.accumulate};
    for (const lt_projection *projection = args.projections; projection < args.projections + args.count;
         projection++) {
        const lt_weight &weight = projection->weight;
        if (weight.dtype != dtype)
            continue;
        lt_gemm_part &part = lt_add_part(gemm, weight, input, projection->output);
        part.bias = projection->bias;
        if (!extras.heads)
            continue;
        part.groups = extras.heads;
        part.weight_step = (int64_t)extras.head_rows * weight.columns;
        part.input_step = weight.columns;
        part.output_step = weight.rows;
    }
    return gemm;
}

static void multiply_wide(lt_exec exec, lt_gemm gemm) {
    if (gemm.split_columns)
        return lt_multiply(exec.device, lt_wgmma_ordered_kernel(gemm), gemm);
    lt_linear_args args = {gemm.tokens, LT_BF16, gemm.parts[0].input, {}, gemm.part_count};
    args.accumulate = gemm.accumulate;
    for (int p = 0; p < gemm.part_count; p++)
        args.projections[p] = {gemm.parts[p].weight, gemm.parts[p].bias, gemm.parts[p].output};
    lt_cuda_linear(exec, &args);
}

bool lt_hopper_tiled_gemm(lt_exec exec, const lt_linear_args &args, const lt_dense_extras &extras,
                          int split_columns) {
    int columns = args.projections[0].weight.columns;
    lt_gemm wide = gemm_of(args, extras, LT_BF16, args.input),
            fp8 = gemm_of(args, extras, LT_E4M3, args.input);
    bool converts = args.norm.weight || args.input.dtype != LT_BF16;
    if (!(split_columns || converts || fp8.part_count) || !lt_suits_wgmma(exec.device, fp8) ||
        (split_columns && !lt_suits_wgmma(exec.device, wide)))
        return false;

    /* The scratch is promised to hold one form of the input. If it cannot hold both, tokens go in halves. */
    bool takes_wide = wide.part_count && converts && !extras.normalized.data;
    size_t form_bytes = lt_rows_bytes(args.tokens, (int)lt_round_up(columns, LT_LINE_COLUMNS), LT_BF16);
    bool halves = takes_wide && fp8.part_count && 2 * form_bytes > exec.scratch_bytes;
    for (int first = 0, most = lt_blocks_for(args.tokens, 1 + halves); first < args.tokens; first += most) {
        lt_exec rest = exec;
        lt_linear_args some = args;
        lt_dense_extras own = extras;
        lt_keep_tokens(some, own, first, most);
        prepare_args prepared = {some.tokens, columns, some.input, some.norm, own.normalized};
        prepared.wide_columns = prepared.rounded_columns = columns;
        make_row_stores(extras.updates, first ? 0 : extras.update_count, prepared.stores);
        if (takes_wide)
            prepared.wide = lt_take_rows(&rest, some.tokens, columns, LT_BF16);
        if (fp8.part_count) {
            prepared.rounded = lt_rounded_rows(rest.scratch, columns);
            prepared.scales = (float *)((char *)rest.scratch + columns);
            prepared.token_scales = prepared.rounded.stride / sizeof(float);
            prepared.block_scales = 1;
        }
        lt_prepare_input(exec.device, prepared);
        fp8 = gemm_of(some, own, LT_E4M3, prepared.rounded);
        wide = gemm_of(some, own, LT_BF16, converts ? prepared.wide : some.input);
        fp8.split_columns = wide.split_columns = split_columns;
        if (fp8.part_count)
            lt_multiply(
                exec.device,
                split_columns ? lt_wgmma_ordered_kernel(fp8) : lt_choose_e4m3_kernel(exec.device, fp8), fp8);
        if (wide.part_count)
            multiply_wide(rest, wide);
    }
    return true;
}
