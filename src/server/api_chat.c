/* What the three chat protocols share: a conversation on the way in, and the parts of a reply on the way out.
 */
#include "server/api_chat.h"

#include "base/util.h"

#include <limits.h>

enum {
    TOKENS_BETWEEN_SIGNS_OF_LIFE = 32,
    LONG_PREFIX_TOKENS = 256,
    HELD_CALL_BYTES = 256 /* about a second of generation, and enough for a name and a first key */
};

/* The conversation. */

latens_status api_set_field(json_object *object, const char *key, json_object *value, latens_error *error) {
    if (value && json_object_object_add(object, key, value) == 0)
        return LATENS_OK;
    json_object_put(value);
    return LT_FAIL_MEMORY(error);
}

latens_status api_adopt_field(json_object *body, const json_object *holder, const char *from, const char *to,
                              latens_error *error) {
    json_object *value = lt_json_get(holder, from);
    return value ? api_set_field(body, to, json_object_get(value), error) : LATENS_OK;
}

/* Returns the body's `chat_template_kwargs`, borrowed, and creates it if it is absent. */
static latens_status find_variables(json_object *body, json_object **variables, latens_error *error) {
    *variables = NULL;
    LT_TRY(lt_json_get_object(body, "chat_template_kwargs", variables, error));
    return *variables
               ? LATENS_OK
               : api_set_field(body, "chat_template_kwargs", *variables = json_object_new_object(), error);
}

/* Sets both names of the thinking switch, unless the client's `chat_template_kwargs` set either. */
latens_status api_set_thinking(json_object *body, bool thinks, const char *effort, latens_error *error) {
    json_object *variables;
    LT_TRY(find_variables(body, &variables, error));
    if (effort)
        LT_TRY(api_set_field(variables, "reasoning_effort", json_object_new_string(effort), error));
    if (lt_json_get(variables, "enable_thinking") || lt_json_get(variables, "thinking"))
        return LATENS_OK;
    LT_TRY(api_set_field(variables, "enable_thinking", json_object_new_boolean(thinks), error));
    return api_set_field(variables, "thinking", json_object_new_boolean(thinks), error);
}

latens_status api_keep_reasoning(json_object *body, latens_error *error) {
    static const struct {
        const char *name;
        bool value;
    } switches[] = {{"clear_thinking", false}, {"drop_thinking", false}, {"preserve_thinking", true}};
    json_object *variables;
    LT_TRY(find_variables(body, &variables, error));
    for (size_t i = 0; i < LT_COUNT(switches); i++)
        if (!lt_json_get(variables, switches[i].name))
            LT_TRY(api_set_field(variables, switches[i].name, json_object_new_boolean(switches[i].value),
                                 error));
    return LATENS_OK;
}

latens_status api_read_effort(json_object *body, const json_object *holder, const char *key,
                              latens_error *error) {
    const char *effort = NULL;
    LT_TRY(lt_json_get_string(holder, key, &effort, NULL, error));
    return effort ? api_set_thinking(body, strcmp(effort, "none") != 0, effort, error) : LATENS_OK;
}

bool api_has_type(const json_object *object, const char *type) {
    return lt_json_is(lt_json_get(object, "type"), type);
}

latens_status api_serialise(json_object *json, const char **text, latens_error *error) {
    *text =
        json ? json_object_to_json_string_ext(json, JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE)
             : NULL;
    return !json || *text ? LATENS_OK : LT_FAIL_MEMORY(error);
}

/* Replaces the field's array with its JSON, which `body` then owns. */
static latens_status turn_into_text(json_object *body, const char *key, const char **text,
                                    latens_error *error) {
    lt_buffer json = {0};
    lt_json_append_value(&json, lt_json_get(body, key));
    json_object *string =
        json.failed || json.length > INT_MAX ? NULL : json_object_new_string_len(json.data, (int)json.length);
    lt_buffer_free(&json);
    *text = json_object_get_string(string);
    return api_set_field(body, key, string, error);
}

latens_status api_read_turns(api_request *request, json_object *body, api_turns *turns, latens_error *error) {
    json_object *messages = lt_json_get(body, "messages"), *tools = NULL;
    *turns = (api_turns){.messages = lt_json_unparsed(messages)};
    LT_TRY(lt_json_require(body, "messages", error));
    if (!turns->messages)
        return LT_FAIL_JSON(error, messages, "messages", "an array");
    LT_TRY(lt_json_get_array(body, "tools", &tools, error));
    LT_TRY(api_read_tool_choice(request, lt_json_get(body, "tool_choice"), turns, error));
    return tools && json_object_array_length(tools) ? turn_into_text(body, "tools", &turns->tools, error)
                                                    : LATENS_OK;
}

/* Passes `tool_choice` and `response_format` to the template, since some formats show them to the model. */
static latens_status add_demands(const json_object *body, const api_turns *turns, json_object *variables,
                                 latens_error *error) {
    const char *choice = turns->forbids_calls ? "none" : turns->demands.requires_call ? "required" : NULL;
    if (choice && turns->tools)
        LT_TRY(api_set_field(variables, "tool_choice", json_object_new_string(choice), error));
    return api_adopt_field(variables, body, "response_format", "response_format", error);
}

static bool is_thinking_switch(const char *key) {
    return lt_is_one_of(key, "enable_thinking|thinking");
}

/* Adds --default-chat-template-kwargs. A request that sets either thinking switch overrides both defaults. */
static latens_status add_default_variables(const char *text, json_object *variables, latens_error *error) {
    json_object *defaults;
    if (!text)
        return LATENS_OK;
    LT_TRY(lt_json_parse(text, strlen(text), &defaults, error));
    bool has_switch = lt_json_get(variables, "enable_thinking") || lt_json_get(variables, "thinking");
    latens_status status = LATENS_OK;
    json_object_object_foreach(defaults, key, value) {
        if (status == LATENS_OK && value && !lt_json_get(variables, key) &&
            !(has_switch && is_thinking_switch(key)))
            status = api_set_field(variables, key, json_object_get(value), error);
    }
    json_object_put(defaults);
    return status;
}

/* vLLM would take these for options of the tokenizer, and refuses them. */
static latens_status refuse_tokenizer_options(const json_object *variables, latens_error *error) {
    static const char *const names[] = {"tokenize",         "padding",     "max_length",
                                        "tokenizer_kwargs", "return_dict", "return_tensors"};
    for (size_t i = 0; i < LT_COUNT(names); i++)
        if (lt_json_get(variables, names[i]))
            return LT_FAIL_PARAM(error, LATENS_INVALID, "chat_template_kwargs",
                                 "'chat_template_kwargs' may not set the tokenizer's option '%s'", names[i]);
    return LATENS_OK;
}

static latens_status load_own_template(api_request *request, const json_object *body, latens_error *error) {
    const char *source = NULL;
    LT_TRY(lt_json_get_string(body, "chat_template", &source, NULL, error));
    if (!source || request->own_chat)
        return LATENS_OK;
    if (!request->config->trusts_request_templates)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "chat_template",
                             "'chat_template' needs a server that runs with --trust-request-chat-template");
    latens_error cause;
    latens_status status = latens_chat_load(NULL, request->tokenizer, source, &request->own_chat, &cause);
    return status == LATENS_OK
               ? status
               : LT_FAIL_PARAM(error, status, "chat_template", "in 'chat_template': %s", cause.message);
}

static const latens_chat *chat_of(const api_request *request) {
    return request->own_chat ? request->own_chat : request->config->chat;
}

static latens_status read_template_fields(const server_config *config, json_object *body,
                                          const api_turns *turns, latens_conversation *conversation,
                                          latens_error *error) {
    json_object *variables;
    LT_TRY(api_read_effort(body, body, "reasoning_effort", error));
    LT_TRY(find_variables(body, &variables, error));
    LT_TRY(refuse_tokenizer_options(variables, error));
    LT_TRY(add_default_variables(config->default_template_variables, variables, error));
    LT_TRY(api_adopt_field(variables, body, "documents", "documents", error));
    LT_TRY(add_demands(body, turns, variables, error));
    if (json_object_is_type(lt_json_get(variables, "reasoning_effort"), json_type_string))
        LT_TRY(
            lt_json_get_string(variables, "reasoning_effort", &conversation->reasoning_effort, NULL, error));
    LT_TRY(lt_json_get_bool(body, "continue_final_message", &conversation->continue_final_message, error));
    conversation->add_generation_prompt = !conversation->continue_final_message;
    LT_TRY(lt_json_get_bool(body, "add_generation_prompt", &conversation->add_generation_prompt, error));
    return api_serialise(variables, &conversation->variables, error);
}

latens_status api_render(api_request *request, json_object *body, const api_turns *turns, size_t limit,
                         api_prompt *prompt, latens_error *error) {
    const server_config *config = request->config;
    latens_conversation conversation = {
        .size = sizeof conversation,
        .messages = turns->messages,
        .tools = turns->forbids_calls && config->hides_forbidden_tools ? NULL : turns->tools,
        .continue_final_message = turns->continues,
        .trust_special_tokens = config->trust_special_tokens,
        .token_limit = limit,
        .declare_tools = true};
    LT_TRY(read_template_fields(config, body, turns, &conversation, error));
    LT_TRY(lt_json_get_string(body, "cache_salt", &conversation.cache_salt, &conversation.cache_salt_length,
                              error));
    LT_TRY(api_require_tokenizer(request, "messages", error));
    LT_TRY(load_own_template(request, body, error));
    if (!chat_of(request))
        return LT_FAIL_PARAM(
            error, LATENS_UNSUPPORTED, "messages",
            "'messages' needs a chat template; use /v1/completions, or restart the server with "
            "--chat-template (%s)",
            config->no_chat_reason);
    LT_TRY(latens_chat_render(chat_of(request), &conversation, &request->rendered, error));
    const latens_prompt *rendered = request->rendered;
    *prompt = (api_prompt){
        .tokens = rendered->tokens, .count = rendered->token_count, .stable_count = rendered->stable_count};
    request->held_bytes += rendered->text_length + rendered->token_count * sizeof *rendered->tokens +
                           api_tree_bytes(turns->tools);
    bool add_special_tokens = false;
    LT_TRY(lt_json_get_bool(body, "add_special_tokens", &add_special_tokens, error));
    return add_special_tokens ? api_add_special_tokens(request, prompt, error) : LATENS_OK;
}

/* Tools. */

/* Chat completions put the fields of a tool, or of a choice, one level deeper, under the name of its type. */
static const json_object *fields_of(const json_object *object) {
    const char *type = json_object_get_string(lt_json_get(object, "type"));
    const json_object *nested = type ? lt_json_get(object, type) : NULL;
    return nested ? nested : object;
}

/* All tools stay in the prompt, so that it stays cached. Hosted tools are left out, as they are from that. */
static latens_status read_allowed_tools(api_request *request, const json_object *choice, api_turns *turns,
                                        latens_error *error) {
    const json_object *mode = lt_json_get(choice, "mode"), *tools = lt_json_get(choice, "tools");
    latens_demands *demands = &turns->demands;
    demands->requires_call = lt_json_is(mode, "required");
    if (!json_object_is_type(tools, json_type_array) || !(demands->requires_call || lt_json_is(mode, "auto")))
        return LT_FAIL_PARAM(
            error, LATENS_INVALID, "tool_choice",
            "'tool_choice' of type allowed_tools needs 'tools', and a 'mode' of auto or required");
    const char **names = API_NEW(request, const char *, json_object_array_length(tools)), *name;
    if (!names)
        return LT_FAIL_MEMORY(error);
    demands->allowed_functions = names;
    for (size_t i = 0; i < json_object_array_length(tools); i++) {
        const json_object *tool = json_object_array_get_idx(tools, i);
        const char *type = json_object_get_string(lt_json_get(tool, "type"));
        if (type && !lt_is_one_of(type, "function|custom|namespace"))
            continue;
        LT_TRY(lt_json_as_string(lt_json_get(fields_of(tool), "name"), "tool_choice", &name, NULL, error));
        if (!(names[demands->allowed_function_count++] = api_keep(request, name, strlen(name))))
            return LT_FAIL_MEMORY(error);
    }
    turns->forbids_calls = !demands->allowed_function_count;
    return turns->forbids_calls && demands->requires_call
               ? LT_FAIL_PARAM(error, LATENS_INVALID, "tool_choice",
                               "'tool_choice' requires a call, but allows no function")
               : LATENS_OK;
}

latens_status api_read_tool_choice(api_request *request, const json_object *choice, api_turns *turns,
                                   latens_error *error) {
    if (api_has_type(choice, "allowed_tools"))
        return read_allowed_tools(request, fields_of(choice), turns, error);
    const json_object *type = lt_json_get(choice, "type"), *function = lt_json_get(choice, "function");
    const json_object *word = type ? type : choice, *name = lt_json_get(function ? function : choice, "name");
    turns->forbids_calls = lt_json_is(word, "none");
    turns->demands.requires_call = lt_json_is(word, "required") || lt_json_is(word, "any");
    if (!choice || turns->forbids_calls || turns->demands.requires_call || lt_json_is(word, "auto"))
        return LATENS_OK;
    if (name && (lt_json_is(word, "function") || lt_json_is(word, "tool") || lt_json_is(word, "custom")))
        return lt_json_as_string(name, "tool_choice", &turns->demands.function, NULL, error);
    return LT_FAIL_PARAM(error, LATENS_INVALID, "tool_choice",
                         "'tool_choice' must be auto, none, required or allowed_tools, or name one function");
}

static latens_status choose_parsers(api_request *request, const api_turns *turns, latens_error *error) {
    const server_config *config = request->config;
    latens_reply_format *format = &request->reply_format;
    *format = config->reply_format;
    format->held_call_bytes = HELD_CALL_BYTES;
    if (!config->chat) /* the request's own template then chooses the parsers */
        LT_TRY(latens_chat_reply_format(request->own_chat, format, error));
    if (!turns->tools || turns->forbids_calls)
        format->tool_call_parser = "none";
    else if (!config->auto_tool_choice && !turns->demands.requires_call && !turns->demands.function)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "tools",
                             "'tools' cannot be called: the server runs with --no-enable-auto-tool-choice");
    else if (strcmp(format->tool_call_parser, "none") == 0)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "tools",
                             "'tools' cannot be called: the server has no parser for this model's calls; "
                             "restart it with --tool-call-parser, or with a --chat-template that has tools");
    LT_TRY(latens_chat_reply_format(chat_of(request), format, error));
    if (format->has_special_tokens)
        request->sampling.skip_special_tokens = false;
    return LATENS_OK;
}

latens_status api_make_prompt(api_request *request, json_object *body, const api_turns *turns,
                              api_prompt *prompt, latens_error *error) {
    LT_TRY(api_render(request, body, turns, api_token_limit(request), prompt, error));
    LT_TRY(api_truncate(request, false, prompt, error));
    size_t count = prompt->count, limit = api_context_length(request);
    if (!turns->refuse_length)
        return prompt->tokens || !count ? LATENS_OK : api_refuse_length(request, count, error);
    if (count >= limit)
        return turns->refuse_length(count, limit, error);
    request->sampling.max_tokens = LT_MIN(request->sampling.max_tokens, (int32_t)(limit - count));
    return LATENS_OK;
}

latens_status api_read_chat(api_request *request, json_object *body, const api_turns *turns,
                            const char *length_field, latens_error *error) {
    LT_TRY(api_read_sampling(request, body, error));
    LT_TRY(lt_json_get_int(body, "max_tokens", 1, INT_MAX, &request->sampling.max_tokens, error));
    LT_TRY(lt_json_get_int(body, length_field, 1, INT_MAX, &request->sampling.max_tokens, error));
    bool parallel = !request->single_call, reasoning = true;
    LT_TRY(lt_json_get_bool(body, "parallel_tool_calls", &parallel, error));
    LT_TRY(lt_json_get_bool(body, "include_reasoning", &reasoning, error));
    request->single_call = !parallel;
    request->hides_reasoning = !reasoning;
    request->prompts = API_NEW(request, api_prompt, 1);
    if (!request->prompts)
        return LT_FAIL_MEMORY(error);
    request->prompt_count = 1;
    LT_TRY(api_make_prompt(request, body, turns, request->prompts, error));
    LT_TRY(choose_parsers(request, turns, error));
    request->is_constrained = turns->tools && strstr(turns->tools, "\"strict\":true");
    return api_read_demands(request, body, turns->demands, error);
}

void api_write_parting(const api_request *request, lt_buffer *out) {
    const api_choice *choice = request->choices;
    if (!request->rendered || request->prompts->is_spliced || choice->tokens_beyond < LONG_PREFIX_TOKENS)
        return;
    int32_t source = latens_prompt_locate(request->rendered, (size_t)choice->parted_at);
    lt_buffer_puts(out, " parted_at=");
    if (source >= 0)
        lt_buffer_printf(out, "%s[%d]", request->responses ? "input" : "messages", source);
    else if (source == API_FROM_SYSTEM)
        lt_buffer_puts(out, request->responses ? "instructions" : "system");
    else
        lt_buffer_puts(out, source == LATENS_FROM_TOOLS ? "tools" : "previous_response_id");
}

/* The reply. */

static bool is_shown(const api_request *request, const latens_part *part, const api_cursor *cursor) {
    if (part->kind == LATENS_PART_REASONING)
        return !request->hides_reasoning;
    return !(request->single_call && cursor->calls);
}

bool api_next_delta(const api_choice *choice, api_cursor *cursor, api_delta *delta) {
    const latens_part *part;
    while ((part = latens_parser_part(choice->parser, cursor->part)) &&
           !is_shown(choice->request, part, cursor))
        cursor->part++;
    if (!part || (!part->complete && cursor->bytes == part->length))
        return false;
    *delta = (api_delta){.part = part,
                         .index = cursor->shown,
                         .call_index = cursor->calls,
                         .text = part->text + cursor->bytes,
                         .length = part->length - cursor->bytes,
                         .opens = cursor->bytes == 0};
    if (part->complete)
        *cursor = (api_cursor){.part = cursor->part + 1,
                               .shown = cursor->shown + 1,
                               .calls = cursor->calls + (part->kind == LATENS_PART_TOOL_CALL)};
    else
        cursor->bytes = part->length;
    return true;
}

static bool has_call(const api_choice *choice, bool broken) {
    api_cursor cursor = {0};
    for (api_delta delta; api_next_delta(choice, &cursor, &delta);)
        if (delta.part->kind == LATENS_PART_TOOL_CALL && delta.part->broken == broken)
            return true;
    return false;
}

bool api_has_calls(const api_choice *choice) {
    return has_call(choice, false) && !has_call(choice, true);
}

bool api_has_broken_call(const api_choice *choice) {
    return has_call(choice, true);
}

bool api_owes_sign_of_life(const api_choice *choice) {
    return choice->generated_count >= choice->generated_at_last_event + TOKENS_BETWEEN_SIGNS_OF_LIFE;
}

/* A repeated id gets a suffix, which text/chat/history.c removes when the id comes back in a history. */
void api_write_call_id(const api_choice *choice, const api_delta *call, lt_buffer *out) {
    const api_request *request = choice->request;
    const char *id = call->part->id;
    if (id && request->needs_unique_call_ids &&
        memmem(request->rendered->text, request->rendered->text_length, id, strlen(id))) {
        lt_buffer_puts(out, "\"");
        lt_json_append_characters(out, id, strlen(id));
        lt_buffer_printf(out, "_%s%zu\"", request->serial, call->call_index);
    } else if (id) {
        api_write_string(id, out);
    } else {
        lt_buffer_printf(out, "\"call_%s_%zu_%zu\"", choice->request->serial, choice->index,
                         call->call_index);
    }
}
