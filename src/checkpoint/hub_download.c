#include "checkpoint/hub_download.h"

#include "base/file.h"
#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* OpenSSL's newer EVP interface would link megabytes of providers into the program. */
#define OPENSSL_API_COMPAT 10101
#include <openssl/sha.h>

enum { FIRST_PAUSE_MS = 200, PROGRESS_STEP_BYTES = 1 << 18 };

/* The most that one request waits because it is told to. The Hub counts requests in windows of 5 minutes. */
enum { MOST_TOLD_SECONDS = 900 };

typedef struct download {
    const lt_downloader *downloader;
    const lt_hub_file *file;
    const char *path, *etag;
    int descriptor;
    uint64_t done, size; /* bytes */
    int write_errno;
    bool overran;
} download;

/* The failures of one request since it last got further. */
typedef struct retries {
    int failures;
    int64_t told_seconds;
} retries;

bool lt_is_hash(const char *text, size_t digits) {
    return strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

/* LATENS_IO is for the statuses that may pass. */
static latens_status check_status(const lt_hub_file *file, const lt_hub_reply *reply, latens_error *error) {
    long status = reply->status;
    if (status == 200 || status == 206)
        return LATENS_OK;
    if (strcmp(reply->error_code, "RevisionNotFound") == 0)
        return LT_FAIL(error, LATENS_INVALID, "the repository has no revision '%s': check --revision",
                       file->revision);
    const char *said = reply->error_message, *colon = *said ? ": " : "";
    if (*reply->storage_host) /* its links expire, and another attempt gets a new one */
        return LT_FAIL(error, LATENS_IO,
                       "the storage host %s, to which the Hub redirects, answers HTTP %ld: try again, and "
                       "check that a proxy or firewall lets it through",
                       reply->storage_host, status);
    if (strcmp(reply->error_code, "GatedRepo") == 0)
        return LT_FAIL(error, LATENS_INVALID,
                       "the model is gated (HTTP %ld): accept its terms on the Hub and set HF_TOKEN", status);
    if (status == 401)
        return LT_FAIL(error, LATENS_INVALID,
                       "the Hub refuses access (HTTP 401%s%s): check the name, and set HF_TOKEN if the model "
                       "is private",
                       colon, said);
    if (status == 403)
        return LT_FAIL(error, LATENS_INVALID,
                       "the Hub or a proxy forbids the request (HTTP 403%s%s): check the proxy, HF_ENDPOINT "
                       "and the permissions of HF_TOKEN",
                       colon, said);
    if (status == 404)
        return LT_FAIL(error, LATENS_NOT_FOUND,
                       "the Hub has no such repository or file (HTTP 404): check the name and the revision");
    if (reply->retry_after > 0)
        return LT_FAIL(error, LATENS_IO, "the Hub answers HTTP %ld: try again in %" PRId64 " s", status,
                       reply->retry_after);
    if (status == 408 || status == 429 || status >= 500)
        return LT_FAIL(error, LATENS_IO, "the Hub answers HTTP %ld: try again later", status);
    return LT_FAIL(error, LATENS_INVALID, "the Hub answers HTTP %ld: check HF_ENDPOINT", status);
}

bool lt_download_has_failed(const lt_downloader *downloader) {
    if (!downloader->batch)
        return false;
    pthread_mutex_lock(&downloader->batch->lock);
    bool failed = downloader->batch->failure.status != LATENS_OK;
    pthread_mutex_unlock(&downloader->batch->lock);
    return failed;
}

void lt_download_advance(const lt_downloader *downloader, uint64_t received, int64_t remaining) {
    lt_download_batch *batch = downloader->batch;
    pthread_mutex_lock(&batch->lock);
    batch->received += received;
    batch->remaining += (uint64_t)remaining;
    if (batch->remaining && batch->received - batch->reported >= PROGRESS_STEP_BYTES) {
        lt_progress(downloader->observer, batch->task, batch->received, batch->received + batch->remaining);
        batch->reported = batch->received;
    }
    pthread_mutex_unlock(&batch->lock);
}

/* Pauses before the next attempt if there is to be one. A wait that the server asks for counts as no failure.
 */
static bool should_retry(const lt_downloader *downloader, latens_status status, const lt_hub_reply *reply,
                         retries *so_far) {
    int64_t told = LT_MAX(reply->retry_after, 0);
    if (status != LATENS_IO || downloader->attempts == 1 || told > MOST_TOLD_SECONDS - so_far->told_seconds ||
        (!told && ++so_far->failures >= downloader->attempts))
        return false;
    so_far->told_seconds += told;
    if (told)
        lt_log(downloader->observer, LATENS_LOG_INFO,
               "the Hub answers HTTP %ld, and asks for a wait of %" PRId64 " s", reply->status, told);
    int64_t pause_ms = told ? 1000 * told : (int64_t)FIRST_PAUSE_MS << (so_far->failures - 1);
    for (; pause_ms > 0 && !lt_download_has_failed(downloader); pause_ms -= FIRST_PAUSE_MS)
        for (struct timespec left = {.tv_nsec = FIRST_PAUSE_MS * 1000000L}; nanosleep(&left, &left) != 0;)
            continue;
    return !lt_download_has_failed(downloader);
}

static latens_status describe_once(const lt_downloader *downloader, const lt_hub_file *file,
                                   lt_hub_reply *reply, latens_error *error) {
    LT_TRY(lt_hub_head(downloader->client, file, reply, error));
    LT_TRY(check_status(file, reply, error));
    if (reply->size < 0 || !lt_is_hash(reply->commit, LT_SHA1_DIGITS) ||
        !(lt_is_hash(reply->etag, LT_SHA1_DIGITS) || lt_is_hash(reply->etag, LT_SHA256_DIGITS)))
        return LT_FAIL(error, LATENS_INVALID,
                       "the reply lacks the Hub's commit, checksum or size: check HF_ENDPOINT and the proxy");
    return LATENS_OK;
}

latens_status lt_hub_describe(const lt_downloader *downloader, const lt_hub_file *file, lt_hub_reply *reply,
                              latens_error *error) {
    latens_status status;
    retries so_far = {0};
    do
        status = describe_once(downloader, file, reply, error);
    while (should_retry(downloader, status, reply, &so_far));
    return status;
}

/* Notes that the file holds its first `done` bytes, of which the last `received` are new. */
static void set_done(download *job, uint64_t done, uint64_t received) {
    uint64_t before = LT_MIN(job->done, job->size), after = LT_MIN(done, job->size);
    lt_download_advance(job->downloader, received, (int64_t)before - (int64_t)after);
    job->done = done;
}

static bool store(void *context, uint64_t offset, const char *bytes, size_t length) {
    download *job = context;
    job->overran = offset + length > job->size;
    if (job->overran)
        return false;
    for (size_t written = 0; written < length;) {
        ssize_t count = pwrite(job->descriptor, bytes + written, length - written, (off_t)(offset + written));
        if (count < 0 && errno != EINTR) {
            job->write_errno = errno;
            return false;
        }
        written += (size_t)LT_MAX(count, 0);
    }
    set_done(job, offset + length, length);
    return !lt_download_has_failed(job->downloader);
}

static latens_status fetch_rest_once(download *job, lt_hub_reply *reply, latens_error *error) {
    latens_status status =
        lt_hub_get(job->downloader->client, job->file, job->done, store, job, reply, error);
    if (job->write_errno) {
        errno = job->write_errno;
        return lt_file_error("write", job->path, error);
    }
    if (job->overran)
        return LT_FAIL(error, LATENS_IO, "the Hub sends more than the %" PRIu64 " bytes that it announced",
                       job->size);
    LT_TRY(status);
    LT_TRY(check_status(job->file, reply, error));
    if (job->done < job->size)
        return LT_FAIL(error, LATENS_IO, "the transfer ended early: run again to resume it");
    return LATENS_OK;
}

static latens_status fetch_rest(download *job, latens_error *error) {
    uint64_t furthest = job->done;
    for (retries so_far = {0}; job->done < job->size;) {
        lt_hub_reply reply;
        latens_status status = fetch_rest_once(job, &reply, error);
        if (job->done > furthest) {
            furthest = job->done;
            so_far = (retries){0};
        }
        if (job->write_errno || !should_retry(job->downloader, status, &reply, &so_far))
            return status;
    }
    return LATENS_OK;
}

/* The etag of a large file is its SHA-256. That of another is its name in Git. */
static bool matches_etag(const lt_mapping *content, const char *etag) {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    size_t digits = strlen(etag);
    if (digits == LT_SHA256_DIGITS) {
        SHA256_CTX hash;
        SHA256_Init(&hash);
        /* In slices, so that a whole shard is never resident. */
        for (size_t at = 0; at < content->length; at += 16 * LT_MIB) {
            size_t length = LT_MIN(content->length - at, 16 * LT_MIB);
            SHA256_Update(&hash, content->data + at, length);
            lt_file_evict(content, content->data + at, length);
        }
        SHA256_Final(digest, &hash);
    } else {
        char header[32];
        SHA_CTX hash;
        SHA1_Init(&hash);
        SHA1_Update(&hash, header, (size_t)snprintf(header, sizeof header, "blob %zu", content->length) + 1);
        SHA1_Update(&hash, content->data, content->length);
        SHA1_Final(digest, &hash);
    }
    char text[LT_SHA256_DIGITS + 1] = "";
    for (size_t i = 0; i < digits / 2; i++)
        snprintf(text + 2 * i, 3, "%02x", digest[i]);
    return strcmp(text, etag) == 0;
}

/* A file that turns out wrong is fetched once more from its start, since the part resumed may be at fault. */
static latens_status fetch_verified(download *job, latens_error *error) {
    for (int round = 0; round < 2; round++) {
        LT_TRY(fetch_rest(job, error));
        lt_mapping content;
        LT_TRY(lt_file_map(job->path, &content, error));
        bool intact = matches_etag(&content, job->etag);
        lt_file_unmap(&content);
        if (intact)
            return fsync(job->descriptor) == 0 ? LATENS_OK : lt_file_error("write", job->path, error);
        if (ftruncate(job->descriptor, 0) != 0)
            return lt_file_error("write", job->path, error);
        set_done(job, 0, 0);
    }
    return LT_FAIL(error, LATENS_IO,
                   "the data does not match its checksum, twice over: check the proxy and HF_ENDPOINT");
}

latens_status lt_hub_download(const lt_downloader *downloader, const lt_hub_file *file,
                              const lt_hub_reply *description, const char *path, latens_error *error) {
    download job = {.downloader = downloader,
                    .file = file,
                    .path = path,
                    .etag = description->etag,
                    .descriptor = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666),
                    .size = (uint64_t)description->size};
    if (job.descriptor < 0)
        return lt_file_error("create", path, error);
    off_t present = lseek(job.descriptor, 0, SEEK_END);
    set_done(&job, (uint64_t)LT_MAX(present, 0), 0);
    latens_status status = fetch_verified(&job, error);
    close(job.descriptor);
    return status;
}
