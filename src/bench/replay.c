/* latens bench replay: request traces through the real scheduler and cache manager, with no weights. */
#include "bench/replay_trace.h"
#include "bench/simulated_engine.h"
#include "command/command.h"
#include "engine/options.h"
#include "scheduler/balancer.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* MAX_PAGES stands for unbounded memory. Only the pages that are used cost the host anything. */
enum { MAX_PAGES = 1 << 28, DEFAULT_PAGE_SIZE = 64, DEFAULT_STEP_TOKENS = 8192 };

/* Sends the requests from `next` to `end`, each after the reply to the one before. */
typedef struct client {
    size_t next, end;
    lt_sequence **open; /* its request's place in an engine, or NULL */
} client;

typedef struct replay {
    cli_list paths;
    const char *model, *output_json;
    int64_t cache_tokens, row_ranks, head_ranks, concurrency;
    bool charge_outputs, by_conversation, ignores_prefixes;

    trace trace;
    lt_scheduler_config config;
    simulated_engine engines[LT_MAX_ENGINES];
    lt_balancer balancer;
    uint64_t requests[LT_MAX_ENGINES]; /* that each was given */
    int last_engine;
    client *clients;
    int32_t *tokens; /* one prompt */
    uint64_t prompt_tokens, ideal_tokens, cut_requests;
} replay;

static int32_t reply_length(const replay *run, const trace_request *request) {
    return run->charge_outputs ? request->output_length : 0;
}

/* The last token is always computed, and a trace cannot tell where within a block a state would be wanted. */
static int32_t ideal_hit(const replay *run, const trace_request *request) {
    int32_t seen = request->seen;
    if (!lt_geometry_can_step_back(&run->config.geometry))
        seen -= seen % request->block_size;
    return LT_MIN(seen, request->length - 1);
}

static latens_status read_traces(replay *run, latens_error *error) {
    for (size_t i = 0; i < run->paths.count; i++) {
        size_t first = run->trace.requests.count;
        LT_TRY(trace_read(&run->trace, run->paths.items[i], error));
        if (first < run->trace.requests.count)
            run->trace.requests.items[first].begins_file = true;
    }
    if (!run->trace.requests.count)
        return LT_FAIL(error, LATENS_INVALID, "the traces hold no request; give --trace a file that does");
    return LATENS_OK;
}

static latens_status make_engines(replay *run, const latens_options *options, latens_error *error) {
    lt_scheduler_config *config = &run->config;
    int64_t page_tokens = config->geometry.page_tokens, longest = 1;
    int64_t pages = run->cache_tokens ? LT_MIN(run->cache_tokens / page_tokens, MAX_PAGES) : MAX_PAGES;
    int64_t fits = (pages - lt_pages_needed(&config->geometry, 0)) * page_tokens;
    if (fits < 1)
        return LT_FAIL(error, LATENS_INVALID,
                       "the cache holds no request; raise --cache-tokens to %" PRId64 " or more",
                       lt_pages_needed(&config->geometry, 1) * page_tokens);
    for (size_t i = 0; i < run->trace.requests.count; i++) {
        const trace_request *request = &run->trace.requests.items[i];
        longest = LT_MAX(longest, request->length + reply_length(run, request));
    }
    config->limits = (lt_step_limits){
        .batch_slots = (int)run->concurrency,
        .tokens = options->max_num_batched_tokens ? options->max_num_batched_tokens : DEFAULT_STEP_TOKENS,
        .max_length = (int)LT_MIN(longest, fits),
        .pages = (int)pages,
        .drafts = options->draft.drafting.tokens,
        .proposals = options->draft.proposals};
    config->prefix_caching = options->enable_prefix_caching;
    config->retention_interval = options->prefix_cache_retention_interval;
    run->tokens = malloc((size_t)config->limits.max_length * sizeof *run->tokens);
    run->clients = calloc((size_t)run->concurrency, sizeof *run->clients);
    if (!run->tokens || !run->clients)
        return LT_FAIL_MEMORY(error);
    for (int i = 0; i < options->layout.engines; i++) {
        LT_TRY(simulated_engine_init(&run->engines[i], *config, error));
        lt_balancer_add(&run->balancer, run->engines[i].scheduler);
    }
    return LATENS_OK;
}

/* The engine with the fewest open requests, with ties in rotation. */
static int least_loaded(const replay *run) {
    int count = run->balancer.count, best = (run->last_engine + 1) % count;
    for (int i = 2; i <= count; i++)
        if (run->engines[(run->last_engine + i) % count].unfinished < run->engines[best].unfinished)
            best = (run->last_engine + i) % count;
    return best;
}

/* What the cache cannot hold even alone is cut off, and counts as missed. */
static latens_status submit(replay *run, client *sender, latens_error *error) {
    const trace_request *request = &run->trace.requests.items[sender->next++];
    int32_t max_length = run->config.limits.max_length, count = LT_MIN(request->length, max_length);
    int32_t reply = LT_MIN(reply_length(run, request), max_length - count);
    run->prompt_tokens += (uint64_t)request->length;
    run->ideal_tokens += (uint64_t)ideal_hit(run, request);
    run->cut_requests += count < request->length;
    trace_tokens(&run->trace, request, run->tokens, count);
    lt_sequence_spec spec = {.prompt = run->tokens,
                             .prompt_count = count,
                             .stable_count = LT_MIN(request->whole_blocks_end, count),
                             .max_tokens = max_length, /* as agents ask */
                             .prompt_logprobs = -1};
    run->last_engine =
        run->ignores_prefixes ? least_loaded(run) : lt_balancer_route(&run->balancer, &spec, -1);
    run->requests[run->last_engine]++;
    simulated_engine *engine = &run->engines[run->last_engine];
    spec.max_tokens = reply;
    LT_TRY(simulated_engine_add(engine, spec, error));
    sender->open = &engine->requests[engine->newest];
    return LATENS_OK;
}

/* Gives a client the next request, or the next conversation, that none has had. */
static void assign(const replay *run, client *sender, size_t *unassigned) {
    const trace_request *requests = run->trace.requests.items;
    size_t total = run->trace.requests.count;
    sender->next = *unassigned;
    sender->end = LT_MIN(sender->next + 1, total);
    while (run->by_conversation && sender->end < total && !requests[sender->end].begins_file)
        sender->end++;
    *unassigned = sender->end;
}

static latens_status run_requests(replay *run, const latens_observer *observer, latens_error *error) {
    size_t total = run->trace.requests.count, unassigned = 0, sent = 0;
    client *end = run->clients + run->concurrency;
    for (size_t answered = 0; answered < total;) {
        for (client *sender = run->clients; sender < end; sender++) {
            if (!sender->open && sender->next == sender->end)
                assign(run, sender, &unassigned);
            if (!sender->open && sender->next < sender->end) {
                LT_TRY(submit(run, sender, error));
                cli_show_share("replaying", ++sent, total);
            }
        }
        for (int i = 0; i < run->balancer.count; i++)
            if (run->engines[i].unfinished)
                LT_TRY(simulated_engine_advance(&run->engines[i], error));
        for (client *sender = run->clients; sender < end; sender++) {
            if (sender->open && !*sender->open) {
                sender->open = NULL;
                answered++;
            }
        }
    }
    if (run->cut_requests)
        lt_log(observer, LATENS_LOG_WARNING,
               "%" PRIu64 " prompts were cut to the %d tokens that the cache holds", run->cut_requests,
               run->config.limits.max_length);
    for (int i = 0; i < run->balancer.count; i++)
        LT_TRY(lt_scheduler_audit(run->engines[i].scheduler, error));
    return LATENS_OK;
}

/* The busiest engine's load over the mean, in three measures. */
static void report_loads(const replay *run, lt_buffer *json) {
    struct {
        const char *key, *label;
        uint64_t most, sum;
    } loads[] = {
        {"requests", "requests"}, {"prompt_tokens", "prompt tokens"}, {"computed_tokens", "computed tokens"}};
    for (int i = 0; i < run->balancer.count; i++) {
        latens_stats stats = simulated_engine_stats(&run->engines[i]);
        const uint64_t own[] = {run->requests[i], stats.prompt_tokens, stats.step_tokens};
        for (size_t j = 0; j < LT_COUNT(loads); j++) {
            loads[j].most = LT_MAX(loads[j].most, own[j]);
            loads[j].sum += own[j];
        }
    }
    for (size_t j = 0; j < LT_COUNT(loads); j++) {
        double ratio = (double)loads[j].most * run->balancer.count / (double)loads[j].sum;
        printf("The busiest engine has %.2f times the mean of %s\n", ratio, loads[j].label);
        lt_buffer_printf(json, ",\n  \"peak_to_mean_%s\": %.17g", loads[j].key, ratio);
    }
}

static latens_status report(const replay *run, latens_error *error) {
    latens_stats stats = {0};
    for (int i = 0; i < run->balancer.count; i++) {
        latens_stats part = simulated_engine_stats(&run->engines[i]);
        lt_add_stats(&stats, &part);
    }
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
    if (run->balancer.count > 1)
        report_loads(run, &json);
    lt_buffer_puts(&json, "\n}\n");
    latens_status status = run->output_json ? cli_write_file(run->output_json, &json, error) : LATENS_OK;
    lt_buffer_free(&json);
    return status;
}

static latens_status replay_all(replay *run, const cli_call *call, latens_error *error) {
    int page_size = call->options->block_size ? call->options->block_size : DEFAULT_PAGE_SIZE;
    LT_TRY(simulated_engine_geometry(run->model, call->options, page_size, (int)run->row_ranks,
                                     (int)run->head_ranks, &run->config, error));
    LT_TRY(read_traces(run, error));
    LT_TRY(make_engines(run, call->options, error));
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
         "Give each engine's cache the bytes of N tokens' rows, which states share. Unbounded by default.",
         .integer = &run.cache_tokens, .min = 1, .max = 1e15},
        {"decode-context-parallel-size", "N", "Ranks that share out the rows by token.",
         .integer = &run.row_ranks, .min = 1, .max = 1024, .alias = "dcp"},
        {"tensor-parallel-size", "N",
         "Ranks that share out the caches that have heads, such as states. By default as many as -dcp.",
         .integer = &run.head_ranks, .min = 1, .max = 1024, .alias = "tp"},
        {"concurrency", "N", "Requests in progress at once.", .integer = &run.concurrency, .min = 1,
         .max = 65536},
        {"by-conversation", NULL,
         "Take each file as a conversation, which has one request in progress at a time.",
         .on = &run.by_conversation},
        {"ignore-prefixes", NULL,
         "With -dp, give each request to the engine that has the fewest, as vLLM does.",
         .on = &run.ignores_prefixes},
        {"charge-outputs", NULL, "Also generate each reply, which then takes room in the cache.",
         .on = &run.charge_outputs},
        {"output-json", "FILE", "Also write the results to this file.", .text = &run.output_json},
    };
    LT_TRY(cli_parse(
        call, &(cli_syntax){.flags = flags, .flag_count = LT_COUNT(flags), .engine_options = true}, error));

    run.head_ranks =
        run.head_ranks ? run.head_ranks : run.row_ranks; /* as in vLLM, they are the same ranks */
    latens_status status = replay_all(&run, call, error);
    for (size_t i = 0; i < LT_COUNT(run.engines); i++)
        simulated_engine_free(&run.engines[i]);
    free(run.clients);
    trace_free(&run.trace);
    free(run.tokens);
    return status;
}
