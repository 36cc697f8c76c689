/* tiktoken.model, as Kimi's checkpoints use it: a line for each token, with its bytes in base64 and its id.
 * The pattern and the reserved ids are not in any data file, but in the Python class that comes with them. */
#include "text/tokenizer/parts.h"

#include "base/file.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"

static const char kimi_pattern[] =
    "\\p{Han}+|" LEAD UPPER "*" LOWER "+" CONTRACTION "|" LEAD UPPER "+" LOWER "*" CONTRACTION
    "|\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";

enum { RESERVED_TOKENS = 256 };

static int base64_digit(char c) {
    if (c >= 'A' && c <= 'Z')
        return c - 'A';
    if (c >= 'a' && c <= 'z')
        return c - 'a' + 26;
    if (c >= '0' && c <= '9')
        return c - '0' + 52;
    return c == '+' ? 62 : c == '/' ? 63 : -1;
}

static const char *skip(const char *at, const char *end, const char *characters) {
    while (at < end && *at && strchr(characters, *at))
        at++;
    return at;
}

/* The id on a line that is not blank, or -1 if it is malformed. */
static int32_t parse_line(const char *at, const char *end, lt_buffer *bytes) {
    lt_buffer_truncate(bytes, 0);
    unsigned bits = 0, bit_count = 0;
    for (; at < end && base64_digit(*at) >= 0; at++) {
        bits = bits << 6 | (unsigned)base64_digit(*at);
        bit_count += 6;
        if (bit_count >= 8) {
            bit_count -= 8;
            lt_buffer_append(bytes, &(uint8_t){(uint8_t)(bits >> bit_count)}, 1);
        }
    }
    const char *gap = skip(at, end, "="), *digits = skip(gap, end, " \t");
    int32_t id = 0;
    for (at = digits; at < end && *at >= '0' && *at <= '9' && id <= LT_MAX_TOKEN_ID; at++)
        id = id * 10 + (*at - '0');
    return bytes->length && digits > gap && at > digits && skip(at, end, " \t\r") == end ? id : -1;
}

static latens_status read_lines(lt_vocabulary *vocabulary, const char *text, size_t length, lt_buffer *bytes,
                                latens_error *error) {
    size_t number = 1;
    for (size_t start = lt_byte_order_mark(text, length); start < length; number++) {
        const char *newline = memchr(text + start, '\n', length - start);
        const char *end = newline ? newline : text + length, *at = skip(text + start, end, " \t\r");
        start = (size_t)(end - text) + 1;
        if (at == end)
            continue;
        int32_t id = parse_line(at, end, bytes);
        if (bytes->failed)
            return LT_FAIL_MEMORY(error);
        if (id < 0)
            return LT_FAIL(error, LATENS_INVALID, "line %zu is not a token in base64 and its id", number);
        LT_TRY(lt_vocabulary_add(vocabulary, id, LT_PIECE_BYTES, bytes->data, bytes->length, error));
    }
    LT_TRY(lt_vocabulary_index(vocabulary, error));
    for (size_t byte = 0; byte < LT_COUNT(vocabulary->byte_tokens); byte++)
        if (vocabulary->byte_tokens[byte] < 0)
            return LT_FAIL(error, LATENS_INVALID, "the byte 0x%02zx has no token", byte);
    return LATENS_OK;
}

/* To tiktoken every added token is a control token that matches anywhere, whatever the config's flags. */
static latens_status add_control(latens_tokenizer *tokenizer, int32_t id, const char *text, size_t length,
                                 bool special, latens_error *error) {
    lt_added_token token = {.text = text, .length = length, .id = id, .special = special, .control = true};
    LT_TRY(lt_vocabulary_add(&tokenizer->vocabulary, id, LT_PIECE_LITERAL, text, length, error));
    return !length || lt_added_tokens_put(&tokenizer->added, &token) ? LATENS_OK : LT_FAIL_MEMORY(error);
}

static latens_status add_controls(latens_tokenizer *tokenizer, const lt_added_token_list *named,
                                  latens_error *error) {
    const lt_vocabulary *vocabulary = &tokenizer->vocabulary;
    int32_t first = (int32_t)vocabulary->pieces.count;
    if (named->count && named->items[0].id > first + RESERVED_TOKENS)
        return LT_FAIL(
            error, LATENS_INVALID,
            "it has %d tokens, but the added ones start at %d: it is truncated, so download it again", first,
            named->items[0].id);
    for (size_t i = 0; i < named->count; i++) {
        const lt_added_token *token = &named->items[i];
        LT_TRY(add_control(tokenizer, token->id, token->text, token->length, token->special, error));
    }
    for (int32_t id = first; id < first + RESERVED_TOKENS; id++) {
        if ((size_t)id < vocabulary->pieces.count && vocabulary->pieces.items[id].kind != LT_PIECE_NONE)
            continue;
        char text[48];
        int length = snprintf(text, sizeof text, "<|reserved_token_%d|>", id);
        LT_TRY(add_control(tokenizer, id, text, (size_t)length, true, error));
    }
    return LATENS_OK;
}

latens_status lt_read_tiktoken(latens_tokenizer *tokenizer, const char *text, size_t length,
                               const json_object *config, latens_error *error) {
    tokenizer->vocabulary.whole_words = true;
    LT_TRY(lt_splitter_add_pattern(&tokenizer->splitter, kimi_pattern, error));
    lt_buffer bytes = {0};
    latens_status status = read_lines(&tokenizer->vocabulary, text, length, &bytes, error);
    lt_buffer_free(&bytes);
    LT_TRY(status);

    lt_added_token_list named = {0};
    status = lt_read_numbered_tokens(config, &named, error);
    if (status == LATENS_OK)
        status = add_controls(tokenizer, &named, error);
    else
        lt_error_prefix(error, "its tokenizer_config.json");
    free(named.items);
    return status;
}
