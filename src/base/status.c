#include "base/status.h"

#include "base/utf8.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Replaces control characters and bytes that are not UTF-8, which truncation can also leave. */
static void make_one_line(char *text) {
    size_t length = strlen(text);
    for (size_t i = 0; i < length;) {
        size_t bytes;
        if (lt_utf8_next(text + i, length - i, &bytes) != LT_UTF8_VALID)
            text[i++] = '?';
        else if ((unsigned char)text[i] < 0x20 || text[i] == 0x7f)
            text[i++] = ' ';
        else
            i += bytes;
    }
}

void lt_error_set(latens_error *error, latens_status status, const char *param, const char *format, ...) {
    if (!error)
        return;
    latens_error made = {.status = status}; /* the arguments may point into *error */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(made.message, sizeof made.message, format, arguments);
    va_end(arguments);
    snprintf(made.param, sizeof made.param, "%s", param);
    make_one_line(made.message);
    make_one_line(made.param);
    *error = made;
}

void lt_error_prefix(latens_error *error, const char *format, ...) {
    if (!error)
        return;
    char context[sizeof error->message / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    lt_error_set(error, error->status, error->param, "%s: %s", context, error->message);
}

void lt_log(const latens_observer *observer, latens_log_level level, const char *format, ...) {
    if (!observer || !observer->log)
        return;
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    make_one_line(line);
    observer->log(observer->user, level, line);
}

void lt_progress(const latens_observer *observer, const char *task, uint64_t done, uint64_t total) {
    if (observer && observer->progress)
        observer->progress(observer->user, task, done, total);
}
