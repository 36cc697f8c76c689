/* The life of a connection: accepting, reading, writing, timeouts and closing. */
#include "server/http/connection.h"

#include "base/util.h"

#include <errno.h>
#include <event2/listener.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    MAX_WRITE_BYTES = 1 << 20, /* written at a time, before other connections get their turn */
    LONG_BODY_BYTES = 64 << 10,
    HUGE_BODY_BYTES = 4 << 20 /* about a million tokens */
};
/* The time that all long bodies together get in a turn of the loop. Dozens of them would otherwise hold it
 * for a tenth of a second, mostly in page faults. */
static const double READING_SECONDS_PER_TURN = 0.002;
static const struct timeval RETRY_INTERVAL = {.tv_usec = 100000};

static bool is_open(http_phase phase) {
    return phase == HTTP_ANSWERING || phase == HTTP_FLUSHING;
}

static bool must_retry(void) {
    return errno == EAGAIN || errno == EINTR;
}

void http_restart_timer(http_exchange *exchange) {
    evtimer_add(exchange->timer, &(struct timeval){.tv_sec = exchange->server->config.idle_seconds});
}

/* No timeout runs while the handler works, and nothing is read while a reply is flushed. */
void http_enter_phase(http_exchange *exchange, http_phase phase) {
    http_server *server = exchange->server;
    bool was_open = is_open(exchange->phase);
    exchange->phase = phase;
    if (is_open(phase))
        event_del(exchange->timer);
    else
        http_restart_timer(exchange);
    if (phase == HTTP_FLUSHING)
        event_del(exchange->readable);
    else
        event_add(exchange->readable, NULL);
    server->open_exchanges += (size_t)is_open(phase) - was_open;
    if (was_open && !server->open_exchanges)
        server->config.on_idle(server->config.user);
}

void http_count_memory(http_exchange *exchange) {
    budget_charge(exchange->server->config.budget, &exchange->memory,
                  exchange->pipelined.capacity + exchange->target.capacity + exchange->fields.capacity +
                      exchange->body.capacity + evbuffer_get_length(exchange->output));
}

static void forget_request(http_exchange *exchange) {
    lt_buffer_free(&exchange->target);
    lt_buffer_free(&exchange->fields);
    lt_buffer_free(&exchange->body);
    lt_buffer_free(&exchange->reply_headers);
    exchange->has_path = exchange->in_value = exchange->keeps_alive = false;
    http_parser_init(&exchange->parser, HTTP_REQUEST);
}

static void destroy(http_exchange *exchange) {
    if (exchange->on_gone)
        exchange->on_gone(exchange->user);
    if (is_open(exchange->phase))
        http_enter_phase(exchange, HTTP_LINGERING);
    struct event *events[] = {exchange->readable, exchange->writable, exchange->timer};
    for (size_t i = 0; i < LT_COUNT(events); i++)
        if (events[i])
            event_free(events[i]);
    if (exchange->output)
        evbuffer_free(exchange->output);
    forget_request(exchange);
    lt_buffer_free(&exchange->pipelined);
    budget_charge(exchange->server->config.budget, &exchange->memory, 0);
    close(exchange->fd);
    LIST_REMOVE(exchange, link);
    free(exchange);
}

/* Reading. */

static void take_input(http_exchange *exchange, const char *bytes, size_t length) {
    size_t taken = http_parse(exchange, bytes, length);
    if (taken < length && exchange->keeps_alive)
        lt_buffer_append(&exchange->pipelined, bytes + taken, length - taken);
    exchange->keeps_alive &= !exchange->pipelined.failed;
    int priority = exchange->body.length > HUGE_BODY_BYTES ? PRIORITY_HUGE_BODY : PRIORITY_USUAL;
    event_priority_set(exchange->readable, priority);
    event_priority_set(exchange->timer, priority);
    http_count_memory(exchange);
}

/* Checks for a client that has left while the handler works. A pipelined request also makes the socket
 * readable, and keeps it so; the timer then repeats the check. */
static void check_client(http_exchange *exchange) {
    if (poll(&(struct pollfd){.fd = exchange->fd, .events = POLLRDHUP}, 1, 0) > 0) {
        destroy(exchange);
        return;
    }
    event_del(exchange->readable);
    evtimer_add(exchange->timer, &RETRY_INTERVAL);
}

static void read_input(http_exchange *exchange) {
    ssize_t length = read(exchange->fd, exchange->server->input, HTTP_READ_BYTES);
    if (length == 0 || (length < 0 && !must_retry()))
        destroy(exchange);
    else if (length > 0 && exchange->phase != HTTP_LINGERING)
        take_input(exchange, exchange->server->input, (size_t)length);
}

/* A connection that is passed over stays readable, and is not the one that is idle. */
static void read_long_body(http_exchange *exchange) {
    http_server *server = exchange->server;
    if (server->reading_seconds > READING_SECONDS_PER_TURN) {
        http_restart_timer(exchange);
        return;
    }
    double start = lt_now();
    read_input(exchange);
    server->reading_seconds += lt_now() - start;
    if (server->reading_seconds > READING_SECONDS_PER_TURN)
        evtimer_add(server->next_turn, &(struct timeval){0});
}

static void on_next_turn(evutil_socket_t fd, short what, void *server) {
    (void)fd;
    (void)what;
    ((http_server *)server)->reading_seconds = 0;
}

static void on_readable(evutil_socket_t fd, short what, void *user) {
    (void)fd;
    (void)what;
    http_exchange *exchange = user;
    if (exchange->phase == HTTP_ANSWERING)
        check_client(exchange);
    else if (exchange->body.length > LONG_BODY_BYTES)
        read_long_body(exchange);
    else
        read_input(exchange);
}

static void on_timer(evutil_socket_t fd, short what, void *user) {
    (void)fd;
    (void)what;
    http_exchange *exchange = user;
    if (exchange->phase == HTTP_ANSWERING)
        check_client(exchange);
    else
        destroy(exchange);
}

/* Writing. */

static void end_exchange(http_exchange *exchange) {
    bool keeps_alive = exchange->keeps_alive;
    lt_buffer next = exchange->pipelined;
    exchange->pipelined = (lt_buffer){0};
    forget_request(exchange);
    http_enter_phase(exchange, keeps_alive ? HTTP_READING_HEADERS : HTTP_LINGERING);
    if (!keeps_alive)
        shutdown(exchange->fd, SHUT_WR);
    else if (next.length)
        take_input(exchange, next.data, next.length);
    lt_buffer_free(&next);
}

static void await_writable(http_exchange *exchange) {
    event_add(exchange->writable, &(struct timeval){.tv_sec = exchange->server->config.idle_seconds});
}

/* New output does not restart the timeout of a write that waits, so a client that reads nothing is dropped.
 * A whole reply waits for the loop's next turn, or a run of pipelined requests would never leave this one. */
void http_flush(http_exchange *exchange) {
    http_count_memory(exchange);
    if (event_pending(exchange->writable, EV_WRITE, NULL))
        return;
    if (exchange->phase == HTTP_FLUSHING)
        await_writable(exchange);
    else
        event_active(exchange->writable, EV_WRITE, 0);
}

static void on_writable(evutil_socket_t fd, short what, void *user) {
    http_exchange *exchange = user;
    struct evbuffer *output = exchange->output;
    if (!(what & EV_WRITE) || (evbuffer_get_length(output) &&
                               evbuffer_write_atmost(output, fd, MAX_WRITE_BYTES) < 0 && !must_retry())) {
        destroy(exchange);
        return;
    }
    if (evbuffer_get_length(output))
        await_writable(exchange);
    else if (exchange->phase == HTTP_FLUSHING)
        end_exchange(exchange);
    http_count_memory(exchange);
}

/* Accepting. */

static void on_evicted(void *user) {
    http_exchange *exchange = user;
    if (exchange->phase == HTTP_READING_BODY)
        http_refuse(exchange, 429, BUDGET_EVICTION_MESSAGE);
    else
        destroy(exchange);
}

static void on_accepted(struct evconnlistener *listener, evutil_socket_t fd, struct sockaddr *address,
                        int address_length, void *user) {
    (void)listener;
    (void)address;
    (void)address_length;
    http_server *server = user;
    http_exchange *exchange = malloc(sizeof *exchange);
    if (!exchange) {
        close(fd);
        return;
    }
    *exchange =
        (http_exchange){.server = server,
                        .fd = fd,
                        .readable = event_new(server->base, fd, EV_READ | EV_PERSIST, on_readable, exchange),
                        .writable = event_new(server->base, fd, EV_WRITE, on_writable, exchange),
                        .timer = evtimer_new(server->base, on_timer, exchange),
                        .memory = {.evict = on_evicted, .user = exchange},
                        .output = evbuffer_new(),
                        .parser.data = exchange};
    LIST_INSERT_HEAD(&server->connections, exchange, link);
    http_parser_init(&exchange->parser, HTTP_REQUEST);
    if (exchange->readable && exchange->writable && exchange->timer && exchange->output)
        http_enter_phase(exchange, HTTP_READING_HEADERS);
    else
        destroy(exchange);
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

http_server *http_server_create(struct event_base *base, const http_config *config) {
    http_server *server = calloc(1, sizeof *server);
    if (!server)
        return NULL;
    server->config = *config;
    server->base = base;
    server->next_turn = evtimer_new(base, on_next_turn, server);
    server->listener =
        evconnlistener_new(base, on_accepted, server, LEV_OPT_CLOSE_ON_EXEC, 0, config->listener);
    if (!server->next_turn || !server->listener) {
        http_server_destroy(server);
        return NULL;
    }
    evconnlistener_set_error_cb(server->listener, on_accept_failed);
    return server;
}

void http_server_destroy(http_server *server) {
    if (!server)
        return;
    if (server->listener)
        evconnlistener_free(server->listener);
    if (server->next_turn)
        event_free(server->next_turn);
    for (http_exchange *exchange = LIST_FIRST(&server->connections), *next; exchange; exchange = next) {
        next = LIST_NEXT(exchange, link);
        destroy(exchange);
    }
    free(server);
}

bool http_server_is_idle(const http_server *server) {
    return server->open_exchanges == 0;
}

void http_watch(http_exchange *exchange, void (*on_gone)(void *user), void *user) {
    exchange->on_gone = on_gone;
    exchange->user = user;
}
