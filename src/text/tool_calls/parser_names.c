/* vLLM's names for parsers, and the choice of those that suit a template. */
#include "text/tool_calls/parser.h"

#include "base/util.h"
#include "text/tokenizer.h"

#include <stdio.h>
#include <stdlib.h>

static const char NONE[] = "none";

static const struct {
    const char *name;
    lt_reasoning_rule rule;
    const char *format; /* the call format whose tags the parser has; NULL takes the tool-call parser's */
} REASONING_PARSERS[] = {
    {"deepseek_r1", LT_IMPLICIT_REASONING},
    {"deepseek_v3", LT_TAGGED_REASONING},
    {"deepseek_v4", LT_TAGGED_REASONING, "deepseek_v4"},
    {"deepseek_v41", LT_TAGGED_REASONING, "deepseek_v41"},
    {"kimi_k2", LT_TAGGED_REASONING},
    {"glm45", LT_TAGGED_REASONING},
    {"glm47", LT_TAGGED_REASONING},
    {"qwen3", LT_TAGGED_REASONING},
    {"kimi_k3", LT_TAGGED_REASONING, "kimi_k3"},
    {"hy_v4", LT_TAGGED_REASONING, "hy_v4"},
};

/* Fails with the `known` names, each followed by a comma, and frees that buffer. */
static latens_status refuse_name(const char *param, const char *name, lt_buffer *known, latens_error *error) {
    lt_error_set(error, LATENS_UNSUPPORTED, param, "there is no %s '%.40s'; use %sor %s", param, name,
                 known->failed ? "" : known->data, NONE);
    lt_buffer_free(known);
    return LATENS_UNSUPPORTED;
}

static latens_status find_calls(const char *name, const lt_call_format **found, latens_error *error) {
    const lt_call_format *format;
    for (size_t i = 0; (format = *found = lt_call_format_at(i)); i++)
        if (strcmp(name, format->name) == 0 || (format->alias && strcmp(name, format->alias) == 0))
            return LATENS_OK;
    lt_buffer known = {0};
    for (size_t i = 0; (format = lt_call_format_at(i)); i++) {
        lt_buffer_printf(&known, "%s, ", format->name);
        if (format->alias)
            lt_buffer_printf(&known, "%s, ", format->alias);
    }
    return refuse_name("tool-call-parser", name, &known, error);
}

/* Sets *format only if the parser has one of its own. */
static latens_status find_reasoning(const char *name, lt_reasoning_rule *rule, const lt_call_format **format,
                                    latens_error *error) {
    for (size_t i = 0; i < LT_COUNT(REASONING_PARSERS); i++) {
        if (strcmp(name, REASONING_PARSERS[i].name) != 0)
            continue;
        *rule = REASONING_PARSERS[i].rule;
        return REASONING_PARSERS[i].format ? find_calls(REASONING_PARSERS[i].format, format, error)
                                           : LATENS_OK;
    }
    lt_buffer known = {0};
    for (size_t i = 0; i < LT_COUNT(REASONING_PARSERS); i++)
        lt_buffer_printf(&known, "%s, ", REASONING_PARSERS[i].name);
    return refuse_name("reasoning-parser", name, &known, error);
}

/* A text for which the vocabulary has no added token can only be spelled, and so counts however it comes. */
static void add_marker_token(const char *text, const latens_tokenizer *tokenizer,
                             latens_marker_tokens *tokens) {
    int32_t id = lt_tokenizer_find_added(tokenizer, text, strlen(text));
    size_t place = 0;
    while (place < LATENS_MAX_MARKER_TOKENS && *tokens->items[place].text && tokens->items[place].id != id)
        place++;
    if (id < 0 || place == LATENS_MAX_MARKER_TOKENS)
        return;
    tokens->items[place].id = id;
    snprintf(tokens->items[place].text, sizeof tokens->items[place].text, "%s", text);
}

/* `tagged` is the format whose reply tags the rules have, or NULL. */
static void find_marker_tokens(const lt_call_format *tagged, const latens_tokenizer *tokenizer,
                               lt_parser_rules *rules) {
    bool has_element_tags = rules->tags->content_open != NULL; /* which are made of the format's tokens */
    const lt_call_format *const formats[] = {rules->calls, has_element_tags ? tagged : NULL};
    for (size_t f = 0; f < LT_COUNT(formats); f++)
        for (size_t i = 0; formats[f] && i < LT_MAX_FORMAT_TOKENS && formats[f]->marker_tokens[i]; i++)
            add_marker_token(formats[f]->marker_tokens[i], tokenizer, &rules->tokens);
    if (rules->reasoning && !has_element_tags) {
        add_marker_token(rules->tags->think_open, tokenizer, &rules->tokens);
        add_marker_token(rules->tags->think_close, tokenizer, &rules->tokens);
    }
}

latens_status lt_parser_rules_of(const latens_reply_format *format, const latens_tokenizer *tokenizer,
                                 lt_tag_suffix suffix, lt_parser_rules *rules, latens_error *error) {
    latens_reply_format known = *format;
    *rules = (lt_parser_rules){.held_call_bytes = known.held_call_bytes};
    if (known.tool_call_parser && strcmp(known.tool_call_parser, NONE) != 0)
        LT_TRY(find_calls(known.tool_call_parser, &rules->calls, error));
    const lt_call_format *tagged = rules->calls;
    if (known.reasoning_parser && strcmp(known.reasoning_parser, NONE) != 0)
        LT_TRY(find_reasoning(known.reasoning_parser, &rules->reasoning, &tagged, error));
    rules->calls = lt_with_suffix(rules->calls, suffix, &rules->suffixed);
    rules->tags = lt_reply_tags_of(lt_with_suffix(tagged, suffix, &rules->suffixed));
    if (tokenizer)
        find_marker_tokens(tagged, tokenizer, rules);
    return LATENS_OK;
}

static void name_the_templates_own(const latens_chat *chat, latens_reply_format *format) {
    const lt_call_format *calls = (chat->with_tools.source ? &chat->with_tools : &chat->plain)->calls;
    const lt_reply_tags *tags = lt_reply_tags_of(calls);
    bool reasons = tags != &lt_think_tags || strstr(chat->plain.source, tags->think_open) ||
                   strstr(chat->plain.source, tags->think_close);
    if (!format->tool_call_parser)
        format->tool_call_parser = calls ? calls->name : NONE;
    if (!format->reasoning_parser)
        format->reasoning_parser = !reasons ? NONE : calls ? calls->reasoning_parser : "qwen3";
}

/* Sets *found if `marker`, which may be NULL, has a token that decoding would skip. */
static latens_status find_special_token(const latens_tokenizer *tokenizer, const char *marker, bool *found,
                                        latens_error *error) {
    if (!marker)
        return LATENS_OK;
    int32_t *tokens;
    size_t count;
    LT_TRY(latens_tokenizer_encode(tokenizer, marker, strlen(marker), 0, &tokens, &count, error));
    for (size_t i = 0; i < count; i++)
        *found = *found || lt_tokenizer_is_special(tokenizer, tokens[i]);
    free(tokens);
    return LATENS_OK;
}

static latens_status find_special_markers(const latens_tokenizer *tokenizer, const lt_parser_rules *rules,
                                          bool *found, latens_error *error) {
    const lt_call_format *calls = rules->calls ? rules->calls : &(lt_call_format){0};
    const char *const markers[] = {rules->reasoning ? rules->tags->think_close : NULL, calls->section_open,
                                   calls->call_open, calls->quote_open};
    *found = false;
    for (size_t i = 0; i < LT_COUNT(markers); i++)
        LT_TRY(find_special_token(tokenizer, markers[i], found, error));
    return LATENS_OK;
}

latens_status lt_chat_reply_format(const latens_chat *chat, latens_reply_format *format,
                                   latens_error *error) {
    latens_reply_format known = *format;
    lt_parser_rules rules;
    if (chat)
        name_the_templates_own(chat, &known);
    LT_TRY(lt_parser_rules_of(&known, NULL, chat ? chat->tag_suffix : (lt_tag_suffix){0}, &rules, error));
    if (chat)
        LT_TRY(find_special_markers(chat->tokenizer, &rules, &known.has_special_tokens, error));
    *format = known;
    return LATENS_OK;
}

latens_status lt_prompt_reasoning(const latens_prompt *prompt, const latens_reply_format *format,
                                  latens_reasoning *reasoning, latens_error *error) {
    const lt_prompt *whole = (const lt_prompt *)prompt;
    lt_parser_rules rules;
    *reasoning = (latens_reasoning){0};
    LT_TRY(lt_parser_rules_of(format, whole->tokenizer, whole->tag_suffix, &rules, error));
    if (rules.reasoning == LT_NO_REASONING)
        return LATENS_OK;
    reasoning->tokens = rules.tokens;
    reasoning->is_open = lt_starts_in_reasoning(whole, rules.reasoning);
    snprintf(reasoning->open, LATENS_MAX_TAG_BYTES, "%s", rules.tags->think_open);
    snprintf(reasoning->close[0], LATENS_MAX_TAG_BYTES, "%s", rules.tags->think_close);
    if (rules.tags->content_open)
        snprintf(reasoning->close[1], LATENS_MAX_TAG_BYTES, "%s", rules.tags->content_open);
    return LATENS_OK;
}
