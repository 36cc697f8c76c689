/* Follows one reply through a constraint, token by token. One thread at a time. */
#ifndef LT_TEXT_GRAMMAR_MATCHER_H
#define LT_TEXT_GRAMMAR_MATCHER_H

#include "text/grammar/grammar.h"
#include "text/grammar/token_index.h"

#include <stdatomic.h>

struct latens_constraint {
    lt_grammar grammar;
    bool only_limits_reasoning; /* the reply may end anywhere, or go on after an end token */

    /* Once a reply has had `thinking_budget` tokens in the nodes of its reasoning, `think_close` is forced.
     */
    int32_t thinking_budget; /* LT_UNBOUNDED for none */
    lt_node_id reasoning_first, reasoning_end;
    char think_close[LATENS_MAX_TAG_BYTES];

    atomic_int holders; /* reference count: the caller and each matcher */
};

typedef struct lt_matcher lt_matcher;

/* The token index must outlive the matcher. */
latens_status lt_matcher_create(const latens_constraint *constraint, const lt_token_index *index,
                                lt_matcher **matcher, latens_error *error);
void lt_matcher_destroy(lt_matcher *matcher);

/* The matcher's constraint, which all replies of a request share. */
const latens_constraint *lt_matcher_constraint(const lt_matcher *matcher);

/* The length of a mask, in 32-bit words. */
size_t lt_matcher_mask_words(const lt_matcher *matcher);

/* Writes the mask of the tokens that may come next, then of those that may follow the first draft token, and
 * so on for as long as the draft tokens are allowed. Returns how many it wrote. A failure shows in the next
 * lt_matcher_take. */
int lt_matcher_masks(lt_matcher *matcher, const int32_t *drafts, int draft_count, uint32_t *masks);

/* Fails unless the token is allowed. */
latens_status lt_matcher_take(lt_matcher *matcher, int32_t token, latens_error *error);

/* Implementations of the latens_ functions of the same names, which check the arguments. */
latens_status lt_constraint_create(const latens_demands *demands, const latens_prompt *prompt,
                                   const latens_reply_format *format, latens_constraint **constraint,
                                   latens_error *error);
void lt_constraint_destroy(latens_constraint *constraint);

#endif
