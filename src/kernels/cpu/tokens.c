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
        lt_dequantize_weight(lt_row(args->output, t), &args->table, row, 0, args->table.columns);
    if (args->scale != 0)
        lt_scale(lt_row(args->output, t), lt_row(args->output, t), args->table.columns, args->scale, NULL);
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

static void add_norm_token(const void *shared, int t) {
    enum { PIECE = 512 };
    const lt_add_norm_args *args = shared;
    float *residual = lt_row(args->residual, t);
    for (int first = 0; first < args->width; first += PIECE) {
        int count = LT_MIN(PIECE, args->width - first);
        float sums[PIECE] = {0};
        for (int p = 0; p < args->count; p++) {
            float *part = (float *)((char *)lt_row(args->parts, t) + p * args->part_bytes) + first;
            lt_add_scaled(sums, part, count, 1);
            if (args->clears_part && p == 0)
                memset(part, 0, (size_t)count * sizeof *part);
        }
        if (args->replaces)
            memcpy(residual + first, sums, (size_t)count * sizeof *sums);
        else
            lt_add_scaled(residual + first, sums, count, 1);
    }
    if (args->norm.weight)
        lt_normalize(lt_row(args->normed, t), residual, args->width, args->norm);
}

void lt_cpu_add_norm(lt_exec exec, const lt_add_norm_args *args) {
    lt_for_each_token(exec, args->tokens, add_norm_token, args);
}
