/* Kimi Delta Attention. A task takes one head of one sequence through all of its tokens.
 *
 * Each token reads the state from where the last one left it, and writes it to its slot if it has one, or
 * else to the thread's workspace. So a decode reads and writes memory once, a prefill stays in cache, and a
 * snapshot costs no copy. The recurrence is a few percent of its layer's arithmetic, so it has no chunked
 * form here. */
#include "kernels/cpu/arrays.h"
#include "kernels/cpu/panels.h"

enum { MAX_DIM = 128, MAX_TAPS = 4, Q = 0, K, V, PARTS, STRIP_VECTORS = 4 };

typedef struct kda_job {
    const lt_kda_args *args;
    char *workspaces;
} kda_job;

typedef struct head {
    const lt_kda_args *args;
    int index, dim;
    float taps[PARTS][MAX_TAPS][MAX_DIM];
    const float *window[PARTS][MAX_TAPS]; /* the inputs that the taps meet, oldest first */
    const float *state[MAX_DIM];          /* a row for each key */
    lt_panels local_state;
    /* Of the current token. */
    float qkv[PARTS][MAX_DIM], decay[MAX_DIM], decayed_key[MAX_DIM], read[MAX_DIM];
} head;

static const float ZEROS[MAX_DIM];

/* Where the head's q, k or v begins in a row of inputs. */
static int64_t first_channel(const head *h, int part) {
    return ((int64_t)part * h->args->heads + h->index) * h->dim;
}

static float *stored_state(const head *h, int slot, int key) {
    return lt_state_at(&h->args->states, slot, sizeof(float) * ((uint32_t)h->index * h->dim + key) * h->dim);
}

static float *stored_input(const head *h, int slot, int part, int row) {
    int64_t width = (int64_t)h->args->heads * h->dim;
    return lt_state_at(&h->args->states, slot,
                       sizeof(float) * (width * (h->dim + PARTS * row) + first_channel(h, part)));
}

static void resume(head *h, int slot) {
    int taps = h->args->taps;
    for (int key = 0; key < h->dim; key++) {
        h->state[key] = slot < 0 ? ZEROS : stored_state(h, slot, key);
        for (int i = 0; i < h->dim; i += CACHE_LINE / sizeof(float))
            __builtin_prefetch(h->state[key] + i, 0, 2); /* in order, since the strips go across the rows */
    }
    for (int part = 0; part < PARTS; part++) {
        const float *weights = h->args->convolution + first_channel(h, part) * taps;
        for (int tap = 0; tap < taps; tap++)
            for (int i = 0; i < h->dim; i++)
                h->taps[part][tap][i] = weights[i * taps + tap];
        for (int tap = 1; tap < taps; tap++)
            h->window[part][tap] = slot < 0 ? ZEROS : stored_input(h, slot, part, tap - 1);
    }
}

/* Slides the window on to token t, and gives its q, k or v. */
static void convolve(head *h, int t, int part) {
    int taps = h->args->taps;
    const float **window = h->window[part];
    for (int tap = 1; tap < taps; tap++)
        window[tap - 1] = window[tap];
    window[taps - 1] = lt_rows_at(h->args->input, t, first_channel(h, part)).data;
    for (int i = 0; i < h->dim; i += LANES) {
        vec sum = {0};
        for (int tap = 0; tap < taps; tap++)
            sum = vec_fma(vec_load(h->taps[part][tap] + i), vec_load(window[tap] + i), sum);
        vec_store(h->qkv[part] + i, vec_silu(sum));
    }
}

static void set_length(float *x, int dim, float length) {
    lt_scale(x, x, dim, length / sqrtf(lt_sum_squares(x, dim) + 1e-6f), NULL);
}

static void prepare_token(head *h, int t) {
    for (int part = 0; part < PARTS; part++)
        convolve(h, t, part);
    set_length(h->qkv[Q], h->dim, 1 / sqrtf((float)h->dim));
    set_length(h->qkv[K], h->dim, 1);
    const float *raw = lt_rows_at(h->args->decay, t, first_channel(h, Q)).data;
    const float *bias = h->args->decay_bias + first_channel(h, Q);
    float rate = -expf(h->args->a_log[h->index]);
    for (int i = 0; i < h->dim; i += LANES) {
        vec decay = vec_exp(rate * vec_softplus(vec_load(raw + i) + vec_load(bias + i)));
        vec_store(h->decay + i, decay);
        vec_store(h->decayed_key + i, decay * vec_load(h->qkv[K] + i));
    }
}

/* The state's columns are independent. This takes a strip of them, from `first`, through one token. */
static void update_strip(head *h, float *const *next_state, float beta, int64_t first) {
    vec change[STRIP_VECTORS] = {0}, read[STRIP_VECTORS] = {0};
    for (int key = 0; key < h->dim; key++)
        UNROLLED
    for (int64_t v = 0; v < STRIP_VECTORS; v++)
        change[v] =
            vec_fma(vec_splat(h->decayed_key[key]), vec_load(h->state[key] + first + v * LANES), change[v]);
    UNROLLED
    for (int64_t v = 0; v < STRIP_VECTORS; v++)
        change[v] = beta * (vec_load(h->qkv[V] + first + v * LANES) - change[v]);

    for (int key = 0; key < h->dim; key++) {
        const float *from = h->state[key] + first;
        float *to = next_state[key] + first;
        vec q = vec_splat(h->qkv[Q][key]), k = vec_splat(h->qkv[K][key]), decay = vec_splat(h->decay[key]);
        UNROLLED
        for (int64_t v = 0; v < STRIP_VECTORS; v++) {
            vec updated = vec_fma(k, change[v], decay * vec_load(from + v * LANES));
            vec_store(to + v * LANES, updated);
            read[v] = vec_fma(q, updated, read[v]);
        }
    }
    UNROLLED
    for (int64_t v = 0; v < STRIP_VECTORS; v++)
        vec_store(h->read + first + v * LANES, read[v]);
}

static void update_state(head *h, int t, int slot) {
    float *next_state[MAX_DIM];
    for (int key = 0; key < h->dim; key++)
        next_state[key] = slot < 0 ? lt_panel_element(&h->local_state, key, 0) : stored_state(h, slot, key);
    float beta = 1 / (1 + expf(-((const float *)lt_row(h->args->beta, t))[h->index]));
    for (int first = 0; first < h->dim; first += STRIP_VECTORS * LANES)
        update_strip(h, next_state, beta, first);
    memcpy(h->state, next_state, (size_t)h->dim * sizeof *next_state);
    for (int part = 0; slot >= 0 && part < PARTS; part++)
        for (int tap = 1; tap < h->args->taps; tap++)
            memcpy(stored_input(h, slot, part, tap - 1), h->window[part][tap],
                   (size_t)h->dim * sizeof(float));
}

static void write_output(head *h, int t) {
    const float *gate = lt_rows_at(h->args->gate, t, first_channel(h, Q)).data;
    float *output = lt_rows_at(h->args->output, t, first_channel(h, Q)).data;
    lt_normalize(h->read, h->read, h->dim, h->args->norm);
    for (int i = 0; i < h->dim; i += LANES)
        vec_store(output + i, vec_load(h->read + i) * vec_sigmoid(vec_load(gate + i)));
}

static void run_head(const void *shared, int task, int thread) {
    const kda_job *job = shared;
    const lt_kda_args *args = job->args;
    int sequence = task / args->heads;
    lt_exec workspace = lt_workspace(job->workspaces, thread);
    head *h = lt_scratch_take(&workspace, sizeof *h);
    h->args = args;
    h->index = task % args->heads;
    h->dim = args->head_dim;
    h->local_state = lt_take_panels(&workspace, h->dim, 1, h->dim);
    resume(h, args->resume_slots[sequence]);
    for (int t = args->query_starts[sequence]; t < args->query_starts[sequence + 1]; t++) {
        prepare_token(h, t);
        update_state(h, t, args->save_slots[t]);
        write_output(h, t);
    }
}

void lt_cpu_kda(lt_exec exec, const lt_kda_args *args) {
    kda_job job = {args, lt_take_workspaces(&exec)};
    lt_cpu_run(exec.device, args->sequences * args->heads, run_head, &job);
}
