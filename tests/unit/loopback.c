#include "loopback.h"

#include "base/util.h"

#include <arpa/inet.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

static struct sockaddr_in address_of(int port) {
    return (struct sockaddr_in){AF_INET, htons((uint16_t)port), {htonl(INADDR_LOOPBACK)}};
}

int loopback_bind(int *port) {
    int file = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_in address = address_of(0);
    assert_int_equal(bind(file, (struct sockaddr *)&address, sizeof address), 0);
    assert_int_equal(getsockname(file, (struct sockaddr *)&address, &(socklen_t){sizeof address}), 0);
    *port = ntohs(address.sin_port);
    return file;
}

int loopback_connect(int port) {
    int file = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_in address = address_of(port);
    if (connect(file, (struct sockaddr *)&address, sizeof address) == 0)
        return file;
    close(file);
    return -1;
}

pid_t child_start(void) {
    pid_t child = fork();
    assert_true(child >= 0);
    if (!child)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return child;
}

void child_kill(pid_t *child) {
    if (*child) {
        kill(*child, SIGKILL);
        waitpid(*child, NULL, 0);
    }
    *child = 0;
}

pid_t redis_start(const char *folder, int port, const char *const *options) {
    char number[16];
    snprintf(number, sizeof number, "%d", port);
    const char *words[32] = {"redis-server", "--bind", "127.0.0.1", "--port",   number,
                             "--save",       "",       "--logfile", "/dev/null"};
    for (size_t count = 9; *options;)
        words[count++] = *options++;
    pid_t child = child_start();
    if (!child) {
        if (chdir(folder) == 0)
            execvp(words[0], (char *const *)words);
        _exit(EXIT_FAILURE);
    }
    int probe;
    for (; (probe = loopback_connect(port)) < 0; usleep(2000))
        if (waitpid(child, NULL, WNOHANG) != 0)
            fail_msg("redis-server did not start: is it installed?");
    close(probe);
    return child;
}

void redis_ask(int port, const char *name, const char *key, const void *value, size_t bytes,
               lt_buffer *reply) {
    int file = loopback_connect(port);
    dprintf(file, "*%d\r\n$%zu\r\n%s\r\n$%zu\r\n%s\r\n", value ? 3 : 2, strlen(name), name, strlen(key), key);
    if (value) {
        dprintf(file, "$%zu\r\n", bytes);
        assert_int_equal(write(file, value, bytes), bytes);
        dprintf(file, "\r\n");
    }
    dprintf(file, "QUIT\r\n");
    lt_buffer_truncate(reply, 0);
    char chunk[4096];
    for (ssize_t length; (length = read(file, chunk, sizeof chunk)) > 0;)
        lt_buffer_append(reply, chunk, (size_t)length);
    lt_buffer_truncate(reply, reply->length - strlen("+OK\r\n"));
    close(file);
}

pid_t impostor_start(int listener, const char *reply, int pause) {
    assert_int_equal(listen(listener, 4), 0);
    pid_t child = child_start();
    if (child)
        return child;
    for (;;) {
        int file = accept(listener, NULL, NULL);
        char request[4096];
        ssize_t moved = read(file, request, sizeof request);
        for (const char *at = reply; *at && moved > 0; at += moved) {
            moved = send(file, at, pause ? 1 : strlen(at), MSG_NOSIGNAL);
            usleep((useconds_t)pause);
        }
        close(file);
    }
}

void assert_exits_well(pid_t child) {
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}
