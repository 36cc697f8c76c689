/* Kimi Delta Attention (Kimi Linear, section 4). The recurrence is stated at lt_kda_args; the decay comes
 * through a projection of low rank, and so does the output gate, except in Kimi K3. */
#include "model/blocks/block.h"

/* LATENTS and RATES each have the decay's part, and then the gate's. */
enum { INPUTS, LATENTS, BETAS, RATES, HEADS };

typedef struct kda_block {
    lt_block base;
    lt_norm norm;
    lt_projection query, key, value, decay_down, decay_up, gate_down, gate_up, beta, output;
    lt_kda_args kda; /* the sizes and the weights */
    int cache;
} kda_block;

/* Two small weights that lie back to back are two heads of one map, which saves a short step a launch. */
static void project_up(const kda_block *b, const lt_pass *pass, lt_exec exec, lt_rows latents,
                       lt_rows rates) {
    enum { SHORT_STEP = 256 };
    lt_weight both = b->decay_up.weight, gate = b->gate_up.weight;
    if (pass->tokens <= SHORT_STEP && !pass->limits->target.batch_invariant && both.dtype == LT_BF16 &&
        pass->dtype == LT_BF16 && gate.dtype == LT_BF16 &&
        gate.data == (const char *)both.data + lt_weight_bytes(both)) {
        both.rows += gate.rows;
        pass->kernels->expand_values(
            exec, &(lt_expand_values_args){
                      pass->tokens, latents, {both, .heads = 2, .value_dim = gate.rows}, rates});
        return;
    }
    LT_PROJECT(pass, exec, latents, LT_NO_NORM, lt_into(b->decay_up, rates));
    LT_PROJECT(pass, exec, lt_rows_at(latents, 0, both.columns), LT_NO_NORM,
               lt_into(b->gate_up, lt_rows_at(rates, 0, both.rows)));
}

static void run(const lt_block *block, const lt_pass *pass, lt_exec exec, const lt_rows *x) {
    const kda_block *b = (const kda_block *)block;
    int64_t width = block->widths[HEADS];
    lt_rows gates = lt_rows_at(x[RATES], 0, width);
    lt_rows gate_first = b->gate_up.weight.rows ? lt_rows_at(x[LATENTS], 0, b->kda.head_dim) : gates;
    LT_PROJECT_INPUT(
        pass, exec, b->norm, lt_into(b->query, x[INPUTS]), lt_into(b->key, lt_rows_at(x[INPUTS], 0, width)),
        lt_into(b->value, lt_rows_at(x[INPUTS], 0, 2 * width)), lt_into(b->decay_down, x[LATENTS]),
        lt_into(b->gate_down, gate_first), lt_into(b->beta, x[BETAS]));
    project_up(b, pass, exec, x[LATENTS], x[RATES]);

    lt_kda_args kda = b->kda;
    kda.tokens = pass->tokens;
    kda.sequences = pass->batch->sequences;
    kda.query_starts = pass->batch->arrays.query_starts;
    kda.resume_slots = pass->batch->arrays.resume_slots;
    kda.save_slots = pass->batch->arrays.save_slots;
    kda.states = lt_view_states(pass->caches, b->cache);
    kda.input = x[INPUTS];
    kda.decay = x[RATES];
    kda.gate = gates;
    kda.beta = x[BETAS];
    kda.output = x[HEADS];
    pass->kernels->kda(exec, &kda);
    lt_add_projected(pass, exec, x[HEADS], b->output);
}

static lt_kda_args load_recurrence(lt_loader *loader, lt_kda_spec spec, lt_weight_shard heads,
                                   float epsilon) {
    static const char a_log[] = "self_attn.A_log";
    lt_kda_args kda = {
        .heads = heads.count, .head_dim = spec.head_dim, .taps = spec.taps, .decay_floor = spec.decay_floor};
    lt_weight_shard width = lt_weight_shard_times(heads, spec.head_dim),
                    taps = lt_weight_shard_times(width, spec.taps);
    lt_loader_begin_run(loader);
    kda.convolution = lt_load_vector(loader, taps, 0, 0.5f, "self_attn.q_conv1d.weight");
    lt_load_vector(loader, taps, 0, 0.5f, "self_attn.k_conv1d.weight");
    lt_load_vector(loader, taps, 0, 0.5f, "self_attn.v_conv1d.weight");
    lt_loader_end_run(loader);
    heads.total = LT_MAX(heads.total, lt_stored_length(loader, a_log)); /* Kimi K3 pads 96 to 128 */
    kda.a_log = lt_load_vector(loader, heads, 0.5f, 0.7f, "%s", a_log);
    kda.decay_bias = lt_load_vector(loader, width, -4.5f, 1.5f, "self_attn.dt_bias");
    kda.norm = lt_load_norm(loader, spec.head_dim, epsilon, "self_attn.o_norm");
    return kda;
}

void lt_add_kda(const lt_builder *builder) {
    kda_block *b = lt_new_block(builder, sizeof *b, run);
    if (!b)
        return;
    lt_loader *loader = builder->loader;
    lt_kda_spec kda = builder->spec->kda;
    lt_weight_shard hidden = lt_whole(builder->spec->hidden), rank = lt_whole(kda.head_dim);
    lt_weight_shard heads = lt_own_shard(builder, kda.heads),
                    width = lt_weight_shard_times(heads, kda.head_dim);
    b->base.takes_input = true;
    int *widths = b->base.widths;
    widths[INPUTS] = 3 * width.count;
    widths[LATENTS] = (kda.full_rank_gate ? 1 : 2) * rank.count;
    widths[BETAS] = heads.count;
    widths[RATES] = 2 * width.count;
    widths[HEADS] = width.count;

    b->norm = lt_load_norm(loader, hidden.count, builder->spec->epsilon, "input_layernorm");
    b->query = lt_load_projection(loader, width, hidden, false, "self_attn.q_proj");
    b->key = lt_load_projection(loader, width, hidden, false, "self_attn.k_proj");
    b->value = lt_load_projection(loader, width, hidden, false, "self_attn.v_proj");
    b->decay_down = lt_load_projection(loader, rank, hidden, false, "self_attn.f_a_proj");
    b->gate_down = kda.full_rank_gate ? lt_load_projection(loader, width, hidden, false, "self_attn.g_proj")
                                      : lt_load_projection(loader, rank, hidden, false, "self_attn.g_a_proj");
    b->decay_up = lt_load_projection(loader, width, rank, false, "self_attn.f_b_proj");
    if (!kda.full_rank_gate)
        b->gate_up = lt_load_projection(loader, width, rank, false, "self_attn.g_b_proj");
    b->beta = lt_load_projection(loader, heads, hidden, false, "self_attn.b_proj");
    b->kda = load_recurrence(loader, kda, heads, builder->spec->epsilon);
    b->output = lt_load_projection(loader, hidden, width, false, "self_attn.o_proj");

    size_t state_bytes = lt_kda_state_bytes(heads.count, kda.head_dim, kda.taps);
    b->cache = lt_register_cache(
        builder,
        (lt_cache_entry){.name = "recurrent state",
                         .kind = LT_CACHE_STATE,
                         .dtype = LT_F32,
                         .elements = (int64_t)(state_bytes / sizeof(float)),
                         .split = LT_SPLIT_BY_HEAD,
                         .heads = {kda.heads, heads.count, 1, kda.head_dim * kda.head_dim, kda.head_dim}});
    const lt_model_settings *settings = &builder->model->settings;
    lt_block_projects(builder, &b->base, LT_MAX(hidden.count, width.count));
    lt_block_needs(&b->base, lt_kda_scratch(settings->target, settings->max_tokens, settings->max_sequences,
                                            heads.count, kda.head_dim));
}
