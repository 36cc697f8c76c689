/* What lt_peers_open decides, over links that fail or are slow in a known way. Two threads are the ranks.
 * Their library and their peer-memory kernels are made up, and so is their clock. */
#include "comm/link_test.h"
#include "comm/peers.h"
#include "kernels/backend.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { RANKS = 2, FAULTY_RANK = 1, TOKEN_BYTES = LT_LINK_TEST_WIDTH * sizeof(uint16_t) };

typedef enum fault {
    NO_FAULT,
    CANNOT_MAP,
    WRONG_ONE_SHOT,
    WRONG_TWO_SHOTS,
    WRONG_EXCHANGE,
    GIVES_UP,
    FAULTS
} fault;

typedef struct rank {
    lt_group group, hosts;
    lt_device_ops device_ops;
    fault fault;
    bool shares_gpus;
    const char *sent;
    double clock, recorded, recorded_before;
    int mappings;
    latens_status status;
    lt_peers decided;
    char log[512];
} rank;

static rank ranks[RANKS];
static pthread_barrier_t barrier;
static _Thread_local rank *self;

/* As lt_exchange_args says. It takes `latency`, and `per_token` for each token's bytes. */
static void trade(lt_exchange_args args, double latency, double per_token) {
    self->sent = args.sent;
    pthread_barrier_wait(&barrier);
    for (size_t r = 0; r < RANKS; r++)
        memcpy((char *)args.received + r * args.bytes,
               ranks[r].sent + (size_t)self->group.rank * args.sent_pitch, args.bytes);
    pthread_barrier_wait(&barrier);
    self->clock += latency + per_token * (double)args.bytes / TOKEN_BYTES;
}

/* The library. */

static void all_gather(lt_group *group, const void *own, void *all, size_t bytes) {
    (void)group;
    trade((lt_exchange_args){.sent = own, .received = all, .bytes = bytes}, 20, 1);
}

static void all_to_all(lt_group *group, const void *sent, void *received, size_t bytes) {
    (void)group;
    trade((lt_exchange_args){.sent = sent, .received = received, .bytes = bytes, .sent_pitch = bytes}, 20, 1);
}

/* The kernels. */

static void load(lt_device *device) {
    (void)device;
}

static void add_norm(lt_device *device, const lt_peer_links *links, const lt_add_norm_args *args,
                     bool two_shot) {
    lt_add_norm_args all = *args;
    uint8_t *parts = all.parts.data = malloc(RANKS * (size_t)args->part_bytes);
    all.count = RANKS;
    trade((lt_exchange_args){.sent = args->parts.data, .received = parts, .bytes = (size_t)args->part_bytes},
          two_shot ? 10 : 5, two_shot ? 1.2 : 2);
    if (self->fault == (two_shot ? WRONG_TWO_SHOTS : WRONG_ONE_SHOT))
        parts[1] ^= 0x80;
    if (self->fault == GIVES_UP)
        *links->timed_out = 1;
    lt_device_kernels(device)->add_norm((lt_exec){.device = device}, &all);
    free(parts);
}

static void exchange(lt_device *device, const lt_peer_links *links, const lt_exchange_args *args) {
    (void)device, (void)links;
    trade(*args, 5, 2.5);
    if (self->fault == WRONG_EXCHANGE)
        ((uint8_t *)args->received)[1] ^= 0x80;
}

/* The device: a CPU with a GPU's activation type. */

static lt_backend backend;

const lt_backend *backend_of(const lt_device *device) __asm__("__wrap_lt_device_backend");

const lt_backend *backend_of(const lt_device *device) {
    (void)device;
    return &backend;
}

static void skip_sum(lt_exec exec, const lt_add_norm_args *args) {
    (void)exec, (void)args;
}

static void skip_fill(lt_exec exec, void *to, lt_dtype dtype, size_t count, uint64_t seed, float mean,
                      float spread) {
    (void)exec, (void)to, (void)dtype, (void)count, (void)seed, (void)mean, (void)spread;
}

/* For hundreds of rounds in which only the clock matters. */
static const lt_kernels *idle_kernels(void) {
    static const lt_kernels kernels = {.add_norm = skip_sum, .fill_random = skip_fill};
    return &kernels;
}

static latens_status share(lt_device *device, void *memory, lt_memory_handle *handle, latens_error *error) {
    (void)device, (void)error;
    memcpy(handle, &memory, sizeof memory);
    return LATENS_OK;
}

static latens_status map(lt_device *device, const lt_memory_handle *handle, void **memory,
                         latens_error *error) {
    (void)device;
    if (self->fault == CANNOT_MAP)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "no peer access");
    memcpy(memory, handle, sizeof *memory);
    self->mappings++;
    return LATENS_OK;
}

static void unmap(lt_device *device, void *memory) {
    (void)device, (void)memory;
    self->mappings--;
}

static void record(lt_device *device, lt_event *event) {
    (void)device, (void)event;
    self->recorded_before = self->recorded;
    self->recorded = self->clock;
}

static double seconds_between(lt_device *device, lt_event *start, lt_event *end) {
    (void)device, (void)start, (void)end;
    return self->recorded - self->recorded_before;
}

/* The ranks. */

static void keep_line(void *user, latens_log_level level, const char *line) {
    (void)user;
    snprintf(self->log, sizeof self->log, "%s: %s", level == LATENS_LOG_WARNING ? "warning" : "info", line);
}

static void *run_rank(void *argument) {
    static const lt_peer_kernels kernels = {64, load, add_norm, exchange};
    self = argument;
    lt_peer_settings settings = {.kernels = &kernels,
                                 .timeout = 3,
                                 .shares_gpus = self->shares_gpus,
                                 .observer = &(latens_observer){.log = keep_line}};
    self->status = lt_peers_open(&self->group, &settings, NULL);
    self->decided = self->group.peers;
    lt_peers_close(&self->group);
    return NULL;
}

static void make_rank(int index, fault kind, bool shares_gpus) {
    static const lt_group_ops library = {.all_gather = all_gather, .all_to_all = all_to_all};
    rank *r = &ranks[index];
    *r = (rank){.group = {.ops = &library, .rank = index, .size = RANKS, .hosts = &r->hosts},
                .hosts = {.ops = &library, .rank = index, .size = RANKS},
                .fault = kind,
                .shares_gpus = shares_gpus};
    assert_int_equal(lt_cpu_device_create(1, &r->group.device, NULL), LATENS_OK);
    r->device_ops = *r->group.device->ops;
    r->device_ops.share = share;
    r->device_ops.map = map;
    r->device_ops.unmap = unmap;
    r->device_ops.record = record;
    r->device_ops.seconds_between = seconds_between;
    r->group.device->ops = &r->device_ops;
}

static void start_ranks(fault kind, bool shares_gpus) {
    pthread_t threads[RANKS];
    pthread_barrier_init(&barrier, NULL, RANKS);
    for (int r = 0; r < RANKS; r++)
        make_rank(r, r == FAULTY_RANK ? kind : NO_FAULT, shares_gpus);
    for (int r = 0; r < RANKS; r++)
        assert_int_equal(pthread_create(&threads[r], NULL, run_rank, &ranks[r]), 0);
    for (int r = 0; r < RANKS; r++) {
        pthread_join(threads[r], NULL);
        ranks[r].device_ops.destroy(ranks[r].group.device);
        assert_int_equal(ranks[r].status, LATENS_OK);
        assert_int_equal(ranks[r].mappings, 0);
    }
    pthread_barrier_destroy(&barrier);
}

static void one_rank_s_fault_leaves_all_on_the_library(void **state) {
    (void)state;
    const char *reasons[FAULTS] = {[CANNOT_MAP] = "no peer access",
                                   [WRONG_ONE_SHOT] = "results differ",
                                   [WRONG_TWO_SHOTS] = "results differ",
                                   [WRONG_EXCHANGE] = "results differ",
                                   [GIVES_UP] = "waited 10 s for rank 0"};
    backend.kernels = lt_reference_kernels;
    for (fault kind = NO_FAULT; kind < FAULTS; kind++) {
        start_ranks(kind, true);
        for (int r = 0; r < RANKS; r++)
            assert_int_equal(ranks[r].decided.kernels != NULL, kind == NO_FAULT);
        if (kind == NO_FAULT)
            continue;
        assert_non_null(strstr(ranks[0].log, "warning: a group of 2 ranks uses NCCL alone"));
        assert_non_null(strstr(ranks[0].log, "rank 1 of the group"));
        assert_non_null(strstr(ranks[0].log, reasons[kind]));
    }
}

/* For t tokens an exchange takes 5 + 2.5 t against the library's 20 + t, and so wins below 10. Two shots take
 * 10 + 1.2 t against the 40 + t of its two calls, and win below 150. One shot's 5 + 2 t beats two below 7. */
static void each_way_is_used_while_it_is_the_quickest(void **state) {
    (void)state;
    backend.kernels = idle_kernels;
    start_ranks(NO_FAULT, false);
    for (int r = 0; r < RANKS; r++) {
        const lt_peers *decided = &ranks[r].decided;
        assert_int_equal(decided->limits.exchange_bytes, 8 * TOKEN_BYTES);
        assert_int_equal(decided->limits.two_shot_bytes, 128 * TOKEN_BYTES);
        assert_int_equal(decided->limits.one_shot_bytes, 4 * TOKEN_BYTES);
        assert_int_equal(decided->links.patience_nanoseconds, 3000000000);
    }
    assert_non_null(strstr(ranks[0].log, "sums of up to 1792 KiB and exchanges of up to 112 KiB"));
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(one_rank_s_fault_leaves_all_on_the_library),
                                       cmocka_unit_test(each_way_is_used_while_it_is_the_quickest)};
    backend = *lt_cpu_backend();
    backend.has_bf16_activations = true;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
