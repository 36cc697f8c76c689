#include "model/stored_format.h"

#include "kernels/tensor.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>

/* An entry of `ignore` or of a group's `targets`: a class of modules, a module's name, or "re:" and a regular
 * expression for the start of its name. */
typedef struct lt_packing_rule {
    char *text;
    pcre2_code *pattern;
    pcre2_match_data *match;
    bool ignores;
    lt_packing packing;
} rule;

/* `allowed` is as for lt_is_one_of, and has "null" if the field may be absent. */
static latens_status expect(const json_object *object, const char *key, const char *allowed,
                            latens_error *error) {
    json_object *value = lt_json_get(object, key);
    const char *text = value ? json_object_get_string(value) : "null";
    if (!text)
        return LT_FAIL_MEMORY(error);
    if (lt_is_one_of(text, allowed))
        return LATENS_OK;
    if (json_object_is_type(value, json_type_object) || json_object_is_type(value, json_type_array))
        return LT_FAIL(error, LATENS_UNSUPPORTED, "%s is not supported; use a checkpoint without it", key);
    return LT_FAIL(error, LATENS_UNSUPPORTED, "%s '%.80s' is not supported, only '%s'", key, text, allowed);
}

/* For the features that are written as an empty object when they are off. */
static latens_status expect_empty(const json_object *object, const char *key, latens_error *error) {
    const json_object *value = lt_json_get(object, key);
    bool empty = json_object_is_type(value, json_type_object) && !json_object_object_length(value);
    return empty ? LATENS_OK : expect(object, key, "null", error);
}

static latens_status read_fp8(const json_object *config, lt_stored_format *format, latens_error *error) {
    json_object *block = NULL;
    LT_TRY(expect(config, "fmt", "e4m3|null", error));
    LT_TRY(expect(config, "activation_scheme", "dynamic|null", error));
    LT_TRY(lt_json_get_array(config, "weight_block_size", &block, error));
    format->fp8 = block && json_object_array_length(block) == 2;
    for (size_t i = 0; i < 2 && format->fp8; i++)
        format->fp8 = json_object_get_int(json_object_array_get_idx(block, i)) == LT_BLOCK;
    return format->fp8
               ? LATENS_OK
               : LT_FAIL(error, LATENS_UNSUPPORTED, "only a weight_block_size of [128, 128] is supported");
}

static latens_status compile(rule *r, const char *expression, latens_error *error) {
    int code;
    PCRE2_SIZE offset;
    r->pattern =
        pcre2_compile((PCRE2_SPTR)expression, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &code, &offset, NULL);
    if (!r->pattern)
        return LT_FAIL(error, LATENS_INVALID, "'%.200s' is not a regular expression", expression);
    pcre2_jit_compile(r->pattern, PCRE2_JIT_COMPLETE); /* only for speed */
    r->match = pcre2_match_data_create(1, NULL);
    return r->match ? LATENS_OK : LT_FAIL_MEMORY(error);
}

static latens_status add_rules(const json_object *object, const char *key, rule blank,
                               lt_stored_format *format, latens_error *error) {
    json_object *list = NULL;
    LT_TRY(lt_json_get_array(object, key, &list, error));
    for (size_t i = 0; list && i < json_object_array_length(list); i++) {
        const char *text;
        LT_TRY(lt_json_as_string(json_object_array_get_idx(list, i), key, &text, NULL, error));
        if (!LT_VEC_PUSH(&format->rules, blank))
            return LT_FAIL_MEMORY(error);
        rule *added = &format->rules.items[format->rules.count - 1];
        added->text = strdup(text);
        if (!added->text)
            return LT_FAIL_MEMORY(error);
        if (strncmp(text, "re:", 3) == 0)
            LT_TRY(compile(added, text + 3, error));
    }
    return LATENS_OK;
}

static latens_status read_packing(const json_object *weights, bool mxfp4, lt_packing *packing,
                                  latens_error *error) {
    LT_TRY(expect(weights, "num_bits", "4", error));
    LT_TRY(expect(weights, "type", mxfp4 ? "float" : "int|null", error));
    LT_TRY(expect(weights, "symmetric", "true|null", error));
    LT_TRY(expect(weights, "dynamic", "false|null", error));
    LT_TRY(expect(weights, "actorder", "weight|static|false|null", error)); /* these leave columns in order */
    LT_TRY(expect(weights, "strategy", mxfp4 ? "group" : "group|channel", error));
    *packing = (lt_packing){mxfp4 ? LT_E2M1 : LT_INT4};
    if (lt_json_is(lt_json_get(weights, "strategy"), "channel"))
        return LATENS_OK;
    LT_TRY(lt_json_require(weights, "group_size", error));
    LT_TRY(lt_json_get_int(weights, "group_size", 1, INT32_MAX, &packing->group, error));
    if (mxfp4 ? packing->group != LT_MIN_GROUP : packing->group % LT_MIN_GROUP)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "group_size %d is not supported, only %s%d", packing->group,
                       mxfp4 ? "" : "multiples of ", LT_MIN_GROUP);
    return LATENS_OK;
}

static latens_status read_group(const json_object *config, const json_object *group, lt_stored_format *format,
                                latens_error *error) {
    const json_object *with_format = lt_json_get(group, "format") ? group : config;
    LT_TRY(expect(with_format, "format", "pack-quantized|mxfp4-pack-quantized", error));
    LT_TRY(expect(group, "input_activations", "null", error));
    LT_TRY(expect(group, "output_activations", "null", error));
    LT_TRY(lt_json_require(group, "weights", error));
    LT_TRY(lt_json_require(group, "targets", error));
    bool mxfp4 = lt_json_is(lt_json_get(with_format, "format"), "mxfp4-pack-quantized");
    rule target = {0};
    LT_TRY(read_packing(lt_json_get(group, "weights"), mxfp4, &target.packing, error));
    return add_rules(group, "targets", target, format, error);
}

static bool names_class(const rule *r) {
    return strcmp(r->text, "Linear") == 0;
}

static int precedence(const rule *r) {
    return r->ignores ? 0 : names_class(r) ? 3 : r->pattern ? 2 : 1;
}

/* As in the package, the more specific target wins whatever the order of the groups. */
static int by_precedence(const void *left, const void *right) {
    const rule *a = left, *b = right;
    return precedence(a) != precedence(b) ? precedence(a) - precedence(b) : strcmp(a->text, b->text);
}

static latens_status read_compressed(const json_object *config, lt_stored_format *format,
                                     latens_error *error) {
    json_object *groups = NULL;
    LT_TRY(expect(config, "quantization_status", "compressed|frozen|null", error));
    LT_TRY(expect(config, "kv_cache_scheme", "null", error));
    LT_TRY(expect_empty(config, "transform_config", error));
    if (!lt_json_is(lt_json_get(lt_json_get(config, "sparsity_config"), "format"), "dense"))
        LT_TRY(expect_empty(config, "sparsity_config", error));
    LT_TRY(add_rules(config, "ignore", (rule){.ignores = true}, format, error));
    LT_TRY(lt_json_require(config, "config_groups", error));
    LT_TRY(lt_json_get_object(config, "config_groups", &groups, error));
    json_object_iter group;
    json_object_object_foreachC(groups, group) {
        LT_TRY(read_group(config, group.val, format, error));
    }
    if (format->rules.count)
        qsort(format->rules.items, format->rules.count, sizeof(rule), by_precedence);
    return LATENS_OK;
}

static latens_status read_method(const json_object *config, lt_stored_format *format, latens_error *error) {
    LT_TRY(expect(config, "quant_method", "fp8|compressed-tensors", error));
    return lt_json_is(lt_json_get(config, "quant_method"), "fp8") ? read_fp8(config, format, error)
                                                                  : read_compressed(config, format, error);
}

latens_status lt_stored_format_read(const json_object *config, lt_stored_format *format,
                                    latens_error *error) {
    static const char key[] = "quantization_config";
    const json_object *field =
        lt_json_get(lt_json_get(config, key) ? config : lt_json_get(config, "text_config"), key);
    latens_error cause;
    latens_status status = field ? read_method(field, format, &cause) : LATENS_OK;
    return status == LATENS_OK
               ? status
               : LT_FAIL_PARAM(error, status, key, "config.json: %s: %.400s", key, cause.message);
}

void lt_stored_format_free(lt_stored_format *format) {
    for (size_t i = 0; i < format->rules.count; i++) {
        free(format->rules.items[i].text);
        pcre2_match_data_free(format->rules.items[i].match);
        pcre2_code_free(format->rules.items[i].pattern);
    }
    free(format->rules.items);
    *format = (lt_stored_format){0};
}

/* A model that wraps a language model puts a prefix before the modules' names, which a list may lack or have.
 */
static bool same_module(const char *a, size_t a_length, const char *b, size_t b_length) {
    if (a_length < b_length)
        return same_module(b, b_length, a, a_length);
    size_t prefix = a_length - b_length;
    return (!prefix || a[prefix - 1] == '.') && memcmp(a + prefix, b, b_length) == 0;
}

static bool matches(const rule *r, const char *module, size_t length) {
    if (r->pattern)
        return pcre2_match(r->pattern, (PCRE2_SPTR)module, length, 0, 0, r->match, NULL) >= 0;
    return names_class(r) || same_module(module, length, r->text, strlen(r->text));
}

const lt_packing *lt_stored_format_packing(const lt_stored_format *format, const char *tensor) {
    const char *dot = strrchr(tensor, '.');
    if (!dot || strcmp(dot, ".weight") != 0)
        return NULL;
    for (size_t i = 0; i < format->rules.count; i++) {
        const rule *r = &format->rules.items[i];
        if (matches(r, tensor, (size_t)(dot - tensor)))
            return r->ignores ? NULL : &r->packing;
    }
    return NULL;
}
