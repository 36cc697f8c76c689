/* Hyper-connections, and HY V4's gate on attention. */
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

static float *stream_at(const lt_hyper_connection_args *args, int t, int stream) {
    return lt_rows_at(args->streams, t, (int64_t)stream * args->width).data;
}

static void mix_streams(const lt_hyper_connection_args *args, int t, const float *c) {
    for (int i = 0, count = args->count; i < args->width; i += LANES) {
        vec before[LT_MAX_STREAMS];
        for (int from = 0; from < count; from++)
            before[from] = vec_load_up_to(stream_at(args, t, from) + i, args->width - i);
        for (int to = 0; to < count; to++) {
            vec sum = vec_splat(0);
            for (int from = 0; from < count; from++)
                sum += before[from] * c[from * count + to];
            vec_store_up_to(stream_at(args, t, to) + i, sum, args->width - i);
        }
    }
}

static void write_streams(const lt_hyper_connection_args *args, int t, const float *write_gains) {
    float *output = lt_row(args->block_output, t);
    size_t bytes = (size_t)args->width * sizeof *output;
    if (args->mixer.sinkhorn_iterations && !args->first && !args->written)
        mix_streams(args, t, write_gains + args->count);
    for (int s = 0; s < args->count && !args->written; s++)
        if (args->first)
            memcpy(stream_at(args, t, s), output, bytes);
        else
            lt_add_scaled(stream_at(args, t, s), output, args->width, write_gains[s]);
    memset(output, 0, bytes);
}

static void mix_token(const void *shared, int t) {
    const lt_hyper_connection_args *args = shared;
    const lt_hyper_connection *mixer = &args->mixer;
    int count = args->count, rows = mixer->weight.rows;
    float *write_gains =
        args->write_gains + (int64_t)t * lt_write_gain_count(count, mixer->sinkhorn_iterations);
    write_streams(args, t, write_gains);

    float mixes[LT_MAX_MIXES], *streams = stream_at(args, t, 0), *input = lt_row(args->block_input, t);
    if (rows)
        lt_multiply(lt_weight_rows(&mixer->weight, 0, rows), &(lt_panels){streams, .tokens = 1, .lanes = 1},
                    &(lt_panels){mixes, .tokens = 1, .lanes = 1});
    float scale = lt_inverse_rms(streams, count * args->width, mixer->norm_epsilon);
    memset(input, 0, (size_t)args->width * sizeof *input);
    for (int s = 0; s < count; s++) {
        float own = rows ? lt_stream_gain(mixer, count, s, mixes[s] * scale) : 0;
        lt_add_scaled(input, stream_at(args, t, s), args->width, lt_read_gain(args, t, s, own));
        if (args->later_read_gains)
            args->later_read_gains[(int64_t)t * count + s] = own;
    }
    for (int row = count; row < rows; row++)
        write_gains[row - count] = lt_stream_gain(mixer, count, row, mixes[row] * scale);
    for (int step = 0; step < 2 * mixer->sinkhorn_iterations && rows > 2 * count; step++)
        for (int line = 0; line < count; line++)
            lt_sinkhorn_step(write_gains + count, count, mixer->floor, step, line);
}

void lt_cpu_hyper_connection(lt_exec exec, const lt_hyper_connection_args *args) {
    lt_for_each_token(exec, args->tokens, mix_token, args);
}
