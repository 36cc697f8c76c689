#include "base/file.h"
#include "device/cpu/cpu_device.h"
#include "device/cpu/placement.h"
#include "scratch_folder.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cmocka.h>

enum { THREADS = 4, MAX_TASKS = 40 };

static lt_device *open_device(void) {
    lt_device *device;
    assert_int_equal(lt_cpu_device_create(THREADS, &device, NULL), LATENS_OK);
    assert_int_equal(device->processors, THREADS);
    return device;
}

typedef struct tally {
    int runs[MAX_TASKS];
    atomic_int busy[THREADS], clashes, finished;
} tally;

static void count_run(const void *job, int task, int thread) {
    tally *t = *(tally *const *)job;
    t->clashes += t->busy[thread]++;
    t->runs[task]++;
    t->busy[thread]--;
}

static void every_task_runs_once(void **state) {
    (void)state;
    lt_device *device = open_device();
    for (int round = 0; round < 3000; round++) {
        int count = round % (MAX_TASKS + 1);
        tally counted = {0}, *job = &counted;
        if (round % 100 == 0)
            usleep(1000); /* the workers fall asleep */
        lt_cpu_run(device, count, count_run, &job);
        for (int task = 0; task < MAX_TASKS; task++)
            assert_int_equal(counted.runs[task], task < count);
        assert_int_equal(counted.clashes, 0);
    }
    device->ops->destroy(device);
}

/* The first tasks hold all threads but one until the rest are done. */
static void hold_threads(const void *job, int task, int thread) {
    (void)thread;
    tally *t = *(tally *const *)job;
    while (task < THREADS - 1 && t->finished < MAX_TASKS - (THREADS - 1))
        usleep(100);
    t->finished++;
}

/* With tasks dealt out in advance, or a worker that was not woken, this would hang until the alarm. */
static void a_stalled_thread_holds_only_its_task(void **state) {
    (void)state;
    lt_device *device = open_device();
    tally counted = {0}, *job = &counted;
    usleep(10000);
    alarm(60);
    lt_cpu_run(device, MAX_TASKS, hold_threads, &job);
    alarm(0);
    assert_int_equal(counted.finished, MAX_TASKS);
    device->ops->destroy(device);
}

static void thread_counts_are_checked(void **state) {
    (void)state;
    lt_device *device;
    latens_error error;
    assert_int_equal(lt_cpu_device_create(-1, &device, &error), LATENS_INVALID);
    assert_int_equal(lt_cpu_device_create(100000, &device, &error), LATENS_INVALID);
    assert_message_has(&error, "100000");
}

static size_t resident_bytes(void *block, size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), resident = 0;
    unsigned char *flags = malloc(bytes / page);
    assert_int_equal(mincore(block, bytes, flags), 0);
    for (size_t i = 0; i < bytes / page; i++)
        resident += (flags[i] & 1) * page;
    free(flags);
    return resident;
}

static void memory_is_aligned_and_lazy(void **state) {
    (void)state;
    lt_device *device = open_device();
    static const size_t sizes[] = {1, 4097, 2 * LT_MIB - 1, 2 * LT_MIB, 3 * LT_MIB + 1, LT_GIB};
    for (size_t i = 0; i < LT_COUNT(sizes); i++) {
        char *block = device->ops->allocate(device, sizes[i]);
        assert_non_null(block);
        assert_int_equal((uintptr_t)block % LT_DEVICE_ALIGNMENT, 0);
        block[0] = block[sizes[i] - 1] = 1;
        if (sizes[i] == LT_GIB)
            assert_in_range(resident_bytes(block, sizes[i]), 1, 4 * LT_MIB);
        device->ops->release(device, block, sizes[i]);
    }
    assert_null(device->ops->allocate(device, (size_t)1 << 60));
    assert_null(device->ops->allocate(device, SIZE_MAX));
    device->ops->release(device, NULL, LT_GIB);
    device->ops->destroy(device);
}

/* Makes the folders on the way. */
static void put(const char *root, const char *name, const char *text) {
    char *path = lt_path_join(root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')) != NULL; *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    free(path);
    scratch_write_text(root, name, text);
}

static void assert_memory_is(const char *root, uint64_t expected_free, uint64_t expected_total) {
    uint64_t free_bytes, total_bytes;
    lt_host_memory(root, &free_bytes, &total_bytes);
    assert_int_equal(free_bytes, expected_free);
    assert_int_equal(total_bytes, expected_total);
}

static int allowed_processors(void) {
    cpu_set_t allowed;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    return CPU_COUNT(&allowed);
}

static void version_2_limits_bind(void **state) {
    const char *root = *state;
    put(root, "proc/meminfo", "MemTotal:  1000 kB\nMemFree:  1 kB\nMemAvailable:  800 kB\n");
    put(root, "proc/self/cgroup", "0::/pod/job\n");
    put(root, "sys/fs/cgroup/pod/job/memory.max", "max\n");
    put(root, "sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
    assert_memory_is(root, 819200, 1024000);
    assert_int_equal(lt_host_threads(root), allowed_processors());

    put(root, "sys/fs/cgroup/pod/memory.max", "500000\n");
    put(root, "sys/fs/cgroup/pod/memory.current", "300000\n");
    put(root, "sys/fs/cgroup/pod/memory.stat", "anon 5\ninactive_file 70000\nactive_file 30000\n");
    put(root, "sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
    assert_memory_is(root, 300000, 500000);
    assert_int_equal(lt_host_threads(root), LT_MIN(allowed_processors(), 2));
    put(root, "sys/fs/cgroup/pod/cpu.max", "20000 100000\n");
    assert_int_equal(lt_host_threads(root), 1);
}

/* A container sees the host's path for its group, but has that group at the mount point. */
static void version_1_limits_bind(void **state) {
    const char *root = *state;
    put(root, "proc/meminfo", "MemTotal:  1000 kB\nMemAvailable:  800 kB\n");
    put(root, "proc/self/cgroup", "5:cpuset:/\n4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n0::/\n");
    put(root, "sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
    put(root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    put(root, "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    assert_memory_is(root, 819200, 1024000);
    assert_int_equal(lt_host_threads(root), allowed_processors());

    put(root, "sys/fs/cgroup/memory/memory.limit_in_bytes", "400000\n");
    put(root, "sys/fs/cgroup/memory/memory.usage_in_bytes", "450000\n");
    put(root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
    assert_memory_is(root, 0, 400000);
    assert_int_equal(lt_host_threads(root), 1);
}

static void affinity_binds(void **state) {
    cpu_set_t allowed, one;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    int threads = lt_host_threads(*state);
    assert_int_equal(sched_setaffinity(0, sizeof allowed, &allowed), 0);
    assert_int_equal(threads, 1);
}

static void put_node(const char *root, int id, const char *processors) {
    char name[64];
    snprintf(name, sizeof name, "sys/devices/system/node/node%d/cpulist", id);
    put(root, name, processors);
}

/* Sixteen cores, whose second hardware threads are processors 16 to 31. Node 2 has only memory. */
static void describe_four_nodes(const char *root) {
    static const char *const lists[] = {"0-3,16-19\n", "4-7,20-23\n", "\n", "8,10,12,14,24,26,28,30\n",
                                        "9,11,13,15,25,27,29,31\n"};
    for (int id = 0; id < (int)LT_COUNT(lists); id++)
        put_node(root, id, lists[id]);
    for (int processor = 0; processor < 32; processor++) {
        char name[96], siblings[32];
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", processor);
        snprintf(siblings, sizeof siblings, "%d,%d\n", processor % 16, processor % 16 + 16);
        put(root, name, siblings);
    }
}

/* Bit p of `allowed` is processor p. `expected` has each thread's node, and is empty if none is bound. */
static void assert_threads_go_to(const char *root, uint64_t allowed, lt_cpu_options device,
                                 const char *expected) {
    static lt_host_nodes nodes;
    lt_processor_set set = {0};
    for (int processor = 0; processor < 64; processor++)
        if (allowed >> processor & 1)
            CPU_SET(processor, set.bits);
    lt_host_find_nodes(root, &set, &nodes);
    lt_keep_share_of_nodes(&nodes, device.index, device.count);
    char ids[32] = "";
    for (int thread = 0; nodes.count && thread < device.threads; thread++)
        ids[thread] = (char)('0' + lt_node_of_thread(&nodes, thread, device.threads)->id);
    assert_string_equal(ids, expected);
}

static void nodes_are_shared_out(void **state) {
    static const struct {
        uint64_t allowed;
        lt_cpu_options device; /* threads, index, count */
        const char *expected;
    } cases[] = {
        {0xffffffff, {16, 0, 1}, "0000111133334444"},
        {0xffffffff, {4, 0, 1}, "0134"},
        {0xffffffff, {8, 1, 2}, "33334444"},
        {0xffffffff, {4, 1, 4}, "1111"},
        {0xffffffff, {2, 5, 8}, "33"},
        {0xffffffff, {4, 2, 3}, "0134"},  /* three ranks cannot divide four nodes */
        {0x000f001f, {5, 0, 1}, "00001"}, /* cores count, and not their hardware threads */
        {0x000f001f, {5, 1, 2}, "00001"}, /* unequal nodes are not divided */
        {0x00f000f0, {4, 0, 1}, ""},      /* one node */
        {0x1ffffffff, {4, 0, 1}, ""},     /* a processor that no node lists */
    };
    describe_four_nodes(*state);
    for (size_t i = 0; i < LT_COUNT(cases); i++)
        assert_threads_go_to(*state, cases[i].allowed, cases[i].device, cases[i].expected);
}

typedef struct affinities {
    cpu_set_t of_thread[2];
    atomic_int started;
} affinities;

static void note_affinity(const void *job, int task, int thread) {
    (void)task;
    affinities *seen = *(affinities *const *)job;
    sched_getaffinity(0, sizeof(cpu_set_t), &seen->of_thread[thread]);
    for (seen->started++; seen->started < 2;) /* so that each thread takes one task */
        usleep(100);
}

/* What the system reports of a device of two threads: where they may run, and its memory's policy, or -1 if
 * it will not say. */
static int observe_device(lt_cpu_options options, affinities *seen) {
    cpu_set_t allowed;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    lt_device *device;
    assert_int_equal(lt_cpu_device_create_shared(options, &device, NULL), LATENS_OK);
    device->ops->dedicate_thread(device);
    seen->started = 0;
    lt_cpu_run(device, 2, note_affinity, &seen);
    assert_int_equal(sched_setaffinity(0, sizeof allowed, &allowed), 0);

    int policy = -1;
    char *block = device->ops->allocate(device, 4 * LT_MIB);
    syscall(SYS_get_mempolicy, &policy, NULL, 0L, block + 3 * LT_MIB, (long)MPOL_F_ADDR);
    assert_int_equal(device->warning != NULL, policy < 0);
    device->ops->release(device, block, 4 * LT_MIB);
    device->ops->destroy(device);
    return policy;
}

/* Two real processors are described as a node each. Every machine has a node 0 to take the memory. */
static void a_device_binds_threads_and_memory(void **state) {
    cpu_set_t allowed, nodes[2] = {0}, both;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    if (CPU_COUNT(&allowed) < 2)
        skip();
    for (int processor = 0, id = 0; id < 2; processor++)
        if (CPU_ISSET(processor, &allowed)) {
            char list[16];
            snprintf(list, sizeof list, "%d\n", processor);
            put_node(*state, id, list);
            CPU_SET(processor, &nodes[id++]);
        }
    CPU_OR(&both, &nodes[0], &nodes[1]);
    assert_int_equal(sched_setaffinity(0, sizeof both, &both), 0);

    affinities seen;
    lt_cpu_options options = {.threads = 2, .count = 1, .root = *state};
    int alone = observe_device(options, &seen);
    assert_true(CPU_EQUAL(&seen.of_thread[0], &nodes[0]) && CPU_EQUAL(&seen.of_thread[1], &nodes[1]));
    options.count = 2;
    int first_of_two = observe_device(options, &seen);
    assert_true(CPU_EQUAL(&seen.of_thread[0], &nodes[0]) && CPU_EQUAL(&seen.of_thread[1], &nodes[0]));
    if (alone >= 0) { /* a container may refuse, and then the device has warned */
        assert_int_equal(alone, MPOL_INTERLEAVE);
        assert_int_equal(first_of_two, MPOL_PREFERRED);
        assert_int_equal(syscall(SYS_set_mempolicy, (long)MPOL_LOCAL, NULL, 0L), 0);
        assert_int_equal(observe_device(options, &seen), MPOL_DEFAULT); /* the process's own decides */
        assert_int_equal(syscall(SYS_set_mempolicy, (long)MPOL_DEFAULT, NULL, 0L), 0);
    }
    assert_int_equal(sched_setaffinity(0, sizeof allowed, &allowed), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),
        cmocka_unit_test(a_stalled_thread_holds_only_its_task),
        cmocka_unit_test(thread_counts_are_checked),
        cmocka_unit_test(memory_is_aligned_and_lazy),
        SCRATCH_FOLDER_TEST(version_2_limits_bind),
        SCRATCH_FOLDER_TEST(version_1_limits_bind),
        SCRATCH_FOLDER_TEST(affinity_binds),
        SCRATCH_FOLDER_TEST(nodes_are_shared_out),
        SCRATCH_FOLDER_TEST(a_device_binds_threads_and_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
