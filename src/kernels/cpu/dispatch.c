#include "kernels/cpu/dispatch.h"

/* table.c defines one of these each time it is compiled. */
extern const lt_cpu_variant lt_cpu_table_avx2, lt_cpu_table_neon, lt_cpu_table_portable;

#if defined(__x86_64__)
#include <cpuid.h>

static const lt_cpu_variant *tuned_variant(void) {
    unsigned eax, ebx, ecx, edx;
    bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    __builtin_cpu_init();
    return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &lt_cpu_table_avx2
                                                                                   : NULL;
}
#elif defined(__aarch64__)
static const lt_cpu_variant *tuned_variant(void) {
    return &lt_cpu_table_neon;
}
#else
static const lt_cpu_variant *tuned_variant(void) {
    return NULL;
}
#endif

const lt_cpu_variant *lt_cpu_variant_at(int index) {
    const lt_cpu_variant *tuned = tuned_variant();
    if (tuned && index == 0)
        return tuned;
    return index == (tuned ? 1 : 0) ? &lt_cpu_table_portable : NULL;
}

const lt_kernels *lt_cpu_kernels(void) {
    return &lt_cpu_variant_at(0)->kernels;
}

const lt_attention_backend *lt_cpu_attention(void) {
    return &lt_cpu_variant_at(0)->attention;
}
