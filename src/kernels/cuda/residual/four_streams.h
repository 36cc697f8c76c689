/* The hyper-connection kernel for four streams in bf16, which every published model has. */
#ifndef LT_KERNELS_CUDA_RESIDUAL_FOUR_STREAMS_H
#define LT_KERNELS_CUDA_RESIDUAL_FOUR_STREAMS_H

#include "kernels/kernels.h"

LT_INLINE float *lt_write_gains_of(const lt_hyper_connection_args &args, int64_t token) {
    return args.write_gains + token * lt_write_gain_count(args.count, args.mixer.sinkhorn_iterations);
}

/* The call for at most `count` of its tokens. */
static inline lt_hyper_connection_args lt_some_tokens(lt_hyper_connection_args args, int64_t first,
                                                      int64_t count) {
    args.tokens = (int)LT_MIN(count, args.tokens - first);
    args.streams = lt_rows_at(args.streams, first, 0);
    args.block_output = lt_rows_at(args.block_output, first, 0);
    args.block_input = lt_rows_at(args.block_input, first, 0);
    args.write_gains = lt_write_gains_of(args, first);
    args.earlier_read_gains += args.earlier_read_gains ? first * args.count : 0;
    args.later_read_gains += args.later_read_gains ? first * args.count : 0;
    return args;
}

/* False unless it suits the call. Either way, it finishes what the call before has deferred. */
bool lt_mix_four_streams(lt_exec exec, const lt_hyper_connection_args &args);

#endif
