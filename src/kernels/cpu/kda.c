/* Kimi Delta Attention. A task takes one head of one sequence through all of its tokens, in runs that end
 * where the state is to be saved.
 *
 * The state's columns are independent, so a strip of them goes through a whole run in the first-level cache.
 * It is read from where the last run left it and written straight to its slot, so a decode moves it once and
 * a snapshot costs no copy. The recurrence is a few percent of its layer's arithmetic: it needs no chunked
 * form. */
#include "kernels/cpu/arrays.h"
#include "kernels/cpu/panels.h"

#include <stdalign.h>

enum { MIN_DIM = 32, MAX_DIM = 128, MAX_TAPS = 4, MAX_RUN = 32, STRIP_VECTORS = LT_MIN(4, MIN_DIM / LANES) };
enum { Q, K, V, PARTS };

typedef struct kda_job {
    const lt_kda_args *args;
    char *workspaces;
} kda_job;

/* What a token brings to the recurrence, and what it reads from the state. */
typedef struct token {
    alignas(CACHE_LINE) float qkv[PARTS][MAX_DIM];
    float decay[MAX_DIM], decayed_key[MAX_DIM], read[MAX_DIM];
    float beta;
} token;

/* A state is given by its rows, one for each key, since a stored one may cross pages. */
typedef struct head {
    token run[MAX_RUN];
    float taps[PARTS][MAX_TAPS][MAX_DIM];
    const float *window[PARTS][MAX_TAPS]; /* the inputs that the taps meet, oldest first */
    float *state[MAX_DIM];                /* the latest */
    float *local_state[MAX_DIM];          /* in the workspace */
    const lt_kda_args *args;
    int index, dim;
} head;

static const float ZEROS[MAX_DIM];

/* Where the head's q, k or v begins in a row of inputs. */
static int64_t first_channel(const head *h, int part) {
    return ((int64_t)part * h->args->heads + h->index) * h->dim;
}

/* Finds a state's rows and fetches them in order, which memory serves faster than it would the strips. */
static void find_state(const head *h, int slot, float **rows) {
    for (int key = 0; key < h->dim; key++) {
        rows[key] =
            lt_state_at(&h->args->states, slot, sizeof(float) * ((uint32_t)h->index * h->dim + key) * h->dim);
        for (int i = 0; i < h->dim; i += CACHE_LINE / sizeof(float))
            __builtin_prefetch(rows[key] + i, 0, 2);
    }
}

static float *stored_input(const head *h, int slot, int part, int row) {
    int64_t width = (int64_t)h->args->heads * h->dim;
    return lt_state_at(&h->args->states, slot,
                       sizeof(float) * (width * (h->dim + PARTS * row) + first_channel(h, part)));
}

static void resume_state(head *h, int slot, lt_exec workspace) {
    lt_panels local = lt_take_panels(&workspace, h->dim, 1, h->dim);
    for (int key = 0; key < h->dim; key++)
        h->state[key] = h->local_state[key] = lt_panel_element(&local, key, 0);
    if (slot < 0)
        memset(local.data, 0, lt_panels_bytes(h->dim, 1, h->dim));
    else
        find_state(h, slot, h->state);
}

static void resume_convolution(head *h, int slot) {
    int taps = h->args->taps;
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
static void convolve(head *h, int t, int part, float *output) {
    int taps = h->args->taps;
    const float **window = h->window[part];
    for (int tap = 1; tap < taps; tap++)
        window[tap - 1] = window[tap];
    window[taps - 1] = lt_rows_at(h->args->input, t, first_channel(h, part)).data;
    for (int i = 0; i < h->dim; i += LANES) {
        vec sum = {0};
        for (int tap = 0; tap < taps; tap++)
            sum = vec_fma(vec_load(h->taps[part][tap] + i), vec_load(window[tap] + i), sum);
        vec_store(output + i, vec_silu(sum));
    }
}

static void set_length(float *x, int dim, float length) {
    lt_scale(x, x, dim, length / sqrtf(lt_dot(x, x, dim) + 1e-6f), NULL);
}

static void prepare_token(head *h, int t, token *x) {
    for (int part = 0; part < PARTS; part++)
        convolve(h, t, part, x->qkv[part]);
    set_length(x->qkv[Q], h->dim, 1 / sqrtf((float)h->dim));
    set_length(x->qkv[K], h->dim, 1);
    x->beta = lt_sigmoid(((const float *)lt_row(h->args->beta, t))[h->index]);
    const float *raw = lt_rows_at(h->args->decay, t, first_channel(h, Q)).data;
    const float *bias = h->args->decay_bias + first_channel(h, Q);
    float rate = expf(h->args->a_log[h->index]), floor = h->args->decay_floor;
    for (int i = 0; i < h->dim; i += LANES) {
        vec biased = vec_load(raw + i) + vec_load(bias + i);
        vec decay = vec_exp(floor < 0 ? floor * vec_sigmoid(rate * biased) : -rate * vec_softplus(biased));
        vec_store(x->decay + i, decay);
        vec_store(x->decayed_key + i, decay * vec_load(x->qkv[K] + i));
    }
}

/* Takes the strip of columns from `first` through one token. */
static void update_strip(token *x, int dim, int64_t first, float *const *before, float *const *after) {
    vec change[STRIP_VECTORS] = {0}, read[STRIP_VECTORS] = {0};
    for (int key = 0; key < dim; key++) {
        UNROLLED
        for (int64_t v = 0; v < STRIP_VECTORS; v++)
            change[v] =
                vec_fma(vec_splat(x->decayed_key[key]), vec_load(before[key] + first + v * LANES), change[v]);
    }
    UNROLLED
    for (int64_t v = 0; v < STRIP_VECTORS; v++)
        change[v] = x->beta * (vec_load(x->qkv[V] + first + v * LANES) - change[v]);

    for (int key = 0; key < dim; key++) {
        const float *from = before[key] + first;
        float *to = after[key] + first;
        vec q = vec_splat(x->qkv[Q][key]), k = vec_splat(x->qkv[K][key]), decay = vec_splat(x->decay[key]);
        UNROLLED
        for (int64_t v = 0; v < STRIP_VECTORS; v++) {
            vec updated = vec_fma(k, change[v], decay * vec_load(from + v * LANES));
            vec_store(to + v * LANES, updated);
            read[v] = vec_fma(q, updated, read[v]);
        }
    }
    UNROLLED
    for (int64_t v = 0; v < STRIP_VECTORS; v++)
        vec_store(x->read + first + v * LANES, read[v]);
}

static void write_output(const head *h, int t, token *x) {
    const float *gate = lt_rows_at(h->args->gate, t, first_channel(h, Q)).data;
    float *output = lt_rows_at(h->args->output, t, first_channel(h, Q)).data;
    lt_normalize(x->read, x->read, h->dim, h->args->norm);
    for (int i = 0; i < h->dim; i += LANES)
        vec_store(output + i, vec_load(x->read + i) * vec_sigmoid(vec_load(gate + i)));
}

static void save_window(const head *h, int slot) {
    for (int part = 0; part < PARTS; part++)
        for (int tap = 1; tap < h->args->taps; tap++)
            memcpy(stored_input(h, slot, part, tap - 1), h->window[part][tap],
                   (size_t)h->dim * sizeof(float));
}

/* Runs the tokens from `first_token` to the next that has a slot, or MAX_RUN of them. Returns their number.
 */
static int advance(head *h, int first_token) {
    int count = 0, slot = -1;
    for (; count < MAX_RUN && slot < 0; count++) {
        prepare_token(h, first_token + count, &h->run[count]);
        slot = h->args->save_slots[first_token + count];
    }
    float *stored[MAX_DIM], ** final = slot < 0 ? h->local_state : stored;
    if (slot >= 0) {
        find_state(h, slot, stored);
        save_window(h, slot);
    }
    for (int first = 0; first < h->dim; first += STRIP_VECTORS * LANES)
        for (int i = 0; i < count; i++)
            update_strip(&h->run[i], h->dim, first, i ? h->local_state : h->state,
                         i + 1 < count ? h->local_state : final);
    memcpy(h->state, final, (size_t)h->dim * sizeof *final);
    for (int i = 0; i < count; i++)
        write_output(h, first_token + i, &h->run[i]);
    return count;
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
    resume_state(h, args->resume_slots[sequence], workspace);
    resume_convolution(h, args->resume_slots[sequence]);
    for (int t = args->query_starts[sequence]; t < args->query_starts[sequence + 1];)
        t += advance(h, t);
}

void lt_cpu_kda(lt_exec exec, const lt_kda_args *args) {
    kda_job job = {args, lt_take_workspaces(&exec)};
    lt_cpu_run(exec.device, args->sequences * args->heads, run_head, &job);
}
