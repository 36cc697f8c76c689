#include "kernels/ref/ref.h"

void lt_ref_change_table(lt_exec exec, int32_t *table, const lt_table_change *changes, int count) {
    (void)exec;
    for (int i = 0; i < count; i++)
        table[changes[i].index] = changes[i].value;
}

void lt_ref_copy_host_rows(lt_exec exec, const lt_copy_host_rows_args *args) {
    (void)exec;
    for (int i = 0; i < args->count; i++) {
        lt_byte_copy copy = lt_bytes_of_copy(args, args->copies[i]);
        memcpy(copy.to, copy.from, (size_t)copy.bytes);
    }
}

static void quantize(lt_exec exec, lt_weight from, uint8_t *data, float *scales) {
    (void)exec;
    for (int top = 0; top < from.rows; top += LT_BLOCK)
        for (int left = 0; left < from.columns; left += LT_BLOCK, scales++) {
            int height = LT_MIN(LT_BLOCK, from.rows - top), width = LT_MIN(LT_BLOCK, from.columns - left);
            float largest = 0;
            for (int i = 0; i < height * width; i++)
                largest = fmaxf(largest, fabsf(lt_ref_weight(from, top + i / width, left + i % width)));
            *scales = lt_block_scale(largest);
            for (int i = 0; i < height * width; i++) {
                int64_t row = top + i / width, column = left + i % width;
                data[row * from.columns + column] = lt_to_e4m3(lt_ref_weight(from, row, column) / *scales);
            }
        }
}

static void fill_random(lt_exec exec, void *data, lt_dtype dtype, size_t count, uint64_t seed, float mean,
                        float deviation) {
    (void)exec;
    for (size_t i = 0; i < count; i++)
        if (lt_dtype_is_grouped(dtype))
            ((uint8_t *)data)[i] = (uint8_t)((uint64_t)lt_random_code(seed, i) & lt_random_code_mask(dtype));
        else
            lt_store(data, dtype, (int64_t)i, mean + deviation * lt_random_element(seed, i));
}

static void read_through(lt_exec exec, const void *data, size_t bytes, uint32_t *checksum) {
    (void)exec;
    for (size_t i = 0; i < bytes / sizeof(uint32_t); i++)
        *checksum ^= ((const uint32_t *)data)[i];
}

void lt_ref_stamp(lt_exec exec, const lt_stamp_args *args) {
    (void)exec;
    lt_stamp_at(args, (uint64_t)(lt_now() * 1e9));
}

const lt_kernels *lt_reference_kernels(void) {
    static const lt_kernels table = {
        .name = "reference",
        .embed = lt_ref_embed,
        .rms_norm = lt_ref_rms_norm,
        .linear = lt_ref_linear,
        .rotations = lt_ref_rotations,
        .transform = lt_ref_transform,
        .cache_update = lt_ref_cache_update,
        .absorb = lt_ref_absorb,
        .expand_values = lt_ref_expand_values,
        .route = lt_ref_route,
        .feed_forward = lt_ref_feed_forward,
        .kda = lt_ref_kda,
        .index_scores = lt_ref_index_scores,
        .top_k = lt_ref_top_k,
        .compact = lt_ref_compact,
        .gate_heads = lt_ref_gate_heads,
        .hyper_connection = lt_ref_hyper_connection,
        .attention_residual = lt_ref_attention_residual,
        .sample = lt_ref_sample,
        .compress = lt_ref_compress,
        .round_queries = lt_ref_round_queries,
        .block_scores = lt_ref_block_scores,
        .keep_candidates = lt_ref_keep_candidates,
        .engram_rows = lt_ref_engram_rows,
        .engram_gate = lt_ref_engram_gate,
        .expand_pools = lt_ref_expand_pools,
        .split_keys = lt_ref_split_keys,
        .verify = lt_ref_verify,
        .shift_hidden = lt_ref_shift_hidden,
        .expand_logits = lt_ref_expand_logits,
        .prepare_batch = lt_ref_prepare_batch,
        .record_progress = lt_ref_record_progress,
        .copy_host_rows = lt_ref_copy_host_rows,
        .add_norm = lt_ref_add_norm,
        .regroup = lt_ref_regroup,
        .local_top_k = lt_ref_local_top_k,
        .global_top_k = lt_ref_global_top_k,
        .change_table = lt_ref_change_table,
        .quantize = quantize,
        .fill_random = fill_random,
        .read_through = read_through,
        .stamp = lt_ref_stamp,
    };
    return &table;
}
