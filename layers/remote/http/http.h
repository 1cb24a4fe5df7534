/*
 * One HTTP exchange, with its redirects: TLS verified, every wait and every body bounded. No
 * message holds a URL or a header, since either may be a secret; callers name the remote.
 */
#pragma once

#include "layers/remote/http/pool.h"

/*
 * Returns 0 once a server has given a final answer, whatever its status. A failure that may pass is
 * REMOTE_AWAY; a bad certificate is -EKEYREJECTED, and no TLS where it is due -EPROTOTYPE.
 * @response must be zeroed or used before; free it in either case.
 *
 * Silence is REMOTE_AWAY after a few seconds, but a request without a body stays open. Sending the
 * same again takes whichever answer comes first.
 */
int http_send(struct http_client *client, const struct http_request *request,
	      struct http_response *response, struct backoff *backoff, struct layerfs_error *err);
