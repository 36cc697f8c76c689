#include "text/tool_calls/formats.h"

#include "base/json_reader.h"
#include "base/util.h"
#include "text/tokenizer.h"

#include <ctype.h>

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
    body->start +=
        lt_slice_length(*body) ? reader.at - body->start : 0; /* an empty reader points elsewhere */
    return at_arguments || lt_json_finish(&reader, NULL) == LATENS_OK;
}

/* Formats that put each argument between tags. */

/* NAME"> <｜DSML｜parameter name="KEY" string="true|false">VALUE</｜DSML｜parameter> ... */
static bool read_dsml(lt_slice *body, lt_call_head *head) {
    return take_word(body, "\">", &head->name);
}

/* Models sometimes leave out the attribute `string`. */
static bool read_dsml_key(const lt_argument_tags *tags, lt_slice *body, lt_buffer *key, lt_type_set *types) {
    (void)tags;
    lt_slice attributes, name;
    if (!lt_take_until(body, "\">", &attributes))
        return false;
    bool is_typed = lt_take_until(&attributes, "\" string=\"", &name);
    lt_append_slice(key, is_typed ? name : attributes);
    *types = !is_typed ? 0 : lt_slice_is(attributes, "true") ? LT_TYPE_STRING : NO_STRING;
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

static bool read_glm_key(const lt_argument_tags *tags, lt_slice *body, lt_buffer *key, lt_type_set *types) {
    *types = 0;
    return take_word(body, tags->key_close, key) && !(key->length && strstr(key->data, tags->value_open)) &&
           lt_take_tag(body, tags->value_open);
}

/* <function=NAME> <parameter=KEY>\nVALUE\n</parameter> ... </function> */
static bool read_qwen_xml(lt_slice *body, lt_call_head *head) {
    head->body_close = "</function>";
    return lt_take_tag(body, "<function=") && take_word(body, ">", &head->name);
}

static bool read_qwen_key(const lt_argument_tags *tags, lt_slice *body, lt_buffer *key, lt_type_set *types) {
    (void)tags;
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

static bool read_kimi_k3_key(const lt_argument_tags *tags, lt_slice *body, lt_buffer *key,
                             lt_type_set *types) {
    (void)tags;
    lt_slice rest;
    if (!take_xtml_attribute(body, key, &rest))
        return false;
    *types = !lt_take_tag(&rest, "type=\"") || lt_take(&rest, "string\"") ? LT_TYPE_STRING : NO_STRING;
    return true;
}

/* The table. */

// clang-format off
#define JSON_QUOTES .quote_open = "\"", .quote_close = "\"", .backslash_escapes = true
#define TOOL_CALL_TAGS .call_open = "<tool_call>", .call_close = "</tool_call>"
#define TYPES_UNMARKED(text) .openings = {{LT_TYPE_STRING, text}, {NO_STRING, text}}
#define XTML_TYPE(name) "\" type=\"" name "\"<|sep|>"

#define DEEPSEEK_MARKERS \
    .section_open = "<｜tool▁calls▁begin｜>", .section_close = "<｜tool▁calls▁end｜>", \
    .call_open = "<｜tool▁call▁begin｜>", .call_close = "<｜tool▁call▁end｜>", JSON_QUOTES, \
    .marker_tokens = {"<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>", \
                      "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"}

/* `space` follows the second bar. */
#define DSML(space, section) \
    .section_open = "<｜DSML｜" space section ">", .section_close = "</｜DSML｜" space section ">", \
    .call_open = "<｜DSML｜" space "invoke name=\"", .call_close = "</｜DSML｜" space "invoke>", \
    .quote_open = "<｜DSML｜" space "parameter", .quote_close = "</｜DSML｜" space "parameter>", \
    .read_head = read_dsml, .spelling = {"", "\">~", ""}, .marker_tokens = {"｜DSML｜"}, \
    .tags = &(const lt_argument_tags){ \
        .key_open = "<｜DSML｜" space "parameter name=\"", .value_close = "</｜DSML｜" space "parameter>", \
        .read_key = read_dsml_key, \
        .openings = {{LT_TYPE_STRING, "\" string=\"true\">"}, {NO_STRING, "\" string=\"false\">"}}}

#define TOOL_CALL_TOKENS "<tool_call>", "</tool_call>"
#define GLM_TOKENS TOOL_CALL_TOKENS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"

#define GLM(is_untyped_string) \
    TOOL_CALL_TAGS, .quote_open = "<arg_value>", .quote_close = "</arg_value>", \
    .read_head = read_glm, .spelling = {"", "~", ""}, \
    .tags = &(const lt_argument_tags){ \
        .key_open = "<arg_key>", .key_close = "</arg_key>", \
        .value_open = "<arg_value>", .value_close = "</arg_value>", .read_key = read_glm_key, \
        TYPES_UNMARKED("</arg_key>~<arg_value>"), .untyped_is_string = (is_untyped_string)}

static const lt_argument_tags QWEN_TAGS = {
    .key_open = "<parameter=", .value_close = "\n</parameter>", .read_key = read_qwen_key, TYPES_UNMARKED(">\n")};
static const lt_argument_tags XTML_TAGS = {
    .key_open = "<|open|>argument key=\"", .value_close = XTML_CLOSE("argument"), .read_key = read_kimi_k3_key,
    .openings = {{LT_TYPE_STRING, XTML_TYPE("string")}, {LT_TYPE_NUMBER, XTML_TYPE("number")},
                 {LT_TYPE_BOOLEAN, XTML_TYPE("boolean")}, {LT_TYPE_NULL, XTML_TYPE("null")},
                 {LT_TYPE_ARRAY, XTML_TYPE("array")}, {LT_TYPE_OBJECT, XTML_TYPE("object")}}};

/* A template's format is the first that reads its call back. */
static const lt_call_format FORMATS[] = {
    {.name = "deepseek_v3", .reasoning_parser = "deepseek_v3", DEEPSEEK_MARKERS, .read_head = read_deepseek_v3,
     .spelling = {"function<｜tool▁sep｜>", "\n```json\n", "\n```"}},
    {.name = "deepseek_v31", .reasoning_parser = "deepseek_v3", DEEPSEEK_MARKERS, .read_head = read_deepseek_v31,
     .spelling = {"", "<｜tool▁sep｜>", ""}},
    {.name = "deepseek_v32", .reasoning_parser = "deepseek_v3", DSML("", "function_calls")},
    {.name = "deepseek_v4", .reasoning_parser = "deepseek_v4", DSML("", "tool_calls")},
    {.name = "deepseek_v41", .reasoning_parser = "deepseek_v41", DSML(" ", "calls")},
    {.name = "kimi_k2", .reasoning_parser = "kimi_k2",
     .section_open = "<|tool_calls_section_begin|>", .section_close = "<|tool_calls_section_end|>",
     .call_open = "<|tool_call_begin|>", .call_close = "<|tool_call_end|>", JSON_QUOTES,
     .read_head = read_kimi_k2, .spelling = {"functions.", ":#<|tool_call_argument_begin|>", ""},
     .marker_tokens = {"<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_begin|>",
                       "<|tool_call_end|>", "<|tool_call_argument_begin|>"}},
    {.name = "kimi_k3", .reasoning_parser = "kimi_k3", .reply_tags = &lt_xtml_tags,
     .section_open = XTML_OPEN("tools"), .section_close = XTML_CLOSE("tools"),
     .call_open = "<|open|>call tool=\"", .call_close = XTML_CLOSE("call"),
     .quote_open = "<|open|>argument", .quote_close = XTML_CLOSE("argument"),
     .read_head = read_kimi_k3, .spelling = {"", "\" index=\"#\"<|sep|>", ""}, .tags = &XTML_TAGS,
     .marker_tokens = {"<|open|>", "<|close|>", "<|sep|>"}},
    {.name = "hy_v4", .reasoning_parser = "hy_v4", .takes_suffix = true, .reply_tags = &lt_think_tags,
     .section_open = "<tool_calls>", .section_close = "</tool_calls>", GLM(true),
     .marker_tokens = {GLM_TOKENS, "<tool_calls>", "</tool_calls>"}},
    {.name = "glm47", .alias = "glm45", .reasoning_parser = "glm45", GLM(false), .marker_tokens = {GLM_TOKENS}},
    {.name = "hermes", .reasoning_parser = "qwen3", TOOL_CALL_TAGS, JSON_QUOTES, .close_is_optional = true,
     .read_head = read_hermes, .spelling = {"~{\"name\": \"", "\", \"arguments\": ", "}~"},
     .marker_tokens = {TOOL_CALL_TOKENS}},
    {.name = "qwen3_coder", .alias = "qwen3_xml", .reasoning_parser = "qwen3", TOOL_CALL_TAGS,
     .quote_open = "<parameter=", .quote_close = "</parameter>",
     .read_head = read_qwen_xml, .spelling = {"~<function=", ">~", "</function>~"}, .tags = &QWEN_TAGS,
     .marker_tokens = {TOOL_CALL_TOKENS}},
};
// clang-format on

const lt_call_format *lt_call_format_at(size_t index) {
    return index < LT_COUNT(FORMATS) ? &FORMATS[index] : NULL;
}

const lt_call_format *lt_json_call_format(void) {
    const lt_call_format *format = FORMATS;
    while (format->read_head != read_hermes)
        format++;
    return format;
}

/* Suffixes. */

lt_tag_suffix lt_find_tag_suffix(const latens_tokenizer *tokenizer) {
    static const char *const starts[] = {
        "<think:", "<tool_calls:", "<tool_call:", "<arg_key:", "<arg_value:"};
    lt_tag_suffix suffix = {""};
    for (int32_t token = 0; token < lt_tokenizer_size(tokenizer); token++) {
        size_t length;
        const char *piece = lt_tokenizer_piece(tokenizer, token, &length);
        for (size_t i = 0; length && *piece == '<' && i < LT_COUNT(starts); i++) {
            lt_slice rest = {piece, piece + length};
            if (!lt_take(&rest, starts[i]) || !lt_take_last(&rest, ">") ||
                lt_slice_length(rest) + 1 >= sizeof suffix.text)
                continue;
            const char *at = rest.start;
            while (at < rest.end && (isalnum((uint8_t)*at) || strchr("_-.", *at)))
                at++;
            if (at < rest.end)
                continue;
            memcpy(suffix.text, rest.start - 1, lt_slice_length(rest) + 1);
            return suffix;
        }
    }
    return suffix;
}

/* Points *text at a copy, made at `end`, with the suffix on each tag. Returns the copy's end. */
static char *add_suffix(const char **text, lt_tag_suffix suffix, char *end) {
    const char *from = *text;
    for (*text = end; *from; *end++ = *from++)
        end = *from == '>' ? stpcpy(end, suffix.text) : end;
    return end + 1;
}

const lt_call_format *lt_with_suffix(const lt_call_format *format, lt_tag_suffix suffix,
                                     lt_suffixed_format *storage) {
    if (!format || !format->takes_suffix)
        return format;
    lt_call_format *made = &storage->format;
    lt_argument_tags *tags = &storage->tags;
    *storage =
        (lt_suffixed_format){.format = *format, .tags = *format->tags, .reply_tags = *format->reply_tags};
    made->tags = tags;
    made->reply_tags = &storage->reply_tags;
    const char **texts[] = {&made->section_open,
                            &made->section_close,
                            &made->call_open,
                            &made->call_close,
                            &made->quote_open,
                            &made->quote_close,
                            &tags->key_open,
                            &tags->key_close,
                            &tags->value_open,
                            &tags->value_close,
                            &tags->openings[0].text,
                            &tags->openings[1].text,
                            &storage->reply_tags.think_open,
                            &storage->reply_tags.think_close};
    _Static_assert((2 * LT_COUNT(texts) + LT_MAX_FORMAT_TOKENS) * (LT_MAX_SUFFIX_BYTES + 14) <=
                       sizeof storage->texts,
                   "two tags in each text, and one in each token");
    char *end = storage->texts;
    for (size_t i = 0; i < LT_COUNT(texts); i++)
        end = add_suffix(texts[i], suffix, end);
    for (size_t i = 0; i < LT_MAX_FORMAT_TOKENS && made->marker_tokens[i]; i++)
        end = add_suffix(&made->marker_tokens[i], suffix, end);
    return made;
}
