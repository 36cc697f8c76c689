#include "text/call_formats.h"

#include "base/json_reader.h"
#include "base/util.h"
#include "text/tool_schema.h"

/* Slices. Each `take` moves past what it finds, and leaves the slice alone if it finds nothing. */

static size_t length_of(lt_slice text) {
    return (size_t)(text.end - text.start);
}

static lt_slice slice_of(const char *text) {
    return (lt_slice){text, text + strlen(text)};
}

static void append(lt_buffer *buffer, lt_slice text) {
    lt_buffer_append(buffer, text.start, length_of(text));
}

static lt_slice trim(lt_slice text) {
    while (text.start < text.end && lt_is_blank(*text.start))
        text.start++;
    while (text.start < text.end && lt_is_blank(text.end[-1]))
        text.end--;
    return text;
}

static bool take(lt_slice *text, const char *prefix) {
    size_t length = strlen(prefix);
    if (length > length_of(*text) || memcmp(text->start, prefix, length) != 0)
        return false;
    text->start += length;
    return true;
}

static bool take_last(lt_slice *text, const char *suffix) {
    size_t length = strlen(suffix);
    if (length > length_of(*text) || memcmp(text->end - length, suffix, length) != 0)
        return false;
    text->end -= length;
    return true;
}

static bool take_until(lt_slice *text, const char *marker, lt_slice *before) {
    const char *found = memmem(text->start, length_of(*text), marker, strlen(marker));
    if (!found)
        return false;
    *before = (lt_slice){text->start, found};
    text->start = found + strlen(marker);
    return true;
}

static bool take_tag(lt_slice *text, const char *tag) {
    lt_slice rest = trim(*text);
    if (!take(&rest, tag))
        return false;
    text->start = rest.start;
    return true;
}

static bool is(lt_slice text, const char *word) {
    return take(&text, word) && !length_of(text);
}

/* Formats whose arguments are JSON, which is passed on as the model spelled it. */

static bool set_call(lt_call *call, lt_slice name, lt_slice arguments) {
    append(&call->name, trim(name));
    arguments = trim(arguments);
    append(&call->arguments, length_of(arguments) ? arguments : slice_of("{}"));
    return true;
}

/* function<｜tool▁sep｜>NAME\n```json\n{...}\n``` */
static bool read_deepseek_v3(lt_slice body, const json_object *tools, lt_call *call) {
    (void)tools;
    lt_slice type, name;
    body = trim(body);
    return take_until(&body, "<｜tool▁sep｜>", &type) && take_until(&body, "```json", &name) &&
           take_last(&body, "```") && set_call(call, name, body);
}

/* NAME<｜tool▁sep｜>{...} */
static bool read_deepseek_v31(lt_slice body, const json_object *tools, lt_call *call) {
    (void)tools;
    lt_slice name;
    return take_until(&body, "<｜tool▁sep｜>", &name) && set_call(call, name, body);
}

/* functions.NAME:INDEX<|tool_call_argument_begin|>{...}. The model expects its id back with the result. */
static bool read_kimi(lt_slice body, const json_object *tools, lt_call *call) {
    (void)tools;
    lt_slice id;
    if (!take_until(&body, "<|tool_call_argument_begin|>", &id))
        return false;
    lt_slice name = trim(id);
    append(&call->id, name);
    take(&name, "functions.");
    const char *colon = memrchr(name.start, ':', length_of(name));
    return set_call(call, (lt_slice){name.start, colon ? colon : name.end}, body);
}

static void read_hermes_member(lt_json_reader *reader, const char *key, lt_call *call) {
    bool is_arguments = strcmp(key, "arguments") == 0 || strcmp(key, "parameters") == 0;
    char first = lt_json_peek(reader);
    if (strcmp(key, "name") == 0) {
        lt_json_read_string(reader, &call->name);
    } else if (is_arguments && first == '"') { /* JSON inside a string, as on the wire */
        lt_json_read_string(reader, &call->arguments);
    } else {
        const char *start = reader->at;
        json_object *value = lt_json_read_value(reader);
        if (is_arguments && value)
            append(&call->arguments, (lt_slice){start, reader->at});
        json_object_put(value);
    }
}

/* {"name": NAME, "arguments": {...}} */
static bool read_hermes(lt_slice body, const json_object *tools, lt_call *call) {
    (void)tools;
    lt_json_reader reader = lt_json_reader_of(body.start, length_of(body));
    lt_buffer key = {0};
    lt_json_enter(&reader, '{');
    while (lt_json_next_key(&reader, &key))
        read_hermes_member(&reader, key.data, call);
    lt_buffer_free(&key);
    if (!call->arguments.length)
        lt_buffer_puts(&call->arguments, "{}");
    return lt_json_finish(&reader, NULL) == LATENS_OK;
}

/* Formats that put each argument between tags: a string as it is, and any other value as JSON. */

/* A value may hold its own closing tag, so only one that comes before the next key or the end counts. */
static bool take_value(lt_slice *body, const char *value_close, const char *key_open, lt_slice *value) {
    const char *start = body->start;
    while (take_until(body, value_close, value)) {
        lt_slice rest = trim(*body);
        value->start = start;
        if (!length_of(rest) || take(&rest, key_open))
            return true;
    }
    return false;
}

/* The one type of a JSON text. Whatever is not JSON is a string. */
static lt_type_set type_of_text(lt_slice text, lt_call *call) {
    json_object *value = NULL;
    latens_status status = lt_json_parse(text.start, length_of(text), &value, NULL);
    lt_type_set type = status == LATENS_OK ? lt_type_of(value) : LT_TYPE_STRING;
    call->arguments.failed |= status == LATENS_NO_MEMORY;
    json_object_put(value);
    return type;
}

static lt_slice from_python(lt_slice value) {
    static const char *const words[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    for (size_t i = 0; i < LT_COUNT(words); i++)
        if (is(value, words[i][0]))
            return slice_of(words[i][1]);
    return value;
}

/* Where a string is allowed, a value is something else only if it is exactly the JSON of an allowed type. */
static void add_argument(lt_call *call, lt_slice key, lt_slice value, lt_type_set allowed) {
    bool may_be_string = allowed & LT_TYPE_STRING;
    lt_slice json = may_be_string ? trim(value) : from_python(trim(value));
    lt_type_set type = allowed == LT_TYPE_STRING ? LT_TYPE_STRING : type_of_text(json, call);
    bool is_exact = (allowed & type) && length_of(json) == length_of(value);
    lt_buffer *out = &call->arguments;
    lt_buffer_puts(out, out->length ? ", " : "{");
    lt_json_append_string(out, key.start, length_of(key));
    lt_buffer_puts(out, ": ");
    if (type == LT_TYPE_STRING || (may_be_string && !is_exact))
        lt_json_append_string(out, value.start, length_of(value));
    else
        append(out, json);
}

static void add_by_schema(lt_call *call, const json_object *tools, lt_slice key, lt_slice value) {
    lt_buffer name = {0};
    append(&name, trim(key));
    if (name.failed || call->name.failed)
        call->arguments.failed = true;
    else
        add_argument(call, trim(key), value, lt_argument_types(tools, call->name.data, name.data));
    lt_buffer_free(&name);
}

static bool end_arguments(lt_call *call, lt_slice rest) {
    lt_buffer_puts(&call->arguments, call->arguments.length ? "}" : "{}");
    return !length_of(trim(rest));
}

/* NAME"> <｜DSML｜parameter name="KEY" string="true|false">VALUE</｜DSML｜parameter> ... */
static bool read_dsml(lt_slice body, const json_object *tools, lt_call *call) {
    (void)tools;
    static const char key_open[] = "<｜DSML｜parameter name=\"";
    lt_slice name, key, is_string, value;
    if (!take_until(&body, "\">", &name))
        return false;
    append(&call->name, name);
    while (take_tag(&body, key_open)) {
        if (!take_until(&body, "\" string=\"", &key) || !take_until(&body, "\">", &is_string) ||
            !take_value(&body, "</｜DSML｜parameter>", key_open, &value))
            return false;
        add_argument(call, key, value, is(is_string, "true") ? LT_TYPE_STRING : LT_TYPE_ANY ^ LT_TYPE_STRING);
    }
    return end_arguments(call, body);
}

/* NAME <arg_key>KEY</arg_key> <arg_value>VALUE</arg_value> ... */
static bool read_glm(lt_slice body, const json_object *tools, lt_call *call) {
    const char *tag = memchr(body.start, '<', length_of(body));
    lt_slice name = {body.start, tag ? tag : body.end}, key, value;
    append(&call->name, trim(name));
    body.start = name.end;
    while (take_tag(&body, "<arg_key>")) {
        if (!take_until(&body, "</arg_key>", &key) || !take_tag(&body, "<arg_value>") ||
            !take_value(&body, "</arg_value>", "<arg_key>", &value))
            return false;
        add_by_schema(call, tools, key, value);
    }
    return end_arguments(call, body);
}

/* <function=NAME> <parameter=KEY>\nVALUE\n</parameter> ... </function> */
static bool read_qwen_xml(lt_slice body, const json_object *tools, lt_call *call) {
    lt_slice name, key, value;
    body = trim(body);
    if (!take(&body, "<function=") || !take_until(&body, ">", &name) || !take_last(&body, "</function>"))
        return false;
    append(&call->name, trim(name));
    while (take_tag(&body, "<parameter=")) {
        if (!take_until(&body, ">", &key) || !take_value(&body, "</parameter>", "<parameter=", &value))
            return false;
        take(&value, "\n");
        take_last(&value, "\n");
        add_by_schema(call, tools, key, value);
    }
    return end_arguments(call, body);
}

/* The table. */

#define JSON_QUOTES "\"", "\"", .backslash_escapes = true
#define DEEPSEEK_MARKERS \
    "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
#define DSML_MARKERS(section)                                                                          \
    "<｜DSML｜" section ">", "</｜DSML｜" section ">", "<｜DSML｜invoke name=\"", "</｜DSML｜invoke>", \
        "<｜DSML｜parameter", "</｜DSML｜parameter>"
#define TOOL_CALL_TAGS NULL, NULL, "<tool_call>", "</tool_call>"
#define DSML_BODY .read = read_dsml, .spelling = {"", "\">~", ""}, .tags = &DSML_TAGS

static const lt_argument_tags DSML_TAGS = {"<｜DSML｜parameter name=\"", "\" string=\"true\">",
                                           "\" string=\"false\">", "</｜DSML｜parameter>"};
static const lt_argument_tags GLM_TAGS = {"<arg_key>", "</arg_key>~<arg_value>", "</arg_key>~<arg_value>",
                                          "</arg_value>"};
static const lt_argument_tags QWEN_TAGS = {"<parameter=", ">\n", ">\n", "\n</parameter>"};

static const lt_call_format FORMATS[] = {
    {"deepseek_v3", NULL, "deepseek_v3", DEEPSEEK_MARKERS, JSON_QUOTES, .read = read_deepseek_v3,
     .spelling = {"function<｜tool▁sep｜>", "\n```json\n", "\n```"}},
    {"deepseek_v31", NULL, "deepseek_v3", DEEPSEEK_MARKERS, JSON_QUOTES, .read = read_deepseek_v31,
     .spelling = {"", "<｜tool▁sep｜>", ""}},
    {"deepseek_v32", NULL, "deepseek_v3", DSML_MARKERS("function_calls"), DSML_BODY},
    {"deepseek_v4", NULL, "deepseek_v4", DSML_MARKERS("tool_calls"), DSML_BODY},
    {"kimi_k2", NULL, "kimi_k2", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>",
     "<|tool_call_begin|>", "<|tool_call_end|>", JSON_QUOTES, .read = read_kimi,
     .spelling = {"functions.", ":#<|tool_call_argument_begin|>", ""}},
    {"glm47", "glm45", "glm45", TOOL_CALL_TAGS, "<arg_value>", "</arg_value>", .read = read_glm,
     .spelling = {"", "~", ""}, .tags = &GLM_TAGS},
    {"hermes", NULL, "qwen3", TOOL_CALL_TAGS, JSON_QUOTES, .close_is_optional = true, .read = read_hermes,
     .spelling = {"~{\"name\": \"", "\", \"arguments\": ", "}~"}},
    {"qwen3_coder", "qwen3_xml", "qwen3", TOOL_CALL_TAGS, "<parameter=", "</parameter>",
     .read = read_qwen_xml, .spelling = {"~<function=", ">~", "</function>~"}, .tags = &QWEN_TAGS},
};

const lt_call_format *lt_call_format_at(size_t index) {
    return index < LT_COUNT(FORMATS) ? &FORMATS[index] : NULL;
}

static bool is_name(const lt_buffer *name) {
    return name->length && strcspn(name->data, "\n\"<{") == name->length;
}

latens_status lt_call_read(const lt_call_format *format, lt_slice body, const json_object *tools,
                           lt_call *call) {
    *call = (lt_call){0};
    const lt_buffer *arguments = &call->arguments;
    bool valid = format->read(body, tools, call) && is_name(&call->name) && !arguments->failed &&
                 arguments->data[0] == '{' &&
                 type_of_text((lt_slice){arguments->data, arguments->data + arguments->length}, call) ==
                     LT_TYPE_OBJECT;
    if (call->name.failed || call->id.failed || arguments->failed)
        return LATENS_NO_MEMORY;
    return valid ? LATENS_OK : LATENS_INVALID;
}

void lt_call_free(lt_call *call) {
    lt_buffer_free(&call->name);
    lt_buffer_free(&call->id);
    lt_buffer_free(&call->arguments);
}
