/* The CPU kernels are compiled once for each instruction set, and chosen at run time. */
#ifndef LT_KERNELS_CPU_DISPATCH_H
#define LT_KERNELS_CPU_DISPATCH_H

#include "kernels/screen.h"

typedef struct lt_cpu_variant {
    lt_kernels kernels;
    lt_attention_backend attention;
    lt_screen_kernels screen;
} lt_cpu_variant;

/* Variant `index` of those that this processor can run, fastest first. NULL past the last. */
const lt_cpu_variant *lt_cpu_variant_at(int index);

#endif
