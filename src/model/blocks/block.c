#include "model/blocks/block.h"

void *lt_new_block(const lt_builder *builder, size_t bytes, lt_block_run *run) {
    lt_model *model = builder->model;
    lt_block *block = lt_arena_alloc(&model->arena, 1, bytes);
    if (!block) {
        (void)LT_FAIL_MEMORY(&builder->loader->failure);
        return NULL;
    }
    block->run = run;
    model->blocks[model->block_count++] = block;
    return block;
}

int lt_register_cache(const lt_builder *builder, lt_cache_entry entry) {
    int index = 0;
    entry.layer = builder->layer;
    if (lt_loader_ok(builder->loader))
        lt_registry_add(&builder->model->registry, entry, &index, &builder->loader->failure);
    return index;
}

int lt_register_attention(const lt_builder *builder, lt_block *block, const lt_attention_layer *attention,
                          const char *name, int width, lt_split split) {
    lt_model *model = builder->model;
    lt_block_needs(block, lt_attend_scratch(model->settings.target, attention, model->settings.max_tokens));
    model->attention = attention;
    model->attention_entry = lt_register_cache(builder, (lt_cache_entry){.name = name,
                                                                         .kind = LT_CACHE_ROWS,
                                                                         .dtype = model->settings.cache_dtype,
                                                                         .elements = width,
                                                                         .split = split});
    return model->attention_entry;
}

void lt_block_needs(lt_block *block, size_t bytes) {
    block->scratch_bytes = LT_MAX(block->scratch_bytes, bytes);
}

void lt_block_projects(const lt_builder *builder, lt_block *block, int columns) {
    const lt_model_settings *settings = &builder->model->settings;
    lt_block_needs(block, lt_linear_scratch(settings->target, settings->max_tokens, columns));
}

static lt_linear_args linear_args(const lt_forward *forward, lt_rows input) {
    return (lt_linear_args){
        .tokens = forward->tokens, .dtype = forward->attention.target.dtype, .input = input};
}

void lt_project(const lt_forward *forward, lt_exec exec, lt_rows input, lt_norm norm,
                const lt_projection *projections, int count) {
    lt_linear_args args = linear_args(forward, input);
    args.norm = norm;
    args.count = count;
    memcpy(args.projections, projections, (size_t)count * sizeof *projections);
    forward->kernels->linear(exec, &args);
}

void lt_add_projected(const lt_forward *forward, lt_exec exec, lt_rows input, lt_projection projection) {
    lt_linear_args args = linear_args(forward, input);
    args.count = 1;
    args.projections[0] = lt_into(projection, forward->residual);
    args.accumulate = true;
    forward->kernels->linear(exec, &args);
}
