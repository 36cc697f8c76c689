#include "text/grammar/schema.h"

#include "base/utf8.h"

#include <float.h>
#include <math.h>

enum { MAX_COMPARISONS = 1 << 20 };

static bool has(const json_object *schema, const char *keyword) {
    return json_object_object_get_ex(schema, keyword, NULL);
}

static latens_status refuse_unsupported(const json_object *schema, lt_type_set types, latens_error *error) {
    static const struct {
        const char *keyword;
        lt_type_set types;    /* that it constrains */
        const char *harmless; /* the value with which it does not */
    } unsupported[] = {{"not", LT_TYPE_ANY},
                       {"if", LT_TYPE_ANY},
                       {"$dynamicRef", LT_TYPE_ANY},
                       {"$recursiveRef", LT_TYPE_ANY},
                       {"multipleOf", LT_TYPE_NUMBER},
                       {"uniqueItems", LT_TYPE_ARRAY, "false"},
                       {"contains", LT_TYPE_ARRAY},
                       {"minContains", LT_TYPE_ARRAY},
                       {"maxContains", LT_TYPE_ARRAY},
                       {"unevaluatedItems", LT_TYPE_ARRAY, "true"},
                       {"patternProperties", LT_TYPE_OBJECT, "{}"},
                       {"propertyNames", LT_TYPE_OBJECT, "{\"type\":\"string\"}"},
                       {"minProperties", LT_TYPE_OBJECT, "0"},
                       {"maxProperties", LT_TYPE_OBJECT},
                       {"dependencies", LT_TYPE_OBJECT, "{}"},
                       {"dependentRequired", LT_TYPE_OBJECT, "{}"},
                       {"dependentSchemas", LT_TYPE_OBJECT, "{}"},
                       {"unevaluatedProperties", LT_TYPE_OBJECT, "true"}};
    for (size_t i = 0; i < LT_COUNT(unsupported); i++) {
        json_object *value = lt_json_get(schema, unsupported[i].keyword);
        if (!value || !(types & unsupported[i].types))
            continue;
        const char *text = json_object_to_json_string_ext(value, JSON_C_TO_STRING_PLAIN);
        if (!text || !unsupported[i].harmless || strcmp(text, unsupported[i].harmless) != 0)
            return LT_FAIL(error, LATENS_UNSUPPORTED, "the keyword '%s' is not supported; leave it out",
                           unsupported[i].keyword);
    }
    return LATENS_OK;
}

static latens_status read_types(const json_object *schema, lt_type_set *types, latens_error *error) {
    const json_object *type = lt_json_get(schema, "type");
    bool several = json_object_is_type(type, json_type_array);
    lt_type_set named = 0;
    for (size_t i = 0; type && i < (several ? json_object_array_length(type) : 1); i++) {
        const json_object *name = several ? json_object_array_get_idx(type, i) : type;
        if (!lt_type_named(name))
            return LT_FAIL_JSON(error, name, "type",
                                "null, boolean, integer, number, string, array or object");
        named |= lt_type_named(name);
    }
    if (type || (json_object_is_type(schema, json_type_boolean) && !json_object_get_boolean(schema)))
        *types &= named;
    return LATENS_OK;
}

/* `inwards` is the infinity on the allowed side. An integer that a double cannot hold is rounded that way. */
static latens_status read_bound(const json_object *schema, const char *keyword, bool exclusive,
                                double inwards, double *bound, latens_error *error) {
    double value = -inwards;
    LT_TRY(lt_json_get_double(schema, keyword, -DBL_MAX, DBL_MAX, &value, error));
    if (isfinite(value) && (exclusive || fabs(value) >= 0x1p53))
        value = nextafter(value, inwards);
    *bound = inwards > 0 ? fmax(*bound, value) : fmin(*bound, value);
    return LATENS_OK;
}

static latens_status read_lengths(const json_object *schema, const char *least_keyword,
                                  const char *most_keyword, lt_lengths *lengths, latens_error *error) {
    int64_t least = 0, most = LT_UNBOUNDED;
    LT_TRY(lt_json_get_int64(schema, least_keyword, 0, LT_UNBOUNDED - 1, &least, error));
    LT_TRY(lt_json_get_int64(schema, most_keyword, 0, INT64_MAX, &most, error));
    *lengths = (lt_lengths){(int32_t)LT_MAX(lengths->least, least), (int32_t)LT_MIN(lengths->most, most)};
    return LATENS_OK;
}

/* Beside a pattern or listed values, a format is only an annotation. */
static latens_status read_pattern(const json_object *schema, lt_limits *limits, latens_error *error) {
    const char *pattern = NULL, *format = NULL;
    LT_TRY(lt_json_get_string(schema, "pattern", &pattern, NULL, error));
    LT_TRY(lt_json_get_string(schema, "format", &format, NULL, error));
    if (format && !pattern && !limits->is_listed) {
        pattern = lt_format_pattern(format);
        if (!pattern)
            return LT_FAIL(error, LATENS_UNSUPPORTED,
                           "the 'format' %.40s is not supported; leave it out or give a 'pattern'", format);
    }
    if (pattern && limits->pattern && strcmp(pattern, limits->pattern) != 0)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "a string may have only one 'pattern' or 'format'");
    limits->pattern = pattern ? pattern : limits->pattern;
    return LATENS_OK;
}

static latens_status read_term(const json_object *schema, lt_limits *limits, latens_error *error) {
    LT_TRY(refuse_unsupported(schema, limits->types, error));
    LT_TRY(read_bound(schema, "minimum", false, INFINITY, &limits->least, error));
    LT_TRY(read_bound(schema, "exclusiveMinimum", true, INFINITY, &limits->least, error));
    LT_TRY(read_bound(schema, "maximum", false, -INFINITY, &limits->most, error));
    LT_TRY(read_bound(schema, "exclusiveMaximum", true, -INFINITY, &limits->most, error));
    LT_TRY(read_lengths(schema, "minLength", "maxLength", &limits->characters, error));
    LT_TRY(read_lengths(schema, "minItems", "maxItems", &limits->items, error));
    return limits->types & LT_TYPE_STRING ? read_pattern(schema, limits, error) : LATENS_OK;
}

latens_status lt_read_limits(const lt_terms *terms, lt_limits *limits, latens_error *error) {
    *limits = (lt_limits){LT_TYPE_ANY, -INFINITY, INFINITY, {0, LT_UNBOUNDED}, {0, LT_UNBOUNDED}};
    for (int i = 0; i < terms->count; i++) {
        json_object *values = NULL;
        LT_TRY(read_types(terms->items[i], &limits->types, error));
        LT_TRY(lt_json_get_array(terms->items[i], "enum", &values, error));
        limits->is_listed |= values || has(terms->items[i], "const");
    }
    for (int i = 0; i < terms->count; i++)
        LT_TRY(read_term(terms->items[i], limits, error));
    return LATENS_OK;
}

/* Listed values. */

size_t lt_listed_count(const json_object *schema) {
    return has(schema, "const") ? 1 : lt_item_count(lt_json_get(schema, "enum"));
}

json_object *lt_listed_value(const json_object *schema, size_t index) {
    return has(schema, "const") ? lt_json_get(schema, "const")
                                : json_object_array_get_idx(lt_json_get(schema, "enum"), index);
}

static bool contains(const json_object *array, json_object *value) {
    for (size_t i = 0; i < lt_item_count(array); i++)
        if (json_object_equal(json_object_array_get_idx(array, i), value))
            return true;
    return false;
}

static bool is_within(lt_lengths lengths, size_t length) {
    return length >= (size_t)lengths.least && length <= (size_t)lengths.most;
}

bool lt_keeps_limits(const lt_limits *limits, json_object *value) {
    lt_type_set type = lt_type_of(value) & limits->types;
    if (type & LT_TYPE_NUMBER)
        return json_object_get_double(value) >= limits->least &&
               json_object_get_double(value) <= limits->most;
    if (type == LT_TYPE_ARRAY)
        return is_within(limits->items, json_object_array_length(value));
    if (type == LT_TYPE_STRING)
        return is_within(limits->characters, lt_utf8_count(json_object_get_string(value),
                                                           (size_t)json_object_get_string_len(value)));
    return type != 0;
}

latens_status lt_check_listed(const lt_terms *terms, const lt_limits *limits, json_object *value,
                              bool *allowed, latens_error *error) {
    static const struct {
        const char *keyword;
        lt_type_set type;
    } unchecked[] = {{"pattern", LT_TYPE_STRING},    {"items", LT_TYPE_ARRAY},
                     {"prefixItems", LT_TYPE_ARRAY}, {"properties", LT_TYPE_OBJECT},
                     {"required", LT_TYPE_OBJECT},   {"additionalProperties", LT_TYPE_OBJECT}};
    *allowed = lt_keeps_limits(limits, value);
    bool is_source = true; /* the first term that lists any is where the value is from */
    for (int i = 0; i < terms->count && *allowed; i++) {
        const json_object *schema = terms->items[i], *values = lt_json_get(schema, "enum");
        if (has(schema, "const"))
            *allowed = json_object_equal(lt_json_get(schema, "const"), value) &&
                       (!values || contains(values, value));
        else if (values)
            *allowed = (is_source && lt_item_count(values)) || contains(values, value);
        is_source = is_source && !lt_listed_count(schema);
        for (size_t k = 0; k < LT_COUNT(unchecked); k++)
            if (lt_type_of(value) == unchecked[k].type && lt_json_get(schema, unchecked[k].keyword))
                return LT_FAIL(error, LATENS_UNSUPPORTED,
                               "the keyword '%s' is not supported beside 'enum' or 'const'",
                               unchecked[k].keyword);
    }
    return LATENS_OK;
}

/* Exclusive alternatives. */

typedef struct comparison {
    json_object *root;
    int64_t budget;
} comparison;

static const json_object *resolved(const comparison *c, const json_object *schema) {
    const json_object *target = lt_follow_reference(c->root, schema);
    return target ? target : schema;
}

/* 1 and 1.0 are the same value, so numbers count as one type, and other containers are not compared. */
static bool surely_differ(json_object *a, json_object *b) {
    if (lt_type_of(a) & LT_TYPE_NUMBER && lt_type_of(b) & LT_TYPE_NUMBER)
        return json_object_get_double(a) != json_object_get_double(b);
    return lt_type_of(a) != lt_type_of(b) || (lt_type_of(a) < LT_TYPE_ARRAY && !json_object_equal(a, b));
}

static bool list_different_values(comparison *c, const json_object *a, const json_object *b) {
    a = resolved(c, a);
    b = resolved(c, b);
    for (size_t i = 0; i < lt_listed_count(a); i++)
        for (size_t j = 0; j < lt_listed_count(b); j++)
            if (--c->budget < 0 || !surely_differ(lt_listed_value(a, i), lt_listed_value(b, j)))
                return false;
    return lt_listed_count(a) && lt_listed_count(b);
}

static bool differ_in_a_property(comparison *c, const json_object *a, const json_object *b) {
    const json_object *required = lt_json_get(a, "required");
    for (size_t i = 0; i < lt_item_count(required) && --c->budget >= 0; i++) {
        const char *key = json_object_get_string(json_object_array_get_idx(required, i));
        if (key && list_different_values(c, lt_json_get(lt_json_get(a, "properties"), key),
                                         lt_json_get(lt_json_get(b, "properties"), key)))
            return true;
    }
    return false;
}

static lt_type_set types_of(comparison *c, const json_object *schema) {
    lt_type_set types = lt_schema_types(c->root, schema);
    c->budget -= 16 + (int64_t)lt_listed_count(resolved(c, schema));
    return types & LT_TYPE_NUMBER ? types | LT_TYPE_NUMBER : types;
}

bool lt_are_exclusive(json_object *root, const json_object *alternatives) {
    comparison c = {root, MAX_COMPARISONS};
    for (size_t i = 0; i < lt_item_count(alternatives); i++) {
        for (size_t j = 0; j < i; j++) {
            const json_object *a = json_object_array_get_idx(alternatives, i),
                              *b = json_object_array_get_idx(alternatives, j);
            lt_type_set common = types_of(&c, a) & types_of(&c, b);
            bool differ =
                !common || list_different_values(&c, a, b) ||
                (common == LT_TYPE_OBJECT && differ_in_a_property(&c, resolved(&c, a), resolved(&c, b)));
            if (!differ || c.budget < 0)
                return false;
        }
    }
    return true;
}
