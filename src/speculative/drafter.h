/* Drafters. Each method of --speculative-config is one file, and one line of the table in drafter.c.
 *
 * A drafter that runs on the device does so after the target, on its last stage. Its models register their
 * caches like any other. First it *observes* the step's tokens, draft tokens included, so that its caches
 * hold what the target's do. Then it *proposes*. Its passes write past the end of the sequence, where the
 * next step's observation writes again, from the target's own vectors, before anything is committed. */
#ifndef LT_SPECULATIVE_DRAFTER_H
#define LT_SPECULATIVE_DRAFTER_H

#include "sampling/sampler.h"

enum { LT_MAX_DRAFT_MODELS = 7 };

typedef struct lt_drafter lt_drafter;

/* What a drafter is described from. */
typedef struct lt_draft_source {
    const json_object *config;
    const lt_weights *weights; /* or NULL */
    lt_model_settings settings;
    const latens_observer *observer;
} lt_draft_source;

/* What the target's step leaves for the drafter. */
typedef struct lt_draft_step {
    const lt_runtime *runtime;
    const lt_sampler *sampler;
    const lt_cache_view *caches;
    const lt_batch *batch;
    const lt_prepare_batch_args *inputs; /* that made the batch; their `step` has the plans */
    lt_rows target_states;               /* fp32 [tokens][state_width] */
    lt_paged_states hidden_slots;        /* as in lt_prepare_batch_args, each of `kept_width` elements */
    bool selects_all;                    /* as in lt_activations, for all of the drafter's passes */
} lt_draft_step;

typedef struct lt_draft_method {
    const char *name, *aliases;      /* `aliases` is a list for lt_is_one_of, or NULL */
    const char *architectures;       /* such a list too, of checkpoints that work only with this method */
    int default_tokens, most_tokens; /* of num_speculative_tokens; without a default it must be given */
    bool has_checkpoint;             /* the drafter has its own weights, which `model` names */
    bool may_be_built_in;            /* without `model`, it looks in the target's */
    bool borrows_embedding;          /* the drafter may use the target's embedding */

    /* Adds the drafter's models and fills in its needs. NULL if nothing runs on the device. */
    latens_status (*describe)(lt_drafter *drafter, const lt_draft_source *source, latens_error *error);
    void (*observe)(const lt_drafter *drafter, lt_exec exec, const lt_draft_step *step);
    /* Makes `step->inputs->step.drafts` draft tokens for each plan. */
    void (*propose)(const lt_drafter *drafter, lt_exec exec, const lt_draft_step *step);
} lt_draft_method;

typedef struct lt_drafter_needs {
    /* The width of the row that the target's pass fills for each token; 0 for none. It gets the auxiliary
     * hidden states or, without `aux`, the last hidden vector at its front. */
    int state_width;
    const lt_aux_request *aux;
    int kept_width; /* the hidden elements that a batch slot keeps outside the cache, or 0 */

    int repeated_tokens; /* tokens of a prefix hit that are recomputed to get those elements */
    int block_rows;      /* rows written past a sequence's end, however few tokens are drafted */
    size_t scratch_bytes;
    uint64_t step_bytes; /* the weights that it reads in a step on this rank, but for routed experts */
    bool recurs;         /* the drafter has recurrent layers, whose states go from pass to pass */
} lt_drafter_needs;

struct lt_drafter {
    const lt_draft_method *method;
    lt_model *models[LT_MAX_DRAFT_MODELS];
    int model_count;
    lt_drafter_needs needs;
};

/* A row of the table of methods; NULL past its end. */
const lt_draft_method *lt_draft_method_at(size_t index);
const lt_draft_method *lt_draft_method_called(const char *name);

/* Fails for the config of a checkpoint that can only draft, and says how to use it. */
latens_status lt_refuse_drafter(const json_object *config, latens_error *error);

/* `source->settings.drafts_for` is the target. Destroy the drafter whether or not this succeeds. */
latens_status lt_drafter_describe(const lt_draft_method *method, const lt_draft_source *source,
                                  lt_drafter **drafter, latens_error *error);
void lt_drafter_destroy(lt_drafter *drafter);

/* Called by a method's `describe`, to add one model to the drafter. */
latens_status lt_drafter_add_model(lt_drafter *drafter, const lt_architecture *architecture,
                                   const lt_draft_source *source, latens_error *error);

/* The last model's registry has the entries of the target and of all the drafter's models. */
static inline lt_model *lt_drafter_last_model(const lt_drafter *drafter) {
    return drafter->models[drafter->model_count - 1];
}

#endif
