/* The index lists each n-gram of the shortest length by the position of its end, which is at least 1. */
#include "speculative/ngram.h"

#include "speculative/drafter.h"

#include <stdlib.h>

/* Bounds the work on a sequence that repeats one n-gram very often. */
enum { MOST_CANDIDATES = 64 };

static bool index_up_to(lt_ngram *lookup, const int32_t *tokens, int32_t count, int n) {
    if ((size_t)count > lookup->mask) {
        size_t size = 256;
        while (size < 2 * (size_t)count)
            size *= 2;
        lt_ngram_free(lookup);
        lookup->latest = calloc(size, sizeof *lookup->latest);
        if (!lookup->latest || !LT_VEC_RESERVE(&lookup->earlier, size))
            return false;
        lookup->mask = size - 1;
        lookup->earlier.count = (size_t)n;
    }
    for (int32_t end = (int32_t)lookup->earlier.count; end <= count; end++) {
        uint64_t hash = 0;
        for (int i = 1; i <= n; i++)
            hash = lt_mix64(hash + (uint64_t)tokens[end - i]);
        lookup->earlier.items[lookup->earlier.count++] = lookup->latest[hash & lookup->mask];
        lookup->latest[hash & lookup->mask] = end;
    }
    return true;
}

bool lt_ngram_propose(lt_ngram *lookup, const int32_t *tokens, int32_t count, int shortest, int longest,
                      int32_t *draft_tokens, int wanted) {
    if (count <= shortest || !index_up_to(lookup, tokens, count, shortest))
        return false;
    int32_t best = 0, best_length = shortest - 1, end = lookup->earlier.items[count];
    for (int tried = 0; end && tried < MOST_CANDIDATES && best_length < longest; tried++) {
        int32_t length = 0;
        while (length < LT_MIN(longest, end) && tokens[end - 1 - length] == tokens[count - 1 - length])
            length++;
        if (length > best_length) {
            best = end;
            best_length = length;
        }
        end = lookup->earlier.items[end];
    }
    /* A match near the end is a repetition, which goes on through the draft tokens themselves. */
    for (int i = 0; best && i < wanted; i++)
        draft_tokens[i] = tokens[best + i % (count - best)];
    return best > 0;
}

void lt_ngram_free(lt_ngram *lookup) {
    free(lookup->earlier.items);
    free(lookup->latest);
    *lookup = (lt_ngram){0};
}

const lt_draft_method lt_ngram_method = {.name = "ngram", .most_tokens = LT_MAX_DRAFTS};
