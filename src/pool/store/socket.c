#include "pool/store/socket.h"

#include "pool/store/kinds.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

static latens_status fail(const char *verb, int code, latens_error *error) {
    char scratch[128];
    return LT_FAIL(error, LATENS_IO, "cannot %s: %s", verb,
                   code == ETIMEDOUT ? "timed out" : strerror_r(code, scratch, sizeof scratch));
}

/* 0 once `file` is ready, or an error number. */
static int await(int file, short events, double deadline) {
    for (;;) {
        double left = deadline - lt_now();
        if (left <= 0)
            return ETIMEDOUT;
        int ready = poll(&(struct pollfd){file, events}, 1, (int)(LT_MIN(left, 3600) * 1000) + 1);
        if (ready > 0)
            return 0;
        if (ready < 0 && errno != EINTR)
            return errno;
    }
}

/* Name lookup. getaddrinfo has no timeout, so it runs in a thread that the socket can walk away from. */

typedef struct lt_dns_lookup {
    char host[LT_HOST_BYTES], port[LT_PORT_BYTES];
    atomic_int owners;
    int finished; /* an eventfd */
    atomic_int failure;
    struct addrinfo *addresses;
} lt_dns_lookup;

static void release(lt_dns_lookup *lookup) {
    if (!lookup || atomic_fetch_sub(&lookup->owners, 1) > 1)
        return;
    if (lookup->addresses)
        freeaddrinfo(lookup->addresses);
    close(lookup->finished);
    free(lookup);
}

static void *look_up(void *argument) {
    lt_dns_lookup *lookup = argument;
    const struct addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    atomic_store(&lookup->failure, getaddrinfo(lookup->host, lookup->port, &hints, &lookup->addresses));
    eventfd_write(lookup->finished, 1);
    release(lookup);
    return NULL;
}

static latens_status start_lookup(lt_socket *s, latens_error *error) {
    lt_dns_lookup *lookup = malloc(sizeof *lookup);
    if (!lookup)
        return LT_FAIL_MEMORY(error);
    *lookup = (lt_dns_lookup){.owners = 2, .finished = eventfd(0, EFD_CLOEXEC)};
    memcpy(lookup->host, s->host, sizeof s->host);
    memcpy(lookup->port, s->port, sizeof s->port);
    int code = lookup->finished < 0 ? errno : lt_start_detached_thread(look_up, lookup);
    if (code) {
        if (lookup->finished >= 0)
            close(lookup->finished);
        free(lookup);
        return fail("look up the name", code, error);
    }
    s->lookup = lookup;
    return LATENS_OK;
}

/* Connecting. */

/* 0, or an error number. */
static int connect_to(lt_socket *s, const struct addrinfo *address, double deadline) {
    s->file = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (s->file < 0)
        return errno;
    setsockopt(s->file, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    int code = connect(s->file, address->ai_addr, address->ai_addrlen) == 0 ? 0 : errno;
    if (code == EINPROGRESS && (code = await(s->file, POLLOUT, deadline)) == 0)
        getsockopt(s->file, SOL_SOCKET, SO_ERROR, &code, &(socklen_t){sizeof code});
    if (code)
        lt_socket_disconnect(s);
    return code;
}

static latens_status connect_to_any(lt_socket *s, lt_dns_lookup *lookup, latens_error *error) {
    int code = atomic_load(&lookup->failure);
    if (code)
        return LT_FAIL(error, LATENS_IO, "cannot look up the name: %s", gai_strerror(code));
    for (const struct addrinfo *address = lookup->addresses; address; address = address->ai_next) {
        /* An address that never answers leaves half of the time to the others. */
        code = connect_to(s, address, address->ai_next ? (lt_now() + s->deadline) / 2 : s->deadline);
        if (!code)
            return LATENS_OK;
    }
    return fail("connect", code, error);
}

latens_status lt_socket_connect(lt_socket *s, latens_error *error) {
    lt_socket_disconnect(s);
    if (!s->lookup)
        LT_TRY(start_lookup(s, error));
    int code = await(s->lookup->finished, POLLIN, s->deadline);
    if (code)
        return fail("look up the name", code, error);
    latens_status status = connect_to_any(s, s->lookup, error);
    release(s->lookup);
    s->lookup = NULL;
    return status;
}

bool lt_socket_is_idle(const lt_socket *s) {
    return s->file >= 0 && s->start == s->end && poll(&(struct pollfd){s->file, POLLIN}, 1, 0) == 0;
}

void lt_socket_disconnect(lt_socket *s) {
    if (s->file >= 0)
        close(s->file);
    s->file = -1;
    s->start = s->end = 0;
}

void lt_socket_free(lt_socket *s) {
    lt_socket_disconnect(s);
    release(s->lookup);
}

/* Sending and receiving. */

/* Moves at least one byte in the direction POLLIN or POLLOUT. */
static latens_status move_some(lt_socket *s, short direction, struct iovec *parts, size_t count,
                               size_t *moved, latens_error *error) {
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    int code = lt_now() < s->deadline ? 0 : ETIMEDOUT;
    while (!code) {
        ssize_t result =
            direction == POLLIN ? recvmsg(s->file, &message, 0) : sendmsg(s->file, &message, MSG_NOSIGNAL);
        if (result == 0)
            return LT_FAIL(error, LATENS_IO, "the server closed the connection");
        if (result > 0) {
            *moved = (size_t)result;
            return LATENS_OK;
        }
        code = errno == EAGAIN || errno == EINTR ? await(s->file, direction, s->deadline) : errno;
    }
    return fail(direction == POLLIN ? "receive" : "send", code, error);
}

latens_status lt_socket_send(lt_socket *s, struct iovec *parts, size_t count, latens_error *error) {
    for (size_t moved = 0; lt_parts_advance(parts, count, moved);)
        LT_TRY(move_some(s, POLLOUT, parts, count, &moved, error));
    return LATENS_OK;
}

/* Adds to `input`, which must not be full. */
static latens_status fill(lt_socket *s, latens_error *error) {
    memmove(s->input, s->input + s->start, s->end - s->start);
    s->end -= s->start;
    s->start = 0;
    size_t moved = 0;
    LT_TRY(
        move_some(s, POLLIN, &(struct iovec){s->input + s->end, sizeof s->input - s->end}, 1, &moved, error));
    s->end += moved;
    return LATENS_OK;
}

latens_status lt_socket_receive(lt_socket *s, void *data, uint64_t bytes, latens_error *error) {
    for (uint64_t done = 0; done < bytes;) {
        size_t moved = LT_MIN(s->end - s->start, bytes - done);
        if (moved) {
            if (data)
                memcpy((char *)data + done, s->input + s->start, moved);
            s->start += moved;
        } else if (data && bytes - done >= sizeof s->input) {
            LT_TRY(
                move_some(s, POLLIN, &(struct iovec){(char *)data + done, bytes - done}, 1, &moved, error));
        } else {
            LT_TRY(fill(s, error));
        }
        done += moved;
    }
    return LATENS_OK;
}

latens_status lt_socket_receive_line(lt_socket *s, char **line, latens_error *error) {
    char *end;
    while (!(end = memmem(s->input + s->start, s->end - s->start, "\r\n", 2))) {
        if (s->end - s->start == sizeof s->input)
            return LT_FAIL(error, LATENS_IO, "the server sent a line of over %zu bytes", sizeof s->input);
        LT_TRY(fill(s, error));
    }
    *end = '\0';
    *line = s->input + s->start;
    s->start = (size_t)(end + 2 - s->input);
    return LATENS_OK;
}
