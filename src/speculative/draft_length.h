/* How many draft tokens a step is to make. With a_i the chance that draft token i is accepted once those
 * before it are, k of them give a request
 *
 *     tokens(k) = 1 + a_0 + a_0 a_1 + ... + a_0 ... a_(k-1)
 *
 * in a step that takes seconds(k), and the choice is the k with the most tokens a second. Both are measured
 * while serving: the chances over all requests, and the times for each range of batch sizes. */
#ifndef LT_SPECULATIVE_DRAFT_LENGTH_H
#define LT_SPECULATIVE_DRAFT_LENGTH_H

#include "kernels/drafting.h"

enum { LT_MAX_DRAFT_RANGES = 64, LT_BATCH_CLASSES = 32 };

typedef struct lt_draft_range {
    int first_batch, last_batch, tokens;
} lt_draft_range;

/* Without ranges and not `adaptive`, every step makes the most. */
typedef struct lt_draft_length_rule {
    bool adaptive;
    int range_count;
    lt_draft_range ranges[LT_MAX_DRAFT_RANGES]; /* ascending from 1; each holds until the next begins */
} lt_draft_length_rule;

/* What is known of steps with about the same number of requests. */
typedef struct lt_batch_class {
    double seconds[1 + LT_MAX_DRAFTS]; /* by draft tokens; 0 until measured */
    double doubts[1 + LT_MAX_DRAFTS];  /* the share by which each may be faster */
    int last_measured, run_length;     /* the length timed last, and how many times in a row */
    int choice, steps_left;
} lt_batch_class;

typedef struct lt_draft_position {
    double verified, accepted; /* counts, which fade */
    double doubt;              /* by how much the chance may have risen since the last count */
} lt_draft_position;

typedef struct lt_draft_lengths {
    lt_draft_length_rule rule;
    int most;
    lt_draft_position positions[LT_MAX_DRAFTS];
    lt_batch_class classes[LT_BATCH_CLASSES];
} lt_draft_lengths;

void lt_draft_lengths_init(lt_draft_lengths *lengths, const lt_draft_length_rule *rule, int most);

/* Called once for each step, which has `batch` requests. */
int lt_draft_lengths_choose(lt_draft_lengths *lengths, int batch);

/* Of one request's `drafted` tokens, the first `accepted` were accepted. */
void lt_draft_lengths_count(lt_draft_lengths *lengths, int drafted, int accepted);

/* A step of `batch` decodes, which each verified `tokens` draft tokens and made as many, took `seconds`. */
void lt_draft_lengths_time(lt_draft_lengths *lengths, int batch, int tokens, double seconds);

#endif
