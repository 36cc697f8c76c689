/* constraint_driver FOLDER: reads lines of {"schema": ..., "text": ...} and follows each text's tokens
 * through the schema's masks. For each it prints {"allowed": whether the text and then the end are,
 * "seconds": [of each mask]}, or {"error": ...}. With "verify": true, each mask must also equal that of a
 * matcher which has made no other, and so has none to derive it from.
 *
 * With {"seed": ...} in place of a text, it writes one of random tokens, leaning to those that close what is
 * open, and prints {"text": ..., "ended": whether it came to the end, "seconds": ...}. */
#include "base/json.h"
#include "text/grammar/matcher.h"
#include "text/tokenizer.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct reply {
    const lt_token_index *index;
    latens_constraint *constraint;
    int32_t *tokens;
    size_t count;
    bool verifies;
} reply;

static latens_status verify(const reply *r, size_t count, const uint32_t *mask, latens_error *error) {
    lt_matcher *fresh;
    LT_TRY(lt_matcher_create(r->constraint, r->index, &fresh, error));
    for (size_t i = 0; i < count; i++)
        lt_matcher_take(fresh, r->tokens[i], NULL);
    uint32_t *expected = calloc(r->index->words, sizeof *expected);
    bool same = expected && lt_matcher_masks(fresh, NULL, 0, expected) &&
                memcmp(mask, expected, r->index->words * sizeof *mask) == 0;
    free(expected);
    lt_matcher_destroy(fresh);
    return same ? LATENS_OK : LT_FAIL(error, LATENS_INTERNAL, "mask %zu is wrong", count);
}

static latens_status follow(lt_matcher *matcher, const reply *r, latens_error *error) {
    uint32_t *mask = calloc(lt_matcher_mask_words(matcher), sizeof *mask);
    bool allowed = mask != NULL;
    latens_status status = LATENS_OK;
    printf("\"seconds\": [");
    for (size_t i = 0; i <= r->count && allowed && status == LATENS_OK; i++) {
        int32_t token = i < r->count ? r->tokens[i] : lt_tokenizer_eos(r->index->tokenizer);
        double start = lt_now();
        allowed = !lt_matcher_masks(matcher, NULL, 0, mask) || lt_has_bit(mask, token);
        if (allowed)
            status = lt_matcher_take(matcher, token, error);
        printf("%s%.3g", i ? ", " : "", lt_now() - start);
        if (r->verifies && status == LATENS_OK)
            status = verify(r, i, mask, error);
    }
    printf("], \"allowed\": %s, ", allowed ? "true" : "false");
    free(mask);
    return status;
}

static int32_t random_token(const lt_token_index *index, const uint32_t *mask, uint64_t seed) {
    static const char closers[] = "\"\"]},,";
    int32_t vocab = latens_tokenizer_size(index->tokenizer), token = lt_tokenizer_eos(index->tokenizer);
    for (int tries = 0; tries < 2 && !lt_has_bit(mask, token); tries++)
        token = lt_tokenizer_find(index->tokenizer, closers + (seed = lt_mix64(seed)) % strlen(closers), 1);
    uint64_t allowed = 0;
    for (size_t i = 0; i < index->words; i++)
        allowed += (uint64_t)__builtin_popcount(mask[i]);
    if (lt_has_bit(mask, token) || !allowed)
        return token;
    int64_t left = (int64_t)(lt_mix64(seed) % allowed);
    for (token = 0; token < vocab && (left -= lt_has_bit(mask, token)) >= 0;)
        token += (token + 1) % 32 || mask[(token + 1) / 32] ? 1 : 32;
    return token;
}

static latens_status generate(lt_matcher *matcher, const reply *r, uint64_t seed, latens_error *error) {
    enum { MAX_TOKENS = 4000 };
    uint32_t *mask = calloc(lt_matcher_mask_words(matcher) + 1, sizeof *mask);
    latens_status status = mask ? LATENS_OK : LT_FAIL_MEMORY(error);
    lt_buffer text = {0}, quoted = {0};
    bool ended = false;
    printf("\"seconds\": [");
    for (int i = 0; i < MAX_TOKENS && !ended && status == LATENS_OK; i++) {
        double start = lt_now();
        lt_matcher_masks(matcher, NULL, 0, mask);
        printf("%s%.3g", i ? ", " : "", lt_now() - start);
        int32_t token = random_token(r->index, mask, seed = lt_mix64(seed + 1));
        size_t length;
        const char *piece = latens_tokenizer_piece(r->index->tokenizer, token, &length);
        status = lt_matcher_take(matcher, token, error);
        ended = status == LATENS_OK && token == lt_tokenizer_eos(r->index->tokenizer);
        lt_buffer_append(&text, piece, ended ? 0 : length);
    }
    lt_json_append_string(&quoted, text.data, text.length);
    printf("], \"text\": %s, \"ended\": %s, ", quoted.data, ended ? "true" : "false");
    lt_buffer_free(&text);
    lt_buffer_free(&quoted);
    free(mask);
    return status;
}

static latens_status run(const lt_token_index *index, json_object *line, latens_error *error) {
    const char *text = json_object_get_string(lt_json_get(line, "text"));
    latens_demands demands = {sizeof demands, json_object_to_json_string(lt_json_get(line, "schema"))};
    reply r = {index, .verifies = lt_json_get(line, "verify") != NULL};
    lt_matcher *matcher = NULL;
    double start = lt_now();
    latens_status status = latens_constraint_create(&demands, NULL, NULL, &r.constraint, error);
    printf("\"compile_seconds\": %.3g, ", lt_now() - start);
    if (status == LATENS_OK)
        status = lt_matcher_create(r.constraint, index, &matcher, error);
    if (status == LATENS_OK && text)
        status = latens_tokenizer_encode(index->tokenizer, text, strlen(text), 0, &r.tokens, &r.count, error);
    if (status == LATENS_OK)
        status = text ? follow(matcher, &r, error)
                      : generate(matcher, &r, json_object_get_uint64(lt_json_get(line, "seed")), error);
    free(r.tokens);
    latens_constraint_destroy(r.constraint);
    lt_matcher_destroy(matcher);
    return status;
}

static void answer_lines(const lt_token_index *index) {
    char *text = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&text, &capacity, stdin)) > 0;) {
        json_object *line = NULL;
        latens_error error = {0};
        lt_buffer message = {0};
        printf("{");
        if (lt_json_parse(text, (size_t)length, &line, &error) == LATENS_OK)
            run(index, line, &error);
        lt_json_append_string(&message, error.message, strlen(error.message));
        printf("\"error\": %s}\n", message.data);
        lt_buffer_free(&message);
        json_object_put(line);
    }
    free(text);
}

int main(int argc, char **argv) {
    latens_tokenizer *tokenizer;
    lt_token_index *index;
    if (argc != 2 || latens_tokenizer_load(argv[1], &tokenizer, NULL) != LATENS_OK)
        return 2;
    int32_t end = lt_tokenizer_eos(tokenizer);
    if (end < 0 || lt_token_index_create(tokenizer, latens_tokenizer_size(tokenizer), &end, 1, &index,
                                         NULL) != LATENS_OK)
        return 2;
    answer_lines(index);
    lt_token_index_destroy(index);
    latens_tokenizer_destroy(tokenizer);
    return 0;
}
