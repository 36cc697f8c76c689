/* Copies matrices from the checkpoint to the device in batches, so that small ones keep all threads busy too.
 *
 * The host's threads read and convert a batch, a band of rows each. A CPU gets it in place. For a GPU it goes
 * into pinned memory, and crosses the bus while the threads fill a second buffer. */
#ifndef LT_WEIGHTS_UPLOAD_QUEUE_H
#define LT_WEIGHTS_UPLOAD_QUEUE_H

#include "checkpoint/weights.h"
#include "weights/grouped_matrix.h"

typedef struct lt_upload_queue lt_upload_queue;

/* What has been read of `weights`, which may be NULL, leaves resident memory. `destroy` waits for the device,
 * drops what has not been flushed, and accepts NULL. */
latens_status lt_upload_queue_create(lt_device *device, const lt_weights *weights, lt_upload_queue **queue,
                                     latens_error *error);
void lt_upload_queue_destroy(lt_upload_queue *queue);

/* Queues `matrix`, to become the elements of `to` and its groups' scales. If `matrix.group` is 0, only
 * `matrix.stored` counts. What it points to must last until the next flush. This call or a later one
 * fails if narrow weights or their scales are not finite. */
latens_status lt_upload_queue_add(lt_upload_queue *queue, lt_grouped_matrix matrix, lt_weight to,
                                  latens_error *error);

/* Work that is given to the device afterwards sees all that was queued. */
latens_status lt_upload_queue_flush(lt_upload_queue *queue, latens_error *error);

#endif
