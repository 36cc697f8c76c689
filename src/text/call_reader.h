/* Makes a call of a body (call_formats.h), which may still be growing. The arguments only ever grow at their
 * end, and what they come to does not depend on the portions in which the body was given. */
#ifndef LT_TEXT_CALL_READER_H
#define LT_TEXT_CALL_READER_H

#include "text/call_formats.h"

/* Set the first two fields, and zero the rest. */
typedef struct lt_call {
    const lt_call_format *format;
    const json_object *tools; /* definitions, which type the values in formats that do not; or NULL */

    lt_call_head head; /* whose `arguments` go on to hold all that have been read, as JSON */
    enum { LT_AT_HEAD, LT_IN_JSON, LT_AT_KEY, LT_IN_VALUE, LT_AT_TAIL } stage;

    size_t depth; /* LT_IN_JSON: open brackets */
    bool escaped; /* LT_IN_JSON: after a backslash */
    bool in_string;

    lt_buffer key; /* LT_IN_VALUE, like the rest */
    lt_type_set types;
    size_t earlier;  /* the length of the arguments before this one */
    size_t searched; /* bytes that were left in the body, and hold no end of the value */
} lt_call;

/* Takes from `body` what no further text can change. The first body must hold the whole head. */
void lt_call_advance(lt_call *call, lt_slice *body);

/* Takes the rest. False if that leaves anything over. */
bool lt_call_finish(lt_call *call, lt_slice body);

/* Whether it has a name, and the start of an object of arguments. */
bool lt_call_has_begun(const lt_call *call);

/* LATENS_INVALID unless it has begun, and the arguments are a whole JSON object. */
latens_status lt_call_check(const lt_call *call);

void lt_call_free(lt_call *call);

#endif
