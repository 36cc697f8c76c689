/* Added and named tokens, as transformers reads them from tokenizer_config.json. */
#include "text/tokenizer/parts.h"

#include <stdlib.h>
#include <string.h>

latens_status lt_read_added_token(const json_object *entry, lt_added_token *token, latens_error *error) {
    const json_object *content =
        json_object_is_type(entry, json_type_object) ? lt_json_get(entry, "content") : entry;
    LT_TRY(lt_json_as_string(content, "content", &token->text, &token->length, error));
    LT_TRY(lt_json_get_bool(entry, "special", &token->special, error));
    token->normalized = !token->special;
    LT_TRY(lt_json_get_bool(entry, "normalized", &token->normalized, error));
    LT_TRY(lt_json_get_bool(entry, "single_word", &token->single_word, error));
    LT_TRY(lt_json_get_bool(entry, "lstrip", &token->lstrip, error));
    return lt_json_get_bool(entry, "rstrip", &token->rstrip, error);
}

/* DeepSeek does not mark its turn tokens as special, but starts them all with "<" and a full-width bar. */
static bool is_deepseek_control(const lt_added_token *token) {
    return strncmp(token->text, "<\xef\xbd\x9c", 4) == 0;
}

latens_status lt_tokenizer_add_token(latens_tokenizer *tokenizer, lt_added_token token, latens_error *error) {
    if (!token.length)
        return LATENS_OK;
    lt_vocabulary *vocabulary = &tokenizer->vocabulary;
    const lt_added_token *known = lt_added_tokens_find(&tokenizer->added, token.text, token.length);
    if (known) {
        token.id = known->id;
        token.special |= known->special;
    } else {
        LT_TRY(lt_vocabulary_find_spelled(vocabulary, token.text, token.length, &token.id, error));
    }
    if (token.id < 0) {
        token.id = (int32_t)vocabulary->pieces.count;
        LT_TRY(lt_vocabulary_add(vocabulary, token.id, LT_PIECE_LITERAL, token.text, token.length, error));
    }
    token.control = token.special || is_deepseek_control(&token);
    return lt_added_tokens_put(&tokenizer->added, &token) ? LATENS_OK : LT_FAIL_MEMORY(error);
}

static int compare_ids(const void *left, const void *right) {
    return ((const lt_added_token *)left)->id - ((const lt_added_token *)right)->id;
}

latens_status lt_read_numbered_tokens(const json_object *config, lt_added_token_list *tokens,
                                      latens_error *error) {
    json_object *table = NULL;
    LT_TRY(lt_json_get_object(config, "added_tokens_decoder", &table, error));
    if (!table)
        return LATENS_OK;
    json_object_object_foreach(table, number, entry) {
        char *end;
        long id = strtol(number, &end, 10);
        if (end == number || *end || id < 0 || id > LT_MAX_TOKEN_ID)
            return LT_FAIL(error, LATENS_INVALID,
                           "'added_tokens_decoder' has the key '%s', which is no token id", number);
        lt_added_token token = {.id = (int32_t)id};
        LT_TRY(lt_read_added_token(entry, &token, error));
        if (!LT_VEC_PUSH(tokens, token))
            return LT_FAIL_MEMORY(error);
    }
    if (tokens->count)
        qsort(tokens->items, tokens->count, sizeof *tokens->items, compare_ids);
    return LATENS_OK;
}

latens_status lt_add_numbered_tokens(latens_tokenizer *tokenizer, const json_object *config,
                                     latens_error *error) {
    lt_added_token_list tokens = {0};
    latens_status status = lt_read_numbered_tokens(config, &tokens, error);
    for (size_t i = 0; status == LATENS_OK && i < tokens.count; i++)
        status = lt_tokenizer_add_token(tokenizer, tokens.items[i], error);
    free(tokens.items);
    return status;
}

/* `name` is NULL for a token without a role. */
static latens_status add_special(latens_tokenizer *tokenizer, const char *name, const json_object *entry,
                                 latens_error *error) {
    lt_added_token token = {.special = true};
    LT_TRY(lt_read_added_token(entry, &token, error));
    token.special = true;
    if (!lt_added_tokens_find(&tokenizer->added, token.text, token.length))
        LT_TRY(lt_tokenizer_add_token(tokenizer, token, error));
    if (!name)
        return LATENS_OK;
    if (strcmp(name, "eos_token") == 0)
        tokenizer->eos = lt_tokenizer_find(tokenizer, token.text, token.length);
    lt_named_token named = {lt_arena_strndup(&tokenizer->names, name, strlen(name)),
                            lt_arena_strndup(&tokenizer->names, token.text, token.length)};
    return named.name && named.text && LT_VEC_PUSH(&tokenizer->named, named) ? LATENS_OK
                                                                             : LT_FAIL_MEMORY(error);
}

/* `tokens` is an array, an object from names to tokens, or NULL. */
static latens_status add_listed(latens_tokenizer *tokenizer, json_object *tokens, latens_error *error) {
    if (json_object_is_type(tokens, json_type_array)) {
        for (size_t i = 0; i < json_object_array_length(tokens); i++)
            LT_TRY(add_special(tokenizer, NULL, json_object_array_get_idx(tokens, i), error));
    } else if (json_object_is_type(tokens, json_type_object)) {
        json_object_object_foreach(tokens, name, entry) {
            if (entry)
                LT_TRY(add_special(tokenizer, name, entry, error));
        }
    }
    return LATENS_OK;
}

latens_status lt_add_named_tokens(latens_tokenizer *tokenizer, json_object *config, latens_error *error) {
    /* In transformers' order, which decides the ids of those that are new. */
    static const char *const roles[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                        "pad_token", "cls_token", "mask_token"};
    for (size_t i = 0; i < LT_COUNT(roles); i++) {
        const json_object *entry = lt_json_get(config, roles[i]);
        latens_status status = entry ? add_special(tokenizer, roles[i], entry, error) : LATENS_OK;
        if (status != LATENS_OK) {
            lt_error_prefix(error, "%s", roles[i]);
            return status;
        }
    }
    LT_TRY(add_listed(tokenizer, lt_json_get(config, "extra_special_tokens"), error));
    return add_listed(tokenizer, lt_json_get(config, "additional_special_tokens"), error);
}
