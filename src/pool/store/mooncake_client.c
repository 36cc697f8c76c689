#include "pool/store/mooncake_client.h"

#include "pool/store/kinds.h"
#include "pool/store/mooncake_api.h"

#include <dlfcn.h>
#include <netdb.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A rank's I/O workers use six channels at most. The rest stand in for those that a frozen peer holds. */
enum { MOST_CHANNELS = 24, CLOSING_SECONDS = 5, BUFFER_ALIGNMENT = 4096 };

/* Mooncake's own buffer, which only its calls for unregistered memory use. */
#define LOCAL_BUFFER_BYTES (16 * LT_MIB)

typedef struct mooncake_api {
#define DECLARE(name, result, ...) result (*name)(__VA_ARGS__);
    LT_MOONCAKE_FUNCTIONS(DECLARE)
} mooncake_api;

typedef struct channel {
    lt_mooncake_call call; /* first, so that a call converts to its channel */
    lt_mooncake_client *client;
    size_t capacity;     /* of call.buffer */
    char *registered;    /* the buffer that Mooncake knows; freed by the thread once it is another than the
                            call's */
    bool taken, running; /* under the client's lock */
    latens_error failure;
} channel;

struct lt_mooncake_client {
    lt_mooncake_settings settings;
    mooncake_api api;
    pthread_mutex_t connecting; /* guards `store` until it is set */
    void *store;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    int owners, threads;
    bool abandoned; /* the last owner has stopped waiting, so the last thread frees the client */
    int channel_count;
    channel *channels[MOST_CHANNELS];
};

/* What runs on a channel's thread. Mooncake changes the signal mask of the thread that creates a store, so
 * that is done here too. */

/* The address from which this machine reaches the master. Connecting a datagram socket sends nothing. */
static latens_status find_local_host(const lt_mooncake_settings *settings, char *host, latens_error *error) {
    struct addrinfo *master;
    int code = getaddrinfo(settings->master_host, settings->master_port,
                           &(struct addrinfo){.ai_socktype = SOCK_DGRAM}, &master);
    if (code)
        return LT_FAIL(error, LATENS_IO, "cannot look up the name: %s", gai_strerror(code));
    struct sockaddr_storage own;
    socklen_t length = sizeof own;
    int file = socket(master->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool found =
        file >= 0 && connect(file, master->ai_addr, master->ai_addrlen) == 0 &&
        getsockname(file, (struct sockaddr *)&own, &length) == 0 &&
        getnameinfo((struct sockaddr *)&own, length, host, LT_HOST_BYTES, NULL, 0, NI_NUMERICHOST) == 0;
    if (file >= 0)
        close(file);
    freeaddrinfo(master);
    return found ? LATENS_OK : LT_FAIL(error, LATENS_IO, "there is no route to it");
}

static latens_status set_up(lt_mooncake_client *client, latens_error *error) {
    const lt_mooncake_settings *settings = &client->settings;
    char host[LT_HOST_BYTES], master[LT_HOST_BYTES + LT_PORT_BYTES + 3];
    memcpy(host, settings->local_host, sizeof host);
    if (!*host)
        LT_TRY(find_local_host(settings, host, error));
    snprintf(master, sizeof master, strchr(settings->master_host, ':') ? "[%s]:%s" : "%s:%s",
             settings->master_host, settings->master_port);
    void *store = client->api.create();
    if (!store)
        return LT_FAIL_MEMORY(error);
    int code = client->api.setup(store, host, settings->metadata, settings->lent_bytes, LOCAL_BUFFER_BYTES,
                                 settings->protocol, settings->device, master);
    if (code) {
        client->api.destroy(store);
        return LT_FAIL(error, LATENS_IO, "cannot join the cluster (error %d); is mooncake_master running?",
                       code);
    }
    client->store = store;
    return LATENS_OK;
}

static void drop_registered(channel *own) {
    if (own->registered)
        own->client->api.unregister_buffer(own->client->store, own->registered);
    if (own->registered != own->call.buffer)
        free(own->registered);
    own->registered = NULL;
}

static latens_status run_call(channel *own, latens_error *error) {
    lt_mooncake_client *client = own->client;
    const mooncake_api *api = &client->api;
    lt_mooncake_call *call = &own->call;
    pthread_mutex_lock(&client->connecting);
    latens_status status = client->store ? LATENS_OK : set_up(client, error);
    pthread_mutex_unlock(&client->connecting);
    if (status != LATENS_OK || !call->count)
        return status;
    if (own->registered != call->buffer) {
        drop_registered(own);
        if (api->register_buffer(client->store, call->buffer, own->capacity) != 0)
            return LT_FAIL(error, LATENS_IO, "cannot register %zu bytes; check `ulimit -l`", own->capacity);
        own->registered = call->buffer;
    }
    const char *keys[LT_MOONCAKE_BATCH] = {0};
    int results[LT_MOONCAKE_BATCH] = {0}, code = 0;
    for (size_t i = 0; i < call->count; i++)
        keys[i] = call->keys[i];
    if (call->operation == LT_MOONCAKE_GET)
        code =
            api->batch_get_into(client->store, keys, call->values, call->sizes, call->count, call->results);
    else if (call->operation == LT_MOONCAKE_PUT)
        code =
            api->batch_put_from(client->store, keys, call->values, call->sizes, call->count, NULL, results);
    else if (call->operation == LT_MOONCAKE_EXISTS)
        code = api->batch_is_exist(client->store, keys, call->count, results);
    for (size_t i = 0; i < call->count && call->operation != LT_MOONCAKE_GET; i++)
        call->results[i] =
            call->operation == LT_MOONCAKE_REMOVE ? api->remove(client->store, keys[i], true) : results[i];
    return code ? LT_FAIL(error, LATENS_IO, "a call failed with error %d", code) : LATENS_OK;
}

static void *serve_channel(void *argument) {
    channel *own = argument;
    lt_mooncake_client *client = own->client;
    pthread_mutex_lock(&client->lock);
    while (own->running || client->owners) {
        if (!own->running) {
            pthread_cond_wait(&client->changed, &client->lock);
            continue;
        }
        pthread_mutex_unlock(&client->lock);
        own->failure.status = run_call(own, &own->failure);
        pthread_mutex_lock(&client->lock);
        own->running = false;
        pthread_cond_broadcast(&client->changed);
    }
    bool is_last = --client->channel_count == 0;
    if (is_last) {
        pthread_mutex_unlock(&client->lock);
        if (client->store)
            client->api.destroy(client->store);
        for (int i = 0; i < MOST_CHANNELS && client->channels[i]; i++) {
            if (client->channels[i]->registered != client->channels[i]->call.buffer)
                free(client->channels[i]->registered);
            free(client->channels[i]->call.buffer);
            free(client->channels[i]);
        }
        pthread_mutex_lock(&client->lock);
    }
    bool frees = --client->threads == 0 && client->abandoned;
    pthread_cond_broadcast(&client->changed);
    pthread_mutex_unlock(&client->lock);
    if (frees)
        free(client);
    return NULL;
}

/* The callers' side. */

/* With the lock held. False once the deadline has passed. */
static bool wait_for_change(lt_mooncake_client *client, double deadline) {
    struct timespec time = lt_timespec_of(LT_MIN(deadline, lt_now() + 3600));
    return pthread_cond_clockwait(&client->changed, &client->lock, CLOCK_MONOTONIC, &time) == 0 ||
           lt_now() < deadline;
}

/* With the lock held. NULL if all are busy, and no other can be had. */
static channel *free_channel(lt_mooncake_client *client) {
    for (int i = 0; i < client->channel_count; i++)
        if (!client->channels[i]->taken && !client->channels[i]->running)
            return client->channels[i];
    channel *made = client->channel_count < MOST_CHANNELS ? calloc(1, sizeof *made) : NULL;
    if (!made)
        return NULL;
    made->client = client;
    if (lt_start_detached_thread(serve_channel, made) != 0) {
        free(made);
        return NULL;
    }
    client->threads++;
    return client->channels[client->channel_count++] = made;
}

latens_status lt_mooncake_begin(lt_mooncake_client *client, size_t bytes, double deadline,
                                lt_mooncake_call **call, latens_error *error) {
    channel *own = NULL;
    pthread_mutex_lock(&client->lock);
    for (bool in_time = lt_now() < deadline; in_time && !(own = free_channel(client));)
        in_time = wait_for_change(client, deadline);
    if (own)
        own->taken = true;
    pthread_mutex_unlock(&client->lock);
    if (!own)
        return LT_FAIL(error, LATENS_IO, "timed out");
    if (own->capacity < bytes) {
        size_t capacity = (size_t)lt_round_up((int64_t)bytes, BUFFER_ALIGNMENT);
        char *larger = aligned_alloc(BUFFER_ALIGNMENT, capacity);
        if (!larger) {
            lt_mooncake_end(&own->call);
            return LT_FAIL_MEMORY(error);
        }
        if (own->call.buffer != own->registered)
            free(own->call.buffer);
        own->call.buffer = larger;
        own->capacity = capacity;
    }
    own->call.count = 0;
    *call = &own->call;
    return LATENS_OK;
}

static void set_flag(channel *own, bool *flag, bool value) {
    pthread_mutex_lock(&own->client->lock);
    *flag = value;
    pthread_cond_broadcast(&own->client->changed);
    pthread_mutex_unlock(&own->client->lock);
}

void lt_mooncake_submit(lt_mooncake_call *call) {
    set_flag((channel *)call, &((channel *)call)->running, true);
}

void lt_mooncake_end(lt_mooncake_call *call) {
    set_flag((channel *)call, &((channel *)call)->taken, false);
}

latens_status lt_mooncake_wait(lt_mooncake_call *call, double deadline, latens_error *error) {
    channel *own = (channel *)call;
    pthread_mutex_lock(&own->client->lock);
    while (own->running && wait_for_change(own->client, deadline))
        continue;
    bool running = own->running;
    pthread_mutex_unlock(&own->client->lock);
    if (running)
        return LT_FAIL(error, LATENS_IO, "timed out");
    return own->failure.status ? LT_FAIL(error, own->failure.status, "%s", own->failure.message) : LATENS_OK;
}

/* The library starts threads of its own, so it is never unloaded. */
static latens_status open_library(mooncake_api *api, latens_error *error) {
    void *library = dlopen("libmooncake_store.so", RTLD_NOW | RTLD_NODELETE);
    bool whole = library != NULL;
#define FIND(name, ...) whole = whole && (*(void **)&api->name = dlsym(library, "mooncake_store_" #name));
    LT_MOONCAKE_FUNCTIONS(FIND)
    if (!whole)
        return LT_FAIL_PARAM(
            error, LATENS_NOT_FOUND, "kv-pool",
            "--kv-pool needs Mooncake's C library, which no wheel has: build github.com/kvcache-ai/Mooncake "
            "with "
            "`cmake -DWITH_STORE_C_SHARED=ON`, and put libmooncake_store.so on LD_LIBRARY_PATH (%s)",
            dlerror());
    dlclose(library);
    return LATENS_OK;
}

latens_status lt_mooncake_client_create(const lt_mooncake_settings *settings, lt_mooncake_client **client,
                                        latens_error *error) {
    mooncake_api api;
    LT_TRY(open_library(&api, error));
    lt_mooncake_client *made = malloc(sizeof *made);
    if (!made)
        return LT_FAIL_MEMORY(error);
    *made = (lt_mooncake_client){.settings = *settings,
                                 .api = api,
                                 .connecting = PTHREAD_MUTEX_INITIALIZER,
                                 .lock = PTHREAD_MUTEX_INITIALIZER,
                                 .changed = PTHREAD_COND_INITIALIZER,
                                 .owners = 1};
    pthread_mutex_lock(&made->lock);
    channel *first = free_channel(made);
    if (first)
        first->running = true; /* a call without keys only connects */
    pthread_mutex_unlock(&made->lock);
    if (!first) {
        free(made);
        return LT_FAIL(error, LATENS_NO_MEMORY, "cannot start a thread");
    }
    *client = made;
    return LATENS_OK;
}

void lt_mooncake_client_retain(lt_mooncake_client *client) {
    pthread_mutex_lock(&client->lock);
    client->owners++;
    pthread_mutex_unlock(&client->lock);
}

void lt_mooncake_client_release(lt_mooncake_client *client) {
    double deadline = lt_now() + CLOSING_SECONDS;
    pthread_mutex_lock(&client->lock);
    bool is_last = --client->owners == 0;
    pthread_cond_broadcast(&client->changed);
    while (is_last && client->threads && wait_for_change(client, deadline))
        continue;
    client->abandoned = is_last && client->threads;
    bool frees = is_last && !client->threads;
    pthread_mutex_unlock(&client->lock);
    if (frees)
        free(client);
}
