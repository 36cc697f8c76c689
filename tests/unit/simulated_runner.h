/* The simulator's stand-in for a rank: it runs a step on symbols, and checks every read. */
#ifndef LT_TESTS_SIMULATED_RUNNER_H
#define LT_TESTS_SIMULATED_RUNNER_H

#include "simulator.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

/* Unlike cmocka's own assertions, this costs no call when it holds. */
#define EXPECT(condition)                   \
    do {                                    \
        if (!(condition)) {                 \
            fail_msg("not %s", #condition); \
            abort();                        \
        }                                   \
    } while (0)

void sim_run_step(simulator *sim, sim_step *pending_step);

#endif
