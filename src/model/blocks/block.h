/* A block reads the pass's `input` and adds to its `residual`. A layer is two: one that mixes tokens, and one
 * that does not. Blocks are written once, over the kernel table, for all devices. */
#ifndef LT_MODEL_BLOCKS_BLOCK_H
#define LT_MODEL_BLOCKS_BLOCK_H

#include "model/residual.h"

enum { LT_MAX_ACTIVATIONS = 8 };

typedef struct lt_block lt_block;

/* `activations` are the block's, each [tokens][its width], and `exec` has the scratch that is left. */
typedef void lt_block_run(const lt_block *block, const lt_pass *pass, lt_exec exec,
                          const lt_rows *activations);

/* The first member of each kind's own struct. */
struct lt_block {
    lt_block_run *run;
    lt_block_run *store; /* for attention: only writes its rows, from an input that is normalised already */
    /* Starts to fetch the block's inputs from host memory, as a pass begins; or NULL. */
    void (*fetch)(const lt_block *block, const lt_pass *pass, lt_exec exec);
    bool takes_input; /* as in model/residual.h; any other block finds the residual complete */
    int widths[LT_MAX_ACTIVATIONS];
    size_t scratch_bytes;          /* beyond the activations */
    lt_next_weights first_weights; /* the weights that it reads first, which the block before prefetches */
    int caches_end;                /* one past its last entry in the registry; 0 if it has none */
    bool keeps_all_rows;           /* so even in a late layer it stores rows for every token */
    int selected_cache;            /* the entry whose slots it selects, if it runs an indexer */
    const struct lt_spread_experts *spread_experts; /* NULL unless data-parallel engines share its experts */
    lt_offloaded_layer *offloaded;                  /* NULL unless its routed experts are in host memory */
};

/* Appends a weight, if it exists and there is room. */
static inline void lt_add_next_weight(lt_next_weights *next, lt_weight weight) {
    if (weight.data && next->count < LT_MAX_NEXT_WEIGHTS) {
        next->ranges[next->count].data = weight.data;
        next->ranges[next->count++].bytes = lt_weight_bytes(weight);
    }
}

/* What a block is made from. The loader's prefix is the layer's. */
typedef struct lt_builder {
    lt_model *model;
    const lt_model_spec *spec;
    lt_loader *loader;
    int layer;
} lt_builder;

/* This tensor rank's heads, or other items. */
static inline lt_weight_shard lt_own_shard(const lt_builder *builder, int items) {
    lt_layout layout = builder->model->settings.layout;
    return lt_weight_shard_of(items, lt_layout_tensor_rank(layout), layout.tensor);
}

/* This tensor rank's part of a network's width, cut where FP8 scales, or else the kernels' tiles, end. */
lt_weight_shard lt_own_width(const lt_builder *builder, int width);

/* As lt_own_width, for rank number `rank` of `ranks`. */
lt_weight_shard lt_width_of_rank(const lt_builder *builder, int width, int rank, int ranks);

/* Each appends one block to the model, or fails the loader. */
void lt_add_gqa(const lt_builder *builder);
void lt_add_mla(const lt_builder *builder);
void lt_add_kda(const lt_builder *builder);
void lt_add_compressed_attention(const lt_builder *builder);
void lt_add_engram(const lt_builder *builder);
void lt_add_feed_forward(const lt_builder *builder);

/* A residual stream that is more than a running sum. */
typedef enum lt_residual_site {
    LT_BEFORE_MIXER,
    LT_BEFORE_FEED_FORWARD,
    LT_BEFORE_HEAD,
    LT_BEFORE_ENGRAM
} lt_residual_site;

typedef struct lt_residual_kind {
    /* Appends the block that makes the next block's `input`. */
    void (*add)(const lt_builder *builder, lt_residual_site site);
    /* The leading bytes of `residual_state` that are in use before a layer, or before the head. */
    size_t (*state_bytes)(const lt_model_spec *spec, lt_dtype dtype, int tokens, int layer);
} lt_residual_kind;

extern const lt_residual_kind lt_hyper_connections, lt_attention_residuals;

/* The arrays in the `residual_state` of hyper-connections, from 0 for the streams. Past the last, the stride
 * is 0. */
lt_rows lt_stream_array(const lt_model_spec *spec, const lt_activations *activations, int array);

/* The mean of the residual streams, right after a block that has made the next one's input. */
void lt_mean_of_streams(const lt_model_spec *spec, const lt_pass *pass, lt_exec exec, lt_rows mean);

/* NULL for a plain residual stream. */
static inline const lt_residual_kind *lt_residual_kind_of(const lt_model_spec *spec) {
    return spec->streams.count           ? &lt_hyper_connections
           : spec->residual_block_layers ? &lt_attention_residuals
                                         : NULL;
}

/* Appends a zeroed block of `bytes`. NULL on failure. */
void *lt_new_block(const lt_builder *builder, size_t bytes, lt_block_run *run);

/* Registers a cache of this layer, and returns its entry. */
int lt_register_cache(const lt_builder *builder, lt_cache_entry entry);

/* lt_register_cache for rows, whose type follows from their format. */
int lt_register_rows(const lt_builder *builder, lt_cache_entry entry);

/* Registers the rows that `attention` reads, which the block must keep alive. */
int lt_register_attention(const lt_builder *builder, lt_block *block, const lt_attention_layer *attention,
                          lt_cache_entry entry);

/* The same for an entry whose format is settled. */
int lt_register_attended_rows(const lt_builder *builder, const lt_attention_layer *attention,
                              lt_cache_entry entry);

/* The columns of a mixer's first projections, and the norm that comes before them. */
lt_weight_shard lt_mixer_columns(const lt_builder *builder);
lt_norm lt_load_mixer_norm(const lt_builder *builder);

/* Raise the block's scratch to `bytes`, or to what a projection of `columns` inputs needs. */
void lt_block_needs(lt_block *block, size_t bytes);
void lt_block_projects(const lt_builder *builder, lt_block *block, int columns);

#endif
