#include "engine/request.h"

#include "engine/beam_search.h"
#include "text/tokenizer.h"

#include <stdlib.h>

latens_status lt_request_create(lt_request_input *input, int32_t index, uint64_t seed, lt_request **request,
                                latens_error *error) {
    const lt_request_rules *rules = input->rules;
    const latens_request *params = &input->settings;
    lt_request *made = malloc(sizeof *made);
    if (!made)
        return LT_FAIL_MEMORY(error);
    input->holders++;
    *made = (lt_request){.input = input,
                         .index = index,
                         .seed = (params->has_seed ? params->seed : seed) + (uint64_t)index,
                         .last_resort = malloc(sizeof(lt_output) + sizeof(latens_error)),
                         .submitted = lt_now()};
    if (input->beams)
        *lt_beam_search_reply(input->beams, index) = made;
    bool has_memory = made->last_resort &&
                      (params->prompt_logprobs < 0 || LT_VEC_RESERVE(&made->scores, params->prompt_count));
    latens_status status = has_memory ? LATENS_OK : LT_FAIL_MEMORY(error);
    if (status == LATENS_OK && rules->tokenizer)
        status = lt_detokenizer_create(rules->tokenizer,
                                       params->skip_special_tokens ? LATENS_SKIP_SPECIAL_TOKENS : 0,
                                       &made->detokenizer, error);
    if (status == LATENS_OK && params->constraint)
        status = lt_matcher_create(params->constraint, rules->token_index, &made->matcher, error);
    if (status == LATENS_OK)
        *request = made;
    else
        lt_request_destroy(made);
    return status;
}

void lt_request_destroy(lt_request *request) {
    if (request->detokenizer)
        lt_detokenizer_destroy(request->detokenizer);
    lt_matcher_destroy(request->matcher);
    if (request->input->beams)
        *lt_beam_search_reply(request->input->beams, request->index) = NULL;
    lt_request_input_release(request->input);
    lt_buffer_free(&request->text);
    lt_buffer_free(&request->text_tokens);
    free(request->scores.items);
    free(request->score_alternatives.items);
    free(request->alternatives.items);
    free(request->reply.items);
    free(request->last_resort);
    free(request);
}

int32_t lt_request_max_tokens(const lt_request_input *input) {
    const latens_request *params = &input->settings;
    int32_t room = input->rules->max_length - (int32_t)params->prompt_count;
    return LT_MIN(params->max_tokens < 0 ? room : params->max_tokens,
                  input->rules->generation.max_new_tokens);
}

lt_sequence_spec lt_request_spec(lt_request *request) {
    lt_request_input *input = request->input;
    const latens_request *params = &input->settings;
    input->sampling.seed = request->seed;
    return (lt_sequence_spec){
        .user = request,
        .prompt = params->prompt,
        .lends_prompt = true,
        .prompt_count = (int32_t)params->prompt_count,
        .stable_count = (int32_t)params->stable_count,
        .salt = params->cache_salt,
        .salt_length = params->cache_salt_length,
        .max_tokens = input->beams ? 1 : lt_request_max_tokens(input),
        .sampling = &input->sampling,
        .filter = input->filter,
        .logprobs = input->beams ? LT_MAX(params->logprobs, 2 * LT_MAX(params->n, 1)) : params->logprobs,
        .prompt_logprobs = params->prompt_logprobs,
        .matcher = request->matcher,
        .priority = input->rules->by_priority ? params->priority : 0,
    };
}

latens_status lt_request_start(lt_request *request, lt_balancer *balancer, latens_error *error) {
    int32_t *engine = &request->input->settings.data_parallel_rank;
    lt_sequence_spec spec = lt_request_spec(request);
    *engine = lt_balancer_route(balancer, &spec, *engine);
    return lt_scheduler_add(balancer->schedulers[*engine], &spec, &request->sequence, error);
}

/* An output that holds the request's totals and nothing new. */
static latens_output begin_output(const lt_request *request) {
    double scheduled = request->sequence ? lt_sequence_first_scheduled(request->sequence) : 0;
    lt_parting parting = request->sequence ? lt_sequence_parting(request->sequence) : (lt_parting){0};
    return (latens_output){.id = request->id,
                           .parted_at = parting.position,
                           .tokens_beyond = parting.tokens_beyond,
                           .index = request->index,
                           .data_parallel_rank = lt_request_engine(request),
                           .user = request->input->settings.user,
                           .text = "",
                           .stop_token = -1,
                           .prompt_count = request->input->settings.prompt_count,
                           .cached_count =
                               request->sequence ? (size_t)lt_sequence_cached_tokens(request->sequence) : 0,
                           .generated_count = (size_t)request->generated,
                           .queue_seconds = scheduled > 0 ? scheduled - request->submitted : 0,
                           .first_token_seconds = request->first_token,
                           .seconds = lt_now() - request->submitted};
}

lt_output *lt_request_abandon(lt_request *request, const latens_error *error) {
    lt_output *last = request->last_resort;
    request->last_resort = NULL;
    *last = (lt_output){.output = begin_output(request)};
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

static bool is_end_token(const lt_request_input *input, int32_t token) {
    const lt_generation_config *generation = &input->rules->generation;
    return !input->settings.ignore_eos && lists(generation->eos_tokens, (size_t)generation->eos_count, token);
}

bool lt_request_stops_at(const lt_request_input *input, int32_t token) {
    return is_end_token(input, token) ||
           lists(input->settings.stop_token_ids, input->settings.stop_token_count, token);
}

/* Ends the reply at the earliest stop string that lies behind the reasoning, and reaches into the text from
 * `fresh` on. */
static void find_stop_string(lt_request *request, size_t fresh, latens_output *output) {
    size_t start = SIZE_MAX, end = 0;
    for (size_t i = 0; i < request->input->settings.stop_count && fresh < request->text.length; i++) {
        const char *stop = request->input->settings.stop[i];
        size_t length = strlen(stop),
               from = LT_MAX(fresh - LT_MIN(fresh, length - 1), request->reasoning.passed);
        const char *found = memmem(request->text.data + from, request->text.length - from, stop, length);
        if (found && (size_t)(found - request->text.data) < start) {
            start = (size_t)(found - request->text.data);
            end = start + length;
            output->stop_string = stop;
        }
    }
    if (!output->stop_string)
        return;
    output->finish = LATENS_FINISH_STOP;
    lt_buffer_truncate(&request->text, request->input->settings.include_stop_str_in_output ? end : start);
}

/* The length of the text that cannot turn out to begin a stop string. */
static size_t settled_length(const lt_request *request) {
    if (request->input->settings.stop_count && request->reasoning.phase != LT_IN_ANSWER)
        return request->reasoning.passed;
    size_t settled = request->text.length;
    for (size_t i = 0; i < request->input->settings.stop_count; i++)
        for (size_t start = request->reasoning.passed; start < settled; start++)
            if (strncmp(request->input->settings.stop[i], request->text.data + start,
                        request->text.length - start) == 0)
                settled = start;
    return settled;
}

static void take_token(lt_request *request, int32_t token, bool at_length, latens_output *output) {
    const latens_request *settings = &request->input->settings;
    if (lt_request_stops_at(request->input, token)) {
        output->finish = LATENS_FINISH_STOP;
        output->stop_token = is_end_token(request->input, token) ? -1 : token;
    }
    if (!request->detokenizer)
        return;

    size_t fresh = request->text.length, length;
    if (!output->finish || settings->include_stop_str_in_output) {
        const char *piece = lt_detokenizer_push(request->detokenizer, token, &length);
        lt_buffer_append(&request->text, piece, length);
    }
    if (output->finish || at_length) {
        const char *rest = lt_detokenizer_flush(request->detokenizer, &length);
        lt_buffer_append(&request->text, rest, length);
    }
    for (size_t i = fresh; i < request->text.length; i++)
        lt_buffer_append(&request->text_tokens, (const char *)&token, sizeof token);
    request->text.failed |= request->text_tokens.failed;
    if (output->finish || !settings->stop_count || !request->text.length || request->text.failed)
        return;
    lt_slice text = {request->text.data, request->text.data + request->text.length};
    fresh = request->reasoning.phase == LT_IN_ANSWER ? fresh : 0;
    if (lt_track_reasoning(&request->reasoning, &settings->reasoning, text,
                           (const void *)request->text_tokens.data) &&
        request->generated > settings->min_tokens)
        find_stop_string(request, fresh, output);
}

/* Copies `bytes` to *cursor, and moves that on. */
static void *pack(char **cursor, const void *from, size_t bytes) {
    *cursor += bytes;
    return bytes ? memcpy(*cursor - bytes, from, bytes) : *cursor;
}

/* Moves the list, if it has any items, to *cursor. */
static const latens_alternative *pack_alternatives(char **cursor, lt_alternatives *list) {
    const latens_alternative *copy =
        list->count ? pack(cursor, list->items, list->count * sizeof *copy) : NULL;
    free(list->items);
    *list = (lt_alternatives){0};
    return copy;
}

/* Copies the output into one allocation, with the token, the prompt's scores and the settled text. */
static lt_output *pack_output(lt_request *request, latens_output output, const latens_logprobs *token) {
    size_t score_bytes = request->scores.count * sizeof *request->scores.items;
    size_t alternative_bytes =
        (request->score_alternatives.count + request->alternatives.count) * sizeof(latens_alternative);
    size_t stop_bytes = output.stop_string ? strlen(output.stop_string) + 1 : 0;
    output.text_length = output.finish ? request->text.length : settled_length(request);
    size_t source_bytes = output.text_length * sizeof *output.text_tokens;
    lt_output *packed = malloc(sizeof *packed + alternative_bytes + score_bytes + sizeof *token +
                               source_bytes + stop_bytes + output.text_length + 1);
    if (!packed)
        return NULL;
    char *cursor = (char *)(packed + 1);
    output.prompt_alternatives = pack_alternatives(&cursor, &request->score_alternatives);
    output.alternatives = pack_alternatives(&cursor, &request->alternatives);
    if (request->scores.items)
        output.prompt_logprobs = pack(&cursor, request->scores.items, score_bytes);
    if (token) {
        const latens_logprobs *copy = pack(&cursor, token, sizeof *token);
        output.tokens = &copy->token;
        output.token_count = 1;
        output.logprobs = request->input->settings.logprobs >= 0 ? copy : NULL;
    }
    output.text_tokens = pack(&cursor, request->text_tokens.data, source_bytes);
    if (output.stop_string)
        output.stop_string = pack(&cursor, output.stop_string, stop_bytes);
    output.text = pack(&cursor, request->text.data, output.text_length);
    *cursor = '\0';
    *packed = (lt_output){.output = output};

    lt_buffer_drop_front(&request->text, output.text_length);
    lt_buffer_drop_front(&request->text_tokens, source_bytes);
    request->reasoning.passed -= LT_MIN(request->reasoning.passed, output.text_length);
    free(request->scores.items);
    memset(&request->scores, 0, sizeof request->scores);
    return packed;
}

/* Fails if the filter bars the token: the sampler returns some token even when every one is barred. */
static latens_status check_filter(lt_request *request, int32_t token, latens_error *error) {
    const lt_token_filter *filter = request->input->filter;
    if (filter && !lt_token_filter_allows(filter, request->reply.items, request->reply.count, token))
        return LT_FAIL(
            error, LATENS_INVALID,
            "'allowed_token_ids' and 'bad_words', with the request's other limits, leave no token to "
            "generate");
    return !filter || LT_VEC_PUSH(&request->reply, token) ? LATENS_OK : LT_FAIL_MEMORY(error);
}

void lt_fail_not_finite(latens_error *error) {
    lt_error_set(error, LATENS_NUMERIC, "",
                 "the model produced NaN or infinity for this request; check the checkpoint");
}

static latens_status take_alternatives(lt_request *request, const lt_sequence_update *update,
                                       latens_error *error) {
    const latens_request *settings = &request->input->settings;
    int32_t vocab = request->input->rules->vocab;
    bool has_memory =
        !update->token_logits || lt_append_alternatives(&request->alternatives, update->token_logits, vocab,
                                                        update->token, settings->logprobs);
    for (int32_t i = 0; update->score_logits && i < update->score_count && has_memory; i++)
        has_memory =
            lt_append_alternatives(&request->score_alternatives, update->score_logits + (int64_t)i * vocab,
                                   vocab, &update->scores[i], settings->prompt_logprobs);
    return has_memory ? LATENS_OK : LT_FAIL_MEMORY(error);
}

lt_output *lt_request_advance(lt_request *request, const lt_sequence_update *update) {
    latens_error error;
    if (update->not_finite) {
        lt_fail_not_finite(&error);
        return lt_request_abandon(request, &error);
    }
    if (update->token && check_filter(request, update->token->token, &error) != LATENS_OK)
        return lt_request_abandon(request, &error);
    if (update->token && request->matcher &&
        lt_matcher_take(request->matcher, update->token->token, &error) != LATENS_OK)
        return lt_request_abandon(request, &error);
    if (take_alternatives(request, update, &error) != LATENS_OK)
        return lt_request_abandon(request, &error);
    for (int i = 0; i < update->score_count; i++)
        request->scores.items[request->scores.count++] = update->scores[i];
    if (!update->token && !update->at_length)
        return NULL;

    if (!request->generated)
        request->first_token = lt_now() - request->submitted;
    request->generated += update->token != NULL;
    latens_output output = begin_output(request);
    if (update->token)
        take_token(request, update->token->token, update->at_length, &output);
    if (!output.finish && update->at_length)
        output.finish = LATENS_FINISH_LENGTH;
    lt_output *packed = request->text.failed ? NULL : pack_output(request, output, update->token);
    if (packed)
        return packed;
    (void)LT_FAIL_MEMORY(&error);
    return lt_request_abandon(request, &error);
}
