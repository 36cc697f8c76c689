/* A decoder: an embedding, blocks that add to a residual stream, and a head. This file describes and loads
 * one, model/decoder.h has the parts that it is built from, and model/forward.h runs it. */
#ifndef LT_MODEL_MODEL_H
#define LT_MODEL_MODEL_H

#include "attention/attention.h"
#include "cache/registry.h"
#include "model/offload/host_weights.h"
#include "model/spec.h"
#include "weights/loader.h"

typedef struct lt_model lt_model;

enum { LT_MAX_BLOCKS = 4 * LT_MAX_LAYERS + 2 * LT_MAX_ENGRAM_LAYERS + 1 };

/* How a model is read and put together. The families share one; a drafter may bring its own. */
typedef struct lt_architecture {
    size_t own_bytes; /* of lt_model.own */
    /* Fills the spec. Whatever the config asks for that is not implemented is refused by name. */
    latens_status (*read)(lt_model *model, const json_object *config, latens_error *error);
    /* Appends the blocks and loads all weights, once for each of the loader's passes. */
    void (*build)(lt_model *model, lt_loader *loader);
} lt_architecture;

typedef struct lt_model_settings {
    lt_target target;
    lt_dtype dtype; /* of plain cache rows */
    lt_row_format cache_format;
    bool plain_cache;   /* plain rows were asked for, and are not just the default */
    const char *folder; /* the checkpoint's, for its tokenizer. It is read while the model loads. */
    lt_quantization quantization;
    int max_tokens, max_sequences; /* of a step */
    lt_layout layout;
    int draft_tokens;       /* the most draft tokens that one decode verifies */
    bool lends_embedding;   /* a drafter borrows the embedding, so the last stage loads it too */
    uint64_t offload_bytes; /* of routed experts that stay in host memory; a drafter's never do */
    int offload_threads;    /* that compute them */

    /* For a drafter's model: the target, and the model whose caches come before its own in the registry. Both
     * outlive it and are loaded first. It is the drafter's model number `index`. */
    const lt_model *drafts_for, *follows;
    int index;
    int proposed_tokens; /* the most that the drafter makes in a step */
} lt_model_settings;

/* An attention layer of any stage, and its entry in the registry. */
typedef struct lt_attention_site {
    const lt_attention_layer *layer;
    int entry;
} lt_attention_site;

/* Weights that stay in host memory, and the events around a pass's fetch of rows from them. */
typedef struct lt_host_table {
    lt_device *device; /* NULL until the table is loaded */
    uint8_t *memory;
    size_t bytes;
    lt_event *begun, *fetched;
} lt_host_table;

struct lt_model {
    /* What the engine reads. The registry is the whole model's, after the entries of the one that it follows.
     * The sizes are this rank's. */
    const char *model_type;
    int vocab, max_length;
    lt_registry registry;
    uint64_t weight_bytes;
    /* The part of weight_bytes that a step reads only some of: routed experts, and an untied embedding. */
    uint64_t conditionally_read_bytes;
    uint64_t expert_bytes; /* one routed expert */
    uint64_t host_bytes;   /* of weights that stay in host memory, beside `weight_bytes` */
    lt_attention_site attention[LT_MAX_LAYERS];
    int attention_count;
    lt_attention_limits attention_limits;

    const lt_architecture *architecture;
    void *own; /* the architecture's, zeroed at first */
    lt_model_settings settings;
    lt_model_spec spec;
    lt_stored_format format;
    const lt_weights *weights; /* that it was described from, or NULL */
    char tensor_prefix[64];    /* the checkpoint's tensors whose names begin otherwise are another model's */
    int layer_offset;          /* from the numbers of its layers to those in the registry */

    lt_weight_shard own_vocab; /* this rank's rows of the embedding */
    int head_vocab;            /* the rows of the head, on all ranks together */
    lt_weight embedding, head; /* of the first and of the last stage */
    lt_screen screen;          /* of the head; zeroed if it has none */
    lt_norm final_norm;
    const float *frequencies; /* for each lt_rotation_table in turn */
    struct lt_block *blocks[LT_MAX_BLOCKS];
    int block_count, caching_blocks;     /* caching_blocks ends with the last block that has a cache */
    int first_blocks[LT_MAX_LAYERS + 1]; /* of this stage's layers, and of the head */
    lt_arena arena;

    lt_device *device; /* NULL until loaded */
    void *memory;
    size_t tensor_bytes, scale_bytes; /* the two parts of `memory` */
    int widest_quantized;             /* in columns */
    lt_host_table host_tables[LT_MAX_ENGRAM_LAYERS];
    lt_model_offload offload;
};

/* Works out the model's sizes and caches, and checks `weights` against the config unless that is NULL. It
 * touches no device. */
latens_status lt_model_describe(const lt_architecture *architecture, const json_object *config,
                                const lt_weights *weights, lt_model_settings settings,
                                const latens_observer *observer, lt_model **model, latens_error *error);

/* Loads the weights that it was described from, or else makes random ones from `seed`. The device and the
 * weights must outlive the model. */
latens_status lt_model_load(lt_model *model, lt_device *device, uint64_t seed,
                            const latens_observer *observer, latens_error *error);
void lt_model_destroy(lt_model *model);

/* A layer's pipeline stage. Stages differ by one layer at most. The last also has the head and the drafter.
 */
static inline int lt_model_stage_of(const lt_model *model, int layer) {
    if (model->settings.drafts_for)
        return model->settings.layout.stages - 1;
    return LT_MIN(layer, model->spec.layers - 1) * model->settings.layout.stages / model->spec.layers;
}

/* The widest sliding window; 0 if every layer sees its whole context. */
static inline int lt_model_widest_window(const lt_model *model) {
    int window = 0;
    for (int i = 0; i < model->attention_count; i++)
        window = LT_MAX(window, model->attention[i].layer->options.window);
    return window;
}

#endif
