#include "fuzz.h"

#include "base/containers.h"
#include "pool/store/value.h"

#include <arpa/inet.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct impostor {
    int listener;
    lt_buffer reply;
} impostor;

/* Answers one connection once it has spoken, and reads on until the client hangs up. */
static void *answer(void *argument) {
    const impostor *server = argument;
    char request[4096];
    int file = accept(server->listener, NULL, NULL);
    shutdown(server->listener, SHUT_RDWR);
    if (file < 0)
        return NULL;
    if (read(file, request, sizeof request) > 0)
        send(file, server->reply.data, server->reply.length, MSG_NOSIGNAL);
    shutdown(file, SHUT_WR);
    while (read(file, request, sizeof request) > 0)
        continue;
    close(file);
    return NULL;
}

static int listen_on_loopback(int *port) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int file = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(bind(file, (struct sockaddr *)&address, sizeof address) == 0 && listen(file, 1) == 0);
    REQUIRE(getsockname(file, (struct sockaddr *)&address, &(socklen_t){sizeof address}) == 0);
    *port = ntohs(address.sin_port);
    return file;
}

/* The first byte chooses the call, and the rest is all that the server says; in it, byte 1 stands for a good
 * value. No reply yields another payload, writes outside an item, or waits for the deadline. */
void fuzz_redis(const fuzz_world *world, const char *data, size_t size) {
    (void)world;
    enum { ITEMS = 3, PATIENCE = 60 };
    char good[4] = "rows";
    lt_value_header header = lt_value_header_of(&(lt_store_item){.data = good, .bytes = sizeof good});
    int port, choice = size ? *data & 3 : 0;
    impostor server = {.listener = listen_on_loopback(&port)};
    for (size_t i = 1; i < LT_MIN(size, 1024); i++) {
        if (data[i] == 1)
            lt_buffer_append(&server.reply, &header, sizeof header);
        lt_buffer_append(&server.reply, data[i] == 1 ? good : &data[i], data[i] == 1 ? sizeof good : 1);
    }
    char url[64];
    snprintf(url, sizeof url, choice == 3 ? "redis://:secret@127.0.0.1:%d/1" : "redis://127.0.0.1:%d", port);
    pthread_t thread;
    lt_kv_store *store;
    REQUIRE(lt_store_open(url, &store, NULL) == LATENS_OK);
    REQUIRE(pthread_create(&thread, NULL, answer, &server) == 0);
    char payloads[ITEMS][2 * sizeof good] = {0};
    lt_store_item items[ITEMS];
    for (int i = 0; i < ITEMS; i++)
        items[i] = (lt_store_item){.data = payloads[i], .bytes = sizeof good};
    lt_store_call *call = choice == 1 ? store->ops->get : choice == 2 ? store->ops->put : store->ops->exists;
    double deadline = lt_now() + PATIENCE;
    latens_error error;
    latens_status status = call(store, items, ITEMS, deadline, &error);
    REQUIRE((status == LATENS_OK || status == LATENS_IO) && lt_now() < deadline);
    for (int i = 0; i < ITEMS; i++) {
        REQUIRE(choice != 1 || !items[i].done || memcmp(payloads[i], good, sizeof good) == 0);
        REQUIRE(memcmp(payloads[i] + sizeof good, (char[sizeof good]){0}, sizeof good) == 0);
    }
    store->ops->close(store);
    shutdown(server.listener, SHUT_RDWR);
    pthread_join(thread, NULL);
    close(server.listener);
    lt_buffer_free(&server.reply);
}
