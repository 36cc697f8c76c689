#include "text/grammar/automaton.h"

#include <stdlib.h>

/* Work is counted in frames looked at. The engine's thread does it, so it is rationed: a reply may be up to
 * MAX_WORK ahead of the WORK_PER_TOKEN that its tokens have earned. */
enum { MAX_WORK = 1 << 18, WORK_PER_TOKEN = 1 << 13, TIDY_STATES = 4096, TIDY_VALUES = 1 << 20 };

/* Frames. */

static void require(lt_automaton *a, bool condition, latens_status otherwise) {
    if (!condition && !a->status)
        a->status = otherwise;
}

const int32_t *lt_automaton_members(const lt_automaton *automaton, lt_state_id state, size_t *count) {
    return lt_numbered_list(&automaton->states, state, count);
}

static const lt_grammar_node *node_of(const lt_automaton *a, lt_frame f) {
    return &a->grammar->nodes.items[f.node];
}

static int32_t frame_id(lt_automaton *a, lt_frame f) {
    int32_t id = lt_number_list(&a->frames, (const int32_t[]){f.node, f.count, f.parent}, 3);
    require(a, id >= 0 && ((size_t)id < a->visits.count || LT_VEC_PUSH(&a->visits, 0)), LATENS_NO_MEMORY);
    return id;
}

/* Making a state: begin_state, reach ..., end_state. */

static void begin_state(lt_automaton *a) {
    a->search++;
    a->pending.count = a->members.count = a->calls.count = 0;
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

/* Without an upper bound, all counts beyond the lower bound are equivalent. */
static void follow_repeat(lt_automaton *a, lt_frame f) {
    const lt_grammar_node *node = node_of(a, f);
    if (f.count >= node->low)
        reach(a, (lt_frame){node->next, 0, f.parent});
    if (f.count == node->high)
        return;
    f.count = node->high == LT_UNBOUNDED ? LT_MIN(f.count + 1, node->low) : f.count + 1;
    reach(a, (lt_frame){node->other, 0, frame_id(a, f)});
}

/* The frames of calls, characters and limits have the count 0 before their rule, and a greater one after it.
 */
static void follow_call(lt_automaton *a, lt_frame f) {
    const lt_grammar_node *node = node_of(a, f);
    if (f.count) {
        reach(a, (lt_frame){node->next, 0, f.parent});
        return;
    }
    if (node->kind == LT_NODE_CHARACTER &&
        node->low) { /* the limit's count is the characters so far, plus 1 */
        lt_frame limit = lt_automaton_frame(a, f.parent);
        if (node->low > node_of(a, limit)->high - (limit.count++ - 1))
            return;
        f.parent = frame_id(a, limit);
    }
    int32_t after = frame_id(a, (lt_frame){f.node, 1, f.parent});
    if (node->kind != LT_NODE_CALL)
        reach(a, (lt_frame){node->other, 0, after});
    else
        require(a, LT_VEC_PUSH(&a->calls, (int64_t)node->other << 32 | (uint32_t)after), LATENS_NO_MEMORY);
}

static int by_call(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

static void make_calls(lt_automaton *a) {
    const int64_t *calls = a->calls.items;
    qsort(a->calls.items, a->calls.count, sizeof *calls, by_call);
    a->work += 2 * (int64_t)a->calls.count;
    for (size_t i = 0; i < a->calls.count;) {
        lt_node_id rule = (lt_node_id)(calls[i] >> 32);
        int32_t after = (int32_t)calls[i++];
        for (; i < a->calls.count && calls[i] >> 32 == rule; i++)
            after = frame_id(a, (lt_frame){LT_FORK, (int32_t)calls[i], after});
        reach(a, (lt_frame){rule, 0, after});
    }
    a->calls.count = 0;
}

/* A members frame's count is twice the number of its progress list, plus 1 once a separator has come. These
 * are the fields of that list. The empty list, number 0, is the start. */
enum {
    MEMBERS_SO_FAR,
    FIRST_OPEN_LINK, /* the first link that may still come, if members keep the chain's order */
    SEEN_BITS        /* one bit for each link, if members come in any order */
};

/* Copies the frame's progress into `scratch`, with room for the bits of all links. */
static int32_t *load_progress(lt_automaton *a, lt_frame f) {
    const lt_grammar_node *nodes = a->grammar->nodes.items, *node = &nodes[f.node];
    size_t length, links = 0;
    const int32_t *known = lt_numbered_list(&a->progress, f.count / 2, &length);
    for (lt_node_id at = node->next; node->mark == LT_ANY_ORDER && nodes[at].kind == LT_NODE_MEMBER;
         at = nodes[at].next)
        links++;
    a->scratch.count = SEEN_BITS + lt_bit_words((int64_t)links);
    require(a, LT_VEC_RESERVE(&a->scratch, a->scratch.count), LATENS_NO_MEMORY);
    if (a->status)
        return NULL;
    memset(a->scratch.items, 0, a->scratch.count * sizeof *known);
    a->scratch.items[FIRST_OPEN_LINK] = node->next;
    return memcpy(a->scratch.items, known, length * sizeof *known);
}

static bool is_open(const lt_automaton *a, const lt_grammar_node *link, int32_t index) {
    bool seen =
        a->scratch.count > SEEN_BITS && lt_has_bit((const uint32_t *)a->scratch.items + SEEN_BITS, index);
    return !seen && a->grammar->nodes.items[link->other].kind != LT_NODE_DEAD;
}

/* Starts the member at a link. `scratch` holds the progress before it, and does so again afterwards. */
static void begin_member(lt_automaton *a, lt_frame f, lt_node_id at, int32_t index) {
    const lt_grammar_node *node = node_of(a, f), *link = &a->grammar->nodes.items[at];
    int32_t *progress = a->scratch.items, so_far = progress[MEMBERS_SO_FAR], open = progress[FIRST_OPEN_LINK];
    uint32_t bit = node->mark == LT_ANY_ORDER && link->high == 1 ? 1u << index % 32 : 0;
    uint32_t *word = (uint32_t *)progress + (bit ? SEEN_BITS + index / 32 : 0);
    progress[MEMBERS_SO_FAR] += node->high != LT_UNBOUNDED || so_far < LT_MAX(node->low, 1);
    if (node->mark != LT_ANY_ORDER)
        progress[FIRST_OPEN_LINK] = link->high == 1 ? link->next : at;
    *word ^= bit;
    int32_t number = lt_number_list(&a->progress, progress, a->scratch.count);
    *word ^= bit;
    progress[MEMBERS_SO_FAR] = so_far;
    progress[FIRST_OPEN_LINK] = open;
    a->work += 2 + (int64_t)a->scratch.count / 8;
    require(a, number >= 0, LATENS_NO_MEMORY);
    reach(a, (lt_frame){link->other, 0, frame_id(a, (lt_frame){f.node, 2 * number, f.parent})});
}

/* A member is offered only if the counts can still be kept after it. */
static void follow_members(lt_automaton *a, lt_frame f) {
    const lt_grammar_node *nodes = a->grammar->nodes.items, *node = &nodes[f.node];
    const int32_t *progress = load_progress(a, f);
    if (!progress)
        return;
    int64_t so_far = progress[MEMBERS_SO_FAR], missing = 0, possible = 0;
    lt_node_id at = progress[FIRST_OPEN_LINK];
    int32_t index = 0;
    for (; nodes[at].kind == LT_NODE_MEMBER; at = nodes[at].next) {
        bool open = is_open(a, &nodes[at], index++);
        missing += open ? nodes[at].low : 0;
        possible += open ? nodes[at].high : 0;
    }
    a->work += index / 8;
    if (f.count % 2 == 0 && !missing && so_far >= node->low)
        reach(a, (lt_frame){at, 0, f.parent});
    if (!possible || so_far == node->high)
        return;
    if (f.count % 2 == 0 && so_far) {
        reach(a, (lt_frame){node->other, 0, frame_id(a, (lt_frame){f.node, f.count + 1, f.parent})});
        return;
    }
    at = progress[FIRST_OPEN_LINK];
    for (index = 0; nodes[at].kind == LT_NODE_MEMBER && so_far + possible >= node->low && !a->status;
         at = nodes[at].next, index++) {
        if (!is_open(a, &nodes[at], index))
            continue;
        if (nodes[at].low || so_far + missing < node->high)
            begin_member(a, f, at, index);
        if (node->mark != LT_ANY_ORDER && nodes[at].low)
            break;
        possible -= node->mark == LT_ANY_ORDER ? 0 : nodes[at].high;
    }
}

static void follow(lt_automaton *a, int32_t id) {
    lt_frame f = lt_automaton_frame(a, id);
    const lt_grammar_node *node = node_of(a, f);
    if (node->byte_choices || (node->kind == LT_NODE_RETURN && f.parent == LT_NO_FRAME)) {
        require(a, LT_VEC_PUSH(&a->members, id), LATENS_NO_MEMORY);
    } else if (node->kind == LT_NODE_EITHER) {
        reach(a, (lt_frame){node->next, 0, f.parent});
        reach(a, (lt_frame){node->other, 0, f.parent});
    } else if (node->kind == LT_NODE_RETURN || node->kind == LT_NODE_FORK) {
        reach(a, lt_automaton_frame(a, f.parent));
        if (node->kind == LT_NODE_FORK)
            reach(a, lt_automaton_frame(a, f.count));
    } else if (node->kind == LT_NODE_REPEAT) {
        follow_repeat(a, f);
    } else if (node->kind == LT_NODE_MEMBERS) {
        follow_members(a, f);
    } else {
        follow_call(a, f);
    }
}

static lt_state_id end_state(lt_automaton *a) {
    while ((a->pending.count || a->calls.count) && !a->status) {
        if (a->pending.count)
            follow(a, a->pending.items[--a->pending.count]);
        else
            make_calls(a);
    }
    a->work += (int64_t)a->members.count / 4;
    require(a, a->work < MAX_WORK && a->transitions.count < LT_STATE_UNKNOWN, LATENS_INVALID);
    require(a, LT_VEC_RESERVE(&a->members, 1) && LT_VEC_RESERVE(&a->transitions, a->transitions.count + 1),
            LATENS_NO_MEMORY);
    if (a->status)
        return LT_NO_STATE;
    a->members.count = lt_sort_ids(a->members.items, a->members.count);
    int32_t id = lt_number_list(&a->states, a->members.items, a->members.count);
    require(a, id >= 0, LATENS_NO_MEMORY);
    if ((size_t)id == a->transitions.count)
        memset(&a->transitions.items[a->transitions.count++], 0xff, sizeof(lt_transitions));
    return (lt_state_id)LT_MAX(id, LT_NO_STATE);
}

/* Resets the automaton. The empty state is made first, so it gets the number LT_NO_STATE. */
static void start_afresh(lt_automaton *a, const lt_grammar *grammar) {
    *a = (lt_automaton){grammar};
    require(a, lt_number_list(&a->progress, NULL, 0) == 0, LATENS_NO_MEMORY);
    end_state(a);
    begin_state(a);
}

lt_state_id lt_automaton_init(lt_automaton *automaton, const lt_grammar *grammar) {
    start_afresh(automaton, grammar);
    reach(automaton, (lt_frame){grammar->start, 0, LT_NO_FRAME});
    return end_state(automaton);
}

void lt_automaton_free(lt_automaton *automaton) {
    lt_numbering_free(&automaton->frames);
    lt_numbering_free(&automaton->states);
    lt_numbering_free(&automaton->progress);
    free(automaton->calls.items);
    free(automaton->scratch.items);
    free(automaton->transitions.items);
    free(automaton->visits.items);
    free(automaton->pending.items);
    free(automaton->members.items);
}

/* The run of bytes that the nodes so far treat like `byte`. */
typedef struct byte_run {
    int32_t byte, low, high;
} byte_run;

static void take_byte(lt_automaton *a, const lt_grammar_node *node, int32_t parent, byte_run *run) {
    const lt_grammar_node *nodes = a->grammar->nodes.items;
    for (; node->kind == LT_NODE_EITHER; node = &nodes[node->next])
        take_byte(a, &nodes[node->other], parent, run);
    if (run->byte < node->low) {
        run->high = LT_MIN(run->high, node->low - 1);
    } else if (run->byte > node->high) {
        run->low = LT_MAX(run->low, node->high + 1);
    } else {
        run->low = LT_MAX(run->low, node->low);
        run->high = LT_MIN(run->high, node->high);
        reach(a, (lt_frame){node->next, 0, parent});
    }
}

/* Computes the transition for the whole run of bytes that the state's frames treat like this one. */
lt_state_id lt_automaton_learn(lt_automaton *automaton, lt_state_id state, uint8_t byte) {
    if (automaton->status)
        return LT_NO_STATE;
    size_t count, choices = 0;
    const int32_t *members = lt_automaton_members(automaton, state, &count);
    byte_run run = {.byte = byte, .low = 0, .high = UINT8_MAX};
    begin_state(automaton);
    for (size_t i = 0; i < count; i++) {
        lt_frame f = lt_automaton_frame(automaton, members[i]);
        const lt_grammar_node *node = node_of(automaton, f);
        choices += 2 + node->byte_choices;
        if (node->byte_choices)
            take_byte(automaton, node, f.parent, &run);
    }
    automaton->work += (int64_t)choices / 24;
    require(automaton, automaton->work < MAX_WORK, LATENS_INVALID);
    lt_state_id next = automaton->pending.count ? end_state(automaton) : LT_NO_STATE;
    for (int32_t other = run.low; other <= run.high; other++)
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
        if (parent != LT_NO_FRAME &&
            node_of(automaton, lt_automaton_frame(automaton, parent))->kind == LT_NODE_CHARACTER)
            return !lt_automaton_may_end(automaton, state);
    }
    return false;
}

bool lt_automaton_awaits(const lt_automaton *automaton, lt_state_id state, lt_node_mark mark, uint8_t byte) {
    size_t count;
    const int32_t *members = lt_automaton_members(automaton, state, &count);
    for (size_t i = 0; i < count; i++) {
        const lt_grammar_node *node = node_of(automaton, lt_automaton_frame(automaton, members[i]));
        if (node->mark == mark && node->low <= byte && byte <= node->high)
            return true;
    }
    return false;
}

lt_state_id lt_automaton_without(lt_automaton *automaton, lt_state_id state, lt_node_mark mark) {
    size_t count;
    const int32_t *members = lt_automaton_members(automaton, state, &count);
    begin_state(automaton);
    for (size_t i = 0; i < count; i++)
        if (node_of(automaton, lt_automaton_frame(automaton, members[i]))->mark != mark)
            require(automaton, LT_VEC_PUSH(&automaton->members, members[i]), LATENS_NO_MEMORY);
    return end_state(automaton);
}

/* The characters that a frame may still take. Its parent's count already includes the one that it begins. */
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

/* Copies a state and its frames to a new automaton. A frame's number is higher than those it refers to. The
 * old automaton's `visits` is overwritten: it first marks the needed frames, and then holds their new
 * numbers. */
static lt_state_id copy_state(lt_automaton *to, lt_automaton *from, lt_state_id state) {
    int32_t *marks = from->visits.items, frames = (int32_t)from->visits.count, needed = from->search + 1;
    size_t count, length;
    const int32_t *members = lt_automaton_members(from, state, &count);
    for (size_t i = 0; i < count; i++)
        marks[members[i]] = needed;
    for (int32_t id = frames - 1; id >= 0; id--) {
        lt_frame f = lt_automaton_frame(from, id);
        if (marks[id] == needed && f.parent != LT_NO_FRAME)
            marks[f.parent] = needed;
        if (marks[id] == needed && f.node == LT_FORK)
            marks[f.count] = needed;
    }
    for (int32_t id = 0; id < frames && !to->status; id++) {
        lt_frame f = lt_automaton_frame(from, id);
        if (marks[id] != needed)
            continue;
        if (f.node == LT_FORK) {
            f.count = marks[f.count];
        } else if (node_of(from, f)->kind == LT_NODE_MEMBERS) {
            const int32_t *progress = lt_numbered_list(&from->progress, f.count / 2, &length);
            f.count = 2 * lt_number_list(&to->progress, progress, length) + f.count % 2;
            require(to, f.count >= 0, LATENS_NO_MEMORY);
        }
        marks[id] = frame_id(
            to, (lt_frame){f.node, f.count, f.parent == LT_NO_FRAME ? LT_NO_FRAME : marks[f.parent]});
    }
    for (size_t i = 0; i < count; i++)
        require(to, LT_VEC_PUSH(&to->members, marks[members[i]]), LATENS_NO_MEMORY);
    return end_state(to);
}

bool lt_automaton_tidy(lt_automaton *automaton, lt_state_id *state) {
    automaton->work = LT_MAX(automaton->work - WORK_PER_TOKEN, 0);
    size_t values =
        automaton->frames.values.count + automaton->states.values.count + automaton->progress.values.count;
    if (automaton->status || (automaton->transitions.count < TIDY_STATES && values < TIDY_VALUES))
        return false;
    lt_automaton old = *automaton;
    start_afresh(automaton, old.grammar);
    *state = copy_state(automaton, &old, *state);
    automaton->work += old.work;
    lt_automaton_free(&old);
    return true;
}
