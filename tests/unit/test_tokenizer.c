/* The tokenizer's C interface, and its memory safety on damaged files. tests/python/test_tokenizer.py
 * compares its ids with those of other libraries. */
#include "base/utf8.h"
#include "base/util.h"
#include "scratch_folder.h"
#include "text/tokenizer.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

static const char tokenizer_json[] =
    "{\"added_tokens\":[{\"content\":\"<s>\",\"special\":true,\"rstrip\":true},"
    "{\"content\":\"é!\",\"lstrip\":true,\"single_word\":true}],"
    "\"normalizer\":{\"type\":\"NFC\"},"
    "\"pre_tokenizer\":{\"type\":\"Sequence\",\"pretokenizers\":["
    "{\"type\":\"Split\",\"pattern\":{\"Regex\":\" "
    "?[\\\\p{L}&&[^\\\\p{Han}]]+|\\\\s+(?!\\\\S)|[^\\\\d]{1,2}\"}},"
    "{\"type\":\"ByteLevel\",\"add_prefix_space\":false,\"use_regex\":false}]},"
    "\"post_processor\":{\"type\":\"TemplateProcessing\",\"single\":[{\"SpecialToken\":{\"id\":\"<s>\"}},"
    "{\"Sequence\":{}}],\"special_tokens\":{\"<s>\":{\"ids\":[8]}}},"
    "\"model\":{\"vocab\":{\"a\":0,\"b\":1,\"Ġ\":2,\"Ã\":3,\"©\":4,\"ab\":5,\"Ġab\":6,\"Ā\":7},"
    "\"merges\":[\"a b\",[\"Ġ\",\"ab\"]]}}";
static const char sample[] = "ab abe\xcc\x81\0<s> b e\xcc\x81! \xf0\x9f\xab\xa8";

static latens_tokenizer *load(const char *folder) {
    scratch_write_text(folder, "tokenizer.json", tokenizer_json);
    scratch_write_text(folder, "tokenizer_config.json", "{\"eos_token\":\"<s>\"}");
    latens_tokenizer *tokenizer;
    assert_int_equal(latens_tokenizer_load(folder, &tokenizer, NULL), LATENS_OK);
    return tokenizer;
}

static void text_goes_there_and_back(void **state) {
    latens_tokenizer *tokenizer = load(*state);
    int32_t *tokens;
    size_t count, length;
    assert_int_equal(latens_tokenizer_encode(tokenizer, sample, sizeof sample - 1, LATENS_ADD_SPECIAL_TOKENS,
                                             &tokens, &count, NULL),
                     LATENS_OK);
    const int32_t expected[] = {8, 5, 6, 3, 4, 7, 8, 1, 9, 2};
    assert_int_equal(count, LT_COUNT(expected));
    assert_memory_equal(tokens, expected, sizeof expected);
    char *text;
    assert_int_equal(
        latens_tokenizer_decode(tokenizer, tokens, count, LATENS_SKIP_SPECIAL_TOKENS, &text, &length, NULL),
        LATENS_OK);
    assert_int_equal(length, sizeof "ab abé\0bé! " - 1);
    assert_memory_equal(text, "ab abé\0bé! ", length + 1);
    latens_free(text);
    latens_free(tokens);
    latens_tokenizer_destroy(tokenizer);
}

static void empty_and_invalid_input(void **state) {
    latens_tokenizer *tokenizer;
    latens_error error;
    assert_int_equal(latens_tokenizer_load(*state, &tokenizer, &error), LATENS_NOT_FOUND);
    tokenizer = load(*state);
    int32_t *tokens;
    size_t count;
    assert_int_equal(latens_tokenizer_encode(tokenizer, "ab\xc3", 3, 0, &tokens, &count, &error),
                     LATENS_INVALID);
    assert_message_has(&error, "not valid UTF-8 at byte 2");
    assert_int_equal(latens_tokenizer_encode(tokenizer, "", 0, 0, &tokens, &count, &error), LATENS_OK);
    assert_int_equal(count, 0);
    latens_free(tokens);
    char *text;
    assert_int_equal(latens_tokenizer_decode(tokenizer, NULL, 0, 0, &text, &count, &error), LATENS_OK);
    assert_string_equal(text, "");
    latens_free(text);
    latens_tokenizer_destroy(tokenizer);
}

static void tokens_are_looked_up(void **state) {
    latens_tokenizer *tokenizer = load(*state);
    assert_int_equal(latens_tokenizer_size(tokenizer), 10);
    assert_int_equal(lt_tokenizer_eos(tokenizer), 8);
    assert_int_equal(lt_tokenizer_find(tokenizer, " ab", 3), 6);
    assert_int_equal(lt_tokenizer_find(tokenizer, "<s", 2), -1);
    assert_true(lt_tokenizer_is_special(tokenizer, 8) && !lt_tokenizer_is_special(tokenizer, 9));
    size_t length;
    assert_memory_equal(latens_tokenizer_piece(tokenizer, 3, &length), "\xc3", 1);
    assert_int_equal(length, 1);
    latens_tokenizer_piece(tokenizer, 10, &length);
    assert_int_equal(length, 0);
    latens_tokenizer_destroy(tokenizer);
}

/* Whatever still loads must stream valid UTF-8. Returns whether it loaded. */
static bool exercise(const char *folder) {
    latens_tokenizer *tokenizer;
    if (latens_tokenizer_load(folder, &tokenizer, NULL) != LATENS_OK)
        return false;
    lt_encode_options options = {
        .flags = LATENS_ADD_SPECIAL_TOKENS, .plain = &(lt_span){7, 15}, .plain_count = 1, .mark = 7};
    lt_encoding encoding;
    assert_int_equal(lt_tokenizer_encode(tokenizer, sample, sizeof sample - 1, &options, &encoding, NULL),
                     LATENS_OK);
    assert_true(encoding.before_mark <= encoding.count);
    latens_detokenizer *stream;
    assert_int_equal(latens_detokenizer_create(tokenizer, 0, &stream, NULL), LATENS_OK);
    for (size_t i = 0, length; i <= encoding.count; i++) {
        const char *piece = i < encoding.count ? latens_detokenizer_push(stream, encoding.tokens[i], &length)
                                               : latens_detokenizer_flush(stream, &length);
        assert_int_equal(lt_utf8_valid_prefix(piece, length), length);
    }
    latens_detokenizer_destroy(stream);
    free(encoding.tokens);
    latens_tokenizer_destroy(tokenizer);
    return true;
}

static void exercise_damaged(const char *folder, const char *name, const char *content, uint64_t seeds) {
    lt_buffer damaged = {0};
    uint64_t loaded = 0;
    for (uint64_t seed = 0; seed < seeds; seed++) {
        scratch_damage(content, strlen(content), seed, &damaged);
        scratch_write(folder, name, damaged.data, damaged.length);
        loaded += exercise(folder);
    }
    assert_in_range(loaded, 1, seeds - 1);
    lt_buffer_free(&damaged);
}

static void damaged_tokenizer_json(void **state) {
    exercise_damaged(*state, "tokenizer.json", tokenizer_json, 2000);
}

static void damaged_tiktoken_model(void **state) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    lt_buffer lines = {0};
    for (int byte = 0; byte < 256; byte++)
        lt_buffer_printf(&lines, "%c%c== %d\n", digits[byte >> 2], digits[(byte & 3) << 4], byte);
    lt_buffer_puts(&lines, "YWI= 256\nIGFi 257\n");
    exercise_damaged(*state, "tiktoken.model", lines.data, 300);
    lt_buffer_free(&lines);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_FOLDER_TEST(text_goes_there_and_back), SCRATCH_FOLDER_TEST(empty_and_invalid_input),
        SCRATCH_FOLDER_TEST(tokens_are_looked_up),     SCRATCH_FOLDER_TEST(damaged_tokenizer_json),
        SCRATCH_FOLDER_TEST(damaged_tiktoken_model),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
