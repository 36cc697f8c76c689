#include "checkpoint/config.h"

#include "base/util.h"

#include <float.h>
#include <limits.h>
#include <string.h>

static bool is_nested_config(const char *key, const json_object *value) {
    const char *suffix = strrchr(key, '_');
    /* transformers keeps quantization_config as a plain dictionary, so vLLM replaces it whole. */
    return json_object_is_type(value, json_type_object) && suffix && strcmp(suffix, "_config") == 0 &&
           strcmp(key, "quantization_config") != 0;
}

static latens_status merge(json_object *config, json_object *overrides, latens_error *error) {
    json_object_object_foreach(overrides, key, value) {
        json_object *present = lt_json_get(config, key);
        if (is_nested_config(key, present) && is_nested_config(key, value)) {
            LT_TRY(merge(present, value, error));
        } else if (json_object_object_add(config, key, json_object_get(value)) != 0) {
            json_object_put(value);
            return LT_FAIL_MEMORY(error);
        }
    }
    return LATENS_OK;
}

static latens_status apply_overrides(json_object *config, const char *text, latens_error *error) {
    json_object *overrides;
    latens_status status = lt_json_parse(text, strlen(text), &overrides, error);
    if (status != LATENS_OK)
        lt_error_prefix(error, "--hf-overrides");
    else if (!json_object_is_type(overrides, json_type_object))
        status = LT_FAIL_JSON(error, overrides, "--hf-overrides", "a JSON object");
    else
        status = merge(config, overrides, error);
    json_object_put(overrides);
    return status;
}

latens_status lt_config_load(const char *folder, const char *overrides, json_object **config,
                             latens_error *error) {
    latens_status status = lt_json_load(folder, "config.json", config, error);
    if (status == LATENS_NOT_FOUND)
        return LT_FAIL(error, LATENS_NOT_FOUND,
                       "%s has no config.json: give the folder of a Hugging Face checkpoint", folder);
    if (status == LATENS_OK && overrides)
        status = apply_overrides(*config, overrides, error);
    if (status != LATENS_OK) {
        json_object_put(*config);
        *config = NULL;
    }
    return status;
}

static latens_status add_eos(const json_object *id, lt_generation_config *generation, latens_error *error) {
    int64_t token;
    LT_TRY(lt_json_as_int64(id, "eos_token_id", 0, INT32_MAX, &token, error));
    for (int i = 0; i < generation->eos_count; i++)
        if (generation->eos_tokens[i] == token)
            return LATENS_OK;
    if (generation->eos_count == LT_MAX_EOS_TOKENS)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "'eos_token_id' names more than %d tokens",
                       LT_MAX_EOS_TOKENS);
    generation->eos_tokens[generation->eos_count++] = (int32_t)token;
    return LATENS_OK;
}

static latens_status read_eos(const json_object *object, lt_generation_config *generation,
                              latens_error *error) {
    const json_object *ids = lt_json_get(object, "eos_token_id");
    if (!json_object_is_type(ids, json_type_array))
        return ids ? add_eos(ids, generation, error) : LATENS_OK;
    for (size_t i = 0; i < json_object_array_length(ids); i++)
        LT_TRY(add_eos(json_object_array_get_idx(ids, i), generation, error));
    return LATENS_OK;
}

/* Like vLLM, this takes no notice of do_sample. */
static latens_status read_generation(const json_object *file, lt_generation_config *generation,
                                     latens_error *error) {
    LT_TRY(lt_json_get_float(file, "temperature", 0, FLT_MAX, &generation->temperature, error));
    LT_TRY(lt_json_get_float(file, "top_p", 0, 1, &generation->top_p, error));
    LT_TRY(lt_json_get_int(file, "top_k", -1, INT_MAX, &generation->top_k, error));
    generation->top_k = LT_MAX(generation->top_k, 0);
    LT_TRY(lt_json_get_float(file, "min_p", 0, 1, &generation->min_p, error));
    LT_TRY(lt_json_get_float(file, "repetition_penalty", FLT_MIN, FLT_MAX, &generation->repetition_penalty,
                             error));
    return read_eos(file, generation, error);
}

latens_status lt_generation_config_load(const char *folder, const json_object *config,
                                        lt_generation_config *generation, latens_error *error) {
    *generation = (lt_generation_config){.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    const char *name = "generation_config.json";
    json_object *file;
    LT_TRY(lt_json_load_optional(folder, name, &file, error));
    latens_status status = read_generation(file, generation, error);
    json_object_put(file);

    const json_object *fallbacks[] = {config, lt_json_get(config, "text_config")};
    for (size_t i = 0; i < LT_COUNT(fallbacks) && status == LATENS_OK && !generation->eos_count; i++) {
        name = "config.json";
        status = read_eos(fallbacks[i], generation, error);
    }
    if (status != LATENS_OK)
        lt_error_prefix(error, "%s/%s", folder, name);
    return status;
}
