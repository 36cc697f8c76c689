#include "worker/inputs.h"

lt_input_counts lt_input_counts_of(const lt_step *step) {
    return (lt_input_counts){.tokens = step->tokens.count,
                             .sequences = step->sequences.count,
                             .samples = step->samples.count,
                             .lookup_tokens = step->lookup_tokens.count};
}

lt_input_counts lt_largest_input_counts(const lt_step_limits *limits) {
    return (lt_input_counts){.tokens = (size_t)limits->tokens,
                             .sequences = (size_t)limits->batch_slots,
                             .samples = (size_t)limits->tokens,
                             .lookup_tokens = (size_t)limits->batch_slots * (size_t)(1 + 2 * limits->drafts)};
}

lt_inputs lt_inputs_take(lt_workspace *workspace, lt_input_counts counts) {
    lt_inputs inputs;
    LT_WORKSPACE_ARRAY(workspace, inputs.ids, counts.tokens);
    LT_WORKSPACE_ARRAY(workspace, inputs.save_slots, counts.tokens);
    LT_WORKSPACE_ARRAY(workspace, inputs.sequences, counts.sequences);
    LT_WORKSPACE_ARRAY(workspace, inputs.plans, counts.sequences);
    LT_WORKSPACE_ARRAY(workspace, inputs.sample_tokens, counts.samples);
    LT_WORKSPACE_ARRAY(workspace, inputs.samples, counts.samples);
    LT_WORKSPACE_ARRAY(workspace, inputs.query_starts, counts.sequences + 1);
    LT_WORKSPACE_ARRAY(workspace, inputs.lengths, counts.sequences);
    LT_WORKSPACE_ARRAY(workspace, inputs.batch_slots, counts.sequences);
    inputs.prefixes = lt_prefix_arrays_take(workspace, counts.tokens, counts.sequences);
    LT_WORKSPACE_ARRAY(workspace, inputs.lookup_tokens, counts.lookup_tokens);
    return inputs;
}

size_t lt_inputs_bytes(lt_input_counts counts) {
    lt_workspace workspace = {0};
    lt_inputs_take(&workspace, counts);
    return workspace.bytes;
}

static void write_sequences(const lt_inputs *inputs, const lt_step *step) {
    inputs->query_starts[0] = 0;
    for (size_t s = 0; s < step->sequences.count; s++) {
        const lt_step_sequence *sequence = &step->sequences.items[s];
        inputs->sequences[s] = *sequence;
        inputs->query_starts[s + 1] = sequence->first_token + sequence->count;
        inputs->lengths[s] = LT_MIN(sequence->start + sequence->count, sequence->limit);
        inputs->batch_slots[s] = sequence->batch_slot;
    }
    for (size_t i = 0; i < step->lookup_tokens.count; i++)
        inputs->lookup_tokens[i] = step->lookup_tokens.items[i];
}

void lt_inputs_write(const lt_inputs *inputs, const lt_step *step) {
    write_sequences(inputs, step);
    for (size_t t = 0; t < step->tokens.count; t++) {
        inputs->ids[t] = step->tokens.items[t];
        inputs->save_slots[t] = -1;
    }
    for (size_t i = 0; i < step->cache.saves.count; i++)
        inputs->save_slots[step->cache.saves.items[i].token] = step->cache.saves.items[i].slot;
    for (size_t i = 0; i < step->samples.count; i++) {
        inputs->sample_tokens[i] = step->samples.items[i].token;
        inputs->samples[i] = step->samples.items[i].sample;
    }
    for (size_t i = 0; i < step->plans.count; i++)
        inputs->plans[i] = step->plans.items[i];
}
