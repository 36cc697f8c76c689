#include "text/tool_calls/reader.h"

#include "base/json_reader.h"
#include "base/utf8.h"
#include "base/util.h"

#include <ctype.h>
#include <stdlib.h>

enum { MAX_SCHEMA_WORK = 1 << 19 }; /* small, since a call is read on a server's event loop */

lt_schema *lt_call_parameters(lt_call *call) {
    if (!call->parameters) {
        lt_schema_set_init(&call->schemas, MAX_SCHEMA_WORK);
        call->parameters = lt_schema_read(&call->schemas, lt_json_get(call->function, "parameters"));
    }
    return call->parameters;
}

static void settle(lt_call *call) {
    call->settled = call->is_frozen ? call->settled : call->head.arguments.length;
}

static void unmark(const lt_call *call, lt_buffer *text, size_t from) {
    if (call->has_marks)
        lt_unmark(text, from);
}

/* Each stage consumes what it can, and returns true if it has moved to another. `whole` says that the body is
 * complete. */

static bool read_head(lt_call *call, lt_slice *body, bool whole) {
    (void)whole;
    lt_call_head *head = &call->head;
    head->is_tagged = call->format->tags != NULL;
    head->body_close = "";
    if (!call->format->read_head(body, head))
        return false;
    unmark(call, &head->name, 0);
    unmark(call, &head->id, 0);
    lt_call_find_function(call);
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

/* Whether lt_mend_json would change the text at this byte, or just before it. */
static bool is_fault(const lt_call *call, char c) {
    if (call->in_string)
        return (uint8_t)c < ' ' || (call->escaped && !strchr("\"\\/bfnrtu", c));
    return c == '\'' || (isupper((uint8_t)c) && c != 'E') || (call->after_comma && (c == '}' || c == ']'));
}

static void follow_brackets(lt_call *call, char c) {
    call->is_frozen |= is_fault(call, c);
    call->after_comma = !call->in_string && (c == ',' || (call->after_comma && lt_is_blank(c)));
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
    lt_buffer *out = &call->head.arguments;
    if (!call->depth) {
        if (!lt_take_tag(body, "{"))
            return end_arguments(call, *body, whole);
        lt_buffer_puts(out, "{");
        call->depth = 1;
        settle(call);
    }
    const char *start = body->start;
    size_t from = out->length;
    for (size_t length = from; call->depth && lt_slice_length(*body);) {
        length += !call->has_marks || *body->start != LT_MARK;
        follow_brackets(call, *body->start++);
        if (!call->is_frozen && !call->escaped && !call->after_comma)
            call->settled = length;
    }
    lt_append_slice(out, (lt_slice){start, body->start});
    unmark(call, out, from);
    call->stage = call->depth ? LT_IN_JSON : LT_AT_TAIL;
    return !call->depth;
}

/* The type of a value between tags. */

/* The JSON type of the text; 0 if it is not JSON. */
static lt_type_set type_of_text(lt_slice text, bool *out_of_memory) {
    json_object *value = NULL;
    latens_status status = lt_json_parse(text.start, lt_slice_length(text), &value, NULL);
    lt_type_set type = status == LATENS_OK ? lt_type_of(value) : 0;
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
    return (allowed & LT_TYPE_STRING) && !(others & allowed);
}

/* Puts one reading of an open value into an object. */
static bool put_reading(lt_call *call, const lt_open_value *open, json_object *object) {
    lt_buffer *arguments = &call->head.arguments;
    const char *text = arguments->data + open->start;
    size_t length = open->end - open->start;
    json_object *value = open->is_string ? json_object_new_string_len(text, (int)length) : NULL;
    lt_json_reader reader = lt_json_reader_of(arguments->data + open->key, open->start - open->key);
    bool made = (open->is_string ? value != NULL : lt_json_parse(text, length, &value, NULL) == LATENS_OK) &&
                lt_json_read_string(&reader, &call->key) &&
                json_object_object_add(object, call->key.data, value) == 0;
    if (!made)
        json_object_put(value);
    arguments->failed |= !made;
    return made && lt_schema_spend(&call->schemas, length / 16);
}

/* Looks for readings of the open values from `index` on that suit the tool. `object` has all other arguments,
 * unless more are to come. */
static bool choose_readings(lt_call *call, json_object *object, size_t index, bool finished) {
    if (index == call->open_values.count)
        return !finished || lt_schema_check(&call->schemas, call->parameters, object) != LT_NO;
    lt_open_value *open = &call->open_values.items[index];
    for (int tries = 0; tries < 2; tries++, open->is_string = !open->is_string)
        if (!put_reading(call, open, object) ||
            (lt_schema_admits_members(&call->schemas, call->parameters, object) &&
             choose_readings(call, object, index + 1, finished)))
            return true;
    lt_json_reader reader = lt_json_reader_of(call->head.arguments.data + open->key, open->start - open->key);
    if (lt_json_read_string(&reader, &call->key))
        json_object_object_del(object, call->key.data);
    return false;
}

/* Decides all open values, and puts quotes around those that are strings. */
static void close_values(lt_call *call, bool finished) {
    lt_buffer *out = &call->head.arguments, tail = {0};
    json_object *object = finished ? NULL : json_object_new_object();
    if (finished && !out->failed)
        lt_json_parse(out->data, out->length, &object, NULL);
    for (size_t i = 0; finished && object && i < call->open_values.count; i++)
        if (put_reading(call, &call->open_values.items[i], object))
            json_object_object_del(object, call->key.data);
    if (object && !out->failed)
        choose_readings(call, object, 0, finished);
    json_object_put(object);
    size_t first = call->open_values.items[0].start, at = first;
    for (size_t i = 0; i < call->open_values.count && !out->failed; i++) {
        const lt_open_value *open = &call->open_values.items[i];
        if (!open->is_string)
            continue;
        lt_buffer_append(&tail, out->data + at, open->start - at);
        lt_json_append_string(&tail, out->data + open->start, open->end - open->start);
        at = open->end;
    }
    if (!out->failed) {
        lt_buffer_append(&tail, out->data + at, out->length - at);
        lt_buffer_truncate(out, first);
        lt_buffer_append(out, tail.data, tail.length);
    }
    out->failed |= tail.failed;
    lt_buffer_free(&tail);
    call->open_values.count = 0;
}

/* Whether one member's allowed values can depend on the other members. */
static bool relates_members(lt_call *call, const lt_schema *schema) {
    bool relates = schema->any.count || schema->negated || schema->listed;
    for (size_t i = 0; !relates && i < schema->all.count && lt_schema_spend(&call->schemas, 1); i++)
        relates = relates_members(call, schema->all.items[i].schema);
    return relates;
}

static void add_open_value(lt_call *call, lt_slice value) {
    enum { MAX_OPEN_VALUES = 1024 };
    lt_buffer *out = &call->head.arguments;
    lt_open_value open = {.key = call->key_offset,
                          .start = out->length,
                          .end = out->length + lt_slice_length(value),
                          .is_string = call->prefers_string};
    lt_append_slice(out, value);
    if (out->failed || call->open_values.count == MAX_OPEN_VALUES)
        return;
    if (!LT_VEC_PUSH(&call->open_values, open))
        out->failed = true;
    else if (relates_members(call, call->parameters) || call->open_values.count > 1)
        call->is_frozen = true;
    else
        close_values(call, false);
}

/* Where a string is allowed, a value can be something else only if it is exactly the JSON of an allowed type.
 */
static void add_value(lt_call *call, lt_slice value) {
    lt_buffer *out = &call->head.arguments, mended = {0};
    lt_slice json = lt_trim(value);
    lt_type_set type = type_of_text(json, &out->failed);
    bool may_be_string = call->types & LT_TYPE_STRING;
    if (!type && (!may_be_string || call->is_marked_json) && lt_mend_json(json, &mended) && mended.length) {
        json = (lt_slice){mended.data, mended.data + mended.length};
        type = type_of_text(json, &out->failed) & call->types;
    }
    if (may_be_string ? call->is_marked_json && type & call->types : type)
        lt_append_slice(out, json);
    else if (type & call->types & ~(lt_type_set)LT_TYPE_STRING &&
             lt_slice_length(json) == lt_slice_length(value))
        add_open_value(call, value);
    else
        lt_json_append_string(out, value.start, lt_slice_length(value));
    out->failed |= mended.failed;
    lt_buffer_free(&mended);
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
    lt_type_set marked;
    if (!tags->read_key(tags, &rest, &call->key, &marked))
        return false;
    unmark(call, &call->key, 0);
    out->failed |= call->key.failed || call->head.name.failed;
    if (out->failed)
        return false;
    /* The format's mark of the type counts unless the schema rules that type out. */
    const lt_schema *parameters = lt_call_parameters(call);
    lt_type_set declared = lt_schema_types_for_key(&call->schemas, parameters, call->key.data);
    declared = declared ? declared : LT_TYPE_ANY;
    call->types = marked == LT_TYPE_STRING && declared & marked ? marked : declared;
    call->is_marked_json = marked && marked != LT_TYPE_STRING;
    call->prefers_string = tags->untyped_is_string && declared == LT_TYPE_ANY;
    lt_buffer_puts(out, out->length ? ", " : "{");
    call->key_offset = out->length;
    lt_json_append_string(out, call->key.data, call->key.length);
    lt_buffer_puts(out, ": ");
    settle(call);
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

/* Whether the text starts with a tag that would follow the value if its closing tag were missing. */
static verdict starts_next_tag(const lt_call *call, lt_slice text, bool whole) {
    const char *const tags[] = {call->format->tags->key_open, call->format->call_close,
                                call->head.body_close};
    verdict found = NO;
    for (size_t i = 0; i < LT_COUNT(tags); i++) {
        if (*tags[i] && lt_take(&text, tags[i]))
            return YES;
        found = !whole && lt_slice_begins(text, tags[i]) ? NOT_YET_KNOWN : found;
    }
    return found;
}

/* Gives the part of the body that surely belongs to the value. Returns the place after the closing tag if the
 * value is whole, and otherwise NULL. A streamed string also stops at any other tag, and sets *at_tag. */
static const char *find_value(lt_call *call, lt_slice body, bool whole, lt_slice *value, bool *at_tag) {
    const char *close = call->format->tags->value_close, *tag = strchr(close, '<');
    const char *at = body.start + call->searched;
    verdict ends = NO, other = NO;
    while ((at = memchr(at, '<', (size_t)(body.end - at))) &&
           (ends = ends_value(call, (lt_slice){at, body.end}, tag, whole)) == NO &&
           (call->is_frozen || (other = starts_next_tag(call, (lt_slice){at, body.end}, whole)) == NO))
        at++;
    *value = (lt_slice){body.start, at ? at : body.end};
    *at_tag = other == YES;
    if (*close == '\n' || ends != YES)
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

/* Passes on more of a string, or all of another value. */
static void pass_value(lt_call *call, lt_slice value) {
    lt_buffer plain = {0};
    if (call->has_marks) {
        lt_append_slice(&plain, value);
        lt_unmark(&plain, 0);
        value = plain.length ? (lt_slice){plain.data, plain.data + plain.length} : value;
    }
    if (call->in_string)
        lt_json_append_characters(&call->head.arguments, value.start, lt_slice_length(value));
    else
        add_value(call, value);
    call->head.arguments.failed |= plain.failed;
    lt_buffer_free(&plain);
}

/* A string is passed on as it comes. Any other value waits for its end, which decides its type. */
static bool read_value(lt_call *call, lt_slice *body, bool whole) {
    lt_buffer *out = &call->head.arguments;
    lt_slice value;
    bool at_tag;
    const char *after = find_value(call, *body, whole, &value, &at_tag);
    if (!call->in_string && !call->is_marked_json && starts_string(value, call->types)) {
        call->in_string = true;
        lt_buffer_puts(out, "\"");
    }
    if (call->in_string) {
        value = after ? value : whole_characters(value);
        pass_value(call, value);
        lt_buffer_puts(out, after ? "\"" : "");
        body->start = value.end;
        call->searched = 0;
    } else if (after) {
        pass_value(call, value);
    }
    settle(call);
    call->is_frozen |= at_tag;
    if (!after)
        return at_tag;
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
    const char *start = body->start;
    while (call->stage != LT_AT_TAIL && read[call->stage](call, body, whole))
        continue;
    lt_append_slice(&call->body, (lt_slice){start, body->start});
}

void lt_call_advance(lt_call *call, lt_slice *body) {
    advance(call, body, false);
}

bool lt_call_finish(lt_call *call, lt_slice body) {
    bool is_held = !call->body.length;
    advance(call, &body, true);
    call->rest = call->body.length;
    lt_append_slice(&call->body, body);
    call->head.arguments.failed |= call->body.failed;
    if (call->open_values.count)
        close_values(call, true);
    if (is_held && !lt_call_gather_members(call))
        call->stage = LT_AT_HEAD;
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
    lt_buffer_free(&call->body);
    lt_schema_set_free(&call->schemas);
    free(call->open_values.items);
}
