/* Statements: scopes, assignment, loops and macros. */
#include "text/jinja/interpreter.h"

typedef enum flow { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } flow;

static flow run_body(lt_jinterpreter *in, const lt_jstmt *body);

/* Scopes */

/* Returns the scope that close_scope goes back to. */
static lt_jscope *open_scope(lt_jinterpreter *in, lt_jscope *parent) {
    lt_jscope *outer = in->scope, *scope = in->spare_scopes ? in->spare_scopes : LT_JNEW(in->vm, lt_jscope);
    in->spare_scopes = scope->parent;
    scope->parent = parent;
    scope->count = 0;
    in->scope = scope;
    return outer;
}

static void close_scope(lt_jinterpreter *in, lt_jscope *outer) {
    if (!in->scope->captured) {
        in->scope->parent = in->spare_scopes;
        in->spare_scopes = in->scope;
    }
    in->scope = outer;
}

static lt_jscope *capture_scope(lt_jinterpreter *in) {
    for (lt_jscope *scope = in->scope; scope && !scope->captured; scope = scope->parent)
        scope->captured = true;
    return in->scope;
}

static void bind(lt_jinterpreter *in, int symbol, lt_jvalue value) {
    lt_jscope *scope = in->scope;
    if (!scope) {
        in->used_watched |= symbol == in->watched;
        in->globals[symbol] = value;
        return;
    }
    size_t i = 0;
    while (i < scope->count && scope->bindings[i].symbol != symbol)
        i++;
    lt_jspend_bytes(in->vm, i * sizeof symbol);
    if (i == scope->count)
        scope->bindings =
            lt_jgrow(in->vm, scope->bindings, scope->count++, &scope->capacity, sizeof *scope->bindings);
    scope->bindings[i] = (struct lt_jbinding){symbol, value};
}

static void assign(lt_jinterpreter *in, const lt_jexpr *target, lt_jvalue value);

static void unpack(lt_jinterpreter *in, const lt_jexpr *targets, const lt_jlist *values) {
    size_t count = 0;
    for (const lt_jexpr *target = targets; target; target = target->next)
        count++;
    if (count != values->count)
        lt_jfail(in->vm, "cannot unpack %zu values into %zu names", values->count, count);
    for (size_t i = 0; targets; targets = targets->next)
        assign(in, targets, lt_jlist_at(values, i++));
}

static void assign(lt_jinterpreter *in, const lt_jexpr *target, lt_jvalue value) {
    if (target->kind == LT_JEXPR_VARIABLE) {
        bind(in, target->symbol, value);
    } else if (target->kind == LT_JEXPR_TUPLE) {
        unpack(in, target->items, lt_jiterate(in->vm, value));
    } else {
        lt_jvalue object = lt_jevaluate(in, target->left);
        if (object.kind != LT_JNAMESPACE)
            lt_jmismatch(in->vm, "a namespace to assign to", object);
        lt_jdict_set(in->vm, object.dict, target->value, value);
    }
}

/* Output */

static void write_value(lt_jinterpreter *in, lt_jvalue value) {
    lt_jstr_append(in->vm, &in->output, lt_jto_str(in->vm, value));
}

/* Returns the output so far, which end_capture puts back. */
static lt_jstr begin_capture(lt_jinterpreter *in) {
    lt_jstr outer = in->output;
    in->output = lt_jstr_of("");
    return outer;
}

static lt_jvalue end_capture(lt_jinterpreter *in, lt_jstr outer) {
    lt_jvalue text = lt_jstring(in->vm, in->output);
    in->output = outer;
    return text;
}

static flow run_in_new_scope(lt_jinterpreter *in, const lt_jstmt *body) {
    lt_jscope *outer = open_scope(in, in->scope);
    flow result = run_body(in, body);
    close_scope(in, outer);
    return result;
}

/* Loops */

typedef struct lt_jloop {
    const lt_jstmt *statement;
    lt_jscope *scope; /* the scope around the loop */
    const lt_jlist *source;
    lt_jlist passed; /* with a condition: those of the first `tested` items that met it */
    size_t tested;
    size_t index;
    int depth;
    lt_jvalue last_changed; /* the arguments of the latest loop.changed() */
} lt_jloop;

/* The items to visit: at least `wanted`, if there are that many. The loop's condition is tested no further
 * ahead, since it may depend on what the body does. */
static const lt_jlist *loop_items(lt_jinterpreter *in, lt_jloop *loop, size_t wanted) {
    if (!loop->statement->condition)
        return loop->source;
    while (loop->passed.count < wanted && loop->tested < loop->source->count) {
        lt_jvalue item = lt_jlist_at(loop->source, loop->tested++);
        lt_jscope *outer = open_scope(in, loop->scope);
        assign(in, loop->statement->target, item);
        if (lt_jtruth(lt_jevaluate(in, loop->statement->condition)))
            lt_jlist_push(in->vm, &loop->passed, item);
        close_scope(in, outer);
    }
    return &loop->passed;
}

/* The loop's item at `index`; an absent value past either end. */
static lt_jvalue loop_item(lt_jinterpreter *in, lt_jloop *loop, size_t index) {
    const lt_jlist *items = loop_items(in, loop, index + 1);
    return index < items->count ? lt_jlist_at(items, index) : lt_jabsent();
}

static flow run_loop(lt_jinterpreter *in, const lt_jstmt *s, lt_jvalue iterable, int depth) {
    lt_jloop *loop = LT_JNEW(in->vm, lt_jloop);
    *loop = (lt_jloop){.statement = s, .source = lt_jiterate(in->vm, iterable), .depth = depth};
    loop->scope = s->condition || s->recursive ? capture_scope(in) : NULL;
    bool completed_one = false; /* Jinja runs `else` unless some pass reached the end of the body */
    flow ending = FLOW_ON;
    for (lt_jvalue item; ending != FLOW_BREAK && (item = loop_item(in, loop, loop->index)).kind != LT_JABSENT;
         loop->index++) {
        lt_jscope *outer = open_scope(in, in->scope);
        assign(in, s->target, item);
        bind(in, LT_JSYMBOL_LOOP, (lt_jvalue){.kind = LT_JLOOP, .loop = loop});
        ending = run_body(in, s->body);
        completed_one |= ending == FLOW_ON;
        close_scope(in, outer);
    }
    return completed_one ? FLOW_ON : run_in_new_scope(in, s->otherwise);
}

lt_jvalue lt_jloop_attribute(lt_jinterpreter *in, lt_jloop *loop, const lt_jstr *name) {
    int64_t index = (int64_t)loop->index;
    if (lt_jstr_is(*name, "index0") || lt_jstr_is(*name, "index"))
        return lt_jint(index + lt_jstr_is(*name, "index"));
    if (lt_jstr_is(*name, "first"))
        return lt_jbool(index == 0);
    if (lt_jstr_is(*name, "last"))
        return lt_jbool(loop_item(in, loop, loop->index + 1).kind == LT_JABSENT);
    if (lt_jstr_is(*name, "previtem"))
        return lt_jor(loop_item(in, loop, loop->index - 1), lt_jundefined(name));
    if (lt_jstr_is(*name, "nextitem"))
        return lt_jor(loop_item(in, loop, loop->index + 1), lt_jundefined(name));
    if (lt_jstr_is(*name, "depth0") || lt_jstr_is(*name, "depth"))
        return lt_jint(loop->depth + lt_jstr_is(*name, "depth"));
    int64_t length = (int64_t)loop_items(in, loop, SIZE_MAX)->count;
    if (lt_jstr_is(*name, "revindex0") || lt_jstr_is(*name, "revindex"))
        return lt_jint(length - index - lt_jstr_is(*name, "revindex0"));
    return lt_jstr_is(*name, "length") ? lt_jint(length) : lt_jundefined(name);
}

static lt_jvalue lasting_tuple(lt_jvm *vm, const lt_jlist *positional, size_t start) {
    lt_jvalue tuple = lt_jlist_new(vm, LT_JTUPLE);
    for (size_t i = start; i < positional->count; i++)
        lt_jlist_push(vm, tuple.list, lt_jlist_at(positional, i));
    return tuple;
}

static lt_jvalue recurse(lt_jinterpreter *in, const lt_jloop *loop, const lt_jlist *arguments) {
    if (!loop->statement->recursive || arguments->count != 1)
        lt_jfail(in->vm, "loop() takes one argument, in a loop marked 'recursive'");
    lt_jstr output = begin_capture(in);
    lt_jscope *outer = open_scope(in, loop->scope);
    run_loop(in, loop->statement, lt_jlist_at(arguments, 0), loop->depth + 1);
    close_scope(in, outer);
    return end_capture(in, output);
}

lt_jvalue lt_jloop_call(lt_jinterpreter *in, lt_jloop *loop, const lt_jstr *name,
                        const lt_jarguments *arguments) {
    const lt_jlist *positional = &arguments->positional;
    if (!name)
        return recurse(in, loop, positional);
    if (lt_jstr_is(*name, "cycle") && positional->count)
        return lt_jlist_at(positional, loop->index % positional->count);
    if (!lt_jstr_is(*name, "changed"))
        lt_junsupported(in->vm, "loop.%.*s() with %zu arguments", LT_JSHOW(*name), positional->count);
    lt_jvalue previous = loop->last_changed;
    loop->last_changed = lasting_tuple(in->vm, positional, 0);
    return lt_jbool(!lt_jequal(in->vm, previous, loop->last_changed));
}

/* Macros */

typedef struct lt_jmacro {
    const lt_jstmt *statement; /* a macro, or a call block */
    lt_jscope *scope;          /* where it was defined */
} lt_jmacro;

static lt_jvalue make_macro(lt_jinterpreter *in, const lt_jstmt *s) {
    lt_jmacro *macro = LT_JNEW(in->vm, lt_jmacro);
    *macro = (lt_jmacro){s, capture_scope(in)};
    return (lt_jvalue){.kind = LT_JMACRO, .macro = macro};
}

/* Binds a macro's parameters, removes the keywords used from `arguments`, and returns the number of
 * parameters. */
static size_t bind_parameters(lt_jinterpreter *in, const lt_jexpr *parameter, lt_jarguments *arguments) {
    size_t count = 0;
    for (; parameter; parameter = parameter->next, count++) {
        lt_jvalue value = count < arguments->positional.count
                              ? lt_jlist_at(&arguments->positional, count)
                              : lt_jdict_remove(in->vm, &arguments->keywords, parameter->value);
        bind(in, parameter->symbol, lt_jor(value, lt_jundefined(parameter->value.string)));
        if (value.kind == LT_JABSENT && parameter->right)
            bind(in, parameter->symbol, lt_jevaluate(in, parameter->right));
    }
    return count;
}

static void bind_extra_arguments(lt_jinterpreter *in, const lt_jstmt *s, lt_jarguments *arguments,
                                 size_t used) {
    static const lt_jstr caller = {.bytes = "caller", .length = 6};
    lt_jvm *vm = in->vm;
    lt_jstr name = s->target ? *s->target->value.string : caller;
    if (s->mentions[LT_JSYMBOL_CALLER])
        bind(in, LT_JSYMBOL_CALLER,
             lt_jor(lt_jdict_remove(vm, &arguments->keywords, lt_jstring(vm, caller)),
                    lt_jundefined(&caller)));
    if (s->mentions[LT_JSYMBOL_VARARGS])
        bind(in, LT_JSYMBOL_VARARGS, lasting_tuple(vm, &arguments->positional, used));
    else if (arguments->positional.count > used)
        lt_jfail(vm, "the macro '%.*s' takes at most %zu arguments", LT_JSHOW(name), used);
    if (s->mentions[LT_JSYMBOL_KWARGS]) {
        lt_jvalue kwargs = lt_jdict_new(vm, LT_JDICT);
        *kwargs.dict = arguments->keywords;
        bind(in, LT_JSYMBOL_KWARGS, kwargs);
    } else if (arguments->keywords.count) {
        lt_jstr keyword = lt_jto_repr(vm, arguments->keywords.entries[0].key);
        lt_jfail(vm, "the macro '%.*s' has no parameter left for %.*s", LT_JSHOW(name), LT_JSHOW(keyword));
    }
}

lt_jvalue lt_jcall_macro(lt_jinterpreter *in, const lt_jmacro *macro, lt_jarguments *arguments) {
    const lt_jstmt *s = macro->statement;
    lt_jscope *outer = open_scope(in, macro->scope);
    bind_extra_arguments(in, s, arguments, bind_parameters(in, s->parameters, arguments));
    lt_jstr output = begin_capture(in);
    run_body(in, s->body);
    close_scope(in, outer);
    return end_capture(in, output);
}

/* Statements */

static flow run_if(lt_jinterpreter *in, const lt_jstmt *s) {
    while (!lt_jtruth(lt_jevaluate(in, s->condition))) {
        s = s->otherwise;
        if (!s || s->kind != LT_JSTMT_IF || s->next) /* not an `elif`, which need not nest */
            return run_body(in, s);
    }
    return run_body(in, s->body);
}

static flow run_capture(lt_jinterpreter *in, const lt_jstmt *s) {
    lt_jstr output = begin_capture(in);
    flow ending = run_in_new_scope(in, s->body);
    lt_jvalue text = end_capture(in, output);
    if (ending != FLOW_ON)
        return ending;
    lt_jvalue value = lt_jevaluate_filters(in, s->value, text);
    if (s->target)
        assign(in, s->target, value);
    else
        write_value(in, value);
    return FLOW_ON;
}

static flow run_with(lt_jinterpreter *in, const lt_jstmt *s) {
    lt_jvalue values = lt_jevaluate(in, s->value);
    lt_jscope *outer = open_scope(in, in->scope);
    assign(in, s->target, values);
    flow ending = run_body(in, s->body);
    close_scope(in, outer);
    return ending;
}

static flow run_statement(lt_jinterpreter *in, const lt_jstmt *s) {
    switch (s->kind) {
    case LT_JSTMT_OUTPUT:
        write_value(in, lt_jevaluate(in, s->value));
        break;
    case LT_JSTMT_SET:
        assign(in, s->target, lt_jevaluate(in, s->value));
        break;
    case LT_JSTMT_MACRO:
        assign(in, s->target, make_macro(in, s));
        break;
    case LT_JSTMT_CALL:
        write_value(in, lt_jevaluate_call(in, s->value, make_macro(in, s)));
        break;
    case LT_JSTMT_IF:
        return run_if(in, s);
    case LT_JSTMT_FOR:
        return run_loop(in, s, lt_jevaluate(in, s->value), 0);
    case LT_JSTMT_CAPTURE:
        return run_capture(in, s);
    case LT_JSTMT_WITH:
        return run_with(in, s);
    case LT_JSTMT_BREAK:
        return FLOW_BREAK;
    case LT_JSTMT_CONTINUE:
        return FLOW_CONTINUE;
    }
    return FLOW_ON;
}

static flow run_body(lt_jinterpreter *in, const lt_jstmt *body) {
    lt_jenter(in->vm);
    flow ending = FLOW_ON;
    for (const lt_jstmt *s = body; s && ending == FLOW_ON; s = s->next)
        ending = run_statement(in, s);
    lt_jleave(in->vm);
    return ending;
}

void lt_jexecute(lt_jinterpreter *in, const lt_jstmt *body) {
    run_body(in, body);
}
