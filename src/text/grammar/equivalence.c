/* How far two states allow the same texts. A pattern that counts has a new state after every character, but
 * its nodes repeat themselves, so walking the two through the grammar side by side finds no difference until
 * one of them nears a limit. Equal structure is enough for equal texts, and a miss only costs time. */
#include "text/grammar/automaton.h"

#include <stdlib.h>

enum { MAX_FRAMES = 256, MAX_PAIRS = 256, MAX_COMPARISONS = 1 << 13, SEEN_BITS = 10 };

typedef struct node_pair {
    lt_node_id one, other;
} node_pair;

typedef struct pair_list {
    int count;
    node_pair items[MAX_PAIRS];
} pair_list;

typedef struct comparison {
    const lt_automaton *automaton;
    const lt_grammar_node *nodes;
    int budget;
    int32_t most;                   /* bytes until a limit on characters can tell the states apart */
    node_pair seen[1 << SEEN_BITS]; /* pairs already compared; one that was evicted is compared again */
} comparison;

/* The functions down to compare_states return false at a difference, or when a list is full. */

static bool add_pair(pair_list *list, lt_node_id one, lt_node_id other) {
    if (one == other || list->count == MAX_PAIRS)
        return one == other;
    list->items[list->count++] = (node_pair){one, other};
    return true;
}

static bool have_same_label(const lt_grammar_node *a, const lt_grammar_node *b) {
    bool same_numbers =
        a->kind == LT_NODE_CHARACTER ? !a->low == !b->low : a->low == b->low && a->high == b->high;
    return a->kind == b->kind && a->mark == b->mark && same_numbers &&
           (a->kind == LT_NODE_EITHER || a->other == b->other);
}

/* Compares and removes all pairs in `now`. Pairs that lie behind a byte go to `later`. */
static bool compare_nodes(comparison *c, pair_list *now, pair_list *later) {
    while (now->count) {
        node_pair pair = now->items[--now->count];
        node_pair *seen =
            &c->seen[lt_mix64((uint64_t)pair.one << 32 | (uint32_t)pair.other) >> (64 - SEEN_BITS)];
        const lt_grammar_node *a = &c->nodes[pair.one], *b = &c->nodes[pair.other];
        if ((seen->one == pair.one && seen->other == pair.other) ||
            (a->kind == LT_NODE_DEAD && b->kind == LT_NODE_DEAD))
            continue;
        *seen = pair;
        if (--c->budget < 0 || !have_same_label(a, b) ||
            !add_pair(a->kind == LT_NODE_BYTE || a->kind == LT_NODE_CHARACTER ? later : now, a->next,
                      b->next) ||
            !add_pair(now, a->other, b->other))
            return false;
    }
    return true;
}

/* The characters that may follow this one before its limit bars any. */
static int32_t slack_of(const comparison *c, lt_frame character) {
    lt_frame limit = lt_automaton_frame(c->automaton, character.parent);
    return c->nodes[limit.node].high - limit.count - c->nodes[character.node].high;
}

/* Adds the nodes at which the frames go on, and those of their parents. */
static bool compare_frames(comparison *c, lt_frame one, lt_frame other, pair_list *pairs) {
    for (;;) {
        const lt_grammar_node *a = &c->nodes[one.node], *b = &c->nodes[other.node];
        if ((one.count != other.count && a->kind != LT_NODE_LIMIT) || (a->kind == LT_NODE_EITHER && a != b) ||
            !have_same_label(a, b))
            return false;
        if (a->kind == LT_NODE_CHARACTER && a->low)
            c->most = LT_MIN(c->most, LT_MIN(slack_of(c, one), slack_of(c, other)));
        bool known = pairs->count && pairs->items[pairs->count - 1].one == a->next &&
                     pairs->items[pairs->count - 1].other == b->next;
        if (!known && !add_pair(pairs, a->next, b->next))
            return false;
        if (one.parent == other.parent || one.parent == LT_NO_FRAME || other.parent == LT_NO_FRAME)
            return one.parent == other.parent;
        one = lt_automaton_frame(c->automaton, one.parent);
        other = lt_automaton_frame(c->automaton, other.parent);
    }
}

/* Orders frames. Parents are numbered as they are made, in the same order for states that are alike. */
static int by_place(const void *left, const void *right) {
    const lt_frame *a = left, *b = right;
    return a->node != b->node ? a->node - b->node : a->parent - b->parent;
}

static void sort_frames(const lt_automaton *automaton, const int32_t *ids, size_t count, lt_frame *frames) {
    for (size_t i = 0; i < count; i++)
        frames[i] = lt_automaton_frame(automaton, ids[i]);
    qsort(frames, count, sizeof *frames, by_place);
}

static int64_t sum_of_nodes(const lt_automaton *automaton, const int32_t *ids, size_t count) {
    int64_t sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += lt_automaton_frame(automaton, ids[i]).node;
    return sum;
}

/* Only states that wait at the same nodes are worth comparing. */
static bool compare_states(comparison *c, lt_state_id one, lt_state_id other, pair_list *pairs) {
    size_t count, other_count;
    const int32_t *ids = lt_automaton_members(c->automaton, one, &count),
                  *other_ids = lt_automaton_members(c->automaton, other, &other_count);
    if (count != other_count || count > MAX_FRAMES ||
        sum_of_nodes(c->automaton, ids, count) != sum_of_nodes(c->automaton, other_ids, count))
        return false;
    lt_frame frames[MAX_FRAMES], other_frames[MAX_FRAMES];
    sort_frames(c->automaton, ids, count, frames);
    sort_frames(c->automaton, other_ids, count, other_frames);
    for (size_t i = 0; i < count; i++)
        if (!compare_frames(c, frames[i], other_frames[i], pairs))
            return false;
    return true;
}

int32_t lt_automaton_equivalence(const lt_automaton *automaton, lt_state_id one, lt_state_id other,
                                 int32_t most) {
    if (one == other)
        return most;
    comparison c = {automaton, automaton->grammar->nodes.items, MAX_COMPARISONS, most};
    pair_list lists[2];
    lists[0].count = lists[1].count = 0;
    if (!compare_states(&c, one, other, lists))
        return -1;
    for (int32_t bytes = 0; bytes < c.most && lists[bytes % 2].count; bytes++)
        if (!compare_nodes(&c, &lists[bytes % 2], &lists[1 - bytes % 2]))
            return bytes;
    return LT_MAX(c.most, -1);
}
