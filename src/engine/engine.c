/* The public functions of the engine. */
#include "engine/engine.h"

#include "device/cpu/host.h"
#include "text/tokenizer.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

static latens_status load_rules(latens_engine *engine, latens_error *error) {
    const lt_blueprint *blueprint = &engine->rank.blueprint;
    latens_error cause;
    latens_status status = latens_tokenizer_load(blueprint->files.folder, &engine->tokenizer, &cause);
    if (status == LATENS_NOT_FOUND)
        lt_log(&engine->observer, LATENS_LOG_WARNING,
               "the checkpoint has no tokenizer: prompts must be token ids");
    else if (status != LATENS_OK)
        return LT_FAIL(error, status, "%s", cause.message);
    lt_job_rules *rules = &engine->rules;
    *rules = (lt_job_rules){.vocab = blueprint->model->vocab,
                            .max_length = blueprint->limits.max_length,
                            .tokenizer = engine->tokenizer};
    lt_generation_config *generation = &rules->generation;
    LT_TRY(lt_generation_config_load(blueprint->files.folder, blueprint->files.config, generation, error));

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
    for (int32_t token = 0; token < LT_MIN(latens_tokenizer_size(a), latens_tokenizer_size(b)); token++) {
        size_t a_length = 0, b_length = 0;
        const char *a_piece = latens_tokenizer_piece(a, token, &a_length),
                   *b_piece = latens_tokenizer_piece(b, token, &b_length);
        bool special = lt_tokenizer_is_special(a, token) || lt_tokenizer_is_special(b, token);
        if (a_piece && b_piece && !special &&
            (a_length != b_length || memcmp(a_piece, b_piece, a_length) != 0))
            return token;
    }
    return -1;
}

/* Special tokens may differ, as they do between a base model and its tuned one. */
static latens_status check_draft_tokenizer(const latens_engine *engine, latens_error *error) {
    const char *folder = engine->rank.blueprint.draft_files.folder;
    latens_tokenizer *drafters;
    if (!folder || !engine->tokenizer || latens_tokenizer_load(folder, &drafters, NULL) != LATENS_OK)
        return LATENS_OK;
    int32_t token = first_difference(engine->tokenizer, drafters);
    latens_tokenizer_destroy(drafters);
    if (token >= 0)
        return LT_FAIL(error, LATENS_INVALID,
                       "the draft model: its vocabulary differs from the target's, first at token %d; they "
                       "must be the same",
                       token);
    return LATENS_OK;
}

static void announce(latens_engine *engine) {
    const lt_blueprint *blueprint = &engine->rank.blueprint;
    const lt_device *device = blueprint->device;
    const latens_plan *plan = &blueprint->plan;
    engine->info = (latens_engine_info){.folder = blueprint->files.folder,
                                        .model_type = blueprint->model->model_type,
                                        .device = device->kind == LT_DEVICE_CUDA ? "cuda" : "cpu",
                                        .device_name = device->name,
                                        .dtype = lt_dtype_name(blueprint->model->settings.dtype),
                                        .attention_backend = lt_runner_backend_name(engine->rank.runner),
                                        .vocab_size = blueprint->model->vocab,
                                        .tokenizer = engine->tokenizer,
                                        .plan = plan};
    lt_log(&engine->observer, LATENS_LOG_INFO,
           "%s in %s on %s, attention back end %s; weights %.2f GiB, cache %.2f GiB (%llu tokens)",
           engine->info.model_type, engine->info.dtype, device->name, engine->info.attention_backend,
           (double)plan->weight_bytes / LT_GIB, (double)plan->cache_bytes / LT_GIB,
           (unsigned long long)plan->cache_tokens);
    lt_layout layout = blueprint->layout;
    if (lt_layout_ranks(layout) > 1)
        lt_log(&engine->observer, LATENS_LOG_INFO,
               "that is rank 0 of %d: tensor %d, context %d, pipeline %d%s", lt_layout_ranks(layout),
               layout.tensor, layout.context, layout.stages, layout.whole_experts ? ", whole experts" : "");
    if (device->warning)
        lt_log(&engine->observer, LATENS_LOG_WARNING, "%s", device->warning);
}

static latens_status create_scheduler(latens_engine *engine, const latens_options *options,
                                      latens_error *error) {
    LT_TRY(load_rules(engine, error));
    LT_TRY(check_draft_tokenizer(engine, error));
    lt_scheduler_config config = {.geometry = engine->rank.blueprint.geometry,
                                  .limits = engine->rank.blueprint.limits,
                                  .prefix_caching = options->enable_prefix_caching,
                                  .retention_interval = options->prefix_cache_retention_interval,
                                  .drafter = lt_blueprint_drafter(&engine->rank.blueprint, options),
                                  .pool = lt_has_pool(options) ? &engine->rank.pool : NULL};
    return lt_scheduler_create(&config, &engine->scheduler, error);
}

/* Sets one of the loop's flags. */
static void ask_loop(latens_engine *engine, bool *flag) {
    pthread_mutex_lock(&engine->lock);
    *flag = true;
    pthread_cond_signal(&engine->has_work);
    pthread_mutex_unlock(&engine->lock);
}

static void on_report(void *user) {
    latens_engine *engine = user;
    ask_loop(engine, &engine->has_reports);
}

static latens_status start(latens_engine *engine, const char *model, const latens_options *options,
                           latens_error *error) {
    if (latens_options_ranks(options) > 1 && latens_launched_rank() > 0)
        return LT_FAIL(error, LATENS_INVALID,
                       "only rank 0 creates the engine; the others call latens_engine_follow");
    LT_TRY(lt_rank_plan(&engine->rank, model, options, error));
    LT_TRY(lt_rank_load(&engine->rank, options, create_scheduler(engine, options, error), error));
    engine->is_producer = options->pool.role == LT_PRODUCER;
    if (engine->rank.pool.couriers)
        lt_couriers_set_alarm(engine->rank.pool.couriers, on_report, engine);
    announce(engine);

    lt_scheduler_stats(engine->scheduler, &engine->stats);
    engine->output_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (engine->output_fd < 0)
        return LT_FAIL(error, LATENS_IO, "cannot create an event descriptor: %s", strerror(errno));
    engine->started = pthread_create(&engine->thread, NULL, lt_engine_loop, engine) == 0;
    return engine->started ? LATENS_OK : LT_FAIL(error, LATENS_NO_MEMORY, "cannot start a thread");
}

latens_status latens_engine_create(const char *model, const latens_options *options, latens_engine **engine,
                                   latens_error *error) {
    *engine = malloc(sizeof **engine);
    if (!*engine)
        return LT_FAIL_MEMORY(error);
    **engine = (latens_engine){.observer = options->observer,
                               .seed = options->seed,
                               .output_fd = -1,
                               .index_lock = PTHREAD_MUTEX_INITIALIZER,
                               .lock = PTHREAD_MUTEX_INITIALIZER,
                               .has_work = PTHREAD_COND_INITIALIZER,
                               .has_outputs = PTHREAD_COND_INITIALIZER,
                               .next_id = 1,
                               .stats.size = sizeof(latens_stats)};
    latens_error unwanted; /* other ranks are told the error */
    latens_status status = start(*engine, model, options, error ? error : &unwanted);
    if (status != LATENS_OK) {
        latens_engine_destroy(*engine);
        *engine = NULL;
    }
    return status;
}

void latens_engine_destroy(latens_engine *engine) {
    if (!engine)
        return;
    if (engine->started) {
        ask_loop(engine, &engine->stopping);
        pthread_join(engine->thread, NULL);
    }
    for (latens_output *output; (output = latens_engine_next(engine, 0));)
        latens_output_destroy(output);

    lt_scheduler_destroy(engine->scheduler);
    if (engine->rank.pool.couriers)
        lt_couriers_set_alarm(engine->rank.pool.couriers, NULL, NULL);
    lt_rank_free(&engine->rank, engine->failure.status != LATENS_OK);
    lt_token_index_destroy(engine->rules.token_index);
    lt_thread_pool_destroy(engine->mask_threads);
    if (engine->tokenizer)
        latens_tokenizer_destroy(engine->tokenizer);

    if (engine->output_fd >= 0)
        close(engine->output_fd);
    free(engine);
}

const latens_engine_info *latens_engine_describe(const latens_engine *engine) {
    return &engine->info;
}

/* With the lock held. */
static latens_status report_failure(const latens_engine *engine, latens_error *error) {
    if (engine->failure.status && error)
        *error = engine->failure;
    return engine->failure.status;
}

latens_status latens_engine_health(latens_engine *engine, latens_error *error) {
    pthread_mutex_lock(&engine->lock);
    latens_status status = report_failure(engine, error);
    pthread_mutex_unlock(&engine->lock);
    return status;
}

void latens_request_init(const latens_engine *engine, latens_request *request, size_t size) {
    latens_request defaults;
    lt_request_defaults(&engine->rules, &defaults);
    memset(request, 0, size);
    request->size = size;
    lt_copy_sized(request, &defaults);
}

/* Checks the request, and gives it the fields that its caller was compiled without. */
static latens_status complete_request(const latens_engine *engine, const latens_request *request,
                                      latens_request *whole, latens_error *error) {
    lt_request_defaults(&engine->rules, whole);
    lt_copy_sized(whole, request);
    return lt_request_check(&engine->rules, whole, error);
}

latens_status latens_request_check(const latens_engine *engine, const latens_request *request,
                                   latens_error *error) {
    latens_request whole;
    return complete_request(engine, request, &whole, error);
}

/* Beside a GPU, half of the cores are spare. */
static int mask_thread_count(const latens_engine *engine) {
    enum { MOST = 8 };
    return engine->rank.blueprint.device->kind == LT_DEVICE_CPU ? 1
                                                                : LT_MIN((lt_host_threads("") + 1) / 2, MOST);
}

/* It takes tens of milliseconds, which engines that constrain nothing should not add to their start. */
static latens_status prepare_for_masks(latens_engine *engine, latens_error *error) {
    lt_job_rules *rules = &engine->rules;
    latens_status status = LATENS_OK;
    pthread_mutex_lock(&engine->index_lock);
    if (!engine->mask_threads)
        status = lt_thread_pool_create(mask_thread_count(engine), &engine->mask_threads, error);
    if (status == LATENS_OK && !rules->token_index)
        status = lt_token_index_create(rules->tokenizer, rules->vocab, rules->generation.eos_tokens,
                                       (size_t)rules->generation.eos_count, &rules->token_index, error);
    pthread_mutex_unlock(&engine->index_lock);
    return status;
}

latens_status latens_engine_submit(latens_engine *engine, const latens_request *request, uint64_t *id,
                                   latens_error *error) {
    latens_request whole;
    lt_job *job;
    LT_TRY(complete_request(engine, request, &whole, error));
    if (whole.constraint)
        LT_TRY(prepare_for_masks(engine, error));
    uint64_t number = atomic_fetch_add(&engine->next_id, 1);
    LT_TRY(lt_job_create(&engine->rules, &whole, lt_mix64(lt_mix64(engine->seed) + number), &job, error));
    job->id = number;
    if (id)
        *id = number;

    pthread_mutex_lock(&engine->lock);
    latens_status status = report_failure(engine, error);
    if (status == LATENS_OK) {
        job->previous = engine->newest;
        *(engine->newest ? &engine->newest->next : &engine->oldest) = job;
        engine->newest = job;
        if (!engine->arrival_count++)
            engine->arrivals = job;
        pthread_cond_signal(&engine->has_work);
    } else {
        lt_job_destroy(job);
    }
    pthread_mutex_unlock(&engine->lock);
    return status;
}

void latens_engine_cancel(latens_engine *engine, uint64_t id) {
    pthread_mutex_lock(&engine->lock);
    lt_job *job = engine->oldest;
    while (job && job->id != id)
        job = job->next;
    if (job)
        job->cancelled = engine->has_cancellations = true;
    pthread_cond_signal(&engine->has_work);
    pthread_mutex_unlock(&engine->lock);
}

latens_output *latens_engine_next(latens_engine *engine, int timeout_ms) {
    struct timespec deadline = lt_timespec_of(lt_now() + timeout_ms / 1e3);
    pthread_mutex_lock(&engine->lock);
    for (int result = 0; !engine->outputs.first && timeout_ms != 0 && result == 0;)
        result = timeout_ms < 0 ? pthread_cond_wait(&engine->has_outputs, &engine->lock)
                                : pthread_cond_clockwait(&engine->has_outputs, &engine->lock, CLOCK_MONOTONIC,
                                                         &deadline);
    lt_output *output = engine->outputs.first;
    if (output && output->next) {
        engine->outputs.first = output->next;
    } else if (output) {
        eventfd_t count;
        eventfd_read(engine->output_fd, &count);
        engine->outputs = (lt_output_list){0};
    }
    pthread_mutex_unlock(&engine->lock);
    return output ? &output->output : NULL;
}

void latens_output_destroy(latens_output *output) {
    free(output);
}

int latens_engine_output_fd(const latens_engine *engine) {
    return engine->output_fd;
}

void latens_engine_stats(latens_engine *engine, latens_stats *stats) {
    pthread_mutex_lock(&engine->lock);
    latens_stats now = engine->stats;
    now.waiting += engine->arrival_count;
    pthread_mutex_unlock(&engine->lock);
    lt_copy_sized(stats, &now);
}

void latens_engine_reset_prefix_cache(latens_engine *engine) {
    ask_loop(engine, &engine->wants_reset);
}
