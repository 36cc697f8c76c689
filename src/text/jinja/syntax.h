/* A parsed template. Sequences of nodes are linked through `next`. */
#ifndef LT_TEXT_JINJA_SYNTAX_H
#define LT_TEXT_JINJA_SYNTAX_H

#include "text/jinja/value.h"

/* Variables are numbered in the order of their first mention, after those that the language binds. */
enum { LT_JSYMBOL_LOOP, LT_JSYMBOL_CALLER, LT_JSYMBOL_VARARGS, LT_JSYMBOL_KWARGS, LT_JBOUND_SYMBOLS };

typedef enum lt_jexpr_kind {
    LT_JEXPR_CONSTANT,    /* value */
    LT_JEXPR_VARIABLE,    /* symbol, and its name in value; a macro's parameter has its default in right */
    LT_JEXPR_LIST,        /* [items] */
    LT_JEXPR_TUPLE,       /* (items) */
    LT_JEXPR_DICT,        /* {items}: keys and values in turn */
    LT_JEXPR_ATTRIBUTE,   /* left.value */
    LT_JEXPR_ELEMENT,     /* left[right] */
    LT_JEXPR_SLICE,       /* left[items]: start, stop and step */
    LT_JEXPR_CALL,        /* left(items) */
    LT_JEXPR_FILTER,      /* left | value(items); without left, it filters the text of a block */
    LT_JEXPR_TEST,        /* left is value(items) */
    LT_JEXPR_KEYWORD,     /* value=left, among arguments */
    LT_JEXPR_SPREAD,      /* *left, among arguments */
    LT_JEXPR_SPREAD_DICT, /* **left, among arguments */
    LT_JEXPR_NOT,         /* not left */
    LT_JEXPR_SIGN,        /* op left */
    LT_JEXPR_BINARY,      /* left op right */
    LT_JEXPR_AND,         /* left and right */
    LT_JEXPR_OR,          /* left or right */
    LT_JEXPR_COMPARISON,  /* left, then items: each is a binary node with only op and right */
    LT_JEXPR_CONDITIONAL  /* left if items else right; right may be NULL */
} lt_jexpr_kind;

typedef struct lt_jexpr {
    lt_jexpr_kind kind;
    int line;
    int symbol;
    lt_joperator op;
    lt_jvalue value;
    const struct lt_jbuiltin *builtin; /* the filter or test that value names, or NULL if there is none */
    struct lt_jexpr *left, *right, *items, *next;
} lt_jexpr;

typedef enum lt_jstmt_kind {
    LT_JSTMT_OUTPUT,  /* {{ value }}, and plain text */
    LT_JSTMT_IF,      /* if condition: body, else: otherwise */
    LT_JSTMT_FOR,     /* for target in value if condition: body, else: otherwise */
    LT_JSTMT_SET,     /* target = value */
    LT_JSTMT_CAPTURE, /* body's text through the filters in value, if any, into target or else the output */
    LT_JSTMT_WITH,    /* body, with target = value */
    LT_JSTMT_MACRO,   /* macro target(parameters): body */
    LT_JSTMT_CALL,    /* call(parameters) value: body */
    LT_JSTMT_BREAK,
    LT_JSTMT_CONTINUE
} lt_jstmt_kind;

typedef struct lt_jstmt {
    lt_jstmt_kind kind;
    int line;
    bool recursive;                   /* of a loop */
    bool mentions[LT_JBOUND_SYMBOLS]; /* a macro accepts a caller or extra arguments only if it names them */
    lt_jexpr *target, *value, *condition, *parameters;
    struct lt_jstmt *body, *otherwise, *next;
} lt_jstmt;

struct lt_jinja {
    lt_arena arena;
    const lt_jstmt *body, *last; /* the last statement is not in the body; either may be NULL */
    lt_jdict symbols;            /* name -> number */
};

/* Parses `source` into `jinja`. The tree is allocated in the vm's arena. */
void lt_jparse(lt_jvm *vm, lt_jstr source, lt_jinja *jinja);

#endif
