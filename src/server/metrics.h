/* GET /metrics: Prometheus text under vLLM's names. A sequence counts as a request, as it does in vLLM. */
#ifndef LT_SERVER_METRICS_H
#define LT_SERVER_METRICS_H

#include "base/containers.h"
#include "latens/engine.h"

enum { METRICS_HISTOGRAMS = 10, METRICS_MAX_BUCKETS = 28 };

typedef struct metrics_histogram {
    uint64_t counts[METRICS_MAX_BUCKETS + 1]; /* not cumulative; the one after the last bound is +Inf */
    double sum;
} metrics_histogram;

/* What the engine does not count itself. Ready for use when zeroed. */
typedef struct server_metrics {
    metrics_histogram histograms[METRICS_HISTOGRAMS];
    uint64_t finished[LATENS_FINISH_ERROR + 1];
} server_metrics;

/* `previous_seconds` is the `seconds` of the sequence's last output, if it had one. */
void metrics_observe(server_metrics *metrics, const latens_output *output, double previous_seconds);

void metrics_write(const server_metrics *metrics, latens_engine *engine, const char *model_name,
                   lt_buffer *out);

#endif
