/* From a conversation to its prompt: text, tokens, and how many of them the next turn will start with. */
#include "base/util.h"
#include "text/chat.h"
#include "text/tokenizer.h"

#include <stdlib.h>
#include <string.h>

/* One call of latens_chat_render, and all that it has to release. */
typedef struct rendering {
    const latens_conversation *conversation;
    const lt_chat_template *template;
    json_object *variables;
    lt_jinja_output output;
    LT_VEC(size_t) token_breaks; /* offsets in the output */
    LT_VEC(lt_span) plain;
    lt_encoding encoding;
} rendering;

/* The steps are a few seconds' work. They leave room for templates that scan all messages for each one. */
static lt_jinja_limits limits_for(const latens_conversation *conversation) {
    size_t input = strlen(conversation->messages) + (conversation->tools ? strlen(conversation->tools) : 0);
    return (lt_jinja_limits){.steps = 100000000 + 64 * (int64_t)input, .bytes = 256 * LT_MIB + 64 * input};
}

/* Takes each LT_TOKEN_BREAK out of the output. Only those of the prompt itself are recorded. */
static latens_status take_token_breaks(rendering *r, lt_jinja_output *output, latens_error *error) {
    char *text = output->text.data, *origins = output->origins.data;
    size_t kept = 0;
    for (size_t i = 0; i < output->text.length; i++) {
        if (text[i] != *LT_TOKEN_BREAK || origins[i] != LT_FROM_TEMPLATE) {
            text[kept] = text[i];
            origins[kept++] = origins[i];
        } else if (output == &r->output && !LT_VEC_PUSH(&r->token_breaks, kept)) {
            return LT_FAIL_MEMORY(error);
        }
    }
    lt_buffer_truncate(&output->text, kept);
    lt_buffer_truncate(&output->origins, kept);
    return LATENS_OK;
}

static latens_status run_template(rendering *r, bool add_generation_prompt, lt_jinja_output *output,
                                  latens_error *error) {
    LT_TRY(lt_chat_put(r->variables, "add_generation_prompt", json_object_new_boolean(add_generation_prompt),
                       error));
    latens_error cause;
    latens_status status =
        lt_jinja_render(r->template->jinja, r->variables, limits_for(r->conversation), output, &cause);
    if (status != LATENS_OK)
        return LT_FAIL_PARAM(error, status, "messages",
                             "the chat template cannot render these 'messages': %s", cause.message);
    return r->template->is_built_in ? take_token_breaks(r, output, error) : LATENS_OK;
}

/* Tools that the notation cannot express go without, as they do in the publisher's code. */
static latens_status add_typescript_tools(rendering *r, latens_error *error) {
    if (!r->template->typescript_tools || !lt_json_get(r->variables, "tools"))
        return LATENS_OK;
    lt_jinja_output output = {0};
    latens_status status = lt_jinja_render(r->template->typescript_tools, r->variables,
                                           limits_for(r->conversation), &output, NULL);
    if (status == LATENS_OK)
        status = lt_chat_put(r->variables, LT_TYPESCRIPT_TOOLS,
                             json_object_new_string_len(output.text.data, (int)output.text.length), NULL);
    lt_jinja_output_free(&output);
    return status == LATENS_NO_MEMORY ? LT_FAIL_MEMORY(error) : LATENS_OK;
}

/* Marks the end of the last message, as transformers does. The space shows whether the template trims. */
static const char end_mark[] = "CONTINUE_FINAL_MESSAGE_TAG ";

static latens_status mark_final_message(rendering *r, latens_error *error) {
    json_object *messages = lt_json_get(r->variables, "messages");
    json_object *last = json_object_array_get_idx(messages, json_object_array_length(messages) - 1);
    json_object *content = lt_json_get(last, "content");
    lt_buffer marked = {0};
    if (content)
        lt_buffer_append(&marked, json_object_get_string(content),
                         (size_t)json_object_get_string_len(content));
    lt_buffer_puts(&marked, end_mark);
    content = marked.failed ? NULL : json_object_new_string_len(marked.data, (int)marked.length);
    lt_buffer_free(&marked);
    json_object_object_del(last, "content_texts");
    return lt_chat_put(last, "content", content, error);
}

static latens_status render_open_ended(rendering *r, latens_error *error) {
    LT_TRY(mark_final_message(r, error));
    LT_TRY(run_template(r, false, &r->output, error));
    lt_buffer *text = &r->output.text;
    size_t word_length = strlen(end_mark) - 1;
    const char *mark = NULL;
    for (const char *at = text->data;
         (at = memmem(at, (size_t)(text->data + text->length - at), end_mark, word_length));
         at += word_length)
        mark = at;
    if (!mark)
        return LT_FAIL_PARAM(
            error, LATENS_INVALID, "continue_final_message",
            "'continue_final_message' cannot be used: the chat template leaves out the last message");
    size_t length = (size_t)(mark - text->data);
    lt_buffer_truncate(text, mark[word_length] == ' ' ? length : lt_jinja_trimmed_length(text->data, length));
    return LATENS_OK;
}

/* The generation prefix starts where the text parts from the one rendered without it. Only the template runs
 * twice, and that costs little beside the tokenizer. */
static latens_status find_generation_prefix(rendering *r, size_t *start, latens_error *error) {
    lt_jinja_output without = {0};
    latens_status status = run_template(r, false, &without, error);
    size_t common = LT_MIN(without.text.length, r->output.text.length);
    for (*start = 0; *start < common && without.text.data[*start] == r->output.text.data[*start];)
        ++*start;
    lt_jinja_output_free(&without);
    return status;
}

/* The model writes these as tokens, so in its own messages they become tokens again. They forge no turn. */
static void release_reasoning_tags(lt_jinja_output *output) {
    const char *const tags[] = {lt_think_tags.think_open, lt_think_tags.think_close};
    const char *text = output->text.data, *end = text + output->text.length;
    for (size_t i = 0; i < LT_COUNT(tags); i++) {
        size_t length = strlen(tags[i]);
        for (const char *at = text; (at = memmem(at, (size_t)(end - at), tags[i], length)); at += length) {
            char *origins = output->origins.data + (at - text);
            if (!memchr(origins, LT_FROM_OTHERS, length))
                memset(origins, LT_FROM_TEMPLATE, length);
        }
    }
}

/* The runs of text that came from the conversation. */
static latens_status find_plain_spans(rendering *r, latens_error *error) {
    if (lt_reply_tags_of(r->template->calls) == &lt_think_tags)
        release_reasoning_tags(&r->output);
    const char *origins = r->output.origins.data;
    for (size_t start = 0, end = 0; start < r->output.text.length; start = end) {
        while (end < r->output.text.length && origins[end] == origins[start])
            end++;
        if (origins[start] != LT_FROM_TEMPLATE && !LT_VEC_PUSH(&r->plain, (lt_span){start, end}))
            return LT_FAIL_MEMORY(error);
    }
    return LATENS_OK;
}

/* The template writes its own BOS, so the tokenizer adds none. */
static latens_status render(const latens_chat *chat, rendering *r, latens_error *error) {
    const latens_conversation *conversation = r->conversation;
    LT_TRY(lt_chat_variables(chat, conversation, &r->template, &r->variables, error));
    LT_TRY(add_typescript_tools(r, error));
    LT_TRY(conversation->continue_final_message
               ? render_open_ended(r, error)
               : run_template(r, conversation->add_generation_prompt, &r->output, error));
    size_t stable_length = r->output.text.length;
    if (conversation->add_generation_prompt)
        LT_TRY(find_generation_prefix(r, &stable_length, error));
    if (!conversation->trust_special_tokens)
        LT_TRY(find_plain_spans(r, error));
    lt_encode_options options = {.plain = r->plain.items,
                                 .plain_count = r->plain.count,
                                 .breaks = r->token_breaks.items,
                                 .break_count = r->token_breaks.count,
                                 .mark = stable_length};
    return lt_tokenizer_encode(chat->tokenizer, r->output.text.data, r->output.text.length, &options,
                               &r->encoding, error);
}

/* `tag` may be NULL. */
static bool ends_with(const char *text, size_t length, const char *tag) {
    return tag && lt_take_last(&(lt_slice){text, text + length}, tag);
}

/* Looks for a tag at the end of the prompt, or anywhere in a message that the model is to continue. A user's
 * or a tool's text ends the search. */
static void find_reasoning_state(const rendering *r, lt_prompt *prompt) {
    const char *text = r->output.text.data, *origins = r->output.origins.data;
    size_t length = r->output.text.length;
    const lt_reply_tags *tags = lt_reply_tags_of(r->template->calls);
    bool only_breaks_follow = true;
    for (size_t end = length; end && origins[end - 1] != LT_FROM_OTHERS; end--) {
        bool open = ends_with(text, end, tags->think_open);
        if (open || ends_with(text, end, tags->think_close) || ends_with(text, end, tags->content_open)) {
            size_t due = open ? prompt->breaks.after_open : prompt->breaks.after_close;
            prompt->reasoning = open ? LT_REASONING_OPEN : LT_REASONING_CLOSED;
            prompt->line_breaks_due = only_breaks_follow ? due - LT_MIN(due, length - end) : 0;
            return;
        }
        only_breaks_follow = only_breaks_follow && text[end - 1] == '\n';
        if (!only_breaks_follow && !r->conversation->continue_final_message)
            return;
    }
}

/* Moves the text and the tokens out of `r`. */
static latens_status make_prompt(rendering *r, latens_prompt **prompt, latens_error *error) {
    lt_prompt *made = malloc(sizeof *made);
    if (!made)
        return LT_FAIL_MEMORY(error);
    *made = (lt_prompt){.prompt = {.text = r->output.text.data,
                                   .text_length = r->output.text.length,
                                   .tokens = r->encoding.tokens,
                                   .token_count = r->encoding.count,
                                   .stable_count = r->encoding.before_mark},
                        .tools = json_object_get(lt_json_get(r->variables, "tools")),
                        .breaks = r->template->breaks};
    find_reasoning_state(r, made);
    r->output.text = (lt_buffer){0};
    r->encoding = (lt_encoding){0};
    *prompt = &made->prompt;
    return LATENS_OK;
}

latens_status latens_chat_render(const latens_chat *chat, const latens_conversation *conversation,
                                 latens_prompt **prompt, latens_error *error) {
    *prompt = NULL;
    latens_conversation known = {0};
    memcpy(&known, conversation, LT_MIN(conversation->size, sizeof known));
    if (known.add_generation_prompt && known.continue_final_message)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "continue_final_message",
                             "'continue_final_message' and 'add_generation_prompt' cannot both be true");
    rendering r = {.conversation = &known};
    latens_status status = render(chat, &r, error);
    if (status == LATENS_OK)
        status = make_prompt(&r, prompt, error);
    json_object_put(r.variables);
    lt_jinja_output_free(&r.output);
    free(r.token_breaks.items);
    free(r.plain.items);
    free(r.encoding.tokens);
    return status;
}

void latens_prompt_destroy(latens_prompt *prompt) {
    if (!prompt)
        return;
    json_object_put(((lt_prompt *)prompt)->tools);
    free((void *)prompt->text);
    free((void *)prompt->tokens);
    free(prompt);
}
