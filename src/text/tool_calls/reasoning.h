/* Follows a reply's text only as far as to tell where its reasoning ends, as parser.c does. */
#ifndef LT_TEXT_TOOL_CALLS_REASONING_H
#define LT_TEXT_TOOL_CALLS_REASONING_H

#include "text/tool_calls/marker_tokens.h"

/* Ready when zeroed. */
typedef struct lt_reasoning_tracker {
    enum { LT_AT_START, LT_IN_REASONING, LT_AFTER_REASONING, LT_IN_ANSWER } phase;
    size_t
        passed; /* bytes at the start of the text that are reasoning, its tags, or the line breaks after it */
} lt_reasoning_tracker;

/* Advances through `text`, with a token for each byte, and returns whether the answer has begun. A caller
 * that drops passed bytes from the start of `text` must lower `passed`. */
bool lt_track_reasoning(lt_reasoning_tracker *tracker, const latens_reasoning *reasoning, lt_slice text,
                        const int32_t *text_tokens);

#endif
