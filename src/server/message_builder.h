/* Builds chat messages and tool definitions out of another protocol's blocks or items. Ready when zeroed,
 * but for `request`. What the messages mean is left to latens_chat_render.
 *
 * The functions that take JSON check it, and name the field at fault. */
#ifndef LT_SERVER_MESSAGE_BUILDER_H
#define LT_SERVER_MESSAGE_BUILDER_H

#include "server/api_chat.h"

typedef struct message_builder {
    api_request *request;
    int32_t source_index; /* index of the current block or item in the client's list, or an API_FROM_ value */
    const char *namespace;  /* namespace of the tools being read, or NULL */
    bool declares_in_place; /* the tools being read are declared in the open message */
    bool has_turns;         /* there is a message that is not an instruction */
    lt_buffer name;         /* the latest tool's or call's name, as the model sees it */

    lt_buffer messages, tools; /* JSON arrays, not closed yet */
    const char *role;          /* of the open message, or NULL */
    lt_buffer texts, calls;    /* the open message's arrays, not closed yet */
    lt_buffer reasoning;
} message_builder;

/* Starts a message. message_builder_continue does so only if the open one has another role. */
void message_builder_begin(message_builder *t, const char *role);
void message_builder_continue(message_builder *t, const char *role);

/* Starts a user's message that is part of the turn before it, if that is a user's too. */
void message_builder_join_user(message_builder *t);

/* Starts the message that answers the call with the id object[id_key]. */
latens_status message_builder_begin_result(message_builder *t, const json_object *object, const char *id_key,
                                           latens_error *error);

/* Each adds to the open message: the string object[key], a part of any type, or the call that `object` names.
 * The arguments of a custom tool's call are its one text. */
latens_status message_builder_add_part(message_builder *t, const json_object *part, latens_error *error);
latens_status message_builder_add_text(message_builder *t, const json_object *object, const char *key,
                                       latens_error *error);
latens_status message_builder_add_reasoning(message_builder *t, const json_object *object, const char *key,
                                            latens_error *error);
latens_status message_builder_add_call(message_builder *t, const json_object *object, const char *id_key,
                                       const char *arguments_key, bool is_custom, latens_error *error);

/* Adds what a tool returned, object[key]: text, parts or any other JSON. */
latens_status message_builder_add_result(message_builder *t, const json_object *object, const char *key,
                                         latens_error *error);

void message_builder_add_note(message_builder *t, const char *note);

/* `tool` has a name, and perhaps a description and a schema. Without `schema_key` it is a custom tool. The
 * model sees a deferred tool only where a message refers to it. */
latens_status message_builder_add_tool(message_builder *t, const json_object *tool, const char *schema_key,
                                       bool deferred, latens_error *error);

/* Refuses a long name, which would be repeated for each of its tools. */
latens_status message_builder_check_namespace(const char *name, const char *field, latens_error *error);

typedef latens_status message_builder_reader(message_builder *t, const json_object *item,
                                             latens_error *error);

/* Reads each object in the array object[key], which may be absent or unparsed. An error gets the item's
 * place. */
latens_status message_builder_read_each(message_builder *t, const json_object *object, const char *key,
                                        message_builder_reader *read, latens_error *error);

/* As message_builder_read_each, for content that may also be one string. */
latens_status message_builder_read_content(message_builder *t, const json_object *object, const char *key,
                                           message_builder_reader *read, latens_error *error);

/* Refuses the item's `type`. `supported` lists the others. */
latens_status message_builder_refuse_type(const json_object *item, const char *supported,
                                          latens_error *error);

/* Makes the error name `place`, in `param` and at the start of its message. */
void message_builder_rename_field(latens_error *error, const char *place);

/* Closes the arrays, and points `turns` at their texts, which the builder still owns. */
latens_status message_builder_end(message_builder *t, api_turns *turns, latens_error *error);
void message_builder_free(message_builder *t);

#endif
