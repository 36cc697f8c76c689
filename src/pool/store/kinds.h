/* The kinds of store, and what they have in common. */
#ifndef LT_POOL_STORE_KINDS_H
#define LT_POOL_STORE_KINDS_H

#include "pool/store/store.h"

#include <sys/uio.h>

/* One opener for each kind of store. `rest` is a copy of the URL after "://", which the opener cuts up and
 * does not keep. A URL may hold a password, so no message quotes one. */
latens_status lt_folder_store_open(char *rest, lt_kv_store **store, latens_error *error);
latens_status lt_redis_store_open(char *rest, lt_kv_store **store, latens_error *error);
latens_status lt_mooncake_store_open(char *rest, lt_kv_store **store, latens_error *error);

/* Clears every item's `done`, as each store call does first. */
void lt_store_reset(lt_store_item *items, size_t count);

/* Drops the first `moved` bytes of the parts, and tells whether any are left. */
bool lt_parts_advance(struct iovec *parts, size_t count, size_t moved);

/* Starts a thread that blocks all signals, for a call that has no timeout and may have to be abandoned.
 * Returns 0 or an error number. */
int lt_start_detached_thread(void *(*run)(void *), void *argument);

/* Whether all of `text` is a decimal number up to `max`. */
bool lt_parse_unsigned(const char *text, uint64_t max, uint64_t *number);

#define LT_FAIL_URL(error, ...) LT_FAIL_PARAM(error, LATENS_INVALID, "kv-pool", "--kv-pool: " __VA_ARGS__)

/* Ends `text` at the first `separator` and gives what follows, or NULL if there is none. */
char *lt_url_cut(char *text, char separator);

/* Cuts HOST[:PORT] into `host` and `port`, which have the sizes of socket.h. */
latens_status lt_url_address(char *text, const char *scheme, int usual_port, char *host, char *port,
                             latens_error *error);

/* Takes the next NAME=VALUE off a query, which may be NULL. False at its end. A missing value is empty. */
bool lt_url_next_option(char **query, char **name, char **value);

/* Parses a URL option's size: a whole number of bytes, or of K, M, G or T, which are powers of 1,024. */
latens_status lt_url_size(const char *name, const char *text, uint64_t least, uint64_t *bytes,
                          latens_error *error);

/* Replaces each %XX in place. */
latens_status lt_url_decode(char *text, latens_error *error);

#endif
