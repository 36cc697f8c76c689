#include "server/openai.h"

#include "base/utf8.h"
#include "base/util.h"
#include "server/api_chat.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

const char *openai_finish_name(latens_finish finish) {
    static const char *const names[] = {[LATENS_FINISH_STOP] = "stop",
                                        [LATENS_FINISH_LENGTH] = "length",
                                        [LATENS_FINISH_CANCELLED] = "abort",
                                        [LATENS_FINISH_ERROR] = "error"};
    return names[finish];
}

/* Writes the digits of a number below 10^8, and may overwrite eight bytes. The halves, the quarters and the
 * digits are each split off at once in one word, so no branch depends on the number's length. */
static char *write_digits(char *to, uint32_t number) {
    uint64_t fours = number / 10000 | (uint64_t)(number % 10000) << 32;
    uint64_t hundreds = fours * 10486 >> 20 & 0x7f0000007f;
    uint64_t twos = hundreds | (fours - 100 * hundreds) << 16;
    uint64_t tens = twos * 103 >> 10 & 0x000f000f000f000f;
    uint64_t digits = tens | (twos - 10 * tens) << 8;
    int zeros = __builtin_ctzll(digits | 1ull << 56) / 8;
    digits = (digits | 0x3030303030303030) >> 8 * zeros;
    memcpy(to, &digits, sizeof digits); /* little-endian, like the checkpoints */
    return to + sizeof digits - zeros;
}

/* printf would take 10 ms over a long prompt. */
void openai_write_token_ids(const int32_t *tokens, size_t count, lt_buffer *out) {
    enum { BATCH = 256 };
    lt_buffer_puts(out, "[");
    for (size_t first = 0; first < count; first += BATCH) {
        char text[BATCH * sizeof ",2147483647"], *at = text;
        for (size_t i = first; i < LT_MIN(first + BATCH, count); i++) {
            *at++ = ',';
            at = tokens[i] < 100000000 ? write_digits(at, (uint32_t)tokens[i])
                                       : at + snprintf(at, sizeof "2147483647", "%d", tokens[i]);
        }
        lt_buffer_append(out, text + !first, (size_t)(at - text) - !first);
    }
    lt_buffer_puts(out, "]");
}

static void write_score(const api_request *request, int32_t token, float logprob, int32_t rank,
                        lt_buffer *out) {
    lt_buffer_printf(out, "\"%d\":{\"logprob\":", token);
    openai_write_logprob(logprob, out);
    lt_buffer_printf(out, ",\"rank\":%d,\"decoded_token\":", rank);
    openai_write_token(request, token, out);
    lt_buffer_puts(out, "}");
}

/* Writes an object by token id for each position, with the prompt's own token first. The first position has
 * no log-probability. */
static void write_prompt_logprobs(const api_choice *choice, lt_buffer *out) {
    const api_request *request = choice->request;
    lt_buffer_puts(out, "[null");
    for (size_t index = 0; index + 1 < choice->prompt->count; index++) {
        api_position position = api_prompt_position(choice, index);
        const latens_logprobs *entry = position.entry;
        lt_buffer_puts(out, ",{");
        write_score(request, entry->token, entry->logprob, entry->rank, out);
        for (int32_t i = 0; i < position.count && i < request->prompt_logprobs; i++) {
            latens_alternative other = api_alternative(position, i);
            if (other.token != entry->token) {
                lt_buffer_puts(out, ",");
                write_score(request, other.token, other.logprob, i + 1, out);
            }
        }
        lt_buffer_puts(out, "}");
    }
    lt_buffer_puts(out, "]");
}

/* Writes ,"KEY": and returns true if the field is wanted. Otherwise writes it as null, in a stream only
 * once. */
static bool begin_optional(const api_choice *choice, const char *key, bool wanted, lt_buffer *out) {
    if (wanted || !choice->begun)
        lt_buffer_printf(out, ",\"%s\":%s", key, wanted ? "" : "null");
    return wanted;
}

void openai_write_prompt(const api_choice *choice, lt_buffer *out) {
    const api_request *request = choice->request;
    if (begin_optional(choice, "prompt_token_ids", request->returns_prompt_ids, out))
        openai_write_token_ids(choice->prompt->tokens, choice->prompt->count, out);
    if (begin_optional(choice, "prompt_logprobs", request->prompt_logprobs >= 0, out))
        write_prompt_logprobs(choice, out);
}

void openai_write_only_prompt(const api_request *request, lt_buffer *out) {
    api_choice first = request->choices[0];
    first.begun = false;
    openai_write_prompt(&first, out);
}

void openai_write_token(const api_request *request, int32_t token, lt_buffer *out) {
    size_t length = 0;
    const char *piece =
        request->tokenizer ? latens_tokenizer_piece(request->tokenizer, token, &length) : NULL;
    if (request->tokens_as_ids || !length) {
        lt_buffer_printf(out, "\"token_id:%d\"", token);
    } else if (lt_utf8_valid_prefix(piece, length) == length) {
        lt_json_append_string(out, piece, length);
    } else {
        lt_buffer_puts(out, "\"bytes:");
        for (size_t i = 0; i < length; i++)
            lt_buffer_printf(out, "\\\\x%02x", (unsigned char)piece[i]);
        lt_buffer_puts(out, "\"");
    }
}

void openai_write_logprob(float logprob, lt_buffer *out) {
    /* JSON has no infinity, so OpenAI's floor stands for it. "%g" would make an integer of 0. */
    lt_buffer_printf(out, "%#.9g", logprob > -9999.0f ? (double)logprob : -9999.0);
}

/* Writes a token with its log-probability and bytes, and leaves the object open. */
static void write_chat_token(const api_request *request, int32_t token, float logprob, lt_buffer *out) {
    lt_buffer_puts(out, "{\"token\":");
    openai_write_token(request, token, out);
    lt_buffer_puts(out, ",\"logprob\":");
    openai_write_logprob(logprob, out);
    lt_buffer_puts(out, ",\"bytes\":[");
    size_t length;
    const char *piece = latens_tokenizer_piece(request->tokenizer, token, &length);
    for (size_t i = 0; i < length; i++)
        lt_buffer_printf(out, i ? ",%d" : "%d", (unsigned char)piece[i]);
    lt_buffer_puts(out, "]");
}

/* Writes one position. With `logprob_token_ids`, the sampled token leads its alternatives. */
static void write_chat_position(const api_request *request, api_position position, lt_buffer *out) {
    const latens_logprobs *entry = position.entry;
    write_chat_token(request, entry->token, entry->logprob, out);
    lt_buffer_puts(out, ",\"top_logprobs\":[");
    bool leads = request->sampling.logprob_token_count > 0;
    size_t written = leads;
    if (leads) {
        write_chat_token(request, entry->token, entry->logprob, out);
        lt_buffer_puts(out, "}");
    }
    for (int32_t i = 0; i < position.count; i++) {
        latens_alternative other = api_alternative(position, i);
        if (leads && other.token == entry->token)
            continue;
        api_separate(written++, out);
        write_chat_token(request, other.token, other.logprob, out);
        lt_buffer_puts(out, "}");
    }
    lt_buffer_puts(out, "]}");
}

void openai_write_chat_logprobs(const api_choice *choice, lt_buffer *out) {
    lt_buffer_puts(out, choice->logprobs.count ? ",\"logprobs\":{\"content\":[" : ",\"logprobs\":null");
    for (size_t i = 0; i < choice->logprobs.count; i++) {
        api_separate(i, out);
        write_chat_position(choice->request, api_reply_position(choice, i), out);
    }
    lt_buffer_puts(out, choice->logprobs.count ? "]}" : "");
}

static void write_head(const openai_format *format, const api_request *request, lt_buffer *out) {
    lt_buffer_printf(out, "{\"%s\":\"%s\",\"%s\":\"%s\",\"created\":%" PRId64 ",\"model\":",
                     format->id_key ? format->id_key : "id", request->id,
                     format->object_key ? format->object_key : "object",
                     request->stream ? format->chunk_object : format->reply_object, request->created);
    api_write_string(request->config->names.items[0], out);
}

static void write_usage(const api_request *request, api_usage usage, lt_buffer *out) {
    lt_buffer_printf(out,
                     ",\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"total_tokens\":%zu,"
                     "\"prompt_tokens_details\":{\"cached_tokens\":%zu",
                     usage.prompt, usage.generated, usage.prompt + usage.generated, usage.cached);
    bool caches = latens_engine_describe(request->config->engine)->caches_prefixes;
    if (request->rendered)
        lt_buffer_printf(
            out, ",\"created_cache_tokens\":%zu},\"completion_tokens_details\":{\"reasoning_tokens\":%zu",
            caches ? usage.prompt - usage.cached : 0, usage.reasoning);
    lt_buffer_puts(out, "}}");
}

/* vLLM's times of a request with one choice. Those that it lacks are null, and left out of a stream. */
static void write_metrics(const api_request *request, lt_buffer *out) {
    if (!request->config->reports_times || request->choice_count != 1)
        return;
    const api_choice *choice = request->choices;
    double queued = choice->queue_seconds, decoding = choice->seconds - choice->first_token_seconds,
           tokens = (double)choice->generated_count;
    const struct {
        const char *key;
        bool is_known;
        double value;
    } fields[] = {
        {"time_to_first_token_ms", tokens > 0, 1e3 * (choice->first_token_seconds - queued)},
        {"time_to_first_content_token_ms", request->stream && choice->first_content_seconds > 0,
         1e3 * (choice->first_content_seconds - queued)},
        {"generation_time_ms", tokens > 0, 1e3 * decoding},
        {"mean_itl_ms", tokens > 1, 1e3 * decoding / LT_MAX(tokens - 1, 1)},
        {"tokens_per_second", choice->seconds > queued, tokens / LT_MAX(choice->seconds - queued, 1e-9)}};
    lt_buffer_printf(out, ",\"metrics\":{\"queue_time_ms\":%.3f", 1e3 * queued);
    for (size_t i = 0; i < LT_COUNT(fields); i++) {
        if (fields[i].is_known)
            lt_buffer_printf(out, ",\"%s\":%.3f", fields[i].key, fields[i].value);
        else if (!request->stream)
            lt_buffer_printf(out, ",\"%s\":null", fields[i].key);
    }
    lt_buffer_puts(out, "}");
}

static void write_choice(const openai_format *format, const api_choice *choice, lt_buffer *out) {
    lt_buffer_printf(out, "{\"index\":%zu", choice->index);
    format->write_content(choice, out);
    if (begin_optional(choice, "token_ids", choice->request->return_token_ids, out))
        openai_write_token_ids(choice->tokens.items, choice->tokens.count, out);
    lt_buffer_puts(out, ",\"finish_reason\":");
    bool calls = choice->finish == LATENS_FINISH_STOP && choice->parser && api_has_calls(choice);
    api_write_string(calls ? "tool_calls" : openai_finish_name(choice->finish), out);
    lt_buffer_puts(out, ",\"stop_reason\":");
    if (choice->finish == LATENS_FINISH_STOP && choice->stop_token >= 0)
        lt_buffer_printf(out, "%d", choice->stop_token);
    else
        api_write_string(choice->stop_string, out);
    lt_buffer_puts(out, "}");
}

void openai_write_reply(const openai_format *format, const api_request *request, lt_buffer *out) {
    write_head(format, request, out);
    lt_buffer_puts(out, ",\"choices\":[");
    for (size_t i = 0; i < request->choice_count; i++) {
        api_separate(i, out);
        write_choice(format, &request->choices[i], out);
    }
    lt_buffer_puts(out, "]");
    if (format->write_extras)
        format->write_extras(request, out);
    if (request->sampling.awaits_store) /* routers forward this field to the decode server */
        lt_buffer_puts(out, ",\"kv_transfer_params\":{\"do_remote_prefill\":true,\"do_remote_decode\":false,"
                            "\"remote_engine_id\":\"latens\",\"remote_block_ids\":[],\"remote_host\":null,"
                            "\"remote_port\":null}");
    lt_buffer_puts(out, ",\"service_tier\":null,\"system_fingerprint\":null");
    write_usage(request, api_request_usage(request), out);
    write_metrics(request, out);
    lt_buffer_puts(out, "}");
}

void openai_write_chunk(const openai_format *format, const api_choice *choice, lt_buffer *out) {
    const api_request *request = choice->request;
    lt_buffer_puts(out, "data: ");
    write_head(format, request, out);
    lt_buffer_puts(out, ",\"choices\":[");
    write_choice(format, choice, out);
    lt_buffer_puts(out, "]");
    if (format->write_extras && !choice->begun)
        format->write_extras(request, out);
    if (request->include_usage && request->continuous_usage) {
        api_usage usage = api_request_usage(request);
        /* An opening chunk comes before the tokens that its choice has already had. */
        usage.generated -= request->choices[choice->index].generated_count - choice->generated_count;
        usage.reasoning = LT_MIN(usage.reasoning, usage.generated);
        write_usage(request, usage, out);
    } else if (request->include_usage) {
        lt_buffer_puts(out, ",\"usage\":null");
    }
    lt_buffer_puts(out, "}\n\n");
}

void openai_write_end(const openai_format *format, const api_request *request, int http_status,
                      const latens_error *failure, lt_buffer *out) {
    if (failure) {
        lt_buffer_puts(out, "data: ");
        openai_write_error(http_status, failure, out);
        lt_buffer_puts(out, "\n\n");
    } else if (request->include_usage) {
        lt_buffer_puts(out, "data: ");
        write_head(format, request, out);
        lt_buffer_puts(out, ",\"choices\":[]");
        write_usage(request, api_request_usage(request), out);
        write_metrics(request, out);
        lt_buffer_puts(out, "}\n\n");
    }
    lt_buffer_puts(out, "data: [DONE]\n\n");
}

void openai_write_error(int http_status, const latens_error *error, lt_buffer *out) {
    lt_buffer_puts(out, "{\"error\":");
    api_write_error(api_error_type(http_status), http_status, NULL, error, out);
    lt_buffer_puts(out, "}");
}

void openai_write_model(const server_config *config, const char *name, int64_t created, lt_buffer *out) {
    lt_buffer_puts(out, "{\"id\":");
    api_write_string(name, out);
    lt_buffer_printf(
        out, ",\"object\":\"model\",\"created\":%" PRId64 ",\"owned_by\":\"latens\",\"root\":", created);
    api_write_string(config->model, out);
    lt_buffer_printf(out, ",\"parent\":null,\"max_model_len\":%d}",
                     latens_engine_describe(config->engine)->plan->max_model_len);
}

void openai_write_models(const server_config *config, int64_t created, lt_buffer *out) {
    lt_buffer_puts(out, "{\"object\":\"list\",\"data\":[");
    for (size_t i = 0; i < config->names.count; i++) {
        api_separate(i, out);
        openai_write_model(config, config->names.items[i], created, out);
    }
    lt_buffer_puts(out, "]}");
}
