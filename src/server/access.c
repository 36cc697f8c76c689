#include "server/access.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <string.h>
#include <strings.h>

/* Compares digests, so that the time taken tells nothing of the key's content or length. */
static bool is_key(const char *key, const char *offered) {
    unsigned char a[SHA256_DIGEST_LENGTH], b[SHA256_DIGEST_LENGTH];
    return offered && SHA256((const unsigned char *)key, strlen(key), a) &&
           SHA256((const unsigned char *)offered, strlen(offered), b) && CRYPTO_memcmp(a, b, sizeof a) == 0;
}

static const char *bearer_token(const http_exchange *exchange) {
    static const char scheme[] = "Bearer ";
    const char *value = http_header(exchange, "Authorization");
    return value && strncasecmp(value, scheme, strlen(scheme)) == 0 ? value + strlen(scheme) : NULL;
}

bool access_has_key(server_strings keys, const http_exchange *exchange) {
    int matches = 0;
    for (size_t i = 0; i < keys.count; i++)
        matches += is_key(keys.items[i], bearer_token(exchange)) +
                   is_key(keys.items[i], http_header(exchange, "X-Api-Key"));
    return keys.count == 0 || matches > 0;
}

static const char *match_origin(server_strings origins, const char *origin) {
    for (size_t i = 0; i < origins.count; i++)
        if (strcmp(origins.items[i], "*") == 0 || strcmp(origins.items[i], origin) == 0)
            return origins.items[i];
    return NULL;
}

void access_allow_origin(server_strings origins, http_exchange *exchange) {
    const char *origin = http_header(exchange, "Origin");
    if (!origin)
        return;
    http_set_header(exchange, "Vary", "Origin");
    const char *allowed = match_origin(origins, origin);
    if (!allowed)
        return;
    http_set_header(exchange, "Access-Control-Allow-Origin", allowed);
    if (strcmp(http_method(exchange), "OPTIONS") != 0)
        return;
    http_set_header(exchange, "Access-Control-Allow-Methods", "GET, POST, OPTIONS");
    http_set_header(exchange, "Access-Control-Max-Age", "600");
    const char *headers = http_header(exchange, "Access-Control-Request-Headers");
    if (headers)
        http_set_header(exchange, "Access-Control-Allow-Headers", headers);
}
