/* Carries the state along the chunks. A block takes one head of one sequence.
 *
 * The chunks must follow each other, so the time is that of one warp's instructions. Four *carrying* warps
 * therefore do nothing but the products, while four *serving* warps fetch the windows ahead of them and
 * normalise the outputs behind them. All meet once for each window.
 *
 * A few heads would leave most processors idle, so the last sequence, which is the longest, may be cut into
 * *segments*. The recurrence is linear, and so a first launch can summarise each: the state that it makes
 * from zeros, and what it makes of an identity matrix without values. A block then starts from those before
 * it. */
#include "kernels/cuda/kda/chunks.cuh"
#include "kernels/cuda/transpose.cuh"

enum { DIM = LT_KDA_DIM, WINDOW = LT_KDA_WINDOW, STAGES = 3 };
enum { WARPS = 4, ROLE_THREADS = WARPS * LT_WARP, WARP_VALUES = DIM / WARPS, STRIPS = WARP_VALUES / 16 };

/* For the outputs, eight serving threads share a token, with two vectors of 8 columns each. */
enum { TOKEN_THREADS = ROLE_THREADS / WINDOW, VECTORS = DIM / 8 / TOKEN_THREADS };

struct scan_stage {
    lt_kda_record records[WINDOW];
    float decay[DIM];                            /* of the window's last chunk */
    uint4 previous_gates[VECTORS][ROLE_THREADS]; /* of the window before, whose outputs are then ready */
};

struct scan_shared {
    scan_stage stages[STAGES];
    float other_decays[WARPS][DIM];    /* of an earlier chunk */
    float outputs[2][WINDOW][DIM + 4]; /* before normalisation */
};

/* Both are laid out as lanes hold them. */
struct segment_summary {
    float4 from_zeros[WARPS][STRIPS][DIM / 8][LT_WARP];
    uint2 from_identity[DIM / 16][DIM / 8][LT_WARP]; /* as the `b` of lt_mma */
};

struct scan_segments {
    int count;
    segment_summary *summaries; /* [heads][count - 1] */
};

/* What a summary starts from. */
enum carried { ZEROS, IDENTITY };

struct scan_block {
    const lt_kda_args &args;
    scan_shared &shared;
    lt_kda_sequence sequence;
    int head, first, end, windows; /* of the segment */
    lt_kda_chunks chunks;          /* from its first token */

    __device__ scan_block(const lt_kda_args &args, scan_shared &shared, lt_kda_chunks all, int s, int head,
                          int segment, int segments)
        : args(args), shared(shared), sequence(lt_kda_sequence_at(args, s)), head(head) {
        int all_windows = (sequence.end - sequence.first + WINDOW - 1) / WINDOW;
        first = sequence.first + all_windows * segment / segments * WINDOW;
        end = min(sequence.first + all_windows * (segment + 1) / segments * WINDOW, sequence.end);
        windows = (end - first + WINDOW - 1) / WINDOW;
        chunks = {all.records + (int64_t)head * args.tokens + first,
                  all.decays + (int64_t)head * args.tokens + first};
    }

    __device__ int first_token(int window) const {
        return first + window * WINDOW;
    }
    __device__ int count(int window) const {
        return min(end - first_token(window), WINDOW);
    }
    __device__ scan_stage &stage(unsigned window) const {
        return shared.stages[window % STAGES];
    }
};

/* __syncthreads() for warps that come from different places in the code. */
LT_DEVICE void meet() {
    asm volatile("barrier.sync 0;" ::: "memory");
}

/* Carrying. Value columns never mix, so each warp has two strips of 16 to itself. It holds them as sums of
 * lt_mma, and works with the transposed equations: each result is then the next product's `a`. */

/* The address from which this lane loads the 16 x 16 matrix at the front of a field of the window's records:
 * as the `b` of two products or, transposed, as an `a`. */
LT_DEVICE uint32_t matrix_address(const lt_bf16 *field) {
    unsigned lane = threadIdx.x % LT_WARP;
    return lt_shared_address(field) + (lane / 16 * 8 + lane % 8) * sizeof(lt_kda_record) + lane / 8 % 2 * 16;
}

typedef uint32_t strip_operands[STRIPS][4];

/* A warp's [values][16 tokens]. */
struct by_token {
    float sums[STRIPS][2][4];

    /* += a * (the matrix at `address`)^T */
    __device__ void add_product(const strip_operands &a, uint32_t address) {
        uint32_t b[4];
        lt_load_matrices(b, address);
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++) {
            lt_mma(sums[strip][0], a[strip], b[0], b[1]);
            lt_mma(sums[strip][1], a[strip], b[2], b[3]);
        }
    }

    /* Calls visit(element, value, token) for those of this lane. */
    template <typename Visit> __device__ void for_each(Visit visit) {
        int lane = threadIdx.x % LT_WARP, value = threadIdx.x / LT_WARP * WARP_VALUES + lane / 4;
#pragma unroll
        for (int i = 0; i < STRIPS * 8; i++)
            visit(sums[i / 8][i / 4 % 2][i % 4], value + i / 8 * 16 + i / 2 % 2 * 8,
                  lane % 4 * 2 + i / 4 % 2 * 8 + i % 2);
    }

    /* Sets this to -V^T. */
    __device__ void load_negated(const lt_bf16 *values) {
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++) {
            uint32_t pairs[4];
            lt_load_matrices_transposed(pairs, matrix_address(values + threadIdx.x / LT_WARP * WARP_VALUES) +
                                                   32 * strip);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float2 pair = lt_unpack_bf16(pairs[i]);
                sums[strip][i / 2][i % 2 * 2] = -pair.x;
                sums[strip][i / 2][i % 2 * 2 + 1] = -pair.y;
            }
        }
    }

    __device__ void round(strip_operands &a) const {
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
            lt_sums_as_operand(a[strip], sums[strip][0], sums[strip][1]);
    }
};

/* A warp's share of S^T: [values][DIM keys]. */
struct warp_state {
    float sums[STRIPS][DIM / 8][4];

    /* Calls visit(element, its place in the slot) for those of this lane, which looks up 4 rows of 128. */
    template <typename Visit> __device__ void for_each(const scan_block &block, int slot, Visit visit) {
        int lane = threadIdx.x % LT_WARP, value = threadIdx.x / LT_WARP * WARP_VALUES + lane / 4;
        uintptr_t rows[DIM / LT_WARP];
#pragma unroll
        for (int i = 0; i < DIM / LT_WARP; i++)
            rows[i] = (uintptr_t)lt_kda_state_row(block.args, slot, block.head, i * LT_WARP + lane);
#pragma unroll
        for (int i = 0; i < DIM / 4; i++) {
            int key = i / 2 * 8 + lane % 4 * 2 + i % 2;
            float *row = (float *)__shfl_sync(LT_ALL_LANES, rows[i / 8], key % LT_WARP) + value;
#pragma unroll
            for (int j = 0; j < 2 * STRIPS; j++)
                visit(sums[j / 2][i / 2][j % 2 * 2 + i % 2], row + 8 * j);
        }
    }

    template <bool OUTPUTS>
    __device__ void read(const lt_kda_record &fields, by_token &excess, by_token &output) const {
        uint32_t keys = matrix_address(fields.key_in), queries = matrix_address(fields.query_in);
#pragma unroll
        for (int step = 0; step < DIM / 16; step++) {
            strip_operands a;
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++)
                lt_sums_as_operand(a[strip], sums[strip][2 * step], sums[strip][2 * step + 1]);
            excess.add_product(a, keys + 32 * step);
            if (OUTPUTS)
                output.add_product(a, queries + 32 * step);
        }
    }

    __device__ void write(const lt_kda_record &fields, const float *decay, const strip_operands &update) {
        unsigned lane = threadIdx.x % LT_WARP;
        uint32_t keys =
            lt_shared_address(fields.key_out) + lane % 16 * sizeof(lt_kda_record) + lane / 16 * 16;
#pragma unroll
        for (int step = 0; step < DIM / 16; step++) {
            uint32_t b[4];
            lt_load_matrices_transposed(b, keys + 32 * step);
#pragma unroll
            for (int i = 0; i < 2 * STRIPS; i++) {
                int group = 2 * step + i % 2;
                float2 factors = ((const float2 *)decay + lane % 4)[4 * group];
#pragma unroll
                for (int j = 0; j < 4; j++)
                    sums[i / 2][group][j] *= j % 2 ? factors.y : factors.x;
                lt_mma(sums[i / 2][group], update[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
            }
        }
    }

    /* Takes the chunk whose tokens' bits are set. */
    template <bool OUTPUTS>
    __device__ void advance(const lt_kda_record &fields, unsigned tokens, const float *decay, bool has_values,
                            float (&outputs)[WINDOW][DIM + 4]) {
        by_token excess = {}, update = {}, output = {};
        strip_operands a;
        if (has_values)
            excess.load_negated(fields.value);
        read<OUTPUTS>(fields, excess, output);
        excess.for_each(
            [=](float &element, int, int token) { element = tokens >> token & 1 ? -element : 0; });
        excess.round(a);
        update.add_product(a, matrix_address(fields.solve));
        update.round(a);
        if (OUTPUTS)
            output.add_product(a, matrix_address(fields.mix));
        write(fields, decay, a);
        output.for_each([&](float element, int value, int token) {
            if (OUTPUTS && tokens >> token & 1)
                outputs[token][value] = element;
        });
    }

    __device__ void set_identity() {
        int lane = threadIdx.x % LT_WARP, value = threadIdx.x / LT_WARP * WARP_VALUES + lane / 4;
#pragma unroll
        for (int i = 0; i < STRIPS * DIM / 2; i++) {
            int strip = i / (DIM / 2), group = i / 4 % (DIM / 8), j = i % 4;
            sums[strip][group][j] = value + 16 * strip + j / 2 * 8 == 8 * group + lane % 4 * 2 + j % 2;
        }
    }

    __device__ void summarize(segment_summary &summary, carried what) const {
        int lane = threadIdx.x % LT_WARP, warp = threadIdx.x / LT_WARP;
#pragma unroll
        for (int i = 0; i < STRIPS * DIM / 8; i++) {
            int strip = i / (DIM / 8), group = i % (DIM / 8);
            const float *four = sums[strip][group];
            if (what == ZEROS)
                summary.from_zeros[warp][strip][group][lane] = {four[0], four[1], four[2], four[3]};
            else
                summary.from_identity[warp * STRIPS + strip][group][lane] = {
                    lt_transpose(lt_pack_bf16(four[0], four[1])),
                    lt_transpose(lt_pack_bf16(four[2], four[3]))};
        }
    }

    /* Takes a whole segment. */
    __device__ void skip(const segment_summary &summary) {
        int lane = threadIdx.x % LT_WARP, warp = threadIdx.x / LT_WARP;
        strip_operands a[DIM / 16];
#pragma unroll
        for (int i = 0; i < STRIPS * DIM / 16; i++)
            lt_sums_as_operand(a[i / STRIPS][i % STRIPS], sums[i % STRIPS][i / STRIPS * 2],
                               sums[i % STRIPS][i / STRIPS * 2 + 1]);
#pragma unroll
        for (int i = 0; i < STRIPS * DIM / 8; i++) {
            float4 four = summary.from_zeros[warp][i % STRIPS][i / STRIPS][lane];
            float *to = sums[i % STRIPS][i / STRIPS];
            to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
        }
#pragma unroll
        for (int i = 0; i < DIM / 16 * DIM / 8; i++) {
            int step = i / (DIM / 8), group = i % (DIM / 8);
            uint2 b = summary.from_identity[step][group][lane];
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++)
                lt_mma(sums[strip][group], a[step][strip], b.x, b.y);
        }
    }
};

LT_DEVICE const float *fetch_decay(const scan_block &block, int window, int token) {
    float *decay = block.shared.other_decays[threadIdx.x / LT_WARP];
    int lane = threadIdx.x % LT_WARP;
    __syncwarp();
    ((float4 *)decay)[lane] = ((const float4 *)block.chunks.decays[window * WINDOW + token])[lane];
    __syncwarp();
    return decay;
}

template <bool OUTPUTS> LT_DEVICE void carry(const scan_block &block, warp_state &state, bool has_values) {
    for (int window = 0; window < block.windows; window++) {
        meet();
        const scan_stage &stage = block.stage(window);
        unsigned saved = stage.records[0].marks.saved, ends = lt_kda_chunk_ends(saved, block.count(window));
        unsigned done = 0;
        do {
            unsigned reached = ends ^ (ends - 1), last = __popc(reached) - 1;
            ends &= ~reached;
            state.advance<OUTPUTS>(stage.records[0], reached - done,
                                   ends ? fetch_decay(block, window, last) : stage.decay, has_values,
                                   block.shared.outputs[window % 2]);
            if (OUTPUTS && saved >> last & 1)
                state.for_each(block, stage.records[last].marks.slot,
                               [](float element, float *place) { __stcs(place, element); });
            done = reached;
        } while (ends);
    }
    meet();
}

/* Serving. */

LT_DEVICE int server() {
    return threadIdx.x - ROLE_THREADS;
}

LT_DEVICE int own_token() {
    return threadIdx.x % ROLE_THREADS / TOKEN_THREADS;
}

LT_DEVICE int own_column(int vector) {
    return (vector * TOKEN_THREADS + threadIdx.x % TOKEN_THREADS) * 8;
}

LT_DEVICE uint4 *own_vector(const scan_block &block, const lt_rows &rows, int window, int vector) {
    int64_t token = block.first_token(window) + own_token();
    return (uint4 *)((lt_bf16 *)rows.data + token * rows.stride + block.head * DIM + own_column(vector));
}

/* Records past the window's end become zeros. */
template <bool OUTPUTS> LT_DEVICE void fetch_window(const scan_block &block, int window) {
    constexpr int RECORD_VECTORS = sizeof(lt_kda_record) / 16, ALL = WINDOW * RECORD_VECTORS;
    int count = block.count(window);
    scan_stage &stage = block.stage(window);
    if (count > 0) {
        const uint4 *from = (const uint4 *)(block.chunks.records + window * WINDOW) + server();
        uint32_t to = lt_shared_address(stage.records) + 16 * server();
#pragma unroll
        for (int i = 0; i < ALL; i += ROLE_THREADS)
            if (i + ROLE_THREADS <= ALL || i + server() < ALL)
                lt_copy_async(to + 16 * i, from + i, i < count * RECORD_VECTORS - server());
        if (server() < DIM / 4)
            lt_copy_async(lt_shared_address(stage.decay + 4 * server()),
                          block.chunks.decays[window * WINDOW + count - 1] + 4 * server());
    }
    if (OUTPUTS && window > 0 && own_token() < block.count(window - 1))
        for (int vector = 0; vector < VECTORS; vector++)
            lt_copy_async(lt_shared_address(&stage.previous_gates[vector][server()]),
                          own_vector(block, block.args.gate, window - 1, vector));
    lt_commit_copies();
}

/* Saves the convolution's inputs after each of the window's tokens that has a slot. */
LT_DEVICE void save_histories(const scan_block &block, int window) {
    constexpr int PAST = LT_KDA_TAPS - 1;
    const lt_kda_args &args = block.args;
    const lt_kda_record *records = block.stage(window).records;
    for (unsigned saved = records[0].marks.saved; saved; saved &= saved - 1) {
        int t = __ffs(saved) - 1, next = block.first_token(window) + t + 1;
        auto channel = [&](int i) { return lt_kda_channel(args, i / PAST, block.head, server()); };
        float inputs[3 * PAST];
#pragma unroll
        for (int i = 0; i < 3 * PAST; i++)
            inputs[i] = lt_kda_input(args, block.sequence, next - (1 + i % PAST), channel(i));
#pragma unroll
        for (int i = 0; i < 3 * PAST; i++)
            if (1 + i % PAST < args.taps)
                *lt_kda_history(args, records[t].marks.slot, 1 + i % PAST, channel(i)) = inputs[i];
    }
}

LT_DEVICE float fast_sigmoid(float x) {
    return __fdividef(1, 1 + lt_fast_exp2(-x * (float)M_LOG2E));
}

struct output_writer {
    float weights[VECTORS][8];

    __device__ void load_weights(const scan_block &block) {
#pragma unroll
        for (int i = 0; i < VECTORS * 8; i++)
            weights[i / 8][i % 8] = block.args.norm.weight[own_column(i / 8) + i % 8];
    }

    __device__ void write(const scan_block &block, int window) const {
        alignas(16) float values[VECTORS][8];
        const float *row = block.shared.outputs[window % 2][own_token()];
#pragma unroll
        for (int i = 0; i < VECTORS * 2; i++)
            ((float4 *)values)[i] = ((const float4 *)(row + own_column(i / 2)))[i % 2];
        float squares = 0;
#pragma unroll
        for (int i = 0; i < VECTORS * 8; i++)
            squares += values[i / 8][i % 8] * values[i / 8][i % 8];
        float scale = rsqrtf(lt_warp_sum(squares, TOKEN_THREADS) / DIM + block.args.norm.epsilon);
#pragma unroll
        for (int vector = 0; vector < VECTORS; vector++) {
            alignas(16) uint32_t pairs[4];
            *(uint4 *)pairs = block.stage(window + 1).previous_gates[vector][server()];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float2 gate = lt_unpack_bf16(pairs[i]);
                auto normalized = [&](int j) { return values[vector][j] * weights[vector][j] * scale; };
                pairs[i] = lt_pack_bf16(normalized(2 * i) * fast_sigmoid(gate.x),
                                        normalized(2 * i + 1) * fast_sigmoid(gate.y));
            }
            if (own_token() < block.count(window))
                *own_vector(block, block.args.output, window, vector) = *(uint4 *)pairs;
        }
    }
};

template <bool OUTPUTS> LT_DEVICE void serve(const scan_block &block) {
#pragma unroll 1
    for (int window = 0; window < STAGES - 1; window++)
        fetch_window<OUTPUTS>(block, window);
    output_writer writer;
    writer.load_weights(block);
    for (int window = 0; window <= block.windows; window++) {
        lt_wait_for_copies<STAGES - 2>();
        meet();
        fetch_window<OUTPUTS>(block, window + STAGES - 1);
        if (OUTPUTS && window > 0)
            writer.write(block, window - 1);
        if (OUTPUTS && window < block.windows)
            save_histories(block, window);
    }
}

/* x is the head, y the segment, and z what is carried. */
static __global__ void __launch_bounds__(2 * ROLE_THREADS, 1)
    kda_summarize(const lt_kda_args args, lt_kda_chunks chunks, scan_segments segments) {
    extern __shared__ scan_shared shared[];
    lt_wait_for_inputs();
    scan_block block(args, *shared, chunks, args.sequences - 1, blockIdx.x, blockIdx.y, segments.count);
    if (block.sequence.end - block.sequence.first <= LT_KDA_SHORT)
        return;
    if (threadIdx.x >= ROLE_THREADS)
        return serve<false>(block);
    carried what = blockIdx.z ? IDENTITY : ZEROS;
    warp_state state = {};
    if (what == IDENTITY)
        state.set_identity();
    carry<false>(block, state, what == ZEROS);
    state.summarize(segments.summaries[blockIdx.x * gridDim.y + blockIdx.y], what);
}

/* x is the head, and y the sequence or, from the last on, its segment. */
static __global__ void __launch_bounds__(2 * ROLE_THREADS, 1)
    kda_scan(const lt_kda_args args, lt_kda_chunks chunks, scan_segments segments) {
    extern __shared__ scan_shared shared[];
    lt_wait_for_inputs();
    int s = min((int)blockIdx.y, args.sequences - 1), segment = blockIdx.y - s;
    scan_block block(args, *shared, chunks, s, blockIdx.x, segment,
                     s + 1 < args.sequences ? 1 : segments.count);
    if (block.sequence.end - block.sequence.first <= LT_KDA_SHORT)
        return;
    if (threadIdx.x >= ROLE_THREADS)
        return serve<true>(block);
    warp_state state = {};
    if (block.sequence.resume_slot >= 0)
        state.for_each(block, block.sequence.resume_slot,
                       [](float &element, float *place) { element = __ldcs(place); });
#pragma unroll 1
    for (int earlier = 0; earlier < segment; earlier++)
        state.skip(segments.summaries[blockIdx.x * (segments.count - 1) + earlier]);
    carry<true>(block, state, true);
}

/* Segments are as many as can be summarised at once, and each long enough to repay its summary. With two, a
 * summary would take nearly as long as what it spares. */
static int segment_count(const lt_device *device, const lt_kda_args &args) {
    constexpr int LEAST_TOKENS = 12 * WINDOW;
    int count = LT_MIN(device->processors / (2 * args.heads) + 1, args.tokens / LEAST_TOKENS);
    return count > 2 && args.tokens >= 8 * args.sequences ? count : 1;
}

void lt_kda_scan(lt_exec exec, const lt_kda_args &args, lt_kda_chunks chunks) {
    static_assert(WARPS * LT_WARP == DIM, "a serving thread saves one channel of the history");
    scan_segments segments = {segment_count(exec.device, args), (segment_summary *)exec.scratch};
    lt_launch(exec.device, kda_summarize,
              {dim3(args.heads, segments.count - 1, 2), 2 * ROLE_THREADS, sizeof(scan_shared)}, args, chunks,
              segments);
    lt_launch(exec.device, kda_scan,
              {dim3(args.heads, args.sequences - 1 + segments.count), 2 * ROLE_THREADS, sizeof(scan_shared)},
              args, chunks, segments);
}
