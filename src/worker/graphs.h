/* A bounded set of captured graphs. Each is for one exact shape of step: padding a batch instead would send
 * the padding through experts that no real token needs. When the set is full, the graph that was used longest
 * ago goes.
 *
 * Captures and evictions depend on the steps alone, so all ranks of a stage capture and replay together, as
 * NCCL needs. */
#ifndef LT_WORKER_GRAPHS_H
#define LT_WORKER_GRAPHS_H

#include "model/expert_exchange.h"

/* Two steps with the same key queue the same kernels with the same arguments. */
typedef struct lt_graph_key {
    int32_t parts;
    int32_t tokens, sequences, max_queries, samples, plans, drafts;
    int32_t selects_all, drafter_selects_all; /* as in lt_activations */
    int32_t shares_prefixes, key_splits, likely_length, likely_tail;
} lt_graph_key;

typedef struct lt_graphs lt_graphs;

/* The kernels of one key. Data parallelism cuts them into pieces, with a call of the exchange between two. */
typedef struct lt_step_graph lt_step_graph;

/* NULL if memory ran out. */
lt_graphs *lt_graphs_create(lt_device *device, int capacity);
void lt_graphs_destroy(lt_graphs *graphs);

/* The key's graph. Unless it is captured already, the caller queues its kernels between `begin` and `end`.
 * `exchange` may be NULL. */
lt_step_graph *lt_graphs_find(lt_graphs *graphs, const lt_graph_key *key);
bool lt_step_graph_is_captured(const lt_step_graph *graph);
void lt_step_graph_begin(lt_step_graph *graph, lt_expert_exchange *exchange);
latens_status lt_step_graph_end(lt_step_graph *graph, lt_expert_exchange *exchange, latens_error *error);
void lt_step_graph_launch(const lt_step_graph *graph, lt_expert_exchange *exchange);

#endif
