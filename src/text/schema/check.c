/* Validates a JSON value against a schema. */
#include "text/schema/schema.h"

#include "base/utf8.h"
#include "base/util.h"

#include <math.h>
#include <stdlib.h>
#include <xxhash.h>

enum { MAX_DEPTH = 1024 };

typedef struct check {
    lt_schema_set *set;
    const json_object *unfinished; /* an object that may get more members, or NULL */
    const json_object *hashed;     /* the last value whose hash was needed */
    uint64_t hash;                 /* the hash of `hashed` */
    int depth;
} check;

lt_type_set lt_type_of(const json_object *value) {
    static const lt_type_set types[] = {
        [json_type_null] = LT_TYPE_NULL,     [json_type_boolean] = LT_TYPE_BOOLEAN,
        [json_type_int] = LT_TYPE_INTEGER,   [json_type_double] = LT_TYPE_FRACTION,
        [json_type_string] = LT_TYPE_STRING, [json_type_array] = LT_TYPE_ARRAY,
        [json_type_object] = LT_TYPE_OBJECT};
    lt_type_set type = types[json_object_get_type(value)];
    return type == LT_TYPE_FRACTION && fmod(json_object_get_double(value), 1) == 0 ? LT_TYPE_INTEGER : type;
}

size_t lt_item_count(const json_object *array) {
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

uint64_t lt_value_hash(const json_object *value) {
    lt_type_set type = lt_type_of(value);
    uint64_t hash = 0;
    if (type == LT_TYPE_STRING) {
        hash = XXH3_64bits(json_object_get_string((json_object *)value),
                           (size_t)json_object_get_string_len(value));
    } else if (type == LT_TYPE_ARRAY) {
        for (size_t i = 0; i < lt_item_count(value); i++)
            hash = lt_mix64(hash) + lt_value_hash(json_object_array_get_idx(value, i));
    } else if (type == LT_TYPE_OBJECT) {
        for (const struct lh_entry *entry = json_object_get_object(value)->head; entry; entry = entry->next)
            hash += XXH3_64bits_withSeed(lh_entry_k(entry), strlen(lh_entry_k(entry)),
                                         lt_value_hash(lh_entry_v(entry)));
    } else if (type == LT_TYPE_FRACTION || fabs(json_object_get_double(value)) > 0x1p63) {
        hash = XXH3_64bits(&(double){json_object_get_double(value)}, sizeof(double));
    } else {
        hash = (uint64_t)json_object_get_int64(value);
    }
    return lt_mix64(lt_mix64(hash) + type);
}

static int by_key(const void *key, const void *entry) {
    return strcmp(key, ((const lt_schema_entry *)entry)->key);
}

lt_schema *lt_schema_property(const lt_schema *schema, const char *key) {
    const lt_schema_list *sorted = &schema->sorted_properties;
    const lt_schema_entry *found =
        sorted->count ? bsearch(key, sorted->items, sorted->count, sizeof *found, by_key) : NULL;
    return found ? found->schema : NULL;
}

lt_schema *lt_schema_item(const lt_schema *schema, size_t index) {
    return index < schema->leading_items.count ? schema->leading_items.items[index].schema
                                               : schema->other_items;
}

lt_schema *lt_schema_next_for_key(lt_schema_set *set, const lt_schema *schema, const char *key,
                                  lt_member_cursor *cursor) {
    size_t patterns = schema->pattern_properties.count;
    lt_schema *next = NULL;
    for (; !next && cursor->at < patterns + 2 && lt_schema_spend(set, 1); cursor->at++) {
        if (cursor->at == 0 || cursor->at > patterns) {
            next = !cursor->at     ? lt_schema_property(schema, key)
                   : cursor->found ? NULL
                                   : schema->other_properties;
            continue;
        }
        const lt_schema_entry *entry = &schema->pattern_properties.items[cursor->at - 1];
        lt_verdict matches = lt_regex_search(&set->regexes, entry->pattern, key, strlen(key));
        next = matches == LT_YES ? entry->schema : NULL;
        if (matches == LT_UNKNOWN) {
            next = lt_schema_new(set, LT_TYPE_ANY);
            next->fault = "a look-ahead is not supported in 'patternProperties' beside 'properties'";
            next->fault_status = LATENS_UNSUPPORTED;
            next->fault_types = LT_TYPE_ANY;
        }
    }
    cursor->found |= next != NULL;
    return next;
}

lt_type_set lt_schema_types_for_key(lt_schema_set *set, const lt_schema *schema, const char *key) {
    if (!lt_schema_spend(set, 1))
        return LT_TYPE_ANY;
    lt_type_set types = LT_TYPE_ANY, any = schema->any.count ? 0 : LT_TYPE_ANY;
    lt_member_cursor cursor = {0};
    for (const lt_schema *own; (own = lt_schema_next_for_key(set, schema, key, &cursor));)
        types &= own->types;
    for (size_t i = 0; i < schema->all.count; i++)
        types &= lt_schema_types_for_key(set, schema->all.items[i].schema, key);
    for (size_t i = 0; i < schema->any.count; i++)
        if (schema->any.items[i].schema->types & LT_TYPE_OBJECT)
            any |= lt_schema_types_for_key(set, schema->any.items[i].schema, key);
    return types & any;
}

lt_verdict lt_schema_expects_key(lt_schema_set *set, const lt_schema *schema, const char *key) {
    const lt_schema *own = lt_schema_next_for_key(set, schema, key, &(lt_member_cursor){0});
    lt_verdict verdict = own && own->types ? LT_YES : own || schema->declares_properties ? LT_NO : LT_UNKNOWN;
    size_t all = schema->all.count;
    for (size_t i = 0; verdict != LT_YES && i < all + schema->any.count && lt_schema_spend(set, 1); i++) {
        const lt_schema *part = (i < all ? schema->all.items[i] : schema->any.items[i - all]).schema;
        lt_verdict deeper = lt_schema_expects_key(set, part, key);
        verdict = deeper == LT_UNKNOWN ? verdict : deeper;
    }
    return verdict;
}

/* Verdicts. */

static lt_verdict judge(check *c, const lt_schema *s, const json_object *value);

static lt_verdict verdict_of(bool holds) {
    return holds ? LT_YES : LT_NO;
}

static lt_verdict both(lt_verdict a, lt_verdict b) {
    return LT_MIN(a, b);
}

static bool is_within(lt_lengths lengths, size_t length) {
    return length >= (size_t)lengths.least && length <= (size_t)lengths.most;
}

static int by_hash(const void *hash, const void *listed) {
    uint64_t a = *(const uint64_t *)hash, b = ((const lt_listed_value *)listed)->hash;
    return (a > b) - (a < b);
}

static lt_verdict judge_listed(check *c, const lt_schema *s, const json_object *value) {
    if (!s->listed || (value && value == c->unfinished))
        return s->listed ? LT_UNKNOWN : LT_YES;
    if (!value || value != c->hashed) {
        lt_schema_spend(c->set, (size_t)json_object_get_string_len(value) / 64 +
                                    (lt_type_of(value) >= LT_TYPE_ARRAY ? 64 : 0));
        c->hash = lt_value_hash(c->hashed = value);
    }
    return verdict_of(bsearch(&c->hash, s->listed, s->listed_count, sizeof *s->listed, by_hash));
}

/* Decimal fractions are not exact as doubles, so a multiple may be off by a few roundings. */
static lt_verdict judge_number(const lt_schema *s, double number) {
    double miss = s->multiple != 0 ? fabs(remainder(number, s->multiple)) : 0;
    bool exact = fmod(s->multiple, 1) == 0;
    return verdict_of(number >= s->least && number <= s->most &&
                      miss <= (exact ? 0 : fabs(number) * 0x1p-50));
}

static lt_verdict judge_string(check *c, const lt_schema *s, const char *text, size_t length) {
    lt_verdict verdict = LT_YES;
    if (s->characters.least || length > (size_t)s->characters.most) {
        lt_schema_spend(c->set, length / 32);
        verdict = verdict_of(is_within(s->characters, lt_utf8_count(text, length)));
    }
    if (verdict && s->pattern)
        verdict = lt_regex_search(&c->set->regexes, s->pattern, text, length);
    if (verdict && s->unmatched)
        verdict = both(verdict, LT_YES - lt_regex_search(&c->set->regexes, s->unmatched, text, length));
    return verdict;
}

static lt_verdict judge_array(check *c, const lt_schema *s, const json_object *array) {
    size_t count = lt_item_count(array);
    lt_verdict verdict = verdict_of(is_within(s->items, count));
    lt_numbering seen = {0};
    for (size_t i = 0; verdict && i < count && lt_schema_spend(c->set, s->unique_items ? 16 : 1); i++) {
        const json_object *item = json_object_array_get_idx(array, i);
        int32_t number = s->unique_items ? lt_number_key(&seen, lt_value_hash(item)) : (int32_t)i;
        verdict = both(verdict, number < 0 ? LT_UNKNOWN : verdict_of(number == (int32_t)i));
        verdict = both(verdict, judge(c, lt_schema_item(s, i), item));
    }
    lt_numbering_free(&seen);
    return verdict;
}

static lt_verdict judge_member(check *c, const lt_schema *s, const char *key, const json_object *value) {
    lt_verdict verdict = LT_YES;
    if (s->property_names) {
        json_object *name = json_object_new_string(key);
        verdict = name ? judge(c, s->property_names, name) : LT_UNKNOWN;
        c->hashed = NULL;
        json_object_put(name);
    }
    lt_member_cursor cursor = {0};
    for (const lt_schema *own; verdict && (own = lt_schema_next_for_key(c->set, s, key, &cursor));)
        verdict = both(verdict, judge(c, own, value));
    return verdict;
}

static lt_verdict judge_object(check *c, const lt_schema *s, const json_object *object) {
    size_t count = (size_t)json_object_object_length(object);
    bool finished = object != c->unfinished;
    lt_verdict verdict = finished                           ? verdict_of(is_within(s->members, count))
                         : count <= (size_t)s->members.most ? LT_UNKNOWN
                                                            : LT_NO;
    for (size_t i = 0; finished && verdict && i < s->required.count && lt_schema_spend(c->set, 1); i++)
        if (!json_object_object_get_ex(object, s->required.items[i].key, NULL))
            verdict = LT_NO;
    for (const struct lh_entry *entry = json_object_get_object(object)->head;
         verdict && entry && lt_schema_spend(c->set, 1); entry = entry->next)
        verdict = both(verdict, judge_member(c, s, lh_entry_k(entry), lh_entry_v(entry)));
    return verdict;
}

static lt_verdict judge_alternatives(check *c, const lt_schema *s, const json_object *value) {
    size_t counts[LT_YES + 1] = {0};
    for (size_t i = 0; i < s->any.count && counts[LT_YES] <= s->only_one; i++)
        counts[judge(c, s->any.items[i].schema, value)]++;
    if (!s->any.count || (!s->only_one && counts[LT_YES]))
        return LT_YES;
    return counts[LT_YES] > 1 ? LT_NO : counts[LT_UNKNOWN] ? LT_UNKNOWN : verdict_of(counts[LT_YES]);
}

static lt_verdict judge_by_type(check *c, const lt_schema *s, const json_object *value, lt_type_set type) {
    if (type & LT_TYPE_NUMBER)
        return judge_number(s, json_object_get_double(value));
    if (type == LT_TYPE_STRING)
        return judge_string(c, s, json_object_get_string((json_object *)value),
                            (size_t)json_object_get_string_len(value));
    return type == LT_TYPE_ARRAY    ? judge_array(c, s, value)
           : type == LT_TYPE_OBJECT ? judge_object(c, s, value)
                                    : LT_YES;
}

static lt_verdict judge_own(check *c, const lt_schema *s, const json_object *value) {
    lt_type_set type = lt_type_of(value);
    if (!(s->types & type))
        return LT_NO;
    lt_verdict verdict = both(s->fault_types & type ? LT_UNKNOWN : LT_YES, judge_listed(c, s, value));
    return verdict ? both(verdict, judge_by_type(c, s, value, type)) : LT_NO;
}

static lt_verdict judge(check *c, const lt_schema *s, const json_object *value) {
    if (!s || c->depth == MAX_DEPTH || !lt_schema_spend(c->set, 1))
        return s ? LT_UNKNOWN : LT_YES;
    c->depth++;
    lt_verdict verdict = judge_own(c, s, value);
    for (size_t i = 0; verdict && i < s->all.count; i++)
        verdict = both(verdict, judge(c, s->all.items[i].schema, value));
    if (verdict)
        verdict = both(verdict, judge_alternatives(c, s, value));
    if (verdict && s->negated)
        verdict = both(verdict, LT_YES - judge(c, s->negated, value));
    c->depth--;
    return lt_schema_spend(c->set, 0) ? verdict : LT_UNKNOWN;
}

lt_verdict lt_schema_check(lt_schema_set *set, const lt_schema *schema, const json_object *value) {
    return judge(&(check){.set = set}, schema, value);
}

lt_verdict lt_schema_check_own(lt_schema_set *set, const lt_schema *schema, const json_object *value) {
    lt_verdict verdict = judge_own(&(check){.set = set}, schema, value);
    return lt_schema_spend(set, 1) ? verdict : LT_UNKNOWN;
}

bool lt_schema_admits_members(lt_schema_set *set, const lt_schema *schema, const json_object *object) {
    return judge(&(check){.set = set, .unfinished = object}, schema, object) != LT_NO;
}
