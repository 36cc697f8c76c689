/* Checks a value in hand against a schema. Whatever the grammars cannot enforce counts as satisfied. */
#include "text/grammar/automaton.h"
#include "text/grammar/schema.h"

#include <stdlib.h>

/* References can form cycles. Beyond these limits, the rest counts as satisfied too. */
enum { MAX_VISITS = 1 << 12, MAX_DEPTH = 256, MAX_PATTERNS = 64 };

typedef struct check {
    json_object *root;
    const json_object *unfinished; /* an object that may still get its required members */
    int visits, depth, patterns;
} check;

static bool admits(check *c, json_object *schema, json_object *value);

static bool is_spelled_by(const lt_grammar *grammar, const lt_buffer *text) {
    lt_automaton automaton;
    lt_state_id state = lt_automaton_init(&automaton, grammar);
    for (size_t i = 0; i < text->length && !automaton.status; i++)
        state = lt_automaton_next(&automaton, state, (uint8_t)text->data[i]);
    bool spelled = automaton.status || lt_automaton_may_end(&automaton, state);
    lt_automaton_free(&automaton);
    return spelled;
}

static bool matches(const char *pattern, json_object *string) {
    lt_grammar grammar;
    lt_buffer text = {0};
    lt_grammar_init(&grammar);
    grammar.start =
        lt_matching_characters(&grammar, pattern, (lt_lengths){0, LT_UNBOUNDED}, LT_ESCAPED, LT_RETURN);
    lt_json_append_characters(&text, json_object_get_string(string),
                              (size_t)json_object_get_string_len(string));
    bool found = grammar.failure.status || text.failed || is_spelled_by(&grammar, &text);
    lt_buffer_free(&text);
    free(grammar.nodes.items);
    return found;
}

static bool admits_itself(check *c, json_object *schema, json_object *value) {
    lt_limits limits;
    if (lt_read_limits(&(lt_terms){1, {schema}}, &limits, NULL) != LATENS_OK)
        return true;
    bool listed = !limits.is_listed;
    for (size_t i = 0; i < lt_listed_count(schema) && !listed; i++)
        listed = json_object_equal(lt_listed_value(schema, i), value);
    bool has_pattern = limits.pattern && lt_type_of(value) == LT_TYPE_STRING && ++c->patterns <= MAX_PATTERNS;
    return listed && lt_keeps_limits(&limits, value) && (!has_pattern || matches(limits.pattern, value));
}

static bool admits_items(check *c, const json_object *schema, const json_object *array) {
    for (size_t i = 0; i < lt_item_count(array) && c->visits < MAX_VISITS; i++)
        if (!admits(c, lt_item_schema(schema, i), json_object_array_get_idx(array, i)))
            return false;
    return true;
}

static bool admits_members(check *c, const json_object *schema, json_object *object) {
    const json_object *required = object == c->unfinished ? NULL : lt_json_get(schema, "required");
    for (size_t i = 0; i < lt_item_count(required); i++) {
        const char *key = json_object_get_string(json_object_array_get_idx(required, i));
        if (key && !json_object_object_get_ex(object, key, NULL))
            return false;
    }
    for (const struct lh_entry *entry = json_object_get_object(object)->head; entry && c->visits < MAX_VISITS;
         entry = entry->next)
        if (!admits(c, lt_member_schema(schema, lh_entry_k(entry)), lh_entry_v(entry)))
            return false;
    return true;
}

/* How many of a keyword's schemas admit the value. */
static size_t count_admitting(check *c, const json_object *schemas, json_object *value) {
    size_t count = 0;
    for (size_t i = 0; i < lt_item_count(schemas); i++)
        count += admits(c, json_object_array_get_idx(schemas, i), value);
    return count;
}

static bool admits(check *c, json_object *schema, json_object *value) {
    if (!schema || c->depth == MAX_DEPTH || ++c->visits > MAX_VISITS)
        return true;
    const json_object *all = lt_json_get(schema, "allOf"), *any = lt_json_get(schema, "anyOf"),
                      *one = lt_json_get(schema, "oneOf");
    c->depth++;
    bool admitted = admits_itself(c, schema, value) && admits_items(c, schema, value) &&
                    (lt_type_of(value) != LT_TYPE_OBJECT || admits_members(c, schema, value)) &&
                    admits(c, lt_follow_reference(c->root, schema), value) &&
                    count_admitting(c, all, value) == lt_item_count(all) &&
                    (!any || count_admitting(c, any, value)) && (!one || count_admitting(c, one, value));
    c->depth--;
    return admitted;
}

bool lt_schema_admits_members(json_object *schema, json_object *object) {
    return admits(&(check){schema, object}, schema, object);
}
