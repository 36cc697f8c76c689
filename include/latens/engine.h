/* The engine: loads a model and generates for many requests at once. See status.h for the conventions.
 *
 *     latens_options_create -> latens_options_set ... -> latens_engine_create
 *     latens_engine_submit ...                           from any thread
 *     latens_engine_next ... until an output has a finish reason
 *
 * An engine works on threads of its own. Several engines can live in one process. */
#ifndef LATENS_ENGINE_H
#define LATENS_ENGINE_H

#include "latens/sampling.h"
#include "latens/text.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Options. They have the names and values of the command line's flags, without the leading hyphens. */

typedef struct latens_options latens_options;

typedef struct latens_option_info {
    const char *name;
    const char *alias;         /* a short form such as "tp", or NULL */
    const char *value_name;    /* for help, such as "N"; NULL for a switch */
    const char *default_value; /* in words where it depends on the model or the device */
    const char *group;
    const char *help;
} latens_option_info;

/* Every option in turn, then NULL. */
const latens_option_info *latens_option_at(size_t index);

/* The observer, which may be NULL, is copied. It hears from these options and from engines made of them. */
latens_status latens_options_create(const latens_observer *observer, latens_options **options,
                                    latens_error *error);
void latens_options_destroy(latens_options *options);

/* Hyphens and underscores are alike in `name`. A switch takes "true" or "false", and NULL means "true".
 * LATENS_NOT_FOUND means that there is no such option. */
latens_status latens_options_set(latens_options *options, const char *name, const char *value,
                                 latens_error *error);

/* The processes that an engine with these options runs on. */
int32_t latens_options_ranks(const latens_options *options);

/* Memory plan, as rank 0 sees it. */

typedef struct latens_plan {
    size_t size;
    uint64_t device_bytes; /* the memory that the plan divides */
    uint64_t weight_bytes, workspace_bytes, cache_bytes;
    uint64_t cache_tokens; /* tokens that fit if the cache holds rows alone */
    uint64_t token_bytes;  /* the rows of one token, on the rank that keeps them */
    uint64_t state_bytes;  /* one recurrent state; 0 for a model without */
    uint64_t step_bytes; /* weights that every step reads: all but the embedding and the routed experts, and a
                            drafter's once for each draft token */
    uint64_t expert_bytes; /* one routed expert */
    int32_t max_model_len; /* prompt plus output */
    int32_t block_size;    /* tokens in a page */
    int32_t max_num_seqs, max_num_batched_tokens;
    int32_t num_speculative_tokens; /* 0 without drafting */
    int32_t attended_tokens;        /* the most that a sparse model attends to; 0 for a dense one */
    uint64_t attended_bytes;        /* the part of `token_bytes` that it reads for those alone */
    uint64_t model_weight_bytes; /* of the whole model, without a drafter; the other bytes are one rank's */
    /* A token's rows in the layers with a sliding window, and that window. `token_bytes` and `cache_tokens`
     * leave those layers out. Both are 0 for a model without. */
    uint64_t window_bytes;
    int32_t window_tokens;
    int32_t graphs; /* the most CUDA graphs that are kept, and the memory that is left for them */
    uint64_t graph_bytes;
    /* With --cpu-offload-gb: routed experts in host memory, which `weight_bytes` leaves out, and the device
     * memory that holds copies of the most used ones. */
    uint64_t offloaded_bytes, expert_cache_bytes;
} latens_plan;

/* Plans from the model's config alone. `model` is a folder or a Hub repository name. With `device_bytes` 0
 * it asks the device; otherwise the device need not be present. */
latens_status latens_plan_memory(const char *model, const latens_options *options, uint64_t device_bytes,
                                 latens_plan *plan, latens_error *error);

/* Engine. */

typedef struct latens_engine latens_engine;

/* Downloads `model` if need be, loads it and starts the engine. The options are copied. */
latens_status latens_engine_create(const char *model, const latens_options *options, latens_engine **engine,
                                   latens_error *error);

/* Drops unfinished requests, and finishes saving to the pool. No other call on the engine may be in progress.
 */
void latens_engine_destroy(latens_engine *engine);

/* An engine on several ranks needs an MPI job of that many processes. Rank 0 creates it and uses it as any
 * other. Each of the rest calls latens_engine_follow with the same model and options, which returns when rank
 * 0 has destroyed the engine or been told why it could not start. MPI lets a process do either once.
 *
 * If following fails, or the engine's health does, the process must exit, upon which the launcher ends the
 * job. */
int32_t latens_launched_rank(void); /* -1 outside an MPI job of several processes */
latens_status latens_engine_follow(const char *model, const latens_options *options, latens_error *error);

/* Replaces this process with an MPI job on this machine, whose ranks each run `command`: a program and its
 * arguments, then NULL. Returns only on failure. */
latens_status latens_launch_ranks(int32_t ranks, const char *const *command, latens_error *error);

/* The info's strings live as long as the engine. */
typedef struct latens_engine_info {
    const char *folder;     /* where the checkpoint's files are; with --tokenizer, where that one's are */
    const char *model_type; /* as in its config */
    const char *device;     /* "cpu" or "cuda" */
    const char *device_name, *dtype, *attention_backend;
    int32_t vocab_size;
    const latens_tokenizer *tokenizer; /* NULL if the checkpoint has none: outputs then carry no text */
    const latens_plan *plan;           /* of one data-parallel engine */
    int32_t data_parallel_size;
    bool caches_prefixes;
} latens_engine_info;

const latens_engine_info *latens_engine_describe(const latens_engine *engine);

/* LATENS_OK while the engine can serve, and otherwise the failure that stopped it. */
latens_status latens_engine_health(latens_engine *engine, latens_error *error);

/* Requests. */

typedef struct latens_request {
    size_t size;
    void *user; /* comes back in every output */

    const int32_t *prompt;
    size_t prompt_count;
    size_t stable_count;    /* as in latens_prompt, or 0 */
    const char *cache_salt; /* requests share cached prefixes only under the same salt; may be NULL */
    size_t cache_salt_length;

    /* 0 only reads the prompt. -1 generates up to the model's length; another value that would pass it is
     * refused. */
    int32_t max_tokens;
    int32_t min_tokens; /* tokens that would stop the request are barred until there are this many */
    bool ignore_eos;
    const int32_t *stop_token_ids;
    size_t stop_token_count;
    const char *const *stop; /* strings that end the reply */
    size_t stop_count;
    latens_reasoning reasoning; /* from latens_prompt_reasoning: stop strings do not fire in it */
    bool include_stop_str_in_output;
    bool skip_special_tokens;

    float temperature; /* 0 is greedy */
    float top_p, min_p;
    int32_t top_k; /* 0 or -1 keeps all */
    float presence_penalty, frequency_penalty, repetition_penalty;
    const latens_logit_bias *logit_bias;
    size_t logit_bias_count;
    bool has_seed;
    uint64_t seed;

    /* How many alternatives come with each token's log-probability; -1 asks for no log-probabilities. A
     * request for those of its prompt computes all of it, whatever is cached. The limit is the option
     * max-logprobs. */
    int32_t logprobs, prompt_logprobs;

    /* Or NULL. The end token then comes only when the reply is whole, so `ignore_eos` and `min_tokens` are
     * refused. `max_tokens` and stops can still cut it short. */
    const latens_constraint *constraint;

    /* How many replies; 0 is 1. They share the id and one copy of the request. Reply i has the seed + i. */
    int32_t n;

    int64_t priority; /* with the option scheduling-policy set to priority, lower goes first */
    /* The last output comes only once the pool's store has the request, for another engine to go on from. */
    bool awaits_store;

    /* With `logprobs`, these tokens stand in place of the likeliest. At most LATENS_MAX_LOGPROBS. */
    const int32_t *logprob_token_ids;
    size_t logprob_token_count;

    const int32_t *allowed_token_ids; /* unless the count is 0, no other token is generated */
    size_t allowed_token_count;
    /* The reply never has the tokens of one of these texts, with or without a space before it. */
    const char *const *bad_words;
    size_t bad_word_count;

    int32_t data_parallel_rank; /* the engine that is to serve it; -1 chooses by its prefix and the loads */

    /* The n replies are the best beams, best first, and come when the search has ended. A beam's score is the
     * sum of the model's own log-probabilities, over its length to the power `length_penalty`. The fields
     * from `temperature` to `repetition_penalty` have no effect, and other limits on the tokens are refused.
     */
    bool use_beam_search;
    float length_penalty;
} latens_request;

/* Sets the defaults, which follow the checkpoint's generation_config.json. `size` is sizeof *request. With
 * any other, the request is refused when it is submitted. */
void latens_request_init(const latens_engine *engine, latens_request *request, size_t size);

/* Says whether latens_engine_submit would accept the request. */
latens_status latens_request_check(const latens_engine *engine, const latens_request *request,
                                   latens_error *error);

/* Queues a copy of the request. The outputs of each reply arrive in order, and exactly one, the last, has a
 * finish reason. Ids are never reused. */
latens_status latens_engine_submit(latens_engine *engine, const latens_request *request, uint64_t *id,
                                   latens_error *error);

/* Queues all the requests or none. They reach the scheduler together, so an idle engine does not spend a step
 * on the first alone. `ids` is NULL or has room for `count`. */
latens_status latens_engine_submit_batch(latens_engine *engine, const latens_request *requests, size_t count,
                                         uint64_t *ids, latens_error *error);

/* The request ends soon with LATENS_FINISH_CANCELLED, unless it has ended already. */
void latens_engine_cancel(latens_engine *engine, uint64_t id);

/* Outputs. */

typedef enum latens_finish {
    LATENS_FINISH_NONE = 0,
    LATENS_FINISH_STOP = 1,
    LATENS_FINISH_LENGTH = 2,
    LATENS_FINISH_CANCELLED = 3,
    LATENS_FINISH_ERROR = 4
} latens_finish;

/* What a request has produced since its last output. */
typedef struct latens_output {
    uint64_t id;
    void *user;

    const int32_t *tokens; /* the token that stopped the request is among them, though not in the text */
    size_t token_count;
    const latens_logprobs *logprobs; /* [token_count], or NULL */
    const char *text;                /* whole characters, held back while they might begin a stop string */
    size_t text_length;
    /* In the first output only: one for each prompt token but the first. NULL unless asked for. */
    const latens_logprobs *prompt_logprobs;

    latens_finish finish;
    const char *stop_string;   /* the one that ended the request, or NULL */
    int32_t stop_token;        /* the one of stop_token_ids that ended it, or -1 */
    const latens_error *error; /* with LATENS_FINISH_ERROR */

    size_t prompt_count, cached_count, generated_count; /* totals so far */
    /* Seconds from submission until it was first scheduled, its first token, and this output. */
    double queue_seconds, first_token_seconds, seconds;
    int32_t index; /* of the reply, from 0 to n - 1 */
    /* The first token in which the prompt differs from a cached sequence, and the tokens that this has from
     * there on. The second is 0 if the prompt only repeats or extends what is cached. */
    int32_t parted_at, tokens_beyond;
    int32_t data_parallel_rank; /* the engine that serves it */
    const int32_t *text_tokens; /* [text_length]: for each byte of `text`, the token that completed it */
    /* When the request asks for more than LATENS_MAX_LOGPROBS alternatives, the entries of `logprobs` or
     * `prompt_logprobs` have none, and these have that many for each entry, likeliest first. Otherwise NULL.
     */
    const latens_alternative *alternatives, *prompt_alternatives;
} latens_output;

/* The next output of any request, or NULL after `timeout_ms`; -1 waits for ever. The caller owns it until
 * latens_output_destroy. */
latens_output *latens_engine_next(latens_engine *engine, int timeout_ms);
void latens_output_destroy(latens_output *output);

/* For event loops: a descriptor that is readable while outputs wait, and from a failure of the engine
 * until the next latens_engine_next. Do not read or close it. */
int latens_engine_output_fd(const latens_engine *engine);

/* Operation. */

typedef struct latens_stats {
    size_t size;
    uint64_t running, waiting;    /* requests now */
    uint64_t pages, pages_in_use; /* all of the cache, and what running requests hold */
    uint64_t steps, preemptions;  /* the rest are totals since the start */
    uint64_t prompt_tokens, generated_tokens;
    uint64_t prefix_queries, prefix_hits; /* tokens looked up in the prefix cache, and found */
    /* Why the others were computed: they were new, had been evicted, or had rows but no recurrent state. */
    uint64_t missed_unseen, missed_evicted, missed_no_state;
    uint64_t experts_read; /* distinct routed experts chosen, summed over layers and steps */
    /* Runs of draft tokens that were checked, the tokens in them, and those that stood, in all and by place.
     */
    uint64_t drafts, draft_tokens, draft_tokens_accepted;
    uint64_t drafts_accepted_at[16];
    /* The pool: tokens that the prefix cache lacked, and those found in host memory and in the store. */
    uint64_t pool_queries, pool_host_hits, pool_store_hits;
    uint64_t pool_host_bytes, pool_host_bytes_in_use; /* of one rank, now */
    uint64_t pool_store_bytes_read, pool_store_bytes_written, pool_store_failures;
    uint64_t pool_saves_begun, pool_saves_ended; /* to the store, which end in order, well or not */
    /* The tokens of all steps; and steps by their tokens, rounded up to 2^i. The last counts all larger ones
     * too. */
    uint64_t step_tokens, steps_by_tokens[16];
    uint64_t compute_nanoseconds; /* that the last stage's device spent on steps, from first kernel to last */
    uint64_t graph_captures;      /* of CUDA graphs */
    uint64_t longest_capture_nanoseconds; /* that a step has waited for its captures */
} latens_stats;

/* Fails only for a wrong `size`, and then leaves `stats` as it was. */
latens_status latens_engine_stats(latens_engine *engine, latens_stats *stats);

/* As latens_engine_stats, for one data-parallel engine alone. It also fails if there is no such engine. */
latens_status latens_engine_rank_stats(latens_engine *engine, int32_t data_parallel_rank,
                                       latens_stats *stats);

/* Forgets every cached prefix, but not what the pool has. Running requests go on. It has taken effect for any
 * request submitted after the call. */
void latens_engine_reset_prefix_cache(latens_engine *engine);

#ifdef __cplusplus
}
#endif
#endif
