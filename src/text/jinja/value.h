/* The values of a template, and what Python and Jinja let one do with them. */
#ifndef LT_TEXT_JINJA_VALUE_H
#define LT_TEXT_JINJA_VALUE_H

#include "text/jinja/str.h"

typedef enum lt_jkind {
    LT_JABSENT, /* an argument that was not given, or a failed lookup; templates never see one */
    LT_JUNDEFINED,
    LT_JNONE,
    LT_JBOOL,
    LT_JINT,
    LT_JHUGE, /* a JSON integer beyond 64 bits: printed exactly, and a float in arithmetic */
    LT_JFLOAT,
    LT_JSTRING,
    /* The next five kinds hold a list. */
    LT_JLIST,
    LT_JTUPLE,
    LT_JRANGE,
    LT_JVIEW,      /* a dict's keys, values or items */
    LT_JGENERATOR, /* what `map` and `select` give: always true, without a length, and used up by reading */
    /* The next two kinds hold a dict. */
    LT_JDICT,
    LT_JNAMESPACE,
    LT_JLOOP,
    LT_JMACRO,
    LT_JFUNCTION
} lt_jkind;

/* Passed by value. Lists and dicts are shared by reference, as in Python. */
typedef struct lt_jvalue {
    lt_jkind kind;
    bool markup; /* a string that went through `safe` or `escape` */
    union {
        int64_t integer;    /* also a bool */
        const char *digits; /* of a huge integer */
        double real;
        const lt_jstr *string;
        const lt_jstr *missing; /* undefined: the name that was looked for, or NULL */
        struct lt_jlist *list;
        struct lt_jdict *dict;
        struct lt_jloop *loop;
        const struct lt_jmacro *macro;
        const struct lt_jfunction *function;
    };
} lt_jvalue;

static inline lt_jvalue lt_jabsent(void) {
    return (lt_jvalue){.kind = LT_JABSENT};
}

static inline lt_jvalue lt_jundefined(const lt_jstr *name) {
    return (lt_jvalue){.kind = LT_JUNDEFINED, .missing = name};
}

static inline lt_jvalue lt_jnone(void) {
    return (lt_jvalue){.kind = LT_JNONE};
}

static inline lt_jvalue lt_jbool(bool truth) {
    return (lt_jvalue){.kind = LT_JBOOL, .integer = truth};
}

static inline lt_jvalue lt_jint(int64_t integer) {
    return (lt_jvalue){.kind = LT_JINT, .integer = integer};
}

static inline lt_jvalue lt_jfloat(double real) {
    return (lt_jvalue){.kind = LT_JFLOAT, .real = real};
}

static inline bool lt_jis_integer(lt_jvalue value) {
    return value.kind == LT_JBOOL || value.kind == LT_JINT;
}

static inline bool lt_jis_number(lt_jvalue value) {
    return value.kind >= LT_JBOOL && value.kind <= LT_JFLOAT;
}

static inline bool lt_jhas_list(lt_jvalue value) {
    return value.kind >= LT_JLIST && value.kind <= LT_JGENERATOR;
}

/* Whether an optional argument has a value other than none. */
static inline bool lt_jis_given(lt_jvalue value) {
    return value.kind != LT_JABSENT && value.kind != LT_JNONE;
}

static inline lt_jvalue lt_jor(lt_jvalue value, lt_jvalue if_absent) {
    return value.kind == LT_JABSENT ? if_absent : value;
}

/* Lists and dicts (collections.c) */

/* Items never change once written, so slices and copies share them, and `ns.all = ns.all + [x]` extends its
 * store in place as a string does. A range has no items: they are computed. */
typedef struct lt_jlist {
    const lt_jvalue *items;
    size_t count;
    struct lt_jlist_store *store;
    int64_t first, step; /* of a range */
} lt_jlist;

static inline lt_jvalue lt_jlist_at(const lt_jlist *list, size_t index) {
    if (list->items)
        return list->items[index];
    return lt_jint((int64_t)((uint64_t)list->first + index * (uint64_t)list->step));
}

lt_jvalue lt_jlist_new(lt_jvm *vm, lt_jkind kind);
/* A new list with items [start, end) of another, in constant time. */
lt_jvalue lt_jlist_slice(lt_jvm *vm, lt_jkind kind, const lt_jlist *list, size_t start, size_t end);
lt_jvalue lt_jpair(lt_jvm *vm, lt_jvalue first, lt_jvalue second);
void lt_jlist_push(lt_jvm *vm, lt_jlist *list, lt_jvalue item);
void lt_jlist_extend(lt_jvm *vm, lt_jlist *list, const lt_jlist *more);
void lt_jlist_remove(lt_jvm *vm, lt_jlist *list, size_t index);
size_t lt_jlist_find(lt_jvm *vm, const lt_jlist *list, lt_jvalue item);

typedef struct lt_jentry {
    lt_jvalue key, value;
} lt_jentry;

typedef struct lt_jdict {
    lt_jentry *entries; /* in order of insertion */
    size_t count, capacity;
    size_t *slots; /* [2 * capacity] of entry + 1, by hash; NULL while the dict is small */
} lt_jdict;

lt_jvalue lt_jdict_new(lt_jvm *vm, lt_jkind kind);
/* Takes over entries in the arena whose keys all differ. */
lt_jvalue lt_jdict_of(lt_jvm *vm, lt_jentry *entries, size_t count);
/* lt_jdict_get and lt_jdict_remove give an absent value if there is no such key. */
lt_jvalue lt_jdict_get(lt_jvm *vm, const lt_jdict *dict, lt_jvalue key);
lt_jvalue lt_jdict_remove(lt_jvm *vm, lt_jdict *dict, lt_jvalue key);
void lt_jdict_set(lt_jvm *vm, lt_jdict *dict, lt_jvalue key, lt_jvalue value);
/* `source` is a dict or a sequence of pairs. */
void lt_jdict_update(lt_jvm *vm, lt_jdict *dict, lt_jvalue source);

typedef enum lt_jview { LT_JKEYS, LT_JVALUES, LT_JITEMS } lt_jview;

lt_jvalue lt_jdict_view(lt_jvm *vm, const lt_jdict *dict, lt_jview view);

/* `items` in the order of their `keys`. Stable, also when reversed. */
lt_jvalue lt_jsorted(lt_jvm *vm, const lt_jlist *items, const lt_jlist *keys, bool reverse);

/* Conversions and access (value.c) */

lt_jvalue lt_jstring(lt_jvm *vm, lt_jstr text);
const char *lt_jtype_name(lt_jvalue value);

/* Fails with "expected WANTED", and says what `value` is instead. */
_Noreturn void lt_jmismatch(lt_jvm *vm, const char *wanted, lt_jvalue value);
void lt_jrequire_defined(lt_jvm *vm, lt_jvalue value);

/* Each fails unless the value is of that type already. */
int64_t lt_jas_int(lt_jvm *vm, lt_jvalue value);
double lt_jas_float(lt_jvm *vm, lt_jvalue value);
lt_jstr lt_jas_str(lt_jvm *vm, lt_jvalue value);

/* Drops the fraction. */
int64_t lt_jtruncate(lt_jvm *vm, double real);
bool lt_jtruth(lt_jvalue value);
size_t lt_jlength(lt_jvm *vm, lt_jvalue value);
/* What a `for` over the value visits. */
const lt_jlist *lt_jiterate(lt_jvm *vm, lt_jvalue value);
/* container[key] without Jinja's fallback to methods; absent if there is none. */
lt_jvalue lt_jelement(lt_jvm *vm, lt_jvalue container, lt_jvalue key);
lt_jvalue lt_jslice(lt_jvm *vm, lt_jvalue sequence, lt_jvalue start, lt_jvalue stop, lt_jvalue step);

/* Operators (operators.c) */

typedef enum lt_joperator {
    LT_JADD,
    LT_JSUBTRACT,
    LT_JMULTIPLY,
    LT_JDIVIDE,
    LT_JFLOOR_DIVIDE,
    LT_JMODULO,
    LT_JPOWER,
    LT_JCONCATENATE,
    LT_JEQUAL,
    LT_JNOT_EQUAL,
    LT_JLESS,
    LT_JLESS_EQUAL,
    LT_JGREATER,
    LT_JGREATER_EQUAL,
    LT_JIN,
    LT_JNOT_IN
} lt_joperator;

const char *lt_joperator_symbol(lt_joperator op);
lt_jvalue lt_joperate(lt_jvm *vm, lt_joperator op, lt_jvalue left, lt_jvalue right);
bool lt_jequal(lt_jvm *vm, lt_jvalue left, lt_jvalue right);
bool lt_jless(lt_jvm *vm, lt_jvalue left, lt_jvalue right);

/* Values as text (print.c, format.c) */

/* Python's str() and repr(). */
lt_jstr lt_jto_str(lt_jvm *vm, lt_jvalue value);
lt_jstr lt_jto_repr(lt_jvm *vm, lt_jvalue value);

/* The options of Python's json.dumps. */
typedef struct lt_jjson_style {
    bool ensure_ascii, sort_keys;
    const lt_jstr *indent; /* NULL for one line */
    lt_jstr item_separator, key_separator;
} lt_jjson_style;

lt_jstr lt_jto_json(lt_jvm *vm, lt_jvalue value, const lt_jjson_style *style);

/* format % arguments */
lt_jstr lt_jformat_percent(lt_jvm *vm, lt_jstr format, lt_jvalue arguments);
/* format.format(*positional, **keywords); `keywords` may be NULL. */
lt_jstr lt_jformat_braces(lt_jvm *vm, lt_jstr format, const lt_jlist *positional, const lt_jdict *keywords);

/* Values from JSON (import.c) */

/* `origin` is for the strings that lt_jinja_set_origin gave none. The value borrows the text of
 * `json`, which must outlive it. */
lt_jvalue lt_jimport(lt_jvm *vm, struct json_object *json, uint8_t origin);
lt_jvalue lt_jimport_text(lt_jvm *vm, lt_jstr text);

#endif
