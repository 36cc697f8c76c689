/* Keeps the items of an array, or the keys of an object, distinct where the grammar marks its bracket. It
 * reads the JSON beside the automaton, and bars a token that repeats an item or leaves no way but to repeat
 * one. */
#ifndef LT_TEXT_GRAMMAR_DISTINCT_H
#define LT_TEXT_GRAMMAR_DISTINCT_H

#include "text/grammar/automaton.h"
#include "text/grammar/token_index.h"

/* Where a reader is in the innermost marked container. Zeroed, it is outside of all. */
typedef struct lt_distinct_level {
    bool is_inside, in_item; /* an object's items are its keys */
    int32_t item_start;      /* offset in lt_distinct's text */
    int32_t depth;           /* open brackets that are not marked */
    int32_t first_item;      /* index of the first item of this container, or of one inside it */
    int32_t id;              /* the level's index in `outer` */
} lt_distinct_level;

/* A place in a reply. It owns nothing, so tokens are tried on a copy. */
typedef struct lt_distinct_place {
    lt_distinct_level level;
    int32_t length, item_count, level_count; /* the lengths of lt_distinct's arrays at this place */
    int32_t twin; /* in an item: an earlier one that starts with the text so far, or -1 */
    bool in_string, escaped, awaits_item;
} lt_distinct_place;

/* The arrays that places refer to. Ready when zeroed. Trying a byte overwrites only what lies beyond its
 * place. */
typedef struct lt_distinct {
    LT_VEC(char) text; /* without white space between tokens */
    LT_VEC(struct lt_distinct_item) items;
    LT_VEC(lt_distinct_level) outer; /* for each container, the level around it */
    int32_t search_left;             /* the budget left to one mask's search for continuations */
} lt_distinct;

void lt_distinct_free(lt_distinct *distinct);

/* Moves the place over a byte that `state` allows. False if that ends a repeated item. */
bool lt_distinct_step(lt_distinct *distinct, lt_automaton *automaton, lt_state_id state, uint8_t byte,
                      lt_distinct_place *place);

/* Clears the barred tokens in a mask of `state`. */
void lt_distinct_filter(lt_distinct *distinct, lt_automaton *automaton, const lt_token_index *index,
                        lt_state_id state, const lt_distinct_place *place, uint32_t *mask);

#endif
