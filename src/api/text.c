/* latens/text.h. */
#include "api/arguments.h"
#include "text/chat/chat.h"
#include "text/grammar/matcher.h"
#include "text/tokenizer.h"
#include "text/tool_calls/parser.h"

#include <stdlib.h>

void latens_free(void *memory) {
    free(memory);
}

latens_status latens_tokenizer_load(const char *folder, latens_tokenizer **tokenizer, latens_error *error) {
    return lt_tokenizer_load(folder, tokenizer, error);
}

void latens_tokenizer_destroy(latens_tokenizer *tokenizer) {
    lt_tokenizer_destroy(tokenizer);
}

int32_t latens_tokenizer_size(const latens_tokenizer *tokenizer) {
    return lt_tokenizer_size(tokenizer);
}

const char *latens_tokenizer_piece(const latens_tokenizer *tokenizer, int32_t token, size_t *length) {
    return lt_tokenizer_piece(tokenizer, token, length);
}

const char *latens_tokenizer_named_token(const latens_tokenizer *tokenizer, const char *role) {
    size_t count;
    const lt_named_token *named = lt_tokenizer_named_tokens(tokenizer, &count);
    for (size_t i = 0; i < count; i++)
        if (strcmp(named[i].name, role) == 0)
            return named[i].text;
    return NULL;
}

latens_status latens_tokenizer_encode(const latens_tokenizer *tokenizer, const char *text, size_t length,
                                      unsigned flags, int32_t **tokens, size_t *count, latens_error *error) {
    lt_encoding encoding;
    latens_status status =
        lt_tokenizer_encode(tokenizer, text, length, &(lt_encode_options){.flags = flags}, &encoding, error);
    *tokens = encoding.tokens;
    *count = encoding.count;
    return status;
}

size_t latens_tokenizer_estimate_excess(const latens_tokenizer *tokenizer, const char *text, size_t length,
                                        size_t limit) {
    return lt_tokenizer_estimate_excess(tokenizer, text, length, limit);
}

latens_status latens_tokenizer_decode(const latens_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                                      unsigned flags, char **text, size_t *length, latens_error *error) {
    return lt_tokenizer_decode(tokenizer, tokens, count, flags, text, length, error);
}

latens_status latens_detokenizer_create(const latens_tokenizer *tokenizer, unsigned flags,
                                        latens_detokenizer **detokenizer, latens_error *error) {
    return lt_detokenizer_create(tokenizer, flags, detokenizer, error);
}

void latens_detokenizer_destroy(latens_detokenizer *detokenizer) {
    lt_detokenizer_destroy(detokenizer);
}

const char *latens_detokenizer_push(latens_detokenizer *detokenizer, int32_t token, size_t *length) {
    return lt_detokenizer_push(detokenizer, token, length);
}

const char *latens_detokenizer_flush(latens_detokenizer *detokenizer, size_t *length) {
    return lt_detokenizer_flush(detokenizer, length);
}

latens_status latens_chat_load(const char *folder, const latens_tokenizer *tokenizer,
                               const char *template_source, latens_chat **chat, latens_error *error) {
    return lt_chat_load(folder, tokenizer, template_source, chat, error);
}

void latens_chat_destroy(latens_chat *chat) {
    lt_chat_destroy(chat);
}

latens_status latens_chat_render(const latens_chat *chat, const latens_conversation *conversation,
                                 latens_prompt **prompt, latens_error *error) {
    *prompt = NULL;
    LT_TRY(LT_CHECK_SIZE(conversation, "conversation", error));
    if (conversation->add_generation_prompt && conversation->continue_final_message)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "continue_final_message",
                             "'continue_final_message' and 'add_generation_prompt' cannot both be true");
    return lt_chat_render(chat, conversation, prompt, error);
}

void latens_prompt_destroy(latens_prompt *prompt) {
    lt_prompt_destroy(prompt);
}

int32_t latens_prompt_locate(const latens_prompt *prompt, size_t token) {
    return lt_prompt_locate((const lt_prompt *)prompt, token);
}

latens_status latens_chat_reply_format(const latens_chat *chat, latens_reply_format *format,
                                       latens_error *error) {
    LT_TRY(LT_CHECK_SIZE(format, "format", error));
    return lt_chat_reply_format(chat, format, error);
}

latens_status latens_parser_create(const latens_prompt *prompt, const latens_reply_format *format,
                                   latens_parser **parser, latens_error *error) {
    *parser = NULL;
    LT_TRY(LT_CHECK_SIZE(format, "format", error));
    return lt_parser_create(prompt, format, parser, error);
}

void latens_parser_destroy(latens_parser *parser) {
    lt_parser_destroy(parser);
}

latens_status latens_parser_push(latens_parser *parser, const char *text, size_t length, bool last,
                                 latens_error *error) {
    return lt_parser_push(parser, text, NULL, length, last, error);
}

latens_status latens_parser_push_generated(latens_parser *parser, const char *text,
                                           const int32_t *text_tokens, size_t length, bool last,
                                           latens_error *error) {
    return lt_parser_push(parser, text, text_tokens, length, last, error);
}

latens_status latens_parser_finish(latens_parser *parser, latens_error *error) {
    return lt_parser_finish(parser, error);
}

latens_status latens_prompt_reasoning(const latens_prompt *prompt, const latens_reply_format *format,
                                      latens_reasoning *reasoning, latens_error *error) {
    LT_TRY(LT_CHECK_SIZE(format, "format", error));
    return lt_prompt_reasoning(prompt, format, reasoning, error);
}

const latens_part *latens_parser_part(const latens_parser *parser, size_t index) {
    return lt_parser_part(parser, index);
}

latens_status latens_constraint_create(const latens_demands *demands, const latens_prompt *prompt,
                                       const latens_reply_format *format, latens_constraint **constraint,
                                       latens_error *error) {
    *constraint = NULL;
    LT_TRY(LT_CHECK_SIZE(demands, "demands", error));
    if (format)
        LT_TRY(LT_CHECK_SIZE(format, "format", error));
    return lt_constraint_create(demands, prompt, format, constraint, error);
}

size_t latens_constraint_bytes(const latens_constraint *constraint) {
    return constraint->grammar.nodes.capacity * sizeof *constraint->grammar.nodes.items;
}

void latens_constraint_destroy(latens_constraint *constraint) {
    lt_constraint_destroy(constraint);
}
