/* The folder store's cap, its sharing between processes, and its failures. */
#include "base/file.h"
#include "scratch_folder.h"
#include "store_rig.h"

#include <fcntl.h>
#include <glob.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

/* The bytes of the files that match, within the store's folder. */
static size_t bytes_in(const store_rig *rig, const char *pattern) {
    char *path = lt_path_join(rig->folder, pattern);
    glob_t found;
    glob(path, 0, NULL, &found);
    size_t bytes = 0;
    struct stat info;
    for (size_t i = 0; i < found.gl_pathc; i++)
        bytes += stat(found.gl_pathv[i], &info) == 0 ? (size_t)LT_MAX(info.st_size, 1) : 0;
    globfree(&found);
    free(path);
    return bytes;
}

static size_t put_blocks(store_rig *rig, uint64_t first, size_t count) {
    rig_choose(rig, first, count, ONE_BLOCK);
    return rig_put(rig);
}

static void let_file_times_move_on(void) {
    usleep(25000);
}

static void the_least_recently_used_go_first(void **state) {
    store_rig *rig = *state;
    rig_open_folder(rig, "?size=160k");
    put_blocks(rig, 0, 40);
    for (int i = 0; i < 40; i++) {
        const struct timespec used = {.tv_sec = 1000000 + i};
        assert_int_equal(
            utimensat(AT_FDCWD, rig_name(rig, &rig->items[i]), (struct timespec[]){used, used}, 0), 0);
    }
    put_blocks(rig, 39, 1); /* replacing takes no room */
    assert_int_equal(rig_count_present(rig, 0, 40), 40);
    put_blocks(rig, 100, 2);
    rig_choose(rig, 2, 3, ONE_BLOCK); /* these are read while they are next in line */
    assert_int_equal(rig_get(rig), 3);
    put_blocks(rig, 102, 18);
    assert_int_equal(rig_count_present(rig, 0, 40), 20);
    for (int i = 0; i < 40; i++)
        assert_int_equal(rig->items[i].done, (i >= 2 && i < 5) || i >= 23);
    assert_int_equal(rig_count_present(rig, 100, 20), 20);

    let_file_times_move_on();
    rig_open_folder(rig, "?size=8192");
    put_blocks(rig, 200, 2);
    assert_int_equal(bytes_in(rig, "*/*.kv"), 2 * BLOCK);
    rig_choose(rig, 300, 1, 8192);
    rig_fails(rig, rig->store->ops->put, RIG_PATIENCE, "raise size=");
    assert_int_equal(rig_count_present(rig, 200, 2), 2);
}

static void other_files_are_left_alone(void **state) {
    store_rig *rig = *state;
    rig_open_folder(rig, "?size=8K");
    put_blocks(rig, 0, 1);
    char *value = rig_name(rig, rig->items), *paths[4];
    assert_true(asprintf(&paths[0], "%s.bak", value) > 0);
    assert_true(asprintf(&paths[1], "%.*s", (int)strlen(value) - 3, value) > 0);
    paths[2] = lt_path_join(rig->folder, strrchr(value, '/') + 1);
    paths[3] = lt_path_join(rig->folder, "latens.incoming/notes");
    for (size_t i = 0; i < LT_COUNT(paths); i++)
        scratch_write_text("", paths[i], "mine");
    let_file_times_move_on();
    put_blocks(rig, 1, 20);
    assert_int_equal(rig_count_present(rig, 0, 21), 2);
    for (size_t i = 0; i < LT_COUNT(paths); i++) {
        assert_int_equal(access(paths[i], F_OK), 0);
        free(paths[i]);
    }
}

static void a_lost_or_garbled_usage_file_is_rebuilt(void **state) {
    store_rig *rig = *state;
    rig_open_folder(rig, "?size=40K");
    put_blocks(rig, 0, 10);
    char garbage[2048];
    memset(garbage, 0xab, sizeof garbage);
    for (size_t length = 0; length <= sizeof garbage; length += 1024) {
        scratch_write(rig->folder, "latens.usage", garbage, length);
        put_blocks(rig, 100 + length, 5);
        assert_int_equal(bytes_in(rig, "*/*.kv"), 10 * BLOCK);
    }
}

static void a_crowded_shard_is_searched(void **state) {
    store_rig *rig = *state;
    rig_choose(rig, 0, 410, 0);
    for (size_t i = 0; i < rig->count; i++)
        rig->items[i].key.bytes[0] = 0x3f;
    rig->count = 400;
    rig_put(rig);
    rig->items += 370;
    rig->count = 40;
    assert_int_equal(rig_exists(rig), 30);
}

static latens_status try_put(store_rig *rig) {
    return rig->store->ops->put(rig->store, rig->items, rig->count, lt_now() + RIG_PATIENCE, &rig->error);
}

static void the_cap_holds_across_processes(void **state) {
    store_rig *rig = *state;
    rig_open_folder(rig, "?size=200K");
    pid_t writers[4];
    for (size_t i = 0; i < LT_COUNT(writers); i++) {
        rig_choose(rig, 100 * i, 150, ONE_BLOCK); /* the ranges overlap */
        if (!(writers[i] = child_start()))
            _exit(try_put(rig));
    }
    for (size_t i = 0; i < LT_COUNT(writers); i++)
        assert_exits_well(writers[i]);
    size_t bytes = bytes_in(rig, "*/*.kv");
    assert_in_range(bytes, 45 * BLOCK, 50 * BLOCK);
    rig_choose(rig, 0, 450, ONE_BLOCK);
    assert_int_equal(rig_get(rig), bytes / BLOCK);
}

static void killed_writers_leave_nothing_wrong(void **state) {
    store_rig *rig = *state;
    rig_open_folder(rig, "?size=1M");
    rig_choose(rig, 0, 6, LAYER);
    for (int round = 0, torn = 0; round < 10 || torn < 3; round++) {
        assert_true(round < 2000);
        if (!(rig->child = child_start())) {
            while (try_put(rig) == LATENS_OK)
                continue;
            _exit(EXIT_FAILURE);
        }
        usleep(1000 + (useconds_t)(lt_mix64((uint64_t)round) % 8000));
        child_kill(&rig->child);
        torn += bytes_in(rig, "latens.incoming/*") > 1;
        assert_int_equal(rig_get(rig), rig_exists(rig));
        assert_in_range(bytes_in(rig, "*/*.kv"), 0, LT_MIB);
    }
    assert_int_equal(rig->store->damaged, 0);
    rig_put(rig);
    assert_in_range(bytes_in(rig, "latens.incoming/*"), 0, 2000); /* only empty files, which go later */
}

static void only_abandoned_files_are_swept(void **state) {
    store_rig *rig = *state;
    put_blocks(rig, 0, 1);
    char path[PATH_MAX + 100];
    snprintf(path, sizeof path, "%s/latens.incoming/%064d", rig->folder, 0);
    int file = open(path, O_WRONLY | O_CREAT, 0600);
    rig_put(rig); /* its writer may be about to lock it */
    assert_int_equal(flock(file, LOCK_EX), 0);
    assert_int_equal(futimens(file, (struct timespec[]){{1000}, {1000}}), 0);
    rig_put(rig);
    assert_int_equal(access(path, F_OK), 0);
    close(file);
    rig_put(rig);
    assert_int_equal(bytes_in(rig, "latens.incoming/*"), 0);
}

static void a_frozen_writer_delays_only_writes(void **state) {
    store_rig *rig = *state;
    put_blocks(rig, 0, 1);
    char *path = lt_path_join(rig->folder, "latens.usage");
    int usage_file = open(path, O_RDWR);
    free(path);
    assert_int_equal(flock(usage_file, LOCK_EX), 0);
    assert_int_equal(rig_get(rig), 1);
    rig_fails(rig, rig->store->ops->put, SOON, "timed out");
    assert_int_equal(bytes_in(rig, "latens.incoming/*"), 0);
    close(usage_file);
    assert_int_equal(rig_put(rig), 1);
}

/* A limit on the size of files cuts a write short as a full disk does, and needs no mount. */
static void a_full_disk_is_an_error(void **state) {
    store_rig *rig = *state;
    rig_choose(rig, 0, 1, LAYER);
    if (!(rig->child = child_start())) {
        signal(SIGXFSZ, SIG_IGN);
        setrlimit(RLIMIT_FSIZE, &(struct rlimit){LAYER / 2, LAYER / 2});
        _exit(try_put(rig) != LATENS_IO || !strstr(rig->error.message, "cannot write to"));
    }
    assert_exits_well(rig->child);
    rig->child = 0;
    assert_int_equal(rig_exists(rig) + bytes_in(rig, "latens.incoming/*"), 0);
    assert_int_equal(rig_put(rig), 1);
}

static void a_read_only_folder_is_read(void **state) {
    store_rig *rig = *state;
    enum { NOBODY = 65534 };
    rig_open_folder(rig, "?shared=true&size=1G");
    mode_t mask = umask(022);
    put_blocks(rig, 0, 1);
    umask(mask);
    char *usage_file = lt_path_join(rig->folder, "latens.usage");
    assert_int_equal(chmod(rig->scratch, 0755) | chmod(rig->folder, 0755) | chmod(usage_file, 0444), 0);
    free(usage_file);
    pid_t child = child_start();
    if (!child) {
        bool unprivileged = geteuid() != 0 || setuid(NOBODY) == 0;
        bool refused = try_put(rig) == LATENS_IO && strstr(rig->error.message, "Permission denied");
        rig->store->ops->get(rig->store, rig->items, 1, lt_now() + RIG_PATIENCE, NULL);
        _exit(!(unprivileged && refused && rig->items->done));
    }
    assert_exits_well(child);
}

static mode_t mode_of(const char *path) {
    struct stat info;
    assert_int_equal(stat(path, &info), 0);
    return info.st_mode & 0777;
}

static void values_are_private_unless_shared(void **state) {
    store_rig *rig = *state;
    mode_t mask = umask(022);
    rig_open_folder(rig, "?shared=true");
    put_blocks(rig, 0, 1);
    char *older = rig_name(rig, rig->items);
    assert_int_equal(mode_of(older), 0644);
    *strrchr(older, '/') = '\0';
    assert_int_equal(mode_of(older), 0755);
    rig_open_folder(rig, "");
    put_blocks(rig, 1, 1);
    umask(mask);
    assert_int_equal(mode_of(rig_name(rig, rig->items)), 0600);
    assert_int_equal(mode_of(older), 0700);
}

/* In namespaces of the calling child's own. False if the system allows none. */
static bool mount_small_disk(const char *folder) {
    char maps[2][32];
    snprintf(maps[0], sizeof maps[0], "0 %d 1", (int)getuid());
    snprintf(maps[1], sizeof maps[1], "0 %d 1", (int)getgid());
    const char *files[][2] = {
        {"/proc/self/setgroups", "deny"}, {"/proc/self/uid_map", maps[0]}, {"/proc/self/gid_map", maps[1]}};
    bool mapped = unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0;
    for (size_t i = 0; i < LT_COUNT(files) && mapped; i++) {
        int file = open(files[i][0], O_WRONLY);
        mapped = write(file, files[i][1], strlen(files[i][1])) > 0;
        close(file);
    }
    return mapped && mount("small", folder, "tmpfs", 0, "size=4m") == 0;
}

static bool has_free_share(const char *folder, double least) {
    struct statvfs disk;
    return statvfs(folder, &disk) == 0 && (double)disk.f_bavail >= least * (double)disk.f_blocks;
}

/* 12 MB go through a disk of 4. Then another program takes all that is free. */
static bool survives_small_disk(store_rig *rig) {
    bool works = true;
    for (int i = 0; i < 40; i++) {
        rig_choose(rig, (uint64_t)i, 1, LAYER);
        works &= try_put(rig) == LATENS_OK && has_free_share(rig->scratch, 0.09);
    }
    works &= !has_free_share(rig->scratch, 0.2);
    char *path = lt_path_join(rig->scratch, "other");
    int other = open(path, O_WRONLY | O_CREAT, 0600);
    while (write(other, rig->items->data, BLOCK) > 0)
        continue;
    rig_choose(rig, 100, 1, LAYER);
    works &= try_put(rig) == LATENS_OK;
    sleep(1); /* until the disk is measured again */
    rig_choose(rig, 101, 1, LAYER);
    return works && try_put(rig) == LATENS_OK && has_free_share(rig->scratch, 0.09);
}

static void a_small_disk_is_not_filled(void **state) {
    store_rig *rig = *state;
    enum { CANNOT_MOUNT = 77 };
    pid_t child = child_start();
    if (!child)
        _exit(mount_small_disk(rig->scratch) ? !survives_small_disk(rig) : CANNOT_MOUNT);
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    if (WEXITSTATUS(status) == CANNOT_MOUNT)
        skip();
    assert_int_equal(status, 0);
}

static void a_folder_may_go_and_come_back(void **state) {
    store_rig *rig = *state;
    char *away = lt_path_join(rig->scratch, "away");
    put_blocks(rig, 0, 3);
    struct stat info;
    assert_int_equal(stat(rig->folder, &info), 0);
    assert_int_equal(info.st_mode & 0777, 0700);
    assert_int_equal(rename(rig->folder, away), 0);
    assert_int_equal(rig_get(rig), 0);
    scratch_write_text("", rig->folder, "in the way");
    rig_fails(rig, rig->store->ops->get, RIG_PATIENCE, "Not a directory");
    rig_fails(rig, rig->store->ops->put, RIG_PATIENCE, "Not a directory");
    assert_int_equal(unlink(rig->folder) | rename(away, rig->folder), 0);
    assert_int_equal(rig_get(rig), 3);
    assert_int_equal(rename(rig->folder, away), 0);
    assert_int_equal(rig_put(rig), 3);
    assert_int_equal(rig_get(rig), 3);
    free(away);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH(folder, the_least_recently_used_go_first),
        WITH(folder, other_files_are_left_alone),
        WITH(folder, a_lost_or_garbled_usage_file_is_rebuilt),
        WITH(folder, a_crowded_shard_is_searched),
        WITH(folder, the_cap_holds_across_processes),
        WITH(folder, killed_writers_leave_nothing_wrong),
        WITH(folder, only_abandoned_files_are_swept),
        WITH(folder, a_frozen_writer_delays_only_writes),
        WITH(folder, a_full_disk_is_an_error),
        WITH(folder, a_small_disk_is_not_filled),
        WITH(folder, values_are_private_unless_shared),
        WITH(folder, a_read_only_folder_is_read),
        WITH(folder, a_folder_may_go_and_come_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
