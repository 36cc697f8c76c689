#include "weights/finite.h"

#include "kernels/kernels.h"

/* The compiler vectorises a loop over this many words. */
enum { BLOCK_WORDS = 16, BLOCK_BYTES = BLOCK_WORDS * sizeof(uint64_t) };

/* An element is NaN or infinite if it has all the bits of `field`. Adding `unit` to the field then carries
 * into `top`. E8M0 has no sign, so it must have `top` as well. Each is repeated for a word's elements. */
typedef struct bit_pattern {
    uint64_t field, unit, top, sign;
} bit_pattern;

static bit_pattern pattern_of(lt_dtype dtype) {
    int bits = 8 * (int)lt_dtype_bytes(dtype);
    int fraction_bits = dtype == LT_F32 ? 23 : dtype == LT_BF16 ? 7 : dtype == LT_F16 ? 10 : 0;
    uint64_t ones = UINT64_MAX / ((UINT64_C(1) << bits) - 1);
    uint64_t top = ones << (bits - 1), unit = ones << fraction_bits;
    return (bit_pattern){.field = top - unit, .unit = unit, .top = top, .sign = dtype == LT_E8M0 ? 0 : top};
}

static uint64_t carries_of(const char *block, bit_pattern pattern) {
    uint64_t carries = 0;
    for (size_t i = 0; i < BLOCK_WORDS; i++) {
        uint64_t word;
        memcpy(&word, block + i * sizeof word, sizeof word);
        carries |= ((word & pattern.field) + pattern.unit) & (word | pattern.sign);
    }
    return carries;
}

bool lt_all_finite(const void *data, lt_dtype dtype, size_t count) {
    if (lt_dtype_is_grouped(dtype) && dtype != LT_E4M3_CODE)
        return true;
    bit_pattern pattern = pattern_of(dtype);
    size_t bytes = count * lt_dtype_bytes(dtype), whole = bytes - bytes % BLOCK_BYTES;
    char tail[BLOCK_BYTES] = {0};
    memcpy(tail, (const char *)data + whole, bytes - whole);
    uint64_t carries = carries_of(tail, pattern);
    for (size_t at = 0; at < whole; at += BLOCK_BYTES)
        carries |= carries_of((const char *)data + at, pattern);
    return !(carries & pattern.top);
}

/* In a part of an array of [rows.total][columns.total]. */
static const void *find_in(const void *data, lt_dtype dtype, lt_weight_shard rows, lt_weight_shard columns) {
    lt_stored_matrix part = {.data = data, .dtype = dtype, .rows = rows, .columns = columns};
    int at_once = columns.count == columns.total ? rows.count : 1;
    for (int row = 0; row < rows.count; row += at_once)
        if (!lt_all_finite(lt_stored_row(&part, row), dtype, (size_t)at_once * (size_t)columns.count))
            return lt_stored_row(&part, row);
    return NULL;
}

/* The scales over a shard, if each covers `span` of its elements. */
static lt_weight_shard scales_over(lt_weight_shard shard, int span) {
    int first = shard.first / span;
    return (lt_weight_shard){.total = (int)lt_ceil_div(shard.total, span),
                             .first = first,
                             .count = (int)lt_ceil_div(shard.first + shard.count, span) - first};
}

const void *lt_stored_find_non_finite(const lt_stored_matrix *matrix, int first, int rows) {
    lt_weight_shard band = {.total = matrix->rows.total, .first = matrix->rows.first + first, .count = rows};
    bool is_grouped = lt_dtype_is_grouped(matrix->dtype),
         is_fp8 = matrix->dtype == LT_E4M3 || matrix->dtype == LT_E4M3_CODE;
    const void *found =
        is_fp8 || matrix->becomes_fp8 ? find_in(matrix->data, matrix->dtype, band, matrix->columns) : NULL;
    if (found || !(is_grouped || is_fp8))
        return found;
    lt_weight_shard down = scales_over(band, is_grouped ? matrix->groups.rows : LT_BLOCK),
                    across = scales_over(matrix->columns, is_grouped ? matrix->groups.columns : LT_BLOCK);
    return lt_stored_is_transposed(matrix) ? find_in(matrix->scales, matrix->scale_dtype, across, down)
                                           : find_in(matrix->scales, matrix->scale_dtype, down, across);
}

latens_status lt_fail_non_finite(const lt_weights *weights, const void *address, latens_error *error) {
    lt_stored_tensor tensor = {0};
    for (size_t i = 0; i < lt_weights_count(weights); i++)
        if (lt_weights_find_any(weights, lt_weights_name(weights, i), &tensor) &&
            (uintptr_t)address - (uintptr_t)tensor.data < tensor.bytes)
            break;
    return LT_FAIL(error, LATENS_INVALID,
                   "%s: tensor %s holds NaN or infinity; the file is damaged, or was badly quantised",
                   tensor.path, tensor.name);
}
