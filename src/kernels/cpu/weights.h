/* Reading weights where they lie, in every type. */
#ifndef LT_KERNELS_CPU_WEIGHTS_H
#define LT_KERNELS_CPU_WEIGHTS_H

#include "kernels/cpu/tile.h"

/* Some consecutive rows of a weight. */
typedef struct lt_weight_part {
    const lt_weight *whole;
    int first, rows;
    const lt_weight *next; /* whose rows from `first` the thread will multiply next, or NULL */
} lt_weight_part;

/* Up to `count` rows from `first`. */
static inline lt_weight_part lt_weight_rows(const lt_weight *weight, int first, int count) {
    return (lt_weight_part){weight, first, LT_MIN(count, weight->rows - first)};
}

static inline const char *lt_weight_at(const lt_weight *weight, int64_t row, int64_t column) {
    return (const char *)weight->data + lt_array_bytes(weight->dtype, row * weight->columns + column);
}

/* The number of groups in `columns` of a grouped weight. */
static inline int64_t lt_groups_in(const lt_weight *weight, int64_t columns) {
    return columns >> __builtin_ctz((unsigned)weight->groups.size);
}

static inline const char *lt_group_scale_at(const lt_weight *weight, int64_t row, int64_t column) {
    return (const char *)weight->groups.scales +
           lt_array_bytes(weight->groups.dtype, lt_groups_in(weight, row * weight->columns + column));
}

/* Products with few tokens read a *strip* at a time: one row from each of some equal shares of a part. Going
 * from strip to strip then reads that many long streams, which memory serves a third faster than it does
 * neighbouring rows. Together they are requested STRIP_AHEAD_BYTES before they are needed. */
enum {
    STRIP_ROWS = 4,
    LOW_STRIP_ROWS = LANES > 8 ? 2 : STRIP_ROWS,
    STRIP_AHEAD_BYTES = LANES > 8 ? 8192 : 1024
};

/* The rows of a strip. Two streams are the fastest to read, where the arithmetic can keep up with so few
 * sums.
 */
static inline int lt_strip_height(lt_dtype dtype, int tokens) {
    return tokens <= 2 && (dtype == LT_INT8 || dtype == LT_BF16) ? LOW_STRIP_ROWS : STRIP_ROWS;
}

static inline int lt_strip_count(lt_weight_part part, int height) {
    return (int)lt_ceil_div(part.rows, height);
}

/* Row i of a strip, counted from the part's first. The last row may repeat. */
static inline int lt_strip_row(lt_weight_part part, int height, int strip, int i) {
    return LT_MIN(strip + i * lt_strip_count(part, height), part.rows - 1);
}

/* Where the passes over a strip prefetch, from the start of each row, and how far that moves at each step. */
typedef struct lt_lookahead {
    int64_t bytes, step;
} lt_lookahead;

/* For passes that read `row_bytes` of each row, `step_bytes` at a time. Several bring in the next strip
 * between them. A single one needs to look only a little ahead. */
static inline lt_lookahead lt_look_ahead(int height, int64_t row_bytes, int64_t step_bytes, int64_t passes) {
    return (lt_lookahead){passes > 1 ? row_bytes : STRIP_AHEAD_BYTES / height,
                          lt_ceil_div(step_bytes, passes)};
}

/* What the 16 codes of a 4-bit type stand for, as integers. Those of LT_E2M1 are doubled. */
const int8_t *lt_nibble_values(lt_dtype dtype) PER_VARIANT(lt_nibble_values);

/* What the integers of `count` groups of a row are multiplied by, from the group of `column`. */
void lt_dequantize_scales(float *to, const lt_weight *weight, int row, int column, int count)
    PER_VARIANT(lt_dequantize_scales);

/* `count` elements of a row from `column`, with their scales applied. Of a grouped weight, whole groups. */
void lt_dequantize_weight(float *to, const lt_weight *weight, int row, int column, int count)
    PER_VARIANT(lt_dequantize_weight);

/* Fills the queue with a block of the part, as far as the part has it. */
void lt_prefetch_block(lt_prefetch_queue *queue, lt_weight_part part, int first_row, int rows,
                       int first_column, int columns) PER_VARIANT(lt_prefetch_block);

/* Products with many tokens read `rows` by `depth` at a time, down the part and then across. This queues the
 * tile after the one at (row, column). */
static inline void lt_prefetch_next_tile(lt_prefetch_queue *queue, lt_weight_part part, int row, int column,
                                         int rows, int depth) {
    if (row + rows < part.rows)
        lt_prefetch_block(queue, part, row + rows, rows, column, depth);
    else if (column + depth < part.whole->columns || !part.next)
        lt_prefetch_block(queue, part, 0, rows, column + depth, depth);
    else
        lt_prefetch_block(queue, lt_weight_rows(part.next, part.first, rows), 0, rows, 0, depth);
}

/* Requests the first tile at once. Unpacking it would wait for one row after another. */
static inline void lt_prefetch_first_tile(lt_prefetch_queue *queue, lt_weight_part part, int rows,
                                          int depth) {
    lt_prefetch_block(queue, part, 0, rows, 0, depth);
    lt_prefetch_all(queue);
}

#endif
