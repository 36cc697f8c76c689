/* Frames: the pool's host memory. Like pages, they have the same numbers on every rank, and each rank keeps
 * its own part in them, as it lies on its device:
 *
 *     rows      | entry 0: the rank's rows of one chunk | entry 2: the same | ... |
 *     state     | entry 1 | entry 3 | ... |   cut into frames_per_state frames
 *
 * A store's values are the same bytes with every rank's part put together. */
#ifndef LT_POOL_FRAMES_H
#define LT_POOL_FRAMES_H

#include "cache/registry.h"
#include "comm/layout.h"
#include "pool/keys.h"

/* The same on all ranks. */
typedef struct lt_frame_geometry {
    int rows; /* the most that a rank has of one chunk */
    int64_t bytes;
    int frames_per_state;
    int count;
} lt_frame_geometry;

/* With `count` 0. */
lt_frame_geometry lt_frame_geometry_make(const lt_registry *registry, const lt_geometry *geometry,
                                         lt_shard shard);

static inline int lt_frames_of(const lt_frame_geometry *frames, const lt_parcel *parcel) {
    return parcel->is_state ? frames->frames_per_state : 1;
}

/* Rows of equal size that lie back to back. An entry has one plane, or two if its scales lie apart. A state
 * is a plane of one row. */
typedef struct lt_plane {
    int entry, group;
    int64_t row_bytes;
    int64_t in_page, in_frame; /* offsets; for a state, both are that within the state */
} lt_plane;

/* One rank's frames. */
typedef struct lt_frames {
    const lt_registry *registry;
    lt_layout layout;
    lt_frame_geometry geometry;
    LT_VEC(lt_plane) planes; /* of this stage, by entry */
    lt_device *device;
    char *memory;
} lt_frames;

/* The registry and the device must outlive them. Free them whether or not this succeeds. */
latens_status lt_frames_init(lt_frames *frames, lt_device *device, const lt_registry *registry,
                             const lt_geometry *pages, lt_layout layout, lt_frame_geometry geometry,
                             latens_error *error);
void lt_frames_free(lt_frames *frames);

/* A rank's *image* of a parcel is the content of its frames, end to end. */

/* Whether every tensor rank has all of the entry. */
bool lt_entry_is_whole(const lt_frames *frames, int entry);

size_t lt_value_bytes(const lt_frames *frames, int entry, const lt_parcel *parcel);

/* Copies one tensor rank's part of an entry between its image and the value. */
void lt_image_to_value(const lt_frames *frames, int entry, const lt_parcel *parcel, int tensor_rank,
                       const char *image, char *value);
void lt_value_to_image(const lt_frames *frames, int entry, const lt_parcel *parcel, const char *value,
                       char *image);

/* Where the value lies within the image, as it is; -1 if it has to be put together. */
int64_t lt_value_in_image(const lt_frames *frames, int entry);

#endif
