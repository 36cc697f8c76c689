/* EAGLE-3 (Li et al., arXiv 2503.01840): one decoder layer, with Llama's attention or DeepSeek's. With e a
 * token's embedding and h the hidden vector of the token before:
 *
 *     h        = fc [three auxiliary hidden states of the target]      or, after a draft token, that pass's r
 *     r        = h + attention([norm(e), norm(h)])
 *     r        = r + mlp(norm(r))
 *     logits   = head(norm(r))
 *
 * The head may have only some of the target's tokens: its row i is token i + d2t[i]. */
#include "model/families/family.h"
#include "speculative/aux_states.h"
#include "speculative/sequential.h"

#include <stdio.h>
#include <stdlib.h>

#define LLAMA_STYLE "LlamaForCausalLMEagle3|Eagle3LlamaForCausalLM"
#define LATENT_STYLE "Eagle3DeepseekV2ForCausalLM|Eagle3DeepseekV3ForCausalLM"

static const char AUX_LAYERS[] = "eagle_aux_hidden_state_layer_ids";

typedef struct eagle3 {
    lt_aux_layers layers;
    bool norm_output;          /* the next pass takes norm(r) */
    bool norm_before_residual; /* attention adds to norm(h) */
    bool norm_before_fc;       /* one norm of all the auxiliary hidden states together */
    const char *prefix;        /* of the layer's tensors */
    lt_draft_tables tables;

    lt_aux_request aux;
    lt_norm joint_norm; /* with norm_before_fc, where the last stage has all of fc */
    lt_weight fc;
    const int32_t *head_rows;
} eagle3;

/* The config. */

static latens_status read_latent_layer(const json_object *config, lt_model_spec *spec, latens_error *error) {
    bool interleaved = true;
    LT_TRY(lt_read_decoder(config, spec, error));
    LT_TRY(lt_read_latent_attention(config, spec, error));
    LT_TRY(lt_json_get_bool(config, "rope_interleave", &interleaved, error));
    spec->mla.epsilon = spec->epsilon;
    return lt_read_rope(config, spec->mla.rope_dim, interleaved, spec, error);
}

static latens_status read_layer(const json_object *config, lt_model_spec *spec, latens_error *error) {
    const char *architecture;
    *spec = (lt_model_spec){
        .model_type = "eagle3", .root = "", .stored_dtype = LT_BF16, .epsilon = 1e-6f, .max_length = 4096};
    LT_TRY(lt_read_architecture(config, &architecture, error));
    if (!lt_is_one_of(architecture, LLAMA_STYLE "|" LATENT_STYLE))
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "architectures",
                             "eagle3 needs the architecture %s, not '%.80s'", LLAMA_STYLE "|" LATENT_STYLE,
                             architecture);
    LT_TRY(
        (lt_is_one_of(architecture, LLAMA_STYLE) ? lt_read_llama : read_latent_layer)(config, spec, error));
    if (spec->layers != 1)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "num_hidden_layers",
                             "an EAGLE-3 drafter of %d layers is not supported, only of 1", spec->layers);
    spec->tied_embeddings = false;
    spec->mixer_input_width = 2 * spec->hidden;
    return LATENS_OK;
}

/* At the top level the list counts the layers passed. In `eagle_config` trainers spell the same states either
 * so, or as the numbers of the layers that they come out of, which shows in a first entry of 1. */
static latens_status read_aux_layers(const json_object *config, int target_layers, lt_aux_layers *layers,
                                     latens_error *error) {
    json_object *eagle = NULL;
    bool uses_aux_states = true;
    LT_TRY(lt_json_get_object(config, "eagle_config", &eagle, error));
    LT_TRY(lt_json_get_bool(eagle, "use_aux_hidden_state", &uses_aux_states, error));
    if (!uses_aux_states)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "use_aux_hidden_state",
                             "'use_aux_hidden_state' must be true");
    if (lt_json_get(config, AUX_LAYERS))
        return lt_read_aux_layers(config, AUX_LAYERS, 0, layers, error);
    if (lt_json_get(eagle, AUX_LAYERS)) {
        LT_TRY(lt_read_aux_layers(eagle, AUX_LAYERS, 0, layers, error));
        return layers->depths[0] == 1 ? lt_read_aux_layers(eagle, AUX_LAYERS, -1, layers, error) : LATENS_OK;
    }
    *layers = (lt_aux_layers){.count = 3, .depths = {2, target_layers / 2, target_layers - 3}};
    if (layers->depths[1] <= 2 || layers->depths[2] <= layers->depths[1])
        return LT_FAIL_PARAM(error, LATENS_INVALID, AUX_LAYERS,
                             "'%s' must be given for a target of only %d layers", AUX_LAYERS, target_layers);
    return LATENS_OK;
}

static latens_status read_config(lt_model *model, const json_object *config, latens_error *error) {
    eagle3 *own = model->own;
    lt_model_spec *spec = &model->spec;
    LT_TRY(read_layer(config, spec, error));
    LT_TRY(read_aux_layers(config, model->settings.drafts_for->spec.layers, &own->layers, error));
    LT_TRY(lt_json_get_bool(config, "fc_norm", &own->layers.norms, error));
    LT_TRY(lt_json_get_bool(config, "norm_output", &own->norm_output, error));
    LT_TRY(lt_json_get_bool(config, "norm_before_residual", &own->norm_before_residual, error));
    LT_TRY(lt_json_get_bool(config, "norm_before_fc", &own->norm_before_fc, error));
    double logit_scale = 1;
    LT_TRY(lt_json_get_double(config, "logit_scale", -1e12, 1e12, &logit_scale, error));
    if (logit_scale != 1)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "logit_scale",
                             "a logit_scale other than 1 is not supported");
    model->head_vocab = spec->vocab;
    return lt_json_get_int(config, "draft_vocab_size", 1, spec->vocab, &model->head_vocab, error);
}

static latens_status read_eagle3(lt_model *model, const json_object *config, latens_error *error) {
    eagle3 *own = model->own;
    latens_status status = read_config(model, config, error);
    if (status != LATENS_OK) {
        lt_error_prefix(error, "config.json");
        return status;
    }
    own->prefix = lt_model_has_tensor(model, "midlayer.", "hidden_norm.weight") ? "midlayer." : "layers.0.";
    own->tables = lt_find_draft_tables(model, "", "lm_head.weight");
    own->tables.own_head |= model->head_vocab < model->spec.vocab;
    return lt_check_aux_layers(model, &own->layers, error);
}

/* The weights. */

typedef struct front_block {
    lt_block base;
    int width;
    lt_norm embedding_norm, hidden_norm, residual_norm;
} front_block;

/* The residual stream holds the embedding when this starts, and h when it ends. */
static void run_front(const lt_block *block, const lt_pass *pass, lt_exec exec, const lt_rows *x) {
    (void)x;
    const front_block *b = (const front_block *)block;
    const lt_activations *activations = pass->activations;
    lt_rms_norm_args norm = {.tokens = pass->tokens,
                             .width = b->width,
                             .input = activations->residual,
                             .norm = b->embedding_norm,
                             .output = activations->mixer_input};
    pass->kernels->rms_norm(exec, &norm);
    norm.input = activations->previous;
    norm.select = activations->previous_rows;
    norm.norm = b->hidden_norm;
    norm.output = lt_rows_at(activations->mixer_input, 0, b->width);
    pass->kernels->rms_norm(exec, &norm);
    norm.norm = b->residual_norm;
    norm.output = activations->residual;
    pass->kernels->rms_norm(exec, &norm);
}

static void add_front(const lt_builder *builder) {
    front_block *b = lt_new_block(builder, sizeof *b, run_front);
    if (!b)
        return;
    const eagle3 *own = builder->model->own;
    b->width = builder->spec->hidden;
    b->embedding_norm = lt_load_norm(builder->loader, b->width, builder->spec->epsilon, "input_layernorm");
    b->hidden_norm = lt_load_norm(builder->loader, b->width, builder->spec->epsilon, "hidden_norm");
    b->residual_norm = own->norm_before_residual ? b->hidden_norm : LT_NO_NORM;
    lt_register_hidden_vector(builder);
}

/* Inverts d2t. Without weights, the head has the first tokens. */
static latens_status find_head_rows(const lt_model *model, int32_t *rows, latens_error *error) {
    const char *offsets = NULL;
    if (model->weights)
        LT_TRY(lt_weights_require_int64(model->weights, "d2t", model->head_vocab, &offsets, error));
    memset(rows, 0xff, (size_t)model->vocab * sizeof *rows);
    for (int row = 0; row < model->head_vocab; row++) {
        int64_t offset = 0;
        if (offsets)
            memcpy(&offset, offsets + (size_t)row * sizeof offset, sizeof offset);
        if (offset < -row || offset >= model->vocab - row || rows[row + offset] >= 0)
            return LT_FAIL(error, LATENS_INVALID,
                           "tensor d2t gives row %d of the head a token that is outside the vocabulary, or "
                           "another row's",
                           row);
        rows[row + offset] = row;
    }
    return LATENS_OK;
}

static const int32_t *load_head_rows(const lt_model *model, lt_loader *loader) {
    lt_loader_skip(loader, "d2t");
    lt_loader_skip(loader, "t2d");
    bool has_offsets = model->weights && lt_weights_has(model->weights, "d2t");
    if ((model->head_vocab == model->vocab && !has_offsets) || !lt_loader_ok(loader))
        return NULL;
    int32_t *rows = malloc((size_t)model->vocab * sizeof *rows);
    latens_status status =
        rows ? find_head_rows(model, rows, &loader->failure) : LT_FAIL_MEMORY(&loader->failure);
    const int32_t *loaded = status == LATENS_OK ? lt_load_integers(loader, rows, model->vocab) : NULL;
    free(rows);
    return loaded;
}

static void add_layer(const lt_builder *builder) {
    lt_model *model = builder->model;
    const lt_model_spec *spec = builder->spec;
    lt_loader *loader = builder->loader;
    eagle3 *own = model->own;
    lt_add_draft_tables(builder, own->tables, model->settings.drafts_for->embedding);
    model->final_norm = lt_load_norm(loader, spec->hidden, spec->epsilon, "norm");
    own->head_rows = load_head_rows(model, loader);
    if (own->norm_before_fc) {
        int joined = own->layers.count * spec->hidden;
        own->joint_norm = lt_load_norm(loader, joined, spec->epsilon, "input_norm");
        own->fc = lt_load_matrix(
            loader, (lt_matrix_request){lt_whole(spec->hidden), lt_whole(joined), LT_AT_LEAST_BF16},
            "fc.weight");
    }
    snprintf(loader->prefix, sizeof loader->prefix, "%s", own->prefix);
    add_front(builder);
    lt_add_layer_blocks(builder);
    loader->prefix[0] = '\0';
}

/* In the target's states, those that are joined and not projected come after the room for h. */
static int first_joined_column(const lt_model *model) {
    return (int)lt_round_up(model->spec.hidden, 8);
}

static void build(lt_model *model, lt_loader *loader) {
    eagle3 *own = model->own;
    lt_add_aux_states(&(lt_builder){model, &model->spec, loader}, &own->layers,
                      own->norm_before_fc ? NULL : "fc", first_joined_column(model), &own->aux);
    lt_add_part(model, loader, 0, add_layer);
}

/* The table's entry. */

static latens_status describe(lt_drafter *drafter, const lt_draft_source *source, latens_error *error) {
    static const lt_architecture architecture = {
        .own_bytes = sizeof(eagle3), .read = read_eagle3, .build = build};
    LT_TRY(lt_drafter_add_model(drafter, &architecture, source, error));
    const lt_model *model = drafter->models[0];
    const eagle3 *own = model->own;
    lt_drafter_needs *needs = &drafter->needs;
    lt_describe_sequential(drafter, true, own->tables.own_head);
    int joined = own->norm_before_fc ? own->layers.count * model->spec.hidden : 0;
    needs->aux = &own->aux;
    needs->state_width = first_joined_column(model) + joined;
    needs->scratch_bytes = LT_MAX(
        needs->scratch_bytes, lt_linear_scratch(model->settings.target, model->settings.max_tokens, joined));
    return LATENS_OK;
}

static void observe(const lt_drafter *drafter, lt_exec exec, const lt_draft_step *step) {
    const lt_model *model = drafter->models[0];
    const eagle3 *own = model->own;
    lt_pass pass = lt_pass_of(model, step->runtime, step->batch->tokens);
    lt_rows states = step->target_states;
    if (own->norm_before_fc)
        LT_PROJECT(&pass, exec, lt_rows_at(states, 0, first_joined_column(model)), own->joint_norm,
                   {.weight = own->fc, .output = states});
    else
        lt_sum_over_ranks(&pass, exec, states);
    lt_observe_sequential(drafter, exec, step);
}

static void propose(const lt_drafter *drafter, lt_exec exec, const lt_draft_step *step) {
    const eagle3 *own = drafter->models[0]->own;
    lt_propose_in_style(
        drafter, exec, step,
        (lt_sequential_style){.hands_on_before_norm = !own->norm_output, .head_rows = own->head_rows});
}

const lt_draft_method lt_eagle3 = {.name = "eagle3",
                                   .architectures = LLAMA_STYLE "|" LATENT_STYLE,
                                   .most_tokens = LT_MAX_DRAFTS,
                                   .has_checkpoint = true,
                                   .borrows_embedding = true,
                                   .describe = describe,
                                   .observe = observe,
                                   .propose = propose};
