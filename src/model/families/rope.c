/* Rotary frequencies. They are worked out in fp32 and in the order of transformers, because at long contexts
 * their last bit shows in the angle. */
#include "model/families/family.h"

static latens_status read_required(const json_object *parameters, const char *key, double *value,
                                   latens_error *error) {
    LT_TRY(lt_json_require(parameters, key, error));
    return lt_json_get_double(parameters, key, 1e-6, 1e12, value, error);
}

/* Llama 3 slows long waves by `factor`, keeps short ones, and blends those between. */
static latens_status scale_llama3(const json_object *parameters, double original, lt_rope_spec *rope,
                                  latens_error *error) {
    double factor = 1, low = 1, high = 1;
    LT_TRY(read_required(parameters, "factor", &factor, error));
    LT_TRY(read_required(parameters, "low_freq_factor", &low, error));
    LT_TRY(read_required(parameters, "high_freq_factor", &high, error));
    for (int i = 0; i < rope->dim / 2; i++) {
        float frequency = rope->frequencies[i], turns = (float)original / ((float)(2 * M_PI) / frequency);
        float kept = turns >= high ? 1 : turns <= low ? 0 : (turns - (float)low) / (float)(high - low);
        rope->frequencies[i] = (1 - kept) * frequency / (float)factor + kept * frequency;
    }
    return LATENS_OK;
}

static double yarn_gain(double factor, double strength) {
    return factor > 1 ? 1 + 0.1 * strength * log(factor) : 1;
}

/* YaRN slows long waves too, over a ramp of dimensions, and sharpens attention. */
static latens_status scale_yarn(const json_object *parameters, double theta, double original,
                                lt_model_spec *spec, latens_error *error) {
    lt_rope_spec *rope = &spec->rope;
    double factor = spec->max_length / original, fast = 32, slow = 1, mscale = 0, all_dims = 0;
    bool truncate = true;
    LT_TRY(lt_json_get_double(parameters, "factor", 1e-6, 1e6, &factor, error));
    LT_TRY(lt_json_get_double(parameters, "beta_fast", 1e-6, 1e6, &fast, error));
    LT_TRY(lt_json_get_double(parameters, "beta_slow", 1e-6, 1e6, &slow, error));
    LT_TRY(lt_json_get_double(parameters, "mscale", 0, 1e6, &mscale, error));
    LT_TRY(lt_json_get_double(parameters, "mscale_all_dim", 0, 1e6, &all_dims, error));
    LT_TRY(lt_json_get_bool(parameters, "truncate", &truncate, error));
    rope->scale = (float)(mscale > 0 && all_dims > 0 ? yarn_gain(factor, mscale) / yarn_gain(factor, all_dims)
                                                     : yarn_gain(factor, 1));
    LT_TRY(lt_json_get_float(parameters, "attention_factor", 1e-6, 1e6, &rope->scale, error));
    rope->latent_boost = (float)pow(yarn_gain(factor, all_dims), 2);
    spec->max_length = (int)fmin(fmax(spec->max_length, original * factor), 1 << 30);

    double low = rope->dim * log(original / (fast * 2 * M_PI)) / (2 * log(theta));
    double high = rope->dim * log(original / (slow * 2 * M_PI)) / (2 * log(theta));
    low = fmax(truncate ? floor(low) : low, 0);
    high = fmin(truncate ? ceil(high) : high, rope->dim - 1);
    for (int i = 0; i < rope->dim / 2; i++) {
        float period = powf((float)theta, (float)(2 * i) / (float)rope->dim);
        float kept =
            1 - fminf(fmaxf(((float)i - (float)low) / (float)(high == low ? 0.001 : high - low), 0), 1);
        rope->frequencies[i] = 1 / ((float)factor * period) * (1 - kept) + 1 / period * kept;
    }
    return LATENS_OK;
}

/* LongRoPE has a factor for each frequency. It changes to other factors beyond the original length, which
 * would make every cached row wrong. So the length ends there, unless the two lists are equal. */
static latens_status scale_longrope(const json_object *parameters, double theta, double original,
                                    lt_model_spec *spec, latens_error *error) {
    lt_rope_spec *rope = &spec->rope;
    json_object *factors = NULL, *long_factors = NULL;
    double stretch = spec->max_length / original;
    LT_TRY(lt_json_get_array(parameters, "short_factor", &factors, error));
    LT_TRY(lt_json_get_array(parameters, "long_factor", &long_factors, error));
    LT_TRY(lt_json_get_double(parameters, "factor", 1e-6, 1e6, &stretch, error));
    rope->scale = stretch > 1 ? (float)sqrt(1 + log(stretch) / log(fmax(original, 2))) : 1;
    LT_TRY(lt_json_get_float(parameters, "attention_factor", 1e-6, 1e6, &rope->scale, error));
    if (!factors || json_object_array_length(factors) != (size_t)rope->dim / 2)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "short_factor", "'short_factor' must have %d entries",
                             rope->dim / 2);
    for (int i = 0; i < rope->dim / 2; i++) {
        double factor = 1;
        LT_TRY(lt_json_as_double(json_object_array_get_idx(factors, (size_t)i), "short_factor", 1e-6, 1e12,
                                 &factor, error));
        rope->frequencies[i] = 1 / ((float)factor * powf((float)theta, (float)(2 * i) / (float)rope->dim));
    }
    if (!json_object_equal(factors, long_factors))
        spec->max_length = (int)fmin(spec->max_length, fmax(original, 2));
    return LATENS_OK;
}

static latens_status scale_linear(const json_object *parameters, lt_rope_spec *rope, latens_error *error) {
    double factor = 1;
    LT_TRY(read_required(parameters, "factor", &factor, error));
    for (int i = 0; i < rope->dim / 2; i++)
        rope->frequencies[i] /= (float)factor;
    return LATENS_OK;
}

latens_status lt_read_rope(const json_object *config, int dim, bool interleaved, lt_model_spec *spec,
                           latens_error *error) {
    json_object *parameters = NULL;
    const char *type = "default";
    bool may_be_partial = spec->rope.default_share > 0;
    double theta = 10000, partial = may_be_partial ? spec->rope.default_share : 1,
           original = spec->max_length;
    LT_TRY(lt_json_get_object(config, "rope_parameters", &parameters, error));
    LT_TRY(lt_json_get_object(config, "rope_scaling", &parameters, error));
    LT_TRY(lt_json_get_string(parameters, "type", &type, NULL, error));
    LT_TRY(lt_json_get_string(parameters, "rope_type", &type, NULL, error));
    const json_object *weakest_first[] = {config, lt_json_get(config, "rope_parameters"), parameters};
    for (size_t i = 0; i < LT_COUNT(weakest_first); i++) {
        LT_TRY(lt_json_get_double(weakest_first[i], "rope_theta", 1.001, 1e15, &theta, error));
        LT_TRY(lt_json_get_double(weakest_first[i], "partial_rotary_factor", 0, 1, &partial, error));
        LT_TRY(lt_json_get_double(weakest_first[i], "original_max_position_embeddings", 1, 1e9, &original,
                                  error));
    }
    dim = (int)(dim * partial);
    if ((partial != 1 && !may_be_partial) || dim % 2)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "partial_rotary_factor",
                             "a partial_rotary_factor or an odd rotary width is not supported");

    spec->rope = (lt_rope_spec){.dim = dim, .interleaved = interleaved, .scale = 1, .latent_boost = 1};
    for (int i = 0; i < dim / 2; i++)
        spec->rope.frequencies[i] = 1 / powf((float)theta, (float)(2 * i) / (float)dim);
    if (strcmp(type, "default") == 0)
        return LATENS_OK;
    if (strcmp(type, "linear") == 0)
        return scale_linear(parameters, &spec->rope, error);
    if (strcmp(type, "llama3") == 0)
        return scale_llama3(parameters, original, &spec->rope, error);
    if (strcmp(type, "longrope") == 0)
        return scale_longrope(parameters, theta, original, spec, error);
    if (strcmp(type, "yarn") == 0)
        return scale_yarn(parameters, theta, original, spec, error);
    return LT_FAIL_PARAM(
        error, LATENS_UNSUPPORTED, "rope_type",
        "rope_type '%.80s' is not supported; these are: default, linear, llama3, longrope, yarn", type);
}
