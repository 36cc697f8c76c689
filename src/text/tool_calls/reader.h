/* Makes a call of a body (formats.h), which may still be growing. What it comes to does not depend on the
 * portions in which the body was given.
 *
 * The arguments are read as they are written. Their first `settled` bytes are final, and may be shown. That
 * stops growing where the end of the call could still change them: at a fault that recovery.c may mend, and
 * at a value whose type hangs on later arguments. */
#ifndef LT_TEXT_TOOL_CALLS_READER_H
#define LT_TEXT_TOOL_CALLS_READER_H

#include "text/tool_calls/formats.h"

/* A value between tags that is both JSON and a string. The arguments have it as JSON for now. */
typedef struct lt_open_value {
    size_t key, start, end; /* offsets in the arguments; the key's is that of its quote */
    bool is_string;         /* the likelier reading, and in the end the chosen one */
} lt_open_value;

/* Set the first three fields, and zero the rest. */
typedef struct lt_call {
    const lt_call_format *format;
    const json_object *tools; /* the declared tools, or NULL */
    bool has_marks;           /* the body may have LT_MARK, which `head` and `key` never do */

    lt_call_head head; /* its `arguments` accumulate all that have been read, as JSON */
    enum { LT_AT_HEAD, LT_IN_JSON, LT_AT_KEY, LT_IN_VALUE, LT_AT_TAIL } stage;
    size_t settled;
    bool is_frozen;   /* `settled` grows no further */
    lt_buffer body;   /* the body taken so far; after lt_call_finish, the rest too */
    size_t rest;      /* where that rest starts in `body` */
    bool is_unclosed; /* for lt_call_recover: the reply ended in a value, which has swallowed the closing
                         markers */

    const json_object *function; /* the definition that the name stands for, or NULL */
    lt_schema_set schemas;
    lt_schema *parameters; /* NULL until lt_call_parameters has read them */

    size_t depth; /* LT_IN_JSON: open brackets */
    bool escaped, after_comma;
    bool in_string;

    lt_buffer key; /* this field and those below are for LT_IN_VALUE */
    size_t key_offset;
    lt_type_set types;
    bool is_marked_json, prefers_string;
    size_t searched; /* bytes that were left in the body, and hold no end of the value */
    LT_VEC(lt_open_value) open_values;
} lt_call;

/* Takes from `body` what no further text can change. The first body must hold the whole head. */
void lt_call_advance(lt_call *call, lt_slice *body);

/* Takes the rest. False if that leaves anything over. */
bool lt_call_finish(lt_call *call, lt_slice body);

/* Whether the call has a name, and the start of an object of arguments. */
bool lt_call_has_begun(const lt_call *call);

/* LATENS_INVALID unless the call has begun, and its arguments are a whole JSON object. */
latens_status lt_call_check(const lt_call *call);

/* The schema of the function's arguments. Without a function it allows anything. */
lt_schema *lt_call_parameters(lt_call *call);

void lt_call_free(lt_call *call);

/* recovery.c */

/* Sets `function`, and corrects a name that is nearly that of exactly one tool. */
void lt_call_find_function(lt_call *call);

/* Whether a finished call has at least one argument, and satisfies a declared tool. */
bool lt_call_fits(lt_call *call);

/* In Hermes's format, moves arguments that stand beside the name to the others. False if there are such, and
 * the call then fits no declared tool. */
bool lt_call_gather_members(lt_call *call);

/* Whether recovery could still change the name, or the start of the arguments. */
bool lt_call_is_in_doubt(lt_call *call);

/* Appends what is nearly JSON as JSON. It mends line breaks and tabs in strings, backslashes that escape
 * nothing, trailing commas and Python's notation. False if there are two ways to. */
bool lt_mend_json(lt_slice text, lt_buffer *out);

/* Tries to mend a finished call that the model ended itself. If the call is not `whole` or does not fit its
 * tool, and exactly one mended reading does, that replaces it. The first `shown` bytes of the arguments must
 * stay. Returns whether the call is whole now. */
bool lt_call_recover(lt_call *call, bool whole, size_t shown);

#endif
