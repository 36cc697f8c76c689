/* The pieces of a grammar for strings and numbers. */
#ifndef LT_TEXT_GRAMMAR_TERMINALS_H
#define LT_TEXT_GRAMMAR_TERMINALS_H

#include "text/grammar/grammar.h"

/* strings.c. None of these writes the quotes. */

typedef enum lt_spelling {
    LT_ESCAPED, /* escaped as in JSON */
    LT_BARE     /* not escaped */
} lt_spelling;

/* A rule for one character, in its shortest spelling. `bounds` has the first and last of each range. */
lt_node_id lt_character_rule(lt_grammar *grammar, const int32_t *bounds, size_t count, lt_spelling spelling);

/* Any characters within `lengths`, which count code points. */
lt_node_id lt_any_characters(lt_grammar *grammar, lt_lengths lengths, lt_spelling spelling, lt_node_id next);

typedef struct lt_text_choice {
    const char *text;
    lt_node_id next;
} lt_text_choice;

typedef LT_VEC(lt_text_choice) lt_text_choices;

/* A choice among literal texts. Sorts `choices`, so that those with a common prefix share its nodes. Of equal
 * texts, the one with the lowest `next` counts. */
lt_node_id lt_one_text(lt_grammar *grammar, lt_text_choice *choices, size_t count);

/* Text of a model's own format, or NULL for none, in which special tokens may stand for their text, and
 * marker tokens must. '~' is an optional line break, and '#' a small number. */
lt_node_id lt_markup(lt_grammar *grammar, const char *markup, lt_node_id next);

/* Whether the markup has a marker token, so that no string can contain it. */
bool lt_has_marker_token(const lt_grammar *grammar, const char *markup);

/* A marker starts with '<'. If it has a second one, the text before that may be followed only by the rest. */
typedef struct lt_exits {
    struct {
        const char *marker; /* NULL if this exit does not exist */
        lt_node_id next;
    } items[4];
} lt_exits;

/* Any text, up to and with the first of the markers. It may also go on to `otherwise` at any point. */
lt_node_id lt_text_until(lt_grammar *grammar, lt_exits exits, lt_node_id otherwise);

/* patterns.c */

typedef struct lt_string_form {
    const int32_t *matched; /* expressions that must match; only the first may have a look-ahead */
    size_t matched_count;
    const int32_t *unmatched;
    size_t unmatched_count;
    lt_lengths lengths;
    lt_spelling spelling;
} lt_string_form;

/* LT_DEAD if no string has the form, and when the pool's work has run out. */
lt_node_id lt_matching_characters(lt_grammar *grammar, lt_regexes *pool, lt_string_form form,
                                  lt_node_id next);

/* numbers.c */

typedef struct lt_number_form {
    double least, most; /* both are included, and may be infinite */
    const double *multiples;
    size_t multiple_count;
    bool integers, fractions;
} lt_number_form;

lt_node_id lt_number(lt_grammar *grammar, lt_number_form form, lt_node_id next);

#endif
