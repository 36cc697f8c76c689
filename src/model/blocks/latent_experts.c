#include "model/blocks/latent_experts.h"

#include "model/expert_exchange.h"

/* The norm is of the sum over all experts, so ranks add up their parts first. */
void lt_run_latent_experts(const lt_block *block, const lt_latent_experts *space, const lt_pass *pass,
                           lt_exec exec, lt_feed_forward_args args, lt_rows latents) {
    lt_rows output = lt_rows_at(args.output, 0, space->first_row);
    lt_project_gathered(pass, exec, args.tokens, args.input, space->down, space->part, latents);
    args.input = latents;
    args.output = lt_take_rows(&exec, args.tokens, space->up.columns, LT_F32);
    lt_clear_rows(pass, exec, args.output);
    lt_run_routed_experts(block, pass, exec, args);
    lt_sum_over_ranks(pass, exec, args.output);
    if (space->up.rows)
        pass->kernels->linear(exec, &(lt_linear_args){.tokens = args.tokens,
                                                      .dtype = latents.dtype,
                                                      .input = args.output,
                                                      .norm = space->norm,
                                                      .count = 1,
                                                      .projections = {{space->up, NULL, output}},
                                                      .accumulate = true,
                                                      .may_round = args.may_round});
}

/* The published checkpoint leaves both projections unpacked, although its config does not exempt them. */
int lt_load_latent_experts(const lt_builder *builder, lt_block *block, lt_latent_experts *space) {
    const lt_model_spec *spec = builder->spec;
    const lt_model_settings *settings = &builder->model->settings;
    const char *module = spec->experts.names.module;
    lt_loader *loader = builder->loader;
    int latent = spec->experts.latent, ranks = settings->layout.tensor, tokens = settings->max_tokens;
    int part = (int)lt_round_up(lt_ceil_div(latent, ranks), 8);
    int first = LT_MIN(part * lt_layout_tensor_rank(settings->layout), latent);
    lt_weight_shard latents = {latent, first, LT_MIN(part, latent - first)};
    lt_weight_shard outputs = lt_weight_shard_without_idle(lt_own_width(builder, spec->hidden));
    *space = (lt_latent_experts){.part = part, .first_row = outputs.first, .norm.epsilon = spec->epsilon};
    space->down =
        lt_load_matrix(loader, (lt_matrix_request){latents, lt_whole(spec->hidden), LT_INT8_OR_WIDER},
                       "%s.routed_expert_down_proj.weight", module);
    space->up = lt_load_matrix(loader, (lt_matrix_request){outputs, lt_whole(latent), LT_INT8_OR_WIDER},
                               "%s.routed_expert_up_proj.weight", module);
    space->norm.weight =
        lt_load_vector(loader, lt_whole(latent), 1, 0.1f, "%s.routed_expert_norm.weight", module);
    lt_block_projects(builder, block, LT_MAX(spec->hidden, latent));
    block->scratch_bytes += LT_MAX(lt_rows_bytes(tokens, latent, LT_F32),
                                   lt_gathered_scratch(ranks, tokens, part, settings->target.dtype));
    return ranks * part;
}
