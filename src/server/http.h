/* HTTP on an event loop: whole requests in, whole or streamed replies out, and notice of clients that leave.
 * Everything here is for the loop's thread. */
#ifndef LT_SERVER_HTTP_H
#define LT_SERVER_HTTP_H

#include "base/containers.h"

#include <event2/buffer.h>
#include <event2/event.h>

typedef struct http_server http_server;

/* One request and its reply. The handler may use it until it has called http_reply or http_end_stream, or has
 * heard that the client is gone. */
typedef struct http_exchange http_exchange;

typedef struct http_config {
    int listener;          /* stays the caller's */
    size_t max_body_bytes; /* beyond it, libevent answers 413 without reading on */
    int idle_seconds;      /* that a client may send nothing when it should, or read nothing */
    void *user;
    void (*on_request)(void *user, http_exchange *exchange);
    void (*on_idle)(void *user); /* the last open exchange has ended */
} http_config;

/* NULL when memory or descriptors run out. */
http_server *http_server_create(struct event_base *base, const http_config *config);

/* Closes every connection. */
void http_server_destroy(http_server *server);

/* No request is open, and every reply has been written. */
bool http_server_is_idle(const http_server *server);

/* HEAD is reported as GET, and its reply loses the body. */
const char *http_method(const http_exchange *exchange);
const char *http_path(const http_exchange *exchange);
const char *http_header(const http_exchange *exchange, const char *name); /* or NULL */
struct evbuffer *http_body(const http_exchange *exchange);

/* `on_gone` is called if the client leaves before the reply has ended. */
void http_watch(http_exchange *exchange, void (*on_gone)(void *user), void *user);

void http_set_header(http_exchange *exchange, const char *name, const char *value);

/* `body` may be NULL. If it has failed, the reply is an empty 500. */
void http_reply(http_exchange *exchange, int status, const char *content_type, const lt_buffer *body);

/* Server-sent events. Writes never block: what the client has not read waits in memory. */
void http_begin_stream(http_exchange *exchange);
bool http_write_stream(http_exchange *exchange, const lt_buffer *events); /* false when memory runs out */
void http_end_stream(http_exchange *exchange);

#endif
