/* What the parts of the chat format share.
 *
 *     load.c       finds a checkpoint's templates, and probe.c learns their habits
 *     messages.c   checks a conversation and makes a template's variables of it, with content.c (the parts of
 *                  a message), history.c (what spans messages) and effort.c
 *     render.c     makes the prompt, and locate.c finds the messages in it */
#ifndef LT_TEXT_CHAT_CHAT_H
#define LT_TEXT_CHAT_CHAT_H

#include "latens/text.h"
#include "text/chat/fields.h"
#include "text/jinja/jinja.h"
#include "text/tool_calls/formats.h"

/* Marks a token boundary in a built-in template's output. It is removed from the prompt. */
#define LT_TOKEN_BREAK "\x1f"

/* What a template needs of a message with tool calls. DeepSeek-V3's needs both. */
typedef struct lt_message_shape {
    bool arguments_as_text; /* the template needs `arguments` as a string */
    bool null_content;      /* the template drops the calls unless the content is none */
} lt_message_shape;

/* The line breaks that a template puts around reasoning and before calls. The parser takes out exactly these,
 * so a reply that comes back as history renders as it was generated. */
typedef struct lt_line_breaks {
    size_t after_open, before_close, after_close, before_calls;
} lt_line_breaks;

/* Whether a template shows a message of some role in place: as the first message, and as a later one. */
typedef struct lt_role_places {
    bool first, later;
} lt_role_places;

typedef enum lt_call_ids {
    LT_IDS_ANY,
    LT_IDS_KIMI,                /* ids must be functions.NAME:INDEX */
    LT_IDS_NUMBERED_BY_TEMPLATE /* the template numbers the calls so itself, but perhaps not their results */
} lt_call_ids;

enum { LT_EFFORT_COUNT = 8 };
extern const char *const lt_efforts[LT_EFFORT_COUNT]; /* in rising order */

typedef struct lt_chat_template {
    char *source;
    lt_jinja *jinja;
    lt_jinja *typescript_tools; /* NULL unless the template reads LT_TYPESCRIPT_TOOLS */
    bool is_built_in;
    bool guards_added_tokens; /* no added token comes from a message's text, special or not */
    bool has_updated_tools;   /* the template declares newly loaded deferred tools from `updated_tools` */
    bool keeps_parts_apart;   /* the template gets a content's parts as `content_texts`, with no separator */
    lt_message_shape shape;
    const lt_call_format *calls; /* the template's call format; NULL if none parses its calls */
    lt_suffixed_format suffixed; /* `calls` may point here */
    lt_line_breaks breaks;
    lt_role_places system, developer;
    bool shows_any_role; /* the template keeps a message of a role that it does not name */
    lt_call_ids call_ids;
    char call_example[320]; /* a sample call, if the template writes calls but never shows the tools */
    unsigned efforts; /* bit i: the template has lt_efforts[i]. 0 if it takes any text, or reads none. */
} lt_chat_template;

struct latens_chat {
    const latens_tokenizer *tokenizer;
    struct lt_token_cache *token_cache;
    lt_tag_suffix tag_suffix;
    lt_chat_template plain;
    lt_chat_template with_tools; /* zeroed unless the checkpoint has a template named "tool_use" */
};

/* The prompt's bytes from the previous place up to `end` came from the message `source`. */
typedef struct lt_text_place {
    size_t end;
    int32_t source; /* as latens_prompt_locate returns it */
} lt_text_place;

/* A prompt, with what a parser must know of it. */
typedef struct lt_prompt {
    latens_prompt prompt;
    const latens_tokenizer *tokenizer;
    LT_VEC(lt_text_place) places;
    json_object *tools; /* all tools, deferred ones included; or NULL */
    lt_tag_suffix tag_suffix;
    lt_line_breaks breaks;
    /* The state of reasoning at the end of the prompt. */
    enum { LT_REASONING_UNDECIDED, LT_REASONING_OPEN, LT_REASONING_CLOSED } reasoning;
    /* Line breaks that the model must still write after a final <think> or </think>. */
    size_t line_breaks_due;
} lt_prompt;

/* Probes one of the chat's templates, and fills in its fields from `shape` on. */
void lt_chat_probe(const latens_chat *chat, lt_chat_template *template);

/* Where a byte of the prompt came from, from the most trusted to the least. */
enum { LT_FROM_TEMPLATE, LT_FROM_ASSISTANT, LT_FROM_OTHERS };

/* What locate.c needs of one of the template's messages. The strings are borrowed, and may be NULL. */
typedef struct lt_message_outline {
    int32_t source; /* its index in the request */
    bool has_calls, is_instruction;
    json_object *content, *first_function;
} lt_message_outline;

/* A conversation that has been checked and prepared for its template. */
typedef struct lt_chat_input {
    const lt_chat_template *template;
    json_object *variables; /* the template's variables, without add_generation_prompt */
    LT_VEC(lt_message_outline) outlines;
    json_object *tools;        /* all tools, deferred ones included */
    json_object *hidden_tools; /* deferred tools that no message has declared yet, by name */
    json_object *given_messages;
} lt_chat_input;

/* `input` starts zeroed, and the caller frees it whatever the result. */
latens_status lt_chat_input_make(const latens_chat *chat, const latens_conversation *conversation,
                                 lt_chat_input *input, latens_error *error);
void lt_chat_input_free(lt_chat_input *input);

/* Whether the template's source has the word in quotes. */
bool lt_chat_template_names(const lt_chat_template *template, const char *word);

/* Makes the message's content an array of texts, and its thinking parts its `reasoning`. It takes the tools
 * that it declares out of `hidden_tools`. In the user's newest message, a part without text is refused. */
latens_status lt_chat_read_content(const lt_chat_input *input, json_object *message, const char *name,
                                   bool is_newest, latens_error *error);

/* Joins the array of texts from lt_chat_read_content into one string. */
latens_status lt_chat_join_content(const lt_chat_template *template, json_object *message,
                                   latens_error *error);

/* A history that is mended message by message, so that each is finished while the processor still has it
 * cached. Set the first three fields, and zero the rest. */
typedef struct lt_history {
    const lt_chat_template *template;
    json_object *folded;      /* the array of the messages that the template is to see; borrowed */
    const json_object *tools; /* to be described after the leading instructions, or NULL */

    bool has_turns;    /* the leading instructions have ended */
    json_object *last; /* the last message in `folded`, or NULL */
    bool last_is_open; /* `last` holds only instructions, so the next user's or tool's text may join it */

    size_t call_count;    /* calls numbered so far */
    json_object *new_ids; /* old id -> new id of the latest call that had it */
    json_object *pairs;   /* [old id, new id, ...] of the latest calls */
    size_t result_count;  /* results since the latest calls */
} lt_history;

/* Takes in the next message, which it may change. So may it the last one in `folded`, but no earlier one. */
latens_status lt_history_add(lt_history *history, json_object *message, latens_error *error);

/* Gives the call ids that the template needs to each message of `folded` in turn. */
latens_status lt_history_rewrite_ids(lt_history *history, json_object *message, latens_error *error);

void lt_history_free(lt_history *history);

/* Sets `reasoning_effort` to the template's nearest. `effort` may be NULL. */
latens_status lt_chat_set_effort(const lt_chat_template *template, const char *effort, json_object *variables,
                                 latens_error *error);

/* Fills in the places of a prompt that has its text and tools. */
latens_status lt_chat_find_places(const lt_chat_input *input, lt_prompt *prompt, latens_error *error);

/* Built-in templates, for formats that are published as programs. */
extern const char lt_deepseek_v32_template[], lt_deepseek_v4_template[], lt_kimi_k3_template[];

/* The variable that holds Kimi-K2.5's tools as TypeScript. Its text is also published as a program. */
#define LT_TYPESCRIPT_TOOLS "tools_ts_str"
extern const char lt_typescript_tools_template[];

/* Implementations of the latens_ functions of the same names, which check the arguments. */
latens_status lt_chat_load(const char *folder, const latens_tokenizer *tokenizer, const char *template_source,
                           latens_chat **chat, latens_error *error);
void lt_chat_destroy(latens_chat *chat);
latens_status lt_chat_render(const latens_chat *chat, const latens_conversation *conversation,
                             latens_prompt **prompt, latens_error *error);
void lt_prompt_destroy(latens_prompt *prompt);
int32_t lt_prompt_locate(const lt_prompt *prompt, size_t token);

#endif
