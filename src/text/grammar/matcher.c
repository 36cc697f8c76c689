#include "text/grammar/matcher.h"

#include "text/grammar/distinct.h"
#include "text/tokenizer.h"

#include <stdlib.h>

enum {
    KEPT_MASKS = 16,
    MAX_INDENT = 40,     /* without a limit, a model could write white space for ever */
    COSTLY_NODES = 2048, /* trie nodes; a mask that visited fewer is not worth caching */
    MIN_EQUIVALENCE = 4  /* bytes; with less, nearly all tokens would have to be tried again */
};

typedef struct kept_mask {
    lt_state_id state;
    uint32_t *mask;
} kept_mask;

/* A place in the reply. Draft tokens are tried on a copy. */
typedef struct position {
    lt_state_id state;
    int32_t blanks;            /* spaces and tabs at the end of the reply */
    int32_t thoughts, closing; /* tokens of reasoning, and forced tokens of its closing tag */
    lt_distinct_place distinct;
} position;

struct lt_matcher {
    latens_constraint *constraint;
    const lt_token_index *index;
    lt_automaton automaton; /* zeroed until the first mask or token, so that making a matcher is quick */
    lt_distinct distinct;
    lt_encoding think_close;
    position at;
    kept_mask kept[KEPT_MASKS]; /* the most recently used first */
};

latens_status lt_matcher_create(const latens_constraint *constraint, const lt_token_index *index,
                                lt_matcher **matcher, latens_error *error) {
    lt_encoding think_close = {0};
    if (constraint->thinking_budget != LT_UNBOUNDED)
        LT_TRY(lt_tokenizer_encode(index->tokenizer, constraint->think_close, strlen(constraint->think_close),
                                   &(lt_encode_options){0}, &think_close, error));
    *matcher = malloc(sizeof **matcher);
    if (!*matcher) {
        free(think_close.tokens);
        return LT_FAIL_MEMORY(error);
    }
    **matcher = (lt_matcher){
        .constraint = (latens_constraint *)constraint, .index = index, .think_close = think_close};
    atomic_fetch_add(&(*matcher)->constraint->holders, 1);
    return LATENS_OK;
}

void lt_matcher_destroy(lt_matcher *matcher) {
    if (!matcher)
        return;
    for (int i = 0; i < KEPT_MASKS; i++)
        free(matcher->kept[i].mask);
    lt_automaton_free(&matcher->automaton);
    lt_distinct_free(&matcher->distinct);
    free(matcher->think_close.tokens);
    lt_constraint_destroy(matcher->constraint);
    free(matcher);
}

const latens_constraint *lt_matcher_constraint(const lt_matcher *matcher) {
    return matcher->constraint;
}

size_t lt_matcher_mask_words(const lt_matcher *matcher) {
    return matcher->index->words;
}

/* Computing a mask from scratch. Both functions return how many trie nodes they visited. */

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

/* The cached mask of the state that is most like this one, or NULL. */
static const kept_mask *find_alike(const lt_matcher *matcher, lt_state_id state, settled *known) {
    const kept_mask *best = NULL;
    int32_t best_equivalence = MIN_EQUIVALENCE - 1, horizon = horizon_of(matcher);
    for (int i = 0; i < KEPT_MASKS && matcher->kept[i].state && best_equivalence < horizon; i++) {
        int32_t equivalence =
            lt_automaton_equivalence(&matcher->automaton, matcher->kept[i].state, state, horizon);
        best = equivalence > best_equivalence ? &matcher->kept[i] : best;
        best_equivalence = LT_MAX(equivalence, best_equivalence);
    }
    memset(known->bytes, best_equivalence, sizeof known->bytes);
    return best;
}

/* Whether the latest cached state matches this one after most of its possible next bytes, as a string's
 * middle matches its start. */
static bool is_alike_after_a_byte(lt_matcher *matcher, lt_state_id state, settled *known) {
    lt_automaton *automaton = &matcher->automaton;
    lt_state_id other = matcher->kept[0].state, compared[2] = {LT_NO_STATE, LT_NO_STATE};
    int32_t horizon = horizon_of(matcher) - 1, equivalence = horizon, balance = 0;
    for (int byte = 0; byte <= UINT8_MAX; byte++) {
        lt_state_id next[2] = {lt_automaton_next(automaton, other, (uint8_t)byte),
                               lt_automaton_next(automaton, state, (uint8_t)byte)};
        if (memcmp(next, compared, sizeof next) != 0)
            equivalence = lt_automaton_equivalence(automaton, next[0], next[1], horizon);
        memcpy(compared, next, sizeof next);
        known->bytes[byte] = (uint8_t)(equivalence + 1);
        if (next[0] || next[1])
            balance += equivalence + 1 >= MIN_EQUIVALENCE ? 1 : -1;
    }
    return balance > 0;
}

/* Computes the state's mask. Returns true if it is worth caching. */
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

/* Following the reply. */

static bool is_in_reasoning(const lt_matcher *matcher, lt_state_id state) {
    const latens_constraint *constraint = matcher->constraint;
    size_t count;
    const int32_t *members = lt_automaton_members(&matcher->automaton, state, &count);
    for (size_t i = 0; matcher->think_close.count && i < count; i++) {
        lt_node_id node = lt_automaton_frame(&matcher->automaton, members[i]).node;
        if (node >= constraint->reasoning_first && node < constraint->reasoning_end)
            return true;
    }
    return false;
}

static void take_byte(lt_matcher *matcher, position *at, uint8_t byte) {
    lt_automaton *automaton = &matcher->automaton;
    lt_state_id next = lt_automaton_next(automaton, at->state, byte);
    if (next != LT_NO_STATE && automaton->grammar->has_distinct &&
        !lt_distinct_step(&matcher->distinct, automaton, at->state, byte, &at->distinct))
        next = LT_NO_STATE;
    at->state = next;
    at->blanks = byte == ' ' || byte == '\t' ? at->blanks + 1 : 0;
}

static bool is_marker_token(const lt_matcher *matcher, int32_t token) {
    const latens_marker_token *items = matcher->constraint->grammar.marker_tokens.items;
    for (size_t i = 0; i < LATENS_MAX_MARKER_TOKENS && *items[i].text; i++)
        if (items[i].id == token)
            return true;
    return false;
}

static position after_text(lt_matcher *matcher, position at, int32_t token) {
    const latens_tokenizer *tokenizer = matcher->index->tokenizer;
    size_t length;
    const char *piece = lt_tokenizer_piece(tokenizer, token, &length);
    bool ends = lt_has_bit(matcher->index->ends, token);
    if (ends ? !lt_automaton_may_end(&matcher->automaton, at.state)
             : !length || memchr(piece, LT_SPECIAL_BYTE, length))
        at.state = LT_NO_STATE;
    if (ends)
        return at;
    bool is_marked = is_marker_token(matcher, token);
    if (is_marked || lt_tokenizer_is_special(tokenizer, token))
        take_byte(matcher, &at, LT_SPECIAL_BYTE);
    for (size_t i = 0; i < length; i++) {
        if (is_marked && i == length - 1)
            take_byte(matcher, &at, LT_SPECIAL_BYTE);
        take_byte(matcher, &at, (uint8_t)piece[i]);
    }
    if (at.blanks >= MAX_INDENT)
        at.state = lt_automaton_without(&matcher->automaton, at.state, LT_INDENT);
    return at;
}

static bool is_sampled(const lt_matcher *matcher, int32_t token) {
    return (size_t)token < 32 * matcher->index->words;
}

/* The next token of the tag that ends reasoning, if the budget is spent; otherwise -1. A tag that the model
 * has begun itself can bar that token, and is then left to the model. */
static int32_t forced_token(lt_matcher *matcher, position at) {
    if (at.thoughts < matcher->constraint->thinking_budget ||
        (size_t)at.closing >= matcher->think_close.count || !is_in_reasoning(matcher, at.state))
        return -1;
    int32_t token = matcher->think_close.tokens[at.closing];
    return is_sampled(matcher, token) && after_text(matcher, at, token).state != LT_NO_STATE ? token : -1;
}

static position after_token(lt_matcher *matcher, position at, int32_t token) {
    at.closing += forced_token(matcher, at) == token;
    at.thoughts += is_in_reasoning(matcher, at.state);
    return after_text(matcher, at, token);
}

static bool can_go_on(lt_matcher *matcher, position *at) {
    if (!matcher->automaton.grammar)
        at->state = lt_automaton_init(&matcher->automaton, &matcher->constraint->grammar);
    return at->state != LT_NO_STATE && matcher->automaton.status == LATENS_OK;
}

/* The token index serves all formats, so it has the marker tokens without their marks. */
static void correct_marker_tokens(lt_matcher *matcher, position at, uint32_t *mask) {
    const latens_marker_token *items = matcher->constraint->grammar.marker_tokens.items;
    for (size_t i = 0; i < LATENS_MAX_MARKER_TOKENS && *items[i].text; i++) {
        int32_t token = items[i].id;
        if (!is_sampled(matcher, token))
            continue;
        mask[token / 32] &= ~(1u << token % 32);
        if (after_text(matcher, at, token).state != LT_NO_STATE)
            lt_set_bit(mask, token);
    }
}

static void write_mask_at(lt_matcher *matcher, position at, uint32_t *mask) {
    int32_t forced = forced_token(matcher, at);
    if (forced >= 0) {
        memset(mask, 0, matcher->index->words * sizeof *mask);
        lt_set_bit(mask, forced);
        return;
    }
    write_mask(matcher, at.state, mask);
    if (matcher->automaton.grammar->has_distinct)
        lt_distinct_filter(&matcher->distinct, &matcher->automaton, matcher->index, at.state, &at.distinct,
                           mask);
    correct_marker_tokens(matcher, at, mask);
}

int lt_matcher_masks(lt_matcher *matcher, const int32_t *drafts, int draft_count, uint32_t *masks) {
    if (!can_go_on(matcher, &matcher->at))
        return 0;
    position at = matcher->at;
    for (int count = 0;; count++) {
        uint32_t *mask = masks + (size_t)count * matcher->index->words;
        write_mask_at(matcher, at, mask);
        if (matcher->automaton.status)
            return count;
        bool is_filtered = matcher->automaton.grammar->has_distinct || matcher->think_close.count;
        if (count == draft_count || (is_filtered && !lt_has_bit(mask, drafts[count])))
            return count + 1;
        at = after_token(matcher, at, drafts[count]);
        if (!can_go_on(matcher, &at))
            return count + 1;
    }
}

latens_status lt_matcher_take(lt_matcher *matcher, int32_t token, latens_error *error) {
    if (can_go_on(matcher, &matcher->at))
        matcher->at = after_token(matcher, matcher->at, token);
    if (!matcher->at.distinct.level.is_inside)
        matcher->at.distinct = (lt_distinct_place){0};
    if (lt_automaton_tidy(&matcher->automaton, &matcher->at.state))
        for (int i = 0; i < KEPT_MASKS; i++)
            matcher->kept[i].state = LT_NO_STATE;
    if (matcher->automaton.status == LATENS_NO_MEMORY)
        return LT_FAIL_MEMORY(error);
    if (matcher->automaton.status)
        return LT_FAIL(
            error, LATENS_INVALID,
            "the schema can be read in too many ways at once; make its alternatives differ earlier");
    if (matcher->at.state == LT_NO_STATE)
        return LT_FAIL(error, LATENS_INVALID,
                       "the model has no token with which to go on as the schema demands");
    return LATENS_OK;
}
