/* The block that treats each token alone: one SwiGLU network, or routed experts beside shared ones
 * (DeepSeekMoE). */
#include "model/blocks/hash_routing.h"
#include "model/blocks/latent_experts.h"
#include "model/expert_exchange.h"
#include "model/offload/loading.h"

enum { HIDDEN, LATENTS };

typedef struct feed_forward_block {
    lt_block base;
    lt_norm norm;
    lt_mlp shared;
    lt_router router;
    lt_mlp *experts;
    lt_weight_shard own; /* this rank's experts, among all that the router scores */
    float limit, shared_limit;
    lt_situ situ;
    lt_latent_experts latent; /* zero if the experts read the hidden vector */
    lt_spread_experts spread;
} feed_forward_block;

static size_t choices_bytes(int tokens, int chosen) {
    return lt_device_align((size_t)tokens * (size_t)chosen * sizeof(float));
}

static lt_feed_forward_args shared_part(lt_feed_forward_args args) {
    args.experts = NULL;
    args.expert_count = args.chosen = 0;
    return args;
}

static lt_feed_forward_args with_experts(const feed_forward_block *b, lt_feed_forward_args args) {
    args.experts = b->experts;
    args.first_expert = b->own.first;
    args.router_experts = b->router.weight.rows;
    args.expert_count = b->own.count;
    args.chosen = b->router.chosen;
    args.expert_limit = b->limit;
    return args;
}

/* The router normalises in its own kernel, so the sum over ranks leaves that to it. */
static void route(const feed_forward_block *b, const lt_pass *pass, lt_exec exec, lt_rows hidden,
                  int32_t *ids, float *topk_weights) {
    lt_token_range own = lt_own_tokens(pass);
    int64_t chosen = b->router.chosen;
    pass->kernels->route(exec, &(lt_route_args){.tokens = own.count,
                                                .input = lt_take_own_input(pass, exec, LT_NO_NORM).rows,
                                                .norm = b->norm,
                                                .router = b->router,
                                                .hidden = lt_rows_at(hidden, own.first, 0),
                                                .ids = ids + own.first * chosen,
                                                .topk_weights = topk_weights + own.first * chosen,
                                                .token_ids = pass->batch->arrays.ids + own.first});
    const lt_rows results[] = {hidden, {ids, LT_F32, chosen}, {topk_weights, LT_F32, chosen}};
    for (size_t i = 0; i < LT_COUNT(results); i++)
        lt_gather_tokens(lt_token_sharers(pass), pass->tokens, results[i]);
}

/* Returns the normalised input, which is in `hidden` unless the sum over ranks has it. */
static lt_rows normalize(const feed_forward_block *b, const lt_pass *pass, lt_exec exec, lt_rows hidden) {
    lt_block_input input = lt_take_input(pass, exec, b->norm);
    if (!input.norm.weight)
        return input.rows;
    pass->kernels->rms_norm(exec, &(lt_rms_norm_args){.tokens = pass->tokens,
                                                      .width = pass->hidden,
                                                      .input = input.rows,
                                                      .norm = input.norm,
                                                      .output = hidden});
    return hidden;
}

static void run(const lt_block *block, const lt_pass *pass, lt_exec exec, const lt_rows *x) {
    const feed_forward_block *b = (const feed_forward_block *)block;
    lt_feed_forward_args args = {.tokens = pass->tokens,
                                 .input = x[HIDDEN],
                                 .shared = b->shared,
                                 .may_round = pass->may_round,
                                 .shared_limit = b->shared_limit,
                                 .situ = b->situ};
    if (b->experts) {
        int32_t *ids = lt_scratch_take(&exec, choices_bytes(lt_pass_rows(pass), b->router.chosen));
        float *topk_weights = lt_scratch_take(&exec, choices_bytes(lt_pass_rows(pass), b->router.chosen));
        route(b, pass, exec, x[HIDDEN], ids, topk_weights);
        if (pass->trace)
            lt_trace_copy(pass, exec, pass->trace->experts, ids, b->router.chosen);
        args = with_experts(b, args);
        args.ids = ids;
        args.topk_weights = topk_weights;
        args.experts_read = pass->experts_read;
    } else {
        args.input = normalize(b, pass, exec, x[HIDDEN]);
    }
    args.output = lt_begin_output(pass);
    if (block->widths[LATENTS]) {
        lt_run_latent_experts(block, &b->latent, pass, exec, args, x[LATENTS]);
        args = shared_part(args);
    } else if (block->spread_experts) {
        lt_run_routed_experts(block, pass, exec, args);
        args = shared_part(args);
    }
    if (args.experts || args.shared.gate.rows)
        lt_run_experts(pass->kernels, lt_followed_by(exec, pass->next_weights), block->offloaded, &args);
}

static lt_weight_shard own_expert_width(const lt_builder *builder) {
    int width = builder->spec->experts.width;
    lt_layout layout = builder->model->settings.layout;
    return layout.whole_experts
               ? lt_whole(width)
               : lt_width_of_rank(builder, width, lt_expert_rank(layout), lt_expert_ranks(layout));
}

static lt_weight_shard own_experts(const lt_builder *builder) {
    lt_layout layout = builder->model->settings.layout;
    int count = builder->spec->experts.count, rank = lt_expert_rank(layout), ranks = lt_expert_ranks(layout);
    int first = (int)lt_ceil_div((int64_t)count * rank, ranks),
        end = (int)lt_ceil_div((int64_t)count * (rank + 1), ranks);
    return layout.whole_experts ? (lt_weight_shard){count, first, end - first} : lt_whole(count);
}

/* A network's matrices have one format. Those that `share_groups` also have groups of one size. */
static void require_alike(const lt_builder *builder, lt_weight a, lt_weight b, bool share_groups) {
    bool same_groups = !share_groups || a.groups.size == b.groups.size;
    if (a.dtype == b.dtype && !(lt_same_format(a, b) && same_groups) && lt_loader_ok(builder->loader))
        lt_error_set(&builder->loader->failure, LATENS_UNSUPPORTED, "",
                     "the feed-forward tensors of layer %d mix kinds of scales, which is not supported",
                     builder->layer);
    if (a.dtype != b.dtype && lt_loader_ok(builder->loader))
        lt_error_set(&builder->loader->failure, LATENS_UNSUPPORTED, "",
                     "the feed-forward tensors of layer %d mix %s and %s, which is not supported",
                     builder->layer, lt_dtype_name(a.dtype), lt_dtype_name(b.dtype));
}

/* The gate's and up's rows are the down matrix's columns, and all three matrices must get one type. */
static lt_matrix_request mlp_matrix(lt_weight_shard rows, lt_weight_shard columns) {
    return (lt_matrix_request){rows, columns, .has_odd_partner = rows.total % LT_MIN_GROUP != 0};
}

static lt_mlp load_mlp(const lt_builder *builder, int width, const char *module, const char *part) {
    static const lt_expert_names usual = {.gate = "gate_proj", .up = "up_proj", .down = "down_proj"};
    const lt_expert_names *names =
        builder->spec->experts.names.name_shared ? &builder->spec->experts.names : &usual;
    lt_matrix_request in = mlp_matrix(lt_own_width(builder, width), lt_whole(builder->spec->hidden)),
                      out = mlp_matrix(in.columns, in.rows);
    lt_mlp mlp;
    mlp.gate = lt_load_matrix(builder->loader, in, "%s%s.%s.weight", module, part, names->gate);
    mlp.up = lt_load_matrix(builder->loader, in, "%s%s.%s.weight", module, part, names->up);
    mlp.down = lt_load_matrix(builder->loader, out, "%s%s.%s.weight", module, part, names->down);
    require_alike(builder, mlp.up, mlp.gate, true);
    require_alike(builder, mlp.down, mlp.gate, false);
    lt_loader_tile_mlps(builder->loader, &mlp, 1);
    return mlp;
}

/* Loads one of the three matrices of every expert, back to back. `offset` is its place in an lt_mlp. */
static void load_each(const lt_builder *builder, lt_mlp *experts, size_t offset, lt_matrix_request request,
                      const char *name) {
    const lt_experts_spec *spec = &builder->spec->experts;
    const char *module = spec->names.module;
    lt_loader *loader = builder->loader;
    lt_loader_begin_run(loader);
    lt_weight_shard own = own_experts(builder);
    request.first_row += (int64_t)own.first * request.stack_rows;
    for (int e = own.first; e < own.first + own.count; e++, request.first_row += request.stack_rows) {
        lt_weight *weight = (lt_weight *)((char *)&experts[e - own.first] + offset);
        *weight = request.stack ? lt_load_matrix(loader, request, "%s.experts.%s", module, name)
                                : lt_load_matrix(loader, request, "%s.experts.%d.%s.weight", module, e, name);
        bool is_down = offset == offsetof(lt_mlp, down);
        require_alike(builder, *weight, experts->gate, !is_down);
        require_alike(builder, *weight, is_down ? experts->down : experts->gate, true);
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
    lt_loader_tile_mlps(builder->loader, experts, own_experts(builder).count);
    builder->model->expert_bytes = (builder->loader->bytes - before) / (uint64_t)own_experts(builder).count;
    builder->model->conditionally_read_bytes += builder->loader->bytes - before;
}

/* The call of the routed experts alone, without tokens. */
static lt_feed_forward_args routed_call(const lt_builder *builder, const feed_forward_block *b) {
    return with_experts(
        b, (lt_feed_forward_args){.may_round = builder->model->settings.dtype != LT_F32, .situ = b->situ});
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
    if (spec->hashed[builder->layer])
        b->router.fixed = lt_load_fixed_experts(builder);
    else if (spec->has_bias)
        b->router.bias = lt_load_vector(loader, lt_whole(spec->count), 0, 1e-3f, "%s.gate.%s", module,
                                        spec->names.bias ? spec->names.bias : "e_score_correction_bias");
    lt_feed_forward_args routed = routed_call(builder, b);
    lt_begin_routed_experts(builder);
    load_routed(builder, b->experts);
    b->base.offloaded = lt_end_routed_experts(builder, &routed);
    if (spec->shared)
        b->shared = load_mlp(builder, spec->shared * spec->width, module, ".shared_experts");
}

static void spread_experts(const lt_builder *builder, feed_forward_block *b) {
    const lt_model_settings *settings = &builder->model->settings;
    b->spread = (lt_spread_experts){
        .args = routed_call(builder, b),
        .offloaded = b->base.offloaded,
        .input_width = b->base.widths[builder->spec->experts.latent ? LATENTS : HIDDEN],
        .output_width = expert_input_width(builder->spec),
        .dtype = settings->target.dtype,
        .rows = lt_exchange_rows(settings),
        .ordered_engines = settings->target.batch_invariant ? settings->layout.engines : 0};
    b->base.spread_experts = &b->spread;
    b->base.scratch_bytes += lt_exchange_scratch(&b->spread);
}

void lt_add_feed_forward(const lt_builder *builder) {
    feed_forward_block *b = lt_new_block(builder, sizeof *b, run);
    if (!b)
        return;
    const lt_model_spec *spec = builder->spec;
    lt_target target = builder->model->settings.target;
    int tokens = builder->model->settings.max_tokens, chosen = spec->experts.router.chosen;
    b->base.widths[HIDDEN] = spec->hidden;
    b->base.takes_input = true;
    b->situ = spec->situ;
    b->shared_limit = spec->experts.limits_all ? spec->experts.limit : 0;
    b->norm =
        lt_load_norm(builder->loader, spec->hidden, spec->epsilon, lt_names_of(spec)->feed_forward_norm);
    if (spec->routed[builder->layer])
        load_experts(builder, b);
    else
        b->shared = load_mlp(builder, spec->dense_width, "mlp", "");
    int shared = b->shared.gate.rows;
    lt_block_needs(&b->base, lt_feed_forward_scratch(target, tokens, spec->hidden, shared, 0, 0, 0));
    if (!b->experts)
        return;
    lt_block_needs(&b->base, lt_route_scratch(target, tokens, spec->hidden, spec->experts.count));
    lt_block_needs(&b->base, lt_feed_forward_scratch(target, lt_exchange_rows(&builder->model->settings),
                                                     expert_input_width(spec), shared,
                                                     own_expert_width(builder).count, b->own.count, chosen));
    if (spec->experts.latent)
        b->base.widths[LATENTS] = lt_load_latent_experts(builder, &b->base, &b->latent);
    b->base.scratch_bytes += 2 * choices_bytes(lt_most_pass_rows(builder->model), chosen);
    if (builder->model->settings.layout.engines > 1)
        spread_experts(builder, b);
}
