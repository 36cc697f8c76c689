/* A second destination for a model's loader: the host memory of its offloaded experts. */
#ifndef LT_MODEL_OFFLOAD_HOST_WEIGHTS_H
#define LT_MODEL_OFFLOAD_HOST_WEIGHTS_H

#include "model/offload/offload.h"
#include "weights/loader.h"

/* The routed experts in host memory. */
typedef struct lt_model_offload {
    lt_offload_sizes counted; /* by the loader's latest pass */
    lt_offload *running;      /* NULL without such experts, and until the model loads */
    int max_tokens;           /* of a call, which that pass also sets */
    /* While the model loads, these trade places with the loader's fields of the same names. */
    lt_device *device;
    lt_upload_queue *uploads;
    lt_region band, tensors, scales;
} lt_model_offload;

/* These go around the loader's second pass, and do nothing for a model without offloaded experts. The second
 * follows whatever the first returned, takes the pass's `status`, and returns the whole load's. */
latens_status lt_begin_offloading(lt_model_offload *offload, int threads, const lt_loader *loader,
                                  latens_error *error);
latens_status lt_end_offloading(lt_model_offload *offload, const lt_loader *loader, latens_status status,
                                latens_error *error);

#endif
