/* The register tile that does nearly all arithmetic on many tokens: for weights, and for attention's keys and
 * values. TILE_ROWS broadcast numbers meet the two vectors of a wide panel's column, which takes 15 of 16
 * registers and makes 12 multiply-adds for 8 loads. AVX-512 has the registers for twice the rows, and needs
 * them: the second-level cache could not deliver its wider panels as fast as six rows use them. */
#ifndef LT_KERNELS_CPU_TILE_H
#define LT_KERNELS_CPU_TILE_H

#include "kernels/cpu/panels.h"

enum {
    TILE_ROWS = LANES > 8 ? 12 : 6,
    STEPS_PER_PREFETCH = 4, /* along the depth */
    TILE_PITCH = 528,       /* the fastest for a matrix that is not transposed */
    PREFETCH_CAPACITY = 2048,
};

/* Cache lines that will be needed next. The tile requests them a few at a time while it computes: requested
 * at once, they would fill the processor's miss buffers and stall it. */
typedef struct lt_prefetch_queue {
    const char *lines[PREFETCH_CAPACITY + LANES]; /* with room for a vector of addresses from the last */
    int next, count;
} lt_prefetch_queue;

static inline void lt_prefetch_clear(lt_prefetch_queue *queue) {
    queue->next = queue->count = 0;
}

/* What does not fit is left to the hardware. */
static inline void lt_prefetch_add(lt_prefetch_queue *queue, const char *from, int64_t bytes) {
    typedef uintptr_t addresses __attribute__((vector_size(sizeof(vec))));
    enum { AT_ONCE = sizeof(addresses) / sizeof(uintptr_t) };
    uintptr_t skipped = (uintptr_t)from % CACHE_LINE;
    int first = queue->count;
    queue->count = (int)LT_MIN(first + (int64_t)((skipped + (uintptr_t)bytes + CACHE_LINE - 1) / CACHE_LINE),
                               PREFETCH_CAPACITY);
    addresses next = {0};
    UNROLLED
    for (uintptr_t i = 0; i < AT_ONCE; i++)
        next[i] = i * CACHE_LINE;
    next += (uintptr_t)from - skipped;
    for (int i = first, end = queue->count; i < end; i += AT_ONCE, next += (uintptr_t)AT_ONCE * CACHE_LINE)
        memcpy(queue->lines + i, &next, sizeof next);
}

/* For lines that are needed now. */
static inline void lt_prefetch_all(lt_prefetch_queue *queue) {
    for (int line = queue->next; line < queue->count; line++)
        __builtin_prefetch(queue->lines[line]);
    queue->next = queue->count;
}

/* Requests the lines that are due in STEPS_PER_PREFETCH steps of a tile. Returns the next. */
static inline const char **lt_prefetch_some(const char **line, const char **end) {
    UNROLLED
    for (int i = 0; i < TILE_ROWS / 6; i++)
        if (line < end)
            __builtin_prefetch(*line++, 0, 2);
    return line;
}

/* A matrix whose element (row, k) is data[row * pitch + k], or data[k * pitch + row] if transposed. Rows are
 * read in whole tiles: those past `rows` must be readable, and give sums that mean nothing. With a rounding
 * of pairs.h, each element of the matrix and of the panel is a pair. */
typedef struct lt_operand {
    const float *data;
    int64_t pitch;
    bool transposed;
    int rows, depth;
    lt_rounding rounding;
} lt_operand;

/* sums[row][lane] (+)= the sum over k of matrix(row, k) * panel[k][lane], for one wide panel each. Lanes from
 * `tokens` on may be skipped. */
void lt_multiply_panel(const lt_operand *matrix, const float *panel, int tokens, float *sums, bool accumulate,
                       lt_prefetch_queue *queue) PER_VARIANT(lt_multiply_panel);

#endif
