/* Short prefill. A model's *late* layers keep nothing but windows, so most of a long prompt can skip them: a
 * token's results there depend only on the tokens shortly before it. Those layers run on a tail before the
 * prompt's end and before each checkpoint:
 *
 *     late layers    ......skip......|#################|....skip....|#################|
 *     window rows    ..........gap.............|#######|........gap...........|#######|
 *                                    <- reach ->       ^ a checkpoint                 ^ the end
 *
 * A tail's windows are cut at its first token, so their rows are inexact for `late_reach` more positions. The
 * tree never gets a block that overlaps such a gap, and no checkpoint is made that would need one. */
#ifndef LT_CACHE_SHORT_PREFILL_H
#define LT_CACHE_SHORT_PREFILL_H

#include "cache/lease.h"

/* Of a chunk from `start` to `end` - 1 of `length` known tokens, the first run that may skip the late layers.
 * It is empty if there is none. The caller must end the chunk where a run ends. */
lt_window_gap lt_skippable_tokens(const lt_cache *cache, const lt_lease *lease, int32_t start, int32_t end,
                                  int32_t length);

/* Records that these tokens, the latest to be scheduled, skip the late layers. */
latens_status lt_lease_skip_late_layers(const lt_cache *cache, lt_lease *lease, lt_window_gap tokens,
                                        latens_error *error);

/* The position at which the late layers' windows must be cut for the tokens from `start` on, or 0. */
int32_t lt_late_window_start(const lt_cache *cache, const lt_lease *lease, int32_t start);

/* Whether resuming at `position` needs no block that overlaps a gap. */
bool lt_windows_are_exact(const lt_cache *cache, const lt_lease *lease, int32_t position);

/* A view of the lease's blocks of a window that follow the last gap before `position`. */
lt_block_table lt_exact_blocks(const lt_cache *cache, const lt_lease *lease, int group, int32_t position);

#endif
