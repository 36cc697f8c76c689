/* Follows one reply through a constraint, token by token. One thread at a time. */
#ifndef LT_TEXT_GRAMMAR_MATCHER_H
#define LT_TEXT_GRAMMAR_MATCHER_H

#include "text/grammar/grammar.h"
#include "text/grammar/token_index.h"

#include <stdatomic.h>

struct latens_constraint {
    lt_grammar grammar;
    atomic_int holders; /* the caller and each matcher; latens_constraint_destroy lets go */
};

typedef struct lt_matcher lt_matcher;

/* The index must outlive it. */
latens_status lt_matcher_create(const latens_constraint *constraint, const lt_token_index *index,
                                lt_matcher **matcher, latens_error *error);
void lt_matcher_destroy(lt_matcher *matcher);

/* The 32-bit words of a mask. */
size_t lt_matcher_mask_words(const lt_matcher *matcher);

/* Writes the mask of the tokens that may come next, then of those that may follow the first guess, and so on
 * for as long as the guesses are allowed. Returns how many it wrote. A failure shows in the next
 * lt_matcher_take. */
int lt_matcher_masks(lt_matcher *matcher, const int32_t *guesses, int guess_count, uint32_t *masks);

/* Fails unless the token is allowed. */
latens_status lt_matcher_take(lt_matcher *matcher, int32_t token, latens_error *error);

#endif
