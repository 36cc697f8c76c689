/* Added tokens: those that are found by their text before the rest is split and merged. */
#ifndef LT_TEXT_TOKENIZER_ADDED_TOKENS_H
#define LT_TEXT_TOKENIZER_ADDED_TOKENS_H

#include "text/tokenizer/normalizer.h"

typedef struct lt_added_token {
    const char *text;
    size_t length;
    int32_t id;
    bool special;        /* decoding can skip it */
    bool control;        /* the token stays plain text where the caller asks; true of all special tokens */
    bool normalized;     /* matched in the normalised text, after the others */
    bool single_word;    /* not matched next to a letter, digit or underscore */
    bool lstrip, rstrip; /* takes in the white space on that side */
} lt_added_token;

/* Nodes and tokens are numbered from 1, and 0 is none. */
typedef struct lt_trie {
    uint32_t roots[256];
    bool has_other_starts; /* some text starts with an ASCII character other than < and [ */
    LT_VEC(struct lt_added_token_node) nodes;
} lt_trie;

/* Ready when zeroed. */
typedef struct lt_added_tokens {
    LT_VEC(lt_added_token) tokens;
    lt_trie by_text;            /* all tokens */
    lt_trie by_normalized_text; /* the normalized ones */
    lt_arena texts;
} lt_added_tokens;

/* Copies the token and its text, which is not empty. It replaces any token with the same text. */
bool lt_added_tokens_put(lt_added_tokens *added, const lt_added_token *token);

/* Called once, after the last token is put. Like lt_added_tokens_put, false when memory runs out. */
bool lt_added_tokens_finish(lt_added_tokens *added, const lt_text_normalizer *normalizer);

const lt_added_token *lt_added_tokens_find(const lt_added_tokens *added, const char *text, size_t length);
void lt_added_tokens_free(lt_added_tokens *added);

/* A pass over one text. Leave the last two fields zero. */
typedef struct lt_added_search {
    const lt_added_tokens *added;
    bool normalized; /* which kind of token to look for */
    const char *text;
    size_t length;
    const lt_span *plain; /* sorted; no control token may overlap them */
    size_t plain_count;
    bool all_are_controls;
    size_t at, taken; /* where to look next, and where the last token's span ended */
} lt_added_search;

/* The next token, the longest of those that start first, or NULL. Its span includes what it strips. */
const lt_added_token *lt_added_search_next(lt_added_search *search, lt_span *span);

#endif
