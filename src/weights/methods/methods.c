#include "weights/methods/methods.h"

#include <stdio.h>

static bool is_empty(const json_object *value) {
    return json_object_is_type(value, json_type_object)  ? !json_object_object_length(value)
           : json_object_is_type(value, json_type_array) ? !json_object_array_length(value)
                                                         : !value;
}

latens_status lt_expect_setting(const json_object *object, const char *key, const char *allowed,
                                latens_error *error) {
    json_object *value = lt_json_get(object, key);
    const char *text = is_empty(value) ? "null" : json_object_get_string(value);
    if (!text)
        return LT_FAIL_MEMORY(error);
    char digits[16] = ""; /* so that 16.0 is 16 */
    if (json_object_is_type(value, json_type_double))
        snprintf(digits, sizeof digits, "%g", json_object_get_double(value));
    if (lt_is_one_of(*digits ? digits : text, allowed))
        return LATENS_OK;
    if (json_object_is_type(value, json_type_object) || json_object_is_type(value, json_type_array))
        return LT_FAIL(error, LATENS_UNSUPPORTED, "%s is not supported; use a checkpoint without it", key);
    return LT_FAIL(error, LATENS_UNSUPPORTED, "%s '%.80s' is not supported, only '%s'", key, text, allowed);
}

latens_status lt_read_group_size(const json_object *object, const char *key, lt_scheme *scheme,
                                 latens_error *error) {
    int size = 0;
    LT_TRY(lt_json_require(object, key, error));
    LT_TRY(lt_json_get_int(object, key, -1, INT32_MAX, &size, error));
    if (size != -1 && (!size || size % LT_MIN_GROUP))
        return LT_FAIL(error, LATENS_UNSUPPORTED, "%s %d is not supported, only multiples of %d", key, size,
                       LT_MIN_GROUP);
    scheme->group = LT_MAX(size, 0);
    return LATENS_OK;
}

latens_status lt_read_block_size(const json_object *object, const char *key, lt_scheme *scheme,
                                 latens_error *error) {
    json_object *block = NULL;
    LT_TRY(lt_json_get_array(object, key, &block, error));
    bool is_pair = block && json_object_array_length(block) == 2;
    int rows = is_pair ? json_object_get_int(json_object_array_get_idx(block, 0)) : 0,
        columns = is_pair ? json_object_get_int(json_object_array_get_idx(block, 1)) : 0;
    if (rows < 1 || columns < 1 || columns % LT_MIN_GROUP)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "%s must be [rows, columns], with a multiple of %d columns",
                       key, LT_MIN_GROUP);
    *scheme =
        (lt_scheme){rows == LT_BLOCK && columns == LT_BLOCK ? LT_E4M3 : LT_E4M3_CODE, LT_F32, columns, rows};
    return LATENS_OK;
}

latens_status lt_add_exclusions(const json_object *object, const char *key, lt_rule_syntax syntax,
                                lt_stored_format *format, latens_error *error) {
    json_object *list = NULL;
    LT_TRY(lt_json_get_array(object, key, &list, error));
    for (size_t i = 0; list && i < json_object_array_length(list); i++) {
        const char *text;
        LT_TRY(lt_json_as_string(json_object_array_get_idx(list, i), key, &text, NULL, error));
        LT_TRY(lt_stored_format_add(format, text, syntax, LT_WIDE, error));
    }
    return LATENS_OK;
}

static latens_status read_method(const json_object *config, const json_object *settings,
                                 lt_stored_format *format, latens_error *error) {
    static const struct {
        const char *name;
        lt_method_reader *read;
    } methods[] = {{"fp8", lt_read_fp8},
                   {"w4afp8", lt_read_w4afp8},
                   {"modelopt", lt_read_modelopt},
                   {"quark", lt_read_quark},
                   {"compressed-tensors", lt_read_compressed_tensors},
                   {"awq", lt_read_awq},
                   {"gptq", lt_read_gptq}};
    const json_object *name = lt_json_get(settings, "quant_method");
    if (!name && (lt_json_get(settings, "quant_algo") || lt_json_get(settings, "quantization")))
        return lt_read_modelopt(config, settings, format, error);
    for (size_t i = 0; i < LT_COUNT(methods); i++)
        if (lt_json_is(name, methods[i].name))
            return methods[i].read(config, settings, format, error);
    return lt_expect_setting(settings, "quant_method",
                             "fp8|w4afp8|modelopt|quark|compressed-tensors|awq|gptq", error);
}

latens_status lt_read_quantization_config(const json_object *config, lt_stored_format *format,
                                          latens_error *error) {
    static const char key[] = "quantization_config";
    const json_object *holder = lt_json_get(config, key) ? config : lt_json_get(config, "text_config"),
                      *settings = lt_json_get(holder, key);
    if (!settings)
        return LATENS_OK;
    latens_error cause;
    latens_status status = read_method(holder, settings, format, &cause);
    if (status != LATENS_OK)
        return LT_FAIL_PARAM(error, status, key, "%s: %.400s",
                             lt_json_get(settings, "quantization") ? "hf_quant_config.json"
                                                                   : "config.json: quantization_config",
                             cause.message);
    format->declared = true;
    lt_stored_format_finish(format);
    return LATENS_OK;
}
