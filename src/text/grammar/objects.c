/* The grammar of an object: a member for each key that the terms name, and one that repeats for all others.
 * Other keys come only where a schema has patterns for them, asks for them, or declares no properties. */
#include "text/grammar/schema.h"

#include <stdlib.h>
#include <xxhash.h>

enum {
    MAX_ANY_ORDER = 1024, /* beyond this many keys, they come in the schema's order */
    MAX_OVERLAPPING = 3   /* beyond this many patterns, a key matches only one */
};

lt_object_key *lt_find_key(lt_compiler *c, lt_keys *keys, const char *text) {
    size_t length = strlen(text);
    if (!lt_compiler_spend(c, 2 + length / 64))
        return NULL;
    int32_t number = lt_number_key(&keys->places, XXH3_64bits(text, length));
    if (number >= 0 &&
        ((size_t)number < keys->list.count || LT_VEC_PUSH(&keys->list, (lt_object_key){.text = text})))
        return &keys->list.items[number];
    (void)LT_GRAMMAR_FAIL_MEMORY(c->grammar);
    return NULL;
}

lt_keys lt_keys_of_terms(lt_compiler *c) {
    lt_keys keys = {0};
    for (int required = 0; required < 2; required++) {
        for (size_t i = 0; i < c->terms.count; i++) {
            const lt_schema_list *named =
                required ? &c->terms.items[i]->required : &c->terms.items[i]->properties;
            lt_object_key *key;
            for (size_t k = 0; k < named->count && (key = lt_find_key(c, &keys, named->items[k].key)); k++) {
                key->is_named = true;
                key->is_required |= required;
            }
        }
    }
    return keys;
}

void lt_keys_free(lt_keys *keys) {
    free(keys->list.items);
    lt_numbering_free(&keys->places);
}

typedef struct shape {
    lt_compiler *c;
    bool tagged;
    lt_keys keys;
    lt_lengths members;
    lt_id_list patterns;   /* the expressions of all `patternProperties` */
    bool has_names;        /* a term has `propertyNames` */
    bool takes_other_keys; /* keys that match none of the patterns are allowed */
} shape;

static void describe(shape *s) {
    bool declares = false, invites = false;
    for (size_t i = 0; i < s->c->terms.count; i++) {
        const lt_schema *term = s->c->terms.items[i];
        s->members = (lt_lengths){LT_MAX(s->members.least, term->members.least),
                                  LT_MIN(s->members.most, term->members.most)};
        declares |= term->declares_properties;
        invites |= term->other_properties != NULL;
        s->has_names |= term->property_names != NULL;
        for (size_t k = 0; k < term->pattern_properties.count && lt_compiler_spend(s->c, 4); k++)
            if (!LT_VEC_PUSH(&s->patterns, term->pattern_properties.items[k].pattern))
                (void)LT_GRAMMAR_FAIL_MEMORY(s->c->grammar);
    }
    s->patterns.count = lt_sort_ids(s->patterns.items, s->patterns.count);
    s->takes_other_keys = invites || !declares || (size_t)s->members.least > s->keys.list.count;
}

static void begin_value(const shape *s) {
    lt_rule_begin(s->c, s->tagged ? LT_TAGGED_VALUE : LT_AS_JSON, LT_TYPE_ANY);
}

/* From the end of a key to the end of its member, once the value's schemas have been added. */
static lt_node_id end_value(const shape *s) {
    lt_grammar *g = s->c->grammar;
    lt_node_id value = lt_rule_call(s->c, LT_RETURN);
    return s->tagged ? value : lt_word(g, ":", lt_either(g, value, lt_word(g, " ", value)));
}

static bool is_allowed_name(lt_compiler *c, const char *key) {
    json_object *name = json_object_new_string(key);
    bool allowed = name || LT_GRAMMAR_FAIL_MEMORY(c->grammar);
    for (size_t i = 0; allowed && i < c->terms.count; i++) {
        lt_verdict verdict = lt_schema_check(&c->set, c->terms.items[i]->property_names, name);
        if (verdict == LT_UNKNOWN && lt_compiler_spend(c, 0))
            (void)LT_GRAMMAR_FAIL(c->grammar, LATENS_UNSUPPORTED,
                                  "'propertyNames' has a look-ahead or a keyword that is not supported");
        allowed = verdict == LT_YES;
    }
    json_object_put(name);
    return allowed;
}

static lt_node_id named_member(const shape *s, const char *key) {
    lt_compiler *c = s->c;
    if (s->has_names && !is_allowed_name(c, key))
        return LT_DEAD;
    begin_value(s);
    for (size_t i = 0; i < c->terms.count; i++) {
        lt_member_cursor cursor = {0};
        for (const lt_schema *own; (own = lt_schema_next_for_key(&c->set, c->terms.items[i], key, &cursor));)
            lt_rule_add(c, own);
    }
    lt_node_id value = end_value(s);
    if (s->tagged)
        return lt_shared_markup(c, c->tags->key_open, lt_word(c->grammar, key, value));
    lt_buffer quoted = {0};
    lt_json_append_string(&quoted, key, strlen(key));
    value = quoted.failed ? LT_GRAMMAR_FAIL_MEMORY(c->grammar)
                          : lt_text(c->grammar, quoted.data, quoted.length, value);
    lt_buffer_free(&quoted);
    return value;
}

/* Other keys fall into classes by the patterns that they match. Class 0 matches none. */
static bool class_matches(const shape *s, size_t class, int32_t pattern) {
    if (!s->patterns.items)
        return false;
    if (s->patterns.count > MAX_OVERLAPPING)
        return class && s->patterns.items[class - 1] == pattern;
    for (size_t i = 0; i < s->patterns.count; i++)
        if (s->patterns.items[i] == pattern)
            return class >> i & 1;
    return false;
}

static lt_node_id value_of_class(const shape *s, size_t class) {
    begin_value(s);
    for (size_t i = 0; i < s->c->terms.count; i++) {
        const lt_schema *term = s->c->terms.items[i];
        bool matched = false;
        for (size_t k = 0; k < term->pattern_properties.count; k++) {
            if (!class_matches(s, class, term->pattern_properties.items[k].pattern))
                continue;
            lt_rule_add(s->c, term->pattern_properties.items[k].schema);
            matched = true;
        }
        lt_rule_add(s->c, matched ? NULL : term->other_properties);
    }
    return end_value(s);
}

/* `named` is an expression for the keys that have members of their own, or 0. */
static lt_node_id key_of_class(const shape *s, size_t class, int32_t named, lt_node_id value) {
    lt_compiler *c = s->c;
    lt_rule_begin(c, s->tagged ? LT_BARE_KEY : LT_AS_JSON, LT_TYPE_STRING);
    int32_t unmatched = named;
    for (size_t i = 0; s->patterns.items && i < s->patterns.count; i++) {
        int32_t pattern = s->patterns.items[i];
        if (class_matches(s, class, pattern)) {
            lt_schema *matching = lt_schema_new(&c->set, LT_TYPE_STRING);
            matching->pattern = pattern;
            lt_rule_add(c, matching);
        } else {
            unmatched =
                unmatched ? lt_regex_add_step(&c->set.regexes, LT_REGEX_CHOICE, pattern, unmatched) : pattern;
        }
    }
    if (unmatched) {
        lt_schema *differing = lt_schema_new(&c->set, LT_TYPE_STRING);
        differing->unmatched = unmatched;
        lt_rule_add(c, differing);
    }
    for (size_t i = 0; i < c->terms.count; i++)
        lt_rule_add(c, c->terms.items[i]->property_names);
    value = lt_rule_call(c, value);
    return s->tagged ? lt_shared_markup(c, c->tags->key_open, value) : value;
}

static lt_node_id other_members(const shape *s) {
    size_t count = s->patterns.count, classes = count > MAX_OVERLAPPING ? count + 1 : (size_t)1 << count;
    lt_node_id any = LT_DEAD;
    int32_t named = 0;
    for (size_t class = !s->takes_other_keys;
         class < classes && lt_compiler_spend(s->c, count + s->c->terms.count); class ++) {
        lt_node_id value = value_of_class(s, class);
        if (value == LT_DEAD)
            continue;
        for (size_t i = named ? s->keys.list.count : 0; i < s->keys.list.count; i++)
            named = lt_regex_literal(&s->c->set.regexes, s->keys.list.items[i].text, true, named);
        any = lt_either(s->c->grammar, any, key_of_class(s, class, named, value));
    }
    return any;
}

/* The object's members. A repeated key would count twice towards `minProperties`: distinct.c bars that in
 * JSON, and between tags only one undeclared key may then come. */
static lt_node_id members(const shape *s) {
    lt_compiler *c = s->c;
    lt_grammar *g = c->grammar;
    lt_node_id others = other_members(s);
    lt_node_id chain = s->tagged ? LT_RETURN : lt_space(c, lt_word(g, "}", LT_RETURN));
    bool must_differ = others != LT_DEAD && s->members.least > 1;
    if (others != LT_DEAD)
        chain = lt_add_node(g, (lt_grammar_node){LT_NODE_MEMBER,
                                                 .high = must_differ && s->tagged ? 1 : LT_UNBOUNDED,
                                                 .next = chain, .other = others});
    for (size_t i = s->keys.list.count; i-- > 0 && chain != LT_DEAD && lt_compiler_spend(c, 8);) {
        const lt_object_key *key = &s->keys.list.items[i];
        lt_node_id member = named_member(s, key->text);
        if (member != LT_DEAD)
            chain = lt_add_node(g, (lt_grammar_node){LT_NODE_MEMBER, .low = key->is_required, .high = 1,
                                                     .next = chain, .other = member});
        else if (key->is_required)
            chain = LT_DEAD;
    }
    lt_grammar_node head = {LT_NODE_MEMBERS,
                            .mark = c->any_order && s->keys.list.count <= MAX_ANY_ORDER ? LT_ANY_ORDER
                                                                                        : LT_UNMARKED,
                            .low = s->members.least,
                            .high = s->members.most,
                            .next = chain,
                            .other = s->tagged ? LT_RETURN : lt_word(g, ",", lt_space(c, LT_RETURN))};
    lt_node_id first = lt_add_node(g, head);
    if (s->tagged)
        return first;
    return lt_mark(g, lt_word(g, "{", lt_space(c, first)), must_differ ? LT_OPENS_DISTINCT : LT_UNMARKED);
}

lt_node_id lt_object_of_terms(lt_compiler *c, bool tagged) {
    shape s = {.c = c, .tagged = tagged, .keys = lt_keys_of_terms(c), .members = {0, LT_UNBOUNDED}};
    describe(&s);
    lt_node_id first = members(&s);
    lt_keys_free(&s.keys);
    free(s.patterns.items);
    return first;
}
