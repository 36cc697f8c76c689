/* An engine together with its chat format, for `serve` and `run`. */
#ifndef LT_CLI_CHAT_MODEL_H
#define LT_CLI_CHAT_MODEL_H

#include "command/command.h"

#define CLI_CHAT_TEMPLATE_FLAG(destination)                                                 \
    {                                                                                       \
        "chat-template", "FILE", "A Jinja template, or its text, in place of the model's.", \
            .text = (destination)                                                           \
    }

typedef struct cli_chat_model {
    latens_engine *engine;
    latens_chat *chat;    /* NULL if the checkpoint has no usable template */
    latens_error no_chat; /* why `chat` is NULL */
} cli_chat_model;

/* `chat_template` is the flag's value, or NULL. One that was given must work. */
latens_status cli_chat_model_load(const cli_call *call, const char *name, const char *chat_template,
                                  cli_chat_model *model, latens_error *error);
void cli_chat_model_free(cli_chat_model *model);

#endif
