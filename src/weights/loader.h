/* Brings tensors to the device. A model describes itself to a loader twice: the first pass checks the
 * checkpoint and adds up the bytes, and the second fills one allocation of that size.
 *
 * Every tensor is copied, on the CPU too: a mapped file can be overwritten or cut short under a running
 * model.
 *
 * The first failure sticks and later calls do nothing, so blocks need no checks of their own. */
#ifndef LT_WEIGHTS_LOADER_H
#define LT_WEIGHTS_LOADER_H

#include "base/containers.h"
#include "checkpoint/weights.h"
#include "kernels/scratch.h"
#include "kernels/screen.h"
#include "weights/shard.h"
#include "weights/stored_format.h"
#include "weights/upload_queue.h"

/* What matrices are converted to while loading. */
typedef enum lt_quantization { LT_UNQUANTIZED, LT_TO_FP8, LT_TO_INT8, LT_TO_INT4 } lt_quantization;

static inline const char *lt_quantization_name(lt_quantization quantization) {
    static const char *const names[] = {"none", "fp8", "int8", "int4"};
    return names[quantization];
}

/* A part of the allocation that is filled from its start. */
typedef struct lt_region {
    char *memory; /* NULL in the first pass */
    size_t bytes; /* placed so far */
} lt_region;

typedef struct lt_loader {
    lt_target target;
    const lt_weights *weights; /* NULL for dummy weights, and for a plan from the config alone */
    lt_dtype assumed_dtype;    /* without `weights` */
    const lt_stored_format *format;
    lt_dtype dequantized_dtype; /* of a matrix that is stored narrow but cannot stay so */
    lt_quantization quantization;
    uint64_t seed; /* of dummy weights */

    /* The second pass only. */
    lt_device *device;
    lt_upload_queue *uploads;
    lt_region band; /* holds rows on their way to FP8 or into tiles; `bytes` is its size */
    const latens_observer *observer;
    uint64_t total_bytes;

    const char *root; /* goes before every name */
    char prefix[64];  /* and then this */
    bool *used;       /* by the index of a tensor's name; may be NULL */
    bool in_run;      /* see lt_loader_begin_run */
    lt_region tensors, scales;
    uint64_t bytes;  /* in those, and in the matrices that the CPU reads in the mapped file */
    int widest;      /* the most columns of a matrix that is made FP8 */
    int dequantized; /* matrices that are wide because kernels cannot take the scales of this rank's part */
    int unquantized; /* matrices that are wide because no group divides their width */
    latens_error failure; /* its status is LATENS_OK until something fails */
} lt_loader;

typedef enum lt_precision {
    LT_ANY_PRECISION, /* narrow if it is stored so, or if the loader quantises */
    LT_INT8_OR_WIDER, /* int8 if the loader makes int8 or int4 */
    LT_AT_LEAST_BF16,
    LT_AS_STORED /* not even rounded to bf16, as other matrices are on a GPU that computes in bf16 */
} lt_precision;

typedef struct lt_matrix_request {
    lt_weight_shard rows, columns;
    lt_precision precision;
    float gain; /* dummy values keep a product this many times as large as its input; 0 means 1 */
    /* Unless `stack` is 0, the tensor is [stack][stack_rows][columns], and the matrix starts at this row of
     * it. */
    int stack, stack_rows;
    int64_t first_row;
    bool bottleneck;      /* see lt_load_bottleneck */
    bool has_odd_partner; /* it must have the type of a matrix whose width no group divides */
} lt_matrix_request;

lt_weight lt_load_matrix(lt_loader *loader, lt_matrix_request request, const char *name, ...) LT_PRINTF(3);

/* Elements of any shape, as fp32. Dummy values have this mean and deviation. */
const float *lt_load_vector(lt_loader *loader, lt_weight_shard elements, float mean, float deviation,
                            const char *name, ...) LT_PRINTF(5);

/* How many elements the checkpoint's tensor has. 0 if there is none. */
int lt_stored_length(const lt_loader *loader, const char *name);

/* Sets *scale, on the host, if the checkpoint has this tensor of one positive element. */
void lt_load_optional_scale(lt_loader *loader, const char *name, float *scale);

/* NAME.weight, and NAME.bias if asked. Of ranks that share out the columns, the first has the bias. The
 * output is left unset. */
lt_projection lt_load_projection(lt_loader *loader, lt_weight_shard rows, lt_weight_shard columns, bool bias,
                                 const char *name);
/* The same for a small matrix that all heads depend on, or whose results are cached. Its errors do the most
 * harm for its size, so it gets int8 where others get int4. */
lt_projection lt_load_bottleneck(lt_loader *loader, lt_weight_shard rows, lt_weight_shard columns, bool bias,
                                 const char *name);
lt_norm lt_load_norm(lt_loader *loader, int width, float epsilon, const char *name);
/* Loads a norm whose weight is the checkpoint's times `scale`, unless that is 0. */
lt_norm lt_load_scaled_norm(lt_loader *loader, int width, float epsilon, float scale, const char *name);

/* Values that do not come from the checkpoint. */
const float *lt_load_values(lt_loader *loader, const float *values, int count);
const int32_t *lt_load_integers(lt_loader *loader, const int32_t *values, int count);

/* Tensors lie back to back from lt_loader_begin_run to lt_loader_end_run, and so do their scales. Otherwise
 * each is aligned. */
void lt_loader_begin_run(lt_loader *loader);
void lt_loader_end_run(lt_loader *loader);

/* Tensors are copied in batches. Work that is given to the device after this call sees all of them. */
void lt_loader_flush(lt_loader *loader);

/* Lets the device rearrange MLPs, which are then for `feed_forward` alone. Several must be a run. */
void lt_loader_tile_mlps(lt_loader *loader, lt_mlp *mlps, int count);

/* Makes the screen of a head that has been loaded. The target must have kernels for it. */
lt_screen lt_load_screen(lt_loader *loader, lt_weight head);

/* Whether matrices are stored in FP8 or made so. */
static inline bool lt_loader_has_fp8(const lt_loader *loader) {
    return loader->format->fp8 || loader->quantization == LT_TO_FP8;
}

/* Whether the loader makes int8 or int4. */
static inline bool lt_loader_makes_groups(const lt_loader *loader) {
    return loader->quantization >= LT_TO_INT8;
}

/* Marks a tensor as rightly left unread, and with MODULE.weight all that a narrow format makes of it. */
void lt_loader_skip(lt_loader *loader, const char *name, ...) LT_PRINTF(2);

static inline bool lt_loader_ok(const lt_loader *loader) {
    return loader->failure.status == LATENS_OK;
}

#endif
