/* From the parts of a message's content, in the spelling of any protocol, to texts. A client sends its whole
 * history with every request, so one refused part would end the conversation for good. What the model cannot
 * read therefore becomes a note, except where the user has just attached it. */
#include "text/chat/chat.h"

#include "base/util.h"

typedef struct content_reader {
    json_object *texts;        /* the array being made */
    lt_buffer reasoning;       /* the text of thinking parts */
    json_object *hidden_tools; /* see lt_chat_read_content */
    json_object *loaded_tools; /* the array for `updated_tools`; NULL if they are declared in the text */
    bool is_newest;
    bool is_result; /* the message is a tool's, whose content may be any JSON */
} content_reader;

static const char TEXT_TYPES[] = "text|input_text|output_text";

static const struct {
    const char *types, *noun;
} MEDIA[] = {{"image|image_url|input_image|image_embeds|computer_screenshot", "An image"},
             {"document|file|input_file|container_upload", "A document"},
             {"audio|audio_url|input_audio", "A recording"},
             {"video|video_url|input_video", "A video"}};

static latens_status read_parts(content_reader *reader, json_object *content, const char *name,
                                latens_error *error);

static latens_status add_text(content_reader *reader, json_object *string, latens_error *error) {
    return lt_field_append(reader->texts, json_object_get(string), error);
}

static latens_status add_note(content_reader *reader, const char *noun, const char *type, const char *name,
                              latens_error *error) {
    if (reader->is_newest)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, lt_field_member(name, "type").text,
                             "'%s.type' is '%.40s', which is not supported: the model reads only text", name,
                             type);
    lt_buffer note = {0};
    lt_buffer_printf(&note, "[%s was left out here: this model reads only text.]", noun);
    return lt_field_append(reader->texts, lt_string_from_buffer(&note), error);
}

/* Reads a thinking part: a string or text parts, under the key that is its type or under "text". */
static void read_thinking(content_reader *reader, const json_object *part, const char *type) {
    json_object *thinking = lt_json_get(part, lt_json_get(part, type) ? type : "text");
    for (size_t i = 0; i < LT_MAX(lt_array_length(thinking), 1); i++) {
        json_object *text = lt_array_length(thinking)
                                ? lt_json_get(json_object_array_get_idx(thinking, i), "text")
                                : thinking;
        if (lt_string_length(text))
            lt_buffer_append(&reader->reasoning, json_object_get_string(text), lt_string_length(text));
    }
}

/* A deferred tool is declared where it is first referred to, so that loading one keeps the prefix cached. */
static latens_status read_tool_reference(content_reader *reader, const json_object *part, const char *name,
                                         latens_error *error) {
    json_object *tool_name;
    LT_TRY(lt_field_require(part, name, lt_json_get(part, "name") ? "name" : "tool_name", json_type_string,
                            &tool_name, error));
    const char *key = json_object_get_string(tool_name);
    json_object *function = lt_json_get(lt_json_get(reader->hidden_tools, key), "function");
    if (reader->loaded_tools) {
        if (function)
            LT_TRY(lt_field_append(reader->loaded_tools, json_object_get(function), error));
        json_object_object_del(reader->hidden_tools, key);
        return add_text(reader, tool_name, error);
    }
    const char *declaration = json_object_to_json_string_ext(function, JSON_C_TO_STRING_NOSLASHESCAPE);
    lt_buffer text = {.failed = !declaration};
    if (function)
        lt_buffer_printf(&text, "<tools>\n%s\n</tools>", declaration);
    else
        lt_buffer_printf(&text, "[The tool %s is available.]", key);
    if (function)
        json_object_object_del(reader->hidden_tools, key);
    return lt_field_append(reader->texts, lt_string_from_buffer(&text), error);
}

/* Reads the text fields of a hosted tool's result, a search result or an unknown part. */
static latens_status read_other(content_reader *reader, const json_object *part, const char *type,
                                const char *name, latens_error *error) {
    static const char *const keys[] = {"title",  "url",        "uri",     "text",           "stdout",
                                       "stderr", "error_code", "content", "tool_references"};
    size_t count = json_object_array_length(reader->texts);
    for (size_t i = 0; i < LT_COUNT(keys); i++) {
        json_object *value = lt_json_get(part, keys[i]);
        if (lt_array_length(value) || lt_json_get(value, "type") ||
            (lt_string_length(value) && strncmp(json_object_get_string(value), "data:", 5) != 0))
            LT_TRY(read_parts(reader, value, lt_field_member(name, keys[i]).text, error));
    }
    return json_object_array_length(reader->texts) > count ? LATENS_OK
                                                           : add_note(reader, "Something", type, name, error);
}

/* Whether a value is a tool's own data, such as a row or a shell's output, and no part of any protocol. */
static bool is_data(const json_object *value) {
    json_object *type = lt_json_get(value, "type");
    return !lt_string_length(type) || (lt_string_is_one_of(type, TEXT_TYPES) &&
                                       !json_object_is_type(lt_json_get(value, "text"), json_type_string));
}

static latens_status add_json(content_reader *reader, json_object *value, latens_error *error) {
    const char *text = json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
    return lt_field_append(reader->texts, text ? json_object_new_string(text) : NULL, error);
}

static latens_status read_part(content_reader *reader, json_object *part, const char *name,
                               latens_error *error) {
    if (json_object_is_type(part, json_type_string))
        return add_text(reader, part, error);
    if (reader->is_result && is_data(part))
        return add_json(reader, part, error);
    json_object *kind, *text, *source = lt_json_get(part, "source");
    LT_TRY(lt_field_expect(part, json_type_object, name, error));
    LT_TRY(lt_field_require(part, name, "type", json_type_string, &kind, error));
    const char *type = json_object_get_string(kind);
    bool names_its_key = lt_is_one_of(type, "refusal|encrypted_content");
    if (names_its_key || lt_is_one_of(type, TEXT_TYPES)) {
        LT_TRY(lt_field_require(part, name, names_its_key ? type : "text", json_type_string, &text, error));
        return add_text(reader, text, error);
    }
    if (lt_is_one_of(type, "thinking|reasoning|reasoning_text|redacted_thinking")) {
        read_thinking(reader, part, type);
        return LATENS_OK;
    }
    if (strcmp(type, "tool_reference") == 0)
        return read_tool_reference(reader, part, name, error);
    if (lt_string_is_one_of(lt_json_get(source, "type"), "text|content")) /* a document that is text */
        return read_parts(reader, lt_json_get(source, lt_json_get(source, "data") ? "data" : "content"), name,
                          error);
    for (size_t i = 0; i < LT_COUNT(MEDIA); i++)
        if (lt_is_one_of(type, MEDIA[i].types))
            return add_note(reader, MEDIA[i].noun, type, name, error);
    json_object *resource = lt_json_get(part, "resource"); /* MCP's embedded file */
    return read_other(reader, resource ? resource : part, type, name, error);
}

/* `content` is an array of parts, one part, or null. */
static latens_status read_parts(content_reader *reader, json_object *content, const char *name,
                                latens_error *error) {
    if (!json_object_is_type(content, json_type_array))
        return content ? read_part(reader, content, name, error) : LATENS_OK;
    for (size_t i = 0; i < json_object_array_length(content); i++)
        LT_TRY(read_part(reader, json_object_array_get_idx(content, i), lt_field_item(name, i).text, error));
    return LATENS_OK;
}

latens_status lt_chat_read_content(const lt_chat_input *input, json_object *message, const char *name,
                                   bool is_newest, latens_error *error) {
    json_object *content = lt_json_get(message, "content");
    lt_field_path path = lt_field_member(name, "content");
    bool is_result = lt_has_role(message, "tool");
    if (content && !is_result && !json_object_is_type(content, json_type_string) &&
        !json_object_is_type(content, json_type_array))
        return LT_FAIL_JSON(error, content, path.text, "a string, an array of parts or null");
    content_reader reader = {
        .hidden_tools = input->hidden_tools, .is_newest = is_newest, .is_result = is_result};
    if (input->template->has_updated_tools)
        LT_TRY(lt_field_put(message, "updated_tools", reader.loaded_tools = json_object_new_array_ext(1),
                            error));
    reader.texts = json_object_new_array_ext(2);
    latens_status status =
        reader.texts ? read_parts(&reader, content, path.text, error) : LT_FAIL_MEMORY(error);
    json_object *refusal = lt_json_get(message, "refusal"); /* what OpenAI's models say in place of content */
    if (status == LATENS_OK && lt_string_length(refusal)) {
        if (lt_json_is(content, ""))
            json_object_array_del_idx(reader.texts, 0, 1);
        status = add_text(&reader, refusal, error);
    }
    if (status == LATENS_OK)
        status = lt_field_put(message, "content", json_object_get(reader.texts), error);
    if (status == LATENS_OK && (reader.reasoning.length || reader.reasoning.failed))
        status = lt_field_put(message, "reasoning", lt_string_from_buffer(&reader.reasoning), error);
    json_object_put(reader.texts);
    lt_buffer_free(&reader.reasoning);
    return status;
}

/* Puts line breaks between the parts, as vLLM does, unless the template keeps them apart. */
latens_status lt_chat_join_content(const lt_chat_template *template, json_object *message,
                                   latens_error *error) {
    json_object *texts = lt_json_get(message, "content");
    size_t count = json_object_array_length(texts);
    if (count == 1)
        return lt_field_put(message, "content", json_object_get(json_object_array_get_idx(texts, 0)), error);
    if (template->keeps_parts_apart)
        LT_TRY(lt_field_put(message, "content_texts", json_object_get(texts), error));
    lt_buffer joined = {0};
    for (size_t i = 0; i < count; i++) {
        json_object *text = json_object_array_get_idx(texts, i);
        lt_buffer_puts(&joined, i && !template->keeps_parts_apart ? "\n" : "");
        lt_buffer_append(&joined, json_object_get_string(text), lt_string_length(text));
    }
    return lt_field_put(message, "content", lt_string_from_buffer(&joined), error);
}
