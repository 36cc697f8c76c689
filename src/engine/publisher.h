/* Publishes KV events through ZeroMQ, as vLLM does: numbered batches on a PUB socket, and the latest of them
 * again to whoever asks on a ROUTER socket. A thread of its own sends them, and drops what a subscriber is
 * too slow for. libzmq is opened at run time. */
#ifndef LT_ENGINE_PUBLISHER_H
#define LT_ENGINE_PUBLISHER_H

#include "cache/events.h"

/* The value of --kv-events-config. */
typedef struct lt_publisher_options {
    bool enabled;
    char endpoint[256], replay_endpoint[256], topic[512];
    int buffer_steps, high_water_mark;
} lt_publisher_options;

/* Parses --kv-events-config. A failure leaves `options` as they were. */
latens_status lt_publisher_options_parse(const char *text, lt_publisher_options *options,
                                         latens_error *error);

typedef struct lt_publisher lt_publisher;

/* Opens the sockets of a data-parallel engine. Call lt_publisher_destroy whether or not this succeeds. */
latens_status lt_publisher_create(const lt_publisher_options *options, int engine, lt_publisher **publisher,
                                  latens_error *error);
void lt_publisher_destroy(lt_publisher *publisher);

/* Queues the pending events as one batch, and never waits for the network. `publisher` may be NULL if there
 * are no events. */
void lt_publish_events(lt_publisher *publisher, lt_events *events);

#endif
