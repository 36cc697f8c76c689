/* Staging the rows and the selections of prompts, as joint_prompt.cuh lays them out. */
#include "kernels/cuda/sm90/joint_prompt.cuh"

enum { THREADS = LT_ATOM_ROWS * WIDTH / (2 * RUN) };

template <lt_row_format FORMAT>
LT_DEVICE void read_run(const lt_paged_rows &cache, int slot, int column, uint32_t *pairs) {
    lt_stored_run run;
    bool in_bf16 = run.is_in_bf16(FORMAT, column);
    run.fetch<FORMAT>(cache, slot, column, in_bf16);
    run.dequantize(FORMAT, in_bf16, pairs);
}

/* A block takes a band, and a thread 32 columns of a row. */
template <lt_row_format WINDOW, lt_row_format COMPRESSED>
static __global__ void __launch_bounds__(THREADS)
    stage_rows(const __grid_constant__ lt_attend_joint_args args,
               const __grid_constant__ staged_prompts staged) {
    lt_let_next_start();
    int band = blockIdx.x, line = threadIdx.x / (THREADS / LT_ATOM_ROWS),
        column = threadIdx.x * 2 * RUN % WIDTH;
    const staged_prompt &prompt = staged.find(&staged_prompt::window_band, band);
    int first = prompt.first_token, last = first + prompt.tokens - 1;
    bool in_window = band < prompt.compressed_band;
    lt_visible rows = {};
    if (in_window)
        rows = {lt_window_rows(args, first).first, lt_window_rows(args, last).end};
    else if (args.visible)
        rows = {args.visible[first].first, args.visible[last].end};
    int row = (band - (in_window ? prompt.window_band : prompt.compressed_band)) * LT_ATOM_ROWS + line +
              (in_window ? rows.first : 0);
    const lt_paged_rows &cache = in_window ? args.window.cache : args.compressed;
    const int32_t *table = (in_window ? args.window.batch.page_tables : args.page_tables) +
                           lt_table_start(args.window.batch, prompt.sequence);
    bool exists = row >= rows.first && row < rows.end;
    int shift = lt_page_shift(cache), page = exists ? table[row >> shift] : 0;
    int slot = page << shift | (row & (cache.page_size - 1));
    uint32_t pairs[RUN] = {};
    lt_wait_for_inputs();
    if (exists && !in_window && args.slots && column == 0)
        staged.page_numbers[page] = row >> shift;
#pragma unroll
    for (int run = 0; run < 2 && exists; run++)
        if (WINDOW == COMPRESSED || in_window)
            read_run<WINDOW>(cache, slot, column + run * RUN, pairs + run * RUN / 2);
        else
            read_run<COMPRESSED>(cache, slot, column + run * RUN, pairs + run * RUN / 2);
    char *to = staged.halves[column / (WIDTH / 2)] + (int64_t)band * BAND_BYTES;
    uint32_t at = column % (WIDTH / 2) / LT_LINE_COLUMNS * LT_ATOM_BYTES + line * LT_LINE_BYTES +
                  column % LT_LINE_COLUMNS * 2;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        auto word = [&](int c) { /* columns 8c + 2i and the next */
                                 return __byte_perm(pairs[4 * c + i % 2 * 2], pairs[4 * c + i % 2 * 2 + 1],
                                                    i < 2 ? 0x5410 : 0x7632);
        };
        *(uint4 *)(to + lt_swizzle(at + 16 * i)) = {word(0), word(1), word(2), word(3)};
    }
}

/* A block takes a token. */
static __global__ void __launch_bounds__(THREADS)
    make_masks(const __grid_constant__ lt_attend_joint_args args,
               const __grid_constant__ staged_prompts staged) {
    __shared__ uint64_t bits[MOST_TILES];
    lt_let_next_start();
    int token = staged.prompts[0].first_token + blockIdx.x, shift = lt_page_shift(args.compressed);
    const staged_prompt &prompt = staged.find(&staged_prompt::first_token, token);
    for (int tile = threadIdx.x; tile < prompt.tiles; tile += THREADS)
        bits[tile] = 0;
    __syncthreads();
    lt_wait_for_inputs();
    const int32_t *slots = args.slots + (int64_t)token * args.k;
    int count = args.counts[token];
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += THREADS) {
        int row = staged.page_numbers[slots[i] >> shift] << shift | (slots[i] & ((1 << shift) - 1));
        atomicOr((unsigned *)bits + row / 32, 1u << row % 32);
    }
    __syncthreads();
    for (int tile = threadIdx.x; tile < prompt.tiles; tile += THREADS)
        staged.masks[prompt.first_mask + (token - prompt.first_token) * prompt.tiles + tile] = bits[tile];
}

void lt_stage_prompts(lt_device *device, const lt_attend_joint_args &args, const staged_prompts &staged) {
    lt_with_joint_formats(args, [&](auto window, auto compressed) {
        lt_launch(device, stage_rows<window.value, compressed.value>, {(unsigned)staged.bands, THREADS}, args,
                  staged);
    });
    const staged_prompt &last = staged.prompts[staged.count - 1];
    unsigned tokens = last.first_token + last.tokens - staged.prompts[0].first_token;
    if (args.slots)
        lt_launch(device, make_masks, {tokens, THREADS}, args, staged);
}
