/* Projections: the input is packed once, and each task multiplies a block of rows by a block of tokens. */
#include "kernels/cpu/arrays.h"
#include "kernels/cpu/multiply.h"

typedef struct linear_job {
    const lt_linear_args *args;
    char *workspaces;
    lt_panels input;
    int token_block, token_blocks, row_block;
} linear_job;

static void pack_input(const void *shared, int task, int thread) {
    (void)thread;
    const linear_job *job = shared;
    const lt_linear_args *args = job->args;
    int first = task * PANEL_LANES, columns = args->projections[0].weight.columns;
    lt_panels part = lt_panels_part(&job->input, first, PANEL_LANES);
    lt_scaled_row rows[PANEL_LANES];
    lt_list_rows(lt_rows_at(args->input, first, 0), part.tokens, rows);
    for (int t = 0; args->norm.weight && t < part.tokens; t++)
        rows[t].scale = lt_inverse_rms(rows[t].data, columns, args->norm.epsilon);
    lt_pack(&part, columns, rows, args->norm.weight);
    lt_round_input(&part, &args->projections[0].weight);
}

static int row_blocks(const linear_job *job, const lt_projection *projection) {
    return (int)lt_ceil_div(projection->weight.rows, job->row_block);
}

/* Neighbouring tasks share their weights, which then come from memory once. */
static void project(const void *shared, int task, int thread) {
    const linear_job *job = shared;
    const lt_projection *projection = job->args->projections;
    int block = task / job->token_blocks;
    for (; block >= row_blocks(job, projection); projection++)
        block -= row_blocks(job, projection);
    int first_row = block * job->row_block, first_token = task % job->token_blocks * job->token_block;

    lt_exec workspace = lt_workspace(job->workspaces, thread);
    lt_weight_part weight = lt_weight_rows(&projection->weight, first_row, job->row_block);
    lt_panels input = lt_panels_part(&job->input, first_token, job->token_block);
    lt_panels sums = lt_take_panels(&workspace, input.tokens, input.lanes, weight.rows);
    lt_multiply(weight, &input, &sums);

    lt_scaled_row outputs[LT_CPU_TOKEN_BLOCK];
    lt_list_rows(lt_rows_at(projection->output, first_token, 0), sums.tokens, outputs);
    lt_unpack(&sums, weight.rows, outputs, first_row, job->args->accumulate);
    for (int t = 0; projection->bias && t < sums.tokens; t++)
        lt_add_scaled(outputs[t].data + first_row, projection->bias + first_row, weight.rows, 1);
}

/* A rounding suits one type of weight. */
static lt_input_bits input_bits(const lt_linear_args *args) {
    for (int p = 1; p < args->count; p++)
        if (args->projections[p].weight.dtype != args->projections[0].weight.dtype)
            return LT_EXACT_INPUT;
    return args->may_round ? LT_16_BIT_INPUT : LT_EXACT_INPUT;
}

void lt_cpu_linear(lt_exec exec, const lt_linear_args *args) {
    if (!args->tokens || !args->count)
        return;
    linear_job job = {.args = args, .workspaces = lt_take_workspaces(&exec)};
    job.input = lt_take_input(&exec, args->tokens, &args->projections[0].weight, input_bits(args));
    lt_cpu_run(exec.device, (int)lt_ceil_div(args->tokens, PANEL_LANES), pack_input, &job);

    job.token_block = lt_token_block(args->tokens, LT_CPU_TOKEN_BLOCK);
    job.token_blocks = (int)lt_ceil_div(args->tokens, job.token_block);
    int64_t rows = 0;
    for (int p = 0; p < args->count; p++)
        rows += args->projections[p].weight.rows;
    job.row_block =
        lt_rows_per_task(exec.device, rows * job.token_blocks, &args->projections[0].weight, args->tokens);
    int tasks = 0;
    for (int p = 0; p < args->count; p++)
        tasks += row_blocks(&job, &args->projections[p]) * job.token_blocks;
    lt_cpu_run(exec.device, tasks, project, &job);
}
