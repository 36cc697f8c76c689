/* The attention back ends. */
#include "batches.h"

typedef struct paged_shape {
    const char *name;
    lt_attention_shape shape;
    int page_size;
    sequence listed[LISTED]; /* ends at a negative length */
    int crowd;               /* further sequences with one query and varied lengths */
    int window;              /* the most positions that a query sees, or 0 */
    int skipped;             /* percent of each sequence that lies before first_rows */
    int spare_tokens;        /* after the last sequence's */
    int likely_length;       /* which may be wrong */
    lt_row_format format;
    bool fp32_cache, far_pages, no_lse, nan;
    rig_size size;
    variant variant;
    bool rounded; /* lt_attend_paged_args.may_round */
} paged_shape;

/* The pairs of a query and a key that it sees. */
static double count_pairs(const sequence *sequences, int count, int window) {
    double pairs = 0;
    for (int s = 0; s < count; s++)
        for (int q = 0; q < sequences[s].queries; q++)
            pairs += LT_MIN(LT_MAX(sequences[s].length - q, 0), window ? window : INT32_MAX);
    return pairs;
}

static const int32_t *make_first_rows(rig *r, const sequence *sequences, int count, int tokens, int percent) {
    const int32_t *device = rig_memory(r, (size_t)tokens * sizeof *device);
    int32_t *first = rig_host(r, device);
    for (int s = 0; s < count; s++)
        for (int q = 0; q < sequences[s].queries; q++)
            *first++ = sequences[s].length * percent / 100;
    return device;
}

static void paged_case(rig *r, const void *parameters) {
    const paged_shape *p = parameters;
    lt_attention_shape shape = p->shape;
    /* Scores with a deviation of 2, so that a few keys matter most. */
    lt_attend_paged_args args = {.shape = shape, .scale = 2 / sqrtf((float)shape.key_dim)};
    args.cache = describe_cache(r, shape, p->format, p->fp32_cache ? LT_F32 : LT_BF16, p->page_size);
    if (!accepts_variant(r, needs_of(r, shape, &args.cache), p->variant) ||
        (p->rounded && !rig_accepts_bf16(r)))
        return;
    sequence sequences[MAX_SEQUENCES], own[MAX_SEQUENCES];
    int count = list_sequences(p->listed, p->crowd, sequences);
    for (int s = 0; s < count; s++)
        own[s] = (sequence){sequences[s].queries, lt_shard_length(shard_of(p->variant), sequences[s].length)};
    make_cache(r, own, count, p->far_pages, &args.cache, &args.batch);
    make_batch(r, own, count, p->window, &args.batch);
    args.batch.likely_length = p->likely_length;
    args.options = make_options(r, p->variant, shape.heads, sequences, count, args.batch.visible);
    if (args.options.window)
        forget_behind_window(r, &args);
    if (p->nan) { /* in the first row of the second sequence */
        const int32_t *table =
            rig_host(r, args.batch.page_tables + (int64_t)(count - 2) * args.batch.table_stride);
        lt_store(rig_host(r, lt_paged_row(&args.cache, table[0], 0)), args.cache.dtype, 0, NAN);
    }
    if (p->skipped)
        args.options.first_rows = make_first_rows(r, own, count, args.batch.tokens, p->skipped);
    int tokens = args.batch.tokens += p->spare_tokens;
    if (p->spare_tokens) /* a graph knows only this bound */
        args.batch.max_queries = tokens;
    args.queries = rig_input(r, tokens, shape.heads * shape.key_dim, r->dtype, 1);
    args.output = rig_output(r, tokens, shape.heads * shape.value_dim, r->dtype, rig_tolerance(r));
    args.lse = p->no_lse || p->nan ? NULL : make_lse(r, tokens, shape.heads);
    args.may_round = p->rounded;
    if (p->rounded)
        allow_bf16(r, args.output, args.lse);
    rig_scratch(r, lt_attention_scratch(r->target));
    double rows = 0, pairs = count_pairs(own, count, p->window + p->variant.window);
    for (int s = 0; s < count; s++)
        rows += LT_MIN(own[s].length, p->variant.window ? p->variant.window + own[s].queries : INT32_MAX);
    rig_work(r, rows * (double)lt_row_bytes(&args.cache),
             2 * pairs * shape.heads * (shape.key_dim + shape.value_dim));
    while (rig_repeat(r))
        r->attention->attend_paged(r->exec, &args);
}

typedef struct expanded_shape {
    const char *name;
    int heads, nope_dim, rope_dim, value_dim;
    struct {
        sequence whole;
        int position, keys; /* the part of it in the slice */
    } segments[4];
    int window;
    bool partial; /* fp32 output and an LSE, ready for a merge */
    rig_size size;
    variant variant;
    bool rounded;
} expanded_shape;

/* The slice's queries follow three others, which must stay untouched. Returns the number of tokens. */
static int make_slice(const expanded_shape *p, lt_key_range *slice, sequence *sequences) {
    int tokens = 3, rows = 0;
    sequences[0] = (sequence){tokens, tokens};
    for (slice->count = 0; p->segments[slice->count].keys; slice->count++) {
        int s = slice->count;
        sequences[s + 1] = p->segments[s].whole;
        slice->segments[s] = (lt_segment){
            0, tokens, sequences[s + 1].queries, rows, p->segments[s].keys, p->segments[s].position};
        tokens += sequences[s + 1].queries;
        rows += p->segments[s].keys;
    }
    return tokens;
}

static int slice_rows(const lt_key_range *slice) {
    return slice->segments[slice->count - 1].key_start + slice->segments[slice->count - 1].key_count;
}

static void expanded_case(rig *r, const void *parameters) {
    const expanded_shape *p = parameters;
    lt_attention_needs needs = {
        mla(p->heads, 512, p->rope_dim), p->nope_dim, p->value_dim, r->dtype, r->dtype, 64};
    if (!accepts_variant(r, needs, p->variant) || (p->rounded && !rig_accepts_bf16(r)))
        return;
    lt_key_range slice = {0};
    sequence sequences[LISTED];
    int tokens = make_slice(p, &slice, sequences), rows = slice_rows(&slice);
    lt_attend_expanded_args args = {.heads = p->heads, .nope_dim = p->nope_dim, .rope_dim = p->rope_dim};
    args.value_dim = p->value_dim;
    args.scale = 2 / sqrtf((float)(p->nope_dim + p->rope_dim));
    args.slice = &slice;
    args.visible = make_visible(r, sequences, slice.count + 1, tokens, p->window);
    args.options = make_options(r, p->variant, p->heads, sequences, slice.count + 1, args.visible);
    args.queries = rig_input(r, tokens, p->heads * (p->nope_dim + p->rope_dim), r->dtype, 1);
    args.keys_values = rig_input(r, rows, p->heads * (p->nope_dim + p->value_dim), r->dtype, 1);
    args.rope_keys = rig_input(r, rows, p->rope_dim, r->dtype, 1);
    if (slice.count > 2) /* the second segment's queries get NaN, and no others */
        for (int i = 0; i < p->heads * (p->nope_dim + p->value_dim); i++)
            rig_set(r, args.keys_values, slice.segments[1].key_start, i, NAN);
    args.output =
        rig_output(r, tokens, p->heads * p->value_dim, p->partial ? LT_F32 : r->dtype, rig_tolerance(r));
    args.lse = p->partial ? make_lse(r, tokens, p->heads) : NULL;
    args.may_round = p->rounded;
    if (p->rounded)
        allow_bf16(r, args.output, args.lse);
    rig_scratch(r, lt_attention_scratch(r->target));
    rig_work(r, (double)rows * (double)args.keys_values.stride * lt_dtype_bytes(r->dtype),
             2.0 * tokens * rows * p->heads * (p->nope_dim + p->rope_dim + p->value_dim));
    while (rig_repeat(r))
        r->attention->attend_expanded(r->exec, &args);
}

static void gather_case(rig *r, const void *parameters) {
    const paged_shape *p = parameters;
    static const sequence sequences[] = {{0, 300}, {0, 70}};
    static const lt_key_range slice = {2, {{1, 0, 1, 0, 201, 99}, {0, 1, 1, 201, 70, 0}}};
    lt_gather_args args = {.slice = &slice};
    args.cache = describe_cache(r, p->shape, p->format, p->fp32_cache ? LT_F32 : LT_BF16, p->page_size);
    lt_attention_needs needs = needs_of(r, p->shape, &args.cache);
    if (!rig_accepts(r, &needs))
        return;
    lt_attention_batch batch = {0};
    make_cache(r, sequences, LT_COUNT(sequences), p->far_pages, &args.cache, &batch);
    args.page_tables = batch.page_tables;
    args.table_stride = batch.table_stride;
    args.output = rig_output(r, slice_rows(&slice), args.cache.width, r->dtype, 0);
    rig_scratch(r, lt_attention_scratch(r->target));
    while (rig_repeat(r))
        r->attention->gather(r->exec, &args);
}

typedef struct merge_shape {
    int dim, count;
    bool wide;     /* the parts are fp32 whatever the activations are */
    bool permuted; /* the later parts have their tokens in another order, and lack some */
} merge_shape;

static void merge_case(rig *r, const void *parameters) {
    enum { TOKENS = 6 /* even, which keeps the LSEs aligned */, HEADS = 5, PAIRS = TOKENS * HEADS };
    const merge_shape *p = parameters;
    int dim = p->dim;
    lt_dtype dtype = p->wide ? LT_F32 : r->dtype;
    if (!rig_accepts(r, &(lt_attention_needs){mla(HEADS, 512, 64), 128, 128, r->dtype, r->dtype, 64}))
        return;
    lt_merge_args args = {TOKENS, HEADS, dim, p->count,
                          rig_input(r, p->count * TOKENS, HEADS * dim, dtype, 1)};
    args.part_bytes = TOKENS * args.part.stride * (int64_t)lt_dtype_bytes(dtype);
    args.part_lse = rig_vector(r, (size_t)(p->count * args.part_bytes) / sizeof(float), 0, 3);
    for (int part = 0; part < p->count; part++) {
        float *lse = rig_host(r, lt_merge_part_lse(&args, part));
        lse[0] = lse[1 + part] = -INFINITY; /* all parts empty, then each alone */
        rig_set(r, lt_merge_part(&args, part), (1 + part) / HEADS, (1 + part) % HEADS * dim, NAN);
        lse[PAIRS - 1 - part] = 200; /* very unequal probability */
    }
    static const int32_t later_rows[TOKENS] = {0, -1, 5, 2, -1, 1};
    args.later_rows = p->permuted ? rig_copy(r, later_rows, sizeof later_rows) : NULL;
    args.output = rig_output(r, TOKENS, HEADS * dim, r->dtype, 2e-5f);
    lt_merge_args in_place = args;
    in_place.output = args.part;
    in_place.lse = (float *)args.part_lse;
    rig_allow(r, in_place.output.data, dtype, 2e-5f);
    rig_allow(r, in_place.lse, LT_F32, 1e-6f);
    rig_scratch(r, lt_attention_scratch(r->target));
    while (rig_repeat(r)) {
        r->attention->merge(r->exec, &args);
        r->attention->merge(r->exec, &in_place);
    }
}

static void check_paged(paged_shape p) {
    sequence sequences[MAX_SEQUENCES];
    double pairs =
        count_pairs(sequences, list_sequences(p.listed, p.crowd, sequences), p.window + p.variant.window);
    p.size = rig_size_for(p.size, pairs * p.shape.heads * (p.shape.key_dim + p.shape.value_dim));
    for (int rounded = 0; rounded <= (p.size != RIG_MEDIUM); rounded++) {
        p.rounded = rounded;
        rig_check_attention(paged_case, &p, p.size, "attend_paged %s, %s, %d heads of %d, pages of %d%s",
                            p.name, format_name(p.format), p.shape.heads, p.shape.key_dim, p.page_size,
                            rounded ? " rounded" : "");
    }
}

static void check_paged_shapes(void) {
    const sequence end = {0, -1};
    static const int heads[] = {1, 4, 12, 16, 20, 40, 64, 96, 128}, page_sizes[] = {16, 64, 256, 1, 32};
    for (size_t i = 0; i < LT_COUNT(heads); i++) {
        lt_attention_shape shape = mla(heads[i], 512, 64);
        check_paged((paged_shape){"empty sequences", shape, page_sizes[i % 3],
                                  .listed = {{1, 5}, {1, 0}, {1, 1}, {0, 0}, {1, 130}, end}});
        check_paged((paged_shape){"drafts", shape, page_sizes[i % 5],
                                  .listed = {{2, 65}, {1, 64}, {3, 2}, end}, .fp32_cache = i % 2});
        check_paged((paged_shape){"split", shape, page_sizes[(i + 1) % 3],
                                  .listed = {{1, 4100}, {2, 700}, end},
                                  .size = heads[i] > 16 ? RIG_LARGE : RIG_SMALL});
    }
    const lt_attention_shape shapes[] = {mla(16, 512, 64), mla(20, 256, 32), mla(3, 100, 10), gqa(9, 3, 64),
                                         gqa(8, 1, 128),   gqa(4, 4, 128),   gqa(6, 2, 38)};
    for (size_t i = 0; i < LT_COUNT(shapes); i++) {
        lt_attention_shape shape = shapes[i];
        check_paged((paged_shape){"decode", shape, 16, .listed = {{1, 33}, end}, .no_lse = true});
        check_paged(
            (paged_shape){"long decode", shape, 64, .listed = {{1, 3000}, {1, 0}, end}, .no_lse = true});
        check_paged((paged_shape){"mixed", shape, 16, .listed = {{1, 200}, {7, 7}, {70, 90}, end},
                                  .fp32_cache = i % 2});
        check_paged((paged_shape){"crowd", shape, 16, .listed = {end}, .crowd = 150});
        check_paged(
            (paged_shape){"more queries than rows", shape, 16, .listed = {{3, 0}, {9, 2}, {40, 17}, end}});
        check_paged((paged_shape){"window", shape, 32, .listed = {{1, 700}, {20, 150}, end}, .window = 70});
        check_paged(
            (paged_shape){"far pages", shape, 64, .listed = {{1, 500}, {2, 100}, end}, .far_pages = true});
        check_paged(
            (paged_shape){"nan", shape, 16, .listed = {{1, 20}, {1, 300}, {2, 40}, end}, .nan = true});
        check_paged(
            (paged_shape){"append", shape, 64, .listed = {{1, 9}, {160, 420}, end}, .size = RIG_LARGE});
    }
    /* Widths that fill only part of a tile, or more than one. */
    const lt_attention_shape widths[] = {mla(40, 256, 32), mla(16, 256, 64), mla(5, 512, 32), mla(2, 640, 64),
                                         gqa(4, 2, 40),    gqa(6, 2, 96),    gqa(2, 1, 256)};
    for (size_t i = 0; i < LT_COUNT(widths); i++)
        check_paged((paged_shape){"uncommon width", widths[i], 16,
                                  .listed = {{1, 300}, {widths[i].heads < 16 ? 9 : 1, 70}, end}});
    check_paged((paged_shape){"70,000 heads in all", mla(128, 512, 64), 16, .listed = {{550, 550}, end},
                              .window = 3, .size = RIG_LARGE});
    check_paged(
        (paged_shape){"70,000 heads in all", gqa(64, 8, 16), 16, .listed = {{1100, 1100}, end}, .window = 3});
    check_paged((paged_shape){"widest rows", mla(20, 2048, 256), 16, .listed = {{2, 200}, end}});
    const paged_shape widest_pairs = {
        .shape = gqa(32, 2, 640), 16, .listed = {{8, 100}, end}, .rounded = true};
    rig_check_attention(paged_case, &widest_pairs, RIG_SMALL, "attend_paged widest rows in bf16");
    check_paged((paged_shape){"largest batch", mla(16, 512, 64), 64, .listed = {{1, 9000}, end}, .crowd = 290,
                              .size = RIG_LARGE});
    for (int queries = 1; queries <= 4; queries++) /* each 64 heads' keys are split as finely as can be */
        check_paged((paged_shape){"most parts", mla(64, 512, 64), 8 << queries,
                                  .listed = {{queries, 8190 / queries}, end}, .size = RIG_LARGE});
    check_paged((paged_shape){"one long among short", mla(128, 512, 64), 64, .listed = {{1, 5000}, end},
                              .crowd = 60, .size = RIG_LARGE});
    check_paged(
        (paged_shape){"long context", mla(16, 512, 64), 64, .listed = {{1, 40000}, end}, .size = RIG_LARGE});
}

static void check_fp8_shape(lt_attention_shape shape, lt_row_format format) {
    const sequence end = {0, -1};
    int least_page = format == LT_ROWS_FP8_SCALED && shape.key_dim % 4 ? 4 : 1; /* which aligns the scales */
    const paged_shape cases[] = {
        {"empty sequences", shape, 64, .listed = {{1, 5}, {1, 0}, {0, 0}, {1, 130}, end}},
        {"drafts", shape, least_page, .listed = {{2, 65}, {1, 64}, {3, 2}, end}, .no_lse = true},
        {"split", shape, 256, .listed = {{1, 2100}, {2, 200}, end}},
        {"mixed", shape, 16, .listed = {{1, 200}, {7, 7}, {40, 50}, end}},
        {"window", shape, 32, .listed = {{1, 300}, {9, 150}, end}, .window = 70, .far_pages = true},
        {"nan", shape, 16, .listed = {{1, 20}, {1, 300}, {2, 40}, end}, .nan = true},
        {"crowd", shape, 16, .listed = {end}, .crowd = 150, .size = RIG_LARGE}};
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        paged_shape p = cases[i];
        p.format = format;
        p.size = shape.heads > 16 && i > 0 ? RIG_LARGE : p.size;
        check_paged(p);
    }
    paged_shape p = {.shape = shape, .page_size = 16, .format = format, .far_pages = shape.heads == 16};
    if (!shape.value_offset)
        rig_check_attention(gather_case, &p, RIG_SMALL, "gather %s rows of %d for %d heads",
                            format_name(format), shape.key_dim, shape.heads);
}

void check_fp8_attention(void) {
    const lt_attention_shape shapes[] = {mla(16, 512, 64), mla(40, 512, 64), mla(5, 256, 32), mla(3, 100, 10),
                                         gqa(9, 3, 64),    gqa(4, 4, 128),   gqa(6, 2, 38)};
    for (size_t i = 0; i < LT_COUNT(shapes); i++) {
        check_fp8_shape(shapes[i], LT_ROWS_FP8);
        check_fp8_shape(shapes[i], LT_ROWS_FP8_SCALED);
    }
    check_fp8_shape(mla(12, 512, 64), LT_ROWS_FP8_DS_MLA);
    check_fp8_shape(mla(128, 512, 64), LT_ROWS_FP8_DS_MLA);
}

/* The two calls of a step whose sequences share prefixes, and the ways that a GPU divides FP8 rows. */
static void check_latent_rows(lt_row_format format) {
    const sequence end = {0, -1};
    const paged_shape cases[] = {
        {"tails", mla(4, 512, 64), 16, .listed = {{1, 700}, {0, 90}, {3, 130}, {1, 0}, end}, .skipped = 90},
        {"tails, all skipped", mla(2, 512, 64), 64, .listed = {{1, 128}, {2, 70}, end}, .skipped = 100},
        {"prefixes", mla(8, 512, 64), 64, .listed = {{9, 128}, {2, 64}, {0, 0}, {0, 0}, end},
         .spare_tokens = 3},
        {"tails, split", mla(16, 512, 64), 32, .listed = {{1, 9000}, {4, 3000}, end}, .crowd = 20,
         .skipped = 70, .size = RIG_LARGE},
        {"prefixes", mla(16, 512, 64), 64, .listed = {{40, 1280}, {3, 640}, {0, 0}, end}, .spare_tokens = 1,
         .size = RIG_LARGE},
        {"most splits", mla(16, 512, 64), 64, .listed = {{1, 8400}, end}, .size = RIG_LARGE},
        {"most splits", mla(1, 512, 64), 16, .listed = {{1, 40000}, end}, .crowd = 290, .size = RIG_LARGE},
        {"most splits", mla(20, 512, 64), 128, .listed = {{1, 8100}, end}, .size = RIG_LARGE},
        {"five blocks", mla(96, 512, 64), 64, .listed = {{3, 1500}, {3, 700}, end}, .size = RIG_LARGE}};
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        paged_shape p = cases[i];
        p.format = format;
        check_paged(p);
    }
}

/* A GPU has a kernel for contexts that are said to be short. */
static void check_short_contexts(lt_row_format format) {
    const sequence end = {0, -1};
    const paged_shape cases[] = {
        {"short", mla(16, 512, 64), 64, .listed = {{1, 5}, {1, 0}, {0, 7}, {2, 33}, {1, 256}, end},
         .likely_length = 256},
        {"short, window", mla(20, 512, 64), 4, .listed = {{3, 200}, end}, .window = 70, .far_pages = true,
         .likely_length = 64},
        {"short, tails", mla(3, 512, 64), 16, .listed = {{1, 700}, {3, 130}, {1, 0}, end}, .skipped = 90,
         .spare_tokens = 2, .likely_length = 256},
        {"short, nan", mla(8, 512, 64), 16, .listed = {{1, 20}, {1, 100}, {2, 40}, end}, .nan = true,
         .likely_length = 256},
        {"short, but not so", mla(2, 512, 64), 32, .listed = {{1, 1000}, end}, .no_lse = true,
         .likely_length = 32},
        {"short, many blocks", mla(5, 512, 64), 64, .listed = {{1, 1700}, {1, 300}, end},
         .likely_length = 1024},
        {"short, crowd", mla(16, 512, 64), 64, .listed = {{1, 400}, end}, .crowd = 259, .likely_length = 64,
         .size = RIG_LARGE},
        {"short, crowd", mla(40, 512, 64), 16, .listed = {{4, 250}, end}, .crowd = 15, .likely_length = 256,
         .size = RIG_LARGE},
        {"short, no rotation", mla(4, 512, 0), 64, .listed = {{1, 150}, {2, 9}, end}, .likely_length = 256}};
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        paged_shape p = cases[i];
        p.format = format;
        if (format != LT_ROWS_FP8_DS_MLA || p.shape.key_dim > p.shape.value_dim)
            check_paged(p);
    }
}

static void check_paged_variants(lt_attention_shape shape, lt_row_format format, int page_size) {
    const sequence end = {0, -1};
    const variant all = {.window = 70, .soft_cap = 1.5f, .alibi = true};
    const paged_shape cases[] = {
        {"option: window", .listed = {{1, 700}, {1, 70}, {1, 71}, {0, 90}, {12, 133}, end},
         .variant.window = 70},
        {"option: window of one", .listed = {{1, 64}, {1, 0}, {5, 3}, {3, 130}, end}, .variant.window = 1},
        {"option: window, split", .listed = {{1, 1500}, {2, 60}, end}, .variant.window = 600},
        {"option: soft cap", .listed = {{1, 300}, {1, 0}, {7, 40}, end}, .variant.soft_cap = 1.5f},
        {"option: wide soft cap", .listed = {{2, 100}, end}, .variant.soft_cap = 1e4f},
        {"option: ALiBi", .listed = {{1, 600}, {1, 0}, {7, 40}, end}, .variant.alibi = true},
        {"option: all", .listed = {{1, 200}, {3, 2}, {20, 100}, end}, .variant = all},
        {"option: all, not causal", .listed = {{3, 200}, {9, 9}, end},
         .variant = {70, 30, true, .non_causal = true}},
        {"option: all, one rank of three", .listed = {{1, 900}, {1, 1}, {9, 150}, end},
         .variant = {400, 30, true, .shard = {1, 3, 1}}},
        {"option: all, a rank often empty", .listed = {{1, 16}, {1, 500}, {30, 125}, end},
         .variant = {9, 30, true, .shard = {3, 4, 16}}},
        {"option: all, a crowd", .listed = {{1, 9000}, end}, .crowd = 150, .variant = all, .size = RIG_LARGE},
        {"option: all, append", .listed = {{1, 9}, {160, 420}, end}, .variant = all, .size = RIG_LARGE}};
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        paged_shape p = cases[i];
        p.shape = shape;
        p.format = format;
        p.page_size = page_size;
        p.size = shape.heads > 16 ? RIG_LARGE : p.size;
        check_paged(p);
    }
}

static void check_variants(void) {
    check_paged_variants(mla(4, 512, 64), LT_ROWS_PLAIN, 16);
    check_paged_variants(mla(40, 512, 64), LT_ROWS_PLAIN, 256);
    check_paged_variants(mla(3, 512, 64), LT_ROWS_FP8_DS_MLA, 64);
    check_paged_variants(mla(96, 512, 64), LT_ROWS_FP8, 64);
    check_paged_variants(gqa(9, 3, 64), LT_ROWS_PLAIN, 32);
    check_paged_variants(gqa(4, 2, 128), LT_ROWS_FP8_SCALED, 16);
    check_paged_variants(gqa(6, 2, 38), LT_ROWS_PLAIN, 1);
}

void check_attention(void) {
    check_paged_shapes();
    check_variants();
    for (lt_row_format format = LT_ROWS_PLAIN; format <= LT_ROWS_FP8_SCALED; format++) {
        check_latent_rows(format);
        check_short_contexts(format);
    }
    static const expanded_shape expanded[] = {
        {"one token", 2, 128, 64, 128, .segments = {{{1, 1}, 0, 1}}},
        {"whole prompt", 3, 128, 64, 128, .segments = {{{300, 300}, 0, 300}}},
        {"ragged", 2, 128, 64, 128, .segments = {{{130, 200}, 0, 200}, {{5, 40}, 0, 40}, {{64, 64}, 0, 64}}},
        {"earlier slice", 1, 128, 64, 128, .segments = {{{40, 9000}, 512, 3000}}, .partial = true},
        {"partly unseen slice", 2, 128, 64, 128, .segments = {{{200, 456}, 400, 56}}, .partial = true},
        {"window", 2, 128, 64, 128, .segments = {{{150, 500}, 0, 500}}, .window = 100, .partial = true},
        {"ragged", 2, 192, 64, 256, .segments = {{{140, 170}, 0, 170}, {{9, 9}, 0, 9}, {{3, 70}, 0, 70}}},
        {"earlier slice", 1, 192, 64, 256, .segments = {{{20, 9000}, 0, 2100}}, .partial = true},
        {"two prompts", 5, 64, 32, 64, .segments = {{{100, 100}, 0, 100}, {{70, 270}, 0, 270}},
         .partial = true},
        {"two prompts", 3, 36, 10, 27, .segments = {{{50, 50}, 0, 50}, {{33, 99}, 7, 92}}},
        {"option: window", 2, 128, 64, 128, .segments = {{{150, 500}, 200, 300}, {{9, 9}, 0, 9}},
         .variant.window = 100},
        {"option: window past the slice", 1, 128, 64, 128, .segments = {{{140, 600}, 0, 400}},
         .partial = true, .variant.window = 130},
        {"option: soft cap", 2, 128, 64, 128, .segments = {{{70, 170}, 0, 170}}, .variant.soft_cap = 1.5f},
        {"option: ALiBi", 3, 192, 64, 256, .segments = {{{40, 300}, 100, 200}}, .partial = true,
         .variant.alibi = true},
        {"option: all", 3, 36, 10, 27, .segments = {{{50, 50}, 0, 50}, {{33, 99}, 7, 92}},
         .variant = {40, 1.5f, true}},
        {"option: all, not causal", 2, 64, 32, 64, .segments = {{{90, 200}, 0, 200}},
         .variant = {40, 30, true, true}},
        {"long prompt", 4, 128, 64, 128, .segments = {{{1100, 1100}, 0, 1100}}, .size = RIG_LARGE},
        {"long prompt", 3, 192, 64, 256, .segments = {{{900, 1000}, 0, 1000}}, .size = RIG_LARGE},
        {"many items", 150, 192, 64, 256, .segments = {{{130, 130}, 0, 130}, {{2, 81}, 0, 81}},
         .size = RIG_LARGE},
        {"many heads", 128, 128, 64, 128, .segments = {{{140, 140}, 0, 140}}, .size = RIG_LARGE},
        /* Arrays this large have a mapping of their own, so a read from before them faults. */
        {"short tiles", 16, 128, 64, 128, .segments = {{{401, 401}, 0, 401}, {{3, 4001}, 0, 4001}},
         .size = RIG_LARGE},
        {"pairs", 1, 128, 64, 128, .segments = {{{250, 4000}, 0, 4000}}},
        {"pairs", 40, 128, 64, 128, .segments = {{{1020, 8000}, 0, 8000}, {{3, 90}, 0, 90}}, .window = 200,
         .size = RIG_LARGE},
        {"pairs", 2, 192, 64, 256, .segments = {{{230, 3000}, 0, 3000}}, .size = RIG_LARGE},
        {"long slice", 2, 128, 64, 128, .segments = {{{140, 90000}, 0, 8192}}, .partial = true,
         .size = RIG_LARGE},
    };
    for (size_t i = 0; i < 2 * LT_COUNT(expanded); i++) {
        expanded_shape p = expanded[i / 2];
        p.rounded = i % 2;
        rig_check_attention(expanded_case, &p, p.size, "attend_expanded %s, %d heads of %d%s", p.name,
                            p.heads, p.nope_dim + p.rope_dim, p.rounded ? " rounded" : "");
    }

    const paged_shape gathers[] = {{.shape = mla(16, 512, 64), .page_size = 16, .far_pages = true},
                                   {.shape = mla(3, 101, 10), .page_size = 1},
                                   {.shape = mla(16, 256, 32), .page_size = 64, .fp32_cache = true}};
    for (const paged_shape *p = gathers; p < gathers + LT_COUNT(gathers); p++)
        rig_check_attention(gather_case, p, RIG_SMALL, "gather rows of %d", p->shape.key_dim);
    static const merge_shape merges[] = {{27, 2, true},
                                         {128, 2, true},
                                         {512, 4},
                                         {27, 3},
                                         {512, 2, .permuted = true},
                                         {40, 3, true, true},
                                         {512, 14},
                                         {24, 14, true, true}};
    for (const merge_shape *p = merges; p < merges + LT_COUNT(merges); p++)
        rig_check_attention(merge_case, p, RIG_SMALL, "merge %d%s parts of %d", p->count,
                            p->permuted ? " permuted" : "", p->dim);
}
