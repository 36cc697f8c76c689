/* latens serve and latens run-batch: the OpenAI-compatible routes, over HTTP and from a file. */
#include "cli/chat_model.h"

#include "base/file.h"
#include "base/json.h"
#include "base/util.h"
#include "server/api_store.h"
#include "server/batch.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct settings {
    const char *model, *host, *root_path, *input_file, *output_file, *chat_template, *allowed_origins,
        *allowed_hosts, *template_variables;
    cli_list names, api_keys;
    int64_t port, max_body_bytes, max_memory_bytes, max_sequences, max_tokenize_tokens, idle_seconds,
        shutdown_seconds;
    latens_reply_format reply_format;
    bool trust_special_tokens, trusts_request_templates, auto_tool_choice, hides_forbidden_tools,
        tokens_as_ids, always_includes_usage, takes_forwarded_prompts, names_every_reply, reports_times,
        quiet;
} settings;

/* Parses the flags that `serve` and `run-batch` share, and the command's `own`. */
static latens_status parse(cli_call *call, const cli_flag *own, size_t own_count, settings *s,
                           latens_error *error) {
    *s = (settings){.host = "127.0.0.1",
                    .port = 8000,
                    .max_body_bytes = 32 * LT_MIB,
                    .max_memory_bytes = LT_GIB,
                    .max_sequences = 4096,
                    .idle_seconds = 75,
                    .shutdown_seconds = 30,
                    .reply_format.size = sizeof s->reply_format,
                    .auto_tool_choice = true};
    const cli_flag shared[] = {
        {"served-model-name", "NAME...", "What requests call the model, in place of MODEL.",
         .list = &s->names},
        CLI_CHAT_TEMPLATE_FLAG(&s->chat_template),
        {"default-chat-template-kwargs", "JSON", "Template variables for requests that do not set them.",
         .text = &s->template_variables},
        {"trust-special-tokens", NULL, "Read special tokens inside messages as tokens, as transformers does.",
         .on = &s->trust_special_tokens},
        {"trust-request-chat-template", NULL, "Let a request bring its own `chat_template`.",
         .on = &s->trusts_request_templates},
        {"enable-auto-tool-choice", NULL,
         "Let the model call tools. --no-enable-auto-tool-choice refuses them.", .on = &s->auto_tool_choice},
        {"exclude-tools-when-tool-choice-none", NULL,
         "Leave the tools out of such a prompt, which loses its cached prefix.",
         .on = &s->hides_forbidden_tools},
        {"tool-call-parser", "NAME",
         "How the model writes tool calls, or none. By default, as its template does.",
         .text = &s->reply_format.tool_call_parser},
        {"reasoning-parser", "NAME", "How it marks reasoning, or none. By default, as its template does.",
         .text = &s->reply_format.reasoning_parser},
        {"return-tokens-as-token-ids", NULL, "Log-probabilities name tokens as token_id:123.",
         .on = &s->tokens_as_ids},
        {"max-request-memory-bytes", "BYTES",
         "Memory for all bodies, requests and unread replies, and at least four bodies.",
         .integer = &s->max_memory_bytes, .min = LT_MIB, .max = 1e13},
        {"max-num-queued-reqs", "N", "Most sequences running and waiting; further requests get 429.",
         .integer = &s->max_sequences, .min = 1, .max = 1e6},
    };
    cli_flag *flags = lt_arena_alloc(&call->arena, own_count + LT_COUNT(shared), sizeof *flags);
    if (!flags)
        return LT_FAIL_MEMORY(error);
    memcpy(flags, own, own_count * sizeof *own);
    memcpy(flags + own_count, shared, sizeof shared);
    return cli_parse(
        call, &(cli_syntax){{{"MODEL", &s->model, true}}, flags, own_count + LT_COUNT(shared), true}, error);
}

static latens_status parse_serve(cli_call *call, settings *s, latens_error *error) {
    const cli_flag own[] = {
        {"host", "HOST", "The address to listen on; 0.0.0.0 is all of them.", .text = &s->host},
        {"port", "PORT", "0 picks a free one.", .integer = &s->port, .max = 65535},
        {"root-path", "PATH", "Answer under this prefix too.", .text = &s->root_path},
        {"api-key", "KEY...", "Require one of these keys. Also read from LATENS_API_KEY or VLLM_API_KEY.",
         .list = &s->api_keys},
        {"allowed-origins", "JSON",
         "The web origins that may call the server. By default local ones, or all if it has an API key.",
         .text = &s->allowed_origins},
        {"allowed-hosts", "JSON",
         "Host names, beside the local ones, that a keyless server on loopback answers to.",
         .text = &s->allowed_hosts},
        {"enable-force-include-usage", NULL, "Every chunk of a stream has `usage`.",
         .on = &s->always_includes_usage},
        {"enable-prompt-token-ids", NULL,
         "A chat's `kv_transfer_params.prompt_token_ids` replace its prompt.",
         .on = &s->takes_forwarded_prompts},
        {"enable-request-id-headers", NULL, "Every reply has an X-Request-Id.", .on = &s->names_every_reply},
        {"enable-per-request-metrics", NULL, "Completions and chats report their times in `metrics`.",
         .on = &s->reports_times},
        {"max-tokenize-tokens", "N", "Most tokens from /tokenize, if positive.",
         .integer = &s->max_tokenize_tokens, .min = -1, .max = INT32_MAX},
        {"max-body-bytes", "BYTES", "The largest request body.", .integer = &s->max_body_bytes, .min = 1,
         .max = LT_GIB},
        {"idle-timeout", "SECONDS", "Close a connection that has been idle, or has read nothing, this long.",
         .integer = &s->idle_seconds, .min = 1, .max = 86400},
        {"shutdown-timeout", "SECONDS", "How long open requests may take after SIGTERM or SIGINT.",
         .integer = &s->shutdown_seconds, .max = 86400},
        {"disable-log-requests", NULL, "Do not log a line for each request.", .on = &s->quiet},
    };
    return parse(call, own, LT_COUNT(own), s, error);
}

static latens_status copy_strings(lt_arena *arena, const json_object *array, server_strings *strings,
                                  latens_error *error) {
    if (!json_object_is_type(array, json_type_array))
        return LT_FAIL_JSON(error, array, "the list", "an array");
    size_t count = json_object_array_length(array), length;
    const char **items = lt_arena_alloc(arena, count, sizeof *items), *text;
    if (!items)
        return LT_FAIL_MEMORY(error);
    for (size_t i = 0; i < count; i++) {
        LT_TRY(lt_json_as_string(json_object_array_get_idx(array, i), "an item", &text, &length, error));
        items[i] = lt_arena_strndup(arena, text, length);
        if (!items[i])
            return LT_FAIL_MEMORY(error);
    }
    *strings = (server_strings){items, count};
    return LATENS_OK;
}

/* Parses a flag's JSON array of strings. `text` may be NULL, and `usage` goes into the error. */
static latens_status read_list(cli_call *call, const char *text, const char *usage, server_strings *list,
                               latens_error *error) {
    if (!text)
        return LATENS_OK;
    json_object *json = NULL;
    latens_status status = lt_json_parse(text, strlen(text), &json, error);
    if (status == LATENS_OK)
        status = copy_strings(&call->arena, json, list, error);
    json_object_put(json);
    if (status != LATENS_OK)
        lt_error_prefix(error, "%s", usage);
    return status;
}

static latens_status check_template_variables(const char *text, latens_error *error) {
    json_object *json = NULL;
    bool valid = !text || (lt_json_parse(text, strlen(text), &json, NULL) == LATENS_OK &&
                           json_object_is_type(json, json_type_object));
    json_object_put(json);
    return valid
               ? LATENS_OK
               : LT_FAIL(error, LATENS_INVALID,
                         "--default-chat-template-kwargs takes JSON such as '{\"enable_thinking\": false}'");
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

/* What a command does once the model is loaded: it has a listener, or else a batch. */
typedef struct task {
    const server_socket *listener;
    lt_buffer input;
    size_t request_count;
    FILE *output;
} task;

/* The output was opened for appending, so that a model that fails to load leaves it as it was. */
static latens_status run_task(const server_config *config, const task *t, latens_error *error) {
    if (t->listener)
        return server_run(config, t->listener, error);
    struct stat file;
    if (fstat(fileno(t->output), &file) == 0 && S_ISREG(file.st_mode) && ftruncate(fileno(t->output), 0) != 0)
        return lt_file_error("empty", "the output file", error);
    return batch_run(config, &t->input, t->request_count, t->output, error);
}

static latens_status serve(const cli_chat_model *model, server_config config, const task *t,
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
    api_store responses;
    api_store_init(config.responses = &responses, config.max_memory_bytes / 4);
    latens_status status = run_task(&config, t, error);
    api_store_free(&responses);
    return status;
}

static latens_status load_and_serve(const cli_call *call, const settings *s, server_config config,
                                    const task *t, latens_error *error) {
    cli_chat_model model;
    LT_TRY(cli_chat_model_load(call, s->model, s->chat_template, &model, error));
    latens_status status = serve(&model, config, t, error);
    cli_chat_model_free(&model);
    return status;
}

static latens_status read_prompt_limit(size_t *limit, latens_error *error) {
    const char *text = getenv("VLLM_MAX_COMPLETION_PROMPTS");
    if (!text || !*text)
        return LATENS_OK;
    char *end;
    long number = strtol(text, &end, 10);
    *limit = (size_t)number;
    return !*end && number > 0
               ? LATENS_OK
               : LT_FAIL(error, LATENS_INVALID,
                         "VLLM_MAX_COMPLETION_PROMPTS must be a positive integer, not '%s'", text);
}

static latens_status configure(const cli_call *call, settings *s, server_config *config,
                               latens_error *error) {
    LT_TRY(latens_chat_reply_format(NULL, &s->reply_format, error)); /* a wrong name must not cost a load */
    *config = (server_config){
        .trust_special_tokens = s->trust_special_tokens,
        .trusts_request_templates = s->trusts_request_templates,
        .reply_format = s->reply_format,
        .auto_tool_choice = s->auto_tool_choice,
        .hides_forbidden_tools = s->hides_forbidden_tools,
        .default_template_variables = s->template_variables,
        .tokens_as_ids = s->tokens_as_ids,
        .always_includes_usage = s->always_includes_usage,
        .takes_forwarded_prompts = s->takes_forwarded_prompts,
        .names_every_reply = s->names_every_reply,
        .max_tokenize_tokens = (size_t)LT_MAX(s->max_tokenize_tokens, 0),
        .reports_times = s->reports_times,
        .model = s->model,
        .names = s->names.count ? (server_strings){s->names.items, s->names.count}
                                : (server_strings){&s->model, 1},
        .root_path = s->root_path,
        .max_body_bytes = (size_t)s->max_body_bytes,
        .max_memory_bytes = (size_t)LT_MAX(s->max_memory_bytes, 4 * s->max_body_bytes),
        .max_sequences = (size_t)s->max_sequences,
        .idle_seconds = (int)s->idle_seconds,
        .shutdown_seconds = (int)s->shutdown_seconds,
        .terminates_at_once = latens_launched_rank() == 0,
        .observer = call->observer,
        .log_requests = !s->quiet,
    };
    LT_TRY(read_prompt_limit(&config->max_prompts, error));
    return check_template_variables(s->template_variables, error);
}

/* A server outlives the reader of its log. And if it was started with a standard stream closed, a socket or a
 * pool file would get that descriptor, and the log with it. */
static void survive_closed_streams(void) {
    signal(SIGPIPE, SIG_IGN);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0)
            open("/dev/null", O_RDWR);
}

latens_status cli_serve(cli_call *call, latens_error *error) {
    settings s;
    survive_closed_streams();
    LT_TRY(parse_serve(call, &s, error));
    server_config config;
    LT_TRY(configure(call, &s, &config, error));
    const char *key;
    LT_TRY(read_keys(&s, &key, &config.api_keys, error));
    LT_TRY(read_list(call, s.allowed_origins,
                     "--allowed-origins takes JSON such as '[\"https://example.com\"]'",
                     &config.allowed_origins, error));
    LT_TRY(read_list(call, s.allowed_hosts, "--allowed-hosts takes JSON such as '[\"llm.example.com\"]'",
                     &config.allowed_hosts, error));

    LT_TRY(cli_start_ranks(call, s.model, true, error));

    server_socket listener;
    LT_TRY(server_listen(s.host, (int)s.port, &listener, error));
    latens_status status = load_and_serve(call, &s, config, &(task){.listener = &listener}, error);
    close(listener.fd);
    return status;
}

static latens_status open_batch(const settings *s, task *t, latens_error *error) {
    struct stat input, output;
    if (strstr(s->input_file, "://") || strstr(s->output_file, "://"))
        return LT_FAIL(error, LATENS_UNSUPPORTED, "run-batch takes files, not URLs; transfer them with curl");
    if (stat(s->input_file, &input) == 0 && stat(s->output_file, &output) == 0 && S_ISREG(input.st_mode) &&
        input.st_dev == output.st_dev && input.st_ino == output.st_ino)
        return LT_FAIL(error, LATENS_INVALID, "--output-file is the input file; name another");
    LT_TRY(lt_file_read(s->input_file, &t->input, error));
    latens_status status = batch_check(&t->input, &t->request_count, error);
    if (status != LATENS_OK) {
        lt_error_prefix(error, "%s", s->input_file);
        return status;
    }
    t->output = fopen(s->output_file, "ae");
    return t->output ? LATENS_OK : lt_file_error("write", s->output_file, error);
}

latens_status cli_run_batch(cli_call *call, latens_error *error) {
    settings s;
    const cli_flag own[] = {
        {"input-file", "FILE", "Requests in OpenAI's batch format, one to a line.", .text = &s.input_file,
         .required = true, .alias = "i"},
        {"output-file", "FILE", "Gets a line for each, in the same order.", .text = &s.output_file,
         .required = true, .alias = "o"},
    };
    server_config config;
    LT_TRY(parse(call, own, LT_COUNT(own), &s, error));
    LT_TRY(configure(call, &s, &config, error));
    LT_TRY(cli_start_ranks(call, s.model, false, error));
    task t = {0};
    latens_status status = open_batch(&s, &t, error);
    if (status == LATENS_OK)
        status = load_and_serve(call, &s, config, &t, error);
    if (t.output && fclose(t.output) != 0 && status == LATENS_OK)
        status = lt_file_error("write", s.output_file, error);
    lt_buffer_free(&t.input);
    return status;
}
