/* An HTTP request is held by up to three parties, and is freed when the last lets go: its client, until the
 * reply has ended or the client is gone; a worker, during one of the steps below; and the engine, until every
 * sequence has had its last output.
 *
 *     read_body -> compile -> submit -> take_output ... -> write_reply -> send_reply
 *                                       (write_chunk)
 *
 * A step runs on the event loop only if it is sure to be short. Otherwise it goes to the lane of workers for
 * its size, so an ordinary request never waits behind a huge one, and the number of threads in each lane
 * bounds the memory that the steps take together. */
#include "server/http_requests.h"

#include "base/util.h"
#include "server/api_chat.h"
#include "server/openai.h"
#include "server/workers.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

typedef enum lane { SMALL_LANE, MEDIUM_LANE, LARGE_LANE, GRAMMAR_LANE, ON_LOOP } lane;

static const struct {
    int threads, niceness;
    size_t most_bytes; /* the most memory that a step in this lane may be expected to take */
} LANES[ON_LOOP] = {[SMALL_LANE] = {.threads = 2, .most_bytes = 2 * LT_MIB},
                    [MEDIUM_LANE] = {.threads = 3, .most_bytes = 96 * LT_MIB},
                    [LARGE_LANE] = {.threads = 1, .niceness = 5, .most_bytes = SIZE_MAX},
                    [GRAMMAR_LANE] = {.threads = 2, .niceness = 5}};

/* The largest reply that the event loop writes itself, and the largest request that it submits or frees. Each
 * takes under a millisecond. */
enum { MAX_REPLY_BYTES_ON_LOOP = 64 << 10, MAX_REQUEST_BYTES_ON_LOOP = 2 << 20 };

typedef struct http_request {
    api_request request; /* the first member, so a choice leads to its HTTP request */
    http_request_set *set;
    const api_route *route;
    const char *path;
    LIST_ENTRY(http_request) link;
    budget_holder memory;
    /* Memory of the request with its unwritten reply, and of that reply alone. */
    size_t held_bytes, reply_bytes;

    http_exchange *exchange; /* NULL once the client has let go */
    bool streaming, cancelled;
    bool in_engine; /* the engine has accepted its prompts */
    size_t running; /* sequences in the engine */

    lane lane; /* unless it is ON_LOOP, a worker owns `request` and the fields from `body` to `error` */
    worker_job job;
    void (*after_work)(struct http_request *r); /* called even if the client left before the work began */
    LT_VEC(latens_output *) backlog; /* engine outputs that arrived while a worker had the request */
    size_t backlog_taken, backlog_bytes;
    bool lost_output; /* an output was dropped for lack of memory */

    lt_buffer body;
    size_t reading_bytes;     /* memory that reading `body` is expected to take */
    api_choice *chunk_choice; /* the choice whose chunk is being written */
    lt_buffer reply;
    latens_error error;

    double arrived, submitted;                  /* times from lt_now; `submitted` is 0 until then */
    double queue_seconds, first_output_seconds; /* of the earliest sequence, counted from `submitted` */
} http_request;

struct http_request_set {
    const server_config *config;
    memory_budget *budget;
    server_metrics *metrics; /* by data-parallel engine */
    worker_pool *lanes[ON_LOOP];
    LIST_HEAD(, http_request) http_requests;
    size_t load; /* sequences in the engine */
};

/* The log never holds a client's text, so it names the refused field and leaves out the message. */
void http_request_refuse(const server_config *config, const api_route *route, http_exchange *exchange,
                         int http_status, const latens_error *error) {
    if (config->log_requests)
        lt_log(config->observer, LATENS_LOG_INFO, "%s %.100s %d%s%s", http_method(exchange),
               http_path(exchange), http_status, *error->param ? " param=" : "", error->param);
    lt_buffer body = {0};
    (route && route->write_error ? route->write_error : openai_write_error)(http_status, error, &body);
    if (http_status == 429)
        http_set_header(exchange, "Retry-After", "1");
    http_reply(exchange, http_status, "application/json", &body);
}

static void log_request(const http_request *r, int http_status) {
    const server_config *config = r->set->config;
    if (!config->log_requests)
        return;
    double total = lt_now() - r->arrived, read = r->submitted - r->arrived;
    if (r->submitted == 0) {
        lt_log(config->observer, LATENS_LOG_INFO, "POST %s %d total=%.3fs", r->path, http_status, total);
        return;
    }
    api_usage usage = api_request_usage(&r->request);
    lt_buffer parting = {0};
    api_write_parting(&r->request, &parting);
    lt_log(config->observer, LATENS_LOG_INFO,
           "POST %s %d id=%s prompt=%zu cached=%zu generated=%zu queue=%.3fs first_token=%.3fs total=%.3fs%s",
           r->path, http_status, r->request.id, usage.prompt, usage.cached, usage.generated, r->queue_seconds,
           r->first_output_seconds > 0 ? read + r->first_output_seconds : 0, total,
           parting.data ? parting.data : "");
    lt_buffer_free(&parting);
}

/* Letting go of the client. */

static http_exchange *detach(http_request *r) {
    http_exchange *exchange = r->exchange;
    r->exchange = NULL;
    return exchange;
}

static void end_stream(http_request *r, int http_status, const latens_error *failure) {
    lt_buffer events = {0};
    r->route->write_end(&r->request, http_status, failure, &events);
    log_request(r, http_status);
    http_exchange *exchange = detach(r);
    http_write_stream(exchange, &events); /* if it fails, the stream is visibly cut short */
    http_end_stream(exchange);
    lt_buffer_free(&events);
}

static void fail(http_request *r, int http_status, const latens_error *error) {
    if (http_status == 500)
        lt_log(r->set->config->observer, LATENS_LOG_WARNING, "%s failed: %s", r->path, error->message);
    if (r->streaming)
        end_stream(r, http_status, error);
    else
        http_request_refuse(r->set->config, r->route, detach(r), http_status, error);
}

static void fail_for_memory(http_request *r) {
    latens_error error;
    lt_error_set(&error, LATENS_NO_MEMORY, "", "out of memory");
    fail(r, 500, &error);
}

/* Whether the last step succeeded and the client is still there. A failure is reported to the client. */
static bool may_go_on(http_request *r) {
    if (r->exchange && r->error.status != LATENS_OK)
        fail(r, api_http_status(&r->error), &r->error);
    return r->exchange != NULL;
}

/* Running steps. */

static void settle(http_request *r);

static lane lane_for(size_t bytes) {
    lane fitting = SMALL_LANE;
    while (bytes > LANES[fitting].most_bytes)
        fitting++;
    return fitting;
}

static void end_work(http_request *r) {
    r->lane = ON_LOOP;
    r->after_work(r);
}

static void on_work_done(void *user) {
    end_work(user);
    settle(user);
}

static void run(http_request *r, lane where, void (*work)(void *), void (*after_work)(http_request *)) {
    r->lane = where;
    r->after_work = after_work;
    r->job = (worker_job){.user = r, .work = work, .done = on_work_done};
    if (where != ON_LOOP) {
        worker_pool_submit(r->set->lanes[where], &r->job);
        return;
    }
    work(r);
    after_work(r);
}

/* Replying. */

static lane lane_for_reply(size_t bytes) {
    return bytes <= MAX_REPLY_BYTES_ON_LOOP ? ON_LOOP : lane_for(bytes);
}

static void write_reply(void *user) {
    http_request *r = user;
    r->route->write_reply(&r->request, &r->reply);
}

static void send_reply(http_request *r) {
    if (!r->exchange)
        return;
    if (r->reply.failed) {
        fail_for_memory(r);
        return;
    }
    log_request(r, 200);
    http_reply(detach(r), 200, "application/json", &r->reply);
}

static void write_chunk(void *user) {
    http_request *r = user;
    r->route->write_chunk(r->chunk_choice, &r->reply);
    api_choice_written(r->chunk_choice, &r->reply);
}

static void send_chunk(http_request *r) {
    if (!r->exchange)
        return;
    if (!http_write_stream(r->exchange, &r->reply))
        fail_for_memory(r);
    else if (!r->running)
        end_stream(r, 200, NULL);
}

static void forward(http_request *r, api_choice *choice, const latens_output *output) {
    size_t bytes = api_output_bytes(&r->request, output);
    if (r->streaming) {
        r->held_bytes += choice->parser ? output->text_length : 0;
        r->chunk_choice = choice;
        bytes += choice->begun ? 0 : api_echo_bytes(&r->request, choice->prompt);
        run(r, lane_for_reply(bytes), write_chunk, send_chunk);
        return;
    }
    r->held_bytes += bytes;
    r->reply_bytes += bytes;
    if (!r->running)
        run(r, lane_for_reply(r->reply_bytes), write_reply, send_reply);
}

static void count_finish(http_request *r, const latens_output *output) {
    r->running -= output->finish != LATENS_FINISH_NONE;
    r->set->load -= output->finish != LATENS_FINISH_NONE;
}

static void observe_request(const http_request *r, server_metrics *metrics) {
    size_t longest = 0;
    for (size_t i = 0; i < r->request.choice_count; i++)
        longest = LT_MAX(longest, r->request.choices[i].generated_count);
    metrics_observe_request(metrics, r->request.n, r->request.sampling.max_tokens, longest);
}

static void take_output(http_request *r, latens_output *output) {
    api_choice *choice = (api_choice *)output->user + output->index;
    server_metrics *metrics = &r->set->metrics[output->data_parallel_rank];
    metrics_observe(metrics, output, choice->seconds);
    if (r->first_output_seconds == 0) {
        r->queue_seconds = output->queue_seconds;
        r->first_output_seconds = output->seconds;
    }
    bool taken = api_choice_take(choice, output) && !r->lost_output;
    count_finish(r, output);
    if (!r->running)
        observe_request(r, metrics);
    if (r->exchange && output->finish == LATENS_FINISH_ERROR)
        fail(r, api_http_status(output->error), output->error);
    else if (r->exchange && !taken)
        fail_for_memory(r);
    else if (r->exchange)
        forward(r, choice, output);
    else /* nobody will read it */
        api_choice_written(choice, &(lt_buffer){0});
    latens_output_destroy(output);
}

void http_request_set_deliver(latens_output *output) {
    http_request *r = (http_request *)((api_choice *)output->user)->request;
    if (r->lane == ON_LOOP) {
        take_output(r, output);
    } else if (LT_VEC_PUSH(&r->backlog, output)) {
        r->backlog_bytes += api_untaken_bytes(&r->request, output);
    } else {
        r->lost_output = true;
        count_finish(r, output);
        latens_output_destroy(output);
        if (r->exchange)
            fail_for_memory(r);
    }
    settle(r);
}

/* Ending. */

static void free_contents(void *user) {
    http_request *r = user;
    api_request_free(&r->request);
    lt_buffer_free(&r->body);
    lt_buffer_free(&r->reply);
}

static void destroy(void *user) {
    http_request *r = user;
    LIST_REMOVE(r, link);
    budget_charge(r->set->budget, &r->memory, 0);
    free_contents(r);
    for (size_t i = r->backlog_taken; i < r->backlog.count; i++)
        latens_output_destroy(r->backlog.items[i]);
    free(r->backlog.items);
    free(r);
}

/* Cancels the request's sequences, whose output nobody will read. */
static void cancel(http_request *r) {
    const api_choice *choices = r->request.choices;
    size_t n = (size_t)r->request.n;
    for (size_t i = 0; i < r->request.choice_count; i++) {
        if (choices[i].finish == LATENS_FINISH_NONE) {
            latens_engine_cancel(r->set->config->engine, choices[i].prompt->id);
            i += n - 1 - i % n;
        }
    }
    r->cancelled = true;
}

/* Does what the request's state calls for, and may free it. Every entry point ends with this. */
static void settle(http_request *r) {
    if (!r->exchange && r->lane != ON_LOOP && worker_pool_withdraw(r->set->lanes[r->lane], &r->job))
        end_work(r);
    while (r->lane == ON_LOOP && r->backlog_taken < r->backlog.count) {
        latens_output *output = r->backlog.items[r->backlog_taken++];
        r->backlog_bytes -= api_untaken_bytes(&r->request, output);
        take_output(r, output);
    }
    if (r->backlog_taken == r->backlog.count)
        r->backlog_taken = r->backlog.count = 0;
    budget_charge(r->set->budget, &r->memory, r->exchange ? r->held_bytes + r->backlog_bytes : 0);
    if (r->exchange || r->lane != ON_LOOP)
        return;
    if (r->running) {
        if (!r->cancelled)
            cancel(r);
    } else if (r->held_bytes <= MAX_REQUEST_BYTES_ON_LOOP) {
        destroy(r);
    } else {
        r->job = (worker_job){.user = r, .work = free_contents, .done = destroy};
        worker_pool_submit(r->set->lanes[SMALL_LANE], &r->job);
    }
}

static void on_client_gone(void *user) {
    http_request *r = user;
    log_request(r, 499); /* nginx's status for a client that has left */
    detach(r);
    settle(r);
}

static void on_evicted(void *user) {
    latens_error error;
    lt_error_set(&error, LATENS_NO_MEMORY, "", BUDGET_EVICTION_MESSAGE);
    fail(user, 429, &error);
    settle(user);
}

size_t http_request_set_load(const http_request_set *set) {
    return set->load;
}

void http_request_set_abort(http_request_set *set, const latens_error *reason) {
    for (http_request *r = LIST_FIRST(&set->http_requests), *next; r; r = next) {
        next = LIST_NEXT(r, link);
        if (r->exchange) {
            fail(r, 503, reason);
            settle(r);
        }
    }
}

/* Starting, from the last step to the first. */

static void submit(void *user) {
    http_request *r = user;
    r->error.status = api_request_submit(&r->request, &r->error);
    r->in_engine = r->error.status == LATENS_OK;
}

static void after_submitting(http_request *r) {
    if (!r->in_engine) { /* refused, or withdrawn from its worker */
        r->set->load -= r->running;
        r->running = 0;
    }
    if (may_go_on(r) && r->request.stream) {
        r->streaming = true;
        http_begin_stream(r->exchange);
    }
}

static bool has_room(const http_request_set *set, size_t sequences, latens_error *error) {
    if (set->load + sequences <= set->config->max_sequences)
        return true;
    lt_error_set(error, LATENS_NO_MEMORY, "", "the queue is full, at %zu of %zu sequences; try again shortly",
                 set->load, set->config->max_sequences);
    return false;
}

static latens_status read_engine_header(http_request *r) {
    const char *text = http_header(r->exchange, ENGINE_HEADER);
    if (!text)
        return LATENS_OK;
    int engines = latens_engine_describe(r->set->config->engine)->data_parallel_size;
    char *end;
    long number = strtol(text, &end, 10);
    if (end == text || *end || number < 0 || number >= engines)
        return LT_FAIL_PARAM(&r->error, LATENS_INVALID, ENGINE_HEADER,
                             "the header " ENGINE_HEADER " must be a number from 0 to %d", engines - 1);
    r->request.sampling.data_parallel_rank = (int32_t)number;
    return LATENS_OK;
}

/* Submitting tokenises the bad words, which is too slow for the loop. */
static void admit(http_request *r) {
    http_request_set *set = r->set;
    api_request *request = &r->request;
    if (r->exchange && r->error.status == LATENS_OK)
        r->error.status =
            api_request_name(request, r->route, http_header(r->exchange, REQUEST_ID_HEADER), &r->error);
    if (r->exchange && r->error.status == LATENS_OK)
        r->error.status = read_engine_header(r);
    if (!may_go_on(r))
        return;
    if (!http_header(r->exchange, REQUEST_ID_HEADER) && !set->config->names_every_reply)
        http_set_header(r->exchange, REQUEST_ID_HEADER, request->serial);
    if (!has_room(set, request->choice_count, &r->error)) {
        fail(r, 429, &r->error);
        return;
    }
    r->submitted = lt_now();
    r->running = request->choice_count;
    set->load += request->choice_count;
    r->held_bytes = request->held_bytes;
    bool is_short = r->held_bytes <= MAX_REQUEST_BYTES_ON_LOOP && !request->sampling.bad_word_count;
    run(r, is_short ? ON_LOOP : SMALL_LANE, submit, after_submitting);
}

static void compile(void *user) {
    http_request *r = user;
    r->error.status = api_request_compile(&r->request, r->route, &r->error);
}

/* Parses the body on a worker, unless it turns out to need a larger lane. */
static void read_body(void *user) {
    http_request *r = user;
    api_request *request = &r->request, unread = *request;
    request->max_reading_bytes = LANES[r->lane].most_bytes;
    r->error.status = api_request_read(request, r->route, r->body.data, r->body.length, &r->reply, &r->error);
    r->reading_bytes = request->reading_bytes;
    if (r->reading_bytes > request->max_reading_bytes) {
        api_request_free(request);
        *request = unread;
        return;
    }
    lt_buffer_free(&r->body);
    if (r->lane == LARGE_LANE)
        malloc_trim(0);
}

static void after_reading(http_request *r) {
    if (r->body.data) {
        if (r->exchange)
            run(r, lane_for(r->reading_bytes), read_body, after_reading);
        return;
    }
    r->route = r->request.chosen_route ? r->request.chosen_route : r->route;
    r->held_bytes = r->request.held_bytes;
    r->reply_bytes = r->request.echo_bytes;
    if (!may_go_on(r))
        return;
    if (r->request.is_constrained)
        run(r, GRAMMAR_LANE, compile, admit);
    else if (r->request.choice_count)
        admit(r);
    else
        send_reply(r);
}

void http_request_set_start(http_request_set *set, const api_route *route, const char *path,
                            http_exchange *exchange) {
    latens_error error;
    if (route->write_reply && !has_room(set, 1, &error)) {
        http_request_refuse(set->config, route, exchange, 429, &error);
        return;
    }
    http_request *r = malloc(sizeof *r);
    if (!r) {
        http_reply(exchange, 500, NULL, NULL);
        return;
    }
    const latens_tokenizer *tokenizer = latens_engine_describe(set->config->engine)->tokenizer;
    *r = (http_request){.request = {.config = set->config, .tokenizer = tokenizer},
                        .set = set,
                        .route = route,
                        .path = path,
                        .memory = {.evict = on_evicted, .user = r},
                        .exchange = exchange,
                        .body = http_take_body(exchange),
                        .arrived = lt_now()};
    r->held_bytes = sizeof *r + r->body.capacity;
    LIST_INSERT_HEAD(&set->http_requests, r, link);
    http_watch(exchange, on_client_gone, r);
    run(r, lane_for(API_READING_BYTES_PER_BYTE * r->body.length), read_body, after_reading);
    settle(r);
}

http_request_set *http_request_set_create(struct event_base *base, const server_config *config,
                                          memory_budget *budget, server_metrics *metrics) {
    http_request_set *set = malloc(sizeof *set);
    if (!set)
        return NULL;
    *set = (http_request_set){.config = config, .budget = budget, .metrics = metrics};
    for (int i = 0; i < ON_LOOP; i++) {
        set->lanes[i] = worker_pool_create(base, LANES[i].threads, LANES[i].niceness);
        if (!set->lanes[i]) {
            http_request_set_destroy(set);
            return NULL;
        }
    }
    return set;
}

void http_request_set_destroy(http_request_set *set) {
    if (!set)
        return;
    for (int i = 0; i < ON_LOOP; i++)
        worker_pool_destroy(set->lanes[i]);
    for (http_request *r = LIST_FIRST(&set->http_requests), *next; r; r = next) {
        next = LIST_NEXT(r, link);
        destroy(r);
    }
    free(set);
}
