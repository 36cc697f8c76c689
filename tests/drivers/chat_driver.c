/* chat_driver: answers each line of JSON on standard input with another.
 *
 *     {"source", "variables"}  ->  {"text"}: the template language alone
 *     {"folder", "source", "messages", "tools", "variables", and the flags of latens_conversation}
 *                              ->  {"text", "tokens", "stable_count", "seconds"}
 *     the same, with {"reply", "tool_call_parser", "reasoning_parser", "held_call_bytes", "ended_by_model",
 *                     "text_tokens"}
 *                              ->  also the two names and {"parts", "cuts_agree"}
 *
 * The fields of a conversation are strings of JSON. A failure gives {"error", "param", "status"}. */
#include "base/json.h"
#include "base/util.h"
#include "latens/text.h"
#include "text/jinja/jinja.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *text_field(const json_object *request, const char *key) {
    return json_object_get_string(lt_json_get(request, key));
}

static bool flag(const json_object *request, const char *key) {
    return json_object_get_boolean(lt_json_get(request, key));
}

static latens_status render_source(const json_object *request, lt_buffer *reply, latens_error *error) {
    const char *source;
    size_t length;
    LT_TRY(lt_json_as_string(lt_json_get(request, "source"), "source", &source, &length, error));
    lt_jinja *jinja;
    LT_TRY(lt_jinja_parse(source, length, &jinja, error));
    lt_jinja_output output;
    lt_jinja_limits limits = {.steps = 1000000, .bytes = 16 * LT_MIB};
    latens_status status = lt_jinja_render(jinja, lt_json_get(request, "variables"), limits, &output, error);
    if (status == LATENS_OK) {
        lt_buffer_puts(reply, "\"text\":");
        lt_json_append_string(reply, output.text.data, output.text.length);
    }
    lt_jinja_output_free(&output);
    lt_jinja_destroy(jinja);
    return status;
}

static void write_text(const char *prefix, const char *text, size_t length, lt_buffer *out) {
    lt_buffer_puts(out, prefix);
    lt_json_append_string(out, text, length);
}

/* Each is [kind, text, name, id]. A broken call has the kind 3. */
static void write_parts(const latens_parser *parser, lt_buffer *out) {
    const latens_part *part;
    lt_buffer_puts(out, "[");
    for (size_t i = 0; (part = latens_parser_part(parser, i)); i++) {
        lt_buffer_printf(out, "%s[%d", i ? "," : "", part->complete ? (int)part->kind + part->broken : -1);
        write_text(",", part->text, part->length, out);
        write_text(",", part->name, part->name ? strlen(part->name) : 0, out);
        write_text(",", part->id, part->id ? strlen(part->id) : 0, out);
        lt_buffer_puts(out, "]");
    }
    lt_buffer_puts(out, "]");
}

typedef struct reply_case {
    const latens_prompt *prompt;
    latens_reply_format format;
    const char *text;
    size_t length;
    bool ended_by_model;
    int32_t *text_tokens; /* or NULL */
} reply_case;

static latens_status push(const reply_case *c, latens_parser *parser, size_t at, size_t length, bool last,
                          latens_error *error) {
    return c->text_tokens
               ? latens_parser_push_generated(parser, c->text + at, c->text_tokens + at, length, last, error)
               : latens_parser_push(parser, c->text + at, length, last, error);
}

/* Pushes `first` bytes, and then `step` at a time. Overwrites `parts`. */
static latens_status parse_in_pieces(const reply_case *c, size_t first, size_t step, lt_buffer *parts,
                                     latens_error *error) {
    latens_parser *parser;
    LT_TRY(latens_parser_create(c->prompt, &c->format, &parser, error));
    latens_status status = push(c, parser, 0, first, false, error);
    const latens_part *part;
    lt_buffer shown = {0}; /* of the last part after the first push, which later text may only extend */
    size_t last = 0;
    while (latens_parser_part(parser, last + 1))
        last++;
    if ((part = latens_parser_part(parser, last)))
        lt_buffer_append(&shown, part->text, part->length);
    for (size_t at = first; status == LATENS_OK && at <= c->length; at += step)
        status = push(c, parser, at, LT_MIN(step, c->length - at),
                      at + step > c->length && !c->ended_by_model, error);
    if (status == LATENS_OK && c->ended_by_model)
        status = latens_parser_finish(parser, error);
    part = latens_parser_part(parser, last);
    if (shown.length && (part->length < shown.length || memcmp(part->text, shown.data, shown.length) != 0))
        status = LT_FAIL(error, LATENS_INTERNAL, "what was shown after %zu bytes has changed", first);
    lt_buffer_free(&shown);
    lt_buffer_truncate(parts, 0);
    write_parts(parser, parts);
    latens_parser_destroy(parser);
    return status;
}

/* Parses the text whole, byte by byte, and in two pieces cut at every byte (or at 8 places, if it is long).
 */
static latens_status parse_every_way(const reply_case *c, lt_buffer *reply, latens_error *error) {
    lt_buffer whole = {0}, cut = {0};
    latens_status status = parse_in_pieces(c, 0, c->length + 1, &whole, error);
    size_t stride = c->length > 4096 ? c->length / 8 : 1;
    bool agree = true;
    for (size_t first = 0; status == LATENS_OK && first <= c->length; first += stride) {
        status = parse_in_pieces(c, first, first ? c->length : 1, &cut, error);
        agree = agree && status == LATENS_OK && strcmp(whole.data, cut.data) == 0;
    }
    if (status == LATENS_OK)
        lt_buffer_printf(reply, "\"cuts_agree\":%s,\"parts\":%s,", agree ? "true" : "false", whole.data);
    lt_buffer_free(&whole);
    lt_buffer_free(&cut);
    return status;
}

static latens_status parse_reply(const latens_chat *chat, const latens_prompt *prompt,
                                 const json_object *request, lt_buffer *reply, latens_error *error) {
    reply_case c = {
        .prompt = prompt,
        .ended_by_model = flag(request, "ended_by_model"),
        .format = {.size = sizeof c.format,
                   .tool_call_parser = text_field(request, "tool_call_parser"),
                   .reasoning_parser = text_field(request, "reasoning_parser"),
                   .held_call_bytes = json_object_get_uint64(lt_json_get(request, "held_call_bytes"))}};
    LT_TRY(lt_json_get_string(request, "reply", &c.text, &c.length, error));
    if (!c.text)
        return LATENS_OK;
    LT_TRY(latens_chat_reply_format(chat, &c.format, error));
    lt_buffer_printf(reply, "\"tool_call_parser\":\"%s\",\"reasoning_parser\":\"%s\",",
                     c.format.tool_call_parser, c.format.reasoning_parser);
    const json_object *tokens = lt_json_get(request, "text_tokens");
    c.text_tokens = tokens ? calloc(c.length + 1, sizeof *c.text_tokens) : NULL;
    for (size_t i = 0; c.text_tokens && i < c.length; i++)
        c.text_tokens[i] = json_object_get_int(json_object_array_get_idx(tokens, i));
    latens_status status = parse_every_way(&c, reply, error);
    free(c.text_tokens);
    return status;
}

static void write_prompt(const latens_prompt *prompt, double seconds, lt_buffer *reply) {
    lt_buffer_printf(reply, "\"seconds\":%f,\"stable_count\":%zu,\"tokens\":[", seconds,
                     prompt->stable_count);
    for (size_t i = 0; i < prompt->token_count; i++)
        lt_buffer_printf(reply, "%s%d", i ? "," : "", prompt->tokens[i]);
    write_text("],\"text\":", prompt->text, prompt->text_length, reply);
}

static latens_status render_conversation(const latens_chat *chat, const json_object *request,
                                         lt_buffer *reply, latens_error *error) {
    latens_conversation conversation = {.size = sizeof conversation,
                                        .messages = text_field(request, "messages"),
                                        .tools = text_field(request, "tools"),
                                        .variables = text_field(request, "variables"),
                                        .add_generation_prompt = flag(request, "add_generation_prompt"),
                                        .continue_final_message = flag(request, "continue_final_message"),
                                        .declare_tools = flag(request, "declare_tools"),
                                        .reasoning_effort = text_field(request, "reasoning_effort"),
                                        .trust_special_tokens = flag(request, "trust_special_tokens")};
    latens_prompt *prompt;
    double start = lt_now();
    LT_TRY(latens_chat_render(chat, &conversation, &prompt, error));
    double seconds = lt_now() - start;
    latens_status status = parse_reply(chat, prompt, request, reply, error);
    if (status == LATENS_OK)
        write_prompt(prompt, seconds, reply);
    latens_prompt_destroy(prompt);
    return status;
}

static latens_status render_in_folder(const json_object *request, lt_buffer *reply, latens_error *error) {
    const char *folder = text_field(request, "folder");
    latens_tokenizer *tokenizer;
    LT_TRY(latens_tokenizer_load(folder, &tokenizer, error));
    latens_chat *chat;
    latens_status status = latens_chat_load(folder, tokenizer, text_field(request, "source"), &chat, error);
    if (status == LATENS_OK)
        status = render_conversation(chat, request, reply, error);
    latens_chat_destroy(chat);
    latens_tokenizer_destroy(tokenizer);
    return status;
}

static void answer(const char *line, size_t length) {
    json_object *request = NULL;
    lt_buffer reply = {0};
    latens_error error;
    latens_status status = lt_json_parse(line, length, &request, &error);
    if (status == LATENS_OK)
        status = (lt_json_get(request, "folder") ? render_in_folder : render_source)(request, &reply, &error);
    if (status != LATENS_OK) {
        lt_buffer_printf(&reply, "\"status\":%d,\"error\":", status);
        lt_json_append_string(&reply, error.message, strlen(error.message));
        lt_buffer_puts(&reply, ",\"param\":");
        lt_json_append_string(&reply, error.param, strlen(error.param));
    }
    printf("{%s}\n", reply.failed ? "" : reply.data);
    fflush(stdout);
    lt_buffer_free(&reply);
    json_object_put(request);
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;)
        answer(line, (size_t)length);
    free(line);
    return 0;
}
