/* A vocabulary, arranged for finding the tokens that a grammar allows.
 *
 * Most tokens are *plain*: a few whole characters, none of which is a control character, a quote, a backslash
 * or '<'. Inside a string they are all alike but for their length, so their masks are made in advance, and
 * only the few others need to be tried. */
#ifndef LT_TEXT_GRAMMAR_TOKEN_INDEX_H
#define LT_TEXT_GRAMMAR_TOKEN_INDEX_H

#include "base/containers.h"
#include "latens/text.h"

enum { LT_MAX_PLAIN_CHARACTERS = 32, LT_MAX_TOKEN_BYTES = 1024 };

/* Tokens with the same text are siblings. */
typedef struct lt_trie_node {
    uint8_t byte;
    uint8_t longest;          /* bytes of the longest token here or below; UINT8_MAX stands for any more */
    uint16_t depth : 15;      /* the depth of the node's parent */
    uint16_t has_bracket : 1; /* a token here or below has '[' or '{' */
    int32_t token;            /* the token that ends here, or -1 */
    int32_t end;              /* the first node after its descendants */
} lt_trie_node;

typedef LT_VEC(lt_trie_node) lt_trie; /* in preorder, without the root */

typedef struct lt_token_index {
    const latens_tokenizer *tokenizer;
    size_t words;    /* 32-bit words in a mask */
    int32_t longest; /* bytes of the longest token */
    lt_trie plain, others;
    uint32_t *plain_up_to; /* [LT_MAX_PLAIN_CHARACTERS + 1][words], by characters */
    uint32_t *ends;        /* [words]: the tokens that end a reply, which are in neither trie */
} lt_token_index;

/* For a model of `vocab` tokens. Immutable once made. The tokenizer must outlive it. */
latens_status lt_token_index_create(const latens_tokenizer *tokenizer, int32_t vocab, const int32_t *ends,
                                    size_t end_count, lt_token_index **index, latens_error *error);
void lt_token_index_destroy(lt_token_index *index);

#endif
