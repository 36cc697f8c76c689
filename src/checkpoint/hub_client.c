#include "checkpoint/hub_client.h"

#include "base/containers.h"
#include "base/util.h"

#include <curl/curl.h>
#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_REDIRECTS = 10, CONNECT_SECONDS = 10, DEFAULT_STALL_SECONDS = 30 };

static const char BEARER[] = "Authorization: Bearer ";

#define CURL_FUNCTIONS(X) \
    X(easy_init) X(easy_setopt) X(easy_perform) X(easy_getinfo) X(easy_strerror) X(easy_cleanup)

struct lt_hub_client {
#define DECLARE(name) __typeof__(curl_##name) *(name);
    CURL_FUNCTIONS(DECLARE)
#undef DECLARE
    CURL *curl;
    char *endpoint;      /* with no slash at its end */
    char *authorization; /* a header line, or NULL */
    char reason[CURL_ERROR_SIZE];
};

/* One request and its redirects. */
typedef struct transfer {
    lt_hub_reply *reply;
    bool linked;     /* the reply describes a file that is stored elsewhere */
    uint64_t offset; /* of the next byte of the body */
    lt_hub_sink *sink;
    void *context;
} transfer;

const char *lt_hub_variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static latens_status open_libcurl(lt_hub_client *client, latens_error *error) {
    /* Never closed: its TLS library registers handlers that outlive any client. */
    void *library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        library = dlopen("libcurl-gnutls.so.4", RTLD_NOW | RTLD_LOCAL);
    bool found = library != NULL;
#define FIND(name) found = found && (client->name = dlsym(library, "curl_" #name)) != NULL;
    CURL_FUNCTIONS(FIND)
#undef FIND
    if (!found)
        return LT_FAIL(error, LATENS_UNSUPPORTED,
                       "downloading needs libcurl: install libcurl4, or give a local folder");
    client->curl = client->easy_init();
    return client->curl ? LATENS_OK : LT_FAIL_MEMORY(error);
}

/* Copies the value of a header line, without quotes or the mark of a weak ETag, if it has that name. */
static bool header_value(const char *line, size_t length, const char *name, char *value, size_t size) {
    size_t start = strlen(name);
    if (length <= start || strncasecmp(line, name, start) != 0)
        return false;
    while (start < length && strchr(" \t", line[start]))
        start++;
    if (length - start >= 2 && memcmp(line + start, "W/", 2) == 0)
        start += 2;
    start += start < length && line[start] == '"';
    while (length > start && strchr(" \t\r\n\"", line[length - 1]))
        length--;
    snprintf(value, size, "%.*s", (int)(length - start), line + start);
    return true;
}

static size_t on_header(char *line, size_t unit, size_t count, void *context) {
    transfer *request = context;
    lt_hub_reply *reply = request->reply;
    size_t length = unit * count;
    char value[80];
    if (header_value(line, length, "HTTP/", value, sizeof value)) {
        reply->status = strtol(value + strcspn(value, " "), NULL, 10);
        reply->error_code[0] = reply->error_message[0] = '\0';
        reply->retry_after = 0;
    } else if (header_value(line, length, "ratelimit:", value, sizeof value)) { /* "api";r=0;t=SECONDS */
        if (reply->status == 429 && strstr(value, ";t="))
            reply->retry_after = strtoll(strstr(value, ";t=") + 3, NULL, 10);
    } else if (header_value(line, length, "x-linked-etag:", reply->etag, sizeof reply->etag)) {
        request->linked = true;
    } else if (header_value(line, length, "x-linked-size:", value, sizeof value)) {
        reply->size = strtoll(value, NULL, 10);
    } else if (header_value(line, length, "content-length:", value, sizeof value)) {
        if (reply->status == 200 && reply->size < 0)
            reply->size = strtoll(value, NULL, 10);
    } else if (!request->linked) {
        header_value(line, length, "etag:", reply->etag, sizeof reply->etag);
    }
    header_value(line, length, "x-repo-commit:", reply->commit, sizeof reply->commit);
    header_value(line, length, "x-error-code:", reply->error_code, sizeof reply->error_code);
    header_value(line, length, "x-error-message:", reply->error_message, sizeof reply->error_message);
    if (reply->status == 200)
        request->offset = 0;
    return length;
}

static size_t on_body(char *bytes, size_t unit, size_t count, void *context) {
    transfer *request = context;
    size_t length = unit * count;
    if (request->reply->status != 200 && request->reply->status != 206)
        return length;
    bool accepted = request->sink(request->context, request->offset, bytes, length);
    request->offset += length;
    return accepted ? length : 0;
}

/* libcurl reads the proxy variables itself, but leaves those for certificates to its caller. */
static void configure(lt_hub_client *client) {
    static const char *const bundles[] = {"CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"};
    CURL *curl = client->curl;
    for (size_t i = 0; i < LT_COUNT(bundles); i++) /* the last one set wins */
        if (lt_hub_variable(bundles[i]))
            client->easy_setopt(curl, CURLOPT_CAINFO, lt_hub_variable(bundles[i]));
    if (lt_hub_variable("SSL_CERT_DIR"))
        client->easy_setopt(curl, CURLOPT_CAPATH, lt_hub_variable("SSL_CERT_DIR"));

    const char *timeout = lt_hub_variable("HF_HUB_DOWNLOAD_TIMEOUT");
    long stall_seconds = timeout ? strtol(timeout, NULL, 10) : 0;
    client->easy_setopt(curl, CURLOPT_LOW_SPEED_TIME,
                        stall_seconds > 0 ? stall_seconds : (long)DEFAULT_STALL_SECONDS);
    client->easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    client->easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    client->easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    client->easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    client->easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
    client->easy_setopt(curl, CURLOPT_ERRORBUFFER, client->reason);
    client->easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    client->easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    char agent[64];
    snprintf(agent, sizeof agent, "latens/%s", latens_version());
    client->easy_setopt(curl, CURLOPT_USERAGENT, agent);
}

static bool is_web_address(const char *url) {
    return strncasecmp(url, "https://", 8) == 0 || strncasecmp(url, "http://", 7) == 0;
}

static latens_status initialize(lt_hub_client *client, const char *endpoint, const char *token,
                                latens_error *error) {
    if (!is_web_address(endpoint))
        return LT_FAIL(error, LATENS_INVALID, "HF_ENDPOINT must start with https:// or http://");
    size_t length = strlen(endpoint);
    client->endpoint = strndup(endpoint, length - (endpoint[length - 1] == '/'));
    if (!client->endpoint)
        return LT_FAIL_MEMORY(error);
    if (token && asprintf(&client->authorization, "%s%s", BEARER, token) < 0) {
        client->authorization = NULL;
        return LT_FAIL_MEMORY(error);
    }
    LT_TRY(open_libcurl(client, error));
    configure(client);
    return LATENS_OK;
}

latens_status lt_hub_client_create(const char *endpoint, const char *token, lt_hub_client **client,
                                   latens_error *error) {
    *client = calloc(1, sizeof **client);
    if (!*client)
        return LT_FAIL_MEMORY(error);
    latens_status status = initialize(*client, endpoint, token, error);
    if (status != LATENS_OK) {
        lt_hub_client_destroy(*client);
        *client = NULL;
    }
    return status;
}

latens_status lt_hub_client_copy(const lt_hub_client *original, lt_hub_client **client, latens_error *error) {
    const char *token = original->authorization ? original->authorization + strlen(BEARER) : NULL;
    return lt_hub_client_create(original->endpoint, token, client, error);
}

void lt_hub_client_destroy(lt_hub_client *client) {
    if (!client)
        return;
    if (client->curl)
        client->easy_cleanup(client->curl);
    free(client->endpoint);
    free(client->authorization);
    free(client);
}

static bool has_endpoint_origin(const lt_hub_client *client, const char *url) {
    size_t host = strcspn(client->endpoint, ":") + strlen("://");
    size_t length = strlen(client->endpoint);
    if (host < length)
        length = host + strcspn(client->endpoint + host, "/");
    return strncasecmp(url, client->endpoint, length) == 0 && url[length] == '/';
}

/* The host and port of a web address, without any user or password. */
static void copy_host(const char *url, char *host, size_t size) {
    const char *start = strstr(url, "://") + 3, *end = start + strcspn(start, "/?#");
    const char *at = memrchr(start, '@', (size_t)(end - start));
    start = at ? at + 1 : start;
    snprintf(host, size, "%.*s", (int)(end - start), start);
}

static latens_status request_once(lt_hub_client *client, const char *url, transfer *request,
                                  latens_error *error) {
    CURL *curl = client->curl;
    struct curl_slist authorization = {.data = client->authorization};
    struct curl_slist headers = {.data = "Accept-Encoding: identity"};
    if (client->authorization && has_endpoint_origin(client, url))
        headers.next = &authorization;
    char range[32];
    snprintf(range, sizeof range, "%" PRIu64 "-", request->offset);
    client->easy_setopt(curl, CURLOPT_URL, url);
    client->easy_setopt(curl, request->sink ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    client->easy_setopt(curl, CURLOPT_RANGE, request->offset ? range : NULL);
    client->easy_setopt(curl, CURLOPT_HTTPHEADER, &headers);
    client->easy_setopt(curl, CURLOPT_HEADERDATA, request);
    client->easy_setopt(curl, CURLOPT_WRITEDATA, request);
    CURLcode code = client->easy_perform(curl);
    client->easy_setopt(curl, CURLOPT_HTTPHEADER, NULL);
    lt_hub_reply *reply = request->reply;
    curl_off_t retry_after = 0; /* libcurl reads both seconds and dates */
    client->easy_getinfo(curl, CURLINFO_RETRY_AFTER, &retry_after);
    reply->retry_after = LT_MAX(reply->retry_after, (int64_t)retry_after);
    reply->storage_host[0] = '\0';
    if (!has_endpoint_origin(client, url))
        copy_host(url, reply->storage_host, sizeof reply->storage_host);

    const char *reason = client->reason[0] ? client->reason : client->easy_strerror(code);
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
        return LT_FAIL(error, LATENS_INVALID, "%s: set SSL_CERT_FILE to the certificates to trust", reason);
    if (code != CURLE_OK)
        return LT_FAIL(error, LATENS_IO, "%s: check the network, the proxy variables and HF_ENDPOINT",
                       reason);
    return LATENS_OK;
}

/* Redirects are followed here and not by libcurl, whose versions differ on who gets to see the token. */
static latens_status follow(lt_hub_client *client, lt_buffer *url, transfer *request, latens_error *error) {
    for (int hops = 0; hops <= MAX_REDIRECTS; hops++) {
        if (url->failed)
            return LT_FAIL_MEMORY(error);
        LT_TRY(request_once(client, url->data, request, error));
        const char *location = NULL;
        client->easy_getinfo(client->curl, CURLINFO_REDIRECT_URL, &location);
        if (!location)
            return LATENS_OK;
        if (!request->sink && request->linked && request->reply->size >= 0) {
            request->reply->status = 200; /* the storage host has nothing to add */
            return LATENS_OK;
        }
        if (!is_web_address(location))
            return LT_FAIL(error, LATENS_INVALID, "the Hub redirects to an address that is not HTTP");
        lt_buffer_truncate(url, 0);
        lt_buffer_puts(url, location);
    }
    return LT_FAIL(error, LATENS_INVALID, "the Hub redirects more than %d times", MAX_REDIRECTS);
}

static void append_encoded(lt_buffer *url, const char *text, const char *kept) {
    for (; *text; text++) {
        bool letter = (*text | 0x20) >= 'a' && (*text | 0x20) <= 'z';
        if (letter || strchr("0123456789-._~", *text) || strchr(kept, *text))
            lt_buffer_append(url, text, 1);
        else
            lt_buffer_printf(url, "%%%02X", (uint8_t)*text);
    }
}

latens_status lt_hub_get(lt_hub_client *client, const lt_hub_file *file, uint64_t offset, lt_hub_sink *sink,
                         void *context, lt_hub_reply *reply, latens_error *error) {
    lt_buffer url = {0};
    lt_buffer_printf(&url, "%s/%s/resolve/", client->endpoint, file->repository);
    append_encoded(&url, file->revision, "");
    lt_buffer_puts(&url, "/");
    append_encoded(&url, file->name, "/");
    *reply = (lt_hub_reply){.size = -1};
    transfer request = {.reply = reply, .offset = offset, .sink = sink, .context = context};
    latens_status status = follow(client, &url, &request, error);
    lt_buffer_free(&url);
    return status;
}

latens_status lt_hub_head(lt_hub_client *client, const lt_hub_file *file, lt_hub_reply *reply,
                          latens_error *error) {
    return lt_hub_get(client, file, 0, NULL, NULL, reply, error);
}
