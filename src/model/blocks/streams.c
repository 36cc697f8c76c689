/* Several residual streams, as in HY V4. One of these blocks stands before every other block and before the
 * head. The equations are at lt_stream_mixer. */
#include "model/blocks/block.h"

typedef struct streams_block {
    lt_block base;
    lt_mix_streams_args args; /* but for the step's rows */
} streams_block;

static void run(const lt_block *block, const lt_forward *forward, lt_exec exec, const lt_rows *x) {
    (void)x;
    lt_mix_streams_args args = ((const streams_block *)block)->args;
    args.tokens = forward->tokens;
    args.streams = forward->streams;
    args.write_gains = forward->write_gains;
    args.block_output = forward->residual;
    args.block_input = forward->input;
    forward->kernels->mix_streams(exec, &args);
}

void lt_add_stream_mixer(const lt_builder *builder, const char *name, bool writes) {
    const lt_model_spec *spec = builder->spec;
    bool first = builder->layer == 0 && builder->model->block_count == 0;
    streams_block *b = spec->streams.count ? lt_new_block(builder, sizeof *b, run) : NULL;
    if (!b)
        return;
    int count = spec->streams.count, parts = 1 + writes;
    b->args = (lt_mix_streams_args){.count = count, .width = spec->hidden, .first = first};
    lt_stream_mixer *mixer = &b->args.mixer;
    *mixer = (lt_stream_mixer){
        .norm_epsilon = spec->epsilon, .floor = spec->streams.floor, .magnitude = spec->streams.magnitude};
    mixer->weight = lt_load_matrix(
        builder->loader,
        (lt_matrix_request){lt_whole(parts * count), lt_whole(count * spec->hidden), LT_AS_STORED}, "%s_fn",
        name);
    mixer->bias = lt_load_vector(builder->loader, lt_whole(parts * count), 0, 0.5f, "%s_base", name);
    mixer->gains = lt_load_vector(builder->loader, lt_whole(parts), 0.8f, 0.2f, "%s_scale", name);
    lt_block_needs(&b->base, lt_base_scratch(builder->model->settings.target));
}
