/* The OpenAI-compatible server. One thread runs the event loop and owns every connection; workers take over
 * whatever grows with the size of a request, so that no client waits for another's prompt.
 *
 *     server.c          routes, admission, start and drain
 *     access.c          API keys, origins and hosts
 *     budget.c          the bound on the memory held for all clients
 *     http_requests.c   the life of a POST: read, generate, reply, cancel
 *     api.h             what a route makes of a body, and of the engine's outputs
 *     api_chat.h        what the three chat protocols share
 *     http/             connections, and HTTP/1.1 on them */
#ifndef LT_SERVER_SERVER_H
#define LT_SERVER_SERVER_H

#include "latens/engine.h"

/* A socket that listens. It is opened before the model loads, so that a port in use is reported at once. */
typedef struct server_socket {
    int fd;
    const char *host; /* as given, borrowed */
    bool is_loopback;
    char url[320]; /* "http://HOST:PORT" */
} server_socket;

/* Port 0 picks a free one. The caller closes the descriptor. */
latens_status server_listen(const char *host, int port, server_socket *listener, latens_error *error);

typedef struct server_strings {
    const char *const *items;
    size_t count;
} server_strings;

/* The server borrows everything here until server_run returns. */
typedef struct server_config {
    latens_engine *engine;
    const latens_chat *chat; /* NULL if there is none, and then `no_chat_reason` says why */
    const char *no_chat_reason;
    bool trust_special_tokens, trusts_request_templates;
    latens_reply_format reply_format; /* names both parsers if `chat` is set */
    bool auto_tool_choice;
    bool hides_forbidden_tools;                /* under `tool_choice` none, the prompt has no tools */
    const char *default_template_variables;    /* a JSON object, or NULL */
    bool tokens_as_ids, always_includes_usage; /* defaults of return_tokens_as_token_ids and stream_options */
    bool takes_forwarded_prompts; /* `kv_transfer_params.prompt_token_ids` replaces a chat's prompt */
    bool names_every_reply;       /* with the header X-Request-Id */
    bool reports_times;           /* completions and chats have the field `metrics` */
    struct api_store *responses;

    const char *model;       /* as given on the command line */
    server_strings names;    /* names that requests may use; replies carry the first */
    const char *root_path;   /* a prefix that paths may have, or NULL */
    server_strings api_keys; /* none means that no key is needed */
    /* In both lists, `items` is NULL unless the user gave one. "*" allows all. */
    server_strings allowed_origins, allowed_hosts;

    size_t max_body_bytes;
    size_t max_memory_bytes;    /* see budget.h */
    size_t max_tokenize_tokens; /* 0 for no limit */
    size_t max_prompts;         /* of one request; 0 for no limit */
    size_t max_sequences;       /* sequences running and waiting together */
    int idle_seconds, shutdown_seconds;

    bool terminates_at_once; /* SIGTERM comes from a launcher that is ending the job, so nothing can finish */
    const latens_observer *observer;
    bool log_requests;
} server_config;

/* Serves until SIGTERM or SIGINT, or until the engine fails, and then lets open requests finish. SIGPIPE must
 * be ignored. */
latens_status server_run(const server_config *config, const server_socket *listener, latens_error *error);

#endif
