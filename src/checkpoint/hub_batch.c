#include "checkpoint/hub_batch.h"

#include "base/thread_pool.h"
#include "base/util.h"

#include <stdio.h>
#include <stdlib.h>

/* As many connections as huggingface_hub opens. Storage hosts limit the rate of each. */
enum { MAX_CONNECTIONS = 8 };

typedef struct fetch {
    const lt_hub_cache *cache;
    const lt_hub_file *files;
    lt_hub_reply *replies;
    bool needed;
    lt_downloader downloaders[MAX_CONNECTIONS]; /* by thread */
} fetch;

static bool is_absent(const lt_hub_reply *reply) {
    return reply->status == 404 && !*reply->storage_host &&
           !lt_is_one_of(reply->error_code, "RepoNotFound|RevisionNotFound");
}

static void fail(lt_download_batch *batch, const lt_hub_file *file, latens_error *error) {
    lt_error_prefix(error, "%s", file->name);
    pthread_mutex_lock(&batch->lock);
    if (!batch->failure.status)
        batch->failure = *error;
    pthread_mutex_unlock(&batch->lock);
}

static void describe_file(const void *job, int index, int thread) {
    const fetch *f = job;
    const lt_downloader *downloader = &f->downloaders[thread];
    lt_hub_reply *reply = &f->replies[index];
    latens_error error;
    if (lt_download_has_failed(downloader))
        return;
    if (lt_hub_describe(downloader, &f->files[index], reply, &error) == LATENS_OK)
        lt_download_advance(downloader, 0, reply->size);
    else if (f->needed || !is_absent(reply))
        fail(downloader->batch, &f->files[index], &error);
}

static void download_file(const void *job, int index, int thread) {
    const fetch *f = job;
    const lt_downloader *downloader = &f->downloaders[thread];
    latens_error error;
    if (!lt_download_has_failed(downloader) && !is_absent(&f->replies[index]) &&
        lt_hub_cache_add(f->cache, downloader, &f->files[index], &f->replies[index], &error) != LATENS_OK)
        fail(downloader->batch, &f->files[index], &error);
}

/* A mark is for good, and other programs trust it. So, as in huggingface_hub, it takes the Hub's own word
 * about this commit: a mirror or a proxy may answer 404 for any reason. */
static latens_status mark_lacking(lt_hub_cache *cache, const fetch *f, size_t count, latens_error *error) {
    for (size_t i = 0; i < count; i++) {
        const lt_hub_reply *reply = &f->replies[i];
        if (is_absent(reply) && strcmp(reply->error_code, "EntryNotFound") == 0 &&
            strcmp(reply->commit, f->files[i].revision) == 0)
            LT_TRY(lt_hub_cache_mark_lacking(cache, &f->files[i], error));
    }
    return LATENS_OK;
}

static latens_status run(lt_hub_cache *cache, const fetch *f, int threads, size_t count,
                         latens_error *error) {
    lt_download_batch *batch = f->downloaders[0].batch;
    if (count == 1)
        snprintf(batch->task, sizeof batch->task, "Downloading %s", f->files[0].name);
    else
        snprintf(batch->task, sizeof batch->task, "Downloading %zu files", count);
    lt_thread_pool *pool;
    LT_TRY(lt_thread_pool_create(threads, &pool, error));
    lt_thread_pool_run(pool, (int)count, describe_file, f);
    lt_thread_pool_run(pool, (int)count, download_file, f);
    lt_thread_pool_destroy(pool);
    if (batch->received)
        lt_progress(f->downloaders[0].observer, batch->task, batch->received, batch->received);
    if (batch->failure.status)
        return LT_FAIL(error, batch->failure.status, "%s", batch->failure.message);
    return mark_lacking(cache, f, count, error);
}

latens_status lt_hub_fetch_all(lt_hub_cache *cache, const lt_downloader *downloader, const lt_hub_file *files,
                               size_t count, bool needed, latens_error *error) {
    lt_download_batch batch = {.lock = PTHREAD_MUTEX_INITIALIZER};
    fetch f = {.cache = cache, .files = files, .replies = calloc(count, sizeof *f.replies), .needed = needed};
    /* The optional files are small, and share the connection that is open. */
    int threads = needed ? (int)LT_MIN(count, (size_t)MAX_CONNECTIONS) : 1, made = 0;
    latens_status status = f.replies ? LATENS_OK : LT_FAIL_MEMORY(error);
    for (; made < threads && status == LATENS_OK; made++) {
        f.downloaders[made] = *downloader;
        f.downloaders[made].batch = &batch;
        if (made)
            status = lt_hub_client_copy(downloader->client, &f.downloaders[made].client, error);
    }
    if (status == LATENS_OK)
        status = run(cache, &f, threads, count, error);
    for (int i = 1; i < made; i++)
        lt_hub_client_destroy(f.downloaders[i].client);
    free(f.replies);
    return status;
}
