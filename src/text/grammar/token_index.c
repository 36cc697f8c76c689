#include "text/grammar/token_index.h"

#include "base/utf8.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer.h"

#include <stdlib.h>

/* A token as the grammar sees it. */
typedef struct spelled {
    uint64_t start; /* the token's first bytes as a sort key, which decides most comparisons */
    const char *piece;
    int32_t length, token; /* the length includes the byte before a special token's text */
    bool special;
} spelled;

static uint8_t byte_at(const spelled *s, int32_t at) {
    return at < s->special ? LT_SPECIAL_BYTE : (uint8_t)s->piece[at - s->special];
}

static int32_t common_bytes(const spelled *a, const spelled *b) {
    int32_t count = 0;
    while (count < LT_MIN(a->length, b->length) && byte_at(a, count) == byte_at(b, count))
        count++;
    return count;
}

static int by_bytes(const void *left, const void *right) {
    const spelled *a = left, *b = right;
    if (a->start != b->start)
        return a->start < b->start ? -1 : 1;
    int32_t at = common_bytes(a, b);
    return at < LT_MIN(a->length, b->length) ? byte_at(a, at) - byte_at(b, at) : a->length - b->length;
}

/* The token's characters if it is plain, and otherwise 0. */
static size_t plain_characters(const spelled *s) {
    size_t length = (size_t)s->length;
    if (s->special || lt_utf8_valid_prefix(s->piece, length) < length)
        return 0;
    for (size_t i = 0; i < length; i++) {
        uint8_t byte = (uint8_t)s->piece[i];
        if (byte < ' ' || byte == '"' || byte == '\\' || byte == '<')
            return 0;
    }
    size_t count = lt_utf8_count(s->piece, length);
    return count <= LT_MAX_PLAIN_CHARACTERS ? count : 0;
}

/* Lists the tokens that some grammar could allow. */
static size_t list_tokens(const lt_token_index *index, int32_t vocab, spelled *list) {
    size_t count = 0;
    for (int32_t token = 0; token < LT_MIN(vocab, lt_tokenizer_size(index->tokenizer)); token++) {
        size_t length;
        const char *piece = lt_tokenizer_piece(index->tokenizer, token, &length);
        if (!length || length >= LT_MAX_TOKEN_BYTES || memchr(piece, LT_SPECIAL_BYTE, length) ||
            lt_has_bit(index->ends, token))
            continue;
        bool special = lt_tokenizer_is_special(index->tokenizer, token);
        spelled *s = &list[count++];
        *s = (spelled){0, piece, (int32_t)length + special, token, special};
        for (int32_t at = 0; at < (int32_t)sizeof s->start; at++)
            s->start = s->start << 8 | (at < s->length ? byte_at(s, at) : 0);
    }
    return count;
}

/* Builds a trie from tokens in sorted order. */
typedef struct trie_writer {
    lt_trie *trie;
    spelled previous;
    int32_t path[LT_MAX_TOKEN_BYTES]; /* the trie nodes of the latest token */
} trie_writer;

static void close_path(trie_writer *w, int32_t depth) {
    for (; depth < w->previous.length; depth++)
        w->trie->items[w->path[depth]].end = (int32_t)w->trie->count;
}

static bool add_token(trie_writer *w, const spelled *s) {
    int32_t depth = LT_MIN(common_bytes(&w->previous, s), s->length - 1);
    close_path(w, depth);
    for (; depth < s->length; depth++) {
        w->path[depth] = (int32_t)w->trie->count;
        lt_trie_node node = {.byte = byte_at(s, depth),
                             .depth = (uint16_t)depth,
                             .token = depth == s->length - 1 ? s->token : -1};
        if (!LT_VEC_PUSH(w->trie, node))
            return false;
    }
    size_t bytes = (size_t)s->length - s->special;
    bool has_bracket = memchr(s->piece, '[', bytes) || memchr(s->piece, '{', bytes);
    for (depth = 0; depth < s->length; depth++) {
        lt_trie_node *node = &w->trie->items[w->path[depth]];
        node->longest = (uint8_t)LT_MAX(node->longest, LT_MIN(s->length, UINT8_MAX));
        node->has_bracket |= has_bracket;
    }
    w->previous = *s;
    return true;
}

static bool arrange(lt_token_index *index, spelled *list, size_t count) {
    trie_writer plain = {&index->plain}, others = {&index->others};
    qsort(list, count, sizeof *list, by_bytes);
    for (size_t i = 0; i < count; i++) {
        index->longest = LT_MAX(index->longest, list[i].length);
        size_t characters = plain_characters(&list[i]);
        if (!add_token(characters ? &plain : &others, &list[i]))
            return false;
        if (characters)
            lt_set_bit(index->plain_up_to + characters * index->words, list[i].token);
    }
    close_path(&plain, 0);
    close_path(&others, 0);
    for (size_t i = 0; i < LT_MAX_PLAIN_CHARACTERS * index->words; i++)
        index->plain_up_to[index->words + i] |= index->plain_up_to[i];
    return true;
}

latens_status lt_token_index_create(const latens_tokenizer *tokenizer, int32_t vocab, const int32_t *ends,
                                    size_t end_count, lt_token_index **index, latens_error *error) {
    size_t words = lt_bit_words(vocab);
    lt_token_index *made = malloc(sizeof *made);
    if (!made)
        return LT_FAIL_MEMORY(error);
    *made = (lt_token_index){tokenizer, words,
                             .plain_up_to = calloc((LT_MAX_PLAIN_CHARACTERS + 1) * words, sizeof(uint32_t)),
                             .ends = calloc(words, sizeof(uint32_t))};
    spelled *list = malloc((size_t)vocab * sizeof *list);
    bool done = list && made->plain_up_to && made->ends;
    for (size_t i = 0; done && i < end_count; i++)
        lt_set_bit(made->ends, ends[i]);
    done = done && arrange(made, list, list_tokens(made, vocab, list));
    free(list);
    if (!done) {
        lt_token_index_destroy(made);
        return LT_FAIL_MEMORY(error);
    }
    *index = made;
    return LATENS_OK;
}

void lt_token_index_destroy(lt_token_index *index) {
    if (!index)
        return;
    free(index->plain.items);
    free(index->others.items);
    free(index->plain_up_to);
    free(index->ends);
    free(index);
}
