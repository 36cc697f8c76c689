/* The CPU attention back end. It cuts the work into the blocks of flash.h. A block that would be too much for
 * one thread is split along its keys, and the parts are merged. */
#include "kernels/cpu/arrays.h"
#include "kernels/cpu/flash.h"
#include "kernels/cpu/slots.h"

enum {
    MAX_TASKS = 1024, /* in one job */
    MIN_SPLIT_KEYS = 96,
    PARTS_PER_THREAD = 3, /* few, since each starts with rows that were not prefetched and ends in a merge */
};

/* A block, or one of its parts. The first part writes to the output, and the others are merged into that. */
typedef struct task {
    lt_flash_block block;
    int part, parts; /* which of the block's it is */
    float *partial;  /* [lanes] LSEs, then in later parts [lanes][value_dim]; NULL for a whole block */
} task;

/* Tasks that wait to be run. */
typedef struct plan {
    const lt_flash *flash;
    char *workspaces;
    lt_exec all, left; /* the scratch for partial results, and what they have not taken */
    int64_t task_work; /* lanes times keys, above which a block is split */
    int count;
    task *tasks;
} plan;

/* to = the merge of a and b. It may be a. */
static void merge_row(lt_flash_result to, lt_flash_result a, lt_flash_result b, int dim) {
    float top = *a.lse > *b.lse ? *a.lse : *b.lse;
    float weight_a = *a.lse == -INFINITY ? 0 : expf(*a.lse - top),
          weight_b = *b.lse == -INFINITY ? 0 : expf(*b.lse - top);
    float sum = weight_a + weight_b;
    for (int i = 0; i < dim; i += LANES) {
        vec merged = {0};
        if (weight_a != 0)
            merged += vec_load_up_to(a.output + i, dim - i) * (weight_a / sum);
        if (weight_b != 0)
            merged += vec_load_up_to(b.output + i, dim - i) * (weight_b / sum);
        vec_store_up_to(to.output + i, merged, dim - i);
    }
    if (to.lse)
        *to.lse = top + logf(sum);
}

static lt_flash_result final_result(const lt_flash *flash, const lt_flash_block *block, int lane) {
    int64_t t = lt_lane_token(flash, block, lane), head = lt_lane_head(flash, block, lane);
    return (lt_flash_result){lt_rows_at(flash->output, t, head * flash->value_dim).data,
                             flash->lse ? flash->lse + t * flash->heads + head : NULL};
}

/* The partial result of a task that is one of several parts. */
static lt_flash_result part_result(const lt_flash *flash, const task *t, int lane) {
    lt_flash_result result = {final_result(flash, &t->block, lane).output, t->partial + lane};
    if (t->part)
        result.output = t->partial + t->block.lanes + (int64_t)lane * flash->value_dim;
    return result;
}

/* Later queries see more keys, so starting from the last leaves the short tasks to even out the end. */
static void attend_task(const void *shared, int index, int thread) {
    const plan *p = shared;
    const task *t = &p->tasks[p->count - 1 - index];
    lt_flash_result results[FLASH_MAX_LANES];
    for (int lane = 0; lane < t->block.lanes; lane++)
        results[lane] = t->partial ? part_result(p->flash, t, lane) : final_result(p->flash, &t->block, lane);
    lt_flash_attend(p->flash, &t->block, results, lt_workspace(p->workspaces, thread));
}

/* Each part's task merges its share of the block's lanes. */
static void merge_parts(const void *shared, int index, int thread) {
    (void)thread;
    const plan *p = shared;
    const task *own = &p->tasks[index], *first = own - own->part;
    int lanes = own->parts > 1 ? own->block.lanes : 0;
    for (int lane = lanes * own->part / own->parts; lane < lanes * (own->part + 1) / own->parts; lane++) {
        lt_flash_result so_far = part_result(p->flash, first, lane),
                        final = final_result(p->flash, &first->block, lane);
        for (int part = 1; part < first->parts; part++)
            merge_row(part + 1 < first->parts ? so_far : final, so_far,
                      part_result(p->flash, first + part, lane), p->flash->value_dim);
    }
}

static void run_plan(plan *p) {
    lt_cpu_run(p->all.device, p->count, attend_task, p);
    if (p->left.scratch != p->all.scratch)
        lt_cpu_run(p->all.device, p->count, merge_parts, p);
    p->count = 0;
    p->left = p->all;
}

/* The pairs of a lane and one of `keys` that it sees, for some tokens of one sequence. */
static int64_t work_of(const lt_flash *flash, lt_visible keys, int first_token, int end_token) {
    int64_t pairs = 0;
    for (int t = first_token; t < end_token; t++) {
        lt_visible seen = lt_flash_keys_of_token(flash, keys, t);
        pairs += LT_MAX(seen.end - seen.first, 0);
    }
    return pairs * flash->heads;
}

/* `work` is the sum of lanes times keys over all that will be added. */
static plan begin_plan(lt_exec exec, lt_flash *flash, int64_t work, bool may_round) {
    flash->rounding = may_round ? lt_flash_rounding(flash, exec.device) : LT_AS_FP32;
    plan p = {.flash = flash, .workspaces = lt_take_workspaces(&exec)};
    p.tasks = lt_scratch_take(&exec, MAX_TASKS * sizeof(task));
    p.all = p.left = exec;
    int64_t threads = exec.device->processors;
    p.task_work = 1 + (threads == 1 ? work : work / (threads * PARTS_PER_THREAD));
    return p;
}

static void add_block(plan *p, lt_flash_block block) {
    int64_t keys = block.keys.end - block.keys.first;
    size_t part_bytes =
        lt_device_align((size_t)block.lanes * (size_t)(1 + p->flash->value_dim) * sizeof(float));
    int64_t room = LT_MIN((int64_t)(p->all.scratch_bytes / part_bytes), MAX_TASKS);
    int64_t useful = LT_MIN(lt_ceil_div(block.lanes * keys, p->task_work), keys / MIN_SPLIT_KEYS);
    int parts = p->all.device->batch_invariant ? 1 : (int)LT_MAX(1, LT_MIN(useful, room));
    if (p->count + parts > MAX_TASKS || (parts > 1 && parts * part_bytes > p->left.scratch_bytes))
        run_plan(p);
    for (int part = 0; part < parts; part++) {
        task *t = &p->tasks[p->count++];
        *t = (task){block, part, parts, parts > 1 ? lt_scratch_take(&p->left, part_bytes) : NULL};
        t->block.keys = (lt_visible){(int32_t)(block.keys.first + keys * part / parts),
                                     (int32_t)(block.keys.first + keys * (part + 1) / parts)};
    }
}

/* Adds the queries of one sequence, for every KV head. `context` says where its keys are. */
static void add_queries(plan *p, lt_flash_block context, int first_token, int tokens) {
    const lt_flash *flash = p->flash;
    int lanes = tokens * flash->group, block_lanes = lanes ? lt_token_block(lanes, lt_flash_lanes(flash)) : 0;
    for (context.kv_head = 0; context.kv_head < flash->heads / flash->group; context.kv_head++)
        for (int first = 0; first < lanes; first += block_lanes) {
            lt_flash_block block = context;
            block.first_lane = first_token * flash->group + first;
            block.lanes = LT_MIN(block_lanes, lanes - first);
            block.keys = lt_flash_seen(flash, &block, 0, block.lanes);
            add_block(p, block);
        }
}

/* Where the value is part of the key, as MLA's latent is, one run holds both. */
static lt_flash flash_over_cache(lt_attention_shape shape, lt_paged_rows cache, float scale, lt_rows queries,
                                 lt_rows output, float *lse) {
    bool within_key = shape.kv_heads == 1 && shape.value_offset + shape.value_dim <= shape.key_dim;
    return (lt_flash){.heads = shape.heads,
                      .group = shape.heads / shape.kv_heads,
                      .key_dim = shape.key_dim,
                      .value_dim = shape.value_dim,
                      .scale = scale,
                      .runs = {{cache, 0, shape.key_dim, shape.key_dim},
                               {cache, shape.value_offset, shape.value_dim, shape.value_dim}},
                      .run_count = within_key ? 1 : 2,
                      .value_column = within_key ? shape.value_offset : shape.key_dim,
                      .queries = queries,
                      .output = output,
                      .lse = lse};
}

void lt_cpu_attend_paged(lt_exec exec, const lt_attend_paged_args *args) {
    const lt_attention_batch *batch = &args->batch;
    lt_flash flash =
        flash_over_cache(args->shape, args->cache, args->scale, args->queries, args->output, args->lse);
    flash.visible = batch->visible;
    flash.options = args->options;
    int64_t work = 0;
    for (int s = 0; s < batch->sequences; s++)
        work += work_of(&flash, (lt_visible){0, batch->lengths[s]}, batch->query_starts[s],
                        batch->query_starts[s + 1]);
    plan p = begin_plan(exec, &flash, work, args->may_round);
    for (int s = 0; s < batch->sequences; s++) {
        lt_flash_block context = {.keys = {0, batch->lengths[s]},
                                  .page_table = batch->page_tables +
                                                (int64_t)batch->batch_slots[s] * batch->table_stride};
        add_queries(&p, context, batch->query_starts[s], batch->query_starts[s + 1] - batch->query_starts[s]);
    }
    run_plan(&p);
}

void lt_cpu_attend_sparse(lt_exec exec, const lt_attend_sparse_args *args) {
    lt_flash flash =
        flash_over_cache(args->shape, args->cache, args->scale, args->queries, args->output, args->lse);
    int64_t work = 0;
    for (int t = 0; t < args->tokens; t++)
        work += (int64_t)flash.heads * args->counts[t];
    plan p = begin_plan(exec, &flash, work, args->may_round);
    for (int t = 0; t < args->tokens; t++)
        add_queries(
            &p, (lt_flash_block){.keys = {0, args->counts[t]}, .list = args->slots + (int64_t)t * args->k}, t,
            1);
    run_plan(&p);
}

/* `count` elements from `first` of each head's `head_dim`, in activations: a cache with pages of one row. */
static lt_key_run run_of(lt_rows rows, int head_dim, int first, int count) {
    lt_paged_rows paged = {.data = rows.data,
                           .dtype = LT_F32,
                           .page_size = 1,
                           .page_bytes = rows.stride * (int64_t)sizeof(float)};
    return (lt_key_run){paged, first, head_dim, count};
}

static lt_visible keys_of_segment(const lt_segment *segment) {
    return (lt_visible){segment->position, segment->position + segment->key_count};
}

void lt_cpu_attend_expanded(lt_exec exec, const lt_attend_expanded_args *args) {
    int key_dim = args->nope_dim + args->rope_dim, head_dim = args->nope_dim + args->value_dim;
    lt_flash flash = {.heads = args->heads,
                      .group = 1,
                      .key_dim = key_dim,
                      .value_dim = args->value_dim,
                      .scale = args->scale,
                      .runs = {run_of(args->keys_values, head_dim, 0, args->nope_dim),
                               run_of(args->rope_keys, 0, 0, args->rope_dim),
                               run_of(args->keys_values, head_dim, args->nope_dim, args->value_dim)},
                      .run_count = 3,
                      .value_column = key_dim,
                      .visible = args->visible,
                      .options = args->options,
                      .queries = args->queries,
                      .output = args->output,
                      .lse = args->lse};
    const lt_segment *segments = args->slice->segments, *end = segments + args->slice->count;
    int64_t work = 0;
    for (const lt_segment *s = segments; s < end; s++)
        work += work_of(&flash, keys_of_segment(s), s->query_start, s->query_start + s->query_count);
    plan p = begin_plan(exec, &flash, work, args->may_round);
    for (const lt_segment *s = segments; s < end; s++) {
        lt_flash_block context = {.keys = keys_of_segment(s), .slot_offset = s->key_start - s->position};
        add_queries(&p, context, s->query_start, s->query_count);
    }
    run_plan(&p);
}

static void gather_row(const void *shared, int row) {
    const lt_gather_args *args = shared;
    const lt_paged_rows *cache = &args->cache;
    const lt_segment *segment = args->slice->segments;
    while (row >= segment->key_start + segment->key_count)
        segment++;
    int position = segment->position + row - segment->key_start;
    const int32_t *page_table = args->page_tables + (int64_t)segment->batch_slot * args->table_stride;
    lt_read_slot(lt_row(args->output, row), cache, lt_slot_at(cache, page_table, position), 0, cache->width);
}

void lt_cpu_gather(lt_exec exec, const lt_gather_args *args) {
    int rows = 0;
    for (int s = 0; s < args->slice->count; s++)
        rows += args->slice->segments[s].key_count;
    lt_for_each_token(exec, rows, gather_row, args);
}

static void merge_token(const void *shared, int t) {
    const lt_merge_args *args = shared;
    for (int64_t head = 0; head < args->heads; head++) {
        int64_t column = head * args->value_dim, at = (int64_t)t * args->heads + head;
        float lse = args->part_lse[at];
        lt_flash_result so_far = {lt_rows_at(args->part, t, column).data, &lse};
        lt_flash_result merged = {lt_rows_at(args->output, t, column).data, &lse};
        for (int i = 1; i < args->count; i++, so_far = merged) {
            int64_t row = lt_merge_row(args, i, t);
            float next = row < 0 ? -INFINITY : lt_merge_part_lse(args, i)[row * args->heads + head];
            merge_row(
                merged, so_far,
                (lt_flash_result){lt_rows_at(lt_merge_part(args, i), LT_MAX(row, 0), column).data, &next},
                args->value_dim);
        }
        if (args->lse)
            args->lse[at] = lse;
    }
}

void lt_cpu_merge(lt_exec exec, const lt_merge_args *args) {
    lt_for_each_token(exec, args->tokens, merge_token, args);
}

const char *lt_cpu_refusal(const lt_device *device, const lt_attention_needs *needs) {
    lt_attention_shape shape = needs->shape;
    int rope_dim = shape.key_dim - shape.value_dim;
    if (device->kind != LT_DEVICE_CPU)
        return "it runs on the CPU only";
    if (needs->dtype != LT_F32)
        return "it takes float32 activations only";
    if (shape.key_dim + shape.value_dim > FLASH_MAX_DIMS ||
        needs->nope_dim + rope_dim + needs->expanded_value_dim > FLASH_MAX_DIMS)
        return "it takes heads whose key and value have up to 5,120 elements together";
    return NULL;
}
