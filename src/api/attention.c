/* latens/attention.h. A call is checked, laid out in the caller's workspace, and queued. Nothing outlives it,
 * so one device serves any number of streams and graphs. */
#include "api/attention_check.h"
#include "device/caller_device.h"

#include <pthread.h>
#include <stdlib.h>

struct latens_device {
    lt_device *base;
    const lt_validation *validation;
    pthread_mutex_t turn;
};

/* Takes over `base`. */
static latens_status wrap(lt_device *base, latens_device **device, latens_error *error) {
    latens_device *created = *device = malloc(sizeof *created);
    if (!created) {
        base->ops->destroy(base);
        return LT_FAIL_MEMORY(error);
    }
    *created = (latens_device){base, lt_device_backend(base)->validation(), PTHREAD_MUTEX_INITIALIZER};
    return LATENS_OK;
}

latens_status latens_device_create_cpu(int32_t threads, latens_device **device, latens_error *error) {
    lt_device *base;
    *device = NULL;
    LT_TRY(lt_cpu_device_create(threads, &base, error));
    return wrap(base, device, error);
}

latens_status latens_device_create_cuda(int32_t ordinal, latens_device **device, latens_error *error) {
    lt_device *base;
    *device = NULL;
    LT_TRY(lt_caller_device_create(ordinal, &base, error));
    return wrap(base, device, error);
}

void latens_device_destroy(latens_device *device) {
    if (!device)
        return;
    device->base->ops->destroy(device->base);
    pthread_mutex_destroy(&device->turn);
    free(device);
}

static void take_turn(latens_device *device, void *stream, void *counters) {
    pthread_mutex_lock(&device->turn);
    if (device->base->ops->enter)
        device->base->ops->enter(device->base, stream, counters);
}

static latens_status end_turn(latens_device *device, latens_error *error) {
    latens_status status =
        device->base->ops->leave ? device->base->ops->leave(device->base, error) : LATENS_OK;
    pthread_mutex_unlock(&device->turn);
    return status;
}

/* The workspace. Laying a call out in one that is too small only measures it. */

typedef struct workspace {
    char *data;
    size_t bytes;
    size_t used; /* includes the most that aligning the start can skip */
} workspace;

static workspace workspace_at(void *data, size_t bytes) {
    return (workspace){data, data ? bytes : 0, LT_DEVICE_ALIGNMENT};
}

static void *take(workspace *space, size_t bytes) {
    size_t at = space->used;
    space->used += lt_device_align(bytes);
    return space->used > space->bytes ? NULL
                                      : space->data + at - (uintptr_t)space->data % LT_DEVICE_ALIGNMENT;
}

static int32_t *take_integers(workspace *space, int64_t count) {
    return take(space, (size_t)count * sizeof(int32_t));
}

static lt_rows take_rows(workspace *space, int tokens, int width, lt_dtype dtype) {
    return (lt_rows){take(space, lt_rows_bytes(tokens, width, dtype)), dtype, lt_round_up(width, 8)};
}

static lt_exec take_scratch(workspace *space, lt_device *device, size_t bytes) {
    return (lt_exec){device, take(space, bytes), bytes};
}

static latens_status check_room(const workspace *space, latens_error *error) {
    if (space->used > space->bytes)
        return LT_FAIL_PARAM(error, LATENS_NO_MEMORY, "workspace", "'workspace' must have %zu bytes, not %zu",
                             space->used, space->bytes);
    return LATENS_OK;
}

/* Writing rows. */

static lt_exec lay_out_update(lt_device *device, lt_update_call *call, workspace *space) {
    lt_target target = lt_target_of(device, call->join.front.dtype);
    call->join.output = take_rows(space, call->args.tokens, call->cache.width, target.dtype);
    call->join.slots = take_integers(space, call->args.tokens);
    return take_scratch(space, device, lt_base_scratch(target));
}

latens_status latens_cache_update_check(const latens_device *device, const latens_cache_update_args *args,
                                        size_t *workspace_bytes, latens_error *error) {
    lt_update_call call;
    LT_TRY(lt_check_update(device->base, args, &call, error));
    workspace space = workspace_at(NULL, 0);
    lay_out_update(device->base, &call, &space);
    *workspace_bytes = space.used;
    return LATENS_OK;
}

latens_status latens_cache_update(latens_device *device, const latens_cache_update_args *args,
                                  latens_error *error) {
    lt_update_call call;
    LT_TRY(lt_check_update(device->base, args, &call, error));
    workspace space = workspace_at(call.args.workspace, call.args.workspace_bytes);
    lt_exec exec = lay_out_update(device->base, &call, &space);
    LT_TRY(check_room(&space, error));
    lt_cache_update_args update = {call.args.tokens, call.join.output, .slots = call.join.slots, call.cache};
    take_turn(device, call.args.stream, NULL);
    device->validation->join_rows(device->base, &call.join);
    lt_device_kernels(device->base)->cache_update(exec, &update);
    return end_turn(device, error);
}

/* Attending. */

typedef struct attend_layout {
    lt_exec exec;
    void *counters; /* on a GPU */
    lt_sanitize_batch_args batch;
    lt_sanitize_lists_args lists;
    int32_t *slots;  /* the lists, as slots */
    lt_rows queries; /* in the back end's type */
    lt_deliver_args deliver;
} attend_layout;

static lt_sanitize_batch_args lay_out_batch(const lt_attend_call *call, workspace *space) {
    lt_sanitize_batch_args batch = {call->batch,           call->args.tokens,
                                    call->batch.sequences, call->cache.page_count,
                                    call->cache.page_size, call->options.window};
    if (call->batch.query_starts)
        batch.sequences += (int)lt_ceil_div(batch.tokens, call->batch.max_queries);
    int64_t most_sequences =
        call->batch.sequences + batch.tokens; /* so that the size rises with the tokens */
    batch.query_starts = take_integers(space, most_sequences + 1);
    batch.lengths = take_integers(space, most_sequences);
    batch.batch_slots = take_integers(space, most_sequences);
    batch.visible = take(space, (size_t)batch.tokens * sizeof *batch.visible);
    if (call->options.window || call->options.slopes)
        batch.positions = take_integers(space, batch.tokens);
    return batch;
}

static void lay_out_lists(const lt_attend_call *call, attend_layout *layout, workspace *space) {
    const latens_attend_args *args = &call->args;
    lt_sanitize_lists_args *lists = &layout->lists;
    *lists = (lt_sanitize_lists_args){args->tokens,          args->top_k,
                                      args->indices,         args->index_counts,
                                      layout->batch.visible, call->cache.page_count * call->cache.page_size};
    lists->lists = take_integers(space, (int64_t)args->tokens * args->top_k);
    lists->counts = take_integers(space, args->tokens);
    layout->slots = args->batch ? take_integers(space, (int64_t)args->tokens * args->top_k) : lists->lists;
}

static attend_layout lay_out_attend(lt_device *device, const lt_attend_call *call, workspace *space) {
    const latens_attend_args *args = &call->args;
    lt_attention_shape shape = call->shape;
    attend_layout layout = {
        .exec = take_scratch(space, device, lt_attention_scratch(lt_target_of(device, call->dtype))),
        .queries = call->queries,
        .deliver = {args->tokens, shape.heads, shape.value_dim, call->output, call->output, args->sinks,
                    args->lse, args->lse && args->positive_empty_lse}};
    if (device->ops->enter)
        layout.counters = take(space, LT_CALLER_DEVICE_COUNTER_BYTES);
    if (args->batch)
        layout.batch = lay_out_batch(call, space);
    if (args->top_k)
        lay_out_lists(call, &layout, space);
    if (call->dtype != call->queries.dtype) {
        layout.queries = take_rows(space, args->tokens, shape.heads * shape.key_dim, call->dtype);
        layout.deliver.result = take_rows(space, args->tokens, shape.heads * shape.value_dim, call->dtype);
    }
    if (args->sinks && !args->lse)
        layout.deliver.lse = take_rows(space, args->tokens, shape.heads, LT_F32).data;
    return layout;
}

static lt_attention_batch sanitized_batch(const lt_sanitize_batch_args *sanitize) {
    return (lt_attention_batch){.tokens = sanitize->tokens,
                                .sequences = sanitize->sequences,
                                .max_queries = sanitize->given.max_queries,
                                .query_starts = sanitize->query_starts,
                                .lengths = sanitize->lengths,
                                .visible = sanitize->visible,
                                .batch_slots = sanitize->batch_slots,
                                .page_tables = sanitize->given.page_tables,
                                .table_stride = (int)sanitize->given.table_stride};
}

static void attend_to_lists(const latens_device *device, const lt_attend_call *call,
                            const attend_layout *layout) {
    const lt_sanitize_lists_args *lists = &layout->lists;
    device->validation->sanitize_lists(device->base, lists);
    if (call->args.batch) {
        lt_compact_args compact = {sanitized_batch(&layout->batch),
                                   lists->k,
                                   call->cache.page_size,
                                   {.ranks = 1, .interleave = 1},
                                   lists->lists,
                                   layout->slots,
                                   lists->counts};
        lt_device_kernels(device->base)->compact(layout->exec, &compact);
    }
    lt_attend_sparse_args sparse = {call->shape,        call->args.scale, lists->tokens,
                                    lists->k,           layout->slots,    lists->counts,
                                    call->cache,        layout->queries,  layout->deliver.result,
                                    layout->deliver.lse};
    call->backend->attend_sparse(layout->exec, &sparse);
}

static void attend_to_pages(const lt_attend_call *call, const attend_layout *layout) {
    lt_attend_paged_args paged = {call->shape,         call->args.scale, sanitized_batch(&layout->batch),
                                  call->cache,         layout->queries,  layout->deliver.result,
                                  layout->deliver.lse, call->options};
    paged.options.positions = layout->batch.positions;
    call->backend->attend_paged(layout->exec, &paged);
}

static void queue_attend(const latens_device *device, const lt_attend_call *call,
                         const attend_layout *layout) {
    lt_device *base = device->base;
    bool converts = call->dtype != call->queries.dtype;
    if (converts)
        device->validation->join_rows(
            base, &(lt_join_rows_args){call->args.tokens, call->shape.heads * call->shape.key_dim,
                                       .front = call->queries, .output = layout->queries});
    if (call->args.batch)
        device->validation->sanitize_batch(base, &layout->batch);
    if (layout->counters)
        base->ops->fill(base, layout->counters, 0, LT_CALLER_DEVICE_COUNTER_BYTES);
    if (call->args.top_k)
        attend_to_lists(device, call, layout);
    else
        attend_to_pages(call, layout);
    if (converts || layout->deliver.sinks || layout->deliver.positive_empty_lse)
        device->validation->deliver(base, &layout->deliver);
}

latens_status latens_attend_check(const latens_device *device, const latens_attend_args *args,
                                  size_t *workspace_bytes, const char **backend, latens_error *error) {
    lt_attend_call call;
    LT_TRY(lt_check_attend(device->base, args, &call, error));
    workspace space = workspace_at(NULL, 0);
    lay_out_attend(device->base, &call, &space);
    *workspace_bytes = space.used;
    if (backend)
        *backend = call.backend->name;
    return LATENS_OK;
}

latens_status latens_attend(latens_device *device, const latens_attend_args *args, latens_error *error) {
    lt_attend_call call;
    LT_TRY(lt_check_attend(device->base, args, &call, error));
    workspace space = workspace_at(call.args.workspace, call.args.workspace_bytes);
    attend_layout layout = lay_out_attend(device->base, &call, &space);
    LT_TRY(check_room(&space, error));
    take_turn(device, call.args.stream, layout.counters);
    if (call.args.tokens)
        queue_attend(device, &call, &layout);
    return end_turn(device, error);
}
