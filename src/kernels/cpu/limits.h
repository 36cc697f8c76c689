/* The sizes that the CPU kernels keep to on every instruction set, and that kernels/cpu_backend.c plans with.
 */
#ifndef LT_KERNELS_CPU_LIMITS_H
#define LT_KERNELS_CPU_LIMITS_H

enum {
    /* Each thread's private scratch. Results that pass between threads get as much again. */
    LT_CPU_WORKSPACE_BYTES = 1 << 20,
    /* The most tokens that one task multiplies. */
    LT_CPU_TOKEN_BLOCK = 192,
    /* Packing adds fewer than this many tokens, and columns, to a matrix of activations. */
    LT_CPU_TOKEN_PADDING = 32,
    LT_CPU_COLUMN_PADDING = 64,
};

#endif
