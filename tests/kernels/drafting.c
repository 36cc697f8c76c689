/* Verification, and a drafter's inputs. */
#include "rig.h"

enum { DRAFTS = 3, SEATS = 24, RUN = DRAFTS + 1, ROWS = SEATS * RUN };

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

static lt_sample_args make_seats(rig *r, int vocab) {
    lt_sample_args args = {.vocab = vocab, .settings = rig_memory(r, SEATS * sizeof(lt_sampling))};
    args.counts = rig_memory(r, SEATS * (size_t)vocab * sizeof *args.counts);
    args.latest = rig_memory(r, SEATS * sizeof *args.latest);
    memset(rig_host(r, args.counts), 0, SEATS * (size_t)vocab * sizeof *args.counts);
    lt_sampling *settings = rig_host(r, args.settings);
    for (int seat = 0; seat < SEATS; seat++)
        settings[seat] = (lt_sampling){.temperature = seat % 4 ? 0.8f : 0,
                                       .top_p = 1,
                                       .top_k = seat % 3 ? 0 : 4,
                                       .repetition_penalty = 1,
                                       .frequency_penalty = seat % 2 ? 1.5f : 0,
                                       .seed = (uint64_t)seat};
    return args;
}

/* A few tokens hold nearly all the mass, so that guesses among them often stand. */
static lt_rows make_logits(rig *r, int rows, int vocab) {
    lt_rows logits = rig_input(r, rows, vocab, LT_F32, 1);
    for (int row = 0; row < rows; row++)
        for (int token = 0; token < 2; token++)
            ((float *)rig_host(r, lt_row(logits, row)))[token ? vocab - 1 : 0] += 2 + logf((float)vocab);
    return logits;
}

/* A drafter leaves its masses, the target samples runs of every length, and they are verified. */
static void verify_case(rig *r, const void *parameters) {
    const verify_shape *p = parameters;
    lt_sample_args draft = make_seats(r, p->vocab), target = draft;
    lt_verify_args args = {.drafts = DRAFTS, .by_block = p->by_block};
    draft.count = SEATS;
    draft.greedy = !p->at_random;
    draft.results = make_results(r, SEATS);
    draft.draws = rig_memory(r, SEATS * sizeof(lt_draw));
    lt_rows draft_logits = make_logits(r, DRAFTS * SEATS, p->vocab);
    target.logits = make_logits(r, ROWS, p->vocab);
    target.results = make_results(r, ROWS);
    target.draws = rig_memory(r, ROWS * sizeof(lt_draw));
    ((float *)rig_host(r, lt_row(target.logits, 17)))[1] = NAN;
    for (int seat = 0; seat < SEATS; seat++) {
        int guesses = seat % 7 < DRAFTS ? seat % 7 : DRAFTS;
        *(lt_draw *)rig_host(r, &draft.draws[seat]) = (lt_draw){SEATS - 1 - seat, 50, -1, -1};
        for (int i = 0; i <= guesses; i++)
            *(lt_draw *)rig_host(r, &target.draws[target.count++]) =
                (lt_draw){seat, 50 + i, -1, -1, guesses, i, (int)rig_random(r, 2) * (p->vocab - 1)};
    }
    if (p->at_random) {
        target.masses = rig_output(r, ROWS, p->vocab, LT_F32, 1e-5f);
        args.draft_masses = rig_output(r, SEATS * DRAFTS, p->vocab, LT_F32, 1e-5f);
    }
    args.sampled = target;
    rig_scratch(r, lt_sample_scratch(r->target, ROWS, p->vocab));
    while (rig_repeat(r)) {
        for (int i = 0; i < DRAFTS; i++) {
            draft.draft = 1 + i;
            draft.logits = lt_rows_at(draft_logits, (int64_t)i * SEATS, 0);
            if (p->at_random)
                draft.masses =
                    (lt_rows){lt_row(args.draft_masses, i), LT_F32, DRAFTS * args.draft_masses.stride};
            r->kernels->sample(r->exec, &draft);
        }
        r->kernels->sample(r->exec, &target);
        r->kernels->verify(r->exec, &args);
    }
    keep_only_tokens(r, draft.results, SEATS);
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

typedef struct prepare_shape {
    int pass;
    lt_draft_block block;
} prepare_shape;

static void prepare_case(rig *r, const void *parameters) {
    const prepare_shape *shape = parameters;
    static const lt_draft_plan plans[] = {{2, 100, {7, 8}}, {3, 17, {9, 10}}};
    static const lt_draw draws[] = {
        {1, 30, -1, 5, 2}, {1, 31, -1, 5, 2, 1}, {1, 32, -1, 5, 2, 2}, {0, 16, -1, -1}};
    static const latens_logprobs results[] = {{4}, {5}, {LT_TOKEN_REJECTED}, {6}}, guesses[] = {{11}, {-1}};
    static const int32_t numbers[] = {3, 1, 2, 0, 7, 5, 6, 4};
    const int32_t *table = rig_copy(r, numbers, sizeof numbers);
    lt_prepare_draft_args args = {2,
                                  shape->pass,
                                  rig_copy(r, plans, sizeof plans),
                                  rig_copy(r, draws, sizeof draws),
                                  table,
                                  table,
                                  rig_copy(r, results, sizeof results),
                                  table,
                                  4,
                                  8,
                                  {1, 2, 1},
                                  rig_copy(r, guesses, sizeof guesses),
                                  1,
                                  shape->block};
    int32_t *out = rig_memory(r, 80 * sizeof *out);
    args.inputs = (lt_draft_inputs){
        out,      out + 8,  out + 16, (lt_visible *)(out + 24), out + 40, out + 44, out + 46,
        out + 48, out + 50, out + 52, (lt_draw *)(out + 54)};
    while (rig_repeat(r))
        r->kernels->prepare_draft(r->exec, &args);
}

void check_drafting(void) {
    static const verify_shape shapes[] = {{9},    {9, true},    {9, true, true},
                                          {2500}, {2500, true}, {2500, true, true}};
    for (const verify_shape *p = shapes; p < shapes + LT_COUNT(shapes); p++)
        rig_check(verify_case, p, RIG_SMALL, "verify %s guesses of %d%s", p->at_random ? "random" : "greedy",
                  p->vocab, p->by_block ? " by block" : "");
    static const int widths[] = {7, 600};
    for (int i = 0; i < 2; i++)
        rig_check(shift_case, &widths[i], RIG_SMALL, "shift_hidden %d", widths[i]);
    static const prepare_shape passes[] = {{0}, {1}, {0, {3, 9}}, {0, {2, 9, true}}};
    for (const prepare_shape *p = passes; p < passes + LT_COUNT(passes); p++)
        rig_check(prepare_case, p, RIG_SMALL, "prepare_draft pass %d with %d masks", p->pass, p->block.masks);
}
