#include "text/grammar/terminals.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct code_range {
    int32_t first, last;
} code_range;

static code_range overlap(code_range a, code_range b) {
    return (code_range){LT_MAX(a.first, b.first), LT_MIN(a.last, b.last)};
}

/* A byte that is `lead` plus the highest bits of a value in the range, then `more` of six bits each. */
static lt_node_id utf8_bytes(lt_grammar *grammar, code_range range, int lead, int more, lt_node_id next) {
    int32_t shift = 6 * more, rest = (1 << shift) - 1;
    if (range.first > range.last)
        return LT_DEAD;
    int32_t low = range.first >> shift, high = range.last >> shift;
    if (low < high && ((range.first & rest) || (range.last & rest) != rest)) {
        int32_t cut = range.first & rest ? (low + 1) << shift : high << shift;
        lt_node_id below = utf8_bytes(grammar, (code_range){range.first, cut - 1}, lead, more, next);
        return lt_either(grammar, below,
                         utf8_bytes(grammar, (code_range){cut, range.last}, lead, more, next));
    }
    if (more)
        next = utf8_bytes(grammar, (code_range){range.first & rest, range.last & rest}, 0x80, more - 1, next);
    return lt_bytes(grammar, lead + low, lead + high, next);
}

static lt_node_id unescaped(lt_grammar *grammar, code_range range, lt_node_id next) {
    static const struct {
        code_range range;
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

/* What follows the backslash, for the characters in the range that need one. NUL is left out, since keys may
 * not hold it. */
static lt_node_id escapes(lt_grammar *grammar, code_range range, lt_node_id next) {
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

static lt_node_id character(lt_grammar *grammar, code_range range, lt_spelling spelling) {
    static const code_range as_they_are[] = {
        {' ', '"' - 1}, {'"' + 1, '\\' - 1}, {'\\' + 1, LT_LAST_CODE_POINT}};
    if (spelling == LT_BARE)
        return unescaped(grammar, overlap(range, (code_range){1, LT_LAST_CODE_POINT}), LT_RETURN);
    lt_node_id any = lt_word(grammar, "\\", escapes(grammar, range, LT_RETURN));
    for (size_t i = 0; i < LT_COUNT(as_they_are); i++)
        any = lt_either(grammar, any, unescaped(grammar, overlap(range, as_they_are[i]), LT_RETURN));
    return any;
}

lt_node_id lt_character_rule(lt_grammar *grammar, const int32_t *bounds, size_t count, lt_spelling spelling) {
    int32_t *key = malloc((count + 2) * sizeof *key);
    if (!key)
        return LT_GRAMMAR_FAIL_MEMORY(grammar);
    key[0] = LT_KEY_CHARACTERS;
    key[1] = (int32_t)spelling;
    memcpy(key + 2, bounds, count * sizeof *key);
    int32_t number = lt_shared_rule(grammar, key, count + 2);
    free(key);
    if (number < 0 || grammar->shared_rules.items[number] != LT_UNBUILT)
        return number < 0 ? LT_DEAD : grammar->shared_rules.items[number];
    lt_node_id any = count == 2 ? character(grammar, (code_range){bounds[0], bounds[1]}, spelling) : LT_DEAD;
    for (size_t i = 0; count > 2 && i < count; i += 2)
        any = lt_either(grammar, any, lt_character_rule(grammar, bounds + i, 2, spelling));
    return grammar->shared_rules.items[number] = any;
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
    int32_t number = lt_shared_rule(grammar, (const int32_t[]){LT_KEY_FREE_CHARACTER, (int32_t)spelling}, 2);
    if (number < 0)
        return LT_DEAD;
    if (grammar->shared_rules.items[number] == LT_UNBUILT) {
        lt_node_id rule = character(grammar, (code_range){0, LT_LAST_CODE_POINT}, spelling);
        if (spelling == LT_ESCAPED) {
            rule = lt_either(grammar, rule, lt_word(grammar, "\\/", LT_RETURN));
            rule = lt_either(grammar, rule, unicode_escape(grammar, LT_RETURN));
        }
        lt_mark_free(grammar, rule, LT_FREE_CHARACTER);
        grammar->shared_rules.items[number] = rule;
    }
    return lt_repeat(grammar, grammar->shared_rules.items[number], lengths.least, lengths.most, next);
}

static int by_text(const void *left, const void *right) {
    const lt_text_choice *a = left, *b = right;
    int order = strcmp(a->text, b->text);
    return order ? order : a->next - b->next;
}

/* A trie of nodes for sorted choices that share their first `known` bytes. */
static lt_node_id branch(lt_grammar *grammar, const lt_text_choice *choices, size_t count, size_t known) {
    size_t common = known;
    while (choices[0].text[common] && choices[0].text[common] == choices[count - 1].text[common])
        common++;
    lt_node_id any = LT_DEAD;
    for (size_t first = 0, end = 0; first < count && !grammar->failure.status; first = end) {
        while (end < count && choices[end].text[common] == choices[first].text[common])
            end++;
        any = lt_either(grammar, any,
                        choices[first].text[common] ? branch(grammar, choices + first, end - first, common)
                                                    : choices[first].next);
    }
    return lt_text(grammar, choices[0].text + known, common - known, any);
}

lt_node_id lt_one_text(lt_grammar *grammar, lt_text_choice *choices, size_t count) {
    if (!count)
        return LT_DEAD;
    qsort(choices, count, sizeof *choices, by_text);
    return branch(grammar, choices, count, 0);
}

/* Markup. */

static lt_node_id special_byte(lt_grammar *grammar, lt_node_id next) {
    return lt_bytes(grammar, LT_SPECIAL_BYTE, LT_SPECIAL_BYTE, next);
}

/* The length of the marker token whose last byte is at `index`, or 0. */
static size_t token_ending_at(const lt_grammar *grammar, const char *markup, size_t index) {
    const latens_marker_token *token =
        lt_last_marker_token(&grammar->marker_tokens, (lt_slice){markup, markup + index + 1});
    return token ? strlen(token->text) : 0;
}

bool lt_has_marker_token(const lt_grammar *grammar, const char *markup) {
    for (size_t i = 0; markup[i]; i++)
        if (token_ending_at(grammar, markup, i))
            return true;
    return false;
}

lt_node_id lt_markup(lt_grammar *grammar, const char *markup, lt_node_id next) {
    for (size_t i = markup ? strlen(markup) : 0; i-- > 0;) {
        size_t length = token_ending_at(grammar, markup, i);
        if (length) {
            next = special_byte(grammar, lt_text(grammar, markup + i, 1, next));
            i -= length - 1;
            next = special_byte(grammar, lt_text(grammar, markup + i, length - 1, next));
        } else if (markup[i] == '~') {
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
    lt_node_id start, opened; /* the nodes before any marker, and after a marker's '<' */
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
        if (marker && targets[(uint8_t)marker[seen]] == (marker[seen] == LT_MARK ? here : s->start))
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

/* The marker, which may be NULL, with the marks of its tokens up to where follow_marker leaves it to
 * lt_markup. */
static const char *with_marks(lt_grammar *grammar, const char *marker, lt_buffer *marked) {
    size_t searched = marker ? 1 + strcspn(marker + 1, "<") : 0;
    for (size_t i = 0; marker && marker[i]; i++) {
        if (i < searched && token_ending_at(grammar, marker, i))
            lt_buffer_append(marked, &(char){LT_MARK}, 1);
        lt_buffer_append(marked, marker + i, 1);
    }
    if (marked->failed)
        (void)LT_GRAMMAR_FAIL_MEMORY(grammar);
    return marked->failed ? NULL : marked->data;
}

lt_node_id lt_text_until(lt_grammar *grammar, lt_exits exits, lt_node_id otherwise) {
    lt_buffer marked[LT_COUNT(exits.items)] = {0};
    for (size_t i = 0; i < LT_COUNT(exits.items); i++)
        exits.items[i].marker = with_marks(grammar, exits.items[i].marker, &marked[i]);
    marker_search s = {grammar, otherwise, lt_declare(grammar)};
    s.opened = lt_declare(grammar);
    search_markers(&s, exits, 1, s.opened);
    lt_node_id first = search_markers(&s, exits, 0, s.start);
    for (size_t i = 0; i < LT_COUNT(marked); i++)
        lt_buffer_free(&marked[i]);
    return first;
}
