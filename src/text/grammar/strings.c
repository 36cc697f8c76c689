#include "text/grammar/leaves.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_KEY_BYTES = 1024 };

int32_t lt_take_code_point(const char **text) {
    uint8_t first = (uint8_t) * (*text)++;
    int more = (first >= 0xc0) + (first >= 0xe0) + (first >= 0xf0);
    int32_t point = more ? first & 0x3f >> more : first;
    while (more--)
        point = point << 6 | (*(*text)++ & 0x3f);
    return point;
}

static lt_code_range overlap(lt_code_range a, lt_code_range b) {
    return (lt_code_range){LT_MAX(a.first, b.first), LT_MIN(a.last, b.last)};
}

/* A byte that is `lead` plus the highest bits of a value in the range, then `more` of six bits each. */
static lt_node_id utf8_bytes(lt_grammar *grammar, lt_code_range range, int lead, int more, lt_node_id next) {
    int32_t shift = 6 * more, rest = (1 << shift) - 1;
    if (range.first > range.last)
        return LT_DEAD;
    int32_t low = range.first >> shift, high = range.last >> shift;
    if (low < high && ((range.first & rest) || (range.last & rest) != rest)) {
        int32_t cut = range.first & rest ? (low + 1) << shift : high << shift;
        lt_node_id below = utf8_bytes(grammar, (lt_code_range){range.first, cut - 1}, lead, more, next);
        return lt_either(grammar, below,
                         utf8_bytes(grammar, (lt_code_range){cut, range.last}, lead, more, next));
    }
    if (more)
        next =
            utf8_bytes(grammar, (lt_code_range){range.first & rest, range.last & rest}, 0x80, more - 1, next);
    return lt_bytes(grammar, lead + low, lead + high, next);
}

static lt_node_id unescaped(lt_grammar *grammar, lt_code_range range, lt_node_id next) {
    static const struct {
        lt_code_range range;
        int lead, more;
    } forms[] = {{{0, 0x7f}, 0, 0},
                 {{0x80, 0x7ff}, 0xc0, 1},
                 {{0x800, 0xd7ff}, 0xe0, 2},
                 {{0xe000, 0xffff}, 0xe0, 2},
                 {{0x10000, LT_LAST_CODE_POINT}, 0xf0, 3}};
    lt_node_id any = LT_DEAD;
    for (size_t i = 0; i < LT_COUNT(forms); i++)
        any = lt_either(
            grammar, any,
            utf8_bytes(grammar, overlap(range, forms[i].range), forms[i].lead, forms[i].more, next));
    return any;
}

/* What follows the backslash, for those of the range that need one. NUL is left out: keys may not hold it. */
static lt_node_id escapes(lt_grammar *grammar, lt_code_range range, lt_node_id next) {
    static const char short_ones[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    lt_node_id any = LT_DEAD;
    for (int32_t c = LT_MAX(range.first, 1); c <= LT_MIN(range.last, '\\'); c++) {
        const char *known = strchr(short_ones, c);
        char code[16];
        if (known) {
            any = lt_either(grammar, any, lt_text(grammar, &letters[known - short_ones], 1, next));
        } else if (c < ' ') {
            snprintf(code, sizeof code, "u%04x", c);
            any = lt_either(grammar, any, lt_word(grammar, code, next));
        }
    }
    return any;
}

lt_node_id lt_character(lt_grammar *grammar, lt_code_range range, lt_spelling spelling, lt_node_id next) {
    static const lt_code_range as_they_are[][3] = {
        [LT_ESCAPED] = {{' ', '"' - 1}, {'"' + 1, '\\' - 1}, {'\\' + 1, LT_LAST_CODE_POINT}},
        [LT_BARE] = {{'\t', '\n'}, {' ', '<' - 1}, {'<' + 1, LT_LAST_CODE_POINT}}};
    lt_node_id any = spelling == LT_ESCAPED ? lt_word(grammar, "\\", escapes(grammar, range, next)) : LT_DEAD;
    for (size_t i = 0; i < LT_COUNT(*as_they_are); i++)
        any = lt_either(grammar, any, unescaped(grammar, overlap(range, as_they_are[spelling][i]), next));
    return any;
}

/* \uXXXX, without NUL, and with surrogates only in pairs. */
static lt_node_id unicode_escape(lt_grammar *grammar, lt_node_id next) {
    static const char hex[] = "0123456789abcdefABCDEF";
    lt_node_id digits[4] = {next}, not_zero = LT_DEAD;
    for (int i = 1; i < 4; i++) {
        digits[i] = lt_byte_of(grammar, hex, digits[i - 1]);
        not_zero = lt_word(grammar, "0", not_zero);
        not_zero = lt_either(grammar, not_zero, lt_byte_of(grammar, hex + 1, digits[i - 1]));
    }
    lt_node_id low =
        lt_word(grammar, "\\u", lt_byte_of(grammar, "dD", lt_byte_of(grammar, "cdefCDEF", digits[2])));
    lt_node_id pair = lt_byte_of(grammar, "89abAB", lt_byte_of(grammar, hex, lt_byte_of(grammar, hex, low)));
    lt_node_id any =
        lt_byte_of(grammar, "dD", lt_either(grammar, lt_bytes(grammar, '0', '7', digits[2]), pair));
    any = lt_either(grammar, any, lt_byte_of(grammar, "123456789abcefABCEF", digits[3]));
    return lt_word(grammar, "\\u", lt_either(grammar, any, lt_word(grammar, "0", not_zero)));
}

lt_node_id lt_any_characters(lt_grammar *grammar, lt_lengths lengths, lt_spelling spelling, lt_node_id next) {
    lt_node_id *rule = &grammar->free_characters[spelling];
    if (*rule == LT_DEAD) {
        *rule = lt_character(grammar, (lt_code_range){0, LT_LAST_CODE_POINT}, spelling, LT_RETURN);
        if (spelling == LT_ESCAPED) {
            *rule = lt_either(grammar, *rule, lt_word(grammar, "\\/", LT_RETURN));
            *rule = lt_either(grammar, *rule, unicode_escape(grammar, LT_RETURN));
        }
        lt_mark_free(grammar, *rule, LT_FREE_CHARACTER);
    }
    return lt_repeat(grammar, *rule, lengths.least, lengths.most, next);
}

static int by_text(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

/* The texts are sorted, and have their first `known` bytes in common. */
static lt_node_id branch(lt_grammar *grammar, const char **texts, size_t count, size_t known,
                         lt_node_id next) {
    size_t common = known;
    while (texts[0][common] && texts[0][common] == texts[count - 1][common])
        common++;
    lt_node_id any = LT_DEAD;
    for (size_t first = 0, end = 0; first < count && !grammar->failure.status; first = end) {
        while (end < count && texts[end][common] == texts[first][common])
            end++;
        any = lt_either(grammar, any,
                        texts[first][common] ? branch(grammar, texts + first, end - first, common, next)
                                             : next);
    }
    return lt_text(grammar, texts[0] + known, common - known, any);
}

lt_node_id lt_one_text(lt_grammar *grammar, const char **texts, size_t count, lt_node_id next) {
    if (!count)
        return LT_DEAD;
    qsort(texts, count, sizeof *texts, by_text);
    return branch(grammar, texts, count, 0, next);
}

/* Other keys. One follows the known keys for a while, then ends where none does or takes another character.
 */

typedef struct key_search {
    lt_grammar *grammar;
    lt_spelling spelling;
    lt_node_id free_rest, next;
} key_search;

/* Between tags a key keeps to the characters of identifiers, since the formats have no escapes. */
static lt_node_id key_character(const key_search *s, lt_code_range range, lt_node_id next) {
    static const lt_code_range bare[] = {{'-', '.'}, {'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    if (s->spelling == LT_ESCAPED) /* control characters would take most of the nodes */
        return lt_character(s->grammar, overlap(range, (lt_code_range){' ', LT_LAST_CODE_POINT}), LT_ESCAPED,
                            next);
    lt_node_id any = LT_DEAD;
    for (size_t i = 0; i < LT_COUNT(bare); i++)
        any = lt_either(s->grammar, any, unescaped(s->grammar, overlap(range, bare[i]), next));
    return any;
}

/* The keys are sorted, and have their first `known` bytes in common. */
static lt_node_id part_from_keys(const key_search *s, const char **keys, size_t count, size_t known) {
    lt_grammar *grammar = s->grammar;
    size_t i = count && !keys[0][known];
    lt_node_id any = i ? LT_DEAD : s->next;
    int32_t unused = 0;
    while (i < count && !grammar->failure.status) {
        const char *after = keys[i] + known;
        int32_t c = lt_take_code_point(&after);
        size_t length = (size_t)(after - keys[i]), first = i;
        while (i < count && strncmp(keys[i], keys[first], length) == 0)
            i++;
        lt_node_id along = part_from_keys(s, keys + first, i - first, length);
        any = lt_either(grammar, any, key_character(s, (lt_code_range){c, c}, along));
        any = lt_either(grammar, any, key_character(s, (lt_code_range){unused, c - 1}, s->free_rest));
        unused = c + 1;
    }
    return lt_either(grammar, any,
                     key_character(s, (lt_code_range){unused, LT_LAST_CODE_POINT}, s->free_rest));
}

lt_node_id lt_other_key(lt_grammar *grammar, const char **keys, size_t count, lt_spelling spelling,
                        lt_node_id next) {
    key_search s = {grammar, spelling, .next = next};
    s.free_rest = spelling == LT_ESCAPED
                      ? lt_any_characters(grammar, (lt_lengths){0, LT_UNBOUNDED}, spelling, next)
                      : lt_repeat(grammar, key_character(&s, (lt_code_range){0, 'z'}, LT_RETURN), 0,
                                  LT_UNBOUNDED, next);
    if (!count)
        return s.free_rest;
    for (size_t i = 0; i < count; i++)
        if (strlen(keys[i]) > MAX_KEY_BYTES)
            return LT_GRAMMAR_FAIL(grammar, LATENS_INVALID, "a property's name is longer than %d bytes",
                                   MAX_KEY_BYTES);
    qsort(keys, count, sizeof *keys, by_text);
    return part_from_keys(&s, keys, count, 0);
}

/* Markup. */

static lt_node_id special_byte(lt_grammar *grammar, lt_node_id next) {
    return lt_bytes(grammar, LT_SPECIAL_BYTE, LT_SPECIAL_BYTE, next);
}

lt_node_id lt_markup(lt_grammar *grammar, const char *markup, lt_node_id next) {
    for (size_t i = markup ? strlen(markup) : 0; i-- > 0;) {
        if (markup[i] == '~') {
            next = lt_either(grammar, next, lt_word(grammar, "\n", next));
        } else if (markup[i] == '#') {
            next = lt_repeat(grammar, lt_bytes(grammar, '0', '9', LT_RETURN), 1, 4, next);
        } else {
            next = lt_text(grammar, markup + i, 1, next);
            next = lt_either(grammar, next, special_byte(grammar, next));
        }
    }
    return next;
}

typedef struct marker_search {
    lt_grammar *grammar;
    lt_node_id otherwise;
    lt_node_id start, opened; /* with none of a marker seen, and with its '<' */
} marker_search;

static lt_node_id search_markers(const marker_search *s, lt_exits exits, size_t seen, lt_node_id here);

/* Where the next byte of one of the markers leads. */
static lt_node_id follow_marker(const marker_search *s, lt_exits exits, size_t which, size_t seen) {
    const char *marker = exits.items[which].marker, *rest = marker + seen + 1;
    if (!*rest || *rest == '<')
        return lt_markup(s->grammar, rest, exits.items[which].next);
    for (size_t i = 0; i < LT_COUNT(exits.items); i++)
        if (exits.items[i].marker && exits.items[i].marker[seen] != marker[seen])
            exits.items[i].marker = NULL;
    return search_markers(s, exits, seen + 1, lt_declare(s->grammar));
}

/* Defines `here`, where the first `seen` bytes of each marker that is not NULL have come. */
static lt_node_id search_markers(const marker_search *s, lt_exits exits, size_t seen, lt_node_id here) {
    lt_grammar *grammar = s->grammar;
    lt_node_id targets[LT_SPECIAL_BYTE + 1], any = LT_DEAD;
    for (int byte = 0; byte < LT_SPECIAL_BYTE; byte++)
        targets[byte] = byte == '<' ? s->opened : s->start;
    targets[LT_SPECIAL_BYTE] = here;
    for (size_t i = 0; seen && i < LT_COUNT(exits.items); i++) {
        const char *marker = exits.items[i].marker;
        if (marker && targets[(uint8_t)marker[seen]] == s->start)
            targets[(uint8_t)marker[seen]] = follow_marker(s, exits, i, seen);
    }
    for (int low = 0, high = 0; low <= LT_SPECIAL_BYTE; low = ++high) {
        while (high < LT_SPECIAL_BYTE && targets[high + 1] == targets[low])
            high++;
        any = lt_either(grammar, any, lt_bytes(grammar, low, high, targets[low]));
    }
    if (!seen)
        lt_mark_free(grammar, any, LT_FREE_TEXT);
    return lt_define(grammar, here, lt_either(grammar, any, s->otherwise));
}

lt_node_id lt_text_until(lt_grammar *grammar, lt_exits exits, lt_node_id otherwise) {
    marker_search s = {grammar, otherwise, lt_declare(grammar)};
    s.opened = lt_declare(grammar);
    search_markers(&s, exits, 1, s.opened);
    return search_markers(&s, exits, 0, s.start);
}
