#include "device/cpu/cpu_device.h"

#include "device/cpu/placement.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define HUGE_PAGE (2 * LT_MIB)

enum { MAX_THREADS = 1024 };

typedef struct cpu_device {
    lt_device base;
    lt_thread_pool *pool;
    lt_host_nodes nodes; /* none where there is nothing to place */
} cpu_device;

struct lt_event {
    double time;
};

void lt_cpu_run(lt_device *device, int count, lt_task *run, const void *job) {
    lt_thread_pool_run(((cpu_device *)device)->pool, count, run, job);
}

static void destroy(lt_device *device) {
    lt_thread_pool_destroy(((cpu_device *)device)->pool);
    free(device);
}

static void do_nothing(lt_device *device) {
    (void)device;
}

static bool bind_to_node(const cpu_device *cpu, pthread_t handle, int thread) {
    return !cpu->nodes.count ||
           lt_bind_thread(handle, lt_node_of_thread(&cpu->nodes, thread, cpu->base.processors));
}

/* A refusal here or in `allocate` has been reported by `place`. */
static void dedicate_thread(lt_device *device) {
    bind_to_node((cpu_device *)device, pthread_self(), 0);
}

static void memory(lt_device *device, uint64_t *free_bytes, uint64_t *total_bytes) {
    (void)device;
    lt_host_memory("", free_bytes, total_bytes);
}

/* Large blocks start on a huge page, and ask for huge pages. Weights fill theirs and the cache is used from
 * the front, so little becomes resident that small pages would have spared. */
static void *map_block(size_t bytes) {
    size_t length = (size_t)lt_round_up((int64_t)bytes, sysconf(_SC_PAGESIZE));
    char *mapped = mmap(NULL, length + HUGE_PAGE, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED)
        return NULL;
    size_t skipped = -(uintptr_t)mapped % HUGE_PAGE;
    if (skipped)
        munmap(mapped, skipped);
    munmap(mapped + skipped + length, HUGE_PAGE - skipped);
    madvise(mapped + skipped, length, MADV_HUGEPAGE); /* only a hint */
    return mapped + skipped;
}

static void *allocate(lt_device *device, size_t bytes) {
    const lt_host_nodes *nodes = &((cpu_device *)device)->nodes;
    void *block;
    if (bytes < HUGE_PAGE)
        return posix_memalign(&block, LT_DEVICE_ALIGNMENT, LT_MAX(bytes, 1)) == 0 ? block : NULL;
    block = bytes < INT64_MAX / 2 ? map_block(bytes) : NULL;
    if (block && nodes->count)
        lt_place_memory(nodes, block, bytes);
    return block;
}

static void release(lt_device *device, void *block, size_t bytes) {
    (void)device;
    if (bytes < HUGE_PAGE)
        free(block);
    else if (block)
        munmap(block, bytes);
}

static void copy(lt_device *device, void *to, const void *from, size_t bytes) {
    (void)device;
    if (bytes)
        memmove(to, from, bytes);
}

static void fill(lt_device *device, void *to, int byte, size_t bytes) {
    (void)device;
    if (bytes)
        memset(to, byte, bytes);
}

/* Work is done when it is queued, and cannot fail. */
static latens_status check(lt_device *device, latens_error *error) {
    (void)device, (void)error;
    return LATENS_OK;
}

static lt_event *create_event(lt_device *device) {
    (void)device;
    return calloc(1, sizeof(lt_event));
}

static void destroy_event(lt_device *device, lt_event *event) {
    (void)device;
    free(event);
}

static void record(lt_device *device, lt_event *event) {
    (void)device;
    event->time = lt_now();
}

static latens_status wait_for(lt_device *device, lt_event *event, latens_error *error) {
    (void)event;
    return check(device, error);
}

static void await(lt_device *device, lt_event *event) {
    (void)device, (void)event;
}

static double seconds_between(lt_device *device, lt_event *start, lt_event *end) {
    (void)device;
    return end->time - start->time;
}

static const lt_device_ops CPU_OPS = {
    .destroy = destroy,
    .attach_thread = do_nothing,
    .dedicate_thread = dedicate_thread,
    .preload = do_nothing,
    .memory = memory,
    .allocate = allocate,
    .release = release,
    .allocate_staging = allocate,
    .release_staging = release,
    .upload = copy,
    .download = copy,
    .copy = copy,
    .fill = fill,
    .check = check,
    .synchronize = check,
    .create_event = create_event,
    .destroy_event = destroy_event,
    .record = record,
    .wait = wait_for,
    .seconds_between = seconds_between,
    .switch_streams = do_nothing,
    .await = await,
};

/* Chooses the device's nodes, binds the pool's threads, and tries placing a block. */
static void place(cpu_device *cpu, lt_cpu_options options) {
    lt_processor_set allowed;
    lt_host_allowed(&allowed);
    lt_host_find_nodes(options.root, &allowed, &cpu->nodes);
    lt_keep_share_of_nodes(&cpu->nodes, options.index, options.count);
    if (!cpu->nodes.count)
        return;
    void *block = map_block(HUGE_PAGE);
    bool placed = block && lt_place_memory(&cpu->nodes, block, HUGE_PAGE);
    release(&cpu->base, block, HUGE_PAGE);
    for (int thread = 1; thread < cpu->base.processors; thread++)
        placed &= bind_to_node(cpu, lt_thread_pool_handle(cpu->pool, thread), thread);
    if (!placed)
        cpu->base.warning =
            "the system refuses to place memory or threads by NUMA node, which slows decoding; "
            "a container needs CAP_SYS_NICE for that";
}

latens_status lt_cpu_device_create_shared(lt_cpu_options options, lt_device **device, latens_error *error) {
    int threads =
        options.threads ? options.threads : LT_MAX(lt_host_threads(options.root) / options.count, 1);
    if (options.threads < 0 || options.threads > MAX_THREADS)
        return LT_FAIL(error, LATENS_INVALID, "the thread count must be from 1 to %d, or 0 to choose, not %d",
                       MAX_THREADS, threads);
    const char *wide = getenv("LATENS_WIDE_CPU");
    if (wide && strcmp(wide, "0") != 0 && strcmp(wide, "1") != 0)
        return LT_FAIL(error, LATENS_INVALID, "LATENS_WIDE_CPU must be 0 or 1");
    cpu_device *cpu = calloc(1, sizeof *cpu);
    if (!cpu)
        return LT_FAIL_MEMORY(error);
    cpu->base = (lt_device){.ops = &CPU_OPS, .kind = LT_DEVICE_CPU, .processors = threads};
    if (!wide || strcmp(wide, "0") == 0) {
        cpu->base.bf16_unit = lt_host_bf16_unit();
        cpu->base.multiplies_bytes = true;
    }
    lt_host_processor_name(options.root, cpu->base.name, sizeof cpu->base.name);
    latens_status status = lt_thread_pool_create(cpu->base.processors, &cpu->pool, error);
    if (status != LATENS_OK) {
        free(cpu);
        return status;
    }
    place(cpu, options);
    *device = &cpu->base;
    return LATENS_OK;
}

latens_status lt_cpu_device_create(int threads, lt_device **device, latens_error *error) {
    return lt_cpu_device_create_shared((lt_cpu_options){.threads = threads, .count = 1, .root = ""}, device,
                                       error);
}
