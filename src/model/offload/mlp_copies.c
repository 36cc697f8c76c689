/* Copies of MLPs in the layout that feed_forward wants: each matrix, and each matrix's scales, back to back.
 */
#include "model/offload/parts.h"

enum { MATRICES = 3 };

static const lt_weight *matrix_of(const lt_mlp *mlp, int index) {
    return index == 0 ? &mlp->gate : index == 1 ? &mlp->up : &mlp->down;
}

static const void *scales_of(const lt_weight *weight) {
    return lt_dtype_is_grouped(weight->dtype) ? weight->groups.scales : weight->scales;
}

size_t lt_mlp_bytes(const lt_mlp *mlp) {
    size_t bytes = 0;
    for (int m = 0; m < MATRICES; m++)
        bytes += lt_weight_bytes(*matrix_of(mlp, m)) + lt_scale_bytes(*matrix_of(mlp, m));
    return bytes;
}

size_t lt_placed_mlp_bytes(const lt_mlp *mlp, int count) {
    return lt_device_align((size_t)count * lt_mlp_bytes(mlp)) + (size_t)2 * MATRICES * LT_DEVICE_ALIGNMENT;
}

void lt_place_mlps(const lt_mlp *like, int count, char *memory, lt_mlp *mlps) {
    for (int m = 0; m < MATRICES; m++) {
        size_t data_bytes = lt_weight_bytes(*matrix_of(like, m)),
               scale_bytes = lt_scale_bytes(*matrix_of(like, m));
        char *data = memory, *scales = data + lt_device_align((size_t)count * data_bytes);
        memory = scales + lt_device_align((size_t)count * scale_bytes);
        for (int i = 0; i < count; i++, data += data_bytes, scales += scale_bytes) {
            lt_weight *weight = (lt_weight *)matrix_of(&mlps[i], m);
            *weight = *matrix_of(like, m);
            weight->data = data;
            if (lt_dtype_is_grouped(weight->dtype))
                weight->groups.scales = scales;
            else if (scale_bytes)
                weight->scales = (const float *)scales;
        }
    }
}

void lt_upload_mlps(lt_device *device, const lt_mlp *to, const lt_mlp *from, int count) {
    for (int m = 0; m < MATRICES; m++) {
        const lt_weight *target = matrix_of(to, m), *source = matrix_of(from, m);
        device->ops->upload(device, (void *)target->data, source->data,
                            (size_t)count * lt_weight_bytes(*source));
        device->ops->upload(device, (void *)scales_of(target), scales_of(source),
                            (size_t)count * lt_scale_bytes(*source));
    }
}

void lt_tile_copies(const lt_offload *offload, lt_mlp *mlps, int count) {
    const lt_kernels *kernels = lt_device_kernels(offload->device);
    if (count && kernels->tile_mlps && offload->config.dtype == LT_BF16)
        kernels->tile_mlps(offload->tiling, mlps, count);
}
