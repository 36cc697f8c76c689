/* Real heads have large columns and a large mean row, so a row w is first centred and evened out:
 *
 *     w . x = mean . x + v . y        where v = (w - mean) / gain and y = x * gain
 *
 * v gets codes under one scale s, and y gets integers q under one scale r:
 *
 *     code = nearest(v / s + CENTRE + dither)        q = nearest(y / r + input dither)
 *
 * Both dithers are uniform within a half, and drawn once for each column. The first is subtracted again,
 * which leaves each element an error that is uniform within s / 2. The second leaves an error of mean 0 in a
 * range of r. The errors are independent of each other and of the model, whose results never depend on them.
 * So their sum is sub-Gaussian with the variance
 *
 *     s^2 r^2 |q|^2 / 12 + r^2 |v|^2 / 4
 *
 * and it exceeds k deviations with a chance below exp(-k^2 / 2). That is 2.3e-11 for DEVIATIONS.
 *
 * A *block* of codes has LANES rows, one to a lane, so nothing is summed across a vector. Word j of a row has
 * the columns j + n * columns / 8 in its nibbles n. */
#include "kernels/cpu/screen.h"

#include "kernels/cpu/arrays.h"
#include "kernels/cpu/multiply.h"

enum {
    NIBBLES = 8,        /* in a word */
    SAMPLED_ROWS = 512, /* for the means and the gains, of which any are sound */
    STREAMS = 2,        /* blocks at a time, from distant parts of a task */
    TILE_TOKENS = LANES > 8 ? 8 : 4,
};

static const float CENTRE = 7.5f, LARGEST_CODE = 7.49f, LARGEST_INTEGER = 126, DEVIATIONS = 7;
static const float SUM_ERROR = 1e-5f; /* of a product in fp32, as a share of its terms' magnitudes */
static const float LEAST_GAIN = 1 / 16.f, TINY = 1e-30f;

typedef struct parts {
    const lt_weight *head;
    float *means, *inverse_gains, *dithers, *input_dithers; /* [columns] */
    float *scales, *norms;                                  /* [rows]: s and |v| */
    uint32_t *codes;                                        /* [blocks][columns / NIBBLES][LANES] */
} parts;

static parts parts_of(const lt_screen *screen) {
    int64_t columns = screen->head.columns, rows = lt_round_up(screen->head.rows, LT_SCREEN_ROW_GRAIN);
    float *by_column = (float *)((char *)screen->memory + LT_DEVICE_ALIGNMENT),
          *by_row = by_column + 4 * columns;
    return (parts){.head = &screen->head,
                   .means = by_column,
                   .inverse_gains = by_column + columns,
                   .dithers = by_column + 2 * columns,
                   .input_dithers = by_column + 3 * columns,
                   .scales = by_row,
                   .norms = by_row + rows,
                   .codes = (uint32_t *)(by_row + 2 * rows)};
}

static uint32_t *block_at(const parts *screen, int64_t block) {
    return screen->codes + block * (screen->head->columns / NIBBLES) * LANES;
}

/* Making. */

static float dither_of(uint64_t index) {
    return (float)(lt_mix64(index) >> 40) * 0x1p-24f - 0.5f;
}

static void describe_columns(const parts *screen) {
    int columns = screen->head->columns, step = (int)lt_ceil_div(screen->head->rows, SAMPLED_ROWS);
    float values[LT_SCREEN_MAX_COLUMNS], *gains = screen->inverse_gains, mean_gain = 0;
    memset(screen->means, 0, (size_t)columns * sizeof(float));
    memset(gains, 0, (size_t)columns * sizeof(float));
    for (int row = 0, count = 1; row < screen->head->rows; row += step, count++) { /* Welford's method */
        lt_dequantize_weight(values, screen->head, row, 0, columns);
        for (int i = 0; i < columns; i += LANES) {
            vec before = vec_load(values + i) - vec_load(screen->means + i), shift = before / (float)count;
            vec_store(screen->means + i, vec_load(screen->means + i) + shift);
            vec_store(gains + i, vec_fma(before, before - shift, vec_load(gains + i)));
        }
    }
    for (int i = 0; i < columns; i++) {
        gains[i] = sqrtf(gains[i]);
        mean_gain += gains[i] / (float)columns;
    }
    for (int i = 0; i < columns; i++) {
        screen->inverse_gains[i] = 1 / fmaxf(gains[i] / mean_gain, LEAST_GAIN);
        screen->dithers[i] = dither_of(2 * (uint64_t)i + 1);
        screen->input_dithers[i] = dither_of(2 * (uint64_t)i + 2);
    }
}

static void round_row(const parts *screen, int row, uint32_t *lane) {
    int columns = screen->head->columns, words = columns / NIBBLES;
    float values[LT_SCREEN_MAX_COLUMNS + LANES];
    lt_dequantize_weight(values, screen->head, LT_MIN(row, screen->head->rows - 1), 0, columns);
    vec_store(values + columns, vec_splat(0));
    for (int i = 0; i < columns; i += LANES)
        vec_store(values + i,
                  (vec_load(values + i) - vec_load(screen->means + i)) * vec_load(screen->inverse_gains + i));
    float scale = screen->scales[row] = fmaxf(lt_largest_magnitude(values, columns), TINY) / LARGEST_CODE;
    screen->norms[row] = sqrtf(lt_dot(values, values, columns));
    for (int j = 0; j < words; j += LANES) {
        uvec packed = {0};
        UNROLLED
        for (int n = 0, i = j; n < NIBBLES; n++, i += words) {
            vec code =
                vec_fma(vec_load(values + i), vec_splat(1 / scale), vec_load(screen->dithers + i) + CENTRE);
            packed |= ((uvec)(code + VEC_ROUNDER) & 15) << 4 * n;
        }
        for (int64_t i = 0; i < LT_MIN(LANES, words - j); i++)
            lane[(j + i) * LANES] = packed[i];
    }
}

static void round_rows(const void *shared, int task, int thread) {
    (void)thread;
    const parts *screen = shared;
    int first = task * ROW_BLOCK,
        end = LT_MIN(first + ROW_BLOCK, (int)lt_round_up(screen->head->rows, LANES));
    for (int row = first; row < end; row++)
        round_row(screen, row, block_at(screen, row / LANES) + row % LANES);
}

void lt_cpu_make_screen(lt_device *device, lt_screen screen) {
    parts made = parts_of(&screen);
    *(lt_screen_backoff *)screen.memory = (lt_screen_backoff){0};
    describe_columns(&made);
    lt_cpu_run(device, (int)lt_ceil_div(screen.head.rows, ROW_BLOCK), round_rows, &made);
}

/* Bounding. */

/* A token's bound is common + s (scale * the sum of code * q - offset) + sqrt((s by_scale)^2 + (|v|
 * by_norm)^2). */
typedef struct rounded_token {
    int8_t *bytes; /* [columns / NIBBLES][2][4]: the q that meet a word's even nibbles, and its odd ones */
    float scale, offset, common, by_scale, by_norm;
    float *bounds;
} rounded_token;

typedef struct bound_job {
    parts screen;
    int tokens, task_blocks;
    rounded_token inputs[LT_SCREEN_TOKENS];
} bound_job;

/* The input as the head's own product sees it. */
static void restate_input(float *to, const float *from, const lt_panels *rounded, int t, int columns) {
    float scale = rounded->rounding == LT_AS_INT16 ? *lt_panel_element(rounded, t, columns) : 1;
    for (int i = 0; i < columns; i += LANES) {
        vec x = vec_load(from + i);
        vec_store(to + i, rounded->rounding == LT_AS_INT16 ? vec_nearest(x * (1 / scale)) * scale : x);
    }
    if (rounded->rounding == LT_AS_PAIRS)
        lt_dequantize(to, lt_panel_element(rounded, t, 0), LT_BF16, columns);
}

/* `x` is overwritten. |q| is taken at the most that any dither can make it. */
static void round_token(rounded_token *token, const parts *screen, float *x) {
    int columns = screen->head->columns, words = columns / NIBBLES;
    vec common = {0}, offset = {0}, squares = {0};
    for (int i = 0; i < columns; i += LANES) {
        vec term = vec_load(x + i) * vec_load(screen->means + i);
        common += term + SUM_ERROR * vec_abs(term);
        vec_store(x + i, vec_load(x + i) / vec_load(screen->inverse_gains + i));
    }
    float scale = token->scale = fmaxf(lt_largest_magnitude(x, columns), TINY) / LARGEST_INTEGER;
    for (int i = 0; i < columns; i += LANES) {
        vec y = vec_load(x + i) / scale, most = vec_nearest(vec_abs(y) + 0.5f);
        vec q = vec_nearest(y + vec_load(screen->input_dithers + i));
        offset += q * (vec_load(screen->dithers + i) + CENTRE);
        squares += most * most;
        vec_store(x + i, q + VEC_ROUNDER);
    }
    for (int n = 0; n < NIBBLES; n++)
        for (int j = 0; j < words; j++)
            token->bytes[j * NIBBLES + n % 2 * 4 + n / 2] = (int8_t)lt_float_bits(x[n * words + j]);
    token->common = vec_sum(common);
    token->offset = scale * vec_sum(offset);
    token->by_scale = DEVIATIONS * scale * sqrtf(vec_sum(squares) / 12);
    token->by_norm = DEVIATIONS * scale / 2;
}

static void store_bounds(const parts *screen, const rounded_token *token, int64_t row, ivec sums) {
    vec scales = vec_load(screen->scales + row);
    vec a = scales * token->by_scale, b = vec_load(screen->norms + row) * token->by_norm;
    vec product = scales * (__builtin_convertvector(sums, vec) * token->scale - token->offset);
    vec_store_up_to(token->bounds + row, token->common + product + vec_sqrt(a * a + b * b),
                    (int)(screen->head->rows - row));
}

static inline ivec broadcast_bytes(const int8_t *from) {
    int32_t lane;
    memcpy(&lane, from, sizeof lane);
    return (ivec){0} + lane;
}

/* With few tokens the odd nibbles get sums of their own, or each product would wait for the last. */
SPECIALIZED void bound_blocks(const parts *screen, const int blocks[STREAMS], const rounded_token *inputs,
                              int tokens) {
    ivec sums[STREAMS][2 * TILE_TOKENS] = {0};
    int odd = tokens <= TILE_TOKENS / 2 ? tokens : 0;
    const uint32_t *codes[STREAMS];
    UNROLLED
    for (int s = 0; s < STREAMS; s++)
        codes[s] = block_at(screen, blocks[s]);
    for (int64_t j = 0, words = screen->head->columns / NIBBLES; j < words; j++) {
        UNROLLED
        for (int s = 0; s < STREAMS; s++) {
            __builtin_prefetch((const char *)(codes[s] + j * LANES) + STRIP_AHEAD_BYTES / STREAMS);
            uvec packed = (uvec)vec_load(codes[s] + j * LANES);
            ivec low = (ivec)(packed & 0x0f0f0f0f), high = (ivec)(packed >> 4 & 0x0f0f0f0f);
            UNROLLED
            for (int t = 0; t < tokens; t++) {
                const int8_t *bytes = inputs[t].bytes + j * NIBBLES;
                sums[s][t] = vec_dot_bytes(sums[s][t], low, broadcast_bytes(bytes));
                sums[s][t + odd] = vec_dot_bytes(sums[s][t + odd], high, broadcast_bytes(bytes + 4));
            }
        }
    }
    UNROLLED
    for (int t = 0; t < tokens; t++) {
        UNROLLED
        for (int s = 0; s < STREAMS; s++)
            store_bounds(screen, &inputs[t], (int64_t)blocks[s] * LANES,
                         odd ? sums[s][t] + sums[s][t + odd] : sums[s][t]);
    }
}

static void bound_rows(const void *shared, int task, int thread) {
    (void)thread;
    const bound_job *job = shared;
    int first = task * job->task_blocks;
    int end = LT_MIN(first + job->task_blocks, (int)lt_ceil_div(job->screen.head->rows, LANES));
    for (int block = first, apart = (int)lt_ceil_div(end - first, STREAMS); block < first + apart; block++) {
        const int blocks[STREAMS] = {block, LT_MIN(block + apart, end - 1)};
        for (int t = 0; t < job->tokens; t += TILE_TOKENS) {
            UNROLLED
            for (int tokens = 1; tokens <= TILE_TOKENS; tokens++) /* a copy of the tile for each count */
                if (tokens == LT_MIN(TILE_TOKENS, job->tokens - t))
                    bound_blocks(&job->screen, blocks, job->inputs + t, tokens);
        }
    }
}

void lt_bound_logits(lt_exec exec, lt_screen screen, lt_rows input, const lt_panels *rounded,
                     lt_rows bounds) {
    bound_job job = {.screen = parts_of(&screen), .tokens = rounded->tokens};
    lt_weight codes = {.dtype = LT_INT4, .rows = screen.head.rows, .columns = screen.head.columns};
    float *x = lt_take_floats(&exec, codes.columns);
    for (int t = 0; t < job.tokens; t++) {
        job.inputs[t] = (rounded_token){.bytes = lt_scratch_take(&exec, (size_t)codes.columns),
                                        .bounds = lt_row(bounds, t)};
        restate_input(x, lt_row(input, t), rounded, t, codes.columns);
        round_token(&job.inputs[t], &job.screen, x);
    }
    job.task_blocks = lt_rows_per_task(exec.device, codes.rows, &codes, 1) / LANES;
    lt_cpu_run(exec.device, (int)lt_ceil_div(codes.rows, (int64_t)job.task_blocks * LANES), bound_rows, &job);
}
