/* Single requests to the Hugging Face Hub, over a libcurl that is opened when first needed. */
#ifndef LT_CHECKPOINT_HUB_CLIENT_H
#define LT_CHECKPOINT_HUB_CLIENT_H

#include "base/status.h"

enum { LT_SHA1_DIGITS = 40, LT_SHA256_DIGITS = 64 };

typedef struct lt_hub_client lt_hub_client;

typedef struct lt_hub_file {
    const char *repository, *revision, *name;
} lt_hub_file;

/* Headers are as the server sent them, and empty when it did not. */
typedef struct lt_hub_reply {
    long status;
    int64_t size; /* of the file; -1 when unknown */
    char commit[80], etag[80];
    /* Of the last reply, after any redirects. */
    char error_code[40], error_message[200];
    char storage_host[100]; /* who sent it, unless that was the endpoint */
    int64_t retry_after;    /* the seconds that it asks the client to wait; 0 if it does not say */
} lt_hub_reply;

/* Receives the bytes of a file, which start at `offset`. False ends the transfer. */
typedef bool lt_hub_sink(void *context, uint64_t offset, const char *bytes, size_t length);

/* One thread at a time may create a client, or use one. `token` may be NULL. It is sent to the endpoint's own
 * scheme, host and port, and to no other. */
latens_status lt_hub_client_create(const char *endpoint, const char *token, lt_hub_client **client,
                                   latens_error *error);
/* Another connection to the same endpoint, with the same token. */
latens_status lt_hub_client_copy(const lt_hub_client *original, lt_hub_client **client, latens_error *error);
void lt_hub_client_destroy(lt_hub_client *client);

/* Both follow redirects, and are LATENS_OK for any complete reply, whatever its status. LATENS_IO means that
 * another attempt may succeed. A server may ignore `offset` and send the file from its start. */
latens_status lt_hub_head(lt_hub_client *client, const lt_hub_file *file, lt_hub_reply *reply,
                          latens_error *error);
latens_status lt_hub_get(lt_hub_client *client, const lt_hub_file *file, uint64_t offset, lt_hub_sink *sink,
                         void *context, lt_hub_reply *reply, latens_error *error);

/* The variable's value; NULL when it is unset or empty. */
const char *lt_hub_variable(const char *name);

#endif
