/* hub_driver config|text|weights MODEL [REVISION]: prints the model's local folder. Log lines, progress and
 * the message of a failure go to standard error. */
#include "checkpoint/hub.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void print_log(void *user, latens_log_level level, const char *line) {
    fprintf(user, "%s: %s\n", level == LATENS_LOG_WARNING ? "warning" : "info", line);
}

static void print_progress(void *user, const char *task, uint64_t done, uint64_t total) {
    fprintf(user, "progress: %s %" PRIu64 "/%" PRIu64 "\n", task, done, total);
}

int main(int argc, char **argv) {
    if (argc != 3 && argc != 4)
        return 2;
    lt_hub_files files = strcmp(argv[1], "config") == 0 ? LT_HUB_CONFIG
                         : strcmp(argv[1], "text") == 0 ? LT_HUB_TEXT
                                                        : LT_HUB_WEIGHTS;
    latens_observer observer = {stderr, print_log, print_progress};
    char *folder;
    latens_error error;
    if (lt_hub_resolve(argv[2], (lt_hub_source){.revision = argv[3]}, files, &observer, &folder, &error) !=
        LATENS_OK) {
        fprintf(stderr, "error: %s\n", error.message);
        return 1;
    }
    puts(folder);
    free(folder);
    return 0;
}
