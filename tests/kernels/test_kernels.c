/* test_kernels [--device cpu|cuda] [--table NAME] [--shard I/N] [--small] [--time] [FILTER]
 *
 * Runs the cases whose name contains FILTER. --small is for sanitizers: it runs the small cases, and the
 * CPU's tables, which share their source, take turns. Exits with 77 when the device is absent. */
#include "kernels/cpu/dispatch.h"
#include "kernels/measure.h"
#include "run.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_TABLES = 4, EXIT_SKIPPED = 77 };

/* How the CPU kernels cut up work depends on the threads, so checks use the same number everywhere. */
enum { CHECK_THREADS = 3 };

static struct {
    const char *table, *filter;
    long shard, shards;
    bool time, small;
    rig_run blank; /* what every run starts from */
    double bandwidth;
    const lt_kernels *tables[MAX_TABLES];
    const lt_attention_backend *backends[MAX_TABLES];
    int table_count, cases, passed, failed;
} suite = {.table = "", .filter = "", .shards = 1};

bool rig_accepts(rig *r, const lt_attention_needs *needs) {
    r->run->refused = r->attention->refusal(r->run->device, needs) != NULL;
    return !r->run->refused;
}

bool rig_has_byte_products(const rig *r) {
    return r->kernels && strcmp(r->kernels->name, "avx512") == 0;
}

bool rig_has_bf16_products(const rig *r) {
    return rig_has_byte_products(r) && r->run->device->bf16_unit != LT_NO_BF16_UNIT;
}

bool rig_accepts_bf16(rig *r) {
    r->run->refused = !r->run->is_definition && !rig_has_bf16_products(r);
    return !r->run->refused;
}

static void run_case(rig_case *body, const void *parameters, rig r, rig_run *run) {
    r.target = (lt_target){suite.blank.device->kind, suite.blank.device->processors, r.dtype};
    r.exec.device = run->device;
    r.run = run;
    body(&r, parameters);
}

static void report(const char *name, const char *table, lt_dtype dtype, const rig_run *run, bool matches) {
    if (!matches)
        printf("FAILED %s on %s, %s\n", name, table, lt_dtype_name(dtype));
    else if (run->seconds > 0)
        printf("%-64s %-8s %-8s %9.1f us %4.0f%% of read bandwidth %9.1f GFLOP/s\n", name, table,
               lt_dtype_name(dtype), run->seconds * 1e6, 100 * run->bytes / run->seconds / suite.bandwidth,
               run->operations / run->seconds / 1e9);
    ++*(matches ? &suite.passed : &suite.failed);
    if (run->failure.status == LATENS_DEVICE) /* nothing runs after a fault on the GPU */
        exit(1);
}

static void check_dtype(rig_case *body, const void *parameters, bool attention, lt_dtype dtype,
                        const char *name) {
    rig_run definition = {.device = suite.blank.host, .host = suite.blank.host, .is_definition = true};
    for (int i = 0; i < MAX_TABLES && (attention ? !!suite.backends[i] : !!suite.tables[i]); i++) {
        bool gpu = suite.blank.device->kind == LT_DEVICE_CUDA; /* the CPU's back ends share one name */
        const char *table = attention && gpu ? suite.backends[i]->name : suite.tables[i]->name;
        bool takes_turns = suite.small && !gpu && !*suite.table;
        if (takes_turns ? i != suite.cases % suite.table_count : !strstr(table, suite.table))
            continue;
        rig_run run = suite.blank;
        run_case(body, parameters,
                 (rig){.dtype = dtype, .kernels = suite.tables[i], .attention = suite.backends[i]}, &run);
        if (!run.refused && !definition.calls)
            run_case(body, parameters,
                     (rig){.dtype = dtype,
                           .kernels = lt_reference_kernels(),
                           .attention = lt_reference_attention()},
                     &definition);
        if (!run.refused)
            report(name, table, dtype, &run, rig_run_matches(&run, &definition));
        rig_run_free(&run);
    }
    rig_run_free(&definition);
}

static void check(rig_case *body, const void *parameters, rig_size size, bool attention, const char *format,
                  va_list arguments) {
    char name[200];
    vsnprintf(name, sizeof name, format, arguments);
    bool gpu = suite.blank.device->kind == LT_DEVICE_CUDA;
    bool wanted = size == RIG_LARGE ? gpu || suite.time : !suite.time;
    if (!wanted || (suite.small && size != RIG_SMALL) || !strstr(name, suite.filter) ||
        suite.cases++ % suite.shards != suite.shard)
        return;
    if (gpu)
        check_dtype(body, parameters, attention, LT_BF16, name);
    if (!gpu || size != RIG_LARGE)
        check_dtype(body, parameters, attention, LT_F32, name);
}

void rig_check(rig_case *body, const void *parameters, rig_size size, const char *name, ...) {
    va_list arguments;
    va_start(arguments, name);
    check(body, parameters, size, false, name, arguments);
    va_end(arguments);
}

void rig_check_attention(rig_case *body, const void *parameters, rig_size size, const char *name, ...) {
    va_list arguments;
    va_start(arguments, name);
    check(body, parameters, size, true, name, arguments);
    va_end(arguments);
}

/* Returns whether the GPU was asked for. */
static bool read_arguments(char **arguments) {
    bool gpu = false;
    for (char *end; *arguments; arguments++) {
        if (strcmp(*arguments, "--time") == 0) {
            suite.time = true;
        } else if (strcmp(*arguments, "--small") == 0) {
            suite.small = true;
        } else if (strcmp(*arguments, "--device") == 0 && arguments[1]) {
            gpu = strcmp(*++arguments, "cuda") == 0;
        } else if (strcmp(*arguments, "--table") == 0 && arguments[1]) {
            suite.table = *++arguments;
        } else if (strcmp(*arguments, "--shard") == 0 && arguments[1]) {
            suite.shard = strtol(*++arguments, &end, 10);
            suite.shards = *end ? LT_MAX(strtol(end + 1, NULL, 10), 1) : 1;
        } else {
            suite.filter = *arguments;
        }
    }
    return gpu;
}

static latens_status open_device(bool gpu, latens_error *error) {
    rig_run *blank = &suite.blank;
    LT_TRY(lt_cpu_device_create(gpu ? 1 : suite.time ? 0 : CHECK_THREADS, &blank->host, error));
    blank->device = blank->host;
    for (int i = 0; !gpu && lt_cpu_variant_at(i); i++) {
        suite.tables[i] = &lt_cpu_variant_at(i)->kernels;
        suite.backends[i] = &lt_cpu_variant_at(i)->attention;
        suite.table_count++;
    }
    if (gpu) {
        LT_TRY(lt_cuda_device_create(0, &blank->device, error));
#ifdef LATENS_WITH_CUDA
        suite.tables[0] = lt_cuda_kernels();
        suite.backends[0] = lt_cuda_attention();
        suite.backends[1] = lt_hopper_attention();
#endif
    }
    if (!suite.time)
        return LATENS_OK;
    lt_device *device = blank->device;
    LT_TRY(lt_measure_read_bandwidth(device, &suite.bandwidth, error));
    printf("%s reads %.1f GB/s\n", device->name, suite.bandwidth / 1e9);
    blank->flush_bytes = 256 * LT_MIB;
    blank->flush = rig_need(device->ops->allocate(device, blank->flush_bytes + sizeof(uint32_t)));
    device->ops->fill(device, blank->flush, 1, blank->flush_bytes + sizeof(uint32_t));
    blank->start = rig_need(device->ops->create_event(device));
    blank->end = rig_need(device->ops->create_event(device));
    return LATENS_OK;
}

int main(int count, char **arguments) {
    (void)count;
    setvbuf(stdout, NULL, _IOLBF, 0);
    latens_error error;
    if (open_device(read_arguments(arguments + 1), &error) != LATENS_OK) {
        printf("%s\n", error.message);
        return error.status == LATENS_NOT_FOUND ? EXIT_SKIPPED : 1;
    }
    check_dense();
    check_heads();
    check_sparse_rows();
    check_indexer();
    check_compressors();
    check_joint_attention();
    check_key_splits();
    check_streams();
    check_fp8_dense();
    check_fp8_experts();
    check_grouped_dense();
    check_grouped_experts();
    check_experts();
    check_kda();
    check_ranks();
    check_drafting();
    check_sampling();
    check_attention();
    check_fp8_attention();
    check_sparse_attention();
    printf("kernels: %d passed, %d failed\n", suite.passed, suite.failed);
    return suite.failed || !suite.passed;
}
