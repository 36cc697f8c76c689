#include "model/residual.h"

lt_group *lt_token_sharers(const lt_pass *pass) {
    int least = lt_target_backend(pass->limits->target)->least_sharded_tokens;
    return pass->tokens >= least ? pass->groups.tensor : NULL;
}

/* Returns whether there was a part, and so whether `norm` has been applied. */
static bool sum_parts(const lt_pass *pass, lt_exec exec, lt_norm norm, bool own_tokens) {
    const lt_activations *activations = pass->activations;
    lt_residual_status *status = pass->residual_status;
    if (!status->part.data)
        return false;
    lt_add_norm_args args = {.tokens = pass->tokens,
                             .width = pass->hidden,
                             .dtype = pass->dtype,
                             .count = 1,
                             .parts = status->part,
                             .clears_part = status->part.data == activations->part.data,
                             .replaces = status->replaces,
                             .residual = activations->residual,
                             .norm = norm,
                             .normed = activations->normed};
    lt_add_norm_over_ranks(pass->groups.tensor, pass->kernels, exec, &args, own_tokens);
    status->part = (lt_rows){0};
    status->replaces = false;
    status->is_sharded = own_tokens;
    return true;
}

void lt_complete_residual(const lt_pass *pass, lt_exec exec) {
    lt_residual_status *status = pass->residual_status;
    sum_parts(pass, exec, LT_NO_NORM, status->is_sharded);
    if (status->is_sharded)
        lt_gather_tokens(pass->groups.tensor, pass->tokens, pass->activations->residual);
    status->is_sharded = false;
}

/* A block whose input is complete already normalises in its own kernel, which may round otherwise than the
 * sum's. Whether that happens depends on the batch, so batch invariance leaves every norm to the blocks. */
static bool sum_applies(const lt_pass *pass, lt_norm norm) {
    return norm.weight && !pass->limits->target.batch_invariant;
}

lt_block_input lt_take_input(const lt_pass *pass, lt_exec exec, lt_norm norm) {
    const lt_activations *activations = pass->activations;
    lt_group *sharers = lt_token_sharers(pass);
    if (sum_applies(pass, norm) && sum_parts(pass, exec, norm, sharers)) {
        lt_gather_tokens(sharers, pass->tokens, activations->normed);
        return (lt_block_input){.rows = activations->normed};
    }
    lt_complete_residual(pass, exec);
    return (lt_block_input){.rows = activations->input, .norm = norm};
}

lt_block_input lt_take_own_input(const lt_pass *pass, lt_exec exec, lt_norm norm) {
    lt_norm fused = sum_applies(pass, norm) ? norm : LT_NO_NORM;
    bool is_normed = sum_parts(pass, exec, fused, lt_token_sharers(pass)) && fused.weight;
    lt_rows rows = is_normed ? pass->activations->normed : pass->activations->input;
    return (lt_block_input){.rows = lt_rows_at(rows, lt_own_tokens(pass).first, 0),
                            .norm = is_normed ? LT_NO_NORM : norm};
}

void lt_project_input(const lt_pass *pass, lt_exec exec, lt_norm norm, const lt_projection *projections,
                      int count) {
    lt_block_input input = lt_take_input(pass, exec, norm);
    lt_rows mixer_input = pass->activations->mixer_input;
    lt_project(pass, exec, mixer_input.stride ? mixer_input : input.rows, input.norm, projections, count);
}

void lt_project_input_once(const lt_pass *pass, lt_exec exec, lt_norm norm, const lt_projection *projections,
                           int count) {
    lt_group *sharers = lt_token_sharers(pass);
    if (!sharers || pass->activations->mixer_input.stride) {
        lt_project_input(pass, exec, norm, projections, count);
        return;
    }
    lt_block_input input = lt_take_own_input(pass, exec, norm);
    lt_project_range(pass, exec, lt_own_tokens(pass), input.rows, input.norm, projections, count);
    for (int i = 0; i < count; i++)
        if (projections[i].weight.rows)
            lt_gather_tokens(sharers, pass->tokens, projections[i].output);
}

lt_rows lt_begin_output(const lt_pass *pass) {
    if (!pass->groups.tensor)
        return pass->activations->residual;
    pass->residual_status->part = pass->activations->part;
    return pass->activations->part;
}

static void project_output(const lt_pass *pass, lt_exec exec, lt_rows input, lt_projection projection,
                           bool replaces) {
    lt_group *group = pass->groups.tensor;
    lt_rows output = group ? lt_group_outbox(group, pass->hidden, pass->dtype) : pass->activations->residual;
    pass->kernels->linear(exec, &(lt_linear_args){.tokens = pass->tokens,
                                                  .dtype = pass->dtype,
                                                  .input = input,
                                                  .count = 1,
                                                  .projections = {lt_into(projection, output)},
                                                  .accumulate = !group && !replaces,
                                                  .may_round = pass->may_round});
    if (group) {
        pass->residual_status->part = output;
        pass->residual_status->replaces = replaces;
    }
}

void lt_add_projected(const lt_pass *pass, lt_exec exec, lt_rows input, lt_projection projection) {
    project_output(pass, exec, input, projection, pass->activations->starts_from_zero);
}

void lt_replace_residual(const lt_pass *pass, lt_exec exec, lt_rows input, lt_projection projection) {
    project_output(pass, exec, input, projection, true);
}

/* The group's buffer holds rows of the hidden size, so wider ones go in pieces. */
void lt_sum_over_ranks(const lt_pass *pass, lt_exec exec, lt_rows rows) {
    int64_t piece = lt_round_up(pass->hidden, 8);
    for (int64_t column = 0; pass->groups.tensor && column < rows.stride; column += piece) {
        lt_add_norm_args args = {.tokens = pass->tokens,
                                 .width = (int)LT_MIN(piece, rows.stride - column),
                                 .dtype = pass->dtype,
                                 .count = 1,
                                 .parts = lt_rows_at(rows, 0, column),
                                 .replaces = true,
                                 .residual = lt_rows_at(rows, 0, column)};
        lt_add_norm_over_ranks(pass->groups.tensor, pass->kernels, exec, &args, false);
    }
}
