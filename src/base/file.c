#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

char *lt_path_join(const char *folder, const char *name) {
    size_t length = strlen(folder);
    const char *separator = length && folder[length - 1] != '/' ? "/" : "";
    char *path;
    return asprintf(&path, "%s%s%s", folder, separator, name) < 0 ? NULL : path;
}

bool lt_path_stays_inside(const char *name) {
    for (;;) {
        size_t length = strcspn(name, "/");
        if (length <= 2 && strspn(name, ".") == length) /* "", "." or ".." */
            return false;
        if (!name[length])
            return true;
        name += length + 1;
    }
}

bool lt_path_is_folder(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

bool lt_file_exists(const char *folder, const char *name) {
    int base = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (base < 0)
        return false;
    struct stat info;
    bool exists = fstatat(base, name, &info, 0) == 0 && !S_ISDIR(info.st_mode);
    close(base);
    return exists;
}

bool lt_file_is_listed(const char *folder, const char *name) {
    int base = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (base < 0)
        return false;
    struct stat info;
    bool listed = fstatat(base, name, &info, AT_SYMLINK_NOFOLLOW) == 0;
    close(base);
    return listed;
}

latens_status lt_file_error(const char *verb, const char *path, latens_error *error) {
    int code = errno;
    char scratch[128];
    const char *reason = strerror_r(code, scratch, sizeof scratch);
    struct stat info;
    if ((code == ENOENT || code == ENOTDIR) && lstat(path, &info) == 0 && S_ISLNK(info.st_mode))
        return LT_FAIL(error, LATENS_IO,
                       "cannot %s %s: it is a link to a file that is missing; copy or download the folder "
                       "again, following links",
                       verb, path);
    if (code == ENOENT || code == ENOTDIR)
        return LT_FAIL(error, LATENS_NOT_FOUND, "cannot %s %s: %s", verb, path, reason);
    return LT_FAIL(error, LATENS_IO, "cannot %s %s: %s", verb, path, reason);
}

static latens_status read_all(int file, const char *path, lt_buffer *content, latens_error *error) {
    for (;;) {
        char chunk[16 << 10];
        ssize_t length = read(file, chunk, sizeof chunk);
        if (length < 0 && errno == EINTR)
            continue;
        if (length < 0)
            return lt_file_error("read", path, error);
        lt_buffer_append(content, chunk, (size_t)length);
        if (content->failed)
            return LT_FAIL_MEMORY(error);
        if (length == 0)
            return LATENS_OK;
    }
}

latens_status lt_file_read(const char *path, lt_buffer *content, latens_error *error) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return lt_file_error("open", path, error);
    latens_status status = read_all(file, path, content, error);
    close(file);
    return status;
}

static latens_status map_all(int file, const char *path, lt_mapping *mapping, latens_error *error) {
    struct stat info;
    if (fstat(file, &info) != 0)
        return lt_file_error("read", path, error);
    if (!S_ISREG(info.st_mode))
        return LT_FAIL(error, LATENS_IO, "cannot read %s: it is not a regular file", path);
    if (info.st_size == 0)
        return LATENS_OK;
    void *data = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    if (data == MAP_FAILED)
        return lt_file_error("map", path, error);
    *mapping = (lt_mapping){data, (size_t)info.st_size};
    return LATENS_OK;
}

latens_status lt_file_map(const char *path, lt_mapping *mapping, latens_error *error) {
    *mapping = (lt_mapping){0};
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* opening a pipe would otherwise wait */
    if (file < 0)
        return lt_file_error("open", path, error);
    latens_status status = map_all(file, path, mapping, error);
    close(file);
    return status;
}

void lt_file_unmap(lt_mapping *mapping) {
    if (mapping->data)
        munmap((void *)mapping->data, mapping->length);
    *mapping = (lt_mapping){0};
}

void lt_file_evict(const lt_mapping *mapping, const void *bytes, size_t length) {
    size_t offset = (uintptr_t)bytes - (uintptr_t)mapping->data;
    if (offset >= mapping->length || length > mapping->length - offset)
        return;
    /* Whoever reads the rest of the first or last page just faults it in again. */
    size_t slack = offset % (size_t)sysconf(_SC_PAGESIZE);
    madvise((void *)(mapping->data + offset - slack), slack + length, MADV_DONTNEED);
}

size_t lt_byte_order_mark(const char *text, size_t length) {
    return length >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}

latens_status lt_refuse_lfs_pointer(const char *path, const char *content, size_t length,
                                    latens_error *error) {
    static const char start[] = "version https://git-lfs";
    if (length < sizeof start - 1 || memcmp(content, start, sizeof start - 1) != 0)
        return LATENS_OK;
    return LT_FAIL(error, LATENS_INVALID,
                   "%s is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder", path);
}
