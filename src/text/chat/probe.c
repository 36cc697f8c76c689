/* A template does not say what it expects of messages, or how its model writes replies. Both are found at
 * load, by rendering short conversations and reading them back. */
#include "text/chat/chat.h"

#include "base/util.h"
#include "text/tool_calls/reader.h"

#include <stdio.h>

#define FUNCTION "probe_f"
#define ID FUNCTION ":0" /* Kimi's template writes only the id, and Mistral's wants nine characters */
#define REASONING "probe_reasoning"
#define CONTENT "probe_content"
#define USER "{\"role\": \"user\", \"content\": \"probe_question\"}"
#define NAMED_CALL(fields, id, name)                                                                     \
    "{\"role\": \"assistant\", " fields "\"tool_calls\": [{\"id\": \"" id "\", \"type\": \"function\", " \
    "\"function\": {\"name\": \"" name "\", \"arguments\": \"{\\\"key\\\": \\\"value\\\"}\"}}]}"
#define CALLING(fields, id) NAMED_CALL(fields, id, FUNCTION)
#define TURN(fields) "[" USER ", " CALLING(fields, ID) "]"
#define ANSWER "{\"role\": \"assistant\", \"content\": \"probe_answer\"}"
#define RESULT "{\"role\": \"tool\", \"tool_call_id\": \"" ID "\", \"content\": \"probe_result\"}"
#define LATER_USER "{\"role\": \"user\", \"content\": \"probe_later\"}"
#define INSTRUCTION "probe_instruction"

static const char BARE_CALL[] = TURN("");
static const char FULL_TURN[] = TURN("\"reasoning\": \"" REASONING "\", \"content\": \"" CONTENT "\", ");
static const char TOOLS[] =
    "[{\"type\": \"function\", \"function\": {\"name\": \"" FUNCTION "\", \"description\": \"?\", "
    "\"parameters\": {\"type\": \"object\", \"properties\": {}, \"required\": []}}}]";

/* Renders a probe conversation. Returns NULL if the template fails. */
static latens_prompt *render_with(const latens_chat *chat, const lt_chat_template *template,
                                  latens_conversation conversation) {
    bool selects_template = template == &chat->with_tools || !chat->with_tools.source;
    conversation.size = sizeof conversation;
    conversation.tools = selects_template ? TOOLS : NULL;
    conversation.variables = "{\"thinking\": true, \"enable_thinking\": true}";
    latens_prompt *prompt;
    lt_chat_render(chat, &conversation, &prompt, NULL);
    return prompt;
}

static latens_prompt *render(const latens_chat *chat, const lt_chat_template *template,
                             const char *messages) {
    return render_with(chat, template, (latens_conversation){.messages = messages});
}

/* Whether `format` parses the last call in `text`. Earlier ones are examples in the instructions. */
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

static const lt_call_format *find_format(const latens_chat *chat, lt_chat_template *template,
                                         const char *text) {
    const lt_call_format *format;
    for (size_t i = 0; (format = lt_with_suffix(lt_call_format_at(i), chat->tag_suffix, &template->suffixed));
         i++)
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
        template->calls = find_format(chat, template, prompt->text);
        lt_prompt_destroy(prompt);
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
    if (tags->content_open) /* such a format has no line breaks around its tags */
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
    lt_prompt_destroy(prompt);
}

static bool shows_tools(const latens_chat *chat, const lt_chat_template *template, bool declared) {
    latens_conversation conversation = {.messages = "[{\"role\": \"system\", \"content\": \"?\"}, " USER "]",
                                        .declare_tools = declared};
    latens_prompt *prompt = render_with(chat, template, conversation);
    bool shown = prompt && strstr(prompt->text, FUNCTION);
    lt_prompt_destroy(prompt);
    return shown;
}

/* Detects a template that never shows the tools, and keeps its own call, from first marker to last, as an
 * example. */
static void probe_tools(const latens_chat *chat, lt_chat_template *template) {
    const lt_call_format *calls = template->calls;
    if (!calls || shows_tools(chat, template, false))
        return;
    latens_prompt *prompt = render(chat, template, "[" USER ", " NAMED_CALL("", ID, "TOOL_NAME") "]");
    const char *open = calls->section_open ? calls->section_open : calls->call_open;
    const char *start = prompt ? strstr(prompt->text, open) : NULL;
    const char *end = start ? strstr(start, calls->call_close) : NULL;
    if (end)
        snprintf(template->call_example, sizeof template->call_example, "%.*s%s%s", (int)(end - start), start,
                 calls->call_close, calls->section_close ? calls->section_close : "");
    lt_prompt_destroy(prompt);
    if (!shows_tools(chat, template, true))
        template->call_example[0] = '\0';
}

static void probe_call_ids(const latens_chat *chat, lt_chat_template *template) {
    if (!template->calls || strcmp(template->calls->name, "kimi_k2") != 0)
        return;
    latens_prompt *prompt = render(chat, template, "[" USER ", " CALLING("", FUNCTION ":7") "]");
    template->call_ids =
        prompt && !strstr(prompt->text, FUNCTION ":7") ? LT_IDS_NUMBERED_BY_TEMPLATE : LT_IDS_KIMI;
    lt_prompt_destroy(prompt);
}

/* The messages around an instruction, and a word of the nearest on each side. */
typedef struct surroundings {
    const char *before, *word_before, *after, *word_after;
} surroundings;

/* Renders an instruction among its surroundings, or those alone if `role` is NULL. */
static latens_prompt *render_around(const latens_chat *chat, const lt_chat_template *template,
                                    const surroundings *around, const char *role, bool opens_reply) {
    char instruction[80] = "", messages[1024];
    if (role)
        snprintf(instruction, sizeof instruction, ", {\"role\": \"%s\", \"content\": \"" INSTRUCTION "\"}",
                 role);
    snprintf(messages, sizeof messages, "[%s%s%s]", around->before, instruction, around->after);
    return render_with(chat, template,
                       (latens_conversation){.messages = messages, .add_generation_prompt = opens_reply});
}

/* What add_generation_prompt adds to the end. */
static const char *generation_prefix(const char *with, const char *without) {
    for (; *with && *with == *without; with++)
        without++;
    return with;
}

static bool is_in_place(const char *text, const surroundings *around, const char *prefix) {
    const char *at = strstr(text, INSTRUCTION), *before = strstr(text, around->word_before);
    return at && before && before < at && !strstr(at + 1, INSTRUCTION) && strstr(at, around->word_after) &&
           lt_take_last(&(lt_slice){at, at + strlen(at)}, prefix);
}

/* Whether the template keeps the instruction in place. Surroundings that it cannot render by themselves count
 * as a pass. */
static bool keeps_place(const latens_chat *chat, const lt_chat_template *template, const surroundings *around,
                        const char *role) {
    latens_prompt *open = render_around(chat, template, around, NULL, true),
                  *closed = render_around(chat, template, around, NULL, false),
                  *instructed = render_around(chat, template, around, role, true);
    bool kept =
        !open || !closed || !strstr(open->text, around->word_before) ||
        (instructed && is_in_place(instructed->text, around, generation_prefix(open->text, closed->text)));
    lt_prompt_destroy(open);
    lt_prompt_destroy(closed);
    lt_prompt_destroy(instructed);
    return kept;
}

static lt_role_places probe_role(const latens_chat *chat, const lt_chat_template *template,
                                 const char *role) {
    static const surroundings places[] = {
        {"{\"role\": \"system\", \"content\": \"probe_system\"}", "probe_system", ", " USER,
         "probe_question"},
        {USER, "probe_question", "", ""},
        {USER, "probe_question", ", " ANSWER ", " LATER_USER, "probe_answer"},
        {USER ", " ANSWER, "probe_answer", ", " LATER_USER, "probe_later"},
        {USER ", " CALLING("", ID) ", " RESULT, "probe_result", "", ""},
    };
    char messages[160];
    snprintf(messages, sizeof messages, "[{\"role\": \"%s\", \"content\": \"" INSTRUCTION "\"}, " USER "]",
             role);
    latens_prompt *prompt = render(chat, template, messages);
    lt_role_places found = {.first = prompt && strstr(prompt->text, INSTRUCTION)};
    lt_prompt_destroy(prompt);
    found.later = found.first;
    for (size_t i = 0; found.later && i < LT_COUNT(places); i++)
        found.later = keeps_place(chat, template, &places[i], role);
    return found;
}

/* Folding is turned off while the roles are probed. */
static void probe_roles(const latens_chat *chat, lt_chat_template *template) {
    template->system = template->developer = (lt_role_places){.first = true, .later = true};
    template->shows_any_role = true;
    template->shows_any_role = probe_role(chat, template, "probe-role").later;
    lt_role_places system = probe_role(chat, template, "system"), developer = {0};
    if (lt_chat_template_names(template, "developer"))
        developer = probe_role(chat, template, "developer");
    template->system = system;
    template->developer = developer;
}

static latens_prompt *render_effort(const latens_chat *chat, const lt_chat_template *template,
                                    const char *effort) {
    return render_with(chat, template,
                       (latens_conversation){.messages = "[" USER "]",
                                             .add_generation_prompt = true,
                                             .reasoning_effort = effort});
}

/* Finds the template's efforts: those that render differently from a nonsense effort, and those that its
 * source names, since its default renders like nonsense. */
static void probe_efforts(const latens_chat *chat, lt_chat_template *template) {
    latens_prompt *nonsense = render_effort(chat, template, "probe_effort");
    unsigned distinct = 0, named = 0;
    for (int i = 0; i < LT_EFFORT_COUNT; i++) {
        latens_prompt *prompt = render_effort(chat, template, lt_efforts[i]);
        distinct |= (unsigned)(prompt && (!nonsense || strcmp(prompt->text, nonsense->text) != 0)) << i;
        named |= (unsigned)(prompt && lt_chat_template_names(template, lt_efforts[i])) << i;
        lt_prompt_destroy(prompt);
    }
    if (distinct && distinct != (1u << LT_EFFORT_COUNT) - 1)
        template->efforts = distinct | named;
    lt_prompt_destroy(nonsense);
}

void lt_chat_probe(const latens_chat *chat, lt_chat_template *template) {
    if (!template->source)
        return;
    probe_calls(chat, template);
    probe_line_breaks(chat, template);
    probe_call_ids(chat, template);
    probe_roles(chat, template);
    probe_efforts(chat, template);
    probe_tools(chat, template);
}
