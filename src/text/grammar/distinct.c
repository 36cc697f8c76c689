#include "text/grammar/distinct.h"

#include "text/schema/schema.h"
#include "text/slice.h"

#include <stdlib.h>

enum { MAX_SEARCH = 4096 }; /* places tried; beyond them a token is assumed to leave a way on */

typedef struct lt_distinct_item {
    int32_t level, start, length;
    uint64_t hash; /* hash of the item's value, however that is spelled */
} item;

typedef struct reader {
    lt_distinct *d;
    lt_automaton *automaton;
} reader;

void lt_distinct_free(lt_distinct *distinct) {
    free(distinct->text.items);
    free(distinct->items.items);
    free(distinct->outer.items);
}

static bool require_memory(const reader *r, bool enough) {
    if (!enough)
        r->automaton->status = LATENS_NO_MEMORY;
    return enough;
}

/* Updates the place's twin. The item's last `fresh` bytes have not been compared with it yet. */
static void find_twin(const reader *r, lt_distinct_place *p, int32_t fresh) {
    const char *text = r->d->text.items;
    int32_t length = p->length - p->level.item_start, at = p->twin;
    for (; at >= 0 && at < p->item_count; at++, fresh = length) {
        const item *earlier = &r->d->items.items[at];
        if (earlier->level == p->level.id && earlier->length >= length &&
            text[earlier->start + length - 1] == text[p->length - 1] &&
            memcmp(text + earlier->start + length - fresh, text + p->length - fresh, (size_t)fresh) == 0)
            break;
    }
    p->twin = at < p->item_count ? at : -1;
}

static bool append(const reader *r, lt_distinct_place *p, uint8_t byte) {
    if (!require_memory(r, LT_VEC_RESERVE(&r->d->text, p->length + 1)))
        return false;
    r->d->text.items[p->length++] = (char)byte;
    if (p->level.in_item)
        find_twin(r, p, 1);
    return true;
}

/* Does nothing unless an item is open at the container's own depth. */
static bool end_item(const reader *r, lt_distinct_place *p) {
    if (!p->level.is_inside || !p->level.in_item || p->level.depth)
        return true;
    item ended = {
        .level = p->level.id, .start = p->level.item_start, .length = p->length - p->level.item_start};
    json_object *value = NULL;
    latens_status status = lt_json_parse(r->d->text.items + ended.start, (size_t)ended.length, &value, NULL);
    ended.hash = status == LATENS_OK ? lt_value_hash(value) : (uint64_t)p->item_count;
    json_object_put(value);
    for (int32_t i = p->level.first_item; i < p->item_count; i++)
        if (r->d->items.items[i].hash == ended.hash && r->d->items.items[i].level == ended.level)
            return false;
    if (!require_memory(r, status != LATENS_NO_MEMORY && LT_VEC_RESERVE(&r->d->items, p->item_count + 1)))
        return false;
    r->d->items.items[p->item_count++] = ended;
    p->level.in_item = false;
    return true;
}

static bool open_container(const reader *r, lt_distinct_place *p) {
    if (!require_memory(r, LT_VEC_RESERVE(&r->d->outer, p->level_count + 1)))
        return false;
    r->d->outer.items[p->level_count] = p->level;
    p->level = (lt_distinct_level){.is_inside = true, .first_item = p->item_count, .id = p->level_count++};
    p->awaits_item = true;
    return true;
}

static bool close_container(const reader *r, lt_distinct_place *p) {
    p->level = r->d->outer.items[p->level.id];
    p->awaits_item = false;
    p->twin = p->level.first_item;
    if (p->level.in_item)
        find_twin(r, p, p->length - p->level.item_start);
    return end_item(r, p);
}

static bool step_in_string(const reader *r, lt_distinct_place *p, uint8_t byte) {
    p->in_string = p->escaped || byte != '"';
    p->escaped = !p->escaped && byte == '\\';
    return append(r, p, byte) && (p->in_string || end_item(r, p));
}

/* Between tags the same text may also be a bare string. Its closing tag shows that it was. */
static bool step(const reader *r, lt_state_id state, uint8_t byte, lt_distinct_place *p) {
    bool is_bracket = byte == '[' || byte == '{', closes = byte == ']' || byte == '}';
    bool opens = is_bracket && lt_automaton_awaits(r->automaton, state, LT_OPENS_DISTINCT, byte);
    if (!p->level.is_inside && !opens)
        return true;
    if (p->in_string && !opens)
        return step_in_string(r, p, byte);
    p->in_string = byte == '"';
    p->escaped = false;
    if (byte == '<') {
        p->level = (lt_distinct_level){0};
        return true;
    }
    if (lt_is_blank((char)byte))
        return end_item(r, p);
    if (!p->level.depth && (closes || byte == ',')) {
        p->awaits_item = true;
        return end_item(r, p) && append(r, p, byte) && (!closes || close_container(r, p));
    }
    if (p->level.is_inside && p->awaits_item) {
        p->level.in_item = true;
        p->level.item_start = p->length;
        p->twin = p->level.first_item;
    }
    p->awaits_item = false;
    p->level.depth += (is_bracket && !opens) - closes;
    return append(r, p, byte) && (opens ? open_container(r, p) : !closes || end_item(r, p));
}

bool lt_distinct_step(lt_distinct *distinct, lt_automaton *automaton, lt_state_id state, uint8_t byte,
                      lt_distinct_place *place) {
    return step(&(reader){distinct, automaton}, state, byte, place);
}

/* Whether the item that is open or due might yet repeat an earlier one. */
static bool is_at_risk(const lt_distinct_place *p) {
    return p->level.is_inside &&
           (p->level.in_item ? p->twin >= 0 : p->awaits_item && p->item_count > p->level.first_item);
}

/* Whether some continuation avoids a repeated item. White space is never needed, so it is not tried. */
static bool has_way_on(const reader *r, lt_state_id state, const lt_distinct_place *place) {
    if (!is_at_risk(place) || --r->d->search_left < 0)
        return true;
    for (int byte = ' ' + !place->in_string; byte < LT_SPECIAL_BYTE; byte++) {
        lt_state_id next = lt_automaton_next(r->automaton, state, (uint8_t)byte);
        if (next == LT_NO_STATE)
            continue;
        lt_distinct_place after = *place;
        if (step(r, state, (uint8_t)byte, &after) && has_way_on(r, next, &after))
            return true;
    }
    return false;
}

static void clear_token(const lt_trie_node *node, uint32_t *mask) {
    if (node->token >= 0)
        mask[node->token / 32] &= ~(1u << node->token % 32);
}

/* Clears a trie's barred tokens. Outside a container only tokens with a bracket matter, and no plain token
 * can end a string. */
static void filter_trie(const reader *r, const lt_trie *trie, bool plain, lt_state_id state,
                        const lt_distinct_place *place, uint32_t *mask) {
    lt_state_id states[LT_MAX_TOKEN_BYTES + 1];
    lt_distinct_place places[LT_MAX_TOKEN_BYTES + 1];
    states[0] = state;
    places[0] = *place;
    for (size_t i = 0; i < trie->count;) {
        const lt_trie_node *node = &trie->items[i];
        const lt_distinct_place *before = &places[node->depth];
        bool is_safe =
            before->level.is_inside ? plain && before->in_string && !is_at_risk(before) : !node->has_bracket;
        lt_state_id next =
            is_safe ? LT_NO_STATE : lt_automaton_next(r->automaton, states[node->depth], node->byte);
        if (next == LT_NO_STATE) {
            i = (size_t)node->end;
            continue;
        }
        lt_distinct_place *after = &places[node->depth + 1];
        *after = *before;
        states[node->depth + 1] = next;
        if (step(r, states[node->depth], node->byte, after) && has_way_on(r, next, after))
            i++;
        else
            while (i < (size_t)node->end)
                clear_token(&trie->items[i++], mask);
    }
}

void lt_distinct_filter(lt_distinct *distinct, lt_automaton *automaton, const lt_token_index *index,
                        lt_state_id state, const lt_distinct_place *place, uint32_t *mask) {
    const reader r = {distinct, automaton};
    distinct->search_left = MAX_SEARCH;
    filter_trie(&r, &index->plain, true, state, place, mask);
    filter_trie(&r, &index->others, false, state, place, mask);
}
