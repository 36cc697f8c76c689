/* Filters, tests, methods and global functions. Each is a row of a table, so adding one is local. */
#ifndef LT_TEXT_JINJA_BUILTINS_H
#define LT_TEXT_JINJA_BUILTINS_H

#include "text/jinja/value.h"

/* The arguments as written. The positional ones may be on the caller's stack: copy what must last. */
typedef struct lt_jarguments {
    lt_jlist positional;
    lt_jdict keywords;
} lt_jarguments;

enum { LT_JMAX_PARAMETERS = 4 };

typedef struct lt_jcall {
    lt_jvm *vm;
    lt_jvalue self;                    /* what is filtered or tested, or whose method this is */
    lt_jvalue arg[LT_JMAX_PARAMETERS]; /* in the order of the parameters; absent where not given */
    const lt_jarguments *all;
    int variant;
} lt_jcall;

/* A table ends with a row of zeros. */
typedef struct lt_jbuiltin {
    const char *name;
    lt_jvalue (*function)(const lt_jcall *call);
    const char *parameters; /* names between spaces, optional ones marked: "old new count?". NULL takes any */
    int variant;            /* tells apart the rows that share a function */
} lt_jbuiltin;

/* A global function, or a method with its object. */
typedef struct lt_jfunction {
    const lt_jbuiltin *builtin;
    lt_jvalue self;
} lt_jfunction;

extern const lt_jbuiltin lt_jvalue_filters[], lt_jsequence_filters[], lt_jtests[], lt_jglobals[];
extern const lt_jbuiltin lt_jstring_methods[], lt_jlist_methods[], lt_jtuple_methods[], lt_jdict_methods[];

/* NULL if there is none. */
const lt_jbuiltin *lt_jfind(const lt_jbuiltin *table, lt_jstr name);
const lt_jbuiltin *lt_jfind_filter(lt_jstr name);
const lt_jbuiltin *lt_jfind_test(lt_jstr name);
const lt_jbuiltin *lt_jfind_method(lt_jvalue object, lt_jstr name);

lt_jvalue lt_jbind(lt_jvm *vm, const lt_jbuiltin *builtin, lt_jvalue self);
lt_jvalue lt_jinvoke(lt_jvm *vm, const lt_jbuiltin *builtin, lt_jvalue self, const lt_jarguments *arguments);

/* object.name, which prefers a method, and object[key], which prefers an element. Either may be undefined. */
lt_jvalue lt_jattribute(lt_jvm *vm, lt_jvalue object, lt_jvalue name);
lt_jvalue lt_jsubscript(lt_jvm *vm, lt_jvalue object, lt_jvalue key);

/* String methods that are filters too. */
lt_jvalue lt_jstring_center(const lt_jcall *call);
lt_jvalue lt_jstring_recase(const lt_jcall *call);
lt_jvalue lt_jstring_replace(const lt_jcall *call);
lt_jvalue lt_jstring_strip(const lt_jcall *call);
const lt_jlist *lt_jsplit_lines(lt_jvm *vm, lt_jstr text, bool keep_ends);

/* Python's str.islower, with LT_JLOWER, or str.isupper. */
lt_jvalue lt_jstring_has_case(const lt_jcall *call);

#endif
