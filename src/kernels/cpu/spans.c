/* Kimi K3's attention over depth. */
#include "kernels/cpu/arrays.h"
#include "kernels/cpu/operations.h"

static void mix_token(const void *shared, int t) {
    const lt_mix_spans_args *args = shared;
    int width = args->width, count = args->closed + 1;
    size_t bytes = (size_t)width * sizeof(float);
    float masses[LT_MAX_SPANS + 1] = {0}, *input = lt_row(args->block_input, t);
    lt_scale(input, args->query, width, 1, args->norm.weight); /* the row is free until the mix goes there */
    for (int span = 0; span < count; span++) {
        const float *sum = lt_span_sum(args, span, t);
        masses[span] = lt_dot(sum, input, width) * lt_inverse_rms(sum, width, args->norm.epsilon);
    }
    float total = (float)lt_exponentiate(masses, masses, count, lt_largest(masses, count), 1);
    memset(input, 0, bytes);
    for (int span = 0; span < count; span++)
        lt_add_scaled(input, lt_span_sum(args, span, t), width, masses[span] / total);
    if (args->closes) {
        memcpy(lt_closed_sum(args, t), lt_row(args->open_sum, t), bytes);
        memset(lt_row(args->open_sum, t), 0, bytes);
    }
}

void lt_cpu_mix_spans(lt_exec exec, const lt_mix_spans_args *args) {
    lt_for_each_token(exec, args->tokens, mix_token, args);
}
