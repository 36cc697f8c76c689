/* Asking the Hub about a file and downloading it, with retries, resumption and verification. */
#ifndef LT_CHECKPOINT_HUB_DOWNLOAD_H
#define LT_CHECKPOINT_HUB_DOWNLOAD_H

#include "checkpoint/hub_client.h"

#include <pthread.h>

/* What the files that are downloaded together share: one progress report, and their first failure. */
typedef struct lt_download_batch {
    pthread_mutex_t lock;
    char task[256];
    uint64_t received, remaining, reported; /* bytes; those that were on disk already do not count */
    latens_error failure;                   /* it stops the other transfers */
} lt_download_batch;

/* One thread's. */
typedef struct lt_downloader {
    lt_hub_client *client;
    const latens_observer *observer;
    int attempts;             /* how many in a row may fail without getting further */
    lt_download_batch *batch; /* may be NULL for lt_hub_describe */
} lt_downloader;

/* Whether another file of the batch has. */
bool lt_download_has_failed(const lt_downloader *downloader);

/* Adds to the batch's counts, and reports them. */
void lt_download_advance(const lt_downloader *downloader, uint64_t received, int64_t remaining);

/* Whether `text` is exactly that many lower-case hexadecimal digits. */
bool lt_is_hash(const char *text, size_t digits);

/* On success the reply's size is known and its commit and etag are hashes, so they are safe in paths.
 * LATENS_NOT_FOUND leaves the reply as it came. */
latens_status lt_hub_describe(const lt_downloader *downloader, const lt_hub_file *file, lt_hub_reply *reply,
                              latens_error *error);

/* Completes the file at `path`, which may hold the start of it, and checks it against the description. The
 * caller keeps other processes away from `path`, and has counted the whole file as remaining in the batch. */
latens_status lt_hub_download(const lt_downloader *downloader, const lt_hub_file *file,
                              const lt_hub_reply *description, const char *path, latens_error *error);

#endif
