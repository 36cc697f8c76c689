/* JSON Schema, read once into structs. read.c makes them, check.c judges values with them, and
 * grammar/schema.h turns them into grammars.
 *
 * Keywords that combine schemas are reduced to three: `all`, `any` and `negated`. A reference is a member of
 * `all`, and `if` and the dependencies are choices. No schema reaches itself through those three alone. */
#ifndef LT_TEXT_SCHEMA_SCHEMA_H
#define LT_TEXT_SCHEMA_SCHEMA_H

#include "base/json.h"
#include "text/schema/regex.h"

typedef unsigned lt_type_set;

enum {
    LT_TYPE_NULL = 1,
    LT_TYPE_BOOLEAN = 2,
    LT_TYPE_INTEGER = 4, /* 1.0 too */
    LT_TYPE_FRACTION = 8,
    LT_TYPE_STRING = 16,
    LT_TYPE_ARRAY = 32,
    LT_TYPE_OBJECT = 64,
    LT_TYPE_NUMBER = LT_TYPE_INTEGER | LT_TYPE_FRACTION,
    LT_TYPE_ANY = 127
};

typedef struct lt_schema lt_schema;

/* Grows in the arena of its lt_schema_set. */
typedef struct lt_schema_list {
    struct lt_schema_entry {
        lt_schema *schema;
        const char *key; /* of a property */
        int32_t pattern; /* of `patternProperties` */
    } * items;
    size_t count;
} lt_schema_list;

typedef struct lt_schema_entry lt_schema_entry;

typedef struct lt_listed_value {
    uint64_t hash;
    json_object *value;
} lt_listed_value;

/* A schema that is NULL or absent allows anything. */
struct lt_schema {
    int32_t id;
    lt_type_set types; /* a superset of the types of the values that satisfy the schema */

    lt_schema_list all, any;
    bool only_one; /* exactly one of `any` must hold */
    lt_schema *negated;

    lt_listed_value *listed; /* `enum` or `const`, by rising hash; NULL without either */
    size_t listed_count;

    double least, most, multiple; /* both bounds are included; `multiple` may be 0 */

    lt_lengths characters;
    int32_t pattern, unmatched, format; /* expressions, or 0. Checks ignore the format. */

    lt_lengths items;
    lt_schema_list leading_items;
    lt_schema *other_items;
    bool unique_items;

    lt_lengths members;
    /* The entries of `required` have only keys. */
    lt_schema_list properties, sorted_properties, pattern_properties, required;
    lt_schema *other_properties, *property_names;
    bool declares_properties;

    /* A keyword that is malformed or not implemented, and the types that it would constrain. */
    const char *fault;
    latens_status fault_status;
    lt_type_set fault_types;

    json_object *json; /* for read.c: the schema's source, if it has one */
    int height; /* for read.c: levels of `all`, `any` and `negated` below, from 1; -1 while it is computed */
    lt_schema *negation; /* the result of lt_schema_not, once made */
    bool is_term;        /* for grammar/schema.c */
};

/* Owns schemas, which borrow from their JSON. One thread at a time. */
typedef struct lt_schema_set {
    lt_arena arena;
    lt_regexes regexes;          /* its `work_left` bounds all work on the set */
    LT_VEC(lt_schema *) schemas; /* by id */
    lt_schema spare;             /* stands in for each schema made after work or memory has run out */
    bool out_of_memory;
} lt_schema_set;

/* A unit of work takes some tens of nanoseconds. */
void lt_schema_set_init(lt_schema_set *set, int64_t work);
void lt_schema_set_free(lt_schema_set *set);

/* False once work or memory has run out. */
static inline bool lt_schema_spend(lt_schema_set *set, size_t work) {
    return (set->regexes.work_left -= (int64_t)work) >= 0;
}

/* Reads a document, which may be NULL. Its errors are recorded in each schema's `fault`. Never returns
 * NULL. */
lt_schema *lt_schema_read(lt_schema_set *set, json_object *root);

/* A schema that allows all values of these types, for the caller to narrow. Never NULL. */
lt_schema *lt_schema_new(lt_schema_set *set, lt_type_set types);
lt_schema *lt_schema_not(lt_schema_set *set, lt_schema *schema);
void lt_schema_append(lt_schema_set *set, lt_schema_list *list, lt_schema_entry entry);

/* An object that has the key with such a value; or, if `value` is NULL, any value that lacks the key. */
lt_schema *lt_schema_with_key(lt_schema_set *set, const char *key, lt_schema *value);

/* The first schema that lists values, among this one and those in its `all`; or NULL. */
const lt_schema *lt_schema_find_listed(lt_schema_set *set, const lt_schema *schema);

/* check.c */

lt_type_set lt_type_of(const json_object *value);

/* An array's length; 0 for any other value. */
size_t lt_item_count(const json_object *array);

/* A hash that is equal for values that JSON Schema calls equal. */
uint64_t lt_value_hash(const json_object *value);

lt_schema *lt_schema_property(const lt_schema *schema, const char *key);
lt_schema *lt_schema_item(const lt_schema *schema, size_t index);

/* Gives each schema that `schema` itself sets for a member, then NULL. Zero the cursor first. */
typedef struct lt_member_cursor {
    size_t at;
    bool found;
} lt_member_cursor;
lt_schema *lt_schema_next_for_key(lt_schema_set *set, const lt_schema *schema, const char *key,
                                  lt_member_cursor *cursor);

/* A superset of the types that an object which satisfies `schema` may have under this key. */
lt_type_set lt_schema_types_for_key(lt_schema_set *set, const lt_schema *schema, const char *key);

/* Whether `schema`, or one that it implies or offers, says what may stand under this key. LT_UNKNOWN if none
 * of them declares any properties. */
lt_verdict lt_schema_expects_key(lt_schema_set *set, const lt_schema *schema, const char *key);

/* Validates a value. LT_UNKNOWN where a fault or the limit on work hides the answer. */
lt_verdict lt_schema_check(lt_schema_set *set, const lt_schema *schema, const json_object *value);

/* As lt_schema_check, without `all`, `any` and `negated`. */
lt_verdict lt_schema_check_own(lt_schema_set *set, const lt_schema *schema, const json_object *value);

/* Whether an object with these members, and perhaps more, might satisfy the schema. */
bool lt_schema_admits_members(lt_schema_set *set, const lt_schema *schema, const json_object *object);

#endif
