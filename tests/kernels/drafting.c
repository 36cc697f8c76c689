/* Verification, and a drafter's inputs. */
#include "rig.h"

#include <stdlib.h>

enum { DRAFTS = 3, BATCH_SLOTS = 24, RUN = DRAFTS + 1, ROWS = BATCH_SLOTS * RUN };

typedef struct verify_shape {
    int vocab;
    bool at_random, by_block;
} verify_shape;

/* Results that report nothing but their tokens, in a table that has to match exactly. */
static latens_logprobs *make_results(rig *r, int count) {
    return rig_table(r, count, sizeof(latens_logprobs) / sizeof(float), LT_F32, 0);
}

static void keep_only_tokens(rig *r, latens_logprobs *results, int count) {
    latens_logprobs *host = rig_host(r, results);
    for (int i = 0; i < count; i++)
        host[i] = (latens_logprobs){.logprob = (float)host[i].token};
}

static lt_sample_args make_batch_slots(rig *r, int vocab) {
    lt_sample_args args = {.vocab = vocab, .settings = rig_memory(r, BATCH_SLOTS * sizeof(lt_sampling))};
    args.counts = rig_memory(r, BATCH_SLOTS * (size_t)vocab * sizeof *args.counts);
    args.latest = rig_memory(r, BATCH_SLOTS * sizeof *args.latest);
    memset(rig_host(r, args.counts), 0, BATCH_SLOTS * (size_t)vocab * sizeof *args.counts);
    lt_sampling *settings = rig_host(r, args.settings);
    for (int batch_slot = 0; batch_slot < BATCH_SLOTS; batch_slot++)
        settings[batch_slot] = (lt_sampling){.temperature = batch_slot % 4 ? 0.8f : 0,
                                             .top_p = 1,
                                             .top_k = batch_slot % 3 ? 0 : 4,
                                             .repetition_penalty = 1,
                                             .frequency_penalty = batch_slot % 2 ? 1.5f : 0,
                                             .seed = (uint64_t)batch_slot};
    return args;
}

/* A few tokens hold nearly all the probability, so that draft tokens among them often stand. */
static lt_rows make_logits(rig *r, int rows, int vocab) {
    lt_rows logits = rig_input(r, rows, vocab, LT_F32, 1);
    for (int row = 0; row < rows; row++)
        for (int token = 0; token < 2; token++)
            ((float *)rig_host(r, lt_row(logits, row)))[token ? vocab - 1 : 0] += 2 + logf((float)vocab);
    return logits;
}

/* A drafter leaves its probabilities, the target samples runs of every length, and they are verified. */
static void verify_case(rig *r, const void *parameters) {
    const verify_shape *p = parameters;
    lt_sample_args draft = make_batch_slots(r, p->vocab), target = draft;
    lt_verify_args args = {.drafts = DRAFTS, .by_block = p->by_block};
    draft.count = BATCH_SLOTS;
    draft.greedy = !p->at_random;
    draft.results = make_results(r, BATCH_SLOTS);
    draft.samples = rig_memory(r, BATCH_SLOTS * sizeof(lt_sample_request));
    lt_rows draft_logits = make_logits(r, DRAFTS * BATCH_SLOTS, p->vocab);
    target.logits = make_logits(r, ROWS, p->vocab);
    target.results = make_results(r, ROWS);
    target.samples = rig_memory(r, ROWS * sizeof(lt_sample_request));
    ((float *)rig_host(r, lt_row(target.logits, 17)))[1] = NAN;
    for (int batch_slot = 0; batch_slot < BATCH_SLOTS; batch_slot++) {
        int draft_tokens = batch_slot % 7 < DRAFTS ? batch_slot % 7 : DRAFTS;
        *(lt_sample_request *)rig_host(r, &draft.samples[batch_slot]) =
            (lt_sample_request){BATCH_SLOTS - 1 - batch_slot, 50, -1, -1};
        for (int i = 0; i <= draft_tokens; i++)
            *(lt_sample_request *)rig_host(r, &target.samples[target.count++]) = (lt_sample_request){
                batch_slot, 50 + i, -1, -1, draft_tokens, i, (int)rig_random(r, 2) * (p->vocab - 1)};
    }
    if (p->at_random) {
        target.probs = rig_output(r, ROWS, p->vocab, LT_F32, 1e-5f);
        args.draft_probs = rig_output(r, BATCH_SLOTS * DRAFTS, p->vocab, LT_F32, 1e-5f);
    }
    args.sampled = target;
    rig_scratch(r, lt_sample_scratch(r->target, ROWS, p->vocab));
    while (rig_repeat(r)) {
        for (int i = 0; i < DRAFTS; i++) {
            draft.draft = 1 + i;
            draft.logits = lt_rows_at(draft_logits, (int64_t)i * BATCH_SLOTS, 0);
            if (p->at_random)
                draft.probs =
                    (lt_rows){lt_row(args.draft_probs, i), LT_F32, DRAFTS * args.draft_probs.stride};
            r->kernels->sample(r->exec, &draft);
        }
        r->kernels->sample(r->exec, &target);
        r->kernels->verify(r->exec, &args);
    }
    keep_only_tokens(r, draft.results, BATCH_SLOTS);
    keep_only_tokens(r, target.results, target.count);
}

static void shift_case(rig *r, const void *parameters) {
    enum { SLOTS = 3, PAGES_PER_SLOT = 3 };
    static const int32_t from[] = {LT_NO_SLOT, LT_FROM_PREVIOUS_TOKEN, 1, LT_FROM_PREVIOUS_TOKEN, 2};
    static const int32_t to[] = {LT_NO_SLOT, 0, LT_NO_SLOT, 1, LT_NO_SLOT};
    static const int32_t slot_pages[SLOTS * PAGES_PER_SLOT] = {4, 2, 8, 0, 7, 3, 6, 1, 5};
    int width = *(const int *)parameters, tokens = LT_COUNT(from);
    lt_shift_hidden_args args = {tokens, width, rig_input(r, tokens, width, LT_F32, 1)};
    args.shifted = rig_output(r, tokens, width, LT_F32, 0);
    args.from = rig_copy(r, from, sizeof from);
    args.to = rig_copy(r, to, sizeof to);
    args.states = (lt_paged_states){rig_vector(r, LT_COUNT(slot_pages) * 256, 0, 1), 1024,          1024, 512,
                                    rig_copy(r, slot_pages, sizeof slot_pages),      PAGES_PER_SLOT};
    while (rig_repeat(r))
        r->kernels->shift_hidden(r->exec, &args);
}

static void expand_case(rig *r, const void *parameters) {
    int vocab = *(const int *)parameters, tokens = 3, width = (vocab + 1) / 2;
    int32_t *rows = rig_memory(r, (size_t)vocab * sizeof *rows), *host = rig_host(r, rows);
    for (int token = 0; token < vocab; token++)
        host[token] = token % 2 ? -1 : width - 1 - token / 2;
    lt_expand_logits_args args = {
        .tokens = tokens, .vocab = vocab, .input = rig_input(r, tokens, width, LT_F32, 1), .rows = rows};
    args.output = (lt_rows){rig_memory(r, (size_t)(tokens * vocab) * sizeof(float)), LT_F32, vocab};
    while (rig_repeat(r))
        r->kernels->expand_logits(r->exec, &args);
}

typedef struct prepare_shape {
    bool drafts;
    int pass;
    lt_draft_block block;
} prepare_shape;

enum { STEP_TOKENS = 107, STEP_SEQUENCES = 3 };

/* Two decodes that continue a step in flight, one of them with a lookup and past its limit, and a prefill
 * chunk. */
static lt_step_arrays make_step(rig *r) {
    static const lt_step_sequence sequences[STEP_SEQUENCES] = {{.batch_slot = 1,
                                                                .count = 3,
                                                                .last_sample = 2,
                                                                .limit = 128,
                                                                .draft_tokens = 2,
                                                                .continues = true,
                                                                .proposed = 1,
                                                                .lookup = -1},
                                                               {.batch_slot = 0,
                                                                .count = 4,
                                                                .first_token = 3,
                                                                .last_sample = 6,
                                                                .limit = 17,
                                                                .draft_tokens = 3,
                                                                .continues = true,
                                                                .proposed = 2},
                                                               {.batch_slot = 2,
                                                                .start = 9,
                                                                .count = 100,
                                                                .first_token = 7,
                                                                .last_sample = 7,
                                                                .limit = 109,
                                                                .repeats = 2,
                                                                .restarts = true}};
    static const lt_slot_progress progress[] = {{15, 4, 2, {21, 22}, {31, 32}}, {29, 5, 1, {23}, {33}}, {0}};
    static const lt_draft_plan plans[] = {{2, 100, {7, 8}}, {6, 17, {9, 10}}};
    static const lt_sample_request samples[] = {
        {1, 30, -1, 5, 2},     {1, 31, -1, 5, 2, 1},  {1, 32, -1, 5, 2, 2},  {0, 16, -1, -1, 3},
        {0, 17, -1, -1, 3, 1}, {0, 18, -1, -1, 3, 2}, {0, 19, -1, -1, 3, 3}, {2, 109, 0, -1}};
    static const latens_logprobs results[] =
        {{4}, {5}, {LT_TOKEN_REJECTED}, {6}, {LT_TOKEN_REJECTED}, {LT_TOKEN_REJECTED}, {LT_TOKEN_REJECTED},
         {0}},
                                 draft_results[] = {{11}, {-1}, {12}, {13}};
    static const int32_t sample_tokens[] = {0, 1, 2, 3, 4, 5, 6, 106}, lookup[] = {21, 22, 41, 42, 43, 44};
    return (lt_step_arrays){.sequence_count = STEP_SEQUENCES,
                            .plan_count = 2,
                            .drafts = 2,
                            .sequences = rig_copy(r, sequences, sizeof sequences),
                            .plans = rig_copy(r, plans, sizeof plans),
                            .lookup_tokens = rig_copy(r, lookup, sizeof lookup),
                            .samples = rig_copy(r, samples, sizeof samples),
                            .sample_tokens = rig_copy(r, sample_tokens, sizeof sample_tokens),
                            .results = rig_copy(r, results, sizeof results),
                            .draft_results = rig_copy(r, draft_results, sizeof draft_results),
                            .progress = rig_copy(r, progress, sizeof progress),
                            .latest = rig_copy(r, lookup, sizeof lookup)};
}

static int32_t *numbers(rig *r, int count) {
    int32_t *values = rig_permutation(r, count), *copy = rig_copy(r, values, (size_t)count * sizeof *values);
    free(values);
    return copy;
}

static void prepare_case(rig *r, const void *parameters) {
    enum { GROUPS = 2, STRIDE = 16 };
    static const lt_row_group groups[GROUPS] = {{.page_size = 8}, {.page_size = 4, .row_shift = 2}};
    const prepare_shape *shape = parameters;
    lt_prepare_batch_args args = {.sequences = shape->drafts ? 2 : STEP_SEQUENCES,
                                  .tokens = shape->drafts ? 2 * (1 + shape->block.masks) : STEP_TOKENS,
                                  .step = make_step(r),
                                  .tables = {.stride = STRIDE,
                                             .group_count = GROUPS,
                                             .group_stride = (int64_t)STEP_SEQUENCES * STRIDE,
                                             .groups = rig_copy(r, groups, sizeof groups),
                                             .shard = {1, 2, 1}},
                                  .first_visible = 1,
                                  .hidden_slots = 4,
                                  .drafts = shape->drafts,
                                  .pass = shape->pass,
                                  .block = shape->block};
    args.tables.pages = numbers(r, GROUPS * STEP_SEQUENCES * STRIDE);
    args.step.save_slots = numbers(r, STEP_TOKENS);
    lt_batch_arrays *to = &args.to;
    int32_t **integers[] = {&to->ids,         &to->save_slots,   &to->positions,    &to->slots,
                            &to->hidden_from, &to->hidden_to,    &to->query_starts, &to->own_lengths,
                            &to->batch_slots, &to->resume_slots, &to->hidden_rows,  &to->window_ends};
    for (size_t i = 0; i < LT_COUNT(integers); i++)
        *integers[i] = numbers(r, GROUPS * STEP_TOKENS);
    *(int32_t *)rig_host(r, to->ids) = ~1;
    to->visible = rig_memory(r, STEP_TOKENS * sizeof(lt_visible));
    to->own_visible = rig_memory(r, (size_t)GROUPS * STEP_TOKENS * sizeof(lt_visible));
    to->draft_samples = rig_memory(r, STEP_SEQUENCES * sizeof(lt_sample_request));
    while (rig_repeat(r))
        r->kernels->prepare_batch(r->exec, &args);
}

static void progress_case(rig *r, const void *parameters) {
    (void)parameters;
    lt_step_arrays step = make_step(r);
    step.save_slots = numbers(r, STEP_TOKENS);
    while (rig_repeat(r))
        r->kernels->record_progress(r->exec, &step);
}

void check_drafting(void) {
    static const verify_shape shapes[] = {{9},    {9, true},    {9, true, true},
                                          {2500}, {2500, true}, {2500, true, true}};
    for (const verify_shape *p = shapes; p < shapes + LT_COUNT(shapes); p++)
        rig_check(verify_case, p, RIG_SMALL, "verify %s draft tokens of %d%s",
                  p->at_random ? "random" : "greedy", p->vocab, p->by_block ? " by block" : "");
    static const int widths[] = {7, 600};
    for (int i = 0; i < 2; i++) {
        rig_check(shift_case, &widths[i], RIG_SMALL, "shift_hidden %d", widths[i]);
        rig_check(expand_case, &widths[i], RIG_SMALL, "expand_logits %d", widths[i]);
    }
    static const prepare_shape passes[] = {
        {false}, {true}, {true, 1}, {true, 0, {3, 9}}, {true, 0, {2, 9, true}}};
    for (const prepare_shape *p = passes; p < passes + LT_COUNT(passes); p++)
        rig_check(prepare_case, p, RIG_SMALL, "prepare_batch for %s pass %d with %d masks",
                  p->drafts ? "draft" : "target", p->pass, p->block.masks);
    rig_check(progress_case, NULL, RIG_SMALL, "record_progress");
}
