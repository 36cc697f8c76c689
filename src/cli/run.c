/* latens run: streams one answer, or chats. */
#include "cli/chat_model.h"

#include "base/json.h"
#include "base/util.h"
#include "cli/line_editor.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INTERRUPT_POLL_MS = 50 };

/* A number that is NaN or negative was not given, and the model's generation_config.json decides. */
typedef struct settings {
    const char *model, *prompt, *system_prompt, *chat_template;
    int64_t max_tokens, top_k;
    double temperature, top_p, min_p, repetition_penalty;
    cli_list stop;
    bool raw, ignore_eos;
} settings;

typedef struct session {
    const settings *settings;
    const latens_observer *observer;
    cli_chat_model model;
    lt_buffer messages; /* the history: a JSON array without its closing bracket */
    latens_reply_format format;
    latens_parser *parser; /* parses the current answer; NULL outside a chat */
    size_t printed_parts, printed_bytes;
} session;

static volatile sig_atomic_t interrupted;

static void on_interrupt(int number) {
    (void)number;
    interrupted = 1;
}

static latens_status parse(cli_call *call, settings *s, latens_error *error) {
    *s = (settings){.max_tokens = -1,
                    .top_k = -1,
                    .temperature = NAN,
                    .top_p = NAN,
                    .min_p = NAN,
                    .repetition_penalty = NAN};
    const cli_flag flags[] = {
        {"system-prompt", "TEXT", "A system message before the conversation.", .text = &s->system_prompt},
        {"raw", NULL, "Continue PROMPT as it is, without the chat template.", .on = &s->raw},
        CLI_CHAT_TEMPLATE_FLAG(&s->chat_template),
        {"max-tokens", "N", "Most tokens in an answer.", .integer = &s->max_tokens, .min = 1,
         .max = INT32_MAX},
        {"temperature", "T", "0 is greedy. This and the next four default to the model's own settings.",
         .number = &s->temperature, .max = 100},
        {"top-p", "P", "Sample from the likeliest tokens that add up to P.", .number = &s->top_p, .max = 1},
        {"top-k", "K", "Sample from the K likeliest tokens; 0 for all.", .integer = &s->top_k,
         .max = INT32_MAX},
        {"min-p", "P", "Drop tokens under P times as likely as the best.", .number = &s->min_p, .max = 1},
        {"repetition-penalty", "X", "Above 1 discourages repeats.", .number = &s->repetition_penalty,
         .max = 100},
        {"stop", "TEXT...", "Strings that end an answer.", .list = &s->stop},
        {"ignore-eos", NULL, "Go on past the end-of-sequence token.", .on = &s->ignore_eos},
    };
    cli_syntax syntax = {
        {{"MODEL", &s->model, true}, {"PROMPT", &s->prompt, false}}, flags, LT_COUNT(flags), true};
    LT_TRY(cli_parse(call, &syntax, error));
    if (s->raw && (!s->prompt || s->system_prompt || s->chat_template))
        return LT_FAIL(error, LATENS_INVALID,
                       "--raw needs a PROMPT, and takes no system prompt or chat template");
    return LATENS_OK;
}

static void override(float *field, double value) {
    if (!isnan(value))
        *field = (float)value;
}

static latens_request make_request(const session *s, const latens_prompt *prompt) {
    const settings *given = s->settings;
    latens_request request;
    latens_request_init(s->model.engine, &request, sizeof request);
    request.prompt = prompt->tokens;
    request.prompt_count = prompt->token_count;
    request.stable_count = prompt->stable_count;
    request.stop = given->stop.items;
    request.stop_count = given->stop.count;
    request.ignore_eos = given->ignore_eos;
    request.skip_special_tokens &= !s->format.has_special_tokens;
    if (given->max_tokens >= 0)
        request.max_tokens = (int32_t)given->max_tokens;
    if (given->top_k >= 0)
        request.top_k = (int32_t)given->top_k;
    override(&request.temperature, given->temperature);
    override(&request.top_p, given->top_p);
    override(&request.min_p, given->min_p);
    override(&request.repetition_penalty, given->repetition_penalty);
    return request;
}

/* Prints the answer's new text, with reasoning between <think> tags however the model marks it. */
static void print_new_parts(session *s) {
    for (const latens_part *part; (part = latens_parser_part(s->parser, s->printed_parts));
         s->printed_parts++) {
        bool reasons = part->kind == LATENS_PART_REASONING;
        fputs(reasons && !s->printed_bytes ? "<think>\n" : "", stdout);
        fwrite(part->text + s->printed_bytes, 1, part->length - s->printed_bytes, stdout);
        s->printed_bytes = part->complete ? 0 : part->length;
        if (!part->complete)
            return;
        fputs(reasons ? "\n</think>\n\n" : "", stdout);
    }
}

static void print_output(session *s, const latens_output *output) {
    bool last = output->finish != LATENS_FINISH_NONE;
    if (s->parser && latens_parser_push_generated(s->parser, output->text, output->text_tokens,
                                                  output->text_length, last, NULL) == LATENS_OK)
        print_new_parts(s);
    else if (s->parser)
        s->messages.failed = true;
    else if (output->text_length)
        fwrite(output->text, 1, output->text_length, stdout);
    fflush(stdout);
}

/* Prints the answer as it comes, and returns its last output. Ctrl-C ends the answer, not the program. */
static latens_output *stream_answer(session *s, uint64_t id) {
    interrupted = 0;
    void (*previous)(int) = signal(SIGINT, on_interrupt);
    latens_output *output = NULL;
    while (!output || output->finish == LATENS_FINISH_NONE) {
        latens_output_destroy(output);
        if (interrupted || ferror(stdout))
            latens_engine_cancel(s->model.engine, id);
        output = latens_engine_next(s->model.engine, INTERRUPT_POLL_MS);
        if (output)
            print_output(s, output);
    }
    signal(SIGINT, previous);
    putchar('\n');
    fflush(stdout);
    return output;
}

static void report_speed(const session *s, const latens_output *last) {
    if (last->generated_count > 1 && isatty(STDERR_FILENO))
        lt_log(s->observer, LATENS_LOG_INFO,
               "%zu prompt tokens (%zu cached), first token after %.0f ms, %zu tokens at %.1f tokens/s",
               last->prompt_count, last->cached_count, 1e3 * last->first_token_seconds, last->generated_count,
               (double)(last->generated_count - 1) / (last->seconds - last->first_token_seconds));
}

static latens_status generate(session *s, const latens_prompt *prompt, latens_error *error) {
    latens_request request = make_request(s, prompt);
    uint64_t id;
    LT_TRY(latens_engine_submit(s->model.engine, &request, &id, error));
    s->printed_parts = s->printed_bytes = 0;
    latens_output *last = stream_answer(s, id);
    latens_status status = last->finish == LATENS_FINISH_ERROR ? last->error->status : LATENS_OK;
    if (status == LATENS_OK)
        report_speed(s, last);
    else
        *error = *last->error;
    latens_output_destroy(last);
    return status;
}

static latens_status continue_text(session *s, const char *text, latens_error *error) {
    int32_t *tokens;
    size_t count;
    LT_TRY(latens_tokenizer_encode(latens_engine_describe(s->model.engine)->tokenizer, text, strlen(text),
                                   LATENS_ADD_SPECIAL_TOKENS, &tokens, &count, error));
    latens_status status = generate(s, &(latens_prompt){.tokens = tokens, .token_count = count}, error);
    latens_free(tokens);
    return status;
}

static void add_message(session *s, const char *role, const char *text, size_t length) {
    lt_buffer_printf(&s->messages, "%c{\"role\":\"%s\",\"content\":", s->messages.length ? ',' : '[', role);
    lt_json_append_string(&s->messages, text, length);
    lt_buffer_puts(&s->messages, "}");
}

/* Adds the answer to the history. With no tool-call parser, it has at most one part of each kind. */
static void add_answer(session *s) {
    lt_buffer_puts(&s->messages, ",{\"role\":\"assistant\"");
    const latens_part *part;
    for (size_t i = 0; (part = latens_parser_part(s->parser, i)); i++) {
        lt_buffer_puts(&s->messages,
                       part->kind == LATENS_PART_REASONING ? ",\"reasoning\":" : ",\"content\":");
        lt_json_append_string(&s->messages, part->text, part->length);
    }
    lt_buffer_puts(&s->messages, "}");
}

static latens_status answer(session *s, const latens_prompt *prompt, latens_error *error) {
    LT_TRY(latens_parser_create(prompt, &s->format, &s->parser, error));
    latens_status status = generate(s, prompt, error);
    add_answer(s);
    latens_parser_destroy(s->parser);
    return status == LATENS_OK && s->messages.failed ? LT_FAIL_MEMORY(error) : status;
}

static latens_status take_turn(session *s, const char *text, size_t length, latens_error *error) {
    add_message(s, "user", text, length);
    lt_buffer_puts(&s->messages, "]");
    if (s->messages.failed)
        return LT_FAIL_MEMORY(error);
    latens_conversation conversation = {
        .size = sizeof conversation, .messages = s->messages.data, .add_generation_prompt = true};
    latens_prompt *prompt;
    LT_TRY(latens_chat_render(s->model.chat, &conversation, &prompt, error));
    lt_buffer_truncate(&s->messages, s->messages.length - 1);
    latens_status status = answer(s, prompt, error);
    latens_prompt_destroy(prompt);
    return status;
}

static latens_status take_line(session *s, const char *line, size_t length, latens_error *error) {
    while (length && (line[length - 1] == '\n' || line[length - 1] == '\r'))
        length--;
    return length ? take_turn(s, line, length, error) : LATENS_OK;
}

static latens_status chat_on_terminal(session *s, latens_error *error) {
    cli_editor *editor;
    LT_TRY(cli_editor_create(&editor, error));
    fputs("Ctrl-C stops an answer, and Ctrl-D leaves.\n", stderr);
    latens_status status = LATENS_OK;
    for (const char *text; status == LATENS_OK && (text = cli_editor_read(editor));)
        status = take_line(s, text, strlen(text), error);
    fputs("\n", stderr);
    cli_editor_destroy(editor);
    return status;
}

/* Each line of a file or a pipe is a message. */
static latens_status chat(session *s, latens_error *error) {
    if (isatty(STDIN_FILENO))
        return chat_on_terminal(s, error);
    char *line = NULL;
    size_t capacity = 0;
    latens_status status = LATENS_OK;
    for (ssize_t length; status == LATENS_OK && (length = getline(&line, &capacity, stdin)) >= 0;)
        status = take_line(s, line, (size_t)length, error);
    free(line);
    return status;
}

static latens_status converse(session *s, latens_error *error) {
    const settings *given = s->settings;
    const latens_error *no_chat = &s->model.no_chat;
    if (!latens_engine_describe(s->model.engine)->tokenizer)
        return LT_FAIL(error, no_chat->status, "%s; `latens serve` and `latens bench` work without one",
                       no_chat->message);
    if (given->raw)
        return continue_text(s, given->prompt, error);
    if (!s->model.chat && no_chat->status == LATENS_NOT_FOUND && given->prompt && !given->system_prompt) {
        lt_log(s->observer, LATENS_LOG_INFO, "the model has no chat template, so it continues the prompt");
        return continue_text(s, given->prompt, error);
    }
    if (!s->model.chat)
        return LT_FAIL(error, no_chat->status, "cannot chat without --chat-template; try --raw PROMPT (%s)",
                       no_chat->message);
    s->format = (latens_reply_format){sizeof s->format, .tool_call_parser = "none"};
    LT_TRY(latens_chat_reply_format(s->model.chat, &s->format, error));
    if (given->system_prompt)
        add_message(s, "system", given->system_prompt, strlen(given->system_prompt));
    return given->prompt ? take_turn(s, given->prompt, strlen(given->prompt), error) : chat(s, error);
}

latens_status cli_run(cli_call *call, latens_error *error) {
    settings given;
    LT_TRY(parse(call, &given, error));
    LT_TRY(cli_start_ranks(call, given.model, false, error));
    session s = {.settings = &given, .observer = call->observer};
    LT_TRY(cli_chat_model_load(call, given.model, given.chat_template, &s.model, error));
    latens_status status = converse(&s, error);
    lt_buffer_free(&s.messages);
    cli_chat_model_free(&s.model);
    return status;
}
