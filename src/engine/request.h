/* One reply of a request, as its caller sees it: checked settings going in, and tokens, text and a finish
 * reason coming out. The scheduler's lt_sequence is the same reply's progress through the cache. */
#ifndef LT_ENGINE_REQUEST_H
#define LT_ENGINE_REQUEST_H

#include "checkpoint/config.h"
#include "engine/alternatives.h"
#include "scheduler/balancer.h"
#include "text/tool_calls/reasoning.h"

/* What the model and the plan say of all requests. */
typedef struct lt_request_rules {
    int32_t vocab, max_length, max_logprobs;
    int engines; /* --data-parallel-size */
    bool by_priority;
    const latens_tokenizer *tokenizer; /* or NULL */
    lt_generation_config generation;
    lt_token_index *token_index; /* NULL without a tokenizer */
} lt_request_rules;

void lt_request_defaults(const lt_request_rules *rules, latens_request *params);
latens_status lt_request_check(const lt_request_rules *rules, const latens_request *params,
                               latens_error *error);

/* An output in one allocation, with its arrays and text behind the struct. */
typedef struct lt_output {
    latens_output output;
    struct lt_output *next;
    uint64_t saves; /* a held output is released when pool_saves_ended reaches this */
} lt_output;

typedef struct lt_beam_search lt_beam_search;

/* The one copy of a latens_request that its n replies share. */
typedef struct lt_request_input {
    _Atomic int holders;
    const lt_request_rules *rules;
    latens_request settings; /* its arrays and texts are in the arena */
    lt_arena arena;
    const lt_token_filter *filter; /* or NULL */
    lt_sampling sampling;          /* its seed is that of the reply that started last */
    lt_beam_search *beams;         /* or NULL */
} lt_request_input;

/* Copies `params`, which must have passed lt_request_check. The caller is the copy's first holder. */
latens_status lt_request_input_create(const lt_request_rules *rules, const latens_request *params,
                                      lt_request_input **input, latens_error *error);
void lt_request_input_release(lt_request_input *input);

/* The most tokens that a reply gets, and whether a token ends it. */
int32_t lt_request_max_tokens(const lt_request_input *input);
bool lt_request_stops_at(const lt_request_input *input, int32_t token);

typedef struct lt_request {
    /* The engine sets these. */
    uint64_t id;
    struct lt_request *previous, *next;
    bool cancelled;
    lt_sequence *sequence;      /* NULL until the scheduler has it */
    lt_sequence *beam_sequence; /* its part in a beam search's round after the first, or NULL */

    lt_request_input *input;
    int32_t index;
    uint64_t seed;
    lt_matcher *matcher; /* or NULL */
    latens_detokenizer *detokenizer;
    lt_buffer text;                 /* not sent yet */
    lt_buffer text_tokens;          /* an int32_t for each byte of it */
    lt_reasoning_tracker reasoning; /* of that text, if there are stop strings */
    LT_VEC(latens_logprobs) scores;
    lt_alternatives score_alternatives, alternatives; /* not sent yet; see latens_output */
    LT_VEC(int32_t) reply;                            /* its tokens so far, if there is a filter */
    lt_output *last_resort;                           /* lets the request end when memory has run out */
    int32_t generated;
    double submitted, first_token;
} lt_request;

/* Creates the input's reply number `index`. `seed` is used if the request brings none. */
latens_status lt_request_create(lt_request_input *input, int32_t index, uint64_t seed, lt_request **request,
                                latens_error *error);
void lt_request_destroy(lt_request *request);

/* The request's sequence; in a beam search, that of the first round. */
lt_sequence_spec lt_request_spec(lt_request *request);

/* Adds the request to a scheduler. All replies of an input go to one engine: the caller's choice, or else the
 * balancer's for the first reply. */
latens_status lt_request_start(lt_request *request, lt_balancer *balancer, latens_error *error);

/* The data-parallel engine that has the request; 0 while none has. */
static inline int lt_request_engine(const lt_request *request) {
    return LT_MAX(request->input->settings.data_parallel_rank, 0);
}

/* Takes what a step did for the request. Returns its next output, or NULL if there is none yet. The request
 * is over when that has a finish reason. */
lt_output *lt_request_advance(lt_request *request, const lt_sequence_update *update);

/* Fills in the error of a request whose update is `not_finite`. */
void lt_fail_not_finite(latens_error *error);

/* The output that ends the request early: with this error, or as cancelled if that is NULL. */
lt_output *lt_request_abandon(lt_request *request, const latens_error *error);

#endif
