/* The chunks' matrices. A block takes one head of one window, and each thread two channels of it through all
 * its tokens, so that the convolution and the products of decays stay within a thread. */
#include "kernels/cuda/kda/chunks.cuh"

enum { DIM = LT_KDA_DIM, WINDOW = LT_KDA_WINDOW, THREADS = DIM / 2, LEVELS = 4, HALF = WINDOW / 2 };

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

typedef uint32_t packed_inputs[LT_KDA_TAPS - 1 + WINDOW];
typedef float2 channel_pair[WINDOW];

struct prepare_shared {
    union {
        /* Each thread's share of q . q, k . k and q . k for every token. */
        alignas(16) float shares[3 * WINDOW][THREADS + 4];
        /* For each level: the later tokens' keys, their queries, and the earlier tokens' keys. */
        alignas(16) uint32_t operands[LEVELS][3 * HALF][THREADS + 4];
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
    const uint32_t *first = (const uint32_t *)((const lt_bf16 *)rows.data + w.first * rows.stride + column);
    int stride = (int)rows.stride / 2;
#pragma unroll
    for (int t = from; t < to; t++)
        pairs[t] = t < w.count ? first[t * stride] : 0;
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

/* Two instructions, with an error below that of rounding x to bf16. */
LT_DEVICE float silu_of_twice(float half) {
    float tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(half));
    return half + half * tanh;
}

LT_DEVICE void convolve(const lt_kda_args &args, int channel, const packed_inputs &inputs,
                        channel_pair &output) {
    float2 taps[LT_KDA_TAPS];
#pragma unroll
    for (int age = 0; age < LT_KDA_TAPS; age++)
        taps[age] = {lt_kda_tap(args, channel, age) / 2, lt_kda_tap(args, channel + 1, age) / 2};
#pragma unroll
    for (int t = 0; t < WINDOW; t++) {
        float2 sum = {};
#pragma unroll
        for (int age = 0; age < LT_KDA_TAPS; age++) {
            float2 input = lt_unpack_bf16(inputs[LT_KDA_TAPS - 1 + t - age]);
            sum = {sum.x + taps[age].x * input.x, sum.y + taps[age].y * input.y};
        }
        output[t] = {silu_of_twice(sum.x), silu_of_twice(sum.y)};
    }
}

/* exp(-rate * softplus(x)) */
LT_DEVICE float decay_factor(float rate, float x) {
    float bits = x * (float)M_LOG2E, rest;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(rest) : "f"(1 + lt_fast_exp2(-fabsf(bits))));
    return lt_fast_exp2(-rate * (fmaxf(bits, 0) + rest));
}

/* exp(floor * sigmoid(rate * x)) */
LT_DEVICE float bounded_decay_factor(float floor, float rate, float x) {
    return lt_fast_exp2(__fdividef(floor * (float)M_LOG2E, 1 + lt_fast_exp2(-rate * (float)M_LOG2E * x)));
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
        for (int i = 0; i < THREADS / 4; i++) {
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
                             int count, unsigned ends, lt_kda_record *records, float (*decays)[DIM]) {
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
LT_DEVICE void store_solve(const prepare_shared &shared, int j, int count, lt_kda_record *records) {
    float column[WINDOW];
#pragma unroll
    for (int t = 0; t < WINDOW; t++) {
        float rest = t == j;
#pragma unroll
        for (int i = 0; i < t; i++)
            rest -= shared.key_products[t][i] * column[i];
        column[t] = shared.beta[t] * rest;
        if (t < count)
            records[t].solve[j] = lt_round_to_bf16(column[t]);
    }
}

LT_DEVICE void store_mix(const prepare_shared &shared, int j, int count, lt_kda_record *records) {
    float own = shared.dots[LT_KDA_QUERY][j] * shared.dots[LT_KDA_KEY][j] * shared.dots[2][j];
    for (int t = 0; t < count; t++)
        records[t].mix[j] = lt_round_to_bf16(t > j ? shared.query_products[t][j] : t == j ? own : 0);
}

/* Stores v, and returns the others. All loads are issued before the first is used. */
LT_DEVICE void compute_inputs(const lt_kda_args &args, const window &w, channel_pair &q, channel_pair &k,
                              channel_pair &decay, lt_kda_record *records) {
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
    auto set_decays = [&](auto factor) {
#pragma unroll
        for (int t = 0; t < WINDOW; t++) {
            float2 gate = lt_unpack_bf16(gates[t]);
            decay[t] = {factor(gate.x + bias.x), factor(gate.y + bias.y)};
            if (t < w.count)
                store_pair(records[t].value, v[t]);
        }
    };
    if (args.decay_floor < 0)
        set_decays([&](float x) { return bounded_decay_factor(args.decay_floor, rate, x); });
    else
        set_decays([&](float x) { return decay_factor(rate, x); });
}

static __global__ void __launch_bounds__(THREADS, 6)
    kda_prepare(const lt_kda_args args, lt_kda_chunks chunks) {
    __shared__ prepare_shared shared;
    lt_wait_for_inputs();
    window w = find_window(args);
    if (!w.count)
        return;
    int64_t first = (int64_t)w.head * args.tokens + w.first;
    lt_kda_record *records = chunks.records + first;
    int warp = threadIdx.x / LT_WARP, lane = threadIdx.x % LT_WARP;
    int slot = lane < w.count ? args.save_slots[w.first + lane] : -1;
    float beta = lane < w.count ? lt_read(args.beta, w.first + lane, w.head) : -INFINITY;
    channel_pair q, k, decay;
    compute_inputs(args, w, q, k, decay, records);
    if (threadIdx.x < WINDOW)
        shared.beta[lane] = lt_sigmoid(beta);
    unsigned saved = __ballot_sync(LT_ALL_LANES, slot >= 0), ends = lt_kda_chunk_ends(saved, w.count);
    if ((int)threadIdx.x < w.count)
        *(uint4 *)&records[lane].marks = {(unsigned)slot, saved};
    normalize(q, k, shared);
    store_decayed(q, k, decay, w.count, ends, records, chunks.decays + first);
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

void lt_kda_prepare(lt_device *device, const lt_kda_args &args, lt_kda_chunks chunks) {
    lt_launch(device, kda_prepare, {window_blocks(args), THREADS}, args, chunks);
}
