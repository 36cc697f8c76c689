/* Routing and feed-forward layers. */
#include "rig.h"

#include <stdlib.h>

typedef struct route_shape {
    int hidden, experts;
    lt_dtype stored;
    lt_router router;
    bool ties; /* every expert has the same weights */
    int tokens;
    bool hashed;
} route_shape;

/* A table in which experts count for nothing, once and twice. */
static void fix_experts(rig *r, lt_route_args *args) {
    int32_t table[RIG_PERIOD * LT_MAX_CHOSEN_EXPERTS];
    for (int i = 0; i < RIG_PERIOD * args->router.chosen; i++)
        table[i] = i % args->router.weight.rows + i % 3 * LT_MAX_EXPERTS;
    args->router.fixed = rig_copy(r, table, sizeof(int32_t) * RIG_PERIOD * (size_t)args->router.chosen);
    args->token_ids = rig_table(r, args->tokens, 1, LT_F32, 0);
    int32_t *ids = rig_host(r, args->token_ids);
    for (int t = 0; t < args->tokens; t++)
        ids[t] = t * 5 % RIG_PERIOD;
}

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
        memset(rig_host(r, args->topk_weights + t * chosen), 0, (size_t)chosen * sizeof *args->topk_weights);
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
    else if (shape->router.sigmoid || shape->router.sqrt_softplus)
        args.router.bias = rig_vector(r, (size_t)shape->experts, -0.5f, 0.15f);
    if (shape->hashed)
        fix_experts(r, &args);
    args.hidden = rig_output(r, args.tokens, shape->hidden, r->dtype, 2e-5f);
    args.ids = rig_table(r, args.tokens, args.router.chosen, LT_F32, 0);
    args.topk_weights =
        rig_table(r, args.tokens, args.router.chosen, LT_F32, r->dtype == LT_F32 ? 2e-5f : 1e-3f);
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
    size_t groups;    /* which of rig_groups */
    bool rounded;     /* lt_feed_forward_args.may_round */
    bool tiled;       /* the weights go through tile_mlps, where the table has it */
    bool wide_shared; /* the shared expert is bf16 */
    int apart;        /* on a batch-invariant device, the first so many tokens have a call of their own */
} layer_shape;

static void step_to_next(lt_weight *weight) {
    weight->data = (const char *)weight->data + lt_weight_bytes(*weight);
    if (weight->scales)
        weight->scales += lt_scale_count(*weight);
    if (weight->groups.scales)
        weight->groups.scales = (const char *)weight->groups.scales + lt_scale_bytes(*weight);
}

static void make_mlps(rig *r, int count, const layer_shape *shape, int width, lt_dtype stored, lt_mlp *mlps) {
    lt_dtype dtype = rig_weight_dtype(r, stored);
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

/* Moves all `count` MLPs' codes and scales between the device and the host's copies. */
static void transfer_mlps(rig *r, const lt_mlp *first, size_t count, bool upload) {
    const lt_weight matrices[] = {first->gate, first->up, first->down};
    lt_device *device = r->exec.device;
    for (size_t i = 0; i < 2 * LT_COUNT(matrices); i++) {
        lt_weight weight = matrices[i / 2];
        void *address = (void *)(i % 2 ? weight.groups.scales : weight.data);
        size_t bytes = count * (i % 2 ? lt_scale_bytes(weight) : lt_weight_bytes(weight));
        if (upload)
            device->ops->upload(device, address, rig_host(r, address), bytes);
        else
            device->ops->download(device, rig_host(r, address), address, bytes);
        rig_allow(r, address, LT_BF16, -1);
    }
}

/* What the device makes of the weights becomes the case's input. A small scratch makes it work in rounds. */
static void tile_mlps(rig *r, lt_mlp *mlps, int count) {
    if (!r->kernels->tile_mlps || r->dtype != LT_BF16 || !count || !lt_dtype_is_grouped(mlps->gate.dtype))
        return;
    lt_exec exec = r->exec;
    exec.scratch_bytes = LT_MIB;
    transfer_mlps(r, mlps, (size_t)count, true);
    r->kernels->tile_mlps(exec, mlps, count);
    transfer_mlps(r, mlps, (size_t)count, false);
}

static void choose_experts(rig *r, const layer_shape *shape, lt_feed_forward_args *args) {
    args->ids = rig_table(r, args->tokens, shape->chosen, LT_F32, 0);
    args->topk_weights = rig_table(r, args->tokens, shape->chosen, LT_F32, 0);
    int32_t *ids = rig_host(r, args->ids);
    float *topk_weights = rig_host(r, args->topk_weights);
    for (int first = 0; first < RIG_PERIOD; first++) {
        int32_t *order =
            rig_permutation(r, shape->crowded ? shape->chosen : shape->experts + 2 * shape->foreign);
        for (int t = first; t < args->tokens; t += RIG_PERIOD)
            for (int j = 0; j < shape->chosen; j++) {
                ids[t * shape->chosen + j] = order[j];
                topk_weights[t * shape->chosen + j] = 1 / (float)(1 + j + first % 3);
            }
        free(order);
    }
}

static void run_in_two_batches(const rig *r, lt_feed_forward_args args, int apart) {
    lt_feed_forward_args rest = args;
    rest.tokens -= args.tokens = LT_MIN(apart, args.tokens);
    rest.input = lt_rows_at(args.input, args.tokens, 0);
    rest.output = lt_rows_at(args.output, args.tokens, 0);
    if (args.chosen) {
        rest.ids += (int64_t)args.tokens * args.chosen;
        rest.topk_weights += (int64_t)args.tokens * args.chosen;
    }
    args.experts_read = rest.experts_read = NULL;
    r->exec.device->batch_invariant = true;
    r->kernels->feed_forward(r->exec, &args);
    r->kernels->feed_forward(r->exec, &rest);
    r->exec.device->batch_invariant = false;
}

/* Spoils each row of the output that lacks the bits of the same token one period later. */
static void require_equal_periods(rig *r, const lt_feed_forward_args *args, int hidden) {
    for (int t = 0; t + RIG_PERIOD < args->tokens; t++) {
        float *row = rig_host(r, lt_row(args->output, t));
        if (memcmp(row, rig_host(r, lt_row(args->output, t + RIG_PERIOD)), (size_t)hidden * sizeof *row) != 0)
            row[0] = INFINITY;
    }
}

static void feed_forward_case(rig *r, const void *parameters) {
    const layer_shape *shape = parameters;
    if (shape->rounded && !lt_dtype_is_grouped(shape->stored) && !rig_accepts_bf16(r))
        return;
    lt_dtype dtype = rig_weight_dtype(r, shape->stored);
    lt_mlp experts[LT_MAX_EXPERTS];
    lt_feed_forward_args args = {.tokens = rig_tokens(r, shape->tokens), .expert_limit = shape->limit};
    args.shared_limit = shape->tokens % 2 ? 1.5f * shape->limit : 0;
    args.situ = shape->situ;
    args.may_round = shape->rounded;
    bool may_round = rig_may_round(r, dtype, shape->tokens, shape->hidden);
    args.input = may_round ? rig_e4m3_input(r, args.tokens, shape->hidden)
                           : rig_input(r, args.tokens, shape->hidden, r->dtype, 1);
    rig_set(r, args.input, 1, 0, NAN);
    args.output = rig_input(r, args.tokens, shape->hidden, LT_F32, 0.3f);
    if (shape->shared_width)
        make_mlps(r, 1, shape, shape->shared_width, shape->wide_shared ? LT_BF16 : shape->stored,
                  &args.shared);
    uint64_t read = 0;
    if (shape->experts) {
        make_mlps(r, shape->experts, shape, shape->expert_width, shape->stored, experts);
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
    if (shape->rounded && !lt_dtype_is_grouped(dtype))
        tolerance += 4 * RIG_BF16_ROUNDING;
    else if (shape->rounded && shape->tokens > 8 && rig_has_byte_products(r))
        tolerance += RIG_BYTE_ROUNDING;
    rig_allow(r, args.output.data, LT_F32, may_round ? RIG_E4M3_TOLERANCE : tolerance);
    double element_bytes = (double)(lt_weight_bytes(gate) + lt_scale_bytes(gate)) / gate.rows / gate.columns;
    rig_scratch(r, lt_feed_forward_scratch(r->target, args.tokens, shape->hidden, shape->shared_width,
                                           shape->expert_width, shape->experts, shape->chosen));
    if (shape->tiled) {
        tile_mlps(r, &args.shared, shape->shared_width > 0);
        tile_mlps(r, experts, shape->experts);
    }
    while (rig_repeat(r)) {
        if (shape->apart)
            run_in_two_batches(r, args, shape->apart);
        else
            r->kernels->feed_forward(r->exec, &args);
        read = shape->experts ? *(uint64_t *)rig_host(r, args.experts_read) : 0;
        double column = 3.0 * shape->hidden;
        rig_work(r, column * (shape->shared_width + (double)read * shape->expert_width) * element_bytes,
                 2 * column * args.tokens * (shape->shared_width + shape->chosen * shape->expert_width));
    }
    if (shape->apart)
        require_equal_periods(r, &args, shape->hidden);
}

static void check_layer(layer_shape s, rig_size size) {
    size = rig_size_for(size, 3.0 * s.tokens * s.hidden * (s.shared_width + s.chosen * s.expert_width));
    rig_check(feed_forward_case, &s, size,
              "feed_forward %d x %d, shared %d, %d of %d x %d %s%s%s%s%s%s%s%s%s", s.tokens, s.hidden,
              s.shared_width, s.chosen, s.experts, s.expert_width, lt_dtype_name(s.stored),
              s.crowded ? " crowded" : "", s.limit > 0 ? " limited" : "", s.foreign ? " foreign" : "",
              s.situ.gate_bound > 0 ? " situ" : "", s.rounded ? " rounded" : "", s.tiled ? " tiled" : "",
              s.wide_shared ? " wide shared" : "", s.apart ? " invariant" : "");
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
        {128, 40, LT_BF16,
         .router = {.renormalize = true,
                    .chosen = 6,
                    .groups = 1,
                    .chosen_groups = 1,
                    .scale = 1.5f,
                    .sqrt_softplus = true}},
        {128, 40, LT_BF16,
         .router = {.renormalize = true,
                    .chosen = 6,
                    .groups = 1,
                    .chosen_groups = 1,
                    .scale = 1.5f,
                    .sqrt_softplus = true},
         .hashed = true},
    };
    static const int route_counts[] = {0, 1, 9, 32, 33, 300};
    for (size_t i = 0; i < LT_COUNT(routers) * LT_COUNT(route_counts); i++) {
        route_shape s = routers[i / LT_COUNT(route_counts)];
        s.tokens = route_counts[i % LT_COUNT(route_counts)];
        rig_check(route_case, &s, RIG_SMALL, "route %d x %d, %d of %d", s.tokens, s.hidden, s.router.chosen,
                  s.experts);
    }
    for (size_t i = 0; i < 2 * LT_COUNT(routers);
         i++) { /* Hopper chooses for one token in the launch that scores */
        route_shape s = routers[i / 2];
        s.hidden = i % 4 ? 7168 : 768;
        s.stored = LT_BF16;
        s.tokens = i % 2 ? 2 + (int)i % 7 : 1;
        rig_check(route_case, &s, RIG_LARGE, "route %d x %d, %d of %d", s.tokens, s.hidden, s.router.chosen,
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

/* The kernels for whole blocks: every length of run, splits in both GEMMs, half steps, partial tiles, and
 * both sorts. */
static void check_blocked_layers(lt_dtype type) {
    static const int counts[] = {1, 2, 7, 3, 17, 41, 90, 128, 200, 300};
    for (size_t i = 0; i < LT_COUNT(counts); i++) {
        int n = counts[i];
        check_layer((layer_shape){n, 1088, 320, 192, 5, 2, type, .limit = i % 2 ? 0.5f : 0, .groups = i,
                                  .tiled = true, .wide_shared = i % 3 == 0},
                    RIG_LARGE);
        check_layer(
            (layer_shape){n, 256, 0, 1152, 3, 2, type, .crowded = true, .groups = i + 1, .tiled = true},
            RIG_LARGE);
        check_layer((layer_shape){n, 128, i % 2 ? 0 : 64, 64, 2, 3, type, .foreign = 3, .situ = {0.7f, 2},
                                  .groups = i + 2, .tiled = true},
                    RIG_SMALL);
    }
    for (int n = 2; n < 8; n += 3) {
        check_layer((layer_shape){n, 512, 1280, 0, 0, 0, type, .groups = (size_t)n, .tiled = true},
                    RIG_LARGE);
        check_layer((layer_shape){n, 64, 64, 64, 900, 32, type, .tiled = true, .wide_shared = true},
                    RIG_LARGE);
    }
    for (size_t i = 0; i < 4; i++) {
        static const int aparts[] = {1, 19, 4, 11}, experts[] = {5, 0, 5, 40};
        int apart = aparts[i], n = 40 + 50 * (int)i + 2 * apart;
        check_layer((layer_shape){n, 1088, 448, i == 1 ? 0 : 576, experts[i], i == 1 ? 0 : 3, type,
                                  .foreign = i == 2, .situ = {i == 3 ? 4.0f : 0, 25}, .groups = i,
                                  .tiled = true, .wide_shared = i == 2, .apart = apart},
                    RIG_LARGE);
    }
    /* Few tokens among many experts, with an expert's tokens in several runs. */
    check_layer((layer_shape){31, 320, 64, 64, 260, 8, type, .crowded = true, .tiled = true}, RIG_SMALL);
    check_layer((layer_shape){14, 576, 320, 320, 40, 2, type, .foreign = 5, .groups = 1, .tiled = true},
                RIG_LARGE);
    /* Dense layers that are widened. */
    for (size_t i = 0; i < 3; i++)
        check_layer((layer_shape){2050, 448, 320, 0, 0, 0, type, .groups = i, .tiled = true}, RIG_LARGE);
    /* Several slabs. */
    check_layer((layer_shape){1500, 2368, 64, 64, 20, 8, type, .tiled = true}, RIG_LARGE);
}

/* One of eight ranks' share of Kimi K2.5, Kimi K3 and DeepSeek V3.2, with fewer experts. */
static void check_flagship_layers(void) {
    static const int counts[] = {1, 4, 32, 1024};
    /* A dense layer that is widened in several bands. */
    check_layer((layer_shape){2048, 7168, 2368, 0, 0, 0, LT_INT4, .groups = 1, .tiled = true}, RIG_LARGE);
    for (size_t i = 0; i < LT_COUNT(counts); i++) {
        int n = counts[i];
        check_layer(
            (layer_shape){n, 7168, 256, 256, 16, 8, LT_INT4, .groups = 2, .tiled = true, .wide_shared = true},
            RIG_LARGE);
        check_layer((layer_shape){n, 3584, 0, 384, 20, 16, LT_E2M1, .situ = {4, 25}, .tiled = true},
                    RIG_LARGE);
        check_layer((layer_shape){n, 7168, 256, 256, 16, 8, LT_E4M3, .tiled = true}, RIG_LARGE);
    }
}

/* The two widths of an MLP need not both suit bf16 products. */
static void check_bf16_layers(void) {
    for (int n = 3; n < 250; n *= 3) {
        check_layer((layer_shape){n, 128, 96, 64, 6, 3, LT_BF16, .rounded = true}, RIG_SMALL);
        check_layer((layer_shape){n + 1, 96, 40, 72, 2, 1, LT_BF16, .rounded = true}, RIG_SMALL);
        check_layer((layer_shape){n + 4, 72, 0, 160, 2, 2, LT_E4M3, .rounded = true}, RIG_SMALL);
    }
    for (int n = 8; n <= 512; n *= 8)
        check_layer((layer_shape){n, 2048, 2816, 1408, 8, 3, LT_BF16, .rounded = true}, RIG_LARGE);
}

void check_grouped_experts(void) {
    check_bf16_layers();
    static const lt_dtype blocked_types[] = {LT_INT4, LT_E2M1, LT_INT8, LT_E4M3_CODE, LT_E4M3, LT_BF16};
    for (size_t i = 0; i < LT_COUNT(blocked_types); i++)
        check_blocked_layers(blocked_types[i]);
    check_flagship_layers();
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
