/* The operations between a caller's arrays and the kernels, which trust what they are given. They make a safe
 * copy of whatever selects memory, with the meanings that latens/attention.h gives to values out of range.
 *
 * A function that takes `first` and `step` does that share of the work: all of it on the CPU, and one
 * thread's on a GPU. */
#ifndef LT_KERNELS_VALIDATION_H
#define LT_KERNELS_VALIDATION_H

#include "kernels/attention.h"
#include "latens/attention.h"

#include <math.h>

LT_BEGIN_C

/* Sequences past the given ones have no rows, and share out the padding. */
typedef struct lt_sanitize_batch_args {
    latens_batch given; /* its max_queries and table_stride are set */
    int tokens, sequences;
    int page_count, page_size;
    int window;                                    /* or 0 */
    int32_t *query_starts, *lengths, *batch_slots; /* these and `visible` are as in lt_attention_batch */
    lt_visible *visible;
    int32_t *positions; /* as in lt_attention_options, or NULL */
} lt_sanitize_batch_args;

LT_INLINE bool lt_starts_are_sound(const lt_sanitize_batch_args *args, int first, int step) {
    const int32_t *starts = args->given.query_starts;
    for (int s = first; starts && s < args->given.sequences; s += step) {
        int64_t queries = (int64_t)starts[s + 1] - starts[s];
        if (starts[0] || queries < 0 || queries > args->given.max_queries || starts[s + 1] > args->tokens)
            return false;
    }
    return true;
}

LT_INLINE int lt_sanitized_start(const lt_sanitize_batch_args *args, bool sound, int s) {
    const latens_batch *given = &args->given;
    if (!given->query_starts)
        return s * given->max_queries;
    int last = LT_MIN(s, given->sequences);
    int64_t start = (sound ? given->query_starts[last] : 0) + (int64_t)(s - last) * given->max_queries;
    return (int)LT_MIN(start, args->tokens);
}

LT_INLINE int lt_given_length(const lt_sanitize_batch_args *args, int s) {
    return s < args->given.sequences ? LT_MAX(args->given.lengths[s], 0) : 0;
}

/* The position of a query that has `later` others after it. It is negative if the rows are too few. */
LT_INLINE int lt_query_position(const lt_sanitize_batch_args *args, int s, int later) {
    return lt_given_length(args, s) - 1 - later;
}

/* Sequence s's rows before the first page that it needs and that does not exist. The answer is the least of
 * all shares. */
LT_INLINE int lt_rows_in_pages(const lt_sanitize_batch_args *args, bool sound, int s, int first, int step) {
    const latens_batch *given = &args->given;
    int rows = LT_MIN(lt_given_length(args, s), given->table_width * args->page_size);
    int queries = lt_sanitized_start(args, sound, s + 1) - lt_sanitized_start(args, sound, s);
    int behind = lt_window_start(args->window, lt_query_position(args, s, queries - 1));
    for (int64_t i = (int64_t)first + behind / args->page_size; i * args->page_size < rows; i += step)
        if ((uint32_t)given->page_tables[s * given->table_stride + i] >= (uint32_t)args->page_count)
            return (int)i * args->page_size;
    return rows;
}

LT_INLINE void lt_write_sanitized(const lt_sanitize_batch_args *args, bool sound, int s, int rows, int first,
                                  int step) {
    int start = lt_sanitized_start(args, sound, s), end = lt_sanitized_start(args, sound, s + 1);
    for (int t = start + first; t < end; t += step) {
        int position = lt_query_position(args, s, end - 1 - t);
        int64_t seen = (int64_t)position + (!args->given.non_causal ? 1
                                            : args->window          ? args->window
                                                                    : end - t);
        args->visible[t].first = 0;
        args->visible[t].end = (int32_t)LT_MIN(LT_MAX(seen, 0), rows);
        if (args->positions)
            args->positions[t] = position;
    }
    if (first)
        return;
    if (!s)
        args->query_starts[0] = 0;
    args->query_starts[s + 1] = end;
    args->lengths[s] = rows;
    args->batch_slots[s] = s < args->given.sequences ? s : 0;
}

/* Copies lists of slots or positions, with -1 for those that are out of range or past the count. */
typedef struct lt_sanitize_lists_args {
    int tokens, k;
    const int32_t *given, *given_counts; /* [tokens][k]; [tokens] or NULL */
    const lt_visible *visible;           /* the range of positions; NULL for slots */
    int slot_count;
    int32_t *lists, *counts;
} lt_sanitize_lists_args;

LT_INLINE void lt_sanitize_list(const lt_sanitize_lists_args *args, int64_t t, int first, int step) {
    int count = args->given_counts ? LT_MIN(LT_MAX(args->given_counts[t], 0), args->k) : args->k;
    int end = args->visible ? args->visible[t].end : args->slot_count;
    for (int i = first; i < args->k; i += step) {
        int32_t entry = args->given[t * args->k + i];
        args->lists[t * args->k + i] = i < count && entry >= 0 && entry < end ? entry : -1;
    }
    if (!first)
        args->counts[t] = count;
}

/* output[t] = front[t] followed by back[t], in the output's type. */
typedef struct lt_join_rows_args {
    int tokens, front_width, back_width;
    lt_rows front, back, output;
    const int32_t *given_slots; /* [tokens], or NULL; they go to `slots`, with -1 for those past the last */
    int slot_count;
    int32_t *slots;
} lt_join_rows_args;

LT_INLINE void lt_sanitize_slot(const lt_join_rows_args *args, int t) {
    if (args->given_slots)
        args->slots[t] = args->given_slots[t] < args->slot_count ? args->given_slots[t] : -1;
}

/* Applies the sinks, gives the result the caller's type, and the LSE the caller's sign for an empty row. */
typedef struct lt_deliver_args {
    int tokens, heads, value_dim;
    lt_rows result, output; /* may be the same */
    const float *sinks;     /* or NULL */
    float *lse;             /* NULL only without sinks */
    bool positive_empty_lse;
} lt_deliver_args;

/* The share of the softmax that the sink leaves. An empty row has none to share, whatever the sink. */
LT_INLINE float lt_share_beside_sink(const lt_deliver_args *args, int64_t pair) {
    if (!args->sinks || args->lse[pair] == -INFINITY)
        return 1;
    return 1 / (1 + expf(args->sinks[pair % args->heads] - args->lse[pair]));
}

LT_INLINE void lt_deliver_lse(const lt_deliver_args *args, int64_t pair) {
    if (args->positive_empty_lse && args->lse[pair] == -INFINITY)
        args->lse[pair] = INFINITY;
}

/* The kernels that sanitise a caller's arrays. None uses scratch. */
typedef struct lt_validation {
    void (*sanitize_batch)(lt_device *device, const lt_sanitize_batch_args *args);
    void (*sanitize_lists)(lt_device *device, const lt_sanitize_lists_args *args);
    void (*join_rows)(lt_device *device, const lt_join_rows_args *args);
    void (*deliver)(lt_device *device, const lt_deliver_args *args);
} lt_validation;

const lt_validation *lt_reference_validation(void); /* serves the CPU */
const lt_validation *lt_cuda_validation(void);

LT_END_C
#endif
