#include "engine/runner.h"

#include <stdlib.h>

enum {
    SPARE_STAGING_BYTES = 4 << 20, /* for a step's table changes and seatings */
    CHANGES_AT_ONCE = 1 << 16
};

/* A step's arrays, as offsets into one block that is uploaded whole. They depend on the three counts alone,
 * so a graph finds its inputs where they were when it was captured. */
typedef struct input_layout {
    size_t ids, positions, slots, visible, save_slots, query_starts, lengths, seats, resume_slots;
    size_t own_visible, own_lengths; /* in the rows of this rank's shard */
    size_t draw_tokens, draws, bytes;
} input_layout;

/* The workspace, as offsets into one allocation. */
typedef struct workspace_layout {
    size_t scratch, inputs, result, changes, page_tables, slot_pages, settings, counts, latest, bytes;
} workspace_layout;

typedef struct lane {
    char *staging; /* the result, then what the step uploads */
    size_t staged;
    lt_event *done;
} lane;

struct lt_runner {
    lt_device *device;
    const lt_model *model;
    lt_step_limits limits;
    workspace_layout layout;
    char *workspace;
    lt_forward forward;   /* the part that no step changes */
    int32_t *page_tables; /* the host's copy */
    uint16_t *counts;     /* room for one seat's, on the host */
    lane lanes[LT_MAX_STEPS_IN_FLIGHT];
    size_t staging_bytes;
    lt_graph **graphs; /* of decode steps, by their number of sequences; NULL to launch eagerly */
};

static size_t append(size_t *end, size_t count, size_t item_bytes) {
    size_t offset = *end;
    *end += lt_device_align(count * item_bytes);
    return offset;
}

static input_layout lay_out_inputs(size_t tokens, size_t sequences, size_t draws) {
    input_layout at = {0};
    at.ids = append(&at.bytes, tokens, sizeof(int32_t));
    at.positions = append(&at.bytes, tokens, sizeof(int32_t));
    at.slots = append(&at.bytes, tokens, sizeof(int32_t));
    at.visible = append(&at.bytes, tokens, sizeof(lt_visible));
    at.save_slots = append(&at.bytes, tokens, sizeof(int32_t));
    at.query_starts = append(&at.bytes, sequences + 1, sizeof(int32_t));
    at.lengths = append(&at.bytes, sequences, sizeof(int32_t));
    at.seats = append(&at.bytes, sequences, sizeof(int32_t));
    at.resume_slots = append(&at.bytes, sequences, sizeof(int32_t));
    at.own_visible = append(&at.bytes, tokens, sizeof(lt_visible));
    at.own_lengths = append(&at.bytes, sequences, sizeof(int32_t));
    at.draw_tokens = append(&at.bytes, draws, sizeof(int32_t));
    at.draws = append(&at.bytes, draws, sizeof(lt_draw));
    return at;
}

static size_t largest_inputs(const lt_step_limits *limits) {
    return lay_out_inputs((size_t)limits->tokens, (size_t)limits->seats, (size_t)limits->tokens).bytes;
}

static workspace_layout lay_out_workspace(const lt_model *model, const lt_geometry *geometry,
                                          const lt_step_limits *limits) {
    size_t seats = (size_t)limits->seats;
    workspace_layout at = {0};
    at.scratch = append(&at.bytes, 1, model->scratch_bytes);
    at.inputs = append(&at.bytes, 1, largest_inputs(limits));
    at.result = append(&at.bytes, 1, lt_step_result_bytes((size_t)limits->tokens));
    at.changes = append(&at.bytes, CHANGES_AT_ONCE, sizeof(lt_table_change));
    at.page_tables = append(&at.bytes, seats * (size_t)limits->pages_per_seat, sizeof(int32_t));
    at.slot_pages =
        append(&at.bytes, (size_t)limits->slots * (size_t)geometry->pages_per_state, sizeof(int32_t));
    at.settings = append(&at.bytes, seats, sizeof(lt_sampling));
    at.counts = append(&at.bytes, seats * (size_t)model->vocab, sizeof(uint16_t));
    at.latest = append(&at.bytes, seats, sizeof(int32_t));
    return at;
}

size_t lt_runner_workspace_bytes(const lt_model *model, const lt_geometry *geometry,
                                 const lt_step_limits *limits) {
    return lay_out_workspace(model, geometry, limits).bytes;
}

static size_t cache_bytes(const lt_runner *runner) {
    return (size_t)runner->limits.pages * (size_t)runner->forward.geometry.page_bytes;
}

static void *in_workspace(const lt_runner *runner, size_t offset) {
    return runner->workspace + offset;
}

static latens_status allocate(lt_runner *runner, bool with_graphs, latens_error *error) {
    lt_device *device = runner->device;
    const lt_step_limits *limits = &runner->limits;
    runner->workspace = device->ops->allocate(device, runner->layout.bytes);
    runner->forward.pages = device->ops->allocate(device, cache_bytes(runner));
    if (!runner->workspace || !runner->forward.pages)
        return LT_FAIL(error, LATENS_NO_MEMORY,
                       "%s has no room for %.2f GiB of cache and workspace; lower --kv-cache-memory-bytes",
                       device->name, (double)(cache_bytes(runner) + runner->layout.bytes) / LT_GIB);
    runner->staging_bytes = lt_device_align(lt_step_result_bytes((size_t)limits->tokens)) +
                            largest_inputs(limits) + SPARE_STAGING_BYTES;
    for (lane *l = runner->lanes; l < runner->lanes + lt_steps_in_flight(&runner->limits); l++) {
        l->staging = device->ops->allocate_staging(device, runner->staging_bytes);
        l->done = device->ops->create_event(device);
        if (!l->staging || !l->done)
            return LT_FAIL_MEMORY(error);
    }
    runner->page_tables = calloc((size_t)limits->seats * (size_t)limits->pages_per_seat, sizeof(int32_t));
    runner->counts = calloc((size_t)runner->model->vocab, sizeof *runner->counts);
    runner->graphs = with_graphs ? calloc((size_t)limits->seats + 1, sizeof(lt_graph *)) : NULL;
    return runner->page_tables && runner->counts && (runner->graphs || !with_graphs) ? LATENS_OK
                                                                                     : LT_FAIL_MEMORY(error);
}

static void bind_workspace(lt_runner *runner) {
    const workspace_layout *at = &runner->layout;
    lt_forward *forward = &runner->forward;
    lt_step_result *result = in_workspace(runner, at->result);
    forward->attention.batch.page_tables = in_workspace(runner, at->page_tables);
    forward->attention.batch.table_stride = runner->limits.pages_per_seat;
    forward->slot_pages = in_workspace(runner, at->slot_pages);
    forward->sample = (lt_sample_args){.vocab = runner->model->vocab,
                                       .settings = in_workspace(runner, at->settings),
                                       .counts = in_workspace(runner, at->counts),
                                       .latest = in_workspace(runner, at->latest),
                                       .results = result->draws};
    forward->experts_read = &result->experts_read;
}

static latens_status set_up(lt_runner *runner, const latens_options *options, latens_error *error) {
    lt_device *device = runner->device;
    const lt_model *model = runner->model;
    lt_forward *forward = &runner->forward;
    LT_TRY(allocate(runner, device->ops->begin_graph && !options->enforce_eager, error));
    LT_TRY(lt_attention_choose(device, options->attention_backend, model->attention,
                               model->settings.target.dtype, lt_forward_rows(forward, model->attention_entry),
                               &forward->attention.backend, error));
    bind_workspace(runner);
    if (options->poison_memory) {
        device->ops->fill(device, runner->workspace, 0xff, runner->layout.bytes);
        device->ops->fill(device, forward->pages, 0xff, cache_bytes(runner));
    }
    device->ops->fill(device, forward->experts_read, 0, sizeof *forward->experts_read);
    return device->ops->synchronize(device, error);
}

latens_status lt_runner_create(lt_device *device, lt_groups groups, const lt_model *model,
                               const lt_geometry *geometry, const lt_step_limits *limits,
                               const latens_options *options, lt_runner **runner, latens_error *error) {
    *runner = malloc(sizeof **runner);
    if (!*runner)
        return LT_FAIL_MEMORY(error);
    const lt_kernels *kernels = lt_device_kernels(device);
    **runner = (lt_runner){
        .device = device,
        .model = model,
        .limits = *limits,
        .layout = lay_out_workspace(model, geometry, limits),
        .forward = {.kernels = kernels,
                    .groups = groups,
                    .attention = {.kernels = kernels,
                                  .limits = model->attention_limits,
                                  .peers = groups.context},
                    .registry = &model->registry,
                    .geometry = *geometry,
                    .page_count = limits->pages},
    };
    latens_status status = set_up(*runner, options, error);
    if (status != LATENS_OK) {
        lt_runner_destroy(*runner);
        *runner = NULL;
    }
    return status;
}

void lt_runner_destroy(lt_runner *runner) {
    if (!runner)
        return;
    lt_device *device = runner->device;
    device->ops->synchronize(device, NULL);
    for (int i = 0; runner->graphs && i <= runner->limits.seats; i++)
        if (runner->graphs[i])
            device->ops->destroy_graph(device, runner->graphs[i]);
    for (lane *l = runner->lanes; l < runner->lanes + lt_steps_in_flight(&runner->limits); l++) {
        if (l->staging)
            device->ops->release_staging(device, l->staging, runner->staging_bytes);
        if (l->done)
            device->ops->destroy_event(device, l->done);
    }
    device->ops->release(device, runner->forward.pages, cache_bytes(runner));
    device->ops->release(device, runner->workspace, runner->layout.bytes);
    free(runner->graphs);
    free(runner->counts);
    free(runner->page_tables);
    free(runner);
}

const char *lt_runner_backend_name(const lt_runner *runner) {
    return runner->forward.attention.backend->name;
}

/* Uploads through the lane's staging memory, which does not wait for the running step, while that has room.
 */
static void send(lt_runner *runner, lane *l, const void *to, const void *from, size_t bytes) {
    if (lt_device_align(bytes) <= runner->staging_bytes - l->staged)
        from = memcpy(l->staging + append(&l->staged, 1, bytes), from, bytes);
    runner->device->ops->upload(runner->device, (void *)to, from, bytes);
}

static void take_seat(lt_runner *runner, lane *l, const lt_seating *seating) {
    const lt_sample_args *sample = &runner->forward.sample;
    send(runner, l, &sample->settings[seating->seat], seating->sampling,
         lt_sampling_bytes(seating->sampling));
    if (!seating->history)
        return;
    size_t bytes = (size_t)sample->vocab * sizeof *runner->counts;
    uint16_t *counts = memset(runner->counts, 0, bytes);
    for (int i = 0; i < seating->history_count; i++) {
        uint16_t *count = &counts[seating->history[i]];
        if (i < seating->prompt_count)
            *count |= LT_COUNT_IN_PROMPT;
        else if ((*count & LT_COUNT_MASK) < LT_COUNT_MASK)
            ++*count;
    }
    send(runner, l, sample->counts + (int64_t)seating->seat * sample->vocab, counts, bytes);
}

static void change_table(lt_runner *runner, lane *l, size_t table, const lt_table_change *changes,
                         size_t count) {
    lt_table_change *uploaded = in_workspace(runner, runner->layout.changes);
    for (size_t first = 0; first < count; first += CHANGES_AT_ONCE) {
        size_t length = LT_MIN(count - first, CHANGES_AT_ONCE);
        send(runner, l, uploaded, changes + first, length * sizeof *changes);
        runner->forward.kernels->change_table((lt_exec){.device = runner->device},
                                              in_workspace(runner, table), uploaded, (int)length);
    }
}

static void apply_changes(lt_runner *runner, lane *l, const lt_step *step) {
    for (size_t i = 0; i < step->seatings.count; i++)
        take_seat(runner, l, &step->seatings.items[i]);
    for (size_t i = 0; i < step->page_changes.count; i++)
        runner->page_tables[step->page_changes.items[i].index] = step->page_changes.items[i].value;
    change_table(runner, l, runner->layout.page_tables, step->page_changes.items, step->page_changes.count);
    change_table(runner, l, runner->layout.slot_pages, step->slot_changes.items, step->slot_changes.count);
    char *pages = runner->forward.pages;
    int64_t page_bytes = runner->forward.geometry.page_bytes;
    for (size_t i = 0; i < step->copies.count; i++)
        runner->device->ops->copy(runner->device, pages + step->copies.items[i].to * page_bytes,
                                  pages + step->copies.items[i].from * page_bytes, (size_t)page_bytes);
}

static int32_t *integers(char *block, size_t offset) {
    return (int32_t *)(block + offset);
}

static void write_inputs(const lt_runner *runner, const lt_step *step, const input_layout *at, char *block) {
    int page_size = runner->forward.geometry.page_size, t = 0;
    lt_shard shard = runner->model->attention_limits.shard;
    for (size_t s = 0; s < step->sequences.count; s++) {
        lt_step_sequence sequence = step->sequences.items[s];
        const int32_t *pages = runner->page_tables + (int64_t)sequence.seat * runner->limits.pages_per_seat;
        integers(block, at->query_starts)[s] = t;
        integers(block, at->lengths)[s] = sequence.start + sequence.count;
        integers(block, at->own_lengths)[s] = lt_shard_length(shard, sequence.start + sequence.count);
        integers(block, at->seats)[s] = sequence.seat;
        integers(block, at->resume_slots)[s] = sequence.resume_slot;
        for (int position = sequence.start; position < sequence.start + sequence.count; position++, t++) {
            integers(block, at->ids)[t] = step->tokens.items[t];
            integers(block, at->positions)[t] = position;
            int row = lt_shard_row(shard, position);
            integers(block, at->slots)[t] =
                row < 0 ? -1 : pages[row / page_size] * page_size + row % page_size;
            integers(block, at->save_slots)[t] = -1;
            ((lt_visible *)(block + at->visible))[t] = (lt_visible){0, position + 1};
            ((lt_visible *)(block + at->own_visible))[t] =
                (lt_visible){0, lt_shard_length(shard, position + 1)};
        }
    }
    integers(block, at->query_starts)[step->sequences.count] = t;
    for (size_t i = 0; i < step->saves.count; i++)
        integers(block, at->save_slots)[step->saves.items[i].token] = step->saves.items[i].slot;
    for (size_t i = 0; i < step->draws.count; i++) {
        integers(block, at->draw_tokens)[i] = step->draws.items[i].token;
        ((lt_draw *)(block + at->draws))[i] = step->draws.items[i].draw;
    }
}

static void run_model(const lt_runner *runner, const lt_step *step, const input_layout *at, char *host) {
    char *inputs = in_workspace(runner, runner->layout.inputs);
    lt_forward forward = runner->forward;
    forward.tokens = (int)step->tokens.count;
    forward.ids = integers(inputs, at->ids);
    forward.positions = integers(inputs, at->positions);
    forward.resume_slots = integers(inputs, at->resume_slots);
    forward.save_slots = integers(inputs, at->save_slots);
    forward.draw_tokens = integers(inputs, at->draw_tokens);
    forward.sample.count = (int)step->draws.count;
    forward.sample.draws = (const lt_draw *)(inputs + at->draws);

    lt_attention_step *attention = &forward.attention;
    attention->slots = integers(inputs, at->slots);
    attention->batch.tokens = forward.tokens;
    attention->batch.sequences = (int)step->sequences.count;
    attention->batch.max_queries = step->sequences.items[step->sequences.count - 1].count;
    attention->batch.query_starts = integers(inputs, at->query_starts);
    attention->batch.lengths = integers(inputs, at->own_lengths);
    attention->batch.visible = (const lt_visible *)(inputs + at->own_visible);
    attention->visible = (const lt_visible *)(inputs + at->visible);
    attention->batch.seats = integers(inputs, at->seats);
    attention->host_query_starts = integers(host, at->query_starts);
    attention->host_lengths = integers(host, at->lengths);
    attention->host_seats = integers(host, at->seats);

    lt_exec exec = {runner->device, in_workspace(runner, runner->layout.scratch),
                    runner->model->scratch_bytes};
    lt_model_run(runner->model, exec, forward);
}

/* A decode step has a graph for its exact batch size, captured when that size first comes up. Padding a batch
 * instead would send the padding through experts that no real token needs. */
static latens_status replay_model(lt_runner *runner, const lt_step *step, const input_layout *at, char *host,
                                  latens_error *error) {
    lt_device *device = runner->device;
    lt_graph **graph = &runner->graphs[step->sequences.count];
    if (!*graph) {
        device->ops->begin_graph(device);
        run_model(runner, step, at, host);
        LT_TRY(device->ops->end_graph(device, graph, error));
    }
    device->ops->launch_graph(device, *graph);
    return LATENS_OK;
}

latens_status lt_runner_launch(lt_runner *runner, int lane_index, const lt_step *step, latens_error *error) {
    lt_device *device = runner->device;
    lane *l = &runner->lanes[lane_index];
    size_t sequences = step->sequences.count, draws = step->draws.count;
    input_layout at = lay_out_inputs(step->tokens.count, sequences, draws);
    l->staged = lt_device_align(lt_step_result_bytes(draws));
    char *inputs = l->staging + append(&l->staged, 1, at.bytes);

    apply_changes(runner, l, step);
    write_inputs(runner, step, &at, inputs);
    device->ops->upload(device, in_workspace(runner, runner->layout.inputs), inputs, at.bytes);
    if (runner->graphs && step->tokens.count == sequences && draws == sequences)
        LT_TRY(replay_model(runner, step, &at, inputs, error));
    else
        run_model(runner, step, &at, inputs);
    device->ops->download(device, l->staging, in_workspace(runner, runner->layout.result),
                          lt_step_result_bytes(draws));
    device->ops->record(device, l->done);
    LT_TRY(lt_groups_check(&runner->forward.groups, error));
    return device->ops->check(device, error);
}

latens_status lt_runner_wait(lt_runner *runner, int lane_index, const lt_step_result **result,
                             latens_error *error) {
    const lane *l = &runner->lanes[lane_index];
    *result = (const lt_step_result *)l->staging;
    return runner->device->ops->wait(runner->device, l->done, error);
}
