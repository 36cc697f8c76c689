/* Sequences of a step that share a prefix read it once, as in Hydragen (Juravsky et al.) and FlashInfer's
 * cascade attention. The queries of all that share it meet the prefix as one sequence, each sequence attends
 * to its own tail, and the two results are merged:
 *
 *     page tables   a | 3 8 5 | 9          prefixes   a b c | 3 8 5 |
 *                   b | 3 8 5 | 2 7        tails      a | 9 |   b | 2 7 |   c | 6 |   d | 4 1 |
 *                   c | 3 8 5 | 6
 *                   d | 4 1
 *
 * Sequences share what their page tables have in common, however that came about. */
#ifndef LT_ATTENTION_PREFIXES_H
#define LT_ATTENTION_PREFIXES_H

#include "device/workspace.h"
#include "kernels/scratch.h"

/* Written on the host and uploaded. Where the arrays lie depends on the step's counts alone. */
typedef struct lt_prefix_arrays {
    /* The decodes' prefixes, as in lt_attention_batch. A row is a token of that batch. */
    int32_t *query_starts, *lengths, *batch_slots;
    lt_visible *visible;
    int32_t *row_tokens; /* [rows]: the step's token in each */
    int32_t *token_rows; /* [tokens]: each token's row, or -1 */
    int32_t *first_rows; /* [tokens]: where the token's tail begins, as in lt_attention_options */
    /* [sequences], read on the host: the positions that a longer append shares with the next sequence. A run
     * of sequences that share has one such count. */
    int32_t *shared_with_next;
} lt_prefix_arrays;

lt_prefix_arrays lt_prefix_arrays_take(lt_workspace *workspace, size_t tokens, size_t sequences);

typedef struct lt_shared_prefixes {
    /* Of the step's decodes, or 0 if they share too little. These bound the batch of prefixes, whose true
     * sizes are on the device only, so that a graph can hold it. */
    int tokens, sequences;
    int likely_tail;                      /* as lt_attention_batch.likely_length, for the tails */
    lt_prefix_arrays arrays;              /* on the device */
    const int32_t *host_shared_with_next; /* or NULL */
} lt_shared_prefixes;

/* Keeps the host's copy of the page tables of full attention, and finds the prefixes in them. */
typedef struct lt_prefix_finder lt_prefix_finder;

typedef struct lt_prefix_limits {
    int batch_slots, table_stride;
    int page_size, ranks; /* a page has that many rows on each of the ranks */
    int drafts;
    int least_saved_rows; /* as in lt_backend */
} lt_prefix_limits;

/* NULL if memory ran out. */
lt_prefix_finder *lt_prefix_finder_create(const lt_prefix_limits *limits);
void lt_prefix_finder_destroy(lt_prefix_finder *finder);

/* Changes past the first batch_slots * table_stride entries are other groups', and are ignored. */
void lt_prefix_finder_change(lt_prefix_finder *finder, const lt_table_change *changes, size_t count);

/* Fills `to`, on the host, for a step with the host arrays of lt_attention_step. The caller sets the result's
 * device arrays. All ranks find the same. */
lt_shared_prefixes lt_find_prefixes(lt_prefix_finder *finder, int sequences, const int32_t *query_starts,
                                    const int32_t *lengths, const int32_t *batch_slots,
                                    const lt_prefix_arrays *to);

#endif
