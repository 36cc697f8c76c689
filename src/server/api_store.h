/* The latest replies of /v1/responses, in memory, for `previous_response_id` and item references. The least
 * recently used go first. Any thread may use it. */
#ifndef LT_SERVER_API_STORE_H
#define LT_SERVER_API_STORE_H

#include "base/containers.h"

#include <pthread.h>
#include <sys/queue.h>

/* The JSON texts of a response: the items before its own without their brackets, the array of its own, and
 * the whole reply. */
typedef enum api_stored_text { STORED_INPUT, STORED_OUTPUT, STORED_REPLY, STORED_TEXT_COUNT } api_stored_text;

typedef struct api_store {
    pthread_mutex_t lock;
    TAILQ_HEAD(api_store_entries, api_store_entry) entries; /* most recently used first */
    size_t bytes, max_bytes;
} api_store;

void api_store_init(api_store *store, size_t max_bytes);
void api_store_free(api_store *store);

/* Copies the texts, unless they are too large or memory runs out. `serial` is that of the request. */
void api_store_put(api_store *store, const char *serial, const char *const texts[STORED_TEXT_COUNT]);

/* Appends a text of the response that `id`, which is PREFIX_SERIAL or PREFIX_SERIAL_INDEX, belongs to. False
 * if there is none. */
bool api_store_get(api_store *store, const char *id, api_stored_text which, lt_buffer *out);

#endif
