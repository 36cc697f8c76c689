#include "simulator.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

/* Unlike cmocka's own assertions, this costs no call when it holds. */
#define EXPECT(condition)                   \
    do {                                    \
        if (!(condition)) {                 \
            fail_msg("not %s", #condition); \
            abort();                        \
        }                                   \
    } while (0)

/* What memory holds before it is written, and after NaN was. */
enum { GARBAGE = 0 };

static void *zeroed(size_t count, size_t item_bytes) {
    void *memory = calloc(count + 1, item_bytes);
    EXPECT(memory);
    return memory;
}

static int or_default(int value, int fallback) {
    return value ? value : fallback;
}

lt_geometry sim_geometry(sim_config config) {
    lt_geometry geometry = {.page_size = or_default(config.page_size, 16),
                            .row_ranks = or_default(config.row_ranks, 1),
                            .pages_per_state = config.pages_per_state};
    geometry.page_tokens = geometry.page_size * geometry.row_ranks;
    if (config.window) {
        geometry.pane_size = geometry.page_size * or_default(config.pages_in_pane, 1);
        geometry.window = (lt_window){config.window, geometry.pane_size * geometry.row_ranks};
        geometry.pages_per_pane = or_default(config.pages_per_pane, 1);
    }
    return geometry;
}

simulator *sim_create(sim_config config) {
    simulator *sim = zeroed(1, sizeof *sim);
    lt_geometry *geometry = &sim->config.geometry;
    *geometry = sim_geometry(config);
    lt_step_limits *limits = &sim->config.limits;
    *limits = (lt_step_limits){.seats = or_default(config.seats, 16),
                               .tokens = or_default(config.tokens, 256),
                               .max_length = or_default(config.max_length, 2048),
                               .pages = or_default(config.pages, 1 << 15)};
    limits->stages = config.stages;
    limits->drafts = config.drafts;
    sim->config.drafter = config.drafter;
    limits->pages_per_seat = (int)lt_ceil_div(limits->max_length, geometry->page_tokens);
    limits->slots = config.pages_per_state ? limits->pages / config.pages_per_state : 0;
    sim->config.prefix_caching = !config.no_prefix_caching;
    sim->config.retention_interval = config.retention_interval;
    EXPECT(lt_scheduler_create(&sim->config, &sim->scheduler, NULL) == LATENS_OK);

    sim->page_cells = LT_MAX(geometry->page_tokens, geometry->window.pane_tokens);
    sim->cells = zeroed((size_t)limits->pages * sim->page_cells, sizeof *sim->cells);
    sim->writers = zeroed((size_t)limits->pages, sizeof *sim->writers);
    sim->page_table =
        zeroed((size_t)lt_page_table_at(limits, lt_group_count(geometry), 0), sizeof *sim->page_table);
    sim->slot_table = zeroed((size_t)limits->pages, sizeof *sim->slot_table);
    sim->latest = zeroed((size_t)limits->seats, sizeof *sim->latest);
    sim->seated = zeroed((size_t)limits->seats, sizeof *sim->seated);
    return sim;
}

void sim_destroy(simulator *sim) {
    bool idle = true;
    for (size_t i = 0; i < sim->requests.count; i++) {
        sim_request *request = sim->requests.items[i];
        idle &= !request->handle;
        free((void *)request->prompt.tokens);
        free(request->hashes);
        free(request);
    }
    sim_audit(sim);
    EXPECT(!idle || sim_stats(sim).pages_in_use == 0);
    lt_scheduler_destroy(sim->scheduler);
    for (int i = 0; i < LT_MAX_STEPS_IN_FLIGHT; i++) {
        lt_step_free(&sim->flights[i].step);
        free(sim->flights[i].requests.items);
        free(sim->flights[i].results.items);
    }
    void *arrays[] = {sim->requests.items, sim->cells,  sim->writers, sim->page_table,
                      sim->slot_table,     sim->latest, sim->seated,  sim};
    for (size_t i = 0; i < LT_COUNT(arrays); i++)
        free(arrays[i]);
}

latens_stats sim_stats(const simulator *sim) {
    latens_stats stats = {.size = sizeof stats};
    lt_scheduler_stats(sim->scheduler, &stats);
    return stats;
}

void sim_audit(const simulator *sim) {
    latens_error error;
    if (lt_scheduler_audit(sim->scheduler, &error) != LATENS_OK)
        fail_msg("%s", error.message);
}

/* Requests. */

sim_text sim_text_of(int prefix, int shared, int text, int count) {
    sim_text made = {.count = shared + count};
    EXPECT(made.count <= (int)LT_COUNT(made.tokens));
    for (int i = 0; i < made.count; i++)
        made.tokens[i] = sim_token(i < shared ? prefix : text, i);
    return made;
}

sim_request *sim_add(simulator *sim, sim_prompt prompt) {
    int32_t length = prompt.count + prompt.max_tokens;
    int32_t *tokens = zeroed((size_t)length, sizeof *tokens);
    uint64_t *hashes = zeroed((size_t)length + 1, sizeof *hashes);
    hashes[0] = lt_mix64((uint64_t)prompt.salt);
    for (int32_t i = 0; i < length; i++) {
        tokens[i] = i < prompt.count ? prompt.tokens[i]
                                     : (int32_t)(lt_mix64(hashes[i] ^ (uint64_t)prompt.seed) % SIM_VOCAB);
        hashes[i + 1] = lt_mix64(hashes[i] + (uint64_t)tokens[i]);
    }
    sim_request *request = zeroed(1, sizeof *request);
    *request = (sim_request){.prompt = prompt, .hashes = hashes, .poisoned_from = INT32_MAX};
    request->prompt.tokens = tokens;

    /* The seed tells the runner which request sits down. Every other request has a penalty. */
    lt_sampling sampling = {.seed = sim->requests.count, .repetition_penalty = 1, .bias_count = 1};
    sampling.presence_penalty = (float)(sim->requests.count % 2);
    sampling.biases[0].token = prompt.count;
    char salt[16];
    lt_request_spec spec = {.user = request,
                            .prompt = tokens,
                            .prompt_count = prompt.count,
                            .stable_count = prompt.stable_count,
                            .salt = prompt.salt ? salt : NULL,
                            .salt_length =
                                prompt.salt ? (size_t)snprintf(salt, sizeof salt, "%d", prompt.salt) : 0,
                            .max_tokens = prompt.max_tokens,
                            .sampling = &sampling,
                            .logprobs = 1,
                            .prompt_logprobs = prompt.scored ? 2 : -1};
    EXPECT(LT_VEC_PUSH(&sim->requests, request));
    EXPECT(lt_scheduler_add(sim->scheduler, &spec, &request->handle, NULL) == LATENS_OK);
    return request;
}

void sim_finish(simulator *sim, sim_request *request) {
    request->cached = lt_request_cached_tokens(request->handle);
    lt_scheduler_finish(sim->scheduler, request->handle);
    request->handle = NULL;
}

/* The runner. */

static void take_seat(simulator *sim, const lt_seating *seating) {
    sim_request *request = sim->requests.items[seating->sampling->seed];
    EXPECT(seating->sampling->biases[0].token == request->prompt.count);
    EXPECT(lt_has_penalties(seating->sampling) == (seating->history != NULL));
    if (seating->history) {
        EXPECT(seating->prompt_count == request->prompt.count);
        EXPECT(seating->history_count == request->prompt.count + request->generated);
        EXPECT(!memcmp(seating->history, request->prompt.tokens, sizeof(int32_t) * seating->history_count));
    }
    EXPECT(lt_request_first_scheduled(request->handle) > 0);
    request->poisoned_from = INT32_MAX;
    sim->seated[seating->seat] = request;
    sim->latest[seating->seat] = -1;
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
    return sim->cells + (int64_t)page * sim->page_cells;
}

static void copy_pages(simulator *sim, const lt_step *step) {
    for (size_t i = 0; i < step->copies.count; i++) {
        lt_page_copy copy = step->copies.items[i];
        for (size_t j = 0; j < step->copies.count; j++) /* a device makes them all at once */
            EXPECT(copy.to != step->copies.items[j].from && (i == j || copy.to != step->copies.items[j].to));
        memcpy(page_at(sim, copy.to), page_at(sim, copy.from), sizeof(uint64_t) * sim->page_cells);
    }
}

static int32_t tokens_in_page(const simulator *sim, int group) {
    return group ? sim->config.geometry.window.pane_tokens : sim->config.geometry.page_tokens;
}

static int32_t page_of(const simulator *sim, int group, int32_t seat, int32_t position) {
    return sim->page_table[lt_page_table_at(&sim->config.limits, group, seat) +
                           position / tokens_in_page(sim, group)];
}

/* What the request's caches should hold after `count` tokens. */
static uint64_t symbol(const sim_request *request, int32_t count) {
    return count > request->poisoned_from || count > request->right ? GARBAGE : request->hashes[count];
}

/* How many of the sequence's tokens are the request's own: all, up to the first wrong guess. */
static int32_t count_right(const sim_request *request, lt_step_sequence sequence, const int32_t *tokens) {
    int32_t right = sequence.count - sequence.guesses;
    while (right < sequence.count && tokens[right] == request->prompt.tokens[sequence.start + right])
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
    sim_request *request = sim->seated[sequence.seat];
    int32_t end = sequence.start + sequence.count;
    EXPECT(request->handle && end <= request->prompt.count + LT_MAX(request->prompt.max_tokens - 1, 0));
    if (!request->seated)
        EXPECT(sequence.start == lt_request_cached_tokens(request->handle) || sim_stats(sim).preemptions);
    request->seated = true;
    for (int32_t i = 0; i < sequence.count - sequence.guesses && request->poisoned_from == INT32_MAX; i++) {
        EXPECT(tokens[i] >= 0 || tokens[i] == ~sequence.seat);
        int32_t token = tokens[i] < 0 ? sim->latest[sequence.seat] : tokens[i];
        EXPECT(token == request->prompt.tokens[sequence.start + i]);
        if (token == SIM_POISON)
            request->poisoned_from = sequence.start + sequence.repeats;
    }
    request->right = sequence.start + count_right(request, sequence, tokens);
    for (int group = 0; group < lt_group_count(&sim->config.geometry); group++) {
        for (int32_t at = sequence.start + sequence.repeats; at < end; at++) {
            uint64_t *cells = write_page(sim, page_of(sim, group, sequence.seat, at), sim->sequences, first);
            cells[at % tokens_in_page(sim, group)] = symbol(request, at + 1) + (uint64_t)group;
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
    for (; *save < step->saves.count && step->saves.items[*save].token < offset + sequence.count; ++*save) {
        lt_state_save next = step->saves.items[*save];
        EXPECT(next.token > last);
        last = next.token;
        uint64_t state = symbol(sim->seated[sequence.seat], sequence.start + next.token - offset + 1);
        for (int piece = 0; piece < geometry->pages_per_state; piece++) {
            uint64_t *cells = write_page(sim, pieces_of(sim, next.slot)[piece], -1, first);
            sim->writers[pieces_of(sim, next.slot)[piece]] =
                first; /* nobody, not even this sequence, again */
            for (int i = 0; i < geometry->page_tokens; i++)
                cells[i] = ~state + (uint64_t)piece;
        }
    }
    EXPECT(last == (geometry->pages_per_state ? offset + sequence.count - 1 : offset - 1));
}

/* After all of the step's writes, as a device is free to order them. */
static void check_reads(const simulator *sim, lt_step_sequence sequence, int64_t number, int64_t first) {
    const lt_geometry *geometry = &sim->config.geometry;
    const sim_request *request = sim->seated[sequence.seat];
    int32_t end = sequence.start + sequence.count;
    for (int group = 0; group < lt_group_count(geometry); group++) {
        int32_t size = tokens_in_page(sim, group);
        for (int32_t at = group ? LT_MAX(sequence.start - geometry->window.tokens + 1, 0) : 0; at < end;) {
            int32_t page = page_of(sim, group, sequence.seat, at);
            const uint64_t *cells = page_at(sim, page);
            EXPECT(sim->writers[page] < first ||
                   sim->writers[page] == number); /* no write to a shared page */
            for (int32_t i = at % size; i < size && at < end; i++, at++)
                EXPECT(cells[i] == symbol(request, at + 1) + (uint64_t)group);
        }
    }
    EXPECT((sequence.resume_slot >= 0) == (geometry->pages_per_state && sequence.start));
    for (int piece = 0; sequence.resume_slot >= 0 && piece < geometry->pages_per_state; piece++) {
        int32_t page = pieces_of(sim, sequence.resume_slot)[piece];
        EXPECT(sim->writers[page] < first);
        EXPECT(page_at(sim, page)[0] == ~symbol(request, sequence.start) + (uint64_t)piece);
    }
}

/* A result's `logprob` carries the position that it is for. */
static void draw(simulator *sim, sim_flight *flight, lt_step_sequence sequence, int32_t offset) {
    const sim_request *request = sim->seated[sequence.seat];
    const lt_step *step = &flight->step;
    int32_t last = offset - 1;
    while (flight->results.count < step->draws.count && last < offset + sequence.count - 1) {
        lt_step_draw next = step->draws.items[flight->results.count];
        lt_draw wanted = next.draw;
        EXPECT(next.token > last && wanted.seat == sequence.seat);
        EXPECT(wanted.position == sequence.start + next.token - offset + 1);
        last = next.token;
        bool finite = wanted.position <= request->poisoned_from;
        latens_logprobs result = {wanted.given, (float)wanted.position, .top_count = wanted.top_count};
        EXPECT(wanted.guesses == sequence.guesses &&
               (!wanted.guessed || wanted.input == step->tokens.items[next.token]));
        if (wanted.given < 0) {
            EXPECT(wanted.position >= request->prompt.count);
            result.token = sim->latest[sequence.seat] = finite ? request->prompt.tokens[wanted.position] : 0;
        }
        result.token = finite ? result.token : LT_TOKEN_NOT_FINITE;
        if (wanted.guessed && (wanted.position > request->right || !finite))
            result.token = LT_TOKEN_REJECTED;
        EXPECT(LT_VEC_PUSH(&flight->results, result));
    }
    EXPECT(last == offset + sequence.count - 1);
}

/* The drafter spoils what it may: the rows past the accepted guesses, and its scratch slots. */
static void guess(simulator *sim, sim_flight *flight, int pass, const lt_draft_plan *plan, int64_t first) {
    int32_t seat = flight->step.draws.items[plan->last_draw].draw.seat,
            page_tokens = sim->config.geometry.page_tokens;
    const sim_request *request = sim->seated[seat];
    int32_t at = request->right + pass, token = 0;
    if (at < plan->limit) {
        page_at(sim, page_of(sim, 0, seat, at))[at % page_tokens] = GARBAGE;
        token = request->prompt.tokens[at + 1];
    }
    for (int piece = 0;
         sim->config.drafter.has_states && pass < 2 && piece < sim->config.geometry.pages_per_state; piece++)
        write_page(sim, pieces_of(sim, plan->scratch_slots[pass])[piece], -1, first)[0] = GARBAGE;
    bool wrong = lt_mix64((uint64_t)(sim->sequences + at)) % 3 == 0;
    EXPECT(LT_VEC_PUSH(&flight->results, (latens_logprobs){(token + wrong) % SIM_VOCAB}));
}

static void run_step(simulator *sim, sim_flight *flight) {
    const lt_step *step = &flight->step;
    const lt_step_limits *limits = &sim->config.limits;
    EXPECT(step->tokens.count <= (size_t)limits->tokens);
    for (size_t i = 0; i < step->seatings.count; i++)
        take_seat(sim, &step->seatings.items[i]);
    change_table(sim->page_table, lt_page_table_at(limits, lt_group_count(&sim->config.geometry), 0),
                 step->page_changes.items, step->page_changes.count);
    change_table(sim->slot_table, limits->pages, step->slot_changes.items, step->slot_changes.count);
    copy_pages(sim, step);

    flight->requests.count = flight->results.count = 0;
    int64_t first = sim->sequences + 1;
    int32_t offset = 0;
    size_t save = 0;
    for (size_t i = 0; i < step->sequences.count; i++) {
        lt_step_sequence sequence = step->sequences.items[i];
        EXPECT(sequence.count >= (i ? step->sequences.items[i - 1].count : 1));
        sim->sequences++;
        EXPECT(limits->stages < 2 || step->tokens.items[offset] >= 0); /* only the last stage has drawn */
        write_rows(sim, sequence, step->tokens.items + offset, first);
        write_states(sim, step, &save, sequence, offset, first);
        draw(sim, flight, sequence, offset);
        EXPECT(LT_VEC_PUSH(&flight->requests, sim->seated[sequence.seat]));
        offset += sequence.count;
    }
    EXPECT((size_t)offset == step->tokens.count && flight->results.count == step->draws.count);
    for (size_t i = 0; i < step->sequences.count; i++)
        check_reads(sim, step->sequences.items[i], first + (int64_t)i, first);
    for (int pass = 0; pass < limits->drafts; pass++)
        for (size_t i = 0; i < step->plans.count; i++)
            guess(sim, flight, pass, &step->plans.items[i], first);
    sim->tokens_computed += offset;
}

/* The engine's loop. */

bool sim_schedule(simulator *sim) {
    if (sim->scheduled - sim->completed == lt_steps_in_flight(&sim->config.limits))
        return false;
    sim_flight *flight = &sim->flights[sim->scheduled % LT_MAX_STEPS_IN_FLIGHT];
    const lt_step *step = &flight->step;
    EXPECT(lt_scheduler_schedule(sim->scheduler, &flight->step, NULL) == LATENS_OK);
    if (!step->sequences.count) {
        latens_stats stats = sim_stats(sim);
        EXPECT(!step->seatings.count && !step->page_changes.count && !step->slot_changes.count &&
               !step->copies.count);
        EXPECT(sim->scheduled > sim->completed || stats.running + stats.waiting == 0);
        return false;
    }
    run_step(sim, flight);
    sim->scheduled++;
    return true;
}

static void take_update(simulator *sim, const lt_request_update *update) {
    sim_request *request = update->user;
    const sim_prompt *prompt = &request->prompt;
    EXPECT(request->handle);
    for (int32_t i = 0; i < update->score_count; i++) {
        int32_t position = ++request->scores;
        const latens_logprobs *score = &update->scores[i];
        EXPECT(score->token == prompt->tokens[position] && score->logprob == (float)position);
        EXPECT(score->top_count == 2);
    }
    if (update->token) {
        int32_t position = prompt->count + request->generated++;
        EXPECT(update->token->token == prompt->tokens[position] && update->token->logprob == (float)position);
        EXPECT(update->token->top_count == 1);
        request->first_token_step = request->generated == 1 ? sim->completed : request->first_token_step;
    }
    if (update->token || update->at_length) {
        EXPECT(update->at_length == (request->generated == prompt->max_tokens));
        EXPECT(request->scores == (prompt->scored ? prompt->count - 1 : 0));
    }
    request->failed = update->not_finite;
    EXPECT(!request->failed || request->poisoned_from < INT32_MAX);
    if (update->not_finite || update->at_length ||
        (update->token && request->generated == prompt->stop_after))
        sim_finish(sim, request);
}

void sim_complete(simulator *sim) {
    const sim_flight *flight = &sim->flights[sim->completed++ % LT_MAX_STEPS_IN_FLIGHT];
    for (size_t i = 0; i < flight->requests.count; i++) {
        sim_request *request = flight->requests.items[i];
        lt_step_sequence sequence = flight->step.sequences.items[i];
        if (request->handle && sequence.start + sequence.repeats < request->poisoned_from)
            request->computed = sequence.start + sequence.count - sequence.guesses;
    }
    lt_request_update *updates;
    size_t count;
    EXPECT(lt_scheduler_complete(sim->scheduler, flight->results.items, &updates, &count, NULL) == LATENS_OK);
    for (size_t i = 0; i < count; i++) {
        sim_request *request = updates[i].user;
        for (take_update(sim, &updates[i]); request->handle && updates[i].more;
             take_update(sim, &updates[i])) {
            EXPECT(lt_scheduler_accept(sim->scheduler, request->handle, &updates[i], NULL) == LATENS_OK);
            request->computed++;
        }
    }
}

bool sim_advance(simulator *sim) {
    while (sim_schedule(sim))
        ;
    if (sim->scheduled == sim->completed)
        return false;
    sim_complete(sim);
    return true;
}

void sim_drain(simulator *sim) {
    while (sim_advance(sim))
        ;
}

sim_request *sim_run(simulator *sim, sim_prompt prompt) {
    sim_request *request = sim_add(sim, prompt);
    sim_drain(sim);
    return request;
}
