#include "engine/publisher.h"

#include "base/json.h"
#include "base/util.h"

#include <dlfcn.h>
#include <endian.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <zmq.h>

#define FLAG "kv-events-config"

/* Replay keeps fewer than `buffer_steps` batches if they take more than this. */
#define MOST_KEPT_BYTES (256 * LT_MIB)

enum { LINGER_MILLISECONDS = 1000, MOST_BUFFER_STEPS = 10000000 };

/* The options. */

static latens_status read_text(const json_object *config, const char *key, char *text, size_t size,
                               latens_error *error) {
    const char *value = NULL;
    LT_TRY(lt_json_get_string(config, key, &value, NULL, error));
    if (value && (size_t)snprintf(text, size, "%s", value) >= size)
        return LT_FAIL(error, LATENS_INVALID, "'%s' may have %zu bytes at most", key, size - 1);
    return LATENS_OK;
}

static latens_status read_options(json_object *config, lt_publisher_options *options, latens_error *error) {
    if (!json_object_is_type(config, json_type_object))
        return LT_FAIL(error, LATENS_INVALID, "expected a JSON object");
    json_object_iter field;
    json_object_object_foreachC(config, field) {
        if (!lt_is_one_of(field.key, "enable_kv_cache_events|publisher|endpoint|replay_endpoint|buffer_steps|"
                                     "hwm|max_queue_size|topic"))
            return LT_FAIL(error, LATENS_INVALID, "there is no key '%.80s'", field.key);
    }
    const char *publisher = "zmq";
    LT_TRY(lt_json_get_bool(config, "enable_kv_cache_events", &options->enabled, error));
    LT_TRY(lt_json_get_string(config, "publisher", &publisher, NULL, error));
    if (!lt_is_one_of(publisher, "zmq|null"))
        return LT_FAIL(error, LATENS_INVALID, "'publisher' must be zmq or null, not '%.80s'", publisher);
    options->enabled &= strcmp(publisher, "zmq") == 0;
    LT_TRY(read_text(config, "endpoint", options->endpoint, sizeof options->endpoint, error));
    LT_TRY(read_text(config, "replay_endpoint", options->replay_endpoint, sizeof options->replay_endpoint,
                     error));
    LT_TRY(read_text(config, "topic", options->topic, sizeof options->topic, error));
    LT_TRY(lt_json_get_int(config, "buffer_steps", 0, MOST_BUFFER_STEPS, &options->buffer_steps, error));
    return lt_json_get_int(config, "hwm", 0, INT32_MAX, &options->high_water_mark, error);
}

latens_status lt_publisher_options_parse(const char *text, lt_publisher_options *options,
                                         latens_error *error) {
    lt_publisher_options read = {
        .endpoint = "tcp://*:5557", .buffer_steps = 10000, .high_water_mark = 100000};
    json_object *config = NULL;
    latens_error cause;
    latens_status status = lt_json_parse(text, strlen(text), &config, &cause);
    if (status == LATENS_OK)
        status = read_options(config, &read, &cause);
    json_object_put(config);
    if (status != LATENS_OK)
        return LT_FAIL_PARAM(error, status, FLAG, "--" FLAG ": %s", cause.message);
    *options = read;
    return LATENS_OK;
}

/* The publisher. */

#define ZMQ_FUNCTIONS(X) \
    X(ctx_new)           \
    X(ctx_term)          \
    X(socket)            \
    X(close)             \
    X(setsockopt)        \
    X(bind)              \
    X(connect)           \
    X(poll)              \
    X(send)              \
    X(recv) X(getsockopt) X(strerror) X(msg_init) X(msg_init_data) X(msg_copy) X(msg_send) X(msg_close)

typedef struct zmq_library {
#define DECLARE(name) __typeof__(zmq_##name) *(name);
    ZMQ_FUNCTIONS(DECLARE)
} zmq_library;

typedef struct batch {
    struct batch *next;
    uint64_t number;
    size_t bytes;
    zmq_msg_t payload; /* shared with the sockets' queues */
} batch;

typedef struct batch_list {
    batch *first, *last;
} batch_list;

struct lt_publisher {
    lt_publisher_options options;
    zmq_library zmq;
    void *context, *socket, *replay_socket;
    uint64_t next_number;
    int wake; /* an eventfd */
    pthread_t thread;
    bool started;

    pthread_mutex_t lock; /* guards the next two */
    batch_list unsent;
    bool stopping;

    batch_list kept; /* the thread's, for replay */
    size_t kept_count, kept_bytes;
};

static void push(batch_list *list, batch *item) {
    item->next = NULL;
    *(list->first ? &list->last->next : &list->first) = item;
    list->last = item;
}

static void forget_oldest(lt_publisher *publisher) {
    batch *oldest = publisher->kept.first;
    publisher->kept.first = oldest->next;
    publisher->kept_count--;
    publisher->kept_bytes -= oldest->bytes;
    publisher->zmq.msg_close(&oldest->payload);
    free(oldest);
}

/* Sends the last three frames of a message. Without a batch they mark the end of a replay. */
static void send_batch(const lt_publisher *publisher, void *socket, batch *item) {
    const zmq_library *zmq = &publisher->zmq;
    const char *topic = item ? publisher->options.topic : "";
    uint64_t number = htobe64(item ? item->number : UINT64_MAX);
    zmq_msg_t payload;
    zmq->msg_init(&payload);
    if (item)
        zmq->msg_copy(&payload, &item->payload);
    zmq->send(socket, topic, strlen(topic), ZMQ_SNDMORE | ZMQ_DONTWAIT);
    zmq->send(socket, &number, sizeof number, ZMQ_SNDMORE | ZMQ_DONTWAIT);
    zmq->msg_send(&payload, socket, ZMQ_DONTWAIT);
    zmq->msg_close(&payload);
}

/* A request is the client's identity, an empty frame and the first wanted number. Any other is ignored. */
static void replay(lt_publisher *publisher) {
    const zmq_library *zmq = &publisher->zmq;
    void *socket = publisher->replay_socket;
    char client[256];
    uint64_t first = 0;
    int client_bytes = zmq->recv(socket, client, sizeof client, ZMQ_DONTWAIT), frames = 1, last_bytes = 0;
    for (int more = 0; zmq->getsockopt(socket, ZMQ_RCVMORE, &more, &(size_t){sizeof more}) == 0 && more;
         frames++)
        last_bytes = zmq->recv(socket, &first, sizeof first, ZMQ_DONTWAIT);
    if (client_bytes < 0 || frames != 3 || last_bytes != sizeof first)
        return;
    for (batch *item = publisher->kept.first;; item = item->next) {
        if (item && item->number < be64toh(first))
            continue;
        zmq->send(socket, client, (size_t)client_bytes, ZMQ_SNDMORE | ZMQ_DONTWAIT);
        zmq->send(socket, "", 0, ZMQ_SNDMORE | ZMQ_DONTWAIT);
        send_batch(publisher, socket, item);
        if (!item)
            return;
    }
}

/* Sends the queued batches. Returns false once the thread is to stop. */
static bool send_unsent(lt_publisher *publisher) {
    pthread_mutex_lock(&publisher->lock);
    batch *item = publisher->unsent.first;
    publisher->unsent.first = NULL;
    bool stopping = publisher->stopping;
    pthread_mutex_unlock(&publisher->lock);
    size_t most = publisher->replay_socket ? (size_t)publisher->options.buffer_steps : 0;
    for (batch *next; item; item = next) {
        next = item->next;
        send_batch(publisher, publisher->socket, item);
        push(&publisher->kept, item);
        publisher->kept_count++;
        publisher->kept_bytes += item->bytes;
        while (publisher->kept.first &&
               (publisher->kept_count > most || publisher->kept_bytes > MOST_KEPT_BYTES))
            forget_oldest(publisher);
    }
    return !stopping;
}

static void *run(void *argument) {
    lt_publisher *publisher = argument;
    for (;;) {
        zmq_pollitem_t waits[] = {{.fd = publisher->wake, .events = ZMQ_POLLIN},
                                  {.socket = publisher->replay_socket, .events = ZMQ_POLLIN}};
        publisher->zmq.poll(waits, publisher->replay_socket ? 2 : 1, -1);
        eventfd_read(publisher->wake, &(eventfd_t){0});
        if (!send_unsent(publisher))
            return NULL;
        if (waits[1].revents)
            replay(publisher);
    }
}

static latens_status open_library(zmq_library *zmq, latens_error *error) {
    void *library = dlopen("libzmq.so.5", RTLD_NOW | RTLD_NODELETE);
    bool whole = library != NULL;
#define FIND(name) whole = whole && (*(void **)&zmq->name = dlsym(library, "zmq_" #name));
    ZMQ_FUNCTIONS(FIND)
    if (!whole)
        return LT_FAIL_PARAM(error, LATENS_NOT_FOUND, FLAG, "--" FLAG " needs ZeroMQ; install libzmq5 (%s)",
                             dlerror());
    dlclose(library);
    return LATENS_OK;
}

static latens_status open_socket(lt_publisher *publisher, void **socket, int type, const char *endpoint,
                                 bool binds, int high_water_mark, latens_error *error) {
    const zmq_library *zmq = &publisher->zmq;
    *socket = publisher->context ? zmq->socket(publisher->context, type) : NULL;
    const int settings[][2] = {{ZMQ_SNDHWM, high_water_mark},
                               {ZMQ_LINGER, LINGER_MILLISECONDS},
                               {ZMQ_IPV6, strstr(endpoint, "::") != NULL}};
    for (size_t i = 0; i < LT_COUNT(settings) && *socket; i++)
        zmq->setsockopt(*socket, settings[i][0], &settings[i][1], sizeof(int));
    if (*socket) /* subscriptions and replay requests are short */
        zmq->setsockopt(*socket, ZMQ_MAXMSGSIZE, &(int64_t){4096}, sizeof(int64_t));
    if (!*socket || (binds ? zmq->bind : zmq->connect)(*socket, endpoint) != 0)
        return LT_FAIL_PARAM(error, LATENS_IO, FLAG, "--" FLAG ": cannot %s %s: %s",
                             binds ? "listen on" : "connect to", endpoint, zmq->strerror(errno));
    return LATENS_OK;
}

/* Engine n adds n to a port, and "_dpN" to any other name. */
static latens_status offset_endpoint(char *endpoint, size_t size, int engine, latens_error *error) {
    if (!engine || !*endpoint)
        return LATENS_OK;
    bool has_port = strncmp(endpoint, "tcp://", 6) == 0;
    char *at = has_port ? strrchr(endpoint, ':') + 1 : endpoint + strlen(endpoint);
    size_t room = size - (size_t)(at - endpoint);
    long port = has_port ? strtol(at, NULL, 10) : 0;
    if ((has_port && (port < 1 || port > UINT16_MAX - engine)) ||
        (size_t)snprintf(at, room, "%s%ld", has_port ? "" : "_dp", port + engine) >= room)
        return LT_FAIL_PARAM(error, LATENS_INVALID, FLAG, "--" FLAG ": %s leaves no endpoint for engine %d",
                             endpoint, engine);
    return LATENS_OK;
}

latens_status lt_publisher_create(const lt_publisher_options *options, int engine, lt_publisher **publisher,
                                  latens_error *error) {
    lt_publisher *made = *publisher = malloc(sizeof *made);
    if (!made)
        return LT_FAIL_MEMORY(error);
    *made = (lt_publisher){.options = *options,
                           .wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                           .lock = PTHREAD_MUTEX_INITIALIZER};
    LT_TRY(offset_endpoint(made->options.endpoint, sizeof options->endpoint, engine, error));
    LT_TRY(offset_endpoint(made->options.replay_endpoint, sizeof options->replay_endpoint, engine, error));
    options = &made->options;
    LT_TRY(open_library(&made->zmq, error));
    made->context = made->zmq.ctx_new();
    const char *endpoint = options->endpoint;
    bool binds = strchr(endpoint, '*') || strstr(endpoint, "::") || strncmp(endpoint, "ipc://", 6) == 0 ||
                 strncmp(endpoint, "inproc://", 9) == 0; /* vLLM's rule */
    LT_TRY(open_socket(made, &made->socket, ZMQ_PUB, endpoint, binds, options->high_water_mark, error));
    /* ZeroMQ counts messages as read in steps of half the high-water mark, so the mark is twice a whole
     * replay. */
    if (*options->replay_endpoint)
        LT_TRY(open_socket(made, &made->replay_socket, ZMQ_ROUTER, options->replay_endpoint, true,
                           2 * (options->buffer_steps + 1), error));
    made->started = made->wake >= 0 && pthread_create(&made->thread, NULL, run, made) == 0;
    return made->started ? LATENS_OK : LT_FAIL(error, LATENS_NO_MEMORY, "cannot start a thread");
}

void lt_publisher_destroy(lt_publisher *publisher) {
    if (!publisher)
        return;
    if (publisher->started) {
        pthread_mutex_lock(&publisher->lock);
        publisher->stopping = true;
        pthread_mutex_unlock(&publisher->lock);
        eventfd_write(publisher->wake, 1);
        pthread_join(publisher->thread, NULL);
    }
    while (publisher->kept.first)
        forget_oldest(publisher);
    if (publisher->socket)
        publisher->zmq.close(publisher->socket);
    if (publisher->replay_socket)
        publisher->zmq.close(publisher->replay_socket);
    while (publisher->context && publisher->zmq.ctx_term(publisher->context) != 0 && errno == EINTR)
        continue;
    if (publisher->wake >= 0)
        close(publisher->wake);
    free(publisher);
}

static void free_payload(void *data, void *hint) {
    (void)hint;
    free(data);
}

/* A batch that is lost for want of memory leaves a gap in the numbers. */
void lt_publish_events(lt_publisher *publisher, lt_events *events) {
    if (!events->count)
        return;
    lt_buffer payload = lt_events_take(events);
    uint64_t number = publisher->next_number++;
    batch *item = payload.failed ? NULL : malloc(sizeof *item);
    if (!item ||
        publisher->zmq.msg_init_data(&item->payload, payload.data, payload.length, free_payload, NULL) != 0) {
        lt_buffer_free(&payload);
        free(item);
        return;
    }
    item->number = number;
    item->bytes = payload.capacity;
    pthread_mutex_lock(&publisher->lock);
    push(&publisher->unsent, item);
    pthread_mutex_unlock(&publisher->lock);
    eventfd_write(publisher->wake, 1);
}
