/* Splitting steps by operation. A profile's tables call the real ones, and queue a stamp after each call, so
 * they work inside graphs too. Calls of one operation and shape share a row. Work that no table call queues,
 * such as a collective, counts toward the call after it. */
#ifndef LT_KERNELS_PROFILE_H
#define LT_KERNELS_PROFILE_H

#include "kernels/backend.h"

enum { LT_MAX_PROFILE_ROWS = 256 };

/* What a call must move and compute. Operations are weighted so that the bf16 rate bounds them. */
typedef struct lt_cost {
    double bytes, operations;
} lt_cost;

typedef struct lt_profile_row {
    char name[48];
    bool decode;
    /* Sums over the calls that were queued or captured. Lengths and routing are known on the device only, so
     * a call costs fixed + per_row * the context's rows, at most `most_rows`, + expert_bytes * experts read.
     */
    double queued;
    lt_cost fixed, per_row;
    double expert_bytes;
    int most_rows;
    bool outdated; /* the next call starts those sums again; never so for a decode, which may be replayed */
    lt_call_sums tally; /* from lt_profile_read */
} lt_profile_row;

typedef struct lt_profile {
    lt_device *device;
    const lt_kernels *real_kernels;
    const lt_attention_backend *real_attention;
    lt_kernels kernels;
    lt_attention_backend attention;
    lt_call_sums *tallies; /* on the device: one for each row, and then lt_stamp_args.last */
    double stamp_seconds;  /* what a stamp adds to each call */
    bool decode;
    int count;
    lt_profile_row rows[LT_MAX_PROFILE_ROWS]; /* 0 and 1 are the time before a prefill and a decode step */
} lt_profile;

/* `profile` starts zeroed. Replaces both tables by the profile's, whose calls need lt_exec.profile. */
latens_status lt_profile_open(lt_profile *profile, lt_device *device, const lt_kernels **kernels,
                              const lt_attention_backend **attention, latens_error *error);

/* Frees the device's part. Accepts NULL. */
void lt_profile_close(lt_profile *profile);

/* Queues the first stamp of a step. Accepts NULL. */
void lt_profile_begin_step(lt_profile *profile, bool decode);

/* Counts a call that is in neither table, if `exec` has a profile. */
void lt_profile_count(lt_exec exec, const char *name, lt_cost cost);

/* While no step is being queued: fetches the rows' tallies, and starts them again from zero. */
latens_status lt_profile_read(lt_profile *profile, latens_error *error);

/* The cost of all the calls in a row's tally, at this mean length of context. */
lt_cost lt_profile_cost(const lt_profile_row *row, double context);

#endif
