/* A TCP connection on which nothing waits beyond a deadline, the name lookup included, and which raises no
 * SIGPIPE. After a failure the stream is at no known place: disconnect. */
#ifndef LT_POOL_STORE_SOCKET_H
#define LT_POOL_STORE_SOCKET_H

#include "base/status.h"

#include <sys/uio.h>

enum { LT_HOST_BYTES = 256, LT_PORT_BYTES = 6 };

typedef struct lt_socket {
    char host[LT_HOST_BYTES], port[LT_PORT_BYTES];
    double deadline;              /* on the clock of lt_now */
    int file;                     /* -1 when not connected */
    struct lt_dns_lookup *lookup; /* a name lookup that has outlasted its deadline, or NULL */
    size_t start, end;            /* the part of `input` that has not been taken */
    char input[4096];
} lt_socket;

/* Whether it is connected and the peer has neither hung up nor sent anything unasked. */
bool lt_socket_is_idle(const lt_socket *socket);

latens_status lt_socket_connect(lt_socket *socket, latens_error *error);
void lt_socket_disconnect(lt_socket *socket);
void lt_socket_free(lt_socket *socket);

/* Sends all of `parts`, and overwrites that array as it goes. */
latens_status lt_socket_send(lt_socket *socket, struct iovec *parts, size_t count, latens_error *error);

/* Fills `data`, straight from the kernel. With NULL the bytes are dropped. */
latens_status lt_socket_receive(lt_socket *socket, void *data, uint64_t bytes, latens_error *error);

/* The text up to the next CR LF, without it. It is valid until the next call. */
latens_status lt_socket_receive_line(lt_socket *socket, char **line, latens_error *error);

#endif
