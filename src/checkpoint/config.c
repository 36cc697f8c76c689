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

/* Where a config can say one thing in two ways, the file's way must not win over an override's. */
static void drop_outranking_keys(json_object *config, const json_object *overrides) {
    static const struct {
        const char *key, *outranked_by;
    } pairs[] = {
        {"index_topk_pattern", "indexer_types"},          {"index_topk_freq", "indexer_types"},
        {"index_topk_freq", "index_topk_pattern"},        {"index_skip_topk_offset", "indexer_types"},
        {"index_skip_topk_offset", "index_topk_pattern"}, {"rope_parameters", "rope_scaling"}};
    for (size_t i = 0; i < LT_COUNT(pairs); i++)
        if (lt_json_get(overrides, pairs[i].key))
            json_object_object_del(config, pairs[i].outranked_by);
}

static latens_status merge(json_object *config, json_object *overrides, latens_error *error) {
    drop_outranking_keys(config, overrides);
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

/* ModelOpt may declare its format in a file of its own. One that only calibrates the cache changes nothing.
 */
static latens_status adopt_modelopt_file(const char *folder, json_object *config, latens_error *error) {
    static const char key[] = "quantization_config";
    if (lt_json_get(config, key) || lt_json_get(lt_json_get(config, "text_config"), key))
        return LATENS_OK;
    json_object *file;
    LT_TRY(lt_json_load_optional(folder, LT_MODELOPT_FILE, &file, error));
    bool declares =
        lt_json_get(lt_json_get(file, "quantization"), "quant_algo") || lt_json_get(file, "quant_algo");
    if (declares && json_object_object_add(config, key, file) == 0)
        return LATENS_OK;
    json_object_put(file);
    return declares ? LT_FAIL_MEMORY(error) : LATENS_OK;
}

latens_status lt_config_load(const char *folder, const char *overrides, json_object **config,
                             latens_error *error) {
    latens_status status = lt_json_load(folder, "config.json", config, error);
    if (status == LATENS_NOT_FOUND)
        return LT_FAIL(error, LATENS_NOT_FOUND,
                       "%s has no config.json: give the folder of a Hugging Face checkpoint", folder);
    if (status == LATENS_OK)
        status = adopt_modelopt_file(folder, *config, error);
    if (status == LATENS_OK && overrides)
        status = apply_overrides(*config, overrides, error);
    if (status != LATENS_OK) {
        json_object_put(*config);
        *config = NULL;
    }
    return status;
}

/* Keys that others than a model's reader use, or that vLLM's users set and that change no answer. */
static const char OTHER_KEYS[] =
    "dtype|torch_dtype|quantization_config|compression_config|bos_token_id|eos_token_id|"
    "pad_token_id|use_cache|use_index_cache|vision_config";

/* A reader that looks at a key finds fault with a list of lists, whatever it expects there. */
static bool is_read(json_object *config, json_object *parent, const char *key, lt_config_reader *reads) {
    json_object *value = json_object_get(lt_json_get(parent, key)), *nonsense = json_tokener_parse("[[]]");
    json_object_object_add(parent, key, nonsense); /* replacing a value cannot fail */
    bool noticed = !nonsense || !reads(config);
    json_object_object_add(parent, key, value);
    return noticed;
}

/* `parent` is the object of `config` that `given` went into, and `original` what the file has there. */
static latens_status check_keys(json_object *config, json_object *parent, const json_object *original,
                                json_object *given, lt_config_reader *reads, latens_error *error) {
    json_object_object_foreach(given, key, value) {
        if (lt_is_one_of(key, OTHER_KEYS))
            continue;
        if (!json_object_object_get_ex(original, key, NULL) && !is_read(config, parent, key, reads))
            return LT_FAIL_PARAM(error, LATENS_INVALID, "hf-overrides",
                                 "--hf-overrides: config.json has no '%.100s'%s, and this model does not use "
                                 "one; correct its spelling or its place, or leave it out",
                                 key, parent == config ? "" : " there");
        if (json_object_is_type(value, json_type_object))
            LT_TRY(check_keys(config, lt_json_get(parent, key), lt_json_get(original, key), value, reads,
                              error));
    }
    return LATENS_OK;
}

latens_status lt_config_check_overrides(const char *folder, const char *overrides, json_object *config,
                                        lt_config_reader *reads, latens_error *error) {
    if (!overrides || !reads(config)) /* the reader has an error of its own to give */
        return LATENS_OK;
    json_object *original = NULL, *given = NULL;
    latens_status status = lt_config_load(folder, NULL, &original, error);
    if (status == LATENS_OK)
        status = lt_json_parse(overrides, strlen(overrides), &given, error);
    if (status == LATENS_OK)
        status = check_keys(config, config, original, given, reads, error);
    json_object_put(original);
    json_object_put(given);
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
static latens_status read_sampling(const json_object *file, lt_generation_config *generation,
                                   latens_error *error) {
    LT_TRY(lt_json_get_float(file, "temperature", 0, FLT_MAX, &generation->temperature, error));
    LT_TRY(lt_json_get_float(file, "top_p", 0, 1, &generation->top_p, error));
    generation->top_p = LT_MAX(generation->top_p, FLT_MIN); /* in transformers 0 keeps the likeliest token */
    LT_TRY(lt_json_get_int(file, "top_k", -1, INT_MAX, &generation->top_k, error));
    generation->top_k = LT_MAX(generation->top_k, 0);
    LT_TRY(lt_json_get_float(file, "min_p", 0, 1, &generation->min_p, error));
    LT_TRY(lt_json_get_float(file, "repetition_penalty", 1e-6f, 1e6, &generation->repetition_penalty, error));
    LT_TRY(lt_json_get_float(file, "presence_penalty", -2, 2, &generation->presence_penalty, error));
    return lt_json_get_float(file, "frequency_penalty", -2, 2, &generation->frequency_penalty, error);
}

static void reset_sampling(lt_generation_config *generation) {
    generation->temperature = generation->top_p = generation->repetition_penalty = 1;
    generation->min_p = generation->presence_penalty = generation->frequency_penalty = 0;
    generation->top_k = 0;
}

latens_status lt_generation_config_load(const char *folder, const json_object *config,
                                        lt_generation_config *generation, latens_error *error) {
    *generation = (lt_generation_config){.max_new_tokens = INT_MAX};
    reset_sampling(generation);
    const char *name = "generation_config.json";
    json_object *file;
    LT_TRY(lt_json_load_optional(folder, name, &file, error));
    latens_status status = read_sampling(file, generation, error);
    if (status == LATENS_OK)
        status = read_eos(file, generation, error);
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

static latens_status read_own_settings(const json_object *settings, lt_generation_config *generation,
                                       latens_error *error) {
    LT_TRY(read_sampling(settings, generation, error));
    return lt_json_get_int(settings, "max_new_tokens", 1, INT_MAX, &generation->max_new_tokens, error);
}

static latens_status read_generation_overrides(const json_object *overrides, lt_generation_config *generation,
                                               latens_error *error) {
    static const char known[] =
        "temperature|top_p|top_k|min_p|repetition_penalty|presence_penalty|frequency_penalty|max_new_tokens";
    json_object_iter field;
    json_object_object_foreachC(overrides, field) {
        if (!lt_is_one_of(field.key, known))
            return LT_FAIL(error, LATENS_UNSUPPORTED, "'%.80s' is not one of %s", field.key, known);
    }
    return read_own_settings(overrides, generation, error);
}

latens_status lt_generation_config_override(const char *source, const char *overrides,
                                            lt_generation_config *generation, latens_error *error) {
    json_object *file = NULL, *given = NULL;
    latens_status status = LATENS_OK;
    const char *flag = "--generation-config";
    if (source && strcmp(source, "auto") != 0)
        reset_sampling(generation);
    if (source && !lt_is_one_of(source, "auto|vllm"))
        status = lt_json_load(source, "generation_config.json", &file, error);
    if (status == LATENS_OK && file)
        status = read_own_settings(file, generation, error);
    if (status == LATENS_OK && overrides) {
        flag = "--override-generation-config";
        status = lt_json_parse(overrides, strlen(overrides), &given, error);
    }
    if (status == LATENS_OK && given)
        status = read_generation_overrides(given, generation, error);
    json_object_put(file);
    json_object_put(given);
    if (status != LATENS_OK)
        lt_error_prefix(error, "%s", flag);
    return status;
}
