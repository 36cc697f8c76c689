/* Checking the arguments of public functions. `name` goes into the error's message and `param`. */
#ifndef LT_BASE_ARGUMENTS_H
#define LT_BASE_ARGUMENTS_H

#include "base/status.h"

/* In a cache or a sequence. It leaves room to round up within 32 bits. */
enum { LT_MOST_SLOTS = 1 << 30 };

/* Copies a struct that begins with its size. Fields that the caller lacks become zero, and those that the
 * library lacks must be. */
latens_status lt_read_sized(void *known, size_t known_size, const void *given, const char *name,
                            latens_error *error);

latens_status lt_check_between(const char *name, int64_t value, int64_t low, int64_t high,
                               latens_error *error);
latens_status lt_check_pages(int32_t page_count, int32_t page_size, latens_error *error);

#endif
