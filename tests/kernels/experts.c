/* Routing and feed-forward layers. */
#include "rig.h"

#include <stdlib.h>

typedef struct route_shape {
    int hidden, experts;
    lt_dtype stored;
    lt_router router;
    bool ties; /* every expert has the same weights */
    int tokens;
} route_shape;

/* A NaN token may go to any distinct experts, with any shares. Replaces its choice with a verdict. */
static void judge_nan_tokens(rig *r, const lt_route_args *args) {
    int chosen = args->router.chosen;
    for (int64_t t = 1; t < args->tokens; t += RIG_PERIOD) {
        int32_t *ids = rig_host(r, args->ids + t * chosen);
        bool valid = true;
        for (int j = 0; j < chosen; j++)
            for (int k = 0; k <= j; k++)
                valid =
                    valid && ids[j] >= 0 && ids[j] < args->router.weight.rows && (k == j || ids[k] != ids[j]);
        memset(ids, valid, (size_t)chosen * sizeof *ids);
        memset(rig_host(r, args->shares + t * chosen), 0, (size_t)chosen * sizeof *args->shares);
    }
}

static void route_case(rig *r, const void *parameters) {
    const route_shape *shape = parameters;
    lt_route_args args = {.tokens = rig_tokens(r, shape->tokens), .router = shape->router};
    args.input = rig_input(r, args.tokens, shape->hidden, LT_F32, 3);
    rig_set(r, args.input, 1, 0, NAN);
    args.norm = rig_norm(r, shape->hidden);
    args.router.weight = rig_weights(r, 1, shape->experts, shape->hidden, shape->stored);
    if (shape->ties)
        memset(rig_host(r, args.router.weight.data), 0, lt_weight_bytes(args.router.weight));
    else if (shape->router.sigmoid)
        args.router.bias = rig_vector(r, (size_t)shape->experts, -0.5f, 0.15f);
    args.hidden = rig_output(r, args.tokens, shape->hidden, r->dtype, 2e-5f);
    args.ids = rig_table(r, args.tokens, args.router.chosen, LT_F32, 0);
    args.shares = rig_table(r, args.tokens, args.router.chosen, LT_F32, r->dtype == LT_F32 ? 2e-5f : 1e-3f);
    rig_scratch(r, lt_route_scratch(r->target, args.tokens, shape->hidden, shape->experts));
    rig_work(r, (double)lt_weight_bytes(args.router.weight),
             2.0 * args.tokens * shape->experts * shape->hidden);
    while (rig_repeat(r))
        r->kernels->route(r->exec, &args);
    judge_nan_tokens(r, &args);
}

typedef struct layer_shape {
    int tokens, hidden, shared_width, expert_width, experts, chosen;
    lt_dtype stored;
    bool crowded; /* every token takes the same experts */
    float limit;
    int foreign; /* experts of other ranks, before these and again after */
    lt_situ situ;
    size_t groups; /* which of rig_groups */
    bool rounded;  /* lt_feed_forward_args.may_round */
} layer_shape;

static void step_to_next(lt_weight *weight) {
    weight->data = (const char *)weight->data + lt_weight_bytes(*weight);
    if (weight->scales)
        weight->scales += lt_scale_count(*weight);
    if (weight->groups.scales)
        weight->groups.scales = (const char *)weight->groups.scales + lt_scale_bytes(*weight);
}

static void make_mlps(rig *r, int count, const layer_shape *shape, int width, lt_mlp *mlps) {
    lt_dtype dtype = rig_weight_dtype(r, shape->stored);
    int hidden = shape->hidden;
    lt_scale_groups in = rig_groups(dtype, hidden, shape->groups),
                    out = rig_groups(dtype, width, shape->groups);
    lt_weight gate = rig_grouped_weights(r, count, width, hidden, dtype, in);
    lt_weight up = rig_grouped_weights(r, count, width, hidden, dtype, in);
    lt_weight down = rig_grouped_weights(r, count, hidden, width, dtype, out);
    for (int i = 0; i < count; i++) {
        mlps[i] = (lt_mlp){gate, up, down};
        step_to_next(&gate);
        step_to_next(&up);
        step_to_next(&down);
    }
}

static void choose_experts(rig *r, const layer_shape *shape, lt_feed_forward_args *args) {
    args->ids = rig_table(r, args->tokens, shape->chosen, LT_F32, 0);
    args->shares = rig_table(r, args->tokens, shape->chosen, LT_F32, 0);
    int32_t *ids = rig_host(r, args->ids);
    float *shares = rig_host(r, args->shares);
    for (int first = 0; first < RIG_PERIOD; first++) {
        int32_t *order =
            rig_permutation(r, shape->crowded ? shape->chosen : shape->experts + 2 * shape->foreign);
        for (int t = first; t < args->tokens; t += RIG_PERIOD)
            for (int j = 0; j < shape->chosen; j++) {
                ids[t * shape->chosen + j] = order[j];
                shares[t * shape->chosen + j] = 1 / (float)(1 + j + first % 3);
            }
        free(order);
    }
}

static void feed_forward_case(rig *r, const void *parameters) {
    const layer_shape *shape = parameters;
    lt_dtype dtype = rig_weight_dtype(r, shape->stored);
    lt_mlp experts[LT_MAX_EXPERTS];
    lt_feed_forward_args args = {.tokens = rig_tokens(r, shape->tokens), .expert_limit = shape->limit};
    args.situ = shape->situ;
    args.may_round = shape->rounded;
    bool may_round = rig_may_round(r, dtype, shape->tokens, shape->hidden);
    args.input = may_round ? rig_e4m3_input(r, args.tokens, shape->hidden)
                           : rig_input(r, args.tokens, shape->hidden, r->dtype, 1);
    rig_set(r, args.input, 1, 0, NAN);
    args.output = rig_input(r, args.tokens, shape->hidden, LT_F32, 0.3f);
    if (shape->shared_width)
        make_mlps(r, 1, shape, shape->shared_width, &args.shared);
    uint64_t read = 0;
    if (shape->experts) {
        make_mlps(r, shape->experts, shape, shape->expert_width, experts);
        args.experts = experts;
        args.expert_count = shape->experts;
        args.first_expert = shape->foreign;
        args.chosen = shape->chosen;
        args.experts_read = rig_copy(r, &read, sizeof read);
        choose_experts(r, shape, &args);
    }
    lt_weight gate = shape->experts ? experts->gate : args.shared.gate;
    /* What `down` multiplies is a product of two sums, and has long tails. */
    float tolerance = shape->rounded ? rig_rounded_tolerance(r, 12) : rig_tolerance(r);
    rig_allow(r, args.output.data, LT_F32, may_round ? RIG_E4M3_TOLERANCE : tolerance);
    double element_bytes = (double)(lt_weight_bytes(gate) + lt_scale_bytes(gate)) / gate.rows / gate.columns;
    rig_scratch(r, lt_feed_forward_scratch(r->target, args.tokens, shape->hidden, shape->shared_width,
                                           shape->expert_width, shape->experts, shape->chosen));
    while (rig_repeat(r)) {
        r->kernels->feed_forward(r->exec, &args);
        read = shape->experts ? *(uint64_t *)rig_host(r, args.experts_read) : 0;
        double column = 3.0 * shape->hidden;
        rig_work(r, column * (shape->shared_width + (double)read * shape->expert_width) * element_bytes,
                 2 * column * args.tokens * (shape->shared_width + shape->chosen * shape->expert_width));
    }
}

static void check_layer(layer_shape s, rig_size size) {
    size = rig_size_for(size, 3.0 * s.tokens * s.hidden * (s.shared_width + s.chosen * s.expert_width));
    rig_check(feed_forward_case, &s, size, "feed_forward %d x %d, shared %d, %d of %d x %d %s%s%s%s%s%s",
              s.tokens, s.hidden, s.shared_width, s.chosen, s.experts, s.expert_width,
              lt_dtype_name(s.stored), s.crowded ? " crowded" : "", s.limit > 0 ? " limited" : "",
              s.foreign ? " foreign" : "", s.situ.gate_bound > 0 ? " situ" : "", s.rounded ? " rounded" : "");
}

void check_experts(void) {
    static const route_shape routers[] = {
        {2048, 64, LT_BF16,
         .router = {.chosen = 6, .groups = 1, .chosen_groups = 1, .group_votes = 1, .scale = 1}},
        {256, 160, LT_F16,
         .router = {.chosen = 6, .groups = 8, .chosen_groups = 3, .group_votes = 1, .scale = 16}},
        {448, 256, LT_BF16, .router = {{0}, NULL, true, true, 8, 8, 4, 2, 2.5f}},
        {200, 896, LT_F32, .router = {{0}, NULL, true, true, 16, 1, 1, 2, 1.8f}},
        {77, 6, LT_BF16, .router = {{0}, NULL, false, true, 6, 1, 1, 1, 1}},
        {64, 48, LT_BF16, .router = {{0}, NULL, true, false, 7, 4, 2, 2, 1}, .ties = true},
    };
    static const int route_counts[] = {0, 1, 9, 32, 33, 300};
    for (size_t i = 0; i < LT_COUNT(routers) * LT_COUNT(route_counts); i++) {
        route_shape s = routers[i / LT_COUNT(route_counts)];
        s.tokens = route_counts[i % LT_COUNT(route_counts)];
        rig_check(route_case, &s, RIG_SMALL, "route %d x %d, %d of %d", s.tokens, s.hidden, s.router.chosen,
                  s.experts);
    }

    static const int counts[] = {0, 1, 2, 5, 8, 9, 17, 33, 64, 65, 130, 300, 1100};
    for (size_t i = 0; i < LT_COUNT(counts); i++) {
        int n = counts[i];
        lt_dtype stored = (lt_dtype)(i % 3);
        check_layer((layer_shape){n, 256, 256, 128, 16, 4, LT_BF16, false}, n > 1000 ? RIG_LARGE : RIG_SMALL);
        check_layer((layer_shape){n, 192, 0, 64, 8, 2, LT_BF16, true}, RIG_SMALL);
        check_layer((layer_shape){n, 200, 72, 72, 6, 3, stored, false}, RIG_SMALL);
        check_layer((layer_shape){n, 51, 35, 21, 300, 8, stored, false}, RIG_SMALL);
        check_layer((layer_shape){n, 128, 704, 0, 0, 0, stored, false}, RIG_SMALL);
        check_layer((layer_shape){n, 128, i % 2 ? 0 : 64, 64, 2, 3, LT_BF16, .foreign = 3}, RIG_SMALL);
        check_layer((layer_shape){n, 128, 64, 64, 4, 2, stored, .situ = {0.7f, 2}}, RIG_SMALL);
    }
    /* Few columns, and more choices than a GPU sums at once. */
    for (int n = 1; n <= 8; n += 3)
        check_layer((layer_shape){n, 2240, n == 4 ? 0 : 192, 64, 40, 16, LT_BF16, false}, RIG_LARGE);
    /* Enough pairs for a GPU to sort them in several blocks. */
    check_layer((layer_shape){1100, 64, 0, 32, 21, 5, LT_BF16, .foreign = 2}, RIG_SMALL);
    static const int real_counts[] = {1, 8, 64, 512};
    for (size_t i = 0; i < LT_COUNT(real_counts); i++) {
        check_layer((layer_shape){real_counts[i], 2048, 2816, 1408, 8, 3, LT_BF16, false}, RIG_LARGE);
        check_layer((layer_shape){real_counts[i], 2048, 10944, 0, 0, 0, LT_BF16, false}, RIG_LARGE);
    }
}

void check_fp8_experts(void) {
    static const int counts[] = {0, 1, 2, 4, 5, 8, 9, 16, 17, 65, 300};
    for (size_t i = 0; i < LT_COUNT(counts); i++) {
        int n = counts[i];
        float limit = i % 2 ? 0.5f : 0;
        check_layer((layer_shape){n, 320, 272, 144, 6, 3, LT_E4M3, false, limit}, RIG_SMALL);
        check_layer((layer_shape){n, 256, 0, 160, 4, 2, LT_E4M3, true, 0.5f - limit}, RIG_SMALL);
        check_layer((layer_shape){n, 131, 35, 133, 5, 2, LT_E4M3, false, limit}, RIG_SMALL);
        check_layer((layer_shape){n, 144, 576, 0, 0, 0, LT_E4M3, false}, RIG_SMALL);
        check_layer((layer_shape){n, 128, 128, 128, 2, 3, LT_E4M3, .foreign = 3}, RIG_SMALL);
        check_layer((layer_shape){n, 128, 128, 128, 2, 1, LT_E4M3, .situ = {0.7f, 2}}, RIG_SMALL);
        check_layer((layer_shape){n, 128, 64, 96, 8, 2, LT_BF16, false, 0.5f}, RIG_SMALL);
    }
    /* FP8 tensor cores take both products, the first alone, and the second alone. */
    check_layer((layer_shape){700, 1040, 528, 0, 0, 0, LT_E4M3, false}, RIG_LARGE);
    check_layer((layer_shape){700, 144, 528, 0, 0, 0, LT_E4M3, false}, RIG_SMALL);
    check_layer((layer_shape){700, 1040, 48, 0, 0, 0, LT_E4M3, false}, RIG_SMALL);
    static const int real_counts[] = {1, 8, 512};
    for (size_t i = 0; i < LT_COUNT(real_counts); i++) {
        check_layer((layer_shape){real_counts[i], 2048, 1408, 1408, 4, 2, LT_E4M3, false}, RIG_LARGE);
        check_layer((layer_shape){real_counts[i], 1024, 10944, 0, 0, 0, LT_E4M3, false}, RIG_LARGE);
    }
}

static void check_grouped_layer(layer_shape s, rig_size size) {
    if (size == RIG_SMALL && s.groups % 4 == 1)
        check_layer(s, size);
    s.rounded = true;
    check_layer(s, size);
}

void check_grouped_experts(void) {
    static const int counts[] = {0, 1, 2, 4, 5, 8, 9, 17, 65, 300}, real_counts[] = {1, 8, 64, 512};
    for (lt_dtype type = LT_INT8; type <= LT_E2M1; type++) {
        for (size_t i = 0; i < LT_COUNT(counts); i++) {
            int n = counts[i];
            check_grouped_layer(
                (layer_shape){n, 256, 128, 64, 6, 3, type, .limit = i % 2 ? 0.5f : 0, .groups = i},
                RIG_SMALL);
            check_grouped_layer((layer_shape){n, 96, 0, 160, 2, 3, type, .foreign = 3, .groups = i + 1},
                                RIG_SMALL);
            check_grouped_layer((layer_shape){n, 64, 576, 0, 0, 0, type, .groups = i + 2}, RIG_SMALL);
        }
        size_t usual = type == LT_INT8 ? 0 : 2; /* the groups that --quantization makes */
        for (size_t i = 0; i < LT_COUNT(real_counts); i++) {
            check_grouped_layer((layer_shape){real_counts[i], 2048, 2816, 1408, 8, 3, type, .groups = usual},
                                RIG_LARGE);
            check_grouped_layer((layer_shape){real_counts[i], 2048, 10944, 0, 0, 0, type, .groups = usual},
                                RIG_LARGE);
        }
    }
}
