/* Reads a layer that lies in several blobs as one run of bytes. */
#pragma once

#include "layers/remote/backends/artifact.h"
#include "layers/remote/backends/remote.h"

/* The lists of parts that have been fetched, which never change. Start zeroed. Thread-safe. */
struct parts_cache {
	_Atomic(struct cached_parts *) first;
};

void parts_cache_free(struct parts_cache *cache);

struct blob_reader {
	struct remote *remote;
	/* read(), for one blob. */
	int (*read)(struct remote *remote, const struct remote_object *object,
		    struct range_read *read, struct backoff *backoff, struct layerfs_error *err);
	struct parts_cache *cache;
};

/* The list of a @layer in parts, in one try. The cache owns it. */
int parts_find(struct blob_reader reader, const struct remote_object *layer,
	       const struct part_list **list, struct backoff *backoff, struct layerfs_error *err);

/* read() and check_parts(), for any object, in parts or not. */
int parts_read(struct blob_reader reader, const struct remote_object *object,
	       struct range_read *read, struct backoff *backoff, struct layerfs_error *err);
int parts_check(struct blob_reader reader, const struct remote_object *object,
		struct backoff *backoff, struct layerfs_error *err);
