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

/* All of the batch but its page tables. Sequence s sits in batch slot count - 1 - s. */
void make_batch(rig *r, const sequence *sequences, int count, int window, lt_attention_batch *batch);

/* Options of dense attention. With a shard, a case's lengths are in positions, of which the rank has some. */
typedef struct variant {
    int window;
    float soft_cap;
    bool alibi, non_causal;
    lt_shard shard; /* zero for one rank */
} variant;

static inline lt_shard shard_of(variant v) {
    return v.shard.ranks ? v.shard : (lt_shard){.ranks = 1, .interleave = 1};
}

/* False if the back end refuses the variant, or those other needs. */
bool accepts_variant(rig *r, lt_attention_needs needs, variant v);

/* Also rewrites `visible` for the variant's shard, and for queries that are not causal. */
lt_attention_options make_options(rig *r, variant v, int heads, const sequence *sequences, int count,
                                  const lt_visible *visible);

/* Spoils what lies behind the window of each sequence's first query: rows, and entries of the page tables. */
void forget_behind_window(rig *r, const lt_attend_paged_args *args);

#endif
