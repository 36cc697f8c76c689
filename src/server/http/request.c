/* From the bytes that a client sends to a request. http-parser checks the syntax, and limits the headers to
 * 80 KiB. Its callbacks return nonzero when memory runs out. */
#include "server/http/connection.h"

#include <stdio.h>
#include <strings.h>

static bool is_reading(const http_exchange *exchange) {
    return exchange->phase == HTTP_READING_HEADERS || exchange->phase == HTTP_READING_BODY;
}

void http_refuse(http_exchange *exchange, int status, const char *reason) {
    const http_config *config = &exchange->server->config;
    latens_error error;
    lt_error_set(&error, LATENS_INVALID, "", "%s", reason);
    lt_buffer_free(&exchange->body);
    config->on_refusal(config->user, exchange, status, &error);
}

static void refuse_large_body(http_exchange *exchange) {
    char reason[96];
    snprintf(reason, sizeof reason, "the request body is over the limit of %zu bytes (--max-body-bytes)",
             exchange->server->config.max_body_bytes);
    http_refuse(exchange, 413, reason);
}

/* Pauses the parser once the exchange has been handed over or ended. Callbacks that may do either return
 * this. */
static int pause_unless_reading(http_exchange *exchange) {
    if (!is_reading(exchange))
        http_parser_pause(&exchange->parser, 1);
    return 0;
}

/* All the headers must come within one timeout. */
static int on_message_begin(http_parser *parser) {
    http_restart_timer(parser->data);
    return 0;
}

static int on_target(http_parser *parser, const char *bytes, size_t length) {
    http_exchange *exchange = parser->data;
    lt_buffer_append(&exchange->target, bytes, length);
    return exchange->target.failed;
}

static void end_field(http_exchange *exchange) {
    lt_buffer *fields = &exchange->fields;
    if (!exchange->in_value)
        return;
    while (fields->data[fields->length - 1] == ' ' || fields->data[fields->length - 1] == '\t')
        lt_buffer_truncate(fields, fields->length - 1);
    lt_buffer_append(fields, "", 1);
    exchange->in_value = false;
}

static int on_field_name(http_parser *parser, const char *bytes, size_t length) {
    http_exchange *exchange = parser->data;
    end_field(exchange);
    lt_buffer_append(&exchange->fields, bytes, length);
    return exchange->fields.failed;
}

static int on_field_value(http_parser *parser, const char *bytes, size_t length) {
    http_exchange *exchange = parser->data;
    lt_buffer_puts(&exchange->fields, exchange->in_value ? "" : ":");
    lt_buffer_append(&exchange->fields, bytes, length);
    exchange->in_value = true;
    return exchange->fields.failed;
}

static void keep_only_path(lt_buffer *target) {
    struct http_parser_url url = {0};
    bool found = http_parser_parse_url(target->data, target->length, 0, &url) == 0;
    lt_buffer_drop_front(target, url.field_data[UF_PATH].off);
    lt_buffer_truncate(target, found ? url.field_data[UF_PATH].len : 0);
}

/* A request without a body is whole already, so a refusal need not cost it its connection. */
static int on_headers_complete(http_parser *parser) {
    http_exchange *exchange = parser->data;
    const http_config *config = &exchange->server->config;
    end_field(exchange);
    keep_only_path(&exchange->target);
    exchange->has_path = true;
    uint64_t declared = parser->flags & F_CONTENTLENGTH ? parser->content_length : 0;
    if (!declared && !(parser->flags & F_CHUNKED))
        return -exchange->fields.failed;
    http_enter_phase(exchange, HTTP_READING_BODY);
    config->on_headers(config->user, exchange);
    if (is_reading(exchange) && declared > config->max_body_bytes)
        refuse_large_body(exchange);
    const char *expectation = http_header(exchange, "Expect");
    if (is_reading(exchange) && expectation && strcasecmp(expectation, "100-continue") == 0) {
        evbuffer_add_printf(exchange->output, "HTTP/1.1 100 Continue\r\n\r\n");
        http_flush(exchange);
    }
    return pause_unless_reading(exchange);
}

static int on_body(http_parser *parser, const char *bytes, size_t length) {
    http_exchange *exchange = parser->data;
    if (exchange->body.length + length > exchange->server->config.max_body_bytes)
        refuse_large_body(exchange);
    else
        lt_buffer_append(&exchange->body, bytes, length);
    return exchange->body.failed || pause_unless_reading(exchange);
}

static int on_message_complete(http_parser *parser) {
    http_exchange *exchange = parser->data;
    const http_config *config = &exchange->server->config;
    bool had_body = exchange->phase == HTTP_READING_BODY;
    exchange->keeps_alive = http_should_keep_alive(parser);
    http_enter_phase(exchange, HTTP_ANSWERING);
    if (!had_body)
        config->on_headers(config->user, exchange);
    if (exchange->phase == HTTP_ANSWERING)
        config->on_request(config->user, exchange);
    return pause_unless_reading(exchange);
}

size_t http_parse(http_exchange *exchange, const char *bytes, size_t length) {
    static const http_parser_settings callbacks = {.on_message_begin = on_message_begin,
                                                   .on_url = on_target,
                                                   .on_header_field = on_field_name,
                                                   .on_header_value = on_field_value,
                                                   .on_headers_complete = on_headers_complete,
                                                   .on_body = on_body,
                                                   .on_message_complete = on_message_complete};
    if (exchange->phase == HTTP_READING_BODY)
        http_restart_timer(exchange);
    size_t taken = http_parser_execute(&exchange->parser, &callbacks, bytes, length);
    enum http_errno fault = HTTP_PARSER_ERRNO(&exchange->parser);
    if (fault == HPE_OK || !is_reading(exchange))
        return taken;
    char reason[128];
    snprintf(reason, sizeof reason, "the request is not valid HTTP: %s", http_errno_description(fault));
    if (exchange->target.failed || exchange->fields.failed || exchange->body.failed)
        http_refuse(exchange, 500, "out of memory");
    else
        http_refuse(exchange, fault == HPE_HEADER_OVERFLOW ? 431 : 400, reason);
    return taken;
}

const char *http_method(const http_exchange *exchange) {
    enum http_method method = exchange->parser.method;
    return exchange->has_path ? http_method_str(method == HTTP_HEAD ? HTTP_GET : method) : "";
}

const char *http_path(const http_exchange *exchange) {
    return exchange->has_path ? exchange->target.data : "";
}

const char *http_header(const http_exchange *exchange, const char *name) {
    const lt_buffer *fields = &exchange->fields;
    size_t length = strlen(name);
    for (size_t at = 0; at < fields->length; at += strlen(fields->data + at) + 1)
        if (strncasecmp(fields->data + at, name, length) == 0 && fields->data[at + length] == ':')
            return fields->data + at + length + 1;
    return NULL;
}

bool http_has_body(const http_exchange *exchange) {
    return exchange->phase == HTTP_READING_BODY;
}

lt_buffer http_take_body(http_exchange *exchange) {
    lt_buffer body = exchange->body;
    exchange->body = (lt_buffer){0};
    return body;
}
