/* Multi-head latent attention (DeepSeek-V2, section 2.1). With h the normalised input:
 *
 *     [c, k_rope] = W_dkv h                  cached as [norm(c), rotate(k_rope)]
 *     q           = W_uq norm(W_dq h)        or W_q h, without a query rank
 *     [k, v]      = W_ukv norm(c)            applied inside lt_attend */
#include "model/blocks/block.h"

enum { QUERY_LATENTS, QUERIES, ROWS, HEADS };

/* transformers gives the two latent norms this, whatever rms_norm_eps says. */
static const float latent_epsilon = 1e-6f;

typedef struct mla_block {
    lt_block base;
    lt_norm norm, query_norm;
    lt_projection query_down, query, row, output;
    lt_attention_layer attention;
    int cache;
} mla_block;

static void run(const lt_block *block, const lt_forward *forward, lt_exec exec, const lt_rows *x) {
    const mla_block *b = (const mla_block *)block;
    lt_paged_rows cache = lt_forward_rows(forward, b->cache);
    if (block->widths[QUERY_LATENTS]) {
        LT_PROJECT(forward, exec, forward->residual, b->norm, lt_into(b->query_down, x[QUERY_LATENTS]),
                   lt_into(b->row, x[ROWS]));
        LT_PROJECT(forward, exec, x[QUERY_LATENTS], b->query_norm, lt_into(b->query, x[QUERIES]));
    } else {
        LT_PROJECT(forward, exec, forward->residual, b->norm, lt_into(b->query, x[QUERIES]),
                   lt_into(b->row, x[ROWS]));
    }
    lt_cache_update(exec, &forward->attention, &b->attention, cache, x[ROWS]);
    lt_attend(exec, &forward->attention, &b->attention, cache, x[QUERIES], x[HEADS]);
    lt_add_projected(forward, exec, x[HEADS], b->output);
}

static lt_attention_layer load_attention(const lt_builder *builder) {
    lt_mla_spec mla = builder->spec->mla;
    const lt_rope_spec *rope = &builder->spec->rope;
    lt_head_transform rotate = {.rope_dim = rope->dim, .rope_interleaved = rope->interleaved};
    lt_attention_layer layer = {
        .shape = {mla.heads, 1, mla.latent + mla.rope_dim, mla.latent, 0},
        .scale = rope->latent_boost / sqrtf((float)(mla.nope_dim + mla.rope_dim)), /* in either form */
        .row_transform = rotate,
        .query_transform = rotate,
        .up = {.heads = mla.heads, .nope_dim = mla.nope_dim, .value_dim = mla.value_dim},
    };
    layer.query_transform.heads = mla.heads;
    layer.query_transform.head_dim = mla.nope_dim + mla.rope_dim;
    layer.row_transform.heads = 1;
    layer.row_transform.head_dim = layer.shape.key_dim;
    layer.row_transform.norm_dim = mla.latent;
    layer.row_transform.norm =
        lt_load_norm(builder->loader, mla.latent, latent_epsilon, "self_attn.kv_a_layernorm");
    int rows = mla.heads * (mla.nope_dim + mla.value_dim);
    layer.up.weight =
        lt_load_projection(builder->loader, rows, mla.latent, false, "self_attn.kv_b_proj").weight;
    return layer;
}

void lt_add_mla(const lt_builder *builder) {
    mla_block *b = lt_new_block(builder, sizeof *b, run);
    if (!b)
        return;
    lt_loader *loader = builder->loader;
    lt_mla_spec mla = builder->spec->mla;
    int hidden = builder->spec->hidden, *widths = b->base.widths;
    widths[QUERY_LATENTS] = mla.query_rank;
    widths[QUERIES] = mla.heads * (mla.nope_dim + mla.rope_dim);
    widths[ROWS] = mla.latent + mla.rope_dim;
    widths[HEADS] = mla.heads * mla.value_dim;

    b->norm = lt_load_norm(loader, hidden, builder->spec->epsilon, "input_layernorm");
    if (mla.query_rank) {
        b->query_down = lt_load_projection(loader, mla.query_rank, hidden, mla.bias, "self_attn.q_a_proj");
        b->query_norm = lt_load_norm(loader, mla.query_rank, latent_epsilon, "self_attn.q_a_layernorm");
        b->query = lt_load_projection(loader, widths[QUERIES], mla.query_rank, false, "self_attn.q_b_proj");
    } else {
        b->query = lt_load_projection(loader, widths[QUERIES], hidden, false, "self_attn.q_proj");
    }
    b->row = lt_load_projection(loader, widths[ROWS], hidden, mla.bias, "self_attn.kv_a_proj_with_mqa");
    b->attention = load_attention(builder);
    b->output = lt_load_projection(loader, hidden, widths[HEADS], mla.bias, "self_attn.o_proj");
    b->cache =
        lt_register_attention(builder, &b->base, &b->attention, "latent", widths[ROWS], LT_SPLIT_BY_TOKEN);
    lt_block_projects(builder, &b->base, LT_MAX(LT_MAX(hidden, mla.query_rank), widths[HEADS]));
}
