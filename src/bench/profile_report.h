/* What `bench latency --profile` prints. */
#ifndef LT_BENCH_PROFILE_REPORT_H
#define LT_BENCH_PROFILE_REPORT_H

#include "kernels/profile.h"

typedef struct profile_limits {
    double bandwidth, gemm_rate; /* bytes and operations a second */
} profile_limits;

/* Prints the operations of the mean prefill or decode step, whose queries see `context` rows on average.
 * Prints nothing if there was no such step. */
void print_profile(const lt_profile *profile, bool decode, double context, profile_limits limits);

#endif
