/* Kimi K3's attention over depth. */
#include "kernels/cpu/arrays.h"
#include "kernels/cpu/operations.h"

static void mix_token(const void *shared, int t) {
    const lt_attention_residual_args *args = shared;
    int width = args->width, count = args->closed + 1;
    size_t bytes = (size_t)width * sizeof(float);
    float probs[LT_MAX_RESIDUAL_BLOCKS + 1] = {0}, *input = lt_row(args->block_input, t);
    lt_scale(input, args->query, width, 1, args->norm.weight); /* the row is free until the mix goes there */
    for (int residual_block = 0; residual_block < count; residual_block++) {
        const float *sum = lt_residual_block_sum(args, residual_block, t);
        probs[residual_block] = lt_dot(sum, input, width) * lt_inverse_rms(sum, width, args->norm.epsilon);
    }
    float total = (float)lt_exponentiate(probs, probs, count, lt_largest(probs, count), 1);
    memset(input, 0, bytes);
    for (int residual_block = 0; residual_block < count; residual_block++)
        lt_add_scaled(input, lt_residual_block_sum(args, residual_block, t), width,
                      probs[residual_block] / total);
    if (args->closes) {
        memcpy(lt_closed_sum(args, t), lt_row(args->open_sum, t), bytes);
        memset(lt_row(args->open_sum, t), 0, bytes);
    }
}

void lt_cpu_attention_residual(lt_exec exec, const lt_attention_residual_args *args) {
    lt_for_each_token(exec, args->tokens, mix_token, args);
}
