/* Finding a checkpoint's chat templates, in the places and the order that transformers uses. */
#include "base/file.h"
#include "text/chat.h"

#include <stdlib.h>
#include <string.h>

/* `where` names the source in errors. */
static latens_status compile(lt_chat_template *template, const char *where, const char *source,
                             latens_error *error) {
    LT_TRY(lt_refuse_lfs_pointer(where, source, strlen(source), error));
    template->source = strdup(source + lt_byte_order_mark(source, strlen(source)));
    if (!template->source)
        return LT_FAIL_MEMORY(error);
    latens_status status =
        lt_jinja_parse(template->source, strlen(template->source), &template->jinja, error);
    if (status == LATENS_OK && strstr(template->source, LT_TYPESCRIPT_TOOLS))
        status = lt_jinja_parse(lt_typescript_tools_template, strlen(lt_typescript_tools_template),
                                &template->typescript_tools, error);
    if (status != LATENS_OK)
        lt_error_prefix(error, "%s", where);
    return status;
}

/* Each of the loaders leaves a template as it is when it has been found already, or is not there. */

static latens_status load_file(lt_chat_template *template, const char *folder, const char *name,
                               latens_error *error) {
    if (template->source || !lt_file_exists(folder, name))
        return LATENS_OK;
    char *path = lt_path_join(folder, name);
    lt_buffer source = {0};
    latens_status status = path ? lt_file_read(path, &source, error) : LT_FAIL_MEMORY(error);
    if (status == LATENS_OK)
        status = compile(template, path, source.data, error);
    lt_buffer_free(&source);
    free(path);
    return status;
}

static latens_status load_string(lt_chat_template *template, const json_object *json, latens_error *error) {
    if (template->source || !json)
        return LATENS_OK;
    const char *source;
    LT_TRY(lt_json_as_string(json, "chat_template", &source, NULL, error));
    return compile(template, "chat_template", source, error);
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

static latens_status load_json(latens_chat *chat, const char *folder, const char *name, latens_error *error) {
    if (chat->plain.source)
        return LATENS_OK;
    json_object *config;
    LT_TRY(lt_json_load_optional(folder, name, &config, error));
    const json_object *field = lt_json_get(config, "chat_template");
    latens_status status = load_string(&chat->plain, named_template(field, "default"), error);
    if (status == LATENS_OK)
        status = load_string(&chat->with_tools, named_template(field, "tool_use"), error);
    if (status != LATENS_OK)
        lt_error_prefix(error, "%s/%s", folder, name);
    json_object_put(config);
    return status;
}

static latens_status load_built_in(lt_chat_template *template, const char *folder, latens_error *error) {
    if (template->source)
        return LATENS_OK;
    json_object *config;
    LT_TRY(lt_json_load_optional(folder, "config.json", &config, error));
    const json_object *type = lt_json_get(config, "model_type");
    const char *source = lt_json_is(type, "deepseek_v32") ? lt_deepseek_v32_template
                         : lt_json_is(type, "kimi_k3")    ? lt_kimi_k3_template
                                                          : NULL;
    json_object_put(config);
    template->is_built_in = source != NULL;
    template->keeps_parts_apart = source == lt_kimi_k3_template;
    return source ? compile(template, "built-in template", source, error) : LATENS_OK;
}

static latens_status load_folder(latens_chat *chat, const char *folder, latens_error *error) {
    LT_TRY(load_file(&chat->plain, folder, "chat_template.jinja", error));
    LT_TRY(load_file(&chat->with_tools, folder, "additional_chat_templates/tool_use.jinja", error));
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

latens_status latens_chat_load(const char *folder, const latens_tokenizer *tokenizer,
                               const char *template_source, latens_chat **chat, latens_error *error) {
    *chat = NULL;
    if (!tokenizer || (!folder && !template_source))
        return LT_FAIL(error, LATENS_INVALID, "a chat format needs a tokenizer, and a folder or a template");
    latens_chat *made = calloc(1, sizeof *made);
    if (!made)
        return LT_FAIL_MEMORY(error);
    made->tokenizer = tokenizer;
    latens_status status = template_source ? compile(&made->plain, "chat template", template_source, error)
                                           : load_folder(made, folder, error);
    if (status != LATENS_OK) {
        latens_chat_destroy(made);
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

void latens_chat_destroy(latens_chat *chat) {
    if (!chat)
        return;
    free_template(&chat->plain);
    free_template(&chat->with_tools);
    free(chat);
}
