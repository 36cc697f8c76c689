/* Running a model, and the scratch that it takes. */
#include "model/dspark.h"

/* Scoring a prompt has a draw for every token. */
int lt_logits_at_once(const lt_model *model) {
    const lt_model_settings *settings = &model->settings;
    return LT_MIN(settings->target.kind == LT_DEVICE_CUDA ? 256 : 64, settings->max_tokens);
}

/* What lasts through a step, in rows of 32-bit elements. */
enum { RESIDUAL, ROTATIONS, SLOTS, SLOT_COUNTS, BLOCK_INPUT, STREAMS, WRITE_GAINS, SPAN_SUMS, LASTING };

static void lasting_widths(const lt_model_spec *spec, int widths[LASTING]) {
    widths[RESIDUAL] = spec->hidden;
    widths[ROTATIONS] = spec->rope.dim;
    widths[SLOTS] = spec->indexer.k;
    widths[SLOT_COUNTS] = spec->indexer.k > 0;
    widths[BLOCK_INPUT] = spec->streams.count || spec->span_layers ? spec->hidden : 0;
    widths[STREAMS] = spec->streams.count * spec->hidden;
    widths[WRITE_GAINS] = spec->streams.count;
    /* Each span's rows follow the last span's, laid out as the residual's are. */
    widths[SPAN_SUMS] = lt_spans_closed_before(spec, spec->layers) * (int)lt_round_up(spec->hidden, 8);
}

/* The tokens of each tensor rank's part of the head; the last may have fewer. */
static int vocab_part(const lt_model *model) {
    return (int)lt_ceil_div(model->vocab, model->settings.layout.tensor);
}

static bool checks_random_guesses(const lt_model *model) {
    return model->settings.role == LT_TARGET && model->settings.drafting.at_random;
}

static size_t head_scratch(const lt_model *model) {
    lt_target target = model->settings.target;
    int draws = lt_logits_at_once(model), ranks = model->settings.layout.tensor, hidden = model->spec.hidden;
    size_t parts = lt_gathered_scratch(ranks, draws, vocab_part(model), LT_F32);
    size_t masses = checks_random_guesses(model) ? lt_rows_bytes(draws, model->vocab, LT_F32) : 0;
    return masses + lt_rows_bytes(draws, hidden, target.dtype) +
           lt_rows_bytes(draws, ranks * vocab_part(model), LT_F32) +
           LT_MAX(parts + lt_linear_scratch(target, draws, hidden),
                  lt_sample_scratch(target, draws, model->vocab));
}

size_t lt_model_run_scratch(const lt_model *model) {
    const lt_model_spec *spec = &model->spec;
    lt_target target = model->settings.target;
    int tokens = model->settings.max_tokens;
    size_t most = LT_MAX(head_scratch(model), lt_tap_scratch(model));
    most = LT_MAX(most, lt_rows_bytes(tokens, spec->hidden, LT_F32)); /* for keep_drawn_tokens */
    for (int i = 0; i < model->block_count; i++) {
        size_t bytes = model->blocks[i]->scratch_bytes;
        for (int a = 0; a < LT_MAX_ACTIVATIONS; a++)
            bytes += lt_rows_bytes(tokens, model->blocks[i]->widths[a], target.dtype);
        most = LT_MAX(most, bytes);
    }
    int widths[LASTING];
    lasting_widths(spec, widths);
    for (int i = 0; i < LASTING; i++)
        most += lt_rows_bytes(tokens, widths[i], LT_F32);
    return most;
}

static void run_block(const lt_block *block, lt_block_run *run, const lt_forward *forward, lt_exec exec) {
    lt_rows activations[LT_MAX_ACTIVATIONS];
    for (int i = 0; i < LT_MAX_ACTIVATIONS; i++)
        activations[i] =
            lt_take_rows(&exec, forward->tokens, block->widths[i], forward->attention.limits.target.dtype);
    if (forward->restored && block->caches_end)
        exec.device->ops->await(exec.device, forward->restored[block->caches_end - 1]);
    run(block, forward, exec, activations);
}

lt_rows lt_model_logits(const lt_model *model, const lt_forward *forward, lt_exec *exec, int count,
                        lt_rows hidden) {
    lt_rows logits = lt_take_rows(exec, count, model->settings.layout.tensor * vocab_part(model), LT_F32);
    lt_project_gathered(forward, *exec, count, hidden, model->head, vocab_part(model), logits);
    return logits;
}

/* Draws `first` to `first + count - 1`. */
static void run_head(const lt_model *model, const lt_forward *forward, lt_exec exec, int first, int count) {
    const lt_model_spec *spec = &model->spec;
    lt_dtype dtype = model->settings.target.dtype;
    lt_rows hidden = lt_take_rows(&exec, count, spec->hidden, dtype);
    lt_sample_args sample = forward->sample;
    sample.count = count;
    sample.draws += first;
    sample.results += first;
    if (checks_random_guesses(model))
        sample.masses = lt_take_rows(&exec, count, spec->vocab, LT_F32);

    const int32_t *select = forward->draw_tokens ? forward->draw_tokens + first : NULL;
    lt_rows input = lt_rows_at(forward->input, select ? 0 : first, 0);
    forward->kernels->rms_norm(
        exec, &(lt_rms_norm_args){count, spec->hidden, input, select, model->final_norm, hidden});
    sample.logits = lt_model_logits(model, forward, &exec, count, hidden);
    forward->kernels->sample(exec, &sample);
    lt_drafting drafting = model->settings.drafting;
    if (forward->host_draws)
        forward->kernels->verify(
            exec, &(lt_verify_args){sample, forward->draft_masses, drafting.tokens, drafting.by_block});
}

/* A run of guesses stays in one piece. */
static void run_heads(const lt_model *model, const lt_forward *forward, lt_exec exec) {
    for (int first = 0, end; first < forward->sample.count; first = end) {
        end = LT_MIN(first + lt_logits_at_once(model), forward->sample.count);
        if (forward->host_draws && end < forward->sample.count)
            end -= forward->host_draws[end].guessed;
        run_head(model, forward, exec, first, end - first);
    }
}

static int first_layer_of(const lt_model *model, int stage) {
    int layer = 0;
    while (lt_model_stage_of(model, layer) < stage)
        layer++;
    return layer;
}

static void pass_rows(const lt_forward *forward, lt_rows rows, int peer) {
    lt_group *group = forward->groups.pipeline;
    size_t bytes = (size_t)(forward->tokens * rows.stride) * sizeof(float);
    if (bytes && peer > group->rank)
        group->ops->send(group, peer, rows.data, bytes);
    else if (bytes)
        group->ops->receive(group, peer, rows.data, bytes);
}

/* Takes over from the stage before, or hands over to the next. Slots mean the same on both. */
static void pass_between_stages(const lt_model *model, const lt_forward *forward, const lt_rows *lasting,
                                int peer) {
    lt_group *group = forward->groups.pipeline;
    int layer = first_layer_of(model, LT_MAX(peer, group->rank));
    pass_rows(forward, lasting[RESIDUAL], peer);
    pass_rows(forward, lasting[STREAMS], peer);
    pass_rows(forward, lasting[WRITE_GAINS], peer);
    if (!model->spec.indexed[layer]) { /* it uses an earlier layer's selection */
        pass_rows(forward, lasting[SLOTS], peer);
        pass_rows(forward, lasting[SLOT_COUNTS], peer);
    }
    lt_rows closed_sums = forward->span_sums;
    closed_sums.stride *= lt_spans_closed_before(&model->spec, layer);
    pass_rows(forward, closed_sums, peer);
    pass_rows(forward, forward->context, peer);
}

static void embed(const lt_model *model, const lt_forward *forward, lt_exec exec) {
    if (forward->dspark)
        exec.device->ops->fill(exec.device, forward->context.data, 0,
                               (size_t)(forward->tokens * forward->context.stride) * sizeof(float));
    forward->kernels->embed(exec,
                            &(lt_embed_args){forward->tokens, forward->ids, forward->sample.latest,
                                             model->embedding, forward->residual, model->own_vocab.first});
    lt_sum_residuals(forward);
}

static void find_rotations(const lt_model *model, const lt_forward *forward, lt_exec exec, float *rotations) {
    const lt_rope_spec *rope = &model->spec.rope;
    if (rope->dim)
        forward->kernels->rotations(exec,
                                    &(lt_rotations_args){forward->tokens, rope->dim / 2, forward->positions,
                                                         model->frequencies, rope->scale, rotations});
}

void lt_model_store_rows(const lt_model *model, lt_exec exec, lt_forward forward) {
    float *rotations = lt_take_rows(&exec, forward.tokens, model->spec.rope.dim, LT_F32).data;
    forward.attention.rotations = rotations;
    find_rotations(model, &forward, exec, rotations);
    for (int i = 0; i < model->block_count; i++)
        if (model->blocks[i]->store)
            run_block(model->blocks[i], model->blocks[i]->store, &forward, exec);
}

/* Whether there is one residual stream, and nothing but the draws reads how it ends. */
static bool may_drop_tokens(const lt_model *model, const lt_forward *forward) {
    return lt_layout_is_last_stage(model->settings.layout) && forward->input.data == forward->residual.data &&
           !forward->hidden.stride && !forward->dspark;
}

/* After the last cache a token no longer affects another, so the rest of a prompt can be dropped. Row i of
 * the residual becomes draw i's. */
static void keep_drawn_tokens(const lt_model *model, lt_forward *forward, lt_exec exec) {
    int count = forward->sample.count, hidden = model->spec.hidden;
    lt_rows drawn = lt_take_rows(&exec, count, hidden, LT_F32);
    forward->kernels->rms_norm(
        exec, &(lt_rms_norm_args){count, hidden, forward->residual, forward->draw_tokens, LT_NO_NORM, drawn});
    exec.device->ops->copy(exec.device, forward->residual.data, drawn.data,
                           (size_t)(count * drawn.stride) * sizeof(float));
    forward->tokens = count;
    forward->draw_tokens = NULL;
}

static void run_blocks(const lt_model *model, lt_forward *forward, lt_exec exec) {
    bool caches_only = forward->caches_only;
    int count = caches_only ? model->caching_blocks : model->block_count;
    for (int i = 0; i < count; i++) {
        if (i == model->caching_blocks && forward->sample.count < forward->tokens &&
            may_drop_tokens(model, forward))
            keep_drawn_tokens(model, forward, exec);
        forward->caches_only = caches_only && i == count - 1;
        lt_tap(forward, exec, i);
        run_block(model->blocks[i], model->blocks[i]->run, forward, exec);
    }
    lt_tap(forward, exec, count);
}

void lt_model_run(const lt_model *model, lt_exec exec, lt_forward forward) {
    int widths[LASTING];
    lt_rows lasting[LASTING];
    lasting_widths(&model->spec, widths);
    for (int i = 0; i < LASTING; i++)
        lasting[i] = lt_take_rows(&exec, forward.tokens, widths[i], LT_F32);
    forward.residual = lasting[RESIDUAL];
    forward.input = lasting[widths[BLOCK_INPUT] ? BLOCK_INPUT : RESIDUAL];
    forward.streams = lasting[STREAMS];
    forward.span_sums = (lt_rows){lasting[SPAN_SUMS].data, LT_F32, lasting[RESIDUAL].stride};
    forward.write_gains = lasting[WRITE_GAINS].data;
    forward.may_round = model->settings.dtype != LT_F32;
    forward.attention.positions = forward.positions;
    forward.attention.rotations = lasting[ROTATIONS].data;
    forward.attention.selection =
        (lt_selection){widths[SLOTS], lasting[SLOTS].data, lasting[SLOT_COUNTS].data};

    int stage = lt_layout_stage(model->settings.layout);
    if (stage == lt_model_stage_of(model, 0))
        embed(model, &forward, exec);
    else
        pass_between_stages(model, &forward, lasting, stage - 1);
    find_rotations(model, &forward, exec, lasting[ROTATIONS].data);
    run_blocks(model, &forward, exec);
    if (forward.caches_only)
        return;
    if (!lt_layout_is_last_stage(model->settings.layout)) {
        pass_between_stages(model, &forward, lasting, stage + 1);
        return;
    }
    if (forward.hidden.stride)
        forward.kernels->rms_norm(exec, &(lt_rms_norm_args){forward.tokens, model->spec.hidden, forward.input,
                                                            NULL, model->final_norm, forward.hidden});
    if (forward.before_head && model->settings.role == LT_TARGET)
        forward.before_head(forward.before_head_argument);
    run_heads(model, &forward, exec);
}
