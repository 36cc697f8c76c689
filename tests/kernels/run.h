/* One run of a case on one table: its buffers, and how two runs are compared. Internal to the harness. */
#ifndef LT_TESTS_KERNELS_RUN_H
#define LT_TESTS_KERNELS_RUN_H

#include "base/containers.h"
#include "rig.h"

enum { RIG_GUARD_BYTES = 512 };

typedef struct rig_buffer {
    char *allocation, *device; /* `device` is one guard band into the allocation */
    char *host;                /* the rows back to back; a guard band lies before and after */
    char *saved;               /* the inputs during the calls, guard bands included */
    int rows;
    size_t row_bytes, pitch;
    bool periodic;
    lt_dtype dtype;
    float tolerance; /* 0 for bit equality */
} rig_buffer;

typedef struct rig_run {
    lt_device *device, *host; /* `host` makes the random inputs */
    bool is_definition, periodic, refused;
    uint64_t seed;
    LT_VEC(rig_buffer) buffers;
    int calls;
    uint64_t first_hash;
    latens_error failure;

    void *flush; /* read before each timed call; NULL when not timing */
    size_t flush_bytes;
    lt_event *start, *end;
    double bytes, operations, seconds;
} rig_run;

/* Prints the first differences. */
bool rig_run_matches(const rig_run *run, const rig_run *definition);
void rig_run_free(rig_run *run);

/* Ends the test program when its own memory runs out. */
void *rig_need(void *memory);

#endif
