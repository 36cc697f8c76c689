/* The header in front of every stored value. Pools outlive releases, so version 1 stays readable for ever. */
#ifndef LT_POOL_STORE_VALUE_H
#define LT_POOL_STORE_VALUE_H

#include "pool/store/store.h"

/* Integers are little-endian. Later versions keep `magic` and `version`, and may change the rest. */
typedef struct lt_value_header {
    char magic[8]; /* "LATENSKV" */
    uint32_t version, zero;
    lt_key key;
    uint64_t bytes;    /* of the payload, which follows */
    uint64_t checksum; /* XXH3, 64 bits, seed 0, of the payload. Other fields are checked by comparison. */
} lt_value_header;

_Static_assert(sizeof(lt_value_header) == LT_STORE_HEADROOM, "the header is stored as it lies in memory");

lt_value_header lt_value_header_of(const lt_store_item *item);

typedef enum lt_value_state {
    LT_VALUE_GOOD,
    LT_VALUE_FOREIGN, /* of another version or length, and perhaps of use to whoever wrote it */
    LT_VALUE_DAMAGED
} lt_value_state;

/* Checks a value of `stored` bytes in all. `header` holds its first bytes, zero-padded. The item's data holds
 * the payload if that has the item's length, and is not read otherwise. */
lt_value_state lt_value_check(const lt_value_header *header, uint64_t stored, const lt_store_item *item);

enum { LT_KEY_DIGITS = 2 * sizeof(lt_key) };

/* A key in lower-case hexadecimal. */
typedef struct lt_key_text {
    char digits[LT_KEY_DIGITS + 1];
} lt_key_text;

lt_key_text lt_key_format(const lt_key *key);

/* Whether `text` starts with a key as lt_key_format writes it. */
bool lt_key_parse(const char *text, lt_key *key);

/* XXH3_64bits, for x86-64 processors with AVX2. */
uint64_t lt_checksum_avx2(const void *data, size_t bytes);

#endif
