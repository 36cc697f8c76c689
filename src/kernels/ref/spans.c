/* Kimi K3's attention over depth. */
#include "kernels/ref/ref.h"

static double score(const lt_mix_spans_args *args, float *sum) {
    double dot = 0;
    for (int i = 0; i < args->width; i++)
        dot += (double)sum[i] * args->norm.weight[i] * args->query[i];
    return dot * lt_ref_inverse_rms((lt_rows){sum, LT_F32, 0}, 0, args->width, args->norm.epsilon);
}

static void mix_token(const lt_mix_spans_args *args, int t) {
    double masses[LT_MAX_SPANS + 1] = {0}, top = -INFINITY, total = 0;
    for (int span = 0; span <= args->closed; span++) {
        masses[span] = score(args, lt_span_sum(args, span, t));
        top = fmax(top, masses[span]);
    }
    for (int span = 0; span <= args->closed; span++) {
        masses[span] = exp(masses[span] - top);
        total += masses[span];
    }
    for (int i = 0; i < args->width; i++) {
        double mix = 0;
        for (int span = 0; span <= args->closed; span++)
            mix += masses[span] / total * lt_span_sum(args, span, t)[i];
        lt_ref_set(args->block_input, t, i, mix);
        if (args->closes) {
            lt_closed_sum(args, t)[i] = lt_ref_get(args->open_sum, t, i);
            lt_ref_set(args->open_sum, t, i, 0);
        }
    }
}

void lt_ref_mix_spans(lt_exec exec, const lt_mix_spans_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++)
        mix_token(args, t);
}
