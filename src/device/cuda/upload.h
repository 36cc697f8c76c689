/* Uploads from pageable memory, such as a mapped checkpoint. One thread copies into pinned memory at a
 * fraction of the link's speed, so several take turns, each filling one buffer while another is in transit.
 */
#ifndef LT_DEVICE_CUDA_UPLOAD_H
#define LT_DEVICE_CUDA_UPLOAD_H

#include "device/cuda/cuda_device.h"

typedef struct lt_uploader lt_uploader;

/* NULL when threads or pinned memory are short. `destroy` accepts NULL. */
lt_uploader *lt_uploader_create(lt_device *device);
void lt_uploader_destroy(lt_uploader *uploader);

/* Queues the transfer on the device's stream. `from` is free again on return. */
void lt_uploader_send(lt_uploader *uploader, void *to, const void *from, size_t bytes);

#endif
