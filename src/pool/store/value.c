#include "pool/store/value.h"

#include <endian.h>
#include <string.h>
#include <xxhash.h>

enum { VERSION = 1 };
#define MAGIC "LATENSKV"
static const char HEX[] = "0123456789abcdef";

static uint64_t checksum(const void *data, size_t bytes) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        return lt_checksum_avx2(data, bytes);
#endif
    return XXH3_64bits(data, bytes);
}

lt_value_header lt_value_header_of(const lt_store_item *item) {
    lt_value_header header = {.version = htole32(VERSION),
                              .key = item->key,
                              .bytes = htole64(item->bytes),
                              .checksum = htole64(checksum(item->data, item->bytes))};
    memcpy(header.magic, MAGIC, sizeof header.magic);
    return header;
}

lt_value_state lt_value_check(const lt_value_header *header, uint64_t stored, const lt_store_item *item) {
    if (memcmp(header->magic, MAGIC, sizeof header->magic) != 0)
        return LT_VALUE_DAMAGED;
    if (le32toh(header->version) > VERSION)
        return LT_VALUE_FOREIGN;
    if (stored < sizeof *header || stored - sizeof *header != le64toh(header->bytes))
        return LT_VALUE_DAMAGED;
    if (le64toh(header->bytes) != item->bytes)
        return LT_VALUE_FOREIGN;
    lt_value_header expected = lt_value_header_of(item);
    return memcmp(header, &expected, sizeof expected) == 0 ? LT_VALUE_GOOD : LT_VALUE_DAMAGED;
}

lt_key_text lt_key_format(const lt_key *key) {
    lt_key_text text = {0};
    for (size_t i = 0; i < sizeof key->bytes; i++) {
        text.digits[2 * i] = HEX[key->bytes[i] >> 4];
        text.digits[2 * i + 1] = HEX[key->bytes[i] & 15];
    }
    return text;
}

static int digit_value(char digit) {
    return (digit & 15) + 9 * (digit > '9');
}

bool lt_key_parse(const char *text, lt_key *key) {
    if (strspn(text, HEX) < LT_KEY_DIGITS)
        return false;
    for (size_t i = 0; i < sizeof key->bytes; i++)
        key->bytes[i] = (uint8_t)(digit_value(text[2 * i]) << 4 | digit_value(text[2 * i + 1]));
    return true;
}
