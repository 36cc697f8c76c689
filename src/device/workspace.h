/* Lays arrays out in one allocation. The same code runs twice: with `base` NULL to add up the bytes, and then
 * to hand out the addresses. */
#ifndef LT_DEVICE_WORKSPACE_H
#define LT_DEVICE_WORKSPACE_H

#include "device/device.h"

typedef struct lt_workspace {
    char *base;
    size_t bytes; /* taken so far */
} lt_workspace;

static inline void *lt_workspace_take(lt_workspace *workspace, size_t bytes) {
    void *taken = workspace->base ? workspace->base + workspace->bytes : NULL;
    workspace->bytes += (size_t)lt_round_up((int64_t)bytes, LT_DEVICE_ALIGNMENT);
    return taken;
}

/* Points `array` at room for `count` of its items. */
#define LT_WORKSPACE_ARRAY(workspace, array, count) \
    ((array) = lt_workspace_take(workspace, (size_t)(count) * sizeof *(array)))

#endif
