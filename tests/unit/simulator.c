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

static void add_entry(lt_registry *registry, lt_cache_entry entry, int64_t bytes) {
    int index;
    entry.name = "symbols";
    entry.layer = (int)registry->entries.count;
    entry.dtype = LT_F32;
    entry.elements = bytes / (int64_t)sizeof(float);
    entry.split = entry.kind == LT_CACHE_ROWS ? LT_SPLIT_BY_TOKEN : LT_SPLIT_NONE;
    EXPECT(lt_registry_add(registry, entry, &index, NULL) == LATENS_OK);
}

/* With a store, sizes do not depend on the page size, so that simulators can share it. */
static lt_geometry register_caches(sim_config config, lt_registry *registry) {
    lt_page_settings pages = {.page_size = or_default(config.page_size, 16),
                              .row_ranks = or_default(config.row_ranks, 1),
                              .window_alignment = config.host_blocks ? LT_CHUNK : 1};
    int64_t row_bytes = config.store ? 32 : LT_MAX(32, LT_STATE_GRAIN / pages.page_size);
    lt_geometry geometry;
    add_entry(registry, (lt_cache_entry){0}, row_bytes);
    for (int i = 0; config.window && i < or_default(config.pages_per_window_block, 1); i++)
        add_entry(registry, (lt_cache_entry){.window = config.window},
                  row_bytes / or_default(config.window_shrink, 1));
    if (config.tokens_per_row)
        add_entry(registry, (lt_cache_entry){.tokens_per_row = config.tokens_per_row}, row_bytes);
    if (config.compressed_window)
        add_entry(
            registry,
            (lt_cache_entry){.window = config.compressed_window, .tokens_per_row = config.tokens_per_row},
            row_bytes);
    EXPECT(lt_geometry_make(registry, pages, &geometry, NULL) == LATENS_OK);
    int64_t grains = config.store ? 8 : geometry.page_bytes / LT_STATE_GRAIN;
    if (config.pages_per_state)
        add_entry(registry, (lt_cache_entry){.kind = LT_CACHE_STATE},
                  config.pages_per_state * grains * LT_STATE_GRAIN);
    EXPECT(lt_geometry_make(registry, pages, &geometry, NULL) == LATENS_OK);
    return geometry;
}

lt_geometry sim_geometry(sim_config config) {
    lt_registry registry = {0};
    lt_geometry geometry = register_caches(config, &registry);
    lt_registry_free(&registry);
    return geometry;
}

static void find_layers(simulator *sim) {
    const lt_geometry *geometry = &sim->config.geometry;
    for (int i = 0; i < (int)sim->registry.entries.count; i++) {
        const lt_cache_entry *entry = &sim->registry.entries.items[i];
        lt_place place = lt_registry_place(&sim->registry, geometry, i);
        sim_layer layer = {.group = &geometry->groups[place.group],
                           .table = place.table,
                           .offset = place.offset * geometry->row_ranks,
                           .row_bytes = lt_entry_bytes(entry)};
        EXPECT(entry->kind == LT_CACHE_STATE || LT_VEC_PUSH(&sim->layers, layer));
    }
}

/* The real host blocks, copier and I/O workers. */
static void make_pool(simulator *sim, sim_config config) {
    const lt_geometry *geometry = &sim->config.geometry;
    sim->pool = (lt_pool_settings){
        .host_blocks = lt_host_block_geometry_make(&sim->registry, geometry, lt_layout_shard(LT_ONE_RANK)),
        .retains = !config.store,
        .loads = true,
        .saves = true,
        .timeout = 60};
    sim->pool.host_blocks.count = config.host_blocks;
    sim->config.pool = &sim->pool;
    EXPECT(geometry->row_ranks == 1 && lt_cpu_device_create(1, &sim->device, NULL) == LATENS_OK);
    EXPECT(lt_host_blocks_init(&sim->host_blocks, sim->device, &sim->registry, geometry, LT_ONE_RANK,
                               sim->pool.host_blocks, NULL) == LATENS_OK);
    EXPECT(lt_copier_create(&sim->host_blocks, geometry, sim->memory, &sim->copier, NULL) == LATENS_OK);
    lt_key keys[16] = {0};
    for (size_t i = 0; i < LT_COUNT(keys); i++)
        keys[i].bytes[0] = (uint8_t)i;
    lt_io_worker_settings workers = {
        .url = config.store, .host_blocks = &sim->host_blocks, .cache_keys = keys, .timeout = 60};
    EXPECT(!config.store || lt_io_workers_create(&workers, &sim->pool.io_workers, NULL) == LATENS_OK);
}

simulator *sim_create(sim_config config) {
    simulator *sim = zeroed(1, sizeof *sim);
    lt_geometry *geometry = &sim->config.geometry;
    *geometry = register_caches(config, &sim->registry);
    find_layers(sim);
    lt_step_limits *limits = &sim->config.limits;
    *limits = (lt_step_limits){.batch_slots = or_default(config.batch_slots, 16),
                               .tokens = or_default(config.tokens, 256),
                               .max_length = or_default(config.max_length, 2048),
                               .pages = or_default(config.pages, 1 << 15)};
    limits->stages = config.stages;
    limits->drafts = config.drafts;
    limits->proposals = config.drafter.lookup_min ? config.proposals : config.drafts;
    sim->config.drafter = config.drafter;
    limits->pages_per_batch_slot = lt_table_length(geometry, limits->max_length);
    limits->slots = lt_slot_count(geometry, limits->pages);
    sim->config.prefix_caching = !config.no_prefix_caching;
    sim->config.retention_interval = config.retention_interval;
    sim->config.late_reach = config.late_reach;
    sim->page_bytes = geometry->page_bytes * geometry->row_ranks;
    sim->memory = zeroed((size_t)limits->pages, (size_t)sim->page_bytes);
    sim->events.block_size = config.event_block_size;
    sim->config.events = config.event_block_size ? &sim->events : NULL;
    if (config.host_blocks)
        make_pool(sim, config);
    EXPECT(lt_scheduler_create(&sim->config, &sim->scheduler, NULL) == LATENS_OK);

    sim->writers = zeroed((size_t)limits->pages, sizeof *sim->writers);
    sim->page_table =
        zeroed((size_t)lt_page_table_at(limits, geometry->table_count, 0), sizeof *sim->page_table);
    sim->slot_table = zeroed((size_t)limits->pages, sizeof *sim->slot_table);
    sim->latest = zeroed((size_t)limits->batch_slots, sizeof *sim->latest);
    sim->progress = zeroed((size_t)limits->batch_slots, sizeof *sim->progress);
    sim->announced = zeroed((size_t)limits->batch_slots, sizeof *sim->announced);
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
    lt_io_workers_destroy(sim->pool.io_workers);
    lt_copier_destroy(sim->copier);
    lt_host_blocks_free(&sim->host_blocks);
    if (sim->device)
        sim->device->ops->destroy(sim->device);
    lt_buffer_free(&sim->events.packed);
    lt_registry_free(&sim->registry);
    for (int i = 0; i < LT_MAX_STEPS_IN_FLIGHT; i++) {
        lt_step_free(&sim->pending_steps[i].step);
        free(sim->pending_steps[i].requests.items);
        free(sim->pending_steps[i].results.items);
    }
    void *arrays[] = {sim->requests.items, sim->layers.items, sim->memory,    sim->writers,  sim->page_table,
                      sim->slot_table,     sim->latest,       sim->announced, sim->progress, sim};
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
    int32_t length = prompt.count + prompt.max_tokens + 3 * LT_MAX_DRAFTS; /* a step may run past the end */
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

    /* The seed tells the runner which request is admitted. Every other request has a penalty. */
    lt_sampling sampling = {.seed = sim->requests.count, .repetition_penalty = 1, .bias_count = 1};
    sampling.presence_penalty = (float)(sim->requests.count % 2);
    sampling.biases[0].token = prompt.count;
    char salt[16];
    lt_sequence_spec spec = {.user = request,
                             .prompt = tokens,
                             .prompt_count = prompt.count,
                             .stable_count = prompt.stable_count,
                             .salt = prompt.salt ? salt : NULL,
                             .salt_length =
                                 prompt.salt ? (size_t)snprintf(salt, sizeof salt, "%d", prompt.salt) : 0,
                             .max_tokens = prompt.max_tokens,
                             .sampling = &sampling,
                             .priority = prompt.priority,
                             .logprobs = 1,
                             .prompt_logprobs = prompt.scored ? 2 : -1};
    EXPECT(LT_VEC_PUSH(&sim->requests, request));
    EXPECT(lt_scheduler_add(sim->scheduler, &spec, &request->handle, NULL) == LATENS_OK);
    return request;
}

void sim_finish(simulator *sim, sim_request *request) {
    request->cached = lt_sequence_cached_tokens(request->handle);
    lt_scheduler_finish(sim->scheduler, request->handle);
    request->handle = NULL;
}

/* The runner. */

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

static void run_step(simulator *sim, sim_step *pending_step) {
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

/* The engine's loop. */

bool sim_schedule(simulator *sim) {
    if (sim->scheduled - sim->completed == lt_steps_in_flight(&sim->config.limits))
        return false;
    sim_step *pending_step = &sim->pending_steps[sim->scheduled % LT_MAX_STEPS_IN_FLIGHT];
    const lt_step *step = &pending_step->step;
    EXPECT(lt_scheduler_schedule(sim->scheduler, &pending_step->step, NULL) == LATENS_OK);
    while (lt_step_is_empty(step) && isfinite(lt_scheduler_next_deadline(sim->scheduler))) {
        nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
        EXPECT(lt_scheduler_schedule(sim->scheduler, &pending_step->step, NULL) == LATENS_OK);
    }
    if (lt_step_is_empty(step)) {
        latens_stats stats = sim_stats(sim);
        EXPECT(!step->admissions.count && !step->cache.pages.count && !step->cache.slots.count &&
               !step->cache.copies.count);
        EXPECT(sim->scheduled > sim->completed || stats.running + stats.waiting == 0);
        return false;
    }
    run_step(sim, pending_step);
    sim->scheduled++;
    return true;
}

static void take_update(simulator *sim, const lt_sequence_update *update) {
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
    const sim_step *pending_step = &sim->pending_steps[sim->completed++ % LT_MAX_STEPS_IN_FLIGHT];
    for (size_t i = 0; i < pending_step->requests.count; i++) {
        sim_request *request = pending_step->requests.items[i];
        lt_step_sequence sequence = pending_step->step.sequences.items[i];
        if (request->handle && sequence.start + sequence.repeats < request->poisoned_from)
            request->computed = sequence.start + sequence.count - sequence.draft_tokens;
    }
    lt_sequence_update *updates;
    size_t count;
    EXPECT(lt_scheduler_complete(sim->scheduler, pending_step->results.items, &updates, &count, NULL) ==
           LATENS_OK);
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
