/* A block reads the step's `input` and adds to its `residual`. A layer is two: one that mixes tokens, and one
 * that does not. Blocks are written once, over the kernel table, for all devices. */
#ifndef LT_MODEL_BLOCKS_BLOCK_H
#define LT_MODEL_BLOCKS_BLOCK_H

#include "model/model.h"

enum { LT_MAX_ACTIVATIONS = 8 };

typedef struct lt_block lt_block;

/* `activations` are the block's, each [tokens][its width], and `exec` has the scratch that is left. */
typedef void lt_block_run(const lt_block *block, const lt_forward *forward, lt_exec exec,
                          const lt_rows *activations);

/* The first member of each kind's own struct. */
struct lt_block {
    lt_block_run *run;
    lt_block_run *store; /* for attention: only writes its rows, from an input that is normalised already */
    int widths[LT_MAX_ACTIVATIONS];
    size_t scratch_bytes; /* beyond the activations */
    int caches_end;       /* one past its last entry in the registry; 0 if it has none */
};

/* What a block is made from. The loader's prefix is the layer's. */
typedef struct lt_builder {
    lt_model *model;
    const lt_model_spec *spec;
    lt_loader *loader;
    int layer;
} lt_builder;

/* This tensor rank's heads, or other items. */
static inline lt_share lt_own_share(const lt_builder *builder, int items) {
    lt_layout layout = builder->model->settings.layout;
    return lt_share_of(items, lt_layout_tensor_rank(layout), layout.tensor);
}

/* Each appends one block to the model, or fails the loader. */
void lt_add_gqa(const lt_builder *builder);
void lt_add_mla(const lt_builder *builder);
void lt_add_kda(const lt_builder *builder);
void lt_add_feed_forward(const lt_builder *builder);
void lt_add_mtp_front(const lt_builder *builder);

/* Does nothing for a model with one residual stream. `name` begins its tensors' names. */
void lt_add_stream_mixer(const lt_builder *builder, const char *name, bool writes);

/* Likewise for a model without attention over depth. */
void lt_add_span_mixer(const lt_builder *builder, const char *name, bool begins_layer);

/* Appends a zeroed block of `bytes`. NULL on failure. */
void *lt_new_block(const lt_builder *builder, size_t bytes, lt_block_run *run);

/* Registers a cache of this layer, and returns its entry. */
int lt_register_cache(const lt_builder *builder, lt_cache_entry entry);

/* Likewise for rows, whose type follows from their format. */
int lt_register_rows(const lt_builder *builder, lt_cache_entry entry);

/* Registers the rows that `attention` reads, which the block must keep alive. */
int lt_register_attention(const lt_builder *builder, lt_block *block, const lt_attention_layer *attention,
                          lt_cache_entry entry);

/* Makes the scratch enough for an operation, or for projecting inputs of this width. */
void lt_block_needs(lt_block *block, size_t bytes);
void lt_block_projects(const lt_builder *builder, lt_block *block, int columns);

static inline lt_projection lt_into(lt_projection projection, lt_rows output) {
    projection.output = output;
    return projection;
}

/* LT_PROJECT(forward, exec, input, norm, lt_into(a, x), lt_into(b, y)) is x = a * norm(input), and y
 * likewise. Projections of no rows are left out. */
#define LT_PROJECT(forward, exec, input, norm, ...)                              \
    lt_project(forward, exec, input, norm, (const lt_projection[]){__VA_ARGS__}, \
               (int)(sizeof((const lt_projection[]){__VA_ARGS__}) / sizeof(lt_projection)))
#define LT_NO_NORM ((lt_norm){0})
void lt_project(const lt_forward *forward, lt_exec exec, lt_rows input, lt_norm norm,
                const lt_projection *projections, int count);

/* output = weight * input for `count` rows, where tensor rank r has the weight's rows from r * part on; the
 * last ranks may have fewer than `part`, or none. `output` has room for a part from every rank. */
void lt_project_gathered(const lt_forward *forward, lt_exec exec, int count, lt_rows input, lt_weight weight,
                         int part, lt_rows output);

/* The scratch that it takes beside the product's. */
static inline size_t lt_gathered_scratch(int ranks, int count, int part, lt_dtype dtype) {
    return ranks > 1 ? (size_t)(1 + ranks) * lt_rows_bytes(count, part, dtype) : 0;
}

/* Tensor ranks sum their parts of a block's output. The residual counts once, so all but the first drop it.
 */
static inline bool lt_keeps_residual(const lt_forward *forward) {
    return !forward->groups.tensor || forward->groups.tensor->rank == 0;
}

/* `rows` are fp32, one for each of the step's tokens. */
void lt_sum_over_ranks(const lt_forward *forward, lt_rows rows);

static inline void lt_sum_residuals(const lt_forward *forward) {
    lt_sum_over_ranks(forward, forward->residual);
}

/* residual += projection * input, over all tensor ranks. */
void lt_add_projected(const lt_forward *forward, lt_exec exec, lt_rows input, lt_projection projection);

#endif
