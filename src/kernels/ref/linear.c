#include "kernels/ref/ref.h"

enum { PIECE = 4096 };

double lt_ref_dot(lt_weight weight, int row, int first, lt_rows x, int token, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += (double)lt_ref_weight(weight, row, first + i) * lt_ref_get(x, token, i);
    return sum;
}

double lt_ref_inverse_rms(lt_rows rows, int row, int width, float epsilon) {
    double squares = 0;
    for (int i = 0; i < width; i++)
        squares += (double)lt_ref_get(rows, row, i) * lt_ref_get(rows, row, i);
    return 1 / sqrt(squares / width + epsilon);
}

void lt_ref_embed(lt_exec exec, const lt_embed_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++) {
        int row = lt_embed_row(args, t);
        for (int i = 0; i < args->table.columns; i++)
            lt_ref_set(args->output, t, i,
                       row < 0 ? 0
                               : lt_ref_weight(args->table, row, i) * (args->scale != 0 ? args->scale : 1));
    }
}

void lt_ref_rms_norm(lt_exec exec, const lt_rms_norm_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++) {
        int row = args->select ? args->select[t] : t;
        const float *gain = args->norm.weight;
        double scale = gain ? lt_ref_inverse_rms(args->input, row, args->width, args->norm.epsilon) : 1;
        for (int i = 0; i < args->width; i++)
            lt_ref_set(args->output, t, i, lt_ref_get(args->input, row, i) * scale * (gain ? gain[i] : 1));
    }
}

static void project(const lt_linear_args *args, const lt_projection *projection, int t) {
    lt_weight weight = projection->weight;
    const float *gain = args->norm.weight;
    double scale = gain ? lt_ref_inverse_rms(args->input, t, weight.columns, args->norm.epsilon) : 1;
    for (int row = 0; row < weight.rows; row++) {
        double sum = projection->bias ? projection->bias[row] : 0;
        for (int i = 0; i < weight.columns; i++) {
            float x = lt_ref_get(args->input, t, i);
            if (gain)
                x = lt_ref_round(x * scale * gain[i], args->dtype);
            sum += (double)lt_ref_weight(weight, row, i) * x;
        }
        if (args->accumulate)
            sum += lt_ref_get(projection->output, t, row);
        lt_ref_set(projection->output, t, row, sum);
    }
}

void lt_ref_linear(lt_exec exec, const lt_linear_args *args) {
    (void)exec;
    for (int p = 0; p < args->count; p++)
        for (int t = 0; t < args->tokens; t++)
            project(args, &args->projections[p], t);
}

static double activation(double gate, double up, float limit, lt_situ situ) {
    if (situ.gate_bound > 0)
        return situ.gate_bound * tanh(gate / situ.gate_bound) * lt_ref_sigmoid(gate) * situ.up_bound *
               tanh(up / situ.up_bound);
    if (limit > 0) { /* written so that NaN stays NaN */
        gate = gate > limit ? limit : gate;
        up = fabs(up) > limit ? copysign(limit, up) : up;
    }
    return gate * lt_ref_sigmoid(gate) * up;
}

static void add_mlp(const lt_feed_forward_args *args, const lt_mlp *mlp, int t, float share, float limit) {
    int hidden = mlp->gate.columns, width = mlp->gate.rows;
    float inner[PIECE];
    for (int first = 0; first < width; first += PIECE) {
        int count = LT_MIN(PIECE, width - first);
        for (int i = 0; i < count; i++) {
            double gate = lt_ref_dot(mlp->gate, first + i, 0, args->input, t, hidden);
            double up = lt_ref_dot(mlp->up, first + i, 0, args->input, t, hidden);
            inner[i] = lt_ref_round(activation(gate, up, limit, args->situ), args->input.dtype);
        }
        for (int row = 0; row < hidden; row++) {
            double down = lt_ref_dot(mlp->down, row, first, (lt_rows){inner, LT_F32, 0}, 0, count);
            lt_ref_set(args->output, t, row, lt_ref_get(args->output, t, row) + share * down);
        }
    }
}

void lt_ref_feed_forward(lt_exec exec, const lt_feed_forward_args *args) {
    (void)exec;
    bool read[LT_MAX_EXPERTS] = {0};
    for (int t = 0; t < args->tokens; t++) {
        if (args->shared.gate.data)
            add_mlp(args, &args->shared, t, 1, args->shared_limit);
        for (int j = t * args->chosen; j < (t + 1) * args->chosen; j++) {
            int e = args->ids[j] - args->first_expert;
            if (e < 0 || e >= args->expert_count)
                continue;
            add_mlp(args, &args->experts[e], t, args->topk_weights[j], args->expert_limit);
            if (args->experts_read && !read[e])
                ++*args->experts_read;
            read[e] = true;
        }
    }
}
