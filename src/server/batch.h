/* Answers a file of requests in OpenAI's batch format, with the server's routes and without HTTP. Each
 * request is {"custom_id", "method": "POST", "url", "body"}. */
#ifndef LT_SERVER_BATCH_H
#define LT_SERVER_BATCH_H

#include "base/containers.h"
#include "server/server.h"

#include <stdio.h>

/* Counts the requests in `input`. Fails without any, or at the first malformed one, and names its line. */
latens_status batch_check(const lt_buffer *input, size_t *count, latens_error *error);

/* Writes a result line for each of the `count` requests in `input`, in order and as soon as it can. A request
 * that fails gets a line that says why. */
latens_status batch_run(const server_config *config, const lt_buffer *input, size_t count, FILE *output,
                        latens_error *error);

#endif
