#include "attention/sharded.h"

static int64_t row_bytes(lt_rows rows) {
    return rows.stride * (int64_t)lt_dtype_bytes(rows.dtype);
}

static size_t head_bytes(lt_dtype dtype, int tokens, int heads, int dim) {
    return lt_rows_bytes(tokens, heads * dim, dtype);
}

/* A partial result: its outputs, then their LSEs. */
static size_t result_bytes(lt_dtype dtype, int tokens, int heads, int value_dim) {
    return head_bytes(dtype, tokens, heads, value_dim) + head_bytes(LT_F32, tokens, heads, 1);
}

lt_head_batch lt_gather_queries(lt_exec *exec, const lt_attention_step *step, const lt_head_batch *own) {
    lt_group *peers = step->peers;
    if (!peers)
        return *own;
    lt_dtype dtype = own->queries.dtype;
    lt_head_batch pooled = *own;
    int tokens = own->tokens, heads = pooled.shape.heads *= peers->size;
    pooled.queries = lt_take_rows(exec, tokens, heads * own->shape.key_dim, dtype);
    pooled.output = lt_take_rows(exec, tokens, heads * own->shape.value_dim, dtype);
    pooled.lse = lt_take_rows(exec, tokens, heads, LT_F32).data;

    int64_t pitch = row_bytes(own->queries);
    int64_t run = (int64_t)own->shape.heads * own->shape.key_dim * (int64_t)lt_dtype_bytes(dtype);
    lt_all_gather(peers, own->queries.data, exec->scratch, (size_t)(tokens * pitch));
    step->kernels->regroup(
        *exec, &(lt_regroup_args){peers->size, tokens, run, .from = {exec->scratch, tokens * pitch, pitch},
                                  .to = {pooled.queries.data, run, row_bytes(pooled.queries)}});
    return pooled;
}

void lt_return_heads(lt_exec exec, const lt_attention_step *step, const lt_head_batch *pooled,
                     const lt_head_batch *own) {
    lt_group *peers = step->peers;
    if (!peers)
        return;
    lt_dtype dtype = pooled->output.dtype;
    int tokens = own->tokens, heads = own->shape.heads, value_dim = own->shape.value_dim, ranks = peers->size;
    size_t bytes = result_bytes(dtype, tokens, heads, value_dim),
           lse_at = head_bytes(dtype, tokens, heads, value_dim);
    char *sent = lt_scratch_take(&exec, (size_t)ranks * bytes),
         *received = lt_scratch_take(&exec, (size_t)ranks * bytes);
    lt_merge_args merge = {tokens,
                           heads,
                           value_dim,
                           .count = ranks,
                           .part = {received, dtype, lt_round_up((int64_t)heads * value_dim, 8)},
                           .part_lse = (const float *)(received + lse_at),
                           .part_bytes = (int64_t)bytes,
                           .output = own->output,
                           .lse = own->lse};

    int64_t run = (int64_t)heads * value_dim * (int64_t)lt_dtype_bytes(dtype),
            lse_run = heads * (int64_t)sizeof(float);
    step->kernels->regroup(exec,
                           &(lt_regroup_args){ranks, tokens, run,
                                              .from = {pooled->output.data, run, row_bytes(pooled->output)},
                                              .to = {sent, merge.part_bytes, row_bytes(merge.part)}});
    step->kernels->regroup(exec, &(lt_regroup_args){ranks, tokens, lse_run,
                                                    .from = {pooled->lse, lse_run, ranks * lse_run},
                                                    .to = {sent + lse_at, merge.part_bytes, lse_run}});
    lt_all_to_all(peers, sent, received, bytes);
    step->backend->merge(exec, &merge);
}

size_t lt_gather_queries_scratch(const lt_attention_limits *limits, lt_attention_shape shape, int tokens) {
    lt_dtype dtype = limits->target.dtype;
    int ranks = limits->shard.ranks;
    if (ranks == 1)
        return 0;
    size_t in_transit = LT_MAX(head_bytes(dtype, tokens, shape.heads, shape.key_dim),
                               2 * result_bytes(dtype, tokens, shape.heads, shape.value_dim));
    return head_bytes(dtype, tokens, ranks * shape.heads, shape.key_dim) +
           result_bytes(dtype, tokens, ranks * shape.heads, shape.value_dim) + (size_t)ranks * in_transit;
}

/* Every rank sends whole turns. Rows past the end of a sequence lie in its last page and hold anything; they
 * land where the next segment is about to, or past the slice. */
void lt_gather_context(lt_exec exec, const lt_attention_step *step, const lt_key_range *slice,
                       lt_paged_rows cache, lt_rows output) {
    lt_gather_args gather = {slice, step->batch.page_tables, step->batch.table_stride, cache, output};
    lt_group *peers = step->peers;
    if (!peers) {
        step->backend->gather(exec, &gather);
        return;
    }
    lt_shard shard = step->limits.shard;
    lt_key_range own = *slice;
    int rows = 0;
    for (lt_segment *segment = own.segments; segment < own.segments + own.count; segment++) {
        segment->position /= shard.ranks;
        segment->key_start = rows;
        segment->key_count = (int)lt_ceil_div(segment->key_count, lt_shard_round(shard)) * shard.interleave;
        rows += segment->key_count;
    }
    gather.slice = &own;
    gather.output = lt_take_rows(&exec, rows, cache.width, output.dtype);
    lt_rows all = lt_take_rows(&exec, shard.ranks * rows, cache.width, output.dtype);
    int64_t turn = shard.interleave * row_bytes(all), part = rows * row_bytes(all);
    step->backend->gather(exec, &gather);
    lt_all_gather(peers, gather.output.data, all.data, (size_t)part);
    for (int i = 0; i < own.count; i++)
        step->kernels->regroup(
            exec, &(lt_regroup_args){
                      own.segments[i].key_count / shard.interleave, shard.ranks, turn,
                      .from = {lt_row(all, own.segments[i].key_start), turn, part},
                      .to = {lt_row(output, slice->segments[i].key_start), shard.ranks * turn, turn}});
}

size_t lt_gather_context_scratch(const lt_attention_limits *limits, int width, int rows) {
    int ranks = limits->shard.ranks;
    lt_dtype dtype = limits->target.dtype;
    return ranks == 1 ? 0 : lt_rows_bytes(rows / ranks, width, dtype) + lt_rows_bytes(rows, width, dtype);
}
