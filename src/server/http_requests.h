/* The POST requests in progress, from their bodies to their last bytes. For the event loop's thread. */
#ifndef LT_SERVER_HTTP_REQUESTS_H
#define LT_SERVER_HTTP_REQUESTS_H

#include "server/api.h"
#include "server/http/http.h"
#include "server/metrics.h"

#define REQUEST_ID_HEADER "X-Request-Id"
#define ENGINE_HEADER "X-data-parallel-rank"

typedef struct http_request_set http_request_set;

/* NULL when memory, threads or descriptors run out. */
http_request_set *http_request_set_create(struct event_base *base, const server_config *config,
                                          memory_budget *budget, server_metrics *metrics);

/* Drops the requests that are left, without an answer. The engine's outputs must not be taken afterwards. */
void http_request_set_destroy(http_request_set *set);

/* Takes over the exchange, and answers it sooner or later. `path` must outlive the set. */
void http_request_set_start(http_request_set *set, const api_route *route, const char *path,
                            http_exchange *exchange);

/* Takes over one output of the engine, and passes it to its request. */
void http_request_set_deliver(latens_output *output);

/* The sequences that are running or waiting. */
size_t http_request_set_load(const http_request_set *set);

/* Ends every request with a 503. */
void http_request_set_abort(http_request_set *set, const latens_error *reason);

/* Answers with an error, and logs it. `route`, which may be NULL, gives its shape. */
void http_request_refuse(const server_config *config, const api_route *route, http_exchange *exchange,
                         int http_status, const latens_error *error);

#endif
