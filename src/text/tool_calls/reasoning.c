#include "text/tool_calls/reasoning.h"

#include "base/util.h"

typedef struct reply {
    const latens_reasoning *reasoning;
    const char *start;
    const int32_t *text_tokens; /* by the offset from `start` */
} reply;

/* Takes `tag`, unless it is empty or quoted. */
static bool take_tag(const reply *r, lt_slice *text, const char *tag) {
    lt_slice rest = *text;
    if (!*tag || !lt_take(&rest, tag))
        return false;
    for (const char *at = text->start; at < rest.start; at++)
        if (lt_ends_in_quotation(&r->reasoning->tokens, (lt_slice){text->start, at + 1},
                                 r->text_tokens[at - r->start]))
            return false;
    *text = rest;
    return true;
}

static bool may_become(lt_slice text, const char *tag) {
    return lt_slice_begins(text, tag) && lt_slice_length(text) < strlen(tag);
}

/* Passes text up to and with a closing tag, or up to what may begin one. */
static bool pass_reasoning(const reply *r, lt_slice *text) {
    for (; lt_slice_length(*text); text->start++) {
        for (size_t i = 0; i < LT_COUNT(r->reasoning->close); i++) {
            const char *tag = r->reasoning->close[i];
            if (take_tag(r, text, tag))
                return true;
            if (may_become(*text, tag))
                return false;
        }
    }
    return false;
}

bool lt_track_reasoning(lt_reasoning_tracker *tracker, const latens_reasoning *reasoning, lt_slice text,
                        const int32_t *text_tokens) {
    const reply r = {reasoning, text.start, text_tokens};
    lt_slice rest = {text.start + tracker->passed, text.end};
    if (tracker->phase == LT_AT_START) {
        lt_slice opened = reasoning->is_open ? rest : lt_trim_start(rest);
        if (*reasoning->close[0] && (reasoning->is_open || take_tag(&r, &opened, reasoning->open))) {
            tracker->phase = LT_IN_REASONING;
            rest = opened;
        } else if (!*reasoning->close[0] || !may_become(opened, reasoning->open)) {
            tracker->phase = LT_IN_ANSWER;
        }
    }
    if (tracker->phase == LT_IN_REASONING && pass_reasoning(&r, &rest))
        tracker->phase = LT_AFTER_REASONING;
    while (tracker->phase == LT_AFTER_REASONING && lt_slice_length(rest))
        if (!lt_take(&rest, "\n") && !take_tag(&r, &rest, reasoning->close[1])) {
            if (!may_become(rest, reasoning->close[1]))
                tracker->phase = LT_IN_ANSWER;
            break;
        }
    tracker->passed = (size_t)(rest.start - text.start);
    return tracker->phase == LT_IN_ANSWER;
}
