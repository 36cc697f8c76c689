/* The pieces of a grammar for strings and numbers. */
#ifndef LT_TEXT_GRAMMAR_LEAVES_H
#define LT_TEXT_GRAMMAR_LEAVES_H

#include "text/grammar/grammar.h"

/* strings.c. None of these writes the quotes. */

enum { LT_LAST_CODE_POINT = 0x10ffff };

typedef struct lt_code_range {
    int32_t first, last;
} lt_code_range;

typedef enum lt_spelling {
    LT_ESCAPED, /* as in JSON */
    LT_BARE     /* between tags: as it is, but without '<' */
} lt_spelling;

/* Moves *text past its first character, which is valid UTF-8. */
int32_t lt_take_code_point(const char **text);

/* One character of the range, in its shortest spelling. */
lt_node_id lt_character(lt_grammar *grammar, lt_code_range range, lt_spelling spelling, lt_node_id next);

/* Lengths count code points. */
typedef struct lt_lengths {
    int32_t least, most;
} lt_lengths;

lt_node_id lt_any_characters(lt_grammar *grammar, lt_lengths lengths, lt_spelling spelling, lt_node_id next);

/* One of these texts as it is. It sorts them, so that those with a common start share its nodes. */
lt_node_id lt_one_text(lt_grammar *grammar, const char **texts, size_t count, lt_node_id next);

/* Any key but these, which it sorts. */
lt_node_id lt_other_key(lt_grammar *grammar, const char **keys, size_t count, lt_spelling spelling,
                        lt_node_id next);

/* Text of a model's own format, or NULL for none, in which special tokens may stand for their text. '~' is an
 * optional line break, and '#' a small number. */
lt_node_id lt_markup(lt_grammar *grammar, const char *markup, lt_node_id next);

/* A marker starts with '<'. If it has a second one, the text before that may be followed only by the rest. */
typedef struct lt_exits {
    struct {
        const char *marker; /* NULL if this exit does not exist */
        lt_node_id next;
    } items[3];
} lt_exits;

/* Any text, up to and with the first of the markers. It may also go on to `otherwise` at any point. */
lt_node_id lt_text_until(lt_grammar *grammar, lt_exits exits, lt_node_id otherwise);

/* pattern.c */

/* Strings in which an ECMAScript regular expression finds a match. */
lt_node_id lt_matching_characters(lt_grammar *grammar, const char *pattern, lt_lengths lengths,
                                  lt_spelling spelling, lt_node_id next);

/* A pattern for a `format` of JSON Schema, or NULL. */
const char *lt_format_pattern(const char *format);

/* numbers.c. Both bounds are included, and may be infinite. */
lt_node_id lt_number(lt_grammar *grammar, double least, double most, bool with_fraction, lt_node_id next);

#endif
