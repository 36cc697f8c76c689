/* Checking and timing a group's collectives on made-up rows, by whichever way its peers' limits now send
 * them. All ranks of the group make the same calls. */
#ifndef LT_COMM_LINK_TEST_H
#define LT_COMM_LINK_TEST_H

#include "comm/collectives.h"

enum { LT_LINK_TEST_WIDTH = 7168 }; /* the flagships' hidden size */
enum { LT_MOST_EXCHANGED_TOKENS = LT_ONE_SHOT_TOKENS };

/* Limits that send all that the kernels can take through peer memory. */
#define LT_ONE_SHOT_ALWAYS \
    ((lt_peer_limits){.one_shot_bytes = SIZE_MAX, .exchange_bytes = LT_PEER_EXCHANGE_BYTES})
#define LT_TWO_SHOTS_ALWAYS \
    ((lt_peer_limits){.two_shot_bytes = SIZE_MAX, .exchange_bytes = LT_PEER_EXCHANGE_BYTES})

typedef enum lt_collective { LT_SUM_AND_NORM, LT_ALL_GATHER, LT_ALL_TO_ALL, LT_COLLECTIVES } lt_collective;

typedef struct lt_link_test {
    lt_group *group;
    int most_tokens;
    lt_dtype dtype;
    char *memory;
    size_t bytes;
    void *parts, *received, *residual, *normed;
    float *gains;
} lt_link_test;

/* It fails on all ranks or on none. Close the test whether or not it succeeds. */
latens_status lt_link_test_open(lt_link_test *test, lt_group *group, int most_tokens, latens_error *error);
void lt_link_test_close(lt_link_test *test);

/* Runs `rounds` of every collective back to back, in varying sizes and types, and gives a hash that every
 * result has gone into. `alone` makes up what the other ranks would send, in place of communicating. */
latens_status lt_link_test_run(lt_link_test *test, int rounds, bool alone, uint64_t *hash,
                               latens_error *error);

/* One call on the slowest rank, in a graph where the device has them. An exchange sends each rank as many
 * bytes as a sum's part has. */
latens_status lt_link_test_time(lt_link_test *test, lt_collective collective, int tokens, double *seconds,
                                latens_error *error);

static inline size_t lt_link_test_bytes(const lt_link_test *test, int tokens) {
    return (size_t)tokens * LT_LINK_TEST_WIDTH * lt_dtype_bytes(test->dtype);
}

#endif
