/* The harness that checks every tuned kernel against its definition, and times it.
 *
 * A case is straight-line code that makes its inputs and calls one kernel:
 *
 *     lt_rows output = rig_output(r, tokens, width, r->dtype, rig_tolerance(r));
 *     while (rig_repeat(r))
 *         r->kernels->rms_norm(r->exec, &args);
 *
 * It runs once on the definition and once on each table under test, with the same random inputs. Memory that
 * the case does not fill holds NaN: outputs, scratch, the padding of rows and a guard band on each side.
 * Afterwards outputs must agree within their tolerance and all else bit for bit. A tested kernel is called
 * twice and must repeat itself exactly; on a GPU the second call is a graph captured before its inputs exist.
 */
#ifndef LT_TESTS_KERNELS_RIG_H
#define LT_TESTS_KERNELS_RIG_H

#include "kernels/scratch.h"

typedef struct rig {
    lt_dtype dtype; /* of activations */
    lt_target target;
    const lt_kernels *kernels;
    const lt_attention_backend *attention;
    lt_exec exec;
    struct rig_run *run;
} rig;

typedef void rig_case(rig *r, const void *parameters);

typedef enum rig_size {
    RIG_SMALL,  /* runs everywhere */
    RIG_MEDIUM, /* likewise, but is too slow for a sanitizer: --small leaves it out */
    RIG_LARGE   /* real model sizes: runs on a GPU, and on the CPU when timing */
} rig_size;

/* `size`, or RIG_MEDIUM for a small case that has too many multiply-adds. */
static inline rig_size rig_size_for(rig_size size, double multiply_adds) {
    return size == RIG_SMALL && multiply_adds > 20e6 ? RIG_MEDIUM : size;
}

/* Runs a case on every table, or on every attention back end that accepts it. */
void rig_check(rig_case *body, const void *parameters, rig_size size, const char *name, ...) LT_PRINTF(4);
void rig_check_attention(rig_case *body, const void *parameters, rig_size size, const char *name, ...)
    LT_PRINTF(4);

/* False if the back end refuses these needs, in which case the case returns. */
bool rig_accepts(rig *r, const lt_attention_needs *needs);

/* For operations that treat each token alone. Rows then repeat with a period of RIG_PERIOD, so the slow
 * definition computes only that many. Returns how many tokens this run has. */
enum { RIG_PERIOD = 13 };
int rig_tokens(rig *r, int tokens);

/* The wanted type, unless this kind of device never meets it with these activations. */
lt_dtype rig_weight_dtype(const rig *r, lt_dtype wanted);
lt_dtype rig_cache_dtype(const rig *r, lt_dtype wanted);

/* An output element may be off by tolerance * (its size + the RMS of its row). In fp32 that allows for the
 * order of summation. In bf16 it allows for three roundings of 2^-9 at six standard deviations. */
float rig_tolerance(const rig *r);

/* Whether a product of this many tokens may round its activations to e4m3. */
bool rig_may_round(const rig *r, lt_dtype weights, int tokens, int columns);
/* With three bits of mantissa that rounding is off by 2.7% RMS, and so is a sum of such terms with random
 * signs. This allows six standard deviations of one rounding, on top of rig_tolerance. */
#define RIG_E4M3_TOLERANCE 0.18f

/* The tolerance of a product that is told `may_round`, if its inputs are at most `peak` times their RMS. One
 * rounding on the CPU is off by 1 / 32,512 / sqrt(12) of the largest, RMS. This allows six times that. */
static inline float rig_rounded_tolerance(const rig *r, float peak) {
    return rig_tolerance(r) + (r->target.kind == LT_DEVICE_CPU ? 5.4e-5f * peak : 0);
}

/* Whether the table may multiply in 8-bit integers, and whether in bf16. Both are false on a GPU. */
bool rig_has_byte_products(const rig *r);
bool rig_has_bf16_products(const rig *r);
/* Six standard deviations of one rounding. bf16 is off by 0.17% RMS. Bytes are off by 1 / 127 / sqrt(12) of a
 * run's largest, which is up to sqrt(32) times its RMS. */
#define RIG_BF16_ROUNDING 0.01f
#define RIG_BYTE_ROUNDING 0.078f
/* Attention rounds four things, and scores with a deviation of 2 double the effect of two. */
#define RIG_BF16_ATTENTION (4 * RIG_BF16_ROUNDING)

/* For cases that only a table with bf16 products needs, as rig_accepts is for others. */
bool rig_accepts_bf16(rig *r);

/* These return device addresses. rig_host gives the host's copy of one, to fill or to read. */
void *rig_memory(rig *r, size_t bytes);
void *rig_copy(rig *r, const void *values, size_t bytes);
void *rig_host(rig *r, const void *address);
float *rig_vector(rig *r, size_t count, float mean, float deviation);
lt_rows rig_input(rig *r, int rows, int width, lt_dtype dtype, float deviation);
/* bf16 that rounding to e4m3 leaves as it is, with a scale that varies by row and by block. */
lt_rows rig_e4m3_input(rig *r, int rows, int width);
lt_rows rig_output(rig *r, int rows, int width, lt_dtype dtype, float tolerance);
void *rig_table(rig *r, int rows, int width, lt_dtype dtype, float tolerance); /* an output without padding */
lt_norm rig_norm(rig *r, int width);
/* `count` matrices back to back, of which the first is returned. Products keep their input's size. */
lt_weight rig_weights(rig *r, int count, int rows, int columns, lt_dtype dtype);
/* The same in any type. A grouped one gets the size and type of `groups`. */
lt_weight rig_grouped_weights(rig *r, int count, int rows, int columns, lt_dtype dtype,
                              lt_scale_groups groups);
/* The `index`th of a few kinds of groups that suit this type and width. */
lt_scale_groups rig_groups(lt_dtype dtype, int columns, size_t index);
/* `count` pieces that lie `pitch` bytes apart, with nothing stored in between. */
void *rig_pages(rig *r, int count, size_t bytes, size_t pitch);
/* The states of `slots` slots, scattered over pages. */
lt_paged_states rig_states(rig *r, size_t bytes, int payload_grains, int slots);
void rig_scratch(rig *r, size_t bytes);

/* Makes an input, or pages, an output too. A negative tolerance lets the kernel leave anything there. */
void rig_allow(rig *r, const void *address, lt_dtype dtype, float tolerance);
/* Fills host memory. */
void rig_randomize(rig *r, void *host, lt_dtype dtype, size_t count, float mean, float deviation);
void rig_set(rig *r, lt_rows rows, int row, int column, float value); /* in every period */
uint32_t rig_random(rig *r, uint32_t below);
/* 0 to count - 1 in random order. The caller frees it. */
int32_t *rig_permutation(rig *r, int count);

/* What one call must move and compute, for timing. */
void rig_work(rig *r, double bytes, double operations);

/* True while the kernel is to be called again. Afterwards the host copies hold the results. */
bool rig_repeat(rig *r);

/* fused_linear, which Hopper must take, or elsewhere the separate calls that define it. */
void rig_project(rig *r, const lt_linear_args *args, const lt_cache_update_args *updates, int update_count);

/* The cases, by file. */
void check_dense(void);
void check_fp8_dense(void);
void check_grouped_dense(void);
void check_heads(void);
void check_sparse_rows(void);
void check_indexer(void);
void check_compressors(void);
void check_joint_attention(void);
void check_key_splits(void);
void check_streams(void);
void check_experts(void);
void check_fp8_experts(void);
void check_grouped_experts(void);
void check_kda(void);
void check_ranks(void);
void check_drafting(void);
void check_sampling(void);
void check_attention(void);
void check_fp8_attention(void);
void check_sparse_attention(void);

#endif
