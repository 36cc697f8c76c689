/* latens bench latency: times one batch of random prompts, from submission to its last token. */
#include "command/command.h"

#include "base/json.h"
#include "base/util.h"
#include "bench/profile_report.h"
#include "engine/options.h"
#include "engine/plan.h"
#include "kernels/measure.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const int PERCENTILES[] = {10, 25, 50, 75, 90, 99};

typedef struct settings {
    const char *model, *output_json;
    int64_t input_len, output_len, batch_size, depth, iterations, warmups;
    bool shared_prefix, restore, profile;
} settings;

/* Sums over the timed iterations. Decoding is timed only once every prompt of the batch is done, so that no
 * step in it carries a prefill chunk. */
typedef struct totals {
    double first_token_seconds; /* of every request */
    double prefill_seconds;     /* until the last first token of every batch */
    double decode_seconds;      /* of every request */
    double decode_tokens, decode_requests;
    double rows_read;                   /* the context lengths of those tokens */
    double experts_read, routed_tokens; /* by the engine's counters, which move together */
    double drafts, accepted;            /* runs of draft tokens, and those of their tokens that stood */
} totals;

/* Where one request stood when decoding began to be timed. */
typedef struct mark {
    size_t generated; /* 0 before */
    double seconds;
} mark;

typedef struct bench {
    settings settings;
    latens_engine *engine;
    int32_t *prompts;         /* [batch_size][depth + input_len] */
    mark *marks;              /* [batch_size] */
    latens_request *requests; /* [batch_size] */
    char (*salts)[24];        /* [batch_size], which keep requests from sharing a prefix by chance */
    double *latencies;        /* [iterations] */
    totals totals;

    latens_plan plan;
    char device_name[96], dtype[16], backend[32];
    double bandwidth, upload_rate; /* bytes a second */
    double gemm_rate;              /* operations a second */
    lt_profile *profile;           /* or NULL */
} bench;

static latens_status parse(cli_call *call, settings *s, latens_error *error) {
    *s = (settings){.input_len = 32, .output_len = 128, .batch_size = 8, .iterations = 30, .warmups = 10};
    const cli_flag flags[] = {
        {"model", "MODEL", "A Hugging Face folder or repository name.", .text = &s->model, .required = true},
        {"input-len", "N", "New tokens in each prompt.", .integer = &s->input_len, .min = 1, .max = 1e8},
        {"output-len", "N", "Tokens that each request generates.", .integer = &s->output_len, .min = 1,
         .max = 1e8},
        {"batch-size", "N", "Requests in the batch.", .integer = &s->batch_size, .min = 1, .max = 65536},
        {"depth", "N", "Tokens that each request already has in the cache.", .integer = &s->depth,
         .max = 1e8},
        {"shared-prefix", NULL, "The requests share those tokens, so a large batch is quick to fill.",
         .on = &s->shared_prefix},
        {"restore", NULL, "Every batch has to restore those tokens from the pool.", .on = &s->restore},
        {"profile", NULL, "Split steps by operation, each beside its limit. This slows them a little.",
         .on = &s->profile},
        {"num-iters", "N", "Batches to time.", .integer = &s->iterations, .min = 1, .max = 1e6},
        {"num-iters-warmup", "N", "Batches to run before those.", .integer = &s->warmups, .max = 1e6},
        {"output-json", "FILE", "Also write the results to this file.", .text = &s->output_json},
    };
    LT_TRY(cli_parse(call, &(cli_syntax){.flags = flags, LT_COUNT(flags), true}, error));
    if (s->depth && !call->options->enable_prefix_caching)
        return LT_FAIL(error, LATENS_INVALID,
                       "--depth needs the prefix cache; drop --no-enable-prefix-caching");
    if (s->restore && (!s->depth || !lt_has_pool(call->options)))
        return LT_FAIL(error, LATENS_INVALID,
                       "--restore needs a --depth, and --kv-offloading-size or --kv-pool");
    if (s->shared_prefix && !s->depth)
        return LT_FAIL(error, LATENS_INVALID, "--shared-prefix needs a --depth to share");
    return LATENS_OK;
}

/* Running. */

/* The first `depth` tokens are the same in every round and the next is never the same, so exactly those hit.
 */
static void sample_prompts(bench *b, int64_t round) {
    int64_t depth = b->settings.depth, length = depth + b->settings.input_len;
    int64_t rounds = b->settings.warmups + b->settings.iterations + 1;
    uint64_t vocabulary = (uint64_t)latens_engine_describe(b->engine)->vocab_size;
    for (int64_t i = 0; i < b->settings.batch_size * length; i++) {
        int64_t position = i % length, serial = round + i / length * rounds;
        uint64_t seed = position < depth ? 0 : lt_mix64((uint64_t)round);
        int64_t source = position < depth && b->settings.shared_prefix ? position : i;
        uint64_t random = position == depth ? (uint64_t)serial : lt_mix64(seed + (uint64_t)source);
        b->prompts[i] = (int32_t)(random % vocabulary);
    }
}

static latens_status submit_batch(bench *b, int64_t requests, int64_t input_len, int64_t output_len,
                                  latens_error *error) {
    const settings *s = &b->settings;
    latens_request request;
    latens_request_init(b->engine, &request, sizeof request);
    request.prompt_count = (size_t)(s->depth + input_len);
    request.max_tokens = (int32_t)output_len;
    request.ignore_eos = true;
    request.temperature = request.top_p = request.repetition_penalty = 1; /* as vLLM's benchmark samples */
    request.min_p = 0;
    request.top_k = 0;
    for (int64_t i = 0; i < requests; i++) {
        request.cache_salt = b->salts[i];
        request.cache_salt_length =
            (size_t)snprintf(b->salts[i], sizeof *b->salts, "%" PRId64, s->shared_prefix ? 0 : i);
        request.prompt = b->prompts + i * (s->depth + s->input_len);
        request.user = &b->marks[i];
        b->marks[i] = (mark){0};
        b->requests[i] = request;
    }
    return latens_engine_submit_batch(b->engine, b->requests, (size_t)requests, NULL, error);
}

static void count_decode(const latens_output *output, totals *sums) {
    mark *start = output->user;
    if (!start->generated)
        *start = (mark){output->generated_count, output->seconds};
    if (output->finish == LATENS_FINISH_NONE || output->generated_count == start->generated)
        return;
    double tokens = (double)(output->generated_count - start->generated);
    sums->decode_requests++;
    sums->decode_tokens += tokens;
    sums->decode_seconds += output->seconds - start->seconds;
    sums->rows_read += tokens * ((double)(output->prompt_count + start->generated) + (tokens - 1) / 2);
}

static latens_status check_output(const latens_output *output, int64_t cached, latens_error *error) {
    if (output->finish == LATENS_FINISH_ERROR)
        return LT_FAIL(error, output->error->status, "%s", output->error->message);
    if (output->cached_count < (size_t)cached)
        return LT_FAIL(error, LATENS_NO_MEMORY,
                       "the cache kept only %zu of a request's %" PRId64
                       " tokens; lower --depth or --batch-size",
                       output->cached_count, cached);
    return LATENS_OK;
}

/* Waits for a batch whose requests should each find `cached` tokens in the cache. */
static latens_status collect_batch(bench *b, int64_t requests, int64_t cached, double start, totals *sums,
                                   latens_error *error) {
    int64_t prefilling = requests, running = requests;
    latens_stats before = {.size = sizeof before}, after = before;
    latens_status status = LATENS_OK;
    while (running && status == LATENS_OK) {
        latens_output *output = latens_engine_next(b->engine, -1);
        status = check_output(output, cached, error);
        if (output->token_count && output->token_count == output->generated_count) {
            sums->first_token_seconds += output->first_token_seconds;
            if (--prefilling == 0) {
                sums->prefill_seconds += lt_now() - start;
                latens_engine_stats(b->engine, &before);
            }
        }
        if (!prefilling)
            count_decode(output, sums);
        running -= output->finish != LATENS_FINISH_NONE;
        latens_output_destroy(output);
    }
    latens_engine_stats(b->engine, &after);
    sums->drafts += (double)(after.drafts - before.drafts);
    sums->accepted += (double)(after.draft_tokens_accepted - before.draft_tokens_accepted);
    sums->routed_tokens += (double)(after.generated_tokens - before.generated_tokens);
    sums->experts_read += (double)(after.experts_read - before.experts_read);
    return status;
}

static void start_cold(latens_engine *engine) {
    latens_stats stats = {.size = sizeof stats};
    for (latens_engine_stats(engine, &stats); stats.pool_saves_ended < stats.pool_saves_begun;
         latens_engine_stats(engine, &stats))
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    latens_engine_reset_prefix_cache(engine);
}

static latens_status run_rounds(bench *b, latens_error *error) {
    const settings *s = &b->settings;
    int64_t rounds = s->warmups + s->iterations;
    totals untimed = {0};
    if (s->depth) { /* one token more, since recurrent state is kept from before a prompt's last token */
        sample_prompts(b, rounds);
        int64_t prefixes = s->shared_prefix ? 1 : s->batch_size;
        LT_TRY(submit_batch(b, prefixes, 1, 1, error));
        LT_TRY(collect_batch(b, prefixes, 0, 0, &untimed, error));
    }
    for (int64_t round = 0; round < rounds; round++) {
        bool timed = round >= s->warmups;
        cli_show_share(timed ? "timing" : "warming up", (uint64_t)round, (uint64_t)rounds);
        if (!s->depth || s->restore)
            start_cold(b->engine);
        if (b->profile && round == s->warmups)
            LT_TRY(lt_profile_read(b->profile, error));
        sample_prompts(b, round);
        double start = lt_now();
        int64_t cached = LT_MAX(s->depth - (b->plan.num_speculative_tokens > 0), 0); /* MTP may repeat one */
        LT_TRY(submit_batch(b, s->batch_size, s->input_len, s->output_len, error));
        LT_TRY(collect_batch(b, s->batch_size, cached, start, timed ? &b->totals : &untimed, error));
        if (timed)
            b->latencies[round - s->warmups] = lt_now() - start;
    }
    cli_show_share("timing", 1, 1);
    return b->profile ? lt_profile_read(b->profile, error) : LATENS_OK;
}

static latens_status run_engine(cli_call *call, bench *b, latens_error *error) {
    const settings *s = &b->settings;
    const latens_engine_info *info = latens_engine_describe(b->engine);
    b->plan = *info->plan;
    snprintf(b->device_name, sizeof b->device_name, "%s", info->device_name);
    snprintf(b->dtype, sizeof b->dtype, "%s", info->dtype);
    snprintf(b->backend, sizeof b->backend, "%s", info->attention_backend);
    if (s->depth + s->input_len + s->output_len > b->plan.max_model_len)
        return LT_FAIL(error, LATENS_INVALID,
                       "--depth, --input-len and --output-len add up to %" PRId64 ", over --max-model-len %d",
                       s->depth + s->input_len + s->output_len, b->plan.max_model_len);
    b->prompts =
        lt_arena_alloc(&call->arena, (size_t)(s->batch_size * (s->depth + s->input_len)), sizeof(int32_t));
    b->marks = lt_arena_alloc(&call->arena, (size_t)s->batch_size, sizeof *b->marks);
    b->latencies = lt_arena_alloc(&call->arena, (size_t)s->iterations, sizeof *b->latencies);
    b->requests = lt_arena_alloc(&call->arena, (size_t)s->batch_size, sizeof *b->requests);
    b->salts = lt_arena_alloc(&call->arena, (size_t)s->batch_size, sizeof *b->salts);
    return b->prompts && b->marks && b->requests && b->salts && b->latencies ? run_rounds(b, error)
                                                                             : LT_FAIL_MEMORY(error);
}

/* Before there is an engine: a GPU reads more slowly for a while after it has freed that much memory. */
static latens_status measure_bandwidth(bench *b, const latens_options *options, latens_error *error) {
    lt_device *device;
    LT_TRY(lt_device_open(options, &device, error));
    latens_status status = lt_measure_read_bandwidth(device, &b->bandwidth, error);
    if (status == LATENS_OK && b->settings.restore)
        status = lt_measure_upload_rate(device, &b->upload_rate, error);
    if (status == LATENS_OK && b->settings.profile)
        status = lt_measure_product_rate(device, lt_target_of(device, options->float32 ? LT_F32 : LT_BF16),
                                         &b->gemm_rate, error);
    device->ops->destroy(device);
    return status;
}

/* Reporting. */

/* The decode figures are 0 when a batch has no steps of decoding alone. */
typedef struct results {
    double latency, percentiles[LT_COUNT(PERCENTILES)];
    double tokens_per_second, first_token_seconds, prefill_tokens_per_second;
    double decode_tokens_per_second, step_seconds, step_experts, step_bytes, bandwidth_share;
    double acceptance_length, restore_rate;
} results;

static int compare_doubles(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* Interpolates between ranks, as NumPy does. */
static latens_status summarise_latencies(const bench *b, results *r, latens_error *error) {
    size_t count = (size_t)b->settings.iterations;
    double *sorted = malloc(count * sizeof *sorted);
    if (!sorted)
        return LT_FAIL_MEMORY(error);
    memcpy(sorted, b->latencies, count * sizeof *sorted);
    qsort(sorted, count, sizeof *sorted, compare_doubles);
    for (size_t i = 0; i < count; i++)
        r->latency += sorted[i] / (double)count;
    for (size_t i = 0; i < LT_COUNT(PERCENTILES); i++) {
        double rank = PERCENTILES[i] / 100.0 * (double)(count - 1);
        size_t below = (size_t)rank, above = LT_MIN(below + 1, count - 1);
        r->percentiles[i] = sorted[below] + (rank - (double)below) * (sorted[above] - sorted[below]);
    }
    free(sorted);
    return LATENS_OK;
}

/* What a sequence of `length` tokens keeps in the cache. */
static double kept_bytes(const latens_plan *plan, double length) {
    return length * (double)plan->token_bytes +
           LT_MIN(length, plan->window_tokens) * (double)plan->window_bytes + (double)plan->state_bytes;
}

static void summarise_speeds(const bench *b, results *r) {
    const settings *s = &b->settings;
    const totals *t = &b->totals;
    double requests = (double)(s->batch_size * s->iterations);
    r->tokens_per_second = (double)(s->batch_size * s->output_len) / r->latency;
    r->first_token_seconds = t->first_token_seconds / requests;
    r->prefill_tokens_per_second = requests * (double)s->input_len / t->prefill_seconds;
    if (s->restore)
        r->restore_rate = (s->shared_prefix ? (double)s->iterations : requests) *
                          kept_bytes(&b->plan, (double)s->depth) / t->prefill_seconds;
    if (t->decode_seconds <= 0)
        return;
    double sequences = t->decode_requests / (double)s->iterations; /* in a step */
    double rows = t->rows_read / t->decode_tokens, unread = LT_MAX(rows - b->plan.attended_tokens, 0);
    double sequence_bytes = kept_bytes(&b->plan, rows) - unread * (double)b->plan.attended_bytes;
    double turns = LT_MAX(t->routed_tokens - t->accepted, 1); /* of a sequence in a step */
    r->acceptance_length = 1 + t->accepted / LT_MAX(t->drafts, 1);
    r->step_seconds = t->decode_seconds / t->decode_tokens * (1 + t->accepted / turns);
    r->decode_tokens_per_second = sequences * t->decode_tokens / t->decode_seconds;
    r->step_experts = sequences * t->experts_read / turns;
    r->step_bytes = (double)b->plan.step_bytes + r->step_experts * (double)b->plan.expert_bytes +
                    sequences * sequence_bytes;
    r->bandwidth_share = r->step_bytes / r->step_seconds / b->bandwidth;
}

static void print_results(const bench *b, const results *r) {
    const settings *s = &b->settings;
    printf("%s on %s, %s, %s attention\n", s->model, b->device_name, b->dtype, b->backend);
    printf("Batch of %" PRId64 ": %" PRId64 " tokens cached, %" PRId64 " in, %" PRId64 " out\n\n",
           s->batch_size, s->depth, s->input_len, s->output_len);
    printf("Avg latency: %.6f seconds\n", r->latency);
    for (size_t i = 0; i < LT_COUNT(PERCENTILES); i++)
        printf("%d%% percentile latency: %.6f seconds\n", PERCENTILES[i], r->percentiles[i]);
    printf("\nEnd to end   %10.1f tokens/s\n", r->tokens_per_second);
    printf("Prefill      %10.1f tokens/s, first token after %.2f ms\n", r->prefill_tokens_per_second,
           1e3 * r->first_token_seconds);
    if (s->restore)
        printf("Restore      %10.1f GB/s up to the first token: %.0f%% of the %.1f GB/s of one large copy\n",
               r->restore_rate / 1e9, 100 * r->restore_rate / b->upload_rate, b->upload_rate / 1e9);
    if (r->step_seconds <= 0)
        return;
    printf("Decode       %10.1f tokens/s, %.3f ms a step\n", r->decode_tokens_per_second,
           1e3 * r->step_seconds);
    if (b->plan.num_speculative_tokens)
        printf("Drafting     %10.2f tokens is the mean acceptance length\n", r->acceptance_length);
    if (b->plan.expert_bytes)
        printf("Experts      %10.1f distinct in a step, summed over layers\n", r->step_experts);
    printf("Bandwidth    %10.1f GB/s at %.3f GB a step: %.0f%% of the %.1f GB/s that this device reads\n",
           r->step_bytes / r->step_seconds / 1e9, r->step_bytes / 1e9, 100 * r->bandwidth_share,
           b->bandwidth / 1e9);
}

static void print_profiles(const bench *b) {
    const settings *s = &b->settings;
    profile_limits limits = {b->bandwidth, b->gemm_rate};
    print_profile(b->profile, false, (double)s->depth + (double)s->input_len / 2, limits);
    print_profile(b->profile, true, (double)(s->depth + s->input_len) + (double)s->output_len / 2, limits);
}

/* The first three keys are vLLM's. */
static latens_status save_results(const bench *b, const results *r, latens_error *error) {
    lt_buffer json = {0};
    lt_buffer_printf(&json, "{\n  \"avg_latency\": %.9g,\n  \"latencies\": [", r->latency);
    for (int64_t i = 0; i < b->settings.iterations; i++)
        lt_buffer_printf(&json, "%s%.9g", i ? ", " : "", b->latencies[i]);
    lt_buffer_puts(&json, "],\n  \"percentiles\": {");
    for (size_t i = 0; i < LT_COUNT(PERCENTILES); i++)
        lt_buffer_printf(&json, "%s\"%d\": %.9g", i ? ", " : "", PERCENTILES[i], r->percentiles[i]);
    lt_buffer_puts(&json, "},\n  \"device\": ");
    lt_json_append_string(&json, b->device_name, strlen(b->device_name));
    const struct {
        const char *key;
        double value;
    } fields[] = {{"tokens_per_second", r->tokens_per_second},
                  {"time_to_first_token", r->first_token_seconds},
                  {"prefill_tokens_per_second", r->prefill_tokens_per_second},
                  {"decode_tokens_per_second", r->decode_tokens_per_second},
                  {"decode_step_seconds", r->step_seconds},
                  {"decode_step_experts", r->step_experts},
                  {"decode_step_bytes", r->step_bytes},
                  {"decode_bandwidth_share", r->bandwidth_share},
                  {"mean_acceptance_length", r->acceptance_length},
                  {"restore_rate", r->restore_rate},
                  {"upload_rate", b->upload_rate},
                  {"read_bandwidth", b->bandwidth}};
    for (size_t i = 0; i < LT_COUNT(fields); i++)
        lt_buffer_printf(&json, ",\n  \"%s\": %.9g", fields[i].key, fields[i].value);
    lt_buffer_puts(&json, "\n}\n");
    latens_status status = cli_write_file(b->settings.output_json, &json, error);
    lt_buffer_free(&json);
    return status;
}

latens_status cli_bench_latency(cli_call *call, latens_error *error) {
    bench b = {0};
    LT_TRY(parse(call, &b.settings, error));
    LT_TRY(cli_start_ranks(call, b.settings.model, false, error));
    LT_TRY(measure_bandwidth(&b, call->options, error));
    if (b.settings.profile) {
        call->options->profile = b.profile = lt_arena_alloc(&call->arena, 1, sizeof *b.profile);
        if (!b.profile)
            return LT_FAIL_MEMORY(error);
    }
    LT_TRY(latens_engine_create(b.settings.model, call->options, &b.engine, error));
    latens_status status = run_engine(call, &b, error);
    latens_engine_destroy(b.engine);
    LT_TRY(status);
    results r = {0};
    LT_TRY(summarise_latencies(&b, &r, error));
    summarise_speeds(&b, &r);
    print_results(&b, &r);
    if (b.profile)
        print_profiles(&b);
    return b.settings.output_json ? save_results(&b, &r, error) : LATENS_OK;
}
