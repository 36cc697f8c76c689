/* Byte-pair encoding of one word. */
#ifndef LT_TEXT_TOKENIZER_BPE_H
#define LT_TEXT_TOKENIZER_BPE_H

#include "text/tokenizer/vocabulary.h"

typedef LT_VEC(int32_t) lt_token_list;

/* Memory that is reused from word to word. Ready when zeroed. */
typedef struct lt_bpe_scratch {
    LT_VEC(struct lt_bpe_symbol) symbols;
    LT_VEC(uint64_t) tree;
} lt_bpe_scratch;

/* Appends the tokens of a word of less than 2 GiB. False when memory runs out. */
bool lt_bpe_encode(const lt_vocabulary *vocabulary, const char *word, size_t length, lt_bpe_scratch *scratch,
                   lt_token_list *tokens);
void lt_bpe_scratch_free(lt_bpe_scratch *scratch);

#endif
