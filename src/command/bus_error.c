/* Reading a mapped file that has been cut short, or whose disk fails, raises SIGBUS. Checkpoints are mapped
 * while they load, so the program answers that with the file's name. */
#include "command/command.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_LINE = 4096 };

/* The functions in this file are async-signal-safe. */

static bool read_line(int file, char *line) {
    size_t length = 0;
    for (char next; read(file, &next, 1) == 1;) {
        line[length] = '\0';
        if (next == '\n')
            return true;
        if (length < MAX_LINE - 1)
            line[length++] = next;
    }
    return false;
}

static uintptr_t read_hex(const char **text) {
    static const char digits[] = "0123456789abcdef";
    uintptr_t value = 0;
    for (const char *digit; **text && (digit = strchr(digits, **text)); ++*text)
        value = 16 * value + (uintptr_t)(digit - digits);
    return value;
}

/* A line of /proc/self/maps is "START-END ... PATH". */
static const char *find_mapped_file(uintptr_t address, char *line) {
    int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
    while (read_line(maps, line)) {
        const char *text = line;
        uintptr_t start = read_hex(&text);
        text += *text == '-';
        if (address >= start && address < read_hex(&text))
            return strchr(text, '/');
    }
    return NULL;
}

/* Without a file to blame, the signal takes its default action. */
static void on_bus_error(int number, siginfo_t *info, void *context) {
    (void)context;
    char line[MAX_LINE];
    const char *path = info->si_code == BUS_ADRERR ? find_mapped_file((uintptr_t)info->si_addr, line) : NULL;
    if (!path) {
        signal(number, SIG_DFL);
        raise(number);
        return;
    }
    const char *parts[] = {"latens: error: ", path,
                           " was cut short or became unreadable while it was being read\n"};
    for (size_t i = 0;
         i < sizeof parts / sizeof *parts && write(STDERR_FILENO, parts[i], strlen(parts[i])) >= 0;)
        i++;
    _exit(EXIT_FAILURE);
}

void cli_explain_bus_errors(void) {
    sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO}, NULL);
}
