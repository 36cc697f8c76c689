#include "speculative/sequential.h"

#include "speculative/draft_pass.h"

static const char HIDDEN_VECTOR[] = "hidden vector";

void lt_register_hidden_vector(const lt_builder *builder) {
    if (!lt_registry_can_step_back(&builder->model->registry))
        lt_register_cache(builder, (lt_cache_entry){.name = HIDDEN_VECTOR,
                                                    .kind = LT_CACHE_STATE,
                                                    .dtype = LT_F32,
                                                    .elements = lt_hidden_width(builder->spec)});
}

/* The registry entry of the model's hidden vector, or -1. It is the first entry that the model adds. */
static int hidden_entry(const lt_model *model) {
    size_t first = model->settings.follows->registry.entries.count;
    return model->registry.entries.items[first].name == HIDDEN_VECTOR ? (int)first : -1;
}

/* The models' hidden vectors lie side by side, this far apart. */
static int pitch_of(const lt_model *model) {
    return (int)lt_round_up(lt_hidden_width(&model->spec), LT_STATE_GRAIN / sizeof(float));
}

static bool has_recurrent_entry(const lt_model *model) {
    const lt_registry *registry = &model->registry;
    for (size_t i = model->settings.follows->registry.entries.count; i < registry->entries.count; i++)
        if (registry->entries.items[i].kind == LT_CACHE_STATE && (int)i != hidden_entry(model))
            return true;
    return false;
}

static bool is_shifted(const lt_drafter *drafter) {
    return drafter->needs.state_width > 0;
}

void lt_describe_sequential(lt_drafter *drafter, bool shifted, bool own_head) {
    const lt_model *last = lt_drafter_last_model(drafter);
    const lt_model_settings *settings = &last->settings;
    lt_drafter_needs *needs = &drafter->needs;
    int count = drafter->model_count, rows = lt_logits_at_once(last);
    needs->state_width = shifted ? count * pitch_of(last) : 0;
    needs->recurs = has_recurrent_entry(last);
    if (shifted && hidden_entry(last) < 0) {
        needs->kept_width = needs->state_width;
        needs->repeated_tokens = count;
    }
    size_t expanded = last->head_vocab < last->vocab ? lt_rows_bytes(rows, last->vocab, LT_F32) : 0;
    size_t most = lt_logits_scratch(last, expanded + lt_sample_scratch(settings->target, rows, last->vocab));
    for (int j = 0; j < count; j++) {
        most = LT_MAX(most, lt_forward_scratch(drafter->models[j]));
        bool repeats = j == count - 1 && lt_layout_is_last_stage(settings->layout);
        int passes = repeats ? settings->proposed_tokens - j : 1;
        needs->step_bytes += (uint64_t)passes * lt_draft_pass_bytes(drafter->models[j], own_head);
    }
    size_t observing =
        lt_rows_bytes(settings->max_tokens, shifted ? lt_hidden_width(&last->spec) : 0, LT_F32);
    size_t proposing = lt_rows_bytes(settings->max_sequences, needs->state_width, LT_F32) +
                       lt_draft_pass_scratch(last, settings->max_sequences);
    needs->scratch_bytes = lt_activations_bytes(last) + LT_MAX(observing, proposing) + most;
}

/* Model j's part of rows that have the hidden vectors for all models. */
static lt_rows part_of(const lt_drafter *drafter, lt_rows rows, int j) {
    return is_shifted(drafter) ? lt_rows_at(rows, 0, (int64_t)j * pitch_of(drafter->models[0]))
                               : (lt_rows){0};
}

/* Gives each of the step's tokens the hidden vector of the token before, for model j. */
static lt_rows shift_hidden(const lt_drafter *drafter, lt_exec *exec, const lt_draft_step *step, int j) {
    const lt_model *model = drafter->models[j];
    const lt_batch *batch = step->batch;
    lt_paged_states kept = step->hidden_slots;
    kept.offset = (uint32_t)(j * pitch_of(model)) * sizeof(float);
    int entry = hidden_entry(model);
    if (entry >= 0) {
        kept = lt_view_states(step->caches, entry);
        lt_view_await(step->caches, exec->device, entry);
    }
    lt_rows shifted = lt_take_rows(exec, batch->tokens, lt_hidden_width(&model->spec), LT_F32);
    step->runtime->kernels->shift_hidden(
        *exec, &(lt_shift_hidden_args){.tokens = batch->tokens,
                                       .width = lt_hidden_width(&model->spec),
                                       .hidden = part_of(drafter, step->target_states, j),
                                       .shifted = shifted,
                                       .from = batch->arrays.hidden_from,
                                       .to = batch->arrays.hidden_to,
                                       .states = kept});
    return shifted;
}

/* The last model only fills its caches. Any other runs in full, since the next needs its hidden vectors. */
static void observe_with(const lt_drafter *drafter, lt_exec exec, const lt_draft_step *step, int j) {
    const lt_model *model = drafter->models[j];
    lt_activations activations = lt_activations_take(model, &exec, step->batch->tokens);
    activations.selects_all = step->selects_all;
    lt_wanted_outputs wanted = {.caches_only = j == drafter->model_count - 1};
    if (is_shifted(drafter))
        activations.previous = shift_hidden(drafter, &exec, step, j);
    if (!wanted.caches_only) {
        lt_prepare_batch_args inputs = *step->inputs;
        inputs.first_visible = j + 1;
        step->runtime->kernels->prepare_batch(exec, &inputs);
        wanted.hidden = part_of(drafter, step->target_states, j + 1);
    }
    lt_model_forward(model, step->runtime, exec, step->batch, step->caches, &activations, &wanted);
}

void lt_observe_sequential(const lt_drafter *drafter, lt_exec exec, const lt_draft_step *step) {
    for (int j = 0; j < drafter->model_count; j++)
        observe_with(drafter, exec, step, j);
}

/* The state of one step's draft passes. */
typedef struct proposal {
    const lt_drafter *drafter;
    const lt_draft_step *step;
    lt_sequential_style style;
    lt_draft_pass pass;
    lt_activations activations;
    lt_rows hidden; /* of each model's latest pass */
} proposal;

static void run_model(proposal *p, lt_exec exec, int j, bool caches_only) {
    const lt_drafter *drafter = p->drafter;
    const lt_model *model = drafter->models[j];
    int pass = p->pass.inputs.pass;
    bool repeats = pass > j;
    p->pass.inputs.first_visible = is_shifted(drafter) ? j + 1 : 0;
    lt_draft_pass_prepare(p->step, exec, &p->pass);
    p->activations.previous =
        pass ? part_of(drafter, p->hidden, repeats ? j : j - 1) : part_of(drafter, p->step->target_states, j);
    p->activations.previous_rows = p->pass.batch.arrays.hidden_rows;
    p->activations.keeps_selection = repeats && is_shifted(drafter) && model->spec.mtp.shares_selection;
    lt_wanted_outputs wanted = {.caches_only = caches_only, .before_norm = p->style.hands_on_before_norm};
    if (!caches_only && pass + 1 < p->step->inputs->step.drafts)
        wanted.hidden = part_of(drafter, p->hidden, j);
    lt_model_forward(model, p->step->runtime, exec, &p->pass.batch, p->step->caches, &p->activations,
                     &wanted);
}

static void sample_some(const proposal *p, lt_exec exec, const lt_model *model, int first, int count) {
    const lt_runtime *runtime = p->step->runtime;
    lt_final_states states = {.rows = p->activations.input, .norm = model->final_norm};
    lt_rows logits = lt_model_logits(model, runtime, &exec, states, first, count);
    if (p->style.head_rows) {
        lt_rows all = lt_take_rows(&exec, count, model->vocab, LT_F32);
        runtime->kernels->expand_logits(exec, &(lt_expand_logits_args){.tokens = count,
                                                                       .vocab = model->vocab,
                                                                       .input = logits,
                                                                       .output = all,
                                                                       .rows = p->style.head_rows});
        logits = all;
    }
    lt_draft_pass some = p->pass;
    some.inputs.first_plan = first;
    some.inputs.sequences = count;
    some.inputs.to.draft_samples += first;
    lt_draft_pass_sample(p->step, exec, &some, logits);
}

/* A model that makes a later draft token attends to this pass's token, so it runs now too. It goes first,
 * since it reads the hidden vector that the model before it is about to replace. */
void lt_propose_in_style(const lt_drafter *drafter, lt_exec exec, const lt_draft_step *step,
                         lt_sequential_style style) {
    int sequences = step->inputs->step.plan_count, drafts = step->inputs->step.drafts;
    int top = LT_MIN(drafter->model_count, drafts) - 1, at_once = lt_logits_at_once(drafter->models[0]);
    proposal p = {.drafter = drafter, .step = step, .style = style};
    p.pass = lt_draft_pass_take(step, &exec, 0, sequences, (lt_draft_block){0});
    p.activations = lt_activations_take(drafter->models[0], &exec, sequences);
    /* A selection that later passes keep leaves out their own tokens, however short the context. */
    p.activations.selects_all = step->selects_all && !drafter->models[0]->spec.mtp.shares_selection;
    p.hidden =
        lt_take_rows(&exec, sequences,
                     is_shifted(drafter) ? drafter->model_count * pitch_of(drafter->models[0]) : 0, LT_F32);
    for (; p.pass.inputs.pass < drafts; p.pass.inputs.pass++) {
        int own = LT_MIN(p.pass.inputs.pass, top);
        for (int j = top; j >= own; j--)
            run_model(&p, exec, j, j == top && j > own);
        for (int first = 0; first < sequences; first += at_once)
            sample_some(&p, exec, drafter->models[own], first, LT_MIN(at_once, sequences - first));
    }
}

void lt_propose_sequential(const lt_drafter *drafter, lt_exec exec, const lt_draft_step *step) {
    lt_propose_in_style(drafter, exec, step, (lt_sequential_style){0});
}
