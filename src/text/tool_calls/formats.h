/* How models write tool calls. Every format is a row of one table, and has this outline:
 *
 *     section_open  call_open BODY call_close  call_open BODY call_close ...  section_close
 *     BODY = HEAD ARGUMENTS body_close
 *
 * parser.c finds the markers in a stream, reader.c makes a call of each body, and recovery.c
 * mends one that is nearly right. */
#ifndef LT_TEXT_TOOL_CALLS_FORMATS_H
#define LT_TEXT_TOOL_CALLS_FORMATS_H

#include "latens/text.h"
#include "text/schema/schema.h"
#include "text/tool_calls/marker_tokens.h"

/* The tags that divide a reply, apart from those of its calls. */
typedef struct lt_reply_tags {
    const char *think_open, *think_close;
    const char *content_open, *content_close, *reply_close; /* all NULL where the content stands bare */
} lt_reply_tags;

extern const lt_reply_tags lt_think_tags, lt_xtml_tags; /* <think>, and Kimi-K3's */

/* The part of a call that comes before its arguments. */
typedef struct lt_call_head {
    lt_buffer name;
    lt_buffer id;           /* empty unless the model writes one */
    lt_buffer arguments;    /* empty unless they came inside the head */
    bool is_tagged;         /* the arguments stand between tags, and are not one JSON object */
    const char *body_close; /* may be empty */
} lt_call_head;

/* How to write a body, for a grammar that forces a call. The texts are lt_markup's. */
typedef struct lt_call_spelling {
    const char *before_name, *after_name, *after_arguments;
} lt_call_spelling;

/* lt_markup's text between a key and a value of these types. */
typedef struct lt_value_opening {
    lt_type_set types;
    const char *text;
} lt_value_opening;

/* For formats that put each argument between tags: a string as it is, and any other value as JSON. */
typedef struct lt_argument_tags lt_argument_tags;
struct lt_argument_tags {
    const char *key_open, *value_close;
    const char *key_close, *value_open; /* both NULL unless they are tags of their own */
    /* Takes all between key_open and the value. Sets *types if the text says whether that is a string. */
    bool (*read_key)(const lt_argument_tags *tags, lt_slice *body, lt_buffer *key, lt_type_set *types);
    lt_value_opening openings[7]; /* ends with a zeroed one */
    bool untyped_is_string;       /* where the schema allows every type, 10 is "10" */
};

enum { LT_MAX_FORMAT_TOKENS = 8 };

typedef struct lt_call_format {
    const char *name, *alias;                 /* vLLM's; the alias may be NULL */
    const char *reasoning_parser;             /* the reasoning parser of the same models */
    const char *section_open, *section_close; /* NULL where calls stand alone */
    const char *call_open, *call_close;
    /* What encloses a value in a body. Other markers mean nothing there. */
    const char *quote_open, *quote_close;
    bool backslash_escapes;
    bool close_is_optional; /* the body shows by itself whether it is whole */
    bool takes_suffix;      /* the format's tags end with the checkpoint's own suffix, as in <think:abc> */
    bool (*read_head)(lt_slice *body, lt_call_head *head);
    lt_call_spelling spelling;
    const lt_argument_tags *tags;    /* NULL where the arguments are JSON */
    const lt_reply_tags *reply_tags; /* NULL for lt_think_tags */
    /* The tokens in its markers and tags, apart from <think> and </think>; see marker_tokens.h. */
    const char *marker_tokens[LT_MAX_FORMAT_TOKENS];
} lt_call_format;

/* The format at `index` in the table, or NULL past its end. */
const lt_call_format *lt_call_format_at(size_t index);

/* Hermes's format, in which a body is one JSON object. Models of other formats sometimes lapse into it. */
const lt_call_format *lt_json_call_format(void);

enum { LT_MAX_SUFFIX_BYTES = 40 };

typedef struct lt_tag_suffix {
    char text[LT_MAX_SUFFIX_BYTES]; /* with its colon, or empty */
} lt_tag_suffix;

/* The suffix of the first token like <think:abc> or <tool_call:abc>. */
lt_tag_suffix lt_find_tag_suffix(const latens_tokenizer *tokenizer);

/* Holds a format with suffixed tags, and may not be moved afterwards. */
typedef struct lt_suffixed_format {
    lt_call_format format;
    lt_argument_tags tags;
    lt_reply_tags reply_tags;
    char texts[2304];
} lt_suffixed_format;

/* Returns `format`, which may be NULL, or a copy with the suffix on its tags if it takes one. */
const lt_call_format *lt_with_suffix(const lt_call_format *format, lt_tag_suffix suffix,
                                     lt_suffixed_format *storage);

/* `format` may be NULL. */
static inline const lt_reply_tags *lt_reply_tags_of(const lt_call_format *format) {
    return format && format->reply_tags ? format->reply_tags : &lt_think_tags;
}

#endif
