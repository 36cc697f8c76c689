/* Routes, admission, and the event loop from start to drain. */
#include "server/server.h"

#include "base/util.h"
#include "server/access.h"
#include "server/api_chat.h"
#include "server/api_store.h"
#include "server/http_requests.h"
#include "server/openai.h"

#include <event2/http.h>
#include <inttypes.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* The longest that the loop delivers outputs before sockets get their turn. */
static const double SECONDS_PER_TURN = 0.005;
static const char MODEL_PATH[] = "/v1/models/", RESPONSE_PATH[] = "/v1/responses/";

enum { OUTPUT_EVENT, TERMINATE_EVENT, INTERRUPT_EVENT, DEADLINE_EVENT, EVENT_COUNT };

typedef struct server {
    const server_config *config;
    const server_socket *listener;
    struct event_base *base;
    memory_budget budget;
    struct event *events[EVENT_COUNT];
    http_server *http;
    http_request_set *http_requests;
    server_metrics *metrics; /* by data-parallel engine */
    int64_t started;         /* Unix time */
    bool draining;
} server;

#define REFUSE(s, api, exchange, http_status, ...)                              \
    do {                                                                        \
        latens_error refusal;                                                   \
        lt_error_set(&refusal, LATENS_INVALID, "", __VA_ARGS__);                \
        http_request_refuse((s)->config, api, exchange, http_status, &refusal); \
    } while (0)

/* The path without --root-path, which a proxy may or may not have taken off. */
static const char *path_of(const server *s, const http_exchange *exchange) {
    const char *path = http_path(exchange), *root = s->config->root_path;
    size_t length = root ? strlen(root) - (*root && root[strlen(root) - 1] == '/') : 0;
    return length && strncmp(path, root, length) == 0 && path[length] == '/' ? path + length : path;
}

/* Routes that need no body. */

static void get_health(server *s, http_exchange *exchange) {
    latens_error error;
    if (latens_engine_health(s->config->engine, &error) == LATENS_OK)
        http_reply(exchange, 200, NULL, NULL);
    else
        http_request_refuse(s->config, NULL, exchange, 503, &error);
}

static void get_metrics(server *s, http_exchange *exchange) {
    lt_buffer body = {0};
    metrics_write(s->metrics, s->config->engine, s->config->names.items[0], &body);
    http_reply(exchange, 200, "text/plain; version=0.0.4; charset=utf-8", &body);
}

/* lm-eval reads the special tokens from here. */
static void get_tokenizer_info(server *s, http_exchange *exchange) {
    const latens_engine_info *info = latens_engine_describe(s->config->engine);
    json_object *settings;
    const char *text;
    latens_error error;
    if (lt_json_load(info->folder, "tokenizer_config.json", &settings, &error) == LATENS_OK &&
        api_serialise(settings, &text, &error) == LATENS_OK) {
        lt_buffer body = {0};
        lt_buffer_puts(&body, text);
        http_reply(exchange, 200, "application/json", &body);
    } else {
        REFUSE(s, NULL, exchange, 404, "the checkpoint has no tokenizer_config.json that can be read");
    }
    json_object_put(settings);
}

static void get_load(server *s, http_exchange *exchange) {
    lt_buffer body = {0};
    lt_buffer_printf(&body, "{\"server_load\":%zu}", http_request_set_load(s->http_requests));
    http_reply(exchange, 200, "application/json", &body);
}

static void get_version(server *s, http_exchange *exchange) {
    (void)s;
    lt_buffer body = {0};
    lt_buffer_printf(&body, "{\"version\":\"%s\"}", latens_version());
    http_reply(exchange, 200, "application/json", &body);
}

static void get_models(server *s, http_exchange *exchange) {
    lt_buffer body = {0};
    openai_write_models(s->config, s->started, &body);
    http_reply(exchange, 200, "application/json", &body);
}

static void get_model(server *s, http_exchange *exchange) {
    char *name = evhttp_uridecode(path_of(s, exchange) + strlen(MODEL_PATH), 0, NULL);
    latens_error error;
    if (!name) {
        http_reply(exchange, 500, NULL, NULL);
    } else if (api_check_model(s->config, name, &error) != LATENS_OK) {
        http_request_refuse(s->config, NULL, exchange, 404, &error);
    } else {
        lt_buffer body = {0};
        openai_write_model(s->config, name, s->started, &body);
        http_reply(exchange, 200, "application/json", &body);
    }
    free(name);
}

static void get_response(server *s, http_exchange *exchange) {
    const char *id = path_of(s, exchange) + strlen(RESPONSE_PATH);
    lt_buffer body = {0};
    if (api_store_get(s->config->responses, id, STORED_REPLY, &body))
        http_reply(exchange, 200, "application/json", &body);
    else
        REFUSE(s, NULL, exchange, 404, "Response with id '%.100s' not found.", id);
}

static void reset_prefix_cache(server *s, http_exchange *exchange) {
    latens_engine_reset_prefix_cache(s->config->engine);
    http_reply(exchange, 200, NULL, NULL);
}

/* Routing. */

typedef struct route {
    const char *method, *path; /* a path that ends with a slash is a prefix */
    const api_route *api;      /* for a route with a body; the others have `answer` */
    void (*answer)(server *s, http_exchange *exchange);
    bool open; /* needs no key */
} route;

static const route ROUTES[] = {
    {"POST", "/v1/completions", .api = &api_completions},
    {"POST", "/v1/chat/completions", .api = &api_chat},
    {"POST", "/v1/chat/completions/batch", .api = &api_chat_batch},
    {"POST", "/invocations", .api = &api_invocations},
    {"POST", "/inference/v1/generate", .api = &api_generate},
    {"POST", "/tokenize", .api = &api_tokenize},
    {"POST", "/detokenize", .api = &api_detokenize},
    {"POST", "/reset_prefix_cache", .answer = reset_prefix_cache},
    {"POST", "/v1/messages", .api = &api_messages},
    {"POST", "/v1/messages/count_tokens", .api = &api_count_tokens},
    {"POST", "/v1/responses", .api = &api_responses},
    {"POST", "/v1/completions/render", .api = &api_render_completions},
    {"POST", "/v1/chat/completions/render", .api = &api_render_chat},
    {"POST", "/v1/messages/render", .api = &api_render_messages},
    {"POST", "/v1/responses/render", .api = &api_render_responses},
    {"GET", RESPONSE_PATH, .answer = get_response},
    {"GET", "/v1/models", .answer = get_models},
    {"GET", MODEL_PATH, .answer = get_model},
    {"GET", "/version", .answer = get_version},
    {"GET", "/tokenizer_info", .answer = get_tokenizer_info},
    {"GET", "/health", .answer = get_health, .open = true},
    {"GET", "/ping", .answer = get_health, .open = true},
    {"GET", "/load", .answer = get_load, .open = true},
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

static void name_reply(const server_config *config, http_exchange *exchange) {
    const char *id = http_header(exchange, REQUEST_ID_HEADER);
    uint64_t random[2];
    char digits[33];
    if (!id && config->names_every_reply && getentropy(random, sizeof random) == 0) {
        snprintf(digits, sizeof digits, "%016" PRIx64 "%016" PRIx64, random[0], random[1]);
        id = digits;
    }
    if (id)
        http_set_header(exchange, REQUEST_ID_HEADER, id);
}

/* Whatever can be refused without its body is refused before that is read. */
static void on_headers(void *user, http_exchange *exchange) {
    server *s = user;
    const server_config *config = s->config;
    const char *method = http_method(exchange), *path = path_of(s, exchange);
    const route *found = find_route(path);
    const api_route *api = found ? found->api : NULL;
    name_reply(config, exchange);
    if (!access_allows_host(config, s->listener, exchange)) {
        REFUSE(s, api, exchange, 403,
               "the server does not answer to the host '%.200s'; add it to --allowed-hosts",
               http_header(exchange, "Host"));
    } else if (!access_allow_origin(config, exchange)) {
        REFUSE(s, api, exchange, 403,
               "the origin '%.200s' may not call the server; add it to --allowed-origins",
               http_header(exchange, "Origin"));
    } else if (strcmp(method, "OPTIONS") == 0) {
        http_reply(exchange, 200, NULL, NULL);
    } else if (!(found && found->open) && !access_has_key(config->api_keys, exchange)) {
        http_set_header(exchange, "WWW-Authenticate", "Bearer");
        REFUSE(s, api, exchange, 401, "the API key is missing or wrong; send 'Authorization: Bearer KEY'");
    } else if (!found) {
        REFUSE(s, api, exchange, 404, "there is no route %.200s; the API is under /v1, as in /v1/models",
               path);
    } else if (strcmp(method, found->method) != 0) {
        http_set_header(exchange, "Allow", found->method);
        REFUSE(s, api, exchange, 405, "%s takes %s, not %s", found->path, found->method, method);
    } else if (found->open && http_has_body(exchange)) {
        REFUSE(s, api, exchange, 400, "%s takes no body", found->path);
    }
}

static void on_request(void *user, http_exchange *exchange) {
    server *s = user;
    const route *found = find_route(path_of(s, exchange));
    if (s->draining && found->answer != get_metrics) {
        http_end_keep_alive(exchange);
        REFUSE(s, found->api, exchange, 503, "the server is shutting down");
    } else if (found->api) {
        http_request_set_start(s->http_requests, found->api, found->path, exchange);
    } else {
        found->answer(s, exchange);
    }
}

static void on_refusal(void *user, http_exchange *exchange, int status, const latens_error *reason) {
    const server *s = user;
    const route *found = find_route(path_of(s, exchange));
    http_request_refuse(s->config, found ? found->api : NULL, exchange, status, reason);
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
    http_request_set_abort(s->http_requests, &reason);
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
    bool failures = false, is_empty = true; /* an idle engine that fails wakes the loop with no output */
    latens_output *output;
    for (double end = lt_now() + SECONDS_PER_TURN;
         lt_now() < end && (output = latens_engine_next(engine, 0));) {
        failures = failures || output->finish == LATENS_FINISH_ERROR;
        is_empty = false;
        http_request_set_deliver(output);
    }
    /* A failed engine stays failed. Exiting lets a supervisor start another. */
    if ((failures || is_empty) && !s->draining && latens_engine_health(engine, NULL) != LATENS_OK)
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

static bool start(server *s) {
    const server_config *config = s->config;
    s->base = event_base_new();
    s->metrics =
        calloc((size_t)latens_engine_describe(config->engine)->data_parallel_size, sizeof *s->metrics);
    if (!s->base || !s->metrics || event_base_priority_init(s->base, PRIORITY_COUNT) != 0 ||
        !budget_init(&s->budget, s->base, config->max_memory_bytes))
        return false;
    http_config http = {.listener = s->listener->fd,
                        .budget = &s->budget,
                        .max_body_bytes = config->max_body_bytes,
                        .idle_seconds = config->idle_seconds,
                        .user = s,
                        .on_headers = on_headers,
                        .on_request = on_request,
                        .on_refusal = on_refusal,
                        .on_idle = on_idle};
    s->http = http_server_create(s->base, &http);
    s->http_requests = http_request_set_create(s->base, config, &s->budget, s->metrics);
    s->events[OUTPUT_EVENT] =
        event_new(s->base, latens_engine_output_fd(config->engine), EV_READ | EV_PERSIST, on_outputs, s);
    s->events[TERMINATE_EVENT] = evsignal_new(s->base, SIGTERM, on_signal, s);
    s->events[INTERRUPT_EVENT] = evsignal_new(s->base, SIGINT, on_signal, s);
    s->events[DEADLINE_EVENT] = evtimer_new(s->base, on_deadline, s);
    for (int i = 0; i < EVENT_COUNT; i++)
        if (!s->events[i] || (i != DEADLINE_EVENT && event_add(s->events[i], NULL) != 0))
            return false;
    return s->http && s->http_requests;
}

/* Connections go first: closing them tells their requests. */
static void stop(server *s) {
    http_server_destroy(s->http);
    http_request_set_destroy(s->http_requests);
    for (int i = 0; i < EVENT_COUNT; i++)
        if (s->events[i])
            event_free(s->events[i]);
    free(s->metrics);
    budget_free(&s->budget);
    if (s->base)
        event_base_free(s->base);
}

latens_status server_run(const server_config *config, const server_socket *listener, latens_error *error) {
    /* Fast bins put off the work of freeing a JSON tree until it is done all at once, under a lock that the
     * loop may need. A large block that is mapped grows without being copied, and is given back when freed.
     * A thread's heap keeps what a long history's tree takes, or each turn would fault those pages in again.
     */
    mallopt(M_MXFAST, 0);
    mallopt(M_MMAP_THRESHOLD, 4 << 20);
    mallopt(M_TRIM_THRESHOLD, 32 << 20);
    allow_all_descriptors();
    server s = {.config = config, .listener = listener, .started = time(NULL)};
    bool started = start(&s);
    if (started)
        lt_log(config->observer, LATENS_LOG_INFO, "serving %s at %s", config->names.items[0], listener->url);
    bool ran = started && event_base_dispatch(s.base) == 0;
    stop(&s);
    if (!ran)
        return LT_FAIL(error, LATENS_IO, "cannot run the server: out of memory, threads or file descriptors");
    return latens_engine_health(config->engine, error);
}
