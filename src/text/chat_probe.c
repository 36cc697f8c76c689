/* A template does not say what it expects of messages, or how its model writes replies. Both are found at
 * load, by rendering an assistant's turn and reading it back. */
#include "text/chat.h"

#include "base/util.h"
#include "text/call_reader.h"

#define FUNCTION "probe_f"
#define ID FUNCTION ":0" /* Kimi's template writes only the id, and Mistral's wants nine characters */
#define REASONING "probe_reasoning"
#define CONTENT "probe_content"
#define TURN(fields)                                                                                     \
    "[{\"role\": \"user\", \"content\": \"?\"}, {\"role\": \"assistant\", " fields                       \
    "\"tool_calls\": [{\"id\": \"" ID "\", \"type\": \"function\", \"function\": {\"name\": \"" FUNCTION \
    "\", \"arguments\": \"{\\\"key\\\": \\\"value\\\"}\"}}]}]"

static const char BARE_CALL[] = TURN("");
static const char FULL_TURN[] = TURN("\"reasoning\": \"" REASONING "\", \"content\": \"" CONTENT "\", ");
static const char TOOLS[] =
    "[{\"type\": \"function\", \"function\": {\"name\": \"" FUNCTION "\", \"description\": \"?\", "
    "\"parameters\": {\"type\": \"object\", \"properties\": {}, \"required\": []}}}]";

/* NULL if the template fails. */
static latens_prompt *render(const latens_chat *chat, const lt_chat_template *template,
                             const char *messages) {
    bool selects_template = template == &chat->with_tools || !chat->with_tools.source;
    latens_conversation conversation = {.size = sizeof conversation,
                                        .messages = messages,
                                        .tools = selects_template ? TOOLS : NULL,
                                        .variables = "{\"thinking\": true, \"enable_thinking\": true}"};
    latens_prompt *prompt;
    latens_chat_render(chat, &conversation, &prompt, NULL);
    return prompt;
}

/* Only the last call counts, since the instructions before it have examples. */
static bool reads_back(const lt_call_format *format, const char *text) {
    const char *body = NULL;
    for (const char *at = text; (at = strstr(at, format->call_open));)
        body = at += strlen(format->call_open);
    const char *end = body ? strstr(body, format->call_close) : NULL;
    if (!end || (format->section_open && !strstr(text, format->section_open)))
        return false;
    lt_call call = {format};
    bool same = lt_call_finish(&call, (lt_slice){body, end}) && lt_call_check(&call) == LATENS_OK &&
                strcmp(call.head.name.data, FUNCTION) == 0 && strstr(call.head.arguments.data, "\"value\"");
    lt_call_free(&call);
    return same;
}

static const lt_call_format *find_format(const char *text) {
    const lt_call_format *format;
    for (size_t i = 0; (format = lt_call_format_at(i)); i++)
        if (reads_back(format, text))
            break;
    return format;
}

/* Settles on the first shape of message whose call can be read back, or else the first that renders. */
static void probe_calls(const latens_chat *chat, lt_chat_template *template) {
    static const lt_message_shape shapes[] = {{false, false}, {true, false}, {false, true}, {true, true}};
    const lt_message_shape *renders = NULL;
    for (size_t i = 0; i < LT_COUNT(shapes); i++) {
        template->shape = shapes[i];
        latens_prompt *prompt = render(chat, template, BARE_CALL);
        if (!prompt)
            continue;
        renders = renders ? renders : &shapes[i];
        template->calls = find_format(prompt->text);
        latens_prompt_destroy(prompt);
        if (template->calls)
            return;
    }
    template->shape = renders ? *renders : shapes[0];
}

/* Sets *count if `text` has `before` and `after` with nothing but line breaks between them. */
static void count_line_breaks(const char *text, const char *before, const char *after, size_t *count) {
    for (const char *at = text; (at = strstr(at, before));) {
        at += strlen(before);
        size_t breaks = strspn(at, "\n");
        if (strncmp(at + breaks, after, strlen(after)) == 0)
            *count = breaks;
    }
}

static void probe_line_breaks(const latens_chat *chat, lt_chat_template *template) {
    lt_line_breaks *breaks = &template->breaks;
    const lt_reply_tags *tags = lt_reply_tags_of(template->calls);
    if (tags->content_open) /* which leaves no room for any */
        return;
    /* What models usually write, for the places that a template leaves out of its history. */
    *breaks = (lt_line_breaks){.after_open = 1, .before_close = 1, .after_close = 2, .before_calls = 2};
    latens_prompt *prompt = render(chat, template, FULL_TURN);
    if (!prompt)
        return;
    count_line_breaks(prompt->text, tags->think_open, REASONING, &breaks->after_open);
    count_line_breaks(prompt->text, REASONING, tags->think_close, &breaks->before_close);
    count_line_breaks(prompt->text, tags->think_close, CONTENT, &breaks->after_close);
    const lt_call_format *calls = template->calls;
    if (calls)
        count_line_breaks(prompt->text, CONTENT, calls->section_open ? calls->section_open : calls->call_open,
                          &breaks->before_calls);
    latens_prompt_destroy(prompt);
}

void lt_chat_probe(const latens_chat *chat, lt_chat_template *template) {
    if (!template->source)
        return;
    probe_calls(chat, template);
    probe_line_breaks(chat, template);
}
