/* What the evaluation of expressions and the execution of statements share. */
#ifndef LT_TEXT_JINJA_INTERPRETER_H
#define LT_TEXT_JINJA_INTERPRETER_H

#include "text/jinja/builtins.h"
#include "text/jinja/syntax.h"

/* The variables of one loop, macro call or block. The outermost scope is NULL: its variables are the
 * interpreter's globals. */
typedef struct lt_jscope {
    struct lt_jscope *parent;
    struct lt_jbinding {
        int symbol;
        lt_jvalue value;
    } * bindings;
    size_t count, capacity;
    bool captured; /* a macro or a loop object refers to the scope, so it cannot be recycled */
} lt_jscope;

typedef struct lt_jinterpreter {
    lt_jvm *vm;
    lt_jvalue *globals; /* [symbols] */
    lt_jscope *scope;
    lt_jscope *spare_scopes; /* linked through parent */
    lt_jstr output;          /* the output of the innermost macro or block */
    int64_t watched;         /* a symbol, or -1 */
    bool used_watched;       /* its global was set, or read for more than whether it is defined */
} lt_jinterpreter;

/* evaluate.c */

lt_jvalue lt_jevaluate(lt_jinterpreter *in, const lt_jexpr *expr);
/* `caller` is the body of a call block, or absent. */
lt_jvalue lt_jevaluate_call(lt_jinterpreter *in, const lt_jexpr *call, lt_jvalue caller);
/* Applies the chain of filters of a block to its text. */
lt_jvalue lt_jevaluate_filters(lt_jinterpreter *in, const lt_jexpr *filters, lt_jvalue text);

/* execute.c */

void lt_jexecute(lt_jinterpreter *in, const lt_jstmt *body);
lt_jvalue lt_jcall_macro(lt_jinterpreter *in, const struct lt_jmacro *macro, lt_jarguments *arguments);
/* loop.name, and loop(...) or loop.name(...) when `name` is not NULL. */
lt_jvalue lt_jloop_attribute(lt_jinterpreter *in, struct lt_jloop *loop, const lt_jstr *name);
lt_jvalue lt_jloop_call(lt_jinterpreter *in, struct lt_jloop *loop, const lt_jstr *name,
                        const lt_jarguments *arguments);

#endif
