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
    size_t unechoed_count; /* leading tokens, such as BOS, that `echo` leaves out */
    bool is_spliced;       /* the tokens are not just those of its text or conversation */
    uint64_t id;           /* the engine's request id, shared by the prompt's choices */
} api_prompt;

/* A position within the parts of a chat reply. */
typedef struct api_cursor {
    size_t part, bytes;
    size_t shown, calls; /* the parts, and the calls among them, that the client has had in full */
} api_cursor;

/* One sequence of the engine. */
typedef struct api_choice {
    struct api_request *request;
    const api_prompt *prompt;
    size_t index;

    /* Output that has arrived from the engine and has not been written yet. */
    lt_buffer text; /* unused if there is a parser */
    LT_VEC(int32_t) tokens;
    LT_VEC(latens_logprobs) logprobs;
    LT_VEC(size_t) text_offsets;            /* where each token starts in the reply, in code points */
    const latens_logprobs *prompt_logprobs; /* [prompt->count - 1] */
    /* As in latens_output. The first goes with `logprobs`. */
    LT_VEC(latens_alternative) alternatives;
    const latens_alternative *prompt_alternatives;
    bool begun; /* a chunk has been written */

    latens_parser *parser; /* holds all of a chat reply */
    api_cursor written;
    size_t reasoning_count; /* tokens of reasoning */
    size_t generated_at_last_event;

    latens_finish finish;
    const char *stop_string;
    int32_t stop_token;
    size_t cached_count, generated_count;
    int32_t parted_at, tokens_beyond;          /* as in latens_output */
    double seconds;                            /* from submission to the latest output */
    double queue_seconds, first_token_seconds; /* as in latens_output */
    double first_content_seconds;              /* to the first output with content; 0 until then */

    /* Decodes the reply for `text_offsets`; `characters` counts its code points. */
    latens_detokenizer *detokenizer;
    size_t characters;
} api_choice;

enum { API_MAX_CLIENT_ID = 256 };

typedef struct api_request {
    const server_config *config;
    const latens_tokenizer *tokenizer; /* or NULL */
    lt_arena arena;                    /* holds whatever must outlive the body */
    char serial[17], id[API_MAX_CLIENT_ID +
                        16]; /* unique hex digits, and the route's prefix before those or the client's id */
    int64_t created;         /* Unix time */
    const char *client_id;   /* from the body, or NULL */
    const struct api_route *chosen_route; /* the route that answers, if the body decides that; or NULL */

    api_prompt *prompts; /* [prompt_count]; none if reading the body gave the whole reply */
    size_t prompt_count;
    int n;                   /* choices for each prompt */
    latens_request sampling; /* the engine's request, without the prompt */
    bool stream, include_usage, continuous_usage;
    bool echo, return_token_ids, returns_prompt_ids, tokens_as_ids;
    bool wants_text_offsets;
    int prompt_logprobs; /* the request's field, or -1. `echo` may raise the engine's above it. */
    int truncation;      /* truncate_prompt_tokens; 0 for none */
    bool truncates_right;
    bool returns_prompt_text;
    bool returns_text;          /* for /inference/v1/generate */
    const char *echoed_message; /* chat: the text that the reply continues, or NULL */

    latens_chat *own_chat;   /* from the field `chat_template`, or NULL */
    latens_prompt *rendered; /* the rendered conversation; NULL for a completion */
    latens_reply_format reply_format;
    bool is_constrained;           /* `demands` may constrain the reply, so api_request_compile must run */
    latens_demands demands;        /* its texts are in the arena */
    latens_constraint *constraint; /* or NULL */
    bool single_call, hides_reasoning;
    bool needs_unique_call_ids;        /* the client drops a call whose id it has seen */
    struct responses_state *responses; /* for /v1/responses */

    api_choice *choices; /* those of the first prompt, then those of the second ... */
    size_t choice_count;

    unsigned given_aliases;                  /* bit i: the body had the field of the route's alias i */
    size_t reading_bytes, max_reading_bytes; /* see api_count_reading */
    size_t decoded_bytes;                    /* text decoded from prompts that came as token ids */
    size_t held_bytes, echo_bytes; /* estimated memory of the whole request, and of its echoed prompts */
} api_request;

/* A route's own name for a field that the shared code or the engine may find at fault. */
typedef struct api_alias {
    const char *shared, *own;
} api_alias;

typedef struct api_route {
    /* Fills in prompts and sampling, or else writes all of `reply`. It may run on any thread, and the body is
     * released afterwards. */
    latens_status (*read)(api_request *request, json_object *body, lt_buffer *reply, latens_error *error);

    /* The next four members are set only by routes that generate, the last two if they stream. write_reply,
     * and a choice's first write_chunk, may run on any thread. */
    const char *id_prefix;
    void (*write_reply)(const api_request *request, lt_buffer *out);
    void (*write_chunk)(api_choice *choice, lt_buffer *out);
    /* Ends a stream, which has failed unless `failure` is NULL. */
    void (*write_end)(api_request *request, int http_status, const latens_error *failure, lt_buffer *out);

    void (*write_error)(int http_status, const latens_error *error, lt_buffer *out); /* NULL for OpenAI's */
    const api_alias *aliases;    /* ends with a zeroed one; may be NULL */
    lt_json_bulk_keys bulk_keys; /* for api_read_tokens, api_read_turns and the message builder */
    bool takes_client_id;        /* its reply is named after the header X-Request-Id */
} api_route;

extern const api_route api_completions, api_chat, api_chat_batch, api_invocations, api_generate, api_messages,
    api_count_tokens, api_responses, api_tokenize, api_detokenize, api_render_completions, api_render_chat,
    api_render_messages, api_render_responses;

/* api_request.c: from a body to the engine's requests, and from its outputs to choices. */

/* Parses the body, runs the route's `read`, and makes the choices if the engine would accept them all. */
latens_status api_request_read(api_request *request, const api_route *route, const char *body, size_t length,
                               lt_buffer *reply, latens_error *error);

/* Must follow api_request_read if the request `is_constrained`. A schema can take a second. */
latens_status api_request_compile(api_request *request, const api_route *route, latens_error *error);

/* Sets `serial`, `id` and `created`. `client_id` may be NULL, and is used only if it is safe in JSON and
 * logs. The serial is random, since it is all that guards a stored response. */
latens_status api_request_name(api_request *request, const api_route *route, const char *client_id,
                               latens_error *error);

/* Frees the request's contents and zeroes it. */
void api_request_free(api_request *request);

int api_http_status(const latens_error *error);

/* LATENS_NOT_FOUND unless `model` is empty or a name of the model. */
latens_status api_check_model(const server_config *config, const char *model, latens_error *error);

/* Refuses more prompts than the server takes, or more choices than it queues. */
latens_status api_check_choice_count(const api_request *request, latens_error *error);

/* Submits all prompts or none, and sets their ids. An output's `user` is the first choice of its prompt. */
latens_status api_request_submit(api_request *request, latens_error *error);

/* Adds an engine output to the choice. Returns false when memory runs out, but still takes the finish reason
 * and the counts. */
bool api_choice_take(api_choice *choice, const latens_output *output);

/* Drops the choice's pending output once `chunk`, which may be empty, has been written. */
void api_choice_written(api_choice *choice, const lt_buffer *chunk);

/* The log-probabilities at one position, with `count` alternatives. */
typedef struct api_position {
    const latens_logprobs *entry;
    const latens_alternative *many; /* NULL if `entry` has the alternatives */
    int32_t count;
} api_position;

/* Of the choice's pending token number `index`, and of the prompt's token after that number. */
api_position api_reply_position(const api_choice *choice, size_t index);
api_position api_prompt_position(const api_choice *choice, size_t index);

latens_alternative api_alternative(api_position position, int32_t index);

/* Token counts of a request. A prompt counts once, however many choices it has. */
typedef struct api_usage {
    size_t prompt, cached, generated, reasoning;
} api_usage;

api_usage api_request_usage(const api_request *request);

/* api_memory.c: estimates of memory, in bytes. */

enum { API_READING_BYTES_PER_BYTE = 16 }; /* memory to parse each byte of a mostly textual body */

/* Adds to `reading_bytes` what reading a JSON text takes, and refuses one with too many values. It also fails
 * when that passes `max_reading_bytes`, unless that is 0: the request is then to be read again with more. */
latens_status api_count_reading(api_request *request, const char *json, size_t length, latens_error *error);

/* The memory that a JSON text, which may be NULL, takes as a tree. */
size_t api_tree_bytes(const char *json);

/* The memory that a choice's reply needs for its echoed prompt, and for one engine output. */
size_t api_echo_bytes(const api_request *request, const api_prompt *prompt);
size_t api_output_bytes(const api_request *request, const latens_output *output);

/* The memory of the output itself, but for its prompt's scores. */
size_t api_untaken_bytes(const api_request *request, const latens_output *output);

/* Completes `held_bytes` and `echo_bytes`. Refuses a request that could never fit the server's budget. */
latens_status api_count_memory(api_request *request, latens_error *error);

/* api_fields.c: the fields that routes share. */

latens_status api_read_sampling(api_request *request, const json_object *body, latens_error *error);

/* Reads a number of alternatives, where -1 is the whole vocabulary. */
latens_status api_read_alternative_count(const api_request *request, const json_object *body,
                                         const char *field, int *count, latens_error *error);

/* For completions and chat, once `echo` and `logprobs` are known: `prompt_logprobs`, `logprob_token_ids`. */
latens_status api_read_scores(api_request *request, const json_object *body, latens_error *error);

/* Refuses `stream_options` without `stream`, as OpenAI's completions and chat do. */
latens_status api_check_stream_options(const api_request *request, const json_object *body,
                                       latens_error *error);

/* A field that would change the answer and is not implemented. */
typedef struct api_refusal {
    const char *field;
    const char *harmless; /* JSON array of the values, beside null, that ask for nothing */
} api_refusal;

latens_status api_refuse_fields(const json_object *body, const api_refusal *refusals, size_t count,
                                latens_error *error);

/* A zeroed array in the request's arena, and a copy there followed by a NUL. NULL when memory runs out. */
#define API_NEW(request, type, count) ((type *)lt_arena_alloc(&(request)->arena, count, sizeof(type)))
void *api_keep(api_request *request, const void *bytes, size_t length);

/* api_prompt.c */

/* Fails, naming `field`, if the checkpoint has no tokenizer. */
latens_status api_require_tokenizer(const api_request *request, const char *field, latens_error *error);

/* The most tokens that a prompt and its reply may have. */
size_t api_context_length(const api_request *request);

/* The context length, or 0 if the request truncates longer prompts. */
size_t api_token_limit(const api_request *request);

/* Fails for a prompt of `count` tokens, in the words that clients of OpenAI's completions look for. */
latens_status api_refuse_length(const api_request *request, size_t count, latens_error *error);

/* Each puts a prompt into the request's arena: from an array of token ids, and from a string. A text that is
 * far longer than `limit` tokens gets none, and an estimated count, unless `limit` is 0. */
latens_status api_read_tokens(api_request *request, const json_object *array, const char *field,
                              api_prompt *prompt, latens_error *error);
latens_status api_read_text(api_request *request, const json_object *string, bool add_special_tokens,
                            size_t limit, api_prompt *prompt, latens_error *error);

/* Puts before a conversation's tokens those that the tokenizer would add to a text. */
latens_status api_add_special_tokens(api_request *request, api_prompt *prompt, latens_error *error);

/* Applies `truncate_prompt_tokens`, once `max_tokens` is known. A text keeps the tokens that were added to
 * it.
 */
latens_status api_truncate(api_request *request, bool has_added_tokens, api_prompt *prompt,
                           latens_error *error);

/* Sets the prompt's text from its tokens, special ones included. */
latens_status api_decode_prompt(api_request *request, api_prompt *prompt, latens_error *error);

/* api_format.c */

/* Adds the body's `response_format` to the demands, and keeps them for api_request_compile. */
latens_status api_read_demands(api_request *request, const json_object *body, latens_demands demands,
                               latens_error *error);

/* api_write.c */

/* Writes a JSON string, or null for NULL. */
void api_write_string(const char *text, lt_buffer *out);

/* Writes a comma unless `index` is 0. */
void api_separate(size_t index, lt_buffer *out);

/* A named server-sent event, whose data is an object with the same `type`. Its other fields go between. */
void api_begin_event(const char *type, lt_buffer *out);
void api_end_event(lt_buffer *out);

/* api_write_error writes the object under the key "error", with the status as its code if `code` is NULL.
 * api_error_type gives OpenAI's `type` for a status, and vLLM's for 404. */
void api_write_error(const char *type, int http_status, const char *code, const latens_error *error,
                     lt_buffer *out);
const char *api_error_type(int http_status);

#endif
