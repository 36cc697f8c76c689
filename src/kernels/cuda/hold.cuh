/* Keeping work before a wait. */
#ifndef LT_KERNELS_CUDA_HOLD_CUH
#define LT_KERNELS_CUDA_HOLD_CUH

#include "kernels/cuda/common.cuh"

#include <type_traits>

/* lt_settle binds only the compiler: the assembler may still work a value out again where it is used. It
 * cannot do that with the result of a shuffle. Whole warps call this. */
template <typename... Values> LT_DEVICE void lt_hold(Values &...values) {
    auto hold = [](auto &value) {
        auto bits = (std::conditional_t<sizeof value == sizeof(uint64_t), uint64_t, uint32_t>)value;
        value = (std::remove_reference_t<decltype(value)>)__shfl_sync(LT_ALL_LANES, bits, threadIdx.x);
    };
    (hold(values), ...);
}

#endif
