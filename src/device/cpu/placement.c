#include "device/cpu/placement.h"

#include "base/util.h"

#include <limits.h>
#include <linux/mempolicy.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool divides_equally(const lt_host_nodes *all, int devices) {
    for (int i = 1; i < all->count; i++)
        if (all->list[i].cores != all->list[0].cores)
            return false;
    return all->count % devices == 0 || devices % all->count == 0;
}

void lt_keep_share_of_nodes(lt_host_nodes *nodes, int index, int count) {
    if (nodes->count < 2) {
        nodes->count = 0;
    } else if (divides_equally(nodes, count)) {
        int first = index * nodes->count / count;
        nodes->count = LT_MAX(nodes->count / count, 1);
        memmove(nodes->list, nodes->list + first, (size_t)nodes->count * sizeof *nodes->list);
    }
}

/* The threads stand at even distances along the cores. */
const lt_host_node *lt_node_of_thread(const lt_host_nodes *nodes, int thread, int threads) {
    int cores = 0;
    for (int i = 0; i < nodes->count; i++)
        cores += nodes->list[i].cores;
    const lt_host_node *node = nodes->list;
    for (int core = (2 * thread + 1) * cores / (2 * threads); core >= node->cores; node++)
        core -= node->cores;
    return node;
}

bool lt_bind_thread(pthread_t thread, const lt_host_node *node) {
    return pthread_setaffinity_np(thread, sizeof node->processors, node->processors.bits) == 0;
}

bool lt_place_memory(const lt_host_nodes *nodes, void *pages, size_t bytes) {
    enum { WORD_BITS = CHAR_BIT * sizeof(long) };
    int policy;
    if (syscall(SYS_get_mempolicy, &policy, NULL, 0L, NULL, 0L) != 0)
        return false;
    if (policy != MPOL_DEFAULT)
        return true;
    unsigned long mask[LT_MAX_NODES / WORD_BITS] = {0};
    for (int i = 0; i < nodes->count; i++)
        mask[nodes->list[i].id / WORD_BITS] |= 1UL << nodes->list[i].id % WORD_BITS;
    long mode = nodes->count > 1 ? MPOL_INTERLEAVE : MPOL_PREFERRED;
    /* Linux reads one bit fewer than it is told. */
    return syscall(SYS_mbind, pages, bytes, mode, mask, LT_MAX_NODES + 1L, 0L) == 0;
}
