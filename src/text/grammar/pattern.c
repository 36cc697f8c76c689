/* Regular expressions, in three stages:
 *
 *     text -> terms -> steps over characters -> nodes, one for each step and number of characters so far
 *
 * Counting the characters in the nodes makes the lengths and the anchors exact. */
#include "text/grammar/leaves.h"

#include <ctype.h>
#include <stdlib.h>

enum { MAX_PATTERN_BYTES = 2048, MAX_STEPS = 1 << 15, MAX_PLACES = 1 << 21, MAX_COUNT = 100000 };

typedef enum term_kind { EMPTY, CHARACTER, AT_START, AT_END, SEQUENCE, CHOICE, REPEAT } term_kind;

typedef struct term {
    term_kind kind;
    int32_t left, right; /* terms; but a character's `left` is its rule */
    lt_lengths times;
} term;

/* Of the first four kinds, which go on to `next`, or a CHOICE. Step 0 is the end of the string. */
typedef struct step {
    term_kind kind;
    int32_t next, other; /* a character's `other` is its rule */
} step;

typedef struct place {
    int32_t step, count;
    bool ended; /* a '$' has been passed */
} place;

typedef struct compiler {
    lt_grammar *grammar;
    lt_spelling spelling;
    const char *pattern, *at;
    LT_VEC(term) terms;
    LT_VEC(lt_code_range) set; /* of the character being read */
    LT_VEC(step) steps;
    lt_lengths lengths;
    int32_t counted;   /* greater counts are alike */
    lt_node_id *nodes; /* [steps][counted + 1][2] */
    LT_VEC(place) undefined;
} compiler;

static bool failed(const compiler *c) {
    return c->grammar->failure.status != LATENS_OK;
}

static int32_t refuse(compiler *c, latens_status status, const char *problem) {
    return LT_GRAMMAR_FAIL(c->grammar, status, "the 'pattern' %.200s %s", c->pattern, problem);
}

static bool take(compiler *c, const char *text) {
    bool found = strncmp(c->at, text, strlen(text)) == 0;
    c->at += found ? strlen(text) : 0;
    return found;
}

static int32_t add_term(compiler *c, term added) {
    return LT_VEC_PUSH(&c->terms, added) ? (int32_t)c->terms.count - 1 : LT_GRAMMAR_FAIL_MEMORY(c->grammar);
}

/* Sets of characters. */

static void add_range(compiler *c, int32_t first, int32_t last) {
    if (first <= last && !LT_VEC_PUSH(&c->set, (lt_code_range){first, last}))
        (void)LT_GRAMMAR_FAIL_MEMORY(c->grammar);
}

/* `pairs` has the first and the last character of each range, in order. */
static void add_class(compiler *c, const char *pairs, bool negated) {
    int32_t unused = 0;
    while (*pairs) {
        int32_t first = lt_take_code_point(&pairs), last = lt_take_code_point(&pairs);
        add_range(c, negated ? unused : first, negated ? first - 1 : last);
        unused = last + 1;
    }
    if (negated)
        add_range(c, unused, LT_LAST_CODE_POINT);
}

static int by_first(const void *left, const void *right) {
    return ((const lt_code_range *)left)->first - ((const lt_code_range *)right)->first;
}

/* Empties the set into a term. */
static int32_t close_set(compiler *c, bool negated) {
    lt_node_id rule = LT_DEAD;
    int32_t unused = 0;
    add_range(c, LT_LAST_CODE_POINT + 1, LT_LAST_CODE_POINT + 1);
    if (failed(c))
        return 0;
    qsort(c->set.items, c->set.count, sizeof *c->set.items, by_first);
    for (size_t i = 0; i < c->set.count; i++) {
        lt_code_range range = c->set.items[i], gap = {unused, range.first - 1};
        rule = lt_either(c->grammar, rule,
                         lt_character(c->grammar, negated ? gap : range, c->spelling, LT_RETURN));
        unused = LT_MAX(unused, range.last + 1);
    }
    c->set.count = 0;
    return add_term(c, (term){CHARACTER, rule});
}

static int32_t read_hex(compiler *c, int digits) {
    char text[5] = "";
    for (int i = 0; i < digits; i++) {
        if (!isxdigit((uint8_t)*c->at))
            return refuse(c, LATENS_INVALID, "has an unfinished \\x or \\u");
        text[i] = *c->at++;
    }
    return (int32_t)strtol(text, NULL, 16);
}

/* The character, or -1 after adding a class such as \d to the set. */
static int32_t read_member(compiler *c) {
    static const char *const classes[][3] = {
        {"d", "D", "09"},
        {"w", "W", "09AZ__az"},
        {"s", "S",
         "\t\r  "
         "\u00a0\u00a0\u1680\u1680\u2000\u200a\u2028\u2029\u202f\u202f\u205f\u205f\u3000\u3000\ufeff\ufeff"}};
    static const char *const controls[] = {"n\n", "r\r", "t\t", "f\f", "v\v"};
    bool escaped = take(c, "\\");
    if (!*c->at)
        return refuse(c, LATENS_INVALID, "ends too early");
    if (!escaped || !isalnum((uint8_t)*c->at))
        return lt_take_code_point(&c->at);
    for (size_t i = 0; i < LT_COUNT(classes); i++) {
        bool negated = take(c, classes[i][1]);
        if (negated || take(c, classes[i][0])) {
            add_class(c, classes[i][2], negated);
            return -1;
        }
    }
    char letter = *c->at++;
    for (size_t i = 0; i < LT_COUNT(controls); i++)
        if (letter == controls[i][0])
            return controls[i][1];
    if (letter == 'x' || letter == 'u')
        return read_hex(c, letter == 'x' ? 2 : 4);
    return refuse(c, LATENS_UNSUPPORTED,
                  "has a back-reference, a word boundary or another unsupported escape");
}

static void read_members(compiler *c, bool may_be_range) {
    int32_t first = read_member(c), last = first;
    if (may_be_range && first >= 0 && strncmp(c->at, "-]", 2) != 0 && take(c, "-"))
        last = read_member(c);
    if (last < first)
        refuse(c, LATENS_INVALID, "has a range out of order");
    if (first >= 0)
        add_range(c, first, last);
}

/* Terms. */

static int32_t read_choice(compiler *c);

static int32_t read_group(compiler *c) {
    if (!take(c, "?:") && *c->at == '?')
        return refuse(c, LATENS_UNSUPPORTED,
                      "has a look-around, a flag or a named group, which are not supported");
    int32_t inside = read_choice(c);
    return take(c, ")") ? inside : refuse(c, LATENS_INVALID, "lacks a ')'");
}

static int32_t read_atom(compiler *c) {
    if (take(c, "("))
        return read_group(c);
    if (*c->at == '^' || *c->at == '$')
        return add_term(c, (term){*c->at++ == '^' ? AT_START : AT_END});
    if (strchr("*+?", *c->at))
        return refuse(c, LATENS_INVALID, "repeats nothing");
    bool negated = false;
    if (take(c, ".")) {
        add_class(c, "\n\n\r\r\u2028\u2029", true);
    } else if (take(c, "[")) {
        for (negated = take(c, "^"); !failed(c) && !take(c, "]");)
            read_members(c, true);
    } else {
        read_members(c, false);
    }
    return close_set(c, negated);
}

static int32_t read_count(compiler *c, int32_t otherwise) {
    if (!isdigit((uint8_t)*c->at))
        return otherwise;
    int32_t count = 0;
    for (; isdigit((uint8_t)*c->at); c->at++)
        count = LT_MIN(10 * count + (*c->at - '0'), MAX_COUNT);
    return count;
}

static int32_t read_repeat(compiler *c) {
    int32_t atom = read_atom(c);
    lt_lengths times;
    if (*c->at && strchr("*+?", *c->at)) {
        times = (lt_lengths){*c->at == '+', *c->at == '?' ? 1 : LT_UNBOUNDED};
        c->at++;
    } else if (take(c, "{")) {
        times.least = read_count(c, -1);
        times.most = take(c, ",") ? read_count(c, LT_UNBOUNDED) : times.least;
        if (!take(c, "}") || times.least < 0 || times.most < times.least)
            return refuse(c, LATENS_INVALID, "has a malformed {n,m}; a brace itself is written \\{");
    } else {
        return atom;
    }
    take(c, "?"); /* laziness does not change what matches */
    return add_term(c, (term){REPEAT, atom, .times = times});
}

static int32_t read_choice(compiler *c) {
    int32_t sequence = add_term(c, (term){EMPTY});
    while (!failed(c) && *c->at && !strchr("|)", *c->at))
        sequence = add_term(c, (term){SEQUENCE, sequence, read_repeat(c)});
    return !failed(c) && take(c, "|") ? add_term(c, (term){CHOICE, sequence, read_choice(c)}) : sequence;
}

/* Steps. */

static int32_t add_step(compiler *c, step added) {
    if (c->steps.count == MAX_STEPS)
        return refuse(c, LATENS_INVALID, "is too large; lower its counts");
    return LT_VEC_PUSH(&c->steps, added) ? (int32_t)c->steps.count - 1 : LT_GRAMMAR_FAIL_MEMORY(c->grammar);
}

static int32_t steps_of(compiler *c, int32_t index, int32_t next);

static int32_t steps_of_repeat(compiler *c, const term *t, int32_t next) {
    int32_t first = next;
    if (t->times.most == LT_UNBOUNDED) {
        first = add_step(c, (step){CHOICE, next});
        int32_t body = steps_of(c, t->left, first);
        if (!failed(c))
            c->steps.items[first].other = body;
    } else {
        for (int32_t i = t->times.least; i < t->times.most && !failed(c); i++)
            first = add_step(c, (step){CHOICE, next, steps_of(c, t->left, first)});
    }
    for (int32_t i = 0; i < t->times.least && !failed(c); i++)
        first = steps_of(c, t->left, first);
    return add_step(c, (step){EMPTY, first}); /* so that the limit on steps also bounds the time */
}

static int32_t steps_of(compiler *c, int32_t index, int32_t next) {
    if (failed(c))
        return 0;
    const term *t = &c->terms.items[index];
    if (t->kind == SEQUENCE)
        return steps_of(c, t->left, steps_of(c, t->right, next));
    if (t->kind == REPEAT)
        return steps_of_repeat(c, t, next);
    if (t->kind != CHOICE)
        return add_step(c, (step){t->kind, next, t->left});
    int32_t left = steps_of(c, t->left, next);
    return add_step(c, (step){CHOICE, left, steps_of(c, t->right, next)});
}

/* At an end of the pattern that no anchor holds, further repeats find no further strings. Without them, far
 * fewer matches are under way at once. */
static void shorten_end(compiler *c, int32_t index, bool first) {
    term *t = &c->terms.items[index];
    if (t->kind == REPEAT) {
        t->times.most = t->times.least;
    } else if (t->kind == CHOICE) {
        shorten_end(c, t->left, first);
        shorten_end(c, t->right, first);
    } else if (t->kind == SEQUENCE) {
        shorten_end(c, first && c->terms.items[t->left].kind != EMPTY ? t->left : t->right, first);
    }
}

/* A match may have any text before and after it. */
static int32_t steps_of_search(compiler *c) {
    int32_t whole = read_choice(c);
    if (*c->at)
        return refuse(c, LATENS_INVALID, "lacks a '('");
    if (failed(c))
        return 0;
    shorten_end(c, whole, true);
    shorten_end(c, whole, false);
    int32_t anything = add_term(c, (term){REPEAT, close_set(c, true), .times = {0, LT_UNBOUNDED}});
    int32_t end = add_step(c, (step){EMPTY});
    return steps_of(c, anything, steps_of(c, whole, steps_of(c, anything, end)));
}

/* Nodes. */

static lt_node_id node_at(compiler *c, place p) {
    lt_node_id *node = &c->nodes[(p.step * (c->counted + 1) + p.count) * 2 + p.ended];
    if (*node == LT_DEAD)
        *node = LT_VEC_PUSH(&c->undefined, p) ? lt_declare(c->grammar) : LT_GRAMMAR_FAIL_MEMORY(c->grammar);
    return *node;
}

static lt_node_id definition_of(compiler *c, place p, lt_node_id next) {
    if (p.step == 0)
        return p.count >= c->lengths.least ? next : LT_DEAD;
    step s = c->steps.items[p.step];
    place after = {s.next, p.count, p.ended || s.kind == AT_END};
    if (s.kind == CHARACTER) {
        after.count = LT_MIN(p.count + 1, c->counted);
        return p.ended || p.count == c->lengths.most
                   ? LT_DEAD
                   : lt_once_character(c->grammar, s.other, node_at(c, after));
    }
    if (s.kind == AT_START && p.count)
        return LT_DEAD;
    lt_node_id one = node_at(c, after);
    return s.kind == CHOICE ? lt_either(c->grammar, one, node_at(c, (place){s.other, p.count, p.ended}))
                            : one;
}

static lt_node_id nodes_of(compiler *c, int32_t first_step, lt_node_id next) {
    c->counted = c->lengths.most == LT_UNBOUNDED ? LT_MAX(c->lengths.least, 1) : c->lengths.most;
    size_t places = c->steps.count * ((size_t)c->counted + 1) * 2;
    if (failed(c) || places > MAX_PLACES)
        return refuse(c, LATENS_INVALID,
                      "is too large for its 'minLength' or 'maxLength'; lower or drop those");
    c->nodes = calloc(places, sizeof *c->nodes);
    if (!c->nodes)
        return LT_GRAMMAR_FAIL_MEMORY(c->grammar);
    lt_node_id first = node_at(c, (place){first_step});
    while (c->undefined.count && !failed(c)) {
        place p = c->undefined.items[--c->undefined.count];
        lt_define(c->grammar, node_at(c, p), definition_of(c, p, next));
    }
    return first;
}

lt_node_id lt_matching_characters(lt_grammar *grammar, const char *pattern, lt_lengths lengths,
                                  lt_spelling spelling, lt_node_id next) {
    compiler c = {grammar, spelling, pattern, pattern, .lengths = lengths};
    if (strlen(pattern) > MAX_PATTERN_BYTES)
        return LT_GRAMMAR_FAIL(grammar, LATENS_INVALID, "a 'pattern' is longer than %d bytes",
                               MAX_PATTERN_BYTES);
    lt_node_id first = nodes_of(&c, steps_of_search(&c), next);
    free(c.terms.items);
    free(c.set.items);
    free(c.steps.items);
    free(c.nodes);
    free(c.undefined.items);
    return first;
}

/* Formats. Each pattern gives only valid values, in their usual spelling. */

#define YEAR "([1-9]\\d{3})"
#define FOURS "(0[48]|[2468][048]|[13579][26])"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|([1-9]\\d" FOURS "|([2468][048]|[13579][26])00)-02-29)"
#define MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" MINUTE ")"
#define AMOUNT "\\d{1,9}"
#define HOURS "T(" AMOUNT "H(" AMOUNT "M(" AMOUNT "S)?)?|" AMOUNT "M(" AMOUNT "S)?|" AMOUNT "S)"
#define DAYS "(" AMOUNT "Y(" AMOUNT "M(" AMOUNT "D)?)?|" AMOUNT "M(" AMOUNT "D)?|" AMOUNT "D)"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define HEX "[0-9a-fA-F]"
#define GROUP HEX "{1,4}"
#define GROUPS(most) "(" GROUP "(:" GROUP "){0," #most "})?"
#define LABEL "[A-Za-z0-9]([A-Za-z0-9-]{0,38}[A-Za-z0-9])?"
#define HOST LABEL "(\\." LABEL "){0,5}"
#define MAILBOX "[\\w+-]+(\\.[\\w+-]+)*"
#define PATH "([\\w.~!$&'()*+,;=:@/-]|%" HEX HEX ")*"

const char *lt_format_pattern(const char *format) {
    static const char *const formats[][2] = {
        {"date", "^" DATE "$"},
        {"time", "^" TIME "$"},
        {"date-time", "^" DATE "T" TIME "$"},
        {"duration", "^P(" DAYS "(" HOURS ")?|" HOURS "|" AMOUNT "W)$"},
        {"uuid", "^" HEX "{8}(-" HEX "{4}){3}-" HEX "{12}$"},
        {"ipv4", "^" OCTET "(\\." OCTET "){3}$"},
        {"ipv6", "^(" GROUP "(:" GROUP "){7}|" GROUPS(2) "::" GROUPS(3) "|" GROUPS(4) "::" GROUPS(1) ")$"},
        {"hostname", "^" HOST "$"},
        {"email", "^" MAILBOX "@" LABEL "\\." HOST "$"},
        {"uri", "^[a-z][a-z0-9+.-]{0,15}://(" HOST "(:\\d{1,4})?)?(/" PATH ")?(\\?" PATH ")?(#" PATH ")?$"}};
    for (size_t i = 0; i < LT_COUNT(formats); i++)
        if (strcmp(format, formats[i][0]) == 0)
            return formats[i][1];
    return NULL;
}
