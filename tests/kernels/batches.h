/* Batches of sequences over a paged cache, for the cases of attention and of the indexer. */
#ifndef LT_TESTS_KERNELS_BATCHES_H
#define LT_TESTS_KERNELS_BATCHES_H

#include "caches.h"

enum { MAX_SEQUENCES = 300, LISTED = 6 };

/* The queries are the last positions. */
typedef struct sequence {
    int queries, length;
} sequence;

/* Those of `listed` before the first negative length, then `crowd` with one query. Returns how many. */
int list_sequences(const sequence listed[LISTED], int crowd, sequence *sequences);

/* Scatters the sequences' rows over pages. All other rows stay NaN, and so does page 0. */
void make_cache(rig *r, const sequence *sequences, int count, bool far_pages, lt_paged_rows *cache,
                lt_attention_batch *batch);

/* `window` is the most positions that a query sees, or 0. */
const lt_visible *make_visible(rig *r, const sequence *sequences, int count, int tokens, int window);

/* All of the batch but its page tables. Sequence s sits in seat count - 1 - s. */
void make_batch(rig *r, const sequence *sequences, int count, int window, lt_attention_batch *batch);

#endif
