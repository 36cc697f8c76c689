/* Builds chat messages and tool definitions out of another protocol's blocks or items. Ready when zeroed.
 *
 * The functions that take JSON check it, and name the field at fault. */
#ifndef LT_SERVER_TRANSCRIPT_H
#define LT_SERVER_TRANSCRIPT_H

#include "server/api_chat.h"

typedef struct transcript {
    lt_buffer messages, tools; /* JSON arrays, not closed yet */
    const char *role;          /* of the open message, or NULL */
    lt_buffer texts, calls;    /* its arrays, not closed yet */
    lt_buffer reasoning;
} transcript;

/* Starts a message. transcript_continue does so only if the open one has another role. */
void transcript_begin(transcript *t, const char *role);
void transcript_continue(transcript *t, const char *role);

/* Starts the message that answers the call with the id object[id_key]. */
latens_status transcript_begin_result(transcript *t, const json_object *object, const char *id_key,
                                      latens_error *error);

/* Each adds to the open message: the string object[key], or the call that `object` names. */
latens_status transcript_add_text(transcript *t, const json_object *object, const char *key,
                                  latens_error *error);
latens_status transcript_add_reasoning(transcript *t, const json_object *object, const char *key,
                                       latens_error *error);
latens_status transcript_add_call(transcript *t, const json_object *object, const char *id_key,
                                  const char *arguments_key, latens_error *error);

/* `tool` has a name, and perhaps a description and a schema. */
latens_status transcript_add_tool(transcript *t, const json_object *tool, const char *schema_key,
                                  latens_error *error);

typedef latens_status transcript_reader(transcript *t, const json_object *item, latens_error *error);

/* Reads each object in the array object[key], which may be absent. An error gets the item's place. */
latens_status transcript_read_each(transcript *t, const json_object *object, const char *key,
                                   transcript_reader *read, latens_error *error);

/* The same for content, which may also be one string. */
latens_status transcript_read_content(transcript *t, const json_object *object, const char *key,
                                      transcript_reader *read, latens_error *error);

/* Refuses the item's `type`. `supported` lists the others. */
latens_status transcript_refuse_type(const json_object *item, const char *supported, latens_error *error);

/* Lends the texts to `turns`. */
latens_status transcript_end(transcript *t, api_turns *turns, latens_error *error);
void transcript_free(transcript *t);

#endif
