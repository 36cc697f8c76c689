/* Numbers between two bounds that are multiples of a step, digit by digit. They have no exponent, and are
 * compared as integers that count units of the last decimal place. */
#include "text/grammar/terminals.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { WHOLE_DIGITS = 20, DECIMALS = 17, PLACES = WHOLE_DIGITS + DECIMALS };

static const double LARGEST = 9e19; /* the largest bound that has WHOLE_DIGITS digits */

__extension__ typedef __int128 units;

typedef struct digit_walk {
    lt_grammar *grammar;
    units multiple;
    bool needs_fraction;
    lt_node_id next;
    units powers[PLACES + 1];
    lt_numbering unbounded; /* pairs of (places left, remainder) after which any digits are in range */
    lt_id_list nodes;       /* the node of each pair in `unbounded` */
} digit_walk;

/* The digits still to come spell a value from `low` to `high`. Those before them leave `remainder`. */
typedef struct rest {
    int places;
    units low, high, remainder;
} rest;

static lt_node_id remaining_places(digit_walk *w, rest r);

/* The node for the first remaining digit and all that follows. Digits that lead to the same rest share a
 * node. */
static lt_node_id next_digit(digit_walk *w, rest r) {
    units unit = w->powers[r.places - 1];
    int first = (int)(r.low / unit), last = (int)(r.high / unit);
    lt_node_id any = LT_DEAD;
    for (int digit = first, end; digit <= last; digit = end + 1) {
        end = digit == first || digit == last || unit % w->multiple ? digit : last - 1;
        rest after = {.places = r.places - 1,
                      .low = digit == first ? r.low % unit : 0,
                      .high = digit == last ? r.high % unit : unit - 1,
                      .remainder = (r.remainder + digit * unit) % w->multiple};
        any = lt_either(w->grammar, any,
                        lt_bytes(w->grammar, '0' + digit, '0' + end, remaining_places(w, after)));
    }
    return any;
}

/* Decimals that are left out count as zeros. */
static lt_node_id remaining_places(digit_walk *w, rest r) {
    if (r.places == DECIMALS && w->needs_fraction)
        r.low = LT_MAX(r.low, 1);
    if (w->grammar->failure.status || (r.remainder + r.high) % w->multiple > r.high - r.low)
        return LT_DEAD;
    lt_node_id end = r.places <= DECIMALS && r.low == 0 && r.remainder == 0 ? w->next : LT_DEAD;
    if (r.places <= DECIMALS && w->multiple % w->powers[r.places] == 0)
        return end;
    int32_t number = -1;
    if (r.low == 0 && r.high == w->powers[r.places] - 1) {
        int32_t key[5] = {r.places};
        memcpy(key + 1, &r.remainder, sizeof r.remainder);
        number = lt_number_list(&w->unbounded, key, LT_COUNT(key));
        if (number >= 0 && (size_t)number < w->nodes.count)
            return w->nodes.items[number];
        if (number < 0 || !LT_VEC_PUSH(&w->nodes, LT_DEAD))
            return LT_GRAMMAR_FAIL_MEMORY(w->grammar);
    }
    lt_node_id more = next_digit(w, r);
    lt_node_id any = lt_either(w->grammar, end, r.places == DECIMALS ? lt_word(w->grammar, ".", more) : more);
    if (number >= 0)
        w->nodes.items[number] = any;
    return any;
}

static lt_node_id magnitudes(digit_walk *w, units low, units high) {
    lt_node_id any = LT_DEAD;
    for (int places = DECIMALS + 1; places <= PLACES; places++) {
        units from = LT_MAX(low, places > DECIMALS + 1 ? w->powers[places - 1] : 0);
        units to = LT_MIN(high, w->powers[places] - 1);
        if (from <= to)
            any =
                lt_either(w->grammar, any, next_digit(w, (rest){.places = places, .low = from, .high = to}));
    }
    return any;
}

/* The least value that a reader of JSON takes for `bound` or more. */
static units lower_bound(double bound) {
    char text[PLACES + 8];
    bound = fmax(bound, -LARGEST);
    int decimals = -1;
    do
        snprintf(text, sizeof text, "%.*f", ++decimals, bound);
    while (decimals < DECIMALS && strtod(text, NULL) != bound);
    units value = 0;
    for (const char *c = text; *c; c++)
        value = *c >= '0' && *c <= '9' ? 10 * value + (*c - '0') : value;
    for (; decimals < DECIMALS; decimals++)
        value *= 10;
    return (bound < 0 ? -value : value) + (strtod(text, NULL) < bound);
}

static lt_node_id any_number(lt_grammar *grammar, bool with_fraction, lt_node_id next) {
    lt_node_id digit = lt_bytes(grammar, '0', '9', LT_RETURN);
    if (with_fraction) {
        lt_node_id power = lt_repeat(grammar, digit, 1, 2, next);
        power = lt_either(grammar, power, lt_byte_of(grammar, "+-", power));
        next = lt_either(grammar, next, lt_byte_of(grammar, "eE", power));
        next = lt_either(grammar, next, lt_word(grammar, ".", lt_repeat(grammar, digit, 1, DECIMALS, next)));
    }
    lt_node_id whole = lt_bytes(grammar, '1', '9', lt_repeat(grammar, digit, 0, WHOLE_DIGITS - 1, next));
    whole = lt_either(grammar, whole, lt_word(grammar, "0", next));
    return lt_either(grammar, whole, lt_word(grammar, "-", whole));
}

/* The least common multiple of the form's own and of `step`. 0 if it cannot be held in units. */
static units common_multiple(lt_number_form form, units step) {
    for (size_t i = 0; i < form.multiple_count && step; i++) {
        double given = form.multiples[i];
        units own = given <= LARGEST ? lower_bound(given) : 0, divisor = own;
        if (!own || own != -lower_bound(-given))
            return 0;
        for (units left = step; left;) {
            units remainder = divisor % left;
            divisor = left;
            left = remainder;
        }
        if (__builtin_mul_overflow(step / divisor, own, &step) || step > lower_bound(LARGEST))
            return 0;
    }
    return step;
}

lt_node_id lt_number(lt_grammar *grammar, lt_number_form form, lt_node_id next) {
    if (form.least > LARGEST || form.most < -LARGEST)
        return LT_DEAD;
    if (isinf(form.least) && isinf(form.most) && form.integers && !form.multiple_count)
        return any_number(grammar, form.fractions, next);
    digit_walk w = {.grammar = grammar, .needs_fraction = !form.integers, .next = next, .powers = {1}};
    for (int i = 1; i <= PLACES; i++)
        w.powers[i] = 10 * w.powers[i - 1];
    /* Read as a double, the number must still be a multiple, or a fraction. */
    double exact = !form.integers ? 1e9 : form.multiple_count ? 1e12 : INFINITY;
    if (form.least < exact && form.most > -exact) {
        form.least = fmax(form.least, -exact);
        form.most = fmin(form.most, exact);
    }
    w.multiple = common_multiple(form, w.powers[!form.fractions ? DECIMALS
                                                : form.integers ? 0
                                                                : DECIMALS - 6]);
    if (!w.multiple)
        return LT_GRAMMAR_FAIL(grammar, LATENS_UNSUPPORTED, "a 'multipleOf' has too many digits");
    units low = lower_bound(form.least), high = -lower_bound(-form.most);
    lt_node_id negative = lt_word(grammar, "-", magnitudes(&w, LT_MAX(-high, 1), -low));
    lt_node_id any = lt_either(grammar, negative, magnitudes(&w, LT_MAX(low, 0), high));
    lt_numbering_free(&w.unbounded);
    free(w.nodes.items);
    return any;
}
