/* The flags of the pool. */
#include "engine/options.h"

#include "base/containers.h"
#include "base/file.h"
#include "base/json.h"
#include "base/util.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

/* vLLM's connector for Mooncake Store takes its settings from the JSON file that this variable names. */
static const char MOONCAKE_VARIABLE[] = "MOONCAKE_CONFIG_PATH";

static void append_encoded(lt_buffer *url, const char *text) {
    for (; *text; text++)
        lt_buffer_printf(url, strchr("%&?", *text) ? "%%%02X" : "%c", *text);
}

/* Appends a size from Mooncake's config to the URL. It is a number of bytes, or a text such as "1.5GB". */
static latens_status append_size(lt_buffer *url, json_object *size, latens_error *error) {
    static const char *const units[] = {"b", "kb", "mb", "gb"};
    char *unit;
    double number = strtod(json_object_get_string(size), &unit);
    unit += strspn(unit, " ");
    for (size_t i = 0; i < LT_COUNT(units); i++) {
        if (isdigit((unsigned char)*json_object_get_string(size)) && number < 0x1p50 / (1 << 10 * i) &&
            (!*unit || strcasecmp(unit, units[i]) == 0)) {
            lt_buffer_printf(url, "&lend=%" PRIu64, (uint64_t)(number * (1 << 10 * i)));
            return LATENS_OK;
        }
    }
    return LT_FAIL_JSON(error, size, "global_segment_size", "a size such as 4GB");
}

static latens_status write_mooncake_url(const json_object *file, lt_buffer *url, latens_error *error) {
    const char *master = "", *protocol = "rdma", *device = "", *metadata = "", *tenant = "";
    json_object *devices = NULL, *size = lt_json_get(file, "global_segment_size");
    LT_TRY(lt_json_require(file, "master_server_address", error));
    LT_TRY(lt_json_get_string(file, "master_server_address", &master, NULL, error));
    LT_TRY(lt_json_get_string(file, "protocol", &protocol, NULL, error));
    LT_TRY(lt_json_get_string(file, "device_name", &device, NULL, error));
    LT_TRY(lt_json_get_array(file, "device_name_per_gpu", &devices, error));
    LT_TRY(lt_json_get_string(file, "metadata_server", &metadata, NULL, error));
    LT_TRY(lt_json_get_string(file, "tenant_id", &tenant, NULL, error));
    if (*tenant && strcmp(tenant, "default") != 0)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "Mooncake's C library cannot take a 'tenant_id'");
    lt_buffer_printf(url, "mooncake://%s?protocol=", master);
    append_encoded(url, protocol);
    lt_buffer_puts(url, "&device=");
    append_encoded(url, device);
    for (size_t i = 0; devices && i < json_object_array_length(devices); i++) {
        json_object *name = json_object_array_get_idx(devices, i);
        if (!json_object_is_type(name, json_type_string))
            return LT_FAIL_JSON(error, devices, "device_name_per_gpu", "a list of names");
        lt_buffer_puts(url, i || *device ? "," : "");
        append_encoded(url, json_object_get_string(name));
    }
    lt_buffer_puts(url, *metadata ? "&metadata=" : "");
    append_encoded(url, metadata);
    if (size)
        LT_TRY(append_size(url, size, error));
    return url->failed ? LT_FAIL_MEMORY(error) : LATENS_OK;
}

static latens_status read_mooncake_file(const char *path, lt_buffer *url, latens_error *error) {
    lt_buffer text = {0};
    json_object *file = NULL;
    LT_TRY(lt_file_read(path, &text, error));
    latens_status status = lt_json_parse(text.data, text.length, &file, error);
    if (status == LATENS_OK)
        status = write_mooncake_url(file, url, error);
    lt_buffer_free(&text);
    json_object_put(file);
    if (status != LATENS_OK)
        lt_error_prefix(error, "%s", path);
    return status;
}

/* Whether the config names Mooncake's store connector, alone or among those of a MultiConnector. */
static bool names_mooncake_store(const json_object *config) {
    json_object *inner = lt_json_get(lt_json_get(config, "kv_connector_extra_config"), "connectors");
    bool named = lt_json_is(lt_json_get(config, "kv_connector"), "MooncakeStoreConnector");
    for (size_t i = 0; json_object_is_type(inner, json_type_array) && i < json_object_array_length(inner);
         i++)
        named |= lt_json_is(lt_json_get(json_object_array_get_idx(inner, i), "kv_connector"),
                            "MooncakeStoreConnector");
    return named;
}

static latens_status read_config(json_object *config, const latens_observer *observer, lt_pool_options *pool,
                                 latens_error *error) {
    const char *name = "", *path = getenv(MOONCAKE_VARIABLE);
    LT_TRY(lt_json_require(config, "kv_role", error));
    LT_TRY(lt_json_get_string(config, "kv_role", &name, NULL, error));
    if (!lt_is_one_of(name, "kv_producer|kv_consumer|kv_both"))
        return LT_FAIL(error, LATENS_INVALID,
                       "'kv_role' must be kv_producer, kv_consumer or kv_both, not '%.80s'", name);
    bool is_mooncake = names_mooncake_store(config) && path && !pool->url;
    lt_buffer url = {0};
    latens_status status = is_mooncake ? read_mooncake_file(path, &url, error) : LATENS_OK;
    if (status != LATENS_OK) {
        lt_buffer_free(&url);
        return status;
    }
    pool->url = is_mooncake ? url.data : pool->url;
    pool->role = strcmp(name, "kv_producer") == 0   ? LT_PRODUCER
                 : strcmp(name, "kv_consumer") == 0 ? LT_CONSUMER
                                                    : LT_BOTH_ROLES;
    json_object_iter field;
    json_object_object_foreachC(config, field) {
        if (!lt_is_one_of(field.key, is_mooncake ? "kv_role|kv_connector" : "kv_role"))
            lt_log(observer, LATENS_LOG_INFO, "'%.80s' in --kv-transfer-config has no effect in Latens",
                   field.key);
    }
    return LATENS_OK;
}

latens_status lt_transfer_config_parse(const char *text, const latens_observer *observer,
                                       lt_pool_options *pool, latens_error *error) {
    json_object *config = NULL;
    latens_error cause;
    latens_status status = lt_json_parse(text, strlen(text), &config, &cause);
    if (status == LATENS_OK)
        status = read_config(config, observer, pool, &cause);
    json_object_put(config);
    return status
               ? LT_FAIL_PARAM(error, status, "kv-transfer-config", "--kv-transfer-config: %s", cause.message)
               : LATENS_OK;
}

latens_status lt_pool_options_check(const latens_options *options, latens_error *error) {
    const lt_pool_options *pool = &options->pool;
    if (pool->role != LT_NO_ROLE && !pool->url)
        return LT_FAIL_PARAM(
            error, LATENS_INVALID, "kv-transfer-config",
            "--kv-transfer-config needs a store, since Latens has none of vLLM's direct connectors; add "
            "--kv-pool, or for MooncakeStoreConnector set %s",
            MOONCAKE_VARIABLE);
    if ((lt_has_pool(options) || options->events.enabled) && !options->enable_prefix_caching)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "enable-prefix-caching",
                             "%s needs the prefix cache; drop --no-enable-prefix-caching",
                             lt_has_pool(options) ? "the pool" : "--kv-events-config");
    return LATENS_OK;
}
