/* Absorbed MLA over few keys, for both CUDA back ends. */
#ifndef LT_KERNELS_CUDA_ATTENTION_SHORT_H
#define LT_KERNELS_CUDA_ATTENTION_SHORT_H

#include "kernels/attention.h"

/* False, with nothing queued, for a call that it cannot serve, or that a kernel for long contexts would end
 * sooner. */
bool lt_attend_short(lt_exec exec, const lt_attend_paged_args &args);

#endif
