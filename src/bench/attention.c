/* latens bench attention: kernel times beside the limits of the device, measured in the same run. */
#include "bench/attention.h"

#include "base/json.h"
#include "command/command.h"
#include "engine/plan.h"
#include "kernels/measure.h"

#include <stdio.h>
#include <stdlib.h>

/* Sparse attention plans in every layer, so a peer's planner counts. FlashMLA's takes 13 to 390 us, but a
 * pending change is reported to bring it down to this. */
enum { PEER_PLANNER_US = 4 };

typedef struct report {
    double bandwidth, product_rate;
    lt_buffer json;
    double log_speedups[ATTENTION_SUITES];
    int compared[ATTENTION_SUITES];
} report;

static double planner_us(const attention_shape *shape) {
    return shape->top_k ? fmin(shape->peer_planner_us, PEER_PLANNER_US) : 0;
}

static double floor_us(const report *r, const attention_fixture *t) {
    return 1e6 * fmax(t->bytes / r->bandwidth, t->operations / r->product_rate);
}

static void print_shape(const attention_shape *shape) {
    char context[16], attended[32];
    snprintf(context, sizeof context, "%d", shape->context);
    if (!shape->top_k)
        snprintf(attended, sizeof attended, "%s", shape->paged ? "paged" : "all");
    else if (shape->ranks == 1)
        snprintf(attended, sizeof attended, "%d", shape->top_k);
    else
        snprintf(attended, sizeof attended, "%d/%d %s", shape->top_k, shape->ranks,
                 shape->masked ? "masked" : "compacted");
    const char *unsized = shape->top_k ? "pool" : "ragged";
    char rows[16];
    snprintf(rows, sizeof rows, "values %d", shape->value_dim);
    printf("%-14s %5d %5d %5d %7s %-16s %-14s", attention_suite_names[shape->suite], shape->heads,
           shape->batch, shape->queries, shape->context ? context : unsized, attended,
           shape->suite == DENSE_PREFILL ? rows : attention_format_names[shape->format]);
}

static void print_row(report *r, const attention_fixture *t) {
    const attention_shape *shape = t->shape;
    double us = t->seconds * 1e6;
    print_shape(shape);
    printf(" %-7s %9.1f %9.1f %4.0f%% %7.0f %7.1f", t->backend->name, us, floor_us(r, t),
           100 * floor_us(r, t) / us, t->bytes / t->seconds / 1e9, t->operations / t->seconds / 1e12);
    if (shape->peer_us > 0) {
        double speedup = (shape->peer_us + planner_us(shape)) / us;
        printf("  %5.2f x %s's %.1f", speedup, shape->peer, shape->peer_us);
        if (planner_us(shape) > 0)
            printf(" + %g", planner_us(shape));
        r->log_speedups[shape->suite] += log(speedup);
        r->compared[shape->suite]++;
    }
    putchar('\n');
    fflush(stdout);
}

static void add_json_row(report *r, const attention_fixture *t, bool first) {
    const attention_shape *shape = t->shape;
    lt_buffer_printf(
        &r->json, "%s\n    {\"suite\": \"%s\", \"heads\": %d, \"batch\": %d, \"s_q\": %d, \"context\": %d, ",
        first ? "" : ",", attention_suite_names[shape->suite], shape->heads, shape->batch, shape->queries,
        shape->context);
    lt_buffer_printf(&r->json, "\"rows\": \"%s\", \"value_dim\": %d, ", attention_format_names[shape->format],
                     shape->value_dim);
    if (shape->top_k)
        lt_buffer_printf(&r->json, "\"top_k\": %d, \"ranks\": %d, \"masked\": %s, \"planner_us\": %.6g, ",
                         shape->top_k, shape->ranks, shape->masked ? "true" : "false", planner_us(shape));
    else
        lt_buffer_printf(&r->json, "\"paged\": %s, ", shape->paged ? "true" : "false");
    lt_buffer_printf(&r->json,
                     "\"backend\": \"%s\", \"calls\": %d, \"us\": %.6g, \"floor_us\": %.6g, "
                     "\"recorded_us\": %.6g}",
                     t->backend->name, t->calls, t->seconds * 1e6, floor_us(r, t), shape->peer_us);
}

static latens_status time_shape(const attention_bench *bench, const attention_shape *shape,
                                attention_fixture *fixture, latens_error *error) {
    latens_status status = fixture_open(fixture, bench, shape, error);
    if (status == LATENS_OK)
        status = shape->top_k ? time_sparse_attention(fixture, error) : time_dense_attention(fixture, error);
    fixture_close(fixture);
    if (status != LATENS_OK)
        lt_error_prefix(error, "the shape on line %d", shape->line);
    return status;
}

static latens_status time_all(const attention_bench *bench, const attention_shapes *shapes, report *r,
                              latens_error *error) {
    LT_TRY(lt_measure_read_bandwidth(bench->device, &r->bandwidth, error));
    LT_TRY(lt_measure_product_rate(bench->device, bench->target, &r->product_rate, error));
    printf("%s reads %.0f GB/s and multiplies matrices at %.2f TFLOP/s. Pages of %d.\n\n",
           bench->device->name, r->bandwidth / 1e9, r->product_rate / 1e12, bench->page_size);
    puts("suite          heads batch   s_q context attended         rows           kernels        us  floor "
         "us share    GB/s "
         "TFLOP/s  against the recorded peer");
    lt_buffer_puts(&r->json, "{\n  \"device\": ");
    lt_json_append_string(&r->json, bench->device->name, strlen(bench->device->name));
    lt_buffer_printf(&r->json, ",\n  \"read_bandwidth\": %.6g,\n  \"product_rate\": %.6g,\n  \"rows\": [",
                     r->bandwidth, r->product_rate);
    for (size_t i = 0; i < shapes->count; i++) {
        attention_fixture fixture;
        LT_TRY(time_shape(bench, &shapes->items[i], &fixture, error));
        print_row(r, &fixture);
        add_json_row(r, &fixture, i == 0);
    }
    lt_buffer_puts(&r->json, "\n  ]\n}\n");
    for (size_t i = 0; i < ATTENTION_SUITES; i++)
        if (r->compared[i])
            printf("%s: %.2f times the recorded peer, as a geometric mean of %d rows\n",
                   attention_suite_names[i], exp(r->log_speedups[i] / r->compared[i]), r->compared[i]);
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
                             .page_size = options->block_size ? options->block_size : 64,
                             .replays = (int)replays};
    attention_shapes shapes = {0};
    report r = {0};
    latens_status status = attention_shapes_read(path, &shapes, error);
    if (status == LATENS_OK)
        status = lt_device_open(options, &bench.device, error);
    if (status == LATENS_OK) {
        bench.target = lt_target_of(bench.device, options->float32 ? LT_F32 : LT_BF16);
        status = time_all(&bench, &shapes, &r, error);
        bench.device->ops->destroy(bench.device);
    }
    if (status == LATENS_OK && output_json)
        status = cli_write_file(output_json, &r.json, error);
    lt_buffer_free(&r.json);
    free(shapes.items);
    return status;
}
