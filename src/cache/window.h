/* The rows of windowed layers. They lie in *panes*, each of which covers `pane_tokens` positions of all such
 * layers, and only a stretch of a sequence's panes is held:
 *
 *     positions   0                           p - window            p
 *     pages       |###|###|###|###|###|###|###|###|###|###|###|###|##.|
 *     panes                               |#######|#######|#######|##.....|
 *
 * A request lets go of panes as it moves on. The prefix tree keeps them for as long as there is room. */
#ifndef LT_CACHE_WINDOW_H
#define LT_CACHE_WINDOW_H

#include "base/containers.h"
#include "base/util.h"
#include "cache/pages.h"

/* All zero for a model without windowed layers. */
typedef struct lt_window {
    int tokens; /* before a position, whose rows it takes to go on from there */
    int pane_tokens;
} lt_window;

/* To go on from `position` takes the panes numbered from the first of these up to, but without, the second.
 */
static inline int32_t lt_window_first(lt_window window, int32_t position) {
    return LT_MAX(position - window.tokens, 0) / window.pane_tokens;
}

static inline int32_t lt_window_end(lt_window window, int32_t position) {
    return (int32_t)lt_ceil_div(position, window.pane_tokens);
}

/* Consecutive panes of one sequence. */
typedef struct lt_stretch {
    int32_t first; /* its number in the sequence */
    LT_VEC(int32_t) panes;
} lt_stretch;

static inline int32_t lt_stretch_end(const lt_stretch *stretch) {
    return stretch->first + (int32_t)stretch->panes.count;
}

static inline int32_t lt_stretch_pane(const lt_stretch *stretch, int32_t number) {
    return stretch->panes.items[number - stretch->first];
}

/* Whether a stretch that goes as far as `position` begins early enough to go on from there. */
static inline bool lt_stretch_serves(const lt_stretch *stretch, lt_window window, int32_t position) {
    return stretch->panes.count && stretch->first <= lt_window_first(window, position);
}

/* Takes hold of the panes that `from` has and it lacks, of those numbered `first` to `end` - 1. The two must
 * meet, unless it is empty. Without memory it is left empty. */
void lt_stretch_fill(lt_stretch *stretch, const lt_stretch *from, int32_t first, int32_t end,
                     lt_pages *memory, lt_holder holder);

/* Lets go of the panes before number `first`, and begins there even if none is left. */
void lt_stretch_trim(lt_stretch *stretch, int32_t first, lt_pages *memory, lt_holder holder);

void lt_stretch_free(lt_stretch *stretch, lt_pages *memory, lt_holder holder);

#endif
