/* Operations that do a little to each token's row. */
#include "kernels/cpu/arrays.h"
#include "kernels/cpu/multiply.h"

enum { TOKENS_PER_TASK = 8 };

typedef struct token_job {
    int tokens;
    void (*run)(const void *args, int token);
    const void *args;
} token_job;

static void run_tokens(const void *shared, int task, int thread) {
    (void)thread;
    const token_job *job = shared;
    for (int t = task * TOKENS_PER_TASK; t < LT_MIN((task + 1) * TOKENS_PER_TASK, job->tokens); t++)
        job->run(job->args, t);
}

void lt_for_each_token(lt_exec exec, int tokens, void (*run)(const void *args, int token), const void *args) {
    lt_cpu_run(exec.device, (int)lt_ceil_div(tokens, TOKENS_PER_TASK), run_tokens,
               &(token_job){tokens, run, args});
}

static void embed_token(const void *shared, int t) {
    const lt_embed_args *args = shared;
    int row = lt_embed_row(args, t);
    if (row < 0)
        memset(lt_row(args->output, t), 0, (size_t)args->table.columns * sizeof(float));
    else
        lt_widen_weight(lt_row(args->output, t), &args->table, row, 0, args->table.columns);
}

void lt_cpu_embed(lt_exec exec, const lt_embed_args *args) {
    lt_for_each_token(exec, args->tokens, embed_token, args);
}

static void normalize_token(const void *shared, int t) {
    const lt_rms_norm_args *args = shared;
    const float *row = lt_row(args->input, args->select ? args->select[t] : t);
    if (args->norm.weight)
        lt_normalize(lt_row(args->output, t), row, args->width, args->norm);
    else
        memcpy(lt_row(args->output, t), row, (size_t)args->width * sizeof *row);
}

void lt_cpu_rms_norm(lt_exec exec, const lt_rms_norm_args *args) {
    lt_for_each_token(exec, args->tokens, normalize_token, args);
}
