/* Engram, DeepSeek-V4.1's memory of n-grams. A token's hashes pick one row in each of several tables, and a
 * projection of those rows gives a key for each residual stream and one value:
 *
 *     engram_rows -> linear -> engram_gate
 *
 * The inline functions are the definitions of both kernels. */
#ifndef LT_KERNELS_ENGRAM_H
#define LT_KERNELS_ENGRAM_H

#include "kernels/inputs.h"

enum { LT_MAX_NGRAM = 8, LT_MAX_ENGRAM_TABLES = 64, LT_ENGRAM_GROUP = 32 /* elements under one scale */ };

/* With a[k] the class of the token k places back times multipliers[k], the hash of the n-gram that ends at a
 * token is the XOR of a[0] to a[n - 1]. A table has a prime number of rows, and the hash modulo that picks.
 */
typedef struct lt_engram {
    const int32_t *classes; /* by token */
    int32_t first_class;    /* of the tokens before the first */
    int longest;            /* n-gram */
    int64_t multipliers[LT_MAX_NGRAM];
    int tables, width; /* the width is a multiple of LT_ENGRAM_GROUP */
    struct {
        int32_t ngram, rows;
        int64_t first_row;
    } table[LT_MAX_ENGRAM_TABLES];
    const uint8_t *codes, *scales; /* e4m3 and e8m0, in staging memory, which a GPU reads itself */
} lt_engram;

typedef struct lt_engram_rows_args {
    int tokens, sequences;
    lt_batch_arrays batch; /* only read */
    lt_engram engram;
    lt_paged_states states; /* the classes of the last longest - 1 tokens as fp32, the latest first */
    lt_rows output;         /* [tokens][tables][width] */
} lt_engram_rows_args;

/* The class of the token `age` places before token t, which is in sequence s. */
LT_INLINE int32_t lt_engram_class(const lt_engram_rows_args *args, int s, int t, int age) {
    const lt_batch_arrays *batch = &args->batch;
    int before_step = age - (t - batch->query_starts[s]);
    if (age > batch->positions[t])
        return args->engram.first_class;
    if (before_step <= 0)
        return args->engram.classes[batch->ids[t - age]];
    return (int32_t)*lt_state_at(&args->states, batch->resume_slots[s], 4 * (uint32_t)(before_step - 1));
}

LT_INLINE void lt_save_engram_state(const lt_engram_rows_args *args, int s, int t) {
    int slot = args->batch.save_slots[t];
    for (int age = 0; slot >= 0 && age < args->engram.longest - 1; age++)
        *lt_state_at(&args->states, slot, 4 * (uint32_t)age) = (float)lt_engram_class(args, s, t, age);
}

/* The index of the first element of token t's row in a table. */
LT_INLINE int64_t lt_engram_row_start(const lt_engram_rows_args *args, int s, int t, int table) {
    const lt_engram *engram = &args->engram;
    uint64_t hash = 0;
    for (int age = 0; age < engram->table[table].ngram; age++)
        hash ^= (uint64_t)lt_engram_class(args, s, t, age) * (uint64_t)engram->multipliers[age];
    return (engram->table[table].first_row + (int64_t)(hash % (uint64_t)engram->table[table].rows)) *
           engram->width;
}

/* With z the sum of rms(stream) * query_gains * key_gains * rms(key) over sqrt(width), a stream gains the
 * value times lt_engram_share(z). The streams are fp32 or the activation type, and `projected` is fp32. */
typedef struct lt_engram_gate_args {
    int tokens, count, width;
    lt_rows streams;                      /* [tokens][count][width] */
    lt_rows projected;                    /* [tokens][count + 1][width]: the keys, and then the value */
    const float *query_gains, *key_gains; /* [count][width] */
    float epsilon;
} lt_engram_gate_args;

/* From the sum of the products before the two norms, and the sums of the squares of the stream and the key.
 */
LT_INLINE float lt_engram_share(const lt_engram_gate_args *args, float dot, float stream_squares,
                                float key_squares) {
    float width = (float)args->width;
    float z = dot / sqrtf(stream_squares / width + args->epsilon) /
              sqrtf(key_squares / width + args->epsilon) / sqrtf(width);
    return 1 / (1 + expf(-copysignf(sqrtf(fmaxf(fabsf(z), 1e-6f)), z)));
}

#endif
