/* Log lines and progress bars on standard error, and result files. */
#include "command/command.h"

#include "base/util.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { BAR_CELLS = 24, SHORT_BAR_CELLS = 10, LOG_PATIENCE_MS = 20 };
static const double BAR_INTERVAL_SECONDS = 0.1;
static const char ERASE_LINE[] = "\r\033[K";

/* The state of standard error, guarded by its lock since any thread may report. */
typedef struct terminal {
    bool bar_shown;
    double drawn_at;
    size_t dropped_lines; /* log lines dropped since the last one written */
    /* The first report of the task at hand, from which its rate is measured. */
    bool has_task;
    double began_at;
    uint64_t first_done, last_done;
} terminal;

cli_size cli_format_bytes(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1024 && unit + 1 < LT_COUNT(units); unit++)
        value /= 1024;
    cli_size size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit ? 2 : 0, value, units[unit]);
    return size;
}

/* A log that nobody reads must not stop the program. A pipe that is writable has room for a whole line. */
static bool can_write(const terminal *t) {
    struct pollfd log = {.fd = STDERR_FILENO, .events = POLLOUT};
    return poll(&log, 1, t->dropped_lines ? 0 : LOG_PATIENCE_MS) > 0;
}

static void on_log(void *user, latens_log_level level, const char *line) {
    terminal *t = user;
    flockfile(stderr);
    if (can_write(t)) {
        char note[80] = "";
        if (t->dropped_lines)
            snprintf(note, sizeof note, "latens: warning: %zu lines of the log were dropped unread\n",
                     t->dropped_lines);
        fprintf(stderr, "%s%slatens: %s%s\n", t->bar_shown ? ERASE_LINE : "", note,
                level == LATENS_LOG_WARNING ? "warning: " : "", line);
        t->bar_shown = false;
        t->dropped_lines = 0;
    } else {
        t->dropped_lines++;
    }
    funlockfile(stderr);
}

/* Lines are cut to fit 80 columns: one that wraps cannot be erased. */
static void draw_bar(const char *task, int task_columns, int cells, double share) {
    char bar[BAR_CELLS + 1] = "";
    memset(bar, '-', (size_t)cells);
    memset(bar, '#', (size_t)(share * cells));
    fprintf(stderr, "%s%.*s [%s]", ERASE_LINE, task_columns, task, bar);
}

static void draw_bytes(const terminal *t, const char *task, uint64_t done, uint64_t total, double now) {
    double rate = now > t->began_at ? (double)(done - t->first_done) / (now - t->began_at) : 0;
    char figures[96];
    int length = snprintf(figures, sizeof figures, " %s/%s", cli_format_bytes(done).text,
                          cli_format_bytes(total).text);
    if (rate >= 1) {
        long left = (long)LT_MIN((double)(total - done) / rate, 100 * 3600 - 1.0);
        length += snprintf(figures + length, sizeof figures - (size_t)length, " %s/s %ld:%02ld:%02ld left",
                           cli_format_bytes((uint64_t)rate).text, left / 3600, left / 60 % 60, left % 60);
    }
    draw_bar(task, 79 - SHORT_BAR_CELLS - 3 - length, SHORT_BAR_CELLS, (double)done / (double)total);
    fputs(figures, stderr);
}

static void show_progress(terminal *t, const char *task, uint64_t done, uint64_t total, bool in_bytes) {
    double now = lt_now();
    flockfile(stderr);
    if (!t->has_task || done < t->last_done) {
        t->began_at = now;
        t->first_done = done;
    }
    t->has_task = done < total;
    t->last_done = done;
    if (done >= total) {
        if (t->bar_shown)
            fputs(ERASE_LINE, stderr);
        t->bar_shown = false;
    } else if (now - t->drawn_at >= BAR_INTERVAL_SECONDS) {
        if (in_bytes) {
            draw_bytes(t, task, done, total, now);
        } else {
            draw_bar(task, 46, BAR_CELLS, (double)done / (double)total);
            fprintf(stderr, " %3.0f%%", 100 * (double)done / (double)total);
        }
        t->bar_shown = true;
        t->drawn_at = now;
    }
    funlockfile(stderr);
}

static void on_progress(void *user, const char *task, uint64_t done, uint64_t total) {
    show_progress(user, task, done, total, true);
}

static terminal state;

void cli_print_error(const latens_error *error) {
    lt_log(&(latens_observer){&state, on_log}, LATENS_LOG_INFO, "error: %s", error->message);
}

const latens_observer *cli_terminal_observer(void) {
    static const latens_observer with_bars = {&state, on_log, on_progress}, plain = {&state, on_log, NULL};
    static const latens_observer silent = {0};
    if (latens_launched_rank() > 0) /* only rank 0 logs, since the others would repeat it */
        return &silent;
    return isatty(STDERR_FILENO) ? &with_bars : &plain;
}

void cli_show_share(const char *task, uint64_t done, uint64_t total) {
    if (cli_terminal_observer()->progress)
        show_progress(&state, task, done, total, false);
}

latens_status cli_write_file(const char *path, const lt_buffer *content, latens_error *error) {
    if (content->failed)
        return LT_FAIL_MEMORY(error);
    FILE *file = fopen(path, "w");
    bool written = file && fwrite(content->data, 1, content->length, file) == content->length;
    if (!file || fclose(file) != 0 || !written)
        return LT_FAIL(error, LATENS_IO, "cannot write %s: %s", path, strerror(errno));
    return LATENS_OK;
}
