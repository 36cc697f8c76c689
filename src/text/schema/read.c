/* From a JSON document to schemas. Only those that the root reaches are read, each of them once. */
#include "text/schema/schema.h"

#include "base/util.h"

#include <ctype.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>

enum { MAX_HEIGHT = 128, MAX_HOPS = 64 };

typedef struct reader {
    lt_schema_set *set;
    json_object *root;
    lt_numbering places;           /* addresses of the JSON values that have a schema */
    LT_VEC(lt_schema *) by_number; /* the schema of each number in `places` */
    lt_schema *schema;             /* the schema being read */
    latens_error error;
} reader;

/* Records a failed `status` as the schema's fault. Returns true if `status` is LATENS_OK. */
static bool accept(reader *r, lt_type_set types, latens_status status) {
    lt_schema *s = r->schema;
    if (status == LATENS_OK)
        return true;
    if (!s->fault) {
        const char *copy = lt_arena_strndup(&r->set->arena, r->error.message, strlen(r->error.message));
        s->fault = copy ? copy : "out of memory";
        s->fault_status = status;
    }
    s->fault_types |= types;
    return false;
}

static bool has(const json_object *json, const char *keyword) {
    return json_object_object_get_ex(json, keyword, NULL);
}

static const struct lh_entry *first_entry(const json_object *object) {
    return object ? json_object_get_object(object)->head : NULL;
}

/* References. */

/* The target of a reference; NULL unless it is a JSON pointer into this document. */
static json_object *follow(reader *r, const char *reference) {
    const char *base = "";
    lt_json_get_string(r->root, has(r->root, "$id") ? "$id" : "id", &base, NULL, NULL);
    size_t address = strcspn(reference, "#");
    if (address && (address != strcspn(base, "#") || strncmp(reference, base, address) != 0))
        return NULL;
    lt_buffer pointer = {0};
    lt_buffer_puts(&pointer, "");
    for (const char *at = reference + address + (reference[address] == '#'); *at; at++) {
        bool escaped = *at == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2]);
        char byte = escaped ? (char)strtol((char[]){at[1], at[2], 0}, NULL, 16) : *at;
        lt_buffer_append(&pointer, &byte, 1);
        at += escaped ? 2 : 0;
    }
    json_object *target = NULL;
    if (pointer.failed || !lt_schema_spend(r->set, 8 + pointer.length / 4) ||
        json_pointer_get(r->root, pointer.data, &target) != 0)
        target = NULL;
    lt_buffer_free(&pointer);
    return target;
}

/* The target of a reference that has only annotations beside it, or NULL. */
static json_object *alias_of(reader *r, const json_object *json) {
    json_object *reference = lt_json_get(json, "$ref");
    if (!json_object_is_type(reference, json_type_string))
        return NULL;
    for (const struct lh_entry *entry = first_entry(json); entry; entry = entry->next)
        if (!lt_is_one_of(lh_entry_k(entry), "$ref|title|description|default|$comment|$defs|definitions"))
            return NULL;
    return follow(r, json_object_get_string(reference));
}

/* The schema for a JSON value. A new one is only queued here, and read later. */
static lt_schema *schema_of(reader *r, json_object *json) {
    json_object *target;
    for (int hops = 0; hops < MAX_HOPS && (target = alias_of(r, json)); hops++)
        json = target;
    int32_t number = lt_number_key(&r->places, (uintptr_t)json);
    if (number >= 0 && (size_t)number < r->by_number.count)
        return r->by_number.items[number];
    lt_schema *made = lt_schema_new(r->set, LT_TYPE_ANY);
    made->json = json;
    if (number < 0 || !LT_VEC_PUSH(&r->by_number, made))
        r->set->regexes.work_left = -1;
    return made;
}

static lt_schema *optional_schema(reader *r, const json_object *json, const char *keyword) {
    json_object *value = lt_json_get(json, keyword);
    return value ? schema_of(r, value) : NULL;
}

static void add_to(reader *r, lt_schema_list *list, lt_schema *schema) {
    if (schema)
        lt_schema_append(r->set, list, (lt_schema_entry){.schema = schema});
}

/* A further schema that must hold together with the one being read. */
static lt_schema *new_conjunct(reader *r) {
    lt_schema *made = lt_schema_new(r->set, LT_TYPE_ANY);
    add_to(r, &r->schema->all, made);
    return made;
}

/* Keywords. */

static json_object *field(reader *r, const json_object *json, const char *keyword, json_type type,
                          lt_type_set types) {
    json_object *value = NULL;
    accept(
        r, types,
        (type == json_type_array ? lt_json_get_array : lt_json_get_object)(json, keyword, &value, &r->error));
    return value;
}

static void read_schemas(reader *r, const json_object *array, lt_schema_list *list) {
    for (size_t i = 0; i < lt_item_count(array); i++)
        add_to(r, list, schema_of(r, json_object_array_get_idx(array, i)));
}

static void read_types(reader *r, const json_object *json) {
    static const char *const names[] = {"null", "boolean", "integer", "number", "string", "array", "object"};
    const json_object *type = lt_json_get(json, "type");
    bool several = json_object_is_type(type, json_type_array);
    lt_type_set types = type ? 0 : LT_TYPE_ANY;
    for (size_t i = 0; type && i < (several ? lt_item_count(type) : 1); i++) {
        const json_object *name = several ? json_object_array_get_idx(type, i) : type;
        size_t bit = 0;
        while (bit < LT_COUNT(names) && !lt_json_is(name, names[bit]))
            bit++;
        if (bit == LT_COUNT(names)) {
            accept(r, LT_TYPE_ANY,
                   LT_FAIL_JSON(&r->error, name, "type",
                                "null, boolean, integer, number, string, array or object"));
            return;
        }
        types |= 1u << bit == LT_TYPE_FRACTION ? LT_TYPE_NUMBER : 1u << bit;
    }
    r->schema->types = types;
}

static int by_hash(const void *left, const void *right) {
    uint64_t a = ((const lt_listed_value *)left)->hash, b = ((const lt_listed_value *)right)->hash;
    return (a > b) - (a < b);
}

/* Lists the schema's allowed values: the items of `values`, or else `constant`. */
static void list_values(reader *r, lt_schema *s, const json_object *values, json_object *constant) {
    size_t count = values ? lt_item_count(values) : 1;
    if (!lt_schema_spend(r->set, 8 * count))
        return;
    s->listed = lt_arena_alloc(&r->set->arena, count + 1, sizeof *s->listed);
    if (!accept(r, LT_TYPE_ANY, s->listed ? LATENS_OK : LT_FAIL_MEMORY(&r->error)))
        return;
    lt_type_set types = 0;
    for (s->listed_count = 0; s->listed_count < count; s->listed_count++) {
        json_object *value = values ? json_object_array_get_idx(values, s->listed_count) : constant;
        s->listed[s->listed_count] = (lt_listed_value){lt_value_hash(value), value};
        types |= lt_type_of(value);
    }
    s->types &= types;
    qsort(s->listed, count, sizeof *s->listed, by_hash);
}

static void read_listed(reader *r, const json_object *json) {
    const json_object *values = field(r, json, "enum", json_type_array, LT_TYPE_ANY);
    if (values)
        list_values(r, r->schema, values, NULL);
    if (has(json, "const"))
        list_values(r, values ? new_conjunct(r) : r->schema, NULL, lt_json_get(json, "const"));
}

/* Reads a lower or an upper bound. An integer that a double cannot hold is rounded towards `inwards`, the
 * infinity on the allowed side. In draft 4 the exclusive keyword is a flag on the inclusive one. */
static double read_bound(reader *r, const json_object *json, const char *inclusive, const char *exclusive,
                         double inwards) {
    double bounds[2] = {-inwards, -inwards};
    const json_object *flag = lt_json_get(json, exclusive);
    bool is_flag = json_object_is_type(flag, json_type_boolean);
    accept(r, LT_TYPE_NUMBER, lt_json_get_double(json, inclusive, -DBL_MAX, DBL_MAX, &bounds[0], &r->error));
    if (!is_flag)
        accept(r, LT_TYPE_NUMBER,
               lt_json_get_double(json, exclusive, -DBL_MAX, DBL_MAX, &bounds[1], &r->error));
    for (int i = 0; i < 2; i++)
        if (isfinite(bounds[i]) &&
            (i || fabs(bounds[i]) >= 0x1p53 || (is_flag && json_object_get_boolean(flag))))
            bounds[i] = nextafter(bounds[i], inwards);
    return inwards > 0 ? fmax(bounds[0], bounds[1]) : fmin(bounds[0], bounds[1]);
}

static lt_lengths read_lengths(reader *r, const json_object *json, const char *least_keyword,
                               const char *most_keyword, lt_type_set types) {
    int64_t least = 0;
    double most = LT_UNBOUNDED;
    accept(r, types, lt_json_get_int64(json, least_keyword, 0, LT_UNBOUNDED - 1, &least, &r->error));
    accept(r, types, lt_json_get_double(json, most_keyword, 0, DBL_MAX, &most, &r->error));
    return (lt_lengths){(int32_t)least, (int32_t)fmin(most, LT_UNBOUNDED)};
}

static int32_t read_pattern(reader *r, const char *pattern, lt_type_set types) {
    int32_t first = 0;
    if (pattern)
        accept(r, types, lt_regex_parse(&r->set->regexes, pattern, false, &first, &r->error));
    return first;
}

static void read_scalars(reader *r, const json_object *json) {
    lt_schema *s = r->schema;
    const char *pattern = NULL, *format = "";
    s->least = read_bound(r, json, "minimum", "exclusiveMinimum", INFINITY);
    s->most = read_bound(r, json, "maximum", "exclusiveMaximum", -INFINITY);
    accept(r, LT_TYPE_NUMBER,
           lt_json_get_double(json, "multipleOf", DBL_MIN, DBL_MAX, &s->multiple, &r->error));
    s->characters = read_lengths(r, json, "minLength", "maxLength", LT_TYPE_STRING);
    accept(r, LT_TYPE_STRING, lt_json_get_string(json, "pattern", &pattern, NULL, &r->error));
    lt_json_get_string(json, "format", &format, NULL, NULL);
    s->pattern = read_pattern(r, pattern, LT_TYPE_STRING);
    s->format = read_pattern(r, *format ? lt_format_pattern(format) : NULL, LT_TYPE_STRING);
}

/* Older drafts call `prefixItems` and `items` `items` and `additionalItems`. */
static void read_array(reader *r, const json_object *json) {
    lt_schema *s = r->schema;
    bool older = json_object_is_type(lt_json_get(json, "items"), json_type_array);
    s->items = read_lengths(r, json, "minItems", "maxItems", LT_TYPE_ARRAY);
    read_schemas(r, field(r, json, older ? "items" : "prefixItems", json_type_array, LT_TYPE_ARRAY),
                 &s->leading_items);
    s->other_items = optional_schema(r, json, older ? "additionalItems" : "items");
    accept(r, LT_TYPE_ARRAY, lt_json_get_bool(json, "uniqueItems", &s->unique_items, &r->error));
}

static void read_required(reader *r, const json_object *keys, lt_schema *s) {
    const char *key;
    for (size_t i = 0; i < lt_item_count(keys); i++)
        if (accept(r, LT_TYPE_OBJECT,
                   lt_json_as_string(json_object_array_get_idx(keys, i), "required", &key, NULL, &r->error)))
            lt_schema_append(r->set, &s->required, (lt_schema_entry){.key = key});
}

static int by_key(const void *left, const void *right) {
    return strcmp(((const lt_schema_entry *)left)->key, ((const lt_schema_entry *)right)->key);
}

static void read_object(reader *r, const json_object *json) {
    lt_schema *s = r->schema;
    const json_object *properties = field(r, json, "properties", json_type_object, LT_TYPE_OBJECT),
                      *patterns = field(r, json, "patternProperties", json_type_object, LT_TYPE_OBJECT);
    for (const struct lh_entry *entry = first_entry(properties); entry; entry = entry->next) {
        lt_schema_entry property = {.schema = schema_of(r, lh_entry_v(entry)), .key = lh_entry_k(entry)};
        lt_schema_append(r->set, &s->properties, property);
        lt_schema_append(r->set, &s->sorted_properties, property);
    }
    if (s->sorted_properties.count)
        qsort(s->sorted_properties.items, s->sorted_properties.count, sizeof(lt_schema_entry), by_key);
    for (const struct lh_entry *entry = first_entry(patterns); entry; entry = entry->next) {
        int32_t pattern = read_pattern(r, lh_entry_k(entry), LT_TYPE_OBJECT);
        if (pattern)
            lt_schema_append(
                r->set, &s->pattern_properties,
                (lt_schema_entry){.schema = schema_of(r, lh_entry_v(entry)), .pattern = pattern});
    }
    s->declares_properties = properties || s->pattern_properties.count;
    s->members = read_lengths(r, json, "minProperties", "maxProperties", LT_TYPE_OBJECT);
    s->other_properties = optional_schema(r, json, "additionalProperties");
    s->property_names = optional_schema(r, json, "propertyNames");
    read_required(r, field(r, json, "required", json_type_array, LT_TYPE_OBJECT), s);
}

/* Either the key is absent, or what depends on it holds. */
static void read_dependencies(reader *r, const json_object *json, const char *keyword) {
    const json_object *by_key = field(r, json, keyword, json_type_object, LT_TYPE_OBJECT);
    for (const struct lh_entry *entry = first_entry(by_key); entry; entry = entry->next) {
        lt_schema *choice = new_conjunct(r);
        lt_schema *present = lt_schema_with_key(r->set, lh_entry_k(entry), schema_of(r, NULL));
        if (json_object_is_type(lh_entry_v(entry), json_type_array))
            read_required(r, lh_entry_v(entry), present);
        else
            add_to(r, &present->all, schema_of(r, lh_entry_v(entry)));
        add_to(r, &choice->any, lt_schema_with_key(r->set, lh_entry_k(entry), NULL));
        add_to(r, &choice->any, present);
    }
}

static void read_condition(reader *r, const json_object *json) {
    lt_schema *condition = optional_schema(r, json, "if"), *choice = condition ? new_conjunct(r) : NULL;
    for (int holds = 0; condition && holds < 2; holds++) {
        lt_schema *branch = lt_schema_new(r->set, LT_TYPE_ANY);
        add_to(r, &branch->all, holds ? condition : lt_schema_not(r->set, condition));
        add_to(r, &branch->all, optional_schema(r, json, holds ? "then" : "else"));
        add_to(r, &choice->any, branch);
    }
}

static void read_combinations(reader *r, const json_object *json) {
    lt_schema *s = r->schema;
    const char *reference = NULL;
    accept(r, LT_TYPE_ANY, lt_json_get_string(json, "$ref", &reference, NULL, &r->error));
    json_object *target = reference ? follow(r, reference) : NULL;
    if (target)
        add_to(r, &s->all, schema_of(r, target));
    else if (reference)
        accept(r, LT_TYPE_ANY,
               LT_FAIL(&r->error, LATENS_INVALID,
                       "the '$ref' %.200s names no part of the schema; write it like #/$defs/NAME",
                       reference));
    read_schemas(r, field(r, json, "allOf", json_type_array, LT_TYPE_ANY), &s->all);
    for (int only_one = 0; only_one < 2; only_one++) {
        const json_object *array = field(r, json, only_one ? "oneOf" : "anyOf", json_type_array, LT_TYPE_ANY);
        if (!array)
            continue;
        lt_schema *choice = s->any.count ? new_conjunct(r) : s;
        read_schemas(r, array, &choice->any);
        choice->only_one = only_one;
        choice->types = choice->any.count ? choice->types : 0;
    }
    s->negated = optional_schema(r, json, "not");
    read_condition(r, json);
    read_dependencies(r, json, "dependencies");
    read_dependencies(r, json, "dependentRequired");
    read_dependencies(r, json, "dependentSchemas");
}

static void refuse_unsupported(reader *r, const json_object *json) {
    static const struct {
        const char *keyword;
        lt_type_set types; /* the types that the keyword constrains */
    } unsupported[] = {{"$dynamicRef", LT_TYPE_ANY},
                       {"$recursiveRef", LT_TYPE_ANY},
                       {"contains", LT_TYPE_ARRAY},
                       {"unevaluatedItems", LT_TYPE_ARRAY},
                       {"unevaluatedProperties", LT_TYPE_OBJECT}};
    for (size_t i = 0; i < LT_COUNT(unsupported); i++) {
        const char *keyword = unsupported[i].keyword;
        const json_object *value = lt_json_get(json, keyword);
        bool harmless = *keyword == 'u' && json_object_get_boolean(value);
        if (value && !(harmless && json_object_is_type(value, json_type_boolean)))
            accept(r, unsupported[i].types,
                   LT_FAIL(&r->error, LATENS_UNSUPPORTED, "the keyword '%s' is not supported; leave it out",
                           keyword));
    }
}

static void read_schema(reader *r, const json_object *json) {
    if (json_object_is_type(json, json_type_boolean)) {
        r->schema->types = json_object_get_boolean(json) ? LT_TYPE_ANY : 0;
    } else if (!json_object_is_type(json, json_type_object)) {
        accept(r, LT_TYPE_ANY, LT_FAIL_JSON(&r->error, json, "schema", "an object or a boolean"));
    } else {
        read_types(r, json);
        read_listed(r, json);
        read_scalars(r, json);
        read_array(r, json);
        read_object(r, json);
        read_combinations(r, json);
        refuse_unsupported(r, json);
    }
}

/* What follows from several schemas together. */

static bool requires(const lt_schema *s, const char *key) {
    for (size_t i = 0; i < s->required.count; i++)
        if (strcmp(s->required.items[i].key, key) == 0)
            return true;
    return false;
}

/* Whether the alternatives list disjoint values, themselves or under a required `key`. */
static bool list_different_values(reader *r, const lt_schema *s, const char *key) {
    lt_numbering seen = {0};
    bool differ = true;
    for (size_t i = 0; differ && i < s->any.count; i++) {
        const lt_schema *one = s->any.items[i].schema;
        bool has_key =
            key && (one->types & s->types) == LT_TYPE_OBJECT && (requires(one, key) || requires(s, key));
        const lt_schema *source = lt_schema_find_listed(r->set, has_key ? lt_schema_property(one, key)
                                                                : key   ? NULL
                                                                        : one);
        differ = source && lt_schema_spend(r->set, source->listed_count + one->required.count);
        int32_t earlier = (int32_t)seen.ends.count;
        for (size_t k = 0; differ && k < source->listed_count; k++)
            differ = lt_number_key(&seen, source->listed[k].hash) >= earlier;
    }
    lt_numbering_free(&seen);
    return differ;
}

/* Whether a `oneOf` is of constants or a tagged union, the usual cases, which need no comparison of each
 * pair. */
static bool are_exclusive(reader *r, const lt_schema *s) {
    const lt_schema_list *keys = &s->any.items[0].schema->properties;
    bool exclusive = list_different_values(r, s, NULL);
    for (size_t i = 0; i < keys->count && !exclusive && lt_schema_spend(r->set, s->required.count); i++)
        exclusive = lt_schema_find_listed(r->set, keys->items[i].schema) &&
                    list_different_values(r, s, keys->items[i].key);
    return exclusive;
}

/* Narrows the types by those of the schemas that apply to the same value, and cuts cycles among them. */
static void summarise(reader *r, lt_schema *s, int depth) {
    if (s->height)
        return;
    s->height = -1;
    int height = 0;
    lt_type_set all = LT_TYPE_ANY, any = s->any.count ? 0 : LT_TYPE_ANY;
    for (size_t i = 0; i < s->all.count + s->any.count + (s->negated != NULL); i++) {
        bool in_all = i < s->all.count, in_any = !in_all && i < s->all.count + s->any.count;
        lt_schema *part = in_all   ? s->all.items[i].schema
                          : in_any ? s->any.items[i - s->all.count].schema
                                   : s->negated;
        if (depth < MAX_HEIGHT)
            summarise(r, part, depth + 1);
        height = LT_MAX(height, part->height > 0 ? part->height : MAX_HEIGHT);
        all &= in_all ? part->types : LT_TYPE_ANY;
        any |= in_any ? part->types : 0;
    }
    s->height = height < MAX_HEIGHT ? height + 1 : 1;
    if (height < MAX_HEIGHT) {
        s->types &= all & any;
        s->only_one = s->only_one && s->any.count && !are_exclusive(r, s);
        return;
    }
    s->all.count = s->any.count = 0;
    s->negated = NULL;
    r->schema = s;
    accept(r, LT_TYPE_ANY,
           LT_FAIL(&r->error, LATENS_INVALID,
                   "'$ref', 'allOf', 'anyOf' and 'oneOf' are nested more than %d deep; a schema may refer to "
                   "itself only for an item or a property",
                   MAX_HEIGHT));
}

lt_schema *lt_schema_read(lt_schema_set *set, json_object *root) {
    reader r = {.set = set, .root = root};
    size_t first = set->schemas.count;
    lt_schema *schema = schema_of(&r, root);
    for (size_t i = first; i < set->schemas.count && lt_schema_spend(set, 1); i++) {
        r.schema = set->schemas.items[i];
        if (r.schema->json)
            read_schema(&r, r.schema->json);
    }
    for (size_t i = first; i < set->schemas.count && lt_schema_spend(set, 1); i++)
        summarise(&r, set->schemas.items[i], 0);
    lt_numbering_free(&r.places);
    free(r.by_number.items);
    return lt_schema_spend(set, 1) ? schema : lt_schema_new(set, LT_TYPE_ANY);
}
