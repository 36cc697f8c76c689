#include "model/pass.h"

lt_pass lt_pass_of(const lt_model *model, const lt_runtime *runtime, int tokens) {
    return (lt_pass){.kernels = runtime->kernels,
                     .groups = runtime->groups,
                     .experts_read = runtime->experts_read,
                     .exchange = runtime->exchange,
                     .limits = &model->attention_limits,
                     .dtype = model->settings.target.dtype,
                     .may_round = model->settings.dtype != LT_F32,
                     .tokens = tokens,
                     .hidden = model->spec.hidden};
}

lt_attention_step lt_pass_attention(const lt_pass *pass, int entry) {
    const lt_batch *batch = pass->batch;
    const lt_batch_arrays *arrays = &batch->arrays;
    const lt_page_tables *tables = &pass->caches->tables;
    int64_t group = lt_view_group(pass->caches, entry);
    return (lt_attention_step){.kernels = pass->kernels,
                               .backend = pass->caches->backends[entry],
                               .limits = *pass->limits,
                               .peers = pass->groups.context,
                               .replicas = lt_replicas_of(&pass->groups),
                               .batch = {.tokens = batch->tokens,
                                         .sequences = batch->sequences,
                                         .max_queries = batch->max_queries,
                                         .query_starts = arrays->query_starts,
                                         .lengths = arrays->own_lengths + group * batch->sequences,
                                         .visible = arrays->own_visible + group * batch->tokens,
                                         .batch_slots = arrays->batch_slots,
                                         .page_tables = tables->pages + group * tables->group_stride,
                                         .table_stride = tables->stride,
                                         .likely_length = batch->likely_length},
                               .visible = arrays->visible,
                               .positions = arrays->positions,
                               .slots = arrays->slots + group * batch->tokens,
                               .rotations = pass->activations->rotations,
                               .selection = pass->activations->selection,
                               .prefixes = group ? (lt_shared_prefixes){0} : batch->prefixes,
                               .key_splits = batch->key_splits,
                               .host_query_starts = batch->host_query_starts,
                               .host_lengths = batch->host_lengths,
                               .host_batch_slots = batch->host_batch_slots};
}

void lt_trace_selection(const lt_pass *pass, lt_exec exec) {
    const lt_selection *selection = &pass->activations->selection;
    if (!pass->trace)
        return;
    lt_trace_copy(pass, exec, pass->trace->slots, selection->slots, selection->k);
    lt_trace_copy(pass, exec, pass->trace->counts, selection->counts, 1);
}

static lt_linear_args linear_args(const lt_pass *pass, lt_rows input) {
    return (lt_linear_args){
        .tokens = pass->tokens, .dtype = pass->dtype, .input = input, .may_round = pass->may_round};
}

/* Whether one call of `linear` can take both weights. */
static bool go_together(lt_weight a, lt_weight b) {
    if (a.dtype < LT_E4M3 && b.dtype < LT_E4M3)
        return true;
    return lt_same_format(a, b) && a.groups.size == b.groups.size;
}

static bool project_fused(const lt_pass *pass, lt_exec exec, lt_rows input, lt_norm norm,
                          const lt_projection *projections, int count, const lt_cache_update_args *updates,
                          int update_count, const lt_compress_args *compress) {
    lt_linear_args args = linear_args(pass, input);
    args.compress = compress;
    args.norm = norm;
    for (int i = 0; i < count; i++)
        if (projections[i].weight.rows)
            args.projections[args.count++] = projections[i];
    return args.count && pass->kernels->fused_linear &&
           pass->kernels->fused_linear(exec, &args, updates, update_count);
}

void lt_project_and_update(const lt_pass *pass, lt_exec exec, lt_rows input, lt_norm norm,
                           const lt_projection *projections, int count, const lt_cache_update_args *updates,
                           int update_count) {
    if (project_fused(pass, exec, input, norm, projections, count, updates, update_count, NULL))
        return;
    for (int i = 0; i < update_count; i++)
        pass->kernels->cache_update(exec, &updates[i]);
    lt_project(pass, exec, input, norm, projections, count);
}

void lt_project_and_compress(const lt_pass *pass, lt_exec exec, lt_rows input, lt_norm norm,
                             const lt_projection *projections, int count, const lt_compress_args *compress) {
    if (project_fused(pass, exec, input, norm, projections, count, NULL, 0, compress))
        return;
    pass->kernels->compress(exec, compress);
    lt_project(pass, exec, input, norm, projections, count);
}

void lt_project(const lt_pass *pass, lt_exec exec, lt_rows input, lt_norm norm,
                const lt_projection *projections, int count) {
    if (project_fused(pass, exec, input, norm, projections, count, NULL, 0, NULL))
        return;
    bool done[LT_MAX_PROJECTIONS] = {0};
    for (int first = 0; first < count; first++) {
        if (done[first] || !projections[first].weight.rows)
            continue;
        lt_linear_args args = linear_args(pass, input);
        args.norm = norm;
        for (int i = first; i < count; i++)
            if (projections[i].weight.rows && go_together(projections[first].weight, projections[i].weight)) {
                args.projections[args.count++] = projections[i];
                done[i] = true;
            }
        pass->kernels->linear(exec, &args);
    }
}

void lt_project_range(const lt_pass *pass, lt_exec exec, lt_token_range range, lt_rows input, lt_norm norm,
                      const lt_projection *projections, int count) {
    lt_pass some = *pass;
    some.tokens = range.count;
    lt_projection shifted[LT_MAX_PROJECTIONS];
    for (int i = 0; i < count; i++)
        shifted[i] = lt_into(projections[i], lt_rows_at(projections[i].output, range.first, 0));
    if (range.count)
        lt_project(&some, exec, input, norm, shifted, count);
}

void lt_project_gathered(const lt_pass *pass, lt_exec exec, int count, lt_rows input, lt_weight weight,
                         int part, lt_rows output) {
    lt_group *group = pass->groups.tensor;
    lt_rows own = group ? lt_take_rows(&exec, count, part, output.dtype) : output;
    lt_linear_args args = linear_args(pass, input);
    args.tokens = count;
    args.projections[args.count++] = (lt_projection){weight, NULL, own};
    if (weight.rows)
        pass->kernels->linear(exec, &args);
    if (!group)
        return;
    int64_t size = (int64_t)lt_dtype_bytes(output.dtype), pitch = own.stride * size, run = part * size;
    lt_all_gather(group, own.data, exec.scratch, (size_t)(count * pitch));
    pass->kernels->regroup(exec, &(lt_regroup_args){group->size, count, run,
                                                    .from = {exec.scratch, count * pitch, pitch},
                                                    .to = {output.data, run, output.stride * size}});
}

void lt_accumulate(const lt_pass *pass, lt_exec exec, lt_rows input, lt_weight weight, lt_rows sum) {
    lt_linear_args args = linear_args(pass, input);
    args.projections[args.count++] = (lt_projection){.weight = weight, .output = sum};
    args.accumulate = true;
    pass->kernels->linear(exec, &args);
}

void lt_clear_rows(const lt_pass *pass, lt_exec exec, lt_rows rows) {
    exec.device->ops->fill(exec.device, rows.data, 0, (size_t)(pass->tokens * rows.stride) * sizeof(float));
}
