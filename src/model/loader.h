/* Brings tensors to the device. A model describes itself to a loader twice: the first pass checks the
 * checkpoint and adds up the bytes, and the second fills one allocation of that size.
 *
 * The first failure sticks and later calls do nothing, so blocks need no checks of their own. */
#ifndef LT_MODEL_LOADER_H
#define LT_MODEL_LOADER_H

#include "base/containers.h"
#include "checkpoint/weights.h"
#include "kernels/scratch.h"

typedef struct lt_loader {
    lt_target target;
    const lt_weights *weights; /* NULL for dummy weights, and for a plan from the config alone */
    lt_dtype assumed_dtype;    /* without `weights` */
    uint64_t seed;             /* of dummy weights */

    /* The second pass only. */
    lt_device *device;
    char *memory;
    const latens_observer *observer;
    uint64_t total_bytes;

    char prefix[64];      /* goes before every name */
    bool *used;           /* by the index of a tensor's name; may be NULL */
    bool in_run;          /* see lt_loader_begin_run */
    size_t placed_bytes;  /* in `memory` */
    uint64_t bytes;       /* those, and the matrices that the CPU reads in the mapped file */
    latens_error failure; /* its status is LATENS_OK until something fails */
} lt_loader;

/* A matrix. A GPU that computes in bf16 gets it in bf16, unless it is `exact`. Dummy values keep a product as
 * large as its input, times `gain`. */
typedef struct lt_matrix_request {
    int rows, columns;
    float gain; /* 0 means 1 */
    bool exact;
} lt_matrix_request;

lt_weight lt_load_matrix(lt_loader *loader, lt_matrix_request request, const char *name, ...) LT_PRINTF(3);

/* `count` elements of any shape, as fp32. Dummy values have this mean and deviation. */
const float *lt_load_vector(lt_loader *loader, int count, float mean, float deviation, const char *name);

/* NAME.weight, and NAME.bias if asked. The output is left unset. */
lt_projection lt_load_projection(lt_loader *loader, int rows, int columns, bool bias, const char *name);
lt_norm lt_load_norm(lt_loader *loader, int width, float epsilon, const char *name);

/* Values that do not come from the checkpoint. */
const float *lt_load_values(lt_loader *loader, const float *values, int count);

/* Tensors lie back to back from lt_loader_begin_run to lt_loader_end_run; otherwise each is aligned. */
void lt_loader_begin_run(lt_loader *loader);
void lt_loader_end_run(lt_loader *loader);

/* Marks a tensor, if there is one, as rightly left unread. */
void lt_loader_skip(lt_loader *loader, const char *name);

static inline bool lt_loader_ok(const lt_loader *loader) {
    return loader->failure.status == LATENS_OK;
}

#endif
