/* Rotary positions, cache updates and MLA's absorbed projections. */
#include "caches.h"

#include <stdlib.h>

static void rotations_case(rig *r, const void *parameters) {
    (void)parameters;
    enum { PAIRS = 36 };
    static const int32_t positions[] = {0, 1, 5000, 163839, 1048575};
    float frequencies[PAIRS];
    for (int i = 0; i < PAIRS; i++)
        frequencies[i] = powf(10000, (float)-i / PAIRS);
    lt_rotations_args args = {.tokens = LT_COUNT(positions), .pairs = PAIRS, .scale = 1.3f};
    args.positions = rig_copy(r, positions, sizeof positions);
    args.frequencies = rig_copy(r, frequencies, sizeof frequencies);
    args.output = rig_table(r, args.tokens, 2 * PAIRS, LT_F32, 1e-6f);
    rig_scratch(r, lt_base_scratch(r->target));
    while (rig_repeat(r))
        r->kernels->rotations(r->exec, &args);
}

typedef struct head_shape {
    int tokens, heads, head_dim, norm_dim, rope_dim;
    bool interleaved;
    int plain;             /* elements after the heads in a cache row */
    int latent, value_dim; /* for the up-projection */
    lt_dtype stored;
    int page_size;
    size_t page_gap;
    bool indexer; /* a LayerNorm, and the rotated part comes first */
    lt_row_format format;
    int scale_span;
} head_shape;

static lt_head_transform make_transform(rig *r, const head_shape *shape, int tokens) {
    lt_head_transform transform = {shape->heads,    shape->head_dim,    {0}, shape->norm_dim,
                                   shape->rope_dim, shape->interleaved, NULL};
    if (shape->norm_dim)
        transform.norm = rig_norm(r, shape->norm_dim);
    if (shape->norm_dim && shape->indexer)
        transform.norm_bias = rig_vector(r, (size_t)shape->norm_dim, 0, 0.5f);
    transform.rope_first = shape->indexer;
    if (!shape->rope_dim)
        return transform;
    transform.rotations = rig_table(r, tokens, shape->rope_dim, LT_F32, 0);
    float *rotations = rig_host(r, transform.rotations);
    for (int t = 0; t < tokens; t++)
        for (int i = 0; i < shape->rope_dim; i++)
            *rotations++ = 0.6f * lt_random_element((uint64_t)(t % RIG_PERIOD) << 32, (uint64_t)i);
    return transform;
}

static void transform_case(rig *r, const void *parameters) {
    const head_shape *shape = parameters;
    lt_transform_args args = {.tokens = rig_tokens(r, shape->tokens)};
    args.rows = rig_input(r, args.tokens, shape->heads * shape->head_dim, r->dtype, 2);
    rig_allow(r, args.rows.data, r->dtype, rig_tolerance(r));
    args.transform = make_transform(r, shape, args.tokens);
    rig_scratch(r, lt_base_scratch(r->target));
    while (rig_repeat(r))
        r->kernels->transform(r->exec, &args);
}

static lt_paged_rows make_empty_cache(rig *r, const head_shape *shape) {
    lt_paged_rows cache = {.dtype = shape->format ? LT_E4M3 : rig_cache_dtype(r, shape->stored),
                           .width = shape->heads * shape->head_dim + shape->plain,
                           .page_size = shape->page_size,
                           .page_count = shape->tokens / shape->page_size + 3,
                           .format = shape->format,
                           .scale_span = shape->scale_span};
    cache.scales = (lt_layer_scales){0.37f, 0.011f, shape->plain ? cache.width - shape->plain : cache.width};
    size_t bytes = (size_t)(cache.page_size * lt_row_bytes(&cache));
    size_t kept = lt_device_align(bytes + 1);
    cache.page_bytes = (int64_t)(kept + shape->page_gap);
    cache.data = rig_pages(r, cache.page_count, kept, (size_t)cache.page_bytes);
    return cache;
}

/* Rows that test scales and saturation: zero tiles, a last 64 far above the rest, huge and tiny values. */
static void add_extremes(rig *r, lt_rows input, int width) {
    for (int i = 0; i < width; i++) {
        float x = lt_random_element(0, (uint64_t)i);
        rig_set(r, input, 0, i, i / LT_DS_TILE % 2 ? x : 0);
        rig_set(r, input, 1, i, i < width - LT_DS_ROPE ? x : 100 * x);
        rig_set(r, input, 3, i, 3000 * x);
        rig_set(r, input, 4, i, 1e-6f * x);
        rig_set(r, input, 5, i, i % 16 ? (float)(i % 64 - 32) : 448); /* ties, and a scale of exactly 1 */
    }
}

static void decode_cache(rig *r, const lt_paged_rows *cache, float *decoded) {
    for (int page = 0; page < cache->page_count; page++) {
        lt_paged_rows host = *cache;
        host.data = rig_host(r, lt_paged_row(cache, page, 0));
        for (int row = 0; row < cache->page_size; row++)
            for (int i = 0; i < cache->width; i++)
                *decoded++ = lt_row_element(&host, 0, row, i);
    }
}

/* FP8 rows must match byte for byte, unless a transform comes first. Then a rounding can fall either way, and
 * the case must decode the cache into *decoded. */
static lt_cache_update_args make_update(rig *r, const head_shape *shape, float **decoded) {
    lt_paged_rows cache = make_empty_cache(r, shape);
    lt_cache_update_args args = {.tokens = shape->tokens, .cache = cache};
    args.input = rig_input(r, args.tokens, cache.width, r->dtype, 2);
    args.transform = make_transform(r, shape, args.tokens);
    *decoded = NULL;
    if (cache.format == LT_ROWS_PLAIN) {
        rig_allow(r, cache.data, cache.dtype, rig_tolerance(r));
    } else if (shape->norm_dim || shape->rope_dim) {
        rig_allow(r, cache.data, cache.dtype, -1);
        *decoded = rig_table(r, cache.page_count * cache.page_size, cache.width, LT_F32, 0.125f);
    } else {
        add_extremes(r, args.input, cache.width);
    }
    int32_t *slots = rig_permutation(r, cache.page_count * cache.page_size);
    for (int t = 2; t < args.tokens; t += 5)
        slots[t] = -1;
    args.slots = rig_copy(r, slots, (size_t)args.tokens * sizeof *slots);
    free(slots);
    return args;
}

static void cache_update_case(rig *r, const void *parameters) {
    float *decoded;
    lt_cache_update_args args = make_update(r, parameters, &decoded);
    rig_scratch(r, lt_base_scratch(r->target));
    while (rig_repeat(r))
        r->kernels->cache_update(r->exec, &args);
    if (decoded)
        decode_cache(r, &args.cache, rig_host(r, decoded));
}

typedef struct fused_shape {
    int tokens, columns, update_count;
    head_shape updates[LT_MAX_FUSED_UPDATES];
} fused_shape;

/* FP8 weights beside bf16 ones. */
static void fused_linear_case(rig *r, const void *parameters) {
    const fused_shape *shape = parameters;
    lt_linear_args all = {shape->tokens, r->dtype, .count = 2};
    bool rounds = shape->tokens > 32 && rig_may_round(r, LT_E4M3, shape->tokens, shape->columns);
    all.input = rig_input(r, all.tokens, shape->columns, shape->update_count ? r->dtype : LT_F32, 3);
    all.norm = rig_norm(r, shape->columns);
    for (int p = 0; p < all.count; p++) {
        int rows = p ? 40 : 1104;
        all.projections[p].weight = rig_weights(r, 1, rows, shape->columns, p ? LT_BF16 : LT_E4M3);
        all.projections[p].output = rig_output(r, all.tokens, rows, p ? LT_F32 : r->dtype,
                                               rounds && !p ? RIG_E4M3_TOLERANCE : rig_tolerance(r));
    }
    lt_cache_update_args updates[LT_MAX_FUSED_UPDATES];
    float *decoded[LT_MAX_FUSED_UPDATES];
    for (int i = 0; i < shape->update_count; i++) {
        head_shape update = shape->updates[i];
        update.tokens = shape->tokens;
        updates[i] = make_update(r, &update, &decoded[i]);
    }
    rig_scratch(r, lt_linear_scratch(r->target, all.tokens, shape->columns));
    while (rig_repeat(r))
        rig_project(r, &all, updates, shape->update_count);
    for (int i = 0; i < shape->update_count; i++)
        if (decoded[i])
            decode_cache(r, &updates[i].cache, rig_host(r, decoded[i]));
}

static void check_fused_linear(void) {
    static const head_shape rows[] = {
        {0, 1, 576, 512, 64, true, .stored = LT_BF16, .page_size = 16},
        {0, 1, 128, 128, 64, false, .stored = LT_BF16, .page_size = 64, .indexer = true},
        {0, 1, 576, 512, 64, true, .page_size = 4, .format = LT_ROWS_FP8_DS_MLA},
        {0, 1, 128, 128, 64, true, .page_size = 16, .indexer = true, .format = LT_ROWS_FP8_SCALED},
        {0, 1, 576, 512, 64, false, .page_size = 1, .format = LT_ROWS_FP8_SCALED, .scale_span = 512},
        {0, 1, 288, 256, 32, false, .page_size = 16, .format = LT_ROWS_FP8},
        {0, 1, 576, 512, 0, false, .stored = LT_BF16, .page_size = 16},
    };
    static const head_shape exact[] = {{0, 1, 576, .page_size = 64, .format = LT_ROWS_FP8_DS_MLA},
                                       {0, 1, 128, .page_size = 64, .format = LT_ROWS_FP8_SCALED}};
    for (int i = 0; i < (int)LT_COUNT(rows); i++) {
        fused_shape s = {i % 3 == 2 ? 3 * i : 1,
                         i % 3 == 2 ? 272 : 1536,
                         2 - i / 6,
                         {rows[i], rows[(i + 1) % LT_COUNT(rows)]}};
        rig_check(fused_linear_case, &s, RIG_LARGE, "fused_linear %d x %d, %s rows", s.tokens, s.columns,
                  format_name(rows[i].format));
    }
    rig_check(fused_linear_case, &(fused_shape){8, 512, 2, {exact[0], exact[1]}}, RIG_LARGE,
              "fused_linear 8 x 512, extreme rows");
    for (int n = 20; n < 1000; n *= 6)
        rig_check(fused_linear_case, &(fused_shape){n, 256, 2, {rows[2], rows[3]}}, RIG_LARGE,
                  "fused_linear %d x 256, two kinds of rows", n);
    static const int counts[] = {1, 4, 7, 9, 20, 33, 130, 601};
    for (size_t i = 0; i < LT_COUNT(counts); i++)
        rig_check(fused_linear_case, &(fused_shape){counts[i], counts[i] < 30 ? 7168 : 1168}, RIG_LARGE,
                  "fused_linear %d, no rows", counts[i]);
}

static lt_up_projection make_up(rig *r, const head_shape *shape, int tokens) {
    lt_up_projection up = {.heads = shape->heads, .value_dim = shape->value_dim};
    up.nope_dim = shape->head_dim - shape->rope_dim - shape->plain;
    up.weight = rig_weights(r, 1, up.heads * (up.nope_dim + up.value_dim), shape->latent,
                            rig_weight_dtype(r, shape->stored));
    rig_scratch(r, lt_linear_scratch(r->target, tokens, LT_MAX(shape->latent, shape->head_dim)));
    rig_work(r, (double)lt_weight_bytes(up.weight) / 2, (double)tokens * up.weight.rows * shape->latent);
    return up;
}

static void absorb_case(rig *r, const void *parameters) {
    const head_shape *shape = parameters;
    lt_absorb_args args = {.tokens = rig_tokens(r, shape->tokens)};
    args.input = rig_input(r, args.tokens, shape->heads * shape->head_dim, r->dtype, 1);
    rig_set(r, args.input, 1, 0, NAN);
    args.transform = make_transform(r, shape, args.tokens);
    args.up = make_up(r, shape, args.tokens);
    int width = shape->heads * (shape->latent + shape->head_dim - args.up.nope_dim);
    args.output = rig_output(r, args.tokens, width, r->dtype, rig_tolerance(r));
    while (rig_repeat(r))
        r->kernels->absorb(r->exec, &args);
}

static void expand_values_case(rig *r, const void *parameters) {
    const head_shape *shape = parameters;
    lt_expand_values_args args = {.tokens = rig_tokens(r, shape->tokens)};
    args.input = rig_input(r, args.tokens, shape->heads * shape->latent, r->dtype, 1);
    rig_set(r, args.input, 1, 0, NAN);
    args.up = make_up(r, shape, args.tokens);
    args.output = rig_output(r, args.tokens, shape->heads * shape->value_dim, r->dtype, rig_tolerance(r));
    while (rig_repeat(r))
        r->kernels->expand_values(r->exec, &args);
}

void check_sparse_rows(void) {
    static const head_shape rows[] = {
        {40, 1, 128, 128, 64, false, .stored = LT_BF16, .page_size = 64, .indexer = true},
        {9, 64, 128, 0, 64, true, .stored = LT_F32, .page_size = 16, .indexer = true},
        {5, 3, 38, 27, 6, true, .plain = 3, .stored = LT_BF16, .page_size = 4, .indexer = true},
        {40, 1, 576, .page_size = 16, .format = LT_ROWS_FP8},
        {40, 1, 576, 512, 64, true, .page_size = 64, .format = LT_ROWS_FP8},
        {33, 3, 38, .plain = 114, .page_size = 1, .format = LT_ROWS_FP8},
        {70, 8, 128, 128, 128, false, .plain = 1024, .page_size = 16, .format = LT_ROWS_FP8},
        {70, 1, 576, .page_size = 64, .format = LT_ROWS_FP8_DS_MLA},
        {9, 1, 576, 512, 64, true, .page_size = 1, .format = LT_ROWS_FP8_DS_MLA},
        {20, 1, 576, 512, 64, false, .page_size = 16, .page_gap = 1100 * LT_MIB,
         .format = LT_ROWS_FP8_DS_MLA},
        {40, 1, 576, .page_size = 16, .format = LT_ROWS_FP8_SCALED, .scale_span = 512},
        {40, 1, 576, 512, 64, true, .page_size = 64, .format = LT_ROWS_FP8_SCALED, .scale_span = 512},
        {33, 3, 38, .plain = 114, .page_size = 1, .format = LT_ROWS_FP8_SCALED, .scale_span = 38},
        {300, 1, 128, .page_size = 64, .format = LT_ROWS_FP8_SCALED},
        {9, 1, 36, .page_size = 1, .format = LT_ROWS_FP8_SCALED},
        {9, 2, 64, .plain = 64, .page_size = 4, .format = LT_ROWS_FP8_SCALED},
        {40, 1, 128, 128, 64, false, .page_size = 16, .indexer = true, .format = LT_ROWS_FP8_SCALED},
        {7, 1, 32, 32, 16, true, .page_size = 256, .indexer = true, .format = LT_ROWS_FP8_SCALED},
    };
    for (const head_shape *s = rows; s < rows + LT_COUNT(rows); s++) {
        if (s->format == LT_ROWS_PLAIN)
            rig_check(transform_case, s, RIG_SMALL, "transform %d x %d x %d", s->tokens, s->heads,
                      s->head_dim);
        rig_check(cache_update_case, s, RIG_SMALL, "cache_update %d x %d x %d, %s pages of %d", s->tokens,
                  s->heads, s->head_dim, format_name(s->format), s->page_size);
    }
}

void check_heads(void) {
    rig_check(rotations_case, NULL, RIG_SMALL, "rotations");
    check_fused_linear();
    static const head_shape rows[] = {
        {70, 1, 576, 512, 64, true, .stored = LT_BF16, .page_size = 16},
        {1, 1, 288, 256, 32, false, .stored = LT_F32, .page_size = 64},
        {9, 1, 576, 512, 0, false, .stored = LT_BF16, .page_size = 1},
        {40, 1, 576, 512, 64, true, .stored = LT_BF16, .page_size = 16, .page_gap = 1100 * LT_MIB},
        {300, 2, 128, 128, 128, false, .plain = 256, .stored = LT_BF16, .page_size = 256},
        {33, 3, 64, 0, 64, false, .plain = 192, .stored = LT_F32, .page_size = 16},
        {5, 5, 38, 27, 6, true, .plain = 3, .stored = LT_BF16, .page_size = 4},
        {37, 40, 192, 0, 64, true, .stored = LT_BF16, .page_size = 16},
        {4200, 16, 24, 0, 8, true, .stored = LT_BF16, .page_size = 64},
        {0, 1, 64, 0, 64, false, .stored = LT_BF16, .page_size = 16},
    };
    for (const head_shape *s = rows; s < rows + LT_COUNT(rows); s++) {
        rig_check(transform_case, s, RIG_SMALL, "transform %d x %d x %d", s->tokens, s->heads, s->head_dim);
        rig_check(cache_update_case, s, RIG_SMALL, "cache_update %d x %d x %d, pages of %d", s->tokens,
                  s->heads, s->head_dim, s->page_size);
    }
    static const head_shape projections[] = {
        {1, 16, 192, 0, 64, true, 0, 512, 128, .stored = LT_BF16},
        {8, 4, 256, 0, 64, true, 0, 512, 256, .stored = LT_BF16},
        {17, 20, 96, 0, 32, false, 0, 256, 64, .stored = LT_F16},
        {64, 4, 192, 0, 0, false, 64, 512, 128, .stored = LT_F32},
        {300, 3, 192, 0, 64, true, 0, 512, 128, .stored = LT_BF16},
        {6, 5, 46, 0, 10, true, 0, 100, 27, .stored = LT_BF16},
        {2, 2, 576, 0, 64, true, 0, 1100, 500, .stored = LT_BF16},
        {70, 1, 576, 0, 64, true, 0, 2048, 512, .stored = LT_BF16},
        {0, 1, 192, 0, 64, true, 0, 512, 128, .stored = LT_BF16},
        {64, 128, 192, 0, 64, true, 0, 512, 128, .stored = LT_BF16},
        {83, 101, 128, 0, 80, false, 0, 128, 16, .stored = LT_BF16},
    };
    for (const head_shape *s = projections; s < projections + LT_COUNT(projections); s++) {
        rig_size size = s->heads > 100 ? RIG_LARGE : RIG_SMALL;
        rig_check(absorb_case, s, size, "absorb %d x %d x %d", s->tokens, s->heads, s->latent);
        rig_check(expand_values_case, s, size, "expand_values %d x %d x %d", s->tokens, s->heads, s->latent);
    }
}
