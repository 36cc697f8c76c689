/* A model's architecture in our own terms. Each family translates its config.json into this. */
#ifndef LT_MODEL_SPEC_H
#define LT_MODEL_SPEC_H

#include "base/json.h"
#include "kernels/kernels.h"

enum { LT_MAX_LAYERS = 512, LT_MAX_TAPS = 32, LT_MAX_ROPE_DIM = 512, LT_MAX_WIDTH = 1 << 20 };

typedef enum lt_mixer { LT_MIXER_GQA, LT_MIXER_MLA, LT_MIXER_KDA } lt_mixer;

typedef struct lt_rope_spec {
    int dim; /* 0 for no rotation */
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
} lt_indexer_spec;

typedef struct lt_streams_spec {
    int count; /* 0 for an ordinary residual stream */
    float floor, magnitude;
} lt_streams_spec;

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
} lt_expert_names;

typedef struct lt_experts_spec {
    int count, shared, width;
    int latent;       /* routed experts work in a projection of this width; 0 for none */
    lt_router router; /* without its tensors */
    bool has_bias;
    float limit; /* as lt_feed_forward_args.expert_limit */
    lt_expert_names names;
} lt_experts_spec;

/* The modules that trainers call by different names. */
typedef struct lt_dspark_names {
    const char *projection, *context_norm, *final_norm;
} lt_dspark_names;

typedef struct lt_dspark_spec {
    int taps, depths[LT_MAX_TAPS]; /* it reads the target after this many layers; ascending */
    int target_layers;             /* 0 if the config does not say */
    bool tap_norms;                /* each tap has a norm of its own */
    bool taps_mixture; /* of a target that mixes earlier residual blocks: that mix, and not the running sum */
    int mask_token;
    int window;          /* of every layer, or 0; its rows are kept all the same */
    bool causal;         /* within the block */
    bool anchor_guesses; /* the newest token's own output is the first guess; otherwise the first mask's is */
    int markov_rank;     /* 0 without a Markov head */
    lt_dspark_names names;
} lt_dspark_spec;

typedef struct lt_model_spec {
    const char *model_type;
    const char *root; /* begins every tensor's name; empty unless the model is part of a multimodal one */
    int layers, hidden, vocab, dense_width, max_length;
    int mtp_layers;  /* in the checkpoint, after `layers` */
    int span_layers; /* as in lt_mix_spans_args; 0 without attention over depth */
    float epsilon;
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
    lt_streams_spec streams;
    lt_kda_spec kda;
    lt_experts_spec experts;
    lt_dspark_spec dspark; /* of a DSpark drafter */
} lt_model_spec;

/* The first layer of each span closes the one before, and layer 0 the embedding's. */
static inline int lt_spans_closed_before(const lt_model_spec *spec, int layer) {
    return spec->span_layers ? (int)lt_ceil_div(LT_MIN(layer, spec->layers), spec->span_layers) : 0;
}

typedef struct lt_drafting {
    int tokens;     /* guessed in a step; 0 without drafting */
    bool at_random; /* guesses are drawn as the request's tokens are, and not greedily */
    bool by_block;  /* as in lt_verify_args */
    bool taps;      /* the drafter is a DSpark: it reads the target's layers, and borrows its embedding */
} lt_drafting;

/* Whatever the config asks for that is not implemented is refused by name. */
latens_status lt_model_spec_read(const json_object *config, lt_model_spec *spec, latens_error *error);
latens_status lt_dspark_spec_read(const json_object *config, lt_model_spec *spec, latens_error *error);

#endif
