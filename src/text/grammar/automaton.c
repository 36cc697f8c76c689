#include "text/grammar/automaton.h"

#include <stdlib.h>

/* Work is counted in frames looked at. The engine's thread does it, so it is rationed: a reply may be up to
 * MAX_WORK ahead of the WORK_PER_TOKEN that its tokens have earned. */
enum { MAX_WORK = 1 << 17, WORK_PER_TOKEN = 1 << 12, TIDY_STATES = 4096, TIDY_VALUES = 1 << 20 };

/* Numbering. */

static const int32_t *list_at(const lt_numbering *n, int32_t number, size_t *length) {
    int32_t start = number ? n->ends.items[number - 1] : 0;
    *length = (size_t)(n->ends.items[number] - start);
    return n->values.items + start;
}

static int32_t *slot_for(const lt_numbering *n, const int32_t *list, size_t length) {
    uint64_t hash = 0;
    for (size_t i = 0; i < length; i++)
        hash = (hash + (uint32_t)list[i]) * 0x9e3779b97f4a7c15u;
    for (hash = lt_mix64(hash);; hash++) {
        int32_t *slot = &n->slots[hash & (n->slot_count - 1)];
        size_t known_length;
        const int32_t *known = *slot ? list_at(n, *slot - 1, &known_length) : NULL;
        if (!known || (known_length == length && memcmp(known, list, length * sizeof *list) == 0))
            return slot;
    }
}

static bool grow_slots(lt_numbering *n) {
    size_t count = LT_MAX(2 * n->slot_count, 256);
    int32_t *slots = calloc(count, sizeof *slots);
    if (!slots)
        return false;
    free(n->slots);
    n->slots = slots;
    n->slot_count = count;
    for (int32_t number = 0; number < (int32_t)n->ends.count; number++) {
        size_t length;
        const int32_t *list = list_at(n, number, &length);
        *slot_for(n, list, length) = number + 1;
    }
    return true;
}

/* -1 when memory runs out. */
static int32_t number_of(lt_numbering *n, const int32_t *list, size_t length) {
    if ((2 * n->ends.count >= n->slot_count && !grow_slots(n)) ||
        !LT_VEC_RESERVE(&n->values, n->values.count + length + 1))
        return -1;
    int32_t *slot = slot_for(n, list, length);
    if (*slot)
        return *slot - 1;
    if (!LT_VEC_PUSH(&n->ends, (int32_t)(n->values.count + length)))
        return -1;
    memcpy(n->values.items + n->values.count, list, length * sizeof *list);
    n->values.count += length;
    *slot = (int32_t)n->ends.count;
    return *slot - 1;
}

static void free_numbering(lt_numbering *n) {
    free(n->values.items);
    free(n->ends.items);
    free(n->slots);
}

/* Frames. */

static void require(lt_automaton *a, bool condition, latens_status otherwise) {
    if (!condition && !a->status)
        a->status = otherwise;
}

const int32_t *lt_automaton_members(const lt_automaton *automaton, lt_state_id state, size_t *count) {
    return list_at(&automaton->states, state, count);
}

static const lt_grammar_node *node_of(const lt_automaton *a, lt_frame f) {
    return &a->grammar->nodes.items[f.node];
}

static int32_t frame_id(lt_automaton *a, lt_frame f) {
    int32_t id = number_of(&a->frames, (const int32_t[]){f.node, f.count, f.parent}, 3);
    require(a, id >= 0 && ((size_t)id < a->visits.count || LT_VEC_PUSH(&a->visits, 0)), LATENS_NO_MEMORY);
    return id;
}

/* Making a state: begin_state, reach ..., end_state. */

static void begin_state(lt_automaton *a) {
    a->search++;
    a->pending.count = a->members.count = 0;
}

static void reach(lt_automaton *a, lt_frame f) {
    if (node_of(a, f)->kind == LT_NODE_DEAD)
        return;
    int32_t id = frame_id(a, f);
    require(a, ++a->work < MAX_WORK, LATENS_INVALID);
    if (a->status || a->visits.items[id] == a->search)
        return;
    a->visits.items[id] = a->search;
    require(a, LT_VEC_PUSH(&a->pending, id), LATENS_NO_MEMORY);
}

/* Without an upper limit, counts beyond the lower one are alike. */
static void follow_repeat(lt_automaton *a, lt_frame f) {
    const lt_grammar_node *node = node_of(a, f);
    if (f.count >= node->low)
        reach(a, (lt_frame){node->next, 0, f.parent});
    if (f.count == node->high)
        return;
    f.count = node->high == LT_UNBOUNDED ? LT_MIN(f.count + 1, node->low) : f.count + 1;
    reach(a, (lt_frame){node->other, 0, frame_id(a, f)});
}

static void follow(lt_automaton *a, int32_t id) {
    lt_frame f = lt_automaton_frame(a, id);
    const lt_grammar_node *node = node_of(a, f);
    if (node->kind == LT_NODE_EITHER) {
        reach(a, (lt_frame){node->next, 0, f.parent});
        reach(a, (lt_frame){node->other, 0, f.parent});
    } else if (node->kind == LT_NODE_REPEAT) {
        follow_repeat(a, f);
    } else if (node->kind == LT_NODE_RETURN && f.parent != LT_NO_FRAME) {
        reach(a, lt_automaton_frame(a, f.parent));
    } else {
        require(a, LT_VEC_PUSH(&a->members, id), LATENS_NO_MEMORY);
    }
}

static int by_value(const void *left, const void *right) {
    return *(const int32_t *)left - *(const int32_t *)right;
}

static lt_state_id end_state(lt_automaton *a) {
    while (a->pending.count && !a->status)
        follow(a, a->pending.items[--a->pending.count]);
    a->work += (int64_t)a->members.count / 4;
    require(a, a->work < MAX_WORK && a->transitions.count < LT_STATE_UNKNOWN, LATENS_INVALID);
    require(a, LT_VEC_RESERVE(&a->members, 1) && LT_VEC_RESERVE(&a->transitions, a->transitions.count + 1),
            LATENS_NO_MEMORY);
    if (a->status)
        return LT_NO_STATE;
    qsort(a->members.items, a->members.count, sizeof *a->members.items, by_value);
    int32_t id = number_of(&a->states, a->members.items, a->members.count);
    require(a, id >= 0, LATENS_NO_MEMORY);
    if ((size_t)id == a->transitions.count)
        memset(&a->transitions.items[a->transitions.count++], 0xff, sizeof(lt_transitions));
    return (lt_state_id)LT_MAX(id, LT_NO_STATE);
}

/* The empty state comes first, and so is LT_NO_STATE. */
static void start_afresh(lt_automaton *a, const lt_grammar *grammar) {
    *a = (lt_automaton){grammar};
    end_state(a);
    begin_state(a);
}

lt_state_id lt_automaton_init(lt_automaton *automaton, const lt_grammar *grammar) {
    start_afresh(automaton, grammar);
    reach(automaton, (lt_frame){grammar->start, 0, LT_NO_FRAME});
    return end_state(automaton);
}

void lt_automaton_free(lt_automaton *automaton) {
    free_numbering(&automaton->frames);
    free_numbering(&automaton->states);
    free(automaton->transitions.items);
    free(automaton->visits.items);
    free(automaton->pending.items);
    free(automaton->members.items);
}

/* It learns the whole run of bytes that the state's frames treat like this one. */
lt_state_id lt_automaton_learn(lt_automaton *automaton, lt_state_id state, uint8_t byte) {
    if (automaton->status)
        return LT_NO_STATE;
    size_t count;
    const int32_t *members = lt_automaton_members(automaton, state, &count);
    int32_t low = 0, high = UINT8_MAX;
    begin_state(automaton);
    automaton->work += (int64_t)count / 8;
    for (size_t i = 0; i < count; i++) {
        lt_frame f = lt_automaton_frame(automaton, members[i]);
        const lt_grammar_node *node = node_of(automaton, f);
        if (node->kind != LT_NODE_BYTE)
            continue;
        if (byte < node->low) {
            high = LT_MIN(high, node->low - 1);
        } else if (byte > node->high) {
            low = LT_MAX(low, node->high + 1);
        } else {
            low = LT_MAX(low, node->low);
            high = LT_MIN(high, node->high);
            reach(automaton, (lt_frame){node->next, 0, f.parent});
        }
    }
    lt_state_id next = automaton->pending.count ? end_state(automaton) : LT_NO_STATE;
    for (int32_t other = low; other <= high; other++)
        automaton->transitions.items[state].by_byte[other] = next;
    return next;
}

bool lt_automaton_may_end(const lt_automaton *automaton, lt_state_id state) {
    size_t count;
    const int32_t *members = lt_automaton_members(automaton, state, &count);
    for (size_t i = 0; i < count; i++)
        if (lt_automaton_frame(automaton, members[i]).node == LT_RETURN)
            return true;
    return false;
}

bool lt_automaton_is_in_pattern(const lt_automaton *automaton, lt_state_id state) {
    size_t count;
    const int32_t *members = lt_automaton_members(automaton, state, &count);
    for (size_t i = 0; i < count; i++) {
        int32_t parent = lt_automaton_frame(automaton, members[i]).parent;
        if (parent != LT_NO_FRAME && node_of(automaton, lt_automaton_frame(automaton, parent))->is_character)
            return !lt_automaton_may_end(automaton, state);
    }
    return false;
}

/* The parent's count already includes the character that the frame begins. */
static int32_t room_of(const lt_automaton *a, lt_frame f) {
    lt_freedom freedom = node_of(a, f)->freedom;
    if (freedom != LT_FREE_CHARACTER)
        return freedom == LT_FREE_TEXT ? LT_UNBOUNDED : 0;
    lt_frame repeat = lt_automaton_frame(a, f.parent);
    int32_t most = node_of(a, repeat)->high;
    return most == LT_UNBOUNDED ? most : most - repeat.count + 1;
}

lt_state_id lt_automaton_alike(lt_automaton *automaton, lt_state_id state, int32_t bytes) {
    size_t count;
    const int32_t *members = lt_automaton_members(automaton, state, &count);
    bool changed = false;
    begin_state(automaton);
    for (size_t i = 0; i < count; i++) {
        int32_t id = members[i];
        lt_frame f = lt_automaton_frame(automaton, id);
        if (node_of(automaton, f)->freedom == LT_FREE_CHARACTER && room_of(automaton, f) > bytes) {
            lt_frame repeat = lt_automaton_frame(automaton, f.parent);
            repeat.count = LT_MIN(repeat.count, node_of(automaton, repeat)->low + 1);
            id = frame_id(automaton, (lt_frame){f.node, 0, frame_id(automaton, repeat)});
        }
        changed |= id != members[i];
        require(automaton, LT_VEC_PUSH(&automaton->members, id), LATENS_NO_MEMORY);
    }
    return changed ? end_state(automaton) : state;
}

lt_state_id lt_automaton_without_free(lt_automaton *automaton, lt_state_id state, int32_t *room) {
    size_t count;
    const int32_t *members = lt_automaton_members(automaton, state, &count);
    *room = 0;
    begin_state(automaton);
    for (size_t i = 0; i < count; i++) {
        int32_t own = room_of(automaton, lt_automaton_frame(automaton, members[i]));
        *room = LT_MAX(*room, own);
        if (!own)
            require(automaton, LT_VEC_PUSH(&automaton->members, members[i]), LATENS_NO_MEMORY);
    }
    return *room ? end_state(automaton) : state;
}

/* A parent has a lower number than its children. `visits` of the old automaton is used up: it first marks the
 * frames that are needed, and then holds their new numbers. */
static lt_state_id copy_state(lt_automaton *to, lt_automaton *from, lt_state_id state) {
    int32_t *marks = from->visits.items, frames = (int32_t)from->visits.count, needed = from->search + 1;
    size_t count;
    const int32_t *members = lt_automaton_members(from, state, &count);
    for (size_t i = 0; i < count; i++)
        for (int32_t id = members[i]; id != LT_NO_FRAME && marks[id] != needed;
             id = lt_automaton_frame(from, id).parent)
            marks[id] = needed;
    for (int32_t id = 0; id < frames && !to->status; id++) {
        lt_frame f = lt_automaton_frame(from, id);
        if (marks[id] == needed)
            marks[id] = frame_id(
                to, (lt_frame){f.node, f.count, f.parent == LT_NO_FRAME ? LT_NO_FRAME : marks[f.parent]});
    }
    for (size_t i = 0; i < count; i++)
        require(to, LT_VEC_PUSH(&to->members, marks[members[i]]), LATENS_NO_MEMORY);
    return end_state(to);
}

bool lt_automaton_tidy(lt_automaton *automaton, lt_state_id *state) {
    automaton->work = LT_MAX(automaton->work - WORK_PER_TOKEN, 0);
    size_t values = automaton->frames.values.count + automaton->states.values.count;
    if (automaton->status || (automaton->transitions.count < TIDY_STATES && values < TIDY_VALUES))
        return false;
    lt_automaton old = *automaton;
    start_afresh(automaton, old.grammar);
    automaton->work = old.work;
    *state = copy_state(automaton, &old, *state);
    lt_automaton_free(&old);
    return true;
}
