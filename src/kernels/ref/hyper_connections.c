/* Hyper-connections, and HY V4's gate on attention. */
#include "kernels/ref/ref.h"
#include "kernels/streams.h"

void lt_ref_gate_heads(lt_exec exec, const lt_gate_heads_args *args) {
    (void)exec;
    for (int64_t t = 0; t < args->tokens; t++)
        for (int64_t h = 0; h < args->heads; h++) {
            double kept =
                args->sinks ? lt_ref_sigmoid((double)args->lse[t * args->heads + h] - args->sinks[h]) : 1;
            for (int64_t i = h * args->head_dim; i < (h + 1) * args->head_dim; i++) {
                double gate = args->gates.data ? lt_ref_sigmoid(lt_ref_get(args->gates, t, i)) : 1;
                lt_ref_set(args->rows, t, i, lt_ref_get(args->rows, t, i) * kept * gate);
            }
        }
}

static void write_streams(const lt_hyper_connection_args *args, int t, const float *gains) {
    int count = args->count, width = args->width;
    float *output = lt_row(args->block_output, t);
    for (int i = 0; i < width; i++) {
        float before[LT_MAX_STREAMS] = {0};
        for (int s = 0; s < count && !args->first; s++)
            before[s] = (float)lt_ref_get(args->streams, t, s * width + i);
        for (int s = 0; s < count; s++)
            lt_ref_set(args->streams, t, s * width + i,
                       lt_updated_element(args, gains, output[i], before, s));
        output[i] = 0;
    }
}

static void mix_token(const lt_hyper_connection_args *args, int t) {
    const lt_hyper_connection *mixer = &args->mixer;
    int count = args->count, width = args->width, rows = mixer->weight.rows;
    float *write = args->write_gains + (int64_t)t * lt_write_gain_count(count, mixer->sinkhorn_iterations);
    if (args->written)
        memset(lt_row(args->block_output, t), 0, (size_t)width * sizeof(float));
    else
        write_streams(args, t, write);

    double scale = lt_ref_inverse_rms(args->streams, t, count * width, mixer->norm_epsilon);
    float read[LT_MAX_STREAMS] = {0};
    for (int row = 0; row < rows; row++) {
        double mix = scale * lt_ref_dot(mixer->weight, row, 0, args->streams, t, count * width);
        *(row < count ? &read[row] : &write[row - count]) = lt_stream_gain(mixer, count, row, (float)mix);
    }
    for (int step = 0; step < 2 * mixer->sinkhorn_iterations && rows > 2 * count; step++)
        for (int line = 0; line < count; line++)
            lt_sinkhorn_step(write + count, count, mixer->floor, step, line);
    for (int s = 0; s < count && args->later_read_gains; s++)
        args->later_read_gains[(int64_t)t * count + s] = read[s];
    for (int i = 0; i < width; i++) {
        double sum = 0;
        for (int s = 0; s < count; s++)
            sum += (double)lt_read_gain(args, t, s, read[s]) * lt_ref_get(args->streams, t, s * width + i);
        lt_ref_set(args->block_input, t, i, sum);
    }
}

void lt_ref_hyper_connection(lt_exec exec, const lt_hyper_connection_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++)
        mix_token(args, t);
}
