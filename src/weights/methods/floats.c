/* The methods of DeepSeek, of NVIDIA's ModelOpt and of AMD's Quark, which are mostly of narrow floats. */
#include "weights/methods/methods.h"

static const char ROUTED_EXPERTS[] = "*.experts.*";

static latens_status read_algorithm(const json_object *settings, lt_scheme *scheme, latens_error *error) {
    const struct {
        const char *names;
        lt_scheme scheme;
    } algorithms[] = {{"FP8|W8A16_FP8|FP8_PER_CHANNEL_PER_TOKEN", LT_FP8_ROWS},
                      {"FP8_PB_WO|FP8_BLOCK_SCALES", LT_FP8_BLOCKS},
                      {"NVFP4|W4A16_NVFP4", LT_NVFP4},
                      {"MXFP8", LT_MXFP8}};
    const char *name = "";
    LT_TRY(lt_json_get_string(settings, "quant_algo", &name, NULL, error));
    for (size_t i = 0; i < LT_COUNT(algorithms); i++)
        if (lt_is_one_of(name, algorithms[i].names)) {
            *scheme = algorithms[i].scheme;
            return scheme->dtype == LT_E2M1 ? lt_expect_setting(settings, "group_size", "16|null", error)
                                            : LATENS_OK;
        }
    return LT_FAIL(error, LATENS_UNSUPPORTED,
                   "quant_algo '%.80s' is not supported, only those of FP8, MXFP8 and NVFP4", name);
}

static latens_status add_quantized_layers(const json_object *settings, lt_stored_format *format,
                                          latens_error *error) {
    json_object *layers = NULL;
    LT_TRY(lt_json_require(settings, "quantized_layers", error));
    LT_TRY(lt_json_get_object(settings, "quantized_layers", &layers, error));
    json_object_iter layer;
    json_object_object_foreachC(layers, layer) {
        lt_scheme scheme;
        LT_TRY(read_algorithm(layer.val, &scheme, error));
        LT_TRY(lt_stored_format_add(format, layer.key, LT_MODULE_GLOB, scheme, error));
    }
    return LATENS_OK;
}

/* hf_quant_config.json has the settings one level down, and so have some configs. */
latens_status lt_read_modelopt(const json_object *config, const json_object *settings,
                               lt_stored_format *format, latens_error *error) {
    (void)config;
    settings = lt_json_get(settings, "quantization") ? lt_json_get(settings, "quantization") : settings;
    LT_TRY(lt_add_exclusions(settings, "ignore", LT_MODULE_GLOB, format, error));
    LT_TRY(lt_add_exclusions(settings, "exclude_modules", LT_MODULE_GLOB, format, error));
    if (lt_json_is(lt_json_get(settings, "quant_algo"), "MIXED_PRECISION"))
        return add_quantized_layers(settings, format, error);
    if (!lt_json_get(settings, "quant_algo")) /* only the cache was calibrated */
        return LATENS_OK;
    lt_scheme scheme;
    LT_TRY(read_algorithm(settings, &scheme, error));
    return lt_stored_format_add(format, "*", LT_MODULE_GLOB, scheme, error);
}

static latens_status add_fp8_exclusions(const json_object *settings, lt_stored_format *format,
                                        latens_error *error) {
    LT_TRY(lt_add_exclusions(settings, "modules_to_not_convert", LT_MODULE_GLOB, format, error));
    return lt_add_exclusions(settings, "ignored_layers", LT_MODULE_GLOB, format, error);
}

/* DeepSeek-V4 has expert_dtype beside the settings, and V4.1 among them. Where NVIDIA recoded those experts,
 * it added ModelOpt's settings, whose `ignore` is about the recoding alone. */
latens_status lt_read_fp8(const json_object *config, const json_object *settings, lt_stored_format *format,
                          latens_error *error) {
    lt_scheme scheme = LT_FP8_ROWS;
    LT_TRY(lt_expect_setting(settings, "fmt", "e4m3|null", error));
    LT_TRY(lt_expect_setting(settings, "activation_scheme", "dynamic|static|null", error));
    if (lt_json_get(settings, "weight_block_size"))
        LT_TRY(lt_read_block_size(settings, "weight_block_size", &scheme, error));
    if (lt_json_is(lt_json_get(settings, "scale_fmt"), "ue8m0"))
        scheme.scale_dtype = LT_E8M0;
    if (lt_json_get(settings, "moe_quant_algo"))
        LT_TRY(add_quantized_layers(settings, format, error));
    LT_TRY(add_fp8_exclusions(settings, format, error));
    const json_object *with_experts = lt_json_get(settings, "expert_dtype") ? settings : config;
    LT_TRY(lt_expect_setting(with_experts, "expert_dtype", "fp4|fp8|null", error));
    if (lt_json_is(lt_json_get(with_experts, "expert_dtype"), "fp4"))
        LT_TRY(lt_stored_format_add(format, ROUTED_EXPERTS, LT_MODULE_GLOB, LT_MXFP4, error));
    return lt_stored_format_add(format, "*", LT_MODULE_GLOB, scheme, error);
}

latens_status lt_read_w4afp8(const json_object *config, const json_object *settings, lt_stored_format *format,
                             latens_error *error) {
    (void)config;
    lt_scheme experts = {.dtype = LT_INT4, .scale_dtype = LT_F32, .group = LT_BLOCK};
    if (lt_json_get(settings, "group_size"))
        LT_TRY(lt_read_group_size(settings, "group_size", &experts, error));
    LT_TRY(add_fp8_exclusions(settings, format, error));
    LT_TRY(lt_stored_format_add(format, ROUTED_EXPERTS, LT_MODULE_GLOB, experts, error));
    return lt_stored_format_add(format, "*", LT_MODULE_GLOB, LT_FP8_BLOCKS, error);
}

static latens_status add_quark_rule(const char *modules, const json_object *layer, lt_stored_format *format,
                                    latens_error *error) {
    json_object *weight = NULL;
    LT_TRY(lt_json_get_object(layer, "weight", &weight, error));
    lt_scheme scheme = !weight                                           ? LT_WIDE
                       : lt_json_is(lt_json_get(weight, "dtype"), "fp4") ? LT_MXFP4
                                                                         : LT_FP8_ROWS;
    if (weight)
        LT_TRY(lt_expect_setting(weight, "dtype", "fp4|fp8_e4m3", error));
    if (scheme.dtype == LT_E2M1) {
        LT_TRY(lt_expect_setting(weight, "scale_format", "e8m0", error));
        LT_TRY(lt_expect_setting(weight, "group_size", "32", error));
    } else if (lt_json_is(lt_json_get(weight, "qscheme"), "per_block")) {
        LT_TRY(lt_read_block_size(weight, "block_size", &scheme, error));
    } else if (weight) {
        LT_TRY(lt_expect_setting(weight, "qscheme", "per_tensor|per_channel|per_block", error));
    }
    return lt_stored_format_add(format, modules, LT_MODULE_GLOB, scheme, error);
}

latens_status lt_read_quark(const json_object *config, const json_object *settings, lt_stored_format *format,
                            latens_error *error) {
    (void)config;
    json_object *layers = NULL, *algorithms = NULL;
    LT_TRY(lt_expect_setting(lt_json_get(settings, "export"), "weight_format", "real_quantized|null", error));
    LT_TRY(lt_expect_setting(settings, "layer_type_quant_config", "null", error));
    LT_TRY(lt_json_get_array(settings, "algo_config", &algorithms, error));
    for (size_t i = 0; algorithms && i < json_object_array_length(algorithms);
         i++) /* a rotation may be online */
        LT_TRY(lt_expect_setting(json_object_array_get_idx(algorithms, i), "name",
                                 "awq|gptq|gptaq|qronos|smooth|autosmoothquant", error));
    LT_TRY(lt_add_exclusions(settings, "exclude", LT_MODULE_GLOB, format, error));
    LT_TRY(lt_json_get_object(settings, "layer_quant_config", &layers, error));
    json_object_iter layer;
    if (layers) {
        json_object_object_foreachC(layers, layer) {
            LT_TRY(add_quark_rule(layer.key, layer.val, format, error));
        }
    }
    LT_TRY(lt_json_require(settings, "global_quant_config", error));
    return add_quark_rule("*", lt_json_get(settings, "global_quant_config"), format, error);
}
