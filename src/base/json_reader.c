#include "base/json_reader.h"

#include "base/file.h"
#include "base/utf8.h"
#include "base/util.h"

#include <errno.h>
#include <limits.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

static const char out_of_memory[] = "out of memory";

lt_json_reader lt_json_reader_of(const char *text, size_t length) {
    if (!length)
        text = "";
    const char *start = text + lt_byte_order_mark(text, length);
    lt_json_reader reader = {.start = start, .at = start, .end = text + length};
    if (length >= 2 && (memcmp(text, "\xff\xfe", 2) == 0 || memcmp(text, "\xfe\xff", 2) == 0))
        reader.fault = "the text is UTF-16; save it as UTF-8";
    return reader;
}

void lt_json_fail(lt_json_reader *reader, const char *fault) {
    if (!reader->fault)
        reader->fault = fault;
}

static void fail_expecting(lt_json_reader *reader, const char *fault) {
    lt_json_fail(reader, reader->at == reader->end ? "the text ends too early" : fault);
}

static bool is_space(char c) {
    return c == ' ' || c == '\n' || c == '\r' || c == '\t';
}

char lt_json_peek(lt_json_reader *reader) {
    if (reader->fault)
        return '\0';
    for (; reader->at < reader->end; reader->at++)
        if (!is_space(*reader->at))
            return *reader->at;
    return '\0';
}

static bool expect(lt_json_reader *reader, char c, const char *fault) {
    if (lt_json_peek(reader) != c) {
        fail_expecting(reader, fault);
        return false;
    }
    reader->at++;
    return true;
}

/* Moves past `word` if it comes next. */
static bool take(lt_json_reader *reader, const char *word) {
    size_t length = strlen(word);
    if ((size_t)(reader->end - reader->at) < length || memcmp(reader->at, word, length) != 0)
        return false;
    reader->at += length;
    return true;
}

void lt_json_enter(lt_json_reader *reader, char bracket) {
    if (reader->depth == LT_JSON_MAX_DEPTH)
        lt_json_fail(reader, "arrays and objects are nested more than 128 deep");
    expect(reader, bracket, bracket == '{' ? "expected an object" : "expected an array");
    reader->depth++;
    reader->just_entered = true;
}

static bool next_member(lt_json_reader *reader, char closing, const char *fault) {
    bool first = reader->just_entered;
    reader->just_entered = false;
    if (lt_json_peek(reader) == closing) {
        reader->at++;
        reader->depth--;
        return false;
    }
    return first ? !reader->fault : expect(reader, ',', fault);
}

bool lt_json_next_item(lt_json_reader *reader) {
    return next_member(reader, ']', "expected ',' or ']'");
}

bool lt_json_next_key(lt_json_reader *reader, lt_buffer *key) {
    return next_member(reader, '}', "expected ',' or '}'") && lt_json_read_string(reader, key) &&
           expect(reader, ':', "expected ':'");
}

/* The code unit of a "uXXXX" at `at`, or -1. */
static int32_t code_unit(const char *at, const char *end) {
    if (end - at < 5 || at[0] != 'u')
        return -1;
    int32_t unit = 0;
    for (int i = 1; i <= 4; i++) {
        int lower = at[i] | 0x20;
        if (at[i] >= '0' && at[i] <= '9')
            unit = unit * 16 + at[i] - '0';
        else if (lower >= 'a' && lower <= 'f')
            unit = unit * 16 + lower - 'a' + 10;
        else
            return -1;
    }
    return unit;
}

/* The reader stands after the backslash. Writes up to four bytes, and returns how many. */
static size_t read_escape(lt_json_reader *reader, char *to) {
    static const char meanings[256] = {['"'] = '"',  ['\\'] = '\\', ['/'] = '/',  ['b'] = '\b',
                                       ['f'] = '\f', ['n'] = '\n',  ['r'] = '\r', ['t'] = '\t'};
    if (reader->at < reader->end && meanings[(uint8_t)*reader->at]) {
        *to = meanings[(uint8_t)*reader->at++];
        return 1;
    }
    int32_t code = code_unit(reader->at, reader->end);
    if (code < 0) {
        fail_expecting(reader, "a string has an invalid escape");
        return 0;
    }
    reader->at += 5;
    if (code >> 10 == 0xd800 >> 10 && reader->at < reader->end && *reader->at == '\\') {
        int32_t low = code_unit(reader->at + 1, reader->end);
        if (low >= 0xdc00 && low <= 0xdfff) {
            code = 0x10000 + ((code - 0xd800) << 10) + (low - 0xdc00);
            reader->at += 6;
        }
    }
    /* JavaScript clients cut strings between the halves of a pair, so that is repaired, not refused. */
    return (size_t)utf8proc_encode_char(code >= 0xd800 && code <= 0xdfff ? 0xfffd : code,
                                        (utf8proc_uint8_t *)to);
}

/* Reads a character of a string that is not plain ASCII. Writes up to four bytes, and returns how many. */
static size_t read_character(lt_json_reader *reader, char *to) {
    if (take(reader, "\\"))
        return read_escape(reader, to);
    size_t left = (size_t)(reader->end - reader->at), bytes;
    if (left && (uint8_t)*reader->at < 0x20) {
        lt_json_fail(reader, "a string has a control character that is not escaped");
    } else if (!left || lt_utf8_next(reader->at, left, &bytes) != LT_UTF8_VALID) {
        fail_expecting(reader, "a string is not valid UTF-8");
    } else {
        memcpy(to, reader->at, bytes);
        reader->at += bytes;
        return bytes;
    }
    return 0;
}

/* Source code has an escape every few dozen bytes, so the text is gathered here and appended in pieces. */
bool lt_json_read_string(lt_json_reader *reader, lt_buffer *text) {
    enum { PIECE_BYTES = 4096, LONGEST_CHARACTER = 4 };
    lt_buffer_truncate(text, 0);
    expect(reader, '"', "expected a string in double quotes");
    for (bool is_closed = false; !is_closed && !reader->fault;) {
        char piece[PIECE_BYTES + LONGEST_CHARACTER];
        size_t used = 0;
        while (used < PIECE_BYTES && !reader->fault && !(is_closed = take(reader, "\""))) {
            size_t most = LT_MIN((size_t)(reader->end - reader->at), PIECE_BYTES - used);
            size_t plain = lt_json_copy_plain_ascii(piece + used, reader->at, most);
            reader->at += plain;
            used += plain ? plain : read_character(reader, piece + used);
        }
        lt_buffer_append(text, piece, used);
        if (text->failed)
            lt_json_fail(reader, out_of_memory);
    }
    return !reader->fault;
}

static bool take_digits(lt_json_reader *reader) {
    const char *start = reader->at;
    while (reader->at < reader->end && *reader->at >= '0' && *reader->at <= '9')
        reader->at++;
    return reader->at > start;
}

int32_t lt_json_read_index(lt_json_reader *reader) {
    lt_json_peek(reader);
    const char *digit = reader->at;
    int64_t value = !reader->fault && (take(reader, "0") || take_digits(reader)) ? 0 : INT64_MAX;
    for (; digit < reader->at && value <= INT32_MAX; digit++)
        value = value * 10 + (*digit - '0');
    if (value <= INT32_MAX)
        return (int32_t)value;
    fail_expecting(reader, "expected a whole number from 0 to 2147483647");
    return -1;
}

static json_object *allocated(lt_json_reader *reader, json_object *value) {
    if (!value)
        lt_json_fail(reader, out_of_memory);
    return value;
}

/* An integer beyond 64 bits becomes a double. Doubles keep their spelling, and are printed with it. */
static json_object *new_number(const char *spelling, bool integral) {
    if (integral) {
        errno = 0;
        long long value = strtoll(spelling, NULL, 10);
        if (errno == 0)
            return json_object_new_int64(value);
    }
    locale_t c_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0); /* the host program's may use commas */
    if (!c_locale)
        return NULL;
    double value = strtod_l(spelling, NULL, c_locale);
    freelocale(c_locale);
    return json_object_new_double_s(value, spelling);
}

static json_object *read_number(lt_json_reader *reader, lt_buffer *scratch) {
    const char *start = reader->at;
    take(reader, "-");
    bool valid = take(reader, "0") || take_digits(reader);
    const char *integer_end = reader->at;
    if (valid && take(reader, "."))
        valid = take_digits(reader);
    if (valid && (take(reader, "e") || take(reader, "E"))) {
        if (!take(reader, "+"))
            take(reader, "-");
        valid = take_digits(reader);
    }
    if (!valid) {
        fail_expecting(reader, reader->at == start ? "expected a value" : "expected a digit");
        return NULL;
    }
    lt_buffer_truncate(scratch, 0);
    lt_buffer_append(scratch, start, (size_t)(reader->at - start));
    return allocated(reader, scratch->failed ? NULL : new_number(scratch->data, reader->at == integer_end));
}

static json_object *read_tree(lt_json_reader *reader, lt_buffer *scratch);

/* Reads the rest of an array that has just been entered, if that has only numbers that can be packed. */
static bool read_packed_items(lt_json_reader *reader, lt_json_packed *packed) {
    enum { MAX_DIGITS = 9 };
    const char *at = reader->at, *end = reader->end;
    for (;;) {
        while (at < end && is_space(*at))
            at++;
        const char *first = at, *last = at + LT_MIN(end - at, MAX_DIGITS);
        int32_t value = 0;
        while (at < last && *at >= '0' && *at <= '9')
            value = value * 10 + (*at++ - '0');
        if (at == first || (*first == '0' && at > first + 1) || !LT_VEC_PUSH(packed, value))
            return false;
        while (at < end && is_space(*at))
            at++;
        if (at == end || (*at != ',' && *at != ']'))
            return false;
        if (*at == ']') {
            reader->at = at;
            return true;
        }
        at++;
    }
}

static void free_packed(json_object *array, void *user) {
    (void)array;
    lt_json_packed *packed = user;
    free(packed->items);
    free(packed);
}

static void try_to_pack(lt_json_reader *reader, json_object *array) {
    lt_json_packed *packed = calloc(1, sizeof *packed);
    if (packed && read_packed_items(reader, packed))
        json_object_set_userdata(array, packed, free_packed);
    else if (packed)
        free_packed(array, packed);
}

static json_object *read_array(lt_json_reader *reader, lt_buffer *scratch) {
    json_object *array = allocated(reader, json_object_new_array_ext(2));
    lt_json_enter(reader, '[');
    if (reader->packs && !reader->fault)
        try_to_pack(reader, array);
    while (lt_json_next_item(reader)) {
        json_object *item = read_tree(reader, scratch);
        if (json_object_array_add(array, item) != 0) {
            json_object_put(item);
            lt_json_fail(reader, out_of_memory);
        }
    }
    return array;
}

static bool next_tree_key(lt_json_reader *reader, lt_buffer *key) {
    bool found = lt_json_next_key(reader, key);
    if (found && strlen(key->data) != key->length)
        lt_json_fail(reader, "a key contains NUL");
    return found;
}

static void skip_string(lt_json_reader *reader) {
    char character[4];
    for (reader->at++; !reader->fault; read_character(reader, character)) {
        reader->at += lt_json_plain_ascii(reader->at, (size_t)(reader->end - reader->at));
        if (take(reader, "\""))
            return;
    }
}

/* Finds the faults that read_tree would. */
static void skip_tree(lt_json_reader *reader, lt_buffer *scratch) {
    char first = lt_json_peek(reader);
    if (first == '"') {
        skip_string(reader);
    } else if (first == '{' || first == '[') {
        lt_json_enter(reader, first);
        while (first == '{' ? next_tree_key(reader, scratch) : lt_json_next_item(reader))
            skip_tree(reader, scratch);
    } else {
        json_object_put(read_tree(reader, scratch));
    }
}

/* An empty string, with the value's text as its user data. */
static json_object *read_unparsed(lt_json_reader *reader, lt_buffer *scratch) {
    const char *start = reader->at;
    skip_tree(reader, scratch);
    char *text = strndup(start, (size_t)(reader->at - start));
    json_object *holder = allocated(reader, text ? json_object_new_string("") : NULL);
    if (holder)
        json_object_set_userdata(holder, text, json_object_free_userdata);
    else
        free(text);
    return holder;
}

static json_object *read_top_member(lt_json_reader *reader, const char *key, lt_buffer *scratch) {
    lt_json_bulk_keys keys = reader->bulk_keys;
    reader->packs = keys.packed && strcmp(key, keys.packed) == 0;
    bool stays_text = keys.unparsed && strcmp(key, keys.unparsed) == 0 && lt_json_peek(reader) == '[';
    return stays_text ? read_unparsed(reader, scratch) : read_tree(reader, scratch);
}

/* Of two members with one key the later wins, as in Python. */
static json_object *read_object(lt_json_reader *reader, lt_buffer *scratch) {
    json_object *object = allocated(reader, json_object_new_object());
    lt_buffer key = {0};
    lt_json_enter(reader, '{');
    while (next_tree_key(reader, &key)) {
        json_object *member =
            reader->depth == 1 ? read_top_member(reader, key.data, scratch) : read_tree(reader, scratch);
        if (!lt_json_put(object, key.data, member)) {
            json_object_put(member);
            lt_json_fail(reader, out_of_memory);
        }
    }
    lt_buffer_free(&key);
    return object;
}

static json_object *read_scalar(lt_json_reader *reader, lt_buffer *scratch) {
    if (take(reader, "null"))
        return NULL;
    if (take(reader, "true"))
        return allocated(reader, json_object_new_boolean(true));
    if (take(reader, "false"))
        return allocated(reader, json_object_new_boolean(false));
    if (reader->allow_nonfinite) {
        if (take(reader, "NaN"))
            return allocated(reader, json_object_new_double(NAN));
        if (take(reader, "Infinity"))
            return allocated(reader, json_object_new_double(INFINITY));
        if (take(reader, "-Infinity"))
            return allocated(reader, json_object_new_double(-INFINITY));
    }
    return read_number(reader, scratch);
}

static json_object *read_tree(lt_json_reader *reader, lt_buffer *scratch) {
    switch (lt_json_peek(reader)) {
    case '{':
        return read_object(reader, scratch);
    case '[':
        return read_array(reader, scratch);
    case '"':
        if (lt_json_read_string(reader, scratch) && scratch->length >= INT_MAX)
            lt_json_fail(reader, "a string is longer than 2 GiB");
        if (reader->fault)
            return NULL;
        return allocated(reader, json_object_new_string_len(scratch->data, (int)scratch->length));
    default:
        return reader->fault ? NULL : read_scalar(reader, scratch);
    }
}

json_object *lt_json_read_value(lt_json_reader *reader) {
    lt_buffer scratch = {0};
    json_object *value = read_tree(reader, &scratch);
    lt_buffer_free(&scratch);
    if (!reader->fault)
        return value;
    json_object_put(value);
    return NULL;
}

latens_status lt_json_finish(lt_json_reader *reader, latens_error *error) {
    lt_json_peek(reader);
    if (reader->at != reader->end)
        lt_json_fail(reader, "more text follows the value");
    if (!reader->fault)
        return LATENS_OK;
    if (reader->fault == out_of_memory)
        return LT_FAIL_MEMORY(error);
    size_t line = 1, column = 1;
    for (const char *at = reader->start; at < reader->at; at++) {
        line += *at == '\n';
        column = *at == '\n' ? 1 : column + ((*at & 0xc0) != 0x80);
    }
    return LT_FAIL(error, LATENS_INVALID, "invalid JSON at line %zu, column %zu: %s", line, column,
                   reader->fault);
}
