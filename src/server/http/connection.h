/* What the files of the HTTP layer share. A connection carries one exchange at a time, so one struct is both.
 *
 *     connection.c   accepting, reading, writing, timeouts and closing
 *     request.c      from the bytes read to a request, with http-parser
 *     reply.c        from a reply to the bytes to write */
#ifndef LT_SERVER_HTTP_CONNECTION_H
#define LT_SERVER_HTTP_CONNECTION_H

#include "server/http/http.h"

#include <event2/buffer.h>
#include <http_parser.h>

enum { HTTP_READ_BYTES = 256 << 10 };

struct http_server {
    http_config config;
    struct event_base *base;
    struct evconnlistener *listener;
    LIST_HEAD(, http_exchange) connections;
    size_t open_exchanges;
    double reading_seconds; /* spent on long bodies since `next_turn` last ran */
    struct event *next_turn;
    char input[HTTP_READ_BYTES]; /* the read buffer that all connections share */
};

typedef enum http_phase {
    HTTP_READING_HEADERS,
    HTTP_READING_BODY,
    HTTP_ANSWERING, /* the handler has the exchange */
    HTTP_FLUSHING,  /* the reply has ended, and is being written */
    HTTP_LINGERING  /* input is discarded: closing now would reset the client before it reads */
} http_phase;

struct http_exchange {
    http_server *server;
    LIST_ENTRY(http_exchange) link;
    int fd;
    struct event *readable, *writable, *timer;
    budget_holder memory;
    http_phase phase;
    lt_buffer pipelined; /* bytes already read that belong to later requests */
    struct evbuffer *output;

    http_parser parser;
    lt_buffer target;
    lt_buffer fields; /* NAME:VALUE and a NUL, for each header */
    bool in_value;    /* the parser is in the value of the last header */
    bool has_path;    /* the request line has been read, and `target` cut to its path */
    lt_buffer body;
    bool keeps_alive, is_chunked; /* how the reply is framed */
    lt_buffer reply_headers;
    void (*on_gone)(void *user); /* NULL once the reply has ended */
    void *user;
};

void http_enter_phase(http_exchange *exchange, http_phase phase);
void http_restart_timer(http_exchange *exchange);

/* Charges the budget for the connection's buffers. */
void http_count_memory(http_exchange *exchange);

/* Schedules the writing of `output`. */
void http_flush(http_exchange *exchange);

/* Reads up to the end of the request or to its refusal, and calls the handlers. Returns the bytes taken. */
size_t http_parse(http_exchange *exchange, const char *bytes, size_t length);

/* Refuses a request that is still arriving. */
void http_refuse(http_exchange *exchange, int status, const char *reason);

#endif
