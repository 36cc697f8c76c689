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
enum { MOST_CHANNELS = 24, MOST_REGIONS = 8, CLOSING_SECONDS = 5 };

/* Mooncake reports a transfer that it has stopped waiting for as it does one that has ended in failure. It
 * waits for a minute, so a failure within this time is of the second kind. */
enum { QUICK_FAILURE_SECONDS = 2 };

/* Mooncake's own buffer, which only its calls for unregistered memory use. */
#define LOCAL_BUFFER_BYTES (16 * LT_MIB)

typedef struct mooncake_api {
#define DECLARE(name, result, ...) result (*name)(__VA_ARGS__);
    LT_MOONCAKE_FUNCTIONS(DECLARE)
} mooncake_api;

typedef struct channel {
    lt_mooncake_call call; /* first, so that a call converts to its channel */
    lt_mooncake_client *client;
    bool taken, running; /* under the client's lock, as is `touching` */
    bool touching;       /* Mooncake may use the call's values */
    latens_error failure;
} channel;

typedef struct region {
    void *memory;
    size_t bytes;
} region;

/* Only destroying a Mooncake store ends a transfer that it has stopped waiting for. So one store makes the
 * calls, and another lends the memory, whose values then survive. */
struct lt_mooncake_client {
    lt_mooncake_settings settings;
    mooncake_api api;
    pthread_rwlock_t in_use;    /* shared by the calls, which a waiting writer does not hold up */
    pthread_mutex_t connecting; /* guards the next three among those calls */
    void *store, *lender;
    int registered; /* the regions that `store` knows */
    int restarts;   /* how often `store` has been destroyed; under `in_use` */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    int owners, threads;
    bool abandoned; /* the last owner has stopped waiting, so the last thread frees the client */
    int channel_count, region_count;
    region regions[MOST_REGIONS];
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

static latens_status set_up(const lt_mooncake_client *client, uint64_t lent_bytes, void **made,
                            latens_error *error) {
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
    int code = client->api.setup(store, host, settings->metadata, lent_bytes, LOCAL_BUFFER_BYTES,
                                 settings->protocol, settings->device, master);
    if (code) {
        client->api.destroy(store);
        return LT_FAIL(error, LATENS_IO, "cannot join the cluster (error %d); is mooncake_master running?",
                       code);
    }
    *made = store;
    return LATENS_OK;
}

/* With `connecting` held. */
static latens_status join_cluster(lt_mooncake_client *client, latens_error *error) {
    if (!client->lender && client->settings.lent_bytes)
        LT_TRY(set_up(client, client->settings.lent_bytes, &client->lender, error));
    if (!client->store)
        LT_TRY(set_up(client, 0, &client->store, error));
    pthread_mutex_lock(&client->lock);
    int count = client->region_count;
    pthread_mutex_unlock(&client->lock);
    for (; client->registered < count; client->registered++) {
        region next = client->regions[client->registered];
        if (client->api.register_buffer(client->store, next.memory, next.bytes) != 0)
            return LT_FAIL(error, LATENS_IO, "cannot register %zu bytes; check `ulimit -l`", next.bytes);
    }
    return LATENS_OK;
}

static latens_status call_mooncake(const lt_mooncake_client *client, lt_mooncake_call *call,
                                   latens_error *error) {
    const mooncake_api *api = &client->api;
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

/* Marks the call's values as in use. False if its caller has left, and may have reused them. */
static bool claim_values(channel *own) {
    pthread_mutex_lock(&own->client->lock);
    bool wanted = own->taken;
    own->touching = wanted && lt_mooncake_moves_values(own->call.operation);
    pthread_mutex_unlock(&own->client->lock);
    return wanted;
}

static bool has_failed_transfer(const lt_mooncake_call *call) {
    for (size_t i = 0; i < call->count; i++)
        if (call->results[i] == LT_MOONCAKE_TRANSFER_FAILED)
            return true;
    return false;
}

/* Destroys the store, unless that has happened since `restarts` was read. The next call makes a new one. */
static void restart(lt_mooncake_client *client, int restarts) {
    pthread_rwlock_wrlock(&client->in_use);
    if (client->restarts == restarts) {
        client->api.destroy(client->store);
        client->store = NULL;
        client->registered = 0;
        client->restarts++;
    }
    pthread_rwlock_unlock(&client->in_use);
}

/* Returns only when Mooncake can no longer touch the call's values. */
static latens_status run_call(channel *own, latens_error *error) {
    lt_mooncake_client *client = own->client;
    pthread_rwlock_rdlock(&client->in_use);
    pthread_mutex_lock(&client->connecting);
    latens_status status = join_cluster(client, error);
    pthread_mutex_unlock(&client->connecting);
    bool may_go_on = false;
    if (status == LATENS_OK && claim_values(own) && own->call.count) {
        double start = lt_now();
        status = call_mooncake(client, &own->call, error);
        may_go_on = own->touching && (status != LATENS_OK || (has_failed_transfer(&own->call) &&
                                                              lt_now() - start > QUICK_FAILURE_SECONDS));
    }
    int restarts = client->restarts;
    pthread_rwlock_unlock(&client->in_use);
    if (may_go_on)
        restart(client, restarts);
    return status;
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
        own->running = own->touching = false;
        pthread_cond_broadcast(&client->changed);
    }
    bool is_last = --client->channel_count == 0;
    if (is_last) {
        pthread_mutex_unlock(&client->lock);
        if (client->store)
            client->api.destroy(client->store);
        if (client->lender)
            client->api.destroy(client->lender);
        for (int i = 0; i < MOST_CHANNELS; i++)
            free(client->channels[i]);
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

latens_status lt_mooncake_begin(lt_mooncake_client *client, double deadline, lt_mooncake_call **call,
                                latens_error *error) {
    channel *own = NULL;
    pthread_mutex_lock(&client->lock);
    for (bool in_time = lt_now() < deadline; in_time && !(own = free_channel(client));)
        in_time = wait_for_change(client, deadline);
    if (own)
        own->taken = true;
    pthread_mutex_unlock(&client->lock);
    if (!own)
        return LT_FAIL(error, LATENS_IO, "timed out");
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

latens_status lt_mooncake_register(lt_mooncake_client *client, void *memory, size_t bytes,
                                   latens_error *error) {
    pthread_mutex_lock(&client->lock);
    int at = 0;
    while (at < client->region_count && client->regions[at].memory != memory)
        at++;
    if (at == client->region_count && at < MOST_REGIONS)
        client->regions[client->region_count++] = (region){.memory = memory, .bytes = bytes};
    pthread_mutex_unlock(&client->lock);
    return at < MOST_REGIONS ? LATENS_OK : LT_FAIL(error, LATENS_NO_MEMORY, "too many registered regions");
}

/* With the lock held. */
static bool may_touch(const lt_mooncake_client *client, uintptr_t start, uintptr_t end) {
    for (int c = 0; c < client->channel_count; c++) {
        const channel *each = client->channels[c];
        for (size_t i = 0; each->touching && i < each->call.count; i++) {
            uintptr_t value = (uintptr_t)each->call.values[i];
            if (value < end && start < value + each->call.sizes[i])
                return true;
        }
    }
    return false;
}

bool lt_mooncake_may_touch(lt_mooncake_client *client, const void *memory, size_t bytes) {
    pthread_mutex_lock(&client->lock);
    bool found = may_touch(client, (uintptr_t)memory, (uintptr_t)memory + bytes);
    pthread_mutex_unlock(&client->lock);
    return found;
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
                                 .in_use = PTHREAD_RWLOCK_INITIALIZER,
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
    pthread_mutex_lock(&client->lock);
    while (may_touch(client, 0, UINTPTR_MAX))
        pthread_cond_wait(&client->changed, &client->lock);
    double deadline = lt_now() + CLOSING_SECONDS;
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
