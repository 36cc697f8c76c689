#include "kernels/ref/ref.h"

static float sum_of_parts(const lt_add_norm_args *args, int t, int i) {
    float sum = 0;
    lt_rows part = args->parts;
    for (int p = 0; p < args->count; p++, part.data = (char *)part.data + args->part_bytes)
        sum += lt_ref_round(lt_ref_get(part, t, i), args->dtype);
    return lt_ref_round(sum, args->dtype);
}

void lt_ref_add_norm(lt_exec exec, const lt_add_norm_args *args) {
    for (int t = 0; t < args->tokens; t++)
        for (int i = 0; i < args->width; i++) {
            float sum = sum_of_parts(args, t, i);
            if (args->clears_part)
                lt_ref_set(args->parts, t, i, 0);
            lt_ref_set(args->residual, t, i, (args->replaces ? 0 : lt_ref_get(args->residual, t, i)) + sum);
        }
    if (args->norm.weight)
        lt_ref_rms_norm(exec, &(lt_rms_norm_args){.tokens = args->tokens,
                                                  .width = args->width,
                                                  .input = args->residual,
                                                  .norm = args->norm,
                                                  .output = args->normed});
}

void lt_ref_regroup(lt_exec exec, const lt_regroup_args *args) {
    (void)exec;
    lt_runs from = args->from, to = args->to;
    for (int i = 0; i < args->outer; i++)
        for (int j = 0; j < args->inner; j++)
            memcpy((char *)to.data + i * to.outer_bytes + j * to.inner_bytes,
                   (char *)from.data + i * from.outer_bytes + j * from.inner_bytes, (size_t)args->run_bytes);
}

void lt_ref_local_top_k(lt_exec exec, const lt_local_top_k_args *args) {
    (void)exec;
    for (int64_t i = 0; i < (int64_t)args->tokens * args->k; i++) {
        int row = args->rows[i];
        args->candidates[i] = row < 0 ? 0
                                      : lt_candidate(lt_ref_get(args->scores, i / args->k, row),
                                                     lt_shard_position(args->shard, row));
    }
}

static const uint64_t *candidates_of(const lt_global_top_k_args *args, int rank, int t) {
    return args->candidates + ((int64_t)rank * args->tokens + t) * args->k;
}

static int count_from(const lt_global_top_k_args *args, int t, uint64_t lowest) {
    int count = 0;
    for (int rank = 0; rank < args->shard.ranks; rank++)
        for (int i = 0; i < args->k; i++)
            count += candidates_of(args, rank, t)[i] >= lowest;
    return count;
}

static void list_winners(const lt_global_top_k_args *args, int t, uint64_t cut) {
    int32_t *next = args->positions + (int64_t)t * args->k, *end = next + args->k;
    for (int rank = 0; rank < args->shard.ranks; rank++)
        for (int i = 0; i < args->k; i++)
            if (candidates_of(args, rank, t)[i] >= LT_MAX(cut, 1))
                *next++ = lt_candidate_position(candidates_of(args, rank, t)[i]);
    while (next < end)
        *next++ = -1;
}

void lt_ref_global_top_k(lt_exec exec, const lt_global_top_k_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++) {
        uint64_t cut = 0; /* grows, bit by bit, until exactly k reach it */
        int count = args->shard.ranks * args->k;
        for (uint64_t bit = UINT64_C(1) << 63; bit && count > args->k; bit /= 2) {
            int reached = count_from(args, t, cut | bit);
            if (reached >= args->k) {
                cut |= bit;
                count = reached;
            }
        }
        if (args->of_all_ranks) {
            list_winners(args, t, cut);
            continue;
        }
        const uint64_t *own = candidates_of(args, args->shard.rank, t);
        for (int i = 0; i < args->k; i++)
            args->positions[(int64_t)t * args->k + i] = own[i] >= cut ? lt_candidate_position(own[i]) : -1;
    }
}
