/* Log lines and progress bars on standard error, and result files. */
#include "cli/cli.h"

#include "base/util.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { BAR_CELLS = 24 };
static const double BAR_INTERVAL_SECONDS = 0.1;
static const char ERASE_LINE[] = "\r\033[K";

/* Guarded by the lock of stderr, since any thread may report. */
typedef struct terminal {
    bool bar_shown;
    double drawn_at;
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

static void on_log(void *user, latens_log_level level, const char *line) {
    terminal *t = user;
    flockfile(stderr);
    fprintf(stderr, "%slatens: %s%s\n", t->bar_shown ? ERASE_LINE : "",
            level == LATENS_LOG_WARNING ? "warning: " : "", line);
    t->bar_shown = false;
    funlockfile(stderr);
}

static void draw_bar(const char *task, double share) {
    char bar[BAR_CELLS + 1] = "";
    memset(bar, '-', BAR_CELLS);
    memset(bar, '#', (size_t)(share * BAR_CELLS));
    /* Cut to fit 80 columns: a line that wraps cannot be erased. */
    fprintf(stderr, "%s%.46s [%s] %3.0f%%", ERASE_LINE, task, bar, 100 * share);
}

static void on_progress(void *user, const char *task, uint64_t done, uint64_t total) {
    terminal *t = user;
    double now = lt_now();
    flockfile(stderr);
    if (done >= total) {
        if (t->bar_shown)
            fputs(ERASE_LINE, stderr);
        t->bar_shown = false;
    } else if (now - t->drawn_at >= BAR_INTERVAL_SECONDS) {
        draw_bar(task, (double)done / (double)total);
        *t = (terminal){.bar_shown = true, .drawn_at = now};
    }
    funlockfile(stderr);
}

static terminal state;

void cli_print_error(const latens_error *error) {
    lt_log(&(latens_observer){&state, on_log}, LATENS_LOG_INFO, "error: %s", error->message);
}

const latens_observer *cli_terminal_observer(void) {
    static const latens_observer with_bars = {&state, on_log, on_progress}, plain = {&state, on_log, NULL};
    static const latens_observer silent = {0};
    if (latens_launched_rank() > 0) /* rank 0 has the same to say */
        return &silent;
    return isatty(STDERR_FILENO) ? &with_bars : &plain;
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
