/* Sparse selection. The scores of all queries at once could take gigabytes, so queries go through in tiles.
 */
#include "attention/latent.h"

#include "kernels/candidates.h"
#include "kernels/compressor.h"

static size_t budget(const lt_attention_limits *limits) {
    return lt_scratch_of(limits->target)->index_score_bytes;
}

/* The stride is the first rank's, which has the most rows, so that all ranks cut the same tiles. */
static int score_stride(lt_shard shard, int length) {
    shard.rank = 0;
    return (int)lt_round_up(lt_shard_length(shard, length), 256);
}

static int keys_in(const lt_indexer *indexer, int length) {
    return (int)lt_ceil_div(length, LT_MAX(indexer->tokens_per_key, 1));
}

static size_t score_bytes(const lt_attention_limits *limits, const lt_indexer *indexer) {
    size_t row = (size_t)score_stride(limits->shard, keys_in(indexer, indexer->max_length)) * sizeof(float);
    return LT_MIN(LT_MAX(budget(limits), row), row * (size_t)limits->tokens);
}

static size_t candidate_bytes(int tokens, int k) {
    return (size_t)tokens * (size_t)k * sizeof(uint64_t);
}

static int tokens_at_once(const lt_attention_limits *limits, int k) {
    size_t tokens = budget(limits) / 4 / candidate_bytes(limits->shard.ranks, k);
    return limits->shard.ranks == 1 ? limits->tokens : (int)LT_MIN(LT_MAX(tokens, 1), (size_t)limits->tokens);
}

/* The longest context in keys. A step that a graph may hold has to allow for any length. */
static int longest_context(const lt_attention_step *step, const lt_indexer *indexer, int page_size) {
    int64_t longest = (int64_t)step->batch.table_stride * page_size * step->limits.shard.ranks;
    if (lt_is_decode(step, step->batch.max_queries))
        return (int)LT_MIN(longest, keys_in(indexer, indexer->max_length));
    longest = 0;
    for (int s = 0; s < step->batch.sequences; s++)
        longest = LT_MAX(longest, step->host_lengths[s]);
    return keys_in(indexer, (int)longest);
}

/* Replaces this rank's best rows with the positions of those that are among the best of all ranks. A pool's
 * tokens lie on any ranks, so with pools it lists the other ranks' too. */
static void global_top_k(lt_exec exec, const lt_attention_step *step, const lt_top_k_args *best,
                         bool pooled) {
    lt_shard shard = step->limits.shard;
    size_t bytes = candidate_bytes(best->tokens, best->k);
    uint64_t *own = lt_scratch_take(&exec, bytes), *all = lt_scratch_take(&exec, (size_t)shard.ranks * bytes);
    step->kernels->local_top_k(
        exec, &(lt_local_top_k_args){best->tokens, best->k, shard, best->scores, best->positions, own});
    lt_all_gather(step->peers, own, all, bytes);
    step->kernels->global_top_k(exec, &(lt_global_top_k_args){best->tokens, best->k, shard, all,
                                                              best->positions, .of_all_ranks = pooled});
}

static size_t candidate_scratch(const lt_attention_limits *limits, const lt_indexer *indexer) {
    if (!indexer->makes_candidates)
        return 0;
    size_t all = lt_device_align((size_t)limits->shard.ranks * score_bytes(limits, indexer));
    return (limits->shard.ranks > 1 ? all : 0) + all / (size_t)indexer->candidates.block_rows +
           lt_rows_bytes(limits->tokens, 256, LT_F32) + 2 * lt_rows_bytes(limits->tokens, 2, LT_F32);
}

/* A block's rows may lie on several ranks, so each rank gets all scores. */
static void make_candidates(lt_exec exec, const lt_attention_step *step, const lt_indexer *indexer, int first,
                            int tokens, lt_rows scores) {
    lt_candidate_blocks blocks = indexer->candidates;
    lt_block_scores_args args = {.tokens = tokens,
                                 .block_rows = blocks.block_rows,
                                 .tokens_per_row = LT_MAX(indexer->tokens_per_key, 1),
                                 .visible = step->visible + first,
                                 .shard = step->limits.shard,
                                 .scores = scores};
    if (step->peers) {
        size_t bytes = (size_t)(tokens * scores.stride) * sizeof(float);
        args.scores.data = lt_scratch_take(&exec, (size_t)args.shard.ranks * bytes);
        lt_all_gather(step->peers, scores.data, args.scores.data, bytes);
    }
    int stride = (int)lt_round_up(lt_ceil_div(args.shard.ranks * scores.stride, blocks.block_rows), 256);
    args.block_scores = lt_take_rows(&exec, tokens, stride, LT_F32);
    args.visible_blocks = lt_scratch_take(&exec, (size_t)tokens * sizeof *args.visible_blocks);
    step->kernels->block_scores(exec, &args);
    step->kernels->top_k(
        exec, &(lt_top_k_args){.tokens = tokens,
                               .k = blocks.k,
                               .visible = args.visible_blocks,
                               .scores = args.block_scores,
                               .positions = step->selection.candidates + (int64_t)first * blocks.k});
}

static void keep_candidates(lt_exec exec, const lt_attention_step *step, const lt_indexer *indexer, int first,
                            int tokens, lt_rows scores) {
    lt_candidate_blocks blocks = indexer->candidates;
    step->kernels->keep_candidates(
        exec, &(lt_keep_candidates_args){.tokens = tokens,
                                         .block_rows = blocks.block_rows,
                                         .k = blocks.k,
                                         .visible = step->batch.visible + first,
                                         .shard = step->limits.shard,
                                         .candidates = step->selection.candidates + (int64_t)first * blocks.k,
                                         .scores = scores});
}

static void prepare_queries(lt_exec exec, const lt_attention_step *step, const lt_indexer *indexer,
                            lt_row_format format, lt_token_range own, lt_rows queries) {
    lt_head_transform transform = lt_step_transform(step, indexer->query_transform, own.first);
    if (format != LT_ROWS_MXFP4)
        step->kernels->transform(
            exec, &(lt_transform_args){.tokens = own.count, .rows = queries, .transform = transform});
    else
        step->kernels->round_queries(exec, &(lt_round_queries_args){.tokens = own.count,
                                                                    .heads = transform.heads,
                                                                    .dim = transform.head_dim,
                                                                    .rows = queries,
                                                                    .rope_dim = transform.rope_dim,
                                                                    .rotations = transform.rotations,
                                                                    .hadamard = indexer->hadamard});
}

static lt_group *query_sharers(const lt_attention_step *step) {
    return step->batch.tokens >= lt_target_backend(step->limits.target)->least_sharded_queries
               ? step->replicas
               : NULL;
}

lt_token_range lt_own_index_queries(const lt_attention_step *step) {
    return lt_tokens_of_rank(query_sharers(step), step->batch.tokens);
}

/* Room for what choose_keys gathers. */
static int32_t *take_choices(lt_exec *exec, const lt_attention_step *step, int k) {
    lt_group *sharers = query_sharers(step);
    return lt_take_rows(exec, lt_padded_tokens(step->batch.tokens, sharers ? sharers->size : 1), k, LT_F32)
        .data;
}

/* The numbers of each query's k best keys, as [tokens][k], or with `counts` their slots. */
static void choose_keys(lt_exec exec, const lt_attention_step *step, const lt_indexer *indexer,
                        lt_paged_rows keys, lt_rows queries, lt_rows weights, int k, int32_t *positions,
                        int32_t *counts) {
    const lt_attention_batch *batch = &step->batch;
    const lt_attention_limits *limits = &step->limits;
    size_t bytes = score_bytes(limits, indexer);
    int longest = longest_context(step, indexer, keys.page_size);
    lt_rows scores = {lt_scratch_take(&exec, bytes), LT_F32, score_stride(limits->shard, longest)};
    int tile = (int)LT_MIN(bytes / sizeof(float) / (size_t)LT_MAX(scores.stride, 1),
                           (size_t)tokens_at_once(limits, k));

    /* In a short context every block is a candidate. */
    bool narrows = indexer->candidates.k && longest > indexer->candidates.k * indexer->candidates.block_rows;

    lt_token_range own = lt_own_index_queries(step);
    prepare_queries(exec, step, indexer, keys.format, own, lt_rows_at(queries, own.first, 0));
    for (int first = own.first, end = own.first + own.count; first < end; first += tile) {
        lt_top_k_args best = {
            LT_MIN(tile, end - first),      k,
            batch->visible + first,         scores,
            positions + (int64_t)first * k, {*batch, first, keys.page_size, counts ? counts + first : NULL}};
        step->kernels->index_scores(exec, &(lt_index_scores_args){*batch, first, best.tokens,
                                                                  indexer->query_transform.heads, queries,
                                                                  weights, keys, scores});
        if (narrows)
            (indexer->makes_candidates ? make_candidates : keep_candidates)(exec, step, indexer, first,
                                                                            best.tokens, scores);
        step->kernels->top_k(exec, &best);
        if (step->peers)
            global_top_k(exec, step, &best, indexer->expands_pools);
    }
    lt_gather_tokens(query_sharers(step), batch->tokens,
                     (lt_rows){.data = positions, .dtype = LT_F32, .stride = k});
    if (narrows &&
        indexer->makes_candidates) /* a later layer may have fewer tokens, and share them otherwise */
        lt_gather_tokens(
            query_sharers(step), batch->tokens,
            (lt_rows){.data = step->selection.candidates, .dtype = LT_F32, .stride = indexer->candidates.k});
}

static void fill_selection(lt_exec exec, const lt_attention_step *step, int page_size,
                           const int32_t *positions) {
    const lt_selection *selection = &step->selection;
    step->kernels->compact(exec, &(lt_compact_args){step->batch, selection->k, page_size, step->limits.shard,
                                                    positions, selection->slots, selection->counts});
}

void lt_select(lt_exec exec, const lt_attention_step *step, const lt_indexer *indexer, lt_paged_rows keys,
               lt_rows queries, lt_rows weights) {
    const lt_selection *selection = &step->selection;
    if (!step->peers && !query_sharers(step)) {
        choose_keys(exec, step, indexer, keys, queries, weights, selection->k, selection->slots,
                    selection->counts);
        return;
    }
    int32_t *positions = take_choices(&exec, step, selection->k);
    choose_keys(exec, step, indexer, keys, queries, weights, selection->k, positions, NULL);
    fill_selection(exec, step, keys.page_size, positions);
}

void lt_select_pools(lt_exec exec, const lt_attention_step *step, const lt_indexer *indexer,
                     lt_paged_rows keys, lt_rows queries, lt_rows weights, const lt_attention_step *rows_step,
                     int page_size) {
    int tokens = step->batch.tokens, k = step->selection.k / indexer->tokens_per_key;
    int32_t *positions = lt_take_rows(&exec, tokens, step->selection.k, LT_F32).data;
    int32_t *pools = take_choices(&exec, step, k);
    choose_keys(exec, step, indexer, keys, queries, weights, k, pools, NULL);
    step->kernels->expand_pools(
        exec, &(lt_expand_pools_args){.tokens = tokens,
                                      .pools = {indexer->tokens_per_key, indexer->pool_shift},
                                      .k = k,
                                      .rows = pools,
                                      .visible = step->visible,
                                      .positions = positions});
    fill_selection(exec, rows_step, page_size, positions);
}

size_t lt_select_scratch(const lt_attention_limits *limits, const lt_indexer *indexer, int k) {
    size_t ranks = (size_t)limits->shard.ranks;
    int keys = indexer->expands_pools ? k / indexer->tokens_per_key : k;
    size_t exchange = (1 + ranks) * lt_device_align(candidate_bytes(tokens_at_once(limits, keys), keys));
    int rows = lt_padded_tokens(limits->tokens, limits->replicas);
    size_t pools = indexer->expands_pools ? lt_rows_bytes(rows, keys, LT_F32) : 0;
    return lt_rows_bytes(rows, k, LT_F32) + pools + score_bytes(limits, indexer) +
           candidate_scratch(limits, indexer) +
           LT_MAX(lt_attention_scratch(limits->target), ranks > 1 ? exchange : 0);
}
