/* Who may call the server: API keys, and the origins of web pages (CORS). */
#ifndef LT_SERVER_ACCESS_H
#define LT_SERVER_ACCESS_H

#include "server/http.h"
#include "server/server.h"

/* Whether the request carries one of the keys, as a bearer token or in X-Api-Key, or there are none. */
bool access_has_key(server_strings keys, const http_exchange *exchange);

/* Sets the headers that let a page of an allowed origin send this request and read its reply. */
void access_allow_origin(server_strings origins, http_exchange *exchange);

#endif
