#include "kernels/cpu/pairs.h"

/* A tile's progress along k. */
typedef struct tile {
    vec totals[TILE_ROWS][PANEL_VECTORS];
    const float *numbers, *column;
    int64_t row_stride, step;
    bool pairs;
} tile;

SPECIALIZED void add_outer_product(tile *t, int vectors) {
    vec lanes[PANEL_VECTORS];
    UNROLLED
    for (int64_t v = 0; v < vectors; v++)
        lanes[v] = vec_load(t->column + v * LANES);
    UNROLLED
    for (int row = 0; row < TILE_ROWS; row++) {
        vec number = vec_splat(t->numbers[row * t->row_stride]);
        UNROLLED
        for (int v = 0; v < vectors; v++)
            t->totals[row][v] = lt_add_product(t->totals[row][v], number, lanes[v], t->pairs);
    }
    t->numbers += t->step;
    t->column += PANEL_LANES;
}

SPECIALIZED void add_products(tile *t, int vectors, int depth, lt_prefetch_queue *queue) {
    const float *end = t->column + (int64_t)depth * PANEL_LANES;
    const float *groups_end = end - (int64_t)(depth % STEPS_PER_PREFETCH) * PANEL_LANES;
    const char **line = queue->lines + queue->next, **lines_end = queue->lines + queue->count;
    while (t->column < groups_end) {
        line = lt_prefetch_some(line, lines_end);
        UNROLLED
        for (int i = 0; i < STEPS_PER_PREFETCH; i++)
            add_outer_product(t, vectors);
    }
    while (t->column < end)
        add_outer_product(t, vectors);
    queue->next = (int)(line - queue->lines);
}

SPECIALIZED void multiply_tiles(const lt_operand *matrix, bool pairs, bool transposed, int64_t pitch,
                                const float *panel, int vectors, float *sums, bool accumulate,
                                lt_prefetch_queue *queue) {
    int64_t row_stride = transposed ? 1 : pitch, step = transposed ? pitch : 1;
    for (int first = 0; first < matrix->rows; first += TILE_ROWS) {
        tile t = {.numbers = matrix->data + first * row_stride,
                  .column = panel,
                  .row_stride = row_stride,
                  .step = step,
                  .pairs = pairs};
        add_products(&t, vectors, matrix->depth, queue);
        UNROLLED
        for (int64_t row = 0; row < TILE_ROWS; row++) {
            UNROLLED
            for (int64_t v = 0; v < vectors; v++) {
                float *sum = sums + (first + row) * PANEL_LANES + v * LANES;
                vec_store(sum, accumulate ? t.totals[row][v] + vec_load(sum) : t.totals[row][v]);
            }
        }
    }
}

/* With a constant pitch, one register addresses every row. */
SPECIALIZED void multiply_panel(const lt_operand *matrix, bool pairs, const float *panel, int tokens,
                                float *sums, bool accumulate, lt_prefetch_queue *queue) {
    if (matrix->transposed && tokens > LANES)
        multiply_tiles(matrix, pairs, true, matrix->pitch, panel, PANEL_VECTORS, sums, accumulate, queue);
    else if (matrix->transposed)
        multiply_tiles(matrix, pairs, true, matrix->pitch, panel, 1, sums, accumulate, queue);
    else if (matrix->pitch == TILE_PITCH && tokens > LANES)
        multiply_tiles(matrix, pairs, false, TILE_PITCH, panel, PANEL_VECTORS, sums, accumulate, queue);
    else if (matrix->pitch == TILE_PITCH)
        multiply_tiles(matrix, pairs, false, TILE_PITCH, panel, 1, sums, accumulate, queue);
    else if (tokens > LANES)
        multiply_tiles(matrix, pairs, false, matrix->pitch, panel, PANEL_VECTORS, sums, accumulate, queue);
    else
        multiply_tiles(matrix, pairs, false, matrix->pitch, panel, 1, sums, accumulate, queue);
}

void lt_multiply_panel(const lt_operand *matrix, const float *panel, int tokens, float *sums, bool accumulate,
                       lt_prefetch_queue *queue) {
    if (NARROW_PRODUCTS && matrix->rounding == LT_AS_TILES)
        lt_amx_multiply(matrix, panel, tokens, sums, accumulate, queue);
    else if (NARROW_PRODUCTS && matrix->rounding == LT_AS_PAIRS)
        multiply_panel(matrix, true, panel, tokens, sums, accumulate, queue);
    else
        multiply_panel(matrix, false, panel, tokens, sums, accumulate, queue);
}
