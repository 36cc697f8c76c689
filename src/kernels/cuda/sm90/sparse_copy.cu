#include "kernels/cuda/sm90/sparse_copy.cuh"

#include "kernels/cuda/attention/fp8_rows.cuh"

enum {
    THREADS = 1024,
    BLOCKS = 2, /* for each multiprocessor */
    WIDTH = LT_DS_LATENT + LT_DS_ROPE,
    ROW_VEC8S = WIDTH / LT_VEC8,
    WORD_PAGES = 32,
    MAX_WORDS = 16384
};

/* A bit for each page of the cache. */
struct page_set {
    uint32_t *words;
    int word_count;
};

static __global__ void __launch_bounds__(THREADS) clear_set(page_set named) {
    lt_let_next_start();
    lt_wait_for_inputs();
    for (int i = threadIdx.x; i < named.word_count; i += THREADS)
        named.words[i] = 0;
}

/* A warp adds the pages of one list to `words`, in shared memory. */
LT_DEVICE void add_list(uint32_t *words, const lt_attend_sparse_args &args, int64_t token) {
    constexpr int AT_ONCE = 16;
    int page_shift = __ffs(args.cache.page_size) - 1, count = args.counts[token];
    for (int first = threadIdx.x % LT_WARP; first < count; first += AT_ONCE * LT_WARP) {
        int pages[AT_ONCE];
#pragma unroll
        for (int i = 0, at = first; i < AT_ONCE; i++, at += LT_WARP)
            pages[i] = at < count ? args.slots[token * args.k + at] >> page_shift : -1;
#pragma unroll
        for (int page : pages)
            if (page >= 0)
                atomicOr(&words[page / WORD_PAGES], 1u << page % WORD_PAGES);
    }
}

/* One block gives the named pages their places, in order. */
LT_DEVICE void number_pages(const lt_bf16_pages &copy, const page_set &named) {
    int count = 0, total;
    for (int first = 0; first < named.word_count; first += THREADS, count += total) {
        int index = first + threadIdx.x;
        uint32_t word = index < named.word_count ? __ldcg(named.words + index) : 0;
        for (int place = count + lt_block_sum_before(__popc(word), total); word && place < copy.capacity;
             word &= word - 1, place++) {
            int page = index * WORD_PAGES + __ffs(word) - 1;
            copy.places[page] = place;
            copy.pages[place] = page;
        }
    }
    if (threadIdx.x == 0)
        *copy.count = count;
}

/* Each block first collects a set of its own, since all would otherwise queue for the same few words. */
static __global__ void __launch_bounds__(THREADS, BLOCKS)
    place_pages(lt_bf16_pages copy, page_set named, lt_attend_sparse_args args, unsigned *counter) {
    extern __shared__ uint32_t own_words[];
    lt_let_next_start();
    for (int i = threadIdx.x; i < named.word_count; i += THREADS)
        own_words[i] = 0;
    __syncthreads();
    lt_wait_for_inputs();
    for (int token = threadIdx.x / LT_WARP * gridDim.x + blockIdx.x; token < args.tokens;
         token += THREADS / LT_WARP * gridDim.x)
        add_list(own_words, args, token);
    __syncthreads();
    for (int i = threadIdx.x; i < named.word_count; i += THREADS)
        if (own_words[i])
            atomicOr(&named.words[i], own_words[i]);
    if (lt_last_block_to_arrive(counter, gridDim.x))
        number_pages(copy, named);
}

static __global__ void __launch_bounds__(THREADS, BLOCKS)
    copy_pages(lt_bf16_pages copy, lt_paged_rows cache, float factor) {
    lt_let_next_start();
    lt_wait_for_inputs();
    int page_shift = __ffs(cache.page_size) - 1;
    int vec8s = copy.complete() ? (*copy.count << page_shift) * ROW_VEC8S : 0;
#pragma unroll 2
    for (int i = blockIdx.x * THREADS + threadIdx.x; i < vec8s; i += gridDim.x * THREADS) {
        int row = i / ROW_VEC8S;
        float values[LT_VEC8];
        lt_read_fp8_vec8(cache, copy.pages[row >> page_shift], row & (cache.page_size - 1),
                         i % ROW_VEC8S * LT_VEC8, values);
        for (float &value : values)
            value *= factor;
        lt_store_vec8(copy.rows + (int64_t)i * LT_VEC8, LT_BF16, 0, LT_VEC8, values);
    }
}

lt_bf16_pages lt_copy_listed_pages(lt_exec exec, const lt_attend_sparse_args &args, float factor) {
    constexpr size_t MOST_BYTES = 64 * LT_MIB; /* far past the L2 cache, the wider rows would be the slower */
    const lt_paged_rows &cache = args.cache;
    size_t room = LT_MIN(exec.scratch_bytes, MOST_BYTES), places_bytes = cache.page_count * sizeof(int32_t);
    size_t page_bytes = sizeof(int32_t) + (size_t)cache.page_size * WIDTH * sizeof(lt_bf16);
    page_set named = {.word_count = (int)lt_ceil_div(cache.page_count, WORD_PAGES)};
    size_t set_bytes = named.word_count * sizeof(uint32_t);
    size_t other_bytes = places_bytes + set_bytes + 5 * LT_DEVICE_ALIGNMENT;
    if (named.word_count > MAX_WORDS || other_bytes + page_bytes > room / 8)
        return {};
    lt_bf16_pages copy = {.capacity = (int)((room - other_bytes) / page_bytes)};
    named.words = (uint32_t *)lt_scratch_take(&exec, set_bytes);
    copy.count = (int32_t *)lt_scratch_take(&exec, sizeof(int32_t));
    copy.places = (int32_t *)lt_scratch_take(&exec, places_bytes);
    copy.pages = (int32_t *)lt_scratch_take(&exec, copy.capacity * sizeof(int32_t));
    copy.rows = (lt_bf16 *)exec.scratch;
    lt_device *device = exec.device;
    unsigned blocks = BLOCKS * device->processors;
    lt_launch(device, clear_set, {1, THREADS}, named);
    lt_launch(device, place_pages, {blocks, THREADS, set_bytes}, copy, named, args,
              lt_cuda(device)->counters);
    lt_launch(device, copy_pages, {blocks, THREADS}, copy, cache, factor);
    return copy;
}
