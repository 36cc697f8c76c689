/* Kimi Delta Attention, token by token in fp32, in one launch. A block keeps one head's state in registers.
 *
 * With S already decayed, the update is S += k u^T for u = beta (v - S^T k), and the output is then
 * S^T q + (k . q) u. So both products with S are taken before the update, in one pass. */
#include "kernels/cuda/kda/chunks.cuh"

/* A block has 4 * DIM threads. For the state they form GROUPS groups, each of which holds DIM / GROUPS rows,
 * four columns to a thread. For a token's inputs they form four roles, with a thread for each element: the
 * three parts of lt_kda_part, and the gates. */
enum { GROUPS = 16, GATES = 3 };

template <int DIM> struct step_shared {
    alignas(16) float predicted[GROUPS][DIM]; /* each group's share of S^T k */
    alignas(16) float read[GROUPS][DIM];      /* and of S^T q */
    alignas(16) float update[DIM];            /* u, scaled to suit the unnormalised k */
    float inputs[4][DIM];                     /* by role: q, k and v before normalisation, and the decay */
    float output[DIM];
    float *state_rows[DIM];
};

/* Convolves a channel, and saves its latest inputs in `slot`, unless that is -1. */
LT_DEVICE float convolve(const lt_kda_args &args, const lt_kda_sequence &sequence, int t, int channel,
                         int slot) {
    float inputs[LT_KDA_TAPS], sum = 0;
#pragma unroll
    for (int age = 0; age < LT_KDA_TAPS; age++)
        inputs[age] = age < args.taps ? lt_kda_input(args, sequence, t - age, channel) : 0;
#pragma unroll
    for (int age = 0; age < LT_KDA_TAPS; age++)
        sum += lt_kda_tap(args, channel, age) * inputs[age];
#pragma unroll
    for (int age = 1; age < LT_KDA_TAPS; age++)
        if (slot >= 0 && age < args.taps)
            *lt_kda_history(args, slot, age, channel) = inputs[age - 1];
    return sum * lt_sigmoid(sum);
}

LT_DEVICE float decay_factor(const lt_kda_args &args, int t, int head, int column) {
    float x = lt_read(args.decay, t, column) + args.decay_bias[column], rate = expf(args.a_log[head]);
    if (args.decay_floor < 0)
        return expf(args.decay_floor * lt_sigmoid(rate * x));
    return expf(-rate * (fmaxf(x, 0) + log1pf(expf(-fabsf(x)))));
}

/* Called by whole warps. */
template <int DIM> LT_DEVICE float dot(const float (&a)[DIM], const float (&b)[DIM]) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < DIM / LT_WARP; i++)
        sum += a[i * LT_WARP + threadIdx.x % LT_WARP] * b[i * LT_WARP + threadIdx.x % LT_WARP];
    return lt_warp_sum(sum);
}

LT_DEVICE void add_scaled(float4 &sum, float scale, float4 x) {
    sum = {sum.x + scale * x.x, sum.y + scale * x.y, sum.z + scale * x.z, sum.w + scale * x.w};
}

/* A thread's share of S. */
template <int DIM> struct state_share {
    static constexpr int ROWS = DIM / GROUPS;
    float4 rows[ROWS];
    float keys[ROWS];

    static __device__ int group() {
        return threadIdx.x / (DIM / 4);
    }
    static __device__ float4 &own_columns(float *row) {
        return ((float4 *)row)[threadIdx.x % (DIM / 4)];
    }

    __device__ void load(const step_shared<DIM> &shared) {
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            rows[i] = own_columns(shared.state_rows[group() * ROWS + i]);
    }

    __device__ void store(const step_shared<DIM> &shared) const {
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            own_columns(shared.state_rows[group() * ROWS + i]) = rows[i];
    }

    __device__ void decay_and_multiply(step_shared<DIM> &shared) {
        float4 predicted = {}, read = {};
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            float decay = shared.inputs[GATES][group() * ROWS + i];
            rows[i] = {rows[i].x * decay, rows[i].y * decay, rows[i].z * decay, rows[i].w * decay};
            keys[i] = shared.inputs[LT_KDA_KEY][group() * ROWS + i];
            add_scaled(predicted, keys[i], rows[i]);
            add_scaled(read, shared.inputs[LT_KDA_QUERY][group() * ROWS + i], rows[i]);
        }
        own_columns(shared.predicted[group()]) = predicted;
        own_columns(shared.read[group()]) = read;
    }

    __device__ void update(step_shared<DIM> &shared) {
        float4 update = own_columns(shared.update);
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            add_scaled(rows[i], keys[i], update);
    }
};

/* Finishes one column of the update and of the output. Called by whole warps. */
template <int DIM> LT_DEVICE void solve_column(step_shared<DIM> &shared, int column, float beta) {
    const auto &q = shared.inputs[LT_KDA_QUERY], &k = shared.inputs[LT_KDA_KEY];
    float q_scale = lt_kda_inverse_length(dot(q, q)) * rsqrtf(DIM),
          k_scale = lt_kda_inverse_length(dot(k, k));
    float predicted = 0, read = 0;
#pragma unroll 4
    for (int group = 0; group < GROUPS; group++) {
        predicted += shared.predicted[group][column];
        read += shared.read[group][column];
    }
    float update = k_scale * beta * (shared.inputs[LT_KDA_VALUE][column] - k_scale * predicted);
    shared.update[column] = update;
    shared.output[column] = q_scale * (read + dot(k, q) * update);
}

template <int DIM>
LT_DEVICE void step(const lt_kda_args &args, const lt_kda_sequence &sequence, int head, int t,
                    state_share<DIM> &state, step_shared<DIM> &shared) {
    int role = threadIdx.x / DIM, element = threadIdx.x % DIM, column = head * DIM + element;
    int slot = args.save_slots[t];
    float beta, gate;
    float *state_row;
    if (role == GATES) {
        beta = lt_sigmoid(lt_read(args.beta, t, head));
        gate = args.norm.weight[element] * lt_sigmoid(lt_read(args.gate, t, column));
        state_row = slot < 0 ? nullptr : lt_kda_state_row(args, slot, head, element);
        shared.inputs[role][element] = decay_factor(args, t, head, column);
    } else {
        shared.inputs[role][element] =
            convolve(args, sequence, t, lt_kda_channel(args, role, head, element), slot);
    }
    __syncthreads();
    state.decay_and_multiply(shared);
    __syncthreads();
    if (role == GATES) {
        solve_column(shared, element, beta);
        shared.state_rows[element] = state_row;
    }
    __syncthreads();
    state.update(shared);
    if (slot >= 0)
        state.store(shared);
    if (role == GATES) {
        float scale = rsqrtf(dot(shared.output, shared.output) / DIM + args.norm.epsilon);
        lt_write(args.output, t, column, shared.output[element] * scale * gate);
    }
}

LT_DEVICE void prefetch(const void *address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

/* Asks for all that the thread's first step reads, but for the token's own rows. */
template <int DIM>
LT_DEVICE void prefetch_step(const lt_kda_args &args, const lt_kda_sequence &sequence, int head) {
    int role = threadIdx.x / DIM, element = threadIdx.x % DIM, slot = args.save_slots[sequence.first];
    if (role == GATES) {
        prefetch(args.norm.weight + element);
        prefetch(args.decay_bias + head * DIM + element);
        prefetch(args.a_log + head);
        if (slot >= 0)
            prefetch(args.states.slot_pages + (int64_t)slot * args.states.pages_per_slot +
                     (args.states.offset + sizeof(float) * head * DIM * DIM) / args.states.page_payload);
        return;
    }
    int channel = lt_kda_channel(args, role, head, element);
    prefetch(args.convolution + channel * args.taps);
#pragma unroll
    for (int age = 1; age < LT_KDA_TAPS; age++)
        if (sequence.resume_slot >= 0 && age < args.taps)
            prefetch(lt_kda_history(args, sequence.resume_slot, age, channel));
}

/* A block takes one head of one sequence, unless that is longer than `longest`. The state that it starts from
 * is an earlier pass's, and so may be read before the wait. */
template <int DIM>
static __global__ void __launch_bounds__(4 * DIM, 2) kda_recurrent(const lt_kda_args args, int longest) {
    __shared__ step_shared<DIM> shared;
    lt_let_next_start();
    int head = blockIdx.x % args.heads;
    lt_kda_sequence sequence = lt_kda_sequence_at(args, blockIdx.x / args.heads);
    if (sequence.end - sequence.first > longest)
        return lt_wait_for_inputs();
    prefetch_step<DIM>(args, sequence, head);
    state_share<DIM> state = {};
    if (sequence.resume_slot >= 0) {
        if (threadIdx.x < DIM)
            shared.state_rows[threadIdx.x] = lt_kda_state_row(args, sequence.resume_slot, head, threadIdx.x);
        __syncthreads();
        state.load(shared);
    }
    lt_wait_for_inputs();
    for (int t = sequence.first; t < sequence.end; t++)
        step(args, sequence, head, t, state, shared);
}

static bool can_chunk(const lt_kda_args &args) {
    const lt_rows all[] = {args.input, args.decay, args.gate, args.output};
    for (const lt_rows &rows : all)
        if (rows.dtype != LT_BF16 || !lt_rows_aligned(rows))
            return false;
    return args.head_dim == LT_KDA_DIM;
}

static void run_chunks(lt_exec exec, const lt_kda_args &args) {
    size_t records = (size_t)args.heads * args.tokens;
    lt_kda_chunks chunks;
    chunks.records = (lt_kda_record *)lt_scratch_take(&exec, records * sizeof *chunks.records);
    chunks.decays = (float(*)[LT_KDA_DIM])lt_scratch_take(&exec, records * sizeof *chunks.decays);
    lt_kda_prepare(exec.device, args, chunks);
    lt_kda_scan(exec, args, chunks);
}

extern "C" void lt_cuda_kda(lt_exec exec, const lt_kda_args *args) {
    bool chunked =
        args->tokens - args->sequences >= LT_KDA_SHORT && can_chunk(*args) && !exec.device->batch_invariant;
    if (chunked)
        run_chunks(exec, *args);
    if (chunked && args->sequences == 1)
        return;
    auto kernel = args->head_dim == 128  ? kda_recurrent<128>
                  : args->head_dim == 64 ? kda_recurrent<64>
                                         : kda_recurrent<32>;
    lt_launch(exec.device, kernel, {(unsigned)(args->sequences * args->heads), 4u * args->head_dim}, *args,
              chunked ? LT_KDA_SHORT : args->tokens);
}
