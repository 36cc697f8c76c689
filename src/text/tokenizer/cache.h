/* Remembers the tokens of the passages between added tokens, such as a conversation's turns. A passage's
 * tokens depend on nothing around it, so a known one gives the same ids wherever it stands. The least
 * recently used go first. Any number of threads may share one. */
#ifndef LT_TEXT_TOKENIZER_CACHE_H
#define LT_TEXT_TOKENIZER_CACHE_H

#include "text/tokenizer/bpe.h"

enum { LT_SALT_DIGEST_BYTES = 32 };

typedef struct lt_token_cache lt_token_cache;

/* A passage is found only under the salt that it was stored with, so timing reveals nothing of other clients'
 * text. */
typedef struct lt_passage_key {
    const char *text;
    size_t length;
    const uint8_t *salt_digest; /* [LT_SALT_DIGEST_BYTES] */
} lt_passage_key;

/* The cache holds up to `bytes` of texts and tokens. */
latens_status lt_token_cache_create(size_t bytes, lt_token_cache **cache, latens_error *error);
void lt_token_cache_destroy(lt_token_cache *cache);

/* Appends the passage's tokens. False if it is not known, or memory runs out. */
bool lt_token_cache_find(lt_token_cache *cache, lt_passage_key key, lt_token_list *tokens);

/* Does nothing if the passage is known, or does not fit. */
void lt_token_cache_put(lt_token_cache *cache, lt_passage_key key, const int32_t *tokens, size_t count);

#endif
