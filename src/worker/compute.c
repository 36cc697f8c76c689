#include "worker/compute.h"

#include "kernels/key_splits.h"
#include "kernels/profile.h"

static int max_queries(const lt_step *step) {
    return step->sequences.items[step->sequences.count - 1].count;
}

static int fewest_draft_tokens(const lt_step *step) {
    int fewest = LT_MAX_DRAFTS;
    for (size_t s = 0; s < step->sequences.count; s++)
        fewest = LT_MIN(fewest, step->sequences.items[s].draft_tokens);
    return fewest;
}

static bool has_draft_tokens(const lt_step *step) {
    for (size_t s = 0; s < step->sequences.count; s++)
        if (step->sequences.items[s].draft_tokens)
            return true;
    return false;
}

static bool is_decode(const lt_step *step) {
    for (size_t s = 0; s < step->sequences.count; s++)
        if (step->sequences.items[s].count != 1 + step->sequences.items[s].draft_tokens)
            return false;
    return true;
}

static bool has_short_prefill(const lt_step *step) {
    for (size_t s = 0; s < step->sequences.count; s++)
        if (step->sequences.items[s].skipping || step->sequences.items[s].late_start)
            return true;
    return false;
}

/* An upper bound, where a sequence continues a step in flight. */
static int longest_context(const lt_step_work *work) {
    int longest = 0;
    for (size_t s = 0; s < work->step->sequences.count; s++)
        longest = LT_MAX(longest, work->host.lengths[s]);
    return longest;
}

static bool selects_all(const lt_step_work *work) {
    return longest_context(work) <= work->dense_length;
}

static bool drafter_selects_all(const lt_step_work *work) {
    return longest_context(work) + work->step->drafts <= work->drafter_dense_length;
}

static int key_splits(const lt_step_work *work) {
    const lt_attention_limits *limits = &work->config->model->attention_limits;
    int longest = longest_context(work);
    return limits->target.batch_invariant ? lt_key_split_count(lt_shard_length(limits->shard, longest)) : 0;
}

static lt_prepare_batch_args batch_inputs(const lt_step_work *work) {
    const lt_worker_memory *memory = work->memory;
    const lt_step *step = work->step;
    lt_inputs inputs = lt_inputs_take(&(lt_workspace){memory->inputs}, lt_input_counts_of(step));
    lt_prepare_batch_args args = {.sequences = (int)step->sequences.count,
                                  .tokens = (int)step->tokens.count,
                                  .step = {.sequence_count = (int)step->sequences.count,
                                           .plan_count = (int)step->plans.count,
                                           .drafts = step->drafts,
                                           .sequences = inputs.sequences,
                                           .plans = inputs.plans,
                                           .lookup_tokens = inputs.lookup_tokens,
                                           .samples = inputs.samples,
                                           .sample_tokens = inputs.sample_tokens,
                                           .save_slots = inputs.save_slots,
                                           .results = memory->result->samples,
                                           .draft_results = memory->result->samples + step->samples.count,
                                           .progress = memory->progress,
                                           .latest = memory->sampler.latest},
                                  .tables = memory->caches.tables,
                                  .hidden_slots = memory->hidden_slot_count,
                                  .to = memory->batch};
    args.to.ids = inputs.ids;
    args.to.save_slots = inputs.save_slots;
    return args;
}

/* Queues the making of the late layers' batch: the leading tokens of the whole one. */
static lt_batch prepare_late_batch(const lt_step_work *work, lt_exec exec, lt_prepare_batch_args inputs,
                                   lt_batch batch) {
    const lt_step_sequence *last = &work->step->sequences.items[batch.sequences - 1];
    inputs.late = true;
    inputs.tokens = batch.tokens -= last->skipping;
    inputs.sequences = batch.sequences -= last->skipping == last->count;
    inputs.to = work->memory->late_batch;
    inputs.to.ids = batch.arrays.ids;
    inputs.to.save_slots = batch.arrays.save_slots;
    batch.arrays = inputs.to;
    batch.host_query_starts = NULL;
    batch.prefixes = (lt_shared_prefixes){0};
    if (batch.tokens)
        work->runtime->kernels->prepare_batch(exec, &inputs);
    return batch;
}

static void queue_drafter(const lt_step_work *work, lt_exec exec, const lt_prepare_batch_args *inputs,
                          const lt_batch *batch, lt_rows target_states) {
    const lt_drafter *drafter = work->config->drafter;
    const lt_worker_memory *memory = work->memory;
    lt_runtime runtime = *work->runtime;
    if (drafter->method->has_checkpoint) /* its experts are of another size */
        runtime.experts_read = NULL;
    lt_draft_step step = {.runtime = &runtime,
                          .sampler = &memory->sampler,
                          .caches = &memory->caches,
                          .batch = batch,
                          .inputs = inputs,
                          .target_states = target_states,
                          .hidden_slots = memory->hidden_slots,
                          .selects_all = drafter_selects_all(work)};
    drafter->method->observe(drafter, exec, &step);
    if (inputs->step.plan_count)
        drafter->method->propose(drafter, exec, &step);
    runtime.kernels->record_progress(exec, &inputs->step);
}

void lt_queue_step(const lt_step_work *work, int parts) {
    const lt_worker_config *config = work->config;
    const lt_worker_memory *memory = work->memory;
    const lt_model *model = config->model;
    lt_prepare_batch_args inputs = batch_inputs(work);
    lt_batch batch = {.tokens = inputs.tokens,
                      .sequences = inputs.sequences,
                      .max_queries = max_queries(work->step),
                      .arrays = inputs.to,
                      .host_query_starts = work->host.query_starts,
                      .host_lengths = work->host.lengths,
                      .host_batch_slots = work->host.batch_slots,
                      .prefixes = work->prefixes,
                      .key_splits = key_splits(work),
                      .likely_length = lt_likely_length(longest_context(work))};

    lt_batch late_batch;
    lt_exec drafters = memory->exec;
    lt_rows target_states = lt_take_rows(&drafters, batch.tokens, lt_target_state_width(config), LT_F32);
    lt_wanted_outputs wanted = {.sample_count = (int)work->step->samples.count,
                                .sample_tokens = inputs.step.sample_tokens,
                                .aux = config->drafter ? config->drafter->needs.aux : NULL};
    *(wanted.aux ? &wanted.aux_output : &wanted.hidden) = target_states;
    lt_exec exec = drafters;
    lt_activations activations = lt_activations_take(model, &exec, batch.tokens);
    activations.selects_all = selects_all(work);

    if (parts & LT_STEP_LAYERS) {
        lt_profile_begin_step(exec.profile, is_decode(work->step));
        work->runtime->kernels->prepare_batch(exec, &inputs);
        if (has_short_prefill(work->step)) {
            late_batch = prepare_late_batch(work, exec, inputs, batch);
            wanted.late_batch = &late_batch;
        }
        lt_model_forward(model, work->runtime, exec, &batch, &memory->caches, &activations, &wanted);
    }
    if (!(parts & LT_STEP_SAMPLING) || !lt_layout_is_last_stage(model->settings.layout))
        return;
    lt_sample_batch samples = {.count = wanted.sample_count,
                               .requests = inputs.step.samples,
                               .host_requests = has_draft_tokens(work->step) ? work->host.samples : NULL,
                               .results = inputs.step.results,
                               .copied_rows = work->step->logit_rows.items,
                               .copied_count = (int)work->step->logit_rows.count,
                               .copies = (float *)(inputs.step.results + lt_step_result_count(work->step))};
    lt_sample_step(&memory->sampler, model, work->runtime, exec,
                   lt_model_final_states(model, &batch, &activations, &wanted), &samples);
    batch.prefixes = (lt_shared_prefixes){0}; /* a drafter's layers may see other positions */
    if (config->drafter)
        queue_drafter(work, drafters, &inputs, &batch, target_states);
}

bool lt_step_graph_key(const lt_step_work *work, int parts, lt_graph_key *key) {
    const lt_step *step = work->step;
    *key = (lt_graph_key){.parts = parts,
                          .tokens = (int32_t)step->tokens.count,
                          .sequences = (int32_t)step->sequences.count,
                          .max_queries = max_queries(step),
                          .samples = (int32_t)step->samples.count,
                          .plans = (int32_t)step->plans.count,
                          .shares_prefixes = work->prefixes.tokens > 0,
                          .key_splits = key_splits(work),
                          .likely_length = lt_likely_length(longest_context(work)),
                          .likely_tail = work->prefixes.likely_tail,
                          .drafts = step->drafts,
                          .selects_all = selects_all(work),
                          .drafter_selects_all = drafter_selects_all(work)};
    if (!is_decode(step) || has_short_prefill(step) || step->logit_rows.count)
        return false;
    /* Tiles of logits are cut between sequences. If those have different numbers of draft tokens, the cuts
     * are not fixed by the key, so all logits must fit in one tile. */
    bool alike = fewest_draft_tokens(step) == key->max_queries - 1;
    return !work->memory->caches.restored &&
           (alike || key->samples <= lt_logits_at_once(work->config->model));
}
