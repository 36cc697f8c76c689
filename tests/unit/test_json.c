#include "base/file.h"
#include "base/json.h"
#include "base/utf8.h"
#include "base/util.h"
#include "scratch_folder.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

static json_object *parsed(const char *text) {
    json_object *value;
    assert_int_equal(lt_json_parse(text, strlen(text), &value, NULL), LATENS_OK);
    return value;
}

static const char *printed(json_object *value) {
    return json_object_to_json_string_ext(value, JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE);
}

static void values_survive(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"\xef\xbb\xbf {\"b\" :\r\n[1, {}, []], \"a\": null}\n", "{\"b\":[1,{},[]],\"a\":null}"},
        {"[-9223372036854775808,18446744073709551616,1e30,-0.50]",
         "[-9223372036854775808,18446744073709551616,1e30,-0.50]"},
        {"\"\\u00e9\\ud83d\\uDE00\\/\\n\\u0000\"", "\"é😀/\\n\\u0000\""},
        {"\"\\ud83d\\u0041\\ude00\"", "\"" LT_UTF8_REPLACEMENT "A" LT_UTF8_REPLACEMENT "\""},
        {"{\"a\":true,\"a\":false}", "{\"a\":false}"},
        {"null", "null"},
    };
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        json_object *value = parsed(cases[i][0]);
        assert_string_equal(printed(value), cases[i][1]);
        json_object_put(value);
    }
}

static void faults_are_located(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"", "line 1, column 1: the text ends too early"},
        {"{\n\"é\": NaN}", "line 2, column 6: expected a value"},
        {"[1,]", "column 4: expected a value"},
        {"[,1]", "column 2: expected a value"},
        {"[[] 1]", "expected ',' or ']'"},
        {"{\"a\":1,}", "expected a string"},
        {"{'a':1}", "expected a string"},
        {"{\"a\" 1}", "expected ':'"},
        {"{} x", "column 4: more text follows"},
        {"01", "more text follows"},
        {"[1.]", "expected a digit"},
        {"[-Infinity]", "expected a digit"},
        {"\"a\nb\"", "control character"},
        {"\"\\x41\"", "invalid escape"},
        {"\"\xed\xa0\x80\"", "not valid UTF-8"},
        {"\"\xc0\xaf\"", "not valid UTF-8"},
        {"{\"model\\u0000x\":1}", "a key contains NUL"},
        {"\xff\xfe{", "UTF-16"},
    };
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        json_object *value;
        latens_error error;
        assert_int_equal(lt_json_parse(cases[i][0], strlen(cases[i][0]), &value, &error), LATENS_INVALID);
        assert_null(value);
        assert_message_has(&error, cases[i][1]);
    }
}

static void depth_is_limited(void **state) {
    (void)state;
    char text[2 * 129];
    memset(text, '[', 129);
    memset(text + 129, ']', 129);
    json_object *value;
    latens_error error;
    assert_int_equal(lt_json_parse(text, sizeof text, &value, &error), LATENS_INVALID);
    assert_message_has(&error, "more than 128 deep");
    assert_int_equal(lt_json_parse(text + 1, sizeof text - 2, &value, &error), LATENS_OK);
    json_object_put(value);
}

/* Each prefix is in a block of its exact size, where AddressSanitizer sees a read past the end. */
static void every_prefix_is_refused(void **state) {
    (void)state;
    static const char text[] = "{\"a\\ud83d\\ude00\":[true,null,-1.5e+3,\"é😀\\n\"]}";
    for (size_t length = 1; length < sizeof text - 1; length++) {
        char *prefix = malloc(length);
        assert_non_null(prefix);
        memcpy(prefix, text, length);
        json_object *value;
        assert_int_equal(lt_json_parse(prefix, length, &value, NULL), LATENS_INVALID);
        free(prefix);
    }
}

static void getters_check_type_and_range(void **state) {
    (void)state;
    json_object *object =
        parsed("{\"none\":null,\"whole\":3.0,\"half\":0.5,\"huge\":99999999999999999999,\"inf\":1e999,"
               "\"yes\":true,\"nul\":\"a\\u0000b\"}");
    latens_error error;
    int number = 7;
    assert_int_equal(lt_json_get_int(object, "none", 0, 1, &number, &error), LATENS_OK);
    assert_int_equal(lt_json_get_int(NULL, "whole", 0, 1, &number, &error), LATENS_OK);
    assert_int_equal(number, 7);
    assert_int_equal(lt_json_get_int(object, "whole", 0, 3, &number, &error), LATENS_OK);
    assert_int_equal(number, 3);
    assert_int_equal(lt_json_get_int(object, "whole", 0, 2, &number, &error), LATENS_INVALID);
    assert_string_equal(error.param, "whole");
    assert_string_equal(error.message, "'whole' must be an integer from 0 to 2, not 3");

    static const char *const no_integers[] = {"half", "huge", "inf", "yes", "nul"};
    int64_t wide;
    for (size_t i = 0; i < LT_COUNT(no_integers); i++)
        assert_int_equal(lt_json_get_int64(object, no_integers[i], INT64_MIN, INT64_MAX, &wide, &error),
                         LATENS_INVALID);
    float real;
    assert_int_equal(lt_json_get_float(object, "inf", 0, 1e300, &real, &error), LATENS_INVALID);
    bool flag;
    assert_int_equal(lt_json_get_bool(object, "whole", &flag, &error), LATENS_INVALID);
    assert_int_equal(lt_json_require(object, "none", &error), LATENS_INVALID);

    const char *text;
    size_t length = 0;
    assert_int_equal(lt_json_get_string(object, "nul", &text, NULL, &error), LATENS_INVALID);
    assert_int_equal(lt_json_get_string(object, "nul", &text, &length, &error), LATENS_OK);
    assert_int_equal(length, 3);
    assert_false(lt_json_is(lt_json_get(object, "nul"), "a"));
    json_object_put(object);
}

/* The replacements are those of Python's bytes.decode(errors="replace"). */
static void strings_are_escaped_and_repaired(void **state) {
    (void)state;
    static const char text[] = "\"\\\n\0\x1f é\xf0\x9f\x98\t\xed\xa0\xff";
    lt_buffer buffer = {0};
    lt_json_append_string(&buffer, text, sizeof text - 1);
    assert_string_equal(buffer.data, "\"\\\"\\\\\\n\\u0000\\u001f é\ufffd\\t\ufffd\ufffd\ufffd\"");
    lt_buffer_free(&buffer);
}

static void files_are_named_in_errors(void **state) {
    json_object *object;
    latens_error error;
    assert_int_equal(lt_json_load_optional(*state, "a.json", &object, &error), LATENS_OK);
    assert_null(object);
    assert_int_equal(lt_json_load(*state, "a.json", &object, &error), LATENS_NOT_FOUND);
    scratch_write_text(*state, "a.json", "[]");
    assert_int_equal(lt_json_load_optional(*state, "a.json", &object, &error), LATENS_INVALID);
    assert_message_has(&error, "a.json: invalid JSON at line 1, column 1: expected an object");
    scratch_write_text(*state, "a.json", "{\"limit\": Infinity}");
    assert_int_equal(lt_json_load(*state, "a.json", &object, &error), LATENS_OK);
    json_object_put(object);
}

static void only_plain_numbers_under_the_key_are_packed(void **state) {
    (void)state;
    const char *text = "{\"p\": [[0, 7 ,\n999999999], [1, 1000000000], [1, -2], [1.0], [3, null], []],"
                       " \"q\": [5], \"r\": {\"p\": [6]}}";
    json_object *tree;
    assert_int_equal(lt_json_parse_bulk(text, strlen(text), (lt_json_bulk_keys){.packed = "p"}, &tree, NULL),
                     LATENS_OK);
    assert_string_equal(json_object_to_json_string_ext(tree, JSON_C_TO_STRING_PLAIN),
                        "{\"p\":[[],[1,1000000000],[1,-2],[1.0],[3,null],[]],\"q\":[5],\"r\":{\"p\":[6]}}");
    json_object *lists = lt_json_get(tree, "p");
    const lt_json_packed *packed = lt_json_packed_items(json_object_array_get_idx(lists, 0));
    assert_int_equal(packed->count, 3);
    assert_memory_equal(packed->items, ((int32_t[]){0, 7, 999999999}), 3 * sizeof(int32_t));
    for (size_t i = 1; i < json_object_array_length(lists); i++)
        assert_null(lt_json_packed_items(json_object_array_get_idx(lists, i)));
    assert_null(lt_json_packed_items(json_object_array_get_idx(json_object_array_get_idx(lists, 3), 0)));
    json_object_put(tree);

    static const char *const faulty[] = {"{\"p\":[1,]}", "{\"p\":[01]}", "{\"p\":[1 2]}", "{\"p\":[,1]}",
                                         "{\"p\":[1}",   "{\"p\":[1",    "{\"p\":[1, ",   "{\"p\":[1]]}"};
    for (size_t i = 0; i < LT_COUNT(faulty); i++) {
        latens_error packing, plain;
        assert_int_equal(lt_json_parse_bulk(faulty[i], strlen(faulty[i]), (lt_json_bulk_keys){.packed = "p"},
                                            &tree, &packing),
                         LATENS_INVALID);
        assert_int_equal(lt_json_parse(faulty[i], strlen(faulty[i]), &tree, &plain), LATENS_INVALID);
        assert_string_equal(packing.message, plain.message);
    }
}

static void paths_that_leave_a_folder(void **state) {
    (void)state;
    static const char *const inside[] = {"a", "a/b", "..a", "...", "a..b/.c"};
    static const char *const outside[] = {"", "/a", "..", "a/..", "a/../b", "./a", "a//b", "a/"};
    for (size_t i = 0; i < LT_COUNT(inside); i++)
        assert_true(lt_path_stays_inside(inside[i]));
    for (size_t i = 0; i < LT_COUNT(outside); i++)
        assert_false(lt_path_stays_inside(outside[i]));
}

static void an_unparsed_member_keeps_its_text_and_its_faults(void **state) {
    (void)state;
    const lt_json_bulk_keys keys = {.unparsed = "m"};
    static const char text[] = "{\"m\": [ {\"m\": [1.0, \"\\u00e9]\"]} ] , \"n\": {\"m\": []}}";
    json_object *tree;
    assert_int_equal(lt_json_parse_bulk(text, strlen(text), keys, &tree, NULL), LATENS_OK);
    assert_string_equal(lt_json_unparsed(lt_json_get(tree, "m")), "[ {\"m\": [1.0, \"\\u00e9]\"]} ]");
    assert_string_equal(printed(lt_json_get(tree, "n")), "{\"m\":[]}");
    json_object_put(tree);
    assert_int_equal(lt_json_parse_bulk("{\"m\":\"[]\"}", 10, keys, &tree, NULL), LATENS_OK);
    assert_null(lt_json_unparsed(lt_json_get(tree, "m")));
    json_object_put(tree);

    char deep[160] = "{\"m\":";
    memset(deep + strlen(deep), '[', 140);
    const char *const faulty[] = {
        "{\"m\":[1,]}",        "{\"m\":[{\"\\u0000\":1}]}", "{\"m\":[\"\xff\"]}", "{\"m\":[NaN]}",
        "{\"m\":[{\"a\" 1}]}", "{\"m\":[\"\\x\"]}",         "{\"m\":[\"a",        deep};
    for (size_t i = 0; i < LT_COUNT(faulty); i++) {
        latens_error skipping, plain;
        assert_int_equal(lt_json_parse_bulk(faulty[i], strlen(faulty[i]), keys, &tree, &skipping),
                         LATENS_INVALID);
        assert_int_equal(lt_json_parse(faulty[i], strlen(faulty[i]), &tree, &plain), LATENS_INVALID);
        assert_string_equal(skipping.message, plain.message);
    }
}

/* Strings are read and written in pieces of 4,096 bytes, so each kind of character comes at an edge in turn.
 */
static void long_strings_are_read_and_written_as_json_c_does(void **state) {
    (void)state;
    for (int lead = 4060; lead < 4100; lead++) {
        lt_buffer text = {0}, written = {0};
        lt_buffer_printf(&text, "{\"k\\n\": [null, true, -0.50, 7, {}, \"%*s", lead, "");
        for (int i = 0; i < 500; i++)
            lt_buffer_puts(&text, "\\u0001\\\"é\\ud83d\\ude00😀\\/\\\\\\t\\u0000\x7f");
        lt_buffer_puts(&text, "\"]}");
        json_object *ours = parsed(text.data), *theirs = json_tokener_parse(text.data);
        assert_true(json_object_equal(ours, theirs));
        lt_json_append_value(&written, ours);
        assert_string_equal(written.data, printed(theirs));
        json_object_put(ours);
        json_object_put(theirs);
        lt_buffer_free(&text);
        lt_buffer_free(&written);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_survive),
        cmocka_unit_test(faults_are_located),
        cmocka_unit_test(only_plain_numbers_under_the_key_are_packed),
        cmocka_unit_test(an_unparsed_member_keeps_its_text_and_its_faults),
        cmocka_unit_test(long_strings_are_read_and_written_as_json_c_does),
        cmocka_unit_test(depth_is_limited),
        cmocka_unit_test(every_prefix_is_refused),
        cmocka_unit_test(getters_check_type_and_range),
        cmocka_unit_test(strings_are_escaped_and_repaired),
        SCRATCH_FOLDER_TEST(files_are_named_in_errors),
        cmocka_unit_test(paths_that_leave_a_folder),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
