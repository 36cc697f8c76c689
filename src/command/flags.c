/* Parses a command line, and the file that its --config names, into settings. */
#include "command/settings.h"

#include "base/util.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_PATH = 256 };

/* vLLM's other spellings of a flag, or of a key in one. */
static const char *const SYNONYMS[][2] = {
    {"device-memory-utilization", "gpu-memory-utilization"},
    {"kv-cache-memory", "kv-cache-memory-bytes"},
    {"dcp-kv-cache-interleave-size", "cp-kv-cache-interleave-size"},
    {"spec-method", "speculative-config.method"},
    {"spec-model", "speculative-config.model"},
    {"spec-tokens", "speculative-config.num_speculative_tokens"},
};

/* JSON flags whose key `reasoning_parser` stands for --reasoning-parser. */
static const char *const PARSER_CONFIGS[] = {"reasoning-config", "structured-outputs-config"};

typedef struct parser {
    cli_call *call;
    const cli_syntax *syntax;
    int next; /* index of the first unread argument */
    json_object *settings;
    const char *operands[2];
    size_t operand_count;
} parser;

/* A flag as it was written: its target, and after a dot perhaps the path of one key in its JSON. */
typedef struct spelling {
    char text[MAX_PATH];
    cli_target target;
    char *keys; /* the dotted path, inside `text`; or NULL */
    bool negated;
} spelling;

static latens_status read_spelling(const parser *p, const char *written, size_t length, spelling *s,
                                   latens_error *error) {
    if (length >= MAX_PATH)
        return LT_FAIL(error, LATENS_INVALID, "unknown option --%.80s...", written);
    *s = (spelling){0};
    memcpy(s->text, written, length);
    for (char *c = s->text; *c && *c != '.'; c++)
        if (*c == '_')
            *c = '-';
    for (size_t i = 0; i < LT_COUNT(SYNONYMS) && p->syntax->engine_options; i++)
        if (strcmp(s->text, SYNONYMS[i][0]) == 0)
            snprintf(s->text, sizeof s->text, "%s", SYNONYMS[i][1]);
    s->keys = s->text;
    strsep(&s->keys, ".");
    s->negated = strncmp(s->text, "no-", 3) == 0 &&
                 cli_find_target(p->call, p->syntax, s->text + 3, &s->target, NULL) == LATENS_OK &&
                 s->target.kind == LT_FLAG_SWITCH;
    if (!s->negated)
        LT_TRY(cli_find_target(p->call, p->syntax, s->text, &s->target, error));
    if (s->keys && s->target.kind != LT_FLAG_VALUE)
        return LT_FAIL(error, LATENS_INVALID, "--%s is not JSON, so it has no key '%s'", s->text, s->keys);
    return LATENS_OK;
}

/* Takes over `value`, which is NULL if there was no memory for it. */
static latens_status put(json_object *object, const char *key, json_object *value, latens_error *error) {
    if (value && json_object_object_add(object, key, value) == 0)
        return LATENS_OK;
    json_object_put(value);
    return LT_FAIL_MEMORY(error);
}

/* The JSON that `text` spells, or else the text itself. Python's spellings of the constants count too. */
static json_object *value_of(const char *text) {
    json_object *value = NULL;
    if (lt_is_one_of(text, "True|False"))
        return json_object_new_boolean(*text == 'T');
    lt_json_parse(text, strlen(text), &value, NULL);
    return value ? value : json_object_new_string(text);
}

/* The object under `key`, which is made, or parsed from the text that is there. */
static latens_status open_object(json_object **object, const char *key, latens_error *error) {
    json_object *inner = lt_json_get(*object, key);
    if (!inner || json_object_is_type(inner, json_type_string)) {
        inner = inner ? value_of(json_object_get_string(inner)) : json_object_new_object();
        LT_TRY(put(*object, key, inner, error));
    }
    if (!json_object_is_type(inner, json_type_object))
        return LT_FAIL_JSON(error, inner, key, "a JSON object, since a key is set in it");
    *object = inner;
    return LATENS_OK;
}

static latens_status set_key(const parser *p, spelling *s, const char *text, latens_error *error) {
    json_object *object = p->settings;
    const char *key = s->target.name;
    for (; s->keys; key = strsep(&s->keys, "."))
        LT_TRY(open_object(&object, key, error));
    if (!lt_is_one_of(text, "null|None"))
        return put(object, key, value_of(text), error);
    json_object_object_del(object, key);
    return LATENS_OK;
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

/* A list that is named twice grows. */
static latens_status parse_list(parser *p, const char *name, const char *text, bool alone,
                                latens_error *error) {
    if (!lt_json_get(p->settings, name))
        LT_TRY(put(p->settings, name, json_object_new_array(), error));
    for (; text; text = alone ? NULL : take_value(p)) {
        json_object *item = json_object_new_string(text);
        if (!item || json_object_array_add(lt_json_get(p->settings, name), item) != 0) {
            json_object_put(item);
            return LT_FAIL_MEMORY(error);
        }
    }
    return LATENS_OK;
}

static latens_status parse_flag(parser *p, const char *argument, latens_error *error) {
    bool is_level = argument[1] == 'O' && isdigit((unsigned char)argument[2]); /* vLLM's -O3 */
    argument += argument[1] == '-' ? 2 : 1;
    size_t length = is_level ? 1 : strcspn(argument, "=");
    const char *attached = argument[length] ? argument + length + !is_level : NULL;
    spelling s;
    LT_TRY(read_spelling(p, argument, length, &s, error));
    const char *name = s.target.name;
    if (s.negated && attached)
        return LT_FAIL(error, LATENS_INVALID, "--no-%s takes no value", name);
    const char *text = attached                          ? attached
                       : s.target.kind != LT_FLAG_SWITCH ? take_value(p)
                       : s.negated                       ? "false"
                                                         : "true";
    if (!text)
        return LT_FAIL(error, LATENS_INVALID, "--%s needs a value", name);
    if (s.keys)
        return set_key(p, &s, text, error);
    if (s.target.kind == LT_FLAG_LIST)
        return parse_list(p, name, text, attached != NULL, error);
    return put(p->settings, name, json_object_new_string(text), error);
}

static latens_status parse_arguments(parser *p, latens_error *error) {
    for (bool flags_ended = false; p->next < p->call->argc;) {
        const char *argument = p->call->argv[p->next++];
        if (!flags_ended && strcmp(argument, "--") == 0)
            flags_ended = true;
        else if (!flags_ended && is_flag(argument))
            LT_TRY(parse_flag(p, argument, error));
        else if (p->operand_count < LT_COUNT(p->operands) && p->syntax->operands[p->operand_count].text)
            p->operands[p->operand_count++] = argument;
        else
            return LT_FAIL(error, LATENS_INVALID, "unexpected argument '%s'; see `latens %s --help`",
                           argument, p->call->name);
    }
    return LATENS_OK;
}

static latens_status add_entries(parser *p, json_object *file, latens_error *error) {
    json_object_iter entry;
    json_object_object_foreachC(file, entry) {
        spelling s;
        LT_TRY(read_spelling(p, entry.key, strlen(entry.key), &s, error));
        if (s.target.owner == CLI_CONFIG)
            return LT_FAIL(error, LATENS_INVALID, "one config file cannot name another");
        if (!entry.val || (s.negated && !json_object_get_boolean(entry.val)))
            continue;
        if (s.keys)
            LT_TRY(set_key(p, &s, json_object_get_string(entry.val), error));
        else
            LT_TRY(put(p->settings, s.target.name,
                       s.negated ? json_object_new_boolean(false) : json_object_get(entry.val), error));
    }
    return LATENS_OK;
}

/* Puts `upper`'s values over `lower`'s. Objects that both have are joined key by key. */
static latens_status overlay(json_object *lower, json_object *upper, latens_error *error) {
    json_object_iter field;
    json_object_object_foreachC(upper, field) {
        json_object *inner = lower;
        if (json_object_is_type(field.val, json_type_object) &&
            open_object(&inner, field.key, NULL) == LATENS_OK)
            LT_TRY(overlay(inner, field.val, error));
        else if (field.val)
            LT_TRY(put(lower, field.key, json_object_get(field.val), error));
    }
    return LATENS_OK;
}

/* The command line wins over the file. */
static latens_status add_config_file(parser *p, const char *path, latens_error *error) {
    json_object *file = NULL, *given = p->settings;
    p->settings = json_object_new_object();
    latens_status status = p->settings ? cli_read_yaml(path, &file, error) : LT_FAIL_MEMORY(error);
    if (status == LATENS_OK && (status = add_entries(p, file, error)) != LATENS_OK)
        lt_error_prefix(error, "%s", path);
    if (status == LATENS_OK)
        status = overlay(p->settings, given, error);
    json_object_put(file);
    json_object_put(given);
    return status;
}

static latens_status find_reasoning_parser(parser *p, latens_error *error) {
    cli_target target;
    if (cli_find_target(p->call, p->syntax, "reasoning-parser", &target, NULL) != LATENS_OK)
        return LATENS_OK;
    for (size_t i = 0; i < LT_COUNT(PARSER_CONFIGS) && !lt_json_get(p->settings, target.name); i++) {
        json_object *config = p->settings;
        if (lt_json_get(config, PARSER_CONFIGS[i]))
            LT_TRY(open_object(&config, PARSER_CONFIGS[i], error));
        json_object *name = lt_json_get(config, "reasoning_parser");
        if (json_object_get_string_len(name))
            LT_TRY(put(p->settings, target.name, json_object_get(name), error));
    }
    return LATENS_OK;
}

/* --model stands for the first operand, unless all operands are given. */
static latens_status set_operands(const parser *p, latens_error *error) {
    const cli_operand *operand = p->syntax->operands;
    json_object *model = operand->text ? lt_json_get(p->settings, "model") : NULL;
    if (model && p->operand_count < 1 + (size_t)(operand[1].text != NULL)) {
        const char *name = json_object_get_string(model);
        *operand->text = lt_arena_strndup(&p->call->arena, name, strlen(name));
        if (!*operand++->text)
            return LT_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < p->operand_count; i++)
        *operand[i].text = p->operands[i];
    return LATENS_OK;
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

/* Runs before parsing, so that help shows the defaults and a wrong flag does not hide it. */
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

static latens_status parse(parser *p, latens_error *error) {
    LT_TRY(parse_arguments(p, error));
    json_object *config = lt_json_get(p->settings, "config");
    if (config)
        LT_TRY(add_config_file(p, json_object_get_string(config), error));
    LT_TRY(find_reasoning_parser(p, error));
    cli_target pool;
    if (cli_find_target(p->call, p->syntax, "kv-pool", &pool, NULL) == LATENS_OK)
        LT_TRY(cli_find_pool_url(p->call, p->settings, error));
    LT_TRY(set_operands(p, error));
    LT_TRY(cli_apply_settings(p->call, p->syntax, p->settings, error));
    return check_required(p->call, p->syntax, error);
}

latens_status cli_parse(cli_call *call, const cli_syntax *syntax, latens_error *error) {
    answer_help_or_version(call, syntax);
    parser p = {.call = call, .syntax = syntax, .settings = json_object_new_object()};
    latens_status status = p.settings ? parse(&p, error) : LT_FAIL_MEMORY(error);
    json_object_put(p.settings);
    return status;
}
