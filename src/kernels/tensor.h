/* The views that kernels work on. None owns memory, and every pointer is the device's unless its comment
 * says host. Strides count elements, except where the name says bytes. */
#ifndef LT_KERNELS_TENSOR_H
#define LT_KERNELS_TENSOR_H

#include "base/dtype.h"
#include "device/device.h"

/* Activations: one row for each token. Residual streams and logits are LT_F32. The rest are LT_F32 on the
 * CPU, and LT_F32 or LT_BF16 on a GPU. */
typedef struct lt_rows {
    void *data;
    lt_dtype dtype;
    int64_t stride;
} lt_rows;

/* The scales of a grouped weight. Each row is cut into groups of `size` columns, and an element's value is
 * its code times its group's scale, which may be negative or zero.
 *
 *     codes           scales
 *     LT_INT8         LT_BF16, LT_F16 or LT_F32
 *     LT_E4M3_CODE    the same, or LT_E8M0
 *     LT_INT4         LT_BF16 or LT_F16; or LT_F32 whose last four bits are the group's zero point, in place
 * of 8 LT_E2M1         LT_E8M0 (MXFP4); or LT_E4M3 without its sign, times an fp32 for the whole matrix
 * (NVFP4) */
typedef struct lt_scale_groups {
    const void *scales; /* [rows][columns / size], aligned as the weight's data is; then NVFP4's fp32 */
    lt_dtype dtype;
    int size; /* 32, 64 or 128, and a divisor of the columns; 32 in MXFP4; LT_NVFP4_GROUP in NVFP4 */
} lt_scale_groups;

/* A grouped weight's columns are a multiple of LT_MIN_GROUP, in NVFP4 too. */
enum { LT_NVFP4_GROUP = 16, LT_MIN_GROUP = 32, LT_MAX_GROUP = 128 };

/* A dense row-major matrix as checkpoints store it, [outputs][inputs]. On the CPU it is aligned to its
 * element size only. `data` is NULL for a matrix that is absent. */
typedef struct lt_weight {
    const void *data;
    lt_dtype dtype;
    int rows, columns;
    /* With LT_E4M3, what each block of LT_BLOCK by LT_BLOCK elements is multiplied by, row-major. Blocks at
     * the edges may be partial. */
    const float *scales;
    lt_scale_groups groups; /* with a grouped type */
    bool tiled;             /* `tile_mlps` has rearranged it, and only `feed_forward` can read it */
} lt_weight;

enum { LT_BLOCK = 128 };

/* RMS normalisation: x * weight / sqrt(mean(x^2) + epsilon). A NULL weight means none. */
typedef struct lt_norm {
    const float *weight;
    float epsilon;
} lt_norm;

/* How a cache row is stored. kernels/rows.h has the details. */
typedef enum lt_row_format {
    LT_ROWS_PLAIN,      /* fp32 or bf16 */
    LT_ROWS_FP8,        /* e4m3, under the layer's scales */
    LT_ROWS_FP8_DS_MLA, /* 656 bytes: a latent of 512 in e4m3, its four scales in fp32, and 64 in bf16 */
    LT_ROWS_FP8_SCALED, /* e4m3 under fp32 scales of each row's own; a page's scales follow all its rows */
    /* DeepSeek-V4's narrow formats have scales of one byte, which lie there too. */
    LT_ROWS_MXFP8_ROPE, /* e4m3 with an e8m0 for every 64, and then the last 64 elements in bf16 */
    LT_ROWS_MXFP8,      /* e4m3 with an e8m0 for every 32 */
    LT_ROWS_NVFP4,      /* e2m1 with an e4m3 for every 16 */
    LT_ROWS_MXFP4       /* e2m1 with an e8m0 for every 32 */
} lt_row_format;

/* Elements from `values_from` on are under the second scale. MLA has only the first. */
typedef struct lt_layer_scales {
    float keys, values;
    int values_from;
} lt_layer_scales;

/* One layer's rows in the paged cache. Slot s is row s % page_size of page s / page_size. A page's rows lie
 * back to back; the other layers' rows lie between one page and the next. On a GPU `data` and `page_bytes`
 * are multiples of 128. */
typedef struct lt_paged_rows {
    void *data;
    lt_dtype dtype;
    int width;     /* elements in a row */
    int page_size; /* rows in a page: a power of two */
    int page_count;
    int64_t page_bytes;     /* from one page to the next */
    lt_row_format format;   /* `dtype` is LT_E4M3 for all but the plain one */
    lt_layer_scales scales; /* for LT_ROWS_FP8 */
    int scale_span; /* for LT_ROWS_FP8_SCALED: elements under each scale, or 0 for one scale in a row */
} lt_paged_rows;

/* One layer's part of the recurrent states. A state is a run of bytes spread over the same pages that hold
 * rows, so that memory moves freely between the two. `page_payload` and `offset` are multiples of
 * LT_STATE_GRAIN, so an aligned run of that many bytes is contiguous. */
typedef struct lt_paged_states {
    void *data;
    int64_t page_bytes;
    uint32_t page_payload;     /* bytes of each page that a state uses */
    uint32_t offset;           /* where this layer's part begins within a state */
    const int32_t *slot_pages; /* [slots][pages_per_slot] */
    int pages_per_slot;
} lt_paged_states;

enum { LT_STATE_GRAIN = 512 };

enum { LT_MAX_NEXT_WEIGHTS = 6 };

/* Weights that later calls will read. A kernel that leaves the memory idle may bring them into a cache. */
typedef struct lt_next_weights {
    int count;
    struct {
        const void *data;
        size_t bytes;
    } ranges[LT_MAX_NEXT_WEIGHTS];
} lt_next_weights;

/* Where kernels run. `scratch` holds nothing between calls, and is aligned to LT_DEVICE_ALIGNMENT. */
typedef struct lt_exec {
    lt_device *device;
    void *scratch;
    size_t scratch_bytes;
    const lt_next_weights *next_weights; /* on the host, or NULL */
    struct lt_profile *profile;          /* for the tables of kernels/profile.h */
} lt_exec;

LT_INLINE void *lt_row(lt_rows rows, int64_t row) {
    return (char *)rows.data + row * rows.stride * (int64_t)lt_dtype_bytes(rows.dtype);
}

/* The view that starts at element (row, column). */
LT_INLINE lt_rows lt_rows_at(lt_rows rows, int64_t row, int64_t column) {
    rows.data = (char *)lt_row(rows, row) + column * (int64_t)lt_dtype_bytes(rows.dtype);
    return rows;
}

/* The bytes of a weight without its scales. */
LT_INLINE size_t lt_weight_bytes(lt_weight weight) {
    return (size_t)lt_array_bytes(weight.dtype, (int64_t)weight.rows * weight.columns);
}

/* The number of scales of an LT_E4M3 or a grouped weight. */
LT_INLINE size_t lt_scale_count(lt_weight weight) {
    if (lt_dtype_is_grouped(weight.dtype))
        return (size_t)weight.rows * (size_t)(weight.columns / weight.groups.size);
    return (size_t)(lt_ceil_div(weight.rows, LT_BLOCK) * lt_ceil_div(weight.columns, LT_BLOCK));
}

LT_INLINE bool lt_same_format(lt_weight a, lt_weight b) {
    return a.dtype == b.dtype && a.groups.dtype == b.groups.dtype;
}

LT_INLINE bool lt_has_zero_points(lt_weight weight) {
    return weight.dtype == LT_INT4 && weight.groups.dtype == LT_F32;
}

/* Parts the zero point from a scale of such a weight. */
LT_INLINE int lt_take_zero_point(float *scale) {
    uint32_t bits = lt_float_bits(*scale);
    *scale = lt_float_from_bits(bits & ~15u);
    return (int)(bits & 15);
}

LT_INLINE bool lt_is_nvfp4(lt_weight weight) {
    return weight.dtype == LT_E2M1 && weight.groups.dtype == LT_E4M3;
}

/* The bytes from the first of an NVFP4 weight's scales to that of the whole matrix, which has 16 to itself.
 */
LT_INLINE size_t lt_matrix_scale_offset(lt_weight weight) {
    return (size_t)lt_round_up((int64_t)weight.rows * (weight.columns / LT_NVFP4_GROUP), 16);
}

/* The bytes of any weight's scales. */
LT_INLINE size_t lt_scale_bytes(lt_weight weight) {
    if (lt_is_nvfp4(weight))
        return lt_matrix_scale_offset(weight) + 16;
    if (lt_dtype_is_grouped(weight.dtype))
        return lt_scale_count(weight) * lt_dtype_bytes(weight.groups.dtype);
    return weight.dtype == LT_E4M3 ? lt_scale_count(weight) * sizeof(float) : 0;
}

/* What a code of a grouped weight stands for, given its `scales` and the `index` of its group's. `code` is
 * from lt_load_code. */
LT_INLINE float lt_scaled_code(lt_weight weight, const void *scales, int64_t index, float code) {
    float scale = lt_load(scales, weight.groups.dtype, index);
    if (lt_is_nvfp4(weight))
        return code * lt_float_from_bits(lt_float_bits(scale) & ~(1u << 31)) *
               lt_load((const char *)scales + lt_matrix_scale_offset(weight), LT_F32, 0);
    if (!lt_has_zero_points(weight))
        return code * scale;
    int zero_point = lt_take_zero_point(&scale);
    return (code + (float)(8 - zero_point)) * scale;
}

/* The value of a grouped weight's element. */
LT_INLINE float lt_grouped_element(lt_weight weight, int64_t row, int64_t column) {
    int64_t index = row * weight.columns + column;
    return lt_scaled_code(weight, weight.groups.scales, index / weight.groups.size,
                          lt_load_code(weight.data, weight.dtype, index));
}

/* The scale of an LT_E4M3 weight's element. */
LT_INLINE float lt_weight_scale(lt_weight weight, int64_t row, int64_t column) {
    return weight.scales[row / LT_BLOCK * lt_ceil_div(weight.columns, LT_BLOCK) + column / LT_BLOCK];
}

/* Byte `byte` of this layer's part of the state in `slot`. */
LT_INLINE float *lt_state_at(const lt_paged_states *states, int slot, uint32_t byte) {
    uint32_t at = states->offset + byte;
    int64_t page = states->slot_pages[(int64_t)slot * states->pages_per_slot + at / states->page_payload];
    return (float *)((char *)states->data + page * states->page_bytes + at % states->page_payload);
}

LT_INLINE size_t lt_device_align(size_t bytes) {
    return (size_t)lt_round_up((int64_t)bytes, LT_DEVICE_ALIGNMENT);
}

/* Takes the front of the scratch. Callers work on their own copy of the lt_exec, and stay within the size
 * that kernels/scratch.h promises them. */
static inline void *lt_scratch_take(lt_exec *exec, size_t bytes) {
    void *taken = exec->scratch;
    exec->scratch = (char *)taken + lt_device_align(bytes);
    exec->scratch_bytes -= lt_device_align(bytes);
    return taken;
}

/* Activations whose rows each start on a 16-byte boundary, and the scratch that they take. */
static inline size_t lt_rows_bytes(int rows, int width, lt_dtype dtype) {
    return lt_device_align((size_t)rows * (size_t)lt_round_up(width, 8) * lt_dtype_bytes(dtype));
}

static inline lt_rows lt_take_rows(lt_exec *exec, int rows, int width, lt_dtype dtype) {
    lt_rows taken = {lt_scratch_take(exec, lt_rows_bytes(rows, width, dtype)), dtype, lt_round_up(width, 8)};
    return taken;
}

#endif
