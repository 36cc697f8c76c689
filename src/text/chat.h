/* What the parts of the chat format share: chat_load.c finds the templates, chat_messages.c prepares a
 * conversation for them, and chat_render.c makes the prompt. */
#ifndef LT_TEXT_CHAT_H
#define LT_TEXT_CHAT_H

#include "base/json.h"
#include "latens/text.h"
#include "text/jinja/jinja.h"

typedef struct lt_chat_template {
    char *source;
    lt_jinja *jinja;
    bool arguments_as_text; /* it can only join a tool call's arguments to a string, as DeepSeek-V3's does */
} lt_chat_template;

struct latens_chat {
    const latens_tokenizer *tokenizer;
    lt_chat_template plain;
    lt_chat_template with_tools; /* zeroed unless the checkpoint has a template named "tool_use" */
};

/* Where a byte of the prompt came from, from the most trusted to the least. */
enum { LT_FROM_TEMPLATE, LT_FROM_ASSISTANT, LT_FROM_OTHERS };

/* Checks the conversation and makes the template's variables of it, all but add_generation_prompt. The
 * caller releases *variables, whatever the result. */
latens_status lt_chat_variables(const latens_chat *chat, const latens_conversation *conversation,
                                const lt_chat_template **chosen, json_object **variables,
                                latens_error *error);

/* Takes over `value`, for which NULL means that memory ran out. */
latens_status lt_chat_put(json_object *object, const char *key, json_object *value, latens_error *error);

/* DeepSeek-V3.2 publishes its format as a program, not as a template. */
extern const char lt_deepseek_v32_template[];

#endif
