#include "device/cpu/host.h"

#include "base/util.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

enum { LINE_BYTES = 1024 };

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path ? fopen(path, "re") : NULL;
}

/* What follows `key` on the first line that starts with it, without the newline. NULL if there is none. */
static const char *read_field(const char *folder, const char *name, const char *key, char line[LINE_BYTES]) {
    FILE *file = open_in(folder, name);
    if (!file)
        return NULL;
    bool found = false;
    while (!found && fgets(line, LINE_BYTES, file))
        found = strncmp(line, key, strlen(key)) == 0;
    fclose(file);
    if (!found)
        return NULL;
    line[strcspn(line, "\n")] = '\0';
    return line + strlen(key);
}

/* Negative when the field is absent or no number, as the limit "max" is. */
static int64_t read_number(const char *folder, const char *name, const char *key) {
    char line[LINE_BYTES], *end;
    const char *text = read_field(folder, name, key, line);
    if (!text)
        return -1;
    int64_t number = strtoll(text, &end, 10);
    return end == text ? -1 : number;
}

/* A control group's folder. Its ancestors' limits bind too, up to the mount point. */
typedef struct control_group {
    char folder[PATH_MAX];
    size_t mount_length;
    bool unified; /* version 2 */
} control_group;

static bool lists_controller(char *names, const char *controller) {
    for (const char *name; (name = strsep(&names, ",")) != NULL;)
        if (strcmp(name, controller) == 0)
            return true;
    return false;
}

static void set_group(control_group *group, const char *root, const char *mount, const char *path) {
    snprintf(group->folder, sizeof group->folder, "%s/sys/fs/cgroup/%s", root, mount);
    group->mount_length = strlen(group->folder);
    snprintf(group->folder + group->mount_length, sizeof group->folder - group->mount_length, "%s", path);
    group->unified = !*mount;
}

/* Lines are "ID:CONTROLLERS:PATH". A controller that no line names belongs to version 2. */
static void find_group(const char *root, const char *controller, control_group *group) {
    set_group(group, root, "", "");
    FILE *file = open_in(root, "proc/self/cgroup");
    if (!file)
        return;
    for (char line[LINE_BYTES]; group->unified && fgets(line, sizeof line, file);) {
        line[strcspn(line, "\n")] = '\0';
        char *path = line;
        strsep(&path, ":");
        char *controllers = strsep(&path, ":");
        if (path && !*controllers)
            set_group(group, root, "", path);
        else if (path && lists_controller(controllers, controller))
            set_group(group, root, controller, path);
    }
    fclose(file);
}

static bool move_to_parent(control_group *group) {
    char *slash = strrchr(group->folder + group->mount_length, '/');
    if (slash)
        *slash = '\0';
    return slash != NULL;
}

/* The group's CPU quota in processors, rounded up. INT_MAX for none. */
static int64_t group_quota(const control_group *group) {
    int64_t quota = read_number(group->folder, group->unified ? "cpu.max" : "cpu.cfs_quota_us", ""), period;
    if (group->unified) {
        char line[LINE_BYTES];
        const char *second = read_field(group->folder, "cpu.max", "", line) ? strchr(line, ' ') : NULL;
        period = second ? strtoll(second, NULL, 10) : 0;
    } else {
        period = read_number(group->folder, "cpu.cfs_period_us", "");
    }
    return quota > 0 && period > 0 ? lt_ceil_div(quota, period) : INT_MAX;
}

static bool has_processor(const lt_processor_set *set, int64_t processor) {
    return CPU_ISSET_S(processor, sizeof *set, set->bits);
}

static void add_processor(lt_processor_set *set, int64_t processor) {
    CPU_SET_S(processor, sizeof *set, set->bits);
}

static int count_processors(const lt_processor_set *set) {
    return CPU_COUNT_S(sizeof *set, set->bits);
}

void lt_host_allowed(lt_processor_set *allowed) {
    if (sched_getaffinity(0, sizeof *allowed, allowed->bits) == 0)
        return;
    *allowed = (lt_processor_set){0};
    for (int64_t processor = sysconf(_SC_NPROCESSORS_ONLN) - 1; processor >= 0; processor--)
        add_processor(allowed, processor);
}

/* The hardware threads of a core share its vector units and caches, so a second one would only compete. */
static int count_cores(const char *root, const lt_processor_set *processors) {
    lt_processor_set cores = {0};
    for (int processor = 0; processor < LT_MAX_PROCESSORS; processor++) {
        if (!has_processor(processors, processor))
            continue;
        char name[96];
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", processor);
        int64_t first_sibling = read_number(root, name, "");
        add_processor(&cores, first_sibling < 0 ? processor : first_sibling);
    }
    return count_processors(&cores);
}

/* Those of a node's processors that are allowed. Its list is like "0-15,32-47", and may be of any length. */
static lt_processor_set processors_of_node(const char *root, int id, const lt_processor_set *allowed) {
    lt_processor_set found = {0};
    char name[64], *range = NULL, *end;
    snprintf(name, sizeof name, "sys/devices/system/node/node%d/cpulist", id);
    FILE *file = open_in(root, name);
    if (!file)
        return found;
    for (size_t capacity = 0; getdelim(&range, &capacity, ',', file) > 0;) {
        int64_t first = strtoll(range, &end, 10), last = *end == '-' ? strtoll(end + 1, NULL, 10) : first;
        for (int64_t processor = first; end != range && processor <= last; processor++)
            if (has_processor(allowed, processor))
                add_processor(&found, processor);
    }
    free(range);
    fclose(file);
    return found;
}

void lt_host_find_nodes(const char *root, const lt_processor_set *allowed, lt_host_nodes *nodes) {
    int missing = count_processors(allowed);
    nodes->count = 0;
    for (int id = 0; id < LT_MAX_NODES && missing > 0; id++) {
        lt_host_node *node = &nodes->list[nodes->count];
        *node = (lt_host_node){.id = id, .processors = processors_of_node(root, id, allowed)};
        node->cores = count_cores(root, &node->processors);
        nodes->count += node->cores > 0;
        missing -= count_processors(&node->processors);
    }
    if (missing)
        nodes->count = 0;
}

int lt_host_threads(const char *root) {
    lt_processor_set allowed;
    lt_host_allowed(&allowed);
    int64_t threads = count_cores(root, &allowed);
    control_group group;
    find_group(root, "cpu", &group);
    do {
        int64_t quota = group_quota(&group);
        threads = LT_MIN(threads, quota);
    } while (move_to_parent(&group));
    return (int)LT_MAX(threads, 1);
}

/* What the group holds and could not give up: all but its file cache. */
static int64_t group_memory_held(const control_group *group) {
    const char *folder = group->folder;
    bool unified = group->unified;
    int64_t used = read_number(folder, unified ? "memory.current" : "memory.usage_in_bytes", "");
    int64_t active = read_number(folder, "memory.stat", unified ? "active_file " : "total_active_file ");
    int64_t idle = read_number(folder, "memory.stat", unified ? "inactive_file " : "total_inactive_file ");
    int64_t held = used - LT_MAX(active, 0) - LT_MAX(idle, 0);
    return LT_MAX(held, 0);
}

static int64_t system_memory(const char *root, const char *key, int sysconf_name) {
    int64_t kib = read_number(root, "proc/meminfo", key);
    return kib >= 0 ? kib * 1024 : sysconf(sysconf_name) * sysconf(_SC_PAGESIZE);
}

void lt_host_memory(const char *root, uint64_t *free_bytes, uint64_t *total_bytes) {
    int64_t total = system_memory(root, "MemTotal:", _SC_PHYS_PAGES);
    int64_t available = system_memory(root, "MemAvailable:", _SC_AVPHYS_PAGES);
    control_group group;
    find_group(root, "memory", &group);
    do {
        int64_t limit = read_number(group.folder, group.unified ? "memory.max" : "memory.limit_in_bytes", "");
        if (limit < 0)
            continue;
        int64_t left = limit - group_memory_held(&group);
        total = LT_MIN(total, limit);
        available = LT_MIN(available, left);
    } while (move_to_parent(&group));
    *free_bytes = (uint64_t)LT_MAX(available, 0);
    *total_bytes = (uint64_t)total;
}

void lt_host_processor_name(const char *root, char *name, size_t capacity) {
    char line[LINE_BYTES];
    const char *model = read_field(root, "proc/cpuinfo", "model name", line);
    snprintf(name, capacity, "%s", model ? model + strspn(model, " \t:") : "CPU");
}

lt_bf16_unit lt_host_bf16_unit(void) {
#ifdef __x86_64__
    enum { AMX_BF16_AND_TILE = 1 << 22 | 1 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned eax, ebx, ecx, edx;
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx512bf16") || !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx))
        return LT_NO_BF16_UNIT;
    if ((edx & AMX_BF16_AND_TILE) == AMX_BF16_AND_TILE &&
        syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0)
        return LT_BF16_TILES;
    if (__builtin_cpu_is("amd")) /* Intel's vdpbf16ps is no faster than its fp32 multiply-adds */
        return LT_BF16_VECTORS;
#endif
    return LT_NO_BF16_UNIT;
}
