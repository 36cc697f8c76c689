/* Sparse selection. The scores of all queries at once could take gigabytes, so queries go through in tiles.
 */
#include "attention/latent.h"

static size_t budget(const lt_attention_limits *limits) {
    return (limits->target.kind == LT_DEVICE_CUDA ? 256 : 16) * LT_MIB;
}

/* It is the first rank's, which has the most rows, so that all ranks cut the same tiles. */
static int score_stride(lt_shard shard, int length) {
    shard.rank = 0;
    return (int)lt_round_up(lt_shard_length(shard, length), 256);
}

static size_t score_bytes(const lt_attention_limits *limits, const lt_indexer *indexer) {
    size_t row = (size_t)score_stride(limits->shard, indexer->max_length) * sizeof(float);
    return LT_MIN(LT_MAX(budget(limits), row), row * (size_t)limits->tokens);
}

static size_t candidate_bytes(int tokens, int k) {
    return (size_t)tokens * (size_t)k * sizeof(uint64_t);
}

static int elected_at_once(const lt_attention_limits *limits, int k) {
    size_t tokens = budget(limits) / 4 / candidate_bytes(limits->shard.ranks, k);
    return limits->shard.ranks == 1 ? limits->tokens : (int)LT_MIN(LT_MAX(tokens, 1), (size_t)limits->tokens);
}

/* A step that a graph may hold has to allow for any length. */
static int longest_context(const lt_attention_step *step, const lt_indexer *indexer, int page_size) {
    int64_t longest = (int64_t)step->batch.table_stride * page_size * step->limits.shard.ranks;
    if (lt_is_decode(step, step->batch.max_queries))
        return (int)LT_MIN(longest, indexer->max_length);
    longest = 0;
    for (int s = 0; s < step->batch.sequences; s++)
        longest = LT_MAX(longest, step->host_lengths[s]);
    return (int)longest;
}

/* Replaces this rank's best rows with the positions of those that are among the best of all ranks. */
static void elect(lt_exec exec, const lt_attention_step *step, const lt_top_k_args *best) {
    lt_shard shard = step->limits.shard;
    size_t bytes = candidate_bytes(best->tokens, best->k);
    uint64_t *own = lt_scratch_take(&exec, bytes), *all = lt_scratch_take(&exec, (size_t)shard.ranks * bytes);
    step->kernels->nominate(
        exec, &(lt_nominate_args){best->tokens, best->k, shard, best->scores, best->positions, own});
    step->peers->ops->all_gather(step->peers, own, all, bytes);
    step->kernels->elect(exec, &(lt_elect_args){best->tokens, best->k, shard, all, best->positions});
}

void lt_select(lt_exec exec, const lt_attention_step *step, const lt_indexer *indexer, lt_paged_rows keys,
               lt_rows queries, lt_rows weights) {
    const lt_attention_batch *batch = &step->batch;
    const lt_attention_limits *limits = &step->limits;
    const lt_selection *selection = &step->selection;
    size_t bytes = score_bytes(limits, indexer);
    int32_t *positions = lt_take_rows(&exec, batch->tokens, selection->k, LT_F32).data;
    lt_rows scores = {lt_scratch_take(&exec, bytes), LT_F32,
                      score_stride(limits->shard, longest_context(step, indexer, keys.page_size))};
    int tile = (int)LT_MIN(bytes / sizeof(float) / (size_t)LT_MAX(scores.stride, 1),
                           (size_t)elected_at_once(limits, selection->k));

    step->kernels->transform(
        exec,
        &(lt_transform_args){batch->tokens, queries, lt_step_transform(step, indexer->query_transform, 0)});
    for (int first = 0; first < batch->tokens; first += tile) {
        lt_top_k_args best = {LT_MIN(tile, batch->tokens - first), selection->k, batch->visible + first,
                              scores, positions + (int64_t)first * selection->k};
        step->kernels->index_scores(exec, &(lt_index_scores_args){*batch, first, best.tokens,
                                                                  indexer->query_transform.heads, queries,
                                                                  weights, keys, scores});
        step->kernels->top_k(exec, &best);
        if (step->peers)
            elect(exec, step, &best);
    }
    step->kernels->compact(exec, &(lt_compact_args){*batch, selection->k, keys.page_size, limits->shard,
                                                    positions, selection->slots, selection->counts});
}

size_t lt_select_scratch(const lt_attention_limits *limits, const lt_indexer *indexer, int k) {
    size_t ranks = (size_t)limits->shard.ranks;
    size_t election = (1 + ranks) * lt_device_align(candidate_bytes(elected_at_once(limits, k), k));
    return lt_rows_bytes(limits->tokens, k, LT_F32) + score_bytes(limits, indexer) +
           LT_MAX(lt_attention_scratch(limits->target), ranks > 1 ? election : 0);
}
