/* The grammar of a whole reply. It divides the text where parser.c will:
 *
 *     reasoning?  ( JSON, a pattern or a choice | calls | free content, which may lead to calls ) */
#include "base/utf8.h"
#include "text/grammar/matcher.h"
#include "text/grammar/schema.h"
#include "text/tool_calls/parser.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct reply {
    latens_constraint *constraint;
    lt_grammar *grammar;
    lt_compiler compiler;
    json_object *schema; /* the content's schema */
    latens_demands demands;
    const lt_prompt *prompt; /* or NULL */
    lt_parser_rules rules;
    const json_object *tools;       /* NULL unless tools can be called */
    lt_node_id in_section, in_call; /* after the first marker of each kind; dead without calls */
} reply;

static const json_object *function_at(const reply *r, size_t index) {
    return lt_json_get(json_object_array_get_idx(r->tools, index), "function");
}

static const char *name_at(const reply *r, size_t index) {
    const char *name = "";
    lt_json_get_string(function_at(r, index), "name", &name, NULL, NULL);
    return name;
}

static bool may_call(const reply *r, const char *name) {
    bool allowed = !r->demands.allowed_function_count;
    for (size_t i = 0; !allowed && i < r->demands.allowed_function_count; i++)
        allowed = strcmp(name, r->demands.allowed_functions[i]) == 0;
    return allowed && (!r->demands.function || strcmp(name, r->demands.function) == 0);
}

static bool has_strictness(const json_object *function, bool strict) {
    const json_object *flag = lt_json_get(function, "strict");
    return json_object_is_type(flag, json_type_boolean) && json_object_get_boolean(flag) == strict;
}

static bool forces_call(const reply *r) {
    return r->demands.requires_call || r->demands.function;
}

static bool shapes_content(const reply *r) {
    return r->demands.schema || r->demands.regex || r->demands.choices;
}

static bool shapes_anything(const reply *r) {
    for (size_t i = 0; i < lt_item_count(r->tools); i++)
        if (has_strictness(function_at(r, i), true))
            return true;
    return shapes_content(r) || forces_call(r) || r->demands.allowed_function_count;
}

static bool may_reason(const reply *r) {
    return r->prompt && r->rules.reasoning != LT_NO_REASONING && r->prompt->reasoning != LT_REASONING_CLOSED;
}

/* Names the field at fault, unless an earlier failure has been recorded. */
static void blame(lt_grammar *grammar, const char *param, const char *what, const char *name) {
    latens_error *failure = &grammar->failure;
    if (failure->status && failure->status != LATENS_NO_MEMORY)
        lt_error_set(failure, failure->status, param, "%s%.100s: %s", what, name, failure->message);
}

static lt_node_id end_of_reply(const reply *r) {
    return lt_markup(r->grammar, r->rules.tags->reply_close, LT_RETURN);
}

/* Calls. */

static lt_node_id arguments(reply *r, const json_object *function, lt_node_id next) {
    bool enforced = forces_call(r) || has_strictness(function, true);
    lt_node_id first =
        lt_compile_arguments(&r->compiler, enforced ? lt_json_get(function, "parameters") : NULL, next);
    if (r->grammar->failure.status != LATENS_UNSUPPORTED || !has_strictness(function, false))
        return first;
    lt_compiler_recover(&r->compiler);
    return lt_compile_arguments(&r->compiler, NULL, next);
}

/* What stands between call_open and call_close. */
static lt_node_id call_body(reply *r, lt_node_id next) {
    lt_grammar *grammar = r->grammar;
    const lt_call_spelling *spelling = &r->rules.calls->spelling;
    lt_text_choices names = {0};
    next = lt_markup(grammar, spelling->after_arguments, next);
    for (size_t i = 0; i < lt_item_count(r->tools) && !grammar->failure.status; i++) {
        const json_object *function = function_at(r, i);
        const char *name = name_at(r, i);
        if (!may_call(r, name))
            continue;
        if (!*name || name[strcspn(name, "\t\n\r\"\\<>{")])
            (void)LT_GRAMMAR_FAIL(grammar, LATENS_INVALID,
                                  "a call cannot spell this name; keep to letters, digits, _ and -");
        lt_node_id rest = lt_shared_markup(&r->compiler, spelling->after_name, arguments(r, function, next));
        if (!LT_VEC_PUSH(&names, (lt_text_choice){name, rest}))
            (void)LT_GRAMMAR_FAIL_MEMORY(grammar);
        blame(grammar, "tools", "in 'tools', the function ", name);
    }
    next = lt_markup(grammar, spelling->before_name, lt_one_text(grammar, names.items, names.count));
    free(names.items);
    return next;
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

static lt_node_id one_choice(const reply *r, lt_node_id next) {
    lt_text_choices choices = {0};
    for (size_t i = 0; i < r->demands.choice_count; i++)
        if (!LT_VEC_PUSH(&choices, (lt_text_choice){r->demands.choices[i], next}))
            (void)LT_GRAMMAR_FAIL_MEMORY(r->grammar);
    next = lt_one_text(r->grammar, choices.items, choices.count);
    free(choices.items);
    return next;
}

static lt_node_id after_blanks(const reply *r, lt_node_id next) {
    return lt_repeat(r->grammar, lt_byte_of(r->grammar, " \n", LT_RETURN), 0, 2, next);
}

/* Before a text, only the line breaks that the parser drops may come. */
static lt_node_id after_line_breaks(const reply *r, size_t most, lt_node_id next) {
    if (!r->demands.regex && !r->demands.choices)
        return next;
    return lt_repeat(r->grammar, lt_word(r->grammar, "\n", LT_RETURN), 0, (int32_t)most, next);
}

static lt_node_id shaped_content(reply *r) {
    lt_grammar *grammar = r->grammar;
    lt_node_id end = lt_markup(grammar, r->rules.tags->content_close, end_of_reply(r)), first;
    if (grammar->failure.status)
        return LT_DEAD;
    if (r->demands.schema) {
        lt_json_parse(r->demands.schema, strlen(r->demands.schema), &r->schema, &grammar->failure);
        first = after_blanks(r, lt_compile_value(&r->compiler, r->schema, end));
        blame(grammar, "response_format", "in the schema of the response format", "");
    } else {
        first = r->demands.regex ? lt_compile_regex(&r->compiler, r->demands.regex, end) : one_choice(r, end);
        blame(grammar, "structured_outputs", "in 'structured_outputs'", "");
    }
    return first;
}

/* What follows the opening tag of the content, if it has one. */
static lt_node_id answer(reply *r) {
    lt_grammar *grammar = r->grammar;
    const lt_call_format *format = r->rules.calls;
    lt_node_id any = r->tools ? lt_markup(grammar, r->rules.tags->content_close, calls(r)) : LT_DEAD;
    if (forces_call(r) || shapes_content(r))
        return lt_either(grammar, after_blanks(r, any), forces_call(r) ? LT_DEAD : shaped_content(r));
    lt_exits exits = {0};
    if (r->tools)
        exits = (lt_exits){{{format->section_open, r->in_section}, {format->call_open, r->in_call}}};
    return lt_text_until(grammar, exits, LT_RETURN);
}

static lt_node_id whole_reply(reply *r) {
    lt_grammar *grammar = r->grammar;
    const lt_reply_tags *tags = r->rules.tags;
    lt_node_id content = answer(r), direct = lt_markup(grammar, tags->content_open, content);
    if (!may_reason(r))
        return after_line_breaks(r, r->rules.reasoning ? r->prompt->line_breaks_due : 0, content);
    const lt_exits exits = {{{tags->think_close, after_line_breaks(r, r->prompt->breaks.after_close, direct)},
                             {tags->content_open, content},
                             {r->tools ? r->rules.calls->section_open : NULL, r->in_section},
                             {r->tools ? r->rules.calls->call_open : NULL, r->in_call}}};
    r->constraint->reasoning_first = (lt_node_id)grammar->nodes.count;
    lt_node_id reasoning =
        lt_text_until(grammar, exits, r->constraint->only_limits_reasoning ? LT_RETURN : LT_DEAD);
    r->constraint->reasoning_end = (lt_node_id)grammar->nodes.count;
    if (lt_starts_in_reasoning(r->prompt, r->rules.reasoning))
        return reasoning;
    return lt_either(grammar, r->constraint->only_limits_reasoning ? content : direct,
                     lt_markup(grammar, "~", lt_markup(grammar, tags->think_open, reasoning)));
}

static latens_status build(reply *r, latens_error *error) {
    lt_grammar *grammar = r->grammar = &r->constraint->grammar;
    lt_grammar_init(grammar);
    grammar->marker_tokens = r->rules.tokens;
    lt_compiler_init(&r->compiler, grammar, r->tools ? r->rules.calls->tags : NULL);
    grammar->start = whole_reply(r);
    lt_compiler_free(&r->compiler);
    json_object_put(r->schema);
    lt_grammar_finish(grammar);
    if (!grammar->failure.status && grammar->nodes.items[grammar->start].kind == LT_NODE_DEAD)
        return LT_FAIL_PARAM(error, LATENS_INVALID,
                             forces_call(r)      ? "tools"
                             : r->demands.schema ? "response_format"
                                                 : "structured_outputs",
                             "no value satisfies the schema");
    if (grammar->failure.status && error)
        *error = grammar->failure;
    return grammar->failure.status;
}

static latens_status check_declared(const reply *r, const char *name, latens_error *error) {
    for (size_t i = 0; name && i < lt_item_count(r->tools); i++)
        if (strcmp(name, name_at(r, i)) == 0)
            return LATENS_OK;
    return LT_FAIL_PARAM(error, LATENS_INVALID, "tool_choice",
                         "'tool_choice' names the function '%.100s', which is not among 'tools'",
                         name ? name : "");
}

static latens_status check_demands(const reply *r, latens_error *error) {
    const latens_demands *d = &r->demands;
    if (forces_call(r) && !r->tools)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "tool_choice",
                             "'tool_choice' asks for a call, which needs 'tools'");
    if (d->function)
        LT_TRY(check_declared(r, d->function, error));
    if (d->allowed_function_count > LATENS_MAX_ALLOWED_FUNCTIONS)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "tool_choice", "'tool_choice' may allow at most %d tools",
                             LATENS_MAX_ALLOWED_FUNCTIONS);
    for (size_t i = 0; i < d->allowed_function_count; i++)
        LT_TRY(check_declared(r, d->allowed_functions[i], error));
    if (!!d->schema + !!d->regex + !!d->choices > 1)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "structured_outputs",
                             "'structured_outputs' takes only one of a schema, a regex and a choice");
    for (size_t i = 0; i <= (d->choices ? d->choice_count : 0); i++) {
        const char *text = i ? d->choices[i - 1] : d->regex ? d->regex : "";
        if (!text || lt_utf8_valid_prefix(text, strlen(text)) < strlen(text))
            return LT_FAIL_PARAM(error, LATENS_INVALID, "structured_outputs",
                                 "'structured_outputs' has a text that is not UTF-8");
    }
    if (d->has_thinking_budget && d->thinking_token_budget < 0)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "thinking_token_budget",
                             "'thinking_token_budget' must not be negative");
    return LATENS_OK;
}

latens_status lt_constraint_create(const latens_demands *demands, const latens_prompt *prompt,
                                   const latens_reply_format *format, latens_constraint **constraint,
                                   latens_error *error) {
    reply r = {.demands = *demands, .prompt = (const lt_prompt *)prompt, .rules.tags = &lt_think_tags};
    *constraint = NULL;
    if (prompt && format)
        LT_TRY(lt_parser_rules_of(format, r.prompt->tokenizer, r.prompt->tag_suffix, &r.rules, error));
    r.tools = r.rules.calls && lt_item_count(r.prompt->tools) ? r.prompt->tools : NULL;
    LT_TRY(check_demands(&r, error));
    bool shapes = shapes_anything(&r), has_budget = demands->has_thinking_budget && may_reason(&r);
    if (!shapes && !has_budget)
        return LATENS_OK;
    r.tools = shapes ? r.tools : NULL;
    r.constraint = malloc(sizeof *r.constraint);
    if (!r.constraint)
        return LT_FAIL_MEMORY(error);
    *r.constraint =
        (latens_constraint){.only_limits_reasoning = !shapes,
                            .thinking_budget = has_budget ? demands->thinking_token_budget : LT_UNBOUNDED,
                            .holders = 1};
    snprintf(r.constraint->think_close, sizeof r.constraint->think_close, "%s", r.rules.tags->think_close);
    latens_status status = build(&r, error);
    if (status == LATENS_OK)
        *constraint = r.constraint;
    else
        lt_constraint_destroy(r.constraint);
    return status;
}

void lt_constraint_destroy(latens_constraint *constraint) {
    if (!constraint || atomic_fetch_sub(&constraint->holders, 1) > 1)
        return;
    free(constraint->grammar.nodes.items);
    free(constraint);
}
