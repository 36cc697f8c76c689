/* A job is a request as its caller sees it: checked settings going in, and tokens, text and a finish reason
 * coming out. The scheduler's lt_request is the same request's progress through the cache. */
#ifndef LT_ENGINE_JOB_H
#define LT_ENGINE_JOB_H

#include "checkpoint/config.h"
#include "engine/scheduler.h"

/* What the model and the plan say of all requests. */
typedef struct lt_job_rules {
    int32_t vocab, max_length;
    const latens_tokenizer *tokenizer; /* or NULL */
    lt_generation_config generation;
    lt_token_index *token_index; /* made for the first constrained request */
} lt_job_rules;

void lt_request_defaults(const lt_job_rules *rules, latens_request *request);
latens_status lt_request_check(const lt_job_rules *rules, const latens_request *request, latens_error *error);

/* One allocation, with the arrays and the text behind it. */
typedef struct lt_output {
    latens_output output;
    struct lt_output *next;
    uint64_t saves; /* if it is held: pool_saves_ended at which it may go */
} lt_output;

typedef struct lt_job {
    /* The engine's. */
    uint64_t id;
    struct lt_job *previous, *next;
    bool cancelled;
    lt_request *request; /* NULL until the scheduler has it */

    lt_request_spec spec; /* for the scheduler */

    const lt_job_rules *rules;
    latens_request settings; /* with our own copies of the stop tokens and strings */
    lt_arena arena, prompt_arena;
    latens_detokenizer *detokenizer;
    lt_buffer text; /* not sent yet */
    LT_VEC(latens_logprobs) scores;
    lt_output *last_resort; /* lets the job end when memory has run out */
    int32_t generated;
    double submitted, first_token;
} lt_job;

/* `request` has passed lt_request_check. `seed` is for a request that brings none. */
latens_status lt_job_create(const lt_job_rules *rules, const latens_request *request, uint64_t seed,
                            lt_job **job, latens_error *error);
void lt_job_destroy(lt_job *job);

/* Gives `spec` to the scheduler. */
latens_status lt_job_start(lt_job *job, lt_scheduler *scheduler, latens_error *error);

/* Takes what a step did for the job. Returns its next output, or NULL if there is none yet. The job is over
 * when that has a finish reason. */
lt_output *lt_job_advance(lt_job *job, const lt_request_update *update);

/* The output that ends the job early: with this error, or as cancelled if that is NULL. */
lt_output *lt_job_abandon(lt_job *job, const latens_error *error);

#endif
