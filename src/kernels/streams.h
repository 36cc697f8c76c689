/* The update of residual streams. It fixes the order of the terms, so that all kernels round a stream alike.
 */
#ifndef LT_KERNELS_STREAMS_H
#define LT_KERNELS_STREAMS_H

#include "kernels/kernels.h"

/* One element of stream `to`, from a token's write gains, the block's output and each stream's element. */
LT_INLINE float lt_updated_element(const lt_hyper_connection_args *args, const float *gains, float added,
                                   const float before[LT_MAX_STREAMS], int to) {
    if (args->first)
        return added;
    bool mixes = args->mixer.sinkhorn_iterations && !args->written;
    float value = args->written ? 0 : gains[to] * added;
    for (int from = 0; from < LT_MAX_STREAMS; from++)
        if (from < args->count)
            value =
                fmaf(mixes ? gains[(1 + from) * args->count + to] : (float)(from == to), before[from], value);
    return value;
}

#endif
