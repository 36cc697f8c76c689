/* From a conversation to its prompt: text, tokens, and how many of them the next turn will start with. */
#include "base/util.h"
#include "text/chat/chat.h"
#include "text/tokenizer.h"

#include <stdlib.h>
#include <string.h>

/* One call of lt_chat_render, and all that it has to release. */
typedef struct rendering {
    const latens_conversation *conversation;
    lt_chat_input input;
    lt_jinja_output output;
    size_t stable_length;        /* bytes of output before the generation prefix */
    LT_VEC(size_t) token_breaks; /* offsets in the output */
    LT_VEC(lt_span) plain;
    lt_encoding encoding;
} rendering;

/* The limits of one rendering. The steps take a few seconds, enough for templates that scan all messages for
 * each one. */
static lt_jinja_limits limits_for(const latens_conversation *conversation) {
    size_t input = strlen(conversation->messages) + (conversation->tools ? strlen(conversation->tools) : 0);
    return (lt_jinja_limits){.steps = 100000000 + 64 * (int64_t)input, .bytes = 256 * LT_MIB + 64 * input};
}

/* Takes each LT_TOKEN_BREAK out of the output, and records its place. */
static latens_status take_token_breaks(rendering *r, latens_error *error) {
    char *text = r->output.text.data, *origins = r->output.origins.data;
    size_t length = r->output.text.length, kept = strcspn(text, LT_TOKEN_BREAK),
           stable_length = r->stable_length;
    for (size_t at = kept; at < length;) {
        bool is_break = text[at] == *LT_TOKEN_BREAK && origins[at] == LT_FROM_TEMPLATE;
        if (is_break && !LT_VEC_PUSH(&r->token_breaks, kept))
            return LT_FAIL_MEMORY(error);
        r->stable_length -= is_break && at < stable_length;
        size_t run = strcspn(text + at + 1, LT_TOKEN_BREAK) + !is_break;
        at += is_break;
        memmove(text + kept, text + at, run);
        memmove(origins + kept, origins + at, run);
        kept += run;
        at += run;
    }
    lt_buffer_truncate(&r->output.text, kept);
    lt_buffer_truncate(&r->output.origins, kept);
    return LATENS_OK;
}

/* The generation prefix starts where the text parts from the one rendered without it. */
static latens_status run_template(rendering *r, bool add_generation_prompt, latens_error *error) {
    static const char flag[] = "add_generation_prompt";
    LT_TRY(lt_field_put(r->input.variables, flag, json_object_new_boolean(false), error));
    latens_error cause;
    latens_status status = lt_jinja_render_flagged(
        r->input.template->jinja, r->input.variables, add_generation_prompt ? flag : NULL,
        limits_for(r->conversation), &r->output, &r->stable_length, &cause);
    if (status != LATENS_OK)
        return LT_FAIL_PARAM(error, status, "messages",
                             "the chat template cannot render these 'messages': %s", cause.message);
    return r->input.template->is_built_in ? take_token_breaks(r, error) : LATENS_OK;
}

/* Sets LT_TYPESCRIPT_TOOLS. Like the publisher's code, it leaves that unset for tools that the notation
 * cannot express. */
static latens_status add_typescript_tools(rendering *r, latens_error *error) {
    if (!r->input.template->typescript_tools || !lt_json_get(r->input.variables, "tools"))
        return LATENS_OK;
    lt_jinja_output output = {0};
    latens_status status = lt_jinja_render(r->input.template->typescript_tools, r->input.variables,
                                           limits_for(r->conversation), &output, NULL);
    if (status == LATENS_OK)
        status = lt_field_put(r->input.variables, LT_TYPESCRIPT_TOOLS,
                              json_object_new_string_len(output.text.data, (int)output.text.length), NULL);
    lt_jinja_output_free(&output);
    return status == LATENS_NO_MEMORY ? LT_FAIL_MEMORY(error) : LATENS_OK;
}

/* Marks the end of the last message, as transformers does. The space shows whether the template trims. */
static const char end_mark[] = "CONTINUE_FINAL_MESSAGE_TAG ";

static latens_status mark_final_message(rendering *r, latens_error *error) {
    json_object *messages = lt_json_get(r->input.variables, "messages");
    json_object *last = json_object_array_get_idx(messages, json_object_array_length(messages) - 1);
    json_object *content = lt_json_get(last, "content");
    lt_buffer marked = {0};
    if (content)
        lt_buffer_append(&marked, json_object_get_string(content),
                         (size_t)json_object_get_string_len(content));
    lt_buffer_puts(&marked, end_mark);
    json_object_object_del(last, "content_texts");
    content = r->input.outlines.items[r->input.outlines.count - 1].content = lt_string_from_buffer(&marked);
    return lt_field_put(last, "content", content, error);
}

static latens_status render_open_ended(rendering *r, latens_error *error) {
    LT_TRY(mark_final_message(r, error));
    LT_TRY(run_template(r, false, error));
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

/* Lets reasoning tags in the assistant's messages become tokens again, as the model wrote them. They cannot
 * forge a turn. */
static void release_reasoning_tags(const lt_reply_tags *reply_tags, lt_jinja_output *output) {
    const char *const tags[] = {reply_tags->think_open, reply_tags->think_close};
    const char *text = output->text.data, *end = text + output->text.length;
    for (const char *at = text; (at = memchr(at, '<', (size_t)(end - at))); at++) {
        char *origins = output->origins.data + (at - text);
        for (size_t i = 0; *origins != LT_FROM_OTHERS && i < LT_COUNT(tags); i++) {
            if (lt_take(&(lt_slice){at, end}, tags[i]) && !memchr(origins, LT_FROM_OTHERS, strlen(tags[i])))
                memset(origins, LT_FROM_TEMPLATE, strlen(tags[i]));
        }
    }
}

/* The runs of text that came from the conversation. */
static latens_status find_plain_spans(rendering *r, latens_error *error) {
    const lt_reply_tags *tags = lt_reply_tags_of(r->input.template->calls);
    if (!tags->content_open && !r->input.template->guards_added_tokens)
        release_reasoning_tags(tags, &r->output);
    const char *origins = r->output.origins.data;
    for (size_t start = 0, end = 0; start < r->output.text.length; start = end) {
        end = start + 1 +
              lt_common_bytes(origins + start, origins + start + 1, r->output.text.length - start - 1);
        if (origins[start] != LT_FROM_TEMPLATE && !LT_VEC_PUSH(&r->plain, (lt_span){start, end}))
            return LT_FAIL_MEMORY(error);
    }
    return LATENS_OK;
}

/* The template writes its own BOS, so the tokenizer adds none. */
static latens_status render(const latens_chat *chat, rendering *r, latens_error *error) {
    const latens_conversation *conversation = r->conversation;
    LT_TRY(lt_chat_input_make(chat, conversation, &r->input, error));
    LT_TRY(add_typescript_tools(r, error));
    LT_TRY(conversation->continue_final_message
               ? render_open_ended(r, error)
               : run_template(r, conversation->add_generation_prompt, error));
    r->encoding.count = lt_tokenizer_estimate_excess(chat->tokenizer, r->output.text.data,
                                                     r->output.text.length, conversation->token_limit);
    if (r->encoding.count)
        return LATENS_OK;
    if (!conversation->trust_special_tokens)
        LT_TRY(find_plain_spans(r, error));
    lt_encode_options options = {.plain = r->plain.items,
                                 .plain_count = r->plain.count,
                                 .breaks = r->token_breaks.items,
                                 .break_count = r->token_breaks.count,
                                 .all_added_are_controls = r->input.template->guards_added_tokens,
                                 .mark = r->stable_length,
                                 .cache = chat->token_cache,
                                 .cache_salt = conversation->cache_salt,
                                 .cache_salt_length = conversation->cache_salt_length};
    return lt_tokenizer_encode(chat->tokenizer, r->output.text.data, r->output.text.length, &options,
                               &r->encoding, error);
}

/* `tag` may be NULL. */
static bool ends_with(const char *text, size_t length, const char *tag) {
    return tag && lt_take_last(&(lt_slice){text, text + length}, tag);
}

/* Finds whether the prompt ends inside reasoning, from a tag at its end or anywhere in a message that the
 * model is to continue, unless it stays plain text there. A user's or a tool's text ends the search. */
static void find_reasoning_state(const rendering *r, lt_prompt *prompt) {
    const char *text = r->output.text.data, *origins = r->output.origins.data;
    size_t length = r->output.text.length;
    const lt_reply_tags *tags = lt_reply_tags_of(r->input.template->calls);
    bool only_breaks_follow = true;
    for (size_t end = length; end && origins[end - 1] != LT_FROM_OTHERS; end--) {
        bool open = ends_with(text, end, tags->think_open);
        bool is_token = origins[end - 1] == LT_FROM_TEMPLATE || r->conversation->trust_special_tokens;
        if (is_token &&
            (open || ends_with(text, end, tags->think_close) || ends_with(text, end, tags->content_open))) {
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
static latens_status make_prompt(const latens_chat *chat, rendering *r, latens_prompt **prompt,
                                 latens_error *error) {
    lt_prompt *made = malloc(sizeof *made);
    if (!made)
        return LT_FAIL_MEMORY(error);
    *made = (lt_prompt){.prompt = {.text = r->output.text.data,
                                   .text_length = r->output.text.length,
                                   .tokens = r->encoding.tokens,
                                   .token_count = r->encoding.count,
                                   .stable_count = r->encoding.before_mark},
                        .tag_suffix = chat->tag_suffix,
                        .tokenizer = chat->tokenizer,
                        .tools = lt_array_length(r->input.tools) ? json_object_get(r->input.tools) : NULL,
                        .breaks = r->input.template->breaks};
    find_reasoning_state(r, made);
    r->output.text = (lt_buffer){0};
    r->encoding = (lt_encoding){0};
    latens_status status = lt_chat_find_places(&r->input, made, error);
    if (status == LATENS_OK)
        *prompt = &made->prompt;
    else
        lt_prompt_destroy(&made->prompt);
    return status;
}

latens_status lt_chat_render(const latens_chat *chat, const latens_conversation *conversation,
                             latens_prompt **prompt, latens_error *error) {
    *prompt = NULL;
    rendering r = {.conversation = conversation};
    latens_status status = render(chat, &r, error);
    if (status == LATENS_OK)
        status = make_prompt(chat, &r, prompt, error);
    lt_chat_input_free(&r.input);
    lt_jinja_output_free(&r.output);
    free(r.token_breaks.items);
    free(r.plain.items);
    free(r.encoding.tokens);
    return status;
}

void lt_prompt_destroy(latens_prompt *prompt) {
    if (!prompt)
        return;
    json_object_put(((lt_prompt *)prompt)->tools);
    free(((lt_prompt *)prompt)->places.items);
    free((void *)prompt->text);
    free((void *)prompt->tokens);
    free(prompt);
}
