/* ECMAScript regular expressions, as nondeterministic automata over code points. Many share one pool of
 * steps, and an expression is known by its first step, which is never 0. */
#ifndef LT_TEXT_SCHEMA_REGEX_H
#define LT_TEXT_SCHEMA_REGEX_H

#include "text/numbering.h"

enum { LT_LAST_CODE_POINT = 0x10ffff, LT_UNBOUNDED = INT32_MAX };

/* Ordered so that "and" is the minimum, "or" the maximum, and "not" LT_YES minus the verdict. */
typedef enum lt_verdict { LT_NO, LT_UNKNOWN, LT_YES } lt_verdict;

typedef struct lt_lengths {
    int32_t least, most;
} lt_lengths;

typedef enum lt_regex_kind {
    LT_REGEX_MATCH,     /* step 0: whatever follows, the text has a match */
    LT_REGEX_CHARACTER, /* one of the set `other`, then `next` */
    LT_REGEX_AHEAD,     /* `next`, if the expression `other` matches from here */
    LT_REGEX_NOT_AHEAD,
    LT_REGEX_EMPTY,
    LT_REGEX_AT_START,
    LT_REGEX_AT_END,
    LT_REGEX_CHOICE /* `next` or `other` */
} lt_regex_kind;

typedef struct lt_regex_step {
    lt_regex_kind kind;
    int32_t next, other;
    int32_t visit; /* the last closure that reached this step */
} lt_regex_step;

/* Zero it and set `work_left`. One thread at a time. */
typedef struct lt_regexes {
    LT_VEC(lt_regex_step) steps;
    lt_numbering sets;  /* sets of characters: the first and last of each range, in order */
    lt_numbering texts; /* hashes of the expressions parsed so far */
    lt_id_list firsts;  /* the first step of each expression in `texts` */
    lt_id_list pending;
    int32_t closures;
    int64_t work_left; /* in steps visited; negative once that or memory has run out */
} lt_regexes;

void lt_regexes_free(lt_regexes *pool);

/* Moves *text past its first character, which is valid UTF-8. */
int32_t lt_take_code_point(const char **text);

/* Parses an expression. It matches anywhere in a text, unless it must match the `whole`. */
latens_status lt_regex_parse(lt_regexes *pool, const char *pattern, bool whole, int32_t *first,
                             latens_error *error);

/* An expression for texts that are `literal` (if `whole`) or hold it, or that match `otherwise` unless that
 * is 0. */
int32_t lt_regex_literal(lt_regexes *pool, const char *literal, bool whole, int32_t otherwise);

/* An expression for a `format` of JSON Schema, or NULL. */
const char *lt_format_pattern(const char *format);

/* Appends the steps of the first four kinds that `from` leads to without a character. True if one is the
 * match. */
bool lt_regex_closure(lt_regexes *pool, const int32_t *from, size_t count, bool at_start, bool at_end,
                      lt_id_list *reached);

/* Whether a step of LT_REGEX_CHARACTER takes the code point. Lowers *same_until to the last point for which
 * the answer is the same. */
bool lt_regex_takes(const lt_regexes *pool, int32_t step, int32_t point, int32_t *same_until);

/* LT_UNKNOWN if the answer hangs on a look-ahead, or the work runs out. */
lt_verdict lt_regex_search(lt_regexes *pool, int32_t first, const char *text, size_t length);

/* Both return 0 on failure. */
int32_t lt_regex_add_step(lt_regexes *pool, lt_regex_kind kind, int32_t next, int32_t other);
int32_t lt_regex_skip_any(lt_regexes *pool, int32_t next); /* any text, then `next` */

#endif
