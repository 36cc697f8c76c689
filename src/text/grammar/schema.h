/* From JSON Schema to a grammar, which allows only values that satisfy the schema, though not all of them.
 *
 * Each value in a document must satisfy a list of schemas, and each such list becomes one rule. Items and
 * properties ask for further rules, which are defined later, so recursive schemas need no recursion here.
 *
 * To define a rule, its schemas are put on a stack of *terms*, with all that they imply. Each alternative is
 * then tried in turn on top of them, and so is each way of violating a schema that must not hold. */
#ifndef LT_TEXT_GRAMMAR_SCHEMA_H
#define LT_TEXT_GRAMMAR_SCHEMA_H

#include "text/grammar/terminals.h"
#include "text/schema/schema.h"
#include "text/tool_calls/formats.h"

typedef LT_VEC(lt_schema *) lt_schema_stack;

/* Compiles all the schemas of one grammar, which share their leaf rules and one limit on work. */
typedef struct lt_compiler {
    lt_grammar *grammar;
    const lt_argument_tags *tags; /* NULL unless arguments stand between tags */
    lt_schema_set set;
    bool any_order;                   /* properties may come in any order: in calls, but not in content */
    size_t defined;                   /* how many of the grammar's shared rules have been defined */
    lt_id_list key;                   /* the key of the rule being requested */
    lt_schema_stack terms, negations; /* the stacks of the rule being defined */
    lt_text_choices texts;            /* the listed values that this rule allows */
} lt_compiler;

void lt_compiler_init(lt_compiler *c, lt_grammar *grammar, const lt_argument_tags *tags);
void lt_compiler_free(lt_compiler *c);

/* Forgets the grammar's failure, and the rules that it may have left undefined. */
void lt_compiler_recover(lt_compiler *c);

/* Compiles a JSON value. A NULL schema allows anything, and any other must outlive the compiler. */
lt_node_id lt_compile_value(lt_compiler *c, json_object *schema, lt_node_id next);

/* Compiles an object, spelled as the arguments of a call. */
lt_node_id lt_compile_arguments(lt_compiler *c, json_object *schema, lt_node_id next);

/* Compiles bare text, all of which matches a regular expression. */
lt_node_id lt_compile_regex(lt_compiler *c, const char *pattern, lt_node_id next);

/* The rest is shared by schema.c, objects.c and negation.c. */

typedef enum lt_rule_form {
    LT_AS_JSON,
    LT_TAGGED_OBJECT, /* a call's arguments between tags */
    LT_TAGGED_VALUE,  /* one tagged argument, from the end of its key */
    LT_BARE_STRING,   /* a tagged string value, with its closing tag */
    LT_BARE_KEY
} lt_rule_form;

/* Spends work. Returns false after a failure, or when the work has run out. */
bool lt_compiler_spend(lt_compiler *c, size_t work);

/* To request a rule: begin it, add each schema (NULL is skipped), and call it. */
void lt_rule_begin(lt_compiler *c, lt_rule_form form, lt_type_set types);
void lt_rule_add(lt_compiler *c, const lt_schema *schema);
lt_node_id lt_rule_call(lt_compiler *c, lt_node_id next);

/* Optional white space, and lt_markup of a text that is used often. */
lt_node_id lt_space(lt_compiler *c, lt_node_id next);
lt_node_id lt_shared_markup(lt_compiler *c, const char *markup, lt_node_id next);

/* objects.c */

typedef struct lt_object_key {
    const char *text;
    bool is_named, is_required; /* whether a term names the key, and requires it */
} lt_object_key;

typedef struct lt_keys {
    LT_VEC(lt_object_key) list;
    lt_numbering places;
} lt_keys;

/* The keys that the terms name, in their order. */
lt_keys lt_keys_of_terms(lt_compiler *c);
void lt_keys_free(lt_keys *keys);

/* Adds the key if it is new. Valid until the next call, and NULL after a failure. */
lt_object_key *lt_find_key(lt_compiler *c, lt_keys *keys, const char *text);

/* The objects that satisfy the terms. */
lt_node_id lt_object_of_terms(lt_compiler *c, bool tagged);

/* negation.c. `types` is numbers, strings, arrays or objects, and `keys` is those of the terms. */

/* Whether no value that satisfies the terms can satisfy `schema`. False may also mean unknown. */
bool lt_terms_exclude(lt_compiler *c, lt_keys *keys, const lt_schema *schema, lt_type_set types);

/* Schemas whose values of these types all violate `schema`. They may not cover every such value. */
lt_schema_list lt_violations(lt_compiler *c, lt_keys *keys, const lt_schema *schema, lt_type_set types);

#endif
