#include "engine/inputs.h"

/* With `block` NULL it only counts. */
static size_t lay_out(char *block, const lt_geometry *geometry, size_t tokens, size_t sequences, size_t draws,
                      lt_inputs *inputs) {
    size_t bytes = 0;
#define PLACE(name, count)                                 \
    inputs->name = block ? (void *)(block + bytes) : NULL; \
    bytes += lt_device_align((count) * sizeof *inputs->name)
    PLACE(ids, tokens);
    PLACE(positions, tokens);
    PLACE(slots, (size_t)lt_group_count(geometry) * tokens);
    PLACE(save_slots, tokens);
    PLACE(hidden_from, tokens);
    PLACE(hidden_to, tokens);
    PLACE(visible, tokens);
    PLACE(own_visible, tokens);
    PLACE(query_starts, sequences + 1);
    PLACE(lengths, sequences);
    PLACE(own_lengths, sequences);
    PLACE(seats, sequences);
    PLACE(resume_slots, sequences);
    PLACE(plans, sequences);
    PLACE(draw_tokens, draws);
    PLACE(draws, draws);
    return bytes;
}

size_t lt_inputs_bytes(const lt_geometry *geometry, size_t tokens, size_t sequences, size_t draws) {
    return lay_out(NULL, geometry, tokens, sequences, draws, &(lt_inputs){0});
}

lt_inputs lt_inputs_at(void *block, const lt_geometry *geometry, const lt_step *step) {
    lt_inputs inputs;
    lay_out(block, geometry, step->tokens.count, step->sequences.count, step->draws.count, &inputs);
    return inputs;
}

static void write_slots(int32_t *slots, const lt_step_sequence *sequence, int group,
                        const lt_inputs_context *context) {
    const int32_t *pages = context->page_tables + lt_page_table_at(context->limits, group, sequence->seat);
    int size = lt_group_page_size(context->geometry, group);
    for (int i = 0; i < sequence->count; i++) {
        int row = i == 0 && sequence->repeats ? -1 : lt_shard_row(context->shard, sequence->start + i);
        slots[i] = row < 0 ? -1 : pages[row / size] * size + row % size;
    }
}

static void write_sequence(const lt_inputs *to, const lt_step_sequence *sequence, int first,
                           const lt_inputs_context *context) {
    for (int i = 0, t = first; i < sequence->count; i++, t++) {
        int position = sequence->start + i;
        to->positions[t] = position;
        to->save_slots[t] = -1;
        to->visible[t] = (lt_visible){0, position + 1};
        to->own_visible[t] = (lt_visible){0, lt_shard_length(context->shard, position + 1)};
    }
}

/* The next step may start after any of the guesses, or before them. */
static void write_hidden_slots(const lt_inputs *to, const lt_step_sequence *sequence, int first, int ring) {
    for (int i = 0; i < sequence->count; i++) {
        bool may_be_last = i >= sequence->count - 1 - sequence->guesses;
        to->hidden_from[first + i] = LT_FROM_PREVIOUS_TOKEN;
        to->hidden_to[first + i] = !ring         ? to->save_slots[first + i]
                                   : may_be_last ? sequence->seat * ring + (sequence->start + i) % ring
                                                 : LT_NO_SLOT;
    }
    bool follows = sequence->start > 0 && !sequence->repeats;
    to->hidden_from[first] = !follows ? LT_NO_SLOT
                             : ring   ? sequence->seat * ring + (sequence->start - 1) % ring
                                      : sequence->resume_slot;
}

void lt_inputs_write(const lt_inputs *inputs, const lt_step *step, const lt_inputs_context *context) {
    inputs->query_starts[0] = 0;
    for (size_t s = 0; s < step->sequences.count; s++) {
        const lt_step_sequence *sequence = &step->sequences.items[s];
        inputs->query_starts[s + 1] = inputs->query_starts[s] + sequence->count;
        inputs->lengths[s] = sequence->start + sequence->count;
        inputs->own_lengths[s] = lt_shard_length(context->shard, inputs->lengths[s]);
        inputs->seats[s] = sequence->seat;
        inputs->resume_slots[s] = sequence->resume_slot;
        write_sequence(inputs, sequence, inputs->query_starts[s], context);
        for (int group = 0; group < lt_group_count(context->geometry); group++)
            write_slots(inputs->slots + (size_t)group * step->tokens.count + inputs->query_starts[s],
                        sequence, group, context);
    }
    for (size_t t = 0; t < step->tokens.count; t++)
        inputs->ids[t] = step->tokens.items[t];
    for (size_t i = 0; i < step->saves.count; i++)
        inputs->save_slots[step->saves.items[i].token] = step->saves.items[i].slot;
    for (size_t s = 0; s < step->sequences.count; s++)
        write_hidden_slots(inputs, &step->sequences.items[s], inputs->query_starts[s], context->hidden_slots);
    for (size_t i = 0; i < step->draws.count; i++) {
        inputs->draw_tokens[i] = step->draws.items[i].token;
        inputs->draws[i] = step->draws.items[i].draw;
    }
    for (size_t i = 0; i < step->plans.count; i++)
        inputs->plans[i] = step->plans.items[i];
}
