/* Routes, admission, and the event loop from start to drain. */
#include "server/server.h"

#include "base/util.h"
#include "server/access.h"
#include "server/calls.h"
#include "server/openai.h"

#include <event2/http.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

enum { OUTPUTS_PER_TURN = 1024 }; /* then sockets get their turn */
static const char MODEL_PATH[] = "/v1/models/";

enum { OUTPUT_EVENT, TERMINATE_EVENT, INTERRUPT_EVENT, DEADLINE_EVENT, EVENT_COUNT };

typedef struct server {
    const server_config *config;
    struct event_base *base;
    struct event *events[EVENT_COUNT];
    http_server *http;
    call_set *calls;
    server_metrics metrics;
    int64_t started; /* Unix time */
    bool draining;
} server;

#define REFUSE(s, api, exchange, http_status, ...)                      \
    do {                                                                \
        latens_error refusal;                                           \
        lt_error_set(&refusal, LATENS_INVALID, "", __VA_ARGS__);        \
        call_refuse((s)->config, api, exchange, http_status, &refusal); \
    } while (0)

/* Routes that need no body. */

static void reply_and_free(http_exchange *exchange, const char *content_type, lt_buffer *body) {
    http_reply(exchange, 200, content_type, body);
    lt_buffer_free(body);
}

static void get_health(server *s, http_exchange *exchange) {
    latens_error error;
    if (latens_engine_health(s->config->engine, &error) == LATENS_OK)
        http_reply(exchange, 200, NULL, NULL);
    else
        call_refuse(s->config, NULL, exchange, 503, &error);
}

static void get_metrics(server *s, http_exchange *exchange) {
    lt_buffer body = {0};
    metrics_write(&s->metrics, s->config->engine, s->config->names.items[0], &body);
    reply_and_free(exchange, "text/plain; version=0.0.4; charset=utf-8", &body);
}

static void get_version(server *s, http_exchange *exchange) {
    (void)s;
    lt_buffer body = {0};
    lt_buffer_printf(&body, "{\"version\":\"%s\"}", latens_version());
    reply_and_free(exchange, "application/json", &body);
}

static void get_models(server *s, http_exchange *exchange) {
    lt_buffer body = {0};
    openai_write_models(s->config, s->started, &body);
    reply_and_free(exchange, "application/json", &body);
}

static void get_model(server *s, http_exchange *exchange) {
    char *name = evhttp_uridecode(http_path(exchange) + strlen(MODEL_PATH), 0, NULL);
    latens_error error;
    if (!name) {
        http_reply(exchange, 500, NULL, NULL);
    } else if (api_check_model(s->config, name, &error) != LATENS_OK) {
        call_refuse(s->config, NULL, exchange, 404, &error);
    } else {
        lt_buffer body = {0};
        openai_write_model(s->config, name, s->started, &body);
        reply_and_free(exchange, "application/json", &body);
    }
    free(name);
}

static void reset_prefix_cache(server *s, http_exchange *exchange) {
    latens_engine_reset_prefix_cache(s->config->engine);
    http_reply(exchange, 200, NULL, NULL);
}

/* Routing. */

typedef struct route {
    const char *method, *path; /* a path that ends with a slash is a prefix */
    const api_route *api;      /* or else */
    void (*answer)(server *s, http_exchange *exchange);
    bool open; /* needs no key */
} route;

static const route ROUTES[] = {
    {"POST", "/v1/completions", .api = &api_completions},
    {"POST", "/v1/chat/completions", .api = &api_chat},
    {"POST", "/tokenize", .api = &api_tokenize},
    {"POST", "/detokenize", .api = &api_detokenize},
    {"POST", "/reset_prefix_cache", .answer = reset_prefix_cache},
    {"POST", "/v1/messages", .api = &api_messages},
    {"POST", "/v1/messages/count_tokens", .api = &api_count_tokens},
    {"POST", "/v1/responses", .api = &api_responses},
    {"GET", "/v1/models", .answer = get_models},
    {"GET", MODEL_PATH, .answer = get_model},
    {"GET", "/version", .answer = get_version},
    {"GET", "/health", .answer = get_health, .open = true},
    {"GET", "/metrics", .answer = get_metrics, .open = true},
};

static const route *find_route(const char *path) {
    size_t length = strlen(path);
    if (length && path[length - 1] == '/')
        length--;
    for (size_t i = 0; i < LT_COUNT(ROUTES); i++) {
        size_t own = strlen(ROUTES[i].path);
        if ((ROUTES[i].path[own - 1] == '/' || own == length) && strncmp(path, ROUTES[i].path, own) == 0)
            return &ROUTES[i];
    }
    return NULL;
}

static void on_request(void *user, http_exchange *exchange) {
    server *s = user;
    const server_config *config = s->config;
    const char *method = http_method(exchange), *path = http_path(exchange);
    const route *found = find_route(path);
    const api_route *api = found ? found->api : NULL;
    access_allow_origin(config->allowed_origins, exchange);
    if (strcmp(method, "OPTIONS") == 0) {
        http_reply(exchange, 200, NULL, NULL);
    } else if (!found) {
        REFUSE(s, api, exchange, 404, "there is no route %.200s; the API is under /v1, as in /v1/models",
               path);
    } else if (strcmp(method, found->method) != 0) {
        http_set_header(exchange, "Allow", found->method);
        REFUSE(s, api, exchange, 405, "%s takes %s, not %s", found->path, found->method, method);
    } else if (!found->open && !access_has_key(config->api_keys, exchange)) {
        http_set_header(exchange, "WWW-Authenticate", "Bearer");
        REFUSE(s, api, exchange, 401, "the API key is missing or wrong; send 'Authorization: Bearer KEY'");
    } else if (s->draining && found->answer != get_metrics) {
        http_set_header(exchange, "Connection", "close");
        REFUSE(s, api, exchange, 503, "the server is shutting down");
    } else if (evbuffer_get_length(http_body(exchange)) > config->max_body_bytes) {
        REFUSE(s, api, exchange, 413, "the request body is over the limit of %zu bytes (--max-body-bytes)",
               config->max_body_bytes);
    } else if (api) {
        call_set_start(s->calls, api, found->path, exchange);
    } else {
        found->answer(s, exchange);
    }
}

/* Stopping. */

static void on_idle(void *user) {
    server *s = user;
    if (s->draining)
        event_base_loopbreak(s->base);
}

static void drain(server *s) {
    s->draining = true;
    evtimer_add(s->events[DEADLINE_EVENT], &(struct timeval){.tv_sec = s->config->shutdown_seconds});
    if (http_server_is_idle(s->http))
        event_base_loopbreak(s->base);
    else
        lt_log(s->config->observer, LATENS_LOG_INFO, "stopping; open requests have %d s to finish",
               s->config->shutdown_seconds);
}

/* Clients get one more second to read why their replies end. */
static void on_deadline(evutil_socket_t fd, short what, void *user) {
    (void)fd;
    (void)what;
    server *s = user;
    latens_error reason;
    lt_error_set(&reason, LATENS_IO, "", "the server shut down before the reply was complete");
    call_set_abort(s->calls, &reason);
    event_base_loopexit(s->base, &(struct timeval){.tv_sec = 1});
}

static void on_signal(evutil_socket_t number, short what, void *user) {
    server *s = user;
    bool at_once = s->draining || (number == SIGTERM && s->config->terminates_at_once);
    if (!s->draining)
        drain(s);
    if (at_once)
        on_deadline(number, what, s);
}

/* Running. */

static void on_outputs(evutil_socket_t fd, short what, void *user) {
    (void)fd;
    (void)what;
    server *s = user;
    latens_engine *engine = s->config->engine;
    bool failures = false;
    latens_output *output;
    for (int i = 0; i < OUTPUTS_PER_TURN && (output = latens_engine_next(engine, 0)); i++) {
        failures = failures || output->finish == LATENS_FINISH_ERROR;
        call_set_deliver(s->calls, output);
        latens_output_destroy(output);
    }
    /* A failed engine stays failed. Exiting lets a supervisor start another. */
    if (failures && !s->draining && latens_engine_health(engine, NULL) != LATENS_OK)
        drain(s);
}

/* Each connection takes a descriptor, and the usual soft limit is only 1,024. */
static void allow_all_descriptors(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static bool start(server *s, int listener) {
    const server_config *config = s->config;
    s->base = event_base_new();
    if (!s->base)
        return false;
    /* libevent's own 413 is HTML, so it is kept for bodies too large to be worth reading. */
    http_config http = {listener, 2 * config->max_body_bytes, config->idle_seconds, s, on_request, on_idle};
    s->http = http_server_create(s->base, &http);
    s->calls = call_set_create(s->base, config, &s->metrics);
    s->events[OUTPUT_EVENT] =
        event_new(s->base, latens_engine_output_fd(config->engine), EV_READ | EV_PERSIST, on_outputs, s);
    s->events[TERMINATE_EVENT] = evsignal_new(s->base, SIGTERM, on_signal, s);
    s->events[INTERRUPT_EVENT] = evsignal_new(s->base, SIGINT, on_signal, s);
    s->events[DEADLINE_EVENT] = evtimer_new(s->base, on_deadline, s);
    for (int i = 0; i < EVENT_COUNT; i++)
        if (!s->events[i] || (i != DEADLINE_EVENT && event_add(s->events[i], NULL) != 0))
            return false;
    return s->http && s->calls;
}

/* Connections go first: closing them tells their calls. */
static void stop(server *s) {
    http_server_destroy(s->http);
    call_set_destroy(s->calls);
    for (int i = 0; i < EVENT_COUNT; i++)
        if (s->events[i])
            event_free(s->events[i]);
    if (s->base)
        event_base_free(s->base);
}

latens_status server_run(const server_config *config, const server_socket *listener, latens_error *error) {
    signal(SIGPIPE, SIG_IGN);
    allow_all_descriptors();
    server s = {.config = config, .started = time(NULL)};
    bool started = start(&s, listener->fd);
    if (started)
        lt_log(config->observer, LATENS_LOG_INFO, "serving %s at %s", config->names.items[0], listener->url);
    bool ran = started && event_base_dispatch(s.base) == 0;
    stop(&s);
    if (!ran)
        return LT_FAIL(error, LATENS_IO, "cannot run the server: out of memory, threads or file descriptors");
    return latens_engine_health(config->engine, error);
}
