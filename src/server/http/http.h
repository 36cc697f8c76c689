/* HTTP/1.1 on an event loop: whole requests in, whole or streamed replies out, and notice of clients that
 * leave. Everything here is for the loop's thread. No function here calls a handler or frees an exchange:
 * only the loop's own events do. */
#ifndef LT_SERVER_HTTP_HTTP_H
#define LT_SERVER_HTTP_HTTP_H

#include "base/containers.h"
#include "server/budget.h"

typedef struct http_server http_server;

/* One request and its reply. The handler may use it until it has called http_reply or http_end_stream, or has
 * heard that the client is gone. */
typedef struct http_exchange http_exchange;

typedef struct http_config {
    int listener;          /* a listening socket, which the caller closes */
    memory_budget *budget; /* charged for requests that are arriving, and for unread replies */
    size_t max_body_bytes;
    int idle_seconds; /* how long a client may stall while sending or reading */
    void *user;
    /* The headers have come. If the handler replies now, the body is not kept and on_request is not called.
     */
    void (*on_headers)(void *user, http_exchange *exchange);
    void (*on_request)(void *user, http_exchange *exchange); /* the body has come too */
    /* The request cannot be received, and the handler must reply so. Its method and path may be empty. */
    void (*on_refusal)(void *user, http_exchange *exchange, int status, const latens_error *reason);
    void (*on_idle)(void *user); /* the last open exchange has ended */
} http_config;

/* NULL when memory or descriptors run out. */
http_server *http_server_create(struct event_base *base, const http_config *config);

/* Closes every connection. */
void http_server_destroy(http_server *server);

/* Whether no request is open and every reply has been written. */
bool http_server_is_idle(const http_server *server);

/* HEAD is reported as GET, and its reply loses the body. */
const char *http_method(const http_exchange *exchange);
const char *http_path(const http_exchange *exchange);
const char *http_header(const http_exchange *exchange, const char *name); /* NULL if the header is absent */

/* For on_headers: whether a body is to follow. */
bool http_has_body(const http_exchange *exchange);

/* Takes over the body. The caller frees it, and charges the budget for it until then. */
lt_buffer http_take_body(http_exchange *exchange);

/* `on_gone` is called if the connection ends before the reply has. */
void http_watch(http_exchange *exchange, void (*on_gone)(void *user), void *user);

/* A value with a line break is left out. */
void http_set_header(http_exchange *exchange, const char *name, const char *value);

/* Closes the connection after the reply. */
void http_end_keep_alive(http_exchange *exchange);

/* Takes over the memory of `body`, which may be NULL. If it has failed, the reply is an empty 500. */
void http_reply(http_exchange *exchange, int status, const char *content_type, lt_buffer *body);

/* Server-sent events. Writes never block: what the client has not read waits in memory. http_write_stream
 * empties `events`, and is false when memory runs out. */
void http_begin_stream(http_exchange *exchange);
bool http_write_stream(http_exchange *exchange, lt_buffer *events);
void http_end_stream(http_exchange *exchange);

#endif
