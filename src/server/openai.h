/* The parts of OpenAI's replies that completions and chat share. */
#ifndef LT_SERVER_OPENAI_H
#define LT_SERVER_OPENAI_H

#include "server/api.h"

/* What differs between a completion's reply and a chat's. */
typedef struct openai_format {
    const char *id_key, *object_key; /* NULL for OpenAI's "id" and "object" */
    const char *reply_object, *chunk_object;
    /* write_content writes a choice's content. write_extras, which may be NULL, writes further fields of the
     * whole reply or of a choice's first chunk. Each field begins with a comma. */
    void (*write_content)(const api_choice *choice, lt_buffer *out);
    void (*write_extras)(const api_request *request, lt_buffer *out);
} openai_format;

void openai_write_reply(const openai_format *format, const api_request *request, lt_buffer *out);
void openai_write_chunk(const openai_format *format, const api_choice *choice, lt_buffer *out);
void openai_write_end(const openai_format *format, const api_request *request, int http_status,
                      const latens_error *failure, lt_buffer *out);

void openai_write_error(int http_status, const latens_error *error, lt_buffer *out);

/* The reply to GET /v1/models, and one of its entries. */
void openai_write_models(const server_config *config, int64_t created, lt_buffer *out);
void openai_write_model(const server_config *config, const char *name, int64_t created, lt_buffer *out);

/* Writes a JSON array of token ids. */
void openai_write_token_ids(const int32_t *tokens, size_t count, lt_buffer *out);

/* Writes the fields `prompt_token_ids` and `prompt_logprobs`, which are null unless asked for. */
void openai_write_prompt(const api_choice *choice, lt_buffer *out);

/* A JSON string that tells the token from any other: its text, "bytes:\xe2\x80" for part of a character, or
 * "token_id:123" on request and for a token without text. */
void openai_write_token(const api_request *request, int32_t token, lt_buffer *out);

/* Writes the field `logprobs` of a choice, as chat completions have it. */
void openai_write_chat_logprobs(const api_choice *choice, lt_buffer *out);

/* Writes the fields that a chat has of its one prompt. */
void openai_write_only_prompt(const api_request *request, lt_buffer *out);

void openai_write_logprob(float logprob, lt_buffer *out);

/* "stop", "length", "abort" or "error". */
const char *openai_finish_name(latens_finish finish);

#endif
