/* Copying rows between the cache and host blocks of staging memory. A GPU reads and writes that memory
 * itself, so any number of small pages go at the rate of one large copy. */
#ifndef LT_KERNELS_COPIES_H
#define LT_KERNELS_COPIES_H

#include "kernels/tensor.h"

typedef struct lt_row_copy {
    int32_t host_block, host_block_row, page, page_row, rows;
} lt_row_copy;

/* Row r of page p is at pages + p * page_bytes + r * row_bytes, and likewise in host blocks. */
typedef struct lt_copy_host_rows_args {
    int count;
    const lt_row_copy *copies; /* in staging memory */
    char *host_blocks, *pages;
    int64_t host_block_bytes, page_bytes, row_bytes;
    bool to_pages;
} lt_copy_host_rows_args;

typedef struct lt_byte_copy {
    char *to;
    const char *from;
    int64_t bytes;
} lt_byte_copy;

LT_INLINE lt_byte_copy lt_bytes_of_copy(const lt_copy_host_rows_args *args, lt_row_copy copy) {
    char *host_block =
        args->host_blocks + copy.host_block * args->host_block_bytes + copy.host_block_row * args->row_bytes;
    char *page = args->pages + copy.page * args->page_bytes + copy.page_row * args->row_bytes;
    lt_byte_copy bytes = {args->to_pages ? page : host_block, args->to_pages ? host_block : page,
                          copy.rows * args->row_bytes};
    return bytes;
}

#endif
