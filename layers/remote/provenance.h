/*
 * A snapshot's provenance on a remote. A registry has one record in each tag's artifact. Elsewhere
 * the records lie as in a store, and each is whole. The snapshot's own is that of its last push.
 */
#pragma once

#include "layers/records/provenance.h"
#include "layers/remote/backends/remote.h"

/*
 * Sends what @store knows of @id under its @tag, to go with @remote_tag. Either may be "". Sets
 * *@object to the snapshot's own record, and leaves it alone if there is nothing to send.
 */
int provenance_send(struct remote *remote, const struct layerfs_store *store,
		    const struct layerfs_id *id, const char *tag, const char *remote_tag,
		    struct remote_object *object, const struct backoff *policy,
		    struct layerfs_error *err);

/* Fills the zeroed @record for the snapshot of @inventory, found under @tag or "". -EBADMSG. */
int provenance_fetch(struct remote *remote, const struct inventory *inventory, const char *tag,
		     struct provenance *record, const struct backoff *policy,
		     struct layerfs_error *err);
