/* The rules by which a reply is read, as parser_names.c finds them. */
#ifndef LT_TEXT_TOOL_CALLS_PARSER_H
#define LT_TEXT_TOOL_CALLS_PARSER_H

#include "text/chat/chat.h"

typedef enum lt_reasoning_rule {
    LT_NO_REASONING,
    LT_TAGGED_REASONING,  /* the prompt or the reply opens the reasoning */
    LT_IMPLICIT_REASONING /* a reply starts in reasoning, unless the prompt has closed it */
} lt_reasoning_rule;

/* The struct may not be moved, since it can point into itself. */
typedef struct lt_parser_rules {
    const lt_call_format *calls; /* or NULL */
    lt_reasoning_rule reasoning;
    const lt_reply_tags *tags;
    latens_marker_tokens tokens; /* those of the formats that the vocabulary has */
    size_t held_call_bytes;      /* see latens_reply_format */
    lt_suffixed_format suffixed;
} lt_parser_rules;

static inline bool lt_starts_in_reasoning(const lt_prompt *prompt, lt_reasoning_rule rule) {
    return prompt->reasoning == LT_REASONING_OPEN ||
           (rule == LT_IMPLICIT_REASONING && prompt->reasoning == LT_REASONING_UNDECIDED);
}

/* Looks the names up. NULL counts as "none". Without a tokenizer there are no marker tokens. */
latens_status lt_parser_rules_of(const latens_reply_format *format, const latens_tokenizer *tokenizer,
                                 lt_tag_suffix suffix, lt_parser_rules *rules, latens_error *error);

/* Implementations of the latens_ functions of the same names, which check the arguments. */
latens_status lt_chat_reply_format(const latens_chat *chat, latens_reply_format *format, latens_error *error);
latens_status lt_parser_create(const latens_prompt *prompt, const latens_reply_format *format,
                               latens_parser **parser, latens_error *error);
void lt_parser_destroy(latens_parser *parser);
/* `text_tokens` is NULL for plain text. */
latens_status lt_parser_push(latens_parser *parser, const char *text, const int32_t *text_tokens,
                             size_t length, bool last, latens_error *error);
latens_status lt_parser_finish(latens_parser *parser, latens_error *error);
latens_status lt_prompt_reasoning(const latens_prompt *prompt, const latens_reply_format *format,
                                  latens_reasoning *reasoning, latens_error *error);
const latens_part *lt_parser_part(const latens_parser *parser, size_t index);

#endif
