#include "server/api_store.h"

#include "base/util.h"

#include <stdlib.h>

enum {
    SERIAL_DIGITS = 16,
    LEAST_ENTRY_BYTES = 16 << 10 /* the least that an entry is charged, which keeps the list short */
};

typedef struct api_store_entry {
    TAILQ_ENTRY(api_store_entry) link;
    char serial[SERIAL_DIGITS];
    size_t bytes;
    const char *texts[STORED_TEXT_COUNT]; /* allocated with the entry */
} api_store_entry;

void api_store_init(api_store *store, size_t max_bytes) {
    *store = (api_store){.lock = PTHREAD_MUTEX_INITIALIZER,
                         .entries = TAILQ_HEAD_INITIALIZER(store->entries),
                         .max_bytes = max_bytes};
}

static void shrink(api_store *store, size_t bytes) {
    for (api_store_entry *oldest = TAILQ_LAST(&store->entries, api_store_entries), *newer;
         oldest && store->bytes > bytes; oldest = newer) {
        newer = TAILQ_PREV(oldest, api_store_entries, link);
        TAILQ_REMOVE(&store->entries, oldest, link);
        store->bytes -= oldest->bytes;
        free(oldest);
    }
}

void api_store_free(api_store *store) {
    shrink(store, 0);
}

void api_store_put(api_store *store, const char *serial, const char *const texts[STORED_TEXT_COUNT]) {
    size_t bytes = sizeof(api_store_entry);
    for (int i = 0; i < STORED_TEXT_COUNT; i++)
        bytes += strlen(texts[i]) + 1;
    api_store_entry *entry = bytes <= store->max_bytes / 4 ? malloc(bytes) : NULL;
    if (!entry)
        return;
    entry->bytes = LT_MAX(bytes, LEAST_ENTRY_BYTES);
    memcpy(entry->serial, serial, SERIAL_DIGITS);
    char *at = (char *)(entry + 1);
    for (int i = 0; i < STORED_TEXT_COUNT; i++) {
        entry->texts[i] = at;
        at = stpcpy(at, texts[i]) + 1;
    }
    pthread_mutex_lock(&store->lock);
    TAILQ_INSERT_HEAD(&store->entries, entry, link);
    store->bytes += entry->bytes;
    shrink(store, store->max_bytes);
    pthread_mutex_unlock(&store->lock);
}

bool api_store_get(api_store *store, const char *id, api_stored_text which, lt_buffer *out) {
    const char *separator = strchr(id, '_');
    if (!separator || strcspn(separator + 1, "_") != SERIAL_DIGITS)
        return false;
    pthread_mutex_lock(&store->lock);
    api_store_entry *entry = TAILQ_FIRST(&store->entries);
    while (entry && memcmp(entry->serial, separator + 1, SERIAL_DIGITS) != 0)
        entry = TAILQ_NEXT(entry, link);
    if (entry) {
        TAILQ_REMOVE(&store->entries, entry, link);
        TAILQ_INSERT_HEAD(&store->entries, entry, link);
        lt_buffer_puts(out, entry->texts[which]);
    }
    pthread_mutex_unlock(&store->lock);
    return entry != NULL;
}
