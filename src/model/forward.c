#include "model/forward.h"

#include "kernels/profile.h"
#include "model/blocks/block.h"

static lt_rows take_rows(lt_workspace *workspace, int tokens, int width, lt_dtype dtype) {
    return (lt_rows){lt_workspace_take(workspace, lt_rows_bytes(tokens, width, dtype)), dtype,
                     lt_round_up(width, 8)};
}

static lt_activations lay_out_activations(const lt_model *model, lt_workspace *workspace, int tokens) {
    const lt_model_spec *spec = &model->spec;
    const lt_residual_kind *kind = lt_residual_kind_of(spec);
    lt_activations activations = {.tokens = tokens, .selection.k = spec->indexer.k};
    int ranks = model->settings.layout.tensor, rows = lt_padded_tokens(tokens, ranks);
    activations.input = activations.residual = take_rows(workspace, rows, spec->hidden, LT_F32);
    if (ranks > 1) {
        activations.part = take_rows(workspace, tokens, spec->hidden, LT_F32);
        activations.normed = take_rows(workspace, rows, spec->hidden, model->settings.target.dtype);
    }
    if (kind) {
        lt_dtype dtype = spec->streams.count ? model->settings.target.dtype : LT_F32;
        activations.input = take_rows(workspace, tokens, spec->hidden, dtype);
        activations.starts_from_zero = spec->streams.count;
        activations.residual_state =
            lt_workspace_take(workspace, kind->state_bytes(spec, dtype, tokens, spec->layers));
    }
    activations.mixer_input =
        take_rows(workspace, tokens, spec->mixer_input_width, model->settings.target.dtype);
    LT_WORKSPACE_ARRAY(workspace, activations.rotations,
                       (int64_t)lt_rotation_tables(spec) * tokens * spec->rope.dim);
    LT_WORKSPACE_ARRAY(workspace, activations.selection.slots, (int64_t)tokens * spec->indexer.k);
    LT_WORKSPACE_ARRAY(workspace, activations.selection.counts, spec->indexer.k ? tokens : 0);
    LT_WORKSPACE_ARRAY(workspace, activations.selection.candidates,
                       (int64_t)rows * spec->compressed.candidates.k);
    int shared = spec->compressed.shares_rows ? spec->compressed.dim + spec->indexer.dim : 0;
    int own_tables = (int)lt_ceil_div(lt_engram_tables(&spec->engram), model->settings.layout.tensor);
    activations.shared_rows = take_rows(workspace, tokens, shared, model->settings.target.dtype);
    activations.engram_rows =
        take_rows(workspace, tokens, spec->engram.count * own_tables * spec->engram.width,
                  model->settings.target.dtype);
    return activations;
}

lt_activations lt_activations_take(const lt_model *model, lt_exec *exec, int tokens) {
    lt_workspace workspace = {exec->scratch};
    lt_activations activations = lay_out_activations(model, &workspace, tokens);
    lt_scratch_take(exec, workspace.bytes);
    return activations;
}

size_t lt_activations_bytes(const lt_model *model) {
    lt_workspace workspace = {0};
    lay_out_activations(model, &workspace, model->settings.max_tokens);
    return workspace.bytes;
}

size_t lt_forward_scratch(const lt_model *model) {
    lt_target target = model->settings.target;
    int tokens = model->settings.max_tokens, hidden = model->spec.hidden;
    /* The starting size is what keep_sampled_tokens and add_aux_state need. */
    size_t most = (model->spec.streams.count ? 2 : 1) * lt_rows_bytes(tokens, hidden, LT_F32) +
                  lt_linear_scratch(target, tokens, hidden);
    for (int i = 0; i < model->block_count; i++) {
        size_t bytes = model->blocks[i]->scratch_bytes;
        for (int a = 0; a < LT_MAX_ACTIVATIONS; a++)
            bytes += lt_rows_bytes(lt_most_pass_rows(model), model->blocks[i]->widths[a], target.dtype);
        most = LT_MAX(most, bytes);
    }
    return most;
}

latens_status lt_model_choose_attention(const lt_model *model, const lt_device *device, const char *name,
                                        lt_cache_view *caches, latens_error *error) {
    for (const lt_attention_site *site = model->attention; site < model->attention + model->attention_count;
         site++)
        LT_TRY(lt_attention_choose(device, name, site->layer, model->settings.target.dtype,
                                   lt_view_rows(caches, site->entry), &caches->backends[site->entry], error));
    return LATENS_OK;
}

int lt_model_dense_length(const lt_model *model, const lt_device *device, const lt_cache_view *caches) {
    for (int i = 0; i < model->attention_count; i++) {
        lt_attention_layer dense = *model->attention[i].layer;
        dense.sparse = false;
        int entry = model->attention[i].entry;
        const lt_attention_backend *backend = caches->backends[entry];
        if (lt_attention_choose(device, backend->name, &dense, model->settings.target.dtype,
                                lt_view_rows(caches, entry), &backend, NULL) != LATENS_OK)
            return 0;
    }
    return model->spec.mla.sinks || device->batch_invariant ? 0 : model->spec.indexer.k;
}

/* Pipeline stages. */

static int first_layer_of(const lt_model *model, int stage) {
    int layer = 0;
    while (lt_model_stage_of(model, layer) < stage)
        layer++;
    return layer;
}

static void pass_bytes(const lt_pass *pass, void *data, size_t bytes, int peer) {
    lt_group *group = pass->groups.pipeline;
    if (bytes && peer > group->rank)
        group->ops->send(group, peer, data, bytes);
    else if (bytes)
        group->ops->receive(group, peer, data, bytes);
}

/* Receives the activations from the stage before, or sends them to the next. A selection's slots are valid on
 * every stage. */
static void pass_between_stages(const lt_model *model, const lt_pass *pass, const lt_wanted_outputs *wanted,
                                int peer) {
    const lt_activations *activations = pass->activations;
    const lt_selection *selection = &activations->selection;
    const lt_residual_kind *kind = lt_residual_kind_of(&model->spec);
    int layer = first_layer_of(model, LT_MAX(peer, pass->groups.pipeline->rank));
    size_t column = (size_t)pass->tokens * sizeof(float);
    pass_bytes(pass, activations->residual.data, column * (size_t)activations->residual.stride, peer);
    if (kind)
        pass_bytes(pass, activations->residual_state,
                   kind->state_bytes(&model->spec, activations->input.dtype, pass->tokens, layer), peer);
    const lt_compressed_spec *compressed = &model->spec.compressed;
    bool is_sparse = model->spec.mixers[layer] == LT_MIXER_MLA || compressed->sparse[layer];
    if (selection->k && is_sparse && !model->spec.indexed[layer]) {
        pass_bytes(pass, selection->slots, column * (size_t)selection->k, peer);
        pass_bytes(pass, selection->counts, column, peer);
    }
    lt_rows shared = activations->shared_rows;
    if (compressed->shares_rows && compressed->ratios[layer] && compressed->sources[layer] < layer)
        pass_bytes(pass, shared.data, (size_t)(pass->tokens * shared.stride) * lt_dtype_bytes(shared.dtype),
                   peer);
    if (layer > compressed->candidate_layer)
        pass_bytes(pass, selection->candidates, column * (size_t)compressed->candidates.k, peer);
    if (wanted->aux)
        pass_bytes(pass, wanted->aux_output.data, column * (size_t)wanted->aux_output.stride, peer);
}

/* The pass. */

static lt_pass begin_pass(const lt_model *model, const lt_runtime *runtime, lt_exec exec,
                          const lt_batch *batch, const lt_cache_view *caches,
                          const lt_activations *activations) {
    const lt_rope_spec *rope = &model->spec.rope;
    lt_pass pass = lt_pass_of(model, runtime, batch->tokens);
    pass.batch = batch;
    pass.caches = caches;
    pass.activations = activations;
    for (int table = 0; rope->dim && table < lt_rotation_tables(&model->spec); table++)
        pass.kernels->rotations(
            exec, &(lt_rotations_args){.tokens = pass.tokens,
                                       .pairs = rope->dim / 2,
                                       .positions = batch->arrays.positions,
                                       .frequencies = model->frequencies + table * rope->dim / 2,
                                       .scale = rope->scale,
                                       .output = lt_pass_rotations(&pass, table, rope->dim)});
    return pass;
}

static void embed(const lt_model *model, const lt_pass *pass, lt_exec exec) {
    pass->kernels->embed(exec, &(lt_embed_args){.tokens = pass->tokens,
                                                .ids = pass->batch->arrays.ids,
                                                .table = model->embedding,
                                                .output = pass->activations->residual,
                                                .first_token = model->own_vocab.first,
                                                .scale = model->spec.embedding_scale});
    lt_sum_over_ranks(pass, exec, pass->activations->residual);
}

static void normalize(const lt_model *model, const lt_pass *pass, lt_exec exec, lt_rows input,
                      const int32_t *select, lt_norm norm, lt_rows output) {
    pass->kernels->rms_norm(exec, &(lt_rms_norm_args){.tokens = pass->tokens,
                                                      .width = model->spec.hidden,
                                                      .input = input,
                                                      .select = select,
                                                      .norm = norm,
                                                      .output = output});
}

static void run_block(const lt_block *block, lt_block_run *run, const lt_pass *pass, lt_exec exec) {
    lt_rows activations[LT_MAX_ACTIVATIONS];
    for (int i = 0; i < LT_MAX_ACTIVATIONS; i++)
        activations[i] = lt_take_rows(&exec, lt_pass_rows(pass), block->widths[i], pass->dtype);
    if (block->caches_end)
        lt_view_await(pass->caches, exec.device, block->caches_end - 1);
    run(block, pass, exec, activations);
}

static void add_aux_state(const lt_model *model, const lt_pass *pass, lt_exec exec, const lt_aux_state *state,
                          lt_rows output) {
    lt_complete_residual(pass, exec);
    lt_rows input = state->block_input ? pass->activations->input : pass->activations->residual;
    if (model->spec.streams.count) {
        input = lt_take_rows(&exec, pass->tokens, model->spec.hidden, LT_F32);
        lt_mean_of_streams(&model->spec, pass, exec, input);
    }
    if (!state->projection.rows) {
        normalize(model, pass, exec, input, NULL, state->norm, lt_rows_at(output, 0, state->first_column));
        return;
    }
    lt_rows normed = lt_take_rows(&exec, pass->tokens, model->spec.hidden, pass->dtype);
    normalize(model, pass, exec, input, NULL, state->norm, normed);
    lt_accumulate(pass, exec, lt_rows_at(normed, 0, state->first_column), state->projection, output);
}

static void add_aux_states(const lt_model *model, const lt_pass *pass, lt_exec exec,
                           const lt_wanted_outputs *wanted, int block) {
    for (int i = 0; wanted->aux && i < wanted->aux->count; i++)
        if (wanted->aux->states[i].block == block)
            add_aux_state(model, pass, exec, &wanted->aux->states[i], wanted->aux_output);
}

/* After the last cache a token no longer affects another, so the rest of a prompt can be dropped, if there is
 * one residual stream and nothing but the samples reads how it ends. */
static bool drops_tokens(const lt_model *model, const lt_batch *batch, const lt_wanted_outputs *wanted) {
    return wanted->sample_tokens && wanted->sample_count < batch->tokens && !wanted->hidden.stride &&
           !wanted->aux && model->caching_blocks < model->block_count &&
           lt_layout_is_last_stage(model->settings.layout) && !lt_residual_kind_of(&model->spec);
}

/* Moves the residual of sample i to row i, and drops all other tokens from the pass. */
static void keep_sampled_tokens(const lt_model *model, lt_pass *pass, lt_exec exec,
                                const lt_wanted_outputs *wanted) {
    lt_rows residual = pass->activations->residual;
    lt_complete_residual(pass, exec);
    pass->tokens = wanted->sample_count;
    lt_rows sampled = lt_take_rows(&exec, pass->tokens, model->spec.hidden, LT_F32);
    normalize(model, pass, exec, residual, wanted->sample_tokens, LT_NO_NORM, sampled);
    exec.device->ops->copy(exec.device, residual.data, sampled.data,
                           (size_t)(pass->tokens * sampled.stride) * sizeof(float));
}

static void begin_trace(const lt_model *model, const lt_pass *pass, lt_exec exec, const lt_trace *trace) {
    lt_trace_copy(pass, exec, trace->ids, pass->batch->arrays.ids, 1);
    lt_trace_copy(pass, exec, trace->positions, pass->batch->arrays.positions, 1);
    lt_trace_copy(pass, exec, trace->residual, pass->activations->residual.data, trace->residual_stride);
    size_t column = (size_t)pass->tokens * 4;
    for (const lt_block_trace *block = trace->blocks; block < trace->blocks + model->block_count; block++) {
        exec.device->ops->fill(exec.device, block->residual, 0xff, column * (size_t)trace->residual_stride);
        exec.device->ops->fill(exec.device, block->experts, 0xff, column * (size_t)trace->chosen_experts);
        exec.device->ops->fill(exec.device, block->counts, 0xff, column);
    }
}

/* A block that mixes residual streams may list no weights, and is then soon over. */
static const lt_next_weights *next_weights(const lt_model *model, int block, int end) {
    block +=
        block + 1 < end && lt_residual_kind_of(&model->spec) && !model->blocks[block]->first_weights.count;
    return block < end ? &model->blocks[block]->first_weights : NULL;
}

/* The late blocks go from the first late layer's attention to the head. */
static bool is_late(const lt_model *model, int block) {
    int layer = model->spec.compressed.late_layer, mixer = model->first_blocks[layer];
    mixer += mixer < model->first_blocks[layer + 1];
    return block >= mixer && block < model->first_blocks[model->spec.layers];
}

static void run_late_block(const lt_model *model, lt_pass pass, lt_exec exec, const lt_wanted_outputs *wanted,
                           int index) {
    const lt_block *block = model->blocks[index];
    lt_complete_residual(&pass, exec);
    pass.caches_only = true;
    if (block->keeps_all_rows && wanted->late_batch->tokens < pass.tokens)
        run_block(block, block->run, &pass, exec);
    pass.caches_only = false;
    pass.batch = wanted->late_batch;
    pass.tokens = pass.batch->tokens;
    if (!pass.tokens)
        return;
    add_aux_states(model, &pass, exec, wanted, index);
    run_block(block, block->run, &pass, exec);
    lt_complete_residual(&pass, exec); /* while the pass has the tokens that the parts are for */
}

static void run_blocks(const lt_model *model, lt_pass *pass, lt_exec exec, const lt_wanted_outputs *wanted,
                       const lt_trace *trace) {
    int count = wanted->caches_only ? model->caching_blocks : model->block_count;
    lt_rows residual = pass->activations->residual;
    if (trace)
        begin_trace(model, pass, exec, trace);
    for (int i = 0; i < count; i++) {
        pass->next_weights = next_weights(model, i + 1, count);
        if (wanted->late_batch && is_late(model, i)) {
            run_late_block(model, *pass, exec, wanted, i);
            continue;
        }
        if (i == model->caching_blocks && drops_tokens(model, pass->batch, wanted))
            keep_sampled_tokens(model, pass, exec, wanted);
        pass->caches_only = wanted->caches_only && i == count - 1;
        add_aux_states(model, pass, exec, wanted, i);
        pass->trace = trace ? &trace->blocks[i] : NULL;
        if (!model->blocks[i]->takes_input)
            lt_complete_residual(pass, exec);
        run_block(model->blocks[i], model->blocks[i]->run, pass, exec);
        if (trace) {
            lt_complete_residual(pass, exec);
            lt_trace_copy(pass, exec, pass->trace->residual, residual.data, residual.stride);
        }
    }
    if (!wanted->caches_only)
        lt_complete_residual(pass, exec);
    add_aux_states(model, pass, exec, wanted, count);
}

void lt_model_forward(const lt_model *model, const lt_runtime *runtime, lt_exec exec, const lt_batch *batch,
                      const lt_cache_view *caches, const lt_activations *activations,
                      const lt_wanted_outputs *wanted) {
    lt_pass pass = begin_pass(model, runtime, exec, batch, caches, activations);
    pass.residual_status = &(lt_residual_status){.keeps_tokens = !wanted->late_batch};
    if (pass.groups.tensor)
        lt_clear_rows(&pass, exec, activations->part);
    int stage = lt_layout_stage(model->settings.layout);
    for (int i = 0; i < model->block_count; i++)
        if (model->blocks[i]->fetch)
            model->blocks[i]->fetch(model->blocks[i], &pass, exec);
    if (stage == lt_model_stage_of(model, 0)) {
        if (wanted->aux)
            lt_clear_rows(&pass, exec, wanted->aux_output);
        embed(model, &pass, exec);
    } else {
        pass_between_stages(model, &pass, wanted, stage - 1);
    }
    run_blocks(model, &pass, exec, wanted, model->settings.drafts_for ? NULL : runtime->trace);
    if (!lt_layout_is_last_stage(model->settings.layout))
        pass_between_stages(model, &pass, wanted, stage + 1);
    else if (wanted->hidden.stride && model->spec.mtp.takes_streams)
        pass.kernels->rms_norm(exec,
                               &(lt_rms_norm_args){.tokens = pass.tokens,
                                                   .width = lt_hidden_width(&model->spec),
                                                   .input = lt_stream_array(&model->spec, activations, 0),
                                                   .output = wanted->hidden});
    else if (wanted->hidden.stride)
        normalize(model, &pass, exec, activations->input, NULL,
                  wanted->before_norm ? LT_NO_NORM : model->final_norm, wanted->hidden);
}

void lt_model_store_rows(const lt_model *model, const lt_runtime *runtime, lt_exec exec,
                         const lt_batch *batch, const lt_cache_view *caches,
                         const lt_activations *activations) {
    lt_pass pass = begin_pass(model, runtime, exec, batch, caches, activations);
    for (int i = 0; i < model->block_count; i++)
        if (model->blocks[i]->store)
            run_block(model->blocks[i], model->blocks[i]->store, &pass, exec);
}

/* The head. */

lt_final_states lt_model_final_states(const lt_model *model, const lt_batch *batch,
                                      const lt_activations *activations, const lt_wanted_outputs *wanted) {
    return (lt_final_states){.rows = activations->input,
                             .select = drops_tokens(model, batch, wanted) ? NULL : wanted->sample_tokens,
                             .norm = model->final_norm};
}

/* Bounded by the step's tokens and not its sequences, since scoring a prompt samples at every token. */
int lt_logits_at_once(const lt_model *model) {
    return LT_MIN(lt_scratch_of(model->settings.target)->logit_rows, model->settings.max_tokens);
}

/* The rows of the head on each tensor rank. The last rank may have fewer. */
static int vocab_part(const lt_model *model) {
    return (int)lt_ceil_div(model->head_vocab, model->settings.layout.tensor);
}

size_t lt_logits_scratch(const lt_model *model, size_t then) {
    lt_target target = model->settings.target;
    int count = lt_logits_at_once(model), ranks = model->settings.layout.tensor, hidden = model->spec.hidden;
    size_t own = lt_rows_bytes(count, hidden, target.dtype) +
                 lt_gathered_scratch(ranks, count, vocab_part(model), LT_F32) +
                 lt_linear_scratch(target, count, hidden);
    return lt_rows_bytes(count, ranks * vocab_part(model), LT_F32) +
           (model->screen.head.rows ? own + then : LT_MAX(own, then));
}

static lt_rows take_head_input(const lt_model *model, const lt_pass *pass, lt_exec *exec,
                               lt_final_states states, int first) {
    lt_rows hidden = lt_take_rows(exec, pass->tokens, model->spec.hidden, pass->dtype);
    normalize(model, pass, *exec, lt_rows_at(states.rows, states.select ? 0 : first, 0),
              states.select ? states.select + first : NULL, states.norm, hidden);
    return hidden;
}

bool lt_model_sample_screened(const lt_model *model, const lt_runtime *runtime, lt_exec exec,
                              lt_final_states states, int first, lt_sample_args *sample) {
    if (!model->screen.memory || sample->count > LT_SCREEN_TOKENS)
        return false;
    lt_pass pass = lt_pass_of(model, runtime, sample->count);
    sample->logits = lt_take_rows(&exec, sample->count, model->head_vocab, LT_F32);
    lt_screened_sample_args args = {model->screen, take_head_input(model, &pass, &exec, states, first),
                                    *sample};
    bool done = lt_target_screen_kernels(model->settings.target)->sample(exec, &args);
    if (done)
        lt_profile_count(exec, "sample_screened", (lt_cost){.bytes = (double)lt_screen_bytes(model->head)});
    return done;
}

lt_rows lt_model_logits(const lt_model *model, const lt_runtime *runtime, lt_exec *exec,
                        lt_final_states states, int first, int count) {
    lt_pass pass = lt_pass_of(model, runtime, count);
    lt_rows logits = lt_take_rows(exec, count, model->settings.layout.tensor * vocab_part(model), LT_F32);
    lt_exec rest = *exec;
    lt_rows hidden = take_head_input(model, &pass, &rest, states, first);
    lt_project_gathered(&pass, rest, count, hidden, model->head, vocab_part(model), logits);
    return logits;
}
