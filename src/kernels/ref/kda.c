#include "kernels/ref/ref.h"

enum { MAX_DIM = 128 };

/* One head of one sequence. */
typedef struct head {
    const lt_kda_args *args;
    int index, first_token, resume_slot;
    float state[MAX_DIM][MAX_DIM]; /* [key][value] */
} head;

static float *matrix_at(const head *h, int slot, int key, int value) {
    uint32_t dim = (uint32_t)h->args->head_dim;
    return lt_state_at(&h->args->states, slot, 4 * ((h->index * dim + key) * dim + value));
}

static float *history_at(const lt_kda_args *args, int slot, int row, int channel) {
    uint32_t width = (uint32_t)(args->heads * args->head_dim);
    return lt_state_at(&args->states, slot, 4 * (width * args->head_dim + row * 3 * width + channel));
}

/* The channel of element i of the head's q, k or v: part 0, 1 or 2. */
static int channel_of(const head *h, int part, int i) {
    return (part * h->args->heads + h->index) * h->args->head_dim + i;
}

/* An input of token t, which may precede this call's tokens. */
static float input_at(const head *h, int t, int channel) {
    if (t >= h->first_token)
        return lt_ref_get(h->args->input, t, channel);
    int row = h->args->taps - 1 + t - h->first_token;
    return h->resume_slot < 0 ? 0 : *history_at(h->args, h->resume_slot, row, channel);
}

static void convolve(const head *h, int t, int part, double *output) {
    int taps = h->args->taps;
    for (int i = 0; i < h->args->head_dim; i++) {
        int channel = channel_of(h, part, i);
        double sum = 0;
        for (int tap = 0; tap < taps; tap++)
            sum +=
                (double)h->args->convolution[channel * taps + tap] * input_at(h, t + tap - taps + 1, channel);
        output[i] = sum * lt_ref_sigmoid(sum);
    }
}

static double squares(const double *x, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += x[i] * x[i];
    return sum;
}

static double log_decay(const head *h, int t, int column) {
    const lt_kda_args *args = h->args;
    double x = (double)lt_ref_get(args->decay, t, column) + args->decay_bias[column];
    double rate = exp((double)args->a_log[h->index]), softplus = fmax(x, 0) + log1p(exp(-fabs(x)));
    return args->decay_floor < 0 ? args->decay_floor * lt_ref_sigmoid(rate * x) : -rate * softplus;
}

static void advance(head *h, int t) {
    const lt_kda_args *args = h->args;
    int dim = args->head_dim, column = h->index * dim;
    double q[MAX_DIM], k[MAX_DIM], v[MAX_DIM], read[MAX_DIM];
    convolve(h, t, 0, q);
    convolve(h, t, 1, k);
    convolve(h, t, 2, v);
    double q_scale = 1 / sqrt(squares(q, dim) + 1e-6) / sqrt(dim), k_scale = 1 / sqrt(squares(k, dim) + 1e-6);
    double beta = lt_ref_sigmoid(lt_ref_get(args->beta, t, h->index));

    for (int key = 0; key < dim; key++) {
        double decay = exp(log_decay(h, t, column + key));
        for (int value = 0; value < dim; value++)
            h->state[key][value] = (float)(h->state[key][value] * decay);
    }
    for (int value = 0; value < dim; value++) {
        double predicted = 0;
        for (int key = 0; key < dim; key++)
            predicted += h->state[key][value] * k[key] * k_scale;
        read[value] = 0;
        for (int key = 0; key < dim; key++) {
            h->state[key][value] += (float)(beta * k[key] * k_scale * (v[value] - predicted));
            read[value] += h->state[key][value] * q[key] * q_scale;
        }
    }
    double scale = 1 / sqrt(squares(read, dim) / dim + args->norm.epsilon);
    for (int i = 0; i < dim; i++)
        lt_ref_set(args->output, t, column + i,
                   read[i] * scale * args->norm.weight[i] *
                       lt_ref_sigmoid(lt_ref_get(args->gate, t, column + i)));
}

static void save(const head *h, int t, int slot) {
    int dim = h->args->head_dim, kept = h->args->taps - 1;
    for (int key = 0; key < dim; key++)
        for (int value = 0; value < dim; value++)
            *matrix_at(h, slot, key, value) = h->state[key][value];
    for (int row = 0; row < kept; row++)
        for (int i = 0; i < 3 * dim; i++) {
            int channel = channel_of(h, i / dim, i % dim);
            *history_at(h->args, slot, row, channel) = input_at(h, t + 1 - kept + row, channel);
        }
}

void lt_ref_kda(lt_exec exec, const lt_kda_args *args) {
    (void)exec;
    for (int s = 0; s < args->sequences; s++)
        for (int index = 0; index < args->heads; index++) {
            head h = {args, index, args->query_starts[s], args->resume_slots[s], {{0}}};
            for (int key = 0; h.resume_slot >= 0 && key < args->head_dim; key++)
                for (int value = 0; value < args->head_dim; value++)
                    h.state[key][value] = *matrix_at(&h, h.resume_slot, key, value);
            for (int t = h.first_token; t < args->query_starts[s + 1]; t++) {
                advance(&h, t);
                if (args->save_slots[t] >= 0)
                    save(&h, t, args->save_slots[t]);
            }
        }
}
