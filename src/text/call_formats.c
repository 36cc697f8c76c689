#include "text/call_formats.h"

#include "base/json_reader.h"
#include "base/util.h"

#define XTML_OPEN(tag) "<|open|>" tag "<|sep|>"
#define XTML_CLOSE(tag) "<|close|>" tag "<|sep|>"

const lt_reply_tags lt_think_tags = {"<think>", "</think>"};
const lt_reply_tags lt_xtml_tags = {XTML_OPEN("think"), XTML_CLOSE("think"), XTML_OPEN("response"),
                                    XTML_CLOSE("response"), XTML_CLOSE("message")};

enum { NO_STRING = LT_TYPE_ANY ^ LT_TYPE_STRING };

/* Takes the text before `marker`, without the white space around it. */
static bool take_word(lt_slice *body, const char *marker, lt_buffer *word) {
    lt_slice text;
    if (!lt_take_until(body, marker, &text))
        return false;
    lt_append_slice(word, lt_trim(text));
    return true;
}

/* Formats whose arguments are JSON. */

/* function<｜tool▁sep｜>NAME\n```json\n{...}\n``` */
static bool read_deepseek_v3(lt_slice *body, lt_call_head *head) {
    lt_slice type;
    head->body_close = "```";
    return lt_take_until(body, "<｜tool▁sep｜>", &type) && take_word(body, "```json", &head->name);
}

/* NAME<｜tool▁sep｜>{...} */
static bool read_deepseek_v31(lt_slice *body, lt_call_head *head) {
    return take_word(body, "<｜tool▁sep｜>", &head->name);
}

/* functions.NAME:INDEX<|tool_call_argument_begin|>{...}. The model expects its id back with the result. */
static bool read_kimi_k2(lt_slice *body, lt_call_head *head) {
    lt_slice id;
    if (!lt_take_until(body, "<|tool_call_argument_begin|>", &id))
        return false;
    lt_slice name = lt_trim(id);
    lt_append_slice(&head->id, name);
    lt_take(&name, "functions.");
    const char *colon = memrchr(name.start, ':', lt_slice_length(name));
    lt_append_slice(&head->name, lt_trim((lt_slice){name.start, colon ? colon : name.end}));
    return true;
}

/* True at an object of arguments that follows the name, which it leaves unread. */
static bool read_hermes_member(lt_json_reader *reader, const char *key, lt_call_head *head) {
    bool is_arguments = strcmp(key, "arguments") == 0 || strcmp(key, "parameters") == 0;
    char first = lt_json_peek(reader);
    if (is_arguments && first == '{' && head->name.length && !head->arguments.length)
        return true;
    if (strcmp(key, "name") == 0) {
        lt_json_read_string(reader, &head->name);
    } else if (is_arguments && first == '"') { /* JSON inside a string, as on the wire */
        lt_json_read_string(reader, &head->arguments);
    } else {
        const char *start = reader->at;
        json_object *value = lt_json_read_value(reader);
        if (is_arguments && value)
            lt_append_slice(&head->arguments, (lt_slice){start, reader->at});
        json_object_put(value);
    }
    return false;
}

/* {"name": NAME, "arguments": {...}}. In any other order or shape, the whole object is the head. */
static bool read_hermes(lt_slice *body, lt_call_head *head) {
    lt_json_reader reader = lt_json_reader_of(body->start, lt_slice_length(*body));
    lt_buffer key = {0};
    bool at_arguments = false;
    lt_json_enter(&reader, '{');
    while (!at_arguments && lt_json_next_key(&reader, &key))
        at_arguments = read_hermes_member(&reader, key.data, head);
    lt_buffer_free(&key);
    head->body_close = at_arguments ? "}" : "";
    body->start = reader.at;
    return at_arguments || lt_json_finish(&reader, NULL) == LATENS_OK;
}

/* Formats that put each argument between tags. */

/* NAME"> <｜DSML｜parameter name="KEY" string="true|false">VALUE</｜DSML｜parameter> ... */
static bool read_dsml(lt_slice *body, lt_call_head *head) {
    return take_word(body, "\">", &head->name);
}

static bool read_dsml_key(lt_slice *body, lt_buffer *key, lt_type_set *types) {
    lt_slice name, is_string;
    if (!lt_take_until(body, "\" string=\"", &name) || !lt_take_until(body, "\">", &is_string))
        return false;
    lt_append_slice(key, name);
    *types = lt_slice_is(is_string, "true") ? LT_TYPE_STRING : NO_STRING;
    return true;
}

/* NAME <arg_key>KEY</arg_key> <arg_value>VALUE</arg_value> ... */
static bool read_glm(lt_slice *body, lt_call_head *head) {
    const char *tag = memchr(body->start, '<', lt_slice_length(*body));
    lt_slice name = {body->start, tag ? tag : body->end};
    lt_append_slice(&head->name, lt_trim(name));
    body->start = name.end;
    return true;
}

static bool read_glm_key(lt_slice *body, lt_buffer *key, lt_type_set *types) {
    *types = 0;
    return take_word(body, "</arg_key>", key) && lt_take_tag(body, "<arg_value>");
}

/* <function=NAME> <parameter=KEY>\nVALUE\n</parameter> ... </function> */
static bool read_qwen_xml(lt_slice *body, lt_call_head *head) {
    head->body_close = "</function>";
    return lt_take_tag(body, "<function=") && take_word(body, ">", &head->name);
}

static bool read_qwen_key(lt_slice *body, lt_buffer *key, lt_type_set *types) {
    *types = 0;
    return take_word(body, ">", key) && (lt_take(body, "\n") || lt_slice_length(*body));
}

/* Takes the value of an attribute with its closing quote, and gives the rest of the tag. */
static bool take_xtml_attribute(lt_slice *body, lt_buffer *value, lt_slice *rest) {
    lt_slice text;
    if (!lt_take_until(body, "<|sep|>", rest) || !lt_take_until(rest, "\"", &text))
        return false;
    while (lt_slice_length(text))
        lt_buffer_append(value,
                         lt_take(&text, "&quot;")  ? "\""
                         : lt_take(&text, "&amp;") ? "&"
                                                   : text.start++,
                         1);
    return true;
}

/* NAME" index="1"<|sep|> <|open|>argument key="KEY" type="TYPE"<|sep|>VALUE<|close|>argument<|sep|> ...
 * One `json` element may stand for all the arguments. */
static bool read_kimi_k3(lt_slice *body, lt_call_head *head) {
    lt_slice rest;
    if (!take_xtml_attribute(body, &head->name, &rest))
        return false;
    head->is_tagged = !lt_take_tag(body, XTML_OPEN("json type=\"object\""));
    head->body_close = head->is_tagged ? "" : XTML_CLOSE("json");
    return true;
}

static bool read_kimi_k3_key(lt_slice *body, lt_buffer *key, lt_type_set *types) {
    lt_slice rest;
    if (!take_xtml_attribute(body, key, &rest))
        return false;
    *types = !lt_take_tag(&rest, "type=\"") || lt_take(&rest, "string\"") ? LT_TYPE_STRING : NO_STRING;
    return true;
}

/* The table. */

#define JSON_QUOTES "\"", "\"", .backslash_escapes = true
#define DEEPSEEK_MARKERS \
    "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
#define DSML_MARKERS(section)                                                                          \
    "<｜DSML｜" section ">", "</｜DSML｜" section ">", "<｜DSML｜invoke name=\"", "</｜DSML｜invoke>", \
        "<｜DSML｜parameter", "</｜DSML｜parameter>"
#define TOOL_CALL_TAGS NULL, NULL, "<tool_call>", "</tool_call>"
#define DSML_BODY .read_head = read_dsml, .spelling = {"", "\">~", ""}, .tags = &DSML_TAGS
#define TYPES_UNMARKED(text)      \
    {                             \
        {LT_TYPE_STRING, text}, { \
            NO_STRING, text       \
        }                         \
    }
#define XTML_TYPE(name) "\" type=\"" name "\"<|sep|>"

static const lt_argument_tags DSML_TAGS = {
    "<｜DSML｜parameter name=\"", "</｜DSML｜parameter>", read_dsml_key,
    .openings = {{LT_TYPE_STRING, "\" string=\"true\">"}, {NO_STRING, "\" string=\"false\">"}}};
static const lt_argument_tags GLM_TAGS = {"<arg_key>", "</arg_value>", read_glm_key,
                                          TYPES_UNMARKED("</arg_key>~<arg_value>")};
static const lt_argument_tags QWEN_TAGS = {"<parameter=", "\n</parameter>", read_qwen_key,
                                           TYPES_UNMARKED(">\n")};
static const lt_argument_tags XTML_TAGS = {"<|open|>argument key=\"", XTML_CLOSE("argument"),
                                           read_kimi_k3_key,
                                           .openings = {{LT_TYPE_STRING, XTML_TYPE("string")},
                                                        {LT_TYPE_NUMBER, XTML_TYPE("number")},
                                                        {LT_TYPE_BOOLEAN, XTML_TYPE("boolean")},
                                                        {LT_TYPE_NULL, XTML_TYPE("null")},
                                                        {LT_TYPE_ARRAY, XTML_TYPE("array")},
                                                        {LT_TYPE_OBJECT, XTML_TYPE("object")}}};

static const lt_call_format FORMATS[] = {
    {"deepseek_v3", NULL, "deepseek_v3", DEEPSEEK_MARKERS, JSON_QUOTES, .read_head = read_deepseek_v3,
     .spelling = {"function<｜tool▁sep｜>", "\n```json\n", "\n```"}},
    {"deepseek_v31", NULL, "deepseek_v3", DEEPSEEK_MARKERS, JSON_QUOTES, .read_head = read_deepseek_v31,
     .spelling = {"", "<｜tool▁sep｜>", ""}},
    {"deepseek_v32", NULL, "deepseek_v3", DSML_MARKERS("function_calls"), DSML_BODY},
    {"deepseek_v4", NULL, "deepseek_v4", DSML_MARKERS("tool_calls"), DSML_BODY},
    {"kimi_k2", NULL, "kimi_k2", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>",
     "<|tool_call_begin|>", "<|tool_call_end|>", JSON_QUOTES, .read_head = read_kimi_k2,
     .spelling = {"functions.", ":#<|tool_call_argument_begin|>", ""}},
    {"kimi_k3", NULL, "kimi_k3", XTML_OPEN("tools"), XTML_CLOSE("tools"), "<|open|>call tool=\"",
     XTML_CLOSE("call"), "<|open|>argument", XTML_CLOSE("argument"), .read_head = read_kimi_k3,
     .spelling = {"", "\" index=\"#\"<|sep|>", ""}, .tags = &XTML_TAGS, .reply_tags = &lt_xtml_tags},
    {"glm47", "glm45", "glm45", TOOL_CALL_TAGS, "<arg_value>", "</arg_value>", .read_head = read_glm,
     .spelling = {"", "~", ""}, .tags = &GLM_TAGS},
    {"hermes", NULL, "qwen3", TOOL_CALL_TAGS, JSON_QUOTES, .close_is_optional = true,
     .read_head = read_hermes, .spelling = {"~{\"name\": \"", "\", \"arguments\": ", "}~"}},
    {"qwen3_coder", "qwen3_xml", "qwen3", TOOL_CALL_TAGS, "<parameter=", "</parameter>",
     .read_head = read_qwen_xml, .spelling = {"~<function=", ">~", "</function>~"}, .tags = &QWEN_TAGS},
};

const lt_call_format *lt_call_format_at(size_t index) {
    return index < LT_COUNT(FORMATS) ? &FORMATS[index] : NULL;
}
