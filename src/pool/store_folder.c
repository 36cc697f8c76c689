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
    lt_space space;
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
static bool find_by_listing(const lt_space *space, lt_store_item **items, size_t count) {
    int shard = items[0]->key.bytes[0];
    DIR *listing = lt_space_list_shard(space, shard);
    if (!listing)
        return errno == ENOENT;
    size_t budget = count * LISTED_PER_KEY;
    lt_store_item listed, *wanted = &listed;
    for (; budget && lt_space_next_value(listing, shard, &listed.key); budget--) {
        lt_store_item **found = bsearch(&wanted, items, count, sizeof *items, by_key);
        while (found && found > items && by_key(found - 1, &wanted) == 0) /* a key may come more than once */
            found--;
        for (; found && found < items + count && by_key(found, &wanted) == 0; found++)
            (*found)->done = true;
    }
    closedir(listing);
    return budget > 0;
}

static latens_status find_in_shard(const lt_space *space, lt_store_item **items, size_t count,
                                   double deadline, latens_error *error) {
    LT_TRY(lt_space_check_deadline(space, deadline, error));
    if (count >= LIST_FROM_KEYS && find_by_listing(space, items, count))
        return LATENS_OK;
    for (size_t i = 0; i < count; i++) {
        LT_TRY(lt_space_check_deadline(space, deadline, error));
        struct stat info;
        items[i]->done = fstatat(space->root, lt_value_path_of(&items[i]->key).text, &info, 0) == 0;
        if (!items[i]->done && errno != ENOENT)
            return lt_file_error("look in", space->path, error);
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
        status = find_in_shard(&store->space, sorted + start, end - start, deadline, error);
    }
    free(sorted);
    return status;
}

/* Reading. */

/* `*file` is -1 if there is no such value. */
static latens_status open_value(const lt_space *space, const lt_store_item *item, double deadline, int *file,
                                latens_error *error) {
    *file = -1;
    LT_TRY(lt_space_check_deadline(space, deadline, error));
    *file = openat(space->root, lt_value_path_of(&item->key).text, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    return *file >= 0 || errno == ENOENT ? LATENS_OK : lt_file_error("read from", space->path, error);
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

/* How often this thread has slept. */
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
            status = open_value(&store->space, &items[opened], deadline, ahead, error);
            if (*ahead >= 0 && window > 1)
                posix_fadvise(*ahead, 0, 0, POSIX_FADV_WILLNEED);
        }
        int file = files[next % READ_AHEAD];
        if (file < 0)
            continue;
        if (status == LATENS_OK)
            status = lt_space_check_deadline(&store->space, deadline, error);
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
        LT_TRY(open_value(&store->space, &items[i], deadline, &file, error));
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

static latens_status write_value(lt_space *space, lt_store_item *item, double deadline, latens_error *error) {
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

static latens_status write_items(folder_store *store, lt_store_item *items, size_t count, double deadline,
                                 latens_error *error) {
    lt_space *space = &store->space;
    LT_TRY(sweep_incoming(space, error));
    LT_TRY(lt_space_open_ledger(space, error));
    latens_status status = LATENS_OK;
    for (size_t i = 0; i < count && status == LATENS_OK; i++)
        status = write_value(space, &items[i], deadline, error);
    close(space->ledger);
    return status;
}

static latens_status remove_items(folder_store *store, lt_store_item *items, size_t count, double deadline,
                                  latens_error *error) {
    lt_space *space = &store->space;
    LT_TRY(lt_space_open_ledger(space, error));
    latens_status status = LATENS_OK;
    for (size_t i = 0; i < count && status == LATENS_OK; i++)
        status = lt_space_remove(space, &items[i].key, deadline, &items[i].done, error);
    close(space->ledger);
    return status;
}

/* The calls. */

static latens_status run(lt_kv_store *base, batch_call *call, lt_store_item *items, size_t count,
                         double deadline, latens_error *error) {
    folder_store *store = (folder_store *)base;
    lt_space *space = &store->space;
    lt_store_reset(items, count);
    if (!count)
        return LATENS_OK;
    bool writes = call == write_items;
    if (writes)
        LT_TRY(make_root(space->path, error));
    space->root = open(space->path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (space->root < 0) /* a folder that is not there yet is empty */
        return errno == ENOENT && !writes ? LATENS_OK : lt_file_error("open", space->path, error);
    latens_status status = call(store, items, count, deadline, error);
    close(space->root);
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
    static const lt_store_ops ops = {folder_exists, folder_get,        folder_put,
                                     folder_close,  folder_read_plain, folder_remove};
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
