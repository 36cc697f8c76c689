#include "bench/profile_report.h"

#include <stdio.h>

static void print_line(const char *name, double calls, double seconds, double limit, const char *bound) {
    printf("%-40s %7.1f %10.1f %10.1f %10.1f %5.0f%%  %s\n", name, calls, 1e6 * seconds / calls,
           1e6 * seconds, 1e6 * limit, 100 * limit / LT_MAX(seconds, 1e-9), bound);
}

void print_profile(const lt_profile *profile, bool decode, double context, profile_limits limits) {
    double steps = (double)profile->rows[decode].tally.calls, all_calls = 0, all_seconds = 0, all_limits = 0;
    if (steps == 0)
        return;
    printf("\nA %s step, the mean of %.0f. Each call is counted without the %.1f us of its stamp.\n",
           decode ? "decode" : "prefill", steps, 1e6 * profile->stamp_seconds);
    printf("%-40s %7s %10s %10s %10s %6s  %s\n", "Operation", "Calls", "us a call", "us a step", "Limit",
           "Share", "Bound by");
    /* Row 0, the time before a prefill step, is mostly spent outside the engine. */
    for (const lt_profile_row *row = profile->rows + 1; row < profile->rows + profile->count; row++) {
        if (row->decode != decode || !row->tally.calls)
            continue;
        lt_cost cost = lt_profile_cost(row, context);
        double calls = (double)row->tally.calls / steps;
        double seconds =
            LT_MAX(1e-9 * (double)row->tally.nanoseconds / steps - calls * profile->stamp_seconds, 0);
        double reading = cost.bytes / limits.bandwidth / steps;
        double computing = cost.operations / limits.gemm_rate / steps;
        print_line(row->name, calls, seconds, LT_MAX(reading, computing),
                   computing > reading ? "arithmetic"
                   : reading > 0       ? "memory"
                                       : "");
        all_calls += calls;
        all_seconds += seconds;
        all_limits += LT_MAX(reading, computing);
    }
    print_line("All", all_calls, all_seconds, all_limits, "");
}
