/* Plans and launches attention with expanded heads. */
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/sm90/attention.h"
#include "kernels/cuda/sm90/expanded.cuh"

#include <algorithm>

enum { MAX_SPLITS = 16 };

/* The dimensions are column, row in a window as large as a panel, and the row at which the window starts. A
 * box that ends n rows into its window has zeros and then n rows of the array, never another sequence's rows.
 */
static bool describe_rows(lt_device *device, lt_rows array, int rows, int columns, unsigned window,
                          CUtensorMap *map) {
    uint64_t row_bytes = array.stride * sizeof(lt_bf16);
    lt_cuda_tensor tensor = {array.data,
                             3,
                             {(uint64_t)columns, window, (uint64_t)LT_MAX(rows, 1)},
                             {row_bytes, row_bytes},
                             {LT_LINE_COLUMNS, window, 1},
                             CU_TENSOR_MAP_SWIZZLE_128B};
    return lt_cuda_tensor_map(device, &tensor, map);
}

static int items_per_split(const lt_segment &segment, int heads, bool paired) {
    return (int)lt_ceil_div(segment.query_count, ITEM_QUERIES << paired) * heads;
}

/* Pairing pays if it adds little work: a block without queries, and a tile that only the other one sees. */
static bool pairing_pays(const lt_key_range *slice, int tile) {
    double alone = 0, paired = 0;
    for (int i = 0; i < slice->count; i++) {
        const lt_segment &segment = slice->segments[i];
        double tiles = LT_MAX(segment.key_count - segment.query_count / 2.0, segment.key_count / 2.0) / tile;
        alone += items_per_split(segment, 1, false) * tiles;
        paired += items_per_split(segment, 1, true) * (2 * tiles + 1);
    }
    return paired < 1.02 * alone;
}

/* Splitting pays when the items are too few to keep every block busy to the end. Times are estimated in
 * tiles: starting and finishing an item costs about two, and writing and merging its partial result one. */
static int choose_splits(const lt_key_range *slice, int heads, bool paired, int tile, int blocks, int most) {
    int64_t items = 0, tiles = 0, longest = 0;
    for (int i = 0; i < slice->count; i++) {
        int64_t own_items = items_per_split(slice->segments[i], heads, paired);
        int64_t own_tiles = own_items ? lt_ceil_div(slice->segments[i].key_count, tile) : 0;
        items += own_items;
        tiles += own_items * own_tiles;
        longest = LT_MAX(longest, own_tiles);
    }
    int best = 1;
    double best_time = INFINITY;
    for (int splits = 1; splits <= most; splits++) {
        double overhead = splits > 1 ? 3 : 2, longest_item = (double)longest / splits + overhead;
        double mean = ((double)tiles + (double)items * splits * overhead) / blocks;
        double time = ceil(mean / longest_item) * longest_item + (splits > 1 ? 2 : 0);
        if (time < best_time)
            best = splits, best_time = time;
        if (mean > 3 * longest_item && splits == 1)
            break;
    }
    return best;
}

static void plan_segments(const lt_key_range *slice, int head_width, expanded_call *call) {
    const int64_t cache_bytes = 32 * LT_MIB;
    for (int i = 0; i < slice->count; i++)
        call->segments[i].segment = slice->segments[i];
    std::sort(call->segments, call->segments + slice->count,
              [](const planned_segment &a, const planned_segment &b) {
                  return a.segment.key_count > b.segment.key_count;
              });
    for (int i = 0; i < slice->count; i++) {
        planned_segment *planned = &call->segments[i];
        int64_t bytes = (int64_t)planned->segment.key_count * call->heads * head_width * sizeof(lt_bf16);
        int64_t sections = LT_MAX(lt_ceil_div(bytes, cache_bytes), 1);
        planned->section_streams = (int)lt_ceil_div(call->heads * call->splits, sections);
        call->items += items_per_split(planned->segment, call->heads, call->paired) * call->splits;
        planned->items_end = call->items;
    }
}

/* Sends the call's results to scratch memory, and returns the merge that takes them on to their place. */
static lt_merge_args divert_to_scratch(lt_exec exec, int tokens, int value_dim, expanded_call *call) {
    lt_merge_args merge = {tokens, call->heads, value_dim, call->splits};
    merge.output = call->output;
    merge.lse = call->lse;
    merge.part = call->output = {exec.scratch, LT_F32, (int64_t)call->heads * value_dim};
    merge.part_lse = call->lse = (float *)lt_row(merge.part, tokens);
    merge.part_bytes = call->split_bytes;
    return merge;
}

template <typename Head> static void attend(lt_exec exec, const lt_attend_expanded_args *args) {
    constexpr int TILE = Head::TILE, VALUE = Head::VALUE, HEAD_WIDTH = Head::NOPE + VALUE;
    lt_device *device = exec.device;
    const lt_key_range *slice = args->slice;
    if (!slice->count)
        return;
    const lt_segment &last = slice->segments[slice->count - 1];
    int heads = args->heads, key_rows = last.key_start + last.key_count;
    int first = slice->segments[0].query_start, tokens = last.query_start + last.query_count - first;
    if (!tokens)
        return;

    expanded_call call = {};
    call.visible = args->visible;
    call.output = lt_rows_at(args->output, first, 0);
    call.lse = args->lse ? args->lse + (int64_t)first * heads : nullptr;
    call.first_token = first;
    call.split_bytes = lt_round_up((int64_t)tokens * heads * (VALUE + 1) * sizeof(float), LT_LINE_BYTES);
    call.counter = lt_cuda(device)->counters;
    call.scale = args->scale * LT_LOG2_E;
    call.heads = heads;
    int fitting = (int)LT_MIN(exec.scratch_bytes / call.split_bytes, (size_t)MAX_SPLITS);
    call.paired = pairing_pays(slice, TILE);
    int resident = device->processors >> call.paired;
    call.splits = choose_splits(slice, heads, call.paired, TILE, resident, fitting);
    plan_segments(slice, HEAD_WIDTH, &call);
    if (!describe_rows(device, args->queries, first + tokens, heads * Head::KEY, ITEM_QUERIES,
                       &call.queries) ||
        !describe_rows(device, args->keys_values, key_rows, heads * HEAD_WIDTH, TILE, &call.keys_values) ||
        !describe_rows(device, args->rope_keys, key_rows, ROPE, TILE, &call.rope_keys))
        return;
    lt_merge_args merge = call.splits > 1 ? divert_to_scratch(exec, tokens, VALUE, &call) : lt_merge_args{};
    unsigned blocks = LT_MIN(call.items, resident) << call.paired;
    lt_launch(device, attend_expanded<Head>,
              {blocks, THREADS, sizeof(expanded_shared<Head>), 1u << call.paired}, call);
    if (call.splits > 1)
        lt_cuda_merge(exec, &merge);
}

void lt_hopper_attend_expanded(lt_exec exec, const lt_attend_expanded_args *args) {
    (args->value_dim == 128 ? attend<head_shape<128, 128>> : attend<head_shape<192, 256>>)(exec, args);
}
