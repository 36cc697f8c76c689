#include "engine/fingerprint.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

/* The key that follows from `key` and a text with its NUL. */
static lt_key then_text(lt_key key, const char *text) {
    return lt_key_after(&key, text, strlen(text) + 1);
}

static int by_text(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static bool mix_json(lt_key *key, json_object *value);

/* However a config was saved, it has one key: fields are sorted, and null ones left out. */
static bool mix_object(lt_key *key, json_object *object) {
    const char **names = calloc((size_t)json_object_object_length(object) + 1, sizeof *names);
    if (!names)
        return false;
    size_t count = 0;
    json_object_iter field;
    json_object_object_foreachC(object, field) {
        if (field.val && !lt_is_one_of(field.key, "transformers_version|_name_or_path"))
            names[count++] = field.key;
    }
    qsort(names, count, sizeof *names, by_text);
    bool ok = true;
    for (size_t i = 0; i < count && ok; i++) {
        *key = then_text(*key, names[i]);
        ok = mix_json(key, lt_json_get(object, names[i]));
    }
    free(names);
    return ok;
}

static bool mix_json(lt_key *key, json_object *value) {
    json_type type = json_object_get_type(value);
    bool ok = true;
    if (type == json_type_int || type == json_type_double) {
        double number = json_object_get_double(value);
        *key = lt_key_after(key, &number, sizeof number);
        return true;
    }
    if (type == json_type_object)
        ok = mix_object(key, value);
    for (size_t i = 0; type == json_type_array && i < json_object_array_length(value) && ok; i++)
        ok = mix_json(key, json_object_array_get_idx(value, i));
    bool is_container = type == json_type_object || type == json_type_array;
    *key = then_text(*key, is_container || !value ? json_type_to_name(type) : json_object_get_string(value));
    return ok;
}

/* A tensor that only repeats a packed matrix's shape is no part of the keys. */
static bool find_hashed(const lt_weights *weights, size_t index, lt_stored_tensor *tensor) {
    const char *name = lt_weights_name(weights, index), *dot = strrchr(name, '.');
    return !(dot && strcmp(dot, ".weight_shape") == 0) && lt_weights_find_any(weights, name, tensor);
}

/* The XOR over this rank's tensors of a key made from the name and the XXH3-128 of the bytes. */
static lt_key sum_tensors(const lt_weights *weights, lt_layout layout, const latens_observer *observer) {
    lt_key sum = {0};
    size_t count = lt_weights_count(weights), ranks = (size_t)lt_job_ranks(layout);
    uint64_t done = 0, total = 0;
    lt_stored_tensor tensor;
    for (size_t i = (size_t)lt_job_rank(layout); i < count; i += ranks)
        if (find_hashed(weights, i, &tensor))
            total += tensor.bytes;
    for (size_t i = (size_t)lt_job_rank(layout); i < count; i += ranks) {
        if (!find_hashed(weights, i, &tensor))
            continue;
        lt_progress(observer, "Fingerprinting weights", done, total);
        done += tensor.bytes;
        XXH128_canonical_t hash;
        XXH128_canonicalFromHash(&hash, XXH3_128bits(tensor.data, tensor.bytes));
        lt_weights_evict(weights, &tensor);
        lt_key named = then_text((lt_key){0}, tensor.name), own = lt_key_after(&named, &hash, sizeof hash);
        for (size_t j = 0; j < sizeof sum.bytes; j++)
            sum.bytes[j] ^= own.bytes[j];
    }
    lt_progress(observer, "Fingerprinting weights", total, total);
    return sum;
}

static latens_status mix_weights(lt_key *key, const lt_weights *weights, lt_layout layout,
                                 const latens_options *options, lt_world *world, latens_error *error) {
    if (!weights) { /* dummy weights depend on how they are divided */
        char text[80];
        snprintf(text, sizeof text, "dummy %" PRIu64 " %d %d", options->seed, layout.tensor,
                 layout.whole_experts);
        *key = then_text(*key, text);
        if (layout.engines > 1)
            *key = lt_key_after(key, &layout.engines, sizeof layout.engines);
        return LATENS_OK;
    }
    lt_key sum = sum_tensors(weights, layout, &options->observer);
    lt_key *sums = calloc((size_t)lt_job_ranks(layout), sizeof *sums);
    latens_status status = !sums   ? LT_FAIL_MEMORY(error)
                           : world ? lt_world_all_gather(world, &sum, sums, sizeof sum, error)
                                   : LATENS_OK;
    for (int rank = 0; status == LATENS_OK && rank < lt_job_ranks(layout); rank++)
        for (size_t j = 0; j < sizeof sum.bytes && rank != lt_job_rank(layout); j++)
            sum.bytes[j] ^= sums[rank].bytes[j];
    free(sums);
    *key = lt_key_after(key, &sum, sizeof sum);
    return status;
}

/* Names the format of a model's own rows. Under `fp8` it matters whether the checkpoint calibrates them all.
 */
static const char *format_name(const lt_model *model) {
    const lt_model *target = model->settings.drafts_for;
    if (model->spec.compressed.heads)
        return lt_is_narrow(model->registry.entries.items[model->attention[0].entry].format) ? "narrow"
                                                                                             : "auto";
    if (model->settings.cache_format != LT_ROWS_FP8)
        return model->settings.cache_format == LT_ROWS_PLAIN ? "auto" : "fp8_ds_mla";
    for (size_t i = target ? target->registry.entries.count : 0; i < model->registry.entries.count; i++)
        if (model->registry.entries.items[i].scale_span)
            return "fp8 with row scales";
    return "fp8";
}

static latens_status key_of_model(const lt_model *model, const lt_checkpoint_files *files, lt_layout layout,
                                  const latens_options *options, lt_world *world, lt_key *key,
                                  latens_error *error) {
    const lt_model_settings *settings = &model->settings;
    *key = then_text((lt_key){0}, "latens pool 1");
    if (!mix_json(key, files->config))
        return LT_FAIL_MEMORY(error);
    *key = then_text(*key, settings->dtype == LT_F32 ? "float32" : "bfloat16");
    *key = then_text(*key, lt_quantization_name(settings->quantization));
    *key = then_text(*key, format_name(model));
    if (model->spec.correction)
        *key = then_text(*key, model->spec.correction);
    return mix_weights(key, files->weights, layout, options, world, error);
}

/* Change this with any order of summation or rounding of a GPU's batch-invariant kernels. */
static const char GPU_ARITHMETIC[] = "2";

/* Batch-invariant values serve only an engine that would have computed the same bits. */
static lt_key with_arithmetic(lt_key key, const lt_engine_config *engine_config,
                              const latens_options *options) {
    const lt_device *device = engine_config->device;
    lt_layout layout = engine_config->layout;
    const int32_t sizes[] = {device->compute_capability,
                             lt_device_backend(device)->uses_host_memory ? 0 : device->processors,
                             layout.engines,
                             layout.tensor,
                             layout.context,
                             lt_layout_shard(layout).interleave,
                             layout.whole_experts};
    key = then_text(then_text(key, "batch-invariant"), latens_version());
    key = then_text(key, lt_device_kernels(device)->name);
    if (!lt_device_backend(device)->uses_host_memory)
        key = then_text(key, GPU_ARITHMETIC);
    key = then_text(key, options->attention_backend ? options->attention_backend : "auto");
    return lt_key_after(&key, sizes, sizeof sizes);
}

latens_status lt_fingerprint(const lt_engine_config *engine_config, const latens_options *options,
                             lt_world *world, lt_key *model, lt_key *caches, latens_error *error) {
    lt_layout layout = engine_config->layout;
    LT_TRY(key_of_model(engine_config->model, &engine_config->files, layout, options, world, model, error));
    if (options->batch_invariant)
        *model = with_arithmetic(*model, engine_config, options);
    lt_key drafter = {0};
    if (options->draft.model)
        LT_TRY(key_of_model(engine_config->drafter->models[0], &engine_config->draft_files, layout, options,
                            world, &drafter, error));
    else if (engine_config->drafter)
        drafter = then_text(drafter, format_name(engine_config->drafter->models[0]));

    const lt_registry *registry = lt_engine_config_registry(engine_config);
    for (size_t i = 0; i < registry->entries.count; i++) {
        char name[80];
        snprintf(name, sizeof name, "%s %d", registry->entries.items[i].name,
                 registry->entries.items[i].layer);
        caches[i] = then_text(i < engine_config->model->registry.entries.count ? (lt_key){0} : drafter, name);
    }
    return LATENS_OK;
}
