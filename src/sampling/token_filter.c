#include "sampling/token_filter.h"

#include "base/util.h"
#include "text/tokenizer.h"

#include <stdlib.h>

static void clear_bit(uint32_t *mask, int32_t token) {
    mask[token >> 5] &= ~(1u << (token & 31));
}

/* A spelling that has a token beyond the model's vocabulary can never come. */
static latens_status add_spelling(lt_token_filter *filter, const latens_tokenizer *tokenizer, int32_t vocab,
                                  const char *text, lt_arena *arena, latens_error *error) {
    lt_encoding word;
    LT_TRY(lt_tokenizer_encode(tokenizer, text, strlen(text), &(lt_encode_options){0}, &word, error));
    int32_t *tokens = lt_arena_alloc(arena, word.count, sizeof *tokens);
    if (tokens && word.count && word.tokens[word.count - 1] < vocab) {
        memcpy(tokens, word.tokens, word.count * sizeof *tokens);
        if (word.count == 1)
            clear_bit(filter->allowed, *tokens);
        else
            filter->words[filter->word_count++] = (lt_bad_word){.tokens = tokens, .count = word.count};
    }
    free(word.tokens);
    return tokens ? LATENS_OK : LT_FAIL_MEMORY(error);
}

static latens_status add_word(lt_token_filter *filter, const latens_tokenizer *tokenizer, int32_t vocab,
                              const char *word, lt_arena *arena, latens_error *error) {
    lt_buffer spaced = {0};
    lt_buffer_printf(&spaced, " %s", word + strspn(word, " "));
    latens_status status = spaced.failed ? LT_FAIL_MEMORY(error) : LATENS_OK;
    for (int skipped = 0; status == LATENS_OK && skipped < 2; skipped++)
        status = add_spelling(filter, tokenizer, vocab, spaced.data + skipped, arena, error);
    lt_buffer_free(&spaced);
    return status;
}

latens_status lt_token_filter_create(const latens_request *params, const latens_tokenizer *tokenizer,
                                     int32_t vocab, lt_arena *arena, const lt_token_filter **filter,
                                     latens_error *error) {
    *filter = NULL;
    if (!params->allowed_token_count && !params->bad_word_count)
        return LATENS_OK;
    lt_token_filter *made = lt_arena_alloc(arena, 1, sizeof *made);
    uint32_t *allowed = lt_arena_alloc(arena, lt_bit_words(vocab), sizeof *allowed);
    lt_bad_word *words = lt_arena_alloc(arena, 2 * params->bad_word_count, sizeof *words);
    if (!made || !allowed || !words)
        return LT_FAIL_MEMORY(error);
    *made = (lt_token_filter){.mask_words = lt_bit_words(vocab), .allowed = allowed, .words = words};
    if (!params->allowed_token_count)
        memset(allowed, 0xff, made->mask_words * sizeof *allowed);
    for (size_t i = 0; i < params->allowed_token_count; i++)
        lt_set_bit(allowed, params->allowed_token_ids[i]);
    for (size_t i = 0; i < params->bad_word_count; i++)
        LT_TRY(add_word(made, tokenizer, vocab, params->bad_words[i], arena, error));
    *filter = made;
    return LATENS_OK;
}

/* Whether the reply, and then the draft tokens, end with all of the word but its last token. */
static bool is_next(const lt_bad_word *word, const int32_t *reply, size_t reply_count, const int32_t *drafts,
                    size_t draft_count) {
    size_t length = reply_count + draft_count;
    for (size_t back = 1; back < word->count; back++) {
        if (back > length)
            return false;
        size_t at = length - back;
        if ((back > draft_count ? reply[at] : drafts[at - reply_count]) !=
            word->tokens[word->count - 1 - back])
            return false;
    }
    return true;
}

void lt_token_filter_apply(const lt_token_filter *filter, const int32_t *reply, size_t reply_count,
                           const int32_t *drafts, size_t draft_count, uint32_t *masks) {
    for (size_t drafted = 0; drafted <= draft_count; drafted++, masks += filter->mask_words) {
        for (size_t i = 0; i < filter->mask_words; i++)
            masks[i] &= filter->allowed[i];
        for (const lt_bad_word *word = filter->words; word < filter->words + filter->word_count; word++)
            if (is_next(word, reply, reply_count, drafts, drafted))
                clear_bit(masks, word->tokens[word->count - 1]);
    }
}

bool lt_token_filter_allows(const lt_token_filter *filter, const int32_t *reply, size_t reply_count,
                            int32_t token) {
    for (const lt_bad_word *word = filter->words; word < filter->words + filter->word_count; word++)
        if (word->tokens[word->count - 1] == token && is_next(word, reply, reply_count, NULL, 0))
            return false;
    return lt_has_bit(filter->allowed, token);
}
