#include "base/utf8.h"

lt_utf8_kind lt_utf8_next(const char *text, size_t length, size_t *bytes) {
    uint8_t lead = (uint8_t)text[0];
    *bytes = 1;
    if (lead < 0x80)
        return LT_UTF8_VALID;
    if (lead < 0xc2 || lead > 0xf4)
        return LT_UTF8_INVALID;
    size_t needed = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    /* The second byte's range rules out overlong forms, surrogates and values above U+10FFFF. */
    uint8_t low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    for (; *bytes < needed; ++*bytes, low = 0x80, high = 0xbf) {
        if (*bytes == length)
            return LT_UTF8_UNFINISHED;
        if ((uint8_t)text[*bytes] < low || (uint8_t)text[*bytes] > high)
            return LT_UTF8_INVALID;
    }
    return LT_UTF8_VALID;
}

size_t lt_utf8_valid_prefix(const char *text, size_t length) {
    size_t at = 0;
    for (size_t bytes; at < length; at += bytes) {
        uint64_t words[2] = {UINT64_MAX};
        bytes = sizeof words;
        if ((uint8_t)text[at] < 0x80 && length - at >= bytes)
            memcpy(words, text + at, bytes);
        if ((words[0] | words[1]) & 0x8080808080808080u &&
            lt_utf8_next(text + at, length - at, &bytes) != LT_UTF8_VALID)
            break;
    }
    return at;
}

size_t lt_utf8_count(const char *text, size_t length) {
    size_t count = 0;
    for (size_t i = 0; i < length; i++)
        count += (text[i] & 0xc0) != 0x80;
    return count;
}

void lt_utf8_append_repaired(lt_buffer *buffer, const char *text, size_t length) {
    for (;;) {
        size_t valid = lt_utf8_valid_prefix(text, length), faulty;
        lt_buffer_append(buffer, text, valid);
        if (valid == length)
            return;
        lt_utf8_next(text + valid, length - valid, &faulty);
        lt_buffer_puts(buffer, LT_UTF8_REPLACEMENT);
        text += valid + faulty;
        length -= valid + faulty;
    }
}
