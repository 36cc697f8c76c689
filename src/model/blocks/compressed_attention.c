/* DeepSeek-V4's attention. With h the normalised input, and every rotation on a vector's last elements:
 *
 *     window row     = rotate(norm(W_kv h))
 *     compressed row = rotate(norm(compress(W_v h, W_gate h)))        one for every `ratio` tokens
 *     q              = rotate(W_uq norm(W_dq h))
 *     output         = W_ob [W_oa rotate back(attend(q, rows))]       with a W_oa for each group of heads
 *
 * A query sees its window, and all compressed rows or those that an indexer selects. In V4 the indexer has a
 * compressor of its own. In V4.1 its key is a projection of the compressed row, and most layers use the rows
 * and the selection of an earlier one. A pipeline stage that begins among those keeps a copy of the rows. */
#include "attention/joint.h"
#include "model/blocks/compressor.h"

#include <stdio.h>

enum { QUERY_LATENTS, QUERIES, WINDOW_ROWS, HEADS, GROUPS, INDEX_QUERIES };

static const char COMPRESSED_ROWS[] = "compressed rows", INDEX_KEYS[] = "indexer keys";

/* Where a block's compressed rows come from. */
typedef enum row_source { NO_ROWS, OWN_ROWS, EARLIER_LAYER, EARLIER_STAGE } row_source;

/* Projections that the layer lacks are zero. */
typedef struct compressed_block {
    lt_block base;
    lt_norm norm, query_norm;
    lt_projection query_down, query_up, window_row, output;
    lt_weight *group_outputs;
    int groups;
    lt_attention_layer attention;
    lt_rotation_table rotations;
    row_source source;
    bool sparse;
    lt_row_maker window, rows, keys;
    /* The inputs of compressors: values, and then gates unless a row is one token's. */
    lt_projection row_inputs, key_inputs;
    lt_projection key_of_row, index_query, index_weights;
    lt_indexer indexer;
} compressed_block;

static lt_compress_part part_of(const lt_pass *pass, const lt_row_maker *maker, lt_projection inputs) {
    bool gated = maker->compressor.pools.size > 1;
    return lt_compress_part_of(pass, maker, inputs.output,
                               gated ? lt_rows_at(inputs.output, 0, inputs.weight.rows / 2) : (lt_rows){0});
}

static lt_compress_part ungated_part(const lt_pass *pass, const lt_row_maker *maker, lt_rows values) {
    return lt_compress_part_of(pass, maker, values, (lt_rows){0});
}

static lt_projection in_fp32(const lt_pass *pass, lt_exec *exec, lt_projection projection) {
    return lt_into(projection, lt_take_rows(exec, pass->tokens, projection.weight.rows, LT_F32));
}

/* Returns the last call of `compress` that stores the layer's rows, and queues what comes before it. */
static lt_compress_args begin_rows(const compressed_block *b, const lt_pass *pass, lt_exec *exec,
                                   lt_rows window_rows, lt_projection row_inputs, lt_projection key_inputs) {
    lt_rows shared_rows = pass->activations->shared_rows;
    lt_rows shared_keys =
        shared_rows.stride ? lt_rows_at(shared_rows, 0, b->attention.shape.key_dim) : shared_rows;
    lt_compress_part parts[LT_MAX_COMPRESSORS] = {ungated_part(pass, &b->window, window_rows)};
    int count = 1;
    if (b->source == EARLIER_STAGE) {
        parts[count++] = ungated_part(pass, &b->rows, shared_rows);
        parts[count++] = ungated_part(pass, &b->keys, shared_keys);
    }
    if (row_inputs.weight.rows)
        parts[count++] = part_of(pass, &b->rows, row_inputs);
    if (key_inputs.weight.rows)
        parts[count++] = part_of(pass, &b->keys, key_inputs);
    if (!b->key_of_row.weight.rows)
        return lt_compress_args_of(pass, parts, count);
    parts[1].normalized = shared_rows;
    lt_compress(pass, *exec, parts, count);
    lt_projection key = in_fp32(pass, exec, b->key_of_row);
    LT_PROJECT(pass, *exec, shared_rows, LT_NO_NORM, key);
    parts[0] = ungated_part(pass, &b->keys, key.output);
    parts[0].normalized = shared_keys;
    return lt_compress_args_of(pass, parts, 1);
}

static lt_attention_step step_of(const compressed_block *b, const lt_pass *pass, int entry) {
    lt_attention_step step = lt_pass_attention(pass, entry);
    step.rotations = lt_pass_rotations(pass, b->rotations, b->window.compressor.rope_dim);
    step.positions = pass->batch->arrays.window_ends;
    return step;
}

static void attend(const compressed_block *b, const lt_pass *pass, lt_exec exec, const lt_rows *x) {
    lt_attention_step step = step_of(b, pass, b->window.cache), compressed_step;
    lt_joint_context context = {.window = lt_view_rows(pass->caches, b->window.cache),
                                .selected = b->sparse && !pass->activations->selects_all,
                                .inverse_rotations =
                                    lt_pass_rotations(pass, b->rotations + 1, b->window.compressor.rope_dim)};
    if (b->source != NO_ROWS) {
        compressed_step = step_of(b, pass, b->rows.cache);
        context.compressed = lt_view_rows(pass->caches, b->rows.cache);
        context.compressed_step = &compressed_step;
        context.tokens_per_row = b->rows.compressor.pools.size;
    }
    lt_attend_joint(exec, &step, &b->attention, &context, x[QUERIES], x[HEADS]);
}

static void run(const lt_block *block, const lt_pass *pass, lt_exec exec, const lt_rows *x) {
    const compressed_block *b = (const compressed_block *)block;
    bool attends = !pass->caches_only,
         selects = attends && block->widths[INDEX_QUERIES] && !pass->activations->selects_all;
    lt_projection row_inputs = in_fp32(pass, &exec, b->row_inputs),
                  key_inputs = in_fp32(pass, &exec, b->key_inputs);
    lt_projection index_weights = in_fp32(pass, &exec, lt_only_if(selects, b->index_weights));
    LT_PROJECT(pass, exec, pass->activations->input, b->norm,
               lt_into(lt_only_if(attends, b->query_down), x[QUERY_LATENTS]),
               lt_into(b->window_row, x[WINDOW_ROWS]), row_inputs, key_inputs, index_weights);
    lt_compress_args rows = begin_rows(b, pass, &exec, x[WINDOW_ROWS], row_inputs, key_inputs);
    if (!attends) {
        pass->kernels->compress(exec, &rows);
        return;
    }
    lt_project_and_compress(pass, exec, x[QUERY_LATENTS], b->query_norm,
                            LT_PROJECTIONS(lt_into(b->query_up, x[QUERIES]),
                                           lt_into(lt_only_if(selects, b->index_query), x[INDEX_QUERIES])),
                            &rows);
    if (selects) {
        lt_attention_step step = step_of(b, pass, b->keys.cache);
        lt_select(exec, &step, &b->indexer, lt_view_rows(pass->caches, b->keys.cache), x[INDEX_QUERIES],
                  index_weights.output);
        lt_trace_selection(pass, exec);
    }
    attend(b, pass, exec, x);
    for (int64_t g = 0; g < b->groups; g++) {
        lt_weight weight = b->group_outputs[g];
        LT_PROJECT(pass, exec, lt_rows_at(x[HEADS], 0, g * weight.columns), LT_NO_NORM,
                   {.weight = weight, .output = lt_rows_at(x[GROUPS], 0, g * weight.rows)});
    }
    lt_add_projected(pass, exec, x[GROUPS], b->output);
}

static void store(const lt_block *block, const lt_pass *pass, lt_exec exec, const lt_rows *x) {
    const compressed_block *b = (const compressed_block *)block;
    LT_PROJECT(pass, exec, pass->activations->input, LT_NO_NORM, lt_into(b->window_row, x[WINDOW_ROWS]));
    lt_compress_args rows = begin_rows(b, pass, &exec, x[WINDOW_ROWS], b->row_inputs, b->key_inputs);
    pass->kernels->compress(exec, &rows);
}

/* Loading. */

static bool has_narrow_rows(const lt_builder *builder) {
    const lt_model_settings *settings = &builder->model->settings;
    return settings->cache_format != LT_ROWS_PLAIN || (settings->dtype != LT_F32 && !settings->plain_cache);
}

/* Of rows that are this wide, and in the `narrow` format unless the settings say otherwise. */
static lt_cache_entry rows_entry(const lt_builder *builder, const char *name, int width,
                                 lt_row_format narrow) {
    lt_cache_entry entry = {.name = name, .elements = width, .split = LT_SPLIT_BY_TOKEN};
    if (!has_narrow_rows(builder))
        return entry;
    entry.format = narrow;
    bool fits = narrow == LT_ROWS_MXFP8_ROPE
                    ? builder->spec->rope.dim == LT_DS_ROPE && width > LT_DS_ROPE && width % LT_DS_ROPE == 0
                    : width % LT_MIN_GROUP == 0 && (narrow != LT_ROWS_MXFP4 || !(width & (width - 1)));
    if (!fits && lt_loader_ok(builder->loader))
        lt_error_set(&builder->loader->failure, LATENS_UNSUPPORTED, "kv-cache-dtype",
                     "the publisher's narrow format cannot hold %s of %d elements, %d of them rotated; use "
                     "--kv-cache-dtype bfloat16",
                     name, width, builder->spec->rope.dim);
    return entry;
}

/* One matrix of the module's `wkv` and, unless a row is one token's, its `wgate`. */
static lt_projection load_compressor(const lt_builder *builder, const char *module, int width,
                                     const char *state, lt_row_maker *maker) {
    lt_loader *loader = builder->loader;
    const lt_model_spec *spec = builder->spec;
    lt_compressor *compressor = &maker->compressor;
    compressor->overlap = !spec->compressed.shares_rows && spec->compressed.sparse[builder->layer];
    int rows = (1 + compressor->overlap) * width, ratio = compressor->pools.size;
    lt_matrix_request request = {
        .rows = lt_whole(rows), .columns = lt_whole(spec->hidden), .precision = LT_AT_LEAST_BF16};
    lt_loader_begin_run(loader);
    lt_weight values = lt_load_matrix(loader, request, "%s.wkv.weight", module);
    lt_weight gates = ratio > 1 ? lt_load_matrix(loader, request, "%s.wgate.weight", module)
                                : (lt_weight){.dtype = values.dtype};
    lt_loader_end_run(loader);
    if (gates.dtype != values.dtype && lt_loader_ok(loader))
        lt_error_set(&loader->failure, LATENS_UNSUPPORTED, "",
                     "%s%s has wkv in %s and wgate in %s, which is not supported", loader->prefix, module,
                     lt_dtype_name(values.dtype), lt_dtype_name(gates.dtype));
    values.rows += gates.rows;
    char norm[48];
    snprintf(norm, sizeof norm, "%s.norm", module);
    compressor->norm = lt_load_norm(loader, width, spec->epsilon, norm);
    if (!spec->compressed.shares_rows)
        compressor->bias = lt_load_vector(loader, lt_whole(ratio * rows), 0, 0.5f, "%s.ape", module);
    if (ratio > 1)
        maker->state = lt_register_compressor_state(builder, compressor, width, state);
    return (lt_projection){.weight = values};
}

/* This stage's entry for the rows of the layer's source, which it registers if there is none yet. A copy has
 * the name and the layer of the original, and so the same values in a pool. */
static int find_or_register(const lt_builder *builder, lt_cache_entry entry, bool *found) {
    lt_model *model = builder->model;
    int source = builder->spec->compressed.sources[builder->layer] + model->layer_offset;
    for (size_t i = 0; i < model->registry.entries.count; i++) {
        const lt_cache_entry *other = &model->registry.entries.items[i];
        *found = other->name == entry.name && other->layer == source &&
                 other->stage == lt_model_stage_of(model, builder->layer);
        if (*found)
            return (int)i;
    }
    entry.tokens_per_row = builder->spec->compressed.ratios[builder->layer];
    int index = lt_register_rows(builder, entry);
    if (lt_loader_ok(builder->loader))
        model->registry.entries.items[index].layer = source;
    return index;
}

static void load_rows(const lt_builder *builder, compressed_block *b) {
    const lt_model_spec *spec = builder->spec;
    const lt_compressed_spec *own = &spec->compressed;
    int dim = spec->indexer.dim;
    bool found = false;
    b->sparse = own->sparse[builder->layer];
    b->rows.compressor = b->keys.compressor =
        (lt_compressor){.pools.size = own->ratios[builder->layer],
                        .rope_dim = spec->rope.dim,
                        .frequencies = b->window.compressor.frequencies};
    b->keys.compressor.hadamard = !own->shares_rows && has_narrow_rows(builder);
    b->rows.cache =
        find_or_register(builder, rows_entry(builder, COMPRESSED_ROWS, own->dim, own->row_format), &found);
    if (b->sparse)
        b->keys.cache =
            find_or_register(builder, rows_entry(builder, INDEX_KEYS, dim, LT_ROWS_MXFP4), &found);
    b->source = own->sources[builder->layer] == builder->layer ? OWN_ROWS
                : found                                        ? EARLIER_LAYER
                                                               : EARLIER_STAGE;
    b->base.keeps_all_rows = b->source != EARLIER_LAYER;
    if (b->source != OWN_ROWS)
        return;
    b->row_inputs = load_compressor(builder, "attn.compressor", own->dim, "unfinished row", &b->rows);
    if (own->shares_rows) {
        lt_matrix_request key = {
            .rows = lt_whole(dim), .columns = lt_whole(own->dim), .precision = LT_AT_LEAST_BF16};
        b->key_of_row.weight = lt_load_matrix(builder->loader, key, "attn.indexer.wk.weight");
        b->keys.compressor.norm = lt_load_norm(builder->loader, dim, spec->epsilon, "attn.indexer.k_norm");
    } else if (b->sparse) {
        b->key_inputs = load_compressor(builder, "attn.indexer.compressor", dim, "unfinished key", &b->keys);
    }
}

/* Every rank has the whole indexer. */
static void load_indexer(const lt_builder *builder, compressed_block *b) {
    const lt_model_spec *spec = builder->spec;
    const lt_compressed_spec *own = &spec->compressed;
    lt_indexer_spec indexer = spec->indexer;
    lt_weight_shard width = lt_whole(indexer.heads * indexer.dim);
    lt_matrix_request weights = {
        .rows = lt_whole(indexer.heads), .columns = lt_whole(spec->hidden), .precision = LT_AT_LEAST_BF16};
    b->base.widths[INDEX_QUERIES] = width.count;
    b->base.selected_cache = b->rows.cache;
    b->index_query =
        lt_load_projection(builder->loader, width, lt_whole(own->query_rank), false, "attn.indexer.wq_b");
    b->index_weights.weight = lt_load_matrix(builder->loader, weights, "attn.indexer.weights_proj.weight");
    b->indexer = (lt_indexer){.query_transform = {.heads = indexer.heads,
                                                  .head_dim = indexer.dim,
                                                  .rope_dim = spec->rope.dim,
                                                  .rope_interleaved = true},
                              .max_length = spec->max_length,
                              .tokens_per_key = own->ratios[builder->layer],
                              .hadamard = b->keys.compressor.hadamard};
    if (own->candidates.k && builder->layer >= own->candidate_layer) {
        b->indexer.candidates = own->candidates;
        b->indexer.makes_candidates = builder->layer == own->candidate_layer;
    }
    lt_block_needs(&b->base, lt_select_scratch(&builder->model->attention_limits, &b->indexer, indexer.k));
}

static void load_attention(const lt_builder *builder, compressed_block *b, lt_weight_shard heads) {
    lt_loader *loader = builder->loader;
    const lt_model_spec *spec = builder->spec;
    const lt_compressed_spec *own = &spec->compressed;
    bool compresses = own->ratios[builder->layer] > 0;
    b->rotations = compresses ? LT_COMPRESSED_ROTATIONS : LT_ROTATIONS;
    b->window.compressor = (lt_compressor){
        .pools.size = 1,
        .norm = lt_load_norm(loader, own->dim, spec->epsilon, "attn.kv_norm"),
        .rope_dim = spec->rope.dim,
        .frequencies =
            lt_load_values(loader, (compresses ? &own->rope : &spec->rope)->frequencies, spec->rope.dim / 2)};
    b->attention = (lt_attention_layer){
        .shape = {.heads = heads.count, .kv_heads = 1, .key_dim = own->dim, .value_dim = own->dim},
        .scale = 1 / sqrtf((float)own->dim),
        .query_transform = {.heads = heads.count,
                            .head_dim = own->dim,
                            .rope_dim = spec->rope.dim,
                            .rope_interleaved = true},
        .sinks = lt_load_vector(loader, heads, 0, 1, "attn.attn_sink"),
        .options.window = own->window,
        .joint = true};
    if (own->head_norms) {
        float ones[LT_MAX_COMPRESSED_WIDTH];
        for (int i = 0; i < own->dim; i++)
            ones[i] = 1;
        b->attention.query_transform.norm = (lt_norm){lt_load_values(loader, ones, own->dim), spec->epsilon};
        b->attention.query_transform.norm_dim = own->dim;
    }
    b->window.cache = lt_register_attended_rows(builder, &b->attention,
                                                rows_entry(builder, "window", own->dim, own->window_format));
    lt_block_needs(&b->base, lt_attend_joint_scratch(&builder->model->attention_limits, &b->attention));
}

static void load_outputs(const lt_builder *builder, compressed_block *b, lt_weight_shard groups) {
    const lt_compressed_spec *own = &builder->spec->compressed;
    b->group_outputs = lt_arena_alloc(&builder->model->arena, (size_t)groups.count, sizeof *b->group_outputs);
    if (!b->group_outputs) {
        (void)LT_FAIL_MEMORY(&builder->loader->failure);
        return;
    }
    for (; b->groups < groups.count; b->groups++) {
        lt_weight_shard group = {.total = groups.total, .first = groups.first + b->groups, .count = 1};
        lt_matrix_request request = {.rows = lt_weight_shard_times(group, own->group_rank),
                                     .columns = lt_whole(own->heads / own->groups * own->dim)};
        b->group_outputs[b->groups] = lt_load_matrix(builder->loader, request, "attn.wo_a.weight");
    }
    b->output = lt_load_projection(builder->loader, lt_whole(builder->spec->hidden),
                                   lt_weight_shard_times(groups, own->group_rank), false, "attn.wo_b");
}

/* Tensor ranks have whole groups of heads. */
void lt_add_compressed_attention(const lt_builder *builder) {
    compressed_block *b = lt_new_block(builder, sizeof *b, run);
    if (!b)
        return;
    lt_loader *loader = builder->loader;
    const lt_model_spec *spec = builder->spec;
    const lt_compressed_spec *own = &spec->compressed;
    lt_weight_shard hidden = lt_whole(spec->hidden), rank = lt_whole(own->query_rank);
    lt_weight_shard groups = lt_own_shard(builder, own->groups),
                    heads = lt_weight_shard_times(groups, own->heads / own->groups);
    b->base.store = store;
    int *widths = b->base.widths;
    widths[QUERY_LATENTS] = own->query_rank;
    widths[QUERIES] = widths[HEADS] = heads.count * own->dim;
    widths[WINDOW_ROWS] = own->dim;
    widths[GROUPS] = groups.count * own->group_rank;

    b->norm = lt_load_norm(loader, spec->hidden, spec->epsilon, "attn_norm");
    b->query_down = lt_load_bottleneck(loader, rank, hidden, false, "attn.wq_a");
    b->window_row = lt_load_bottleneck(loader, lt_whole(own->dim), hidden, false, "attn.wkv");
    b->query_norm = lt_load_norm(loader, own->query_rank, spec->epsilon, "attn.q_norm");
    b->query_up =
        lt_load_projection(loader, lt_weight_shard_times(heads, own->dim), rank, false, "attn.wq_b");
    load_attention(builder, b, heads);
    if (own->ratios[builder->layer])
        load_rows(builder, b);
    if (spec->indexed[builder->layer])
        load_indexer(builder, b);
    load_outputs(builder, b, groups);

    lt_block_projects(builder, &b->base,
                      LT_MAX(LT_MAX(spec->hidden, own->query_rank), LT_MAX(widths[HEADS], widths[GROUPS])));
    const lt_projection *first[] = {&b->query_down, &b->window_row, &b->row_inputs, &b->key_inputs};
    const lt_projection *wide[] = {&b->row_inputs, &b->key_inputs, &b->index_weights, &b->key_of_row};
    for (size_t i = 0; i < LT_COUNT(first); i++)
        lt_add_next_weight(&b->base.first_weights, first[i]->weight);
    for (size_t i = 0; i < LT_COUNT(wide); i++)
        b->base.scratch_bytes +=
            lt_rows_bytes(builder->model->settings.max_tokens, wide[i]->weight.rows, LT_F32);
}
