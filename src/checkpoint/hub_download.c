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

enum { FIRST_PAUSE_MS = 200, PROGRESS_STEP_BYTES = 1 << 20 };

typedef struct download {
    const lt_downloader *downloader;
    const lt_hub_file *file;
    const char *path, *etag;
    int descriptor;
    uint64_t done, size, reported; /* bytes */
    int write_errno;
    bool overran;
    char task[256];
} download;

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
    if (status == 401 || status == 403)
        return LT_FAIL(error, LATENS_INVALID,
                       "the Hub refuses access (HTTP %ld): check the name, and if the model is private or "
                       "gated, accept its terms and set HF_TOKEN",
                       status);
    if (status == 404)
        return LT_FAIL(error, LATENS_NOT_FOUND,
                       "the Hub has no such repository or file (HTTP 404): check the name and the revision");
    if (status == 408 || status == 429 || status >= 500)
        return LT_FAIL(error, LATENS_IO, "the Hub answers HTTP %ld: try again later", status);
    return LT_FAIL(error, LATENS_INVALID, "the Hub answers HTTP %ld: check HF_ENDPOINT", status);
}

/* Counts a failure, and pauses before the next attempt if there is to be one. */
static bool should_retry(const lt_downloader *downloader, latens_status status, int *failures) {
    if (status != LATENS_IO || ++*failures >= downloader->attempts)
        return false;
    long pause_ms = (long)FIRST_PAUSE_MS << (*failures - 1);
    nanosleep(&(struct timespec){pause_ms / 1000, pause_ms % 1000 * 1000000}, NULL);
    return true;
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
    int failures = 0;
    do
        status = describe_once(downloader, file, reply, error);
    while (should_retry(downloader, status, &failures));
    return status;
}

static bool store(void *context, uint64_t offset, const char *bytes, size_t length) {
    download *job = context;
    job->overran = offset + length > job->size;
    if (job->overran)
        return false;
    for (job->done = offset; job->done < offset + length;) {
        size_t written = job->done - offset;
        ssize_t count = pwrite(job->descriptor, bytes + written, length - written, (off_t)job->done);
        if (count < 0 && errno != EINTR) {
            job->write_errno = errno;
            return false;
        }
        job->done += (uint64_t)LT_MAX(count, 0);
    }
    if (job->done < job->size && job->done - job->reported >= PROGRESS_STEP_BYTES) {
        lt_progress(job->downloader->observer, job->task, job->done, job->size);
        job->reported = job->done;
    }
    return true;
}

static latens_status fetch_rest_once(download *job, latens_error *error) {
    lt_hub_reply reply;
    latens_status status =
        lt_hub_get(job->downloader->client, job->file, job->done, store, job, &reply, error);
    if (job->write_errno) {
        errno = job->write_errno;
        return lt_file_error("write", job->path, error);
    }
    if (job->overran)
        return LT_FAIL(error, LATENS_IO, "the Hub sends more than the %" PRIu64 " bytes that it announced",
                       job->size);
    LT_TRY(status);
    LT_TRY(check_status(job->file, &reply, error));
    if (job->done < job->size)
        return LT_FAIL(error, LATENS_IO, "the transfer ended early: run again to resume it");
    return LATENS_OK;
}

static latens_status fetch_rest(download *job, latens_error *error) {
    uint64_t furthest = job->done;
    for (int failures = 0; job->done < job->size;) {
        latens_status status = fetch_rest_once(job, error);
        if (job->done > furthest) {
            furthest = job->done;
            failures = 0;
        }
        if (job->write_errno || !should_retry(job->downloader, status, &failures))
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
        job->done = 0;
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
    job.done = (uint64_t)LT_MAX(present, 0);
    snprintf(job.task, sizeof job.task, "Downloading %s", file->name);
    latens_status status = fetch_verified(&job, error);
    close(job.descriptor);
    if (status == LATENS_OK)
        lt_progress(downloader->observer, job.task, job.size, job.size);
    return status;
}
