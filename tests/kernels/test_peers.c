/* test_peers [--ranks N] [--rounds N] [--time]
 *
 * The peer-memory kernels, with every rank on a stream of its own on one GPU, all running at once. Each
 * rank's results must have the bits that one device computes alone with lt_kernels.add_norm, which
 * test_kernels compares with its definition. Every round adds to one residual, so no wrong word is lost.
 * Exits with 77 without a GPU. */
#include "kernels/backend.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 7168, MOST_TOKENS = 10, ROUNDS_IN_GRAPH = 256, GRAPHS = 3, EXIT_SKIPPED = 77 };

/* A round's part starts anywhere in the first half of its rank's pool. */
enum { POOL_BYTES = 2 << 20, ROWS_BYTES = sizeof(float) * MOST_TOKENS * WIDTH, DELAY_BYTES = 32 << 20 };

typedef struct rank {
    lt_device *device;
    lt_peer_links links;
    char *residual, *normed, *received, *delay;
    lt_graph *graphs[GRAPHS]; /* the same rounds, with different delays */
} rank;

typedef struct job {
    int count;
    rank ranks[LT_MAX_PEERS + 1]; /* the one after the last computes alone */
    char *pools;                  /* [count][POOL_BYTES] */
    float *gains;
    const lt_kernels *kernels;
    const lt_peer_kernels *peer_kernels;
} job;

static void require(latens_status status, const latens_error *error) {
    if (status != LATENS_OK) {
        printf("FAILED: %s\n", error->message);
        exit(1);
    }
}

static void finish(const rank *r) {
    latens_error error;
    require(r->device->ops->synchronize(r->device, &error), &error);
}

static void *zeros(lt_device *device, size_t bytes) {
    void *memory = device->ops->allocate(device, bytes);
    require(memory ? LATENS_OK : LATENS_NO_MEMORY, &(latens_error){.message = "out of memory"});
    device->ops->fill(device, memory, 0, bytes);
    return memory;
}

static void open_rank(job *j, int index) {
    rank *r = &j->ranks[index];
    latens_error error;
    require(lt_cuda_device_create(0, &r->device, &error), &error);
    lt_device *device = r->device;
    j->kernels = lt_device_kernels(device);
    j->peer_kernels = lt_device_backend(device)->peer_kernels();
    r->residual = zeros(device, ROWS_BYTES);
    r->normed = zeros(device, ROWS_BYTES);
    r->received = zeros(device, (size_t)LT_MAX_PEERS * ROWS_BYTES);
    r->delay = zeros(device, DELAY_BYTES);
    /* A rank's running kernel and its next one, which starts early, have three blocks for each of its
     * processors. All ranks' must leave a whole processor to a rank that they wait for. */
    r->links = (lt_peer_links){.rank = index,
                               .ranks = j->count,
                               .processors = LT_MAX(device->processors / j->count / 6, 1),
                               .patience_nanoseconds = 5000000000,
                               .timed_out = device->ops->allocate_staging(device, sizeof(uint32_t))};
    *r->links.timed_out = 0;
    j->peer_kernels->load(device);
}

static void open_job(job *j, int count) {
    *j = (job){.count = count};
    for (int i = 0; i <= count; i++)
        open_rank(j, i);
    for (int i = 0; i < count; i++) {
        void *memory = zeros(j->ranks[i].device, j->peer_kernels->memory_bytes);
        for (int other = 0; other < count; other++)
            j->ranks[other].links.memory[i] = memory;
    }
    lt_exec exec = {.device = j->ranks[count].device};
    j->pools = zeros(exec.device, (size_t)count * POOL_BYTES);
    j->gains = zeros(exec.device, WIDTH * sizeof(float));
    j->kernels->fill_random(exec, j->pools, LT_BF16, (size_t)count * POOL_BYTES / 2, 1, 0, 1);
    j->kernels->fill_random(exec, j->gains, LT_F32, WIDTH, 2, 1, 0.1f);
    j->kernels->add_norm(exec, &(lt_add_norm_args){.tokens = 1}); /* loads it before any kernel waits */
    for (int i = 0; i <= count; i++)
        finish(&j->ranks[i]);
}

static void close_job(job *j) {
    for (int i = 0; i <= j->count; i++) {
        rank *r = &j->ranks[i];
        const lt_device_ops *ops = r->device->ops;
        for (int g = 0; g < GRAPHS; g++)
            ops->destroy_graph(r->device, r->graphs[g]);
        void *owned[] = {r->residual,
                         r->normed,
                         r->received,
                         r->delay,
                         i < j->count ? r->links.memory[i] : j->pools,
                         i < j->count ? NULL : j->gains};
        for (size_t k = 0; k < LT_COUNT(owned); k++)
            ops->release(r->device, owned[k], 0);
        ops->release_staging(r->device, r->links.timed_out, sizeof(uint32_t));
        ops->destroy(r->device);
    }
}

static lt_add_norm_args sum_of(const job *j, int index, int tokens, int width, lt_dtype dtype,
                               size_t offset) {
    const rank *r = &j->ranks[index];
    bool alone = index == j->count;
    int stride = (int)lt_round_up(width, 8);
    return (lt_add_norm_args){
        .tokens = tokens,
        .width = width,
        .dtype = dtype,
        .count = alone ? j->count : 1,
        .parts = {j->pools + (alone ? 0 : (size_t)index * POOL_BYTES) + offset, dtype, stride},
        .part_bytes = POOL_BYTES,
        .residual = {r->residual, LT_F32, stride},
        .norm = {.weight = j->gains, .epsilon = 1e-6f},
        .normed = {r->normed, dtype, stride}};
}

/* Several tokens' blocks would start early too, and take a processor each. A fill holds them back. */
static void add_locally(const job *j, const rank *r, const lt_add_norm_args *args) {
    if (args->tokens > 1)
        r->device->ops->fill(r->device, r->delay, 0, sizeof(float));
    j->kernels->add_norm((lt_exec){.device = r->device}, args);
}

/* Most rounds are a decode's. Read as fp32, a pool's pairs of bf16 are as good. */
static void queue_round(const job *j, int index, int round) {
    const rank *r = &j->ranks[index];
    uint64_t random = lt_mix64((uint64_t)round + 1);
    int kind = (int)(random % 16), tokens = kind % 4 == 1 ? 1 + (int)(random >> 8 & 255) % MOST_TOKENS : 1;
    bool narrow = (random >> 16) % 4 == 0;
    lt_add_norm_args args = sum_of(j, index, tokens, narrow ? 1 + (int)(random >> 20 & 4095) : WIDTH,
                                   narrow && random >> 32 & 1 ? LT_F32 : LT_BF16, 16 * (random >> 48));
    if (index == j->count) {
        add_locally(j, r, &args);
    } else if (kind < 2) {
        args.part_bytes = tokens * args.parts.stride * (int64_t)lt_dtype_bytes(args.dtype);
        j->peer_kernels->exchange(r->device, &r->links,
                                  &(lt_exchange_args){.sent = args.parts.data,
                                                      .received = r->received,
                                                      .bytes = (size_t)args.part_bytes});
        args.count = j->count;
        args.parts.data = r->received;
        add_locally(j, r, &args);
    } else {
        j->peer_kernels->add_norm(r->device, &r->links, &args, kind >= 12);
    }
    if (round % 8 == 7) { /* the normed rows join the residual too */
        args.count = 1;
        args.parts = args.normed;
        args.norm = (lt_norm){0};
        add_locally(j, r, &args);
    }
}

/* Unlike a kernel, a fill does not start early and hold the GPU while it waits. */
static void queue_delay(const rank *r, uint64_t random) {
    r->device->ops->fill(r->device, r->delay, 0, (size_t)DELAY_BYTES >> random % 12);
}

static void capture(job *j, int index, int graph) {
    rank *r = &j->ranks[index];
    latens_error error;
    r->device->ops->begin_graph(r->device);
    for (int round = 0; round < ROUNDS_IN_GRAPH; round++) {
        uint64_t random = lt_mix64((uint64_t)(index * GRAPHS + graph + 1) << 32 | (uint64_t)round);
        if (index < j->count && random % (4 * (uint64_t)j->count) == 0)
            queue_delay(r, random >> 32);
        queue_round(j, index, round);
    }
    require(r->device->ops->end_graph(r->device, &r->graphs[graph], &error), &error);
}

/* Launching any further ahead could block this thread on one rank, whose kernels wait for the others'. */
static void replay(const job *j, long graphs) {
    for (long launch = 0; launch < graphs; launch++) {
        for (int i = 0; i <= j->count; i++) {
            const rank *r = &j->ranks[i];
            uint64_t random = lt_mix64((uint64_t)launch << 8 | (uint64_t)i);
            queue_delay(r, random >> 32);
            r->device->ops->launch_graph(r->device, r->graphs[random % GRAPHS]);
        }
        for (int i = 0; (launch % 2 || launch == graphs - 1) && i <= j->count; i++)
            finish(&j->ranks[i]);
    }
}

static bool agrees(const job *j) {
    static float expected[ROWS_BYTES / sizeof(float)];
    static char got[ROWS_BYTES];
    const rank *alone = &j->ranks[j->count];
    alone->device->ops->download(alone->device, expected, alone->residual, ROWS_BYTES);
    bool right = expected[0] != 0;
    for (size_t i = 0; i < LT_COUNT(expected); i++)
        right &= isfinite(expected[i]);
    for (const rank *r = j->ranks; r < alone; r++) {
        r->device->ops->download(r->device, got, r->residual, ROWS_BYTES);
        if (*r->links.timed_out)
            printf("rank %d gave up waiting for rank %u\n", r->links.rank, *r->links.timed_out - 1);
        right &= !*r->links.timed_out && memcmp(got, (const char *)expected, ROWS_BYTES) == 0;
    }
    return right;
}

/* Rank 0 calls a collective that no other does. */
static bool gives_up(job *j) {
    rank *r = &j->ranks[0];
    r->links.patience_nanoseconds = 20000000;
    lt_add_norm_args args = sum_of(j, 0, 1, WIDTH, LT_BF16, 0);
    j->peer_kernels->add_norm(r->device, &r->links, &args, false);
    j->peer_kernels->add_norm(r->device, &r->links, &args, true);
    float first;
    r->device->ops->download(r->device, &first, r->residual, sizeof first);
    finish(r);
    return *r->links.timed_out == 2 && isnan(first);
}

static double time_sums(job *j, int tokens, bool two_shot) {
    enum { CALLS = 512, REPLAYS = 8 };
    latens_error error;
    lt_graph *graphs[LT_MAX_PEERS];
    for (int i = 0; i < j->count; i++) {
        const rank *r = &j->ranks[i];
        lt_add_norm_args args = sum_of(j, i, tokens, WIDTH, LT_BF16, 0);
        r->device->ops->begin_graph(r->device);
        for (int call = 0; call < CALLS; call++)
            j->peer_kernels->add_norm(r->device, &r->links, &args, two_shot);
        require(r->device->ops->end_graph(r->device, &graphs[i], &error), &error);
    }
    double best = INFINITY;
    for (int run = 0; run < REPLAYS; run++) {
        double start = lt_now();
        for (int i = 0; i < j->count; i++)
            j->ranks[i].device->ops->launch_graph(j->ranks[i].device, graphs[i]);
        for (int i = 0; i < j->count; i++)
            finish(&j->ranks[i]);
        best = fmin(best, (lt_now() - start) / CALLS);
    }
    for (int i = 0; i < j->count; i++)
        j->ranks[i].device->ops->destroy_graph(j->ranks[i].device, graphs[i]);
    return best;
}

static bool run_job(int count, long rounds, bool time) {
    static job j;
    open_job(&j, count);
    for (int i = 0; i <= count; i++)
        for (int graph = 0; graph < GRAPHS; graph++)
            capture(&j, i, graph);
    double start = lt_now();
    long graphs = (long)lt_ceil_div(rounds, ROUNDS_IN_GRAPH);
    replay(&j, graphs);
    bool right = agrees(&j);
    printf("%d ranks, %ld rounds in %.1f s: %s\n", count, graphs * ROUNDS_IN_GRAPH, lt_now() - start,
           right ? "right" : "FAILED");
    for (int tokens = 1; time && right && tokens <= 4; tokens *= 4)
        printf("  %d KiB with its norm: %.2f us in one shot, %.2f us in two\n", tokens * WIDTH * 2 >> 10,
               1e6 * time_sums(&j, tokens, false), 1e6 * time_sums(&j, tokens, true));
    if (right && !gives_up(&j)) {
        puts("FAILED: a wait for a missing rank did not say so");
        right = false;
    }
    close_job(&j);
    return right;
}

int main(int argc, char **argv) {
    long ranks = 0, rounds = 20000;
    bool time = false;
    for (int i = 1; i < argc; i++) {
        long *number = !strcmp(argv[i], "--ranks") ? &ranks : !strcmp(argv[i], "--rounds") ? &rounds : NULL;
        if (number && i + 1 < argc)
            *number = strtol(argv[++i], NULL, 10);
        else if (!strcmp(argv[i], "--time"))
            time = true;
        else
            rounds = 0;
    }
    if (rounds < 1 || ranks < 0 || ranks == 1 || ranks > LT_MAX_PEERS) {
        puts("usage: test_peers [--ranks 2..8] [--rounds N] [--time]");
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", true); /* streams that share a queue would take turns */
    if (!lt_cuda_device_count())
        return EXIT_SKIPPED;
    bool right = true;
    for (int count = 2; count <= LT_MAX_PEERS; count++)
        if (ranks ? count == ranks : count < 5 || count == LT_MAX_PEERS)
            right &= run_job(count, rounds, time);
    return !right;
}
