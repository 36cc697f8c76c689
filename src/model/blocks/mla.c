/* Multi-head latent attention (DeepSeek-V2, section 2.1). With h the normalised input:
 *
 *     [c, k_rope] = W_dkv h                  cached as [norm(c), rotate(k_rope)]
 *     q           = W_uq norm(W_dq h)        or W_q h, without a query rank
 *     [k, v]      = W_ukv norm(c)            applied inside lt_attend
 *
 * A sparse model (DeepSeek-V3.2, section 2.1) attends only to what an indexer selects. A layer without one of
 * its own uses the last selection. The indexer's key comes from h and has its own cache; its queries come
 * from the query latent. */
#include "model/blocks/block.h"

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
    int index_cache;
} mla_block;

static void run(const lt_block *block, const lt_forward *forward, lt_exec exec, const lt_rows *x) {
    const mla_block *b = (const mla_block *)block;
    const lt_attention_step *step = &forward->attention;
    lt_rows index_weights = lt_take_rows(&exec, forward->tokens, b->index_weights.weight.rows, LT_F32);
    LT_PROJECT(forward, exec, forward->input, b->norm, lt_into(b->full_query, x[QUERIES]),
               lt_into(b->query_down, x[QUERY_LATENTS]), lt_into(b->row, x[ROWS]), lt_into(b->gate, x[GATES]),
               lt_into(b->index_key, x[INDEX_KEYS]), lt_into(b->index_weights, index_weights));
    lt_paged_rows cache = lt_forward_rows(forward, b->cache), keys = lt_forward_rows(forward, b->index_cache);
    lt_cache_update(exec, step, b->attention.row_transform, cache, x[ROWS]);
    if (block->widths[INDEX_KEYS])
        lt_cache_update(exec, step, b->indexer.key_transform, keys, x[INDEX_KEYS]);
    if (forward->caches_only)
        return;
    LT_PROJECT(forward, exec, x[QUERY_LATENTS], b->query_norm, lt_into(b->query_up, x[QUERIES]),
               lt_into(b->index_query, x[INDEX_QUERIES]));
    if (block->widths[INDEX_KEYS])
        lt_select(exec, step, &b->indexer, keys, x[INDEX_QUERIES], index_weights);
    lt_attend(exec, step, &b->attention, cache, x[QUERIES], x[HEADS]);
    if (block->widths[GATES])
        forward->kernels->gate_heads(exec, &(lt_gate_heads_args){forward->tokens, b->attention.up.heads,
                                                                 b->attention.up.value_dim, x[HEADS],
                                                                 .gates = x[GATES]});
    lt_add_projected(forward, exec, x[HEADS], b->output);
}

static void store(const lt_block *block, const lt_forward *forward, lt_exec exec, const lt_rows *x) {
    const mla_block *b = (const mla_block *)block;
    LT_PROJECT(forward, exec, forward->input, LT_NO_NORM, lt_into(b->row, x[ROWS]));
    lt_cache_update(exec, &forward->attention, b->attention.row_transform, lt_forward_rows(forward, b->cache),
                    x[ROWS]);
}

static lt_attention_layer load_attention(const lt_builder *builder, lt_share heads) {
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
    lt_matrix_request up = {lt_share_times(heads, mla.nope_dim + mla.value_dim), lt_whole(mla.latent),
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
    lt_share width = lt_whole(indexer.heads * indexer.dim), hidden = lt_whole(spec->hidden),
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
    b->indexer = (lt_indexer){.query_transform = transform, .max_length = spec->max_length};
    transform.heads = 1;
    transform.norm_dim = indexer.dim;
    transform.norm = lt_load_norm(loader, indexer.dim, indexer.epsilon, "self_attn.indexer.k_norm");
    transform.norm_bias = lt_load_vector(loader, dim, 0, 0.1f, "self_attn.indexer.k_norm.bias");
    b->indexer.key_transform = transform;

    lt_cache_entry keys = {.name = "indexer keys", .elements = indexer.dim, .split = LT_SPLIT_BY_TOKEN};
    keys.format = settings->cache_format == LT_ROWS_PLAIN ? LT_ROWS_PLAIN : LT_ROWS_FP8_KEYS;
    b->index_cache = lt_register_rows(builder, keys);
    lt_block_needs(&b->base, lt_select_scratch(&builder->model->attention_limits, &b->indexer, indexer.k));
}

void lt_add_mla(const lt_builder *builder) {
    mla_block *b = lt_new_block(builder, sizeof *b, run);
    if (!b)
        return;
    lt_loader *loader = builder->loader;
    lt_mla_spec mla = builder->spec->mla;
    lt_share hidden = lt_whole(builder->spec->hidden), rank = lt_whole(mla.query_rank);
    lt_share heads = lt_own_share(builder, mla.heads), values = lt_share_times(heads, mla.value_dim);
    lt_share queries = lt_share_times(heads, mla.nope_dim + mla.rope_dim);
    b->base.store = store;
    int *widths = b->base.widths;
    widths[QUERY_LATENTS] = mla.query_rank;
    widths[QUERIES] = queries.count;
    widths[ROWS] = mla.latent + mla.rope_dim;
    widths[HEADS] = values.count;
    widths[GATES] = mla.gate ? values.count : 0;

    b->norm = lt_load_norm(loader, hidden.count, builder->spec->epsilon, "input_layernorm");
    if (mla.query_rank) {
        b->query_down = lt_load_bottleneck(loader, rank, hidden, mla.bias, "self_attn.q_a_proj");
        b->query_norm = lt_load_norm(loader, mla.query_rank, mla.epsilon, "self_attn.q_a_layernorm");
        b->query_up = lt_load_projection(loader, queries, rank, false, "self_attn.q_b_proj");
    } else {
        b->full_query = lt_load_projection(loader, queries, hidden, false, "self_attn.q_proj");
    }
    /* It keeps the format of the query's projection, so that one product does both. */
    b->row = (mla.query_rank ? lt_load_bottleneck : lt_load_projection)(
        loader, lt_whole(widths[ROWS]), hidden, mla.bias, "self_attn.kv_a_proj_with_mqa");
    b->attention = load_attention(builder, heads);
    if (mla.gate)
        b->gate = lt_load_projection(loader, values, hidden, false, mla.gate);
    b->output = lt_load_projection(loader, hidden, values, mla.bias, "self_attn.o_proj");
    b->cache = lt_register_attention(
        builder, &b->base, &b->attention,
        (lt_cache_entry){.name = "latent", .elements = widths[ROWS], .split = LT_SPLIT_BY_TOKEN});
    if (builder->spec->indexed[builder->layer])
        load_indexer(builder, b);
    lt_block_projects(builder, &b->base, LT_MAX(LT_MAX(hidden.count, mla.query_rank), widths[HEADS]));
    b->base.scratch_bytes +=
        lt_rows_bytes(builder->model->settings.max_tokens, b->index_weights.weight.rows, LT_F32);
}
