#include "model/drafter.h"

enum { INTEGER_INPUTS = 9 };

static int hidden_width(const lt_model *drafter) {
    return drafter->settings.role == LT_MTP_LAYER ? drafter->spec.hidden : 0;
}

static lt_draft_inputs take_inputs(lt_exec *exec, int sequences) {
    lt_draft_inputs inputs;
    int32_t **integers[INTEGER_INPUTS] = {&inputs.ids,        &inputs.positions,   &inputs.slots,
                                          &inputs.lengths,    &inputs.seats,       &inputs.resume_slots,
                                          &inputs.save_slots, &inputs.hidden_rows, &inputs.query_starts};
    for (int i = 0; i < INTEGER_INPUTS; i++)
        *integers[i] = lt_scratch_take(exec, (size_t)(sequences + 1) * sizeof(int32_t));
    inputs.visible = lt_scratch_take(exec, (size_t)sequences * sizeof *inputs.visible);
    inputs.draws = lt_scratch_take(exec, (size_t)sequences * sizeof *inputs.draws);
    return inputs;
}

size_t lt_run_and_draft_scratch(const lt_model *drafter) {
    const lt_model_settings *settings = &drafter->settings;
    size_t inputs = (INTEGER_INPUTS + 2) * lt_device_align((size_t)settings->max_sequences * sizeof(lt_draw));
    size_t hidden = lt_rows_bytes(settings->max_tokens, hidden_width(drafter), LT_F32);
    return hidden + LT_MAX(settings->drafts_for->scratch_bytes, hidden + inputs + drafter->scratch_bytes);
}

static void observe(const lt_model *drafter, lt_exec exec, lt_forward forward, const lt_draft_step *step) {
    if (hidden_width(drafter)) {
        forward.previous = lt_take_rows(&exec, forward.tokens, hidden_width(drafter), LT_F32);
        forward.kernels->shift_hidden(exec, &(lt_shift_hidden_args){forward.tokens, hidden_width(drafter),
                                                                    forward.hidden, forward.previous,
                                                                    step->hidden_from, step->hidden_to,
                                                                    step->hidden_states});
    }
    forward.caches_only = true;
    lt_model_run(drafter, exec, forward);
}

/* The step, with one token for each planned sequence. */
static lt_forward pass_of(lt_forward forward, const lt_draft_step *step, const lt_draft_inputs *inputs) {
    lt_attention_batch *batch = &forward.attention.batch;
    forward.tokens = forward.sample.count = batch->tokens = batch->sequences = step->sequences;
    forward.ids = inputs->ids;
    forward.positions = inputs->positions;
    forward.resume_slots = inputs->resume_slots;
    forward.save_slots = inputs->save_slots;
    forward.previous_rows = inputs->hidden_rows;
    forward.attention.slots = inputs->slots;
    batch->max_queries = 1;
    forward.draw_tokens = step->counting;
    batch->query_starts = inputs->query_starts;
    batch->lengths = inputs->lengths;
    batch->visible = inputs->visible;
    batch->seats = inputs->seats;
    forward.sample.draws = inputs->draws;
    forward.host_draws = NULL;
    return forward;
}

static void guess(const lt_model *drafter, lt_exec exec, const lt_forward *forward,
                  const lt_draft_step *step) {
    lt_prepare_draft_args prepare = {.sequences = step->sequences,
                                     .plans = step->plans,
                                     .draws = forward->sample.draws,
                                     .draw_tokens = forward->draw_tokens,
                                     .save_slots = forward->save_slots,
                                     .results = forward->sample.results,
                                     .page_tables = forward->attention.batch.page_tables,
                                     .table_stride = forward->attention.batch.table_stride,
                                     .page_size = forward->geometry.page_size,
                                     .shard = forward->attention.limits.shard,
                                     .first_visible = drafter->settings.role == LT_MTP_LAYER,
                                     .inputs = take_inputs(&exec, step->sequences)};
    lt_forward pass = pass_of(*forward, step, &prepare.inputs);
    pass.previous = forward->hidden;
    pass.hidden = lt_take_rows(&exec, step->sequences, hidden_width(drafter), LT_F32);
    lt_rows masses = forward->draft_masses;
    int drafts = drafter->settings.drafting.tokens;
    pass.sample.greedy = !masses.data;
    for (; prepare.pass < drafts; prepare.pass++) {
        pass.sample.draft = prepare.pass + 1;
        pass.sample.results = step->guesses + (int64_t)prepare.pass * step->sequences;
        if (masses.data)
            pass.sample.masses = (lt_rows){lt_row(masses, prepare.pass), LT_F32, drafts * masses.stride};
        forward->kernels->prepare_draft(exec, &prepare);
        lt_model_run(drafter, exec, pass);
        prepare.guesses = pass.sample.results;
        pass.previous = pass.hidden;
    }
}

void lt_run_and_draft(const lt_model *drafter, lt_exec exec, lt_forward forward, const lt_draft_step *step) {
    forward.hidden = lt_take_rows(&exec, forward.tokens, hidden_width(drafter), LT_F32);
    lt_model_run(drafter->settings.drafts_for, exec, forward);

    forward.attention.backend = step->backend;
    if (drafter->settings.role != LT_MTP_LAYER) /* its experts are of another size */
        forward.experts_read = NULL;
    observe(drafter, exec, forward, step);
    if (step->sequences)
        guess(drafter, exec, &forward, step);
}
