/* Expressions. */
#include "text/jinja/interpreter.h"

/* Evaluates a part of `whole`, and points messages at the whole again. */
static lt_jvalue part(lt_jinterpreter *in, const lt_jexpr *whole, const lt_jexpr *expr) {
    lt_jvalue value = lt_jevaluate(in, expr);
    in->vm->line = whole->line;
    return value;
}

static lt_jvalue variable(lt_jinterpreter *in, const lt_jexpr *expr) {
    for (const lt_jscope *scope = in->scope; scope; scope = scope->parent) {
        lt_jspend_bytes(in->vm, scope->count * sizeof(int));
        for (size_t i = 0; i < scope->count; i++)
            if (scope->bindings[i].symbol == expr->symbol)
                return scope->bindings[i].value;
    }
    in->used_watched |= expr->symbol == in->watched;
    return in->globals[expr->symbol];
}

static lt_jvalue sequence(lt_jinterpreter *in, const lt_jexpr *expr) {
    lt_jvalue list = lt_jlist_new(in->vm, expr->kind == LT_JEXPR_LIST ? LT_JLIST : LT_JTUPLE);
    for (const lt_jexpr *item = expr->items; item; item = item->next)
        lt_jlist_push(in->vm, list.list, lt_jevaluate(in, item));
    return list;
}

static lt_jvalue dict(lt_jinterpreter *in, const lt_jexpr *expr) {
    lt_jvalue result = lt_jdict_new(in->vm, LT_JDICT);
    for (const lt_jexpr *item = expr->items; item; item = item->next->next) {
        lt_jvalue key = lt_jevaluate(in, item);
        lt_jdict_set(in->vm, result.dict, key, lt_jevaluate(in, item->next));
    }
    return result;
}

static lt_jvalue attribute(lt_jinterpreter *in, lt_jvalue object, lt_jvalue name) {
    if (object.kind == LT_JLOOP)
        return lt_jloop_attribute(in, object.loop, name.string);
    return lt_jattribute(in->vm, object, name);
}

static lt_jvalue element(lt_jinterpreter *in, const lt_jexpr *expr) {
    lt_jvalue object = lt_jevaluate(in, expr->left), key = part(in, expr, expr->right);
    if (object.kind == LT_JLOOP && key.kind == LT_JSTRING)
        return attribute(in, object, key);
    return lt_jsubscript(in->vm, object, key);
}

static lt_jvalue slice(lt_jinterpreter *in, const lt_jexpr *expr) {
    lt_jvalue object = lt_jevaluate(in, expr->left);
    lt_jvalue start = lt_jevaluate(in, expr->items), stop = lt_jevaluate(in, expr->items->next);
    return lt_jslice(in->vm, object, start, stop, part(in, expr, expr->items->next->next));
}

/* Most calls have a few positional arguments, and those need no allocation. */
typedef struct argument_frame {
    lt_jarguments arguments;
    lt_jvalue first[LT_JMAX_PARAMETERS];
} argument_frame;

static void evaluate_arguments(lt_jinterpreter *in, const lt_jexpr *call, argument_frame *frame) {
    frame->arguments = (lt_jarguments){.positional.items = frame->first};
    lt_jlist *positional = &frame->arguments.positional;
    for (const lt_jexpr *item = call->items; item; item = item->next) {
        if (item->kind == LT_JEXPR_KEYWORD)
            lt_jdict_set(in->vm, &frame->arguments.keywords, item->value, lt_jevaluate(in, item->left));
        else if (item->kind == LT_JEXPR_SPREAD_DICT)
            lt_jdict_update(in->vm, &frame->arguments.keywords, lt_jevaluate(in, item->left));
        else if (item->kind == LT_JEXPR_SPREAD)
            lt_jlist_extend(in->vm, positional, lt_jiterate(in->vm, lt_jevaluate(in, item->left)));
        else if (positional->store || positional->count == LT_COUNT(frame->first))
            lt_jlist_push(in->vm, positional, lt_jevaluate(in, item));
        else
            frame->first[positional->count++] = lt_jevaluate(in, item);
    }
    in->vm->line = call->line;
}

static lt_jvalue call_value(lt_jinterpreter *in, lt_jvalue callee, lt_jarguments *arguments) {
    if (callee.kind == LT_JMACRO)
        return lt_jcall_macro(in, callee.macro, arguments);
    if (callee.kind == LT_JLOOP)
        return lt_jloop_call(in, callee.loop, NULL, arguments);
    if (callee.kind != LT_JFUNCTION)
        lt_jmismatch(in->vm, "something to call", callee);
    return lt_jinvoke(in->vm, callee.function->builtin, callee.function->self, arguments);
}

static lt_jvalue call_method(lt_jinterpreter *in, lt_jvalue object, lt_jvalue name,
                             lt_jarguments *arguments) {
    if (object.kind == LT_JLOOP)
        return lt_jloop_call(in, object.loop, name.string, arguments);
    const lt_jbuiltin *method = lt_jfind_method(object, *name.string);
    if (method)
        return lt_jinvoke(in->vm, method, object, arguments);
    lt_jvalue member = lt_jelement(in->vm, object, name);
    if (member.kind == LT_JABSENT)
        lt_junsupported(in->vm, "the method '%.*s' of %s", LT_JSHOW(*name.string), lt_jtype_name(object));
    return call_value(in, member, arguments);
}

lt_jvalue lt_jevaluate_call(lt_jinterpreter *in, const lt_jexpr *call, lt_jvalue caller) {
    bool is_method = call->left->kind == LT_JEXPR_ATTRIBUTE;
    lt_jvalue subject = lt_jevaluate(in, is_method ? call->left->left : call->left);
    argument_frame frame;
    evaluate_arguments(in, call, &frame);
    if (caller.kind != LT_JABSENT)
        lt_jdict_set(in->vm, &frame.arguments.keywords, lt_jstring(in->vm, lt_jstr_of("caller")), caller);
    return is_method ? call_method(in, subject, call->left->value, &frame.arguments)
                     : call_value(in, subject, &frame.arguments);
}

/* An unknown filter or test fails only when it is reached: templates guard those of other engines by `if`. */
static lt_jvalue apply(lt_jinterpreter *in, const lt_jexpr *expr, lt_jvalue subject) {
    argument_frame frame;
    evaluate_arguments(in, expr, &frame);
    if (!expr->builtin)
        lt_junsupported(in->vm, "the %s '%.*s'", expr->kind == LT_JEXPR_FILTER ? "filter" : "test",
                        LT_JSHOW(*expr->value.string));
    return lt_jinvoke(in->vm, expr->builtin, subject, &frame.arguments);
}

static lt_jvalue test(lt_jinterpreter *in, const lt_jexpr *expr) {
    bool used_watched = in->used_watched;
    lt_jvalue subject = lt_jevaluate(in, expr->left);
    if (expr->left->kind == LT_JEXPR_VARIABLE &&
        (lt_jstr_is(*expr->value.string, "defined") || lt_jstr_is(*expr->value.string, "undefined")))
        in->used_watched = used_watched;
    return apply(in, expr, subject);
}

lt_jvalue lt_jevaluate_filters(lt_jinterpreter *in, const lt_jexpr *filters, lt_jvalue text) {
    lt_jenter(in->vm);
    lt_jvalue value = filters ? apply(in, filters, lt_jevaluate_filters(in, filters->left, text)) : text;
    lt_jleave(in->vm);
    return value;
}

static lt_jvalue sign(lt_jinterpreter *in, const lt_jexpr *expr) {
    lt_jvalue operand = part(in, expr, expr->left);
    if (!lt_jis_number(operand))
        lt_jmismatch(in->vm, "a number after a sign", operand);
    return lt_joperate(in->vm, LT_JMULTIPLY, lt_jint(expr->op == LT_JADD ? 1 : -1), operand);
}

static lt_jvalue binary(lt_jinterpreter *in, const lt_jexpr *expr) {
    lt_jvalue left = lt_jevaluate(in, expr->left);
    return lt_joperate(in->vm, expr->op, left, part(in, expr, expr->right));
}

static lt_jvalue logical(lt_jinterpreter *in, const lt_jexpr *expr) {
    lt_jvalue left = lt_jevaluate(in, expr->left);
    return lt_jtruth(left) == (expr->kind == LT_JEXPR_OR) ? left : lt_jevaluate(in, expr->right);
}

static lt_jvalue comparison(lt_jinterpreter *in, const lt_jexpr *expr) {
    lt_jvalue left = lt_jevaluate(in, expr->left);
    for (const lt_jexpr *link = expr->items; link; link = link->next) {
        lt_jvalue right = part(in, link, link->right);
        if (!lt_joperate(in->vm, link->op, left, right).integer)
            return lt_jbool(false);
        left = right;
    }
    return lt_jbool(true);
}

static lt_jvalue conditional(lt_jinterpreter *in, const lt_jexpr *expr) {
    const lt_jexpr *chosen = lt_jtruth(lt_jevaluate(in, expr->items)) ? expr->left : expr->right;
    return chosen ? lt_jevaluate(in, chosen) : lt_jundefined(NULL);
}

static lt_jvalue evaluate(lt_jinterpreter *in, const lt_jexpr *expr) {
    switch (expr->kind) {
    case LT_JEXPR_VARIABLE:
        return variable(in, expr);
    case LT_JEXPR_LIST:
    case LT_JEXPR_TUPLE:
        return sequence(in, expr);
    case LT_JEXPR_DICT:
        return dict(in, expr);
    case LT_JEXPR_ATTRIBUTE:
        return attribute(in, part(in, expr, expr->left), expr->value);
    case LT_JEXPR_ELEMENT:
        return element(in, expr);
    case LT_JEXPR_SLICE:
        return slice(in, expr);
    case LT_JEXPR_CALL:
        return lt_jevaluate_call(in, expr, lt_jabsent());
    case LT_JEXPR_FILTER:
        return apply(in, expr, lt_jevaluate(in, expr->left));
    case LT_JEXPR_TEST:
        return test(in, expr);
    case LT_JEXPR_NOT:
        return lt_jbool(!lt_jtruth(lt_jevaluate(in, expr->left)));
    case LT_JEXPR_SIGN:
        return sign(in, expr);
    case LT_JEXPR_BINARY:
        return binary(in, expr);
    case LT_JEXPR_AND:
    case LT_JEXPR_OR:
        return logical(in, expr);
    case LT_JEXPR_COMPARISON:
        return comparison(in, expr);
    case LT_JEXPR_CONDITIONAL:
        return conditional(in, expr);
    default: /* a constant; the other kinds occur only among arguments */
        return expr->value;
    }
}

lt_jvalue lt_jevaluate(lt_jinterpreter *in, const lt_jexpr *expr) {
    in->vm->line = expr->line;
    lt_jenter(in->vm);
    lt_jvalue value = evaluate(in, expr);
    lt_jleave(in->vm);
    return value;
}
