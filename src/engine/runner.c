#include "engine/runner.h"

#include "engine/inputs.h"
#include "model/drafter.h"
#include "pool/mover.h"

#include <stdlib.h>

enum {
    SPARE_STAGING_BYTES = 4 << 20, /* for a step's table changes, seatings and masks */
    CHANGES_AT_ONCE = 1 << 16
};

/* The workspace, as offsets into one allocation. */
typedef struct workspace_layout {
    size_t scratch, inputs, result, changes, page_tables, slot_pages, settings, counts, latest;
    size_t counting, hidden_states, draft_masses, context, masks, bytes;
} workspace_layout;

typedef struct lane {
    char *staging; /* the result, then what the step uploads */
    size_t staged;
    lt_event *done;
} lane;

/* Of one size of decode step. One with masks is cut in two, so that they can be uploaded in between. */
typedef struct step_graphs {
    lt_graph *whole, *layers, *head;
} step_graphs;

struct lt_runner {
    lt_device *device;
    const lt_model *model, *drafter; /* the second only on the stage where it runs */
    bool has_drafter;                /* on any stage */
    lt_step_limits limits;
    workspace_layout layout;
    char *workspace;
    lt_forward forward;   /* the part that no step changes */
    lt_draft_step draft;  /* likewise */
    lt_mover *mover;      /* or NULL */
    int32_t *page_tables; /* the host's copy */
    uint16_t *counts;     /* room for one seat's, on the host */
    lane lanes[LT_MAX_STEPS_IN_FLIGHT];
    size_t staging_bytes;
    step_graphs *graphs; /* by their guesses and sequences; NULL to launch eagerly */
};

static size_t append(size_t *end, size_t count, size_t item_bytes) {
    size_t offset = *end;
    *end += lt_device_align(count * item_bytes);
    return offset;
}

static size_t page_table_entries(const lt_geometry *geometry, const lt_step_limits *limits) {
    return (size_t)lt_page_table_at(limits, lt_group_count(geometry), 0);
}

static size_t largest_inputs(const lt_geometry *geometry, const lt_step_limits *limits) {
    return lt_inputs_bytes(geometry, (size_t)limits->tokens, (size_t)limits->seats, (size_t)limits->tokens);
}

static size_t largest_result(const lt_step_limits *limits) {
    return lt_step_result_bytes((size_t)limits->tokens + (size_t)limits->seats * (size_t)limits->drafts);
}

static const lt_model *running_here(const lt_model *drafter) {
    return drafter && lt_layout_is_last_stage(drafter->settings.layout) ? drafter : NULL;
}

static size_t scratch_bytes(const lt_model *model, const lt_model *drafter) {
    return drafter ? lt_run_and_draft_scratch(drafter) : model->scratch_bytes;
}

/* As in lt_inputs_context. */
static int hidden_slots(const lt_model *drafter) {
    bool needed = drafter && drafter->settings.role == LT_MTP_LAYER && drafter->hidden_entry < 0;
    return needed ? 1 + drafter->settings.drafting.tokens : 0;
}

static uint32_t hidden_slot_bytes(const lt_model *model) {
    return (uint32_t)lt_round_up(model->spec.hidden * (int64_t)sizeof(float), LT_STATE_GRAIN);
}

static int counting_length(const lt_step_limits *limits) {
    return limits->seats * (1 + limits->drafts) + 1;
}

static workspace_layout lay_out_workspace(const lt_model *model, const lt_model *drafter,
                                          const lt_geometry *geometry, const lt_step_limits *limits) {
    size_t seats = (size_t)limits->seats;
    size_t most_masks = (size_t)LT_MIN(limits->seats * (1 + limits->drafts), limits->tokens);
    int random_guesses = drafter && drafter->settings.drafting.at_random ? limits->seats * limits->drafts : 0;
    workspace_layout at = {0};
    at.scratch = append(&at.bytes, 1, scratch_bytes(model, drafter));
    at.inputs = append(&at.bytes, 1, largest_inputs(geometry, limits));
    at.result = append(&at.bytes, 1, largest_result(limits));
    at.changes = append(&at.bytes, CHANGES_AT_ONCE, sizeof(lt_table_change));
    at.page_tables = append(&at.bytes, page_table_entries(geometry, limits), sizeof(int32_t));
    at.slot_pages =
        append(&at.bytes, (size_t)limits->slots * (size_t)geometry->pages_per_state, sizeof(int32_t));
    at.settings = append(&at.bytes, seats, sizeof(lt_sampling));
    at.counts = append(&at.bytes, seats * (size_t)model->vocab, sizeof(uint16_t));
    at.latest = append(&at.bytes, seats, sizeof(int32_t));
    at.masks = append(&at.bytes, most_masks * lt_bit_words(model->vocab), sizeof(uint32_t));
    at.counting = append(&at.bytes, (size_t)counting_length(limits), sizeof(int32_t));
    at.hidden_states = append(&at.bytes, seats * (size_t)hidden_slots(drafter), hidden_slot_bytes(model));
    at.draft_masses = append(&at.bytes, 1, lt_rows_bytes(random_guesses, model->vocab, LT_F32));
    at.context = append(&at.bytes, model->settings.drafting.taps,
                        lt_rows_bytes(limits->tokens, model->spec.hidden, LT_F32));
    return at;
}

size_t lt_runner_workspace_bytes(const lt_model *model, const lt_model *drafter, const lt_geometry *geometry,
                                 const lt_step_limits *limits) {
    return lay_out_workspace(model, running_here(drafter), geometry, limits).bytes;
}

static size_t graph_count(const lt_step_limits *limits) {
    return (size_t)limits->seats * (size_t)(1 + limits->drafts);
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
    const lt_geometry *geometry = &runner->forward.geometry;
    runner->workspace = device->ops->allocate(device, runner->layout.bytes);
    runner->forward.pages = device->ops->allocate(device, cache_bytes(runner));
    if (!runner->workspace || !runner->forward.pages)
        return LT_FAIL(error, LATENS_NO_MEMORY,
                       "%s has no room for %.2f GiB of cache and workspace; lower --kv-cache-memory-bytes",
                       device->name, (double)(cache_bytes(runner) + runner->layout.bytes) / LT_GIB);
    runner->staging_bytes =
        lt_device_align(largest_result(limits)) + largest_inputs(geometry, limits) + SPARE_STAGING_BYTES;
    for (lane *l = runner->lanes; l < runner->lanes + lt_steps_in_flight(&runner->limits); l++) {
        l->staging = device->ops->allocate_staging(device, runner->staging_bytes);
        l->done = device->ops->create_event(device);
        if (!l->staging || !l->done)
            return LT_FAIL_MEMORY(error);
    }
    runner->page_tables = calloc(page_table_entries(geometry, limits), sizeof(int32_t));
    runner->counts = calloc((size_t)runner->model->vocab, sizeof *runner->counts);
    runner->graphs = with_graphs ? calloc(graph_count(limits), sizeof *runner->graphs) : NULL;
    return runner->page_tables && runner->counts && (runner->graphs || !with_graphs) ? LATENS_OK
                                                                                     : LT_FAIL_MEMORY(error);
}

static void bind_workspace(lt_runner *runner) {
    const workspace_layout *at = &runner->layout;
    lt_forward *forward = &runner->forward;
    lt_step_result *result = in_workspace(runner, at->result);
    forward->attention.batch.page_tables = in_workspace(runner, at->page_tables);
    forward->attention.batch.table_stride = runner->limits.pages_per_seat;
    forward->group_tables_stride = lt_page_table_at(&runner->limits, 1, 0);
    forward->slot_pages = in_workspace(runner, at->slot_pages);
    forward->sample = (lt_sample_args){.vocab = runner->model->vocab,
                                       .settings = in_workspace(runner, at->settings),
                                       .counts = in_workspace(runner, at->counts),
                                       .latest = in_workspace(runner, at->latest),
                                       .results = result->draws,
                                       .masks = in_workspace(runner, at->masks)};
    forward->experts_read = &result->experts_read;
    if (forward->dspark)
        forward->context =
            (lt_rows){in_workspace(runner, at->context), LT_F32, lt_round_up(runner->model->spec.hidden, 8)};
}

static latens_status choose_backend(const lt_runner *runner, const lt_model *model, const char *name,
                                    const lt_attention_backend **backend, latens_error *error) {
    return lt_attention_choose(runner->device, name, model->attention, model->settings.target.dtype,
                               lt_forward_rows(&runner->forward, model->attention_entry), backend, error);
}

static latens_status set_up_drafter(lt_runner *runner, const latens_options *options, latens_error *error) {
    const lt_model *drafter = runner->drafter;
    const workspace_layout *at = &runner->layout;
    lt_draft_step *draft = &runner->draft;
    LT_TRY(choose_backend(runner, drafter, options->draft.attention_backend, &draft->backend, error));
    int length = counting_length(&runner->limits);
    int32_t *counting = malloc((size_t)length * sizeof *counting);
    if (!counting)
        return LT_FAIL_MEMORY(error);
    for (int i = 0; i < length; i++)
        counting[i] = i;
    draft->counting = in_workspace(runner, at->counting);
    runner->device->ops->upload(runner->device, (void *)draft->counting, counting,
                                (size_t)length * sizeof *counting);
    free(counting);

    uint32_t bytes = hidden_slot_bytes(runner->model);
    draft->hidden_states =
        drafter->hidden_entry >= 0
            ? lt_forward_states(&runner->forward, drafter->hidden_entry)
            : (lt_paged_states){in_workspace(runner, at->hidden_states), bytes, bytes, 0, draft->counting, 1};
    if (drafter->settings.drafting.at_random)
        runner->forward.draft_masses =
            (lt_rows){in_workspace(runner, at->draft_masses), LT_F32, lt_round_up(drafter->vocab, 8)};
    return LATENS_OK;
}

static latens_status set_up(lt_runner *runner, const latens_options *options, latens_error *error) {
    lt_device *device = runner->device;
    lt_forward *forward = &runner->forward;
    LT_TRY(allocate(runner, device->ops->begin_graph && !options->enforce_eager, error));
    LT_TRY(choose_backend(runner, runner->model, options->attention_backend, &forward->attention.backend,
                          error));
    bind_workspace(runner);
    if (options->poison_memory) {
        device->ops->fill(device, runner->workspace, 0xff, runner->layout.bytes);
        device->ops->fill(device, forward->pages, 0xff, cache_bytes(runner));
    }
    device->ops->fill(device, forward->experts_read, 0, sizeof *forward->experts_read);
    if (runner->drafter)
        LT_TRY(set_up_drafter(runner, options, error));
    return device->ops->synchronize(device, error);
}

latens_status lt_runner_create(lt_device *device, lt_groups groups, const lt_model *model,
                               const lt_model *drafter, const lt_geometry *geometry,
                               const lt_step_limits *limits, const latens_options *options,
                               lt_runner **runner, latens_error *error) {
    *runner = malloc(sizeof **runner);
    if (!*runner)
        return LT_FAIL_MEMORY(error);
    const lt_kernels *kernels = lt_device_kernels(device);
    **runner = (lt_runner){
        .device = device,
        .model = model,
        .drafter = running_here(drafter),
        .has_drafter = drafter != NULL,
        .limits = *limits,
        .layout = lay_out_workspace(model, running_here(drafter), geometry, limits),
        .forward = {.kernels = kernels,
                    .groups = groups,
                    .attention = {.kernels = kernels,
                                  .limits = model->attention_limits,
                                  .peers = groups.context},
                    .registry = &(drafter ? drafter : model)->registry,
                    .geometry = *geometry,
                    .page_count = limits->pages,
                    .dspark = drafter && drafter->settings.role == LT_DSPARK ? &drafter->dspark : NULL},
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
    lt_mover_destroy(runner->mover);
    for (size_t i = 0; runner->graphs && i < graph_count(&runner->limits); i++) {
        device->ops->destroy_graph(device, runner->graphs[i].whole);
        device->ops->destroy_graph(device, runner->graphs[i].layers);
        device->ops->destroy_graph(device, runner->graphs[i].head);
    }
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

latens_status lt_runner_use_frames(lt_runner *runner, const lt_frames *frames, latens_error *error) {
    return lt_mover_create(frames, &runner->forward.geometry, runner->forward.pages, &runner->mover, error);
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

static lt_forward forward_of(const lt_runner *runner, const lt_step *step, const lt_inputs *inputs,
                             const lt_inputs *host) {
    lt_forward forward = runner->forward;
    forward.tokens = (int)step->tokens.count;
    forward.ids = inputs->ids;
    forward.positions = inputs->positions;
    forward.resume_slots = inputs->resume_slots;
    forward.save_slots = inputs->save_slots;
    forward.draw_tokens = inputs->draw_tokens;
    forward.sample.count = (int)step->draws.count;
    forward.sample.draws = inputs->draws;
    for (size_t s = 0; s < step->sequences.count; s++)
        forward.host_draws = step->sequences.items[s].guesses ? host->draws : forward.host_draws;

    lt_attention_step *attention = &forward.attention;
    attention->slots = inputs->slots;
    attention->visible = inputs->visible;
    attention->batch.tokens = forward.tokens;
    attention->batch.sequences = (int)step->sequences.count;
    attention->batch.max_queries = step->sequences.items[step->sequences.count - 1].count;
    attention->batch.query_starts = inputs->query_starts;
    attention->batch.lengths = inputs->own_lengths;
    attention->batch.visible = inputs->own_visible;
    attention->batch.seats = inputs->seats;
    attention->host_query_starts = host->query_starts;
    attention->host_lengths = host->lengths;
    attention->host_seats = host->seats;
    return forward;
}

/* One call of lt_runner_launch. */
typedef struct launch {
    lt_runner *runner;
    lane *lane;
    const lt_step *step;
    lt_mask_gate gate;
    bool awaits_masks;
    lt_inputs host;
    step_graphs *graphs; /* or NULL */
    latens_error *error;
    latens_status status; /* of capturing the graph of layers */
} launch;

static void take_masks(void *argument) {
    launch *run = argument;
    if (!run->awaits_masks)
        return;
    run->gate.wait(run->gate.argument);
    run->awaits_masks = false;
    send(run->runner, run->lane, run->runner->forward.sample.masks, run->step->masks.items,
         run->step->masks.count * sizeof *run->step->masks.items);
}

static void run_model(launch *run, void (*before_head)(void *)) {
    const lt_runner *runner = run->runner;
    const lt_step *step = run->step;
    lt_inputs inputs =
        lt_inputs_at(in_workspace(runner, runner->layout.inputs), &runner->forward.geometry, step);
    lt_forward forward = forward_of(runner, step, &inputs, &run->host);
    forward.before_head = before_head;
    forward.before_head_argument = run;
    lt_exec exec = {runner->device, in_workspace(runner, runner->layout.scratch),
                    scratch_bytes(runner->model, runner->drafter)};
    if (!runner->drafter) {
        lt_model_run(runner->model, exec, forward);
        return;
    }
    lt_draft_step draft = runner->draft;
    draft.hidden_from = inputs.hidden_from;
    draft.hidden_to = inputs.hidden_to;
    draft.sequences = (int)step->plans.count;
    draft.plans = inputs.plans;
    draft.guesses = forward.sample.results + step->draws.count;
    lt_run_and_draft(runner->drafter, exec, forward, &draft);
}

/* A step of decodes that all bring as many guesses has a graph for its exact size, captured when that size
 * first comes up. Padding a batch instead would send the padding through experts that no real token needs.
 * All ranks must decide alike, since NCCL needs both ends of a transfer captured together. */
static step_graphs *graphs_of(const lt_runner *runner, const lt_step *step) {
    size_t sequences = step->sequences.count;
    int guesses = step->sequences.items[0].guesses;
    if (!runner->graphs || runner->forward.restored || (runner->has_drafter && step->plans.count < sequences))
        return NULL;
    for (size_t s = 0; s < sequences; s++)
        if (step->sequences.items[s].guesses != guesses || step->sequences.items[s].count != 1 + guesses)
            return NULL;
    return &runner->graphs[(size_t)guesses * (size_t)runner->limits.seats + sequences - 1];
}

static void cut_graph(void *argument) {
    launch *run = argument;
    lt_device *device = run->runner->device;
    run->status = device->ops->end_graph(device, &run->graphs->layers, run->error);
    device->ops->begin_graph(device);
}

/* Only the last stage has a head. */
static latens_status replay_model(launch *run) {
    lt_device *device = run->runner->device;
    bool cut = run->awaits_masks && lt_layout_is_last_stage(run->runner->model->settings.layout);
    lt_graph **last = cut ? &run->graphs->head : &run->graphs->whole;
    if (!*last) {
        device->ops->begin_graph(device);
        run_model(run, cut ? cut_graph : NULL);
        LT_TRY(device->ops->end_graph(device, last, run->error));
        LT_TRY(run->status);
    }
    if (cut) {
        device->ops->launch_graph(device, run->graphs->layers);
        take_masks(run);
    }
    device->ops->launch_graph(device, *last);
    return LATENS_OK;
}

static latens_status compute(launch *run, char *block, size_t input_bytes) {
    const lt_runner *runner = run->runner;
    const lt_step *step = run->step;
    lt_device *device = runner->device;
    run->host = lt_inputs_at(block, &runner->forward.geometry, step);
    lt_inputs_write(&run->host, step,
                    &(lt_inputs_context){runner->page_tables, &runner->limits, &runner->forward.geometry,
                                         runner->model->attention_limits.shard,
                                         hidden_slots(runner->drafter)});
    device->ops->upload(device, in_workspace(runner, runner->layout.inputs), block, input_bytes);
    run->graphs = graphs_of(runner, step);
    if (run->graphs)
        return replay_model(run);
    run_model(run, take_masks);
    return LATENS_OK;
}

latens_status lt_runner_launch(lt_runner *runner, int lane_index, const lt_step *step, lt_mask_gate gate,
                               latens_error *error) {
    lt_device *device = runner->device;
    lane *l = &runner->lanes[lane_index];
    size_t result_bytes = lt_step_result_bytes(lt_step_result_count(step, &runner->limits));
    size_t input_bytes = lt_inputs_bytes(&runner->forward.geometry, step->tokens.count, step->sequences.count,
                                         step->draws.count);
    l->staged = lt_device_align(result_bytes);
    char *block = l->staging + append(&l->staged, 1, input_bytes);

    apply_changes(runner, l, step);
    runner->forward.restored = NULL;
    if (step->pool.moves.count)
        LT_TRY(lt_mover_start(runner->mover, lane_index, &step->pool, &runner->forward.restored, error));
    launch run = {runner, l, step, gate, lt_step_has_masks(step), .error = error};
    if (step->sequences.count)
        LT_TRY(compute(&run, block, input_bytes));
    if (run.awaits_masks) /* this stage needs none, but the lane is in use until they have come */
        gate.wait(gate.argument);
    if (step->pool.moves.count)
        lt_mover_join(runner->mover);
    device->ops->download(device, l->staging, in_workspace(runner, runner->layout.result), result_bytes);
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
