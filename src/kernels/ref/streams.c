/* HY V4's residual streams and its gate on attention. */
#include "kernels/ref/ref.h"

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

static void mix_token(const lt_mix_streams_args *args, int t) {
    const lt_stream_mixer *mixer = &args->mixer;
    int count = args->count, width = args->width;
    float *streams = lt_row(args->streams, t), *output = lt_row(args->block_output, t);
    float *write = args->write_gains + (int64_t)t * count;
    for (int i = 0; i < count * width; i++)
        streams[i] = args->first ? output[i % width] : streams[i] + write[i / width] * output[i % width];
    memset(output, 0, (size_t)width * sizeof *output);

    double scale = lt_ref_inverse_rms(args->streams, t, count * width, mixer->norm_epsilon),
           read[LT_MAX_STREAMS] = {0};
    for (int row = 0; row < mixer->weight.rows; row++) {
        double mix = scale * lt_ref_dot(mixer->weight, row, 0, args->streams, t, count * width);
        double gate = lt_ref_sigmoid(mix * mixer->gains[row / count] + mixer->bias[row]);
        if (row < count)
            read[row] = gate + mixer->floor;
        else
            write[row - count] = (float)(mixer->magnitude * gate + mixer->floor);
    }
    for (int i = 0; i < width; i++) {
        double sum = 0;
        for (int s = 0; s < count; s++)
            sum += read[s] * streams[s * width + i];
        lt_ref_set(args->block_input, t, i, sum);
    }
}

void lt_ref_mix_streams(lt_exec exec, const lt_mix_streams_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++)
        mix_token(args, t);
}
