/* From messages as OpenAI's API takes them to the variables that templates expect. */
#include "base/json_reader.h"
#include "text/chat.h"
#include "text/tokenizer.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Where a value is in the request: "messages[2].content". */
typedef struct path {
    char text[96];
} path;

static path LT_PRINTF(1) path_of(const char *format, ...) {
    path made;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(made.text, sizeof made.text, format, arguments);
    va_end(arguments);
    return made;
}

static latens_status expect(const json_object *value, json_type type, const char *name, latens_error *error) {
    if (json_object_is_type(value, type))
        return LATENS_OK;
    return LT_FAIL_JSON(error, value, name,
                        type == json_type_string  ? "a string"
                        : type == json_type_array ? "an array"
                                                  : "an object");
}

static latens_status require_field(const json_object *object, const char *name, const char *key,
                                   json_type type, json_object **value, latens_error *error) {
    *value = lt_json_get(object, key);
    if (json_object_is_type(*value, type))
        return LATENS_OK;
    path field = path_of("%s.%s", name, key);
    if (!*value)
        return LT_FAIL_PARAM(error, LATENS_INVALID, field.text, "'%s' is required", field.text);
    return expect(*value, type, field.text, error);
}

/* Templates ask `'tool_calls' in message`, so a null field is removed. */
static latens_status optional_field(json_object *object, const char *name, const char *key, json_type type,
                                    json_object **value, latens_error *error) {
    *value = lt_json_get(object, key);
    if (*value)
        return require_field(object, name, key, type, value, error);
    json_object_object_del(object, key);
    return LATENS_OK;
}

static size_t string_length(const json_object *string) {
    return (size_t)json_object_get_string_len(string);
}

latens_status lt_chat_put(json_object *object, const char *key, json_object *value, latens_error *error) {
    if (value && json_object_object_add(object, key, value) == 0)
        return LATENS_OK;
    json_object_put(value);
    return LT_FAIL_MEMORY(error);
}

static latens_status put_default(json_object *object, const char *key, const char *text,
                                 latens_error *error) {
    return lt_json_get(object, key) ? LATENS_OK
                                    : lt_chat_put(object, key, json_object_new_string(text), error);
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
    status = expect(*value, type, name, error);
    if (status != LATENS_OK) {
        json_object_put(*value);
        *value = NULL;
    }
    return status;
}

/* Roles */

static bool quotes(const char *source, const char *word) {
    size_t length = strlen(word);
    for (const char *at = strstr(source, word); at && length; at = strstr(at + 1, word))
        if (at > source && (at[-1] == '\'' || at[-1] == '"') && at[length] == at[-1])
            return true;
    return false;
}

/* Some templates build a special token of the role, so it counts as the template's own text. It must
 * therefore be one of the usual five, or a word that the template itself names. */
static latens_status prepare_role(const lt_chat_template *template, json_object *message, const char *name,
                                  latens_error *error) {
    json_object *role;
    LT_TRY(require_field(message, name, "role", json_type_string, &role, error));
    const char *word = json_object_get_string(role);
    bool usual = lt_json_is(role, "system") || lt_json_is(role, "developer") || lt_json_is(role, "user") ||
                 lt_json_is(role, "assistant") || lt_json_is(role, "tool");
    bool named =
        strspn(word, "abcdefghijklmnopqrstuvwxyz_") == string_length(role) && quotes(template->source, word);
    if (!usual && !named)
        return LT_FAIL_JSON(error, role, path_of("%s.role", name).text,
                            "system, developer, user, assistant or tool");
    if (lt_json_is(role, "developer") && !named && !json_object_set_string(role, "system"))
        return LT_FAIL_MEMORY(error);
    if (lt_json_is(role, "assistant"))
        lt_jinja_set_origin(message, LT_FROM_ASSISTANT);
    lt_jinja_set_origin(role, LT_FROM_TEMPLATE);
    return LATENS_OK;
}

/* Content */

static latens_status part_text(json_object *part, const char *name, json_object **text, latens_error *error) {
    *text = part;
    if (json_object_is_type(part, json_type_string))
        return LATENS_OK;
    json_object *type;
    LT_TRY(expect(part, json_type_object, name, error));
    LT_TRY(require_field(part, name, "type", json_type_string, &type, error));
    if (!lt_json_is(type, "text") && !lt_json_is(type, "refusal"))
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, path_of("%s.type", name).text,
                             "'%s.type' is '%.40s', which is not supported; send only parts of type 'text'",
                             name, json_object_get_string(type));
    return require_field(part, name, json_object_get_string(type), json_type_string, text, error);
}

/* With line breaks between them, as vLLM joins them, unless they are to be kept `apart` in that array. */
static latens_status join_parts(const json_object *parts, const char *name, json_object *apart,
                                lt_buffer *joined, latens_error *error) {
    lt_buffer_puts(joined, "");
    for (size_t i = 0; i < json_object_array_length(parts); i++) {
        json_object *text;
        LT_TRY(part_text(json_object_array_get_idx(parts, i), path_of("%s.content[%zu]", name, i).text, &text,
                         error));
        if (apart && json_object_array_add(apart, text) != 0)
            return LT_FAIL_MEMORY(error);
        if (apart)
            json_object_get(text);
        else if (i)
            lt_buffer_puts(joined, "\n");
        lt_buffer_append(joined, json_object_get_string(text), string_length(text));
    }
    return joined->failed ? LT_FAIL_MEMORY(error) : LATENS_OK;
}

/* Always leaves a string: given none, templates fail or print "None". */
static latens_status prepare_content(const lt_chat_template *template, json_object *message, const char *name,
                                     latens_error *error) {
    json_object *content = lt_json_get(message, "content");
    if (!content || json_object_is_type(content, json_type_string))
        return put_default(message, "content", "", error);
    if (!json_object_is_type(content, json_type_array))
        return LT_FAIL_JSON(error, content, path_of("%s.content", name).text,
                            "a string, an array of text parts or null");
    json_object *apart = NULL;
    if (template->keeps_parts_apart)
        LT_TRY(lt_chat_put(message, "content_texts", apart = json_object_new_array(), error));
    lt_buffer joined = {0};
    latens_status status = join_parts(content, name, apart, &joined, error);
    if (status == LATENS_OK)
        status = lt_chat_put(message, "content", json_object_new_string_len(joined.data, (int)joined.length),
                             error);
    lt_buffer_free(&joined);
    return status;
}

/* Clients send it under either name, and templates read either. */
static latens_status prepare_reasoning(json_object *message, const char *name, latens_error *error) {
    json_object *reasoning, *reasoning_content;
    LT_TRY(optional_field(message, name, "reasoning", json_type_string, &reasoning, error));
    LT_TRY(optional_field(message, name, "reasoning_content", json_type_string, &reasoning_content, error));
    if (reasoning && (!reasoning_content || !string_length(reasoning_content)))
        return lt_chat_put(message, "reasoning_content", json_object_get(reasoning), error);
    return reasoning_content ? lt_chat_put(message, "reasoning", json_object_get(reasoning_content), error)
                             : LATENS_OK;
}

/* Tools and their calls */

/* Checks {"type": "function", "function": {"name": ...}}, the shape of both. */
static latens_status get_function(json_object *item, const char *name, json_object **function,
                                  latens_error *error) {
    json_object *type, *function_name;
    LT_TRY(expect(item, json_type_object, name, error));
    LT_TRY(optional_field(item, name, "type", json_type_string, &type, error));
    if (type && !lt_json_is(type, "function"))
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, path_of("%s.type", name).text,
                             "'%s.type' is '%.40s', which is not supported; use 'function'", name,
                             json_object_get_string(type));
    LT_TRY(put_default(item, "type", "function", error));
    LT_TRY(require_field(item, name, "function", json_type_object, function, error));
    return require_field(*function, path_of("%s.function", name).text, "name", json_type_string,
                         &function_name, error);
}

static bool starts_as_object(json_object *string) {
    lt_json_reader reader = lt_json_reader_of(json_object_get_string(string), string_length(string));
    lt_buffer key = {0};
    lt_json_enter(&reader, '{');
    bool has_key = lt_json_next_key(&reader, &key);
    lt_buffer_free(&key);
    return has_key;
}

/* A reply may break off inside a call, and the conversation must be able to go on from there. Such arguments
 * become the values that are whole, and their text stays as `broken_arguments`. */
static latens_status parse_arguments(json_object *function, json_object *text, const char *name,
                                     json_object **arguments, latens_error *error) {
    latens_status status =
        parse(json_object_get_string(text), string_length(text), json_type_object, name, arguments, error);
    if (status != LATENS_INVALID || !starts_as_object(text))
        return status;
    LT_TRY(lt_chat_put(function, "broken_arguments", json_object_get(text), error));
    lt_buffer sound = {0};
    lt_json_append_sound_part(&sound, json_object_get_string(text), string_length(text));
    status = sound.failed ? LT_FAIL_MEMORY(error)
                          : parse(sound.data, sound.length, json_type_object, name, arguments, error);
    lt_buffer_free(&sound);
    return status;
}

static latens_status prepare_arguments(json_object *function, const char *name, bool as_text,
                                       latens_error *error) {
    json_object *arguments = lt_json_get(function, "arguments");
    bool is_text = json_object_is_type(arguments, json_type_string);
    if (!arguments ||
        (is_text && strspn(json_object_get_string(arguments), " \t\r\n") == string_length(arguments)))
        return lt_chat_put(function, "arguments",
                           as_text ? json_object_new_string("{}") : json_object_new_object(), error);
    if (!is_text && !json_object_is_type(arguments, json_type_object))
        return LT_FAIL_JSON(error, arguments, name, "a string that holds a JSON object");
    if (is_text == as_text)
        return LATENS_OK;
    json_object *converted = NULL;
    if (is_text) {
        LT_TRY(parse_arguments(function, arguments, name, &converted, error));
    } else {
        const char *text = json_object_to_json_string_ext(arguments, JSON_C_TO_STRING_NOSLASHESCAPE);
        converted = text ? json_object_new_string(text) : NULL;
    }
    return lt_chat_put(function, "arguments", converted, error);
}

static latens_status prepare_tool_calls(const lt_chat_template *template, json_object *message,
                                        const char *name, latens_error *error) {
    json_object *calls, *function, *id;
    LT_TRY(optional_field(message, name, "tool_calls", json_type_array, &calls, error));
    size_t count = calls ? json_object_array_length(calls) : 0;
    if (!count)
        json_object_object_del(message, "tool_calls");
    for (size_t i = 0; i < count; i++) {
        json_object *call = json_object_array_get_idx(calls, i);
        path at = path_of("%s.tool_calls[%zu]", name, i);
        LT_TRY(get_function(call, at.text, &function, error));
        LT_TRY(optional_field(call, at.text, "id", json_type_string, &id, error));
        LT_TRY(prepare_arguments(function, path_of("%s.function.arguments", at.text).text,
                                 template->shape.arguments_as_text, error));
    }
    if (count && template->shape.null_content && !string_length(lt_json_get(message, "content")))
        return put_none(message, "content", error);
    return LATENS_OK;
}

static latens_status prepare_message(const lt_chat_template *template, json_object *message, const char *name,
                                     latens_error *error) {
    json_object *text;
    LT_TRY(expect(message, json_type_object, name, error));
    LT_TRY(prepare_role(template, message, name, error));
    LT_TRY(optional_field(message, name, "name", json_type_string, &text, error));
    LT_TRY(optional_field(message, name, "tool_call_id", json_type_string, &text, error));
    LT_TRY(prepare_content(template, message, name, error));
    LT_TRY(prepare_reasoning(message, name, error));
    return prepare_tool_calls(template, message, name, error);
}

/* The conversation */

/* Parses an array into variables[name], and lends it out. */
static latens_status add_array(json_object *variables, const char *name, const char *text,
                               json_object **array, latens_error *error) {
    LT_TRY(parse(text, strlen(text), json_type_array, name, array, error));
    return lt_chat_put(variables, name, *array, error);
}

/* As in transformers, `tools` is none when there are none. */
static latens_status add_tools(json_object *variables, const char *text, latens_error *error) {
    json_object *tools, *function;
    LT_TRY(add_array(variables, "tools", text ? text : "[]", &tools, error));
    for (size_t i = 0; i < json_object_array_length(tools); i++)
        LT_TRY(get_function(json_object_array_get_idx(tools, i), path_of("tools[%zu]", i).text, &function,
                            error));
    return json_object_array_length(tools) ? LATENS_OK : put_none(variables, "tools", error);
}

static latens_status add_messages(const lt_chat_template *template, json_object *variables, const char *text,
                                  latens_error *error) {
    json_object *messages;
    LT_TRY(add_array(variables, "messages", text ? text : "[]", &messages, error));
    if (!json_object_array_length(messages))
        return LT_FAIL_PARAM(error, LATENS_INVALID, "messages", "'messages' must hold at least one message");
    for (size_t i = 0; i < json_object_array_length(messages); i++)
        LT_TRY(prepare_message(template, json_object_array_get_idx(messages, i),
                               path_of("messages[%zu]", i).text, error));
    return LATENS_OK;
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

latens_status lt_chat_variables(const latens_chat *chat, const latens_conversation *conversation,
                                const lt_chat_template **chosen, json_object **variables,
                                latens_error *error) {
    const char *given = conversation->variables ? conversation->variables : "{}";
    LT_TRY(parse(given, strlen(given), json_type_object, "chat_template_kwargs", variables, error));
    lt_jinja_set_origin(*variables, LT_FROM_OTHERS);
    LT_TRY(add_named_tokens(chat->tokenizer, *variables, error));
    if (!lt_json_get(*variables, "documents"))
        LT_TRY(put_none(*variables, "documents", error));
    LT_TRY(add_tools(*variables, conversation->tools, error));
    *chosen = lt_json_get(*variables, "tools") && chat->with_tools.source ? &chat->with_tools : &chat->plain;
    return add_messages(*chosen, *variables, conversation->messages, error);
}
