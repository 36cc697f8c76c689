/* A model's architecture in our own terms. Each family translates its config.json into this. */
#ifndef LT_MODEL_SPEC_H
#define LT_MODEL_SPEC_H

#include "attention/attention.h"
#include "base/json.h"

enum { LT_MAX_LAYERS = 512, LT_MAX_ROPE_DIM = 512, LT_MAX_WIDTH = 1 << 20 };

typedef enum lt_mixer { LT_MIXER_GQA, LT_MIXER_MLA, LT_MIXER_KDA, LT_MIXER_COMPRESSED } lt_mixer;

typedef struct lt_rope_spec {
    int dim; /* 0 for no rotation */
    float
        default_share; /* of a head that turns, unless the config says; 0 in families where all of it must */
    bool interleaved;
    float frequencies[LT_MAX_ROPE_DIM / 2];
    float scale;        /* of cosines and sines */
    float latent_boost; /* of MLA's softmax scale, from YaRN's mscale_all_dim */
} lt_rope_spec;

typedef struct lt_gqa_spec {
    int heads, kv_heads, head_dim;
    bool input_bias, output_bias, head_norms;
    int windows[LT_MAX_LAYERS]; /* 0 for a layer that sees everything */
} lt_gqa_spec;

typedef struct lt_mla_spec {
    int heads, query_rank, latent, nope_dim, rope_dim, value_dim; /* query_rank 0: one full projection */
    bool bias, sinks;
    const char *gate; /* the projection that gates the output, or NULL */
    float epsilon;    /* of the two latent norms */
} lt_mla_spec;

typedef struct lt_indexer_spec {
    int k; /* positions kept; 0 for dense attention */
    int heads, dim;
    float epsilon;
    bool rope_first, rope_interleaved;
    int pool_size;  /* tokens under one key, or 0. With pools, k counts the unfinished one too */
    int pool_shift; /* as in lt_pool_layout */
} lt_indexer_spec;

typedef struct lt_hyper_connection_spec {
    int count; /* 0 for an ordinary residual stream */
    float floor, magnitude;
    int sinkhorn_iterations; /* as in lt_hyper_connection */
    const char
        *head_mixer; /* with Sinkhorn iterations: begins the names of its tensors; NULL if it has none */
    bool delayed;    /* as in lt_hyper_connection_args */
    bool given;      /* the model is an MTP layer, whose front makes the streams */
} lt_hyper_connection_spec;

/* DeepSeek-V4's attention. */
typedef struct lt_compressed_spec {
    int heads, dim, query_rank, window;
    int groups, group_rank; /* of the output projection */
    bool head_norms;        /* of the queries, without gains */
    /* As in V4.1: layers share rows, an indexer key is a projection of its row, and compressors are plain. */
    bool shares_rows;
    int ratios[LT_MAX_LAYERS];  /* tokens in a compressed row; 0 for a layer with only its window */
    int sources[LT_MAX_LAYERS]; /* the layer that makes those rows */
    bool sparse[LT_MAX_LAYERS]; /* an indexer selects among them */
    lt_candidate_blocks candidates;
    int candidate_layer;
    /* Unless 0, the *late* layers begin with this one, the last to make rows. Beyond its compressor they keep
     * nothing but windows. */
    int late_layer;
    lt_rope_spec rope;                       /* of the layers with compressed rows */
    lt_row_format window_format, row_format; /* the publisher's */
} lt_compressed_spec;

enum { LT_MAX_ENGRAM_LAYERS = 8 };

typedef struct lt_engram_spec {
    int count;
    int64_t layers[LT_MAX_ENGRAM_LAYERS + 1],
        rows[LT_MAX_ENGRAM_LAYERS + 1]; /* the rows of all of a layer's tables */
    int longest, heads;                 /* n-gram, and tables for each n from 2 */
    int width, least_rows;              /* of a table */
    int classes, pad_token;
} lt_engram_spec;

static inline int lt_engram_tables(const lt_engram_spec *engram) {
    return (engram->longest - 1) * engram->heads;
}

typedef struct lt_kda_spec {
    int heads, head_dim, taps;
    bool full_rank_gate;
    float decay_floor; /* as in lt_kda_args */
} lt_kda_spec;

/* Tensor names: the module within a layer, and a routed expert's three matrices. */
typedef struct lt_expert_names {
    const char *module, *gate, *up, *down;
    bool stacked; /* each tensor holds all experts, and one holds each expert's gate rows and then its up rows
                   */
    const char *bias; /* the router's; NULL for DeepSeek-V3's */
    bool name_shared; /* the shared experts' matrices are called as the routed ones' are */
} lt_expert_names;

typedef struct lt_experts_spec {
    int count, shared, width;
    int latent;       /* routed experts work in a projection of this width; 0 for none */
    lt_router router; /* without its tensors */
    bool has_bias;
    float limit;     /* as lt_feed_forward_args.expert_limit */
    bool limits_all; /* shared experts and dense layers too */
    lt_expert_names names;
    bool hashed[LT_MAX_LAYERS]; /* a token's id fixes its experts in this layer */
} lt_experts_spec;

/* A checkpoint's multi-token prediction layers. */
typedef struct lt_mtp_spec {
    int layers;
    /* Layer j's tensors are under "model.MODULE.j.". Without a module they continue the decoder's layers. */
    const char *module;
    const char *final_norm;
    bool shares_selection; /* later draft tokens attend to what the indexer selected for the first */
    bool takes_streams;    /* its hidden vectors are the residual streams before they are merged */
    bool is_dspark;        /* the tensors under `module` are a DSpark drafter's instead */
} lt_mtp_spec;

/* The names of the tensors that every decoder has. */
typedef struct lt_tensor_names {
    const char *model; /* begins the names of the layers, the final norm and the MTP layers */
    const char *embedding, *head, *feed_forward_norm;
    const char *draft_embedding, *draft_head; /* within an MTP layer */
} lt_tensor_names;

typedef struct lt_model_spec {
    const char *model_type;
    const char *root; /* begins every tensor's name; empty unless the model is part of a multimodal one */
    /* Names what this model computes differently from earlier releases, so that their pool rows miss; or
     * NULL. */
    const char *correction;
    int layers, hidden, vocab, dense_width, max_length;
    /* Unless 0, a layer's mixer reads lt_activations.mixer_input, which is this wide and normalised already.
     */
    int mixer_input_width;
    int residual_block_layers; /* as in lt_attention_residual_args; 0 without attention over depth */
    float epsilon;
    float embedding_scale, head_scale; /* the second multiplies the head's input; 0 for none */
    lt_situ situ;
    bool tied_embeddings;
    lt_dtype stored_dtype;       /* what the config says of the weights */
    bool indexed[LT_MAX_LAYERS]; /* the layer has an indexer of its own */
    lt_mixer mixers[LT_MAX_LAYERS];
    bool routed[LT_MAX_LAYERS]; /* experts, not a dense feed-forward block */
    lt_rope_spec rope;
    lt_gqa_spec gqa;
    lt_mla_spec mla;
    lt_indexer_spec indexer;
    lt_hyper_connection_spec streams;
    lt_kda_spec kda;
    lt_compressed_spec compressed;
    lt_engram_spec engram;
    const lt_tensor_names *names; /* NULL for those of transformers */
    lt_experts_spec experts;
    lt_mtp_spec mtp;
    const char *unused_modules; /* of a multimodal checkpoint, as a list for lt_is_one_of; or NULL */
} lt_model_spec;

/* DeepSeek-V4 has two rotations, each followed by its inverse. Other models have only the first table. */
typedef enum lt_rotation_table {
    LT_ROTATIONS = 0,
    LT_COMPRESSED_ROTATIONS = 2,
    LT_ROTATION_TABLES = 4
} lt_rotation_table;

static inline int lt_rotation_tables(const lt_model_spec *spec) {
    return spec->compressed.heads ? LT_ROTATION_TABLES : 1;
}

static inline const lt_tensor_names *lt_names_of(const lt_model_spec *spec) {
    static const lt_tensor_names usual = {.model = "model.",
                                          .embedding = "model.embed_tokens.weight",
                                          .head = "lm_head.weight",
                                          .feed_forward_norm = "post_attention_layernorm",
                                          .draft_embedding = "embed_tokens.weight",
                                          .draft_head = "shared_head.head.weight"};
    return spec->names ? spec->names : &usual;
}

/* Of the vector that a pass leaves for an MTP layer. */
static inline int lt_hidden_width(const lt_model_spec *spec) {
    return spec->mtp.takes_streams ? spec->streams.count * spec->hidden : spec->hidden;
}

/* Which of the Engram layers this one is, or -1. */
static inline int lt_engram_index(const lt_model_spec *spec, int layer) {
    int index = spec->engram.count - 1;
    while (index >= 0 && spec->engram.layers[index] != layer)
        index--;
    return index;
}

/* Whatever the config asks for that is not implemented is refused by name. */
latens_status lt_model_spec_read(const json_object *config, lt_model_spec *spec, latens_error *error);

#endif
