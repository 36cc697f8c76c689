/* The part of a block that makes cache rows of several tokens each (kernels/compressor.h). The tokens of an
 * unfinished row are a recurrent state. */
#ifndef LT_MODEL_BLOCKS_COMPRESSOR_H
#define LT_MODEL_BLOCKS_COMPRESSOR_H

#include "kernels/compressor.h"
#include "model/blocks/block.h"

typedef struct lt_row_maker {
    lt_compressor compressor;
    int cache, state; /* entries in the registry; there is a state only if it gets gates */
} lt_row_maker;

/* Registers the state of a compressor whose rows are this wide. `name` is static. */
int lt_register_compressor_state(const lt_builder *builder, const lt_compressor *compressor, int width,
                                 const char *name);

/* `gates` may be absent. */
lt_compress_part lt_compress_part_of(const lt_pass *pass, const lt_row_maker *maker, lt_rows values,
                                     lt_rows gates);
lt_compress_args lt_compress_args_of(const lt_pass *pass, const lt_compress_part *parts, int count);
void lt_compress(const lt_pass *pass, lt_exec exec, const lt_compress_part *parts, int count);

#endif
