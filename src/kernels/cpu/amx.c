/* Intel's matrix unit. Each of its eight registers holds 16 rows of 64 bytes:
 *
 *     tmm0 to tmm3   sums: two tiles of the matrix's rows, by the two vectors of a panel
 *     tmm4, tmm5     those rows, for 16 pairs along the depth
 *     tmm6, tmm7     the same pairs of those vectors */
#include "kernels/cpu/pairs.h"

#if NARROW_PRODUCTS

enum { REGISTERS = 8, STEP = PAIR_GRAIN / 2, LINES_PER_STEP = 16 };

#define ZERO(tmm) __asm__ volatile("tilezero %%tmm" #tmm ::)
#define MOVE(instruction, address, pitch) \
    __asm__ volatile(instruction ::"r"(address), "r"((int64_t)(pitch) * (int64_t)sizeof(float)) : "memory")
#define LOAD(tmm, from, pitch) MOVE("tileloadd (%0,%1,1), %%tmm" #tmm, from, pitch)
#define STORE(tmm, to, pitch) MOVE("tilestored %%tmm" #tmm ", (%0,%1,1)", to, pitch)
#define ADD_PRODUCT(sums, rows, lanes) \
    __asm__ volatile("tdpbf16ps %%tmm" #lanes ", %%tmm" #rows ", %%tmm" #sums ::)

/* Does `action(register, its place in the sums)` for each register of sums that is in use. */
#define FOR_SUMS(action)                                      \
    do {                                                      \
        action(0, sums);                                      \
        if (both_vectors)                                     \
            action(1, sums + LANES);                          \
        if (both_tiles)                                       \
            action(2, sums + AMX_ROWS * PANEL_LANES);         \
        if (both_tiles && both_vectors)                       \
            action(3, sums + AMX_ROWS * PANEL_LANES + LANES); \
    } while (0)
#define ZERO_SUMS(tmm, place) ZERO(tmm)
#define LOAD_SUMS(tmm, place) LOAD(tmm, place, PANEL_LANES)
#define STORE_SUMS(tmm, place) STORE(tmm, place, PANEL_LANES)

void lt_amx_begin(void) {
    struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {.palette = 1};
    for (int i = 0; i < REGISTERS; i++) {
        config.row_bytes[i] = sizeof(vec);
        config.rows[i] = AMX_ROWS;
    }
    __asm__ volatile("ldtilecfg %0" ::"m"(config));
}

/* Released registers need not be saved when the thread is switched out. */
void lt_amx_end(void) {
    __asm__ volatile("tilerelease" ::);
}

static void multiply_rows(const lt_operand *matrix, int first, const float *panel, bool both_vectors,
                          float *sums, bool accumulate, lt_prefetch_queue *queue) {
    const float *rows = matrix->data + first * matrix->pitch;
    bool both_tiles = first + AMX_ROWS < matrix->rows;
    if (accumulate)
        FOR_SUMS(LOAD_SUMS);
    else
        FOR_SUMS(ZERO_SUMS);
    for (int64_t k = 0; k < matrix->depth; k += STEP) {
        LOAD(4, rows + k, matrix->pitch);
        LOAD(6, panel + k * PANEL_LANES, PANEL_LANES);
        ADD_PRODUCT(0, 4, 6);
        if (both_vectors) {
            LOAD(7, panel + k * PANEL_LANES + LANES, PANEL_LANES);
            ADD_PRODUCT(1, 4, 7);
        }
        if (both_tiles) {
            LOAD(5, rows + AMX_ROWS * matrix->pitch + k, matrix->pitch);
            ADD_PRODUCT(2, 5, 6);
        }
        if (both_tiles && both_vectors)
            ADD_PRODUCT(3, 5, 7);
        int end = LT_MIN(queue->next + LINES_PER_STEP, queue->count);
        for (int line = queue->next; line < end; line++)
            __builtin_prefetch(queue->lines[line], 0, 2);
        queue->next = end;
    }
    FOR_SUMS(STORE_SUMS);
}

void lt_amx_multiply(const lt_operand *matrix, const float *panel, int tokens, float *sums, bool accumulate,
                     lt_prefetch_queue *queue) {
    for (int first = 0; first < matrix->rows; first += 2 * AMX_ROWS)
        multiply_rows(matrix, first, panel, tokens > LANES, sums + (int64_t)first * PANEL_LANES, accumulate,
                      queue);
}

#endif
