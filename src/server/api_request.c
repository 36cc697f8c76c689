/* From a body to the engine's requests, and from its outputs to choices. */
#include "server/api.h"

#include "base/utf8.h"
#include "base/util.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int api_http_status(const latens_error *error) {
    switch (error->status) {
    case LATENS_INVALID:
    case LATENS_UNSUPPORTED:
        return 400;
    case LATENS_NOT_FOUND:
        return 404;
    default:
        return 500;
    }
}

static latens_status parse_body(const api_route *route, const char *text, size_t length, json_object **body,
                                latens_error *error) {
    latens_status status = lt_json_parse_bulk(text, length, route->bulk_keys, body, error);
    if (status == LATENS_INVALID)
        lt_error_prefix(error, "cannot parse the request body");
    return status;
}

latens_status api_check_model(const server_config *config, const char *model, latens_error *error) {
    for (size_t i = 0; i < config->names.count; i++)
        if (!*model || strcmp(model, config->names.items[i]) == 0)
            return LATENS_OK;
    lt_error_set(error, LATENS_NOT_FOUND, "model",
                 "The model `%.256s%s` does not exist. Valid aliases:", model,
                 strlen(model) > 256 ? "..." : "");
    for (size_t i = 0; i < config->names.count; i++)
        lt_error_set(error, LATENS_NOT_FOUND, "model", "%s %s%s", error->message, config->names.items[i],
                     i + 1 < config->names.count ? "," : ".");
    return LATENS_NOT_FOUND;
}

static latens_request engine_request(const api_request *request, size_t prompt_index) {
    const api_prompt *prompt = &request->prompts[prompt_index];
    latens_request params = request->sampling;
    params.user = &request->choices[prompt_index * (size_t)request->n];
    params.prompt = prompt->tokens;
    params.prompt_count = prompt->count;
    params.stable_count = prompt->stable_count;
    params.n = request->n;
    params.constraint = request->constraint;
    return params;
}

latens_status api_request_submit(api_request *request, latens_error *error) {
    size_t count = request->prompt_count;
    latens_request *batch = API_NEW(request, latens_request, count);
    uint64_t *ids = API_NEW(request, uint64_t, count);
    if (!batch || !ids)
        return LT_FAIL_MEMORY(error);
    for (size_t i = 0; i < count; i++)
        batch[i] = engine_request(request, i);
    LT_TRY(latens_engine_submit_batch(request->config->engine, batch, count, ids, error));
    for (size_t i = 0; i < count; i++)
        request->prompts[i].id = ids[i];
    return LATENS_OK;
}

static void note_aliases(api_request *request, const api_alias *aliases, const json_object *body) {
    for (unsigned i = 0; aliases && aliases[i].own; i++)
        request->given_aliases |= (unsigned)(lt_json_get(body, aliases[i].own) != NULL) << i;
}

static latens_status use_callers_name(const api_request *request, const api_alias *aliases,
                                      latens_status status, latens_error *error) {
    for (unsigned i = 0; status != LATENS_OK && aliases && aliases[i].own; i++)
        if (strcmp(error->param, aliases[i].shared) == 0 && request->given_aliases >> i & 1)
            lt_error_set(error, error->status, aliases[i].own, "%s: %s", aliases[i].own, error->message);
    return status;
}

static latens_status start_offsets(api_choice *choice, latens_error *error) {
    const api_request *request = choice->request;
    if (!request->wants_text_offsets || !request->tokenizer)
        return LATENS_OK;
    if (request->echo)
        choice->characters = lt_utf8_count(choice->prompt->text, choice->prompt->text_length);
    unsigned flags = request->sampling.skip_special_tokens ? LATENS_SKIP_SPECIAL_TOKENS : 0;
    return latens_detokenizer_create(request->tokenizer, flags, &choice->detokenizer, error);
}

latens_status api_check_choice_count(const api_request *request, latens_error *error) {
    size_t limit = request->config->max_sequences, most = request->config->max_prompts;
    if (most && request->prompt_count > most)
        return LT_FAIL_PARAM(
            error, LATENS_INVALID, request->rendered ? "body.messages" : "prompt",
            "the list of prompts should have at most %zu items, not %zu (VLLM_MAX_COMPLETION_PROMPTS)", most,
            request->prompt_count);
    if (request->prompt_count * (size_t)request->n <= limit)
        return LATENS_OK;
    return LT_FAIL_PARAM(error, LATENS_INVALID, request->n > 1 ? "n" : "prompt",
                         "%zu prompts with n = %d are more than the %zu sequences that the server queues",
                         request->prompt_count, request->n, limit);
}

static latens_status make_choices(api_request *request, latens_error *error) {
    size_t n = (size_t)request->n, count = request->prompt_count * n;
    LT_TRY(api_check_choice_count(request, error));
    request->choices = API_NEW(request, api_choice, count);
    if (!request->choices)
        return LT_FAIL_MEMORY(error);
    request->choice_count = count;
    for (size_t i = 0; i < count; i++) {
        api_choice *choice = &request->choices[i];
        *choice = (api_choice){.request = request, .prompt = &request->prompts[i / n], .index = i};
        latens_request params = engine_request(request, i / n);
        if (i % n == 0)
            LT_TRY(latens_request_check(request->config->engine, &params, error));
        LT_TRY(start_offsets(choice, error));
        if (request->rendered)
            LT_TRY(latens_parser_create(request->rendered, &request->reply_format, &choice->parser, error));
    }
    return api_count_memory(request, error);
}

static latens_status read_object(api_request *request, const api_route *route, json_object *body,
                                 lt_buffer *reply, latens_error *error) {
    if (!json_object_is_type(body, json_type_object))
        return LT_FAIL(error, LATENS_INVALID, "the request body must be a JSON object");
    const char *model = "";
    LT_TRY(lt_json_get_string(body, "model", &model, NULL, error));
    LT_TRY(api_check_model(request->config, model, error));
    LT_TRY(route->read(request, body, reply, error));
    return request->prompt_count ? make_choices(request, error) : LATENS_OK;
}

latens_status api_request_read(api_request *request, const api_route *route, const char *body, size_t length,
                               lt_buffer *reply, latens_error *error) {
    json_object *json = NULL;
    LT_TRY(api_count_reading(request, body, length, error));
    LT_TRY(parse_body(route, body, length, &json, error));
    note_aliases(request, route->aliases, json);
    latens_status status = read_object(request, route, json, reply, error);
    json_object_put(json);
    return use_callers_name(request, route->aliases, status, error);
}

latens_status api_request_compile(api_request *request, const api_route *route, latens_error *error) {
    latens_status status = latens_constraint_create(&request->demands, request->rendered,
                                                    request->rendered ? &request->reply_format : NULL,
                                                    &request->constraint, error);
    request->held_bytes += request->constraint ? latens_constraint_bytes(request->constraint) : 0;
    return use_callers_name(request, route->aliases, status, error);
}

static bool is_plain_id(const char *id) {
    size_t length = 0;
    while (isalnum((unsigned char)id[length]) || (id[length] && strchr("-_.:/@+", id[length])))
        length++;
    return length && length <= API_MAX_CLIENT_ID && !id[length];
}

latens_status api_request_name(api_request *request, const api_route *route, const char *client_id,
                               latens_error *error) {
    uint64_t serial;
    client_id = client_id ? client_id : request->client_id;
    if (getentropy(&serial, sizeof serial) != 0)
        return LT_FAIL(error, LATENS_IO, "the system gives no random bytes");
    snprintf(request->serial, sizeof request->serial, "%016" PRIx64, serial);
    snprintf(request->id, sizeof request->id, "%s%s", route->id_prefix,
             route->takes_client_id && client_id && is_plain_id(client_id) ? client_id : request->serial);
    request->created = time(NULL);
    return LATENS_OK;
}

void api_request_free(api_request *request) {
    for (size_t i = 0; i < request->choice_count; i++) {
        api_choice *choice = &request->choices[i];
        lt_buffer_free(&choice->text);
        free(choice->tokens.items);
        free(choice->logprobs.items);
        free(choice->alternatives.items);
        free(choice->text_offsets.items);
        latens_detokenizer_destroy(choice->detokenizer);
        latens_parser_destroy(choice->parser);
    }
    latens_constraint_destroy(request->constraint);
    latens_prompt_destroy(request->rendered);
    latens_chat_destroy(request->own_chat);
    lt_arena_free(&request->arena);
    *request = (api_request){0};
}

static bool take_offset(api_choice *choice, int32_t token) {
    size_t offset = choice->characters, length;
    if (choice->detokenizer) {
        const char *text = latens_detokenizer_push(choice->detokenizer, token, &length);
        choice->characters += lt_utf8_count(text, length);
    }
    return LT_VEC_PUSH(&choice->text_offsets, offset);
}

static bool take_tokens(api_choice *choice, const latens_output *output) {
    for (size_t i = 0;
         output->alternatives && i < output->token_count * (size_t)choice->request->sampling.logprobs; i++)
        if (!LT_VEC_PUSH(&choice->alternatives, output->alternatives[i]))
            return false;
    for (size_t i = 0; i < output->token_count; i++)
        if (!LT_VEC_PUSH(&choice->tokens, output->tokens[i]) ||
            (output->logprobs && !LT_VEC_PUSH(&choice->logprobs, output->logprobs[i])) ||
            (choice->request->wants_text_offsets && !take_offset(choice, output->tokens[i])))
            return false;
    return true;
}

static bool take_text(api_choice *choice, const latens_output *output) {
    if (!choice->parser) {
        lt_buffer_append(&choice->text, output->text, output->text_length);
        return !choice->text.failed;
    }
    const latens_part *first = latens_parser_part(choice->parser, 0);
    bool was_complete = first && first->complete;
    bool by_model = output->finish == LATENS_FINISH_STOP && !output->stop_string && output->stop_token < 0;
    bool is_cut =
        !by_model && (output->finish == LATENS_FINISH_STOP || output->finish == LATENS_FINISH_LENGTH);
    if (latens_parser_push_generated(choice->parser, output->text, output->text_tokens, output->text_length,
                                     is_cut, NULL) != LATENS_OK ||
        (by_model && latens_parser_finish(choice->parser, NULL) != LATENS_OK))
        return false;
    first = latens_parser_part(choice->parser, 0);
    if (first && first->kind == LATENS_PART_REASONING && !was_complete)
        choice->reasoning_count = output->generated_count;
    return true;
}

static bool has_content(const api_choice *choice) {
    const latens_part *part = NULL;
    for (size_t i = 0; choice->parser && (part = latens_parser_part(choice->parser, i)) &&
                       part->kind != LATENS_PART_CONTENT;)
        i++;
    return part || choice->text.length;
}

/* Takes the times of an output whose text has been taken. */
static void take_times(api_choice *choice, const latens_output *output) {
    if (choice->request->config->reports_times && choice->first_content_seconds == 0 && has_content(choice))
        choice->first_content_seconds = choice->seconds == 0 ? output->first_token_seconds : output->seconds;
    choice->queue_seconds = output->queue_seconds;
    choice->first_token_seconds = output->first_token_seconds;
    choice->seconds = output->seconds;
}

bool api_choice_take(api_choice *choice, const latens_output *output) {
    choice->finish = output->finish;
    choice->stop_token = output->stop_token;
    choice->cached_count = output->cached_count;
    choice->generated_count = output->generated_count;
    choice->parted_at = output->parted_at;
    choice->tokens_beyond = output->tokens_beyond;
    if (output->stop_string) {
        choice->stop_string = api_keep(choice->request, output->stop_string, strlen(output->stop_string));
        if (!choice->stop_string)
            return false;
    }
    if (output->prompt_logprobs) {
        size_t bytes = (choice->prompt->count - 1) * sizeof *output->prompt_logprobs;
        choice->prompt_logprobs = api_keep(choice->request, output->prompt_logprobs, bytes);
        if (!choice->prompt_logprobs)
            return false;
    }
    if (output->prompt_alternatives) {
        size_t count = (choice->prompt->count - 1) * (size_t)choice->request->sampling.prompt_logprobs;
        choice->prompt_alternatives =
            api_keep(choice->request, output->prompt_alternatives, count * sizeof(latens_alternative));
        if (!choice->prompt_alternatives)
            return false;
    }
    bool taken = take_text(choice, output) && take_tokens(choice, output);
    take_times(choice, output);
    return taken;
}

void api_choice_written(api_choice *choice, const lt_buffer *chunk) {
    if (chunk->length)
        choice->generated_at_last_event = choice->generated_count;
    lt_buffer_truncate(&choice->text, 0);
    choice->tokens.count = choice->logprobs.count = choice->alternatives.count = choice->text_offsets.count =
        0;
    choice->begun = true;
}

static api_position position_at(const latens_logprobs *entries, const latens_alternative *many, int32_t count,
                                size_t index) {
    return (api_position){.entry = &entries[index],
                          .many = many ? many + index * (size_t)count : NULL,
                          .count = many ? count : entries[index].top_count};
}

api_position api_reply_position(const api_choice *choice, size_t index) {
    return position_at(choice->logprobs.items, choice->alternatives.items, choice->request->sampling.logprobs,
                       index);
}

api_position api_prompt_position(const api_choice *choice, size_t index) {
    return position_at(choice->prompt_logprobs, choice->prompt_alternatives,
                       choice->request->sampling.prompt_logprobs, index);
}

latens_alternative api_alternative(api_position position, int32_t index) {
    return position.many ? position.many[index]
                         : (latens_alternative){.token = position.entry->top_tokens[index],
                                                .logprob = position.entry->top_logprobs[index]};
}

api_usage api_request_usage(const api_request *request) {
    api_usage usage = {0};
    for (size_t i = 0; i < request->choice_count; i++) {
        const api_choice *choice = &request->choices[i];
        if (i % (size_t)request->n == 0) {
            usage.prompt += choice->prompt->count;
            usage.cached += choice->cached_count;
        }
        usage.generated += choice->generated_count;
        usage.reasoning += choice->reasoning_count;
    }
    return usage;
}
