#include "model/expert_exchange.h"

#include "kernels/backend.h"
#include "model/blocks/block.h"

#include <stdlib.h>

typedef struct layer {
    const lt_spread_experts *experts;
    bool ends_run;
} layer;

typedef struct announcement {
    int32_t layer; /* the run's first, or the number of layers for the end of the step */
    int32_t tokens;
} announcement;

struct lt_expert_exchange {
    const lt_runtime *runtime;
    LT_VEC(layer) layers;
    int next;                   /* the layer that the present run goes on with; -1 between runs */
    int tokens[LT_MAX_ENGINES]; /* that each engine has in that run */
    lt_expert_call_handler *divert;
    void *user;
};

/* Tokens beyond a usual step's come in further rounds, so the buffers do not grow with the engines. */
int lt_exchange_rows(const lt_model_settings *settings) {
    int64_t all = (int64_t)settings->max_tokens * settings->layout.engines;
    return (int)LT_MIN(all, LT_MAX(settings->max_tokens, lt_target_backend(settings->target)->step_tokens));
}

static size_t choice_bytes(const lt_spread_experts *experts) {
    return (size_t)experts->args.chosen * sizeof(float);
}

/* The rows in each of the two buffers of add_in_order. */
static int ordered_rows(const lt_spread_experts *experts) {
    return experts->ordered_engines ? (int)lt_round_up(experts->rows, experts->ordered_engines) : 0;
}

size_t lt_exchange_scratch(const lt_spread_experts *experts) {
    return lt_rows_bytes(experts->rows, experts->input_width, experts->dtype) +
           lt_rows_bytes(experts->rows, experts->output_width, LT_F32) +
           2 * lt_rows_bytes(ordered_rows(experts), experts->output_width, LT_F32) +
           2 * lt_device_align((size_t)experts->rows * choice_bytes(experts));
}

/* A pass may stop, or drop tokens, after its last block with a cache. */
static bool add_layers(lt_expert_exchange *exchange, const lt_model *model) {
    for (int i = 0; i <= model->block_count; i++) {
        if ((i == model->caching_blocks || i == model->block_count) && exchange->layers.count)
            exchange->layers.items[exchange->layers.count - 1].ends_run = true;
        if (i < model->block_count && model->blocks[i]->spread_experts &&
            !LT_VEC_PUSH(&exchange->layers, (layer){.experts = model->blocks[i]->spread_experts}))
            return false;
    }
    return true;
}

lt_expert_exchange *lt_expert_exchange_create(const lt_runtime *runtime, const lt_model *const *models,
                                              int model_count) {
    lt_expert_exchange *exchange = malloc(sizeof *exchange);
    if (!exchange)
        return NULL;
    *exchange = (lt_expert_exchange){.runtime = runtime, .next = -1};
    for (int i = 0; i < model_count; i++) {
        if (!add_layers(exchange, models[i])) {
            lt_expert_exchange_destroy(exchange);
            return NULL;
        }
    }
    return exchange;
}

void lt_expert_exchange_destroy(lt_expert_exchange *exchange) {
    if (exchange)
        free(exchange->layers.items);
    free(exchange);
}

/* Adds every engine's part for this engine's tokens to `output`, in the engines' order. A library's reduction
 * has an order of its own for each receiver. `parts` has rows[e] rows for each engine e. */
static void add_in_order(const lt_runtime *runtime, lt_exec exec, const lt_spread_experts *experts,
                         const int *rows, lt_rows parts, lt_rows output) {
    lt_group *group = runtime->groups.data;
    lt_rows sent = lt_take_rows(&exec, ordered_rows(experts), experts->output_width, LT_F32);
    lt_rows received = lt_take_rows(&exec, ordered_rows(experts), experts->output_width, LT_F32);
    size_t row_bytes = (size_t)parts.stride * sizeof(float);
    int most = 0;
    for (int engine = 0; engine < group->size; engine++)
        most = LT_MAX(most, rows[engine]);
    for (int first = 0, piece; first < most; first += piece) {
        piece = LT_MIN(most - first, ordered_rows(experts) / group->size);
        for (int engine = 0, place = 0; engine < group->size; place += rows[engine++])
            if (rows[engine] > first)
                exec.device->ops->copy(exec.device, lt_row(sent, (int64_t)engine * piece),
                                       lt_row(parts, place + first),
                                       (size_t)LT_MIN(piece, rows[engine] - first) * row_bytes);
        group->ops->all_to_all(group, sent.data, received.data, (size_t)piece * row_bytes);
        if (rows[group->rank] > first)
            runtime->kernels->add_norm(exec,
                                       &(lt_add_norm_args){.tokens = LT_MIN(piece, rows[group->rank] - first),
                                                           .width = experts->output_width,
                                                           .dtype = LT_F32,
                                                           .count = group->size,
                                                           .parts = received,
                                                           .part_bytes = piece * (int64_t)row_bytes,
                                                           .residual = lt_rows_at(output, first, 0)});
    }
}

/* Gathers rows[e] tokens of each engine e, of which this engine's start at its token `own_first`. For the
 * library's reduction, this engine's part starts from what its output holds. */
static void run_round(const lt_runtime *runtime, const lt_expert_call *call, const int *rows, int own_first) {
    const lt_spread_experts *experts = call->experts;
    const lt_feed_forward_args *own = &call->own;
    lt_group *group = runtime->groups.data;
    lt_exec exec = call->exec;
    lt_feed_forward_args all = experts->args;
    int place = 0;
    for (int engine = 0; engine < group->size; all.tokens += rows[engine++])
        place = engine == group->rank ? all.tokens : place;
    int32_t *ids = lt_scratch_take(&exec, lt_device_align((size_t)all.tokens * choice_bytes(experts)));
    float *weights = lt_scratch_take(&exec, lt_device_align((size_t)all.tokens * choice_bytes(experts)));
    all.ids = ids;
    all.topk_weights = weights;
    all.input = lt_take_rows(&exec, all.tokens, experts->input_width, experts->dtype);
    all.output = lt_take_rows(&exec, all.tokens, experts->output_width, LT_F32);
    all.experts_read = runtime->experts_read;

    lt_gathered_rows arrays[] = {
        {.all = all.input.data, .row_bytes = (size_t)all.input.stride * lt_dtype_bytes(experts->dtype)},
        {.all = ids, .row_bytes = choice_bytes(experts)},
        {.all = weights, .row_bytes = choice_bytes(experts)}};
    size_t width = (size_t)all.output.stride;
    lt_rows output = {0};
    exec.device->ops->fill(exec.device, all.output.data, 0, (size_t)all.tokens * width * sizeof(float));
    if (rows[group->rank]) {
        arrays[0].own = lt_rows_at(own->input, own_first, 0).data;
        arrays[1].own = own->ids + (int64_t)own_first * all.chosen;
        arrays[2].own = own->topk_weights + (int64_t)own_first * all.chosen;
        output = lt_rows_at(own->output, own_first, 0);
        if (!experts->ordered_engines)
            exec.device->ops->copy(exec.device, lt_row(all.output, place), output.data,
                                   (size_t)rows[group->rank] * width * sizeof(float));
    }
    group->ops->all_gather_rows(group, rows, arrays, LT_COUNT(arrays));
    lt_run_experts(runtime->kernels, exec, experts->offloaded, &all);
    if (experts->ordered_engines)
        add_in_order(runtime, exec, experts, rows, all.output, output);
    else
        group->ops->reduce_scatter_rows(group, rows, all.output.data, output.data, width);
}

/* The next layer of the present run. Its rounds take the engines' tokens in order. */
static void run_layer(lt_expert_exchange *exchange, const lt_expert_call *call) {
    const lt_group *group = exchange->runtime->groups.data;
    int taken[LT_MAX_ENGINES] = {0}, rows[LT_MAX_ENGINES];
    for (bool more = true; more;) {
        int room = call->experts->rows, own_first = taken[group->rank];
        more = false;
        for (int engine = 0; engine < group->size; engine++) {
            rows[engine] = LT_MIN(exchange->tokens[engine] - taken[engine], room);
            room -= rows[engine];
            taken[engine] += rows[engine];
            more |= taken[engine] < exchange->tokens[engine];
        }
        run_round(exchange->runtime, call, rows, own_first);
    }
    exchange->next = exchange->layers.items[exchange->next].ends_run ? -1 : exchange->next + 1;
}

/* Serves other engines until it is the turn of this announcement. False if the job has failed. */
static bool await_turn(lt_expert_exchange *exchange, lt_exec exec, announcement own) {
    lt_group *hosts = exchange->runtime->groups.data_hosts;
    for (announcement all[LT_MAX_ENGINES];;) {
        hosts->ops->all_gather(hosts, &own, all, sizeof own);
        if (hosts->failure.status)
            return false;
        int earliest = own.layer;
        for (int engine = 0; engine < hosts->size; engine++)
            earliest = LT_MIN(earliest, all[engine].layer);
        for (int engine = 0; engine < hosts->size; engine++)
            exchange->tokens[engine] = all[engine].layer == earliest ? all[engine].tokens : 0;
        exchange->next = earliest;
        if (earliest == own.layer)
            return true;
        while (exchange->next >= 0)
            run_layer(exchange, &(lt_expert_call){.experts = exchange->layers.items[exchange->next].experts,
                                                  .exec = exec});
    }
}

void lt_exchange_experts(lt_expert_exchange *exchange, const lt_expert_call *call) {
    if (exchange->divert) {
        exchange->divert(exchange->user, call);
        return;
    }
    if (exchange->next < 0) {
        announcement own = {.tokens = call->own.tokens};
        while (exchange->layers.items[own.layer].experts != call->experts)
            own.layer++;
        if (!await_turn(exchange, call->exec, own))
            return;
    }
    lt_group *group = exchange->runtime->groups.data;
    if (exchange->layers.items[exchange->next].experts == call->experts &&
        exchange->tokens[group->rank] == call->own.tokens)
        run_layer(exchange, call);
    else
        lt_error_set(&group->failure, LATENS_INTERNAL, "",
                     "a pass has left the run of expert layers that it announced");
}

void lt_run_routed_experts(const lt_block *block, const lt_pass *pass, lt_exec exec,
                           lt_feed_forward_args args) {
    args.shared = (lt_mlp){0};
    if (block->spread_experts)
        lt_exchange_experts(pass->exchange,
                            &(lt_expert_call){.experts = block->spread_experts, .exec = exec, .own = args});
    else
        lt_run_experts(pass->kernels, exec, block->offloaded, &args);
}

void lt_exchange_finish(lt_expert_exchange *exchange, lt_exec exec) {
    if (exchange->layers.count)
        await_turn(exchange, exec, (announcement){.layer = (int32_t)exchange->layers.count});
    exchange->next = -1;
}

void lt_exchange_divert(lt_expert_exchange *exchange, lt_expert_call_handler *divert, void *user) {
    exchange->divert = divert;
    exchange->user = user;
}
