/* A store in a folder: one file for each value, written in DIR/latens.incoming and then renamed.
 *
 * Nothing is flushed to the disk. What a power cut tears fails its checksum, and is computed again. */
#include "base/file.h"
#include "pool/store_kinds.h"
#include "pool/store_space.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define INCOMING "latens.incoming"
#define DEFAULT_CAP (32 * (uint64_t)LT_GIB)

/* A file that has stayed empty for this many seconds has lost its writer. */
enum { ABANDONED_AFTER = 60 };

typedef struct folder_store {
    lt_kv_store base;
    lt_space space;
} folder_store;

typedef latens_status item_call(folder_store *store, lt_store_item *item, double deadline,
                                latens_error *error);

/* Reads or writes the header and the payload. False on failure, with errno, which is 0 at the file's end. */
static bool transfer(ssize_t (*move)(int, const struct iovec *, int), int file, lt_value_header *header,
                     void *payload, size_t bytes) {
    struct iovec parts[] = {{header, sizeof *header}, {payload, bytes}};
    while (parts[0].iov_len + parts[1].iov_len) {
        errno = 0;
        ssize_t moved = move(file, parts, LT_COUNT(parts));
        if (moved <= 0 && errno != EINTR)
            return false;
        for (size_t i = 0; i < LT_COUNT(parts) && moved > 0; i++) {
            size_t share = LT_MIN((size_t)moved, parts[i].iov_len);
            parts[i] = (struct iovec){(char *)parts[i].iov_base + share, parts[i].iov_len - share};
            moved -= (ssize_t)share;
        }
    }
    return true;
}

/* Reading. */

static latens_status find_one(folder_store *store, lt_store_item *item, double deadline,
                              latens_error *error) {
    (void)deadline;
    struct stat info;
    item->done = fstatat(store->space.root, lt_value_path_of(&item->key).text, &info, 0) == 0;
    return item->done || errno == ENOENT ? LATENS_OK : lt_file_error("look in", store->space.path, error);
}

static latens_status read_value(folder_store *store, int file, lt_store_item *item, latens_error *error) {
    struct stat info;
    lt_value_header header = {0};
    if (fstat(file, &info) != 0 || (!transfer(readv, file, &header, item->data, item->bytes) && errno))
        return lt_file_error("read from", store->space.path, error);
    lt_value_state state = lt_value_check(&header, (uint64_t)info.st_size, item);
    item->done = state == LT_VALUE_GOOD;
    /* Neither of these can work in a read-only folder, which is still worth reading. */
    if (item->done)
        futimens(file, NULL);
    if (state == LT_VALUE_DAMAGED) {
        unlinkat(store->space.root, lt_value_path_of(&item->key).text, 0);
        store->base.damaged++;
    }
    return LATENS_OK;
}

static latens_status get_one(folder_store *store, lt_store_item *item, double deadline, latens_error *error) {
    (void)deadline;
    int file =
        openat(store->space.root, lt_value_path_of(&item->key).text, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (file < 0)
        return errno == ENOENT ? LATENS_OK : lt_file_error("read from", store->space.path, error);
    latens_status status = read_value(store, file, item, error);
    close(file);
    return status;
}

/* Writing. A writer locks its temporary file before the first byte, and holds the lock until after the
 * rename. */

static latens_status put_one(folder_store *store, lt_store_item *item, double deadline, latens_error *error) {
    lt_space *space = &store->space;
    lt_key unique;
    if (getentropy(&unique, sizeof unique) != 0)
        return lt_file_error("name a file in", space->path, error);
    char name[sizeof INCOMING + sizeof(lt_key_text)];
    snprintf(name, sizeof name, INCOMING "/%s", lt_key_format(&unique).digits);
    int file = openat(space->root, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file < 0)
        return lt_file_error("write to", space->path, error);
    lt_value_header header = lt_value_header_of(item);
    latens_status status =
        flock(file, LOCK_EX | LOCK_NB) == 0 && transfer(writev, file, &header, item->data, item->bytes)
            ? lt_space_admit(space, name, &item->key, sizeof header + item->bytes, deadline, error)
            : lt_file_error("write to", space->path, error);
    item->done = status == LATENS_OK;
    if (!item->done)
        unlinkat(space->root, name, 0);
    close(file);
    return status;
}

static bool is_abandoned(int file) {
    struct stat info;
    return fstat(file, &info) == 0 && (info.st_size > 0 || info.st_mtime < time(NULL) - ABANDONED_AFTER) &&
           flock(file, LOCK_SH | LOCK_NB) == 0;
}

/* Removes what killed writers have left. */
static latens_status sweep_incoming(const lt_space *space, latens_error *error) {
    DIR *listing = lt_space_list(space, INCOMING);
    if (!listing && errno == ENOENT && (mkdirat(space->root, INCOMING, 0777) == 0 || errno == EEXIST))
        return LATENS_OK;
    if (!listing)
        return lt_file_error("write to", space->path, error);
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

/* Makes the folder and its parents. Values tell much about prompts, so the folder is private. */
static latens_status make_root(char *path, latens_error *error) {
    if (lt_path_is_folder(path))
        return LATENS_OK;
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0777); /* a failure that matters shows below */
        *slash = '/';
    }
    return mkdir(path, 0700) == 0 || errno == EEXIST ? LATENS_OK : lt_file_error("create", path, error);
}

/* The calls. */

static latens_status each_item(folder_store *store, item_call *call, lt_store_item *items, size_t count,
                               double deadline, latens_error *error) {
    for (size_t i = 0; i < count; i++) {
        LT_TRY(lt_space_check_deadline(&store->space, deadline, error));
        LT_TRY(call(store, &items[i], deadline, error));
    }
    return LATENS_OK;
}

static latens_status read_items(folder_store *store, item_call *call, lt_store_item *items, size_t count,
                                double deadline, latens_error *error) {
    lt_space *space = &store->space;
    lt_store_reset(items, count);
    space->root = open(space->path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (space->root < 0) /* a folder that is not there yet is empty */
        return errno == ENOENT ? LATENS_OK : lt_file_error("open", space->path, error);
    latens_status status = each_item(store, call, items, count, deadline, error);
    close(space->root);
    return status;
}

static latens_status folder_exists(lt_kv_store *base, lt_store_item *items, size_t count, double deadline,
                                   latens_error *error) {
    return read_items((folder_store *)base, find_one, items, count, deadline, error);
}

static latens_status folder_get(lt_kv_store *base, lt_store_item *items, size_t count, double deadline,
                                latens_error *error) {
    return read_items((folder_store *)base, get_one, items, count, deadline, error);
}

static latens_status write_items(folder_store *store, lt_store_item *items, size_t count, double deadline,
                                 latens_error *error) {
    lt_space *space = &store->space;
    LT_TRY(sweep_incoming(space, error));
    space->ledger = openat(space->root, LT_SPACE_LEDGER, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (space->ledger < 0)
        return lt_file_error("write to", space->path, error);
    latens_status status = each_item(store, put_one, items, count, deadline, error);
    close(space->ledger);
    return status;
}

static latens_status folder_put(lt_kv_store *base, lt_store_item *items, size_t count, double deadline,
                                latens_error *error) {
    folder_store *store = (folder_store *)base;
    lt_space *space = &store->space;
    lt_store_reset(items, count);
    LT_TRY(make_root(space->path, error));
    space->root = open(space->path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (space->root < 0)
        return lt_file_error("open", space->path, error);
    latens_status status = write_items(store, items, count, deadline, error);
    close(space->root);
    return status;
}

static void folder_close(lt_kv_store *base) {
    folder_store *store = (folder_store *)base;
    free(store->space.victims.items);
    free(store->space.path);
    free(store);
}

/* The URL. */

/* "size=100G": a whole number of bytes, or of K, M, G or T, which are powers of 1,024. */
static latens_status parse_cap(const char *query, uint64_t *cap, latens_error *error) {
    static const char name[] = "size=", units[] = "KMGT";
    if (strncmp(query, name, strlen(name)) != 0)
        return LT_FAIL_URL(error, "a folder's only option is ?size=; write a '?' in its name as %%3F");
    const char *number = query + strlen(name), *end = number + strspn(number, "0123456789");
    uint64_t value = strtoull(number, NULL, 10);
    const char *unit = *end && !end[1] ? strchr(units, toupper((unsigned char)*end)) : NULL;
    int shift = unit ? 10 * (int)(unit - units + 1) : 0;
    if ((*end && !unit) || value == 0 || value > (uint64_t)INT64_MAX >> shift)
        return LT_FAIL_URL(error, "size must be a whole number above 0 with K, M, G or T, such as size=100G");
    *cap = value << shift;
    return LATENS_OK;
}

latens_status lt_folder_store_open(char *rest, lt_kv_store **store, latens_error *error) {
    static const lt_store_ops ops = {folder_exists, folder_get, folder_put, folder_close};
    if (*rest != '/')
        return LT_FAIL_URL(error, "a folder needs an absolute path, so three slashes: file:///DIR");
    uint64_t cap = DEFAULT_CAP;
    const char *query = lt_url_cut(rest, '?');
    if (query)
        LT_TRY(parse_cap(query, &cap, error));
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
    *created = (folder_store){{&ops, "file"}, {.path = path, .cap = cap}};
    *store = &created->base;
    return LATENS_OK;
}
