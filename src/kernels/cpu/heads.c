/* Operations on attention heads: normalising, rotating, storing, and MLA's absorbed projections. */
#include "kernels/cpu/arrays.h"
#include "kernels/cpu/multiply.h"
#include "kernels/cpu/slots.h"

enum {
    HEAD_TOKEN_BLOCK = 96, /* in a task of the absorbed projections */
    ABSORB_NARROW_TOKENS =
        2, /* a transposed weight is dequantised in either layout, so wide panels win early */
};

/* `x` is the rotated part of one head of token t. */
static void rotate(const lt_head_transform *transform, int t, float *x) {
    int64_t pairs = transform->rope_dim / 2;
    int64_t spacing = transform->rope_interleaved ? 2 : 1, partner = transform->rope_interleaved ? 1 : pairs;
    for (int64_t i = 0; i < pairs; i++) {
        const float *rotation = transform->rotations + (int64_t)t * transform->rope_dim;
        float cosine = rotation[i], sine = rotation[pairs + i], *pair = x + i * spacing;
        float a = pair[0], b = pair[partner];
        pair[0] = a * cosine - b * sine;
        pair[partner] = b * cosine + a * sine;
    }
}

static void subtract_mean(float *x, int count) {
    vec sum = {0};
    for (int i = 0; i < count; i += LANES)
        sum += vec_load_up_to(x + i, count - i);
    float mean = vec_sum(sum) / (float)count;
    for (int i = 0; i < count; i += LANES)
        vec_store_up_to(x + i, vec_load_up_to(x + i, count - i) - mean, count - i);
}

static void normalize(const lt_head_transform *transform, float *head) {
    if (transform->norm_bias)
        subtract_mean(head, transform->norm_dim);
    lt_normalize(head, head, transform->norm_dim, transform->norm);
    if (transform->norm_bias)
        lt_add_scaled(head, transform->norm_bias, transform->norm_dim, 1);
}

static void transform_row(const lt_head_transform *transform, int t, float *row) {
    for (int h = 0; h < transform->heads; h++, row += transform->head_dim) {
        if (transform->norm.weight)
            normalize(transform, row);
        rotate(transform, t, transform->rope_first ? row : row + transform->head_dim - transform->rope_dim);
    }
}

static void transform_token(const void *shared, int t) {
    const lt_transform_args *args = shared;
    transform_row(&args->transform, t, lt_row(args->rows, t));
}

void lt_cpu_transform(lt_exec exec, const lt_transform_args *args) {
    lt_for_each_token(exec, args->tokens, transform_token, args);
}

typedef struct update_job {
    const lt_cache_update_args *args;
    char *workspaces;
} update_job;

static void update_cache(const void *shared, int task, int thread) {
    const update_job *job = shared;
    const lt_cache_update_args *args = job->args;
    const lt_paged_rows *cache = &args->cache;
    float *row = lt_workspace(job->workspaces, thread).scratch;
    for (int t = task * PANEL_LANES; t < LT_MIN((task + 1) * PANEL_LANES, args->tokens); t++) {
        int32_t slot = args->slots[t];
        if (slot < 0)
            continue;
        memcpy(row, lt_row(args->input, t), (size_t)cache->width * sizeof *row);
        transform_row(&args->transform, t, row);
        lt_write_slot(cache, slot, row);
    }
}

void lt_cpu_cache_update(lt_exec exec, const lt_cache_update_args *args) {
    update_job job = {args, lt_take_workspaces(&exec)};
    lt_cpu_run(exec.device, (int)lt_ceil_div(args->tokens, PANEL_LANES), update_cache, &job);
}

/* One of the two absorbed projections. Each task has one head and a block of tokens. */
typedef struct head_job {
    const lt_up_projection *up;
    const lt_head_transform *transform; /* absorb's */
    lt_rows input, output;
    int input_dim, output_dim; /* of a head */
    int tokens, token_block;
    int lanes; /* of the panels */
    char *workspaces;
} head_job;

typedef struct head_task {
    lt_exec workspace;
    int first_token;
    int first_row; /* of the head's keys in the weight; its values follow */
    lt_panels input;
    lt_scaled_row inputs[HEAD_TOKEN_BLOCK], outputs[HEAD_TOKEN_BLOCK];
} head_task;

/* Packs the first `columns` of the task's input. */
static void begin_head_task(const head_job *job, int task, int thread, int columns, head_task *begun) {
    int head = task % job->up->heads, head_rows = job->up->nope_dim + job->up->value_dim;
    int first = task / job->up->heads * job->token_block,
        tokens = LT_MIN(job->token_block, job->tokens - first);
    begun->workspace = lt_workspace(job->workspaces, thread);
    begun->first_row = head * head_rows;
    begun->first_token = first;
    begun->input = lt_take_panels(&begun->workspace, tokens, job->lanes, columns);
    lt_list_rows(lt_rows_at(job->input, first, (int64_t)head * job->input_dim), tokens, begun->inputs);
    lt_list_rows(lt_rows_at(job->output, first, (int64_t)head * job->output_dim), tokens, begun->outputs);
    lt_pack(&begun->input, columns, begun->inputs, NULL);
}

static void run_head_tasks(lt_exec exec, head_job job, lt_task *run) {
    if (!job.tokens)
        return;
    /* The packed input gets half of a workspace. */
    int fitting =
        (int)(LT_CPU_WORKSPACE_BYTES / 2 / lt_panels_bytes(PANEL_LANES, PANEL_LANES, job.input_dim));
    job.token_block = lt_token_block(job.tokens, LT_MIN(HEAD_TOKEN_BLOCK, fitting * PANEL_LANES));
    job.workspaces = lt_take_workspaces(&exec);
    lt_cpu_run(exec.device, job.up->heads * (int)lt_ceil_div(job.tokens, job.token_block), run, &job);
}

static void absorb_head(const void *shared, int index, int thread) {
    const head_job *job = shared;
    int nope_dim = job->up->nope_dim, latent = job->up->weight.columns, rest = job->input_dim - nope_dim;
    head_task task;
    begin_head_task(job, index, thread, nope_dim, &task);
    lt_panels sums = lt_take_panels(&task.workspace, task.input.tokens, task.input.lanes, TRANSPOSED_BLOCK);
    for (int first = 0; first < latent; first += TRANSPOSED_BLOCK) {
        int columns = LT_MIN(TRANSPOSED_BLOCK, latent - first);
        lt_multiply_transposed(lt_weight_rows(&job->up->weight, task.first_row, nope_dim), first, columns,
                               &task.input, &sums, task.workspace);
        lt_unpack(&sums, columns, task.outputs, first, false);
    }
    for (int t = 0; t < sums.tokens; t++) {
        float *rope = task.outputs[t].data + latent;
        memcpy(rope, task.inputs[t].data + nope_dim, (size_t)rest * sizeof *rope);
        rotate(job->transform, task.first_token + t, rope);
    }
}

void lt_cpu_absorb(lt_exec exec, const lt_absorb_args *args) {
    int head_dim = args->transform.head_dim;
    head_job job = {.up = &args->up,
                    .transform = &args->transform,
                    .input = args->input,
                    .output = args->output,
                    .input_dim = head_dim,
                    .output_dim = args->up.weight.columns + head_dim - args->up.nope_dim,
                    .tokens = args->tokens,
                    .lanes = args->tokens > ABSORB_NARROW_TOKENS || exec.device->batch_invariant ? PANEL_LANES
                                                                                                 : 1};
    run_head_tasks(exec, job, absorb_head);
}

static void expand_head(const void *shared, int index, int thread) {
    const head_job *job = shared;
    head_task task;
    begin_head_task(job, index, thread, job->input_dim, &task);
    lt_panels sums = lt_take_panels(&task.workspace, task.input.tokens, task.input.lanes, ROW_BLOCK);
    for (int first = 0; first < job->output_dim; first += ROW_BLOCK) {
        lt_weight_part weight = {&job->up->weight, task.first_row + job->up->nope_dim + first,
                                 LT_MIN(ROW_BLOCK, job->output_dim - first)};
        lt_multiply(weight, &task.input, &sums);
        lt_unpack(&sums, weight.rows, task.outputs, first, false);
    }
}

void lt_cpu_expand_values(lt_exec exec, const lt_expand_values_args *args) {
    head_job job = {.up = &args->up,
                    .input = args->input,
                    .output = args->output,
                    .input_dim = args->up.weight.columns,
                    .output_dim = args->up.value_dim,
                    .tokens = args->tokens,
                    .lanes = lt_lanes_for(exec.device, args->tokens)};
    run_head_tasks(exec, job, expand_head);
}
