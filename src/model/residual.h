/* How blocks read the residual stream and add to it, on one rank or on several.
 *
 * One rank adds a block's output straight to the residual. Tensor ranks each compute a *part* of that output.
 * The next block sums the parts as it takes its input, so one collective also does that block's norm.
 *
 * In a long chunk each rank sums only its own tokens (lt_own_tokens), and the residual stays *sharded* from
 * block to block. Work that all ranks would repeat is done on those tokens, and its results are gathered. */
#ifndef LT_MODEL_RESIDUAL_H
#define LT_MODEL_RESIDUAL_H

#include "model/pass.h"

struct lt_residual_status {
    lt_rows part;  /* that has yet to be summed; absent if there is none */
    bool replaces; /* the parts' sum is to replace the residual */
    bool is_sharded;
    bool keeps_tokens;                 /* all blocks of the pass have the same */
    lt_hyper_connection_args last_mix; /* for its `may_defer` */
};

/* A block's input is norm(rows). */
typedef struct lt_block_input {
    lt_rows rows;
    lt_norm norm; /* none, if the sum over ranks has applied it */
} lt_block_input;

/* The tensor ranks, if the pass is long enough for them to share out its tokens; otherwise NULL. */
lt_group *lt_token_sharers(const lt_pass *pass);

static inline lt_token_range lt_own_tokens(const lt_pass *pass) {
    return lt_tokens_of_rank(lt_token_sharers(pass), pass->tokens);
}

/* A block with `takes_input` calls one of these first. lt_take_own_input gives the rows of lt_own_tokens. */
lt_block_input lt_take_input(const lt_pass *pass, lt_exec exec, lt_norm norm);
lt_block_input lt_take_own_input(const lt_pass *pass, lt_exec exec, lt_norm norm);

/* Makes the residual complete on every rank. */
void lt_complete_residual(const lt_pass *pass, lt_exec exec);

/* lt_project from lt_take_input. LT_PROJECT_INPUT lists the projections as LT_PROJECT does. */
void lt_project_input(const lt_pass *pass, lt_exec exec, lt_norm norm, const lt_projection *projections,
                      int count);
#define LT_PROJECT_INPUT(pass, exec, norm, ...) \
    lt_project_input(pass, exec, norm, LT_PROJECTIONS(__VA_ARGS__))

/* lt_project_input for weights that are the same on all tensor ranks. The outputs have lt_pass_rows rows. */
void lt_project_input_once(const lt_pass *pass, lt_exec exec, lt_norm norm, const lt_projection *projections,
                           int count);

/* The fp32 rows to which a block adds its output, or this rank's part of it. */
lt_rows lt_begin_output(const lt_pass *pass);

/* Makes projection * input the block's output, or this rank's part of it. */
void lt_add_projected(const lt_pass *pass, lt_exec exec, lt_rows input, lt_projection projection);

/* Like lt_add_projected, but the output takes the residual's place. */
void lt_replace_residual(const lt_pass *pass, lt_exec exec, lt_rows input, lt_projection projection);

/* Replaces fp32 `rows`, one for each of the pass's tokens, with their sum over the tensor ranks. Not for use
 * between lt_add_projected and the next block, since both use the group's outbox. */
void lt_sum_over_ranks(const lt_pass *pass, lt_exec exec, lt_rows rows);

#endif
