#include "kernels/cpu/dispatch.h"

/* table.c defines one of these each time it is compiled. */
extern const lt_cpu_variant lt_cpu_table_avx512, lt_cpu_table_avx2, lt_cpu_table_portable,
    lt_cpu_table_dotprod, lt_cpu_table_neon;

/* Each family lists its variants fastest first, and whatever runs one runs all that follow. */
#if defined(__x86_64__)
#include <cpuid.h>

static const lt_cpu_variant *const VARIANTS[] = {&lt_cpu_table_avx512, &lt_cpu_table_avx2,
                                                 &lt_cpu_table_portable};

static int first_supported(void) {
    unsigned eax, ebx, ecx, edx;
    bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    __builtin_cpu_init();
    if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return 2;
    bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    return avx512 ? 0 : 1;
}
#elif defined(__aarch64__)
#include <sys/auxv.h>

static const lt_cpu_variant *const VARIANTS[] = {&lt_cpu_table_dotprod, &lt_cpu_table_neon};

static int first_supported(void) {
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? 0 : 1;
}
#else
static const lt_cpu_variant *const VARIANTS[] = {&lt_cpu_table_portable};

static int first_supported(void) {
    return 0;
}
#endif

const lt_cpu_variant *lt_cpu_variant_at(int index) {
    index += first_supported();
    return index < (int)LT_COUNT(VARIANTS) ? VARIANTS[index] : NULL;
}

const lt_kernels *lt_cpu_kernels(void) {
    return &lt_cpu_variant_at(0)->kernels;
}

const lt_attention_backend *lt_cpu_attention(void) {
    return &lt_cpu_variant_at(0)->attention;
}

const lt_screen_kernels *lt_target_screen_kernels(lt_target target) {
    return target.kind == LT_DEVICE_CPU && !target.batch_invariant ? &lt_cpu_variant_at(0)->screen : NULL;
}
