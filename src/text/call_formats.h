/* How models write tool calls. Every format is a row of one table, and has this outline:
 *
 *     section_open  call_open BODY call_close  call_open BODY call_close ...  section_close
 *
 * parser.c finds the markers in a stream, and the row's `read` makes a call of each body. */
#ifndef LT_TEXT_CALL_FORMATS_H
#define LT_TEXT_CALL_FORMATS_H

#include "base/json.h"

typedef struct lt_slice {
    const char *start, *end;
} lt_slice;

typedef struct lt_call {
    lt_buffer name;
    lt_buffer id;        /* empty unless the model writes one */
    lt_buffer arguments; /* a JSON object */
} lt_call;

/* These two say how to write a body, for a grammar that forces a call. The texts are lt_markup's. */
typedef struct lt_call_spelling {
    const char *before_name, *after_name, *after_arguments;
} lt_call_spelling;

typedef struct lt_argument_tags {
    const char *key_open, *before_string, *before_json, *value_close;
} lt_argument_tags;

typedef struct lt_call_format {
    const char *name, *alias;                 /* vLLM's; the alias may be NULL */
    const char *reasoning_parser;             /* the name that the same models use for that */
    const char *section_open, *section_close; /* NULL where calls stand alone */
    const char *call_open, *call_close;
    /* What encloses a value in a body. Other markers mean nothing there. */
    const char *quote_open, *quote_close;
    bool backslash_escapes;
    bool close_is_optional; /* the body shows by itself whether it is whole */
    bool (*read)(lt_slice body, const json_object *tools, lt_call *call);
    lt_call_spelling spelling;
    const lt_argument_tags *tags; /* NULL where the arguments are JSON */
} lt_call_format;

/* Every format in turn, then NULL. */
const lt_call_format *lt_call_format_at(size_t index);

/* LATENS_INVALID unless `body` has a name and arguments that make a JSON object. `tools`, an array of
 * definitions or NULL, gives values their types in the formats that write none. Free *call whatever the
 * result. */
latens_status lt_call_read(const lt_call_format *format, lt_slice body, const json_object *tools,
                           lt_call *call);
void lt_call_free(lt_call *call);

static inline bool lt_is_blank(char c) {
    return c == ' ' || c == '\n' || c == '\t' || c == '\r';
}

#endif
