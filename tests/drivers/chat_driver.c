/* chat_driver: answers each line of JSON on standard input with another.
 *
 *     {"source", "variables"}  ->  {"text"}: the template language alone
 *     {"folder", "source", "messages", "tools", "variables", and the flags of latens_conversation}
 *                              ->  {"text", "tokens", "stable_count", "seconds"}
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

static latens_status render_conversation(const latens_chat *chat, const json_object *request,
                                         lt_buffer *reply, latens_error *error) {
    latens_conversation conversation = {.size = sizeof conversation,
                                        .messages = text_field(request, "messages"),
                                        .tools = text_field(request, "tools"),
                                        .variables = text_field(request, "variables"),
                                        .add_generation_prompt = flag(request, "add_generation_prompt"),
                                        .continue_final_message = flag(request, "continue_final_message"),
                                        .trust_special_tokens = flag(request, "trust_special_tokens")};
    latens_prompt *prompt;
    double start = lt_now();
    LT_TRY(latens_chat_render(chat, &conversation, &prompt, error));
    lt_buffer_printf(reply, "\"seconds\":%f,\"stable_count\":%zu,\"tokens\":[", lt_now() - start,
                     prompt->stable_count);
    for (size_t i = 0; i < prompt->token_count; i++)
        lt_buffer_printf(reply, "%s%d", i ? "," : "", prompt->tokens[i]);
    lt_buffer_puts(reply, "],\"text\":");
    lt_json_append_string(reply, prompt->text, prompt->text_length);
    latens_prompt_destroy(prompt);
    return LATENS_OK;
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
