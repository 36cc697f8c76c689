#include "command/settings.h"

#include "base/util.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Enumerates the command's flags and then the engine's options. Returns false after the last. */
static bool target_at(const cli_syntax *syntax, size_t index, cli_target *found, const char **alias) {
    if (index < syntax->flag_count) {
        const cli_flag *flag = &syntax->flags[index];
        lt_flag_kind kind = flag->list ? LT_FLAG_LIST : flag->value_name ? LT_FLAG_VALUE : LT_FLAG_SWITCH;
        *found = (cli_target){.owner = CLI_FLAG, .name = flag->name, .kind = kind, .flag = flag};
        *alias = flag->alias;
        return true;
    }
    const latens_option_info *option =
        syntax->engine_options ? latens_option_at(index - syntax->flag_count) : NULL;
    if (!option)
        return false;
    lt_flag_kind kind = option->value_name ? LT_FLAG_VALUE : LT_FLAG_SWITCH;
    *found = (cli_target){.owner = CLI_ENGINE_OPTION, .name = option->name, .kind = kind};
    *alias = option->alias;
    return true;
}

latens_status cli_find_target(const cli_call *call, const cli_syntax *syntax, const char *name,
                              cli_target *target, latens_error *error) {
    cli_nearest nearest = {.typed = name};
    const char *alias;
    for (size_t i = 0; target_at(syntax, i, target, &alias); i++) {
        if (strcmp(target->name, name) == 0 || (alias && strcmp(alias, name) == 0))
            return LATENS_OK;
        cli_nearest_offer(&nearest, target->name);
    }
    *target = (cli_target){.owner = CLI_VLLM_FLAG, .name = lt_vllm_flag_name(name)};
    target->kind = lt_vllm_flag_kind(target->name);
    if (lt_is_one_of(name, "model|config"))
        *target =
            (cli_target){.owner = *name == 'm' ? CLI_MODEL : CLI_CONFIG, .name = name, .kind = LT_FLAG_VALUE};
    if (syntax->engine_options && target->kind != LT_FLAG_UNKNOWN)
        return LATENS_OK;
    if (nearest.best)
        return LT_FAIL(error, LATENS_INVALID, "unknown option --%s; did you mean --%s?", name, nearest.best);
    return LT_FAIL(error, LATENS_INVALID, "unknown option --%s; see `latens %s --help`", name, call->name);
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

static latens_status keep_text(cli_call *call, json_object *value, const char **text, latens_error *error) {
    const char *given = value ? json_object_get_string(value) : "";
    *text = lt_arena_strndup(&call->arena, given, strlen(given));
    return *text ? LATENS_OK : LT_FAIL_MEMORY(error);
}

static latens_status set_list(cli_call *call, cli_list *list, json_object *value, latens_error *error) {
    bool several = json_object_is_type(value, json_type_array);
    list->count = several ? json_object_array_length(value) : 1;
    list->items = lt_arena_alloc(&call->arena, list->count + 1, sizeof *list->items);
    if (!list->items)
        return LT_FAIL_MEMORY(error);
    for (size_t i = 0; i < list->count; i++)
        LT_TRY(
            keep_text(call, several ? json_object_array_get_idx(value, i) : value, &list->items[i], error));
    return LATENS_OK;
}

static latens_status set_flag(cli_call *call, const cli_flag *flag, json_object *value, latens_error *error) {
    const char *text = json_object_get_string(value);
    if (flag->integer || flag->number)
        return set_numeric(flag, text, error);
    if (flag->list)
        return set_list(call, flag->list, value, error);
    if (flag->text)
        return keep_text(call, value, flag->text, error);
    if (!lt_is_one_of(text, "true|false"))
        return LT_FAIL(error, LATENS_INVALID, "--%s takes true or false, not '%s'", flag->name, text);
    *flag->on = text[0] == 't';
    return LATENS_OK;
}

/* The names of vLLM's settings that Latens lacks. Their values are not shown, since some are secrets. */
typedef struct leftovers {
    lt_buffer ignored, refused;
    const char *last_reason; /* a reason not yet appended to `refused`, since the next name may share it */
} leftovers;

static void leave_over(leftovers *left, const char *prefix, const char *name, const char *reason) {
    lt_buffer *list = reason ? &left->refused : &left->ignored;
    if (reason && left->last_reason && strcmp(reason, left->last_reason) != 0)
        lt_buffer_printf(list, " (%s)", left->last_reason);
    lt_buffer_printf(list, "%s%s%s", list->length ? ", " : "", prefix, name);
    left->last_reason = reason ? reason : left->last_reason;
}

static latens_status apply(cli_call *call, const cli_target *to, json_object *value, leftovers *left,
                           latens_error *error) {
    const char *text = json_object_get_string(value);
    if (to->owner == CLI_FLAG)
        return set_flag(call, to->flag, value, error);
    if (to->owner == CLI_VLLM_FLAG) {
        leave_over(left, "--", to->name, lt_vllm_flag_refusal(to->name, text));
    } else if (lt_vllm_value_is_ignored(to->name, text)) {
        leave_over(left, "--", to->name, NULL);
        lt_buffer_printf(&left->ignored, " %s", text);
    } else if (to->owner == CLI_ENGINE_OPTION) {
        return latens_options_set(call->options, to->name, text, error);
    }
    return LATENS_OK;
}

static void look_at_variables(leftovers *left) {
    for (char **entry = environ; *entry; entry++) {
        size_t length = strcspn(*entry, "=");
        char name[128];
        snprintf(name, sizeof name, "%.*s", (int)length, *entry);
        if (strncmp(name, "VLLM_", 5) == 0 &&
            !lt_is_one_of(name, "VLLM_API_KEY|VLLM_BATCH_INVARIANT|VLLM_MAX_COMPLETION_PROMPTS") &&
            (*entry)[length])
            leave_over(left, "", name, lt_vllm_variable_refusal(name, *entry + length + 1));
    }
}

static latens_status apply_all(cli_call *call, const cli_syntax *syntax, json_object *settings,
                               leftovers *left, latens_error *error) {
    json_object_iter setting;
    latens_status first_failure = LATENS_OK;
    json_object_object_foreachC(settings, setting) {
        cli_target to;
        LT_TRY(cli_find_target(call, syntax, setting.key, &to, error));
        latens_status status = apply(call, &to, setting.val, left, first_failure ? NULL : error);
        first_failure = first_failure ? first_failure : status;
    }
    if (syntax->engine_options)
        look_at_variables(left);
    if (left->ignored.failed || left->refused.failed)
        return LT_FAIL_MEMORY(error);
    if (left->refused.length)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "cannot honour %s (%s)", left->refused.data,
                       left->last_reason);
    if (left->ignored.length && !first_failure && cli_is_first_process())
        lt_log(call->observer, LATENS_LOG_INFO, "no effect in Latens: %s", left->ignored.data);
    return first_failure;
}

latens_status cli_apply_settings(cli_call *call, const cli_syntax *syntax, json_object *settings,
                                 latens_error *error) {
    leftovers left = {0};
    latens_status status = apply_all(call, syntax, settings, &left, error);
    lt_buffer_free(&left.ignored);
    lt_buffer_free(&left.refused);
    return status;
}
