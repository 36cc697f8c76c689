/* A call is held by up to three parties, and is freed when the last lets go: its client, until the reply has
 * ended or the client is gone; a worker, while it reads the body or writes the reply; and the engine, until
 * every sequence has had its last output.
 *
 *     start -> read_body -> submit -> deliver ... -> write_reply -> send_reply
 *              (worker)               (or chunks)    (worker) */
#include "server/calls.h"

#include "base/util.h"
#include "server/openai.h"
#include "server/workers.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Work below these sizes takes under a millisecond. The loop does it itself, so that it never queues behind
 * huge prompts. */
enum { SMALL_BODY_BYTES = 8 << 10, SMALL_REPLY_TOKENS = 64 };

typedef struct call {
    api_request request; /* first, so that a choice leads to its call */
    call_set *set;
    const api_route *route;
    const char *path;
    LIST_ENTRY(call) link;

    http_exchange *exchange; /* NULL once the client has let go */
    bool streaming;
    bool on_worker; /* which then owns `request`, `body`, `reply` and `error` */
    size_t running; /* sequences in the engine */

    worker_job job;
    void (*after_work)(struct call *c);
    struct evbuffer *body;
    lt_buffer reply;
    latens_error error;

    double arrived, submitted;                  /* lt_now; `submitted` is 0 before */
    double queue_seconds, first_output_seconds; /* of the earliest sequence, counted from `submitted` */
} call;

struct call_set {
    const server_config *config;
    server_metrics *metrics;
    worker_pool *workers;
    LIST_HEAD(, call) calls;
    size_t load; /* sequences in the engine, and calls on workers */
    uint64_t next_id;
};

static int http_status_of(const latens_error *error) {
    switch (error->status) {
    case LATENS_INVALID:
    case LATENS_UNSUPPORTED:
        return 400;
    case LATENS_NOT_FOUND:
        return 404;
    default:
        return 500;
    }
}

/* The log never has a client's text, so of a refusal it has the field and not the message. */
void call_refuse(const server_config *config, const api_route *route, http_exchange *exchange,
                 int http_status, const latens_error *error) {
    if (config->log_requests)
        lt_log(config->observer, LATENS_LOG_INFO, "%s %.100s %d%s%s", http_method(exchange),
               http_path(exchange), http_status, *error->param ? " param=" : "", error->param);
    lt_buffer body = {0};
    (route && route->write_error ? route->write_error : openai_write_error)(http_status, error, &body);
    if (http_status == 429)
        http_set_header(exchange, "Retry-After", "1");
    http_reply(exchange, http_status, "application/json", &body);
    lt_buffer_free(&body);
}

static void log_call(const call *c, int http_status) {
    const server_config *config = c->set->config;
    if (!config->log_requests)
        return;
    double total = lt_now() - c->arrived, read = c->submitted - c->arrived;
    if (c->submitted == 0) {
        lt_log(config->observer, LATENS_LOG_INFO, "POST %s %d total=%.3fs", c->path, http_status, total);
        return;
    }
    api_usage usage = api_request_usage(&c->request);
    lt_log(config->observer, LATENS_LOG_INFO,
           "POST %s %d id=%s prompt=%zu cached=%zu generated=%zu queue=%.3fs first_token=%.3fs total=%.3fs",
           c->path, http_status, c->request.id, usage.prompt, usage.cached, usage.generated, c->queue_seconds,
           c->first_output_seconds > 0 ? read + c->first_output_seconds : 0, total);
}

static void destroy(call *c) {
    LIST_REMOVE(c, link);
    api_request_free(&c->request);
    lt_buffer_free(&c->reply);
    evbuffer_free(c->body);
    free(c);
}

/* Every entry point ends with this. */
static void destroy_if_released(call *c) {
    if (!c->exchange && !c->on_worker && !c->running)
        destroy(c);
}

/* Lets go of the client. Nobody is left to read what the engine would still produce. */
static http_exchange *detach(call *c) {
    http_exchange *exchange = c->exchange;
    c->exchange = NULL;
    for (size_t i = 0, left = c->running; left; i++) {
        if (c->request.choices[i].finish == LATENS_FINISH_NONE) {
            latens_engine_cancel(c->set->config->engine, c->request.choices[i].id);
            left--;
        }
    }
    return exchange;
}

static void on_client_gone(void *user) {
    call *c = user;
    log_call(c, 499); /* nginx's code for it */
    detach(c);
    destroy_if_released(c);
}

static void end_stream(call *c, int http_status, const latens_error *failure) {
    lt_buffer events = {0};
    c->route->write_end(&c->request, http_status, failure, &events);
    log_call(c, http_status);
    http_exchange *exchange = detach(c);
    http_write_stream(exchange, &events); /* if it fails, the stream is visibly cut short */
    http_end_stream(exchange);
    lt_buffer_free(&events);
}

static void fail(call *c, int http_status, const latens_error *error) {
    if (http_status == 500)
        lt_log(c->set->config->observer, LATENS_LOG_WARNING, "%s failed: %s", c->path, error->message);
    if (c->streaming)
        end_stream(c, http_status, error);
    else
        call_refuse(c->set->config, c->route, detach(c), http_status, error);
}

static void fail_for_memory(call *c) {
    latens_error error;
    lt_error_set(&error, LATENS_NO_MEMORY, "", "out of memory");
    fail(c, 500, &error);
}

static void on_work_done(void *user) {
    call *c = user;
    c->on_worker = false;
    c->set->load--;
    if (c->exchange)
        c->after_work(c);
    destroy_if_released(c);
}

static void run(call *c, bool small, void (*work)(void *), void (*after_work)(call *)) {
    if (small) {
        work(c);
        after_work(c);
        return;
    }
    c->on_worker = true;
    c->set->load++;
    c->after_work = after_work;
    c->job = (worker_job){.user = c, .work = work, .done = on_work_done};
    worker_pool_submit(c->set->workers, &c->job);
}

/* Replying. */

static void write_reply(void *user) {
    call *c = user;
    c->route->write_reply(&c->request, &c->reply);
}

static void send_reply(call *c) {
    if (c->reply.failed) {
        fail_for_memory(c);
        return;
    }
    log_call(c, 200);
    http_reply(detach(c), 200, "application/json", &c->reply);
}

static void complete(call *c) {
    if (c->streaming) {
        end_stream(c, 200, NULL);
        return;
    }
    const api_request *request = &c->request;
    api_usage usage = api_request_usage(request);
    bool repeats_prompt = request->echo || request->return_token_ids;
    size_t tokens = usage.generated + (repeats_prompt ? usage.prompt * (size_t)request->n : 0);
    run(c, tokens <= SMALL_REPLY_TOKENS, write_reply, send_reply);
}

static bool send_chunk(call *c, api_choice *choice) {
    lt_buffer_truncate(&c->reply, 0);
    c->route->write_chunk(choice, &c->reply);
    api_choice_written(choice, &c->reply);
    return http_write_stream(c->exchange, &c->reply);
}

static void forward(call *c, api_choice *choice, const latens_output *output, bool taken) {
    if (output->finish == LATENS_FINISH_ERROR)
        fail(c, http_status_of(output->error), output->error);
    else if (!taken || (c->streaming && !send_chunk(c, choice)))
        fail_for_memory(c);
    else if (!c->running)
        complete(c);
}

void call_set_deliver(call_set *set, const latens_output *output) {
    api_choice *choice = output->user;
    call *c = (call *)choice->request;
    metrics_observe(set->metrics, output, choice->seconds);
    if (c->first_output_seconds == 0) {
        c->queue_seconds = output->queue_seconds;
        c->first_output_seconds = output->seconds;
    }
    bool taken = api_choice_take(choice, output);
    if (output->finish != LATENS_FINISH_NONE) {
        c->running--;
        set->load--;
    }
    if (c->exchange)
        forward(c, choice, output, taken);
    destroy_if_released(c);
}

/* Starting. */

static bool has_room(const call_set *set, size_t sequences, latens_error *error) {
    if (set->load + sequences <= set->config->max_sequences)
        return true;
    lt_error_set(error, LATENS_NO_MEMORY, "", "the queue is full, at %zu of %zu sequences; try again shortly",
                 set->load, set->config->max_sequences);
    return false;
}

static void submit(call *c) {
    call_set *set = c->set;
    api_request *request = &c->request;
    if (!has_room(set, request->choice_count, &c->error)) {
        fail(c, 429, &c->error);
        return;
    }
    snprintf(request->serial, sizeof request->serial, "%016" PRIx64, lt_mix64(set->next_id++));
    snprintf(request->id, sizeof request->id, "%s%s", c->route->id_prefix, request->serial);
    request->created = time(NULL);
    c->submitted = lt_now();
    for (size_t i = 0; i < request->choice_count; i++) {
        latens_request sequence = api_choice_request(&request->choices[i]);
        if (latens_engine_submit(set->config->engine, &sequence, &request->choices[i].id, &c->error) !=
            LATENS_OK) {
            fail(c, http_status_of(&c->error), &c->error);
            return;
        }
        c->running++;
        set->load++;
    }
    c->streaming = request->stream;
    if (c->streaming)
        http_begin_stream(c->exchange);
}

static void read_body(void *user) {
    call *c = user;
    size_t length = evbuffer_get_length(c->body);
    const char *text = length ? (const char *)evbuffer_pullup(c->body, -1) : "";
    c->error.status = text ? api_request_read(&c->request, c->route, text, length, &c->reply, &c->error)
                           : LT_FAIL_MEMORY(&c->error);
    evbuffer_drain(c->body, length);
}

static void after_reading(call *c) {
    if (c->error.status != LATENS_OK)
        fail(c, http_status_of(&c->error), &c->error);
    else if (c->request.choice_count)
        submit(c);
    else
        send_reply(c);
}

/* The call takes the body, since a worker may still be reading it when the client leaves. */
static call *create(call_set *set, const api_route *route, const char *path, http_exchange *exchange) {
    call *c = malloc(sizeof *c);
    struct evbuffer *body = c ? evbuffer_new() : NULL;
    if (!body) {
        free(c);
        return NULL;
    }
    evbuffer_add_buffer(body, http_body(exchange)); /* moves pointers, and allocates nothing */
    const latens_tokenizer *tokenizer = latens_engine_describe(set->config->engine)->tokenizer;
    *c = (call){.request = {.config = set->config, .tokenizer = tokenizer},
                .set = set,
                .route = route,
                .path = path,
                .exchange = exchange,
                .body = body,
                .arrived = lt_now()};
    LIST_INSERT_HEAD(&set->calls, c, link);
    return c;
}

void call_set_start(call_set *set, const api_route *route, const char *path, http_exchange *exchange) {
    latens_error error;
    bool small = evbuffer_get_length(http_body(exchange)) <= SMALL_BODY_BYTES;
    if (!small && !has_room(set, 1, &error)) {
        call_refuse(set->config, route, exchange, 429, &error);
        return;
    }
    call *c = create(set, route, path, exchange);
    if (!c) {
        http_reply(exchange, 500, NULL, NULL);
        return;
    }
    http_watch(exchange, on_client_gone, c);
    run(c, small, read_body, after_reading);
    destroy_if_released(c);
}

void call_set_abort(call_set *set, const latens_error *reason) {
    /* A call that has a client is also with a worker or the engine, so none is freed here. */
    for (call *c = LIST_FIRST(&set->calls); c; c = LIST_NEXT(c, link))
        if (c->exchange)
            fail(c, 503, reason);
}

call_set *call_set_create(struct event_base *base, const server_config *config, server_metrics *metrics) {
    call_set *set = malloc(sizeof *set);
    worker_pool *workers = set ? worker_pool_create(base) : NULL;
    if (!workers) {
        free(set);
        return NULL;
    }
    /* Ids need only differ, between restarts too. */
    uint64_t first_id = lt_mix64((uint64_t)time(NULL) << 32 | (uint32_t)getpid());
    *set = (call_set){.config = config, .metrics = metrics, .workers = workers, .next_id = first_id};
    return set;
}

void call_set_destroy(call_set *set) {
    if (!set)
        return;
    worker_pool_destroy(set->workers);
    for (call *c = LIST_FIRST(&set->calls), *next; c; c = next) {
        next = LIST_NEXT(c, link);
        destroy(c);
    }
    free(set);
}
