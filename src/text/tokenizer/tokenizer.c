/* Loading a tokenizer from a folder, and looking tokens up. */
#include "text/tokenizer/parts.h"

#include "base/file.h"

#include <stdlib.h>

static latens_status read_model_file(latens_tokenizer *tokenizer, const char *path, bool tiktoken,
                                     const json_object *config, latens_error *error) {
    lt_mapping file;
    LT_TRY(lt_file_map(path, &file, error));
    latens_status status = lt_refuse_lfs_pointer(path, file.data, file.length, error);
    if (status == LATENS_OK) {
        status = tiktoken ? lt_read_tiktoken(tokenizer, file.data, file.length, config, error)
                          : lt_read_tokenizer_json(tokenizer, file.data, file.length, error);
        if (status != LATENS_OK)
            lt_error_prefix(error, "%s", path);
    }
    lt_file_unmap(&file);
    return status;
}

/* As in transformers, special_tokens_map.json overrides a config from before "added_tokens_decoder". */
static latens_status load_config(const char *folder, json_object **config, latens_error *error) {
    LT_TRY(lt_json_load_optional(folder, "tokenizer_config.json", config, error));
    if (lt_json_get(*config, "added_tokens_decoder"))
        return LATENS_OK;
    json_object *map;
    LT_TRY(lt_json_load_optional(folder, "special_tokens_map.json", &map, error));
    if (!map || !*config) {
        *config = map ? map : *config;
        return LATENS_OK;
    }
    bool copied = true;
    json_object_object_foreach(map, key, value) {
        if (json_object_object_add(*config, key, json_object_get(value)) != 0) {
            json_object_put(value);
            copied = false;
        }
    }
    json_object_put(map);
    return copied ? LATENS_OK : LT_FAIL_MEMORY(error);
}

/* DeepSeek's tokenizer.json adds no BOS: its config asks for one, of a tokenizer class that obeyed
 * `add_bos_token` in transformers 4. Version 5 ignores the flag, and SGLang restores it for these classes. */
static latens_status apply_bos_flag(latens_tokenizer *tokenizer, const json_object *config,
                                    latens_error *error) {
    const char *class_name = "";
    bool add_bos = true;
    LT_TRY(lt_json_get_string(config, "tokenizer_class", &class_name, NULL, error));
    if (!lt_is_one_of(class_name, "LlamaTokenizer|LlamaTokenizerFast|CodeLlamaTokenizer|"
                                  "CodeLlamaTokenizerFast|GemmaTokenizer|GemmaTokenizerFast|"
                                  "CohereTokenizerFast"))
        return LATENS_OK;
    LT_TRY(lt_json_get_bool(config, "add_bos_token", &add_bos, error));
    for (size_t i = 0; i < tokenizer->named.count; i++) {
        const lt_named_token *named = &tokenizer->named.items[i];
        if (strcmp(named->name, "bos_token") != 0)
            continue;
        int32_t bos = lt_tokenizer_find(tokenizer, named->text, strlen(named->text));
        tokenizer->prefix.count = 0;
        if (add_bos && bos >= 0 && !LT_VEC_PUSH(&tokenizer->prefix, bos))
            return LT_FAIL_MEMORY(error);
    }
    return LATENS_OK;
}

static latens_status apply_config(latens_tokenizer *tokenizer, json_object *config, bool tiktoken,
                                  latens_error *error) {
    if (!tiktoken)
        LT_TRY(lt_add_numbered_tokens(tokenizer, config, error));
    LT_TRY(lt_add_named_tokens(tokenizer, config, error));
    return apply_bos_flag(tokenizer, config, error);
}

static latens_status load(latens_tokenizer *tokenizer, const char *folder, bool tiktoken,
                          json_object **config, latens_error *error) {
    LT_TRY(load_config(folder, config, error));
    char *path = lt_path_join(folder, tiktoken ? "tiktoken.model" : "tokenizer.json");
    latens_status status =
        path ? read_model_file(tokenizer, path, tiktoken, *config, error) : LT_FAIL_MEMORY(error);
    free(path);
    LT_TRY(status);

    status = apply_config(tokenizer, *config, tiktoken, error);
    if (status != LATENS_OK) {
        lt_error_prefix(error, "%s/tokenizer_config.json", folder);
        return status;
    }
    for (size_t i = 0; i < tokenizer->added.tokens.count; i++) {
        const lt_added_token *token = &tokenizer->added.tokens.items[i];
        tokenizer->vocabulary.pieces.items[token->id].special = token->special;
    }
    return lt_added_tokens_finish(&tokenizer->added, &tokenizer->normalizer) ? LATENS_OK
                                                                             : LT_FAIL_MEMORY(error);
}

static latens_status fail_without_files(const char *folder, latens_error *error) {
    static const char *const others[] = {"tokenizer.model", "vocab.json", "tekken.json"};
    for (size_t i = 0; i < LT_COUNT(others); i++)
        if (lt_file_exists(folder, others[i]))
            return LT_FAIL(error, LATENS_UNSUPPORTED,
                           "%s has %s, which is not supported: add the model's tokenizer.json", folder,
                           others[i]);
    return LT_FAIL(error, LATENS_NOT_FOUND, "%s has no tokenizer.json or tiktoken.model", folder);
}

latens_status lt_tokenizer_load(const char *folder, latens_tokenizer **tokenizer, latens_error *error) {
    *tokenizer = NULL;
    bool tiktoken = !lt_file_is_listed(folder, "tokenizer.json");
    if (tiktoken && !lt_file_is_listed(folder, "tiktoken.model"))
        return fail_without_files(folder, error);
    latens_tokenizer *loaded = calloc(1, sizeof *loaded);
    if (!loaded)
        return LT_FAIL_MEMORY(error);
    loaded->eos = -1;
    json_object *config = NULL;
    latens_status status = load(loaded, folder, tiktoken, &config, error);
    json_object_put(config);
    if (status == LATENS_OK)
        *tokenizer = loaded;
    else
        lt_tokenizer_destroy(loaded);
    return status;
}

void lt_tokenizer_destroy(latens_tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    lt_added_tokens_free(&tokenizer->added);
    lt_splitter_free(&tokenizer->splitter);
    lt_vocabulary_free(&tokenizer->vocabulary);
    free(tokenizer->prefix.items);
    free(tokenizer->suffix.items);
    free(tokenizer->named.items);
    lt_arena_free(&tokenizer->names);
    free(tokenizer);
}

int32_t lt_tokenizer_size(const latens_tokenizer *tokenizer) {
    return (int32_t)tokenizer->vocabulary.pieces.count;
}

static lt_piece piece_of(const latens_tokenizer *tokenizer, int32_t token) {
    bool known = token >= 0 && token < lt_tokenizer_size(tokenizer);
    return known ? tokenizer->vocabulary.pieces.items[token] : (lt_piece){0};
}

const char *lt_tokenizer_piece(const latens_tokenizer *tokenizer, int32_t token, size_t *length) {
    lt_piece piece = piece_of(tokenizer, token);
    *length = piece.length;
    return tokenizer->vocabulary.bytes.data + piece.offset;
}

void lt_tokenizer_spell(const latens_tokenizer *tokenizer, int32_t token, lt_buffer *out) {
    size_t length;
    const char *bytes = lt_tokenizer_piece(tokenizer, token, &length);
    if (piece_of(tokenizer, token).kind == LT_PIECE_BYTES)
        lt_spell(bytes, length, out);
    else
        lt_buffer_append(out, bytes, length);
}

bool lt_tokenizer_is_special(const latens_tokenizer *tokenizer, int32_t token) {
    return piece_of(tokenizer, token).special;
}

int32_t lt_tokenizer_find_added(const latens_tokenizer *tokenizer, const char *text, size_t length) {
    const lt_added_token *added = lt_added_tokens_find(&tokenizer->added, text, length);
    return added ? added->id : -1;
}

int32_t lt_tokenizer_find(const latens_tokenizer *tokenizer, const char *text, size_t length) {
    int32_t id = lt_tokenizer_find_added(tokenizer, text, length);
    id = id >= 0 ? id : lt_vocabulary_find(&tokenizer->vocabulary, LT_PIECE_BYTES, text, length);
    return id >= 0 ? id : lt_vocabulary_find(&tokenizer->vocabulary, LT_PIECE_LITERAL, text, length);
}

int32_t lt_tokenizer_eos(const latens_tokenizer *tokenizer) {
    return tokenizer->eos;
}

const lt_named_token *lt_tokenizer_named_tokens(const latens_tokenizer *tokenizer, size_t *count) {
    *count = tokenizer->named.count;
    return tokenizer->named.items;
}
