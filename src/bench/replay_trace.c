#include "bench/replay_trace.h"

#include "base/file.h"
#include "base/json.h"
#include "base/util.h"

#include <stdlib.h>

enum { MOONCAKE_BLOCK = 512, MAX_LENGTH = 1 << 26, LINES_FOR_BLOCK_SIZE = 200 };

typedef struct trace_known {
    uint64_t id;
    int32_t before; /* the number of the block before it, or of its file's scope */
    int32_t number; /* 0 in an empty entry */
    int32_t length; /* the most tokens that it has had */
} trace_known;

/* How one file spells its requests. */
typedef struct format {
    const char *input, *output;
    int block_size;
    int32_t scope; /* the number that stands before every first block */
} format;

static trace_known *find_known(trace_known *table, size_t size, int32_t before, uint64_t id) {
    size_t i = lt_mix64(lt_mix64(id) + (uint64_t)before) & (size - 1);
    while (table[i].number && (table[i].id != id || table[i].before != before))
        i = (i + 1) & (size - 1);
    return &table[i];
}

/* Keeps the table at most half full with one more block. */
static bool make_room(trace *all) {
    if (all->numbers == INT32_MAX || !LT_VEC_RESERVE(&all->blocks, all->blocks.count + 1))
        return false;
    if ((size_t)all->numbers < all->known_size / 2)
        return true;
    size_t size = LT_MAX(all->known_size * 2, 1024);
    trace_known *table = calloc(size, sizeof *table);
    if (!table)
        return false;
    for (size_t i = 0; i < all->known_size; i++) {
        if (all->known[i].number)
            *find_known(table, size, all->known[i].before, all->known[i].id) = all->known[i];
    }
    free(all->known);
    all->known = table;
    all->known_size = size;
    return true;
}

/* A hash of 2^63 or more is parsed as a double, whose 53 bits still tell hashes apart. */
static bool id_bits(const json_object *id, uint64_t *bits) {
    double value = json_object_get_double(id);
    if (json_object_is_type(id, json_type_int))
        *bits = (uint64_t)json_object_get_int64(id);
    else if (json_object_is_type(id, json_type_double) && value >= 0x1p63)
        memcpy(bits, &value, sizeof *bits);
    else
        return false;
    return true;
}

static latens_status add_blocks(trace *all, trace_request *request, const json_object *ids, int32_t before,
                                latens_error *error) {
    int32_t at = 0;
    for (size_t i = 0; i < json_object_array_length(ids) && at < request->length; i++) {
        const json_object *id = json_object_array_get_idx(ids, i);
        uint64_t bits;
        if (!id_bits(id, &bits))
            return LT_FAIL_JSON(error, id, "hash_ids", "a list of integers");
        if (!make_room(all))
            return LT_FAIL_MEMORY(error);
        trace_known *known = find_known(all->known, all->known_size, before, bits);
        if (!known->number)
            *known = (trace_known){.id = bits, .before = before, .number = ++all->numbers};
        int32_t length = LT_MIN(request->block_size, request->length - at);
        if (request->seen == at)
            request->seen += LT_MIN(length, known->length);
        known->length = LT_MAX(known->length, length);
        before = all->blocks.items[all->blocks.count++] = known->number;
        at += length;
    }
    request->whole_blocks_end = at - at % request->block_size;
    if (at < request->length) {
        if (!make_room(all))
            return LT_FAIL_MEMORY(error);
        all->blocks.items[all->blocks.count++] = ++all->numbers;
    }
    request->block_count = (int32_t)(all->blocks.count - request->first_block);
    return LATENS_OK;
}

static latens_status add_request(trace *all, const format *spelling, const json_object *json,
                                 latens_error *error) {
    trace_request request = {.block_size = spelling->block_size, .first_block = all->blocks.count};
    json_object *ids = NULL;
    LT_TRY(lt_json_require(json, spelling->input, error));
    LT_TRY(lt_json_require(json, "hash_ids", error));
    LT_TRY(lt_json_get_int(json, spelling->input, 0, MAX_LENGTH, &request.length, error));
    LT_TRY(lt_json_get_int(json, spelling->output, 0, MAX_LENGTH, &request.output_length, error));
    LT_TRY(lt_json_get_array(json, "hash_ids", &ids, error));
    int64_t count = (int64_t)json_object_array_length(ids);
    if (request.length && (count > lt_ceil_div(request.length, request.block_size) ||
                           count < request.length / request.block_size))
        return LT_FAIL(error, LATENS_INVALID, "%d tokens in blocks of %d cannot have %lld hash_ids",
                       request.length, request.block_size, (long long)count);
    LT_TRY(add_blocks(all, &request, ids, spelling->scope, error));
    return !request.length || LT_VEC_PUSH(&all->requests, request) ? LATENS_OK : LT_FAIL_MEMORY(error);
}

/* A sub-agent is an entry with a list of its own. */
static latens_status add_list(trace *all, const format *spelling, const json_object *owner,
                              latens_error *error) {
    json_object *list = NULL;
    LT_TRY(lt_json_require(owner, "requests", error));
    LT_TRY(lt_json_get_array(owner, "requests", &list, error));
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        const json_object *entry = json_object_array_get_idx(list, i);
        latens_status status = lt_json_get(entry, "requests") ? add_list(all, spelling, entry, error)
                                                              : add_request(all, spelling, entry, error);
        if (status != LATENS_OK) {
            lt_error_prefix(error, "request %zu", i + 1);
            return status;
        }
    }
    return LATENS_OK;
}

static latens_status read_document(trace *all, const json_object *document, int32_t scope,
                                   latens_error *error) {
    format spelling = {"in", "out",
                       .scope = lt_json_is(lt_json_get(document, "hash_id_scope"), "global") ? 0 : scope};
    LT_TRY(lt_json_require(document, "block_size", error));
    LT_TRY(lt_json_get_int(document, "block_size", 1, MAX_LENGTH, &spelling.block_size, error));
    return add_list(all, &spelling, document, error);
}

/* Mooncake's format does not say how long a block is, and has been used with several sizes. A request has an
 * id for each whole block, and perhaps one for the rest, which bounds the size. The usual one is taken if it
 * fits the first lines, and otherwise the largest power of two, or the largest size, that does. Lines that
 * are wrong are left for the reader to report. */
static int find_block_size(const char *text, const char *end) {
    int64_t least = 1, most = MAX_LENGTH;
    for (int line = 0; text < end && line < LINES_FOR_BLOCK_SIZE; line++) {
        const char *newline = memchr(text, '\n', (size_t)(end - text));
        size_t bytes = (size_t)((newline ? newline : end) - text);
        json_object *json = NULL, *ids = NULL;
        int length = 0;
        lt_json_parse(text, bytes, &json, NULL);
        lt_json_get_int(json, "input_length", 0, MAX_LENGTH, &length, NULL);
        lt_json_get_array(json, "hash_ids", &ids, NULL);
        int64_t count = ids ? (int64_t)json_object_array_length(ids) : 0;
        int64_t low = length / (count + 1) + 1, high = count > 1 ? (length - 1) / (count - 1) : MAX_LENGTH;
        if (ids && length && LT_MAX(least, low) <= LT_MIN(most, high)) {
            least = LT_MAX(least, low);
            most = LT_MIN(most, high);
        }
        json_object_put(json);
        text += bytes + 1;
    }
    int64_t power = (int64_t)1 << (63 - __builtin_clzll((uint64_t)most));
    return least <= MOONCAKE_BLOCK && MOONCAKE_BLOCK <= most ? MOONCAKE_BLOCK
                                                             : (int)(power >= least ? power : most);
}

static latens_status read_lines(trace *all, const char *text, const char *end, int32_t scope,
                                latens_error *error) {
    const format spelling = {.input = "input_length",
                             .output = "output_length",
                             .block_size = find_block_size(text, end),
                             .scope = scope};
    for (size_t line = 1; text < end; line++) {
        const char *newline = memchr(text, '\n', (size_t)(end - text));
        size_t length = (size_t)((newline ? newline : end) - text);
        json_object *json = NULL;
        latens_status status = LATENS_OK;
        if (strspn(text, " \t\r") < length) {
            status = lt_json_parse(text, length, &json, error);
            status = status == LATENS_OK ? add_request(all, &spelling, json, error) : status;
        }
        json_object_put(json);
        if (status != LATENS_OK) {
            lt_error_prefix(error, "line %zu", line);
            return status;
        }
        text += length + (newline != NULL);
    }
    return LATENS_OK;
}

static latens_status read_text(trace *all, const lt_buffer *text, latens_error *error) {
    if (!make_room(all))
        return LT_FAIL_MEMORY(error);
    int32_t scope = ++all->numbers;
    if (!strstr(text->data, "\"requests\""))
        return read_lines(all, text->data, text->data + text->length, scope, error);
    json_object *document = NULL;
    LT_TRY(lt_json_parse(text->data, text->length, &document, error));
    latens_status status = read_document(all, document, scope, error);
    json_object_put(document);
    return status;
}

latens_status trace_read(trace *all, const char *path, latens_error *error) {
    lt_buffer text = {0};
    latens_status status = lt_file_read(path, &text, error);
    if (status == LATENS_OK && (status = read_text(all, &text, error)) != LATENS_OK)
        lt_error_prefix(error, "%s", path);
    lt_buffer_free(&text);
    return status;
}

void trace_free(trace *all) {
    free(all->requests.items);
    free(all->blocks.items);
    free(all->known);
    *all = (trace){0};
}

void trace_tokens(const trace *all, const trace_request *request, int32_t *tokens, int32_t count) {
    const int32_t *blocks = all->blocks.items + request->first_block;
    for (int32_t block = 0, at = 0; at < count; block++) {
        int32_t end = block + 1 < request->block_count ? LT_MIN(at + request->block_size, count) : count;
        for (int32_t token = blocks[block]; at < end; at++)
            tokens[at] = token;
    }
}
