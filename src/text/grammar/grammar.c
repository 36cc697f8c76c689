#include "text/grammar/grammar.h"

#include <stdlib.h>

enum { MAX_NODES = 1 << 19 };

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

lt_node_id lt_once(lt_grammar *grammar, lt_node_id rule, lt_node_id next) {
    return lt_repeat(grammar, rule, 1, 1, next);
}

lt_node_id lt_once_character(lt_grammar *grammar, lt_node_id rule, lt_node_id next) {
    lt_node_id node = lt_once(grammar, rule, next);
    if (node != LT_DEAD)
        grammar->nodes.items[node].is_character = true;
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

/* Pruning spreads life backwards from LT_RETURN. Edge 2n is node n's `next`, and 2n + 1 its `other`. */
typedef struct life {
    int32_t first_edge;   /* of those that lead here; 0 for none */
    int32_t next_edge[2]; /* after each of its own, in the list of their target */
    lt_node_id next_to_visit;
    bool alive;
} life;

static bool can_end(const lt_grammar_node *node, const life *lives) {
    bool next = lives[node->next].alive, other = lives[node->other].alive;
    return node->kind == LT_NODE_EITHER ? next || other
                                        : next && (node->kind == LT_NODE_BYTE || other || !node->low);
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

void lt_grammar_prune(lt_grammar *grammar) {
    if (grammar->failure.status)
        return;
    lt_grammar_node *nodes = grammar->nodes.items;
    int32_t count = (int32_t)grammar->nodes.count;
    life *lives = calloc((size_t)count, sizeof *lives);
    if (!lives) {
        (void)LT_GRAMMAR_FAIL_MEMORY(grammar);
        return;
    }
    for (int32_t edge = 2 * (LT_RETURN + 1); edge < 2 * count; edge++) {
        life *target = &lives[edge % 2 ? nodes[edge / 2].other : nodes[edge / 2].next];
        lives[edge / 2].next_edge[edge % 2] = target->first_edge;
        target->first_edge = edge;
    }
    spread_life(nodes, lives);
    for (lt_node_id id = 0; id < count; id++)
        if (!lives[id].alive)
            nodes[id].kind = LT_NODE_DEAD;
    free(lives);
}
