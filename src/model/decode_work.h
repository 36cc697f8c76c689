/* What one rank reads, computes and sends in a step of decodes, worked out from a model's description. */
#ifndef LT_MODEL_DECODE_WORK_H
#define LT_MODEL_DECODE_WORK_H

#include "model/model.h"

typedef enum lt_traffic_kind {
    LT_TENSOR_SUMS,    /* `bytes` is one rank's part */
    LT_TENSOR_GATHERS, /* from here on, `bytes` is all that a rank receives */
    LT_CONTEXT_EXCHANGES,
    LT_EXPERT_EXCHANGES,
    LT_TRAFFIC_KINDS
} lt_traffic_kind;

typedef struct lt_traffic {
    int calls;
    double bytes; /* of all the calls */
} lt_traffic;

typedef struct lt_decode_work {
    int layers;
    double dense_bytes;  /* the weights that every step reads */
    double expert_bytes; /* on the rank with the most to read, if routing is uniform */
    double cache_bytes;  /* rows and states */
    double attention_bytes, attention_operations; /* the first is part of cache_bytes */
    lt_traffic traffic[LT_TRAFFIC_KINDS];
} lt_decode_work;

/* The busiest rank's work, when the layout's engines share `batch` sequences of `context` tokens. The model
 * is described as one stage. */
lt_decode_work lt_decode_work_of(const lt_model *model, int batch, int context);

#endif
