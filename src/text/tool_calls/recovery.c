/* Calls that are nearly right. Each mend has one result, and counts only if that fits a declared tool. */
#include "text/tool_calls/reader.h"

#include "base/json_reader.h"
#include "base/util.h"

#include <ctype.h>

/* Beyond this many tools, a nameless call is not matched by its arguments. */
enum { MAX_NAMELESS_TOOLS = 128 };

static lt_slice slice_of(const lt_buffer *buffer) {
    return buffer->length ? (lt_slice){buffer->data, buffer->data + buffer->length} : lt_slice_of("");
}

/* Names. */

static const json_object *function_at(const lt_call *call, size_t index) {
    return lt_json_get(json_object_array_get_idx(call->tools, index), "function");
}

static const char *name_of(const json_object *function) {
    const char *name = json_object_get_string(lt_json_get(function, "name"));
    return name ? name : "";
}

static bool is_separator(char c) {
    return c == '_' || c == '-' || c == '.' || c == ':' || c == ' ';
}

/* Whether two names are equal apart from case, separators and a client's NAMESPACE__ prefix. */
static bool resembles(lt_slice written, const char *name) {
    const char *at = name + strlen(name);
    while (written.end > written.start) {
        if (is_separator(written.end[-1]))
            written.end--;
        else if (at > name && is_separator(at[-1]))
            at--;
        else if (at == name || tolower((uint8_t) * --at) != tolower((uint8_t) * --written.end))
            return false;
    }
    return *at && (at == name || lt_take_last(&(lt_slice){name, at}, "__"));
}

/* Strips a trailing index from a name, since Kimi's names come from ids that have one. */
static lt_slice without_index(lt_slice name) {
    lt_slice rest = name;
    while (rest.end > rest.start && isdigit((uint8_t)rest.end[-1]))
        rest.end--;
    return rest.end > rest.start && is_separator(rest.end[-1]) ? rest : name;
}

static void use_function(lt_call *call, const json_object *function) {
    call->function = function;
    lt_buffer_truncate(&call->head.name, 0);
    lt_buffer_puts(&call->head.name, name_of(function));
}

void lt_call_find_function(lt_call *call) {
    lt_slice written = slice_of(&call->head.name), bare = written;
    lt_take_last(&bare, "()");
    if (lt_take(&bare, "functions") && !(lt_slice_length(bare) && is_separator(*bare.start)))
        bare.start = written.start;
    lt_slice unnumbered = call->head.id.length ? without_index(bare) : bare;
    const json_object *alike = NULL;
    size_t count = 0;
    for (size_t i = 0; i < lt_item_count(call->tools); i++) {
        const json_object *function = function_at(call, i);
        if (lt_slice_is(written, name_of(function))) {
            call->function = function;
            return;
        }
        if (resembles(bare, name_of(function)) || resembles(unnumbered, name_of(function))) {
            alike = function;
            count++;
        }
    }
    if (count == 1)
        use_function(call, alike);
}

/* Whether the call has an id such as call_3, in place of functions.NAME:3. */
static bool is_nameless(const lt_call *call) {
    lt_slice name = slice_of(&call->head.name);
    return !call->function && call->head.id.length &&
           (strspn(name.start, "0123456789") == lt_slice_length(name) || lt_take(&name, "call_") ||
            lt_take(&name, "toolu_") || lt_take(&name, "chatcmpl-"));
}

/* Whether the arguments satisfy the function's schema, and have no key that it does not expect. */
static bool fits(lt_call *call, const json_object *arguments) {
    const lt_schema *parameters = lt_call_parameters(call);
    if (!call->function || !json_object_is_type(arguments, json_type_object))
        return false;
    for (const struct lh_entry *entry = json_object_get_object(arguments)->head; entry; entry = entry->next)
        if (lt_schema_expects_key(&call->schemas, parameters, lh_entry_k(entry)) == LT_NO)
            return false;
    return lt_schema_check(&call->schemas, parameters, arguments) != LT_NO;
}

static bool text_fits(lt_call *call, lt_slice text) {
    json_object *arguments = NULL;
    lt_json_parse(text.start, lt_slice_length(text), &arguments, NULL);
    bool fitting = fits(call, arguments);
    json_object_put(arguments);
    return fitting;
}

bool lt_call_fits(lt_call *call) {
    lt_slice arguments = slice_of(&call->head.arguments);
    return !lt_slice_is(arguments, "{}") && text_fits(call, arguments);
}

/* Picks the one tool that the arguments fit. All tools share one limit on work; once that is spent every tool
 * fits, so none is chosen. */
static void find_function_by_arguments(lt_call *call) {
    const json_object *found = NULL;
    size_t count = 0, tools = lt_item_count(call->tools);
    lt_schema *anything = lt_call_parameters(call);
    for (size_t i = 0; tools <= MAX_NAMELESS_TOOLS && i < tools && count < 2; i++) {
        call->function = function_at(call, i);
        call->parameters = lt_schema_read(&call->schemas, lt_json_get(call->function, "parameters"));
        if (text_fits(call, slice_of(&call->head.arguments))) {
            found = call->function;
            count++;
        }
    }
    call->function = NULL;
    call->parameters = anything;
    if (count == 1 && lt_schema_spend(&call->schemas, 0))
        use_function(call, found);
}

/* Arguments inside a wrapper: {"arguments": {...}}. */

static bool is_wrapper(lt_call *call, const char *key) {
    if (!call->function || !lt_is_one_of(key, "arguments|args|input|parameters|params"))
        return false;
    const lt_schema *parameters = lt_call_parameters(call);
    return lt_schema_expects_key(&call->schemas, parameters, key) == LT_NO;
}

/* The text after the first key, if that is a wrapper's. */
static bool enter_wrapper(lt_call *call, lt_json_reader *reader) {
    lt_buffer key = {0};
    lt_slice arguments = slice_of(&call->head.arguments);
    *reader = lt_json_reader_of(arguments.start, lt_slice_length(arguments));
    lt_json_enter(reader, '{');
    bool entered = lt_json_next_key(reader, &key) && is_wrapper(call, key.data);
    lt_buffer_free(&key);
    return entered;
}

/* Whether the call is in Hermes's format and its arguments have ended, so that more may stand beside them. */
static bool may_have_strays(const lt_call *call) {
    return call->stage == LT_AT_TAIL && call->format->read_head == lt_json_call_format()->read_head;
}

bool lt_call_is_in_doubt(lt_call *call) {
    lt_json_reader reader;
    return is_nameless(call) || enter_wrapper(call, &reader) || may_have_strays(call);
}

/* Takes over `text`, and makes it the arguments if it fits and starts with what has been shown. */
static bool adopt(lt_call *call, lt_buffer text, size_t shown) {
    lt_buffer *arguments = &call->head.arguments;
    bool adopted = !text.failed && text.length >= shown && text.length && *text.data == '{' &&
                   (!shown || memcmp(text.data, arguments->data, shown) == 0) &&
                   text_fits(call, slice_of(&text));
    arguments->failed |= text.failed;
    lt_buffer_free(adopted ? arguments : &text);
    if (adopted)
        *arguments = text;
    return adopted;
}

/* Reads a value that is an object, or a string that holds one, and gives the object's text. */
static lt_buffer read_object_text(lt_json_reader *reader) {
    lt_buffer text = {0};
    if (lt_json_peek(reader) == '"') {
        lt_json_read_string(reader, &text);
    } else {
        const char *start = reader->at;
        json_object_put(lt_json_read_value(reader));
        lt_append_slice(&text, (lt_slice){start, reader->at});
    }
    return text;
}

static void unwrap(lt_call *call) {
    lt_json_reader reader;
    if (!enter_wrapper(call, &reader))
        return;
    lt_buffer inner = read_object_text(&reader);
    if (lt_json_peek(&reader) == '}')
        adopt(call, inner, 0);
    else
        lt_buffer_free(&inner);
}

/* Arguments beside the name: {"name": NAME, "path": ...}. */

/* Where the call has no other arguments, every member is one, except those of a call on the wire. */
static bool is_stray_argument(lt_call *call, const json_object *given, const char *key,
                              const json_object *value) {
    if (lt_is_one_of(key, "arguments|parameters") || json_object_object_get_ex(given, key, NULL) ||
        (strcmp(key, "type") == 0 && lt_json_is(value, "function")))
        return false;
    const lt_schema *parameters = lt_call_parameters(call);
    return lt_schema_expects_key(&call->schemas, parameters, key) == LT_YES ||
           (!json_object_object_length(given) && strcmp(key, "id") != 0);
}

/* Appends the stray arguments, each after a comma. Returns how many names the body has; 0 if it is no object.
 */
static size_t list_stray_arguments(lt_call *call, const json_object *given, lt_buffer *strays) {
    lt_json_reader reader = lt_json_reader_of(call->body.data, call->body.length);
    lt_buffer key = {0};
    size_t names = 0;
    lt_json_enter(&reader, '{');
    while (lt_json_next_key(&reader, &key)) {
        lt_json_peek(&reader);
        const char *start = reader.at;
        json_object *value = lt_json_read_value(&reader);
        if (strcmp(key.data, "name") == 0) {
            names++;
        } else if (!reader.fault && is_stray_argument(call, given, key.data, value)) {
            lt_buffer_puts(strays, ", ");
            lt_json_append_string(strays, key.data, key.length);
            lt_buffer_puts(strays, ": ");
            lt_append_slice(strays, (lt_slice){start, reader.at});
        }
        json_object_put(value);
    }
    lt_buffer_free(&key);
    return lt_json_finish(&reader, NULL) == LATENS_OK ? names : 0;
}

bool lt_call_gather_members(lt_call *call) {
    if (!may_have_strays(call))
        return true;
    lt_buffer *arguments = &call->head.arguments, strays = {0};
    json_object *given = NULL;
    lt_json_parse(slice_of(arguments).start, arguments->length, &given, NULL);
    size_t names =
        json_object_is_type(given, json_type_object) ? list_stray_arguments(call, given, &strays) : 0;
    bool gathers = names == 1 && strays.length;
    if (gathers) {
        lt_buffer_truncate(arguments, (size_t)(strrchr(arguments->data, '}') - arguments->data));
        lt_buffer_printf(arguments, "%s}",
                         strays.data + (json_object_object_length(given) ? 0 : strlen(", ")));
        unwrap(call);
    }
    arguments->failed |= strays.failed;
    json_object_put(given);
    lt_buffer_free(&strays);
    return gathers ? text_fits(call, slice_of(arguments)) : names <= 1;
}

/* JSON. */

/* Mends the string whose opening quote was just read. Fails if it is ambiguous: in C:\new\data one backslash
 * escapes nothing, so the other may not either. */
static bool mend_string(lt_slice *text, char quote, lt_buffer *out) {
    bool has_escape = false, has_stray = false;
    lt_buffer_puts(out, "\"");
    for (; lt_slice_length(*text) && *text->start != quote; text->start++) {
        bool escaped = *text->start == '\\' && lt_slice_length(*text) > 1;
        char next = escaped ? text->start[1] : 0;
        if (next && (next == quote || strchr("\"\\/bfnrtu", next))) {
            has_escape |= next != quote;
            lt_buffer_append(out, text->start + (next == '\''), 2 - (next == '\''));
            text->start++;
        } else if (*text->start == '\\' || *text->start == '"' || (uint8_t)*text->start < ' ') {
            has_stray |= *text->start == '\\';
            has_escape |= next == '\'';
            lt_json_append_characters(out, text->start, 1);
        } else {
            lt_buffer_append(out, text->start, 1);
        }
    }
    lt_buffer_puts(out, "\"");
    return lt_take(text, (const char[]){quote, 0}) && !(has_escape && has_stray);
}

bool lt_mend_json(lt_slice text, lt_buffer *out) {
    static const char *const words[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    while (lt_slice_length(text)) {
        size_t word = 0;
        while (word < LT_COUNT(words) && !lt_take(&text, words[word][0]))
            word++;
        if (word < LT_COUNT(words)) {
            lt_buffer_puts(out, words[word][1]);
            continue;
        }
        char c = *text.start++;
        lt_slice after = text;
        if (c == '"' || c == '\'') {
            if (!mend_string(&text, c, out))
                return false;
        } else if (c != ',' || !(lt_take_tag(&after, "}") || lt_take_tag(&after, "]"))) {
            lt_buffer_append(out, &c, 1);
        }
    }
    return true;
}

/* Mends JSON arguments, which may also lack their last brace, have one too many, or stand in a fence or a
 * string. */
static bool recover_json(lt_call *call, size_t shown) {
    if (call->has_marks)
        lt_unmark(&call->body, call->rest);
    lt_slice rest = lt_trim((lt_slice){slice_of(&call->body).start + call->rest, slice_of(&call->body).end});
    lt_buffer text = {0}, mended = {0};
    lt_append_slice(&text, slice_of(&call->head.arguments));
    if (!text.length) {
        (void)(lt_take(&rest, "```json") || lt_take(&rest, "```"));
        lt_json_reader reader = lt_json_reader_of(rest.start, lt_slice_length(rest));
        lt_buffer_free(&text);
        text = read_object_text(&reader);
        rest.start = reader.fault ? rest.start : reader.at;
    }
    lt_take_last(&rest, call->head.body_close);
    while (lt_take_tag(&rest, "}") || lt_take_tag(&rest, "```"))
        continue;
    bool is_sound = !lt_slice_length(lt_trim(rest)) && lt_mend_json(slice_of(&text), &mended);
    lt_buffer_puts(&mended, call->depth == 1 && !call->in_string ? "}" : "");
    lt_buffer_free(&text);
    if (!is_sound)
        lt_buffer_free(&mended);
    return is_sound && adopt(call, mended, shown);
}

/* Makes `again` the call if it is `recovered`, and frees the one that is left over. */
static bool replace_if(bool recovered, lt_call *call, lt_call *again) {
    lt_call_free(recovered ? call : again);
    if (recovered)
        *call = *again;
    return recovered;
}

/* Reads `text`, and then `missing`, as all of a head. */
static bool read_head_of(lt_call *call, lt_slice text, const char *missing) {
    lt_buffer joined = {0};
    lt_append_slice(&joined, text);
    lt_buffer_puts(&joined, missing);
    lt_slice rest = slice_of(&joined);
    call->head.body_close = "";
    bool is_head = call->format->read_head(&rest, &call->head) && !lt_slice_length(lt_trim(rest));
    lt_buffer_free(&joined);
    if (is_head)
        lt_call_find_function(call);
    call->stage = LT_AT_TAIL;
    return is_head;
}

/* Mends a body around a JSON object, which may be fenced. Alone, the object is the whole call. Otherwise it
 * is the arguments, in a format that wants tags or behind a head that lacks its last marker. */
static bool recover_object(lt_call *call) {
    lt_slice body = slice_of(&call->body), head;
    const char *last = call->body.length ? memrchr(body.start, '}', call->body.length) : NULL;
    if (!last || !lt_take_until(&(lt_slice){body.start, last}, "{", &head))
        return false;
    lt_slice tail = {last + 1, body.end};
    lt_buffer object = {0};
    bool recovered = lt_mend_json((lt_slice){head.end, tail.start}, &object);
    head = lt_trim(head);
    (void)(lt_take_last(&head, "```json") || lt_take_last(&head, "```"));
    lt_take_tag(&tail, "```");
    lt_take_tag(&tail, call->head.body_close);
    recovered = recovered && !lt_slice_length(lt_trim(tail));
    lt_call again = {.format = lt_slice_length(head) ? call->format : lt_json_call_format(),
                     .tools = call->tools};
    if (lt_slice_length(head)) {
        const char *marker = strpbrk(call->format->spelling.after_name, "<`");
        recovered =
            recovered && read_head_of(&again, head, marker && call->stage == LT_AT_HEAD ? marker : "");
        lt_append_slice(&again.head.arguments, slice_of(&object));
    } else {
        recovered = recovered && lt_call_finish(&again, slice_of(&object));
    }
    lt_buffer_free(&object);
    return replace_if(recovered && text_fits(&again, slice_of(&again.head.arguments)), call, &again);
}

/* Tags. */

/* Takes the text before the first of the tags, and that tag. Returns its index, or `count` at the end. */
static size_t take_until_tag(lt_slice *text, const char *const *tags, size_t count, lt_slice *before) {
    *before = *text;
    for (const char *at; (at = memchr(text->start, '<', lt_slice_length(*text))); text->start++) {
        text->start = at;
        for (size_t i = 0; i < count; i++) {
            if (lt_take(text, tags[i])) {
                before->end = at;
                return i;
            }
        }
    }
    text->start = text->end;
    return count;
}

/* Where a key starts that has lost its opening tag: behind the last white space, or else behind the name, if
 * exactly one tool's starts the text. */
static const char *start_of_key(const lt_call *call, lt_slice text, bool follows_name) {
    const char *start = text.end, *after_name = NULL;
    while (start > text.start && !lt_is_blank(start[-1]))
        start--;
    for (size_t i = 0; follows_name && start == text.start && i < lt_item_count(call->tools); i++) {
        lt_slice rest = text;
        if (lt_take(&rest, name_of(function_at(call, i))))
            after_name = after_name ? text.start : rest.start;
    }
    return after_name ? after_name : start;
}

/* The tags of an argument come in a cycle. Puts in each one that is missing between its two neighbours. */
static bool mend_tags(const lt_call *call, lt_slice body, lt_buffer *out) {
    const lt_argument_tags *t = call->format->tags;
    const char *const four[] = {t->key_open, t->key_close, t->value_open, strchr(t->value_close, '<')};
    const char *const *tags = t->key_close ? four : (const char *const[]){four[0], four[3]};
    size_t count = t->key_close ? 4 : 2;
    for (size_t due = 0;;) {
        lt_slice text;
        size_t found = take_until_tag(&body, tags, count, &text);
        bool at_end = found == count, is_missing = found % count != due;
        if (is_missing && (found % count != (due + 1) % count || (count == 2 && !due)))
            return false;
        lt_slice after = {text.end, text.end};
        if (is_missing && due == count - 1) {
            lt_slice trimmed = lt_trim(text);
            if (at_end && *call->head.body_close && lt_take_last(&trimmed, call->head.body_close))
                after.start = text.end = trimmed.end;
            lt_take_last(&text, "\n");
        } else if (is_missing && due != 1) {
            after.start = text.end = due ? text.start : start_of_key(call, text, !out->length);
        }
        lt_append_slice(out, text);
        lt_buffer_puts(out, !is_missing ? "" : due == count - 1 ? t->value_close : tags[due]);
        lt_append_slice(out, after);
        if (at_end)
            return !out->failed;
        lt_buffer_puts(out, tags[found]);
        due = (found + 1) % count;
    }
}

/* Takes off the markers that end a call and its reply. False unless it has the call's own, once. */
static bool take_closing_markers(const lt_call_format *format, lt_slice *body) {
    const char *const markers[] = {lt_reply_tags_of(format)->reply_close, format->section_close,
                                   format->call_close};
    bool taken = false;
    for (size_t i = 0; i < LT_COUNT(markers); i++) {
        *body = lt_trim(*body);
        taken = markers[i] && lt_take_last(body, markers[i]);
    }
    lt_slice before;
    return taken && !lt_take_until(&(lt_slice){body->start, body->end}, format->call_open, &before) &&
           !lt_take_until(&(lt_slice){body->start, body->end}, format->call_close, &before);
}

static bool recover_tags(lt_call *call, bool whole, size_t shown) {
    lt_slice body = slice_of(&call->body);
    lt_buffer mended = {0};
    lt_call again = {.format = call->format, .tools = call->tools, .has_marks = call->has_marks};
    bool recovered =
        (!call->is_unclosed || take_closing_markers(call->format, &body)) && mend_tags(call, body, &mended) &&
        !(whole &&
          (mended.length == call->body.length || text_fits(call, slice_of(&call->head.arguments)))) &&
        lt_call_finish(&again, slice_of(&mended)) && again.function &&
        (!shown || again.function == call->function);
    const lt_buffer *arguments = &again.head.arguments;
    recovered = recovered && arguments->length >= shown &&
                (!shown || memcmp(arguments->data, call->head.arguments.data, shown) == 0) &&
                text_fits(&again, slice_of(arguments));
    lt_buffer_free(&mended);
    return replace_if(recovered, call, &again);
}

bool lt_call_recover(lt_call *call, bool whole, size_t shown) {
    if (call->head.is_tagged)
        whole = recover_tags(call, whole, shown) || whole;
    else if (!whole && !call->is_unclosed && call->stage != LT_AT_HEAD)
        whole = recover_json(call, shown);
    if (call->has_marks)
        lt_unmark(&call->body, 0);
    if (!whole && !shown && !call->is_unclosed)
        whole = recover_object(call);
    if (whole && !shown && is_nameless(call))
        find_function_by_arguments(call);
    else if (whole && !shown)
        unwrap(call);
    return whole;
}
