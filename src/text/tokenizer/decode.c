/* Tokens to text, as a stream or all at once. */
#include "text/tokenizer/parts.h"

#include "base/utf8.h"

#include <stdlib.h>

enum { MAX_HELD_BYTES = 3 };

struct latens_detokenizer {
    const latens_tokenizer *tokenizer;
    unsigned flags;
    /* Both are given their full size at the start, so that pushing a token cannot fail. */
    lt_buffer held; /* between calls, the start of a character */
    lt_buffer text;
};

latens_status lt_detokenizer_create(const latens_tokenizer *tokenizer, unsigned flags,
                                    latens_detokenizer **detokenizer, latens_error *error) {
    *detokenizer = NULL;
    latens_detokenizer *made = calloc(1, sizeof *made);
    if (!made)
        return LT_FAIL_MEMORY(error);
    made->tokenizer = tokenizer;
    made->flags = flags;
    size_t most = MAX_HELD_BYTES + tokenizer->vocabulary.longest + 1;
    if (!lt_grow(&made->held.data, &made->held.capacity, most, 1) ||
        !lt_grow(&made->text.data, &made->text.capacity, most * (sizeof LT_UTF8_REPLACEMENT - 1), 1)) {
        lt_detokenizer_destroy(made);
        return LT_FAIL_MEMORY(error);
    }
    *detokenizer = made;
    return LATENS_OK;
}

void lt_detokenizer_destroy(latens_detokenizer *detokenizer) {
    if (!detokenizer)
        return;
    lt_buffer_free(&detokenizer->held);
    lt_buffer_free(&detokenizer->text);
    free(detokenizer);
}

static void append_piece(const latens_tokenizer *tokenizer, int32_t token, unsigned flags, lt_buffer *bytes) {
    size_t length;
    const char *piece = lt_tokenizer_piece(tokenizer, token, &length);
    bool skipped = (flags & LATENS_SKIP_SPECIAL_TOKENS) && lt_tokenizer_is_special(tokenizer, token);
    lt_buffer_append(bytes, piece, skipped ? 0 : length);
}

/* Turns the first `count` held bytes into text. */
static const char *release(latens_detokenizer *detokenizer, size_t count, size_t *length) {
    lt_buffer_truncate(&detokenizer->text, 0);
    lt_utf8_append_repaired(&detokenizer->text, detokenizer->held.data, count);
    lt_buffer_drop_front(&detokenizer->held, count);
    *length = detokenizer->text.length;
    return detokenizer->text.data;
}

const char *lt_detokenizer_push(latens_detokenizer *detokenizer, int32_t token, size_t *length) {
    lt_buffer *held = &detokenizer->held;
    append_piece(detokenizer->tokenizer, token, detokenizer->flags, held);
    size_t settled = 0, bytes;
    while (settled < held->length &&
           lt_utf8_next(held->data + settled, held->length - settled, &bytes) != LT_UTF8_UNFINISHED)
        settled += bytes;
    return release(detokenizer, settled, length);
}

const char *lt_detokenizer_flush(latens_detokenizer *detokenizer, size_t *length) {
    return release(detokenizer, detokenizer->held.length, length);
}

latens_status lt_tokenizer_decode(const latens_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                                  unsigned flags, char **text, size_t *length, latens_error *error) {
    lt_buffer bytes = {0}, repaired = {0};
    for (size_t i = 0; i < count; i++)
        append_piece(tokenizer, tokens[i], flags, &bytes);
    lt_utf8_append_repaired(&repaired, bytes.data, bytes.length);
    bool failed = bytes.failed || repaired.failed;
    lt_buffer_free(&bytes);
    if (failed)
        lt_buffer_free(&repaired);
    *text = repaired.data;
    *length = repaired.length;
    return failed ? LT_FAIL_MEMORY(error) : LATENS_OK;
}
