#include "checkpoint/hub_cache.h"

#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static const char white_space[] = " \t\r\n";

/* NULL when memory runs out. */
LT_PRINTF(2) static char *format(lt_hub_cache *cache, const char *pattern, ...) {
    char *text;
    va_list arguments;
    va_start(arguments, pattern);
    int length = vasprintf(&text, pattern, arguments);
    va_end(arguments);
    if (length < 0)
        return NULL;
    char *kept = lt_arena_strndup(&cache->paths, text, (size_t)length);
    free(text);
    return kept;
}

/* Unit files, .env files and config files leave "~" for the program to expand. `path` may be NULL. */
static const char *expand_home(lt_hub_cache *cache, const char *path) {
    const char *user_home = lt_hub_variable("HOME");
    return path && user_home && strncmp(path, "~/", 2) == 0 ? format(cache, "%s%s", user_home, path + 1)
                                                            : path;
}

static const char *path_variable(lt_hub_cache *cache, const char *name) {
    return expand_home(cache, lt_hub_variable(name));
}

static const char *find_home(lt_hub_cache *cache) {
    const char *folder = path_variable(cache, "HF_HOME");
    if (folder)
        return folder;
    folder = path_variable(cache, "XDG_CACHE_HOME");
    if (folder)
        return format(cache, "%s/huggingface", folder);
    folder = lt_hub_variable("HOME");
    return folder ? format(cache, "%s/.cache/huggingface", folder) : NULL;
}

latens_status lt_hub_cache_open(lt_hub_cache *cache, const char *root, const char *repository,
                                latens_error *error) {
    *cache = (lt_hub_cache){0};
    cache->home = find_home(cache);
    root = root && *root ? expand_home(cache, root) : path_variable(cache, "HF_HUB_CACHE");
    if (!root)
        root = path_variable(cache, "HUGGINGFACE_HUB_CACHE");
    if (!root && !cache->home)
        return LT_FAIL(error, LATENS_INVALID, "there is no folder for downloads: set HF_HOME or HOME");
    if (!root)
        root = format(cache, "%s/hub", cache->home);
    const char *slash = strchr(repository, '/');
    const char *name =
        slash ? format(cache, "models--%.*s--%s", (int)(slash - repository), repository, slash + 1)
              : format(cache, "models--%s", repository);
    if (!root || !name)
        return LT_FAIL_MEMORY(error);
    cache->folder = format(cache, "%s/%s", root, name);
    cache->locks = format(cache, "%s/.locks/%s", root, name);
    return cache->folder && cache->locks ? LATENS_OK : LT_FAIL_MEMORY(error);
}

void lt_hub_cache_close(lt_hub_cache *cache) {
    lt_arena_free(&cache->paths);
}

/* The first word of `text`, or NULL. */
static const char *first_word(lt_hub_cache *cache, const char *text) {
    text += lt_byte_order_mark(text, strlen(text));
    text += strspn(text, white_space);
    return *text ? lt_arena_strndup(&cache->paths, text, strcspn(text, white_space)) : NULL;
}

/* The file's first word. NULL also when `path` is NULL or cannot be read. */
static const char *first_word_of_file(lt_hub_cache *cache, const char *path) {
    lt_buffer content = {0};
    bool read = path && lt_file_read(path, &content, NULL) == LATENS_OK;
    const char *word = read ? first_word(cache, content.data) : NULL;
    lt_buffer_free(&content);
    return word;
}

const char *lt_hub_cache_token(lt_hub_cache *cache, const char *given) {
    const char *token = given ? given : lt_hub_variable("HF_TOKEN");
    if (!token)
        token = lt_hub_variable("HUGGING_FACE_HUB_TOKEN");
    if (token)
        return first_word(cache, token);
    const char *path = path_variable(cache, "HF_TOKEN_PATH");
    return first_word_of_file(cache, path || !cache->home ? path : format(cache, "%s/token", cache->home));
}

const char *lt_hub_cache_snapshot(lt_hub_cache *cache, const char *commit) {
    return format(cache, "%s/snapshots/%s", cache->folder, commit);
}

/* `path` is NULL when memory ran out. It is left as it was. */
static latens_status make_parents(char *path, latens_error *error) {
    if (!path)
        return LT_FAIL_MEMORY(error);
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        bool exists = lt_path_is_folder(path) || mkdir(path, 0777) == 0 || errno == EEXIST;
        latens_status status = exists ? LATENS_OK : lt_file_error("create", path, error);
        *slash = '/';
        LT_TRY(status);
    }
    return LATENS_OK;
}

/* A name beside `path` that only this thread uses. Renaming it makes a change appear all at once. */
static char *scratch_path(lt_hub_cache *cache, const char *path) {
    char *scratch = format(cache, "%s.%d.tmp", path, (int)gettid());
    if (scratch)
        unlink(scratch);
    return scratch;
}

static latens_status write_small_file(lt_hub_cache *cache, char *path, const char *content,
                                      latens_error *error) {
    LT_TRY(make_parents(path, error));
    const char *scratch = scratch_path(cache, path);
    if (!scratch)
        return LT_FAIL_MEMORY(error);
    FILE *file = fopen(scratch, "we");
    if (!file)
        return lt_file_error("create", path, error);
    bool written = fputs(content, file) >= 0;
    if (fclose(file) == 0 && written && rename(scratch, path) == 0)
        return LATENS_OK;
    latens_status status = lt_file_error("write", path, error);
    unlink(scratch);
    return status;
}

static char *ref_path(lt_hub_cache *cache, const char *revision) {
    return format(cache, "%s/refs/%s", cache->folder, revision);
}

bool lt_hub_cache_read_ref(lt_hub_cache *cache, const char *revision, char *commit) {
    const char *word = first_word_of_file(cache, ref_path(cache, revision));
    if (!word || !lt_is_hash(word, LT_SHA1_DIGITS))
        return false;
    memcpy(commit, word, LT_SHA1_DIGITS + 1);
    return true;
}

latens_status lt_hub_cache_write_ref(lt_hub_cache *cache, const char *revision, const char *commit,
                                     latens_error *error) {
    return write_small_file(cache, ref_path(cache, revision), commit, error);
}

static char *mark_path(lt_hub_cache *cache, const lt_hub_file *file) {
    return format(cache, "%s/.no_exist/%s/%s", cache->folder, file->revision, file->name);
}

bool lt_hub_cache_lacks(lt_hub_cache *cache, const lt_hub_file *file) {
    const char *path = mark_path(cache, file);
    return path && access(path, F_OK) == 0;
}

latens_status lt_hub_cache_mark_lacking(lt_hub_cache *cache, const lt_hub_file *file, latens_error *error) {
    return write_small_file(cache, mark_path(cache, file), "", error);
}

/* Closing *lock releases it. A file system without locks is used unlocked: the checksum still guards it. */
static latens_status lock_blob(lt_hub_cache *cache, const char *etag, const char *name,
                               const latens_observer *observer, int *lock, latens_error *error) {
    char *path = format(cache, "%s/%s.lock", cache->locks, etag);
    LT_TRY(make_parents(path, error));
    *lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0664);
    if (*lock < 0)
        return lt_file_error("create", path, error);
    if (flock(*lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        lt_log(observer, LATENS_LOG_INFO, "waiting for another process that is downloading %s", name);
        while (flock(*lock, LOCK_EX) != 0 && errno == EINTR)
            continue;
    }
    return LATENS_OK;
}

static latens_status add_blob(lt_hub_cache *cache, const lt_downloader *downloader, const lt_hub_file *file,
                              const lt_hub_reply *description, latens_error *error) {
    char *blob = format(cache, "%s/blobs/%s", cache->folder, description->etag);
    LT_TRY(make_parents(blob, error));
    if (access(blob, F_OK) == 0) {
        lt_download_advance(downloader, 0, -description->size);
        return LATENS_OK;
    }
    const char *partial = format(cache, "%s.incomplete", blob);
    if (!partial)
        return LT_FAIL_MEMORY(error);
    LT_TRY(lt_hub_download(downloader, file, description, partial, error));
    return rename(partial, blob) == 0 ? LATENS_OK : lt_file_error("create", blob, error);
}

static latens_status link_blob(lt_hub_cache *cache, const lt_hub_file *file, const char *etag,
                               latens_error *error) {
    char *link = format(cache, "%s/snapshots/%s/%s", cache->folder, file->revision, file->name);
    LT_TRY(make_parents(link, error));
    const char *target = format(cache, "../../blobs/%s", etag);
    for (const char *slash = strchr(file->name, '/'); slash && target; slash = strchr(slash + 1, '/'))
        target = format(cache, "../%s", target);
    const char *scratch = scratch_path(cache, link);
    if (!target || !scratch)
        return LT_FAIL_MEMORY(error);
    if (symlink(target, scratch) != 0 || rename(scratch, link) != 0)
        return lt_file_error("create the link", link, error);
    return LATENS_OK;
}

latens_status lt_hub_cache_add(const lt_hub_cache *shared, const lt_downloader *downloader,
                               const lt_hub_file *file, const lt_hub_reply *description,
                               latens_error *error) {
    lt_hub_cache cache = {.folder = shared->folder,
                          .locks = shared->locks}; /* with this thread's own paths */
    int lock = -1;
    latens_status status =
        lock_blob(&cache, description->etag, file->name, downloader->observer, &lock, error);
    if (status == LATENS_OK)
        status = add_blob(&cache, downloader, file, description, error);
    if (status == LATENS_OK)
        status = link_blob(&cache, file, description->etag, error);
    if (lock >= 0)
        close(lock);
    lt_hub_cache_close(&cache);
    return status;
}
