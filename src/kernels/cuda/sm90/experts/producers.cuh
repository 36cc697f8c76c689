/* The first warpgroup of Hopper's feed-forward kernel. One warp draws tickets and loads weights, two gather
 * the inputs, and one tells other CTAs of finished items. Weights depend on no other item, so they keep
 * coming while an item waits for its inputs. */
#ifndef LT_KERNELS_CUDA_SM90_EXPERTS_PRODUCERS_CUH
#define LT_KERNELS_CUDA_SM90_EXPERTS_PRODUCERS_CUH

#include "kernels/cuda/sm90/experts/shared.cuh"

/* Tensor maps of bf16 and FP8 weights, by phase and part, as gemm.codes. */
struct weight_maps {
    CUtensorMap of[2][2][2];
};

/* Lane 0 gets the ticket. An addition would be shared among lanes, and so be waited for at once. */
LT_DEVICE unsigned draw_ticket(const layer &job) {
    return threadIdx.x % LT_WARP == 0 ? atomicInc(&job.counts->tickets, ~0u) : 0;
}

/* Afterwards the warp sees what the counted items wrote. */
LT_DEVICE void wait_for_items(const unsigned *counter, unsigned items) {
    if (threadIdx.x % LT_WARP == 0) {
        unsigned seen;
        do
            asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
        while (seen < items);
    }
    __syncwarp();
}

LT_DEVICE unsigned *run_counter(const layer &job, const work_item &item) {
    return &job.counts->run_items[item.run + (item.of == ROUTED ? job.shared_runs : 0)];
}

LT_DEVICE void find_tokens(const layer &job, const control &shared, work_item &item) {
    if (item.of == ROUTED) {
        lt_expert_run run = shared.sorted.runs[item.run];
        item.expert = run.expert, item.first = run.first, item.count = run.count;
    } else {
        int length = (job.tokens + job.shared_runs - 1) / job.shared_runs;
        item.first = item.run * length, item.count = min(length, job.tokens - item.first);
    }
}

LT_DEVICE uint64_t cache_policy(bool read_again) {
    uint64_t policy = lt_evict_first();
    if (read_again)
        asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

/* Loads the weights of a work item's steps. A step may take this warp no more than a few hundred cycles, so
 * all that does not change is worked out once. */
struct weight_loader {
    const gemm &product;
    const CUtensorMap *maps;
    const char *codes[2], *scales[2]; /* of the expert */
    uint64_t policy;
    weight_format format;
    stage_layout layout;
    int expert, column_blocks, group_shift;
    int block_code_bytes, block_scale_bytes; /* of a row block */
    int blocks[TILE_BLOCKS];

    __device__ __forceinline__ weight_loader(const layer &job, const weight_maps &all, const work_item &item)
        : product(job.gemms[item.kind][item.of]), maps(all.of[item.kind][item.of]), format(product.format),
          layout(format, job.run_length), expert(item.expert), column_blocks(product.column_blocks),
          group_shift(product.group_shift), block_code_bytes(column_blocks * planes_of(format) * PLANE_BYTES),
          block_scale_bytes(scale_bytes(column_blocks)) {
        /* Runs are cut evenly, so only an expert's single run can be this short. */
        policy = cache_policy(item.count > job.run_length / 2 && job.tokens > job.run_length);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            codes[i] = product.codes[i] + (int64_t)(expert * product.row_blocks) * block_code_bytes;
            scales[i] = product.scales[i] + (int64_t)expert * product.scale_bytes;
        }
    }

    /* Of `count` blocks of a tiled row block. */
    __device__ __forceinline__ int scale_bytes(int count) const {
        return (count * BLOCK_COLUMNS >> group_shift) * group_bytes(format);
    }

    /* A warpgroup has two of a tile's row blocks: a gate's and up's, or neighbours in down. Those past the
     * weight's end repeat its last. */
    __device__ __forceinline__ void begin_tile(phase kind, int tile) {
#pragma unroll
        for (int i = 0; i < TILE_BLOCKS; i++)
            blocks[i] = min(kind == DOWN ? TILE_BLOCKS * tile + i : 2 * tile + i / 2, product.row_blocks - 1);
    }

    __device__ __forceinline__ void load_tiled(uint32_t stage, lt_barrier *full, int step) const {
        int count = min(2, column_blocks - 2 * step), code_bytes = count * planes_of(format) * PLANE_BYTES;
        int first_code = step * step_code_bytes(format), first_scale = scale_bytes(2 * step);
        lt_arrive_expecting(full, TILE_BLOCKS * (code_bytes + scale_bytes(count)));
#pragma unroll
        for (int i = 0; i < TILE_BLOCKS; i++) {
            lt_load_bytes(stage + layout.codes + i * step_code_bytes(format),
                          codes[i % 2] + (unsigned)(blocks[i] * block_code_bytes + first_code), code_bytes,
                          full, policy);
            lt_load_bytes(stage + layout.scales + i * step_scale_bytes(format),
                          scales[i % 2] + (unsigned)(blocks[i] * block_scale_bytes + first_scale),
                          scale_bytes(count), full, policy);
        }
    }

    __device__ __forceinline__ void load_boxes(uint32_t stage, lt_barrier *full, int step) const {
        if (format == FP8) {
#pragma unroll
            for (int i = 0; i < TILE_BLOCKS; i++)
                lt_copy_word_async(stage + layout.scales + i * sizeof(float),
                                   (const float *)scales[i % 2] +
                                       (blocks[i] / 2 * ((column_blocks + 1) / 2) + step));
            lt_expect_copies(full);
        }
        lt_arrive_expecting(full, TILE_ROWS * LT_LINE_BYTES);
#pragma unroll
        for (int i = 0; i < TILE_BLOCKS; i++)
            lt_load_box(stage + layout.codes + i * step_code_bytes(BF16), maps + i % 2, full,
                        {step * LT_LINE_COLUMNS, blocks[i] * BLOCK_ROWS, expert}, policy);
    }

    __device__ __forceinline__ void load(char *stage, lt_barrier *full, int step) const {
        if (!lt_elect())
            return;
        if (format > FP8)
            load_tiled(lt_shared_address(stage), full, step);
        else
            load_boxes(lt_shared_address(stage), full, step);
    }
};

/* The last CTA to leave puts the counters back to zero. By then every wait is over. */
LT_DEVICE void depart(const layer &job, const plan &made) {
    unsigned lane = threadIdx.x % LT_WARP, before = 0;
    if (lane == 0)
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(before)
                     : "l"(&job.counts->departures), "r"(gridDim.x - 1)
                     : "memory");
    __syncwarp();
    if (lt_uniform(before) != gridDim.x - 1)
        return;
    job.counts->tickets = 0;
    for (int i = lane; i < job.slabs; i += LT_WARP)
        job.counts->slab_items[i] = 0;
    for (int i = lane; i < made.runs[SHARED] + made.runs[ROUTED]; i += LT_WARP)
        job.counts->run_items[i] = 0;
}

/* The next ticket is drawn this many steps before an item ends: soon enough to hide the trip, and late enough
 * to leave the item to a CTA that is free sooner. */
enum { TICKET_LEAD_STEPS = 2 };

LT_DEVICE void produce_weights(const layer &job, const weight_maps &maps, control &shared, unsigned ticket) {
    ring_place ring;
    bool last = false; /* a CTA takes at most one of the last slab's COMBINE items */
    for (lt_ring<QUEUE_ITEMS> place;; place.advance()) {
        work_item item = last ? work_item{FINISHED} : item_of_ticket(job, shared.made, lt_uniform(ticket));
        if (item.kind <= DOWN)
            find_tokens(job, shared, item);
        if (item.kind == COMBINE)
            wait_for_items(&job.counts->slab_items[item.slab], shared.made.slab_items);
        lt_wait(&shared.retired[place.index], place.parity ^ 1);
        if (threadIdx.x == 0) {
            shared.queue[place.index] = item;
            lt_arrive(&shared.queued[place.index]);
        }
        __syncwarp();
        if (item.kind == FINISHED)
            break;
        if (item.kind == COMBINE) {
            last = item.slab == job.slabs - 1;
            ticket = last ? 0 : draw_ticket(job);
            continue;
        }
        int steps = (item.end_tile - item.first_tile) * (item.end_step - item.first_step);
        int until_draw = max(steps - TICKET_LEAD_STEPS, 0);
        weight_loader loader(job, maps, item);
#pragma unroll 1
        for (int tile = item.first_tile; tile < item.end_tile; tile++) {
            loader.begin_tile(item.kind, tile);
#pragma unroll 1
            for (int step = item.first_step; step < item.end_step; step++, ring.advance(job)) {
                lt_wait(&shared.empty[ring.index], ring.parity ^ 1);
                loader.load(ring.stage(job), &shared.full[ring.index], step);
                __syncwarp();
                if (until_draw-- == 0)
                    ticket = draw_ticket(job);
            }
        }
    }
    depart(job, shared.made);
    lt_commit_copies();
    lt_wait_for_copies<0>();
}

/* Eight threads copy a token's line. Lines past the run's tokens hold anything, and their sums are dropped. A
 * block past the weight's last gets zeros. */
LT_DEVICE void gather_inputs(const layer &job, control &shared, const work_item &item, ring_place &ring) {
    constexpr int TOKENS_AT_ONCE = INPUT_WARPS * LT_WARP / 8, COPIES = MAX_RUN_LENGTH / TOKENS_AT_ONCE;
    const gemm &product = job.gemms[item.kind][item.of];
    unsigned thread = threadIdx.x % (INPUT_WARPS * LT_WARP), own = thread / 8;
    int count = item.count;
    unsigned rows[COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; i++)
        rows[i] = item.first + min(own + i * TOKENS_AT_ONCE, count - 1);
    if (item.kind == DOWN) {
        const cut &before = shared.made.cuts[GATE_UP][item.of];
        wait_for_items(run_counter(job, item), before.spans * before.splits);
    } else if (item.of == ROUTED) {
#pragma unroll
        for (int i = 0; i < COPIES; i++)
            rows[i] = shared.sorted.order[rows[i]];
#pragma unroll
        for (int i = 0; i < COPIES; i++)
            if (i * TOKENS_AT_ONCE < count)
                rows[i] /= job.chosen;
    }
    int blocks = step_blocks(product.format), input_bytes = job.run_length * LT_LINE_BYTES;
    unsigned pitch = product.input_pitch;
    int column_blocks = product.column_blocks, end_tile = item.end_tile;
    int first_step = item.first_step, end_step = item.end_step;
    count -= own;
#pragma unroll 1
    for (int tile = item.first_tile; tile < end_tile; tile++)
#pragma unroll 1
        for (int step = first_step; step < end_step; step++, ring.advance(job)) {
            uint32_t to = lt_shared_address(ring.stage(job)) + lt_swizzle(thread * 16);
            const char *from = product.input + step * blocks * LT_LINE_BYTES + thread % 8 * 16;
            bool whole = 2 * step + 1 < column_blocks;
            lt_wait(&shared.empty[ring.index], ring.parity ^ 1);
#pragma unroll
            for (int i = 0; i < COPIES; i++) {
                if (i * TOKENS_AT_ONCE >= count)
                    break;
                const char *row = from + (uint64_t)rows[i] * pitch;
                lt_copy_async(to + i * LT_ATOM_BYTES, row);
                if (blocks == 2)
                    lt_copy_async(to + input_bytes + i * LT_ATOM_BYTES, row + whole * LT_LINE_BYTES, whole);
            }
            __syncwarp();
            lt_arrive_after_copies(&shared.full[ring.index]);
        }
}

LT_DEVICE void produce_inputs(const layer &job, control &shared) {
    ring_place ring;
    for_each_item(shared, [&](const work_item &item) {
        if (item.kind != COMBINE)
            gather_inputs(job, shared, item, ring);
    });
    lt_commit_copies();
    lt_wait_for_copies<0>();
}

/* One thread counts finished items for the consumers, which then need not wait for their stores to land. */
LT_DEVICE void signal_items(const layer &job, control &shared) {
    for (lt_ring<QUEUE_ITEMS> place;; place.advance()) {
        lt_wait(&shared.queued[place.index], place.parity);
        const work_item &item = shared.queue[place.index];
        if (item.kind == FINISHED)
            return;
        unsigned *counter = item.kind == DOWN ? &job.counts->slab_items[item.slab] : run_counter(job, item);
        lt_wait(&shared.done[place.index], place.parity);
        if (item.kind != COMBINE)
            asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
        lt_arrive(&shared.retired[place.index]);
    }
}

#endif
