/* Joint attention for queries that share no rows, in one launch.
 *
 * A cluster takes eight heads of one query, and deals out its rows to the blocks. A block dequantises a chunk
 * of its rows into shared memory, a warp for each row. The products are transposed, 16 rows by 8 heads: for
 * the scores the warps split rows and columns, and for the values only columns. So each warp ends with the
 * block's sums for 32 columns, which it sends to the block that finishes those. */
#include "kernels/cuda/sm90/joint.h"

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/joint_rows.cuh"
#include "kernels/cuda/ranking.cuh"
#include "kernels/cuda/sm90/hopper.cuh"

enum {
    WARPS = 16,
    THREADS = WARPS * LT_WARP,
    HEADS = 8,
    TILE = WARPS, /* rows */
    TILES = 4,
    CHUNK = TILES * TILE,
    PARTS = WARPS / TILES, /* of the columns, for scores */
    MOST_BLOCKS = WARPS    /* in a cluster */
};

/* Lane i keeps the halves of run i in vectors i and 32 + i. All padding spreads rows over the banks. */
typedef uint4 shared_row[WIDTH / 8 + 1];

struct block_memory {
    shared_row rows[CHUNK], queries[HEADS];
    float dots[PARTS][HEADS][CHUNK + 4];
    uint32_t weights[HEADS][CHUNK / 2 + 4];
    float fades[HEADS];
    float sums[WARPS][HEADS][LT_WARP]; /* from the cluster: [this block's runs of 32 columns][sender] */
    float2 totals[HEADS][MOST_BLOCKS]; /* each sender's top and total */
    lt_barrier received;
};

LT_DEVICE void store_run(shared_row &row, const uint32_t (&pairs)[RUN / 2]) {
    row[threadIdx.x % LT_WARP] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    row[LT_WARP + threadIdx.x % LT_WARP] = {pairs[4], pairs[5], pairs[6], pairs[7]};
}

/* The block's share of a query's rows: first those of the window, and then the compressed ones. It has every
 * 2^shift-th of each kind. */
struct row_share {
    int token, rank, shift;
    int window_first, window_count, compressed_first, count; /* `count` is of both kinds */
    int table;

    __device__ int own_of(int rows) const {
        return max(rows - rank + (1 << shift) - 1, 0) >> shift;
    }

    /* With a list, `count` is only a bound until `read_count`. */
    __device__ row_share(const lt_attend_joint_args &args, int token, int rank, int shift)
        : token(token), rank(rank), shift(shift) {
        const lt_attention_batch &batch = args.window.batch;
        lt_visible window = lt_window_rows(args, token), compressed = {0, args.k};
        if (args.visible && !args.slots)
            compressed = args.visible[token];
        table = (int)lt_table_start(batch, lt_sequence_of_token(batch.query_starts, batch.sequences, token));
        window_first = window.first + rank, window_count = own_of(window.end - window.first);
        compressed_first = compressed.first + rank;
        count = window_count + own_of(compressed.end - compressed.first);
    }

    __device__ void read_count(const lt_attend_joint_args &args) {
        if (args.slots)
            count = window_count + own_of(args.counts[token]);
    }

    __device__ bool is_listed(const lt_attend_joint_args &args, int index) const {
        return args.slots && index >= window_count;
    }

    /* The slot of a row, in either cache. Past the count it may be anything. */
    __device__ int slot_of(const lt_attend_joint_args &args, int index) const {
        bool in_window = index < window_count, listed = is_listed(args, index);
        int row =
            in_window ? window_first + (index << shift) : compressed_first + (index - window_count << shift);
        const int32_t *entries = listed      ? args.slots + (int64_t)token * args.k
                                 : in_window ? args.window.batch.page_tables + table
                                             : args.page_tables + table;
        int page_shift = listed ? 0 : lt_page_shift(in_window ? args.window.cache : args.compressed);
        return index < count ? entries[row >> page_shift] << page_shift | (row & ((1 << page_shift) - 1)) : 0;
    }
};

/* A warp has one row of each tile, and lane i finds that of tile i % TILES. */
LT_DEVICE int own_index(int first) {
    return first + threadIdx.x % TILES * TILE + threadIdx.x / LT_WARP;
}

/* The lanes that have found a row ask for its lines, and the last of them for its scales. */
LT_DEVICE void prefetch_row(const lt_paged_rows &cache, int slot) {
    int line = threadIdx.x % LT_WARP / TILES, page = slot >> lt_page_shift(cache);
    int row = slot & (cache.page_size - 1);
    const char *bytes = (const char *)lt_paged_row(&cache, page, row);
    lt_prefetch_to_l2(line == LT_WARP / TILES - 1 && lt_is_narrow(cache.format)
                          ? (const char *)lt_narrow_scales(&cache, page, row)
                          : bytes + min(line * LT_LINE_BYTES, lt_row_pitch(&cache) - 1));
}

template <lt_row_format WINDOW, lt_row_format COMPRESSED> struct warp_rows {
    lt_stored_run runs[TILES];

    __device__ __forceinline__ void fetch(const lt_attend_joint_args &args, const row_share &share, int first,
                                          int slots) {
        int column = threadIdx.x % LT_WARP * RUN;
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            if (first + tile * TILE >= share.count)
                break;
            int index = first + tile * TILE + threadIdx.x / LT_WARP,
                slot = __shfl_sync(LT_ALL_LANES, slots, tile);
            if (index >= share.count)
                runs[tile] = {};
            else if (WINDOW == COMPRESSED || index < share.window_count)
                runs[tile].template fetch<WINDOW>(index < share.window_count ? args.window.cache
                                                                             : args.compressed,
                                                  slot, column, lt_stored_run::is_in_bf16(WINDOW, column));
            else
                runs[tile].template fetch<COMPRESSED>(args.compressed, slot, column, false);
        }
    }

    __device__ __forceinline__ void store(const row_share &share, int first, block_memory &shared) const {
        int column = threadIdx.x % LT_WARP * RUN;
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            if (first + tile * TILE >= share.count)
                break;
            int row = tile * TILE + threadIdx.x / LT_WARP;
            uint32_t pairs[RUN / 2];
            if (WINDOW == COMPRESSED || first + row < share.window_count)
                runs[tile].dequantize(WINDOW, lt_stored_run::is_in_bf16(WINDOW, column), pairs);
            else
                runs[tile].dequantize(COMPRESSED, false, pairs);
            store_run(shared.rows[row], pairs);
        }
    }
};

LT_DEVICE void score(block_memory &shared, int rows) {
    constexpr int VECTORS = WIDTH / 8 / PARTS;
    int lane = threadIdx.x % LT_WARP, tile = threadIdx.x / LT_WARP / PARTS,
        part = threadIdx.x / LT_WARP % PARTS;
    if (tile * TILE >= rows)
        return;
    uint32_t keys = lt_shared_address(&shared.rows[tile * TILE + lane % 16][part * VECTORS + lane / 16]);
    uint32_t queries = lt_shared_address(&shared.queries[lane % 8][part * VECTORS + lane / 8]);
    float dots[2][4] = {};
#pragma unroll
    for (int vector = 0; vector < VECTORS; vector += 4) {
        uint32_t a[4], b[4];
        lt_load_matrices(b, queries + 16 * vector);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            lt_load_matrices(a, keys + 16 * (vector + 2 * i));
            lt_mma(dots[i], a, b[2 * i], b[2 * i + 1]);
        }
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        shared.dots[part][lane % 4 * 2 + i % 2][tile * TILE + lane / 4 + i / 2 * 8] = dots[0][i] + dots[1][i];
}

/* Each of the last HEADS warps has a head's query and its softmax. */
struct head_softmax {
    float scale, top = -INFINITY, total = 0; /* the total is the lane's */

    LT_DEVICE int head() {
        return threadIdx.x / LT_WARP % HEADS;
    }

    LT_DEVICE bool is_here() {
        return threadIdx.x >= THREADS - HEADS * LT_WARP;
    }

    __device__ __forceinline__ void take_query(const lt_attend_joint_args &args, int token,
                                               const uint4 (&stored)[2], block_memory &shared) {
        int lane = threadIdx.x % LT_WARP;
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 2; i++)
            shared.queries[head()][i * LT_WARP + lane] =
                lt_prepare_query(args, token, lane * RUN + 8 * i, true, stored[i], squares);
        scale = squares;
    }

    __device__ __forceinline__ void weigh(block_memory &shared, int rows) {
        int lane = threadIdx.x % LT_WARP;
        float2 scores = {};
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            float2 dots = ((const float2 *)shared.dots[part][head()])[lane];
            scores = {scores.x + dots.x, scores.y + dots.y};
        }
        scores = {2 * lane < rows ? scores.x * scale : -INFINITY,
                  2 * lane + 1 < rows ? scores.y * scale : -INFINITY};
        float raised =
            lt_value_of(__reduce_max_sync(LT_ALL_LANES, lt_key_of(fmaxf(fmaxf(scores.x, scores.y), top))));
        float fade = lt_fast_exp2(top - raised);
        scores = {lt_fast_exp2(scores.x - raised), lt_fast_exp2(scores.y - raised)};
        shared.weights[head()][lane] = lt_pack_bf16(scores.x, scores.y);
        shared.fades[head()] = fade;
        top = raised;
        total = total * fade + (scores.x + scores.y);
    }
};

/* Lane 4g + c has heads 2c and 2c + 1 of the warp's two runs, as lt_mma leaves them. */
LT_DEVICE void add_values(const block_memory &shared, int rows, float (&sums)[2][4]) {
    int lane = threadIdx.x % LT_WARP, warp = threadIdx.x / LT_WARP;
    float2 fades = ((const float2 *)shared.fades)[lane % 4];
    uint32_t values =
        lt_shared_address(&shared.rows[lane / 16 * 8 + lane % 8][lane / 8 % 2 * LT_WARP + 2 * warp]);
    const uint32_t *weights = &shared.weights[lane / 4][lane % 4];
#pragma unroll
    for (int i = 0; i < 8; i++)
        sums[i / 4][i % 4] *= i % 2 ? fades.y : fades.x;
#pragma unroll
    for (int row = 0; row < CHUNK; row += TILE) {
        if (row >= rows)
            break;
#pragma unroll
        for (int run = 0; run < 2; run++) {
            uint32_t a[4];
            lt_load_matrices_transposed(a, values + row * sizeof(shared_row) + 16 * run);
            lt_mma(sums[run], a, weights[row / 2], weights[row / 2 + 4]);
        }
    }
}

LT_DEVICE uint32_t address_in(int rank, const void *own) {
    uint32_t address = lt_shared_address(own);
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

#define SEND "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"

LT_DEVICE void send(block_memory &shared, const row_share &share, const float (&sums)[2][4],
                    const head_softmax &softmax) {
    int lane = threadIdx.x % LT_WARP, warp = threadIdx.x / LT_WARP, to = warp & ((1 << share.shift) - 1);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const float *place = &shared.sums[warp - to + share.rank][lane % 4 * 2 + i][lane / 4 * 4];
        if (!share.shift)
            *(float4 *)place = {sums[0][i], sums[0][2 + i], sums[1][i], sums[1][2 + i]};
        else
            asm volatile(SEND ".v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(address_in(to, place)),
                         "f"(sums[0][i]), "f"(sums[0][2 + i]), "f"(sums[1][i]), "f"(sums[1][2 + i]),
                         "r"(address_in(to, &shared.received))
                         : "memory");
    }
    if (!softmax.is_here())
        return;
    float total = lt_warp_sum(softmax.total);
    float2 *place = &shared.totals[softmax.head()][share.rank];
    if (!share.shift)
        *place = {softmax.top, total};
    else if (lane < 1 << share.shift)
        asm volatile(SEND ".v2.f32 [%0], {%1, %2}, [%3];" ::"r"(address_in(lane, place)), "f"(softmax.top),
                     "f"(total), "r"(address_in(lane, &shared.received))
                     : "memory");
}

/* A warp finishes one head, for every other one of the block's runs of 32 columns. */
LT_DEVICE void finish(const lt_attend_joint_args &args, const block_memory &shared, const row_share &share,
                      int head, float sink) {
    const lt_attend_paged_args &whole = args.window;
    int lane = threadIdx.x % LT_WARP, blocks = 1 << share.shift,
        first = threadIdx.x / LT_WARP / HEADS * blocks;
    if (first >= WARPS || head >= whole.shape.heads)
        return;
    float2 own = lane < blocks ? shared.totals[head % HEADS][lane] : float2{-INFINITY, 0};
    float top = lt_value_of(__reduce_max_sync(LT_ALL_LANES, lt_key_of(own.x)));
    float weight = own.y == 0 ? 0 : lt_fast_exp2(own.x - top);
    float total = __shfl_sync(LT_ALL_LANES, lt_warp_sum(weight * own.y, MOST_BLOCKS), 0);
    float final_share = lt_final_share(top, total, sink);
    lt_bf16 *output = (lt_bf16 *)whole.output.data + share.token * whole.output.stride + head * WIDTH;
    if (whole.lse && share.rank + first + lane == 0)
        whole.lse[(int64_t)share.token * whole.shape.heads + head] = (top + __log2f(total)) * (1 / LOG2_E);
#pragma unroll 1
    for (; first < WARPS; first += 2 * blocks) {
        int column = (first + share.rank) * LT_WARP + lane % 4 * 8 + lane / 4 % 2 * 4 + lane / 8;
        int pair = (column - (WIDTH - args.rope_dim)) >> 1;
        const float *rotation = args.rotations + (int64_t)share.token * args.rope_dim + pair;
        float cosine = pair < 0 ? 1 : rotation[0], sine = pair < 0 ? 0 : rotation[args.rope_dim / 2], sum = 0;
#pragma unroll 4
        for (int from = 0; from < blocks; from++)
            sum += __shfl_sync(LT_ALL_LANES, weight, from) * shared.sums[first + from][head % HEADS][lane];
        sum = sum * cosine + __shfl_xor_sync(LT_ALL_LANES, sum, 8) * (column % 2 ? -sine : sine);
        output[column] = lt_round_to_bf16(sum * final_share);
    }
}

/* x is the token and then the block of its cluster, and y a run of heads. */
template <lt_row_format WINDOW, lt_row_format COMPRESSED>
static __global__ void __launch_bounds__(THREADS, 2)
    attend_alone(const __grid_constant__ lt_attend_joint_args args, int shift) {
    extern __shared__ block_memory memory[];
    block_memory &shared = *memory;
    const lt_attend_paged_args &whole = args.window;
    lt_let_next_start();
    if (shift) {
        if (threadIdx.x == 0) {
            lt_barrier_init(&shared.received, 1);
            lt_arrive_expecting(&shared.received, sizeof shared.sums + (HEADS * sizeof(float2) << shift));
            lt_publish_barriers();
        }
        lt_cluster_arrive();
    }
    head_softmax softmax;
    row_share share(args, blockIdx.x >> shift, blockIdx.x & ((1 << shift) - 1), shift);
    int head = blockIdx.y * HEADS + softmax.head(), slots = 0;
    float sink = lt_sink_of(args, head), sums[2][4] = {};
    const uint4 *query =
        (const uint4 *)((const lt_bf16 *)whole.queries.data + share.token * whole.queries.stride +
                        min(head, whole.shape.heads - 1) * WIDTH + threadIdx.x % LT_WARP * RUN);
    if (!share.is_listed(args, own_index(0)) && own_index(0) < share.count) {
        slots = share.slot_of(args, own_index(0));
        prefetch_row(own_index(0) < share.window_count ? whole.cache : args.compressed, slots);
    }
    if (shift)
        lt_cluster_wait();
    lt_wait_for_inputs();

    uint4 stored_query[2];
    warp_rows<WINDOW, COMPRESSED> rows;
    if (softmax.is_here()) {
        stored_query[0] = query[0], stored_query[1] = query[1];
        if (threadIdx.x % LT_WARP * 8 < args.rope_dim)
            asm volatile("prefetch.global.L1 [%0];" ::"l"(
                args.rotations + (int64_t)share.token * args.rope_dim + threadIdx.x % LT_WARP * 8));
    }
    if (share.is_listed(args, own_index(0)))
        slots = share.slot_of(args, own_index(0));
    share.read_count(args);
#pragma unroll 1
    for (int first = -CHUNK; first < share.count; first += CHUNK) {
        int count = share.count - first;
        if (first >= 0)
            rows.store(share, first, shared);
        if (count > CHUNK) {
            rows.fetch(args, share, first + CHUNK, slots);
            if (count > 2 * CHUNK)
                slots = share.slot_of(args, own_index(first + 2 * CHUNK));
        }
        if (first < 0) {
            if (softmax.is_here())
                softmax.take_query(args, share.token, stored_query, shared);
            continue;
        }
        __syncthreads();
        if (first == 0 && softmax.is_here())
            softmax.scale = lt_score_scale(args, lt_warp_sum(softmax.scale));
        score(shared, count);
        __syncthreads();
        if (softmax.is_here())
            softmax.weigh(shared, count);
        __syncthreads();
        add_values(shared, count, sums);
        if (count > CHUNK)
            __syncthreads();
    }
    send(shared, share, sums, softmax);
    if (shift)
        lt_wait(&shared.received, 0);
    else
        __syncthreads();
    finish(args, shared, share, head, sink);
}

/* Clusters grow while they have processors to themselves, and their blocks a tile each. */
static int cluster_shift(const lt_device *device, const lt_attend_joint_args &args, int clusters) {
    int shift = 0, rows = args.window.options.window + args.most_rows;
    while (2 << shift <= MOST_BLOCKS && 2 * TILE << shift <= rows &&
           clusters * 2 << shift <= device->processors)
        shift++;
    return shift;
}

bool lt_hopper_attend_joint(lt_exec exec, const lt_attend_joint_args *whole) {
    return lt_with_joint_formats(*whole, [&](auto window, auto compressed) {
        lt_attend_joint_args args = *whole;
        lt_attention_batch &batch = args.window.batch;
        int left = lt_attend_joint_prompts(exec, args);
        if (left < batch.sequences)
            batch.sequences = left, batch.tokens = args.host_query_starts[left];
        unsigned head_runs = lt_blocks_for(args.window.shape.heads, HEADS);
        if (2 * batch.tokens * head_runs > (unsigned)exec.device->processors ||
            exec.device->batch_invariant) {
            lt_cuda_attend_joint(exec, &args); /* which takes fewer instructions for a row */
            return;
        }
        int shift = cluster_shift(exec.device, args, batch.tokens * head_runs);
        auto kernel = attend_alone<window.value, compressed.value>;
        if (1 << shift == MOST_BLOCKS)
            lt_cuda_note(exec.device,
                         cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
                         "allowing a large cluster");
        lt_launch(exec.device, kernel,
                  {dim3(batch.tokens << shift, head_runs), THREADS, sizeof(block_memory), 1u << shift}, args,
                  shift);
    });
}
