#include "comm/peers.h"

#include "comm/link_test.h"

#include <limits.h>
#include <stdio.h>
#include <unistd.h>

enum { ROUNDS = 512, ROUNDS_ON_SHARED_GPUS = 4 };

static const double TEST_TIMEOUT = 10;

/* What a rank tells the others after a phase. */
typedef struct note {
    char host[HOST_NAME_MAX + 1];
    lt_memory_handle handle;
    latens_error problem;
} note;

/* Afterwards every rank has the first one's problem, if any has one. */
static latens_status share_notes(lt_group *group, note *own, note *all, latens_error *error) {
    lt_group *hosts = lt_hosts_of(group);
    hosts->ops->all_gather(hosts, own, all, sizeof *own);
    LT_TRY(lt_group_check(hosts, error));
    for (int r = group->size - 1; r >= 0; r--)
        if (all[r].problem.status) {
            own->problem = all[r].problem;
            lt_error_prefix(&own->problem, "rank %d of the group", r);
        }
    return LATENS_OK;
}

static latens_status offer_memory(lt_group *group, lt_memory_handle *handle, latens_error *problem) {
    lt_device *device = group->device;
    lt_peer_links *links = &group->peers.links;
    size_t bytes = group->peers.kernels->memory_bytes;
    void *own = links->memory[links->rank] = device->ops->allocate(device, bytes);
    links->timed_out = device->ops->allocate_staging(device, sizeof *links->timed_out);
    if (links->timed_out)
        *links->timed_out = 0;
    if (!own || !links->timed_out)
        return LT_FAIL_MEMORY(problem);
    device->ops->fill(device, own, 0, bytes);
    group->peers.kernels->load(device);
    LT_TRY(device->ops->synchronize(device, problem));
    return device->ops->share(device, own, handle, problem);
}

static latens_status map_memory(lt_group *group, const note *all, latens_error *problem) {
    for (int r = 0; r < group->size; r++)
        if (r != group->rank &&
            group->device->ops->map(group->device, &all[r].handle, &group->peers.links.memory[r], problem)) {
            group->peers.links.memory[r] = NULL;
            lt_error_prefix(problem, "mapping rank %d's memory", r);
            return problem->status;
        }
    return LATENS_OK;
}

/* A rank that has timed out goes on, so that all ranks make the same calls. */
static latens_status compare_with_library(lt_link_test *test, int rounds, latens_error *problem,
                                          latens_error *error) {
    const lt_peer_limits ways[] = {{0}, LT_ONE_SHOT_ALWAYS, LT_TWO_SHOTS_ALWAYS};
    uint64_t hashes[LT_COUNT(ways)];
    for (size_t i = 0; i < LT_COUNT(ways); i++) {
        test->group->peers.limits = ways[i];
        LT_TRY(lt_link_test_run(test, rounds, false, &hashes[i], error));
    }
    if (lt_peers_check(&test->group->peers, problem) == LATENS_OK &&
        (hashes[1] != hashes[0] || hashes[2] != hashes[0]))
        lt_error_set(problem, LATENS_DEVICE, "", "its results differ from NCCL's");
    return LATENS_OK;
}

/* Raises one of the limits, from where it stands, for as long as that makes the collective quicker. */
static latens_status raise_limit(lt_link_test *test, lt_collective collective, size_t *limit, int most_tokens,
                                 latens_error *error) {
    for (int tokens = 1; tokens <= most_tokens; tokens *= 2) {
        size_t before = *limit, bytes = lt_link_test_bytes(test, tokens);
        double without, with;
        if (bytes <= before)
            continue;
        LT_TRY(lt_link_test_time(test, collective, tokens, &without, error));
        *limit = bytes;
        LT_TRY(lt_link_test_time(test, collective, tokens, &with, error));
        if (with > without &&
            tokens >= 4) { /* the smallest are too quick for one timing to count against them */
            *limit = before;
            break;
        }
    }
    return LATENS_OK;
}

/* One shot takes over from two wherever both apply, and the library's sums use the exchanges. */
static latens_status find_limits(lt_link_test *test, latens_error *error) {
    lt_peer_limits *limits = &test->group->peers.limits;
    *limits = (lt_peer_limits){0};
    LT_TRY(raise_limit(test, LT_ALL_TO_ALL, &limits->exchange_bytes,
                       (int)(LT_PEER_EXCHANGE_BYTES / lt_link_test_bytes(test, 1)), error));
    limits->two_shot_bytes = lt_link_test_bytes(test, 16); /* below this, the contest is with one shot */
    LT_TRY(raise_limit(test, LT_SUM_AND_NORM, &limits->two_shot_bytes, LT_TWO_SHOT_TOKENS, error));
    return raise_limit(test, LT_SUM_AND_NORM, &limits->one_shot_bytes, LT_ONE_SHOT_TOKENS, error);
}

static latens_status test_links(lt_link_test *test, const lt_peer_settings *settings, note *own, note *all,
                                latens_error *error) {
    lt_group *group = test->group;
    LT_TRY(compare_with_library(test, settings->shares_gpus ? ROUNDS_ON_SHARED_GPUS : ROUNDS, &own->problem,
                                error));
    LT_TRY(share_notes(group, own, all, error));
    if (own->problem.status || settings->shares_gpus) {
        group->peers.limits.one_shot_bytes = lt_link_test_bytes(test, 1);
        return LATENS_OK;
    }
    LT_TRY(find_limits(test, error));
    lt_peers_check(&group->peers, &own->problem);
    return share_notes(group, own, all, error);
}

static latens_status link_ranks(lt_group *group, const lt_peer_settings *settings, note *own, note *all,
                                latens_error *error) {
    group->peers = (lt_peers){.kernels = settings->kernels,
                              .links = {.rank = group->rank,
                                        .ranks = group->size,
                                        .processors = group->device->processors,
                                        .patience_nanoseconds = (uint64_t)(1e9 * TEST_TIMEOUT)}};
    offer_memory(group, &own->handle, &own->problem);
    LT_TRY(share_notes(group, own, all, error));
    if (own->problem.status)
        return LATENS_OK;
    map_memory(group, all, &own->problem);
    LT_TRY(share_notes(group, own, all, error));
    if (own->problem.status)
        return LATENS_OK;
    lt_link_test test;
    latens_status status = lt_link_test_open(&test, group, LT_TWO_SHOT_TOKENS, error);
    if (status == LATENS_OK)
        status = test_links(&test, settings, own, all, error);
    lt_link_test_close(&test);
    group->peers.links.patience_nanoseconds = (uint64_t)(1e9 * settings->timeout);
    return status;
}

latens_status lt_peers_open(lt_group *group, const lt_peer_settings *settings, latens_error *error) {
    const latens_observer *observer = group->rank == 0 ? settings->observer : NULL;
    note own = {0}, all[LT_MAX_PEERS];
    bool are_near = group->size <= LT_MAX_PEERS;
    gethostname(own.host, sizeof own.host - 1);
    if (are_near)
        LT_TRY(share_notes(group, &own, all, error));
    for (int r = 0; are_near && r < group->size; r++)
        are_near = strcmp(all[r].host, own.host) == 0;
    if (!are_near) {
        lt_log(observer, LATENS_LOG_INFO,
               "a group of %d ranks uses NCCL alone: peer memory is for up to %d on one machine", group->size,
               LT_MAX_PEERS);
        return LATENS_OK;
    }
    LT_TRY(link_ranks(group, settings, &own, all, error));
    const lt_peer_limits *limits = &group->peers.limits;
    if (own.problem.status) {
        lt_log(observer, LATENS_LOG_WARNING,
               "a group of %d ranks uses NCCL alone, since peer memory failed its test: %s", group->size,
               own.problem.message);
        lt_peers_close(group);
    } else {
        size_t sums = LT_MIN(LT_MAX(limits->one_shot_bytes, limits->two_shot_bytes),
                             (size_t)LT_TWO_SHOT_TOKENS * LT_PEER_ROW_BYTES);
        lt_log(
            observer, LATENS_LOG_INFO,
            "a group of %d ranks uses peer memory for sums of up to %zu KiB and exchanges of up to %zu KiB",
            group->size, sums >> 10, limits->exchange_bytes >> 10);
    }
    return LATENS_OK;
}

void lt_peers_close(lt_group *group) {
    lt_device *device = group->device;
    lt_peer_links *links = &group->peers.links;
    if (!group->peers.kernels)
        return;
    device->ops->synchronize(device, NULL);
    for (int r = 0; r < links->ranks; r++)
        if (r != links->rank && links->memory[r])
            device->ops->unmap(device, links->memory[r]);
    lt_largest_of_ranks(group, &(double){0}, NULL); /* no memory is released before all have unmapped it */
    device->ops->release(device, links->memory[links->rank], group->peers.kernels->memory_bytes);
    if (links->timed_out)
        device->ops->release_staging(device, links->timed_out, sizeof *links->timed_out);
    group->peers = (lt_peers){0};
}
