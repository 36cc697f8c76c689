/* A request's `allowed_token_ids` and `bad_words`, as masks. Immutable once made. */
#ifndef LT_SAMPLING_TOKEN_FILTER_H
#define LT_SAMPLING_TOKEN_FILTER_H

#include "base/containers.h"
#include "latens/engine.h"

typedef struct lt_bad_word {
    const int32_t *tokens; /* the last token is barred once the others have come */
    size_t count;
} lt_bad_word;

typedef struct lt_token_filter {
    size_t mask_words;
    uint32_t *allowed;  /* [mask_words]; without the bad words of one token */
    lt_bad_word *words; /* the longer ones */
    size_t word_count;
} lt_token_filter;

/* `params` has been checked. The filter lives in the arena, and is NULL if the request asks for none. */
latens_status lt_token_filter_create(const latens_request *params, const latens_tokenizer *tokenizer,
                                     int32_t vocab, lt_arena *arena, const lt_token_filter **filter,
                                     latens_error *error);

/* Clears the barred tokens in 1 + `draft_count` masks: those after the reply so far, then those after its
 * first draft token too, and so on. */
void lt_token_filter_apply(const lt_token_filter *filter, const int32_t *reply, size_t reply_count,
                           const int32_t *drafts, size_t draft_count, uint32_t *masks);

bool lt_token_filter_allows(const lt_token_filter *filter, const int32_t *reply, size_t reply_count,
                            int32_t token);

#endif
