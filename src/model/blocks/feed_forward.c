/* The block that treats each token alone: one SwiGLU network, or routed experts beside shared ones
 * (DeepSeekMoE). Kimi K3's routed experts work in a narrower space:
 *
 *     output = shared(h) + W_up norm(routed(W_down h)) */
#include "model/blocks/block.h"

enum { HIDDEN, LATENTS };

/* Into that space and out of it. Tensor ranks share out the rows of both projections. */
typedef struct expert_space {
    lt_weight down, up;
    int part;      /* of `down`, as for lt_project_gathered */
    int first_row; /* of `up` */
    lt_norm norm;
} expert_space;

typedef struct feed_forward_block {
    lt_block base;
    lt_norm norm;
    lt_mlp shared;
    lt_router router;
    lt_mlp *experts;
    lt_share own; /* which of the router's those are */
    float limit;
    lt_situ situ;
    expert_space space; /* zero if the experts read the hidden vector */
} feed_forward_block;

static size_t choices_bytes(int tokens, int chosen) {
    return lt_device_align((size_t)tokens * (size_t)chosen * sizeof(float));
}

static lt_feed_forward_args shared_part(lt_feed_forward_args args) {
    args.experts = NULL;
    args.expert_count = args.chosen = 0;
    return args;
}

/* One call takes one format, and checkpoints may pack their routed experts but not the shared ones. */
static void add_networks(const lt_forward *forward, lt_exec exec, lt_feed_forward_args args) {
    if (args.experts && args.shared.gate.rows && !lt_same_format(args.shared.gate, args.experts->gate)) {
        lt_feed_forward_args shared = shared_part(args);
        forward->kernels->feed_forward(exec, &shared);
        args.shared = (lt_mlp){0};
    }
    forward->kernels->feed_forward(exec, &args);
}

static void clear(lt_exec exec, int tokens, lt_rows rows) {
    exec.device->ops->fill(exec.device, rows.data, 0, (size_t)(tokens * rows.stride) * sizeof(float));
}

/* The routed part of `args`. Its norm is of the sum over all experts, so ranks add up their parts first. */
static void add_routed_in_space(const expert_space *space, const lt_forward *forward, lt_exec exec,
                                lt_feed_forward_args args, lt_rows latents) {
    lt_rows output = lt_rows_at(args.output, 0, space->first_row);
    lt_project_gathered(forward, exec, args.tokens, args.input, space->down, space->part, latents);
    args.shared = (lt_mlp){0};
    args.input = latents;
    args.output = lt_take_rows(&exec, args.tokens, space->up.columns, LT_F32);
    clear(exec, args.tokens, args.output);
    forward->kernels->feed_forward(exec, &args);
    lt_sum_over_ranks(forward, args.output);
    if (space->up.rows)
        forward->kernels->linear(exec, &(lt_linear_args){.tokens = args.tokens,
                                                         .dtype = latents.dtype,
                                                         .input = args.output,
                                                         .norm = space->norm,
                                                         .count = 1,
                                                         .projections = {{space->up, NULL, output}},
                                                         .accumulate = true,
                                                         .may_round = args.may_round});
}

static void run(const lt_block *block, const lt_forward *forward, lt_exec exec, const lt_rows *x) {
    const feed_forward_block *b = (const feed_forward_block *)block;
    int tokens = forward->tokens;
    lt_feed_forward_args args = {.tokens = tokens,
                                 .input = x[HIDDEN],
                                 .shared = b->shared,
                                 .output = forward->residual,
                                 .may_round = forward->may_round,
                                 .situ = b->situ};
    if (b->experts) {
        int32_t *ids = lt_scratch_take(&exec, choices_bytes(tokens, b->router.chosen));
        float *shares = lt_scratch_take(&exec, choices_bytes(tokens, b->router.chosen));
        forward->kernels->route(
            exec, &(lt_route_args){tokens, forward->input, b->norm, b->router, x[HIDDEN], ids, shares});
        args.experts = b->experts;
        args.first_expert = b->own.first;
        args.router_experts = b->router.weight.rows;
        args.expert_count = b->own.count;
        args.chosen = b->router.chosen;
        args.expert_limit = b->limit;
        args.ids = ids;
        args.shares = shares;
        args.experts_read = forward->experts_read;
    } else {
        forward->kernels->rms_norm(exec, &(lt_rms_norm_args){tokens, block->widths[HIDDEN], forward->input,
                                                             NULL, b->norm, x[HIDDEN]});
    }
    if (!lt_keeps_residual(forward))
        clear(exec, tokens, args.output);
    if (block->widths[LATENTS]) {
        add_routed_in_space(&b->space, forward, exec, args, x[LATENTS]);
        args = shared_part(args);
    }
    add_networks(forward, exec, args);
    lt_sum_residuals(forward);
}

/* A width is cut where FP8 scales, or else the kernels' tiles, end. */
static lt_share own_width(const lt_builder *builder, int width) {
    int unit = lt_loader_has_fp8(builder->loader) ? LT_BLOCK : LT_BLOCK / 2;
    lt_share share = lt_share_times(lt_own_share(builder, (int)lt_ceil_div(width, unit)), unit);
    share.total = width;
    share.count = LT_MIN(share.count, width - share.first);
    share.idle = LT_MIN(share.idle, share.count);
    return share;
}

static lt_share own_expert_width(const lt_builder *builder) {
    int width = builder->spec->experts.width;
    return builder->model->settings.layout.whole_experts ? lt_whole(width) : own_width(builder, width);
}

static lt_share own_experts(const lt_builder *builder) {
    lt_layout layout = builder->model->settings.layout;
    int count = builder->spec->experts.count, rank = lt_layout_tensor_rank(layout);
    int first = (int)lt_ceil_div((int64_t)count * rank, layout.tensor),
        end = (int)lt_ceil_div((int64_t)count * (rank + 1), layout.tensor);
    return layout.whole_experts ? (lt_share){count, first, end - first} : lt_whole(count);
}

static void require_alike(const lt_builder *builder, lt_weight a, lt_weight b) {
    bool same_groups = a.columns != b.columns || a.groups.size == b.groups.size;
    if (a.dtype == b.dtype && !(lt_same_format(a, b) && same_groups) && lt_loader_ok(builder->loader))
        lt_error_set(&builder->loader->failure, LATENS_UNSUPPORTED, "",
                     "the feed-forward tensors of layer %d mix kinds of scales, which is not supported",
                     builder->layer);
    if (a.dtype != b.dtype && lt_loader_ok(builder->loader))
        lt_error_set(&builder->loader->failure, LATENS_UNSUPPORTED, "",
                     "the feed-forward tensors of layer %d mix %s and %s, which is not supported",
                     builder->layer, lt_dtype_name(a.dtype), lt_dtype_name(b.dtype));
}

/* One matrix's rows are another's columns, and a network's three have one type. */
static lt_matrix_request mlp_matrix(lt_share rows, lt_share columns) {
    return (lt_matrix_request){rows, columns, .has_odd_partner = rows.total % LT_MIN_GROUP != 0};
}

static lt_mlp load_mlp(const lt_builder *builder, int width, const char *module, const char *part) {
    lt_matrix_request in = mlp_matrix(own_width(builder, width), lt_whole(builder->spec->hidden)),
                      out = mlp_matrix(in.columns, in.rows);
    lt_mlp mlp;
    mlp.gate = lt_load_matrix(builder->loader, in, "%s%s.gate_proj.weight", module, part);
    mlp.up = lt_load_matrix(builder->loader, in, "%s%s.up_proj.weight", module, part);
    mlp.down = lt_load_matrix(builder->loader, out, "%s%s.down_proj.weight", module, part);
    require_alike(builder, mlp.up, mlp.gate);
    require_alike(builder, mlp.down, mlp.gate);
    return mlp;
}

/* Loads one of the three matrices of every expert, back to back. `offset` is its place in an lt_mlp. */
static void load_each(const lt_builder *builder, lt_mlp *experts, size_t offset, lt_matrix_request request,
                      const char *name) {
    const lt_experts_spec *spec = &builder->spec->experts;
    const char *module = spec->names.module;
    lt_loader *loader = builder->loader;
    lt_loader_begin_run(loader);
    lt_share own = own_experts(builder);
    request.first_row += (int64_t)own.first * request.stack_rows;
    for (int e = own.first; e < own.first + own.count; e++, request.first_row += request.stack_rows) {
        lt_weight *weight = (lt_weight *)((char *)&experts[e - own.first] + offset);
        *weight = request.stack ? lt_load_matrix(loader, request, "%s.experts.%s", module, name)
                                : lt_load_matrix(loader, request, "%s.experts.%d.%s.weight", module, e, name);
        require_alike(builder, *weight, experts->gate);
    }
    lt_loader_end_run(loader);
    for (int e = 0; e < spec->count && own.count < spec->count; e++)
        lt_loader_skip(loader, "%s.experts.%d.%s.weight", module, e, name);
}

static int expert_input_width(const lt_model_spec *spec) {
    return spec->experts.latent ? spec->experts.latent : spec->hidden;
}

static void load_routed(const lt_builder *builder, lt_mlp *experts) {
    const lt_experts_spec *spec = &builder->spec->experts;
    lt_matrix_request gate =
                          mlp_matrix(own_expert_width(builder), lt_whole(expert_input_width(builder->spec))),
                      up = gate, down = mlp_matrix(gate.columns, gate.rows);
    if (spec->names.stacked) {
        gate.stack = up.stack = down.stack = spec->count;
        gate.stack_rows = up.stack_rows = 2 * spec->width;
        up.first_row = spec->width;
        down.stack_rows = down.rows.total;
    }
    uint64_t before = builder->loader->bytes;
    load_each(builder, experts, offsetof(lt_mlp, gate), gate, spec->names.gate);
    load_each(builder, experts, offsetof(lt_mlp, up), up, spec->names.up);
    load_each(builder, experts, offsetof(lt_mlp, down), down, spec->names.down);
    builder->model->expert_bytes = (builder->loader->bytes - before) / (uint64_t)own_experts(builder).count;
    builder->model->sparse_bytes += builder->loader->bytes - before;
}

/* The published checkpoint leaves both projections unpacked, although its config does not exempt them.
 * Their buffers come on top of the scratch that the block needs already. */
static void load_space(const lt_builder *builder, feed_forward_block *b) {
    const lt_model_spec *spec = builder->spec;
    const lt_model_settings *settings = &builder->model->settings;
    const char *module = spec->experts.names.module;
    lt_loader *loader = builder->loader;
    int latent = spec->experts.latent, ranks = settings->layout.tensor, tokens = settings->max_tokens;
    int part = (int)lt_round_up(lt_ceil_div(latent, ranks), 8);
    int first = LT_MIN(part * lt_layout_tensor_rank(settings->layout), latent);
    lt_share latents = {latent, first, LT_MIN(part, latent - first)};
    lt_share outputs = lt_share_without_idle(own_width(builder, spec->hidden));
    b->space = (expert_space){.part = part, .first_row = outputs.first, .norm.epsilon = spec->epsilon};
    b->space.down =
        lt_load_matrix(loader, (lt_matrix_request){latents, lt_whole(spec->hidden), LT_INT8_OR_WIDER},
                       "%s.routed_expert_down_proj.weight", module);
    b->space.up = lt_load_matrix(loader, (lt_matrix_request){outputs, lt_whole(latent), LT_INT8_OR_WIDER},
                                 "%s.routed_expert_up_proj.weight", module);
    b->space.norm.weight =
        lt_load_vector(loader, lt_whole(latent), 1, 0.1f, "%s.routed_expert_norm.weight", module);
    b->base.widths[LATENTS] = ranks * part;
    lt_block_projects(builder, &b->base, LT_MAX(spec->hidden, latent));
    b->base.scratch_bytes += LT_MAX(lt_rows_bytes(tokens, latent, LT_F32),
                                    lt_gathered_scratch(ranks, tokens, part, settings->target.dtype));
}

static void load_experts(const lt_builder *builder, feed_forward_block *b) {
    const lt_experts_spec *spec = &builder->spec->experts;
    lt_loader *loader = builder->loader;
    b->own = own_experts(builder);
    b->experts = lt_arena_alloc(&builder->model->arena, (size_t)b->own.count, sizeof *b->experts);
    if (!b->experts) {
        (void)LT_FAIL_MEMORY(&loader->failure);
        return;
    }
    const char *module = spec->names.module;
    b->limit = spec->limit;
    b->router = spec->router;
    b->router.weight = lt_load_matrix(
        loader, (lt_matrix_request){lt_whole(spec->count), lt_whole(builder->spec->hidden), LT_AS_STORED},
        "%s.gate.weight", module);
    if (spec->has_bias)
        b->router.bias = lt_load_vector(loader, lt_whole(spec->count), 0, 1e-3f,
                                        "%s.gate.e_score_correction_bias", module);
    load_routed(builder, b->experts);
    if (spec->shared)
        b->shared = load_mlp(builder, spec->shared * spec->width, module, ".shared_experts");
}

void lt_add_feed_forward(const lt_builder *builder) {
    feed_forward_block *b = lt_new_block(builder, sizeof *b, run);
    if (!b)
        return;
    const lt_model_spec *spec = builder->spec;
    lt_target target = builder->model->settings.target;
    int tokens = builder->model->settings.max_tokens, chosen = spec->experts.router.chosen;
    b->base.widths[HIDDEN] = spec->hidden;
    b->situ = spec->situ;
    b->norm = lt_load_norm(builder->loader, spec->hidden, spec->epsilon, "post_attention_layernorm");
    if (spec->routed[builder->layer])
        load_experts(builder, b);
    else
        b->shared = load_mlp(builder, spec->dense_width, "mlp", "");
    int shared = b->shared.gate.rows;
    lt_block_needs(&b->base, lt_feed_forward_scratch(target, tokens, spec->hidden, shared, 0, 0, 0));
    if (!b->experts)
        return;
    lt_block_needs(&b->base, lt_route_scratch(target, tokens, spec->hidden, spec->experts.count));
    lt_block_needs(&b->base, lt_feed_forward_scratch(target, tokens, expert_input_width(spec), shared,
                                                     own_expert_width(builder).count, b->own.count, chosen));
    if (spec->experts.latent)
        load_space(builder, b);
    b->base.scratch_bytes += 2 * choices_bytes(tokens, chosen);
}
