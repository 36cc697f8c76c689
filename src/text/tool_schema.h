/* The JSON types that a schema allows, such as a tool's for an argument. */
#ifndef LT_TEXT_TOOL_SCHEMA_H
#define LT_TEXT_TOOL_SCHEMA_H

#include "base/json.h"

typedef unsigned lt_type_set;

enum {
    LT_TYPE_NULL = 1,
    LT_TYPE_BOOLEAN = 2,
    LT_TYPE_INTEGER = 4,
    LT_TYPE_FRACTION = 8,
    LT_TYPE_STRING = 16,
    LT_TYPE_ARRAY = 32,
    LT_TYPE_OBJECT = 64,
    LT_TYPE_NUMBER = LT_TYPE_INTEGER | LT_TYPE_FRACTION,
    LT_TYPE_ANY = 127
};

lt_type_set lt_type_of(const json_object *value);

/* Of a name such as "integer". 0 if it names none. */
lt_type_set lt_type_named(const json_object *name);

/* 0 for anything but an array. */
size_t lt_item_count(const json_object *array);

/* NULL unless the schema has a reference into its own document, such as "#/$defs/Unit". */
json_object *lt_follow_reference(json_object *root, const json_object *schema);

/* At least those that a part of the document `root` allows. */
lt_type_set lt_schema_types(json_object *root, const json_object *schema);

/* The schema of an object's member, whose `key` may be NULL for an undeclared one, and of an array's item.
 * NULL if there is none. */
json_object *lt_member_schema(const json_object *schema, const char *key);
json_object *lt_item_schema(const json_object *schema, size_t index);

/* A function's schema, or NULL. `tools` is an array of definitions, or NULL. */
json_object *lt_tool_parameters(const json_object *tools, const char *function);

/* What `parameters`, which may be NULL, does not describe may have any type. */
lt_type_set lt_argument_types(json_object *parameters, const char *argument);

#endif
