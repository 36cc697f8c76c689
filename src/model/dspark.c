#include "model/dspark.h"

#include <stdio.h>

latens_status lt_dspark_check(const lt_model *drafter, latens_error *error) {
    const lt_model_spec *target = &drafter->settings.drafts_for->spec;
    const lt_dspark_spec *dspark = &drafter->spec.dspark;
    int deepest = dspark->depths[dspark->taps - 1];
    if (target->streams.count)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "dspark is not supported for %s; use ngram or draft_model",
                       target->model_type);
    if (drafter->spec.hidden != target->hidden)
        return LT_FAIL(error, LATENS_INVALID,
                       "its hidden_size is %d and the target's %d; they must be the same",
                       drafter->spec.hidden, target->hidden);
    if (deepest > target->layers)
        return LT_FAIL(error, LATENS_INVALID,
                       "it reads the target after %d layers, and the target has only %d", deepest,
                       target->layers);
    if (dspark->target_layers && dspark->target_layers != target->layers)
        return LT_FAIL(error, LATENS_INVALID, "it was trained for a target of %d layers, and this one has %d",
                       dspark->target_layers, target->layers);
    return LATENS_OK;
}

static lt_tap_point load_tap(const lt_builder *builder, int index) {
    const lt_model *target = builder->model->settings.drafts_for;
    const lt_model_spec *spec = builder->spec;
    lt_share columns = lt_own_share(builder, spec->hidden);
    bool mixture =
        spec->dspark.taps_mixture && target->spec.span_layers; /* which a layer's first block makes */
    lt_tap_point tap = {target->first_blocks[spec->dspark.depths[index]] + mixture, mixture,
                        .first_column = columns.first};
    columns.total = spec->dspark.taps * spec->hidden;
    columns.first += index * spec->hidden;
    tap.weight = lt_load_matrix(builder->loader,
                                (lt_matrix_request){lt_whole(spec->hidden), columns, LT_AT_LEAST_BF16},
                                "%s.weight", spec->dspark.names.projection);
    char norm[32];
    snprintf(norm, sizeof norm, "fc_norm.%d", index);
    if (spec->dspark.tap_norms)
        tap.norm = lt_load_norm(builder->loader, spec->hidden, spec->epsilon, norm);
    return tap;
}

void lt_add_taps(const lt_builder *builder) {
    const lt_model_settings *settings = &builder->model->settings;
    const lt_dspark_spec *spec = &builder->spec->dspark;
    lt_dspark *dspark = &builder->model->dspark;
    dspark->tap_count = 0;
    lt_loader_skip(builder->loader, "%s.weight", spec->names.projection);
    for (int i = 0; i < spec->taps; i++) {
        if (lt_model_stage_of(settings->drafts_for, spec->depths[i]) == lt_layout_stage(settings->layout))
            dspark->taps[dspark->tap_count++] = load_tap(builder, i);
        else if (spec->tap_norms)
            lt_loader_skip(builder->loader, "fc_norm.%d.weight", i);
    }
}

/* Every rank has the whole Markov head: its steps come one after the other, and each would need two
 * collectives. */
void lt_add_dspark_ends(const lt_builder *builder) {
    const lt_model_spec *spec = builder->spec;
    lt_model *model = builder->model;
    lt_loader *loader = builder->loader;
    model->dspark.context_norm =
        lt_load_norm(loader, spec->hidden, spec->epsilon, spec->dspark.names.context_norm);
    model->final_norm = lt_load_norm(loader, spec->hidden, spec->epsilon, spec->dspark.names.final_norm);
    lt_loader_skip(loader, "confidence_head.proj.weight");
    lt_loader_skip(loader, "confidence_head.proj.bias");
    if (!spec->dspark.markov_rank)
        return;
    lt_matrix_request factor = {lt_whole(spec->vocab), lt_whole(spec->dspark.markov_rank), LT_AT_LEAST_BF16};
    model->dspark.markov_embedding = lt_load_matrix(loader, factor, "markov_head.markov_w1.weight");
    model->dspark.markov_head = lt_load_matrix(loader, factor, "markov_head.markov_w2.weight");
    model->sparse_bytes += lt_weight_bytes(model->dspark.markov_embedding);
}

static void add_product(const lt_forward *forward, lt_exec exec, lt_rows input, lt_weight weight,
                        lt_rows sum) {
    forward->kernels->linear(exec, &(lt_linear_args){.tokens = forward->tokens,
                                                     .dtype = input.dtype,
                                                     .input = input,
                                                     .count = 1,
                                                     .projections = {{weight, NULL, sum}},
                                                     .accumulate = true});
}

static size_t product_scratch(const lt_model *model, int tokens, int columns) {
    lt_target target = model->settings.target;
    return lt_rows_bytes(tokens, columns, target.dtype) + lt_linear_scratch(target, tokens, columns);
}

static void run_tap(const lt_tap_point *tap, const lt_forward *forward, lt_exec exec) {
    int hidden = tap->weight.rows;
    lt_rows stream = lt_take_rows(&exec, forward->tokens, hidden, forward->attention.limits.target.dtype);
    lt_rows tapped = tap->mixture ? forward->input : forward->residual;
    forward->kernels->rms_norm(exec,
                               &(lt_rms_norm_args){forward->tokens, hidden, tapped, NULL, tap->norm, stream});
    add_product(forward, exec, lt_rows_at(stream, 0, tap->first_column), tap->weight, forward->context);
}

void lt_tap(const lt_forward *forward, lt_exec exec, int block) {
    for (int i = 0; forward->dspark && i < forward->dspark->tap_count; i++)
        if (forward->dspark->taps[i].block == block)
            run_tap(&forward->dspark->taps[i], forward, exec);
}

size_t lt_tap_scratch(const lt_model *target) {
    const lt_model_settings *settings = &target->settings;
    return settings->drafting.taps ? product_scratch(target, settings->max_tokens, target->spec.hidden) : 0;
}

void lt_observe_context(const lt_model *drafter, lt_exec exec, lt_forward forward) {
    int hidden = drafter->spec.hidden;
    lt_sum_over_ranks(&forward, forward.context);
    forward.input = lt_take_rows(&exec, forward.tokens, hidden, drafter->settings.target.dtype);
    forward.kernels->rms_norm(exec, &(lt_rms_norm_args){forward.tokens, hidden, forward.context, NULL,
                                                        drafter->dspark.context_norm, forward.input});
    lt_model_store_rows(drafter, exec, forward);
}

void lt_add_markov_bias(const lt_model *drafter, const lt_forward *forward, lt_exec exec, lt_rows logits) {
    int rank = drafter->spec.dspark.markov_rank;
    if (!rank)
        return;
    lt_rows factors = lt_take_rows(&exec, forward->tokens, rank, drafter->settings.target.dtype);
    forward->kernels->embed(exec, &(lt_embed_args){forward->tokens, forward->ids, NULL,
                                                   drafter->dspark.markov_embedding, factors});
    add_product(forward, exec, factors, drafter->dspark.markov_head, logits);
}

size_t lt_markov_scratch(const lt_model *drafter) {
    int rank = drafter->spec.dspark.markov_rank;
    return rank ? product_scratch(drafter, drafter->settings.max_sequences, rank) : 0;
}
