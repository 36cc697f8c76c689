#include "kernels/cpu/tile.h"

enum { STEPS_PER_PREFETCH = 4 };

typedef vec tile[TILE_ROWS][PANEL_VECTORS];

SPECIALIZED void add_outer_product(tile totals, const float *numbers, int64_t row_stride, const float *column,
                                   int vectors) {
    vec lanes[PANEL_VECTORS];
    UNROLLED
    for (int64_t v = 0; v < vectors; v++)
        lanes[v] = vec_load(column + v * LANES);
    UNROLLED
    for (int row = 0; row < TILE_ROWS; row++) {
        vec number = vec_splat(numbers[row * row_stride]);
        UNROLLED
        for (int v = 0; v < vectors; v++)
            totals[row][v] = vec_fma(number, lanes[v], totals[row][v]);
    }
}

SPECIALIZED void multiply_tile(const lt_strided *matrix, const float *numbers, const float *panel,
                               int vectors, float *sums, bool accumulate, lt_prefetch_queue *queue) {
    tile totals = {0};
    int64_t row_stride = matrix->row_stride, step = matrix->step;
    const char **line = queue->lines + queue->next, **last_line = queue->lines + queue->count;
    int left = matrix->depth;
    for (; left >= STEPS_PER_PREFETCH; left -= STEPS_PER_PREFETCH) {
        if (line < last_line)
            __builtin_prefetch(*line++, 0, 2);
        UNROLLED
        for (int i = 0; i < STEPS_PER_PREFETCH; i++, numbers += step, panel += PANEL_LANES)
            add_outer_product(totals, numbers, row_stride, panel, vectors);
    }
    for (; left > 0; left--, numbers += step, panel += PANEL_LANES)
        add_outer_product(totals, numbers, row_stride, panel, vectors);
    queue->next = (int)(line - queue->lines);

    UNROLLED
    for (int64_t row = 0; row < TILE_ROWS; row++)
        UNROLLED
    for (int64_t v = 0; v < vectors; v++) {
        float *sum = sums + row * PANEL_LANES + v * LANES;
        vec_store(sum, accumulate ? totals[row][v] + vec_load(sum) : totals[row][v]);
    }
}

void lt_multiply_panel(const lt_strided *matrix, const float *panel, int tokens, float *sums, bool accumulate,
                       lt_prefetch_queue *queue) {
    for (int64_t row = 0; row < matrix->rows; row += TILE_ROWS) {
        const float *numbers = matrix->data + row * matrix->row_stride;
        if (tokens > LANES)
            multiply_tile(matrix, numbers, panel, PANEL_VECTORS, sums + row * PANEL_LANES, accumulate, queue);
        else
            multiply_tile(matrix, numbers, panel, 1, sums + row * PANEL_LANES, accumulate, queue);
    }
}
