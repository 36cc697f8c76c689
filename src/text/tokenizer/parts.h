/* What a tokenizer is made of, and the readers that fill it in. Text passes through the parts in this order:
 *
 *     added tokens -> normalizer -> normalized added tokens -> splitter -> merges -> prefix and suffix */
#ifndef LT_TEXT_TOKENIZER_PARTS_H
#define LT_TEXT_TOKENIZER_PARTS_H

#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/splitter.h"

struct latens_tokenizer {
    lt_added_tokens added;
    lt_text_normalizer normalizer;
    lt_splitter splitter;
    lt_vocabulary vocabulary;
    lt_token_list prefix, suffix; /* what LATENS_ADD_SPECIAL_TOKENS puts around a text */
    LT_VEC(lt_named_token) named;
    lt_arena names;
    int32_t eos;
};

/* Each reads a file's content into an empty tokenizer. tiktoken.model takes its added tokens from the object
 * of tokenizer_config.json, which may be NULL. */
latens_status lt_read_tokenizer_json(latens_tokenizer *tokenizer, const char *text, size_t length,
                                     latens_error *error);
latens_status lt_read_tiktoken(latens_tokenizer *tokenizer, const char *text, size_t length,
                               const json_object *config, latens_error *error);

/* Reads a token as all these files write it: its text, or an object with "content" and flags. What `token`
 * holds in `special` is the default. Its text is borrowed from `entry`. */
latens_status lt_read_added_token(const json_object *entry, lt_added_token *token, latens_error *error);

/* Like `tokenizers`, this ignores token->id: a known text keeps its id, and a new one gets the next. */
latens_status lt_tokenizer_add_token(latens_tokenizer *tokenizer, lt_added_token token, latens_error *error);

/* The tokens of the config's "added_tokens_decoder", which may be absent, by rising id. */
typedef LT_VEC(lt_added_token) lt_added_token_list;
latens_status lt_read_numbered_tokens(const json_object *config, lt_added_token_list *tokens,
                                      latens_error *error);

/* Adds the config's numbered tokens, which may be missing from tokenizer.json or have other flags there. */
latens_status lt_add_numbered_tokens(latens_tokenizer *tokenizer, const json_object *config,
                                     latens_error *error);

/* Records "bos_token" and its like, and adds them and the listed special tokens unless they are added. */
latens_status lt_add_named_tokens(latens_tokenizer *tokenizer, json_object *config, latens_error *error);

#endif
