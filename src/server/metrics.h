/* GET /metrics: Prometheus text under vLLM's names. A sequence counts as a request, as it does in vLLM. */
#ifndef LT_SERVER_METRICS_H
#define LT_SERVER_METRICS_H

#include "base/containers.h"
#include "latens/engine.h"

enum { METRICS_HISTOGRAMS = 14, METRICS_MAX_BUCKETS = 28 };

typedef struct metrics_histogram {
    uint64_t counts[METRICS_MAX_BUCKETS + 1]; /* not cumulative; the one after the last bound is +Inf */
    double sum;
} metrics_histogram;

/* What one data-parallel engine does not count itself. Ready for use when zeroed. */
typedef struct server_metrics {
    metrics_histogram histograms[METRICS_HISTOGRAMS];
    uint64_t finished[LATENS_FINISH_ERROR + 1];
} server_metrics;

/* Records one engine output. `previous_seconds` is the `seconds` of the sequence's previous output, if
 * any. */
void metrics_observe(server_metrics *metrics, const latens_output *output, double previous_seconds);

/* Records an HTTP request that has ended. `max_tokens` is -1 if it sets no limit. */
void metrics_observe_request(server_metrics *metrics, int n, int max_tokens, size_t longest_choice);

/* `metrics` has an item for each data-parallel engine. */
void metrics_write(const server_metrics *metrics, latens_engine *engine, const char *model_name,
                   lt_buffer *out);

#endif
