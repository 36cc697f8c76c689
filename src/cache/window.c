#include "cache/window.h"

#include <stdlib.h>
#include <string.h>

static void hold_panes(lt_stretch *stretch, const lt_stretch *from, int32_t first, int32_t end,
                       lt_pages *memory, lt_holder holder) {
    for (int32_t number = first; number < end; number++) {
        stretch->panes.items[number - stretch->first] = lt_stretch_pane(from, number);
        lt_pane_hold(memory, lt_stretch_pane(from, number), holder);
    }
}

void lt_stretch_fill(lt_stretch *stretch, const lt_stretch *from, int32_t first, int32_t end,
                     lt_pages *memory, lt_holder holder) {
    first = LT_MAX(first, from->first);
    if (!stretch->panes.count)
        stretch->first = first;
    int32_t old_first = stretch->first, old_end = lt_stretch_end(stretch);
    first = LT_MIN(first, old_first);
    end = LT_MAX(LT_MIN(end, lt_stretch_end(from)), old_end);
    if (!LT_VEC_RESERVE(&stretch->panes, (size_t)(end - first))) {
        lt_stretch_free(stretch, memory, holder);
        return;
    }
    int32_t *panes = stretch->panes.items;
    if (first < old_first)
        memmove(panes + (old_first - first), panes, stretch->panes.count * sizeof *panes);
    stretch->first = first;
    stretch->panes.count = (size_t)(end - first);
    hold_panes(stretch, from, first, old_first, memory, holder);
    hold_panes(stretch, from, old_end, end, memory, holder);
}

void lt_stretch_trim(lt_stretch *stretch, int32_t first, lt_pages *memory, lt_holder holder) {
    if (first <= stretch->first)
        return;
    int32_t *panes = stretch->panes.items;
    size_t dropped = LT_MIN((size_t)(first - stretch->first), stretch->panes.count);
    for (size_t i = 0; i < dropped; i++)
        lt_pane_drop(memory, panes[i], holder);
    stretch->first = first;
    stretch->panes.count -= dropped;
    if (stretch->panes.count)
        memmove(panes, panes + dropped, stretch->panes.count * sizeof *panes);
}

void lt_stretch_free(lt_stretch *stretch, lt_pages *memory, lt_holder holder) {
    lt_stretch_trim(stretch, lt_stretch_end(stretch), memory, holder);
    free(stretch->panes.items);
    *stretch = (lt_stretch){0};
}
