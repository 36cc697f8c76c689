/* Rounding weights to 8 or 4 bits. Every machine gives the same bits, so pools can be shared among them. */
#ifndef LT_WEIGHTS_QUANTIZER_H
#define LT_WEIGHTS_QUANTIZER_H

#include "kernels/tensor.h"

/* The size of the groups that a matrix of this width gets as LT_INT8 or LT_INT4, or 0 if none divides it. */
int lt_quantizer_group(lt_dtype dtype, int columns);

/* Writes the codes of one such group and returns its bf16 scale, which is not finite if a value is not. */
uint16_t lt_quantize_group(const float *values, int count, lt_dtype dtype, uint8_t *codes);

#endif
