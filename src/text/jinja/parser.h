/* What the lexer and the two halves of the parser share. */
#ifndef LT_TEXT_JINJA_PARSER_H
#define LT_TEXT_JINJA_PARSER_H

#include "text/jinja/syntax.h"

typedef enum lt_jtoken_kind {
    LT_JTOKEN_TEXT,    /* between tags, with white space control applied */
    LT_JTOKEN_NAME,    /* keywords too */
    LT_JTOKEN_LITERAL, /* a string or a number */
    LT_JTOKEN_SYMBOL,  /* an operator, a bracket, or one of {{ }} {% %} */
    LT_JTOKEN_END
} lt_jtoken_kind;

typedef struct lt_jtoken {
    lt_jtoken_kind kind;
    int line;
    lt_jstr text;
    lt_jvalue value; /* of a literal */
} lt_jtoken;

/* The last token is LT_JTOKEN_END. */
const lt_jtoken *lt_jtokenize(lt_jvm *vm, lt_jstr source);

typedef struct lt_jparser {
    lt_jvm *vm;
    const lt_jtoken *token; /* the next token */
    lt_jdict *symbols;
    int mentions[LT_JBOUND_SYMBOLS]; /* how often each bound symbol has been mentioned so far */
    bool in_loop;
} lt_jparser;

/* `word` is a keyword or a symbol. */
bool lt_jat(const lt_jparser *p, const char *word);
bool lt_jaccept(lt_jparser *p, const char *word);
void lt_jexpect(lt_jparser *p, const char *word);
lt_jstr lt_jexpect_name(lt_jparser *p);
_Noreturn void lt_junexpected(lt_jparser *p, const char *wanted);

lt_jexpr *lt_jexpr_new(lt_jparser *p, lt_jexpr_kind kind, lt_jexpr *left);
/* A string constant that renderings on different threads can share. */
lt_jexpr *lt_jexpr_text(lt_jparser *p, lt_jstr text);

typedef lt_jexpr *lt_jrule(lt_jparser *p);

lt_jexpr *lt_jparse_variable(lt_jparser *p);
lt_jexpr *lt_jparse_expression(lt_jparser *p);
/* An expression that leaves a following `if` alone. */
lt_jexpr *lt_jparse_or(lt_jparser *p);
/* One `item`, or a tuple of them if there is a comma. */
lt_jexpr *lt_jparse_tuple(lt_jparser *p, lt_jrule *item);
/* Items separated by commas, through the bracket `close`. */
lt_jexpr *lt_jparse_items(lt_jparser *p, lt_jrule *item, const char *close);
/* The name and arguments of one filter. */
lt_jexpr *lt_jparse_filter(lt_jparser *p, lt_jexpr *input);

#endif
