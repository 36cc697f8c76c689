/* Schemas that must not hold, which come from `not`, `if` and the other alternatives of a `oneOf`. Either the
 * terms rule such a schema out already, or a value is made to violate one of its keywords. */
#include "text/grammar/schema.h"

#include <math.h>

/* Whether `source` lists values, none of which satisfies `other`. */
static bool lists_only_violations(lt_compiler *c, const lt_schema *source, const lt_schema *other) {
    source = lt_schema_find_listed(&c->set, source);
    for (size_t i = 0; source && i < source->listed_count; i++)
        if (lt_schema_check(&c->set, other, source->listed[i].value) != LT_NO)
            return false;
    return source != NULL;
}

/* Whether the terms allow no value under this key that `other` allows too. */
static bool differ_under_key(lt_compiler *c, const char *key, const lt_schema *other) {
    for (size_t i = 0; other->types && i < c->terms.count; i++) {
        lt_member_cursor cursor = {0};
        for (const lt_schema *own; (own = lt_schema_next_for_key(&c->set, c->terms.items[i], key, &cursor));)
            if (!(own->types & other->types) || lists_only_violations(c, own, other) ||
                lists_only_violations(c, other, own))
                return true;
    }
    return !other->types;
}

/* Whether the terms rule out the schema by its value under a key that either requires. */
static bool excludes_by_key(lt_compiler *c, const lt_schema *schema, const char *key) {
    lt_member_cursor cursor = {0};
    for (const lt_schema *own; (own = lt_schema_next_for_key(&c->set, schema, key, &cursor));)
        if (differ_under_key(c, key, own))
            return true;
    return false;
}

static bool excludes_object(lt_compiler *c, const lt_keys *keys, const lt_schema *schema) {
    static const lt_schema anything = {.types = LT_TYPE_ANY,
                                       .least = -INFINITY,
                                       .most = INFINITY,
                                       .characters = {0, LT_UNBOUNDED},
                                       .items = {0, LT_UNBOUNDED},
                                       .members = {0, LT_UNBOUNDED}};
    for (size_t i = 0; i < keys->list.count && lt_compiler_spend(c, 1); i++)
        if (keys->list.items[i].is_required && excludes_by_key(c, schema, keys->list.items[i].text))
            return true;
    for (size_t i = 0; i < schema->required.count && lt_compiler_spend(c, 1); i++) {
        const char *key = schema->required.items[i].key;
        if (excludes_by_key(c, schema, key) || differ_under_key(c, key, &anything))
            return true;
    }
    return false;
}

bool lt_terms_exclude(lt_compiler *c, lt_keys *keys, const lt_schema *schema, lt_type_set types) {
    if (!(schema->types & types) || !lt_compiler_spend(c, 1) || (schema->negated && schema->negated->is_term))
        return true;
    if (types == LT_TYPE_OBJECT && excludes_object(c, keys, schema))
        return true;
    for (size_t i = 0; i < schema->all.count; i++)
        if (lt_terms_exclude(c, keys, schema->all.items[i].schema, types))
            return true;
    size_t excluded = 0;
    while (excluded < schema->any.count &&
           lt_terms_exclude(c, keys, schema->any.items[excluded].schema, types))
        excluded++;
    return excluded && excluded == schema->any.count;
}

/* Violations. */

typedef struct search {
    lt_compiler *c;
    lt_keys *keys;
    lt_type_set types;
    lt_schema_list found;
} search;

static lt_schema *add(search *s, lt_schema *violation) {
    lt_schema_append(&s->c->set, &s->found, (lt_schema_entry){.schema = violation});
    return violation;
}

static lt_schema *add_new(search *s) {
    return add(s, lt_schema_new(&s->c->set, s->types));
}

/* `field` is the offset of the lengths in a schema. */
static void violate_lengths(search *s, const lt_schema *schema, size_t field) {
    lt_lengths given = *(const lt_lengths *)((const char *)schema + field);
    if (given.least)
        ((lt_lengths *)((char *)add_new(s) + field))->most = given.least - 1;
    if (given.most < LT_UNBOUNDED - 1)
        ((lt_lengths *)((char *)add_new(s) + field))->least = given.most + 1;
}

/* Of listed numbers, only those beyond the least and the greatest are offered. */
static void violate_number(search *s, const lt_schema *schema) {
    double least = schema->listed ? INFINITY : schema->least,
           most = schema->listed ? -INFINITY : schema->most;
    for (size_t i = 0; schema->listed && i < schema->listed_count && lt_compiler_spend(s->c, 1); i++) {
        if (lt_type_of(schema->listed[i].value) & LT_TYPE_NUMBER) {
            least = fmin(least, json_object_get_double(schema->listed[i].value));
            most = fmax(most, json_object_get_double(schema->listed[i].value));
        }
    }
    if (least > -INFINITY)
        add_new(s)->most = nextafter(least, -INFINITY);
    if (most < INFINITY)
        add_new(s)->least = nextafter(most, INFINITY);
    if (s->types & ~schema->types)
        add_new(s)->types &= ~schema->types;
}

static void violate_string(search *s, const lt_schema *schema) {
    violate_lengths(s, schema, offsetof(lt_schema, characters));
    if (schema->pattern)
        add_new(s)->unmatched = schema->pattern;
    int32_t listed = 0;
    const char *text;
    for (size_t i = 0; i < schema->listed_count && lt_compiler_spend(s->c, 1); i++)
        if (lt_type_of(schema->listed[i].value) == LT_TYPE_STRING &&
            lt_json_as_string(schema->listed[i].value, "enum", &text, NULL, NULL) == LATENS_OK)
            listed = lt_regex_literal(&s->c->set.regexes, text, true, listed);
    if (schema->listed)
        add_new(s)->unmatched = listed;
}

/* The item that fails is a leading one, or the first of the others. */
static void violate_array(search *s, const lt_schema *schema) {
    lt_schema_set *set = &s->c->set;
    violate_lengths(s, schema, offsetof(lt_schema, items));
    for (size_t index = 0; index <= schema->leading_items.count && lt_compiler_spend(s->c, 1); index++) {
        lt_schema *item = lt_schema_item(schema, index), *violation = item ? add_new(s) : NULL;
        for (size_t i = 0; item && i <= index; i++)
            lt_schema_append(set, &violation->leading_items,
                             (lt_schema_entry){.schema = i == index ? lt_schema_not(set, item) : NULL});
        if (item)
            violation->items.least = (int32_t)index + 1;
    }
}

/* Offers objects that lack a key which the schema requires. Returns true if the terms do not name that key:
 * leaving it out is then free, so no other violation is needed. */
static bool lack_a_key(search *s, const lt_schema *schema) {
    const lt_object_key *key;
    for (size_t i = 0;
         i < schema->required.count && (key = lt_find_key(s->c, s->keys, schema->required.items[i].key));
         i++) {
        s->found = key->is_named ? s->found : (lt_schema_list){0};
        if (!key->is_required)
            add(s, lt_schema_with_key(&s->c->set, key->text, NULL));
        if (!key->is_named)
            return true;
    }
    for (size_t i = 0; i < schema->all.count && lt_compiler_spend(s->c, 1); i++)
        if (lack_a_key(s, schema->all.items[i].schema))
            return true;
    return false;
}

static void violate_member(search *s, const lt_schema *schema, const char *key) {
    lt_schema_set *set = &s->c->set;
    lt_member_cursor cursor = {0};
    for (lt_schema *own; (own = lt_schema_next_for_key(set, schema, key, &cursor));)
        add(s, lt_schema_with_key(set, key, lt_schema_not(set, own)));
}

/* Whether a term has the same schema for the key, so that no value there can violate it. */
static bool is_shared(const search *s, const lt_schema_entry *property) {
    for (size_t i = 0; i < s->c->terms.count && lt_compiler_spend(s->c, 4); i++) {
        const lt_schema *own = lt_schema_property(s->c->terms.items[i], property->key);
        if (own &&
            (own == property->schema || (own->json && json_object_equal(own->json, property->schema->json))))
            return true;
    }
    return false;
}

static void violate_object(search *s, const lt_schema *schema) {
    violate_lengths(s, schema, offsetof(lt_schema, members));
    for (size_t i = 0; i < schema->properties.count && lt_compiler_spend(s->c, 1); i++)
        if (!is_shared(s, &schema->properties.items[i]))
            violate_member(s, schema, schema->properties.items[i].key);
    for (size_t i = 0; i < s->keys->list.count && lt_compiler_spend(s->c, 1); i++)
        if (s->keys->list.items[i].is_named && !lt_schema_property(schema, s->keys->list.items[i].text))
            violate_member(s, schema, s->keys->list.items[i].text);
}

lt_schema_list lt_violations(lt_compiler *c, lt_keys *keys, const lt_schema *schema, lt_type_set types) {
    search s = {.c = c, .keys = keys, .types = types};
    if (types == LT_TYPE_OBJECT && (lack_a_key(&s, schema) || s.found.count))
        return s.found;
    (types == LT_TYPE_OBJECT   ? violate_object
     : types == LT_TYPE_ARRAY  ? violate_array
     : types == LT_TYPE_STRING ? violate_string
                               : violate_number)(&s, schema);
    for (size_t i = 0; i < schema->all.count; i++)
        add(&s, lt_schema_not(&c->set, schema->all.items[i].schema));
    lt_schema *none = schema->any.count ? add_new(&s) : NULL;
    for (size_t i = 0; i < schema->any.count; i++)
        lt_schema_append(&c->set, &none->all,
                         (lt_schema_entry){.schema = lt_schema_not(&c->set, schema->any.items[i].schema)});
    if (schema->negated)
        add(&s, schema->negated);
    return s.found;
}
