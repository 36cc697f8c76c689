/* Attention over lists of slots. */
#include "caches.h"

#include <stdlib.h>

typedef struct sparse_shape {
    const char *name;
    lt_attention_shape shape;
    lt_row_format format;
    int tokens, k;
    bool full;                    /* every count is k; otherwise they differ, and some are 0 */
    int skipped;                  /* the percentage of entries that are -1 */
    bool odd_scales;              /* tile scales that are no powers of two, and tiles of zeros */
    float latent_size, rope_size; /* if not 0, these multiply the rows' parts and divide the queries' */
    bool mild;                    /* scores have a deviation of about 0.5, not 2 */
    bool nan;                     /* in a row that only the first token names */
    int rows;                     /* that the lists choose from; 0 for a few more than k */
    bool far_pages, no_lse;
    rig_size size;
    bool rounded; /* lt_attend_sparse_args.may_round */
} sparse_shape;

/* Slots in random order. The first `named` have rows; the others hold NaN. */
typedef struct pool {
    int32_t *slots;
    int named, count;
} pool;

static float size_of(const sparse_shape *p, int element) {
    float size = element < p->shape.value_dim ? p->latent_size : p->rope_size;
    return size == 0 ? 1 : size;
}

static void change_scales(rig *r, const lt_paged_rows *cache, int page, int row) {
    char *bytes = rig_host(r, lt_paged_row(cache, page, row));
    for (int64_t tile = 0; tile < LT_DS_LATENT / LT_DS_TILE; tile++) {
        float scale = lt_load(bytes + LT_DS_SCALES_AT, LT_F32, tile);
        uint32_t kind = rig_random(r, 16);
        if (kind < 2)
            memset(bytes + tile * LT_DS_TILE, 0, LT_DS_TILE);
        scale *= kind == 0 ? 0 : 0.5f + (float)rig_random(r, 1000) / 1001;
        lt_store(bytes + LT_DS_SCALES_AT, LT_F32, tile, scale);
    }
}

static pool make_pool(rig *r, const sparse_shape *p, lt_paged_rows *cache) {
    pool made = {.named = p->rows ? p->rows : p->k + 40};
    make_pages(r, cache, (int)lt_ceil_div(made.named * 5 / 4, cache->page_size) + 1, p->far_pages);
    made.count = (cache->page_count - 1) * cache->page_size;
    made.slots = rig_permutation(r, made.count);
    for (int i = 0; i < made.count; i++)
        made.slots[i] += cache->page_size; /* page 0 stays NaN, in case a kernel reads it in place of -1 */
    for (int i = 0; i < made.named; i++) {
        int page = made.slots[i] / cache->page_size, row = made.slots[i] % cache->page_size;
        float values[MAX_ROW_WIDTH];
        random_row(r, cache, values);
        for (int j = 0; j < cache->width; j++)
            values[j] *= size_of(p, j);
        store_row(r, cache, page, row, values);
        if (p->odd_scales)
            change_scales(r, cache, page, row);
    }
    return made;
}

static int count_of(const sparse_shape *p, int token) {
    static const int sixteenths[RIG_PERIOD] = {16, 0, 7, 1, 16, 11, 0, 0, 3, 13, 2, 16, 5};
    return p->full ? p->k : (int)lt_ceil_div((int64_t)p->k * sixteenths[token % RIG_PERIOD], 16);
}

/* Lists repeat as the queries do. Past its count, a list names rows of NaN. Returns the rows named. */
static double make_lists(rig *r, const sparse_shape *p, pool from, lt_attend_sparse_args *args) {
    args->slots = rig_table(r, args->tokens, p->k, LT_F32, 0);
    args->counts = rig_table(r, args->tokens, 1, LT_F32, 0);
    int32_t *lists = rig_host(r, args->slots), *counts = rig_host(r, args->counts);
    for (int t = 0; t < RIG_PERIOD; t++) {
        int32_t *order = rig_permutation(r, from.named), *list = lists + (int64_t)t * p->k;
        uint32_t choice = rig_random(r, UINT32_MAX);
        for (int i = 0; t < args->tokens && i < p->k; i++) {
            bool skipped = (int)(lt_mix64(choice + (uint64_t)i) % 100) < p->skipped;
            list[i] = skipped ? -1 : from.slots[order[i]];
            if (i >= count_of(p, t) || (p->nan && t == 0 && i == p->k / 2))
                list[i] = from.slots[from.named + i % (from.count - from.named)];
        }
        free(order);
    }
    double named = 0;
    for (int64_t t = 0; t < args->tokens; t++) {
        named += counts[t] = count_of(p, (int)t);
        memmove(lists + t * p->k, lists + t % RIG_PERIOD * p->k, (size_t)p->k * sizeof *lists);
    }
    return named;
}

static lt_rows make_queries(rig *r, const sparse_shape *p, int tokens) {
    int width = p->shape.heads * p->shape.key_dim;
    lt_rows queries = rig_input(r, tokens, width, r->dtype, 1);
    for (int t = 0; t < tokens && (p->latent_size != 0 || p->rope_size != 0); t++) {
        void *row = rig_host(r, lt_row(queries, t));
        for (int i = 0; i < width; i++)
            lt_store(row, r->dtype, i, lt_load(row, r->dtype, i) / size_of(p, i % p->shape.key_dim));
    }
    return queries;
}

static void sparse_case(rig *r, const void *parameters) {
    const sparse_shape *p = parameters;
    lt_attention_shape shape = p->shape;
    float scale = (p->mild ? 0.5f : 2.0f) / sqrtf((float)shape.key_dim);
    lt_attend_sparse_args args = {.shape = shape, .scale = scale, .k = p->k};
    args.cache = describe_cache(r, shape, p->format, LT_BF16, p->far_pages ? 16 : 64);
    lt_attention_needs needs = needs_of(r, shape, &args.cache);
    needs.sparse = true;
    if (!rig_accepts(r, &needs) || (p->rounded && !rig_accepts_bf16(r)))
        return;
    pool rows = make_pool(r, p, &args.cache);
    args.tokens = rig_tokens(r, p->tokens);
    double named = make_lists(r, p, rows, &args);
    free(rows.slots);
    args.queries = make_queries(r, p, args.tokens);
    args.output = rig_output(r, args.tokens, shape.heads * shape.value_dim, r->dtype, rig_tolerance(r));
    args.lse = p->no_lse || p->nan ? NULL : make_lse(r, args.tokens, shape.heads);
    if (p->odd_scales) /* such keys do not fit bf16, so products with them are not exact */
        rig_allow(r, args.lse, LT_F32, rig_tolerance(r));
    args.may_round = p->rounded;
    if (p->rounded)
        allow_bf16(r, args.output, args.lse);
    rig_scratch(r, lt_attention_scratch(r->target));
    rig_work(r, named * (double)lt_row_bytes(&args.cache),
             2 * named * shape.heads * (shape.key_dim + shape.value_dim));
    while (rig_repeat(r))
        r->attention->attend_sparse(r->exec, &args);
}

static void check_sparse(sparse_shape p) {
    p.size =
        rig_size_for(p.size, 0.5 * p.tokens * p.k * p.shape.heads * (p.shape.key_dim + p.shape.value_dim));
    for (int rounded = 0; rounded <= (p.size == RIG_SMALL); rounded++) {
        p.rounded = rounded;
        rig_check_attention(sparse_case, &p, p.size, "attend_sparse %s, %s, %d heads of %d, %d x %d%s",
                            p.name, format_name(p.format), p.shape.heads, p.shape.key_dim, p.tokens, p.k,
                            rounded ? " rounded" : "");
    }
}

static void check_format(lt_row_format format) {
    static const int heads[] = {1, 8, 12, 16, 20, 32, 40, 64, 96, 128};
    for (size_t i = 0; i < LT_COUNT(heads); i++) {
        lt_attention_shape shape = mla(heads[i], 512, 64);
        check_sparse((sparse_shape){"counts", shape, format, 5, 100, .skipped = i % 2 ? 30 : 0,
                                    .size = i % 3 == format ? RIG_SMALL : RIG_LARGE});
        if (heads[i] > 32)
            check_sparse(
                (sparse_shape){"two rounds", shape, format, 140, 330, .skipped = 30, .size = RIG_LARGE});
        if (heads[i] % 16 || heads[i] == 96)
            continue;
        check_sparse((sparse_shape){"one list", shape, format, 1, 2048, .no_lse = true,
                                    .size = heads[i] > 16 ? RIG_LARGE : RIG_SMALL});
        check_sparse((sparse_shape){"crowd", shape, format, 300, 200, .skipped = 5, .size = RIG_LARGE});
    }
    lt_attention_shape few = mla(4, 512, 64), many = mla(64, 512, 64);
    check_sparse((sparse_shape){"one entry", mla(16, 512, 64), format, 13, 1, .skipped = 20});
    check_sparse((sparse_shape){"all skipped", few, format, 3, 300, .skipped = 100});
    check_sparse((sparse_shape){"mostly skipped", few, format, 4, 2048, .skipped = 99});
    check_sparse((sparse_shape){"far pages", few, format, 3, 333, .far_pages = true});
    check_sparse((sparse_shape){"nan", few, format, 160, 150, .nan = true});
    check_sparse((sparse_shape){"large rope", few, format, 3, 130, .rope_size = 100});
    check_sparse((sparse_shape){"many tokens", mla(2, 512, 64), format, 4500, 20, .skipped = 10});
    check_sparse((sparse_shape){"nan", many, format, 160, 70, .nan = true, .size = RIG_LARGE});
    check_sparse((sparse_shape){"split", mla(16, 512, 64), format, 20, 2048, .size = RIG_LARGE});
    check_sparse((sparse_shape){"split", many, format, 5, 1100, .skipped = 50, .size = RIG_LARGE});
    check_sparse((sparse_shape){"batch", many, format, 40, 512, .full = true, .size = RIG_LARGE});
    check_sparse((sparse_shape){"70,000 heads in all", mla(128, 512, 64), format, 550, 9, .size = RIG_LARGE});
    /* Hopper copies the named FP8 pages as bf16, unless they are too many. */
    check_sparse((sparse_shape){"prompt", many, format, 800, 1000, .skipped = 5, .nan = true, .rows = 5000,
                                .size = RIG_LARGE});
    check_sparse(
        (sparse_shape){"prompt, long context", many, format, 800, 1000, .rows = 50000, .size = RIG_LARGE});
    if (format == LT_ROWS_FP8_DS_MLA)
        return;
    check_sparse((sparse_shape){"counts", mla(20, 256, 32), format, 5, 100, .skipped = 10});
    check_sparse((sparse_shape){"one list", mla(5, 256, 64), format, 1, 2048, .no_lse = true});
    check_sparse((sparse_shape){"counts", mla(3, 100, 10), format, 14, 37, .skipped = 10});
}

static void check_tile_scales(int heads, int tokens, rig_size size) {
    lt_attention_shape shape = mla(heads, 512, 64);
    lt_row_format format = LT_ROWS_FP8_DS_MLA;
    /* Tensor cores take such keys rounded to bf16, and the softmax magnifies that by the scores' deviation.
     * At 2, the tolerance is too few deviations of the error for a large case. */
    check_sparse((sparse_shape){"odd scales", shape, format, tokens, 70, .odd_scales = true,
                                .mild = size == RIG_LARGE, .size = size});
    check_sparse(
        (sparse_shape){"large latent", shape, format, tokens, 70, .latent_size = 1e6f, .size = size});
    check_sparse(
        (sparse_shape){"subnormal latent", shape, format, tokens, 70, .latent_size = 1e-6f, .size = size});
}

void check_sparse_attention(void) {
    check_format(LT_ROWS_PLAIN);
    check_format(LT_ROWS_FP8);
    check_format(LT_ROWS_FP8_DS_MLA);
    check_sparse((sparse_shape){"counts", mla(20, 256, 32), LT_ROWS_FP8_SCALED, 5, 100, .skipped = 10});
    for (int heads = 8; heads <= 128; heads *= 4) {
        sparse_shape p = {"counts", mla(heads, 512, 64), LT_ROWS_FP8_SCALED, 5 * heads,
                          300,      .skipped = 30,       .size = RIG_LARGE};
        check_sparse(p);
    }
    check_tile_scales(16, 4, RIG_SMALL);
    check_tile_scales(64, 4, RIG_SMALL);
    check_tile_scales(64, 140, RIG_LARGE);
    check_tile_scales(16, 300, RIG_LARGE);
}
