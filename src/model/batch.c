#include "model/batch.h"

lt_batch_arrays lt_batch_arrays_take(lt_workspace *workspace, int tokens, int sequences, int groups) {
    lt_batch_arrays arrays;
    LT_WORKSPACE_ARRAY(workspace, arrays.ids, tokens);
    LT_WORKSPACE_ARRAY(workspace, arrays.save_slots, tokens);
    LT_WORKSPACE_ARRAY(workspace, arrays.positions, tokens);
    LT_WORKSPACE_ARRAY(workspace, arrays.slots, (int64_t)groups * tokens);
    LT_WORKSPACE_ARRAY(workspace, arrays.visible, tokens);
    LT_WORKSPACE_ARRAY(workspace, arrays.own_visible, (int64_t)groups * tokens);
    LT_WORKSPACE_ARRAY(workspace, arrays.window_ends, tokens);
    LT_WORKSPACE_ARRAY(workspace, arrays.hidden_from, tokens);
    LT_WORKSPACE_ARRAY(workspace, arrays.hidden_to, tokens);
    LT_WORKSPACE_ARRAY(workspace, arrays.query_starts, sequences + 1);
    LT_WORKSPACE_ARRAY(workspace, arrays.own_lengths, (int64_t)groups * sequences);
    LT_WORKSPACE_ARRAY(workspace, arrays.batch_slots, sequences);
    LT_WORKSPACE_ARRAY(workspace, arrays.resume_slots, sequences);
    LT_WORKSPACE_ARRAY(workspace, arrays.hidden_rows, sequences);
    LT_WORKSPACE_ARRAY(workspace, arrays.draft_samples, sequences);
    return arrays;
}
