/* Which message a token of a prompt came from, for the log. A template does not say, so each message's text
 * is looked for in the prompt, after that of the message before. */
#include "text/chat/chat.h"

#include "base/util.h"
#include "text/tokenizer.h"

/* MOST_PASSES bounds failed searches, in passes over the prompt. */
enum { SOUGHT_BYTES = 48, MOST_PASSES = 8 };

typedef struct search {
    const char *text;
    size_t length, from, bytes_left;
} search;

/* Finds `string`, which the template may have trimmed, sets its span and advances past it. */
static bool find_text(search *s, json_object *string, lt_span *span) {
    if (!lt_string_length(string))
        return false;
    const char *text = json_object_get_string(string);
    size_t blank = strspn(text, " \t\r\n");
    size_t length = lt_jinja_trimmed_length(text + blank, lt_string_length(string) - blank);
    size_t searched = LT_MIN(s->length - s->from, s->bytes_left);
    const char *found = memmem(s->text + s->from, searched, text + blank, LT_MIN(length, SOUGHT_BYTES));
    s->bytes_left -= found ? 0 : searched;
    if (!found || !length)
        return false;
    *span = (lt_span){(size_t)(found - s->text), LT_MIN((size_t)(found - s->text) + length, s->length)};
    s->from = span->end;
    return true;
}

/* Bytes between two texts belong to the later message, unless they are the earlier one's calls. Bytes before
 * the first turn belong to the tools. */
latens_status lt_chat_find_places(const lt_chat_input *input, lt_prompt *prompt, latens_error *error) {
    search s = {.text = prompt->prompt.text,
                .length = prompt->prompt.text_length,
                .bytes_left = MOST_PASSES * prompt->prompt.text_length};
    if (!LT_VEC_RESERVE(&prompt->places, 2 * input->outlines.count))
        return LT_FAIL_MEMORY(error);
    bool has_gap = prompt->tools != NULL;
    int32_t gap_source = LATENS_FROM_TOOLS;
    for (size_t i = 0; i < input->outlines.count; i++) {
        const lt_message_outline *message = &input->outlines.items[i];
        int32_t source = message->source;
        lt_span span;
        if (!find_text(&s, message->content, &span) && !find_text(&s, message->first_function, &span))
            continue;
        if (has_gap)
            prompt->places.items[prompt->places.count++] =
                (lt_text_place){.end = span.start, .source = gap_source};
        prompt->places.items[prompt->places.count++] = (lt_text_place){.end = span.end + 1, .source = source};
        if (message->has_calls) {
            has_gap = true;
            gap_source = source;
        } else if (gap_source != LATENS_FROM_TOOLS || !message->is_instruction) {
            has_gap = false;
        }
    }
    return LATENS_OK;
}

int32_t lt_prompt_locate(const lt_prompt *prompt, size_t token) {
    size_t offset = 0, length;
    for (size_t i = 0; prompt->prompt.tokens && i < LT_MIN(token, prompt->prompt.token_count); i++) {
        lt_tokenizer_piece(prompt->tokenizer, prompt->prompt.tokens[i], &length);
        offset += length;
    }
    if (token < prompt->prompt.token_count &&
        prompt->prompt.tokens) { /* a token may straddle the start of a text */
        lt_tokenizer_piece(prompt->tokenizer, prompt->prompt.tokens[token], &length);
        offset += length / 2;
    }
    for (size_t i = 0; i < prompt->places.count; i++)
        if (offset < prompt->places.items[i].end || i + 1 == prompt->places.count)
            return prompt->places.items[i].source;
    return 0;
}
