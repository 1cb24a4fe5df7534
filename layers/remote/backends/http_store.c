/* The back end for a store's directory behind any web server. Read-only. */
#include "layers/remote/backends/store_layout.h"
#include "layers/remote/http/url.h"

static int http_store_open(struct remote *remote, struct layerfs_error *err)
{
	return http_client_new(NULL, &remote->http, err);
}

static int http_store_request(struct remote *remote, const struct remote_object *object,
			      struct http_request *request, struct http_response *response,
			      struct backoff *backoff, struct layerfs_error *err)
{
	CLEANUP(freep) char *url = string_format("%s/%s", remote->location, object->path);
	struct http_request addressed = *request;

	addressed.url = url;
	/* Tags move and labels change, so a cache on the way must ask again. */
	if (string_starts(object->path, store_area_name(AREA_TAGS)) ||
	    string_starts(object->path, store_area_name(AREA_PROVENANCE)))
		addressed.headers[0] = "Cache-Control: no-cache";
	return http_send(remote->http, &addressed, response, backoff, err);
}

const struct remote_ops http_store_ops = {
	.size = sizeof(struct remote),
	.open = http_store_open,
	.resolve = store_layout_resolve,
	.ping = store_layout_ping,
	.get = web_get,
	.read = web_read,
	.get_signature = store_layout_get_signature,
	.request = http_store_request,
};
