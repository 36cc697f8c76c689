/* latens serve: the OpenAI-compatible server. */
#include "cli/chat_model.h"

#include "base/json.h"
#include "base/util.h"
#include "server/server.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct settings {
    const char *model, *host, *chat_template, *allowed_origins;
    cli_list names, api_keys;
    int64_t port, max_body_bytes, max_sequences, idle_seconds, shutdown_seconds;
    latens_reply_format reply_format;
    bool trust_special_tokens, auto_tool_choice, quiet;
} settings;

static latens_status parse(cli_call *call, settings *s, latens_error *error) {
    *s = (settings){.host = "127.0.0.1",
                    .port = 8000,
                    .allowed_origins = "[\"*\"]",
                    .max_body_bytes = 32 * LT_MIB,
                    .max_sequences = 4096,
                    .idle_seconds = 75,
                    .shutdown_seconds = 30,
                    .reply_format.size = sizeof s->reply_format,
                    .auto_tool_choice = true};
    const cli_flag flags[] = {
        {"host", "HOST", "The address to listen on; 0.0.0.0 is all of them.", .text = &s->host},
        {"port", "PORT", "0 picks a free one.", .integer = &s->port, .max = 65535},
        {"served-model-name", "NAME...", "What requests call the model, in place of MODEL.",
         .list = &s->names},
        {"api-key", "KEY...", "Require one of these keys. Also read from LATENS_API_KEY or VLLM_API_KEY.",
         .list = &s->api_keys},
        {"allowed-origins", "JSON", "The web origins that may call the server.", .text = &s->allowed_origins},
        CLI_CHAT_TEMPLATE_FLAG(&s->chat_template),
        {"trust-special-tokens", NULL, "Read special tokens inside messages as tokens, as transformers does.",
         .on = &s->trust_special_tokens},
        {"enable-auto-tool-choice", NULL,
         "Let the model call tools. --no-enable-auto-tool-choice refuses them.", .on = &s->auto_tool_choice},
        {"tool-call-parser", "NAME",
         "How the model writes tool calls, or none. By default, as its template does.",
         .text = &s->reply_format.tool_call_parser},
        {"reasoning-parser", "NAME", "How it marks reasoning, or none. By default, as its template does.",
         .text = &s->reply_format.reasoning_parser},
        {"max-body-bytes", "BYTES", "The largest request body.", .integer = &s->max_body_bytes, .min = 1,
         .max = LT_GIB},
        {"max-num-queued-reqs", "N", "Most sequences running and waiting; further requests get 429.",
         .integer = &s->max_sequences, .min = 1, .max = 1e6},
        {"idle-timeout", "SECONDS", "Close a connection that has been idle, or has read nothing, this long.",
         .integer = &s->idle_seconds, .min = 1, .max = 86400},
        {"shutdown-timeout", "SECONDS", "How long open requests may take after SIGTERM or SIGINT.",
         .integer = &s->shutdown_seconds, .max = 86400},
        {"disable-log-requests", NULL, "Do not log a line for each request.", .on = &s->quiet},
    };
    return cli_parse(call, &(cli_syntax){{{"MODEL", &s->model, true}}, flags, LT_COUNT(flags), true}, error);
}

static latens_status copy_strings(lt_arena *arena, const json_object *array, server_strings *strings,
                                  latens_error *error) {
    if (!json_object_is_type(array, json_type_array))
        return LT_FAIL_JSON(error, array, "origins", "an array");
    size_t count = json_object_array_length(array), length;
    const char **items = lt_arena_alloc(arena, count, sizeof *items), *text;
    if (!items)
        return LT_FAIL_MEMORY(error);
    for (size_t i = 0; i < count; i++) {
        LT_TRY(lt_json_as_string(json_object_array_get_idx(array, i), "origin", &text, &length, error));
        items[i] = lt_arena_strndup(arena, text, length);
        if (!items[i])
            return LT_FAIL_MEMORY(error);
    }
    *strings = (server_strings){items, count};
    return LATENS_OK;
}

static latens_status read_origins(cli_call *call, const char *text, server_strings *origins,
                                  latens_error *error) {
    json_object *json = NULL;
    latens_status status = lt_json_parse(text, strlen(text), &json, error);
    if (status == LATENS_OK)
        status = copy_strings(&call->arena, json, origins, error);
    json_object_put(json);
    if (status != LATENS_OK)
        lt_error_prefix(error, "--allowed-origins takes JSON such as '[\"https://example.com\"]'");
    return status;
}

/* The environment keeps a key out of the process list. An empty one is most likely an unset shell variable,
 * and must not leave the server open. */
static latens_status read_keys(const settings *s, const char **from_environment, server_strings *keys,
                               latens_error *error) {
    *from_environment = getenv(getenv("LATENS_API_KEY") ? "LATENS_API_KEY" : "VLLM_API_KEY");
    *keys = s->api_keys.count ? (server_strings){s->api_keys.items, s->api_keys.count}
                              : (server_strings){from_environment, *from_environment != NULL};
    for (size_t i = 0; i < keys->count; i++)
        if (!keys->items[i] || !*keys->items[i])
            return LT_FAIL(error, LATENS_INVALID,
                           "the API key is empty; set --api-key, LATENS_API_KEY or VLLM_API_KEY to a key, or "
                           "leave them unset");
    return LATENS_OK;
}

static latens_status serve(const cli_chat_model *model, server_config config, const server_socket *listener,
                           latens_error *error) {
    config.engine = model->engine;
    config.chat = model->chat;
    config.no_chat_reason = model->no_chat.message;
    LT_TRY(latens_chat_reply_format(model->chat, &config.reply_format, error));
    if (model->chat)
        lt_log(config.observer, LATENS_LOG_INFO, "tool-call parser %s, reasoning parser %s",
               config.reply_format.tool_call_parser, config.reply_format.reasoning_parser);
    else
        lt_log(config.observer, LATENS_LOG_WARNING, "chat requests will be refused: %s",
               model->no_chat.message);
    return server_run(&config, listener, error);
}

static latens_status load_and_serve(const cli_call *call, const settings *s, server_config config,
                                    const server_socket *listener, latens_error *error) {
    cli_chat_model model;
    LT_TRY(cli_chat_model_load(call, s->model, s->chat_template, &model, error));
    latens_status status = serve(&model, config, listener, error);
    cli_chat_model_free(&model);
    return status;
}

latens_status cli_serve(cli_call *call, latens_error *error) {
    settings s;
    LT_TRY(parse(call, &s, error));
    LT_TRY(latens_chat_reply_format(NULL, &s.reply_format, error)); /* a wrong name must not cost a load */
    server_config config = {
        .trust_special_tokens = s.trust_special_tokens,
        .reply_format = s.reply_format,
        .auto_tool_choice = s.auto_tool_choice,
        .model = s.model,
        .names =
            s.names.count ? (server_strings){s.names.items, s.names.count} : (server_strings){&s.model, 1},
        .max_body_bytes = (size_t)s.max_body_bytes,
        .max_sequences = (size_t)s.max_sequences,
        .idle_seconds = (int)s.idle_seconds,
        .shutdown_seconds = (int)s.shutdown_seconds,
        .terminates_at_once = latens_launched_rank() == 0,
        .observer = call->observer,
        .log_requests = !s.quiet,
    };
    const char *key;
    LT_TRY(read_keys(&s, &key, &config.api_keys, error));
    LT_TRY(read_origins(call, s.allowed_origins, &config.allowed_origins, error));

    LT_TRY(cli_start_ranks(call, s.model, true, error));

    server_socket listener;
    LT_TRY(server_listen(s.host, (int)s.port, &listener, error));
    latens_status status = load_and_serve(call, &s, config, &listener, error);
    close(listener.fd);
    return status;
}
