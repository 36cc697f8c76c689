/* A client of Mooncake Store, through the C API of libmooncake_store.so, which is opened at run time.
 *
 * Mooncake's calls take no deadline, and may use their buffers long after a peer has frozen. So each call
 * runs on a *channel*: a thread that the caller can walk away from, and that knows which memory is still in
 * use. */
#ifndef LT_POOL_STORE_MOONCAKE_CLIENT_H
#define LT_POOL_STORE_MOONCAKE_CLIENT_H

#include "pool/store/socket.h"
#include "pool/store/value.h"

typedef struct lt_mooncake_settings {
    char master_host[LT_HOST_BYTES], master_port[LT_PORT_BYTES];
    char local_host[LT_HOST_BYTES]; /* at which peers reach this process; if empty, the one that the master
                                       sees */
    char metadata[512], protocol[32], device[256];
    uint64_t lent_bytes;
} lt_mooncake_settings;

typedef struct lt_mooncake_client lt_mooncake_client;

/* Creates a client and starts to connect; any later call tries again if that has failed. This fails only
 * without the library or memory. */
latens_status lt_mooncake_client_create(const lt_mooncake_settings *settings, lt_mooncake_client **client,
                                        latens_error *error);

/* Adds an owner, which may be on another thread. */
void lt_mooncake_client_retain(lt_mooncake_client *client);

/* Drops an owner, once no call can touch its values any more; Mooncake takes a minute to give up on a frozen
 * peer. The last owner also waits a few seconds for the client to leave the cluster. */
void lt_mooncake_client_release(lt_mooncake_client *client);

/* Has the memory registered before the next call. Naming the same memory again does nothing. */
latens_status lt_mooncake_register(lt_mooncake_client *client, void *memory, size_t bytes,
                                   latens_error *error);

/* Whether Mooncake may still read or write any of these bytes, for any call so far. */
bool lt_mooncake_may_touch(lt_mooncake_client *client, const void *memory, size_t bytes);

typedef enum lt_mooncake_operation {
    LT_MOONCAKE_EXISTS,
    LT_MOONCAKE_GET,
    LT_MOONCAKE_PUT,
    LT_MOONCAKE_REMOVE
} lt_mooncake_operation;

static inline bool lt_mooncake_moves_values(lt_mooncake_operation operation) {
    return operation == LT_MOONCAKE_GET || operation == LT_MOONCAKE_PUT;
}

enum { LT_MOONCAKE_BATCH = 1024 };

#define LT_MOONCAKE_KEY_PREFIX "latens:"

/* One batched call. Its arrays are the caller's from lt_mooncake_begin to lt_mooncake_submit, and again from
 * a successful lt_mooncake_wait to lt_mooncake_end. */
typedef struct lt_mooncake_call {
    lt_mooncake_operation operation;
    size_t count;
    char keys[LT_MOONCAKE_BATCH][sizeof LT_MOONCAKE_KEY_PREFIX + LT_KEY_DIGITS];
    void *values[LT_MOONCAKE_BATCH]; /* in registered memory */
    size_t sizes[LT_MOONCAKE_BATCH];
    int64_t results[LT_MOONCAKE_BATCH]; /* Mooncake's: an error code below 0, else 1 if it exists, or the
                                           bytes read */
} lt_mooncake_call;

/* Takes a channel. */
latens_status lt_mooncake_begin(lt_mooncake_client *client, double deadline, lt_mooncake_call **call,
                                latens_error *error);
void lt_mooncake_submit(lt_mooncake_call *call);
latens_status lt_mooncake_wait(lt_mooncake_call *call, double deadline, latens_error *error);

/* Gives the channel back, also while its call is still running. */
void lt_mooncake_end(lt_mooncake_call *call);

#endif
