/* Kimi Delta Attention over long bf16 sequences with heads of 128. docs/kda.md derives the chunked form.
 *
 * A sequence is cut into *windows* of 16 tokens, and a window into *chunks* after each token whose state is
 * saved. With S the state before a chunk, and a row for each of its tokens,
 *
 *     U = solve (V - key_in S)       O = query_in S + mix U       S = diag(decay) S + key_out^T U
 *
 * `prepare` computes everything but S for all windows at once, `scan` carries S along each sequence, and
 * `finish` normalises and gates O. Decays are only ever multiplied together, never divided, so none can
 * overflow however strong they are. */
#include "kernels/cuda/kda.cuh"

#include <initializer_list>

enum { DIM = 128, WINDOW = 16 };

/* Row t of a chunk's matrices. With a(i, j) the product of the decays of tokens i to j: */
struct __align__(16) token_record {
    lt_bf16 key_in[DIM], query_in[DIM]; /* k and q, times a(the chunk's first, t) */
    lt_bf16 key_out[DIM];               /* k a(t + 1, the chunk's last) */
    lt_bf16 value[DIM];
    /* By token j of the window, and zero in other chunks. `mix` is q_t . k_j a(j + 1, t) for j <= t. With A
     * the same for k_t and j < t, `solve` is (I + diag(beta) A)^-1 diag(beta). */
    lt_bf16 solve[WINDOW], mix[WINDOW];
    int4 save; /* x is the slot. Its size makes a record an odd number of vectors, which suits the banks. */
};

struct chunk_scratch {
    token_record *records; /* [heads][tokens] */
    float (*decays)[DIM];  /* [heads][tokens]: the whole chunk's decay, at its last token only */
};

static_assert(sizeof(token_record) + DIM * sizeof(float) <= 13 * DIM, "as lt_kda_scratch promises");

struct window {
    lt_kda_sequence sequence;
    int head, first, count;
};

/* The windows of sequence s are numbered from query_starts[s] / WINDOW + s, which leaves gaps but needs no
 * running sum. */
static unsigned window_blocks(const lt_kda_args &args) {
    return (unsigned)(args.tokens / WINDOW + args.sequences) * args.heads;
}

/* This block's window, with a count of 0 if it has none. Called by whole warps. */
LT_DEVICE window find_window(const lt_kda_args &args) {
    int number = blockIdx.x / args.heads, s = -1;
    for (int base = 0; base < args.sequences; base += LT_WARP) {
        int other = base + threadIdx.x % LT_WARP;
        bool begun = other < args.sequences && args.query_starts[other] / WINDOW + other <= number;
        s += __popc(__ballot_sync(LT_ALL_LANES, begun));
    }
    lt_kda_sequence sequence = lt_kda_sequence_at(args, s);
    int first = sequence.first + (number - sequence.first / WINDOW - s) * WINDOW;
    int count = sequence.end - sequence.first > LT_KDA_SHORT ? min(max(sequence.end - first, 0), WINDOW) : 0;
    return {sequence, (int)(blockIdx.x % args.heads), first, count};
}

/* The save slot of the window's token with this lane's number, or -1. */
LT_DEVICE int lane_slot(const lt_kda_args &args, const window &w) {
    int lane = threadIdx.x % LT_WARP;
    return lane < w.count ? args.save_slots[w.first + lane] : -1;
}

/* A bit for each token that ends a chunk. */
LT_DEVICE unsigned chunk_ends(int lane_slot, int count) {
    return __ballot_sync(LT_ALL_LANES, lane_slot >= 0) | 1u << (count - 1);
}

LT_DEVICE float fast_sigmoid(float x) {
    return __fdividef(1, 1 + __expf(-x));
}

/* Preparing. A thread takes two channels through all of a window's tokens. */

enum { PREPARE_THREADS = DIM / 2, LEVELS = 4, HALF = WINDOW / 2 };

typedef uint32_t packed_inputs[LT_KDA_TAPS - 1 + WINDOW];
typedef float2 channel_pair[WINDOW];

struct prepare_shared {
    union {
        /* Each thread's share of q . q, k . k and q . k for every token. */
        alignas(16) float shares[3 * WINDOW][PREPARE_THREADS + 4];
        /* For each level: the later tokens' keys, their queries, and the earlier tokens' keys. */
        alignas(16) uint32_t operands[LEVELS][3 * HALF][PREPARE_THREADS + 4];
    };
    float dots[3][WINDOW], beta[WINDOW];
    alignas(16) float key_products[WINDOW][WINDOW], query_products[WINDOW][WINDOW]; /* below the diagonal */
};

LT_DEVICE float2 operator*(float2 a, float2 b) {
    return {a.x * b.x, a.y * b.y};
}

LT_DEVICE uint32_t pack(float2 pair) {
    return lt_pack_bf16(pair.x, pair.y);
}

/* Two columns of the window's rows, and zeros past its end. */
LT_DEVICE void load_pairs(const lt_rows &rows, const window &w, int column, int from, int to,
                          uint32_t *pairs) {
    const lt_bf16 *first = (const lt_bf16 *)rows.data + w.first * rows.stride + column;
#pragma unroll
    for (int t = from; t < to; t++)
        pairs[t] = t < w.count ? *(const uint32_t *)(first + t * rows.stride) : 0;
}

LT_DEVICE void load_inputs(const lt_kda_args &args, const window &w, int channel, packed_inputs &inputs) {
    constexpr int PAST = LT_KDA_TAPS - 1;
    load_pairs(args.input, w, channel, 0, WINDOW, inputs + PAST);
    if (w.first > w.sequence.first) {
        load_pairs(args.input, w, channel, -PAST, 0, inputs + PAST);
        return;
    }
#pragma unroll
    for (int age = 1; age <= PAST; age++) {
        bool kept = w.sequence.resume_slot >= 0 && age < args.taps;
        inputs[PAST - age] =
            kept ? pack(*(float2 *)lt_kda_history(args, w.sequence.resume_slot, age, channel)) : 0;
    }
}

LT_DEVICE void convolve(const lt_kda_args &args, int channel, const packed_inputs &inputs,
                        channel_pair &output) {
    float2 taps[LT_KDA_TAPS];
#pragma unroll
    for (int age = 0; age < LT_KDA_TAPS; age++)
        taps[age] = {lt_kda_tap(args, channel, age), lt_kda_tap(args, channel + 1, age)};
#pragma unroll
    for (int t = 0; t < WINDOW; t++) {
        float2 sum = {};
#pragma unroll
        for (int age = 0; age < LT_KDA_TAPS; age++) {
            float2 input = lt_unpack_bf16(inputs[LT_KDA_TAPS - 1 + t - age]);
            sum = {sum.x + taps[age].x * input.x, sum.y + taps[age].y * input.y};
        }
        output[t] = {sum.x * fast_sigmoid(sum.x), sum.y * fast_sigmoid(sum.y)};
    }
}

/* exp(-rate * softplus(x)) */
LT_DEVICE float decay_factor(float rate, float x) {
    return __expf(-rate * (fmaxf(x, 0) + __logf(1 + __expf(-fabsf(x)))));
}

/* Normalises q and k, and leaves their products in shared.dots[2]. */
LT_DEVICE void normalize(channel_pair &q, channel_pair &k, prepare_shared &shared) {
#pragma unroll
    for (int t = 0; t < WINDOW; t++) {
        shared.shares[t][threadIdx.x] = q[t].x * q[t].x + q[t].y * q[t].y;
        shared.shares[WINDOW + t][threadIdx.x] = k[t].x * k[t].x + k[t].y * k[t].y;
        shared.shares[2 * WINDOW + t][threadIdx.x] = q[t].x * k[t].x + q[t].y * k[t].y;
    }
    __syncthreads();
    int kind = threadIdx.x / WINDOW;
    if (kind < 3) {
        float sum = 0;
#pragma unroll 4
        for (int i = 0; i < PREPARE_THREADS / 4; i++) {
            float4 four = ((const float4 *)shared.shares[threadIdx.x])[i];
            sum += four.x + four.y + (four.z + four.w);
        }
        float scale = lt_kda_inverse_length(sum) * (kind == LT_KDA_QUERY ? rsqrtf(DIM) : 1);
        shared.dots[kind][threadIdx.x % WINDOW] = kind < 2 ? scale : sum;
    }
    __syncthreads();
#pragma unroll
    for (int t = 0; t < WINDOW; t++) {
        q[t] = q[t] * float2{shared.dots[LT_KDA_QUERY][t], shared.dots[LT_KDA_QUERY][t]};
        k[t] = k[t] * float2{shared.dots[LT_KDA_KEY][t], shared.dots[LT_KDA_KEY][t]};
    }
}

LT_DEVICE void store_pair(lt_bf16 *row, float2 pair) {
    ((uint32_t *)row)[threadIdx.x] = pack(pair);
}

LT_DEVICE void store_decayed(const channel_pair &q, const channel_pair &k, const channel_pair &decay,
                             int count, unsigned ends, token_record *records, float (*decays)[DIM]) {
    float2 product = {1, 1};
#pragma unroll
    for (int t = 0; t < WINDOW; t++) {
        product = product * decay[t];
        if (t < count) {
            store_pair(records[t].key_in, k[t] * product);
            store_pair(records[t].query_in, q[t] * product);
        }
        if (ends >> t & 1) {
            ((float2 *)decays[t])[threadIdx.x] = product;
            product = {1, 1};
        }
    }
#pragma unroll
    for (int t = WINDOW - 1; t >= 0; t--) {
        product = ends >> t & 1 ? float2{1, 1} : product;
        if (t < count)
            store_pair(records[t].key_out, k[t] * product);
        product = product * decay[t];
    }
}

/* Tokens j < t belong to the level of the highest bit in which they differ. They then lie in neighbouring
 * runs of 2^level tokens, and a(j + 1, t) splits where the runs meet into a factor for j and one for t. So
 * each level is one matrix product of the 8 later tokens with the 8 earlier ones. This is the i-th earlier.
 */
LT_DEVICE constexpr int earlier_token(int level, int i) {
    return (i >> level << (level + 1)) + (i & ((1 << level) - 1));
}

LT_DEVICE void store_operands(const channel_pair &q, const channel_pair &k, const channel_pair &decay,
                              prepare_shared &shared) {
#pragma unroll
    for (int level = 0; level < LEVELS; level++) {
        float2 later_factor, earlier_factor;
#pragma unroll
        for (int i = 0; i < HALF; i++) {
            bool run_begins = i % (1 << level) == 0;
            int t = earlier_token(level, i) + (1 << level), j = earlier_token(level, HALF - 1 - i);
            later_factor = run_begins ? decay[t] : later_factor * decay[t];
            earlier_factor = run_begins ? float2{1, 1} : earlier_factor * decay[j + 1];
            shared.operands[level][i][threadIdx.x] = pack(k[t] * later_factor);
            shared.operands[level][HALF + i][threadIdx.x] = pack(q[t] * later_factor);
            shared.operands[level][3 * HALF - 1 - i][threadIdx.x] = pack(k[j] * earlier_factor);
        }
    }
}

/* Called by a warp. */
LT_DEVICE void multiply_level(int level, unsigned ends, prepare_shared &shared) {
    int lane = threadIdx.x % LT_WARP;
    uint32_t later = lt_shared_address(&shared.operands[level][lane % 16][lane / 16 * 4]);
    uint32_t earlier = lt_shared_address(&shared.operands[level][2 * HALF + lane % 8][lane / 8 * 4]);
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < DIM / 32; step++) {
        uint32_t a[2][4], b[4];
        lt_load_matrices(a[0], later + 64 * step);
        lt_load_matrices(a[1], later + 64 * step + 32);
        lt_load_matrices(b, earlier + 64 * step);
        lt_mma(sums[0], a[0], b[0], b[1]);
        lt_mma(sums[1], a[1], b[2], b[3]);
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int row = lane / 4, column = lane % 4 * 2 + i;
        int t = earlier_token(level, row) + (1 << level), j = earlier_token(level, column);
        if (row >> level != column >> level)
            continue;
        bool same_chunk = !(ends & ((1u << t) - (1u << j)));
        shared.key_products[t][j] = same_chunk ? sums[0][i] + sums[1][i] : 0;
        shared.query_products[t][j] = same_chunk ? sums[0][2 + i] + sums[1][2 + i] : 0;
    }
}

/* Column j, by forward substitution. */
LT_DEVICE void store_solve(const prepare_shared &shared, int j, int count, token_record *records) {
    float column[WINDOW];
#pragma unroll
    for (int t = 0; t < WINDOW; t++) {
        float rest = t == j;
#pragma unroll
        for (int i = 0; i < t; i++)
            rest -= shared.key_products[t][i] * column[i];
        column[t] = shared.beta[t] * rest;
        if (t < count)
            records[t].solve[j] = __float2bfloat16(column[t]);
    }
}

LT_DEVICE void store_mix(const prepare_shared &shared, int j, int count, token_record *records) {
    float own = shared.dots[LT_KDA_QUERY][j] * shared.dots[LT_KDA_KEY][j] * shared.dots[2][j];
    for (int t = 0; t < count; t++)
        records[t].mix[j] = __float2bfloat16(t > j ? shared.query_products[t][j] : t == j ? own : 0);
}

/* Stores v, and returns the others. All loads are issued before the first is used. */
LT_DEVICE void compute_inputs(const lt_kda_args &args, const window &w, channel_pair &q, channel_pair &k,
                              channel_pair &decay, token_record *records) {
    auto channel = [&](int part) { return lt_kda_channel(args, part, w.head, 2 * threadIdx.x); };
    packed_inputs inputs[3];
    uint32_t gates[WINDOW];
#pragma unroll
    for (int part = 2; part >= 0; part--)
        load_inputs(args, w, channel(part), inputs[part]);
    load_pairs(args.decay, w, channel(0), 0, WINDOW, gates);
    float rate = expf(args.a_log[w.head]);
    float2 bias = {args.decay_bias[channel(0)], args.decay_bias[channel(0) + 1]};

    channel_pair v;
    convolve(args, channel(LT_KDA_VALUE), inputs[LT_KDA_VALUE], v);
    convolve(args, channel(LT_KDA_KEY), inputs[LT_KDA_KEY], k);
    convolve(args, channel(LT_KDA_QUERY), inputs[LT_KDA_QUERY], q);
#pragma unroll
    for (int t = 0; t < WINDOW; t++) {
        float2 gate = lt_unpack_bf16(gates[t]);
        decay[t] = {decay_factor(rate, gate.x + bias.x), decay_factor(rate, gate.y + bias.y)};
        if (t < w.count)
            store_pair(records[t].value, v[t]);
    }
}

static __global__ void __launch_bounds__(PREPARE_THREADS, 6)
    kda_prepare(const lt_kda_args args, chunk_scratch scratch) {
    __shared__ prepare_shared shared;
    lt_wait_for_inputs();
    window w = find_window(args);
    if (!w.count)
        return;
    int64_t first = (int64_t)w.head * args.tokens + w.first;
    token_record *records = scratch.records + first;
    int slot = lane_slot(args, w), warp = threadIdx.x / LT_WARP, lane = threadIdx.x % LT_WARP;
    float beta = lane < w.count ? lt_read(args.beta, w.first + lane, w.head) : -INFINITY;
    channel_pair q, k, decay;
    compute_inputs(args, w, q, k, decay, records);
    if (threadIdx.x < WINDOW)
        shared.beta[lane] = fast_sigmoid(beta);
    if ((int)threadIdx.x < w.count)
        records[lane].save = {slot};
    unsigned ends = chunk_ends(slot, w.count);
    normalize(q, k, shared);
    store_decayed(q, k, decay, w.count, ends, records, scratch.decays + first);
    store_operands(q, k, decay, shared);
    __syncthreads();
    multiply_level(2 * warp, ends, shared);
    multiply_level(2 * warp + 1, ends, shared);
    __syncthreads();
    if (lane < WINDOW && warp == 0)
        store_solve(shared, lane, w.count, records);
    else if (lane < WINDOW)
        store_mix(shared, lane, w.count, records);
}

/* Scanning. Value columns never meet, so each warp carries 16 of them alone. It holds them transposed, as
 * sums of lt_mma, and works with the transposed equations: each result is then the next product's `a`. */

enum { STAGES = 4, WARP_VALUES = 16 };

struct scan_stage {
    token_record records[WINDOW];
    float decay[DIM]; /* of the window's last chunk */
};

/* The 16 x 16 matrix at `column` of a field of the stage's records, as the `b` of two products. */
LT_DEVICE void load_operand(uint32_t (&b)[4], const lt_bf16 *field, int column) {
    int lane = threadIdx.x % LT_WARP, token = lane / 16 * 8 + lane % 8;
    lt_load_matrices(b, lt_shared_address(field) + token * sizeof(token_record) +
                            2 * (column + lane / 8 % 2 * 8));
}

/* The same matrix transposed, as an `a`. Its two `b`s are matrices 0 and 2, and 1 and 3. */
LT_DEVICE void load_transposed(uint32_t (&a)[4], const lt_bf16 *field, int column) {
    int lane = threadIdx.x % LT_WARP, token = lane / 16 * 8 + lane % 8;
    lt_load_matrices_transposed(a, lt_shared_address(field) + token * sizeof(token_record) +
                                       2 * (column + lane / 8 % 2 * 8));
}

/* [16 values][16 tokens] */
struct by_token {
    float sums[2][4];

    /* += a * the field's matrix^T */
    __device__ void add_product(const uint32_t (&a)[4], const lt_bf16 *field, int column) {
        uint32_t b[4];
        load_operand(b, field, column);
        lt_mma(sums[0], a, b[0], b[1]);
        lt_mma(sums[1], a, b[2], b[3]);
    }
};

LT_DEVICE uint32_t transpose_matrix(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

struct warp_state {
    float sums[DIM / 8][4]; /* S^T: [16 values][DIM keys] */
    int head, first_value;

    /* Calls visit(an element, its place in the slot). Each lane looks up 4 of the 128 rows. */
    template <typename Visit>
    __device__ void for_each_element(const lt_kda_args &args, int slot, Visit visit) {
        int lane = threadIdx.x % LT_WARP;
        uintptr_t rows[DIM / LT_WARP];
#pragma unroll
        for (int i = 0; i < DIM / LT_WARP; i++)
            rows[i] = (uintptr_t)lt_kda_state_row(args, slot, head, i * LT_WARP + lane);
#pragma unroll
        for (int i = 0; i < DIM / 4; i++) {
            int key = i / 2 * 8 + lane % 4 * 2 + i % 2;
            float *row = (float *)__shfl_sync(LT_ALL_LANES, rows[i / 8], key % LT_WARP);
            visit(sums[i / 2][i % 2], row + first_value + lane / 4);
            visit(sums[i / 2][2 + i % 2], row + first_value + lane / 4 + 8);
        }
    }

    /* (V - key_in S)^T for the tokens whose bits are set, and zero for the others. */
    __device__ void residual(uint32_t (&a)[4], const token_record &fields, by_token &predicted,
                             unsigned tokens) const {
        load_transposed(a, fields.value, first_value);
        tokens >>= threadIdx.x % 4 * 2;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float2 value = lt_unpack_bf16(a[i]);
            const float *sums = predicted.sums[i / 2] + i % 2 * 2;
            a[i] = lt_pack_bf16(tokens >> (i / 2 * 8) & 1 ? value.x - sums[0] : 0,
                                tokens >> (i / 2 * 8) & 2 ? value.y - sums[1] : 0);
        }
    }

    /* Takes the chunk whose tokens' bits are set, and returns O^T. */
    __device__ by_token advance(const token_record &fields, unsigned tokens, const float *decay) {
        by_token predicted = {}, output = {}, update = {};
        uint32_t a[4];
#pragma unroll
        for (int step = 0; step < DIM / 16; step++) {
            lt_sums_as_operand(a, sums[2 * step], sums[2 * step + 1]);
            predicted.add_product(a, fields.key_in, 16 * step);
            output.add_product(a, fields.query_in, 16 * step);
        }
#pragma unroll
        for (int i = 0; i < DIM / 8; i++) {
            float2 factors = ((const float2 *)decay)[4 * i + threadIdx.x % 4];
#pragma unroll
            for (int j = 0; j < 4; j++)
                sums[i][j] *= j % 2 ? factors.y : factors.x;
        }
        residual(a, fields, predicted, tokens);
        update.add_product(a, fields.solve, 0);
        lt_sums_as_operand(a, update.sums[0], update.sums[1]);
        output.add_product(a, fields.mix, 0);
#pragma unroll
        for (int step = 0; step < DIM / 16; step++) {
            uint32_t b[4];
            load_transposed(b, fields.key_out, 16 * step);
            lt_mma(sums[2 * step], a, b[0], b[2]);
            lt_mma(sums[2 * step + 1], a, b[1], b[3]);
        }
        return output;
    }

    __device__ void store_output(const lt_rows &rows, int first_token, unsigned tokens,
                                 const by_token &output) const {
        int lane = threadIdx.x % LT_WARP;
        uint32_t pairs[4];
        lt_sums_as_operand(pairs, output.sums[0], output.sums[1]);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int token = i / 2 * 8 + lane / 4, column = head * DIM + first_value + i % 2 * 8 + lane % 4 * 2;
            uint32_t pair = transpose_matrix(pairs[i]);
            if (tokens >> token & 1)
                *(uint32_t *)((lt_bf16 *)rows.data + (first_token + token) * rows.stride + column) = pair;
        }
    }
};

/* Copies the window of `count` tokens whose first record is `first`. Rows past its end become zeros. */
template <int THREADS>
LT_DEVICE void copy_window(scan_stage &stage, const chunk_scratch &scratch, int64_t first, int count) {
    constexpr int RECORD_VECTORS = sizeof(token_record) / 16, VECTORS = WINDOW * RECORD_VECTORS;
    if (count > 0) {
        const uint4 *from = (const uint4 *)(scratch.records + first) + threadIdx.x;
        uint32_t to = lt_shared_address(stage.records) + 16 * threadIdx.x;
#pragma unroll
        for (int i = 0; i < VECTORS; i += THREADS)
            if (i + THREADS <= VECTORS || i + threadIdx.x < VECTORS)
                lt_copy_async(to + 16 * i, from + i, i + (int)threadIdx.x < count * RECORD_VECTORS);
        if (threadIdx.x < DIM / 4)
            lt_copy_async(lt_shared_address(stage.decay + 4 * threadIdx.x),
                          scratch.decays[first + count - 1] + 4 * threadIdx.x);
    }
    lt_commit_copies();
}

LT_DEVICE void scan_window(const lt_kda_args &args, scan_stage &stage, float (*decays)[DIM], int first_token,
                           int count, warp_state &state) {
    int lane = threadIdx.x % LT_WARP, own_slot = lane < count ? stage.records[lane].save.x : -1;
    unsigned ends = chunk_ends(own_slot, count), done = 0;
    while (ends) {
        int last = __ffs(ends) - 1;
        unsigned tokens = (2u << last) - 1 - done;
        ends &= ends - 1;
        done |= tokens;
        by_token output = state.advance(stage.records[0], tokens, ends ? decays[last] : stage.decay);
        state.store_output(args.output, first_token, tokens, output);
        int slot = __shfl_sync(LT_ALL_LANES, own_slot, last);
        if (slot >= 0)
            state.for_each_element(args, slot, [](float element, float *place) { __stcs(place, element); });
    }
}

/* The grid is (shares of the value columns, heads, sequences). */
template <int WARPS>
static __global__ void __launch_bounds__(WARPS *LT_WARP)
    kda_scan(const lt_kda_args args, chunk_scratch scratch) {
    extern __shared__ scan_stage stages[];
    lt_wait_for_inputs();
    lt_kda_sequence sequence = lt_kda_sequence_at(args, blockIdx.z);
    if (sequence.end - sequence.first <= LT_KDA_SHORT)
        return;
    int64_t head_start = (int64_t)blockIdx.y * args.tokens;
    auto copy = [&](int number) {
        int first = sequence.first + number * WINDOW;
        copy_window<WARPS * LT_WARP>(stages[number % STAGES], scratch, head_start + first,
                                     min(sequence.end - first, WINDOW));
    };
    for (int number = 0; number < STAGES - 1; number++)
        copy(number);
    warp_state state = {{}, (int)blockIdx.y, (int)(blockIdx.x * WARPS + threadIdx.x / LT_WARP) * WARP_VALUES};
    if (sequence.resume_slot >= 0)
        state.for_each_element(args, sequence.resume_slot,
                               [](float &element, float *place) { element = __ldcs(place); });
    for (int number = 0, first = sequence.first; first < sequence.end; number++, first += WINDOW) {
        lt_wait_for_copies<STAGES - 2>();
        __syncthreads();
        copy(number + STAGES - 1);
        scan_window(args, stages[number % STAGES], scratch.decays + head_start + first, first,
                    min(sequence.end - first, WINDOW), state);
    }
}

/* Finishing. A thread takes 8 columns of one of a window's tokens. */

enum { TOKEN_THREADS = DIM / 8, FINISH_THREADS = WINDOW * TOKEN_THREADS };

LT_DEVICE void save_histories(const lt_kda_args &args, const window &w, int own_slot) {
    for (unsigned saved = __ballot_sync(LT_ALL_LANES, own_slot >= 0); saved; saved &= saved - 1) {
        int t = __ffs(saved) - 1, slot = __shfl_sync(LT_ALL_LANES, own_slot, t);
        for (int i = threadIdx.x; i < (args.taps - 1) * 3 * DIM; i += FINISH_THREADS) {
            int age = 1 + i / (3 * DIM), channel = lt_kda_channel(args, i / DIM % 3, w.head, i % DIM);
            *lt_kda_history(args, slot, age, channel) =
                lt_kda_input(args, w.sequence, w.first + t + 1 - age, channel);
        }
    }
}

static __global__ void __launch_bounds__(FINISH_THREADS) kda_finish(const lt_kda_args args) {
    lt_wait_for_inputs();
    window w = find_window(args);
    if (!w.count)
        return;
    int slot = lane_slot(args, w), t = threadIdx.x / TOKEN_THREADS, element = threadIdx.x % TOKEN_THREADS * 8;
    auto own = [&](lt_rows rows) {
        return (uint4 *)lt_rows_at(rows, w.first + t, w.head * DIM + element).data;
    };
    alignas(16) uint32_t outputs[4] = {}, gates[4] = {};
    if (t < w.count) {
        *(uint4 *)outputs = *own(args.output);
        *(uint4 *)gates = *own(args.gate);
    }
    float squares = 0;
    for (uint32_t pair : outputs) {
        float2 square = lt_unpack_bf16(pair) * lt_unpack_bf16(pair);
        squares += square.x + square.y;
    }
    float scale = rsqrtf(lt_warp_sum(squares, TOKEN_THREADS) / DIM + args.norm.epsilon);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float *weights = args.norm.weight + element + 2 * i;
        float2 gate = lt_unpack_bf16(gates[i]);
        outputs[i] = pack(lt_unpack_bf16(outputs[i]) * float2{scale * weights[0] * fast_sigmoid(gate.x),
                                                              scale * weights[1] * fast_sigmoid(gate.y)});
    }
    if (t < w.count)
        *own(args.output) = *(uint4 *)outputs;
    save_histories(args, w, slot);
}

bool lt_kda_can_chunk(const lt_kda_args &args) {
    for (const lt_rows &rows : {args.input, args.decay, args.gate, args.output})
        if (rows.dtype != LT_BF16 || !lt_rows_aligned(rows))
            return false;
    return args.head_dim == DIM;
}

template <int WARPS> static void launch_scan(lt_exec exec, const lt_kda_args &args, chunk_scratch scratch) {
    lt_launch(exec.device, kda_scan<WARPS>,
              {dim3(DIM / WARP_VALUES / WARPS, args.heads, args.sequences), WARPS * LT_WARP,
               STAGES * sizeof(scan_stage)},
              args, scratch);
}

void lt_kda_chunked(lt_exec exec, const lt_kda_args &args) {
    size_t records = (size_t)args.heads * args.tokens;
    chunk_scratch scratch;
    scratch.records = (token_record *)lt_scratch_take(&exec, records * sizeof(token_record));
    scratch.decays = (float(*)[DIM])lt_scratch_take(&exec, records * sizeof *scratch.decays);
    lt_launch(exec.device, kda_prepare, {window_blocks(args), PREPARE_THREADS}, args, scratch);
    launch_scan<4>(exec, args, scratch);
    lt_launch(exec.device, kda_finish, {window_blocks(args), FINISH_THREADS}, args);
}
