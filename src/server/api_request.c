/* From a body to the engine's requests, and from its outputs to choices. */
#include "server/api.h"

#include "base/utf8.h"
#include "base/util.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_CONTAINERS = 1 << 18 };

/* json-c takes about 800 bytes for the two of "{}", so the limit on a body's size does not bound memory. */
static latens_status check_container_count(const char *body, size_t length, latens_error *error) {
    size_t containers = 0;
    bool in_string = false;
    for (size_t i = 0; i < length; i++) {
        if (body[i] == '\\')
            i++;
        else if (body[i] == '"')
            in_string = !in_string;
        else if (!in_string && (body[i] == '{' || body[i] == '['))
            containers++;
    }
    if (containers > MAX_CONTAINERS)
        return LT_FAIL(error, LATENS_INVALID, "the body has %zu JSON objects and arrays; the limit is %d",
                       containers, MAX_CONTAINERS);
    return LATENS_OK;
}

static latens_status parse_body(const char *text, size_t length, json_object **body, latens_error *error) {
    LT_TRY(check_container_count(text, length, error));
    latens_status status = lt_json_parse(text, length, body, error);
    if (status == LATENS_INVALID)
        lt_error_prefix(error, "cannot parse the request body");
    return status;
}

latens_status api_check_model(const server_config *config, const char *model, latens_error *error) {
    for (size_t i = 0; i < config->names.count; i++)
        if (!*model || strcmp(model, config->names.items[i]) == 0)
            return LATENS_OK;
    return LT_FAIL_PARAM(error, LATENS_NOT_FOUND, "model",
                         "the model '%.200s' does not exist; this server has '%s'", model,
                         config->names.items[0]);
}

latens_request api_choice_request(api_choice *choice) {
    latens_request sequence = choice->request->sampling;
    sequence.user = choice;
    sequence.prompt = choice->prompt->tokens;
    sequence.prompt_count = choice->prompt->count;
    sequence.stable_count = choice->prompt->stable_count;
    sequence.seed += choice->index % (size_t)choice->request->n; /* or a prompt's choices would be alike */
    return sequence;
}

static void use_callers_name(const api_alias *aliases, const json_object *body, latens_error *error) {
    for (const api_alias *alias = aliases; alias && alias->own; alias++)
        if (strcmp(error->param, alias->shared) == 0 && lt_json_get(body, alias->own))
            lt_error_set(error, error->status, alias->own, "%s: %s", alias->own, error->message);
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

static latens_status make_choices(api_request *request, latens_error *error) {
    size_t n = (size_t)request->n, count = request->prompt_count * n, limit = request->config->max_sequences;
    if (count > limit)
        return LT_FAIL_PARAM(
            error, LATENS_INVALID, n > 1 ? "n" : "prompt",
            "%zu prompts with n = %zu are more than the %zu sequences that the server queues",
            request->prompt_count, n, limit);
    request->choices = API_NEW(request, api_choice, count);
    if (!request->choices)
        return LT_FAIL_MEMORY(error);
    request->choice_count = count;
    for (size_t i = 0; i < count; i++) {
        api_choice *choice = &request->choices[i];
        *choice = (api_choice){.request = request, .prompt = &request->prompts[i / n], .index = i};
        latens_request sequence = api_choice_request(choice);
        if (i % n == 0)
            LT_TRY(latens_request_check(request->config->engine, &sequence, error));
        LT_TRY(start_offsets(choice, error));
        if (request->rendered)
            LT_TRY(latens_parser_create(request->rendered, &request->reply_format, &choice->parser, error));
    }
    return LATENS_OK;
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
    LT_TRY(parse_body(body, length, &json, error));
    latens_status status = read_object(request, route, json, reply, error);
    if (status != LATENS_OK)
        use_callers_name(route->aliases, json, error);
    json_object_put(json);
    return status;
}

void api_request_free(api_request *request) {
    for (size_t i = 0; i < request->choice_count; i++) {
        api_choice *choice = &request->choices[i];
        lt_buffer_free(&choice->text);
        free(choice->tokens.items);
        free(choice->logprobs.items);
        free(choice->text_offsets.items);
        latens_detokenizer_destroy(choice->detokenizer);
        latens_parser_destroy(choice->parser);
    }
    latens_constraint_destroy(request->constraint);
    latens_prompt_destroy(request->rendered);
    lt_arena_free(&request->arena);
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
    bool ends = output->finish == LATENS_FINISH_STOP || output->finish == LATENS_FINISH_LENGTH;
    if (latens_parser_push(choice->parser, output->text, output->text_length, ends, NULL) != LATENS_OK)
        return false;
    first = latens_parser_part(choice->parser, 0);
    if (first && first->kind == LATENS_PART_REASONING && !was_complete)
        choice->reasoning_count = output->generated_count;
    return true;
}

bool api_choice_take(api_choice *choice, const latens_output *output) {
    choice->finish = output->finish;
    choice->stop_token = output->stop_token;
    choice->cached_count = output->cached_count;
    choice->generated_count = output->generated_count;
    choice->seconds = output->seconds;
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
    return take_text(choice, output) && take_tokens(choice, output);
}

void api_choice_written(api_choice *choice, const lt_buffer *chunk) {
    if (chunk->length)
        choice->generated_at_last_event = choice->generated_count;
    lt_buffer_truncate(&choice->text, 0);
    choice->tokens.count = choice->logprobs.count = choice->text_offsets.count = 0;
    choice->begun = true;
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
    }
    return usage;
}
