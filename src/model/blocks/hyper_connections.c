/* Hyper-connections: several residual streams, as in DeepSeek-V4 and Hy4. One of these blocks stands before
 * every other block and before the head. The equations are at lt_hyper_connection. */
#include "model/blocks/block.h"

typedef struct hyper_connection_block {
    lt_block base;
    lt_hyper_connection_args args; /* but for the step's rows */
    const lt_model_spec *spec;
    const lt_model *model;
    int index; /* among the model's blocks */
    lt_residual_site site;
} hyper_connection_block;

/* After the streams come their write gains, and with delayed mixing the read gains that attention's mixer
 * leaves and those that the feed-forward block's does. */
enum { STREAMS, WRITE_GAINS, READ_GAINS, ARRAYS = READ_GAINS + 2 };

static int array_width(const lt_model_spec *spec, int array) {
    const lt_hyper_connection_spec *streams = &spec->streams;
    return array == STREAMS       ? (int)lt_round_up((int64_t)streams->count * spec->hidden, 8)
           : array == WRITE_GAINS ? lt_write_gain_count(streams->count, streams->sinkhorn_iterations)
                                  : streams->delayed * streams->count;
}

static size_t bytes_before(const lt_model_spec *spec, lt_dtype dtype, int tokens, int array) {
    size_t bytes = 0;
    while (array--)
        bytes += lt_rows_bytes(tokens, array_width(spec, array), array == STREAMS ? dtype : LT_F32);
    return bytes;
}

static size_t state_bytes(const lt_model_spec *spec, lt_dtype dtype, int tokens, int layer) {
    (void)layer;
    return bytes_before(spec, dtype, tokens, ARRAYS);
}

lt_rows lt_stream_array(const lt_model_spec *spec, const lt_activations *activations, int array) {
    lt_dtype dtype = activations->input.dtype;
    return (lt_rows){(char *)activations->residual_state +
                         bytes_before(spec, dtype, activations->tokens, array),
                     array == STREAMS ? dtype : LT_F32, array < ARRAYS ? array_width(spec, array) : 0};
}

static lt_hyper_connection_args with_rows(lt_hyper_connection_args args, const lt_model_spec *spec,
                                          const lt_pass *pass) {
    args.tokens = pass->tokens;
    args.count = spec->streams.count;
    args.width = spec->hidden;
    args.streams = lt_stream_array(spec, pass->activations, STREAMS);
    args.write_gains = lt_stream_array(spec, pass->activations, WRITE_GAINS).data;
    args.block_output = pass->activations->residual;
    args.block_input = pass->activations->input;
    return args;
}

static void mix(const lt_pass *pass, lt_exec exec, lt_hyper_connection_args args) {
    lt_hyper_connection_args *last = &pass->residual_status->last_mix;
    args.deferred = last->may_defer ? last : NULL;
    pass->kernels->hyper_connection(exec, &args);
    *last = args;
}

static lt_block_run run;

/* Whether this stage has another of these blocks. */
static bool has_successor(const hyper_connection_block *b) {
    for (int i = b->index + 1; i < b->model->block_count; i++)
        if (b->model->blocks[i]->run == run)
            return true;
    return false;
}

static void run(const lt_block *block, const lt_pass *pass, lt_exec exec, const lt_rows *x) {
    (void)x;
    const hyper_connection_block *b = (const hyper_connection_block *)block;
    lt_hyper_connection_args args = with_rows(b->args, b->spec, pass);
    if (b->spec->streams.delayed) {
        bool second = b->site == LT_BEFORE_FEED_FORWARD;
        if (!args.first)
            args.earlier_read_gains = lt_stream_array(b->spec, pass->activations, READ_GAINS + !second).data;
        if (args.mixer.weight.rows)
            args.later_read_gains = lt_stream_array(b->spec, pass->activations, READ_GAINS + second).data;
    }
    args.may_defer = has_successor(b) && pass->residual_status->keeps_tokens;
    mix(pass, exec, args);
}

void lt_mean_of_streams(const lt_model_spec *spec, const lt_pass *pass, lt_exec exec, lt_rows mean) {
    lt_hyper_connection_args args = with_rows((lt_hyper_connection_args){.written = true}, spec, pass);
    args.block_input = mean;
    mix(pass, exec, args);
}

static void add(const lt_builder *builder, lt_residual_site site) {
    static const char *const names[] = {[LT_BEFORE_MIXER] = "hc_attn_layer.hc_pre.hc",
                                        [LT_BEFORE_FEED_FORWARD] = "hc_mlp_layer.hc_pre.hc",
                                        [LT_BEFORE_HEAD] = "model.hc_head.hc_head"};
    const lt_model_spec *spec = builder->spec;
    const char *const mhc_names[] = {[LT_BEFORE_MIXER] = "hc_attn",
                                     [LT_BEFORE_FEED_FORWARD] = "hc_ffn",
                                     [LT_BEFORE_HEAD] = spec->streams.head_mixer,
                                     [LT_BEFORE_ENGRAM] = NULL};
    int iterations = spec->streams.sinkhorn_iterations;
    const char *name = (iterations ? mhc_names : names)[site];
    bool first = builder->layer == 0 && builder->model->block_count == 0;
    hyper_connection_block *b = lt_new_block(builder, sizeof *b, run);
    if (!b)
        return;
    int count = spec->streams.count, parts = site == LT_BEFORE_HEAD ? 1 : iterations ? 3 : 2;
    int rows = count + (site == LT_BEFORE_HEAD ? 0 : lt_write_gain_count(count, iterations));
    b->spec = spec;
    b->model = builder->model;
    b->index = builder->model->block_count - 1;
    b->site = site;
    b->args.first = first;
    /* Engram, and the front of an MTP layer, write the streams themselves. */
    b->args.written =
        site == LT_BEFORE_MIXER && (lt_engram_index(spec, builder->layer) >= 0 || spec->streams.given);
    lt_hyper_connection *mixer = &b->args.mixer;
    *mixer = (lt_hyper_connection){.norm_epsilon = spec->epsilon,
                                   .floor = spec->streams.floor,
                                   .magnitude = spec->streams.magnitude,
                                   .sinkhorn_iterations = iterations};
    lt_block_needs(&b->base, lt_base_scratch(builder->model->settings.target));
    if (!name)
        return;
    mixer->weight = lt_load_matrix(
        builder->loader, (lt_matrix_request){lt_whole(rows), lt_whole(count * spec->hidden), LT_AS_STORED},
        "%s_fn", name);
    lt_add_next_weight(&b->base.first_weights, mixer->weight);
    mixer->bias = lt_load_vector(builder->loader, lt_whole(rows), 0, 0.5f, "%s_base", name);
    mixer->gains = lt_load_vector(builder->loader, lt_whole(parts), 0.8f, 0.2f, "%s_scale", name);
}

const lt_residual_kind lt_hyper_connections = {.add = add, .state_bytes = state_bytes};
