/* The indexer's scores, the choice of the best positions, and their slots. */
#include "batches.h"

typedef struct scores_shape {
    const char *name;
    int heads, width, page_size;
    sequence listed[LISTED]; /* ends at a negative length */
    int crowd;               /* further sequences with one query */
    int window;
    int skipped, dropped; /* tokens before and after the part to score */
    bool far_pages;
    rig_size size;
    lt_row_format format;
} scores_shape;

static float typical_score(rig *r, const lt_index_scores_args *args, const lt_visible *visible) {
    double squares = 0, count = 0;
    for (int t = 0; t < args->tokens; t++) {
        const float *scores = rig_host(r, lt_row(args->scores, t));
        count += visible[t].end - visible[t].first;
        for (int p = visible[t].first; p < visible[t].end; p++)
            squares += (double)scores[p] * scores[p];
    }
    return (float)sqrt(squares / count);
}

/* The kernel may have left anything in the scores that a query does not see. They get a typical size, since
 * errors are judged against a row's RMS, and a query may see just one score in which the heads cancel. */
static void clear_unseen(rig *r, const lt_index_scores_args *args) {
    const lt_visible *visible = rig_host(r, args->batch.visible + args->first_token);
    float typical = typical_score(r, args, visible);
    for (int t = 0; t < args->tokens; t++) {
        float *scores = rig_host(r, lt_row(args->scores, t));
        for (int p = 0; p < args->scores.stride; p++)
            if (p < visible[t].first || p >= visible[t].end)
                scores[p] = typical;
    }
}

static void scores_case(rig *r, const void *parameters) {
    const scores_shape *p = parameters;
    sequence sequences[MAX_SEQUENCES];
    int count = list_sequences(p->listed, p->crowd, sequences), longest = 1;
    for (int s = 0; s < count; s++)
        longest = LT_MAX(longest, sequences[s].length);
    lt_index_scores_args args = {.heads = p->heads, .first_token = p->skipped};
    args.keys = (lt_paged_rows){
        .dtype = p->format != LT_ROWS_PLAIN ? LT_E4M3 : rig_cache_dtype(r, p->heads % 32 ? LT_F32 : LT_BF16),
        .width = p->width,
        .page_size = p->page_size,
        .format = p->format};
    make_cache(r, sequences, count, p->far_pages, &args.keys, &args.batch);
    make_batch(r, sequences, count, p->window, &args.batch);
    args.tokens = args.batch.tokens - p->skipped - p->dropped;
    args.queries = rig_input(r, args.batch.tokens, p->heads * p->width, r->dtype, 1);
    for (int t = 0; t < args.batch.tokens; t++) /* so that heads differ in their FP8 scales */
        rig_set(r, args.queries, t, t % p->heads * p->width, 9);
    args.weights = rig_input(r, args.batch.tokens, p->heads, LT_F32, 1);
    /* The products are exact in bf16 too, but Hopper adds FP8 products with about 14 bits. */
    int stride = (int)lt_round_up(longest, 256);
    float tolerance = r->dtype == LT_BF16 && p->format == LT_ROWS_FP8_SCALED ? 4e-3f : 1e-4f;
    args.scores = (lt_rows){rig_table(r, args.tokens, stride, LT_F32, tolerance), LT_F32, stride};
    rig_scratch(r, lt_attention_scratch(r->target));
    while (rig_repeat(r))
        r->kernels->index_scores(r->exec, &args);
    clear_unseen(r, &args);
}

static void check_scores(scores_shape p) {
    static const lt_row_format formats[] = {LT_ROWS_PLAIN, LT_ROWS_FP8_SCALED, LT_ROWS_MXFP4};
    for (int i = 0; i < (p.width % LT_MIN_GROUP ? 2 : 3); i++) {
        p.format = formats[i];
        rig_check(scores_case, &p, p.size, "index_scores %s, %d heads of %d, %s pages of %d", p.name, p.heads,
                  p.width, format_name(p.format), p.page_size);
    }
}

static void check_scores_shapes(void) {
    const sequence end = {0, -1};
    static const int heads[] = {16, 32, 64, 1, 5, 20, 72}, page_sizes[] = {64, 16, 256, 1, 4, 32, 128};
    for (size_t i = 0; i < LT_COUNT(heads); i++) {
        check_scores((scores_shape){"decode", heads[i], 128, page_sizes[i],
                                    .listed = {{1, 5}, {1, 0}, {0, 9}, {1, 257}, {1, 128}, end}});
        check_scores((scores_shape){"drafts", heads[i], 128, page_sizes[(i + 1) % LT_COUNT(page_sizes)],
                                    .listed = {{2, 129}, {1, 64}, {3, 2}, end}});
        check_scores((scores_shape){"mixed", heads[i], 128, page_sizes[(i + 5) % LT_COUNT(page_sizes)],
                                    .listed = {{1, 700}, {37, 290}, {0, 0}, {19, 19}, end}, .skipped = (int)i,
                                    .dropped = 3, .size = heads[i] > 16 ? RIG_LARGE : RIG_SMALL});
    }
    static const int widths[] = {16, 36, 64, 96, 256};
    for (size_t i = 0; i < LT_COUNT(widths); i++)
        check_scores((scores_shape){"mixed", i % 2 ? 3 : 16, widths[i], page_sizes[i],
                                    .listed = {{1, 300}, {11, 70}, {5, 5}, end}, .skipped = 4});
    check_scores((scores_shape){"cut prompt", 32, 128, 64, .listed = {{3, 3}, {300, 300}, {2, 9}, end},
                                .skipped = 125, .dropped = 171});
    check_scores((scores_shape){"window", 16, 128, 16, .listed = {{1, 700}, {20, 400}, end}, .window = 70});
    check_scores((scores_shape){"far pages", 32, 128, 64, .listed = {{1, 500}, end}, .far_pages = true});
    check_scores((scores_shape){"crowd", 4, 128, 16, .listed = {end}, .crowd = 290});
    check_scores((scores_shape){"no tokens", 16, 128, 64, .listed = {{2, 9}, end}, .skipped = 2});
    check_scores((scores_shape){"long decode", 16, 128, 64, .listed = {{1, 150000}, {1, 70}, {1, 9000}, end},
                                .size = RIG_LARGE});
    check_scores((scores_shape){"long prompt", 16, 128, 16, .listed = {{2100, 2100}, end}, .window = 40,
                                .size = RIG_LARGE});
    check_scores((scores_shape){"append", 64, 128, 64, .listed = {{9, 5000}, end}, .size = RIG_LARGE});
}

typedef enum pattern {
    RANDOM,
    LAST_BIT,
    EQUAL,
    SPECIAL,
    FEW_VALUES,
    RISING,
    FALLING,
    COMB,
    PATTERNS
} pattern;

static float make_score(rig *r, pattern kind, int position) {
    static const float special[] = {0.0f, -0.0f, INFINITY, -INFINITY, NAN, -NAN, 0x1p-149f, -0x1p-149f, 0.0f};
    switch (kind) {
    case LAST_BIT:
        return lt_float_from_bits(lt_float_bits(1) + rig_random(r, 10000));
    case EQUAL:
        return -3;
    case SPECIAL:
        return special[rig_random(r, LT_COUNT(special))];
    case FEW_VALUES:
        return (float)rig_random(r, 40) - 20;
    case RISING:
        return (float)position;
    case FALLING:
        return (float)-position;
    case COMB: /* an even sample of 65,536 meets only the teeth */
        return (float)rig_random(r, 1 << 20) + (position % 128 < 8 ? 1 << 20 : 0);
    default:
        return (float)rig_random(r, 1 << 20) * (float)rig_random(r, 1 << 20) * 0x1p-36f - 4;
    }
}

typedef struct choice_shape {
    int tokens, k, length;
    int step;  /* by which each token sees less than the one before */
    int first; /* of the positions that odd tokens see */
    rig_size size;
    int page_size; /* to make slots, or 0 */
} choice_shape;

/* Token t has pattern t. Unseen scores would win. */
static void top_k_case(rig *r, const void *parameters) {
    const choice_shape *p = parameters;
    lt_top_k_args args = {.tokens = rig_tokens(r, p->tokens), .k = p->k};
    int stride = (int)lt_round_up(p->length + 1, 256);
    args.scores = (lt_rows){rig_table(r, args.tokens, stride, LT_F32, 0), LT_F32, stride};
    args.visible = rig_table(r, args.tokens, 2, LT_F32, 0);
    lt_visible *visible = rig_host(r, args.visible);
    for (int t = 0; t < args.tokens; t++) {
        int phase = t % RIG_PERIOD, end = LT_MAX(p->length - phase * p->step, 0);
        visible[t] = (lt_visible){phase % 2 ? LT_MIN(p->first, end) : 0, end};
        float *scores = rig_host(r, lt_row(args.scores, t));
        for (int i = 0; i < stride; i++)
            scores[i] = t > phase                          ? scores[i - (int64_t)RIG_PERIOD * stride]
                        : i >= visible[t].first && i < end ? make_score(r, (pattern)(t % PATTERNS), i)
                                                           : INFINITY;
    }
    args.positions = rig_table(r, args.tokens, p->k, LT_F32, 0);
    memset(rig_host(r, args.positions), 0x7f, (size_t)args.tokens * (size_t)p->k * sizeof(int32_t));
    if (p->page_size) { /* the tokens follow three others, and the last has a sequence to itself */
        const sequence sequences[] = {{2, 9}, {args.tokens, p->length}, {0, 0}, {1, p->length}};
        lt_paged_rows cache = {.dtype = LT_BF16, .width = 1, .page_size = p->page_size};
        make_cache(r, sequences, LT_COUNT(sequences), false, &cache, &args.slots.batch);
        make_batch(r, sequences, LT_COUNT(sequences), 0, &args.slots.batch);
        args.slots.first_token = 3;
        args.slots.page_size = p->page_size;
        args.slots.counts = rig_table(r, 1, args.tokens, LT_F32, 0);
    }
    rig_scratch(r, lt_attention_scratch(r->target));
    while (rig_repeat(r))
        r->kernels->top_k(r->exec, &args);
}

typedef struct compact_shape {
    int k, page_size;
    lt_shard shard;
} compact_shape;

static void compact_case(rig *r, const void *parameters) {
    const compact_shape *p = parameters;
    static const sequence sequences[] = {{1, 3000}, {0, 5}, {7, 900}, {2, 40}};
    lt_compact_args args = {.k = p->k, .page_size = p->page_size, .shard = p->shard};
    lt_paged_rows cache = {.dtype = LT_BF16, .width = 1, .page_size = p->page_size};
    make_cache(r, sequences, LT_COUNT(sequences), false, &cache, &args.batch);
    make_batch(r, sequences, LT_COUNT(sequences), 0, &args.batch);
    int tokens = args.batch.tokens;
    args.positions = rig_table(r, tokens, p->k, LT_F32, 0);
    const lt_visible *visible = rig_host(r, args.batch.visible);
    int32_t *positions = rig_host(r, args.positions);
    for (int t = 0; t < tokens; t++) /* token 0 has no gap, and the last has nothing else */
        for (int i = 0; i < p->k; i++)
            *positions++ = (int)rig_random(r, (uint32_t)tokens - 1) < t
                               ? -1
                               : (int)rig_random(r, (uint32_t)visible[t].end);
    args.slots = (int32_t *)rig_vector(r, (size_t)tokens * (size_t)p->k, 0, 1);
    args.counts = rig_table(r, 1, tokens, LT_F32, 0);
    rig_scratch(r, lt_attention_scratch(r->target));
    while (rig_repeat(r))
        r->kernels->compact(r->exec, &args);
}

void check_indexer(void) {
    check_scores_shapes();
    static const choice_shape choices[] = {
        {7, 1, 10000},
        {7, 100, 10000, .first = 1001},
        {7, 2048, 10000},
        {13, 2048, 2054, .step = 1},
        {13, 100, 700, .step = 60, .first = 3},
        {1, 2048, 70001},
        {2, 100, 200003, .step = 9, .first = 33001},
        {7, 4000, 20000, .first = 6},
        {300, 37, 1500, .step = 99, .first = 130},
        {7, 5000, 9001, .step = 700},
        {0, 16, 100},
        {13, 100, 650, .step = 60, .first = 3, .page_size = 16},
        {3, 2500, 20001, .step = 6000, .page_size = 64},
        {8, 512, 5 << 20, .step = 1 << 19, .size = RIG_LARGE},
        {32, 2048, 131072, .step = 1001, .first = 77, .size = RIG_LARGE},
        {8, 2048, 65536, .size = RIG_LARGE},
        {7, 2048, 1 << 20, .step = 100003, .size = RIG_LARGE},
        {1100, 2048, 9000, .step = 601, .size = RIG_LARGE},
        {140, 2048, 40000, .step = 3001, .first = 5, .size = RIG_LARGE},
    };
    for (const choice_shape *p = choices; p < choices + LT_COUNT(choices); p++)
        rig_check(top_k_case, p, p->size, "top_k %d of %d, %d tokens", p->k, p->length, p->tokens);
    static const compact_shape compactions[] = {{2048, 64, {0, 1, 1}},
                                                {1, 1, {0, 1, 1}},
                                                {100, 16, {1, 2, 1}},
                                                {2500, 64, {2, 4, 16}},
                                                {33, 256, {2, 3, 4}}};
    for (const compact_shape *p = compactions; p < compactions + LT_COUNT(compactions); p++)
        rig_check(compact_case, p, RIG_SMALL, "compact %d, rank %d of %d, pages of %d", p->k, p->shard.rank,
                  p->shard.ranks, p->page_size);
}
