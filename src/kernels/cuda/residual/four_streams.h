/* The hyper-connection kernels for four streams, which every published model has. */
#ifndef LT_KERNELS_CUDA_RESIDUAL_FOUR_STREAMS_H
#define LT_KERNELS_CUDA_RESIDUAL_FOUR_STREAMS_H

#include "kernels/kernels.h"

LT_INLINE float *lt_write_gains_of(const lt_hyper_connection_args &args, int64_t token) {
    return args.write_gains + token * lt_write_gain_count(args.count, args.mixer.sinkhorn_iterations);
}

/* The most tokens that lt_mix_four_streams takes in this scratch; 0 if it does not suit the call. */
int lt_four_streams_at_once(lt_exec exec, const lt_hyper_connection_args &args);

void lt_mix_four_streams(lt_exec exec, const lt_hyper_connection_args &args);

#endif
