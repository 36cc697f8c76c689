#include "pool/store/disk_quota.h"

#include "base/file.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { SHARDS = 256, BLOCK_BYTES = 4096, LOCK_RETRY_MICROSECONDS = 100 };

/* The file holds each shard's bytes plus one, as 64 bits, little-endian. A part that was never written thus
 * reads as -1, and any figure that is out of range means that the shard must be counted. */
typedef struct usage_file {
    uint64_t bytes[SHARDS];
} usage_file;

/* A tenth of the disk stays free, or this much if that is less. */
#define MOST_KEPT_FREE (16 * (uint64_t)LT_GIB)

#define MAX_SHARD_BYTES (UINT64_MAX / SHARDS / 2)

lt_value_path lt_value_path_of(const lt_key *key) {
    lt_key_text text = lt_key_format(key);
    lt_value_path path;
    snprintf(path.text, sizeof path.text, "%.2s/%s.kv", text.digits, text.digits);
    return path;
}

DIR *lt_quota_list(const lt_disk_quota *quota, const char *name) {
    int file = openat(quota->root, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *listing = file < 0 ? NULL : fdopendir(file);
    if (file >= 0 && !listing)
        close(file);
    return listing;
}

DIR *lt_quota_list_shard(const lt_disk_quota *quota, int shard) {
    char name[3];
    snprintf(name, sizeof name, "%02x", (uint8_t)shard);
    return lt_quota_list(quota, name);
}

const char *lt_quota_next_value(DIR *listing, int shard, lt_key *key) {
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (lt_key_parse(entry->d_name, key) && key->bytes[0] == shard &&
            strcmp(entry->d_name + LT_KEY_DIGITS, ".kv") == 0)
            return entry->d_name;
    return NULL;
}

latens_status lt_quota_check_deadline(const lt_disk_quota *quota, double deadline, latens_error *error) {
    return lt_now() < deadline ? LATENS_OK : LT_FAIL(error, LATENS_IO, "%s: timed out", quota->path);
}

static uint64_t on_disk(uint64_t bytes) {
    return (uint64_t)lt_round_up((int64_t)bytes, BLOCK_BYTES);
}

/* What a file takes and when it was last used. Zero bytes if there is none. */
typedef struct footprint {
    uint64_t bytes;
    int64_t used;
} footprint;

static footprint footprint_of(int folder, const char *name) {
    struct stat info;
    if (fstatat(folder, name, &info, AT_SYMLINK_NOFOLLOW) != 0 || !S_ISREG(info.st_mode))
        return (footprint){0};
    uint64_t used = (uint64_t)info.st_mtim.tv_sec * 1000000000 + (uint64_t)info.st_mtim.tv_nsec;
    return (footprint){on_disk((uint64_t)LT_MAX(info.st_size, 1)), (int64_t)used};
}

void lt_quota_make_private(const lt_disk_quota *quota) {
    for (int shard = 0; shard < SHARDS; shard++) {
        char name[3];
        snprintf(name, sizeof name, "%02x", (uint8_t)shard);
        int folder = openat(quota->root, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
        if (folder < 0)
            continue;
        fchmod(folder, 0700); /* another user's stays as it is */
        close(folder);
    }
}

/* The usage file. */

latens_status lt_quota_open_usage_file(lt_disk_quota *quota, latens_error *error) {
    quota->usage_file = openat(quota->root, "latens.usage", O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC,
                               lt_quota_mode(quota, false));
    return quota->usage_file >= 0 ? LATENS_OK : lt_file_error("write to", quota->path, error);
}

static latens_status lock_usage_file(const lt_disk_quota *quota, double deadline, latens_error *error) {
    for (;;) {
        LT_TRY(lt_quota_check_deadline(quota, deadline, error));
        if (flock(quota->usage_file, LOCK_EX | LOCK_NB) == 0)
            return LATENS_OK;
        if (errno != EWOULDBLOCK && errno != EINTR)
            return lt_file_error("lock the usage file in", quota->path, error);
        usleep(LOCK_RETRY_MICROSECONDS);
    }
}

static latens_status read_usage_file(const lt_disk_quota *quota, usage_file *usage, latens_error *error) {
    *usage = (usage_file){0};
    if (pread(quota->usage_file, usage, sizeof *usage, 0) < 0)
        return lt_file_error("read the usage file in", quota->path, error);
    for (int shard = 0; shard < SHARDS; shard++)
        usage->bytes[shard] = le64toh(usage->bytes[shard]) - 1;
    return LATENS_OK;
}

static latens_status record(const lt_disk_quota *quota, int shard, uint64_t bytes, latens_error *error) {
    uint64_t stored = htole64(bytes + 1);
    if (pwrite(quota->usage_file, &stored, sizeof stored, shard * (off_t)sizeof stored) < 0)
        return lt_file_error("write the usage file in", quota->path, error);
    return LATENS_OK;
}

/* Surveys and eviction, all under the lock. */

/* Corrects the shard's figure in the usage file and, with `note`, adds its values to the victims. */
static latens_status count_shard(lt_disk_quota *quota, int shard, bool note, latens_error *error) {
    DIR *listing = lt_quota_list_shard(quota, shard);
    if (!listing)
        return errno == ENOENT ? record(quota, shard, 0, error) : lt_file_error("list", quota->path, error);
    uint64_t bytes = 0;
    bool noted = true;
    lt_key key;
    for (const char *name; noted && (name = lt_quota_next_value(listing, shard, &key));) {
        footprint file = footprint_of(dirfd(listing), name);
        bytes += file.bytes;
        if (note && file.bytes)
            noted = LT_VEC_PUSH(&quota->victims, (lt_quota_victim){key, file.used});
    }
    closedir(listing);
    return noted ? record(quota, shard, bytes, error) : LT_FAIL_MEMORY(error);
}

static int youngest_first(const void *left, const void *right) {
    const lt_quota_victim *a = left, *b = right;
    return (a->used < b->used) - (a->used > b->used);
}

static latens_status survey_next_shard(lt_disk_quota *quota, latens_error *error) {
    quota->surveyed %= SHARDS;
    LT_TRY(count_shard(quota, quota->surveyed, true, error));
    size_t count = quota->victims.count, kept = (count + 3) / 4;
    if (++quota->surveyed == SHARDS && count) {
        lt_quota_victim *victims = quota->victims.items;
        qsort(victims, count, sizeof *victims, youngest_first);
        memmove(victims, victims + count - kept, kept * sizeof *victims);
        quota->victims.count = kept;
    }
    return LATENS_OK;
}

static latens_status evict(const lt_disk_quota *quota, const lt_key *key, uint64_t bytes,
                           latens_error *error) {
    usage_file usage;
    LT_TRY(read_usage_file(quota, &usage, error));
    if (unlinkat(quota->root, lt_value_path_of(key).text, 0) != 0 && errno != ENOENT)
        return lt_file_error("remove a value from", quota->path, error);
    int shard = key->bytes[0];
    return record(quota, shard, usage.bytes[shard] - bytes, error); /* below zero is out of range */
}

static latens_status evict_next_victim(lt_disk_quota *quota, latens_error *error) {
    const lt_quota_victim *victim = &quota->victims.items[--quota->victims.count];
    footprint file = footprint_of(quota->root, lt_value_path_of(&victim->key).text);
    return file.bytes && file.used == victim->used ? evict(quota, &victim->key, file.bytes, error)
                                                   : LATENS_OK;
}

static latens_status move_in(const lt_disk_quota *quota, const char *temporary, const char *path,
                             latens_error *error) {
    if (renameat(quota->root, temporary, quota->root, path) == 0)
        return LATENS_OK;
    if (errno == ENOENT &&
        (mkdirat(quota->root, (char[]){path[0], path[1], '\0'}, lt_quota_mode(quota, true)) == 0) &&
        renameat(quota->root, temporary, quota->root, path) == 0)
        return LATENS_OK;
    return lt_file_error("write to", quota->path, error);
}

/* Some file systems free an evicted file's blocks only later. So the disk is measured once a second, and in
 * between the usage file tells what has changed. One that reports no size has no limit. */
static void measure_disk(lt_disk_quota *quota, uint64_t total) {
    struct statvfs disk;
    if (quota->measured && lt_now() < quota->measured + 1)
        return;
    quota->measured = lt_now();
    quota->disk_cap = UINT64_MAX;
    if (fstatvfs(quota->usage_file, &disk) != 0 || !disk.f_blocks)
        return;
    uint64_t kept_free = LT_MIN((uint64_t)disk.f_blocks * disk.f_frsize / 10, MOST_KEPT_FREE);
    uint64_t room = total + (uint64_t)disk.f_bavail * disk.f_frsize;
    quota->disk_cap = room - LT_MIN(room, kept_free);
}

static latens_status evict_some(lt_disk_quota *quota, latens_error *error) {
    return quota->surveyed == SHARDS && quota->victims.count ? evict_next_victim(quota, error)
                                                             : survey_next_shard(quota, error);
}

/* Admits the value, or does one short piece of work towards room for it. Without `temporary` it stops once
 * the disk has room. */
static latens_status step(lt_disk_quota *quota, const char *temporary, const lt_key *key, uint64_t bytes,
                          bool *done, latens_error *error) {
    usage_file usage;
    LT_TRY(read_usage_file(quota, &usage, error));
    uint64_t total = 0;
    for (int shard = 0; shard < SHARDS; shard++) {
        if (usage.bytes[shard] > MAX_SHARD_BYTES)
            return count_shard(quota, shard, false, error);
        total += usage.bytes[shard];
    }
    if (!temporary) {
        measure_disk(quota, total);
        *done = total + bytes <= quota->disk_cap;
        if (!*done && !total)
            return LT_FAIL(error, LATENS_IO, "%s: other files have left its disk too little room",
                           quota->path);
        return *done ? LATENS_OK : evict_some(quota, error);
    }
    lt_value_path path = lt_value_path_of(key);
    uint64_t replaced = footprint_of(quota->root, path.text).bytes, growth = bytes - LT_MIN(bytes, replaced);
    if (total + growth > quota->cap)
        return evict_some(quota, error);
    *done = true;
    LT_TRY(record(quota, key->bytes[0], usage.bytes[key->bytes[0]] + growth, error));
    return move_in(quota, temporary, path.text, error);
}

static latens_status step_until_done(lt_disk_quota *quota, const char *temporary, const lt_key *key,
                                     uint64_t bytes, double deadline, latens_error *error) {
    if (on_disk(bytes) > quota->cap)
        return LT_FAIL(error, LATENS_IO, "%s cannot hold a value of %llu bytes: raise size= in --kv-pool",
                       quota->path, (unsigned long long)bytes);
    for (bool done = false; !done;) {
        LT_TRY(lock_usage_file(quota, deadline, error));
        latens_status status = step(quota, temporary, key, on_disk(bytes), &done, error);
        flock(quota->usage_file, LOCK_UN);
        LT_TRY(status);
    }
    return LATENS_OK;
}

latens_status lt_quota_clear_disk(lt_disk_quota *quota, uint64_t bytes, double deadline,
                                  latens_error *error) {
    bool is_roomy = quota->disk_cap >= quota->cap + bytes && lt_now() < quota->measured + 1;
    return is_roomy ? LATENS_OK : step_until_done(quota, NULL, NULL, bytes, deadline, error);
}

latens_status lt_quota_admit(lt_disk_quota *quota, const char *temporary, const lt_key *key, uint64_t bytes,
                             double deadline, latens_error *error) {
    return step_until_done(quota, temporary, key, bytes, deadline, error);
}

latens_status lt_quota_remove(const lt_disk_quota *quota, const lt_key *key, double deadline, bool *removed,
                              latens_error *error) {
    LT_TRY(lock_usage_file(quota, deadline, error));
    uint64_t bytes = footprint_of(quota->root, lt_value_path_of(key).text).bytes;
    latens_status status = bytes ? evict(quota, key, bytes, error) : LATENS_OK;
    flock(quota->usage_file, LOCK_UN);
    *removed = bytes && status == LATENS_OK;
    return status;
}
