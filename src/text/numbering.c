#include "text/numbering.h"

#include "base/util.h"

#include <stdlib.h>

static int32_t *slot_for(const lt_numbering *n, const int32_t *list, size_t length) {
    uint64_t hash = 0;
    for (size_t i = 0; i < length; i++)
        hash = (hash + (uint32_t)list[i] + 1) * 0x9e3779b97f4a7c15u;
    for (hash = lt_mix64(hash);; hash++) {
        int32_t *slot = &n->slots[hash & (n->slot_count - 1)];
        size_t known_length;
        const int32_t *known = *slot ? lt_numbered_list(n, *slot - 1, &known_length) : NULL;
        if (!known || (known_length == length && (!length || !memcmp(known, list, length * sizeof *list))))
            return slot;
    }
}

static bool grow_slots(lt_numbering *n) {
    size_t count = LT_MAX(2 * n->slot_count, 64);
    int32_t *slots = calloc(count, sizeof *slots);
    if (!slots)
        return false;
    free(n->slots);
    n->slots = slots;
    n->slot_count = count;
    for (int32_t number = 0; number < (int32_t)n->ends.count; number++) {
        size_t length;
        const int32_t *list = lt_numbered_list(n, number, &length);
        *slot_for(n, list, length) = number + 1;
    }
    return true;
}

int32_t lt_number_list(lt_numbering *numbering, const int32_t *list, size_t length) {
    lt_id_list *values = &numbering->values;
    if ((2 * numbering->ends.count >= numbering->slot_count && !grow_slots(numbering)) ||
        !LT_VEC_RESERVE(values, values->count + length + 1))
        return -1;
    int32_t *slot = slot_for(numbering, list, length);
    if (*slot)
        return *slot - 1;
    if (!LT_VEC_PUSH(&numbering->ends, (int32_t)(values->count + length)))
        return -1;
    for (size_t i = 0; i < length; i++)
        values->items[values->count++] = list[i];
    *slot = (int32_t)numbering->ends.count;
    return *slot - 1;
}

int32_t lt_number_key(lt_numbering *numbering, uint64_t key) {
    return lt_number_list(numbering, (const int32_t[]){(int32_t)(key >> 32), (int32_t)key}, 2);
}

void lt_numbering_free(lt_numbering *numbering) {
    free(numbering->values.items);
    free(numbering->ends.items);
    free(numbering->slots);
    *numbering = (lt_numbering){0};
}

static int by_value(const void *left, const void *right) {
    return *(const int32_t *)left - *(const int32_t *)right;
}

size_t lt_sort_ids(int32_t *ids, size_t count) {
    if (count < 2)
        return count;
    qsort(ids, count, sizeof *ids, by_value);
    size_t kept = 1;
    for (size_t i = 1; i < count; i++)
        if (ids[i] != ids[kept - 1])
            ids[kept++] = ids[i];
    return kept;
}
