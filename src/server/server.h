/* The OpenAI-compatible server. One thread runs the event loop and owns every connection; workers take over
 * whatever grows with the size of a request, so that no client waits for another's prompt.
 *
 *     server.c       routes, admission, start and drain
 *     access.c       API keys and CORS
 *     calls.c        the life of a POST: prepare, generate, reply, cancel
 *     api.h          what a route makes of a body, and of the engine's outputs
 *     api_chat.h     what the three chat protocols share
 *     http.c         the only file that knows evhttp */
#ifndef LT_SERVER_SERVER_H
#define LT_SERVER_SERVER_H

#include "latens/engine.h"

/* A socket that listens. It is opened before the model loads, so that a port in use is reported at once. */
typedef struct server_socket {
    int fd;
    char url[320]; /* "http://HOST:PORT" */
} server_socket;

/* Port 0 picks a free one. The caller closes the descriptor. */
latens_status server_listen(const char *host, int port, server_socket *listener, latens_error *error);

typedef struct server_strings {
    const char *const *items;
    size_t count;
} server_strings;

/* All of it is borrowed until server_run returns. */
typedef struct server_config {
    latens_engine *engine;
    const latens_chat *chat; /* NULL if there is none, and then `no_chat_reason` says why */
    const char *no_chat_reason;
    bool trust_special_tokens;
    latens_reply_format reply_format; /* with both names, if there is a chat */
    bool auto_tool_choice;

    const char *model;              /* as given on the command line */
    server_strings names;           /* that requests may call the model; replies carry the first */
    server_strings api_keys;        /* none means that no key is needed */
    server_strings allowed_origins; /* "*" allows all */

    size_t max_body_bytes;
    size_t max_sequences; /* running and waiting together */
    int idle_seconds, shutdown_seconds;

    bool terminates_at_once; /* SIGTERM comes from a launcher that is ending the job, so nothing can finish */
    const latens_observer *observer;
    bool log_requests;
} server_config;

/* Serves until SIGTERM or SIGINT, or until the engine fails, and then lets open requests finish. */
latens_status server_run(const server_config *config, const server_socket *listener, latens_error *error);

#endif
