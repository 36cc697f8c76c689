#include "text/tokenizer/vocabulary.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

latens_status lt_vocabulary_add(lt_vocabulary *vocabulary, int32_t id, lt_piece_kind kind, const char *bytes,
                                size_t length, latens_error *error) {
    if (id > LT_MAX_TOKEN_ID)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "token id %d is above the limit of %d", id,
                       LT_MAX_TOKEN_ID);
    if (vocabulary->bytes.length + length > UINT32_MAX)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "the tokens take more than 4 GiB");
    if (!LT_VEC_RESERVE(&vocabulary->pieces, (size_t)id + 1))
        return LT_FAIL_MEMORY(error);
    while (vocabulary->pieces.count <= (size_t)id)
        vocabulary->pieces.items[vocabulary->pieces.count++] = (lt_piece){0};
    lt_piece *piece = &vocabulary->pieces.items[id];
    if (piece->kind != LT_PIECE_NONE)
        return LT_FAIL(error, LATENS_INVALID, "two tokens have the id %d", id);
    *piece =
        (lt_piece){.offset = (uint32_t)vocabulary->bytes.length, .length = (uint32_t)length, .kind = kind};
    vocabulary->longest = LT_MAX(vocabulary->longest, length);
    lt_buffer_append(&vocabulary->bytes, bytes, length);
    return vocabulary->bytes.failed ? LT_FAIL_MEMORY(error) : LATENS_OK;
}

static size_t table_slots(size_t entries) {
    size_t slots = 2;
    while (slots < 2 * entries)
        slots *= 2;
    return slots;
}

static int32_t *id_slot(const lt_vocabulary *vocabulary, lt_piece_kind kind, const char *bytes,
                        size_t length) {
    for (size_t slot = XXH3_64bits(bytes, length);; slot++) {
        int32_t *id = &vocabulary->ids[slot & vocabulary->id_mask];
        if (*id < 0)
            return id;
        const lt_piece *piece = &vocabulary->pieces.items[*id];
        if (piece->length == length && piece->kind == kind &&
            memcmp(vocabulary->bytes.data + piece->offset, bytes, length) == 0)
            return id;
    }
}

latens_status lt_vocabulary_index(lt_vocabulary *vocabulary, latens_error *error) {
    if (!vocabulary->pieces.count)
        return LT_FAIL(error, LATENS_INVALID, "the vocabulary is empty");
    size_t slots = table_slots(vocabulary->pieces.count);
    vocabulary->ids = malloc(slots * sizeof *vocabulary->ids);
    if (!vocabulary->ids)
        return LT_FAIL_MEMORY(error);
    memset(vocabulary->ids, -1, slots * sizeof *vocabulary->ids);
    vocabulary->id_mask = slots - 1;
    for (size_t id = 0; id < vocabulary->pieces.count; id++) {
        const lt_piece *piece = &vocabulary->pieces.items[id];
        if (piece->kind != LT_PIECE_NONE)
            *id_slot(vocabulary, piece->kind, vocabulary->bytes.data + piece->offset, piece->length) =
                (int32_t)id;
    }
    for (int byte = 0; byte < 256; byte++)
        vocabulary->byte_tokens[byte] =
            lt_vocabulary_find(vocabulary, LT_PIECE_BYTES, &(char){(char)byte}, 1);
    vocabulary->unknown_token = -1;
    return LATENS_OK;
}

int32_t lt_vocabulary_find(const lt_vocabulary *vocabulary, lt_piece_kind kind, const char *bytes,
                           size_t length) {
    return length > vocabulary->longest ? -1 : *id_slot(vocabulary, kind, bytes, length);
}

latens_status lt_vocabulary_reserve_merges(lt_vocabulary *vocabulary, size_t count, latens_error *error) {
    size_t slots = table_slots(count);
    vocabulary->merges = calloc(slots, sizeof *vocabulary->merges);
    vocabulary->merge_mask = slots - 1;
    return vocabulary->merges ? LATENS_OK : LT_FAIL_MEMORY(error);
}

void lt_vocabulary_add_merge(lt_vocabulary *vocabulary, int32_t left, int32_t right, uint32_t rank,
                             int32_t token) {
    *lt_vocabulary_merge_slot(vocabulary, left, right) = (lt_merge){lt_pair_key(left, right), rank, token};
}

void lt_vocabulary_free(lt_vocabulary *vocabulary) {
    lt_buffer_free(&vocabulary->bytes);
    free(vocabulary->pieces.items);
    free(vocabulary->ids);
    free(vocabulary->merges);
}

/* Printable Latin-1 characters stand for themselves. The other 68 bytes are numbered from U+0100. */
static int byte_of(int code) {
    if (code < 0x100)
        return (code > ' ' && code < 0x7f) || (code > 0xa0 && code != 0xad) ? code : -1;
    int number = code - 0x100;
    return number <= ' ' ? number : number < 67 ? number - 33 + 0x7f : number == 67 ? 0xad : -1;
}

void lt_spell(const char *bytes, size_t length, lt_buffer *out) {
    for (size_t i = 0; i < length; i++) {
        int byte = (uint8_t)bytes[i], code = byte;
        if (byte_of(byte) < 0)
            code = 0x100 + (byte <= ' ' ? byte : byte == 0xad ? 67 : byte - 0x7f + 33);
        const char pair[] = {(char)(0xc0 | code >> 6), (char)(0x80 | (code & 0x3f))};
        lt_buffer_append(out, code < 0x80 ? bytes + i : pair, code < 0x80 ? 1 : 2);
    }
}

/* The byte that the character at *at spells, or -1. Moves past it. */
static int next_byte(const char *text, size_t *at) {
    uint8_t lead = (uint8_t)text[(*at)++];
    if (lead >= 0xe0)
        return -1;
    return byte_of(lead < 0x80 ? lead : (lead & 0x1f) << 6 | (text[(*at)++] & 0x3f));
}

lt_piece_kind lt_unspell(char *text, size_t *length) {
    for (size_t at = 0; at < *length;)
        if (next_byte(text, &at) < 0)
            return LT_PIECE_LITERAL;
    size_t count = 0;
    for (size_t at = 0; at < *length; count++)
        text[count] = (char)next_byte(text, &at);
    *length = count;
    return LT_PIECE_BYTES;
}

latens_status lt_vocabulary_find_spelled(const lt_vocabulary *vocabulary, const char *text, size_t length,
                                         int32_t *id, latens_error *error) {
    lt_buffer copy = {0};
    lt_buffer_append(&copy, text, length);
    if (copy.failed)
        return LT_FAIL_MEMORY(error);
    lt_piece_kind kind = lt_unspell(copy.data, &length);
    *id = lt_vocabulary_find(vocabulary, kind, copy.data, length);
    lt_buffer_free(&copy);
    return LATENS_OK;
}
