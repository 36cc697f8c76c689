#include "kernels/candidates.h"
#include "kernels/ref/ref.h"

void lt_ref_block_scores(lt_exec exec, const lt_block_scores_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++) {
        args->visible_blocks[t] = (lt_visible){.first = 0, .end = lt_visible_blocks(args, t)};
        for (int block = 0; block < args->visible_blocks[t].end; block++)
            lt_score_block(args, t, block);
    }
}

void lt_ref_keep_candidates(lt_exec exec, const lt_keep_candidates_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++)
        for (int row = args->visible[t].first; row < args->visible[t].end; row++)
            lt_keep_if_candidate(args, t, row);
}
