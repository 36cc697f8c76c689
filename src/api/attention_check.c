#include "api/attention_check.h"

#include "api/arguments.h"

#include <float.h>
#include <inttypes.h>

#define REFUSE(field, format, ...) \
    LT_FAIL_PARAM(error, LATENS_INVALID, field, "'%s' " format, field, ##__VA_ARGS__)

/* Within these, the kernels' buffers suffice and their counts fit in 32 bits. */
enum {
    MOST_TOKENS = 1 << 20,
    MOST_HEADS = 1024,
    MOST_HEAD_DIM = 2048,
    MOST_ROW_ELEMENTS = 1 << 15,
    MOST_INDICES = 1 << 20,
};

/* Kernels multiply by the ratio of the scale to the cap, and by its inverse. */
static const float LEAST_SOFT_CAP = 1e-9f, MOST_SOFT_CAP = 1e9f;

/* An array without elements may be NULL. */
static latens_status check_array(const char *field, const void *array, int64_t count, size_t alignment,
                                 latens_error *error) {
    if (count && !array)
        return REFUSE(field, "must not be NULL");
    if ((uintptr_t)array % alignment)
        return REFUSE(field, "must start at a multiple of %zu bytes", alignment);
    return LATENS_OK;
}

static latens_status read_dtype(latens_dtype given, lt_dtype *dtype, latens_error *error) {
    if (given != LATENS_FLOAT32 && given != LATENS_BFLOAT16)
        return REFUSE("dtype", "must be LATENS_FLOAT32 or LATENS_BFLOAT16, not %d", (int)given);
    *dtype = given == LATENS_FLOAT32 ? LT_F32 : LT_BF16;
    return LATENS_OK;
}

static latens_status read_stride(const char *field, int64_t *stride, int width, latens_error *error) {
    if (!*stride)
        *stride = width;
    return lt_check_between(field, *stride, width, INT32_MAX, error);
}

static latens_status read_rows(const char *field, const char *stride_field, lt_rows *rows, int tokens,
                               int width, latens_error *error) {
    LT_TRY(check_array(field, rows->data, (int64_t)tokens * width, lt_dtype_bytes(rows->dtype), error));
    return read_stride(stride_field, &rows->stride, width, error);
}

static latens_status check_scale(const char *field, float scale, latens_error *error) {
    if (!(scale > 0 && scale <= FLT_MAX))
        return REFUSE(field, "must be positive and finite, not %g", (double)scale);
    return LATENS_OK;
}

/* The cache. */

/* Fills the shape from the cache, except for the query heads. */
static latens_status read_shape(const latens_kv_cache *cache, lt_attention_shape *shape,
                                latens_error *error) {
    LT_TRY(lt_check_between("key_dim", cache->key_dim, 1, MOST_HEAD_DIM, error));
    LT_TRY(lt_check_between("value_dim", cache->value_dim, 1, cache->latent ? cache->key_dim : MOST_HEAD_DIM,
                            error));
    int most_heads = cache->latent ? 1 : MOST_ROW_ELEMENTS / (cache->key_dim + cache->value_dim);
    LT_TRY(lt_check_between("kv_heads", cache->kv_heads, 1, most_heads, error));
    *shape = (lt_attention_shape){0, cache->kv_heads, cache->key_dim, cache->value_dim,
                                  cache->latent ? 0 : cache->kv_heads * cache->key_dim};
    return LATENS_OK;
}

static latens_status read_format(const latens_kv_cache *cache, lt_paged_rows *rows, latens_error *error) {
    rows->dtype = LT_E4M3;
    switch (cache->format) {
    case LATENS_ROWS_FLOAT32:
    case LATENS_ROWS_BFLOAT16:
        rows->format = LT_ROWS_PLAIN;
        rows->dtype = cache->format == LATENS_ROWS_FLOAT32 ? LT_F32 : LT_BF16;
        return LATENS_OK;
    case LATENS_ROWS_FP8:
        rows->format = LT_ROWS_FP8;
        rows->scales =
            (lt_layer_scales){cache->key_scale ? cache->key_scale : 1,
                              cache->value_scale ? cache->value_scale : 1, cache->kv_heads * cache->key_dim};
        LT_TRY(check_scale("key_scale", rows->scales.keys, error));
        return check_scale("value_scale", rows->scales.values, error);
    case LATENS_ROWS_FP8_DS_MLA:
        rows->format = LT_ROWS_FP8_DS_MLA;
        if (!cache->latent || cache->value_dim != LT_DS_LATENT || cache->key_dim != LT_DS_LATENT + LT_DS_ROPE)
            return REFUSE("format", "can be fp8_ds_mla only for a latent of 512 and a key of 576");
        return LATENS_OK;
    }
    return REFUSE("format", "must be a latens_row_format, not %d", (int)cache->format);
}

static latens_status read_pages(const lt_device *device, lt_paged_rows *rows, latens_error *error) {
    int64_t packed = rows->page_size * lt_row_bytes(rows);
    if (!rows->page_bytes)
        rows->page_bytes = packed;
    LT_TRY(lt_check_between("page_bytes", rows->page_bytes, packed, INT64_MAX / 2 / rows->page_count, error));
    size_t element = rows->format == LT_ROWS_FP8_DS_MLA ? sizeof(float) : lt_dtype_bytes(rows->dtype);
    size_t alignment = LT_MAX(lt_device_backend(device)->page_alignment, element);
    if (rows->page_bytes % (int64_t)alignment)
        return REFUSE("cache",
                      "has pages %" PRId64 " bytes apart, which must be a multiple of %zu; use larger pages",
                      rows->page_bytes, alignment);
    return check_array("cache", rows->data, 1, alignment, error);
}

static latens_status read_cache(const lt_device *device, const latens_kv_cache *given, lt_paged_rows *rows,
                                lt_attention_shape *shape, latens_error *error) {
    LT_TRY(LT_CHECK_SIZE(given, "cache", error));
    latens_kv_cache cache = *given;
    LT_TRY(lt_check_pages(cache.page_count, cache.page_size, error));
    LT_TRY(read_shape(&cache, shape, error));
    *rows = (lt_paged_rows){.data = cache.data,
                            .width = cache.kv_heads * (cache.key_dim + (cache.latent ? 0 : cache.value_dim)),
                            .page_size = cache.page_size,
                            .page_count = cache.page_count,
                            .page_bytes = cache.page_bytes};
    LT_TRY(read_format(&cache, rows, error));
    return read_pages(device, rows, error);
}

latens_status lt_check_update(const lt_device *device, const latens_cache_update_args *given,
                              lt_update_call *call, latens_error *error) {
    latens_cache_update_args *args = &call->args;
    lt_attention_shape shape;
    lt_dtype dtype;
    LT_TRY(LT_CHECK_SIZE(given, "args", error));
    *args = *given;
    LT_TRY(read_cache(device, args->cache, &call->cache, &shape, error));
    LT_TRY(lt_check_between("tokens", args->tokens, 0, MOST_TOKENS, error));
    LT_TRY(read_dtype(args->dtype, &dtype, error));
    LT_TRY(check_array("slots", args->slots, args->tokens, sizeof(int32_t), error));

    int value_width = shape.kv_heads * shape.value_dim, key_width = call->cache.width - value_width;
    lt_rows keys = {(void *)args->keys, dtype, args->key_stride};
    lt_rows values = {(void *)args->values, dtype, args->value_stride};
    LT_TRY(read_rows("keys", "key_stride", &keys, args->tokens, key_width, error));
    LT_TRY(read_rows("values", "value_stride", &values, args->tokens, value_width, error));
    call->join = shape.value_offset ? (lt_join_rows_args){args->tokens, key_width, value_width, keys, values}
                                    : (lt_join_rows_args){args->tokens, value_width, key_width, values, keys};
    call->join.given_slots = args->slots;
    call->join.slot_count = call->cache.page_count * call->cache.page_size;
    return LATENS_OK;
}

/* Attending. */

static latens_status read_batch(lt_attend_call *call, latens_error *error) {
    latens_batch *batch = &call->batch;
    int tokens = call->args.tokens;
    LT_TRY(LT_CHECK_SIZE(call->args.batch, "batch", error));
    *batch = *call->args.batch;
    LT_TRY(lt_check_between("sequences", batch->sequences, tokens > 0, MOST_TOKENS, error));
    LT_TRY(lt_check_between("max_queries", batch->max_queries, 0, INT32_MAX, error));
    LT_TRY(
        lt_check_between("table_width", batch->table_width, 0, LT_MOST_SLOTS / call->cache.page_size, error));
    LT_TRY(read_stride("table_stride", &batch->table_stride, batch->table_width, error));
    LT_TRY(check_array("query_starts", batch->query_starts, 0, sizeof(int32_t), error));
    LT_TRY(check_array("lengths", batch->lengths, batch->sequences, sizeof(int32_t), error));
    LT_TRY(check_array("page_tables", batch->page_tables, (int64_t)batch->sequences * batch->table_width,
                       sizeof(int32_t), error));
    if (!tokens)
        batch->max_queries = 1;
    else if (batch->query_starts)
        batch->max_queries = batch->max_queries ? LT_MIN(batch->max_queries, tokens) : tokens;
    else if (tokens % batch->sequences == 0)
        batch->max_queries = tokens / batch->sequences;
    else
        return REFUSE("query_starts", "is needed, since %d tokens do not divide among %d sequences", tokens,
                      batch->sequences);
    return LATENS_OK;
}

static latens_status check_indices(const lt_attend_call *call, latens_error *error) {
    const latens_attend_args *args = &call->args;
    if (call->shape.value_offset)
        return REFUSE("indices", "need a latent cache");
    if (args->window || args->soft_cap || args->alibi_slopes)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "indices", "'indices' cannot be combined with '%s'",
                             args->window     ? "window"
                             : args->soft_cap ? "soft_cap"
                                              : "alibi_slopes");
    LT_TRY(lt_check_between("top_k", args->top_k, 1, MOST_INDICES, error));
    LT_TRY(check_array("indices", args->indices, args->tokens, sizeof(int32_t), error));
    return check_array("index_counts", args->index_counts, 0, sizeof(int32_t), error);
}

static latens_status read_heads(lt_attend_call *call, latens_error *error) {
    const latens_attend_args *args = &call->args;
    lt_attention_shape *shape = &call->shape;
    LT_TRY(lt_check_between("tokens", args->tokens, 0, MOST_TOKENS, error));
    LT_TRY(lt_check_between("heads", shape->heads = args->heads, 1, MOST_HEADS, error));
    if (shape->heads % shape->kv_heads)
        return REFUSE("heads", "must be a multiple of the cache's %d KV heads, not %d", shape->kv_heads,
                      shape->heads);
    LT_TRY(read_dtype(args->dtype, &call->dtype, error));
    call->queries = (lt_rows){(void *)args->queries, call->dtype, args->query_stride};
    call->output = (lt_rows){args->output, call->dtype, args->output_stride};
    LT_TRY(read_rows("queries", "query_stride", &call->queries, args->tokens, shape->heads * shape->key_dim,
                     error));
    LT_TRY(read_rows("output", "output_stride", &call->output, args->tokens, shape->heads * shape->value_dim,
                     error));
    LT_TRY(check_array("lse", args->lse, 0, sizeof(float), error));
    return check_array("sinks", args->sinks, 0, sizeof(float), error);
}

static latens_status read_options(lt_attend_call *call, latens_error *error) {
    const latens_attend_args *args = &call->args;
    LT_TRY(lt_check_between("window", args->window, 0, INT32_MAX, error));
    if (args->soft_cap != 0 && !(args->soft_cap >= LEAST_SOFT_CAP && args->soft_cap <= MOST_SOFT_CAP))
        return REFUSE("soft_cap", "must be 0 for none, or from %g to %g, not %g", (double)LEAST_SOFT_CAP,
                      (double)MOST_SOFT_CAP, (double)args->soft_cap);
    call->options = (lt_attention_options){args->window, args->soft_cap, args->alibi_slopes,
                                           .shard = {.ranks = 1, .interleave = 1}};
    return check_array("alibi_slopes", args->alibi_slopes, 0, sizeof(float), error);
}

static latens_status choose_backend(const lt_device *device, lt_attend_call *call, latens_error *error) {
    static const char *const names[] = {"auto", "hopper", "cuda", "cpu", "reference"};
    size_t i = 0;
    while (call->args.backend && i < LT_COUNT(names) && strcmp(call->args.backend, names[i]) != 0)
        i++;
    if (i == LT_COUNT(names))
        return REFUSE("backend", "must be auto, hopper, cuda, cpu or reference, not '%s'",
                      call->args.backend);
    call->dtype = lt_target_of(device, call->dtype).dtype;
    lt_attention_layer layer = {
        .shape = call->shape, .sparse = call->args.top_k > 0, .options = call->options};
    latens_error refusal;
    if (lt_attention_choose(device, i ? names[i] : NULL, &layer, call->dtype, call->cache, &call->backend,
                            &refusal) != LATENS_OK)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "backend", "'backend': %s", refusal.message);
    return LATENS_OK;
}

latens_status lt_check_attend(const lt_device *device, const latens_attend_args *given, lt_attend_call *call,
                              latens_error *error) {
    latens_attend_args *args = &call->args;
    LT_TRY(LT_CHECK_SIZE(given, "args", error));
    *args = *given;
    LT_TRY(read_cache(device, args->cache, &call->cache, &call->shape, error));
    LT_TRY(read_heads(call, error));
    LT_TRY(check_scale("scale", args->scale, error));
    LT_TRY(read_options(call, error));
    bool sparse = args->indices || args->index_counts || args->top_k;
    if (sparse)
        LT_TRY(check_indices(call, error));
    if (!sparse || args->batch)
        LT_TRY(read_batch(call, error));
    return choose_backend(device, call, error);
}
