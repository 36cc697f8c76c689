#include "text/tool_schema.h"

#include "base/util.h"

/* References can form cycles, so the walk for one argument visits no more schemas than this. */
enum { MAX_VISITS = 256 };

typedef struct walk {
    json_object *root;
    int visits;
} walk;

lt_type_set lt_type_of(const json_object *value) {
    static const lt_type_set types[] = {
        [json_type_null] = LT_TYPE_NULL,     [json_type_boolean] = LT_TYPE_BOOLEAN,
        [json_type_int] = LT_TYPE_INTEGER,   [json_type_double] = LT_TYPE_FRACTION,
        [json_type_string] = LT_TYPE_STRING, [json_type_array] = LT_TYPE_ARRAY,
        [json_type_object] = LT_TYPE_OBJECT};
    return types[json_object_get_type(value)];
}

lt_type_set lt_type_named(const json_object *name) {
    static const struct {
        const char *name;
        lt_type_set types;
    } names[] = {{"null", LT_TYPE_NULL},     {"boolean", LT_TYPE_BOOLEAN}, {"integer", LT_TYPE_INTEGER},
                 {"number", LT_TYPE_NUMBER}, {"string", LT_TYPE_STRING},   {"array", LT_TYPE_ARRAY},
                 {"object", LT_TYPE_OBJECT}};
    for (size_t i = 0; i < LT_COUNT(names); i++)
        if (lt_json_is(name, names[i].name))
            return names[i].types;
    return 0;
}

static lt_type_set of_name(walk *w, const json_object *name) {
    (void)w;
    return lt_type_named(name) ? lt_type_named(name) : LT_TYPE_ANY;
}

static lt_type_set of_value(walk *w, const json_object *value) {
    (void)w;
    return lt_type_of(value);
}

size_t lt_item_count(const json_object *array) {
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

/* What a keyword allows that holds one alternative or an array of them. */
static lt_type_set any_of(walk *w, const json_object *keyword,
                          lt_type_set (*types_of)(walk *, const json_object *)) {
    if (!lt_item_count(keyword))
        return keyword ? types_of(w, keyword) : LT_TYPE_ANY;
    lt_type_set types = 0;
    for (size_t i = 0; i < lt_item_count(keyword); i++)
        types |= types_of(w, json_object_array_get_idx(keyword, i));
    return types;
}

json_object *lt_follow_reference(json_object *root, const json_object *schema) {
    const char *reference = "";
    json_object *target = NULL;
    lt_json_get_string(schema, "$ref", &reference, NULL, NULL);
    return *reference == '#' && json_pointer_get(root, reference + 1, &target) == 0 ? target : NULL;
}

static lt_type_set of_schema(walk *w, const json_object *schema) {
    if (!schema || ++w->visits > MAX_VISITS)
        return LT_TYPE_ANY;
    lt_type_set types = any_of(w, lt_json_get(schema, "type"), of_name);
    types &= any_of(w, lt_json_get(schema, "enum"), of_value);
    types &= any_of(w, lt_json_get(schema, "anyOf"), of_schema);
    types &= any_of(w, lt_json_get(schema, "oneOf"), of_schema);
    types &= of_schema(w, lt_follow_reference(w->root, schema));
    const json_object *constant = lt_json_get(schema, "const"), *all = lt_json_get(schema, "allOf");
    for (size_t i = 0; i < lt_item_count(all); i++)
        types &= of_schema(w, json_object_array_get_idx(all, i));
    return constant ? lt_type_of(constant) : types;
}

lt_type_set lt_schema_types(json_object *root, const json_object *schema) {
    return of_schema(&(walk){root}, schema);
}

json_object *lt_member_schema(const json_object *schema, const char *key) {
    json_object *declared = key ? lt_json_get(lt_json_get(schema, "properties"), key) : NULL;
    return declared ? declared : lt_json_get(schema, "additionalProperties");
}

/* Older drafts call `prefixItems` and `items` `items` and `additionalItems`. */
json_object *lt_item_schema(const json_object *schema, size_t index) {
    json_object *items = lt_json_get(schema, "items");
    bool older = json_object_is_type(items, json_type_array);
    const json_object *leading = older ? items : lt_json_get(schema, "prefixItems");
    if (index < lt_item_count(leading))
        return json_object_array_get_idx(leading, index);
    return older ? lt_json_get(schema, "additionalItems") : items;
}

json_object *lt_tool_parameters(const json_object *tools, const char *function) {
    for (size_t i = 0; function && i < lt_item_count(tools); i++) {
        const json_object *definition = lt_json_get(json_object_array_get_idx(tools, i), "function");
        if (lt_json_is(lt_json_get(definition, "name"), function))
            return lt_json_get(definition, "parameters");
    }
    return NULL;
}

lt_type_set lt_argument_types(json_object *parameters, const char *argument) {
    const json_object *target = lt_follow_reference(parameters, parameters);
    return lt_schema_types(parameters, lt_member_schema(target ? target : parameters, argument));
}
