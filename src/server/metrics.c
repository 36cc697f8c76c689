#include "server/metrics.h"

#include "base/utf8.h"
#include "base/util.h"
#include "server/openai.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Upper bounds of buckets, ended by 0. */
typedef double bucket_bounds[METRICS_MAX_BUCKETS + 1];
static const bucket_bounds TOKEN_SECONDS = {0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08,
                                            0.1,   0.25,   0.5,   0.75, 1,    2.5,  5,    7.5,
                                            10,    20,     40,    80,   160,  640,  2560};
static const bucket_bounds REQUEST_SECONDS = {0.01, 0.025, 0.05, 0.1, 0.3, 0.5,  0.8, 1,  1.5,
                                              2,    2.5,   5,    10,  15,  20,   30,  40, 50,
                                              60,   120,   240,  480, 960, 1920, 7680};
static const bucket_bounds TOKENS = {1,   2,   5,   10,  20,  50,  100, 200, 500, 1e3,
                                     2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6};
static const bucket_bounds CHOICE_COUNTS = {1, 2, 5, 10, 20};

enum {
    FIRST_TOKEN,
    INTER_TOKEN,
    PER_TOKEN,
    TOTAL,
    QUEUE,
    INFERENCE,
    PREFILL,
    DECODE,
    PROMPT,
    GENERATED,
    COMPUTED,
    LONGEST,
    CHOICES,
    LIMIT
};

static const struct {
    const char *name, *help;
    const double *bounds;
} HISTOGRAMS[METRICS_HISTOGRAMS] = {
    [FIRST_TOKEN] = {"vllm:time_to_first_token_seconds", "From submission to the first token.",
                     TOKEN_SECONDS},
    [INTER_TOKEN] = {"vllm:inter_token_latency_seconds", "Between a request's outputs.", TOKEN_SECONDS},
    [PER_TOKEN] = {"vllm:request_time_per_output_token_seconds", "A request's mean time for a later token.",
                   TOKEN_SECONDS},
    [TOTAL] = {"vllm:e2e_request_latency_seconds", "From submission to the last token.", REQUEST_SECONDS},
    [QUEUE] = {"vllm:request_queue_time_seconds", "From submission to the first step.", REQUEST_SECONDS},
    [INFERENCE] = {"vllm:request_inference_time_seconds", "From the first step to the last token.",
                   REQUEST_SECONDS},
    [PREFILL] = {"vllm:request_prefill_time_seconds", "From the first step to the first token.",
                 REQUEST_SECONDS},
    [DECODE] = {"vllm:request_decode_time_seconds", "From the first token to the last.", REQUEST_SECONDS},
    [PROMPT] = {"vllm:request_prompt_tokens", "Tokens in a prompt.", TOKENS},
    [GENERATED] = {"vllm:request_generation_tokens", "Tokens generated for a request.", TOKENS},
    [COMPUTED] = {"vllm:request_prefill_kv_computed_tokens", "Tokens of a prompt that were not cached.",
                  TOKENS},
    [LONGEST] = {"vllm:request_max_num_generation_tokens", "Tokens of a request's longest choice.", TOKENS},
    [CHOICES] = {"vllm:request_params_n", "A request's n.", CHOICE_COUNTS},
    [LIMIT] = {"vllm:request_params_max_tokens", "A request's max_tokens, if it has one.", TOKENS},
};

static void observe(server_metrics *metrics, int which, double value) {
    const double *bounds = HISTOGRAMS[which].bounds;
    size_t bucket = 0;
    while (bounds[bucket] > 0 && value > bounds[bucket])
        bucket++;
    metrics->histograms[which].counts[bucket]++;
    metrics->histograms[which].sum += value;
}

static void observe_completed(server_metrics *metrics, const latens_output *output) {
    double first_token = output->generated_count ? output->first_token_seconds : output->seconds;
    observe(metrics, TOTAL, output->seconds);
    observe(metrics, QUEUE, output->queue_seconds);
    observe(metrics, INFERENCE, output->seconds - output->queue_seconds);
    observe(metrics, PREFILL, first_token - output->queue_seconds);
    observe(metrics, DECODE, output->seconds - first_token);
    observe(metrics, PROMPT, (double)output->prompt_count);
    observe(metrics, COMPUTED, (double)(output->prompt_count - output->cached_count));
    observe(metrics, GENERATED, (double)output->generated_count);
    if (output->generated_count > 1)
        observe(metrics, PER_TOKEN, (output->seconds - first_token) / (double)(output->generated_count - 1));
}

void metrics_observe(server_metrics *metrics, const latens_output *output, double previous_seconds) {
    if (output->token_count && output->token_count == output->generated_count)
        observe(metrics, FIRST_TOKEN, output->first_token_seconds);
    else if (output->token_count)
        observe(metrics, INTER_TOKEN, output->seconds - previous_seconds);
    if (output->finish != LATENS_FINISH_NONE)
        metrics->finished[output->finish]++;
    if (output->finish == LATENS_FINISH_STOP || output->finish == LATENS_FINISH_LENGTH)
        observe_completed(metrics, output);
}

void metrics_observe_request(server_metrics *metrics, int n, int max_tokens, size_t longest_choice) {
    observe(metrics, LONGEST, (double)longest_choice);
    observe(metrics, CHOICES, n);
    if (max_tokens >= 0)
        observe(metrics, LIMIT, max_tokens);
}

typedef struct writer {
    lt_buffer *out;
    const char *labels; /* the labels that every sample has */
    const char *name;   /* name of the metric family being written */
} writer;

static void begin_family(writer *w, const char *name, const char *type, const char *help) {
    w->name = name;
    lt_buffer_printf(w->out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void write_labelled(const writer *w, const char *label, const char *label_value, uint64_t value) {
    lt_buffer_printf(w->out, "%s{%s,%s=\"%s\"} %" PRIu64 "\n", w->name, w->labels, label, label_value, value);
}

static void write_counter(writer *w, const char *name, uint64_t value, const char *help) {
    begin_family(w, name, "counter", help);
    lt_buffer_printf(w->out, "%s{%s} %" PRIu64 "\n", name, w->labels, value);
}

static void write_gauge(writer *w, const char *name, double value, const char *help) {
    begin_family(w, name, "gauge", help);
    lt_buffer_printf(w->out, "%s{%s} %.15g\n", name, w->labels, value);
}

static void write_histogram(writer *w, const metrics_histogram *histogram, const double *bounds) {
    uint64_t count = 0;
    size_t i = 0;
    for (; bounds[i] > 0; i++) {
        count += histogram->counts[i];
        /* Whole bounds end in ".0", as vLLM's do: queries match them as text. */
        lt_buffer_printf(w->out, "%s_bucket{%s,le=\"%.15g%s\"} %" PRIu64 "\n", w->name, w->labels, bounds[i],
                         bounds[i] == (double)(int64_t)bounds[i] ? ".0" : "", count);
    }
    count += histogram->counts[i];
    lt_buffer_printf(w->out, "%s_bucket{%s,le=\"+Inf\"} %" PRIu64 "\n", w->name, w->labels, count);
    lt_buffer_printf(w->out, "%s_count{%s} %" PRIu64 "\n", w->name, w->labels, count);
    lt_buffer_printf(w->out, "%s_sum{%s} %.15g\n", w->name, w->labels, histogram->sum);
}

static void write_drafting(writer *w, const latens_stats *s, int places) {
    write_counter(w, "vllm:spec_decode_num_drafts_total", s->drafts, "Drafts that were verified.");
    write_counter(w, "vllm:spec_decode_num_draft_tokens_total", s->draft_tokens, "Tokens in those runs.");
    write_counter(w, "vllm:spec_decode_num_accepted_tokens_total", s->draft_tokens_accepted,
                  "Accepted draft tokens.");
    begin_family(w, "vllm:spec_decode_num_accepted_tokens_per_pos_total", "counter",
                 "Accepted draft tokens, by their position in the draft.");
    for (int i = 0; i < places; i++) {
        char place[12];
        snprintf(place, sizeof place, "%d", i);
        write_labelled(w, "position", place, s->drafts_accepted_at[i]);
    }
}

static void write_pool(writer *w, const latens_stats *s) {
    write_counter(w, "vllm:external_prefix_cache_queries_total", s->pool_queries,
                  "Tokens that the prefix cache lacked, and the pool was asked for.");
    write_counter(w, "vllm:external_prefix_cache_hits_total", s->pool_host_hits + s->pool_store_hits,
                  "Tokens found in the pool.");
    begin_family(w, "latens:kv_pool_hit_tokens_total", "counter", "The same, by tier.");
    write_labelled(w, "tier", "host", s->pool_host_hits);
    write_labelled(w, "tier", "store", s->pool_store_hits);
    write_gauge(w, "latens:kv_pool_host_bytes", (double)s->pool_host_bytes, "One rank's host memory.");
    write_gauge(w, "latens:kv_pool_host_bytes_in_use", (double)s->pool_host_bytes_in_use,
                "What of it holds something.");
    write_counter(w, "latens:kv_pool_store_read_bytes_total", s->pool_store_bytes_read,
                  "Bytes read from the store.");
    write_counter(w, "latens:kv_pool_store_written_bytes_total", s->pool_store_bytes_written,
                  "Bytes written to the store.");
    write_counter(w, "latens:kv_pool_store_failures_total", s->pool_store_failures,
                  "Lookups, loads and saves that failed.");
    write_gauge(w, "latens:kv_pool_store_pending_saves", (double)(s->pool_saves_begun - s->pool_saves_ended),
                "Chunks and states on their way to the store.");
}

static void write_step_sizes(writer *w, const latens_stats *s) {
    metrics_histogram sizes = {.sum = (double)s->step_tokens};
    bucket_bounds bounds = {0};
    memcpy(sizes.counts, s->steps_by_tokens, sizeof s->steps_by_tokens);
    for (size_t i = 0; i + 1 < LT_COUNT(s->steps_by_tokens); i++)
        bounds[i] = 1 << i;
    begin_family(w, "vllm:iteration_tokens_total", "histogram", "Tokens in a step.");
    write_histogram(w, &sizes, bounds);
}

static void write_step_times(writer *w, const latens_stats *s) {
    begin_family(w, "latens:step_seconds_total", "counter", "The device's time in steps.");
    lt_buffer_printf(w->out, "%s{%s} %.15g\n", w->name, w->labels, (double)s->compute_nanoseconds / 1e9);
    write_counter(w, "latens:graph_captures_total", s->graph_captures, "CUDA graphs captured.");
    write_gauge(w, "latens:longest_graph_capture_seconds", (double)s->longest_capture_nanoseconds / 1e9,
                "The longest wait of a step for the capture of CUDA graphs.");
}

static void write_prompt_sources(writer *w, const latens_stats *s) {
    uint64_t pooled = s->pool_host_hits + s->pool_store_hits;
    write_counter(w, "vllm:prompt_tokens_cached_total", s->prefix_hits + pooled,
                  "Prompt tokens that were not computed.");
    begin_family(w, "vllm:prompt_tokens_by_source_total", "counter",
                 "Prompt tokens, by where they came from.");
    write_labelled(w, "source", "local_compute", s->prompt_tokens - s->prefix_hits - pooled);
    write_labelled(w, "source", "local_cache_hit", s->prefix_hits);
    write_labelled(w, "source", "external_kv_transfer", pooled);
}

/* Routers multiply the two labels, so the blocks are counted over all context-parallel ranks. */
static void write_cache_config(writer *w, const latens_plan *plan) {
    begin_family(w, "vllm:cache_config_info", "gauge", "The cache's size, in its labels.");
    lt_buffer_printf(w->out, "%s{%s,block_size=\"%d\",num_gpu_blocks=\"%" PRIu64 "\"} 1\n", w->name,
                     w->labels, plan->block_size, plan->cache_tokens / (uint64_t)plan->block_size);
}

static void write_engine(writer *w, latens_engine *engine, int rank) {
    latens_stats s = {.size = sizeof s};
    latens_engine_rank_stats(engine, rank, &s);
    write_gauge(w, "vllm:num_requests_running", (double)s.running, "Requests that hold cache pages.");
    write_gauge(w, "vllm:num_requests_waiting", (double)s.waiting, "Requests that wait to be scheduled.");
    write_gauge(w, "vllm:kv_cache_usage_perc", (double)s.pages_in_use / (double)LT_MAX(s.pages, 1),
                "Share of the cache that running requests hold, from 0 to 1.");
    write_gauge(w, "latens:kv_cache_pages", (double)s.pages, "Pages in the cache.");
    write_gauge(w, "latens:kv_cache_pages_in_use", (double)s.pages_in_use,
                "Pages that running requests hold.");
    write_counter(w, "vllm:prompt_tokens_total", s.prompt_tokens, "Prompt tokens, cached or not.");
    write_counter(w, "vllm:generation_tokens_total", s.generated_tokens, "Tokens generated.");
    write_counter(w, "vllm:num_preemptions_total", s.preemptions, "Requests set back for lack of memory.");
    write_counter(w, "latens:steps_total", s.steps, "Forward passes of the model.");
    write_counter(w, "vllm:prefix_cache_queries_total", s.prefix_queries,
                  "Tokens looked up in the prefix cache.");
    write_counter(w, "vllm:prefix_cache_hits_total", s.prefix_hits, "Tokens found in the prefix cache.");
    begin_family(w, "latens:prefix_cache_missed_tokens_total", "counter",
                 "Tokens not found there, by reason.");
    write_labelled(w, "reason", "unseen", s.missed_unseen);
    write_labelled(w, "reason", "evicted", s.missed_evicted);
    write_labelled(w, "reason", "no_state", s.missed_no_state);
    write_prompt_sources(w, &s);
    write_step_sizes(w, &s);
    write_step_times(w, &s);
    write_cache_config(w, latens_engine_describe(engine)->plan);
    int places = latens_engine_describe(engine)->plan->num_speculative_tokens;
    if (places)
        write_drafting(w, &s, places);
    if (s.pool_host_bytes)
        write_pool(w, &s);
}

static void write_label_value(const char *text, lt_buffer *out) {
    for (;; text++) {
        size_t plain = strcspn(text, "\\\"\n");
        lt_utf8_append_repaired(out, text, plain);
        text += plain;
        if (!*text)
            return;
        lt_buffer_printf(out, "\\%c", *text == '\n' ? 'n' : *text);
    }
}

static void write_families(writer *w, const server_metrics *metrics, latens_engine *engine, int rank) {
    write_engine(w, engine, rank);
    begin_family(w, "vllm:request_success_total", "counter", "Requests that ended, by reason.");
    for (latens_finish finish = LATENS_FINISH_STOP; finish <= LATENS_FINISH_ERROR; finish++)
        write_labelled(w, "finished_reason", openai_finish_name(finish), metrics->finished[finish]);
    for (size_t i = 0; i < METRICS_HISTOGRAMS; i++) {
        begin_family(w, HISTOGRAMS[i].name, "histogram", HISTOGRAMS[i].help);
        write_histogram(w, &metrics->histograms[i], HISTOGRAMS[i].bounds);
    }
}

static void write_rank(const server_metrics *metrics, latens_engine *engine, int rank, const char *model_name,
                       lt_buffer *out) {
    lt_buffer labels = {0};
    lt_buffer_printf(&labels, "engine=\"%d\",model_name=\"", rank);
    write_label_value(model_name, &labels);
    lt_buffer_puts(&labels, "\"");
    if (labels.failed)
        out->failed = true;
    else
        write_families(&(writer){.out = out, .labels = labels.data}, metrics, engine, rank);
    lt_buffer_free(&labels);
}

/* Moves a cursor past one family, and appends its samples, after its two comments if they are wanted. */
static void take_family(const char **cursor, bool with_comments, lt_buffer *out) {
    const char *samples = strchr(strchr(*cursor, '\n') + 1, '\n') + 1, *end = samples;
    while (*end && *end != '#')
        end = strchr(end, '\n') + 1;
    const char *start = with_comments ? *cursor : samples;
    lt_buffer_append(out, start, (size_t)(end - start));
    *cursor = end;
}

/* Every engine has the same families, and a family's samples must stand together. */
void metrics_write(const server_metrics *metrics, latens_engine *engine, const char *model_name,
                   lt_buffer *out) {
    int count = latens_engine_describe(engine)->data_parallel_size;
    struct {
        lt_buffer text;
        const char *cursor;
    } *ranks = calloc((size_t)count, sizeof *ranks);
    out->failed |= !ranks;
    for (int i = 0; ranks && i < count; i++) {
        write_rank(&metrics[i], engine, i, model_name, &ranks[i].text);
        ranks[i].cursor = ranks[i].text.data;
        out->failed |= ranks[i].text.failed;
    }
    while (ranks && ranks->cursor && *ranks->cursor && !out->failed)
        for (int i = 0; i < count; i++)
            take_family(&ranks[i].cursor, i == 0, out);
    for (int i = 0; ranks && i < count; i++)
        lt_buffer_free(&ranks[i].text);
    free(ranks);
}
