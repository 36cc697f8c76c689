/* The part of Mooncake Store's C API that is used, as its header store_c.h declares it: each function's name
 * after "mooncake_store_", its result and its parameters. No package ships that header. */
#ifndef LT_POOL_STORE_MOONCAKE_API_H
#define LT_POOL_STORE_MOONCAKE_API_H

#include <stddef.h>
#include <stdint.h>

struct mooncake_replicate_config; /* NULL means one replica, not pinned */

#define LT_MOONCAKE_FUNCTIONS(X)                                                                             \
    X(create, void *, void)                                                                                  \
    X(destroy, void, void *store)                                                                            \
    X(setup, int, void *store, const char *local_host, const char *metadata, uint64_t lent_bytes,            \
      uint64_t buffer_bytes, const char *protocol, const char *device, const char *master)                   \
    X(register_buffer, int, void *store, void *buffer, size_t bytes)                                         \
    X(batch_is_exist, int, void *store, const char **keys, size_t count, int *results)                       \
    X(batch_get_into, int, void *store, const char **keys, void **values, const size_t *sizes, size_t count, \
      int64_t *results)                                                                                      \
    X(batch_put_from, int, void *store, const char **keys, void **values, const size_t *sizes, size_t count, \
      const struct mooncake_replicate_config *replicas, int *results)                                        \
    X(remove, int, void *store, const char *key, int force)

/* The error codes that are told apart. */
enum {
    LT_MOONCAKE_NO_ROOM = -200,
    LT_MOONCAKE_INVALID_PARAMETERS = -600, /* also: the value is longer than its buffer */
    LT_MOONCAKE_NOT_READY = -703,
    LT_MOONCAKE_NOT_FOUND = -704,
    LT_MOONCAKE_ALREADY_EXISTS = -705,
    LT_MOONCAKE_TRANSFER_FAILED = -800
};

#endif
