/* The kinds of store, and what they have in common. */
#ifndef LT_POOL_STORE_KINDS_H
#define LT_POOL_STORE_KINDS_H

#include "pool/store.h"

#include <sys/uio.h>

/* `rest` is a copy of the URL after "://", which they cut up and do not keep. A URL may hold a password, so
 * no message quotes one. */
latens_status lt_folder_store_open(char *rest, lt_kv_store **store, latens_error *error);
latens_status lt_redis_store_open(char *rest, lt_kv_store **store, latens_error *error);

/* Every call starts with no item done. */
void lt_store_reset(lt_store_item *items, size_t count);

/* Drops the first `moved` bytes of the parts, and tells whether any are left. */
bool lt_parts_advance(struct iovec *parts, size_t count, size_t moved);

#define LT_FAIL_URL(error, ...) LT_FAIL_PARAM(error, LATENS_INVALID, "kv-pool", "--kv-pool: " __VA_ARGS__)

/* Ends `text` at the first `separator` and gives what follows, or NULL if there is none. */
char *lt_url_cut(char *text, char separator);

/* Replaces each %XX in place. */
latens_status lt_url_decode(char *text, latens_error *error);

#endif
