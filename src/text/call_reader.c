#include "text/call_reader.h"

#include "base/utf8.h"
#include "base/util.h"
#include "text/grammar/schema.h"

enum { MAX_CONTEXT_BYTES = 1 << 14 };

/* Each stage takes what it can, and is true if it has led to another. `whole` says that the body is. */

static bool read_head(lt_call *call, lt_slice *body, bool whole) {
    (void)whole;
    lt_call_head *head = &call->head;
    head->is_tagged = call->format->tags != NULL;
    head->body_close = "";
    if (!call->format->read_head(body, head))
        return false;
    call->stage = head->arguments.length ? LT_AT_TAIL : head->is_tagged ? LT_AT_KEY : LT_IN_JSON;
    return true;
}

/* An object that holds the arguments may have further members. */
static bool is_tail(const lt_call *call, lt_slice rest) {
    const char *close = call->head.body_close;
    rest = lt_trim(rest);
    return lt_take_last(&rest, close) && (!lt_slice_length(rest) || (*close == '}' && *rest.start == ','));
}

static bool end_arguments(lt_call *call, lt_slice rest, bool whole) {
    if (!whole || !is_tail(call, rest))
        return false;
    lt_buffer_puts(&call->head.arguments, call->head.arguments.length ? "}" : "{}");
    call->stage = LT_AT_TAIL;
    return true;
}

/* JSON is passed on as the model spelled it, up to the bracket that matches the first. */

static void follow_brackets(lt_call *call, char c) {
    if (call->escaped)
        call->escaped = false;
    else if (c == '"')
        call->in_string = !call->in_string;
    else if (call->in_string)
        call->escaped = c == '\\';
    else if (c == '{' || c == '[')
        call->depth++;
    else if (c == '}' || c == ']')
        call->depth--;
}

static bool read_json(lt_call *call, lt_slice *body, bool whole) {
    if (!call->depth) {
        if (!lt_take_tag(body, "{"))
            return end_arguments(call, *body, whole);
        lt_buffer_puts(&call->head.arguments, "{");
        call->depth = 1;
    }
    const char *start = body->start;
    while (call->depth && lt_slice_length(*body))
        follow_brackets(call, *body->start++);
    lt_append_slice(&call->head.arguments, (lt_slice){start, body->start});
    call->stage = call->depth ? LT_IN_JSON : LT_AT_TAIL;
    return !call->depth;
}

/* The type of a value between tags. */

/* Whatever is not JSON is a string. */
static lt_type_set type_of_text(lt_slice text, bool *out_of_memory) {
    json_object *value = NULL;
    latens_status status = lt_json_parse(text.start, lt_slice_length(text), &value, NULL);
    lt_type_set type = status == LATENS_OK ? lt_type_of(value) : LT_TYPE_STRING;
    *out_of_memory |= status == LATENS_NO_MEMORY;
    json_object_put(value);
    return type;
}

/* Whether every value that starts like this is a string. */
static bool starts_string(lt_slice start, lt_type_set allowed) {
    start = lt_trim(start);
    int first = lt_slice_length(start) ? *start.start : 0;
    lt_type_set others = !first                                           ? LT_TYPE_ANY ^ LT_TYPE_STRING
                         : first == '['                                   ? LT_TYPE_ARRAY
                         : first == '{'                                   ? LT_TYPE_OBJECT
                         : first == '-' || (first >= '0' && first <= '9') ? LT_TYPE_NUMBER
                         : lt_slice_length(start) <= strlen("false")      ? LT_TYPE_NULL | LT_TYPE_BOOLEAN
                                                                          : 0;
    return !(others & (allowed & LT_TYPE_STRING ? allowed : LT_TYPE_ANY));
}

/* Whether the tool's schema allows this value, as JSON or as a string, after the arguments before it. Those
 * are left out if they are long, which keeps the time linear. */
static bool suits_tool(lt_call *call, lt_slice value, bool as_string) {
    lt_buffer *arguments = &call->head.arguments, text = {0};
    size_t from = call->earlier > MAX_CONTEXT_BYTES ? call->earlier + strlen(", ") : strlen("{");
    lt_buffer_puts(&text, "{");
    lt_buffer_append(&text, arguments->data + from, arguments->length - from);
    if (as_string)
        lt_json_append_string(&text, value.start, lt_slice_length(value));
    else
        lt_append_slice(&text, value);
    lt_buffer_puts(&text, "}");
    json_object *object = NULL;
    latens_status status =
        text.failed ? LATENS_NO_MEMORY : lt_json_parse(text.data, text.length, &object, NULL);
    bool suits = status == LATENS_OK &&
                 lt_schema_admits_members(lt_tool_parameters(call->tools, call->head.name.data), object);
    arguments->failed |= status == LATENS_NO_MEMORY;
    json_object_put(object);
    lt_buffer_free(&text);
    return suits;
}

static lt_slice from_python(lt_slice value) {
    static const char *const words[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    for (size_t i = 0; i < LT_COUNT(words); i++)
        if (lt_slice_is(value, words[i][0]))
            return lt_slice_of(words[i][1]);
    return value;
}

/* Where a string is allowed, a value is something else only if it is exactly the JSON of an allowed type, and
 * unless only the string would suit the tool. */
static void add_value(lt_call *call, lt_slice value) {
    lt_buffer *out = &call->head.arguments;
    bool may_be_string = call->types & LT_TYPE_STRING;
    lt_slice json = may_be_string ? lt_trim(value) : from_python(lt_trim(value));
    lt_type_set type = type_of_text(json, &out->failed);
    bool is_json = type != LT_TYPE_STRING && !out->failed;
    if (is_json && may_be_string)
        is_json = (call->types & type) && lt_slice_length(json) == lt_slice_length(value) &&
                  (suits_tool(call, value, false) || !suits_tool(call, value, true));
    if (is_json)
        lt_append_slice(out, json);
    else
        lt_json_append_string(out, value.start, lt_slice_length(value));
}

/* Arguments between tags. */

static bool read_key(lt_call *call, lt_slice *body, bool whole) {
    const lt_argument_tags *tags = call->format->tags;
    lt_buffer *out = &call->head.arguments;
    lt_slice rest = *body;
    if (!lt_take_tag(&rest, tags->key_open))
        return end_arguments(call, rest, whole);
    lt_buffer_truncate(&call->key, 0);
    lt_buffer_puts(&call->key, "");
    if (!tags->read_key(&rest, &call->key, &call->types))
        return false;
    out->failed |= call->key.failed || call->head.name.failed;
    if (out->failed)
        return false;
    if (!call->types)
        call->types =
            lt_argument_types(lt_tool_parameters(call->tools, call->head.name.data), call->key.data);
    call->earlier = out->length;
    lt_buffer_puts(out, out->length ? ", " : "{");
    lt_json_append_string(out, call->key.data, call->key.length);
    lt_buffer_puts(out, ": ");
    *body = rest;
    call->stage = LT_IN_VALUE;
    return true;
}

typedef enum verdict { NO, NOT_YET_KNOWN, YES } verdict;

/* A value may hold its own closing tag, so only one that comes before the next key or the tail counts. */
static verdict ends_value(const lt_call *call, lt_slice rest, const char *tag, bool whole) {
    const char *key_open = call->format->tags->key_open;
    if (!lt_take(&rest, tag))
        return !whole && lt_slice_begins(rest, tag) ? NOT_YET_KNOWN : NO;
    if (lt_take_tag(&rest, key_open))
        return YES;
    if (whole)
        return is_tail(call, rest) ? YES : NO;
    bool may_follow = lt_slice_begins(lt_trim_start(rest), key_open) || is_tail(call, rest) ||
                      lt_slice_begins(lt_trim_start(rest), call->head.body_close);
    return may_follow ? NOT_YET_KNOWN : NO;
}

/* Gives all of the body that surely belongs to the value. If that is the whole value it also gives the place
 * after the closing tag, and otherwise NULL. */
static const char *find_value(lt_call *call, lt_slice body, bool whole, lt_slice *value) {
    const char *close = call->format->tags->value_close, *tag = strchr(close, '<');
    const char *at = body.start + call->searched;
    verdict ends = NO;
    while ((at = memchr(at, '<', (size_t)(body.end - at))) &&
           (ends = ends_value(call, (lt_slice){at, body.end}, tag, whole)) == NO)
        at++;
    *value = (lt_slice){body.start, at ? at : body.end};
    if (*close == '\n')
        lt_take_last(value, "\n");
    call->searched = lt_slice_length(*value);
    return ends == YES ? at + strlen(tag) : NULL;
}

static lt_slice whole_characters(lt_slice text) {
    for (size_t back = 1, bytes; back <= LT_MIN(lt_slice_length(text), 3); back++)
        if (lt_utf8_next(text.end - back, back, &bytes) == LT_UTF8_UNFINISHED)
            return (lt_slice){text.start, text.end - back};
    return text;
}

/* A string is passed on as it comes. Any other value waits for its end, which decides its type. */
static bool read_value(lt_call *call, lt_slice *body, bool whole) {
    lt_buffer *out = &call->head.arguments;
    lt_slice value;
    const char *after = find_value(call, *body, whole, &value);
    if (!call->in_string && starts_string(value, call->types)) {
        call->in_string = true;
        lt_buffer_puts(out, "\"");
    }
    if (call->in_string) {
        value = after ? value : whole_characters(value);
        lt_json_append_characters(out, value.start, lt_slice_length(value));
        lt_buffer_puts(out, after ? "\"" : "");
        body->start = value.end;
        call->searched = 0;
    } else if (after) {
        add_value(call, value);
    }
    if (!after)
        return false;
    body->start = after;
    call->searched = 0;
    call->in_string = false;
    call->stage = LT_AT_KEY;
    return true;
}

/* The interface. */

static void advance(lt_call *call, lt_slice *body, bool whole) {
    static bool (*const read[])(lt_call *, lt_slice *, bool) = {[LT_AT_HEAD] = read_head,
                                                                [LT_IN_JSON] = read_json,
                                                                [LT_AT_KEY] = read_key,
                                                                [LT_IN_VALUE] = read_value};
    while (call->stage != LT_AT_TAIL && read[call->stage](call, body, whole))
        continue;
}

void lt_call_advance(lt_call *call, lt_slice *body) {
    advance(call, body, false);
}

bool lt_call_finish(lt_call *call, lt_slice body) {
    advance(call, &body, true);
    return call->stage == LT_AT_TAIL && is_tail(call, body);
}

bool lt_call_has_begun(const lt_call *call) {
    const lt_buffer *name = &call->head.name, *arguments = &call->head.arguments;
    return call->stage != LT_AT_HEAD && name->length && strcspn(name->data, "\n\"<{") == name->length &&
           arguments->length && arguments->data[0] == '{';
}

latens_status lt_call_check(const lt_call *call) {
    const lt_buffer *arguments = &call->head.arguments;
    bool failed = call->head.name.failed || call->head.id.failed || arguments->failed;
    bool valid = !failed && lt_call_has_begun(call) &&
                 type_of_text((lt_slice){arguments->data, arguments->data + arguments->length}, &failed) ==
                     LT_TYPE_OBJECT;
    return failed ? LATENS_NO_MEMORY : valid ? LATENS_OK : LATENS_INVALID;
}

void lt_call_free(lt_call *call) {
    lt_buffer_free(&call->head.name);
    lt_buffer_free(&call->head.id);
    lt_buffer_free(&call->head.arguments);
    lt_buffer_free(&call->key);
}
