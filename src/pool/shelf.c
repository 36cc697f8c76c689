#include "pool/shelf.h"

#include <stdlib.h>

latens_status lt_shelf_init(lt_shelf *shelf, lt_frame_geometry geometry, bool retains, latens_error *error) {
    *shelf = (lt_shelf){geometry, retains, calloc((size_t)geometry.count, sizeof(lt_shelved *))};
    shelf->free_frames = malloc((size_t)geometry.count * sizeof *shelf->free_frames);
    if (!shelf->buckets || !shelf->free_frames)
        return LT_FAIL_MEMORY(error);
    shelf->bucket_count = (size_t)geometry.count;
    for (; shelf->free_count < geometry.count; shelf->free_count++)
        shelf->free_frames[shelf->free_count] = geometry.count - 1 - shelf->free_count;
    return LATENS_OK;
}

void lt_shelf_free(lt_shelf *shelf) {
    for (size_t i = 0; i < shelf->bucket_count; i++)
        for (lt_shelved *item = shelf->buckets[i], *next; item; item = next) {
            next = item->next_in_bucket;
            free(item);
        }
    free(shelf->buckets);
    free(shelf->free_frames);
}

static lt_shelved **bucket_of(const lt_shelf *shelf, const lt_parcel *parcel) {
    uint64_t bits;
    memcpy(&bits, parcel->prefix.bytes, sizeof bits);
    return &shelf->buckets[bits % shelf->bucket_count];
}

lt_shelved *lt_shelf_find(const lt_shelf *shelf, const lt_parcel *parcel) {
    lt_shelved *item = *bucket_of(shelf, parcel);
    while (item && (item->filling == LT_LOST || item->parcel.is_state != parcel->is_state ||
                    memcmp(&item->parcel.prefix, &parcel->prefix, sizeof parcel->prefix) != 0))
        item = item->next_in_bucket;
    return item;
}

static void unlist(lt_shelf *shelf, lt_shelved *item) {
    *(item == shelf->oldest ? &shelf->oldest : &item->older->newer) = item->newer;
    *(item == shelf->newest ? &shelf->newest : &item->newer->older) = item->older;
}

static void discard(lt_shelf *shelf, lt_shelved *item) {
    lt_shelved **link = bucket_of(shelf, &item->parcel);
    while (*link != item)
        link = &(*link)->next_in_bucket;
    *link = item->next_in_bucket;
    for (int i = lt_frames_of(&shelf->geometry, &item->parcel); i-- > 0;)
        shelf->free_frames[shelf->free_count++] = item->frames[i];
    free(item);
}

lt_shelved *lt_shelf_add(lt_shelf *shelf, const lt_parcel *parcel, lt_filling filling) {
    int count = lt_frames_of(&shelf->geometry, parcel);
    if (shelf->pinned_count + count > shelf->geometry.count)
        return NULL;
    while (shelf->free_count < count) {
        lt_shelved *oldest = shelf->oldest;
        unlist(shelf, oldest);
        discard(shelf, oldest);
    }
    lt_shelved *item = malloc(sizeof *item + (size_t)count * sizeof *item->frames),
               **bucket = bucket_of(shelf, parcel);
    if (!item)
        return NULL;
    *item = (lt_shelved){*parcel, filling, .pins = 1, .next_in_bucket = *bucket};
    for (int i = 0; i < count; i++)
        item->frames[i] = shelf->free_frames[--shelf->free_count];
    shelf->pinned_count += count;
    return *bucket = item;
}

void lt_shelf_pin(lt_shelf *shelf, lt_shelved *item) {
    if (item->pins++)
        return;
    unlist(shelf, item);
    shelf->pinned_count += lt_frames_of(&shelf->geometry, &item->parcel);
}

void lt_shelf_unpin(lt_shelf *shelf, lt_shelved *item) {
    if (--item->pins)
        return;
    shelf->pinned_count -= lt_frames_of(&shelf->geometry, &item->parcel);
    if (!shelf->retains || item->filling == LT_LOST) {
        discard(shelf, item);
        return;
    }
    item->older = shelf->newest;
    item->newer = NULL;
    *(shelf->newest ? &shelf->newest->newer : &shelf->oldest) = item;
    shelf->newest = item;
}
