#include "model/blocks/compressor.h"

int lt_register_compressor_state(const lt_builder *builder, const lt_compressor *compressor, int width,
                                 const char *name) {
    return lt_register_cache(
        builder, (lt_cache_entry){.name = name,
                                  .kind = LT_CACHE_STATE,
                                  .dtype = LT_F32,
                                  .elements = (int64_t)lt_compressor_state_arrays(compressor) * width});
}

lt_compress_part lt_compress_part_of(const lt_pass *pass, const lt_row_maker *maker, lt_rows values,
                                     lt_rows gates) {
    return (lt_compress_part){.compressor = maker->compressor,
                              .values = values,
                              .gates = gates,
                              .states = gates.data ? lt_view_states(pass->caches, maker->state)
                                                   : (lt_paged_states){0},
                              .cache = lt_view_rows(pass->caches, maker->cache),
                              .table = lt_view_group(pass->caches, maker->cache),
                              .slots = lt_pass_attention(pass, maker->cache).slots};
}

lt_compress_args lt_compress_args_of(const lt_pass *pass, const lt_compress_part *parts, int count) {
    lt_compress_args args = {.tokens = pass->tokens,
                             .sequences = pass->batch->sequences,
                             .batch = pass->batch->arrays,
                             .tables = pass->caches->tables,
                             .count = count};
    memcpy(args.parts, parts, (size_t)count * sizeof *parts);
    return args;
}

void lt_compress(const lt_pass *pass, lt_exec exec, const lt_compress_part *parts, int count) {
    lt_compress_args args = lt_compress_args_of(pass, parts, count);
    pass->kernels->compress(exec, &args);
}
