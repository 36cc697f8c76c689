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
    const lt_model_settings *settings = &builder->model->settings;
    bool counts_from_zero = settings->drafts_for && settings->role != LT_MTP_LAYER;
    entry.layer = builder->layer + (counts_from_zero ? settings->drafts_for->spec.layers : 0);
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

/* The scales of an FP8 cache, under the names that calibration tools give them. Most checkpoints have none.
 */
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
    lt_block_needs(block, lt_attend_scratch(&model->attention_limits, attention));
    /* A drafter's passes find their slots on the device, in group 0. */
    entry.window = model->settings.role == LT_TARGET ? attention->options.window : 0;
    int index = lt_register_rows(builder, entry);
    if (!model->attention || !model->attention->options.window) {
        model->attention = attention;
        model->attention_entry = index;
    }
    return index;
}

void lt_block_needs(lt_block *block, size_t bytes) {
    block->scratch_bytes = LT_MAX(block->scratch_bytes, bytes);
}

void lt_block_projects(const lt_builder *builder, lt_block *block, int columns) {
    const lt_model_settings *settings = &builder->model->settings;
    lt_block_needs(block, lt_linear_scratch(settings->target, settings->max_tokens, columns));
}

static lt_linear_args linear_args(const lt_forward *forward, lt_rows input) {
    return (lt_linear_args){.tokens = forward->tokens,
                            .dtype = forward->attention.limits.target.dtype,
                            .input = input,
                            .may_round = forward->may_round};
}

/* Whether one call of `linear` can take both. */
static bool go_together(lt_weight a, lt_weight b) {
    if (a.dtype < LT_E4M3 && b.dtype < LT_E4M3)
        return true;
    return lt_same_format(a, b) && a.groups.size == b.groups.size;
}

void lt_project(const lt_forward *forward, lt_exec exec, lt_rows input, lt_norm norm,
                const lt_projection *projections, int count) {
    bool done[LT_MAX_PROJECTIONS] = {0};
    for (int first = 0; first < count; first++) {
        if (done[first] || !projections[first].weight.rows)
            continue;
        lt_linear_args args = linear_args(forward, input);
        args.norm = norm;
        for (int i = first; i < count; i++)
            if (projections[i].weight.rows && go_together(projections[first].weight, projections[i].weight)) {
                args.projections[args.count++] = projections[i];
                done[i] = true;
            }
        forward->kernels->linear(exec, &args);
    }
}

void lt_project_gathered(const lt_forward *forward, lt_exec exec, int count, lt_rows input, lt_weight weight,
                         int part, lt_rows output) {
    lt_group *group = forward->groups.tensor;
    lt_rows own = group ? lt_take_rows(&exec, count, part, output.dtype) : output;
    lt_linear_args args = linear_args(forward, input);
    args.tokens = count;
    args.projections[args.count++] = (lt_projection){weight, NULL, own};
    if (weight.rows)
        forward->kernels->linear(exec, &args);
    if (!group)
        return;
    int64_t size = (int64_t)lt_dtype_bytes(output.dtype), pitch = own.stride * size, run = part * size;
    group->ops->all_gather(group, own.data, exec.scratch, (size_t)(count * pitch));
    forward->kernels->regroup(exec, &(lt_regroup_args){group->size, count, run,
                                                       .from = {exec.scratch, count * pitch, pitch},
                                                       .to = {output.data, run, output.stride * size}});
}

void lt_sum_over_ranks(const lt_forward *forward, lt_rows rows) {
    lt_group *group = forward->groups.tensor;
    if (group)
        group->ops->all_reduce(group, rows.data, (size_t)(forward->tokens * rows.stride));
}

void lt_add_projected(const lt_forward *forward, lt_exec exec, lt_rows input, lt_projection projection) {
    lt_linear_args args = linear_args(forward, input);
    args.count = 1;
    args.projections[0] = lt_into(projection, forward->residual);
    args.accumulate = lt_keeps_residual(forward);
    forward->kernels->linear(exec, &args);
    lt_sum_residuals(forward);
}
