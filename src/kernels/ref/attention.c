#include "kernels/attention.h"
#include "kernels/ref/ref.h"

enum { MAX_VALUE_DIM = 2048, MAX_KEY_DIM = MAX_VALUE_DIM + 512 };

/* A softmax-weighted sum of values, taken one key at a time. */
typedef struct softmax {
    double top, sum;
    double values[MAX_VALUE_DIM];
    int dim;
} softmax;

static void softmax_begin(softmax *s, int dim) {
    s->top = -INFINITY;
    s->sum = 0;
    s->dim = dim;
    memset(s->values, 0, (size_t)dim * sizeof *s->values);
}

static void softmax_add(softmax *s, double score, lt_rows value) {
    if (score == -INFINITY)
        return;
    double top = fmax(s->top, score), fade = exp(s->top - top), weight = exp(score - top);
    for (int i = 0; i < s->dim; i++)
        s->values[i] = s->values[i] * fade + weight * lt_ref_get(value, 0, i);
    s->sum = s->sum * fade + weight;
    s->top = top;
}

/* Writes the result of token t and head h. */
static void softmax_end(const softmax *s, lt_rows output, float *lse, int heads, int64_t t, int64_t h) {
    for (int i = 0; i < s->dim; i++)
        lt_ref_set(output, t, h * s->dim + i, s->sum == 0 ? 0 : s->values[i] / s->sum);
    if (lse)
        lse[t * heads + h] = (float)(s->top + log(s->sum));
}

static double dot(lt_rows a, lt_rows b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += (double)lt_ref_get(a, 0, i) * lt_ref_get(b, 0, i);
    return sum;
}

static int slot_of(const lt_paged_rows *cache, const int32_t *page_table, int position) {
    return page_table[position / cache->page_size] * cache->page_size + position % cache->page_size;
}

/* `count` elements of a slot's row, from `first` on. */
static lt_rows read_slot(const lt_paged_rows *cache, int slot, int first, int count, float *values) {
    for (int i = 0; i < count; i++)
        values[i] = lt_row_element(cache, slot / cache->page_size, slot % cache->page_size, first + i);
    return (lt_rows){values, LT_F32, 0};
}

/* Returns the product of head h's query with a slot's key, and fills `value`, which has room for a key. */
static double read_head(lt_attention_shape shape, const lt_paged_rows *cache, int slot, lt_rows query, int h,
                        float *value) {
    int group = h / (shape.heads / shape.kv_heads);
    double product =
        dot(query, read_slot(cache, slot, group * shape.key_dim, shape.key_dim, value), shape.key_dim);
    if (shape.value_offset) /* otherwise the value is the front of the key */
        read_slot(cache, slot, shape.value_offset + group * shape.value_dim, shape.value_dim, value);
    return product;
}

/* What the options make of the score of token t's head h for a row. */
static double adjust(const lt_attention_options *options, double score, int t, int64_t h, int row) {
    if (options->soft_cap)
        score = options->soft_cap * tanh(score / options->soft_cap);
    if (options->slopes)
        score -=
            options->slopes[h] * fabs((double)options->positions[t] - lt_shard_position(options->shard, row));
    return score;
}

static void attend_paged_head(const lt_attend_paged_args *args, const int32_t *page_table, int t, int h) {
    lt_rows query = lt_rows_at(args->queries, t, (int64_t)h * args->shape.key_dim);
    softmax s;
    softmax_begin(&s, args->shape.value_dim);
    lt_visible seen = lt_rows_seen(&args->options, args->batch.visible, t);
    for (int row = seen.first; row < seen.end; row++) {
        float value[MAX_KEY_DIM];
        double product =
            read_head(args->shape, &args->cache, slot_of(&args->cache, page_table, row), query, h, value);
        softmax_add(&s, adjust(&args->options, args->scale * product, t, h, row),
                    (lt_rows){value, LT_F32, 0});
    }
    softmax_end(&s, args->output, args->lse, args->shape.heads, t, h);
}

static void attend_sparse(lt_exec exec, const lt_attend_sparse_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++)
        for (int h = 0; h < args->shape.heads; h++) {
            const int32_t *slots = args->slots + (int64_t)t * args->k;
            lt_rows query = lt_rows_at(args->queries, t, (int64_t)h * args->shape.key_dim);
            softmax s;
            softmax_begin(&s, args->shape.value_dim);
            float value[MAX_KEY_DIM];
            for (int i = 0; i < args->counts[t]; i++)
                if (slots[i] >= 0)
                    softmax_add(&s,
                                args->scale * read_head(args->shape, &args->cache, slots[i], query, h, value),
                                (lt_rows){value, LT_F32, 0});
            softmax_end(&s, args->output, args->lse, args->shape.heads, t, h);
        }
}

static void attend_paged(lt_exec exec, const lt_attend_paged_args *args) {
    (void)exec;
    const lt_attention_batch *batch = &args->batch;
    for (int s = 0; s < batch->sequences; s++)
        for (int t = batch->query_starts[s]; t < batch->query_starts[s + 1]; t++)
            for (int h = 0; h < args->shape.heads; h++)
                attend_paged_head(
                    args, batch->page_tables + (int64_t)batch->batch_slots[s] * batch->table_stride, t, h);
}

static void gather(lt_exec exec, const lt_gather_args *args) {
    (void)exec;
    for (int s = 0; s < args->slice->count; s++) {
        lt_segment segment = args->slice->segments[s];
        const int32_t *page_table = args->page_tables + (int64_t)segment.batch_slot * args->table_stride;
        for (int key = 0; key < segment.key_count; key++) {
            float values[MAX_KEY_DIM];
            read_slot(&args->cache, slot_of(&args->cache, page_table, segment.position + key), 0,
                      args->cache.width, values);
            for (int i = 0; i < args->cache.width; i++)
                lt_ref_set(args->output, segment.key_start + key, i, values[i]);
        }
    }
}

static void attend_expanded_head(const lt_attend_expanded_args *args, lt_segment segment, int t, int64_t h) {
    lt_rows query = lt_rows_at(args->queries, t, h * (args->nope_dim + args->rope_dim));
    softmax s;
    softmax_begin(&s, args->value_dim);
    lt_visible seen = lt_rows_seen(&args->options, args->visible, t);
    for (int key = 0; key < segment.key_count; key++) {
        int position = segment.position + key, row = segment.key_start + key;
        if (position < seen.first || position >= seen.end)
            continue;
        lt_rows head = lt_rows_at(args->keys_values, row, h * (args->nope_dim + args->value_dim));
        double score =
            dot(query, head, args->nope_dim) +
            dot(lt_rows_at(query, 0, args->nope_dim), lt_rows_at(args->rope_keys, row, 0), args->rope_dim);
        softmax_add(&s, adjust(&args->options, args->scale * score, t, h, position),
                    lt_rows_at(head, 0, args->nope_dim));
    }
    softmax_end(&s, args->output, args->lse, args->heads, t, h);
}

static void attend_expanded(lt_exec exec, const lt_attend_expanded_args *args) {
    (void)exec;
    for (int s = 0; s < args->slice->count; s++) {
        lt_segment segment = args->slice->segments[s];
        for (int t = segment.query_start; t < segment.query_start + segment.query_count; t++)
            for (int h = 0; h < args->heads; h++)
                attend_expanded_head(args, segment, t, h);
    }
}

/* A partial result enters a softmax as one key would: its LSE is the score, and its output the value. */
static void merge(lt_exec exec, const lt_merge_args *args) {
    (void)exec;
    for (int64_t t = 0; t < args->tokens; t++)
        for (int64_t h = 0; h < args->heads; h++) {
            softmax s;
            softmax_begin(&s, args->value_dim);
            for (int part = 0; part < args->count; part++) {
                int64_t row = lt_merge_row(args, part, t);
                if (row >= 0)
                    softmax_add(&s, lt_merge_part_lse(args, part)[row * args->heads + h],
                                lt_rows_at(lt_merge_part(args, part), row, h * args->value_dim));
            }
            softmax_end(&s, args->output, args->lse, args->heads, t, h);
        }
}

static const char *refusal(const lt_device *device, const lt_attention_needs *needs) {
    if (device->kind != LT_DEVICE_CPU)
        return "it runs on the CPU only";
    if (needs->shape.value_dim > MAX_VALUE_DIM || needs->expanded_value_dim > MAX_VALUE_DIM)
        return "it takes values of up to 2,048 elements";
    return NULL;
}

const lt_attention_backend *lt_reference_attention(void) {
    static const lt_attention_backend backend = {.name = "reference",
                                                 .refusal = refusal,
                                                 .attend_paged = attend_paged,
                                                 .gather = gather,
                                                 .attend_expanded = attend_expanded,
                                                 .merge = merge,
                                                 .attend_sparse = attend_sparse};
    return &backend;
}
