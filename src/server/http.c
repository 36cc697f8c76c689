#include "server/http.h"

#include <event2/bufferevent.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <poll.h>
#include <stdlib.h>
#include <strings.h>

enum { MAX_HEADER_BYTES = 64 << 10, ALL_METHODS = (EVHTTP_REQ_PATCH << 1) - 1 };
static const struct timeval RETRY_INTERVAL = {.tv_usec = 100000};

struct http_server {
    http_config config;
    struct event_base *base;
    struct evhttp *evhttp;
    struct evbuffer *chunk; /* empty between writes */
    size_t open_exchanges;
};

struct http_exchange {
    http_server *server;
    struct evhttp_request *request;
    struct evhttp_connection *connection;
    struct event *watch;
    void (*on_gone)(void *user); /* NULL once the reply has ended */
    void *user;
};

static void exchange_destroy(http_exchange *exchange) {
    http_server *server = exchange->server;
    evhttp_connection_set_closecb(exchange->connection, NULL, NULL);
    event_free(exchange->watch);
    free(exchange);
    if (--server->open_exchanges == 0)
        server->config.on_idle(server->config.user);
}

static void on_reply_written(struct evhttp_request *request, void *user) {
    (void)request;
    exchange_destroy(user);
}

static void on_connection_closed(struct evhttp_connection *connection, void *user) {
    (void)connection;
    http_exchange *exchange = user;
    if (exchange->on_gone)
        exchange->on_gone(exchange->user);
    /* evhttp detaches an unanswered request from a connection that failed, and leaves it to us. */
    if (!evhttp_request_get_connection(exchange->request))
        evhttp_request_free(exchange->request);
    exchange_destroy(exchange);
}

static int socket_of(struct evhttp_connection *connection) {
    return bufferevent_getfd(evhttp_connection_get_bufferevent(connection));
}

/* evhttp does not read while a request is open, so it would notice a disconnect only by a failed write. The
 * watch needs EV_READ beside EV_CLOSED, because libevent reports a reset as readable only. */
static void on_socket_event(evutil_socket_t fd, short what, void *user) {
    (void)fd;
    (void)what;
    http_exchange *exchange = user;
    struct pollfd peer = {.fd = socket_of(exchange->connection), .events = POLLRDHUP};
    if (poll(&peer, 1, 0) > 0) {
        evhttp_connection_free(exchange->connection);
        return;
    }
    /* A pipelined request keeps the socket readable, so from now on the watch is a timer. */
    evtimer_assign(exchange->watch, exchange->server->base, on_socket_event, exchange);
    evtimer_add(exchange->watch, &RETRY_INTERVAL);
}

static void on_request(struct evhttp_request *request, void *user) {
    http_server *server = user;
    struct evhttp_connection *connection = evhttp_request_get_connection(request);
    http_exchange *exchange = malloc(sizeof *exchange);
    struct event *watch =
        event_new(server->base, socket_of(connection), EV_READ | EV_CLOSED, on_socket_event, exchange);
    if (!exchange || !watch) {
        free(exchange);
        if (watch)
            event_free(watch);
        evhttp_send_error(request, HTTP_SERVUNAVAIL, NULL);
        return;
    }
    *exchange =
        (http_exchange){.server = server, .request = request, .connection = connection, .watch = watch};
    server->open_exchanges++;
    /* This also stops the idle timeout, which must not run while the engine works. */
    bufferevent_disable(evhttp_connection_get_bufferevent(connection), EV_READ);
    evhttp_connection_set_closecb(connection, on_connection_closed, exchange);
    evhttp_request_set_on_complete_cb(request, on_reply_written, exchange);
    server->config.on_request(server->config.user, exchange);
}

static void resume_accepting(evutil_socket_t fd, short what, void *listener) {
    (void)fd;
    (void)what;
    evconnlistener_enable(listener);
}

/* Out of descriptors, accept() would fail in a busy loop. New clients wait in the backlog instead. */
static void on_accept_failed(struct evconnlistener *listener, void *user) {
    (void)user;
    struct event_base *base = evconnlistener_get_base(listener);
    if (event_base_once(base, -1, EV_TIMEOUT, resume_accepting, listener, &RETRY_INTERVAL) == 0)
        evconnlistener_disable(listener);
}

static bool start_accepting(http_server *server) {
    struct evconnlistener *listener =
        evconnlistener_new(server->base, NULL, NULL, LEV_OPT_CLOSE_ON_EXEC, 0, server->config.listener);
    if (!listener)
        return false;
    evconnlistener_set_error_cb(listener, on_accept_failed);
    if (evhttp_bind_listener(server->evhttp, listener))
        return true;
    evconnlistener_free(listener);
    return false;
}

http_server *http_server_create(struct event_base *base, const http_config *config) {
    http_server *server = malloc(sizeof *server);
    if (!server)
        return NULL;
    *server =
        (http_server){.config = *config, .base = base, .evhttp = evhttp_new(base), .chunk = evbuffer_new()};
    if (!server->evhttp || !server->chunk || !start_accepting(server)) {
        http_server_destroy(server);
        return NULL;
    }
    evhttp_set_gencb(server->evhttp, on_request, server);
    evhttp_set_allowed_methods(server->evhttp, ALL_METHODS);
    evhttp_set_default_content_type(server->evhttp, NULL);
    evhttp_set_max_headers_size(server->evhttp, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(server->evhttp, (ev_ssize_t)config->max_body_bytes);
    evhttp_set_timeout(server->evhttp, config->idle_seconds);
    return server;
}

void http_server_destroy(http_server *server) {
    if (!server)
        return;
    if (server->evhttp)
        evhttp_free(server->evhttp);
    if (server->chunk)
        evbuffer_free(server->chunk);
    free(server);
}

bool http_server_is_idle(const http_server *server) {
    return server->open_exchanges == 0;
}

const char *http_method(const http_exchange *exchange) {
    /* In the order of the bits of evhttp_cmd_type. */
    static const char *const names[] = {"GET",     "POST",  "GET",     "PUT",  "DELETE",
                                        "OPTIONS", "TRACE", "CONNECT", "PATCH"};
    return names[__builtin_ctz(evhttp_request_get_command(exchange->request))];
}

const char *http_path(const http_exchange *exchange) {
    const struct evhttp_uri *uri = evhttp_request_get_evhttp_uri(exchange->request);
    const char *path = uri ? evhttp_uri_get_path(uri) : NULL;
    return path ? path : "";
}

const char *http_header(const http_exchange *exchange, const char *name) {
    return evhttp_find_header(evhttp_request_get_input_headers(exchange->request), name);
}

struct evbuffer *http_body(const http_exchange *exchange) {
    return evhttp_request_get_input_buffer(exchange->request);
}

void http_watch(http_exchange *exchange, void (*on_gone)(void *user), void *user) {
    exchange->on_gone = on_gone;
    exchange->user = user;
    event_add(exchange->watch, NULL);
}

static void stop_watching(http_exchange *exchange) {
    exchange->on_gone = NULL;
    event_del(exchange->watch);
}

void http_set_header(http_exchange *exchange, const char *name, const char *value) {
    evhttp_add_header(evhttp_request_get_output_headers(exchange->request), name, value);
}

void http_reply(http_exchange *exchange, int status, const char *content_type, const lt_buffer *body) {
    struct evhttp_request *request = exchange->request;
    stop_watching(exchange);
    if (body) {
        size_t length = evhttp_request_get_command(request) == EVHTTP_REQ_HEAD ? 0 : body->length;
        if (body->failed || evbuffer_add(evhttp_request_get_output_buffer(request), body->data, length) != 0)
            status = HTTP_INTERNAL;
        else
            http_set_header(exchange, "Content-Type", content_type);
    }
    /* libevent knows every other reason phrase. */
    evhttp_send_reply(request, status, status == 429 ? "Too Many Requests" : NULL, NULL);
}

void http_begin_stream(http_exchange *exchange) {
    /* HTTP/1.0 has no chunks, so its stream must end by closing. HTTP/1.1 keeps alive without being asked. */
    const char *connection = http_header(exchange, "Connection");
    if (connection && strcasecmp(connection, "keep-alive") == 0)
        evhttp_remove_header(evhttp_request_get_input_headers(exchange->request), "Connection");
    http_set_header(exchange, "Content-Type", "text/event-stream; charset=utf-8");
    http_set_header(exchange, "Cache-Control", "no-cache");
    http_set_header(exchange, "X-Accel-Buffering", "no"); /* or nginx holds tokens back */
    evhttp_send_reply_start(exchange->request, HTTP_OK, NULL);
}

bool http_write_stream(http_exchange *exchange, const lt_buffer *events) {
    struct evbuffer *chunk = exchange->server->chunk;
    if (events->failed || evbuffer_add(chunk, events->data, events->length) != 0)
        return false;
    evhttp_send_reply_chunk(exchange->request, chunk);
    return true;
}

void http_end_stream(http_exchange *exchange) {
    stop_watching(exchange);
    evhttp_send_reply_end(exchange->request);
}
