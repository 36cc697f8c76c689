/* The table of operations that models are written in. kernels/ref is the definition of each entry; the CPU
 * and CUDA tables compute the same to within rounding. Attention itself is in kernels/attention.h.
 *
 * Every entry accepts any sizes, zero tokens too, and accumulates in fp32. A token's result depends on no
 * other token's row, NaN included. Entries queue work and neither allocate nor wait, so graphs can hold
 * them. Argument structs are on the host, and are read before the call returns. */
#ifndef LT_KERNELS_KERNELS_H
#define LT_KERNELS_KERNELS_H

#include "kernels/copies.h"
#include "kernels/inputs.h"
#include "kernels/ranks.h"

LT_BEGIN_C

/* kernels/compressor.h, candidates.h and engram.h define these. */
typedef struct lt_compress_args lt_compress_args;
typedef struct lt_round_queries_args lt_round_queries_args;
typedef struct lt_block_scores_args lt_block_scores_args;
typedef struct lt_keep_candidates_args lt_keep_candidates_args;
typedef struct lt_engram_rows_args lt_engram_rows_args;
typedef struct lt_engram_gate_args lt_engram_gate_args;
typedef struct lt_expand_pools_args lt_expand_pools_args;
typedef struct lt_split_keys_args lt_split_keys_args; /* in kernels/key_splits.h */

/* output[t] = table[token t]. A negative token ~r stands for latest[r], which the previous step sampled. */
typedef struct lt_embed_args {
    int tokens;
    const int32_t *ids, *latest;
    lt_weight table; /* in any type but LT_E4M3, LT_INT4 and LT_E2M1 */
    lt_rows output;  /* the activation type, or fp32 */
    int first_token; /* that of the table's first row; a token outside the table gives zeros */
    float scale;     /* multiplies the rows, unless it is 0 */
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

enum { LT_MAX_PROJECTIONS = 6, LT_MAX_FUSED_UPDATES = 2 };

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
    /* Lets the CPU multiply in bf16, unless the weights are fp32, or round the activations that meet integer
     * or 4-bit weights to 16-bit integers, with a scale for each token. */
    bool may_round;
    /* Only for `fused_linear`, in place of cache updates: a call of `compress` for the same tokens; or NULL.
     */
    const lt_compress_args *compress;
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
    /* For indexers, and for heads of which only a part turns. */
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
    bool sqrt_softplus; /* gives the scores instead */
    /* [vocabulary][chosen], or NULL. A token's id then fixes its experts, in this order. An entry is an
     * expert's id, plus LT_MAX_EXPERTS for each time that its score counts. */
    const int32_t *fixed;
} lt_router;

LT_INLINE float lt_sqrt_softplus(float logit) {
    return sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
}

/* Normalises the residual stream into `hidden`, and routes on that as stored. A token's ids are distinct
 * and in range whatever its scores, NaN too, and come best first. */
typedef struct lt_route_args {
    int tokens;
    lt_rows input; /* fp32, or the activation type */
    lt_norm norm;
    lt_router router;
    lt_rows hidden;
    int32_t *ids;             /* [tokens][chosen] */
    float *topk_weights;      /* [tokens][chosen] */
    const int32_t *token_ids; /* [tokens], for a router with fixed experts */
} lt_route_args;

/* output += shared(x) + the sum of shares[j] * experts[ids[j]](x). Either part may be absent: a dense layer
 * has only the first. The order of summation is fixed, so equal calls give equal bits. */
typedef struct lt_feed_forward_args {
    int tokens;
    lt_rows input;
    lt_mlp shared;
    /* On the host, all of one shape and type. On a GPU all gates lie back to back in order, as do all ups
     * and all downs, and likewise their scales. The size of groups is the same for a gate and its up, and
     * from expert to expert. The shared MLP may have another type. */
    const lt_mlp *experts;
    int expert_count, chosen;
    const int32_t *ids; /* [tokens][chosen]; a token's are distinct */
    const float *topk_weights;
    uint64_t *experts_read; /* grows by the number of distinct ids; may be NULL */
    lt_rows output;         /* fp32 */
    float expert_limit; /* unless 0, routed experts cap gate * x at this, and up * x at plus and minus this */
    float shared_limit; /* likewise for the shared part */
    int first_expert;   /* the id of experts[0]; ids that are not among `experts` add and cost nothing */
    int router_experts; /* how many ids there are, if more than expert_count. It only guides tuning. */
    lt_situ situ;       /* of both parts. It excludes expert_limit. */
    bool may_round;     /* as in lt_linear_args, for all three products; integers may have 8 bits */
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
 * magnitude * sigmoid(m[count + s] * gains[1] + bias[count + s]) + floor. The head's mixer only reads; one
 * without a weight takes the mean.
 *
 * With Sinkhorn iterations (mHC) the write gains have no floor, and stream j first becomes the sum over i of
 * C[i][j] times stream i. C starts as the softmax of each row of the rest of m * gains[2] + bias, plus floor.
 * Its columns, and then its rows and columns in turn, are divided by their sums plus floor. */
typedef struct lt_hyper_connection {
    lt_weight weight; /* [0, count, 2 * count, or (2 + count) * count][count * width], of 16 bits or more */
    const float *bias, *gains;
    float norm_epsilon, floor, magnitude;
    int sinkhorn_iterations; /* the same in all of a model's mixers, the head's too */
} lt_hyper_connection;

enum { LT_MAX_MIXES = (2 + LT_MAX_STREAMS) * LT_MAX_STREAMS };

/* The write gains of one token: a gain for each stream, and then C if there is one. */
LT_INLINE int lt_write_gain_count(int count, int sinkhorn_iterations) {
    return sinkhorn_iterations ? (1 + count) * count : count;
}

/* What element `row` of m becomes: a read gain, a write gain, or an input of C's softmax. */
LT_INLINE float lt_stream_gain(const lt_hyper_connection *mixer, int count, int row, float m) {
    float logit = m * mixer->gains[LT_MIN(row / count, 2)] + mixer->bias[row], gate = 1 / (1 + expf(-logit));
    return row < count       ? gate + mixer->floor
           : row < 2 * count ? mixer->magnitude * gate + (mixer->sinkhorn_iterations ? 0 : mixer->floor)
                             : logit;
}

/* Step 0 of making C takes the softmax of row `line`. Odd steps normalise that column, and even ones that
 * row. There are twice as many steps as iterations. */
LT_INLINE void lt_sinkhorn_step(float *c, int count, float floor, int step, int line) {
    int64_t stride = step % 2 ? count : 1;
    float *x = c + (step % 2 ? line : (int64_t)line * count), largest = -INFINITY, sum = 0;
    for (int i = 0; i < count && !step; i++)
        largest = fmaxf(largest, x[i]);
    for (int i = 0; i < count; i++)
        sum += x[i * stride] = step ? x[i * stride] : expf(x[i] - largest);
    float inverse = 1 / (sum + (step ? floor : 0));
    for (int i = 0; i < count; i++)
        x[i * stride] = x[i * stride] * inverse + (step ? 0 : floor);
}

/* Between two blocks of a model with several residual streams: adds the last block's output to each stream by
 * its write gain and zeroes it, then mixes the next block's input and sets that block's write gains. The
 * output is fp32. The streams, which are rounded before any use, and the input may have the activation type.
 */
typedef struct lt_hyper_connection_args {
    int tokens, count, width;
    bool first;      /* `block_output` is the embedding, and every stream starts as a copy of it */
    lt_rows streams; /* [tokens][count][width] */
    lt_rows block_output, block_input;
    float *write_gains; /* [tokens][lt_write_gain_count] */
    lt_hyper_connection mixer;
    bool written; /* the streams have the last block's output already */
    /* [tokens][count] each, or NULL. With either, mixing is delayed: the input is mixed by the earlier read
     * gains, or is the mean without them, and the mixer's own become the later ones. */
    const float *earlier_read_gains;
    float *later_read_gains;
    /* A call that `may_defer` may leave its write gains and later read gains to the next call, which then has
     * the same tokens and names it as `deferred`, on the host. Otherwise that is NULL. */
    bool may_defer;
    const struct lt_hyper_connection_args *deferred;
} lt_hyper_connection_args;

/* The gain with which token t's input reads a stream, where `own` is the mixer's, if it has a weight. */
LT_INLINE float lt_read_gain(const lt_hyper_connection_args *args, int64_t t, int stream, float own) {
    if (args->earlier_read_gains)
        return args->earlier_read_gains[t * args->count + stream];
    return args->mixer.weight.rows && !args->later_read_gains ? own : 1 / (float)args->count;
}

enum { LT_MAX_RESIDUAL_BLOCKS = 31 };

/* Attention over depth. Layers come in *residual blocks*, and each residual block sums its blocks' outputs
 * apart. With x the sums of the closed residual blocks and that of the open one:
 *
 *     block_input = the sum of softmax(query . norm(x)) x
 *
 * All rows are fp32. */
typedef struct lt_attention_residual_args {
    int tokens, width;
    int closed;   /* residual blocks; at most LT_MAX_RESIDUAL_BLOCKS */
    lt_rows sums; /* [residual block][tokens][width], of the closed residual blocks */
    lt_rows open_sum, block_input;
    const float *query; /* [width] */
    lt_norm norm;
    bool closes; /* afterwards the open sum becomes that of residual block `closed`, and starts again from
                    zero */
} lt_attention_residual_args;

/* Token t's sum of a residual block, of which the last is the open one. */
LT_INLINE float *lt_residual_block_sum(const lt_attention_residual_args *args, int residual_block, int t) {
    return (float *)(residual_block < args->closed
                         ? lt_row(args->sums, (int64_t)residual_block * args->tokens + t)
                         : lt_row(args->open_sum, t));
}

/* Where `closes` moves token t's open sum. */
LT_INLINE float *lt_closed_sum(const lt_attention_residual_args *args, int t) {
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

/* The bits that eight such bytes keep. Clearing bit 5 of an e4m3 rules out NaN. */
LT_INLINE uint64_t lt_random_code_mask(lt_dtype dtype) {
    return dtype == LT_E4M3_CODE ? 0xdfdfdfdfdfdfdfdfu : ~(uint64_t)0;
}

/* The RMS of such bytes, read as elements of a grouped type. */
LT_INLINE float lt_code_rms(lt_dtype dtype) {
    return dtype == LT_INT8 ? 73.9f : dtype == LT_E4M3_CODE ? 7.4f : dtype == LT_INT4 ? 4.6f : 2.9f;
}

/* Sums over the calls of one operation. */
typedef struct lt_call_sums {
    uint64_t nanoseconds, calls, experts_read;
} lt_call_sums;

/* Counts a call that has just ended, and all time since the last stamp. */
typedef struct lt_stamp_args {
    lt_call_sums *tally;
    lt_call_sums *last;           /* the clock and *experts_read at the last stamp */
    const uint64_t *experts_read; /* or NULL */
} lt_stamp_args;

LT_INLINE void lt_stamp_at(const lt_stamp_args *args, uint64_t nanoseconds) {
    lt_call_sums last = *args->last, sums = *args->tally;
    lt_call_sums now = {nanoseconds, 0, args->experts_read ? *args->experts_read : last.experts_read};
    sums.nanoseconds += now.nanoseconds - last.nanoseconds;
    sums.calls++;
    sums.experts_read += now.experts_read - last.experts_read;
    *args->tally = sums;
    *args->last = now;
}

typedef struct lt_kernels {
    const char *name;
    void (*embed)(lt_exec exec, const lt_embed_args *args);
    void (*rms_norm)(lt_exec exec, const lt_rms_norm_args *args);
    void (*linear)(lt_exec exec, const lt_linear_args *args);
    /* One launch for `linear` and for cache updates of the same tokens that do not depend on it. Here weights
     * may be of any types. It returns false, with nothing queued, where that cannot be done; a table that
     * never can has NULL. */
    bool (*fused_linear)(lt_exec exec, const lt_linear_args *args, const lt_cache_update_args *updates,
                         int update_count);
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
    void (*hyper_connection)(lt_exec exec, const lt_hyper_connection_args *args);
    void (*sample)(lt_exec exec, const lt_sample_args *args);
    /* Optional, at load. It may rearrange, in place, MLPs that lie back to back as routed experts do, and
     * then marks their weights as tiled. Their inputs must afterwards be bf16, in rows aligned to 16 bytes.
     */
    void (*tile_mlps)(lt_exec exec, lt_mlp *mlps, int count);
    /* The entries from here on use no scratch. */
    void (*attention_residual)(lt_exec exec, const lt_attention_residual_args *args);
    void (*compress)(lt_exec exec, const lt_compress_args *args);
    void (*round_queries)(lt_exec exec, const lt_round_queries_args *args);
    void (*block_scores)(lt_exec exec, const lt_block_scores_args *args);
    void (*keep_candidates)(lt_exec exec, const lt_keep_candidates_args *args);
    void (*engram_rows)(lt_exec exec, const lt_engram_rows_args *args);
    void (*engram_gate)(lt_exec exec, const lt_engram_gate_args *args);
    void (*expand_pools)(lt_exec exec, const lt_expand_pools_args *args);
    void (*split_keys)(lt_exec exec, const lt_split_keys_args *args);
    void (*verify)(lt_exec exec, const lt_verify_args *args);
    void (*shift_hidden)(lt_exec exec, const lt_shift_hidden_args *args);
    void (*expand_logits)(lt_exec exec, const lt_expand_logits_args *args);
    void (*prepare_batch)(lt_exec exec, const lt_prepare_batch_args *args);
    void (*record_progress)(lt_exec exec, const lt_step_arrays *step);
    void (*copy_host_rows)(lt_exec exec, const lt_copy_host_rows_args *args);
    void (*add_norm)(lt_exec exec, const lt_add_norm_args *args);
    void (*regroup)(lt_exec exec, const lt_regroup_args *args);
    void (*local_top_k)(lt_exec exec, const lt_local_top_k_args *args);
    void (*global_top_k)(lt_exec exec, const lt_global_top_k_args *args);
    void (*change_table)(lt_exec exec, int32_t *table, const lt_table_change *changes, int count);
    /* Makes `from`, of 16 bits or more, an LT_E4M3 weight: each element becomes e4m3(element / its block's
     * scale). */
    void (*quantize)(lt_exec exec, lt_weight from, uint8_t *data, float *scales);
    /* data[i] = mean + deviation * lt_random_element(seed, i), as fp32 or bf16. As a grouped type,
     * byte i of `count` is lt_random_code(seed, i) under its mask, and `count` is a multiple of 8. */
    void (*fill_random)(lt_exec exec, void *data, lt_dtype dtype, size_t count, uint64_t seed, float mean,
                        float deviation);
    /* Reads `bytes`, a multiple of 4,096, as fast as the device can: the limit that benchmarks quote. The
     * XOR of its 32-bit words goes into *checksum, XORed with what was there. */
    void (*read_through)(lt_exec exec, const void *data, size_t bytes, uint32_t *checksum);
    void (*stamp)(lt_exec exec, const lt_stamp_args *args);
} lt_kernels;

/* The definitions. They run on the CPU, on one thread, in any activation type, and use no scratch. */
const lt_kernels *lt_reference_kernels(void);

/* The fastest table that this processor can run. */
const lt_kernels *lt_cpu_kernels(void);
const lt_kernels *lt_cuda_kernels(void);

LT_END_C
#endif
