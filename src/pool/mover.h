/* Carries out a step's moves beside its computation. Restores go one cache entry at a time, so a layer
 * computes while later ones are still on their way. */
#ifndef LT_POOL_MOVER_H
#define LT_POOL_MOVER_H

#include "pool/frames.h"
#include "pool/orders.h"

typedef struct lt_mover lt_mover;

latens_status lt_mover_create(const lt_frames *frames, const lt_geometry *geometry, void *pages,
                              lt_mover **mover, latens_error *error);
void lt_mover_destroy(lt_mover *mover);

/* Queues the moves aside, behind what has been queued so far. A lane, below LT_MAX_STAGES, is used again only
 * when its step has ended. *restored is NULL if nothing is; otherwise it has, for each of this stage's
 * entries, an event to await before touching that entry. */
latens_status lt_mover_start(lt_mover *mover, int lane, const lt_pool_orders *orders,
                             lt_event *const **restored, latens_error *error);

/* What is queued next follows all the moves. */
void lt_mover_join(lt_mover *mover);

#endif
