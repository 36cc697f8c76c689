/* tokenizer.json. The vocabulary and the merges, which are nearly all of the file, go straight into their
 * tables. Only the small rest becomes a JSON tree. */
#include "text/tokenizer/parts.h"

#include "base/json_reader.h"

#include <stdlib.h>
#include <string.h>

typedef struct merge_text {
    size_t left, right; /* lengths */
} merge_text;

typedef struct loader {
    latens_tokenizer *tokenizer;
    lt_json_reader reader;
    lt_buffer key, text;
    json_object *root, *model; /* the small members of both */
    /* Merges wait here, since the vocabulary may come after them. */
    lt_buffer merge_bytes;
    LT_VEC(merge_text) merges;
} loader;

static latens_status read_vocabulary(loader *file, latens_error *error) {
    lt_json_enter(&file->reader, '{');
    while (lt_json_next_key(&file->reader, &file->text)) {
        size_t length = file->text.length;
        lt_piece_kind kind = lt_unspell(file->text.data, &length);
        int32_t id = lt_json_read_index(&file->reader);
        if (id >= 0)
            LT_TRY(lt_vocabulary_add(&file->tokenizer->vocabulary, id, kind, file->text.data, length, error));
    }
    return LATENS_OK;
}

/* Keeps one side of a merge, and gives its length; SIZE_MAX for a literal token, which is never merged. */
static size_t keep_side(loader *file, char *text, size_t length) {
    if (lt_unspell(text, &length) == LT_PIECE_LITERAL)
        return SIZE_MAX;
    lt_buffer_append(&file->merge_bytes, text, length);
    return length;
}

/* A merge is written ["left", "right"], or "left right" in older files. False when it is neither. */
static bool read_merge(loader *file, merge_text *merge) {
    lt_json_reader *reader = &file->reader;
    lt_buffer *text = &file->text;
    if (lt_json_peek(reader) == '[') {
        lt_json_enter(reader, '[');
        if (!lt_json_next_item(reader) || !lt_json_read_string(reader, text))
            return false;
        merge->left = keep_side(file, text->data, text->length);
        if (!lt_json_next_item(reader) || !lt_json_read_string(reader, text))
            return false;
        merge->right = keep_side(file, text->data, text->length);
        return !lt_json_next_item(reader);
    }
    char *space = lt_json_read_string(reader, text) ? memchr(text->data, ' ', text->length) : NULL;
    if (!space)
        return false;
    size_t left = (size_t)(space - text->data);
    merge->left = keep_side(file, text->data, left);
    merge->right = keep_side(file, space + 1, text->length - left - 1);
    return true;
}

static latens_status read_merges(loader *file, latens_error *error) {
    lt_json_enter(&file->reader, '[');
    while (lt_json_next_item(&file->reader)) {
        size_t start = file->merge_bytes.length;
        merge_text merge;
        if (!read_merge(file, &merge))
            lt_json_fail(&file->reader, "a merge must be two tokens");
        else if (merge.left == SIZE_MAX || merge.right == SIZE_MAX)
            lt_buffer_truncate(&file->merge_bytes, start);
        else if (file->merge_bytes.failed || !LT_VEC_PUSH(&file->merges, merge))
            return LT_FAIL_MEMORY(error);
    }
    return LATENS_OK;
}

static latens_status keep_member(loader *file, json_object *object, latens_error *error) {
    json_object *value = lt_json_read_value(&file->reader);
    if (json_object_object_add(object, file->key.data, value) == 0)
        return LATENS_OK;
    json_object_put(value);
    return LT_FAIL_MEMORY(error);
}

static bool member_is(loader *file, const char *key, char bracket) {
    return strcmp(file->key.data, key) == 0 && lt_json_peek(&file->reader) == bracket;
}

static latens_status read_model(loader *file, latens_error *error) {
    lt_json_enter(&file->reader, '{');
    while (lt_json_next_key(&file->reader, &file->key)) {
        if (member_is(file, "vocab", '{'))
            LT_TRY(read_vocabulary(file, error));
        else if (member_is(file, "merges", '['))
            LT_TRY(read_merges(file, error));
        else
            LT_TRY(keep_member(file, file->model, error));
    }
    return LATENS_OK;
}

static latens_status read_members(loader *file, latens_error *error) {
    lt_json_enter(&file->reader, '{');
    while (lt_json_next_key(&file->reader, &file->key))
        LT_TRY(member_is(file, "model", '{') ? read_model(file, error)
                                             : keep_member(file, file->root, error));
    return lt_json_finish(&file->reader, error);
}

static latens_status refuse(const char *feature, latens_error *error) {
    return LT_FAIL(error, LATENS_UNSUPPORTED, "%s is not supported", feature);
}

static latens_status check_model(const json_object *model, latens_error *error) {
    const char *type = "BPE"; /* early files leave it out */
    LT_TRY(lt_json_get_string(model, "type", &type, NULL, error));
    if (strcmp(type, "BPE") != 0)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "the %s model is not supported, only byte-level BPE", type);
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < LT_COUNT(affixes); i++)
        if (lt_json_get(model, affixes[i]) && !lt_json_is(lt_json_get(model, affixes[i]), ""))
            return refuse(affixes[i], error);
    if (lt_json_get(model, "merges"))
        return LT_FAIL_JSON(error, lt_json_get(model, "merges"), "merges", "an array");
    double dropout = 0;
    LT_TRY(lt_json_get_double(model, "dropout", 0, 1, &dropout, error));
    return dropout == 0 ? LATENS_OK : refuse("dropout", error);
}

static latens_status read_model_options(const json_object *model, lt_vocabulary *vocabulary,
                                        latens_error *error) {
    LT_TRY(lt_json_get_bool(model, "ignore_merges", &vocabulary->whole_words, error));
    bool complete = true;
    for (size_t byte = 0; byte < LT_COUNT(vocabulary->byte_tokens); byte++)
        complete &= vocabulary->byte_tokens[byte] >= 0;
    if (complete) /* the other options say what becomes of a byte without a token */
        return LATENS_OK;
    bool byte_fallback = false;
    const char *unknown = NULL;
    size_t length = 0;
    LT_TRY(lt_json_get_bool(model, "byte_fallback", &byte_fallback, error));
    LT_TRY(lt_json_get_bool(model, "fuse_unk", &vocabulary->fuse_unknown, error));
    LT_TRY(lt_json_get_string(model, "unk_token", &unknown, &length, error));
    if (byte_fallback)
        return refuse("byte_fallback", error);
    if (unknown)
        LT_TRY(lt_vocabulary_find_spelled(vocabulary, unknown, length, &vocabulary->unknown_token, error));
    if (unknown && vocabulary->unknown_token < 0)
        return LT_FAIL(error, LATENS_INVALID, "the unk_token '%s' is not in the vocabulary", unknown);
    return LATENS_OK;
}

static latens_status resolve_merges(const loader *file, lt_vocabulary *vocabulary, latens_error *error) {
    LT_TRY(lt_vocabulary_reserve_merges(vocabulary, file->merges.count, error));
    const char *bytes = file->merge_bytes.data;
    for (size_t rank = 0; rank < file->merges.count; rank++) {
        merge_text merge = file->merges.items[rank];
        size_t length = merge.left + merge.right;
        int32_t left = lt_vocabulary_find(vocabulary, LT_PIECE_BYTES, bytes, merge.left);
        int32_t right = lt_vocabulary_find(vocabulary, LT_PIECE_BYTES, bytes + merge.left, merge.right);
        int32_t token = lt_vocabulary_find(vocabulary, LT_PIECE_BYTES, bytes, length);
        if (left < 0 || right < 0 || token < 0)
            return LT_FAIL(error, LATENS_INVALID,
                           "the merge into '%.*s' needs a token that the vocabulary lacks",
                           (int)LT_MIN(length, 64), bytes);
        lt_vocabulary_add_merge(vocabulary, left, right, (uint32_t)rank, token);
        bytes += length;
    }
    return LATENS_OK;
}

static latens_status read_added_tokens(const loader *file, latens_error *error) {
    json_object *entries = NULL;
    LT_TRY(lt_json_get_array(file->root, "added_tokens", &entries, error));
    for (size_t i = 0; entries && i < json_object_array_length(entries); i++) {
        lt_added_token token = {0};
        LT_TRY(lt_read_added_token(json_object_array_get_idx(entries, i), &token, error));
        LT_TRY(lt_tokenizer_add_token(file->tokenizer, token, error));
    }
    return LATENS_OK;
}

/* The four stages around the model are each one step with a "type", or a Sequence of them. */
typedef struct stage {
    const char *key, *sequence_key;
    latens_status (*read_step)(latens_tokenizer *tokenizer, const char *type, const json_object *step,
                               latens_error *error);
} stage;

static latens_status read_normalizer(latens_tokenizer *tokenizer, const char *type, const json_object *step,
                                     latens_error *error) {
    (void)step;
    return lt_normalizer_add(&tokenizer->normalizer, type) ? LATENS_OK : refuse(type, error);
}

static latens_status read_pre_tokenizer(latens_tokenizer *tokenizer, const char *type,
                                        const json_object *step, latens_error *error) {
    return lt_splitter_read_step(&tokenizer->splitter, type, step, error);
}

static latens_status read_decoder(latens_tokenizer *tokenizer, const char *type, const json_object *step,
                                  latens_error *error) {
    (void)tokenizer, (void)step;
    return strcmp(type, "ByteLevel") == 0 ? LATENS_OK : refuse(type, error);
}

static latens_status append_template_token(const json_object *step, const json_object *item,
                                           lt_token_list *tokens, latens_error *error) {
    const char *name;
    LT_TRY(lt_json_as_string(lt_json_get(lt_json_get(item, "SpecialToken"), "id"), "id", &name, NULL, error));
    const json_object *ids = lt_json_get(lt_json_get(lt_json_get(step, "special_tokens"), name), "ids");
    if (!json_object_is_type(ids, json_type_array))
        return LT_FAIL(error, LATENS_INVALID, "the template's token '%s' has no ids", name);
    for (size_t i = 0; i < json_object_array_length(ids); i++) {
        int64_t id;
        LT_TRY(lt_json_as_int64(json_object_array_get_idx(ids, i), "ids", 0, LT_MAX_TOKEN_ID, &id, error));
        if (!LT_VEC_PUSH(tokens, (int32_t)id))
            return LT_FAIL_MEMORY(error);
    }
    return LATENS_OK;
}

static latens_status read_post_processor(latens_tokenizer *tokenizer, const char *type,
                                         const json_object *step, latens_error *error) {
    if (strcmp(type, "ByteLevel") == 0) /* it only adjusts offsets */
        return LATENS_OK;
    if (strcmp(type, "TemplateProcessing") != 0)
        return refuse(type, error);
    if (tokenizer->prefix.count || tokenizer->suffix.count)
        return refuse("a second TemplateProcessing", error);
    json_object *items = NULL;
    LT_TRY(lt_json_get_array(step, "single", &items, error));
    int texts = 0;
    for (size_t i = 0; items && i < json_object_array_length(items); i++) {
        const json_object *item = json_object_array_get_idx(items, i);
        if (lt_json_get(item, "Sequence"))
            texts++;
        else
            LT_TRY(append_template_token(step, item, texts ? &tokenizer->suffix : &tokenizer->prefix, error));
    }
    return texts == 1 ? LATENS_OK : refuse("a template that does not hold the text exactly once", error);
}

static latens_status read_steps(latens_tokenizer *tokenizer, const stage *kind, const json_object *step,
                                latens_error *error) {
    const char *type;
    LT_TRY(lt_json_as_string(lt_json_get(step, "type"), "type", &type, NULL, error));
    if (strcmp(type, "Sequence") != 0)
        return kind->read_step(tokenizer, type, step, error);
    json_object *steps = NULL;
    LT_TRY(lt_json_get_array(step, kind->sequence_key, &steps, error));
    for (size_t i = 0; steps && i < json_object_array_length(steps); i++)
        LT_TRY(read_steps(tokenizer, kind, json_object_array_get_idx(steps, i), error));
    return LATENS_OK;
}

static latens_status read_stages(const loader *file, latens_error *error) {
    static const stage stages[] = {{"normalizer", "normalizers", read_normalizer},
                                   {"pre_tokenizer", "pretokenizers", read_pre_tokenizer},
                                   {"post_processor", "processors", read_post_processor},
                                   {"decoder", "decoders", read_decoder}};
    for (size_t i = 0; i < LT_COUNT(stages); i++) {
        const json_object *step = lt_json_get(file->root, stages[i].key);
        latens_status status = step ? read_steps(file->tokenizer, &stages[i], step, error) : LATENS_OK;
        if (status != LATENS_OK) {
            lt_error_prefix(error, "%s", stages[i].key);
            return status;
        }
    }
    if (!file->tokenizer->splitter.byte_level)
        return refuse("a pre_tokenizer without ByteLevel", error);
    return LATENS_OK;
}

/* "truncation" and "padding" are ignored, as transformers does unless a call asks for them. */
static latens_status load(loader *file, latens_error *error) {
    lt_vocabulary *vocabulary = &file->tokenizer->vocabulary;
    if (!file->root || !file->model)
        return LT_FAIL_MEMORY(error);
    LT_TRY(read_members(file, error));
    LT_TRY(check_model(file->model, error));
    LT_TRY(read_stages(file, error));
    LT_TRY(lt_vocabulary_index(vocabulary, error));
    LT_TRY(read_model_options(file->model, vocabulary, error));
    LT_TRY(resolve_merges(file, vocabulary, error));
    return read_added_tokens(file, error);
}

latens_status lt_read_tokenizer_json(latens_tokenizer *tokenizer, const char *text, size_t length,
                                     latens_error *error) {
    loader file = {.tokenizer = tokenizer,
                   .reader = lt_json_reader_of(text, length),
                   .root = json_object_new_object(),
                   .model = json_object_new_object()};
    latens_status status = load(&file, error);
    json_object_put(file.root);
    json_object_put(file.model);
    lt_buffer_free(&file.key);
    lt_buffer_free(&file.text);
    lt_buffer_free(&file.merge_bytes);
    free(file.merges.items);
    return status;
}
