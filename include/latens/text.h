/* Text in and out of a model: its tokenizer, its chat format, a parser of its replies, and constraints on
 * them. See status.h for the conventions. */
#ifndef LATENS_TEXT_H
#define LATENS_TEXT_H

#include "latens/status.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Tokenizer. Immutable once loaded, so any number of threads may share one. */

typedef struct latens_tokenizer latens_tokenizer;

/* Reads the tokenizer files of a checkpoint folder. LATENS_NOT_FOUND means that it has none. */
latens_status latens_tokenizer_load(const char *folder, latens_tokenizer **tokenizer, latens_error *error);
void latens_tokenizer_destroy(latens_tokenizer *tokenizer);

/* One more than the largest id. A model's vocabulary may be padded beyond it. */
int32_t latens_tokenizer_size(const latens_tokenizer *tokenizer);

/* The bytes that a token stands for, which need not be whole characters. They live as long as the
 * tokenizer. An id without a token has none. */
const char *latens_tokenizer_piece(const latens_tokenizer *tokenizer, int32_t token, size_t *length);

/* The text of the token that has a role, such as "eos_token", or NULL. It lives as long as the tokenizer. */
const char *latens_tokenizer_named_token(const latens_tokenizer *tokenizer, const char *role);

enum {
    LATENS_ADD_SPECIAL_TOKENS = 1, /* encoding: add those that the model expects around a text, such as BOS */
    LATENS_SKIP_SPECIAL_TOKENS = 2 /* decoding: leave them out */
};

/* The caller owns *tokens. */
latens_status latens_tokenizer_encode(const latens_tokenizer *tokenizer, const char *text, size_t length,
                                      unsigned flags, int32_t **tokens, size_t *count, latens_error *error);

/* 0, unless the text has far more than `limit` tokens: then an estimate of how many. It tokenises little more
 * than `limit` of them. With `limit` 0 it is 0. */
size_t latens_tokenizer_estimate_excess(const latens_tokenizer *tokenizer, const char *text, size_t length,
                                        size_t limit);

/* Bytes that form no character become U+FFFD. The caller owns *text, which also ends with a NUL. */
latens_status latens_tokenizer_decode(const latens_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                                      unsigned flags, char **text, size_t *length, latens_error *error);

/* Detokenizer: decodes a stream of tokens without ever splitting a character. The pieces that it returns
 * join to what latens_tokenizer_decode gives. One thread at a time; the tokenizer must outlive it. */

typedef struct latens_detokenizer latens_detokenizer;

latens_status latens_detokenizer_create(const latens_tokenizer *tokenizer, unsigned flags,
                                        latens_detokenizer **detokenizer, latens_error *error);
void latens_detokenizer_destroy(latens_detokenizer *detokenizer);

/* The text that `token` completes, possibly empty, valid until the next call. */
const char *latens_detokenizer_push(latens_detokenizer *detokenizer, int32_t token, size_t *length);

/* Ends the stream: an unfinished character becomes U+FFFD. */
const char *latens_detokenizer_flush(latens_detokenizer *detokenizer, size_t *length);

/* Chat format: turns a conversation into a prompt with the checkpoint's own template. Any number of
 * threads may share one. The tokenizer must outlive it. */

typedef struct latens_chat latens_chat;

/* `template_source` replaces the folder's template unless it is NULL. It is Jinja, or JSON with a
 * "chat_template". LATENS_NOT_FOUND means that there is no template. */
latens_status latens_chat_load(const char *folder, const latens_tokenizer *tokenizer,
                               const char *template_source, latens_chat **chat, latens_error *error);
void latens_chat_destroy(latens_chat *chat);

typedef struct latens_conversation {
    size_t size;
    const char *messages;  /* a JSON array of messages, as OpenAI's chat API takes them */
    const char *tools;     /* a JSON array of tool definitions, or NULL */
    const char *variables; /* a JSON object of further template variables, or NULL */
    bool add_generation_prompt;
    bool continue_final_message; /* leave the last message open, so that the model goes on with it */
    /* Turn the text of special tokens inside messages into those tokens, as transformers does. Otherwise it
     * stays text, so that a message cannot forge a turn. */
    bool trust_special_tokens;
    /* Unless it is 0, a text with far more tokens is not tokenised: the prompt's `tokens` are then NULL, and
     * `token_count` is an estimate. */
    size_t token_limit;
    /* Or NULL. The template's `reasoning_effort` becomes the nearest that it has, from "none" to "max". */
    const char *reasoning_effort;
    /* If the template writes calls but never shows `tools`, describe them after the system prompt. */
    bool declare_tools;
    /* As in latens_request. Turns that were rendered before under the same salt are not tokenised again. */
    const char *cache_salt;
    size_t cache_salt_length;
} latens_conversation;

/* Made by the library; release it with latens_prompt_destroy. */
typedef struct latens_prompt {
    const char *text;
    size_t text_length;
    const int32_t *tokens;
    size_t token_count;
    /* The tokens before the generation prefix. The next turn starts with these, while templates often
     * rewrite what follows them. */
    size_t stable_count;
} latens_prompt;

latens_status latens_chat_render(const latens_chat *chat, const latens_conversation *conversation,
                                 latens_prompt **prompt, latens_error *error);
void latens_prompt_destroy(latens_prompt *prompt);

/* The index of the message that a token of the prompt most likely came from, which is its `source_index` if
 * it had one; or LATENS_FROM_TOOLS. */
enum { LATENS_FROM_TOOLS = -2 };
int32_t latens_prompt_locate(const latens_prompt *prompt, size_t token);

/* Parser: splits a reply into reasoning, content and tool calls while it arrives. The result is the same
 * wherever the text is cut. One thread at a time. */

typedef struct latens_parser latens_parser;

typedef struct latens_reply_format {
    size_t size;
    const char *tool_call_parser, *reasoning_parser; /* vLLM's names, such as "kimi_k2", or "none" */
    bool has_special_tokens; /* a result: some markers are special tokens, so decoding must not skip those */
    /* With 0, a call becomes a part only once it is whole and valid, and any other is content. Otherwise one
     * that reaches this many bytes becomes a part at once, which then grows, and may end up `broken`. */
    size_t held_call_bytes;
} latens_reply_format;

/* Checks the names, and replaces each that is NULL by the one that suits the template, which is a constant.
 * With `chat` NULL it only checks. */
latens_status latens_chat_reply_format(const latens_chat *chat, latens_reply_format *format,
                                       latens_error *error);

/* For one reply to a prompt from latens_chat_render, which must outlive the parser. NULL names are "none". */
latens_status latens_parser_create(const latens_prompt *prompt, const latens_reply_format *format,
                                   latens_parser **parser, latens_error *error);
void latens_parser_destroy(latens_parser *parser);

/* Reads more of the reply; `last` ends it. Parts end in whole characters if the pushed texts do. */
latens_status latens_parser_push(latens_parser *parser, const char *text, size_t length, bool last,
                                 latens_error *error);

/* The same for a latens_output's `text` and `text_tokens`. A marker that has tokens of its own in the
 * vocabulary then counts only if the model wrote it with those, so that it can quote one. */
latens_status latens_parser_push_generated(latens_parser *parser, const char *text,
                                           const int32_t *text_tokens, size_t length, bool last,
                                           latens_error *error);

/* Ends a reply that the model has ended itself, in place of a push with `last`. Such a reply was not cut off,
 * so a call that lacks only its last value's closing tag can be recovered. */
latens_status latens_parser_finish(latens_parser *parser, latens_error *error);

enum { LATENS_MAX_TAG_BYTES = 64, LATENS_MAX_MARKER_TOKENS = 12 };

typedef struct latens_marker_token {
    int32_t id;
    char text[LATENS_MAX_TAG_BYTES];
} latens_marker_token;

/* Tokens whose text is no part of a marker when other tokens spell it. Unused items are zeroed, and last. */
typedef struct latens_marker_tokens {
    latens_marker_token items[LATENS_MAX_MARKER_TOKENS];
} latens_marker_tokens;

/* Where the reasoning of a reply lies. Zeroed, it has none. */
typedef struct latens_reasoning {
    bool is_open; /* the reply starts in it; otherwise only if it starts with `open` */
    char open[LATENS_MAX_TAG_BYTES];
    char close[2][LATENS_MAX_TAG_BYTES]; /* either ends it; the second may be empty */
    latens_marker_tokens tokens;
} latens_reasoning;

/* The prompt's reasoning state for a latens_request, as latens_parser_create would find it. */
latens_status latens_prompt_reasoning(const latens_prompt *prompt, const latens_reply_format *format,
                                      latens_reasoning *reasoning, latens_error *error);

typedef enum latens_part_kind {
    LATENS_PART_CONTENT = 0,
    LATENS_PART_REASONING = 1,
    LATENS_PART_TOOL_CALL = 2
} latens_part_kind;

typedef struct latens_part {
    latens_part_kind kind;
    bool complete;    /* until then, the text may grow at its end */
    const char *text; /* all of it so far. That of a call is its arguments, a JSON object. */
    size_t length;
    const char *name; /* of the function that a call names */
    const char *id;   /* of a call, where the model writes one and expects it back; otherwise NULL */
    bool broken;      /* a complete call whose arguments are cut off or malformed; see held_call_bytes */
} latens_part;

/* The parts so far in turn, then NULL. All but the last are complete. Valid until the next push. */
const latens_part *latens_parser_part(const latens_parser *parser, size_t index);

/* Constraint: a form that the engine makes a reply keep. Immutable once made, so requests may share one. */

typedef struct latens_constraint latens_constraint;

enum { LATENS_MAX_ALLOWED_FUNCTIONS = 1024 };

typedef struct latens_demands {
    size_t size;
    const char *schema;   /* a JSON Schema that the content satisfies, or NULL */
    bool requires_call;   /* the reply is calls of the prompt's tools, and no content */
    const char *function; /* the reply is one call of this function; or NULL */
    bool single_call;     /* no second call follows */
    /* In place of `schema`: a regular expression that all of the content matches, or texts of which it is
     * one. */
    const char *regex;
    const char *const *choices;
    size_t choice_count;
    bool has_thinking_budget;
    int32_t thinking_token_budget;        /* tokens of reasoning, after which its closing tag is forced */
    const char *const *allowed_functions; /* if there are any, calls name only these of the prompt's tools */
    size_t allowed_function_count;
} latens_demands;

/* For the replies that latens_parser_create would read with `prompt` and `format`, which are both NULL for a
 * plain completion. Reasoning stays free, within its budget. Calls that are demanded, and calls of tools
 * marked "strict", satisfy their tool's schema. *constraint is NULL if that leaves nothing to enforce.
 * LATENS_UNSUPPORTED names a keyword that is not implemented. */
latens_status latens_constraint_create(const latens_demands *demands, const latens_prompt *prompt,
                                       const latens_reply_format *format, latens_constraint **constraint,
                                       latens_error *error);

/* The memory that it holds. */
size_t latens_constraint_bytes(const latens_constraint *constraint);

/* Requests that were submitted with it keep it alive. */
void latens_constraint_destroy(latens_constraint *constraint);

#ifdef __cplusplus
}
#endif
#endif
