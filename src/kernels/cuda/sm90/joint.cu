/* Joint attention for a few queries, in one launch that is built for its latency.
 *
 * A cluster takes eight heads of one query, and deals out its tiles of rows to the blocks. As in
 * attention/joint.cu the products are transposed, and each warp reads its columns of the rows straight into
 * registers. A block then sends each part of its
 * sums to the block that finishes that part. */
#include "kernels/cuda/sm90/joint.h"

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/joint_rows.cuh"
#include "kernels/cuda/ranking.cuh"
#include "kernels/cuda/sm90/hopper.cuh"

enum {
    WARPS = WIDTH / (4 * RUN), /* lane 4g + c has run c of the warp's, in rows g and g + 8 of a tile */
    THREADS = WARPS * LT_WARP,
    HEADS = 8,
    PAIRS = RUN / 2,
    MOST_BLOCKS = 16,          /* in a cluster */
    PIECES = HEADS * WIDTH / 8 /* of the sums, each eight columns in bf16: [head][warp][g] */
};

struct block_memory {
    float4 dots[2][WARPS][LT_WARP];
    float4 squares[HEADS][WARPS / 4];
    uint4 pieces[PIECES];              /* [sender][this block's] */
    float2 totals[MOST_BLOCKS][HEADS]; /* each sender's top and total */
    lt_barrier received;
};

LT_DEVICE int own_column() {
    return (threadIdx.x / LT_WARP * 4 + threadIdx.x % 4) * RUN;
}

template <lt_row_format WINDOW, lt_row_format COMPRESSED> struct lane_tile {
    lt_stored_run runs[2];

    LT_DEVICE bool is_in_bf16() {
        return lt_stored_run::is_in_bf16(WINDOW, threadIdx.x / LT_WARP * 4 * RUN);
    }

    __device__ __forceinline__ void fetch(const lt_attend_joint_args &args, bool in_window,
                                          const lt_tile_slots &tile) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int slot = tile.slots[half];
            if (WINDOW == COMPRESSED || in_window)
                runs[half].template fetch<WINDOW>(in_window ? args.window.cache : args.compressed, slot,
                                                  own_column(), is_in_bf16());
            else
                runs[half].template fetch<COMPRESSED>(args.compressed, slot, own_column(), false);
        }
    }

    __device__ __forceinline__ void dequantize(bool in_window, uint32_t (&pairs)[2][PAIRS]) const {
        auto both = [&](lt_row_format format, bool in_bf16) {
            runs[0].dequantize(format, in_bf16, pairs[0]);
            runs[1].dequantize(format, in_bf16, pairs[1]);
        };
        if (is_in_bf16())
            both(LT_ROWS_PLAIN, true);
        else if (WINDOW == COMPRESSED || in_window)
            both(WINDOW, false);
        else
            both(COMPRESSED, false);
    }
};

/* The four lanes that have a row ask for its lines and its scales. */
template <lt_row_format FORMAT> LT_DEVICE void prefetch_rows(lt_paged_rows cache, const lt_tile_slots &tile) {
    cache = lt_with_constant_format<FORMAT>(cache);
#pragma unroll
    for (int slot : tile.slots) {
        int page = slot >> lt_page_shift(cache), row = slot & (cache.page_size - 1),
            last = lt_row_pitch(&cache) - 1;
#pragma unroll
        for (int at = 0; at < last + LT_LINE_BYTES; at += 4 * LT_LINE_BYTES)
            lt_prefetch_to_l2((const char *)lt_paged_row(&cache, page, row) +
                              min(at + (int)threadIdx.x % 4 * LT_LINE_BYTES, last));
        if (lt_is_narrow(FORMAT))
            lt_prefetch_to_l2(lt_narrow_scales(&cache, page, row));
    }
}

/* Before the wait a list may hold anything. But layers that share a selection have it already. */
LT_DEVICE lt_tile_slots guess_slots(const lt_attend_joint_args &args, int token, int tile) {
    lt_tile_slots guess;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int entry = min(tile * TILE + 8 * half + (int)threadIdx.x % LT_WARP / 4, args.k - 1);
        unsigned slot = __ldcg(args.slots + (int64_t)token * args.k + entry);
        guess.slots[half] = slot >> lt_page_shift(args.compressed) < args.compressed.page_count ? slot : 0;
    }
    return guess;
}

/* The softmax and the sums of the warp's columns. Lane 4g + c has heads 2c and 2c + 1. */
struct head_set {
    float scales[2], tops[2] = {-INFINITY, -INFINITY}, totals[2] = {};
    float sums[PAIRS / 2][4] = {};

    __device__ __forceinline__ void find_scales(const lt_attend_joint_args &args,
                                                const block_memory &shared) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float4 a = shared.squares[threadIdx.x % 4 * 2 + i][0],
                   b = shared.squares[threadIdx.x % 4 * 2 + i][1];
            scales[i] = lt_score_scale(args, ((a.x + a.y) + (a.z + a.w)) + ((b.x + b.y) + (b.z + b.w)));
        }
    }

    __device__ __forceinline__ void add(const float4 (&parts)[WARPS][LT_WARP], const bool (&present)[2],
                                        const uint32_t (&pairs)[2][PAIRS]) {
        float scores[4] = {};
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            float4 part = parts[warp][threadIdx.x % LT_WARP];
            scores[0] += part.x, scores[1] += part.y, scores[2] += part.z, scores[3] += part.w;
        }
        uint2 shares = lt_weigh_tile(scores, present, scales, tops, totals, sums);
#pragma unroll
        for (int j = 0; j < PAIRS; j += 2)
            lt_mma(sums[j / 2],
                   {lt_transpose(pairs[0][j]), lt_transpose(pairs[0][j + 1]), lt_transpose(pairs[1][j]),
                    lt_transpose(pairs[1][j + 1])},
                   shares.x, shares.y);
    }
};

LT_DEVICE void send(block_memory &shared, int rank, const void *place, uint4 words) {
    asm volatile("{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %2; "
                 "mapa.shared::cluster.u32 barrier, %1, %2;"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, "
                 "[barrier]; }" ::"r"(lt_shared_address(place)),
                 "r"(lt_shared_address(&shared.received)), "r"(rank), "r"(words.x), "r"(words.y),
                 "r"(words.z), "r"(words.w)
                 : "memory");
}

/* A piece has columns 0 to 3 and 8 to 11 of a run, or for odd g the others. */
LT_DEVICE void send_sums(block_memory &shared, int rank, int shift, head_set &set) {
    int g = threadIdx.x % LT_WARP / 4, c = threadIdx.x % 4, warp = threadIdx.x / LT_WARP;
    int own_bits = __ffs(PIECES) - 1 - shift;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int piece = ((2 * c + i) * WARPS + warp) * 8 + g;
        auto word = [&](int j) { return lt_pack_bf16(set.sums[j][i], set.sums[j][2 + i]); };
        send(shared, piece >> own_bits, &shared.pieces[rank << own_bits | (piece & ((1 << own_bits) - 1))],
             {word(0), word(1), word(2), word(3)});
#pragma unroll
        for (int distance = 4; distance < LT_WARP; distance *= 2)
            set.totals[i] += __shfl_xor_sync(LT_ALL_LANES, set.totals[i], distance);
    }
    if (g * WARPS + warp < 1 << shift)
        send(shared, g * WARPS + warp, &shared.totals[rank][2 * c],
             {__float_as_uint(set.tops[0]), __float_as_uint(set.totals[0]), __float_as_uint(set.tops[1]),
              __float_as_uint(set.totals[1])});
}

/* Two columns of one head, which a thread finishes. */
struct output_pair {
    int head, column;
    float sink, cosine = 1, sine = 0;

    /* `word` counts those of all pieces. */
    __device__ output_pair(const lt_attend_joint_args &args, int token, int word) {
        head = blockIdx.y * HEADS + word / (WIDTH / 2);
        column = word % (WIDTH / 2) / 8 * RUN + word / 4 % 2 * 4 + word / 2 % 2 * 8 + word % 2 * 2;
        sink = lt_sink_of(args, head);
        int pair = (column - (WIDTH - args.rope_dim)) >> 1;
        const float *rotation = args.rotations + (int64_t)token * args.rope_dim + pair;
        if (pair >= 0)
            cosine = rotation[0], sine = rotation[args.rope_dim / 2];
    }

    /* The whole warp has one head. */
    __device__ __forceinline__ void finish(const lt_attend_paged_args &whole, const block_memory &shared,
                                           int token, int senders, const uint32_t *words, int stride) const {
        int lane = threadIdx.x % LT_WARP;
        float2 own = lane < senders ? shared.totals[lane][head % HEADS] : float2{-INFINITY, 0}, sum = {};
        float top = lt_value_of(__reduce_max_sync(LT_ALL_LANES, lt_key_of(own.x)));
        float weight = own.y == 0 ? 0 : lt_fast_exp2(own.x - top), total = 0, weighted = weight * own.y;
#pragma unroll 1
        for (int first = 0; first < senders; first += 4)
#pragma unroll
            for (int from = first; from < first + 4; from++) {
                float share = __shfl_sync(LT_ALL_LANES, weight, from);
                float2 part = lt_unpack_bf16(from < senders ? words[from * stride] : 0);
                total += __shfl_sync(LT_ALL_LANES, weighted, from);
                sum = {sum.x + share * part.x, sum.y + share * part.y};
            }
        if (head >= whole.shape.heads)
            return;
        float share = lt_final_share(top, total, sink);
        *(uint32_t *)((lt_bf16 *)whole.output.data + token * whole.output.stride + head * WIDTH + column) =
            lt_pack_bf16((sum.x * cosine + sum.y * sine) * share, (sum.y * cosine - sum.x * sine) * share);
        if (whole.lse && column == 0)
            whole.lse[(int64_t)token * whole.shape.heads + head] = (top + __log2f(total)) * (1 / LOG2_E);
    }
};

/* x is the token and then the block of its cluster, of which there are 2^shift, and y a run of heads. */
template <lt_row_format WINDOW, lt_row_format COMPRESSED>
static __global__ void __launch_bounds__(THREADS, 2)
    attend_few(const __grid_constant__ lt_attend_joint_args args, int shift) {
    __shared__ block_memory shared;
    const lt_attend_paged_args &whole = args.window;
    lt_let_next_start();
    if (threadIdx.x == 0) {
        lt_barrier_init(&shared.received, 1);
        lt_publish_barriers();
    }
    lt_cluster_arrive();
    int token = blockIdx.x >> shift, rank = blockIdx.x & ((1 << shift) - 1), lane = threadIdx.x % LT_WARP;
    int warp = lt_warp_index(), head = blockIdx.y * HEADS + lane / 4;
    lt_query_rows rows(args, token);
    int step = 1 << shift, ahead = rank + (warp << shift); /* the tile that the warp asks for early */
    int known_tiles = args.slots ? rows.window_tiles : rows.tiles;
    lt_tile_slots slots = {};
    if (ahead < rows.window_tiles)
        prefetch_rows<WINDOW>(whole.cache, rows.slots_of(args, ahead));
    else if (ahead < known_tiles)
        prefetch_rows<COMPRESSED>(args.compressed, rows.slots_of(args, ahead));
    else if (args.slots)
        prefetch_rows<COMPRESSED>(args.compressed, guess_slots(args, token, ahead - rows.window_tiles));
    if (rank < known_tiles)
        slots = rows.slots_of(args, rank);
    const uint4 *query = (const uint4 *)((const lt_bf16 *)whole.queries.data + token * whole.queries.stride +
                                         min(head, whole.shape.heads - 1) * WIDTH + own_column());
    if (args.sinks)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(args.sinks + min(head, whole.shape.heads - 1)));
    lt_settle(query);
    lt_cluster_wait();
    lt_wait_for_inputs();

    uint4 stored[2] = {query[0], query[1]};
    if (warp == WARPS - 1 && lane * 8 < args.rope_dim)
        asm volatile(
            "prefetch.global.L1 [%0];" ::"l"(args.rotations + (int64_t)token * args.rope_dim + lane * 8));
    if (args.slots) {
        int entry = (ahead - rows.window_tiles) * TILE;
        if (entry >= 0 && entry < args.k)
            asm volatile("prefetch.global.L1 [%0];" ::"l"(args.slots + (int64_t)token * args.k + entry));
        rows.take_list(args, token);
        if (rank >= known_tiles && rank < rows.tiles)
            slots = rows.slots_of(args, rank);
        if (warp && entry >= 0 && ahead < rows.tiles)
            prefetch_rows<COMPRESSED>(args.compressed, rows.slots_of(args, ahead));
    }
    int senders = min(rows.tiles, step), own_words = 4 * PIECES >> shift;
    if (threadIdx.x == 0)
        lt_arrive_expecting(&shared.received, senders * (4 * own_words + sizeof shared.totals[0]));

    head_set set;
    if (rank < senders) {
        lane_tile<WINDOW, COMPRESSED> stored_tile;
        uint32_t query_pairs[PAIRS], pairs[2][PAIRS];
        stored_tile.fetch(args, rank < rows.window_tiles, slots);
        lt_tile_slots next = rank + step < rows.tiles ? rows.slots_of(args, rank + step) : slots;
        float squares = lt_prepare_query(args, token, own_column(), warp == WARPS - 1, stored, query_pairs);
        ((float *)shared.squares[lane / 4])[warp] = lt_warp_sum(squares, 4);
#pragma unroll 1
        for (int tile = rank, turn = 0; tile < rows.tiles; tile += step, turn ^= 1) {
            bool present[2] = {slots.present[0], slots.present[1]};
            stored_tile.dequantize(tile < rows.window_tiles, pairs);
            if (tile + step < rows.tiles) {
                stored_tile.fetch(args, tile + step < rows.window_tiles, slots = next);
                if (tile + 2 * step < rows.tiles)
                    next = rows.slots_of(args, tile + 2 * step);
            }
            shared.dots[turn][warp][lane] = lt_score_tile(pairs, query_pairs);
            __syncthreads();
            if (tile == rank)
                set.find_scales(args, shared);
            set.add(shared.dots[turn], present, pairs);
        }
        send_sums(shared, rank, shift, set);
    }
#pragma unroll 1
    for (int word = threadIdx.x; word < own_words; word += THREADS) {
        output_pair output(args, token, rank * own_words + word);
        lt_wait(&shared.received, 0);
        output.finish(whole, shared, token, senders, (const uint32_t *)shared.pieces + word, own_words);
    }
}

/* Clusters grow while they have processors to themselves, and their blocks a tile each. */
static int cluster_shift(const lt_device *device, const lt_attend_joint_args &args, int clusters) {
    int shift = 1, rows = args.window.options.window + args.most_rows;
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
            lt_cuda_attend_joint(exec, &args); /* which has more blocks on a processor */
            return;
        }
        int shift = cluster_shift(exec.device, args, batch.tokens * head_runs);
        auto kernel = attend_few<window.value, compressed.value>;
        if (1 << shift == MOST_BLOCKS)
            lt_cuda_note(exec.device,
                         cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
                         "allowing a large cluster");
        lt_launch(exec.device, kernel, {dim3(batch.tokens << shift, head_runs), THREADS, 0, 1u << shift},
                  args, shift);
    });
}
