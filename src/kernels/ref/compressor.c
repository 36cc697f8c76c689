#include "kernels/compressor.h"
#include "kernels/ref/ref.h"

static void turn_pair(float *pair, float cosine, float sine) {
    float x = pair[0], y = pair[1];
    pair[0] = x * cosine - y * sine;
    pair[1] = y * cosine + x * sine;
}

static void hadamard(float *row, int width) {
    for (int distance = 1; distance < width; distance *= 2)
        for (int i = 0; i < width; i++)
            if (!(i & distance)) {
                float x = row[i], y = row[i + distance];
                row[i] = x + y;
                row[i + distance] = x - y;
            }
    for (int i = 0; i < width; i++)
        row[i] *= 1 / sqrtf((float)width);
}

static void finish_row(const lt_compress_part *part, int t, int position, float *row) {
    const lt_compressor *compressor = &part->compressor;
    int width = part->cache.width;
    if (compressor->norm.weight) {
        double scale = lt_ref_inverse_rms((lt_rows){row, LT_F32}, 0, width, compressor->norm.epsilon);
        for (int i = 0; i < width; i++)
            row[i] = (float)(row[i] * scale * compressor->norm.weight[i]);
    }
    for (int i = 0; i < width && part->normalized.data; i++) {
        lt_ref_set(part->normalized, t, i, row[i]);
        row[i] = lt_ref_get(part->normalized, t, i);
    }
    for (int i = 0; i < compressor->rope_dim; i += 2) {
        float angle = (float)(position & -compressor->pools.size) * compressor->frequencies[i / 2];
        turn_pair(row + width - compressor->rope_dim + i, cosf(angle), sinf(angle));
    }
    if (compressor->hadamard)
        hadamard(row, width);
}

void lt_ref_compress_token(const void *shared, int t) {
    const lt_compress_args *args = shared;
    int s = lt_sequence_of_token(args->batch.query_starts, args->sequences, t);
    for (const lt_compress_part *part = args->parts; part < args->parts + args->count; part++) {
        int32_t slot = lt_compressed_slot(args, part, s, t);
        if (slot < 0 && !lt_saves_compressor_state(args, part, t))
            continue;
        float row[LT_MAX_COMPRESSED_WIDTH] = {0};
        for (int i = 0; i < part->cache.width; i++)
            row[i] = lt_compress_channel(&args->batch, part, s, t, i);
        if (slot < 0)
            continue;
        finish_row(part, t, args->batch.positions[t], row);
        lt_ref_store_row(&part->cache, slot / part->cache.page_size, slot % part->cache.page_size, row);
    }
}

void lt_ref_compress(lt_exec exec, const lt_compress_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++)
        lt_ref_compress_token(args, t);
}

void lt_ref_round_token_queries(const void *shared, int t) {
    const lt_round_queries_args *args = shared;
    int dim = args->dim, pairs = args->rope_dim / 2, group = lt_narrow_group(LT_ROWS_MXFP4);
    const float *rotation = args->rotations + (int64_t)t * args->rope_dim;
    for (int64_t first = 0; first < (int64_t)args->heads * dim; first += dim) {
        float head[LT_MAX_COMPRESSED_WIDTH] = {0}, scale = 1;
        for (int i = 0; i < dim; i++)
            head[i] = lt_ref_get(args->rows, t, first + i);
        for (int i = 0; i < pairs; i++)
            turn_pair(&head[dim - 2 * (pairs - i)], rotation[i], rotation[pairs + i]);
        if (args->hadamard)
            hadamard(head, dim);
        for (int i = 0; i < dim; i++) {
            if (i % group == 0)
                scale = lt_from_e8m0(
                    lt_narrow_scale_byte(LT_ROWS_MXFP4, lt_ref_largest_magnitude(head + i, group)));
            lt_ref_set(args->rows, t, first + i, lt_from_e2m1(lt_to_e2m1(head[i] / scale)) * scale);
        }
    }
}

void lt_ref_round_queries(lt_exec exec, const lt_round_queries_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++)
        lt_ref_round_token_queries(args, t);
}

void lt_ref_expand_pools(lt_exec exec, const lt_expand_pools_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++)
        for (int i = 0; i < lt_expanded_length(args); i++)
            lt_expand_pool_entry(args, t, i);
}
