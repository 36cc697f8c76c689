/* The front of an MTP layer (DeepSeek-V3, section 2.2). With h the hidden vector of the token before:
 *
 *     residual = W_eh [norm(embedding), norm(h)]
 *
 * So its cache row for position i, which the paper gives token i + 1 and h[i], lies in slot i + 1 and depends
 * on no later token. Slot 0 is never visible. */
#include "model/blocks/block.h"

enum { JOINED };

typedef struct mtp_block {
    lt_block base;
    lt_norm embedding_norm, hidden_norm;
    lt_weight joint;
} mtp_block;

static void run(const lt_block *block, const lt_forward *forward, lt_exec exec, const lt_rows *x) {
    const mtp_block *b = (const mtp_block *)block;
    int tokens = forward->tokens, width = b->joint.rows;
    forward->kernels->rms_norm(
        exec, &(lt_rms_norm_args){tokens, width, forward->residual, NULL, b->embedding_norm, x[JOINED]});
    forward->kernels->rms_norm(exec,
                               &(lt_rms_norm_args){tokens, width, forward->previous, forward->previous_rows,
                                                   b->hidden_norm, lt_rows_at(x[JOINED], 0, width)});
    LT_PROJECT(forward, exec, x[JOINED], LT_NO_NORM, {b->joint, NULL, forward->residual});
}

void lt_add_mtp_front(const lt_builder *builder) {
    mtp_block *b = lt_new_block(builder, sizeof *b, run);
    if (!b)
        return;
    lt_loader *loader = builder->loader;
    int hidden = builder->spec->hidden;
    b->embedding_norm = lt_load_norm(loader, hidden, builder->spec->epsilon, "enorm");
    b->hidden_norm = lt_load_norm(loader, hidden, builder->spec->epsilon, "hnorm");
    b->joint =
        lt_load_matrix(loader, (lt_matrix_request){lt_whole(hidden), lt_whole(2 * hidden), LT_AT_LEAST_BF16},
                       "eh_proj.weight");
    b->base.widths[JOINED] = 2 * hidden;
    lt_block_projects(builder, &b->base, 2 * hidden);

    /* A checkpoint cannot go back one token to compute h again, so it keeps it. */
    lt_model *model = builder->model;
    if (lt_registry_has_states(&model->registry, 0))
        model->hidden_entry = lt_register_cache(builder, (lt_cache_entry){.name = "hidden vector",
                                                                          .kind = LT_CACHE_STATE,
                                                                          .dtype = LT_F32,
                                                                          .elements = hidden});
}
