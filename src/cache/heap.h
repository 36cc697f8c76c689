/* A pairing heap whose links live in the items, so that no operation allocates or fails. Insertion takes
 * constant time and removal O(log n), amortised. */
#ifndef LT_CACHE_HEAP_H
#define LT_CACHE_HEAP_H

typedef struct lt_heap {
    struct lt_heap_link *least; /* NULL when empty */
} lt_heap;

typedef struct lt_heap_link {
    double key;
    lt_heap *heap; /* the one it is in, or NULL */
    struct lt_heap_link *child, *next;
    struct lt_heap_link *previous; /* the parent, for a first child */
} lt_heap_link;

void lt_heap_insert(lt_heap *heap, lt_heap_link *link, double key);

/* Does nothing if the link is in no heap. */
void lt_heap_remove(lt_heap_link *link);

#endif
