/* What every store must do, and how the Redis store meets a failing server. */
#include "scratch_folder.h"
#include "store_rig.h"

#include <dlfcn.h>
#include <netdb.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

/* Every kind of store. */

static void values_come_back(void **state) {
    store_rig *rig = *state;
    static const size_t sizes[] = {0, 1, 63, ONE_BLOCK, BLOCK, LAYER, 2 * LT_MIB};
    for (size_t i = 0; i < LT_COUNT(sizes); i++) {
        rig_choose(rig, 100 * i, 7, sizes[i]);
        assert_int_equal(rig_exists(rig) + rig_get(rig), 0);
        rig->count = 6;
        assert_int_equal(rig_put(rig), 6);
        rig->count = 7;
        assert_int_equal(rig_exists(rig), 6);
        assert_int_equal(rig_get(rig), 6);
        assert_false(rig->items[6].done);
    }
    rig->count = 0;
    assert_int_equal(rig_put(rig) + rig_get(rig) + rig_exists(rig) + rig->store->damaged, 0);
}

static void few_keys_are_found_among_many(void **state) {
    store_rig *rig = *state;
    rig_choose(rig, 7000, 1500, 8);
    assert_int_equal(rig_put(rig), 1500);
    rig_choose(rig, 0, 20000, 0);
    rig->items[0] = rig->items[1] = rig->items[7000];
    assert_int_equal(rig_exists(rig), 1502);
    for (size_t i = 0; i < rig->count; i++)
        assert_int_equal(rig->items[i].done, i < 2 || (i >= 7000 && i < 8500));
}

/* Never change these bytes: pools hold values like them. The checksums are those of Python's xxhash. XXH3
 * treats short and long inputs differently, so there is one of each. */
#define GOLDEN_START                                                   \
    "LATENSKV\x01\0\0\0\0\0\0\0"                                       \
    "\x00\x01\x02\x03\x04\x05\x06\x07\x08\x09\x0a\x0b\x0c\x0d\x0e\x0f" \
    "\x10\x11\x12\x13\x14\x15\x16\x17\x18\x19\x1a\x1b\x1c\x1d\x1e\x1f"
static const char GOLDEN_SHORT[] = GOLDEN_START "\x1a\0\0\0\0\0\0\0\xba\x2a\xfa\x94\x32\x29\x60\xb1"
                                                "Latens keeps its prefixes.";
static const char GOLDEN_LONG[] = GOLDEN_START "\x88\x13\0\0\0\0\0\0\xfc\x1b\xee\x60\x94\xa1\x29\xce";

static void check_golden(store_rig *rig, const char *value, size_t length) {
    rig_choose(rig, 0, 1, length - HEADER);
    lt_store_item *item = rig->items;
    memcpy(&item->key, value + 16, sizeof item->key);
    memcpy(item->data, value + HEADER, item->bytes);
    assert_int_equal(rig_put(rig), 1);
    assert_true(rig_read(rig, item));
    assert_int_equal(rig->raw.length, length);
    assert_memory_equal(rig->raw.data, value, length);

    rig_write(rig, item, value, length);
    memset(item->data, 0, item->bytes);
    assert_int_equal(rig->store->ops->get(rig->store, item, 1, lt_now() + RIG_PATIENCE, NULL), LATENS_OK);
    assert_true(item->done);
    assert_memory_equal(item->data, value + HEADER, item->bytes);
}

static void version_1_is_frozen(void **state) {
    check_golden(*state, GOLDEN_SHORT, sizeof GOLDEN_SHORT - 1);
    char value[HEADER + 5000];
    memcpy(value, GOLDEN_LONG, HEADER);
    for (int i = 0; i < 5000; i++)
        value[HEADER + i] = (char)(i * 7 % 251);
    check_golden(*state, value, sizeof value);
}

/* Puts `bytes` in the place of the second of three values. */
static void check_refused(store_rig *rig, const char *bytes, size_t length, bool damaged) {
    uint64_t before = rig->store->damaged;
    rig_write(rig, &rig->items[1], bytes, length);
    assert_int_equal(rig_get(rig), 2);
    assert_false(rig->items[1].done);
    assert_int_equal(rig->store->damaged - before, damaged);
    assert_int_equal(rig_read(rig, &rig->items[1]), !damaged);
}

static void damaged_values_are_removed_and_foreign_ones_kept(void **state) {
    store_rig *rig = *state;
    enum { LENGTH = HEADER + 20 };
    char value[3 * BLOCK] = {0};
    rig_choose(rig, 0, 3, LENGTH - HEADER);
    rig_put(rig);
    assert_true(rig_read(rig, &rig->items[1]));
    memcpy(value, rig->raw.data, LENGTH);
    for (size_t at = 0; at < LENGTH; at++) {
        check_refused(rig, value, at, true);
        value[at] ^= 2;
        check_refused(rig, value, LENGTH, at < 8 || at >= 12); /* bytes 8 to 11 now name a later version */
        value[at] ^= 2;
    }
    check_refused(rig, value, LENGTH + 1, true);
    check_refused(rig, value, sizeof value, true);
    check_refused(rig, "LATENSKV\x02\0\0\0", 12, false);
    assert_true(rig_read(rig, &rig->items[0]));
    memcpy(value, rig->raw.data, LENGTH);
    check_refused(rig, value, LENGTH, true); /* right, but for another key */
    assert_int_equal(rig_put(rig), 3);
    assert_int_equal(rig_get(rig), 3);

    for (size_t bytes = 19; bytes <= 21; bytes++) {
        rig_choose(rig, 0, 3, bytes);
        assert_int_equal(rig_get(rig), bytes == 20 ? 3 : 0);
        assert_int_equal(rig_exists(rig), 3);
    }
}

static void a_passed_deadline_is_an_error(void **state) {
    store_rig *rig = *state;
    rig_choose(rig, 0, 20, 100);
    rig_put(rig);
    rig_fails(rig, rig->store->ops->exists, -1, "timed out");
    rig_fails(rig, rig->store->ops->get, -1, "timed out");
    rig_fails(rig, rig->store->ops->put, -1, "timed out");
    assert_int_equal(rig_get(rig), 20);
}

static void bad_urls_are_refused_without_their_secrets(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"", "expected file:///DIR"},
        {"http://:secret@host", "expected file:///DIR"},
        {"rediss://:secret@host", "TLS"},
        {"file://pool", "three slashes"},
        {"file:///pool%2", "%25"},
        {"file:///pool%00", "%25"},
        {"file:///pool?cap=1G", "?size="},
        {"file:///pool?size=", "size=100G"},
        {"file:///pool?size=0", "size=100G"},
        {"file:///pool?size=-1G", "size=100G"},
        {"file:///pool?size=1.5G", "size=100G"},
        {"file:///pool?size=1X", "size=100G"},
        {"file:///pool?size=99999999T", "size=100G"},
        {"redis://", "one host"},
        {"redis://a,b", "one host"},
        {"redis://[::1", "one host"},
        {"redis://[::1]x:1", "one host"},
        {"redis://secret@host", "colon"},
        {"redis://user:secret", "port"},
        {"redis://:secret%@host", "%25"},
        {"redis://host:0", "port"},
        {"redis://host:65536", "port"},
        {"redis://host/secret", "database"},
        {"redis://host?password=secret", "no options"},
    };
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        lt_kv_store *store;
        latens_error error;
        assert_int_equal(lt_store_open(cases[i][0], &store, &error), LATENS_INVALID);
        assert_message_has(&error, cases[i][1]);
        assert_null(strstr(error.message, "secret"));
    }
}

/* Redis. */

static void restart(store_rig *rig, const char *const *options) {
    child_kill(&rig->child);
    rig->child = redis_start(rig->scratch, rig->port, options);
}

#define RESTART(rig, ...) restart(rig, (const char *[]){__VA_ARGS__})

static void a_server_may_come_late_and_restart(void **state) {
    store_rig *rig = *state;
    rig_open(rig, "valkey://localhost:%d/", rig->port);
    rig_choose(rig, 0, 3, 100);
    rig_fails(rig, rig->store->ops->exists, RIG_PATIENCE, "cannot connect");
    for (int round = 0; round < 2; round++) {
        RESTART(rig, NULL);
        assert_int_equal(rig_get(rig), 0);
        assert_int_equal(rig_put(rig), 3);
    }
}

static void freeze(const store_rig *rig) {
    kill(rig->child, SIGSTOP);
    waitpid(rig->child, NULL, WUNTRACED);
}

static void late_replies_of_a_frozen_server_are_not_believed(void **state) {
    store_rig *rig = *state;
    rig_choose(rig, 0, 40, LAYER);
    rig_put(rig);
    freeze(rig);
    rig_fails(rig, rig->store->ops->get, SOON, "timed out");
    rig_fails(rig, rig->store->ops->put, SOON, "timed out");
    rig_fails(rig, rig->store->ops->exists, SOON, "timed out");
    kill(rig->child, SIGCONT);
    assert_int_equal(rig_count_present(rig, 100, 40), 0);
    rig_choose(rig, 0, 40, LAYER);
    assert_int_equal(rig_get(rig), 40);
    assert_int_equal(rig->store->damaged, 0);
}

static void a_server_may_be_killed_in_mid_transfer(void **state) {
    store_rig *rig = *state;
    rig_choose(rig, 0, 20, LAYER);
    lt_store_call *const calls[] = {rig->store->ops->get, rig->store->ops->put};
    for (size_t i = 0; i < LT_COUNT(calls); i++) {
        rig_put(rig);
        lt_store_item *few = rig->items;
        rig_choose(rig, 0, 50000, 0); /* 15 GB */
        for (size_t k = 0; k < rig->count; k++)
            rig->items[k] = few[k % 20];
        pid_t killer = child_start();
        if (!killer) {
            usleep(30000);
            _exit(kill(rig->child, SIGKILL));
        }
        rig_fails(rig, calls[i], RIG_PATIENCE, "Redis at 127.0.0.1");
        assert_exits_well(killer);
        RESTART(rig, NULL);
        rig_choose(rig, 0, 20, LAYER);
        assert_int_equal(rig_get(rig), 0);
    }
}

static void a_full_server_is_still_read(void **state) {
    store_rig *rig = *state;
    RESTART(rig, "--maxmemory", "4mb", NULL);
    rig_choose(rig, 0, 30, LAYER);
    rig_fails(rig, rig->store->ops->put, RIG_PATIENCE, "maxmemory-policy");
    assert_true(rig->items[0].done);
    assert_in_range(rig_get(rig), 1, 15);
    RESTART(rig, "--maxmemory", "4mb", "--maxmemory-policy", "allkeys-lru", NULL);
    assert_int_equal(rig_put(rig), 30);
    assert_in_range(rig_exists(rig), 1, 15);
}

static void a_key_of_another_type_is_damage(void **state) {
    store_rig *rig = *state;
    rig_choose(rig, 0, 3, 100);
    redis_ask(rig->port, "LPUSH", rig_name(rig, rig->items), "x", 1, &rig->raw);
    assert_int_equal(rig_get(rig), 0);
    assert_int_equal(rig->store->damaged, 1);
    assert_int_equal(rig_exists(rig), 0);
}

static void passwords_users_and_databases(void **state) {
    store_rig *rig = *state;
    RESTART(rig, "--requirepass", "secret:/@ %", "--user", "ann", "on", ">secret2", "~latens:*", "+@all",
            NULL);
    rig_choose(rig, 0, 3, 100);
    rig_open(rig, "redis://:secret:/@%%20%%25@127.0.0.1:%d/2", rig->port);
    assert_int_equal(rig_put(rig), 3);
    rig_open(rig, "redis://ann:secret2@[127.0.0.1]:%d/2", rig->port);
    assert_int_equal(rig_get(rig), 3);
    rig_open(rig, "redis://ann:secret2@127.0.0.1:%d", rig->port);
    assert_int_equal(rig_get(rig), 0);
    rig_open(rig, "redis://ann:secret2@127.0.0.1:%d/99", rig->port);
    rig_fails(rig, rig->store->ops->get, RIG_PATIENCE, "DB index");
    rig_open(rig, "redis://127.0.0.1:%d", rig->port);
    rig_fails(rig, rig->store->ops->get, RIG_PATIENCE, ":PASSWORD@");

    rig_open(rig, "redis://:secret%0200d@127.0.0.1:%d", 0, rig->port);
    rig_fails(rig, rig->store->ops->get, RIG_PATIENCE, "WRONGPASS");
    assert_null(strstr(rig->error.message, "secret"));
    RESTART(rig, "--rename-command", "AUTH", "", NULL); /* its reply quotes the password's start */
    rig_fails(rig, rig->store->ops->get, RIG_PATIENCE, "unknown command");
    assert_null(strstr(rig->error.message, "secret"));
}

static void face_impostor(store_rig *rig, const char *reply, int pause) {
    child_kill(&rig->child);
    int listener = loopback_bind(&rig->port);
    rig->child = impostor_start(listener, reply, pause);
    close(listener);
    rig_open(rig, "redis://127.0.0.1:%d", rig->port);
}

static void wrong_replies_are_errors(void **state) {
    store_rig *rig = *state;
    char endless[2 * BLOCK] = {0};
    memset(endless, '+', sizeof endless - 1);
    const char *const replies[] = {"",
                                   "\r\n",
                                   ":2\r\n",
                                   "+QUEUED\r\n",
                                   "*1\r\n:1\r\n",
                                   "$\r\n",
                                   "$-2\r\n",
                                   "$2\r\nabc\r\n",
                                   "$164\r\nLATENSKV",
                                   "$9999999999\r\nx",
                                   "$99999999999999999999999\r\n",
                                   "-LOADING\r\n",
                                   "HTTP/1.1 400 Bad Request\r\n",
                                   endless};
    rig_choose(rig, 0, 1, 100);
    for (size_t i = 0; i < LT_COUNT(replies); i++) {
        face_impostor(rig, replies[i], 0);
        rig_fails(rig, rig->store->ops->exists, RIG_PATIENCE, "Redis at");
        rig_fails(rig, rig->store->ops->get, RIG_PATIENCE, "Redis at");
        rig_fails(rig, rig->store->ops->put, RIG_PATIENCE, "Redis at");
    }
}

static void a_slow_drip_ends_at_the_deadline(void **state) {
    store_rig *rig = *state;
    char reply[BLOCK];
    snprintf(reply, sizeof reply, "$4000\r\n%04000d\r\n", 0);
    face_impostor(rig, reply, 5000);
    rig_choose(rig, 0, 1, 4000 - HEADER);
    rig_fails(rig, rig->store->ops->get, 2 * SOON, "timed out");
}

/* The peer has closed in good order, so a later write meets EPIPE. */
static void a_broken_pipe_raises_no_signal(void **state) {
    store_rig *rig = *state;
    signal(SIGPIPE, SIG_DFL);
    int listener = loopback_bind(&rig->port);
    assert_int_equal(listen(listener, 1), 0);
    if (!(rig->child = child_start())) {
        shutdown(accept(listener, NULL, NULL), SHUT_WR);
        _exit(usleep(20000));
    }
    close(listener);
    rig_open(rig, "redis://127.0.0.1:%d", rig->port);
    rig_choose(rig, 0, 1, 8 * LT_MIB);
    rig_fails(rig, rig->store->ops->put, RIG_PATIENCE, "Redis at");
}

static void a_connection_that_hangs_ends_at_the_deadline(void **state) {
    store_rig *rig = *state;
    int listener = loopback_bind(&rig->port);
    assert_int_equal(listen(listener, 0), 0);
    int waiting = loopback_connect(rig->port); /* it fills the queue, so later attempts get no answer */
    rig_open(rig, "redis://127.0.0.1:%d", rig->port);
    rig_choose(rig, 0, 1, 0);
    rig_fails(rig, rig->store->ops->exists, SOON, "timed out");
    close(waiting);
    close(listener);
}

static sem_t name_server;

/* Stands in for the C library's, so that no test asks a real name server. */
int getaddrinfo(const char *name, const char *service, const struct addrinfo *req, struct addrinfo **pai) {
    if (strcmp(name, "missing.test") == 0)
        return EAI_NONAME;
    if (strcmp(name, "slow.test") == 0) {
        sem_wait(&name_server);
        name = "127.0.0.1";
    }
    __typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
    return real(name, service, req, pai);
}

static void a_slow_name_lookup_ends_at_the_deadline(void **state) {
    store_rig *rig = *state;
    sem_init(&name_server, 0, 0);
    rig_choose(rig, 0, 1, 100);
    rig_open(rig, "redis://slow.test:%d", rig->port);
    rig_fails(rig, rig->store->ops->put, SOON, "look up the name: timed out");
    rig_fails(rig, rig->store->ops->put, SOON, "look up the name: timed out");
    sem_post(&name_server); /* once: all three calls share one lookup */
    assert_int_equal(rig_put(rig), 1);

    rig_open(rig, "redis://slow.test:%d", rig->port);
    rig_fails(rig, rig->store->ops->put, SOON, "timed out");
    rig_open(rig, "redis://missing.test"); /* this closes a store whose lookup is under way */
    sem_post(&name_server);
    rig_fails(rig, rig->store->ops->put, RIG_PATIENCE, "missing.test port 6379: cannot look up the name");
}

#define WITH_BOTH(test) WITH(folder, test), WITH(redis, test)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_BOTH(values_come_back),
        WITH_BOTH(few_keys_are_found_among_many),
        WITH_BOTH(version_1_is_frozen),
        WITH_BOTH(damaged_values_are_removed_and_foreign_ones_kept),
        WITH_BOTH(a_passed_deadline_is_an_error),
        cmocka_unit_test(bad_urls_are_refused_without_their_secrets),
        WITH(port, a_server_may_come_late_and_restart),
        WITH(redis, late_replies_of_a_frozen_server_are_not_believed),
        WITH(redis, a_server_may_be_killed_in_mid_transfer),
        WITH(redis, a_full_server_is_still_read),
        WITH(redis, a_key_of_another_type_is_damage),
        WITH(port, passwords_users_and_databases),
        WITH(port, wrong_replies_are_errors),
        WITH(port, a_slow_drip_ends_at_the_deadline),
        WITH(port, a_broken_pipe_raises_no_signal),
        WITH(port, a_connection_that_hangs_ends_at_the_deadline),
        WITH(redis, a_slow_name_lookup_ends_at_the_deadline),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
