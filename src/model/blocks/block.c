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
    entry.layer = builder->layer + builder->model->layer_offset;
    builder->model->caching_blocks = builder->model->block_count;
    entry.stage = lt_model_stage_of(builder->model, builder->layer);
    if (lt_loader_ok(builder->loader))
        lt_registry_add(&builder->model->registry, entry, &index, &builder->loader->failure);
    builder->model->blocks[builder->model->block_count - 1]->caches_end = index + 1;
    return index;
}

int lt_register_rows(const lt_builder *builder, lt_cache_entry entry) {
    entry.kind = LT_CACHE_ROWS;
    entry.dtype = entry.format == LT_ROWS_PLAIN ? builder->model->settings.dtype : LT_E4M3;
    return lt_register_cache(builder, entry);
}

/* The calibrated scales of an FP8 cache, under the names that calibration tools give them. They are 1 in the
 * many checkpoints that have none. */
static lt_layer_scales load_scales(lt_loader *loader, lt_attention_shape shape) {
    lt_layer_scales scales = {.keys = 1,
                              .values_from = shape.value_offset ? shape.value_offset : shape.key_dim};
    lt_load_optional_scale(loader, "self_attn.kv_scale", &scales.keys);
    lt_load_optional_scale(loader, "self_attn.k_scale", &scales.keys);
    lt_load_optional_scale(loader, "self_attn.k_proj.k_scale", &scales.keys);
    scales.values = scales.keys;
    lt_load_optional_scale(loader, "self_attn.v_scale", &scales.values);
    lt_load_optional_scale(loader, "self_attn.v_proj.v_scale", &scales.values);
    if (!shape.value_offset)
        scales.values = scales.keys;
    return scales;
}

int lt_register_attention(const lt_builder *builder, lt_block *block, const lt_attention_layer *attention,
                          lt_cache_entry entry) {
    lt_model *model = builder->model;
    lt_attention_shape shape = attention->shape;
    entry.format = model->settings.cache_format;
    bool suits_ds_mla =
        !shape.value_offset && shape.value_dim == LT_DS_LATENT && entry.elements == LT_DS_LATENT + LT_DS_ROPE;
    if (entry.format == LT_ROWS_FP8_DS_MLA && !suits_ds_mla && lt_loader_ok(builder->loader))
        lt_error_set(
            &builder->loader->failure, LATENS_UNSUPPORTED, "kv-cache-dtype",
            "--kv-cache-dtype fp8_ds_mla needs latent attention with a latent of 512 and a rotated part of "
            "64; use fp8");
    entry.scales = load_scales(builder->loader, shape);
    /* Without calibration, rows get scales of their own: for a latent and its rotated part, or for each head.
     */
    if (entry.format == LT_ROWS_FP8 && entry.scales.keys == 1 && entry.scales.values == 1) {
        entry.format = attention->sparse && suits_ds_mla ? LT_ROWS_FP8_DS_MLA : LT_ROWS_FP8_SCALED;
        entry.scale_span = shape.value_dim;
    }
    lt_block_needs(block, lt_attend_scratch(&model->attention_limits, attention));
    return lt_register_attended_rows(builder, attention, entry);
}

int lt_register_attended_rows(const lt_builder *builder, const lt_attention_layer *attention,
                              lt_cache_entry entry) {
    lt_model *model = builder->model;
    entry.window = attention->options.window;
    int index = lt_register_rows(builder, entry);
    model->attention[model->attention_count++] = (lt_attention_site){attention, index};
    return index;
}

void lt_block_needs(lt_block *block, size_t bytes) {
    block->scratch_bytes = LT_MAX(block->scratch_bytes, bytes);
}

void lt_block_projects(const lt_builder *builder, lt_block *block, int columns) {
    const lt_model_settings *settings = &builder->model->settings;
    lt_block_needs(block, lt_linear_scratch(settings->target, settings->max_tokens, columns));
}

lt_weight_shard lt_mixer_columns(const lt_builder *builder) {
    const lt_model_spec *spec = builder->spec;
    return lt_whole(spec->mixer_input_width ? spec->mixer_input_width : spec->hidden);
}

lt_norm lt_load_mixer_norm(const lt_builder *builder) {
    const lt_model_spec *spec = builder->spec;
    return spec->mixer_input_width
               ? LT_NO_NORM
               : lt_load_norm(builder->loader, spec->hidden, spec->epsilon, "input_layernorm");
}

lt_weight_shard lt_own_width(const lt_builder *builder, int width) {
    lt_layout layout = builder->model->settings.layout;
    return lt_width_of_rank(builder, width, lt_layout_tensor_rank(layout), layout.tensor);
}

lt_weight_shard lt_width_of_rank(const lt_builder *builder, int width, int rank, int ranks) {
    int unit = lt_loader_has_fp8(builder->loader) ? LT_BLOCK : LT_BLOCK / 2;
    lt_weight_shard shard =
        lt_weight_shard_times(lt_weight_shard_of((int)lt_ceil_div(width, unit), rank, ranks), unit);
    shard.total = width;
    shard.count = LT_MIN(shard.count, width - shard.first);
    shard.idle = LT_MIN(shard.idle, shard.count);
    return shard;
}
