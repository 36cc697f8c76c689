/* The table of operations that models are written in. kernels/ref is the definition of each entry; the CPU
 * and CUDA tables compute the same to within rounding. Attention itself is in kernels/attention.h.
 *
 * Every entry accepts any sizes, zero tokens too, and accumulates in fp32. A token's result depends on no
 * other token's row, NaN included. Entries queue work and neither allocate nor wait, so graphs can hold
 * them. Argument structs are on the host, and are read before the call returns. */
#ifndef LT_KERNELS_KERNELS_H
#define LT_KERNELS_KERNELS_H

#include "kernels/drafting.h"
#include "kernels/moves.h"
#include "kernels/ranks.h"

LT_BEGIN_C

/* output[t] = table[token t]. A negative token ~r stands for latest[r], which the previous step sampled. */
typedef struct lt_embed_args {
    int tokens;
    const int32_t *ids, *latest;
    lt_weight table; /* in any type but LT_E4M3, LT_INT4 and LT_E2M1 */
    lt_rows output;  /* the activation type, or fp32 */
    int first_token; /* that of the table's first row; a token outside the table gives zeros */
} lt_embed_args;

/* Token t's row of the table, or -1. */
LT_INLINE int lt_embed_row(const lt_embed_args *args, int t) {
    int row = (args->ids[t] < 0 ? args->latest[~args->ids[t]] : args->ids[t]) - args->first_token;
    return row >= 0 && row < args->table.rows ? row : -1;
}

/* output[t] = norm(input[select ? select[t] : t]). Without a norm it only converts. */
typedef struct lt_rms_norm_args {
    int tokens, width;
    lt_rows input;
    const int32_t *select;
    lt_norm norm;
    lt_rows output;
} lt_rms_norm_args;

typedef struct lt_projection {
    lt_weight weight;
    const float *bias; /* or NULL */
    lt_rows output;    /* the activation type, or fp32 */
} lt_projection;

enum { LT_MAX_PROJECTIONS = 6 };

/* output (+)= weight * norm(input) + bias, for several weights that share an input. With a norm the input
 * may be fp32 whatever `dtype` is; the normalised value is rounded to `dtype`. Either all weights are LT_E4M3
 * or none is. Hopper may round bf16 activations that meet such weights to e4m3, with a scale for every
 * LT_BLOCK. If one weight is grouped, all have its type and its kind of groups. */
typedef struct lt_linear_args {
    int tokens;
    lt_dtype dtype; /* the activation type */
    lt_rows input;
    lt_norm norm;
    int count;
    lt_projection projections[LT_MAX_PROJECTIONS];
    bool accumulate; /* only into fp32 outputs */
    /* Lets the CPU round the activations that meet integer or MXFP4 weights to 16-bit integers, with a scale
     * for each token. */
    bool may_round;
} lt_linear_args;

/* Rotary positions. output[t] is cos then sin of positions[t] * frequencies[i], each times `scale`. The
 * product is rounded to fp32, as in transformers. */
typedef struct lt_rotations_args {
    int tokens, pairs;
    const int32_t *positions;
    const float *frequencies; /* [pairs] */
    float scale;
    float *output; /* [tokens][2 * pairs] */
} lt_rotations_args;

/* What happens to each of `heads` runs of `head_dim` elements at the front of a row: the first `norm_dim`
 * are normalised, then the last `rope_dim` are rotated. */
typedef struct lt_head_transform {
    int heads, head_dim;
    lt_norm norm;
    int norm_dim;
    int rope_dim;           /* 0 for no rotation */
    bool rope_interleaved;  /* rotate elements (2i, 2i + 1), not (i, i + rope_dim / 2) */
    const float *rotations; /* [tokens][rope_dim], from `rotations` */
    /* For indexers. */
    const float *norm_bias; /* makes the norm a LayerNorm: the mean is taken out first, and this added last */
    bool rope_first;        /* rotate the first `rope_dim` elements */
} lt_head_transform;

typedef struct lt_transform_args {
    int tokens;
    lt_rows rows; /* changed in place */
    lt_head_transform transform;
} lt_transform_args;

/* Normalise, rotate and store. Elements past the transformed heads are stored as they are. */
typedef struct lt_cache_update_args {
    int tokens;
    lt_rows input; /* [tokens][cache.width] */
    lt_head_transform transform;
    const int32_t *slots; /* [tokens]; a negative slot writes nothing */
    lt_paged_rows cache;
} lt_cache_update_args;

/* MLA's up-projection from the latent. For each head `weight` has nope_dim key rows, then value_dim value
 * rows, all `latent` wide. It has 16 bits or more. */
typedef struct lt_up_projection {
    lt_weight weight;
    int heads, nope_dim, value_dim;
} lt_up_projection;

/* Folds the key up-projection into queries: each head's [nope | rope] becomes [nope * W_key | rotated rope].
 * The transform has no norm, and rotates either nothing or all that follows nope. */
typedef struct lt_absorb_args {
    int tokens;
    lt_rows input; /* [tokens][heads][transform.head_dim] */
    lt_head_transform transform;
    lt_up_projection up;
    lt_rows output; /* [tokens][heads][latent + head_dim - nope_dim] */
} lt_absorb_args;

/* Applies the value up-projection to each head's attention output. */
typedef struct lt_expand_values_args {
    int tokens;
    lt_rows input; /* [tokens][heads][latent] */
    lt_up_projection up;
    lt_rows output; /* [tokens][heads][value_dim] */
} lt_expand_values_args;

/* down * (silu(gate * x) . (up * x)). */
typedef struct lt_mlp {
    lt_weight gate, up, down;
} lt_mlp;

/* SiTU takes the place of silu(g) . u with bound(g) . sigmoid(g) . bound(u), where bound(x) = b tanh(x / b).
 */
typedef struct lt_situ {
    float gate_bound, up_bound; /* both 0 for SiLU */
} lt_situ;

enum { LT_MAX_EXPERTS = 1024, LT_MAX_CHOSEN_EXPERTS = 32 };

/* Scores are a softmax or a sigmoid of weight * x. Experts are chosen by score + bias within the best
 * `chosen_groups` groups, and a group ranks by the sum of its best `group_votes`. Ties go to the lower index.
 * Their shares are the unbiased scores, renormalised if asked, times `scale`. */
typedef struct lt_router {
    lt_weight weight;  /* [experts][hidden], of 16 bits or more */
    const float *bias; /* or NULL */
    bool sigmoid, renormalize;
    int chosen, groups, chosen_groups, group_votes;
    float scale;
} lt_router;

/* Normalises the residual stream into `hidden`, and routes on that as stored. A token's ids are distinct
 * and in range whatever its scores, NaN too, and come best first. */
typedef struct lt_route_args {
    int tokens;
    lt_rows input; /* fp32 */
    lt_norm norm;
    lt_router router;
    lt_rows hidden;
    int32_t *ids;  /* [tokens][chosen] */
    float *shares; /* [tokens][chosen] */
} lt_route_args;

/* output += shared(x) + the sum of shares[j] * experts[ids[j]](x). Either part may be absent: a dense layer
 * has only the first. The order of summation is fixed, so equal calls give equal bits. */
typedef struct lt_feed_forward_args {
    int tokens;
    lt_rows input;
    lt_mlp shared;
    /* On the host, all of one shape and type. On a GPU all gates lie back to back in order, as do all ups
     * and all downs, and likewise their scales. If they are LT_E4M3 or grouped, the shared ones have that
     * type too, and that type of scales. The size of groups is the same for a gate and its up, and from
     * expert to expert. */
    const lt_mlp *experts;
    int expert_count, chosen;
    const int32_t *ids;
    const float *shares;
    uint64_t *experts_read; /* grows by the number of distinct ids; may be NULL */
    lt_rows output;         /* fp32 */
    float expert_limit; /* unless 0, routed experts cap gate * x at this, and up * x at plus and minus this */
    int first_expert;   /* the id of experts[0]; ids that are not among `experts` add and cost nothing */
    int router_experts; /* how many ids there are, if more than expert_count. It only guides tuning. */
    lt_situ situ;       /* of both parts. It excludes expert_limit. */
    bool may_round;     /* as in lt_linear_args, for the input and for what `down` multiplies */
} lt_feed_forward_args;

/* Kimi Delta Attention. For each token and head, with S a [head_dim keys][head_dim values] state:
 *
 *     q, k, v = silu(causal depthwise convolution of the inputs)
 *     q = q / sqrt(|q|^2 + 1e-6) / sqrt(head_dim),   k = k / sqrt(|k|^2 + 1e-6)
 *     S = diag(exp(-exp(a_log) * softplus(decay + decay_bias))) S
 *     S = S + sigmoid(beta) k (v - S^T k)^T
 *     output = norm(S^T q) . sigmoid(gate)
 *
 * With a decay_floor, the decay is exp(decay_floor * sigmoid(exp(a_log) * (decay + decay_bias))) instead.
 *
 * The layer's state is fp32: every head's S, then the last taps - 1 input rows, oldest first. */
typedef struct lt_kda_args {
    int tokens, sequences;
    int heads, head_dim, taps;   /* head_dim is 32, 64 or 128; taps is 2 to 4 */
    lt_rows input;               /* [tokens][q, k, v][heads][head_dim] */
    lt_rows decay, gate;         /* [tokens][heads][head_dim] */
    lt_rows beta;                /* [tokens][heads] */
    const float *convolution;    /* [q, k, v][heads][head_dim][taps]; the last tap is the current token's */
    const float *a_log;          /* [heads] */
    const float *decay_bias;     /* [heads][head_dim] */
    float decay_floor;           /* negative, or 0 for none */
    lt_norm norm;                /* over one head */
    const int32_t *query_starts; /* [sequences + 1]; every sequence has a token */
    const int32_t *resume_slots; /* [sequences]: the state to start from, or -1 for zeros */
    /* [tokens]: where the state after this token goes, or -1. A sequence's last token always has a slot; the
     * others are snapshots. No slot is both read and written in one call. */
    const int32_t *save_slots;
    lt_paged_states states;
    lt_rows output; /* [tokens][heads][head_dim] */
} lt_kda_args;

LT_INLINE size_t lt_kda_state_bytes(int heads, int head_dim, int taps) {
    return sizeof(float) * (size_t)heads * (size_t)head_dim * (size_t)(head_dim + 3 * (taps - 1));
}

/* Scales each head's attention output by the share that its sink leaves, 1 / (1 + exp(sink - lse)), and each
 * element by the sigmoid of its gate. */
typedef struct lt_gate_heads_args {
    int tokens, heads, head_dim;
    lt_rows rows;       /* changed in place */
    const float *sinks; /* [heads], or NULL */
    const float *lse;   /* [tokens][heads], with sinks */
    lt_rows gates;      /* shaped like `rows`, or absent */
} lt_gate_heads_args;

enum { LT_MAX_STREAMS = 8 };

/* With m = weight * (all streams, RMS-normalised as one vector with no gain), a block reads stream s with
 * sigmoid(m[s] * gains[0] + bias[s]) + floor, and writes to it with
 * magnitude * sigmoid(m[count + s] * gains[1] + bias[count + s]) + floor. The head's mixer only reads. */
typedef struct lt_stream_mixer {
    lt_weight weight; /* [2 * count, or count][count * width], of 16 bits or more */
    const float *bias, *gains;
    float norm_epsilon, floor, magnitude;
} lt_stream_mixer;

/* Between two blocks of a model with several residual streams: adds the last block's output to each stream by
 * its write gain and zeroes it, then mixes the next block's input and sets that block's write gains. All rows
 * are fp32. */
typedef struct lt_mix_streams_args {
    int tokens, count, width;
    bool first;      /* `block_output` is the embedding, and every stream starts as a copy of it */
    lt_rows streams; /* [tokens][count][width] */
    lt_rows block_output, block_input;
    float *write_gains; /* [tokens][count] */
    lt_stream_mixer mixer;
} lt_mix_streams_args;

enum { LT_MAX_SPANS = 31 };

/* Attention over depth. Layers come in *spans*, and each span sums its blocks' outputs apart. With x the
 * sums of the closed spans and that of the open one:
 *
 *     block_input = the sum of softmax(query . norm(x)) x
 *
 * All rows are fp32. */
typedef struct lt_mix_spans_args {
    int tokens, width;
    int closed;   /* spans; at most LT_MAX_SPANS */
    lt_rows sums; /* [span][tokens][width], of the closed spans */
    lt_rows open_sum, block_input;
    const float *query; /* [width] */
    lt_norm norm;
    bool closes; /* afterwards the open sum becomes that of span `closed`, and starts again from zero */
} lt_mix_spans_args;

/* Token t's sum of a span, of which the last is the open one. */
LT_INLINE float *lt_span_sum(const lt_mix_spans_args *args, int span, int t) {
    return (float *)(span < args->closed ? lt_row(args->sums, (int64_t)span * args->tokens + t)
                                         : lt_row(args->open_sum, t));
}

/* Where `closes` moves token t's open sum. */
LT_INLINE float *lt_closed_sum(const lt_mix_spans_args *args, int t) {
    return (float *)lt_row(args->sums, (int64_t)args->closed * args->tokens + t);
}

/* The scale that `quantize` gives a block whose largest magnitude is `largest`. */
LT_INLINE float lt_block_scale(float largest) {
    return largest > 1e-30f ? largest / LT_E4M3_MAX : 1;
}

/* table[changes[i].index] = changes[i].value. No index comes twice. */
typedef struct lt_table_change {
    int32_t index, value;
} lt_table_change;

/* Element i of a random array: uniform, with mean 0 and variance 1. */
LT_INLINE float lt_random_element(uint64_t seed, uint64_t index) {
    uint64_t bits = lt_mix64(seed + index / 4) >> (index % 4 * 16) & 0xffff;
    return ((float)bits - 32767.5f) * (1.7320508f / 32768);
}

/* Byte i of a random array of codes: uniform from -127 to 127, but for a second -127. */
LT_INLINE int8_t lt_random_code(uint64_t seed, uint64_t index) {
    int8_t code = (int8_t)(lt_mix64(seed + index / 8) >> (index % 8 * 8));
    return code == -128 ? (int8_t)-127 : code;
}

/* The RMS of such bytes, read as elements of a grouped type. */
LT_INLINE float lt_code_rms(lt_dtype dtype) {
    return dtype == LT_INT8 ? 73.9f : dtype == LT_INT4 ? 4.6f : 2.9f;
}

typedef struct lt_kernels {
    const char *name;
    void (*embed)(lt_exec exec, const lt_embed_args *args);
    void (*rms_norm)(lt_exec exec, const lt_rms_norm_args *args);
    void (*linear)(lt_exec exec, const lt_linear_args *args);
    void (*rotations)(lt_exec exec, const lt_rotations_args *args);
    void (*transform)(lt_exec exec, const lt_transform_args *args);
    void (*cache_update)(lt_exec exec, const lt_cache_update_args *args);
    void (*absorb)(lt_exec exec, const lt_absorb_args *args);
    void (*expand_values)(lt_exec exec, const lt_expand_values_args *args);
    void (*route)(lt_exec exec, const lt_route_args *args);
    void (*feed_forward)(lt_exec exec, const lt_feed_forward_args *args);
    void (*kda)(lt_exec exec, const lt_kda_args *args);
    void (*index_scores)(lt_exec exec, const lt_index_scores_args *args);
    void (*top_k)(lt_exec exec, const lt_top_k_args *args);
    void (*compact)(lt_exec exec, const lt_compact_args *args);
    void (*gate_heads)(lt_exec exec, const lt_gate_heads_args *args);
    void (*mix_streams)(lt_exec exec, const lt_mix_streams_args *args);
    void (*sample)(lt_exec exec, const lt_sample_args *args);
    /* The entries from here on use no scratch. */
    void (*mix_spans)(lt_exec exec, const lt_mix_spans_args *args);
    void (*verify)(lt_exec exec, const lt_verify_args *args);
    void (*shift_hidden)(lt_exec exec, const lt_shift_hidden_args *args);
    void (*prepare_draft)(lt_exec exec, const lt_prepare_draft_args *args);
    void (*move_rows)(lt_exec exec, const lt_move_rows_args *args);
    void (*regroup)(lt_exec exec, const lt_regroup_args *args);
    void (*nominate)(lt_exec exec, const lt_nominate_args *args);
    void (*elect)(lt_exec exec, const lt_elect_args *args);
    void (*change_table)(lt_exec exec, int32_t *table, const lt_table_change *changes, int count);
    /* Makes `from`, of 16 bits or more, an LT_E4M3 weight: each element becomes e4m3(element / its block's
     * scale). */
    void (*quantize)(lt_exec exec, lt_weight from, uint8_t *data, float *scales);
    /* data[i] = mean + deviation * lt_random_element(seed, i), as fp32 or bf16. As LT_INT8 it is
     * lt_random_code(seed, i), and `count` is a multiple of 8. */
    void (*fill_random)(lt_exec exec, void *data, lt_dtype dtype, size_t count, uint64_t seed, float mean,
                        float deviation);
    /* Reads `bytes`, a multiple of 4,096, as fast as the device can: the limit that benchmarks quote. The
     * XOR of its 32-bit words goes into *checksum, XORed with what was there. */
    void (*read_through)(lt_exec exec, const void *data, size_t bytes, uint32_t *checksum);
} lt_kernels;

/* The definitions. They run on the CPU, on one thread, in any activation type, and use no scratch. */
const lt_kernels *lt_reference_kernels(void);

/* The fastest table that this processor can run. */
const lt_kernels *lt_cpu_kernels(void);
const lt_kernels *lt_cuda_kernels(void);

/* The one of those two for `device`. */
const lt_kernels *lt_device_kernels(const lt_device *device);

LT_END_C
#endif
