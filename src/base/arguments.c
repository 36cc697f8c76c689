#include "base/arguments.h"

#include "base/util.h"

#include <inttypes.h>
#include <string.h>

latens_status lt_read_sized(void *known, size_t known_size, const void *given, const char *name,
                            latens_error *error) {
    size_t size = given ? *(const size_t *)given : 0;
    if (size < sizeof size)
        return LT_FAIL_PARAM(error, LATENS_INVALID, name, "'%s' must be a struct whose size is set", name);
    for (size_t i = known_size; i < size; i++)
        if (((const char *)given)[i])
            return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, name,
                                 "'%s' sets a field that Latens %s does not know; use a later release", name,
                                 latens_version());
    memset(known, 0, known_size);
    memcpy(known, given, LT_MIN(size, known_size));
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
