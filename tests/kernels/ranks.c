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

/* Ordinary device memory stands in for the frames. */
static void move_case(rig *r, const void *parameters) {
    static const lt_row_move moves[] = {{2, 0, 1, 0, 16}, {2, 16, 3, 0, 5}, {0, 7, 0, 9, 7}, {1, 3, 2, 3, 0}};
    int64_t row_bytes = *(const int *)parameters;
    lt_move_rows_args in = {LT_COUNT(moves),
                            rig_copy(r, moves, sizeof moves),
                            (char *)rig_vector(r, 24 * (size_t)row_bytes, 0, 1),
                            rig_memory(r, 64 * (size_t)row_bytes),
                            32 * row_bytes,
                            16 * row_bytes,
                            row_bytes,
                            true};
    lt_move_rows_args out = in;
    out.frames = rig_memory(r, 96 * (size_t)row_bytes);
    out.to_pages = false;
    while (rig_repeat(r)) {
        r->kernels->move_rows(r->exec, &in);
        r->kernels->move_rows(r->exec, &out);
    }
}

typedef struct election {
    int k;
    lt_shard shard;
} election;

enum { TOKENS = 6 };

/* Tokens have random, equal, nearly equal or non-finite scores, and the last two have few rows or none. */
static lt_nominate_args make_nomination(rig *r, int k, lt_shard shard) {
    static const float odd[] = {INFINITY, -INFINITY, NAN, 0.0f, -0.0f};
    lt_nominate_args args = {TOKENS, k, shard, rig_input(r, TOKENS, 2 * k, LT_F32, 1)};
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

static void election_case(rig *r, const void *parameters) {
    const election *p = parameters;
    lt_nominate_args nominations[8];
    uint64_t *candidates = rig_table(r, p->shard.ranks * TOKENS, 2 * p->k, LT_F32, 0);
    for (lt_shard shard = {0, p->shard.ranks, p->shard.interleave}; shard.rank < shard.ranks; shard.rank++) {
        nominations[shard.rank] = make_nomination(r, p->k, shard);
        nominations[shard.rank].candidates = candidates + (int64_t)shard.rank * TOKENS * p->k;
    }
    lt_elect_args args = {TOKENS, p->k, p->shard, candidates, rig_table(r, TOKENS, p->k, LT_F32, 0)};
    while (rig_repeat(r)) {
        for (int rank = 0; rank < p->shard.ranks; rank++)
            r->kernels->nominate(r->exec, &nominations[rank]);
        r->kernels->elect(r->exec, &args);
    }
}

void check_ranks(void) {
    static const int widths[] = {1, 27, 576};
    for (size_t i = 0; i < LT_COUNT(widths); i++)
        rig_check(regroup_case, &widths[i], RIG_SMALL, "regroup runs of %d", widths[i]);
    static const int row_bytes[] = {4, 77, 2304};
    for (size_t i = 0; i < LT_COUNT(row_bytes); i++)
        rig_check(move_case, &row_bytes[i], RIG_SMALL, "move_rows of %d bytes", row_bytes[i]);
    static const election elections[] = {{1, {1, 2, 1}}, {100, {0, 3, 16}}, {2048, {5, 8, 1}}};
    for (const election *p = elections; p < elections + LT_COUNT(elections); p++)
        rig_check(election_case, p, RIG_SMALL, "elect %d from %d ranks", p->k, p->shard.ranks);
}
