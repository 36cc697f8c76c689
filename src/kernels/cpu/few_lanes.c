#include "kernels/cpu/few_lanes.h"

#if NARROW_PRODUCTS

enum { MAX_TILE_LANES = 3 * FEW_GRAIN, VALUE_VECTORS = PAIR_GRAIN / LANES };

_Static_assert(FEW_GRAIN *FEW_GRAIN == LANES, "a tile of scores becomes one vector");

static inline const char **prefetch_one(const char **line, const char **end) {
    if (line < end)
        __builtin_prefetch(*line++);
    return line;
}

void lt_score_few(lt_listed_rows keys, const lt_panels *queries, float *scores, lt_prefetch_queue *queue) {
    const char **line = queue->lines + queue->next, **lines_end = queue->lines + queue->count;
    for (int64_t first = 0; first < keys.count; first += FEW_GRAIN)
        for (int64_t lane = 0; lane < queries->tokens; lane += FEW_GRAIN) {
            const uint16_t *key_rows[FEW_GRAIN], *query_rows[FEW_GRAIN];
            vec totals[LANES]; /* [key][lane] */
            UNROLLED
            for (int i = 0; i < LANES; i++) {
                key_rows[i / FEW_GRAIN] = keys.rows[first + i / FEW_GRAIN];
                query_rows[i % FEW_GRAIN] =
                    (const void *)(queries->data + (lane + i % FEW_GRAIN) * queries->pitch);
                totals[i] = vec_splat(0);
            }
            /* Each pass over these keys brings one of the next into the first-level cache. */
            const uint16_t *next =
                keys.rows[LT_MIN(first + FEW_GRAIN + lane / FEW_GRAIN % FEW_GRAIN, keys.count - 1)];
            int64_t column = 0;
            do {
                __builtin_prefetch(next + column);
                if (column & PAIR_GRAIN)
                    line = prefetch_one(line, lines_end);
                UNROLLED
                for (int i = 0; i < LANES; i++)
                    totals[i] = vec_dot_pairs(totals[i], vec_load(key_rows[i / FEW_GRAIN] + column),
                                              vec_load(query_rows[i % FEW_GRAIN] + column));
            } while ((column += PAIR_GRAIN) < keys.width);
            float sums[FEW_GRAIN][FEW_GRAIN];
            vec_store(sums, vec_sum_each(totals));
            UNROLLED
            for (int key = 0; key < FEW_GRAIN; key++)
                memcpy(scores + (first + key) * PANEL_LANES + lane, sums[key], sizeof *sums);
        }
    queue->next = (int)(line - queue->lines);
}

/* `lanes` from `first` take PAIR_GRAIN columns at a time. */
SPECIALIZED void add_values(lt_listed_rows values, const float *weights, const lt_panels *outputs, int first,
                            int lanes, lt_prefetch_queue *queue) {
    const char **line = queue->lines + queue->next, **lines_end = queue->lines + queue->count;
    for (int64_t column = 0; column < values.width; column += PAIR_GRAIN) {
        vec totals[MAX_TILE_LANES][VALUE_VECTORS] = {0};
        for (int64_t row = 0; row < values.count; row += 2) {
            line = prefetch_one(line, lines_end);
            vec pairs[VALUE_VECTORS];
            UNROLLED
            for (int64_t v = 0; v < VALUE_VECTORS; v++)
                pairs[v] = vec_load_pairs(values.rows[row] + column + v * LANES,
                                          values.rows[row + 1] + column + v * LANES);
            UNROLLED
            for (int lane = 0; lane < lanes; lane++) {
                vec weight = vec_splat(weights[row / 2 * PANEL_LANES + first + lane]);
                UNROLLED
                for (int v = 0; v < VALUE_VECTORS; v++)
                    totals[lane][v] = vec_dot_pairs(totals[lane][v], weight, pairs[v]);
            }
        }
        UNROLLED
        for (int lane = 0; lane < lanes; lane++) {
            UNROLLED
            for (int64_t v = 0; v < VALUE_VECTORS; v++) {
                float *output = outputs->data + (first + lane) * outputs->pitch + column + v * LANES;
                vec_store(output, vec_load(output) + totals[lane][v]);
            }
        }
    }
    queue->next = (int)(line - queue->lines);
}

/* A tile of FEW_GRAIN lanes has too few sums to hide their latency, so none is left over if that can be
 * helped. */
void lt_add_values_few(lt_listed_rows values, const float *weights, const lt_panels *outputs,
                       lt_prefetch_queue *queue) {
    for (int first = 0, lanes; first < outputs->tokens; first += lanes) {
        int left = (int)lt_round_up(outputs->tokens - first, FEW_GRAIN);
        lanes = left == MAX_TILE_LANES + FEW_GRAIN ? left / 2 : LT_MIN(left, MAX_TILE_LANES);
        if (lanes == MAX_TILE_LANES)
            add_values(values, weights, outputs, first, MAX_TILE_LANES, queue);
        else if (lanes == FEW_GRAIN)
            add_values(values, weights, outputs, first, FEW_GRAIN, queue);
        else
            add_values(values, weights, outputs, first, 2 * FEW_GRAIN, queue);
    }
}

#endif
