/* Carries out a step's host copies beside its computation. Restores go one cache entry at a time, so a layer
 * computes while later ones are still on their way. */
#ifndef LT_POOL_COPIER_H
#define LT_POOL_COPIER_H

#include "pool/host_blocks.h"
#include "pool/transfer_batch.h"

typedef struct lt_copier lt_copier;

latens_status lt_copier_create(const lt_host_blocks *host_blocks, const lt_geometry *geometry, void *pages,
                               lt_copier **copier, latens_error *error);
void lt_copier_destroy(lt_copier *copier);

/* Queues the batch's copies on the device's second stream, behind all work queued so far. `step_buffer`,
 * below LT_MAX_STAGES, may be used again only when its step has ended. *restored is NULL if the batch
 * restores nothing. Otherwise it has, for each of this stage's entries, an event to await before touching
 * that entry. */
latens_status lt_copier_start(lt_copier *copier, int step_buffer, const lt_transfer_batch *batch,
                              lt_event *const **restored, latens_error *error);

/* Makes the main stream wait for all the copies. */
void lt_copier_join(lt_copier *copier);

#endif
