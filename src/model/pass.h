/* What blocks, and drafters, are given of a forward pass, and the operations that they share. */
#ifndef LT_MODEL_PASS_H
#define LT_MODEL_PASS_H

#include "model/batch.h"
#include "model/cache_view.h"
#include "model/trace.h"

typedef struct lt_expert_exchange lt_expert_exchange;
typedef struct lt_residual_status lt_residual_status;

/* What a rank runs models with. */
typedef struct lt_runtime {
    const lt_kernels *kernels;
    lt_groups groups;
    uint64_t *experts_read;       /* on the device, as in lt_feed_forward_args */
    const lt_trace *trace;        /* for the target's passes, or NULL */
    lt_expert_exchange *exchange; /* NULL without data parallelism */
} lt_runtime;

/* The arrays that last from block to block. Each has a row for each token. */
typedef struct lt_activations {
    int tokens; /* that there is room for */
    /* fp32. With a plain residual stream both are that stream. Otherwise they hold one block's input and
     * output, and the lt_residual_kind keeps the rest in `residual_state`. Hyper-connections have their
     * input, like their streams, in the activation type. */
    lt_rows input, residual;
    void *residual_state;
    bool starts_from_zero; /* `residual` is zero as a block begins */
    /* For model/residual.h, and absent on one rank: a part of a block's output, which is fp32 and zero
     * between blocks, and the normalised residual in the activation type. */
    lt_rows part, normed;
    lt_rows mixer_input; /* in the activation type; absent unless the spec gives it a width */
    float *rotations;    /* [tables][tokens][rope_dim] */
    lt_selection selection;
    /* For DeepSeek-V4.1, in the activation type: the latest source's row and then its key, both before their
     * rotation; and the rows of this rank's tables, for one Engram layer after the other. */
    lt_rows shared_rows, engram_rows;

    /* Inputs, which the caller sets. For a drafter: token t follows the one whose hidden vector is in row
     * previous_rows[t] of `previous`, or t if that is NULL. */
    lt_rows previous;
    const int32_t *previous_rows;
    bool keeps_selection; /* sparse layers attend to the selection of the pass before, and run no indexer */
    bool selects_all; /* no context is longer than lt_model_dense_length, so sparse layers attend densely */
} lt_activations;

typedef struct lt_pass {
    const lt_kernels *kernels;
    lt_groups groups;
    uint64_t *experts_read;
    lt_expert_exchange *exchange;
    const lt_attention_limits *limits;
    lt_dtype dtype; /* of activations */
    bool may_round; /* as in lt_linear_args; false in true fp32 */
    int tokens;     /* fewer than the batch's, once those that no sample needs have been dropped */
    int hidden;     /* the width of the residual */

    /* The remaining fields are set only for blocks. */
    const lt_batch *batch;
    const lt_cache_view *caches;
    const lt_activations *activations;
    lt_residual_status *residual_status;
    bool caches_only;                    /* the block only has to write its caches */
    const lt_next_weights *next_weights; /* for this block's last kernel to prefetch; or NULL */
    const lt_block_trace *trace;         /* the block's, or NULL */
} lt_pass;

lt_pass lt_pass_of(const lt_model *model, const lt_runtime *runtime, int tokens);

/* The rows of an array whose tokens the tensor ranks may gather; and the most of those in any pass. */
static inline int lt_pass_rows(const lt_pass *pass) {
    return lt_padded_tokens(pass->tokens, pass->groups.tensor ? pass->groups.tensor->size : 1);
}

static inline int lt_most_pass_rows(const lt_model *model) {
    return lt_padded_tokens(model->settings.max_tokens, model->settings.layout.tensor);
}

/* The pass as attention sees it, with the slots, the page tables and the back end of a registry's entry. */
lt_attention_step lt_pass_attention(const lt_pass *pass, int entry);

/* Queues a copy of `count` elements of 4 bytes for each token into an array of a trace. */
static inline void lt_trace_copy(const lt_pass *pass, lt_exec exec, void *to, const void *from,
                                 int64_t count) {
    exec.device->ops->copy(exec.device, to, from, (size_t)(pass->tokens * count) * 4);
}

/* Copies the pass's selection to its trace, if it has one. */
void lt_trace_selection(const lt_pass *pass, lt_exec exec);

static inline float *lt_pass_rotations(const lt_pass *pass, int table, int rope_dim) {
    return pass->activations->rotations + (int64_t)table * pass->activations->tokens * rope_dim;
}

/* What a block that mixes tokens projects, after its norm if it has one. */
static inline lt_rows lt_mixer_input(const lt_pass *pass) {
    return pass->activations->mixer_input.stride ? pass->activations->mixer_input : pass->activations->input;
}

static inline lt_exec lt_followed_by(lt_exec exec, const lt_next_weights *next) {
    exec.next_weights = next;
    return exec;
}

static inline lt_projection lt_into(lt_projection projection, lt_rows output) {
    projection.output = output;
    return projection;
}

static inline lt_projection lt_only_if(bool wanted, lt_projection projection) {
    return wanted ? projection : (lt_projection){.bias = NULL};
}

/* LT_PROJECT(pass, exec, input, norm, lt_into(a, x), lt_into(b, y)) is x = a * norm(input), and y likewise.
 * Projections of no rows are left out. */
#define LT_PROJECT(pass, exec, input, norm, ...) \
    lt_project(pass, exec, input, norm, LT_PROJECTIONS(__VA_ARGS__))
#define LT_PROJECTIONS(...)               \
    (const lt_projection[]){__VA_ARGS__}, \
        (int)(sizeof((const lt_projection[]){__VA_ARGS__}) / sizeof(lt_projection))
#define LT_NO_NORM ((lt_norm){0})
void lt_project(const lt_pass *pass, lt_exec exec, lt_rows input, lt_norm norm,
                const lt_projection *projections, int count);

/* lt_project for some of the pass's tokens. `input` starts at the first of them, and the outputs at token 0.
 */
void lt_project_range(const lt_pass *pass, lt_exec exec, lt_token_range range, lt_rows input, lt_norm norm,
                      const lt_projection *projections, int count);

/* lt_project, and cache updates that do not depend on it, which a device may do in the same launch. */
void lt_project_and_update(const lt_pass *pass, lt_exec exec, lt_rows input, lt_norm norm,
                           const lt_projection *projections, int count, const lt_cache_update_args *updates,
                           int update_count);

/* Likewise with a call of `compress`. */
void lt_project_and_compress(const lt_pass *pass, lt_exec exec, lt_rows input, lt_norm norm,
                             const lt_projection *projections, int count, const lt_compress_args *compress);

/* sum += weight * input, on this rank alone. */
void lt_accumulate(const lt_pass *pass, lt_exec exec, lt_rows input, lt_weight weight, lt_rows sum);

/* output = weight * input for `count` rows, where tensor rank r has the weight's rows from r * part on; the
 * last ranks may have fewer than `part`, or none. `output` has room for a part from every rank. */
void lt_project_gathered(const lt_pass *pass, lt_exec exec, int count, lt_rows input, lt_weight weight,
                         int part, lt_rows output);

/* The scratch that lt_project_gathered takes beside the matmul's. */
static inline size_t lt_gathered_scratch(int ranks, int count, int part, lt_dtype dtype) {
    return ranks > 1 ? (size_t)(1 + ranks) * lt_rows_bytes(count, part, dtype) : 0;
}

/* `rows` are fp32, one for each of the pass's tokens. */
void lt_clear_rows(const lt_pass *pass, lt_exec exec, lt_rows rows);

#endif
