/* latens bench kda: times one layer of Kimi Delta Attention on random inputs. */
#include "command/command.h"

#include "base/json.h"
#include "bench/kernel_bench.h"

#include <inttypes.h>
#include <stdio.h>

/* Kimi-Linear's. A page of 16 tokens holds the latent rows of its 7 MLA layers. */
enum { HEAD_DIM = 128, TAPS = 4, PAGE_BYTES = 16 * 7 * 576 * 2 };

enum { MAX_TOKENS = 1 << 20 };

typedef struct settings {
    const char *device, *output_json;
    int64_t batch_size, input_len, heads;
} settings;

typedef struct layer {
    const lt_kernels *kernels;
    lt_exec exec;
    lt_kda_args args;
} layer;

static latens_status parse(cli_call *call, settings *s, latens_error *error) {
    *s = (settings){.device = "auto", .batch_size = 64, .input_len = 1, .heads = 32};
    const cli_flag flags[] = {
        {"batch-size", "N", "Sequences in the batch.", .integer = &s->batch_size, .min = 1, .max = 65536},
        {"input-len", "N", "New tokens in each sequence; 1 is a decode.", .integer = &s->input_len, .min = 1,
         .max = MAX_TOKENS},
        {"heads", "N", "Heads of 128 elements.", .integer = &s->heads, .min = 1, .max = 256},
        {"device", "NAME", "auto, cpu or cuda.", .text = &s->device},
        {"output-json", "FILE", "Also write the results to this file.", .text = &s->output_json},
    };
    LT_TRY(cli_parse(call, &(cli_syntax){.flags = flags, LT_COUNT(flags), false}, error));
    if (s->batch_size * s->input_len > MAX_TOKENS)
        return LT_FAIL(error, LATENS_INVALID, "--batch-size times --input-len must be at most %d",
                       MAX_TOKENS);
    return LATENS_OK;
}

static lt_rows random_rows(cli_kernel_bench *bench, int tokens, int width) {
    lt_dtype dtype = bench->target.dtype;
    return (lt_rows){cli_kernel_bench_random(bench, dtype, (size_t)tokens * (size_t)width, 0, 1), dtype,
                     width};
}

static void make_inputs(cli_kernel_bench *bench, lt_kda_args *args) {
    int width = args->heads * HEAD_DIM;
    args->input = random_rows(bench, args->tokens, 3 * width);
    args->decay = random_rows(bench, args->tokens, width);
    args->gate = random_rows(bench, args->tokens, width);
    args->beta = random_rows(bench, args->tokens, args->heads);
    args->output = random_rows(bench, args->tokens, width);
    args->convolution = cli_kernel_bench_random(bench, LT_F32, (size_t)width * 3 * TAPS, 0, 0.5f);
    args->a_log = cli_kernel_bench_random(bench, LT_F32, (size_t)args->heads, 0.5f, 0.7f);
    args->decay_bias = cli_kernel_bench_random(bench, LT_F32, (size_t)width, -4.5f, 1.5f);
    args->norm = (lt_norm){cli_kernel_bench_random(bench, LT_F32, HEAD_DIM, 1, 0.1f), 1e-6f};
}

/* Sequence s resumes from slot 2s and ends in slot 2s + 1. Each slot's pages are spread over the whole pool.
 */
static latens_status make_states(cli_kernel_bench *bench, lt_arena *arena, lt_kda_args *args,
                                 latens_error *error) {
    int length = args->tokens / args->sequences, slots = 2 * args->sequences;
    int pages_per_slot =
        (int)lt_ceil_div((int64_t)lt_kda_state_bytes(args->heads, HEAD_DIM, TAPS), PAGE_BYTES);
    size_t sequences = (size_t)args->sequences, tokens = (size_t)args->tokens;
    size_t pages = (size_t)slots * (size_t)pages_per_slot;
    int32_t *starts = lt_arena_alloc(arena, 2 * sequences + 1 + tokens + pages, sizeof *starts);
    if (!starts)
        return LT_FAIL(error, LATENS_NO_MEMORY, "no room to describe the batch; choose a smaller one");
    int32_t *resumes = starts + sequences + 1, *saves = resumes + sequences, *slot_pages = saves + tokens;
    memset(saves, 0xff, tokens * sizeof *saves);
    for (int s = 0; s < args->sequences; s++) {
        starts[s + 1] = starts[s] + length;
        resumes[s] = 2 * s;
        saves[starts[s + 1] - 1] = 2 * s + 1;
    }
    for (int i = 0; i < (int)pages; i++)
        slot_pages[i] = i % pages_per_slot * slots + i / pages_per_slot;
    args->query_starts = cli_kernel_bench_copy(bench, starts, (sequences + 1) * sizeof *starts);
    args->resume_slots = cli_kernel_bench_copy(bench, resumes, sequences * sizeof *resumes);
    args->save_slots = cli_kernel_bench_copy(bench, saves, tokens * sizeof *saves);
    args->states = (lt_paged_states){
        .data = cli_kernel_bench_random(bench, LT_F32, pages * PAGE_BYTES / sizeof(float), 0, 0.05f),
        .page_bytes = PAGE_BYTES,
        .page_payload = PAGE_BYTES,
        .slot_pages = cli_kernel_bench_copy(bench, slot_pages, pages * sizeof *slot_pages),
        .pages_per_slot = pages_per_slot};
    return LATENS_OK;
}

static void run_layer(void *context) {
    const layer *l = context;
    l->kernels->kda(l->exec, &l->args);
}

static latens_status time_layer(cli_kernel_bench *bench, const settings *s, lt_arena *arena, double *seconds,
                                latens_error *error) {
    layer l = {.kernels = bench->kernels, .exec = {.device = bench->device}};
    l.args = (lt_kda_args){.tokens = (int)(s->batch_size * s->input_len),
                           .sequences = (int)s->batch_size,
                           .heads = (int)s->heads,
                           .head_dim = HEAD_DIM,
                           .taps = TAPS};
    make_inputs(bench, &l.args);
    LT_TRY(make_states(bench, arena, &l.args, error));
    l.exec.scratch_bytes =
        lt_kda_scratch(bench->target, l.args.tokens, l.args.sequences, l.args.heads, HEAD_DIM);
    l.exec.scratch = cli_kernel_bench_allocate(bench, l.exec.scratch_bytes);
    return cli_kernel_bench_time(bench, run_layer, &l, seconds, error);
}

static latens_status report(const cli_kernel_bench *bench, const settings *s, double seconds,
                            latens_error *error) {
    const char *device = bench->device->name;
    double state_rate =
        2 * (double)s->batch_size * (double)lt_kda_state_bytes((int)s->heads, HEAD_DIM, TAPS) / seconds;
    double token_rate = (double)(s->batch_size * s->input_len) / seconds;
    printf("%s, %s: %" PRId64 " x %" PRId64 " tokens, %" PRId64 " heads of %d\n", device,
           lt_dtype_name(bench->target.dtype), s->batch_size, s->input_len, s->heads, HEAD_DIM);
    printf("%.1f us, %.0f tokens/s\n", seconds * 1e6, token_rate);
    printf("States read and written at %.1f GB/s: %.0f%% of the read bandwidth, %.1f GB/s\n",
           state_rate / 1e9, 100 * state_rate / bench->bandwidth, bench->bandwidth / 1e9);
    if (!s->output_json)
        return LATENS_OK;
    lt_buffer json = {0};
    lt_buffer_puts(&json, "{\n  \"device\": ");
    lt_json_append_string(&json, device, strlen(device));
    lt_buffer_printf(&json,
                     ",\n  \"microseconds\": %.9g,\n  \"tokens_per_second\": %.9g,\n"
                     "  \"state_bandwidth_share\": %.9g,\n  \"read_bandwidth\": %.9g\n}\n",
                     seconds * 1e6, token_rate, state_rate / bench->bandwidth, bench->bandwidth);
    latens_status status = cli_write_file(s->output_json, &json, error);
    lt_buffer_free(&json);
    return status;
}

static latens_status run(cli_kernel_bench *bench, const settings *s, lt_arena *arena, latens_error *error) {
    double seconds;
    LT_TRY(cli_kernel_bench_open(bench, s->device, error));
    LT_TRY(time_layer(bench, s, arena, &seconds, error));
    return report(bench, s, seconds, error);
}

latens_status cli_bench_kda(cli_call *call, latens_error *error) {
    settings s;
    LT_TRY(parse(call, &s, error));
    cli_kernel_bench bench = {0};
    latens_status status = run(&bench, &s, &call->arena, error);
    cli_kernel_bench_close(&bench);
    return status;
}
