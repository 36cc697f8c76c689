#include "simulator.h"

#include "simulated_runner.h"

#include <stdio.h>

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
    sim_run_step(sim, pending_step);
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
