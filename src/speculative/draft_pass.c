#include "speculative/draft_pass.h"

lt_draft_pass lt_draft_pass_take(const lt_draft_step *step, lt_exec *exec, int first, int count,
                                 lt_draft_block block) {
    int length = 1 + block.masks;
    lt_workspace workspace = {exec->scratch};
    lt_batch_arrays arrays =
        lt_batch_arrays_take(&workspace, count * length, count, step->caches->tables.group_count);
    lt_scratch_take(exec, workspace.bytes);
    return (lt_draft_pass){.inputs = {.sequences = count,
                                      .tokens = count * length,
                                      .step = step->inputs->step,
                                      .tables = step->inputs->tables,
                                      .drafts = true,
                                      .first_plan = first,
                                      .block = block,
                                      .to = arrays},
                           .batch = {.tokens = count * length,
                                     .sequences = count,
                                     .max_queries = length,
                                     .arrays = arrays,
                                     .key_splits = step->batch->key_splits,
                                     .likely_length = step->batch->likely_length}};
}

/* The number of entries bounds the number of page tables. */
size_t lt_draft_pass_scratch(const lt_model *model, int tokens) {
    lt_workspace workspace = {0};
    lt_batch_arrays_take(&workspace, tokens, model->settings.max_sequences,
                         1 + (int)model->registry.entries.count);
    return workspace.bytes;
}

void lt_draft_pass_prepare(const lt_draft_step *step, lt_exec exec, const lt_draft_pass *pass) {
    step->runtime->kernels->prepare_batch(exec, &pass->inputs);
}

void lt_draft_pass_sample(const lt_draft_step *step, lt_exec exec, const lt_draft_pass *pass,
                          lt_rows logits) {
    const lt_prepare_batch_args *inputs = &pass->inputs;
    int64_t first_result = (int64_t)inputs->pass * inputs->step.plan_count + inputs->first_plan;
    lt_sample_batch batch = {.count = inputs->sequences,
                             .requests = inputs->to.draft_samples,
                             .results = inputs->step.draft_results + first_result};
    lt_sample_draft_tokens(step->sampler, step->runtime, exec, logits, &batch, inputs->pass);
}
