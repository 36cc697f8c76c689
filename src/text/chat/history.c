/* What is mended across the messages of a history, so that the template shows all of it and the next turn
 * starts with this one's prompt. The messages have been checked, and each content is an array of texts. */
#include "text/chat/chat.h"

#include <ctype.h>

/* The billing header. */

/* The length of " KEY=VALUE;" at the start of `text`, or 0. */
static size_t pair_length(const char *text) {
    const char *key = text + strspn(text, " "), *at = key;
    while (isalnum((unsigned char)*at) || *at == '_' || *at == '-')
        at++;
    if (at == key || *at != '=')
        return 0;
    at += strcspn(at, "; \r\n");
    return (size_t)(at - text) + (*at == ';');
}

/* Claude Code starts its system prompt with a line for Anthropic's accounting. It differs between requests,
 * so no prefix would ever be found in the cache. Gateways may have joined it to the text after it. */
static size_t billing_header_length(const char *text) {
    static const char name[] = "x-anthropic-billing-header:";
    if (strncmp(text, name, strlen(name)) != 0)
        return 0;
    const char *at = text + strlen(name);
    if (!pair_length(at))
        at += strcspn(at, "\n");
    for (size_t length; (length = pair_length(at));)
        at += length;
    return (size_t)(at - text) + strspn(at, " \r\n");
}

static latens_status drop_billing_header(json_object *message, latens_error *error) {
    json_object *texts = lt_json_get(message, "content"), *kept = json_object_new_array();
    latens_status status = kept ? LATENS_OK : LT_FAIL_MEMORY(error);
    for (size_t i = 0; status == LATENS_OK && i < json_object_array_length(texts); i++) {
        json_object *part = json_object_array_get_idx(texts, i);
        const char *text = json_object_get_string(part);
        size_t skipped = billing_header_length(text), rest = lt_string_length(part) - skipped;
        if (!skipped || rest)
            status = lt_field_append(
                kept, skipped ? json_object_new_string_len(text + skipped, (int)rest) : json_object_get(part),
                error);
    }
    if (status == LATENS_OK)
        status = lt_field_put(message, "content", json_object_get(kept), error);
    json_object_put(kept);
    return status;
}

/* System and developer messages. */

static latens_status append_items(json_object *to, const json_object *from, const char *key,
                                  latens_error *error) {
    json_object *items = lt_json_get(to, key), *more = lt_json_get(from, key);
    for (size_t i = 0; json_object_is_type(items, json_type_array) && i < lt_array_length(more); i++)
        LT_TRY(lt_field_append(items, json_object_get(json_object_array_get_idx(more, i)), error));
    return LATENS_OK;
}

/* Appends the texts of one message to another's, after a blank line if they are separate turns. A template
 * that keeps parts apart has its own separator. */
static latens_status append_texts(const lt_chat_template *template, json_object *to, const json_object *from,
                                  bool are_turns, latens_error *error) {
    bool blank_line = are_turns && !template->keeps_parts_apart;
    json_object *texts = lt_json_get(to, "content"), *more = lt_json_get(from, "content");
    if (blank_line && json_object_array_length(texts) && json_object_array_length(more))
        LT_TRY(lt_field_append(texts, json_object_new_string(""), error));
    LT_TRY(append_items(to, from, "updated_tools", error));
    return append_items(to, from, "content", error);
}

static latens_status set_role(json_object *message, const char *role, latens_error *error) {
    return json_object_set_string(lt_json_get(message, "role"), role) ? LATENS_OK : LT_FAIL_MEMORY(error);
}

static latens_status keep(lt_history *h, json_object *message, bool is_open, latens_error *error) {
    h->last = message;
    h->last_is_open = is_open;
    return lt_field_append(h->folded, json_object_get(message), error);
}

/* Folds an instruction that the template would misplace into the previous turn, unless that is the
 * assistant's, so later messages cannot move it. After a tool's result it joins that result, since a new user
 * turn would make most templates drop the reasoning so far. */
static latens_status fold_instructions(lt_history *h, json_object *message, latens_error *error) {
    const lt_role_places *system = &h->template->system, *developer = &h->template->developer;
    if (lt_has_role(message, "developer") && (h->last ? developer->later : developer->first))
        return keep(h, message, false, error);
    LT_TRY(set_role(message, "system", error));
    if (h->last ? system->later : system->first)
        return keep(h, message, false, error);
    if (h->last && !lt_has_role(h->last, "assistant"))
        return append_texts(h->template, h->last, message, true, error);
    LT_TRY(set_role(message, "user", error));
    return keep(h, message, true, error);
}

/* Adds a message of its own, which takes over the array `texts`. */
static latens_status add_message(lt_history *h, const char *role, json_object *texts,
                                 const json_object *source, latens_error *error) {
    json_object *message = json_object_new_object();
    latens_status status = lt_field_append(h->folded, message, error);
    if (status != LATENS_OK) {
        json_object_put(texts);
        return status;
    }
    h->last = message;
    h->last_is_open = false;
    LT_TRY(lt_field_put(message, "content", texts, error));
    LT_TRY(lt_field_put(message, "role", json_object_new_string(role), error));
    lt_jinja_set_origin(lt_json_get(message, "role"), LT_FROM_TEMPLATE);
    return lt_field_put(message, "source_index", json_object_get(lt_json_get(source, "source_index")), error);
}

/* Beside text, DeepSeek-V3's first template drops the calls. So the text goes before them as its own turn. */
static latens_status split_text_from_calls(lt_history *h, json_object *message, latens_error *error) {
    json_object *texts = lt_json_get(message, "content");
    if (json_object_array_length(texts) <= 1 && !lt_string_length(json_object_array_get_idx(texts, 0)))
        return LATENS_OK;
    LT_TRY(add_message(h, "assistant", json_object_get(texts), message, error));
    lt_jinja_set_origin(h->last, LT_FROM_ASSISTANT);
    return lt_field_put(message, "content", json_object_new_array(), error);
}

/* Adds `text` as an instruction, and frees it. */
static latens_status add_instruction(lt_history *h, lt_buffer *text, const json_object *source,
                                     latens_error *error) {
    latens_status status = add_message(h, "system", json_object_new_array(), source, error);
    if (status == LATENS_OK)
        status = lt_field_append(lt_json_get(h->last, "content"), lt_string_from_buffer(text), error);
    lt_buffer_free(text);
    return status;
}

/* The example of a call is a message of its own, so that its markers, and only they, become special tokens.
 */
static latens_status declare_tools(lt_history *h, const json_object *tools, const json_object *source,
                                   latens_error *error) {
    lt_buffer text = {0};
    lt_buffer_puts(&text, "## Tools\nYou can call these tools.");
    for (size_t i = 0; i < json_object_array_length(tools); i++) {
        json_object *function = lt_json_get(json_object_array_get_idx(tools, i), "function");
        json_object *description = lt_json_get(function, "description"),
                    *schema = lt_json_get(function, "parameters");
        const char *parameters =
            schema ? json_object_to_json_string_ext(schema, JSON_C_TO_STRING_NOSLASHESCAPE) : "{}";
        text.failed |= !parameters;
        lt_buffer_printf(&text, "\n\n### %s\nDescription: %s\n\nParameters: %s",
                         json_object_get_string(lt_json_get(function, "name")),
                         lt_string_length(description) ? json_object_get_string(description) : "",
                         parameters ? parameters : "");
    }
    LT_TRY(add_instruction(h, &text, source, error));
    lt_buffer_printf(&text, "To call one, write exactly this form, with its name and its arguments:\n%s",
                     h->template->call_example);
    LT_TRY(add_instruction(h, &text, source, error));
    lt_jinja_set_origin(h->last, LT_FROM_TEMPLATE);
    return LATENS_OK;
}

static latens_status fold_message(lt_history *h, json_object *message, latens_error *error) {
    bool continues = json_object_get_boolean(lt_json_get(message, "continues_turn"));
    json_object_object_del(message, "continues_turn");
    if (lt_has_role(message, "system|developer"))
        return fold_instructions(h, message, error);
    if (h->template->shape.null_content && lt_json_get(message, "tool_calls"))
        LT_TRY(split_text_from_calls(h, message, error));
    if (continues && lt_has_role(message, "user") && lt_has_role(h->last, "user"))
        return append_texts(h->template, h->last, message, false, error);
    if (h->last_is_open && !lt_has_role(message, "assistant")) {
        LT_TRY(append_texts(h->template, h->last, message, true, error));
        LT_TRY(lt_field_put(message, "content", json_object_get(lt_json_get(h->last, "content")), error));
        json_object_array_del_idx(h->folded, json_object_array_length(h->folded) - 1, 1);
    }
    return keep(h, message, false, error);
}

/* Call ids. */

/* Whether the id is Kimi's, functions.NAME:INDEX. *length leaves out what follows an underscore after that,
 * which a server adds to make the id unique. */
static bool is_kimi_id(const char *id, const char *name, size_t *length) {
    lt_slice rest = lt_slice_of(id);
    lt_take(&rest, "functions.");
    size_t digits = lt_take(&rest, name) && lt_take(&rest, ":") ? strspn(rest.start, "0123456789") : 0;
    *length = (size_t)(rest.start - id) + digits;
    return digits && (!id[*length] || id[*length] == '_');
}

static latens_status rewrite_call_id(lt_history *h, json_object *call, size_t place, latens_error *error) {
    json_object *old = lt_json_get(call, "id");
    const char *id = old ? json_object_get_string(old) : "";
    const char *name = json_object_get_string(lt_json_get(lt_json_get(call, "function"), "name"));
    bool by_message = h->template->call_ids == LT_IDS_NUMBERED_BY_TEMPLATE; /* which ignores their ids */
    lt_buffer text = {0};
    size_t length;
    if (!by_message && is_kimi_id(id, name, &length))
        lt_buffer_append(&text, id, length);
    else
        lt_buffer_printf(&text, "functions.%s:%zu", name, by_message ? place : h->call_count);
    h->call_count++;
    LT_TRY(lt_field_append(h->pairs, json_object_new_string(id), error));
    json_object *made = lt_string_from_buffer(&text);
    LT_TRY(lt_field_append(h->pairs, made, error));
    LT_TRY(lt_field_put(h->new_ids, id, json_object_get(made), error));
    return lt_field_put(call, "id", json_object_get(made), error);
}

/* Rewrites a result's id. Results are matched to calls by position first, since some clients reuse one id. */
static latens_status rewrite_result_id(lt_history *h, json_object *message, latens_error *error) {
    json_object *old = lt_json_get(message, "tool_call_id");
    const char *id = old ? json_object_get_string(old) : "";
    size_t pair = 2 * h->result_count++;
    json_object *made = lt_json_is(json_object_array_get_idx(h->pairs, pair), id)
                            ? json_object_array_get_idx(h->pairs, pair + 1)
                            : lt_json_get(h->new_ids, id);
    return made ? lt_field_put(message, "tool_call_id", json_object_get(made), error) : LATENS_OK;
}

/* Gives all calls Kimi's ids. An id names its function, and the model copies the form of those that it
 * sees. */
latens_status lt_history_rewrite_ids(lt_history *h, json_object *message, latens_error *error) {
    if (h->template->call_ids == LT_IDS_ANY)
        return LATENS_OK;
    h->new_ids = h->new_ids ? h->new_ids : json_object_new_object();
    h->pairs = h->pairs ? h->pairs : json_object_new_array();
    if (!h->new_ids || !h->pairs)
        return LT_FAIL_MEMORY(error);
    json_object *calls = lt_json_get(message, "tool_calls");
    if (calls) {
        json_object_array_del_idx(h->pairs, 0, json_object_array_length(h->pairs));
        h->result_count = 0;
    }
    for (size_t place = 0; place < lt_array_length(calls); place++)
        LT_TRY(rewrite_call_id(h, json_object_array_get_idx(calls, place), place, error));
    return lt_has_role(message, "tool") ? rewrite_result_id(h, message, error) : LATENS_OK;
}

latens_status lt_history_add(lt_history *h, json_object *message, latens_error *error) {
    if (!h->has_turns && !lt_has_role(message, "system|developer")) {
        h->has_turns = true;
        if (h->tools)
            LT_TRY(declare_tools(h, h->tools, message, error));
    }
    if (!h->has_turns)
        LT_TRY(drop_billing_header(message, error));
    return fold_message(h, message, error);
}

void lt_history_free(lt_history *h) {
    json_object_put(h->new_ids);
    json_object_put(h->pairs);
}
