/* A grammar of bytes, as a network of nodes. The files of this folder:
 *
 *     reply.c         a whole reply: reasoning, then content or tool calls
 *     schema*.c       JSON Schema, with strings.c, pattern.c and numbers.c for its leaves
 *     grammar.c       the nodes
 *     automaton.c     the states of a reader of them, and likeness.c how far two of those agree
 *     matcher.c       follows a reply through those, and says which tokens of token_index.c may come next
 *
 * A grammar is built from back to front: each function takes the node that comes `next` and returns the first
 * of its own. A *rule* is a piece that ends in LT_RETURN. After a failure every function returns LT_DEAD, so
 * one check of `failure` at the end is enough. */
#ifndef LT_TEXT_GRAMMAR_GRAMMAR_H
#define LT_TEXT_GRAMMAR_GRAMMAR_H

#include "base/containers.h"
#include "base/util.h"

typedef int32_t lt_node_id;

enum { LT_DEAD, LT_RETURN };

enum {
    LT_UNBOUNDED = INT32_MAX,
    LT_SPECIAL_BYTE = 0xff /* UTF-8 has no use for it. It comes before the text of each special token. */
};

typedef enum lt_node_kind {
    LT_NODE_DEAD,   /* matches nothing */
    LT_NODE_RETURN, /* ends a rule, or the reply */
    LT_NODE_BYTE,   /* one from `low` to `high`, then `next` */
    LT_NODE_EITHER, /* `next` or `other` */
    LT_NODE_REPEAT  /* the rule `other`, from `low` to `high` times, then `next` */
} lt_node_kind;

/* What a byte node promises of plain text (token_index.h), which spares the matcher most of a vocabulary. */
typedef enum lt_freedom {
    LT_NOT_FREE,
    LT_FREE_CHARACTER, /* it begins a repeated rule that takes any plain character */
    LT_FREE_TEXT       /* any amount may come here */
} lt_freedom;

typedef struct lt_grammar_node {
    uint8_t kind, freedom;
    bool is_character; /* a repeat that takes exactly one */
    int32_t low, high;
    lt_node_id next, other;
} lt_grammar_node;

typedef struct lt_grammar {
    LT_VEC(lt_grammar_node) nodes;
    lt_node_id start;
    latens_error failure;          /* the first; its status is LATENS_OK until then */
    lt_node_id free_characters[2]; /* the rules of strings.c, by spelling, once they exist */
} lt_grammar;

/* Records the first failure, and is LT_DEAD. */
#define LT_GRAMMAR_FAIL(grammar, code, ...) \
    ((grammar)->failure.status ? (void)0 : lt_error_set(&(grammar)->failure, code, "", __VA_ARGS__), LT_DEAD)
#define LT_GRAMMAR_FAIL_MEMORY(grammar) LT_GRAMMAR_FAIL(grammar, LATENS_NO_MEMORY, "out of memory")

void lt_grammar_init(lt_grammar *grammar);

lt_node_id lt_bytes(lt_grammar *grammar, int low, int high, lt_node_id next);
lt_node_id lt_byte_of(lt_grammar *grammar, const char *choices, lt_node_id next);
lt_node_id lt_text(lt_grammar *grammar, const char *text, size_t length, lt_node_id next);
lt_node_id lt_word(lt_grammar *grammar, const char *word, lt_node_id next);
lt_node_id lt_either(lt_grammar *grammar, lt_node_id one, lt_node_id other);

/* No rule may reach a repeat of itself without a byte in between. */
lt_node_id lt_repeat(lt_grammar *grammar, lt_node_id rule, int32_t least, int32_t most, lt_node_id next);
lt_node_id lt_once(lt_grammar *grammar, lt_node_id rule, lt_node_id next);

/* lt_once, for a rule that takes one character. */
lt_node_id lt_once_character(lt_grammar *grammar, lt_node_id rule, lt_node_id next);

/* A node that can be referred to before it is defined, as loops and recursion need. */
lt_node_id lt_declare(lt_grammar *grammar);
lt_node_id lt_define(lt_grammar *grammar, lt_node_id declared, lt_node_id definition);

/* Gives this freedom to the byte nodes that `choice` is a choice of. */
void lt_mark_free(lt_grammar *grammar, lt_node_id choice, lt_freedom freedom);

/* Makes dead every node from which no end can be reached, so that a reply is never led into a corner. */
void lt_grammar_prune(lt_grammar *grammar);

#endif
