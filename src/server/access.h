/* Who may call the server: API keys, the origins of web pages (CORS), and the host names that it answers to.
 */
#ifndef LT_SERVER_ACCESS_H
#define LT_SERVER_ACCESS_H

#include "server/http/http.h"
#include "server/server.h"

/* Whether the request carries one of the keys, as a bearer token or in X-Api-Key, or there are none. */
bool access_has_key(server_strings keys, const http_exchange *exchange);

/* Whether the request comes from no web page, or from an allowed one. If from an allowed one, sets the
 * headers that let the page send it and read the reply. */
bool access_allow_origin(const server_config *config, http_exchange *exchange);

/* Whether the server answers to the request's Host. A page can point its own name at the loopback address
 * (DNS rebinding), and then call a keyless server there as its own origin. */
bool access_allows_host(const server_config *config, const server_socket *listener,
                        const http_exchange *exchange);

#endif
