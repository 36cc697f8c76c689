/* A word starts as one symbol per byte. The neighbours with the lowest rank merge, the leftmost of equals
 * first, until none can.
 *
 * The next merge is the root of a tournament tree whose leaf i holds (rank, i) for symbol i and its right
 * neighbour. Unlike a heap's, its updates follow the position in the word, so a long run of one character is
 * swept from left to right within the processor's cache. */
#include "text/tokenizer/bpe.h"

#include <stdlib.h>

#define NO_MERGE UINT64_MAX

typedef struct lt_bpe_symbol {
    int32_t token;
    int32_t merged;         /* the token that it would form with the next symbol */
    int32_t previous, next; /* -1 before the first symbol, `count` after the last */
} symbol;

typedef struct merger {
    const lt_vocabulary *vocabulary;
    const char *word;
    symbol *symbols;
    int32_t count;
    uint64_t *tree; /* [2 * count]: node n has the children 2n and 2n + 1, and leaves start at `count` */
} merger;

static uint64_t rank_pair(merger *word, int32_t at) {
    symbol *left = &word->symbols[at];
    if (left->next == word->count)
        return NO_MERGE;
    const symbol *right = &word->symbols[left->next];
    if (word->vocabulary->merges) {
        const lt_merge *merge = lt_vocabulary_merge_slot(word->vocabulary, left->token, right->token);
        left->merged = merge->token;
        return merge->pair ? (uint64_t)merge->rank << 32 | (uint32_t)at : NO_MERGE;
    }
    /* Here every byte has a token, so a symbol's index is its offset in the word. */
    left->merged =
        lt_vocabulary_find(word->vocabulary, LT_PIECE_BYTES, word->word + at, (size_t)(right->next - at));
    return left->merged >= 0 ? (uint64_t)left->merged << 32 | (uint32_t)at : NO_MERGE;
}

static void set_leaf(merger *word, int32_t at, uint64_t key) {
    uint64_t *tree = word->tree;
    for (size_t node = (size_t)word->count + (size_t)at; tree[node] != key; node /= 2) {
        tree[node] = key;
        if (node == 1)
            break;
        key = LT_MIN(key, tree[node ^ 1]);
    }
}

static void split_into_bytes(merger *word, size_t length) {
    const lt_vocabulary *vocabulary = word->vocabulary;
    bool after_unknown = false;
    for (size_t i = 0; i < length; i++) {
        int32_t token = vocabulary->byte_tokens[(uint8_t)word->word[i]], at = word->count;
        bool unknown = token < 0;
        if (unknown && !(after_unknown && vocabulary->fuse_unknown))
            token = vocabulary->unknown_token;
        after_unknown = unknown;
        if (token >= 0)
            word->symbols[word->count++] = (symbol){.token = token, .previous = at - 1, .next = at + 1};
    }
}

static void merge_all(merger *word) {
    uint64_t *tree = word->tree;
    size_t count = (size_t)word->count;
    for (size_t at = 0; at < count; at++)
        tree[count + at] = rank_pair(word, (int32_t)at);
    for (size_t node = count - 1; node >= 1; node--)
        tree[node] = LT_MIN(tree[2 * node], tree[2 * node + 1]);

    while (tree[1] != NO_MERGE) {
        int32_t at = (int32_t)(uint32_t)tree[1];
        symbol *left = &word->symbols[at];
        int32_t absorbed = left->next;
        left->token = left->merged;
        left->next = word->symbols[absorbed].next;
        if (left->next < word->count)
            word->symbols[left->next].previous = at;
        /* The winner's leaf is set last: until then the other two updates stop where they meet its path. */
        set_leaf(word, absorbed, NO_MERGE);
        if (left->previous >= 0)
            set_leaf(word, left->previous, rank_pair(word, left->previous));
        set_leaf(word, at, rank_pair(word, at));
    }
}

bool lt_bpe_encode(const lt_vocabulary *vocabulary, const char *word, size_t length, lt_bpe_scratch *scratch,
                   lt_token_list *tokens) {
    int32_t whole =
        vocabulary->whole_words ? lt_vocabulary_find(vocabulary, LT_PIECE_BYTES, word, length) : -1;
    if (whole >= 0)
        return LT_VEC_PUSH(tokens, whole);
    if (!LT_VEC_RESERVE(&scratch->symbols, length) || !LT_VEC_RESERVE(&scratch->tree, 2 * length))
        return false;
    merger state = {vocabulary, word, scratch->symbols.items, 0, scratch->tree.items};
    split_into_bytes(&state, length);
    if (state.count > 1)
        merge_all(&state);
    for (int32_t at = 0; at < state.count; at = state.symbols[at].next)
        if (!LT_VEC_PUSH(tokens, state.symbols[at].token))
            return false;
    return true;
}

void lt_bpe_scratch_free(lt_bpe_scratch *scratch) {
    free(scratch->symbols.items);
    free(scratch->tree.items);
}
