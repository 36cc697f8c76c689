/* Conventions shared by all Latens headers.
 *
 * Errors. A function that can fail returns a latens_status and, on failure, fills the latens_error passed
 * last, which may be NULL. The library never exits, aborts on input, or prints.
 *
 * Structs. Where the first field is `size`, the side that allocates the struct sets it to its sizeof. Any
 * other value is LATENS_INVALID. A release that changes a struct's layout also changes the library's soname.
 *
 * Text is UTF-8. Where it comes with a length it may contain NUL. */
#ifndef LATENS_STATUS_H
#define LATENS_STATUS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum latens_status {
    LATENS_OK = 0,
    LATENS_INVALID = 1,     /* an argument, a request or a file's content is wrong */
    LATENS_UNSUPPORTED = 2, /* well formed, but asks for something that is not implemented */
    LATENS_NOT_FOUND = 3,
    LATENS_NO_MEMORY = 4,
    LATENS_IO = 5,      /* a file or the network failed */
    LATENS_DEVICE = 6,  /* the GPU or its driver failed */
    LATENS_NUMERIC = 7, /* the model produced NaN or infinity */
    LATENS_INTERNAL = 8
} latens_status;

typedef struct latens_error {
    latens_status status;
    char param[64];    /* the request field or option at fault, or empty */
    char message[768]; /* one line that names the cause and, where there is one, the remedy */
} latens_error;

typedef enum latens_log_level { LATENS_LOG_INFO = 0, LATENS_LOG_WARNING = 1 } latens_log_level;

/* How the library reports while it works. Either function may be NULL, and may be called from any of the
 * library's threads. */
typedef struct latens_observer {
    void *user;
    void (*log)(void *user, latens_log_level level, const char *line);
    /* `done` and `total` count bytes. A task ends with done == total. */
    void (*progress)(void *user, const char *task, uint64_t done, uint64_t total);
} latens_observer;

/* "MAJOR.MINOR.PATCH". */
const char *latens_version(void);

/* Releases memory that a function's comment says the caller owns. */
void latens_free(void *memory);

#ifdef __cplusplus
}
#endif
#endif
