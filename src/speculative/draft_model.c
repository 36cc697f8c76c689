/* A draft model: any smaller model with the target's vocabulary. */
#include "speculative/sequential.h"

static latens_status describe(lt_drafter *drafter, const lt_draft_source *source, latens_error *error) {
    LT_TRY(lt_refuse_drafter(source->config, error));
    LT_TRY(lt_drafter_add_model(drafter, lt_decoder(), source, error));
    lt_describe_sequential(drafter, false, true);
    return LATENS_OK;
}

const lt_draft_method lt_draft_model = {.name = "draft_model",
                                        .most_tokens = LT_MAX_DRAFTS,
                                        .has_checkpoint = true,
                                        .describe = describe,
                                        .observe = lt_observe_sequential,
                                        .propose = lt_propose_sequential};
