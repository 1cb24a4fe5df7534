/* The body of an upload, sealed as it is sent. */
#pragma once

#include "layers/remote/backends/remote.h"
#include "verify/cipher.h"

struct sealed_body {
	struct http_body body; /* may be read by several threads at once */
	struct http_body plain;
	struct file_key key;
	struct sidecar_key sidecar; /* of a layer: for its file under this salt */
};

/* @stored has the path and the seal that the file gets on the remote. */
int sealed_body_init(struct sealed_body *sealed, const struct remote_object *stored,
		     const struct upload *upload, struct layerfs_error *err);
/* Once it has arrived: the next upload of the layer gets another salt. */
void sealed_body_sent(const struct sealed_body *sealed);
/* Appends all of it. */
int sealed_body_append(const struct sealed_body *sealed, byte_list *bytes,
		       struct layerfs_error *err);
