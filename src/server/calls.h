/* The POST requests in progress, from their bodies to their last bytes. For the event loop's thread. */
#ifndef LT_SERVER_CALLS_H
#define LT_SERVER_CALLS_H

#include "server/api.h"
#include "server/http.h"
#include "server/metrics.h"

typedef struct call_set call_set;

/* NULL when memory, threads or descriptors run out. */
call_set *call_set_create(struct event_base *base, const server_config *config, server_metrics *metrics);

/* Drops the calls that are left, without an answer. The engine's outputs must not be taken afterwards. */
void call_set_destroy(call_set *set);

/* Takes over the exchange, and answers it sooner or later. `path` must outlive the set. */
void call_set_start(call_set *set, const api_route *route, const char *path, http_exchange *exchange);

/* Passes on one output of the engine. */
void call_set_deliver(call_set *set, const latens_output *output);

/* Ends every call with a 503. */
void call_set_abort(call_set *set, const latens_error *reason);

/* Answers with an error, and logs it. `route`, which may be NULL, gives its shape. */
void call_refuse(const server_config *config, const api_route *route, http_exchange *exchange,
                 int http_status, const latens_error *error);

#endif
