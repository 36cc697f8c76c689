/* What a config's quantization_config says of the weights: DeepSeek's FP8, or the packed formats of the
 * compressed-tensors package. Tensors show their own format, so this serves to refuse what would be misread,
 * and to size a model without them. */
#ifndef LT_MODEL_STORED_FORMAT_H
#define LT_MODEL_STORED_FORMAT_H

#include "base/dtype.h"
#include "base/json.h"

typedef struct lt_packing {
    lt_dtype dtype; /* LT_INT4 or LT_E2M1 */
    int group;      /* columns under one scale, or 0 for a whole row */
} lt_packing;

typedef struct lt_stored_format {
    bool fp8;
    LT_VEC(struct lt_packing_rule) rules; /* the first that matches a module counts */
} lt_stored_format;

/* The field may be in the config or in its text_config. Free the format whatever this returns. */
latens_status lt_stored_format_read(const json_object *config, lt_stored_format *format, latens_error *error);
void lt_stored_format_free(lt_stored_format *format);

/* How the linear layer of this tensor, MODULE.weight, is packed. NULL if it is not. */
const lt_packing *lt_stored_format_packing(const lt_stored_format *format, const char *tensor);

#endif
