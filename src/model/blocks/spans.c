/* Attention over depth (Attention Residuals, in its block form), as in Kimi K3. One of these blocks stands
 * before every other block and before the head. The embedding is a span of its own, and the step's `residual`
 * is the sum of the open span. The equation is at lt_mix_spans_args. */
#include "model/blocks/block.h"

typedef struct spans_block {
    lt_block base;
    lt_mix_spans_args args; /* but for the step's rows */
} spans_block;

static void run(const lt_block *block, const lt_forward *forward, lt_exec exec, const lt_rows *x) {
    (void)x;
    lt_mix_spans_args args = ((const spans_block *)block)->args;
    args.tokens = forward->tokens;
    args.sums = forward->span_sums;
    args.open_sum = forward->residual;
    args.block_input = forward->input;
    forward->kernels->mix_spans(exec, &args);
}

void lt_add_span_mixer(const lt_builder *builder, const char *name, bool begins_layer) {
    const lt_model_spec *spec = builder->spec;
    spans_block *b = spec->span_layers ? lt_new_block(builder, sizeof *b, run) : NULL;
    if (!b)
        return;
    lt_share hidden = lt_whole(spec->hidden);
    b->args = (lt_mix_spans_args){
        .width = spec->hidden,
        .closed = lt_spans_closed_before(spec, builder->layer + !begins_layer),
        .closes = begins_layer && builder->layer % spec->span_layers == 0,
        .norm.epsilon = spec->epsilon,
    };
    b->args.norm.weight = lt_load_vector(builder->loader, hidden, 1, 0.1f, "%s_norm.weight", name);
    b->args.query =
        lt_load_vector(builder->loader, hidden, 0, 1 / sqrtf((float)spec->hidden), "%s_proj.weight", name);
}
