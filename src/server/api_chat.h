/* What /v1/chat/completions, /v1/messages and /v1/responses share. Each brings its conversation into the
 * shape of the first, and writes the parser's parts in a shape of its own. */
#ifndef LT_SERVER_API_CHAT_H
#define LT_SERVER_API_CHAT_H

#include "server/api.h"

typedef struct api_turns {
    const char *messages, *tools; /* JSON, as in latens_conversation */
    bool continues;               /* the last message is the start of the reply */
    bool forbids_calls;
    latens_demands demands; /* the constraints that `tool_choice` sets */
    /* Refuses an overlong prompt in the protocol's own words. When it is set, `max_tokens` is also clamped to
     * the room left. NULL for chat completions. */
    latens_status (*refuse_length)(size_t count, size_t limit, latens_error *error);
} api_turns;

/* Sources of a message, beside an index in the client's list and LATENS_FROM_TOOLS. */
enum { API_FROM_SYSTEM = -1, API_FROM_PREVIOUS_RESPONSE = -3 };

/* Reads the fields `messages`, which the route must leave unparsed, `tools` and `tool_choice`. The texts in
 * `turns` belong to `body`. */
latens_status api_read_turns(api_request *request, json_object *body, api_turns *turns, latens_error *error);

/* Reads a `tool_choice` in the form of any of the three protocols. `choice` may be NULL. */
latens_status api_read_tool_choice(api_request *request, const json_object *choice, api_turns *turns,
                                   latens_error *error);

/* Applies the template, with the fields of `body` that steer it. The request keeps the tokens. A text
 * that is far longer than `limit` tokens gets none, and an estimated count, unless `limit` is 0. */
latens_status api_render(api_request *request, json_object *body, const api_turns *turns, size_t limit,
                         api_prompt *prompt, latens_error *error);

/* Renders and truncates a conversation, and fits it to the context. The sampling fields must have been read.
 */
latens_status api_make_prompt(api_request *request, json_object *body, const api_turns *turns,
                              api_prompt *prompt, latens_error *error);

/* route_chat_batch.c: reads `messages` as a list of conversations, and the fields that api_read_chat does. */
latens_status api_read_conversations(api_request *request, json_object *body, latens_error *error);

/* Reads the sampling fields, renders, chooses the parsers and constrains the reply. `length_field` wins over
 * `max_tokens`. */
latens_status api_read_chat(api_request *request, json_object *body, const api_turns *turns,
                            const char *length_field, latens_error *error);

/* Asks the template to keep the reasoning of earlier turns, which most drop at each user's message. */
latens_status api_keep_reasoning(json_object *body, latens_error *error);

/* These put a protocol's own fields into `body` under the names that api_read_chat knows. `effort` may be
 * NULL; api_read_effort takes it from `holder`, and "none" turns thinking off. */
latens_status api_adopt_field(json_object *body, const json_object *holder, const char *from, const char *to,
                              latens_error *error);
latens_status api_set_thinking(json_object *body, bool thinks, const char *effort, latens_error *error);
latens_status api_read_effort(json_object *body, const json_object *holder, const char *key,
                              latens_error *error);

/* Takes over `value`, which is NULL if memory ran out. */
latens_status api_set_field(json_object *object, const char *key, json_object *value, latens_error *error);

/* Whether the field `type` is this string. */
bool api_has_type(const json_object *object, const char *type);

/* Serialises `json`, which owns the text. JSON null gives NULL. */
latens_status api_serialise(json_object *json, const char **text, latens_error *error);

/* For the log: " parted_at=PLACE", if the conversation parts from a long cached one, or else nothing. */
void api_write_parting(const api_request *request, lt_buffer *out);

/* The new text of one part of a reply. If the part is complete, this is its last delta. */
typedef struct api_delta {
    const latens_part *part;
    size_t index, call_index; /* position among the parts, and among the calls, that the client gets */
    const char *text;
    size_t length;
    bool opens;
} api_delta;

/* Moves the cursor over the next delta, if there is one. From a zeroed cursor the deltas are whole parts. */
bool api_next_delta(const api_choice *choice, api_cursor *cursor, api_delta *delta);

/* Whether the reply has calls, and all are whole: an agent may run them. */
bool api_has_calls(const api_choice *choice);

/* Whether a call that the client gets is cut off or malformed. */
bool api_has_broken_call(const api_choice *choice);

/* Whether a stream needs a keep-alive event, as it does while a long argument is held back. */
bool api_owes_sign_of_life(const api_choice *choice);

/* Writes a call's id as a JSON string: the model's own, or else a unique one. */
void api_write_call_id(const api_choice *choice, const api_delta *call, lt_buffer *out);

#endif
