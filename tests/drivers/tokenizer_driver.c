/* tokenizer_driver FOLDER: loads the folder's tokenizer, prints a line of JSON about it, and then answers
 * each line of JSON on standard input with another.
 *
 *     {"text", "add_special", "plain": [start, end, ...], "mark"}  ->  {"tokens", "before_mark", "seconds"}
 *     {"tokens", "skip_special"}                                   ->  {"text", "stream": [piece, ...]}
 *
 * A failure is its message on standard error and the exit status 1. */
#include "base/json.h"
#include "base/utf8.h"
#include "text/tokenizer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef struct session {
    latens_tokenizer *tokenizer;
    lt_buffer reply;
    lt_arena memory;
    latens_error error;
} session;

/* Processor time, which other programs on the machine disturb less than the wall clock. */
static double cpu_seconds(void) {
    return (double)clock() / CLOCKS_PER_SEC;
}

static size_t item_count(const json_object *array) {
    return array ? json_object_array_length(array) : 0;
}

static int32_t item(const json_object *array, size_t index) {
    return json_object_get_int(json_object_array_get_idx(array, index));
}

static unsigned flag(const json_object *request, const char *key, unsigned value) {
    return json_object_get_boolean(lt_json_get(request, key)) ? value : 0;
}

static void describe(session *state, double seconds) {
    lt_buffer_printf(&state->reply, "{\"size\":%d,\"eos\":%d,\"seconds\":%f,\"named\":{",
                     latens_tokenizer_size(state->tokenizer), lt_tokenizer_eos(state->tokenizer), seconds);
    size_t count;
    const lt_named_token *named = lt_tokenizer_named_tokens(state->tokenizer, &count);
    for (size_t i = 0; i < count; i++) {
        lt_buffer_puts(&state->reply, i ? "," : "");
        lt_json_append_string(&state->reply, named[i].name, strlen(named[i].name));
        lt_buffer_puts(&state->reply, ":");
        lt_json_append_string(&state->reply, named[i].text, strlen(named[i].text));
    }
    lt_buffer_puts(&state->reply, "}}");
}

static latens_status encode(session *state, const json_object *request) {
    const char *text;
    size_t length;
    LT_TRY(lt_json_as_string(lt_json_get(request, "text"), "text", &text, &length, &state->error));
    const json_object *bounds = lt_json_get(request, "plain");
    size_t plain_count = item_count(bounds) / 2;
    lt_span *plain = lt_arena_alloc(&state->memory, plain_count, sizeof *plain);
    if (!plain)
        return LT_FAIL_MEMORY(&state->error);
    for (size_t i = 0; i < plain_count; i++)
        plain[i] = (lt_span){(size_t)item(bounds, 2 * i), (size_t)item(bounds, 2 * i + 1)};
    lt_encode_options options = {.flags = flag(request, "add_special", LATENS_ADD_SPECIAL_TOKENS),
                                 .plain = plain,
                                 .plain_count = plain_count,
                                 .mark = (size_t)json_object_get_int(lt_json_get(request, "mark"))};
    lt_encoding encoding;
    double start = cpu_seconds();
    LT_TRY(lt_tokenizer_encode(state->tokenizer, text, length, &options, &encoding, &state->error));
    lt_buffer_printf(&state->reply, "{\"seconds\":%f,\"before_mark\":%zu,\"tokens\":[", cpu_seconds() - start,
                     encoding.before_mark);
    for (size_t i = 0; i < encoding.count; i++)
        lt_buffer_printf(&state->reply, "%s%d", i ? "," : "", encoding.tokens[i]);
    lt_buffer_puts(&state->reply, "]}");
    free(encoding.tokens);
    return LATENS_OK;
}

/* Writing JSON repairs UTF-8, which would hide a fault, so text that needs it is written as null. */
static void append_text(session *state, const char *text, size_t length) {
    if (lt_utf8_valid_prefix(text, length) == length)
        lt_json_append_string(&state->reply, text, length);
    else
        lt_buffer_puts(&state->reply, "null");
}

static latens_status decode(session *state, const json_object *request) {
    const json_object *list = lt_json_get(request, "tokens");
    size_t count = item_count(list), length;
    int32_t *tokens = lt_arena_alloc(&state->memory, count, sizeof *tokens);
    if (!tokens)
        return LT_FAIL_MEMORY(&state->error);
    for (size_t i = 0; i < count; i++)
        tokens[i] = item(list, i);
    unsigned flags = flag(request, "skip_special", LATENS_SKIP_SPECIAL_TOKENS);
    char *text;
    LT_TRY(latens_tokenizer_decode(state->tokenizer, tokens, count, flags, &text, &length, &state->error));
    lt_buffer_puts(&state->reply, "{\"text\":");
    append_text(state, text, length);
    latens_free(text);

    latens_detokenizer *stream;
    LT_TRY(latens_detokenizer_create(state->tokenizer, flags, &stream, &state->error));
    lt_buffer_puts(&state->reply, ",\"stream\":[");
    for (size_t i = 0; i <= count; i++) {
        const char *piece = i < count ? latens_detokenizer_push(stream, tokens[i], &length)
                                      : latens_detokenizer_flush(stream, &length);
        append_text(state, piece, length);
        lt_buffer_puts(&state->reply, i < count ? "," : "]}");
    }
    latens_detokenizer_destroy(stream);
    return LATENS_OK;
}

static latens_status send_reply(session *state) {
    if (state->reply.failed)
        return LT_FAIL_MEMORY(&state->error);
    puts(state->reply.data);
    lt_buffer_truncate(&state->reply, 0);
    return LATENS_OK;
}

static latens_status answer(session *state, const char *line, size_t length) {
    json_object *request;
    LT_TRY(lt_json_parse(line, length, &request, &state->error));
    latens_status status = lt_json_get(request, "text") ? encode(state, request) : decode(state, request);
    json_object_put(request);
    return status == LATENS_OK ? send_reply(state) : status;
}

static latens_status serve(session *state, const char *folder) {
    double start = cpu_seconds();
    LT_TRY(latens_tokenizer_load(folder, &state->tokenizer, &state->error));
    describe(state, cpu_seconds() - start);
    latens_status status = send_reply(state);
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; status == LATENS_OK && (length = getline(&line, &capacity, stdin)) > 0;)
        status = answer(state, line, (size_t)length);
    free(line);
    return status;
}

int main(int argc, char **argv) {
    if (argc != 2)
        return 2;
    session state = {0};
    latens_status status = serve(&state, argv[1]);
    if (status != LATENS_OK)
        fprintf(stderr, "%s\n", state.error.message);
    latens_tokenizer_destroy(state.tokenizer);
    lt_buffer_free(&state.reply);
    lt_arena_free(&state.memory);
    return status != LATENS_OK;
}
