#include "worker/graphs.h"

#include <stdlib.h>
#include <string.h>

typedef struct piece {
    lt_graph *graph;
    lt_expert_call call; /* that follows it */
} piece;

struct lt_step_graph {
    lt_graph_key key;
    lt_device *device;
    LT_VEC(piece) pieces; /* all but the last */
    lt_graph *last;
    latens_error failure; /* of its capture */
    uint64_t last_use;    /* 0 if it is vacant */
};

struct lt_graphs {
    lt_device *device;
    int capacity;
    uint64_t uses;
    lt_step_graph entries[];
};

lt_graphs *lt_graphs_create(lt_device *device, int capacity) {
    lt_graphs *graphs = calloc(1, sizeof *graphs + (size_t)capacity * sizeof(lt_step_graph));
    if (graphs) {
        graphs->device = device;
        graphs->capacity = capacity;
    }
    return graphs;
}

static void vacate(lt_graphs *graphs, lt_step_graph *e) {
    for (size_t i = 0; i < e->pieces.count; i++)
        graphs->device->ops->destroy_graph(graphs->device, e->pieces.items[i].graph);
    if (e->last)
        graphs->device->ops->destroy_graph(graphs->device, e->last);
    free(e->pieces.items);
}

void lt_graphs_destroy(lt_graphs *graphs) {
    for (int i = 0; graphs && i < graphs->capacity; i++)
        vacate(graphs, &graphs->entries[i]);
    free(graphs);
}

lt_step_graph *lt_graphs_find(lt_graphs *graphs, const lt_graph_key *key) {
    lt_step_graph *oldest = graphs->entries;
    for (lt_step_graph *e = graphs->entries; e < graphs->entries + graphs->capacity; e++) {
        if (e->last_use && memcmp(&e->key, key, sizeof *key) == 0) {
            e->last_use = ++graphs->uses;
            return e;
        }
        oldest = e->last_use < oldest->last_use ? e : oldest;
    }
    vacate(graphs, oldest);
    *oldest = (lt_step_graph){.key = *key, .device = graphs->device, .last_use = ++graphs->uses};
    return oldest;
}

bool lt_step_graph_is_captured(const lt_step_graph *graph) {
    return graph->last != NULL;
}

static void cut_piece(void *user, const lt_expert_call *call) {
    lt_step_graph *graph = user;
    lt_device *device = graph->device;
    if (!LT_VEC_RESERVE(&graph->pieces, graph->pieces.count + 1)) {
        (void)LT_FAIL_MEMORY(&graph->failure);
        return;
    }
    piece *made = &graph->pieces.items[graph->pieces.count];
    made->call = *call;
    graph->pieces.count += device->ops->end_graph(device, &made->graph, &graph->failure) == LATENS_OK;
    device->ops->begin_graph(device);
}

void lt_step_graph_begin(lt_step_graph *graph, lt_expert_exchange *exchange) {
    if (exchange)
        lt_exchange_divert(exchange, cut_piece, graph);
    graph->device->ops->begin_graph(graph->device);
}

latens_status lt_step_graph_end(lt_step_graph *graph, lt_expert_exchange *exchange, latens_error *error) {
    if (exchange)
        lt_exchange_divert(exchange, NULL, NULL);
    LT_TRY(graph->device->ops->end_graph(graph->device, &graph->last, error));
    return graph->failure.status ? LT_FAIL(error, graph->failure.status, "%s", graph->failure.message)
                                 : LATENS_OK;
}

void lt_step_graph_launch(const lt_step_graph *graph, lt_expert_exchange *exchange) {
    for (size_t i = 0; i < graph->pieces.count; i++) {
        graph->device->ops->launch_graph(graph->device, graph->pieces.items[i].graph);
        lt_exchange_experts(exchange, &graph->pieces.items[i].call);
    }
    graph->device->ops->launch_graph(graph->device, graph->last);
}
