/* Operations on attention heads: normalising, rotating, storing, and MLA's absorbed projections. */
#include "kernels/ref/ref.h"

enum { MAX_ROW = 1 << 14 };

void lt_ref_rotations(lt_exec exec, const lt_rotations_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++) {
        float *row = args->output + (int64_t)t * 2 * args->pairs;
        for (int i = 0; i < args->pairs; i++) {
            float angle = (float)args->positions[t] * args->frequencies[i];
            row[i] = (float)(cos((double)angle) * args->scale);
            row[args->pairs + i] = (float)(sin((double)angle) * args->scale);
        }
    }
}

static void normalize(const lt_head_transform *transform, float *head) {
    int dim = transform->norm_dim;
    double mean = 0, variance = 0;
    for (int i = 0; i < dim && transform->norm_bias; i++)
        mean += (double)head[i] / dim;
    for (int i = 0; i < dim; i++)
        variance += (head[i] - mean) * (head[i] - mean) / dim;
    for (int i = 0; i < dim; i++)
        head[i] =
            (float)((head[i] - mean) / sqrt(variance + transform->norm.epsilon) * transform->norm.weight[i] +
                    (transform->norm_bias ? transform->norm_bias[i] : 0));
}

static void rotate(const lt_head_transform *transform, int t, float *head) {
    int pairs = transform->rope_dim / 2;
    float *part = head + (transform->rope_first ? 0 : transform->head_dim - transform->rope_dim);
    for (int i = 0; i < pairs; i++) {
        const float *rotation = transform->rotations + (int64_t)t * transform->rope_dim;
        int a = transform->rope_interleaved ? 2 * i : i, b = a + (transform->rope_interleaved ? 1 : pairs);
        double x = part[a], y = part[b];
        part[a] = (float)(x * rotation[i] - y * rotation[pairs + i]);
        part[b] = (float)(y * rotation[i] + x * rotation[pairs + i]);
    }
}

/* Reads head h of token t, transformed. */
static void read_head(const lt_head_transform *transform, lt_rows rows, int t, int64_t h, float *head) {
    for (int i = 0; i < transform->head_dim; i++)
        head[i] = lt_ref_get(rows, t, h * transform->head_dim + i);
    if (transform->norm.weight)
        normalize(transform, head);
    rotate(transform, t, head);
}

void lt_ref_transform(lt_exec exec, const lt_transform_args *args) {
    (void)exec;
    float head[MAX_ROW] = {0};
    for (int t = 0; t < args->tokens; t++)
        for (int64_t h = 0; h < args->transform.heads; h++) {
            read_head(&args->transform, args->rows, t, h, head);
            for (int i = 0; i < args->transform.head_dim; i++)
                lt_ref_set(args->rows, t, h * args->transform.head_dim + i, head[i]);
        }
}

float lt_ref_largest_magnitude(const float *values, int count) {
    float largest = 0;
    for (int i = 0; i < count; i++)
        largest = fmaxf(largest, fabsf(values[i]));
    return largest;
}

static void store_narrow_row(const lt_paged_rows *cache, int page, int row, const float *values) {
    uint8_t *bytes = lt_paged_row(cache, page, row), *scales = lt_narrow_scales(cache, page, row);
    int coded = lt_narrow_codes(cache), group = lt_narrow_group(cache->format);
    memset(scales, 0, 4 * (size_t)lt_row_scale_count(cache));
    for (int first = 0; first < coded; first += group, scales++) {
        *scales = lt_narrow_scale_byte(cache->format, lt_ref_largest_magnitude(values + first, group));
        float scale = lt_narrow_scale(cache->format, *scales);
        for (int i = first; i < first + group; i++)
            if (!lt_has_four_bits(cache->format))
                bytes[i] = lt_to_e4m3(values[i] / scale);
            else if (i % 2)
                bytes[i / 2] =
                    (uint8_t)(lt_to_e2m1(values[i - 1] / scale) | lt_to_e2m1(values[i] / scale) << 4);
    }
    for (int i = coded; i < cache->width; i++)
        lt_store(bytes + coded, LT_BF16, i - coded, values[i]);
}

void lt_ref_store_row(const lt_paged_rows *cache, int page, int row, const float *values) {
    if (lt_is_narrow(cache->format)) {
        store_narrow_row(cache, page, row, values);
        return;
    }
    char *bytes = lt_paged_row(cache, page, row);
    float scale = 1;
    for (int i = 0, span = lt_scale_span(cache); i < cache->width; i++) {
        if (cache->format == LT_ROWS_FP8_SCALED && i % span == 0)
            scale = lt_row_scales(cache, page, row)[i / span] =
                lt_key_scale(lt_ref_largest_magnitude(values + i, LT_MIN(span, cache->width - i)));
        if (cache->format == LT_ROWS_FP8)
            scale = lt_layer_scale(cache, i);
        if (cache->format == LT_ROWS_FP8_DS_MLA && i >= LT_DS_LATENT) {
            lt_store(bytes + LT_DS_ROPE_AT, LT_BF16, i - LT_DS_LATENT, values[i]);
            continue;
        }
        if (cache->format == LT_ROWS_FP8_DS_MLA && i % LT_DS_TILE == 0) {
            scale = lt_ds_tile_scale(lt_ref_largest_magnitude(values + i, LT_DS_TILE));
            lt_store(bytes + LT_DS_SCALES_AT, LT_F32, i / LT_DS_TILE, scale);
        }
        lt_store(bytes, cache->dtype, i, values[i] / scale);
    }
}

void lt_ref_cache_update(lt_exec exec, const lt_cache_update_args *args) {
    (void)exec;
    const lt_paged_rows *cache = &args->cache;
    float row[MAX_ROW] = {0};
    for (int t = 0; t < args->tokens; t++) {
        for (int i = 0; i < cache->width; i++)
            row[i] = lt_ref_get(args->input, t, i);
        for (int64_t h = 0; h < args->transform.heads; h++)
            read_head(&args->transform, args->input, t, h, row + h * args->transform.head_dim);
        if (args->slots[t] >= 0)
            lt_ref_store_row(cache, args->slots[t] / cache->page_size, args->slots[t] % cache->page_size,
                             row);
    }
}

void lt_ref_absorb(lt_exec exec, const lt_absorb_args *args) {
    (void)exec;
    const lt_up_projection *up = &args->up;
    int latent = up->weight.columns, head_dim = args->transform.head_dim;
    float head[MAX_ROW] = {0};
    for (int t = 0; t < args->tokens; t++)
        for (int64_t h = 0; h < up->heads; h++) {
            read_head(&args->transform, args->input, t, h, head);
            lt_rows to = lt_rows_at(args->output, t, h * (latent + head_dim - up->nope_dim));
            for (int i = 0; i < latent; i++) {
                double sum = 0;
                for (int n = 0; n < up->nope_dim; n++)
                    sum += (double)head[n] *
                           lt_ref_weight(up->weight, h * (up->nope_dim + up->value_dim) + n, i);
                lt_ref_set(to, 0, i, sum);
            }
            for (int i = up->nope_dim; i < head_dim; i++)
                lt_ref_set(to, 0, latent + i - up->nope_dim, head[i]);
        }
}

void lt_ref_expand_values(lt_exec exec, const lt_expand_values_args *args) {
    (void)exec;
    const lt_up_projection *up = &args->up;
    int latent = up->weight.columns;
    for (int t = 0; t < args->tokens; t++)
        for (int h = 0; h < up->heads; h++) {
            lt_rows head = lt_rows_at(args->input, t, (int64_t)h * latent);
            int first_row = h * (up->nope_dim + up->value_dim) + up->nope_dim;
            for (int i = 0; i < up->value_dim; i++)
                lt_ref_set(args->output, t, (int64_t)h * up->value_dim + i,
                           lt_ref_dot(up->weight, first_row + i, 0, head, 0, latent));
        }
}
