#include "text/tool_calls/reasoning.h"

#include "base/util.h"

/* Passes text up to and with a closing tag, or up to what may begin one. */
static bool pass_reasoning(const latens_reasoning *reasoning, lt_slice *text) {
    for (; lt_slice_length(*text); text->start++) {
        for (size_t i = 0; i < LT_COUNT(reasoning->close); i++) {
            const char *tag = reasoning->close[i];
            if (*tag && lt_take(text, tag))
                return true;
            if (lt_slice_begins(*text, tag))
                return false;
        }
    }
    return false;
}

bool lt_track_reasoning(lt_reasoning_tracker *tracker, const latens_reasoning *reasoning, lt_slice text) {
    lt_slice rest = {text.start + tracker->passed, text.end};
    if (tracker->phase == LT_AT_START) {
        if (*reasoning->close[0] && (reasoning->is_open || lt_take_tag(&rest, reasoning->open)))
            tracker->phase = LT_IN_REASONING;
        else if (!*reasoning->close[0] || !lt_slice_begins(lt_trim_start(rest), reasoning->open))
            tracker->phase = LT_IN_ANSWER;
    }
    if (tracker->phase == LT_IN_REASONING && pass_reasoning(reasoning, &rest))
        tracker->phase = LT_AFTER_REASONING;
    while (tracker->phase == LT_AFTER_REASONING && lt_slice_length(rest))
        if (!lt_take(&rest, "\n") && !(*reasoning->close[1] && lt_take(&rest, reasoning->close[1]))) {
            if (!lt_slice_begins(rest, reasoning->close[1]))
                tracker->phase = LT_IN_ANSWER;
            break;
        }
    tracker->passed = (size_t)(rest.start - text.start);
    return tracker->phase == LT_IN_ANSWER;
}
