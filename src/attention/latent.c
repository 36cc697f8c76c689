/* The cache holds one latent for each token, from which every head's key and value are linear maps.
 *
 * The *absorbed* form moves those maps onto the query and the output, and attends to the latents as they lie
 * in their pages. The *expanded* form applies the maps to the context, which costs a fixed amount for each
 * row but makes every (query, key) pair about three times cheaper. At DeepSeek's sizes it wins from about 170
 * queries, or whenever most of the context is new. Appends that share a prefix expand it once, so for that
 * their queries count together. */
#include "attention/latent.h"

#include "kernels/backend.h"

typedef struct call {
    const lt_attention_step *step;
    const lt_attention_layer *layer;
    lt_paged_rows cache;
    lt_rows queries, output;
} call;

/* What the queries of sequence s need of its context. It starts at a whole round, which lies within a page.
 */
static lt_segment whole_segment(const call *c, int s, int key_start) {
    const lt_attention_step *step = c->step;
    int start = step->host_query_starts[s], queries = step->host_query_starts[s + 1] - start;
    int first = lt_window_start(c->layer->options.window, step->host_lengths[s] - queries);
    first -= first % lt_shard_round(step->limits.shard);
    return (lt_segment){step->host_batch_slots[s],     start, queries, key_start,
                        step->host_lengths[s] - first, first};
}

/* The positions that sequence s shares with the next. */
static int shared_with_next(const call *c, int s) {
    const int32_t *shared = c->step->prefixes.host_shared_with_next;
    return shared && !c->layer->options.window ? shared[s] : 0;
}

/* Multiply-adds that the expanded form saves on `length` rows, for each head, if `shared` of them are
 * expanded anyway. Often negative. */
static double saving_if_expanded(const lt_attention_layer *layer, int queries, int length, int shared) {
    double pairs = queries * (length - (queries - 1) / 2.0);
    if (layer->options.window)
        pairs = LT_MIN(pairs, (double)queries * layer->options.window);
    double map = (double)layer->shape.value_dim * (layer->up.nope_dim + layer->up.value_dim);
    double absorbed = pairs * (layer->shape.key_dim + layer->shape.value_dim) + queries * map;
    double expanded =
        pairs * (layer->query_transform.head_dim + layer->up.value_dim) + (length - shared) * map;
    return absorbed - expanded;
}

/* On several ranks an absorbed token takes scratch for the heads of all. */
static int absorbed_capacity(const lt_attention_limits *limits) {
    int ranks = limits->shard.ranks;
    int decodes = LT_MIN(limits->sequences * (1 + limits->drafts), limits->tokens);
    return ranks == 1 || limits->target.batch_invariant ? limits->tokens
                                                        : LT_MAX(limits->tokens / (4 * ranks), decodes);
}

/* How many of the leading sequences to absorb. Decodes always are, and so on a batch-invariant device all
 * are. */
static int count_absorbed(const call *c) {
    const lt_attention_step *step = c->step;
    int best = step->batch.sequences;
    if (lt_is_decode(step, step->batch.max_queries) || step->limits.target.batch_invariant)
        return best;
    double saving = 0, best_saving = 0;
    for (int s = step->batch.sequences - 1; s >= 0; s--) {
        int queries = step->host_query_starts[s + 1] - step->host_query_starts[s];
        if (lt_is_decode(step, queries))
            break;
        saving +=
            saving_if_expanded(c->layer, queries, whole_segment(c, s, 0).key_count, shared_with_next(c, s));
        if (saving > best_saving) {
            best_saving = saving;
            best = s;
        }
    }
    while (step->host_query_starts[best] > absorbed_capacity(&step->limits))
        best--;
    return best;
}

static void attend_absorbed(lt_exec exec, const call *c, int sequences) {
    const lt_attention_step *step = c->step;
    const lt_attention_layer *layer = c->layer;
    lt_attention_batch batch = step->batch;
    if (sequences < batch.sequences) {
        batch.sequences = sequences;
        batch.tokens = step->host_query_starts[sequences];
        batch.max_queries = batch.tokens - step->host_query_starts[sequences - 1];
    }

    lt_attention_shape shape = layer->shape;
    lt_rows queries =
        lt_take_rows(&exec, batch.tokens, shape.heads * shape.key_dim, step->limits.target.dtype);
    lt_rows latents =
        lt_take_rows(&exec, batch.tokens, shape.heads * shape.value_dim, step->limits.target.dtype);
    lt_head_transform transform = lt_step_transform(step, layer->query_transform, 0);
    step->kernels->absorb(exec, &(lt_absorb_args){batch.tokens, c->queries, transform, layer->up, queries});
    lt_attend_in_pages(exec, step, layer, batch, c->cache, queries, latents);
    step->kernels->expand_values(exec, &(lt_expand_values_args){batch.tokens, latents, layer->up, c->output});
}

static int expanded_width(const lt_attention_layer *layer) {
    return layer->up.heads * (layer->up.nope_dim + layer->up.value_dim);
}

/* From one expanded row to the next. A head's rows at a power of two apart would evict one another from a
 * CPU's caches, so there they get a cache line more. */
static int expanded_stride(const lt_attention_layer *layer, lt_target target) {
    return expanded_width(layer) + (lt_target_backend(target)->uses_host_memory ? 16 : 0);
}

/* Slices are cut at multiples of this. Interleaves are powers of two, so it is whole rounds. */
static int slice_unit(lt_shard shard) {
    return shard.ranks * LT_MAX(shard.interleave, 128);
}

/* The most rows expanded at once: enough to make the merges cheap, within a bound on memory. */
static int slice_capacity(const lt_attention_limits *limits, const lt_attention_layer *layer) {
    size_t budget = lt_scratch_of(limits->target)->expanded_context_bytes;
    int64_t rows = (int64_t)(budget / lt_rows_bytes(1, expanded_width(layer), limits->target.dtype));
    return (int)lt_round_up(LT_MAX(LT_MIN(rows, 4 * (int64_t)limits->tokens), 1), slice_unit(limits->shard));
}

/* The room that gathering takes. */
static int padded(const lt_attention_step *step, int rows) {
    return (int)lt_round_up(rows, lt_shard_round(step->limits.shard));
}

static void attend_slice(lt_exec exec, const call *c, const lt_key_range *slice, lt_rows output, float *lse) {
    const lt_attention_step *step = c->step;
    const lt_attention_layer *layer = c->layer;
    const lt_segment *last = &slice->segments[slice->count - 1];
    int count = last->key_start + last->key_count, latent = layer->shape.value_dim;
    lt_dtype dtype = step->limits.target.dtype;
    lt_rows rows =
        lt_take_rows(&exec, last->key_start + padded(step, last->key_count), c->cache.width, dtype);
    lt_rows keys_values = lt_take_rows(&exec, count, expanded_stride(layer, step->limits.target), dtype);

    lt_attention_options options = lt_step_options(step, layer, (lt_shard){.ranks = 1, .interleave = 1});
    if (options.slopes) /* here a rank attends with its own heads only */
        options.slopes += (int64_t)step->limits.shard.rank * layer->up.heads;

    lt_gather_context(exec, step, slice, c->cache, rows);
    step->kernels->linear(exec, &(lt_linear_args){.tokens = count,
                                                  .dtype = dtype,
                                                  .input = rows,
                                                  .count = 1,
                                                  .projections = {{layer->up.weight, NULL, keys_values}},
                                                  .may_round = step->limits.may_round});
    step->backend->attend_expanded(exec, &(lt_attend_expanded_args){
                                             .heads = layer->up.heads,
                                             .nope_dim = layer->up.nope_dim,
                                             .rope_dim = c->cache.width - latent,
                                             .value_dim = layer->up.value_dim,
                                             .scale = layer->scale,
                                             .slice = slice,
                                             .visible = step->visible,
                                             .queries = c->queries,
                                             .keys_values = keys_values,
                                             .rope_keys = lt_rows_at(rows, 0, latent),
                                             .output = output,
                                             .lse = lse,
                                             .options = options,
                                             .may_round = step->limits.may_round,
                                         });
}

/* Attention over several slices. Part 0 is the running result, and part 1 the newest slice's. */
typedef struct slicing {
    int capacity; /* of a slice */
    lt_rows parts[2];
    float *lse[2];
} slicing;

/* Whether some keys are the first that their queries meet, and the last. */
enum { FIRST_KEYS = 1, LAST_KEYS = 2, ALL_KEYS = FIRST_KEYS | LAST_KEYS };

static void add_slice(lt_exec exec, const call *c, const slicing *slices, const lt_key_range *slice,
                      int place) {
    if (place == ALL_KEYS) {
        attend_slice(exec, c, slice, c->output, NULL);
        return;
    }
    int part = place != FIRST_KEYS;
    attend_slice(exec, c, slice, slices->parts[part], slices->lse[part]);
    if (!part)
        return;
    const lt_segment *last = &slice->segments[slice->count - 1];
    int first = slice->segments[0].query_start, heads = c->layer->up.heads;
    float *lse = slices->lse[0] + (int64_t)first * heads;
    c->step->backend->merge(
        exec,
        &(lt_merge_args){.tokens = last->query_start + last->query_count - first,
                         .heads = heads,
                         .value_dim = c->layer->up.value_dim,
                         .count = 2,
                         .part = lt_rows_at(slices->parts[0], first, 0),
                         .part_lse = lse,
                         .part_bytes = (char *)slices->parts[1].data - (char *)slices->parts[0].data,
                         .output = lt_rows_at(place & LAST_KEYS ? c->output : slices->parts[0], first, 0),
                         .lse = lse});
}

/* Cuts a segment of any length into slices of about equal size. */
static void add_segment(lt_exec exec, const call *c, const slicing *slices, lt_segment segment, int place) {
    int length = segment.key_count;
    int size = (int)lt_round_up(lt_ceil_div(length, lt_ceil_div(length, slices->capacity)),
                                slice_unit(c->step->limits.shard));
    for (int done = 0; done < length; done += size, segment.position += size) {
        segment.key_count = LT_MIN(size, length - done);
        add_slice(exec, c, slices, &(lt_key_range){.count = 1, .segments = {segment}},
                  place & ((done ? 0 : FIRST_KEYS) | (done + size < length ? 0 : LAST_KEYS)));
    }
}

static lt_segment segment_after(const call *c, int s, int key_start, int prefix) {
    lt_segment segment = whole_segment(c, s, key_start);
    segment.position += prefix;
    segment.key_count -= prefix;
    return segment;
}

/* Sequences `s` to `end` - 1: the prefix that they share, if any, and then their own keys, as many in a slice
 * as fit. */
static void add_sequences(lt_exec exec, const call *c, const slicing *slices, int s, int end, int prefix) {
    const lt_attention_step *step = c->step;
    if (prefix)
        add_segment(exec, c, slices,
                    (lt_segment){.batch_slot = step->host_batch_slots[s],
                                 .query_start = step->host_query_starts[s],
                                 .query_count = step->host_query_starts[end] - step->host_query_starts[s],
                                 .key_count = prefix},
                    FIRST_KEYS);
    int place = prefix ? LAST_KEYS : ALL_KEYS;
    while (s < end) {
        lt_key_range slice = {0};
        for (int rows = 0, room = slices->capacity; s < end && slice.count < LT_MAX_SEGMENTS; s++) {
            lt_segment segment = segment_after(c, s, rows, prefix);
            if (segment.key_count > room)
                break;
            slice.segments[slice.count++] = segment;
            rows += segment.key_count;
            room -= padded(step, segment.key_count);
        }
        if (slice.count)
            add_slice(exec, c, slices, &slice, place);
        else
            add_segment(exec, c, slices, segment_after(c, s++, 0, prefix), place);
    }
}

static void attend_expanded(lt_exec exec, const call *c, int first_sequence) {
    const lt_attention_step *step = c->step;
    const lt_up_projection *up = &c->layer->up;
    int first = step->host_query_starts[first_sequence], sequences = step->batch.sequences;
    step->kernels->transform(
        exec, &(lt_transform_args){step->batch.tokens - first, lt_rows_at(c->queries, first, 0),
                                   lt_step_transform(step, c->layer->query_transform, first)});
    slicing slices = {.capacity = slice_capacity(&step->limits, c->layer)};
    for (int i = 0; i < 2; i++) {
        slices.parts[i] = lt_take_rows(&exec, step->batch.tokens, up->heads * up->value_dim, LT_F32);
        slices.lse[i] = lt_take_rows(&exec, step->batch.tokens, up->heads, LT_F32).data;
    }
    for (int s = first_sequence, end; s < sequences; s = end) {
        int prefix = shared_with_next(c, s);
        for (end = s + 1;
             end < sequences && (prefix ? shared_with_next(c, end - 1) : !shared_with_next(c, end));)
            end++;
        add_sequences(exec, c, &slices, s, end, prefix);
    }
}

void lt_attend_latent(lt_exec exec, const lt_attention_step *step, const lt_attention_layer *layer,
                      lt_paged_rows cache, lt_rows queries, lt_rows output) {
    call c = {step, layer, cache, queries, output};
    int absorbed = count_absorbed(&c);
    if (absorbed > 0)
        attend_absorbed(exec, &c, absorbed);
    if (absorbed < step->batch.sequences)
        attend_expanded(exec, &c, absorbed);
}

size_t lt_attend_latent_scratch(const lt_attention_limits *limits, const lt_attention_layer *layer) {
    lt_attention_shape shape = layer->shape;
    lt_target target = limits->target;
    int capacity = slice_capacity(limits, layer), tokens = absorbed_capacity(limits);
    size_t absorbed = lt_rows_bytes(tokens, shape.heads * shape.key_dim, target.dtype) +
                      lt_rows_bytes(tokens, shape.heads * shape.value_dim, target.dtype) +
                      lt_attend_in_pages_scratch(limits, shape, tokens);
    size_t expanded = lt_rows_bytes(capacity, shape.key_dim, target.dtype) +
                      lt_rows_bytes(capacity, expanded_stride(layer, target), target.dtype) +
                      lt_gather_context_scratch(limits, shape.key_dim, capacity) +
                      2 * lt_rows_bytes(limits->tokens, shape.heads * layer->up.value_dim, LT_F32) +
                      2 * lt_rows_bytes(limits->tokens, shape.heads, LT_F32);
    size_t linear = lt_linear_scratch(target, LT_MAX(capacity, limits->tokens),
                                      LT_MAX(shape.value_dim, layer->query_transform.head_dim));
    return LT_MAX(absorbed, expanded) + LT_MAX(linear, lt_attention_scratch(target));
}
