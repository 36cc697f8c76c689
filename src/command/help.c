/* Prints a command's flags and the engine's options, for a terminal or for docs/reference/cli.md. */
#include "command/command.h"

#include "base/util.h"

#include <stdio.h>
#include <string.h>

enum { HELP_COLUMN = 36, HELP_WIDTH = 110 };

/* Prints words from HELP_COLUMN on. `column` is where the cursor stands. */
static void print_wrapped(const char *text, int column) {
    for (bool first = true; *text; first = false) {
        int length = (int)strcspn(text, " ");
        if (first ? column >= HELP_COLUMN - 1 : column + 1 + length > HELP_WIDTH) {
            putchar('\n');
            column = 0;
        }
        column += printf("%*s%.*s", LT_MAX(HELP_COLUMN - column, 1), "", length, text);
        text += length + (text[length] == ' ');
    }
    putchar('\n');
}

static void print_cell(const char *text) {
    for (; *text; text++)
        printf(*text == '|' ? "\\%c" : "%c", *text);
    fputs(" | ", stdout);
}

static void print_option(const latens_option_info *option, bool markdown) {
    char form[160], alias[32] = "", help[1024];
    if (option->alias)
        snprintf(alias, sizeof alias, "-%s, ", option->alias);
    const char *quote = markdown ? "`" : "", *value = option->value_name ? option->value_name : "";
    const char *fallback = option->default_value ? option->default_value : "";
    snprintf(form, sizeof form, "%s%s--%s%s%s%s", quote, alias, option->name, *value ? " " : "", value,
             quote);
    if (markdown) {
        fputs("| ", stdout);
        print_cell(form);
        print_cell(fallback);
        printf("%s |\n", option->help);
        return;
    }
    snprintf(help, sizeof help, "%s%s%s%s", option->help, *fallback ? " Default: " : "", fallback,
             *fallback ? "." : "");
    print_wrapped(help, printf("  %s", form));
}

static void print_heading(const char *title, bool markdown) {
    printf(markdown ? "\n| %s | Default | Meaning |\n|---|---|---|\n" : "\n%s:\n", title);
}

static void print_flag(const cli_flag *flag, bool markdown) {
    latens_option_info option = {
        .name = flag->name, .alias = flag->alias, .value_name = flag->value_name, .help = flag->help};
    char digits[32];
    if (flag->integer || flag->number) {
        double value = flag->integer ? (double)*flag->integer : *flag->number;
        snprintf(digits, sizeof digits, "%.15g", value);
        option.default_value = value >= flag->min && value <= flag->max ? digits : NULL;
    } else if (flag->text) {
        option.default_value = *flag->text;
    } else if (flag->on && *flag->on) {
        option.default_value = "on";
    }
    print_option(&option, markdown);
}

static void print_usage(const cli_call *call, const cli_syntax *syntax) {
    printf("Usage: latens %s", call->name);
    for (size_t i = 0; i < LT_COUNT(syntax->operands) && syntax->operands[i].name; i++)
        printf(syntax->operands[i].required ? " %s" : " [%s]", syntax->operands[i].name);
    for (size_t i = 0; i < syntax->flag_count; i++)
        if (syntax->flags[i].required)
            printf(" --%s %s", syntax->flags[i].name, syntax->flags[i].value_name);
    printf(" [OPTION...]\n\n%s\n", call->summary);
}

void cli_print_help(const cli_call *call, const cli_syntax *syntax, bool markdown) {
    if (!markdown)
        print_usage(call, syntax);
    print_heading("Options", markdown);
    for (size_t i = 0; i < syntax->flag_count; i++)
        print_flag(&syntax->flags[i], markdown);

    const char *group = "";
    const latens_option_info *option;
    for (size_t i = 0; syntax->engine_options && (option = latens_option_at(i)); i++) {
        if (strcmp(group, option->group) != 0)
            print_heading(group = option->group, markdown);
        print_option(option, markdown);
    }
    if (syntax->engine_options && !markdown)
        puts("\n--config FILE reads options from YAML, and --FLAG.KEY VALUE sets one key of a JSON option. "
             "vLLM's other\n"
             "flags are accepted without effect, or refused with the reason.");
}
