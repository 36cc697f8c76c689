#include "cli/chat_model.h"

#include "base/file.h"

#include <string.h>

static bool names_file(const char *flag) {
    return !strstr(flag, "{{") && !strstr(flag, "{%");
}

static latens_status read_template(const char *flag, lt_buffer *source, latens_error *error) {
    if (names_file(flag))
        return lt_file_read(flag, source, error);
    lt_buffer_puts(source, flag);
    return source->failed ? LT_FAIL_MEMORY(error) : LATENS_OK;
}

static latens_status load_chat(cli_chat_model *model, const char *source, latens_error *error) {
    const latens_engine_info *info = latens_engine_describe(model->engine);
    if (!info->tokenizer)
        return LT_FAIL(error, LATENS_NOT_FOUND, "%s has no tokenizer", info->folder);
    return latens_chat_load(info->folder, info->tokenizer, source, &model->chat, error);
}

/* The template is read first, so that a wrong path does not cost a load. */
static latens_status load(const cli_call *call, const char *name, const char *chat_template,
                          lt_buffer *source, cli_chat_model *model, latens_error *error) {
    if (chat_template)
        LT_TRY(read_template(chat_template, source, error));
    LT_TRY(latens_engine_create(name, call->options, &model->engine, error));
    latens_status status = load_chat(model, source->data, &model->no_chat);
    if (status != LATENS_OK && chat_template)
        return LT_FAIL(error, status, "--chat-template %s: %s",
                       names_file(chat_template) ? chat_template : "TEXT", model->no_chat.message);
    /* A checkpoint without a usable template still completes text, but a damaged one is not served. */
    if (status != LATENS_OK && status != LATENS_NOT_FOUND && status != LATENS_UNSUPPORTED)
        return LT_FAIL(error, status, "%s", model->no_chat.message);
    return LATENS_OK;
}

latens_status cli_chat_model_load(const cli_call *call, const char *name, const char *chat_template,
                                  cli_chat_model *model, latens_error *error) {
    *model = (cli_chat_model){0};
    lt_buffer source = {0};
    latens_status status = load(call, name, chat_template, &source, model, error);
    lt_buffer_free(&source);
    if (status != LATENS_OK)
        cli_chat_model_free(model);
    return status;
}

void cli_chat_model_free(cli_chat_model *model) {
    latens_chat_destroy(model->chat);
    latens_engine_destroy(model->engine);
}
