/* The block that treats each token alone: one SwiGLU network, or routed experts beside shared ones
 * (DeepSeekMoE). */
#include "model/blocks/block.h"

#include <stdio.h>

enum { HIDDEN };

typedef struct feed_forward_block {
    lt_block base;
    lt_norm norm;
    lt_mlp shared;
    lt_router router;
    lt_mlp *experts;
} feed_forward_block;

static size_t choices_bytes(int tokens, int chosen) {
    return lt_device_align((size_t)tokens * (size_t)chosen * sizeof(float));
}

static void run(const lt_block *block, const lt_forward *forward, lt_exec exec, const lt_rows *x) {
    const feed_forward_block *b = (const feed_forward_block *)block;
    int tokens = forward->tokens;
    lt_feed_forward_args args = {
        .tokens = tokens, .input = x[HIDDEN], .shared = b->shared, .output = forward->residual};
    if (b->experts) {
        int32_t *ids = lt_scratch_take(&exec, choices_bytes(tokens, b->router.chosen));
        float *shares = lt_scratch_take(&exec, choices_bytes(tokens, b->router.chosen));
        forward->kernels->route(
            exec, &(lt_route_args){tokens, forward->residual, b->norm, b->router, x[HIDDEN], ids, shares});
        args.experts = b->experts;
        args.expert_count = b->router.weight.rows;
        args.chosen = b->router.chosen;
        args.ids = ids;
        args.shares = shares;
        args.experts_read = forward->experts_read;
    } else {
        forward->kernels->rms_norm(exec, &(lt_rms_norm_args){tokens, block->widths[HIDDEN], forward->residual,
                                                             NULL, b->norm, x[HIDDEN]});
    }
    forward->kernels->feed_forward(exec, &args);
}

static lt_mlp load_mlp(lt_loader *loader, int hidden, int width, const char *module, const char *part) {
    lt_matrix_request in = {.rows = width, .columns = hidden}, out = {.rows = hidden, .columns = width};
    lt_mlp mlp;
    mlp.gate = lt_load_matrix(loader, in, "%s%s.gate_proj.weight", module, part);
    mlp.up = lt_load_matrix(loader, in, "%s%s.up_proj.weight", module, part);
    mlp.down = lt_load_matrix(loader, out, "%s%s.down_proj.weight", module, part);
    return mlp;
}

/* Loads the matrix at `offset` in every expert's lt_mlp, back to back. */
static void load_stack(const lt_builder *builder, lt_mlp *experts, size_t offset, lt_matrix_request request,
                       const char *name) {
    const lt_experts_spec *spec = &builder->spec->experts;
    lt_loader *loader = builder->loader;
    lt_loader_begin_run(loader);
    for (int e = 0; e < spec->count; e++) {
        lt_weight *weight = (lt_weight *)((char *)&experts[e] + offset);
        *weight = lt_load_matrix(loader, request, "%s.experts.%d.%s.weight", spec->names.module, e, name);
        if (weight->dtype != experts->gate.dtype && lt_loader_ok(loader))
            lt_error_set(&loader->failure, LATENS_UNSUPPORTED, "",
                         "tensor '%s%s.experts.%d.%s.weight' has another type than the layer's other experts",
                         loader->prefix, spec->names.module, e, name);
    }
    lt_loader_end_run(loader);
}

static void load_experts(const lt_builder *builder, feed_forward_block *b) {
    const lt_experts_spec *spec = &builder->spec->experts;
    lt_loader *loader = builder->loader;
    lt_model *model = builder->model;
    int hidden = builder->spec->hidden;
    b->experts = lt_arena_alloc(&model->arena, (size_t)spec->count, sizeof *b->experts);
    if (!b->experts) {
        (void)LT_FAIL_MEMORY(&loader->failure);
        return;
    }
    b->router = spec->router;
    b->router.weight = lt_load_matrix(loader, (lt_matrix_request){spec->count, hidden, .exact = true},
                                      "%s.gate.weight", spec->names.module);
    char bias_name[64];
    snprintf(bias_name, sizeof bias_name, "%s.gate.e_score_correction_bias", spec->names.module);
    if (spec->has_bias)
        b->router.bias = lt_load_vector(loader, spec->count, 0, 1e-3f, bias_name);
    if (spec->shared)
        b->shared =
            load_mlp(loader, hidden, spec->shared * spec->width, spec->names.module, ".shared_experts");

    uint64_t before = loader->bytes;
    lt_matrix_request in = {.rows = spec->width, .columns = hidden},
                      out = {.rows = hidden, .columns = spec->width};
    load_stack(builder, b->experts, offsetof(lt_mlp, gate), in, spec->names.gate);
    load_stack(builder, b->experts, offsetof(lt_mlp, up), in, spec->names.up);
    load_stack(builder, b->experts, offsetof(lt_mlp, down), out, spec->names.down);
    model->expert_bytes = (loader->bytes - before) / (uint64_t)spec->count;
    model->sparse_bytes += loader->bytes - before;
}

void lt_add_feed_forward(const lt_builder *builder) {
    feed_forward_block *b = lt_new_block(builder, sizeof *b, run);
    if (!b)
        return;
    const lt_model_spec *spec = builder->spec;
    lt_target target = builder->model->settings.target;
    int tokens = builder->model->settings.max_tokens, chosen = spec->experts.router.chosen;
    b->base.widths[HIDDEN] = spec->hidden;
    b->norm = lt_load_norm(builder->loader, spec->hidden, spec->epsilon, "post_attention_layernorm");
    if (!spec->routed[builder->layer]) {
        b->shared = load_mlp(builder->loader, spec->hidden, spec->dense_width, "mlp", "");
        lt_block_needs(&b->base,
                       lt_feed_forward_scratch(target, tokens, spec->hidden, spec->dense_width, 0, 0, 0));
        return;
    }
    load_experts(builder, b);
    lt_block_needs(&b->base, lt_route_scratch(target, tokens, spec->hidden, spec->experts.count));
    lt_block_needs(&b->base, lt_feed_forward_scratch(target, tokens, spec->hidden,
                                                     spec->experts.shared * spec->experts.width,
                                                     spec->experts.width, spec->experts.count, chosen));
    b->base.scratch_bytes += 2 * choices_bytes(tokens, chosen);
}
