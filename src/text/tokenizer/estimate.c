/* Tells that a text is far too long without tokenising all of it. */
#include "text/tokenizer.h"

#include "base/util.h"

#include <stdlib.h>

enum {
    SLICE_BYTES = 16 << 10,
    BYTES_PER_TOKEN = 8, /* twice what prose has, so a text that fits is rarely tokenised twice */
    TOKENS_PER_CUT = 64  /* far more than a cut between two slices adds */
};

size_t lt_tokenizer_estimate_excess(const latens_tokenizer *tokenizer, const char *text, size_t length,
                                    size_t limit) {
    if (!limit || length / BYTES_PER_TOKEN <= limit || length <= SLICE_BYTES)
        return 0;
    size_t count = 0;
    for (size_t start = 0, end, slices = 1; start < length; start = end, slices++) {
        end = LT_MIN(start + SLICE_BYTES, length);
        while (end < length && (text[end] & 0xc0) == 0x80)
            end++;
        lt_encoding slice;
        if (lt_tokenizer_encode(tokenizer, text + start, end - start, &(lt_encode_options){0}, &slice,
                                NULL) != LATENS_OK)
            break;
        free(slice.tokens);
        count += slice.count;
        if (count > limit + slices * TOKENS_PER_CUT)
            return (size_t)((double)count * (double)length / (double)end);
    }
    return 0;
}
