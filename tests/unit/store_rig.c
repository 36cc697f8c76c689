#include "store_rig.h"

#include "base/file.h"
#include "scratch_folder.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <cmocka.h>

static store_rig *rig_create(void **state) {
    store_rig *rig = *state = calloc(1, sizeof *rig);
    assert_int_equal(scratch_folder_create((void **)&rig->scratch), 0);
    return rig;
}

int rig_with_folder(void **state) {
    store_rig *rig = rig_create(state);
    snprintf(rig->folder, sizeof rig->folder, "%s/deep/100%%? pool", rig->scratch);
    rig_open_folder(rig, "");
    return 0;
}

int rig_with_port(void **state) {
    close(loopback_bind(&rig_create(state)->port));
    return 0;
}

int rig_with_redis(void **state) {
    rig_with_port(state);
    store_rig *rig = *state;
    rig->child = redis_start(rig->scratch, rig->port, (const char *[]){NULL});
    rig_open(rig, "redis://127.0.0.1:%d", rig->port);
    return 0;
}

int rig_free(void **state) {
    store_rig *rig = *state;
    child_kill(&rig->child);
    if (rig->store)
        rig->store->ops->close(rig->store);
    lt_arena_free(&rig->arena);
    lt_buffer_free(&rig->raw);
    int result = scratch_folder_remove((void **)&rig->scratch);
    free(rig);
    return result;
}

void rig_open(store_rig *rig, const char *format, ...) {
    char url[PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(url, sizeof url, format, arguments);
    va_end(arguments);
    if (rig->store)
        rig->store->ops->close(rig->store);
    assert_int_equal(lt_store_open(url, &rig->store, NULL), LATENS_OK);
}

void rig_open_folder(store_rig *rig, const char *query) {
    rig_open(rig, "file://%s/deep/100%%25%%3f%%20pool/%s", rig->scratch, query);
}

/* The payload repeats the key, with each repetition's number added. */
static uint8_t payload_at(const lt_key *key, size_t at) {
    return (uint8_t)(key->bytes[at % sizeof *key] + at / sizeof *key);
}

void rig_choose(store_rig *rig, uint64_t first, size_t count, size_t bytes) {
    rig->count = count;
    rig->items = lt_arena_alloc(&rig->arena, count, sizeof *rig->items);
    for (size_t i = 0; i < count; i++) {
        lt_store_item *item = &rig->items[i];
        uint64_t words[] = {lt_mix64(first + i), lt_mix64(~(first + i)), first + i, 0};
        uint8_t *data = bytes ? lt_arena_alloc(&rig->arena, bytes, 1) : NULL;
        *item = (lt_store_item){.data = data, .bytes = bytes, .done = true};
        memcpy(&item->key, words, sizeof words);
        for (size_t at = 0; at < bytes; at++)
            data[at] = payload_at(&item->key, at);
    }
}

static size_t succeed(store_rig *rig, lt_store_call *call) {
    if (call(rig->store, rig->items, rig->count, lt_now() + RIG_PATIENCE, &rig->error) != LATENS_OK)
        fail_msg("%s", rig->error.message);
    size_t done = 0;
    for (size_t i = 0; i < rig->count; i++)
        done += rig->items[i].done;
    return done;
}

size_t rig_put(store_rig *rig) {
    return succeed(rig, rig->store->ops->put);
}

size_t rig_exists(store_rig *rig) {
    return succeed(rig, rig->store->ops->exists);
}

size_t rig_get(store_rig *rig) {
    for (size_t i = 0; i < rig->count; i++)
        if (rig->items[i].bytes)
            memset(rig->items[i].data, 0xee, rig->items[i].bytes);
    size_t done = succeed(rig, rig->store->ops->get);
    for (const lt_store_item *item = rig->items; item < rig->items + rig->count; item++) {
        uint8_t *data = item->data;
        for (size_t at = 0; at < item->bytes; at++) {
            if (item->done && data[at] != payload_at(&item->key, at))
                fail_msg("byte %zu of item %td is wrong", at, item - rig->items);
            data[at] = payload_at(&item->key, at);
        }
    }
    return done;
}

void rig_fails(store_rig *rig, lt_store_call *call, double seconds, const char *part) {
    const double slack = 5; /* for a loaded machine */
    double deadline = lt_now() + seconds;
    assert_int_not_equal(call(rig->store, rig->items, rig->count, deadline, &rig->error), LATENS_OK);
    assert_true(lt_now() < deadline + slack);
    assert_message_has(&rig->error, part);
    assert_false(rig->items[rig->count - 1].done);
}

char *rig_name(store_rig *rig, const lt_store_item *item) {
    lt_buffer name = {0};
    if (rig->port)
        lt_buffer_puts(&name, "latens:");
    else
        lt_buffer_printf(&name, "%s/%02x/", rig->folder, item->key.bytes[0]);
    for (size_t i = 0; i < sizeof item->key; i++)
        lt_buffer_printf(&name, "%02x", item->key.bytes[i]);
    lt_buffer_puts(&name, rig->port ? "" : ".kv");
    char *kept = lt_arena_strndup(&rig->arena, name.data, name.length);
    lt_buffer_free(&name);
    return kept;
}

bool rig_read(store_rig *rig, const lt_store_item *item) {
    lt_buffer *raw = &rig->raw;
    lt_buffer_truncate(raw, 0);
    if (!rig->port)
        return lt_file_read(rig_name(rig, item), raw, NULL) == LATENS_OK;
    redis_ask(rig->port, "GET", rig_name(rig, item), NULL, 0, raw);
    if (strcmp(raw->data, "$-1\r\n") == 0)
        return false;
    lt_buffer_drop_front(raw, strcspn(raw->data, "\n") + 1);
    lt_buffer_truncate(raw, raw->length - 2);
    return true;
}

void rig_write(store_rig *rig, const lt_store_item *item, const void *bytes, size_t length) {
    if (!rig->port) {
        scratch_write("", rig_name(rig, item), bytes, length);
        return;
    }
    lt_buffer reply = {0};
    redis_ask(rig->port, "SET", rig_name(rig, item), bytes, length, &reply);
    assert_string_equal(reply.data, "+OK\r\n");
    lt_buffer_free(&reply);
}

size_t rig_count_present(store_rig *rig, uint64_t first, size_t count) {
    rig_choose(rig, first, count, 0);
    return rig_exists(rig);
}
