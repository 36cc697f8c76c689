/* How the portable attention kernels share out their work.
 *
 * A block computes a few *rows*, pairs of a token and a head, that read the same keys:
 *
 *     a *head tile* is some query heads of one KV head,
 *     a *work tile* is some consecutive queries of one sequence,
 *     an *item* is one split of the keys that a work tile sees,
 *
 * and there is a block for each item and head tile. The host fixes only how many items to aim for. Every
 * block then works out from the lengths how finely each sequence is cut, and which item is its own, so there
 * is no planning kernel and a graph stays valid. The splits of a work tile that was cut go to *partial
 * buffers* in the scratch, and a second kernel merges them. */
#ifndef LT_KERNELS_CUDA_ATTENTION_PLAN_CUH
#define LT_KERNELS_CUDA_ATTENTION_PLAN_CUH

#include "kernels/attention.h"
#include "kernels/cuda/common.cuh"

/* Paged, expanded and sparse attention in one form. A slice is a cache of a single page, and its segments are
 * the sequences. A token with a list is a sequence of its own, whose positions are the list's entries. */
enum lt_key_source { LT_FROM_PAGES, LT_FROM_SLICE, LT_FROM_LISTS };

struct lt_attention_problem {
    int heads, kv_heads, key_dim, value_dim;
    float scale;
    lt_attention_options options;
    lt_key_source source;
    /* A slice has only the sizes and `visible`. Lists are the tables, and their counts the lengths. */
    lt_attention_batch batch;
    const lt_segment *segments; /* of a slice */
    lt_paged_rows cache;
    /* In a cache row, KV head g has the first own_key_dim elements of its key at g * key_stride, and its
     * value at value_offset + g * value_stride. The rest of the key is in `shared_keys`. */
    int own_key_dim, key_stride, value_offset, value_stride;
    lt_rows shared_keys;
    lt_rows queries, output;
    float *lse;
};

/* An item that is one of several splits of its work tile. The splits have consecutive partial buffers. */
struct __align__(16) lt_attention_split {
    int first_token, tokens, index, count;
};

struct lt_attention_plan {
    int block_rows, work_tile_tokens;
    int head_tile_heads, head_tiles_per_kv_head, head_tiles;
    int most_keys;             /* about how many a window leaves a work tile */
    int items;                 /* launched: more than there can be */
    int aim;                   /* the items that fill whole waves of blocks */
    int buffers;               /* the most items that may be splits; at least `aim` */
    float most_splits_per_key; /* shorter splits would cost more to merge than they save */
    bool aligned;              /* tiles of keys start at multiples of their size, wherever a window starts */
    int split_stride;          /* value_dim, rounded up to whole vectors */
    int *split_count;
    lt_attention_split *splits; /* [buffers] */
    float *split_lse;           /* [buffers][head_tiles][block_rows] */
    float *split_outputs;       /* [buffers][head_tiles][block_rows][split_stride] */
};

typedef void (*lt_attention_kernel)(lt_attention_problem problem, lt_attention_plan plan);

/* A kernel, and what the plan needs to know of it. */
struct lt_attention_launch {
    lt_attention_kernel kernel;
    int threads, block_rows, least_split_keys;
    int resident_blocks; /* on one multiprocessor, if shared memory allows */
    size_t shared_bytes;
};

/* The kernel in true fp32, for any problem. */
lt_attention_launch lt_plain_attention();

/* On tensor cores, in the tiling that suits sequences of `queries`. `kernel` is NULL if none takes the
 * problem's types, sizes and alignment. */
lt_attention_launch lt_tensor_core_attention(const lt_attention_problem &problem, int queries);

/* The same for a latent problem that lt_tensor_core_attention has found fit, in blocks of 16 rows. */
lt_attention_launch lt_few_heads_attention(const lt_attention_problem &problem);

/* Plans, runs the kernel and merges the splits. */
void lt_run_attention(lt_exec exec, const lt_attention_problem &problem, const lt_attention_launch &launch);

/* A block's rows. Row r is token first_token + r / heads, and head first_head + r % heads. */
struct lt_block_rows {
    int first_token, kv_head, first_head, heads, count;

    __device__ int token(int row) const {
        return first_token + row / heads;
    }
    __device__ int64_t head(int row) const {
        return first_head + row % heads;
    }
};

struct lt_block_work {
    lt_block_rows rows;
    int first, end;       /* the positions to read */
    int first_present;    /* earlier ones only pad the first tile */
    const int32_t *table; /* of pages, or the list; NULL in a slice */
    int row_offset;       /* in a slice, from a position to its row */
    int64_t split_row;    /* where row 0 goes among the partial results; -1 if the work tile is whole */
};

LT_DEVICE lt_block_rows lt_head_tile_rows(const lt_attention_problem &problem, const lt_attention_plan &plan,
                                          int head_tile, int first_token, int tokens) {
    int group = problem.heads / problem.kv_heads, kv_head = head_tile / plan.head_tiles_per_kv_head;
    int skipped = head_tile % plan.head_tiles_per_kv_head * plan.head_tile_heads;
    int heads = min(plan.head_tile_heads, group - skipped);
    return {first_token, kv_head, kv_head * group + skipped, heads, tokens * heads};
}

LT_DEVICE int64_t lt_split_row(const lt_attention_plan &plan, int buffer, int head_tile) {
    return ((int64_t)buffer * plan.head_tiles + head_tile) * plan.block_rows;
}

/* Sequence `s` as a segment, without its batch slot. Past the last one, an empty segment. */
LT_DEVICE lt_segment lt_sequence_at(const lt_attention_problem &problem, int s) {
    const lt_attention_batch &batch = problem.batch;
    if (s >= batch.sequences)
        return {};
    if (problem.source == LT_FROM_SLICE)
        return problem.segments[s];
    if (problem.source == LT_FROM_LISTS)
        return {0, s, 1, 0, batch.lengths[s], 0};
    return {0, batch.query_starts[s], batch.query_starts[s + 1] - batch.query_starts[s],
            0, batch.lengths[s],      0};
}

LT_DEVICE int lt_work_tile_count(const lt_attention_plan &plan, const lt_segment &sequence) {
    return (sequence.query_count + plan.work_tile_tokens - 1) / plan.work_tile_tokens;
}

LT_DEVICE int lt_work_tile_keys(const lt_attention_plan &plan, const lt_segment &sequence) {
    return min(sequence.key_count, plan.most_keys);
}

LT_DEVICE int lt_split_count(int keys, float splits_per_key) {
    return max(1, __float2int_ru((float)keys * splits_per_key));
}

/* Calls visit(work tiles, keys) for each sequence, in one of a warp's lanes. */
template <typename Visit>
LT_DEVICE void lt_visit_sequences(const lt_attention_problem &problem, const lt_attention_plan &plan,
                                  Visit visit) {
#pragma unroll 1
    for (int s = threadIdx.x % LT_WARP; s < problem.batch.sequences; s += LT_WARP) {
        lt_segment sequence = lt_sequence_at(problem, s);
        visit(lt_work_tile_count(plan, sequence), lt_work_tile_keys(plan, sequence));
    }
}

/* The finest of several cuts that leaves no more than plan.aim items. If none does, splits are two even
 * shares long. `even` is the inverse of an even share. */
LT_DEVICE float lt_fitting_cut(const lt_attention_problem &problem, const lt_attention_plan &plan,
                               float even) {
    constexpr int CUTS = 8;
    float best = even / 2;
    auto cut = [=](int i) { return even * (0.5f + 0.49f * (float)(i + 1) / CUTS); };
    int items[CUTS] = {};
    lt_visit_sequences(problem, plan, [&](int work_tiles, int keys) {
#pragma unroll
        for (int i = 0; i < CUTS; i++)
            items[i] += work_tiles * lt_split_count(keys, cut(i));
    });
#pragma unroll
    for (int i = 0; i < CUTS; i++)
        best = __reduce_add_sync(LT_ALL_LANES, items[i]) <= plan.aim ? cut(i) : best;
    return best;
}

/* Whether a cut leaves a split so much longer than an even share that the device would wait for it. */
LT_DEVICE bool lt_leaves_straggler(const lt_attention_problem &problem, const lt_attention_plan &plan,
                                   float even, float cut) {
    constexpr float MOST_SHARES = 1.35f;
    bool found = false;
    lt_visit_sequences(problem, plan, [&](int work_tiles, int keys) {
        found |= work_tiles && (float)keys * even > MOST_SHARES * (float)lt_split_count(keys, cut);
    });
    return __any_sync(LT_ALL_LANES, found);
}

/* Prefers a cut that fills whole waves. Many sequences of unequal length may have none that is level. They
 * are cut into as many splits as the partial buffers surely hold, and blocks that end early take more of
 * them: rounding up at most doubles the count of a work tile that is cut. Called by whole warps. */
LT_DEVICE float lt_splits_per_key(const lt_attention_problem &problem, const lt_attention_plan &plan) {
    float keys_read = 0;
    lt_visit_sequences(problem, plan,
                       [&](int work_tiles, int keys) { keys_read += (float)work_tiles * (float)keys; });
    keys_read = fmaxf(lt_warp_sum(keys_read), 1);
    float even = __fdividef((float)plan.aim, keys_read);
    if (even / 2 >= plan.most_splits_per_key)
        return plan.most_splits_per_key;
    float cut = lt_fitting_cut(problem, plan, even);
    if (plan.buffers > plan.aim && lt_leaves_straggler(problem, plan, even, cut))
        cut = fmaxf(cut, __fdividef((float)plan.buffers / 2, keys_read));
    return fminf(cut, plan.most_splits_per_key);
}

/* The sum of `value` over the lanes before `lane`. */
LT_DEVICE int lt_sum_before(int value, int lane) {
    return __reduce_add_sync(LT_ALL_LANES, (int)(threadIdx.x % LT_WARP) < lane ? value : 0);
}

struct lt_item_place {
    int sequence;     /* -1 past the last item */
    int index;        /* among the sequence's items */
    int splits;       /* of each of its work tiles */
    int first_buffer; /* of the sequence's splits; past the last item, the number of partial buffers in use */
};

/* Called by whole warps, which look at 32 sequences at a time. */
LT_DEVICE lt_item_place lt_place_item(const lt_attention_problem &problem, const lt_attention_plan &plan,
                                      int item) {
    if (problem.source == LT_FROM_LISTS && !plan.buffers) /* there can be too many to search */
        return {item < problem.batch.sequences ? item : -1, 0, 1, 0};
    float splits_per_key = lt_splits_per_key(problem, plan);
    int lane = threadIdx.x % LT_WARP, buffer = 0;
#pragma unroll 1
    for (int base = 0; base < problem.batch.sequences; base += LT_WARP) {
        lt_segment sequence = lt_sequence_at(problem, base + lane);
        int splits = lt_split_count(lt_work_tile_keys(plan, sequence), splits_per_key);
        int items = lt_work_tile_count(plan, sequence) * splits, buffers = splits > 1 ? items : 0;
        int all_items = lt_sum_before(items, LT_WARP);
        if (item < all_items) {
            int owner = 0;
#pragma unroll
            for (int step = LT_WARP / 2; step; step /= 2)
                owner += lt_sum_before(items, owner + step) <= item ? step : 0;
            return {base + owner, item - lt_sum_before(items, owner),
                    __shfl_sync(LT_ALL_LANES, splits, owner), buffer + lt_sum_before(buffers, owner)};
        }
        item -= all_items;
        buffer += lt_sum_before(buffers, LT_WARP);
    }
    return {-1, 0, 0, buffer};
}

LT_DEVICE const int32_t *lt_table_of(const lt_attention_problem &problem, int s) {
    const lt_attention_batch &batch = problem.batch;
    if (problem.source == LT_FROM_SLICE)
        return nullptr;
    return batch.page_tables +
           (int64_t)(problem.source == LT_FROM_LISTS ? s : batch.batch_slots[s]) * batch.table_stride;
}

LT_DEVICE lt_visible lt_token_visible(const lt_attention_problem &problem, int token) {
    return problem.source == LT_FROM_LISTS ? lt_visible{0, INT32_MAX}
                                           : lt_rows_seen(&problem.options, problem.batch.visible, token);
}

/* Finds this block's work, in whole tiles of keys, and records what the merge needs. False if it has none.
 *
 * Blocks that run together should read the same memory. So a cache's head tiles are neighbours, as are a
 * slice's work tiles, whose heads share nothing. Later queries see more keys, and go first. */
LT_DEVICE bool lt_find_work(const lt_attention_problem &problem, const lt_attention_plan &plan, int tile,
                            lt_block_work *work) {
    bool slice = problem.source == LT_FROM_SLICE;
    int item = slice ? blockIdx.x % plan.items : blockIdx.x / plan.head_tiles;
    int head_tile = slice ? blockIdx.x / plan.items : blockIdx.x % plan.head_tiles;
    bool records = head_tile == 0 && threadIdx.x == 0;
    lt_item_place place = lt_place_item(problem, plan, item);
    if (place.sequence < 0) {
        if (records && item == plan.items - 1)
            *plan.split_count = place.first_buffer;
        return false;
    }
    lt_segment sequence = lt_sequence_at(problem, place.sequence);
    int work_tiles = lt_work_tile_count(plan, sequence),
        work_tile = work_tiles - 1 - place.index % work_tiles, split = place.index / work_tiles;
    int first_token = sequence.query_start + work_tile * plan.work_tile_tokens;
    int tokens = min(plan.work_tile_tokens, sequence.query_count - work_tile * plan.work_tile_tokens);
    work->rows = lt_head_tile_rows(problem, plan, head_tile, first_token, tokens);
    work->row_offset = sequence.key_start - sequence.position;
    work->table = lt_table_of(problem, place.sequence);

    int first = max(lt_token_visible(problem, first_token).first, sequence.position);
    int end =
        min(lt_token_visible(problem, first_token + tokens - 1).end, sequence.position + sequence.key_count);
    work->first_present = first;
    first -= plan.aligned ? first % tile : 0;
    int tiles = (max(end - first, 0) + tile - 1) / tile;
    int each = tiles / place.splits, longer = tiles % place.splits;
    work->first = first + (split * each + min(split, longer)) * tile;
    work->end = min(end, work->first + (each + (split < longer)) * tile);

    int buffer = place.first_buffer + work_tile * place.splits + split;
    work->split_row = place.splits > 1 ? lt_split_row(plan, buffer, head_tile) : -1;
    if (records && place.splits > 1)
        plan.splits[buffer] = {first_token, tokens, split, place.splits};
    return true;
}

/* The positions among the block's that a row sees. Rows that only pad the block see them all. */
LT_DEVICE lt_visible lt_row_visible(const lt_attention_problem &problem, const lt_block_work &work, int row) {
    if (row >= work.rows.count)
        return {work.first, work.end};
    lt_visible visible = lt_token_visible(problem, work.rows.token(row));
    return {visible.first, min(visible.end, work.end)};
}

/* A row's ALiBi, which is zero without slopes and for a row that only pads its block. */
struct lt_row_bias {
    float slope;
    int position; /* of the query */

    /* The interleave is a power of two, so this is lt_shard_position without its divisions. */
    __device__ float of_key(const lt_shard &shard, int key) const {
        int others = (key & -shard.interleave) * (shard.ranks - 1) + shard.rank * shard.interleave;
        return -slope * fabsf((float)(position - (key + others)));
    }
};

LT_DEVICE lt_row_bias lt_bias_of(const lt_attention_options &options, const lt_block_rows &rows, int row) {
    if (!options.slopes || row >= rows.count)
        return {};
    return {options.slopes[rows.head(row)], options.positions[rows.token(row)]};
}

LT_DEVICE int lt_page_bits(const lt_attention_problem &problem) {
    return 31 - __clz(problem.cache.page_size);
}

/* Finding a key takes two steps, so that a kernel can work while the first loads. This gives a position's
 * page or, from a list, its slot. It is negative where there is no key: past the block's end the table may
 * hold anything. */
LT_DEVICE int lt_table_entry(const lt_attention_problem &problem, const lt_block_work &work, int position) {
    if (position >= work.end || position < work.first_present)
        return -1;
    return work.table ? work.table[position >> (problem.source == LT_FROM_LISTS ? 0 : lt_page_bits(problem))]
                      : 0;
}

struct lt_key_place {
    int page, row;
};

LT_DEVICE lt_key_place lt_place_key(const lt_attention_problem &problem, const lt_block_work &work,
                                    int position, int entry) {
    bool listed = problem.source == LT_FROM_LISTS;
    return {listed ? entry >> lt_page_bits(problem) : entry,
            (listed ? entry : position + work.row_offset) & (problem.cache.page_size - 1)};
}

/* Where a row's result goes: to the caller, or among the partial results. */
struct lt_row_result {
    lt_rows output; /* starts at the row's first element */
    float *lse;     /* or NULL */
};

LT_DEVICE lt_row_result lt_final_result(const lt_attention_problem &problem, const lt_block_rows &rows,
                                        int row) {
    int64_t token = rows.token(row), head = rows.head(row);
    return {lt_rows_at(problem.output, token, head * problem.value_dim),
            problem.lse ? problem.lse + token * problem.heads + head : nullptr};
}

LT_DEVICE lt_row_result lt_block_result(const lt_attention_problem &problem, const lt_attention_plan &plan,
                                        const lt_block_work &work, int row) {
    if (work.split_row < 0)
        return lt_final_result(problem, work.rows, row);
    int64_t at = work.split_row + row;
    return {{plan.split_outputs + at * plan.split_stride, LT_F32, 0}, plan.split_lse + at};
}

/* What a softmax subtracts from its scores: their maximum, unless nothing is visible yet. */
LT_DEVICE float lt_softmax_shift(float top) {
    return top == -INFINITY ? 0 : top;
}

/* A row that sees nothing has output 0. A NaN stays one. */
LT_DEVICE float lt_softmax_normalizer(float sum) {
    return sum == 0 ? 0 : 1 / sum;
}

#endif
