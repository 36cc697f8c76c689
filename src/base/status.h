/* Filling in errors, passing them up, and reporting to an observer. */
#ifndef LT_BASE_STATUS_H
#define LT_BASE_STATUS_H

#include "latens/status.h"

#define LT_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* Returns from the calling function unless `call` gives LATENS_OK. */
#define LT_TRY(call)                       \
    do {                                   \
        latens_status lt_status_ = (call); \
        if (lt_status_ != LATENS_OK)       \
            return lt_status_;             \
    } while (0)

/* Each fills `error`, which may be NULL, and is the status: `return LT_FAIL(error, LATENS_IO, ...)`.
 * They are macros so that static analysis sees which status is returned. */
#define LT_FAIL(error, status, ...) (lt_error_set(error, status, "", __VA_ARGS__), (status))
#define LT_FAIL_PARAM(error, status, param, ...) (lt_error_set(error, status, param, __VA_ARGS__), (status))
#define LT_FAIL_MEMORY(error) LT_FAIL(error, LATENS_NO_MEMORY, "out of memory")

/* The message always ends up as one line of valid UTF-8, whatever text was formatted into it. */
void lt_error_set(latens_error *error, latens_status status, const char *param, const char *format, ...)
    LT_PRINTF(4);

/* Puts "CONTEXT: " before the message. */
void lt_error_prefix(latens_error *error, const char *format, ...) LT_PRINTF(2);

/* `observer` may be NULL. */
void lt_log(const latens_observer *observer, latens_log_level level, const char *format, ...) LT_PRINTF(3);
void lt_progress(const latens_observer *observer, const char *task, uint64_t done, uint64_t total);

#endif
