/* From a reply to the bytes that wait for its client. A reply that runs out of memory ends its connection, so
 * that the client sees it cut short. */
#include "server/http/connection.h"

#include <stdlib.h>
#include <time.h>

enum { MAX_COPIED_BYTES = 64 << 10 };

void http_set_header(http_exchange *exchange, const char *name, const char *value) {
    if (!strpbrk(value, "\r\n"))
        lt_buffer_printf(&exchange->reply_headers, "%s: %s\r\n", name, value);
}

void http_end_keep_alive(http_exchange *exchange) {
    exchange->keeps_alive = false;
}

static bool is_http_1_0(const http_exchange *exchange) {
    return exchange->parser.http_major == 1 && exchange->parser.http_minor == 0;
}

static void write_head(http_exchange *exchange, int status) {
    char date[32];
    time_t now = time(NULL);
    strftime(date, sizeof date, "%a, %d %b %Y %H:%M:%S GMT", gmtime_r(&now, &(struct tm){0}));
    http_set_header(exchange, "Date", date);
    if (!exchange->keeps_alive || is_http_1_0(exchange))
        http_set_header(exchange, "Connection", exchange->keeps_alive ? "keep-alive" : "close");
    const lt_buffer *headers = &exchange->reply_headers;
    if (headers->failed || evbuffer_add_printf(exchange->output, "HTTP/1.1 %d %s\r\n%s\r\n", status,
                                               http_status_str(status), headers->data) < 0) {
        evbuffer_freeze(exchange->output, 0);
        exchange->keeps_alive = false;
    }
}

static void free_written(const void *bytes, size_t length, void *user) {
    (void)length;
    (void)user;
    free((void *)bytes);
}

/* Moves `bytes` to the connection's output. A large buffer is handed over, since copying it would hold up the
 * loop. */
static bool move_to_output(http_exchange *exchange, lt_buffer *bytes) {
    if (bytes->length <= MAX_COPIED_BYTES) {
        bool added = !bytes->length || evbuffer_add(exchange->output, bytes->data, bytes->length) == 0;
        lt_buffer_truncate(bytes, 0);
        return added;
    }
    if (evbuffer_add_reference(exchange->output, bytes->data, bytes->length, free_written, NULL) != 0)
        return false;
    *bytes = (lt_buffer){0};
    return true;
}

static void end_reply(http_exchange *exchange) {
    exchange->on_gone = NULL;
    http_enter_phase(exchange, HTTP_FLUSHING);
    http_flush(exchange);
}

void http_reply(http_exchange *exchange, int status, const char *content_type, lt_buffer *body) {
    bool has_body = body && !body->failed, is_head = exchange->parser.method == HTTP_HEAD;
    if (has_body)
        http_set_header(exchange, "Content-Type", content_type);
    lt_buffer_printf(&exchange->reply_headers, "Content-Length: %zu\r\n", has_body ? body->length : 0);
    write_head(exchange, body && body->failed ? 500 : status);
    if (has_body && !is_head && !move_to_output(exchange, body))
        exchange->keeps_alive = false;
    if (body)
        lt_buffer_free(body);
    end_reply(exchange);
}

/* HTTP/1.0 has no chunks, so its stream ends by closing. */
void http_begin_stream(http_exchange *exchange) {
    exchange->is_chunked = !is_http_1_0(exchange);
    exchange->keeps_alive &= exchange->is_chunked;
    if (exchange->is_chunked)
        http_set_header(exchange, "Transfer-Encoding", "chunked");
    http_set_header(exchange, "Content-Type", "text/event-stream; charset=utf-8");
    http_set_header(exchange, "Cache-Control", "no-cache");
    http_set_header(exchange, "X-Accel-Buffering", "no"); /* stops nginx from buffering the stream */
    write_head(exchange, 200);
    http_flush(exchange);
}

bool http_write_stream(http_exchange *exchange, lt_buffer *events) {
    struct evbuffer *output = exchange->output;
    if (events->failed || !events->length)
        return !events->failed;
    bool written = (!exchange->is_chunked || evbuffer_add_printf(output, "%zx\r\n", events->length) > 0) &&
                   move_to_output(exchange, events) &&
                   (!exchange->is_chunked || evbuffer_add(output, "\r\n", 2) == 0);
    if (!written)
        evbuffer_freeze(output, 0); /* nothing may follow half a chunk */
    http_flush(exchange);
    return written;
}

void http_end_stream(http_exchange *exchange) {
    if (exchange->is_chunked && evbuffer_add(exchange->output, "0\r\n\r\n", 5) != 0)
        exchange->keeps_alive = false;
    end_reply(exchange);
}
