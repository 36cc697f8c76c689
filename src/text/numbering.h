/* Numbers lists of integers from 0, as they appear. Equal lists share a number. */
#ifndef LT_TEXT_NUMBERING_H
#define LT_TEXT_NUMBERING_H

#include "base/containers.h"

typedef LT_VEC(int32_t) lt_id_list;

/* Ready when zeroed. `ends.count` lists have a number. */
typedef struct lt_numbering {
    lt_id_list values, ends; /* list n ends at values[ends[n]] */
    int32_t *slots;          /* a hash table of numbers plus one */
    size_t slot_count;
} lt_numbering;

/* The list's number, or -1 when memory runs out. `list` may not point into the numbering. */
int32_t lt_number_list(lt_numbering *numbering, const int32_t *list, size_t length);

/* As lt_number_list, for a list that is one hash or pointer. */
int32_t lt_number_key(lt_numbering *numbering, uint64_t key);

/* The list with this number, valid until the next list is added. */
static inline const int32_t *lt_numbered_list(const lt_numbering *numbering, int32_t number, size_t *length) {
    int32_t start = number ? numbering->ends.items[number - 1] : 0;
    *length = (size_t)(numbering->ends.items[number] - start);
    return numbering->values.items + start;
}

void lt_numbering_free(lt_numbering *numbering);

/* Sorts, and drops repeats. Returns how many are left. */
size_t lt_sort_ids(int32_t *ids, size_t count);

#endif
