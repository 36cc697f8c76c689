#include "speculative/draft_length.h"

/* A choice holds for this many steps, since the first of them verifies the draft tokens of the choice before.
 */
enum { STEPS_PER_CHOICE = 4 };

/* What is out of use is *doubted*: it looks better with every step, until it is tried again. The worse it
 * was, the longer that takes. So whatever the times and chances, the trials of each cost a share of about
 * STEPS_PER_CHOICE times the growth of its doubt. */
static const double TIME_DOUBT_GROWTH = 0.002;   /* of all lengths together, as a share of their rates */
static const double CHANCE_DOUBT_GROWTH = 0.001; /* added to a position's chance */
static const double FIRST_TIME_DOUBT = 0.25;     /* of a length that has never been timed */

static const double FADING = 0.995;     /* of the counts of acceptance, with each step and trial */
static const double FIRST_CHANCE = 0.7; /* of the first draft token, until there are counts */
static const double TOKEN_COST = 0.15;  /* of a draft token, in steps without any, until there are times */

void lt_draft_lengths_init(lt_draft_lengths *lengths, const lt_draft_length_rule *rule, int most) {
    *lengths = (lt_draft_lengths){.rule = *rule, .most = most};
    for (int i = 0; i < LT_BATCH_CLASSES; i++)
        for (int k = 0; k <= most; k++)
            lengths->classes[i].doubts[k] = FIRST_TIME_DOUBT;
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

/* Each position counts one more trial, with the chance of the position before. */
static int best_length(const lt_draft_lengths *lengths, const lt_batch_class *class) {
    double chance = FIRST_CHANCE, all_accepted = 1, tokens = 0, best_rate = 0;
    int best = 0;
    for (int k = 0; k <= lengths->most; k++) {
        if (k) {
            const lt_draft_position *position = &lengths->positions[k - 1];
            chance = (position->accepted + chance) / (position->verified + 1);
            all_accepted *=
                fmin(fmax(chance, position->accepted / fmax(position->verified, 1) + position->doubt), 1);
        }
        tokens += all_accepted;
        double rate = (1 + class->doubts[k]) * tokens / estimated_seconds(class, lengths->most, k);
        if (rate > best_rate) {
            best_rate = rate;
            best = k;
        }
    }
    return best;
}

static int adapt(lt_draft_lengths *lengths, lt_batch_class *class) {
    for (lt_draft_position *p = lengths->positions; p < lengths->positions + lengths->most; p++) {
        p->verified *= FADING;
        p->accepted *= FADING;
        p->doubt += CHANCE_DOUBT_GROWTH;
    }
    for (int k = 0; k <= lengths->most; k++)
        class->doubts[k] += TIME_DOUBT_GROWTH / (1 + lengths->most);
    if (class->steps_left-- > 0)
        return class->choice;
    class->steps_left = STEPS_PER_CHOICE - 1;
    class->choice = best_length(lengths, class);
    class->doubts[class->choice] /= 2; /* its steps may hold prompts, and then are not timed */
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
        lt_draft_position *position = &lengths->positions[i];
        *position = (lt_draft_position){.verified = FADING * position->verified + 1,
                                        .accepted = FADING * position->accepted + (i < accepted)};
    }
}

/* Steps of all lengths slow down together, as contexts grow or the batch does within its class. So once a
 * length has been in use for a while, a change in its time is taken to hold for the others too. If it comes
 * back faster than it was, they only may be. */
void lt_draft_lengths_time(lt_draft_lengths *lengths, int batch, int tokens, double seconds) {
    lt_batch_class *class = class_of(lengths, batch);
    double known = class->seconds[tokens];
    if (!class->run_length) /* a step without the drafter's passes is hard to estimate, so it is timed next */
        class->doubts[0] = lengths->most;
    class->run_length =
        class->last_measured == tokens ? LT_MIN(class->run_length + 1, 2 * STEPS_PER_CHOICE) : 1;
    class->last_measured = tokens;
    for (int k = 0; class->run_length == 1 && k <= lengths->most; k++)
        class->doubts[k] = fmax(class->doubts[k], known / seconds - 1);
    class->doubts[tokens] = 0;
    /* Noise only lengthens a step, so shorter times get more weight than longer ones. A time that is far too
     * long was that of a graph's capture. */
    class->seconds[tokens] = !known || seconds < 0.8 * known ? seconds
                             : seconds < known               ? (known + seconds) / 2
                                                             : known + (fmin(seconds, 2 * known) - known) / 4;
    for (int k = 0; known && class->run_length == 2 * STEPS_PER_CHOICE && k <= lengths->most; k++)
        class->seconds[k] *= k == tokens ? 1 : class->seconds[tokens] / known;
}
