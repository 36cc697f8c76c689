/* Routed experts that data-parallel engines share out. In such a layer, the same rank of every engine gathers
 * the tokens of all, runs its experts on them, and hands each engine the sum for its own.
 *
 * Engines do not run the same passes: one may be idle, or draft less than another. So they agree as they go.
 * A *run* is a row of expert layers that a pass goes through with the same tokens. Each engine announces its
 * next run, or the end of its step, and all go through the earliest that was announced; those that did not
 * ask for it bring no tokens. Nothing is padded. */
#ifndef LT_MODEL_EXPERT_EXCHANGE_H
#define LT_MODEL_EXPERT_EXCHANGE_H

#include "model/pass.h"

/* One layer's experts on this rank. All layers of an engine have the same shape. */
typedef struct lt_spread_experts {
    lt_feed_forward_args args;     /* without tokens, and without shared experts */
    lt_offloaded_layer *offloaded; /* or NULL */
    int input_width, output_width;
    lt_dtype dtype;      /* of the input */
    int rows;            /* the most tokens that are gathered at once */
    int ordered_engines; /* all engines if their parts must be added in order, for batch invariance; else 0 */
} lt_spread_experts;

/* The `rows` for a model with these settings. */
int lt_exchange_rows(const lt_model_settings *settings);

/* The scratch that a call takes, beside that of the feed_forward kernel for `rows` tokens. */
size_t lt_exchange_scratch(const lt_spread_experts *experts);

/* The models are the target and its drafter's, and must outlive the exchange, as must `runtime`. Create it
 * once they are loaded. NULL if memory ran out. */
lt_expert_exchange *lt_expert_exchange_create(const lt_runtime *runtime, const lt_model *const *models,
                                              int model_count);
void lt_expert_exchange_destroy(lt_expert_exchange *exchange);

typedef struct lt_expert_call {
    const lt_spread_experts *experts;
    lt_exec exec;
    lt_feed_forward_args own; /* only its tokens, input, ids, top-k weights and output count */
} lt_expert_call;

/* own.output += this tensor rank's part of the routed experts, as all engines compute it. */
void lt_exchange_experts(lt_expert_exchange *exchange, const lt_expert_call *call);

/* The routed part of a block's `args`: through the exchange if the block's experts are spread, or else here.
 */
void lt_run_routed_experts(const struct lt_block *block, const lt_pass *pass, lt_exec exec,
                           lt_feed_forward_args args);

/* Ends the engine's step: serves the other engines until they have ended theirs. `exec` has all scratch. */
void lt_exchange_finish(lt_expert_exchange *exchange, lt_exec exec);

/* A graph cannot hold a call, which depends on the other engines' steps. So while one is captured, `divert`
 * gets the calls instead, to make them later between the graph's pieces. NULL ends that. */
typedef void lt_expert_call_handler(void *user, const lt_expert_call *call);
void lt_exchange_divert(lt_expert_exchange *exchange, lt_expert_call_handler *divert, void *user);

#endif
