#include "kernels/cpu/arrays.h"
#include "kernels/cpu/operations.h"
#include "kernels/cpu/select.h"

typedef struct route_job {
    const lt_route_args *args;
    lt_rows logits;
} route_job;

/* Turns logits into scores, in place. */
static void score(const lt_router *router, float *x) {
    int experts = router->weight.rows;
    if (router->sqrt_softplus) {
        for (int e = 0; e < experts; e++)
            x[e] = lt_sqrt_softplus(x[e]);
    } else if (router->sigmoid) {
        for (int e = 0; e < experts; e += LANES)
            vec_store_up_to(x + e, vec_sigmoid(vec_load_up_to(x + e, experts - e)), experts - e);
    } else {
        double sum = lt_exponentiate(x, x, experts, lt_largest(x, experts), 1);
        lt_scale(x, x, experts, (float)(1 / sum), NULL);
    }
}

/* Keeps the experts of the best groups, in order, at the front of `ranks` and `ids`. Returns their number. */
static int keep_best_groups(const lt_router *router, float *ranks, int32_t *ids) {
    int size = router->weight.rows / router->groups;
    float group_ranks[LT_MAX_EXPERTS];
    int32_t best[LT_MAX_EXPERTS];
    bool kept[LT_MAX_EXPERTS] = {0};
    for (int g = 0, first = 0; g < router->groups; g++, first += size) {
        group_ranks[g] = 0;
        for (int i = 0, votes = lt_find_largest(ranks + first, size, router->group_votes, best); i < votes;
             i++)
            group_ranks[g] += ranks[first + best[i]];
    }
    for (int i = lt_find_largest(group_ranks, router->groups, router->chosen_groups, best); i > 0; i--)
        kept[best[i - 1]] = true;
    int count = 0;
    for (int g = 0; g < router->groups; g++)
        for (int e = g * size; kept[g] && e < (g + 1) * size; e++) {
            ranks[count] = ranks[e];
            ids[count++] = e;
        }
    return count;
}

static void choose_experts(const void *shared, int t) {
    const route_job *job = shared;
    const lt_router *router = &job->args->router;
    float *scores = lt_row(job->logits, t), ranks[LT_MAX_EXPERTS];
    int32_t candidates[LT_MAX_EXPERTS];
    int count = router->weight.rows;
    score(router, scores);
    for (int e = 0; e < count; e++) {
        ranks[e] = scores[e] + (router->bias ? router->bias[e] : 0);
        candidates[e] = e;
    }
    if (router->groups > 1)
        count = keep_best_groups(router, ranks, candidates);

    int32_t *ids = job->args->ids + (int64_t)t * router->chosen;
    float *topk_weights = job->args->topk_weights + (int64_t)t * router->chosen, sum = 0;
    int chosen = router->fixed ? router->chosen : lt_find_largest(ranks, count, router->chosen, ids);
    for (int j = 0; j < chosen; j++) {
        int32_t entry = router->fixed ? router->fixed[(int64_t)job->args->token_ids[t] * chosen + j]
                                      : candidates[ids[j]] + LT_MAX_EXPERTS;
        int32_t times = entry / LT_MAX_EXPERTS;
        ids[j] = entry % LT_MAX_EXPERTS;
        topk_weights[j] = scores[ids[j]] * (float)times;
        sum += topk_weights[j];
    }
    lt_scale(topk_weights, topk_weights, chosen, router->scale / (router->renormalize ? sum + 1e-20f : 1),
             NULL);
}

void lt_cpu_route(lt_exec exec, const lt_route_args *args) {
    lt_weight weight = args->router.weight;
    route_job job = {args, {lt_take_floats(&exec, (int64_t)args->tokens * weight.rows), LT_F32, weight.rows}};
    lt_rms_norm_args normalize = {args->tokens, weight.columns, args->input, .norm = args->norm,
                                  .output = args->hidden};
    lt_linear_args project = {args->tokens, LT_F32, args->hidden, .count = 1,
                              .projections = {{weight, NULL, job.logits}}};
    lt_cpu_rms_norm(exec, &normalize);
    lt_cpu_linear(exec, &project);
    lt_for_each_token(exec, args->tokens, choose_experts, &job);
}
