/* Batch-invariant attention. A back end on a batch-invariant device sums all of a query's keys in one order,
 * and so cannot spread a long context over the device. Its caller does that instead: it cuts every context at
 * the same rows, and makes each split of each sequence a sequence of its own.
 *
 *     split_keys -> attend_paged -> merge
 *
 * Neighbouring sequences that have a split in the same pages are joined for that split, so a shared prefix is
 * read once. The inline functions are the definition of the kernel. */
#ifndef LT_KERNELS_KEY_SPLITS_H
#define LT_KERNELS_KEY_SPLITS_H

#include "kernels/inputs.h"

enum { LT_MAX_KEY_SPLITS = 320, LT_JOINED = -1 };

/* The first 128 splits have 1,024 rows each, which keeps a GPU busy. From there on, 64 splits double the
 * context. */
LT_INLINE int lt_key_split_start(int split) {
    return split < 64 ? split << 10 : (64 + split % 64) << (9 + split / 64);
}

/* Enough splits for `rows`. Further ones are empty and change no bit, so the count is rounded up, which lets
 * one graph serve more lengths. */
LT_INLINE int lt_key_split_count(int rows) {
    int count = 1;
    while (count < LT_MAX_KEY_SPLITS && lt_key_split_start(count) < rows)
        count += count < 4 ? count : 4;
    return count;
}

/* Split j of sequence s becomes sequence j * batch.sequences + s, and token first_token + t of the batch
 * becomes token j * tokens + t. The last split has all further rows. Of joined sequences, the first has all
 * the queries. */
typedef struct lt_split_keys_args {
    lt_attention_batch batch;
    int first_token, tokens, splits;
    int page_size; /* 0 to join no sequences */
    /* These are as in lt_attention_batch and lt_attention_options. */
    int32_t *query_starts, *lengths, *batch_slots, *first_rows;
    lt_visible *visible;
} lt_split_keys_args;

/* Where sequence s starts among the chosen tokens. */
LT_INLINE int lt_split_query_start(const lt_split_keys_args *args, int s) {
    return LT_MIN(LT_MAX(args->batch.query_starts[s] - args->first_token, 0), args->tokens);
}

/* The rows that sequence s has in a split, or (0, 0). */
LT_INLINE lt_visible lt_split_rows(const lt_split_keys_args *args, int split, int s) {
    lt_visible rows = {lt_key_split_start(split), args->batch.lengths[s]};
    if (split + 1 < args->splits)
        rows.end = LT_MIN(rows.end, lt_key_split_start(split + 1));
    if (rows.end <= rows.first)
        rows.first = rows.end = 0;
    return rows;
}

/* Those of `rows` that the chosen token t sees. */
LT_INLINE lt_visible lt_split_visible(const lt_split_keys_args *args, lt_visible rows, int t) {
    lt_visible seen = args->batch.visible[args->first_token + t];
    seen.first = LT_MIN(LT_MAX(seen.first, rows.first), rows.end);
    seen.end = LT_MIN(LT_MAX(seen.end, rows.first), rows.end);
    return seen;
}

/* Whether the queries of sequence s + 1 can follow those of s in a split. */
LT_INLINE bool lt_split_joins_next(const lt_split_keys_args *args, int split, int s) {
    const lt_attention_batch *batch = &args->batch;
    int between = lt_split_query_start(args, s + 1);
    if (!args->page_size || s + 1 == batch->sequences || between == lt_split_query_start(args, s) ||
        between == lt_split_query_start(args, s + 2))
        return false;
    lt_visible rows = lt_split_rows(args, split, s);
    lt_visible last = lt_split_visible(args, rows, between - 1), next = lt_split_visible(args, rows, between);
    if (rows.end != lt_split_rows(args, split, s + 1).end || last.first > next.first || last.end > next.end)
        return false;
    const int32_t *own = batch->page_tables + (int64_t)batch->batch_slots[s] * batch->table_stride;
    const int32_t *other = batch->page_tables + (int64_t)batch->batch_slots[s + 1] * batch->table_stride;
    int different = 0, end = (rows.end + args->page_size - 1) / args->page_size;
    for (int page = rows.first / args->page_size; page < end; page++)
        different |= own[page] ^ other[page];
    return !different;
}

/* The first of two passes over a split, in which each of `workers` takes some sequences and some tokens. It
 * leaves LT_JOINED where a sequence's queries end with the next one's. */
LT_INLINE void lt_cut_split(const lt_split_keys_args *args, int split, int worker, int workers) {
    const lt_attention_batch *batch = &args->batch;
    int base = split * args->tokens;
    for (int s = worker; s < batch->sequences; s += workers) {
        int own = split * batch->sequences + s;
        if (own == 0)
            args->query_starts[0] = 0;
        args->query_starts[own + 1] =
            lt_split_joins_next(args, split, s) ? LT_JOINED : base + lt_split_query_start(args, s + 1);
        args->lengths[own] = lt_split_rows(args, split, s).end;
        args->batch_slots[own] = batch->batch_slots[s];
    }
    for (int t = worker; t < args->tokens; t += workers) {
        int s = lt_sequence_of_token(batch->query_starts, batch->sequences, args->first_token + t);
        lt_visible rows = lt_split_rows(args, split, s);
        args->visible[base + t] = lt_split_visible(args, rows, t);
        args->first_rows[base + t] = rows.first;
    }
}

/* The second pass. A worker may meet an end that another has just filled in, which is the same end. */
LT_INLINE void lt_join_split(const lt_split_keys_args *args, int split, int worker, int workers) {
    volatile int32_t *ends = args->query_starts + 1 + (int64_t)split * args->batch.sequences;
    for (int s = args->batch.sequences - 1 - worker; s >= 0; s -= workers) {
        int last = s;
        while (ends[last] == LT_JOINED)
            last++;
        if (last > s)
            ends[s] = ends[last];
    }
}

#endif
