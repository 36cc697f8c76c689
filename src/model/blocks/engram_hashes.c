#include "model/blocks/engram_hashes.h"

#include "base/json.h"
#include "base/utf8.h"
#include "base/util.h"
#include "text/tokenizer.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

void lt_engram_primes(int least, int skipped, int count, int32_t *primes) {
    for (int number = LT_MAX(least, 2), found = 0; found < skipped + count; number++) {
        int divisor = 2;
        while (divisor * divisor <= number && number % divisor)
            divisor++;
        if (divisor * divisor > number && found++ >= skipped)
            primes[found - 1 - skipped] = number;
    }
}

/* NumPy's SeedSequence and PCG64. */

__extension__ typedef unsigned __int128 uint128;

typedef struct generator {
    uint128 state, increment;
} generator;

static uint32_t scramble(uint32_t value, uint32_t *constant, uint32_t multiplier) {
    value ^= *constant;
    *constant *= multiplier;
    value *= *constant;
    return value ^ value >> 16;
}

static uint64_t next_word(generator *g) {
    g->state = g->state * ((uint128)UINT64_C(0x2360ed051fc65da4) << 64 | UINT64_C(0x4385df649fccf645)) +
               g->increment;
    uint64_t folded = (uint64_t)(g->state >> 64) ^ (uint64_t)g->state;
    unsigned rotation = (unsigned)(g->state >> 122);
    return folded >> rotation | folded << (-rotation & 63);
}

static generator seed_generator(uint32_t seed) {
    uint32_t pool[4] = {seed}, constant = 0x43b0d7e5;
    for (int i = 0; i < 4; i++)
        pool[i] = scramble(pool[i], &constant, 0x931e8875);
    for (int from = 0; from < 4; from++)
        for (int to = 0; to < 4; to++)
            if (to != from) {
                pool[to] = 0xca01f9dd * pool[to] - 0x4973f715 * scramble(pool[from], &constant, 0x931e8875);
                pool[to] ^= pool[to] >> 16;
            }
    uint64_t words[4] = {0};
    constant = 0x8b51f9dd;
    for (int i = 0; i < 8; i++)
        words[i / 2] |= (uint64_t)scramble(pool[i % 4], &constant, 0x58f38ded) << i % 2 * 32;
    generator g = {.increment = ((uint128)words[2] << 64 | words[3]) << 1 | 1};
    next_word(&g);
    g.state += (uint128)words[0] << 64 | words[1];
    next_word(&g);
    return g;
}

/* Samples are bounded by Lemire's method. */
void lt_engram_multipliers(int layer, int classes, int count, int64_t *multipliers) {
    generator g = seed_generator(10007 * (uint32_t)layer);
    uint64_t bound = (uint64_t)(INT64_MAX / classes / 2);
    for (int i = 0; i < count;) {
        uint128 product = (uint128)next_word(&g) * bound;
        if ((uint64_t)product >= -bound % bound)
            multipliers[i++] = 2 * (int64_t)(product >> 64) + 1;
    }
}

/* Classes. */

static bool is_white_space(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

/* Lowers the case and makes each run of blanks one space, in place. Returns the new count. */
static size_t fold(int32_t *codes, size_t count) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        int32_t code =
            codes[i] == '\t' || codes[i] == '\r' || codes[i] == '\n' ? ' ' : utf8proc_tolower(codes[i]);
        if (code != ' ' || !kept || codes[kept - 1] != ' ')
            codes[kept++] = code;
    }
    return kept;
}

/* Appends valid text without its compatibility forms, marks, case and outer white space. False without
 * memory.
 */
static bool append_normalized(lt_buffer *key, const char *text, size_t length) {
    enum { MAX_DECOMPOSITION = 18 };
    int32_t *codes = calloc(MAX_DECOMPOSITION * length + 1, sizeof *codes);
    if (!codes)
        return false;
    utf8proc_ssize_t count = utf8proc_decompose((const uint8_t *)text, (utf8proc_ssize_t)length, codes,
                                                (utf8proc_ssize_t)(MAX_DECOMPOSITION * length),
                                                UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT | UTF8PROC_STRIPMARK);
    size_t first = 0, end = fold(codes, (size_t)LT_MAX(count, 0));
    if (end != 1 || codes[0] != ' ') {
        while (first < end && is_white_space(codes[first]))
            first++;
        while (first < end && is_white_space(codes[end - 1]))
            end--;
    }
    for (size_t i = first; i < end; i++) {
        uint8_t bytes[4];
        lt_buffer_append(key, bytes, (size_t)utf8proc_encode_char(codes[i], bytes));
    }
    free(codes);
    return true;
}

/* As tokenizer.json spells bytes: those that do not print stand for U+0100 and up. */
static void append_spelled(lt_buffer *key, const char *text, size_t length) {
    for (size_t i = 0; i < length; i++) {
        int byte = (uint8_t)text[i];
        int32_t code = byte <= ' '                    ? 0x100 + byte
                       : byte >= 0x7f && byte <= 0xa0 ? 0x121 + byte - 0x7f
                       : byte == 0xad                 ? 0x143
                                                      : byte;
        uint8_t bytes[4];
        lt_buffer_append(key, bytes, (size_t)utf8proc_encode_char(code, bytes));
    }
}

/* The key is a JSON string, which has no NUL. */
static bool make_key(const latens_tokenizer *tokenizer, int32_t token, lt_buffer *key) {
    size_t length = 0;
    const char *piece = lt_tokenizer_piece(tokenizer, token, &length);
    lt_buffer text = {0};
    piece = piece ? piece : "";
    if (lt_utf8_valid_prefix(piece, length) < length || memmem(piece, length, LT_UTF8_REPLACEMENT, 3))
        append_spelled(&text, piece, length);
    else if (!append_normalized(&text, piece, length))
        text.failed = true;
    lt_buffer_truncate(key, 0);
    lt_json_append_string(key, text.length ? text.data : piece, text.length ? text.length : length);
    bool ok = !text.failed && !key->failed;
    lt_buffer_free(&text);
    return ok;
}

/* The number of classes, or -1 without memory. */
static int number_classes(const latens_tokenizer *tokenizer, int vocab, int32_t *classes) {
    json_object *seen = json_object_new_object();
    lt_buffer key = {0};
    bool ok = seen != NULL;
    memset(classes, 0, (size_t)vocab * sizeof *classes);
    for (int32_t token = 0; ok && token < lt_tokenizer_size(tokenizer); token++) {
        ok = make_key(tokenizer, token, &key);
        json_object *class = ok ? lt_json_get(seen, key.data) : NULL;
        if (ok && !class) {
            class = json_object_new_int(json_object_object_length(seen));
            ok = class && json_object_object_add(seen, key.data, class) == 0;
        }
        if (ok && token < vocab)
            classes[token] = json_object_get_int(class);
    }
    int count = ok ? json_object_object_length(seen) : -1;
    json_object_put(seen);
    lt_buffer_free(&key);
    return count;
}

latens_status lt_engram_classes(const char *folder, int vocab, int expected, int32_t *classes,
                                latens_error *error) {
    latens_tokenizer *tokenizer;
    latens_status status = lt_tokenizer_load(folder, &tokenizer, error);
    if (status != LATENS_OK) {
        lt_error_prefix(error, "Engram needs the checkpoint's tokenizer");
        return status;
    }
    int count = number_classes(tokenizer, vocab, classes);
    lt_tokenizer_destroy(tokenizer);
    if (count < 0)
        return LT_FAIL_MEMORY(error);
    if (count != expected)
        return LT_FAIL_PARAM(
            error, LATENS_INVALID, "engram_compressed_vocab_size",
            "'engram_compressed_vocab_size' is %d, but the checkpoint's tokenizer has %d classes of tokens",
            expected, count);
    return LATENS_OK;
}
