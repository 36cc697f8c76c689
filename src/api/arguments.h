/* Checking the arguments of public functions. `name` goes into the error's message and `param`. */
#ifndef LT_API_ARGUMENTS_H
#define LT_API_ARGUMENTS_H

#include "base/status.h"

/* The most slots in a cache or a sequence. It leaves room to round up within 32 bits. */
enum { LT_MOST_SLOTS = 1 << 30 };

/* Refuses a public struct whose first field, `size`, is not its size in this release. */
#define LT_CHECK_SIZE(pointer, name, error) lt_check_size(pointer, sizeof *(pointer), name, error)
latens_status lt_check_size(const void *given, size_t size, const char *name, latens_error *error);

latens_status lt_check_between(const char *name, int64_t value, int64_t low, int64_t high,
                               latens_error *error);
latens_status lt_check_pages(int32_t page_count, int32_t page_size, latens_error *error);

#endif
