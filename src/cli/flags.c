/* Parses a command line against a command's flags and the engine's options. */
#include "cli/cli.h"

#include "base/util.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_NAME = 64 };

/* Levenshtein distance. `b` is shorter than MAX_NAME. */
static size_t edit_distance(const char *a, const char *b) {
    size_t row[MAX_NAME], length = strnlen(b, MAX_NAME - 1);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (; *a; a++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replaced = diagonal + (*a != b[j - 1]);
            diagonal = row[j];
            row[j] = LT_MIN(replaced, LT_MIN(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

void cli_nearest_offer(cli_nearest *nearest, const char *candidate) {
    size_t distance = edit_distance(nearest->typed, candidate), length = strlen(nearest->typed);
    if (length >= 3 && strstr(candidate, nearest->typed))
        distance = LT_MIN(distance, 2); /* an abbreviation */
    if (distance <= LT_MAX(2, length / 2) && (!nearest->best || distance < nearest->distance)) {
        nearest->best = candidate;
        nearest->distance = distance;
    }
}

typedef struct parser {
    cli_call *call;
    const cli_syntax *syntax;
    int next; /* index of the first unread argument */
} parser;

/* What a name stands for: a flag of the command or an option of the engine. */
typedef struct target {
    const char *name, *value_name;
    const cli_flag *flag; /* NULL for an option */
} target;

/* The command's flags, then the engine's options. False after the last. */
static bool target_at(const cli_syntax *syntax, size_t index, target *found, const char **alias) {
    if (index < syntax->flag_count) {
        const cli_flag *flag = &syntax->flags[index];
        *found = (target){flag->name, flag->value_name, flag};
        *alias = flag->alias;
        return true;
    }
    const latens_option_info *option =
        syntax->engine_options ? latens_option_at(index - syntax->flag_count) : NULL;
    if (!option)
        return false;
    *found = (target){option->name, option->value_name, NULL};
    *alias = option->alias;
    return true;
}

static bool find_target(const cli_syntax *syntax, const char *name, target *found) {
    const char *alias;
    for (size_t i = 0; target_at(syntax, i, found, &alias); i++)
        if (strcmp(found->name, name) == 0 || (alias && strcmp(alias, name) == 0))
            return true;
    return false;
}

static latens_status fail_unknown(const parser *p, const char *name, latens_error *error) {
    cli_nearest nearest = {.typed = name};
    target candidate;
    const char *alias;
    for (size_t i = 0; target_at(p->syntax, i, &candidate, &alias); i++)
        cli_nearest_offer(&nearest, candidate.name);
    if (nearest.best)
        return LT_FAIL(error, LATENS_INVALID, "unknown option --%s; did you mean --%s?", name, nearest.best);
    return LT_FAIL(error, LATENS_INVALID, "unknown option --%s; see `latens %s --help`", name, p->call->name);
}

/* Negative numbers, a lone hyphen and sentences that begin with one are values. */
static bool is_flag(const char *argument) {
    return argument[0] == '-' && (argument[1] == '-' || isalpha((unsigned char)argument[1])) &&
           argument[strcspn(argument, " =")] != ' ';
}

/* The next argument, unless it is a flag. */
static const char *take_value(parser *p) {
    if (p->next == p->call->argc || is_flag(p->call->argv[p->next]))
        return NULL;
    return p->call->argv[p->next++];
}

static latens_status set_numeric(const cli_flag *flag, const char *value, latens_error *error) {
    char *end;
    errno = 0;
    int64_t integer = flag->integer ? strtoll(value, &end, 10) : 0;
    double number = flag->integer ? (double)integer : strtod(value, &end);
    if (end == value || *end || errno || !(number >= flag->min && number <= flag->max))
        return LT_FAIL(error, LATENS_INVALID, "--%s takes %s from %.15g to %.15g, not '%s'", flag->name,
                       flag->integer ? "an integer" : "a number", flag->min, flag->max, value);
    if (flag->integer)
        *flag->integer = integer;
    else
        *flag->number = number;
    return LATENS_OK;
}

static latens_status append_to_list(cli_call *call, cli_list *list, const char *value, latens_error *error) {
    if (!list->items)
        list->items = lt_arena_alloc(&call->arena, (size_t)call->argc, sizeof *list->items);
    if (!list->items)
        return LT_FAIL_MEMORY(error);
    list->items[list->count++] = value;
    return LATENS_OK;
}

static latens_status set_target(cli_call *call, const target *to, const char *value, latens_error *error) {
    const cli_flag *flag = to->flag;
    if (!flag)
        return latens_options_set(call->options, to->name, value, error);
    if (flag->integer || flag->number)
        return set_numeric(flag, value, error);
    if (flag->list)
        return append_to_list(call, flag->list, value, error);
    if (flag->text)
        *flag->text = value;
    else if (strcmp(value, "true") == 0 || strcmp(value, "false") == 0)
        *flag->on = value[0] == 't';
    else
        return LT_FAIL(error, LATENS_INVALID, "--%s takes true or false, not '%s'", flag->name, value);
    return LATENS_OK;
}

static latens_status parse_flag(parser *p, const char *argument, latens_error *error) {
    argument += argument[1] == '-' ? 2 : 1;
    size_t length = strcspn(argument, "=");
    const char *attached = argument[length] ? argument + length + 1 : NULL;
    char name[MAX_NAME];
    snprintf(name, sizeof name, "%.*s", (int)length, argument);
    for (char *c = name; (c = strchr(c, '_'));)
        *c = '-';

    target to;
    if (!find_target(p->syntax, name, &to)) {
        if (!attached && strncmp(name, "no-", 3) == 0 && find_target(p->syntax, name + 3, &to) &&
            !to.value_name)
            return set_target(p->call, &to, "false", error);
        return fail_unknown(p, name, error);
    }
    const char *value = attached ? attached : to.value_name ? take_value(p) : "true";
    if (!value)
        return LT_FAIL(error, LATENS_INVALID, "--%s needs a value: --%s %s", to.name, to.name, to.value_name);
    do
        LT_TRY(set_target(p->call, &to, value, error));
    while (to.flag && to.flag->list && !attached && (value = take_value(p)));
    return LATENS_OK;
}

static latens_status set_operand(const parser *p, const char *argument, latens_error *error) {
    for (size_t i = 0; i < LT_COUNT(p->syntax->operands); i++) {
        const cli_operand *operand = &p->syntax->operands[i];
        if (operand->text && !*operand->text) {
            *operand->text = argument;
            return LATENS_OK;
        }
    }
    return LT_FAIL(error, LATENS_INVALID, "unexpected argument '%s'; see `latens %s --help`", argument,
                   p->call->name);
}

static latens_status check_required(const cli_call *call, const cli_syntax *syntax, latens_error *error) {
    for (size_t i = 0; i < LT_COUNT(syntax->operands); i++) {
        const cli_operand *operand = &syntax->operands[i];
        if (operand->required && !*operand->text)
            return LT_FAIL(error, LATENS_INVALID, "%s is missing; see `latens %s --help`", operand->name,
                           call->name);
    }
    for (size_t i = 0; i < syntax->flag_count; i++) {
        const cli_flag *flag = &syntax->flags[i];
        if (flag->required && (flag->list ? !flag->list->count : !*flag->text))
            return LT_FAIL(error, LATENS_INVALID, "--%s %s is missing; see `latens %s --help`", flag->name,
                           flag->value_name, call->name);
    }
    return LATENS_OK;
}

/* Before anything is parsed, so that help shows the defaults and a wrong flag does not hide it. */
static void answer_help_or_version(const cli_call *call, const cli_syntax *syntax) {
    for (int i = 0; i < call->argc && strcmp(call->argv[i], "--") != 0; i++) {
        const char *argument = call->argv[i];
        bool markdown = strcmp(argument, "--help=markdown") == 0;
        if (markdown || strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0)
            cli_print_help(call, syntax, markdown);
        else if (strcmp(argument, "--version") == 0)
            printf("latens %s\n", latens_version());
        else
            continue;
        exit(EXIT_SUCCESS);
    }
}

latens_status cli_parse(cli_call *call, const cli_syntax *syntax, latens_error *error) {
    answer_help_or_version(call, syntax);
    parser p = {.call = call, .syntax = syntax};
    for (bool flags_ended = false; p.next < call->argc;) {
        const char *argument = call->argv[p.next++];
        if (flags_ended || !is_flag(argument))
            LT_TRY(set_operand(&p, argument, error));
        else if (strcmp(argument, "--") == 0)
            flags_ended = true;
        else
            LT_TRY(parse_flag(&p, argument, error));
    }
    return check_required(call, syntax, error);
}
