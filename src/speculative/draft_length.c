#include "speculative/draft_length.h"

/* A choice holds for this many steps, since the first of them verifies the draft tokens of the choice before.
 */
enum { STEPS_PER_CHOICE = 4 };

/* Other lengths than the best are timed after 1, 2, 4 ... choices, and in the end after this many. */
enum { LONGEST_PROBE_INTERVAL = 64 };

static const double FADING = 0.99;      /* of the counts of acceptance, with each step and trial */
static const double FIRST_CHANCE = 0.7; /* of the first draft token, until there are counts */
static const double TOKEN_COST = 0.15;  /* of a draft token, in steps without any, until there are times */

void lt_draft_lengths_init(lt_draft_lengths *lengths, const lt_draft_length_rule *rule, int most) {
    *lengths = (lt_draft_lengths){.rule = *rule, .most = most};
}

/* The classes are 1, 2, 3, 4 to 5, 6 to 7, 8 to 11 ... */
static lt_batch_class *class_of(lt_draft_lengths *lengths, int batch) {
    int octave = 31 - __builtin_clz((unsigned)LT_MAX(batch, 1));
    int index = octave ? 2 * octave - 1 + (batch >> (octave - 1) & 1) : 0;
    return &lengths->classes[LT_MIN(index, LT_BATCH_CLASSES - 1)];
}

/* The measured time of a step with this many draft tokens, or else one interpolated from the nearest
 * measured. */
static double estimated_seconds(const lt_batch_class *class, int most, int tokens) {
    int below = tokens, above = tokens;
    while (below >= 0 && !class->seconds[below])
        below--;
    while (above <= most && !class->seconds[above])
        above++;
    if (below == above)
        return class->seconds[tokens];
    if (below >= 0 && above <= most)
        return class->seconds[below] +
               (class->seconds[above] - class->seconds[below]) * (tokens - below) / (above - below);
    int known = below >= 0 ? below : above;
    return (1 + TOKEN_COST * tokens) * (known <= most ? class->seconds[known] / (1 + TOKEN_COST * known) : 1);
}

/* Each position counts one more trial, with the chance of the position before. So as its counts fade, a
 * position that is out of use looks good enough to be tried again. */
static int best_length(const lt_draft_lengths *lengths, const lt_batch_class *class) {
    double chance = FIRST_CHANCE, all_accepted = 1, tokens = 1;
    double best_rate = 1 / estimated_seconds(class, lengths->most, 0);
    int best = 0;
    for (int k = 1; k <= lengths->most; k++) {
        chance = (lengths->accepted[k - 1] + chance) / (lengths->verified[k - 1] + 1);
        all_accepted *= chance;
        tokens += all_accepted;
        double rate = tokens / estimated_seconds(class, lengths->most, k);
        if (rate > best_rate) {
            best_rate = rate;
            best = k;
        }
    }
    return best;
}

/* The first candidate length that has not been timed, or else each candidate in turn. */
static int length_to_probe(const lt_batch_class *class, int most, int best) {
    const int candidates[] = {0, LT_MAX(best - 1, 0), LT_MIN(best + 1, most), most};
    for (size_t i = 0; i < LT_COUNT(candidates); i++)
        if (!class->seconds[candidates[i]])
            return candidates[i];
    return candidates[(size_t) class->probes % LT_COUNT(candidates)];
}

static int adapt(lt_draft_lengths *lengths, lt_batch_class *class) {
    for (int i = 0; i < lengths->most; i++) {
        lengths->verified[i] *= FADING;
        lengths->accepted[i] *= FADING;
    }
    if (class->steps_left-- > 0)
        return class->choice;
    class->steps_left = STEPS_PER_CHOICE - 1;
    class->choice = best_length(lengths, class);
    int interval = LT_MIN(1 << LT_MIN(class->probes, 16), LONGEST_PROBE_INTERVAL);
    if (class->choices_since_probe++ >= interval) {
        class->choice = length_to_probe(class, lengths->most, class->choice);
        class->choices_since_probe = 0;
        class->probes++;
    }
    return class->choice;
}

int lt_draft_lengths_choose(lt_draft_lengths *lengths, int batch) {
    const lt_draft_length_rule *rule = &lengths->rule;
    if (rule->adaptive)
        return adapt(lengths, class_of(lengths, batch));
    int tokens = lengths->most;
    for (int i = 0; i < rule->range_count && rule->ranges[i].first_batch <= batch; i++)
        tokens = LT_MIN(rule->ranges[i].tokens, lengths->most);
    return tokens;
}

void lt_draft_lengths_count(lt_draft_lengths *lengths, int drafted, int accepted) {
    for (int i = 0; i < drafted && i <= accepted; i++) {
        lengths->verified[i] = FADING * lengths->verified[i] + 1;
        lengths->accepted[i] = FADING * lengths->accepted[i] + (i < accepted);
    }
}

/* Steps of all lengths slow down together, as contexts grow or the batch does within its class. So once a
 * length has been in use for a while, a change in its time is taken to hold for the others too. */
void lt_draft_lengths_time(lt_draft_lengths *lengths, int batch, int tokens, double seconds) {
    lt_batch_class *class = class_of(lengths, batch);
    double known = class->seconds[tokens];
    class->run_length =
        class->last_measured == tokens ? LT_MIN(class->run_length + 1, 2 * STEPS_PER_CHOICE) : 1;
    class->last_measured = tokens;
    /* Noise only lengthens a step, so shorter times get more weight than longer ones. */
    class->seconds[tokens] = !known            ? seconds
                             : seconds < known ? (known + seconds) / 2
                                               : known + (fmin(seconds, 2 * known) - known) / 4;
    for (int k = 0; known && class->run_length == 2 * STEPS_PER_CHOICE && k <= lengths->most; k++)
        class->seconds[k] *= k == tokens ? 1 : class->seconds[tokens] / known;
}
