/* Readers of a quantization_config, one for each quant_method. Each turns its fields into the rules of an
 * lt_stored_format, and refuses what Latens would misread. Quantised activations are no reason: kernels keep
 * theirs wide. */
#ifndef LT_WEIGHTS_METHODS_METHODS_H
#define LT_WEIGHTS_METHODS_METHODS_H

#include "kernels/tensor.h"
#include "weights/stored_format.h"

/* The field may be in the config or in its text_config. Free the format whatever this returns. */
latens_status lt_read_quantization_config(const json_object *config, lt_stored_format *format,
                                          latens_error *error);

/* `settings` is the quantization_config of `config`. */
typedef latens_status lt_method_reader(const json_object *config, const json_object *settings,
                                       lt_stored_format *format, latens_error *error);
lt_method_reader lt_read_fp8, lt_read_w4afp8, lt_read_modelopt, lt_read_quark, lt_read_compressed_tensors,
    lt_read_awq, lt_read_gptq;

/* `allowed` is as for lt_is_one_of, and has "null" if the field may be absent. An empty object or array
 * counts as absent. */
latens_status lt_expect_setting(const json_object *object, const char *key, const char *allowed,
                                latens_error *error);

/* `key` is the columns under one scale: a multiple of LT_MIN_GROUP, or -1 for all. */
latens_status lt_read_group_size(const json_object *object, const char *key, lt_scheme *scheme,
                                 latens_error *error);

/* `key` is the rows and columns under one scale of an FP8 matrix. */
latens_status lt_read_block_size(const json_object *object, const char *key, lt_scheme *scheme,
                                 latens_error *error);

/* Rules that leave wide the modules that `key` lists, if it is there. */
latens_status lt_add_exclusions(const json_object *object, const char *key, lt_rule_syntax syntax,
                                lt_stored_format *format, latens_error *error);

#define LT_WIDE ((lt_scheme){.dtype = LT_F32})
#define LT_FP8_BLOCKS ((lt_scheme){LT_E4M3, LT_F32, LT_BLOCK, LT_BLOCK})
#define LT_FP8_ROWS ((lt_scheme){LT_E4M3_CODE, LT_F32}) /* or one scale for the matrix */
#define LT_MXFP8 ((lt_scheme){LT_E4M3_CODE, LT_E8M0, LT_MIN_GROUP})
#define LT_MXFP4 ((lt_scheme){LT_E2M1, LT_E8M0, LT_MIN_GROUP})
#define LT_NVFP4 ((lt_scheme){LT_E2M1, LT_E4M3, LT_NVFP4_GROUP})

#endif
