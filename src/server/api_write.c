/* The pieces of JSON and of server-sent events that every protocol writes. */
#include "server/api.h"

void api_write_string(const char *text, lt_buffer *out) {
    if (text)
        lt_json_append_string(out, text, strlen(text));
    else
        lt_buffer_puts(out, "null");
}

void api_separate(size_t index, lt_buffer *out) {
    if (index)
        lt_buffer_puts(out, ",");
}

void api_begin_event(const char *type, lt_buffer *out) {
    lt_buffer_printf(out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
}

void api_end_event(lt_buffer *out) {
    lt_buffer_puts(out, "}\n\n");
}

const char *api_error_type(int http_status) {
    switch (http_status) {
    case 401:
        return "authentication_error";
    case 404:
        return "NotFoundError";
    case 429:
        return "rate_limit_error";
    default:
        return http_status < 500 ? "invalid_request_error" : "server_error";
    }
}

void api_write_error(const char *type, int http_status, const char *code, const latens_error *error,
                     lt_buffer *out) {
    lt_buffer_puts(out, "{\"message\":");
    api_write_string(error->message, out);
    lt_buffer_printf(out, ",\"type\":\"%s\",\"param\":", type);
    api_write_string(*error->param ? error->param : NULL, out);
    if (code)
        lt_buffer_printf(out, ",\"code\":\"%s\"}", code);
    else
        lt_buffer_printf(out, ",\"code\":%d}", http_status);
}
