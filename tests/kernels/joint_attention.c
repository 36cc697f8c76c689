/* Attention over a window and compressed rows, whether a back end does it in one call or in several. */
#include "attention/joint.h"
#include "batches.h"

#include <stdlib.h>

typedef struct joint_shape {
    int heads, dim, window, ratio;
    int k; /* 0 for all compressed rows */
    sequence listed[LISTED];
    int crowd;
    rig_size size;
    lt_row_format window_format, row_format;
} joint_shape;

/* Each token's rotations, and then their inverses. */
static const float *make_rotations(rig *r, int tokens) {
    int64_t count = (int64_t)tokens * LT_DS_ROPE;
    const float *device = rig_vector(r, 2 * (size_t)count, 0, 2);
    float *table = rig_host(r, device);
    for (float *cosines = table; cosines < table + count; cosines += LT_DS_ROPE)
        for (float *cosine = cosines, *sine = cosines + LT_DS_ROPE / 2; sine < cosines + LT_DS_ROPE;
             cosine++, sine++) {
            sine[count] = -(*sine = sinf(*cosine));
            cosine[count] = *cosine = cosf(*cosine);
        }
    return device;
}

/* Fills the compressed cache, whose page tables are laid out as the window's. Returns the rows that queries
 * see. */
static double make_rows(rig *r, const joint_shape *p, const sequence *sequences, lt_attention_step *step,
                        lt_attention_batch *batch, lt_paged_rows *cache) {
    sequence rows[MAX_SEQUENCES];
    int count = step->batch.sequences;
    for (int s = 0; s < count; s++)
        rows[s] = (sequence){sequences[s].queries, sequences[s].length / p->ratio};
    batch->table_stride = step->batch.table_stride;
    make_cache(r, rows, count, false, cache, batch);
    make_batch(r, rows, count, 0, batch);
    step->selection = (lt_selection){.k = p->k,
                                     .slots = rig_table(r, batch->tokens, LT_MAX(p->k, 1), LT_F32, 0),
                                     .counts = rig_table(r, batch->tokens, 1, LT_F32, 0)};
    lt_visible *visible = rig_host(r, batch->visible);
    int32_t *slots = rig_host(r, step->selection.slots), *counts = rig_host(r, step->selection.counts);
    const int32_t *positions = rig_host(r, step->positions);
    double seen = 0;
    for (int64_t s = 0, t = 0; s < count; s++) {
        const int32_t *pages = rig_host(r, batch->page_tables + (count - 1 - s) * batch->table_stride);
        for (int64_t end = t + rows[s].queries; t < end; t++) {
            visible[t].end = (positions[t] + 1) / p->ratio;
            seen += counts[t] = p->k ? LT_MIN(p->k, visible[t].end) : visible[t].end;
            for (int i = 0; p->k && i < counts[t]; i++) {
                int row = (int)(((int64_t)i * visible[t].end / counts[t] + 7 * t) % visible[t].end);
                slots[t * p->k + i] =
                    pages[row / cache->page_size] * cache->page_size + row % cache->page_size;
            }
        }
    }
    return seen;
}

static void list_for_host(const sequence *sequences, int count, int32_t *starts, int32_t *lengths) {
    starts[0] = 0;
    for (int s = 0; s < count; s++) {
        lengths[s] = sequences[s].length;
        starts[s + 1] = starts[s] + sequences[s].queries;
    }
}

static void joint_case(rig *r, const void *parameters) {
    const joint_shape *p = parameters;
    lt_attention_layer layer = {.shape = mla(p->heads, p->dim, 0),
                                .scale = 2 / sqrtf((float)p->dim),
                                .query_transform = {.heads = p->heads,
                                                    .head_dim = p->dim,
                                                    .rope_dim = LT_DS_ROPE,
                                                    .rope_interleaved = true},
                                .options.window = p->window};
    lt_joint_context context = {.window = describe_cache(r, layer.shape, p->window_format, r->dtype, 16),
                                .tokens_per_row = p->ratio,
                                .selected = p->k > 0};
    lt_attention_needs needs = needs_of(r, layer.shape, &context.window);
    needs.joint = needs.window = true;
    if (!rig_accepts(r, &needs))
        return;
    sequence sequences[MAX_SEQUENCES];
    int32_t lengths[MAX_SEQUENCES], starts[MAX_SEQUENCES + 1];
    int count = list_sequences(p->listed, p->crowd, sequences);
    list_for_host(sequences, count, starts, lengths);
    lt_attention_step step = {.kernels = r->kernels,
                              .backend = r->attention,
                              .host_query_starts = starts,
                              .host_lengths = lengths},
                      compressed = step;
    make_cache(r, sequences, count, false, &context.window, &step.batch);
    make_batch(r, sequences, count, 0, &step.batch);
    int tokens = step.batch.tokens, width = p->heads * p->dim;
    lt_attention_options options =
        make_options(r, (variant){.window = p->window}, p->heads, sequences, count, step.batch.visible);
    forget_behind_window(
        r, &(lt_attend_paged_args){.batch = step.batch, .cache = context.window, .options = options});
    step.limits = (lt_attention_limits){
        .target = r->target, .tokens = tokens, .sequences = count, .shard = options.shard};
    step.positions = options.positions;
    step.rotations = make_rotations(r, tokens);
    context.inverse_rotations = step.rotations + (int64_t)tokens * LT_DS_ROPE;
    double rows = (double)tokens * p->window;
    if (p->ratio) {
        context.compressed = describe_cache(r, layer.shape, p->row_format, r->dtype, p->ratio > 4 ? 2 : 32);
        context.compressed_step = &compressed;
        rows += make_rows(r, p, sequences, &step, &compressed.batch, &context.compressed);
    }
    layer.sinks = rig_vector(r, (size_t)p->heads, 3, 2);
    if (p->ratio != 1) {
        layer.query_transform.norm = (lt_norm){rig_vector(r, (size_t)p->dim, 1, 0), 0.3f};
        layer.query_transform.norm_dim = p->dim;
    }
    lt_rows queries = rig_input(r, tokens, width, r->dtype, 0.8f);
    rig_allow(r, queries.data, r->dtype, -1);
    /* The definition rounds the normalised queries, and its results four times. */
    lt_rows output = rig_output(r, tokens, width, r->dtype, 2 * rig_tolerance(r));
    rig_scratch(r, lt_attend_joint_scratch(&step.limits, &layer));
    size_t parts_bytes = 5 * lt_rows_bytes(tokens, width, r->dtype);
    void *parts = rig_memory(r, parts_bytes);
    rig_allow(r, parts, r->dtype, -1);
    if (!r->exec.scratch_bytes) /* the definition gets none, and needs room for the parts that it merges */
        r->exec = (lt_exec){.device = r->exec.device, .scratch = parts, .scratch_bytes = parts_bytes};
    rig_work(r, rows * (double)lt_row_bytes(&context.window), 4 * rows * width);
    while (rig_repeat(r))
        lt_attend_joint(r->exec, &step, &layer, &context, queries, output);
}

/* Latent attention without rotated columns, and with an LSE. */
static void windowless_case(rig *r, const void *parameters) {
    const joint_shape *p = parameters;
    lt_head_batch heads = {.shape = mla(p->heads, p->dim, 0)};
    lt_paged_rows cache = describe_cache(r, heads.shape, LT_ROWS_PLAIN, r->dtype, 32);
    lt_attention_needs needs = needs_of(r, heads.shape, &cache);
    needs.sparse = true;
    if (!rig_accepts(r, &needs))
        return;
    sequence sequences[MAX_SEQUENCES];
    int32_t lengths[MAX_SEQUENCES], starts[MAX_SEQUENCES + 1];
    int count = list_sequences(p->listed, p->crowd, sequences);
    list_for_host(sequences, count, starts, lengths);
    lt_attention_step step = {.backend = r->attention, .host_query_starts = starts, .host_lengths = lengths};
    step.batch.sequences = count;
    step.limits.shard = shard_of((variant){0});
    step.positions = rig_table(r, starts[count], 1, LT_F32, 0);
    int32_t *positions = rig_host(r, step.positions);
    for (int s = 0; s < count; s++)
        for (int t = starts[s]; t < starts[s + 1]; t++)
            positions[t] = lengths[s] - (starts[s + 1] - t);
    make_rows(r, p, sequences, &step, &step.batch, &cache);
    int width = p->heads * p->dim;
    float scale = 2 / sqrtf((float)p->dim);
    heads.tokens = step.batch.tokens;
    heads.queries = rig_input(r, heads.tokens, width, r->dtype, 1);
    heads.output = rig_output(r, heads.tokens, width, r->dtype, rig_tolerance(r));
    heads.lse = rig_table(r, heads.tokens, p->heads, LT_F32, 1e-3f);
    rig_scratch(r, lt_attention_scratch(r->target));
    while (rig_repeat(r))
        if (!lt_attend_without_window(r->exec, &step, scale, cache, &heads, true))
            r->attention->attend_sparse(
                r->exec, &(lt_attend_sparse_args){heads.shape, scale, heads.tokens, p->k,
                                                  step.selection.slots, step.selection.counts, cache,
                                                  heads.queries, heads.output, heads.lse});
}

static void check_formats(joint_shape p) {
    static const lt_row_format formats[][2] = {{LT_ROWS_MXFP8_ROPE, LT_ROWS_MXFP8_ROPE},
                                               {LT_ROWS_MXFP8, LT_ROWS_NVFP4},
                                               {LT_ROWS_PLAIN, LT_ROWS_PLAIN}};
    for (size_t i = 0; i < LT_COUNT(formats); i++) {
        p.window_format = formats[i][0];
        p.row_format = formats[i][1];
        rig_check_attention(
            joint_case, &p, p.size, "attend_joint %s, %d heads of %d, %d queries, ratio %d, k %d",
            format_name(p.row_format), p.heads, p.dim, p.listed[0].queries + p.crowd, p.ratio, p.k);
    }
}

void check_joint_attention(void) {
    const sequence end = {0, -1};
    const joint_shape shapes[] = {
        {4, 512, 24, 4, 12, {{1, 1}, {1, 3}, {5, 90}, end}},
        {3, 128, 17, 1, 40, {{2, 2}, {0, 5}, {7, 60}, end}},
        {9, 512, 33, 0, 0, {{1, 200}, {3, 34}, end}},
        {2, 512, 16, 16, 0, {{1, 15}, {2, 273}, end}},
        {8, 512, 128, 4, 512, {{1, 3000}, end}, .size = RIG_LARGE},
        {64, 512, 128, 128, 0, {{1, 5000}, {2, 128}, end}, .size = RIG_LARGE},
        {20, 512, 20, 1, 30, {{70, 100}, end}, .crowd = 70, .size = RIG_LARGE},
        {5, 512, 20, 2, 0, {{130, 130}, end}, .crowd = 290, .size = RIG_LARGE},
        {1, 512, 128, 4, 40, {{1, 50}, {230, 230}, {245, 400}, end}, .size = RIG_LARGE},
        {3, 512, 30, 0, 0, {{1100, 1300}, end}, .size = RIG_LARGE},
        {1, 512, 40, 1, 200, {{3, 700}, {500, 600}, end}, .size = RIG_LARGE},
        {8, 512, 8, 256, 0, {{2100, 2100}, end}, .size = RIG_LARGE},
        {8, 512, 128, 4, 512, {{1, 2500}, end}, .crowd = 31, .size = RIG_LARGE},
    };
    for (const joint_shape *p = shapes; p < shapes + LT_COUNT(shapes); p++)
        check_formats(*p);
    const joint_shape windowless[] = {
        {3, 512, 0, 1, 70, {{1, 1}, {2, 200}, end}},
        {8, 512, 0, 1, 2051, {{1, 5000}, end}, .size = RIG_LARGE},
        {2, 512, 0, 1, 300, {{2, 30}, {450, 600}, end}, .size = RIG_LARGE},
    };
    for (const joint_shape *p = windowless; p < windowless + LT_COUNT(windowless); p++)
        rig_check_attention(windowless_case, p, p->size, "attend_joint without a window, %d heads, k %d",
                            p->heads, p->k);
}
