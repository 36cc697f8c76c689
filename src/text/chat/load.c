/* Finding a checkpoint's chat templates, in the places and the order that transformers uses. */
#include "base/file.h"
#include "base/json_reader.h"
#include "base/util.h"
#include "text/chat/chat.h"
#include "text/tokenizer/cache.h"

#include <stdlib.h>
#include <string.h>

enum { TOKEN_CACHE_MIB = 128 }; /* about 16 million tokens */

/* Whether the prompt is the same whatever the user says. An error page or an empty file in a template's place
 * is valid Jinja. A template that fails here counts as reading the messages. */
static bool ignores_messages(const lt_jinja *jinja) {
    static const char *const questions[] = {"What is it?", "Tell me more, please."};
    lt_jinja_output outputs[2] = {0};
    bool rendered = true;
    for (int i = 0; i < 2; i++) {
        lt_buffer text = {0};
        json_object *variables = NULL;
        lt_buffer_printf(&text,
                         "{\"messages\": [{\"role\": \"user\", \"content\": \"%s\"}], \"tools\": [], "
                         "\"bos_token\": \"\", \"eos_token\": \"\", \"add_generation_prompt\": true}",
                         questions[i]);
        lt_jinja_limits limits = {.steps = 1 << 20, .bytes = 1 << 24};
        rendered = rendered && !text.failed &&
                   lt_json_parse(text.data, text.length, &variables, NULL) == LATENS_OK &&
                   lt_jinja_render(jinja, variables, limits, &outputs[i], NULL) == LATENS_OK;
        json_object_put(variables);
        lt_buffer_free(&text);
    }
    bool same = rendered && strcmp(outputs[0].text.data, outputs[1].text.data) == 0;
    lt_jinja_output_free(&outputs[0]);
    lt_jinja_output_free(&outputs[1]);
    return same;
}

static latens_status compile(lt_chat_template *template, const char *source, latens_error *error) {
    template->source = strdup(source + lt_byte_order_mark(source, strlen(source)));
    if (!template->source)
        return LT_FAIL_MEMORY(error);
    LT_TRY(lt_jinja_parse(template->source, strlen(template->source), &template->jinja, error));
    if (ignores_messages(template->jinja))
        return LT_FAIL(error, LATENS_INVALID,
                       "this is no chat template, since it never prints the messages; download it again, or "
                       "pass another as --chat-template");
    if (strstr(template->source, LT_TYPESCRIPT_TOOLS))
        LT_TRY(lt_jinja_parse(lt_typescript_tools_template, strlen(lt_typescript_tools_template),
                              &template->typescript_tools, error));
    return LATENS_OK;
}

/* Each loader below does nothing if the template is already loaded, or if its source is absent. */

static latens_status load_string(lt_chat_template *template, const json_object *json, latens_error *error) {
    if (template->source || !json)
        return LATENS_OK;
    const char *source;
    LT_TRY(lt_json_as_string(json, "chat_template", &source, NULL, error));
    return compile(template, source, error);
}

/* The field is one template, a list of {"name", "template"}, or an object from names to templates. */
static const json_object *named_template(const json_object *field, const char *name) {
    if (json_object_is_type(field, json_type_object))
        return lt_json_get(field, name);
    if (!json_object_is_type(field, json_type_array))
        return strcmp(name, "default") == 0 ? field : NULL;
    for (size_t i = 0; i < json_object_array_length(field); i++) {
        const json_object *entry = json_object_array_get_idx(field, i);
        if (lt_json_is(lt_json_get(entry, "name"), name))
            return lt_json_get(entry, "template");
    }
    return NULL;
}

static latens_status load_field(latens_chat *chat, const json_object *field, latens_error *error) {
    LT_TRY(load_string(&chat->plain, named_template(field, "default"), error));
    return load_string(&chat->with_tools, named_template(field, "tool_use"), error);
}

/* A template's text, or JSON that holds the default one: a config, or the value of its "chat_template". */
static latens_status load_text(latens_chat *chat, lt_chat_template *template, const char *where,
                               const char *text, latens_error *error) {
    LT_TRY(lt_refuse_lfs_pointer(where, text, strlen(text), error));
    lt_json_reader reader = lt_json_reader_of(text, strlen(text));
    reader.allow_nonfinite = true;
    bool is_config = lt_json_peek(&reader) == '{' &&
                     lt_take_tag(&(lt_slice){reader.at + 1, reader.end}, "\"") &&
                     strstr(text, "\"chat_template\"");
    json_object *json = lt_json_read_value(&reader), *field = lt_json_get(json, "chat_template");
    latens_status status = lt_json_finish(&reader, error);
    if (template == &chat->plain && status == LATENS_OK) {
        status = load_field(chat, field ? field : json, error);
        if (status == LATENS_OK && !template->source)
            status = LT_FAIL(error, LATENS_INVALID, "this is JSON without a 'chat_template'");
    } else if (!is_config || status == LATENS_OK) {
        status = compile(template, text, error);
    }
    json_object_put(json);
    if (status != LATENS_OK)
        lt_error_prefix(error, "%s", where);
    return status;
}

static latens_status load_file(latens_chat *chat, lt_chat_template *template, const char *folder,
                               const char *name, latens_error *error) {
    if (template->source || !lt_file_is_listed(folder, name))
        return LATENS_OK;
    char *path = lt_path_join(folder, name);
    lt_buffer source = {0};
    latens_status status = path ? lt_file_read(path, &source, error) : LT_FAIL_MEMORY(error);
    if (status == LATENS_OK)
        status = load_text(chat, template, path, source.data, error);
    lt_buffer_free(&source);
    free(path);
    return status;
}

static latens_status load_json(latens_chat *chat, const char *folder, const char *name, latens_error *error) {
    if (chat->plain.source)
        return LATENS_OK;
    json_object *config;
    LT_TRY(lt_json_load_optional(folder, name, &config, error));
    latens_status status = load_field(chat, lt_json_get(config, "chat_template"), error);
    if (status != LATENS_OK)
        lt_error_prefix(error, "%s/%s: chat_template", folder, name);
    json_object_put(config);
    return status;
}

static latens_status load_built_in(lt_chat_template *template, const char *folder, latens_error *error) {
    static const struct {
        const char *model_type, *settings, *source;
        bool keeps_parts_apart, guards_added_tokens, has_updated_tools;
    } formats[] = {{"deepseek_v32", "", lt_deepseek_v32_template},
                   {"deepseek_v4", "{% set v41 = false %}", lt_deepseek_v4_template,
                    .keeps_parts_apart = true, .guards_added_tokens = true},
                   {"deepseek_v41", "{% set v41 = true %}", lt_deepseek_v4_template,
                    .keeps_parts_apart = true, .guards_added_tokens = true, .has_updated_tools = true},
                   {"kimi_k3", "{% set efforts = ['low', 'high', 'max'] %}", lt_kimi_k3_template,
                    .keeps_parts_apart = true},
                   {"kimi_k31", "{% set efforts = ['low', 'medium', 'high', 'max'] %}", lt_kimi_k3_template,
                    .keeps_parts_apart = true}};
    if (template->source)
        return LATENS_OK;
    json_object *config;
    LT_TRY(lt_json_load_optional(folder, "config.json", &config, error));
    size_t i = 0;
    while (i < LT_COUNT(formats) && !lt_json_is(lt_json_get(config, "model_type"), formats[i].model_type))
        i++;
    json_object_put(config);
    if (i == LT_COUNT(formats))
        return LATENS_OK;
    template->is_built_in = true;
    template->has_updated_tools = formats[i].has_updated_tools;
    template->keeps_parts_apart = formats[i].keeps_parts_apart;
    template->guards_added_tokens = formats[i].guards_added_tokens;
    lt_buffer source = {0};
    lt_buffer_printf(&source, "%s%s", formats[i].settings, formats[i].source);
    latens_status status = source.failed ? LT_FAIL_MEMORY(error) : compile(template, source.data, error);
    lt_buffer_free(&source);
    return status;
}

static latens_status load_folder(latens_chat *chat, const char *folder, latens_error *error) {
    LT_TRY(load_file(chat, &chat->plain, folder, "chat_template.jinja", error));
    LT_TRY(load_file(chat, &chat->with_tools, folder, "additional_chat_templates/tool_use.jinja", error));
    LT_TRY(load_json(chat, folder, "chat_template.json", error));
    LT_TRY(load_json(chat, folder, "tokenizer_config.json", error));
    LT_TRY(load_built_in(&chat->plain, folder, error));
    if (!chat->plain.source)
        return LT_FAIL(
            error, LATENS_NOT_FOUND,
            "%s has no chat template in chat_template.jinja, chat_template.json or tokenizer_config.json",
            folder);
    return LATENS_OK;
}

latens_status lt_chat_load(const char *folder, const latens_tokenizer *tokenizer, const char *template_source,
                           latens_chat **chat, latens_error *error) {
    *chat = NULL;
    if (!tokenizer || (!folder && !template_source))
        return LT_FAIL(error, LATENS_INVALID, "a chat format needs a tokenizer, and a folder or a template");
    latens_chat *made = calloc(1, sizeof *made);
    if (!made)
        return LT_FAIL_MEMORY(error);
    made->tokenizer = tokenizer;
    made->tag_suffix = lt_find_tag_suffix(tokenizer);
    latens_status status = template_source
                               ? load_text(made, &made->plain, "chat template", template_source, error)
                               : load_folder(made, folder, error);
    if (status == LATENS_OK)
        status = lt_token_cache_create(TOKEN_CACHE_MIB * LT_MIB, &made->token_cache, error);
    if (status != LATENS_OK) {
        lt_chat_destroy(made);
        return status;
    }
    lt_chat_probe(made, &made->plain);
    lt_chat_probe(made, &made->with_tools);
    *chat = made;
    return LATENS_OK;
}

static void free_template(lt_chat_template *template) {
    free(template->source);
    lt_jinja_destroy(template->jinja);
    lt_jinja_destroy(template->typescript_tools);
}

void lt_chat_destroy(latens_chat *chat) {
    if (!chat)
        return;
    free_template(&chat->plain);
    free_template(&chat->with_tools);
    lt_token_cache_destroy(chat->token_cache);
    free(chat);
}
