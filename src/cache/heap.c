#include "cache/heap.h"

#include <stddef.h>

/* Joins two heaps, either of which may be empty. */
static lt_heap_link *meld(lt_heap_link *a, lt_heap_link *b) {
    if (!a || !b)
        return a ? a : b;
    lt_heap_link *upper = b->key < a->key ? b : a, *lower = upper == a ? b : a;
    lower->previous = upper;
    lower->next = upper->child;
    if (lower->next)
        lower->next->previous = lower;
    upper->child = lower;
    return upper;
}

/* Joins a list of siblings: in pairs from the left, then the pairs from the right. */
static lt_heap_link *meld_siblings(lt_heap_link *first) {
    lt_heap_link *pairs = NULL, *all = NULL;
    while (first) {
        lt_heap_link *second = first->next, *rest = second ? second->next : NULL;
        lt_heap_link *pair = meld(first, second);
        pair->next = pairs;
        pairs = pair;
        first = rest;
    }
    while (pairs) {
        lt_heap_link *rest = pairs->next;
        all = meld(all, pairs);
        pairs = rest;
    }
    return all;
}

void lt_heap_insert(lt_heap *heap, lt_heap_link *link, double key) {
    *link = (lt_heap_link){.key = key, .heap = heap};
    heap->least = meld(heap->least, link);
}

void lt_heap_remove(lt_heap_link *link) {
    lt_heap *heap = link->heap;
    if (!heap)
        return;
    if (link == heap->least) {
        heap->least = NULL;
    } else {
        *(link->previous->child == link ? &link->previous->child : &link->previous->next) = link->next;
        if (link->next)
            link->next->previous = link->previous;
    }
    heap->least = meld(heap->least, meld_siblings(link->child));
    link->heap = NULL;
}
