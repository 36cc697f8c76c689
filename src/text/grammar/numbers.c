/* Numbers between two bounds, digit by digit. They have no exponent, and are compared as integers that count
 * units of the last decimal place. */
#include "text/grammar/leaves.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { WHOLE_DIGITS = 20, DECIMALS = 17, PLACES = WHOLE_DIGITS + DECIMALS };

static const double LARGEST = 9e19; /* has WHOLE_DIGITS */

__extension__ typedef __int128 units;

typedef struct digit_walk {
    lt_grammar *grammar;
    bool with_fraction;
    lt_node_id next;
    units powers[PLACES + 1];
    lt_node_id unbounded[PLACES + 1]; /* by the places left, once they exist */
} digit_walk;

static lt_node_id remaining_places(digit_walk *w, int places, units low, units high);

/* The first of `places` digits that spell a value from `low` to `high`, and all that follows. */
static lt_node_id next_digit(digit_walk *w, int places, units low, units high) {
    units unit = w->powers[places - 1];
    int first = (int)(low / unit), last = (int)(high / unit);
    lt_node_id any = LT_DEAD;
    for (int digit = first, end; digit <= last; digit = end + 1) {
        end = digit == first || digit == last ? digit : last - 1;
        lt_node_id rest = remaining_places(w, places - 1, digit == first ? low % unit : 0,
                                           digit == last ? high % unit : unit - 1);
        any = lt_either(w->grammar, any, lt_bytes(w->grammar, '0' + digit, '0' + end, rest));
    }
    return any;
}

/* Decimals that are left out count as zeros. */
static lt_node_id remaining_places(digit_walk *w, int places, units low, units high) {
    lt_node_id end = places <= DECIMALS && low == 0 ? w->next : LT_DEAD;
    if (places == (w->with_fraction ? 0 : DECIMALS))
        return end;
    bool unbounded = low == 0 && high == w->powers[places] - 1;
    if (unbounded && w->unbounded[places])
        return w->unbounded[places];
    lt_node_id more = next_digit(w, places, low, high);
    lt_node_id any = lt_either(w->grammar, end, places == DECIMALS ? lt_word(w->grammar, ".", more) : more);
    if (unbounded)
        w->unbounded[places] = any;
    return any;
}

static lt_node_id magnitudes(digit_walk *w, units low, units high) {
    lt_node_id any = LT_DEAD;
    for (int places = DECIMALS + 1; places <= PLACES; places++) {
        units from = LT_MAX(low, places > DECIMALS + 1 ? w->powers[places - 1] : 0);
        units to = LT_MIN(high, w->powers[places] - 1);
        if (from <= to)
            any = lt_either(w->grammar, any, next_digit(w, places, from, to));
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

lt_node_id lt_number(lt_grammar *grammar, double least, double most, bool with_fraction, lt_node_id next) {
    if (least > LARGEST || most < -LARGEST)
        return LT_DEAD;
    if (isinf(least) && isinf(most))
        return any_number(grammar, with_fraction, next);
    digit_walk w = {grammar, with_fraction, next, .powers = {1}};
    for (int i = 1; i <= PLACES; i++)
        w.powers[i] = 10 * w.powers[i - 1];
    units low = lower_bound(least), high = -lower_bound(-most);
    lt_node_id negative = lt_word(grammar, "-", magnitudes(&w, LT_MAX(-high, 1), -low));
    return lt_either(grammar, negative, magnitudes(&w, LT_MAX(low, 0), high));
}
