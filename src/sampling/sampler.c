#include "sampling/sampler.h"

lt_sampler lt_sampler_take(lt_workspace *workspace, const lt_model *model,
                           const lt_verification *verification) {
    int batch_slots = model->settings.max_sequences, drafts = verification->tokens;
    size_t most_masks = (size_t)LT_MIN(batch_slots * (1 + drafts), model->settings.max_tokens);
    lt_sampler sampler = {.vocab = model->vocab, .verification = *verification};
    LT_WORKSPACE_ARRAY(workspace, sampler.settings, batch_slots);
    LT_WORKSPACE_ARRAY(workspace, sampler.counts, (int64_t)batch_slots * model->vocab);
    LT_WORKSPACE_ARRAY(workspace, sampler.latest, batch_slots);
    LT_WORKSPACE_ARRAY(workspace, sampler.masks, most_masks * lt_bit_words(model->vocab));
    if (verification->at_random && lt_layout_is_last_stage(model->settings.layout))
        sampler.draft_probs =
            (lt_rows){lt_workspace_take(workspace, lt_rows_bytes(batch_slots * drafts, model->vocab, LT_F32)),
                      LT_F32, lt_round_up(model->vocab, 8)};
    return sampler;
}

size_t lt_sampler_scratch(const lt_sampler *sampler, const lt_model *model) {
    int count = lt_logits_at_once(model);
    size_t probs = sampler->verification.at_random ? lt_rows_bytes(count, sampler->vocab, LT_F32) : 0;
    return lt_logits_scratch(model, probs + lt_sample_scratch(model->settings.target, count, sampler->vocab));
}

void lt_count_history(const lt_sampler *sampler, const int32_t *tokens, int count, int prompt_count,
                      uint16_t *counts) {
    memset(counts, 0, (size_t)sampler->vocab * sizeof *counts);
    for (int i = 0; i < count; i++)
        counts[tokens[i]] =
            i < prompt_count ? counts[tokens[i]] | LT_COUNT_IN_PROMPT : lt_count_once_more(counts[tokens[i]]);
}

static lt_sample_args sample_args(const lt_sampler *sampler, const lt_sample_batch *batch, int first,
                                  int count, lt_rows logits) {
    return (lt_sample_args){.count = count,
                            .vocab = sampler->vocab,
                            .logits = logits,
                            .samples = batch->requests + first,
                            .settings = sampler->settings,
                            .counts = sampler->counts,
                            .latest = sampler->latest,
                            .results = batch->results + first,
                            .masks = sampler->masks};
}

static void verify(const lt_sampler *sampler, const lt_kernels *kernels, lt_exec exec,
                   lt_sample_args sample) {
    const lt_verification *verification = &sampler->verification;
    lt_verify_args args = {.sampled = sample,
                           .draft_probs = sampler->draft_probs,
                           .drafts = verification->tokens,
                           .by_block = verification->by_block,
                           .synthetic = verification->synthetic};
    memcpy(args.acceptance, verification->acceptance, sizeof args.acceptance);
    kernels->verify(exec, &args);
}

void lt_sample_step(const lt_sampler *sampler, const lt_model *model, const lt_runtime *runtime, lt_exec exec,
                    lt_final_states states, const lt_sample_batch *batch) {
    for (int first = 0, end, copied = 0; first < batch->count; first = end) {
        end = LT_MIN(first + lt_logits_at_once(model), batch->count);
        if (batch->host_requests && end < batch->count) /* a run of draft tokens stays in one piece */
            end -= batch->host_requests[end].drafted;
        lt_exec rest = exec;
        lt_sample_args sample = sample_args(sampler, batch, first, end - first, (lt_rows){0});
        bool needs_probs = batch->host_requests && sampler->verification.at_random;
        if (needs_probs || batch->copied_count ||
            !lt_model_sample_screened(model, runtime, rest, states, first, &sample)) {
            sample.logits = lt_model_logits(model, runtime, &rest, states, first, sample.count);
            for (; copied < batch->copied_count && batch->copied_rows[copied] < end; copied++)
                exec.device->ops->copy(exec.device, batch->copies + (int64_t)copied * sampler->vocab,
                                       lt_row(sample.logits, batch->copied_rows[copied] - first),
                                       (size_t)sampler->vocab * sizeof *batch->copies);
            if (needs_probs)
                sample.probs = lt_take_rows(&rest, sample.count, sample.vocab, LT_F32);
            runtime->kernels->sample(rest, &sample);
        }
        if (batch->host_requests)
            verify(sampler, runtime->kernels, rest, sample);
    }
}

void lt_sample_draft_tokens(const lt_sampler *sampler, const lt_runtime *runtime, lt_exec exec,
                            lt_rows logits, const lt_sample_batch *batch, int index) {
    lt_rows probs = sampler->draft_probs;
    lt_sample_args sample = sample_args(sampler, batch, 0, batch->count, logits);
    sample.draft = index + 1;
    sample.greedy = !probs.data;
    if (probs.data)
        sample.probs = (lt_rows){lt_row(probs, index), LT_F32, sampler->verification.tokens * probs.stride};
    runtime->kernels->sample(exec, &sample);
}
