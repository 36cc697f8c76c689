/* Operations on attention heads: normalising, rotating, storing, and MLA's absorbed projections. */
#include "kernels/ref/ref.h"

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

/* Element i of a head after normalising, where `scale` is the head's inverse RMS. */
static double normalized(const lt_head_transform *transform, lt_rows head, double scale, int i) {
    double x = lt_ref_get(head, 0, i);
    return transform->norm.weight && i < transform->norm_dim ? x * scale * transform->norm.weight[i] : x;
}

/* Transforms elements `first` and later of one head of token t. `to` may be `from`. */
static void transform_head(const lt_head_transform *transform, int t, lt_rows from, lt_rows to, int first) {
    int pairs = transform->rope_dim / 2, rope_start = transform->head_dim - transform->rope_dim;
    double scale = transform->norm.weight
                       ? lt_ref_inverse_rms(from, 0, transform->norm_dim, transform->norm.epsilon)
                       : 1;
    for (int i = first; i < rope_start; i++)
        lt_ref_set(to, 0, i - first, normalized(transform, from, scale, i));
    for (int i = 0; i < pairs; i++) {
        const float *rotation = transform->rotations + (int64_t)t * transform->rope_dim;
        int a = rope_start + (transform->rope_interleaved ? 2 * i : i);
        int b = a + (transform->rope_interleaved ? 1 : pairs);
        double x = normalized(transform, from, scale, a), y = normalized(transform, from, scale, b);
        lt_ref_set(to, 0, a - first, x * rotation[i] - y * rotation[pairs + i]);
        lt_ref_set(to, 0, b - first, y * rotation[i] + x * rotation[pairs + i]);
    }
}

void lt_ref_transform(lt_exec exec, const lt_transform_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++)
        for (int64_t h = 0; h < args->transform.heads; h++) {
            lt_rows head = lt_rows_at(args->rows, t, h * args->transform.head_dim);
            transform_head(&args->transform, t, head, head, 0);
        }
}

void lt_ref_cache_update(lt_exec exec, const lt_cache_update_args *args) {
    (void)exec;
    const lt_paged_rows *cache = &args->cache;
    int head_dim = args->transform.head_dim, transformed = args->transform.heads * head_dim;
    for (int t = 0; t < args->tokens; t++) {
        int32_t slot = args->slots[t];
        if (slot < 0)
            continue;
        lt_rows row = {lt_paged_row(cache, slot / cache->page_size, slot % cache->page_size), cache->dtype,
                       0};
        for (int i = 0; i < transformed; i += head_dim)
            transform_head(&args->transform, t, lt_rows_at(args->input, t, i), lt_rows_at(row, 0, i), 0);
        for (int i = transformed; i < cache->width; i++)
            lt_ref_set(row, 0, i, lt_ref_get(args->input, t, i));
    }
}

void lt_ref_absorb(lt_exec exec, const lt_absorb_args *args) {
    (void)exec;
    const lt_up_projection *up = &args->up;
    int latent = up->weight.columns, head_dim = args->transform.head_dim;
    for (int t = 0; t < args->tokens; t++)
        for (int64_t h = 0; h < up->heads; h++) {
            lt_rows from = lt_rows_at(args->input, t, h * head_dim);
            lt_rows to = lt_rows_at(args->output, t, h * (latent + head_dim - up->nope_dim));
            for (int i = 0; i < latent; i++) {
                double sum = 0;
                for (int n = 0; n < up->nope_dim; n++)
                    sum += (double)lt_ref_get(from, 0, n) *
                           lt_ref_weight(up->weight, h * (up->nope_dim + up->value_dim) + n, i);
                lt_ref_set(to, 0, i, sum);
            }
            transform_head(&args->transform, t, from, lt_rows_at(to, 0, latent), up->nope_dim);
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
