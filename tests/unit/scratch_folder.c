#include "scratch_folder.h"

#include "base/file.h"
#include "base/util.h"

#include <ftw.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

int scratch_folder_create(void **state) {
    const char *parent = getenv("TMPDIR");
    char *path = lt_path_join(parent ? parent : "/tmp", "latens é XXXXXX");
    *state = path;
    return path && mkdtemp(path) ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *place) {
    (void)info, (void)type, (void)place;
    return remove(path);
}

int scratch_folder_remove(void **state) {
    int result = nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}

void scratch_write(const char *folder, const char *name, const void *bytes, size_t length) {
    char *path = lt_path_join(folder, name);
    remove(path); /* truncating a file makes some file systems flush it */
    FILE *file = fopen(path, "wb");
    free(path);
    assert_non_null(file);
    assert_int_equal(fwrite(bytes, 1, length, file), length);
    assert_int_equal(fclose(file), 0);
}

void scratch_write_text(const char *folder, const char *name, const char *text) {
    scratch_write(folder, name, text, strlen(text));
}

void scratch_damage(const char *bytes, size_t length, uint64_t seed, lt_buffer *copy) {
    static const char replacements[] = "\"\\{}[],:-09ue \n\xc4\xff";
    lt_buffer_truncate(copy, 0);
    for (size_t at = 0; at < length; at++) {
        uint64_t random = lt_mix64(lt_mix64(seed) + at), choice = (random >> 32) % (2 * length);
        size_t span = LT_MIN(random % 24, length - at);
        if (choice == 0)
            lt_buffer_append(copy, &replacements[random % sizeof replacements], 1);
        else if (choice == 1)
            at += span;
        else
            lt_buffer_append(copy, bytes + at, choice == 2 ? span : 1);
    }
    lt_buffer_append(copy, "", 0);
    assert_false(copy->failed);
}

void assert_message_has(const latens_error *error, const char *part) {
    if (!strstr(error->message, part))
        fail_msg("\"%s\" lacks \"%s\"", error->message, part);
}
