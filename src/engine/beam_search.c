#include "engine/beam_search.h"

#include <math.h>
#include <stdlib.h>

/* A beam is its last token, and the beam that this extends. Beam 0 is the empty one. */
typedef struct beam {
    latens_logprobs last;
    int32_t parent, length;
    int32_t child;  /* the next beam on the way to the one that is being given out */
    bool stops;     /* its last token ends a reply */
    double logprob; /* of all its tokens */
} beam;

typedef struct ranked_beam {
    double score;
    int32_t beam;
} ranked_beam;

typedef struct runner {
    lt_request *reply;
    int32_t beam; /* the one that it extends in this round, or -1 */
    bool has_reported;
} runner;

struct lt_beam_search {
    lt_request_input *input;
    int32_t width;
    LT_VEC(beam) beams;
    LT_VEC(beam) extensions;   /* of this round; see keep_best_extensions */
    LT_VEC(ranked_beam) ended; /* best first, and at most `width` between rounds */
    LT_VEC(int32_t) tokens;    /* scratch: the prompt, and then a beam */
    lt_alternatives likeliest; /* scratch */
    int32_t given;             /* the beam whose last token was given out last */
    latens_error failure;
    runner runners[]; /* [width] */
};

lt_beam_search *lt_beam_search_create(lt_request_input *input) {
    int32_t width = LT_MAX(input->settings.n, 1);
    lt_beam_search *search = calloc(1, sizeof *search + (size_t)width * sizeof *search->runners);
    if (!search || !LT_VEC_PUSH(&search->beams, (beam){0})) {
        free(search);
        return NULL;
    }
    search->input = input;
    search->width = width;
    for (int32_t i = 1; i < width;
         i++) /* all replies start on the prompt, and one set of results is enough */
        search->runners[i].beam = -1;
    return search;
}

void lt_beam_search_destroy(lt_beam_search *search) {
    if (!search)
        return;
    free(search->beams.items);
    free(search->extensions.items);
    free(search->ended.items);
    free(search->tokens.items);
    free(search->likeliest.items);
    free(search);
}

lt_request **lt_beam_search_reply(lt_beam_search *search, int32_t index) {
    return &search->runners[index].reply;
}

static int by_logprob(const void *left, const void *right) {
    const beam *a = left, *b = right;
    if (a->logprob != b->logprob)
        return a->logprob < b->logprob ? 1 : -1;
    return a->parent != b->parent ? a->parent - b->parent : a->last.token - b->last.token;
}

/* Sorts the extensions, and keeps the best `width` that go on and the best `width` that stop. All are equally
 * long, so no other can win. */
static void keep_best_extensions(lt_beam_search *search) {
    beam *all = search->extensions.items;
    int32_t seen[2] = {0};
    size_t kept = 0;
    qsort(all, search->extensions.count, sizeof *all, by_logprob);
    for (size_t i = 0; i < search->extensions.count; i++)
        if (seen[all[i].stops]++ < search->width)
            all[kept++] = all[i];
    search->extensions.count = kept;
}

/* Twice as many alternatives as beams leave enough live ones, whichever of them end the reply. */
static latens_status add_extensions(lt_beam_search *search, int32_t parent, const lt_sequence_update *update,
                                    latens_error *error) {
    const lt_request_input *input = search->input;
    int32_t count = 2 * search->width;
    search->likeliest.count = 0;
    if (update->token_logits &&
        !lt_append_alternatives(&search->likeliest, update->token_logits, input->rules->vocab, update->token,
                                LT_MAX(count, LATENS_MAX_LOGPROBS)))
        return LT_FAIL_MEMORY(error);
    const beam *from = &search->beams.items[parent];
    const latens_alternative *many = update->token_logits ? search->likeliest.items : NULL;
    beam next = {.last = *update->token, .parent = parent, .length = from->length + 1};
    next.last.top_count = LT_MIN(LT_MAX(input->settings.logprobs, 0), input->rules->vocab);
    for (int32_t i = 0; many && i < next.last.top_count; i++) {
        next.last.top_tokens[i] = many[i].token;
        next.last.top_logprobs[i] = many[i].logprob;
    }
    for (int32_t i = 0; i < count; i++) {
        next.last.token = many ? many[i].token : update->token->top_tokens[i];
        next.last.logprob = many ? many[i].logprob : update->token->top_logprobs[i];
        next.logprob = from->logprob + next.last.logprob;
        next.stops = lt_request_stops_at(input, next.last.token);
        if (!LT_VEC_PUSH(&search->extensions, next))
            return LT_FAIL_MEMORY(error);
    }
    keep_best_extensions(search);
    return LATENS_OK;
}

static int by_score(const void *left, const void *right) {
    const ranked_beam *a = left, *b = right;
    return a->score != b->score ? (a->score < b->score ? 1 : -1) : a->beam - b->beam;
}

static double score_of(const lt_beam_search *search, double logprob, int32_t length) {
    double score = logprob / pow(length, search->input->settings.length_penalty);
    return isnan(score) ? logprob : score;
}

/* Makes the round's extensions the runners' beams, and puts those that end a reply among the ended. */
static latens_status choose_beams(lt_beam_search *search, latens_error *error) {
    int32_t live = 0, max_tokens = lt_request_max_tokens(search->input);
    for (size_t i = 0; i < search->extensions.count; i++) {
        const beam *next = &search->extensions.items[i];
        ranked_beam ranked = {score_of(search, next->logprob, next->length), (int32_t)search->beams.count};
        bool ends = next->stops || next->length == max_tokens;
        if (!LT_VEC_PUSH(&search->beams, *next) || (ends && !LT_VEC_PUSH(&search->ended, ranked)))
            return LT_FAIL_MEMORY(error);
        if (!next->stops)
            search->runners[live++].beam = ends ? -1 : ranked.beam;
    }
    while (live < search->width)
        search->runners[live++].beam = -1;
    if (search->ended.count)
        qsort(search->ended.items, search->ended.count, sizeof(ranked_beam), by_score);
    search->ended.count = LT_MIN(search->ended.count, (size_t)search->width);
    search->extensions.count = 0;
    return LATENS_OK;
}

/* Further tokens only lower a beam's log-probability, which bounds the score that the best live one can
 * reach.
 */
static bool can_improve(const lt_beam_search *search) {
    if (search->runners[0].beam < 0)
        return false;
    const beam *best = &search->beams.items[search->runners[0].beam];
    double bound = fmax(score_of(search, best->logprob, best->length + 1),
                        score_of(search, best->logprob, lt_request_max_tokens(search->input)));
    return search->ended.count < (size_t)search->width ||
           bound > search->ended.items[search->width - 1].score;
}

static latens_status start_runner(lt_beam_search *search, runner *own, lt_scheduler *scheduler,
                                  latens_error *error) {
    lt_sequence_spec spec = lt_request_spec(own->reply);
    int32_t count = spec.prompt_count + search->beams.items[own->beam].length;
    if (!LT_VEC_RESERVE(&search->tokens, (size_t)count))
        return LT_FAIL_MEMORY(error);
    memcpy(search->tokens.items, spec.prompt, (size_t)spec.prompt_count * sizeof *spec.prompt);
    for (const beam *at = &search->beams.items[own->beam]; at->length; at = &search->beams.items[at->parent])
        search->tokens.items[spec.prompt_count + at->length - 1] = at->last.token;
    spec.prompt = search->tokens.items;
    spec.prompt_count = count;
    spec.lends_prompt = false;
    spec.is_tentative = true;
    own->has_reported = false;
    return lt_scheduler_add(scheduler, &spec, &own->reply->beam_sequence, error);
}

static latens_status start_round(lt_beam_search *search, lt_scheduler *scheduler, bool *has_ended,
                                 latens_error *error) {
    for (int32_t i = 0; i < search->width; i++)
        if (!search->runners[i].reply) /* it could not start */
            return LT_FAIL_MEMORY(error);
    LT_TRY(choose_beams(search, error));
    if (!can_improve(search))
        return LATENS_OK;
    for (int32_t i = 0; i < search->width && search->runners[i].beam >= 0; i++)
        LT_TRY(start_runner(search, &search->runners[i], scheduler, error));
    *has_ended = false;
    return LATENS_OK;
}

/* A reply keeps its first sequence, whose counts and times its outputs report. */
bool lt_beam_search_take(lt_beam_search *search, lt_request *reply, const lt_sequence_update *update,
                         lt_scheduler *scheduler) {
    runner *own = &search->runners[reply->index];
    if (update->not_finite)
        lt_fail_not_finite(&search->failure);
    else if (own->beam >= 0)
        add_extensions(search, own->beam, update, &search->failure);
    if (reply->beam_sequence)
        lt_scheduler_finish(scheduler, reply->beam_sequence);
    reply->beam_sequence = NULL;
    own->has_reported = true;
    for (int32_t i = 0; i < search->width; i++)
        if (search->runners[i].reply && !search->runners[i].has_reported)
            return false;
    bool has_ended = true;
    if (!search->failure.status)
        start_round(search, scheduler, &has_ended, &search->failure);
    return has_ended;
}

lt_output *lt_beam_search_next_output(lt_beam_search *search, lt_request *reply) {
    if (search->failure.status)
        return lt_request_abandon(reply, &search->failure);
    beam *beams = search->beams.items;
    int32_t last = search->ended.items[reply->index].beam;
    if (!reply->generated)
        for (search->given = last; search->given; search->given = beams[search->given].parent)
            beams[beams[search->given].parent].child = search->given;
    search->given = beams[search->given].child;
    return lt_request_advance(reply, &(lt_sequence_update){.token = &beams[search->given].last,
                                                           .at_length = search->given == last});
}
