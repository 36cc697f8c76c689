/* The compressor, which makes one cache row of several tokens: DeepSeek-V4's rows and indexer keys, and
 * GLM-5.3-Flash's pooled keys. GLM's indexer chooses whole pools, and a query also attends to the unfinished
 * pool that it is in:
 *
 *     compress;  index_scores -> top_k -> expand_pools -> compact
 *
 * A row is the sum over its tokens of softmax(gate + bias) * value, with a softmax for each channel. Tokens
 * join that sum one by one, so a state is only the running softmax, and no cut of a prompt changes a bit. */
#ifndef LT_KERNELS_COMPRESSOR_H
#define LT_KERNELS_COMPRESSOR_H

#include "kernels/inputs.h"

enum { LT_MAX_COMPRESSED_WIDTH = 512, LT_MAX_COMPRESSORS = 3 };

typedef struct lt_compressor {
    lt_pool_layout pools;
    /* Values, gates and the bias are then twice as wide. A token gives its second half to its own row, and
     * its first half to the next. It excludes a shift. */
    bool overlap;
    const float *bias; /* [pools.size][width], or NULL */
    /* What then happens to the row. Its last `rope_dim` elements turn in adjacent pairs, by the position of
     * its first token. The Hadamard transform is orthonormal, and needs a width that is a power of two. */
    lt_norm norm;
    int rope_dim;
    const float *frequencies;
    bool hadamard;
} lt_compressor;

typedef struct lt_compress_part {
    lt_compressor compressor;
    lt_rows values, gates; /* without gates, a row is the value of its last token, and there is no state */
    lt_paged_states states;
    /* Its width is a multiple of 4 up to LT_MAX_COMPRESSED_WIDTH, and its format any but the layer-scaled
     * two. On a GPU the rows of all arrays here start at multiples of four elements. */
    lt_paged_rows cache;
    int table;            /* the cache's page table */
    const int32_t *slots; /* [tokens]: the batch's, in that table */
    /* Unless it is absent, a token that stores a row leaves it here after the norm, and goes on from that. */
    lt_rows normalized;
} lt_compress_part;

typedef struct lt_compress_args {
    int tokens, sequences;
    lt_batch_arrays batch; /* only read */
    lt_page_tables tables;
    int count;
    lt_compress_part parts[LT_MAX_COMPRESSORS];
} lt_compress_args;

typedef struct lt_running_softmax {
    float largest, total, sum;
} lt_running_softmax;

/* One channel of a state. */
typedef struct lt_compressor_state {
    lt_running_softmax open; /* of the unfinished row */
    lt_running_softmax next; /* with overlap, of the row after it */
    float finished;          /* the latest whole row, or 0 before the first */
} lt_compressor_state;

enum { LT_COMPRESSOR_STATE_FLOATS = 7 };

/* A state is this many fp32 arrays of the row's width: the leading members of lt_compressor_state. */
LT_INLINE int lt_compressor_state_arrays(const lt_compressor *compressor) {
    return compressor->pools.shift ? LT_COMPRESSOR_STATE_FLOATS : compressor->overlap ? 6 : 3;
}

LT_INLINE void lt_move_compressor_state(const lt_compress_part *part, int slot, int channel,
                                        lt_compressor_state *state, bool saves) {
    float members[LT_COMPRESSOR_STATE_FLOATS];
    memcpy(members, state, sizeof members);
    for (int i = 0; i < LT_COMPRESSOR_STATE_FLOATS; i++) {
        if (i >= lt_compressor_state_arrays(&part->compressor))
            continue;
        float *kept = lt_state_at(&part->states, slot, 4 * (uint32_t)(i * part->cache.width + channel));
        if (saves)
            *kept = members[i];
        else
            members[i] = *kept;
    }
    memcpy(state, members, sizeof members);
}

LT_INLINE float lt_activation(lt_rows rows, int t, int column) {
    return rows.dtype == LT_F32 ? ((const float *)lt_row(rows, t))[column]
                                : lt_from_bf16(((const uint16_t *)lt_row(rows, t))[column]);
}

/* Token t, which is this `member` of its row, joins a sum with one column of its value and gate. */
LT_INLINE void lt_join_softmax(const lt_compress_part *part, int t, int member, int column,
                               lt_running_softmax *sum) {
    const lt_compressor *compressor = &part->compressor;
    int pitch = (1 + compressor->overlap) * part->cache.width;
    float logit = lt_activation(part->gates, t, column) +
                  (compressor->bias ? compressor->bias[member * pitch + column] : 0);
    float largest = fmaxf(sum->largest, logit);
    float kept = expf(sum->largest - largest), weight = expf(logit - largest);
    sum->total = sum->total * kept + weight;
    sum->sum = sum->sum * kept + weight * lt_activation(part->values, t, column);
    sum->largest = largest;
}

/* Saves one channel of the state after token t of sequence s, if the token has a state slot. Returns that
 * channel of the row, if the token stores one. */
LT_INLINE float lt_compress_channel(const lt_batch_arrays *batch, const lt_compress_part *part, int s, int t,
                                    int channel) {
    if (!part->gates.data)
        return lt_activation(part->values, t, channel);
    const lt_compressor *compressor = &part->compressor;
    const lt_running_softmax empty = {-INFINITY, 0, 0};
    lt_compressor_state state = {empty, empty, 0};
    int size = compressor->pools.size, last = batch->positions[t] - compressor->pools.shift;
    int earlier = (last & (size - 1)) + (compressor->overlap || compressor->pools.shift ? size : 0);
    int in_step = t - batch->query_starts[s];
    if (earlier > in_step && batch->resume_slots[s] >= 0)
        lt_move_compressor_state(part, batch->resume_slots[s], channel, &state, false);
    for (int age = LT_MIN(LT_MIN(earlier, in_step), last); age >= 0; age--) {
        int member = (last - age) & (size - 1);
        lt_join_softmax(part, t - age, member, compressor->overlap * part->cache.width + channel,
                        &state.open);
        if (compressor->overlap)
            lt_join_softmax(part, t - age, member, channel, &state.next);
        if (member == size - 1) {
            state.finished = state.open.sum / state.open.total;
            state.open = state.next;
            state.next = empty;
        }
    }
    if (batch->save_slots[t] >= 0)
        lt_move_compressor_state(part, batch->save_slots[t], channel, &state, true);
    return state.finished;
}

/* Where token t of sequence s stores the latest whole row, or -1. */
LT_INLINE int32_t lt_compressed_slot(const lt_compress_args *args, const lt_compress_part *part, int s,
                                     int t) {
    const lt_batch_arrays *batch = &args->batch;
    if (!part->compressor.pools.shift)
        return part->slots[t];
    int position = batch->positions[t], row_end = position | (part->compressor.pools.size - 1);
    int end = batch->visible[batch->query_starts[s + 1] - 1].end;
    bool writes = position < end && (position == row_end || position + 1 == end);
    return writes ? lt_token_slot(&args->tables, part->table, batch->batch_slots[s], row_end) : -1;
}

LT_INLINE bool lt_saves_compressor_state(const lt_compress_args *args, const lt_compress_part *part, int t) {
    return part->gates.data && args->batch.save_slots[t] >= 0;
}

/* Readies an indexer's queries for keys in LT_ROWS_MXFP4, in place: each head turns as a row does, gets the
 * Hadamard transform if asked, and takes the values that it would have in that format. */
typedef struct lt_round_queries_args {
    int tokens, heads, dim; /* a power of two from 32 to LT_MAX_COMPRESSED_WIDTH */
    lt_rows rows;
    int rope_dim;
    const float *rotations; /* [tokens][rope_dim] */
    bool hadamard;
} lt_round_queries_args;

/* From the rows that each query chose to its positions: their pools', and then those of its unfinished pool.
 */
typedef struct lt_expand_pools_args {
    int tokens, k;
    lt_pool_layout pools;
    const int32_t *rows;       /* [tokens][k], with -1 for none */
    const lt_visible *visible; /* [tokens], in positions */
    int32_t *positions;        /* [tokens][k * size + size - 1], with -1 for none */
} lt_expand_pools_args;

LT_INLINE int lt_expanded_length(const lt_expand_pools_args *args) {
    return (args->k + 1) * args->pools.size - 1;
}

LT_INLINE void lt_expand_pool_entry(const lt_expand_pools_args *args, int t, int i) {
    lt_pool_layout pools = args->pools;
    int end = args->visible[t].end, index = i / pools.size;
    int pool = index < args->k ? args->rows[(int64_t)t * args->k + index] - lt_first_pool_row(pools)
                               : lt_whole_pools(pools, end);
    int position = pools.shift + pool * pools.size + i % pools.size;
    args->positions[(int64_t)t * lt_expanded_length(args) + i] = pool >= 0 && position < end ? position : -1;
}

#endif
