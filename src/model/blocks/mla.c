/* Multi-head latent attention (DeepSeek-V2, section 2.1). With h the normalised input:
 *
 *     [c, k_rope] = W_dkv h                  cached as [norm(c), rotate(k_rope)]
 *     q           = W_uq norm(W_dq h)        or W_q h, without a query rank
 *     [k, v]      = W_ukv norm(c)            applied inside lt_attend
 *
 * A sparse model (DeepSeek-V3.2, section 2.1) attends only to what an indexer selects. A layer without one of
 * its own uses the last selection. The indexer's key comes from h and has its own cache; its queries come
 * from the query latent. While contexts are so short that it would select everything, it only stores its
 * keys. */
#include "model/blocks/compressor.h"

enum { QUERY_LATENTS, QUERIES, ROWS, HEADS, GATES, INDEX_QUERIES, INDEX_KEYS };

/* Projections that the model lacks are zero. */
typedef struct mla_block {
    lt_block base;
    lt_norm norm, query_norm;
    lt_projection full_query, query_down, query_up, row, gate, output;
    lt_attention_layer attention;
    int cache;
    lt_projection index_query, index_key, index_weights;
    lt_indexer indexer;
    lt_weight pool_gate;
    lt_row_maker pools;
    int index_cache;
} mla_block;

static lt_attention_layer as_dense(lt_attention_layer layer) {
    layer.sparse = false;
    return layer;
}

/* GLM-5.3-Flash's indexer has one key for each pool of tokens. `keys` are the tokens', before their norm. */
static void store_pooled_keys(const mla_block *b, const lt_pass *pass, lt_exec exec, lt_rows keys) {
    lt_rows gates = lt_take_rows(&exec, pass->tokens, b->pool_gate.rows, pass->dtype);
    LT_PROJECT(pass, exec, lt_mixer_input(pass), b->norm, {.weight = b->pool_gate, .output = gates});
    pass->kernels->transform(
        exec,
        &(lt_transform_args){.tokens = pass->tokens, .rows = keys, .transform = b->indexer.key_transform});
    lt_compress_part part = lt_compress_part_of(pass, &b->pools, keys, gates);
    lt_compress(pass, exec, &part, 1);
}

static void run(const lt_block *block, const lt_pass *pass, lt_exec exec, const lt_rows *x) {
    const mla_block *b = (const mla_block *)block;
    bool indexes = block->widths[INDEX_KEYS] && !pass->activations->keeps_selection;
    bool attends = !pass->caches_only, selects = indexes && attends && !pass->activations->selects_all;
    lt_attention_step step = lt_pass_attention(pass, b->cache),
                      index_step = lt_pass_attention(pass, b->index_cache);
    lt_paged_rows cache = lt_view_rows(pass->caches, b->cache),
                  keys = lt_view_rows(pass->caches, b->index_cache);

    lt_rows index_weights = lt_take_rows(&exec, lt_pass_rows(pass), b->index_weights.weight.rows, LT_F32);
    bool projects_heads = b->full_query.weight.rows || b->gate.weight.rows;
    (projects_heads ? lt_project_input : lt_project_input_once)(
        pass, exec, b->norm,
        LT_PROJECTIONS(lt_into(b->full_query, x[QUERIES]), lt_into(b->query_down, x[QUERY_LATENTS]),
                       lt_into(b->row, x[ROWS]), lt_into(b->gate, x[GATES]),
                       lt_into(b->index_key, x[INDEX_KEYS]),
                       lt_into(lt_only_if(selects, b->index_weights), index_weights)));
    bool pools = indexes && b->indexer.expands_pools;
    if (pools)
        store_pooled_keys(b, pass, exec, x[INDEX_KEYS]);
    lt_cache_update_args updates[] = {
        lt_cache_update_of(&step, b->attention.row_transform, cache, x[ROWS]),
        lt_cache_update_of(&index_step, b->indexer.key_transform, keys, x[INDEX_KEYS])};
    lt_projection queries[] = {lt_into(lt_only_if(attends, b->query_up), x[QUERIES]),
                               lt_into(lt_only_if(selects, b->index_query), x[INDEX_QUERIES])};
    bool index_queries_apart = selects && lt_token_sharers(pass);
    if (index_queries_apart) {
        lt_token_range own = lt_own_index_queries(&index_step);
        lt_project_range(pass, exec, own, lt_rows_at(x[QUERY_LATENTS], own.first, 0), b->query_norm,
                         &queries[1], 1);
    }
    lt_project_and_update(pass, exec, x[QUERY_LATENTS], b->query_norm, queries, index_queries_apart ? 1 : 2,
                          updates, 1 + (indexes && !pools));
    if (!attends)
        return;
    if (selects && pools)
        lt_select_pools(exec, &index_step, &b->indexer, keys, x[INDEX_QUERIES], index_weights, &step,
                        cache.page_size);
    else if (selects)
        lt_select(exec, &index_step, &b->indexer, keys, x[INDEX_QUERIES], index_weights);
    if (selects)
        lt_trace_selection(pass, exec);
    lt_attention_layer layer = pass->activations->selects_all ? as_dense(b->attention) : b->attention;
    lt_attend(exec, &step, &layer, cache, x[QUERIES], x[HEADS]);
    if (block->widths[GATES])
        pass->kernels->gate_heads(exec, &(lt_gate_heads_args){pass->tokens, b->attention.up.heads,
                                                              b->attention.up.value_dim, x[HEADS],
                                                              .gates = x[GATES]});
    lt_add_projected(pass, exec, x[HEADS], b->output);
}

static void store(const lt_block *block, const lt_pass *pass, lt_exec exec, const lt_rows *x) {
    const mla_block *b = (const mla_block *)block;
    LT_PROJECT(pass, exec, pass->activations->input, LT_NO_NORM, lt_into(b->row, x[ROWS]));
    lt_attention_step step = lt_pass_attention(pass, b->cache);
    lt_cache_update(exec, &step, b->attention.row_transform, lt_view_rows(pass->caches, b->cache), x[ROWS]);
}

static lt_attention_layer load_attention(const lt_builder *builder, lt_weight_shard heads) {
    lt_loader *loader = builder->loader;
    lt_mla_spec mla = builder->spec->mla;
    const lt_rope_spec *rope = &builder->spec->rope;
    lt_head_transform rotate = {.rope_dim = rope->dim, .rope_interleaved = rope->interleaved};
    lt_attention_layer layer = {
        .shape = {heads.count, 1, mla.latent + mla.rope_dim, mla.latent, 0},
        .scale = rope->latent_boost / sqrtf((float)(mla.nope_dim + mla.rope_dim)), /* in either form */
        .row_transform = rotate,
        .query_transform = rotate,
        .up = {.heads = heads.count, .nope_dim = mla.nope_dim, .value_dim = mla.value_dim},
        .sparse = builder->spec->indexer.k > 0,
    };
    layer.query_transform.heads = heads.count;
    layer.query_transform.head_dim = mla.nope_dim + mla.rope_dim;
    layer.row_transform.heads = 1;
    layer.row_transform.head_dim = layer.shape.key_dim;
    layer.row_transform.norm_dim = mla.latent;
    layer.row_transform.norm = lt_load_norm(loader, mla.latent, mla.epsilon, "self_attn.kv_a_layernorm");
    lt_matrix_request up = {lt_weight_shard_times(heads, mla.nope_dim + mla.value_dim), lt_whole(mla.latent),
                            LT_AT_LEAST_BF16};
    layer.up.weight = lt_load_matrix(loader, up, "self_attn.kv_b_proj.weight");
    if (mla.sinks)
        layer.sinks = lt_load_vector(loader, heads, 0, 1, "self_attn.learnable_sink_param");
    return layer;
}

/* Every rank has the whole indexer. The publishers scale the scores by positive constants too, which cannot
 * change the selection. */
static void load_indexer(const lt_builder *builder, mla_block *b) {
    lt_loader *loader = builder->loader;
    const lt_model_spec *spec = builder->spec;
    const lt_model_settings *settings = &builder->model->settings;
    lt_indexer_spec indexer = spec->indexer;
    lt_weight_shard width = lt_whole(indexer.heads * indexer.dim), hidden = lt_whole(spec->hidden),
                    dim = lt_whole(indexer.dim);
    b->base.widths[INDEX_QUERIES] = width.count;
    b->base.widths[INDEX_KEYS] = indexer.dim;
    b->index_query =
        lt_load_projection(loader, width, lt_whole(spec->mla.query_rank), false, "self_attn.indexer.wq_b");
    b->index_key = lt_load_bottleneck(loader, dim, hidden, false, "self_attn.indexer.wk");
    b->index_weights.weight =
        lt_load_matrix(loader, (lt_matrix_request){lt_whole(indexer.heads), hidden, LT_AT_LEAST_BF16},
                       "self_attn.indexer.weights_proj.weight");

    lt_head_transform transform = {.heads = indexer.heads,
                                   .head_dim = indexer.dim,
                                   .rope_dim = spec->rope.dim,
                                   .rope_interleaved = indexer.rope_interleaved,
                                   .rope_first = indexer.rope_first};
    b->indexer = (lt_indexer){.query_transform = transform,
                              .max_length = spec->max_length,
                              .tokens_per_key = indexer.pool_size,
                              .expands_pools = indexer.pool_size > 0,
                              .pool_shift = indexer.pool_shift};
    transform.heads = 1;
    transform.norm_dim = indexer.dim;
    transform.norm = lt_load_norm(loader, indexer.dim, indexer.epsilon, "self_attn.indexer.k_norm");
    transform.norm_bias = lt_load_vector(loader, dim, 0, 0.1f, "self_attn.indexer.k_norm.bias");
    b->indexer.key_transform = transform;

    lt_cache_entry keys = {.name = "indexer keys",
                           .elements = indexer.dim,
                           .split = LT_SPLIT_BY_TOKEN,
                           .tokens_per_row = indexer.pool_size};
    keys.format = settings->cache_format == LT_ROWS_PLAIN ? LT_ROWS_PLAIN : LT_ROWS_FP8_SCALED;
    b->index_cache = lt_register_rows(builder, keys);
    lt_block_needs(&b->base, lt_select_scratch(&builder->model->attention_limits, &b->indexer, indexer.k));
}

static void load_key_pools(const lt_builder *builder, mla_block *b) {
    const lt_model_settings *settings = &builder->model->settings;
    lt_indexer_spec indexer = builder->spec->indexer;
    lt_matrix_request gate = {.rows = lt_whole(indexer.dim),
                              .columns = lt_whole(builder->spec->hidden),
                              .precision = LT_AT_LEAST_BF16};
    lt_compressor *compressor = &b->pools.compressor;
    b->pool_gate = lt_load_matrix(builder->loader, gate, "self_attn.indexer.index_kpool_compress_gate");
    compressor->pools = (lt_pool_layout){.size = indexer.pool_size, .shift = indexer.pool_shift};
    compressor->bias = lt_load_vector(builder->loader, lt_whole(indexer.pool_size * indexer.dim), 0, 0.5f,
                                      "self_attn.indexer.index_kpool_compress_ape");
    b->pools.cache = b->index_cache;
    b->pools.state = lt_register_compressor_state(builder, compressor, indexer.dim, "unfinished key");
    b->base.scratch_bytes += lt_rows_bytes(settings->max_tokens, indexer.dim, settings->target.dtype);
}

static void list_weights(mla_block *b) {
    const lt_projection *first[] = {&b->full_query, &b->query_down, &b->row, &b->gate, &b->index_key};
    for (size_t i = 0; i < LT_COUNT(first); i++)
        lt_add_next_weight(&b->base.first_weights, first[i]->weight);
}

void lt_add_mla(const lt_builder *builder) {
    mla_block *b = lt_new_block(builder, sizeof *b, run);
    if (!b)
        return;
    lt_loader *loader = builder->loader;
    lt_mla_spec mla = builder->spec->mla;
    lt_weight_shard hidden = lt_whole(builder->spec->hidden), input = lt_mixer_columns(builder),
                    rank = lt_whole(mla.query_rank);
    lt_weight_shard heads = lt_own_shard(builder, mla.heads),
                    values = lt_weight_shard_times(heads, mla.value_dim);
    lt_weight_shard queries = lt_weight_shard_times(heads, mla.nope_dim + mla.rope_dim);
    b->base.store = store;
    int *widths = b->base.widths;
    widths[QUERY_LATENTS] = mla.query_rank;
    widths[QUERIES] = queries.count;
    widths[ROWS] = mla.latent + mla.rope_dim;
    widths[HEADS] = values.count;
    widths[GATES] = mla.gate ? values.count : 0;

    b->norm = lt_load_mixer_norm(builder);
    if (mla.query_rank) {
        b->query_down = lt_load_bottleneck(loader, rank, input, mla.bias, "self_attn.q_a_proj");
        b->query_norm = lt_load_norm(loader, mla.query_rank, mla.epsilon, "self_attn.q_a_layernorm");
        b->query_up = lt_load_projection(loader, queries, rank, false, "self_attn.q_b_proj");
    } else {
        b->full_query = lt_load_projection(loader, queries, input, false, "self_attn.q_proj");
    }
    /* The row's projection gets the format of the query's, so that one matmul does both. */
    b->row = (mla.query_rank ? lt_load_bottleneck : lt_load_projection)(
        loader, lt_whole(widths[ROWS]), input, mla.bias, "self_attn.kv_a_proj_with_mqa");
    b->attention = load_attention(builder, heads);
    if (mla.gate)
        b->gate = lt_load_projection(loader, values, input, false, mla.gate);
    b->output = lt_load_projection(loader, hidden, values, mla.bias, "self_attn.o_proj");
    b->cache = lt_register_attention(
        builder, &b->base, &b->attention,
        (lt_cache_entry){.name = "latent", .elements = widths[ROWS], .split = LT_SPLIT_BY_TOKEN});
    b->index_cache = b->cache;
    if (builder->spec->indexed[builder->layer])
        load_indexer(builder, b);
    b->base.takes_input = !b->indexer.expands_pools; /* pooling reads the input too */
    list_weights(b);
    lt_attention_layer dense = as_dense(b->attention);
    lt_block_needs(&b->base, lt_attend_scratch(&builder->model->attention_limits, &dense));
    lt_block_projects(builder, &b->base, LT_MAX(LT_MAX(input.count, mla.query_rank), widths[HEADS]));
    b->base.selected_cache = b->cache;
    if (b->indexer.expands_pools)
        load_key_pools(builder, b);
    b->base.scratch_bytes +=
        lt_rows_bytes(lt_most_pass_rows(builder->model), b->index_weights.weight.rows, LT_F32);
}
