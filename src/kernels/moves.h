/* Copying rows between the cache and frames of staging memory. A GPU reads and writes that memory itself, so
 * any number of small pages go at the rate of one large copy. */
#ifndef LT_KERNELS_MOVES_H
#define LT_KERNELS_MOVES_H

#include "kernels/tensor.h"

typedef struct lt_row_move {
    int32_t frame, frame_row, page, page_row, rows;
} lt_row_move;

/* Row r of page p is at pages + p * page_bytes + r * row_bytes, and likewise in frames. */
typedef struct lt_move_rows_args {
    int count;
    const lt_row_move *moves; /* in staging memory */
    char *frames, *pages;
    int64_t frame_bytes, page_bytes, row_bytes;
    bool to_pages;
} lt_move_rows_args;

typedef struct lt_byte_move {
    char *to;
    const char *from;
    int64_t bytes;
} lt_byte_move;

LT_INLINE lt_byte_move lt_bytes_of_move(const lt_move_rows_args *args, lt_row_move move) {
    char *frame = args->frames + move.frame * args->frame_bytes + move.frame_row * args->row_bytes;
    char *page = args->pages + move.page * args->page_bytes + move.page_row * args->row_bytes;
    lt_byte_move bytes = {args->to_pages ? page : frame, args->to_pages ? frame : page,
                          move.rows * args->row_bytes};
    return bytes;
}

#endif
