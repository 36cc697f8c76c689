#include "pool/keys.h"

#define OPENSSL_API_COMPAT 10101 /* the newer calls allocate, and link all of the library in */
#include <openssl/sha.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "tokens and values are hashed and stored as they lie");

static SHA256_CTX begin(const lt_key *before, const void *bytes, size_t count) {
    SHA256_CTX hash;
    SHA256_Init(&hash);
    SHA256_Update(&hash, before->bytes, sizeof before->bytes);
    SHA256_Update(&hash, bytes, count);
    return hash;
}

static lt_key finish(SHA256_CTX hash) {
    lt_key key;
    SHA256_Final(key.bytes, &hash);
    return key;
}

lt_key lt_key_after(const lt_key *before, const void *bytes, size_t count) {
    return finish(begin(before, bytes, count));
}

lt_chunk lt_chunk_at(lt_keyed_tokens sequence, int32_t end, int group) {
    lt_chunk chunk = {.end = end, .group = group};
    if (end % LT_CHUNK)
        lt_chunks_between(sequence, end - 1, end, group, &chunk);
    else
        chunk.prefix = sequence.chain[end / LT_CHUNK];
    return chunk;
}

void lt_chunks_between(lt_keyed_tokens sequence, int32_t first, int32_t last, int group, lt_chunk *chunks) {
    int32_t start = first / LT_CHUNK * LT_CHUNK;
    SHA256_CTX hash = begin(&sequence.chain[start / LT_CHUNK], sequence.tokens + start,
                            (size_t)(first - start) * sizeof *sequence.tokens);
    for (int32_t at = first; at < last; at++) {
        SHA256_Update(&hash, &sequence.tokens[at], sizeof *sequence.tokens);
        *chunks++ = (lt_chunk){finish(hash), at + 1, group};
    }
}
