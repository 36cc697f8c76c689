/* Splits a reply into reasoning, content and tool calls while it arrives.
 *
 *     START -> REASONING -> CONTENT        either of the last two <-> BETWEEN_CALLS <-> CALL
 *
 * The text is read once, byte by byte. Where the next byte could change a decision the parser waits for it,
 * so the result cannot depend on how the text was cut.
 *
 *     text:  | given to parts | read, and held back | not read yet |
 *                             held                  at
 *
 * A call is held until it is whole. One that turns out to be malformed or cut short is released as content,
 * so no text is lost and no client runs a tool on half of its arguments. But a call that reaches
 * held_call_bytes is *shown*: it becomes a part while it grows, and stays a call whatever follows.
 *
 * In reasoning, a call's own marker may be a mere mention. There it opens a call only of a declared tool. */
#include "text/tool_calls/parser.h"

#include "base/util.h"
#include "text/tool_calls/reader.h"

#include <stdlib.h>

enum { MENTION_BYTES = 256 }; /* in reasoning, a call must name its tool within this many bytes */

typedef enum parser_state { START, REASONING, CONTENT, BETWEEN_CALLS, CALL } parser_state;

typedef struct part {
    latens_part view;
    lt_buffer text, name, id;
    uint64_t thought_hash; /* hash of the arguments of a call made in reasoning; otherwise 0 */
} part;

struct latens_parser {
    lt_parser_rules rules;
    const lt_call_format *calls; /* the call format, from the rules */
    const lt_reply_tags *tags;
    const json_object *tools;
    lt_line_breaks breaks;

    parser_state state, after_start;
    parser_state around_calls; /* the state to return to after calls: REASONING or CONTENT */
    bool in_section;           /* the calls have had their section's marker */
    bool has_thought_calls;
    bool has_marks; /* a quotation has come */
    bool ended_by_model;
    lt_buffer text;
    size_t held, at;
    char latest[sizeof(latens_marker_token){0}.text]; /* the last bytes pushed, in which to find quotations */
    bool ended;                                       /* no more text will come */
    size_t skip;                                      /* line breaks to drop if they come next */
    bool follows_call;  /* BETWEEN_CALLS: only white space is held, and a call came before it */
    size_t body_length; /* CALL: the bytes before `at` that `call` has not taken */
    bool quoted;        /* CALL: inside a value */
    enum { SHORT, HELD_TO_ITS_END, SHOWN } progress; /* CALL */
    lt_call call; /* CALL: the call being read; the last part's, if SHOWN */

    LT_VEC(part) parts;
    bool failed; /* memory ran out */
};

/* Parts. */

static part *last_part(latens_parser *p) {
    return p->parts.count ? &p->parts.items[p->parts.count - 1] : NULL;
}

static void complete_part(latens_parser *p) {
    if (p->parts.count)
        last_part(p)->view.complete = true;
}

static bool add_part(latens_parser *p, part added) {
    complete_part(p);
    p->failed = p->failed || !LT_VEC_PUSH(&p->parts, added);
    return !p->failed;
}

/* Gives the held text before `end` to a part. */
static void release(latens_parser *p, latens_part_kind kind, size_t end) {
    const part *last = last_part(p);
    if (end == p->held || ((!last || last->view.complete) && !add_part(p, (part){.view.kind = kind})))
        return;
    part *open = last_part(p);
    lt_buffer_append(&open->text, p->text.data + p->held, end - p->held);
    if (p->has_marks)
        lt_unmark(&open->text, open->view.length);
    open->view.text = open->text.data;
    open->view.length = open->text.length;
    p->failed = p->failed || open->text.failed;
    p->held = end;
}

/* Reading. */

typedef enum sighting { ABSENT, UNDECIDED, PRESENT } sighting;

/* Whether `marker`, which may be NULL, stands at `at`. */
static sighting look_for(const latens_parser *p, const char *marker) {
    if (!marker || (p->at < p->text.length && p->text.data[p->at] != marker[0]))
        return ABSENT;
    size_t length = strlen(marker), available = p->text.length - p->at;
    if (memcmp(p->text.data + p->at, marker, LT_MIN(length, available)) != 0)
        return ABSENT;
    return available >= length ? PRESENT : p->ended ? ABSENT : UNDECIDED;
}

/* The one of `markers` that stands at `at`, or NULL. False if more text is needed to tell. */
static bool find_marker(const latens_parser *p, const char *const *markers, size_t count,
                        const char **found) {
    *found = NULL;
    for (size_t i = 0; i < count && !*found; i++) {
        sighting seen = look_for(p, markers[i]);
        if (seen == UNDECIDED)
            return false;
        *found = seen == PRESENT ? markers[i] : NULL;
    }
    return true;
}

static bool is_marker(const char *found, const char *marker) {
    return found && found == marker;
}

static bool at_end(const latens_parser *p) {
    return p->at == p->text.length;
}

/* A mark may stand inside a character, so no body ends behind one. */
static bool at_mark(const latens_parser *p) {
    return p->has_marks && p->text.data[p->at] == LT_MARK && p->at + 1 < p->text.length;
}

static void drop_marker(latens_parser *p, const char *marker, size_t line_breaks) {
    p->held = p->at += strlen(marker);
    p->skip = line_breaks;
}

static void skip_line_breaks(latens_parser *p) {
    for (; p->skip && !at_end(p); p->skip--) {
        if (p->text.data[p->at] != '\n') {
            p->skip = 0;
            return;
        }
        p->held = ++p->at;
    }
}

/* Kimi-K3's markers are several tokens, so a reply can be cut off between them. */
static bool ends_inside_marker(const latens_parser *p, const char *const *markers, size_t count) {
    lt_slice rest = {p->text.data + p->at, p->text.data + p->text.length};
    for (size_t i = 0; p->ended && *rest.start == '<' && i < count; i++)
        if (markers[i] && lt_slice_begins(rest, markers[i]) && memchr(rest.start, '>', lt_slice_length(rest)))
            return true;
    return false;
}

/* Releases text up to one of `markers`, which it returns, or as far as it can. The last `line_breaks` before
 * a marker are the template's, and stay held. */
static const char *read_text(latens_parser *p, latens_part_kind kind, const char *const *markers,
                             size_t count, size_t line_breaks) {
    const char *found = NULL;
    skip_line_breaks(p);
    while (!at_end(p) && find_marker(p, markers, count, &found) && !found) {
        if (ends_inside_marker(p, markers, count))
            lt_buffer_truncate(&p->text, p->at);
        else
            p->at++;
    }
    size_t end = p->at;
    while ((found || !p->ended) && end > p->held && p->at - end < line_breaks &&
           p->text.data[end - 1] == '\n')
        end--;
    release(p, kind, end);
    return found;
}

/* The states. Each reads as far as it can, and is false if it then needs more text. */

static bool read_start(latens_parser *p) {
    while (!at_end(p) && lt_is_blank(p->text.data[p->at]))
        p->at++;
    sighting seen = look_for(p, p->tags->think_open);
    if (seen == UNDECIDED)
        return false;
    if (seen == PRESENT)
        drop_marker(p, p->tags->think_open, p->breaks.after_open);
    p->at = p->held;
    p->state = seen == PRESENT ? REASONING : p->after_start;
    return true;
}

static void begin_calls(latens_parser *p) {
    p->around_calls = p->state;
    p->state = BETWEEN_CALLS;
    p->follows_call = p->in_section = false;
}

static bool read_reasoning(latens_parser *p) {
    const char *const markers[] = {p->tags->think_close, p->tags->content_open,
                                   p->calls ? p->calls->section_open : NULL,
                                   p->calls ? p->calls->call_open : NULL};
    const char *found =
        read_text(p, LATENS_PART_REASONING, markers, LT_COUNT(markers), p->breaks.before_close);
    if (!found)
        return false;
    if (found != markers[0] && found != markers[1]) {
        begin_calls(p);
        return true;
    }
    complete_part(p);
    if (found == markers[0])
        drop_marker(p, found, p->breaks.after_close);
    p->held = p->at;
    p->state = CONTENT;
    return true;
}

/* The tags around the content are dropped wherever they stand. */
static bool read_content(latens_parser *p) {
    const char *section_open = p->calls ? p->calls->section_open : NULL,
               *call_open = p->calls ? p->calls->call_open : NULL;
    const char *const markers[] = {section_open, call_open, p->tags->content_open, p->tags->content_close,
                                   p->tags->reply_close};
    const char *found =
        read_text(p, LATENS_PART_CONTENT, markers, LT_COUNT(markers), p->calls ? p->breaks.before_calls : 0);
    if (!found)
        return false;
    if (found == section_open || found == call_open)
        begin_calls(p);
    else
        drop_marker(p, found, 0);
    return true;
}

static bool read_between_calls(latens_parser *p) {
    const lt_call_format *calls = p->calls;
    const char *const markers[] = {calls->call_open, calls->section_open,
                                   p->follows_call ? calls->section_close : NULL,
                                   p->follows_call ? calls->call_close : NULL};
    const char *found;
    while (!at_end(p) && lt_is_blank(p->text.data[p->at]))
        p->at++;
    if (!find_marker(p, markers, LT_COUNT(markers), &found))
        return false;
    if (!found) {
        if (p->follows_call && (at_end(p) || ends_inside_marker(p, markers, LT_COUNT(markers))))
            p->held = p->at = p->text.length;
        if (p->follows_call && p->around_calls == REASONING)
            p->held = p->at;
        p->state = p->around_calls;
    } else if (found == calls->section_close || found == calls->call_close) {
        drop_marker(p, found, 0);
    } else {
        p->at += strlen(found);
        p->in_section |= found == calls->section_open;
        p->follows_call = p->quoted = false;
        p->body_length = 0;
        p->progress = SHORT;
        p->state = found == calls->call_open ? CALL : BETWEEN_CALLS;
    }
    return true;
}

/* Calls. */

static lt_slice unread_body(const latens_parser *p) {
    return (lt_slice){p->text.data + p->at - p->body_length, p->text.data + p->at};
}

static void forget_call(latens_parser *p) {
    lt_call_free(&p->call);
    p->call = (lt_call){p->calls, p->tools, p->has_marks};
}

/* Points the last part at the first `length` bytes of the call's arguments. The call has taken the place of
 * all held text but `unread` bytes. */
static void update_call_part(latens_parser *p, size_t length, size_t unread) {
    const lt_call_head *head = &p->call.head;
    last_part(p)->view = (latens_part){LATENS_PART_TOOL_CALL, .text = head->arguments.data, .length = length,
                                       .name = head->name.data, .id = head->id.data};
    p->body_length = unread;
    p->held = p->at - unread;
    p->failed = p->failed || head->arguments.failed || head->id.failed;
}

static bool may_be_mention(const latens_parser *p) {
    return p->around_calls == REASONING && !p->in_section && p->progress != SHOWN;
}

static uint64_t hash_of_arguments(const latens_parser *p) {
    json_object *arguments = NULL;
    lt_json_parse(p->call.head.arguments.data, p->call.head.arguments.length, &arguments, NULL);
    uint64_t hash = lt_value_hash(arguments);
    json_object_put(arguments);
    return hash | 1;
}

/* Whether a call repeats one made in reasoning, as models do with a draft; it must not run twice. A `hash` of
 * 0 matches any arguments. */
static bool repeats_thought(const latens_parser *p, uint64_t hash) {
    for (size_t i = 0; p->has_thought_calls && p->around_calls == CONTENT && i < p->parts.count; i++) {
        const part *earlier = &p->parts.items[i];
        if (earlier->thought_hash && (!hash || hash == earlier->thought_hash) &&
            strcmp(earlier->name.data, p->call.head.name.data) == 0)
            return true;
    }
    return false;
}

/* Gives up the call, and reads on behind its marker as if that were text. */
static void abandon_call(latens_parser *p, size_t unread) {
    p->at -= p->around_calls == REASONING ? unread : 0;
    p->state = p->around_calls;
    forget_call(p);
}

/* Shows a call that has become long, if what it has so far is final. */
static void review_call(latens_parser *p) {
    lt_slice body = unread_body(p);
    lt_call_advance(&p->call, &body);
    if (may_be_mention(p) && !p->call.function) {
        abandon_call(p, p->body_length);
        return;
    }
    bool shows = p->rules.held_call_bytes && lt_call_has_begun(&p->call) && p->call.settled &&
                 !lt_call_is_in_doubt(&p->call) && !repeats_thought(p, 0) && add_part(p, (part){0});
    p->progress = shows ? SHOWN : HELD_TO_ITS_END;
    if (shows)
        update_call_part(p, p->call.settled, lt_slice_length(body));
    else
        forget_call(p);
}

/* Makes the call the last part, which it is already if it was shown. */
static void keep_call(latens_parser *p, bool broken) {
    update_call_part(p, p->call.head.arguments.length, 0);
    part *made = last_part(p);
    *made = (part){made->view, p->call.head.arguments, p->call.head.name, p->call.head.id,
                   p->around_calls == REASONING && !broken ? hash_of_arguments(p) : 0};
    made->view.complete = true;
    made->view.broken = broken;
    p->has_thought_calls |= made->thought_hash != 0;
    p->call.head = (lt_call_head){0};
}

/* The body ends at `at`, before `marker` or at the reply's end. Without its own closing marker it is whole
 * only if it shows that by itself, if its section has ended it, or if the model has gone on from arguments
 * that fit the tool as they stand. */
static void end_call(latens_parser *p, const char *marker) {
    const lt_call_format *calls = p->calls;
    bool closed = is_marker(marker, calls->call_close), shown = p->progress == SHOWN;
    bool ended =
        closed || (marker ? p->in_section && marker != p->tags->think_close : p->ended_by_model && p->quoted);
    bool left_open = !ended && (marker ? marker == calls->call_open : p->ended_by_model);
    bool whole = (ended || left_open || calls->close_is_optional) &&
                 lt_call_finish(&p->call, unread_body(p)) &&
                 (closed || calls->close_is_optional || (left_open && lt_call_fits(&p->call))) &&
                 lt_call_check(&p->call) == LATENS_OK;
    p->call.is_unclosed = !marker;
    whole = ended ? lt_call_recover(&p->call, whole, shown ? last_part(p)->view.length : 0) : whole;
    latens_status status = lt_call_check(&p->call);
    size_t length = p->body_length + (closed ? strlen(marker) : 0);
    p->at += closed ? strlen(marker) : 0;
    p->failed = p->failed || status == LATENS_NO_MEMORY;
    p->follows_call = shown || (whole && (p->call.function || !may_be_mention(p)));
    if (!p->follows_call) {
        abandon_call(p, length);
        return;
    }
    if (!shown && p->has_thought_calls && repeats_thought(p, hash_of_arguments(p)))
        p->held = p->at;
    else if (shown || add_part(p, (part){0}))
        keep_call(p, status != LATENS_OK);
    p->state = BETWEEN_CALLS;
    forget_call(p);
}

/* Reads a call's body. Returns the marker outside the values that ends it, or NULL if it needs more text or
 * abandons the call. */
static const char *read_body(latens_parser *p) {
    const lt_call_format *calls = p->calls;
    const char *const outside[] = {calls->quote_open, calls->call_close, calls->call_open,
                                   calls->section_close,
                                   p->around_calls == REASONING ? p->tags->think_close : NULL};
    const char *const inside[LT_COUNT(outside)] = {calls->quote_close,
                                                   calls->backslash_escapes ? "\\\\" : NULL,
                                                   calls->backslash_escapes ? "\\\"" : NULL};
    size_t long_call = p->rules.held_call_bytes ? p->rules.held_call_bytes
                       : may_be_mention(p)      ? MENTION_BYTES
                                                : SIZE_MAX;
    const char *found;
    while (p->state == CALL && !at_end(p) &&
           find_marker(p, p->quoted ? inside : outside, LT_COUNT(inside), &found)) {
        if (is_marker(found, p->quoted ? calls->quote_close : calls->quote_open))
            p->quoted = !p->quoted;
        else if (found && !p->quoted)
            return found;
        size_t length = found ? strlen(found) : at_mark(p) ? 2 : 1;
        p->at += length;
        p->body_length += length;
        if (p->progress == SHORT && p->body_length >= long_call)
            review_call(p);
    }
    return NULL;
}

static bool read_call(latens_parser *p) {
    const char *found = read_body(p);
    if (p->state != CALL)
        return true;
    if (p->progress == SHOWN) {
        lt_slice body = unread_body(p);
        lt_call_advance(&p->call, &body);
        update_call_part(p, p->call.settled, lt_slice_length(body));
    }
    if (!found && !p->ended)
        return false;
    bool is_doubled = found == p->calls->call_open && p->progress == SHORT && p->around_calls == CONTENT &&
                      !lt_slice_length(lt_trim(unread_body(p)));
    if (is_doubled) {
        p->held = p->at;
        p->state = BETWEEN_CALLS;
    } else {
        end_call(p, found);
    }
    return true;
}

/* The interface. */

static void begin(latens_parser *p, const lt_prompt *prompt, lt_reasoning_rule rule) {
    p->after_start = lt_starts_in_reasoning(prompt, rule) ? REASONING : CONTENT;
    p->state = rule == LT_NO_REASONING ? CONTENT : START;
    p->skip = rule == LT_NO_REASONING ? 0 : prompt->line_breaks_due;
}

latens_status lt_parser_create(const latens_prompt *prompt, const latens_reply_format *format,
                               latens_parser **parser, latens_error *error) {
    const lt_prompt *whole = (const lt_prompt *)prompt;
    latens_parser *made = calloc(1, sizeof *made);
    latens_status status =
        made ? lt_parser_rules_of(format, whole->tokenizer, whole->tag_suffix, &made->rules, error)
             : LT_FAIL_MEMORY(error);
    *parser = status == LATENS_OK ? made : NULL;
    if (status != LATENS_OK) {
        free(made);
        return status;
    }
    made->calls = made->rules.calls;
    made->tags = made->rules.tags;
    made->tools = whole->tools;
    made->breaks = whole->breaks;
    forget_call(made);
    begin(made, whole, made->rules.reasoning);
    return LATENS_OK;
}

void lt_parser_destroy(latens_parser *parser) {
    if (!parser)
        return;
    for (size_t i = 0; i < parser->parts.count; i++) {
        lt_buffer_free(&parser->parts.items[i].text);
        lt_buffer_free(&parser->parts.items[i].name);
        lt_buffer_free(&parser->parts.items[i].id);
    }
    free(parser->parts.items);
    lt_call_free(&parser->call);
    lt_buffer_free(&parser->text);
    free(parser);
}

static void append_marking_quotations(latens_parser *p, const char *text, const int32_t *text_tokens,
                                      size_t length) {
    lt_slice latest = {p->latest, p->latest + sizeof p->latest};
    for (size_t i = 0; i < length; i++) {
        memmove(p->latest, p->latest + 1, sizeof p->latest - 1);
        p->latest[sizeof p->latest - 1] = text[i];
        if (lt_ends_in_quotation(&p->rules.tokens, latest, text_tokens[i])) {
            lt_buffer_append(&p->text, &(char){LT_MARK}, 1);
            p->has_marks = p->call.has_marks = true;
        }
        lt_buffer_append(&p->text, text + i, 1);
    }
}

latens_status lt_parser_push(latens_parser *parser, const char *text, const int32_t *text_tokens,
                             size_t length, bool last, latens_error *error) {
    static bool (*const read[])(latens_parser *) = {[START] = read_start,
                                                    [REASONING] = read_reasoning,
                                                    [CONTENT] = read_content,
                                                    [BETWEEN_CALLS] = read_between_calls,
                                                    [CALL] = read_call};
    if (parser->ended)
        return LT_FAIL(error, LATENS_INVALID, "the reply has ended already");
    if (length && text_tokens && *parser->rules.tokens.items[0].text)
        append_marking_quotations(parser, text, text_tokens, length);
    else
        lt_buffer_append(&parser->text, text, length);
    parser->failed = parser->failed || parser->text.failed;
    parser->ended = last;
    while (!parser->failed && read[parser->state](parser))
        continue;
    if (parser->failed)
        return LT_FAIL_MEMORY(error);
    if (last)
        complete_part(parser);
    if (parser->held)
        lt_buffer_drop_front(&parser->text, parser->held);
    parser->at -= parser->held;
    parser->held = 0;
    return LATENS_OK;
}

latens_status lt_parser_finish(latens_parser *parser, latens_error *error) {
    parser->ended_by_model = true;
    return lt_parser_push(parser, "", NULL, 0, true, error);
}

const latens_part *lt_parser_part(const latens_parser *parser, size_t index) {
    return index < parser->parts.count ? &parser->parts.items[index].view : NULL;
}
