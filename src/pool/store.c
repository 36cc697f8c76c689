#include "pool/store_kinds.h"

#include <ctype.h>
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

char *lt_url_cut(char *text, char separator) {
    char *found = strchr(text, separator);
    if (found)
        *found++ = '\0';
    return found;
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

latens_status lt_store_open(const char *url, lt_kv_store **store, latens_error *error) {
    static const struct {
        const char *scheme;
        latens_status (*open)(char *rest, lt_kv_store **store, latens_error *error);
    } kinds[] = {{"file://", lt_folder_store_open},
                 {"redis://", lt_redis_store_open},
                 {"valkey://", lt_redis_store_open}};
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
    return LT_FAIL_URL(error, "expected file:///DIR, redis://HOST:PORT or valkey://HOST:PORT");
}
