#include "text/tokenizer/added_tokens.h"

#include "base/util.h"

#include <stdlib.h>
#include <utf8proc.h>

typedef struct lt_added_token_node {
    uint32_t child, sibling, token;
    char byte;
} node;

/* The child of `parent` (0 for the root) along `byte`. */
static uint32_t step(const lt_trie *trie, uint32_t parent, char byte) {
    if (!parent)
        return trie->roots[(uint8_t)byte];
    uint32_t at = trie->nodes.items[parent - 1].child;
    while (at && trie->nodes.items[at - 1].byte != byte)
        at = trie->nodes.items[at - 1].sibling;
    return at;
}

/* The node of a text that is not empty, valid until the next call. NULL when memory runs out. */
static node *insert(lt_trie *trie, const char *text, size_t length) {
    if (!length || !LT_VEC_RESERVE(&trie->nodes, trie->nodes.count + length))
        return NULL;
    trie->has_other_starts |= (uint8_t)*text < 0x80 && *text != '<' && *text != '[';
    uint32_t at = 0;
    for (size_t i = 0; i < length; i++) {
        uint32_t next = step(trie, at, text[i]);
        if (!next) {
            uint32_t *first = at ? &trie->nodes.items[at - 1].child : &trie->roots[(uint8_t)text[i]];
            trie->nodes.items[trie->nodes.count++] = (node){.sibling = *first, .byte = text[i]};
            next = *first = (uint32_t)trie->nodes.count;
        }
        at = next;
    }
    return &trie->nodes.items[at - 1];
}

bool lt_added_tokens_put(lt_added_tokens *added, const lt_added_token *token) {
    lt_added_token copy = *token;
    copy.text = lt_arena_strndup(&added->texts, token->text, token->length);
    node *leaf = insert(&added->by_text, token->text, token->length);
    if (!copy.text || !leaf)
        return false;
    if (leaf->token)
        added->tokens.items[leaf->token - 1] = copy;
    else if (LT_VEC_PUSH(&added->tokens, copy))
        leaf->token = (uint32_t)added->tokens.count;
    return leaf->token != 0;
}

bool lt_added_tokens_finish(lt_added_tokens *added, const lt_text_normalizer *normalizer) {
    lt_normalized form = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < added->tokens.count; i++) {
        const lt_added_token *token = &added->tokens.items[i];
        if (!token->normalized)
            continue;
        node *leaf = lt_normalize(normalizer, token->text, token->length, &form)
                         ? insert(&added->by_normalized_text, form.text, form.length)
                         : NULL;
        ok = leaf != NULL;
        if (ok && !leaf->token)
            leaf->token = (uint32_t)i + 1;
    }
    lt_normalized_free(&form);
    return ok;
}

const lt_added_token *lt_added_tokens_find(const lt_added_tokens *added, const char *text, size_t length) {
    uint32_t at = 0;
    for (size_t i = 0; i < length && (at || !i); i++)
        at = step(&added->by_text, at, text[i]);
    uint32_t token = at ? added->by_text.nodes.items[at - 1].token : 0;
    return token ? &added->tokens.items[token - 1] : NULL;
}

void lt_added_tokens_free(lt_added_tokens *added) {
    free(added->tokens.items);
    free(added->by_text.nodes.items);
    free(added->by_normalized_text.nodes.items);
    lt_arena_free(&added->texts);
}

static int32_t character_at(const lt_added_search *search, size_t at, size_t *bytes) {
    int32_t code;
    *bytes = (size_t)utf8proc_iterate((const uint8_t *)search->text + at,
                                      (utf8proc_ssize_t)(search->length - at), &code);
    return code;
}

static int32_t character_before(const lt_added_search *search, size_t at, size_t *bytes) {
    do
        at--;
    while ((search->text[at] & 0xc0) == 0x80);
    return character_at(search, at, bytes);
}

static bool is_space(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

/* Unicode's \w: what is alphabetic (with the enclosed Latin letters), marks, digits, connectors, joiners. */
static bool is_word(int32_t code) {
    static const int32_t others[][2] = {
        {0x200c, 0x200d}, {0x24b6, 0x24e9}, {0x1f130, 0x1f149}, {0x1f150, 0x1f169}, {0x1f170, 0x1f189}};
    for (size_t i = 0; i < LT_COUNT(others); i++)
        if (code >= others[i][0] && code <= others[i][1])
            return true;
    utf8proc_category_t category = utf8proc_category(code);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC;
}

static bool touches_word(const lt_added_search *search, lt_span span) {
    size_t bytes;
    return (span.start > 0 && is_word(character_before(search, span.start, &bytes))) ||
           (span.end < search->length && is_word(character_at(search, span.end, &bytes)));
}

/* The longest token that starts at `at` and may be taken there. */
static const lt_added_token *longest_at(lt_added_search *search, const lt_trie *trie, size_t *end) {
    while (search->plain_count &&
           (search->plain->end <= search->at || search->plain->start == search->plain->end))
        search->plain++, search->plain_count--;
    size_t control_limit = search->plain_count ? search->plain->start : SIZE_MAX;
    const lt_added_token *longest = NULL;
    uint32_t at = 0;
    for (size_t i = search->at; i < search->length && (at = step(trie, at, search->text[i])); i++) {
        uint32_t number = trie->nodes.items[at - 1].token;
        const lt_added_token *token = number ? &search->added->tokens.items[number - 1] : NULL;
        if (token && token->normalized == search->normalized &&
            (!(token->control || search->all_are_controls) || i < control_limit)) {
            longest = token;
            *end = i + 1;
        }
    }
    return longest;
}

static void strip(const lt_added_search *search, const lt_added_token *token, lt_span *span) {
    size_t bytes;
    while (token->lstrip && span->start > search->taken &&
           is_space(character_before(search, span->start, &bytes)))
        span->start -= bytes;
    if (token->rstrip) /* whatever an earlier token took beyond this one is white space */
        span->end = LT_MAX(span->end, search->taken);
    while (token->rstrip && span->end < search->length && is_space(character_at(search, span->end, &bytes)))
        span->end += bytes;
}

/* The first place from `at` on whose byte starts a token, or the end. */
static size_t skip_to_start(const lt_trie *trie, const uint8_t *text, size_t at, size_t length) {
    const uint32_t *roots = trie->roots;
    const uint64_t ones = 0x0101010101010101u;
    for (uint64_t word; !trie->has_other_starts && at + sizeof word <= length; at += sizeof word) {
        memcpy(&word, text + at, sizeof word);
        if ((word | ((word ^ ones * '<') - ones) | ((word ^ ones * '[') - ones)) & ones << 7)
            break;
    }
    while (at + 4 <= length &&
           !(roots[text[at]] | roots[text[at + 1]] | roots[text[at + 2]] | roots[text[at + 3]]))
        at += 4;
    while (at < length && !roots[text[at]])
        at++;
    return at;
}

const lt_added_token *lt_added_search_next(lt_added_search *search, lt_span *span) {
    const lt_trie *trie = search->normalized ? &search->added->by_normalized_text : &search->added->by_text;
    while (trie->nodes.count && (search->at = skip_to_start(trie, (const uint8_t *)search->text, search->at,
                                                            search->length)) < search->length) {
        const lt_added_token *token = longest_at(search, trie, &span->end);
        if (!token) {
            search->at++;
            continue;
        }
        span->start = search->at;
        search->at = span->end;
        if (token->single_word && touches_word(search, *span))
            continue;
        strip(search, token, span);
        search->taken = span->end;
        return token;
    }
    return NULL;
}
