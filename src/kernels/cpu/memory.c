/* Filling, converting and reading memory in bulk. */
#include "kernels/cpu/arrays.h"
#include "kernels/cpu/multiply.h"

#include <stdatomic.h>

enum {
    FILL_PER_TASK = 1 << 20, /* elements */
    FILL_BATCH = 1024,
    ELEMENTS_PER_HASH = 4,
    READ_PER_TASK = 4 << 20, /* bytes */
    READ_STREAMS = 4,

};

typedef struct fill_job {
    char *data;
    lt_dtype dtype;
    size_t count;
    uint64_t seed;
    float mean, deviation;
} fill_job;

/* lt_random_element for FILL_BATCH elements from `first`, with one hash for each four. */
static void random_batch(const fill_job *job, size_t first, float *values) {
    typedef uint16_t halves __attribute__((vector_size(sizeof(vec) / 2)));
    uint64_t hashes[FILL_BATCH / ELEMENTS_PER_HASH];
    for (size_t i = 0; i < LT_COUNT(hashes); i++)
        hashes[i] = lt_mix64(job->seed + first / ELEMENTS_PER_HASH + i);
    for (int i = 0; i < FILL_BATCH; i += LANES) {
        halves bits;
        memcpy(&bits, &hashes[i / ELEMENTS_PER_HASH], sizeof bits);
        vec uniform = __builtin_convertvector(__builtin_convertvector(bits, ivec), vec);
        vec_store(values + i, job->mean + job->deviation * ((uniform - 32767.5f) * (1.7320508f / 32768)));
    }
}

/* lt_random_code, with one hash for each eight. */
static void random_codes(const fill_job *job, size_t first, size_t end) {
    typedef int8_t vec8 __attribute__((vector_size(8)));
    char *data = job->data;
    for (uint64_t seed = job->seed + first / sizeof(vec8); first < end; first += sizeof(vec8)) {
        vec8 codes = (vec8)lt_mix64(seed++);
        codes -= codes == -128;
        codes &= (vec8)lt_random_code_mask(job->dtype);
        memcpy(data + first, &codes, sizeof codes);
    }
}

static void fill_part(const void *shared, int task, int thread) {
    (void)thread;
    const fill_job *job = shared;
    size_t first = (size_t)task * FILL_PER_TASK, end = LT_MIN(first + FILL_PER_TASK, job->count);
    if (lt_dtype_is_grouped(job->dtype)) {
        random_codes(job, first, end);
        return;
    }
    for (; first < end; first += FILL_BATCH) {
        float values[FILL_BATCH];
        random_batch(job, first, values);
        lt_narrow(job->data + first * lt_dtype_bytes(job->dtype), job->dtype, values,
                  (int)LT_MIN(FILL_BATCH, end - first));
    }
}

void lt_cpu_fill_random(lt_exec exec, void *data, lt_dtype dtype, size_t count, uint64_t seed, float mean,
                        float deviation) {
    fill_job job = {data, dtype, count, seed, mean, deviation};
    lt_cpu_run(exec.device, (int)lt_ceil_div((int64_t)count, FILL_PER_TASK), fill_part, &job);
}

typedef struct quantize_job {
    lt_weight from;
    uint8_t *data;
    float *scales;
} quantize_job;

static void quantize_block(const void *shared, int block, int thread) {
    (void)thread;
    const quantize_job *job = shared;
    int across = (int)lt_ceil_div(job->from.columns, LT_BLOCK), top = block / across * LT_BLOCK,
        left = block % across * LT_BLOCK;
    int bottom = LT_MIN(top + LT_BLOCK, job->from.rows), width = LT_MIN(LT_BLOCK, job->from.columns - left);
    float values[LT_BLOCK], largest = 0;
    for (int row = top; row < bottom; row++) {
        lt_dequantize_weight(values, &job->from, row, left, width);
        largest = fmaxf(largest, lt_largest_magnitude(values, width));
    }
    float scale = job->scales[block] = lt_block_scale(largest);
    for (int row = top; row < bottom; row++) {
        lt_dequantize_weight(values, &job->from, row, left, width);
        lt_narrow_e4m3(job->data + (int64_t)row * job->from.columns + left, values, width, scale);
    }
}

void lt_cpu_quantize(lt_exec exec, lt_weight from, uint8_t *data, float *scales) {
    lt_cpu_run(exec.device, (int)lt_scale_count(from), quantize_block, &(quantize_job){from, data, scales});
}

typedef struct read_job {
    const char *data;
    size_t bytes;
    atomic_uint *checksum;
} read_job;

/* Several streams at once keep more requests in flight than one does. */
static void read_part(const void *shared, int task, int thread) {
    (void)thread;
    const read_job *job = shared;
    size_t first = (size_t)task * READ_PER_TASK,
           length = LT_MIN(READ_PER_TASK, job->bytes - first) / READ_STREAMS;
    uvec folded = {0};
    for (size_t at = first; at < first + length; at += CACHE_LINE)
        UNROLLED
    for (size_t stream = 0; stream < READ_STREAMS; stream++) {
        const char *line = job->data + at + stream * length;

        UNROLLED
        for (size_t i = 0; i < CACHE_LINE; i += sizeof(vec))
            folded ^= (uvec)vec_load(line + i);
    }
    for (int lane = 0; lane < LANES; lane++)
        atomic_fetch_xor(job->checksum, folded[lane]);
}

void lt_cpu_read_through(lt_exec exec, const void *data, size_t bytes, uint32_t *checksum) {
    atomic_uint folded = 0;
    lt_cpu_run(exec.device, (int)lt_ceil_div((int64_t)bytes, READ_PER_TASK), read_part,
               &(read_job){data, bytes, &folded});
    *checksum ^= atomic_load(&folded);
}
