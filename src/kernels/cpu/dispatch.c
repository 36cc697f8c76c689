#include "kernels/cpu/dispatch.h"

const lt_kernels *lt_cpu_kernels(void) {
    return lt_reference_kernels();
}

const lt_attention_backend *lt_cpu_attention(void) {
    return lt_reference_attention();
}
