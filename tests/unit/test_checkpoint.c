#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/weights.h"
#include "scratch_folder.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define ENTRY(name, type, shape, start, end) \
    "\"" name "\":{\"dtype\":\"" type "\",\"shape\":" shape ",\"data_offsets\":[" #start "," #end "]}"

static const float values[6] = {1, -2, 3, 0.5f, 5, 6};
static const char header[] =
    "{" ENTRY("b", "F32", "[2,2]", 0, 16) ",\"__metadata__\":{\"format\":\"pt\"}," ENTRY(
        "a", "BF16", "[2]", 16, 20) "," ENTRY("none", "F16", "[0,4]", 16, 16) "," ENTRY("q", "F8_E5M2", "[4]",
                                                                                        20, 24) "}";

/* The payload is the first bytes of `values`, and starts `misalignment` bytes past a multiple of 8. */
static void write_shard(const char *folder, const char *name, const char *json, size_t payload_bytes,
                        int misalignment) {
    uint64_t length = (uint64_t)lt_round_up((int64_t)strlen(json), 8) + (uint64_t)misalignment;
    lt_buffer file = {0};
    lt_buffer_append(&file, &length, sizeof length);
    lt_buffer_printf(&file, "%-*s", (int)length, json);
    lt_buffer_append(&file, values, payload_bytes);
    scratch_write(folder, name, file.data, file.length);
    lt_buffer_free(&file);
}

static void assert_refused(const char *folder, const char *part) {
    lt_weights *weights;
    latens_error error;
    assert_int_not_equal(lt_weights_open(folder, &weights, &error), LATENS_OK);
    assert_message_has(&error, folder);
    assert_message_has(&error, part);
}

static void tensors_are_found_and_aligned(void **state) {
    for (int misalignment = 0; misalignment < 4; misalignment++) {
        write_shard(*state, LT_SINGLE_FILE, header, 24, misalignment);
        lt_weights *weights;
        assert_int_equal(lt_weights_open(*state, &weights, NULL), LATENS_OK);
        assert_int_equal(lt_weights_count(weights), 4);
        assert_string_equal(lt_weights_name(weights, 0), "a");
        lt_stored_tensor tensor;
        assert_int_equal(lt_weights_require(weights, "b", 2, (int64_t[]){LT_ANY_SIZE, 2}, &tensor, NULL),
                         LATENS_OK);
        assert_int_equal(tensor.dtype, LT_F32);
        assert_int_equal((uintptr_t)tensor.data % sizeof(float), 0);
        lt_weights_evict(weights, &tensor);
        assert_memory_equal(tensor.data, values, 16);
        assert_int_equal(lt_weights_find(weights, "a", &tensor, NULL), LATENS_OK);
        assert_true(lt_load(tensor.data, tensor.dtype, 1) == values[4]);
        lt_weights_close(weights);
    }
}

static void lookups_name_file_and_tensor(void **state) {
    write_shard(*state, LT_SINGLE_FILE, header, 24, 0);
    lt_weights *weights;
    assert_int_equal(lt_weights_open(*state, &weights, NULL), LATENS_OK);
    lt_stored_tensor tensor;
    latens_error error;
    assert_int_equal(lt_weights_require(weights, "b", 1, (int64_t[]){4}, &tensor, &error), LATENS_INVALID);
    assert_message_has(&error, "model.safetensors: tensor b has shape [2, 2], but the config calls for [4]");
    assert_int_equal(lt_weights_require(weights, "b", 2, (int64_t[]){2, 3}, &tensor, &error), LATENS_INVALID);
    assert_true(lt_weights_has(weights, "q"));
    assert_int_equal(lt_weights_find(weights, "q", &tensor, &error), LATENS_UNSUPPORTED);
    assert_message_has(&error, "model.safetensors: tensor q is stored as F8_E5M2");
    assert_int_equal(lt_weights_find(weights, "c", &tensor, &error), LATENS_NOT_FOUND);
    assert_message_has(&error, "model.safetensors has no tensor c");
    lt_weights_close(weights);
}

static void inconsistent_headers_are_refused(void **state) {
    static const char *const cases[][2] = {
        {"{" ENTRY("t", "F32", "[3]", 0, 12) "}", "tensor t: it ends 4 bytes past the end of the file"},
        {"{" ENTRY("t", "F32", "[1]", 0, 4) "}", "4 bytes follow the last tensor"},
        {"{" ENTRY("t", "F32", "[3]", 0, 8) "}", "tensor t: its 8 bytes do not match"},
        {"{" ENTRY("t", "F32", "[4611686018427387906]", 0, 8) "}", "do not match"}, /* 8 modulo 2^64 */
        {"{" ENTRY("t", "F32", "[-2]", 0, 8) "}", "'shape' must be an integer"},
        {"{" ENTRY("t", "F32", "[1,1,1,1,1,1,1,1,2]", 0, 8) "}", "'shape' cannot have 9 entries"},
        {"{" ENTRY("t", "U8", "[8]", 8, 0) "}", "end before they start"},
        {"{" ENTRY("t", "F32", "[2]", 0, 8) "," ENTRY("u", "F32", "[1]", 4, 8) "}",
         "tensor u does not start"},
        {"{" ENTRY("t", "F32", "[1]", 0, 4) "," ENTRY("t", "F32", "[1]", 4, 8) "}",
         "tensor t is stored twice"},
        {"{\"t\":null}", "tensor t: 'dtype' must be a string"},
        {"[]", "expected an object"},
    };
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        write_shard(*state, LT_SINGLE_FILE, cases[i][0], 8, 0);
        assert_refused(*state, cases[i][1]);
    }
}

static void other_formats_are_recognised(void **state) {
    assert_refused(*state, "--load-format dummy");
    scratch_write_text(*state, "model-q4.gguf", "");
    assert_refused(*state, "GGUF");
    scratch_write_text(*state, "pytorch_model.bin", "");
    assert_refused(*state, "pickle");
    scratch_write_text(*state, "model-00001-of-00002.safetensors", "");
    assert_refused(*state, "need their index");
    static const char *const cases[][2] = {
        {"version https://git-lfs.github.com/spec/v1\noid sha256:5af5\n", "Git LFS pointer"},
        {"GGUF\3 and more", "is a GGUF file"},
        {"PK\3\4 and more", "is a PyTorch pickle"},
        {"\x80\2}q and more", "is a PyTorch pickle"},
        {"<!DOCTYPE html>", "is a web page"},
        {"something else", "is not a safetensors file"},
        {"", "is truncated"},
    };
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        scratch_write_text(*state, LT_SINGLE_FILE, cases[i][0]);
        assert_refused(*state, cases[i][1]);
    }
    /* Its length starts like a pickle. */
    scratch_write(*state, LT_SINGLE_FILE, "\x80\2\0\0\0\0\0\0{\"a", 11);
    assert_refused(*state, "is truncated");
}

static void the_index_decides(void **state) {
    write_shard(*state, "one", "{" ENTRY("a", "F32", "[]", 0, 4) "," ENTRY("b", "F32", "[]", 4, 8) "}", 8, 0);
    write_shard(*state, "two", "{" ENTRY("b", "F32", "[]", 0, 4) "," ENTRY("c", "F32", "[]", 4, 8) "}", 8, 0);
    scratch_write_text(*state, LT_INDEX_FILE, "{\"weight_map\":{\"a\":\"one\",\"b\":\"two\"}}");
    lt_weights *weights;
    assert_int_equal(lt_weights_open(*state, &weights, NULL), LATENS_OK);
    assert_int_equal(lt_weights_count(weights), 3);
    lt_stored_tensor tensor;
    assert_int_equal(lt_weights_require(weights, "b", 0, NULL, &tensor, NULL), LATENS_OK);
    assert_memory_equal(tensor.data, &values[0], sizeof(float));
    lt_weights_close(weights);

    static const char *const cases[][2] = {
        {"{\"weight_map\":{\"a\":\"two\"}}", "puts tensor a in two, which does not hold it"},
        {"{\"weight_map\":{\"a\":\"three\"}}", "lists three, which is missing"},
        {"{\"weight_map\":{\"a\":\"../one\"}}", "not inside the folder"},
        {"{\"weight_map\":{\"a\":1}}", "'a' must be a string"},
        {"{\"weight_map\":{}}", "is empty"},
        {"{}", "'weight_map' must be an object"},
    };
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        scratch_write_text(*state, LT_INDEX_FILE, cases[i][0]);
        assert_refused(*state, cases[i][1]);
    }
}

static void damaged_headers_stay_inside_the_file(void **state) {
    lt_buffer damaged = {0};
    for (uint64_t seed = 0; seed < 1000; seed++) {
        scratch_damage(header, sizeof header - 1, seed, &damaged);
        write_shard(*state, LT_SINGLE_FILE, damaged.data, 24, 0);
        lt_weights *weights;
        if (lt_weights_open(*state, &weights, NULL) != LATENS_OK)
            continue;
        for (size_t i = 0; i < lt_weights_count(weights); i++) {
            lt_stored_tensor tensor;
            if (lt_weights_find(weights, lt_weights_name(weights, i), &tensor, NULL) == LATENS_OK)
                assert_non_null(memmem(values, sizeof values, tensor.data, tensor.bytes));
        }
        lt_weights_close(weights);
    }
    lt_buffer_free(&damaged);
}

static void overrides_replace_fields_and_merge_configs(void **state) {
    json_object *config;
    latens_error error;
    assert_int_equal(lt_config_load(*state, NULL, &config, &error), LATENS_NOT_FOUND);
    scratch_write_text(*state, "config.json",
                       "{\"a\":1,\"rope\":{\"b\":2},\"text_config\":{\"c\":3,\"d\":4}}");
    const char *overrides = "{\"a\":null,\"rope\":{\"e\":5},\"text_config\":{\"d\":6},\"f\":7}";
    assert_int_equal(lt_config_load(*state, overrides, &config, &error), LATENS_OK);
    assert_string_equal(json_object_to_json_string_ext(config, JSON_C_TO_STRING_PLAIN),
                        "{\"a\":null,\"rope\":{\"e\":5},\"text_config\":{\"c\":3,\"d\":6},\"f\":7}");
    json_object_put(config);
    assert_int_equal(lt_config_load(*state, "[]", &config, &error), LATENS_INVALID);
    assert_message_has(&error, "'--hf-overrides' must be a JSON object");
    assert_int_equal(lt_config_load(*state, "{a:1}", &config, &error), LATENS_INVALID);
    assert_message_has(&error, "--hf-overrides: invalid JSON");
}

static void generation_defaults(void **state) {
    scratch_write_text(*state, "config.json", "{\"eos_token_id\":null,\"text_config\":{\"eos_token_id\":9}}");
    json_object *config;
    assert_int_equal(lt_config_load(*state, NULL, &config, NULL), LATENS_OK);
    lt_generation_config read;
    latens_error error;
    assert_int_equal(lt_generation_config_load(*state, config, &read, &error), LATENS_OK);
    assert_true(read.eos_count == 1 && read.eos_tokens[0] == 9 && read.temperature == 1 && read.top_p == 1);

    scratch_write_text(*state, "generation_config.json",
                       "{\"eos_token_id\":[2,5,2],\"temperature\":0.5,\"top_p\":null,\"top_k\":-1}");
    assert_int_equal(lt_generation_config_load(*state, config, &read, &error), LATENS_OK);
    assert_true(read.eos_count == 2 && read.eos_tokens[0] == 2 && read.eos_tokens[1] == 5);
    assert_true(read.temperature == 0.5f && read.top_p == 1 && read.top_k == 0);

    scratch_write_text(*state, "generation_config.json", "{\"top_p\":NaN}");
    assert_int_equal(lt_generation_config_load(*state, config, &read, &error), LATENS_INVALID);
    assert_message_has(&error, "generation_config.json: 'top_p' must be a number from 0 to 1");
    json_object_put(config);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_FOLDER_TEST(tensors_are_found_and_aligned),
        SCRATCH_FOLDER_TEST(lookups_name_file_and_tensor),
        SCRATCH_FOLDER_TEST(inconsistent_headers_are_refused),
        SCRATCH_FOLDER_TEST(other_formats_are_recognised),
        SCRATCH_FOLDER_TEST(the_index_decides),
        SCRATCH_FOLDER_TEST(damaged_headers_stay_inside_the_file),
        SCRATCH_FOLDER_TEST(overrides_replace_fields_and_merge_configs),
        SCRATCH_FOLDER_TEST(generation_defaults),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
