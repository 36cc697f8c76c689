/* Activations, laid out for products. A panel interleaves `lanes` tokens:
 *
 *     element (token, column) is data[token / lanes * pitch + column * lanes + token % lanes]
 *
 * Many tokens go in *wide* panels of PANEL_LANES, where a vector holds one column of several tokens and meets
 * one broadcast weight. That is what lets weights stay row-major, as the checkpoint has them. A few tokens
 * would leave those vectors empty, so they go in *narrow* panels: plain rows, multiplied by dot products.
 *
 * Panels have room for a vector, or a tile, that begins at the last column. Lanes without a token hold
 * anything. */
#ifndef LT_KERNELS_CPU_PANELS_H
#define LT_KERNELS_CPU_PANELS_H

#include "kernels/cpu/operations.h"

enum { PANEL_VECTORS = 2, PANEL_LANES = PANEL_VECTORS * LANES };

/* What products read packed activations as. Each rounding is done in place, after packing. */
typedef enum lt_rounding {
    LT_AS_FP32,
    LT_AS_INT16, /* rounded.h */
    LT_AS_INT8,  /* likewise, for wide panels only */
    LT_AS_PAIRS, /* pairs.h */
    LT_AS_TILES  /* the same pairs, for AMX, and for wide panels only */
} lt_rounding;

typedef struct lt_panels {
    float *data;
    int tokens, lanes;
    int64_t pitch;
    lt_rounding rounding;
} lt_panels;

/* A token's row outside the panels, and a factor that applies as it is copied in or out. */
typedef struct lt_scaled_row {
    float *data;
    float scale;
} lt_scaled_row;

/* Wide panels must repay dequantising a weight. */
enum { NARROW_TOKENS = 5 * LT_MIN(LANES, 8) };

/* The faster layout for multiplying this many tokens by a weight. The two layouts sum in different orders, so
 * a batch-invariant device keeps to that of a decode. */
static inline int lt_lanes_for(const lt_device *device, int tokens) {
    return tokens <= NARROW_TOKENS || device->batch_invariant ? 1 : PANEL_LANES;
}

/* The tokens in each of the fewest, nearly equal blocks of at most `most`. Both are whole panels. */
static inline int lt_token_block(int tokens, int most) {
    return (int)lt_round_up(lt_ceil_div(tokens, lt_ceil_div(tokens, most)), PANEL_LANES);
}

/* At least `columns` and a vector or a tile, and an odd number of cache lines, so that rows do not compete
 * for a cache set. */
static inline int64_t lt_padded_columns(int columns) {
    enum { LINE = CACHE_LINE / sizeof(float) };
    return (lt_ceil_div(columns + LT_MAX(LANES, 8), LINE) | 1) * LINE;
}

static inline size_t lt_panels_bytes(int tokens, int lanes, int columns) {
    return lt_device_align((size_t)(lt_round_up(tokens, lanes) * lt_padded_columns(columns)) * sizeof(float));
}

static inline lt_panels lt_take_panels(lt_exec *exec, int tokens, int lanes, int columns) {
    return (lt_panels){lt_scratch_take(exec, lt_panels_bytes(tokens, lanes, columns)), tokens, lanes,
                       lt_padded_columns(columns) * lanes};
}

static inline float *lt_panel_element(const lt_panels *panels, int token, int64_t column) {
    if (panels->lanes == 1)
        return panels->data + token * panels->pitch + column;
    return panels->data + token / PANEL_LANES * panels->pitch + column * PANEL_LANES + token % PANEL_LANES;
}

/* Up to `count` tokens from `first`, which begins a panel. */
static inline lt_panels lt_panels_part(const lt_panels *panels, int first, int count) {
    return (lt_panels){lt_panel_element(panels, first, 0), LT_MIN(count, panels->tokens - first),
                       panels->lanes, panels->pitch, panels->rounding};
}

/* Lists the first `count` rows, each with the scale 1. */
static inline void lt_list_rows(lt_rows rows, int count, lt_scaled_row *list) {
    for (int t = 0; t < count; t++)
        list[t] = (lt_scaled_row){lt_row(rows, t), 1};
}

/* panels[t] = rows[t] * its scale * gains. `gains` may be NULL. */
void lt_pack(const lt_panels *panels, int columns, const lt_scaled_row *rows, const float *gains)
    PER_VARIANT(lt_pack);

/* rows[t][first_column ...] (+)= panels[t] * the row's scale. */
void lt_unpack(const lt_panels *panels, int columns, const lt_scaled_row *rows, int first_column,
               bool accumulate) PER_VARIANT(lt_unpack);

#endif
