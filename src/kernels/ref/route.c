#include "kernels/ref/ref.h"

/* Takes the open entry with the largest value: the lowest of equals, and NaN last. */
static int take_best(const float *values, bool *taken, int count) {
    int best = -1;
    for (int i = 0; i < count; i++)
        if (!taken[i] && (best < 0 || values[i] > values[best] || (isnan(values[best]) && !isnan(values[i]))))
            best = i;
    best = LT_MAX(best, 0);
    taken[best] = true;
    return best;
}

static void score_experts(const lt_route_args *args, int t, float *scores) {
    lt_weight weight = args->router.weight;
    double logits[LT_MAX_EXPERTS], largest = -INFINITY, sum = 0;
    for (int e = 0; e < weight.rows; e++) {
        logits[e] = lt_ref_dot(weight, e, 0, args->hidden, t, weight.columns);
        largest = fmax(largest, logits[e]);
    }
    for (int e = 0; e < weight.rows; e++)
        sum += exp(logits[e] - largest);
    for (int e = 0; e < weight.rows; e++)
        scores[e] =
            (float)(args->router.sqrt_softplus ? sqrt(fmax(logits[e], 0) + log1p(exp(-fabs(logits[e]))))
                    : args->router.sigmoid     ? lt_ref_sigmoid(logits[e])
                                               : exp(logits[e] - largest) / sum);
}

/* Marks the experts outside the best groups as taken. */
static void close_groups(const lt_router *router, const float *ranks, bool *taken) {
    int size = router->weight.rows / router->groups;
    float group_ranks[LT_MAX_EXPERTS] = {0};
    bool voted[LT_MAX_EXPERTS] = {0}, kept[LT_MAX_EXPERTS] = {0};
    for (int g = 0, first = 0; g < router->groups; g++, first += size)
        for (int vote = 0; vote < router->group_votes; vote++)
            group_ranks[g] += ranks[first + take_best(ranks + first, voted + first, size)];
    for (int g = 0; g < router->chosen_groups; g++)
        take_best(group_ranks, kept, router->groups);
    for (int e = 0; e < router->weight.rows; e++)
        taken[e] = !kept[e / size];
}

void lt_ref_route(lt_exec exec, const lt_route_args *args) {
    const lt_router *router = &args->router;
    lt_ref_rms_norm(exec, &(lt_rms_norm_args){.tokens = args->tokens,
                                              .width = router->weight.columns,
                                              .input = args->input,
                                              .norm = args->norm,
                                              .output = args->hidden});
    for (int t = 0; t < args->tokens; t++) {
        float scores[LT_MAX_EXPERTS] = {0}, ranks[LT_MAX_EXPERTS] = {0}, sum = 0;
        bool taken[LT_MAX_EXPERTS] = {0};
        score_experts(args, t, scores);
        for (int e = 0; e < router->weight.rows; e++)
            ranks[e] = scores[e] + (router->bias ? router->bias[e] : 0);
        if (router->groups > 1)
            close_groups(router, ranks, taken);

        int32_t *ids = args->ids + (int64_t)t * router->chosen;
        for (int j = 0; j < router->chosen; j++) {
            if (router->fixed) {
                int32_t entry = router->fixed[(int64_t)args->token_ids[t] * router->chosen + j],
                        times = entry / LT_MAX_EXPERTS;
                ids[j] = entry % LT_MAX_EXPERTS;
                scores[ids[j]] *= (float)times;
            } else {
                ids[j] = take_best(ranks, taken, router->weight.rows);
            }
            sum += scores[ids[j]];
        }
        for (int j = 0; j < router->chosen; j++)
            args->topk_weights[(int64_t)t * router->chosen + j] =
                scores[ids[j]] / (router->renormalize ? sum + 1e-20f : 1) * router->scale;
    }
}
