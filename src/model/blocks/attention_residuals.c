/* Attention over depth (Attention Residuals, in its block form), as in Kimi K3. One of these blocks stands
 * before every other block and before the head. The embedding is a residual block of its own, and the step's
 * `residual` is the sum of the open residual block. The equation is at lt_attention_residual_args. */
#include "model/blocks/block.h"

typedef struct attention_residual_block {
    lt_block base;
    lt_attention_residual_args args; /* but for the step's rows */
} attention_residual_block;

static void run(const lt_block *block, const lt_pass *pass, lt_exec exec, const lt_rows *x) {
    (void)x;
    lt_attention_residual_args args = ((const attention_residual_block *)block)->args;
    args.tokens = pass->tokens;
    args.sums = (lt_rows){pass->activations->residual_state, LT_F32, pass->activations->residual.stride};
    args.open_sum = pass->activations->residual;
    args.block_input = pass->activations->input;
    pass->kernels->attention_residual(exec, &args);
}

/* The first layer of each residual block closes the one before, and layer 0 the embedding's. */
static int closed_before(const lt_model_spec *spec, int layer) {
    return (int)lt_ceil_div(LT_MIN(layer, spec->layers), spec->residual_block_layers);
}

/* Each closed residual block's sums follow the last one's, laid out as the residual's rows are. */
static size_t state_bytes(const lt_model_spec *spec, lt_dtype dtype, int tokens, int layer) {
    (void)dtype;
    return lt_rows_bytes(closed_before(spec, layer) * tokens, spec->hidden, LT_F32);
}

static void add(const lt_builder *builder, lt_residual_site site) {
    static const char *const names[] = {[LT_BEFORE_MIXER] = "self_attention_res",
                                        [LT_BEFORE_FEED_FORWARD] = "mlp_res",
                                        [LT_BEFORE_HEAD] = "model.output_attn_res"};
    const char *name = names[site];
    bool begins_layer = site == LT_BEFORE_MIXER;
    const lt_model_spec *spec = builder->spec;
    attention_residual_block *b = lt_new_block(builder, sizeof *b, run);
    if (!b)
        return;
    lt_weight_shard hidden = lt_whole(spec->hidden);
    b->args = (lt_attention_residual_args){
        .width = spec->hidden,
        .closed = closed_before(spec, builder->layer + !begins_layer),
        .closes = begins_layer && builder->layer % spec->residual_block_layers == 0,
        .norm.epsilon = spec->epsilon,
    };
    b->args.norm.weight = lt_load_vector(builder->loader, hidden, 1, 0.1f, "%s_norm.weight", name);
    b->args.query =
        lt_load_vector(builder->loader, hidden, 0, 1 / sqrtf((float)spec->hidden), "%s_proj.weight", name);
}

const lt_residual_kind lt_attention_residuals = {.add = add, .state_bytes = state_bytes};
