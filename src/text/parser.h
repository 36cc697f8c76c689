/* The rules by which a reply is read, as parser_names.c finds them. */
#ifndef LT_TEXT_PARSER_H
#define LT_TEXT_PARSER_H

#include "text/chat.h"

typedef enum lt_reasoning_rule {
    LT_NO_REASONING,
    LT_TAGGED_REASONING,  /* the prompt or the reply opens it */
    LT_IMPLICIT_REASONING /* a reply starts in it, unless the prompt has closed it */
} lt_reasoning_rule;

typedef struct lt_parser_rules {
    const lt_call_format *calls; /* or NULL */
    lt_reasoning_rule reasoning;
    const lt_reply_tags *tags;
    size_t held_call_bytes; /* see latens_reply_format */
} lt_parser_rules;

static inline bool lt_starts_in_reasoning(const lt_prompt *prompt, lt_reasoning_rule rule) {
    return prompt->reasoning == LT_REASONING_OPEN ||
           (rule == LT_IMPLICIT_REASONING && prompt->reasoning == LT_REASONING_UNDECIDED);
}

/* Looks the names up. NULL counts as "none". */
latens_status lt_parser_rules_of(const latens_reply_format *format, lt_parser_rules *rules,
                                 latens_error *error);

#endif
