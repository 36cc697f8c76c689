/* One thread's eight elements of lt_add_norm_args. The kernel for local parts and those for peers' parts
 * share these steps and add the squares in the same order, so they give the same bits. */
#ifndef LT_KERNELS_CUDA_ADD_NORM_CUH
#define LT_KERNELS_CUDA_ADD_NORM_CUH

#include "kernels/cuda/vec8.cuh"
#include "kernels/ranks.h"

enum { LT_ROW_THREADS = 1024 };

LT_DEVICE void lt_round_vec8(lt_dtype dtype, float (&values)[LT_VEC8]) {
    if (dtype == LT_BF16)
        lt_unpack_vec8({lt_pack_vec8(values)}, LT_BF16, values);
}

LT_DEVICE void *lt_part_row(const lt_add_norm_args &args, int part, int token) {
    return (char *)lt_row(args.parts, token) + part * args.part_bytes;
}

LT_DEVICE void lt_clear_part(const lt_add_norm_args &args, int token, int column) {
    if (args.clears_part)
        lt_store_vec8(lt_part_row(args, 0, token), args.parts.dtype, column, args.width, {0});
}

LT_DEVICE lt_vec8 lt_fetch_residual(const lt_add_norm_args &args, int token, int column) {
    return lt_fetch_vec8(lt_row(args.residual, token), LT_F32, column, args.replaces ? 0 : args.width);
}

LT_DEVICE lt_vec8 lt_fetch_gains(const lt_add_norm_args &args, int column) {
    return lt_fetch_vec8(args.norm.weight, LT_F32, column, args.norm.weight ? args.width : 0);
}

/* `values` come as the sum of the parts, and leave as the new residual. Returns the sum of their squares. */
LT_DEVICE float lt_add_to_residual(const lt_add_norm_args &args, int token, int column,
                                   const lt_vec8 &residual, float (&values)[LT_VEC8]) {
    float before[LT_VEC8], squares = 0;
    lt_round_vec8(args.dtype, values);
    lt_unpack_vec8(residual, LT_F32, before);
#pragma unroll
    for (int i = 0; i < LT_VEC8; i++) {
        values[i] = __fadd_rn(before[i], values[i]);
        squares = __fmaf_rn(values[i], values[i], squares);
    }
    if (column < args.width)
        lt_store_vec8(lt_row(args.residual, token), args.residual.dtype, column, args.width, values);
    return squares;
}

/* `squares` are the whole row's. */
LT_DEVICE void lt_store_normed(const lt_add_norm_args &args, int token, int column, const lt_vec8 &gains,
                               float squares, float (&values)[LT_VEC8]) {
    float factors[LT_VEC8], scale = rsqrtf(__fadd_rn(squares / args.width, args.norm.epsilon));
    lt_unpack_vec8(gains, LT_F32, factors);
#pragma unroll
    for (int i = 0; i < LT_VEC8; i++)
        values[i] = values[i] * scale * factors[i];
    if (column < args.width)
        lt_store_vec8(lt_row(args.normed, token), args.normed.dtype, column, args.width, values);
}

#endif
