/* The pool's URL may hold a password, and every user can read a process's arguments. */
#include "command/settings.h"

#include <stdlib.h>

static const char VARIABLE[] = "LATENS_KV_POOL";

/* Overwrites what lies between "://" and the last '@' with stars. False if nothing does. */
static bool mask_credentials(char *url) {
    char *start = strstr(url, "://"), *end = strrchr(url, '@');
    if (!start || !end || end < start || strncasecmp(url, "file:", strlen("file:")) == 0)
        return false;
    memset(start + 3, '*', (size_t)(end - (start + 3)));
    return true;
}

static char *masked_copy(cli_call *call, const char *url) {
    char *copy = lt_arena_strndup(&call->arena, url, strlen(url));
    return copy && mask_credentials(copy) ? copy : NULL;
}

latens_status cli_find_pool_url(cli_call *call, json_object *settings, latens_error *error) {
    const char *given = json_object_get_string(lt_json_get(settings, "kv-pool"));
    const char *inherited = getenv(VARIABLE), *masked = inherited ? masked_copy(call, inherited) : NULL;
    if (inherited && *inherited && (!given || (masked && strcmp(given, masked) == 0))) {
        json_object *url = json_object_new_string(inherited);
        if (url && json_object_object_add(settings, "kv-pool", url) == 0)
            return LATENS_OK;
        json_object_put(url);
        return LT_FAIL_MEMORY(error);
    }
    if (!given || !masked_copy(call, given))
        return LATENS_OK;
    if (setenv(VARIABLE, given, true) != 0)
        return LT_FAIL_MEMORY(error);
    for (int i = 0; i < call->argc; i++) {
        char *found = strstr(call->argv[i], given);
        if (found && strlen(found) == strlen(given))
            mask_credentials(found);
    }
    return LATENS_OK;
}
