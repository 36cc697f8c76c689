/* A command's settings, as one JSON object from each flag's full name to its value: text, an array for a
 * list, or an object where keys were given one by one. The command line and --config each make one. */
#ifndef LT_COMMAND_SETTINGS_H
#define LT_COMMAND_SETTINGS_H

#include "base/json.h"
#include "command/command.h"
#include "engine/vllm_flags.h"

/* The flag or option that a name on the command line refers to. */
typedef struct cli_target {
    enum { CLI_FLAG, CLI_ENGINE_OPTION, CLI_MODEL, CLI_CONFIG, CLI_VLLM_FLAG } owner;
    const char *name; /* the long form */
    lt_flag_kind kind;
    const cli_flag *flag; /* for CLI_FLAG */
} cli_target;

/* Looks up a flag's name or short form, spelled with hyphens. The error suggests a name that is close. */
latens_status cli_find_target(const cli_call *call, const cli_syntax *syntax, const char *name,
                              cli_target *target, latens_error *error);

/* Stores each setting in its flag's destination or the engine's options. Of vLLM's other flags, one line of
 * the log lists those without effect, and one error all that are refused. */
latens_status cli_apply_settings(cli_call *call, const cli_syntax *syntax, json_object *settings,
                                 latens_error *error);

/* Reads a YAML file that holds one mapping. The caller releases *mapping. */
latens_status cli_read_yaml(const char *path, json_object **mapping, latens_error *error);

/* Takes --kv-pool from LATENS_KV_POOL if `settings` lack it. Credentials in the flag are masked in the
 * process's arguments, and reach the ranks that it starts through that variable. */
latens_status cli_find_pool_url(cli_call *call, json_object *settings, latens_error *error);

#endif
