/* Tags. Each function starts after its tag's name and stops before the "%}" that ends the statement. */
#include "text/jinja/parser.h"

static lt_jstmt *parse_body(lt_jparser *p);

static lt_jstmt *new_statement(lt_jparser *p) {
    lt_jstmt *s = LT_JNEW(p->vm, lt_jstmt);
    s->line = p->token->line;
    return s;
}

/* The rest of an opening tag, then the statements up to a tag such as `else` or `endif`. */
static lt_jstmt *parse_block(lt_jparser *p) {
    lt_jaccept(p, ":");
    lt_jexpect(p, "%}");
    return parse_body(p);
}

/* As parse_block, and sets whether `break` and `continue` are allowed in the body. */
static lt_jstmt *parse_block_in_loop(lt_jparser *p, bool in_loop) {
    bool outer = p->in_loop;
    p->in_loop = in_loop;
    lt_jstmt *body = parse_block(p);
    p->in_loop = outer;
    return body;
}

static void expect_end(lt_jparser *p, const lt_jstmt *s, const char *end) {
    if (p->token->kind == LT_JTOKEN_END) {
        p->vm->line = s->line;
        lt_jfail(p->vm, "this block is never closed with '%s'", end);
    }
    lt_jexpect(p, end);
}

/* What can be assigned to: a name, a namespace's attribute, or a tuple of these. */
static lt_jexpr *parse_target(lt_jparser *p) {
    if (lt_jaccept(p, "(")) {
        lt_jexpr *inner = lt_jparse_tuple(p, parse_target);
        lt_jexpect(p, ")");
        return inner;
    }
    lt_jexpr *target = lt_jparse_variable(p);
    if (lt_jaccept(p, ".")) {
        target = lt_jexpr_new(p, LT_JEXPR_ATTRIBUTE, target);
        target->value = lt_jstring(p->vm, lt_jexpect_name(p));
    }
    return target;
}

static void parse_print(lt_jparser *p, lt_jstmt *s) {
    s->value = lt_jparse_tuple(p, lt_jparse_expression);
}

/* An `elif` is an `if` in the else branch. */
static void parse_if(lt_jparser *p, lt_jstmt *s) {
    lt_jstmt *branch = s;
    for (;; branch = branch->otherwise) {
        branch->kind = LT_JSTMT_IF;
        branch->condition = lt_jparse_tuple(p, lt_jparse_expression);
        branch->body = parse_block(p);
        if (!lt_jaccept(p, "elif"))
            break;
        branch->otherwise = new_statement(p);
    }
    if (lt_jaccept(p, "else"))
        branch->otherwise = parse_block(p);
    expect_end(p, s, "endif");
}

static void parse_for(lt_jparser *p, lt_jstmt *s) {
    s->target = lt_jparse_tuple(p, parse_target);
    lt_jexpect(p, "in");
    s->value = lt_jparse_tuple(p, lt_jparse_or);
    if (lt_jaccept(p, "if"))
        s->condition = lt_jparse_expression(p);
    s->recursive = lt_jaccept(p, "recursive");
    s->body = parse_block_in_loop(p, true);
    if (lt_jaccept(p, "else"))
        s->otherwise = parse_block(p);
    expect_end(p, s, "endfor");
}

static void parse_filtered_block(lt_jparser *p, lt_jstmt *s, const char *end) {
    while (lt_jaccept(p, "|"))
        s->value = lt_jparse_filter(p, s->value);
    s->kind = LT_JSTMT_CAPTURE;
    s->body = parse_block(p);
    expect_end(p, s, end);
}

static void parse_set(lt_jparser *p, lt_jstmt *s) {
    s->target = lt_jparse_tuple(p, parse_target);
    if (lt_jaccept(p, "="))
        s->value = lt_jparse_tuple(p, lt_jparse_expression);
    else
        parse_filtered_block(p, s, "endset");
}

static void parse_filter(lt_jparser *p, lt_jstmt *s) {
    s->value = lt_jparse_filter(p, NULL);
    parse_filtered_block(p, s, "endfilter");
}

/* transformers' mark around the text that a model is trained on. It only opens a scope. */
static void parse_generation(lt_jparser *p, lt_jstmt *s) {
    s->body = parse_block_in_loop(p, false);
    expect_end(p, s, "endgeneration");
}

/* `with a = 1, b = 2` is kept as (a, b) = (1, 2). */
static void parse_with(lt_jparser *p, lt_jstmt *s) {
    s->target = lt_jexpr_new(p, LT_JEXPR_TUPLE, NULL);
    s->value = lt_jexpr_new(p, LT_JEXPR_TUPLE, NULL);
    lt_jexpr **target = &s->target->items, **value = &s->value->items;
    for (bool more = !lt_jat(p, "%}"); more; more = lt_jaccept(p, ",")) {
        *target = lt_jparse_tuple(p, parse_target);
        lt_jexpect(p, "=");
        *value = lt_jparse_expression(p);
        target = &(*target)->next;
        value = &(*value)->next;
    }
    s->body = parse_block(p);
    expect_end(p, s, "endwith");
}

static lt_jexpr *parse_parameter(lt_jparser *p) {
    lt_jexpr *parameter = lt_jparse_variable(p);
    if (lt_jaccept(p, "="))
        parameter->right = lt_jparse_expression(p);
    return parameter;
}

static void parse_macro_body(lt_jparser *p, lt_jstmt *s, const char *end) {
    lt_jparser before = *p;
    s->body = parse_block_in_loop(p, false);
    for (int symbol = 0; symbol < LT_JBOUND_SYMBOLS; symbol++)
        s->mentions[symbol] = p->mentions[symbol] > before.mentions[symbol];
    for (const lt_jexpr *parameter = s->parameters; parameter; parameter = parameter->next)
        if (parameter->symbol < LT_JBOUND_SYMBOLS)
            s->mentions[parameter->symbol] = false; /* an ordinary parameter of that name */
    expect_end(p, s, end);
}

static void parse_macro(lt_jparser *p, lt_jstmt *s) {
    s->target = lt_jparse_variable(p);
    lt_jexpect(p, "(");
    s->parameters = lt_jparse_items(p, parse_parameter, ")");
    parse_macro_body(p, s, "endmacro");
}

static void parse_call(lt_jparser *p, lt_jstmt *s) {
    if (lt_jaccept(p, "("))
        s->parameters = lt_jparse_items(p, parse_parameter, ")");
    s->value = lt_jparse_expression(p);
    if (s->value->kind != LT_JEXPR_CALL)
        lt_jfail(p->vm, "'call' must be followed by a call");
    parse_macro_body(p, s, "endcall");
}

static void parse_jump(lt_jparser *p, lt_jstmt *s) {
    if (!p->in_loop)
        lt_jfail(p->vm, "'%s' is outside a loop", s->kind == LT_JSTMT_BREAK ? "break" : "continue");
}

static void parse_tag(lt_jparser *p, lt_jstmt *s) {
    static const struct {
        const char *name;
        lt_jstmt_kind kind;
        void (*parse)(lt_jparser *p, lt_jstmt *s);
    } tags[] = {{"if", LT_JSTMT_IF, parse_if},
                {"for", LT_JSTMT_FOR, parse_for},
                {"set", LT_JSTMT_SET, parse_set},
                {"macro", LT_JSTMT_MACRO, parse_macro},
                {"call", LT_JSTMT_CALL, parse_call},
                {"filter", LT_JSTMT_CAPTURE, parse_filter},
                {"generation", LT_JSTMT_CAPTURE, parse_generation},
                {"with", LT_JSTMT_WITH, parse_with},
                {"print", LT_JSTMT_OUTPUT, parse_print},
                {"break", LT_JSTMT_BREAK, parse_jump},
                {"continue", LT_JSTMT_CONTINUE, parse_jump}};
    lt_jstr name = lt_jexpect_name(p);
    for (size_t i = 0; i < LT_COUNT(tags); i++) {
        if (lt_jstr_is(name, tags[i].name)) {
            s->kind = tags[i].kind;
            tags[i].parse(p, s);
            return;
        }
    }
    lt_junsupported(p->vm, "the tag '%.*s'", LT_JSHOW(name));
}

static bool at_block_end(const lt_jparser *p) {
    return lt_jat(p, "else") || lt_jat(p, "elif") ||
           (p->token->kind == LT_JTOKEN_NAME && lt_jstr_has_at(p->token->text, 0, lt_jstr_of("end")));
}

/* NULL at the end of the source, or after the "{%" of a tag that ends a block. */
static lt_jstmt *parse_statement(lt_jparser *p) {
    if (p->token->kind == LT_JTOKEN_END)
        return NULL;
    lt_jstmt *s = new_statement(p);
    if (p->token->kind == LT_JTOKEN_TEXT) {
        p->vm->line = s->line;
        s->value = lt_jexpr_text(p, p->token++->text);
    } else if (lt_jaccept(p, "{{")) {
        parse_print(p, s);
        lt_jexpect(p, "}}");
    } else {
        lt_jexpect(p, "{%");
        if (at_block_end(p))
            return NULL;
        parse_tag(p, s);
        lt_jexpect(p, "%}");
    }
    return s;
}

static lt_jstmt *parse_body(lt_jparser *p) {
    lt_jenter(p->vm);
    lt_jstmt *first = parse_statement(p);
    for (lt_jstmt *s = first; s; s = s->next)
        s->next = parse_statement(p);
    lt_jleave(p->vm);
    return first;
}

void lt_jparse(lt_jvm *vm, lt_jstr source, lt_jinja *jinja) {
    static const char *const bound[LT_JBOUND_SYMBOLS] = {"loop", "caller", "varargs", "kwargs"};
    for (int symbol = 0; symbol < LT_JBOUND_SYMBOLS; symbol++)
        lt_jdict_set(vm, &jinja->symbols, lt_jstring(vm, lt_jstr_of(bound[symbol])), lt_jint(symbol));
    lt_jparser p = {.vm = vm, .token = lt_jtokenize(vm, source), .symbols = &jinja->symbols};
    lt_jstmt *body = NULL, *last = NULL, **end = &body;
    while ((*end = parse_statement(&p))) {
        lt_jstmt *next = *end;
        *end = last;
        end = last ? &last->next : end;
        last = next;
    }
    jinja->body = body;
    jinja->last = last;
    if (p.token->kind != LT_JTOKEN_END)
        lt_jfail(vm, "'%.*s' belongs to no open block", LT_JSHOW(p.token->text));
}
