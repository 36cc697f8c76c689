/* A store keeps values under keys, beyond the life of a process: in a folder, Redis, Valkey or Mooncake.
 * Several processes may use one at once.
 *
 * A value is found whole and right, or not at all. Each is stored behind a header with the format's version,
 * its key, its length and a checksum (docs/reference/pool-format.md), and appears atomically. */
#ifndef LT_POOL_STORE_STORE_H
#define LT_POOL_STORE_STORE_H

#include "base/status.h"
#include "base/util.h"

typedef struct lt_key {
    uint8_t bytes[32];
} lt_key;

typedef struct lt_store_item {
    lt_key key;
    void *data; /* the payload; `exists` ignores it and `bytes` */
    size_t bytes;
    bool done; /* set by the call: it exists, has been read and verified, or has been written */
} lt_store_item;

typedef struct lt_kv_store lt_kv_store;

/* A *direct* store moves header and payload as one run of bytes, straight from and to the caller's memory. An
 * item's `data` must then lie in registered memory, behind this many bytes that the store may overwrite. */
enum { LT_STORE_HEADROOM = 64 };

/* A call gives up at `deadline`, on the clock of lt_now. It never touches `data` after it has returned,
 * unless it has failed and the store is direct. An item that is missing, damaged or of another length is
 * merely not `done`, and `get` removes a damaged one, so that it can be written again. An error means that
 * the store itself has failed; the next call tries it afresh. */
typedef latens_status lt_store_call(lt_kv_store *store, lt_store_item *items, size_t count, double deadline,
                                    latens_error *error);

typedef struct lt_store_ops {
    lt_store_call *exists, *get, *put;
    void (*close)(lt_kv_store *store);
    /* For `latens bench store`. `read_plain` reads the same bytes as `get` and checks nothing, and `remove`
     * deletes the values. */
    lt_store_call *read_plain, *remove;
    /* Makes a second handle for lt_store_open_another, or returns NULL without memory. It is itself NULL if
     * opening the URL again does as well. */
    lt_kv_store *(*share)(const lt_kv_store *store);
    /* These two are NULL unless the store is direct. Registered memory serves every handle, and must outlive
     * the one that registers it, whose `close` waits until no failed call can touch it. */
    latens_status (*register_memory)(lt_kv_store *store, void *memory, size_t bytes, latens_error *error);
    /* Whether a failed call may still read or write any of these bytes. */
    bool (*may_touch)(lt_kv_store *store, const void *memory, size_t bytes);
} lt_store_ops;

/* The first member of each kind's own struct. One thread at a time uses it. */
struct lt_kv_store {
    const lt_store_ops *ops;
    const char *tier; /* "file", "redis" or "mooncake" */
    uint64_t damaged; /* values that `get` has refused */
};

/* Whether the URL, which may be NULL, names a direct store. */
bool lt_store_is_direct(const char *url);

/* Opens a store. This fails only for a URL that can never work: a store that is down may come up later. */
latens_status lt_store_open(const char *url, lt_kv_store **store, latens_error *error);

/* Opens the store for another thread, sharing what it can with `first`, which has the same URL or is NULL. */
latens_status lt_store_open_another(const lt_kv_store *first, const char *url, lt_kv_store **store,
                                    latens_error *error);

#endif
