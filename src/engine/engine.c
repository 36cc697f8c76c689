/* Starting and stopping an engine, and what callers' threads do to it. */
#include "engine/engine.h"

#include "checkpoint/hub.h"
#include "device/cpu/host.h"
#include "text/tokenizer.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

static latens_status load_tokenizer(latens_engine *engine, const char *model, const latens_options *options,
                                    latens_error *error) {
    if (options->skip_tokenizer)
        return LATENS_OK;
    if (options->tokenizer || options->tokenizer_revision) {
        lt_hub_source source = {options->tokenizer_revision, options->download_dir, options->hf_token};
        LT_TRY(lt_hub_resolve(options->tokenizer ? options->tokenizer : model, source, LT_HUB_TEXT,
                              &engine->observer, &engine->tokenizer_folder, error));
        return lt_tokenizer_load(engine->tokenizer_folder, &engine->tokenizer, error);
    }
    latens_error cause;
    latens_status status =
        lt_tokenizer_load(engine->rank.engine_config.files.folder, &engine->tokenizer, &cause);
    if (status == LATENS_NOT_FOUND)
        lt_log(&engine->observer, LATENS_LOG_WARNING,
               "the checkpoint has no tokenizer: prompts must be token ids");
    else if (status != LATENS_OK)
        return LT_FAIL(error, status, "%s", cause.message);
    return LATENS_OK;
}

static latens_status load_rules(latens_engine *engine, const latens_options *options, latens_error *error) {
    const lt_engine_config *engine_config = &engine->rank.engine_config;
    lt_request_rules *rules = &engine->rules;
    *rules =
        (lt_request_rules){.vocab = engine_config->model->vocab,
                           .max_length = engine_config->limits.max_length,
                           .max_logprobs = LT_MIN(options->max_logprobs,
                                                  LT_MAX(engine_config->model->vocab, LATENS_MAX_LOGPROBS)),
                           .tokenizer = engine->tokenizer};
    lt_generation_config *generation = &rules->generation;
    LT_TRY(lt_generation_config_load(engine_config->files.folder, engine_config->files.config, generation,
                                     error));
    LT_TRY(lt_generation_config_override(options->generation_config, options->generation_overrides,
                                         generation, error));

    /* The tokenizer's end token counts too. One outside the vocabulary can never come. */
    if (engine->tokenizer && generation->eos_count < LT_MAX_EOS_TOKENS)
        generation->eos_tokens[generation->eos_count++] = lt_tokenizer_eos(engine->tokenizer);
    int kept = 0;
    for (int i = 0; i < generation->eos_count; i++)
        if (generation->eos_tokens[i] >= 0 && generation->eos_tokens[i] < rules->vocab)
            generation->eos_tokens[kept++] = generation->eos_tokens[i];
    generation->eos_count = kept;
    return LATENS_OK;
}

/* The first token that two tokenizers spell differently, or -1. */
static int32_t first_difference(const latens_tokenizer *a, const latens_tokenizer *b) {
    for (int32_t token = 0; token < LT_MIN(lt_tokenizer_size(a), lt_tokenizer_size(b)); token++) {
        size_t a_length = 0, b_length = 0;
        const char *a_piece = lt_tokenizer_piece(a, token, &a_length),
                   *b_piece = lt_tokenizer_piece(b, token, &b_length);
        bool special = lt_tokenizer_is_special(a, token) || lt_tokenizer_is_special(b, token);
        if (a_piece && b_piece && !special &&
            (a_length != b_length || memcmp(a_piece, b_piece, a_length) != 0))
            return token;
    }
    return -1;
}

/* Special tokens may differ, as they do between a base model and its tuned one. */
static latens_status check_draft_tokenizer(const latens_engine *engine, latens_error *error) {
    const char *folder = engine->rank.engine_config.draft_files.folder;
    latens_tokenizer *drafters;
    if (!folder || !engine->tokenizer || lt_tokenizer_load(folder, &drafters, NULL) != LATENS_OK)
        return LATENS_OK;
    int32_t token = first_difference(engine->tokenizer, drafters);
    lt_tokenizer_destroy(drafters);
    if (token >= 0)
        return LT_FAIL(error, LATENS_INVALID,
                       "the draft model: its vocabulary differs from the target's, first at token %d; they "
                       "must be the same",
                       token);
    return LATENS_OK;
}

static void announce(latens_engine *engine, const latens_options *options) {
    const lt_engine_config *engine_config = &engine->rank.engine_config;
    const lt_device *device = engine_config->device;
    const latens_plan *plan = &engine_config->plan;
    engine->info = (latens_engine_info){.folder = engine->tokenizer_folder ? engine->tokenizer_folder
                                                                           : engine_config->files.folder,
                                        .model_type = engine_config->model->model_type,
                                        .device = lt_device_backend(device)->name,
                                        .device_name = device->name,
                                        .dtype = lt_dtype_name(engine_config->model->settings.dtype),
                                        .attention_backend = lt_runner_backend_name(engine->rank.runner),
                                        .vocab_size = engine_config->model->vocab,
                                        .tokenizer = engine->tokenizer,
                                        .plan = plan,
                                        .data_parallel_size = engine->core_count,
                                        .caches_prefixes = options->enable_prefix_caching};
    lt_log(&engine->observer, LATENS_LOG_INFO,
           "%s in %s on %s, attention back end %s; weights %.2f GiB, cache %.2f GiB (%llu tokens)",
           engine->info.model_type, engine->info.dtype, device->name, engine->info.attention_backend,
           (double)plan->weight_bytes / LT_GIB, (double)plan->cache_bytes / LT_GIB,
           (unsigned long long)plan->cache_tokens);
    if (lt_runner_stand_in(engine->rank.runner))
        lt_log(&engine->observer, LATENS_LOG_INFO,
               "portable attention kernels stand in for the tuned back end: %s",
               lt_runner_stand_in(engine->rank.runner));
    lt_layout layout = engine_config->layout;
    if (lt_job_ranks(layout) > 1)
        lt_log(&engine->observer, LATENS_LOG_INFO,
               "that is rank 0 of %d: data %d, tensor %d, context %d, pipeline %d%s", lt_job_ranks(layout),
               layout.engines, layout.tensor, layout.context, layout.stages,
               layout.whole_experts ? ", whole experts" : "");
    if (engine_config->verification.synthetic)
        lt_log(&engine->observer, LATENS_LOG_WARNING,
               "draft tokens are accepted by chance (rejection_sample_method synthetic): the text is NOT the "
               "model's; use this for benchmarks only");
    if (device->warning)
        lt_log(&engine->observer, LATENS_LOG_WARNING, "%s", device->warning);
}

static latens_status create_core(latens_engine *engine, const latens_options *options, int number,
                                 latens_error *error) {
    lt_engine_core *core = &engine->cores[number];
    lt_pool_settings pool = engine->rank.pool;
    pool.engine = number;
    lt_scheduler_config config = {.geometry = engine->rank.engine_config.geometry,
                                  .limits = engine->rank.engine_config.limits,
                                  .prefix_caching = options->enable_prefix_caching,
                                  .retention_interval = options->prefix_cache_retention_interval,
                                  .late_reach =
                                      lt_engine_config_late_reach(&engine->rank.engine_config, options),
                                  .drafter = lt_engine_config_drafter(&engine->rank.engine_config, options),
                                  .pool = lt_has_pool(options) ? &pool : NULL};
    if (options->events.enabled) {
        core->events = (lt_events){.engine = number,
                                   .block_size = LT_MIN(config.geometry.page_size, LT_MAX_EVENT_BLOCK)};
        config.events = &core->events;
        LT_TRY(lt_publisher_create(&options->events, number, &core->publisher, error));
    }
    LT_TRY(lt_scheduler_create(&config, &core->scheduler, error));
    core->stats.size = sizeof core->stats;
    lt_scheduler_stats(core->scheduler, &core->stats);
    lt_balancer_add(&engine->balancer, core->scheduler);
    return LATENS_OK;
}

static latens_status create_cores(latens_engine *engine, const char *model, const latens_options *options,
                                  latens_error *error) {
    LT_TRY(load_tokenizer(engine, model, options, error));
    LT_TRY(load_rules(engine, options, error));
    LT_TRY(check_draft_tokenizer(engine, error));
    int count = engine->rules.engines = engine->rank.engine_config.layout.engines;
    engine->cores = calloc((size_t)count, sizeof *engine->cores);
    if (!engine->cores)
        return LT_FAIL_MEMORY(error);
    while (engine->core_count < count)
        LT_TRY(create_core(engine, options, engine->core_count++, error));
    return LATENS_OK;
}

static void free_core(lt_engine_core *core, bool started) {
    lt_scheduler_destroy(core->scheduler);
    if (started) /* routers hear that the cache has gone */
        lt_publish_events(core->publisher, &core->events);
    lt_publisher_destroy(core->publisher);
    lt_buffer_free(&core->events.packed);
}

/* Sets one of the loop's flags, and wakes the loop. */
static void ask_loop(latens_engine *engine, bool *flag) {
    pthread_mutex_lock(&engine->lock);
    *flag = true;
    pthread_cond_broadcast(&engine->has_work);
    pthread_mutex_unlock(&engine->lock);
}

static void on_report(void *user) {
    latens_engine *engine = user;
    ask_loop(engine, &engine->has_reports);
}

static latens_status start(latens_engine *engine, const char *model, const latens_options *options,
                           latens_error *error) {
    LT_TRY(lt_rank_plan(&engine->rank, model, options, error));
    LT_TRY(lt_rank_load(&engine->rank, options, create_cores(engine, model, options, error), error));
    if (!options->has_seed && getentropy(&engine->seed, sizeof engine->seed) != 0)
        return LT_FAIL(error, LATENS_IO, "cannot get a random seed: %s; give --seed", strerror(errno));
    lt_request_rules *rules = &engine->rules;
    if (rules->tokenizer) /* indexing takes tens of milliseconds, too long for a request to do */
        LT_TRY(lt_token_index_create(rules->tokenizer, rules->vocab, rules->generation.eos_tokens,
                                     (size_t)rules->generation.eos_count, &rules->token_index, error));
    engine->rules.by_priority = options->by_priority;
    engine->is_producer = options->pool.role == LT_PRODUCER;
    if (engine->rank.pool.io_workers)
        lt_io_workers_set_waker(engine->rank.pool.io_workers, on_report, engine);
    announce(engine, options);

    engine->output_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (engine->output_fd < 0)
        return LT_FAIL(error, LATENS_IO, "cannot create an event descriptor: %s", strerror(errno));
    lt_watchdog_set_handler(engine->rank.world.watchdog, lt_engine_fail_job, engine);
    engine->started = pthread_create(&engine->thread, NULL, lt_engine_loop, engine) == 0;
    return engine->started ? LATENS_OK : LT_FAIL(error, LATENS_NO_MEMORY, "cannot start a thread");
}

latens_status lt_engine_create(const char *model, const latens_options *options, latens_engine **engine,
                               latens_error *error) {
    *engine = malloc(sizeof **engine);
    if (!*engine)
        return LT_FAIL_MEMORY(error);
    **engine = (latens_engine){.observer = options->observer,
                               .seed = options->seed,
                               .output_fd = -1,
                               .mask_lock = PTHREAD_MUTEX_INITIALIZER,
                               .lock = PTHREAD_MUTEX_INITIALIZER,
                               .has_work = PTHREAD_COND_INITIALIZER,
                               .has_outputs = PTHREAD_COND_INITIALIZER,
                               .next_id = 1};
    latens_error unwanted; /* other ranks are told the error */
    latens_status status = start(*engine, model, options, error ? error : &unwanted);
    if (status != LATENS_OK) {
        lt_engine_destroy(*engine);
        *engine = NULL;
    }
    return status;
}

/* A stranded loop may never return, so it is not waited for. */
static void stop_loop(latens_engine *engine) {
    ask_loop(engine, &engine->stopping);
    pthread_mutex_lock(&engine->lock);
    while (!engine->has_ended && !engine->stranded)
        pthread_cond_wait(&engine->has_work, &engine->lock);
    bool has_ended = engine->has_ended;
    pthread_mutex_unlock(&engine->lock);
    if (has_ended)
        pthread_join(engine->thread, NULL);
    else
        pthread_detach(engine->thread);
}

void lt_engine_destroy(latens_engine *engine) {
    if (!engine)
        return;
    if (engine->started)
        stop_loop(engine);
    for (latens_output *output; (output = lt_engine_next(engine, 0));)
        free(output);

    for (int i = 0; i < engine->core_count; i++)
        free_core(&engine->cores[i], engine->started);
    if (engine->rank.pool.io_workers)
        lt_io_workers_set_waker(engine->rank.pool.io_workers, NULL, NULL);
    bool is_unused = lt_rank_free(&engine->rank, engine->failure.status != LATENS_OK);
    lt_token_index_destroy(engine->rules.token_index);
    lt_thread_pool_destroy(engine->mask_threads);
    if (engine->tokenizer)
        lt_tokenizer_destroy(engine->tokenizer);
    free(engine->tokenizer_folder);

    if (engine->output_fd >= 0)
        close(engine->output_fd);
    if (!is_unused)
        return;
    for (int i = 0; i < engine->core_count; i++)
        lt_step_free(&engine->cores[i].remote_step);
    free(engine->cores);
    free(engine);
}

/* Gives the engine's failure, if it has one. Call it with the lock held. */
static latens_status report_failure(const latens_engine *engine, latens_error *error) {
    if (engine->failure.status && error)
        *error = engine->failure;
    return engine->failure.status;
}

latens_status lt_engine_health(latens_engine *engine, latens_error *error) {
    pthread_mutex_lock(&engine->lock);
    latens_status status = report_failure(engine, error);
    pthread_mutex_unlock(&engine->lock);
    return status;
}

/* The threads that compute masks. With a GPU, half of the cores are free for that. */
static int mask_thread_count(const latens_engine *engine) {
    enum { MOST = 8 };
    return lt_device_backend(engine->rank.engine_config.device)->uses_host_memory
               ? 1
               : LT_MIN((lt_host_threads("") + 1) / 2, MOST);
}

/* Creates the mask threads when the first request needs them. */
static latens_status prepare_for_masks(latens_engine *engine, latens_error *error) {
    latens_status status = LATENS_OK;
    pthread_mutex_lock(&engine->mask_lock);
    if (!engine->mask_threads)
        status = lt_thread_pool_create(mask_thread_count(engine), &engine->mask_threads, error);
    pthread_mutex_unlock(&engine->mask_lock);
    return status;
}

static void destroy_replies(lt_request *first) {
    for (lt_request *next; first; first = next) {
        next = first->next;
        lt_request_destroy(first);
    }
}

/* Appends the request's replies to a list. On failure it has those that were made. */
static latens_status create_replies(latens_engine *engine, const latens_request *request, uint64_t id,
                                    lt_request **first, lt_request **last, latens_error *error) {
    lt_request_input *input;
    LT_TRY(lt_request_input_create(&engine->rules, request, &input, error));
    latens_status status = LATENS_OK;
    for (int32_t i = 0; i < LT_MAX(request->n, 1); i++) {
        lt_request *reply;
        status = lt_request_create(input, i, lt_mix64(lt_mix64(engine->seed) + id), &reply, error);
        if (status != LATENS_OK)
            break;
        reply->id = id;
        reply->previous = *last;
        *(*last ? &(*last)->next : first) = reply;
        *last = reply;
    }
    lt_request_input_release(input);
    return status;
}

latens_status lt_engine_submit(latens_engine *engine, const latens_request *requests, size_t count,
                               uint64_t *ids, latens_error *error) {
    uint64_t first_id = atomic_fetch_add(&engine->next_id, count), replies = 0;
    lt_request *first = NULL, *last = NULL;
    latens_status status = LATENS_OK;
    for (size_t i = 0; i < count && status == LATENS_OK; i++) {
        const latens_request *request = &requests[i];
        if (request->constraint || request->allowed_token_count || request->bad_word_count)
            status = prepare_for_masks(engine, error);
        if (status == LATENS_OK)
            status = create_replies(engine, request, first_id + i, &first, &last, error);
        if (ids)
            ids[i] = first_id + i;
        replies += (uint64_t)LT_MAX(request->n, 1);
    }

    pthread_mutex_lock(&engine->lock);
    if (status == LATENS_OK)
        status = report_failure(engine, error);
    if (status == LATENS_OK && first) {
        first->previous = engine->newest;
        *(engine->newest ? &engine->newest->next : &engine->oldest) = first;
        engine->newest = last;
        if (!engine->arrival_count)
            engine->arrivals = first;
        engine->arrival_count += replies;
        pthread_cond_broadcast(&engine->has_work);
    }
    pthread_mutex_unlock(&engine->lock);
    if (status != LATENS_OK)
        destroy_replies(first);
    return status;
}

static lt_request *find_request(lt_request *from, uint64_t id) {
    while (from && from->id != id)
        from = from->next;
    return from;
}

/* The replies of a request are neighbours. Callers cancel a batch in the order they submitted it, so the
 * search starts behind the last one cancelled. */
void lt_engine_cancel(latens_engine *engine, uint64_t id) {
    pthread_mutex_lock(&engine->lock);
    lt_request *reply = engine->last_cancelled ? find_request(engine->last_cancelled->next, id) : NULL;
    for (reply = reply ? reply : find_request(engine->oldest, id); reply && reply->id == id;
         reply = reply->next) {
        reply->cancelled = engine->has_cancellations = true;
        engine->last_cancelled = reply;
    }
    pthread_cond_broadcast(&engine->has_work);
    pthread_mutex_unlock(&engine->lock);
}

latens_output *lt_engine_next(latens_engine *engine, int timeout_ms) {
    struct timespec deadline = lt_timespec_of(lt_now() + timeout_ms / 1e3);
    pthread_mutex_lock(&engine->lock);
    for (int result = 0; !engine->outputs.first && timeout_ms != 0 && result == 0;)
        result = timeout_ms < 0 ? pthread_cond_wait(&engine->has_outputs, &engine->lock)
                                : pthread_cond_clockwait(&engine->has_outputs, &engine->lock, CLOCK_MONOTONIC,
                                                         &deadline);
    lt_output *output = engine->outputs.first;
    if (output && output->next) {
        engine->outputs.first = output->next;
    } else if (output || engine->failure.status) {
        eventfd_t count;
        eventfd_read(engine->output_fd, &count);
        engine->outputs = (lt_output_list){0};
    }
    pthread_mutex_unlock(&engine->lock);
    return output ? &output->output : NULL;
}

/* Requests that no scheduler has yet count as engine 0's. */
void lt_engine_stats(latens_engine *engine, int first_core, int core_count, latens_stats *stats) {
    pthread_mutex_lock(&engine->lock);
    *stats = (latens_stats){.size = sizeof *stats, .waiting = first_core ? 0 : engine->arrival_count};
    for (int i = first_core; i < first_core + core_count; i++)
        lt_add_stats(stats, &engine->cores[i].stats);
    pthread_mutex_unlock(&engine->lock);
}

void lt_engine_reset_prefix_cache(latens_engine *engine) {
    ask_loop(engine, &engine->wants_reset);
}
