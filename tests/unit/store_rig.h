/* A store under test, with a way to its values that goes around it. */
#ifndef LT_TESTS_STORE_RIG_H
#define LT_TESTS_STORE_RIG_H

#include "loopback.h"
#include "pool/store/store.h"

#include <limits.h>

typedef struct store_rig {
    char *scratch;
    char folder[PATH_MAX]; /* of a folder store; it does not exist at first */
    int port;              /* of a server; 0 for a folder store */
    pid_t child;           /* killed after the test */
    lt_kv_store *store;
    lt_store_item *items;
    size_t count;
    lt_arena arena;
    lt_buffer raw;
    latens_error error;
} store_rig;

/* cmocka fixtures: an open folder store, a free port with nothing open, and an open store in a real Redis. */
int rig_with_folder(void **state);
int rig_with_port(void **state);
int rig_with_redis(void **state);
int rig_free(void **state);
#define WITH(kind, test) \
    { #test " (" #kind ")", test, rig_with_##kind, rig_free }

/* Both replace the rig's store. */
void rig_open(store_rig *rig, const char *format, ...) LT_PRINTF(2);
void rig_open_folder(store_rig *rig, const char *query);

/* Makes the items numbered from `first`. A number decides both key and payload. */
void rig_choose(store_rig *rig, uint64_t first, size_t count, size_t bytes);

/* Calls on the chosen items, which must succeed; each tells how many are done. rig_get first spoils the data,
 * and checks the payload of every item that is done. */
size_t rig_put(store_rig *rig);
size_t rig_get(store_rig *rig);
size_t rig_exists(store_rig *rig);

/* Chooses items by number, and tells how many exist. */
size_t rig_count_present(store_rig *rig, uint64_t first, size_t count);

/* A call that must fail with `part` in its message, and soon after `seconds` at the latest. */
void rig_fails(store_rig *rig, lt_store_call *call, double seconds, const char *part);

/* The stored bytes of an item. rig_read leaves them in `raw`, and is false if there are none. */
bool rig_read(store_rig *rig, const lt_store_item *item);
void rig_write(store_rig *rig, const lt_store_item *item, const void *bytes, size_t length);

/* The item's file or Redis key. It lives as long as the rig. */
char *rig_name(store_rig *rig, const lt_store_item *item);

/* Bytes. A payload of ONE_BLOCK makes a file of BLOCK; LAYER is 256 rows of 576 bf16 values. */
enum { HEADER = 64, BLOCK = 4096, ONE_BLOCK = BLOCK - HEADER, LAYER = 294912 };

/* Seconds. Only a failing test waits for RIG_PATIENCE. */
#define RIG_PATIENCE 60
#define SOON 0.05

#endif
