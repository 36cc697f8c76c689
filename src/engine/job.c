#include "engine/job.h"

#include <stdlib.h>

/* Below this, dividing by the temperature only risks overflow: the draw is greedy. */
static const float least_temperature = 1e-5f;

static void *copy_array(lt_arena *arena, const void *items, size_t count, size_t item_bytes) {
    void *copy = lt_arena_alloc(arena, count + 1, item_bytes);
    return copy && count ? memcpy(copy, items, count * item_bytes) : copy;
}

static void describe_sampling(const lt_job *job, const latens_request *request, uint64_t seed,
                              lt_sampling *sampling) {
    const lt_generation_config *generation = &job->rules->generation;
    sampling->temperature = request->temperature < least_temperature ? 0 : request->temperature;
    sampling->top_p = request->top_p;
    sampling->min_p = request->min_p;
    sampling->top_k = LT_MAX(request->top_k, 0);
    sampling->presence_penalty = request->presence_penalty;
    sampling->frequency_penalty = request->frequency_penalty;
    sampling->repetition_penalty = request->repetition_penalty;
    sampling->seed = request->has_seed ? request->seed : seed;
    for (size_t i = 0; i < request->logit_bias_count; i++)
        sampling->biases[sampling->bias_count++] = request->logit_bias[i];
    if (!request->min_tokens)
        return;
    sampling->barred_until = (int32_t)request->prompt_count + request->min_tokens;
    for (size_t i = 0; i < request->stop_token_count; i++)
        sampling->barred[sampling->barred_count++] = request->stop_token_ids[i];
    for (int i = 0; i < generation->eos_count && !request->ignore_eos; i++)
        sampling->barred[sampling->barred_count++] = generation->eos_tokens[i];
}

static bool copy_request(lt_job *job, const latens_request *request, uint64_t seed) {
    lt_sampling *sampling = lt_arena_alloc(&job->prompt_arena, 1, sizeof *sampling);
    int32_t count = (int32_t)request->prompt_count;
    size_t salt_length = request->cache_salt ? request->cache_salt_length : 0;
    job->spec = (lt_request_spec){
        .user = job,
        .prompt = copy_array(&job->prompt_arena, request->prompt, request->prompt_count, sizeof(int32_t)),
        .prompt_count = count,
        .stable_count = (int32_t)request->stable_count,
        .salt = copy_array(&job->prompt_arena, request->cache_salt, salt_length, 1),
        .salt_length = salt_length,
        .max_tokens = request->max_tokens < 0 ? job->rules->max_length - count : request->max_tokens,
        .sampling = sampling,
        .logprobs = request->logprobs,
        .prompt_logprobs = request->prompt_logprobs,
    };
    const char **stop = lt_arena_alloc(&job->arena, request->stop_count + 1, sizeof *stop);
    job->settings.stop = stop;
    job->settings.stop_token_ids =
        copy_array(&job->arena, request->stop_token_ids, request->stop_token_count, sizeof(int32_t));
    if (!sampling || !job->spec.prompt || !job->spec.salt || !stop || !job->settings.stop_token_ids)
        return false;
    describe_sampling(job, request, seed, sampling);
    for (size_t i = 0; i < request->stop_count; i++) {
        stop[i] = lt_arena_strndup(&job->arena, request->stop[i], strlen(request->stop[i]));
        if (!stop[i])
            return false;
    }
    return request->prompt_logprobs < 0 || LT_VEC_RESERVE(&job->scores, request->prompt_count);
}

latens_status lt_job_create(const lt_job_rules *rules, const latens_request *request, uint64_t seed,
                            lt_job **job, latens_error *error) {
    lt_job *made = malloc(sizeof *made);
    if (!made)
        return LT_FAIL_MEMORY(error);
    *made = (lt_job){.rules = rules, .settings = *request, .submitted = lt_now()};
    made->last_resort = malloc(sizeof(lt_output) + sizeof(latens_error));
    latens_status status =
        made->last_resort && copy_request(made, request, seed) ? LATENS_OK : LT_FAIL_MEMORY(error);
    if (status == LATENS_OK && rules->tokenizer)
        status = latens_detokenizer_create(rules->tokenizer,
                                           request->skip_special_tokens ? LATENS_SKIP_SPECIAL_TOKENS : 0,
                                           &made->detokenizer, error);
    if (status == LATENS_OK && request->constraint)
        status = lt_matcher_create(request->constraint, rules->token_index, &made->spec.matcher, error);
    if (status == LATENS_OK)
        *job = made;
    else
        lt_job_destroy(made);
    return status;
}

void lt_job_destroy(lt_job *job) {
    if (job->detokenizer)
        latens_detokenizer_destroy(job->detokenizer);
    lt_matcher_destroy(job->spec.matcher);
    lt_arena_free(&job->arena);
    lt_arena_free(&job->prompt_arena);
    lt_buffer_free(&job->text);
    free(job->scores.items);
    free(job->last_resort);
    free(job);
}

latens_status lt_job_start(lt_job *job, lt_scheduler *scheduler, latens_error *error) {
    LT_TRY(lt_scheduler_add(scheduler, &job->spec, &job->request, error));
    lt_arena_free(&job->prompt_arena); /* the scheduler has its own copy */
    return LATENS_OK;
}

/* An output that holds the job's totals and nothing new. */
static latens_output begin_output(const lt_job *job) {
    double scheduled = job->request ? lt_request_first_scheduled(job->request) : 0;
    return (latens_output){.id = job->id,
                           .user = job->settings.user,
                           .text = "",
                           .stop_token = -1,
                           .prompt_count = job->settings.prompt_count,
                           .cached_count = job->request ? (size_t)lt_request_cached_tokens(job->request) : 0,
                           .generated_count = (size_t)job->generated,
                           .queue_seconds = scheduled > 0 ? scheduled - job->submitted : 0,
                           .first_token_seconds = job->first_token,
                           .seconds = lt_now() - job->submitted};
}

lt_output *lt_job_abandon(lt_job *job, const latens_error *error) {
    lt_output *last = job->last_resort;
    job->last_resort = NULL;
    *last = (lt_output){.output = begin_output(job)};
    last->output.finish = error ? LATENS_FINISH_ERROR : LATENS_FINISH_CANCELLED;
    last->output.error = error ? memcpy(last + 1, error, sizeof *error) : NULL;
    return last;
}

static bool lists(const int32_t *tokens, size_t count, int32_t token) {
    for (size_t i = 0; i < count; i++)
        if (tokens[i] == token)
            return true;
    return false;
}

/* Ends the reply at the earliest stop string that reaches into the text from `fresh` on. */
static void find_stop_string(lt_job *job, size_t fresh, latens_output *output) {
    size_t start = SIZE_MAX, end = 0;
    for (size_t i = 0; i < job->settings.stop_count && fresh < job->text.length; i++) {
        const char *stop = job->settings.stop[i];
        size_t length = strlen(stop), from = fresh - LT_MIN(fresh, length - 1);
        const char *found = memmem(job->text.data + from, job->text.length - from, stop, length);
        if (found && (size_t)(found - job->text.data) < start) {
            start = (size_t)(found - job->text.data);
            end = start + length;
            output->stop_string = stop;
        }
    }
    if (!output->stop_string)
        return;
    output->finish = LATENS_FINISH_STOP;
    lt_buffer_truncate(&job->text, job->settings.include_stop_str_in_output ? end : start);
}

/* The length of the text that cannot turn out to begin a stop string. */
static size_t settled_length(const lt_job *job) {
    size_t settled = job->text.length;
    for (size_t i = 0; i < job->settings.stop_count; i++)
        for (size_t start = 0; start < settled; start++)
            if (strncmp(job->settings.stop[i], job->text.data + start, job->text.length - start) == 0)
                settled = start;
    return settled;
}

static void take_token(lt_job *job, int32_t token, bool at_length, latens_output *output) {
    const latens_request *settings = &job->settings;
    const lt_generation_config *generation = &job->rules->generation;
    bool is_eos =
        !settings->ignore_eos && lists(generation->eos_tokens, (size_t)generation->eos_count, token);
    if (!is_eos && lists(settings->stop_token_ids, settings->stop_token_count, token))
        output->stop_token = token;
    if (is_eos || output->stop_token >= 0)
        output->finish = LATENS_FINISH_STOP;
    if (!job->detokenizer)
        return;

    size_t fresh = job->text.length, length;
    if (!output->finish || settings->include_stop_str_in_output) {
        const char *piece = latens_detokenizer_push(job->detokenizer, token, &length);
        lt_buffer_append(&job->text, piece, length);
    }
    if (output->finish || at_length) {
        const char *rest = latens_detokenizer_flush(job->detokenizer, &length);
        lt_buffer_append(&job->text, rest, length);
    }
    if (!output->finish && job->generated > settings->min_tokens)
        find_stop_string(job, fresh, output);
}

/* Copies `bytes` to *cursor, and moves that on. */
static void *pack(char **cursor, const void *from, size_t bytes) {
    *cursor += bytes;
    return bytes ? memcpy(*cursor - bytes, from, bytes) : *cursor;
}

/* Gives the output a life of its own, with the token, the prompt's scores and the settled text. */
static lt_output *pack_output(lt_job *job, latens_output output, const latens_logprobs *token) {
    size_t score_bytes = job->scores.count * sizeof *job->scores.items;
    size_t stop_bytes = output.stop_string ? strlen(output.stop_string) + 1 : 0;
    output.text_length = output.finish ? job->text.length : settled_length(job);
    lt_output *packed =
        malloc(sizeof *packed + score_bytes + sizeof *token + stop_bytes + output.text_length + 1);
    if (!packed)
        return NULL;
    char *cursor = (char *)(packed + 1);
    if (job->scores.items)
        output.prompt_logprobs = pack(&cursor, job->scores.items, score_bytes);
    if (token) {
        const latens_logprobs *copy = pack(&cursor, token, sizeof *token);
        output.tokens = &copy->token;
        output.token_count = 1;
        output.logprobs = job->settings.logprobs >= 0 ? copy : NULL;
    }
    if (output.stop_string)
        output.stop_string = pack(&cursor, output.stop_string, stop_bytes);
    output.text = pack(&cursor, job->text.data, output.text_length);
    *cursor = '\0';
    *packed = (lt_output){.output = output};

    lt_buffer_drop_front(&job->text, output.text_length);
    free(job->scores.items);
    memset(&job->scores, 0, sizeof job->scores);
    return packed;
}

lt_output *lt_job_advance(lt_job *job, const lt_request_update *update) {
    latens_error error;
    if (update->not_finite) {
        lt_error_set(&error, LATENS_NUMERIC, "",
                     "the model produced NaN or infinity for this request; check the checkpoint");
        return lt_job_abandon(job, &error);
    }
    if (update->token && job->spec.matcher &&
        lt_matcher_take(job->spec.matcher, update->token->token, &error) != LATENS_OK)
        return lt_job_abandon(job, &error);
    for (int i = 0; i < update->score_count; i++)
        job->scores.items[job->scores.count++] = update->scores[i];
    if (!update->token && !update->at_length)
        return NULL;

    if (!job->generated)
        job->first_token = lt_now() - job->submitted;
    job->generated += update->token != NULL;
    latens_output output = begin_output(job);
    if (update->token)
        take_token(job, update->token->token, update->at_length, &output);
    if (!output.finish && update->at_length)
        output.finish = LATENS_FINISH_LENGTH;
    lt_output *packed = job->text.failed ? NULL : pack_output(job, output, update->token);
    if (packed)
        return packed;
    (void)LT_FAIL_MEMORY(&error);
    return lt_job_abandon(job, &error);
}
