#include "fuzz.h"

#include "../unit/scratch_folder.h"
#include "base/file.h"
#include "base/utf8.h"
#include "checkpoint/safetensors.h"
#include "pool/store/value.h"
#include "server/api.h"
#include "server/api_store.h"
#include "text/grammar/matcher.h"
#include "text/tokenizer.h"
#include "text/tool_calls/parser.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void fuzz_require(bool holds, const char *condition, const char *file, int line) {
    if (holds)
        return;
    fprintf(stderr, "%s:%d: not true: %s\n", file, line, condition);
    abort();
}

void fuzz_world_create(fuzz_world *world) {
    static const char *const flags[][2] = {
        {"device", "cpu"}, {"load-format", "dummy"}, {"threads", "1"}, {"kv-cache-memory-bytes", "1M"}};
    static const char *const names[] = {"toy"};
    *world = (fuzz_world){.server = {.max_memory_bytes = LT_GIB,
                                     .reply_format.size = sizeof(latens_reply_format),
                                     .auto_tool_choice = true,
                                     .names = {names, 1},
                                     .max_sequences = 8}};
    latens_options *options;
    latens_chat *chat;
    REQUIRE(latens_options_create(NULL, &options, NULL) == LATENS_OK);
    for (size_t i = 0; i < LT_COUNT(flags); i++)
        REQUIRE(latens_options_set(options, flags[i][0], flags[i][1], NULL) == LATENS_OK);
    REQUIRE(latens_engine_create(FUZZ_FOLDER "/model", options, &world->server.engine, NULL) == LATENS_OK);
    latens_options_destroy(options);
    const latens_engine_info *info = latens_engine_describe(world->server.engine);
    int32_t end = lt_tokenizer_eos(world->tokenizer = info->tokenizer);
    REQUIRE(latens_chat_load(info->folder, info->tokenizer, NULL, &chat, NULL) == LATENS_OK);
    REQUIRE(latens_chat_reply_format(world->server.chat = chat, &world->server.reply_format, NULL) ==
            LATENS_OK);
    REQUIRE(lt_token_index_create(info->tokenizer, info->vocab_size, &end, 1, &world->index, NULL) ==
            LATENS_OK);
    REQUIRE(scratch_folder_create(&world->folder) == 0);
}

void fuzz_world_destroy(fuzz_world *world) {
    scratch_folder_remove(&world->folder);
    lt_token_index_destroy(world->index);
    latens_chat_destroy((latens_chat *)world->server.chat);
    latens_engine_destroy(world->server.engine);
}

/* A copy of the next part, which the caller frees. */
static lt_buffer take_part(const char **data, size_t *size) {
    const char *end = memchr(*data, '\f', *size);
    lt_buffer part = {0};
    lt_buffer_append(&part, *data, end ? (size_t)(end - *data) : *size);
    REQUIRE(part.data != NULL);
    *data += part.length + (end != NULL);
    *size -= part.length + (end != NULL);
    return part;
}

static bool is_json(const char *text, size_t length) {
    json_object *value = NULL;
    latens_status status = lt_json_parse(text, length, &value, NULL);
    json_object_put(value);
    return status == LATENS_OK;
}

/* A whole file, or a header and the tensors' bytes, before which the header's length is put. */
static void fuzz_safetensors(const fuzz_world *world, const char *data, size_t size) {
    (void)world;
    const char *divider = memchr(data, '\f', size);
    uint64_t header = divider ? (uint64_t)(divider - data) : 0;
    size_t before = divider ? sizeof header : 0, length = before + size;
    char *file = malloc(LT_MAX(length, 1));
    REQUIRE(file != NULL);
    memcpy(file, &header, before);
    memcpy(file + before, data, size);
    lt_arena arena = {0};
    lt_tensor_entries entries = {0};
    if (lt_safetensors_parse("fuzz", file, length, &arena, &entries, NULL) == LATENS_OK) {
        for (size_t i = 0; i < entries.count; i++) {
            const char *start = entries.items[i].tensor.data;
            REQUIRE(start >= file && start <= file + length);
        }
    }
    free(entries.items);
    lt_arena_free(&arena);
    free(file);
}

static void encode_and_decode(const latens_tokenizer *tokenizer, const char *text, size_t length) {
    int32_t *tokens;
    char *decoded;
    size_t count;
    if (latens_tokenizer_encode(tokenizer, text, length, LATENS_ADD_SPECIAL_TOKENS, &tokens, &count, NULL) !=
        LATENS_OK)
        return;
    REQUIRE(latens_tokenizer_decode(tokenizer, tokens, count, 0, &decoded, &length, NULL) == LATENS_OK);
    REQUIRE(lt_utf8_valid_prefix(decoded, length) == length);
    free(decoded);
    free(tokens);
}

/* tokenizer.json or tiktoken.model, tokenizer_config.json, and a text. */
static void fuzz_tokenizer(const fuzz_world *world, const char *data, size_t size) {
    lt_buffer model = take_part(&data, &size), config = take_part(&data, &size);
    const char *name = model.data[0] == '{' ? "tokenizer.json" : "tiktoken.model";
    scratch_write(world->folder, name, model.data, model.length);
    scratch_write(world->folder, "tokenizer_config.json", config.data, config.length);
    latens_tokenizer *tokenizer;
    if (latens_tokenizer_load(world->folder, &tokenizer, NULL) == LATENS_OK) {
        encode_and_decode(tokenizer, data, size);
        latens_tokenizer_destroy(tokenizer);
    }
    encode_and_decode(world->tokenizer, data, size);
    char *path = lt_path_join(world->folder, name);
    REQUIRE(path && unlink(path) == 0);
    free(path);
    lt_buffer_free(&model);
    lt_buffer_free(&config);
}

/* A template, and its variables. */
static void fuzz_template(const fuzz_world *world, const char *data, size_t size) {
    (void)world;
    lt_buffer source = take_part(&data, &size);
    json_object *variables = NULL;
    lt_jinja *jinja;
    lt_jinja_output output = {0};
    if (lt_json_parse(data, size, &variables, NULL) != LATENS_OK ||
        !json_object_is_type(variables, json_type_object)) {
        json_object_put(variables);
        variables = json_object_new_object();
    }
    if (lt_jinja_parse(source.data, source.length, &jinja, NULL) == LATENS_OK) {
        if (lt_jinja_render(jinja, variables, (lt_jinja_limits){20000, LT_MIB}, &output, NULL) == LATENS_OK)
            REQUIRE(output.origins.length == output.text.length);
        lt_jinja_destroy(jinja);
    }
    lt_jinja_output_free(&output);
    json_object_put(variables);
    lt_buffer_free(&source);
}

/* Gives every choice the one output that the engine would have ended it with. */
static void finish_choices(api_request *request, const api_route *route, lt_buffer *reply) {
    static const char text[] =
        "<think>a</think>b<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>";
    latens_logprobs entry = {.token = 200, .top_count = 1};
    for (size_t i = 0; i < request->choice_count; i++) {
        api_choice *choice = &request->choices[i];
        latens_logprobs *scores = calloc(choice->prompt->count, sizeof *scores);
        latens_output output = {.tokens = &entry.token,
                                .token_count = 1,
                                .logprobs = request->sampling.logprobs >= 0 ? &entry : NULL,
                                .text = text,
                                .text_length = sizeof text - 1,
                                .prompt_logprobs = request->sampling.prompt_logprobs >= 0 ? scores : NULL,
                                .finish = LATENS_FINISH_STOP,
                                .stop_token = -1,
                                .generated_count = 1};
        REQUIRE(api_choice_take(choice, &output));
        if (request->stream)
            route->write_chunk(choice, reply);
        free(scores);
    }
    if (request->stream)
        route->write_end(request, 200, NULL, reply);
    else
        route->write_reply(request, reply);
}

/* A digit that names the route, and the body. */
static void fuzz_request(const fuzz_world *world, const char *data, size_t size) {
    static const api_route *const routes[] = {&api_completions,  &api_chat,      &api_messages,
                                              &api_count_tokens, &api_responses, &api_tokenize,
                                              &api_detokenize,   &api_generate};
    if (!size)
        return;
    const api_route *route = routes[(uint8_t)(*data - '0') % LT_COUNT(routes)];
    api_store responses;
    server_config config = world->server;
    api_store_init(config.responses = &responses, LT_MIB);
    api_request request = {.config = &config, .tokenizer = world->tokenizer};
    lt_buffer reply = {0};
    latens_error error = {0};
    if (api_request_read(&request, route, data + 1, size - 1, &reply, &error) == LATENS_OK &&
        (!request.is_constrained || api_request_compile(&request, route, &error) == LATENS_OK)) {
        if (request.choice_count)
            finish_choices(&request, route, &reply);
        REQUIRE(request.stream || is_json(reply.data, reply.length));
    } else {
        REQUIRE(error.message[0] && error.status != LATENS_NO_MEMORY && error.status != LATENS_INTERNAL);
    }
    api_request_free(&request);
    api_store_free(&responses);
    lt_buffer_free(&reply);
}

/* All parts of a reply that arrives `piece` bytes at a time. */
static void check_sound_part(const latens_part *call) {
    lt_buffer sound = {0};
    lt_json_append_sound_part(&sound, call->text, call->length);
    REQUIRE(is_json(sound.data, sound.length));
    lt_buffer_free(&sound);
}

static lt_buffer parse_reply(const lt_prompt *prompt, const lt_call_format *calls, const char *text,
                             size_t size, size_t piece) {
    latens_reply_format format = {sizeof format, calls->name, calls->reasoning_parser,
                                  .held_call_bytes = size % 2 * 40};
    latens_parser *parser;
    lt_buffer parts = {0};
    REQUIRE(latens_parser_create(&prompt->prompt, &format, &parser, NULL) == LATENS_OK);
    for (size_t at = 0; at < size; at += piece)
        REQUIRE(latens_parser_push(parser, text + at, LT_MIN(piece, size - at), at + piece >= size, NULL) ==
                LATENS_OK);
    const latens_part *part;
    for (size_t i = 0; (part = latens_parser_part(parser, i)); i++) {
        REQUIRE(part->kind != LATENS_PART_TOOL_CALL || is_json(part->text, part->length) != part->broken);
        if (part->broken)
            check_sound_part(part);
        lt_buffer_printf(&parts, "\f%d %s ", part->kind, part->name ? part->name : "");
        lt_buffer_append(&parts, part->text, part->length);
    }
    latens_parser_destroy(parser);
    return parts;
}

/* Tools, and a reply. Every format reads it whole and byte by byte, with the same result. */
static void fuzz_calls(const fuzz_world *world, const char *data, size_t size) {
    (void)world;
    lt_buffer tools = take_part(&data, &size);
    lt_prompt prompt = {.breaks = {1, 1, 2, 2}};
    lt_json_parse(tools.data, tools.length, &prompt.tools, NULL);
    const lt_call_format *format;
    for (size_t i = 0; (format = lt_call_format_at(i)); i++) {
        lt_buffer whole = parse_reply(&prompt, format, data, size, size),
                  cut = parse_reply(&prompt, format, data, size, 1);
        REQUIRE(whole.length == cut.length && (!cut.length || memcmp(whole.data, cut.data, cut.length) == 0));
        lt_buffer_free(&whole);
        lt_buffer_free(&cut);
    }
    json_object_put(prompt.tools);
    lt_buffer_free(&tools);
}

/* Appends the text of allowed tokens, and says whether it came to the end. At each step one token at random
 * must be in the mask exactly if it is accepted as a draft token, which does not use the tries. */
static bool walk(const fuzz_world *world, lt_matcher *matcher, uint64_t seed, lt_buffer *text) {
    int32_t vocab = latens_tokenizer_size(world->tokenizer);
    uint32_t masks[64];
    REQUIRE(2 * world->index->words <= LT_COUNT(masks));
    for (int step = 0; step < 48; step++) {
        int32_t token = (int32_t)((seed = lt_mix64(seed)) % (uint64_t)vocab), tried = 0;
        int count = lt_matcher_masks(matcher, &token, 1, masks);
        bool agrees = count && lt_has_bit(masks, token) == (count == 2);
        for (; count && tried < vocab && !lt_has_bit(masks, token); tried++)
            token = (token + 1) % vocab;
        latens_error error;
        if (lt_matcher_take(matcher, token, &error) != LATENS_OK) {
            REQUIRE(strstr(error.message, "too many ways") != NULL);
            return false;
        }
        REQUIRE(agrees);
        if (token == lt_tokenizer_eos(world->tokenizer))
            return true;
        size_t length;
        const char *piece = latens_tokenizer_piece(world->tokenizer, token, &length);
        lt_buffer_append(text, piece, length);
    }
    return false;
}

/* A schema. Its masks never leave a reply without a way on, and whole replies are JSON. */
static void fuzz_schema(const fuzz_world *world, const char *data, size_t size) {
    lt_buffer schema = take_part(&data, &size), text = {0};
    latens_demands demands = {sizeof demands, schema.data};
    latens_constraint *constraint;
    lt_matcher *matcher;
    if (latens_constraint_create(&demands, NULL, NULL, &constraint, NULL) == LATENS_OK) {
        REQUIRE(lt_matcher_create(constraint, world->index, &matcher, NULL) == LATENS_OK);
        REQUIRE(!walk(world, matcher, schema.length + size, &text) || is_json(text.data, text.length));
        lt_matcher_destroy(matcher);
        latens_constraint_destroy(constraint);
    }
    lt_buffer_free(&schema);
    lt_buffer_free(&text);
}

/* Pairs of an offset and a byte, to put into a good value. It stays good only if it is unchanged. */
static void fuzz_pool(const fuzz_world *world, const char *data, size_t size) {
    (void)world;
    struct {
        lt_value_header header;
        char payload[256 - sizeof(lt_value_header)];
    } good = {.payload = "rows"}, stored;
    lt_store_item item = {.data = good.payload, .bytes = sizeof good.payload};
    lt_key_text name = {0};
    memcpy(name.digits, data, LT_MIN(size, LT_KEY_DIGITS));
    if (lt_key_parse(name.digits, &item.key))
        REQUIRE(memcmp(lt_key_format(&item.key).digits, data, LT_KEY_DIGITS) == 0);
    good.header = lt_value_header_of(&item);
    stored = good;
    for (size_t i = 0; i + 1 < size; i += 2)
        ((char *)&stored)[(uint8_t)data[i]] = data[i + 1];
    item.data = stored.payload;
    size_t length = size % 2 ? (uint8_t)data[size - 1] : sizeof stored;
    bool unchanged = length == sizeof stored && memcmp(&stored, &good, sizeof good) == 0;
    REQUIRE((lt_value_check(&stored.header, length, &item) == LT_VALUE_GOOD) == unchanged);
}

const fuzz_target fuzz_targets[] = {{"safetensors", fuzz_safetensors},
                                    {"tokenizer", fuzz_tokenizer},
                                    {"template", fuzz_template},
                                    {"request", fuzz_request},
                                    {"calls", fuzz_calls},
                                    {"schema", fuzz_schema},
                                    {"pool", fuzz_pool},
                                    {"redis", fuzz_redis},
                                    {0}};
