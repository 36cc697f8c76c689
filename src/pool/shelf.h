/* The host tier's index: which parcels have frames. Rank 0 keeps it for all ranks. */
#ifndef LT_POOL_SHELF_H
#define LT_POOL_SHELF_H

#include "pool/frames.h"

typedef enum lt_filling {
    LT_SAVING,  /* from the device, by the next step */
    LT_LOADING, /* from the store */
    LT_FILLED,
    LT_LOST /* the load failed; it cannot be found any more, and goes with its last pin */
} lt_filling;

typedef struct lt_shelved {
    lt_parcel parcel;
    lt_filling filling;
    bool storing; /* an errand is writing it to the store */
    int pins;
    double loaded; /* when the store's answer came, on the clock of lt_now */
    struct lt_shelved *next_in_bucket, *older, *newer;
    int32_t frames[];
} lt_shelved;

typedef struct lt_shelf {
    lt_frame_geometry geometry;
    bool retains; /* parcels without pins stay until their frames are needed; otherwise frames only stage */
    lt_shelved **buckets;
    size_t bucket_count;
    lt_shelved *oldest, *newest; /* those without pins */
    int32_t *free_frames;        /* a stack */
    int32_t free_count, pinned_count;
} lt_shelf;

/* Free it whether or not this succeeds. */
latens_status lt_shelf_init(lt_shelf *shelf, lt_frame_geometry geometry, bool retains, latens_error *error);
void lt_shelf_free(lt_shelf *shelf);

lt_shelved *lt_shelf_find(const lt_shelf *shelf, const lt_parcel *parcel);

/* With one pin. The least recently unpinned make room; NULL if they cannot, or without memory. */
lt_shelved *lt_shelf_add(lt_shelf *shelf, const lt_parcel *parcel, lt_filling filling);

void lt_shelf_pin(lt_shelf *shelf, lt_shelved *item);
void lt_shelf_unpin(lt_shelf *shelf, lt_shelved *item);

#endif
