/* Files for tests of readers. */
#ifndef LT_TESTS_SCRATCH_FOLDER_H
#define LT_TESTS_SCRATCH_FOLDER_H

#include "base/containers.h"

/* cmocka fixtures. The state is the path of an empty folder, which has a space and an accent in it. */
int scratch_folder_create(void **state);
int scratch_folder_remove(void **state);
#define SCRATCH_FOLDER_TEST(test) \
    cmocka_unit_test_setup_teardown(test, scratch_folder_create, scratch_folder_remove)

void scratch_write(const char *folder, const char *name, const void *bytes, size_t length);
void scratch_write_text(const char *folder, const char *name, const char *text);

/* Overwrites `copy` with the bytes, a few of which are changed, dropped or repeated as the seed decides. */
void scratch_damage(const char *bytes, size_t length, uint64_t seed, lt_buffer *copy);

/* Fails the test unless the message has `part` in it. */
void assert_message_has(const latens_error *error, const char *part);

#endif
