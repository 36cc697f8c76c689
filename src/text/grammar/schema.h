/* JSON Schema. The grammar allows only values that satisfy the schema, though not all of them: properties
 * come in the schema's order, and undeclared ones only where it asks for them or declares none. */
#ifndef LT_TEXT_GRAMMAR_SCHEMA_H
#define LT_TEXT_GRAMMAR_SCHEMA_H

#include "text/call_formats.h"
#include "text/grammar/leaves.h"
#include "text/tool_schema.h"

/* schema.c. A NULL schema allows anything. */

lt_node_id lt_schema_value(lt_grammar *grammar, json_object *schema, lt_node_id next);

/* An object, as a call of this format spells its arguments. */
lt_node_id lt_schema_arguments(lt_grammar *grammar, json_object *schema, const lt_call_format *format,
                               lt_node_id next);

/* schema_keywords.c: what schemas say of a value itself, apart from its items and properties. */

enum { LT_MAX_TERMS = 32 };

/* Schemas that must all hold. */
typedef struct lt_terms {
    int count;
    json_object *items[LT_MAX_TERMS];
} lt_terms;

typedef struct lt_limits {
    lt_type_set types;
    double least, most;
    lt_lengths characters, items;
    const char *pattern; /* or NULL */
    bool is_listed;      /* by `enum` or `const` */
} lt_limits;

/* Checks the keywords' types, and refuses those that would constrain the value and are not implemented. */
latens_status lt_read_limits(const lt_terms *terms, lt_limits *limits, latens_error *error);

/* Apart from the pattern and the listed values. */
bool lt_keeps_limits(const lt_limits *limits, json_object *value);

/* The values of a schema's `const` or else its `enum`. */
size_t lt_listed_count(const json_object *schema);
json_object *lt_listed_value(const json_object *schema, size_t index);

/* Sets *allowed for a value that one of the terms lists. */
latens_status lt_check_listed(const lt_terms *terms, const lt_limits *limits, json_object *value,
                              bool *allowed, latens_error *error);

/* Whether no value can satisfy two of the alternatives, as their types or their listed values show, or those
 * of a property that they require. */
bool lt_are_exclusive(json_object *root, const json_object *alternatives);

/* schema_check.c. Whether an object with these members, and perhaps more, can satisfy `schema`. */
bool lt_schema_admits_members(json_object *schema, json_object *object);

#endif
