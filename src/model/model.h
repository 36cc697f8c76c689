/* A decoder: an embedding, blocks that add to a residual stream, and a head. */
#ifndef LT_MODEL_MODEL_H
#define LT_MODEL_MODEL_H

#include "attention/attention.h"
#include "cache/registry.h"
#include "model/loader.h"
#include "model/spec.h"

typedef enum lt_model_role { LT_TARGET, LT_OWN_DRAFTER, LT_MTP_LAYER, LT_DSPARK } lt_model_role;

typedef struct lt_model_settings {
    lt_target target;
    lt_dtype dtype; /* of plain cache rows */
    lt_row_format cache_format;
    lt_quantization quantization;
    int max_tokens, max_sequences; /* of a step */
    lt_layout layout;
    lt_drafting drafting;
    lt_model_role role;
    /* For a drafter: the target, which outlives it and is loaded first. An MTP layer has the same checkpoint.
     */
    const struct lt_model *drafts_for;
} lt_model_settings;

/* Where a DSpark drafter reads its target, and this rank's columns of the projection. */
typedef struct lt_tap_point {
    int block;    /* before which of the target's */
    bool mixture; /* it reads that block's `input`, and not the `residual` */
    lt_norm norm;
    lt_weight weight;
    int first_column;
} lt_tap_point;

typedef struct lt_dspark {
    int tap_count; /* on this stage */
    lt_tap_point taps[LT_MAX_TAPS];
    lt_norm context_norm;
    lt_weight markov_embedding, markov_head;
} lt_dspark;

typedef struct lt_model {
    /* What the engine reads. The registry is the whole model's, and a drafter's has the target's entries
     * first. The sizes are this rank's. */
    const char *model_type;
    int vocab, max_length;
    lt_registry registry;
    uint64_t weight_bytes;
    uint64_t sparse_bytes; /* of which a step reads only part: routed experts, and an untied embedding */
    uint64_t expert_bytes; /* one routed expert */
    size_t scratch_bytes;  /* for lt_model_run */
    /* One attention layer and its rows. It has a window if any has, and all are otherwise alike, so it
     * chooses the back end. */
    const lt_attention_layer *attention;
    int attention_entry;
    int hidden_entry; /* the state in which checkpoints keep an MTP layer's input, or -1 */
    lt_attention_limits attention_limits;

    lt_model_settings settings;
    lt_model_spec spec;
    lt_stored_format format;
    const lt_weights *weights; /* that it was described from, or NULL */
    lt_share own_vocab;
    lt_weight embedding, head; /* of the first and of the last stage */
    lt_norm final_norm;
    const float *frequencies;
    struct lt_block *blocks[4 * LT_MAX_LAYERS + 1];
    int block_count, caching_blocks;     /* the second counts up to the last with a cache */
    int first_blocks[LT_MAX_LAYERS + 1]; /* of this stage's layers, and of the head */
    bool own_embedding, own_head;        /* an MTP layer or a DSpark drafter has others than the target */
    lt_dspark dspark;
    lt_arena arena;

    lt_device *device; /* NULL until loaded */
    void *memory;
    size_t tensor_bytes, scale_bytes; /* the two parts of `memory` */
    int widest_quantized;             /* in columns */
} lt_model;

/* Works out the model's sizes and caches, and checks `weights` against the config unless that is NULL. It
 * touches no device. */
latens_status lt_model_describe(const json_object *config, const lt_weights *weights,
                                lt_model_settings settings, const latens_observer *observer, lt_model **model,
                                latens_error *error);

/* With `weights` NULL it makes random ones from `seed`. The device and the weights must outlive the model. */
latens_status lt_model_load(lt_model *model, lt_device *device, const lt_weights *weights, uint64_t seed,
                            const latens_observer *observer, latens_error *error);
void lt_model_destroy(lt_model *model);

/* Stages differ by one layer at most, and what follows the layers, a drafter too, is the last one's. */
static inline int lt_model_stage_of(const lt_model *model, int layer) {
    if (model->settings.role != LT_TARGET)
        return model->settings.layout.stages - 1;
    return LT_MIN(layer, model->spec.layers - 1) * model->settings.layout.stages / model->spec.layers;
}

/* One step. Arrays are on the device. */
typedef struct lt_forward {
    const lt_kernels *kernels;
    lt_groups groups;
    int tokens;
    const int32_t *ids, *positions; /* [tokens] */
    lt_attention_step attention;
    const int32_t *resume_slots, *save_slots; /* as in lt_kda_args */

    /* The cache. */
    const lt_registry *registry;
    lt_geometry geometry;
    void *pages;
    int page_count;
    int64_t group_tables_stride; /* from the page tables of one group of rows to the next group's */
    const int32_t *slot_pages;
    lt_event *const *restored; /* by entry: the pool is still writing it until then; NULL if it writes none */

    const int32_t *draw_tokens; /* [sample.count]: whose logits each draw takes; NULL for token i */
    lt_sample_args sample;      /* but for the logits */
    const lt_draw *host_draws;  /* NULL if none checks a guess */
    lt_rows draft_masses;       /* as in lt_verify_args */
    uint64_t *experts_read;
    /* Unless NULL, called with its argument once the target's layers are queued, and before its head is. */
    void (*before_head)(void *argument);
    void *before_head_argument;

    bool caches_only; /* nothing is wanted that no cache depends on */
    lt_rows hidden;   /* if it has a width, gets every token's vector after the final norm, in fp32 */
    /* For an MTP layer: token t follows the one whose vector is in row previous_rows[t], or t if that is
     * NULL. */
    lt_rows previous;
    const int32_t *previous_rows;
    /* For the target of a DSpark drafter: its taps, and the fp32 rows to which they add. */
    const lt_dspark *dspark;
    lt_rows context;

    /* Set by lt_model_run, all fp32. With one residual stream, `input` and `residual` are both that stream.
     * With several, they hold one block's input and output. With spans, `residual` is the open one's sum. */
    lt_rows input, residual, streams, span_sums;
    float *write_gains;
    bool may_round; /* as in lt_linear_args: set there too, unless the model runs in true fp32 */
} lt_forward;

/* Queues this rank's part of the step. All ranks of the last stage sample, and draw the same tokens. */
void lt_model_run(const lt_model *model, lt_exec exec, lt_forward forward);

/* Only writes every attention layer's rows, all from `forward.input`, which is normalised. */
void lt_model_store_rows(const lt_model *model, lt_exec exec, lt_forward forward);

/* The logits of at most lt_logits_at_once rows of `hidden`, which is after the final norm. They are taken
 * from the scratch, and what is left of that is enough to sample them. */
lt_rows lt_model_logits(const lt_model *model, const lt_forward *forward, lt_exec *exec, int count,
                        lt_rows hidden);
int lt_logits_at_once(const lt_model *model);

/* For any of those three. */
size_t lt_model_run_scratch(const lt_model *model);

static inline lt_paged_rows lt_forward_rows(const lt_forward *forward, int entry) {
    return lt_registry_rows(forward->registry, &forward->geometry, entry, forward->pages,
                            forward->page_count);
}

/* The step, with the slots and the page tables of the entry's group. */
static inline lt_attention_step lt_forward_attention(const lt_forward *forward, int entry) {
    int64_t group = lt_registry_place(forward->registry, &forward->geometry, entry).group;
    lt_attention_step step = forward->attention;
    step.slots += group * step.batch.tokens;
    step.batch.page_tables += group * forward->group_tables_stride;
    return step;
}

static inline lt_paged_states lt_forward_states(const lt_forward *forward, int entry) {
    return lt_registry_states(forward->registry, &forward->geometry, entry, forward->pages,
                              forward->slot_pages);
}

#endif
