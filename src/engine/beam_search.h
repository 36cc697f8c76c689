/* Beam search, over ordinary sequences. In each round, every live beam is a sequence of the prompt and the
 * beam's tokens, which generates one token for the sake of its alternatives. The prefix cache has all but its
 * last token. Reply i of the request runs beam i, and in the end gives out the i-th best. */
#ifndef LT_ENGINE_BEAM_SEARCH_H
#define LT_ENGINE_BEAM_SEARCH_H

#include "engine/request.h"

/* Returns NULL when memory runs out. */
lt_beam_search *lt_beam_search_create(lt_request_input *input);
void lt_beam_search_destroy(lt_beam_search *search);

/* Where the search keeps its reply number `index`, which is NULL before that exists and once it is gone. */
lt_request **lt_beam_search_reply(lt_beam_search *search, int32_t index);

/* Takes the update of a reply's sequence. The last one of a round starts the next, or else returns true: the
 * search has ended. */
bool lt_beam_search_take(lt_beam_search *search, lt_request *reply, const lt_sequence_update *update,
                         lt_scheduler *scheduler);

/* Once the search has ended, the reply's next output. */
lt_output *lt_beam_search_next_output(lt_beam_search *search, lt_request *reply);

#endif
