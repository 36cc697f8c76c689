/* Embedding, normalisation, linear layers and the small utilities. */
#include "rig.h"

typedef struct linear_shape {
    int tokens, columns, rows[LT_MAX_PROJECTIONS];
    lt_dtype weights;
    bool norm, bias, accumulate, fp32_output, nan;
    lt_scale_groups groups;
    bool rounded; /* lt_linear_args.may_round */
} linear_shape;

/* Integer products take up to eight tokens everywhere. Otherwise the input and the weight may become bf16. */
static float rounded_tolerance(const rig *r, const linear_shape *shape, float peak) {
    bool integers = shape->tokens <= 8 && lt_dtype_is_grouped(shape->weights);
    return rig_rounded_tolerance(r, peak) +
           (rig_has_bf16_products(r) && !integers ? 2 * RIG_BF16_ROUNDING : 0);
}

static void linear_case(rig *r, const void *parameters) {
    const linear_shape *shape = parameters;
    if (shape->rounded && !lt_dtype_is_grouped(shape->weights) && !rig_accepts_bf16(r))
        return;
    int tokens = rig_tokens(r, shape->tokens);
    /* The residual stream is fp32. A query latent, the other input that gets a norm, is not. */
    lt_dtype input_dtype = shape->norm && shape->rows[1] ? LT_F32 : r->dtype;
    bool may_round = rig_may_round(r, shape->weights, shape->tokens, shape->columns);
    lt_linear_args args = {
        .tokens = tokens, .dtype = r->dtype, .accumulate = shape->accumulate, .may_round = shape->rounded};
    float tolerance = shape->rounded ? rounded_tolerance(r, shape, 3) : rig_tolerance(r);
    args.input = may_round && !shape->norm
                     ? rig_e4m3_input(r, tokens, shape->columns)
                     : rig_input(r, tokens, shape->columns, input_dtype, shape->norm ? 3 : 1);
    if (shape->norm)
        args.norm = rig_norm(r, shape->columns);
    if (shape->nan)
        rig_set(r, args.input, 1, 3, NAN);
    double bytes = 0, products = 0;
    for (; args.count < LT_MAX_PROJECTIONS && shape->rows[args.count]; args.count++) {
        int rows = shape->rows[args.count];
        lt_projection *projection = &args.projections[args.count];
        projection->weight = rig_grouped_weights(r, 1, rows, shape->columns,
                                                 rig_weight_dtype(r, shape->weights), shape->groups);
        projection->bias = shape->bias ? rig_vector(r, (size_t)rows, 0, 1) : NULL;
        projection->output = shape->accumulate
                                 ? rig_input(r, tokens, rows, LT_F32, 1)
                                 : rig_output(r, tokens, rows, shape->fp32_output ? LT_F32 : r->dtype, 0);
        rig_allow(r, projection->output.data, projection->output.dtype,
                  may_round && shape->norm ? RIG_E4M3_TOLERANCE : tolerance);
        bytes += (double)(lt_weight_bytes(projection->weight) + lt_scale_bytes(projection->weight));
        products += (double)tokens * rows * shape->columns;
    }
    rig_scratch(r, lt_linear_scratch(r->target, tokens, shape->columns));
    rig_work(r, bytes, 2 * products);
    while (rig_repeat(r))
        r->kernels->linear(r->exec, &args);
}

static void check_linear(linear_shape s, rig_size size) {
    size = rig_size_for(size, (double)s.tokens * s.columns * (s.rows[0] + s.rows[1]));
    rig_check(linear_case, &s, size, "linear %d x %d -> %d+%d %s%s%s%s%s%s", s.tokens, s.columns, s.rows[0],
              s.rows[1], lt_dtype_name(s.weights), s.norm ? " norm" : "", s.bias ? " bias" : "",
              s.accumulate ? " accumulate" : "", s.nan ? " nan" : "", s.rounded ? " rounded" : "");
}

/* A batch-invariant device gives the bits of one call to calls of every size. bf16 weights follow FP8 ones
 * where Hopper can mix them. */
static void invariant_case(rig *r, const void *parameters) {
    static const int sizes[] = {1, 1, 2, 5, 8, 13, 16, 17, 32, 33, 64, 65, 130, 260};
    const linear_shape *shape = parameters;
    int32_t differences = 0, *counted = rig_copy(r, &differences, sizeof differences);
    lt_linear_args all = {rig_tokens(r, shape->tokens), r->dtype, .count = shape->rows[1] ? 2 : 1};
    all.input = rig_input(r, all.tokens, shape->columns, shape->fp32_output ? LT_F32 : r->dtype, 1);
    if (shape->norm)
        all.norm = rig_norm(r, shape->columns);
    lt_rows pieces[2];
    for (int p = 0; p < all.count; p++) {
        lt_dtype type = p ? LT_BF16 : shape->weights, output = shape->fp32_output ? LT_F32 : r->dtype;
        float tolerance = type == LT_E4M3 ? RIG_E4M3_TOLERANCE : rig_tolerance(r);
        all.projections[p].weight =
            rig_grouped_weights(r, 1, shape->rows[p], shape->columns, type, shape->groups);
        all.projections[p].output = rig_output(r, all.tokens, shape->rows[p], output, tolerance);
        pieces[p] = rig_output(r, all.tokens, shape->rows[p], output, tolerance);
    }
    rig_scratch(r, lt_linear_scratch(r->target, all.tokens, shape->columns));
    r->exec.device->batch_invariant = true;
    while (rig_repeat(r)) {
        rig_project(r, &all, NULL, 0);
        lt_linear_args some = all;
        for (int first = 0, i = 0; first < all.tokens; first += some.tokens, i++) {
            some.tokens = LT_MIN(i < (int)LT_COUNT(sizes) ? sizes[i] : all.tokens, all.tokens - first);
            some.input = lt_rows_at(all.input, first, 0);
            for (int p = 0; p < all.count; p++)
                some.projections[p].output = lt_rows_at(pieces[p], first, 0);
            rig_project(r, &some, NULL, 0);
        }
    }
    r->exec.device->batch_invariant = false;
    for (int p = 0; p < all.count; p++)
        for (int t = 0; t < all.tokens; t++)
            differences +=
                memcmp(rig_host(r, lt_row(pieces[p], t)), rig_host(r, lt_row(all.projections[p].output, t)),
                       (size_t)shape->rows[p] * lt_dtype_bytes(pieces[p].dtype)) != 0;
    memcpy(rig_host(r, counted), &differences, sizeof differences);
}

void rig_project(rig *r, const lt_linear_args *args, const lt_cache_update_args *updates, int update_count) {
    if (r->exec.device->compute_capability == 90 && r->dtype == LT_BF16) {
        r->kernels->fused_linear(r->exec, args, updates, update_count);
        return;
    }
    lt_linear_args one = *args;
    one.count = 1;
    for (int p = 0; p < args->count; p++) {
        one.projections[0] = args->projections[p];
        r->kernels->linear(r->exec, &one);
    }
    for (int i = 0; i < update_count; i++)
        r->kernels->cache_update(r->exec, &updates[i]);
}

static void check_invariance(void) {
    const linear_shape shapes[] = {
        {2501, 7168, {592, 64}, LT_E4M3, .norm = true, .fp32_output = true},
        {1500, 2048, {1200}, LT_BF16, .norm = true, .fp32_output = true},
        {900, 1168, {2000}, LT_E4M3},
        {900, 256, {9000}, LT_E4M3, .norm = true},
        {900, 200, {3000}, LT_BF16},
        {700, 1024, {520, 64}, LT_E4M3_CODE, .norm = true, .groups = rig_groups(LT_E4M3_CODE, 1024, 2)}};
    for (const linear_shape *s = shapes; s < shapes + LT_COUNT(shapes); s++)
        rig_check(invariant_case, s, RIG_LARGE, "invariant linear %d -> %d+%d %s", s->columns, s->rows[0],
                  s->rows[1], lt_dtype_name(s->weights));
}

static void rms_norm_case(rig *r, const void *parameters) {
    int width = *(const int *)parameters;
    static const int32_t select[] = {4, 0, 8};
    lt_rms_norm_args all = {.tokens = 9, .width = width, .input = rig_input(r, 9, width, LT_F32, 0.05f)};
    all.norm = rig_norm(r, width);
    all.output = rig_output(r, 9, width, r->dtype, 2e-5f);
    lt_rms_norm_args some = all;
    some.tokens = LT_COUNT(select);
    some.select = rig_copy(r, select, sizeof select);
    some.output = rig_output(r, some.tokens, width, r->dtype, 2e-5f);
    lt_rms_norm_args converted = {9, width, all.input, .output = rig_output(r, 9, width, r->dtype, 0)};
    rig_scratch(r, lt_base_scratch(r->target));
    while (rig_repeat(r)) {
        r->kernels->rms_norm(r->exec, &converted);
        r->kernels->rms_norm(r->exec, &all);
        r->kernels->rms_norm(r->exec, &some);
    }
}

static void embed_case(rig *r, const void *parameters) {
    const linear_shape *shape = parameters;
    static const int32_t ids[] = {13, ~1, 10, 59, ~0, 9, 60}, latest[] = {17, 8};
    lt_embed_args args = {.tokens = LT_COUNT(ids), .ids = rig_copy(r, ids, sizeof ids), .first_token = 10};
    args.latest = rig_copy(r, latest, sizeof latest);
    args.table =
        rig_grouped_weights(r, 1, 50, shape->columns, rig_weight_dtype(r, shape->weights), shape->groups);
    args.output = rig_output(r, args.tokens, shape->columns, LT_F32, 0);
    lt_embed_args narrow = args;
    narrow.output = rig_output(r, args.tokens, shape->columns, r->dtype, 0);
    rig_scratch(r, lt_base_scratch(r->target));
    while (rig_repeat(r)) {
        r->kernels->embed(r->exec, &args);
        r->kernels->embed(r->exec, &narrow);
    }
}

static void utilities_case(rig *r, const void *parameters) {
    (void)parameters;
    enum { CHANGES = 700, ELEMENTS = 100003, READ_BYTES = 4096 * 300 };
    lt_table_change changes[CHANGES];
    for (int i = 0; i < CHANGES; i++)
        changes[i] = (lt_table_change){i * 3 % 1000, i};
    const lt_table_change *device_changes = rig_copy(r, changes, sizeof changes);
    int32_t *table = rig_memory(r, 1000 * sizeof *table);
    void *wide = rig_table(r, 1, ELEMENTS, LT_F32, 1e-6f),
         *narrow = rig_table(r, 1, ELEMENTS, LT_BF16, 1e-6f);
    float *data = rig_vector(r, READ_BYTES / sizeof *data, 0, 1);
    uint32_t *checksum = rig_memory(r, sizeof *checksum);
    while (rig_repeat(r)) {
        r->kernels->change_table(r->exec, table, device_changes, CHANGES);
        r->kernels->change_table(r->exec, table, device_changes, 0);
        r->kernels->fill_random(r->exec, wide, LT_F32, ELEMENTS, 5, 1, 0.5f);
        r->kernels->fill_random(r->exec, narrow, LT_BF16, ELEMENTS, 6, 0, 2);
        r->kernels->read_through(r->exec, data, READ_BYTES, checksum);
    }
}

void check_dense(void) {
    /* Both sides of the counts at which kernels change their method. */
    static const int counts[] = {0, 1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 130, 300, 1100};
    for (size_t i = 0; i < LT_COUNT(counts); i++) {
        int n = counts[i];
        lt_dtype stored = (lt_dtype)(i % 3);
        rig_size wide = n > 1000 ? RIG_LARGE : RIG_SMALL;
        check_linear((linear_shape){n, 256, {384, 576}, LT_BF16, .norm = true, .nan = true}, wide);
        check_linear((linear_shape){n, 1088, {200}, LT_BF16, .accumulate = true}, wide);
        check_linear((linear_shape){n, 200, {72, 40, 40}, stored, .norm = true, .bias = true}, RIG_SMALL);
        check_linear((linear_shape){n, 128, {320}, stored, .norm = true}, RIG_SMALL);
        check_linear((linear_shape){n, 77, {33, 1, 2, 16, 5, 4}, stored, .bias = true, .nan = true},
                     RIG_SMALL);
        check_linear((linear_shape){n, 192, {509}, stored, .fp32_output = true}, RIG_SMALL);
    }
    /* Few rows, and more columns than the deepest ring holds. */
    for (int n = 2; n <= 32; n += 10)
        check_linear((linear_shape){n, 2600, {40}, LT_BF16, .norm = true}, RIG_SMALL);
    static const int real_counts[] = {1, 8, 64, 512};
    for (size_t i = 0; i < LT_COUNT(real_counts); i++) {
        int n = real_counts[i];
        check_linear((linear_shape){n, 2048, {3072, 576}, LT_BF16, .norm = true}, RIG_LARGE);
        check_linear((linear_shape){n, 2048, {2048}, LT_BF16, .accumulate = true}, RIG_LARGE);
        check_linear((linear_shape){n, 16384, {1024}, LT_BF16, .accumulate = true}, RIG_LARGE);
    }
    /* Hopper splits the columns among the blocks of a cluster, or with few tokens among the warps of a block.
     */
    static const int split_counts[] = {1, 2, 8, 13, 32, 50, 128, 200};
    for (size_t i = 0; i < LT_COUNT(split_counts); i++) {
        int n = split_counts[i];
        lt_dtype stored = i % 2 ? LT_E4M3 : LT_BF16, other = i % 2 ? LT_BF16 : LT_E4M3;
        check_linear((linear_shape){n, 7168, {1536, 576}, stored, .norm = true, .nan = true}, RIG_LARGE);
        check_linear((linear_shape){n, 2048, {7168}, other, .accumulate = true}, RIG_LARGE);
        check_linear((linear_shape){n, 9040, {100, 8}, other, .norm = true, .bias = true}, RIG_LARGE);
    }
    /* One token: half a run of columns, odd rows, blocks that span two scales, and more rows than the ring
     * holds. */
    for (int fp8 = 0; fp8 < 2; fp8++) {
        lt_dtype stored = fp8 ? LT_E4M3 : LT_BF16;
        check_linear((linear_shape){1, 768, {3001, 15, 131}, stored, .norm = true, .bias = true}, RIG_LARGE);
        check_linear((linear_shape){1, 1536, {11263}, stored, .norm = true}, RIG_LARGE);
        check_linear((linear_shape){1, 7168, {2900, 576}, stored, .norm = true, .fp32_output = true},
                     RIG_LARGE);
        check_linear((linear_shape){1, 2304, {9000}, stored, .accumulate = true}, RIG_LARGE);
    }
    /* Wide weights, which a GPU cuts into its largest tiles. */
    for (int n = 40; n < 300; n += 105) {
        check_linear((linear_shape){n, 200, {23000, 72}, LT_BF16, .norm = true, .nan = true}, RIG_LARGE);
        check_linear((linear_shape){n, 328, {23000}, LT_BF16, .accumulate = true}, RIG_LARGE);
        check_linear((linear_shape){n, 328, {23000}, LT_BF16, .fp32_output = true}, RIG_LARGE);
        check_linear((linear_shape){n, 328, {23001}, LT_BF16, .bias = true}, RIG_LARGE);
    }
    check_linear((linear_shape){1, 2048, {102400}, LT_BF16, .fp32_output = true}, RIG_LARGE);

    check_invariance();

    static const int widths[] = {1, 77, 576, 7168};
    for (size_t i = 0; i < LT_COUNT(widths); i++) {
        rig_check(rms_norm_case, &widths[i], RIG_SMALL, "rms_norm %d", widths[i]);
        linear_shape table = {.columns = widths[i], .weights = (lt_dtype)((i + 1) % 3)};
        rig_check(embed_case, &table, RIG_SMALL, "embed %d", widths[i]);
    }
    rig_check(utilities_case, NULL, RIG_SMALL, "change_table, fill_random, read_through");
}

/* Blocks differ in size. The first is all zeros, and the last row is so small that it becomes subnormal. */
static void quantize_case(rig *r, const void *parameters) {
    const lt_weight *shape = parameters;
    lt_weight from = rig_weights(r, 1, shape->rows, shape->columns, shape->dtype);
    char *values = rig_host(r, from.data);
    size_t size = lt_dtype_bytes(from.dtype);
    for (int64_t i = 0; from.dtype != LT_F16 && i < (int64_t)from.rows * from.columns; i++) {
        int row = (int)(i / from.columns), block = row / LT_BLOCK + (int)(i % from.columns / LT_BLOCK) * 3;
        float scaled; /* aligned, which a weight need not be */
        lt_store(&scaled, from.dtype, 0,
                 block ? ldexpf(lt_load(values, from.dtype, i), block % 20 - 15 * (row == from.rows - 1))
                       : 0);
        memcpy(values + (size_t)i * size, &scaled, size);
    }
    uint8_t *data = rig_memory(r, (size_t)lt_round_up((int64_t)from.rows * from.columns, 2));
    float *scales = rig_memory(r, lt_scale_count(from) * sizeof *scales);
    while (rig_repeat(r))
        r->kernels->quantize(r->exec, from, data, scales);
}

void check_fp8_dense(void) {
    static const int counts[] = {0, 1, 2, 3, 5, 8, 9, 16, 17, 33, 64, 65, 130, 300};
    for (size_t i = 0; i < LT_COUNT(counts); i++) {
        int n = counts[i];
        check_linear((linear_shape){n, 320, {576, 136}, LT_E4M3, .norm = true, .nan = true}, RIG_SMALL);
        check_linear((linear_shape){n, 1680, {200}, LT_E4M3, .accumulate = true, .nan = true}, RIG_SMALL);
        check_linear((linear_shape){n, 256, {264, 33}, LT_E4M3, .bias = true}, RIG_SMALL);
        check_linear((linear_shape){n, 141, {131, 1, 16}, LT_E4M3, .norm = true, .bias = true}, RIG_SMALL);
    }
    static const int real_counts[] = {1, 8, 64, 2048};
    for (size_t i = 0; i < LT_COUNT(real_counts); i++) {
        int n = real_counts[i];
        check_linear((linear_shape){n, 2048, {3072, 576}, LT_E4M3, .norm = true}, RIG_LARGE);
        check_linear((linear_shape){n, 7168, {1024}, LT_E4M3, .accumulate = true}, RIG_LARGE);
        check_linear((linear_shape){n, 336, {11000}, LT_E4M3, .fp32_output = n == 64, .nan = true},
                     RIG_LARGE);
    }
    /* Enough tiles for FP8 tensor cores, with partial blocks both ways. */
    check_linear((linear_shape){300, 208, {2312, 136}, LT_E4M3, .norm = true, .nan = true}, RIG_SMALL);
    check_linear((linear_shape){300, 2352, {2312}, LT_E4M3, .norm = true}, RIG_LARGE);
    /* A bias keeps even many tokens off them. */
    check_linear((linear_shape){2000, 336, {1000}, LT_E4M3, .bias = true, .nan = true}, RIG_LARGE);
    static const lt_weight sources[] = {{NULL, LT_BF16, 576, 320},
                                        {NULL, LT_F32, 130, 259},
                                        {NULL, LT_BF16, 257, 77},
                                        {NULL, LT_F16, 200, 136},
                                        {NULL, LT_F32, 256, 256}};
    for (size_t i = 0; i < LT_COUNT(sources); i++)
        rig_check(quantize_case, &sources[i], RIG_SMALL, "quantize %d x %d %s to float8_e4m3fn",
                  sources[i].rows, sources[i].columns, lt_dtype_name(sources[i].dtype));
}

static void random_codes_case(rig *r, const void *parameters) {
    (void)parameters;
    enum { CODES = 8 * 30011 };
    void *codes = rig_memory(r, CODES);
    while (rig_repeat(r))
        r->kernels->fill_random(r->exec, codes, LT_INT8, CODES, 7, 0, 0);
}

static void check_grouped_linear(linear_shape s, size_t kind, rig_size size) {
    s.groups = rig_groups(s.weights, s.columns, kind);
    s.rounded = true;
    check_linear(s, size);
    s.rounded = false;
    if (size == RIG_SMALL && kind % 4 == 1)
        check_linear(s, size);
}

/* Tokens that differ in size as far as fp32 goes, side by side. The last has equal elements and meets a row
 * of equal codes: the largest sum that integers must hold. */
static void extreme_tokens_case(rig *r, const void *parameters) {
    static const float sizes[] = {0, 1e-28f, 1e30f};
    const linear_shape *shape = parameters;
    lt_linear_args args = {.tokens = shape->tokens, .dtype = r->dtype, .count = 1, .may_round = true};
    args.input = rig_input(r, args.tokens, shape->columns, r->dtype, 1);
    for (int t = 0; t < args.tokens; t++)
        for (int i = 0; i < shape->columns; i++) {
            float x = lt_load(rig_host(r, lt_row(args.input, t)), r->dtype, i);
            rig_set(r, args.input, t, i, t == args.tokens - 1 ? -1 : x * sizes[(args.tokens - t) % 3]);
        }
    lt_weight weight =
        rig_grouped_weights(r, 1, shape->rows[0], shape->columns, shape->weights, shape->groups);
    memset(rig_host(r, weight.data), weight.dtype == LT_E4M3_CODE ? 0x5f : 0x7f,
           (size_t)lt_array_bytes(weight.dtype, weight.columns));
    args.projections[0].weight = weight;
    args.projections[0].output =
        rig_output(r, args.tokens, weight.rows, r->dtype, rounded_tolerance(r, shape, 2));
    rig_scratch(r, lt_linear_scratch(r->target, args.tokens, shape->columns));
    while (rig_repeat(r))
        r->kernels->linear(r->exec, &args);
}

static void check_bf16_linear(void) {
    static const int counts[] = {1, 2, 7, 9, 13, 33, 41, 70, 210};
    static const lt_dtype types[] = {LT_BF16, LT_F16, LT_E4M3};
    for (size_t i = 0; i < LT_COUNT(counts) * LT_COUNT(types); i++) {
        int n = counts[i / LT_COUNT(types)];
        lt_dtype type = types[i % LT_COUNT(types)];
        check_linear((linear_shape){n, 1120, {77}, type, .accumulate = true, .nan = true, .rounded = true},
                     RIG_SMALL);
        check_linear((linear_shape){n, i % 4 ? 96 : 80, {200, 33, 16}, type, .norm = true, .rounded = true},
                     RIG_SMALL);
    }
    for (int n = 8; n <= 512; n *= 8)
        check_linear((linear_shape){n, 2048, {3072, 576}, LT_BF16, .norm = true, .rounded = true}, RIG_LARGE);
}

void check_grouped_dense(void) {
    check_bf16_linear();
    static const int counts[] = {0, 1, 2, 3, 4, 5, 8, 9, 17, 33, 65, 300}, real_counts[] = {1, 8, 64, 512};
    for (lt_dtype type = LT_INT8; type <= LT_E2M1; type++) {
        for (size_t i = 0; i < LT_COUNT(counts); i++) {
            int n = counts[i];
            check_grouped_linear((linear_shape){n, 384, {200, 72}, type, .norm = true, .nan = true}, i,
                                 RIG_SMALL);
            check_grouped_linear((linear_shape){n, 1152, {77}, type, .accumulate = true}, i + 1, RIG_SMALL);
            check_grouped_linear((linear_shape){n, 96, {131, 1, 16}, type, .bias = true}, i + 2, RIG_SMALL);
        }
        for (int n = 3; n < 20; n += 10) {
            /* More groups than the CPU takes at a time. */
            check_grouped_linear((linear_shape){n, 4256, {13}, type, .norm = true}, 2, RIG_SMALL);
            check_grouped_linear((linear_shape){n, 4352, {13}, type, .norm = true}, 2, RIG_SMALL);
            linear_shape extreme = {n, 256, {40}, type, .groups = rig_groups(type, 256, 0)};
            rig_check(extreme_tokens_case, &extreme, RIG_SMALL, "linear %d extreme tokens %s rounded", n,
                      lt_dtype_name(type));
        }
        /* A GPU's largest tiles, with partial ones every way. A bias keeps them off Hopper's kernel. */
        check_grouped_linear((linear_shape){300, 608, {9000, 72}, type, .norm = true, .nan = true}, 3,
                             RIG_LARGE);
        check_grouped_linear((linear_shape){145, 1408, {23000}, type, .accumulate = true}, 0, RIG_LARGE);
        check_grouped_linear((linear_shape){300, 672, {9001}, type, .bias = true, .nan = true}, 2, RIG_LARGE);
        /* More columns than the deepest ring holds, in short tiles and in tall ones. */
        for (int n = 2; n <= 32; n += 10)
            check_grouped_linear((linear_shape){n, 4640, {n % 20 == 2 ? 40 : 9000}, type, .norm = true}, 2,
                                 RIG_LARGE);
        size_t usual = type == LT_INT8 ? 0 : 2; /* the groups that --quantization makes */
        for (size_t i = 0; i < LT_COUNT(real_counts); i++) {
            int n = real_counts[i];
            check_grouped_linear((linear_shape){n, 2048, {3072, 576}, type, .norm = true}, usual, RIG_LARGE);
            check_grouped_linear((linear_shape){n, 2048, {2048}, type, .accumulate = true}, usual, RIG_LARGE);
        }
    }
    /* MXFP8, which Hopper's kernels for few tokens take. */
    for (int n = 1; n < 200; n *= 5) {
        check_grouped_linear((linear_shape){n, 1280, {2048, 130}, LT_E4M3_CODE, .norm = true}, 2, RIG_LARGE);
        check_grouped_linear((linear_shape){n, 5120, {900}, LT_E4M3_CODE, .accumulate = true}, 2, RIG_LARGE);
    }
    check_grouped_linear((linear_shape){1, 2048, {102400}, LT_INT8, .fp32_output = true}, 0, RIG_LARGE);
    linear_shape table = {.columns = 576, .weights = LT_INT8, .groups = rig_groups(LT_INT8, 576, 0)};
    rig_check(embed_case, &table, RIG_SMALL, "embed int8");
    rig_check(random_codes_case, NULL, RIG_SMALL, "fill_random int8");
}
