#include "speculative/aux_states.h"

#include <stdio.h>

latens_status lt_read_aux_layers(const json_object *config, const char *key, int first, lt_aux_layers *layers,
                                 latens_error *error) {
    json_object *list = NULL;
    LT_TRY(lt_json_require(config, key, error));
    LT_TRY(lt_json_get_array(config, key, &list, error));
    size_t count = json_object_array_length(list);
    if (count < 1 || count > LT_MAX_AUX_STATES)
        return LT_FAIL_PARAM(error, LATENS_INVALID, key, "'%s' must name 1 to %d layers", key,
                             LT_MAX_AUX_STATES);
    layers->count = (int)count;
    for (size_t i = 0; i < count; i++) {
        int64_t id;
        LT_TRY(lt_json_as_int64(json_object_array_get_idx(list, i), key, first, LT_MAX_LAYERS, &id, error));
        layers->depths[i] = (int)id - first;
        if (i && layers->depths[i] <= layers->depths[i - 1])
            return LT_FAIL_PARAM(error, LATENS_INVALID, key, "'%s' must be in ascending order", key);
    }
    return LATENS_OK;
}

latens_status lt_check_aux_layers(const lt_model *model, const lt_aux_layers *layers, latens_error *error) {
    const lt_model_spec *target = &model->settings.drafts_for->spec;
    int deepest = layers->depths[layers->count - 1];
    if ((target->streams.count && !layers->stream_means) || target->embedding_scale != 0)
        return LT_FAIL(error, LATENS_UNSUPPORTED,
                       "reading the target's layers is not supported for %s; use mtp, ngram or draft_model",
                       target->model_type);
    if (model->spec.hidden != target->hidden)
        return LT_FAIL(error, LATENS_INVALID,
                       "its hidden_size is %d and the target's %d; they must be the same", model->spec.hidden,
                       target->hidden);
    if (deepest > target->layers)
        return LT_FAIL(error, LATENS_INVALID,
                       "it reads the target after %d layers, and the target has only %d", deepest,
                       target->layers);
    return LATENS_OK;
}

static void load_projection(const lt_builder *builder, const char *name, int index, int count,
                            lt_aux_state *state) {
    int hidden = builder->spec->hidden;
    lt_weight_shard columns = lt_own_shard(builder, hidden);
    state->first_column = columns.first;
    columns.total = count * hidden;
    columns.first += index * hidden;
    state->projection = lt_load_matrix(
        builder->loader, (lt_matrix_request){lt_whole(hidden), columns, LT_AT_LEAST_BF16}, "%s.weight", name);
}

void lt_add_aux_states(const lt_builder *builder, const lt_aux_layers *layers, const char *projection,
                       int first_column, lt_aux_request *request) {
    const lt_model_settings *settings = &builder->model->settings;
    const lt_model *target = settings->drafts_for;
    const lt_model_spec *spec = builder->spec;
    /* A layer's first block makes the mixture, or brings the streams up to date. */
    bool mixture = (layers->mixture && target->spec.residual_block_layers) || target->spec.streams.count;
    request->count = 0;
    if (projection)
        lt_loader_skip(builder->loader, "%s.weight", projection);
    for (int i = 0; i < layers->count; i++) {
        char norm[32];
        snprintf(norm, sizeof norm, "fc_norm.%d", i);
        if (layers->norms)
            lt_loader_skip(builder->loader, "%s.weight", norm);
        if (lt_model_stage_of(target, layers->depths[i]) != lt_layout_stage(settings->layout))
            continue;
        lt_aux_state *state = &request->states[request->count++];
        *state = (lt_aux_state){.block = target->first_blocks[layers->depths[i]] + mixture,
                                .block_input = mixture,
                                .first_column = first_column + i * spec->hidden};
        if (projection)
            load_projection(builder, projection, i, layers->count, state);
        if (layers->norms)
            state->norm = lt_load_norm(builder->loader, spec->hidden, spec->epsilon, norm);
    }
}
