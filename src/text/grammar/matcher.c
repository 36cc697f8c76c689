#include "text/grammar/matcher.h"

#include "text/grammar/automaton.h"
#include "text/tokenizer.h"

#include <stdlib.h>

enum {
    KEPT_MASKS = 16,
    COSTLY_NODES = 2048, /* a mask that took fewer nodes of the tries is not worth keeping */
    MIN_LIKENESS = 4     /* bytes; with less, nearly all tokens would have to be tried again */
};

typedef struct kept_mask {
    lt_state_id state;
    uint32_t *mask;
} kept_mask;

struct lt_matcher {
    latens_constraint *constraint;
    const lt_token_index *index;
    lt_automaton automaton;
    lt_state_id state;
    kept_mask kept[KEPT_MASKS]; /* the most recently used first */
};

latens_status lt_matcher_create(const latens_constraint *constraint, const lt_token_index *index,
                                lt_matcher **matcher, latens_error *error) {
    lt_matcher *made = malloc(sizeof *made);
    if (!made)
        return LT_FAIL_MEMORY(error);
    *made = (lt_matcher){(latens_constraint *)constraint, index};
    atomic_fetch_add(&made->constraint->holders, 1);
    made->state = lt_automaton_init(&made->automaton, &constraint->grammar);
    *matcher = made;
    return LATENS_OK;
}

void lt_matcher_destroy(lt_matcher *matcher) {
    if (!matcher)
        return;
    for (int i = 0; i < KEPT_MASKS; i++)
        free(matcher->kept[i].mask);
    lt_automaton_free(&matcher->automaton);
    latens_constraint_destroy(matcher->constraint);
    free(matcher);
}

size_t lt_matcher_mask_words(const lt_matcher *matcher) {
    return matcher->index->words;
}

/* Making a mask from nothing. Both functions return how many nodes they looked at. */

static size_t allow_from_trie(lt_automaton *automaton, const lt_trie *trie, lt_state_id state,
                              uint32_t *mask) {
    lt_state_id path[LT_MAX_TOKEN_BYTES + 1];
    size_t visited = 0;
    path[0] = state;
    for (size_t i = 0; state != LT_NO_STATE && i < trie->count; visited++) {
        const lt_trie_node *node = &trie->items[i];
        lt_state_id next = path[node->depth + 1] =
            lt_automaton_next(automaton, path[node->depth], node->byte);
        if (next == LT_NO_STATE) {
            i = (size_t)node->end;
            continue;
        }
        uint32_t ends_token = node->token >= 0, token = (uint32_t)node->token * ends_token;
        mask[token / 32] |= ends_token << token % 32; /* a branch here could not be predicted */
        i++;
    }
    return visited;
}

static size_t compute_mask(lt_matcher *matcher, lt_state_id state, uint32_t *mask) {
    const lt_token_index *index = matcher->index;
    lt_automaton *automaton = &matcher->automaton;
    int32_t room;
    lt_state_id rest = lt_automaton_without_free(automaton, state, &room);
    memcpy(mask, index->plain_up_to + (size_t)LT_MIN(room, LT_MAX_PLAIN_CHARACTERS) * index->words,
           index->words * sizeof *mask);
    for (size_t i = 0, words = lt_automaton_may_end(automaton, state) ? index->words : 0; i < words; i++)
        mask[i] |= index->ends[i];
    size_t visited = allow_from_trie(automaton, &index->others, state, mask);
    return visited +
           (room < LT_MAX_PLAIN_CHARACTERS ? allow_from_trie(automaton, &index->plain, rest, mask) : 0);
}

/* Making a mask from that of a similar state. */

/* By a token's first byte: the length up to which the other state's mask is right. */
typedef struct settled {
    uint8_t bytes[256];
} settled;

static void correct_from_trie(lt_automaton *automaton, const lt_trie *trie, lt_state_id state,
                              const settled *known, uint32_t *mask) {
    lt_state_id path[LT_MAX_TOKEN_BYTES + 1];
    uint8_t right = 0;
    path[0] = state;
    for (size_t i = 0; i < trie->count;) {
        const lt_trie_node *node = &trie->items[i];
        right = node->depth ? right : known->bytes[node->byte];
        if (node->longest <= right) {
            i = (size_t)node->end;
            continue;
        }
        lt_state_id next = path[node->depth + 1] =
            lt_automaton_next(automaton, path[node->depth], node->byte);
        uint32_t ends_token = node->token >= 0, token = (uint32_t)node->token * ends_token;
        mask[token / 32] &= ~(ends_token << token % 32);
        mask[token / 32] |= (next != LT_NO_STATE ? ends_token : 0) << token % 32;
        i++;
    }
}

static int32_t horizon_of(const lt_matcher *matcher) {
    return LT_MIN(matcher->index->longest, UINT8_MAX - 1);
}

/* The kept mask of the state that is most like this one, or NULL. */
static const kept_mask *find_alike(const lt_matcher *matcher, lt_state_id state, settled *known) {
    const kept_mask *best = NULL;
    int32_t best_likeness = MIN_LIKENESS - 1, horizon = horizon_of(matcher);
    for (int i = 0; i < KEPT_MASKS && matcher->kept[i].state && best_likeness < horizon; i++) {
        int32_t likeness = lt_automaton_likeness(&matcher->automaton, matcher->kept[i].state, state, horizon);
        best = likeness > best_likeness ? &matcher->kept[i] : best;
        best_likeness = LT_MAX(likeness, best_likeness);
    }
    memset(known->bytes, best_likeness, sizeof known->bytes);
    return best;
}

/* The start of a string differs from its middle only in what may come first. True if the latest kept state is
 * alike after most of the bytes with which this one goes on. */
static bool is_alike_after_a_byte(lt_matcher *matcher, lt_state_id state, settled *known) {
    lt_automaton *automaton = &matcher->automaton;
    lt_state_id other = matcher->kept[0].state, compared[2] = {LT_NO_STATE, LT_NO_STATE};
    int32_t horizon = horizon_of(matcher) - 1, likeness = horizon, balance = 0;
    for (int byte = 0; byte <= UINT8_MAX; byte++) {
        lt_state_id next[2] = {lt_automaton_next(automaton, other, (uint8_t)byte),
                               lt_automaton_next(automaton, state, (uint8_t)byte)};
        if (memcmp(next, compared, sizeof next) != 0)
            likeness = lt_automaton_likeness(automaton, next[0], next[1], horizon);
        memcpy(compared, next, sizeof next);
        known->bytes[byte] = (uint8_t)(likeness + 1);
        if (next[0] || next[1])
            balance += likeness + 1 >= MIN_LIKENESS ? 1 : -1;
    }
    return balance > 0;
}

/* True if the mask is worth keeping. */
static bool make_mask(lt_matcher *matcher, lt_state_id state, uint32_t *mask) {
    const lt_token_index *index = matcher->index;
    lt_automaton *automaton = &matcher->automaton;
    settled known;
    bool in_pattern = lt_automaton_is_in_pattern(automaton, state);
    const kept_mask *base = in_pattern ? find_alike(matcher, state, &known) : NULL;
    bool is_new_kind = !base;
    if (!base && in_pattern && lt_automaton_is_in_pattern(automaton, matcher->kept[0].state) &&
        is_alike_after_a_byte(matcher, state, &known))
        base = matcher->kept;
    if (!base)
        return compute_mask(matcher, state, mask) >= COSTLY_NODES;
    memcpy(mask, base->mask, index->words * sizeof *mask);
    correct_from_trie(automaton, &index->plain, state, &known, mask);
    correct_from_trie(automaton, &index->others, state, &known, mask);
    return is_new_kind;
}

static void write_mask(lt_matcher *matcher, lt_state_id state, uint32_t *mask) {
    size_t bytes = matcher->index->words * sizeof *mask, at = 0;
    state = lt_automaton_alike(&matcher->automaton, state, matcher->index->longest);
    if (state == LT_NO_STATE)
        return;
    while (at < KEPT_MASKS - 1 && matcher->kept[at].state != state)
        at++;
    kept_mask kept = matcher->kept[at];
    if (kept.state == state) {
        memcpy(mask, kept.mask, bytes);
    } else {
        if (!make_mask(matcher, state, mask))
            return;
        kept = (kept_mask){state, kept.mask ? kept.mask : malloc(bytes)};
        if (!kept.mask)
            return;
        memcpy(kept.mask, mask, bytes);
    }
    memmove(matcher->kept + 1, matcher->kept, at * sizeof kept);
    matcher->kept[0] = kept;
}

static lt_state_id state_after(lt_matcher *matcher, lt_state_id state, int32_t token) {
    const latens_tokenizer *tokenizer = matcher->index->tokenizer;
    if (lt_has_bit(matcher->index->ends, token))
        return lt_automaton_may_end(&matcher->automaton, state) ? state : LT_NO_STATE;
    size_t length;
    const char *piece = latens_tokenizer_piece(tokenizer, token, &length);
    if (!length || memchr(piece, LT_SPECIAL_BYTE, length))
        return LT_NO_STATE;
    if (lt_tokenizer_is_special(tokenizer, token))
        state = lt_automaton_next(&matcher->automaton, state, LT_SPECIAL_BYTE);
    for (size_t i = 0; i < length; i++)
        state = lt_automaton_next(&matcher->automaton, state, (uint8_t)piece[i]);
    return state;
}

static bool can_go_on(const lt_matcher *matcher, lt_state_id state) {
    return state != LT_NO_STATE && matcher->automaton.status == LATENS_OK;
}

int lt_matcher_masks(lt_matcher *matcher, const int32_t *guesses, int guess_count, uint32_t *masks) {
    int count = 0;
    for (lt_state_id state = matcher->state; can_go_on(matcher, state); count++) {
        write_mask(matcher, state, masks + (size_t)count * matcher->index->words);
        if (matcher->automaton.status)
            break;
        state = count < guess_count ? state_after(matcher, state, guesses[count]) : LT_NO_STATE;
    }
    return count;
}

latens_status lt_matcher_take(lt_matcher *matcher, int32_t token, latens_error *error) {
    if (can_go_on(matcher, matcher->state))
        matcher->state = state_after(matcher, matcher->state, token);
    if (lt_automaton_tidy(&matcher->automaton, &matcher->state))
        for (int i = 0; i < KEPT_MASKS; i++)
            matcher->kept[i].state = LT_NO_STATE;
    if (matcher->automaton.status == LATENS_NO_MEMORY)
        return LT_FAIL_MEMORY(error);
    if (matcher->automaton.status)
        return LT_FAIL(
            error, LATENS_INVALID,
            "the schema can be read in too many ways at once; make its alternatives differ earlier");
    if (matcher->state == LT_NO_STATE)
        return LT_FAIL(error, LATENS_INVALID,
                       "the model has no token with which to go on as the schema demands");
    return LATENS_OK;
}
