/* Opens the listening socket. */
#include "server/server.h"

#include "base/status.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Returns a listening socket, or -1 with errno set. Connections inherit TCP_NODELAY, without which tokens
 * wait for ACKs, and TCP_NOTSENT_LOWAT, without which the kernel buffers megabytes for a client that reads
 * nothing. */
static int open_socket(const struct addrinfo *address) {
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), on = 1;
    if (fd < 0)
        return -1;
    setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){64 << 10}, sizeof(int));
    if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0 &&
        bind(fd, address->ai_addr, address->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0)
        return fd;
    int cause = errno;
    close(fd);
    errno = cause;
    return -1;
}

static latens_status describe(const char *host, server_socket *listener, latens_error *error) {
    struct sockaddr_storage address;
    socklen_t length = sizeof address;
    char number[NI_MAXHOST], port[NI_MAXSERV];
    if (getsockname(listener->fd, (struct sockaddr *)&address, &length) != 0 ||
        getnameinfo((struct sockaddr *)&address, length, number, sizeof number, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
        close(listener->fd);
        return LT_FAIL(error, LATENS_IO, "cannot find the port that was bound on %s", host);
    }
    listener->host = host;
    listener->is_loopback = strncmp(number, "127.", 4) == 0 || strcmp(number, "::1") == 0;
    snprintf(listener->url, sizeof listener->url, strchr(host, ':') ? "http://[%s]:%s" : "http://%s:%s", host,
             port);
    return LATENS_OK;
}

latens_status server_listen(const char *host, int port, server_socket *listener, latens_error *error) {
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *addresses;
    int failure = getaddrinfo(host, service, &hints, &addresses);
    if (failure)
        return LT_FAIL(error, LATENS_INVALID, "cannot listen on --host '%s': %s", host,
                       gai_strerror(failure));

    listener->fd = -1;
    int cause = 0;
    for (const struct addrinfo *a = addresses; a && listener->fd < 0 && cause != EADDRINUSE; a = a->ai_next) {
        listener->fd = open_socket(a);
        cause = errno;
    }
    freeaddrinfo(addresses);
    if (listener->fd >= 0)
        return describe(host, listener, error);
    if (cause == EADDRINUSE)
        return LT_FAIL(
            error, LATENS_IO,
            "port %d on %s is already in use; stop the program that has it or choose another --port", port,
            host);
    return LT_FAIL(error, LATENS_IO, "cannot listen on %s port %d: %s; choose another --host or --port", host,
                   port, strerror(cause));
}
