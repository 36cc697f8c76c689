#include "api/arguments.h"

#include "base/util.h"

#include <inttypes.h>

latens_status lt_check_size(const void *given, size_t size, const char *name, latens_error *error) {
    if (!given)
        return LT_FAIL_PARAM(error, LATENS_INVALID, name, "'%s' must not be NULL", name);
    if (*(const size_t *)given != size)
        return LT_FAIL_PARAM(
            error, LATENS_INVALID, name,
            "'%s' has a 'size' of %zu, and Latens %s expects %zu; set it to the struct's sizeof, "
            "and compile against this release's headers",
            name, *(const size_t *)given, latens_version(), size);
    return LATENS_OK;
}

latens_status lt_check_between(const char *name, int64_t value, int64_t low, int64_t high,
                               latens_error *error) {
    if (value < low || value > high)
        return LT_FAIL_PARAM(error, LATENS_INVALID, name,
                             "'%s' must be from %" PRId64 " to %" PRId64 ", not %" PRId64, name, low, high,
                             value);
    return LATENS_OK;
}

latens_status lt_check_pages(int32_t page_count, int32_t page_size, latens_error *error) {
    LT_TRY(lt_check_between("page_size", page_size, 1, 1 << 20, error));
    if (page_size & (page_size - 1))
        return LT_FAIL_PARAM(error, LATENS_INVALID, "page_size", "'page_size' must be a power of two, not %d",
                             page_size);
    return lt_check_between("page_count", page_count, 1, LT_MOST_SLOTS / page_size, error);
}
