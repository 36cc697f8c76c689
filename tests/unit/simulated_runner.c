#include "simulated_runner.h"

/* What memory holds before it is written, and after NaN was. */
enum { GARBAGE = 0 };

static void take_batch_slot(simulator *sim, const lt_admission *admission) {
    sim_request *request = sim->requests.items[admission->sampling->seed];
    EXPECT(admission->sampling->biases[0].token == request->prompt.count);
    EXPECT(lt_has_penalties(admission->sampling) == (admission->history != NULL));
    if (admission->history) {
        EXPECT(admission->prompt_count == request->prompt.count);
        EXPECT(admission->history_count == request->prompt.count + request->generated);
        EXPECT(
            !memcmp(admission->history, request->prompt.tokens, sizeof(int32_t) * admission->history_count));
    }
    EXPECT(lt_sequence_first_scheduled(request->handle) > 0);
    request->poisoned_from = INT32_MAX;
    request->inexact_end = 0;
    sim->announced[admission->batch_slot] = request;
    sim->latest[admission->batch_slot] = -1;
}

static void change_table(int32_t *table, int64_t size, const lt_table_change *changes, size_t count) {
    for (size_t i = 0; i < count; i++) {
        EXPECT(changes[i].index >= 0 && changes[i].index < size);
        table[changes[i].index] = -1;
    }
    for (size_t i = 0; i < count; i++) {
        EXPECT(table[changes[i].index] == -1); /* no index comes twice */
        table[changes[i].index] = changes[i].value;
    }
}

static uint64_t *page_at(const simulator *sim, int32_t page) {
    EXPECT(page >= 0 && page < sim->config.limits.pages);
    return (uint64_t *)(sim->memory + page * sim->page_bytes);
}

static void copy_pages(simulator *sim, const lt_step *step) {
    for (size_t i = 0; i < step->cache.copies.count; i++) {
        lt_page_copy copy = step->cache.copies.items[i];
        for (size_t j = 0; j < step->cache.copies.count; j++) /* a device makes them all at once */
            EXPECT(copy.to != step->cache.copies.items[j].from &&
                   (i == j || copy.to != step->cache.copies.items[j].to));
        memcpy(page_at(sim, copy.to), page_at(sim, copy.from), (size_t)sim->page_bytes);
    }
}

static int32_t page_of(const simulator *sim, const sim_layer *layer, int32_t batch_slot, int32_t position) {
    return sim->page_table[lt_page_table_at(&sim->config.limits, layer->table, batch_slot) +
                           position / layer->group->block_tokens];
}

/* The start of the row that stands for `position`. */
static uint64_t *row_at(const sim_layer *layer, uint64_t *page, int32_t position) {
    int32_t row = position % layer->group->block_tokens / layer->group->tokens_per_row;
    return (uint64_t *)((char *)page + layer->offset + row * layer->row_bytes);
}

/* What the request's caches should hold after `count` tokens. */
static uint64_t symbol(const sim_request *request, int32_t count) {
    return count > request->poisoned_from || count > request->right ? GARBAGE : request->hashes[count];
}

/* How many of the sequence's tokens are the request's own: all, up to the first wrong draft token. */
static int32_t count_right(const sim_request *request, lt_step_sequence sequence, const int32_t *tokens) {
    int32_t right = sequence.count - sequence.draft_tokens;
    bool pads = sequence.continues && !sequence.looked_up;
    int32_t real = pads ? LT_MIN(sequence.count, right + sequence.proposed) : sequence.count;
    while (right < real && tokens[right] == request->prompt.tokens[sequence.start + right])
        right++;
    return right;
}

/* `first` is the number of the step's first sequence: a page has one writer in a step. */
static uint64_t *write_page(simulator *sim, int32_t page, int64_t sequence, int64_t first) {
    uint64_t *cells = page_at(sim, page);
    EXPECT(sim->writers[page] < first || sim->writers[page] == sequence);
    sim->writers[page] = sequence;
    return cells;
}

static void write_rows(simulator *sim, lt_step_sequence sequence, const int32_t *tokens, int64_t first) {
    sim_request *request = sim->announced[sequence.batch_slot];
    int32_t end = LT_MIN(sequence.start + sequence.count, sequence.limit);
    EXPECT(request->handle && end <= request->prompt.count + LT_MAX(request->prompt.max_tokens - 1, 0));
    EXPECT(end == sequence.start + sequence.count ||
           (sequence.continues && end == request->prompt.count + request->prompt.max_tokens - 1));
    if (!request->announced)
        EXPECT(sequence.start == lt_sequence_cached_tokens(request->handle) || sim_stats(sim).preemptions);
    request->announced = true;
    for (int32_t i = 0; i < sequence.count - sequence.draft_tokens && request->poisoned_from == INT32_MAX;
         i++) {
        EXPECT(tokens[i] >= 0 || tokens[i] == ~sequence.batch_slot);
        int32_t token = tokens[i] < 0 ? sim->latest[sequence.batch_slot] : tokens[i];
        EXPECT(token == request->prompt.tokens[sequence.start + i]);
        if (token == SIM_POISON)
            request->poisoned_from = sequence.start + sequence.repeats;
    }
    request->right = sequence.start + count_right(request, sequence, tokens);
    int32_t skipping_from = end - sequence.skipping, inexact_end = request->inexact_end;
    int32_t skipped_end = inexact_end ? inexact_end - sim->config.late_reach : 0;
    EXPECT(sequence.late_start == skipped_end ||
           (!sequence.late_start && sequence.start - lt_widest_window(&sim->config.geometry) >= skipped_end));
    request->inexact_end = sequence.skipping ? end + sim->config.late_reach : inexact_end;
    sim->tokens_skipping += sequence.skipping;
    for (size_t i = 0; i < sim->layers.count; i++) {
        const sim_layer *layer = &sim->layers.items[i];
        int per_row = layer->group->tokens_per_row;
        for (int32_t at = (sequence.start + sequence.repeats) | (per_row - 1); at < end; at += per_row) {
            int32_t page = page_of(sim, layer, sequence.batch_slot, at);
            bool spoilt = layer->group->keeps == LT_KEEPS_WINDOW && (at < inexact_end || at >= skipping_from);
            *row_at(layer, write_page(sim, page, sim->sequences, first), at) =
                spoilt ? GARBAGE : symbol(request, at + 1) + i;
        }
    }
}

static const int32_t *pieces_of(const simulator *sim, int32_t slot) {
    EXPECT(slot >= 0 && slot < sim->config.limits.slots);
    return sim->slot_table + (int64_t)slot * sim->config.geometry.pages_per_state;
}

/* Takes the sequence's saves from the front of *save. Its first token is the step's number `offset`. */
static void write_states(simulator *sim, const lt_step *step, size_t *save, lt_step_sequence sequence,
                         int32_t offset, int64_t first) {
    const lt_geometry *geometry = &sim->config.geometry;
    int32_t last = offset - 1;
    for (; *save < step->cache.saves.count && step->cache.saves.items[*save].token < offset + sequence.count;
         ++*save) {
        lt_state_save next = step->cache.saves.items[*save];
        EXPECT(next.token > last);
        last = next.token;
        uint64_t state =
            symbol(sim->announced[sequence.batch_slot], sequence.start + next.token - offset + 1);
        for (int piece = 0; piece < geometry->pages_per_state; piece++) {
            uint64_t *cells = write_page(sim, pieces_of(sim, next.slot)[piece], -1, first);
            sim->writers[pieces_of(sim, next.slot)[piece]] =
                first; /* nobody, not even this sequence, again */
            for (int64_t at = 0; at < sim->page_bytes; at += sim->layers.items->row_bytes)
                cells[at / (int64_t)sizeof *cells] =
                    ~state + (uint64_t)(piece * (int64_t)geometry->page_payload + at);
        }
    }
    EXPECT(last == (geometry->pages_per_state ? offset + sequence.count - 1 : offset - 1));
}

/* After all of the step's writes, as a device is free to order them. */
static void check_reads(const simulator *sim, lt_step_sequence sequence, int64_t number, int64_t first) {
    const lt_geometry *geometry = &sim->config.geometry;
    const sim_request *request = sim->announced[sequence.batch_slot];
    int32_t end = LT_MIN(sequence.start + sequence.count, sequence.limit);
    for (size_t i = 0; i < sim->layers.count; i++) {
        const sim_layer *layer = &sim->layers.items[i];
        const lt_cache_group *group = layer->group;
        int32_t at = LT_MAX(sequence.start - (group->window - 1), 0) | (group->tokens_per_row - 1);
        while (at < end) {
            int32_t page = page_of(sim, layer, sequence.batch_slot, at);
            EXPECT(sim->writers[page] < first ||
                   sim->writers[page] == number); /* no write to a shared page */
            const uint64_t *row = row_at(layer, page_at(sim, page), at);
            int32_t stop = LT_MIN(end, at - at % group->block_tokens + group->block_tokens);
            for (; at < stop; at += group->tokens_per_row, row += layer->row_bytes / (int64_t)sizeof *row)
                EXPECT(*row == symbol(request, at + 1) + i ||
                       (group->keeps == LT_KEEPS_WINDOW && at < request->inexact_end));
        }
    }
    EXPECT((sequence.resume_slot >= 0) == (geometry->pages_per_state && sequence.start));
    for (int piece = 0; sequence.resume_slot >= 0 && piece < geometry->pages_per_state; piece++) {
        int32_t page = pieces_of(sim, sequence.resume_slot)[piece];
        EXPECT(sim->writers[page] < first);
        int64_t start = piece * (int64_t)geometry->page_payload;
        for (int64_t at = 0; at < geometry->page_payload && start + at < geometry->state_bytes;
             at += LT_STATE_GRAIN)
            EXPECT(page_at(sim, page)[at / (int64_t)sizeof(uint64_t)] ==
                   ~symbol(request, sequence.start) + (uint64_t)(start + at));
    }
}

/* A result's `logprob` carries the position that it is for. */
static void sample(simulator *sim, sim_step *pending_step, lt_step_sequence sequence, int32_t offset) {
    const sim_request *request = sim->announced[sequence.batch_slot];
    const lt_step *step = &pending_step->step;
    int32_t last = offset - 1;
    while (pending_step->results.count < step->samples.count && last < offset + sequence.count - 1) {
        lt_step_sample next = step->samples.items[pending_step->results.count];
        lt_sample_request wanted = next.sample;
        EXPECT(next.token > last && wanted.batch_slot == sequence.batch_slot);
        EXPECT(wanted.position == sequence.start + next.token - offset + 1);
        last = next.token;
        EXPECT(wanted.top_count < 0 || !request->inexact_end ||
               wanted.position - lt_widest_window(&sim->config.geometry) >= request->inexact_end);
        bool finite = wanted.position <= request->poisoned_from;
        latens_logprobs result = {wanted.given, (float)wanted.position, .top_count = wanted.top_count};
        EXPECT(wanted.draft_tokens == sequence.draft_tokens &&
               (!wanted.drafted || wanted.input == step->tokens.items[next.token]));
        if (wanted.given < 0) {
            EXPECT(wanted.position >= request->prompt.count);
            result.token = sim->latest[sequence.batch_slot] =
                finite ? request->prompt.tokens[wanted.position] : 0;
        }
        result.token = finite ? result.token : LT_TOKEN_NOT_FINITE;
        if (wanted.drafted && (wanted.position > request->right || !finite))
            result.token = LT_TOKEN_REJECTED;
        EXPECT(LT_VEC_PUSH(&pending_step->results, result));
    }
    EXPECT(last == offset + sequence.count - 1);
    EXPECT(sequence.first_token == offset &&
           sequence.last_sample == (int32_t)pending_step->results.count - 1);
}

/* Fills in what the host could not know of a sequence that continues a step in flight. */
static void resolve(const simulator *sim, lt_step *step, lt_step_sequence *sequence) {
    const lt_slot_progress *progress = &sim->progress[sequence->batch_slot];
    const int32_t *drafts = progress->drafts;
    EXPECT(sim->config.limits.stages < 2 && progress->position <= sequence->start);
    sequence->start = progress->position;
    sequence->resume_slot = progress->state_slot;
    if (sequence->lookup >= 0) {
        const int32_t *lookup = step->lookup_tokens.items + sequence->lookup;
        EXPECT(sequence->lookup + progress->generated_count + sequence->draft_tokens <=
               (int32_t)step->lookup_tokens.count);
        sequence->looked_up = lt_lookup_holds(lookup, progress->generated, progress->generated_count);
        drafts = sequence->looked_up ? lookup + progress->generated_count : drafts;
    }
    for (int32_t i = 0; i <= sequence->draft_tokens; i++) {
        lt_sample_request *sample =
            &step->samples.items[sequence->last_sample - sequence->draft_tokens + i].sample;
        sample->position = sequence->start + i + 1;
        if (i)
            sample->input = step->tokens.items[sequence->first_token + i] = drafts[i - 1];
    }
}

static void record_progress(simulator *sim, const sim_step *pending_step, lt_step_sequence sequence) {
    const lt_step *step = &pending_step->step;
    const latens_logprobs *run = pending_step->results.items + sequence.last_sample - sequence.draft_tokens;
    lt_slot_progress *progress = &sim->progress[sequence.batch_slot];
    int32_t count = 0;
    for (; count <= sequence.draft_tokens && run[count].token != LT_TOKEN_REJECTED; count++)
        progress->generated[count] = sim->latest[sequence.batch_slot] = run[count].token;
    int32_t kept = sequence.count - sequence.draft_tokens + count - 1;
    progress->generated_count = count;
    progress->position = sequence.start + kept;
    progress->state_slot = -1;
    for (size_t i = 0; i < step->cache.saves.count; i++)
        if (step->cache.saves.items[i].token == sequence.first_token + kept - 1)
            progress->state_slot = step->cache.saves.items[i].slot;
}

/* The drafter spoils what it may: the rows past the accepted draft tokens, and its scratch slots. */
static void draft_token(simulator *sim, sim_step *pending_step, int pass, const lt_draft_plan *plan,
                        int64_t first) {
    int32_t batch_slot = pending_step->step.samples.items[plan->last_sample].sample.batch_slot;
    const sim_request *request = sim->announced[batch_slot];
    int32_t at = request->right + pass, token = 0;
    if (at < plan->limit) {
        for (const sim_layer *layer = sim->layers.items; layer < sim->layers.items + sim->layers.count;
             layer++)
            *row_at(layer, page_at(sim, page_of(sim, layer, batch_slot, at)), at) = GARBAGE;
        token = request->prompt.tokens[at + 1];
    }
    for (int piece = 0;
         pass < sim->config.drafter.scratch_states && piece < sim->config.geometry.pages_per_state; piece++)
        write_page(sim, pieces_of(sim, plan->scratch_slots[pass])[piece], -1, first)[0] = GARBAGE;
    bool wrong = lt_mix64((uint64_t)(sim->sequences + at)) % 3 == 0;
    token = sim->progress[batch_slot].drafts[pass] = (token + wrong) % SIM_VOCAB;
    EXPECT(LT_VEC_PUSH(&pending_step->results, (latens_logprobs){token}));
}

void sim_run_step(simulator *sim, sim_step *pending_step) {
    lt_step *step = &pending_step->step;
    const lt_step_limits *limits = &sim->config.limits;
    EXPECT(step->tokens.count <= (size_t)limits->tokens);
    for (size_t i = 0; i < step->admissions.count; i++)
        take_batch_slot(sim, &step->admissions.items[i]);
    change_table(sim->page_table, lt_page_table_at(limits, sim->config.geometry.table_count, 0),
                 step->cache.pages.items, step->cache.pages.count);
    change_table(sim->slot_table, limits->pages, step->cache.slots.items, step->cache.slots.count);
    copy_pages(sim, step);
    lt_event *const *restored;
    EXPECT(!step->pool.copies.count ||
           lt_copier_start(sim->copier, 0, &step->pool, &restored, NULL) == LATENS_OK);
    EXPECT(!step->pool.transfers.count ||
           lt_io_workers_dispatch(sim->pool.io_workers, &step->pool, NULL) == LATENS_OK);

    pending_step->requests.count = pending_step->results.count = 0;
    int64_t first = sim->sequences + 1;
    int32_t offset = 0;
    size_t save = 0;
    for (size_t i = 0; i < step->sequences.count; i++) {
        if (step->sequences.items[i].continues)
            resolve(sim, step, &step->sequences.items[i]);
        lt_step_sequence sequence = step->sequences.items[i];
        sim->continued += sequence.continues;
        EXPECT(sequence.count >= (i ? step->sequences.items[i - 1].count : 1));
        EXPECT(!sequence.skipping || i + 1 == step->sequences.count);
        sim->sequences++;
        EXPECT(limits->stages < 2 || step->tokens.items[offset] >= 0); /* only the last stage has sampled */
        write_rows(sim, sequence, step->tokens.items + offset, first);
        write_states(sim, step, &save, sequence, offset, first);
        sample(sim, pending_step, sequence, offset);
        if (limits->drafts)
            record_progress(sim, pending_step, sequence);
        EXPECT(LT_VEC_PUSH(&pending_step->requests, sim->announced[sequence.batch_slot]));
        offset += sequence.count;
    }
    EXPECT((size_t)offset == step->tokens.count && pending_step->results.count == step->samples.count);
    for (size_t i = 0; i < step->sequences.count; i++)
        check_reads(sim, step->sequences.items[i], first + (int64_t)i, first);
    for (int pass = 0; pass < step->drafts; pass++)
        for (size_t i = 0; i < step->plans.count; i++)
            draft_token(sim, pending_step, pass, &step->plans.items[i], first);
    sim->tokens_computed += offset;
}
