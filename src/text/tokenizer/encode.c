/* Text to tokens. Offsets (the mark and the plain spans) are carried into each stage's own coordinates. */
#include "text/tokenizer/parts.h"

#include "base/utf8.h"
#include "text/tokenizer/cache.h"

#include <openssl/sha.h>
#include <stdlib.h>

enum { MIN_CACHED_BYTES = 3 };

typedef struct encoder {
    const latens_tokenizer *tokenizer;
    lt_token_cache *cache; /* or NULL */
    uint8_t salt_digest[LT_SALT_DIGEST_BYTES];
    bool all_added_are_controls;
    lt_token_list tokens;
    size_t before_mark;
    const size_t *breaks; /* the breaks not yet passed */
    size_t break_count;
    ptrdiff_t word_mark; /* the mark, counted from the start of the text that is being split */
    lt_normalized normalized;
    LT_VEC(lt_span) normalized_plain;
    lt_split_scratch split_scratch;
    lt_bpe_scratch bpe_scratch;
    latens_error *error;
} encoder;

/* A stretch of text, with offsets counted from its start. The mark may lie outside it. */
typedef struct passage {
    const char *text;
    size_t length;
    ptrdiff_t mark;
    const lt_span *plain;
    size_t plain_count;
} passage;

static bool encode_word(void *context, const char *word, size_t length, size_t end) {
    encoder *job = context;
    const lt_vocabulary *vocabulary = &job->tokenizer->vocabulary;
    size_t first = job->tokens.count;
    if (length > INT32_MAX || !lt_bpe_encode(vocabulary, word, length, &job->bpe_scratch, &job->tokens))
        return false;
    ptrdiff_t excess = (ptrdiff_t)end - job->word_mark;
    if (excess >= (ptrdiff_t)length)
        return true;
    size_t count = job->tokens.count;
    while (excess > 0 && count > first) {
        int32_t token = job->tokens.items[--count];
        excess -= token == vocabulary->unknown_token ? 1 : vocabulary->pieces.items[token].length;
    }
    job->before_mark = count;
    return true;
}

/* The cache does not know where tokens end, so it cannot serve a part that holds the mark. */
static latens_status encode_words(encoder *job, const passage *whole, lt_span part) {
    lt_passage_key key = {whole->text + part.start, part.end - part.start, job->salt_digest};
    bool is_cached = job->cache && key.length >= MIN_CACHED_BYTES;
    job->word_mark = whole->mark - (ptrdiff_t)part.start;
    bool is_before_mark = job->word_mark >= (ptrdiff_t)key.length;
    if (is_cached && (is_before_mark || job->word_mark < 0) &&
        lt_token_cache_find(job->cache, key, &job->tokens)) {
        job->before_mark = is_before_mark ? job->tokens.count : job->before_mark;
        return LATENS_OK;
    }
    size_t first = job->tokens.count;
    LT_TRY(lt_splitter_split(&job->tokenizer->splitter, key.text, key.length, &job->split_scratch,
                             encode_word, job, job->error));
    if (is_cached)
        lt_token_cache_put(job->cache, key, job->tokens.items + first, job->tokens.count - first);
    return LATENS_OK;
}

static latens_status encode_normalized(encoder *job, passage *whole, lt_span part);

static latens_status encode_around_breaks(encoder *job, passage *whole, lt_span part) {
    for (; job->break_count && *job->breaks < part.end; job->breaks++, job->break_count--) {
        if (*job->breaks <= part.start)
            continue;
        LT_TRY(encode_normalized(job, whole, (lt_span){part.start, *job->breaks}));
        part.start = *job->breaks;
    }
    return encode_normalized(job, whole, part);
}

/* Emits the added tokens of one kind, and hands the text between them to the next stage. */
static latens_status encode_around_added(encoder *job, passage *whole, bool normalized) {
    lt_added_search search = {.added = &job->tokenizer->added,
                              .normalized = normalized,
                              .text = whole->text,
                              .length = whole->length,
                              .plain = whole->plain,
                              .plain_count = whole->plain_count,
                              .all_are_controls = job->all_added_are_controls};
    for (size_t done = 0;;) {
        lt_span span;
        const lt_added_token *token = lt_added_search_next(&search, &span);
        lt_span between = {done, token ? span.start : whole->length};
        if (between.start < between.end)
            LT_TRY(normalized ? encode_words(job, whole, between)
                              : encode_around_breaks(job, whole, between));
        if (!token)
            return LATENS_OK;
        if (!LT_VEC_PUSH(&job->tokens, token->id))
            return LT_FAIL_MEMORY(job->error);
        if ((ptrdiff_t)span.end <= whole->mark)
            job->before_mark = job->tokens.count;
        done = span.end;
    }
}

/* Parts come in order, so the plain spans that end before this one are dropped from `whole`. */
static bool carry_plain_spans(encoder *job, passage *whole, lt_span part) {
    while (whole->plain_count && whole->plain->end <= part.start)
        whole->plain++, whole->plain_count--;
    job->normalized_plain.count = 0;
    for (size_t i = 0; i < whole->plain_count && whole->plain[i].start < part.end; i++) {
        size_t start = LT_MAX(whole->plain[i].start, part.start) - part.start;
        size_t end = LT_MIN(whole->plain[i].end, part.end) - part.start;
        lt_span carried = {lt_normalized_offset(&job->normalized, start, false),
                           lt_normalized_offset(&job->normalized, end, true)};
        if (!LT_VEC_PUSH(&job->normalized_plain, carried))
            return false;
    }
    return true;
}

static latens_status encode_normalized(encoder *job, passage *whole, lt_span part) {
    lt_normalized *form = &job->normalized;
    if (!lt_normalize(&job->tokenizer->normalizer, whole->text + part.start, part.end - part.start, form) ||
        !carry_plain_spans(job, whole, part))
        return LT_FAIL_MEMORY(job->error);
    ptrdiff_t mark = whole->mark - (ptrdiff_t)part.start;
    passage normal = {form->text, form->length,
                      mark > 0 ? (ptrdiff_t)lt_normalized_offset(form, (size_t)mark, false) : -1,
                      job->normalized_plain.items, job->normalized_plain.count};
    return encode_around_added(job, &normal, true);
}

static latens_status append_tokens(encoder *job, const lt_token_list *tokens) {
    for (size_t i = 0; i < tokens->count; i++)
        if (!LT_VEC_PUSH(&job->tokens, tokens->items[i]))
            return LT_FAIL_MEMORY(job->error);
    return LATENS_OK;
}

static latens_status encode(encoder *job, passage *whole, bool add_special) {
    size_t valid = lt_utf8_valid_prefix(whole->text, whole->length);
    if (valid < whole->length)
        return LT_FAIL(job->error, LATENS_INVALID, "the text is not valid UTF-8 at byte %zu", valid);
    if (!LT_VEC_RESERVE(&job->tokens, whole->length / 4 + 1))
        return LT_FAIL_MEMORY(job->error);
    if (add_special)
        LT_TRY(append_tokens(job, &job->tokenizer->prefix));
    job->before_mark = job->tokens.count;
    LT_TRY(encode_around_added(job, whole, false));
    return add_special ? append_tokens(job, &job->tokenizer->suffix) : LATENS_OK;
}

latens_status lt_tokenizer_encode(const latens_tokenizer *tokenizer, const char *text, size_t length,
                                  const lt_encode_options *options, lt_encoding *encoding,
                                  latens_error *error) {
    encoder job = {.tokenizer = tokenizer,
                   .cache = options->cache,
                   .all_added_are_controls = options->all_added_are_controls,
                   .breaks = options->breaks,
                   .break_count = options->break_count,
                   .error = error};
    *encoding = (lt_encoding){0};
    if (job.cache && options->cache_salt &&
        !SHA256((const uint8_t *)options->cache_salt, options->cache_salt_length, job.salt_digest))
        return LT_FAIL_MEMORY(error);
    passage whole = {text, length, (ptrdiff_t)LT_MIN(options->mark, length), options->plain,
                     options->plain_count};
    latens_status status = encode(&job, &whole, options->flags & LATENS_ADD_SPECIAL_TOKENS);
    lt_normalized_free(&job.normalized);
    free(job.normalized_plain.items);
    lt_split_scratch_free(&job.split_scratch);
    lt_bpe_scratch_free(&job.bpe_scratch);
    if (status == LATENS_OK)
        *encoding = (lt_encoding){job.tokens.items, job.tokens.count, job.before_mark};
    else
        free(job.tokens.items);
    return status;
}
