/* Keeps a folder of values under its size cap, whichever processes write to it. On a disk that cannot hold
 * that much and keep some room free, the cap is what it can.
 *
 *     DIR/3f/3f...e1.kv   a value, in the shard of its key's first byte; last used when last modified
 *     DIR/latens.usage    the usage file: the bytes in each shard
 *
 * Values enter and are evicted under a lock on the usage file, which dies with its holder. The usage file is
 * raised before a value enters and lowered after one has left, so a crash can only leave it too high.
 *
 * At the cap a process surveys the folder, which corrects the usage file, and notes the oldest quarter of the
 * values. Whatever is written or read later is younger than those, so evicting the ones that have not changed
 * since is exact LRU. A survey takes the lock for one shard at a time, and goes on where a deadline stopped
 * it. */
#ifndef LT_POOL_STORE_DISK_QUOTA_H
#define LT_POOL_STORE_DISK_QUOTA_H

#include "base/containers.h"
#include "pool/store/value.h"

#include <dirent.h>
#include <sys/types.h>

typedef struct lt_quota_victim {
    lt_key key;
    int64_t used; /* nanoseconds since 1970 */
} lt_quota_victim;

typedef struct lt_disk_quota {
    char *path;
    uint64_t cap;         /* bytes */
    uint64_t disk_cap;    /* what the disk allowed when it was last measured */
    double measured;      /* when that was, on the clock of lt_now; 0 to measure again */
    bool shared;          /* files follow the umask; otherwise they are private */
    int root, usage_file; /* opened for each call, so that the folder can be removed, replaced or mounted */
    int surveyed;         /* shards; after the last, `victims` is sorted with the oldest at the end */
    LT_VEC(lt_quota_victim) victims;
} lt_disk_quota;

/* The path of a value's file, relative to the store's folder. */
typedef struct lt_value_path {
    char text[sizeof "3f/" + LT_KEY_DIGITS + sizeof ".kv"];
} lt_value_path;

lt_value_path lt_value_path_of(const lt_key *key);

static inline mode_t lt_quota_mode(const lt_disk_quota *quota, bool of_folder) {
    return (of_folder ? 0777 : 0666) & (quota->shared ? 0777 : 0700);
}

/* Takes other users' access to the shards away, and with it their access to the values already there. */
void lt_quota_make_private(const lt_disk_quota *quota);

/* Opens the usage file, which lt_quota_clear_disk, lt_quota_admit and lt_quota_remove need. The caller closes
 * it. */
latens_status lt_quota_open_usage_file(lt_disk_quota *quota, latens_error *error);

/* Evicts values until the disk has room for a temporary file of `bytes`. */
latens_status lt_quota_clear_disk(lt_disk_quota *quota, uint64_t bytes, double deadline, latens_error *error);

/* Makes room for the finished file `temporary`, of `bytes`, and renames it to the key's path. */
latens_status lt_quota_admit(lt_disk_quota *quota, const char *temporary, const lt_key *key, uint64_t bytes,
                             double deadline, latens_error *error);

latens_status lt_quota_remove(const lt_disk_quota *quota, const lt_key *key, double deadline, bool *removed,
                              latens_error *error);

/* These open a subfolder for listing, by name or by shard. They return NULL, with errno, on failure. */
DIR *lt_quota_list(const lt_disk_quota *quota, const char *name);
DIR *lt_quota_list_shard(const lt_disk_quota *quota, int shard);

/* Moves on to the shard's next value and gives its file's name, or NULL at the end. Other files are not ours.
 */
const char *lt_quota_next_value(DIR *listing, int shard, lt_key *key);

latens_status lt_quota_check_deadline(const lt_disk_quota *quota, double deadline, latens_error *error);

#endif
