#include "pool/store/kinds.h"

#include "pool/store/socket.h"

#include <ctype.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

void lt_store_reset(lt_store_item *items, size_t count) {
    for (size_t i = 0; i < count; i++)
        items[i].done = false;
}

bool lt_parts_advance(struct iovec *parts, size_t count, size_t moved) {
    for (size_t i = 0; i < count; i++) {
        size_t share = LT_MIN(moved, parts[i].iov_len);
        if (share)
            parts[i] = (struct iovec){(char *)parts[i].iov_base + share, parts[i].iov_len - share};
        moved -= share;
        if (parts[i].iov_len)
            return true;
    }
    return false;
}

int lt_start_detached_thread(void *(*run)(void *), void *argument) {
    sigset_t all, previous;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int code = pthread_create(&thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (!code)
        pthread_detach(thread);
    return code;
}

bool lt_parse_unsigned(const char *text, uint64_t max, uint64_t *number) {
    *number = strtoull(text, NULL, 10);
    return *text && !text[strspn(text, "0123456789")] && *number <= max;
}

char *lt_url_cut(char *text, char separator) {
    char *found = strchr(text, separator);
    if (found)
        *found++ = '\0';
    return found;
}

latens_status lt_url_address(char *text, const char *scheme, int usual_port, char *host, char *port,
                             latens_error *error) {
    bool bracketed = *text == '[';
    char *after = bracketed ? lt_url_cut(++text, ']') : text;
    const char *digits = after ? lt_url_cut(after, ':') : NULL;
    if (!after || (bracketed && *after) || !*text || strlen(text) >= LT_HOST_BYTES || strpbrk(text, " ,[]"))
        return LT_FAIL_URL(error, "expected one host, such as %s://cache:%d or %s://[::1]:%d", scheme,
                           usual_port, scheme, usual_port);
    uint64_t number = (uint64_t)usual_port;
    if (digits && (!lt_parse_unsigned(digits, UINT16_MAX, &number) || number == 0))
        return LT_FAIL_URL(error, "the port must be a number from 1 to 65535");
    snprintf(host, LT_HOST_BYTES, "%s", text);
    snprintf(port, LT_PORT_BYTES, "%u", (uint16_t)number);
    return LATENS_OK;
}

bool lt_url_next_option(char **query, char **name, char **value) {
    *name = strsep(query, "&");
    if (*name && !(*value = lt_url_cut(*name, '=')))
        *value = *name + strlen(*name);
    return *name != NULL;
}

latens_status lt_url_size(const char *name, const char *text, uint64_t least, uint64_t *bytes,
                          latens_error *error) {
    static const char units[] = "KMGT";
    const char *end = text + strspn(text, "0123456789");
    uint64_t value = strtoull(text, NULL, 10);
    const char *unit = *end && !end[1] ? strchr(units, toupper((unsigned char)*end)) : NULL;
    int shift = unit ? 10 * (int)(unit - units + 1) : 0;
    if (end == text || (*end && !unit) || value > (uint64_t)INT64_MAX >> shift || value << shift < least)
        return LT_FAIL_URL(error, "%s must be a whole number%s with K, M, G or T, such as %s=100G", name,
                           least ? " above 0" : "", name);
    *bytes = value << shift;
    return LATENS_OK;
}

latens_status lt_url_decode(char *text, latens_error *error) {
    char *out = text;
    for (const char *in = text; *in; in++) {
        char byte = *in;
        if (byte == '%') {
            if (!isxdigit((unsigned char)in[1]) || !isxdigit((unsigned char)in[2]) || !strncmp(in, "%00", 3))
                return LT_FAIL_URL(error, "'%%' must start a code from %%01 to %%ff: write the sign as %%25");
            byte = (char)strtol((char[]){in[1], in[2], '\0'}, NULL, 16);
            in += 2;
        }
        *out++ = byte;
    }
    *out = '\0';
    return LATENS_OK;
}

#define MOONCAKE "mooncake://"

bool lt_store_is_direct(const char *url) {
    return url && strncasecmp(url, MOONCAKE, strlen(MOONCAKE)) == 0;
}

latens_status lt_store_open(const char *url, lt_kv_store **store, latens_error *error) {
    static const struct {
        const char *scheme;
        latens_status (*open)(char *rest, lt_kv_store **store, latens_error *error);
    } kinds[] = {{"file://", lt_folder_store_open},
                 {"redis://", lt_redis_store_open},
                 {"valkey://", lt_redis_store_open},
                 {MOONCAKE, lt_mooncake_store_open}};
    *store = NULL;
    for (size_t i = 0; i < LT_COUNT(kinds); i++) {
        size_t length = strlen(kinds[i].scheme);
        if (strncasecmp(url, kinds[i].scheme, length) != 0)
            continue;
        char *rest = strdup(url + length);
        if (!rest)
            return LT_FAIL_MEMORY(error);
        latens_status status = kinds[i].open(rest, store, error);
        free(rest);
        return status;
    }
    if (!strncasecmp(url, "rediss:", strlen("rediss:")) || !strncasecmp(url, "valkeys:", strlen("valkeys:")))
        return LT_FAIL_URL(error, "TLS is not supported: use redis:// through a local TLS proxy");
    return LT_FAIL_URL(error,
                       "expected file:///DIR, redis://HOST:PORT, valkey://HOST:PORT or mooncake://HOST:PORT");
}

latens_status lt_store_open_another(const lt_kv_store *first, const char *url, lt_kv_store **store,
                                    latens_error *error) {
    if (!first || !first->ops->share)
        return lt_store_open(url, store, error);
    *store = first->ops->share(first);
    return *store ? LATENS_OK : LT_FAIL_MEMORY(error);
}
