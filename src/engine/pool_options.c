/* The flags of the pool. */
#include "engine/options.h"

#include "base/containers.h"
#include "base/json.h"

static latens_status read_role(const json_object *config, const latens_observer *observer, lt_pool_role *role,
                               latens_error *error) {
    const char *name = "";
    LT_TRY(lt_json_require(config, "kv_role", error));
    LT_TRY(lt_json_get_string(config, "kv_role", &name, NULL, error));
    if (!lt_is_one_of(name, "kv_producer|kv_consumer|kv_both"))
        return LT_FAIL(error, LATENS_INVALID,
                       "'kv_role' must be kv_producer, kv_consumer or kv_both, not '%.80s'", name);
    *role = strcmp(name, "kv_producer") == 0   ? LT_PRODUCER
            : strcmp(name, "kv_consumer") == 0 ? LT_CONSUMER
                                               : LT_BOTH_ROLES;
    json_object_iter field;
    json_object_object_foreachC(config, field) {
        if (strcmp(field.key, "kv_role") != 0)
            lt_log(observer, LATENS_LOG_INFO, "'%.80s' in --kv-transfer-config has no effect in Latens",
                   field.key);
    }
    return LATENS_OK;
}

latens_status lt_pool_role_parse(const char *text, const latens_observer *observer, lt_pool_role *role,
                                 latens_error *error) {
    json_object *config = NULL;
    latens_error cause;
    latens_status status = lt_json_parse(text, strlen(text), &config, &cause);
    if (status == LATENS_OK)
        status = read_role(config, observer, role, &cause);
    json_object_put(config);
    return status
               ? LT_FAIL_PARAM(error, status, "kv-transfer-config", "--kv-transfer-config: %s", cause.message)
               : LATENS_OK;
}

latens_status lt_pool_options_check(const latens_options *options, latens_error *error) {
    const lt_pool_options *pool = &options->pool;
    if (pool->role != LT_NO_ROLE && !pool->url)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "kv-transfer-config",
                             "--kv-transfer-config needs a store; add --kv-pool");
    if (lt_has_pool(options) && !options->enable_prefix_caching)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "enable-prefix-caching",
                             "the pool needs the prefix cache; drop --no-enable-prefix-caching");
    return LATENS_OK;
}
