/* A store in a Mooncake cluster: one object, "latens:KEY", for each value.
 *
 * The store is direct: an object is the run of bytes from an item's headroom to the end of its payload. A
 * call is cut into batches, and one's checksums are computed while another is on its way. Mooncake polls
 * while it waits, so two batches at once were slower. */
#include "base/containers.h"
#include "pool/store/kinds.h"
#include "pool/store/mooncake_api.h"
#include "pool/store/mooncake_client.h"

#include <stdio.h>
#include <stdlib.h>

#define BATCH_BYTES (16 * LT_MIB)
#define DEFAULT_LENT_BYTES (4 * (uint64_t)LT_GIB)

typedef struct mooncake_store {
    lt_kv_store base;
    lt_mooncake_client *client;
    char master[LT_HOST_BYTES + LT_PORT_BYTES + 8]; /* for messages */
    LT_VEC(lt_store_item) damaged;                  /* found by this call */
} mooncake_store;

typedef struct command {
    lt_mooncake_operation operation;
    /* Takes one item's result, which is not an error. */
    void (*take)(mooncake_store *store, lt_store_item *item, int64_t result);
} command;

static char *object_of(const lt_store_item *item) {
    return (char *)item->data - LT_STORE_HEADROOM;
}

static void take_existence(mooncake_store *store, lt_store_item *item, int64_t result) {
    (void)store;
    item->done = result == 1;
}

static void take_success(mooncake_store *store, lt_store_item *item, int64_t result) {
    (void)store, (void)result;
    item->done = true;
}

static void take_value(mooncake_store *store, lt_store_item *item, int64_t result) {
    lt_value_header header = {0};
    memcpy(&header, object_of(item), LT_MIN((size_t)result, sizeof header));
    lt_value_state state = lt_value_check(&header, (uint64_t)result, item);
    item->done = state == LT_VALUE_GOOD;
    if (state == LT_VALUE_DAMAGED && LT_VEC_PUSH(&store->damaged, *item))
        store->base.damaged++;
}

static const command EXISTS = {LT_MOONCAKE_EXISTS, take_existence}, GET = {LT_MOONCAKE_GET, take_value},
                     PLAIN_GET = {LT_MOONCAKE_GET, take_success}, PUT = {LT_MOONCAKE_PUT, take_success},
                     REMOVE = {LT_MOONCAKE_REMOVE, take_success};

/* Prepares a call for as many of the `count` items as make a batch, and at least one. */
static latens_status prepare_batch(const mooncake_store *store, const command *c, const lt_store_item *items,
                                   size_t count, double deadline, lt_mooncake_call **prepared,
                                   latens_error *error) {
    LT_TRY(lt_mooncake_begin(store->client, deadline, prepared, error));
    lt_mooncake_call *call = *prepared;
    call->operation = c->operation;
    for (size_t i = 0, bytes = 0; i < LT_MIN(count, LT_MOONCAKE_BATCH) && bytes < BATCH_BYTES; i++) {
        snprintf(call->keys[i], sizeof call->keys[i], LT_MOONCAKE_KEY_PREFIX "%s",
                 lt_key_format(&items[i].key).digits);
        call->count++;
        if (!lt_mooncake_moves_values(c->operation))
            continue;
        call->values[i] = object_of(&items[i]);
        call->sizes[i] = LT_STORE_HEADROOM + items[i].bytes;
        bytes += call->sizes[i];
        if (c->operation == LT_MOONCAKE_PUT) {
            lt_value_header header = lt_value_header_of(&items[i]);
            memcpy(call->values[i], &header, sizeof header);
        }
    }
    return LATENS_OK;
}

static latens_status take_results(mooncake_store *store, const command *c, const lt_mooncake_call *call,
                                  lt_store_item *items, latens_error *error) {
    for (size_t i = 0; i < call->count; i++) {
        int64_t result = call->results[i] == LT_MOONCAKE_ALREADY_EXISTS ? 0 : call->results[i];
        bool is_missing = c->operation != LT_MOONCAKE_PUT &&
                          (result == LT_MOONCAKE_NOT_FOUND || result == LT_MOONCAKE_NOT_READY ||
                           result == LT_MOONCAKE_INVALID_PARAMETERS);
        if (result >= 0)
            c->take(store, &items[i], result);
        else if (result == LT_MOONCAKE_NO_ROOM)
            return LT_FAIL(error, LATENS_IO, "no client lends it enough memory; raise lend= in --kv-pool");
        else if (!is_missing)
            return LT_FAIL(error, LATENS_IO, "a value failed with error %d", (int)result);
    }
    return LATENS_OK;
}

static latens_status run(lt_kv_store *base, const command *c, lt_store_item *items, size_t count,
                         double deadline, latens_error *error) {
    mooncake_store *store = (mooncake_store *)base;
    lt_mooncake_call *running = NULL;
    latens_status status = LATENS_OK;
    lt_store_reset(items, count);
    for (size_t sent = 0; status == LATENS_OK && (running || sent < count);) {
        lt_mooncake_call *next = NULL;
        if (sent < count)
            status = prepare_batch(store, c, items + sent, count - sent, deadline, &next, error);
        if (status == LATENS_OK && running)
            status = lt_mooncake_wait(running, deadline, error);
        if (status == LATENS_OK && next)
            lt_mooncake_submit(next);
        if (status == LATENS_OK && running)
            status = take_results(store, c, running, items + sent - running->count, error);
        if (running)
            lt_mooncake_end(running);
        running = next;
        sent += next ? next->count : 0;
    }
    if (running)
        lt_mooncake_end(running);
    if (status != LATENS_OK)
        lt_error_prefix(error, "Mooncake at %s", store->master);
    return status;
}

/* The calls. */

static latens_status mooncake_exists(lt_kv_store *base, lt_store_item *items, size_t count, double deadline,
                                     latens_error *error) {
    return run(base, &EXISTS, items, count, deadline, error);
}

/* A put keeps the object that is there, so a damaged one has to go. */
static latens_status mooncake_get(lt_kv_store *base, lt_store_item *items, size_t count, double deadline,
                                  latens_error *error) {
    mooncake_store *store = (mooncake_store *)base;
    store->damaged.count = 0;
    LT_TRY(run(base, &GET, items, count, deadline, error));
    run(base, &REMOVE, store->damaged.items, store->damaged.count, deadline, NULL);
    return LATENS_OK;
}

static latens_status mooncake_put(lt_kv_store *base, lt_store_item *items, size_t count, double deadline,
                                  latens_error *error) {
    return run(base, &PUT, items, count, deadline, error);
}

static latens_status mooncake_read_plain(lt_kv_store *base, lt_store_item *items, size_t count,
                                         double deadline, latens_error *error) {
    return run(base, &PLAIN_GET, items, count, deadline, error);
}

static latens_status mooncake_remove(lt_kv_store *base, lt_store_item *items, size_t count, double deadline,
                                     latens_error *error) {
    return run(base, &REMOVE, items, count, deadline, error);
}

static latens_status mooncake_register(lt_kv_store *base, void *memory, size_t bytes, latens_error *error) {
    return lt_mooncake_register(((mooncake_store *)base)->client, memory, bytes, error);
}

static bool mooncake_may_touch(lt_kv_store *base, const void *memory, size_t bytes) {
    return lt_mooncake_may_touch(((mooncake_store *)base)->client, memory, bytes);
}

static void mooncake_close(lt_kv_store *base) {
    mooncake_store *store = (mooncake_store *)base;
    lt_mooncake_client_release(store->client);
    free(store->damaged.items);
    free(store);
}

/* One client serves a process, so that it lends its memory once. */
static lt_kv_store *mooncake_share(const lt_kv_store *base) {
    const mooncake_store *first = (const mooncake_store *)base;
    mooncake_store *made = calloc(1, sizeof *made);
    if (!made)
        return NULL;
    made->base = (lt_kv_store){.ops = base->ops, .tier = base->tier};
    made->client = first->client;
    memcpy(made->master, first->master, sizeof made->master);
    lt_mooncake_client_retain(made->client);
    return &made->base;
}

/* The URL: HOST[:PORT][?NAME=VALUE&...]. */

static latens_status parse_option(lt_mooncake_settings *settings, const char *name, char *value,
                                  latens_error *error) {
    const struct {
        const char *name;
        char *text;
        size_t size;
    } texts[] = {{"protocol", settings->protocol, sizeof settings->protocol},
                 {"device", settings->device, sizeof settings->device},
                 {"host", settings->local_host, sizeof settings->local_host},
                 {"metadata", settings->metadata, sizeof settings->metadata}};
    LT_TRY(lt_url_decode(value, error));
    if (strcmp(name, "lend") == 0)
        return lt_url_size(name, value, 0, &settings->lent_bytes, error);
    for (size_t i = 0; i < LT_COUNT(texts); i++)
        if (strcmp(name, texts[i].name) == 0)
            return (size_t)snprintf(texts[i].text, texts[i].size, "%s", value) < texts[i].size
                       ? LATENS_OK
                       : LT_FAIL_URL(error, "the option %s is too long", name);
    return LT_FAIL_URL(error, "Mooncake's options are lend, protocol, device, host and metadata");
}

latens_status lt_mooncake_store_open(char *rest, lt_kv_store **store, latens_error *error) {
    static const lt_store_ops ops = {.exists = mooncake_exists,
                                     .get = mooncake_get,
                                     .put = mooncake_put,
                                     .close = mooncake_close,
                                     .read_plain = mooncake_read_plain,
                                     .remove = mooncake_remove,
                                     .share = mooncake_share,
                                     .register_memory = mooncake_register,
                                     .may_touch = mooncake_may_touch};
    lt_mooncake_settings settings = {
        .metadata = "P2PHANDSHAKE", .protocol = "tcp", .lent_bytes = DEFAULT_LENT_BYTES};
    for (char *query = lt_url_cut(rest, '?'), *name, *value; lt_url_next_option(&query, &name, &value);)
        LT_TRY(parse_option(&settings, name, value, error));
    const char *path = lt_url_cut(rest, '/');
    if ((path && *path) || strchr(rest, '@'))
        return LT_FAIL_URL(error, "expected mooncake://HOST:PORT, with no user or path");
    LT_TRY(lt_url_address(rest, "mooncake", 50051, settings.master_host, settings.master_port, error));
    mooncake_store *made = calloc(1, sizeof *made);
    latens_status status =
        made ? lt_mooncake_client_create(&settings, &made->client, error) : LT_FAIL_MEMORY(error);
    if (status != LATENS_OK) {
        free(made);
        return status;
    }
    made->base = (lt_kv_store){.ops = &ops, .tier = "mooncake"};
    snprintf(made->master, sizeof made->master, "%s port %s", settings.master_host, settings.master_port);
    *store = &made->base;
    return LATENS_OK;
}
