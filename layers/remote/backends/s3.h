/* What the files of the S3 back end share. */
#pragma once

#include <jansson.h>

#include "layers/remote/backends/remote.h"

/*
 * Signs and sends one request for @object or, if NULL, for the bucket. @query is "" or begins with
 * "?"; an older libcurl signs it as it stands, so it must be sorted and escaped, with a "=" after
 * every name. It may have one header of its own.
 */
int s3_send(struct remote *remote, const struct remote_object *object, const char *query,
	    const struct http_request *request, struct http_response *response,
	    struct backoff *backoff, struct layerfs_error *err);

/* The URL of the remote's prefix, without a final slash, as a new string. No I/O. */
char *s3_base_url(const struct remote *remote);

/* False unless @state is the sound sidecar of an upload to @location. It owns @id and @parts. */
bool s3_upload_unpack(json_t *state, const char *location, const char **id, json_t **parts);

int s3_list(struct remote *remote, enum store_area area, const char *start, entry_list *entries,
	    const struct backoff *policy, struct layerfs_error *err);
int s3_remove(struct remote *remote, const struct remote_object *object, struct backoff *backoff,
	      struct layerfs_error *err);
int s3_put(struct remote *remote, const struct upload *upload, const struct backoff *policy,
	   struct layerfs_error *err);
