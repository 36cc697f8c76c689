/* The engine's copy of a request. */
#include "engine/beam_search.h"

#include <openssl/sha.h>
#include <stdlib.h>

/* The scheduler and the prefix tree copy and compare salts, so a longer one is replaced by its digest. */
enum { MAX_SALT_BYTES = 4096 };

/* Below this, dividing by the temperature only risks overflow: the sample is greedy. */
static const float least_temperature = 1e-5f;

static void *copy_array(lt_arena *arena, const void *items, size_t count, size_t item_bytes) {
    void *copy = lt_arena_alloc(arena, count + 1, item_bytes);
    return copy && count ? memcpy(copy, items, count * item_bytes) : copy;
}

static void describe_sampling(const lt_generation_config *generation, const latens_request *params,
                              lt_sampling *sampling) {
    sampling->temperature = params->temperature < least_temperature ? 0 : params->temperature;
    sampling->top_p = params->top_p;
    sampling->min_p = params->min_p;
    sampling->top_k = LT_MAX(params->top_k, 0);
    sampling->presence_penalty = params->presence_penalty;
    sampling->frequency_penalty = params->frequency_penalty;
    sampling->repetition_penalty = params->repetition_penalty;
    for (size_t i = 0; i < params->logit_bias_count; i++)
        sampling->biases[sampling->bias_count++] = params->logit_bias[i];
    for (size_t i = 0; i < params->logprob_token_count; i++)
        sampling->reported[sampling->reported_count++] = params->logprob_token_ids[i];
    if (!params->min_tokens)
        return;
    sampling->barred_until = (int32_t)params->prompt_count + params->min_tokens;
    for (size_t i = 0; i < params->stop_token_count; i++)
        sampling->barred[sampling->barred_count++] = params->stop_token_ids[i];
    for (int i = 0; i < generation->eos_count && !params->ignore_eos; i++)
        sampling->barred[sampling->barred_count++] = generation->eos_tokens[i];
}

static bool copy_salt(lt_arena *arena, latens_request *params) {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    const void *salt = params->cache_salt;
    size_t length = salt ? params->cache_salt_length : 0;
    if (length > MAX_SALT_BYTES) {
        if (!SHA256(salt, length, digest))
            return false;
        salt = digest;
        length = sizeof digest;
    }
    params->cache_salt = copy_array(arena, salt, length, 1);
    params->cache_salt_length = length;
    return params->cache_salt != NULL;
}

/* Points `params` at copies of the arrays that are read after submission. */
static bool copy_arrays(lt_arena *arena, latens_request *params) {
    const char **stop = copy_array(arena, params->stop, params->stop_count, sizeof *stop);
    for (size_t i = 0; stop && i < params->stop_count; i++) {
        stop[i] = lt_arena_strndup(arena, stop[i], strlen(stop[i]));
        if (!stop[i])
            return false;
    }
    params->stop = stop;
    params->prompt = copy_array(arena, params->prompt, params->prompt_count, sizeof(int32_t));
    params->stop_token_ids =
        copy_array(arena, params->stop_token_ids, params->stop_token_count, sizeof(int32_t));
    return stop && params->prompt && params->stop_token_ids && copy_salt(arena, params);
}

latens_status lt_request_input_create(const lt_request_rules *rules, const latens_request *params,
                                      lt_request_input **input, latens_error *error) {
    lt_request_input *made = calloc(1, sizeof *made);
    if (!made)
        return LT_FAIL_MEMORY(error);
    made->holders = 1;
    made->rules = rules;
    made->settings = *params;
    describe_sampling(&rules->generation, params, &made->sampling);
    if (params->logprob_token_count) /* those tokens stand in place of the likeliest */
        made->settings.logprobs = 0;
    made->beams = params->use_beam_search ? lt_beam_search_create(made) : NULL;
    latens_status status =
        (made->beams || !params->use_beam_search) && copy_arrays(&made->arena, &made->settings)
            ? lt_token_filter_create(params, rules->tokenizer, rules->vocab, &made->arena, &made->filter,
                                     error)
            : LT_FAIL_MEMORY(error);
    if (status == LATENS_OK)
        *input = made;
    else
        lt_request_input_release(made);
    return status;
}

void lt_request_input_release(lt_request_input *input) {
    if (--input->holders)
        return;
    lt_beam_search_destroy(input->beams);
    lt_arena_free(&input->arena);
    free(input);
}
