/* What the two halves of POST /v1/responses share: route_responses_input.c reads the request, and
 * route_responses.c writes the reply. */
#ifndef LT_SERVER_RESPONSES_H
#define LT_SERVER_RESPONSES_H

#include "server/api_chat.h"

/* OpenAI's words, which clients look for. */
#define RESPONSES_TOO_LONG "Your input exceeds the context window of this model."

/* A tool that the model knows as a plain function, and the client as something else. */
typedef struct responses_tool {
    const char *function;         /* the model's name for it */
    const char *name, *namespace; /* the client's; `namespace` may be NULL */
    bool is_custom;               /* it takes one text, which the model writes as the argument `input` */
    const struct responses_tool *next;
} responses_tool;

/* The state of one /v1/responses request, in the request's arena. */
typedef struct responses_state {
    const responses_tool *tools;
    const char *settings; /* JSON fields that the reply repeats, each after a comma */
    const char *input;    /* STORED_INPUT, or NULL if the reply is not to be stored */
    size_t event_count;   /* events streamed so far */
} responses_state;

latens_status responses_read_body(api_request *request, json_object *body, lt_buffer *reply,
                                  latens_error *error);

#endif
