#include "model/drafter.h"

#include "model/dspark.h"

enum { INTEGER_INPUTS = 9 };

static bool is_dspark(const lt_model *drafter) {
    return drafter->settings.role == LT_DSPARK;
}

/* Of the vectors that the target hands over. */
static int hidden_width(const lt_model *drafter) {
    return drafter->settings.role == LT_MTP_LAYER ? drafter->spec.hidden : 0;
}

/* The tokens of a sequence in one pass. */
static int pass_length(const lt_model *drafter) {
    return is_dspark(drafter) ? lt_dspark_block_length(drafter) : 1;
}

static lt_draft_inputs take_inputs(lt_exec *exec, int tokens) {
    lt_draft_inputs inputs;
    int32_t **integers[INTEGER_INPUTS] = {&inputs.ids,        &inputs.positions,   &inputs.slots,
                                          &inputs.lengths,    &inputs.seats,       &inputs.resume_slots,
                                          &inputs.save_slots, &inputs.hidden_rows, &inputs.query_starts};
    for (int i = 0; i < INTEGER_INPUTS; i++)
        *integers[i] = lt_scratch_take(exec, (size_t)(tokens + 1) * sizeof(int32_t));
    inputs.visible = lt_scratch_take(exec, (size_t)tokens * sizeof *inputs.visible);
    inputs.draws = lt_scratch_take(exec, (size_t)tokens * sizeof *inputs.draws);
    return inputs;
}

size_t lt_run_and_draft_scratch(const lt_model *drafter) {
    const lt_model_settings *settings = &drafter->settings;
    int tokens = settings->max_sequences * pass_length(drafter);
    size_t inputs = (INTEGER_INPUTS + 2) * lt_device_align((size_t)tokens * sizeof(lt_draw));
    size_t targets = lt_rows_bytes(settings->max_tokens, hidden_width(drafter), LT_F32);
    size_t own = is_dspark(drafter) ? lt_rows_bytes(tokens, drafter->spec.hidden, settings->target.dtype) +
                                          lt_markov_scratch(drafter)
                                    : targets;
    return targets + LT_MAX(settings->drafts_for->scratch_bytes, own + inputs + drafter->scratch_bytes);
}

uint64_t lt_draft_step_bytes(const lt_model *drafter) {
    const lt_model_settings *settings = &drafter->settings;
    uint64_t pass = drafter->weight_bytes - drafter->sparse_bytes,
             guesses = (uint64_t)settings->drafting.tokens;
    if (!lt_layout_is_last_stage(settings->layout))
        return pass;
    if (settings->role != LT_OWN_DRAFTER && !drafter->own_head)
        pass += lt_weight_bytes(settings->drafts_for->head) + lt_scale_bytes(settings->drafts_for->head);
    return pass + (guesses - 1) * (is_dspark(drafter) ? lt_weight_bytes(drafter->dspark.markov_head) : pass);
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

/* For the first pass. */
static lt_prepare_draft_args preparation(const lt_model *drafter, lt_exec *exec, const lt_forward *forward,
                                         const lt_draft_step *step) {
    return (lt_prepare_draft_args){.sequences = step->sequences,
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
                                   .inputs = take_inputs(exec, step->sequences * pass_length(drafter))};
}

/* The step, with the tokens that `prepare` gives each planned sequence. */
static lt_forward pass_of(lt_forward forward, const lt_draft_step *step,
                          const lt_prepare_draft_args *prepare) {
    const lt_draft_inputs *inputs = &prepare->inputs;
    lt_attention_batch *batch = &forward.attention.batch;
    batch->max_queries = 1 + prepare->block.masks;
    forward.sample.count = batch->sequences = prepare->sequences;
    forward.tokens = batch->tokens = batch->sequences * batch->max_queries;
    forward.ids = inputs->ids;
    forward.positions = inputs->positions;
    forward.resume_slots = inputs->resume_slots;
    forward.save_slots = inputs->save_slots;
    forward.previous_rows = inputs->hidden_rows;
    forward.attention.slots = inputs->slots;
    forward.draw_tokens = step->counting;
    batch->query_starts = inputs->query_starts;
    batch->lengths = inputs->lengths;
    batch->visible = inputs->visible;
    batch->seats = inputs->seats;
    forward.sample.draws = inputs->draws;
    forward.sample.greedy = !forward.draft_masses.data;
    forward.host_draws = NULL;
    return forward;
}

/* Makes the pass draw guess number `guess`, for the planned sequences from `first` on. */
static void aim_draws(const lt_model *drafter, lt_forward *pass, const lt_draft_step *step, int guess,
                      int first) {
    lt_rows masses = pass->draft_masses;
    pass->sample.draft = guess + 1;
    pass->sample.results = step->guesses + (int64_t)guess * step->sequences + first;
    if (masses.data)
        pass->sample.masses =
            (lt_rows){lt_row(masses, guess), LT_F32, drafter->settings.drafting.tokens * masses.stride};
}

static void guess_one_by_one(const lt_model *drafter, lt_exec exec, const lt_forward *forward,
                             const lt_draft_step *step) {
    lt_prepare_draft_args prepare = preparation(drafter, &exec, forward, step);
    lt_forward pass = pass_of(*forward, step, &prepare);
    pass.previous = forward->hidden;
    pass.hidden = lt_take_rows(&exec, step->sequences, hidden_width(drafter), LT_F32);
    for (; prepare.pass < drafter->settings.drafting.tokens; prepare.pass++) {
        aim_draws(drafter, &pass, step, prepare.pass, 0);
        forward->kernels->prepare_draft(exec, &prepare);
        lt_model_run(drafter, exec, pass);
        prepare.guesses = pass.sample.results;
        pass.previous = pass.hidden;
    }
}

/* Draws from left to right, since each guess biases the next. `hidden` has the blocks of the sequences of
 * `prepare`, which are the planned ones from `first` on. */
static void draw_blocks(const lt_model *drafter, lt_exec exec, const lt_forward *forward,
                        const lt_draft_step *step, lt_prepare_draft_args prepare, int first, lt_rows hidden) {
    int length = pass_length(drafter), drafts = drafter->settings.drafting.tokens;
    lt_forward pass = pass_of(*forward, step, &prepare);
    lt_rows logits = lt_model_logits(drafter, &pass, &exec, prepare.sequences * length, hidden);
    for (; prepare.pass < drafts; prepare.pass++) {
        aim_draws(drafter, &pass, step, prepare.pass, first);
        pass.sample.logits =
            (lt_rows){lt_row(logits, length - drafts + prepare.pass), LT_F32, length * logits.stride};
        forward->kernels->prepare_draft(exec, &prepare);
        lt_add_markov_bias(drafter, &pass, exec, pass.sample.logits);
        forward->kernels->sample(exec, &pass.sample);
        prepare.guesses = pass.sample.results;
    }
}

static void guess_blocks(const lt_model *drafter, lt_exec exec, const lt_forward *forward,
                         const lt_draft_step *step) {
    const lt_dspark_spec *spec = &drafter->spec.dspark;
    int length = pass_length(drafter), at_once = lt_logits_at_once(drafter) / length;
    lt_prepare_draft_args singles = preparation(drafter, &exec, forward, step), blocks = singles;
    blocks.block = (lt_draft_block){length - 1, spec->mask_token, spec->causal};
    lt_forward pass = pass_of(*forward, step, &blocks);
    pass.hidden = lt_take_rows(&exec, pass.tokens, drafter->spec.hidden, drafter->settings.target.dtype);
    pass.sample.count = 0;
    forward->kernels->prepare_draft(exec, &blocks);
    lt_model_run(drafter, exec, pass);
    for (int first = 0; first < step->sequences; first += at_once) {
        singles.sequences = LT_MIN(at_once, step->sequences - first);
        singles.plans = step->plans + first;
        draw_blocks(drafter, exec, forward, step, singles, first,
                    lt_rows_at(pass.hidden, (int64_t)first * length, 0));
    }
}

void lt_run_and_draft(const lt_model *drafter, lt_exec exec, lt_forward forward, const lt_draft_step *step) {
    forward.hidden = lt_take_rows(&exec, forward.tokens, hidden_width(drafter), LT_F32);
    lt_model_run(drafter->settings.drafts_for, exec, forward);

    forward.dspark = NULL;
    forward.attention.backend = step->backend;
    forward.attention.limits = drafter->attention_limits;
    if (drafter->settings.role != LT_MTP_LAYER) /* its experts are of another size */
        forward.experts_read = NULL;
    if (is_dspark(drafter))
        lt_observe_context(drafter, exec, forward);
    else
        observe(drafter, exec, forward, step);
    if (step->sequences)
        (is_dspark(drafter) ? guess_blocks : guess_one_by_one)(drafter, exec, &forward, step);
}
