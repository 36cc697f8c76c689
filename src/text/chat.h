/* What the parts of the chat format share: chat_load.c finds the templates, chat_probe.c learns their habits,
 * chat_messages.c prepares a conversation for them, and chat_render.c makes the prompt. */
#ifndef LT_TEXT_CHAT_H
#define LT_TEXT_CHAT_H

#include "base/json.h"
#include "latens/text.h"
#include "text/call_formats.h"
#include "text/jinja/jinja.h"

/* In the text of a built-in template: no token crosses this place. It is not part of the prompt. */
#define LT_TOKEN_BREAK "\x1f"

/* What a template needs of a message with tool calls. DeepSeek-V3's needs both. */
typedef struct lt_message_shape {
    bool arguments_as_text; /* it can only join the arguments to a string */
    bool null_content;      /* it drops the calls unless the content is none */
} lt_message_shape;

/* The line breaks that a template puts around reasoning and before calls. The parser takes out exactly these,
 * so a reply that comes back as history renders as it was generated. */
typedef struct lt_line_breaks {
    size_t after_open, before_close, after_close, before_calls;
} lt_line_breaks;

typedef struct lt_chat_template {
    char *source;
    lt_jinja *jinja;
    lt_jinja *typescript_tools; /* NULL unless it reads LT_TYPESCRIPT_TOOLS */
    bool is_built_in;
    bool keeps_parts_apart; /* nothing comes between the parts of a content, which it gets as `content_texts`
                             */
    lt_message_shape shape;
    const lt_call_format *calls; /* NULL if it writes none that can be parsed */
    lt_line_breaks breaks;
} lt_chat_template;

struct latens_chat {
    const latens_tokenizer *tokenizer;
    lt_chat_template plain;
    lt_chat_template with_tools; /* zeroed unless the checkpoint has a template named "tool_use" */
};

/* A prompt, with what a parser must know of it. */
typedef struct lt_prompt {
    latens_prompt prompt;
    json_object *tools; /* or NULL */
    lt_line_breaks breaks;
    enum { LT_REASONING_UNDECIDED, LT_REASONING_OPEN, LT_REASONING_CLOSED } reasoning; /* at its end */
    size_t line_breaks_due; /* of those after a final <think> or </think>, the ones left to the model */
} lt_prompt;

/* Fills in the shape, the format of calls and the line breaks of one of the chat's templates. */
void lt_chat_probe(const latens_chat *chat, lt_chat_template *template);

/* Where a byte of the prompt came from, from the most trusted to the least. */
enum { LT_FROM_TEMPLATE, LT_FROM_ASSISTANT, LT_FROM_OTHERS };

/* Checks the conversation and makes the template's variables of it, all but add_generation_prompt. The
 * caller releases *variables, whatever the result. */
latens_status lt_chat_variables(const latens_chat *chat, const latens_conversation *conversation,
                                const lt_chat_template **chosen, json_object **variables,
                                latens_error *error);

/* Takes over `value`, for which NULL means that memory ran out. */
latens_status lt_chat_put(json_object *object, const char *key, json_object *value, latens_error *error);

/* These formats are published as programs, not as templates. */
extern const char lt_deepseek_v32_template[], lt_kimi_k3_template[];

/* So is the text of this variable, which Kimi-K2.5's template reads. */
#define LT_TYPESCRIPT_TOOLS "tools_ts_str"
extern const char lt_typescript_tools_template[];

#endif
