/* From messages as OpenAI's API takes them to the variables that templates expect. */
#include "text/chat/chat.h"
#include "text/tokenizer.h"

#include <stdlib.h>

static latens_status put_default(json_object *object, const char *key, const char *text,
                                 latens_error *error) {
    return lt_json_get(object, key) ? LATENS_OK
                                    : lt_field_put(object, key, json_object_new_string(text), error);
}

static latens_status put_none(json_object *object, const char *key, latens_error *error) {
    return json_object_object_add(object, key, NULL) == 0 ? LATENS_OK : LT_FAIL_MEMORY(error);
}

/* *value is NULL on failure. */
static latens_status parse(const char *text, size_t length, json_type type, const char *name,
                           json_object **value, latens_error *error) {
    *value = NULL;
    latens_error cause;
    latens_status status = lt_json_parse(text, length, value, &cause);
    if (status != LATENS_OK)
        return LT_FAIL_PARAM(error, status, name, "'%s' is not valid JSON: %s", name, cause.message);
    status = lt_field_expect(*value, type, name, error);
    if (status != LATENS_OK) {
        json_object_put(*value);
        *value = NULL;
    }
    return status;
}

/* One message */

bool lt_chat_template_names(const lt_chat_template *template, const char *word) {
    const char *source = template->source;
    size_t length = strlen(word);
    for (const char *at = strstr(source, word); at && length; at = strstr(at + 1, word))
        if (at > source && (at[-1] == '\'' || at[-1] == '"') && at[length] == at[-1])
            return true;
    return false;
}

/* Some templates build a special token of the role, so one of the usual five, or a word that the template
 * names, counts as the template's own text. Any other word stays the client's text, and is accepted only if
 * the template shows such a message. */
static latens_status prepare_role(const lt_chat_template *template, json_object *message, const char *name,
                                  latens_error *error) {
    json_object *role;
    LT_TRY(lt_field_require(message, name, "role", json_type_string, &role, error));
    const char *word = json_object_get_string(role);
    bool known = lt_has_role(message, "system|developer|user|assistant|tool") ||
                 (strspn(word, "abcdefghijklmnopqrstuvwxyz_") == lt_string_length(role) &&
                  lt_chat_template_names(template, word));
    bool is_word =
        *word && strspn(word, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-") ==
                     lt_string_length(role);
    if (!known && is_word && template->shows_any_role)
        return LATENS_OK;
    if (!known)
        return LT_FAIL_JSON(error, role, lt_field_member(name, "role").text,
                            "system, developer, user, assistant or tool");
    if (lt_json_is(role, "assistant"))
        lt_jinja_set_origin(message, LT_FROM_ASSISTANT);
    lt_jinja_set_origin(role, LT_FROM_TEMPLATE);
    return LATENS_OK;
}

/* Gives the reasoning both of its names, since clients send either and templates read either. */
static latens_status prepare_reasoning(json_object *message, const char *name, latens_error *error) {
    json_object *reasoning, *reasoning_content;
    LT_TRY(lt_field_optional(message, name, "reasoning", json_type_string, &reasoning, error));
    LT_TRY(
        lt_field_optional(message, name, "reasoning_content", json_type_string, &reasoning_content, error));
    if (reasoning && !lt_string_length(reasoning_content))
        return lt_field_put(message, "reasoning_content", json_object_get(reasoning), error);
    return reasoning_content ? lt_field_put(message, "reasoning", json_object_get(reasoning_content), error)
                             : LATENS_OK;
}

/* Checks {"type": "function", "function": {"name": ...}}, the shape of a tool and of a call. */
static latens_status get_function(json_object *item, const char *name, json_object **function,
                                  latens_error *error) {
    json_object *type, *function_name;
    LT_TRY(lt_field_expect(item, json_type_object, name, error));
    LT_TRY(lt_field_optional(item, name, "type", json_type_string, &type, error));
    if (type && !lt_json_is(type, "function"))
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, lt_field_member(name, "type").text,
                             "'%s.type' is '%.40s', which is not supported; use 'function'", name,
                             json_object_get_string(type));
    LT_TRY(put_default(item, "type", "function", error));
    LT_TRY(lt_field_require(item, name, "function", json_type_object, function, error));
    return lt_field_require(*function, lt_field_member(name, "function").text, "name", json_type_string,
                            &function_name, error);
}

/* A call of a custom tool becomes one of a function whose only argument is `input`. */
static latens_status convert_custom_call(json_object *call, latens_error *error) {
    json_object *custom = lt_json_get(call, "custom"), *arguments;
    if (!lt_json_is(lt_json_get(call, "type"), "custom") || !lt_json_get(custom, "input"))
        return LATENS_OK;
    LT_TRY(lt_field_put(call, "function", json_object_get(custom), error));
    LT_TRY(lt_field_put(custom, "arguments", arguments = json_object_new_object(), error));
    LT_TRY(lt_field_put(arguments, "input", json_object_get(lt_json_get(custom, "input")), error));
    json_object_object_del(custom, "input");
    json_object_object_del(call, "custom");
    json_object_object_del(call, "type");
    return LATENS_OK;
}

/* Stored conversations may have OpenAI's former `function_call` and role `function`, which templates drop. */
static latens_status convert_function_fields(const lt_chat_template *template, json_object *message,
                                             latens_error *error) {
    json_object *function = lt_json_get(message, "function_call"), *calls, *call;
    if (lt_has_role(message, "function") && lt_chat_template_names(template, "tool"))
        return lt_field_put(message, "role", json_object_new_string("tool"), error);
    if (!lt_json_get(function, "name") || lt_array_length(lt_json_get(message, "tool_calls")) ||
        !lt_chat_template_names(template, "tool"))
        return LATENS_OK;
    LT_TRY(lt_field_put(message, "tool_calls", calls = json_object_new_array(), error));
    LT_TRY(lt_field_append(calls, call = json_object_new_object(), error));
    LT_TRY(lt_field_put(call, "function", json_object_get(function), error));
    json_object_object_del(message, "function_call");
    return LATENS_OK;
}

/* Parses a call's `arguments`. Cut or malformed ones must not end the conversation, so they become the values
 * that are whole, and their text stays as `broken_arguments`. */
static latens_status parse_arguments(json_object *function, json_object *string, latens_error *error) {
    const char *text = json_object_get_string(string);
    json_object *arguments;
    latens_status status = parse(text, lt_string_length(string), json_type_object, "", &arguments, error);
    if (status == LATENS_INVALID) {
        LT_TRY(lt_field_put(function, "broken_arguments", json_object_get(string), error));
        lt_buffer sound = {0};
        if (text[strspn(text, " \t\r\n")] == '{')
            lt_json_append_sound_part(&sound, text, lt_string_length(string));
        status = parse(sound.data, sound.length, json_type_object, "", &arguments, error);
        lt_buffer_free(&sound);
    }
    return lt_field_put(function, "arguments",
                        status == LATENS_INVALID ? json_object_new_object() : arguments, error);
}

static latens_status prepare_arguments(json_object *function, bool as_text, latens_error *error) {
    json_object *arguments = lt_json_get(function, "arguments");
    bool is_text = json_object_is_type(arguments, json_type_string);
    if (!as_text && json_object_is_type(arguments, json_type_object))
        return LATENS_OK;
    if (!arguments ||
        (is_text && strspn(json_object_get_string(arguments), " \t\r\n") == lt_string_length(arguments)))
        return lt_field_put(function, "arguments",
                            as_text ? json_object_new_string("{}") : json_object_new_object(), error);
    if (!is_text) {
        const char *text = json_object_to_json_string_ext(arguments, JSON_C_TO_STRING_NOSLASHESCAPE);
        LT_TRY(lt_field_put(function, "arguments", arguments = text ? json_object_new_string(text) : NULL,
                            error));
    }
    return as_text ? LATENS_OK : parse_arguments(function, arguments, error);
}

static latens_status prepare_tool_calls(const lt_chat_template *template, json_object *message,
                                        const char *name, latens_error *error) {
    json_object *calls, *function, *id;
    LT_TRY(lt_field_optional(message, name, "tool_calls", json_type_array, &calls, error));
    size_t count = lt_array_length(calls);
    if (!count)
        json_object_object_del(message, "tool_calls");
    for (size_t i = 0; i < count; i++) {
        json_object *call = json_object_array_get_idx(calls, i);
        lt_field_path at = lt_field_item(lt_field_member(name, "tool_calls").text, i);
        LT_TRY(convert_custom_call(call, error));
        LT_TRY(get_function(call, at.text, &function, error));
        LT_TRY(lt_field_optional(call, at.text, "id", json_type_string, &id, error));
        LT_TRY(prepare_arguments(function, template->shape.arguments_as_text, error));
    }
    return LATENS_OK;
}

static latens_status prepare_message(const lt_chat_input *input, json_object *message, size_t index,
                                     bool is_newest, latens_error *error) {
    json_object *text, *given = lt_json_get(message, "source_index");
    int32_t source = given ? json_object_get_int(given) : (int32_t)index;
    lt_field_path name = source < 0 ? (lt_field_path){"system"} : lt_field_item("messages", (size_t)source);
    LT_TRY(lt_field_expect(message, json_type_object, name.text, error));
    LT_TRY(lt_field_put(message, "source_index", json_object_new_int(source), error));
    LT_TRY(convert_function_fields(input->template, message, error));
    LT_TRY(prepare_role(input->template, message, name.text, error));
    LT_TRY(lt_field_optional(message, name.text, "name", json_type_string, &text, error));
    LT_TRY(lt_field_optional(message, name.text, "tool_call_id", json_type_string, &text, error));
    LT_TRY(lt_chat_read_content(input, message, name.text, is_newest, error));
    LT_TRY(prepare_reasoning(message, name.text, error));
    return prepare_tool_calls(input->template, message, name.text, error);
}

/* The content is always a string, since templates fail on none or print "None", unless a template needs none
 * beside calls. */
static latens_status finish_message(lt_chat_input *input, lt_history *history, json_object *message,
                                    latens_error *error) {
    json_object *calls = lt_json_get(message, "tool_calls");
    LT_TRY(lt_history_rewrite_ids(history, message, error));
    LT_TRY(lt_chat_join_content(input->template, message, error));
    if (input->template->shape.null_content && calls && !lt_string_length(lt_json_get(message, "content")))
        LT_TRY(put_none(message, "content", error));
    const json_object *function = calls ? lt_json_get(json_object_array_get_idx(calls, 0), "function") : NULL;
    lt_message_outline outline = {.source = json_object_get_int(lt_json_get(message, "source_index")),
                                  .has_calls = calls != NULL,
                                  .is_instruction = lt_has_role(message, "system|developer"),
                                  .content = lt_json_get(message, "content"),
                                  .first_function = lt_json_get(function, "name")};
    json_object_object_del(message, "source_index");
    return LT_VEC_PUSH(&input->outlines, outline) ? LATENS_OK : LT_FAIL_MEMORY(error);
}

/* The conversation */

/* The index of the message that the user has just sent, or SIZE_MAX. One that follows a tool's result does
 * not count: agents put there the images and documents that the tool has read. */
static size_t find_newest(const json_object *messages, bool continues_final) {
    for (size_t i = json_object_array_length(messages); i-- > 0; continues_final = false) {
        const json_object *message = json_object_array_get_idx(messages, i);
        if (lt_has_role(message, "user"))
            return i && lt_has_role(json_object_array_get_idx(messages, i - 1), "tool") ? SIZE_MAX : i;
        if (!continues_final && !lt_has_role(message, "system|developer"))
            break;
    }
    return SIZE_MAX;
}

static latens_status read_messages(lt_chat_input *input, lt_history *history, bool continues_final,
                                   latens_error *error) {
    const json_object *given = input->given_messages;
    size_t count = json_object_array_length(given), newest = find_newest(given, continues_final);
    for (size_t i = 0; i < count; i++) {
        json_object *message = json_object_array_get_idx(given, i);
        LT_TRY(prepare_message(input, message, i, i == newest, error));
        LT_TRY(lt_history_add(history, message, error));
        size_t settled = json_object_array_length(history->folded) - (i + 1 < count);
        while (input->outlines.count < settled)
            LT_TRY(finish_message(input, history,
                                  json_object_array_get_idx(history->folded, input->outlines.count), error));
    }
    return LATENS_OK;
}

static latens_status add_messages(const latens_conversation *conversation, lt_chat_input *input,
                                  latens_error *error) {
    const char *text = conversation->messages ? conversation->messages : "[]";
    LT_TRY(parse(text, strlen(text), json_type_array, "messages", &input->given_messages, error));
    if (!json_object_array_length(input->given_messages))
        return LT_FAIL_PARAM(error, LATENS_INVALID, "messages", "'messages' must hold at least one message");
    bool declares = conversation->declare_tools && *input->template->call_example;
    lt_history history = {.template = input->template,
                          .folded = json_object_new_array(),
                          .tools = declares ? lt_json_get(input->variables, "tools") : NULL};
    LT_TRY(lt_field_put(input->variables, "messages", history.folded, error));
    latens_status status = read_messages(input, &history, conversation->continue_final_message, error);
    lt_history_free(&history);
    return status;
}

/* Removes `defer_loading` from a tool or a function, and says whether it was set. */
static bool take_deferral(json_object *object) {
    bool deferred = json_object_get_boolean(lt_json_get(object, "defer_loading"));
    json_object_object_del(object, "defer_loading");
    return deferred;
}

/* Sets `tools`, which is none without any, as in transformers. If all are deferred, none could load the
 * others, so all are shown. */
static latens_status add_tools(const char *text, lt_chat_input *input, latens_error *error) {
    json_object *shown, *function;
    LT_TRY(parse(text, strlen(text), json_type_array, "tools", &input->tools, error));
    LT_TRY(lt_field_put(input->variables, "tools", shown = json_object_new_array(), error));
    input->hidden_tools = json_object_new_object();
    if (!input->hidden_tools)
        return LT_FAIL_MEMORY(error);
    for (size_t i = 0; i < json_object_array_length(input->tools); i++) {
        json_object *tool = json_object_array_get_idx(input->tools, i);
        LT_TRY(get_function(tool, lt_field_item("tools", i).text, &function, error));
        const char *name = json_object_get_string(lt_json_get(function, "name"));
        bool deferred = take_deferral(tool);
        LT_TRY(take_deferral(function) || deferred
                   ? lt_field_put(input->hidden_tools, name, json_object_get(tool), error)
                   : lt_field_append(shown, json_object_get(tool), error));
    }
    if (json_object_array_length(shown))
        return LATENS_OK;
    return json_object_array_length(input->tools)
               ? lt_field_put(input->variables, "tools", json_object_get(input->tools), error)
               : put_none(input->variables, "tools", error);
}

static latens_status add_named_tokens(const latens_tokenizer *tokenizer, json_object *variables,
                                      latens_error *error) {
    size_t count;
    const lt_named_token *tokens = lt_tokenizer_named_tokens(tokenizer, &count);
    for (size_t i = 0; i < count; i++) {
        if (lt_json_get(variables, tokens[i].name))
            continue;
        LT_TRY(put_default(variables, tokens[i].name, tokens[i].text, error));
        lt_jinja_set_origin(lt_json_get(variables, tokens[i].name), LT_FROM_TEMPLATE);
    }
    return LATENS_OK;
}

latens_status lt_chat_input_make(const latens_chat *chat, const latens_conversation *conversation,
                                 lt_chat_input *input, latens_error *error) {
    const char *given = conversation->variables ? conversation->variables : "{}";
    LT_TRY(parse(given, strlen(given), json_type_object, "chat_template_kwargs", &input->variables, error));
    lt_jinja_set_origin(input->variables, LT_FROM_OTHERS);
    LT_TRY(add_named_tokens(chat->tokenizer, input->variables, error));
    if (!lt_json_get(input->variables, "documents"))
        LT_TRY(put_none(input->variables, "documents", error));
    LT_TRY(add_tools(conversation->tools ? conversation->tools : "[]", input, error));
    bool has_tools = json_object_array_length(input->tools) > 0;
    input->template = has_tools && chat->with_tools.source ? &chat->with_tools : &chat->plain;
    LT_TRY(lt_chat_set_effort(input->template, conversation->reasoning_effort, input->variables, error));
    return add_messages(conversation, input, error);
}

void lt_chat_input_free(lt_chat_input *input) {
    json_object_put(input->variables);
    json_object_put(input->given_messages);
    json_object_put(input->tools);
    json_object_put(input->hidden_tools);
    free(input->outlines.items);
}
