#include "text/grammar/schema.h"

#include <math.h>
#include <stdlib.h>
#include <xxhash.h>

enum { MAX_WORK = 1 << 24, MAX_DEPTH = 2048, RULE_WORK = 32 };

/* The key of a value's rule has these fields, and then the ids of its schemas. */
enum { KIND, FORM, TYPES, ANY_ORDER, FIRST_SCHEMA };

void lt_compiler_init(lt_compiler *c, lt_grammar *grammar, const lt_argument_tags *tags) {
    *c = (lt_compiler){.grammar = grammar, .tags = tags};
    lt_schema_set_init(&c->set, MAX_WORK);
}

void lt_compiler_free(lt_compiler *c) {
    lt_schema_set_free(&c->set);
    free(c->key.items);
    free(c->terms.items);
    free(c->negations.items);
    free(c->texts.items);
}

void lt_compiler_recover(lt_compiler *c) {
    c->grammar->failure = (latens_error){0};
    lt_numbering_free(&c->grammar->rule_keys);
    c->defined = c->grammar->shared_rules.count = 0;
}

bool lt_compiler_spend(lt_compiler *c, size_t work) {
    if (c->set.out_of_memory)
        (void)LT_GRAMMAR_FAIL_MEMORY(c->grammar);
    if (!lt_schema_spend(&c->set, work))
        (void)LT_GRAMMAR_FAIL(c->grammar, LATENS_INVALID,
                              "the schema has too many parts, alternatives, patterns and listed values");
    return c->grammar->failure.status == LATENS_OK;
}

#define PUSH(c, vec, ...) (LT_VEC_PUSH(vec, __VA_ARGS__) || LT_GRAMMAR_FAIL_MEMORY((c)->grammar))

/* Rules. */

void lt_rule_begin(lt_compiler *c, lt_rule_form form, lt_type_set types) {
    const int32_t fields[] = {
        [KIND] = LT_KEY_VALUE, [FORM] = (int32_t)form, [TYPES] = (int32_t)types, [ANY_ORDER] = c->any_order};
    c->key.count = 0;
    for (size_t i = 0; i < FIRST_SCHEMA; i++)
        (void)PUSH(c, &c->key, fields[i]);
}

void lt_rule_add(lt_compiler *c, const lt_schema *schema) {
    if (!schema || !lt_compiler_spend(c, 1 + c->key.count / 16))
        return;
    c->key.items[TYPES] &= (int32_t)schema->types;
    for (size_t i = FIRST_SCHEMA; i < c->key.count; i++)
        if (c->key.items[i] == schema->id)
            return;
    (void)PUSH(c, &c->key, schema->id);
}

lt_node_id lt_rule_call(lt_compiler *c, lt_node_id next) {
    if (!lt_compiler_spend(c, 4) || !c->key.items[TYPES] || next == LT_DEAD)
        return LT_DEAD;
    int32_t number = lt_shared_rule(c->grammar, c->key.items, c->key.count);
    if (number < 0)
        return LT_DEAD;
    lt_node_id *rule = &c->grammar->shared_rules.items[number];
    if (*rule == LT_UNBUILT)
        *rule = lt_declare(c->grammar);
    return lt_call(c->grammar, *rule, next);
}

/* Looks up a leaf rule by the hash of its description. Returns false if it exists, and sets *rule. Otherwise
 * the caller builds it, and passes it to keep_leaf. */
static bool is_new_leaf(lt_compiler *c, int32_t kind, uint64_t hash, int32_t *number, lt_node_id *rule) {
    *number = lt_shared_rule(c->grammar, (const int32_t[]){kind, (int32_t)(hash >> 32), (int32_t)hash}, 3);
    *rule = *number < 0 ? LT_DEAD : c->grammar->shared_rules.items[*number];
    return *rule == LT_UNBUILT;
}

static lt_node_id keep_leaf(lt_compiler *c, int32_t number, lt_node_id rule) {
    return c->grammar->shared_rules.items[number] = rule;
}

lt_node_id lt_shared_markup(lt_compiler *c, const char *markup, lt_node_id next) {
    int32_t number;
    lt_node_id rule;
    if (is_new_leaf(c, LT_KEY_MARKUP, XXH3_64bits(markup, strlen(markup)), &number, &rule))
        rule = keep_leaf(c, number, lt_markup(c->grammar, markup, LT_RETURN));
    return lt_call(c->grammar, rule, next);
}

/* One space, or a line break and indentation. */
lt_node_id lt_space(lt_compiler *c, lt_node_id next) {
    lt_grammar *g = c->grammar;
    int32_t number;
    lt_node_id rule;
    if (is_new_leaf(c, LT_KEY_MARKUP, 0, &number, &rule)) {
        lt_node_id indent = lt_declare(g), space = lt_mark(g, lt_word(g, " ", indent), LT_INDENT);
        lt_node_id more = lt_either(g, space, lt_mark(g, lt_word(g, "\t", indent), LT_INDENT));
        lt_node_id line = lt_word(g, "\n", lt_define(g, indent, lt_either(g, more, LT_RETURN)));
        rule = keep_leaf(c, number, lt_either(g, LT_RETURN, lt_either(g, line, lt_word(g, " ", LT_RETURN))));
    }
    return lt_call(g, rule, next);
}

/* Values of one type, for terms whose alternatives have all been chosen. Each is the end of a rule. */

static lt_lengths narrowed(lt_lengths a, lt_lengths b) {
    return (lt_lengths){LT_MAX(a.least, b.least), LT_MIN(a.most, b.most)};
}

static lt_node_id item(lt_compiler *c, size_t index, lt_node_id next) {
    lt_rule_begin(c, LT_AS_JSON, LT_TYPE_ANY);
    for (size_t i = 0; i < c->terms.count; i++)
        lt_rule_add(c, lt_schema_item(c->terms.items[i], index));
    return lt_rule_call(c, next);
}

static lt_node_id array(lt_compiler *c) {
    lt_grammar *g = c->grammar;
    lt_lengths lengths = {0, LT_UNBOUNDED};
    int32_t leading = 1;
    bool unique = false;
    for (size_t i = 0; i < c->terms.count; i++) {
        lengths = narrowed(lengths, c->terms.items[i]->items);
        leading = LT_MAX(leading, (int32_t)c->terms.items[i]->leading_items.count);
        unique |= c->terms.items[i]->unique_items;
    }
    lt_node_id bracket = lt_word(g, "]", LT_RETURN), close = lt_space(c, bracket);
    lt_node_id more = lt_word(g, ",", lt_space(c, item(c, (size_t)leading, LT_RETURN)));
    lt_node_id next = lt_repeat(g, more, LT_MAX(lengths.least - leading, 0),
                                lengths.most == LT_UNBOUNDED ? LT_UNBOUNDED : lengths.most - leading, close);
    for (int32_t i = leading - 1; i > 0 && lt_compiler_spend(c, c->terms.count); i--) {
        next = lt_word(g, ",", lt_space(c, i < lengths.most ? item(c, (size_t)i, next) : LT_DEAD));
        next = lt_either(g, next, i >= lengths.least && i <= lengths.most ? close : LT_DEAD);
    }
    next = lt_either(g, lengths.most ? item(c, 0, next) : LT_DEAD, lengths.least ? LT_DEAD : bracket);
    return lt_mark(g, lt_word(g, "[", lt_space(c, next)), unique ? LT_OPENS_DISTINCT : LT_UNMARKED);
}

static lt_node_id number(lt_compiler *c, lt_type_set types) {
    lt_number_form form = {.least = -INFINITY,
                           .most = INFINITY,
                           .integers = types & LT_TYPE_INTEGER,
                           .fractions = types & LT_TYPE_FRACTION};
    LT_VEC(double) multiples = {0};
    for (size_t i = 0; i < c->terms.count; i++) {
        form.least = fmax(form.least, c->terms.items[i]->least);
        form.most = fmin(form.most, c->terms.items[i]->most);
        if (c->terms.items[i]->multiple != 0)
            (void)PUSH(c, &multiples, c->terms.items[i]->multiple);
    }
    form.multiples = multiples.items;
    form.multiple_count = multiples.count;
    uint64_t hash = XXH3_64bits_withSeed((const double[]){form.least, form.most}, 2 * sizeof(double), types);
    hash = XXH3_64bits_withSeed(multiples.items, multiples.count * sizeof(double), hash);
    int32_t leaf;
    lt_node_id rule;
    if (is_new_leaf(c, LT_KEY_NUMBER, hash, &leaf, &rule) &&
        lt_compiler_spend(c, 512 * (1 + multiples.count)))
        rule = keep_leaf(c, leaf, lt_number(c->grammar, form, LT_RETURN));
    free(multiples.items);
    return lt_call(c->grammar, rule, LT_RETURN);
}

/* A string between tags ends at the first closing tag. A key there has no escapes, so it keeps to the
 * characters of identifiers. */
static lt_node_id build_string(lt_compiler *c, lt_rule_form form, lt_id_list *matched, lt_id_list *unmatched,
                               lt_lengths lengths) {
    lt_grammar *g = c->grammar;
    lt_node_id close = form == LT_AS_JSON ? lt_word(g, "\"", LT_RETURN) : LT_RETURN;
    if (form == LT_BARE_STRING) {
        const char *tag = strchr(c->tags->value_close, '<');
        if (!matched->count && !unmatched->count && !lengths.least && lengths.most == LT_UNBOUNDED)
            return lt_text_until(g, (lt_exits){{{tag, LT_RETURN}}}, LT_DEAD);
        close = lt_shared_markup(c, c->tags->value_close, LT_RETURN);
        if (!lt_has_marker_token(g, tag))
            (void)PUSH(c, unmatched, lt_regex_literal(&c->set.regexes, tag, false, 0));
    }
    int32_t identifier = 0;
    if (form == LT_BARE_KEY &&
        lt_regex_parse(&c->set.regexes, "[\\w.-]+", true, &identifier, NULL) == LATENS_OK)
        (void)PUSH(c, matched, identifier);
    if (!lt_compiler_spend(c, 1))
        return LT_DEAD;
    lt_string_form whole = {.matched = matched->items,
                            .matched_count = matched->count,
                            .unmatched = unmatched->items,
                            .unmatched_count = unmatched->count,
                            .lengths = lengths,
                            .spelling = form == LT_AS_JSON ? LT_ESCAPED : LT_BARE};
    lt_node_id text = lt_matching_characters(g, &c->set.regexes, whole, close);
    return form == LT_AS_JSON ? lt_word(g, "\"", text) : text;
}

/* The rule for a string. A format's pattern has only its usual spellings, so where it contradicts a
 * `pattern`, the format counts as an annotation. */
static lt_node_id string(lt_compiler *c, lt_rule_form form, bool with_formats) {
    lt_id_list matched = {0}, unmatched = {0};
    lt_lengths lengths = {0, LT_UNBOUNDED};
    for (size_t i = 0; i < c->terms.count; i++) {
        const lt_schema *term = c->terms.items[i];
        lengths = narrowed(lengths, term->characters);
        (void)(!term->pattern || PUSH(c, &matched, term->pattern));
        (void)(!term->unmatched || PUSH(c, &unmatched, term->unmatched));
    }
    size_t patterns = matched.count = lt_sort_ids(matched.items, matched.count);
    for (size_t i = 0; with_formats && i < c->terms.count; i++)
        (void)(!c->terms.items[i]->format || PUSH(c, &matched, c->terms.items[i]->format));
    bool may_drop_formats = patterns && matched.count > patterns;
    uint64_t hash = XXH3_64bits_withSeed(&lengths, sizeof lengths, form);
    hash = XXH3_64bits_withSeed(matched.items, matched.count * sizeof(int32_t), hash);
    hash = XXH3_64bits_withSeed(unmatched.items, unmatched.count * sizeof(int32_t), hash);
    int32_t leaf;
    lt_node_id rule;
    if (is_new_leaf(c, LT_KEY_STRING, hash, &leaf, &rule))
        rule = keep_leaf(c, leaf, build_string(c, form, &matched, &unmatched, lengths));
    free(matched.items);
    free(unmatched.items);
    return rule == LT_DEAD && may_drop_formats ? string(c, form, false)
                                               : lt_call(c->grammar, rule, LT_RETURN);
}

/* Choosing among alternatives. */

typedef struct goal {
    lt_rule_form form;
    lt_type_set types;
    /* How many terms have had an alternative chosen, and how many negations are met. */
    size_t choice, negation;
    int depth;
} goal;

static lt_node_id expand(lt_compiler *c, goal g);

static bool report_fault(lt_compiler *c, lt_type_set types) {
    for (size_t i = 0; i < c->terms.count; i++)
        if (c->terms.items[i]->fault_types & types)
            (void)LT_GRAMMAR_FAIL(c->grammar, c->terms.items[i]->fault_status, "%s",
                                  c->terms.items[i]->fault);
    return !lt_compiler_spend(c, c->terms.count);
}

static bool allows(lt_compiler *c, const json_object *value) {
    lt_verdict verdict = LT_YES;
    for (size_t i = 0; verdict && i < c->terms.count + c->negations.count; i++) {
        lt_verdict own =
            i < c->terms.count
                ? lt_schema_check_own(&c->set, c->terms.items[i], value)
                : LT_YES - lt_schema_check(&c->set, c->negations.items[i - c->terms.count], value);
        verdict = LT_MIN(verdict, own);
    }
    if (verdict == LT_UNKNOWN && !report_fault(c, lt_type_of(value)))
        (void)LT_GRAMMAR_FAIL(
            c->grammar, LATENS_UNSUPPORTED,
            "a value of 'enum' or 'const' is subject to a look-ahead or a keyword that is not "
            "supported");
    return verdict == LT_YES;
}

/* Adds a listed value to the rule's texts, if the terms allow it. `text` is its spelling, or NULL. */
static void offer(lt_compiler *c, goal g, json_object *value, const char *text) {
    if (!(lt_type_of(value) & g.types) || !lt_compiler_spend(c, 4) || !allows(c, value))
        return;
    if (g.form == LT_TAGGED_OBJECT)
        (void)LT_GRAMMAR_FAIL(c->grammar, LATENS_UNSUPPORTED,
                              "'enum' and 'const' cannot list a call's arguments as a whole");
    else if (!text && g.form == LT_AS_JSON)
        text = json_object_to_json_string_ext(value, JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE);
    else if (!text && lt_json_as_string(value, "enum", &text, NULL, NULL) != LATENS_OK)
        return; /* the text has a NUL */
    if (!text)
        (void)LT_GRAMMAR_FAIL_MEMORY(c->grammar);
    else if (lt_compiler_spend(c, 16 + strlen(text) / 8))
        (void)PUSH(c, &c->texts, (lt_text_choice){.text = text});
}

static void offer_words(lt_compiler *c, goal g) {
    offer(c, g, NULL, "null");
    for (int truth = 0; truth < 2 && g.types & LT_TYPE_BOOLEAN; truth++) {
        json_object *value = json_object_new_boolean(truth);
        if (value || LT_GRAMMAR_FAIL_MEMORY(c->grammar))
            offer(c, g, value, truth ? "true" : "false");
        json_object_put(value);
    }
}

static void push_term(lt_compiler *c, lt_schema *schema) {
    if (schema->is_term || !lt_compiler_spend(c, 1 + schema->all.count) || !PUSH(c, &c->terms, schema))
        return;
    schema->is_term = true;
    (void)(!schema->negated || PUSH(c, &c->negations, schema->negated));
    for (size_t i = 0; i < schema->all.count; i++)
        push_term(c, schema->all.items[i].schema);
}

static void pop_terms(lt_compiler *c, size_t terms, size_t negations) {
    while (c->terms.count > terms)
        c->terms.items[--c->terms.count]->is_term = false;
    c->negations.count = negations;
}

static lt_node_id try_each(lt_compiler *c, goal g, lt_schema_list alternatives, bool only_one) {
    size_t terms = c->terms.count, negations = c->negations.count;
    lt_type_set types = g.types;
    lt_node_id any = LT_DEAD;
    if (++g.depth > MAX_DEPTH)
        lt_compiler_spend(c, MAX_WORK);
    for (size_t i = 0; i < alternatives.count && lt_compiler_spend(c, only_one ? alternatives.count / 4 : 1);
         i++) {
        g.types = types & alternatives.items[i].schema->types;
        push_term(c, alternatives.items[i].schema);
        for (size_t k = 0; only_one && k < alternatives.count; k++)
            (void)(k == i || PUSH(c, &c->negations, alternatives.items[k].schema));
        any = lt_either(c->grammar, any, expand(c, g));
        pop_terms(c, terms, negations);
    }
    return any;
}

/* Numbers, strings, arrays or objects. */
static lt_node_id of_one_type(lt_compiler *c, goal g) {
    lt_keys keys =
        g.types == LT_TYPE_OBJECT && g.negation < c->negations.count ? lt_keys_of_terms(c) : (lt_keys){0};
    while (g.negation < c->negations.count &&
           lt_terms_exclude(c, &keys, c->negations.items[g.negation], g.types))
        g.negation++;
    bool is_met = g.negation == c->negations.count;
    lt_schema_list ways =
        is_met ? (lt_schema_list){0} : lt_violations(c, &keys, c->negations.items[g.negation++], g.types);
    lt_keys_free(&keys);
    if (!is_met)
        return try_each(c, g, ways, false);
    if (report_fault(c, g.types))
        return LT_DEAD;
    return g.types == LT_TYPE_OBJECT   ? lt_object_of_terms(c, g.form == LT_TAGGED_OBJECT)
           : g.types == LT_TYPE_ARRAY  ? array(c)
           : g.types == LT_TYPE_STRING ? string(c, g.form, true)
                                       : number(c, g.types);
}

static lt_node_id expand(lt_compiler *c, goal g) {
    if (!g.types || !lt_compiler_spend(c, 1 + (c->terms.count + c->negations.count) / 4))
        return LT_DEAD;
    for (size_t i = g.negation; i < c->negations.count; i++)
        if (c->negations.items[i]->is_term)
            return LT_DEAD;
    while (g.choice < c->terms.count) {
        const lt_schema *term = c->terms.items[g.choice++];
        if (term->any.count)
            return try_each(c, g, term->any, term->only_one);
    }
    const lt_schema *source = NULL;
    for (size_t i = 0; i < c->terms.count; i++)
        if (c->terms.items[i]->listed && (!source || c->terms.items[i]->listed_count < source->listed_count))
            source = c->terms.items[i];
    for (size_t i = 0; source && i < source->listed_count && lt_compiler_spend(c, 1); i++)
        offer(c, g, source->listed[i].value, NULL);
    if (source)
        return LT_DEAD;
    offer_words(c, g);
    static const lt_type_set kinds[] = {LT_TYPE_NUMBER, LT_TYPE_STRING, LT_TYPE_ARRAY, LT_TYPE_OBJECT};
    lt_node_id any = LT_DEAD;
    for (size_t i = 0; i < LT_COUNT(kinds); i++) {
        goal narrow = g;
        narrow.types &= kinds[i];
        any = narrow.types ? lt_either(c->grammar, any, of_one_type(c, narrow)) : any;
    }
    return any;
}

/* Defining rules. */

static lt_node_id tagged_value(lt_compiler *c, lt_type_set types) {
    lt_node_id end = lt_shared_markup(c, "~", LT_RETURN), any = LT_DEAD;
    for (const lt_value_opening *opening = c->tags->openings; opening->types; opening++) {
        bool bare = opening->types == LT_TYPE_STRING;
        if (!(opening->types & types))
            continue;
        lt_node_id close = bare ? end : lt_shared_markup(c, c->tags->value_close, end);
        lt_rule_begin(c, bare ? LT_BARE_STRING : LT_AS_JSON, opening->types);
        for (size_t i = 0; i < c->terms.count; i++)
            lt_rule_add(c, c->terms.items[i]);
        any = lt_either(c->grammar, any, lt_shared_markup(c, opening->text, lt_rule_call(c, close)));
    }
    return any;
}

static lt_node_id definition_of(lt_compiler *c, const int32_t *key, size_t length) {
    goal g = {.form = (lt_rule_form)key[FORM], .types = (lt_type_set)key[TYPES]};
    for (size_t i = FIRST_SCHEMA; i < length; i++)
        push_term(c, c->set.schemas.items[key[i]]);
    c->texts.count = 0;
    lt_node_id any = g.form == LT_TAGGED_VALUE ? tagged_value(c, g.types) : expand(c, g);
    pop_terms(c, 0, 0);
    lt_node_id close =
        g.form == LT_BARE_STRING ? lt_shared_markup(c, c->tags->value_close, LT_RETURN) : LT_RETURN;
    for (size_t i = 0; i < c->texts.count; i++)
        c->texts.items[i].next = close;
    return lt_either(c->grammar, any, lt_one_text(c->grammar, c->texts.items, c->texts.count));
}

static lt_node_id compile(lt_compiler *c, json_object *schema, lt_rule_form form, lt_type_set types,
                          lt_node_id next) {
    lt_grammar *g = c->grammar;
    lt_rule_begin(c, form, types);
    lt_rule_add(c, schema ? lt_schema_read(&c->set, schema) : NULL);
    lt_node_id first = lt_rule_call(c, next);
    for (; c->defined < g->shared_rules.count && lt_compiler_spend(c, RULE_WORK); c->defined++) {
        size_t length;
        const int32_t *key = lt_numbered_list(&g->rule_keys, (int32_t)c->defined, &length);
        if (key[KIND] != LT_KEY_VALUE)
            continue;
        lt_node_id definition = definition_of(c, key, length);
        lt_define(g, g->shared_rules.items[c->defined], definition);
    }
    return lt_compiler_spend(c, 0) ? first : LT_DEAD;
}

lt_node_id lt_compile_value(lt_compiler *c, json_object *schema, lt_node_id next) {
    c->any_order = false;
    return compile(c, schema, LT_AS_JSON, LT_TYPE_ANY, next);
}

lt_node_id lt_compile_arguments(lt_compiler *c, json_object *schema, lt_node_id next) {
    c->any_order = true;
    return compile(c, schema, c->tags ? LT_TAGGED_OBJECT : LT_AS_JSON, LT_TYPE_OBJECT, next);
}

lt_node_id lt_compile_regex(lt_compiler *c, const char *pattern, lt_node_id next) {
    int32_t first = 0;
    if (!lt_compiler_spend(c, 1) ||
        lt_regex_parse(&c->set.regexes, pattern, true, &first, &c->grammar->failure) != LATENS_OK)
        return LT_DEAD;
    lt_string_form form = {
        .matched = &first, .matched_count = 1, .lengths = {0, LT_UNBOUNDED}, .spelling = LT_BARE};
    next = lt_matching_characters(c->grammar, &c->set.regexes, form, next);
    return lt_compiler_spend(c, 0) ? next : LT_DEAD;
}
