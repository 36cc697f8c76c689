/* latens bench attention: kernel times beside the limits of the device, measured in the same run. */
#include "cli/bench_attention.h"

#include "base/json.h"
#include "cli/cli.h"
#include "engine/plan.h"
#include "kernels/measure.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct report {
    double bandwidth, product_rate;
    lt_buffer json;
    double log_speedups[2]; /* decode, prefill */
    int compared[2];
} report;

static const char *const suites[] = {"dense-decode", "dense-prefill"};

static void add_row(report *r, const attention_shape *shape, const attention_timing *t, bool first) {
    double us = t->seconds * 1e6,
           floor_us = 1e6 * fmax(t->bytes / r->bandwidth, t->operations / r->product_rate);
    char context[16] = "ragged";
    if (shape->context)
        snprintf(context, sizeof context, "%d", shape->context);
    printf("%-13s %5d %5d %5d %7s%c %-7s %9.1f %9.1f %4.0f%% %7.0f %7.1f", suites[shape->prefill],
           shape->heads, shape->batch, shape->queries, context, shape->paged ? 'p' : ' ', t->backend, us,
           floor_us, 100 * floor_us / us, t->bytes / t->seconds / 1e9, t->operations / t->seconds / 1e12);
    if (shape->peer_us > 0) {
        printf("  %5.2f x %s's %.1f", shape->peer_us / us, shape->peer, shape->peer_us);
        r->log_speedups[shape->prefill] += log(shape->peer_us / us);
        r->compared[shape->prefill]++;
    }
    putchar('\n');
    fflush(stdout);
    lt_buffer_printf(
        &r->json,
        "%s\n    {\"suite\": \"%s\", \"heads\": %d, \"batch\": %d, \"s_q\": %d, \"context\": %d, "
        "\"paged\": %s, \"backend\": \"%s\", \"calls\": %d, \"us\": %.6g, \"floor_us\": %.6g, "
        "\"recorded_us\": %.6g}",
        first ? "" : ",", suites[shape->prefill], shape->heads, shape->batch, shape->queries, shape->context,
        shape->paged ? "true" : "false", t->backend, t->calls, us, floor_us, shape->peer_us);
}

static latens_status time_all(const attention_bench *bench, const attention_shapes *shapes, report *r,
                              latens_error *error) {
    LT_TRY(lt_measure_read_bandwidth(bench->device, &r->bandwidth, error));
    LT_TRY(lt_measure_product_rate(bench->device, bench->target, &r->product_rate, error));
    printf("%s reads %.0f GB/s and multiplies matrices at %.2f TFLOP/s. Pages of %d.\n\n",
           bench->device->name, r->bandwidth / 1e9, r->product_rate / 1e12, bench->page_size);
    puts("suite         heads batch   s_q context  kernels        us  floor us share    GB/s TFLOP/s  "
         "against the "
         "recorded peer");
    lt_buffer_puts(&r->json, "{\n  \"device\": ");
    lt_json_append_string(&r->json, bench->device->name, strlen(bench->device->name));
    lt_buffer_printf(&r->json, ",\n  \"read_bandwidth\": %.6g,\n  \"product_rate\": %.6g,\n  \"rows\": [",
                     r->bandwidth, r->product_rate);
    for (size_t i = 0; i < shapes->list.count; i++) {
        attention_timing timing;
        latens_status status = attention_time(bench, &shapes->list.items[i], &timing, error);
        if (status != LATENS_OK) {
            lt_error_prefix(error, "the shape on line %d", shapes->list.items[i].line);
            return status;
        }
        add_row(r, &shapes->list.items[i], &timing, i == 0);
    }
    lt_buffer_puts(&r->json, "\n  ]\n}\n");
    for (size_t i = 0; i < LT_COUNT(suites); i++)
        if (r->compared[i])
            printf("%s: %.2f times the recorded peer, as a geometric mean of %d rows\n", suites[i],
                   exp(r->log_speedups[i] / r->compared[i]), r->compared[i]);
    if (shapes->skipped)
        printf("Skipped %d rows: sparse attention is not implemented\n", shapes->skipped);
    return LATENS_OK;
}

latens_status cli_bench_attention(cli_call *call, latens_error *error) {
    const char *path = NULL, *output_json = NULL;
    int64_t replays = 18;
    const cli_flag flags[] = {
        {"shapes", "FILE", "A tab-separated table of shapes, in place of the built-in ones.", .text = &path},
        {"num-iters", "N", "Replays of each shape, of which the median counts.", .integer = &replays,
         .min = 1, .max = LT_MAX_REPLAYS},
        {"output-json", "FILE", "Also write the results to this file.", .text = &output_json},
    };
    LT_TRY(cli_parse(call, &(cli_syntax){.flags = flags, LT_COUNT(flags), true}, error));
    const latens_options *options = call->options;
    attention_bench bench = {.backend_name = options->attention_backend,
                             .cache_dtype = options->float32 ? LT_F32 : LT_BF16,
                             .page_size = options->block_size ? options->block_size : 64,
                             .replays = (int)replays};
    attention_shapes shapes = {0};
    report r = {0};
    latens_status status = attention_shapes_read(path, &shapes, error);
    if (status == LATENS_OK)
        status = lt_device_open(options, &bench.device, error);
    if (status == LATENS_OK) {
        bench.target = lt_target_of(bench.device, bench.cache_dtype);
        status = time_all(&bench, &shapes, &r, error);
        bench.device->ops->destroy(bench.device);
    }
    if (status == LATENS_OK && output_json)
        status = cli_write_file(output_json, &r.json, error);
    lt_buffer_free(&r.json);
    free(shapes.list.items);
    return status;
}
