/* The deterministic automaton of a grammar, of which only the states that are asked for are ever made.
 *
 * A *frame* is a node, a count of how far it has got, and the frame to return to. A *state* is the set of
 * frames that wait for a byte or for the end. Both are numbered as they appear, and equal ones share a
 * number.
 *
 * Readings that call a rule at the same byte share its frames, as in a graph-structured stack. They return to
 * a frame of LT_FORK, whose `count` and `parent` are both frames. */
#ifndef LT_TEXT_GRAMMAR_AUTOMATON_H
#define LT_TEXT_GRAMMAR_AUTOMATON_H

#include "text/grammar/grammar.h"

typedef uint16_t lt_state_id;

enum { LT_NO_STATE = 0, LT_STATE_UNKNOWN = UINT16_MAX };

enum { LT_NO_FRAME = -1 };

typedef struct lt_frame {
    lt_node_id node;
    int32_t count, parent;
} lt_frame;

typedef struct lt_transitions {
    lt_state_id by_byte[256];
} lt_transitions;

typedef struct lt_automaton {
    const lt_grammar *grammar;
    lt_numbering frames, states;
    lt_numbering progress;              /* progress lists of LT_NODE_MEMBERS */
    LT_VEC(lt_transitions) transitions; /* by state */
    lt_id_list visits;                  /* by frame: the last `search` that reached it */
    lt_id_list pending, members;        /* frames of the state being made */
    /* Calls of the state being made: the rule in the high half, the return frame in the low. */
    LT_VEC(int64_t) calls;
    lt_id_list scratch;
    int32_t search;
    int64_t work; /* work done beyond what the tokens have earned */
    /* LATENS_INVALID if the states or the work exceed their limits. From then on no new state is made. */
    latens_status status;
} lt_automaton;

/* Returns the first state. */
lt_state_id lt_automaton_init(lt_automaton *automaton, const lt_grammar *grammar);
void lt_automaton_free(lt_automaton *automaton);

lt_state_id lt_automaton_learn(lt_automaton *automaton, lt_state_id state, uint8_t byte);

static inline lt_state_id lt_automaton_next(lt_automaton *automaton, lt_state_id state, uint8_t byte) {
    lt_state_id next = automaton->transitions.items[state].by_byte[byte];
    return next == LT_STATE_UNKNOWN ? lt_automaton_learn(automaton, state, byte) : next;
}

static inline lt_frame lt_automaton_frame(const lt_automaton *automaton, int32_t id) {
    const int32_t *fields = automaton->frames.values.items + 3 * (size_t)id;
    return (lt_frame){fields[0], fields[1], fields[2]};
}

/* The numbers of a state's frames, valid until the next state is made. */
const int32_t *lt_automaton_members(const lt_automaton *automaton, lt_state_id state, size_t *count);

bool lt_automaton_may_end(const lt_automaton *automaton, lt_state_id state);

/* Whether the state waits for a character of a pattern, and the reply may not end there. */
bool lt_automaton_is_in_pattern(const lt_automaton *automaton, lt_state_id state);

/* A state that allows the same texts of up to `bytes`. Inside a string that is far from its limits, it is the
 * same one at every length. */
lt_state_id lt_automaton_alike(lt_automaton *automaton, lt_state_id state, int32_t bytes);

/* Up to how many bytes, and at most `most`, the two states are known to allow the same texts. It may be -1.
 */
int32_t lt_automaton_equivalence(const lt_automaton *automaton, lt_state_id one, lt_state_id other,
                                 int32_t most);

/* Whether a byte node with this mark is waiting for `byte`. */
bool lt_automaton_awaits(const lt_automaton *automaton, lt_state_id state, lt_node_mark mark, uint8_t byte);

/* The state without the nodes that have this mark. */
lt_state_id lt_automaton_without(lt_automaton *automaton, lt_state_id state, lt_node_mark mark);

/* Splits a state into free text, of which up to *room plain characters may follow, and the returned rest. */
lt_state_id lt_automaton_without_free(lt_automaton *automaton, lt_state_id state, int32_t *room);

/* Call after each token, to earn more work. If the automaton has grown large, drops all states but *state,
 * renumbers that, and returns true. */
bool lt_automaton_tidy(lt_automaton *automaton, lt_state_id *state);

#endif
