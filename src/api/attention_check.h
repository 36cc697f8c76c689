/* The calls of latens/attention.h, checked and put in the kernels' terms. Defaults are filled in. */
#ifndef LT_API_ATTENTION_CHECK_H
#define LT_API_ATTENTION_CHECK_H

#include "attention/attention.h"
#include "kernels/validation.h"

typedef struct lt_update_call {
    latens_cache_update_args args;
    lt_paged_rows cache;
    lt_join_rows_args join; /* without its outputs */
} lt_update_call;

typedef struct lt_attend_call {
    latens_attend_args args;
    latens_batch batch; /* if there is one */
    lt_paged_rows cache;
    lt_attention_shape shape;
    lt_attention_options options; /* without the positions */
    lt_rows queries, output;
    lt_dtype dtype; /* that the back end works in */
    const lt_attention_backend *backend;
} lt_attend_call;

latens_status lt_check_update(const lt_device *device, const latens_cache_update_args *given,
                              lt_update_call *call, latens_error *error);
latens_status lt_check_attend(const lt_device *device, const latens_attend_args *given, lt_attend_call *call,
                              latens_error *error);

#endif
