/* Strings that match some regular expressions and not others, as one automaton over characters.
 *
 * The first expression stays nondeterministic, so that its size cannot explode. All others, and each
 * look-ahead that it passes, are followed as sets of steps beside it. A state is the list
 *
 *     characters so far (up to the least length), a step of the first expression,
 *     the steps of all that must not match, END_OF_SET, then the same for each that must
 *
 * The greatest length is kept at run time, by how far each state is from an end. */
#include "text/grammar/terminals.h"

#include <stdlib.h>

enum { COUNT, MAIN_STEP, FIRST_SET };
enum { END_OF_SET = -1, UNREACHED = INT32_MAX, MAX_LOOKS = 16, STATE_WORK = 32, EDGE_WORK = 8 };

typedef struct edge {
    int32_t from, to, first, last;
    int32_t next_inward; /* the next edge with the same `to`, or -1 */
} edge;

typedef struct state {
    size_t first_edge, end_edge;
    int32_t first_inward;
    int32_t distance; /* the fewest characters to an end */
    lt_node_id node;
} state;

typedef struct product {
    lt_grammar *grammar;
    lt_regexes *pool;
    lt_string_form form;
    int32_t counted; /* lengths above this are equivalent */
    lt_numbering lists;
    LT_VEC(state) states;
    LT_VEC(edge) edges;
    lt_id_list target; /* scratch */
} product;

static bool failed(const product *p) {
    return p->grammar->failure.status || p->pool->work_left < 0;
}

static void push(product *p, lt_id_list *list, int32_t value) {
    if (!LT_VEC_PUSH(list, value))
        (void)LT_GRAMMAR_FAIL_MEMORY(p->grammar);
}

/* The state whose list is `target`. */
static int32_t state_of_target(product *p) {
    int32_t id = failed(p) ? -1 : lt_number_list(&p->lists, p->target.items, p->target.count);
    if (id >= 0 && (size_t)id < p->states.count)
        return id;
    p->pool->work_left -= STATE_WORK;
    if (!failed(p) &&
        (id < 0 || !LT_VEC_PUSH(&p->states, (state){.first_inward = -1, .distance = UNREACHED})))
        (void)LT_GRAMMAR_FAIL_MEMORY(p->grammar);
    return id;
}

static int32_t step_after(const product *p, int32_t step) {
    const lt_regex_step *steps = p->pool->steps.items;
    for (step = step ? steps[step].next : 0; step && steps[step].kind == LT_REGEX_EMPTY;)
        step = steps[step].next;
    return step;
}

/* Appends the closure of each set in `list` that has not matched yet. Returns false if the string is ruled
 * out, because a forbidden expression matched or, `at_end`, a required one did not. */
static bool close_sets(product *p, const lt_id_list *list, bool at_end, lt_id_list *closed) {
    for (size_t start = FIRST_SET, end; start < list->count; start = end + 1) {
        for (end = start; list->items[end] != END_OF_SET;)
            end++;
        size_t before = closed->count;
        bool matches =
            lt_regex_closure(p->pool, list->items + start, end - start, !list->items[COUNT], at_end, closed);
        for (size_t i = before; !matches && i < closed->count; i++)
            if (p->pool->steps.items[closed->items[i]].kind != LT_REGEX_CHARACTER)
                (void)LT_GRAMMAR_FAIL(p->grammar, LATENS_UNSUPPORTED,
                                      "a look-ahead is supported only in a string's first 'pattern', and not "
                                      "inside another");
        if (start == FIRST_SET ? matches : at_end && !matches)
            return false;
        if (matches)
            closed->count = before;
        else
            push(p, closed, END_OF_SET);
    }
    return !failed(p);
}

/* Appends to `target` the sets after this character. False if one that must match no longer can. */
static bool advance_sets(product *p, const lt_id_list *closed, int32_t point, int32_t *same_until) {
    bool viable = true;
    p->pool->work_left -= (int64_t)closed->count;
    for (size_t i = 0, start = p->target.count; i < closed->count && !failed(p); i++) {
        if (closed->items[i] != END_OF_SET) {
            if (lt_regex_takes(p->pool, closed->items[i], point, same_until))
                push(p, &p->target, step_after(p, closed->items[i]));
            continue;
        }
        viable = viable && (start == FIRST_SET || p->target.count > start);
        p->target.count = start + lt_sort_ids(p->target.items + start, p->target.count - start);
        push(p, &p->target, END_OF_SET);
        start = p->target.count;
    }
    return viable;
}

/* The edges along one step of the first expression. Once that has matched, `step` is 0 and takes anything. */
static void add_edges(product *p, int32_t from, int32_t count, int32_t step, const lt_id_list *closed) {
    for (int32_t point = 1, last; point <= LT_LAST_CODE_POINT && !failed(p); point = last + 1) {
        last = LT_LAST_CODE_POINT;
        p->pool->work_left--;
        if (step && !lt_regex_takes(p->pool, step, point, &last))
            continue;
        p->target.count = 0;
        push(p, &p->target, LT_MIN(count + 1, p->counted));
        push(p, &p->target, step_after(p, step));
        if (!advance_sets(p, closed, point, &last) || (point >= 0xd800 && last <= 0xdfff))
            continue;
        int32_t to = state_of_target(p);
        p->pool->work_left -= EDGE_WORK;
        if (!failed(p) &&
            !LT_VEC_PUSH(&p->edges, (edge){.from = from, .to = to, .first = point, .last = last}))
            (void)LT_GRAMMAR_FAIL_MEMORY(p->grammar);
    }
}

static void expand(product *p, int32_t from, const lt_id_list *list, int looks);

/* Goes on behind a look-ahead, whose expression joins the sets. */
static void pass_look(product *p, int32_t from, const lt_id_list *list, lt_regex_step look, int looks) {
    lt_id_list after = {0};
    push(p, &after, list->items[COUNT]);
    push(p, &after, look.next);
    if (look.kind == LT_REGEX_NOT_AHEAD)
        push(p, &after, look.other);
    for (size_t i = FIRST_SET; i < list->count; i++)
        push(p, &after, list->items[i]);
    if (look.kind == LT_REGEX_AHEAD) {
        push(p, &after, look.other);
        push(p, &after, END_OF_SET);
    }
    if (looks < MAX_LOOKS && !failed(p))
        expand(p, from, &after, looks + 1);
    free(after.items);
}

/* Adds to the state `from` the edges of `list`, and an end if `list` may end. */
static void expand(product *p, int32_t from, const lt_id_list *list, int looks) {
    lt_id_list heads = {0}, closed = {0};
    int32_t count = list->items[COUNT], main = list->items[MAIN_STEP];
    if (count >= p->form.lengths.least &&
        (!main || lt_regex_closure(p->pool, &main, 1, !count, true, &heads)) &&
        close_sets(p, list, true, &closed))
        p->states.items[from].distance = 0;
    heads.count = closed.count = 0;
    if (close_sets(p, list, false, &closed)) {
        bool matched = !main || lt_regex_closure(p->pool, &main, 1, !count, false, &heads);
        if (matched)
            add_edges(p, from, count, 0, &closed);
        for (size_t i = 0; !matched && i < heads.count && !failed(p); i++) {
            lt_regex_step step = p->pool->steps.items[heads.items[i]];
            if (step.kind == LT_REGEX_CHARACTER)
                add_edges(p, from, count, heads.items[i], &closed);
            else
                pass_look(p, from, list, step, looks);
        }
    }
    free(heads.items);
    free(closed.items);
}

static int by_target(const void *left, const void *right) {
    const edge *a = left, *b = right;
    return a->to != b->to ? a->to - b->to : a->first - b->first;
}

static void explore(product *p) {
    lt_id_list list = {0};
    push(p, &p->target, 0);
    push(p, &p->target, p->form.matched_count ? p->form.matched[0] : 0);
    for (size_t i = 0; i < p->form.unmatched_count; i++)
        push(p, &p->target, p->form.unmatched[i]);
    push(p, &p->target, END_OF_SET);
    for (size_t i = 1; i < p->form.matched_count; i++) {
        push(p, &p->target, p->form.matched[i]);
        push(p, &p->target, END_OF_SET);
    }
    state_of_target(p);
    for (int32_t id = 0; (size_t)id < p->states.count && !failed(p); id++) {
        size_t length, first = p->edges.count;
        const int32_t *known = lt_numbered_list(&p->lists, id, &length);
        for (list.count = 0; list.count < length && !failed(p);)
            push(p, &list, known[list.count]);
        if (list.items && !failed(p))
            expand(p, id, &list, 0);
        if (p->edges.count > first)
            qsort(p->edges.items + first, p->edges.count - first, sizeof(edge), by_target);
        p->states.items[id].first_edge = first;
        p->states.items[id].end_edge = p->edges.count;
    }
    free(list.items);
}

static int32_t count_of(const product *p, int32_t id) {
    size_t length;
    return lt_numbered_list(&p->lists, id, &length)[COUNT];
}

/* Declares a node for each state from which an end can be reached. Returns the greatest distance, not
 * counting the characters that a state lacks of the least length. */
static int32_t find_distances(product *p) {
    state *states = p->states.items;
    lt_id_list queue = {0};
    for (int32_t i = 0; (size_t)i < p->edges.count; i++) {
        p->edges.items[i].next_inward = states[p->edges.items[i].to].first_inward;
        states[p->edges.items[i].to].first_inward = i;
    }
    for (int32_t id = 0; (size_t)id < p->states.count; id++)
        if (states[id].distance == 0)
            push(p, &queue, id);
    int32_t farthest = 0;
    for (size_t at = 0; at < queue.count; at++) {
        state *s = &states[queue.items[at]];
        s->node = lt_declare(p->grammar);
        farthest = LT_MAX(farthest, s->distance - (p->counted - count_of(p, queue.items[at])));
        for (int32_t i = s->first_inward; i >= 0; i = p->edges.items[i].next_inward) {
            int32_t from = p->edges.items[i].from;
            if (states[from].distance != UNREACHED)
                continue;
            states[from].distance = s->distance + 1;
            push(p, &queue, from);
        }
    }
    free(queue.items);
    return farthest;
}

/* The rule for the characters of the edges from *at on that have one target. Moves *at past them. */
static lt_node_id rule_of_edges(product *p, size_t *at, size_t end) {
    lt_id_list *bounds = &p->target;
    bounds->count = 0;
    for (int32_t to = p->edges.items[*at].to; *at < end && p->edges.items[*at].to == to; ++*at) {
        edge e = p->edges.items[*at];
        if (bounds->count && e.first <= bounds->items[bounds->count - 1] + 1) {
            bounds->items[bounds->count - 1] = LT_MAX(bounds->items[bounds->count - 1], e.last);
        } else {
            push(p, bounds, e.first);
            push(p, bounds, e.last);
        }
    }
    return failed(p) ? LT_DEAD
                     : lt_character_rule(p->grammar, bounds->items, bounds->count, p->form.spelling);
}

static lt_node_id definition_of(product *p, int32_t id, int32_t farthest, lt_node_id end) {
    const state *s = &p->states.items[id];
    bool limited = p->form.lengths.most != LT_UNBOUNDED;
    size_t length;
    const int32_t *list = lt_numbered_list(&p->lists, id, &length);
    if (!limited && !s->distance && !list[MAIN_STEP] &&
        length == FIRST_SET + 1) /* nothing is left to check */
        return lt_any_characters(p->grammar, (lt_lengths){0, LT_UNBOUNDED}, p->form.spelling, end);
    lt_node_id any = s->distance ? LT_DEAD : end;
    for (size_t at = s->first_edge; at < s->end_edge;) {
        const state *to = &p->states.items[p->edges.items[at].to];
        if (to->distance == UNREACHED) {
            at++;
            continue;
        }
        lt_grammar_node node = {LT_NODE_CHARACTER, .low = limited ? to->distance + 1 : 0,
                                .high = limited ? farthest + p->counted - list[COUNT] + 1 : 0,
                                .next = to->node, .other = rule_of_edges(p, &at, s->end_edge)};
        any = lt_either(p->grammar, any, lt_add_node(p->grammar, node));
    }
    return any;
}

static lt_node_id make_nodes(product *p, lt_node_id next) {
    int32_t farthest = find_distances(p), most = p->form.lengths.most;
    if (p->states.items[0].distance == UNREACHED || p->states.items[0].distance > most)
        return LT_DEAD;
    for (int32_t id = 0; (size_t)id < p->states.count && !failed(p); id++)
        if (p->states.items[id].distance != UNREACHED)
            lt_define(p->grammar, p->states.items[id].node,
                      definition_of(p, id, farthest, most == LT_UNBOUNDED ? next : LT_RETURN));
    lt_node_id first = p->states.items[0].node;
    if (most == LT_UNBOUNDED)
        return first;
    return lt_add_node(p->grammar,
                       (lt_grammar_node){LT_NODE_LIMIT, .high = most, .next = next, .other = first});
}

lt_node_id lt_matching_characters(lt_grammar *grammar, lt_regexes *pool, lt_string_form form,
                                  lt_node_id next) {
    if (!form.matched_count && !form.unmatched_count)
        return lt_any_characters(grammar, form.lengths, form.spelling, next);
    product p = {.grammar = grammar, .pool = pool, .form = form, .counted = LT_MAX(form.lengths.least, 1)};
    explore(&p);
    lt_node_id first = failed(&p) ? LT_DEAD : make_nodes(&p, next);
    lt_numbering_free(&p.lists);
    free(p.states.items);
    free(p.edges.items);
    free(p.target.items);
    return first;
}
