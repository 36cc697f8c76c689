#include "server/access.h"

#include <arpa/inet.h>
#include <fnmatch.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdio.h>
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

/* The name or the address in HOST[:PORT], without an IPv6 address's brackets. Empty if it is malformed. */
typedef struct host_name {
    char text[256];
} host_name;

static host_name host_of(const char *authority) {
    host_name host = {""};
    bool bracketed = *authority == '[';
    const char *start = authority + bracketed;
    size_t length = strcspn(start, bracketed ? "]" : ":");
    const char *port = start + length + (start[length] == ']');
    if (length < sizeof host.text && !port[*port == ':' ? 1 + strspn(port + 1, "0123456789") : 0])
        snprintf(host.text, sizeof host.text, "%.*s", (int)length, start);
    return host;
}

static bool is_address(const char *host) {
    struct in6_addr address;
    return inet_pton(AF_INET, host, &address) == 1 || inet_pton(AF_INET6, host, &address) == 1;
}

static bool is_local(const char *host) {
    return strcasecmp(host, "localhost") == 0 || fnmatch("*.localhost", host, FNM_CASEFOLD) == 0 ||
           (is_address(host) && (strncmp(host, "127.", 4) == 0 || strcmp(host, "::1") == 0));
}

/* The value of Access-Control-Allow-Origin, or NULL. A page cannot know a key, so with keys any may try. */
static const char *match_origin(const server_config *config, const char *origin) {
    server_strings origins = config->allowed_origins;
    for (size_t i = 0; i < origins.count; i++)
        if (strcmp(origins.items[i], "*") == 0 || strcmp(origins.items[i], origin) == 0)
            return origins.items[i];
    if (origins.items)
        return NULL;
    const char *separator = strstr(origin, "://");
    return config->api_keys.count ? "*" : separator && is_local(host_of(separator + 3).text) ? origin : NULL;
}

bool access_allow_origin(const server_config *config, http_exchange *exchange) {
    const char *origin = http_header(exchange, "Origin");
    if (!origin)
        return true;
    http_set_header(exchange, "Vary", "Origin");
    const char *allowed = match_origin(config, origin);
    if (!allowed)
        return false;
    http_set_header(exchange, "Access-Control-Allow-Origin", allowed);
    if (strcmp(http_method(exchange), "OPTIONS") != 0)
        return true;
    http_set_header(exchange, "Access-Control-Allow-Methods", "GET, POST, OPTIONS");
    http_set_header(exchange, "Access-Control-Max-Age", "600");
    const char *headers = http_header(exchange, "Access-Control-Request-Headers");
    if (headers)
        http_set_header(exchange, "Access-Control-Allow-Headers", headers);
    return true;
}

/* A numeric address in Host is always allowed, since DNS rebinding needs a name. */
bool access_allows_host(const server_config *config, const server_socket *listener,
                        const http_exchange *exchange) {
    const char *authority = http_header(exchange, "Host");
    bool is_guarded = config->allowed_hosts.items || (listener->is_loopback && !config->api_keys.count);
    if (!authority || !is_guarded)
        return true;
    host_name host = host_of(authority);
    for (size_t i = 0; config->allowed_hosts.items && i < config->allowed_hosts.count; i++) {
        const char *allowed = config->allowed_hosts.items[i];
        if (fnmatch(allowed, host.text, FNM_CASEFOLD) == 0 || strcasecmp(allowed, authority) == 0)
            return true;
    }
    return is_local(host.text) || is_address(host.text) || strcasecmp(host.text, listener->host) == 0;
}
