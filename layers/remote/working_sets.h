/* Working sets on a remote. One holds copies of pages, so it moves only if needed and new. */
#pragma once

#include "layers/remote/backends/remote.h"
#include "layers/store/staging.h"

/* Whether the remote's @object has the size of the file @fd, and the same list of pages. */
bool working_sets_match(struct remote *remote, const struct remote_object *object, int fd,
			uint64_t size, const struct backoff *policy);

/* Returns the flags of the remote's record @object, or a negative errno. */
int working_sets_flags(struct remote *remote, const struct remote_object *object,
		       const struct backoff *policy);

/* A remote and what it has of a snapshot. */
struct working_set_source {
	struct remote *remote;
	const struct inventory *inventory;
	const struct backoff *policy;
};

/*
 * Stages, for each file of @manifest, the working set of its topmost layer that has one. @layers
 * are the manifest's. A set that cannot be had is left out, unless the remote has stopped
 * answering.
 */
int working_sets_fetch(const struct working_set_source *source, struct layerfs_store *store,
		       const struct manifest *manifest, const id_list *layers,
		       struct staging *staging, struct layerfs_error *err);
