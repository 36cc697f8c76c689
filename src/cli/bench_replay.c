/* latens bench replay: request traces through the real scheduler and cache manager, with no weights. */
#include "cli/bench_replay_trace.h"
#include "cli/cli.h"
#include "cli/weightless.h"
#include "engine/options.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* MAX_PAGES stands for unbounded memory. Only the pages that are used cost the host anything. */
enum { MAX_PAGES = 1 << 28, DEFAULT_PAGE_SIZE = 64, DEFAULT_STEP_TOKENS = 8192 };

typedef struct replay {
    cli_list paths;
    const char *model, *output_json;
    int64_t cache_tokens, row_ranks, head_ranks, concurrency;
    bool charge_outputs;

    trace trace;
    lt_scheduler_config config;
    weightless engine;
    int32_t *tokens; /* one prompt */
    uint64_t prompt_tokens, ideal_tokens, cut_requests;
} replay;

static int32_t reply_length(const replay *run, const trace_request *request) {
    return run->charge_outputs ? request->output_length : 0;
}

/* The last token is always computed, and a trace cannot tell where within a block a state would be wanted. */
static int32_t ideal_hit(const replay *run, const trace_request *request) {
    int32_t seen = request->seen;
    if (run->config.geometry.state_bytes)
        seen -= seen % request->block_size;
    return LT_MIN(seen, request->length - 1);
}

static latens_status read_traces(replay *run, latens_error *error) {
    for (size_t i = 0; i < run->paths.count; i++)
        LT_TRY(trace_read(&run->trace, run->paths.items[i], error));
    if (!run->trace.requests.count)
        return LT_FAIL(error, LATENS_INVALID, "the traces hold no request; give --trace a file that does");
    return LATENS_OK;
}

static latens_status make_engine(replay *run, const latens_options *options, latens_error *error) {
    lt_scheduler_config *config = &run->config;
    int64_t page_tokens = config->geometry.page_tokens, longest = 1;
    int64_t pages = run->cache_tokens ? LT_MIN(run->cache_tokens / page_tokens, MAX_PAGES) : MAX_PAGES;
    int64_t fits = (pages - lt_scheduler_pages_needed(&config->geometry, 0)) * page_tokens;
    if (fits < 1)
        return LT_FAIL(error, LATENS_INVALID,
                       "the cache holds no request; raise --cache-tokens to %" PRId64 " or more",
                       lt_scheduler_pages_needed(&config->geometry, 1) * page_tokens);
    for (size_t i = 0; i < run->trace.requests.count; i++) {
        const trace_request *request = &run->trace.requests.items[i];
        longest = LT_MAX(longest, request->length + reply_length(run, request));
    }
    config->limits = (lt_step_limits){
        .seats = (int)run->concurrency,
        .tokens = options->max_num_batched_tokens ? options->max_num_batched_tokens : DEFAULT_STEP_TOKENS,
        .max_length = (int)LT_MIN(longest, fits),
        .pages = (int)pages,
        .drafts = options->draft.drafting.tokens};
    config->prefix_caching = options->enable_prefix_caching;
    config->retention_interval = options->prefix_cache_retention_interval;
    run->tokens = malloc((size_t)config->limits.max_length * sizeof *run->tokens);
    return run->tokens ? weightless_init(&run->engine, *config, error) : LT_FAIL_MEMORY(error);
}

/* What the cache cannot hold even alone is cut off, and counts as missed. */
static latens_status submit(replay *run, const trace_request *request, latens_error *error) {
    int32_t max_length = run->config.limits.max_length, count = LT_MIN(request->length, max_length);
    int32_t reply = LT_MIN(reply_length(run, request), max_length - count);
    run->prompt_tokens += (uint64_t)request->length;
    run->ideal_tokens += (uint64_t)ideal_hit(run, request);
    run->cut_requests += count < request->length;
    trace_tokens(&run->trace, request, run->tokens, count);
    return weightless_add(&run->engine, run->tokens, count, LT_MIN(request->whole_blocks_end, count), reply,
                          error);
}

static latens_status run_requests(replay *run, const latens_observer *observer, latens_error *error) {
    size_t total = run->trace.requests.count;
    for (size_t next = 0; next < total || run->engine.unfinished;) {
        if (next < total && run->engine.unfinished < run->engine.seats) {
            LT_TRY(submit(run, &run->trace.requests.items[next++], error));
            lt_progress(observer, "replaying", next, total);
        } else {
            LT_TRY(weightless_advance(&run->engine, error));
        }
    }
    if (run->cut_requests)
        lt_log(observer, LATENS_LOG_WARNING,
               "%" PRIu64 " prompts were cut to the %d tokens that the cache holds", run->cut_requests,
               run->config.limits.max_length);
    return lt_scheduler_audit(run->engine.scheduler, error);
}

static latens_status report(const replay *run, latens_error *error) {
    latens_stats stats = weightless_stats(&run->engine);
    const struct {
        const char *key, *label;
        uint64_t tokens;
    } shares[] = {{"hit", "Hit rate", stats.prefix_hits},
                  {"ideal_hit", "Ideal hit rate", run->ideal_tokens},
                  {"missed_unseen", "Missed: never seen", stats.missed_unseen},
                  {"missed_evicted", "Missed: evicted", stats.missed_evicted},
                  {"missed_no_state", "Missed: no state there", stats.missed_no_state}};
    printf("%zu requests, %" PRIu64 " prompt tokens, %" PRIu64 " preemptions\n", run->trace.requests.count,
           run->prompt_tokens, stats.preemptions);
    lt_buffer json = {0};
    lt_buffer_printf(
        &json, "{\n  \"requests\": %zu,\n  \"prompt_tokens\": %" PRIu64 ",\n  \"preemptions\": %" PRIu64,
        run->trace.requests.count, run->prompt_tokens, stats.preemptions);
    for (size_t i = 0; i < LT_COUNT(shares); i++) {
        double rate = (double)shares[i].tokens / (double)run->prompt_tokens;
        printf("%-23s%7.2f%%\n", shares[i].label, 100 * rate);
        lt_buffer_printf(&json, ",\n  \"%s_tokens\": %" PRIu64 ",\n  \"%s_rate\": %.17g", shares[i].key,
                         shares[i].tokens, shares[i].key, rate);
    }
    lt_buffer_puts(&json, "\n}\n");
    latens_status status = run->output_json ? cli_write_file(run->output_json, &json, error) : LATENS_OK;
    lt_buffer_free(&json);
    return status;
}

static latens_status replay_all(replay *run, const cli_call *call, latens_error *error) {
    int page_size = call->options->block_size ? call->options->block_size : DEFAULT_PAGE_SIZE;
    LT_TRY(weightless_geometry(run->model, call->options, page_size, (int)run->row_ranks,
                               (int)run->head_ranks, &run->config, error));
    LT_TRY(read_traces(run, error));
    LT_TRY(make_engine(run, call->options, error));
    LT_TRY(run_requests(run, call->observer, error));
    return report(run, error);
}

latens_status cli_bench_replay(cli_call *call, latens_error *error) {
    replay run = {.row_ranks = 1, .concurrency = 1};
    const cli_flag flags[] = {
        {"trace", "FILE", "Traces in Mooncake's or kv-cache-tester's format, replayed in the order given.",
         .list = &run.paths, .required = true},
        {"model", "MODEL",
         "Take the caches' geometry from this model's config. By default there are only rows.",
         .text = &run.model},
        {"cache-tokens", "N",
         "Give the cache the bytes of N tokens' rows, which states share. Unbounded by default.",
         .integer = &run.cache_tokens, .min = 1, .max = 1e15},
        {"decode-context-parallel-size", "N", "Ranks that share out the rows by token.",
         .integer = &run.row_ranks, .min = 1, .max = 1024, .alias = "dcp"},
        {"tensor-parallel-size", "N",
         "Ranks that share out the caches that have heads, such as states. By default as many as -dcp.",
         .integer = &run.head_ranks, .min = 1, .max = 1024, .alias = "tp"},
        {"concurrency", "N", "Requests in progress at once.", .integer = &run.concurrency, .min = 1,
         .max = 65536},
        {"charge-outputs", NULL, "Also generate each reply, which then takes room in the cache.",
         .on = &run.charge_outputs},
        {"output-json", "FILE", "Also write the results to this file.", .text = &run.output_json},
    };
    LT_TRY(cli_parse(
        call, &(cli_syntax){.flags = flags, .flag_count = LT_COUNT(flags), .engine_options = true}, error));

    run.head_ranks =
        run.head_ranks ? run.head_ranks : run.row_ranks; /* as in vLLM, they are the same ranks */
    latens_status status = replay_all(&run, call, error);
    weightless_free(&run.engine);
    trace_free(&run.trace);
    free(run.tokens);
    return status;
}
