/* From the text of a regular expression to a tree of terms, and from that to steps. */
#include "text/schema/regex.h"

#include "base/util.h"

#include <ctype.h>
#include <stdlib.h>
#include <xxhash.h>

enum { MAX_PATTERN_BYTES = 8192, MAX_NESTING = 256, MAX_STEPS = 1 << 16, MAX_COUNT = 100000 };

/* A term's kind is a kind of step, or one of these. */
enum { SEQUENCE = LT_REGEX_CHOICE + 1, REPEAT };

typedef struct term {
    int kind;
    int32_t left, right; /* terms; but a character's `left` is its set */
    lt_lengths times;
} term;

typedef struct code_range {
    int32_t first, last;
} code_range;

typedef struct parser {
    lt_regexes *pool;
    const char *pattern, *at;
    int nesting;
    size_t step_limit;
    LT_VEC(term) terms;
    LT_VEC(code_range) set; /* the ranges of the character class being read */
    latens_error failure;
} parser;

static bool failed(const parser *p) {
    return p->failure.status != LATENS_OK;
}

static int32_t refuse(parser *p, latens_status status, const char *problem) {
    if (!failed(p))
        lt_error_set(&p->failure, status, "", "the 'pattern' %.200s %s", p->pattern, problem);
    return 0;
}

static int32_t fail_memory(parser *p) {
    return refuse(p, LATENS_NO_MEMORY, "does not fit in memory");
}

static bool take(parser *p, const char *text) {
    bool found = strncmp(p->at, text, strlen(text)) == 0;
    p->at += found ? strlen(text) : 0;
    return found;
}

static int32_t add_term(parser *p, term added) {
    return LT_VEC_PUSH(&p->terms, added) ? (int32_t)p->terms.count - 1 : fail_memory(p);
}

/* Sets of characters. */

static void add_range(parser *p, int32_t first, int32_t last) {
    if (first <= last && !LT_VEC_PUSH(&p->set, (code_range){first, last}))
        fail_memory(p);
}

/* `pairs` has the first and the last character of each range, in order. */
static void add_class(parser *p, const char *pairs, bool negated) {
    int32_t unused = 0;
    while (*pairs) {
        int32_t first = lt_take_code_point(&pairs), last = lt_take_code_point(&pairs);
        add_range(p, negated ? unused : first, negated ? first - 1 : last);
        unused = last + 1;
    }
    if (negated)
        add_range(p, unused, LT_LAST_CODE_POINT);
}

static int by_first(const void *left, const void *right) {
    return ((const code_range *)left)->first - ((const code_range *)right)->first;
}

/* Empties the set into a term. */
static int32_t close_set(parser *p, bool negated) {
    lt_id_list bounds = {0};
    add_range(p, LT_LAST_CODE_POINT + 1, LT_LAST_CODE_POINT + 1);
    if (failed(p) || !LT_VEC_RESERVE(&bounds, 2 * p->set.count))
        return fail_memory(p);
    qsort(p->set.items, p->set.count, sizeof *p->set.items, by_first);
    int32_t unused = 0;
    for (size_t i = 0; i < p->set.count; i++) {
        code_range range = p->set.items[i];
        int32_t first = negated ? unused : LT_MAX(unused, range.first);
        int32_t last = negated ? range.first - 1 : LT_MIN(range.last, LT_LAST_CODE_POINT);
        if (first <= last) {
            bounds.items[bounds.count++] = first;
            bounds.items[bounds.count++] = last;
        }
        unused = LT_MAX(unused, range.last + 1);
    }
    p->set.count = 0;
    int32_t set = lt_number_list(&p->pool->sets, bounds.items, bounds.count);
    free(bounds.items);
    return set < 0 ? fail_memory(p) : add_term(p, (term){.kind = LT_REGEX_CHARACTER, .left = set});
}

static int32_t read_hex(parser *p, int digits) {
    char text[5] = "";
    for (int i = 0; i < digits; i++) {
        if (!isxdigit((uint8_t)*p->at))
            return refuse(p, LATENS_INVALID, "has an unfinished \\x or \\u");
        text[i] = *p->at++;
    }
    return (int32_t)strtol(text, NULL, 16);
}

#define SPACES "\u00a0\u00a0\u1680\u1680\u2000\u200a\u2028\u2029\u202f\u202f\u205f\u205f\u3000\u3000"

/* The character, or -1 after adding a class such as \d to the set. ECMAScript and Python disagree on whether
 * six control characters are white space, so those count as the kind that is not asked for. */
static int32_t read_member(parser *p, bool in_negated_set) {
    const char *const classes[][3] = {{"d", "D", "09"}, {"w", "W", "09AZ__az"}, {"s", "S", NULL}};
    static const char *const controls[] = {"n\n", "r\r", "t\t", "f\f", "v\v", "0"};
    bool escaped = take(p, "\\");
    if (!*p->at)
        return refuse(p, LATENS_INVALID, "ends too early");
    if (!escaped || !isalnum((uint8_t)*p->at))
        return lt_take_code_point(&p->at);
    for (size_t i = 0; i < LT_COUNT(classes); i++) {
        bool negated = take(p, classes[i][1]);
        if (!negated && !take(p, classes[i][0]))
            continue;
        const char *spaces =
            negated == in_negated_set ? "\t\r  " SPACES : "\t\r\x1c \xc2\x85\xc2\x85" SPACES "\ufeff\ufeff";
        add_class(p, classes[i][2] ? classes[i][2] : spaces, negated);
        return -1;
    }
    char letter = *p->at++;
    for (size_t i = 0; i < LT_COUNT(controls); i++)
        if (letter == controls[i][0])
            return controls[i][1];
    if (letter == 'x' || letter == 'u')
        return read_hex(p, letter == 'x' ? 2 : 4);
    return refuse(p, LATENS_UNSUPPORTED,
                  "has a back-reference, a word boundary or another unsupported escape");
}

static int32_t read_set(parser *p) {
    bool negated = take(p, "^");
    while (!failed(p) && !take(p, "]")) {
        int32_t first = read_member(p, negated), last = first;
        if (first >= 0 && strncmp(p->at, "-]", 2) != 0 && take(p, "-"))
            last = read_member(p, negated);
        if (first >= 0 && last < 0) /* a dash before a class stands for itself */
            add_range(p, '-', '-');
        else if (last < first)
            refuse(p, LATENS_INVALID, "has a range out of order");
        if (first >= 0)
            add_range(p, first, LT_MAX(first, last));
    }
    return close_set(p, negated);
}

/* Terms. */

static int32_t read_choice(parser *p);

static int32_t read_group(parser *p) {
    int look = take(p, "?=") ? LT_REGEX_AHEAD : take(p, "?!") ? LT_REGEX_NOT_AHEAD : 0;
    bool named = !look && (take(p, "?P<") || take(p, "?<"));
    while (named && (isalnum((uint8_t)*p->at) || *p->at == '_'))
        p->at++;
    if (named ? !take(p, ">") : !look && !take(p, "?:") && *p->at == '?')
        return refuse(p, LATENS_UNSUPPORTED, "has a look-behind or a flag, which are not supported");
    if (++p->nesting > MAX_NESTING)
        return refuse(p, LATENS_INVALID, "is nested too deeply");
    int32_t inside = read_choice(p);
    p->nesting--;
    if (!take(p, ")"))
        return refuse(p, LATENS_INVALID, "lacks a ')'");
    return look ? add_term(p, (term){.kind = look, .left = inside}) : inside;
}

static int32_t read_atom(parser *p) {
    if (take(p, "("))
        return read_group(p);
    if (take(p, "^") || take(p, "\\A"))
        return add_term(p, (term){.kind = LT_REGEX_AT_START});
    if (take(p, "$") || take(p, "\\Z") || take(p, "\\z"))
        return add_term(p, (term){.kind = LT_REGEX_AT_END});
    if (strchr("*+?", *p->at))
        return refuse(p, LATENS_INVALID, "repeats nothing");
    if (take(p, "["))
        return read_set(p);
    if (take(p, ".")) {
        add_class(p, "\n\n\r\r\u2028\u2029", true);
    } else {
        int32_t point = read_member(p, false);
        add_range(p, LT_MAX(point, 0), point);
    }
    return close_set(p, false);
}

static int32_t read_count(parser *p, int32_t otherwise) {
    if (!isdigit((uint8_t)*p->at))
        return otherwise;
    int32_t count = 0;
    for (; isdigit((uint8_t)*p->at); p->at++)
        count = LT_MIN(10 * count + (*p->at - '0'), MAX_COUNT);
    return count;
}

/* A brace that starts no count stands for itself. */
static int32_t read_repeat(parser *p) {
    int32_t atom = read_atom(p);
    lt_lengths times;
    if (*p->at && strchr("*+?", *p->at)) {
        times = (lt_lengths){*p->at == '+', *p->at == '?' ? 1 : LT_UNBOUNDED};
        p->at++;
    } else if (*p->at == '{' && (isdigit((uint8_t)p->at[1]) || p->at[1] == ',')) {
        p->at++;
        times.least = read_count(p, 0);
        times.most = take(p, ",") ? read_count(p, LT_UNBOUNDED) : times.least;
        if (!take(p, "}") || times.most < times.least)
            return refuse(p, LATENS_INVALID, "has a malformed {n,m}; a brace itself is written \\{");
    } else {
        return atom;
    }
    take(p, "?"); /* laziness does not change what matches */
    return add_term(p, (term){.kind = REPEAT, .left = atom, .times = times});
}

static int32_t read_choice(parser *p) {
    int32_t choice = -1;
    do {
        int32_t sequence = add_term(p, (term){.kind = LT_REGEX_EMPTY});
        while (!failed(p) && *p->at && !strchr("|)", *p->at))
            sequence = add_term(p, (term){.kind = SEQUENCE, .left = sequence, .right = read_repeat(p)});
        choice = choice < 0 ? sequence
                            : add_term(p, (term){.kind = LT_REGEX_CHOICE, .left = choice, .right = sequence});
    } while (!failed(p) && take(p, "|"));
    return choice;
}

/* Steps. */

static int32_t add_step(parser *p, lt_regex_kind kind, int32_t next, int32_t other) {
    int32_t step = p->pool->steps.count < p->step_limit ? lt_regex_add_step(p->pool, kind, next, other) : 0;
    return step ? step : refuse(p, LATENS_INVALID, "is too large; lower its counts");
}

static int32_t steps_of(parser *p, int32_t index, int32_t next);

static int32_t steps_of_repeat(parser *p, const term *t, int32_t next) {
    int32_t first = next;
    if (t->times.most == LT_UNBOUNDED) {
        first = add_step(p, LT_REGEX_CHOICE, next, 0);
        int32_t body = steps_of(p, t->left, first);
        if (!failed(p))
            p->pool->steps.items[first].other = body;
    } else {
        for (int32_t i = t->times.least; i < t->times.most && !failed(p); i++)
            first = add_step(p, LT_REGEX_CHOICE, next, steps_of(p, t->left, first));
    }
    for (int32_t i = 0; i < t->times.least && !failed(p); i++)
        first = steps_of(p, t->left, first);
    return add_step(p, LT_REGEX_EMPTY, first, 0); /* so that the limit on steps also bounds the time */
}

static int32_t steps_of(parser *p, int32_t index, int32_t next) {
    for (; !failed(p) && p->terms.items[index].kind == SEQUENCE; index = p->terms.items[index].left)
        next = steps_of(p, p->terms.items[index].right, next);
    if (failed(p))
        return 0;
    const term *t = &p->terms.items[index];
    if (t->kind == REPEAT)
        return steps_of_repeat(p, t, next);
    if (t->kind == LT_REGEX_AHEAD || t->kind == LT_REGEX_NOT_AHEAD)
        return add_step(p, t->kind, next, steps_of(p, t->left, 0));
    if (t->kind != LT_REGEX_CHOICE)
        return add_step(p, t->kind, next, t->left);
    int32_t left = steps_of(p, t->left, next);
    return add_step(p, LT_REGEX_CHOICE, left, steps_of(p, t->right, next));
}

/* Drops optional repeats at an unanchored end of the pattern. They match no further strings, and without them
 * far fewer matches are under way at once. Returns whether every way to that end has a '^'. */
static bool shorten_end(parser *p, int32_t index, bool first) {
    term *t = &p->terms.items[index];
    if (t->kind == REPEAT)
        t->times.most = t->times.least;
    if (t->kind == LT_REGEX_CHOICE) {
        bool anchored = shorten_end(p, t->left, first);
        return shorten_end(p, t->right, first) && anchored;
    }
    if (t->kind == SEQUENCE)
        return shorten_end(p, first && p->terms.items[t->left].kind != LT_REGEX_EMPTY ? t->left : t->right,
                           first);
    return t->kind == LT_REGEX_AT_START;
}

static int32_t parse(parser *p, bool whole) {
    if (strlen(p->pattern) > MAX_PATTERN_BYTES)
        return refuse(p, LATENS_INVALID, "is longer than 8192 bytes");
    int32_t root = read_choice(p);
    if (*p->at || failed(p))
        return refuse(p, LATENS_INVALID, "lacks a '('");
    if (whole)
        return steps_of(p, root, add_step(p, LT_REGEX_AT_END, 0, 0));
    shorten_end(p, root, false);
    bool anchored = shorten_end(p, root, true);
    int32_t first = steps_of(p, root, 0);
    return add_step(p, LT_REGEX_EMPTY, anchored ? first : lt_regex_skip_any(p->pool, first), 0);
}

latens_status lt_regex_parse(lt_regexes *pool, const char *pattern, bool whole, int32_t *first,
                             latens_error *error) {
    int32_t number = lt_number_key(&pool->texts, XXH3_64bits_withSeed(pattern, strlen(pattern), whole));
    if (number < 0 || ((size_t)number == pool->firsts.count && !LT_VEC_PUSH(&pool->firsts, 0)))
        return LT_FAIL_MEMORY(error);
    parser p = {.pool = pool, .pattern = pattern, .at = pattern, .step_limit = pool->steps.count + MAX_STEPS};
    if (!pool->firsts.items[number]) {
        pool->work_left -= 4 * (int64_t)strlen(pattern);
        int32_t parsed = parse(&p, whole);
        pool->firsts.items[number] = failed(&p) ? 0 : parsed;
    }
    *first = pool->firsts.items[number];
    free(p.terms.items);
    free(p.set.items);
    if (failed(&p) && error)
        *error = p.failure;
    return p.failure.status;
}
