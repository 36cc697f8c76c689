/* A store in Redis or Valkey: one string, "latens:KEY", for each value.
 *
 * The few commands are spoken here, in RESP2, so that payloads move between the socket and the caller's
 * memory with no copy in between. Commands are pipelined in a sliding window. */
#include "base/containers.h"
#include "pool/store/kinds.h"
#include "pool/store/socket.h"
#include "pool/store/value.h"

#include <stdio.h>
#include <stdlib.h>

#define KEY_PREFIX "latens:"

/* The server holds the replies that we have not read yet, and they count against its maxmemory. */
#define WINDOW_BYTES (8 * LT_MIB)
enum { WINDOW_COMMANDS = 1024 };

typedef struct redis_store {
    lt_kv_store base;
    lt_socket socket;
    lt_buffer user, password, database; /* empty when the URL has none */
    lt_buffer output;                   /* commands that are not sent yet */
    LT_VEC(lt_store_item) damaged;      /* found by this call */
} redis_store;

/* The protocol. */

static void queue_string(redis_store *store, const char *text) {
    lt_buffer_printf(&store->output, "$%zu\r\n%s\r\n", strlen(text), text);
}

/* Starts a command of `words`, its name included. */
static void queue_command(redis_store *store, const char *name, int words) {
    lt_buffer_printf(&store->output, "*%d\r\n", words);
    queue_string(store, name);
}

/* Sends what is queued, then the payload. */
static latens_status flush(redis_store *store, void *payload, size_t bytes, latens_error *error) {
    if (store->output.failed)
        return LT_FAIL_MEMORY(error);
    struct iovec parts[] = {{store->output.data, store->output.length}, {payload, bytes}};
    LT_TRY(lt_socket_send(&store->socket, parts, LT_COUNT(parts), error));
    lt_buffer_truncate(&store->output, 0);
    return LATENS_OK;
}

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* The error for a reply that starts with a line other than the expected. */
static latens_status refuse(const char *line, latens_error *error) {
    if (*line != '-')
        return LT_FAIL(error, LATENS_IO, "unexpected reply: check that this is a Redis or Valkey server");
    const char *remedy = "";
    if (starts_with(line, "-OOM"))
        remedy = " Raise maxmemory, or set maxmemory-policy to allkeys-lru.";
    else if (starts_with(line, "-NOAUTH"))
        remedy = " Write the URL as redis://:PASSWORD@HOST.";
    else if (starts_with(line, "-MOVED") || starts_with(line, "-CLUSTERDOWN"))
        remedy = " (cluster mode is not supported)";
    return LT_FAIL(error, LATENS_IO, "the server says: %.300s%s", line + 1, remedy);
}

static latens_status expect(redis_store *store, const char *expected, latens_error *error) {
    char *line;
    LT_TRY(lt_socket_receive_line(&store->socket, &line, error));
    return strcmp(line, expected) == 0 ? LATENS_OK : refuse(line, error);
}

/* Connecting. */

static latens_status authenticate(redis_store *store, latens_error *error) {
    queue_command(store, "AUTH", store->user.length ? 3 : 2);
    if (store->user.length)
        queue_string(store, store->user.data);
    queue_string(store, store->password.data);
    LT_TRY(flush(store, NULL, 0, error));
    char *line;
    LT_TRY(lt_socket_receive_line(&store->socket, &line, error));
    if (strcmp(line, "+OK") == 0)
        return LATENS_OK;
    line[strcspn(line, "'`\"")] = '\0'; /* some replies quote the command's arguments, or their start */
    if (store->password.length && strstr(line, store->password.data))
        return LT_FAIL(error, LATENS_IO, "the server refuses the URL's credentials");
    return refuse(line, error);
}

static latens_status ensure_connection(redis_store *store, latens_error *error) {
    if (lt_socket_is_idle(&store->socket))
        return LATENS_OK;
    lt_buffer_free(&store->output);
    LT_TRY(lt_socket_connect(&store->socket, error));
    if (store->user.length || store->password.length)
        LT_TRY(authenticate(store, error));
    if (!store->database.length)
        return LATENS_OK;
    queue_command(store, "SELECT", 2);
    queue_string(store, store->database.data);
    LT_TRY(flush(store, NULL, 0, error));
    return expect(store, "+OK", error);
}

/* The replies for one item. */

static latens_status receive_count(redis_store *store, lt_store_item *item, latens_error *error) {
    char *line;
    LT_TRY(lt_socket_receive_line(&store->socket, &line, error));
    item->done = strcmp(line, ":1") == 0;
    return item->done || strcmp(line, ":0") == 0 ? LATENS_OK : refuse(line, error);
}

static latens_status receive_ok(redis_store *store, lt_store_item *item, latens_error *error) {
    LT_TRY(expect(store, "+OK", error));
    item->done = true;
    return LATENS_OK;
}

/* Gives the value's start in `header` and its length, which is -1 if it is missing and 0 if it is no string.
 * A payload of the item's length goes to the item's data. */
static latens_status receive_string(redis_store *store, lt_store_item *item, lt_value_header *header,
                                    int64_t *stored, latens_error *error) {
    char *line;
    LT_TRY(lt_socket_receive_line(&store->socket, &line, error));
    *stored = strcmp(line, "$-1") == 0 ? -1 : 0;
    if (*stored < 0 || starts_with(line, "-WRONGTYPE"))
        return LATENS_OK;
    uint64_t length;
    if (*line != '$' || !lt_parse_unsigned(line + 1, INT64_MAX, &length))
        return refuse(line, error);
    *stored = (int64_t)length;
    uint64_t head = LT_MIN(length, sizeof *header), rest = length - head;
    LT_TRY(lt_socket_receive(&store->socket, header, head, error));
    LT_TRY(lt_socket_receive(&store->socket, rest == item->bytes ? item->data : NULL, rest, error));
    return expect(store, "", error);
}

static latens_status receive_value(redis_store *store, lt_store_item *item, latens_error *error) {
    lt_value_header header = {0};
    int64_t stored;
    LT_TRY(receive_string(store, item, &header, &stored, error));
    if (stored < 0)
        return LATENS_OK;
    lt_value_state state = lt_value_check(&header, (uint64_t)stored, item);
    item->done = state == LT_VALUE_GOOD;
    if (state != LT_VALUE_DAMAGED)
        return LATENS_OK;
    store->base.damaged++;
    return LT_VEC_PUSH(&store->damaged, *item) ? LATENS_OK : LT_FAIL_MEMORY(error);
}

static latens_status receive_unchecked(redis_store *store, lt_store_item *item, latens_error *error) {
    lt_value_header header;
    int64_t stored;
    LT_TRY(receive_string(store, item, &header, &stored, error));
    item->done = (uint64_t)stored == sizeof header + item->bytes;
    return LATENS_OK;
}

/* The pipeline. */

typedef struct command {
    const char *name;
    enum { NO_VALUE, GETS_VALUE, SENDS_VALUE } value;
    latens_status (*receive)(redis_store *store, lt_store_item *item, latens_error *error);
} command;

static const command EXISTS = {"EXISTS", NO_VALUE, receive_count}, DEL = {"DEL", NO_VALUE, receive_count},
                     SET = {"SET", SENDS_VALUE, receive_ok}, GET = {"GET", GETS_VALUE, receive_value},
                     PLAIN_GET = {"GET", GETS_VALUE, receive_unchecked};

static latens_status queue_item(redis_store *store, const command *c, const lt_store_item *item,
                                latens_error *error) {
    char key[sizeof KEY_PREFIX + LT_KEY_DIGITS] = KEY_PREFIX;
    memcpy(key + strlen(KEY_PREFIX), lt_key_format(&item->key).digits, sizeof(lt_key_text));
    queue_command(store, c->name, c->value == SENDS_VALUE ? 3 : 2);
    queue_string(store, key);
    if (c->value != SENDS_VALUE)
        return LATENS_OK;
    lt_value_header header = lt_value_header_of(item);
    lt_buffer_printf(&store->output, "$%zu\r\n", sizeof header + item->bytes);
    lt_buffer_append(&store->output, &header, sizeof header);
    LT_TRY(flush(store, item->data, item->bytes, error));
    lt_buffer_puts(&store->output, "\r\n");
    return LATENS_OK;
}

/* How much of the window an item takes. */
static size_t weight(const command *c, const lt_store_item *item) {
    return LT_MAX(c->value == NO_VALUE ? 0 : item->bytes, WINDOW_BYTES / WINDOW_COMMANDS);
}

static latens_status pipeline(redis_store *store, const command *c, lt_store_item *items, size_t count,
                              latens_error *error) {
    LT_TRY(ensure_connection(store, error));
    size_t sent = 0, in_flight = 0;
    for (size_t answered = 0; answered < count; answered++) {
        if (in_flight <= WINDOW_BYTES / 2) {
            for (; sent < count && in_flight < WINDOW_BYTES; sent++) {
                LT_TRY(queue_item(store, c, &items[sent], error));
                in_flight += weight(c, &items[sent]);
            }
            LT_TRY(flush(store, NULL, 0, error));
        }
        LT_TRY(c->receive(store, &items[answered], error));
        in_flight -= weight(c, &items[answered]);
    }
    return LATENS_OK;
}

/* A failure drops the connection, so that a late reply is never taken for that of a later command. */
static latens_status run(lt_kv_store *base, const command *c, lt_store_item *items, size_t count,
                         double deadline, latens_error *error) {
    redis_store *store = (redis_store *)base;
    lt_store_reset(items, count);
    store->socket.deadline = deadline;
    latens_status status = count ? pipeline(store, c, items, count, error) : LATENS_OK;
    if (status != LATENS_OK) {
        lt_socket_disconnect(&store->socket);
        lt_error_prefix(error, "Redis at %s port %s", store->socket.host, store->socket.port);
    }
    return status;
}

/* The calls. */

static latens_status redis_exists(lt_kv_store *base, lt_store_item *items, size_t count, double deadline,
                                  latens_error *error) {
    return run(base, &EXISTS, items, count, deadline, error);
}

static latens_status redis_get(lt_kv_store *base, lt_store_item *items, size_t count, double deadline,
                               latens_error *error) {
    redis_store *store = (redis_store *)base;
    store->damaged.count = 0;
    LT_TRY(run(base, &GET, items, count, deadline, error));
    /* A read-only replica refuses this, and is still worth reading. */
    run(base, &DEL, store->damaged.items, store->damaged.count, deadline, NULL);
    return LATENS_OK;
}

static latens_status redis_put(lt_kv_store *base, lt_store_item *items, size_t count, double deadline,
                               latens_error *error) {
    return run(base, &SET, items, count, deadline, error);
}

static latens_status redis_read_plain(lt_kv_store *base, lt_store_item *items, size_t count, double deadline,
                                      latens_error *error) {
    return run(base, &PLAIN_GET, items, count, deadline, error);
}

static latens_status redis_remove(lt_kv_store *base, lt_store_item *items, size_t count, double deadline,
                                  latens_error *error) {
    return run(base, &DEL, items, count, deadline, error);
}

static void redis_close(lt_kv_store *base) {
    redis_store *store = (redis_store *)base;
    lt_socket_free(&store->socket);
    lt_buffer_free(&store->user);
    lt_buffer_free(&store->password);
    lt_buffer_free(&store->database);
    lt_buffer_free(&store->output);
    free(store->damaged.items);
    free(store);
}

/* The URL: [[USER]:PASSWORD@]HOST[:PORT][/DB]. */

static latens_status parse_credentials(redis_store *store, char *user, latens_error *error) {
    char *password = lt_url_cut(user, ':');
    if (!password)
        return LT_FAIL_URL(error, "a password needs a colon before it: redis://:PASSWORD@HOST");
    LT_TRY(lt_url_decode(user, error));
    LT_TRY(lt_url_decode(password, error));
    lt_buffer_puts(&store->user, user);
    lt_buffer_puts(&store->password, password);
    return store->user.failed || store->password.failed ? LT_FAIL_MEMORY(error) : LATENS_OK;
}

static latens_status parse_url(redis_store *store, char *rest, latens_error *error) {
    char *at = strrchr(rest, '@'); /* the last, since passwords often hold one */
    if (at) {
        *at = '\0';
        LT_TRY(parse_credentials(store, rest, error));
        rest = at + 1;
    }
    if (strpbrk(rest, "?#"))
        return LT_FAIL_URL(error, "a Redis URL takes no options: redis://[[USER]:PASSWORD@]HOST[:PORT][/DB]");
    const char *database = lt_url_cut(rest, '/');
    uint64_t number = 0;
    if (database && *database && !lt_parse_unsigned(database, INT32_MAX, &number))
        return LT_FAIL_URL(error, "the database must be a number, as in redis://HOST/1");
    if (number)
        lt_buffer_printf(&store->database, "%d", (int)number);
    return store->database.failed
               ? LT_FAIL_MEMORY(error)
               : lt_url_address(rest, "redis", 6379, store->socket.host, store->socket.port, error);
}

latens_status lt_redis_store_open(char *rest, lt_kv_store **store, latens_error *error) {
    static const lt_store_ops ops = {redis_exists, redis_get,        redis_put,
                                     redis_close,  redis_read_plain, redis_remove};
    redis_store *created = malloc(sizeof *created);
    if (!created)
        return LT_FAIL_MEMORY(error);
    *created = (redis_store){{&ops, "redis"}, {.file = -1}};
    latens_status status = parse_url(created, rest, error);
    if (status == LATENS_OK)
        *store = &created->base;
    else
        redis_close(&created->base);
    return status;
}
