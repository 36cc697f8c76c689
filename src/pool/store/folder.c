/* A store in a folder: one file for each value, written in DIR/latens.incoming and then renamed.
 *
 * Nothing is flushed to the disk. What a power cut tears fails its checksum, and is computed again. */
#include "base/file.h"
#include "pool/store/disk_quota.h"
#include "pool/store/kinds.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define INCOMING "latens.incoming"
#define DEFAULT_CAP (32 * (uint64_t)LT_GIB)

/* A file that has stayed empty for this many seconds has lost its writer. */
enum { ABANDONED_AFTER = 60 };

/* Asking for a name that is absent costs as much as listing several, and leaves an entry in the kernel's
 * cache. So a shard is listed when enough keys are wanted from it, unless it proves too long for their
 * number. */
enum { LIST_FROM_KEYS = 32, LISTED_PER_KEY = 8 };

/* Once a call has had to wait for the disk, it keeps this many files on their way. For files that are in
 * memory the asking would cost a tenth of the reading. */
enum { READ_AHEAD = 8 };

typedef struct folder_store {
    lt_kv_store base;
    lt_disk_quota quota;
    bool has_written;
} folder_store;

/* A call's work, once the root is open. */
typedef latens_status batch_call(folder_store *store, lt_store_item *items, size_t count, double deadline,
                                 latens_error *error);

/* Reads or writes the header and the payload. False on failure, with errno, which is 0 at the file's end. */
static bool transfer(ssize_t (*move)(int, const struct iovec *, int), int file, lt_value_header *header,
                     void *payload, size_t bytes) {
    struct iovec parts[] = {{header, sizeof *header}, {payload, bytes}};
    for (ssize_t moved = 0; lt_parts_advance(parts, LT_COUNT(parts), (size_t)LT_MAX(moved, 0));) {
        errno = 0;
        moved = move(file, parts, LT_COUNT(parts));
        if (moved <= 0 && errno != EINTR)
            return false;
    }
    return true;
}

/* Finding. */

static int by_key(const void *left, const void *right) {
    const lt_store_item *const *a = left, *const *b = right;
    return memcmp(&(*a)->key, &(*b)->key, sizeof(lt_key));
}

/* Marks the items, sorted and all of one shard, that its listing names. False if that was not read to its
 * end. */
static bool find_by_listing(const lt_disk_quota *quota, lt_store_item **items, size_t count) {
    int shard = items[0]->key.bytes[0];
    DIR *listing = lt_quota_list_shard(quota, shard);
    if (!listing)
        return errno == ENOENT;
    size_t budget = count * LISTED_PER_KEY;
    lt_store_item listed, *wanted = &listed;
    for (; budget && lt_quota_next_value(listing, shard, &listed.key); budget--) {
        lt_store_item **found = bsearch(&wanted, items, count, sizeof *items, by_key);
        while (found && found > items && by_key(found - 1, &wanted) == 0) /* a key may come more than once */
            found--;
        for (; found && found < items + count && by_key(found, &wanted) == 0; found++)
            (*found)->done = true;
    }
    closedir(listing);
    return budget > 0;
}

static latens_status find_in_shard(const lt_disk_quota *quota, lt_store_item **items, size_t count,
                                   double deadline, latens_error *error) {
    LT_TRY(lt_quota_check_deadline(quota, deadline, error));
    if (count >= LIST_FROM_KEYS && find_by_listing(quota, items, count))
        return LATENS_OK;
    for (size_t i = 0; i < count; i++) {
        LT_TRY(lt_quota_check_deadline(quota, deadline, error));
        struct stat info;
        items[i]->done = fstatat(quota->root, lt_value_path_of(&items[i]->key).text, &info, 0) == 0;
        if (!items[i]->done && errno != ENOENT)
            return lt_file_error("look in", quota->path, error);
    }
    return LATENS_OK;
}

static latens_status find_items(folder_store *store, lt_store_item *items, size_t count, double deadline,
                                latens_error *error) {
    lt_store_item **sorted = calloc(count, sizeof *sorted);
    if (!sorted)
        return LT_FAIL_MEMORY(error);
    for (size_t i = 0; i < count; i++)
        sorted[i] = &items[i];
    qsort(sorted, count, sizeof *sorted, by_key);
    latens_status status = LATENS_OK;
    for (size_t start = 0, end = 0; start < count && status == LATENS_OK; start = end) {
        while (end < count && sorted[end]->key.bytes[0] == sorted[start]->key.bytes[0])
            end++;
        status = find_in_shard(&store->quota, sorted + start, end - start, deadline, error);
    }
    free(sorted);
    return status;
}

/* Reading. */

/* `*file` is -1 if there is no such value. */
static latens_status open_value(const lt_disk_quota *quota, const lt_store_item *item, double deadline,
                                int *file, latens_error *error) {
    *file = -1;
    LT_TRY(lt_quota_check_deadline(quota, deadline, error));
    *file = openat(quota->root, lt_value_path_of(&item->key).text, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    return *file >= 0 || errno == ENOENT ? LATENS_OK : lt_file_error("read from", quota->path, error);
}

static latens_status read_value(folder_store *store, int file, lt_store_item *item, latens_error *error) {
    struct stat info;
    lt_value_header header = {0};
    if (fstat(file, &info) != 0 || (!transfer(readv, file, &header, item->data, item->bytes) && errno))
        return lt_file_error("read from", store->quota.path, error);
    lt_value_state state = lt_value_check(&header, (uint64_t)info.st_size, item);
    item->done = state == LT_VALUE_GOOD;
    /* Touching or removing the file fails in a read-only folder, which is still worth reading. */
    if (item->done)
        futimens(file, NULL);
    if (state == LT_VALUE_DAMAGED) {
        unlinkat(store->quota.root, lt_value_path_of(&item->key).text, 0);
        store->base.damaged++;
    }
    return LATENS_OK;
}

/* The times that this thread has blocked so far. A rise shows that a read went to the disk. */
static long count_waits(void) {
    struct rusage usage = {0};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
}

static latens_status read_items(folder_store *store, lt_store_item *items, size_t count, double deadline,
                                latens_error *error) {
    int files[READ_AHEAD]; /* of the items from `next` to `opened` */
    size_t next = 0, opened = 0, window = 1;
    long waits = count_waits();
    latens_status status = LATENS_OK;
    do {
        if (window == 1 && count_waits() != waits)
            window = READ_AHEAD;
        for (; status == LATENS_OK && opened < LT_MIN(count, next + window); opened++) {
            int *ahead = &files[opened % READ_AHEAD];
            status = open_value(&store->quota, &items[opened], deadline, ahead, error);
            if (*ahead >= 0 && window > 1)
                posix_fadvise(*ahead, 0, 0, POSIX_FADV_WILLNEED);
        }
        int file = files[next % READ_AHEAD];
        if (file < 0)
            continue;
        if (status == LATENS_OK)
            status = lt_quota_check_deadline(&store->quota, deadline, error);
        if (status == LATENS_OK)
            status = read_value(store, file, &items[next], error);
        close(file);
    } while (++next < (status == LATENS_OK ? count : opened));
    return status;
}

static latens_status read_unchecked(folder_store *store, lt_store_item *items, size_t count, double deadline,
                                    latens_error *error) {
    for (size_t i = 0; i < count; i++) {
        int file;
        LT_TRY(open_value(&store->quota, &items[i], deadline, &file, error));
        if (file < 0)
            continue;
        lt_value_header header;
        items[i].done = transfer(readv, file, &header, items[i].data, items[i].bytes);
        close(file);
    }
    return LATENS_OK;
}

/* Writing. A writer locks its temporary file before the first byte, and holds the lock until after the
 * rename. */

static latens_status write_value(lt_disk_quota *quota, lt_store_item *item, double deadline,
                                 latens_error *error) {
    LT_TRY(lt_quota_clear_disk(quota, sizeof(lt_value_header) + item->bytes, deadline, error));
    lt_key unique;
    if (getentropy(&unique, sizeof unique) != 0)
        return lt_file_error("name a file in", quota->path, error);
    char name[sizeof INCOMING + sizeof(lt_key_text)];
    snprintf(name, sizeof name, INCOMING "/%s", lt_key_format(&unique).digits);
    int file =
        openat(quota->root, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, lt_quota_mode(quota, false));
    if (file < 0)
        return lt_file_error("write to", quota->path, error);
    lt_value_header header = lt_value_header_of(item);
    latens_status status =
        flock(file, LOCK_EX | LOCK_NB) == 0 && transfer(writev, file, &header, item->data, item->bytes)
            ? lt_quota_admit(quota, name, &item->key, sizeof header + item->bytes, deadline, error)
            : lt_file_error("write to", quota->path, error);
    item->done = status == LATENS_OK;
    if (!item->done)
        unlinkat(quota->root, name, 0);
    close(file);
    return status;
}

static bool is_abandoned(int file) {
    struct stat info;
    return fstat(file, &info) == 0 && (info.st_size > 0 || info.st_mtime < time(NULL) - ABANDONED_AFTER) &&
           flock(file, LOCK_SH | LOCK_NB) == 0;
}

/* Removes what killed writers have left. */
static latens_status sweep_incoming(const lt_disk_quota *quota, latens_error *error) {
    DIR *listing = lt_quota_list(quota, INCOMING);
    if (!listing && errno == ENOENT &&
        (mkdirat(quota->root, INCOMING, lt_quota_mode(quota, true)) == 0 || errno == EEXIST))
        return LATENS_OK;
    if (!listing)
        return lt_file_error("write to", quota->path, error);
    for (const struct dirent *entry; (entry = readdir(listing));) {
        lt_key unique;
        if (!lt_key_parse(entry->d_name, &unique) || entry->d_name[LT_KEY_DIGITS])
            continue;
        int file = openat(dirfd(listing), entry->d_name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
        if (file < 0)
            continue;
        if (is_abandoned(file))
            unlinkat(dirfd(listing), entry->d_name, 0);
        close(file);
    }
    closedir(listing);
    return LATENS_OK;
}

/* Makes the folder and its parents. */
static latens_status make_root(const lt_disk_quota *quota, latens_error *error) {
    char *path = quota->path;
    if (lt_path_is_folder(path))
        return LATENS_OK;
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0777); /* a failure that matters shows below */
        *slash = '/';
    }
    return mkdir(path, lt_quota_mode(quota, true)) == 0 || errno == EEXIST
               ? LATENS_OK
               : lt_file_error("create", path, error);
}

static latens_status write_items(folder_store *store, lt_store_item *items, size_t count, double deadline,
                                 latens_error *error) {
    lt_disk_quota *quota = &store->quota;
    if (!store->has_written && !quota->shared) /* values tell much about prompts */
        lt_quota_make_private(quota);
    store->has_written = true;
    LT_TRY(sweep_incoming(quota, error));
    LT_TRY(lt_quota_open_usage_file(quota, error));
    latens_status status = LATENS_OK;
    for (size_t i = 0; i < count && status == LATENS_OK; i++) {
        status = write_value(quota, &items[i], deadline, error);
        if (status != LATENS_OK && quota->measured) { /* others may have filled the disk since */
            quota->measured = 0;
            status = write_value(quota, &items[i], deadline, error);
        }
    }
    close(quota->usage_file);
    return status;
}

static latens_status remove_items(folder_store *store, lt_store_item *items, size_t count, double deadline,
                                  latens_error *error) {
    lt_disk_quota *quota = &store->quota;
    LT_TRY(lt_quota_open_usage_file(quota, error));
    latens_status status = LATENS_OK;
    for (size_t i = 0; i < count && status == LATENS_OK; i++)
        status = lt_quota_remove(quota, &items[i].key, deadline, &items[i].done, error);
    close(quota->usage_file);
    return status;
}

/* The calls. */

static latens_status run(lt_kv_store *base, batch_call *call, lt_store_item *items, size_t count,
                         double deadline, latens_error *error) {
    folder_store *store = (folder_store *)base;
    lt_disk_quota *quota = &store->quota;
    lt_store_reset(items, count);
    if (!count)
        return LATENS_OK;
    bool writes = call == write_items;
    if (writes)
        LT_TRY(make_root(quota, error));
    quota->root = open(quota->path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (quota->root < 0) /* a folder that is not there yet is empty */
        return errno == ENOENT && !writes ? LATENS_OK : lt_file_error("open", quota->path, error);
    latens_status status = call(store, items, count, deadline, error);
    close(quota->root);
    return status;
}

static latens_status folder_exists(lt_kv_store *base, lt_store_item *items, size_t count, double deadline,
                                   latens_error *error) {
    return run(base, find_items, items, count, deadline, error);
}

static latens_status folder_get(lt_kv_store *base, lt_store_item *items, size_t count, double deadline,
                                latens_error *error) {
    return run(base, read_items, items, count, deadline, error);
}

static latens_status folder_put(lt_kv_store *base, lt_store_item *items, size_t count, double deadline,
                                latens_error *error) {
    return run(base, write_items, items, count, deadline, error);
}

static latens_status folder_read_plain(lt_kv_store *base, lt_store_item *items, size_t count, double deadline,
                                       latens_error *error) {
    return run(base, read_unchecked, items, count, deadline, error);
}

static latens_status folder_remove(lt_kv_store *base, lt_store_item *items, size_t count, double deadline,
                                   latens_error *error) {
    return run(base, remove_items, items, count, deadline, error);
}

static void folder_close(lt_kv_store *base) {
    folder_store *store = (folder_store *)base;
    free(store->quota.victims.items);
    free(store->quota.path);
    free(store);
}

/* The URL. */

static latens_status parse_options(char *query, lt_disk_quota *quota, latens_error *error) {
    for (char *name, *value; lt_url_next_option(&query, &name, &value);) {
        if (strcmp(name, "size") == 0)
            LT_TRY(lt_url_size(name, value, 1, &quota->cap, error));
        else if (strcmp(name, "shared") == 0 && lt_is_one_of(value, "true|false"))
            quota->shared = *value == 't';
        else
            return LT_FAIL_URL(
                error, "a folder's options are ?size=100G&shared=true; write a '?' in its name as %%3F");
    }
    return LATENS_OK;
}

latens_status lt_folder_store_open(char *rest, lt_kv_store **store, latens_error *error) {
    static const lt_store_ops ops = {folder_exists, folder_get,        folder_put,
                                     folder_close,  folder_read_plain, folder_remove};
    if (*rest != '/')
        return LT_FAIL_URL(error, "a folder needs an absolute path, so three slashes: file:///DIR");
    lt_disk_quota quota = {.cap = DEFAULT_CAP};
    LT_TRY(parse_options(lt_url_cut(rest, '?'), &quota, error));
    LT_TRY(lt_url_decode(rest, error));
    for (size_t length = strlen(rest); length > 1 && rest[length - 1] == '/';)
        rest[--length] = '\0';

    folder_store *created = malloc(sizeof *created);
    char *path = strdup(rest);
    if (!created || !path) {
        free(created);
        free(path);
        return LT_FAIL_MEMORY(error);
    }
    quota.path = path;
    *created = (folder_store){.base = {.ops = &ops, .tier = "file"}, .quota = quota};
    *store = &created->base;
    return LATENS_OK;
}
