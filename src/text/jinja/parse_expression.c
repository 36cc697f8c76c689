/* Expressions, by recursive descent. From the loosest binding to the tightest:
 *
 *     if else;  or;  and;  not;  comparisons;  + -;  ~;  * / // %;  **;  filters and tests;  signs;  . [] ()
 */
#include "text/jinja/builtins.h"
#include "text/jinja/parser.h"

static bool token_is(const lt_jtoken *token, const char *word) {
    return (token->kind == LT_JTOKEN_NAME || token->kind == LT_JTOKEN_SYMBOL) &&
           lt_jstr_is(token->text, word);
}

bool lt_jat(const lt_jparser *p, const char *word) {
    return token_is(p->token, word);
}

static const lt_jtoken *take(lt_jparser *p) {
    p->vm->line = p->token->line;
    return p->token++;
}

bool lt_jaccept(lt_jparser *p, const char *word) {
    if (!lt_jat(p, word))
        return false;
    take(p);
    return true;
}

void lt_junexpected(lt_jparser *p, const char *wanted) {
    p->vm->line = p->token->line;
    lt_jfail(p->vm, "expected %s, not '%.*s'", wanted, LT_JSHOW(p->token->text));
}

void lt_jexpect(lt_jparser *p, const char *word) {
    if (lt_jaccept(p, word))
        return;
    p->vm->line = p->token->line;
    lt_jfail(p->vm, "expected '%s', not '%.*s'", word, LT_JSHOW(p->token->text));
}

lt_jstr lt_jexpect_name(lt_jparser *p) {
    if (p->token->kind != LT_JTOKEN_NAME)
        lt_junexpected(p, "a name");
    return take(p)->text;
}

lt_jexpr *lt_jexpr_new(lt_jparser *p, lt_jexpr_kind kind, lt_jexpr *left) {
    lt_jexpr *expr = LT_JNEW(p->vm, lt_jexpr);
    *expr = (lt_jexpr){.kind = kind, .line = p->vm->line, .left = left};
    return expr;
}

static lt_jexpr *constant(lt_jparser *p, lt_jvalue value) {
    lt_jexpr *expr = lt_jexpr_new(p, LT_JEXPR_CONSTANT, NULL);
    expr->value = value;
    return expr;
}

lt_jexpr *lt_jexpr_text(lt_jparser *p, lt_jstr text) {
    /* The constant drops its store, so that nothing can append to it in place. */
    return constant(p, lt_jstring(p->vm, (lt_jstr){.bytes = text.bytes, .length = text.length}));
}

static lt_jexpr *parse_named(lt_jparser *p, lt_jexpr_kind kind, lt_jexpr *left) {
    lt_jstr name = lt_jexpect_name(p);
    lt_jexpr *expr = lt_jexpr_new(p, kind, left);
    expr->value = lt_jstring(p->vm, name);
    return expr;
}

static lt_jexpr *parse_nested(lt_jparser *p, lt_jrule *rule) {
    lt_jenter(p->vm);
    lt_jexpr *expr = rule(p);
    lt_jleave(p->vm);
    return expr;
}

lt_jexpr *lt_jparse_variable(lt_jparser *p) {
    lt_jexpr *variable = parse_named(p, LT_JEXPR_VARIABLE, NULL);
    lt_jvalue number =
        lt_jor(lt_jdict_get(p->vm, p->symbols, variable->value), lt_jint((int64_t)p->symbols->count));
    lt_jdict_set(p->vm, p->symbols, variable->value, number);
    variable->symbol = (int)number.integer;
    if (variable->symbol < LT_JBOUND_SYMBOLS)
        p->mentions[variable->symbol]++;
    return variable;
}

lt_jexpr *lt_jparse_items(lt_jparser *p, lt_jrule *item, const char *close) {
    lt_jexpr *first = NULL, **link = &first;
    while (!lt_jat(p, close)) {
        *link = item(p);
        while (*link) /* a dict's item is two nodes */
            link = &(*link)->next;
        if (!lt_jaccept(p, ","))
            break;
    }
    lt_jexpect(p, close);
    return first;
}

lt_jexpr *lt_jparse_tuple(lt_jparser *p, lt_jrule *item) {
    lt_jexpr *last = parse_nested(p, item);
    if (!lt_jat(p, ","))
        return last;
    lt_jexpr *tuple = lt_jexpr_new(p, LT_JEXPR_TUPLE, NULL);
    tuple->items = last;
    while (lt_jaccept(p, ",") && !lt_jat(p, ")") && !lt_jat(p, "}}") && !lt_jat(p, "%}") &&
           !lt_jat(p, "in")) {
        last->next = parse_nested(p, item);
        last = last->next;
    }
    return tuple;
}

static lt_jexpr *parse_dict_item(lt_jparser *p) {
    lt_jexpr *key = lt_jparse_expression(p);
    lt_jexpect(p, ":");
    key->next = lt_jparse_expression(p);
    return key;
}

static lt_jexpr *parse_argument(lt_jparser *p) {
    lt_jexpr *argument;
    if (lt_jaccept(p, "*")) {
        argument = lt_jexpr_new(p, LT_JEXPR_SPREAD, NULL);
    } else if (lt_jaccept(p, "**")) {
        argument = lt_jexpr_new(p, LT_JEXPR_SPREAD_DICT, NULL);
    } else if (p->token->kind == LT_JTOKEN_NAME && token_is(p->token + 1, "=")) {
        argument = parse_named(p, LT_JEXPR_KEYWORD, NULL);
        take(p);
    } else {
        return lt_jparse_expression(p);
    }
    argument->left = lt_jparse_expression(p);
    return argument;
}

static lt_jexpr *parse_enclosed(lt_jparser *p, lt_jexpr_kind kind, lt_jexpr *left, lt_jrule *item,
                                const char *close) {
    lt_jexpr *expr = lt_jexpr_new(p, kind, left);
    expr->items = lt_jparse_items(p, item, close);
    return expr;
}

/* Adjacent string literals are joined. */
static lt_jexpr *parse_literal(lt_jparser *p) {
    if (p->token->value.kind != LT_JSTRING)
        return constant(p, take(p)->value);
    lt_jstr text = lt_jstr_of("");
    while (p->token->value.kind == LT_JSTRING)
        lt_jstr_append(p->vm, &text, *take(p)->value.string);
    return lt_jexpr_text(p, text);
}

static lt_jexpr *parse_parenthesised(lt_jparser *p) {
    lt_jexpr *expr =
        lt_jat(p, ")") ? lt_jexpr_new(p, LT_JEXPR_TUPLE, NULL) : lt_jparse_tuple(p, lt_jparse_expression);
    lt_jexpect(p, ")");
    return expr;
}

static lt_jexpr *parse_primary(lt_jparser *p) {
    if (p->token->kind == LT_JTOKEN_LITERAL)
        return parse_literal(p);
    if (lt_jaccept(p, "true") || lt_jaccept(p, "True"))
        return constant(p, lt_jbool(true));
    if (lt_jaccept(p, "false") || lt_jaccept(p, "False"))
        return constant(p, lt_jbool(false));
    if (lt_jaccept(p, "none") || lt_jaccept(p, "None"))
        return constant(p, lt_jnone());
    if (lt_jaccept(p, "("))
        return parse_parenthesised(p);
    if (lt_jaccept(p, "["))
        return parse_enclosed(p, LT_JEXPR_LIST, NULL, lt_jparse_expression, "]");
    if (lt_jaccept(p, "{"))
        return parse_enclosed(p, LT_JEXPR_DICT, NULL, parse_dict_item, "}");
    if (p->token->kind != LT_JTOKEN_NAME)
        lt_junexpected(p, "an expression");
    return lt_jparse_variable(p);
}

static lt_jexpr *parse_slice_bound(lt_jparser *p) {
    return lt_jat(p, ":") || lt_jat(p, "]") ? constant(p, lt_jnone()) : lt_jparse_expression(p);
}

static lt_jexpr *parse_subscript(lt_jparser *p, lt_jexpr *container) {
    lt_jexpr *expr = lt_jexpr_new(p, LT_JEXPR_ELEMENT, container);
    lt_jexpr *first = lt_jat(p, ":") ? constant(p, lt_jnone()) : lt_jparse_tuple(p, lt_jparse_expression);
    if (lt_jaccept(p, ":")) {
        expr->kind = LT_JEXPR_SLICE;
        expr->items = first;
        first->next = parse_slice_bound(p);
        first->next->next = lt_jaccept(p, ":") ? parse_slice_bound(p) : constant(p, lt_jnone());
    } else {
        expr->right = first;
    }
    lt_jexpect(p, "]");
    return expr;
}

static lt_jexpr *parse_attribute(lt_jparser *p, lt_jexpr *object) {
    if (p->token->value.kind != LT_JINT)
        return parse_named(p, LT_JEXPR_ATTRIBUTE, object);
    lt_jexpr *element = lt_jexpr_new(p, LT_JEXPR_ELEMENT, object);
    element->right = parse_literal(p);
    return element;
}

static lt_jexpr *parse_postfix(lt_jparser *p) {
    for (lt_jexpr *expr = parse_primary(p);;) {
        if (lt_jaccept(p, "."))
            expr = parse_attribute(p, expr);
        else if (lt_jaccept(p, "["))
            expr = parse_subscript(p, expr);
        else if (lt_jaccept(p, "("))
            expr = parse_enclosed(p, LT_JEXPR_CALL, expr, parse_argument, ")");
        else
            return expr;
    }
}

/* Consumes an operator from `first` to `last`, and gives a node for it; NULL if there is none. */
static lt_jexpr *accept_operator(lt_jparser *p, lt_joperator first, lt_joperator last) {
    for (lt_joperator op = first; op <= last; op++) {
        if (lt_jaccept(p, lt_joperator_symbol(op))) {
            lt_jexpr *expr = lt_jexpr_new(p, LT_JEXPR_BINARY, NULL);
            expr->op = op;
            return expr;
        }
    }
    return NULL;
}

static lt_jexpr *parse_signed(lt_jparser *p) {
    lt_jexpr *sign = accept_operator(p, LT_JADD, LT_JSUBTRACT);
    if (!sign)
        return parse_postfix(p);
    sign->kind = LT_JEXPR_SIGN;
    sign->left = parse_nested(p, parse_signed);
    return sign;
}

lt_jexpr *lt_jparse_filter(lt_jparser *p, lt_jexpr *input) {
    const lt_jbuiltin *builtin = lt_jfind_filter(p->token->text);
    lt_jexpr *filter = parse_named(p, LT_JEXPR_FILTER, input);
    filter->builtin = builtin;
    if (lt_jaccept(p, "("))
        filter->items = lt_jparse_items(p, parse_argument, ")");
    return filter;
}

/* A test takes one argument without brackets, as in `x is divisibleby 3`. */
static bool at_test_argument(const lt_jparser *p) {
    if (p->token->kind == LT_JTOKEN_NAME)
        return !lt_jat(p, "and") && !lt_jat(p, "or") && !lt_jat(p, "if") && !lt_jat(p, "else");
    return p->token->kind == LT_JTOKEN_LITERAL || lt_jat(p, "[") || lt_jat(p, "{");
}

static lt_jexpr *parse_test(lt_jparser *p, lt_jexpr *subject) {
    bool negated = lt_jaccept(p, "not");
    const lt_jbuiltin *builtin = lt_jfind_test(p->token->text);
    lt_jexpr *test = parse_named(p, LT_JEXPR_TEST, subject);
    test->builtin = builtin;
    if (lt_jaccept(p, "("))
        test->items = lt_jparse_items(p, parse_argument, ")");
    else if (at_test_argument(p))
        test->items = parse_postfix(p);
    return negated ? lt_jexpr_new(p, LT_JEXPR_NOT, test) : test;
}

static lt_jexpr *parse_filtered(lt_jparser *p) {
    for (lt_jexpr *expr = parse_signed(p);;) {
        if (lt_jaccept(p, "|"))
            expr = lt_jparse_filter(p, expr);
        else if (lt_jaccept(p, "is"))
            expr = parse_test(p, expr);
        else if (lt_jaccept(p, "("))
            expr = parse_enclosed(p, LT_JEXPR_CALL, expr, parse_argument, ")");
        else
            return expr;
    }
}

/* All arithmetic operators group to the left, `**` too. */
static lt_jexpr *parse_arithmetic(lt_jparser *p, size_t level) {
    static const struct {
        lt_joperator first, last;
    } levels[] = {{LT_JADD, LT_JSUBTRACT},
                  {LT_JCONCATENATE, LT_JCONCATENATE},
                  {LT_JMULTIPLY, LT_JMODULO},
                  {LT_JPOWER, LT_JPOWER}};
    if (level == LT_COUNT(levels))
        return parse_filtered(p);
    lt_jexpr *left = parse_arithmetic(p, level + 1);
    for (lt_jexpr *expr; (expr = accept_operator(p, levels[level].first, levels[level].last)); left = expr) {
        expr->left = left;
        expr->right = parse_arithmetic(p, level + 1);
    }
    return left;
}

static lt_jexpr *accept_comparison(lt_jparser *p) {
    bool negated = lt_jat(p, "not") && token_is(p->token + 1, "in") && lt_jaccept(p, "not");
    lt_jexpr *expr = accept_operator(p, LT_JEQUAL, LT_JIN);
    if (expr && negated)
        expr->op = LT_JNOT_IN;
    return expr;
}

static lt_jexpr *parse_comparison(lt_jparser *p) {
    lt_jexpr *left = parse_arithmetic(p, 0), *first = accept_comparison(p);
    if (!first)
        return left;
    lt_jexpr *chain = lt_jexpr_new(p, LT_JEXPR_COMPARISON, left);
    chain->items = first;
    for (lt_jexpr *link = first; link; link = link->next) {
        link->right = parse_arithmetic(p, 0);
        link->next = accept_comparison(p);
    }
    return chain;
}

static lt_jexpr *parse_not(lt_jparser *p) {
    return lt_jaccept(p, "not") ? lt_jexpr_new(p, LT_JEXPR_NOT, parse_nested(p, parse_not))
                                : parse_comparison(p);
}

static lt_jexpr *parse_logical(lt_jparser *p, const char *word, lt_jexpr_kind kind, lt_jrule *operand) {
    lt_jexpr *expr = operand(p);
    while (lt_jaccept(p, word)) {
        expr = lt_jexpr_new(p, kind, expr);
        expr->right = operand(p);
    }
    return expr;
}

static lt_jexpr *parse_and(lt_jparser *p) {
    return parse_logical(p, "and", LT_JEXPR_AND, parse_not);
}

lt_jexpr *lt_jparse_or(lt_jparser *p) {
    return parse_logical(p, "or", LT_JEXPR_OR, parse_and);
}

static lt_jexpr *parse_conditional(lt_jparser *p) {
    lt_jexpr *expr = parse_nested(p, lt_jparse_or);
    while (lt_jaccept(p, "if")) {
        expr = lt_jexpr_new(p, LT_JEXPR_CONDITIONAL, expr);
        expr->items = lt_jparse_or(p);
        expr->right = lt_jaccept(p, "else") ? lt_jparse_expression(p) : NULL;
    }
    return expr;
}

lt_jexpr *lt_jparse_expression(lt_jparser *p) {
    return parse_nested(p, parse_conditional);
}
