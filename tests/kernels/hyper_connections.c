/* HY V4's residual streams and its gate on attention, and Kimi K3's attention over depth. */
#include "rig.h"

typedef struct gate_shape {
    int tokens, heads, head_dim;
    bool sinks, gates;
} gate_shape;

static void gate_case(rig *r, const void *parameters) {
    const gate_shape *p = parameters;
    lt_gate_heads_args args = {.tokens = p->tokens, .heads = p->heads, .head_dim = p->head_dim};
    args.rows = rig_input(r, p->tokens, p->heads * p->head_dim, r->dtype, 1);
    rig_allow(r, args.rows.data, r->dtype, 2e-5f);
    if (p->gates)
        args.gates = rig_input(r, p->tokens, p->heads * p->head_dim, r->dtype, 3);
    if (p->sinks) {
        args.sinks = rig_vector(r, (size_t)p->heads, 0, 2);
        args.lse = rig_vector(r, (size_t)p->tokens * (size_t)p->heads, 1, 3);
        float *lse = rig_host(r, args.lse);
        lse[0] = -INFINITY; /* a query that saw nothing */
        lse[1] = 200;
    }
    rig_scratch(r, lt_base_scratch(r->target));
    while (rig_repeat(r))
        r->kernels->gate_heads(r->exec, &args);
}

typedef struct mix_shape {
    int tokens, count, width;
    lt_dtype stored;
    bool first, head;
    int sinkhorn_iterations;
    bool written, delayed;
    bool defers; /* to a second call, which only takes the mean; or with `delayed` mixes again */
    rig_size size;
} mix_shape;

static lt_rows changed_rows(rig *r, int tokens, int width, lt_dtype dtype) {
    lt_rows rows = rig_input(r, tokens, width, dtype, 2);
    rig_allow(r, rows.data, dtype, 2e-5f);
    return rows;
}

/* The gains that an update uses are only close to the definition's, so its streams may round otherwise. */
static lt_hyper_connection_args second_call(rig *r, const lt_hyper_connection_args *first, bool updates) {
    lt_hyper_connection_args args = *first;
    args.deferred = first;
    args.first = args.may_defer = false;
    args.written = !updates;
    args.mixer.weight = (lt_weight){0};
    args.earlier_read_gains = first->later_read_gains;
    args.later_read_gains = NULL;
    args.block_output = changed_rows(r, args.tokens, args.width, LT_F32);
    args.block_input = rig_output(r, args.tokens, args.width, r->dtype, rig_tolerance(r));
    return args;
}

static void mix_case(rig *r, const void *parameters) {
    const mix_shape *p = parameters;
    int tokens = rig_tokens(r, p->tokens), all = p->count * p->width,
        writes = lt_write_gain_count(p->count, p->sinkhorn_iterations);
    int mixes = !p->head ? p->count + writes : p->sinkhorn_iterations ? 0 : p->count;
    lt_hyper_connection_args args = {
        .tokens = tokens, .count = p->count, .width = p->width, .first = p->first, .written = p->written};
    args.streams =
        p->first ? rig_output(r, tokens, all, r->dtype, 2e-5f) : changed_rows(r, tokens, all, r->dtype);
    args.block_output = changed_rows(r, tokens, p->width, LT_F32);
    rig_set(r, args.block_output, 1, 0, NAN);
    args.block_input = rig_output(r, tokens, p->width, p->written || p->head ? LT_F32 : r->dtype, 2e-5f);
    args.write_gains = rig_table(r, tokens, writes, LT_F32, 2e-5f);
    float *gains = rig_host(r, args.write_gains);
    for (int i = 0; i < tokens * writes && !p->first; i++)
        gains[i] = 1 + lt_random_element(0, (uint64_t)(i % (RIG_PERIOD * writes))) / 2;
    args.mixer = (lt_hyper_connection){
        .norm_epsilon = 0.1f, .floor = 0.01f, .magnitude = 2, .sinkhorn_iterations = p->sinkhorn_iterations};
    if (mixes) {
        args.mixer.weight = rig_weights(r, 1, mixes, all, p->stored);
        args.mixer.bias = rig_vector(r, (size_t)mixes, 0, 1);
        args.mixer.gains = rig_vector(r, (size_t)LT_MIN(mixes / p->count, 3), 1, 0.3f);
    }
    if (p->delayed && !p->first) {
        args.earlier_read_gains = rig_table(r, tokens, p->count, LT_F32, 0);
        gains = rig_host(r, args.earlier_read_gains);
        for (int i = 0; i < tokens * p->count; i++)
            gains[i] = lt_random_element(1, (uint64_t)(i % (RIG_PERIOD * p->count)));
    }
    if (p->delayed && mixes)
        args.later_read_gains = rig_table(r, tokens, p->count, LT_F32, 2e-5f);
    rig_work(r, ((2.0 * all + p->width) * (double)lt_dtype_bytes(r->dtype) + 8.0 * p->width) * tokens,
             2.0 * tokens * all * mixes);
    rig_scratch(r, lt_base_scratch(r->target));
    args.may_defer = p->defers;
    lt_hyper_connection_args second = p->defers ? second_call(r, &args, p->delayed) : args;
    while (rig_repeat(r)) {
        r->kernels->hyper_connection(r->exec, &args);
        if (p->defers)
            r->kernels->hyper_connection(r->exec, &second);
    }
}

typedef struct residual_blocks_shape {
    int tokens, closed, width;
    bool closes;
    rig_size size;
} residual_blocks_shape;

static void residual_blocks_case(rig *r, const void *parameters) {
    const residual_blocks_shape *p = parameters;
    lt_attention_residual_args args = {
        .tokens = p->tokens, .width = p->width, .closed = p->closed, .closes = p->closes};
    args.sums = changed_rows(r, (p->closed + 1) * p->tokens, p->width, LT_F32);
    args.open_sum = changed_rows(r, p->tokens, p->width, LT_F32);
    rig_set(r, args.open_sum, 1, 0, NAN);
    args.block_input = rig_output(r, p->tokens, p->width, LT_F32, 2e-5f);
    args.query = rig_vector(r, (size_t)p->width, 0, 2 / sqrtf((float)p->width));
    args.norm = rig_norm(r, p->width);
    double elements = (double)(p->closed + 2) * p->tokens * p->width;
    rig_work(r, sizeof(float) * elements, 6 * elements);
    while (rig_repeat(r))
        r->kernels->attention_residual(r->exec, &args);
}

static void check_residual_blocks(void) {
    static const residual_blocks_shape shapes[] = {
        {1, 8, 7168},
        {3, 0, 256, true},
        {40, 2, 101, true},
        {5, 3, 8300, true},
        {2, LT_MAX_RESIDUAL_BLOCKS, 72},
        {0, 1, 64},
        {1, 4, 7168, false, RIG_LARGE},
        {1024, 4, 7168, false, RIG_LARGE},
    };
    for (const residual_blocks_shape *p = shapes; p < shapes + LT_COUNT(shapes); p++)
        rig_check(residual_blocks_case, p, p->size, "attention_residual %d x %d x %d", p->tokens, p->closed,
                  p->width);
}

void check_streams(void) {
    check_residual_blocks();
    static const gate_shape gates[] = {
        {1, 64, 256, true, true}, {70, 5, 27, true, true}, {9, 16, 128, true, false},
        {3, 4, 64, false, true},  {0, 4, 64, false, true},
    };
    for (const gate_shape *p = gates; p < gates + LT_COUNT(gates); p++)
        rig_check(gate_case, p, RIG_SMALL, "gate_heads %d x %d x %d", p->tokens, p->heads, p->head_dim);
    static const mix_shape mixes[] = {
        {1, 4, 6144, LT_F32},
        {5, 4, 2816, LT_BF16, .first = true},
        {300, 4, 256, LT_F32},
        {7, 4, 1024, LT_F32, .head = true},
        {20, 3, 101, LT_F16},
        {3, 8, 72, LT_BF16},
        {2, 1, 64, LT_F32, .first = true},
        {0, 4, 64, LT_F32},
        {1, 4, 4096, LT_F32, .sinkhorn_iterations = 20},
        {40, 4, 1100, LT_BF16, .first = true, .sinkhorn_iterations = 20},
        {20, 8, 101, LT_BF16, .sinkhorn_iterations = 1},
        {9, 3, 1030, LT_F32, .head = true, .sinkhorn_iterations = 20},
        {21, 4, 256, LT_F32, .sinkhorn_iterations = 3, .written = true},
        {3, 3, 100, LT_F32, .sinkhorn_iterations = 3, .written = true, .delayed = true},
        {35, 4, 384, LT_BF16, .sinkhorn_iterations = 20, .delayed = true},
        {5, 4, 128, LT_F32, .first = true, .sinkhorn_iterations = 20, .delayed = true},
        {5, 4, 128, LT_F32, .head = true, .sinkhorn_iterations = 20, .delayed = true},
        {30, 4, 640, LT_BF16, .sinkhorn_iterations = 20, .delayed = true},
        {50, 4, 128, LT_F32, .first = true, .sinkhorn_iterations = 20},
        {33, 4, 256, LT_F32, .sinkhorn_iterations = 2, .written = true},
        {40, 4, 128, LT_F32, .head = true, .sinkhorn_iterations = 20},
        {1, 4, 512, LT_F32, .sinkhorn_iterations = 20, .defers = true},
        {4, 4, 384, LT_BF16, .sinkhorn_iterations = 20, .delayed = true, .defers = true},
        {3, 4, 256, LT_BF16, .delayed = true, .defers = true},
        {32, 4, 5120, LT_F32, .sinkhorn_iterations = 20, .delayed = true, .defers = true, .size = RIG_LARGE},
        {500, 4, 5120, LT_F32, .sinkhorn_iterations = 20, .delayed = true, .defers = true, .size = RIG_LARGE},
        {32, 4, 4096, LT_F32, .sinkhorn_iterations = 20, .size = RIG_LARGE},
        {1, 4, 4096, LT_F32, .sinkhorn_iterations = 20, .size = RIG_LARGE},
        {1000, 4, 4096, LT_F32, .sinkhorn_iterations = 20, .size = RIG_LARGE},
        {8192, 4, 4096, LT_BF16, .sinkhorn_iterations = 20, .size = RIG_LARGE},
        {30001, 4, 256, LT_BF16, .sinkhorn_iterations = 20, .size = RIG_LARGE},
        {1000, 4, 5120, LT_F32, .sinkhorn_iterations = 20, .delayed = true, .size = RIG_LARGE},
    };
    for (const mix_shape *p = mixes; p < mixes + LT_COUNT(mixes); p++)
        rig_check(mix_case, p, p->size, "hyper_connection %d x %d x %d", p->tokens, p->count, p->width);
}
