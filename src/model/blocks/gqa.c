/* Grouped-query attention. A cached row is a token's keys, then its values. */
#include "model/blocks/block.h"

enum { QUERIES, ROWS, HEADS };

typedef struct gqa_block {
    lt_block base;
    lt_norm norm;
    lt_projection query, key, value, output;
    lt_attention_layer attention;
    int cache;
} gqa_block;

static void run(const lt_block *block, const lt_pass *pass, lt_exec exec, const lt_rows *x) {
    const gqa_block *b = (const gqa_block *)block;
    lt_paged_rows cache = lt_view_rows(pass->caches, b->cache);
    lt_attention_step step = lt_pass_attention(pass, b->cache);
    LT_PROJECT_INPUT(pass, exec, b->norm, lt_into(b->query, x[QUERIES]), lt_into(b->key, x[ROWS]),
                     lt_into(b->value, lt_rows_at(x[ROWS], 0, b->attention.shape.value_offset)));
    lt_cache_update(exec, &step, b->attention.row_transform, cache, x[ROWS]);
    if (pass->caches_only)
        return;
    lt_attend(exec, &step, &b->attention, cache, x[QUERIES], x[HEADS]);
    lt_add_projected(pass, exec, x[HEADS], b->output);
}

static void store(const lt_block *block, const lt_pass *pass, lt_exec exec, const lt_rows *x) {
    const gqa_block *b = (const gqa_block *)block;
    LT_PROJECT(pass, exec, pass->activations->input, LT_NO_NORM, lt_into(b->key, x[ROWS]),
               lt_into(b->value, lt_rows_at(x[ROWS], 0, b->attention.shape.value_offset)));
    lt_attention_step step = lt_pass_attention(pass, b->cache);
    lt_cache_update(exec, &step, b->attention.row_transform, lt_view_rows(pass->caches, b->cache), x[ROWS]);
}

static lt_head_transform load_transform(const lt_builder *builder, int heads, const char *norm_name) {
    const lt_model_spec *spec = builder->spec;
    int dim = spec->gqa.head_dim;
    lt_head_transform transform = {.heads = heads,
                                   .head_dim = dim,
                                   .rope_dim = spec->rope.dim,
                                   .rope_interleaved = spec->rope.interleaved,
                                   .rope_first = spec->rope.dim < dim};
    if (spec->gqa.head_norms) {
        transform.norm = lt_load_norm(builder->loader, dim, spec->epsilon, norm_name);
        transform.norm_dim = dim;
    }
    return transform;
}

/* Ranks share out the KV heads. Where there are too few, several ranks keep the same one and share out its
 * query heads. */
static int kv_copies(const lt_builder *builder) {
    return LT_MAX(builder->model->settings.layout.tensor / builder->spec->gqa.kv_heads, 1);
}

static void share_heads(const lt_builder *builder, lt_weight_shard *heads, lt_weight_shard *kv_heads) {
    lt_gqa_spec gqa = builder->spec->gqa;
    lt_layout layout = builder->model->settings.layout;
    int group = gqa.heads / gqa.kv_heads, copies = kv_copies(builder);
    int rank = lt_layout_tensor_rank(layout);
    *kv_heads = lt_weight_shard_of(gqa.kv_heads, rank / copies, (int)lt_ceil_div(layout.tensor, copies));
    *heads = lt_weight_shard_times(*kv_heads, group);
    if (copies > 1) {
        lt_weight_shard part = lt_weight_shard_of(group, rank % copies, copies);
        *heads = (lt_weight_shard){gqa.heads, heads->first + part.first, part.count,
                                   heads->idle ? part.count : part.idle};
    }
}

static void check_layout(const lt_builder *builder) {
    lt_layout layout = builder->model->settings.layout;
    int kv_heads = builder->spec->gqa.kv_heads;
    if (layout.context > 1 && layout.tensor % (kv_heads * layout.context) && lt_loader_ok(builder->loader))
        lt_error_set(&builder->loader->failure, LATENS_INVALID, "decode-context-parallel-size",
                     "only ranks with the same KV head can share its rows, so --tensor-parallel-size %d "
                     "must be a multiple of the model's %d KV heads times --decode-context-parallel-size %d",
                     layout.tensor, kv_heads, layout.context);
}

void lt_add_gqa(const lt_builder *builder) {
    gqa_block *b = lt_new_block(builder, sizeof *b, run);
    if (!b)
        return;
    lt_loader *loader = builder->loader;
    lt_gqa_spec gqa = builder->spec->gqa;
    lt_weight_shard hidden = lt_whole(builder->spec->hidden), input = lt_mixer_columns(builder), heads,
                    kv_heads;
    check_layout(builder);
    share_heads(builder, &heads, &kv_heads);
    lt_weight_shard width = lt_weight_shard_times(heads, gqa.head_dim),
                    kv_width = lt_weight_shard_times(kv_heads, gqa.head_dim);

    b->norm = lt_load_mixer_norm(builder);
    b->query = lt_load_projection(loader, width, input, gqa.input_bias, "self_attn.q_proj");
    b->key = lt_load_bottleneck(loader, kv_width, input, gqa.input_bias, "self_attn.k_proj");
    b->value = lt_load_bottleneck(loader, kv_width, input, gqa.input_bias, "self_attn.v_proj");
    b->output = lt_load_projection(loader, hidden, width, gqa.output_bias, "self_attn.o_proj");
    b->attention.shape =
        (lt_attention_shape){heads.count, kv_heads.count, gqa.head_dim, gqa.head_dim, kv_width.count};
    b->attention.options.window = gqa.windows[builder->layer];
    b->attention.scale = 1 / sqrtf((float)gqa.head_dim);
    b->attention.query_transform = load_transform(builder, heads.count, "self_attn.q_norm");
    b->attention.row_transform = load_transform(builder, kv_heads.count, "self_attn.k_norm");
    b->cache =
        lt_register_attention(builder, &b->base, &b->attention,
                              (lt_cache_entry){.name = "keys and values",
                                               .elements = 2 * (int64_t)kv_width.count,
                                               .split = LT_SPLIT_BY_HEAD,
                                               .heads = {gqa.kv_heads, kv_heads.count, kv_copies(builder),
                                                         gqa.head_dim, gqa.head_dim}});

    b->base.store = store;
    b->base.takes_input = true;
    b->base.widths[QUERIES] = b->base.widths[HEADS] = width.count;
    b->base.widths[ROWS] = 2 * kv_width.count;
    lt_block_projects(builder, &b->base, LT_MAX(input.count, width.count));
}
