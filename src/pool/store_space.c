#include "pool/store_space.h"

#include "base/file.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SHARDS = 256, BLOCK_BYTES = 4096, LOCK_RETRY_MICROSECONDS = 100 };

/* The file holds each shard's bytes plus one, as 64 bits, little-endian. A part that was never written thus
 * reads as -1, and any figure that is out of range means that the shard must be counted. */
typedef struct ledger {
    uint64_t bytes[SHARDS];
} ledger;

#define MAX_SHARD_BYTES (UINT64_MAX / SHARDS / 2)

lt_value_path lt_value_path_of(const lt_key *key) {
    lt_key_text text = lt_key_format(key);
    lt_value_path path;
    snprintf(path.text, sizeof path.text, "%.2s/%s.kv", text.digits, text.digits);
    return path;
}

DIR *lt_space_list(const lt_space *space, const char *name) {
    int file = openat(space->root, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *listing = file < 0 ? NULL : fdopendir(file);
    if (file >= 0 && !listing)
        close(file);
    return listing;
}

DIR *lt_space_list_shard(const lt_space *space, int shard) {
    char name[3];
    snprintf(name, sizeof name, "%02x", (uint8_t)shard);
    return lt_space_list(space, name);
}

const char *lt_space_next_value(DIR *listing, int shard, lt_key *key) {
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (lt_key_parse(entry->d_name, key) && key->bytes[0] == shard &&
            strcmp(entry->d_name + LT_KEY_DIGITS, ".kv") == 0)
            return entry->d_name;
    return NULL;
}

latens_status lt_space_check_deadline(const lt_space *space, double deadline, latens_error *error) {
    return lt_now() < deadline ? LATENS_OK : LT_FAIL(error, LATENS_IO, "%s: timed out", space->path);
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

/* The ledger. */

latens_status lt_space_open_ledger(lt_space *space, latens_error *error) {
    space->ledger = openat(space->root, "latens.usage", O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    return space->ledger >= 0 ? LATENS_OK : lt_file_error("write to", space->path, error);
}

static latens_status lock_ledger(const lt_space *space, double deadline, latens_error *error) {
    for (;;) {
        LT_TRY(lt_space_check_deadline(space, deadline, error));
        if (flock(space->ledger, LOCK_EX | LOCK_NB) == 0)
            return LATENS_OK;
        if (errno != EWOULDBLOCK && errno != EINTR)
            return lt_file_error("lock the ledger in", space->path, error);
        usleep(LOCK_RETRY_MICROSECONDS);
    }
}

static latens_status read_ledger(const lt_space *space, ledger *usage, latens_error *error) {
    *usage = (ledger){0};
    if (pread(space->ledger, usage, sizeof *usage, 0) < 0)
        return lt_file_error("read the ledger in", space->path, error);
    for (int shard = 0; shard < SHARDS; shard++)
        usage->bytes[shard] = le64toh(usage->bytes[shard]) - 1;
    return LATENS_OK;
}

static latens_status record(const lt_space *space, int shard, uint64_t bytes, latens_error *error) {
    uint64_t stored = htole64(bytes + 1);
    if (pwrite(space->ledger, &stored, sizeof stored, shard * (off_t)sizeof stored) < 0)
        return lt_file_error("write the ledger in", space->path, error);
    return LATENS_OK;
}

/* Surveys and eviction, all under the lock. */

/* Corrects the shard's figure in the ledger and, with `note`, adds its values to the victims. */
static latens_status count_shard(lt_space *space, int shard, bool note, latens_error *error) {
    DIR *listing = lt_space_list_shard(space, shard);
    if (!listing)
        return errno == ENOENT ? record(space, shard, 0, error) : lt_file_error("list", space->path, error);
    uint64_t bytes = 0;
    bool noted = true;
    lt_key key;
    for (const char *name; noted && (name = lt_space_next_value(listing, shard, &key));) {
        footprint file = footprint_of(dirfd(listing), name);
        bytes += file.bytes;
        if (note && file.bytes)
            noted = LT_VEC_PUSH(&space->victims, (lt_space_victim){key, file.used});
    }
    closedir(listing);
    return noted ? record(space, shard, bytes, error) : LT_FAIL_MEMORY(error);
}

static int youngest_first(const void *left, const void *right) {
    const lt_space_victim *a = left, *b = right;
    return (a->used < b->used) - (a->used > b->used);
}

static latens_status survey_next_shard(lt_space *space, latens_error *error) {
    space->surveyed %= SHARDS;
    LT_TRY(count_shard(space, space->surveyed, true, error));
    size_t count = space->victims.count, kept = (count + 3) / 4;
    if (++space->surveyed == SHARDS && count) {
        lt_space_victim *victims = space->victims.items;
        qsort(victims, count, sizeof *victims, youngest_first);
        memmove(victims, victims + count - kept, kept * sizeof *victims);
        space->victims.count = kept;
    }
    return LATENS_OK;
}

static latens_status evict(const lt_space *space, const lt_key *key, uint64_t bytes, latens_error *error) {
    ledger usage;
    LT_TRY(read_ledger(space, &usage, error));
    if (unlinkat(space->root, lt_value_path_of(key).text, 0) != 0 && errno != ENOENT)
        return lt_file_error("remove a value from", space->path, error);
    int shard = key->bytes[0];
    return record(space, shard, usage.bytes[shard] - bytes, error); /* below zero is out of range */
}

static latens_status evict_next_victim(lt_space *space, latens_error *error) {
    const lt_space_victim *victim = &space->victims.items[--space->victims.count];
    footprint file = footprint_of(space->root, lt_value_path_of(&victim->key).text);
    return file.bytes && file.used == victim->used ? evict(space, &victim->key, file.bytes, error)
                                                   : LATENS_OK;
}

static latens_status move_in(const lt_space *space, const char *temporary, const char *path,
                             latens_error *error) {
    if (renameat(space->root, temporary, space->root, path) == 0)
        return LATENS_OK;
    if (errno == ENOENT && (mkdirat(space->root, (char[]){path[0], path[1], '\0'}, 0777) == 0) &&
        renameat(space->root, temporary, space->root, path) == 0)
        return LATENS_OK;
    return lt_file_error("write to", space->path, error);
}

/* Admits the value, or does one short piece of work towards room for it. */
static latens_status step(lt_space *space, const char *temporary, const lt_key *key, uint64_t bytes,
                          bool *admitted, latens_error *error) {
    ledger usage;
    LT_TRY(read_ledger(space, &usage, error));
    uint64_t total = 0;
    for (int shard = 0; shard < SHARDS; shard++) {
        if (usage.bytes[shard] > MAX_SHARD_BYTES)
            return count_shard(space, shard, false, error);
        total += usage.bytes[shard];
    }
    lt_value_path path = lt_value_path_of(key);
    uint64_t replaced = footprint_of(space->root, path.text).bytes, growth = bytes - LT_MIN(bytes, replaced);
    if (total + growth > space->cap)
        return space->surveyed == SHARDS && space->victims.count ? evict_next_victim(space, error)
                                                                 : survey_next_shard(space, error);
    *admitted = true;
    LT_TRY(record(space, key->bytes[0], usage.bytes[key->bytes[0]] + growth, error));
    return move_in(space, temporary, path.text, error);
}

latens_status lt_space_admit(lt_space *space, const char *temporary, const lt_key *key, uint64_t bytes,
                             double deadline, latens_error *error) {
    if (on_disk(bytes) > space->cap)
        return LT_FAIL(error, LATENS_IO, "%s cannot hold a value of %llu bytes: raise size= in --kv-pool",
                       space->path, (unsigned long long)bytes);
    for (bool admitted = false; !admitted;) {
        LT_TRY(lock_ledger(space, deadline, error));
        latens_status status = step(space, temporary, key, on_disk(bytes), &admitted, error);
        flock(space->ledger, LOCK_UN);
        LT_TRY(status);
    }
    return LATENS_OK;
}

latens_status lt_space_remove(const lt_space *space, const lt_key *key, double deadline, bool *removed,
                              latens_error *error) {
    LT_TRY(lock_ledger(space, deadline, error));
    uint64_t bytes = footprint_of(space->root, lt_value_path_of(key).text).bytes;
    latens_status status = bytes ? evict(space, key, bytes, error) : LATENS_OK;
    flock(space->ledger, LOCK_UN);
    *removed = bytes && status == LATENS_OK;
    return status;
}
