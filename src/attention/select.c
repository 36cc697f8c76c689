/* Sparse selection. The scores of all queries at once could take gigabytes, so queries go through in tiles.
 */
#include "attention/latent.h"

static int score_stride(int length) {
    return (int)lt_round_up(length, 256);
}

static size_t score_bytes(lt_target target, const lt_indexer *indexer, int max_tokens) {
    size_t budget = (target.kind == LT_DEVICE_CUDA ? 256 : 16) * LT_MIB;
    size_t row = (size_t)score_stride(indexer->max_length) * sizeof(float);
    return LT_MIN(LT_MAX(budget, row), row * (size_t)max_tokens);
}

/* A step that a graph may hold has to allow for any length. */
static int longest_context(const lt_attention_step *step, const lt_indexer *indexer, int page_size) {
    if (step->batch.max_queries == 1)
        return (int)LT_MIN((int64_t)step->batch.table_stride * page_size, indexer->max_length);
    int longest = 0;
    for (int s = 0; s < step->batch.sequences; s++)
        longest = LT_MAX(longest, step->host_lengths[s]);
    return longest;
}

void lt_select(lt_exec exec, const lt_attention_step *step, const lt_indexer *indexer, lt_paged_rows keys,
               lt_rows queries, lt_rows weights) {
    const lt_attention_batch *batch = &step->batch;
    const lt_selection *selection = &step->selection;
    size_t bytes = score_bytes(step->target, indexer, step->max_tokens);
    int32_t *positions = lt_take_rows(&exec, batch->tokens, selection->k, LT_F32).data;
    lt_rows scores = {lt_scratch_take(&exec, bytes), LT_F32,
                      score_stride(longest_context(step, indexer, keys.page_size))};
    int tile = (int)LT_MIN(bytes / sizeof(float) / (size_t)scores.stride, (size_t)batch->tokens);

    step->kernels->transform(
        exec,
        &(lt_transform_args){batch->tokens, queries, lt_step_transform(step, indexer->query_transform, 0)});
    for (int first = 0; first < batch->tokens; first += tile) {
        int tokens = LT_MIN(tile, batch->tokens - first);
        step->kernels->index_scores(exec, &(lt_index_scores_args){*batch, first, tokens,
                                                                  indexer->query_transform.heads, queries,
                                                                  weights, keys, scores});
        step->kernels->top_k(exec, &(lt_top_k_args){tokens, selection->k, batch->visible + first, scores,
                                                    positions + (int64_t)first * selection->k});
    }
    lt_shard whole = {.rank = 0, .ranks = 1, .interleave = 1};
    step->kernels->compact(exec, &(lt_compact_args){*batch, selection->k, keys.page_size, whole, positions,
                                                    selection->slots, selection->counts});
}

size_t lt_select_scratch(lt_target target, const lt_indexer *indexer, int k, int max_tokens) {
    return lt_rows_bytes(max_tokens, k, LT_F32) + score_bytes(target, indexer, max_tokens) +
           lt_attention_scratch(target);
}
