/* Choosing tokens without reading all of a head. Its *screen* is a 4-bit copy, which gives an upper bound of
 * every logit. Only the rows whose bound could change the choice are then read from the head itself, so the
 * token is the one that `linear` and `sample` give. No value from the screen reaches a result.
 *
 * The copy is rounded at random, and each bound fails with a chance below 1e-10, whatever the weights and the
 * input. kernels/cpu/screen.c derives that. */
#ifndef LT_KERNELS_SCREEN_H
#define LT_KERNELS_SCREEN_H

#include "kernels/backend.h"

enum {
    LT_SCREEN_TOKENS = 8, /* the most in a call */
    LT_SCREEN_MAX_COLUMNS = 16384,
    LT_SCREEN_ROW_GRAIN = 16,
};

typedef struct lt_screen {
    lt_weight head;
    void *memory; /* lt_screen_bytes, in a layout of the table's own; NULL where there is no screen */
} lt_screen;

/* A smaller head than this stays in the processor's caches. */
static inline bool lt_screen_suits(lt_weight head) {
    return (int64_t)head.rows * head.columns >= 1 << 22 && head.columns % LT_MIN_GROUP == 0 &&
           head.columns <= LT_SCREEN_MAX_COLUMNS;
}

/* A header, four floats for each column, and for each row two floats and its codes. */
static inline size_t lt_screen_bytes(lt_weight head) {
    return LT_DEVICE_ALIGNMENT + 4 * sizeof(float) * (size_t)head.columns +
           (size_t)lt_round_up(head.rows, LT_SCREEN_ROW_GRAIN) *
               (2 * sizeof(float) + (size_t)head.columns / 2);
}

typedef struct lt_screened_sample_args {
    lt_screen screen;
    lt_rows input;         /* fp32 [sample.count][columns], which may be rounded as in `linear` */
    lt_sample_args sample; /* without `probs`; its `logits` are overwritten with values of no use */
} lt_screened_sample_args;

typedef struct lt_screen_kernels {
    void (*make)(lt_device *device, lt_screen screen);
    /* Does what `linear` and then `sample` do, and needs the scratch of both. It returns false, with no
     * result and no batch slot changed, where all logits are needed or the screen would not pay. */
    bool (*sample)(lt_exec exec, const lt_screened_sample_args *args);
} lt_screen_kernels;

/* NULL for a target that always reads the whole head. */
const lt_screen_kernels *lt_target_screen_kernels(lt_target target);

#endif
