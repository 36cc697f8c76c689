/* A grammar of bytes, as a network of nodes. The files of this folder:
 *
 *     reply.c       a whole reply: reasoning, then content or tool calls
 *     schema.c      JSON Schema, with objects.c and negation.c; strings.c, patterns.c and numbers.c for
 * leaves grammar.c     the nodes automaton.c   the states of a reader of them, and equivalence.c how far two
 * of those agree matcher.c     follows a reply through those, and says which tokens of token_index.c may come
 * next distinct.c    bars repeated items and keys, which no grammar can
 *
 * A grammar is built from back to front: each function takes the node that comes `next` and returns the first
 * of its own. A *rule* is a piece that ends in LT_RETURN. After a failure every function returns LT_DEAD, so
 * one check of `failure` at the end is enough. */
#ifndef LT_TEXT_GRAMMAR_GRAMMAR_H
#define LT_TEXT_GRAMMAR_GRAMMAR_H

#include "base/util.h"
#include "text/schema/regex.h"
#include "text/tool_calls/marker_tokens.h"

typedef int32_t lt_node_id;

enum { LT_DEAD, LT_RETURN, LT_FORK }; /* the first three nodes, which are the only ones of their kinds */

/* Stands before the text of each special token. A marker token has it both there, so that no other token can
 * begin one that is demanded, and as its mark, by which a search of free text tells it from a quotation. */
enum { LT_SPECIAL_BYTE = (uint8_t)LT_MARK };

typedef enum lt_node_kind {
    LT_NODE_DEAD,   /* matches nothing */
    LT_NODE_RETURN, /* ends a rule, or the reply */
    LT_NODE_FORK,   /* only in the automaton's frames */
    LT_NODE_BYTE,   /* a byte from `low` to `high`, then `next` */
    LT_NODE_EITHER, /* `next` or `other` */
    LT_NODE_CALL,   /* the rule `other`, then `next` */
    LT_NODE_REPEAT, /* the rule `other`, from `low` to `high` times, then `next` */

    /* A call of a rule that takes one character. Directly inside a limit, `low` is the fewest characters from
     * here to the rule's end, and `high` is at least the `low` of each later one. Otherwise both are 0. */
    LT_NODE_CHARACTER,
    LT_NODE_LIMIT, /* a call of a rule that may take at most `high` characters */

    /* From `low` to `high` members with the rule `other` between them. `next` starts a chain of
     * LT_NODE_MEMBER, which ends at what follows them. */
    LT_NODE_MEMBERS,
    LT_NODE_MEMBER /* the rule `other`, at least `low` (0 or 1) and at most `high` (1 or unbounded) times */
} lt_node_kind;

typedef enum lt_node_mark {
    LT_UNMARKED,
    LT_INDENT,         /* a byte of indentation, which the matcher limits */
    LT_OPENS_DISTINCT, /* the bracket of an array whose items, or an object whose keys, must differ */
    LT_ANY_ORDER       /* members that need not come in the order of their chain */
} lt_node_mark;

/* What a byte node promises of plain text (token_index.h), which spares the matcher most of a vocabulary. */
typedef enum lt_freedom {
    LT_NOT_FREE,
    LT_FREE_CHARACTER, /* the node begins a repeated rule that takes any plain character */
    LT_FREE_TEXT       /* any amount of plain text may come here */
} lt_freedom;

typedef struct lt_grammar_node {
    uint8_t kind, freedom, mark;
    /* In a finished grammar: how many byte nodes this node is a small choice among, counting a byte node as
     * one. The automaton waits at such a choice as a whole, so a class of characters costs one frame. */
    uint8_t byte_choices;
    int32_t low, high;
    lt_node_id next, other;
} lt_grammar_node;

typedef struct lt_grammar {
    LT_VEC(lt_grammar_node) nodes;
    lt_node_id start;
    latens_error failure;   /* the first failure; its status is LATENS_OK until then */
    bool has_distinct;      /* a node is marked LT_OPENS_DISTINCT */
    lt_numbering rule_keys; /* keys of lt_shared_rule, kept until the grammar is finished */
    lt_id_list shared_rules;
    latens_marker_tokens marker_tokens; /* those that markup demands; set before any is built */
} lt_grammar;

/* Records the first failure, and evaluates to LT_DEAD. */
#define LT_GRAMMAR_FAIL(grammar, code, ...) \
    ((grammar)->failure.status ? (void)0 : lt_error_set(&(grammar)->failure, code, "", __VA_ARGS__), LT_DEAD)
#define LT_GRAMMAR_FAIL_MEMORY(grammar) LT_GRAMMAR_FAIL(grammar, LATENS_NO_MEMORY, "out of memory")

void lt_grammar_init(lt_grammar *grammar);

lt_node_id lt_add_node(lt_grammar *grammar, lt_grammar_node node); /* returns LT_DEAD if `next` is dead */
lt_node_id lt_bytes(lt_grammar *grammar, int low, int high, lt_node_id next);
lt_node_id lt_byte_of(lt_grammar *grammar, const char *choices, lt_node_id next);
lt_node_id lt_text(lt_grammar *grammar, const char *text, size_t length, lt_node_id next);
lt_node_id lt_word(lt_grammar *grammar, const char *word, lt_node_id next);
lt_node_id lt_either(lt_grammar *grammar, lt_node_id one, lt_node_id other);

/* No rule may reach a repeat of itself without a byte in between. */
lt_node_id lt_repeat(lt_grammar *grammar, lt_node_id rule, int32_t least, int32_t most, lt_node_id next);
lt_node_id lt_call(lt_grammar *grammar, lt_node_id rule, lt_node_id next);

/* Rules that are asked for often are built once. Returns the number of the rule that `key` describes, whose
 * place in `shared_rules` is LT_UNBUILT at first; or -1 after a failure. A key starts with its kind. */
enum { LT_UNBUILT = -1 };
enum { LT_KEY_FREE_CHARACTER, LT_KEY_CHARACTERS, LT_KEY_STRING, LT_KEY_NUMBER, LT_KEY_MARKUP, LT_KEY_VALUE };
int32_t lt_shared_rule(lt_grammar *grammar, const int32_t *key, size_t length);

/* A node that can be referred to before it is defined, as loops and recursion need. */
lt_node_id lt_declare(lt_grammar *grammar);
lt_node_id lt_define(lt_grammar *grammar, lt_node_id declared, lt_node_id definition);

/* Marks the node, and returns it. */
lt_node_id lt_mark(lt_grammar *grammar, lt_node_id node, lt_node_mark mark);

/* Gives this freedom to the byte nodes that `choice` is a choice of. */
void lt_mark_free(lt_grammar *grammar, lt_node_id choice, lt_freedom freedom);

/* Kills every node from which no end can be reached, so that a reply can always be completed. */
void lt_grammar_finish(lt_grammar *grammar);

#endif
