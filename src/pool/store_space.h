/* Keeps a folder of values under its size cap, whichever processes write to it.
 *
 *     DIR/3f/3f...e1.kv   a value, in the shard of its key's first byte; last used when last modified
 *     DIR/latens.usage    the ledger: the bytes in each shard
 *
 * Values enter and are evicted under a lock on the ledger, which dies with its holder. The ledger is raised
 * before a value enters and lowered after one has left, so a crash can only leave it too high.
 *
 * At the cap a process surveys the folder, which corrects the ledger, and notes the oldest quarter of the
 * values. Whatever is written or read later is younger than those, so evicting the ones that have not changed
 * since is exact LRU. A survey takes the lock for one shard at a time, and goes on where a deadline stopped
 * it. */
#ifndef LT_POOL_STORE_SPACE_H
#define LT_POOL_STORE_SPACE_H

#include "base/containers.h"
#include "pool/store_value.h"

#include <dirent.h>

typedef struct lt_space_victim {
    lt_key key;
    int64_t used; /* nanoseconds since 1970 */
} lt_space_victim;

typedef struct lt_space {
    char *path;
    uint64_t cap;     /* bytes */
    int root, ledger; /* opened for each call, so that the folder can be removed, replaced or mounted */
    int surveyed;     /* shards; after the last, `victims` is sorted with the oldest at the end */
    LT_VEC(lt_space_victim) victims;
} lt_space;

/* Relative to the root. */
typedef struct lt_value_path {
    char text[sizeof "3f/" + LT_KEY_DIGITS + sizeof ".kv"];
} lt_value_path;

lt_value_path lt_value_path_of(const lt_key *key);

/* The next two functions need the ledger, which the caller closes. */
latens_status lt_space_open_ledger(lt_space *space, latens_error *error);

/* Makes room for the finished file `temporary`, of `bytes`, and renames it to the key's path. */
latens_status lt_space_admit(lt_space *space, const char *temporary, const lt_key *key, uint64_t bytes,
                             double deadline, latens_error *error);

latens_status lt_space_remove(const lt_space *space, const lt_key *key, double deadline, bool *removed,
                              latens_error *error);

/* Both open a subfolder for listing. NULL, with errno, on failure. */
DIR *lt_space_list(const lt_space *space, const char *name);
DIR *lt_space_list_shard(const lt_space *space, int shard);

/* Moves on to the shard's next value and gives its file's name, or NULL at the end. Other files are not ours.
 */
const char *lt_space_next_value(DIR *listing, int shard, lt_key *key);

latens_status lt_space_check_deadline(const lt_space *space, double deadline, latens_error *error);

#endif
