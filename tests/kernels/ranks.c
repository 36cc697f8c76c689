/* The operations around collectives, and the pool's copies. */
#include "rig.h"

/* [rank][token][run] to [token][rank][run], with padded rows. */
static void regroup_case(rig *r, const void *parameters) {
    enum { RANKS = 3, TOKENS = 70 };
    int width = *(const int *)parameters;
    int64_t size = (int64_t)lt_dtype_bytes(r->dtype);
    lt_rows from = rig_input(r, RANKS * TOKENS, width, r->dtype, 1);
    lt_rows to = rig_output(r, TOKENS, RANKS * width, r->dtype, 0);
    lt_regroup_args args = {RANKS,
                            TOKENS,
                            width * size,
                            {from.data, TOKENS * from.stride * size, from.stride * size},
                            {to.data, width * size, to.stride * size}};
    while (rig_repeat(r))
        r->kernels->regroup(r->exec, &args);
}

typedef struct sum_shape {
    int width, count;
    bool fp32_parts, replaces, has_norm;
} sum_shape;

/* The residual must agree to the bit. */
static void add_norm_case(rig *r, const void *parameters) {
    enum { TOKENS = 5 };
    const sum_shape *p = parameters;
    lt_add_norm_args args = {
        .tokens = TOKENS,
        .width = p->width,
        .dtype = r->dtype,
        .count = p->count,
        .parts = rig_input(r, LT_MAX(p->count, 1) * TOKENS, p->width, p->fp32_parts ? LT_F32 : r->dtype, 1),
        .clears_part = p->fp32_parts,
        .replaces = p->replaces,
        .residual = rig_input(r, TOKENS, p->width, p->replaces && !p->has_norm ? r->dtype : LT_F32, 1)};
    args.part_bytes = (char *)lt_row(args.parts, TOKENS) - (char *)args.parts.data;
    if (p->has_norm) {
        args.norm = rig_norm(r, p->width);
        args.normed = rig_output(r, TOKENS, p->width, r->dtype, rig_tolerance(r));
    }
    while (rig_repeat(r))
        r->kernels->add_norm(r->exec, &args);
}

/* Ordinary device memory stands in for the host blocks. */
static void move_case(rig *r, const void *parameters) {
    static const lt_row_copy moves[] = {{2, 0, 1, 0, 16}, {2, 16, 3, 0, 5}, {0, 7, 0, 9, 7}, {1, 3, 2, 3, 0}};
    int64_t row_bytes = *(const int *)parameters;
    lt_copy_host_rows_args in = {LT_COUNT(moves),
                                 rig_copy(r, moves, sizeof moves),
                                 (char *)rig_vector(r, 24 * (size_t)row_bytes, 0, 1),
                                 rig_memory(r, 64 * (size_t)row_bytes),
                                 32 * row_bytes,
                                 16 * row_bytes,
                                 row_bytes,
                                 true};
    lt_copy_host_rows_args out = in;
    out.host_blocks = rig_memory(r, 96 * (size_t)row_bytes);
    out.to_pages = false;
    while (rig_repeat(r)) {
        r->kernels->copy_host_rows(r->exec, &in);
        r->kernels->copy_host_rows(r->exec, &out);
    }
}

typedef struct top_k_shape {
    int k;
    lt_shard shard;
} top_k_shape;

enum { TOKENS = 6 };

/* Tokens have random, equal, nearly equal or non-finite scores, and the last two have few rows or none. */
static lt_local_top_k_args make_local_top_k(rig *r, int k, lt_shard shard) {
    static const float odd[] = {INFINITY, -INFINITY, NAN, 0.0f, -0.0f};
    lt_local_top_k_args args = {TOKENS, k, shard, rig_input(r, TOKENS, 2 * k, LT_F32, 1)};
    args.rows = rig_table(r, TOKENS, k, LT_F32, 0);
    int32_t *rows = rig_host(r, args.rows);
    for (int i = 0; i < 2 * k; i++) {
        rig_set(r, args.scores, 1, i, 3);
        rig_set(r, args.scores, 2, i, 1 + 0x1p-23f * (float)rig_random(r, 4));
        rig_set(r, args.scores, 3, i, odd[rig_random(r, LT_COUNT(odd))]);
    }
    for (int t = 0; t < TOKENS; t++)
        for (int i = 0; i < k; i++)
            *rows++ = t < 4 || (t == 4 && i < k / 10) ? 2 * i + (int)rig_random(r, 2) : -1;
    return args;
}

static void global_top_k_case(rig *r, const void *parameters) {
    const top_k_shape *p = parameters;
    lt_local_top_k_args local_args[8];
    uint64_t *candidates = rig_table(r, p->shard.ranks * TOKENS, 2 * p->k, LT_F32, 0);
    for (lt_shard shard = {0, p->shard.ranks, p->shard.interleave}; shard.rank < shard.ranks; shard.rank++) {
        local_args[shard.rank] = make_local_top_k(r, p->k, shard);
        local_args[shard.rank].candidates = candidates + (int64_t)shard.rank * TOKENS * p->k;
    }
    lt_global_top_k_args args = {TOKENS, p->k, p->shard, candidates, rig_table(r, TOKENS, p->k, LT_F32, 0)};
    lt_global_top_k_args of_all = args;
    of_all.positions = rig_table(r, TOKENS, p->k, LT_F32, 0);
    of_all.of_all_ranks = true;
    while (rig_repeat(r)) {
        for (int rank = 0; rank < p->shard.ranks; rank++)
            r->kernels->local_top_k(r->exec, &local_args[rank]);
        r->kernels->global_top_k(r->exec, &args);
        r->kernels->global_top_k(r->exec, &of_all);
    }
}

void check_ranks(void) {
    static const sum_shape sums[] = {{.width = 27, .count = 3, .has_norm = true},
                                     {.width = 7168, .count = 8, .has_norm = true},
                                     {.width = 8203, .count = 2, .replaces = true, .has_norm = true},
                                     {.width = 600, .count = 1, .fp32_parts = true, .replaces = true},
                                     {.width = 600, .has_norm = true}};
    for (const sum_shape *p = sums; p < sums + LT_COUNT(sums); p++)
        rig_check(add_norm_case, p, RIG_SMALL, "add_norm of %d parts of %d", p->count, p->width);
    static const int widths[] = {1, 27, 576};
    for (size_t i = 0; i < LT_COUNT(widths); i++)
        rig_check(regroup_case, &widths[i], RIG_SMALL, "regroup runs of %d", widths[i]);
    static const int row_bytes[] = {4, 77, 2304};
    for (size_t i = 0; i < LT_COUNT(row_bytes); i++)
        rig_check(move_case, &row_bytes[i], RIG_SMALL, "copy_host_rows of %d bytes", row_bytes[i]);
    static const top_k_shape top_k_shapes[] = {{1, {1, 2, 1}}, {100, {0, 3, 16}}, {2048, {5, 8, 1}}};
    for (const top_k_shape *p = top_k_shapes; p < top_k_shapes + LT_COUNT(top_k_shapes); p++)
        rig_check(global_top_k_case, p, RIG_SMALL, "global top %d from %d ranks", p->k, p->shard.ranks);
}
