/* Attention's two products in bf16, for blocks with too few lanes to fill the register tile: a decode's. Here
 * vectors go along the rows, which are read where they lie, so nothing is copied and no lane is idle. The
 * functions exist only with NARROW_PRODUCTS. */
#ifndef LT_KERNELS_CPU_FEW_LANES_H
#define LT_KERNELS_CPU_FEW_LANES_H

#include "kernels/cpu/pairs.h"

/* Both products take whole multiples of this many rows, and of lanes. Results for the extra ones mean
 * nothing. */
enum { FEW_GRAIN = 4 };
/* With more lanes than this the register tile is faster. */
enum { FEW_LANES = 24 };

/* Rows of `width` bf16. The list goes on to a multiple of FEW_GRAIN. */
typedef struct lt_listed_rows {
    const uint16_t *const *rows;
    int count, width;
} lt_listed_rows;

/* scores[key][lane] = keys[key] . queries[lane], from narrow panels of pairs to one wide panel. */
void lt_score_few(lt_listed_rows keys, const lt_panels *queries, float *scores, lt_prefetch_queue *queue)
    PER_VARIANT(lt_score_few);

/* outputs[lane] += the sum of weights[row][lane] * values[row], from one wide panel of pairs to narrow
 * panels.
 */
void lt_add_values_few(lt_listed_rows values, const float *weights, const lt_panels *outputs,
                       lt_prefetch_queue *queue) PER_VARIANT(lt_add_values_few);

#endif
