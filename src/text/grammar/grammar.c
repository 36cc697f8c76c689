#include "text/grammar/grammar.h"

#include <stdlib.h>

enum { MAX_NODES = 1 << 20, MAX_PRUNINGS = 16 };

static lt_node_id add(lt_grammar *grammar, lt_grammar_node node) {
    if (grammar->failure.status)
        return LT_DEAD;
    if (grammar->nodes.count == MAX_NODES)
        return LT_GRAMMAR_FAIL(grammar, LATENS_INVALID,
                               "the schema is too large; shorten its enums, patterns or lists of properties");
    return LT_VEC_PUSH(&grammar->nodes, node) ? (lt_node_id)grammar->nodes.count - 1
                                              : LT_GRAMMAR_FAIL_MEMORY(grammar);
}

void lt_grammar_init(lt_grammar *grammar) {
    *grammar = (lt_grammar){0};
    add(grammar, (lt_grammar_node){LT_NODE_DEAD});
    add(grammar, (lt_grammar_node){LT_NODE_RETURN});
    add(grammar, (lt_grammar_node){LT_NODE_FORK});
}

lt_node_id lt_add_node(lt_grammar *grammar, lt_grammar_node node) {
    return node.next == LT_DEAD ? LT_DEAD : add(grammar, node);
}

lt_node_id lt_bytes(lt_grammar *grammar, int low, int high, lt_node_id next) {
    if (low > high || next == LT_DEAD)
        return LT_DEAD;
    return add(grammar, (lt_grammar_node){LT_NODE_BYTE, .low = low, .high = high, .next = next});
}

lt_node_id lt_byte_of(lt_grammar *grammar, const char *choices, lt_node_id next) {
    lt_node_id any = LT_DEAD;
    for (; *choices; choices++)
        any = lt_either(grammar, lt_text(grammar, choices, 1, next), any);
    return any;
}

lt_node_id lt_text(lt_grammar *grammar, const char *text, size_t length, lt_node_id next) {
    while (length-- && next != LT_DEAD)
        next = lt_bytes(grammar, (uint8_t)text[length], (uint8_t)text[length], next);
    return next;
}

lt_node_id lt_word(lt_grammar *grammar, const char *word, lt_node_id next) {
    return lt_text(grammar, word, strlen(word), next);
}

lt_node_id lt_either(lt_grammar *grammar, lt_node_id one, lt_node_id other) {
    if (one == LT_DEAD || other == LT_DEAD)
        return one == LT_DEAD ? other : one;
    return add(grammar, (lt_grammar_node){LT_NODE_EITHER, .next = one, .other = other});
}

lt_node_id lt_repeat(lt_grammar *grammar, lt_node_id rule, int32_t least, int32_t most, lt_node_id next) {
    if (least > most || next == LT_DEAD)
        return LT_DEAD;
    return add(grammar,
               (lt_grammar_node){LT_NODE_REPEAT, .low = least, .high = most, .next = next, .other = rule});
}

lt_node_id lt_call(lt_grammar *grammar, lt_node_id rule, lt_node_id next) {
    if (rule == LT_DEAD)
        return LT_DEAD;
    return lt_add_node(grammar, (lt_grammar_node){LT_NODE_CALL, .next = next, .other = rule});
}

int32_t lt_shared_rule(lt_grammar *grammar, const int32_t *key, size_t length) {
    int32_t number = lt_number_list(&grammar->rule_keys, key, length);
    if (number < 0 ||
        ((size_t)number == grammar->shared_rules.count && !LT_VEC_PUSH(&grammar->shared_rules, LT_UNBUILT)))
        (void)LT_GRAMMAR_FAIL_MEMORY(grammar);
    return grammar->failure.status ? -1 : number;
}

lt_node_id lt_mark(lt_grammar *grammar, lt_node_id node, lt_node_mark mark) {
    if (node != LT_DEAD) {
        grammar->nodes.items[node].mark = (uint8_t)mark;
        grammar->has_distinct |= mark == LT_OPENS_DISTINCT;
    }
    return node;
}

lt_node_id lt_declare(lt_grammar *grammar) {
    return add(grammar, (lt_grammar_node){LT_NODE_EITHER});
}

lt_node_id lt_define(lt_grammar *grammar, lt_node_id declared, lt_node_id definition) {
    if (grammar->failure.status)
        return LT_DEAD;
    grammar->nodes.items[declared].next = definition;
    return declared;
}

void lt_mark_free(lt_grammar *grammar, lt_node_id choice, lt_freedom freedom) {
    if (grammar->failure.status)
        return;
    lt_grammar_node *node = &grammar->nodes.items[choice];
    if (node->kind == LT_NODE_BYTE)
        node->freedom = (uint8_t)freedom;
    if (node->kind == LT_NODE_EITHER) {
        lt_mark_free(grammar, node->next, freedom);
        lt_mark_free(grammar, node->other, freedom);
    }
}

/* Pruning marks live nodes backwards from LT_RETURN. Edge 2n is node n's `next`, and 2n + 1 its `other`. */
typedef struct life {
    int32_t first_edge;   /* the first edge that leads to this node; 0 for none */
    int32_t next_edge[2]; /* for each of this node's edges, the next edge with the same target */
    lt_node_id next_to_visit;
    bool alive;
} life;

static bool can_end(const lt_grammar_node *node, const life *lives) {
    bool next = lives[node->next].alive, other = lives[node->other].alive;
    if (node->kind == LT_NODE_EITHER)
        return next || other;
    bool optional = (node->kind == LT_NODE_REPEAT || node->kind == LT_NODE_MEMBER) && !node->low;
    return next && (other || optional || node->kind == LT_NODE_BYTE || node->kind == LT_NODE_MEMBERS);
}

static void spread_life(const lt_grammar_node *nodes, life *lives) {
    lives[LT_RETURN].alive = true;
    for (lt_node_id at = LT_RETURN, last = at; at; at = lives[at].next_to_visit) {
        for (int32_t edge = lives[at].first_edge; edge; edge = lives[edge / 2].next_edge[edge % 2]) {
            if (lives[edge / 2].alive || !can_end(&nodes[edge / 2], lives))
                continue;
            last = lives[last].next_to_visit = edge / 2;
            lives[last].alive = true;
        }
    }
}

/* Whether enough of the members are alive, and few enough are required. */
static bool can_count(const lt_grammar_node *nodes, const lt_grammar_node *members) {
    int64_t least = 0, most = 0;
    for (const lt_grammar_node *link = &nodes[members->next]; link->kind == LT_NODE_MEMBER;
         link = &nodes[link->next]) {
        least += link->low;
        most += nodes[link->other].kind == LT_NODE_DEAD ? 0 : link->high;
    }
    return LT_MAX(least, members->low) <= LT_MIN(most, members->high);
}

/* Removes dead nodes. Returns true if a members node died of its counts, so another pass is needed. */
static bool prune(lt_grammar_node *nodes, int32_t count, life *lives) {
    memset(lives, 0, (size_t)count * sizeof *lives);
    for (int32_t edge = 2 * (LT_FORK + 1); edge < 2 * count; edge++) {
        life *target = &lives[edge % 2 ? nodes[edge / 2].other : nodes[edge / 2].next];
        lives[edge / 2].next_edge[edge % 2] = target->first_edge;
        target->first_edge = edge;
    }
    spread_life(nodes, lives);
    for (lt_node_id id = LT_FORK + 1; id < count; id++)
        if (!lives[id].alive)
            nodes[id] = (lt_grammar_node){LT_NODE_DEAD};
    bool again = false;
    for (lt_node_id id = 0; id < count; id++) {
        if (nodes[id].kind != LT_NODE_MEMBERS || can_count(nodes, &nodes[id]))
            continue;
        nodes[id] = (lt_grammar_node){LT_NODE_DEAD};
        again = true;
    }
    return again;
}

/* Sets `byte_choices`. A choice's parts have lower numbers than it, unless it came from lt_declare. */
static void find_byte_choices(lt_grammar_node *nodes, size_t count) {
    for (lt_grammar_node *node = nodes; node < nodes + count; node++) {
        const lt_grammar_node *a = &nodes[node->next], *b = &nodes[node->other];
        if (node->kind == LT_NODE_BYTE)
            node->byte_choices = 1;
        if (node->kind != LT_NODE_EITHER || !a->byte_choices || !b->byte_choices || a->mark || b->mark ||
            a->freedom != b->freedom || a->byte_choices + b->byte_choices > UINT8_MAX)
            continue;
        node->byte_choices = (uint8_t)(a->byte_choices + b->byte_choices);
        node->freedom = a->freedom;
    }
}

void lt_grammar_finish(lt_grammar *grammar) {
    lt_numbering_free(&grammar->rule_keys);
    free(grammar->shared_rules.items);
    grammar->shared_rules = (lt_id_list){0};
    if (grammar->failure.status)
        return;
    life *lives = malloc(grammar->nodes.count * sizeof *lives);
    int rounds = 0;
    while (lives && rounds < MAX_PRUNINGS &&
           prune(grammar->nodes.items, (int32_t)grammar->nodes.count, lives))
        rounds++;
    if (!lives)
        (void)LT_GRAMMAR_FAIL_MEMORY(grammar);
    if (rounds == MAX_PRUNINGS)
        (void)LT_GRAMMAR_FAIL(grammar, LATENS_INVALID, "too many nested objects cannot have 'minProperties'");
    free(lives);
    find_byte_choices(grammar->nodes.items, grammar->nodes.count);
}
