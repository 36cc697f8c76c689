/* The grammar of a whole reply. It divides the text where parser.c will:
 *
 *     reasoning?  ( JSON content | calls | free content, which may lead to calls ) */
#include "text/grammar/matcher.h"
#include "text/grammar/schema.h"
#include "text/parser.h"

#include <stdlib.h>

typedef struct reply {
    lt_grammar *grammar;
    latens_demands demands;
    const lt_prompt *prompt; /* or NULL */
    lt_parser_rules rules;
    const json_object *tools;       /* NULL unless they can be called */
    lt_node_id in_section, in_call; /* after the first marker of each kind; dead without calls */
} reply;

static const json_object *function_at(const reply *r, size_t index) {
    return lt_json_get(json_object_array_get_idx(r->tools, index), "function");
}

static bool has_strictness(const json_object *function, bool strict) {
    const json_object *flag = lt_json_get(function, "strict");
    return json_object_is_type(flag, json_type_boolean) && json_object_get_boolean(flag) == strict;
}

static bool forces_call(const reply *r) {
    return r->demands.requires_call || r->demands.function;
}

static bool demands_anything(const reply *r) {
    for (size_t i = 0; i < lt_item_count(r->tools); i++)
        if (has_strictness(function_at(r, i), true))
            return true;
    return r->demands.schema || forces_call(r);
}

/* Says where the failure lies, if it is the first. */
static void blame(lt_grammar *grammar, const char *param, const char *what, const char *name) {
    latens_error *failure = &grammar->failure;
    if (failure->status && failure->status != LATENS_NO_MEMORY)
        lt_error_set(failure, failure->status, param, "%s%.100s: %s", what, name, failure->message);
}

static lt_node_id end_of_reply(const reply *r) {
    return lt_markup(r->grammar, r->rules.tags->reply_close, LT_RETURN);
}

/* Calls. */

static lt_node_id arguments(const reply *r, const json_object *function, lt_node_id next) {
    lt_grammar *grammar = r->grammar;
    bool enforced = forces_call(r) || has_strictness(function, true);
    json_object *schema = enforced ? lt_json_get(function, "parameters") : NULL;
    lt_node_id first = lt_schema_arguments(grammar, schema, r->rules.calls, next);
    if (grammar->failure.status != LATENS_UNSUPPORTED || !has_strictness(function, false))
        return first;
    grammar->failure = (latens_error){0};
    return lt_schema_arguments(grammar, NULL, r->rules.calls, next);
}

/* What stands between call_open and call_close. */
static lt_node_id call_body(const reply *r, lt_node_id next) {
    lt_grammar *grammar = r->grammar;
    const lt_call_spelling *spelling = &r->rules.calls->spelling;
    lt_node_id any = LT_DEAD;
    next = lt_markup(grammar, spelling->after_arguments, next);
    for (size_t i = 0; i < lt_item_count(r->tools) && !grammar->failure.status; i++) {
        const json_object *function = function_at(r, i);
        const char *name = "";
        lt_json_get_string(function, "name", &name, NULL, NULL);
        if (r->demands.function && strcmp(name, r->demands.function) != 0)
            continue;
        if (!*name || name[strcspn(name, "\t\n\r\"\\<>{")])
            (void)LT_GRAMMAR_FAIL(grammar, LATENS_INVALID,
                                  "a call cannot spell this name; keep to letters, digits, _ and -");
        lt_node_id rest = lt_markup(grammar, spelling->after_name, arguments(r, function, next));
        any = lt_either(grammar, any, lt_word(grammar, name, rest));
        blame(grammar, "tools", "in 'tools', the function ", name);
    }
    if (any == LT_DEAD && r->demands.function && !grammar->failure.status)
        lt_error_set(&grammar->failure, LATENS_INVALID, "tool_choice",
                     "'tool_choice' names the function '%.100s', which is not among 'tools'",
                     r->demands.function);
    return lt_markup(grammar, spelling->before_name, any);
}

static lt_node_id calls(reply *r) {
    lt_grammar *grammar = r->grammar;
    const lt_call_format *format = r->rules.calls;
    r->in_call = lt_declare(grammar);
    lt_node_id call = lt_markup(grammar, format->call_open, r->in_call);
    lt_node_id after = lt_markup(grammar, format->section_close, end_of_reply(r));
    if (!r->demands.single_call && !r->demands.function)
        after = lt_either(grammar, after, call);
    after = lt_markup(grammar, format->call_close, lt_markup(grammar, "~", after));
    lt_define(grammar, r->in_call, call_body(r, after));
    r->in_section = lt_markup(grammar, "~", call);
    return format->section_open ? lt_markup(grammar, format->section_open, r->in_section) : call;
}

/* Content. */

static lt_node_id json_content(const reply *r) {
    lt_grammar *grammar = r->grammar;
    json_object *schema = NULL;
    if (grammar->failure.status)
        return LT_DEAD;
    lt_json_parse(r->demands.schema, strlen(r->demands.schema), &schema, &grammar->failure);
    lt_node_id first =
        lt_schema_value(grammar, schema, lt_markup(grammar, r->rules.tags->content_close, end_of_reply(r)));
    json_object_put(schema);
    blame(grammar, "response_format", "in the schema of the response format", "");
    return first;
}

/* What follows the opening tag of the content, if it has one. */
static lt_node_id answer(reply *r) {
    lt_grammar *grammar = r->grammar;
    const lt_call_format *format = r->rules.calls;
    lt_node_id any = r->tools ? lt_markup(grammar, r->rules.tags->content_close, calls(r)) : LT_DEAD;
    if (r->tools && !forces_call(r) && !r->demands.schema)
        return lt_text_until(
            grammar, (lt_exits){{{format->section_open, r->in_section}, {format->call_open, r->in_call}}},
            LT_RETURN);
    if (!forces_call(r))
        any = lt_either(grammar, any, json_content(r));
    return lt_repeat(grammar, lt_byte_of(grammar, " \n", LT_RETURN), 0, 2, any);
}

static lt_node_id whole_reply(reply *r) {
    lt_grammar *grammar = r->grammar;
    const lt_reply_tags *tags = r->rules.tags;
    lt_node_id content = answer(r), direct = lt_markup(grammar, tags->content_open, content);
    if (!r->prompt || r->rules.reasoning == LT_NO_REASONING || r->prompt->reasoning == LT_REASONING_CLOSED)
        return content;
    const lt_exits exits = {{{tags->think_close, direct},
                             {tags->content_open, content},
                             {r->tools ? r->rules.calls->section_open : NULL, r->in_section}}};
    lt_node_id reasoning = lt_text_until(grammar, exits, LT_DEAD);
    if (lt_starts_in_reasoning(r->prompt, r->rules.reasoning))
        return reasoning;
    return lt_either(grammar, direct,
                     lt_markup(grammar, "~", lt_markup(grammar, tags->think_open, reasoning)));
}

static latens_status build(reply *r, latens_error *error) {
    lt_grammar *grammar = r->grammar;
    lt_grammar_init(grammar);
    grammar->start = whole_reply(r);
    lt_grammar_prune(grammar);
    if (!grammar->failure.status && grammar->nodes.items[grammar->start].kind == LT_NODE_DEAD)
        return LT_FAIL_PARAM(error, LATENS_INVALID, forces_call(r) ? "tools" : "response_format",
                             "no value satisfies the schema");
    if (grammar->failure.status && error)
        *error = grammar->failure;
    return grammar->failure.status;
}

latens_status latens_constraint_create(const latens_demands *demands, const latens_prompt *prompt,
                                       const latens_reply_format *format, latens_constraint **constraint,
                                       latens_error *error) {
    reply r = {.prompt = (const lt_prompt *)prompt, .rules.tags = &lt_think_tags};
    *constraint = NULL;
    memcpy(&r.demands, demands, LT_MIN(demands->size, sizeof r.demands));
    if (prompt && format)
        LT_TRY(lt_parser_rules_of(format, &r.rules, error));
    r.tools = r.rules.calls && lt_item_count(r.prompt->tools) ? r.prompt->tools : NULL;
    if (forces_call(&r) && !r.tools)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "tool_choice",
                             "'tool_choice' asks for a call, which needs 'tools'");
    if (!demands_anything(&r))
        return LATENS_OK;
    latens_constraint *made = malloc(sizeof *made);
    if (!made)
        return LT_FAIL_MEMORY(error);
    atomic_init(&made->holders, 1);
    r.grammar = &made->grammar;
    latens_status status = build(&r, error);
    if (status == LATENS_OK)
        *constraint = made;
    else
        latens_constraint_destroy(made);
    return status;
}

void latens_constraint_destroy(latens_constraint *constraint) {
    if (!constraint || atomic_fetch_sub(&constraint->holders, 1) > 1)
        return;
    free(constraint->grammar.nodes.items);
    free(constraint);
}
