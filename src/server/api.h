/* What a POST route makes of its body, and of the engine's outputs. Nothing here touches the network.
 *
 *     body -> api_route.read -> api_request -> the engine -> api_choice ... -> api_route.write_* -> reply
 *
 * A wire protocol is one api_route. Its writers run once over whole choices, or again and again over what
 * is new in them, so a streamed reply cannot differ from an unstreamed one. */
#ifndef LT_SERVER_API_H
#define LT_SERVER_API_H

#include "base/json.h"
#include "server/server.h"

typedef struct api_prompt {
    const int32_t *tokens;
    size_t count, stable_count;
    const char *text; /* for `echo`; otherwise it may be NULL */
    size_t text_length;
} api_prompt;

/* A place among the parts of a chat reply. */
typedef struct api_cursor {
    size_t part, bytes;
    size_t shown, calls; /* the parts, and the calls among them, that the client has had in full */
} api_cursor;

/* One sequence of the engine. */
typedef struct api_choice {
    struct api_request *request;
    const api_prompt *prompt;
    size_t index;
    uint64_t id; /* the engine's */

    /* What has arrived and is not written yet. */
    lt_buffer text; /* unless there is a parser */
    LT_VEC(int32_t) tokens;
    LT_VEC(latens_logprobs) logprobs;
    LT_VEC(size_t) text_offsets;            /* where each token starts in the reply, in code points */
    const latens_logprobs *prompt_logprobs; /* [prompt->count - 1] */
    bool begun;                             /* a chunk has been written */

    latens_parser *parser; /* holds all of a chat reply */
    api_cursor written;
    size_t reasoning_count; /* tokens */
    size_t generated_at_last_event;

    latens_finish finish;
    const char *stop_string;
    int32_t stop_token;
    size_t cached_count, generated_count;
    double seconds; /* from submission to the latest output */

    latens_detokenizer *detokenizer; /* these two follow the text for text_offsets */
    size_t characters;
} api_choice;

typedef struct api_request {
    const server_config *config;
    const latens_tokenizer *tokenizer; /* or NULL */
    lt_arena arena;                    /* holds whatever must outlive the body */
    char serial[17], id[48];           /* unique hex digits, and those after the route's prefix */
    int64_t created;                   /* Unix time */

    api_prompt *prompts; /* [prompt_count]; none if reading the body gave the whole reply */
    size_t prompt_count;
    int n;                   /* choices for each prompt */
    latens_request sampling; /* all but the prompt */
    bool stream, include_usage, continuous_usage;
    bool echo, return_token_ids, tokens_as_ids;
    bool wants_text_offsets;

    latens_prompt *rendered; /* of a conversation; otherwise NULL */
    latens_reply_format reply_format;
    latens_constraint *constraint; /* or NULL */
    bool single_call, hides_reasoning;
    const char *settings; /* /v1/responses: JSON fields that the reply repeats, each after a comma */
    size_t event_count;   /* /v1/responses: streamed so far */

    api_choice *choices; /* those of the first prompt, then those of the second ... */
    size_t choice_count;
} api_request;

/* A route's own name for a field that the shared code or the engine may find at fault. */
typedef struct api_alias {
    const char *shared, *own;
} api_alias;

typedef struct api_route {
    /* Fills in prompts and sampling, or else writes all of `reply`. It may run on any thread, and the body is
     * released afterwards. */
    latens_status (*read)(api_request *request, json_object *body, lt_buffer *reply, latens_error *error);

    /* For a route that generates. write_reply may run on any thread. */
    const char *id_prefix;
    void (*write_reply)(const api_request *request, lt_buffer *out);
    void (*write_chunk)(api_choice *choice, lt_buffer *out);
    /* Ends a stream, which has failed unless `failure` is NULL. */
    void (*write_end)(api_request *request, int http_status, const latens_error *failure, lt_buffer *out);

    void (*write_error)(int http_status, const latens_error *error, lt_buffer *out); /* NULL for OpenAI's */
    const api_alias *aliases; /* ends with a zeroed one; may be NULL */
} api_route;

extern const api_route api_completions, api_chat, api_messages, api_count_tokens, api_responses, api_tokenize,
    api_detokenize;

/* api_request.c: from a body to the engine's requests, and from its outputs to choices. */

/* Parses the body, runs the route's `read`, and makes the choices if the engine would accept them all. */
latens_status api_request_read(api_request *request, const api_route *route, const char *body, size_t length,
                               lt_buffer *reply, latens_error *error);
void api_request_free(api_request *request);

/* LATENS_NOT_FOUND unless `model` is empty or a name of the model. */
latens_status api_check_model(const server_config *config, const char *model, latens_error *error);

latens_request api_choice_request(api_choice *choice);

/* False when memory runs out; the finish reason and the counts are taken even then. */
bool api_choice_take(api_choice *choice, const latens_output *output);

/* Drops what a chunk, which may be empty, has carried. */
void api_choice_written(api_choice *choice, const lt_buffer *chunk);

/* A prompt counts once, however many choices it has. */
typedef struct api_usage {
    size_t prompt, cached, generated;
} api_usage;

api_usage api_request_usage(const api_request *request);

/* api_fields.c: the fields that routes share. */

latens_status api_read_sampling(api_request *request, const json_object *body, latens_error *error);

/* A field that would change the answer and is not implemented. */
typedef struct api_refusal {
    const char *field;
    const char *harmless; /* JSON array of the values, beside null, that ask for nothing */
} api_refusal;

latens_status api_refuse_fields(const json_object *body, const api_refusal *refusals, size_t count,
                                latens_error *error);

/* Fails, naming `field`, if the checkpoint has no tokenizer. */
latens_status api_require_tokenizer(const api_request *request, const char *field, latens_error *error);

/* A zeroed array in the request's arena, and a copy there followed by a NUL. NULL when memory runs out. */
#define API_NEW(request, type, count) ((type *)lt_arena_alloc(&(request)->arena, count, sizeof(type)))
void *api_keep(api_request *request, const void *bytes, size_t length);

/* Each puts a prompt into the request's arena: from an array of token ids, and from a string. */
latens_status api_read_tokens(api_request *request, const json_object *array, const char *field,
                              api_prompt *prompt, latens_error *error);
latens_status api_read_text(api_request *request, const json_object *string, bool add_special_tokens,
                            api_prompt *prompt, latens_error *error);

/* Sets the prompt's text from its tokens, special ones included. */
latens_status api_decode_prompt(api_request *request, api_prompt *prompt, latens_error *error);

/* api_format.c */

/* Adds the body's `response_format` to the demands, and constrains the reply to them and to its strict tools.
 */
latens_status api_constrain(api_request *request, const json_object *body, latens_demands demands,
                            latens_error *error);

/* api_write.c */

/* NULL is written as null. */
void api_write_string(const char *text, lt_buffer *out);

/* The comma before every item of a list but the first. */
void api_separate(size_t index, lt_buffer *out);

/* A named server-sent event, whose data is an object with the same `type`. Its other fields go between. */
void api_begin_event(const char *type, lt_buffer *out);
void api_end_event(lt_buffer *out);

/* The object under the key "error", and OpenAI's type for it. */
void api_write_error(const char *type, int http_status, const latens_error *error, lt_buffer *out);
const char *api_error_type(int http_status);

#endif
