/* Kimi K3's attention over depth. */
#include "kernels/ref/ref.h"

static double score(const lt_attention_residual_args *args, float *sum) {
    double dot = 0;
    for (int i = 0; i < args->width; i++)
        dot += (double)sum[i] * args->norm.weight[i] * args->query[i];
    return dot * lt_ref_inverse_rms((lt_rows){sum, LT_F32, 0}, 0, args->width, args->norm.epsilon);
}

static void mix_token(const lt_attention_residual_args *args, int t) {
    double probs[LT_MAX_RESIDUAL_BLOCKS + 1] = {0}, top = -INFINITY, total = 0;
    for (int residual_block = 0; residual_block <= args->closed; residual_block++) {
        probs[residual_block] = score(args, lt_residual_block_sum(args, residual_block, t));
        top = fmax(top, probs[residual_block]);
    }
    for (int residual_block = 0; residual_block <= args->closed; residual_block++) {
        probs[residual_block] = exp(probs[residual_block] - top);
        total += probs[residual_block];
    }
    for (int i = 0; i < args->width; i++) {
        double mix = 0;
        for (int residual_block = 0; residual_block <= args->closed; residual_block++)
            mix += probs[residual_block] / total * lt_residual_block_sum(args, residual_block, t)[i];
        lt_ref_set(args->block_input, t, i, mix);
        if (args->closes) {
            lt_closed_sum(args, t)[i] = lt_ref_get(args->open_sum, t, i);
            lt_ref_set(args->open_sum, t, i, 0);
        }
    }
}

void lt_ref_attention_residual(lt_exec exec, const lt_attention_residual_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++)
        mix_token(args, t);
}
