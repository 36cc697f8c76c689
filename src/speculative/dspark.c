/* DSpark (arXiv 2607.05147) drafts a block of tokens in one pass. With h_j the target's j-th auxiliary hidden
 * state, and x_k the draft token before draft token k (the newest token, for the first):
 *
 *     context   = norm(sum of W_j h_j)      every layer makes the token's cache row from this
 *     logits_k  = head(decoder([newest token, mask, mask ...])_k) + W_2 W_1[x_k]
 *
 * So a row depends on its own prefix alone, and a hit loses nothing. */
#include "speculative/draft_pass.h"
#include "speculative/dspark_config.h"

#include <stdio.h>

typedef struct dspark {
    lt_dspark_spec spec;
    lt_draft_tables tables;
    lt_aux_request aux;
    lt_norm context_norm;
    lt_weight markov_embedding, markov_head; /* W_1 and W_2 */
} dspark;

/* The tokens of a sequence in the pass. The block is whole however few draft tokens a step wants, since each
 * of its tokens may see the others. */
static int block_length(const lt_model *model) {
    const dspark *own = model->own;
    return model->settings.proposed_tokens + !own->spec.anchor_drafts;
}

static latens_status read_dspark(lt_model *model, const json_object *config, latens_error *error) {
    dspark *own = model->own;
    lt_model_settings *settings = &model->settings;
    int target_layers = settings->drafts_for->spec.layers;
    LT_TRY(lt_dspark_spec_read(config, model, &own->spec, error));
    LT_TRY(lt_check_aux_layers(model, &own->spec.aux, error));
    if (own->spec.target_layers && own->spec.target_layers != target_layers)
        return LT_FAIL(error, LATENS_INVALID, "it was trained for a target of %d layers, and this one has %d",
                       own->spec.target_layers, target_layers);
    /* A block for every sequence can be more tokens than a step has. */
    settings->max_tokens = LT_MAX(settings->max_tokens, settings->max_sequences * block_length(model));
    own->tables = lt_find_draft_tables(model, own->spec.names.last, lt_names_of(&model->spec)->head);
    return LATENS_OK;
}

static void add_layer(const lt_builder *builder) {
    lt_loader *loader = builder->loader;
    const dspark *own = builder->model->own;
    snprintf(loader->prefix, sizeof loader->prefix, "%s.%d.", own->spec.names.layers, builder->layer);
    lt_add_layer_blocks(builder);
    loader->prefix[0] = '\0';
}

/* Every rank has the whole Markov head, since a sharded one would need two collectives for each draft token.
 */
static void add_ends(const lt_builder *builder) {
    const lt_model_spec *spec = builder->spec;
    lt_model *model = builder->model;
    lt_loader *loader = builder->loader;
    dspark *own = model->own;
    const lt_dspark_names *names = &own->spec.names;
    snprintf(loader->prefix, sizeof loader->prefix, "%s", names->first);
    own->context_norm = lt_load_norm(loader, spec->hidden, spec->epsilon, names->context_norm);
    snprintf(loader->prefix, sizeof loader->prefix, "%s", names->last);
    lt_add_draft_tables(builder, own->tables, model->settings.drafts_for->embedding);
    lt_add_residual_block(builder, LT_BEFORE_HEAD);
    model->final_norm = lt_load_norm(loader, spec->hidden, spec->epsilon, own->spec.names.final_norm);
    lt_loader_skip(loader, "confidence_head.proj.weight");
    lt_loader_skip(loader, "confidence_head.proj.bias");
    if (!own->spec.markov_rank)
        return;
    lt_matrix_request factor = {lt_whole(spec->vocab), lt_whole(own->spec.markov_rank), LT_AT_LEAST_BF16};
    own->markov_embedding = lt_load_matrix(loader, factor, "markov_head.%s.weight", names->markov_embedding);
    own->markov_head = lt_load_matrix(loader, factor, "markov_head.%s.weight", names->markov_head);
    model->conditionally_read_bytes += lt_weight_bytes(own->markov_embedding);
}

static void build(lt_model *model, lt_loader *loader) {
    dspark *own = model->own;
    snprintf(loader->prefix, sizeof loader->prefix, "%s", own->spec.names.first);
    lt_add_aux_states(&(lt_builder){model, &model->spec, loader}, &own->spec.aux, own->spec.names.projection,
                      0, &own->aux);
    for (int layer = 0; layer < model->spec.layers && lt_loader_ok(loader); layer++)
        lt_add_part(model, loader, layer, add_layer);
    lt_add_part(model, loader, model->spec.layers, add_ends);
}

static size_t scratch_bytes(const lt_model *model) {
    const dspark *own = model->own;
    lt_target target = model->settings.target;
    int tokens = model->settings.max_tokens, rows = lt_logits_at_once(model), rank = own->spec.markov_rank;
    size_t markov = lt_rows_bytes(rows, rank, target.dtype) + lt_linear_scratch(target, rows, rank);
    size_t head = lt_logits_scratch(model, LT_MAX(markov, lt_sample_scratch(target, rows, model->vocab)));
    return lt_activations_bytes(model) + lt_rows_bytes(tokens, model->spec.hidden, target.dtype) +
           2 * lt_draft_pass_scratch(model, tokens) + LT_MAX(lt_forward_scratch(model), head);
}

static latens_status describe(lt_drafter *drafter, const lt_draft_source *source, latens_error *error) {
    static const lt_architecture architecture = {
        .own_bytes = sizeof(dspark), .read = read_dspark, .build = build};
    LT_TRY(lt_drafter_add_model(drafter, &architecture, source, error));
    const lt_model *model = drafter->models[0];
    const dspark *own = model->own;
    int later_tokens =
        lt_layout_is_last_stage(model->settings.layout) ? model->settings.proposed_tokens - 1 : 0;
    drafter->needs =
        (lt_drafter_needs){.state_width = model->spec.hidden,
                           .aux = &own->aux,
                           .block_rows = block_length(model),
                           .scratch_bytes = scratch_bytes(model),
                           .step_bytes = lt_draft_pass_bytes(model, own->tables.own_head) +
                                         (uint64_t)later_tokens * lt_weight_bytes(own->markov_head)};
    return LATENS_OK;
}

static void observe(const lt_drafter *drafter, lt_exec exec, const lt_draft_step *step) {
    const lt_model *model = drafter->models[0];
    const dspark *own = model->own;
    lt_pass pass = lt_pass_of(model, step->runtime, step->batch->tokens);
    lt_activations activations = lt_activations_take(model, &exec, pass.tokens);
    activations.input = lt_take_rows(&exec, pass.tokens, model->spec.hidden, pass.dtype);
    lt_sum_over_ranks(&pass, exec, step->target_states);
    pass.kernels->rms_norm(exec, &(lt_rms_norm_args){.tokens = pass.tokens,
                                                     .width = model->spec.hidden,
                                                     .input = step->target_states,
                                                     .norm = own->context_norm,
                                                     .output = activations.input});
    lt_model_store_rows(model, step->runtime, exec, step->batch, step->caches, &activations);
}

/* logits[t] += W_2 W_1[ids[t]], for the tokens of `batch`. */
static void add_markov_bias(const lt_model *model, const lt_runtime *runtime, lt_exec exec,
                            const lt_batch *batch, lt_rows logits) {
    const dspark *own = model->own;
    lt_pass pass = lt_pass_of(model, runtime, batch->tokens);
    lt_rows factors = lt_take_rows(&exec, pass.tokens, own->spec.markov_rank, pass.dtype);
    pass.kernels->embed(exec, &(lt_embed_args){.tokens = pass.tokens,
                                               .ids = batch->arrays.ids,
                                               .table = own->markov_embedding,
                                               .output = factors});
    lt_accumulate(&pass, exec, factors, own->markov_head, logits);
}

/* Samples for `count` plans from `first` on, from left to right, since each draft token biases the next. */
static void sample_blocks(const lt_model *model, lt_exec exec, const lt_draft_step *step,
                          lt_final_states states, int first, int count) {
    const dspark *own = model->own;
    int length = block_length(model);
    lt_draft_pass pass = lt_draft_pass_take(step, &exec, first, count, (lt_draft_block){0});
    lt_rows blocks = lt_model_logits(model, step->runtime, &exec, states, first * length, count * length);
    for (; pass.inputs.pass < step->inputs->step.drafts; pass.inputs.pass++) {
        lt_rows logits = {lt_row(blocks, !own->spec.anchor_drafts + pass.inputs.pass), LT_F32,
                          length * blocks.stride};
        lt_draft_pass_prepare(step, exec, &pass);
        if (own->spec.markov_rank)
            add_markov_bias(model, step->runtime, exec, &pass.batch, logits);
        lt_draft_pass_sample(step, exec, &pass, logits);
    }
}

static void propose(const lt_drafter *drafter, lt_exec exec, const lt_draft_step *step) {
    const lt_model *model = drafter->models[0];
    const dspark *own = model->own;
    int sequences = step->inputs->step.plan_count, at_once = lt_logits_at_once(model) / block_length(model);
    lt_draft_block block = {.masks = block_length(model) - 1,
                            .mask_token = own->spec.mask_token,
                            .sees_ahead = !own->spec.causal};
    lt_draft_pass pass = lt_draft_pass_take(step, &exec, 0, sequences, block);
    lt_activations activations = lt_activations_take(model, &exec, pass.batch.tokens);
    lt_wanted_outputs wanted = {0};
    lt_draft_pass_prepare(step, exec, &pass);
    lt_model_forward(model, step->runtime, exec, &pass.batch, step->caches, &activations, &wanted);
    lt_final_states states = lt_model_final_states(model, &pass.batch, &activations, &wanted);
    for (int first = 0; first < sequences; first += at_once)
        sample_blocks(model, exec, step, states, first, LT_MIN(at_once, sequences - first));
}

const lt_draft_method lt_dspark = {.name = "dspark",
                                   .architectures = LT_DSPARK_ARCHITECTURES "|k3_dspark",
                                   .most_tokens = LT_MAX_DRAFTS,
                                   .has_checkpoint = true,
                                   .may_be_built_in = true,
                                   .borrows_embedding = true,
                                   .describe = describe,
                                   .observe = observe,
                                   .propose = propose};
