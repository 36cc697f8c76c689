/* Making a case's inputs and outputs. */
#include "run.h"

#include <stdio.h>
#include <stdlib.h>

void *rig_need(void *memory) {
    if (!memory) {
        fputs("the kernel harness ran out of memory\n", stderr);
        exit(1);
    }
    return memory;
}

static size_t allocation_bytes(const rig_buffer *buffer) {
    return (size_t)buffer->rows * buffer->pitch + (size_t)2 * RIG_GUARD_BYTES;
}

static rig_buffer *add_buffer(rig *r, int rows, size_t row_bytes, size_t pitch) {
    lt_device *device = r->run->device;
    rig_buffer blank = {.rows = rows, .row_bytes = row_bytes, .pitch = pitch};
    rig_need(LT_VEC_PUSH(&r->run->buffers, blank) ? r : NULL);
    rig_buffer *buffer = &r->run->buffers.items[r->run->buffers.count - 1];
    size_t host_bytes = (size_t)rows * row_bytes + (size_t)2 * RIG_GUARD_BYTES;
    buffer->allocation = rig_need(device->ops->allocate(device, allocation_bytes(buffer)));
    buffer->device = buffer->allocation + RIG_GUARD_BYTES;
    buffer->host = (char *)memset(rig_need(malloc(host_bytes)), 0xff, host_bytes) + RIG_GUARD_BYTES;
    return buffer;
}

void rig_run_free(rig_run *run) {
    for (size_t i = 0; i < run->buffers.count; i++) {
        rig_buffer *buffer = &run->buffers.items[i];
        run->device->ops->release(run->device, buffer->allocation, allocation_bytes(buffer));
        free(buffer->host - RIG_GUARD_BYTES);
        free(buffer->saved);
    }
    free(run->buffers.items);
}

static rig_buffer *find_buffer(rig *r, const void *address) {
    for (size_t i = 0; i < r->run->buffers.count; i++) {
        rig_buffer *buffer = &r->run->buffers.items[i];
        if ((uintptr_t)address - (uintptr_t)buffer->allocation < allocation_bytes(buffer))
            return buffer;
    }
    return rig_need(NULL);
}

void *rig_host(rig *r, const void *address) {
    rig_buffer *buffer = find_buffer(r, address);
    size_t offset = (size_t)((const char *)address - buffer->device), pitch = LT_MAX(buffer->pitch, 1);
    return buffer->host + offset / pitch * buffer->row_bytes + offset % pitch;
}

void rig_allow(rig *r, const void *address, lt_dtype dtype, float tolerance) {
    rig_buffer *buffer = find_buffer(r, address);
    buffer->dtype = dtype;
    /* A rounding can fall either way. */
    buffer->tolerance = dtype == LT_BF16 && tolerance > 0 ? fmaxf(tolerance, 0x1p-7f) : tolerance;
}

int rig_tokens(rig *r, int tokens) {
    r->run->periodic = true;
    return r->run->is_definition ? LT_MIN(tokens, RIG_PERIOD) : tokens;
}

lt_dtype rig_weight_dtype(const rig *r, lt_dtype wanted) {
    return r->dtype == LT_BF16 && wanted < LT_E4M3 ? LT_BF16 : wanted;
}

lt_dtype rig_cache_dtype(const rig *r, lt_dtype wanted) {
    return r->target.kind == LT_DEVICE_CUDA ? r->dtype : wanted;
}

float rig_tolerance(const rig *r) {
    return r->dtype == LT_F32 ? 2e-5f : 2e-2f;
}

bool rig_may_round(const rig *r, lt_dtype weights, int tokens, int columns) {
    return r->target.kind == LT_DEVICE_CUDA && r->dtype == LT_BF16 && weights == LT_E4M3 && tokens > 16 &&
           columns % 16 == 0;
}

uint32_t rig_random(rig *r, uint32_t below) {
    return (uint32_t)(lt_mix64(r->run->seed++) % below);
}

int32_t *rig_permutation(rig *r, int count) {
    int32_t *order = rig_need(calloc((size_t)count + 1, sizeof *order));
    for (int i = 0; i < count; i++) {
        uint32_t other = rig_random(r, (uint32_t)i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

void rig_randomize(rig *r, void *host, lt_dtype dtype, size_t count, float mean, float deviation) {
    uint64_t seed = lt_mix64(r->run->seed++);
    if (dtype == LT_F16) { /* any sign and mantissa, and an exponent near the deviation's */
        int exponent = LT_MAX(ilogbf(deviation) + 15, 1);
        for (size_t i = 0; i < count; i++) {
            uint64_t bits = lt_mix64(seed + i);
            ((uint16_t *)host)[i] = (uint16_t)((bits & 0x83ff) | (exponent - (bits >> 63)) << 10);
        }
        return;
    }
    lt_cpu_kernels()->fill_random((lt_exec){.device = r->run->host}, host, dtype, count, seed, mean,
                                  deviation);
}

void *rig_memory(rig *r, size_t bytes) {
    return add_buffer(r, 1, bytes, bytes)->device;
}

void *rig_pages(rig *r, int count, size_t bytes, size_t pitch) {
    return add_buffer(r, count, bytes, pitch)->device;
}

void *rig_copy(rig *r, const void *values, size_t bytes) {
    rig_buffer *buffer = add_buffer(r, 1, bytes, bytes);
    memcpy(buffer->host, values, bytes);
    return buffer->device;
}

float *rig_vector(rig *r, size_t count, float mean, float deviation) {
    float *vector = rig_memory(r, count * sizeof *vector);
    rig_randomize(r, rig_host(r, vector), LT_F32, count, mean, deviation);
    return vector;
}

lt_norm rig_norm(rig *r, int width) {
    return (lt_norm){rig_vector(r, (size_t)width, 1, 0.25f), 1e-3f};
}

/* Any sign and mantissa, and one of the four exponents up to `top`: an RMS of 0.85 * 2^(top - 7). */
static void randomize_e4m3(rig *r, uint8_t *bytes, int count, int top) {
    uint64_t bits = 0;
    for (int i = 0; i < count; i++, bits >>= 8) {
        if (i % 8 == 0)
            bits = lt_mix64(r->run->seed++);
        unsigned magnitude = (unsigned)top * 8 + 7 - (bits & 31);
        bytes[i] = (uint8_t)((bits & 0x80) | LT_MIN(magnitude, 0x7e));
    }
}

/* Scales span a factor of 8,000 and the elements make up for it. So all blocks count alike in a sum, and one
 * that gets another's scale stands out. */
static void randomize_blocks(rig *r, uint8_t *bytes, float *scales, int rows, int columns) {
    for (int top = 0; top < rows; top += LT_BLOCK)
        for (int left = 0; left < columns; left += LT_BLOCK) {
            int exponent = 3 + (int)rig_random(r, 13);
            *scales++ =
                ldexpf(0.8f + 0.008f * (float)rig_random(r, 100), 7 - exponent) / sqrtf((float)columns);
            for (int64_t row = top; row < LT_MIN(top + LT_BLOCK, rows); row++)
                randomize_e4m3(r, bytes + row * columns + left, LT_MIN(LT_BLOCK, columns - left), exponent);
        }
}

static lt_weight e4m3_weights(rig *r, int count, int rows, int columns, size_t shift) {
    lt_weight weight = {NULL, LT_E4M3, rows, columns};
    size_t bytes = lt_weight_bytes(weight), blocks = lt_scale_count(weight);
    weight.data = (char *)rig_memory(r, shift + (size_t)count * bytes) + shift;
    weight.scales = rig_memory(r, (size_t)count * blocks * sizeof(float));
    for (size_t i = 0; i < (size_t)count; i++)
        randomize_blocks(r, (uint8_t *)rig_host(r, weight.data) + i * bytes,
                         (float *)rig_host(r, weight.scales) + i * blocks, rows, columns);
    return weight;
}

lt_weight rig_weights(rig *r, int count, int rows, int columns, lt_dtype dtype) {
    size_t elements = (size_t)count * (size_t)rows * (size_t)columns;
    /* A mapped file promises no more than the alignment of an element. */
    size_t shift = r->target.kind == LT_DEVICE_CPU ? lt_dtype_bytes(dtype) : 0;
    if (dtype == LT_E4M3)
        return e4m3_weights(r, count, rows, columns, shift);
    char *data = (char *)rig_memory(r, shift + elements * lt_dtype_bytes(dtype)) + shift;
    rig_randomize(r, rig_host(r, data), dtype, elements, 0, 1 / sqrtf((float)columns));
    return (lt_weight){data, dtype, rows, columns};
}

lt_scale_groups rig_groups(lt_dtype dtype, int columns, size_t index) {
    static const lt_dtype types[] = {LT_BF16, LT_F32, LT_BF16, LT_F16, LT_F32};
    lt_scale_groups groups = {NULL, types[index % 5], LT_MAX_GROUP >> index % 3};
    if (dtype == LT_E2M1)
        return index % 2 ? (lt_scale_groups){NULL, LT_E4M3, LT_NVFP4_GROUP}
                         : (lt_scale_groups){NULL, LT_E8M0, LT_MIN_GROUP};
    if (dtype == LT_E4M3_CODE && index % 5 == 2)
        groups.dtype = LT_E8M0;
    while (columns % groups.size && groups.size > LT_MIN_GROUP)
        groups.size /= 2;
    return groups;
}

/* Scales have either sign and differ from group to group, so one that is misplaced stands out. The last bits
 * of those in fp32 make random zero points. */
static void randomize_scales(rig *r, void *scales, lt_weight weight) {
    float deviation = 1 / (lt_code_rms(weight.dtype) * sqrtf((float)weight.columns));
    size_t count = lt_scale_count(weight);
    if (lt_is_nvfp4(weight)) {
        int top = 3 + (int)rig_random(r, 13);
        randomize_e4m3(r, scales, (int)count, top);
        float whole = ldexpf(deviation * (0.8f + 0.008f * (float)rig_random(r, 100)), 7 - top);
        memcpy((char *)scales + lt_matrix_scale_offset(weight), &whole, sizeof whole);
    } else if (weight.groups.dtype == LT_E8M0) {
        for (size_t i = 0; i < count; i++)
            ((uint8_t *)scales)[i] = (uint8_t)(ilogbf(deviation) + 126 + (int)rig_random(r, 3));
    } else {
        rig_randomize(r, scales, weight.groups.dtype, count, 0,
                      deviation * (lt_has_zero_points(weight) ? 0.7f : 1));
    }
}

lt_weight rig_grouped_weights(rig *r, int count, int rows, int columns, lt_dtype dtype,
                              lt_scale_groups groups) {
    if (!lt_dtype_is_grouped(dtype))
        return rig_weights(r, count, rows, columns, dtype);
    lt_weight weight = {NULL, dtype, rows, columns, .groups = groups};
    size_t bytes = (size_t)count * lt_weight_bytes(weight), shift = r->target.kind == LT_DEVICE_CPU;
    weight.data = (char *)rig_memory(r, shift + bytes) + shift;
    int8_t *codes = rig_host(r, weight.data);
    uint64_t seed = lt_mix64(r->run->seed++);
    for (size_t i = 0; i < bytes; i++) /* e4m3 gets no NaN, and int8 gets -128 */
        codes[i] =
            (int8_t)(dtype == LT_E4M3_CODE ? lt_random_code(seed, i) & ~0x20 : lt_random_code(seed, i) ^ 1);
    shift *= lt_dtype_bytes(groups.dtype);
    weight.groups.scales = (char *)rig_memory(r, shift + (size_t)count * lt_scale_bytes(weight)) + shift;
    for (size_t i = 0; i < (size_t)count; i++)
        randomize_scales(r, (char *)rig_host(r, weight.groups.scales) + i * lt_scale_bytes(weight), weight);
    return weight;
}

static lt_rows add_rows(rig *r, int rows, int stride, lt_dtype dtype, float tolerance) {
    size_t bytes = (size_t)stride * lt_dtype_bytes(dtype);
    rig_buffer *buffer = add_buffer(r, rows, bytes, bytes);
    buffer->periodic = r->run->periodic;
    rig_allow(r, buffer->device, dtype, tolerance);
    return (lt_rows){buffer->device, dtype, stride};
}

void *rig_table(rig *r, int rows, int width, lt_dtype dtype, float tolerance) {
    return add_rows(r, rows, width, dtype, tolerance).data;
}

lt_rows rig_output(rig *r, int rows, int width, lt_dtype dtype, float tolerance) {
    return add_rows(r, rows, width + 64, dtype, tolerance);
}

lt_rows rig_input(rig *r, int rows, int width, lt_dtype dtype, float deviation) {
    lt_rows input = rig_output(r, rows, width, dtype, 0);
    uint64_t seed = r->run->seed;
    for (int row = 0; row < rows; row++) {
        r->run->seed = lt_mix64(seed) + (uint64_t)(r->run->periodic ? row % RIG_PERIOD : row);
        rig_randomize(r, rig_host(r, lt_row(input, row)), dtype, (size_t)width, 0, deviation);
    }
    r->run->seed = seed + 1;
    return input;
}

lt_rows rig_e4m3_input(rig *r, int rows, int width) {
    lt_rows input = rig_input(r, rows, width, LT_BF16, 250);
    for (int row = 0; row < rows; row++) {
        void *values = rig_host(r, lt_row(input, row));
        for (int i = 0; i < width; i++) {
            float value =
                i % LT_BLOCK == 5 ? LT_E4M3_MAX : lt_from_e4m3(lt_to_e4m3(lt_load(values, LT_BF16, i)));
            lt_store(values, LT_BF16, i, ldexpf(value, (row % RIG_PERIOD + i / LT_BLOCK) % 3 - 9));
        }
    }
    return input;
}

void rig_set(rig *r, lt_rows rows, int row, int column, float value) {
    const rig_buffer *buffer = find_buffer(r, rows.data);
    for (; row < buffer->rows; row += buffer->periodic ? RIG_PERIOD : buffer->rows)
        lt_store(rig_host(r, lt_row(rows, row)), rows.dtype, column, value);
}

void rig_scratch(rig *r, size_t bytes) {
    /* Only the guard bands need a host copy: the rest is filled on the device. */
    r->exec.scratch_bytes = r->run->is_definition ? 0 : bytes;
    r->exec.scratch = rig_pages(r, 1, 0, r->exec.scratch_bytes);
}

void rig_work(rig *r, double bytes, double operations) {
    r->run->bytes = bytes;
    r->run->operations = operations;
}
