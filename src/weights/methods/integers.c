/* The methods of AutoAWQ, and of AutoGPTQ and GPTQModel. */
#include "weights/methods/methods.h"

latens_status lt_read_awq(const json_object *config, const json_object *settings, lt_stored_format *format,
                          latens_error *error) {
    (void)config;
    lt_scheme scheme = {.dtype = LT_INT4, .scale_dtype = LT_F16, .has_zero_points = true};
    LT_TRY(lt_expect_setting(settings, "bits", "4", error));
    LT_TRY(lt_expect_setting(settings, "version", "gemm|GEMM|null", error));
    LT_TRY(lt_expect_setting(settings, "zero_point", "true|null", error));
    LT_TRY(lt_read_group_size(settings, "group_size", &scheme, error));
    LT_TRY(lt_add_exclusions(settings, "modules_to_not_convert", LT_MODULE_GLOB, format, error));
    return lt_stored_format_add(format, "*", LT_MODULE_GLOB, scheme, error);
}

static const json_object *holder_of(const char *key, const json_object *own, const json_object *settings) {
    return lt_json_get(own, key) ? own : settings;
}

/* `own` has the fields in which some modules differ from `settings`. */
static latens_status add_gptq_rule(const char *modules, const json_object *own, const json_object *settings,
                                   lt_stored_format *format, latens_error *error) {
    bool symmetric = true, reordered = false, static_groups = false;
    const json_object *with_bits = holder_of("bits", own, settings);
    LT_TRY(lt_expect_setting(with_bits, "bits", "4|8", error));
    LT_TRY(lt_json_get_bool(holder_of("sym", own, settings), "sym", &symmetric, error));
    LT_TRY(lt_json_get_bool(holder_of("desc_act", own, settings), "desc_act", &reordered, error));
    LT_TRY(lt_json_get_bool(settings, "static_groups", &static_groups, error));
    lt_scheme scheme = {.dtype = json_object_get_int(lt_json_get(with_bits, "bits")) == 4 ? LT_INT4 : LT_INT8,
                        .scale_dtype = LT_F16,
                        .has_zero_points = !symmetric};
    LT_TRY(lt_read_group_size(holder_of("group_size", own, settings), "group_size", &scheme, error));
    if (reordered && scheme.group && !static_groups)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "desc_act is not supported, since it permutes the groups");
    if (!symmetric && scheme.dtype == LT_INT8)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "sym must be true with 8 bits");
    return lt_stored_format_add(format, modules, LT_MODULE_GLOB, scheme, error);
}

/* A key of `dynamic` is a regular expression, after "-:" for modules that stay wide, or after an optional
 * "+:". */
static latens_status add_dynamic_rule(const char *key, const json_object *own, const json_object *settings,
                                      lt_stored_format *format, latens_error *error) {
    bool excludes = strncmp(key, "-:", 2) == 0;
    lt_buffer modules = {0};
    lt_buffer_printf(&modules, "re:%s", excludes || strncmp(key, "+:", 2) == 0 ? key + 2 : key);
    latens_status status = modules.failed ? LT_FAIL_MEMORY(error)
                           : excludes
                               ? lt_stored_format_add(format, modules.data, LT_MODULE_GLOB, LT_WIDE, error)
                               : add_gptq_rule(modules.data, own, settings, format, error);
    lt_buffer_free(&modules);
    return status;
}

latens_status lt_read_gptq(const json_object *config, const json_object *settings, lt_stored_format *format,
                           latens_error *error) {
    (void)config;
    const char *version = lt_json_get(settings, "checkpoint_format") ? "checkpoint_format" : "format";
    json_object *dynamic = NULL;
    LT_TRY(lt_expect_setting(settings, version, "gptq|gptq_v2|null", error));
    LT_TRY(lt_expect_setting(settings, "pack_dtype", "int32|null", error));
    LT_TRY(lt_expect_setting(settings, "is_marlin_format", "false|null", error));
    format->zero_point_offset = !lt_json_is(lt_json_get(settings, version), "gptq_v2");
    LT_TRY(lt_json_get_object(settings, "dynamic", &dynamic, error));
    json_object_iter entry;
    if (dynamic) {
        json_object_object_foreachC(dynamic, entry) {
            LT_TRY(add_dynamic_rule(entry.key, entry.val, settings, format, error));
        }
    }
    return add_gptq_rule("*", NULL, settings, format, error);
}
