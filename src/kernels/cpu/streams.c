/* HY V4's residual streams and its gate on attention. */
#include "kernels/cpu/arrays.h"
#include "kernels/cpu/multiply.h"

static void gate_token(const void *shared, int t) {
    const lt_gate_heads_args *args = shared;
    int dim = args->head_dim;
    for (int64_t h = 0; h < args->heads; h++) {
        float *head = lt_rows_at(args->rows, t, h * dim).data;
        if (args->sinks)
            lt_scale(head, head, dim, lt_sigmoid(args->lse[(int64_t)t * args->heads + h] - args->sinks[h]),
                     NULL);
        for (int i = 0; args->gates.data && i < dim; i += LANES) {
            vec gate = vec_sigmoid(vec_load_up_to(lt_rows_at(args->gates, t, h * dim + i).data, dim - i));
            vec_store_up_to(head + i, vec_load_up_to(head + i, dim - i) * gate, dim - i);
        }
    }
}

void lt_cpu_gate_heads(lt_exec exec, const lt_gate_heads_args *args) {
    lt_for_each_token(exec, args->tokens, gate_token, args);
}

static float *stream_at(const lt_mix_streams_args *args, int t, int stream) {
    return lt_rows_at(args->streams, t, (int64_t)stream * args->width).data;
}

static void write_streams(const lt_mix_streams_args *args, int t, const float *write_gains) {
    float *output = lt_row(args->block_output, t);
    size_t bytes = (size_t)args->width * sizeof *output;
    for (int s = 0; s < args->count; s++)
        if (args->first)
            memcpy(stream_at(args, t, s), output, bytes);
        else
            lt_add_scaled(stream_at(args, t, s), output, args->width, write_gains[s]);
    memset(output, 0, bytes);
}

static void mix_token(const void *shared, int t) {
    const lt_mix_streams_args *args = shared;
    const lt_stream_mixer *mixer = &args->mixer;
    float *write_gains = args->write_gains + (int64_t)t * args->count, *input = lt_row(args->block_input, t);
    write_streams(args, t, write_gains);

    float mixes[2 * LT_MAX_STREAMS], *streams = stream_at(args, t, 0);
    lt_multiply(lt_weight_rows(&mixer->weight, 0, mixer->weight.rows),
                &(lt_panels){streams, .tokens = 1, .lanes = 1}, &(lt_panels){mixes, .tokens = 1, .lanes = 1});
    float scale = lt_inverse_rms(streams, args->count * args->width, mixer->norm_epsilon);
    memset(input, 0, (size_t)args->width * sizeof *input);
    for (int row = 0; row < mixer->weight.rows; row++) {
        bool reads = row < args->count;
        float gate = lt_sigmoid(mixes[row] * scale * mixer->gains[!reads] + mixer->bias[row]);
        if (reads)
            lt_add_scaled(input, stream_at(args, t, row), args->width, gate + mixer->floor);
        else
            write_gains[row - args->count] = mixer->magnitude * gate + mixer->floor;
    }
}

void lt_cpu_mix_streams(lt_exec exec, const lt_mix_streams_args *args) {
    lt_for_each_token(exec, args->tokens, mix_token, args);
}
