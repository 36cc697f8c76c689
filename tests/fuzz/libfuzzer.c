/* libFuzzer's way in to the target that FUZZ_TARGET names. scripts/fuzz builds and runs it. */
#include "fuzz.h"

#include <stdio.h>
#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static fuzz_world world;

static void destroy_world(void) {
    fuzz_world_destroy(&world);
}

static const fuzz_target *start(void) {
    const char *name = getenv("FUZZ_TARGET");
    const fuzz_target *target = fuzz_targets;
    while (target->name && (!name || strcmp(name, target->name) != 0))
        target++;
    if (!target->name) {
        fprintf(stderr, "set FUZZ_TARGET to the name of a folder in tests/fuzz/seeds\n");
        abort();
    }
    fuzz_world_create(&world);
    atexit(destroy_world);
    return target;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const fuzz_target *target;
    target = target ? target : start();
    target->run(&world, (const char *)data, size);
    return 0;
}
