/* Distributions build xxHash for SSE2, at which checking a value takes about as long as reading it. */
#include "pool/store/value.h"

#ifdef __x86_64__
#ifndef __clang__
#pragma GCC target("avx2")
#endif
#define XXH_INLINE_ALL
#include <xxhash.h>

uint64_t lt_checksum_avx2(const void *data, size_t bytes) {
    return XXH3_64bits(data, bytes);
}
#endif
