/* The method of the compressed-tensors package, which LLM Compressor writes. */
#include "weights/methods/methods.h"

#include <stdlib.h>

typedef struct target {
    const char *text;
    lt_scheme scheme;
} target;

typedef LT_VEC(target) targets;

static latens_status read_strategy(const json_object *weights, lt_scheme *scheme, latens_error *error) {
    const json_object *strategy = lt_json_get(weights, "strategy");
    bool is_fp8 = scheme->dtype == LT_E4M3_CODE;
    LT_TRY(lt_expect_setting(weights, "strategy",
                             is_fp8 ? "tensor|channel|group|block" : "tensor|channel|group", error));
    if (lt_json_is(strategy, "block"))
        return lt_read_block_size(weights, "block_structure", scheme, error);
    return lt_json_is(strategy, "group") ? lt_read_group_size(weights, "group_size", scheme, error)
                                         : LATENS_OK;
}

static latens_status read_scheme(const json_object *weights, const json_object *format, lt_scheme *scheme,
                                 latens_error *error) {
    bool is_packed = lt_json_is(format, "pack-quantized"),
         has_4_bits = json_object_get_int(lt_json_get(weights, "num_bits")) == 4,
         is_float = lt_json_is(lt_json_get(weights, "type"), "float"),
         is_nvfp4 = lt_json_is(format, "nvfp4-pack-quantized"),
         is_fp4 = is_nvfp4 || lt_json_is(format, "mxfp4-pack-quantized"),
         is_mxfp8 = lt_json_is(format, "mxfp8-quantized");
    LT_TRY(lt_expect_setting(weights, "type",
                             is_fp4 || is_mxfp8 ? "float"
                             : is_packed        ? "int|null"
                                                : "int|float|null",
                             error));
    LT_TRY(lt_expect_setting(weights, "num_bits", is_fp4 ? "4" : is_float ? "8" : "4|8", error));
    LT_TRY(lt_expect_setting(weights, "symmetric", is_packed && has_4_bits ? "true|false|null" : "true|null",
                             error));
    LT_TRY(lt_expect_setting(weights, "dynamic", "false|null", error));
    LT_TRY(lt_expect_setting(weights, "actorder", "weight|static|false|null",
                             error)); /* none permutes columns */
    if (is_fp4 || is_mxfp8) {
        *scheme = is_nvfp4 ? LT_NVFP4 : is_fp4 ? LT_MXFP4 : LT_MXFP8;
        return lt_expect_setting(weights, "group_size", is_nvfp4 ? "16" : "32", error);
    }
    bool symmetric = true;
    LT_TRY(lt_json_get_bool(weights, "symmetric", &symmetric, error));
    *scheme = (lt_scheme){.dtype = is_float     ? LT_E4M3_CODE
                                   : has_4_bits ? LT_INT4
                                                : LT_INT8,
                          .scale_dtype = LT_BF16,
                          .has_zero_points = !symmetric};
    return read_strategy(weights, scheme, error);
}

/* A group without weights calibrates activations alone. */
static latens_status read_group(const json_object *settings, const json_object *group, targets *all,
                                latens_error *error) {
    const json_object *with_format = lt_json_get(group, "format") ? group : settings;
    json_object *list = NULL;
    target next;
    if (!lt_json_get(group, "weights") && lt_json_get(group, "input_activations"))
        return LATENS_OK;
    LT_TRY(lt_json_require(group, "weights", error));
    LT_TRY(lt_expect_setting(with_format, "format",
                             "pack-quantized|int-quantized|float-quantized|naive-quantized|mxfp8-quantized|"
                             "mxfp4-pack-quantized|nvfp4-pack-quantized",
                             error));
    LT_TRY(lt_expect_setting(group, "output_activations", "null", error));
    LT_TRY(
        read_scheme(lt_json_get(group, "weights"), lt_json_get(with_format, "format"), &next.scheme, error));
    LT_TRY(lt_json_require(group, "targets", error));
    LT_TRY(lt_json_get_array(group, "targets", &list, error));
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        LT_TRY(lt_json_as_string(json_object_array_get_idx(list, i), "targets", &next.text, NULL, error));
        if (!LT_VEC_PUSH(all, next))
            return LT_FAIL_MEMORY(error);
    }
    return LATENS_OK;
}

static bool names_class(const target *t) {
    return strcmp(t->text, "Linear") == 0;
}

static int precedence(const target *t) {
    return names_class(t) ? 2 : strncmp(t->text, "re:", 3) == 0;
}

/* As in the package, the more specific target wins whatever the order of the groups. */
static int by_precedence(const void *left, const void *right) {
    const target *a = left, *b = right;
    return precedence(a) != precedence(b) ? precedence(a) - precedence(b) : strcmp(a->text, b->text);
}

static latens_status add_groups(const json_object *settings, targets *all, lt_stored_format *format,
                                latens_error *error) {
    json_object *groups = NULL;
    LT_TRY(lt_json_require(settings, "config_groups", error));
    LT_TRY(lt_json_get_object(settings, "config_groups", &groups, error));
    json_object_iter group;
    json_object_object_foreachC(groups, group) {
        LT_TRY(read_group(settings, group.val, all, error));
    }
    if (all->count)
        qsort(all->items, all->count, sizeof(target), by_precedence);
    for (size_t i = 0; i < all->count; i++) {
        const target *t = &all->items[i];
        LT_TRY(
            lt_stored_format_add(format, names_class(t) ? "re:" : t->text, LT_MODULE_NAME, t->scheme, error));
    }
    return LATENS_OK;
}

static latens_status check_cache_scheme(const json_object *scheme, latens_error *error) {
    LT_TRY(lt_expect_setting(scheme, "type", "float", error));
    LT_TRY(lt_expect_setting(scheme, "num_bits", "8", error));
    LT_TRY(lt_expect_setting(scheme, "symmetric", "true|null", error));
    return lt_expect_setting(scheme, "strategy", "tensor|null", error);
}

latens_status lt_read_compressed_tensors(const json_object *config, const json_object *settings,
                                         lt_stored_format *format, latens_error *error) {
    (void)config;
    const json_object *cache_scheme = lt_json_get(settings, "kv_cache_scheme");
    latens_status status = cache_scheme ? check_cache_scheme(cache_scheme, error) : LATENS_OK;
    if (status != LATENS_OK) {
        lt_error_prefix(error, "kv_cache_scheme");
        return status;
    }
    LT_TRY(lt_expect_setting(settings, "quantization_status", "compressed|frozen|null", error));
    LT_TRY(lt_expect_setting(settings, "transform_config", "null", error));
    if (!lt_json_is(lt_json_get(lt_json_get(settings, "sparsity_config"), "format"), "dense"))
        LT_TRY(lt_expect_setting(settings, "sparsity_config", "null", error));
    LT_TRY(lt_add_exclusions(settings, "ignore", LT_MODULE_NAME, format, error));
    targets all = {0};
    status = add_groups(settings, &all, format, error);
    free(all.items);
    return status;
}
