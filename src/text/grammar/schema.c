/* Each value in a document must satisfy a list of schemas, its *terms*, and each such list becomes one rule.
 * References and alternatives add to the terms of the same value. Items and properties ask for further rules,
 * which are defined later, so recursive schemas need no recursion here. */
#include "text/grammar/schema.h"

#include <stdlib.h>

enum { MAX_RULES = 8192, MAX_WORK = 1 << 17, MAX_INDENT = 40 };

typedef enum rule_form {
    AS_JSON,
    TAGGED_OBJECT, /* a call's arguments between tags */
    BARE_STRING    /* one of those, with its closing tag */
} rule_form;

typedef struct rule_kind {
    rule_form form;
    lt_type_set types;
} rule_kind;

static const rule_kind ANY_VALUE = {AS_JSON, LT_TYPE_ANY};

typedef struct rule {
    rule_kind kind;
    lt_node_id node;
    lt_terms terms;
} rule;

typedef struct compiler {
    lt_grammar *grammar;
    json_object *root;
    const lt_argument_tags *tags;
    LT_VEC(rule) rules;
    int work; /* terms and listed values looked at */
    lt_node_id space;
} compiler;

static bool failed(const compiler *c) {
    return c->grammar->failure.status != LATENS_OK;
}

/* Where a check puts its error: nowhere, if there is one already. */
static latens_error *failure_of(const compiler *c) {
    return failed(c) ? NULL : &c->grammar->failure;
}

static bool spend(compiler *c, int work) {
    c->work += work;
    if (c->work > MAX_WORK)
        (void)LT_GRAMMAR_FAIL(c->grammar, LATENS_INVALID,
                              "the schema has too many alternatives and listed values");
    return !failed(c);
}

static void add_term(compiler *c, lt_terms *terms, json_object *schema) {
    if (!schema)
        return;
    if (!json_object_is_type(schema, json_type_object) && !json_object_is_type(schema, json_type_boolean))
        lt_json_mismatch(failure_of(c), schema, "schema", "an object or a boolean");
    else if (terms->count < LT_MAX_TERMS)
        terms->items[terms->count++] = schema;
    else
        (void)LT_GRAMMAR_FAIL(
            c->grammar, LATENS_INVALID,
            "one value has more than %d schemas through '$ref', 'allOf', 'anyOf' and 'oneOf'; "
            "a schema may refer to itself only for an item or a property",
            LT_MAX_TERMS);
}

/* Without repeats, or a recursive schema could have endless lists. */
static void add_new_term(compiler *c, lt_terms *terms, json_object *schema) {
    for (int i = 0; i < terms->count; i++)
        if (terms->items[i] == schema)
            return;
    add_term(c, terms, schema);
}

static lt_node_id rule_for(compiler *c, const lt_terms *terms, rule_kind kind) {
    for (size_t i = 0; i < c->rules.count && !failed(c); i++) {
        const rule *known = &c->rules.items[i];
        if (known->terms.items[0] == terms->items[0] && known->kind.form == kind.form &&
            known->kind.types == kind.types &&
            memcmp(known->terms.items, terms->items, sizeof terms->items) == 0)
            return known->node;
    }
    if (c->rules.count == MAX_RULES)
        return LT_GRAMMAR_FAIL(c->grammar, LATENS_INVALID, "the schema has more than %d parts", MAX_RULES);
    lt_node_id node = lt_declare(c->grammar);
    return LT_VEC_PUSH(&c->rules, (rule){kind, node, *terms}) ? node : LT_GRAMMAR_FAIL_MEMORY(c->grammar);
}

static json_object *array_of(const compiler *c, const json_object *schema, const char *keyword) {
    json_object *array = NULL;
    lt_json_get_array(schema, keyword, &array, failure_of(c));
    return array;
}

/* Punctuation. White space is bounded, or a model could write it for ever. */

static lt_node_id space_rule(lt_grammar *grammar) {
    lt_node_id indent = lt_repeat(grammar, lt_byte_of(grammar, " \t", LT_RETURN), 0, MAX_INDENT, LT_RETURN);
    lt_node_id line = lt_word(grammar, "\n", indent);
    return lt_either(grammar, LT_RETURN, lt_either(grammar, line, lt_word(grammar, " ", LT_RETURN)));
}

static lt_node_id then_space(const compiler *c, const char *word, lt_node_id next) {
    return lt_word(c->grammar, word, lt_once(c->grammar, c->space, next));
}

static lt_node_id space_then(const compiler *c, const char *word) {
    return lt_once(c->grammar, c->space, lt_word(c->grammar, word, LT_RETURN));
}

/* Arrays. */

static lt_node_id item(compiler *c, const lt_terms *terms, size_t index, lt_node_id next) {
    lt_terms own = {0};
    for (int i = 0; i < terms->count; i++)
        add_new_term(c, &own, lt_item_schema(terms->items[i], index));
    return lt_once(c->grammar, rule_for(c, &own, ANY_VALUE), next);
}

static lt_node_id array(compiler *c, const lt_terms *terms, lt_lengths lengths) {
    lt_grammar *grammar = c->grammar;
    int32_t leading = 1;
    for (int i = 0; i < terms->count; i++) {
        size_t older = lt_item_count(lt_json_get(terms->items[i], "items"));
        int32_t own = (int32_t)(older ? older : lt_item_count(array_of(c, terms->items[i], "prefixItems")));
        leading = LT_MAX(leading, own);
    }
    lt_node_id close = space_then(c, "]"),
               more = then_space(c, ",", item(c, terms, (size_t)leading, LT_RETURN));
    lt_node_id next = lt_repeat(grammar, more, LT_MAX(lengths.least - leading, 0),
                                lengths.most == LT_UNBOUNDED ? LT_UNBOUNDED : lengths.most - leading, close);
    for (int32_t i = leading - 1; i >= 0 && !failed(c); i--) {
        next = then_space(c, i ? "," : "[", i < lengths.most ? item(c, terms, (size_t)i, next) : LT_DEAD);
        if (i >= lengths.least)
            next = lt_either(grammar, next, i ? close : then_space(c, "[", lt_word(grammar, "]", LT_RETURN)));
    }
    return next;
}

/* Objects. */

typedef struct object_shape {
    const lt_terms *terms;
    bool tagged;
    json_object *required; /* by key, in the order of the keys: whether it is */
    LT_VEC(const char *) keys;
    bool takes_other_keys;
} object_shape;

static void add_key(compiler *c, object_shape *shape, const char *key, bool required) {
    json_object *flag = lt_json_get(shape->required, key);
    if (flag && required)
        json_object_set_boolean(flag, true);
    if (flag)
        return;
    flag = json_object_new_boolean(required);
    if (flag && LT_VEC_PUSH(&shape->keys, key) && json_object_object_add(shape->required, key, flag) == 0)
        return;
    json_object_put(flag);
    (void)LT_GRAMMAR_FAIL_MEMORY(c->grammar);
}

static void find_keys(compiler *c, object_shape *shape) {
    bool declares = false, invites = false, forbids = false;
    for (int i = 0; i < shape->terms->count; i++) {
        json_object *properties = NULL, *others = lt_json_get(shape->terms->items[i], "additionalProperties");
        lt_json_get_object(shape->terms->items[i], "properties", &properties, failure_of(c));
        invites |= others != NULL;
        forbids |= json_object_is_type(others, json_type_boolean) && !json_object_get_boolean(others);
        declares |= properties != NULL;
        for (const struct lh_entry *entry = properties ? json_object_get_object(properties)->head : NULL;
             entry; entry = entry->next)
            add_key(c, shape, lh_entry_k(entry), false);
    }
    shape->takes_other_keys = !forbids && (invites || !declares);
    for (int i = 0; i < shape->terms->count; i++) {
        const json_object *required = array_of(c, shape->terms->items[i], "required");
        const char *key;
        for (size_t k = 0; k < lt_item_count(required); k++)
            if (lt_json_as_string(json_object_array_get_idx(required, k), "required", &key, NULL,
                                  failure_of(c)) == LATENS_OK)
                add_key(c, shape, key, true);
    }
}

/* The types are narrowed only to spare nodes: the rules would be dead. */
static lt_node_id tagged_value(compiler *c, const lt_terms *terms, lt_node_id next) {
    lt_grammar *grammar = c->grammar;
    lt_type_set types = LT_TYPE_ANY;
    for (int i = 0; i < terms->count; i++)
        types &= lt_schema_types(c->root, terms->items[i]);
    next = lt_markup(grammar, "~", next);
    lt_node_id close = lt_markup(grammar, c->tags->value_close, next), any = LT_DEAD;
    for (const lt_value_opening *opening = c->tags->openings; opening->types; opening++) {
        if (!(opening->types & types))
            continue;
        bool bare = opening->types == LT_TYPE_STRING;
        lt_node_id value = rule_for(c, terms, (rule_kind){bare ? BARE_STRING : AS_JSON, opening->types});
        any = lt_either(grammar, any,
                        lt_markup(grammar, opening->text, lt_once(grammar, value, bare ? next : close)));
    }
    return any;
}

/* From the end of a key to the end of its member. `key` is NULL for one that is not declared. */
static lt_node_id member_value(compiler *c, const object_shape *shape, const char *key, lt_node_id next) {
    lt_grammar *grammar = c->grammar;
    lt_terms own = {0};
    for (int i = 0; i < shape->terms->count; i++)
        add_new_term(c, &own, lt_member_schema(shape->terms->items[i], key));
    if (shape->tagged)
        return tagged_value(c, &own, next);
    lt_node_id value = lt_once(grammar, rule_for(c, &own, ANY_VALUE), next);
    return lt_word(grammar, ":", lt_either(grammar, value, lt_word(grammar, " ", value)));
}

static lt_node_id json_string(const compiler *c, const char *text, lt_node_id next) {
    lt_buffer quoted = {0};
    lt_json_append_string(&quoted, text, strlen(text));
    next = quoted.failed ? LT_GRAMMAR_FAIL_MEMORY(c->grammar)
                         : lt_text(c->grammar, quoted.data, quoted.length, next);
    lt_buffer_free(&quoted);
    return next;
}

static lt_node_id member(compiler *c, const object_shape *shape, const char *key, lt_node_id next) {
    next = member_value(c, shape, key, next);
    return shape->tagged ? lt_markup(c->grammar, c->tags->key_open, lt_word(c->grammar, key, next))
                         : json_string(c, key, next);
}

/* Sorts the keys. */
static lt_node_id other_member(compiler *c, object_shape *shape, lt_node_id next) {
    lt_grammar *grammar = c->grammar;
    const char *quote = shape->tagged ? "" : "\"";
    next = lt_word(grammar, quote, member_value(c, shape, NULL, next));
    next = lt_other_key(grammar, shape->keys.items, shape->keys.count, shape->tagged ? LT_BARE : LT_ESCAPED,
                        next);
    return shape->tagged ? lt_markup(grammar, c->tags->key_open, next) : lt_word(grammar, quote, next);
}

/* What may come after a member: one of `choices`, or `close`. */
static lt_node_id after_member(const compiler *c, const object_shape *shape, lt_node_id choices,
                               lt_node_id close) {
    return lt_either(c->grammar, shape->tagged ? choices : then_space(c, ",", choices), close);
}

static lt_node_id members(compiler *c, object_shape *shape) {
    lt_grammar *grammar = c->grammar;
    lt_node_id close = shape->tagged ? LT_RETURN : space_then(c, "}"), choices = LT_DEAD;
    if (shape->takes_other_keys) {
        lt_node_id loop = lt_declare(grammar);
        choices = other_member(c, shape, loop);
        lt_define(grammar, loop, after_member(c, shape, choices, close));
    }
    for (const struct lh_entry *entry = json_object_get_object(shape->required)->tail; entry && !failed(c);
         entry = entry->prev) {
        bool required = json_object_get_boolean(lh_entry_v(entry));
        lt_node_id own = member(c, shape, lh_entry_k(entry), after_member(c, shape, choices, close));
        choices = required ? own : lt_either(grammar, own, choices);
        close = required ? LT_DEAD : close;
    }
    if (shape->tagged)
        return lt_either(grammar, choices, close);
    return then_space(c, "{",
                      lt_either(grammar, choices, lt_word(grammar, "}", close ? LT_RETURN : LT_DEAD)));
}

static lt_node_id object(compiler *c, const lt_terms *terms, bool tagged) {
    object_shape shape = {terms, tagged, json_object_new_object()};
    if (!shape.required)
        return LT_GRAMMAR_FAIL_MEMORY(c->grammar);
    find_keys(c, &shape);
    lt_node_id first = members(c, &shape);
    json_object_put(shape.required);
    free(shape.keys.items);
    return first;
}

/* Strings and listed values. */

static lt_node_id string(const compiler *c, const lt_limits *limits, bool bare) {
    lt_grammar *grammar = c->grammar;
    lt_lengths lengths = limits->characters;
    if (bare && !limits->pattern && !lengths.least && lengths.most == LT_UNBOUNDED)
        return lt_text_until(grammar, (lt_exits){{{strchr(c->tags->value_close, '<'), LT_RETURN}}}, LT_DEAD);
    lt_spelling spelling = bare ? LT_BARE : LT_ESCAPED;
    lt_node_id close =
        bare ? lt_markup(grammar, c->tags->value_close, LT_RETURN) : lt_word(grammar, "\"", LT_RETURN);
    lt_node_id text = limits->pattern
                          ? lt_matching_characters(grammar, limits->pattern, lengths, spelling, close)
                          : lt_any_characters(grammar, lengths, spelling, close);
    return bare ? text : lt_word(grammar, "\"", text);
}

/* The text belongs to the value. */
static const char *spelling_of(const compiler *c, json_object *value, rule_kind kind) {
    const char *text = NULL;
    if (kind.form == BARE_STRING)
        lt_json_as_string(value, "enum", &text, NULL, failure_of(c));
    else if (kind.form == TAGGED_OBJECT)
        (void)LT_GRAMMAR_FAIL(c->grammar, LATENS_UNSUPPORTED,
                              "'enum' and 'const' cannot list a call's arguments as a whole");
    else
        text = json_object_to_json_string_ext(value, JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE);
    return text;
}

static lt_node_id listed_values(compiler *c, const lt_terms *terms, const lt_limits *limits, rule_kind kind) {
    const json_object *source = NULL;
    size_t others = 0; /* listed values that each is compared with */
    for (int i = 0; i < terms->count; i++) {
        if (lt_listed_count(source))
            others += lt_listed_count(terms->items[i]);
        else
            source = terms->items[i];
    }
    LT_VEC(const char *) texts = {0};
    for (size_t i = 0; i < lt_listed_count(source) && spend(c, 1 + (int)(others / 64)); i++) {
        bool allowed;
        json_object *value = lt_listed_value(source, i);
        if (lt_check_listed(terms, limits, value, &allowed, failure_of(c)) != LATENS_OK || !allowed)
            continue;
        const char *text = spelling_of(c, value, kind);
        if (!text || !LT_VEC_PUSH(&texts, text))
            (void)LT_GRAMMAR_FAIL_MEMORY(c->grammar);
    }
    lt_node_id close = lt_markup(c->grammar, kind.form == BARE_STRING ? c->tags->value_close : "", LT_RETURN);
    lt_node_id any = lt_one_text(c->grammar, texts.items, texts.count, close);
    free(texts.items);
    return any;
}

/* Values. */

/* For terms whose references and alternatives have all been taken. */
static lt_node_id value(compiler *c, const lt_terms *terms, rule_kind kind) {
    lt_grammar *grammar = c->grammar;
    lt_limits limits;
    if (lt_read_limits(terms, &limits, failure_of(c)) != LATENS_OK)
        return LT_DEAD;
    lt_type_set types = limits.types &= kind.types;
    if (limits.is_listed)
        return listed_values(c, terms, &limits, kind);
    lt_node_id any = types & LT_TYPE_NULL ? lt_word(grammar, "null", LT_RETURN) : LT_DEAD;
    if (types & LT_TYPE_BOOLEAN) {
        any = lt_either(grammar, any, lt_word(grammar, "true", LT_RETURN));
        any = lt_either(grammar, any, lt_word(grammar, "false", LT_RETURN));
    }
    if (types & LT_TYPE_INTEGER)
        any = lt_either(grammar, any,
                        lt_number(grammar, limits.least, limits.most, types & LT_TYPE_FRACTION, LT_RETURN));
    if (types & LT_TYPE_STRING)
        any = lt_either(grammar, any, string(c, &limits, kind.form == BARE_STRING));
    if (types & LT_TYPE_ARRAY)
        any = lt_either(grammar, any, array(c, terms, limits.items));
    if (types & LT_TYPE_OBJECT)
        any = lt_either(grammar, any, object(c, terms, kind.form == TAGGED_OBJECT));
    return any;
}

static void add_implied_terms(compiler *c, lt_terms *terms, const json_object *schema) {
    const json_object *all = array_of(c, schema, "allOf");
    for (size_t i = 0; i < lt_item_count(all); i++)
        add_term(c, terms, json_object_array_get_idx(all, i));
    json_object *reference = lt_json_get(schema, "$ref"), *target = lt_follow_reference(c->root, schema);
    if (reference && !target)
        (void)LT_GRAMMAR_FAIL(c->grammar, LATENS_INVALID,
                              "the '$ref' %.200s names no part of the schema; write it like #/$defs/NAME",
                              json_object_get_string(reference));
    add_term(c, terms, target);
}

/* Each term is expanded in two stages: its references and its `anyOf`, then its `oneOf`. */
static lt_node_id expand(compiler *c, lt_terms terms, int stage, rule_kind kind) {
    if (!spend(c, 1 + terms.count))
        return LT_DEAD;
    const json_object *alternatives = NULL;
    for (; !alternatives && stage < 2 * terms.count; stage++) {
        const json_object *schema = terms.items[stage / 2];
        if (stage % 2 == 0)
            add_implied_terms(c, &terms, schema);
        alternatives = array_of(c, schema, stage % 2 ? "oneOf" : "anyOf");
        if (stage % 2 && !lt_are_exclusive(c->root, alternatives))
            return LT_GRAMMAR_FAIL(
                c->grammar, LATENS_UNSUPPORTED,
                "the keyword 'oneOf' is supported only where its alternatives differ in type, "
                "in listed values or in those of a required property; use 'anyOf'");
    }
    if (!alternatives)
        return value(c, &terms, kind);
    lt_node_id any = LT_DEAD;
    for (size_t i = 0; i < lt_item_count(alternatives) && !failed(c); i++) {
        lt_terms chosen = terms;
        add_term(c, &chosen, json_object_array_get_idx(alternatives, i));
        any = lt_either(c->grammar, any, expand(c, chosen, stage, kind));
    }
    return any;
}

static lt_node_id compile(compiler c, rule_kind kind, lt_node_id next) {
    lt_terms terms = {0};
    c.space = space_rule(c.grammar);
    add_term(&c, &terms, c.root);
    lt_node_id whole = rule_for(&c, &terms, kind);
    for (size_t i = 0; i < c.rules.count && !failed(&c); i++) {
        rule asked = c.rules.items[i];
        lt_define(c.grammar, asked.node, expand(&c, asked.terms, 0, asked.kind));
    }
    free(c.rules.items);
    return lt_once(c.grammar, whole, next);
}

lt_node_id lt_schema_value(lt_grammar *grammar, json_object *schema, lt_node_id next) {
    return compile((compiler){grammar, schema}, ANY_VALUE, next);
}

lt_node_id lt_schema_arguments(lt_grammar *grammar, json_object *schema, const lt_call_format *format,
                               lt_node_id next) {
    rule_kind kind = {format->tags ? TAGGED_OBJECT : AS_JSON, LT_TYPE_OBJECT};
    return compile((compiler){grammar, schema, format->tags}, kind, next);
}
