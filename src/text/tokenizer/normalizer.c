#include "text/tokenizer/normalizer.h"

#include "base/util.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { MAX_DECOMPOSITION = 18, CODE_BITS = 21, CLASS_SHIFT = 56, JUNGSEONG_O_YAE = 0x11a7 };

bool lt_normalizer_add(lt_text_normalizer *normalizer, const char *form) {
    static const char *const forms[] = {"NFD", "NFC", "NFKD", "NFKC"};
    for (size_t i = 0; i < LT_COUNT(forms); i++) {
        if (strcmp(form, forms[i]) == 0) {
            *normalizer = (lt_text_normalizer){true, normalizer->compatibility || i >= 2, i % 2 == 1};
            return true;
        }
    }
    return false;
}

static bool decompose(const lt_text_normalizer *normalizer, const char *text, size_t length,
                      lt_normalized *result) {
    utf8proc_option_t options = UTF8PROC_DECOMPOSE | (normalizer->compatibility ? UTF8PROC_COMPAT : 0);
    result->codes.count = 0;
    for (size_t at = 0; at < length;) {
        int32_t code;
        at += (size_t)utf8proc_iterate((const uint8_t *)text + at, (utf8proc_ssize_t)(length - at), &code);
        if (!LT_VEC_RESERVE(&result->codes, result->codes.count + MAX_DECOMPOSITION))
            return false;
        result->codes.count += (size_t)utf8proc_decompose_char(
            code, result->codes.items + result->codes.count, MAX_DECOMPOSITION, options, NULL);
    }
    return true;
}

static int compare_keys(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* Sorts each run of combining marks by class, stably. utf8proc's own sort is quadratic. */
static bool order_marks(lt_normalized *result) {
    int32_t *codes = result->codes.items;
    for (size_t start = 0; start < result->codes.count; start++) {
        size_t count = 0;
        for (; start + count < result->codes.count; count++) {
            int32_t code = codes[start + count];
            uint64_t class = (uint64_t)utf8proc_get_property(code)->combining_class;
            if (!class)
                break;
            if (!LT_VEC_RESERVE(&result->sort_keys, count + 1))
                return false;
            result->sort_keys.items[count] = class << CLASS_SHIFT | count << CODE_BITS | (uint64_t)code;
        }
        if (count > 1)
            qsort(result->sort_keys.items, count, sizeof(uint64_t), compare_keys);
        for (size_t i = 0; i < count; i++)
            codes[start++] = (int32_t)(result->sort_keys.items[i] & ((1u << CODE_BITS) - 1));
    }
    return true;
}

/* Some versions of utf8proc swallow U+11A7 after a syllable. It never composes, so runs are cut before it. */
static void append_codes(const lt_text_normalizer *normalizer, lt_normalized *result) {
    int32_t *codes = result->codes.items;
    for (size_t start = 0, end; start < result->codes.count; start = end) {
        for (end = start + 1; end < result->codes.count && codes[end] != JUNGSEONG_O_YAE;)
            end++;
        utf8proc_ssize_t count = (utf8proc_ssize_t)(end - start);
        if (normalizer->compose)
            count = utf8proc_normalize_utf32(codes + start, count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
        for (utf8proc_ssize_t i = 0; i < count; i++) {
            uint8_t bytes[4];
            lt_buffer_append(&result->output, bytes,
                             (size_t)utf8proc_encode_char(codes[start + (size_t)i], bytes));
        }
    }
}

/* Records the smallest edit that turns `before` of the input into `after` of the output, if they differ. */
static bool record_edit(const char *text, lt_span before, lt_span after, lt_normalized *result) {
    const char *output = result->output.data;
    if (before.end - before.start == after.end - after.start &&
        memcmp(text + before.start, output + after.start, after.end - after.start) == 0)
        return true;
    /* Each side keeps a byte, so that an offset never maps to both ends of an edit. */
    while (before.start + 1 < before.end && after.start + 1 < after.end &&
           text[before.start] == output[after.start])
        before.start++, after.start++;
    while (before.start + 1 < before.end && after.start + 1 < after.end &&
           text[before.end - 1] == output[after.end - 1])
        before.end--, after.end--;
    return LT_VEC_PUSH(&result->edits, (lt_text_edit){before, after});
}

/* ASCII is normal in every form and never combines with what precedes it. So only the runs of other
 * characters need work, each with the one character before it. */
bool lt_normalize(const lt_text_normalizer *normalizer, const char *text, size_t length,
                  lt_normalized *result) {
    result->edits.count = 0;
    lt_buffer_truncate(&result->output, 0);
    size_t done = 0;
    for (size_t at = 0; normalizer->enabled && at < length; at++) {
        if ((uint8_t)text[at] < 0x80)
            continue;
        size_t start = at ? at - 1 : 0;
        while (at < length && (uint8_t)text[at] >= 0x80)
            at++;
        lt_buffer_append(&result->output, text + done, start - done);
        size_t output_start = result->output.length;
        if (!decompose(normalizer, text + start, at - start, result) || !order_marks(result))
            return false;
        append_codes(normalizer, result);
        if (result->output.failed ||
            !record_edit(text, (lt_span){start, at}, (lt_span){output_start, result->output.length}, result))
            return false;
        done = at;
    }
    if (result->edits.count)
        lt_buffer_append(&result->output, text + done, length - done);
    result->text = result->edits.count ? result->output.data : text;
    result->length = result->edits.count ? result->output.length : length;
    return !result->output.failed;
}

size_t lt_normalized_offset(const lt_normalized *result, size_t offset, bool round_up) {
    size_t low = 0, high = result->edits.count; /* finds how many edits start before the offset */
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (result->edits.items[middle].before.start < offset)
            low = middle + 1;
        else
            high = middle;
    }
    if (!low)
        return offset;
    const lt_text_edit *edit = &result->edits.items[low - 1];
    if (offset >= edit->before.end)
        return edit->after.end + (offset - edit->before.end);
    return round_up ? edit->after.end : edit->after.start;
}

void lt_normalized_free(lt_normalized *result) {
    free(result->edits.items);
    lt_buffer_free(&result->output);
    free(result->codes.items);
    free(result->sort_keys.items);
}
