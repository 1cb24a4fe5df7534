/* Reads a layer that lies in several blobs as one run of bytes. */
#pragma once

#include "layers/remote/backends/remote.h"

/* The list of a @layer in parts, in one try. The remote owns it. */
int parts_find(struct remote *remote, const struct remote_object *layer,
	       const struct part_list **list, struct backoff *backoff, struct layerfs_error *err);

/* read() and check_parts(), for any object, in parts or not. */
int parts_read(struct remote *remote, const struct remote_object *object, struct range_read *read,
	       struct backoff *backoff, struct layerfs_error *err);
int parts_check(struct remote *remote, const struct remote_object *object, struct backoff *backoff,
		struct layerfs_error *err);
