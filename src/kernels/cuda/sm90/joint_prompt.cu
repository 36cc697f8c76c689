/* Joint attention over staged rows (joint_prompt.cuh). Persistent blocks take *items* of 64 queries' heads.
 *
 * One warpgroup keeps the queries in registers, and makes the weights of each tile of rows. Two more each
 * multiply those by half of the columns, and then load that half of a later tile in its place. */
#include "kernels/cuda/sm90/joint_prompt.cuh"

#include "kernels/cuda/sm90/joint.h"
#include "kernels/cuda/sm90/softmax.cuh"

enum {
    STAGES = 3,
    HALF_BYTES = TILE_BANDS * BAND_BYTES,
    STEPS = WIDTH / 16,
    REGISTER_STEPS = STEPS - 4, /* of the queries; the others are in shared memory */
    MOST_LAPS = LT_WARP,        /* items of a block */
    THREADS = 3 * LT_WARPGROUP,
    SCORING_REGISTERS = 184,
    SUMMING_REGISTERS = 160
};

struct item {
    int first_row, rows; /* counted as token * heads + head */
    int window_row, window_tiles,
        tiles; /* the first tile's first row in the cache; no tiles past the last item */
    int window_band, compressed_band;
    int first_mask, mask_stride; /* as if for token 0 */
};

struct block_memory {
    char halves[STAGES][2][HALF_BYTES];
    char weights[STAGES][ITEM_ROWS * LT_LINE_BYTES];
    char queries[STEPS - REGISTER_STEPS][LT_PLAIN_MATRIX_BYTES];
    float fades[STAGES][ITEM_ROWS], shares[STAGES][ITEM_ROWS]; /* the second with an item's last tile */
    item items[MOST_LAPS + 1];
    lt_barrier loaded[STAGES], weighed[STAGES];
};

struct prompt_call {
    lt_attend_joint_args args;
    staged_prompts staged;
};

/* Later queries cost more, so blocks take them first, and every other lap in the opposite order. */
LT_DEVICE item find_item(const prompt_call &call, int lap) {
    const lt_attend_joint_args &args = call.args;
    int index = call.staged.items - 1 - lap * gridDim.x - (lap % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index < 0)
        return {};
    const staged_prompt &prompt = call.staged.find(&staged_prompt::first_item, index);
    int heads = args.window.shape.heads, before = (index - prompt.first_item) * ITEM_ROWS;
    item own = {prompt.first_token * heads + before, min(prompt.tokens * heads - before, (int)ITEM_ROWS)};
    int first = own.first_row / heads, last = (own.first_row + own.rows - 1) / heads;
    int origin = lt_window_rows(args, prompt.first_token).first;
    int bands = (lt_window_rows(args, first).first - origin) / LT_ATOM_ROWS;
    own.window_row = origin + bands * LT_ATOM_ROWS;
    own.window_tiles = max(lt_window_rows(args, last).end - own.window_row + TILE_KEYS - 1, 0) / TILE_KEYS;
    own.tiles =
        max(own.window_tiles + (args.visible ? (args.visible[last].end + TILE_KEYS - 1) / TILE_KEYS : 0), 1);
    own.window_band = prompt.window_band + bands, own.compressed_band = prompt.compressed_band;
    own.first_mask = prompt.first_mask - prompt.first_token * prompt.tiles, own.mask_stride = prompt.tiles;
    return own;
}

/* One of an item's rows. Those past its end stand for its last. */
struct query_head {
    int token, head;

    __device__ query_head(const lt_attend_joint_args &args, const item &own, int row) {
        unsigned index = own.first_row + min(row, own.rows - 1);
        token = index / args.window.shape.heads, head = index - token * args.window.shape.heads;
    }

    __device__ uint4 *in(const lt_rows &rows) const {
        return (uint4 *)((lt_bf16 *)rows.data + token * rows.stride + head * WIDTH);
    }
};

/* Turns the four pairs of columns from `column` on, and packs them. */
LT_DEVICE uint4 turn_and_pack(const lt_attend_joint_args &args, int token, int column, float4 low,
                              float4 high, float direction) {
    if (direction) {
        low = lt_rotation(args, token, column).turn(low, direction);
        high = lt_rotation(args, token, column + 4).turn(high, direction);
    }
    return {lt_pack_bf16(low.x, low.y), lt_pack_bf16(low.z, low.w), lt_pack_bf16(high.x, high.y),
            lt_pack_bf16(high.z, high.w)};
}

/* Scoring. A thread has two rows, `half` 0 and 1, eight apart. */

typedef uint32_t query_registers[STEPS][4];

template <int first, int end>
LT_DEVICE void load_query(const lt_attend_joint_args &args, query_head own, int half,
                          query_registers &queries) {
    const uint4 *from = own.in(args.window.queries) + threadIdx.x % 4;
#pragma unroll
    for (int step = first; step < end; step += 2) {
        uint4 words = __ldcg(from + 2 * step);
        if (16 * step >= WIDTH - LT_DS_ROPE) {
            float2 a = lt_unpack_bf16(words.x), b = lt_unpack_bf16(words.y), c = lt_unpack_bf16(words.z),
                   d = lt_unpack_bf16(words.w);
            words = turn_and_pack(args, own.token, 16 * step + threadIdx.x % 4 * 8, {a.x, a.y, b.x, b.y},
                                  {c.x, c.y, d.x, d.y}, 1);
        }
        queries[step][half] = words.x, queries[step][2 + half] = words.y;
        queries[step + 1][half] = words.z, queries[step + 1][2 + half] = words.w;
    }
}

/* The sum of the squares of some steps. They are on the diagonal of the queries' product with themselves. */
template <int first, int end> LT_DEVICE float sum_of_squares(const query_registers &queries, int half) {
    float sums[4] = {};
#pragma unroll
    for (int step = first; step < end; step++)
        lt_mma(sums, queries[step], queries[step][half], queries[step][2 + half]);
    int g = threadIdx.x % LT_WARP / 4;
    return __shfl_sync(LT_ALL_LANES, g % 2 ? sums[2 * half + 1] : sums[2 * half], g / 2, 4);
}

/* A bit for each of the 64 rows from `first` on that lies in `range`. */
LT_DEVICE uint64_t bits_of(lt_visible range, int first) {
    auto below = [](int count) { return count >= TILE_KEYS ? ~0ull : (1ull << max(count, 0)) - 1; };
    return below(range.end - first) & ~below(range.first - first);
}

struct row_softmax {
    float scale, top = -INFINITY, total = 0; /* the total is the lane's */

    /* Turns the row's dot products into weights, and returns what earlier ones fade by. */
    __device__ __forceinline__ float weigh(float (&scores)[TILE_KEYS / 2], int half, uint64_t mask) {
        mask >>= threadIdx.x % 4 * 2;
        float largest = -INFINITY;
#pragma unroll
        for (int i = 0; i < TILE_KEYS / 4; i++) {
            float &score = scores[i / 2 * 4 + 2 * half + i % 2];
            score = (uint32_t)(mask >> i / 8 * 32) & 1u << (i % 8 / 2 * 8 + i % 2) ? score : -INFINITY;
            largest = fmaxf(largest, score);
        }
        largest = lt_warp_max(largest, 4) * scale;
        bool rises = largest > top + SLACK;
        float fade = rises ? lt_fast_exp2(top - largest) : 1;
        top = rises ? largest : top;
        float offset = top == -INFINITY ? 0 : -top, sum = 0;
#pragma unroll
        for (int i = 0; i < TILE_KEYS / 4; i++) {
            float &score = scores[i / 2 * 4 + 2 * half + i % 2];
            sum += score = lt_fast_exp2(fmaf(score, scale, offset));
        }
        total = total * fade + sum;
        return fade;
    }

    /* Stores the LSE, and returns what the sums are multiplied by. */
    __device__ __forceinline__ float finish(const lt_attend_joint_args &args, query_head own) const {
        float all = lt_warp_sum(total, 4);
        if (args.window.lse)
            args.window.lse[(int64_t)own.token * args.window.shape.heads + own.head] =
                (top + __log2f(all)) * (1 / LOG2_E);
        return lt_final_share(top, all, lt_sink_of(args, own.head));
    }
};

LT_DEVICE void start_scores(const block_memory &shared, int stage, const query_registers &queries,
                            float (&scores)[TILE_KEYS / 2]) {
    uint64_t keys = lt_matrix(lt_shared_address(shared.halves[stage]), BAND_BYTES);
    auto keys_at = [=](int step) {
        return lt_matrix_at(keys, step / 16 * HALF_BYTES + step / 4 % 4 * LT_ATOM_BYTES + step % 4 * 32);
    };
    lt_wgmma_begin();
#pragma unroll
    for (int i = 0; i < STEPS - REGISTER_STEPS; i++)
        lt_wgmma<LT_B_N_BY_K>(scores, lt_plain_matrix(lt_shared_address(shared.queries[i])),
                              keys_at(REGISTER_STEPS + i), i > 0);
#pragma unroll
    for (int step = 0; step < REGISTER_STEPS; step++)
        lt_wgmma<LT_B_N_BY_K>(scores, queries[step], keys_at(step), true);
    lt_wgmma_commit();
}

/* Weights are held back until the next tile's scores are under way, so that the other warpgroups have the
 * tensor cores during the next softmax. */
LT_DEVICE void score_item(const prompt_call &call, block_memory &shared, lt_ring<STAGES> &ring,
                          const item &own) {
    const lt_attend_joint_args &args = call.args;
    query_registers queries;
    row_softmax softmax[2];
    lt_visible ranges[2]; /* of the kind of rows at hand; with masks, `first` is where the row's are */
    const query_head heads[2] = {{args, own, lt_own_row()}, {args, own, lt_own_row() + 8}};
    float squares[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        load_query<REGISTER_STEPS, STEPS>(args, heads[half], half, queries);
        ranges[half] = lt_window_rows(args, heads[half].token);
    }
#pragma unroll
    for (int half = 0; half < 2; half++)
        squares[half] = sum_of_squares<REGISTER_STEPS, STEPS>(queries, half);
#pragma unroll
    for (int step = REGISTER_STEPS; step < STEPS; step++)
        lt_store_plain_matrix(lt_shared_address(shared.queries[step - REGISTER_STEPS]), queries[step]);
    lt_fence_async();
    lt_named_sync(3, LT_WARPGROUP);
#pragma unroll
    for (int half = 0; half < 2; half++)
        load_query<0, REGISTER_STEPS>(args, heads[half], half, queries);
    if (args.query_epsilon) {
        squares[0] += sum_of_squares<0, REGISTER_STEPS>(queries, 0);
        squares[1] += sum_of_squares<0, REGISTER_STEPS>(queries, 1);
    }
#pragma unroll
    for (int half = 0; half < 2; half++)
        softmax[half].scale = lt_score_scale(args, squares[half]);
    int held = -1; /* the stage whose weights are stored but not handed over */
#pragma unroll 1
    for (int tile = -lt_uniform(own.window_tiles), end = tile + lt_uniform(own.tiles); tile < end; tile++) {
        uint64_t masks[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (tile == 0) {
                int token = query_head(args, own, lt_own_row() + 8 * half).token;
                ranges[half] = args.slots     ? lt_visible{own.first_mask + token * own.mask_stride}
                               : args.visible ? args.visible[token]
                                              : lt_visible{};
            }
            masks[half] = tile >= 0 && args.slots
                              ? call.staged.masks[ranges[half].first + tile]
                              : bits_of(ranges[half],
                                        tile * TILE_KEYS +
                                            (tile < 0 ? own.window_row + own.window_tiles * TILE_KEYS : 0));
        }
        if (held >= 0 && !__all_sync(LT_ALL_LANES, lt_phase_ended(&shared.loaded[ring.index], ring.parity))) {
            lt_arrive(&shared.weighed[held]); /* the next tile is late */
            held = -1;
        }
        lt_wait(&shared.loaded[ring.index], ring.parity);
        float scores[TILE_KEYS / 2];
        start_scores(shared, ring.index, queries, scores);
        if (held >= 0)
            lt_arrive(&shared.weighed[held]);
        lt_wgmma_wait<0>();
        lt_pin(scores);
        float fades[2] = {softmax[0].weigh(scores, 0, masks[0]), softmax[1].weigh(scores, 1, masks[1])};
        lt_store_weights(lt_shared_address(shared.weights[ring.index]) + lt_addressed_row() * LT_LINE_BYTES,
                         scores, shared.fades[ring.index], fades);
        held = ring.index;
        ring.advance();
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int row = lt_own_row() + 8 * half;
        shared.shares[held][row] = softmax[half].finish(args, query_head(args, own, row));
    }
    lt_arrive(&shared.weighed[held]);
}

LT_DEVICE void score_items(const prompt_call &call, block_memory &shared) {
    lt_ring<STAGES> ring;
#pragma unroll 1
    for (const item *own = shared.items; lt_uniform(own->tiles); own++) {
        if (own[1].tiles && threadIdx.x % 2 == 0)
            lt_prefetch_bytes(
                query_head(call.args, own[1], threadIdx.x % LT_WARPGROUP / 2).in(call.args.window.queries),
                WIDTH * sizeof(lt_bf16));
        score_item(call, shared, ring, *own);
    }
}

/* Summing. */

/* One thread of a warpgroup goes through the block's tiles, ahead of the others. */
struct tile_loader {
    int lap = 0, tile = 0;

    __device__ __forceinline__ void load(const prompt_call &call, block_memory &shared, int stage, int half) {
        const item &own = shared.items[lap];
        if (!own.tiles)
            return;
        int band =
            tile < own.window_tiles ? own.window_band : own.compressed_band - own.window_tiles * TILE_BANDS;
        lt_arrive_expecting(&shared.loaded[stage], HALF_BYTES);
        lt_load_bytes(lt_shared_address(shared.halves[stage][half]),
                      call.staged.halves[half] + (int64_t)(band + tile * TILE_BANDS) * BAND_BYTES, HALF_BYTES,
                      &shared.loaded[stage]);
        if (++tile == own.tiles)
            lap++, tile = 0;
    }
};

typedef float half_sums[WIDTH / 4];

LT_DEVICE void add_tile(const block_memory &shared, int stage, int half, half_sums &sums, bool first) {
    float fades[2] = {shared.fades[stage][lt_own_row()], shared.fades[stage][lt_own_row() + 8]};
    if (!first && __any_sync(LT_ALL_LANES, fades[0] != 1 || fades[1] != 1))
        lt_scale_rows(sums, fades);
    uint64_t weights = lt_matrix(lt_shared_address(shared.weights[stage]), LT_ATOM_BYTES);
    uint64_t values = lt_matrix(lt_shared_address(shared.halves[stage][half]), BAND_BYTES, LT_ATOM_BYTES);
    lt_pin(sums);
    lt_wgmma_begin();
#pragma unroll
    for (int step = 0; step < TILE_KEYS / 16; step++)
        lt_wgmma<LT_B_K_BY_N>(sums, lt_matrix_at(weights, 32 * step),
                              lt_matrix_at(values, 2 * BAND_BYTES * step), step || !first);
    lt_wgmma_commit();
    lt_wgmma_wait<0>();
    lt_pin(sums);
}

LT_DEVICE void store_item(const lt_attend_joint_args &args, const item &own, int half, const half_sums &sums,
                          const float (&shares)[2]) {
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
        if (lt_own_row() + 8 * lower >= own.rows)
            break;
        query_head head(args, own, lt_own_row() + 8 * lower);
        int column = half * (WIDTH / 2) + threadIdx.x % 4 * 8;
        uint4 *to = head.in(args.window.output) + column / 8;
#pragma unroll
        for (int at = 0; at < WIDTH / 2; at += 32) {
            auto sum = [&](int i) { return sums[at / 2 + i / 2 * 4 + 2 * lower + i % 2] * shares[lower]; };
            to[at / 8] =
                turn_and_pack(args, head.token, column + at, {sum(0), sum(1), sum(2), sum(3)},
                              {sum(4), sum(5), sum(6), sum(7)}, at >= WIDTH / 2 - LT_DS_ROPE ? -1 : 0);
        }
    }
}

LT_DEVICE void sum_items(const prompt_call &call, block_memory &shared, int half) {
    lt_ring<STAGES> ring;
    tile_loader loader;
    bool loads = threadIdx.x % LT_WARPGROUP == 0;
#pragma unroll 1
    for (int stage = 0; stage < STAGES && loads; stage++)
        loader.load(call, shared, stage, half);
#pragma unroll 1
    for (const item *own = shared.items; lt_uniform(own->tiles); own++) {
        half_sums sums;
        float shares[2];
#pragma unroll 1
        for (int tile = 0, tiles = lt_uniform(own->tiles); tile < tiles; tile++, ring.advance()) {
            lt_wait(&shared.weighed[ring.index], ring.parity);
            add_tile(shared, ring.index, half, sums, tile == 0);
            shares[0] = shared.shares[ring.index][lt_own_row()];
            shares[1] = shared.shares[ring.index][lt_own_row() + 8];
            lt_named_sync(1 + half, LT_WARPGROUP);
            if (loads)
                loader.load(call, shared, ring.index, half);
            __syncwarp();
        }
        store_item(call.args, *own, half, sums, shares);
    }
}

static __global__ void __launch_bounds__(THREADS, 1)
    attend_prompts(const __grid_constant__ prompt_call call) {
    extern __shared__ __align__(LT_ATOM_BYTES) char memory[];
    auto &shared = *(block_memory *)memory;
    lt_let_next_start();
    if (threadIdx.x <= MOST_LAPS)
        shared.items[threadIdx.x] = find_item(call, threadIdx.x);
    if (threadIdx.x < STAGES) {
        lt_barrier_init(&shared.loaded[threadIdx.x], 2);
        lt_barrier_init(&shared.weighed[threadIdx.x], LT_WARPGROUP);
        lt_publish_barriers();
    }
    __syncthreads();
    lt_wait_for_inputs();
    int warpgroup = lt_warp_index() / LT_WARPGROUP_WARPS;
    if (warpgroup == 2) {
        lt_take_registers<SCORING_REGISTERS>();
        score_items(call, shared);
    } else {
        lt_give_registers<SUMMING_REGISTERS>();
        sum_items(call, shared, warpgroup);
    }
}

/* Planning. */

static int compressed_rows(const lt_attend_joint_args &args, int length) {
    return args.compressed.data ? length / args.tokens_per_row + 1 : 0;
}

/* Costs are in the time that one processor takes to gather a row for eight heads. */
static bool gains_by_sharing(const lt_attend_joint_args &args, int tokens, int length, int processors) {
    constexpr double TILE_COST = 55, ITEM_COST = 400, STAGING_COST = 150, QUERY_COST = 50;
    int heads = args.window.shape.heads, window = args.window.cache.data ? args.window.options.window : 0;
    double rows = compressed_rows(args, length - tokens / 2), items = (double)tokens * heads / ITEM_ROWS;
    double gathered =
        ceil(heads / 8.0) * tokens * (QUERY_COST + window + (args.slots ? LT_MIN(rows, args.k) : rows));
    double item = ITEM_COST + TILE_COST * (1 + (window + rows) / TILE_KEYS);
    return compressed_rows(args, length) <= MOST_TILES * TILE_KEYS && items >= 1 &&
           STAGING_COST + item * LT_MAX(items / processors, 1) < gathered / LT_MIN(processors, 16 * tokens);
}

/* Lays out the sequences from `first` on. False if the scratch is too small. */
static bool lay_out(lt_exec exec, const lt_attend_joint_args &args, int first, staged_prompts &staged) {
    int64_t masks = 0;
    staged = {};
    for (int s = first; s < args.window.batch.sequences; s++) {
        staged_prompt &prompt = staged.prompts[staged.count++];
        prompt = {s, args.host_query_starts[s], args.host_query_starts[s + 1] - args.host_query_starts[s],
                  staged.items, staged.bands};
        int window_rows = args.window.cache.data ? prompt.tokens + args.window.options.window + TILE_KEYS : 0;
        prompt.compressed_band = staged.bands + lt_blocks_for(window_rows, LT_ATOM_ROWS);
        prompt.tiles = LT_MAX(lt_blocks_for(compressed_rows(args, args.host_lengths[s]), TILE_KEYS), 1u);
        prompt.first_mask = (int)masks;
        masks += args.slots ? (int64_t)prompt.tokens * prompt.tiles : 0;
        staged.items += lt_blocks_for((int64_t)prompt.tokens * args.window.shape.heads, ITEM_ROWS);
        staged.bands = prompt.compressed_band + prompt.tiles * TILE_BANDS;
    }
    size_t half_bytes = (size_t)staged.bands * BAND_BYTES,
           mask_bytes = lt_device_align(masks * sizeof(uint64_t));
    size_t number_bytes = args.slots ? args.compressed.page_count * sizeof(int32_t) : 0;
    if (2 * half_bytes + mask_bytes + number_bytes > exec.scratch_bytes)
        return false;
    for (char *&half : staged.halves)
        half = (char *)lt_scratch_take(&exec, half_bytes);
    staged.masks = (uint64_t *)lt_scratch_take(&exec, mask_bytes);
    staged.page_numbers = (int32_t *)exec.scratch;
    return true;
}

int lt_attend_joint_prompts(lt_exec exec, const lt_attend_joint_args &args) {
    int sequences = args.window.batch.sequences, first = sequences, processors = exec.device->processors;
    if (!args.host_query_starts || exec.device->batch_invariant || args.window.scale <= 0 ||
        (args.window.cache.data && !args.window.options.window))
        return sequences;
    /* Each prompt has a part of the processors, by its tokens. */
    const int32_t *starts = args.host_query_starts;
    while (first && sequences - first < MOST_PROMPTS) {
        int tokens = starts[first] - starts[first - 1];
        int share = (int)((int64_t)processors * tokens / LT_MAX(starts[sequences], 1));
        if (!gains_by_sharing(args, tokens, args.host_lengths[first - 1], LT_MAX(share, 1)))
            break;
        first--;
    }
    prompt_call call = {args};
    while (first < sequences && !lay_out(exec, args, first, call.staged))
        first++;
    if (first == sequences)
        return sequences;
    lt_stage_prompts(exec.device, args, call.staged);
    unsigned blocks =
        LT_MIN(call.staged.items, (int)lt_round_up(lt_blocks_for(call.staged.items, MOST_LAPS), processors));
    lt_launch(exec.device, attend_prompts, {blocks, THREADS, sizeof(block_memory)}, call);
    return first;
}
