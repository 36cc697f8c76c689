/* Reading files. Errors name the path, and a file that is not there is LATENS_NOT_FOUND. */
#ifndef LT_BASE_FILE_H
#define LT_BASE_FILE_H

#include "base/containers.h"

/* "FOLDER/NAME", which the caller frees. NULL when memory runs out. */
char *lt_path_join(const char *folder, const char *name);

/* Whether `name` is a relative path that cannot leave the folder it is joined to. */
bool lt_path_stays_inside(const char *name);

/* The two tests of a path follow symbolic links. */
bool lt_path_is_folder(const char *path);
bool lt_file_exists(const char *folder, const char *name);

/* Whether the folder has this name, even as a link that leads nowhere. Optional files are sought with this,
 * so that one which is listed and cannot be read is an error. */
bool lt_file_is_listed(const char *folder, const char *name);

/* Appends the file's bytes, so `content->data` is a C string afterwards. Pipes work too. */
latens_status lt_file_read(const char *path, lt_buffer *content, latens_error *error);

/* A regular file, mapped read-only. `data` is NULL when the file is empty. */
typedef struct lt_mapping {
    const char *data;
    size_t length;
} lt_mapping;

latens_status lt_file_map(const char *path, lt_mapping *mapping, latens_error *error);
void lt_file_unmap(lt_mapping *mapping);

/* Drops bytes from resident memory, if they are the mapping's. They stay readable. */
void lt_file_evict(const lt_mapping *mapping, const void *bytes, size_t length);

/* The length of the UTF-8 byte-order mark that `text` starts with: 3 or 0. */
size_t lt_byte_order_mark(const char *text, size_t length);

/* Fails, with the remedy, when `content` is the stub that Git leaves in place of a large file. */
latens_status lt_refuse_lfs_pointer(const char *path, const char *content, size_t length,
                                    latens_error *error);

/* The error for a system call on `path` that has just failed: "cannot VERB PATH: REASON". */
latens_status lt_file_error(const char *verb, const char *path, latens_error *error);

#endif
