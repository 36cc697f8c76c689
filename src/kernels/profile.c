#include "kernels/profile.h"

#include "kernels/candidates.h"
#include "kernels/compressor.h"
#include "kernels/engram.h"
#include "kernels/joint_attention.h"
#include "kernels/key_splits.h"
#include "kernels/measure.h"

#include <limits.h>
#include <stdio.h>

enum { CALIBRATION_STAMPS = 200, CALIBRATION_REPLAYS = 5 };

/* With more tokens than this, FP8 weights meet FP8 activations, at twice the bf16 rate. */
enum { UNROUNDED_TOKENS = 32 };

static void stamp(const lt_profile *profile, int row, const uint64_t *experts_read) {
    profile->real_kernels->stamp(
        (lt_exec){.device = profile->device},
        &(lt_stamp_args){&profile->tallies[row], &profile->tallies[LT_MAX_PROFILE_ROWS], experts_read});
}

/* Counts a call that has been queued. `call` has its name and its costs. */
static void count(lt_exec exec, const lt_profile_row *call, const uint64_t *experts_read) {
    lt_profile *profile = exec.profile;
    lt_profile_row *row = profile->rows + 2, *end = profile->rows + profile->count;
    while (row < end && (row->decode != profile->decode || strcmp(row->name, call->name) != 0))
        row++;
    if (row == profile->rows + LT_MAX_PROFILE_ROWS)
        return;
    if (row == end || row->outdated) {
        *row = (lt_profile_row){.decode = profile->decode, .most_rows = call->most_rows};
        memcpy(row->name, call->name, sizeof row->name);
        profile->count += row == end;
    }
    row->queued++;
    row->fixed.bytes += call->fixed.bytes;
    row->fixed.operations += call->fixed.operations;
    row->per_row.bytes += call->per_row.bytes;
    row->per_row.operations += call->per_row.operations;
    row->expert_bytes += call->expert_bytes;
    stamp(profile, (int)(row - profile->rows), experts_read);
}

void lt_profile_count(lt_exec exec, const char *name, lt_cost cost) {
    if (!exec.profile)
        return;
    lt_profile_row call = {.fixed = cost};
    snprintf(call.name, sizeof call.name, "%s", name);
    count(exec, &call, NULL);
}

/* Costs. */

static double rows_bytes(lt_rows rows, double count, double width) {
    return count * width * (double)lt_dtype_bytes(rows.dtype);
}

static double weight_bytes(lt_weight weight) {
    return weight.data ? (double)(lt_weight_bytes(weight) + lt_scale_bytes(weight)) : 0;
}

static double gemm_operations(lt_weight weight, int tokens) {
    return (weight.dtype == LT_E4M3 && tokens > UNROUNDED_TOKENS ? 1.0 : 2.0) * tokens * weight.rows *
           weight.columns;
}

static double mlp_bytes(const lt_mlp *mlp) {
    return weight_bytes(mlp->gate) + weight_bytes(mlp->up) + weight_bytes(mlp->down);
}

static lt_profile_row linear_call(const lt_linear_args *args) {
    int columns = args->projections[0].weight.columns, rows = 0;
    lt_profile_row call = {.fixed.bytes = rows_bytes(args->input, args->tokens, columns)};
    for (const lt_projection *p = args->projections; p < args->projections + args->count; p++) {
        rows += p->weight.rows;
        call.fixed.bytes += weight_bytes(p->weight) +
                            (1 + args->accumulate) * rows_bytes(p->output, args->tokens, p->weight.rows);
        call.fixed.operations += gemm_operations(p->weight, args->tokens);
    }
    snprintf(call.name, sizeof call.name, "linear %d -> %d", columns, rows);
    return call;
}

/* The cost of absorb and expand_values, which use `width` rows of each head's up-projection. */
static lt_cost up_cost(lt_up_projection up, int width, int tokens, lt_rows rows) {
    lt_weight used = up.weight;
    used.rows = up.heads * width;
    return (lt_cost){weight_bytes(used) + rows_bytes(rows, tokens, up.heads * (width + used.columns)),
                     gemm_operations(used, tokens)};
}

static lt_cost attention_row_cost(lt_attention_shape shape, const lt_paged_rows *cache, int readers,
                                  int tokens) {
    return (lt_cost){(double)readers * (double)lt_row_bytes(cache),
                     2.0 * tokens * shape.heads * (shape.key_dim + shape.value_dim)};
}

/* A split of the keys counts as having the rows of the first. */
static int most_paged_rows(const lt_device *device, const lt_attend_paged_args *args) {
    if (device->batch_invariant && args->options.first_rows)
        return lt_key_split_start(1);
    return args->options.window ? args->options.window : INT_MAX;
}

static lt_cost expanded_cost(const lt_attend_expanded_args *args) {
    lt_cost cost = {0};
    for (const lt_segment *s = args->slice->segments; s < args->slice->segments + args->slice->count; s++) {
        /* Unless a segment's keys are cut into slices, its queries are the last of them. */
        double keys = args->lse ? s->key_count : s->key_count - (s->query_count - 1) / 2.0;
        int width = args->heads * (args->nope_dim + args->rope_dim + args->value_dim);
        cost.bytes += rows_bytes(args->queries, s->key_count + s->query_count, width);
        cost.operations += 2.0 * s->query_count * keys * width;
    }
    return cost;
}

static double compressor_bytes(const lt_compress_args *args) {
    double bytes = 0;
    for (const lt_compress_part *p = args->parts; p < args->parts + args->count; p++) {
        int width = p->cache.width * (1 + p->compressor.overlap) * (p->gates.data ? 2 : 1);
        bytes += rows_bytes(p->values, args->tokens, width) +
                 (double)args->tokens * (double)lt_row_bytes(&p->cache) / p->compressor.pools.size;
    }
    return bytes;
}

/* The tables. */

/* Defines an entry that calls the real one, and counts it with the costs that follow `type`. */
#define COUNTED(table, entry, type, ...)                                   \
    static void entry(lt_exec exec, const type *args) {                    \
        exec.profile->table->entry(exec, args);                            \
        count(exec, &(lt_profile_row){.name = #entry, __VA_ARGS__}, NULL); \
    }
#define KERNEL(entry, ...) COUNTED(real_kernels, entry, lt_##entry##_args, __VA_ARGS__)
#define ATTENTION(entry, ...) COUNTED(real_attention, entry, lt_##entry##_args, __VA_ARGS__)

KERNEL(embed, .fixed.bytes = 1.5 * rows_bytes(args->output, args->tokens, args->table.columns))
KERNEL(rms_norm, .fixed.bytes = rows_bytes(args->input, args->tokens, args->width) +
                                rows_bytes(args->output, args->tokens, args->width))
KERNEL(add_norm, .fixed.bytes = args->count * rows_bytes(args->parts, args->tokens, args->width) +
                                (2 - args->replaces) * rows_bytes(args->residual, args->tokens, args->width))
KERNEL(rotations, .fixed.bytes = 8.0 * args->tokens * args->pairs)
KERNEL(transform, .fixed.bytes = 2 * rows_bytes(args->rows, args->tokens,
                                                args->transform.heads * args->transform.head_dim))
KERNEL(cache_update, .fixed.bytes = rows_bytes(args->input, args->tokens, args->cache.width) +
                                    args->tokens * (double)lt_row_bytes(&args->cache))
KERNEL(absorb, .fixed = up_cost(args->up, args->up.nope_dim, args->tokens, args->input))
KERNEL(expand_values, .fixed = up_cost(args->up, args->up.value_dim, args->tokens, args->input))
KERNEL(route, .fixed = {weight_bytes(args->router.weight) +
                            rows_bytes(args->input, args->tokens, args->router.weight.columns) +
                            rows_bytes(args->hidden, args->tokens, args->router.weight.columns),
                        gemm_operations(args->router.weight, args->tokens)})
KERNEL(kda,
       .fixed = {2.0 * args->sequences * (double)lt_kda_state_bytes(args->heads, args->head_dim, args->taps) +
                     6 * rows_bytes(args->input, args->tokens, args->heads * args->head_dim),
                 6.0 * args->tokens * args->heads * args->head_dim * args->head_dim})
KERNEL(index_scores, .most_rows = INT_MAX,
       .per_row = {LT_MIN(args->batch.sequences, args->tokens) * (double)lt_row_bytes(&args->keys) +
                       4.0 * args->tokens,
                   (args->keys.dtype == LT_E4M3 ? 1.0 : 2.0) * args->tokens * args->heads * args->keys.width})
KERNEL(top_k, .most_rows = INT_MAX, .per_row.bytes = 4.0 * args->tokens)
KERNEL(compact, .most_rows = args->k, .per_row.bytes = 8.0 * args->batch.tokens)
KERNEL(gate_heads, .fixed.bytes = 3 * rows_bytes(args->rows, args->tokens, args->heads * args->head_dim))
KERNEL(hyper_connection,
       .fixed.bytes = weight_bytes(args->mixer.weight) +
                      2 * rows_bytes(args->streams, args->tokens, (args->count + 1) * args->width))
KERNEL(compress, .fixed.bytes = compressor_bytes(args))
KERNEL(round_queries, .fixed.bytes = 2 * rows_bytes(args->rows, args->tokens, args->heads * args->dim))
KERNEL(block_scores, .most_rows = INT_MAX, .per_row.bytes = 4.0 * args->tokens)
KERNEL(keep_candidates, .most_rows = INT_MAX, .per_row.bytes = 4.0 * args->tokens)
KERNEL(engram_gate,
       .fixed.bytes = rows_bytes(args->streams, args->tokens, (3 * args->count + 1) * args->width))
KERNEL(attention_residual,
       .fixed.bytes = rows_bytes(args->sums, args->tokens, (args->closed + 2) * args->width))
KERNEL(sample, .fixed.bytes = rows_bytes(args->logits, args->count, args->vocab))
ATTENTION(attend_paged, .most_rows = most_paged_rows(exec.device, args),
          .per_row = attention_row_cost(args->shape, &args->cache, args->batch.sequences, args->batch.tokens))
ATTENTION(attend_sparse, .most_rows = args->k,
          .per_row = attention_row_cost(args->shape, &args->cache, exec.profile->decode ? args->tokens : 1,
                                        args->tokens))
ATTENTION(attend_expanded, .fixed = expanded_cost(args))
ATTENTION(gather, .fixed.bytes = 2 * rows_bytes(args->output,
                                                args->slice->segments[args->slice->count - 1].key_start +
                                                    args->slice->segments[args->slice->count - 1].key_count,
                                                args->cache.width))
ATTENTION(merge, .fixed.bytes = (args->count + 1) *
                                rows_bytes(args->part, args->tokens, args->heads * args->value_dim))

static void linear(lt_exec exec, const lt_linear_args *args) {
    exec.profile->real_kernels->linear(exec, args);
    lt_profile_row call = linear_call(args);
    count(exec, &call, NULL);
}

static bool fused_linear(lt_exec exec, const lt_linear_args *args, const lt_cache_update_args *updates,
                         int update_count) {
    if (!exec.profile->real_kernels->fused_linear(exec, args, updates, update_count))
        return false;
    lt_profile_row call = linear_call(args);
    size_t length = strlen(call.name);
    snprintf(call.name + length, sizeof call.name - length, "%s", update_count ? ", cache_update" : "");
    count(exec, &call, NULL);
    return true;
}

/* The compressed rows count only where a list gives their number. */
static bool attend_joint(lt_exec exec, const lt_attend_joint_args *args) {
    if (!exec.profile->real_attention->attend_joint(exec, args))
        return false;
    const lt_attend_paged_args *window = &args->window;
    int tokens = window->batch.tokens;
    lt_profile_row call = {.most_rows = window->options.window + args->k};
    call.per_row = attention_row_cost(window->shape, args->k ? &args->compressed : &window->cache,
                                      exec.profile->decode ? tokens : 1, tokens);
    snprintf(call.name, sizeof call.name, "attend_joint%s", args->k ? " sparse" : "");
    count(exec, &call, NULL);
    return true;
}

static void feed_forward(lt_exec exec, const lt_feed_forward_args *args) {
    exec.profile->real_kernels->feed_forward(exec, args);
    const lt_mlp *any = args->experts ? args->experts : &args->shared;
    lt_profile_row call = {.fixed = {mlp_bytes(&args->shared) +
                                         rows_bytes(args->input, args->tokens, any->gate.columns) +
                                         2 * rows_bytes(args->output, args->tokens, any->gate.columns),
                                     3 * gemm_operations(args->shared.gate, args->tokens)}};
    if (args->experts) {
        double own = (double)args->expert_count / LT_MAX(args->router_experts, args->expert_count);
        call.fixed.operations += 3 * own * args->chosen * gemm_operations(any->gate, args->tokens);
        call.expert_bytes = mlp_bytes(any);
    }
    snprintf(call.name, sizeof call.name, "feed_forward %s%d", args->experts ? "routed " : "",
             any->gate.rows);
    count(exec, &call, args->experts_read);
}

static void wrap_tables(lt_profile *profile) {
    lt_kernels *kernels = &profile->kernels;
    *kernels = *profile->real_kernels;
    kernels->embed = embed;
    kernels->rms_norm = rms_norm;
    kernels->add_norm = add_norm;
    kernels->linear = linear;
    kernels->fused_linear = kernels->fused_linear ? fused_linear : NULL;
    kernels->rotations = rotations;
    kernels->transform = transform;
    kernels->cache_update = cache_update;
    kernels->absorb = absorb;
    kernels->expand_values = expand_values;
    kernels->route = route;
    kernels->feed_forward = feed_forward;
    kernels->kda = kda;
    kernels->index_scores = index_scores;
    kernels->top_k = top_k;
    kernels->compact = compact;
    kernels->gate_heads = gate_heads;
    kernels->hyper_connection = hyper_connection;
    kernels->attention_residual = attention_residual;
    kernels->compress = compress;
    kernels->round_queries = round_queries;
    kernels->block_scores = block_scores;
    kernels->keep_candidates = keep_candidates;
    kernels->engram_gate = engram_gate;
    kernels->sample = sample;

    lt_attention_backend *attention = &profile->attention;
    *attention = *profile->real_attention;
    attention->attend_paged = attend_paged;
    attention->attend_sparse = attend_sparse;
    attention->attend_expanded = attend_expanded;
    attention->gather = gather;
    attention->merge = merge;
    attention->attend_joint = attention->attend_joint ? attend_joint : NULL;
}

/* Life cycle. */

static void queue_stamps(void *profile) {
    for (int i = 0; i < CALIBRATION_STAMPS; i++)
        stamp(profile, 0, NULL);
}

latens_status lt_profile_open(lt_profile *profile, lt_device *device, const lt_kernels **kernels,
                              const lt_attention_backend **attention, latens_error *error) {
    size_t bytes = (LT_MAX_PROFILE_ROWS + 1) * sizeof(lt_call_sums);
    profile->device = device;
    profile->tallies = device->ops->allocate(device, bytes);
    if (!profile->tallies)
        return LT_FAIL_MEMORY(error);
    device->ops->fill(device, profile->tallies, 0, bytes);
    profile->real_kernels = *kernels;
    profile->real_attention = *attention;
    wrap_tables(profile);
    *kernels = &profile->kernels;
    *attention = &profile->attention;
    for (; profile->count < 2; profile->count++)
        profile->rows[profile->count] = (lt_profile_row){"between steps", .decode = profile->count};
    LT_TRY(
        lt_measure_cold(device, queue_stamps, profile, CALIBRATION_REPLAYS, &profile->stamp_seconds, error));
    profile->stamp_seconds /= CALIBRATION_STAMPS;
    return LATENS_OK;
}

void lt_profile_close(lt_profile *profile) {
    if (profile && profile->tallies)
        profile->device->ops->release(profile->device, profile->tallies,
                                      (LT_MAX_PROFILE_ROWS + 1) * sizeof(lt_call_sums));
}

void lt_profile_begin_step(lt_profile *profile, bool decode) {
    if (!profile)
        return;
    profile->decode = decode;
    stamp(profile, decode, NULL);
}

latens_status lt_profile_read(lt_profile *profile, latens_error *error) {
    lt_device *device = profile->device;
    lt_call_sums tallies[LT_MAX_PROFILE_ROWS];
    device->ops->download(device, tallies, profile->tallies, sizeof tallies);
    device->ops->fill(device, profile->tallies, 0, sizeof tallies);
    LT_TRY(device->ops->synchronize(device, error));
    for (int i = 0; i < profile->count; i++) {
        profile->rows[i].tally = tallies[i];
        profile->rows[i].outdated = !profile->rows[i].decode;
    }
    return LATENS_OK;
}

lt_cost lt_profile_cost(const lt_profile_row *row, double context) {
    double queued = LT_MAX(row->queued, 1), share = (double)row->tally.calls / queued;
    double rows = LT_MIN(context, row->most_rows);
    return (lt_cost){share * (row->fixed.bytes + rows * row->per_row.bytes) +
                         (double)row->tally.experts_read * row->expert_bytes / queued,
                     share * (row->fixed.operations + rows * row->per_row.operations)};
}
