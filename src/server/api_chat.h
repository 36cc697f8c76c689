/* What /v1/chat/completions, /v1/messages and /v1/responses share. Each brings its conversation into the
 * shape of the first, and writes the parser's parts in a shape of its own. */
#ifndef LT_SERVER_API_CHAT_H
#define LT_SERVER_API_CHAT_H

#include "server/api.h"

typedef struct api_turns {
    const char *messages, *tools; /* JSON, as in latens_conversation */
    bool continues;               /* the last message is the start of the reply */
    bool forbids_calls;
    latens_demands demands; /* those of `tool_choice` */
} api_turns;

/* From the fields `messages`, `tools` and `tool_choice`. The texts belong to `body`. */
latens_status api_read_turns(json_object *body, api_turns *turns, latens_error *error);

/* In the form of any of the three protocols, or NULL. */
latens_status api_read_tool_choice(const json_object *choice, api_turns *turns, latens_error *error);

/* Applies the template, with the fields of `body` that steer it. The request keeps the tokens. */
latens_status api_render(api_request *request, json_object *body, const api_turns *turns, api_prompt *prompt,
                         latens_error *error);

/* Reads the sampling fields, renders, chooses the parsers and constrains the reply. `length_field` wins over
 * `max_tokens`. */
latens_status api_read_chat(api_request *request, json_object *body, const api_turns *turns,
                            const char *length_field, latens_error *error);

/* These put a protocol's own fields into `body` under the names that api_read_chat knows. `effort` may be
 * NULL; api_read_effort takes it from `holder`, and "none" turns thinking off. */
latens_status api_adopt_field(json_object *body, const json_object *holder, const char *from, const char *to,
                              latens_error *error);
latens_status api_set_thinking(json_object *body, bool thinks, const char *effort, latens_error *error);
latens_status api_read_effort(json_object *body, const json_object *holder, const char *key,
                              latens_error *error);

/* Whether the field `type` is this string. */
bool api_has_type(const json_object *object, const char *type);

/* The text belongs to `json`, and is NULL for null. */
latens_status api_serialise(json_object *json, const char **text, latens_error *error);

/* What is new in one part of a reply. The part ends with it if it is complete. */
typedef struct api_delta {
    const latens_part *part;
    size_t index, call_index; /* among the parts, and among the calls, that the client gets */
    const char *text;
    size_t length;
    bool opens;
} api_delta;

/* Moves the cursor over the next delta, if there is one. From a zeroed cursor the deltas are whole parts. */
bool api_next_delta(const api_choice *choice, api_cursor *cursor, api_delta *delta);

/* A broken one does not count. */
bool api_has_calls(const api_choice *choice);

/* Whether a stream has been silent for a while, as it is while a long argument is held, so that it might time
 * out. */
bool api_owes_sign_of_life(const api_choice *choice);

/* A JSON string: the model's own id, or else one that no other call has. */
void api_write_call_id(const api_choice *choice, const api_delta *call, lt_buffer *out);

#endif
