/* A short pass over every fuzz target: each seed as it is, and then with seeded damage. */
#include "fuzz.h"

#include "../unit/scratch_folder.h"
#include "base/file.h"

#include <glob.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include <cmocka.h>

enum { INPUTS_PER_TARGET = 1500 };

static void damage_seed(const fuzz_world *world, const fuzz_target *target, const char *path, size_t rounds) {
    lt_buffer seed = {0}, damaged = {0};
    assert_int_equal(lt_file_read(path, &seed, NULL), LATENS_OK);
    target->run(world, seed.data, seed.length);
    for (uint64_t round = 0; round < rounds; round++) {
        scratch_damage(seed.data, seed.length, round, &damaged);
        target->run(world, damaged.data, damaged.length);
    }
    lt_buffer_free(&seed);
    lt_buffer_free(&damaged);
}

static void damaged_seeds_break_nothing(void **state) {
    (void)state;
    fuzz_world world;
    fuzz_world_create(&world);
    assert_int_equal(chdir(FUZZ_FOLDER "/seeds"), 0);
    for (const fuzz_target *target = fuzz_targets; target->name; target++) {
        char pattern[64];
        glob_t seeds;
        snprintf(pattern, sizeof pattern, "%s/*", target->name);
        assert_int_equal(glob(pattern, 0, NULL, &seeds), 0);
        for (size_t i = 0; i < seeds.gl_pathc; i++)
            damage_seed(&world, target, seeds.gl_pathv[i], INPUTS_PER_TARGET / seeds.gl_pathc);
        globfree(&seeds);
    }
    fuzz_world_destroy(&world);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(damaged_seeds_break_nothing)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
